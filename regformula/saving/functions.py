"""The functions in a saved formula: ours by their names, and the caller's through ``env=``."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import pandas as pd

from regformula.data.frame import Frame
from regformula.design.design import Design
from regformula.design.inputs import Crossing
from regformula.design.smooths import SMOOTHS
from regformula.errors import Error, FormulaError
from regformula.expressions import indicators, transforms, vocabulary
from regformula.expressions.nodes import Apply, Function, Kind, blaming, walk
from regformula.expressions.scope import Resolver, Scope, column_in
from regformula.formula.algebra import DOT
from regformula.formula.expressions import Name, names
from regformula.formula.parser import absorbing, parse, parse_expression
from regformula.formula.terms import Formula, Variable, has_several_subscripts
from regformula.records import NAMED
from regformula.saving.file import Json

# What a formula can call under env={}, by the way that it is written.
_VOCABULARY: dict[str, Function] = {
    **{name: item for name, item in vocabulary.NAMES.items() if isinstance(item, Function)},
    **{f"({symbol})": item for symbol, item in vocabulary.OPERATORS.items()},
    **{f".{name}": item for name, item in (vocabulary.METHODS | vocabulary.LOOKUPS).items()},
    "(column)": transforms.COLUMN,
    "(indicators)": indicators.INDICATORS,
}
# Calls that give a variable its role, and are gone before a formula is evaluated.
_MARKERS = ("Surv", "strata", "cluster", "tt", "us", "l", "f", "d", *SMOOTHS)
# The start of the tags of the functions that apply what a transform has learned.
_TRANSFORM = "transform."


def name_of(function: Function) -> tuple[Any, ...]:
    """Return what `Functions.find` needs to find a function again."""
    call = function.call
    for name, known in _VOCABULARY.items():
        if known.call is call or (function.native is not None and known.native is function.native):
            return "vocabulary", name
    for tag, item in NAMED.items():
        if item is call:
            return "learned", tag.removeprefix(_TRANSFORM)
    if isinstance(crossing := getattr(call, "__self__", None), Crossing):
        return "crossing", crossing
    if function.kind is Kind.WHOLE and isinstance(call, partial):
        # Its last fixed argument tells which of the others are columns.
        return "caller", function.name, call.args[-1]
    return "caller", function.name


class Functions:
    """Checks a formula as ``env=`` does, and then offers only what that check allows.

    Parameters
    ----------
    formula : str
    expressions : sequence of str
        What else is computed from the data, such as an offset.
    columns, constants : sequence of str
        The names in those that stood for columns, and for the caller's constants.
    env : mapping
    """

    def __init__(
        self,
        formula: str,
        expressions: Sequence[str],
        columns: Sequence[str],
        constants: Sequence[str],
        env: Mapping[str, object],
    ) -> None:
        markers = {name: _marker for name in _MARKERS if not callable(env.get(name))}
        # The constants' values were saved. A dict passes wherever any constant may stand.
        scope = Scope.of({**env, **markers, **{name: {} for name in constants}})
        resolver = Resolver(Frame(pd.DataFrame(columns=list(columns))), scope)
        self._callers: dict[str, Function] = {}
        for variable in (*_variables(parse(formula)), *map(parse_expression, expressions)):
            with blaming(variable.label):
                root = resolver.resolve(variable.tree)
            for node in walk(root):
                if isinstance(node, Apply) and node.function.name not in markers:
                    self._callers[node.function.name] = node.function
        self.used = {k: v for k, v in resolver.scope.kept.items() if k not in markers}

    def find(self, kind: str, name: Any, column_keys: object = None) -> Function:
        """Return the function that `name_of` described."""
        if kind == "vocabulary":
            return _VOCABULARY[name]
        if kind == "learned":
            call: Any = NAMED[_TRANSFORM + name]
            return Function(call.__name__.lstrip("_"), call)
        if kind == "crossing" and isinstance(name, Crossing):
            return Function("cross", name.keys)
        if kind != "caller":
            raise ValueError("a function is of an unknown kind")
        if name not in self._callers:
            raise FormulaError(
                f"{name[:100]}() is unknown, or not allowed. Give your own function in env=."
            )
        found = self._callers[name]
        if found.kind is not Kind.WHOLE:
            return found
        return Function(name, partial(found.call, column_keys), Kind.WHOLE)


def _marker(*args: object, **keywords: object) -> None:
    """Stand for one of the `_MARKERS` while a formula is checked."""


def source_of(design: Design, formula: str) -> tuple[Json, dict[str, object]]:
    """Return the arguments of `Functions` for a design: those to save, and the caller's own."""
    origin = design.origin
    if origin is None:
        raise Error("This fit cannot be saved: its columns come from no formula.")
    request, schema, typed = origin.request, origin.schema, list(_variables(parse(formula)))
    others = [
        *request.offsets,
        *request.columns.values(),
        *itertools.chain(*request.groups.values()),
    ]
    if request.panel:
        others += [*request.panel[0], request.panel[1]]
    for part in (schema.formula, *schema.parts.values()):
        others += _variables(part)
    known = {variable.label for variable in typed}
    others = [v for v in others if v.label not in known and not isinstance(v.tree, Name)]
    kept = origin.scope.kept
    env = {k: v for k, v in kept.items() if callable(v) or isinstance(v, ModuleType)}
    columns, constants = list(schema.inputs.columns), []
    for variable in (*typed, *others):
        for name in names(variable.tree):
            root = origin.scope.split(name.text)[0]
            if found := column_in(name, origin.source):
                columns.append(found[0])
            elif root in kept and root not in env:
                constants.append(name.text)
    source = {
        "formula": formula,
        "expressions": list(dict.fromkeys(variable.code for variable in others)),
        "columns": list(dict.fromkeys(columns)),
        "constants": list(dict.fromkeys(constants)),
    }
    return source, dict(kept)


def _variables(formula: Formula) -> Iterator[Variable]:
    """Yield the variables of a formula and of all its parts."""
    terms = (*formula.left, *formula.terms, *formula.absorbed, *formula.removed, formula.offsets)
    yield from dict.fromkeys(v for v in itertools.chain(*terms) if v != DOT)
    for factor, variable in formula.absorbed_slopes:
        yield from (*factor, variable)
    if formula.response:
        yield formula.response
    for grouped in formula.grouped:
        yield from grouped.group
    for part in (*formula.bars, *formula.brackets, *(item.effects for item in formula.grouped)):
        has_slopes = any(map(has_several_subscripts, part.variables))
        yield from _variables(
            absorbing(replace(part, terms=()), part.terms) if has_slopes else part
        )
