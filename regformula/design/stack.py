"""One block of rows in the columns of several linear predictors.

Predictor k is η_k = W_k θ_k, and θ joins the θ_k in order. Whatever depends on the data only
through the η_k has derivatives in θ that are weighted sums of the columns:

    ∂/∂θ_k = W_k' s_k,        ∂²/∂θ_k ∂θ_l = W_k' diag(h_kl) W_l,

where s_k and h_kl are each row's derivatives in η_k and η_l. A further parameter, such as a
threshold or a log variance, is a predictor whose one column is the constant.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block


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

    def dot(self, coef: Array) -> Array:
        """Return W_k θ_k, with a row for each predictor."""
        pairs = zip(self.blocks, self.spans, strict=True)
        return np.array([block.dot(coef[span]) for block, span in pairs])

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
        for (first, second), row in weights.items():
            product = _product(self.blocks[first], self.blocks[second], row)
            matrix[self.spans[first], self.spans[second]] = product
            matrix[self.spans[second], self.spans[first]] = product.T
        return matrix


def _product(first: Block, second: Block, weights: Array) -> Array:
    if first is second:
        return first.moments(weights).matrix(first.basis.slots)[:-1, :-1]
    return np.asarray(np.dot(first.dense() * weights, second.dense().T))
