"""The Schema: all that was learned from the data, which turns any chunk into rows."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.caching import cached
from regformula.data.reader import TEXT
from regformula.data.source import Chunk
from regformula.data.values import Array, Factor, Value, as_float, is_temporal, take
from regformula.design.binding import Binding, Numeric
from regformula.design.coder import Coder, TooWide, too_wide
from regformula.design.inputs import Crossing, Input, Inputs, Tally
from regformula.design.layout import Codings, Layout, combination_of, typical, width_of
from regformula.design.leaks import leak_warnings
from regformula.design.response import Censoring, check_labels, empty_labels
from regformula.design.rows import Rows
from regformula.errors import FormulaError, listing, warn
from regformula.expressions.contrasts import Contrast, Treatment
from regformula.expressions.levels import SeenLevels, recode
from regformula.expressions.nodes import blaming
from regformula.formula.terms import Formula
from regformula.formula.tokens import quote

# A plan keeps its columns for so many different sets of levels.
_MOST_LAYOUTS = 8
_NO_ROWS = np.empty(0, dtype=int)


@dataclass(frozen=True, eq=False)
class Schema:
    """Levels, knots, means and frozen constants. Predictions use these and learn nothing.

    Attributes
    ----------
    levels : mapping
        For each factor among the inputs, its levels in the fitted rows.
    event : str, optional
        Which outcome counts as 1, if the response is labels or booleans.
    forms : mapping
        An empty slice of each fitted column that is categories, times or a matrix. New rows are
        given the same level order, time zone or width.
    parts : mapping
        The formula of each further part, and in ``layouts`` its columns.
    censoring : {"right", "left", "counting"}, optional
        How a censored response is censored.
    formats : mapping
        Which columns are text, and how a text file wrote the others, such as "%d/%m/%Y". A few new
        rows may not show it: their labels may all be digits, or their days all below 13.
    causes : tuple
        The labels of competing events, if the response has them.
    """

    formula: Formula
    variables: Mapping[str, Numeric | int]
    inputs: Inputs
    levels: Mapping[Input, Array]
    layout: Layout
    event: str | None
    forms: Mapping[str, Value]
    notes: tuple[str, ...]
    parts: Mapping[str, Formula]
    layouts: Mapping[str, Layout]
    crossings: Mapping[Input, Crossing]
    censoring: Censoring | None
    formats: Mapping[str, str] = field(default_factory=dict)
    causes: tuple[Any, ...] = ()

    @property
    def outcomes(self) -> list[Any]:
        """The labels that the response's codes 0, 1, ... stand for. Empty if it is numbers."""
        response = self.inputs.response
        return list(self.levels[response].tolist()) if response and response.is_factor else []

    @cached
    def groups(self) -> dict[str, pd.Index]:
        """For each of the model's groups, the labels that its codes 0, 1, ... stand for."""
        return {name: self.labels(item) for name, item in self.inputs.groups.items()}

    def labels(self, factor: Input) -> pd.Index:
        """Return a factor's levels. Those of crossed variables are a MultiIndex."""
        if factor in self.crossings:
            return self.crossings[factor].labels(self.levels[factor])
        return pd.Index(self.levels[factor], name=factor.label, tupleize_cols=False)

    @property
    def response(self) -> str:
        """The label of the response."""
        if self.formula.response is None:
            raise FormulaError("The formula has no response.")
        return self.formula.response.label

    def counts(self, rows: Rows) -> Array | None:
        """Return how much each row counts in an average over the rows, or None if all alike."""
        if self.inputs.weights_are_counts:
            return rows.weights
        if rows.trials is None or rows.repeats is None:
            return rows.repeats if rows.trials is None else rows.trials
        return np.asarray(rows.trials * rows.repeats)

    def evaluate(self, chunk: Chunk) -> tuple[Rows, Tally]:
        """Return the usable rows of a chunk of the fitted data."""
        positions, tally = self.inputs.screen(chunk)
        return self.rows(self.inputs, chunk, positions), tally

    def rows(self, inputs: Inputs, chunk: Chunk, positions: Array | None) -> Rows:
        """Return the given inputs of a chunk as numbers and codes."""

        def codes(item: Input) -> Array:
            if item in inputs.skipped:
                return np.zeros(chunk.size, dtype=np.int8)
            return recode(item.read(chunk), self.levels[item])

        def atom(item: Input) -> Array:
            return np.full(chunk.size, np.nan) if item in inputs.skipped else item.read(chunk)

        def floats(item: Input | None) -> Array | None:
            if item is None:
                return None
            return as_float(codes(item) if item.is_factor else item.read(chunk))

        sampling = floats(inputs.sampling_weights)
        if sampling is not None:
            sampling = sampling / inputs.mean_sampling_weight
        weights = [
            sampling if item is inputs.sampling_weights else floats(item)
            for item in inputs.weightings
        ]
        offsets = [floats(item) for item in inputs.offsets]
        return Rows(
            size=chunk.size if positions is None else len(positions),
            atoms=[atom(item) for item in inputs.atoms],
            codes=[codes(item) for item in inputs.factors],
            response=floats(inputs.response),
            weights=reduce(operator.mul, weights) if weights else None,
            trials=floats(inputs.trials),
            frequencies=floats(inputs.frequencies),
            offset=reduce(operator.add, offsets) if offsets else None,
            clusters=[codes(item) for item in inputs.clusters],
            absorbed=[codes(item) for item in inputs.absorbed],
            positions=positions,
            groups={name: codes(item) for name, item in inputs.groups.items()},
            columns={name: as_float(item.read(chunk)) for name, item in inputs.numbers.items()},
            sampling_weights=sampling,
            strata=codes(inputs.strata) if inputs.strata else None,
            replicates=[
                as_float(item.read(chunk)) / inputs.mean_sampling_weight
                for item in inputs.replicates
            ],
        )


