"""Satterthwaite's degrees of freedom, as lmerTest computes them.

The estimated variance v = c'Cc of a combination c'β is treated as a multiple of a χ² variable,
whose degrees of freedom are 2v²/Var(v). The delta method gives Var(v) from the derivatives of C in
the variance parameters, and those parameters' covariance, which is twice the inverse Hessian of the
criterion. In parameters that are uncorrelated and have unit variance, with derivatives Dₖ of C,

    df = 2 (c'Cc)² / Σₖ (c'Dₖc)².

References
----------
Kuznetsova, Brockhoff and Christensen (2017). lmerTest package: tests in linear mixed effects
models. Journal of Statistical Software 82(13).
Fai and Cornelius (1996). Approximate F-tests of multiple degree of freedom hypotheses in
generalized least squares analyses of unbalanced split-plot experiments. Journal of Statistical
Computation and Simulation 54, 363-378.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular

from regformula.core.capabilities import DegreesOfFreedom
from regformula.core.comparisons import TermHypotheses
from regformula.core.fit import Fit
from regformula.data.values import Array, quotient
from regformula.models.mixed.linear import LinearPoint
from regformula.models.mixed.optimiser import curved_directions, neighbour
from regformula.numerics.algebra import quadratic_forms
from regformula.records import record, row_free

# The name of the statistic that holds the Dₖ, so that they are computed when first needed.
SLOPES = "cov_params_slopes"
row_free(SLOPES)
# The least relative step of a central difference, whose error is about the square of this.
_STEP = 1e-4
# Within this relative error of a whole number, df are the exact ones of a balanced design.
_WHOLE = 1e-6


def covariance_slopes(point: LinearPoint) -> Array:
    """Return the Dₖ at the optimum, along the first axis."""
    criterion, units = point.criterion, point.parameters.units
    curvatures = np.abs(point.information + point.bend).diagonal()
    # A parameter's natural size is its scale or, if that is near zero, its standard error.
    natural = np.maximum(point.parameters.sizes, 1 / np.maximum(np.sqrt(curvatures), 1 / units))
    sizes = natural * max(_STEP, np.cbrt(point.system.rounding))
    hessian, slopes = [], []
    for size, step in zip(sizes, np.diag(sizes), strict=True):
        above, gradient_above = neighbour(criterion, point, step)
        below, gradient_below = neighbour(criterion, point, -step)
        hessian.append((gradient_above - gradient_below) / (2 * size))
        slopes.append((_covariance(above) - _covariance(below)) / (2 * size))
    root = curved_directions((np.array(hessian) + np.array(hessian).T) / 2, units)
    of_spreads = np.sqrt(2) * np.tensordot(root.T, np.array(slopes), 1)
    # σ² follows the other parameters in the above. Given them, its relative variance is 2/ν.
    of_scale = np.sqrt(2 / criterion.df) * _covariance(point)
    return np.concatenate([of_spreads, of_scale[None]])


def _covariance(point: LinearPoint) -> Array:
    return np.asarray(point.scale * point.root @ point.root.T)


@record("degrees.satterthwaite")
@dataclass(frozen=True)
class Satterthwaite(DegreesOfFreedom):
    """The degrees of freedom of a linear mixed model's tests."""

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the combinations c in the rows of ``gradients``."""
        variances = quadratic_forms(fit.scale * fit.working.bread, gradients)
        squares = np.zeros(len(gradients))
        for slope in fit.statistic(SLOPES):
            squares += quotient(quadratic_forms(slope, gradients), variances, np.nan) ** 2
        df = 2 / squares
        return np.where(np.abs(df - np.round(df)) < _WHOLE * df, np.round(df), df)

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Return those that give F the mean of the average of its uncorrelated t²."""
        _, axes = np.linalg.eigh(gradients @ fit.working.bread @ gradients.T)
        df = self.each(fit, axes.T @ gradients)
        if np.ptp(df) <= _WHOLE * df[0]:
            return float(df[0])
        if df.min() <= 2:
            # F then has no mean, and lmerTest takes the limit.
            return 2.0
        mean = np.sum(df / (df - 2))
        return float(2 * mean / np.sum(2 / (df - 2)))


@dataclass(frozen=True)
class EstimableFunctions(TermHypotheses):
    """The hypotheses of types 1 and 2 as in lmerTest and SAS: those of least squares.

    They are the same whatever the variances turn out to be, since they come from X'X alone.
    """

    def restrictions(self, fit: Fit, term: Array, left_out: Array) -> Array:
        """Return the term's rows in the Doolittle factor of X'X, with ``left_out`` ordered last."""
        rows = fit.design.held("A mixed model")
        gram = fit.design.with_rows(replace(rows, weights=rows.frequencies)).gram()
        gradients = np.vstack([term, left_out])
        # Each coefficient less its regression on the later ones, under least squares' covariance.
        roots = gradients @ np.linalg.inv(np.linalg.cholesky(gram)).T
        triangle = np.linalg.qr(roots[::-1].T).R.T[::-1, ::-1]
        return np.asarray(solve_triangular(triangle / triangle.diagonal(), gradients)[: len(term)])
