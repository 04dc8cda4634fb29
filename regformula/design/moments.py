"""Cross-products about a common centre. They merge, so any split of the rows gives the same."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from regformula.data.source import merge
from regformula.data.values import Array
from regformula.design.slots import Slots


@dataclass(frozen=True, eq=False)
class Moments:
    """The weighted cross-products of the working columns and the response.

    Attributes
    ----------
    dense : ndarray
        Among the dense columns.
    mixed : tuple of ndarray
        Of each run of indicators with the dense columns.
    tables : tuple of ndarray
        Of each pair of runs: a cross-tabulation, or a diagonal where they share their codes.
    """

    dense: Array
    mixed: tuple[Array, ...] = ()
    tables: tuple[Array, ...] = ()

    def __add__(self, other: Moments) -> Moments:
        mixed, tables = merge(self.mixed, other.mixed), merge(self.tables, other.tables)
        return Moments(self.dense + other.dense, mixed, tables)

    def matrix(self, slots: Slots) -> Array:
        """Return [W y]' diag(w) [W y]."""
        full, height = self.dense, slots.height
        if slots.grouped:
            full = np.zeros((slots.size, slots.size))
            full[:height, :height] = self.dense
            spans = [span for _, _, span in slots.grouped]
            for span, mixed in zip(spans, self.mixed, strict=True):
                full[span, :height], full[:height, span] = mixed, mixed.T
            pairs = itertools.combinations_with_replacement(spans, 2)
            for (first, second), table in zip(pairs, self.tables, strict=True):
                if table.ndim == 1:
                    np.fill_diagonal(full[first, second], table)
                    np.fill_diagonal(full[second, first], table)
                else:
                    full[first, second], full[second, first] = table, table.T
        return slots.arrange(slots.arrange(full, axis=0), axis=1)
