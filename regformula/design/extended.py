"""Arithmetic with about 28 digits, as pairs of float64 arrays, at the speed of BLAS.

The rounding error of a sum or a product of two floats is itself a float, and can be computed
(Dekker 1971, "A floating-point technique for extending the available precision"). A matrix product
is instead cut into slices whose entries have so few bits, on one scale, that BLAS makes no rounding
error at all (Ozaki, Ogita, Oishi and Rump 2012, "Error-free transformations of matrix
multiplication by using fast routines of matrix multiplication and its applications").
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from regformula.data.values import Array


@dataclass(frozen=True, eq=False)
class DoubleDouble:
    """The unevaluated sum ``high + low``."""

    high: Any
    low: Any

    @classmethod
    def of(cls, value: DoubleDouble | ArrayLike) -> DoubleDouble:
        """Return a pair, or a float array as one."""
        if isinstance(value, DoubleDouble):
            return value
        high = np.asarray(value, dtype=float)
        return cls(high, np.zeros_like(high))

    @classmethod
    def difference(cls, first: Any, second: Any) -> DoubleDouble:
        """Return the exact difference of two floats, or of arrays of them."""
        return _two_sum(np.asarray(first, dtype=float), -second)

    @property
    def T(self) -> DoubleDouble:
        """The transpose."""
        return DoubleDouble(self.high.T, self.low.T)

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __add__(self, other: DoubleDouble | ArrayLike) -> DoubleDouble:
        other = DoubleDouble.of(other)
        total = _two_sum(self.high, other.high)
        return _two_sum(total.high, total.low + (self.low + other.low))

    def __sub__(self, other: DoubleDouble | ArrayLike) -> DoubleDouble:
        return self + -DoubleDouble.of(other)

    def __mul__(self, other: DoubleDouble | ArrayLike) -> DoubleDouble:
        other = DoubleDouble.of(other)
        # Halves of 26 bits multiply without rounding (Dekker).
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        product = self.high * other.high
        error = ((a * c - product) + a * d + b * c) + b * d
        return _two_sum(product, error + (self.high * other.low + self.low * other.high))

    def __matmul__(self, other: DoubleDouble | ArrayLike) -> DoubleDouble:
        """Multiply matrices by cutting them into slices so short that BLAS sums them exactly."""
        other = DoubleDouble.of(other)
        bits = _exact_bits(self.high.shape[1])
        # Moving each inner index's magnitude to the left makes small terms count as small.
        balance = _power_of_two(np.abs(other.high).max(axis=1, initial=0))
        a1, a2, a3 = _slices(self.high * balance, self.low * balance, 1, bits)
        balance[balance == 0] = 1
        right = other.high / balance[:, None]
        b1, b2, b3 = _slices(right, other.low / balance[:, None], 0, bits)
        return _two_sum(a1 @ b1, a1 @ b2) + _two_sum(a2 @ b1, a1 @ b3 + a2 @ (b2 + b3) + a3 @ right)

    def combine(self, rows: DoubleDouble) -> DoubleDouble:
        """Return this vector times a matrix, to about 23 digits of the largest term.

        With one exact slice where ``@`` has two, it takes a fifth of the time.
        """
        shift = 2.0 ** (53 - _exact_bits(len(self.high)))
        scales = _power_of_two(np.abs(self.high))
        reach = np.maximum(rows.high.max(axis=1), -rows.high.min(axis=1))
        largest = _power_of_two((scales * reach).max())
        # Each row is cut where its products with the weight fall on the scale of the largest term.
        is_large = scales * reach * shift > largest * 2.0**-53
        anchors = np.divide(largest * shift, scales, out=np.zeros(len(scales)), where=is_large)
        weights = np.where(is_large, _leading(self.high, scales * shift), 0.0)
        leading = _leading(rows.high, anchors[:, None])
        exact = np.dot(weights, leading)
        leading -= rows.high
        rest = np.dot((self.high - weights) + self.low, rows.high) - np.dot(weights, leading)
        return _two_sum(exact, rest + np.dot(self.high, rows.low))


def _exact_bits(terms: int) -> int:
    """Return how many bits two factors may each have, if a sum of such products is to be exact."""
    return (52 - terms.bit_length()) // 2


def _leading(values: Array, anchor: Array) -> Array:
    """Round values to the last bit of an anchor, which is a larger power of two."""
    rounded = values + anchor
    rounded -= anchor
    return rounded


def _two_sum(a: Array, b: Array) -> DoubleDouble:
    total = a + b
    part = total - a
    return DoubleDouble(total, (a - (total - part)) + (b - part))


def _halves(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _power_of_two(size: Any) -> Any:
    """Return the next power of two above each size, or zero for zero."""
    return np.ldexp(np.sign(size), np.frexp(size)[1])


def _slices(high: Array, low: Array, axis: int, bits: int) -> tuple[Array, Array, Array]:
    """Return the first ``bits`` bits, the next, and the rest, on one scale along an axis."""
    largest = np.abs(high).max(axis=axis, keepdims=True, initial=0)
    anchor = _power_of_two(largest) * 2.0 ** (53 - bits)
    first = _leading(high, anchor)
    rest = high - first
    second = _leading(rest, anchor * 2.0**-bits)
    return first, second, (rest - second) + low
