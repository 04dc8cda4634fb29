"""The complete rows of weight 0. They are not fitted, but as in R they have fitted values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.source import Chunk
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.inputs import Inputs, find_gaps
from regformula.design.rows import InMemory, Rows, Streamed, index_of


@dataclass(frozen=True, eq=False)
class Weightless:
    """Those rows, and where they stand among the fitted ones.

    Attributes
    ----------
    rows : Rows
        Its ``positions`` leave out those with an infinite value or a level that was not fitted.
    is_weightless : ndarray
        Marks them among the fitted and weightless rows together, in the data's order.
    index : Index
        The labels of all those.
    """

    rows: Rows
    is_weightless: Array
    index: pd.Index

    @property
    def size(self) -> int:
        """The number of rows of weight 0."""
        return int(np.count_nonzero(self.is_weightless))

    def among(self, fitted: Array, weightless: Array | float) -> Array:
        """Merge values of the fitted rows and of these, along the last axis."""
        merged = np.empty((*fitted.shape[:-1], len(self.index)))
        merged[..., ~self.is_weightless] = fitted
        merged[..., self.is_weightless] = weightless
        return merged


def weightless_rows(design: Design) -> Weightless | None:
    """Return a design's rows of weight 0, if it has any. For data in chunks, this is a pass."""
    table, origin = design.table, design.origin
    if not table.tally.weightless or origin is None:
        return None
    inputs = origin.schema.inputs
    if isinstance(table, InMemory) and origin.head is not None and table.labels is not None:
        chunk = replace(origin.head, memo=dict(origin.foreign))
        positions = np.flatnonzero(_has_no_weight(inputs, chunk))
        chosen = np.arange(chunk.size) if origin.chosen is None else origin.chosen
        places = np.concatenate([table.places, chosen[positions]])
        order = np.argsort(places)
        is_weightless, index = order >= table.rows.size, table.labels[places[order]]
        chunk = chunk.take(positions)
        chunk.memo.update({item: values[positions] for item, values in origin.foreign.items()})
    elif isinstance(table, Streamed) and (found := _in_chunks(table, inputs)):
        chunk, is_weightless, index = found
    else:
        return None
    rows = origin.schema.rows(inputs, chunk, None)
    is_known = np.ones(chunk.size, dtype=bool)
    for codes in (*rows.codes, *rows.absorbed):
        is_known &= codes >= 0
    if inputs.response and inputs.response.is_factor:
        is_known &= rows.response >= 0
    for is_faulty in find_gaps(inputs.for_prediction().all, chunk)[1].values():
        is_known &= ~is_faulty
    return Weightless(rows.select(np.flatnonzero(is_known)), is_weightless, index)


def _has_no_weight(inputs: Inputs, chunk: Chunk) -> Array:
    marked = np.zeros(chunk.size, dtype=bool)
    for item in inputs.weightings:
        marked |= item.read(chunk) == 0
    for is_missing in find_gaps(inputs.all, chunk)[0].values():
        marked &= ~is_missing
    return marked


def _in_chunks(table: Streamed, inputs: Inputs) -> tuple[Chunk, Array, pd.Index] | None:
    """Return the rows, their marks and all labels; None if a shuffle has changed their order."""

    def look(chunk: Chunk) -> tuple[list[Any], ...]:
        positions, marked = inputs.screen(chunk)[0], _has_no_weight(inputs, chunk)
        is_fitted = np.zeros(chunk.size, dtype=bool)
        is_fitted[... if positions is None else positions] = True
        hashes = np.empty(0, np.uint64) if chunk.hashes is None else chunk.hashes[is_fitted]
        found = [chunk.take(np.flatnonzero(marked))] if marked.any() else []
        return found, [marked], [marked | is_fitted], [chunk.labels], [hashes]

    found, marks, kept, labels, hashes = table.source.reduce(table.columns, look) or ([],) * 5
    if not found or not table.is_in_order(np.concatenate(hashes)):
        return None
    is_kept = np.concatenate(kept)
    return Chunk.stack(found), np.concatenate(marks)[is_kept], index_of(labels, is_kept)
