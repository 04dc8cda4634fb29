"""Correlation matrices C of rows in groups, factorised as C = LL' without being formed whole.

The rows come group after group, along the last axis of every array. Each C is given by a `table`
of the distinct correlations in it, such as one for each lag, and its derivatives are in those.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from regformula.data.values import Array


class CorrelationMatrix(ABC):
    """A factorised C. Making one raises `numpy.linalg.LinAlgError` if it is not positive definite.

    Attributes
    ----------
    log_determinant : float
        log |C|.
    """

    log_determinant: float

    @abstractmethod
    def whiten(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹v for each line v, which is uncorrelated if v has the correlation C."""

    @abstractmethod
    def colour(self, vectors: Array, transposed: bool = False) -> Array:
        """Return Lv for each line v."""

    @abstractmethod
    def slopes(self, left: Array, right: Array) -> Array:
        """Return the derivatives in the table of log |C| + Σ u'C⁻¹v, over the lines u and v."""

    @abstractmethod
    def changes(self, directions: Array, vector: Array) -> Array:
        """Return (∂C) C⁻¹v for one line v, as the table moves along each line of ``directions``."""

    def solve(self, vectors: Array) -> Array:
        """Return C⁻¹v for each line v."""
        return self.whiten(self.whiten(vectors), transposed=True)

    def times(self, vectors: Array) -> Array:
        """Return Cv for each line v."""
        return self.colour(self.colour(vectors, transposed=True))


class Identity(CorrelationMatrix):
    """No correlation. The table is empty."""

    log_determinant = 0.0

    def whiten(self, vectors: Array, transposed: bool = False) -> Array:
        """Return v."""
        return vectors

    colour = whiten

    def slopes(self, left: Array, right: Array) -> Array:
        """Return none."""
        return np.empty(0)

    def changes(self, directions: Array, vector: Array) -> Array:
        """Return none."""
        return vector[:0]


