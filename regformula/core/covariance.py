"""Variances and Wald's statistics from a covariance matrix that may not have them all.

A quantity with gradient d in the working coefficients θ has the variance d'Vd (the delta method).
Restrictions Rθ = q have Wald's statistic (Rθ - q)'(RVR')⁻¹(Rθ - q).

A sandwich may be singular. If a regressor is the only one to vary within its cluster, say, that
cluster's residuals sum to zero, and the variance along some direction is only rounding error. A
two-way covariance is a difference, and may be negative. Both are judged for each quantity by
itself, so the verdict depends neither on units and codings nor on what else the model reports.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from regformula.core.working import Working
from regformula.data.values import Array, quotient
from regformula.numerics.linear_algebra import (
    is_positive_definite,
    orthonormal,
    quadratic_forms,
    standardised,
)

# A quantity does not depend on a direction if its cosine with it is below this.
_ORTHOGONAL = 1e-7


class WaldStatistic(NamedTuple):
    """Wald's χ² for ``rank`` independent restrictions.

    Attributes
    ----------
    basis : ndarray
        The restrictions, one in each row, after any that are taken as given.
    cov : ndarray or None
        Their covariance. Without one the statistic is NaN.
    """

    chi2: float
    rank: int
    basis: Array
    cov: Array | None

    def tested(self) -> Array:
        """Return the restrictions that are tested, less their regression on the given ones."""
        assert self.cov is not None
        given = len(self.basis) - self.rank
        slopes = np.linalg.solve(self.cov[:given, :given], self.cov[:given, given:])
        return np.asarray(self.basis[given:] - slopes.T @ self.basis[:given])


@dataclass(frozen=True, eq=False)
class CovarianceMatrix:
    """The covariance V of the working coefficients, and the directions in which it fails.

    Attributes
    ----------
    matrix : ndarray
    floor : ndarray, optional
        For each coefficient, how much variance rounding alone may give. It is set only if
        ``matrix`` falls below it in some direction.
    reserve : ndarray, optional
        What stands in for ``matrix`` where that gives no positive variance.
    unknown : ndarray, optional
        Directions, one in each column, along which the variance could not be estimated. They
        have unit length in the metric of the inverse bread.
    unbounded : ndarray, optional
        One such direction along which the variance is infinite, as with very weak instruments.
    """

    matrix: Array
    _: KW_ONLY
    floor: Array | None = None
    reserve: Array | None = None
    unknown: Array | None = None
    unbounded: Array | None = None

    def variances(self, gradients: Array) -> tuple[Array, Array]:
        """Return the variance for each row of gradients, and where ``matrix`` gave none."""
        variances = quadratic_forms(self.matrix, gradients)
        if self.floor is None:
            return variances, np.zeros(len(variances), dtype=bool)
        floors = np.square(gradients) @ self.floor
        failed = variances < floors
        if self.reserve is not None:
            variances[failed] = quadratic_forms(self.reserve, gradients[failed])
        return np.where(variances < floors, np.nan, variances), failed

    def standard_errors(self, working: Working, gradients: Array, variances: Array) -> Array:
        """Return the roots of some `variances`: infinite if unbounded, and NaN if unknown."""
        if self.unbounded is not None:
            is_unbounded = _depend_on(self.unbounded, gradients, working)
            variances = variances + np.where(is_unbounded, np.inf, 0)
        if self.unknown is not None:
            variances = np.where(_depend_on(self.unknown, gradients, working), np.nan, variances)
        return root_of_variances(variances)

    def judged(self, working: Working, cov: Array) -> Array:
        """Return the parameters' covariance ``cov``, with the variances of `standard_errors`."""
        if self.floor is not None:
            variances, failed = self.variances(working.gradients)
            if self.reserve is not None and np.isfinite(variances[failed]).any():
                # With the reserve's correlations, the matrix is one that a distribution can have.
                cov = working.covariance_of_params(self.reserve)
                factors = root_of_variances(quotient(variances, cov.diagonal(), 0.0))
                cov = cov * factors * factors[:, None]
            cov = with_nan_for(np.isnan(variances), cov)
        if self.unbounded is not None:
            is_unbounded = _depend_on(self.unbounded, working.gradients, working)
            is_unbounded &= np.isfinite(cov.diagonal())
            cov = with_nan_for(is_unbounded, cov)
            cov[is_unbounded, is_unbounded] = np.inf
        if self.unknown is not None:
            cov = with_nan_for(_depend_on(self.unknown, working.gradients, working), cov)
        return cov

    def wald(
        self, working: Working, rows: Array, targets: Array | float, given: Array | None
    ) -> WaldStatistic:
        """Return the statistic of ``rows @ θ = targets``, beyond that of ``given @ θ = 0``."""
        # Measured in standard errors, the coefficients weigh the same whatever their units.
        units = np.sqrt(working.bread.diagonal())
        units = np.where(units > 0, units, 1)
        assumed = None if given is None else orthonormal(given * units, np.zeros(len(given)))
        n_given = 0 if assumed is None else len(assumed[0])
        basis, values = orthonormal(rows * units, targets + np.zeros(len(rows)), assumed)
        basis, rank = basis / units, len(basis) - n_given
        is_unknown = self.unknown is not None and _depend_on(self.unknown, basis, working).any()
        cov = self.jointly(basis) if rank and not is_unknown else None
        if cov is None:
            return WaldStatistic(np.nan, rank, basis, None)
        # Each z is independent of those before it, so the χ² of the given ones drops out.
        z = standardised(basis @ working.coef - values, cov)
        chi2 = float(z[n_given:] @ z[n_given:])
        if self.unbounded is not None:
            # What a move along that direction could explain is no evidence.
            moves = (basis @ self.unbounded)[:, 0] * _depend_on(self.unbounded, basis, working)
            moves = standardised(moves, cov)
            chi2 = _unexplained(z, moves) - _unexplained(z[:n_given], moves[:n_given])
        return WaldStatistic(float(np.maximum(chi2, 0)), rank, basis, cov)

    def jointly(self, gradients: Array) -> Array | None:
        """Return the covariance of several quantities, or None if it is singular."""
        if self.floor is None:
            return np.asarray(gradients @ self.matrix @ gradients.T)
        floors = (gradients * self.floor) @ gradients.T
        for matrix in (self.matrix, self.reserve):
            if matrix is not None:
                joint: Array = gradients @ matrix @ gradients.T
                if is_positive_definite(joint - floors):
                    return joint
        return None


def root_of_variances(variances: Array) -> Array:
    """Return standard errors, with NaN for a negative variance."""
    return np.sqrt(np.where(variances < 0, np.nan, variances))


def with_nan_for(is_lost: Array, cov: Array) -> Array:
    """Return a covariance matrix with NaN in the marked rows and columns."""
    return np.where(is_lost | is_lost[:, None], np.nan, cov)


def _depend_on(directions: Array, gradients: Array, working: Working) -> Array:
    """Return which quantities change along any of the directions, which are in columns."""
    lengths = np.sqrt(quadratic_forms(working.bread, gradients))
    return np.asarray(np.abs(gradients @ directions).max(axis=1) > _ORTHOGONAL * lengths)


def _unexplained(y: Array, x: Array) -> float:
    """Return the residual sum of squares of one vector's regression on another."""
    return float(y @ y - ((y @ x) ** 2 / (x @ x) if x.any() else 0))
