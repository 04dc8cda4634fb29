"""Where a block stores each column.

A slot is a place in that storage. For ``y ~ x + C(g)`` with ten levels of ``g``:

    slot   0          1   2          3 ... 11            12
    holds  Intercept  x   response   the nine indicators  rows at the reference level

The first three are rows of the block's buffer. The others are never written out: a row of data
only records which of them it falls in. The spare slot saves a test in every sum.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array
from regformula.design.layout import Group, Layout


@dataclass(frozen=True, eq=False)
class Slots:
    """The dense columns, then combinations of columns, the response, and each run of indicators.

    Attributes
    ----------
    dense : list of (int, Group, int)
        The groups that are written out: each one's position in the layout, and its first slot.
    grouped : list of (int, Group, slice)
        The runs of indicators, likewise, and their slots.
    height : int
        The number of rows in the buffer. The last is the response.
    size : int
        The number of slots.
    of_shifted, of_working : ndarray
        The slot of each column of Z, and of W.
    """

    dense: list[tuple[int, Group, int]]
    grouped: list[tuple[int, Group, slice]]
    height: int
    size: int
    of_shifted: Array
    of_working: Array

    @classmethod
    def of(cls, layout: Layout, kept: Array, replaced: Array, all_dense: bool) -> Slots:
        """Return the slots of a `Basis`. Indicators less their absorbed part are ``all_dense``."""
        slot_of = [0] * len(layout.names)
        dense, runs, size = [], [], 0
        for i, group in enumerate(layout.groups):
            if group.is_grouped and not all_dense:
                runs.append((i, group))
                continue
            dense.append((i, group, size))
            for column in group.positions:
                slot_of[column] = size
                size += 1
        combinations = np.arange(size, size + len(replaced))
        height = size = size + len(replaced) + 1
        grouped = []
        for i, group in runs:
            start = size
            for column in group.positions:
                slot_of[column] = size
                size += 1
            size += 1  # The spare slot.
            grouped.append((i, group, slice(start, size)))
        of_shifted = np.array(slot_of, dtype=np.intp)
        of_working = of_shifted[kept]
        of_working[replaced] = combinations
        return cls(dense, grouped, height, size, of_shifted, of_working)

    def arrange(self, by_slot: Array, axis: int) -> Array:
        """Return the entries of the working columns and then the response, along an axis."""
        order = [*self.of_working.tolist(), self.height - 1]
        return by_slot if order == list(range(self.size)) else by_slot.take(order, axis)
