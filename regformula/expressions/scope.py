"""Resolve the names in an expression and check it. Nothing is evaluated here."""

from __future__ import annotations

import builtins
import copy
import difflib
import operator
import unicodedata
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.source import Source
from regformula.errors import FormulaError, calling_frame, closest
from regformula.expressions import foreign, vocabulary
from regformula.expressions.nodes import Apply, Column, Constant, Function, Kind, Node
from regformula.formula.expressions import (
    Attribute,
    Call,
    Expression,
    Literal,
    Name,
    Operation,
    names,
)

_LIBRARIES = {np: "np", pd: "pd"}
_DEFAULTS = {"np": np, "numpy": np, "pd": pd, "pandas": pd}
# An imported log or scale from one of these does not hide ours; the user's own function does.
_STANDARD = frozenset(
    "math cmath builtins statistics numpy scipy pandas sklearn patsy formulaic statsmodels "
    "sympy pylab matplotlib".split()
)
_NOT_COPIED = (ModuleType, pd.DataFrame)
_ABSENT = object()
# The share of letters that a suggestion has in common with a name: "lgo" finds "log" at 2/3.
_NEAR_SPELLING = 0.66


class Scope:
    """The caller's functions and constants. What a formula uses is copied into ``kept``.

    Parameters
    ----------
    names : mapping
        Where to look names up.
    trusted : bool
        If False, only the listed functions and methods are reachable besides ``names``.
    """

    def __init__(self, names: Mapping[str, Any], trusted: bool) -> None:
        self.names = names
        self.trusted = trusted
        self.kept: dict[str, Any] = {}

    @classmethod
    def of(cls, env: Mapping[str, Any] | None) -> Scope:
        """Return the scope that ``env=`` asks for: by default, the caller's."""
        if env is not None:
            return cls(env, trusted=False)
        frame, _ = calling_frame()
        layers = [frame.f_locals]
        # A comprehension has a frame of its own, which hides the names around it.
        while frame.f_code.co_name.endswith(("comp>", "<genexpr>")) and frame.f_back:
            if frame.f_back.f_globals is not frame.f_globals:
                break
            frame = frame.f_back
            layers.append(frame.f_locals)
        return cls(ChainMap(*layers, frame.f_globals), trusted=True)

    def frozen(self) -> Scope:
        """Return a scope that no later change by the caller reaches."""
        scope = Scope(self.kept if self.trusted else {**self.names, **self.kept}, self.trusted)
        scope.kept = self.kept
        return scope

    def reopened(self) -> Scope:
        """Return this scope with the present caller's names behind it."""
        behind = Scope.of(None).names if self.trusted else {}
        return Scope(ChainMap(dict(self.names), behind), self.trusted)  # type: ignore[arg-type]

    def peek(self, name: str) -> Any:
        """Return what a name refers to, without keeping it."""
        if name in self.kept:
            return self.kept[name]
        return self.names.get(name, _DEFAULTS.get(name, _ABSENT))

    def split(self, text: str) -> tuple[str, str]:
        """Split a dotted name into the caller's name and a path of attributes.

        As in R, a name in ``env=`` may itself hold dots, as ``my.knots`` does.
        """
        for root, path in _splits(text):
            if self.peek(root) is not _ABSENT:
                return root, path
        root, _, path = text.partition(".")
        return root, path

    def get(self, name: str) -> Any:
        """Return what a name refers to, as it is now."""
        if name not in self.kept:
            value = self.peek(name)
            is_copied = not (isinstance(value, _NOT_COPIED) or callable(value))
            self.kept[name] = copy.deepcopy(value) if is_copied else value
        return self.kept[name]

    def __getstate__(self) -> dict[str, Any]:
        names = {k: v for k, v in self.kept.items() if not isinstance(v, _NOT_COPIED)}
        return {"names": names, "trusted": self.trusted, "kept": names}


def column_in(name: Name, columns: Container[str]) -> tuple[str, str] | None:
    """Split a dotted name into the longest column that starts it, and the rest."""
    for prefix, rest in [(name.text, "")] if name.quoted else _splits(name.text):
        if prefix in columns:
            return prefix, rest
    return None


def _splits(text: str) -> Iterator[tuple[str, str]]:
    yield text, ""
    end = min(len(text), 1000)
    while (end := text.rfind(".", 0, end)) > 0:
        yield text[:end], text[end + 1 :]


