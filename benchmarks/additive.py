"""Time additive models of four smooths beside mgcv's gam and bam."""

from functools import partial

import numpy as np
import pandas as pd
from contests import Contest, InR, run_contests
from scipy import special

import regformula as rf

TERMS = "x1 + s(a) + s(b) + s(c) + s(e)"


def simulate(rows):
    """Return Gu and Wahba's four test functions, the last of which is zero."""
    rng = np.random.default_rng(0)
    a, b, c, e, x1 = rng.uniform(size=(5, rows))
    peaks = 0.2 * c**11 * (10 * (1 - c)) ** 6 + 10 * (10 * c) ** 3 * (1 - c) ** 10
    eta = x1 + 2 * np.sin(np.pi * a) + np.exp(2 * b) + peaks
    y, event = eta + rng.normal(0, 2, rows), rng.binomial(1, special.expit((eta - 8) / 3))
    return pd.DataFrame({"a": a, "b": b, "c": c, "e": e, "x1": x1, "y": y, "event": 1.0 * event})


def ours(formula, family, data):
    result = rf.gam(formula, data, family=family).fit()
    return result.params["x1"], result.bse["x1"]


def contest(name, rows, family, peer, goal):
    formula = f"{'y' if family == 'gaussian' else 'event'} ~ {TERMS}"
    option = "method = 'REML'" if peer == "gam" else "discrete = TRUE"
    code = f"with_error({peer}({formula}, {family}, d, {option}))"
    return Contest(
        f"{name}, {rows:,} rows",
        partial(simulate, rows),
        partial(ours, formula, family),
        {peer: InR("mgcv", code)},
        {peer: goal},
        error_leeway=0.01,
    )


def run(options):
    contests = [
        contest("GAM", 400, "gaussian", "gam", 2),
        contest("GAM", options.size(1_000_000), "gaussian", "bam", 5),
        contest("Logit GAM", options.size(200_000), "binomial", "bam", 2),
    ]
    run_contests("additive", contests, ["gam", "bam"], options)
