"""Regress every column on the dummies of several factors, without forming the dummies.

The factor with the most levels has diagonal normal equations and is eliminated exactly. What
remains involves only cross-tabulations, and is solved by conjugate gradients.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import ConvergenceError

_TOLERANCE = 1e-12
_ITERATIONS = 1000
# A system up to this size is factorised as soon as plain iterations prove slow.
_SMALL, _FEW_ITERATIONS = 2000, 40
_MOST_ENTRIES = 2e8


def project(design: Design, sizes: Sequence[int]) -> tuple[tuple[Array, ...], Array]:
    """Return each factor's coefficients for the columns and the response, and their norms."""
    rows = design.held("")

    def sums(block: Block) -> tuple[Any, ...]:
        weights = block.rows.weights
        by_level = [
            block.sums_by(*pair, weights) for pair in zip(block.rows.cells, sizes, strict=True)
        ]
        return block.moments(weights), *by_level

    moments, *totals = design.reduce(
        sums, least=min(2 * max(sizes), 2**24 // design.basis.slots.height)
    )
    norms = np.sqrt(moments.matrix(design.basis.slots).diagonal())
    first, *others = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    counts = np.bincount(rows.cells[first], rows.weights, sizes[first])
    inverse = np.divide(1, counts, out=np.zeros(len(counts)), where=counts > 0)[:, None]
    if not others:
        return (inverse * totals[0],), norms
    weights = np.ones(rows.size) if rows.weights is None else rows.weights

    def table(i: int, j: int) -> Any:
        if i == j:
            return sparse.diags_array(np.bincount(rows.cells[i], weights, sizes[i]))
        return sparse.csr_array((weights, (rows.cells[i], rows.cells[j])), (sizes[i], sizes[j]))

    tables = {pair: table(*pair) for pair in itertools.combinations_with_replacement(others, 2)}
    among = sparse.block_array(
        [[tables[i, j] if (i, j) in tables else tables[j, i].T for j in others] for i in others],
        format="csr",
    )
    across = sparse.hstack([table(first, j) for j in others], format="csr")
    right = np.vstack([totals[j] for j in others]) - across.T @ (inverse * totals[first])
    solved = _solve(among, across, inverse, right, norms)
    effects = dict(
        zip(others, np.split(solved, np.cumsum([sizes[j] for j in others])[:-1]), strict=True)
    )
    effects[first] = inverse * (totals[first] - across @ solved)
    return tuple(effects[i] for i in range(len(sizes))), norms


def _solve(among: Any, across: Any, inverse: Array, right: Array, norms: Array) -> Array:
    """Solve (among - across' inverse across) x = right, which is singular but consistent."""
    entries = np.diff(across.indptr).astype(float)
    work, counts = entries @ entries, among.diagonal()
    shares = np.repeat(inverse[:, 0], np.diff(across.indptr)) * across.data**2
    diagonal = counts - np.bincount(across.indices, shares, len(counts))
    # A level whose rows never leave it is fully explained by the first factor.
    is_free = diagonal > 1e-12 * counts
    jacobi = np.divide(1, diagonal, out=np.zeros(len(counts)), where=is_free)[:, None]

    def explicit() -> Any:
        return among - across.T @ (sparse.diags_array(inverse[:, 0]) @ across)

    # Where few rows move between levels, the reduced matrix is far smaller than its factors.
    matrix = explicit().tocsr() if work < 4 * across.nnz else None

    def multiply(x: Array) -> Array:
        product = among @ x - across.T @ (inverse * (across @ x)) if matrix is None else matrix @ x
        return np.asarray(product)

    solution = np.zeros_like(right)
    iterations = _FEW_ITERATIONS if len(counts) <= _SMALL else _ITERATIONS
    if _conjugate_gradients(
        multiply, lambda r: jacobi * r, right, solution, jacobi, norms, iterations
    ):
        return solution
    if min(work, len(counts) ** 2) < _MOST_ENTRIES:
        from scipy.sparse.linalg import splu

        matrix = explicit().tocsr() if matrix is None else matrix
        ridge = sparse.diags_array(np.where(is_free, 1e-10 * diagonal + 1e-13 * counts, counts + 1))
        options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        factor = splu((matrix + ridge).tocsc(), diag_pivot_thresh=0, **options)
        if _conjugate_gradients(
            multiply, factor.solve, right, solution, jacobi, norms, _ITERATIONS
        ):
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
