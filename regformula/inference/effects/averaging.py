"""Average a prediction over rows, after a move or along one, with its gradient.

Row i has the linear predictors η_i, the prediction f(η_i), its gradient G(η_i), and a share s_i. A
move changes a few of its columns by Δ_i, and so its predictors by δ_i = Δ_i b. With W the working
columns,

    after a move:  Σ s f(η + δ),   whose gradient is  Σ s G(η + δ) (W + Δ),
    along a move:  Σ s G(η) δ,     whose gradient is  Σ s (G′(η) δ W + G(η) Δ).

Only Δ is built for each move, so many variables cost little more than one pass over W each.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block, Tangent, summing
from regformula.design.rows import Rows
from regformula.inference.effects.sampling import SamplingError
from regformula.inference.estimability import Estimability, FreeDirections, Linearised

# Stands in for an infinite predictor in derivatives. Every link is flat to rounding error there.
_FAR_OUT = 50.0
# How many moves share a pass over the rows. Each holds a few columns of its own meanwhile.
_MOVES_PER_PASS = 32
# In smaller blocks, setting up each move would take longer than its arithmetic.
_LEAST_ROWS = 4096
# A difference below this share of its terms is the rounding error of their cancelling.
_CANCELLED = 1e-12
# The name of the row column that tells a block where it starts.
_ROW_NUMBER = "row number"


# A move, and which columns of each linear predictor it changes


@dataclass(frozen=True, eq=False)
class Move:
    """A change to some inputs of every row. With no attributes set, it changes nothing.

    Attributes
    ----------
    rows : Rows, optional
        The changed rows. For a derivative, the rows with ``tangents`` and the offsets' slopes.
    atoms, factors : frozenset of int
        The inputs that change.
    is_derivative : bool
    size : float
        For a derivative, a typical change of the variable.
    along : int, optional
        The index of a linear predictor to differentiate in. Such a move has no ``rows``.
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
class ShiftedPredictor:
    """One linear predictor of a fit, in the shifted columns that moves are written in."""

    predictor: LinearPredictor
    coef: Array
    span: slice
    directions: FreeDirections
    departure_span: slice

    @cached
    def to_shifted(self) -> Array:
        """The gradient in θ of each shifted column's coefficient, one in each row."""
        identity = np.eye(len(self.coef), self.span.stop - self.span.start)
        return self.predictor.basis.to_shifted(identity)

    @cached
    def forms(self) -> Array:
        """For each shifted column, its coefficient and then its weight in each free direction."""
        coefficients = self.predictor.basis.to_shifted(self.coef)
        return np.column_stack([coefficients, self.directions.vectors])

    @cached
    def finite(self) -> LinearPredictor:
        """The predictor before separation drives it to a limit."""
        return self.predictor.without_limits()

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
        basis = Basis.of(Shift(replace(layout, names=names, groups=groups), lower))
        return MovedColumns(columns, basis)


class MovedColumns(NamedTuple):
    """The positions of the shifted columns that a move changes, and a basis of only those."""

    columns: list[int]
    basis: Basis


def equations_of(fit: Fit) -> list[ShiftedPredictor]:
    """Return each linear predictor of a fit."""
    working, free = fit.working, fit.once(Estimability.of)
    parts = zip(working.predictors, working.spans, free.each, free.spans, strict=True)
    # Gradients serve only a covariance. Without one they have no entries, which suits wide fits.
    return [
        ShiftedPredictor(
            predictor,
            working.coef[span],
            span if fit.has_covariance else slice(0, 0),
            directions,
            departure_span,
        )
        for predictor, span, directions, departure_span in parts
    ]


# Averages, for many moves in one pass


