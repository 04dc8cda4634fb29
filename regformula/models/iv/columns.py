"""The regressors X and the instruments Z, side by side.

The two share their exogenous columns, so one joint design has each distinct column once. One pass
over it gives every cross-product of X, Z and y, and absorbed factors are projected out only once.
X and Z then get working columns of their own (see `regformula.design.basis`), each of which is a
combination of the joint design's shifted columns.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.design import Design
from regformula.design.layout import Group, Layout
from regformula.models.iv.spellings import INSTRUMENTS
from regformula.numerics.absorbed import Absorbed, absorb
from regformula.numerics.factorization import NullSpace, factorize


@dataclass(frozen=True, eq=False)
class Side:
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
class Columns:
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

    x: Side
    z: Side
    joint: Basis
    cosines: Array
    total: float
    absorbed: Absorbed | None
    errors: Array

    def basis_of(self, combinations: Array) -> Basis:
        """Return the basis whose columns are these combinations of the joint columns."""
        return _basis_of(self.joint, combinations)


def side_by_side(design: Design) -> tuple[Design, Columns]:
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

    def side(shift: Shift, place: Array) -> Side:
        kept = np.flatnonzero(np.isin(place, joint.basis.kept))
        effects = tuple(table[:, np.append(place, -1)] for table in joint.basis.effects)
        basis = Basis.of(replace(shift, response=joint_shift.response))
        own = np.append(place[kept], -1)
        alone = joint.with_basis(replace(basis, kept=kept, effects=effects))
        factors = factorize(alone, floor[place], moments[np.ix_(own, own)])
        basis, root = factors.design.basis, factors.root
        combinations = np.zeros((len(floor), len(root)))
        combinations[place] = basis.to_shifted(np.eye(len(root)))
        return Side(basis, factors.null, combinations, root, factors.moments[-1, :-1] @ root)

    x, z = map(side, shifts, places)
    basis = replace(joint.basis, precise=x.basis.precise or z.basis.precise)
    if len(x.basis.replaced) or len(z.basis.replaced):
        # Nearly collinear columns were replaced by residuals, whose products need the rows.
        both = _basis_of(basis, np.hstack([x.combinations, z.combinations]))
        cross = joint.with_basis(both).moments()[x.rank : -1, : x.rank]
    else:
        cross = moments[np.ix_(places[1][z.basis.kept], places[0][x.basis.kept])]
    cosines = z.root.T @ cross @ x.root
    columns = Columns(x, z, basis, cosines, float(moments[-1, -1]), absorbed, errors)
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
