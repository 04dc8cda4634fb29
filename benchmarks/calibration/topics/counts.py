"""Counts with overdispersion or extra zeros."""

import numpy as np
import statsmodels.api as sm
from scipy import special, stats

import regformula as rf
from calibration.designs import INDEPENDENT, RARE_LEVEL, SMALL
from calibration.model import Model, terms
from calibration.topics.glm import discrete

# The variance of a negative binomial count is μ + ALPHA · μ².
ALPHA = 0.7
# The share of zeros that the zero model makes.
ZEROS = 0.3


def negative_binomial(u, eta):
    return stats.nbinom.ppf(u, 1 / ALPHA, 1 / (1 + ALPHA * np.exp(eta)))


def with_zeros(draw, lowest=0.0):
    """Return 0 or else a Poisson count, from above the quantile ``lowest``."""
    u = np.maximum(draw.u - ZEROS, 0) / (1 - ZEROS)
    return np.where(u > 0, stats.poisson.ppf(lowest + (1 - lowest) * u, np.exp(draw.eta)), 0)


NEGATIVE_BINOMIAL = Model(
    "negativebinomial",
    rf.negativebinomial,
    lambda draw: negative_binomial(draw.u, draw.eta),
    np.exp,
    intercept=1,
    parameters=terms(1) | {"alpha": ALPHA},
    peer=discrete(sm.NegativeBinomial),
)
AS_GLM = Model(
    "glm, negative binomial",
    rf.glm,
    NEGATIVE_BINOMIAL.respond,
    np.exp,
    intercept=1,
    keywords={"family": "negative_binomial"},
)
ZERO_INFLATED = Model(
    "zeroinfl",
    rf.zeroinfl,
    with_zeros,
    lambda eta: (1 - ZEROS) * np.exp(eta),
    intercept=1,
    formula="y ~ x + g | 1",
    parameters=terms(1) | {"inflate_Intercept": special.logit(ZEROS)},
    peer=discrete(sm.ZeroInflatedPoisson),
    peer_names=("inflate_Intercept", *terms(1)),
    peer_lacks=("Slopes", "Predictions"),
)
HURDLE = Model(
    "hurdle",
    rf.hurdle,
    lambda draw: with_zeros(draw, lowest=np.exp(-np.exp(draw.eta))),
    lambda eta: (1 - ZEROS) * np.exp(eta) / -np.expm1(-np.exp(eta)),
    intercept=1,
    formula="y ~ x + g | 1",
    parameters=terms(1) | {"zero_Intercept": -special.logit(ZEROS)},
)

ROWS = [
    *NEGATIVE_BINOMIAL.on(*INDEPENDENT),
    *AS_GLM.on(SMALL),
    *ZERO_INFLATED.on(SMALL, RARE_LEVEL),
    *HURDLE.on(SMALL, RARE_LEVEL),
]