@dataclass(frozen=True, eq=False)
class Averager:
    """Averages a prediction over some rows. Each result runs over groups, and then outcomes.

    Unless ``is_grid``, the rows are the fitted ones, perhaps with some columns set. With
    ``sampling``, each gradient is followed by the entries e of the rows' sampling error.
    """

    fit: Fit
    predictor: Predictor
    rows: Rows
    shares: Shares
    is_grid: bool = False
    sampling: SamplingError | None = None

    @classmethod
    def of_population(cls, fit: Fit, which: str, rows: Rows, shares: Shares) -> Averager:
        """Return an averager of the fitted rows, which a survey treats as a sample."""
        sampling = SamplingError.of(fit, shares.groups)
        return cls(fit, fit.predictor(which), rows, shares, sampling=sampling)

    def average(self, moves: Iterable[Move]) -> Iterator[Linearised]:
        """Yield the average after each move, or along it if it is a derivative."""
        moves = iter(moves)
        while batch := list(itertools.islice(moves, _MOVES_PER_PASS)):
            found = iter(self._pass([move for move in batch if not move.changes_cells]))
            for move in batch:
                if move.changes_cells and move.rows is not None:
                    yield from replace(self, rows=move.rows).average([Move()])
                else:
                    yield next(found)

    def sensitivities(self) -> list[Linearised]:
        """Return the average derivative of the prediction in each linear predictor."""
        count = len(self.fit.working.predictors)
        return list(self.average(Move(is_derivative=True, along=k) for k in range(count)))

    def along(self, moves: Iterable[Move]) -> Iterator[Linearised]:
        """Yield the average derivative along each move."""
        return self.average(moves)

    def _pass(self, moves: list[Move]) -> tuple[Linearised, ...]:
        if not moves:
            return ()
        equations = self.fit.once(equations_of)
        moved = [[equation.moved_by(move) for equation in equations] for move in moves]

        has_separated = self.fit.working.is_separated and not self.is_grid
        separated = self.fit.once(_separated) if has_separated else None

        def on_block(block: Block) -> tuple[Linearised, ...]:
            start = int(block.rows.columns[_ROW_NUMBER][0])
            sums = _BlockSums(self, block, start, separated)
            with np.errstate(all="ignore"):
                return tuple(sums.of(*pair) for pair in zip(moves, moved, strict=True))

        numbered = {**self.rows.columns, _ROW_NUMBER: np.arange(self.rows.size)}
        design = self.fit.design.with_rows(replace(self.rows, columns=numbered))
        if self.sampling is None:
            return tuple(design.reduce(on_block, least=_LEAST_ROWS))
        # A block's results must not far outweigh its rows.
        found = design.reduce(on_block, least=max(_LEAST_ROWS, self.sampling.size))
        ones = np.ones((1, self.rows.size))
        of_shares = self.shares.sampling_errors(self.sampling, ones, slice(None))
        return tuple(_about_the_average(each, of_shares) for each in found)


