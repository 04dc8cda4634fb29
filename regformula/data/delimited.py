"""One CSV file, through DuckDB's reader."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from regformula.data.lazy import relation_frames
from regformula.errors import DataError, require

_MOST_TITLE_ROWS = 10
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]
# DuckDB is trusted with floats alone. It would round a late 1.5 in a column that began with
# integers, and guess at 01/02/2024, so other columns arrive as text for Arrow's strict casts.
_OPTIONS = {
    "header": True,
    "quotechar": '"',
    "na_values": _MISSING,
    "auto_type_candidates": ["BIGINT", "DOUBLE", "VARCHAR"],
    "hive_partitioning": False,
}
_NUMBERS = ("int64", "float64")


class DelimitedFile:
    """A delimited text file, whose dialect DuckDB works out from its first rows."""

    size = None

    def __init__(self, path: str) -> None:
        config = {"autoinstall_known_extensions": False, "memory_limit": "300MB"}
        duckdb = require("duckdb", "files")
        self._connection = duckdb.connect(config=config)
        self._connection.execute("SET enable_progress_bar = false")
        read = partial(self._connection.read_csv, glob.escape(path), **_OPTIONS)
        # DuckDB skips a title by itself, unless a spreadsheet has padded it to the table's width.
        skips = (None, *range(1, _MOST_TITLE_ROWS))
        try:
            skipped = next((n for n in skips if _is_header(read(skiprows=n).columns)), None)
        except duckdb.InvalidInputException as error:
            if "sniffing" in str(error):
                raise _uneven(path) from error
            raise
        sniffed = read(skiprows=skipped)
        self.names = list(sniffed.columns)
        if any(";" in name or "\t" in name for name in self.names) or (
            len(self.names) == 1 and "," in self.names[0]
        ):
            raise _uneven(path)
        types = ["DOUBLE" if str(kind) == "DOUBLE" else "VARCHAR" for kind in sniffed.types]
        self._relation = read(skiprows=skipped, dtype=types)
        self._casts: dict[str, tuple[str, ...]] = {}

    def parts(self, columns: Sequence[str]) -> list[Callable[[], Iterator[Any]]]:
        """Return the one reader."""
        return [partial(self._frames, columns)]

    def _frames(self, columns: Sequence[str]) -> Iterator[Any]:
        for frame in relation_frames(self._relation, columns):
            yield {k: self._typed(k, v) if hasattr(v, "cast") else v for k, v in frame.items()}

    def _typed(self, name: str, text: Any) -> Any:
        """Cast a column of text as its first values allowed."""
        arrow, compute = require("pyarrow", "files"), require("pyarrow.compute", "files")
        text = compute.utf8_trim_whitespace(text)
        text = compute.if_else(compute.is_in(text, arrow.array(_MISSING)), None, text)
        if text.null_count == len(text):
            return text.cast("float64")
        for kind in self._casts.get(name, (*_NUMBERS, "bool", "timestamp[us]", "string")):
            with suppress(ValueError):
                column = text.cast(kind)
                self._casts.setdefault(
                    name, (*_NUMBERS, "string") if kind in _NUMBERS else (kind, "string")
                )
                return column
        raise AssertionError("text can always stay text")


def _uneven(path: str) -> DataError:
    return DataError(
        f"Cannot read {path}: its lines do not split into one table. Look for a truncated last "
        "row, a footer, a line of only spaces, mixed line ends (CRLF and LF), decimal commas, or "
        "a stray separator or quote."
    )


def _is_header(names: list[str]) -> bool:
    unnamed = [name for name in names[1:] if re.fullmatch(r"column\d+", name)]
    return 2 * len(unnamed) < len(names)
