"""One allowance for everything that a formula computes, so that a short one cannot fill memory.

Each value costs its size: a constant one unit for each element, and a value that has a row for each
row of the data `limits.COLUMN_COST` for each column. Functions can outgrow their arguments only by
joining them, by broadcasting or by indexing, so those sizes are checked before the call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.errors import FormulaError
from regformula.expressions.nodes import Apply
from regformula.expressions.operations import ARITHMETIC

_JOINING = frozenset(["c", "list", "dict", "cbind"])
_VECTORS = (list, tuple, range, np.ndarray, pd.Series, pd.Index)
# How many values as long as one of the caller's vectors may be computed from it.
_STEPS_ON_GIVEN = 20


class Budget:
    """What is left for the rest of a formula."""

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
