"""Functions of the coefficients, with their first derivatives, and arithmetic that keeps both.

A slope, a mean or a ratio of two is a function q(θ). Its standard error needs the gradient of q,
and `regformula.inference.estimability` needs its derivatives along the directions that the data
leave free. Both follow the chain rule, so both are carried through every step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array


@dataclass(frozen=True, eq=False)
class Linearised:
    """Some quantities, one in each row of every array.

    Attributes
    ----------
    values : ndarray
    gradients : ndarray
        Their derivatives in the working coefficients θ.
    drifts : ndarray
        Their derivatives along the free directions.
    drift_sizes : ndarray
        The sum of the absolute terms of each drift, which tells whether they have cancelled.
    """

    values: Array
    gradients: Array
    drifts: Array
    drift_sizes: Array

    @classmethod
    def join(cls, parts: Sequence[Linearised]) -> Linearised:
        """Return the quantities of several, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.gradients for part in parts]),
            np.concatenate([part.drifts for part in parts]),
            np.concatenate([part.drift_sizes for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> Linearised:
        return Linearised(
            self.values[rows], self.gradients[rows], self.drifts[rows], self.drift_sizes[rows]
        )

    def __add__(self, other: Linearised) -> Linearised:
        return Linearised(
            self.values + other.values,
            self.gradients + other.gradients,
            self.drifts + other.drifts,
            self.drift_sizes + other.drift_sizes,
        )

    def __sub__(self, other: Linearised) -> Linearised:
        with np.errstate(invalid="ignore"):
            return self + other.scaled(-1.0)

    def scaled(self, factor: float) -> Linearised:
        """Return the quantities times a known number."""
        return self.mapped(factor * self.values, np.full(len(self), factor))

    def mapped(self, values: Array, slopes: Array) -> Linearised:
        """Return a function of each quantity, given its values and its derivatives."""
        slopes = slopes[:, None]
        return Linearised(
            values, slopes * self.gradients, slopes * self.drifts, np.abs(slopes) * self.drift_sizes
        )

    def times(self, other: Linearised) -> Linearised:
        """Return the product of each quantity with the other's, by the product rule."""
        product = self.values * other.values
        return self.mapped(product, other.values) + other.mapped(np.zeros(len(self)), self.values)

    def combined(self, weights: Array, values: Array | None = None) -> Linearised:
        """Return a weighted sum for each row of ``weights``.

        With ``values``, return instead the functions that have those values and derivatives.
        """
        if values is None:
            # A quantity that is NaN spoils only the sums that use it.
            values = (weights * np.where(weights == 0, 0.0, self.values)).sum(axis=1)
        return Linearised(
            values,
            weights @ np.nan_to_num(self.gradients),
            weights @ np.nan_to_num(self.drifts),
            np.abs(weights) @ np.nan_to_num(self.drift_sizes),
        )
