"""Standard distributions, by the logarithms of their densities and tails.

They are the errors of censored models, and their distribution functions are the inverse links of
binary ones. In logarithms, a row far out in a tail keeps its pull where its probability underflows.
Each has a density f, an upper tail S and a lower tail F = 1 − S:

    normal          f = φ(z)
    logistic        S = 1 / (1 + e^z)
    extreme value   S = exp(−e^z), the distribution of the logarithm of an exponential
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import special

from regformula.data.values import Array
from regformula.records import record

# A logarithm, and its first two derivatives.
Terms: TypeAlias = tuple[Array, Array, Array]

# The constant of the normal's log density.
_LOG_ROOT_TWO_PI = float(np.log(2 * np.pi) / 2)
# Below this z, the extreme value's F is e^z to the last digit.
_FAR_BELOW = -40.0
# Above this z, its F is 1 to the last digit.
_FAR_ABOVE = 6.5


def normal_density(z: Array | float) -> Array:
    """Return φ(z)."""
    return np.asarray(np.exp(-np.square(z) / 2) / np.sqrt(2 * np.pi))


class ErrorDistribution(ABC):
    """A distribution on the whole line."""

    @abstractmethod
    def density(self, z: Array) -> Terms:
        """Return log f and its derivatives."""

    @abstractmethod
    def upper_tail(self, z: Array) -> Terms:
        """Return log S and its derivatives."""

    def lower_tail(self, z: Array) -> Terms:
        """Return log F and its derivatives, here by symmetry."""
        value, slope, curvature = self.upper_tail(-z)
        return value, -slope, curvature

    @abstractmethod
    def quantile(self, p: Array) -> Array:
        """Return the z at which F = p."""

    @abstractmethod
    def log_mean_exp(self, scale: Array) -> Array:
        """Return log E exp(scale Z)."""


@record("errors.normal")
@dataclass(frozen=True)
class Normal(ErrorDistribution):
    """The standard normal."""

    def density(self, z: Array) -> Terms:
        """Return log f and its derivatives."""
        return -0.5 * z**2 - _LOG_ROOT_TWO_PI, -z, np.full(z.shape, -1.0)

    def upper_tail(self, z: Array) -> Terms:
        """Return log S and its derivatives."""
        value = special.log_ndtr(-z)
        hazard = np.exp(-0.5 * z**2 - _LOG_ROOT_TWO_PI - value)
        return value, -hazard, hazard * (z - hazard)

    def quantile(self, p: Array) -> Array:
        """Return the z at which F = p."""
        return np.asarray(special.ndtri(p))

    def log_mean_exp(self, scale: Array) -> Array:
        """Return log E exp(scale Z)."""
        return np.asarray(scale**2 / 2)


@record("errors.logistic")
@dataclass(frozen=True)
class Logistic(ErrorDistribution):
    """The standard logistic, whose density is F S."""

    def density(self, z: Array) -> Terms:
        """Return log f and its derivatives."""
        value, slope, curvature = self.upper_tail(z)
        return z + 2 * value, 1 + 2 * slope, 2 * curvature

    def upper_tail(self, z: Array) -> Terms:
        """Return log S and its derivatives."""
        small = np.exp(-np.abs(z))
        value = -np.maximum(z, 0) - np.log1p(small)
        return value, np.expm1(value), -small / (1 + small) ** 2

    def quantile(self, p: Array) -> Array:
        """Return the z at which F = p."""
        return np.asarray(special.logit(p))

    def log_mean_exp(self, scale: Array) -> Array:
        """Return log E exp(scale Z), which is infinite from a scale of 1."""
        return np.where(scale < 1, -np.log(np.abs(np.sinc(scale))), np.inf)


@record("errors.extreme-value")
@dataclass(frozen=True)
class ExtremeValue(ErrorDistribution):
    """The smallest extreme value."""

    def density(self, z: Array) -> Terms:
        """Return log f and its derivatives."""
        hazard = np.exp(z)
        return z - hazard, 1 - hazard, -hazard

    def upper_tail(self, z: Array) -> Terms:
        """Return log S and its derivatives."""
        value = -np.exp(z)
        return value, value, value

    def lower_tail(self, z: Array) -> Terms:
        """Return log F and its derivatives."""
        hazard = np.exp(np.clip(z, _FAR_BELOW, _FAR_ABOVE))
        value = np.where(z < _FAR_BELOW, z, np.log(-np.expm1(-hazard)))
        slope = hazard / np.expm1(hazard)
        return value, slope, slope * (1 - slope - hazard)

    def quantile(self, p: Array) -> Array:
        """Return the z at which F = p."""
        return np.asarray(np.log(-np.log1p(-p)))

    def log_mean_exp(self, scale: Array) -> Array:
        """Return log E exp(scale Z)."""
        return np.asarray(special.gammaln(1 + scale))
