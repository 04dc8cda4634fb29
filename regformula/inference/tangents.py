"""The derivative of each atom in one column of the data. Blocks apply the product rule to them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.data.source import Chunk
from regformula.data.values import Array, as_float, is_temporal
from regformula.design.inputs import Input
from regformula.design.new_rows import read_input
from regformula.design.rows import Rows
from regformula.errors import DataError
from regformula.expressions.nodes import Column
from regformula.inference.grid import Predictors

# About the cube root of the machine precision, where a central difference is most accurate.
_STEP = 2.0**-17
_SHRINK, _LEVELS = 8, 26


def with_tangents(rows: Rows, data: Predictors, chunk: Chunk, name: str) -> Rows:
    """Return the rows with the derivatives of the atoms and the offset that use a column."""
    inputs, differences = data.design.schema.inputs, _Differences(data, chunk, name)

    def tangent(item: Input) -> Array:
        is_itself = isinstance(item.node, Column)
        return np.broadcast_to(1.0, chunk.size) if is_itself else differences.of(item)

    found = {i: tangent(item) for i, item in enumerate(inputs.atoms) if name in item.node.columns}
    if offsets := [tangent(item) for item in inputs.offsets if name in item.node.columns]:
        found[-1] = np.sum(offsets, axis=0)
    return replace(rows, tangents=found)


class _Differences:
    """Central differences of transformed columns."""

    def __init__(self, data: Predictors, chunk: Chunk, name: str) -> None:
        self.data, self.chunk, self.name = data, chunk, name
        self._moved: dict[tuple[int, int], Chunk] = {}

    def of(self, item: Input) -> Array:
        """Shorten each row's step for as long as that changes its slope by more than rounding."""
        with np.errstate(all="ignore"):
            slope, _ = self._central(item, 0)
            is_known = ~np.isnan(as_float(self.chunk.columns[self.name]))
            is_open = is_known.copy()
            for level in range(1, _LEVELS):
                finer, doubt = self._central(item, level)
                is_open &= np.isfinite(doubt)
                has_settled = np.abs(finer - slope) <= doubt
                slope = np.where(is_open, finer, slope)
                is_open &= ~has_settled
                if not is_open.any():
                    break
        if not np.isfinite(slope[is_known]).all():
            raise DataError(f"{item.label} has no derivative in {self.name} at some rows.")
        return np.where(is_known, slope, 0)

    def _central(self, item: Input, level: int) -> tuple[Array, Array]:
        """Return the slope at one length of step, and how far rounding may have moved it."""
        below, above = (self._move(level, side) for side in (-1, 1))
        chunks = below, self.chunk, above
        low, middle, high = (as_float(read_input(item, self.data.design, c)) for c in chunks)
        width = as_float(above.columns[self.name]) - as_float(below.columns[self.name])
        rises, size = (middle - low, high - middle), np.abs(middle) + np.std(middle)
        slope = (high - low) / width
        # At a jump, the slope is that of the side that does not cross it.
        jumps = np.abs(rises[0] - rises[1]) > 1e-2 * size
        slope = np.where(jumps, 2 * np.where(np.less(*np.abs(rises)), *rises) / width, slope)
        x = as_float(self.chunk.columns[self.name])
        return slope, 2.0**-48 * (np.nan_to_num(size) + np.abs(np.nan_to_num(slope) * x)) / width

    def _move(self, level: int, side: int) -> Chunk:
        if (level, side) not in self._moved:
            value = self.chunk.columns[self.name]
            x, spread = as_float(value), np.nanstd(as_float(self.data.chunk.columns[self.name]))
            step = side * _STEP / _SHRINK**level * np.maximum(spread or 1.0, 1e-8 * np.abs(x))
            moved = value + pd.to_timedelta(step, "D") if is_temporal(value) else x + step
            self._moved[level, side] = Chunk({**self.chunk.columns, self.name: moved}, len(x))
        return self._moved[level, side]
