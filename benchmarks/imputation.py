"""Time chained equations, with the pooled fit that follows, beside mice."""

from functools import partial

import numpy as np
import pandas as pd
from contests import Contest, InR, run_contests

import regformula as rf

FORMULA = "y ~ x1 + x2 + x3 + x4 + x5 + x6 + two + three + five"
LEVELS = {"two": 2, "three": 3, "five": 5}


def simulate(rows):
    """Return seven columns of numbers and three of labels. A tenth of each is missing."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(9, rows)) + 0.6 * rng.normal(size=rows)
    data = pd.DataFrame({f"x{k + 1}": values[k] for k in range(6)})
    for (name, levels), latent in zip(LEVELS.items(), values[6:], strict=True):
        data[name] = pd.qcut(latent, levels, labels=False).astype(float)
    data["y"] = 0.3 * values.sum(axis=0) + rng.normal(size=rows)
    return data.mask(rng.random(data.shape) < 0.1)


def ours(data):
    labelled = data.astype(dict.fromkeys(LEVELS, "category"))
    result = rf.ols(FORMULA, rf.impute(labelled, m=20)).fit()
    return result.params["x1"], result.bse["x1"]


def run(options):
    code = f"""{{
        for (name in c("two", "three", "five")) d[[name]] <- factor(as.integer(d[[name]]))
        sets <- mice(d, m = 20, seed = 1, printFlag = FALSE)
        unlist(summary(pool(with(sets, lm({FORMULA}))))[2, c("estimate", "std.error")])
    }}"""
    rows, peers = options.size(10_000), {"mice": InR("mice", code)}
    title = f"Imputing {rows:,} × 10, m = 20"
    # The two draw different random numbers.
    contest = Contest(title, partial(simulate, rows), ours, peers, {"mice": 5}, 0.6, 0.2)
    run_contests("imputation", [contest], list(peers), options)
