"""Adjusted means, as emmeans defines them, and comparisons between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.data.values import Array, as_float, is_temporal
from regformula.design.block import Block
from regformula.errors import DataError, Error, choose, warn
from regformula.inference.grid import Predictors, as_list, combinations
from regformula.inference.prediction import Points

_MOST_CELLS = 1_000_000


def means(
    fit: Fit, factor: Any, at: Mapping[str, Any] | None, which: str, alpha: float
) -> pd.DataFrame:
    """Return the mean at each level: other factors count equally, covariates are at their means."""
    choose("value for which=", which, ["mean", "linear"])
    labels, rows = _reference_rows(fit, as_list(factor), at)
    eta, gradients = _evaluate(fit, rows)
    eta += fit.design.basis.shift.response
    table = fit.infer(eta, gradients).table(labels, alpha)
    if which == "mean" and fit.link.name != "identity":
        ends = fit.link.inverse(table[["conf_low", "conf_high"]].to_numpy())
        table[["conf_low", "conf_high"]] = np.sort(ends, axis=1)
        table["std_error"] *= np.abs(fit.link.slope(np.where(np.isfinite(eta), eta, np.nan)))
        table["estimate"] = fit.predictor().values(eta[None])[0]
    return table


def pairwise(
    fit: Fit, factor: Any, at: Mapping[str, Any] | None, adjust: str, alpha: float
) -> pd.DataFrame:
    """Return the difference of each pair of means, on the scale of the linear predictor."""
    choose("adjustment", adjust, ["tukey", "holm", "bonferroni", "none"])
    labels, rows = _reference_rows(fit, as_list(factor), at)
    if not 2 <= len(labels) <= 200:
        raise DataError(
            f"Pairwise comparisons take from 2 to 200 means, and there are {len(labels):,}."
        )
    first, second = np.triu_indices(len(labels), 1)
    names = [f"{a} - {b}" for a, b in itertools.combinations(labels, 2)]
    changes, gradients = _evaluate(fit, rows[first] - rows[second])
    differences = fit.infer(changes, gradients)
    table = differences.table(names, alpha)
    p_values = table["p_value"].to_numpy()
    tests = int(np.isfinite(p_values).sum())
    if adjust == "none" or tests < 2:
        return table
    if adjust == "tukey":
        size = len({*first[np.isfinite(p_values)], *second[np.isfinite(p_values)]})
        p_values, critical = _tukey(differences, size, alpha)
    else:
        # Holm's method has no intervals of its own, so they are Bonferroni's, as in emmeans.
        order, critical = np.argsort(p_values), float(differences.critical(alpha / tests))
        steps = tests - np.arange(len(order)) if adjust == "holm" else tests
        p_values = np.minimum(np.maximum.accumulate(steps * p_values[order]), 1)[np.argsort(order)]
    width = critical * table["std_error"]
    return table.assign(
        p_value=p_values, conf_low=table["estimate"] - width, conf_high=table["estimate"] + width
    )


def _tukey(differences: Quantities, size: int, alpha: float) -> tuple[Array, float]:
    from scipy.optimize import brentq
    from scipy.stats import studentized_range

    distribution = studentized_range(size, differences.df if differences.use_t else np.inf)
    p_values = distribution.sf(np.sqrt(2) * np.abs(differences.statistics))
    # The quadrature is only good to about 1e-11; further out, Bonferroni's bound is nearly exact.
    bound = math.comb(size, 2) * differences.p_values
    # Each evaluation is slow, and the quantile lies between the plain one and Bonferroni's.
    low, high = differences.critical(alpha), differences.critical(alpha / math.comb(size, 2))
    critical = brentq(
        lambda t: np.log(distribution.sf(np.sqrt(2) * t) / alpha), low, 1.01 * high, rtol=1e-10
    )
    return np.where(bound < 1e-9, bound, p_values), float(critical)


def reference_values(data: Predictors, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    """Return the values of each column in the reference grid."""

    def values(name: str) -> list[Any]:
        column = data.chunk.columns[name]
        if data.is_factor(name):
            return data.levels(name)
        # emmeans also keeps a covariate that has just two values.
        x = as_float(column)
        is_binary = name in data.names and ((x == x.min()) | (x == x.max())).all()
        return data.levels(name) if is_binary and not is_temporal(column) else [data.mean(name)]

    return {name: values(name) for name in data.chunk.columns} | data.options(at)


def _reference_rows(
    fit: Fit, names: list[str], at: Mapping[str, Any] | None
) -> tuple[list[str], Array]:
    """Return each mean's label, and its row of the shifted columns with the offset last."""
    if fit.working.main.absorbed:
        raise Error("Adjusted means need the errors of the absorbed effects. Use slopes(), or C().")
    data = Predictors(fit.design, "An adjusted mean")
    names, values = [data.find(name) for name in names], reference_values(data, at)
    for name in names:
        if len(values[name]) == 1 and name not in (at or {}) and not data.is_factor(name):
            raise DataError(f"{name} is numeric. Give its values, as in at={{{name!r}: [1, 2]}}.")

    def average(varied: list[str]) -> Array:
        """Return, for each mean, the shifted columns and the offset averaged over some columns."""
        grid = {name: values[name] for name in (*names, *varied)}
        if (cells := math.prod(map(len, grid.values()))) > _MOST_CELLS:
            raise DataError(f"The reference grid has {cells:,} cells. Fix some factors with at=.")
        chunk = data.crossing(grid | {k: v[:1] for k, v in values.items() if k not in grid})
        points = Points.of(fit, chunk, quiet=True)
        rows = Points(
            points.design.with_basis(fit.design.basis.only_shifted()),
            points.size,
            points.positions,
        )
        columns = rows.collect(_with_offset, len(fit.design.layout.names) + 1)
        return np.asarray(
            columns.reshape(len(columns), math.prod(len(values[k]) for k in names), -1).mean(axis=2)
        )

    # Columns that share no term add up, so each set that does is averaged over its own small grid.
    base = average([])
    total = base + sum(
        average(group) - base
        for group in _linked(data, [k for k in values if len(values[k]) > 1 and k not in names])
    )
    labels = [
        ":".join(map(str, cell.values())) for cell in combinations({k: values[k] for k in names})
    ]
    return labels, total.T


