"""Excel, Stata, SPSS and JSON Lines: files that give their cells types, and are read whole."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.files.cells import dates_or_text, tidied
from regformula.data.files.decoding import decoded
from regformula.data.files.header import LINES_SEARCHED, Vocabulary, best_header, check_title
from regformula.data.files.listing import FileListing
from regformula.data.files.rows import Row, Totals, check_text, positions_of
from regformula.data.frame import naming
from regformula.data.reader import Lookups, Reader, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import Chunks, ColumnTypes, reading
from regformula.data.values import Factor, Value, from_pandas, take
from regformula.errors import DataError, listing, require, warn

# The formats in which SPSS shows a number of seconds.
_DURATIONS = ("TIME", "DTIME", "MTIME")


class TypedFiles(Reader):
    """Files that are read one at a time. A subclass says how."""

    def __init__(self, files: FileListing, words: Vocabulary) -> None:
        super().__init__(files.label, [])
        self._files, self._words = files, words
        # Finding the names may take reading the file, so it is kept until its rows are wanted.
        self._unused = {files.paths[0]: self._table(files.paths[0])}
        self.names = list(dict.fromkeys(filter(None, self._unused[files.paths[0]].columns)))

    def _table(self, path: str) -> pd.DataFrame:
        """Return a table with all of a file's columns, and their rows if those come with them."""
        raise NotImplementedError

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        raise NotImplementedError

    def is_stale(self, value: Value, kept_for: Use, wanted_for: Use) -> bool:
        """Return whether labels were made of a column whose values are now wanted."""
        return isinstance(value, Factor) and Use.VALUES in wanted_for & ~kept_for

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Read all files."""
        self._files.check_unchanged()
        types = ColumnTypes()
        for path in self._files.paths:
            with reading(path):
                table = self._unused.pop(path, None)
                table = self._table(path) if table is None else table
                positions_of(list(uses), list(table.columns), path)
                columns = self._columns(path, table, uses)
            yield types.conform(Chunk(columns, len(next(iter(columns.values())))), path)


class Workbooks(TypedFiles):
    """Spreadsheets, which have the titles, blank rows and totals of text files."""

    def as_written(self) -> pd.DataFrame:
        """Return the cells of all columns, as they are stored."""
        return pd.concat(map(self._table, self._files.paths), ignore_index=True)

    def _table(self, path: str) -> pd.DataFrame:
        """Return the rows below the header, with their positions in the sheet as the index."""
        if path.lower().endswith((".xlsx", ".xlsm")):
            require("openpyxl", "files")
        with reading(path), pd.ExcelFile(path) as workbook:
            read = partial(pd.read_excel, workbook, header=None, dtype=object, na_filter=False)
            cells = read(self._choose_sheet(workbook.sheet_names, read, path))
        if not (rows := _rows(cells[:LINES_SEARCHED])):
            raise DataError(f"{path} has no header: its first rows are empty.")
        _, header = best_header(rows, self._words)
        check_title(rows, header, path)
        names = self._words.spelled(header.cells)
        cells = cells.iloc[header.line :, : len(names)]
        table = cells.loc[[row.line - 1 for row in _rows(cells)]]
        table.attrs["header"] = header
        return table.set_axis(names, axis=1)

    def _choose_sheet(self, sheets: list[Any], read: Callable[..., Any], path: str) -> Any:
        tops = {sheet: _rows(read(sheet, nrows=LINES_SEARCHED)) for sheet in sheets}
        found = {k: best_header(rows, self._words)[0] if rows else -1 for k, rows in tops.items()}
        best = [sheet for sheet in sheets if found[sheet] == max(found.values())]
        if len(best) > 1 and found[best[0]] > 0:
            raise DataError(
                f"In {path}, the sheets {listing(best)} all have the formula's columns. Choose one "
                f"with pd.read_excel(path, sheet_name={best[0]!r}), or save it by itself."
            )
        return best[0]

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        header, rows = table.attrs.pop("header"), _rows(table)
        texts = {name: tidied(table[name].map(str)) for name in uses}
        check_text(texts, rows.__getitem__, header, path)
        columns = {k: _sheet_column(path, k, table[k], texts[k], uses[k]) for k in uses}
        totals = Totals(path)
        totals.check(columns, enumerate(rows) if self.refuses_totals else [])
        totals.check_last(lambda: rows[-1])
        return columns


def _rows(cells: pd.DataFrame) -> list[Row]:
    """Return the rows of a sheet that are not blank."""
    rows = [Row([str(cell).strip() for cell in row], i + 1) for i, *row in cells.itertuples()]
    return [row for row in rows if row.filled]


def _sheet_column(path: str, name: str, cells: pd.Series, text: Factor, use: Use) -> Value:
    """Return a column of a sheet, given also the text of its cells."""
    is_text = cells.map(lambda cell: isinstance(cell, str)).to_numpy(bool)
    is_filled = text.codes >= 0
    if not (is_filled & is_text).any():
        typed = _from_cells(name, cells.where(is_filled, None))
        return text if isinstance(typed, Factor) and typed.kind != "logical" else typed
    # Among numbers "NA" marks a gap, but among labels it may be Namibia.
    is_all_text = not (is_filled & ~is_text).any()
    text = tidied(cells, missing=[""]) if is_all_text else text
    if Use.VALUES not in use:
        return text
    # In a column of numbers, some may have been entered as text.
    numbers = pd.to_numeric(pd.Series([*text.levels, None]), errors="coerce")
    if not is_all_text and not numbers[:-1].hasnans:
        return take(numbers.to_numpy(float), text.codes)
    return dates_or_text(path, name, text)


def _from_cells(name: str, cells: pd.Series) -> Value:
    """Convert a column. A time of day is the time since midnight, and empty text is missing."""
    if cells.dtype == object:
        times = [pd.Timedelta(str(c)) if isinstance(c, datetime.time) else c for c in cells]
        cells = pd.Series(times, dtype=object)
    with naming(f"Column {name!r}"):
        value = from_pandas(cells)
    if isinstance(value, Factor) and value.kind == "text":
        return value.renamed([None if level == "" else level for level in value.levels.tolist()])
    return value


class StataFiles(TypedFiles):
    """Stata's files, which pandas reads."""

    def _table(self, path: str) -> pd.DataFrame:
        with pd.read_stata(path, iterator=True) as file:
            return pd.DataFrame(columns=list(file.variable_labels()))

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        read = partial(pd.read_stata, path, columns=list(uses), convert_categoricals=False)
        stored, table = read(convert_dates=False), read()
        for name in table.select_dtypes("datetime"):
            # pandas makes dates of the format %ty, in which the number is the year itself.
            if (table[name].dt.year == stored[name])[table[name].notna()].all():
                table[name] = stored[name]
        try:
            shown = read(convert_dates=False, convert_categoricals=True).select_dtypes("category")
            pairs = {k: zip(stored[k], shown[k], strict=True) for k in shown}
            labels = {k: {c: v for c, v in pairs[k] if isinstance(v, str)} for k in shown}
        except ValueError:
            # pandas refuses two codes with one label, and does not tell which column has which.
            _, about = require("pyreadstat", "files").read_dta(path, metadataonly=True)
            labels = about.variable_value_labels
        return {k: _labelled(self, table[k], labels.get(k, {}), use) for k, use in uses.items()}


