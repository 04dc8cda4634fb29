"""The matrix Z of the random effects, held as a few columns and a code for each row.

A *term* such as ``(1 + x | g)`` has k columns, and gives each of the m levels of g its own k
effects. Z has k·m columns for it, but only k of them are not zero in any row. Here f, g and h
number the terms.

The work is done on *batches* of small matrices, with the shape (rows, columns, matrices). With the
long axis last, each operation is a few passes over contiguous memory, which for 2 × 2 matrices is
many times faster than a loop in LAPACK.

Z'WZ has a block for each pair of terms. That block is zero except in the *cells*, the pairs of
levels that occur together in some row, so it is stored as a batch with a matrix for each cell.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.codes import is_nested
from regformula.data.values import Array

# r vectors of effects side by side: a batch of shape (k, r, m) for each term.
Effects: TypeAlias = list[Array]
# A symmetric matrix with the pattern of Z'WZ: a batch for each pair of terms in the upper triangle.
Blocks: TypeAlias = dict[tuple[int, int], Array]


@dataclass(frozen=True, eq=False)
class Partition:
    """An assignment of items to ``size`` classes, none of them empty: of rows to levels, say.

    Without ``codes``, each item is its own class.
    """

    codes: Array | None
    size: int

    def expand(self, by_class: Array) -> Array:
        """Return the value of each item's class, along the last axis."""
        return by_class if self.codes is None else by_class.take(self.codes, axis=-1)

    def total(self, by_item: Array) -> Array:
        """Return the sum over each class, along the last axis."""
        if self.codes is None:
            return by_item
        lines = by_item.reshape(-1, len(self.codes))
        sums = np.empty((len(lines), self.size))
        for i, line in enumerate(lines):
            sums[i] = np.bincount(self.codes, line, self.size)
        return sums.reshape(*by_item.shape[:-1], self.size)

    @cached
    def labels(self) -> Array:
        """The class of each item."""
        return np.arange(self.size) if self.codes is None else self.codes

    @cached
    def examples(self) -> Array:
        """One item of each class."""
        examples = np.empty(self.size, dtype=np.intp)
        examples[self.labels] = np.arange(len(self.labels))
        return examples

    def grouped_by(self, coarser: Partition) -> Partition:
        """Return the assignment of these classes to those of a partition that they nest in."""
        if coarser is self:
            return Partition(None, self.size)
        return Partition(coarser.labels[self.examples], coarser.size)

    def is_nested_in(self, other: Partition) -> bool:
        """Return whether the items of each class all share a class of the other partition."""
        if other is self:
            return True
        if other.size > self.size:
            return False
        return is_nested(self.labels, other.labels)

    def crossed_with(self, other: Partition) -> Partition:
        """Return the partition into the pairs of classes that occur."""
        if self.is_nested_in(other):
            return self
        codes, pairs = pd.factorize(self.labels.astype(np.int64) * other.size + other.labels)
        return Partition(codes, len(pairs))


@dataclass(frozen=True, eq=False)
class Term:
    """The level of each row, and the k × n columns that each level's effects multiply."""

    levels: Partition
    columns: Array

    @property
    def width(self) -> int:
        """The number k of effects for each level."""
        return len(self.columns)

    @property
    def size(self) -> int:
        """The number k·m of effects."""
        return self.width * self.levels.size


@dataclass(frozen=True, eq=False)
class CellIndex:
    """The cells of two terms: the cell of each row, and each cell's level in either term."""

    rows: Partition
    left: Partition
    right: Partition

    def times(self, block: Array, effects: Array) -> Array:
        """Return a block times effects of the right term."""
        if self.left.codes is None:
            return product(block, self.right.expand(effects))
        # There may be as many cells as rows, so expand only one vector at a time.
        vectors = [
            self.left.total(product(block, self.right.expand(effects[:, i : i + 1])))
            for i in range(effects.shape[1])
        ]
        return np.concatenate(vectors, axis=1)

    def transposed_times(self, block: Array, effects: Array) -> Array:
        """Return a block's transpose times effects of the left term."""
        return CellIndex(self.rows, self.right, self.left).times(transposed(block), effects)


