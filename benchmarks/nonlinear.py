"""Time nonlinear least squares beside SciPy's curve_fit and R's nls."""

from functools import partial

import numpy as np
import pandas as pd
from contests import Contest, InR, run_contests
from scipy import optimize

import regformula as rf

FORMULA, START = "y ~ top / (1 + exp((middle - x1) / width))", {"top": 4, "middle": 4, "width": 2}


def logistic(x, top, middle, width):
    return top / (1 + np.exp((middle - x) / width))


def simulate(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, rows)
    return pd.DataFrame({"x1": x, "y": logistic(x, 5, 5, 1.2) + rng.normal(0, 0.5, rows)})


def ours(data):
    result = rf.nls(FORMULA, data, START).fit()
    return result.params["top"], result.bse["top"]


def curve_fit(data):
    x, y = data["x1"].to_numpy(), data["y"].to_numpy()
    params, cov = optimize.curve_fit(logistic, x, y, list(START.values()))
    return params[0], np.sqrt(cov[0, 0])


def run(options):
    start = ", ".join(f"{name} = {value}" for name, value in START.items())
    in_r = InR("stats", f"coef(summary(nls({FORMULA}, d, list({start}))))[1, 1:2]")
    peers = {"curve_fit": curve_fit, "nls": in_r}
    contests = [
        Contest(f"Logistic curve, {rows:,} rows", partial(simulate, rows), ours, peers, goals)
        for rows, goals in ((300, {}), (options.size(200_000), {"curve_fit": 1.5, "nls": 4}))
    ]
    run_contests("nonlinear", contests, list(peers), options)
