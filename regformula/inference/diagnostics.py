"""Checks of a model's assumptions, as one table."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import Error
from regformula.estimators.least_squares import solve
from regformula.estimators.solution import Solution
from regformula.estimators.statistics import GLMStatistics, LinearStatistics, ratio
from regformula.inference.prediction import predict, residuals
from regformula.inference.residual_shape import Shape

Test = tuple[float, float, float]
_UNDEFINED: Test = (np.nan, np.nan, np.nan)
# White's test squares the number of columns; past this it is left out.
_MOST_PRODUCTS = 600


def diagnostics(solution: Solution, lags: int) -> pd.DataFrame:
    """Return the tests that suit the model."""
    rows, family = solution.design.held("A diagnostic test"), solution.family
    tests: dict[str, tuple[Test, str]] = {}
    if solution.link.name == "identity" and (family is None or family.name == "gaussian"):
        tests |= _linear(solution, rows, lags)
    elif family.is_binomial if family else solution.link.limits == (0, 1):
        tests |= _binary(solution, rows)
    if (
        family
        and not tests.keys() & {"Jarque-Bera"}
        and not (family.is_binomial and _is_binary(rows))
    ):
        chi2, df = GLMStatistics(solution).pearson_chi2, solution.df_resid
        if family.is_open or family.name == "gaussian":
            tests["Dispersion"] = (ratio(chi2, df), df, np.nan), "Pearson chi2 / df"
        else:
            test = ratio(chi2, df), df, special.chdtrc(df, chi2)
            tests["Overdispersion"] = test, "Is Pearson chi2 / df above 1?"
    if not tests:
        raise Error(f"No diagnostics are defined for {solution.name}.")
    columns = ["statistic", "df", "p_value", "description"]
    return pd.DataFrame(
        [(*t, text) for t, text in tests.values()], pd.Index(tests, name="test"), columns
    )


def _is_binary(rows: Rows) -> bool:
    return rows.trials is None and bool(np.isin(rows.response, (0, 1)).all())


def _linear(solution: Solution, rows: Rows, lags: int) -> dict[str, tuple[Test, str]]:
    if not 1 <= lags < rows.size:
        raise Error(f"lags must be from 1 to {rows.size - 1:,}, not {lags}.")
    shape = Shape.of(solution)
    spread = white = reset = serial = _UNDEFINED
    if not solution.is_perfect:
        pearson = residuals(solution, "pearson").to_numpy()
        columns = list(solution.design.dense().T)
        counted = Rows(
            rows.size,
            (),
            response=pearson**2,
            weights=rows.frequencies,
            frequencies=rows.frequencies,
        )
        spread = _lagrange(columns, counted)
        varying = [column for column in columns if np.ptp(column)]
        if len(varying) * (len(varying) + 3) / 2 <= min(
            _MOST_PRODUCTS, rows.size - 2, 2e8 / rows.size
        ):
            products = [a * b for a, b in itertools.combinations_with_replacement(varying, 2)]
            white = _lagrange(varying + products, counted)
        if solution.family is not None and not solution.absorbed:
            reset = _reset(solution, columns, rows)
            if rows.frequencies is None:
                serial = _breusch_godfrey(columns, pearson, rows, lags)
    return {
        "Breusch-Pagan": (spread, "Does the variance follow the predictors?"),
        "White": (white, "Does it follow their squares and products?"),
        "RESET": (reset, "Is there curvature left in the residuals?"),
        "Breusch-Godfrey": (serial, "Do residuals follow those before them?"),
        "Durbin-Watson": (
            (shape.durbin_watson, np.nan, np.nan),
            "Near 2 if neighbours are unrelated",
        ),
        "Jarque-Bera": (
            (shape.jarque_bera[0], 2, shape.jarque_bera[1]),
            "Are the residuals skewed or heavy-tailed?",
        ),
    }


def _regress(columns: Sequence[Array], rows: Rows, intercept: bool) -> Solution:
    return solve(Design.of_arrays({str(i): c for i, c in enumerate(columns)}, rows, intercept))


def _lagrange(columns: Sequence[Array], rows: Rows) -> Test:
    """Return n R² of an auxiliary regression: Koenker's form of Breusch and Pagan's test."""
    statistics = LinearStatistics(_regress([c for c in columns if np.ptp(c)], rows, intercept=True))
    statistic, df = statistics.nobs * statistics.rsquared, statistics.df_model
    return (statistic, df, special.chdtrc(df, statistic)) if df else _UNDEFINED


def _reset(solution: Solution, columns: list[Array], rows: Rows) -> Test:
    fitted = solution.design.dot(solution.coef)
    if LinearStatistics(solution).k_constant:
        fitted = fitted - fitted.mean()
    error = residuals(solution, "response").to_numpy()
    like = Rows(rows.size, (), response=error, weights=rows.weights, frequencies=rows.frequencies)
    wider = _regress([*columns, fitted**2, fitted**3], like, intercept=False)
    df = wider.rank - solution.rank
    statistic = ratio(solution.deviance - wider.deviance, df * wider.scale)
    return (statistic, df, special.fdtrc(df, wider.df_resid, statistic)) if df else _UNDEFINED


def _breusch_godfrey(columns: list[Array], pearson: Array, rows: Rows, lags: int) -> Test:
    roots = None if rows.weights is None else np.sqrt(rows.weights)
    earlier = [np.concatenate([np.zeros(k), pearson[:-k]]) for k in range(1, lags + 1)]
    like = Rows(rows.size, (), response=pearson)
    wider = _regress(
        [*(times(roots, column) for column in columns), *earlier], like, intercept=False
    )
    statistic = rows.size * LinearStatistics(wider).uncentered_ess / (pearson @ pearson)
    return statistic, lags, special.chdtrc(lags, statistic)


def _outcomes(solution: Solution, rows: Rows) -> tuple[Array, Array, Array]:
    """Return each row's fitted probability, and its weight of events and of non-events."""
    weights = times(rows.weights, np.ones(rows.size))
    events = weights * rows.response
    return predict(solution, None, "mean", {}).to_numpy(), events, weights - events


