"""Newton's method for the criterion of a mixed model, which is −2 times a log-likelihood.

The gradient is exact. The second derivatives are at first the average information, which costs
little and is nearly exact in large or balanced data. If that converges slowly, they are taken from
differences of the gradient. The iteration ends only where the gradient vanishes and no direction
curves downward.

References
----------
Gilmour, Thompson and Cullis (1995). Average information REML. Biometrics 51, 1440-1450.
Nocedal and Wright (2006). Numerical Optimization, sections 3.4 and 6.1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias, TypeVar

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.errors import ConvergenceError
from regformula.models.mixed.parameters import Parameters, RelativeCovariance, triangle
from regformula.numerics.factorization import inverse_root

# Newton's decrement g'H⁻¹g is twice the squared distance to the optimum, in standard errors.
_CONVERGED = 1e-11
# Below this decrement, rounding may hide whether the criterion falls, and a stalled search is done.
_CLOSE = 1e-6
# The same where the criterion is noisy: still within a hundredth of a standard error.
_ROUGHLY_CLOSE = 2e-4
# Below this one the criterion is nearly quadratic, so that the last step tells its curvature.
_QUADRATIC = 10.0
# Curvature below this share of the largest is rounding error: the criterion is flat that way.
_FLAT = 1e-10
# The step of a difference, in `Parameters.units`.
_DIFFERENCE = 1e-6
# Curvature below this, up or down, changes the criterion by next to nothing.
_SADDLE = 1e-5
# Downward curvature past this share of the largest is more than the error of a difference.
_NO_MINIMUM = 1e-3
# The longest step in any direction, in `Parameters.units`.
_LONGEST = 1.0
# A step whose curvature is not within this factor of the information was too long to learn from.
_SECANT_RANGE = 5.0
# Scales below this are tried at zero, and stay if the criterion rises by no more than rounding.
_SMALL_SCALE, _NO_WORSE = 1e-2, 1e-14
# In up to so many rows, other starts are tried unless each scale is so many errors from zero.
_FEW_ROWS, _SHARP, _OTHER_STARTS = 2_000, 2.5, (0.03, 5.0)
_FAILURE = (
    "The variances did not converge: the gradient of the likelihood is not zero at the best values "
    "found. The random effects may be more than the data can determine, or may fit the response "
    "exactly, as they do if it is constant within groups."
)
MAXITER, _CHEAP_STEPS, _HALVINGS = 150, 25, 30

# A function's derivatives in each Σ, and in the free parameters.
Slopes: TypeAlias = tuple[list[Array], Array]


class Point(ABC):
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
    def bend(self) -> Array:
        """What `information` lacks because each Σ is quadratic in a step."""
        at = self.parameters
        bend = np.zeros((at.size, at.size))
        for cov, span, slope in zip(at.covariances, at.spans, self.slopes[0], strict=True):
            bend[span, span] = cov.bend(slope)
        return bend


P = TypeVar("P", bound=Point)
# Of the parameters and a point nearby to start from. It gives None where it cannot be computed.
Criterion = Callable[[Parameters, P | None], P | None]


def chained(at: Parameters, slopes: Slopes, roots: list[Array] | None = None) -> Array:
    """Return the gradient in a step from ``at``: there, or else where each Λ is ``roots``."""
    roots = roots or [cov.root for cov in at.covariances]
    parts = zip(at.covariances, slopes[0], roots, strict=True)
    return np.concatenate([*(s.gradient(slope, root) for s, slope, root in parts), slopes[1]])


def neighbour(criterion: Criterion[P], point: P, step: Array) -> tuple[P, Array]:
    """Return the point after a small step, and the gradient there in the same coordinates."""
    at = point.parameters
    moved = criterion(at.moved(step), point)
    if moved is None:
        raise ConvergenceError("The likelihood cannot be computed around the estimates.")
    roots = [s.root_after(step[span]) for s, span in zip(at.covariances, at.spans, strict=True)]
    return moved, chained(at, moved.slopes, roots)


def hessian(criterion: Criterion[P], point: P) -> Array:
    """Return the second derivatives in a step, by forward differences of the gradient."""
    sizes = _DIFFERENCE * point.parameters.units
    gradients = np.array([neighbour(criterion, point, step)[1] for step in np.diag(sizes)])
    differences = (gradients - point.gradient) / sizes[:, None]
    return np.asarray((differences + differences.T) / 2)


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
    say little about has a large error, and must not be left out as if it were known.
    """
    first, free = slice(variances), slice(variances, None)
    shared = curvature[free, first] @ curved_directions(curvature[first, first], units[first])
    root = inverse_root(curvature[free, free] - shared @ shared.T)
    if root is None:
        raise ConvergenceError(_FAILURE)
    return root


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
    return next(point for point in found if point.value <= lowest + _CLOSE)


