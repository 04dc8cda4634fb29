"""Minimise the criterion of a mixed model, which is a deviance, by `numerics.newton`.

The gradient is exact, and the search has three stages:

1. Newton's steps with the average information for the Hessian. That costs little, and is nearly
   exact in large or balanced data. Near the minimum, BFGS corrects it by the last step.
2. If those converge slowly, steps with the Hessian from differences of the gradient. Either stage
   ends only where the gradient vanishes and no direction curves downward.
3. Each small scale that the criterion cannot tell from zero is set to exactly zero.

In few rows there may be several minima, so a vague one is checked from other starts.

References
----------
Gilmour, Thompson and Cullis (1995). Average information REML. Biometrics 51, 1440-1450.
Nocedal and Wright (2006). Numerical Optimization, sections 3.4 and 6.1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.errors import ConvergenceError
from regformula.models.mixed.parameters import Parameters, RelativeCovariance, triangle
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.newton import StoppingRule, iterate, safe_eigenvalues

# The most steps in all.
MAXITER = 150
# The most of them that use the average information.
_CHEAP_STEPS = 25
# The decrement at which the search stops: the squared distance to the minimum, in standard errors.
_TOLERANCE = 5e-12
# The decrement that will do where rounding error stops the progress.
_STALLED = 5e-7
# The same where the criterion is noisy: still within a hundredth of a standard error.
_STALLED_IF_NOISY = 1e-4
# Below this decrement the criterion is nearly quadratic, so that the last step tells its curvature.
_QUADRATIC = 5.0
# A step whose curvature is not within this factor of the information was too long to learn from.
_SECANT_RANGE = 5.0
# The longest step in any direction, in `Parameters.units`.
_TRUST_RADIUS = 1.0
# The step of a difference, in the same units.
_DIFFERENCE = 1e-6
# Curvature below this share of the largest is rounding error: the criterion is flat that way.
_FLAT = 1e-10
# Curvature below this, up or down, changes the criterion by next to nothing.
_SADDLE = 1e-5
# Downward curvature past this share of the largest is more than the error of a difference.
_NO_MINIMUM = 1e-3
# Scales below this are tried at zero.
_SMALL_SCALE = 1e-2
# They stay there if the criterion rises by no more than this share, which is rounding error.
_NO_WORSE = 1e-14
# In up to this many rows, other starts are tried,
_FEW_ROWS = 2_000
# unless each scale is this many standard errors from zero.
_SHARP = 2.5
# The scales of those starts.
_OTHER_STARTS = (0.03, 5.0)
# Minima whose criteria differ by less than this are the same one.
_SAME_MINIMUM = 1e-6
_FAILURE = (
    "The variances did not converge: the gradient of the likelihood is not zero at the best values "
    "found. The random effects may be more than the data can determine, or may fit the response "
    "exactly, as they do if it is constant within groups."
)

# A function's derivatives in each Σ, and in the free parameters.
Slopes: TypeAlias = tuple[list[Array], Array]


class CriterionPoint(ABC):
    """The criterion's ``value`` at some ``parameters``. Derivatives are computed on demand.

    ``noise`` is how much rounding may have changed the value, if that is more than usual.
    """

    parameters: Parameters
    value: float
    noise: float = 0.0

    @abstractmethod
    def derivatives(self) -> Slopes:
        """Return the criterion's derivatives in each Σ, and in the free parameters."""

    @abstractmethod
    def average_information(self) -> Array:
        """Return approximate second derivatives in a step, as if each Σ were linear in it."""

    @cached
    def slopes(self) -> Slopes:
        """The `derivatives`."""
        return self.derivatives()

    @cached
    def information(self) -> Array:
        """The `average_information`."""
        return self.average_information()

    @cached
    def gradient(self) -> Array:
        """The derivatives in a step."""
        return chained(self.parameters, self.slopes)

    @cached
    def second_order_term(self) -> Array:
        """What `information` lacks because each Σ is quadratic in a step."""
        at = self.parameters
        term = np.zeros((at.size, at.size))
        for cov, span, slope in zip(at.covariances, at.spans, self.slopes[0], strict=True):
            term[span, span] = cov.bend(slope)
        return term


P = TypeVar("P", bound=CriterionPoint)
# Of the parameters and a point nearby to start from. It gives None where it cannot be computed.
Criterion = Callable[[Parameters, P | None], P | None]


