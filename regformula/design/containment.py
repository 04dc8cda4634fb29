"""Which terms contain which: what type 2 tests and stepwise selection must know.

A term contains another if it has all of its variables, and more. Variables are compared by what
they are, not by how they are spelt: ``i(f, x)`` is made of ``f`` and ``x``, ``C(f)`` is ``f``, and
``l(x, 1)`` is ``l(x)``.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from regformula.design.binding import Monomial
from regformula.design.schema import Schema
from regformula.expressions.nodes import Apply, Node
from regformula.formula.terms import Term

# The functions that change a factor's coding or the order of its levels, but not its groups.
_RECODING = frozenset(["C", "factor", "relevel", "indicators"])


class Grouping(NamedTuple):
    """A factor, whatever its coding: the rows that share a value of this expression."""

    node: Node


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
