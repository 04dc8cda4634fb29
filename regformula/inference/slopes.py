"""What a unit change does: derivatives and contrasts through the whole formula, averaged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.source import Chunk
from regformula.data.values import Array, as_factor, as_float, is_temporal
from regformula.design.block import Block, Tangent, times
from regformula.design.design import Design
from regformula.design.inputs import Input
from regformula.design.language.levels import SeenLevels, recode
from regformula.design.language.nodes import Column
from regformula.design.new_rows import read_input, rows_of
from regformula.design.rows import Rows
from regformula.errors import DataError, warn
from regformula.estimators.solution import Solution
from regformula.inference.fit import Fit
from regformula.inference.grid import Predictors, as_list, combinations
from regformula.inference.prediction import estimable_predictor, mean_of

# About the cube root of the machine precision, where a central difference is most accurate.
_STEP = 2.0**-17


def slopes(
    fit: Fit, variable: Any, at: Mapping[str, Any] | None, by: Any, alpha: float
) -> pd.DataFrame:
    """Return average slopes and contrasts as a table."""
    labels, settings, estimates, errors = averages(fit, variable, at, by)
    table = fit.table(estimates, errors, labels, alpha)
    return pd.concat([pd.DataFrame(settings, table.index), table], axis=1) if at or by else table


def averages(
    fit: Fit, variable: Any, at: Mapping[str, Any] | None, by: Any
) -> tuple[list[str], list[dict[str, Any]], Array, Array]:
    """Return each effect's name and setting, its average, and the error by the delta method."""
    solution = fit.solution
    data = Predictors(solution.design, "An average slope")
    averager = _Averager.of(solution, data, as_list(by))
    labels, settings, sums = [], [], []
    for name in [data.find(name) for name in as_list(variable)] or _shown(fit, data):
        for setting in combinations(data.options(at)):
            for label, total in averager.effects(name, setting):
                labels += [label] * len(total)
                settings += [setting | group for group in averager.groups]
                sums.append(total)
    stacked = np.vstack(sums) if sums else np.empty((0, len(solution.coef) + 1))
    if lost := sorted({labels[i] for i in np.flatnonzero(np.isnan(stacked[:, -1]))}):
        warn(f"The data does not determine the effect of {', '.join(lost)}, so it is NaN.")
    return labels, settings, stacked[:, -1], fit.delta(stacked[:, :-1])


def _shown(fit: Fit, data: Predictors) -> list[str]:
    focal = fit.solution.details.get("focal")
    variables = data.design.schema.variables
    labels = [k for k in variables if focal is None or any(k in term.split(":") for term in focal)]
    wanted = {name for label in labels for name in data.columns_of(label)}
    return [name for name in data.names if name in wanted or focal is None]


