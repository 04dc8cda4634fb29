"""Adaptive Gauss-Hermite quadrature, for a model with one effect for each level.

With a single scale θ, the likelihood is a product of integrals, one for each level. Let D(u) be
the level's penalised deviance, û its mode, and h = 1 + θ² Σ w z² its curvature there. For the nodes
xq and weights ωq of a standard normal variable,

    L = Σq ωq exp(−(D(uq) − xq²)/2) / √h,    uq = û + xq/√h.

One node gives Laplace's approximation. The derivative of −2 log L is the mean of the derivative of
D under the terms' shares πq of that sum, plus what comes of the nodes moving with û and h.

References
----------
Liu and Pierce (1994). A note on Gauss-Hermite quadrature. Biometrika 81, 624-629.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from regformula.data.values import Array
from regformula.models.mixed.laplace import LaplacePoint, NoMode, Observations, alpha_slopes
from regformula.models.mixed.optimiser import Slopes
from regformula.models.mixed.parameters import Parameters
from regformula.numerics.families import FamilyRows

# If no h exceeds 1 by more than this, the integrands are normal and Laplace's method is exact.
_NORMAL = 1e-7


@cache
def _rule(points: int) -> tuple[Array, Array]:
    """Return the nodes xq and the weights ωq, as columns."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    return nodes[:, None], weights[:, None] / weights.sum()


@dataclass(frozen=True, eq=False)
class LaplaceCriterion:
    """The criterion as a function of the parameters, by a rule of so many ``points``."""

    rows: Observations
    points: int = 1

    def __call__(
        self, parameters: Parameters, near: LaplacePoint | None = None
    ) -> LaplacePoint | None:
        """Return the criterion, or None where the conditional modes cannot be found."""
        try:
            if self.points == 1:
                return LaplacePoint(self.rows, parameters, near)
            return QuadraturePoint(self.rows, parameters, near, self.points)
        except (NoMode, np.linalg.LinAlgError):
            return None


class QuadraturePoint(LaplacePoint):
    """The model at given parameters, with Laplace's value and derivatives refined."""

    def __init__(
        self, rows: Observations, parameters: Parameters, near: LaplacePoint | None, points: int
    ) -> None:
        super().__init__(rows, parameters, near)
        [self._term] = self.structure.terms
        self._scale = self.spreads[0].root.item()
        self._curvature = 1 + self._scale**2 * self.system.gram[0, 0].ravel()
        nodes, weights = _rule(points)
        self._distances = nodes / np.sqrt(self._curvature)
        self._nodes = self.spherical[0].ravel() + self._distances

        deviances = np.array([self._term.levels.total(at.deviance) for at in self._at_nodes()])
        logs = np.log(weights) - (deviances + self._nodes**2 - nodes**2) / 2
        terms = np.exp(logs - logs.max(axis=0))
        self._shares = terms / terms.sum(axis=0)
        integrals = logs.max(axis=0) + np.log(terms.sum(axis=0))
        self.value = self.constant + self.system.factors.log_determinant - 2 * integrals.sum()
        if not np.isfinite(self.value):
            raise NoMode

    def _at_nodes(self) -> Iterator[FamilyRows]:
        """Yield the rows at each node in turn, since all at once might not fit in memory."""
        levels, column = self._term.levels, self._term.columns[0]
        for effects in self._scale * self._nodes:
            yield self.rows_at(self.fixed + column * levels.spread(effects))

    def derivatives(self) -> Slopes:
        """Return the derivatives in θ² and α, and in β."""
        if self._curvature.max() < 1 + _NORMAL:
            return super().derivatives()
        levels, column, scale = self._term.levels, self._term.columns[0], self._scale
        mode, shares = self.spherical[0].ravel(), self._shares

        # With the nodes held still.
        in_eta, in_alpha, scores = np.zeros(len(column)), 0.0, np.empty(shares.shape)
        for q, at in enumerate(self._at_nodes()):
            share = levels.spread(shares[q])
            # Where a node's mean overflows, its share is zero.
            score = np.where(share > 0, at.score, 0.0)
            scores[q] = levels.total(column * score)
            in_eta -= 2 * share * score
            if self.rows.has_alpha:
                in_alpha += share @ np.where(share > 0, alpha_slopes(at), 0.0)
        in_scale = -2 * (shares * scores * self._nodes).sum()

        # Through h, which depends on θ directly and on η by way of the weights.
        in_nodes = 2 * shares * (self._nodes - scale * scores)
        in_curvature = (1 - (in_nodes * self._distances).sum(axis=0) / 2) / self._curvature
        in_weights = levels.spread(in_curvature) * (scale * column) ** 2
        pull = in_weights * self.weight_slope
        pulled = levels.total(column * pull)
        in_eta += pull
        in_scale += 2 * scale * in_curvature @ self.system.gram[0, 0].ravel() + pulled @ mode

        # Through the mode, which solves û = θ Σ z s.
        observed = self.observed.gram[0, 0].ravel()
        in_mode = (in_nodes.sum(axis=0) + scale * pulled) / (1 + scale**2 * observed)
        response = scale * column * levels.spread(in_mode)
        in_eta -= self.weights * response
        in_scale += in_mode @ (mode / scale - scale * observed * mode)

        slopes = [np.full((1, 1), in_scale / (2 * scale))]
        if self.rows.has_alpha:
            lowered = in_weights * self.at.information() + response * self.score
            slopes.append(np.full((1, 1), in_alpha - lowered @ self.damping))
        return slopes, self.rows.columns @ in_eta
