"""The profiles of a curve's parameters: their intervals, and their curvature at the estimate.

Let S(v) be the least sum of squares while one parameter is held at v. The interval ends where
τ = √(S(v) − S_min) / σ reaches the quantile of t, so a straight line gets its exact interval (Bates
and Watts 1988, "Nonlinear Regression Analysis", section 6.1).

The profile is traced outwards in short steps, each from the solution before it. A leap, as
`inference.intervals` takes on a likelihood, could cross a pole of the curve into another valley.

Near the estimate, τ ≈ δ / (1 + cδ) / SE at a distance δ. With d the profile's direction and J the
weighted Jacobian, the curvature is c = −½ ∂ log |Jd| / ∂δ (the marginal curvature of Clarke 1987,
JASA 82, 844). This form is exact if the curve is linear in the parameter's reciprocal, as it nearly
is for a plateau that the data do not reach. It needs no search, and gives the default intervals.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.inference.intervals import check_can_profile, warn_of_lost_ends
from regformula.models.nonlinear.curve import Curve
from regformula.models.nonlinear.search import Linearisation, SumOfSquares

# A step is halved if it raises τ by more than this, and doubled if by less than half of this.
_LARGEST_RISE = 1.5
# The profile has levelled off, and the interval has no end, if a long step closes less than this
# share of the gap between τ and the quantile.
_LEVEL = 0.1
# The accuracy of an end, as a share of the last step.
_ACCURACY = 1e-8
# If τ misses the quantile by this at an end, it has jumped there, and the profile was lost.
_JUMP = 1e-3
# The most steps towards one end.
_MOST_STEPS = 100
# The step of the differences that give a curvature, in standard errors.
_DIFFERENCE = 1e-5
# A parameter whose standard error is below this share of its estimate gets no curvature: its skew
# is negligible, and the differences would be rounding error.
_PRECISE = 1e-6


def curvatures(curve: Curve, fit: Fit) -> Array:
    """Return each parameter's c, which is 0 if the curve is linear in all."""
    working = fit.working
    c = np.zeros(len(working.coef))
    se = np.sqrt(working.scale * working.bread.diagonal())
    for k in np.flatnonzero(se > _PRECISE * np.abs(working.coef)).tolist():
        step = _DIFFERENCE * se[k] * working.bread[k] / working.bread[k, k]
        planes = (Linearisation.at(curve, fit.design, working.coef + s) for s in (-step, step))
        before, after = (np.linalg.norm(plane.jacobian @ step) for plane in planes)
        c[k] = np.log(before / after) / (4 * step[k])
    # Beside the edge of the curve's valid range there is no difference to take.
    return np.asarray(working.gradients @ np.nan_to_num(c))


def profile_intervals(
    curve: Curve, theta: Array, lower: Array, upper: Array, fit: Fit, alpha: float
) -> pd.DataFrame:
    """Return the profile intervals around the estimate ``theta``, cut off at the bounds."""
    critical = float(fit.coefficients.critical(alpha).max())
    check_can_profile(fit)
    problem = SumOfSquares.of(curve, fit.design, lower, upper)
    ends, has_se = np.full((len(theta), 2), np.nan), fit.bse > 0
    for k in np.flatnonzero(has_se).tolist():
        profile = _ProfileTrace(problem, k, fit.statistic("ssr"), fit.scale)
        ends[k] = [profile.end(theta, side * fit.bse[k], critical) for side in (-1, 1)]
    warn_of_lost_ends(fit.names[has_se], ends[has_se])
    return pd.DataFrame(ends, fit.names)


@dataclass(frozen=True, eq=False)
class _ProfileTrace:
    """τ as a function of the parameter at the position ``held``."""

    problem: SumOfSquares
    held: int
    least_ssr: float
    scale: float

    def end(self, estimate: Array, standard_error: float, critical: float) -> float:
        """Return where τ reaches ``critical``, on the side that ``standard_error``'s sign gives."""
        from scipy.optimize import brentq

        k, theta, tau, step = self.held, estimate, 0.0, standard_error / 2
        low, high = self.problem.lower[k], self.problem.upper[k]
        bound = float(high if step > 0 else low)
        for _ in range(_MOST_STEPS):
            value = float(np.clip(theta[k] + step, low, high))
            next_theta, next_tau = self._at(value, theta)
            if next_tau > tau + _LARGEST_RISE:
                step /= 2
                continue
            if next_tau >= critical:
                break
            is_far = abs(step) > critical * abs(standard_error)
            if value == bound or (is_far and abs(next_tau - tau) < _LEVEL * (critical - next_tau)):
                return bound
            if next_tau < tau + _LARGEST_RISE / 2:
                step *= 2
            theta, tau = next_theta, next_tau
        else:
            return np.nan

        def excess(at: float) -> float:
            return (tau if at == theta[k] else self._at(at, theta)[1]) - critical

        end = float(brentq(excess, theta[k], value, xtol=_ACCURACY * abs(step)))
        return end if abs(excess(end)) < _JUMP else np.nan

    def _at(self, value: float, start: Array) -> tuple[Array, float]:
        """Return the best parameters with the held one fixed at a value, and τ there."""
        problem, k = self.problem, self.held
        others = replace(
            problem,
            curve=problem.curve.holding({problem.curve.parameters[k]: value}),
            lower=np.delete(problem.lower, k),
            upper=np.delete(problem.upper, k),
        )
        point = others.lowest_from(np.delete(start, k))
        tau = np.sqrt(max(point.ssr - self.least_ssr, 0) / self.scale)
        return np.insert(point.theta, k, value), float(tau)
