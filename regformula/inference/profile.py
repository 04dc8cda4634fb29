"""Profile-likelihood intervals for a GLM."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from regformula.data.values import Array
from regformula.errors import Error, listing, warn
from regformula.inference.fit import Fit, check_alpha
from regformula.numerics.factorization import inverse_root
from regformula.numerics.newton import Likelihood, Point, minimise


def intervals(fit: Fit, alpha: float) -> Array:
    """Return, for each coefficient, where the deviance has risen by the χ² quantile."""
    check_alpha(alpha)
    solution = fit.solution
    if solution.family is None or fit.cov_type != "nonrobust":
        raise Error("Profile intervals need a GLM's own likelihood, with its classical covariance.")
    design, predictor = solution.design, solution.predictor
    if solution.separation:
        design = design.restricted(lambda block: np.isfinite(predictor(block)))
    likelihood = Likelihood(design, solution.family, solution.link, solution.estimator.firth)
    best = likelihood(solution.coef)
    assert best is not None
    distance = -special.ndtri(alpha / 2) * np.sqrt(solution.scale)
    ends = np.full((len(solution.params), 2), np.nan)
    for j in np.flatnonzero(np.isfinite(solution.params)) if distance > 0 else ():
        profile = _Profile.of(likelihood, best, solution.mapping[j], solution.scale)
        ends[j] = [solution.params[j] + profile.reach(side * distance) for side in (-1, 1)]
    if lost := [
        n
        for n, pair, b in zip(fit.names, ends, solution.params, strict=True)
        if np.isfinite(b) and np.isnan(pair).any()
    ]:
        warn(f"The profile of {listing(lost)} leaves the model's valid range, so an end is NaN.")
    return ends


@dataclass(frozen=True)
class _Profile:
    """The deviance as one coefficient moves along ``path`` and the ``free`` directions adjust."""

    likelihood: Likelihood
    best: Point
    path: Array
    free: Array
    error: float
    scale: float

    @classmethod
    def of(cls, likelihood: Likelihood, best: Point, row: Array, scale: float) -> _Profile:
        whitened = row @ best.root
        error = float(np.linalg.norm(whitened))
        free = best.root @ np.linalg.qr(whitened[:, None], mode="complete")[0][:, 1:]
        return cls(likelihood, best, best.root @ whitened / error, free, error, scale)

    def reach(self, distance: float) -> float:
        """Solve for the move at which the signed root of the deviance's rise is ``distance``."""
        inner, outer, last, move = 0.0, np.inf * distance, 0.0, distance
        others = np.zeros(self.free.shape[1])
        for _ in range(200):
            found = self._at(move, others)
            if found is None:
                # The other coefficients are too far from valid ones, so go there in shorter steps.
                if abs(move - last) < 1e-7 * abs(distance):
                    break
                move = (last + move) / 2
                continue
            last, (others, rise, slope) = move, found
            height = np.copysign(np.sqrt(max(rise, 1e-300)), distance)
            inner, outer = (move, outer) if abs(height) < abs(distance) else (inner, move)
            guess = move + (distance - height) * 2 * height / (slope or np.nan)
            if abs(guess - move) < 1e-6 * abs(move):
                return float(guess * self.error)
            if abs(move) > 1e6:
                return float(outer)
            is_inside = abs(inner) < guess * np.sign(distance) < min(abs(outer), 4 * abs(move))
            move = guess if is_inside else (inner + outer) / 2 if np.isfinite(outer) else 2 * move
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
            root = inverse_root(information)
            return (
                None
                if root is None
                else Point(values, point.deviance, point.score @ self.free, information, root)
            )

        start = objective(others)
        if start is None:
            return None
        point = minimise(objective, start, self.scale)
        if point is None:
            return None
        return point.coef, point.deviance - self.best.deviance, slopes[point.coef.tobytes()]