def learn_schema(binding: Binding, may_be_wide: bool = False) -> Schema:
    """Find the levels in the fitted rows, and lay out the columns."""
    inputs, head = binding.inputs, binding.head
    seen = _seen_levels(binding)
    levels = {item: _in_order(item, found, inputs) for item, found in seen.items()}
    doubts = [note for item in inputs.factors for note in _doubts(item, seen[item])]
    doubts += leak_warnings(binding)
    for note in doubts:
        warn(note)
    notes = [*binding.notes, *doubts]
    narrow = {k for k, v in head.columns.items() if getattr(v, "dtype", None) == np.float32}
    coarse = frozenset(
        i for i, item in enumerate(inputs.atoms) if narrow and narrow & set(item.node.columns)
    )
    centres = _centres(binding)
    coder = Coder(
        binding.variables,
        [levels[item] for item in inputs.factors],
        [_contrast(seen[item].like, levels[item]) for item in inputs.factors],
        head.size if binding.source.in_memory and not may_be_wide else None,
        most=limits.WIDE if may_be_wide else limits.COLUMNS,
    )

    def lay_out(formula: Formula) -> Layout:
        try:
            return coder.layout(formula.terms, centres, coarse, formula.spanned)
        except TooWide:
            # Nested factors, as in school / pupil, leave most combinations of their levels empty.
            sparing = replace(coder, occurring=partial(_occurring, binding, levels))
            layout = sparing.layout(formula.terms, centres, coarse, formula.spanned)
            notes.append("Combinations of levels that occur in no fitted row have no column.")
            return layout

    # Unlike ==, repr tells the levels 1, 1.0 and True apart, as the columns' names do.
    key = repr([known.tolist() for known in coder.levels])
    if kept := binding.layouts.get(key):
        names = list(kept.names)
        layout = Layout(names, kept.groups, kept.spans, centres, coarse, kept.references)
    else:
        layout = lay_out(binding.formula)
        if _follows_from_levels(layout) and len(binding.layouts) < _MOST_LAYOUTS:
            binding.layouts[key] = replace(layout, names=list(layout.names), centres=[])
    layouts = {name: lay_out(part) for name, part in binding.parts.items()}
    response = binding.response
    event = response.event
    if response.values and response.values.is_factor:
        event = check_labels(
            response.kind, response.values, seen[response.values], levels[response.values]
        )
        notes += empty_labels(response.values, seen[response.values])
    return Schema(
        formula=binding.formula,
        variables=binding.variables,
        inputs=inputs,
        levels=levels,
        layout=layout,
        event=event,
        forms={k: take(v, _NO_ROWS) for k, v in head.columns.items() if _has_form(v)},
        notes=(*notes, *response.notes),
        parts=binding.parts,
        layouts=layouts,
        crossings=binding.crossings,
        censoring=response.censoring,
        causes=response.causes,
        formats={
            **binding.whole.formats,
            **{k: TEXT for k, v in head.columns.items() if _is_text(v)},
        },
    )


