"""Data that another library or the user's code computes on demand.

A Polars or DuckDB query is run once, and kept as a file's rows are. The frames of a user's function
and the partitions of Dask are made again for each pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from regformula.data.arrow import from_arrow
from regformula.data.frame import Frame, check_distinct, naming
from regformula.data.reader import Lookups, Reader, Use, Uses
from regformula.data.source import Chunk, merge_all
from regformula.data.stream import CHUNK_ROWS, Chunks, ColumnTypes, Piece, Stream, changed, reading
from regformula.data.values import Array, Factor, Value, as_float, concatenate
from regformula.errors import DataError, require

T = TypeVar("T")

# How many partial results one task on a cluster adds up.
_FAN_IN = 8
# How many rows of a partition, and how many columns of a first frame, are enough to know it by.
_FEW = 50
# The odd multiplier of Fibonacci hashing, 2**64 over the golden ratio.
_MIX = np.uint64(0x9E3779B97F4A7C15)
# An engine may add up a group's values in another order each time. Relative to a column's largest
# value, the sums then differ by far less than this.
_ROUNDING = 1e-9
# A DuckDB connection has one open result, and a second query silently cuts it short.
_duckdb_lock = threading.RLock()


class _Query(Reader):
    """A source whose rows may come in another order each time."""

    def read_beside(self, earlier: Chunk, uses: Uses) -> Chunk:
        """Run the query again, and find the earlier rows by their values."""
        again = self.read({**dict.fromkeys(earlier.columns, Use.VALUES), **uses}, np.inf).whole()
        if again.size != earlier.size:
            raise changed(self.label)
        late = Chunk({name: again.columns[name] for name in uses}, again.size)
        keys = [_comparable(value, again.columns[name]) for name, value in earlier.columns.items()]
        old, new = np.stack(keys, axis=1)
        if np.allclose(old, new, rtol=0, atol=_ROUNDING):
            return late
        # Rows that tie in every earlier column can stand in for each other.
        match = np.empty(earlier.size, dtype=np.intp)
        match[np.lexsort(old.astype(np.float32))] = np.lexsort(new.astype(np.float32))
        if not np.allclose(old, new[:, match], rtol=0, atol=_ROUNDING):
            raise changed(self.label)
        return late.take(match)


def _comparable(old: Value, new: Value) -> Array:
    """Return two readings of a column as two rows of finite numbers, on one scale."""
    both = concatenate([old, new])
    if isinstance(both, Factor):
        return both.codes.reshape(2, -1)
    if both.dtype.kind != "f":
        return np.unique(as_float(both), return_inverse=True)[1].reshape(2, -1)
    numbers = as_float(both)
    scale = np.abs(numbers).max(where=np.isfinite(numbers), initial=0) or 1
    return np.nan_to_num(numbers / scale, nan=2, posinf=3, neginf=-3).reshape(2, -1)


class PolarsQuery(_Query):
    """A Polars LazyFrame."""

    def __init__(self, query: Any) -> None:
        with reading("the LazyFrame"):
            super().__init__("the LazyFrame", query.collect_schema().names())
        self._query = query

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Run the query."""
        # By position, since Polars would read some names as patterns.
        columns = require("polars", "polars").nth([self.names.index(name) for name in uses])
        with reading(self.label):
            query = self._query.select(columns)
            for table in query.collect_batches(chunk_size=CHUNK_ROWS, lazy=True):
                yield Frame(table, keep=False).head(list(uses))


class DuckDBQuery(_Query):
    """A DuckDB relation."""

    def __init__(self, relation: Any) -> None:
        with _duckdb_lock:
            super().__init__("the DuckDB relation", relation.columns)
        self._relation = relation

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Run the query."""
        require("pyarrow", "files")
        check_distinct(list(uses), self.names)
        # By position, since DuckDB would take X for x.
        columns = ", ".join(f"#{self.names.index(name) + 1}" for name in uses)
        with (
            _duckdb_lock,
            reading(self.label),
            self._relation.project(columns).to_arrow_reader(CHUNK_ROWS) as batches,
        ):
            for batch in batches:
                yield _chunk_of(batch, list(uses))


def _chunk_of(batch: Any, names: Sequence[str]) -> Chunk:
    columns = {}
    for name, column in zip(names, batch.columns, strict=True):
        with naming(f"Column {name!r}"):
            columns[name] = from_arrow(column)
    return Chunk(columns, len(batch))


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
                yield _chunk_of_frame(frame, columns, "a frame from the function", self._types)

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
            yield _chunk_of_frame(frame, columns, f"partition {number}", self._types)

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
    chunk = _chunk_of_frame(Frame(partition, keep=False), columns, label, types)
    return task(chunk) if chunk.size else None


def _chunk_of_frame(frame: Frame, columns: Sequence[str], label: str, types: ColumnTypes) -> Chunk:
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
