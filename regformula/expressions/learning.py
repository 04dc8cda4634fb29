"""Freeze what an expression learns from the data, so that it means the same on any rows.

``scale(x) * mean(z)`` becomes ``rescale(x, 3.1, 0.8) * 12.5``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.source import Chunk, Source
from regformula.errors import DataError, FormulaError
from regformula.expressions.foreign import Handle, with_column_keys
from regformula.expressions.indicators import split_indicators
from regformula.expressions.nodes import Apply, Column, Constant, Kind, Node, evaluate
from regformula.expressions.operations import ARITHMETIC
from regformula.expressions.transforms import Sample
from regformula.expressions.vocabulary import WHOLE_METHODS

# Row-by-row functions whose later arguments are a set of constants, not one value for each row.
_TAKE_VECTORS = frozenset(["C", "in", "isin", "map", "replace", "str.startswith", "str.endswith"])
_COLLECTIONS = frozenset(["list", "dict", "c", "slice", "seq", ":"])
# The keywords by which a transform may be given its column.
_COLUMN_KEYWORDS = frozenset(["x", "factor_var", "var", "cohort", "period"])

_JOINING = frozenset(["c", "list", "dict", "cbind"])
_VECTORS = (list, tuple, range, np.ndarray, pd.Series, pd.Index)
# How many values as long as one of the caller's vectors may be computed from it.
_STEPS_ON_GIVEN = 20


class Learner:
    """Rewrites nodes so that summaries are constants and transforms know their parameters."""

    def __init__(self, source: Source, head: Chunk) -> None:
        self.source, self.head = source, head
        self._learned: dict[Node, Node] = {}
        self._budget = _Budget()
        self._paid_for: set[Node] = set()

    def learn(self, node: Node) -> Node:
        """Return the frozen form of a node."""
        if isinstance(node, Constant):
            self._budget.allow_for(node.value)
        if not isinstance(node, Apply):
            return node
        if node not in self._learned:
            args = tuple(self.learn(arg) for arg in node.args)
            keywords = {name: self.learn(value) for name, value in node.keywords.items()}
            call = replace(node, args=args, keywords=keywords)
            if any(map(split_indicators, call.children)):
                raise FormulaError("i() must stand as a term, not inside another expression")
            match node.function.kind:
                case Kind.ROW:
                    self._learned[node] = self._row(call)
                case Kind.LEARN:
                    self._learned[node] = self._transform(call)
                case Kind.WHOLE:
                    self._learned[node] = self._foreign(call)
        return self._learned[node]

    def _row(self, node: Apply) -> Node:
        if not node.columns:
            return Constant(self._compute(node))
        if node.function.name in _COLLECTIONS:
            raise FormulaError("a list, c() or a range can hold only constants, not columns")
        for position, child in enumerate(node.children):
            if position > 0 and node.function.name in _TAKE_VECTORS:
                if child.columns:
                    raise FormulaError(f"the options of {node.function.name} must be constants")
            elif isinstance(child, Constant) and _is_vector(child.value):
                raise FormulaError(
                    f"a vector of {len(child.value):,} values from outside the data is not "
                    "matched to the rows. Add it to the data as a column"
                )
        self._compute(node)
        return node

    def _transform(self, node: Apply) -> Node:
        def given(child: Node) -> Any:
            if isinstance(child, Constant):
                return child.value
            return Sample(child, self.source, self.head)

        for name, child in node.keywords.items():
            if child.columns and name not in _COLUMN_KEYWORDS:
                raise FormulaError(f"{name}= must be a constant, but here it reads a column")
        keywords = {name: given(child) for name, child in node.keywords.items()}
        result = node.function.call(*map(given, node.args), **keywords)
        if isinstance(result, Column):
            return result
        if isinstance(result, Apply):
            result = replace(result, tree=node.tree)
            self._pay_for_transform(result)
            return result
        self._budget.spend_constant(result)
        return Constant(result)

    def _foreign(self, node: Apply) -> Node:
        node, name = with_column_keys(node), node.function.name
        if node.columns and not self.source.in_memory:
            raise DataError(
                f"{name}() may look at other rows, so it cannot be computed chunk by chunk. "
                "Store it as a column, or load the data into memory"
            )
        value = self._compute(node)
        if isinstance(value, Handle) and (value.is_constant or not node.columns):
            if name == "[]":
                self._budget.spend_constant(value.content)
            elif name.lstrip(".") not in WHOLE_METHODS:
                self._budget.allow_for(value.content)
            return Constant(value.content)
        return node

    def _compute(self, node: Apply) -> Any:
        """Return a node's value on the first rows, if the budget allows it."""
        self._budget.check_call(node, [evaluate(child, self.head) for child in node.children])
        value = evaluate(node, self.head)
        if node.columns:
            self._budget.spend_columns(value)
        else:
            self._budget.spend_constant(value)
        self._paid_for.add(node)
        return value

    def _pay_for_transform(self, node: Node) -> None:
        """Compute the nodes that a transform made, from the bottom up."""
        if isinstance(node, Constant):
            self._budget.spend_constant(node.value)
        elif isinstance(node, Apply) and node not in self._paid_for:
            for child in node.children:
                self._pay_for_transform(child)
            self._compute(node)


