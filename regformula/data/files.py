"""Parquet and CSV files: one, a folder of them, or a glob."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from regformula.data.frame import Frame
from regformula.data.lazy import batch_columns, relation_frames
from regformula.data.source import Chunk
from regformula.data.stream import CHUNK_ROWS, Piece, Stream
from regformula.errors import DataError, Error, listing, require

T = TypeVar("T")

_PARQUET = (".parquet", ".pq", ".parq")
_MOST_TITLE_ROWS = 10
_TEXT = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
# Only ISO dates are dates, since 01/02/2024 would be a guess.
_CSV_OPTIONS = {
    "header": True,
    "na_values": ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"],
    "auto_type_candidates": ["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "VARCHAR"],
    "date_format": "%Y-%m-%d",
    "timestamp_format": "%Y-%m-%d %H:%M:%S",
    "hive_partitioning": False,
}


class Files(Stream):
    """The files at a path, in natural order."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.path.abspath(os.path.expanduser(path))
        super().__init__(os.fspath(path), {})
        self._stamps = _stamps(self._root)
        if not self._stamps:
            raise DataError(f"There is no Parquet or CSV file at {self.label!r}.")
        self.bytes = sum(size for size, _ in self._stamps.values())

    def _file(self, path: str) -> _Parquet | _Csv:
        self._content = self._content or {}
        if path not in self._content:
            with _reading(path):
                is_parquet = path.lower().endswith(_PARQUET)
                self._content[path] = _Parquet(path, self._root) if is_parquet else _Csv(path)
        found: _Parquet | _Csv = self._content[path]
        return found

    def _names(self) -> Sequence[str]:
        return self._file(next(iter(self._stamps))).names

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        pieces, sizes = [], []
        for path in self._stamps:
            file = self._file(path)
            if lacking := [name for name in columns if name not in file.names]:
                raise DataError(
                    f"{path} has no column {listing(lacking)}, though the first file does."
                )
            pieces += [Piece(path, partial(_guarded, path, part)) for part in file.parts(columns)]
            sizes.append(file.size)
        self.size = None if None in sizes else sum(filter(None, sizes))
        return pieces

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Make one pass. The files' sizes and times stand in for a checksum."""
        self._check_unchanged()
        result: T | None = self._run(columns, function)
        self._check_unchanged()
        return result

    def _check_unchanged(self) -> None:
        if _stamps(self._root) != self._stamps:
            raise self.changed()

    def load(self) -> Frame:
        """Return all rows and columns as a frame in memory."""
        names = list(self.names)
        chunks = self.reduce(names, lambda chunk: [chunk])
        if not chunks:
            raise DataError(f"{self.label} has no rows.")
        return Frame.of(Chunk.stack(chunks))


def _stamps(root: str) -> dict[str, tuple[int, int]]:
    if os.path.isdir(root):
        found = glob.glob(os.path.join(glob.escape(root), "**", "*"), recursive=True)
        found = [
            p for p in found if p.lower().endswith(_PARQUET + _TEXT) and Path(p).name[0] != "_"
        ]
    else:
        found = [root] if os.path.exists(root) else glob.glob(root, recursive=True)
    found.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
    stats = {path: os.stat(path) for path in found if os.path.isfile(path)}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = " ".join(line for line in lines[:3] if not line.startswith("Original Line"))
        raise DataError(f"Cannot read {path}: {cause[:400]}") from error


def _guarded(path: str, frames: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    with _reading(path):
        yield from frames()


class _Parquet:
    """A Parquet file, with the columns that folders such as ``year=2024`` give it."""

    def __init__(self, path: str, root: str) -> None:
        self._open = partial(
            require("pyarrow.parquet", "files").ParquetFile,
            path,
            pre_buffer=False,
            buffer_size=2**20,
        )
        with self._open() as file:
            stored = [
                name for name in file.schema_arrow.names if not name.startswith("__index_level_")
            ]
            self.size: int | None = file.metadata.num_rows
            self._groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        below = Path(path).parent.parts[len(Path(root.split("*")[0]).parts) - ("*" in root) :]
        pairs = (unquote(part).split("=", 1) for part in below if "=" in part)
        self._keys = {key: _folder_value(value) for key, value in pairs if key not in stored}
        self.names = [*stored, *self._keys]

    def parts(self, columns: Sequence[str]) -> list[Callable[[], Iterator[Any]]]:
        """Return readers for runs of row groups, each long enough to be worth a thread."""
        runs, rows = [list[int]()], 0
        for i, size in enumerate(self._groups):
            if rows >= 8 * CHUNK_ROWS:
                runs, rows = [*runs, []], 0
            runs[-1].append(i)
            rows += size
        return [partial(self._frames, run, columns) for run in runs if run]

    def _frames(self, groups: list[int], columns: Sequence[str]) -> Iterator[Any]:
        stored = [name for name in columns if name not in self._keys]
        with self._open() as file:
            for batch in file.iter_batches(
                CHUNK_ROWS, groups, stored, use_threads=len(self._groups) == 1
            ):
                keys = {k: np.full(len(batch), v) for k, v in self._keys.items() if k in columns}
                yield batch_columns(batch) | keys


def _folder_value(text: str) -> Any:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return None
    return int(text) if re.fullmatch(r"-?[1-9]\d*|0", text) else text


class _Csv:
    """A delimited text file, whose dialect and types DuckDB works out from its first rows."""

    size = None

    def __init__(self, path: str) -> None:
        config = {"autoinstall_known_extensions": False, "memory_limit": "300MB"}
        self._connection = require("duckdb", "files").connect(config=config)
        self._connection.execute("SET enable_progress_bar = false")
        read = partial(self._connection.read_csv, glob.escape(path), **_CSV_OPTIONS)
        # DuckDB skips a title by itself, unless a spreadsheet has padded it to the table's width.
        skips = (None, *range(1, _MOST_TITLE_ROWS))
        skipped = next((n for n in skips if _is_header(read(skiprows=n).columns)), None)
        sniffed = read(skiprows=skipped)
        self.names = list(sniffed.columns)
        if len(self.names) == 1 and re.search("[,;\t]", self.names[0]):
            raise DataError(
                f"Cannot read {path}: its rows differ in their number of fields. "
                "Look for a truncated last row, a footer, or a stray separator or quote."
            )
        # DuckDB would round a late 1.5 in a column that began with integers, so those stay text.
        types = dict(zip(self.names, map(str, sniffed.types), strict=True))
        self._integers = {name for name, kind in types.items() if kind == "BIGINT"}
        self._relation = read(
            skiprows=skipped, dtype=types | dict.fromkeys(self._integers, "VARCHAR")
        )

    def parts(self, columns: Sequence[str]) -> list[Callable[[], Iterator[Any]]]:
        """Return the one reader."""
        return [partial(self._frames, columns)]

    def _frames(self, columns: Sequence[str]) -> Iterator[Any]:
        for frame in relation_frames(self._relation, columns):
            yield frame | {name: _parsed(frame[name]) for name in self._integers & frame.keys()}


def _is_header(names: list[str]) -> bool:
    unnamed = [name for name in names[1:] if re.fullmatch(r"column\d+", name)]
    return 2 * len(unnamed) < len(names)


def _parsed(text: Any) -> Any:
    text = require("pyarrow.compute", "files").ascii_trim_whitespace(text)
    try:
        return text.cast("int64")
    except ValueError:
        return text.cast("float64")
