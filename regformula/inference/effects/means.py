"""Adjusted means, and contrasts between them.

Over the *grid*, a mean is emmeans' estimated marginal mean: the linear predictor is averaged over
the reference grid and then transformed back. Over the *rows*, it is a standardised mean: every
fitted row is given the level in turn, and its predictions are averaged.

The reference grid is emmeans' (Searle, Speed and Milliken 1980). Every level of a factor counts
equally, as do both values of a covariate that has just two. Other covariates are at their means. A
factor that is nested in others takes only the levels that occur with theirs, and those count
equally within each.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor, ThroughLink
from regformula.data.codes import is_nested
from regformula.data.source import Chunk
from regformula.data.values import Array, as_factor, is_temporal, label_array, take
from regformula.design.inputs import columns_read_by
from regformula.design.new_rows import rows_of
from regformula.errors import DataError, Error, choose
from regformula.expressions.levels import recode
from regformula.inference.annotated import AnnotatedFrame, Measure, annotated, outcomes_of, scale_of
from regformula.inference.effects.averaging import Averager, Move, Shares, is_linear
from regformula.inference.effects.back_transform import (
    back_transform,
    for_ratios,
    on_log_scale,
    transformed,
)
from regformula.inference.effects.contrasts import Means, contrast_table
from regformula.inference.effects.grid import FittedData, as_list, combinations, data_of_sets
from regformula.inference.effects.moves import Scenario
from regformula.inference.effects.pooled import for_averages, pooled, same_in_all
from regformula.inference.effects.skewed import correct_averages, range_link, skew_note
from regformula.inference.estimability import Linearised, inferred
from regformula.inference.parameters import ratio_name
from regformula.numerics.linear_algebra import quadratic_forms
from regformula.numerics.links import Link

_MOST_CELLS = 1_000_000
# A log hazard ratio and its standard error are rounding error if both are below this.
_ROUNDING = 1e-9


def means(
    fit: Fit,
    factor: str | Sequence[str] | None,
    at: Mapping[str, Any] | None,
    which: str,
    alpha: float,
    over: str = "grid",
    by: str | Sequence[str] | None = None,
    weights: str | ArrayLike | None = None,
    contrasts: str | Mapping[str, Sequence[float]] | None = None,
    adjust: str | None = None,
    interval: str = "auto",
    exponentiate: bool = False,
) -> AnnotatedFrame:
    """Return the mean at each level of some factors, or contrasts between those means."""
    choose("value for over=", over, ["grid", "rows"])
    predictor = fit.predictor(which)
    sets = data_of_sets(fit, predictor, "An adjusted mean")
    names = [sets[0].find(name) for name in as_list(factor)]
    if over == "rows":
        each = [_over_rows(data, names, at, as_list(by), weights, which) for data in sets]
    elif weights is None:
        each = _over_grids(sets, names, at, [sets[0].find(name) for name in as_list(by)], which)
    else:
        raise Error('weights= weights the fitted rows, so it goes with over="rows".')
    same_in_all([(own.labels, own.settings) for own in each])
    found = replace(each[0], estimates=pooled(fit, [own.estimates for own in each]))
    fit = for_averages(fit, found.estimates)
    link = range_link(_averaged_predictor(predictor, over), interval)
    if contrasts is not None:
        if exponentiate:
            found, link = _as_logarithms(fit, found, which), None
        return contrast_table(fit, found, contrasts, adjust, alpha, link)
    if exponentiate or adjust not in (None, "none"):
        keyword = "exponentiate" if exponentiate else "adjust"
        raise Error(f'{keyword}= goes with contrasts, as in pairwise=True or contrasts="control".')
    return _table_of_means(fit, found, which, over, link, alpha)


def _table_of_means(
    fit: Fit, found: Means, which: str, over: str, link: Link | None, alpha: float
) -> AnnotatedFrame:
    """Return the means, transformed back. ``link`` is the scale of intervals for skewed ones."""
    are_linear = is_linear(_averaged_predictor(fit.predictor(which), over))
    quantities = inferred(fit, found.estimates, found.labels, are_linear)
    table, scale = quantities.table(found.labels, alpha), scale_of(fit, found.which)
    back, measure = back_transform(fit, found.which, which), Measure("Mean", None, found.factor)
    if back is None:
        notes = [f"Estimates of {scale}, {found.where}."]
        if link and correct_averages(table, quantities, link, alpha):
            notes.append(skew_note(link))
        return annotated(fit, table, quantities, found.settings, notes, scale, measure)
    notes = [
        f"Estimates of {back.scale}, {found.where}.",
        f"Averages, tests and intervals are on {scale}, and transformed back.",
    ]
    if over == "grid" and np.isinf(quantities.values).any():
        notes.append('One separated cell takes such an average to its limit. See over="rows".')
    table = transformed(table, back)
    return annotated(fit, table, quantities, found.settings, notes, back.scale, measure)


def _as_logarithms(fit: Fit, found: Means, which: str) -> Means:
    """Return means on the scale where their differences are the logarithms of ratios.

    What was averaged on the log or the logit scale is there already, as in emmeans.
    """
    link = fit.link if which == "linear" else fit.predictor(which).link
    if found.which == "linear" and link.name in ("log", "logit"):
        name = (ratio_name(fit) if link == fit.link else None) or "Ratio"
        of = scale_of(fit, "mean" if which == "linear" else which)
        if link.name == "logit":
            name, of = "Odds ratio", f"the odds of {fit.conventions.event or fit.schema.response}"
            if 0 < len(fit.predictor(which).outcomes) < len(fit.schema.outcomes):
                # One predictor for each cut: the reciprocal of the coefficients' odds ratios.
                name, of = "Odds ratio of being below the cut", f"{of} being below each cut"
        return replace(found, ratio=name, of=of)
    if which == "linear" and link.name != "identity":
        raise Error(f'A ratio on the {link.name} scale has no meaning. Leave out which="linear".')
    back = for_ratios(fit, which) if found.which == which else back_transform(fit, "linear", which)
    logarithms = on_log_scale(found.estimates, back, "ratio")
    name = "Risk ratio" if fit.conventions.event else "Ratio of means"
    return replace(found, estimates=logarithms, ratio=name, of=back.scale if back else None)


def _averaged_predictor(predictor: Predictor, over: str) -> Predictor:
    """Return what is averaged: over the grid, the linear predictor behind a link."""
    if over == "grid" and isinstance(predictor, ThroughLink):
        return ThroughLink(position=predictor.position)
    return predictor


def _over_grids(
    sets: list[FittedData],
    names: list[str],
    at: Mapping[str, Any] | None,
    by: list[str],
    which: str,
) -> list[Means]:
    """Return the means of each data set's fit, on one grid at the covariates' overall means."""
    if sets[0].fit.absorbs:
        raise Error(
            'A grid has no place for absorbed effects. Use over="rows" or slopes(), or write C().'
        )
    values, *others = (reference_values(data, at) for data in sets)
    _check_have_levels(sets[0], [*by, *names], at)
    for name, options in values.items():
        each = [options, *(own[name] for own in others)]
        are_means = all(len(own) == 1 for own in each) and not sets[0].is_factor(name)
        if are_means and any(own != options for own in each):
            values[name] = [pd.Series(own[0] for own in each).mean()]
        else:
            same_in_all(each)
    return [_over_grid(data, values, names, by, which) for data in sets]


def _over_grid(
    data: FittedData, values: dict[str, list[Any]], names: list[str], by: list[str], which: str
) -> Means:
    fit = data.fit
    predictor = _averaged_predictor(fit.predictor(which), "grid")
    grid = _ReferenceGrid(data, values, [*by, *names])
    chunk, shares, cells = grid.build(is_additive=is_linear(predictor))
    rows = rows_of(fit.design, chunk, quiet=True, also=data.parts)
    if rows.positions is not None:
        raise DataError("The model cannot be evaluated on the grid. Choose other values with at=.")
    (found,) = Averager(fit, predictor, rows, shares, is_grid=True).average([Move()])
    if fit.conventions.is_relative and is_linear(predictor):
        found = _exact_at_reference(fit, found)
    outcomes = outcomes_of(fit, which)
    labels = [_label(cell, names) for cell in cells for _ in outcomes]
    settings = [{name: cell[name] for name in by} | each for cell in cells for each in outcomes]
    scale = "linear" if predictor != fit.predictor(which) else which
    where = "averaged over the reference grid"
    # A mean depends on the value of any exposure, which the table would not otherwise show.
    for name in columns_read_by(data.inputs.offsets):
        if len(values[name]) == 1 and isinstance(value := values[name][0], int | float):
            where += f", with {name.removesuffix('=')} = {value:.6g}"
    return Means(found, labels, settings, scale, where, ":".join(names))


def _exact_at_reference(fit: Fit, log_hazards: Linearised) -> Linearised:
    """Return exactly 0 for the row that hazards are relative to, so that it gets no test."""
    variances = quadratic_forms(fit.working.bread, log_hazards.gradients)
    is_reference = (variances < _ROUNDING**2) & (np.abs(log_hazards.values) < _ROUNDING)
    return replace(
        log_hazards,
        values=np.where(is_reference, 0.0, log_hazards.values),
        gradients=np.where(is_reference[:, None], 0.0, log_hazards.gradients),
    )


def _over_rows(
    data: FittedData,
    names: list[str],
    at: Mapping[str, Any] | None,
    by: list[str],
    weights: str | ArrayLike | None,
    which: str,
) -> Means:
    """Return standardised means: each level is given to every fitted row in turn."""
    fit, given = data.fit, data.options(at)
    _check_have_levels(data, names, at)
    if both := set(names) & set(by):
        raise DataError(f"{min(both)} cannot be both set in every row and a group in by=.")
    shares, groups = data.shares(by, weights)
    levels = {name: given.pop(name) if name in given else data.levels(name) for name in names}
    outcomes, level_sets = outcomes_of(fit, which), list(combinations(levels))
    parts, labels, settings = list[Linearised](), [], []
    for setting in combinations(given):
        scenario = Scenario(data, setting)
        averager = Averager.of_population(fit, which, scenario.rows, shares)
        each_level = list(averager.average(map(scenario.to_values, level_sets)))
        for i, group in enumerate(groups):
            for level_set, found in zip(level_sets, each_level, strict=True):
                parts.append(found[i * len(outcomes) : (i + 1) * len(outcomes)])
                labels += [_label(level_set, names)] * len(outcomes)
                settings += [setting | group | outcome for outcome in outcomes]
    where = f"{'' if weights is None else 'weighted and '}averaged over the rows"
    return Means(Linearised.join(parts), labels, settings, which, where, ":".join(names))


def _check_have_levels(data: FittedData, names: list[str], at: Mapping[str, Any] | None) -> None:
    if len(set(names)) < len(names):
        raise DataError("A column is named twice among the factors and by=.")
    given = data.options(at)
    for name in names:
        if not (name in given or data.is_factor(name) or data.has_two_values(name)):
            raise DataError(f"{name} is numeric. Give its values, as in at={{{name!r}: [1, 2]}}.")


def _label(cell: Mapping[str, Any], names: list[str]) -> str:
    return ":".join(str(cell[name]) for name in names)


# The reference grid


def reference_values(data: FittedData, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    """Return the values of each column in the reference grid."""
    given, in_terms = data.options(at), set(data.names)

    def values(name: str) -> list[Any]:
        if data.is_factor(name):
            return data.levels(name)
        is_number = name in in_terms and not is_temporal(data.chunk.columns[name])
        return data.levels(name) if is_number and data.has_two_values(name) else [data.mean(name)]

    return {name: given[name] if name in given else values(name) for name in data.readers}


@dataclass(frozen=True)
class _Cells:
    """Cells of the grid: for each column the position of its value, and each cell's weight."""

    places: dict[str, Array]
    weights: Array

    def repeated(self, cells: Array, name: str, places: Array, shares: Array | float) -> _Cells:
        """Return the cells at the positions ``cells``, which may repeat, with one more column."""
        kept = {key: column[cells] for key, column in self.places.items()}
        return _Cells(kept | {name: places}, self.weights[cells] * shares)


