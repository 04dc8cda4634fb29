"""Staggered adoption, absorbed trends and selection."""

from dataclasses import replace

import numpy as np
from scipy import special, stats

import regformula as rf
from calibration import questions
from calibration.designs import GROUPS, ORDINARY, clustered
from calibration.model import SLOPE, Model, terms
from calibration.topics.glm import POISSON
from calibration.topics.linear import OLS
from calibration.topics.survival import TOBIT

# The first treated period, by the level of g. 0 is never.
COHORTS = {"a": 0, "b": 3, "c": 5}
PANEL = clustered("60 units in 6 periods", "abc" * 20, 6)
SMALL_COHORT = clustered("40 units, a cohort of 4", "ab" * 18 + "cccc", 6)
ONLY_COEFFICIENTS = dict.fromkeys(questions.METHODS)
RHO = 0.5


def with_adoption(rows):
    """Return the rows with their period, cohort and effect, which grows and differs by cohort."""
    t, cohort = rows.groupby("id").cumcount() + 1, rows["g"].map(COHORTS).astype(int)
    effect = np.where((cohort > 0) & (t >= cohort), (t - cohort + 1) / cohort, 0)
    return rows.assign(t=t, cohort=cohort, since=t - cohort, effect=effect)


def average_effects(res, model, data):
    adopting = data[data["cohort"] > 0]
    treated = adopting[adopting["since"] >= 0]
    truths = {
        None: [treated["effect"].mean()],
        "cohort": treated.groupby("cohort")["effect"].mean(),
        "period": adopting.groupby("since")["effect"].mean().drop(-1),
    }
    hits = {}
    for by, truth in truths.items():
        table = res.att(by)
        hits |= questions.covers(table.index, questions.ends_of(table), np.asarray(truth))
    return hits


def staggered(model):
    def respond(draw):
        rows = with_adoption(draw.rows)
        y = model.respond(draw._replace(eta=draw.eta + rows["effect"].to_numpy()))
        return {**rows[["t", "cohort", "since", "effect"]], "y": y}

    return Model(
        f"{model.name}, att() of sunab",
        model.function,
        respond,
        intercept=1.0,
        formula="y ~ x + sunab(cohort, t) | id + t",
        questions=ONLY_COEFFICIENTS | {"Coefficients": average_effects},
    )


def with_trends(draw):
    t = draw.rows.groupby("id").cumcount()
    return {"t": t, "y": OLS.respond(draw) + draw.group_effects(1) * t}


def wild_interval(res, model, data):
    return questions.covers(["x"], res.wild_test("x", reps=199).conf_int(), SLOPE)


def selected(draw):
    z, noise = draw.rng.normal(size=(2, len(draw.u)))
    seen = 0.3 + 0.3 * draw.rows["x"] + z + RHO * draw.normal + np.sqrt(1 - RHO**2) * noise > 0
    return {"z": z, "seen": seen, "y": np.where(seen, OLS.respond(draw), np.nan)}


def uncensored(res, model, data):
    """Ask for a tobit's P(y > 0) and E[y | y > 0]. Its latent errors are standard normal."""
    eta = model.eta(questions.NEW["x"])
    chance = special.ndtr(eta)
    truths = {"probability": chance, "conditional": eta + stats.norm.pdf(eta) / chance}
    hits = {}
    for which, truth in truths.items():
        ends = res.get_prediction(questions.NEW, which=which).conf_int()
        hits |= questions.covers([f"{which} a", f"{which} c"], ends, truth)
    return hits


TRENDS = Model(
    "ols, absorbed trends",
    rf.ols,
    with_trends,
    formula="y ~ x | id[t] + t",
    parameters={"x": SLOPE},
    questions=ONLY_COEFFICIENTS | {"Coefficients": questions.coefficients},
)
WILD = Model(
    "ols, wild interval",
    rf.ols,
    OLS.respond,
    questions=ONLY_COEFFICIENTS | {"Coefficients": wild_interval},
)
HECKMAN = Model(
    "heckman",
    rf.heckman,
    selected,
    keywords={"selection": "seen ~ x + z"},
    parameters=terms(0.0) | {"selection:z": 1.0, "sigma": 1.0, "rho": RHO},
)
TWO_STEPS = replace(
    HECKMAN,
    name="heckman, two steps",
    options={"method": "twostep"},
    parameters=terms(0.0) | {"selection:z": 1.0, "inverse_mills": RHO},
)
UNCENSORED = replace(
    TOBIT,
    name="tobit, the uncensored",
    questions=ONLY_COEFFICIENTS | {"Predictions": uncensored},
    peer=None,
)

ROWS = [
    *staggered(OLS).on(PANEL, SMALL_COHORT),
    *staggered(POISSON).on(PANEL),
    *TRENDS.on(GROUPS, PANEL),
    *WILD.on(clustered("12 clusters of 10", "abc" * 4, 10)),
    *HECKMAN.on(ORDINARY),
    *TWO_STEPS.on(ORDINARY),
    *UNCENSORED.on(ORDINARY),
]
