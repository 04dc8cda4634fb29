"""Working correlations, estimated from the moments of the Pearson residuals r, as in statsmodels.

With n rows and p coefficients:

    exchangeable   Σ r_j r_k / (pairs - p) over all pairs in a group, divided by Σ r² / (n - p)
    unstructured   Σ r_j r_k / (groups - p) for each pair of positions, scaled to a correlation
    ar1            the ρ of the regression r_j = ρ^d r_k + e, for each row k that is d before row j,
                   by least squares with the weights 1 / Var(e) = 1 / (1 - ρ^2d)

That regression overstates ρ if later rows vary more, and may put it above 1. So by default each
pair enters it in both directions, as in Burg's method.

Moments need not give a valid correlation matrix, least of all where people drop out. `moderated`
then shrinks them towards 0. Any valid matrix gives consistent estimates.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import optimize

from regformula import limits
from regformula.data.values import Array, quotient
from regformula.design.block import times
from regformula.errors import DataError
from regformula.models.mixed.residual.correlations import Gaps, Places, Unstructured
from regformula.numerics.correlation import CorrelationMatrix, Exchangeable, Identity, Markov

# AR(1) is estimated from the pairs that are at most this many rows apart.
_MOST_LAGS = 50
# The search for its ρ stays this far from 0 and from 1.
_MARGIN = 1e-9
# An unstructured correlation needs this many groups for each time, or intervals cover under 90%.
_LEAST_GROUPS_PER_TIME = 2
# The strongest correlation after moderating. No eigenvalue of C is then below 1 − _STRONGEST.
_STRONGEST = 0.9


class WorkingCorrelation:
    """Independence, and the base class of the other structures. Rows come in its ``order``."""

    name = "independent"
    order: Array | slice = slice(None)

    def estimate(self, residuals: Array, columns: int) -> Array:
        """Return the parameters, given the Pearson residuals and the number of coefficients."""
        return np.zeros(1)

    def moderated(self, params: Array) -> Array:
        """Return the parameters, shrunk if their matrix is not safely positive definite."""
        return params

    def matrix(self, params: Array) -> CorrelationMatrix:
        """Return the correlation matrix, factorised."""
        return Identity()

    def reported(self, params: Array) -> float | pd.DataFrame | None:
        """Return the parameters as users see them."""
        return None


class ExchangeableCorrelation(WorkingCorrelation):
    """One correlation for all pairs. ``sampling`` has any sampling weights."""

    name = "exchangeable"

    def __init__(self, places: Places, sampling: Array | None) -> None:
        self.order, self._sizes = places.groups.order, places.groups.sizes
        self._starts = self._sizes.cumsum() - self._sizes
        self._pairs = self._sizes * (self._sizes - 1) / 2
        # The residuals carry the sampling weights, so the counts that divide their sums must too.
        weights = None if sampling is None else sampling[self.order][self._starts]
        self._weight_of_pairs = times(weights, self._pairs).sum() / self._pairs.sum()

    def estimate(self, residuals: Array, columns: int) -> Array:
        """Return ρ."""
        squares, sums = residuals @ residuals, np.add.reduceat(residuals, self._starts)
        if (pairs := self._pairs.sum()) <= columns:
            raise DataError(
                f"The groups hold only {pairs:.0f} pairs of rows, too few to estimate their "
                'correlation. Use cov_struct="independent".'
            )
        covariance = (sums @ sums - squares) / 2 / (pairs - columns) / self._weight_of_pairs
        return np.array([covariance * (len(residuals) - columns) / squares])

    def moderated(self, params: Array) -> Array:
        """Return ρ within its range, whose lower end depends on the largest group."""
        return np.asarray(params.clip(-_STRONGEST / (self._sizes.max() - 1), _STRONGEST))

    def matrix(self, params: Array) -> CorrelationMatrix:
        """Return the correlation matrix, which needs only the groups' sums."""
        return Exchangeable(params, self._sizes)

    def reported(self, params: Array) -> float:
        """Return ρ."""
        return float(params[0])


