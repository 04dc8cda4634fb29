"""Mixed models with a random intercept. Their means are those of a group whose effect is 0."""

import numpy as np
import statsmodels.api as sm
from scipy import special, stats

import regformula as rf
from calibration.designs import FEW_GROUPS, GROUPS, PAIRS
from calibration.model import Model, terms

FORMULA = "y ~ x + g + (1 | id)"

LINEAR = Model(
    "mixedlm",
    rf.mixedlm,
    lambda draw: draw.eta + draw.group_effects(0.7) + draw.normal,
    formula=FORMULA,
    peer=lambda data, X: sm.MixedLM(data["y"].to_numpy(), X, data["id"].to_numpy()).fit(),
    peer_names=(*terms(0), "the groups' variance"),
    peer_lacks=("Slopes", "Predictions"),
)
BINARY = Model(
    "mixedglm, binomial",
    rf.mixedglm,
    lambda draw: 1.0 * (draw.u < special.expit(draw.eta + draw.group_effects(1.5))),
    special.expit,
    intercept=-1,
    formula=FORMULA,
    keywords={"family": "binomial"},
)
POISSON = Model(
    "mixedglm, poisson",
    rf.mixedglm,
    lambda draw: stats.poisson.ppf(draw.u, np.exp(draw.eta + draw.group_effects(0.5))),
    np.exp,
    intercept=0.5,
    formula=FORMULA,
    keywords={"family": "poisson"},
)

ROWS = [*LINEAR.on(FEW_GROUPS), *BINARY.on(GROUPS, PAIRS), *POISSON.on(FEW_GROUPS)]
