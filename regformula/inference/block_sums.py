"""Weighted sums over rows of a prediction, after a move or along one, with their gradients.

Row i has the linear predictors η_i, the prediction f(η_i), its gradient G(η_i), and a share s_i. A
move changes a few of its columns by Δ_i, and so its predictors by δ_i = Δ_i b. With W the working
columns,

    after a move:  Σ s f(η + δ),   whose gradient is  Σ s G(η + δ) (W + Δ),
    along a move:  Σ s G(η) δ,     whose gradient is  Σ s (G′(η) δ W + G(η) Δ).

Only Δ is built for each move, so many variables cost little more than one pass over W each.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.block import Block, Tangent, summing
from regformula.design.rows import Rows
from regformula.inference.equations import Move, MovedColumns, equations_of
from regformula.inference.estimability import Estimability
from regformula.inference.linearised import Linearised

# Stands in for an infinite predictor in derivatives. Every link is flat to rounding error there.
_FAR_OUT = 50.0


@dataclass(frozen=True, eq=False)
class Shares:
    """Each row's group, and its weight in that group's average."""

    weights: Array
    codes: Array | None = None
    groups: int = 1

    def __getitem__(self, rows: slice) -> Shares:
        codes = None if self.codes is None else self.codes[rows]
        return Shares(self.weights[rows], codes, self.groups)

    def of_values(self, values: Array) -> Array:
        """Sum an array whose last axis runs over the rows. The result's first runs over groups."""
        if self.codes is None:
            return np.asarray(values @ self.weights)[None]
        flat = values.reshape(-1, len(self.weights))
        sums = summing(self.codes, self.groups, self.weights) @ flat.T
        return np.asarray(sums.reshape(self.groups, *values.shape[:-1]))

    def of_columns(self, block: Block, weights: Array) -> Array:
        """Sum a block's columns, for each group and then each row of ``weights``."""
        weights = weights * self.weights
        if self.codes is None:
            return np.array([block.tdot(row) for row in weights])
        sums = [block.sums_by(self.codes, self.groups, row)[:, :-1] for row in weights]
        return np.stack(sums, axis=1).reshape(self.groups * len(weights), -1)


class AllLinear(Predictor):
    """Every linear predictor, as an outcome of its own."""

    def index(self, eta: Array) -> Array:
        """Return the linear predictors."""
        return eta

    def index_gradient(self, eta: Array) -> Array:
        """Return the identity matrix for each row."""
        return np.broadcast_to(np.eye(len(eta))[:, :, None], (len(eta), *eta.shape))

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        """Return 0."""
        return np.zeros((len(eta), *eta.shape))


def is_linear(predictor: Predictor) -> bool:
    """Return whether a prediction is linear in the coefficients."""
    return isinstance(predictor, (ThroughLink, AllLinear)) and predictor.link.name == "identity"


class _Point(NamedTuple):
    """Some rows' linear predictors, as the prediction needs them.

    Attributes
    ----------
    drifts : list of ndarray
        For each predictor, the rows' drifts along its free directions.
    at_limit : ndarray, optional
        Under separation, which of the predictors are infinite.
    """

    eta: Array
    drifts: list[Array]
    at_limit: Array | None = None


