"""Checks of a model's assumptions: the table of ``diagnostics()``.

With e the residuals at unit dispersion, most are a regression on further columns:

- Breusch and Pagan (1979), in Koenker's (1981) form: n R² of e² on the model's columns.
- White (1980): the same, with their squares and products.
- Ramsey's (1969) RESET: the F of the square and the cube of the fitted values.
- Breusch (1978) and Godfrey (1978): n R² of e on the model's columns and its own lags.

Probabilities get the area under the ROC curve, Brier's (1950) score, and the test of Hosmer and
Lemeshow (1980).

Those forms hold for a simple sample, and RESET's and Breusch and Godfrey's only with a constant
variance. Under a covariance that assumes less, the same columns get a robust score test.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.core.predictor import ThroughLink
from regformula.data.values import Array, quotient
from regformula.design.block import times
from regformula.design.design import Design
from regformula.design.panel import Grid
from regformula.design.rows import Rows
from regformula.errors import Error
from regformula.inference.covariances.autocorrelation import panel_grid
from regformula.inference.diagnostics.residual_shape import Shape
from regformula.inference.hypotheses.score import (
    added_columns,
    independent_score_test,
    is_simple_sample,
    score_test,
)
from regformula.inference.prediction import fitted
from regformula.inference.residuals import kinds_of, residuals
from regformula.numerics.least_squares import Regression, regress

# A statistic, its degrees of freedom and its p-value.
_Numbers = tuple[float, float, float]
_UNDEFINED: _Numbers = (np.nan, np.nan, np.nan)
# White's test squares the number of columns. It is left out past so many products,
_MOST_PRODUCTS = 600
# or so many entries in them.
_MOST_ENTRIES = 2e8
_NEED = "A diagnostic test"
# A rank this little below a whole number is that number, but for rounding.
_WHOLE = 1e-9
# A decile with fewer expected events or non-events than this cannot estimate its own variance.
_FEWEST_EXPECTED = 3


class Test(NamedTuple):
    """One row of the table."""

    statistic: float
    df: float
    p_value: float
    description: str


class RobustTest(Test):
    """A row whose p-value allows for the fit's covariance. Any other needs a simple sample."""


class Diagnostics(Capability, ABC):
    """The checks that suit a model. Without it they are chosen by the link."""

    @abstractmethod
    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return the checks, by name. `linear_tests` and `binary_tests` give the usual ones."""


def diagnostics(fit: Fit, lags: int) -> pd.DataFrame:
    """Return the tests that suit the model."""
    fit.require_covariance("tests")
    if own := fit.find(Diagnostics):
        tests = own.tests(fit, lags)
    elif fit.link.name == "identity" and "whitened" in kinds_of(fit):
        tests = linear_tests(fit, lags)
    elif predicts_probability(fit):
        tests = binary_tests(fit)
    else:
        raise Error(f"No diagnostics are defined for {fit.name}.")
    if not is_simple_sample(fit):
        tests = {name: _beyond_simple_samples(test) for name, test in tests.items()}
    return pd.DataFrame(tests.values(), pd.Index(tests, name="test"), list(Test._fields))


def _beyond_simple_samples(test: Test) -> Test:
    """Return a row without a p-value that would ignore the covariance, and with the reason."""
    if np.isnan(test.df) or (isinstance(test, RobustTest) and np.isfinite(test.p_value)):
        return test
    reason = "no test allows for this covariance in these data"
    return test._replace(p_value=np.nan, description=f"{test.description} (NaN: {reason})")


def predicts_probability(fit: Fit) -> bool:
    """Return whether a fit's mean is the probability of one event."""
    return len(fit.working.predictors) <= 1 and predicts_share(fit)


def predicts_share(fit: Fit) -> bool:
    """Return whether a fit's mean lies between 0 and 1."""
    mean = fit.predictor()
    # A conditional logit has the logit link, but predicts odds.
    link = mean.link if isinstance(mean, ThroughLink) else fit.link
    return bool(fit.conventions.event) or link.limits == (0, 1)


def is_binary(fit: Fit) -> bool:
    """Return whether each row is one trial, rather than a share of several."""
    rows = fit.design.held(_NEED)
    return not fit.schema.inputs.trials and bool(np.isin(rows.response, (0, 1)).all())


# Linear models


