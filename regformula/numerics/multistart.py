"""The search for a likelihood's highest maximum: where to start, and which end to keep.

1. Each equation's columns are factorised, which finds those that are aliased.
2. Each start is regressed on them, which turns it into coefficients.
3. On many rows, a warm start is tried (see `warm_start`). It is set aside unless every start leads
   to the same well-determined maximum of the sample, and all rows have a finite one there too.
4. Otherwise Newton's method runs from each start (see `supremum`), and the highest end is kept.

Newton's method works in coordinates that are free of units: the columns W_k are made orthonormal,
and η_k is measured against the average of |∂²ℓ_i/∂η_k²| at the start.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from regformula import limits
from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import Block, spans_of, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import ConvergenceError, DataError, choose
from regformula.numerics import warm_start
from regformula.numerics.factorization import Factorization, factorize
from regformula.numerics.likelihood import Equation, Likelihood, RowLikelihood, Start, Sums
from regformula.numerics.newton import tolerance_for
from regformula.numerics.supremum import Supremum, SupremumSearch

# The most steps on the sample of a warm start.
_SAMPLE_STEPS = 25
# They must come within this squared distance of its maximum, in standard errors.
_NEAR = 1.0
# How far a restart moves the linear predictors, in their natural units.
_SCATTER = 1.0
# Log-likelihoods that differ by less than this share are those of one maximum.
_SAME_HEIGHT = 1e-11
# A coefficient that has more than this part in the flat directions is infinite.
_PART_OF_FLAT = 0.1


class LikelihoodSearch:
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
        self._total_weight = float(self._constant.moments[0, 0])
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

    def run(self, starts: Sequence[Start], restarts: int = 0) -> LocalMaximum:
        """Return the highest maximum that is reached from the starts.

        If they do not all lead to one finite maximum, ``restarts`` more are scattered around them.
        """
        origins = [self._origin(start) for start in starts] or [self._default_origin()]
        if maximum := self._from_warm_start(origins):
            return maximum
        ends = [self._search_from(origin) for origin in origins]
        if restarts and not _agree(ends):
            ends += [self._search_from(origin) for origin in self._scattered(origins, restarts)]
        best = None
        for end in ends:
            if isinstance(end, LocalMaximum) and (best is None or end.is_above(best)):
                best = end
        if best is None:
            raise next(end for end in ends if isinstance(end, ConvergenceError))
        return best

    def _from_warm_start(self, origins: list[Array]) -> LocalMaximum | None:
        """Return the finite maximum near that of a sample, or None at any doubt."""
        sample, rows = self._sample, self.design.table.tally.rows
        if sample is None or (rough := self._fit_of_sample(sample, origins)) is None:
            return None
        warm = warm_start.quasi_newton(
            partial(self.likelihood.score, self.design),
            rough.coef,
            rough.root * np.sqrt(sample.table.tally.rows / rows),
            tolerance_for(rows) * self._total_weight / rows,
        )
        end = self._search_from(warm.coef)
        if isinstance(end, ConvergenceError) or not end.is_finite:
            return None
        iterations = warm.passes + end.supremum.iterations
        return end._replace(supremum=replace(end.supremum, iterations=iterations))

    def _fit_of_sample(self, sample: Design, origins: list[Array]) -> LocalMaximum | None:
        """Return the sample's maximum, roughly, if every origin leads to the same one."""
        first = None
        for origin in origins:
            try:
                coordinates = self._coordinates(sample, origin)
            except ConvergenceError:
                return None
            search = SupremumSearch(coordinates, sample.table.tally.rows, _SAMPLE_STEPS)
            if (point := search.roughly(np.zeros(len(origin)), _NEAR)) is None:
                return None
            found = LocalMaximum(coordinates, Supremum(point, flat=np.zeros((len(origin), 0))))
            first = first or found
            gap = np.linalg.solve(coordinates.axes, first.coef - found.coef)
            if gap @ point.information @ gap > _NEAR:
                return None
        return first

    def _search_from(self, origin: Array) -> LocalMaximum | ConvergenceError:
        """Search on all rows. A failure is returned, since another start may succeed."""
        try:
            coordinates = self._coordinates(self.design, origin)
            search = SupremumSearch(coordinates, self.design.table.tally.rows, self._maxiter)
            return LocalMaximum(coordinates, search.run(np.zeros(len(origin))))
        except ConvergenceError as failure:
            return failure

    def _scattered(self, origins: list[Array], count: int) -> list[Array]:
        """Return points around the origins, the same ones whatever the units or order of rows."""
        random, rows = np.random.default_rng(0), self.design.table.tally.rows
        axes = self._coordinates(self.design, origins[0]).axes
        moves = random.normal(0, _SCATTER * np.sqrt(rows / len(axes)), (count, len(axes)))
        return [origin + axes @ move for origin, move in zip(itertools.cycle(origins), moves)]

    def _coordinates(self, design: Design, origin: Array) -> Coordinates:
        """Return the standard coordinates around an origin, which takes a pass there."""
        first = self.likelihood.sums(design, origin)
        if first is None:
            raise ConvergenceError(
                "The log-likelihood is not finite at the starting values. Check that the "
                "response is in the model's range, and that the offset is on the link's scale."
            )
        mean_weight = self._total_weight / self.design.table.tally.rows
        # A predictor with no curvature at the start is given a curvature of 1 in each row.
        curvatures = np.where(first.curvatures > 0, first.curvatures, self._total_weight)
        units = np.sqrt(mean_weight / curvatures)
        axes = np.zeros((len(origin), len(origin)))
        spans = spans_of(self.likelihood.bases)
        for factors, span, unit in zip(self.factors, spans, units, strict=True):
            axes[span, span] = factors.root * (unit * np.sqrt(self._total_weight))
        return Coordinates(self.likelihood, design, origin, axes, first, mean_weight, units)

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
        """Return the least-squares coefficients of one predictor's start, less its offset."""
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
        search = LikelihoodSearch(of_rows, self._sample or self.design, constants, self._maxiter)
        try:
            maximum = search.run([{}])
        except ConvergenceError:
            return self._origin({})
        is_infinite = np.abs(maximum.supremum.flat).sum(axis=1) > _PART_OF_FLAT
        values = np.where(is_infinite, 0.0, maximum.coef).tolist()
        # These values are in addition to the offsets.
        parts = zip(values, equations, self.factors, strict=True)
        return np.concatenate(
            [self._regress(value, replace(e, has_offset=False), f) for value, e, f in parts]
        )

    @cached
    def _sample(self) -> Design | None:
        return warm_start.sample_of(self.design, spans_of(self.likelihood.bases)[-1].stop)


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The likelihood of some rows in standard coordinates u, where θ = origin + axes @ u.

    Attributes
    ----------
    first : Sums
        The pass at the origin.
    weight : float
        The average weight of a row.
    units : ndarray
        By how much a move of length 1 can change each linear predictor, as a root mean square.
    """

    likelihood: Likelihood
    design: Design
    origin: Array
    axes: Array
    first: Sums
    weight: float
    units: Array

    def coef(self, position: Array) -> Array:
        """Return θ."""
        return np.asarray(self.origin + self.axes @ position)

    def __call__(self, position: Array) -> tuple[float, Array, Array] | None:
        """Return the deviance, the score and the information, as if the weights averaged 1."""
        sums: Sums | None = self.first
        if position.any():
            sums = self.likelihood.sums(self.design, self.coef(position))
        if sums is None:
            return None
        axes, weight = self.axes, self.weight
        information = axes.T @ sums.information @ axes
        return -2 * sums.loglik / weight, sums.score @ axes / weight, information / weight


class LocalMaximum(NamedTuple):
    """The end of the search from one start, with its coordinates. It may be at infinity."""

    coordinates: Coordinates
    supremum: Supremum

    @property
    def loglik(self) -> float:
        """The log-likelihood there."""
        return -self.supremum.point.deviance * self.coordinates.weight / 2

    @property
    def is_finite(self) -> bool:
        """Whether no estimate is infinite."""
        return not self.supremum.flat.size

    def is_above(self, other: LocalMaximum) -> bool:
        """Return whether it is higher than another by more than rounding error."""
        return self.loglik > other.loglik + _SAME_HEIGHT * abs(other.loglik)

    @property
    def coef(self) -> Array:
        """The working coefficients, after the last step."""
        return self.coordinates.coef(self.supremum.point.coef + self.supremum.point.step)

    @property
    def root(self) -> Array:
        """U, with U U' the inverse information in the directions that are not flat."""
        coordinates = self.coordinates
        return np.asarray(coordinates.axes @ self.supremum.point.root / np.sqrt(coordinates.weight))


def _agree(ends: list[LocalMaximum | ConvergenceError]) -> bool:
    """Return whether all searches ended at the same finite maximum."""
    maxima = [end for end in ends if isinstance(end, LocalMaximum) and end.is_finite]
    return len(maxima) == len(ends) and not any(a.is_above(b) for a in maxima for b in maxima)


def _check_size(design: Design, equations: Sequence[Equation]) -> None:
    widths = [1 if e.is_constant else len(e.layout(design).names) for e in equations]
    if sum(widths) > limits.COLUMNS:
        raise DataError(
            f"The model has {sum(widths):,} coefficients in {len(equations):,} linear predictors, "
            f"and the limit is {limits.COLUMNS:,}. Merge levels, or remove terms."
        )
