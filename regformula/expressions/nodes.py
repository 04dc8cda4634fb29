"""Expressions whose names are resolved: how to evaluate them on a chunk, and how to spell them.

``log(x + 1)`` is ``Apply(log, (Apply(+, (Column("x"), Constant(1))),))``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import TracebackType
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.source import Chunk
from regformula.data.values import Value
from regformula.errors import DataError, Error, FormulaError
from regformula.formula.expressions import Attribute, Call, Expression, Literal, Name, Operation

# How each operator that takes one operand is typed.
_PREFIXES = {"negate": "-", "!": "!", "+": "+"}


class Kind(Enum):
    """Which rows a function looks at."""

    ROW = "each row alone, so it is right on any chunk and on new data"
    LEARN = "all rows once, to return a constant or an expression that works row by row"
    WHOLE = "rows unknown, so it is only ever given whole columns"


@dataclass(frozen=True)
class Function:
    """Something that a formula can call."""

    name: str
    call: Callable[..., Any] = field(compare=False)
    kind: Kind = Kind.ROW
    # What foreign code gets in its place, as in x.apply(np.log).
    native: Any = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Constant:
    """A value that is the same for every row."""

    value: Any
    columns = ()
    rowwise = True


@dataclass(frozen=True, eq=False)
class Column:
    """A column of the data."""

    name: str
    rowwise = True

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that this reads."""
        return (self.name,)


@dataclass(frozen=True, eq=False)
class Apply:
    """A function of other nodes.

    Attributes
    ----------
    suffixes : tuple of str
        For a result with several columns, what ends each one's name.
    bounds : tuple of float, optional
        The range of the first argument outside which the result is an extrapolation.
    tree : Expression, optional
        How the formula wrote it, if it did.
    """

    function: Function
    args: tuple[Node, ...]
    keywords: Mapping[str, Node] = field(default_factory=dict)
    suffixes: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None
    tree: Expression | None = None

    @property
    def children(self) -> tuple[Node, ...]:
        """All arguments."""
        return (*self.args, *self.keywords.values())

    @cached
    def columns(self) -> tuple[str, ...]:
        """The columns that this reads."""
        return tuple(dict.fromkeys(name for child in self.children for name in child.columns))

    @cached
    def rowwise(self) -> bool:
        """Whether each row's value is known to depend on that row alone."""
        return self.function.kind is Kind.ROW and all(child.rowwise for child in self.children)


Node: TypeAlias = Constant | Column | Apply


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and all below it."""
    yield node
    if isinstance(node, Apply):
        for child in node.children:
            yield from walk(child)


def evaluate(node: Node, chunk: Chunk) -> Value:
    """Return a node's value on a chunk, computing it at most once."""
    if isinstance(node, Column):
        return chunk.columns[node.name]
    if isinstance(node, Constant):
        return node.value
    if node not in chunk.memo:
        args = [evaluate(arg, chunk) for arg in node.args]
        keywords = {name: evaluate(value, chunk) for name, value in node.keywords.items()}

        if node.function.kind is Kind.WHOLE:
            args.insert(0, pd.RangeIndex(chunk.size) if chunk.labels is None else chunk.labels)

        def remember(*_: Any) -> None:
            chunk.memo[node, "invalid"] = True

        with np.errstate(all="ignore", invalid="call", call=remember):
            chunk.memo[node] = node.function.call(*args, **keywords)
    return chunk.memo[node]


def went_out_of_domain(node: Node, chunk: Chunk) -> bool:
    """Return whether a NaN in a node's value may come from the likes of log(-1) or 0/0.

    The processor's flag tells these from gaps that are meant, such as the first row of a lag.
    """
    below = list(walk(node))
    says_missing = any(
        isinstance(n, Constant) and isinstance(n.value, float) and np.isnan(n.value) for n in below
    )
    return not says_missing and any((n, "invalid") in chunk.memo for n in below)


class blaming:
    """Turns any failure inside the block into an `Error` that names a term."""

    def __init__(self, label: str) -> None:
        self.label = label

    def __enter__(self) -> None:
        return None

    def __exit__(self, _: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if not isinstance(error, Exception) or isinstance(error, (ImportError, Warning)):
            return
        if getattr(error, "is_located", False):
            return
        kind = type(error) if isinstance(error, Error) else FormulaError
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        located = kind(
            f"In {self.label[:200]}: {text if text.endswith(('.', '?')) else text + '.'}"
        )
        located.is_located = True  # type: ignore[attr-defined]
        raise located from (None if isinstance(error, (DataError, FormulaError)) else error)


def spell_node(node: Node) -> str:
    """Return a node as the formula wrote it, to name it in a table."""
    if isinstance(node, Column):
        return node.name
    if isinstance(node, Apply):
        return spell(node.tree) if node.tree else spell_node(node.args[0])
    return str(node.value)


def spell(tree: Expression) -> str:
    """Return an expression as a user would type it."""
    match tree:
        case Literal(_, text) | Name(text):
            return text
        case Attribute(owner, path):
            return f"{_operand(owner)}.{path}"
        case Call(function, args, keywords):
            named = [f"{keyword}={spell(value)}" for keyword, value in keywords]
            return f"{spell(function)}({', '.join([*map(spell, args), *named])})"
        case Operation(symbol, args):
            return _operation(symbol, args)


def _operation(symbol: str, args: tuple[Expression, ...]) -> str:
    match symbol, args:
        case "list", _:
            return f"[{_listed(args)}]"
        case "dict", _:
            pairs = zip(args[::2], args[1::2], strict=True)
            return "{" + ", ".join(f"{spell(key)}: {spell(value)}" for key, value in pairs) + "}"
        case "index", (owner, index):
            return f"{_operand(owner)}[{spell(index)}]"
        case "if", _:
            return f"ifelse({_listed(args)})"
        case (("slice" | ":"), _):
            return ":".join(map(_operand, args))
        case _, (only,):
            return _PREFIXES[symbol] + _operand(only)
    return f" {symbol} ".join(map(_operand, args))


def _listed(args: Iterable[Expression]) -> str:
    return ", ".join(map(spell, args))


def _operand(tree: Expression) -> str:
    """Return an expression, in brackets if it has a binary operator."""
    is_binary = (
        isinstance(tree, Operation)
        and len(tree.args) > 1
        and tree.symbol not in ("list", "dict", "index", "if")
    )
    return f"({spell(tree)})" if is_binary else spell(tree)
