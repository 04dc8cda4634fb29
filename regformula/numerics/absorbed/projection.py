"""Project absorbed factors out of a design, by least squares on dummies that are never formed.

Each column x is regressed on the factors' dummies D, and x - Dα takes its place. Least squares on
those *within* columns has the coefficients and residuals of the model with the dummies (Frisch and
Waugh 1933; Lovell 1963). Only the effects α are kept, and a block subtracts them as it is built.

Let D₁ be the dummies of the factor with the most levels, D₂ those of all others, and Λ the
weights. The effects α of a column x solve the normal equations

    N₁ α₁ + C α₂  = t₁        N₁ = D₁'ΛD₁,  C = D₁'ΛD₂,  N₂ = D₂'ΛD₂,
    C' α₁ + N₂ α₂ = t₂        t₁ = D₁'Λx,   t₂ = D₂'Λx.

These matrices are counts and cross-tabulations. N₁ is diagonal, so α₁ is eliminated exactly:

    S α₂ = t₂ - C' N₁⁻¹ t₁,    S = N₂ - C' N₁⁻¹ C,    α₁ = N₁⁻¹ (t₁ - C α₂).

The Schur complement S is singular, since a constant can move from one factor to another, but the
equations are consistent, and every solution has the same fitted values. Conjugate gradients find
one (Abowd, Creecy and Kramarz 2002, "Computing person and firm effects using linked longitudinal
employer-employee data"). They are slow if few rows link the levels, but then S is very sparse, and
is factorised instead.

A slope for each level is a further term, whose dummies are multiplied by a column v. The largest
factor's own slopes join D₁. They are first made orthogonal within each level, to its dummy and to
each other, by Gram-Schmidt: ṽ_k = v_k - Σ r_kj ṽ_j over j < k. So N₁ is still diagonal.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from regformula.caching import cached
from regformula.data.threads import in_parallel
from regformula.data.values import Array, quotient
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import sum_of_effects
from regformula.errors import ConvergenceError
from regformula.numerics.linear_algebra import EPSILON

# The level means that are left in a column, as a share of its norm.
TOLERANCE = 1e-12
# The share of a column that usually hides behind those means.
_USUAL_ERROR = 1e-11
# The share that may at worst.
_WORST_ERROR = 1e-8
# The rounding error of x - Dα, as a share of the terms.
_PROJECTED_ROUNDING = 4 * EPSILON
# A column that keeps less than this share of its norm is projected again, so that its error is
# small beside what is left of it, and not only beside what it was.
_LITTLE_LEFT = 1e-3
# If every column keeps this share of its terms, x'Λx - (D'Λx)'α loses under two digits.
_MUCH_LEFT = 0.15
# That formula spares a pass, which is worth it for a design of this many numbers.
_WORTH_A_PASS = 500_000
# Blocks are made longer for the sake of the level sums, but hold no more numbers than this.
_LARGEST_BLOCK = 2**24

# Conjugate gradients get as many steps as would take as long as factorising S, but at least these,
_FEW_STEPS = 40
# and at most these.
_MANY_STEPS = 1000
# Factorising a full S of order m takes about as long as visiting m³ cells of C, over this.
_FACTORISING = 100
# Factorising a sparse S is sure to be quick only up to this order.
_SMALL = 2000
# Up to this order, forming S from a full C takes less time than a few products with C.
_NARROW = 50
# From this many cells of C, two threads share the columns.
_WORTH_THREADS = 20_000
# S is not multiplied out if it may have more entries than this.
_MOST_ENTRIES = 2e8
# The share of each level's weight that is added to S to make it regular. It must exceed the
# rounding error of summing a million weights.
_RIDGE = 1e-11
# The most refinements that remove the ridge's effect again.
_REFINEMENTS = 200
# The rounding error of a residual, as a share of the effects that it is computed from.
_ROUNDING = 16 * EPSILON
# Rows in the same cell are worth adding up if this share of neighbours are.
_REPEATS = 0.05
# A level has no slope if less than this share of its Σ v² is orthogonal to its earlier terms.
_NO_SLOPE = 1e-18


@dataclass(frozen=True, eq=False)
class Projection:
    """A design in its shifted columns, less the intercept, within some factors.

    Attributes
    ----------
    floor : ndarray
        For each column, the norm that the projection may leave if the factors explain all of it.
    errors : ndarray
        The norm of the error that it usually leaves: in each column and, last, in the response.
    moments : ndarray, optional
        The design's cross-products, if they follow accurately from those before the projection.
    """

    design: Design
    floor: Array
    errors: Array
    moments: Array | None


def within(design: Design, equations: NormalEquations) -> Projection:
    """Project some factors out of a design in memory, whose rows have their cells."""
    basis, constant = Basis.of(design.basis.shift), int(design.layout.has_intercept)
    design, dummies = design.with_basis(basis), equations.dummies
    moments, totals = _sums(design, dummies)
    norms = np.sqrt(moments.diagonal())
    effects = equations.solve(totals, TOLERANCE * norms)
    explained = sum(total.T @ effect for total, effect in zip(totals, effects, strict=True))
    moments = moments - explained

    # The norm of each column as it was when last projected, to which its error is in proportion.
    projected = norms.copy()
    again = moments.diagonal() < (_LITTLE_LEFT * norms) ** 2
    again[:constant] = False
    if again.any():
        left, totals = _sums(design.with_basis(replace(basis, effects=tuple(effects))), dummies)
        projected[again] = np.sqrt(left.diagonal()[again])
        corrections = equations.solve([t[:, again] for t in totals], TOLERANCE * projected[again])
        for effect, correction in zip(effects, corrections, strict=True):
            effect[:, again] += correction

    terms = norms + _effect_norms(equations, effects)
    rounding = _PROJECTED_ROUNDING * terms
    floor = (_WORST_ERROR * projected + rounding)[:-1] + basis.shift.noise(norms[:-1])
    moments = (moments + moments.T)[constant:, constant:] / 2
    cancels = (moments.diagonal() <= (_MUCH_LEFT * terms[constant:]) ** 2).any()
    return Projection(
        design.with_basis(replace(basis, kept=basis.kept[constant:], effects=tuple(effects))),
        floor,
        _USUAL_ERROR * projected + rounding,
        None if cancels or design.entries < _WORTH_A_PASS else moments,
    )


def block_length(design: Design, dummies: Dummies) -> int:
    """Return how many rows a block needs, so that they outweigh its sums for every level."""
    # Each level has a sum for every slot, and each row a number only for the dense ones.
    slots = design.basis.slots
    return min(max(dummies.sizes) * slots.size, _LARGEST_BLOCK) // slots.height


def level_sums(block: Block, dummies: Dummies, weights: Array | None) -> tuple[Array, ...]:
    """Return D'Λx for the working columns and the response, factor by factor."""
    return tuple(
        block.sums_by(codes, size, times(weights, block.rows.multipliers.get(term)))
        for term, (codes, size) in enumerate(zip(block.rows.cells, dummies.sizes, strict=True))
    )