def _about_the_average(found: Linearised, of_shares: Array) -> Linearised:
    """Turn the sampling error of Σ s f into that of Σ s (f - Q), where Q is the average.

    ``of_shares`` has the sampling error of Σ s in each group.
    """
    gradients, size = found.gradients.copy(), of_shares.shape[1]
    with np.errstate(invalid="ignore"):
        expected = found.values[:, None] * of_shares.repeat(len(found) // len(of_shares), axis=0)
        errors = gradients[:, -size:] - expected
    gradients[:, -size:] = np.where(np.abs(errors) > _CANCELLED * np.abs(expected), errors, 0)
    return replace(found, gradients=gradients)


def _separated(fit: Fit) -> Array:
    """Return which linear predictors are infinite in each fitted row."""
    eta = fit.design.collect(fit.linear, wide=True)
    return np.asarray(np.isinf(eta).reshape(len(fit.working.predictors), -1))


@dataclass(frozen=True, eq=False)
class AtAverage(Averager):
    """Averages the linear predictors first, and predicts from those: "at the means"."""

    @cached
    def _linear(self) -> Averager:
        return Averager(self.fit, AllLinear(), self.rows, self.shares)

    @cached
    def _centre(self) -> Linearised:
        return next(self._linear.average([Move()]))

    def average(self, moves: Iterable[Move]) -> Iterator[Linearised]:
        """Yield the prediction at the average after each move."""
        for eta in self._linear.average(moves):
            point = eta.values[:, None]
            values = self.predictor.values(point)[:, 0]
            yield eta.combined(self.predictor.gradient(point)[:, :, 0], values)

    def sensitivities(self) -> list[Linearised]:
        """Return the derivative of the prediction in each linear predictor, at the average."""
        point = self._centre.values[:, None]
        gradient = self.predictor.gradient(point)[:, :, 0]
        return [
            self._centre.combined(self.predictor.curvature(point, unit[:, None])[:, :, 0], slopes)
            for unit, slopes in zip(np.eye(len(point)), gradient.T, strict=True)
        ]

    def along(self, moves: Iterable[Move]) -> Iterator[Linearised]:
        """Yield the derivative at the average, along each move."""
        sensitivities = self.sensitivities()
        for change in self._linear.average(moves):
            each = [change[k : k + 1] for k in range(len(change))]
            yield chain_rule(sensitivities, each)


def chain_rule(sensitivities: list[Linearised], changes: list[Linearised]) -> Linearised:
    """Return Σₖ Gₖ δₖ over the linear predictors k, for changes δ that are the same in every row.

    The result has the entries of the first change, then those of the second, and so on.
    """
    size, count = len(sensitivities[0]), len(changes[0])
    which_change, which_sensitivity = np.divmod(np.arange(size * count), size)
    products = [
        sensitivity[which_sensitivity].times(change[which_change])
        for sensitivity, change in zip(sensitivities, changes, strict=True)
    ]
    return sum(products[1:], products[0])


# The sums over one block of rows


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

    def sampling_errors(self, sampling: SamplingError, values: Array, rows: slice) -> Array:
        """Return the sampling errors of the sums over ``rows``, by group and then by line."""
        own = self[rows]
        codes = np.zeros(len(own.weights), dtype=np.intp) if own.codes is None else own.codes
        terms = (summing(codes, self.groups, own.weights * line) for line in values)
        errors = np.stack([sampling.of_totals(each, rows) for each in terms], axis=1)
        return errors.reshape(-1, sampling.size)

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
    departures : list of ndarray
        For each predictor, the rows' departures along its free directions.
    at_limit : ndarray, optional
        Under separation, which of the predictors are infinite.
    """

    eta: Array
    departures: list[Array]
    at_limit: Array | None = None


class _BlockSums:
    """One block's part of the sums in the module's equations.

    ``start`` is the number of the block's first row. ``separated`` marks, in all fitted rows, the
    linear predictors that are infinite before any move.
    """

    def __init__(
        self, averager: Averager, block: Block, start: int, separated: Array | None
    ) -> None:
        self.averager, self.fit, self.predictor = averager, averager.fit, averager.predictor
        self.place = slice(start, start + block.size)
        self.shares = averager.shares[self.place]
        self.separated = np.False_ if separated is None else separated[:, self.place]
        self.equations, self.free = self.fit.once(equations_of), self.fit.once(Estimability.of)
        self.rows, self.blocks = block.rows, self.fit.stack(block).blocks
        pairs = list(zip(self.equations, self.blocks, strict=True))
        self.eta = np.array([e.finite.values(own, e.coef) for e, own in pairs])
        self.departures = [e.directions.of_rows(own) for e, own in pairs]

    def of(self, move: Move, moved: list[MovedColumns | None]) -> Linearised:
        """Return the sums for one move."""
        rows = self.rows if move.rows is None else move.rows.part(self.place.start, self.place.stop)
        deltas, change, departure_changes = self._changes(move, rows, moved)
        if move.is_derivative:
            point, weights_of_delta = self._unmoved
            weights_of_w = self._derivative(point.eta, change)
            values = (weights_of_delta * change).sum(axis=1)
        else:
            departures = [a + b for a, b in zip(self.departures, departure_changes, strict=True)]
            point = self._point(rows, self.eta + change, departures)
            weights_of_w = weights_of_delta = self._derivative(point.eta)
            values = self.predictor.values(point.eta)

        size = self.shares.groups * len(values)
        gradients = np.zeros((size, self.equations[-1].span.stop))
        for k, (equation, columns) in enumerate(zip(self.equations, moved, strict=True)):
            own = gradients[:, equation.span]
            if own.size and weights_of_w[:, k].any():
                own += self.shares.of_columns(self.blocks[k], weights_of_w[:, k])
            if columns:
                for sign, delta in deltas[k]:
                    sums = self.shares.of_columns(delta, weights_of_delta[:, k])
                    own += sign * sums @ equation.to_shifted[columns.columns]
        if sampling := self.averager.sampling:
            errors = self.averager.shares.sampling_errors(sampling, values, self.place)
            gradients = np.hstack([gradients, errors])

        departure_sums = departure_sizes = np.empty((size, 0))
        if self.free.count:
            terms = self._departure_terms(
                move, point, weights_of_w, weights_of_delta, departure_changes
            )
            absolute = replace(self.shares, weights=np.abs(self.shares.weights))
            departure_sums = self.shares.of_values(terms).reshape(size, -1)
            departure_sizes = absolute.of_values(np.abs(terms)).reshape(size, -1)
        return Linearised(
            self.shares.of_values(values).ravel(), gradients, departure_sums, departure_sizes
        )

    def _departure_terms(
        self,
        move: Move,
        point: _Point,
        weights_of_w: Array,
        weights_of_delta: Array,
        changes: list[Array],
    ) -> Array:
        """Return each row's part in each outcome's departures, with shape (M, departures, n)."""
        terms = np.zeros((len(weights_of_w), self.free.count, self.rows.size))
        for k, equation in enumerate(self.equations):
            own = terms[:, equation.departure_span]
            own += weights_of_w[:, k, None] * point.departures[k]
            if move.is_derivative:
                typical = equation.directions.cleaned(changes[k] * move.size)
                own += weights_of_delta[:, k, None] * typical / move.size
            if point.at_limit is not None:
                # A row that is at its limit has no further to go.
                own[:, equation.directions.separating, point.at_limit[k]] = 0
        if point.at_limit is not None and not move.is_derivative:
            terms[:, -1] = (point.at_limit & ~self.separated).sum(axis=0)
        return terms

    @cached
    def _unmoved(self) -> tuple[_Point, Array]:
        """The rows as they are, and G there."""
        point = self._point(self.rows, self.eta, self.departures)
        return point, self._derivative(point.eta)

    def _changes(
        self, move: Move, rows: Rows, moved: list[MovedColumns | None]
    ) -> tuple[list[list[tuple[int, Block]]], Array, list[Array]]:
        """Return for each predictor Δ as signed blocks, δ, and the change of the departures."""
        deltas: list[list[tuple[int, Block]]] = [[] for _ in moved]
        change = np.zeros(self.eta.shape)
        departure_changes = [np.zeros(departures.shape) for departures in self.departures]
        if move.along is not None:
            change[move.along] = 1
        if move.rows is None:
            return deltas, change, departure_changes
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
                departure_changes[k] += products[1:]
        return deltas, change, departure_changes

    def _point(self, rows: Rows, eta: Array, departures: list[Array]) -> _Point:
        """Return the predictors at their limits under separation, and the cleaned departures.

        A linear prediction stays finite, since its departures may yet cancel from the average.
        """
        if self.free.count:
            departures = [
                free.cleaned(own) for free, own in zip(self.free.each, departures, strict=True)
            ]
        if not self.free.has_limits or is_linear(self.predictor):
            return _Point(eta, departures)
        working = self.fit.working
        stack = self.fit.stack(Block(rows, working.main.basis))
        # A row whose absorbed effect is infinite stays at its limit, whatever else changes.
        eta = np.where(np.isinf(eta), eta, working.linear(stack))
        at_limit = np.isinf(eta)
        return _Point(self.predictor.at_limits(eta, working, stack), departures, at_limit)

    def _derivative(self, eta: Array, direction: Array | None = None) -> Array:
        """Return G, or with a direction G′ δ. Either is zero in a predictor that is infinite."""
        may_be_infinite = self.free.has_limits or self.fit.absorbs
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
