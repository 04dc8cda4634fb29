"""The estimates as a medical journal prints them: by level, with counts, each on one line."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.rubin import Imputations, fits_of_sets
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import NoRows
from regformula.errors import Error
from regformula.report.layout import event_of
from regformula.report.table import INDENT, Span, Style, Table, confidence, statistic
from regformula.report.terms import CoefficientRow, Estimates, factor_name, variable_label


class Entry(NamedTuple):
    """What one model has on one line: its three cells, and the estimate with its interval."""

    counts: str = ""
    estimate: str = ""
    p_value: str = ""
    values: tuple[float, float, float] = (math.nan, math.nan, math.nan)
    is_reference: bool = False


class MedicalLine(NamedTuple):
    """A coefficient, a level or the heading of a factor, with an entry for each model."""

    label: str
    entries: list[Entry]


class Counts(NamedTuple):
    """The cells that count a fit's observations and events: in all, and by factor and level."""

    heading: str
    total: str
    by_level: list[list[str]]


@dataclass(frozen=True, eq=False)
class Listing:
    """The lines of some models' coefficients, which the table and its forest plot share.

    ``columns`` has the models of each column. Crude estimates are one column of several models.
    """

    models: Sequence[Estimates]
    counts: Sequence[Counts | None]
    rows: Sequence[CoefficientRow]
    style: Style
    columns: Sequence[range]

    @property
    def leaders(self) -> list[Estimates]:
        """The first model of each column, which has its name and scale."""
        return [self.models[column[0]] for column in self.columns]

    @cached
    def lines(self) -> list[MedicalLine]:
        """The lines, from the top, with an entry for each column."""

        def sole(line: MedicalLine, column: range) -> Entry:
            found = [line.entries[i] for i in column if line.entries[i].estimate]
            if len(found) > 1:
                raise Error(
                    f"Several fits of the column {self.models[column[0]].name!r} estimate "
                    f"{line.label.strip()!r}. Choose other terms with keep=, or give each fit "
                    "its own column, as in [*fits.values(), res]."
                )
            return found[0] if found else Entry()

        return [
            MedicalLine(line.label, [sole(line, column) for column in self.columns])
            for line in _lines(self.models, self.counts, self.rows, self.style)
        ]

    @cached
    def headings(self) -> list[list[str]]:
        """For each column, the headings of its three cells. Counts have none if there are none."""
        found = []
        for i, (model, column) in enumerate(zip(self.leaders, self.columns, strict=True)):
            counts = self.counts[column[0]]
            has_counts = any(line.entries[i].counts for line in self.lines)
            interval = f"{model.scale} ({confidence(model.alpha)} CI)"
            found.append([counts.heading if counts and has_counts else "", interval, "p"])
        return [[self.style.label(heading) for heading in own] for own in found]

    @property
    def edges(self) -> list[int]:
        """The table's first column for each model, and last its number of columns."""
        return list(itertools.accumulate((2 + bool(own[0]) for own in self.headings), initial=1))

    @property
    def notes(self) -> list[str]:
        """What the counts are, where that is not plain."""
        fits = [m.fit for m, own in zip(self.models, self.counts, strict=True) if own]
        schemas, notes = [fit.schema for fit in fits], []
        if any(fit.find(Imputations) for fit in fits):
            notes.append("With imputed data, counts are means over the sets, and are rounded.")
        if any(schema.inputs.sampling_weights for schema in schemas):
            notes.append("Counts are of the sample, and are not weighted.")
        if any(schema.censoring == "counting" for schema in schemas):
            notes.append("With start and stop times, n counts intervals at risk.")
        return notes

    def table(self, further: Sequence[Sequence[tuple[str, list[str]]]]) -> Table:
        """Return the lines, and then further blocks whose cells stand under the estimates."""

        def across(cells: Sequence[Sequence[str]]) -> list[str]:
            pairs = zip(cells, self.headings, strict=True)
            return [cell for own, headings in pairs for cell in own[0 if headings[0] else 1 : 3]]

        def under(cells: Sequence[str]) -> list[list[str]]:
            distinct = [{cells[i] for i in column} for column in self.columns]
            return [["", own.pop() if len(own) == 1 else "Varies", ""] for own in distinct]

        blocks = [[(label, across([each[:3] for each in own])) for label, own in self.lines]]
        for lines in further:
            blocks.append([(label, across(under(own))) for label, own in lines])
        align = "l" + "".join(across(["rcr"] * len(self.columns)))
        table = Table.of_blocks(blocks, align, ["", *across(self.headings)])
        places = zip(self.leaders, itertools.pairwise(self.edges), strict=True)
        spans = [Span(model.name, *columns) for model, columns in places if model.name]
        return replace(table, spans=[spans] if spans else [])


