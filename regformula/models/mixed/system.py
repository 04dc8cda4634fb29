"""The equations of the random effects at given covariances, which every criterion builds on.

With b = Λu and spherical effects u, the rows have the relative covariance V = W⁻¹ + ZΛΛ'Z'. It is
never formed. All that is needed of it comes from the much smaller matrix H = Λ'Z'WZΛ + I:

    log |V| = log |H| − log |W|,
    u = H⁻¹Λ'Z'Wv,    v'V⁻¹v = v'Wv − u'Λ'Z'Wv,    Z'V⁻¹v = Λ⁻ᵀu.

To factorise H, the nested terms are eliminated one by one. For a term f and later terms g and h,

    Pf = Hff⁻¹,    Lfg = Pf Hfg,    Hgh ← Hgh − Hfg' Lfh.

Hff is block-diagonal, with a k × k matrix for each level. As long as g is nested too, Hgh gains
no new cell. What remains of the crossed terms is a dense matrix, which LAPACK factorises. This is
the blocked factorisation of MixedModels.jl.

Derivatives of log |H| need S = H⁻¹, but only in the cells. Takahashi's recurrence gives those,
from the last term back to the first:

    Sfh = −Σg Lfg Sgh,    Sff = Pf − Σh Sfh Lfh'.

References
----------
Bates, Mächler, Bolker and Walker (2015). Fitting linear mixed-effects models using lme4. Journal of
Statistical Software 67(1).
Takahashi, Fagan and Chen (1973). Formation of a sparse bus impedance matrix and its application
to short circuit study. Eighth PICA Conference, 63-69.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from scipy.linalg import lapack

from regformula.caching import cached
from regformula.data.threads import in_parallel
from regformula.data.values import Array
from regformula.models.mixed.parameters import RelativeCovariance
from regformula.models.mixed.structure import (
    Blocks,
    Effects,
    Partition,
    Structure,
    inner,
    inverted,
    premultiplied,
    product,
    sandwiched,
    transposed,
)
from regformula.numerics.linear_algebra import EPSILON

if TYPE_CHECKING:
    from scipy.sparse import csr_array


Matrix: TypeAlias = "Array | csr_array"

# BLAS multiplies some 200 times as many numbers in a second as a sparse product, whose work goes
# with the square of the share of filled cells. The two break even near this share.
_SPARSE_BELOW = 0.07
# A matrix of this many numbers fits in the processor's cache.
_CACHED = 2**17
# An entry of I − H⁻¹ that is below this has lost too many digits.
_CANCELS = 1e-2


class System:
    """H, factorised, for the cross-products ``gram`` = Z'WZ and each term's Σ."""

    def __init__(
        self, structure: Structure, gram: Blocks, covariances: list[RelativeCovariance]
    ) -> None:
        self.structure, self.gram, self.covariances = structure, gram, covariances
        self._scaled = {
            (f, g): sandwiched(covariances[f].root, block, covariances[g].root)
            for (f, g), block in gram.items()
        }
        self.factors = Elimination(structure, self._scaled)

    @cached
    def rounding(self) -> float:
        """The relative error of what H is used for. Large variances make its terms cancel."""
        sizes = [float(self._scaled[f, f].max()) for f in range(len(self.covariances))]
        return EPSILON * (1 + max(sizes, default=0.0))

    @property
    def effective_df(self) -> float:
        """tr(I − H⁻¹): how many parameters the effects amount to, once they are shrunk."""
        terms, inverse = self.structure.terms, self.factors.inverse
        return float(sum(term.size - inverse[f, f].trace().sum() for f, term in enumerate(terms)))

    def scaled(self, sums: Effects) -> Effects:
        """Return Λ'v."""
        return [premultiplied(s.root.T, v) for s, v in zip(self.covariances, sums, strict=True)]

    def effects(self, spherical: Effects) -> Effects:
        """Return b = Λu."""
        return [premultiplied(s.root, u) for s, u in zip(self.covariances, spherical, strict=True)]

    def scores(self, spherical: Effects) -> Effects:
        """Return Λ⁻ᵀu, which is Z'V⁻¹v for the v that gave u."""
        pairs = zip(self.covariances, spherical, strict=True)
        return [premultiplied(cov.inverse_root, u) for cov, u in pairs]

    def solve(self, sums: Effects) -> Effects:
        """Return u for the sums Z'Wv."""
        return self.factors.solve(self.scaled(sums))

    def covariance(self) -> Blocks:
        """Return the cells of ΛH⁻¹Λ', the relative covariance of the effects given the data."""
        return {
            (f, g): sandwiched(self.covariances[f].root.T, block, self.covariances[g].root.T)
            for (f, g), block in self.factors.inverse.items()
        }

    def determinant_slopes(self) -> list[Array]:
        """Return the derivative of log |H| in each Σ: the sum of Z'V⁻¹Z over a term's levels.

        Z'V⁻¹Z = Λ⁻ᵀ(I − H⁻¹)Λ⁻¹. Along an axis whose scale is near zero that difference cancels,
        and the same entry of the product H⁻¹(H − I) is taken instead.
        """
        slopes = []
        for f, cov in enumerate(self.covariances):
            inverse = self.factors.inverse[f, f]
            total = (np.eye(len(inverse))[:, :, None] - inverse).sum(axis=2)
            for axis in np.flatnonzero(total.diagonal() < _CANCELS * inverse.shape[2]):
                total[axis, axis] = self._trace_of_product(f, int(axis))
            slopes.append(cov.inverse_root @ total @ cov.inverse_root.T)
        return slopes

    def _trace_of_product(self, term: int, axis: int) -> float:
        """Return the sum over a term's levels of one diagonal entry of H⁻¹(H − I)."""
        total = 0.0
        for (f, g), inverse in self.factors.inverse.items():
            if f == term:
                total += float(np.vdot(inverse[axis], self._scaled[f, g][axis]))
            elif g == term:
                total += float(np.vdot(inverse[:, axis], self._scaled[f, g][:, axis]))
        return total

    def shifts(self, scores: Effects) -> Effects:
        """Return c = (∂Σ/∂θ) a for each entry of θ, given one vector a of scores.

        If a = Z'V⁻¹r for the residuals r, then Zc = (∂V/∂θ) V⁻¹r.
        """
        count = sum(len(cov.directions) for cov in self.covariances)
        shifts, start = [], 0
        for cov, batch in zip(self.covariances, scores, strict=True):
            shift = np.zeros((len(batch), count, batch.shape[2]))
            stop = start + len(cov.directions)
            shift[:, start:stop] = transposed(cov.directions @ batch[:, 0])
            shifts.append(shift)
            start = stop
        return shifts

    def information(self, shifts: Effects) -> Array:
        """Return c'Z'V⁻¹Zc for the `shifts` c, which is the core of the average information."""
        sums = self.structure.times(self.gram, shifts)
        return total_inner(shifts, self.scores(self.solve(sums)))


