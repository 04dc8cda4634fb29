"""Confidence intervals of the parameters, by any method that a fit has.

The profile of a parameter is the least deviance that the others can reach while it is held at a
value. The interval ends where that has risen by the χ² quantile, times the dispersion (Venzon and
Moolgavkar 1988). The signed root of the rise is nearly linear, so Newton's method is run on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Capability, Deviance, Profile
from regformula.core.fit import Fit
from regformula.core.quantities import Quantities, check_alpha
from regformula.data.values import Array
from regformula.errors import ConvergenceError, Error, choose, listing, warn
from regformula.inference.covariances.bootstrap import percentile_intervals
from regformula.numerics.linear_algebra import complement
from regformula.numerics.newton import Objective, Point, minimise, safe_root

_MOST_STEPS = 200
# A relative step this small is the last. Newton's method leaves about its square as the error.
_CONVERGED = 1e-6
# If even this share of the distance cannot be covered, the profile has left the valid range.
_SHORTEST_STEP = 1e-7
# If the rise is still too small this many standard errors out, the interval has no end.
_UNBOUNDED = 1e6


@dataclass(frozen=True)
class Intervals(Capability):
    """A model's own methods for ``conf_int``, by name: functions of the fit and of alpha."""

    methods: Mapping[str, Callable[[Fit, float], pd.DataFrame]]


def intervals(fit: Fit, alpha: float, method: str) -> pd.DataFrame:
    """Return the lower and upper ends, in the columns 0 and 1."""
    fit.require_covariance("intervals")
    own = fit.find(Intervals) or Intervals({})
    choose("method", method, dict.fromkeys(["auto", "wald", "profile", "percentile", *own.methods]))
    if method in own.methods:
        return own.methods[method](fit, alpha)
    if method == "percentile":
        return pd.DataFrame(percentile_intervals(fit, alpha), fit.names)
    deviance = fit.find(Deviance)
    # The profile of a quadratic is Wald's interval.
    if method == "auto" or (deviance and deviance.is_quadratic):
        return pd.DataFrame(fit.coefficients.intervals(alpha), fit.names)
    if method == "wald":
        tests = fit.coefficients
        symmetric = Quantities(tests.values, tests.errors, tests.df, tests.use_t)
        return pd.DataFrame(symmetric.intervals(alpha), fit.names)
    return pd.DataFrame(_profile_intervals(fit, alpha), fit.names)


def _profile_intervals(fit: Fit, alpha: float) -> Array:
    """Return, for each parameter, where the deviance has risen by the χ² quantile."""
    check_alpha(alpha)
    profile = fit.require(Profile, "profile intervals", 'Use method="wald".')
    check_can_profile(fit)
    objective = profile.objective(fit)
    best = objective(fit.working.coef)
    if best is None:
        raise ConvergenceError("The likelihood is flat at the estimate, so it has no profile.")
    distance = -special.ndtri(alpha / 2) * np.sqrt(fit.scale)
    ends, known = np.full((len(fit.params), 2), np.nan), np.isfinite(fit.params)
    for j in np.flatnonzero(known).tolist() if distance > 0 else ():
        path = _Profile.of(objective, best, fit.gradients[j], fit.scale)
        moves = [path.reach(side * distance) for side in (-1, 1)]
        ends[j] = [profile.moved(fit, j, move) for move in moves]
    warn_of_lost_ends(fit.names[known], ends[known])
    return ends


def check_can_profile(fit: Fit) -> None:
    """Raise if the fit's covariance is one that a profile would ignore."""
    if not fit.covariance.is_own:
        raise Error("Profile intervals need the model's own likelihood and classical covariance.")


def warn_of_lost_ends(names: pd.Index, ends: Array) -> None:
    """Name the parameters whose profiles could not be followed to both ends."""
    if len(lost := names[np.isnan(ends).any(axis=1)]):
        warn(f"The profile of {listing(lost)} leaves the model's valid range, so an end is NaN.")


@dataclass(frozen=True)
class _Profile:
    """The deviance as one coefficient moves along ``path`` and the ``free`` directions adjust."""

    likelihood: Objective
    best: Point
    path: Array
    free: Array
    error: float
    scale: float

    @classmethod
    def of(cls, likelihood: Objective, best: Point, row: Array, scale: float) -> _Profile:
        whitened = row @ best.root
        error = float(np.linalg.norm(whitened))
        free = best.root @ complement(whitened[:, None])
        return cls(likelihood, best, best.root @ whitened / error, free, error, scale)

    def reach(self, distance: float) -> float:
        """Solve for the move at which the signed root of the deviance's rise is ``distance``."""
        # The solution lies between inner and outer. Newton's guess is taken only if it does too.
        inner, outer = 0.0, np.inf * distance
        last, move = 0.0, distance
        others = np.zeros(self.free.shape[1])
        for _ in range(_MOST_STEPS):
            found = self._at(move, others)
            if found is None:
                # The other coefficients are too far from valid ones, so go there in shorter steps.
                if abs(move - last) < _SHORTEST_STEP * abs(distance):
                    break
                move = (last + move) / 2
                continue
            last, (others, rise, slope) = move, found
            height = np.copysign(np.sqrt(max(rise, np.finfo(float).tiny)), distance)
            if abs(height) < abs(distance):
                inner = move
            else:
                outer = move
            guess = move + (distance - height) * 2 * height / (slope or np.nan)
            if abs(guess - move) < _CONVERGED * abs(move):
                return float(guess * self.error)
            if abs(move) > _UNBOUNDED:
                return float(outer)
            is_inside = abs(inner) < guess * np.sign(distance) < min(abs(outer), 4 * abs(move))
            if is_inside:
                move = guess
            elif np.isfinite(outer):
                move = (inner + outer) / 2
            else:
                move *= 2
        return np.nan

    def _at(self, move: float, others: Array) -> tuple[Array, float, float] | None:
        """Return the best other coefficients, the deviance's rise, and its slope in the move."""
        origin, slopes = self.best.coef + move * self.path, {}

        def objective(values: Array) -> Point | None:
            point = self.likelihood(origin + self.free @ values)
            if point is None:
                return None
            slopes[values.tobytes()] = -2 * point.score @ self.path
            information = self.free.T @ point.information @ self.free
            score = point.score @ self.free
            # Far from the estimate, a likelihood need not be concave.
            root = safe_root(score, information, np.inf)
            return Point(values, point.deviance, score, information, root)

        start = objective(others)
        if start is None:
            return None
        point = minimise(objective, start, self.scale)
        if point is None:
            return None
        return point.coef, point.deviance - self.best.deviance, slopes[point.coef.tobytes()]
