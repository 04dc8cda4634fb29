"""Summaries of a column, and the numeric transforms that learn them: scaling and polynomials.

A transform is handed a `Sample`, from which it learns alike in memory and in chunks.

``poly(x, d)`` is p₁ … p_d, the polynomials that are orthonormal over the sample. With u = x − mean,

    p₀ = 1 / c₀,    cₖ pₖ = (u − aₖ) pₖ₋₁ − cₖ₋₁ pₖ₋₂,

where the shift aₖ = Σ u pₖ₋₁² and the norm cₖ makes Σ pₖ² = 1. Each degree takes one pass over the
rows (Kennedy and Gentle, Statistical Computing, 1980, pp. 343–344, as in R).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Value, as_factor, as_float, is_temporal
from regformula.errors import DataError, FormulaError
from regformula.expressions.levels import SeenLevels
from regformula.expressions.nodes import Apply, Constant, Function, Node, evaluate
from regformula.expressions.operations import OPERATORS, column_of, stack, whole_number
from regformula.records import named

POWER = Function("**", OPERATORS["**"])
PRODUCT = Function("*", OPERATORS["*"])
STACK = Function("cbind", stack)
COLUMN = Function("column", column_of)

# A norm this small beside the range of x is rounding error: the polynomials have run out.
_NO_NORM = 1e-9

_SUMMARIES: dict[str, Callable[[Spread, float], float]] = {
    "mean": lambda s, _: s.mean,
    "sum": lambda s, _: s.mean * s.count,
    "min": lambda s, _: s.low,
    "max": lambda s, _: s.high,
    "count": lambda s, _: s.count,
    "sd": lambda s, ddof: s.sd(ddof),
    "var": lambda s, ddof: s.sd(ddof) ** 2,
}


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


def summary(name: str, x: Any, *, ddof: float = 1, **skipping: Any) -> Any:
    """Return the mean or the like of a column, or of a vector of constants. Gaps are skipped."""
    if unknown := skipping.keys() - {"na_rm", "skipna", "axis"}:
        raise FormulaError(f"{name}() has no argument {min(unknown)!r}")
    spread = x.spread() if isinstance(x, Sample) else Spread.of(present(np.ravel(x)))
    if spread is None:
        raise DataError("every value is missing")
    value = _SUMMARIES[name](spread, ddof)
    return _in_units_of(x, value) if name in ("mean", "min", "max") else value


def _in_units_of(x: Any, value: Any) -> Any:
    """Return a number of days as a time, if that is what the column holds."""
    if not isinstance(x, Sample) or not x.is_temporal or np.ndim(value):
        return value
    days = pd.Timedelta(days=value).round("us")
    if x.first.dtype.kind == "m":
        return days
    return pd.Timestamp(0, tz="UTC" if x.first.dt.tz else None) + days


def extent(*args: Any) -> list[Any]:
    """Return R's ``range`` of a column, or Python's of whole numbers."""
    if len(args) == 1 and isinstance(args[0], Sample):
        return [summary("min", args[0]), summary("max", args[0])]
    numbers = range(*args)
    whole_number(len(numbers), "a sequence's length", 0, limits.SEQUENCE)
    return list(numbers)


def quantile(
    x: Any,
    q: Any = None,
    *,
    probs: Any = None,
    na_rm: bool = True,
    q_default: Any = 0.5,
    of: int = 1,
) -> Any:
    """Return quantiles by linear interpolation, the default of R, NumPy and pandas."""
    values = x.whole("A median or quantile") if isinstance(x, Sample) else present(np.ravel(x))
    wanted = next(given for given in (probs, q, q_default) if given is not None)
    return _in_units_of(x, np.quantile(values, np.divide(wanted, of)))


@named("transform.rescale")
def _rescale(value: Value, centre: float, divisor: float) -> Array:
    return (as_float(value) - centre) / divisor


def _rescaled(x: Sample, centre: float, divisor: float) -> Node:
    if not divisor > 0:
        raise DataError("a constant column cannot be scaled. Remove it from the formula")
    return x.apply(_rescale, float(centre), float(divisor))


def center(x: Sample) -> Node:
    """Return patsy's ``center()``."""
    return _rescaled(x, x.spread().mean, 1)


def standardize(x: Sample, center: bool = True, rescale: bool = True, ddof: float = 0) -> Node:
    """Return patsy's ``standardize()``, which divides by n."""
    spread = x.spread()
    return _rescaled(x, spread.mean if center else 0, spread.sd(ddof) if rescale else 1)


def scale(x: Sample, center: Any = True, scale: Any = True) -> Node:
    """Return R's ``scale()``, which divides by the root mean square about the centre, on n - 1."""
    spread = x.spread()
    centre = spread.mean if center is True else float(center)
    if scale is True:
        squares = spread.squares + spread.count * (spread.mean - centre) ** 2
        scale = math.sqrt(squares / max(spread.count - 1, 1))
    return _rescaled(x, centre, 1 if scale is False else scale)


