"""Staggered adoption: averages of the effects of ``sunab()``, and a warning where it is missing.

Let δ_cl be the effect on cohort c, l periods after its adoption, and n_cl the weight of its rows.
The average effect on the treated (ATT) in some set of these cells is Σ n_cl δ_cl / Σ n_cl. As in
fixest, its standard error takes the n_cl as fixed.

One coefficient for the treatment, beside effects for units and periods, is another average of the
δ_cl, and some of its weights may be negative, since units that are treated already serve as
controls for later ones (Goodman-Bacon 2021, "Difference-in-differences with variation in treatment
timing"; de Chaisemartin and D'Haultfœuille 2020).
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np

from regformula.core.fit import Capability, Fit
from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import InMemory, Rows
from regformula.errors import Error, FormulaError, choose, listing
from regformula.expressions.cohorts import CohortPeriods, cohort_periods_of
from regformula.inference.annotated import AnnotatedFrame, Measure, annotated, scale_of
from regformula.inference.estimability import Estimability, Linearised
from regformula.records import record

_BY = ("period", "cohort")
# Relations between factors and columns are first checked in this many rows, which rules out most.
_FIRST_ROWS = 2000
# Two dates of adoption, each with a period before it, need this many periods.
_FEWEST_PERIODS = 3
_NO_CONTROLS = (
    "sunab() has no cohort that is never treated, so its effects are not identified. Give such "
    "units a cohort of 0 or Inf, and not a missing one. If there are none, keep the periods before "
    "the last cohort's adoption with subset=, which makes that cohort the control."
)


@record("cohorts", columns="int[n]", periods="[n]", cohorts="[n]", weights="float[n]")
@dataclass(frozen=True, eq=False)
class Cohorts(Capability):
    """The cells of a ``sunab()`` term: each one's column, relative period, cohort and weight."""

    contrast: CohortPeriods
    columns: Array
    periods: tuple[float, ...]
    cohorts: tuple[float, ...]
    weights: Array

    @property
    def time(self) -> str:
        """The name of the period."""
        return self.contrast.selections[0].name

    def averages(self, fit: Fit, by: str | None) -> tuple[list[float], list[str], Linearised]:
        """Return the periods or cohorts, their labels, and the average effect in each."""
        groups, labels, found = self._averages_as_computed(fit, by)
        return groups, labels, fit.once(Estimability.of).judged(found, labels, is_linear=True)

    def all_averages(self, fit: Fit) -> tuple[list[str], Linearised]:
        """Return the labels and averages for every ``by``, whether or not they are estimable."""
        _, labels, found = zip(
            *(self._averages_as_computed(fit, by) for by in (None, *_BY)), strict=True
        )
        return list(itertools.chain(*labels)), Linearised.join(found)

    def _averages_as_computed(
        self, fit: Fit, by: str | None
    ) -> tuple[list[float], list[str], Linearised]:
        """Return `averages`, before those that the data do not determine become NaN."""
        periods, main = np.array(self.periods), fit.working.main
        is_averaged = (periods >= 0) | (by == "period")
        keys = {"period": self.periods, "cohort": self.cohorts, None: (0,) * len(periods)}[by]
        groups = sorted(set(itertools.compress(keys, is_averaged)))
        weights = np.equal.outer(groups, keys) * is_averaged * self.weights
        shares = np.zeros((len(groups), len(main.names)))
        shares[:, self.columns] = weights / weights.sum(axis=1, keepdims=True)

        gradients = np.zeros((len(groups), len(fit.working.coef)))
        gradients[:, fit.working.spans[0]] = shares @ main.gradients
        estimability = fit.once(Estimability.of)
        free = np.zeros((len(main.names), estimability.count))
        if main.null:
            free[:, estimability.each[0].aliased] = main.null.raw()
        if main.separation:
            free[:, estimability.each[0].separating] = main.separation.raw_directions(main.null)
        found = Linearised(
            gradients @ fit.working.coef, gradients, shares @ free, shares @ abs(free)
        )
        name_of = self.contrast.selections[by == "cohort"].name_of
        return groups, [name_of(group) if by else "ATT" for group in groups], found


