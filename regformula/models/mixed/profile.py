"""Profile-likelihood intervals for standard deviations and correlations.

The profile of a quantity ψ at a value is the least deviance among all parameters that give ψ that
value. The interval ends where the profile has risen by the χ²₁ quantile, or where ψ's range does.

No constraint has to be solved for ψ. Whatever minimises the deviance plus K(ψ − t)² has the least
deviance for its own ψ, so it lies exactly on the profile. The search is over the target t.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import numpy as np

from regformula.data.values import Array
from regformula.errors import ConvergenceError
from regformula.models.mixed.optimiser import (
    Criterion,
    CriterionPoint,
    P,
    Slopes,
    chained,
    minimise,
)
from regformula.models.mixed.parameters import Parameters

# K makes staying at the estimate cost this many times the rise sought, so ψ ends near its target.
_STIFFNESS = 25.0
# The relative accuracy of the distance from the estimate to an end.
_ACCURACY = 1e-7
# The most times that the distance is doubled in search of an end.
_DOUBLINGS = 40


def interval(criterion: Criterion[P], best: P, quantity: Quantity, rise: float) -> Array:
    """Return the ends of a quantity's interval: NaN where the profile cannot be followed."""
    ends = np.full(2, np.nan)
    for side, bound in enumerate((-1.0, 1.0) if quantity.is_correlation else (0.0, np.inf)):
        try:
            ends[side] = _end(criterion, best, quantity, rise, bound)
        except ConvergenceError:
            continue
    return ends


@dataclass(frozen=True, eq=False)
class Quantity:
    """The variance of a combination of a term's effects, or with two of them their correlation.

    Without a ``term`` it is σ². If the model ``has_sigma``, log σ is its first free parameter.
    A variance function may report σ where it is exp(``origin`` γ) times that, with γ the last.
    """

    term: int | None
    combinations: Array
    has_sigma: bool
    origin: float = 0.0

    @property
    def is_correlation(self) -> bool:
        """Whether it is a correlation."""
        return len(self.combinations) == 2

    def at(self, parameters: Parameters) -> tuple[float, list[Array], Array]:
        """Return ψ, and its derivatives in each Σ and in the free parameters."""
        slopes = [np.zeros(cov.axes.shape) for cov in parameters.covariances]
        in_free = np.zeros(len(parameters.free))
        scale = np.exp(2 * parameters.free[0]) if self.has_sigma else 1.0
        value = scale
        if self.term is not None:
            # For the combinations C, their relative covariance is CΣC' = (CΛ)(CΛ)'.
            roots = self.combinations @ parameters.covariances[self.term].root
            if self.is_correlation:
                deviations = np.linalg.norm(roots, axis=1)
                rho = roots[0] @ roots[1] / deviations.prod()
                standardised = self.combinations / deviations[:, None]
                in_entries = np.array([[-rho, 1], [1, -rho]]) / 2
                slopes[self.term] = standardised.T @ in_entries @ standardised
                return float(rho), slopes, in_free
            slopes[self.term] = scale * self.combinations.T @ self.combinations
            value = scale * (roots[0] @ roots[0])
        if self.term is None and self.origin:
            value *= np.exp(2 * self.origin * parameters.free[-1])
            in_free[-1] = 2 * self.origin * value
        if self.has_sigma:
            in_free[0] = 2 * value
        return float(value), slopes, in_free


class _Penalised(CriterionPoint, Generic[P]):
    """The deviance plus K(ψ − t)²."""

    def __init__(self, inner: P, quantity: Quantity, target: float, stiffness: float) -> None:
        self.inner, self.parameters, self._stiffness = inner, inner.parameters, stiffness
        self.reached, self._in_covariances, self._in_free = quantity.at(inner.parameters)
        self.value = inner.value + stiffness * (self.reached - target) ** 2
        self.noise = inner.noise
        self._penalty_slope = 2 * stiffness * (self.reached - target)

    def derivatives(self) -> Slopes:
        in_covariances, in_free = self.inner.slopes
        pairs = zip(in_covariances, self._in_covariances, strict=True)
        slopes = [slope + self._penalty_slope * own for slope, own in pairs]
        return slopes, in_free + self._penalty_slope * self._in_free

    def average_information(self) -> Array:
        gradient = chained(self.parameters, (self._in_covariances, self._in_free))
        of_penalty = 2 * self._stiffness * np.outer(gradient, gradient)
        return np.asarray(self.inner.information + of_penalty)


def _end(criterion: Criterion[P], best: P, quantity: Quantity, rise: float, bound: float) -> float:
    """Return where the profile has risen enough on the way to a bound of ψ's range."""
    from scipy.optimize import brentq

    estimate = quantity.at(best.parameters)[0]
    room, direction = abs(bound - estimate), 1.0 if bound > 0 else -1.0
    step = _first_step(best.parameters, quantity)
    if room < _ACCURACY * step:
        return bound
    # The points found on the profile and their ψ, by the target's distance from the estimate.
    found = {0.0: (best, estimate)}

    def excess(distance: float) -> float:
        """Return how far the root of the rise is past that sought: nearly linear in ψ."""
        if distance not in found:
            target = estimate + direction * distance
            stiffness = _STIFFNESS * rise / min(distance, room) ** 2
            start = found[min(found, key=lambda other: abs(other - distance))][0]
            penalised = _penalised_minimum(criterion, start, quantity, target, stiffness)
            found[distance] = penalised.inner, penalised.reached
        return float(np.sqrt(max(found[distance][0].value - best.value, 0)) - np.sqrt(rise))

    # Double the distance until the end is bracketed, or ψ has reached its bound.
    inside, outside = 0.0, min(step, room / 2)
    for _ in range(_DOUBLINGS):
        if excess(outside) > 0:
            distance = brentq(excess, inside, outside, xtol=_ACCURACY * outside)
            excess(distance)
            return found[distance][1]
        if abs(found[outside][1] - bound) < _ACCURACY * room:
            break
        inside, outside = outside, 2 * outside
    return bound


def _first_step(parameters: Parameters, quantity: Quantity) -> float:
    """Return a modest change of ψ."""
    estimate = quantity.at(parameters)[0]
    if quantity.is_correlation:
        nearest = 1 - abs(estimate)
        return nearest / 4 if nearest > _ACCURACY**2 else 0.05
    widths = [len(cov.scales) for cov in parameters.covariances]
    small = quantity.at(Parameters.start(widths, parameters.free, scale=0.05))[0]
    return estimate / 4 if estimate > _ACCURACY * small else small


def _penalised_minimum(
    criterion: Criterion[P], start: P, quantity: Quantity, target: float, stiffness: float
) -> _Penalised[P]:
    def penalised(parameters: Parameters, near: _Penalised[P] | None) -> _Penalised[P] | None:
        inner = criterion(parameters, None if near is None else near.inner)
        return None if inner is None else _Penalised(inner, quantity, target, stiffness)

    return minimise(penalised, _Penalised(start, quantity, target, stiffness))
