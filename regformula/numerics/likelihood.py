"""A log-likelihood that is a weighted sum over rows, and the search for its maximum.

With linear predictors η_k = W_k θ_k + offset_k, and each row's log-likelihood ℓ_i(η_1, …, η_K),

    ℓ(θ) = Σ w_i ℓ_i,    g_k = W_k' (w ∂ℓ_i/∂η_k),    I_jk = -W_j' diag(w ∂²ℓ_i/∂η_j∂η_k) W_k

are the log-likelihood, the score and the observed information. One pass over the rows gives all
three. `ascent.py` climbs ℓ in coordinates that are free of units: the columns W_k are made
orthonormal, and η_k is measured against the average of |∂²ℓ_i/∂η_k²| at the start.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from regformula import limits
from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.layout import Layout
from regformula.design.rows import InMemory, Rows
from regformula.design.stack import Stack, spans_of
from regformula.errors import ConvergenceError, DataError, Error, choose
from regformula.numerics.ascent import Ascent, Peak
from regformula.numerics.factorization import Factorization, factorize
from regformula.numerics.newton import Point
from regformula.numerics.row_likelihood import Derivatives, RowLikelihood

# Where each linear predictor starts, by its name: a number, or a function of some rows' response.
Start: TypeAlias = Mapping[str, float | Callable[[Array], Array]]

# A sample for the first steps has this share of the rows, if that gives so many for a coefficient.
_SAMPLE_SHARE, _SAMPLE_ROWS = 16, 50
# With fewer rows than this, a pass costs no more than its overhead.
_LEAST_SAMPLE = 500
# A sample has so many steps to come within this squared distance, in errors, of its peak.
_SAMPLE_STEPS, _NEAR = 15, 1.0
# Log-likelihoods that differ by less than this share are those of one peak.
_SAME_HEIGHT = 1e-11
# How far a restart moves the linear predictors, in their natural units.
_SCATTER = 1.0
# How many second derivatives a block of rows may hold at once.
_BLOCK = 2**18


@dataclass(frozen=True)
class Equation:
    """A linear predictor to be estimated.

    Parameters
    ----------
    name : str
        What tells its coefficients from those of the others.
    part : str, optional
        The further part of the formula that gives its terms and offset, if not the main one.
    has_offset : bool
        Whether that offset is added to it.
    where : callable, optional
        Given the response, which rows depend on it, if not all. Aliasing is judged on those.
    """

    name: str = ""
    part: str | None = None
    has_offset: bool = True
    where: Callable[[Array], Array] | None = None
    is_constant: bool = False
    is_logarithm: bool = False

    @classmethod
    def constant(cls, name: str) -> Equation:
        """Return a further parameter, the same in every row, such as a threshold."""
        return cls(name, has_offset=False, is_constant=True)

    @classmethod
    def positive(cls, name: str) -> Equation:
        """Return a further parameter above zero. The likelihood is handed its logarithm."""
        return cls(name, has_offset=False, is_constant=True, is_logarithm=True)

    def layout(self, design: Design) -> Layout:
        """Return the raw columns of its part of the formula."""
        return design.layout if self.part is None else design.parts[self.part]

    def offset(self, rows: Rows) -> Array | None:
        """Return its offset in some rows."""
        if not self.has_offset:
            return None
        return rows.offset if self.part is None else rows.offset_of(self.part)


class Sums(NamedTuple):
    """ℓ, g and I, and for each linear predictor Σ w |∂²ℓ_i/∂η_k²|."""

    loglik: float
    score: Array
    information: Array
    curvatures: Array


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The log-likelihood as a function of the working coefficients θ. It holds no rows.

    Attributes
    ----------
    bases : sequence of Basis
        The working columns of each equation.
    """

    of_rows: RowLikelihood
    equations: Sequence[Equation]
    bases: Sequence[Basis]

    def derivatives(self, stack: Stack, coef: Array) -> Derivatives:
        """Return the unweighted terms of some rows."""
        rows, eta = stack.blocks[0].rows, stack.dot(coef)
        for line, equation in zip(eta, self.equations, strict=True):
            if (offset := equation.offset(rows)) is not None:
                line += offset
        with np.errstate(all="ignore"):
            terms = self.of_rows.derivatives(self.of_rows.response(rows), eta)
        if np.shape(terms.loglik) != (rows.size,) or len(terms.score) != len(eta):
            raise Error(
                f"{type(self.of_rows).__name__} must give a log-likelihood for each row, and a "
                f"score for each of the {len(eta)} linear predictors."
            )
        return terms

    def sums(self, design: Design, coef: Array) -> Sums | None:
        """Make one pass. Return None where the coefficients are not valid."""

        def of_block(block: Block) -> Sums:
            stack, weights = Stack(block, self.bases), block.rows.weights
            loglik, score, hessian = self.derivatives(stack, coef)
            with np.errstate(all="ignore"):
                second = {pair: times(weights, values) for pair, values in hessian.items()}
                curvatures = [np.abs(second.get((k, k), 0.0)).sum() for k in range(len(score))]
                first = stack.tdot(times(weights, np.asarray(score)))
                return Sums(block.total(loglik), first, -stack.cross(second), np.array(curvatures))

        pairs = len(self.equations) * (1 + sum(not e.is_constant for e in self.equations) // 2)
        is_wide = len({basis for basis in self.bases if len(basis.kept) > 1}) > 1
        sums = Sums(*design.reduce(of_block, wide=is_wide, most=_BLOCK // pairs))
        is_valid = np.isfinite(sums.loglik + sums.score.sum() + sums.information.sum())
        return sums if is_valid else None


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


class Summit(NamedTuple):
    """The end of a climb, with its coordinates."""

    coordinates: Coordinates
    peak: Peak

    @property
    def loglik(self) -> float:
        """The log-likelihood there."""
        return -self.peak.point.deviance * self.coordinates.weight / 2

    def is_above(self, other: Summit) -> bool:
        """Return whether it is higher than another by more than rounding error."""
        return self.loglik > other.loglik + _SAME_HEIGHT * abs(other.loglik)

    @property
    def coef(self) -> Array:
        """The working coefficients, after the last step."""
        return self.coordinates.coef(self.peak.point.coef + self.peak.point.step)

    @property
    def root(self) -> Array:
        """U, with U U' the inverse information in the directions that are not flat."""
        coordinates = self.coordinates
        return np.asarray(coordinates.axes @ self.peak.point.root / np.sqrt(coordinates.weight))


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
        ends = [self._attempt(origin, near) for origin, near in self._warmed(origins)]
        if restarts and not _agree(ends):
            ends += [self._attempt(origin, None) for origin in self._scattered(origins, restarts)]
        best = None
        for end in ends:
            if isinstance(end, Summit) and (best is None or end.is_above(best)):
                best = end
        if best is None:
            raise next(end for end in ends if isinstance(end, ConvergenceError))
        return best

    def _attempt(self, origin: Array, near: Array | None) -> Summit | ConvergenceError:
        try:
            return self._climb(origin, near)
        except ConvergenceError as failure:
            return failure

    def _scattered(self, origins: list[Array], count: int) -> list[Array]:
        """Return points around the origins, the same ones whatever the units or order of rows."""
        random, rows = np.random.default_rng(0), self.design.table.tally.rows
        axes = self._coordinates(self.design, origins[0]).axes
        moves = random.normal(0, _SCATTER * np.sqrt(rows / len(axes)), (count, len(axes)))
        return [origin + axes @ move for origin, move in zip(itertools.cycle(origins), moves)]

    def _climb(self, origin: Array, near: Array | None) -> Summit:
        """Climb from a point near a sample's peak. If all rows have no such peak, start over."""
        if near is not None:
            with suppress(ConvergenceError):
                summit = self._climb(near, None)
                if not summit.peak.flat.size:
                    return summit
        coordinates = self._coordinates(self.design, origin)
        ascent = Ascent(coordinates, self.design.table.tally.rows, self._maxiter)
        return Summit(coordinates, ascent.run(np.zeros(len(origin))))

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

    def _warmed(self, origins: list[Array]) -> list[tuple[Array, Array | None]]:
        """Pair each origin with the sample's peak above it, and leave out repeated peaks."""
        pairs: list[tuple[Array, Array | None]] = []
        for origin in origins:
            found = self._approach(origin)
            if found is None:
                pairs.append((origin, None))
                continue
            coordinates, point = found
            near = coordinates.coef(point.coef + point.step)
            others = [other for _, other in pairs if other is not None]
            gaps = [np.linalg.solve(coordinates.axes, other - near) for other in others]
            if all(gap @ point.information @ gap > _NEAR for gap in gaps):
                pairs.append((origin, near))
        return pairs

    def _approach(self, origin: Array) -> tuple[Coordinates, Point] | None:
        sample = self._sample
        if sample is None:
            return None
        try:
            coordinates = self._coordinates(sample, origin)
        except ConvergenceError:
            return None
        ascent = Ascent(coordinates, sample.table.tally.rows, _SAMPLE_STEPS)
        point = ascent.approach(np.zeros(len(origin)), _NEAR)
        return None if point is None else (coordinates, point)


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