def _sums(design: Design, dummies: Dummies) -> tuple[Array, tuple[Array, ...]]:
    """Return the cross-products of the columns and the response, and their `level_sums`."""

    def sums(block: Block) -> tuple[Any, ...]:
        weights = block.rows.weights
        return block.moments(weights), level_sums(block, dummies, weights)

    moments, totals = design.reduce(sums, least=block_length(design, dummies))
    return moments.matrix(design.basis.slots), totals


def _effect_norms(equations: NormalEquations, effects: list[Array]) -> Array:
    """Return the norms of the factors' parts of Dα, added up. They may far exceed that of Dα."""
    pairs = zip(equations.counts, effects, strict=True)
    return np.asarray(sum(np.sqrt(counts @ effect**2) for counts, effect in pairs))


class Dummies:
    """The dummies of several factors, given each row's level in each.

    What does not depend on the weights is worked out once, for all `equations`. So is whether
    conjugate gradients are too slow for these factors.

    Attributes
    ----------
    multipliers : mapping
        The v of each term that is a slope, by its number.
    first, leading, others
        The largest factor; the terms of D₁, which are it and its slopes; and those of D₂.
    """

    def __init__(
        self,
        codes: Sequence[Array],
        sizes: Sequence[int],
        multipliers: Mapping[int, Array] | None = None,
    ) -> None:
        self.codes, self.sizes, self.multipliers = codes, sizes, multipliers or {}
        self.first, *rest = sorted(range(len(sizes)), key=lambda i: -sizes[i])
        slopes = [i for i in rest if i in self.multipliers and sizes[i] == sizes[self.first]]
        own = [i for i in slopes if np.array_equal(codes[i], codes[self.first])]
        self.leading, self.others = [self.first, *own], [i for i in rest if i not in own]
        self.needs_factorising = False

    @cached
    def crossings(self) -> dict[tuple[int, int], _CrossTable]:
        """The cells of each pair of factors, with the larger one first."""
        codes, sizes = self.codes, self.sizes
        pairs = itertools.combinations([self.first, *self.others], 2)
        return {(i, j): _CrossTable(codes[i], codes[j], (sizes[i], sizes[j])) for i, j in pairs}

    def dot(self, effects: Sequence[Array]) -> Array:
        """Return Dα."""
        return sum_of_effects(effects, self.codes, self.multipliers)

    def by_factor(self, stacked: Array) -> list[Array]:
        """Split an array that has a row for each level of each factor."""
        return np.split(stacked, np.cumsum(self.sizes)[:-1])

    def totals(self, values: Array | None, power: int = 1) -> list[Array]:
        """Return the sums of values times a power of v in each term's levels. None stands for 1."""
        raised = {term: v if power == 1 else v**power for term, v in self.multipliers.items()}
        return [
            np.bincount(codes, times(values, raised.get(term)), size)
            for term, (codes, size) in enumerate(zip(self.codes, self.sizes, strict=True))
        ]

    def equations(self, weights: Array | None) -> NormalEquations:
        """Return the normal equations under some weights, none of them negative."""
        return NormalEquations(self, weights, self.totals(weights, power=2))