def total_inner(left: Effects, right: Effects) -> Array:
    """Return the inner products of two sets of vectors of effects."""
    total = inner(left[0], right[0])
    for one, other in zip(left[1:], right[1:], strict=True):
        total += inner(one, other)
    return total


class Elimination:
    """The factorisation of H = A + I, given the blocks of A = Λ'Z'WZΛ.

    Raises
    ------
    numpy.linalg.LinAlgError
        If H is not positive definite.
    """

    def __init__(self, structure: Structure, blocks: Blocks) -> None:
        self.structure = structure
        self.log_determinant = 0.0
        self._pivots: dict[int, Array] = {}
        self._multipliers: Blocks = {}
        remaining = dict(blocks)
        for f, term in enumerate(structure.terms):
            remaining[f, f] = blocks[f, f] + np.eye(term.width)[:, :, None]
        for f in structure.nested:
            self._eliminate(f, remaining)
        self._crossed = _Crossed(structure, remaining, self._multipliers)
        self.log_determinant += self._crossed.log_determinant

    def _eliminate(self, f: int, remaining: Blocks) -> None:
        """Eliminate a nested term from all blocks but those between crossed terms."""
        cells = self.structure.cells
        self._pivots[f], log_determinant = inverted(remaining[f, f])
        self.log_determinant += log_determinant
        for h in self.structure.after(f):
            pivots = cells[f, h].left.expand(self._pivots[f])
            self._multipliers[f, h] = product(pivots, remaining[f, h])
        for g, h, targets in self._updates(f):
            coupling = cells[f, h].left.expand(transposed(remaining[f, g]))
            update = targets.total(product(coupling, self._multipliers[f, h]))
            remaining[g, h] = remaining[g, h] - update

    def _updates(self, f: int) -> list[tuple[int, int, Partition]]:
        """Return each later pair (g, h) with g nested, and its cell for each cell of (f, h)."""
        structure, cells = self.structure, self.structure.cells
        return [
            (g, h, cells[f, h].rows.grouped_by(cells[g, h].rows))
            for g, h in itertools.combinations_with_replacement(structure.after(f), 2)
            if g in structure.nested
        ]

    def solve(self, vectors: Effects) -> Effects:
        """Return H⁻¹v: forward through the nested terms, then the crossed ones, and back again."""
        structure, cells, result = self.structure, self.structure.cells, list(vectors)
        for f in structure.nested:
            for h in structure.after(f):
                update = cells[f, h].transposed_times(self._multipliers[f, h], result[f])
                result[h] = result[h] - update
        for h, solved in self._crossed.solve(result).items():
            result[h] = solved
        for f in reversed(structure.nested):
            result[f] = product(self._pivots[f], result[f])
            for h in structure.after(f):
                result[f] -= cells[f, h].times(self._multipliers[f, h], result[h])
        return result

    @cached
    def inverse(self) -> Blocks:
        """The cells of S = H⁻¹, by Takahashi's recurrence."""
        structure, cells, multipliers = self.structure, self.structure.cells, self._multipliers
        inverse = self._crossed.inverse_cells()
        for f in reversed(structure.nested):
            for h in structure.after(f):
                inverse.setdefault((f, h), np.zeros(multipliers[f, h].shape))
            for g, h, targets in self._updates(f):
                levels, known = cells[f, h].left, targets.expand(inverse[g, h])
                inverse[f, h] -= product(levels.expand(multipliers[f, g]), known)
                if g != h:
                    inverse[f, g] -= levels.total(product(multipliers[f, h], transposed(known)))
            inverse[f, f] = self._pivots[f]
            for h in structure.after(f):
                by_cell = product(inverse[f, h], transposed(multipliers[f, h]))
                inverse[f, f] = inverse[f, f] - cells[f, h].left.total(by_cell)
        return inverse


