"""How a formula's terms relate: which contain which, and their coding by effects that sum to zero.

Type 2 tests and stepwise selection need the first. A term contains another if it has all of its
variables, and more. Variables are compared by what they are, not by how they are spelt: ``i(f, x)``
is made of ``f`` and ``x``, ``C(f)`` is ``f``, and ``l(x, 1)`` is ``l(x)``.

Type 3 tests need the second. In ``a / b`` the levels of b mean nothing outside their level of a.
Their effects then sum to zero within each level of a, over those that occur there. So the test of a
compares the plain averages of its own cells, however they are labelled and however many there are.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from regformula.data.values import Array
from regformula.design.binding import Numeric
from regformula.design.coder import Coder
from regformula.design.design import Design
from regformula.design.layout import Monomial
from regformula.design.rows import InMemory
from regformula.design.schema import Schema
from regformula.expressions.cohorts import CohortPeriods
from regformula.expressions.contrasts import Coding, Sum
from regformula.expressions.indicators import Indicators
from regformula.expressions.nodes import Apply, Node
from regformula.formula.terms import Term, term_key, term_label

# The functions that change a factor's coding or the order of its levels, but not its groups.
_RECODING = frozenset(["C", "factor", "relevel", "indicators"])


def constituents(schema: Schema, term: Term) -> frozenset[Hashable]:
    """Return what a term is a product of. One term contains another if this is a superset."""
    factors, found = schema.inputs.factors, set[Hashable]()
    for variable in term:
        bound = schema.variables.get(variable.label)
        if bound is None:
            # The model took it out of the formula, as it does strata(g).
            found.add(variable.label)
        elif isinstance(bound, int):
            found.update(groupings(factors[bound].node))
        elif bound.factor is None:
            found.add(tuple(bound.monomials))
        else:
            found.update(groupings(factors[bound.factor].node))
            found.update(_multiplier(schema, monomial) for monomial in bound.monomials if monomial)
    return frozenset(found)


def groupings(node: Node) -> list[Grouping]:
    """Return the factor behind a node, or those that it crosses."""
    if isinstance(node, Apply) and node.function.name in _RECODING:
        return groupings(node.args[0])
    if isinstance(node, Apply) and node.function.name == "interaction":
        return [grouping for part in node.args if part.columns for grouping in groupings(part)]
    return [Grouping(node)]


def _multiplier(schema: Schema, monomial: Monomial) -> Hashable:
    """Return the x of ``i(f, x)``. One that is true or false is a factor where it stands alone."""
    if len(monomial) == 1:
        node = schema.inputs.atoms[monomial[0][0]].node
        if any(item.node == node for item in schema.inputs.factors):
            return Grouping(node)
    return (monomial,)


# Effects that sum to zero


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
        if isinstance(bound.indicators, CohortPeriods):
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


class Grouping(NamedTuple):
    """A factor, whatever its coding: the rows that share a value of this expression."""

    node: Node
