"""What a unit change does: derivatives and contrasts through the whole formula, averaged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.capabilities import Focus
from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.data.source import Chunk
from regformula.data.values import Array, as_factor
from regformula.design.block import Block, Tangent, times
from regformula.design.new_rows import rows_of
from regformula.design.rows import Rows
from regformula.errors import DataError, warn
from regformula.expressions.levels import SeenLevels, recode
from regformula.inference.grid import Predictors, as_list, combinations
from regformula.inference.prediction import estimable_linear
from regformula.inference.tangents import with_tangents


def slopes(
    fit: Fit, variable: Any, at: Mapping[str, Any] | None, by: Any, alpha: float
) -> pd.DataFrame:
    """Return average slopes and contrasts as a table."""
    labels, settings, effects = averages(fit, variable, at, by)
    table = effects.table(labels, alpha)
    return pd.concat([pd.DataFrame(settings, table.index), table], axis=1) if at or by else table


def averages(
    fit: Fit, variable: Any, at: Mapping[str, Any] | None, by: Any
) -> tuple[list[str], list[dict[str, Any]], Quantities]:
    """Return each effect's name and setting, its average, and the error by the delta method."""
    data = Predictors(fit.design, "An average slope")
    averager = _Averager.of(fit, data, as_list(by))
    labels, settings, sums = [], [], []
    for name in [data.find(name) for name in as_list(variable)] or _shown(fit, data):
        for setting in combinations(data.options(at)):
            for label, total in averager.effects(name, setting):
                if label in labels and not at:
                    continue
                labels += [label] * len(total)
                settings += [setting | group for group in averager.groups]
                sums.append(total)
    stacked = np.vstack(sums) if sums else np.empty((0, len(fit.working.coef) + 1))
    if lost := sorted({labels[i] for i in np.flatnonzero(np.isnan(stacked[:, -1]))}):
        warn(f"The data does not determine the effect of {', '.join(lost)}, so it is NaN.")
    return labels, settings, fit.infer(stacked[:, -1], stacked[:, :-1])


def _shown(fit: Fit, data: Predictors) -> list[str]:
    focus = fit.find(Focus)
    focal = focus.labels if focus else None
    variables = data.design.schema.variables
    labels = [k for k in variables if focal is None or any(k in term.split(":") for term in focal)]
    wanted = {name for label in labels for name in data.columns_of(label)}
    return [name for name in data.names if name in wanted or focal is None]


@dataclass(frozen=True, eq=False)
class _Averager:
    """Averages an effect and its gradient over the fitted rows, within groups."""

    fit: Fit
    data: Predictors
    codes: Array
    shares: Array
    groups: list[dict[str, Any]]

    @classmethod
    def of(cls, fit: Fit, data: Predictors, by: list[str]) -> _Averager:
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
        counts = times(fit.design.held("").frequencies, np.ones(len(codes)))
        if fit.working.main.absorbed:
            # The absorbed effects cancel from every difference of a linear model.
            basis = replace(fit.design.basis, effects=())
            predictor = replace(fit.working.main, basis=basis, absorbed=None)
            working = replace(fit.working, predictors=(predictor,))
            fit = replace(fit, design=fit.design.with_basis(basis), working=working)
        return cls(fit, data, codes, counts / np.bincount(codes, counts)[codes], groups)

    def effects(self, name: str, setting: dict[str, Any]) -> Iterator[tuple[str, Array]]:
        """Yield each effect of a column: for each group, its gradient and then its value."""
        data, schema = self.data, self.data.design.schema
        if data.is_factor(name):
            levels = data.levels(name, reference_first=True)
            versions = (self._rows(data.setting(setting | {name: level})) for level in levels)
            yield from self._contrasts(name, levels, versions)
            return
        chunk = data.setting(setting)
        rows = self._rows(chunk) if setting else data.design.held("")
        if any(name in i.node.columns for i in (*schema.inputs.atoms, *schema.inputs.offsets)):
            yield name, self._average(with_tangents(rows, data, chunk, name), self._derivative)
            return
        # A number that enters only through steps has no slope, but the steps have effects.
        for i, item in enumerate(schema.inputs.factors):
            if name in item.node.columns:
                levels = schema.levels[item].tolist()
                codes = (
                    [*rows.codes[:i], np.full(rows.size, k), *rows.codes[i + 1 :]]
                    for k in range(len(levels))
                )
                yield from self._contrasts(
                    item.label, levels, (replace(rows, codes=c) for c in codes)
                )

    def _contrasts(
        self, name: str, levels: list[Any], versions: Iterator[Rows]
    ) -> Iterator[tuple[str, Array]]:
        means = (self._average(rows, self._mean) for rows in versions)
        reference = next(means)
        for level, mean in zip(levels[1:], means, strict=True):
            change = mean - reference
            # A change that moves rows to or from a limit has no standard error.
            change[np.abs(change[:, -1]) > 1e-12, :-2] = np.nan
            yield f"{name}[T.{level}]", change[:, :-1]

    def _rows(self, chunk: Chunk) -> Rows:
        rows = rows_of(self.fit.design, chunk, quiet=True)
        if rows.positions is not None:
            raise DataError("The model cannot be evaluated at the values in at=.")
        return rows

    def _average(self, rows: Rows, function: Callable[[Block], Array]) -> Array:
        rows = replace(rows, weights=self.shares, clusters=[self.codes])
        return np.asarray(self.fit.design.with_rows(rows).reduce(function))

    def _sums(self, block: Block, weights: Array, values: Any) -> Array:
        """Return by group the weighted sum of the columns and, last, the sum of the values."""
        codes, size, shares = block.rows.clusters[0], len(self.groups), block.rows.weights
        if size == 1:
            return np.append(block.tdot(weights * shares), np.sum(values * shares))[None]
        sums = block.sums_by(codes, size, weights * shares)
        sums[:, -1] = np.bincount(codes, values * shares, size)
        return sums

    def _mean(self, block: Block) -> Array:
        """Return the sums for the mean and, last, the share of rows that are at a limit."""
        eta = self._predictor(block)
        at_limit = np.isinf(eta)
        slope = np.where(at_limit, 0, self.fit.link.slope(np.where(at_limit, 1, eta)))
        limited = np.bincount(
            block.rows.clusters[0], at_limit * block.rows.weights, len(self.groups)
        )
        return np.column_stack(
            [self._sums(block, slope, self.fit.predictor().values(eta[None])[0]), limited]
        )

    def _predictor(self, block: Block) -> Array:
        if self.data.design.basis.effects:
            return np.asarray(self.fit.linear(block)[0])
        return np.asarray(estimable_linear(self.fit, self.fit.stack(block))[0])

    def _derivative(self, block: Block) -> Array:
        main, link = self.fit.working.main, self.fit.link
        tangent = Tangent(block.rows, replace(block.basis, precise=False))
        change = tangent.dot(self.fit.working.coef) + block.rows.tangents.get(-1, 0.0)
        eta = self._predictor(block)
        for null in (main.null, main.separation and main.separation.null):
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
