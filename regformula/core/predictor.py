"""What a model predicts, as a function of its linear predictors.

Predictions, their intervals, slopes, means and plots need nothing else. Throughout, ``eta`` has a
row for each of K linear predictors and a column for each of n rows of data, and there are M
outcomes: one for a mean, or one for each level of a response that is labels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Stack
from regformula.errors import Error
from regformula.numerics.links import IDENTITY, Link
from regformula.records import record

# Near the fifth root of the machine precision, where a five-point difference is most accurate.
_STEP = 2.0**-10


class Predictor(ABC):
    """The prediction ``link.inverse(index(eta))``.

    Intervals are symmetric on the scale of the index, and so stay within the link's range.
    A subclass must give `index`. Its derivatives are then found by differences, which suits
    linear predictors whose natural unit is about 1, as a logarithm's is, or is in `natural_units`.

    Attributes
    ----------
    link : Link
    outcomes : sequence of labels
        The name of each outcome, if there are several.
    """

    link: Link = IDENTITY
    outcomes: Sequence[Hashable] = ()

    @abstractmethod
    def index(self, eta: Array) -> Array:
        """Return the prediction on the scale of the link, with shape (M, n)."""

    def natural_units(self, eta: Array) -> Array:
        """Return each linear predictor's natural unit in each row, which differences go by."""
        return np.ones(eta.shape)

    def index_gradient(self, eta: Array) -> Array:
        """Return the derivatives of `index` in each linear predictor, with shape (M, K, n)."""
        units = self.natural_units(eta)
        directions = np.eye(len(eta))[:, :, None] * units
        per_unit = np.stack([_derivative(self.index, eta, unit) for unit in directions], axis=1)
        return np.asarray(per_unit / units)

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        """Return how `index_gradient` changes as ``eta`` moves along ``direction``."""
        length = np.abs(direction / self.natural_units(eta)).max(axis=0)
        unit = direction / np.where(length > 0, length, 1)
        return np.asarray(_derivative(self.index_gradient, eta, unit) * length)

    def at_limits(self, eta: Array, working: Working, stack: Stack) -> Array:
        """Return the ``eta`` of some rows as the other methods need it.

        Infinite linear predictors do not tell a prediction that depends on their differences.
        Such a predictor returns finite ones that give the same limit.
        """
        return eta

    def values(self, eta: Array) -> Array:
        """Return the prediction, with shape (M, n). An infinite ``eta`` gives the limit."""
        with np.errstate(all="ignore"):
            return np.asarray(self.link.inverse(self.index(eta)))

    def gradient(self, eta: Array) -> Array:
        """Return the derivatives of `values` in each linear predictor, with shape (M, K, n)."""
        return np.asarray(self.link.slope(self.index(eta))[:, None] * self.index_gradient(eta))

    def curvature(self, eta: Array, direction: Array) -> Array:
        """Return how `gradient` changes as ``eta`` moves along ``direction``, of shape (K, n)."""
        index, gradient = self.index(eta), self.index_gradient(eta)
        index_change = (gradient * direction).sum(axis=1)
        through_link = (self.link.curvature(index) * index_change)[:, None] * gradient
        through_index = self.link.slope(index)[:, None] * self.index_curvature(eta, direction)
        return np.asarray(through_link + through_index)


@dataclass(frozen=True)
class ThroughLink(Predictor):
    """The inverse link of one linear predictor: the first, unless ``position`` says."""

    link: Link = IDENTITY
    position: int = 0

    def index(self, eta: Array) -> Array:
        """Return that linear predictor."""
        return eta[self.position : self.position + 1]

    def index_gradient(self, eta: Array) -> Array:
        """Return 1 for that linear predictor, and 0 for the others."""
        unit = np.eye(1, len(eta), self.position)
        return np.broadcast_to(unit[:, :, None], (1, *eta.shape))

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        """Return 0, since the index is linear."""
        return np.broadcast_to(0.0, (1, *eta.shape))


@record("predictor.none")
@dataclass(frozen=True)
class NoPrediction(Predictor):
    """Stands for a prediction that has no meaning in a model. Any use of it gives the reason."""

    reason: str

    def index(self, eta: Array) -> Array:
        """Refuse."""
        raise Error(self.reason)


def _derivative(function: Callable[[Array], Array], eta: Array, direction: Array) -> Array:
    """Return the five-point central difference of a function along a direction."""
    step = _STEP * direction
    near = function(eta + step) - function(eta - step)
    far = function(eta + 2 * step) - function(eta - 2 * step)
    return np.asarray((8 * near - far) / (12 * _STEP))
