"""Times to events, and censored values. The predictions include survival curves."""

from dataclasses import replace

import numpy as np
import statsmodels.api as sm
from scipy import special

import regformula as rf
from calibration import questions
from calibration.designs import (
    GROUPS,
    INDEPENDENT,
    MANY_CLUSTERS,
    ORDINARY,
    PAIRS,
    RARE_LEVEL,
    SMALL,
    UNEQUAL_CLUSTERS,
    WEIGHTED,
)
from calibration.model import Model, terms

# The scale σ of log T in the Weibull model.
SCALE = 0.7
# The mean time to censoring, at which about a quarter of the rows are censored.
CENSORING = 3
# At this mean, one or two of 100 typical rows are at risk at the last of the times below.
EARLY_CENSORING = 0.5
# A typical row survives these times with chances of about 90%, 50% and 20%.
TIMES = np.array([0.15, 0.7, 1.5])
FORMULA = "Surv(time, event) ~ x + g"


def censored(draw, times, mean=CENSORING):
    ends = draw.rng.exponential(mean, len(times))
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

# The chance that a typical row's event is of the first of two causes.
FIRST_CAUSE = 0.6
ONLY_COEFFICIENTS = dict.fromkeys(["Slopes", "Means", "Predictions"])


def incidence(t, eta):
    return 1 - (1 - FIRST_CAUSE * -np.expm1(-t)) ** np.exp(eta)


def competing(draw, eta, mean=CENSORING):
    """Draw from Fine and Gray's model. At η = 0, the time to any event is exponential."""
    reached = (1 - (1 - draw.u) ** np.exp(-eta)) / FIRST_CAUSE
    is_first = reached < 1
    times = np.where(is_first, -np.log1p(-reached * is_first), draw.rng.exponential(1, len(eta)))
    seen = censored(draw, times, mean)
    return {"time": seen["time"], "cause": seen["event"] * (2 - is_first)}


def risks(res, model, data):
    truths = incidence(TIMES, model.eta(questions.NEW["x"])[:, None]).ravel()
    labels = [f"incidence of {level} at {t}" for level in questions.NEW["g"] for t in TIMES]
    return questions.covers(labels, questions.ends_of(res.incidence(questions.NEW, TIMES)), truths)


def group_curves(res, model, data):
    new = {"g": "a"}
    tables = res.survival(new, TIMES), res.incidence(new, TIMES)[: len(TIMES)]
    labels = [f"{curve} at {t}" for curve in ("survival", "incidence") for t in TIMES]
    truths = np.append(np.exp(-TIMES), incidence(TIMES, 0))
    return questions.covers(labels, np.vstack(list(map(questions.ends_of, tables))), truths)


def median(res, model, data):
    """Ask for the median of a typical row. An end that is not reached is infinite."""
    ends = res.get_prediction({"x": 0.0, "g": "a"}, which="median").conf_int()
    return questions.covers(["median"], np.nan_to_num(ends, nan=np.inf), np.log(2))


def standardised_curves(res, model, data):
    truths = np.exp(-np.outer(TIMES, np.exp(model.eta(data["x"])))).mean(axis=1)
    ends = questions.ends_of(res.survival({"g": "a"}, TIMES, over="rows"))
    return questions.covers([f"standardised survival at {t}" for t in TIMES], ends, truths)


COMPETING = "Surv(time, factor(cause, levels=[0, 1, 2]))"
SURVFIT = Model(
    "survfit",
    rf.survfit,
    lambda draw: competing(draw, 0 * draw.eta),
    formula=f"{COMPETING} ~ g",
    questions={
        **ONLY_COEFFICIENTS,
        "Coefficients": None,
        "Joint tests": lambda res, *_: {"log-rank": questions.accepts(res.logrank().pvalue)},
        "Predictions": questions.together(group_curves, median),
    },
)
SPARSE_SURVFIT = replace(
    SURVFIT,
    name="survfit, few at risk",
    respond=lambda draw: competing(draw, 0 * draw.eta, EARLY_CENSORING),
)
COX_CURVES = replace(
    COX,
    name="coxph, medians and adjusted curves",
    questions={
        **dict.fromkeys(questions.METHODS),
        "Means": standardised_curves,
        "Predictions": median,
    },
    peer=None,
)
SPARSE_COX = replace(
    COX,
    name="coxph, few at risk",
    respond=lambda draw: censored(draw, -np.log(draw.u) / np.exp(draw.eta), EARLY_CENSORING),
)
FINE_GRAY = Model(
    "finegray",
    rf.finegray,
    lambda draw: competing(draw, draw.eta),
    formula=f"{COMPETING} ~ x + g",
    keywords={"cause": 1},
    parameters=terms(),
    questions=ONLY_COEFFICIENTS | {"Predictions": risks},
)
VARYING = Model(
    "coxph, tt()",
    rf.coxph,
    COX.respond,
    formula=f"{FORMULA} + tt(x)",
    keywords={"tt": np.multiply},
    parameters=terms() | {"tt(x)": 0.0},
    questions=ONLY_COEFFICIENTS | {"Joint tests": None},
)
CONDITIONAL = Model(
    "conditional_logit",
    rf.conditional_logit,
    lambda draw: 1 * (draw.u < special.expit(draw.eta + draw.group_effects(1))),
    formula="y ~ x + strata(id)",
    parameters={"x": terms()["x"]},
    questions=ONLY_COEFFICIENTS | {"Joint tests": None},
)

ROWS = [*COX.on(*INDEPENDENT), *WEIBULL.on(*INDEPENDENT), *TOBIT.on(SMALL, RARE_LEVEL)]
ROWS += [
    *SPARSE_COX.on(ORDINARY),
    *COX_CURVES.on(ORDINARY, SMALL),
    *VARYING.on(SMALL, MANY_CLUSTERS),
    *SURVFIT.on(ORDINARY, SMALL, UNEQUAL_CLUSTERS, WEIGHTED),
    *SPARSE_SURVFIT.on(ORDINARY),
    *FINE_GRAY.on(ORDINARY, SMALL, MANY_CLUSTERS, WEIGHTED),
    *CONDITIONAL.on(GROUPS, PAIRS),
]
