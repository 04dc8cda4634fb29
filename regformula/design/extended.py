"""Arithmetic with about 28 digits, as pairs of float64 arrays, at the speed of BLAS."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class DoubleDouble:
    """The unevaluated sum ``high + low``."""

    high: Any
    low: Any

    @classmethod
    def of(cls, value: Any) -> DoubleDouble:
        """Return a pair, or a float array as one."""
        if isinstance(value, DoubleDouble):
            return value
        high = np.asarray(value, dtype=float)
        return cls(high, np.zeros_like(high))

    @property
    def T(self) -> DoubleDouble:
        """The transpose."""
        return DoubleDouble(self.high.T, self.low.T)

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __add__(self, other: Any) -> DoubleDouble:
        other = DoubleDouble.of(other)
        total = _two_sum(self.high, other.high)
        return _two_sum(total.high, total.low + (self.low + other.low))

    def __sub__(self, other: Any) -> DoubleDouble:
        return self + -DoubleDouble.of(other)

    def __mul__(self, other: Any) -> DoubleDouble:
        other = DoubleDouble.of(other)
        # Halves of 26 bits multiply without rounding (Dekker).
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        product = self.high * other.high
        error = ((a * c - product) + a * d + b * c) + b * d
        return _two_sum(product, error + (self.high * other.low + self.low * other.high))

    def __matmul__(self, other: Any) -> DoubleDouble:
        """Multiply matrices by cutting them into slices so short that BLAS sums them exactly."""
        other = DoubleDouble.of(other)
        bits = (52 - self.high.shape[1].bit_length()) // 2
        # Moving each inner index's magnitude to the left makes small terms count as small.
        balance = _power_of_two(np.abs(other.high).max(axis=1, initial=0))
        a1, a2, a3 = _slices(self.high * balance, self.low * balance, 1, bits)
        balance[balance == 0] = 1
        right = other.high / balance[:, None]
        b1, b2, b3 = _slices(right, other.low / balance[:, None], 0, bits)
        return _two_sum(a1 @ b1, a1 @ b2) + _two_sum(a2 @ b1, a1 @ b3 + a2 @ (b2 + b3) + a3 @ right)


def _two_sum(a: Any, b: Any) -> DoubleDouble:
    total = a + b
    part = total - a
    return DoubleDouble(total, (a - (total - part)) + (b - part))


def _halves(value: Any) -> tuple[Any, Any]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _power_of_two(size: Any) -> Any:
    """Return the next power of two above each size, or zero for zero."""
    return np.ldexp(np.sign(size), np.frexp(size)[1])


def _slices(high: Any, low: Any, axis: int, bits: int) -> tuple[Any, Any, Any]:
    """Return the first ``bits`` bits, the next, and the rest, on one scale along an axis."""
    anchor = _power_of_two(np.abs(high).max(axis=axis, keepdims=True, initial=0)) * 2.0 ** (
        53 - bits
    )
    first = (high + anchor) - anchor
    rest = high - first
    anchor = anchor * 2.0**-bits
    second = (rest + anchor) - anchor
    return first, second, (rest - second) + low