def _with_offset(block: Block) -> Array:
    offset = block.rows.offset
    return np.vstack([block.dense(), np.zeros(block.size) if offset is None else offset])


def _linked(data: Predictors, names: list[str]) -> list[list[str]]:
    """Split columns into the smallest sets such that no term uses two sets."""
    schema = data.design.schema
    uses = [{k for v in term for k in data.columns_of(v.label)} for term in schema.formula.terms]
    groups = [{name} for name in names]
    for used in (*uses, *(set(item.node.columns) for item in schema.inputs.offsets)):
        if touched := [group for group in groups if group & used]:
            groups = [group for group in groups if not group & used] + [set.union(*touched)]
    return [sorted(group) for group in groups]


def _evaluate(fit: Fit, rows: Array) -> tuple[Array, Array]:
    """Return the linear predictor and gradient of reference rows, or of their differences."""
    shifted, offset = rows[:, :-1], rows[:, -1]
    main, basis = fit.working.main, fit.design.basis
    gradients = shifted @ basis.to_shifted(np.eye(len(fit.working.coef)))
    eta = gradients @ fit.working.coef + offset
    if main.separation:
        eta = main.separation.limits(
            main.separation.null.cleaned((shifted @ main.separation.null.vectors).T), eta
        )
    if main.null:
        eta[main.null.cleaned((shifted @ main.null.vectors).T).any(axis=0)] = np.nan
    if np.isnan(eta).any():
        warn("Some adjusted means are NaN: they rest on a cell that has no rows.")
    gradients[~np.isfinite(eta)] = np.nan
    return eta, gradients
