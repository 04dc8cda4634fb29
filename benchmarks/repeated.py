"""Time generalised least squares beside nlme, on a trial of 600 people with 6 visits."""

from functools import partial

import numpy as np
import pandas as pd
from contests import Contest, InR, run_contests
from scipy import signal

import regformula as rf

FORMULA = "y ~ x + arm * factor(visit)"
NLME = 'summary(gls({}, d, {}))$tTable["x", 1:2]'


def simulate(people=600, visits=6):
    rng = np.random.default_rng(0)
    arm, x = rng.integers(2, size=(people, 1)), rng.normal(size=(people, 1))
    visit = np.arange(1, visits + 1)
    serial = signal.lfilter([1], [1, -0.6], rng.normal(size=(people, visits)))
    y = x + 0.1 * arm * visit + serial + rng.normal(size=(people, 1))
    columns = {"id": np.arange(people)[:, None], "visit": visit, "arm": arm, "x": x, "y": y}
    return pd.DataFrame({k: np.broadcast_to(v, y.shape).ravel() for k, v in columns.items()})


def ours(correlation, data):
    result = rf.gls(FORMULA, data, correlation=correlation).fit()
    return result.params["x"], result.bse["x"]


def contest(title, correlation, in_r, goal):
    peers = {"nlme": InR("nlme", NLME.format(FORMULA, in_r))}
    return Contest(f"{title}, 600 × 6", simulate, partial(ours, correlation), peers, {"nlme": goal})


def run(options):
    unstructured = "corSymm(form = ~ visit | id), varIdent(form = ~ 1 | visit)"
    contests = [
        contest("Unstructured", "us(visit | id)", unstructured, 100),
        contest("AR(1)", "ar1(visit | id)", "corAR1(form = ~ visit | id)", 3),
    ]
    run_contests("repeated", contests, ["nlme"], options)
