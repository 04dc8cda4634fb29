"""The derivative of each function that a formula may use, from the derivatives of its operands.

A rule takes a call f(u₁, …, uₘ) and the *changes* duᵢ/dx, and returns Σ ∂f/∂uᵢ · duᵢ/dx.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from regformula.data.source import Chunk
from regformula.data.values import Array, Factor, as_float, is_missing
from regformula.expressions.nodes import Apply, Node, evaluate
from regformula.expressions.operations import TIMES, numbers
from regformula.expressions.smooth_bases import tensor
from regformula.expressions.transforms import orthonormal_slopes

# One number for all rows, one for each row, or a matrix.
Numbers: TypeAlias = Any


@dataclass(frozen=True)
class CallOnRows:
    """A call of a listed function on some rows, as the rules see it."""

    node: Apply
    chunk: Chunk

    @property
    def result(self) -> Numbers:
        """The value of the call."""
        return in_days(evaluate(self.node, self.chunk))

    @property
    def operands(self) -> list[Numbers]:
        """The values of its arguments, as numbers."""
        return [in_days(evaluate(child, self.chunk)) for child in self.node.children]

    def argument(self, position: int) -> Any:
        """Return the value of one argument as it is."""
        return evaluate(self.node.children[position], self.chunk)

    def named(self, values: Sequence[Any], *parameters: str) -> dict[str, Any]:
        """Return one value for each argument, by the name of the parameter that takes it."""
        names = [*parameters[: len(self.node.args)], *self.node.keywords]
        return dict(zip(names, values, strict=True))

    def in_order(self, values: Sequence[Any], *parameters: str) -> list[Any]:
        """Return one value for each parameter, however the arguments were passed."""
        named = self.named(values, *parameters)
        return [named[name] for name in parameters if name in named]

    def nodes(self, *parameters: str) -> list[Node]:
        """Return the expression that each parameter was given."""
        return self.in_order(self.node.children, *parameters)


_Rule: TypeAlias = Callable[[CallOnRows, list[Numbers]], Numbers]


def in_days(value: Any) -> Numbers:
    """Return a value as numbers, with times counted in days."""
    if isinstance(value, (*TIMES, str)) and not isinstance(value, pd.Series):
        value = pd.Series([pd.Timestamp(value) if isinstance(value, str) else value])
        return as_float(value)[0]
    return numbers(value)


def _by_row(*values: Numbers) -> list[Numbers]:
    """Let single columns apply to each column of a matrix, as they do in arithmetic."""
    if any(getattr(value, "ndim", 0) == 2 for value in values):
        return [value[:, None] if np.ndim(value) == 1 else value for value in values]
    return list(values)


def _chain(partial_derivative: Numbers, change: Numbers) -> Numbers:
    """Return ∂f/∂u · du/dx. A u that does not depend on x adds nothing, whatever ∂f/∂u is."""
    if _is(change, 0):
        return 0.0
    if _is(change, 1):
        return partial_derivative
    return (
        change if _is(partial_derivative, 1) else np.multiply(*_by_row(partial_derivative, change))
    )


def _is(value: Numbers, number: float) -> bool:
    """Return whether a value is the same given number in every row, which spares a pass."""
    return isinstance(value, int | float) and value == number


def _total(parts: Sequence[Numbers]) -> Numbers:
    return reduce(np.add, _by_row(*[part for part in parts if not _is(part, 0)] or [0.0]))


def partial_derivatives(name: str, *operands: Numbers) -> tuple[Numbers, ...]:
    """Return the derivative of an elementary function in each of its operands."""
    found = _PARTIALS[name](*operands)
    return found if isinstance(found, tuple) else (found,)


def _from_partials(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    # They are the same whichever variable moves, so the derivatives in several share them.
    memo, key = call.chunk.memo, (call.node, "partial derivatives")
    if key not in memo:
        memo[key] = partial_derivatives(call.node.function.name, *_by_row(*call.operands))
    return _total([_chain(*pair) for pair in zip(memo[key], changes, strict=True)])


def _sum(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    """Add the changes without reading the operands, which may be times."""
    signs = partial_derivatives(call.node.function.name, *changes)
    total, result = _by_row(_total(list(map(_chain, signs, changes))), call.result)
    return np.broadcast_to(total, np.shape(result))


def _product_partials(*factors: Numbers) -> tuple[Numbers, ...]:
    return tuple(math.prod(factors[:i] + factors[i + 1 :]) for i in range(len(factors)))


def _power_partials(base: Numbers, exponent: Numbers) -> tuple[Numbers, Numbers]:
    in_base = np.where(exponent == 0, 0.0, exponent * base ** (exponent - 1))
    in_exponent = np.where((base == 0) & (exponent > 0), 0.0, base**exponent * np.log(base))
    return in_base, in_exponent


def _log(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    x, *base = call.in_order(call.operands, "x", "base")
    dx, *dbase = call.in_order(changes, "x", "base")
    if not base:
        return _chain(1 / x, dx)
    log_base = np.log(base[0])
    return _chain(1 / (x * log_base), dx) - _chain(call.result / (base[0] * log_base), dbase[0])


def _among(result: Numbers, candidates: list[Numbers], changes: list[Numbers]) -> Numbers:
    """Return the change of the candidate that is the result. Tied ones give the mean of the sides.

    On one side of a tie the steepest candidate is the result, and on the other the least steep.
    """
    steepest: Numbers = np.nan
    least_steep: Numbers = np.nan
    for candidate, change in zip(candidates, changes, strict=True):
        chosen = np.where(candidate == result, change, np.nan)
        steepest, least_steep = np.fmax(steepest, chosen), np.fmin(least_steep, chosen)
    return (steepest + least_steep) / 2


def _extreme(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    count = len(call.node.args)
    return _among(call.result, call.operands[:count], changes[:count])


def _clip(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    given = [i for i in range(len(changes)) if call.argument(i) is not None]
    candidates = [numbers(call.argument(i)) for i in given]
    return _among(call.result, candidates, [changes[i] for i in given])


def _choice(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    test, yes, no = call.in_order(call.operands, "test", "yes", "no")
    _, if_yes, if_no = call.in_order(changes, "test", "yes", "no")
    change = np.where(test != 0, if_yes, if_no)
    condition = call.nodes("test", "yes", "no")[0]
    if isinstance(condition, Apply) and condition.function.name in ("<", "<=", ">", ">="):
        sides = [evaluate(side, call.chunk) for side in condition.args]
        if not any(isinstance(side, Factor) for side in sides):
            # Branches that meet at the threshold make a corner, not a jump.
            is_corner = (in_days(sides[0]) == in_days(sides[1])) & (yes == no)
            change = np.where(is_corner, np.add(if_yes, if_no) / 2, change)
    return change


def _fillna(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    return np.where(is_missing(call.argument(0)), changes[1], changes[0])


def _replace(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    before = call.argument(0)
    if isinstance(before, Factor):
        return 0.0
    return np.where(as_float(before) == call.result, changes[0], 0.0)


def _unchanged(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    return changes[0]


def _stack(call: CallOnRows, changes: list[Numbers]) -> Array:
    pairs = zip(changes, call.operands, strict=True)
    return np.column_stack([np.broadcast_to(change, np.shape(value)) for change, value in pairs])


def _column(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    return changes[0][:, call.argument(1)]


def _spline(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    return _chain(call.argument(1).slopes(as_float(call.argument(0))), changes[0])


def _thin_plate(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    points = np.column_stack([as_float(call.argument(i)) for i in range(1, len(changes))])
    moving = [(axis, change) for axis, change in enumerate(changes[1:]) if np.any(change)]
    return _total([0.0, *(_chain(call.argument(0).values(points, i), dx) for i, dx in moving)])


def _tensor(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    operands = list(map(call.argument, range(len(changes))))
    moving = [(i, change) for i, change in enumerate(changes) if np.ndim(change)]
    return _total([0.0, *(tensor(*operands[:i], dx, *operands[i + 1 :]) for i, dx in moving)])


def _orthonormal(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    return _chain(orthonormal_slopes(*map(call.argument, range(3))), changes[0])


def _normal_density(x: Numbers) -> Numbers:
    return np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


def _normal_quantile(call: CallOnRows, changes: list[Numbers]) -> Numbers:
    return _chain(1 / _normal_density(call.result), changes[0])


ROUNDINGS = frozenset(
    "round rint floor ceil trunc truncated // floor_divide astype int float dt.days "
    "read_numbers".split()
)
CHOICES = frozenset(["if", "ifelse", "where"])

# The partial derivatives of each function, in the order of its operands.
_PARTIALS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["+", "add"], lambda *terms: (1.0,) * len(terms)),
    **dict.fromkeys(["-", "subtract"], lambda u, *others: (1.0, *(-1.0 for _ in others))),
    **dict.fromkeys(["*", "multiply"], _product_partials),
    **dict.fromkeys(["/", "divide"], lambda u, v: (1 / v, -u / v**2)),
    **dict.fromkeys(["%", "remainder"], lambda u, v: (1.0, -np.floor(u / v))),
    **dict.fromkeys(["negate", "negative"], lambda u: -1.0),
    **dict.fromkeys(["absolute", "fabs"], np.sign),
    **dict.fromkeys(["deg2rad", "radians"], lambda u: math.pi / 180),
    **dict.fromkeys(["rad2deg", "degrees"], lambda u: 180 / math.pi),
    **dict.fromkeys(["exp", "expm1"], np.exp),
    "**": _power_partials,
    "square": lambda u: 2 * u,
    "reciprocal": lambda u: -1 / u**2,
    "sqrt": lambda u: 0.5 / np.sqrt(u),
    "cbrt": lambda u: 1 / (3 * np.cbrt(u) ** 2),
    "exp2": lambda u: math.log(2) * np.exp2(u),
    "log": lambda u: 1 / u,
    "log2": lambda u: 1 / (math.log(2) * u),
    "log10": lambda u: 1 / (math.log(10) * u),
    "log1p": lambda u: 1 / (1 + u),
    "logaddexp": lambda u, v: (1 / (1 + np.exp(v - u)), 1 / (1 + np.exp(u - v))),
    "hypot": lambda u, v: (u / np.hypot(u, v), v / np.hypot(u, v)),
    "sin": np.cos,
    "cos": lambda u: -np.sin(u),
    "tan": lambda u: 1 / np.cos(u) ** 2,
    "sinh": np.cosh,
    "cosh": np.sinh,
    "tanh": lambda u: 1 / np.cosh(u) ** 2,
    "arcsin": lambda u: 1 / np.sqrt((1 - u) * (1 + u)),
    "arccos": lambda u: -1 / np.sqrt((1 - u) * (1 + u)),
    "arctan": lambda u: 1 / (1 + u**2),
    "arctan2": lambda u, v: (v / (u**2 + v**2), -u / (u**2 + v**2)),
    "arcsinh": lambda u: 1 / np.hypot(u, 1),
    "arccosh": lambda u: 1 / np.sqrt((u - 1) * (u + 1)),
    "arctanh": lambda u: 1 / ((1 - u) * (1 + u)),
    "expit": lambda u: 1 / (2 * np.cosh(u / 2)) ** 2,
    "logit": lambda u: 1 / (u * (1 - u)),
    "ndtr": _normal_density,
    "rescale": lambda u, centre, divisor: (1 / divisor, 0.0, 0.0),
    "dt.total_seconds": lambda u: 24 * 60 * 60.0,
}
RULES: dict[str, _Rule] = {
    **dict.fromkeys(_PARTIALS, _from_partials),
    **dict.fromkeys(["+", "add", "-", "subtract"], _sum),
    **dict.fromkeys(["pmax", "pmin", "maximum", "minimum", "fmax", "fmin"], _extreme),
    **dict.fromkeys(CHOICES, _choice),
    **dict.fromkeys([*ROUNDINGS, "as_float", "array", "asarray"], _unchanged),
    **dict.fromkeys(["as.Date", "Timestamp", "to_datetime"], _unchanged),
    "log": _log,
    "clip": _clip,
    "fillna": _fillna,
    "replace": _replace,
    "cbind": _stack,
    "column": _column,
    "spline": _spline,
    "thin_plate": _thin_plate,
    "tensor": _tensor,
    "orthonormal": _orthonormal,
    "ndtri": _normal_quantile,
}
