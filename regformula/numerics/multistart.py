"""The search for a likelihood's highest peak: where to start, and which end to keep.

Each start is climbed by `ascent.py`. On many rows in memory they are first climbed on a sample,
which leaves about four passes over all rows. The sample is only to save time. Unless every start
leads to the same well-determined peak, and all rows have a finite one there too, it is set aside.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from regformula import limits
from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import Block, spans_of, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import ConvergenceError, DataError, choose
from regformula.numerics.factorization import Factorization, factorize
from regformula.numerics.likelihood import (
    Coordinates,
    Equation,
    Likelihood,
    RowLikelihood,
    Start,
    Summit,
)
from regformula.numerics.newton import Ascent

# A sample for the first steps has this share of the rows, if that gives so many for a coefficient.
_SAMPLE_SHARE, _SAMPLE_ROWS = 16, 50
# With fewer rows than this, a pass costs no more than its overhead.
_LEAST_SAMPLE = 500
# A sample has so many steps to come within this squared distance, in errors, of its peak.
_SAMPLE_STEPS, _NEAR = 25, 1.0
# How far a restart moves the linear predictors, in their natural units.
_SCATTER = 1.0


class Search:
    """The maximisation of one likelihood on one design.

    Attributes
    ----------
    factors : list of Factorization
        The working columns of each equation, and what is aliased among them.
    """

    def __init__(
        self, of_rows: RowLikelihood, design: Design, equations: Sequence[Equation], maxiter: int
    ) -> None:
        _check_size(design, equations)
        self._maxiter = maxiter
        self._constant = factorize(design.constant())
        self._weight = float(self._constant.moments[0, 0])
        known: dict[object, Factorization] = {}
        self.factors = []
        for equation in equations:
            # Equations with the same columns share them, and so the work on each block.
            key = (equation.is_constant, tuple(equation.layout(design).names), equation.where)
            if key not in known:
                known[key] = self._factorize(of_rows, design, equation)
            self.factors.append(known[key])
        bases = [factors.design.basis for factors in self.factors]
        self.likelihood = Likelihood(of_rows, tuple(equations), bases)
        self.design = design.with_basis(bases[0])

    def _factorize(
        self, of_rows: RowLikelihood, design: Design, equation: Equation
    ) -> Factorization:
        if equation.is_constant:
            return self._constant
        columns, where = design.part(equation.part) if equation.part else design, equation.where
        if where is not None:
            columns = columns.restricted(lambda block: where(of_rows.response(block.rows)))
        return factorize(columns.shifted())

    def run(self, starts: Sequence[Start], restarts: int = 0) -> Summit:
        """Return the highest summit that is reached from the starts.

        If they do not all lead to one finite peak, ``restarts`` more are scattered around them.
        """
        origins = [self._origin(start) for start in starts] or [self._default_origin()]
        near = self._peak_of_sample(origins)
        if near is not None:
            end = self._climb(near)
            if isinstance(end, Summit) and not end.peak.flat.size:
                return end
        ends = [self._climb(origin) for origin in origins]
        if restarts and not _agree(ends):
            ends += [self._climb(origin) for origin in self._scattered(origins, restarts)]
        best = None
        for end in ends:
            if isinstance(end, Summit) and (best is None or end.is_above(best)):
                best = end
        if best is None:
            raise next(end for end in ends if isinstance(end, ConvergenceError))
        return best

    def _climb(self, origin: Array) -> Summit | ConvergenceError:
        """Climb on all rows. A failure is returned, since another start may succeed."""
        try:
            coordinates = self._coordinates(self.design, origin)
            ascent = Ascent(coordinates, self.design.table.tally.rows, self._maxiter)
            return Summit(coordinates, ascent.run(np.zeros(len(origin))))
        except ConvergenceError as failure:
            return failure

    def _scattered(self, origins: list[Array], count: int) -> list[Array]:
        """Return points around the origins, the same ones whatever the units or order of rows."""
        random, rows = np.random.default_rng(0), self.design.table.tally.rows
        axes = self._coordinates(self.design, origins[0]).axes
        moves = random.normal(0, _SCATTER * np.sqrt(rows / len(axes)), (count, len(axes)))
        return [origin + axes @ move for origin, move in zip(itertools.cycle(origins), moves)]

    def _coordinates(self, design: Design, origin: Array) -> Coordinates:
        first = self.likelihood.sums(design, origin)
        if first is None:
            raise ConvergenceError(
                "The log-likelihood is not finite at the starting values. Check that the "
                "response is in the model's range, and that the offset is on the link's scale."
            )
        weight = self._weight / self.design.table.tally.rows
        units = np.sqrt(weight / np.where(first.curvatures > 0, first.curvatures, self._weight))
        axes = np.zeros((len(origin), len(origin)))
        spans = spans_of(self.likelihood.bases)
        for factors, span, unit in zip(self.factors, spans, units, strict=True):
            axes[span, span] = factors.root * (unit * np.sqrt(self._weight))
        return Coordinates(self.likelihood, design, origin, axes, first, weight, units)

    def _origin(self, start: Start) -> Array:
        """Return the coefficients that come closest to some starting values."""
        equations = self.likelihood.equations
        for name in start:
            choose("linear predictor among the starts", name, [e.name for e in equations])
        pairs = zip(equations, self.factors, strict=True)
        return np.concatenate([self._regress(start.get(e.name, 0.0), e, f) for e, f in pairs])

    def _regress(
        self, value: float | Callable[[Array], Array], equation: Equation, factors: Factorization
    ) -> Array:
        design, response = factors.design, self.likelihood.of_rows.response
        has_constant = design.layout.has_intercept
        if has_constant and not callable(value) and not self._has_offset(equation):
            return value * np.eye(1, len(factors.root)).ravel()

        def products(block: Block) -> Array:
            rows, offset = block.rows, equation.offset(block.rows)
            target = value(response(rows)) if callable(value) else np.full(block.size, value)
            return block.tdot(times(rows.weights, target if offset is None else target - offset))

        return np.asarray(factors.root @ (design.reduce(products) @ factors.root))

    def _has_offset(self, equation: Equation) -> bool:
        """Return whether an equation may have one. Rows in chunks could tell only by a pass."""
        table = self.design.table
        if isinstance(table, InMemory):
            return equation.offset(table.rows) is not None
        return equation.has_offset

    def _default_origin(self) -> Array:
        """Start from the fit with no terms, so that the coordinates get sensible units."""
        of_rows, equations = self.likelihood.of_rows, self.likelihood.equations
        constants = [replace(equation, is_constant=True) for equation in equations]
        search = Search(of_rows, self._sample or self.design, constants, self._maxiter)
        try:
            summit = search.run([{}])
        except ConvergenceError:
            return self._origin({})
        is_infinite = np.abs(summit.peak.flat).sum(axis=1) > 0.1
        values = np.where(is_infinite, 0.0, summit.coef).tolist()
        # These values are in addition to the offsets.
        parts = zip(values, equations, self.factors, strict=True)
        return np.concatenate(
            [self._regress(value, replace(e, has_offset=False), f) for value, e, f in parts]
        )

    @cached
    def _sample(self) -> Design | None:
        """Every so many rows, if there are enough for that to save time."""
        table, width = self.design.table, spans_of(self.likelihood.bases)[-1].stop
        if not isinstance(table, InMemory):
            return None
        # An odd stride does not fall in step with rows that alternate.
        stride = min(table.rows.size // max(_SAMPLE_ROWS * width, _LEAST_SAMPLE), _SAMPLE_SHARE) | 1
        if stride < 5:
            return None
        chosen = table.rows.select(np.arange(0, table.rows.size, stride))
        return self.design.with_rows(chosen.part(0, chosen.size))

    def _peak_of_sample(self, origins: list[Array]) -> Array | None:
        """Return the sample's peak, if there is a sample and every origin leads to that one."""
        sample, peak = self._sample, None
        if sample is None:
            return None
        for origin in origins:
            try:
                coordinates = self._coordinates(sample, origin)
            except ConvergenceError:
                return None
            ascent = Ascent(coordinates, sample.table.tally.rows, _SAMPLE_STEPS)
            point = ascent.approach(np.zeros(len(origin)), _NEAR)
            if point is None:
                return None
            near = coordinates.coef(point.coef + point.step)
            peak = near if peak is None else peak
            gap = np.linalg.solve(coordinates.axes, peak - near)
            if gap @ point.information @ gap > _NEAR:
                return None
        return peak


def _agree(ends: list[Summit | ConvergenceError]) -> bool:
    """Return whether all climbs ended at the same finite peak."""
    peaks = [end for end in ends if isinstance(end, Summit) and not end.peak.flat.size]
    return len(peaks) == len(ends) and not any(a.is_above(b) for a in peaks for b in peaks)


def _check_size(design: Design, equations: Sequence[Equation]) -> None:
    widths = [1 if e.is_constant else len(e.layout(design).names) for e in equations]
    if sum(widths) > limits.COLUMNS:
        raise DataError(
            f"The model has {sum(widths):,} coefficients in {len(equations):,} linear predictors, "
            f"and the limit is {limits.COLUMNS:,}. Merge levels, or remove terms."
        )
