"""Two-stage least squares: β = (X' P X)⁻¹ X' P y, where P projects on the instruments Z.

On orthonormal columns Q_x and Q_z (see `WorkingColumns`), let A = Q_z' Q_x and c = Q_z' y. The
estimate minimises |c - A θ|², a least-squares problem with a row for each instrument. With A = Q R,
θ = R⁻¹ Q' c, and its covariance is σ² (R'R)⁻¹. The residuals that give σ² are y - Xβ, with the
regressors themselves and not their projections (Wooldridge 2010, "Econometric Analysis of Cross
Section and Panel Data", chapter 5).

X and Z share their exogenous columns, so one joint design has each distinct column once. One pass
over it gives every cross-product of X, Z and y, and absorbed factors are projected out only once.
X and Z then get working columns of their own (see `regformula.design.basis`), each of which is a
combination of the joint design's shifted columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.layout import Group, Layout
from regformula.errors import DataError, count, listing
from regformula.numerics.absorbed.factors import Absorbed, absorb
from regformula.numerics.factorization import NullSpace, factorize
from regformula.numerics.linear_algebra import EPSILON, complement

# The part of the design that has all instruments, the exogenous regressors among them.
INSTRUMENTS = "instruments"
# The share of a column's sum of squares that rounding in the cross-products may leave unexplained
# or explain. Working columns amplify the machine precision by up to a few thousand.
ROUNDING = 1e-11
# A residual sum of squares below this share of the terms that cancel in it has lost more than
# four digits, and is summed from the rows instead.
_CANCELLATION = 1e-4


@dataclass(frozen=True, eq=False)
class WorkingColumns:
    """The working columns W of X or of Z. Q = W U has orthonormal columns under the weights.

    Attributes
    ----------
    combinations : ndarray
        W, as combinations of the joint design's shifted columns, one in each column.
    root : ndarray
        The upper triangle U.
    effects : ndarray
        Q'y.
    """

    basis: Basis
    null: NullSpace | None
    combinations: Array
    root: Array
    effects: Array

    @property
    def rank(self) -> int:
        """The number of columns."""
        return len(self.root)

    def combined(self, coordinates: Array) -> Array:
        """Return Q times some coordinates, as combinations of the joint columns."""
        return np.asarray(self.combinations @ (self.root @ coordinates))


@dataclass(frozen=True, eq=False)
class JointColumns:
    """All that two-stage least squares needs of the data. It holds no rows.

    Attributes
    ----------
    joint : Basis
        The shifted columns of the joint design.
    cosines : ndarray
        A = Q_z' Q_x. Its singular values are the canonical correlations of X and Z.
    total : float
        y'y.
    errors : ndarray
        The norm of what projecting out absorbed factors has left wrong in each joint column, and
        last in y.
    """

    x: WorkingColumns
    z: WorkingColumns
    joint: Basis
    cosines: Array
    total: float
    absorbed: Absorbed | None
    errors: Array

    def basis_of(self, combinations: Array) -> Basis:
        """Return the basis whose columns are these combinations of the joint columns."""
        return _basis_of(self.joint, combinations)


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

    columns: JointColumns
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
    design, columns = _cross_products(design)
    x, z, cosines = columns.x, columns.z, columns.cosines
    endogenous, exogenous = _split_regressors(columns)
    _check_identified(columns, list(endogenous))
    excluded = complement(cosines @ exogenous)

    orthogonal, triangle = np.linalg.qr(cosines)
    inverse = solve_triangular(triangle, np.eye(x.rank)) if x.rank else triangle
    theta = inverse @ (z.effects @ orthogonal)
    # The residuals are those of least squares, plus the gap between the two fits.
    gap = theta - x.effects
    ssr = columns.total - x.effects @ x.effects + gap @ gap
    size = columns.total + theta @ theta
    if ssr < _CANCELLATION * size:
        # One step of iterative refinement, from the residuals themselves.
        on_regressors, on_instruments, ssr = _residual_products(design, columns, theta)
        step = inverse @ (on_instruments @ orthogonal)
        theta, ssr = theta + step, ssr - 2 * step @ on_regressors + step @ step

    df_resid = design.nobs - x.rank
    if columns.absorbed:
        df_resid -= columns.absorbed.rank
    elif centre := x.basis.shift.response:
        # The response was rounded at its own size, before its centre was taken off.
        size += (centre / x.root[0, 0]) ** 2
    # Residuals within their own rounding error are those of a perfect fit.
    noise = 4 * EPSILON * np.sqrt(size) + columns.errors @ np.append(np.abs(x.combined(theta)), 1)
    if df_resid <= 0 or ssr <= noise**2:
        ssr = 0.0
    root = x.root @ inverse * np.sign(inverse.diagonal())
    return design, TwoStages(columns, endogenous, excluded, theta, root, float(ssr), df_resid)


def _cross_products(design: Design) -> tuple[Design, JointColumns]:
    """Return the rows that are fitted, in the working columns of X, and their cross-products."""
    shifts = [Shift.of(design.layout, response=True), Shift.of(design.parts[INSTRUMENTS], False)]
    joint_shift, places = _joined(shifts)
    joint, absorbed = design.with_basis(Basis.of(joint_shift)), None
    floor = np.zeros(len(joint.layout.names))
    errors = np.zeros(len(floor) + 1)
    if design.schema.inputs.absorbed:
        absorption = absorb(joint)
        joint, absorbed, floor = absorption.design, absorption.absorbed, absorption.floor
        errors = absorption.errors
    # Absorbed factors take the place of an intercept, which then has no cross-products.
    present = np.append(joint.basis.kept, -1)
    moments = np.zeros((len(floor) + 1,) * 2)
    moments[np.ix_(present, present)] = joint.moments()

    def working_columns(shift: Shift, place: Array) -> WorkingColumns:
        """Factorise X or Z, whose columns have a ``place`` among the joint ones."""
        kept = np.flatnonzero(np.isin(place, joint.basis.kept))
        effects = tuple(table[:, np.append(place, -1)] for table in joint.basis.effects)
        basis = Basis.of(replace(shift, response=joint_shift.response))
        own = np.append(place[kept], -1)
        alone = joint.with_basis(replace(basis, kept=kept, effects=effects))
        factors = factorize(alone, floor[place], moments[np.ix_(own, own)])
        basis, root = factors.design.basis, factors.root
        combinations = np.zeros((len(floor), len(root)))
        combinations[place] = basis.to_shifted(np.eye(len(root)))
        return WorkingColumns(
            basis, factors.null, combinations, root, factors.moments[-1, :-1] @ root
        )

    x, z = map(working_columns, shifts, places)
    basis = replace(joint.basis, precise=x.basis.precise or z.basis.precise)
    if len(x.basis.replaced) or len(z.basis.replaced):
        # Nearly collinear columns were replaced by residuals, whose products need the rows.
        both = _basis_of(basis, np.hstack([x.combinations, z.combinations]))
        cross = joint.with_basis(both).moments()[x.rank : -1, : x.rank]
    else:
        cross = moments[np.ix_(places[1][z.basis.kept], places[0][x.basis.kept])]
    cosines = z.root.T @ cross @ x.root
    columns = JointColumns(x, z, basis, cosines, float(moments[-1, -1]), absorbed, errors)
    return replace(joint, basis=x.basis, parts=design.parts), columns


def _joined(shifts: list[Shift]) -> tuple[Shift, list[Array]]:
    """Return the distinct shifted columns of several designs, and where each one's own are."""
    names: list[str] = []
    groups: list[Group] = []
    lower: dict[int, list[Group]] = {}
    known: dict[object, list[int]] = {}
    places = []
    for shift in shifts:
        layout, place = shift.layout, np.zeros(len(shift.layout.names), dtype=np.intp)
        for i, group in enumerate(layout.groups):
            own = [layout.names[column] for column in group.positions]
            key = (tuple(own), group.monomial, i in shift.lower)
            if key not in known:
                known[key] = list(range(len(names), len(names) + len(own)))
                if i in shift.lower:
                    lower[len(groups)] = [
                        g._replace(positions=place[g.positions].tolist()) for g in shift.lower[i]
                    ]
                groups.append(group._replace(positions=known[key]))
                names += own
            place[group.positions] = known[key]
        places.append(place)
    first = shifts[0]
    layout = Layout(names, groups, {}, first.layout.centres, first.layout.coarse)
    return Shift(layout, lower, first.response), places


