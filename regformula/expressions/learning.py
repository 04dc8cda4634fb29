"""Freeze what an expression learns from the data, so that it means the same on any rows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.source import Chunk, Source
from regformula.errors import DataError, FormulaError
from regformula.expressions.foreign import Handle
from regformula.expressions.nodes import Apply, Column, Constant, Function, Kind, Node, evaluate
from regformula.expressions.sample import Sample

# Row-by-row functions whose later arguments are a set of constants, not one value for each row.
_TAKE_VECTORS = frozenset(["C", "in", "isin", "map", "replace", "str.startswith", "str.endswith"])


class Learner:
    """Rewrites nodes so that summaries are constants and transforms know their parameters."""

    def __init__(self, source: Source, head: Chunk) -> None:
        self.source, self.head = source, head
        self._learned: dict[Node, Node] = {}

    def learn(self, node: Node) -> Node:
        """Return the frozen form of a node."""
        if not isinstance(node, Apply):
            return node
        if node not in self._learned:
            keywords = {name: self.learn(value) for name, value in node.keywords.items()}
            below = replace(node, args=tuple(map(self.learn, node.args)), keywords=keywords)
            self._learned[node] = _STEPS[node.function.kind](self, below)
        return self._learned[node]

    def _row(self, node: Apply) -> Node:
        if not node.columns:
            return Constant(evaluate(node, Chunk({}, 0)))
        if node.function.name in ("list", "dict", "c", "slice", "seq", ":"):
            raise FormulaError("a list, c() or a range can hold only constants, not columns")
        for i, child in enumerate(node.children):
            is_free = i and node.function.name in _TAKE_VECTORS
            if isinstance(child, Constant) and not is_free and _is_vector(child.value):
                raise FormulaError(
                    f"a vector of {len(child.value):,} values from outside the data is not "
                    "matched to the rows. Add it to the data as a column"
                )
            if is_free and child.columns:
                raise FormulaError(f"the options of {node.function.name} must be constants")
        return node

    def _transform(self, node: Apply) -> Node:
        def given(child: Node) -> Any:
            if isinstance(child, Constant):
                return child.value
            return Sample(child, self.source, self.head)

        if named := [k for k, child in node.keywords.items() if child.columns and k != "x"]:
            raise FormulaError(f"{named[0]}= must be a constant, but here it reads a column")
        keywords = {name: given(child) for name, child in node.keywords.items()}
        result = node.function.call(*map(given, node.args), **keywords)
        return result if isinstance(result, (Apply, Column)) else Constant(result)

    def _foreign(self, node: Apply) -> Node:
        keyed: dict[Any, Node] = {**dict(enumerate(node.args)), **node.keywords}
        is_column = tuple(key for key, child in keyed.items() if child.columns)
        name = node.function.name
        node = replace(
            node, function=Function(name, partial(node.function.call, is_column), Kind.WHOLE)
        )
        if node.columns and not self.source.in_memory:
            raise DataError(
                f"{name}() may look at other rows, so it cannot be computed chunk by chunk. "
                "Store it as a column, or load the data into memory"
            )
        value = evaluate(node, self.head)
        if isinstance(value, Handle) and (value.is_constant or not node.columns):
            return Constant(value.content)
        return node


_STEPS = {Kind.ROW: Learner._row, Kind.LEARN: Learner._transform, Kind.WHOLE: Learner._foreign}


def _is_vector(value: Any) -> bool:
    return isinstance(value, (list, tuple, range, pd.Series, pd.Index, pd.DataFrame)) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )
