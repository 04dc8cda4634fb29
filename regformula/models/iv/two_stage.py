"""Two-stage least squares: β = (X' P X)⁻¹ X' P y, where P projects on the instruments Z.

On orthonormal columns Q_x and Q_z (see `Columns`), let A = Q_z' Q_x and c = Q_z' y. The estimate
minimises |c - A θ|², a least-squares problem with one row for each instrument. With A = Q R,
θ = R⁻¹ Q' c, and its covariance is σ² (R'R)⁻¹. The residuals that give σ² are y - Xβ, with the
regressors themselves and not their projections (Wooldridge 2010, "Econometric Analysis of Cross
Section and Panel Data", chapter 5).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import DataError, count, listing
from regformula.models.iv.columns import Columns, side_by_side
from regformula.numerics.algebra import EPSILON, complement

# The share of a column's sum of squares that rounding in the cross-products may leave unexplained
# or explain. Working columns amplify the machine precision by up to a few thousand.
ROUNDING = 1e-11
# A residual sum of squares below this share of the terms that cancel in it has lost more than
# four digits, and is summed from the rows instead.
_CANCELLATION = 1e-4


@dataclass(frozen=True, eq=False)
class TwoStages:
    """The solution, which holds no rows.

    Attributes
    ----------
    endogenous : dict
        By name, each column of X that Z does not span, in the coordinates of Q_x.
    excluded : ndarray
        What Z adds to the exogenous columns of X: orthonormal directions in the coordinates of Q_z.
    theta : ndarray
        The coefficients of Q_x.
    root : ndarray
        The upper triangle whose product with its transpose is (W_x' P W_x)⁻¹.
    """

    columns: Columns
    endogenous: dict[str, Array]
    excluded: Array
    theta: Array
    root: Array
    ssr: float
    df_resid: float

    @property
    def coef(self) -> Array:
        """The coefficients of the working columns."""
        return np.asarray(self.columns.x.root @ self.theta)

    @property
    def scale(self) -> float:
        """The residual variance."""
        return self.ssr / self.df_resid if self.df_resid > 0 else np.nan

    @cached
    def projected(self) -> Basis:
        """The columns P W_x. Those that Z spans are left as they are."""
        columns = self.columns
        coordinates = solve_triangular(columns.x.root, np.eye(columns.x.rank))
        combinations = columns.z.combined(columns.cosines @ coordinates)
        is_spanned = _unexplained(columns, coordinates) < ROUNDING
        combinations[:, is_spanned] = columns.x.combinations[:, is_spanned]
        return columns.basis_of(combinations)


def solve(design: Design) -> tuple[Design, TwoStages]:
    """Return the rows that were fitted, in working columns, and the solution."""
    design, columns = side_by_side(design)
    x, z, cosines = columns.x, columns.z, columns.cosines
    endogenous, exogenous = _sort_regressors(columns)
    _check_identified(columns, list(endogenous))
    excluded = complement(cosines @ exogenous)

    orthogonal, triangle = np.linalg.qr(cosines)
    inverse = solve_triangular(triangle, np.eye(x.rank)) if x.rank else triangle
    theta = inverse @ (z.effects @ orthogonal)
    # The residuals are those of least squares, plus the gap between the two fits.
    gap = theta - x.effects
    ssr, size = columns.total - x.effects @ x.effects + gap @ gap, columns.total + theta @ theta
    if ssr < _CANCELLATION * size:
        on_regressors, on_instruments, ssr = _residual_products(design, columns, theta)
        step = inverse @ (on_instruments @ orthogonal)
        theta, ssr = theta + step, ssr - 2 * step @ on_regressors + step @ step

    df_resid = design.nobs - x.rank
    if columns.absorbed:
        df_resid -= columns.absorbed.rank
    elif centre := x.basis.shift.response:
        # The response was rounded at its own size, before its centre was taken off.
        size += (centre / x.root[0, 0]) ** 2
    noise = 4 * EPSILON * np.sqrt(size) + columns.errors @ np.append(np.abs(x.combined(theta)), 1)
    if df_resid <= 0 or ssr <= noise**2:
        ssr = 0.0
    root = x.root @ inverse * np.sign(inverse.diagonal())
    return design, TwoStages(columns, endogenous, excluded, theta, root, float(ssr), df_resid)


def _unexplained(columns: Columns, coordinates: Array) -> Array:
    """Return the share that Z leaves unexplained of some combinations of Q_x."""
    explained = np.square(columns.cosines @ coordinates).sum(axis=0)
    return np.asarray(1 - explained / np.square(coordinates).sum(axis=0))


def _sort_regressors(columns: Columns) -> tuple[dict[str, Array], Array]:
    """Return, in the coordinates of Q_x, each endogenous column and the span of the others."""
    x, z = columns.x, columns.z
    if not x.rank:
        return {}, x.root
    to_raw = x.basis.to_raw(x.root)
    to_raw = (x.null.zeroed(to_raw) if x.null else to_raw)[x.basis.kept]
    raw = np.linalg.inv(to_raw)
    if x.basis.layout.has_intercept and z.basis.layout.has_intercept and not columns.absorbed:
        # Taking out the means changes no test, and keeps a large one from hiding the rest.
        raw[0, 1:] = 0
    names, instruments = x.basis.layout.names, set(z.basis.layout.names)
    endogenous, is_exogenous = {}, _unexplained(columns, raw) < ROUNDING
    for i, column in enumerate(x.basis.kept.tolist()):
        if names[column] in instruments:
            is_exogenous[i] = True
        if not is_exogenous[i]:
            endogenous[names[column]] = raw[:, i]
    # The raw columns may be nearly collinear. Their span is where the others' coefficients are 0.
    return endogenous, complement(to_raw[~is_exogenous].T)


def _check_identified(columns: Columns, endogenous: list[str]) -> None:
    """Raise unless the order and rank conditions hold."""
    x, z = columns.x, columns.z
    if z.rank < x.rank:
        excluded = max(z.rank - x.rank + len(endogenous), 0)
        aliased = redundant_instruments(columns)
        raise DataError(
            f"Too few instruments: the model has {count(len(endogenous), 'endogenous regressor')} "
            f"({listing(endogenous)}) but {count(excluded, 'excluded instrument')}. "
            + (f"What {listing(aliased)} adds is already in the model. " if aliased else "")
            + "It needs at least one for each."
        )
    if endogenous and np.linalg.svd(columns.cosines, compute_uv=False)[-1] ** 2 < ROUNDING**2:
        raise DataError(
            f"The instruments do not identify {listing(endogenous)}: given the other regressors, "
            "some combination of these is exactly unrelated to them. Add an instrument."
        )


def redundant_instruments(columns: Columns) -> list[str]:
    """Return the excluded instruments that are combinations of the others, or are absorbed."""
    z, regressors = columns.z, set(columns.x.basis.layout.names)
    aliased = [z.basis.layout.names[i] for i in z.null.columns.tolist()] if z.null else []
    return [name for name in aliased if name not in regressors]


def _residual_products(
    design: Design, columns: Columns, theta: Array
) -> tuple[Array, Array, float]:
    """Return Q_x' e, Q_z' e and e'e, with the residuals e computed from the rows."""
    coef, instruments = columns.x.root @ theta, columns.z.basis

    def sums(block: Block) -> tuple[Array, Array, float]:
        residuals = block.target - block.dot(coef)
        weighted = times(block.rows.weights, residuals)
        other = Block(block.rows, instruments)
        return block.tdot(weighted), other.tdot(weighted), float(weighted @ residuals)

    on_regressors, on_instruments, ssr = design.reduce(sums)
    return on_regressors @ columns.x.root, on_instruments @ columns.z.root, ssr