class AutoregressiveCorrelation(WorkingCorrelation):
    """ρ^d for rows that are d apart, where d counts the shortest or the median gap.

    The ``method`` "regression" is that of statsmodels' ``Autoregressive(grid=False)``, with each
    pair in one direction. With "grid", and no gaps, ρ is the first autocorrelation averaged over
    the groups, as under ``grid=True``.
    """

    name = "AR(1)"

    def __init__(self, places: Places, method: str) -> None:
        self.order, self._sizes = places.groups.order, places.groups.sizes
        self._gaps = Gaps.of(places)
        self._method = method
        self._times = places.positions[self.order, 0]
        self._groups = places.groups.numbers
        self._lags = range(1, min(places.groups.largest, _MOST_LAGS + 1))
        self._pairs = [self._pairs_at(lag) for lag in self._lags]

    def _pairs_at(self, lag: int) -> tuple[Array, Array]:
        """Return a code for how far each row is from the one ``lag`` later, and those distances."""
        is_pair = self._groups[lag:] == self._groups[:-lag]
        codes, distances = pd.factorize(is_pair * (self._times[lag:] - self._times[:-lag]))
        return codes.astype(np.min_scalar_type(len(distances))), distances / self._gaps.unit

    def estimate(self, residuals: Array, columns: int) -> Array:
        """Return ρ."""
        if self._method == "grid" and len(self._gaps.steps) == 1:
            sizes, is_later = self._sizes[self._groups], self._gaps.index[1:] > 0
            products = (residuals[1:] * residuals[:-1])[is_later] / (sizes[1:][is_later] - 1)
            return np.array([products.sum() / (residuals**2 / sizes)[sizes > 1].sum()])
        sums = []
        for lag, (codes, distances) in zip(self._lags, self._pairs, strict=True):
            earlier, later = residuals[:-lag], residuals[lag:]
            squares = earlier**2 if self._method == "regression" else (earlier**2 + later**2) / 2
            moments = [np.bincount(codes, values) for values in (earlier * later, squares)]
            sums.append(np.array([distances, *moments])[:, distances > 0])
        d, products, squares = np.hstack(sums)

        def slope(rho: float) -> float:
            """Return a multiple of the rate at which the weighted sum of squares falls."""
            power = rho**d
            return float(np.sum(d * power / rho * (products - power * squares) / (1 - power**2)))

        # The minimum lies on the side of 0 to which the sum of squares falls.
        sign = 1 if slope(_MARGIN) > 0 else -1
        if sign < 0 and not (self._gaps.is_signed and slope(-_MARGIN) < 0):
            return np.zeros(1)
        end = sign * (1 - _MARGIN)
        if sign * slope(end) >= 0:
            return np.full(1, float(sign))
        return np.array([optimize.brentq(slope, sign * _MARGIN, end, xtol=1e-15)])

    def moderated(self, params: Array) -> Array:
        """Return ρ, clipped so that the correlation across the median gap is not too strong."""
        bound = _STRONGEST ** (self._gaps.unit / self._gaps.median)
        return np.asarray(params.clip(-bound, bound))

    def matrix(self, params: Array) -> CorrelationMatrix:
        """Return the correlation matrix, whose inverse is tridiagonal."""
        return Markov(np.append(0, params[0] ** self._gaps.steps), self._gaps.index)

    def reported(self, params: Array) -> float:
        """Return ρ for one unit of time."""
        return float(np.copysign(abs(params[0]) ** (1 / self._gaps.unit), params[0]))


class UnstructuredCorrelation(WorkingCorrelation):
    """A correlation for each pair of positions."""

    name = "unstructured"

    def __init__(self, places: Places) -> None:
        self._labels = places.labels
        if len(self._labels) > limits.UNSTRUCTURED_POSITIONS:
            raise DataError(
                f"There are {len(self._labels):,} distinct times, and the limit for an "
                f"unstructured correlation is {limits.UNSTRUCTURED_POSITIONS}. Give the planned "
                'visits as time=, or use cov_struct="ar1" or "exchangeable", which take any number.'
            )
        sizes = places.groups.sizes
        if len(sizes) < _LEAST_GROUPS_PER_TIME * len(self._labels):
            raise DataError(
                f"{len(sizes)} groups are too few for an unstructured correlation of "
                f"{len(self._labels)} times, which needs {_LEAST_GROUPS_PER_TIME} for each time. "
                'Use cov_struct="ar1" or "exchangeable".'
            )
        self._structure = Unstructured(places)
        self.order = self._structure.order
        groups = np.empty(len(places.positions), dtype=np.intp)
        groups[places.groups.order] = places.groups.numbers
        self._cells = groups[self.order], places.positions[self.order, 0].astype(np.intp)
        self._shape = len(sizes), len(self._labels)
        self._counts = self._products(1.0)

    def _products(self, values: Array | float) -> Array:
        """Return the sums of products for each pair of positions."""
        by_group = np.zeros(self._shape)
        by_group[self._cells] = values
        return np.asarray(by_group.T @ by_group)

    def estimate(self, residuals: Array, columns: int) -> Array:
        """Return the whole matrix. A pair that no group has is 0 in it."""
        counts = self._counts
        if (is_rare := (counts > 0) & (counts <= columns)).any():
            first, second = np.argwhere(is_rare)[0]
            raise DataError(
                f"Only {counts[first, second]:.0f} groups have both the times "
                f"{self._labels[first]} and {self._labels[second]}, too few to estimate their "
                'correlation. Use cov_struct="ar1" or "exchangeable".'
            )
        covariance = self._products(residuals) / (counts - columns)
        scales = quotient(1, np.sqrt(covariance.diagonal()), 0.0)
        return np.asarray(covariance * scales * scales[:, None])

    def moderated(self, params: Array) -> Array:
        """Return the matrix, moved towards the identity as far as its least eigenvalue needs."""
        share = _STRONGEST / max(1 - np.linalg.eigvalsh(params)[0], _STRONGEST)
        return params if share == 1 else share * params + (1 - share) * np.eye(len(params))

    def matrix(self, params: Array) -> CorrelationMatrix:
        """Return the correlation matrix, with a dense block for each pattern of positions."""
        return self._structure.matrix_of(params.take(self._structure.keys.astype(np.intp)))

    def reported(self, params: Array) -> pd.DataFrame:
        """Return the matrix, with NaN for the pairs that no group has."""
        return pd.DataFrame(np.where(self._counts > 0, params, np.nan), self._labels, self._labels)
