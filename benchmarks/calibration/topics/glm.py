"""Generalised linear models."""

from dataclasses import replace

import numpy as np
import statsmodels.api as sm
from scipy import special, stats

import regformula as rf
from calibration import questions
from calibration.designs import GROUPS, INDEPENDENT, ORDINARY, RARE_LEVEL, SMALL
from calibration.model import SLOPE, Model

# The shape of the gamma distribution, which is one over its dispersion.
SHAPE = 2


def discrete(kind):
    """Return the peer that fits one of statsmodels' discrete models."""
    return lambda data, X, **options: kind(data["y"].to_numpy(), X).fit(disp=0, **options)


def binary(name, function, mean, intercept, peer):
    """Return a model of 0s and 1s."""
    return Model(name, function, lambda d: 1.0 * (d.u < mean(d.eta)), mean, intercept, peer=peer)


LOGIT = binary("logit", rf.logit, special.expit, -0.5, discrete(sm.Logit))
RARE_EVENTS = replace(LOGIT, name="logit, 3% events", intercept=-3.5)
PROBIT = binary("probit", rf.probit, special.ndtr, -0.3, discrete(sm.Probit))
POISSON = Model(
    "poisson",
    rf.poisson,
    lambda draw: stats.poisson.ppf(draw.u, np.exp(draw.eta)),
    np.exp,
    peer=discrete(sm.Poisson),
)
_GAMMA_FAMILY = sm.families.Gamma(sm.families.links.Log())
GAMMA = Model(
    "glm, gamma",
    rf.glm,
    lambda draw: np.exp(draw.eta) * special.gammaincinv(SHAPE, draw.u) / SHAPE,
    np.exp,
    keywords={"family": "gamma", "link": "log"},
    peer=lambda data, X, **options: sm.GLM(data["y"].to_numpy(), X, _GAMMA_FAMILY).fit(**options),
)


def absorbed(model):
    """Return a model with an absorbed effect of each group. Only x has a standard error."""
    return replace(
        model,
        name=f"{model.name}, absorbed groups",
        respond=lambda draw: model.respond(draw._replace(eta=draw.eta + draw.group_effects(0.7))),
        formula="y ~ x | id",
        parameters={"x": SLOPE},
        questions=dict.fromkeys(questions.METHODS[2:]) | {"Joint tests": questions.wald_test},
        peer=None,
    )


ROWS = [
    *LOGIT.on(*INDEPENDENT),
    *RARE_EVENTS.on(ORDINARY),
    *PROBIT.on(SMALL),
    *POISSON.on(*INDEPENDENT),
    *GAMMA.on(SMALL, RARE_LEVEL),
    *(row for model in (LOGIT, POISSON, GAMMA) for row in absorbed(model).on(GROUPS)),
]