@dataclass(frozen=True, eq=False)
class _ReferenceGrid:
    """The grid with these ``values``, for a mean at each combination of the ``named`` columns."""

    data: FittedData
    values: Mapping[str, list[Any]]
    named: Sequence[str]

    def build(self, is_additive: bool) -> tuple[Chunk, Shares, list[dict[str, Any]]]:
        """Return the grid's rows, their shares in the means, and each mean's named values.

        If the prediction ``is_additive`` in the terms, columns that share no term are varied one
        set at a time: the mean is f₀ + Σ (fₛ − f₀), with fₛ the average over set s alone. Twenty
        factors of three levels then need 61 rows, not 3²⁰.
        """
        in_nests = {name for child, found in self._parents.items() for name in (child, *found)}
        always = [*self.named, *(name for name in self.values if name in in_nests)]
        others = [k for k, options in self.values.items() if len(options) > 1 and k not in always]
        base = self._extended(_Cells({}, np.ones(1)), list(dict.fromkeys(always)))
        sets = self._linked(others) if is_additive else [others]
        pieces = [self._extended(base, names) for names in sets]
        if len(sets) != 1:
            pieces.append(_Cells(base.places, base.weights * (1 - len(sets))))
        if sum(len(piece.weights) for piece in pieces) > _MOST_CELLS:
            raise _too_large()

        def places(name: str) -> Array:
            each = [p.places.get(name, np.zeros(len(p.weights), dtype=np.intp)) for p in pieces]
            return np.concatenate(each)

        weights = np.concatenate([piece.weights for piece in pieces])
        columns = {k: take(self.data.filled(k, v), places(k)) for k, v in self.values.items()}
        keys = np.array([places(name) for name in self.named]).reshape(-1, len(weights))
        distinct, codes = np.unique(keys.T, axis=0, return_inverse=True)
        codes = codes.ravel()
        shares = Shares(weights / np.bincount(codes, weights)[codes], codes, len(distinct))
        settings = [
            {name: self.values[name][place] for name, place in zip(self.named, key, strict=True)}
            for key in distinct.tolist()
        ]
        return Chunk(columns, len(weights)), shares, settings

    def _extended(self, cells: _Cells, names: list[str]) -> _Cells:
        """Return each cell once for every value that some more columns can take in it."""
        for name in sorted(names, key=lambda name: len(self._parents.get(name, ()))):
            if name in self._parents:
                which, places = self._nested_places(cells, name)
            else:
                size = len(self.values[name])
                if len(cells.weights) * size > _MOST_CELLS:
                    raise _too_large()
                which, places = np.divmod(np.arange(len(cells.weights) * size), size)
            shares = 1.0 if name in self.named else 1 / np.bincount(which)[which]
            cells = cells.repeated(which, name, places, shares)
        return cells

    def _nested_places(self, cells: _Cells, name: str) -> tuple[Array, Array]:
        """Return each pair of a cell and a level of a nested factor that occurs with it."""
        parents = [parent for parent in self._parents[name] if parent in cells.places]
        seen = np.array([self._places_in_data(key) for key in (*parents, name)]).T
        occurring = pd.DataFrame(seen[(seen >= 0).all(axis=1)]).drop_duplicates()
        wanted = pd.DataFrame({i: cells.places[parent] for i, parent in enumerate(parents)})
        pairs = wanted.assign(cell=np.arange(len(wanted))).merge(occurring, on=list(wanted))
        if pairs.empty:
            raise DataError(f"{name} is nested in {parents[0]}, and at= asks for no pair of them.")
        return pairs["cell"].to_numpy(), pairs[len(parents)].to_numpy()

    def _places_in_data(self, name: str) -> Array:
        """Return each fitted row's position among a factor's values in the grid, or -1."""
        return recode(as_factor(self.data.chunk.columns[name]), label_array(self.values[name]))

    @cached
    def _columns_of_terms(self) -> list[set[str]]:
        data = self.data
        return [{k for v in term for k in data.columns_of(v.label)} for term in data.terms]

    @cached
    def _parents(self) -> dict[str, list[str]]:
        """For each nested factor, the factors that it is nested in.

        As in emmeans, b is nested in a if no term has b without a, or if in the data each level
        of b goes with one level of a. It must not hold the other way round too.
        """
        data = self.data
        factors = [name for name in data.names if data.is_factor(name)]
        terms_of = {
            name: {i for i, used in enumerate(self._columns_of_terms) if name in used}
            for name in factors
        }
        codes = {name: as_factor(data.chunk.columns[name]).codes for name in factors}
        is_aliased = any(predictor.null for predictor in data.fit.working.predictors)

        def is_within(b: str, a: str) -> bool:
            # Data that are nested under crossed terms always leave aliased columns.
            return terms_of[b] <= terms_of[a] or (is_aliased and is_nested(codes[b], codes[a]))

        parents: dict[str, list[str]] = {}
        for b, a in itertools.permutations(factors, 2):
            if is_within(b, a) and not is_within(a, b):
                parents.setdefault(b, []).append(a)
        return parents

    def _linked(self, names: list[str]) -> list[list[str]]:
        """Split columns into the smallest sets such that no term or offset uses two sets."""
        inputs = self.data.inputs
        offsets = [set(item.node.columns) for item in (*inputs.offsets, *inputs.numbers.values())]
        sets = [{name} for name in names]
        for used in (*self._columns_of_terms, *offsets):
            if len(used) > 1 and (touched := [group for group in sets if group & used]):
                sets = [group for group in sets if not group & used] + [set.union(*touched)]
        return [sorted(group) for group in sets]


def _too_large() -> DataError:
    return DataError(
        f"The reference grid has more than {_MOST_CELLS:,} cells. Fix some factors with at=, "
        'or average with over="rows".'
    )