def _follows_from_levels(layout: Layout) -> bool:
    """Return whether any rows with the same levels would get these columns, however few."""
    has_all_combinations = all(group.occurring is None for group in layout.groups)
    return has_all_combinations and len(layout.names) <= limits.SURPLUS


def _in_order(item: Input, found: SeenLevels, inputs: Inputs) -> Array:
    """Return a factor's levels, after checking that they can be labels."""
    if item in inputs.factors or item is inputs.response:
        with blaming(item.label):
            found.check_not_numbers(item.label)
    if item in inputs.factors and len(found.used) > limits.COLUMNS:
        raise too_wide(item.label, len(found.used))
    with blaming(item.label):
        return found.in_order()


def _doubts(item: Input, found: SeenLevels) -> list[str]:
    """Return a warning for each sign that a factor is not what the user thinks."""
    doubts = []
    if len(found.used) == 1:
        doubts.append(
            f"{item.label} is {listing(found.used.tolist())} in every fitted row, "
            "so it has no effect to estimate."
        )
    if twins := found.lookalikes():
        doubts.append(
            f"{item.label} has the levels {twins[0]!a} and {twins[1]!a}, which are fitted "
            f"apart. If they are one, clean the column; if not, write C({quote(item.label)})."
        )
    return doubts


def _contrast(factor: Factor, levels: Array) -> Contrast:
    # relevel() has already put its reference first.
    named = None if factor.reference is None else levels[:1].tolist()[0]
    return factor.contrast or Treatment(named)


def _occurring(binding: Binding, levels: Mapping[Input, Array], codings: Codings) -> Array:
    """Return which combinations of some indicators occur in the fitted rows. This is a pass."""
    inputs = binding.inputs

    def look(chunk: Chunk) -> list[Array]:
        positions = inputs.screen(chunk)[0]
        codes = [recode(item.read(chunk), levels[item]) for item in inputs.factors]
        found = combination_of(codings, codes)
        return [pd.unique(found if positions is None else found[positions])]

    return np.setdiff1d(np.concatenate(binding.reduce(look) or []), [width_of(codings)])


def _is_text(value: Value) -> bool:
    levels = value.levels if isinstance(value, Factor) else ()
    return len(levels) > 0 and all(isinstance(level, str) for level in levels)


def _has_form(value: Value) -> bool:
    if isinstance(value, Factor):
        return value.kind == "category"
    return is_temporal(value) or value.ndim > 1


def _seen_levels(binding: Binding) -> dict[Input, SeenLevels]:
    inputs = binding.inputs
    factors = [item for item in inputs.all if item.is_factor]

    def look(chunk: Chunk) -> tuple[Tally, tuple[SeenLevels, ...]]:
        positions, tally = inputs.screen(chunk)
        values = (item.read(chunk) for item in factors)
        return tally, tuple(SeenLevels.of(v if positions is None else v[positions]) for v in values)

    if not (factors or binding.source.in_memory):
        return {}
    tally, seen = binding.reduce(look) or (Tally(), ())
    tally.check_not_empty()
    return dict(zip(factors, seen, strict=True))


def _centres(binding: Binding) -> list[float]:
    inputs, head = binding.inputs, binding.head
    positions = inputs.screen(head)[0] if binding.source.in_memory else None
    response = inputs.response
    centres = [typical(item.read(head), positions) for item in inputs.atoms]
    if response is None or response.is_factor or inputs.offsets:
        centres.append(0.0)
    else:
        centres.append(typical(response.read(head), positions))
    return [centre if math.isfinite(centre) else 0.0 for centre in centres]
