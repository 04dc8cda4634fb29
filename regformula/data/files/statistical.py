"""Stata, SPSS and JSON Lines files, which pandas reads one whole file at a time."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from regformula.data.files.cells import as_dates
from regformula.data.files.listing import Listing
from regformula.data.frame import Frame
from regformula.data.reader import Lookups, Reader, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import Chunks, ColumnTypes, reading
from regformula.data.values import Factor, Value
from regformula.errors import DataError, listing, require

# A column with more distinct numbers than this that have no label holds measurements.
_FEW = 10


class WholeFiles(Reader):
    """Files of one of these formats: "Stata", "SPSS" or "JSON Lines"."""

    def __init__(self, files: Listing, form: str) -> None:
        self._files, self._form = files, form
        self._unused: dict[str, pd.DataFrame] = {}
        first = files.paths[0]
        if form == "Stata":
            with pd.read_stata(first, iterator=True) as file:
                names = list(file.variable_labels())
        else:
            # Finding the names takes reading the file, so it is kept until its rows are wanted.
            self._unused[first] = self._read(first, [])
            names = list(self._unused[first].columns)
        super().__init__(files.label, [str(name) for name in names])

    def _read(self, path: str, used: list[str]) -> pd.DataFrame:
        if self._form == "Stata":
            # pandas refuses a column in which two values share a label, so leave out the unused.
            return pd.read_stata(path, columns=used)
        return _spss(path) if self._form == "SPSS" else _json_lines(path)

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Read all files."""
        self._files.check_unchanged()
        types = ColumnTypes()
        for path in self._files.paths:
            table = self._unused.pop(path, None)
            with reading(path):
                frame = Frame(self._read(path, list(uses)) if table is None else table)
            if lacking := [name for name in uses if name not in frame]:
                raise DataError(f"{path} has no column {listing(lacking)}, unlike the first file.")
            columns = {name: _cleaned(name, frame.read(name), use) for name, use in uses.items()}
            yield types.conform(Chunk(columns, frame.size), path)


def _cleaned(name: str, value: Value, use: Use) -> Value:
    if not isinstance(value, Factor):
        return value
    levels = value.levels.tolist()
    if value.kind == "text":
        # These formats have no other way to store missing text, and JSON none to store a date.
        text = value.renamed([None if level == "" else level for level in levels])
        dates = as_dates(text) if Use.VALUES in use else None
        return text if dates is None else dates
    labels = [level for level in levels if isinstance(level, str)]
    if Use.VALUES in use and labels and len(levels) - len(labels) > _FEW:
        raise DataError(
            f"{name!r} holds numbers, of which some are labelled as {listing(labels, 4)}. Recode "
            f"those, or write C({name}) to give every value a level."
        )
    return value


def _spss(path: str) -> pd.DataFrame:
    require("pyreadstat", "files")
    # Left to itself, pandas would sort the labels by the alphabet instead of by their values.
    table = pd.read_spss(path, convert_categoricals=False)
    value_labels = table.attrs["variable_value_labels"]
    table.attrs = {}
    for name, labels in value_labels.items():
        values = sorted(table[name].dropna().unique())
        levels: Sequence[object] = [labels.get(value, value) for value in values]
        named = table[name].map(dict(zip(values, levels, strict=True)))
        table[name] = pd.Categorical(named, list(dict.fromkeys(levels)), ordered=True)
    return table


def _json_lines(path: str) -> pd.DataFrame:
    # Asked for a table, pandas would guess at types, and round long ids if one is missing.
    rows = pd.read_json(path, typ="series", lines=True, dtype=False, precise_float=True)
    return pd.DataFrame(rows.tolist(), dtype=object)