class BlockSums:
    """One block's part of the sums in the module's equations.

    ``start`` is its first row. ``separated`` marks the linear predictors that the fit itself left
    at a limit, in all the rows, if those are the fitted ones.
    """

    def __init__(
        self,
        fit: Fit,
        predictor: Predictor,
        shares: Shares,
        block: Block,
        start: int,
        separated: Array | None,
    ) -> None:
        self.fit, self.predictor = fit, predictor
        self.place = slice(start, start + block.size)
        self.shares = shares[self.place]
        self.separated = np.False_ if separated is None else separated[:, self.place]
        self.equations, self.free = self.fit.once(equations_of), self.fit.once(Estimability.of)
        self.rows, self.blocks = block.rows, self.fit.stack(block).blocks
        pairs = list(zip(self.equations, self.blocks, strict=True))
        self.eta = np.array([e.finite.values(own, e.coef) for e, own in pairs])
        self.drifts = [e.directions.of_rows(own) for e, own in pairs]

    def of(self, move: Move, moved: list[MovedColumns | None]) -> Linearised:
        """Return the sums for one move."""
        rows = self.rows if move.rows is None else move.rows.part(self.place.start, self.place.stop)
        deltas, change, drift_changes = self._changes(move, rows, moved)
        # The weights of W and of Δ in the gradient.
        if move.is_derivative:
            point, on_delta = self._unmoved
            on_rows = self._derivative(point.eta, change)
            values = (on_delta * change).sum(axis=1)
        else:
            drifts = [a + b for a, b in zip(self.drifts, drift_changes, strict=True)]
            point = self._point(rows, self.eta + change, drifts)
            on_rows = on_delta = self._derivative(point.eta)
            values = self.predictor.values(point.eta)

        size = self.shares.groups * len(values)
        gradients = np.zeros((size, self.equations[-1].span.stop))
        for k, (equation, columns) in enumerate(zip(self.equations, moved, strict=True)):
            own = gradients[:, equation.span]
            if on_rows[:, k].any():
                own += self.shares.of_columns(self.blocks[k], on_rows[:, k])
            if columns:
                for sign, delta in deltas[k]:
                    sums = self.shares.of_columns(delta, on_delta[:, k])
                    own += sign * sums @ equation.to_shifted[columns.columns]

        drift_sums = drift_sizes = np.empty((size, 0))
        if self.free.count:
            terms = self._drift_terms(move, point, on_rows, on_delta, drift_changes)
            absolute = replace(self.shares, weights=np.abs(self.shares.weights))
            drift_sums = self.shares.of_values(terms).reshape(size, -1)
            drift_sizes = absolute.of_values(np.abs(terms)).reshape(size, -1)
        return Linearised(self.shares.of_values(values).ravel(), gradients, drift_sums, drift_sizes)

    def _drift_terms(
        self, move: Move, point: _Point, on_rows: Array, on_delta: Array, changes: list[Array]
    ) -> Array:
        """Return each row's part in each drift of each outcome, with shape (M, drifts, n)."""
        terms = np.zeros((len(on_rows), self.free.count, self.rows.size))
        for k, equation in enumerate(self.equations):
            own = terms[:, equation.drift_span]
            own += on_rows[:, k, None] * point.drifts[k]
            if move.is_derivative:
                typical = equation.directions.cleaned(changes[k] * move.size)
                own += on_delta[:, k, None] * typical / move.size
            if point.at_limit is not None:
                # A row that is at its limit has no further to go.
                own[:, equation.directions.separating, point.at_limit[k]] = 0
        if point.at_limit is not None and not move.is_derivative:
            terms[:, -1] = (point.at_limit & ~self.separated).sum(axis=0)
        return terms

    @cached
    def _unmoved(self) -> tuple[_Point, Array]:
        """The rows as they are, and G there."""
        point = self._point(self.rows, self.eta, self.drifts)
        return point, self._derivative(point.eta)

    def _changes(
        self, move: Move, rows: Rows, moved: list[MovedColumns | None]
    ) -> tuple[list[list[tuple[int, Block]]], Array, list[Array]]:
        """Return for each predictor Δ as signed blocks, δ, and the change of the rows' drifts."""
        deltas: list[list[tuple[int, Block]]] = [[] for _ in moved]
        change = np.zeros(self.eta.shape)
        drift_changes = [np.zeros(drifts.shape) for drifts in self.drifts]
        if move.along is not None:
            change[move.along] = 1
        if move.rows is None:
            return deltas, change, drift_changes
        for k, (equation, columns) in enumerate(zip(self.equations, moved, strict=True)):
            change[k] = _offset(equation.predictor, rows)
            if not move.is_derivative:
                change[k] -= _offset(equation.predictor, self.rows)
            if columns is None:
                continue
            if move.is_derivative:
                deltas[k] = [(1, Tangent(rows, columns.basis))]
            else:
                deltas[k] = [(1, Block(rows, columns.basis)), (-1, Block(self.rows, columns.basis))]
            for sign, delta in deltas[k]:
                products = sign * delta.dot(equation.forms[columns.columns])
                change[k] += products[0]
                drift_changes[k] += products[1:]
        return deltas, change, drift_changes

    def _point(self, rows: Rows, eta: Array, drifts: list[Array]) -> _Point:
        """Return finite predictors at their limits, and drifts without rounding error.

        A linear prediction stays finite, since its drifts may yet cancel from the average.
        """
        if self.free.count:
            drifts = [free.cleaned(own) for free, own in zip(self.free.each, drifts, strict=True)]
        if not self.free.has_limits or is_linear(self.predictor):
            return _Point(eta, drifts)
        working = self.fit.working
        stack = self.fit.stack(Block(rows, working.main.basis))
        # A row whose absorbed effect is infinite stays at its limit, whatever else changes.
        eta = np.where(np.isinf(eta), eta, working.linear(stack))
        at_limit = np.isinf(eta)
        return _Point(self.predictor.at_limits(eta, working, stack), drifts, at_limit)

    def _derivative(self, eta: Array, direction: Array | None = None) -> Array:
        """Return G, or with a direction G′ δ. Either is zero in a predictor that is infinite."""
        may_be_infinite = self.free.has_limits or self.fit.working.main.absorbed
        is_infinite = np.isinf(eta) if may_be_infinite else None
        if is_infinite is not None:
            eta = np.where(is_infinite, np.copysign(_FAR_OUT, eta), eta)
        if direction is None:
            found = self.predictor.gradient(eta)
        else:
            found = self.predictor.curvature(eta, direction)
        return found if is_infinite is None else np.where(is_infinite, 0.0, found)


def _offset(predictor: LinearPredictor, rows: Rows) -> Array | float:
    """Return the offset that a linear predictor adds."""
    offset = predictor.offset(rows)
    return 0.0 if offset is None else offset
