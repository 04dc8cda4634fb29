"""Frames that are made again for each pass: by a user's function, or by Dask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from regformula.data.frame import Frame
from regformula.data.source import Chunk, merge_all
from regformula.data.stream import Chunks, ColumnTypes, Piece, Stream, changed
from regformula.data.values import Array, Factor, as_float
from regformula.errors import DataError, require

T = TypeVar("T")

# How many partial results one task on a cluster adds up.
_FAN_IN = 8
# How many rows of a partition, and how many columns of a first frame, are enough to know it by.
_FEW = 50
# The odd multiplier of Fibonacci hashing, 2**64 over the golden ratio.
_MIX = np.uint64(0x9E3779B97F4A7C15)


class _Remade(Stream):
    """A stream whose passes must be checked to give the same rows, in whatever order."""

    def __init__(self, label: str, names: Sequence[str]) -> None:
        super().__init__(label, names)
        self._checksums: dict[tuple[str, ...], int] = {}

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Make one pass, and raise if the rows are not those of the last."""

        def task(chunk: Chunk) -> tuple[T, int]:
            chunk.hashes = _row_hashes(chunk)
            # Modulo 2**64, these sums add up to the same for any split or order of the rows.
            return function(chunk), int(chunk.hashes.sum())

        result, checksum = self._pass(columns, task) or (None, 0)
        checksum %= 2**64
        if self._checksums.setdefault(tuple(columns), checksum) != checksum:
            raise changed(self.label)
        return result

    def _pass(self, columns: Sequence[str], task: Callable[[Chunk], T]) -> T | None:
        return super().reduce(columns, task)


class Batches(_Remade):
    """A function that returns a new iterator of frames each time it is called."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        first, again = next(self._frames(), None), next(self._frames(), None)
        if first is None:
            raise DataError("The function given as data= yields no frames.")
        # An iterator that resumes where it stopped would silently lose its first rows.
        if again is None or _fingerprint(first) != _fingerprint(again):
            raise DataError(
                "The function given as data= must start again from the first frame on every call."
            )
        names = first.names or next((frame.names for frame in self._frames() if frame.names), [])
        super().__init__("the function's frames", names)

    def _frames(self) -> Iterator[Frame]:
        tables = self._function()
        if isinstance(tables, Mapping) or hasattr(tables, "columns"):
            tables = [tables]
        for table in tables:
            yield Frame(table, keep=False)

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        def chunks() -> Chunks:
            for frame in self._frames():
                yield _chunk_of(frame, columns, "a frame from the function", self._types)

        return [chunks]


class DaskFrame(_Remade):
    """A Dask DataFrame. Each partition is summarised where it is, and only summaries travel."""

    def __init__(self, frame: Any) -> None:
        super().__init__("the Dask DataFrame", [str(key) for key in frame.columns])
        self._frame = frame

    def _partitions(self, columns: Sequence[str]) -> list[Any]:
        keys = [self._frame.columns[self.names.index(name)] for name in columns]
        return list(self._frame[keys].to_delayed())

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        """Return a few rows of each partition, which is all that `head` needs."""
        delayed = require("dask", "dask").delayed

        def few_rows(number: int, partition: Any) -> Chunks:
            frame = Frame(delayed(_few_rows)(partition).compute(), keep=False)
            yield _chunk_of(frame, columns, f"partition {number}", self._types)

        return [partial(few_rows, *pair) for pair in enumerate(self._partitions(columns))]

    def _pass(self, columns: Sequence[str], task: Callable[[Chunk], T]) -> T | None:
        delayed = require("dask", "dask").delayed
        job = delayed(partial(_summarise, task, list(columns), self._types), traverse=False)
        results = [job(part, f"partition {i}") for i, part in enumerate(self._partitions(columns))]
        while len(results) > 1:
            results = [
                delayed(merge_all)(results[i : i + _FAN_IN])
                for i in range(0, len(results), _FAN_IN)
            ]
        total: T | None = results[0].compute()
        return total


def _few_rows(partition: pd.DataFrame) -> pd.DataFrame:
    """Return a spread of rows, with the first value of each column among them."""
    if not len(partition):
        return partition
    firsts = partition.notna().to_numpy().argmax(axis=0).tolist()
    return partition.iloc[sorted({*firsts, *range(0, len(partition), len(partition) // _FEW + 1)})]


def _summarise(
    task: Callable[[Chunk], T], columns: list[str], types: ColumnTypes, partition: Any, label: str
) -> T | None:
    chunk = _chunk_of(Frame(partition, keep=False), columns, label, types)
    return task(chunk) if chunk.size else None


def _chunk_of(frame: Frame, columns: Sequence[str], label: str, types: ColumnTypes) -> Chunk:
    """Convert one frame, and check that it has the columns and types of those before it."""
    if frame.size == 0:
        return Chunk({name: np.empty(0) for name in columns}, 0)
    for name in columns:
        if name not in frame:
            raise DataError(f"{label} has no column {name!r}, though earlier rows do.")
    return types.conform(frame.head(columns), label)


def _fingerprint(frame: Frame) -> list[int]:
    """Return the checksums of those of a frame's first columns that can be read."""
    checksums = []
    for name in frame.names[:_FEW]:
        try:
            checksums.append(int(_row_hashes(frame.head([name])).sum()))
        except DataError:
            continue
    return checksums


def _row_hashes(chunk: Chunk) -> Array:
    """Return a 64-bit hash of the values in each row."""
    hashes = np.full(chunk.size, _MIX)
    for value in chunk.columns.values():
        if isinstance(value, Factor):
            hashes += value.spread(pd.util.hash_array(value.levels, categorize=False), np.uint64(0))
        elif value.ndim == 1:
            hashes += as_float(value).view(np.uint64)
        else:
            hashes += _row_hashes(Chunk({str(i): v for i, v in enumerate(value.T)}, chunk.size))
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MIX
    return hashes
