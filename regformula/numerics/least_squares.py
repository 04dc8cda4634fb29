"""Least squares by the normal equations, refined when its own error estimate says so.

In working columns W with weights w, let U U' = (W' diag(w) W)⁻¹. The *effects* e = U' W' diag(w) y
are the response's coordinates on orthonormal columns, so the coefficients are U e and the residual
sum of squares is y' diag(w) y - e'e. That takes one pass over the rows.

Where rounding in the cross-products may have cost digits, the residuals are computed from the
rows and regressed in turn: iterative refinement (Björck 1996, "Numerical Methods for Least Squares
Problems", section 2.9).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.extended import DoubleDouble
from regformula.numerics.absorbed import Absorbed, absorb
from regformula.numerics.factorization import Factorization, NullSpace, factorize

_EPSILON = 2.0**-52
# The relative error that a coefficient may have, which leaves it 12 or 13 digits.
_TOLERANCE = 5e-13
# Up to this many numbers in the design, extended precision takes a few milliseconds.
_CHEAP = 100_000
# Residuals below this share of the terms that cancel in them need extended precision.
_CANCELLATION = 1e-4
# How much more error than rounding the projection of absorbed factors may leave in the response.
_PROJECTION_ERROR = 1e4


@dataclass(frozen=True, eq=False)
class Regression:
    """The least-squares coefficients of a design.

    Attributes
    ----------
    design : Design
        The rows that were fitted, in working columns.
    coef, params : ndarray
        The coefficients of the working columns and of the raw ones.
    root : ndarray
        The upper triangle U.
    ssr : float
        The weighted sum of squared residuals; exactly 0 if they are only rounding error.
    is_constant : bool
        Whether the response does not vary.
    """

    design: Design
    coef: Array
    params: Array
    root: Array
    ssr: float
    df_resid: float
    null: NullSpace | None
    absorbed: Absorbed | None
    is_constant: bool

    @property
    def scale(self) -> float:
        """The residual variance."""
        return self.ssr / self.df_resid if self.df_resid > 0 else np.nan


def regress(design: Design) -> Regression:
    """Regress the response on the columns, after projecting out any absorbed factors."""
    design, absorbed, floor = design.shifted(response=True), None, None
    if design.origin and design.schema.inputs.absorbed:
        design, absorbed, floor = absorb(design)
    factors = factorize(design, floor)
    design, root, moments = factors.design, factors.root, factors.moments
    effects = moments[-1, :-1] @ root
    coef, ssr = root @ effects, float(moments[-1, -1] - effects @ effects)
    params, centre = _to_raw(factors, coef), design.basis.shift.response
    params[:1] += centre
    # The size of what cancels in the residuals; rounding errors are in proportion to it.
    size = float(np.sqrt(moments[-1, -1] + moments.diagonal()[:-1] @ coef**2))
    if not _is_accurate(factors, coef, params, ssr, size):
        is_cheap = design.table.tally.rows * len(params) <= _CHEAP
        precise = is_cheap or design.basis.precise or ssr < (_CANCELLATION * size) ** 2
        coef, params, ssr = _refine(factors, coef, precise)

    df_resid = design.nobs - len(coef)
    if absorbed:
        df_resid -= absorbed.rank
        magnitude = max(size, absorbed.size * _PROJECTION_ERROR) ** 2
    else:
        # The response was rounded at its own size, before its centre was taken off.
        magnitude = size**2 + (moments[0, 0] * centre**2 if centre else 0)
    if df_resid <= 0 or ssr <= (4 * _EPSILON) ** 2 * magnitude:
        ssr = 0.0
    is_constant = bool(moments[-1, -1] == 0)
    return Regression(
        design, coef, params, root, ssr, df_resid, factors.null, absorbed, is_constant
    )


def _to_raw(factors: Factorization, working: Array) -> Array:
    raw = factors.design.basis.to_raw(working)
    return factors.null.zeroed(raw) if factors.null else raw


def _is_accurate(
    factors: Factorization, coef: Array, params: Array, ssr: float, size: float
) -> bool:
    """Estimate, for each coefficient, what rounding in the cross-products has done to it."""
    if not 2 * _EPSILON * size**2 < _TOLERANCE * ssr:
        return False
    basis, root, rows = factors.design.basis, factors.root, factors.design.table.tally.rows
    sensitivity = np.square(_to_raw(factors, root @ root.T))
    error = 2 * _EPSILON * size * np.sqrt(np.dot(sensitivity, factors.moments.diagonal()[:-1]))
    error += _EPSILON * basis.shift.to_raw(np.abs(basis.to_shifted(coef)), absolute=True)
    doubtful = error > _TOLERANCE * np.abs(params)
    if not doubtful.any():
        return True
    if rows <= 100:
        return False
    # A coefficient that is merely near zero needs its digits on the scale of the data, not its own.
    natural_size = np.linalg.norm(_to_raw(factors, root)[doubtful], axis=1) * np.sqrt(ssr)
    standard_errors = natural_size / rows**0.5
    # One that is nearly zero even in standard errors may be exactly so, which is cheap to find.
    if rows * len(params) <= _CHEAP and (np.abs(params[doubtful]) < 1e-3 * standard_errors).any():
        return False
    return bool((error[doubtful] < _TOLERANCE * natural_size).all())


def _refine(factors: Factorization, coef: Array, precise: bool) -> tuple[Array, Array, float]:
    """Correct the coefficients by regressing the residuals, and sum those from the rows.

    In extended precision this converges to the exact solution for the data as given.
    """
    design, root, basis = factors.design, factors.root, factors.design.basis
    to_shifted = DoubleDouble.of(basis.to_shifted(np.eye(len(coef))))
    working = DoubleDouble.of(coef[:, None])
    for _ in range(4 if precise else 1):
        if precise:
            task = partial(_precise_residuals, (to_shifted @ working).T)
            gradient, ssr = design.reduce(task, wide=True)
            gradient = (to_shifted.T @ gradient).high[:, 0]
        else:
            gradient, ssr = design.reduce(partial(_residuals, coef))
        effects = gradient @ root
        working = working + (root @ effects)[:, None]
        ssr = max(ssr - effects @ effects, 0.0)
        if effects @ effects <= 1e-20 * ssr:
            break
    centre = basis.shift.response * np.eye(len(basis.layout.names), 1)
    params = basis.shift.to_raw_precisely(to_shifted @ working + centre)[:, 0]
    return working.high[:, 0], factors.null.zeroed(params) if factors.null else params, float(ssr)


def _residuals(coef: Array, block: Block) -> tuple[Array, float]:
    residuals = block.target - block.dot(coef)
    return block.tdot(times(block.rows.weights, residuals)), block.total(residuals**2)


def _precise_residuals(shifted: DoubleDouble, block: Block) -> tuple[DoubleDouble, float]:
    columns, weights = block.shifted_precisely(), block.rows.weights
    residuals = block.target_precisely() - (shifted @ columns)[0]
    weighted = residuals if weights is None else residuals * weights
    return columns @ weighted[:, None], block.total(residuals.high**2)