class _CrossTable:
    """Where each row falls in the cross-tabulation of two factors."""

    def __init__(self, first: Array, second: Array, shape: tuple[int, int]) -> None:
        self._shape, rows = shape, len(first)
        self._cells = first * shape[1] + second if 2 * shape[0] * shape[1] <= rows else None
        if self._cells is not None:
            return
        # Changing a sparse matrix's format is the fastest way to sort rows by a code.
        index = np.int32 if rows < 2**31 - 1 else np.int64
        starts = np.arange(rows + 1, dtype=index)
        by_row = second.astype(index), first.astype(index), starts
        by_level = sparse.csc_array(by_row, (shape[0], rows)).tocsr()
        self._order, self._columns, self._starts = by_level.indices, by_level.data, by_level.indptr
        # A sparse matrix may list a cell twice, so products are right either way.
        repeats = np.count_nonzero(self._columns[1:] == self._columns[:-1])
        self._has_repeats = repeats > _REPEATS * rows

    def table(self, weights: Array | None) -> sparse.csr_array:
        """Return the total weight in each cell."""
        if self._cells is not None:
            totals = np.bincount(self._cells, weights, self._shape[0] * self._shape[1])
            return sparse.csr_array(totals.reshape(self._shape), dtype=float)
        values = np.ones(len(self._order)) if weights is None else weights.take(self._order)
        entries = values, self._columns, self._starts
        table = sparse.csr_array(entries, self._shape, copy=self._has_repeats)
        if self._has_repeats:
            table.sum_duplicates()
        return table


