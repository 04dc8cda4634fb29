"""Sources that are read once, and the columns that are kept of them.

Parsing a file for each pass would be slow, and a query may return its rows in another order each
time it runs. So the columns in use are kept: in memory if they fit, and otherwise on disk.
"""

from __future__ import annotations

import enum
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.frame import Frame
from regformula.data.source import Chunk, Source
from regformula.data.stream import CHUNK_ROWS, Chunks, ColumnTypes, Piece, Stream, not_pickled
from regformula.data.threads import progress_bar
from regformula.data.values import (
    Factor,
    Value,
    common_order,
    concatenate,
    gaps_like,
    is_missing,
    take,
)
from regformula.errors import DataError

T = TypeVar("T")

# Rows times columns in use. As float64 they take 256 MB.
VALUES_IN_MEMORY = 32_000_000
# So many chunks of a temporary file are worth a thread.
_CHUNKS_IN_PIECE = 8


class Use(enum.Flag):
    """What a model does with a column. In a text file, that decides what its cells mean."""

    VALUES = enum.auto()
    LABELS = enum.auto()


# The format of a column of a text file that is text, whatever it looks like.
TEXT = "text"
Uses: TypeAlias = Mapping[str, Use]
# For some columns, the value that each of their codes stands for, the last being for -1.
Lookups: TypeAlias = dict[str, Value]
Reading: TypeAlias = Callable[[Uses, Lookups], Chunks]


