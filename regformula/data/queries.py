"""Polars and DuckDB queries."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from regformula.data.arrow import from_arrow
from regformula.data.frame import Frame, check_distinct, naming
from regformula.data.reader import Lookups, Reader, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import CHUNK_ROWS, Chunks, changed, reading
from regformula.data.values import Array, Factor, Value, as_float, concatenate
from regformula.errors import require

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