class _Level(NamedTuple):
    """A level of a factor in one model. The reference has no column."""

    name: str
    column: str | None
    counts: str


def counts_of(fit: Fit) -> Counts | None:
    """Count a fit's rows, with their frequencies and trials. A saved fit has none to count."""
    sets = fits_of_sets(fit)
    fit = sets[0]
    if isinstance(fit.design.table, NoRows):
        return None
    schema, has_event = fit.schema, event_of(fit) is not None
    # Among competing events, a fit may be of only one.
    cause = fit.statistic("cause") if schema.causes else None
    sizes = [len(schema.levels[factor]) for factor in schema.inputs.factors]

    def sums(block: Block) -> tuple[object, ...]:
        rows = block.rows
        n = np.ones(block.size) if rows.frequencies is None else rows.frequencies
        if rows.trials is not None:
            n = n * rows.trials
        if has_event and schema.inputs.weights_are_counts:
            n = block.weights / (1 if rows.sampling_weights is None else rows.sampling_weights)
        share = rows.columns["event"] > 0 if schema.censoring else block.response
        if cause is not None:
            share = rows.columns["event"] == schema.causes.index(cause) + 1
        events = n * share
        # Zeros and ones are events in any model, as in a Poisson fit of risk ratios.
        is_count = np.isclose(events, events.round()) if has_event else np.isin(share, (0, 1))
        by_level = [
            np.array([np.bincount(codes, each, size) for each in (events, n)])
            for codes, size in zip(rows.codes, sizes, strict=True)
        ]
        return np.count_nonzero(~is_count), np.array([events.sum(), n.sum()]), *by_level

    by_set = zip(*(own.design.reduce(sums) for own in sets), strict=True)
    others, total, *by_level = (np.mean(each, axis=0) for each in by_set)
    digits = 6 if len(sets) == 1 else 0
    has_events = not others and (has_event or not schema.outcomes)

    def cell(pair: Array) -> str:
        return "/".join(
            statistic(round(k, digits), "%d") for k in (pair if has_events else pair[1:])
        )

    cells = [[cell(pair) if pair[1] else "" for pair in table.T] for table in by_level]
    return Counts("Events/n" if has_events else "n", cell(total), cells)


def totals(counts: Sequence[Counts | None]) -> dict[str, list[str]]:
    """Return the lines that count each model's observations and events, by their labels."""
    return {
        heading: [own.total if own and own.heading == heading else "" for own in counts]
        for heading in dict.fromkeys(own.heading for own in counts if own)
    }


def usual(rows: list[CoefficientRow], has_ratios: bool) -> list[CoefficientRow]:
    """Leave out intercepts, splines and, among ratios, what is not one, if anything is left."""
    left_out = ("Intercept", None) if has_ratios else ("Intercept",)
    slopes = [row for row in rows if row.parameter.column not in left_out]
    return [row for row in slopes if not row.splines] or slopes or rows


def _levels(model: Estimates, row: CoefficientRow, counts: Counts | None) -> list[_Level]:
    """Return all levels of the factor that a row is a dummy of, if it is one in this model."""
    # Of effects, only a level's plain change from the reference follows the coding of the fit.
    if type(model) is not Estimates and (model.null is None or row.parameter.against):
        return []
    schema = model.fit.schema
    for layout in (schema.layout, *schema.layouts.values()):
        for group in layout.groups:
            columns = [layout.names[position] for position in group.positions]
            if group.monomial or len(group.codings) != 1 or row.parameter.column not in columns:
                continue
            factor, coding = group.codings[0]
            # Sum, Helmert and polynomial contrasts belong to no one level.
            if coding.column_of is None or group.occurring is not None:
                return []
            names = schema.labels(schema.inputs.factors[factor])
            cells = counts.by_level[factor] if counts else [""] * len(names)
            return [
                _Level(str(name), columns[k] if k >= 0 else None, cell)
                for name, k, cell in zip(names, coding.column_of.tolist(), cells, strict=True)
            ]
    return []


