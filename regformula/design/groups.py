"""Blocks that hold whole groups, for models in which the rows of a group depend on each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.data.threads import map_reduce, own_threads
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design

# A block has about this many rows, unless one group has more.
_BLOCK_ROWS = 2**14


@dataclass(frozen=True, eq=False)
class WholeGroups:
    """The rows of each group. Groups of one size lie side by side, to be worked on in one call.

    Attributes
    ----------
    batches : list of ndarray
        For each size of group, from the smallest, the numbers of the rows: a line for each group.
    """

    batches: list[Array]

    @classmethod
    def of(cls, codes: Array, positions: Array | None = None) -> WholeGroups:
        """Sort rows by their groups' codes. Within a group they go by position, or as they come."""
        steps = np.diff(codes.astype(np.intp, copy=False))
        is_sorted = steps.min(initial=0) >= 0
        if is_sorted and positions is not None:
            is_sorted = ((steps > 0) | (positions[1:] >= positions[:-1])).all()
        keys = [codes] if positions is None else [positions, codes]
        order = np.arange(len(codes)) if is_sorted else np.lexsort(keys)
        sizes = np.bincount(codes)
        starts = sizes.cumsum() - sizes
        distinct = np.unique(sizes[sizes > 0])
        return cls([order[starts[sizes == size, None] + np.arange(size)] for size in distinct])

    @property
    def largest(self) -> int:
        """The number of rows in the largest group."""
        return int(self.batches[-1].shape[1])

    @property
    def order(self) -> Array:
        """The numbers of all rows, group after group."""
        return np.concatenate(self.batches, axis=None)

    @property
    def sizes(self) -> Array:
        """The number of rows in each group, in that order."""
        counts, sizes = np.transpose([batch.shape for batch in self.batches])
        return np.repeat(sizes, counts)

    def reduce(self, design: Design, function: Callable[[Block, Array], Any]) -> Any:
        """Add up a function of blocks of whole groups, as `Design.reduce` does.

        The function is also given the numbers of the block's rows, with a line for each group. So
        ``block.response.reshape(numbers.shape)`` has a line for each group too.
        """
        rows, pieces = design.held("A model of whole groups"), []
        for batch in self.batches:
            step = max(_BLOCK_ROWS // batch.shape[1], 1)
            pieces += [batch[start : start + step] for start in range(0, len(batch), step)]

        def on_piece(numbers: Array) -> Any:
            chosen = rows.select(numbers.ravel()).part(0, numbers.size)
            return function(Block(chosen, design.basis), numbers)

        with own_threads(design.entries):
            return map_reduce(on_piece, pieces)