@dataclass(frozen=True, eq=False)
class _Averager:
    """Averages an effect and its gradient over the fitted rows, within groups."""

    solution: Solution
    data: Predictors
    codes: Array
    shares: Array
    groups: list[dict[str, Any]]

    @classmethod
    def of(cls, solution: Solution, data: Predictors, by: list[str]) -> _Averager:
        codes, groups = np.zeros(data.chunk.size, dtype=np.intp), [dict[str, Any]()]
        for name in by:
            factor = as_factor(data.column(name))
            levels = SeenLevels.of(factor).in_order()
            if (factor.codes < 0).any():
                raise DataError(f"by={name!r} is missing in some fitted rows. Fill those first.")
            codes, used = pd.factorize(codes * len(levels) + recode(factor, levels), sort=True)
            groups = [
                groups[key // len(levels)] | {name: levels[key % len(levels)]} for key in used
            ]
        counts = times(solution.design.held("").frequencies, np.ones(len(codes)))
        if solution.absorbed:
            # The absorbed effects cancel from every difference of a linear model.
            design = solution.design.with_basis(replace(solution.design.basis, effects=()))
            solution = replace(solution, design=design, absorbed=None)
        return cls(solution, data, codes, counts / np.bincount(codes, counts)[codes], groups)

    def effects(self, name: str, setting: dict[str, Any]) -> Iterator[tuple[str, Array]]:
        """Yield each effect of a column: for each group, its gradient and then its value."""
        data = self.data
        if not data.is_factor(name):
            chunk = data.setting(setting)
            rows = self._rows(chunk) if setting else data.design.held("")
            yield name, self._average(_with_tangents(rows, data, chunk, name), self._derivative)
            return
        levels = data.levels(name, reference_first=True)
        means = (
            self._average(self._rows(data.setting(setting | {name: v})), self._mean) for v in levels
        )
        reference = next(means)
        for level, mean in zip(levels[1:], means, strict=True):
            yield f"{name}[T.{level}]", mean - reference

    def _rows(self, chunk: Chunk) -> Rows:
        rows = rows_of(self.solution.design, chunk, quiet=True)
        if rows.positions is not None:
            raise DataError("The model cannot be evaluated at the values in at=.")
        return rows

    def _average(self, rows: Rows, function: Callable[[Block], Array]) -> Array:
        rows = replace(rows, weights=self.shares, clusters=[self.codes])
        return np.asarray(self.solution.design.with_rows(rows).reduce(function))

    def _sums(self, block: Block, weights: Array, values: Any) -> Array:
        """Return by group the weighted sum of the columns and, last, the sum of the values."""
        codes, size, shares = block.rows.clusters[0], len(self.groups), block.rows.weights
        if size == 1:
            return np.append(block.tdot(weights * shares), np.sum(values * shares))[None]
        sums = block.sums_by(codes, size, weights * shares)
        sums[:, -1] = np.bincount(codes, values * shares, size)
        return sums

    def _mean(self, block: Block) -> Array:
        eta = self._predictor(block)
        # A mean at its limit has no standard error.
        slope = self.solution.link.slope(np.where(np.isfinite(eta), eta, np.nan))
        return self._sums(block, slope, mean_of(self.solution, eta))

    def _predictor(self, block: Block) -> Array:
        if self.data.design.basis.effects:
            return self.solution.predictor(block)
        return estimable_predictor(self.solution, block)

    def _derivative(self, block: Block) -> Array:
        solution, link = self.solution, self.solution.link
        tangent = Tangent(block.rows, replace(block.basis, precise=False))
        change = tangent.dot(solution.coef) + block.rows.tangents[-1]
        eta = self._predictor(block)
        for null in (solution.null, solution.separation and solution.separation.null):
            if null:
                reach = np.abs(tangent.dense()).T @ (
                    1 / np.maximum(null.sizes[block.basis.kept], 1e-300)
                )
                moves = np.abs(tangent.shifted_dot(null.vectors)) > null.tolerance[:, None] * reach
                change[moves.any(axis=0) & ~np.isinf(eta)] = np.nan
        at_limit = np.isinf(eta)
        eta = np.where(at_limit, 1, eta)
        slope, bend = (np.where(at_limit, 0, f(eta)) for f in (link.slope, link.curvature))
        return self._sums(tangent, slope, slope * change) + self._sums(block, bend * change, 0.0)


def _with_tangents(rows: Rows, data: Predictors, chunk: Chunk, name: str) -> Rows:
    """Return the rows with the derivative of each atom, and last of the offset, in one column."""
    inputs = data.design.schema.inputs
    if not any(name in item.node.columns for item in (*inputs.atoms, *inputs.offsets)):
        raise DataError(
            f"{name} enters the model only through steps, so it has no slope. Use means()."
        )
    zero = np.broadcast_to(0.0, chunk.size)
    differences = _Differences(
        data.design, chunk, name, float(np.nanstd(as_float(data.chunk.columns[name])))
    )

    def tangent(item: Input) -> Array:
        if name not in item.node.columns:
            return zero
        return (
            np.broadcast_to(1.0, chunk.size)
            if isinstance(item.node, Column)
            else differences.of(item)
        )

    offset = sum(map(tangent, inputs.offsets), zero) if inputs.offsets else zero
    return replace(rows, tangents=[*map(tangent, inputs.atoms), offset])


class _Differences:
    """Numerical derivatives of transformed columns. Products and powers of them are exact."""

    def __init__(self, design: Design, chunk: Chunk, name: str, spread: float) -> None:
        self.design, self.chunk, self.name, self.spread = design, chunk, name, spread or 1.0
        self.x = as_float(chunk.columns[name])
        self._moved: dict[tuple[bool, int], Chunk] = {}

    def of(self, item: Input) -> Array:
        with np.errstate(all="ignore"):
            slope, _ = self._central(item, relative=False)
            # Near zero, the likes of log(x) need a step that shrinks with x.
            if not is_temporal(self.chunk.columns[self.name]):
                fine, doubt = self._central(item, relative=True)
                slope = np.where(
                    (np.abs(self.x) < self.spread)
                    & np.isfinite(fine)
                    & ~(np.abs(fine - slope) <= doubt),
                    fine,
                    slope,
                )
        slope[np.isnan(self.x)] = 0
        if not np.isfinite(slope).all():
            raise DataError(f"{item.label} has no derivative in {self.name} at some rows.")
        return slope

    def _central(self, item: Input, relative: bool) -> tuple[Array, Array]:
        below, above = (self._move(relative, side) for side in (-1, 1))
        low, middle, high = (
            as_float(read_input(item, self.design, c)) for c in (below, self.chunk, above)
        )
        left, right = (as_float(c.columns[self.name]) for c in (below, above))
        rises = middle - low, high - middle
        slope = (high - low) / (right - left)
        # At a jump, the slope is that of the side that does not cross it.
        jumps = np.abs(rises[0] - rises[1]) > 1e-2 * np.maximum(np.std(middle), np.abs(middle))
        smaller = np.where(np.abs(rises[0]) < np.abs(rises[1]), *rises)
        slope = np.where(jumps, 2 * smaller / (right - left), slope)
        return slope, 2.0**-48 * (np.abs(middle) + np.std(middle) + 1e-300) / (right - left)

    def _move(self, relative: bool, side: int) -> Chunk:
        if (relative, side) not in self._moved:
            value = self.chunk.columns[self.name]
            step = _STEP * (
                np.abs(self.x) if relative else np.maximum(self.spread, 1e-8 * np.abs(self.x))
            )
            moved = (
                value + pd.to_timedelta(side * step, "D")
                if is_temporal(value)
                else self.x + side * step
            )
            self._moved[relative, side] = Chunk(
                {**self.chunk.columns, self.name: moved}, self.chunk.size
            )
        return self._moved[relative, side]