def lowest_minimum(criterion: Criterion[P], start: Parameters, rows: int, maxiter: int) -> P:
    """Return the minimum. In few rows there may be several, so a vague one is tried again."""
    widths = [len(cov.scales) for cov in start.covariances]
    starts, found = [start], []
    if rows <= _FEW_ROWS:
        starts += [Parameters.start(widths, start.free, scale) for scale in _OTHER_STARTS]
    for parameters in starts:
        point = criterion(parameters, None)
        if point is None:
            continue
        with suppress(ConvergenceError):
            found.append(minimise(criterion, point, maxiter))
            if parameters is start and (len(starts) == 1 or _is_sharp(found[0])):
                break
    if not found:
        raise ConvergenceError(_FAILURE + (" Or raise maxiter." if maxiter < MAXITER else ""))
    lowest = min(point.value for point in found)
    return next(point for point in found if point.value <= lowest + _SAME_MINIMUM)


def _is_sharp(point: CriterionPoint) -> bool:
    """Return whether every scale is well away from zero, in standard errors."""
    curvatures = point.information.diagonal()
    for cov, span in zip(point.parameters.covariances, point.parameters.spans, strict=True):
        rows, columns = triangle(len(cov.scales))
        if (curvatures[span][rows == columns] * cov.scales**2 < 2 * _SHARP**2).any():
            return False
    return True


def minimise(criterion: Criterion[P], point: P, maxiter: int = MAXITER) -> P:
    """Return a local minimum, with the scales that belong at zero exactly there."""
    cheap_steps = min(maxiter, _CHEAP_STEPS)
    best = _by_average_information(criterion, point, cheap_steps)
    if best.decrement > _within_noise(best.point, _TOLERANCE):
        best = _by_differences(criterion, best.point, maxiter - cheap_steps)
    if not best.decrement < _within_noise(best.point, _STALLED):
        raise ConvergenceError(_FAILURE)
    return _onto_boundary(criterion, best.point)


def _within_noise(point: CriterionPoint, decrement: float) -> float:
    """Return a bound on the decrement, raised if the criterion is too noisy to reach it."""
    return float(np.clip(point.noise / 2, decrement, _STALLED_IF_NOISY))


def _stopping_rule(point: CriterionPoint) -> StoppingRule:
    return StoppingRule(_TOLERANCE, _within_noise(point, _STALLED))


def _by_average_information(criterion: Criterion[P], start: P, maxiter: int) -> _Iterate[P]:
    def move(last: _Iterate[P], step: Array) -> _Iterate[P] | None:
        point = criterion(last.point.parameters.moved(step), last.point)
        if point is None:
            return None
        if last.decrement < _QUADRATIC:
            return _Iterate(point, partial(_with_secant, last.point.parameters, last.point.slopes))
        return _Iterate(point, _approximate_hessian)

    first = _Iterate(start, _approximate_hessian)
    return iterate(move, first, _stopping_rule(start), maxiter).point


def _by_differences(criterion: Criterion[P], start: P, maxiter: int) -> _Iterate[P]:
    def move(last: _Iterate[P], step: Array) -> _Iterate[P] | None:
        point = criterion(last.point.parameters.moved(step), last.point)
        return None if point is None else _Iterate(point, last.hessian_at)

    first = _Iterate(start, partial(hessian, criterion))
    return iterate(move, first, _stopping_rule(start), maxiter).point


class _Iterate(Generic[P]):
    """A point with Newton's step there. The Hessian is computed only if the step is asked for."""

    # Noise in the criterion is allowed for by the stopping rule.
    rounding = 0.0

    def __init__(self, point: P, hessian_at: Callable[[P], Array]) -> None:
        self.point, self.deviance, self.hessian_at = point, point.value, hessian_at

    @property
    def step(self) -> Array:
        return self._step_and_decrement[0]

    @property
    def decrement(self) -> float:
        return self._step_and_decrement[1]

    @cached
    def _step_and_decrement(self) -> tuple[Array, float]:
        units = self.point.parameters.units
        downhill = -self.point.gradient * units
        curvature = self.hessian_at(self.point) * units * units[:, None]
        flat = _FLAT * max(curvature.diagonal().max(), 1.0)
        values, vectors, safe_values = safe_eigenvalues(downhill, curvature, _TRUST_RADIUS, flat)
        slopes = downhill @ vectors
        lengths = slopes / safe_values
        decrement = lengths @ slopes / 2
        if values[0] < -max(flat, _SADDLE):
            # At a saddle, such as a variance of zero that should be positive, the slope is no
            # guide. The step follows the downward curvature instead.
            length = max(abs(lengths[0]), min(1 / np.sqrt(-values[0]), _TRUST_RADIUS))
            lengths[0] = np.copysign(length, slopes[0])
            decrement -= values[0] * length**2 / 2
        return vectors @ lengths * units, float(decrement)


