"""A move of the rows, and which columns of each linear predictor it changes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.rows import Rows
from regformula.inference.estimability import Estimability, FreeDirections


@dataclass(frozen=True, eq=False)
class Move:
    """A change to some inputs of every row. With no attributes set, it changes nothing.

    Attributes
    ----------
    rows : Rows, optional
        The rows after it. For a derivative, the rows with ``tangents`` and the offsets' slopes.
    atoms, factors : frozenset of int
        The inputs that change.
    is_derivative : bool
    size : float
        For a derivative, a typical change of the variable.
    along : int, optional
        In place of ``rows``: the derivative is in this linear predictor itself.
    changes_cells : bool
        Whether rows move to other levels of an absorbed factor.
    """

    rows: Rows | None = None
    atoms: frozenset[int] = frozenset()
    factors: frozenset[int] = frozenset()
    is_derivative: bool = False
    size: float = 1.0
    along: int | None = None
    changes_cells: bool = False


@dataclass(frozen=True, eq=False)
class Equation:
    """One linear predictor of a fit, in the shifted columns that moves are written in."""

    predictor: LinearPredictor
    coef: Array
    span: slice
    directions: FreeDirections
    drift_span: slice

    @cached
    def to_shifted(self) -> Array:
        """The gradient in θ of each shifted column's coefficient, one in each row."""
        return self.predictor.basis.to_shifted(np.eye(len(self.coef)))

    @cached
    def forms(self) -> Array:
        """For each shifted column, its coefficient and then its weight in each free direction."""
        return np.column_stack(
            [self.predictor.basis.to_shifted(self.coef), self.directions.vectors]
        )

    @cached
    def finite(self) -> LinearPredictor:
        """The predictor before separation drives it to a limit."""
        is_separated = self.predictor.separation is not None
        return replace(self.predictor, separation=None) if is_separated else self.predictor

    @cached
    def groups_of_atom(self) -> dict[int, list[int]]:
        """For each atom, the groups of columns that it enters."""
        found: dict[int, list[int]] = {}
        for i, group in enumerate(self.predictor.basis.layout.groups):
            for atom, _ in group.monomial:
                found.setdefault(atom, []).append(i)
        return found

    def moved_by(self, move: Move) -> MovedColumns | None:
        """Return the shifted columns that a move changes, if there are any."""
        shift = self.predictor.basis.shift
        layout = shift.layout
        chosen = {i for atom in move.atoms for i in self.groups_of_atom.get(atom, ())}
        for i, group in enumerate(layout.groups if move.factors else ()):
            if group.codings and any(factor in move.factors for factor, _ in group.codings):
                chosen.add(i)
        if not chosen:
            return None
        groups, lower, columns = [], {}, list[int]()
        for new, old in enumerate(sorted(chosen)):
            group = layout.groups[old]
            positions = range(len(columns), len(columns) + len(group.positions))
            groups.append(group._replace(positions=positions))
            columns += group.positions
            if old in shift.lower:
                lower[new] = shift.lower[old]
        names = [layout.names[column] for column in columns]
        return MovedColumns(
            columns, Basis.of(Shift(replace(layout, names=names, groups=groups), lower))
        )


class MovedColumns(NamedTuple):
    """The positions of the shifted columns that a move changes, and a basis of only those."""

    columns: list[int]
    basis: Basis


def equations_of(fit: Fit) -> list[Equation]:
    """Return each linear predictor of a fit."""
    working, free = fit.working, fit.once(Estimability.of)
    parts = zip(working.predictors, working.spans, free.each, free.spans, strict=True)
    return [
        Equation(predictor, working.coef[span], span, directions, drift_span)
        for predictor, span, directions, drift_span in parts
    ]
