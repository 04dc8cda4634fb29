"""The rows that a transform learns from, whether they are in memory or come in chunks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula import limits
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Value, as_factor, as_float, is_temporal
from regformula.errors import DataError
from regformula.expressions.levels import SeenLevels
from regformula.expressions.nodes import Apply, Constant, Function, Node, evaluate


@dataclass(frozen=True)
class Spread:
    """The count, mean, squared deviations and range of some numbers. These merge exactly."""

    count: int
    mean: float
    squares: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> Spread | None:
        """Summarise an array, or return None if it is empty."""
        if not len(values):
            return None
        mean = values.mean()
        deviations = values - mean
        # The second term corrects for the rounding of the mean (Chan, Golub and LeVeque, 1983).
        squares = deviations @ deviations - deviations.sum() ** 2 / len(values)
        return cls(len(values), mean, squares, values.min(), values.max())

    def __add__(self, other: Spread) -> Spread:
        count, gap = self.count + other.count, other.mean - self.mean
        return Spread(
            count,
            self.mean + gap * other.count / count,
            self.squares + other.squares + gap**2 * self.count * other.count / count,
            min(self.low, other.low),
            max(self.high, other.high),
        )

    def sd(self, ddof: float = 1) -> float:
        """Return the standard deviation."""
        return float(np.sqrt(self.squares / (self.count - ddof))) if self.count > ddof else np.nan


@dataclass(frozen=True)
class Sample:
    """An expression together with the rows of the subset. Its gaps are skipped."""

    node: Node
    source: Source
    head: Chunk

    @property
    def first(self) -> Value:
        """The value on some rows, to tell its type."""
        return evaluate(self.node, self.head)

    @property
    def is_temporal(self) -> bool:
        """Whether the values are dates or durations."""
        return is_temporal(self.first)

    def reduce(self, function: Callable[[Value], Any]) -> Any:
        """Merge a function of the value over all chunks."""
        if self.source.in_memory:
            return function(self.first)
        node = self.node
        return self.source.reduce(node.columns, lambda chunk: function(evaluate(node, chunk)))

    def spread(self) -> Spread:
        """Return the mean, variance and range, in one pass."""
        spread: Spread | None = self.reduce(lambda value: Spread.of(present(value)))
        if spread is None:
            raise DataError("every value is missing")
        return spread

    def whole(self, need: str) -> Array:
        """Return all values at once, which only data in memory can."""
        if not self.source.in_memory:
            raise DataError(
                f"{need} needs all rows at once, but the data is read in chunks. "
                "Give the numbers yourself, or load the data into memory"
            )
        values = present(self.first)
        if not len(values):
            raise DataError("every value is missing")
        return values

    def levels(self) -> Array:
        """Return the distinct labels, in the order that a factor would have them."""
        seen: SeenLevels = self.reduce(lambda value: SeenLevels.of(as_factor(value)))
        if len(seen.used) > limits.LEVELS:
            raise DataError(
                f"it has {len(seen.used):,} levels, and the limit is {limits.LEVELS:,}. "
                "If this is an identifier, leave it out"
            )
        return seen.in_order()

    def apply(self, function: Callable[..., Any], *learned: Any) -> Apply:
        """Return the node for ``function(value, *learned)``."""
        named = Function(function.__name__.lstrip("_"), function)
        return Apply(named, (self.node, *map(Constant, learned)))


def present(value: Value) -> Array:
    """Return the numbers of a single column that are not missing."""
    values = as_float(value)
    if values.ndim != 1:
        raise DataError("it needs a single column")
    finite = np.isfinite(values)
    if finite.all():
        return values
    if infinite := int(np.isinf(values).sum()):
        raise DataError(
            f"its input is infinite in {infinite:,} row(s). Leave them out with subset="
        )
    return values[finite]