class Reader:
    """A file or a query that has not been read yet. A subclass says how to read it.

    Parameters
    ----------
    label : str
        What messages call the source.
    names : list of str
        The names of all columns.

    Attributes
    ----------
    clusters : sequence of str
        Columns of labels that a fit will ask for, and that are read along with the model's.
    formats : mapping
        How columns of text are written. Set before reading, `TEXT` keeps a column as text, and any
        other format decides between two readings. Reading adds the formats that were found.
    notes : sequence of str
        What a fit should say of how the rows were read.
    refuses_totals : bool
        Whether a row of totals in a text file or a sheet is an error, as it is for a fit.
    """

    in_memory = False
    clusters: Sequence[str] = ()
    notes: Sequence[str] = ()
    refuses_totals = True

    def __init__(self, label: str, names: Sequence[str]) -> None:
        self.label, self.names = label, list(names)
        self.formats: Mapping[str, str] = {}

    @cached
    def _known(self) -> frozenset[str]:
        return frozenset(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Read all rows. A column that comes as codes has its entry in ``lookups`` by the end."""
        raise NotImplementedError

    def is_stale(self, value: Value, kept_for: Use, wanted_for: Use) -> bool:
        """Return whether a column that was kept for one use must be read again for another."""
        return False

    def as_written(self) -> pd.DataFrame | None:
        """Return every cell as it was entered, or None if `load` gives the same."""
        return None

    def note_encoding(self, encoding: str) -> None:
        """Have fits say that text was not in UTF-8."""
        note = (
            f"Text in {os.path.basename(os.path.normpath(self.label))} was read as {encoding}. "
            "If its labels look wrong, save it as UTF-8."
        )
        self.notes = list(dict.fromkeys([*self.notes, note]))

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Read the columns into memory, or past the limit into a temporary file."""
        uses = _uses_of(columns, [*labels, *self.clusters]) or _uses_of(self.names[:1], ())
        kept = self.read(uses, VALUES_IN_MEMORY)
        if kept.spill is None:
            return _Loaded(self, uses, kept.whole())
        return _Spilled(self, uses, kept.spill, kept.decoded)

    def read(self, uses: Uses, most_values: float, reading: Reading | None = None) -> Kept:
        """Read all rows, holding no more than so many values in memory.

        ``reading`` replaces `chunks`, where a reading has state of its own.
        """
        kept = Kept(self.label, list(uses), most_values)
        try:
            with (
                closing((reading or self.chunks)(uses, kept.lookups)) as chunks,
                progress_bar("Reading", "rows", None) as bar,
            ):
                for chunk in chunks:
                    kept.add(chunk)
                    bar.update(chunk.size)
            kept.finish()
        except BaseException:
            # A traceback would keep the file alive, and its space taken.
            if kept.spill is not None:
                kept.spill.close()
            raise
        return kept

    def read_beside(self, earlier: Chunk, uses: Uses) -> Chunk:
        """Return further columns, for the same rows as those that were read before."""
        return self.read(uses, np.inf).whole()

    def head(self, columns: Sequence[str]) -> Chunk:
        """Return rows that show each column's type. Unlike `load`, this keeps nothing."""
        return self.load(columns).head(columns)

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Make one pass. Unlike `load`, this keeps nothing."""
        return self.load(columns).reduce(columns, function)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnpickledReader, (self.label, self.names)


class _UnpickledReader(Reader):
    """What a pickle keeps of a reader: no way to its rows."""

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        raise not_pickled(self.label)


def _uses_of(columns: Sequence[str], labels: Sequence[str]) -> dict[str, Use]:
    uses = dict.fromkeys(columns, Use.VALUES)
    for name in labels:
        uses[name] = uses.get(name, Use.LABELS) | Use.LABELS
    return uses


class Kept:
    """The chunks of one reading, which move to a temporary file once they are too many."""

    def __init__(self, label: str, columns: list[str], most_values: float) -> None:
        self.spill: _Spill | None = None
        self.lookups: Lookups = {}
        self._label, self._columns = label, columns
        self._most_rows = most_values / max(len(columns), 1)
        self._types = ColumnTypes()
        self._held: list[Chunk] = []
        self._held_rows = 0

    def add(self, chunk: Chunk) -> None:
        """Keep the next rows."""
        if not chunk.size:
            return
        self._held.append(self._types.conform(chunk, self._label))
        self._held_rows += chunk.size
        if self.spill is None and self._held_rows > self._most_rows:
            self.spill = _Spill(self._label)
        if self.spill is not None and self._held_rows >= min(CHUNK_ROWS, self._most_rows):
            self.finish()

    def finish(self) -> None:
        """Write the rows that are held, if there is a file. Short chunks are joined first."""
        while self.spill is not None and self._held:
            run = [self._held.pop(0)]
            while self._held and sum(chunk.size for chunk in run) < CHUNK_ROWS:
                run.append(self._held.pop(0))
            self.spill.append(self._stack(run))
            self._held_rows = 0

    def whole(self) -> Chunk:
        """Return all rows, if they are in memory."""
        return self.decoded(self._stack(self._held))

    def decoded(self, chunk: Chunk) -> Chunk:
        """Return a chunk with the types and the labels that only the last row made certain."""
        columns = dict(self._types.conform(chunk, self._label).columns)
        for name in columns.keys() & self.lookups.keys():
            value = take(self.lookups[name], columns[name])
            # Whole numbers are masked only if some are missing, which spares every later step.
            is_complete = isinstance(value, np.ma.MaskedArray) and not np.ma.is_masked(value)
            columns[name] = value.data if is_complete else value
        return Chunk(columns, chunk.size)

    def _stack(self, chunks: list[Chunk]) -> Chunk:
        columns = {name: _join([chunk.columns[name] for chunk in chunks]) for name in self._columns}
        return Chunk(columns, sum(chunk.size for chunk in chunks))


def _join(parts: list[Value]) -> Value:
    """Stack the parts of a column, of which those that are wholly missing may be of any type."""
    if not parts:
        return np.empty(0, dtype=int)
    if len({(type(part), getattr(part, "dtype", None)) for part in parts}) > 1:
        is_empty = [is_missing(part).all() for part in parts]
        like = parts[int(np.argmin(is_empty))]
        parts = [
            gaps_like(like, len(part)) if empty else part
            for part, empty in zip(parts, is_empty, strict=True)
        ]
    if isinstance(parts[0], Factor) and any(part.kind == "category" for part in parts):
        # A part with no rows puts the levels in their order.
        parts = [common_order(parts)[:0], *parts]
    return concatenate(parts)


class _Loaded(Frame):
    """The columns of a file or a query that are in use, in memory. Others are read when needed."""

    def __init__(self, reader: Reader, uses: Uses, chunk: Chunk) -> None:
        super().__init__({})
        self._hold(Chunk(chunk.columns, chunk.size, pd.RangeIndex(chunk.size)))
        self._reader, self._uses = reader, uses
        self.notes, self.formats = reader.notes, reader.formats

    @property
    def names(self) -> list[str]:
        """The names of all columns."""
        return self._reader.names

    def __contains__(self, name: object) -> bool:
        return name in self._columns or name in self._reader

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Return a frame that has these columns as well."""
        wanted = {
            name: use
            for name, use in _uses_of(columns, labels).items()
            if name not in self._columns or self._is_stale(name, use)
        }
        if not wanted:
            return self
        frame = self.with_columns(self._read_for(wanted))
        frame._uses = {**self._uses, **wanted}
        return frame

    def _is_stale(self, name: str, use: Use) -> bool:
        kept_for = self._uses.get(name, Use.VALUES)
        return name in self._reader and self._reader.is_stale(self._columns[name], kept_for, use)

    def _read_new(self, names: Sequence[str]) -> dict[str, Value]:
        return self._read_for(_uses_of(names, ()))

    def _read_for(self, uses: Uses) -> dict[str, Value]:
        earlier = {name: self._columns[name] for name in self._uses}
        return dict(self._reader.read_beside(Chunk(earlier, self.size), uses).columns)


class _Spilled(Stream):
    """The columns of a file or a query that are in use, in a temporary file."""

    def __init__(
        self, reader: Reader, uses: Uses, spill: _Spill, decode: Callable[[Chunk], Chunk]
    ) -> None:
        super().__init__(reader.label, reader.names)
        self.size = spill.rows
        self._reader, self._uses, self._spill, self._decode = reader, uses, spill, decode
        self.notes, self.formats = reader.notes, reader.formats

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Return the stream itself if it has these columns, or else read the source again."""
        first = self._decode(self._spill.chunk(0)).columns
        for name, use in _uses_of(columns, labels).items():
            if name not in first or self._reader.is_stale(first[name], self._uses[name], use):
                return self._reader.load(columns, labels)
        return self

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        def piece(start: int) -> Piece:
            def chunks() -> Chunks:
                for number in range(start, min(start + _CHUNKS_IN_PIECE, len(self._spill))):
                    chunk = self._spill.chunk(number)
                    yield self._decode(Chunk({k: chunk.columns[k] for k in columns}, chunk.size))

            return chunks

        return [piece(start) for start in range(0, len(self._spill), _CHUNKS_IN_PIECE)]


class _Spill:
    """Chunks on disk, which any number of threads may read.

    The file has no name, so the system frees it however the process ends, and no other program
    can write to it. Chunks are stored as they are in memory, which needs no conversion either way.
    """

    def __init__(self, label: str) -> None:
        self.rows = 0
        self._label = label
        self._starts = [0]
        self._lock = threading.Lock()
        with self._writing():
            self._file = tempfile.TemporaryFile(buffering=0, prefix="regformula-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def append(self, chunk: Chunk) -> None:
        """Write a chunk after the others."""
        unwritten = memoryview(pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL))
        with self._writing():
            # The system may take only a part, and says why at the next attempt.
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._starts.append(self._file.tell())
        self.rows += chunk.size

    def chunk(self, number: int) -> Chunk:
        """Read one chunk."""
        start, stop = self._starts[number : number + 2]
        with self._lock:
            self._file.seek(start)
            stored = self._file.read(stop - start)
        chunk: Chunk = pickle.loads(stored)
        return chunk

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"The columns of {self._label} are too large for memory, and writing them to "
                f"{tempfile.gettempdir()} failed: {error.strerror}. Free some disk space, or set "
                "TMPDIR to a folder that has more."
            ) from error