def _basis_of(joint: Basis, combinations: Array) -> Basis:
    # A combination that is one column as it stands keeps that column's cheap storage.
    largest = np.abs(combinations).argmax(axis=0)
    is_plain = (np.count_nonzero(combinations, axis=0) == 1) & (combinations.sum(axis=0) == 1)
    replaced = np.flatnonzero(~is_plain)
    return replace(joint, kept=largest, replaced=replaced, combinations=combinations[:, replaced].T)


def _unexplained(columns: JointColumns, coordinates: Array) -> Array:
    """Return the share that Z leaves unexplained of some combinations of Q_x."""
    explained = np.square(columns.cosines @ coordinates).sum(axis=0)
    return np.asarray(1 - explained / np.square(coordinates).sum(axis=0))


def _split_regressors(columns: JointColumns) -> tuple[dict[str, Array], Array]:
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


def _check_identified(columns: JointColumns, endogenous: list[str]) -> None:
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


def redundant_instruments(columns: JointColumns) -> list[str]:
    """Return the excluded instruments that are combinations of the others, or are absorbed."""
    z, regressors = columns.z, set(columns.x.basis.layout.names)
    aliased = [z.basis.layout.names[i] for i in z.null.columns.tolist()] if z.null else []
    return [name for name in aliased if name not in regressors]


def _residual_products(
    design: Design, columns: JointColumns, theta: Array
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