@dataclass(frozen=True, eq=False)
class Structure:
    """The terms of a model, and the order in which to eliminate them.

    Attributes
    ----------
    nested : list of int
        Terms whose levels each lie within one level of the next, as classes do in schools. Their
        elimination fills no new cell.
    crossed : list of int
        The other terms, which end up in one dense matrix.
    """

    terms: Sequence[Term]
    nested: list[int]
    crossed: list[int]

    @classmethod
    def of(cls, terms: Sequence[Term]) -> Structure:
        """Choose the chain of nested terms that leaves the smallest dense matrix."""
        finest_first = sorted(range(len(terms)), key=lambda f: -terms[f].levels.size)
        candidates = []
        for start, first in enumerate(finest_first):
            nested = [first]
            for f in finest_first[start + 1 :]:
                if terms[nested[-1]].levels.is_nested_in(terms[f].levels):
                    nested.append(f)
            candidates.append(cls(terms, nested, [f for f in finest_first if f not in nested]))
        return min(candidates, key=lambda candidate: candidate.dense_size, default=cls([], [], []))

    def with_columns(self, columns: Sequence[Array]) -> Structure:
        """Return the same levels and cells, with other columns for each term."""
        terms = [Term(term.levels, own) for term, own in zip(self.terms, columns, strict=True)]
        structure = Structure(terms, self.nested, self.crossed)
        vars(structure)["cells"] = self.cells
        return structure

    @property
    def is_single(self) -> bool:
        """Whether there is one term with one effect for each level, as quadrature needs."""
        return [term.width for term in self.terms] == [1]

    @property
    def dense_size(self) -> int:
        """The number of effects in the crossed terms."""
        return sum(self.terms[f].size for f in self.crossed)

    @cached
    def cells(self) -> dict[tuple[int, int], CellIndex]:
        """The cells of each term with itself, and with each term that is eliminated later."""
        cells = {}
        for f, g in itertools.combinations_with_replacement(self.nested + self.crossed, 2):
            left, right = self.terms[f].levels, self.terms[g].levels
            rows = left.crossed_with(right)
            cells[f, g] = CellIndex(rows, rows.grouped_by(left), rows.grouped_by(right))
        return cells

    def after(self, f: int) -> list[int]:
        """Return the terms that are eliminated after a given one."""
        order = self.nested + self.crossed
        return order[order.index(f) + 1 :]

    def gram(self, weights: Array | None) -> Blocks:
        """Return Z'WZ."""
        blocks = {}
        for (f, g), cells in self.cells.items():
            left, right = self.terms[f].columns, self.terms[g].columns
            block = blocks[f, g] = np.empty((len(left), len(right), cells.rows.size))
            for a, column in enumerate(left):
                weighted = column if weights is None else column * weights
                for b, other in enumerate(right):
                    is_known = f == g and b < a
                    block[a, b] = block[b, a] if is_known else cells.rows.total(weighted * other)
        return blocks

    def tdot(self, vectors: Array) -> Effects:
        """Return Z'v for each of r × n vectors."""
        effects = []
        for term in self.terms:
            sums = np.empty((term.width, len(vectors), term.levels.size))
            for a, column in enumerate(term.columns):
                for i, vector in enumerate(vectors):
                    sums[a, i] = term.levels.total(column * vector)
            effects.append(sums)
        return effects

    def dot(self, effects: Effects) -> Array:
        """Return Zb, for one vector of effects."""
        total = np.zeros(self.terms[0].columns.shape[1])
        for term, batch in zip(self.terms, effects, strict=True):
            for column, by_level in zip(term.columns, batch[:, 0], strict=True):
                total += column * term.levels.expand(by_level)
        return total

    def times(self, blocks: Blocks, effects: Effects) -> Effects:
        """Return a symmetric matrix with the pattern of Z'WZ, times vectors of effects."""
        result = [product(blocks[f, f], batch) for f, batch in enumerate(effects)]
        for (f, g), cells in self.cells.items():
            if f != g:
                result[f] += cells.times(blocks[f, g], effects[g])
                result[g] += cells.transposed_times(blocks[f, g], effects[f])
        return result

    def diagonal(self, blocks: Blocks) -> Array:
        """Return the diagonal of Z S Z', which needs only the cells of the symmetric matrix S."""
        total = np.zeros(self.terms[0].columns.shape[1])
        for (f, g), cells in self.cells.items():
            block = blocks[f, g] if f == g else 2 * blocks[f, g]
            for a, column in enumerate(self.terms[f].columns):
                for b, other in enumerate(self.terms[g].columns):
                    total += column * other * cells.rows.expand(block[a, b])
        return total


def transposed(batch: Array) -> Array:
    """Return each Aⱼ'."""
    return batch.swapaxes(0, 1)


def product(left: Array, right: Array) -> Array:
    """Return each Aⱼ Bⱼ."""
    if len(right) == 1:
        return np.asarray(left * right)
    return np.asarray(np.einsum("abj,bcj->acj", left, right))


def premultiplied(matrix: Array, batch: Array) -> Array:
    """Return each M Aⱼ, for one matrix M."""
    if len(batch) == 1:
        return np.asarray(matrix[:, :, None] * batch)
    flat: Array = matrix @ batch.reshape(len(batch), -1)
    return flat.reshape(len(matrix), *batch.shape[1:])


def sandwiched(left: Array, batch: Array, right: Array) -> Array:
    """Return each L' Aⱼ R, for two matrices L and R."""
    if batch.shape[1] == 1:
        return premultiplied(left.T * right.item(), batch)
    return np.asarray(right.T @ premultiplied(left.T, batch))


def inner(left: Array, right: Array) -> Array:
    """Return the sum of Aⱼ' Bⱼ."""
    return np.asarray((left @ right.swapaxes(1, 2)).sum(axis=0))


def outer(left: Array, right: Array) -> Array:
    """Return the sum of Aⱼ Bⱼ'."""
    return np.asarray(left.reshape(len(left), -1) @ right.reshape(len(right), -1).T)


def inverted(batch: Array) -> tuple[Array, float]:
    """Return each Aⱼ⁻¹, and the sum of log |Aⱼ|, by Gauss-Jordan elimination.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a matrix is not positive definite.
    """
    inverse, log_determinant = batch.copy(), 0.0
    for i, row in enumerate(inverse):
        pivot = row[i].copy()
        if not pivot.min() > 0:
            raise np.linalg.LinAlgError("A matrix is not positive definite.")
        log_determinant += float(np.log(pivot).sum())
        row[i] = 1.0
        row /= pivot
        for j, other in enumerate(inverse):
            if j != i:
                multiple = other[i] * row
                other[i] = 0.0
                other -= multiple
    return inverse, log_determinant