class Exchangeable(CorrelationMatrix):
    """One correlation ρ between any two rows of a group, given the groups' ``sizes`` k.

    C has the eigenvalue 1 + (k − 1)ρ for a group's mean, and 1 − ρ for the deviations from it. So
    any power of it needs only the groups' sums. L is its symmetric root.
    """

    def __init__(self, table: Array, sizes: Array) -> None:
        self._sizes, self._starts = sizes, sizes.cumsum() - sizes
        self._between, self._within = 1 + (sizes - 1) * table[0], 1 - table[0]
        if not min(self._between.min(), self._within) > 0:
            raise np.linalg.LinAlgError("The correlation is out of its range.")
        by_group = np.log(self._between) + (sizes - 1) * np.log(self._within)
        self.log_determinant = float(by_group.sum())

    def _sums(self, vectors: Array) -> Array:
        return np.add.reduceat(vectors, self._starts, axis=-1)

    def _power(self, vectors: Array, power: float) -> Array:
        within = self._within**power
        shared = (self._between**power - within) * self._sums(vectors) / self._sizes
        return np.asarray(within * vectors + np.repeat(shared, self._sizes, axis=-1))

    def whiten(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹v."""
        return self._power(vectors, -0.5)

    def colour(self, vectors: Array, transposed: bool = False) -> Array:
        """Return Lv."""
        return self._power(vectors, 0.5)

    def slopes(self, left: Array, right: Array) -> Array:
        """Return the derivative in ρ. That of C is 11' − I."""
        left, right = self._power(left, -1), self._power(right, -1)
        trace = (self._sizes - 1) @ (1 / self._between - 1 / self._within)
        products = np.sum(self._sums(left) * self._sums(right)) - np.sum(left * right)
        return np.array([trace - products])

    def changes(self, directions: Array, vector: Array) -> Array:
        """Return (∂C) C⁻¹v."""
        solved = self._power(vector, -1)
        return np.asarray(directions * (np.repeat(self._sums(solved), self._sizes, -1) - solved))


class Markov(CorrelationMatrix):
    """Rows that depend on earlier ones only through the last, as in AR(1), in series of any length.

    Row i has the correlation r = table[index[i]] with the row before it, and 0 if it starts a
    group. L⁻¹ is bidiagonal: it gives (vᵢ − r vᵢ₋₁) / √(1 − r²).
    """

    def __init__(self, table: Array, index: Array) -> None:
        if not np.abs(table).max() < 1:
            raise np.linalg.LinAlgError("A correlation is 1.")
        self._index, self._entries, self._r = index, len(table), table[index]
        diagonal = 1 / np.sqrt((1 - table) * (1 + table))
        self._diagonal = diagonal[index]
        self._below = (-table * diagonal)[index[1:]]
        self.log_determinant = -2 * float(np.log(diagonal)[index].sum())

    def whiten(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹v."""
        result = vectors * self._diagonal
        if transposed:
            result[:, :-1] += self._below * vectors[:, 1:]
        else:
            result[:, 1:] += self._below * vectors[:, :-1]
        return np.asarray(result)

    def colour(self, vectors: Array, transposed: bool = False) -> Array:
        """Return Lv, by substitution."""
        bands = np.column_stack([self._diagonal, np.append(self._below, 0)]).T
        return np.asarray(lapack.dtbtrs(bands, vectors.T, "L", "T" if transposed else "N")[0].T)

    def slopes(self, left: Array, right: Array) -> Array:
        """Return the derivatives. Row i adds log(1 − r²) + (uᵢ − r uᵢ₋₁)(vᵢ − r vᵢ₋₁)/(1 − r²)."""
        r, precision = self._r[1:], self._diagonal[1:] ** 2
        same = np.einsum("ji,ji->i", left, right)
        lagged = np.einsum("ji,ji->i", left[:, 1:], right[:, :-1])
        lagged += np.einsum("ji,ji->i", left[:, :-1], right[:, 1:])
        squares = 2 * r * (same[1:] + same[:-1]) - (1 + r**2) * lagged
        by_row = precision * (precision * squares - 2 * r)
        return np.bincount(self._index[1:], by_row, self._entries)

    def changes(self, directions: Array, vector: Array) -> Array:
        """Return (∂C) C⁻¹v, which is −C ∂(C⁻¹) v. C⁻¹ is tridiagonal."""
        r, v = self._r[1:], vector[0]
        steps = directions[:, self._index[1:]] * self._diagonal[1:] ** 4
        result = np.zeros((len(directions), len(v)))
        result[:, 1:] = steps * ((1 + r**2) * v[:-1] - 2 * r * v[1:])
        result[:, :-1] += steps * ((1 + r**2) * v[1:] - 2 * r * v[:-1])
        return self.times(result)


class Batch(NamedTuple):
    """Groups of k rows each, which fill a ``span`` of the rows.

    ``entries`` has each correlation's place in the table: one k × k matrix that all the groups
    share, or a matrix for each.
    """

    span: slice
    entries: Array

    def of(self, vectors: Array) -> Array:
        """Return its part of some lines, with the shape (matrices, lines × groups of each, k)."""
        count, size = self.entries.shape[:2]
        part = vectors[:, self.span].reshape(len(vectors), count, -1)
        return part.swapaxes(0, 1).reshape(count, -1, size)


class Blockwise(CorrelationMatrix):
    """Any correlations, with a dense matrix for each pattern of positions."""

    def __init__(self, table: Array, batches: Sequence[Batch]) -> None:
        self._batches, self._entries = batches, len(table)
        self._roots = [np.linalg.cholesky(table[batch.entries]) for batch in batches]
        self._inverses = [np.linalg.inv(root) for root in self._roots]
        self.log_determinant = sum(
            2 * float(np.log(root.diagonal(0, 1, 2)).mean()) * (batch.span.stop - batch.span.start)
            for batch, root in zip(batches, self._roots, strict=True)
        )

    def _apply(self, matrices: list[Array], vectors: Array, transposed: bool) -> Array:
        result = np.empty(vectors.shape)
        for batch, matrix in zip(self._batches, matrices, strict=True):
            product = batch.of(vectors) @ (matrix if transposed else matrix.mT)
            by_line = product.reshape(len(matrix), len(vectors), -1).swapaxes(0, 1)
            result[:, batch.span] = by_line.reshape(len(vectors), -1)
        return result

    def whiten(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹v."""
        return self._apply(self._inverses, vectors, transposed)

    def colour(self, vectors: Array, transposed: bool = False) -> Array:
        """Return Lv."""
        return self._apply(self._roots, vectors, transposed)

    def _with_precisions(self) -> Iterator[tuple[Batch, Array]]:
        for batch, inverse in zip(self._batches, self._inverses, strict=True):
            yield batch, inverse.mT @ inverse

    def slopes(self, left: Array, right: Array) -> Array:
        """Return the derivatives. In the entries of a group's C they are C⁻¹ − C⁻¹(Σ uv')C⁻¹."""
        total = np.zeros(self._entries)
        for batch, precision in self._with_precisions():
            u = batch.of(left)
            v = u if right is left else batch.of(right)
            groups = u.shape[1] // len(left)
            slopes = groups * precision - precision @ (u.mT @ v) @ precision
            total += np.bincount(batch.entries.ravel(), slopes.ravel(), self._entries)
        return total

    def changes(self, directions: Array, vector: Array) -> Array:
        """Return (∂C) C⁻¹v."""
        result = np.empty((len(directions), vector.shape[1]))
        for batch, precision in self._with_precisions():
            product = batch.of(vector) @ precision @ directions[:, batch.entries]
            result[:, batch.span] = product.reshape(len(directions), -1)
        return result
