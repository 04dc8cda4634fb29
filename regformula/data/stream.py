"""Data that is read in chunks, again on each pass."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.frame import Frame
from regformula.data.progress import progress_bar
from regformula.data.source import Chunk, merge, merge_all
from regformula.data.threads import pool
from regformula.data.values import Array, Factor, Value, as_float, is_missing, is_temporal
from regformula.errors import DataError, Error, listing

T = TypeVar("T")

CHUNK_ROWS = 2**16
_HEAD_ROWS = 1000
_MIX = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Piece:
    """A part of the data that can be read by itself. ``label`` names it in errors."""

    label: str
    frames: Callable[[], Iterator[Any]]


class Stream:
    """The passes over a source in pieces. A subclass says what the columns and pieces are."""

    in_memory = False
    # The number of rows, where that is known beforehand.
    size: int | None = None
    # How many low bits of a float may differ between passes although nothing has changed.
    unsteady_bits = 0

    def __init__(self, label: str, content: Any) -> None:
        self.label, self._content = label, content
        self._kinds: dict[str, str] = {}
        self._digests: dict[tuple[str, ...], tuple[int, int]] = {}

    @property
    def content(self) -> Any:
        """What the rows come from."""
        if self._content is None:
            raise DataError(f"This needs the rows of {self.label}, which a pickle does not hold.")
        return self._content

    @cached
    def names(self) -> Sequence[str]:
        """The names of all columns."""
        return self._names()

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def _names(self) -> Sequence[str]:
        raise NotImplementedError

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        raise NotImplementedError

    def head(self, columns: Sequence[str]) -> Chunk:
        """Return a few rows in which each column has a value, if it has one anywhere."""
        found: list[Chunk] = []
        unseen = set(columns)
        for piece in self._pieces(columns):
            with closing(piece.frames()) as frames:  # type: ignore[type-var]
                for frame in frames:
                    chunk = as_chunk(frame, columns, piece.label, self._kinds)
                    present = {k: _present(chunk.columns[k]) for k in unseen}
                    if rows := [at for at in present.values() if len(at)]:
                        found.append(chunk.take(np.unique(np.concatenate(rows))))
                    unseen -= {name for name, at in present.items() if len(at)}
                    if found and not unseen:
                        return self._typed(found)
        raise DataError(f"No rows are left to fit: {self.label} has no value of {listing(unseen)}.")

    def _typed(self, found: list[Chunk]) -> Chunk:
        head = Chunk.stack(found)
        self._kinds |= {name: _kind(value) for name, value in head.columns.items()}
        return head

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Make one pass, and raise if the data is not what it was on the last."""
        unsteady = self.unsteady_bits

        def task(chunk: Chunk) -> tuple[T, tuple[int, int]]:
            return function(chunk), (chunk.size, checksum(chunk, unsteady))

        result, digest = self._run(columns, task) or (None, (0, 0))
        digest = digest[0], digest[1] % 2**64
        if self._digests.setdefault(tuple(columns), digest) != digest:
            raise self.changed()
        return result

    def changed(self) -> DataError:
        """Return the error for data that differs from one pass to the next."""
        return DataError(
            f"The data in {self.label} has changed since it was first read. Fit again."
        )

    def _run(self, columns: Sequence[str], task: Callable[[Chunk], Any]) -> Any:
        pieces, stop, lock = self._pieces(columns), threading.Event(), threading.Lock()

        def read(piece: Piece) -> Any:
            total = None
            with closing(piece.frames()) as frames:  # type: ignore[type-var]
                for frame in frames:
                    if stop.is_set():
                        break
                    chunk = as_chunk(frame, columns, piece.label, self._kinds)
                    total = merge(total, task(chunk) if chunk.size else None)
                    with lock:
                        bar.update(chunk.size)
            return total

        with progress_bar("Reading", "rows", self.size) as bar:
            if len(pieces) == 1:
                return read(pieces[0])
            with pool() as executor:
                try:
                    return merge_all(executor.map(read, pieces))
                finally:
                    stop.set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_content": None}


def _present(value: Value) -> Array:
    """Return a spread of the rows where a column has a value."""
    missing = is_missing(value)
    if not missing.any():
        return np.arange(0, len(value), len(value) // _HEAD_ROWS + 1)
    rows = np.flatnonzero(~missing)
    return rows[:: len(rows) // _HEAD_ROWS + 1]


def as_chunk(table: Any, columns: Sequence[str], label: str, kinds: dict[str, str]) -> Chunk:
    """Convert one frame, and check that it has the columns and types of those before it."""
    frame = Frame(table, keep=False)
    if frame.size == 0:
        return Chunk({name: np.empty(0) for name in columns}, 0)
    for name in columns:
        if name not in frame:
            raise DataError(f"{label} has no column {name!r}, though earlier rows do.")
    chunk = frame.head(columns)
    for name, value in chunk.columns.items():
        if kinds.get(name, kind := _kind(value)) != kind and not is_missing(value).all():
            raise DataError(
                f"In {label}, {name!r} holds {kind}, but in earlier rows {kinds[name]}."
            )
    return chunk


def _kind(value: Value) -> str:
    if isinstance(value, Factor):
        return "booleans" if value.kind == "logical" else "labels"
    return "times" if is_temporal(value) else "numbers"


def checksum(chunk: Chunk, unsteady_bits: int = 0) -> int:
    """Return a sum over rows of a hash of each, which no split or order of the rows changes."""
    hashes = np.zeros(chunk.size, dtype=np.uint64)
    for value in chunk.columns.values():
        if isinstance(value, Factor):
            hashes += value.spread(pd.util.hash_array(value.levels, categorize=False), np.uint64(0))
        else:
            hashes += as_float(value).view(np.uint64) >> np.uint64(unsteady_bits)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MIX
    return int(hashes.sum())


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn a reader's own failure into an error that names what was being read."""
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = " ".join(line for line in lines[:3] if not line.startswith("Original Line"))
        raise DataError(f"Cannot read {label}: {cause[:400]}") from error


def guarded(label: str, frames: Callable[[], Iterator[Any]]) -> Piece:
    """Return a piece whose failures are worded by `reading`."""

    def read() -> Iterator[Any]:
        with reading(label):
            yield from frames()

    return Piece(label, read)
