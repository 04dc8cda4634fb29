"""Keep a formula's binding between fits, for loops that fit it to one sample after another.

A plan says which inputs a formula has and how its columns are built from them. It holds no rows,
and no mean, knot or estimate. It serves again only where binding anew would give the same:

- the request is the same;
- each name resolves as before, to a column or to one of our functions that work row by row;
- each column, and each input that is computed from the columns, has the same type as before.

Missing values, levels and every check of the data are left to `learn_schema`, on each fit.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from regformula.data.frame import Frame
from regformula.data.source import Chunk, Source
from regformula.data.values import Factor, Value
from regformula.design.binding import Binding, bind, resolve_each
from regformula.design.request import Request
from regformula.expressions.nodes import Apply, Column, Constant, Node, blaming, evaluate, walk
from regformula.expressions.scope import Resolver, Scope

# With so many plans kept, all are forgotten.
_MOST_PLANS = 128
# A plan of more variables would hold too much memory.
_MOST_VARIABLES = 1000
# Functions of constants are computed while binding. These give the same each time, as
# Timestamp("now") does not.
_REPEATABLE = frozenset(["negate", "+", "-", "*", "/", "**", "list", "c", "Treatment", "Sum"])
_NO_CHUNK = Chunk({}, 0)
_NO_FRAME = Frame.of(_NO_CHUNK)


@dataclass(frozen=True)
class _Plan:
    """A binding without its data, and what it rests on."""

    binding: Binding
    request: Request
    meanings: list[Hashable]
    column_types: dict[str, Hashable]
    input_types: list[Hashable]

    def bound_to(self, source: Frame, scope: Scope) -> Binding | None:
        """Return the binding on some data, or None if that needs another."""
        nodes = resolve_each(self.binding.nodes, Resolver(source, scope))
        if scope.kept or list(map(_meaning, nodes.values())) != self.meanings:
            return None
        head = source.head(list(self.column_types))
        if _column_types(head) != self.column_types:
            return None
        if _input_types(self.binding, head) != self.input_types:
            return None
        return replace(self.binding, source=source, whole=source, head=head)


_plans: dict[Hashable, _Plan] = {}


def bind_by_plan(request: Request, source: Source, scope: Scope) -> Binding:
    """Return what `bind` would, from a kept plan if there is one that holds."""
    is_plain = not (request.subset or request.panel or request.parts or request.survey)
    # The frame of a file is of another type, and reads each column according to its use.
    if type(source) is not Frame or not is_plain:
        return bind(request, source, scope)
    # The parser returns one object for one text, and a plan keeps that object alive.
    key = id(request.formula), request.response, request.weights, len(request.clusters)
    plan = _plans.get(key)
    if plan and plan.request == request and (binding := plan.bound_to(source, scope)):
        return binding
    binding = bind(request, source, scope)
    if not scope.kept and _learns_nothing(binding) and len(binding.nodes) <= _MOST_VARIABLES:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = _Plan(
            replace(binding, source=_NO_FRAME, whole=_NO_FRAME, head=_NO_CHUNK),
            request,
            list(map(_meaning, binding.nodes.values())),
            _column_types(binding.head),
            _input_types(binding, binding.head),
        )
    return binding


def _learns_nothing(binding: Binding) -> bool:
    """Return whether a binding depends on the data only through the types of its values."""
    # Crossed groups hold their levels, and a censored response how its events are coded.
    if binding.crossings or binding.response.censoring:
        return False
    calls = [call for node in binding.nodes.values() for call in walk(node) if type(call) is Apply]
    return all(c.rowwise and (c.columns or c.function.name in _REPEATABLE) for c in calls)


def _meaning(node: Node) -> Hashable:
    """Return what the names in an expression have resolved to."""
    if isinstance(node, Column):
        return node.name
    if isinstance(node, Constant):
        return (repr(node.value),)
    return node.function, *map(_meaning, node.children)


def _column_types(head: Chunk) -> dict[str, Hashable]:
    return {name: _type_of(value) for name, value in head.columns.items()}


def _input_types(binding: Binding, head: Chunk) -> list[Hashable]:
    """Return the type of each computed input. That of ``x.map(...)`` depends on the values."""
    types = []
    for item in binding.inputs.all:
        if isinstance(item.node, Apply):
            with blaming(item.label):
                types.append(_type_of(evaluate(item.node, head)))
    return types


def _type_of(value: Value) -> Hashable:
    if isinstance(value, Factor):
        return value.kind
    return type(value).__name__, value.dtype, value.shape[1:]
