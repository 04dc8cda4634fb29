"""Choose the reader for the files at a path."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from regformula.data.files.columnar import ColumnarFiles
from regformula.data.files.decoding import DECOMPRESSORS
from regformula.data.files.header import Vocabulary
from regformula.data.files.listing import FileListing
from regformula.data.files.text import TextFiles
from regformula.data.files.typed import JsonLinesFiles, SpssFiles, StataFiles, Workbooks
from regformula.data.reader import Reader
from regformula.data.stream import reading
from regformula.errors import DataError, listing

_Opener = Callable[[FileListing, Vocabulary], Reader]
_PARQUET: _Opener = partial(ColumnarFiles, is_parquet=True)
_READERS: dict[str, _Opener | None] = {
    **dict.fromkeys([".csv", ".tsv"], TextFiles),
    **dict.fromkeys([".parquet", ".pq", ".parq"], _PARQUET),
    **dict.fromkeys([".feather", ".arrow", ".ipc"], partial(ColumnarFiles, is_parquet=False)),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], Workbooks),
    **dict.fromkeys([".jsonl", ".ndjson"], JsonLinesFiles),
    **dict.fromkeys([".sav", ".zsav"], SpssFiles),
    ".dta": StataFiles,
    **dict.fromkeys([".rds", ".rda", ".rdata", ".sas7bdat", ".json", ".pkl", ".zip"]),
}


def open_files(path: str | os.PathLike[str], formula: str) -> Reader:
    """Return the reader of a file, a folder or a glob. ``formula`` tells which names to expect."""
    files = FileListing(path)
    reader = _reader_of(files.paths[0])
    if others := [os.path.basename(path) for path in files.paths if _reader_of(path) != reader]:
        first = Path(files.paths[0])
        raise DataError(
            f"{files.label} has files of several formats: {first.name!r}, but also "
            f'{listing(others, 4)}. Choose some with a glob, such as "*{first.suffix}".'
        )
    if reader is None:
        raise DataError(
            f"Cannot read {files.label}. The formats are delimited text, Parquet, Feather, Excel, "
            "Stata, SPSS and JSON Lines. Read any other into a DataFrame first."
        )
    with reading(files.paths[0]):
        return reader(files, Vocabulary(formula))


def _reader_of(path: str) -> _Opener | None:
    name = Path(path.lower())
    suffix = Path(name.stem).suffix if name.suffix in DECOMPRESSORS else name.suffix
    if suffix in _READERS:
        return _READERS[suffix]
    # Hive and Spark give Parquet files names such as 000001_0.
    with reading(path), open(path, "rb") as file:
        return _PARQUET if file.read(4) == b"PAR1" else TextFiles