def linear_tests(fit: Fit, lags: int) -> dict[str, Test]:
    """Return the tests of constant variance, linearity, independence and normality."""
    rows = fit.design.held(_NEED)
    if not 1 <= lags < rows.size:
        raise Error(f"lags must be from 1 to {rows.size - 1:,}, not {lags}.")
    variance = white = reset = serial = _UNDEFINED
    shape = Shape(fit.design.nobs, np.nan, np.nan, np.nan)
    if not fit.is_perfect:
        errors = residuals(fit, "whitened")
        errors = errors / (np.abs(errors).max() or 1)
        shape = Shape.of(fit.design.with_rows(replace(rows, response=errors)), lambda b: b.response)
        if grid := panel_grid(fit):
            shape = shape.in_time(errors, grid)
        columns = list(fit.design.dense().T)
        varying = [column for column in columns if np.ptp(column)]
        squares = replace(rows, response=errors**2)
        variance = _lagrange(fit, varying, squares)
        most = min(_MOST_PRODUCTS, rows.size - 2, _MOST_ENTRIES / rows.size)
        if len(varying) * (len(varying) + 3) / 2 <= most:
            products = [a * b for a, b in itertools.combinations_with_replacement(varying, 2)]
            white = _lagrange(fit, varying + products, squares)
        if not fit.absorbs:
            reset = _reset(fit, columns, rows)
            if rows.frequencies is None:
                serial = _breusch_godfrey(fit, columns, errors, rows, lags, grid)
    normality = (shape.jarque_bera, 2, shape.jarque_bera_pvalue)
    return {
        "Breusch-Pagan": RobustTest(*variance, "Does the variance follow the predictors?"),
        "White": RobustTest(*white, "Does it follow their squares and products?"),
        "RESET": RobustTest(*reset, "Is there curvature left in the residuals?"),
        "Breusch-Godfrey": RobustTest(*serial, "Do residuals follow those before them?"),
        "Durbin-Watson": Test(
            shape.durbin_watson, np.nan, np.nan, "Near 2 if neighbours are unrelated"
        ),
        "Jarque-Bera": Test(*normality, "Are the residuals skewed or heavy-tailed?"),
    }


def _effects(
    columns: Sequence[Array], rows: Rows, start: int, intercept: bool = False
) -> tuple[float, int, Regression]:
    """Regress, and return the sum of squares and the rank that the columns from ``start`` add."""
    named = {str(i): column for i, column in enumerate(columns)}
    regression = regress(Design.of_arrays(named, rows, intercept))
    added = regression.design.basis.kept >= start + int(intercept)
    effects = np.linalg.solve(regression.root, regression.coef)[added]
    return float(effects @ effects), len(effects), regression


def _lagrange(fit: Fit, columns: Sequence[Array], rows: Rows) -> _Numbers:
    """Return n R² of the squared residuals: Koenker's form of Breusch and Pagan's test."""
    varying = [column for column in columns if np.ptp(column)]
    if varying and not is_simple_sample(fit):
        centred = rows.response - np.average(rows.response, weights=rows.repeats)
        ones, added = np.ones((rows.size, 1)), np.column_stack(varying)
        return score_test(fit, rows, added_columns(ones, added, centred, rows.repeats))
    repeats = rows.frequencies
    squares = Rows(rows.size, (), response=rows.response, weights=repeats, frequencies=repeats)
    explained, df, regression = _effects(varying, squares, 0, intercept=True)
    if not df or not explained + regression.ssr > 0:
        return _UNDEFINED
    statistic = regression.design.nobs * explained / (explained + regression.ssr)
    return statistic, df, special.chdtrc(df, statistic)


def _reset(fit: Fit, columns: list[Array], rows: Rows) -> _Numbers:
    """Return Ramsey's F for the square and the cube of the fitted values."""
    values = fit.design.dot(fit.working.coef[fit.working.spans[0]])
    if fit.statistic("k_constant"):
        values = values - values.mean()
    errors = residuals(fit, "response")
    if fit.covariance.is_robust and columns:
        base, added = np.column_stack(columns), np.column_stack([values**2, values**3])
        return score_test(fit, rows, added_columns(base, added, errors, rows.weights))
    like = Rows(rows.size, (), response=errors, weights=rows.weights, frequencies=rows.frequencies)
    explained, df, wider = _effects([*columns, values**2, values**3], like, len(columns))
    if not df or not wider.scale > 0:
        return _UNDEFINED
    statistic = explained / df / wider.scale
    return statistic, df, special.fdtrc(df, wider.df_resid, statistic)


def _breusch_godfrey(
    fit: Fit, columns: list[Array], errors: Array, rows: Rows, lags: int, grid: Grid | None
) -> _Numbers:
    """Return n times the share of the residuals that their own lags explain."""
    roots = None if rows.weights is None else np.sqrt(rows.weights)
    whitened = [times(roots, column) for column in columns]
    grid = grid or Grid(np.zeros(rows.size, dtype=np.int64), np.arange(rows.size))
    # A residual with none before it gets 0, which is put last.
    earlier = [np.append(errors, 0.0)[grid.earlier(k)] for k in range(1, lags + 1)]
    if fit.covariance.is_robust and columns:
        base, added = np.column_stack(whitened), np.column_stack(earlier)
        # Under this null there is no correlation over time to allow for.
        return independent_score_test(rows, added_columns(base, added, errors, None))
    like = Rows(rows.size, (), response=errors)
    explained, _, wider = _effects([*whitened, *earlier], like, len(columns))
    statistic = rows.size * explained / (explained + wider.ssr)
    return statistic, lags, special.chdtrc(lags, statistic)


