"""Choose the reader for the files at a path."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from regformula.data.files.columnar import ColumnarFiles
from regformula.data.files.decoding import DECOMPRESSORS
from regformula.data.files.header import Vocabulary
from regformula.data.files.listing import Listing
from regformula.data.files.text import TextFiles
from regformula.data.files.typed import JsonLinesFiles, SpssFiles, StataFiles, Workbooks
from regformula.data.reader import Reader
from regformula.data.stream import reading
from regformula.errors import DataError, listing

_FORMATS = {
    **dict.fromkeys([".csv", ".tsv"], "text"),
    **dict.fromkeys([".parquet", ".pq", ".parq"], "Parquet"),
    **dict.fromkeys([".feather", ".arrow", ".ipc"], "Feather"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "Excel"),
    **dict.fromkeys([".jsonl", ".ndjson"], "JSON Lines"),
    **dict.fromkeys([".sav", ".zsav"], "SPSS"),
    ".dta": "Stata",
    **dict.fromkeys([".rds", ".rda", ".rdata", ".sas7bdat", ".json", ".pkl", ".zip"], "other"),
}
_READERS: dict[str, Callable[[Listing, Vocabulary], Reader]] = {
    "text": TextFiles,
    "Excel": Workbooks,
    "Stata": StataFiles,
    "SPSS": SpssFiles,
    "JSON Lines": JsonLinesFiles,
}


def open_files(path: str | os.PathLike[str], formula: str) -> Reader:
    """Return the reader of a file, a folder or a glob. ``formula`` tells which names to expect."""
    files = Listing(path)
    formats = {path: _format_of(path) for path in files.paths}
    kind = formats[files.paths[0]]
    if others := [os.path.basename(path) for path in formats if formats[path] != kind]:
        first = Path(files.paths[0])
        raise DataError(
            f"{files.label} has files of several formats: {first.name!r}, but also "
            f'{listing(others, 4)}. Choose some with a glob, such as "*{first.suffix}".'
        )
    if kind == "other":
        raise DataError(
            f"Cannot read {files.label}. The formats are delimited text, Parquet, Feather, Excel, "
            "Stata, SPSS and JSON Lines. Read any other into a DataFrame first."
        )
    with reading(files.paths[0]):
        if kind in ("Parquet", "Feather"):
            return ColumnarFiles(files, kind.lower())
        return _READERS[kind](files, Vocabulary(formula))


def _format_of(path: str) -> str:
    name = Path(path.lower())
    suffix = Path(name.stem).suffix if name.suffix in DECOMPRESSORS else name.suffix
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    # Hive and Spark give Parquet files names such as 000001_0.
    with reading(path), open(path, "rb") as file:
        return "Parquet" if file.read(4) == b"PAR1" else "text"
