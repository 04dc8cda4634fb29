"""Time the cross-validated lasso beside scikit-learn and glmnet, on the same ten folds."""

from functools import partial

import numpy as np
import pandas as pd
from contests import Contest, InR, run_contests
from sklearn.linear_model import LassoCV
from sklearn.model_selection import PredefinedSplit

import regformula as rf

# The peers stop early, or try other penalties, so a coefficient of 1 may differ by this much.
LEEWAY = 0.03
GLMNET = (
    'coef(cv.glmnet(as.matrix(d[names(d) != "y"]), d$y, family = "{}", '
    'foldid = (seq_len(nrow(d)) - 1) %% 10 + 1), s = "lambda.min")["x1", 1]'
)


def simulate(rows, columns, family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    eta = x[:, :5] @ [1, -0.8, 0.6, -0.4, 0.2]
    y = eta + rng.normal(size=rows) if family == "gaussian" else eta > rng.logistic(size=rows)
    names = [f"x{i}" for i in range(1, columns + 1)]
    return pd.DataFrame(np.vstack([x.T, y]).T, columns=[*names, "y"])


def ours(family, data):
    result = rf.lasso("y ~ .", data, family).fit(folds=np.arange(len(data)) % 10)
    return result.params["x1"], 1.0


def scikit_learn(data):
    x = data.drop(columns="y").to_numpy()
    scales, folds = x.std(axis=0), PredefinedSplit(np.arange(len(data)) % 10)
    return LassoCV(cv=folds).fit(x / scales, data.y).coef_[0] / scales[0], None


def contest(rows, columns, family, goals):
    peers = {"glmnet": InR("glmnet", f"c({GLMNET.format(family)}, 1)")}
    if family == "gaussian":
        peers["scikit-learn"] = scikit_learn
    title = f"{'Lasso' if family == 'gaussian' else 'Logistic lasso'}, {rows:,} × {columns:,}"
    data = partial(simulate, rows, columns, family)
    return Contest(title, data, partial(ours, family), peers, goals, leeway=LEEWAY)


def run(options):
    contests = [
        contest(300, 20, "gaussian", {"scikit-learn": 2, "glmnet": 1}),
        contest(options.size(200_000), 100, "gaussian", {"scikit-learn": 15, "glmnet": 50}),
        contest(200, 4000, "gaussian", {"scikit-learn": 5}),
        contest(options.size(50_000), 50, "binomial", {"glmnet": 3}),
    ]
    run_contests("penalized", contests, ["scikit-learn", "glmnet"], options)