def distance_to_minimum(point: CriterionPoint) -> float:
    """Return the length of Newton's step by the average information, in standard errors."""
    return float(np.sqrt(_Iterate(point, _approximate_hessian).decrement))


def _approximate_hessian(point: CriterionPoint) -> Array:
    return np.asarray(point.information + point.second_order_term)


def _with_secant(before: Parameters, slopes: Slopes, point: CriterionPoint) -> Array:
    """Return `_approximate_hessian`, corrected by BFGS to agree with the ``slopes`` of before."""
    at = point.parameters
    pairs = zip(at.covariances, before.covariances, strict=True)
    step = np.concatenate([*(now.step_to(old) for now, old in pairs), before.free - at.free])
    change = chained(at, slopes) - point.gradient
    expected = point.information @ step
    actual, predicted = change @ step, expected @ step
    if not 0 < predicted / _SECANT_RANGE < actual < predicted * _SECANT_RANGE:
        return _approximate_hessian(point)
    correction = np.outer(change, change) / actual - np.outer(expected, expected) / predicted
    return np.asarray(_approximate_hessian(point) + correction)


def _onto_boundary(criterion: Criterion[P], point: P) -> P:
    """Set to zero each small scale that the criterion cannot tell from zero."""
    rounding = max(_NO_WORSE * (abs(point.value) + 1e4), point.noise)
    for term, cov in enumerate(point.parameters.covariances):
        for axis in np.flatnonzero(cov.scales < _SMALL_SCALE)[::-1]:
            scales = cov.scales.copy()
            scales[axis:] = 0.0
            trial = criterion(
                point.parameters.with_covariance(term, RelativeCovariance(cov.axes, scales)), point
            )
            if trial is None or trial.value > point.value + rounding:
                break
            point = trial
    return point


def hessian(criterion: Criterion[P], point: P) -> Array:
    """Return the second derivatives in a step, by forward differences of the gradient."""
    sizes = _DIFFERENCE * point.parameters.units
    gradients = np.array([neighbour(criterion, point, step)[1] for step in np.diag(sizes)])
    differences = (gradients - point.gradient) / sizes[:, None]
    return np.asarray((differences + differences.T) / 2)


def neighbour(criterion: Criterion[P], point: P, step: Array) -> tuple[P, Array]:
    """Return the point after a small step, and the gradient there in the same coordinates."""
    at = point.parameters
    moved = criterion(at.moved(step), point)
    if moved is None:
        raise ConvergenceError("The likelihood cannot be computed around the estimates.")
    roots = [s.root_after(step[span]) for s, span in zip(at.covariances, at.spans, strict=True)]
    return moved, chained(at, moved.slopes, roots)


def chained(at: Parameters, slopes: Slopes, roots: list[Array] | None = None) -> Array:
    """Return the gradient in a step from ``at``: there, or else where each Λ is ``roots``."""
    roots = roots or [cov.root for cov in at.covariances]
    parts = zip(at.covariances, slopes[0], roots, strict=True)
    return np.concatenate([*(s.gradient(slope, root) for s, slope, root in parts), slopes[1]])


def curved_directions(curvature: Array, units: Array) -> Array:
    """Return R with RR' the inverse of a Hessian, leaving out directions in which it is flat."""
    values, vectors = np.linalg.eigh(curvature * units * units[:, None])
    if values[0] < -_NO_MINIMUM * max(values[-1], 1.0):
        raise ConvergenceError(_FAILURE)
    is_curved = values > _SADDLE
    return np.asarray(units[:, None] * vectors[:, is_curved] / np.sqrt(values[is_curved]))


def free_root(curvature: Array, units: Array, variances: int) -> Array:
    """Return R with RR' the free parameters' block in the inverse of a Hessian.

    The first entries are the ``variances``. Only they may be flat: a fixed effect that the data
    say little about has a large standard error, and must not be left out as if it were known.
    """
    first, free = slice(variances), slice(variances, None)
    shared = curvature[free, first] @ curved_directions(curvature[first, first], units[first])
    root = inverse_root(curvature[free, free] - shared @ shared.T)
    if root is None:
        raise ConvergenceError(_FAILURE)
    return root
