"""Rows sorted into their groups, for models in which the rows of a group depend on each other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array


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

    @property
    def numbers(self) -> Array:
        """The number of each row's group, for the rows in that order."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)