def _binary(solution: Solution, rows: Rows) -> dict[str, tuple[Test, str]]:
    p, events, others = _outcomes(solution, rows)
    total = events.sum() + others.sum()
    brier = (events @ (1 - p) ** 2 + others @ p**2) / total
    # Rows with equal predictors tie, though the order of a sum may part them in the last digit.
    distinct, place = np.unique(np.round(p, 13), return_inverse=True)
    events, others = np.bincount(place, events), np.bincount(place, others)
    auc = ratio(float(events @ (np.cumsum(others) - others / 2)), events.sum() * others.sum())
    return {
        "AUC": ((auc, np.nan, np.nan), "Chance that an event ranks above a non-event"),
        "Brier score": ((brier, np.nan, np.nan), "Mean squared error of the probabilities"),
        "Hosmer-Lemeshow": (
            _hosmer_lemeshow(distinct, events, events + others),
            "Do deciles of risk have the events expected?",
        ),
    }


def _hosmer_lemeshow(p: Array, events: Array, sizes: Array) -> Test:
    ends = np.cumsum(sizes)
    deciles = p[
        np.searchsorted(ends, np.floor((ends[-1] - 1) * np.arange(1, 10) / 10 + 1e-9), side="right")
    ]
    edges = np.unique(deciles[deciles > p[0]])
    groups = np.searchsorted(edges, p, side="left")
    observed, expected, size = (
        np.bincount(groups, values) for values in (events, sizes * p, sizes)
    )
    variance = expected * (1 - expected / size)
    statistic = float(((observed - expected)[variance > 0] ** 2 / variance[variance > 0]).sum())
    df = len(size) - 2
    return (statistic, df, special.chdtrc(df, statistic)) if df > 0 else _UNDEFINED


def pred_table(solution: Solution, threshold: float) -> Array:
    """Return the counts of observed (rows) against predicted (columns) outcomes."""
    rows = solution.design.held("A table of predictions")
    if not (solution.family.is_binomial if solution.family else solution.link.limits == (0, 1)):
        raise Error("pred_table() is for binomial models.")
    if _is_binary(rows):
        rows = replace(rows, weights=rows.frequencies)
    p, events, others = _outcomes(solution, rows)
    return np.array([np.bincount(p > threshold, counts, 2) for counts in (others, events)])