class NormalEquations:
    """The equations of the module's docstring, under given weights.

    ``counts`` has each factor's diagonal of N: the total weight in each level, or more for a ridge.
    """

    def __init__(self, dummies: Dummies, weights: Array | None, counts: list[Array]) -> None:
        self._leading, self._others = dummies.leading, dummies.others
        self.dummies, self.weights, self.counts = dummies, weights, counts
        orthogonal, self._regressions, self.pivots = self._orthogonalised()
        self._inverse = quotient(1, self.pivots, 0.0)[:, None]  # N₁⁻¹
        if not (others := self._others):
            return

        def table(i: int, j: int, v: Array | None) -> sparse.csr_array:
            products = times(v, dummies.multipliers.get(j))
            return dummies.crossings[i, j].table(times(weights, products))

        self._diagonal = np.concatenate([self.counts[j] for j in others], dtype=float)
        self._among = sparse.diags_array(self._diagonal, format="csr")  # N₂
        if len(others) > 1:
            tables = {(j, j): sparse.csr_array((dummies.sizes[j],) * 2) for j in others}
            for i, j in itertools.combinations(others, 2):
                tables[i, j] = table(i, j, dummies.multipliers.get(i))
            blocks = [[tables.get((i, j)) for j in others] for i in others]
            upper = sparse.block_array(blocks, format="csr")
            self._among += upper + upper.T
        across = [[table(dummies.first, j, v) for j in others] for v in orthogonal]
        is_one_table = len(others) == len(orthogonal) == 1
        # C
        self._across = across[0][0] if is_one_table else sparse.block_array(across, format="csr")
        # How many products it takes to multiply out S.
        self._work = np.square(np.diff(self._across.indptr), dtype=float).sum()

    def _orthogonalised(self) -> tuple[list[Array | None], dict[tuple[int, int], Array], Array]:
        """Return the ṽ_k of the leading terms, each level's r_kj, and the diagonal of N₁."""
        dummies, regressions = self.dummies, {}
        first = dummies.multipliers.get(dummies.first)
        if len(self._leading) == 1:
            return [first], {}, self.counts[dummies.first]

        codes, size = dummies.codes[dummies.first], dummies.sizes[dummies.first]

        def inner(u: Array | None, v: Array | None) -> Array:
            return np.bincount(codes, times(self.weights, times(u, v)), size)

        orthogonal, squares, pivots = list[Array | None](), list[Array](), []
        for k, term in enumerate(self._leading):
            v = dummies.multipliers.get(term)
            explained = np.zeros(size)
            for j, earlier in enumerate(orthogonal):
                regressions[k, j] = r = quotient(inner(earlier, v), squares[j], 0.0)
                v = v - times(earlier, r.take(codes))
                explained += r**2 * squares[j]
            left = inner(v, v)
            ridge = self.counts[term] - explained - left
            orthogonal.append(v)
            squares.append(np.where(left > _NO_SLOPE * explained, left, 0.0))
            # A ridge on v_k serves as well on ṽ_k. Without one, this difference is rounding error.
            pivots.append(squares[k] + np.where(ridge > _RIDGE * self.counts[term], ridge, 0.0))
        return orthogonal, regressions, np.concatenate(pivots)

    @cached
    def schur(self) -> sparse.csr_array:
        """S, multiplied out."""
        if self._is_dense:
            across = self._across.toarray()
            return sparse.csr_array(self._among.toarray() - across.T @ (self._inverse * across))
        means = sparse.diags_array(self._inverse[:, 0]) @ self._across
        return (self._among - self._across.T @ means).tocsr()

    @property
    def _is_sparse(self) -> bool:
        """Whether so few rows move between levels that S is smaller than its factors."""
        return bool(self._work < 4 * self._across.nnz)

    @property
    def _is_dense(self) -> bool:
        """Whether C is narrow and nearly full, as in a short panel, so that S is quick to form."""
        levels, order = self._across.shape
        return bool(order <= _NARROW and levels * order < 2 * self._across.nnz)

    def solve(self, totals: Sequence[Array], tolerances: Array) -> list[Array]:
        """Return each factor's effects, with a column for each column of its ``totals`` t.

        The level means of what the effects leave of a column have a weighted norm below its
        tolerance.
        """
        leading, others = [totals[term] for term in self._leading], self._others
        for (k, j), r in self._regressions.items():
            leading[k] = leading[k] - r[:, None] * leading[j]
        means = self._inverse * (np.vstack(leading) if len(leading) > 1 else leading[0])
        if not others:
            return self._by_term(means, [])
        if self._regressions:
            # Slopes that nearly cancel, as a year and its square do, amplify the totals' rounding.
            counts = np.concatenate([self.counts[term] for term in self._leading])
            amplification = np.sqrt(np.mean(counts * self._inverse[:, 0]))
            tolerances = tolerances * max(1.0, _ROUNDING * amplification / TOLERANCE)
        right = np.vstack([totals[j] for j in others])
        has_factorised: list[bool] = []

        def solve_some(columns: slice) -> tuple[Array, Array]:
            own_means = np.ascontiguousarray(means[:, columns])
            reduced = right[:, columns] - self._across.T @ own_means
            solution = self._iterate(reduced, tolerances[columns])
            if solution is None:
                solution = self._solve_directly(reduced, tolerances[columns])
                has_factorised.append(True)
            return own_means - self._inverse * (self._across @ solution), solution

        half = (len(tolerances) + 1) // 2
        is_worth_threads = len(tolerances) > 1 and self._across.nnz > _WORTH_THREADS
        parts = [slice(half), slice(half, None)] if is_worth_threads else [slice(None)]
        of_first, of_others = map(np.hstack, zip(*in_parallel(solve_some, parts), strict=True))
        # Noted only now, so that the method does not depend on which thread is first.
        self.dummies.needs_factorising |= bool(has_factorised) and self._is_sparse
        cuts = np.cumsum([len(self.counts[j]) for j in others])[:-1]
        return self._by_term(of_first, np.split(of_others, cuts))

    def regress(self, values: Array) -> list[Array]:
        """Return the effects of one value for each row."""
        weighted = times(self.weights, values)
        totals = [total[:, None] for total in self.dummies.totals(weighted)]
        limit = np.array([TOLERANCE * np.sqrt(weighted @ values)])
        return [effect[:, 0] for effect in self.solve(totals, limit)]

    def _by_term(self, of_first: Array, of_others: list[Array]) -> list[Array]:
        """Return the effects in the order of the terms, on the v_k and no longer on the ṽ_k."""
        leading = np.split(of_first, len(self._leading))
        for (k, j), r in reversed(self._regressions.items()):
            leading[j] -= r[:, None] * leading[k]
        effects = dict(zip([*self._leading, *self._others], [*leading, *of_others], strict=True))
        return [effects[i] for i in range(len(effects))]

    def _multiply(self, x: Array) -> Array:
        """Return S x."""
        if self._is_sparse or self._is_dense:
            return np.asarray(self.schur @ x)
        means = self._across @ x
        means *= self._inverse
        return np.asarray(self._among @ x - self._across.T @ means)

    def _sizes(self, residual: Array) -> Array:
        """Return the weighted norm of the level means that have these totals."""
        return np.sqrt(_dots(residual, self._inverse_diagonal * residual))

    @cached
    def _inverse_diagonal(self) -> Array:
        return quotient(1, self._diagonal, 0.0)[:, None]

    @cached
    def _preconditioner(self) -> Array:
        """Jacobi's: the inverse of the diagonal of S, or less if C lists a cell twice."""
        across = self._across
        squares = sparse.csr_array((across.data**2, across.indices, across.indptr), across.shape)
        diagonal = self._diagonal - squares.T @ self._inverse[:, 0]
        # A level whose rows never leave it is fully explained by the first factor.
        diagonal[diagonal < _RIDGE * self._diagonal] = 0
        return quotient(1, diagonal, 0.0)[:, None]

    @property
    def _steps(self) -> int:
        order = len(self._diagonal)
        if self.dummies.needs_factorising:
            return 0
        if self._is_sparse:
            return _FEW_STEPS if order <= _SMALL else _MANY_STEPS
        return int(np.clip(order**3 / _FACTORISING / self._across.nnz, _FEW_STEPS, _MANY_STEPS))

    def _iterate(self, right: Array, tolerances: Array) -> Array | None:
        """Solve for all columns at once by conjugate gradients, or return None if that is slow."""
        solution, residual = np.zeros_like(right), right.copy()
        active = np.arange(len(tolerances))
        direction, previous = np.zeros_like(residual), np.ones(len(active))
        for _ in range(self._steps):
            going = self._sizes(residual) > tolerances[active]
            if not going.any():
                return solution
            if not going.all():
                active, previous = active[going], previous[going]
                residual, direction = residual.compress(going, 1), direction.compress(going, 1)
            improved = self._preconditioner * residual
            current = _dots(residual, improved)
            direction = improved + direction * (current / previous)
            image = self._multiply(direction)
            curvature = _dots(direction, image)
            if not (curvature > 0).all():
                return None
            solution[:, active] += direction * (current / curvature)
            residual -= image * (current / curvature)
            previous = current
        return None

    @cached
    def _solve_with_ridge(self) -> Callable[[Array], Array]:
        from scipy.sparse.linalg import splu

        ridge = np.where(self._diagonal > 0, _RIDGE * self._diagonal, 1.0)
        matrix = (self.schur + sparse.diags_array(ridge)).tocsc()
        factor = splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        return lambda right: np.asarray(factor.solve(right))

    def _solve_directly(self, right: Array, tolerances: Array) -> Array:
        """Solve with a ridge, and refine until that has no effect (Riley's iteration).

        Conjugate gradients must not take the place of the refinement: rounding leaves a little of
        ``right`` where S is singular, and they would chase it without end.
        """
        if min(self._work, len(right) ** 2) < _MOST_ENTRIES:
            solution, residual = np.zeros_like(right), right
            for _ in range(_REFINEMENTS):
                solution += self._solve_with_ridge(residual)
                residual = right - self.schur @ solution
                rounding = _ROUNDING * self._sizes(self._diagonal[:, None] * solution)
                if (self._sizes(residual) <= tolerances + rounding).all():
                    return solution
        raise ConvergenceError(
            "The absorbed factors are too weakly connected for their effects to converge. "
            "Absorb fewer or coarser factors."
        )


def _dots(first: Array, second: Array) -> Array:
    """Return the inner products of matching columns."""
    return np.asarray(np.einsum("ij,ij->j", first, second))
