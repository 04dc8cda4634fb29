"""The files at a path: one, a folder of them, or a glob."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from regformula.data.delimited import DelimitedFile
from regformula.data.frame import Frame
from regformula.data.parquet import ParquetFile
from regformula.data.source import Chunk
from regformula.data.stream import Piece, Stream, guarded, reading
from regformula.data.values import Value
from regformula.errors import DataError, listing

T = TypeVar("T")

_PARQUET = (".parquet", ".pq", ".parq")
_TEXT = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


class Files(Stream):
    """Parquet or CSV files, in natural order."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.path.abspath(os.path.expanduser(path))
        super().__init__(os.fspath(path), {})
        self._stamps = self._look()
        if not self._stamps:
            raise DataError(f"There is no Parquet or CSV file at {self.label!r}.")
        if len({path.lower().endswith(_PARQUET) for path in self._stamps}) > 1:
            raise DataError(f'{self.label} has Parquet files and others. Use a glob: "*.parquet".')
        self.bytes = sum(size for size, _ in self._stamps.values())
        if not self.bytes:
            raise DataError(f"{self.label} is empty (0 bytes). Save or copy it again.")

    def _below(self, path: str) -> tuple[str, ...]:
        """Return the parts of a file's path that the user did not spell out."""
        root = Path(self._root).parts
        fixed = itertools.takewhile(lambda part: not glob.has_magic(part), root)
        return Path(path).parts[len(root if os.path.exists(self._root) else list(fixed)) :]

    def _look(self) -> dict[str, tuple[int, int]]:
        """Return each file's size and time of change."""
        if os.path.isdir(self._root):
            found = glob.glob(os.path.join(glob.escape(self._root), "**", "*"), recursive=True)
            found = [path for path in found if path.lower().endswith(_PARQUET + _TEXT)]
        else:
            found = (
                [self._root]
                if os.path.exists(self._root)
                else glob.glob(self._root, recursive=True)
            )
        # Writers keep their own records and leftovers under such names, as in _temporary.
        found = [p for p in found if not any(part[0] == "_" for part in self._below(p))]
        found.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
        stats = {path: os.stat(path) for path in found if os.path.isfile(path)}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}

    def _file(self, path: str) -> ParquetFile | DelimitedFile:
        self._content = self._content or {}
        if path not in self._content:
            with reading(path):
                if path.lower().endswith(_PARQUET):
                    self._content[path] = ParquetFile(path, self._below(path)[:-1])
                else:
                    self._content[path] = DelimitedFile(path)
        found: ParquetFile | DelimitedFile = self._content[path]
        return found

    def _names(self) -> Sequence[str]:
        return self._file(next(iter(self._stamps))).names

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        pieces, sizes = [], []
        for path in self._stamps:
            file = self._file(path)
            if lacking := [name for name in columns if name not in file.names]:
                raise DataError(f"{path} has no column {listing(lacking)}, unlike the first file.")
            pieces += [guarded(path, part) for part in file.parts(columns)]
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
        if self._look() != self._stamps:
            raise self.changed()


class Loaded(Frame):
    """Files as a frame in memory. Each column is read whole when it is first used."""

    def __init__(self, files: Files) -> None:
        super().__init__(dict.fromkeys(files.names))
        self._files = files

    def read(self, name: str) -> Value:
        """Return one column."""
        if name not in self._columns:
            self._files.head([name])
            whole = Chunk.stack(self._files.reduce([name], lambda chunk: [chunk]) or [])
            self._columns[name], self.size = whole.columns[name], whole.size
        return self._columns[name]
