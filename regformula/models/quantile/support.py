"""How many rows support a quantity's standard error, and so its degrees of freedom, or NaN.

Take columns z in which Σ z z' = I, so that a row's leverage is h = z'z, and let t be a quantity's
gradient in them, of length 1. A row has the share (t'z)² of the quantity's variance, and

    n* = 1 / Σ (t'z)² h

counts the rows for each coefficient that bear on it: for the mean of a level, that level's rows.

- The rows in the kernel's window give the density. Their n* sets the degrees of freedom.
- The estimate is about normal only if rows are expected on both sides of it, which takes
  n* min(q, 1 − q) above 1 (see Chernozhukov 2005, "Extremal quantile regression").
- And it needs a density. A share of tied rows that is large beside √(q (1 − q) / n*), the sampling
  error of a rank, makes the estimate jump from one value of the response to the next.

The constants are from simulation: see the calibration in ``benchmarks/``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from regformula.core.covariance import BreadDegrees
from regformula.core.fit import Fit
from regformula.data.values import Array, quotient
from regformula.design.block import times
from regformula.errors import listing
from regformula.models.quantile.covariance import Density, loss_weights
from regformula.numerics.algebra import quadratic_forms
from regformula.numerics.dense import Dense, gram
from regformula.records import record

# The degrees of freedom for each of the window's n* rows.
_DF_PER_ROW = 1.5
# The fewest rows for each coefficient that must be expected beyond the quantile.
_FEWEST_BEYOND = 1.1
# The largest share of tied rows, in sampling errors of a rank.
_MOST_TIED = 1.5
# If two rows in the window have the same response more often than this, it has no density.
_MOST_ALIKE = 0.2
_THIN = (
    "too few rows lie beyond the quantile, as in a rare level. Merge levels, drop terms, or take q "
    "nearer to 0.5"
)
_TIED = (
    "the response has too few distinct values near the quantile to have a density. Use a model "
    "for such a response, such as rf.ordinal or rf.poisson"
)


@record(
    "quantreg.support",
    root="float[columns, columns]",
    leverage="float[columns, columns]",
    ties="float[columns, columns]",
    window_root="float[columns, columns]",
    window_leverage="float[columns, columns]",
)
@dataclass(frozen=True, eq=False)
class Support:
    """The rows behind one quantile.

    Attributes
    ----------
    root : ndarray
        What takes a gradient to the columns z.
    leverage, ties : ndarray
        Σ h z z', and Σ z z' over the tied rows.
    window_root, window_leverage : ndarray
        The same for the rows in the window, under their kernel weights.
    """

    q: float
    root: Array
    leverage: Array
    ties: Array
    window_root: Array
    window_leverage: Array

    def df(self, gradients: Array, mean: Callable[[Array, Array], Array]) -> Array:
        """Return the degrees of freedom, or NaN. ``mean`` is `_of_each` or `_of_worst`."""
        q, directions = self.q, gradients @ self.root
        leverage = mean(directions, self.leverage)
        is_tied = mean(directions, self.ties) > _MOST_TIED * np.sqrt(q * (1 - q) * leverage)
        in_window = mean(gradients @ self.window_root, self.window_leverage)
        df = quotient(np.full(len(in_window), _DF_PER_ROW), in_window, np.inf)
        return np.where(self.is_thin(leverage) | is_tied, np.nan, df)

    def is_thin(self, leverage: Array) -> Array:
        """Return whether too few rows lie beyond the quantile, given 1 / n*."""
        return np.asarray(_FEWEST_BEYOND * leverage > min(self.q, 1 - self.q))


@record("degrees.quantile")
@dataclass(frozen=True, eq=False)
class DensityDegrees(BreadDegrees):
    """The degrees of freedom that an estimated density leaves: the fewest of any quantile used."""

    supports: tuple[Support, ...]
    reason: str

    name = "the density estimate's"

    @classmethod
    def of(cls, dense: Dense, root: Array, densities: Sequence[Density]) -> DensityDegrees:
        """Count the rows, given the U with U U' = (X'X)⁻¹."""
        weights = times(loss_weights(dense), np.ones(len(dense.y)))
        leverage, supports = _leverages(dense, root, weights), []
        for density in densities:
            on_fit, ties = density.resid == 0, np.eye(len(root))
            if _chance_of_a_tie(dense, density) <= _MOST_ALIKE:
                ties = gram(root.T @ dense.x[:, on_fit], weights[on_fit] * (1 - density.basis))
            in_window = weights * density.kernels
            window = density.bread_root, _leverages(dense, density.bread_root, in_window)
            supports.append(Support(density.q, root, leverage, ties, *window))
        reasons = []
        if any(support.is_thin(np.linalg.eigvalsh(leverage)).any() for support in supports):
            reasons.append(_THIN)
        if any(support.ties.any() for support in supports):
            reasons.append(_TIED)
        return cls(tuple(supports), ". Or ".join(reasons))

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the quantities with these gradients."""
        return self._fewest(fit, gradients, _of_each)

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Return those of the combination of the restrictions that has the least support."""
        return float(self._fewest(fit, gradients, _of_worst)[0])

    def _fewest(self, fit: Fit, gradients: Array, mean: Callable[[Array, Array], Array]) -> Array:
        parts = zip(self.supports, np.hsplit(gradients, len(self.supports)), strict=True)
        df = [support.df(part, mean) for support, part in parts]
        return np.asarray(np.minimum(np.min(df, axis=0), fit.covariance.df))


def unsupported_coefficients(fit: Fit) -> list[str]:
    """Return a warning that names the coefficients whose standard errors are NaN, and says why."""
    degrees = fit.covariance.bread_degrees
    if degrees is None:
        return []
    is_lost = np.isnan(degrees.each(fit, fit.gradients)) & np.isfinite(fit.params)
    return fit.covariance.explain(listing(fit.names[is_lost], quote=False)) if is_lost.any() else []


def _of_each(directions: Array, matrix: Array) -> Array:
    """Return t'At for each row scaled to length 1, and 0 for a row of zeros."""
    return quotient(quadratic_forms(matrix, directions), (directions**2).sum(axis=1), 0.0)


def _of_worst(directions: Array, matrix: Array) -> Array:
    """Return the largest t'At among the combinations of the rows."""
    basis = linalg.orth(directions.T)
    return np.array([np.linalg.eigvalsh(basis.T @ matrix @ basis).max(initial=0.0)])


def _leverages(dense: Dense, root: Array, weights: Array) -> Array:
    """Return Σ h z z' under some weights. Each of a row's frequencies has its own h."""
    x, squares = dense.x, weights**2 / times(dense.rows.frequencies, 1.0)
    if not weights.all():
        x, squares = x.compress(weights > 0, axis=1), squares[weights > 0]
    z = np.dot(root.T, x)
    return gram(z, squares * np.einsum("ij,ij->j", z, z))


def _chance_of_a_tie(dense: Dense, density: Density) -> float:
    """Return how often two observations in the window have the same response."""
    inside, frequencies = density.inside, dense.rows.frequencies
    codes = np.unique(dense.y[inside], return_inverse=True)[1]
    counts = np.bincount(codes, None if frequencies is None else frequencies[inside]).astype(float)
    pairs = counts.sum() * (counts.sum() - 1)
    return float(counts @ (counts - 1) / pairs) if pairs > 0 else 0.0
