"""Averages over the rows, pooled over completed data sets.

Each set j has its own rows, and so its own average Q_j, with the gradient g_j. Their mean has
Rubin's variance

    Σ g_j' U_j g_j / m  +  (1 + 1/m) Σ (Q_j - Q̄)² / (m - 1).

That is a quadratic form in the vector (g_1, ..., g_m, Q_1 - Q̄, ..., Q_m - Q̄), which is linear in
the quantity. So it serves as the gradient, and contrasts, adjustments for multiplicity and
intervals for skewed estimates are computed as for one set. In a survey the vector ends in
each set's e_j from `regformula.inference.effects.sampling`, and |e_j|² adds to g_j' U_j g_j.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    """Return the mean of the sets' quantities, with a gradient for `for_averages`' covariance."""
    imputations = fit.find(Imputations)
    if imputations is None:
        return parts[0]
    values = np.array([part.values for part in parts])
    with np.errstate(invalid="ignore"):
        mean = values.mean(axis=0)
        # Measured from the first set's, equal values have deviations of exactly 0.
        deviations = values - values[0]
        deviations -= deviations.mean(axis=0)
    pairs = zip(parts, imputations.fits, strict=True)
    each = [np.split(part.gradients, [len(own.working.coef)], axis=1) for part, own in pairs]
    of_coefficients, of_sampling = zip(*each, strict=True)
    gradients = np.hstack([*of_coefficients, deviations.T, *of_sampling])
    return replace(parts[imputations.reference], values=mean, gradients=gradients)


def same_in_all(labels: Sequence[T]) -> T:
    """Return the labels of a table's rows, given those in each set. Raise if they differ."""
    if any(own != labels[0] for own in labels[1:]):
        raise DataError(
            "The completed data sets differ in the levels or groups that this table has. Merge the "
            "rare ones, or choose the values with at=."
        )
    return labels[0]


def for_averages(fit: Fit, found: Linearised) -> Fit:
    """Return the fit whose covariance is that of some `pooled` quantities."""
    fits = fits_of_sets(fit)
    m = len(fits)
    if not fit.has_covariance or found.gradients.shape[1] == len(fit.working.coef):
        return fit
    blocks = [own.covariance.matrix / m for own in fits]
    if m > 1:
        blocks.append(np.eye(m) * (1 + 1 / m) / (m - 1))
    entries = found.gradients.shape[1] - sum(map(len, blocks))
    matrix = sparse.csr_array(sparse.block_diag([*blocks, sparse.eye_array(entries) / m]))
    covariance = replace(fit.covariance, matrix=matrix, floor=None, reserve=None)
    parts = fit.estimate, fit.working, fit.design, covariance, fit.estimator, fit.options
    return _OfAverages(*parts, fits)


@dataclass(frozen=True, eq=False)
class _OfAverages(Fit):
    """A fit whose gradients are the long vectors that the head of this module describes."""

    fits: tuple[Fit, ...]

    def infer(self, values: Array, gradients: Array) -> Quantities:
        """Start from the standard errors and df that each set's own fit gives."""
        m, ends = len(self.fits), np.cumsum([len(fit.working.coef) for fit in self.fits])
        *parts, rest = np.split(gradients, ends, axis=1)
        deviations, sampling = np.split(rest, [m if m > 1 else 0], axis=1)
        each = [fit.infer(values, part) for fit, part in zip(self.fits, parts, strict=True)]
        variances = np.array([own.errors**2 for own in each]) + (sampling**2).sum(axis=1) / m
        if m == 1:
            return replace(each[0], errors=np.sqrt(variances[0]))
        df = np.mean([np.broadcast_to(own.df, len(values)) for own in each], axis=0)
        complete_df = np.inf if np.isinf(self.covariance.df) else df
        return by_rubins_rules(values, deviations.T, variances, complete_df)
