"""Nonlinear least squares and beta regression."""

import numpy as np
from scipy import special, stats

import regformula as rf
from calibration.designs import INDEPENDENT, SMALL
from calibration.model import SLOPE, Model, terms
from calibration.questions import wald_test

ETA = 'a + bx * x + `g[T.b]` * (g == "b") + `g[T.c]` * (g == "c")'
TRUE = {"a": 0.0, "bx": SLOPE, "g[T.b]": 0.0, "g[T.c]": 0.0, "top": 5.0}
PRECISION = 8.0


def logistic(eta):
    return TRUE["top"] * special.expit(4 * eta)


def beta(draw):
    mean = special.expit(draw.eta)
    return stats.beta.ppf(draw.u, mean * PRECISION, (1 - mean) * PRECISION)


CURVE = Model(
    "nls, logistic curve",
    rf.nls,
    lambda draw: logistic(draw.eta) + 0.5 * draw.normal,
    logistic,
    formula=f"y ~ top / (1 + exp(-4 * ({ETA})))",
    keywords={"start": TRUE | {"bx": 0.3, "top": 4.0}},
    parameters=TRUE,
    questions={"Joint tests": wald_test},
)
NO_PLATEAU = Model(
    "nls, no plateau in sight",
    rf.nls,
    lambda draw: logistic(draw.eta - 1) + 0.15 * draw.normal,
    lambda eta: logistic(eta - 1),
    formula="y ~ top / (1 + exp(-4 * (a + bx * x)))",
    keywords={"start": {"a": -1.0, "bx": 0.3, "top": 4.0}},
    parameters={"a": -1.0, "bx": SLOPE, "top": TRUE["top"]},
    questions=dict.fromkeys(["Joint tests", "Slopes", "Means"]),
)
BETA = Model(
    "betareg",
    rf.betareg,
    beta,
    special.expit,
    parameters=terms(0) | {"precision:Intercept": np.log(PRECISION)},
)

ROWS = [*CURVE.on(*INDEPENDENT), *NO_PLATEAU.on(SMALL), *BETA.on(*INDEPENDENT)]
