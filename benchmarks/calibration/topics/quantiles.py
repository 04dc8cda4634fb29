"""Quantile regression. The noise has the fitted quantile at 0, so that quantile is η."""

import numpy as np
import statsmodels.api as sm
from scipy import special

import regformula as rf
from calibration.designs import INDEPENDENT, ORDINARY, RARE_LEVEL
from calibration.model import Model


def quantile(q, spread=0.0):
    """Return the model of a quantile, with noise whose size is exp(spread · x)."""

    def respond(draw):
        size = np.exp(spread * draw.rows["x"].to_numpy())
        return draw.eta + size * (draw.normal - special.ndtri(q))

    return Model(
        f"quantreg, q = {q}" + (", unequal spread" if spread else ""),
        rf.quantreg,
        respond,
        options={"q": q},
        peer=lambda data, X: sm.QuantReg(data["y"].to_numpy(), X).fit(q),
    )


ROWS = [
    *quantile(0.5).on(*INDEPENDENT),
    *quantile(0.5, spread=0.5).on(ORDINARY),
    *quantile(0.9).on(ORDINARY, RARE_LEVEL),
]
