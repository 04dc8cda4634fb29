"""How an expression moves with one variable: smoothly, in steps, or in a way that cannot be told.

The derivative of f(u₁, …, uₘ) in the variable x is Σ ∂f/∂uᵢ · duᵢ/dx, with each ∂f/∂uᵢ from
`chain_rules`. This is the forward mode of automatic differentiation.

- A *step*, such as ``x > 0`` or ``floor(x)``, is held fixed, so no jump enters a derivative.
- Rounding that changes no fitted value, such as ``round(k)`` of whole numbers, is the identity.
- At a corner, such as ``pmax(x, 0)`` at 0, the derivative is the mean of the two sides.
- Times count in days.

A function that is not listed, such as the caller's own, is differentiated from its values.
The central difference D(h) = (f(x + h) − f(x − h)) / 2h is taken at ever shorter steps h. A row's
derivative is accepted when two successive D agree, and the bend f(x + h) − 2 f(x) + f(x − h) has
shrunk with h. Across a jump neither happens, since D grows as 1/h and the bend stays, so a jump is
never mistaken for a slope. At a corner both happen, and D is the mean of the two sides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from regformula.data.source import Chunk
from regformula.data.values import Array, Factor, as_float
from regformula.expressions.chain_rules import (
    CHOICES,
    ROUNDINGS,
    RULES,
    CallOnRows,
    Numbers,
    in_days,
)
from regformula.expressions.nodes import Apply, Column, Constant, Kind, Node, evaluate

_STEPS = frozenset(["sign", "heaviside", "cut_into", "pandas_bins", "level_numbers", "map"])
# These recode a count as a dummy if they leave two values, as t %% 2 and pmin(visits, 1) do.
_RECODINGS = frozenset(["%", "remainder", "pmin", "pmax", "minimum", "maximum", "clip"])
# Relative to the spread of x. About the cube root of the machine precision, where a central
# difference is most accurate.
_FIRST_STEP = 2.0**-17
# Each step is so many times shorter than the one before.
_SHRINK = 8
# Steps shrink to 1e-28 of the spread, for the logarithm of a column that spans many magnitudes.
_ATTEMPTS = 26
# The shorter step's error is 1/64 of the disagreement, so the derivative has eight good digits.
_AGREEMENT = 2.0**-21
# The rounding error of a function's value: 16 units in the last place.
_ROUNDING = 2.0**-48
# A step straddles a corner in a row or two. If more turn flat, the function rounds its result.
_MOST_TURNING_FLAT = 0.01


class Variation(IntEnum):
    """How an expression depends on a variable. A sum varies as the greatest of its parts."""

    NONE = 0
    STEPS = 1
    SMOOTH = 2
    UNKNOWN = 3


@dataclass(frozen=True, eq=False)
class Differentiator:
    """Differentiates learned expressions in one variable.

    Attributes
    ----------
    variable : Column or Apply
        A column of the data, or a step that is treated as if it were one.
    fitted : Chunk
        The fitted rows, which tell whether a rounding does anything.
    """

    variable: Column | Apply
    fitted: Chunk
    _variations: dict[Node, Variation] = field(default_factory=dict)

    def is_variable(self, node: Node) -> bool:
        """Return whether a node is the variable itself."""
        if isinstance(node, Column) and isinstance(self.variable, Column):
            return node.name == self.variable.name
        return node is self.variable

    def variation(self, node: Node) -> Variation:
        """Return how a node depends on the variable."""
        if self.is_variable(node):
            return Variation.SMOOTH
        if not isinstance(node, Apply) or self.variable.columns[0] not in node.columns:
            return Variation.NONE
        if node not in self._variations:
            self._variations[node] = self._variation_of_call(node)
        return self._variations[node]

    def steps(self, node: Node) -> Iterator[Apply]:
        """Yield the outermost steps through which a node depends on the variable."""
        if not isinstance(node, Apply) or self.variation(node) is Variation.NONE:
            return
        if self._is_step(node):
            yield node
        else:
            for child in node.children:
                yield from self.steps(child)

    def derivative(self, node: Node, chunk: Chunk) -> Numbers:
        """Return the derivative in each row, of a node whose variation is not unknown.

        It is infinite where there is none, as for ``sqrt(x)`` at 0. It is NaN where the chain rule
        gives ∞ × 0 and cannot tell, as for ``sqrt(pmax(x, 0))`` below 0.
        """
        if self.is_variable(node):
            return 1.0
        if not isinstance(node, Apply) or self.variation(node) is not Variation.SMOOTH:
            return 0.0
        # The columns of a basis are separate nodes, which share the derivative of the whole.
        if (key := (self.variable, node)) not in chunk.memo:
            changes = [self.derivative(child, chunk) for child in node.children]
            with np.errstate(all="ignore"):
                chunk.memo[key] = RULES[node.function.name](CallOnRows(node, chunk), changes)
        return chunk.memo[key]

    def _variation_of_call(self, node: Apply) -> Variation:
        inner = max(map(self.variation, node.children))
        if inner is Variation.NONE:
            return inner
        if inner is Variation.STEPS or self._is_step(node):
            return Variation.STEPS
        if not node.rowwise or node.function.name not in RULES or restores_sign(node):
            return Variation.UNKNOWN
        return inner

    def _is_step(self, node: Apply) -> bool:
        """Return whether a call is constant between jumps, in every column that it reads."""
        name = node.function.name
        value = evaluate(node, self.fitted)
        if isinstance(value, Factor):
            return True
        if node.function.kind is Kind.WHOLE:
            return False
        if name in ROUNDINGS:
            return not self._changes_nothing(node)
        if name in CHOICES:
            return all(
                map(self._is_flat, CallOnRows(node, self.fitted).nodes("test", "yes", "no")[1:])
            )
        if name in _RECODINGS:
            return len(node.columns) == 1 and is_two_valued(as_float(value))
        if name == "replace":
            return not np.any(RULES[name](CallOnRows(node, self.fitted), [1.0]))
        if name == "spline":
            return bool(evaluate(node.args[1], self.fitted).degree == 0)
        return name in _STEPS or (name.startswith(("dt.", "str.")) and name not in RULES)

    def _is_flat(self, node: Node) -> bool:
        return isinstance(node, Constant) or (isinstance(node, Apply) and self._is_step(node))

    def _changes_nothing(self, node: Apply) -> bool:
        before = evaluate(node.children[0], self.fitted)
        if isinstance(before, Factor) or any(child.columns for child in node.children[1:]):
            return False
        after = as_float(evaluate(node, self.fitted))
        return np.array_equal(in_days(before), after, equal_nan=True)


def is_two_valued(x: Array) -> bool:
    """Return whether numbers have exactly two distinct values, besides gaps."""
    first = x[:8]
    if len(set(first[~np.isnan(first)].tolist())) > 2:
        return False
    low, high = np.nanmin(x), np.nanmax(x)
    return bool(low < high and not ((x > low) & (x < high)).any())


def restores_sign(node: Apply) -> bool:
    """Return whether a node is a product such as ``sign(x) * log1p(abs(x))``.

    It may be smooth at 0, where holding the sign fixed would give it a slope of 0.
    """
    if node.function.name not in ("*", "multiply"):
        return False
    signs = [arg for arg in node.args if isinstance(arg, Apply) and arg.function.name == "sign"]
    others = {name for arg in node.args if arg not in signs for name in arg.columns}
    return any(others.intersection(sign.columns) for sign in signs)


class _Difference(NamedTuple):
    slope: Array
    bend: Array
    width: Array


def verified_slopes(function: Callable[[Array], Array], x: Array, spread: float) -> Array:
    """Return the derivative of a row-by-row function at each x, or NaN where it is not smooth.

    ``spread`` is the scale on which x varies, such as its standard deviation.
    """
    with np.errstate(all="ignore"):
        middle = function(x)
        noise = _ROUNDING * (np.abs(middle) + np.nanstd(middle))
        # Beside a large x, a step must still span many representable numbers.
        step = _FIRST_STEP * np.maximum(spread or 1.0, _FIRST_STEP * np.abs(x))
        first = coarse = _difference(function, x, middle, step)
        slopes = np.full(len(x), np.nan)
        is_open = ~np.isnan(x)
        for _ in range(_ATTEMPTS):
            step = step / _SHRINK
            fine = _difference(function, x, middle, step)
            allowed = _AGREEMENT * np.abs(fine.slope) + noise / fine.width
            agrees = np.abs(fine.slope - coarse.slope) <= allowed
            is_continuous = (
                fine.bend
                <= coarse.bend * 2 / _SHRINK + noise + _AGREEMENT * fine.width * np.abs(fine.slope)
            )
            has_settled = is_open & agrees & is_continuous & np.isfinite(allowed)
            slopes[has_settled] = fine.slope[has_settled]
            is_open &= ~has_settled
            if not is_open.any():
                break
            coarse = fine
        turned_flat = (slopes == 0) & (np.abs(first.slope) * first.width > _SHRINK * noise)
    if np.count_nonzero(turned_flat) > 2 + _MOST_TURNING_FLAT * len(x):
        slopes[turned_flat] = np.nan
    return slopes


def _difference(
    function: Callable[[Array], Array], x: Array, middle: Array, step: Array
) -> _Difference:
    below, above = x - step, x + step
    low, high = function(below), function(above)
    # The distance between the rounded points, which is not quite twice the step.
    width = above - below
    return _Difference((high - low) / width, np.abs(high - 2 * middle + low), width)
