"""Times to events, and censored values. The predictions include survival curves."""

import numpy as np
import statsmodels.api as sm

import regformula as rf
from calibration import questions
from calibration.designs import INDEPENDENT, RARE_LEVEL, SMALL
from calibration.model import Model, terms

# The scale σ of log T in the Weibull model.
SCALE = 0.7
# The mean time to censoring, at which about a quarter of the rows are censored.
CENSORING = 3
# A typical row survives these times with chances of about 90%, 50% and 20%.
TIMES = np.array([0.15, 0.7, 1.5])
FORMULA = "Surv(time, event) ~ x + g"


def censored(draw, times):
    ends = draw.rng.exponential(CENSORING, len(times))
    return {"time": np.minimum(times, ends), "event": times <= ends}


def curves(hazard):
    """Return the question of survival curves, given the cumulative hazard at a time and η."""

    def ask(res, model, data):
        truths = np.exp(-hazard(TIMES, model.eta(questions.NEW["x"])[:, None])).ravel()
        labels = [f"survival of {level} at {t}" for level in questions.NEW["g"] for t in TIMES]
        ends = questions.ends_of(res.survival(questions.NEW, TIMES))
        return questions.covers(labels, ends, truths)

    return ask


def ph_reg(data, X, cov_kwds=None, **_):
    model = sm.PHReg(data["time"].to_numpy(), X[:, 1:], data["event"].to_numpy())
    return model.fit(start_params=list(terms().values()), **cov_kwds or {})


COX = Model(
    "coxph",
    rf.coxph,
    lambda draw: censored(draw, -np.log(draw.u) / np.exp(draw.eta)),
    formula=FORMULA,
    parameters=terms(),
    # A relative risk has no level of its own, so its slopes and means have no truth.
    questions={
        "Slopes": None,
        "Means": None,
        "Predictions": curves(lambda t, eta: t * np.exp(eta)),
    },
    peer=ph_reg,
    peer_lacks=("Predictions",),
)
_WEIBULL_CURVES = curves(lambda t, eta: (t / np.exp(eta)) ** (1 / SCALE))
WEIBULL = Model(
    "survreg",
    rf.survreg,
    lambda draw: censored(draw, np.exp(draw.eta) * (-np.log(draw.u)) ** SCALE),
    np.exp,
    formula=FORMULA,
    parameters=terms(0) | {"Log(scale)": np.log(SCALE)},
    questions={"Predictions": questions.together(questions.predictions, _WEIBULL_CURVES)},
)
TOBIT = Model(
    "tobit",
    rf.tobit,
    lambda draw: np.maximum(draw.eta + draw.normal, 0),
    intercept=0.3,
    parameters=terms(0.3) | {"Log(scale)": 0.0},
)

ROWS = [*COX.on(*INDEPENDENT), *WEIBULL.on(*INDEPENDENT), *TOBIT.on(SMALL, RARE_LEVEL)]
