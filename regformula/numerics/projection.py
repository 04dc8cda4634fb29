"""Regress every column on the dummies of several factors, without forming the dummies.

The factor with the most levels has diagonal normal equations and is eliminated exactly. What
remains involves only cross-tabulations, and is solved by conjugate gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import sparse

from regformula.caching import cached
from regformula.data.threads import in_parallel
from regformula.data.values import Array, quotient
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import ConvergenceError

_TOLERANCE = 1e-12
_ITERATIONS = 1000
# A system up to this size is factorised as soon as plain iterations prove slow.
_SMALL, _FEW_ITERATIONS = 2000, 40
_MOST_ENTRIES = 2e8


def project(design: Design, sizes: Sequence[int]) -> tuple[tuple[Array, ...], Array]:
    """Return each factor's coefficients for the columns and the response, and their norms."""
    first, *others = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    jobs = [partial(_sums, design, sizes), partial(_Normal, design.held(""), sizes, first, others)]
    results: list[Any] = in_parallel(lambda job: job(), jobs)
    (norms, totals), normal = results
    if not others:
        return (normal.inverse * totals[0],), norms
    means = normal.inverse * totals[first]
    solved = normal.solve(np.vstack([totals[j] for j in others]) - normal.across.T @ means, norms)
    cuts = np.cumsum([sizes[j] for j in others])[:-1]
    effects = dict(zip(others, np.split(solved, cuts), strict=True))
    effects[first] = means - normal.inverse * (normal.across @ solved)
    return tuple(effects[i] for i in range(len(sizes))), norms


def _sums(design: Design, sizes: Sequence[int]) -> tuple[Array, list[Array]]:
    """Return the norms of the columns and the response, and their sums in each factor's levels."""

    def sums(block: Block) -> tuple[Any, ...]:
        weights, factors = block.rows.weights, zip(block.rows.cells, sizes, strict=True)
        return block.moments(weights), *(block.sums_by(*factor, weights) for factor in factors)

    slots = design.basis.slots
    moments, *totals = design.reduce(sums, least=min(max(sizes), 2**24 // slots.height))
    return np.sqrt(moments.matrix(slots).diagonal()), totals


class _Normal:
    """The normal equations of the other factors, once the first is eliminated.

    Their matrix is ``among - across' inverse across``, which is singular but consistent.
    """

    def __init__(self, rows: Rows, sizes: Sequence[int], first: int, others: list[int]) -> None:
        counts = np.bincount(rows.cells[first], rows.weights, sizes[first])
        self.inverse = quotient(1, counts, 0.0)[:, None]
        if not others:
            return
        weights = np.ones(rows.size) if rows.weights is None else rows.weights
        codes = [cells.astype(np.int32) for cells in rows.cells]

        @cache
        def table(i: int, j: int) -> Any:
            if i == j:
                return sparse.diags_array(np.bincount(rows.cells[i], weights, sizes[i]))
            if sizes[i] < sizes[j]:
                return table(j, i).T
            return sparse.csr_array((weights, (codes[i], codes[j])), (sizes[i], sizes[j]))

        self.among = sparse.block_array(
            [[table(i, j) for j in others] for i in others], format="csr"
        )
        self.across = sparse.hstack([table(first, j) for j in others], format="csr")
        entries = np.diff(self.across.indptr)
        self.work, self.counts = np.square(entries, dtype=float).sum(), self.among.diagonal()
        shares = np.repeat(self.inverse[:, 0], entries) * self.across.data**2
        self.diagonal = self.counts - np.bincount(self.across.indices, shares, len(self.counts))

    @cached
    def matrix(self) -> Any:
        """The matrix, multiplied out."""
        eliminated = self.across.T @ (sparse.diags_array(self.inverse[:, 0]) @ self.across)
        return (self.among - eliminated).tocsr()

    def multiply(self, x: Array) -> Array:
        """Return the matrix times x."""
        # Where few rows move between levels, the product is far smaller than its factors.
        if self.work < 4 * self.across.nnz:
            return np.asarray(self.matrix @ x)
        means = self.across @ x
        means *= self.inverse
        return np.asarray(self.among @ x - self.across.T @ means)

    def solve(self, right: Array, norms: Array) -> Array:
        """Solve for each column of ``right``, to a small share of its norm in the data."""
        size, solution = len(self.counts), np.zeros_like(right)
        # A level whose rows never leave it is fully explained by the first factor.
        is_free = self.diagonal > 1e-12 * self.counts
        jacobi = quotient(1, self.diagonal * is_free, 0.0)[:, None]

        def converges(precondition: Callable[[Array], Array], iterations: int, part: slice) -> bool:
            columns = right[:, part], solution[:, part], jacobi, norms[part]
            return _conjugate_gradients(self.multiply, precondition, *columns, iterations)

        iterations = _FEW_ITERATIONS if size <= _SMALL else _ITERATIONS
        halves = [slice(0, None, 2), slice(1, None, 2)]
        if all(in_parallel(partial(converges, partial(np.multiply, jacobi), iterations), halves)):
            return solution
        if min(self.work, size**2) < _MOST_ENTRIES:
            from scipy.sparse.linalg import splu

            ridge = np.where(is_free, 1e-10 * self.diagonal + 1e-13 * self.counts, self.counts + 1)
            matrix = (self.matrix + sparse.diags_array(ridge)).tocsc()
            factor = splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
            if converges(factor.solve, _ITERATIONS, slice(None)):
                return solution
        raise ConvergenceError(
            "The absorbed factors are too weakly connected for their effects to converge. "
            "Absorb fewer or coarser factors."
        )


def _conjugate_gradients(
    multiply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    right: Array,
    solution: Array,
    jacobi: Array,
    norms: Array,
    iterations: int,
) -> bool:
    """Improve ``solution`` in place for all columns at once, and return whether it converged."""
    residual = right - multiply(solution) if solution.any() else right.copy()
    active = np.arange(len(norms))
    direction, previous = np.zeros_like(residual), np.ones(len(norms))
    for _ in range(iterations):
        going = _dots(residual, jacobi * residual) > (_TOLERANCE * norms[active]) ** 2
        if not going.any():
            return True
        if not going.all():
            active, previous = active[going], previous[going]
            residual, direction = residual.compress(going, 1), direction.compress(going, 1)
        improved = precondition(residual)
        current = _dots(residual, improved)
        direction = improved + direction * (current / previous)
        image = multiply(direction)
        curvature = _dots(direction, image)
        if not (curvature > 0).all():
            return False
        solution[:, active] += direction * (current / curvature)
        residual -= image * (current / curvature)
        previous = current
    return False


def _dots(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))
