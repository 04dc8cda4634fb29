import numpy as np
from scipy import special
from support import close

from regformula.numerics.trigamma import trigamma


def test_it_is_hurwitzs_zeta_function():
    x = np.geomspace(1e-100, 1e100, 2001)
    close(trigamma(x) / special.zeta(2, x), np.ones(len(x)), 4e-15)