def _entry(model: Estimates, position: int | None, style: Style, counts: str = "") -> Entry:
    if position is None or model.is_absorbed(position):
        return Entry()
    estimate, _, _, p, low, high = model.values[position].tolist()
    p = math.nan if model.null is None else p
    if math.isnan(estimate):
        return Entry(counts, "not estimated")
    if math.isinf(model.params[position]):
        return Entry(counts, "no finite estimate")
    texts = style.alike([estimate, low, high], model.precision(position))
    text = texts[0] + style.mark(p)
    if not (math.isnan(low) and math.isnan(high)):
        text += f" ({texts[1]} to {texts[2]})"
    return Entry(counts, text, "" if math.isnan(p) else style.p_value(p), (estimate, low, high))


def _lines(
    models: Sequence[Estimates],
    counts: Sequence[Counts | None],
    rows: Sequence[CoefficientRow],
    style: Style,
) -> list[MedicalLine]:
    """Return a line for each row. The dummies of a factor go together, with their reference."""
    terms: dict[object, list[CoefficientRow]] = {}
    for row in rows:
        parameter = row.parameter
        is_level = any(_levels(models[i], row, None) for i in row.positions)
        is_grouped = is_level and len(parameter.term) == 1
        key = (parameter.equation, parameter.term[0].label) if is_grouped else row
        terms.setdefault(key, []).append(row)
    lines = []
    for own in terms.values():
        firsts = [
            next((row for row in own if i in row.positions), None) for i in range(len(models))
        ]
        levels = [
            _levels(model, row, counted) if row else []
            for model, row, counted in zip(models, firsts, counts, strict=True)
        ]
        if all(found or not row for found, row in zip(levels, firsts, strict=True)):
            lines += _factor_lines(models, own, levels, style)
            continue
        for row in own:
            entries = [_entry(model, row.positions.get(i), style) for i, model in enumerate(models)]
            lines += [MedicalLine(row.label, entries)] if any(e.estimate for e in entries) else []
    return lines


def _factor_lines(
    models: Sequence[Estimates],
    rows: list[CoefficientRow],
    levels: list[list[_Level]],
    style: Style,
) -> list[MedicalLine]:
    """Return a factor's heading and its levels. Each model shows its own reference."""
    names = dict.fromkeys(
        level.name for own in sorted(levels, key=len, reverse=True) for level in own
    )
    entries = {name: [Entry()] * len(models) for name in names}
    labels = {name: style.label(name) for name in names}
    for i, (model, own) in enumerate(zip(models, levels, strict=True)):
        positions = {row.parameter.column: row.positions[i] for row in rows if i in row.positions}
        if all(map(model.is_absorbed, positions.values())):
            continue
        null = float(model.as_ratios)
        for name, column, counts in own:
            if column is None:
                text = f"{null:g} (reference)"
                entries[name][i] = Entry(counts, text, "", (null, math.nan, math.nan), True)
            else:
                entries[name][i] = _entry(model, positions.get(column), style, counts)
                labels[name] = str(style.labels.get(column, labels[name]))
    parameter = rows[0].parameter
    variable = parameter.term[0]
    plain = factor_name(variable)
    heading = variable_label(
        variable, {plain: plain, **style.labels} if plain != variable.label else style.labels
    )
    if parameter.equation:
        heading = f"{style.label(parameter.equation)}: {heading}"
    lines = [
        MedicalLine(INDENT + labels[name], found)
        for name, found in entries.items()
        if any(entry.estimate for entry in found)
    ]
    return [MedicalLine(heading, [Entry()] * len(models)), *lines] if lines else []
