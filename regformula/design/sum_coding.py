"""The same model in columns whose effects sum to zero, as type 3 tests need.

In ``a / b`` the levels of b mean nothing outside their level of a. Their effects then sum to zero
within each level of a, over those that occur there. So the test of a compares the plain averages of
its own cells, however they are labelled and however many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from regformula.data.values import Array
from regformula.design.binding import Numeric
from regformula.design.coder import Coder
from regformula.design.containment import constituents, groupings
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.design.schema import Schema
from regformula.expressions.contrasts import Coding, Sum
from regformula.expressions.indicators import Indicators
from regformula.formula.terms import Term, term_key, term_label


@dataclass(frozen=True)
class _SumWithin(Sum):
    """Sums to zero within each run of levels. ``sizes`` has the runs' lengths."""

    sizes: tuple[int, ...] = ()

    def code(self, levels: list[Any], full: bool) -> Coding:
        if full:
            return super().code(levels, full)
        matrix = block_diag(*map(_summing_to_zero, self.sizes))
        return Coding([f"[S.{i}]" for i in range(matrix.shape[1])], matrix=matrix)


@dataclass(frozen=True)
class _SumIndicators(Indicators):
    """The contrast of ``i()`` with effects that sum to zero, in each factor if it has two."""

    def code(self, levels: list[Any], full: bool) -> Coding:
        cells = levels if len(self.selections) > 1 else [(level,) for level in levels]
        matrix = np.ones((len(cells), 1))
        for own_levels in zip(*cells, strict=True):
            distinct = list(dict.fromkeys(own_levels))
            contrasts = _summing_to_zero(len(distinct))[list(map(distinct.index, own_levels))]
            matrix = (matrix[:, :, None] * contrasts[:, None]).reshape(len(cells), -1)
        return Coding([f"[S.{i}]" for i in range(matrix.shape[1])], matrix=matrix)


def _summing_to_zero(levels: int) -> Array:
    return np.vstack([np.eye(levels - 1), -np.ones(levels - 1)])


def sum_coded(design: Design, part: str | None, has_gaps: bool) -> Design:
    """Return the design with its main columns, or a part's, coded to sum to zero.

    ``has_gaps`` says whether some combinations of levels may occur in no row.
    """
    schema = design.schema
    formula = schema.formula if part is None else schema.parts[part]
    terms = formula.terms
    parents = _parents(schema, terms) if has_gaps else {}
    variables = dict(schema.variables) | _recoded_indicators(schema, terms)
    levels = [schema.levels[item] for item in schema.inputs.factors]
    contrasts = [Sum()] * len(levels)
    for label, outer in parents.items():
        design, sizes = _with_cells(design, [*sorted(outer), label])
        variables[label] = number = len(design.held("").codes) - 1
        # The cells of another part's factors may lie between.
        further = number + 1 - len(levels)
        levels += [np.arange(sum(sizes))] * further
        contrasts += [_SumWithin(sizes=sizes)] * further
    # A nested factor's cells already tell its parents' levels.
    shortened = []
    for term in terms:
        implied = {parent for variable in term for parent in parents.get(variable.label, ())}
        shortened.append(tuple(variable for variable in term if variable.label not in implied))
    coder = Coder(variables, levels, contrasts)
    layout = coder.layout(shortened, schema.layout.centres, schema.layout.coarse, formula.spanned)
    spans = dict(zip(map(term_label, terms), layout.spans.values(), strict=True))
    layout = replace(layout, spans=spans)
    return design.with_layout(layout) if part is None else design.with_part(part, layout)


def _recoded_indicators(schema: Schema, terms: Sequence[Term]) -> dict[str, Numeric]:
    """Return each ``i()`` with effects that sum to zero, if the model then stays the same.

    It does if no factor lacks more than one level, and the terms without the factor are present.
    """
    keys, recoded = {constituents(schema, term) for term in terms}, {}
    if schema.formula.absorbed:
        keys |= {frozenset(), *(constituents(schema, term) for term in schema.formula.absorbed)}
    for variable in {variable for term in terms for variable in term}:
        bound = schema.variables[variable.label]
        if isinstance(bound, int) or bound.factor is None or bound.indicators is None:
            continue
        item = schema.inputs.factors[bound.factor]
        levels, summing = schema.levels[item].tolist(), _SumIndicators(bound.indicators.selections)
        own, summed = (each.code(levels, full=False) for each in (bound.indicators, summing))
        margins = {
            constituents(schema, term) - {grouping}
            for term in terms
            if variable in term
            for grouping in groupings(item.node)
        }
        if margins <= keys and len(own.suffixes) >= len(summed.suffixes):
            recoded[variable.label] = replace(bound, indicators=summing)
    return recoded


def _parents(schema: Schema, terms: Sequence[Term]) -> dict[str, frozenset[str]]:
    """Return each nested factor, and the factors that it never appears without."""
    keys = {term_key(term) for term in terms}
    factors = frozenset(label for label, v in schema.variables.items() if isinstance(v, int))
    own = {label: [key for key in keys if label in key] for label in sorted(factors)}
    outers = {label: factors.intersection(*own[label]) - {label} for label in own if own[label]}
    found = {}
    for label, outer in outers.items():
        inner = {label, *(other for other in outers if label in outers[other])}
        # With a:b:x but no a:x, the contrasts of b within a would not span the term.
        margins = [margin for key in own[label] for margin in (key - inner, outer | key - factors)]
        if outer and keys.issuperset(margins):
            found[label] = outer
    return found


def _with_cells(design: Design, labels: list[str]) -> tuple[Design, tuple[int, ...]]:
    """Add the codes of some factors' combinations, in runs that share all but the last factor.

    Also return the runs' lengths.
    """
    rows, table = design.held("A type 3 test of nested factors"), design.table
    variables = design.schema.variables
    columns = [rows.codes[v] for v in map(variables.get, labels) if isinstance(v, int)]
    cells, codes = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    sizes = np.unique(cells[:, :-1], axis=0, return_counts=True)[1]
    rows = replace(rows, codes=[*rows.codes, codes.ravel()])
    if isinstance(table, InMemory):
        table = replace(table, rows=rows, chosen=table.places)
    return replace(design, table=table), tuple(sizes.tolist())