def poly(*args: Any, degree: Any = None, raw: bool = False, deg: Any = None) -> Node:
    """Return R's ``poly()`` of one variable or several: orthonormal, or raw powers."""
    degree = deg if degree is None else degree
    match args:
        case (Sample(node=Apply(function, parts)) as matrix, *others) if function == STACK:
            args = (*(replace(matrix, node=part) for part in parts), *others)
    variables = [arg for arg in args if isinstance(arg, Sample)]
    rest = args[len(variables) :]
    if not variables or len(rest) + (degree is not None) > 1:
        raise FormulaError("write poly(x, 2), poly(x, 2, raw=TRUE) or poly(x, z, degree=2)")
    if degree is None:
        degree = rest[0] if rest else 1
    degree = whole_number(degree, "the degree", 1, limits.DEGREE)
    if math.comb(degree + len(variables), degree) > limits.COLUMNS:
        raise FormulaError(f"it has more than the limit of {limits.COLUMNS:,} columns")
    bases = [_powers(x, degree) if raw else _learn_orthonormal(x, degree) for x in variables]
    exponents = _exponents(len(variables), degree)
    columns = []
    for powers in exponents:
        parts = tuple(basis[k - 1] for basis, k in zip(bases, powers, strict=True) if k)
        columns.append(parts[0] if len(parts) == 1 else Apply(PRODUCT, parts))
    suffixes = tuple(f"[{'.'.join(map(str, powers))}]" for powers in exponents)
    return Apply(STACK, tuple(columns), suffixes=suffixes)


def _powers(x: Sample, degree: int) -> list[Node]:
    return [Apply(POWER, (x.node, Constant(k))) for k in range(1, degree + 1)]


def _exponents(variables: int, degree: int) -> list[tuple[int, ...]]:
    """Return the powers of each product up to a total degree, the first varying fastest."""
    exponents = []
    for total in range(1, degree + 1):
        for chosen in itertools.combinations_with_replacement(range(variables), total):
            exponents.append(tuple(chosen.count(i) for i in range(variables)))
    return sorted(exponents, key=lambda powers: powers[::-1])


def _learn_orthonormal(x: Sample, degree: int) -> list[Node]:
    """Learn the shift and the norm of each step of the recurrence."""
    spread = x.spread()
    centre, steps = spread.mean, [(0.0, math.sqrt(spread.count))]
    shift = 0.0
    for k in range(degree):
        squares, moment = x.reduce(partial(_next_norm, centre, [*steps, (shift, 1.0)]))
        if not math.sqrt(squares) > _NO_NORM * (spread.high - spread.low):
            raise DataError(f"degree {degree} needs more than the {k + 1} distinct value(s) it has")
        steps.append((shift, math.sqrt(squares)))
        shift = moment / squares
    matrix = x.apply(_orthonormal, centre, steps)
    return [Apply(COLUMN, (matrix, Constant(k))) for k in range(degree)]


def _next_norm(
    centre: float, steps: list[tuple[float, float]], value: Value
) -> tuple[float, float]:
    """Return Σ p² and Σ u p² of the last polynomial, before it is normalised."""
    x = present(value)
    squared = _orthonormal(x, centre, steps)[:, -1] ** 2
    return float(squared.sum()), float(squared @ (x - centre))


@named("transform.orthonormal")
def _orthonormal(value: Value, centre: float, steps: list[tuple[float, float]]) -> Array:
    u = as_float(value) - centre
    columns = np.empty((len(u), len(steps) - 1), order="F")
    previous: Array | float = 0.0
    current: Array | float = 1 / steps[0][1]
    for k, ((_, last_norm), (shift, norm)) in enumerate(itertools.pairwise(steps)):
        columns[:, k] = ((u - shift) * current - last_norm * previous) / norm
        previous, current = current, columns[:, k]
    return columns


def orthonormal_slopes(value: Value, centre: float, steps: list[tuple[float, float]]) -> Array:
    """Return the polynomials' derivatives, by cₖ pₖ′ = pₖ₋₁ + (u − aₖ) pₖ₋₁′ − cₖ₋₁ pₖ₋₂′."""
    u = as_float(value) - centre
    lower = [1 / steps[0][1], *_orthonormal(value, centre, steps).T]
    slopes = [np.zeros(len(u)), np.zeros(len(u))]
    for k, ((_, last_norm), (shift, norm)) in enumerate(itertools.pairwise(steps)):
        slopes.append((lower[k] + (u - shift) * slopes[-1] - last_norm * slopes[-2]) / norm)
    return np.column_stack(slopes[2:])
