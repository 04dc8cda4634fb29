"""Least squares by the normal equations, refined when its own error estimate says so.

In working columns W with weights w, let U U' = (W' diag(w) W)⁻¹. The *effects* e = U' W' diag(w) y
are the response's coordinates on orthonormal columns, so the coefficients are U e and the residual
sum of squares is y' diag(w) y - e'e. That takes one pass over the rows.

Where rounding in the cross-products may have cost digits, the residuals are computed from the
rows and regressed in turn: iterative refinement (Björck 1996, "Numerical Methods for Least Squares
Problems", section 2.9).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.extended import DoubleDouble
from regformula.numerics.absorbed.factors import Absorbed, absorb
from regformula.numerics.factorization import Factorization, NullSpace, factorize
from regformula.numerics.linear_algebra import EPSILON

# The relative error that a coefficient may have, which leaves it 12 or 13 digits.
_TOLERANCE = 5e-13
# Up to this many numbers in the design, extended precision takes a few milliseconds.
_CHEAP = 100_000
# Residuals below this share of the terms that cancel in them need extended precision.
_CANCELLATION = 1e-4
# Refinement ends when a correction explains this share of the residual sum of squares.
_REFINED = 1e-20
# The most refinements in extended precision.
_MOST_REFINEMENTS = 4
# A coefficient within this many standard errors of zero may be exactly zero.
_NEARLY_ZERO = 1e-3
# In up to this many rows, every doubtful coefficient is refined.
_FEW_ROWS = 100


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
    design, absorption = design.shifted(response=True), None
    if design.origin and design.schema.inputs.absorbed:
        absorption = absorb(design)
        factors = factorize(absorption.design, absorption.floor, absorption.moments)
    else:
        factors = factorize(design)
    design, root, moments = factors.design, factors.root, factors.moments
    effects = moments[-1, :-1] @ root
    coef, ssr = root @ effects, float(moments[-1, -1] - effects @ effects)
    params, centre = _to_raw(factors, coef), design.basis.shift.response
    params[:1] += centre
    # The size of what cancels in the residuals; rounding errors are in proportion to it.
    size = float(np.sqrt(moments[-1, -1] + moments.diagonal()[:-1] @ coef**2))
    if not _is_accurate(factors, coef, params, ssr, size):
        if design.table.tally.rows * len(params) <= _CHEAP:
            coef, params, ssr = _refine(factors, coef, _exact_sums, _MOST_REFINEMENTS)
        elif ssr < (_CANCELLATION * size) ** 2:
            coef, params, ssr = _refine(factors, coef, _sums_of_small_residuals, 1)
        else:
            coef, params, ssr = _refine(factors, coef, _plain_sums, 1)

    df_resid, absorbed = design.nobs - len(coef), absorption.absorbed if absorption else None
    # The response was rounded at its own size, before its centre was taken off.
    centre_norm = abs(centre) * np.sqrt(moments[0, 0]) if centre and not absorption else 0.0
    noise = 4 * EPSILON * np.hypot(size, centre_norm)
    if absorption:
        df_resid -= absorption.absorbed.rank
        noise += absorption.error_in_residuals(design.basis.to_shifted(coef))
    if df_resid <= 0 or ssr <= noise**2:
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
    # The residual sum of squares is a difference, and must keep its digits too.
    if not 2 * EPSILON * size**2 < _TOLERANCE * ssr:
        return False
    basis, root, rows = factors.design.basis, factors.root, factors.design.table.tally.rows
    # Rounding reaches a coefficient through the inverse cross-products, and as the shift is undone.
    sensitivity = np.square(_to_raw(factors, root @ root.T))
    error = 2 * EPSILON * size * np.sqrt(np.dot(sensitivity, factors.moments.diagonal()[:-1]))
    error += EPSILON * basis.shift.to_raw(np.abs(basis.to_shifted(coef)), absolute=True)
    doubtful = error > _TOLERANCE * np.abs(params)
    if not doubtful.any():
        return True
    if rows <= _FEW_ROWS:
        return False
    # A coefficient that is merely near zero needs its digits on the scale of the data, not its own.
    natural_size = np.linalg.norm(_to_raw(factors, root)[doubtful], axis=1) * np.sqrt(ssr)
    standard_errors = natural_size / rows**0.5
    # One that is nearly zero even in standard errors may be exactly so, which is cheap to find.
    is_nearly_zero = np.abs(params[doubtful]) < _NEARLY_ZERO * standard_errors
    if rows * len(params) <= _CHEAP and is_nearly_zero.any():
        return False
    return bool((error[doubtful] < _TOLERANCE * natural_size).all())


# Given the design and the working coefficients, W' diag(w) r and r' diag(w) r for the residuals r.
_Sums = Callable[[Design, DoubleDouble], tuple[Array, float]]


def _refine(
    factors: Factorization, coef: Array, sums: _Sums, rounds: int
) -> tuple[Array, Array, float]:
    """Correct the coefficients by regressing the residuals, and sum those from the rows.

    With `_exact_sums` this converges to the exact solution for the data as given.
    """
    design, root, basis = factors.design, factors.root, factors.design.basis
    working = DoubleDouble.of(coef[:, None])
    for _ in range(rounds):
        gradient, ssr = sums(design, working)
        effects = gradient @ root
        working = working + (root @ effects)[:, None]
        ssr = max(ssr - effects @ effects, 0.0)
        if effects @ effects <= _REFINED * ssr:
            break
    centre = basis.shift.response * np.eye(len(basis.layout.names), 1)
    params = basis.shift.to_raw_precisely(_to_shifted(basis) @ working + centre)[:, 0]
    return working.high[:, 0], factors.null.zeroed(params) if factors.null else params, float(ssr)


def _to_shifted(basis: Basis) -> DoubleDouble:
    return DoubleDouble.of(basis.to_shifted(np.eye(len(basis.kept))))


def _sums_of(block: Block, residuals: Array) -> tuple[Array, float]:
    return block.tdot(times(block.rows.weights, residuals)), block.total(residuals**2)


def _plain_sums(design: Design, working: DoubleDouble) -> tuple[Array, float]:
    coef = working.high[:, 0]
    gradient, ssr = design.reduce(lambda block: _sums_of(block, block.target - block.dot(coef)))
    return gradient, ssr


def _sums_of_small_residuals(design: Design, working: DoubleDouble) -> tuple[Array, float]:
    """Only the subtraction needs more digits: once the residuals are right, any sum of them is."""
    shifted = (_to_shifted(design.basis) @ working)[:, 0]

    def sums(block: Block) -> tuple[Array, float]:
        fitted = shifted.combine(block.shifted_precisely())
        return _sums_of(block, (block.target_precisely() - fitted).high)

    gradient, ssr = design.reduce(sums, wide=True)
    return gradient, ssr


def _exact_sums(design: Design, working: DoubleDouble) -> tuple[Array, float]:
    to_shifted = _to_shifted(design.basis)
    shifted = (to_shifted @ working).T

    def sums(block: Block) -> tuple[DoubleDouble, float]:
        columns, weights = block.shifted_precisely(), block.rows.weights
        residuals = block.target_precisely() - (shifted @ columns)[0]
        weighted = residuals if weights is None else residuals * weights
        return columns @ weighted[:, None], block.total(residuals.high**2)

    gradient, ssr = design.reduce(sums, wide=True)
    return (to_shifted.T @ gradient).high[:, 0], ssr