class _Crossed:
    """The dense matrix that is left of the crossed terms, factorised by Cholesky's method.

    The effect a of level j of a term has the place ``start + a·m + j`` in it.
    """

    def __init__(self, structure: Structure, remaining: Blocks, multipliers: Blocks) -> None:
        self.structure, self.size = structure, structure.dense_size
        self.log_determinant = 0.0
        self._multipliers: dict[int, Matrix] = {}
        if not self.size:
            return
        sizes = [structure.terms[g].size for g in structure.crossed]
        self._starts = dict(zip(structure.crossed, itertools.accumulate([0, *sizes]), strict=False))
        matrix = np.zeros((self.size, self.size))
        for g, h in itertools.combinations_with_replacement(structure.crossed, 2):
            matrix[self._places(g, h)] = remaining[g, h]
        for f in structure.nested:
            self._multipliers[f] = self._coupling(f, multipliers)
            update = self._coupling(f, remaining).T @ self._multipliers[f]
            matrix -= update if isinstance(update, np.ndarray) else update.toarray()
        # The upper triangle is filled, which is the lower one in LAPACK's order.
        self._factor, failure = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failure:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        self.log_determinant = 2 * float(np.log(self._factor.diagonal()).sum())

    def _places(self, f: int, h: int) -> tuple[Array, Array]:
        """Return the row and the column of each entry of a block. A nested term starts at 0."""
        terms, cells = self.structure.terms, self.structure.cells[f, h]
        firsts = [np.arange(0, terms[g].size, terms[g].levels.size) for g in (f, h)]
        rows = self._starts.get(f, 0) + firsts[0][:, None, None] + cells.left.labels
        columns = self._starts[h] + firsts[1][:, None] + cells.right.labels
        return rows, columns

    def _coupling(self, f: int, blocks: Blocks) -> Matrix:
        """Return the blocks between a nested term and the crossed terms, as one matrix."""
        crossed, shape = self.structure.crossed, (self.structure.terms[f].size, self.size)
        filled = sum(blocks[f, h].size for h in crossed)
        if shape[0] * shape[1] < max(_CACHED, filled / _SPARSE_BELOW):
            matrix = np.zeros(shape)
            for h in crossed:
                matrix[self._places(f, h)] = blocks[f, h]
            return matrix
        from scipy.sparse import csr_array

        entries = [np.broadcast_arrays(blocks[f, h], *self._places(f, h)) for h in crossed]
        values, rows, columns = (
            np.concatenate(parts, axis=None) for parts in zip(*entries, strict=True)
        )
        return csr_array((values, (rows, columns)), shape=shape)

    def solve(self, vectors: Effects) -> dict[int, Array]:
        """Return the solution for each crossed term."""
        if not self.size:
            return {}
        terms, count = self.structure.terms, vectors[0].shape[1]
        stacked = np.hstack([transposed(vectors[g]).reshape(count, -1) for g in self._starts])
        solved = lapack.dpotrs(self._factor, stacked.T, lower=True)[0].T
        return {
            g: transposed(solved[:, at : at + terms[g].size].reshape(count, terms[g].width, -1))
            for g, at in self._starts.items()
        }

    def inverse_cells(self) -> Blocks:
        """Return Sgh between crossed terms, and the crossed terms' share of Sfh for nested f."""
        if not self.size:
            return {}
        crossed = self.structure.crossed
        triangle = lapack.dpotri(self._factor, lower=True)[0]
        inverse = np.add(triangle, triangle.T, order="C")
        np.fill_diagonal(inverse, triangle.diagonal())
        blocks = {
            (g, h): inverse[self._places(g, h)]
            for g, h in itertools.combinations_with_replacement(crossed, 2)
        }
        for f, multipliers in self._multipliers.items():
            sampled = _product_where_filled(multipliers, inverse)
            for h in crossed:
                rows, columns = map(np.array, np.broadcast_arrays(*self._places(f, h)))
                blocks[f, h] = -sampled[rows.ravel(), columns.ravel()].reshape(rows.shape)
        return blocks


def _product_where_filled(left: Matrix, right: Array) -> Matrix:
    """Return a product of two matrices, at least in the entries that the left one stores."""
    if isinstance(left, np.ndarray):
        return left @ right
    sparse, step = left, max(_CACHED * 4 // len(right), 1)

    def entries(start: int) -> Array:
        part = sparse[start : start + step]
        rows = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))
        return np.asarray((part @ right)[rows, part.indices])

    result = sparse.copy()
    result.data = np.concatenate(in_parallel(entries, range(0, sparse.shape[0], step)))
    return result