def _is_sharp(point: Point) -> bool:
    """Return whether every scale is well away from zero, in standard errors."""
    curvatures = point.information.diagonal()
    for cov, span in zip(point.parameters.covariances, point.parameters.spans, strict=True):
        rows, columns = triangle(len(cov.scales))
        if (curvatures[span][rows == columns] * cov.scales**2 < 2 * _SHARP**2).any():
            return False
    return True


def minimise(criterion: Criterion[P], point: P, maxiter: int = MAXITER) -> P:
    """Return a local minimum, with the scales that belong at zero exactly there."""
    point, decrement = _descend(criterion, point, min(maxiter, _CHEAP_STEPS), exact=False)
    if decrement > np.clip(point.noise, _CONVERGED, _ROUGHLY_CLOSE):
        point, decrement = _descend(criterion, point, maxiter - _CHEAP_STEPS, exact=True)
    if not decrement < np.clip(point.noise, _CLOSE, _ROUGHLY_CLOSE):
        raise ConvergenceError(_FAILURE)
    return _onto_boundary(criterion, point)


def _descend(criterion: Criterion[P], point: P, steps_left: int, exact: bool) -> tuple[P, float]:
    """Take Newton's steps while they help. Return the last point, and its decrement."""
    previous, decrement = None, np.inf
    while True:
        if exact:
            curvature = hessian(criterion, point)
        elif previous is not None and decrement < _QUADRATIC:
            curvature = _with_secant(point, *previous) + point.bend
        else:
            curvature = point.information + point.bend
        step, decrement = _newton_step(point, curvature)
        if decrement <= _CONVERGED or steps_left <= 0:
            return point, decrement
        better = _search(criterion, point, step, decrement)
        if better is None:
            return point, decrement
        previous, point = (point.parameters, point.slopes), better
        steps_left -= 1


def _with_secant(point: Point, before: Parameters, slopes: Slopes) -> Array:
    """Return the information, corrected by BFGS to agree with the slopes at earlier parameters."""
    at, information = point.parameters, point.information
    pairs = zip(at.covariances, before.covariances, strict=True)
    step = np.concatenate([*(now.step_to(old) for now, old in pairs), before.free - at.free])
    change = chained(at, slopes) - point.gradient
    expected = information @ step
    actual, predicted = change @ step, expected @ step
    if not 0 < predicted / _SECANT_RANGE < actual < predicted * _SECANT_RANGE:
        return information
    correction = np.outer(change, change) / actual - np.outer(expected, expected) / predicted
    return np.asarray(information + correction)


def _newton_step(point: Point, curvature: Array) -> tuple[Array, float]:
    """Return a step downhill, and the decrement. Downward curvature is followed, not climbed."""
    units = point.parameters.units
    values, vectors = np.linalg.eigh(curvature * units * units[:, None])
    slopes = (point.gradient * units) @ vectors
    flat = _FLAT * max(values[-1], 1.0)
    lengths = np.abs(slopes) / np.maximum(np.abs(values), flat)
    decrement = float(lengths @ np.abs(slopes))
    if values[0] < -max(flat, _SADDLE):
        # At a saddle, such as a variance of zero that should be positive, the slope is no guide.
        lengths[0] = max(lengths[0], min(1 / np.sqrt(-values[0]), _LONGEST))
        decrement -= values[0] * lengths[0] ** 2
    step = vectors @ -np.copysign(np.minimum(lengths, _LONGEST), slopes)
    return step * units, decrement


def _search(criterion: Criterion[P], point: P, step: Array, decrement: float) -> P | None:
    """Halve a step until the criterion falls or, where rounding hides that, the gradient does."""
    is_close = decrement < max(_CLOSE, point.noise)
    for _ in range(2 if is_close else _HALVINGS):
        trial = criterion(point.parameters.moved(step), point)
        if trial is not None and (
            trial.value < point.value
            or (is_close and decrement_at(trial) < decrement_at(point) / 2)
        ):
            return trial
        step = step / 2
    return None


def decrement_at(point: Point) -> float:
    """Return Newton's decrement under the average information."""
    return _newton_step(point, point.information + point.bend)[1]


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
