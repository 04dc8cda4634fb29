"""Least squares, instruments and robust regression."""

from dataclasses import replace

import numpy as np
import statsmodels.api as sm
from scipy import special
from statsmodels.sandbox.regression.gmm import IV2SLS

import regformula as rf
from calibration import questions
from calibration.designs import GROUPS, INDEPENDENT, ORDINARY, RARE_LEVEL, SMALL
from calibration.model import Model, terms
from calibration.topics.glm import absorbed

# The correlation between the errors of an endogenous x and of the response.
ENDOGENEITY = 0.8


def new_observations(res, model, data):
    """Ask for the intervals of new responses, whose noise is drawn from a seed in the data."""
    rng = np.random.default_rng(data["y"].to_numpy().view(np.uint64)[0])
    ends = res.get_prediction(questions.NEW).conf_int(obs=True)
    return questions.covers(["new a", "new c"], ends, rng.normal(model.eta(questions.NEW["x"])))


OLS = Model(
    "ols",
    rf.ols,
    lambda draw: draw.eta + draw.normal,
    peer=lambda data, X, **options: sm.OLS(data["y"].to_numpy(), X).fit(**options),
)
WITH_NEW_ROWS = replace(
    OLS, questions={"Predictions": questions.together(questions.predictions, new_observations)}
)
PARTITIONED = Model(
    "partitioned",
    rf.partitioned,
    OLS.respond,
    formula="y ~ x",
    keywords={"controls": "g"},
    parameters={"x": terms()["x"]},
    questions={"Joint tests": questions.wald_test},
)
POLYNOMIAL = Model("polynomial, cubic", rf.polynomial, OLS.respond, keywords={"degree": 3})
CHOSEN_DEGREE = replace(POLYNOMIAL, name="polynomial, degree by AIC", keywords={"degree": "aic"})
ROBUST = Model(
    "rlm, t errors with 3 df",
    rf.rlm,
    lambda draw: draw.eta + special.stdtrit(3, draw.u),
    peer=lambda data, X: sm.RLM(data["y"].to_numpy(), X).fit(),
    peer_lacks=("Predictions",),
)


def instrumented(expected_f, instruments=1):
    """Return two-stage least squares with a first-stage F that is about the given one."""
    names = [f"z{i}" for i in range(instruments)]

    def respond(draw):
        size = len(draw.u)
        z = draw.rng.normal(size=(instruments, size))
        own = np.sqrt(1 - ENDOGENEITY**2) * draw.rng.normal(size=size)
        x = np.sqrt((expected_f - 1) / size) * z.sum(axis=0) + ENDOGENEITY * draw.normal + own
        return {"x": x, "y": OLS.eta(x) + draw.normal, **dict(zip(names, z, strict=True))}

    def peer(data, X):
        exogenous = X[:, [0, 2, 3]]
        regressors = np.insert(exogenous, 1, data["x"], axis=1)
        return IV2SLS(data["y"].to_numpy(), regressors, np.c_[exogenous, data[names]]).fit()

    name = f"iv, {instruments} instrument{'s' * (instruments > 1)}, F near {expected_f}"
    formula = f"y ~ g | x ~ {' + '.join(names)}"
    return Model(name, rf.iv, respond, formula=formula, peer=peer, peer_lacks=("Predictions",))


ROWS = [
    *WITH_NEW_ROWS.on(*INDEPENDENT),
    *absorbed(OLS).on(GROUPS),
    *PARTITIONED.on(SMALL),
    *POLYNOMIAL.on(SMALL),
    *CHOSEN_DEGREE.on(SMALL),
    *instrumented(50).on(ORDINARY, SMALL),
    *instrumented(3).on(ORDINARY),
    *instrumented(3, instruments=5).on(ORDINARY),
    *instrumented(12, instruments=5).on(ORDINARY),
    *ROBUST.on(ORDINARY, SMALL, RARE_LEVEL),
]