# Probabilities


def _outcomes(fit: Fit, rows: Rows) -> tuple[Array, Array, Array]:
    """Return each row's fitted probability, and its weight of events and of non-events."""
    weights = times(rows.weights, np.ones(rows.size))
    events = weights * rows.response
    return fitted(fit, "mean")[0], events, weights - events


def _distinct(p: Array) -> tuple[Array, Array]:
    """Return the distinct probabilities in order, and each row's place among them."""
    # Rows with equal predictors tie, though the order of a sum may part them in the last digit.
    return np.unique(np.round(p, 13), return_inverse=True)


def discrimination(p: Array, events: Array, others: Array) -> tuple[float, float]:
    """Return the area under the ROC curve and Brier's score, given each row's two weights."""
    brier = (events @ (1 - p) ** 2 + others @ p**2) / (events.sum() + others.sum())
    place = _distinct(p)[1]
    events, others = np.bincount(place, events), np.bincount(place, others)
    pairs = events.sum() * others.sum()
    auc = float(events @ (np.cumsum(others) - others / 2)) / pairs if pairs else np.nan
    return auc, brier


def binary_tests(fit: Fit) -> dict[str, Test]:
    """Return the measures of how well probabilities rank the rows, and how well they hold."""
    p, events, others = _outcomes(fit, fit.design.held(_NEED))
    auc, brier = discrimination(p, events, others)
    distinct, place = _distinct(p)
    events, others = np.bincount(place, events), np.bincount(place, others)
    deciles = _deciles(distinct, events + others)
    if is_simple_sample(fit):
        calibration = _hosmer_lemeshow(distinct, events, events + others, deciles)
    else:
        calibration = _robust_calibration(fit, p, deciles[place])
    return {
        "AUC": Test(auc, np.nan, np.nan, "Chance that an event ranks above a non-event"),
        "Brier score": Test(brier, np.nan, np.nan, "Mean squared error of the probabilities"),
        "Hosmer-Lemeshow": RobustTest(*calibration, "Do deciles of risk have the events expected?"),
    }


def _deciles(p: Array, sizes: Array) -> Array:
    """Return the decile of each of the sorted probabilities, numbered from 0."""
    ends = np.cumsum(sizes)
    ranks = np.floor((ends[-1] - 1) * np.arange(1, 10) / 10 + _WHOLE)
    deciles = p[np.searchsorted(ends, ranks, side="right")]
    edges = np.unique(deciles[deciles > p[0]])
    return np.asarray(np.searchsorted(edges, p, side="left"))


def _robust_calibration(fit: Fit, p: Array, deciles: Array) -> _Numbers:
    """Return the score test for adding a dummy for each decile of risk to the linear predictor."""
    rows, working = fit.design.held(_NEED), fit.working
    dummies = (deciles[:, None] == np.unique(deciles)).astype(float)
    weights = times(rows.weights, np.ones(rows.size))
    expected = np.array([weights * p, weights * (1 - p)]) @ dummies
    if working.main.absorbs or working.is_separated or expected.min() < _FEWEST_EXPECTED:
        return np.nan, dummies.shape[1] - 1, np.nan
    slopes = fit.link.slope(fit.design.collect(fit.linear)[0])
    errors = quotient(rows.response - p, slopes, 0.0)
    information = quotient(weights * slopes**2, p * (1 - p), 0.0)
    return score_test(fit, rows, added_columns(fit.design.dense(), dummies, errors, information))


def _hosmer_lemeshow(p: Array, events: Array, sizes: Array, groups: Array) -> _Numbers:
    """Return Σ (observed - expected)² / variance over groups of the sorted probabilities."""
    observed, expected, size = (
        np.bincount(groups, values) for values in (events, sizes * p, sizes)
    )
    variance = expected * (1 - expected / size)
    statistic = float(((observed - expected)[variance > 0] ** 2 / variance[variance > 0]).sum())
    df = len(size) - 2
    return (statistic, df, special.chdtrc(df, statistic)) if df > 0 else _UNDEFINED


# Overdispersion


def pearson_test(chi2: float, df: float) -> Test:
    """Return the row of ``diagnostics()`` that compares Pearson's χ² with its df."""
    dispersion = chi2 / df if df > 0 else np.nan
    return Test(dispersion, df, special.chdtrc(df, chi2), "Is Pearson chi2 / df above 1?")
