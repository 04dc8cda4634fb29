"""Every kind of model takes completed data sets. Copies of one set give that set's answers."""

from dataclasses import replace

import numpy as np
import pytest
from drawing import KINDS, draw
from support import close

import regformula as rf

pytestmark = pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_copies_of_one_set_pool_to_its_fit(kind):
    plain = draw(kind, 0)
    single = plain.model().fit(**plain.kind.fit)
    model = replace(plain, data=rf.Imputed([plain.data] * 2)).model()
    if not hasattr(single, "bse"):
        with pytest.raises(rf.Error, match="no standard errors to pool"):
            model.fit(**plain.kind.fit)
        return
    pooled = model.fit(**plain.kind.fit)
    close([pooled.params, pooled.bse], [single.params, single.bse], 1e-7)
    assert np.isfinite(pooled.fmi).any() and "Rubin" in str(pooled)
    if "predictions" in plain.kind.always:
        close(pooled.predict(plain.new), single.predict(plain.new), 1e-7)
        slopes = [own.slopes("x")[["estimate", "std_error"]] for own in (pooled, single)]
        close(*slopes, 1e-7)