def att(fit: Fit, by: str | None, alpha: float) -> AnnotatedFrame:
    """Return the average effects on the treated as a table."""
    if by is not None:
        choose("value for by=", by, _BY)
    cohorts = fit.find(Cohorts)
    if cohorts is None:
        raise Error(
            'att() needs sunab() in no interaction, as in "y ~ sunab(cohort, year) | id + '
            'year". For the average effect of any other column, use slopes().'
        )
    groups, labels, found = cohorts.averages(fit, by)
    quantities = fit.infer(found.values, found.gradients)
    scale = scale_of(fit, "linear")
    where = "in each period since adoption" if by == "period" else "from adoption on"
    note = f"Average effects on {scale} among the treated, {where}."
    settings = [{by: group} if by else {} for group in groups]
    table, measure = quantities.table(labels, alpha), Measure("ATT", in_label=by or "")
    return annotated(fit, table, quantities, settings, [note], scale, measure)


def with_adoption(fit: Fit) -> Fit:
    """Return a fit with the `Cohorts` of its ``sunab()``, or else warn if it should have one."""
    inputs, estimate = fit.schema.inputs, fit.estimate
    if not (inputs.factors or inputs.absorbed):
        return fit
    factor = _sunab_among_factors(fit)
    if factor is None:
        if warning := _staggered_warning(fit):
            return replace(fit, estimate=replace(estimate, warnings=(*estimate.warnings, warning)))
        return fit
    if (cohorts := _cohorts_of(fit, factor)) is None:
        return fit
    contrast, notes, warnings = cohorts.contrast, [*estimate.notes], [*estimate.warnings]
    if contrast.controls:
        notes.append(
            f"sunab() compares each cohort with the controls (cohort {listing(contrast.controls)}) "
            f"and with its own period {listing(contrast.references)}. att() averages the effects."
        )
    else:
        warnings.append(_NO_CONTROLS)
    if contrast.without_reference:
        warnings.append(
            f"Cohort {listing(contrast.without_reference)} has no rows in the reference period "
            f"{listing(contrast.references)}, so its effects are not identified. Add a period that "
            "it has, as in ref.p=c(-1, -2), or leave it out with subset=."
        )
    if lacking := _lacking_effects(fit, factor):
        warnings.append(
            f"The model has no effects for {' or '.join(lacking)}, so the coefficients of sunab() "
            'are no differences in differences. Add them, as in "y ~ sunab(cohort, year) | id + '
            'year".'
        )
    if contrast.always_treated:
        warnings.append(
            f"The rows of cohort {listing(contrast.always_treated)} are dropped as missing, since "
            "they are treated in every period. If that number means never, name it in ref.c=."
        )
    capabilities = (*estimate.capabilities, cohorts)
    estimate = replace(estimate, notes=notes, warnings=warnings, capabilities=capabilities)
    return replace(fit, estimate=estimate)


def _sunab_among_factors(fit: Fit) -> int | None:
    """Return the position of a ``sunab()`` that is in no interaction."""
    schema, layout = fit.schema, fit.design.layout
    crossed = {v.label for term in schema.formula.terms if len(term) > 1 for v in term}
    found = [
        factor
        for factor, item in enumerate(schema.inputs.factors)
        if cohort_periods_of(item.node) and item.label in layout.spans and item.label not in crossed
    ]
    if len(found) > 1:
        raise FormulaError("A model takes one sunab(). Fit each treatment in a model of its own.")
    return found[0] if found else None


def _cohorts_of(fit: Fit, factor: int) -> Cohorts | None:
    item, layout = fit.schema.inputs.factors[factor], fit.design.layout
    contrast, levels = cohort_periods_of(item.node), fit.schema.levels[item].tolist()
    assert contrast is not None
    totals = fit.design.reduce(partial(_level_weights, factor, len(levels)))
    codes = np.array([code for code, cell in enumerate(levels) if cell])
    columns = np.array([layout.names.index(contrast.name_of(levels[code])) for code in codes])
    # Separation may drop all of a cell's rows. Its infinite effect still counts, at any weight.
    params = fit.working.main.params(fit.working.coef[fit.working.spans[0]])
    weights = np.where(np.isinf(params[columns]), 1.0, totals[codes])
    if not (has_rows := weights > 0).any():
        return None
    periods, cohorts = zip(*(levels[code] for code in codes[has_rows]), strict=True)
    return Cohorts(contrast, columns[has_rows], periods, cohorts, weights[has_rows])