def _is_vector(value: Any) -> bool:
    return isinstance(value, (list, tuple, range, pd.Series, pd.Index, pd.DataFrame)) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


class _Budget:
    """What is left for the rest of a formula.

    Each value costs its size: a constant one unit for each element, and a value that has a row for
    each row of the data `limits.COLUMN_COST` for each column. Functions can outgrow their arguments
    only by joining them, by broadcasting or by indexing, so those sizes are checked before the
    call.
    """

    def __init__(self) -> None:
        self.left = limits.VALUES

    def check_call(self, node: Apply, arguments: Sequence[Any]) -> None:
        """Raise if a call could give more than is left."""
        name = node.function.name
        if not node.columns:
            self._check(_largest_constant(name, arguments))
        elif name in _JOINING:
            self._check(limits.COLUMN_COST * sum(map(_width, arguments)))
        elif name == "[]":
            owner, index = arguments
            if np.ndim(owner) > 1 and isinstance(index, _VECTORS):
                self._check(_size(index) * _width(owner))
        elif name not in ARITHMETIC and node.rowwise:
            # Arithmetic applies a single column to each of several. NumPy would cross their rows.
            pairs = zip(node.children, arguments, strict=True)
            if len({getattr(value, "ndim", 1) for child, value in pairs if child.columns}) > 1:
                raise FormulaError(f"{name}() cannot combine a matrix with a single column")

    def allow_for(self, constant: Any) -> None:
        """Make room for work on a constant that the caller already holds, however long it is."""
        if isinstance(constant, _VECTORS):
            self.left += _STEPS_ON_GIVEN * _size(constant)

    def spend_constant(self, value: Any) -> None:
        """Pay for a value that is the same in every row."""
        self._spend(_size(value))

    def spend_columns(self, value: Any) -> None:
        """Pay for a value that has a row for each row of the data."""
        self._spend(limits.COLUMN_COST * _width(value))

    def _spend(self, cost: int) -> None:
        self._check(cost)
        self.left -= cost

    def _check(self, cost: int) -> None:
        if cost > self.left:
            raise FormulaError(
                f"the formula computes more than the limit of {limits.VALUES:,} constants or "
                f"{limits.VALUES // limits.COLUMN_COST:,} columns. Compute them in the data"
            )


def _largest_constant(name: str, arguments: Sequence[Any]) -> int:
    """Return a bound on the size of a function of constants."""
    if name in _JOINING:
        return sum(map(_size, arguments))
    shapes = [_shape(value) for value in arguments]
    if name == "[]":
        return math.prod(shapes[0][1:]) * _size(arguments[1])
    depth = max(map(len, shapes), default=0)
    padded = [(1,) * (depth - len(shape)) + shape for shape in shapes]
    return math.prod(max(lengths) for lengths in zip(*padded, strict=True))


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, (list, tuple, range)):
        return (len(value), *_shape(value[0])) if len(value) else (0,)
    return np.shape(value) if isinstance(value, _VECTORS) else ()


def _size(value: Any) -> int:
    return math.prod(_shape(value))


def _width(value: Any) -> int:
    return math.prod(value.shape[1:]) if isinstance(value, np.ndarray) else 1
