"""Average a prediction over rows, for many moves in one pass. `block_sums` has the equations."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import Rows
from regformula.inference.block_sums import AllLinear, BlockSums, Shares
from regformula.inference.equations import Move, equations_of
from regformula.inference.linearised import Linearised

# How many moves share a pass over the rows. Each holds a few columns of its own meanwhile.
_MOVES_PER_PASS = 32
# In smaller blocks, setting up each move would take longer than its arithmetic.
_LEAST_ROWS = 4096
_ROW_NUMBER = "row number"


@dataclass(frozen=True, eq=False)
class Averager:
    """Averages a prediction over some rows. Each result runs over groups, and then outcomes.

    The rows are the fitted ones, perhaps with some columns set, unless they are a grid.
    """

    fit: Fit
    predictor: Predictor
    rows: Rows
    shares: Shares
    is_grid: bool = False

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
            sums = BlockSums(self.fit, self.predictor, self.shares, block, start, separated)
            with np.errstate(all="ignore"):
                return tuple(sums.of(*pair) for pair in zip(moves, moved, strict=True))

        numbered = {**self.rows.columns, _ROW_NUMBER: np.arange(self.rows.size)}
        design = self.fit.design.with_rows(replace(self.rows, columns=numbered))
        return tuple(design.reduce(on_block, least=_LEAST_ROWS))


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
            yield through(sensitivities, each)


def through(sensitivities: list[Linearised], changes: list[Linearised]) -> Linearised:
    """Return Σₖ Gₖ δₖ for changes δ that are the same in every row: each change, then each G."""
    size, count = len(sensitivities[0]), len(changes[0])
    which_change, which_sensitivity = np.divmod(np.arange(size * count), size)
    products = [
        sensitivity[which_sensitivity].times(change[which_change])
        for sensitivity, change in zip(sensitivities, changes, strict=True)
    ]
    return sum(products[1:], products[0])
