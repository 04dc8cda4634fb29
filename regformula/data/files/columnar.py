"""Parquet and Feather files, and folders of them such as ``year=2024/part0.parquet``."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
import pandas as pd

from regformula.data import reader
from regformula.data.arrow import from_arrow, is_polars_categorical
from regformula.data.files.listing import FileListing
from regformula.data.files.rows import positions_of
from regformula.data.frame import naming
from regformula.data.reader import Lookups, Reader, Uses
from regformula.data.source import Chunk, Source
from regformula.data.stream import CHUNK_ROWS, Chunks, ColumnTypes, Piece, Stream, reading
from regformula.data.threads import cores
from regformula.data.values import Value, as_factor, take
from regformula.errors import require

T = TypeVar("T")

# So many rows are worth a thread.
_ROWS_IN_PIECE = 8 * CHUNK_ROWS
# A buffer keeps memory flat in long row groups; a small one spares pages a second copy.
_BUFFER_BYTES = 2**14
# What a folder's name has in place of a missing value.
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"
# More digits than these make an identifier, not a number.
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?")


class ColumnarFiles(Reader):
    """Files that are quick enough to read for each pass, and so need no temporary file."""

    def __init__(self, files: FileListing, words: object, is_parquet: bool) -> None:
        arrow, datasets = require("pyarrow", "files"), require("pyarrow.dataset", "files")
        # pandas teaches Arrow its periods and intervals only when it first converts one.
        arrow.array(pd.array([], dtype="period[D]"))
        layout = datasets.ParquetFileFormat() if is_parquet else datasets.IpcFileFormat()
        local = require("pyarrow.fs", "files").LocalFileSystem()
        stored = layout.inspect(files.paths[0], local)
        by_file = _folder_keys(files)
        index = (stored.pandas_metadata or {}).get("index_columns", [])
        names = dict.fromkeys([*stored.names, *itertools.chain(*by_file)])
        super().__init__(files.label, [name for name in names if name not in index])
        self.files, self._is_parquet = files, is_parquet
        self._fragments = [layout.make_fragment(path, local) for path in files.paths]
        # For each column that the folders give, its value in each file.
        self._from_folders = {
            name: _folder_values([found.get(name) for found in by_file])
            for name in self.names
            if name not in stored.names
        }
        self.size = 0
        for part in self._fragments:
            with reading(part.path):
                self.size += part.metadata.num_rows if is_parquet else part.count_rows()

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Read the columns into memory if they fit, or else return a stream over the files."""
        if self.size * len({*columns, *labels}) <= reader.VALUES_IN_MEMORY:
            return super().load(columns, labels)
        return _ColumnarStream(self)

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Read all files."""
        self.files.check_unchanged()
        for piece in self.pieces(list(uses), ColumnTypes(), is_alone=True):
            yield from piece()

    def pieces(self, columns: Sequence[str], types: ColumnTypes, is_alone: bool) -> list[Piece]:
        """Return the files in parts. A part that ``is_alone`` may use Arrow's threads."""
        parts = []
        for number, fragment in enumerate(self._fragments):
            with reading(fragment.path):
                runs = _runs_of_row_groups(fragment) if self._is_parquet else [[]]
            parts += [(number, run) for run in runs]
        threaded = (is_alone or len(parts) == 1) and cores() > 1
        return [partial(self._part, *part, columns, types, threaded) for part in parts]

    def _part(
        self, number: int, run: list[int], names: Sequence[str], types: ColumnTypes, threaded: bool
    ) -> Chunks:
        fragment = self._fragments[number]
        keys = {name: value for name, value in self._from_folders.items() if name in names}
        stored = [name for name in names if name not in keys]
        with reading(fragment.path):
            schema = fragment.physical_schema
            positions_of(stored, schema.names, fragment.path)
            written = (schema.pandas_metadata or {}).get("columns", [])
            categories = {str(c["name"]) for c in written if c["pandas_type"] == "categorical"}
            for batch in self._batches(fragment, run, stored, threaded):
                columns = {k: take(v, np.full(len(batch), number)) for k, v in keys.items()}
                for name in stored:
                    with naming(f"Column {name!r}"):
                        is_ordered = not is_polars_categorical(schema.field(name))
                        value = from_arrow(batch[name], is_ordered)
                    # Parquet keeps a category's levels, and their order, only if they are text.
                    columns[name] = as_factor(value) if name in categories else value
                yield types.conform(Chunk(columns, len(batch)), fragment.path)

    def _batches(
        self, fragment: Any, run: list[int], columns: list[str], threaded: bool
    ) -> Iterator[Any]:
        if not self._is_parquet:
            yield from fragment.to_batches(
                columns=columns, batch_size=CHUNK_ROWS, batch_readahead=0, use_threads=threaded
            )
            return
        # The dataset's own scanner reads far ahead, which takes gigabytes on large files.
        parquet = require("pyarrow.parquet", "files")
        options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES}
        with parquet.ParquetFile(fragment.path, **options) as file:
            yield from file.iter_batches(CHUNK_ROWS, run, columns, use_threads=threaded)


class _ColumnarStream(Stream):
    """Files whose columns in use do not fit in memory."""

    def __init__(self, files: ColumnarFiles) -> None:
        super().__init__(files.label, files.names)
        self._reader, self.size = files, files.size

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        return self._reader.pieces(columns, self._types, is_alone=False)

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Make one pass, and raise if the files are not as they were."""
        self._reader.files.check_unchanged()
        result = super().reduce(columns, function)
        self._reader.files.check_unchanged()
        return result


def _runs_of_row_groups(fragment: Any) -> list[list[int]]:
    sizes = np.array([group.num_rows for group in fragment.row_groups], dtype=int)
    pieces = (sizes.cumsum() - sizes) // _ROWS_IN_PIECE
    return [np.flatnonzero(pieces == piece).tolist() for piece in np.unique(pieces)]


def _folder_keys(files: FileListing) -> list[dict[str, str | None]]:
    """Return for each file what folders such as ``year=2024`` say, as text."""
    keys = []
    for path in files.paths:
        folders = Path(os.path.relpath(path, files.folder)).parent.parts
        pairs = [map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder]
        keys.append({name: None if text == _NO_KEY else text for name, text in pairs})
    return keys


def _folder_values(keys: list[str | None]) -> Value:
    """Return what the folders' names say, as numbers if that merges none of them."""
    arrow = require("pyarrow", "files")
    texts = {key for key in keys if key is not None}
    if all(map(_NUMBER.fullmatch, texts)):
        kind = float if any("." in text for text in texts) else int
        if len(set(map(kind, texts))) == len(texts):
            return from_arrow(arrow.array([None if key is None else kind(key) for key in keys]))
    return from_arrow(arrow.array(keys))
