"""Averages over the rows, pooled over completed data sets.

Each set j has its own rows, and so its own average Q_j, with the gradient g_j. Their mean has
Rubin's variance

    Σ g_j' U_j g_j / m  +  (1 + 1/m) Σ (Q_j - Q̄)² / (m - 1).

That is a quadratic form in the vector (g_1, ..., g_m, Q_1 - Q̄, ..., Q_m - Q̄), which is linear in
the quantity. So it serves as the gradient, and contrasts, adjustments for multiplicity and
intervals for skewed estimates are computed as for one set.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from scipy import sparse

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.core.rubin import Imputations, by_rubins_rules, fits_of_sets
from regformula.data.values import Array
from regformula.errors import DataError
from regformula.inference.estimability import Linearised

T = TypeVar("T")


def pooled(fit: Fit, parts: Sequence[Linearised]) -> Linearised:
    """Return the mean of the quantities of each of `fits_of_sets`, for `across_sets` to judge."""
    imputations = fit.find(Imputations)
    if imputations is None:
        return parts[0]
    values = np.array([part.values for part in parts])
    with np.errstate(invalid="ignore"):
        mean = values.mean(axis=0)
        # Measured from one of them, equal values have deviations of exactly 0.
        deviations = values - values[0]
        deviations -= deviations.mean(axis=0)
    gradients = np.hstack([*(part.gradients for part in parts), deviations.T])
    return replace(parts[imputations.reference], values=mean, gradients=gradients)


def same_in_all(labels: Sequence[T]) -> T:
    """Return the labels of a table's rows, given those in each set. Raise if they differ."""
    if any(own != labels[0] for own in labels[1:]):
        raise DataError(
            "The completed data sets differ in the levels or groups that this table has. Merge the "
            "rare ones, or choose the values with at=."
        )
    return labels[0]


def across_sets(fit: Fit) -> Fit:
    """Return the fit whose covariance is that of `pooled` quantities."""
    if fit.find(Imputations) is None:
        return fit
    fits = fits_of_sets(fit)
    m = len(fits)
    blocks = [*(own.covariance.matrix / m for own in fits), np.eye(m) * (1 + 1 / m) / (m - 1)]
    matrix = sparse.csr_array(sparse.block_diag(blocks))
    covariance = replace(fit.covariance, matrix=matrix, floor=None, reserve=None)
    return _AcrossSets(
        fit.estimate, fit.working, fit.design, covariance, fit.estimator, fit.options
    )


class _AcrossSets(Fit):
    def infer(self, values: Array, gradients: Array) -> Quantities:
        """Apply Rubin's rules to the standard errors and df that each set's own fit gives."""
        fits = fits_of_sets(self)
        ends = np.cumsum([len(fit.working.coef) for fit in fits])
        *parts, deviations = np.split(gradients, ends, axis=1)
        each = [fit.infer(values, part) for fit, part in zip(fits, parts, strict=True)]
        variances = np.array([own.errors**2 for own in each])
        df = np.mean([np.broadcast_to(own.df, len(values)) for own in each], axis=0)
        complete_df = np.inf if np.isinf(self.covariance.df) else df
        return by_rubins_rules(values, deviations.T, variances, complete_df)