def _lacking_effects(fit: Fit, factor: int) -> list[str]:
    """Return which of "units" and "periods" the model has no effects for."""
    schema, table = fit.schema, fit.design.table
    if not isinstance(table, InMemory):
        return []
    rows = table.rows.part(0, _FIRST_ROWS)
    others = list(rows.codes)
    cells, levels = others.pop(factor), schema.levels[schema.inputs.factors[factor]].tolist()
    # Only the rows that have a column tell their cohort.
    has_column = np.array([bool(level) for level in levels])[cells]
    if not has_column.any():
        return []
    cells, others = cells[has_column], [codes[has_column] for codes in (*rows.absorbed, *others)]
    cohort_of_cell = [level[1] if level else 0 for level in levels]
    cohorts = np.unique(cohort_of_cell, return_inverse=True)[1][cells]
    within_cohorts = [np.int64(len(levels)) * codes + cohorts for codes in others]
    # A unit has one cohort, and within a cohort a period is one cell.
    is_present = {
        "units": any(is_nested(codes, cohorts) for codes in others),
        "periods": any(is_nested(codes, cells) for codes in within_cohorts),
    }
    return [name for name, present in is_present.items() if not present]


def _level_weights(factor: int, size: int, block: Block) -> Array:
    return np.bincount(block.rows.codes[factor], block.rows.weights, size)


def _staggered_warning(fit: Fit) -> str | None:
    """Return a warning if a 0/1 column switches on permanently, at different times by unit."""
    schema, table = fit.schema, fit.design.table
    factors = [*schema.inputs.absorbed, *schema.inputs.factors]
    if len(factors) < 2 or not isinstance(table, InMemory):
        return None
    # Any absorbed factor may be the time, and any other if it is not text.
    times = [
        i
        for i, item in enumerate(factors)
        if len(levels := schema.levels[item]) >= _FEWEST_PERIODS
        and (item in schema.inputs.absorbed or not isinstance(levels[0], str))
    ]
    if not times:
        return None

    def adoptions(rows: Rows) -> Iterator[tuple[str, int, int, bool]]:
        codes = [*rows.absorbed, *rows.codes]
        for label, is_treated in _treatments(fit, rows):
            for unit, time in itertools.product(range(len(codes)), times):
                if unit != time and label not in (factors[unit].label, factors[time].label):
                    is_permanent, is_staggered = _adoption(is_treated, codes[unit], codes[time])
                    if is_permanent:
                        yield label, unit, time, is_staggered

    if not any(adoptions(table.rows.part(0, _FIRST_ROWS))):
        return None
    for label, unit, time, is_staggered in adoptions(table.rows.gathered()):
        if is_staggered:
            units, periods = (", ".join(factors[i].node.columns) for i in (unit, time))
            return (
                f"{label} is a staggered treatment: it starts at different values of {periods} in "
                f"different levels of {units}. If its effect differs over time or between them, "
                "two-way fixed effects are biased, and may have the wrong sign. Replace it by "
                f"sunab(cohort, {periods}), where cohort is the first treated period, and "
                "use att()."
            )
    return None


def _treatments(fit: Fit, rows: Rows) -> Iterator[tuple[str, Array]]:
    """Yield the terms that are one column of 0s and 1s, or a factor of periods around 0."""
    schema, layout = fit.schema, fit.design.layout
    term_at = {span.start: label for label, span in layout.spans.items() if len(span) == 1}
    for group in layout.groups:
        label = term_at.get(group.positions[0])
        may_be_binary = all(layout.centres[atom] in (0, 1) for atom, _ in group.monomial)
        if label and may_be_binary and (group.monomial or group.codings):
            column = fit.design.with_rows(rows).with_layout(layout.only([label])).dense()[:, 0]
            if ((column == 0) | (column == 1)).all():
                yield label, column == 1
    for item, codes in zip(schema.inputs.factors, rows.codes, strict=True):
        levels = schema.levels[item].tolist()
        if all(isinstance(level, Real) for level in levels) and min(levels) < 0:
            yield item.label, (np.array(levels) >= 0)[codes]


def _adoption(is_treated: Array, units: Array, times: Array) -> tuple[bool, bool]:
    """Return whether treatment is never reversed, and whether it starts at different times."""
    first_treated = np.full(int(units.max()) + 1, np.inf)
    last_untreated = -first_treated
    np.minimum.at(first_treated, units[is_treated], times[is_treated].astype(float))
    np.maximum.at(last_untreated, units[~is_treated], times[~is_treated].astype(float))
    enters = np.isfinite(first_treated) & np.isfinite(last_untreated)
    latest, earliest = last_untreated[enters], first_treated[enters]
    return bool((latest < earliest).all()), bool(enters.any() and latest.max() >= earliest.min())
