"""Adjusted means, and contrasts between them.

Over the *grid*, a mean is emmeans' estimated marginal mean: the linear predictor is averaged over
the reference grid and then transformed back. Over the *rows*, it is a standardised mean: every
fitted row is given the level in turn, and its predictions are averaged.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.fit import Fit
from regformula.core.predictor import Predictor, ThroughLink
from regformula.design.new_rows import rows_of
from regformula.errors import DataError, Error, choose
from regformula.inference.annotated import annotated, outcomes_of, scale_of
from regformula.inference.averaging import Averager
from regformula.inference.back_transform import back_transform, transformed
from regformula.inference.block_sums import is_linear
from regformula.inference.contrasts import Means, contrast_table
from regformula.inference.dropped_rows import with_dropped_rows
from regformula.inference.equations import Move
from regformula.inference.estimability import inferred
from regformula.inference.grid import FittedData, as_list, combinations
from regformula.inference.linearised import Linearised
from regformula.inference.moves import Scenario
from regformula.inference.reference_grid import ReferenceGrid, reference_values
from regformula.inference.skewed import correct_averages, range_link, skew_note
from regformula.inference.survival import ProportionalHazards
from regformula.numerics.algebra import quadratic_forms

# A log hazard ratio and a standard error that are both below this are rounding error.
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
) -> pd.DataFrame:
    """Return the mean at each level of some factors, or contrasts between those means."""
    choose("value for over=", over, ["grid", "rows"])
    predictor = fit.predictor(which)
    data = FittedData(with_dropped_rows(fit, predictor), "An adjusted mean")
    names = [data.find(name) for name in as_list(factor)]
    if over == "rows":
        found = _over_rows(data, names, at, as_list(by), weights, which)
    elif weights is None:
        found = _over_grid(data, names, at, [data.find(name) for name in as_list(by)], which)
    else:
        raise Error('weights= weights the fitted rows, so it goes with over="rows".')
    averaged = _averaged(predictor, over)
    link = range_link(averaged, interval)
    if contrasts is not None:
        return contrast_table(fit, found, contrasts, adjust, alpha, link)
    if adjust not in (None, "none"):
        raise Error('adjust= goes with contrasts, as in pairwise=True or contrasts="control".')

    quantities = inferred(fit, found.found, found.labels, is_linear(averaged))
    table, scale = quantities.table(found.labels, alpha), scale_of(fit, found.which)
    back = back_transform(fit, found.which, which)
    if back is None:
        notes = [f"Estimates of {scale}, {found.where}."]
        if link and correct_averages(table, quantities, link, alpha):
            notes.append(skew_note(link))
        return annotated(table, quantities, found.settings, notes, scale)
    notes = [
        f"Estimates of {back.scale}, {found.where}.",
        f"Averages, tests and intervals are on {scale}, and transformed back.",
    ]
    if over == "grid" and np.isinf(quantities.values).any():
        notes.append('One separated cell takes such an average to its limit. See over="rows".')
    return annotated(transformed(table, back), quantities, found.settings, notes, back.scale)


def _averaged(predictor: Predictor, over: str) -> Predictor:
    """Return what is averaged: over the grid, the linear predictor behind a link."""
    if over == "grid" and isinstance(predictor, ThroughLink):
        return ThroughLink(position=predictor.position)
    return predictor


def _over_grid(
    data: FittedData, names: list[str], at: Mapping[str, Any] | None, by: list[str], which: str
) -> Means:
    fit = data.fit
    if fit.working.main.absorbed:
        raise Error(
            'A grid has no place for absorbed effects. Use over="rows" or slopes(), or write C().'
        )
    values = reference_values(data, at)
    _check_have_levels(data, [*by, *names], at)
    predictor = _averaged(fit.predictor(which), "grid")
    grid = ReferenceGrid(data, values, [*by, *names])
    chunk, shares, cells = grid.build(is_additive=is_linear(predictor))
    rows = rows_of(fit.design, chunk, quiet=True, also=data.parts)
    if rows.positions is not None:
        raise DataError("The model cannot be evaluated on the grid. Choose other values with at=.")
    (found,) = Averager(fit, predictor, rows, shares, is_grid=True).average([Move()])
    if fit.find(ProportionalHazards) and is_linear(predictor):
        found = _exact_at_reference(fit, found)
    outcomes = outcomes_of(fit, which)
    labels = [_label(cell, names) for cell in cells for _ in outcomes]
    settings = [{name: cell[name] for name in by} | each for cell in cells for each in outcomes]
    scale = "linear" if predictor != fit.predictor(which) else which
    return Means(found, labels, settings, scale, "averaged over the reference grid")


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
        averager = Averager(fit, fit.predictor(which), scenario.rows, shares)
        each_level = list(averager.average(map(scenario.to_values, level_sets)))
        for i, group in enumerate(groups):
            for level_set, found in zip(level_sets, each_level, strict=True):
                parts.append(found[i * len(outcomes) : (i + 1) * len(outcomes)])
                labels += [_label(level_set, names)] * len(outcomes)
                settings += [setting | group | outcome for outcome in outcomes]
    where = f"{'' if weights is None else 'weighted and '}averaged over the rows"
    return Means(Linearised.join(parts), labels, settings, which, where)


def _check_have_levels(data: FittedData, names: list[str], at: Mapping[str, Any] | None) -> None:
    if len(set(names)) < len(names):
        raise DataError("A column is named twice among the factors and by=.")
    given = data.options(at)
    for name in names:
        if not (name in given or data.is_factor(name) or data.has_two_values(name)):
            raise DataError(f"{name} is numeric. Give its values, as in at={{{name!r}: [1, 2]}}.")


def _label(cell: Mapping[str, Any], names: list[str]) -> str:
    return ":".join(str(cell[name]) for name in names)
