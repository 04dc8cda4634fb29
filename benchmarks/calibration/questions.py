"""What each fit is asked, here and in statsmodels.

A question takes the result, the `Model` and the data. It returns, for each quantity by name,
1 if the interval has the truth or the test accepts it, 0 if not, and NaN if there is no answer.
"""

import numpy as np

from calibration.model import SLOPE

LEVEL = 0.05
# Predictions are for a typical row, and for one far out in the level that may be rare.
NEW = {"x": [0.0, -1.5], "g": ["a", "c"]}
_NEW_MATRIX = np.array([[1, 0.0, 0, 0], [1, -1.5, 0, 1]])
# The step in η of the central difference that gives the true slope.
_STEP = 1e-5


def covers(labels, ends, truths):
    """Return whether each interval, a row of ``ends``, has its truth."""
    low, high = np.asarray(ends, dtype=float).reshape(-1, 2).T
    hits = np.where(np.isnan(low) | np.isnan(high), np.nan, (low <= truths) & (truths <= high))
    return dict(zip(labels, hits, strict=True))


def accepts(p_value):
    """Return whether a test accepts a true hypothesis."""
    return np.nan if np.isnan(p_value) else float(p_value >= LEVEL)


def ends_of(table):
    """Return the intervals of a table with broom's columns."""
    low = table.columns.get_loc("conf_low")
    return table.to_numpy()[:, low : low + 2].astype(float)


def _by_outcome(labels, ends, truths):
    """Return `covers`, where the truths have a column for each label and a row for each outcome."""
    truths = np.atleast_2d(truths)
    names = [f"{label}, outcome {k}" for label in labels for k in range(len(truths))]
    return covers(names if len(truths) > 1 else labels, ends, truths.T.ravel())


def _true_slopes(model, data):
    eta = model.eta(data["x"])
    change = (model.mean(eta + _STEP) - model.mean(eta - _STEP)) / (2 * _STEP)
    return np.multiply.outer(SLOPE * _average(change, data), [1, 0, 0])


def _average(values, data):
    """Average over the rows as the fit counts them."""
    return np.average(values, axis=-1, weights=data["w"].to_numpy())


def _restrictions(model, names):
    """Return R and q of the hypothesis that all coefficients of x and g have their true values."""
    tested = [name for name in model.truths if name.endswith(("x", "]"))]
    rows = np.eye(len(names))[[names.index(name) for name in tested]]
    return rows, np.array([model.truths[name] for name in tested])


def coefficients(res, model, data):
    table = res.tidy()
    ends = ends_of(table)[[table.index.get_loc(name) for name in model.truths]]
    return covers(model.truths, ends, list(model.truths.values()))


def wald_test(res, model, data):
    test = res.wald_test(_restrictions(model, list(res.tidy().index)))
    return {"wald_test": accepts(test.pvalue)}


def anova(res, model, data):
    # The p-value is the one column whose name starts with a P.
    table = res.anova()
    (column,) = [name for name in table if name.lower().startswith("p") and "eta" not in name]
    return {"anova": accepts(table.at["g", column])}


def slopes(res, model, data):
    table = res.slopes(["x", "g"])
    return _by_outcome(["x", "g[T.b]", "g[T.c]"], ends_of(table), _true_slopes(model, data))


def grid_means(res, model, data):
    truths = model.mean(model.eta([_average(data["x"].to_numpy(), data)] * 3))
    return _by_outcome("abc", ends_of(res.means("g")), truths)


def standardised_means(res, model, data):
    truths = np.multiply.outer(_average(model.mean(model.eta(data["x"])), data), np.ones(3))
    labels = [f"{level} over the rows" for level in "abc"]
    return _by_outcome(labels, ends_of(res.means("g", over="rows")), truths)


def predictions(res, model, data):
    ends = res.get_prediction(NEW).conf_int()
    return _by_outcome(NEW["g"], ends, model.mean(model.eta(NEW["x"])))


def together(*questions):
    """Return the question that asks all of some others."""

    def ask(res, model, data):
        return {k: v for question in questions for k, v in question(res, model, data).items()}

    return ask


OURS = {
    "Coefficients": coefficients,
    "Joint tests": together(wald_test, anova),
    "Slopes": slopes,
    "Means": together(grid_means, standardised_means),
    "Predictions": predictions,
}
METHODS = list(OURS)


def _peer_names(model):
    return list(model.peer_names or model.truths)


def _peer_coefficients(res, model, data):
    ends = dict(zip(_peer_names(model), np.reshape(res.conf_int(), (-1, 2)), strict=True))
    truths = {name: value for name, value in model.truths.items() if name in ends}
    return covers(truths, [ends[name] for name in truths], list(truths.values()))


def _peer_test(res, model, data):
    test = res.wald_test(_restrictions(model, _peer_names(model)), scalar=True)
    return {"wald_test": accepts(test.pvalue)}


def _peer_slopes(res, model, data):
    # Least squares has no margins, since they are its coefficients.
    if hasattr(res, "get_margeff"):
        ends = res.get_margeff(dummy=True).conf_int()
    else:
        ends = res.conf_int()[1:]
    return covers(["x", "g[T.b]", "g[T.c]"], ends, _true_slopes(model, data))


def _peer_predictions(res, model, data):
    ends = res.get_prediction(_NEW_MATRIX).conf_int()
    return covers(NEW["g"], ends, model.mean(model.eta(NEW["x"])))


# statsmodels has no adjusted means.
THEIRS = {
    "Coefficients": _peer_coefficients,
    "Joint tests": _peer_test,
    "Slopes": _peer_slopes,
    "Predictions": _peer_predictions,
}