class Resolver:
    """Turns syntax trees into nodes. Equal trees get the same node, so are computed once."""

    def __init__(self, source: Source, scope: Scope) -> None:
        self.source, self.scope = source, scope
        self._nodes: dict[Expression, Node] = {}
        self._columns: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        """Return the node of a column."""
        return self._columns.setdefault(name, Column(name))

    def variable(self, tree: Expression) -> Node:
        """Return the node of a whole variable, which must read the data."""
        if isinstance(tree, Name) and tree.text in self.source:
            return self.column(tree.text)
        node = self.resolve(tree)
        if not node.columns:
            raise self.not_data(tree)
        return node

    def not_data(self, tree: Expression) -> FormulaError:
        """Return the error for an expression that reads no column."""
        for name in names(tree):
            if name.text.split(".")[0] not in _DEFAULTS:
                return self._unknown(name.text)
        return FormulaError("it uses no column of the data")

    def resolve(self, tree: Expression) -> Node:
        """Return the node of any expression."""
        if tree not in self._nodes:
            node = self._resolve(tree)
            if isinstance(node, Apply) and node.tree is None:
                node = replace(node, tree=tree)
            self._nodes[tree] = node
        return self._nodes[tree]

    def _resolve(self, tree: Expression) -> Node:
        match tree:
            case Literal(str(text), _) if len(text) > limits.TEXT:
                raise FormulaError(f"a text is longer than the limit of {limits.TEXT:,} characters")
            case Literal(str(text), _):
                # The data's labels are composed in the same way.
                return Constant(unicodedata.normalize("NFC", text))
            case Literal(value, _):
                return Constant(value)
            case Name():
                if found := self._column_in(tree):
                    node = self.column(found[0])
                    return self._member(node, found[1], None, {}) if found[1] else node
                if tree.quoted:
                    raise self._unknown(tree.text)
                return Constant(self._outside(tree.text, is_called=False))
            case Attribute(owner, path):
                return self._member(self.resolve(owner), path, None, {})
            case Operation("index", args):
                nodes = [self.resolve(arg) for arg in args]
                return _foreign(foreign.INDEX, "[]", nodes, {})
            case Operation("list", args) if self.scope.trusted and any(
                self.resolve(arg).columns for arg in args
            ):
                return _foreign(foreign.as_list, "list", list(map(self.resolve, args)), {})
            case Operation(symbol, args):
                return self._apply(vocabulary.OPERATORS[symbol], args, {})
            case Call(function, args, keywords):
                return self._call(function, args, dict(keywords))

    def _column_in(self, name: Name) -> tuple[str, str] | None:
        """Return the column that starts a name, unless the caller has the whole dotted name."""
        found = column_in(name, self.source)
        if found and found[1] and self.scope.peek(name.text) is not _ABSENT:
            return None
        return found

    def _call(
        self, callee: Expression, args: Sequence[Expression], keywords: dict[str, Expression]
    ) -> Node:
        if isinstance(callee, Attribute):
            return self._member(self.resolve(callee.owner), callee.path, args, keywords)
        if not isinstance(callee, Name) or callee.quoted:
            raise FormulaError("only a function or a method can be called. Is a '*' missing?")
        found = self._column_in(callee)
        if found and found[1] and callee.text not in vocabulary.NAMES:
            return self._member(self.column(found[0]), found[1], args, keywords)
        function = self._outside(callee.text, is_called=True)
        if isinstance(function, Function):
            return self._apply(function, args, keywords)
        if not callable(function):
            raise FormulaError(f"{callee.text!r} is not a function. Is a '*' missing?")
        nodes = {key: self.resolve(value) for key, value in keywords.items()}
        return _foreign(function, callee.text, [self.resolve(arg) for arg in args], nodes)

    def _apply(
        self,
        function: Function,
        args: Sequence[Expression],
        keywords: Mapping[str, Expression],
        owner: Node | None = None,
    ) -> Node:
        resolve = self._factor_if_prefixed if function is vocabulary.NAMES["i"] else self.resolve
        nodes = ([owner] if owner else []) + [resolve(arg) for arg in args]
        named = {key.replace(".", "_"): self.resolve(value) for key, value in keywords.items()}
        if function is vocabulary.IDENTITY and len(nodes) == 1 and not named:
            return nodes[0]
        if function is vocabulary.SQUARE:
            function, nodes = vocabulary.OPERATORS["**"], [*nodes, Constant(2)]
        return Apply(function, tuple(nodes), named)

    def _factor_if_prefixed(self, tree: Expression) -> Node:
        """Resolve an argument of ``i()``, where ``i.g`` means the column ``g`` as a factor."""
        if isinstance(tree, Name) and tree.text.startswith("i.") and tree.text not in self.source:
            name = Name(tree.text.removeprefix("i."))
            return Apply(vocabulary.NAMES["C"], (self.resolve(name),), tree=name)
        return self.resolve(tree)

    def _member(
        self,
        owner: Node,
        path: str,
        args: Sequence[Expression] | None,
        keywords: Mapping[str, Expression],
    ) -> Node:
        _check_public(path)
        known = vocabulary.METHODS.get(path)
        # Only pandas' own astype("category") has the .cat accessor that follows.
        if isinstance(owner, Apply) and owner.function.name == "astype" and path.startswith("cat."):
            owner = _foreign(foreign.Member("astype", True), ".astype", owner.args, owner.keywords)
        if args and len(args) == 1 and not keywords and _is_dict(self.resolve(args[0])):
            known = vocabulary.LOOKUPS.get(path, known)
        # Past a foreign call the owner may be a groupby or the like, whose methods are its own.
        if known and (not self.scope.trusted or (owner.columns and not _ends_in_foreign(owner))):
            return self._apply(known, args or (), keywords, owner)
        given = [*(args or ()), *keywords.values()]
        is_plain = all(isinstance(arg, (Literal, Name)) or _is_negated(arg) for arg in given)
        if not self.scope.trusted and not (path in vocabulary.WHOLE_METHODS and is_plain):
            raise FormulaError(
                f".{path} is not among the methods allowed with env=. Compute it in the data"
            )
        nodes = [owner, *map(self.resolve, args or ())]
        named = {key: self.resolve(value) for key, value in keywords.items()}
        return _foreign(foreign.Member(path, args is not None), f".{path}", nodes, named)

    def _outside(self, text: str, is_called: bool) -> Any:
        """Return what a name that is no column refers to: the caller's, or else ours."""
        root, path = self.scope.split(text)
        theirs, ours = self.scope.peek(root), vocabulary.NAMES.get(text, _ABSENT)
        if isinstance(theirs, ModuleType) and theirs in _LIBRARIES:
            ours = vocabulary.NAMES.get(f"{_LIBRARIES[theirs]}.{path}", _ABSENT)
            if ours is _ABSENT and not self.scope.trusted:
                raise FormulaError(f"{text} is not among the functions allowed with env=")
        if ours is not _ABSENT and (path or not _hides(theirs, is_called)):
            return ours
        if theirs is _ABSENT or root.startswith("__"):
            raise self._unknown_function(text) if is_called else self._unknown(text)
        _check_public(path)
        value = self.scope.get(root)
        for part in path.split(".") if path else ():
            value = operator.attrgetter(part)(value)
            if isinstance(value, ModuleType) and not self.scope.trusted:
                raise FormulaError(f"{text} is not among the functions allowed with env=")
        if any(value is getattr(builtins, name) for name in ("open", "eval", "exec", "__import__")):
            raise self._unknown_function(text)
        return vocabulary.ufunc(value) if isinstance(value, np.ufunc) else value

    def _unknown(self, name: str) -> FormulaError:
        text = f"the data has no column {name!r}. {closest(name, self.source.names)}"
        if self.scope.peek(self.scope.split(name)[0]) is not _ABSENT:
            text += f" Your own {name!r} is not matched to the rows; add it to the data."
        return FormulaError(text.strip())

    def _unknown_function(self, name: str) -> FormulaError:
        if name in vocabulary.UNSUPPORTED:
            return FormulaError(f"{name}() is not supported. {vocabulary.UNSUPPORTED[name]}")
        functions = [key for key, value in vocabulary.NAMES.items() if isinstance(value, Function)]
        near = difflib.get_close_matches(name[:100], functions, n=1, cutoff=_NEAR_SPELLING)
        advice = f"Did you mean {near[0]!r}?" if near else "Your own function can be given in env=."
        return FormulaError(f"{name}() is unknown, or not allowed. {advice}")


def _check_public(path: str) -> None:
    if any(part.startswith("_") for part in path.split(".")):
        raise FormulaError("attributes that start with an underscore are not allowed")


def _hides(theirs: Any, is_called: bool) -> bool:
    """Return whether the caller's object takes the place of our name."""
    if theirs is _ABSENT or isinstance(theirs, (np.ufunc, ModuleType)):
        return False
    if not callable(theirs):
        return not is_called
    return (getattr(theirs, "__module__", None) or "builtins").split(".")[0] not in _STANDARD


def _is_dict(node: Node) -> bool:
    if isinstance(node, Constant):
        return isinstance(node.value, dict)
    return isinstance(node, Apply) and node.function.name == "dict"


def _ends_in_foreign(node: Node) -> bool:
    return isinstance(node, Apply) and node.function.kind is Kind.WHOLE


def _foreign(function: Any, name: str, args: Sequence[Node], keywords: Mapping[str, Node]) -> Node:
    return Apply(Function(name, partial(foreign.call, function), Kind.WHOLE), tuple(args), keywords)


def _is_negated(tree: Expression) -> bool:
    return (
        isinstance(tree, Operation)
        and tree.symbol == "negate"
        and isinstance(tree.args[0], Literal)
    )
