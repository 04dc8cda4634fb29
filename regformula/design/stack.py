"""One block of rows in the columns of several linear predictors.

Predictor k is η_k = W_k θ_k, and θ joins the θ_k in order. Whatever depends on the data only
through the η_k has derivatives in θ that are weighted sums of the columns:

    ∂/∂θ_k = W_k' s_k,        ∂²/∂θ_k ∂θ_l = W_k' diag(h_kl) W_l,

where s_k and h_kl are each row's derivatives in η_k and η_l. A further parameter, such as a
threshold or a log variance, is a predictor whose one column is the constant.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block

# How many products of two columns are held at once.
_PAIR_PRODUCTS = 2**19
# Those products pay if there are at most so many columns for each row of weights.
_WIDTH = 6


def spans_of(bases: Sequence[Basis]) -> list[slice]:
    """Return where each predictor's coefficients are in θ."""
    spans, start = [], 0
    for basis in bases:
        spans.append(slice(start, start + len(basis.kept)))
        start += len(basis.kept)
    return spans


class Stack:
    """The blocks of several predictors. Those with the same basis share one.

    Attributes
    ----------
    blocks : list of Block
        One for each predictor.
    spans : list of slice
        Where each one's coefficients are in θ.
    """

    def __init__(self, block: Block, bases: Sequence[Basis]) -> None:
        shared = {block.basis: block}
        for basis in bases:
            if basis not in shared:
                shared[basis] = Block(block.rows, basis)
        self.blocks = [shared[basis] for basis in bases]
        self.spans = spans_of(bases)
        self._users: dict[Block, list[int]] = {}
        for k, own in enumerate(self.blocks):
            self._users.setdefault(own, []).append(k)
        self._columns: dict[Block, Array] = {}

    def dot(self, coef: Array) -> Array:
        """Return W_k θ_k, with a row for each predictor."""
        values = np.empty((len(self.blocks), self.blocks[0].size))
        for block, users in self._users.items():
            values[users] = block.dot(np.array([coef[self.spans[k]] for k in users]).T)
        return values

    def tdot(self, weights: Array) -> Array:
        """Return the W_k' s_k, joined, given a row of weights s_k for each predictor."""
        pairs = zip(self.blocks, weights, strict=True)
        return np.concatenate([block.tdot(row) for block, row in pairs])

    def dense(self, weights: Array) -> Array:
        """Return the terms of `tdot` before they are summed, with a column for each row."""
        pairs = zip(self.blocks, weights, strict=True)
        return np.vstack([block.dense() * row for block, row in pairs])

    def sums_by(self, codes: Array, size: int, weights: Array) -> Array:
        """Return `tdot` within each of ``size`` groups of rows, with a row for each group."""
        pairs = zip(self.blocks, weights, strict=True)
        sums = [block.sums_by(codes, size, row)[:, :-1] for block, row in pairs]
        return sums[0] if len(sums) == 1 else np.hstack(sums)

    def cross(self, weights: Mapping[tuple[int, int], Array]) -> Array:
        """Return the symmetric matrix of the W_k' diag(h_kl) W_l.

        ``weights`` has the h_kl under (k, l) with k ≤ l. A pair that it leaves out is zero.
        """
        size = self.spans[-1].stop
        matrix = np.zeros((size, size))
        by_blocks: dict[tuple[Block, Block], list[tuple[int, int]]] = {}
        for pair in weights:
            by_blocks.setdefault((self.blocks[pair[0]], self.blocks[pair[1]]), []).append(pair)
        for blocks, pairs in by_blocks.items():
            products = self._products(*blocks, [weights[pair] for pair in pairs])
            for (first, second), product in zip(pairs, products, strict=True):
                matrix[self.spans[first], self.spans[second]] = product
                matrix[self.spans[second], self.spans[first]] = product.T
        return matrix

    def _products(self, first: Block, second: Block, weights: list[Array]) -> Iterable[Array]:
        """Return W_first' diag(h) W_second for each h, in the way that takes least work."""
        if _is_constant(second):
            return [first.tdot(row)[:, None] for row in weights]
        if _is_constant(first):
            return [second.tdot(row)[None] for row in weights]
        if first is not second:
            left, right = self._dense(first), self._dense(second)
            return [np.dot(left * row, right.T) for row in weights]
        slots = first.basis.slots
        if slots.grouped or len(weights) == 1 or _WIDTH * len(weights) < len(first.basis.kept):
            return [first.moments(row).matrix(slots)[:-1, :-1] for row in weights]
        return _all_products(self._dense(first), np.array(weights))

    def _dense(self, block: Block) -> Array:
        if block not in self._columns:
            self._columns[block] = block.dense()
        return self._columns[block]


def _is_constant(block: Block) -> bool:
    return len(block.basis.kept) == 1 and block.basis.layout.names == ["Intercept"]


def _all_products(columns: Array, weights: Array) -> Array:
    """Return W' diag(h) W for many h, from one matrix product with all pairs of columns."""
    width, size = columns.shape
    first, second = _pairs(width)
    sums = np.zeros((len(weights), len(first)))
    step = max(_PAIR_PRODUCTS // max(len(first), 1), 64)
    buffer = np.empty((len(first), min(step, size)))
    for start in range(0, size, step):
        part = columns[:, start : start + step]
        products, filled = buffer[:, : part.shape[1]], 0
        for i in range(width):
            np.multiply(part[i], part[i:], out=products[filled : filled + width - i])
            filled += width - i
        sums += weights[:, start : start + step] @ products.T
    matrices = np.empty((len(weights), width, width))
    matrices[:, first, second] = matrices[:, second, first] = sums
    return matrices


@cache
def _pairs(width: int) -> tuple[Array, ...]:
    return np.triu_indices(width)
