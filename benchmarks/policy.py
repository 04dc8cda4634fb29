"""Time staggered adoption and absorbed trends beside fixest."""

from functools import partial

import numpy as np
import pandas as pd
from contests import Contest, InR, run_contests

import regformula as rf

PERIODS = 10
# Seven cohorts, and the units that are never treated.
COHORTS = [*range(3, 10), 10_000]
STAGGERED = "y ~ sunab(cohort, t) | id + t"
TRENDS = "y ~ x | id[t] + t"


def simulate(units):
    rng = np.random.default_rng(0)
    unit, t = np.divmod(np.arange(units * PERIODS), PERIODS)
    cohort, x = rng.choice(COHORTS, units)[unit], rng.normal(size=len(unit))
    y = x + rng.normal(size=units)[unit] + np.maximum(t + 2 - cohort, 0) + rng.normal(size=len(x))
    return pd.DataFrame({"id": unit, "t": t + 1, "cohort": cohort, "x": x, "y": y})


def att(data):
    return rf.ols(STAGGERED, data).fit(cluster="id").att().loc["ATT", ["estimate", "std_error"]]


def beside_trends(data):
    result = rf.ols(TRENDS, data).fit()
    return result.params["x"], result.bse["x"]


def run(options):
    units = options.size(100_000)
    data, rows = partial(simulate, units), units * PERIODS
    of_att = f"coeftable(summary(feols({STAGGERED}, d, ~id), agg = 'att'))['ATT', 1:2]"
    of_trends = f"coeftable(feols({TRENDS}, d, 'iid'))['x', 1:2]"
    contests = [
        Contest(title, data, ours, {"fixest": InR("fixest", code)}, {"fixest": goal}, 0.001, 0.001)
        for title, ours, code, goal in [
            (f"sunab, 7 cohorts, {rows:,} rows, clustered", att, of_att, 20),
            (f"A trend for each of {units:,} units", beside_trends, of_trends, 1),
        ]
    ]
    run_contests("policy", contests, ["fixest"], options)
