"""Data that is too large to hold, and is passed over in chunks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from regformula.data.source import Chunk, Source, merge, merge_all
from regformula.data.threads import pool, progress_bar
from regformula.data.values import Array, Value, gaps_like, is_missing, kind_of, take
from regformula.errors import DataError, Error, listing

T = TypeVar("T")
Chunks: TypeAlias = Generator[Chunk, None, None]
# A part of the data that a thread can read by itself.
Piece: TypeAlias = Callable[[], Chunks]

CHUNK_ROWS = 2**16
_HEAD_ROWS = 1000


class Stream:
    """The passes over a source in pieces. A subclass says what the pieces are.

    Parameters
    ----------
    label : str
        What messages call the source.
    names : list of str
        The names of all columns.
    """

    in_memory = False
    notes: Sequence[str] = ()
    formats: Mapping[str, str] = {}
    # The number of rows, where that is known beforehand.
    size: int | None = None

    def __init__(self, label: str, names: Sequence[str]) -> None:
        self.label, self.names = label, names
        self._types = ColumnTypes()

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        raise NotImplementedError

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Return the stream itself."""
        return self

    def head(self, columns: Sequence[str]) -> Chunk:
        """Return a few rows in which each column has a value, if it has one anywhere."""
        found: list[Chunk] = []
        unseen = set(columns)
        for piece in self._pieces(columns):
            with closing(piece()) as chunks:
                for chunk in chunks:
                    present = {name: _rows_with_values(chunk.columns[name]) for name in unseen}
                    present = {name: rows for name, rows in present.items() if len(rows)}
                    if present:
                        found.append(chunk.take(np.unique(np.concatenate([*present.values()]))))
                    unseen -= present.keys()
                    if found and not unseen:
                        return Chunk.stack([self._types.conform(c, self.label) for c in found])
        raise DataError(f"No rows are left to fit: {self.label} has no value of {listing(unseen)}.")

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Make one pass, with a thread for each of several pieces."""
        pieces, stop, lock = self._pieces(columns), threading.Event(), threading.Lock()

        def read(piece: Piece) -> T | None:
            total = None
            with closing(piece()) as chunks:
                for chunk in chunks:
                    if stop.is_set():
                        break
                    if chunk.size:
                        total = merge(total, function(chunk))
                    with lock:
                        bar.update(chunk.size)
            return total

        with progress_bar("Reading", "rows", self.size) as bar:
            if len(pieces) == 1:
                return read(pieces[0])
            with pool() as executor:
                try:
                    total: T | None = merge_all(executor.map(read, pieces))
                    return total
                finally:
                    stop.set()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unpickled, (self.label, self.names)


class _Unpickled(Stream):
    """What a pickle keeps of a stream: none of its rows."""

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        raise not_pickled(self.label)


@dataclass
class ColumnTypes:
    """What each column holds, as the first chunk with a value in it showed."""

    # For each column, a value of its type with no rows.
    empty: dict[str, Value] = field(default_factory=dict)

    def conform(self, chunk: Chunk, label: str) -> Chunk:
        """Return a chunk whose wholly missing columns have the known type. Raise for a clash."""
        columns = dict(chunk.columns)
        for name, value in chunk.columns.items():
            known = self.empty.get(name)
            if known is None:
                if not is_missing(value).all():
                    self.empty[name] = take(value, np.empty(0, dtype=int))
            elif kind_of(value) != kind_of(known):
                if not is_missing(value).all():
                    raise DataError(
                        f"In {label}, {name!r} holds {kind_of(value)}, but in earlier rows "
                        f"{kind_of(known)}. Give it one type."
                    )
                columns[name] = gaps_like(known, chunk.size)
        return Chunk(columns, chunk.size, chunk.labels)


def _rows_with_values(value: Value) -> Array:
    """Return a spread of the rows where a column has a value."""
    rows = np.flatnonzero(~is_missing(value))
    return rows[:: len(rows) // _HEAD_ROWS + 1]


def changed(label: str) -> DataError:
    """Return the error for data that differs from one reading to the next."""
    return DataError(f"The data in {label} has changed since it was first read. Fit again.")


def not_pickled(label: str) -> DataError:
    """Return the error for rows that were left behind by pickling."""
    return DataError(f"This needs the rows of {label}, which a pickle does not hold.")


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn a library's own failure into an error that names what was being read."""
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise DataError(f"Cannot read {label}: {' '.join(lines[:3])[:400]}") from error
