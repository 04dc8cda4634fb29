"""Excel, Stata, SPSS and JSON Lines: files that give their cells types, and are read whole."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.files.cells import ISO_FORMATS, Formats, parsed, tidied
from regformula.data.files.decoding import decoded
from regformula.data.files.header import LINES_SEARCHED, Row, Vocabulary, best_header, check_title
from regformula.data.files.listing import Listing
from regformula.data.files.rows import TOTALS, Totals, check_text, positions_of
from regformula.data.frame import naming
from regformula.data.reader import Lookups, Reader, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import Chunks, ColumnTypes, reading
from regformula.data.values import Factor, Value, concatenate, from_pandas, kind_of, take
from regformula.errors import DataError, listing, require

# The formats in which SPSS shows a number of seconds.
_DURATIONS = ("TIME", "DTIME", "MTIME")
# Up to so many distinct whole numbers that were entered as text are labels.
_FEW = 10


class TypedFiles(Reader):
    """Files that are read one at a time. A subclass says how."""

    def __init__(self, files: Listing, words: Vocabulary) -> None:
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
        """Return the rows below the header, with their numbers in the sheet as the index."""
        if path.lower().endswith((".xlsx", ".xlsm")):
            require("openpyxl", "files")
        with reading(path), pd.ExcelFile(path) as workbook:
            read = partial(pd.read_excel, workbook, header=None, dtype=object, na_filter=False)
            sheet = self._choose_sheet(workbook.sheet_names, read, path)
            cells = read(sheet)
        rows = _first_rows(cells)
        if not rows:
            raise DataError(f"{path} has no header: its first rows are empty.")
        _, header = best_header(rows, self._words)
        check_title(rows, header, path)
        names = self._words.spelled(header.cells)
        cells = cells.set_axis(cells.index + 1).iloc[header.line :]
        table = cells[~cells.map(_is_blank).all(axis=1)].iloc[:, : len(names)]
        table.attrs["header"] = header
        return table.set_axis(names, axis=1)

    def _choose_sheet(self, sheets: list[Any], read: Callable[..., Any], path: str) -> Any:
        if len(sheets) == 1:
            return sheets[0]
        tops = {sheet: _first_rows(read(sheet, nrows=LINES_SEARCHED)) for sheet in sheets}
        found = {k: best_header(rows, self._words)[0] if rows else -1 for k, rows in tops.items()}
        best = [sheet for sheet in sheets if found[sheet] == max(found.values())]
        if len(best) > 1 and found[best[0]] > 0:
            raise DataError(
                f"In {path}, the sheets {listing(best)} all have the formula's columns. Choose one "
                f"with pd.read_excel(path, sheet_name={best[0]!r}), or save it by itself."
            )
        return best[0]

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        header, cells = table.attrs.pop("header"), table.to_numpy()

        def row_at(i: int) -> Row:
            return Row([str(cell).strip() for cell in cells[i]], table.index[i])

        texts = {name: tidied(table[name].map(str)) for name in uses}
        check_text(texts, row_at, header, path)
        formats = Formats(path, self.formats, points_are_decimal=False)
        columns = {k: _sheet_column(k, table[k], texts[k], uses[k], formats) for k in uses}
        totals = Totals(path, self._words)
        has_total = table.map(lambda cell: isinstance(cell, str) and cell.strip().lower() in TOTALS)
        suspects = np.flatnonzero(has_total.any(axis=1)).tolist()
        totals.check(columns, [(i, row_at(i)) for i in suspects])
        totals.check_last(partial(row_at, -1))
        return columns


def _is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _first_rows(cells: pd.DataFrame) -> list[Row]:
    top = enumerate(cells.to_numpy()[:LINES_SEARCHED], start=1)
    rows = [Row([str(cell).strip() for cell in row], line) for line, row in top]
    return [row for row in rows if row.filled]


def _sheet_column(name: str, cells: pd.Series, text: Factor, use: Use, formats: Formats) -> Value:
    """Return a column of a sheet, given also the text of its cells."""
    is_filled = text.codes >= 0
    is_text = is_filled & np.array([isinstance(cell, str) for cell in cells], dtype=bool)
    if is_text.any() and Use.VALUES not in use:
        return text
    if is_text.any() and (is_text == is_filled).all():
        return text if _are_codes(text.levels.tolist()) else formats.whole(name, text, use)
    typed = _from_cells(name, cells.where(is_filled & ~is_text, None))
    if not is_text.any():
        return text if isinstance(typed, Factor) and typed.kind != "logical" else typed
    # Among numbers or dates, some cells may have been entered as text.
    entered = formats.whole(name, tidied(cells[is_text]), use)
    if kind_of(entered) != kind_of(typed) or kind_of(typed) == "labels":
        return text
    rows = np.arange(len(cells))
    rows[is_text] = len(cells) + np.arange(len(entered))
    return take(concatenate([typed, entered]), rows)


def _are_codes(texts: list[str]) -> bool:
    """Return whether digits were entered as text on purpose, as grades or postcodes are."""
    if not all(text.isdecimal() for text in texts):
        return False
    is_padded = any(text.startswith("0") and text != "0" for text in texts)
    return len(texts) <= _FEW or is_padded or len(set(map(len, texts))) == 1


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
        used = list(uses)
        stored = pd.read_stata(path, columns=used, convert_dates=False, convert_categoricals=False)
        with pd.read_stata(path, columns=used, iterator=True) as file:
            # pandas refuses two codes with one label, so each label is given its code for now.
            for labels in file.value_labels().values():
                labels.update({code: f"{label}\0{code}" for code, label in labels.items()})
            shown = file.read()
        columns = {}
        for name, use in uses.items():
            codes, cells = stored[name], shown[name]
            if isinstance(cells.dtype, pd.CategoricalDtype):
                pairs = zip(codes.drop_duplicates(), cells[~codes.duplicated()], strict=True)
                named = {k: v.partition("\0")[0] for k, v in pairs if isinstance(v, str)}
                columns[name] = _labelled(name, codes, named, use)
            else:
                # pandas makes dates of the format %ty, in which the number is the year itself.
                is_year = cells.dtype.kind == "M" and (cells.dt.year == codes)[cells.notna()].all()
                columns[name] = _from_cells(name, codes if is_year else cells)
        return columns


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
        return {k: _labelled(k, table[k], labels.get(k, {}), use) for k, use in uses.items()}


def _labelled(name: str, codes: pd.Series, labels: Mapping[Any, str], use: Use) -> Value:
    """Return a column with value labels: a factor if each value that occurs has one."""
    values = sorted(set(codes.dropna().unique().tolist()) - {""}) if labels else []
    named = [value for value in values if value in labels]
    if not named:
        return _from_cells(name, codes)
    if Use.VALUES in use and len(named) < len(values) and not isinstance(values[0], str):
        low, high = values[0], values[-1]
        # A scale such as 1 to 5 often has labels only at its ends, and perhaps in its middle.
        if named in ([low, high], [low, (low + high) / 2, high]) and set(np.diff(values)) == {1}:
            return _from_cells(name, codes)
        raise DataError(
            f"{name!r} holds numbers, of which some are labelled as "
            f"{listing([labels[value] for value in named], 4)}. Declare those as missing or "
            f"recode them, or write C({name}) to give every value a level."
        )
    factor = from_pandas(pd.Series(pd.Categorical(codes.where(codes != ""), values, ordered=True)))
    return factor.renamed([labels.get(value, value) for value in values])


class JsonLinesFiles(TypedFiles):
    """Files with a JSON object on each line."""

    def _table(self, path: str) -> pd.DataFrame:
        # pandas' own reader guesses at types, and refuses long integers.
        lines = filter(str.strip, "".join(decoded(path, self.note_encoding)).split("\n"))
        return pd.DataFrame(json.loads(f"[{','.join(lines)}]"), dtype=object).rename(columns=str)

    def _columns(self, path: str, table: pd.DataFrame, uses: Uses) -> dict[str, Value]:
        return {name: _json_column(name, table[name], use) for name, use in uses.items()}


def _json_column(name: str, cells: pd.Series, use: Use) -> Value:
    if Use.VALUES not in use:
        # As floats, long ids would merge.
        is_long = any(isinstance(cell, int) and abs(cell) >= 2**63 for cell in cells)
        return _from_cells(name, cells.map(str, na_action="ignore") if is_long else cells)
    value = _from_cells(name, cells)
    # JSON has no other way to store a date.
    if isinstance(value, Factor) and value.kind == "text" and len(value.levels):
        for form in ISO_FORMATS:
            if (dates := parsed([str(level) for level in value.levels], form)) is not None:
                return take(dates, value.codes)
    return value