class SpssFiles(TypedFiles):
    """SPSS's files. Codes that they declare as missing are missing."""

    def _table(self, path: str) -> pd.DataFrame:
        _, about = require("pyreadstat", "files").read_sav(path, metadataonly=True)
        return pd.DataFrame(columns=about.column_names)

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        read = partial(require("pyreadstat", "files").read_sav, path)
        table, about = read(usecols=list(uses))
        # As times of day, durations would lose their whole days.
        if times := [k for k in uses if about.original_variable_types[k].startswith(_DURATIONS)]:
            seconds, _ = read(usecols=times, disable_datetime_conversion=True)
            table[times] = seconds[times].apply(pd.to_timedelta, unit="s")
        labels = about.variable_value_labels
        return {k: _labelled(self, table[k], labels.get(k, {}), use) for k, use in uses.items()}


def _labelled(reader: Reader, codes: pd.Series, labels: Mapping[Any, str], use: Use) -> Value:
    """Return a column with value labels: a factor if each value that occurs has one."""
    # New rows of a column that was fitted as numbers may hold only the values with labels.
    labels = {} if reader.formats.get(name := str(codes.name)) == "codes" else labels
    values = sorted(set(codes.dropna().unique().tolist()) - {""}) if labels else []
    named = [value for value in values if value in labels]
    is_partly_named = len(named) < len(values) and not isinstance(values[0], str)
    if not named or (is_partly_named and Use.VALUES in use):
        reader.formats = {**reader.formats, name: "codes"} if named else reader.formats
        # A scale such as 1 to 5 often has labels only at its ends, and needs no warning.
        if named and set(np.diff(values)) != {1}:
            shown = listing([f"{value:g} as {labels[value]!r}" for value in named], 4, quote=False)
            warn(
                f"{name!r} is taken as numbers, though it labels {shown}. If those stand for no "
                f"answer, leave them out with subset=. C({name}) gives every value a level."
            )
        return _from_cells(name, codes)
    factor = from_pandas(pd.Series(pd.Categorical(codes.where(codes != ""), values, ordered=True)))
    return factor.renamed([labels.get(value, value) for value in values])


class JsonLinesFiles(TypedFiles):
    """Files with a JSON object on each line."""

    def _table(self, path: str) -> pd.DataFrame:
        # pandas' own reader guesses at types, and refuses long integers.
        lines = filter(str.strip, "".join(decoded(path, self.note_encoding)).split("\n"))
        return pd.DataFrame(json.loads(f"[{','.join(lines)}]"), dtype=object).rename(columns=str)

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        return {name: _json_column(path, name, table[name], use) for name, use in uses.items()}


def _json_column(path: str, name: str, cells: pd.Series, use: Use) -> Value:
    if Use.VALUES not in use:
        # As floats, long ids would merge.
        is_long = any(isinstance(cell, int) and abs(cell) >= 2**63 for cell in cells)
        return _from_cells(name, cells.map(str, na_action="ignore") if is_long else cells)
    value = _from_cells(name, cells)
    # JSON has no other way to store a date.
    return dates_or_text(path, name, value) if isinstance(value, Factor) else value
