"""The rows of a text file or a sheet, and the refusal of those that are no observations."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from regformula.data.files.cells import FIGURES, MISSING, NUMBER
from regformula.data.frame import check_distinct
from regformula.data.values import Array, Factor, Value, as_float
from regformula.errors import DataError, count, listing

# Stands for any run of spaces and tabs, as between columns that are lined up.
SPACES = r"\s+"
_TOTALS = frozenset(["total", "grand total", "subtotal"])
# A total is computed before its parts are rounded for export, so the two differ by this share.
_ROUNDING = 1e-4
# How many characters of a row a message shows.
_SHOWN = 60
_KEEP_OR_REMOVE = "Remove it, or if it is an observation, read the file with pandas"


@dataclass(frozen=True)
class Row:
    """The cells of one row, with no spaces around them, and the number of its first line."""

    cells: list[str]
    line: int

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return len(self.cells) - self.cells.count("")


def _cell_pattern(separator: str) -> tuple[str, str]:
    """Return patterns for a cell, in a quoted and a plain part, and for what lies between two."""
    ends = r" \t" if separator == SPACES else separator
    indent = "" if separator == " " else " *+"
    between = r"[ \t]++" if separator == SPACES else f"[{ends}]"
    return rf'(?:{indent}"((?:[^"]++|"")*+)"?)?([^{ends}\n]*+)', between


def split_rows(text: str, separator: str) -> list[str]:
    """Return the text of each row. A line break in a quoted cell does not end one."""
    if '"' not in text:
        return text.removesuffix("\n").split("\n")
    cell, between = _cell_pattern(separator)
    rows = re.finditer(rf"(?!\Z){cell}(?:{between}{cell})*+\n?", text)
    return [row[0].removesuffix("\n") for row in rows]


def written_cells(row: str, separator: str) -> list[str]:
    """Return the cells of a row as pandas finds them. The csv module refuses long ones."""
    if '"' not in row:
        return row.split(None if separator == SPACES else separator)
    cell, between = _cell_pattern(separator)
    row = row.strip() if separator == SPACES else row
    parts = re.findall(rf"{between}{cell}", separator.replace(SPACES, " ") + row)
    return [quoted.replace('""', '"') + plain for quoted, plain in parts]


def split_cells(row: str, separator: str) -> list[str]:
    """Return the cells of a row, with no spaces around them."""
    return [cell.strip() for cell in written_cells(row, separator)]


def rows_of(text: str, separator: str, line: int = 1) -> Iterator[Row]:
    """Yield the rows that are not blank, of text that starts on a given line."""
    for written in split_rows(text, separator):
        row = Row(split_cells(written, separator), line)
        if row.filled:
            yield row
        line += written.count("\n") + 1


def positions_of(used: Sequence[str], names: Sequence[str], path: str) -> dict[str, int]:
    """Return where each column in use stands in a file."""
    positions = {name: position for position, name in enumerate(names)}
    if lacking := [name for name in used if name not in positions]:
        raise DataError(f"{path} has no column {listing(lacking)}, unlike the first file.")
    check_distinct(used, names)
    return {name: positions[name] for name in used}


def fault(path: str, row: Row, problem: str, way_out: str = "Remove it") -> DataError:
    """Return the error for a line."""
    shown = ", ".join(filter(None, row.cells))[:_SHOWN]
    return DataError(f"In {path}, line {row.line:,} ({shown!r}) {problem}. {way_out}.")


def check_text(
    columns: Mapping[str, Value], row_at: Callable[[int], Row], header: Row, path: str
) -> None:
    """Raise for a second header, a row of units or a footer, which put text among numbers."""
    for name, text in columns.items():
        if not isinstance(text, Factor) or text.kind != "text":
            continue
        levels = text.levels.tolist()
        is_figures = np.array([bool(FIGURES.fullmatch(level)) for level in levels], dtype=bool)
        is_name = np.array([level.lower() == name.lower() for level in levels], dtype=bool)
        for row in map(row_at, np.flatnonzero(text.spread(is_name, False)).tolist()):
            cells = set(map(str.lower, row.cells))
            if cells >= set(map(str.lower, columns)) and not any(map(NUMBER.fullmatch, cells)):
                raise fault(path, row, "is a second header", "Keep one table in a file")
        strays = np.flatnonzero(text.spread(~is_figures, False))
        if len(strays) >= np.count_nonzero(text.spread(is_figures, False)):
            continue
        for row in map(row_at, strays.tolist()):
            if row.filled == 1 and header.filled > 1:
                raise fault(path, row, "is a remark or a footer, not a row of the table")
            is_alone = len(strays) == 1 and row.line == header.line + 1
            if is_alone and len(columns) > 1 and not any(map(FIGURES.fullmatch, row.cells)):
                raise fault(path, row, "has units or more names, where the rows below have numbers")


def check_quotes(row: Row, written: str, separator: str, width: int, path: str) -> None:
    """Raise if a stray quote has swallowed lines that would be rows, with numbers in one column."""
    lines = [split_cells(line, separator) for line in written.replace('"', "").split("\n") if line]
    if len(lines) > 1 and width > 1 and all(len(cells) == width for cells in lines):
        for column in zip(*lines, strict=True):
            if any(column) and all(cell in MISSING or NUMBER.fullmatch(cell) for cell in column):
                problem = f"has a quote that swallows {count(len(lines) - 1, 'row')} below it"
                raise fault(path, row, problem, "Close it or remove it")


class Totals:
    """The check of one table's rows that have a cell "Total", "Grand total" or "Subtotal".

    Such a row is refused if it is the last row and the only such one, or if a column in use holds
    the sum of the rows since the top or since the previous such row.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._since_top: dict[str, float] = {}
        self._since_previous: dict[str, float] = {}
        self._count = 0
        self._last: Row | None = None

    def check(self, columns: Mapping[str, Value], suspects: Iterable[tuple[int, Row]]) -> None:
        """Check the next rows. Only the ``suspects``, given by position, may have such a cell."""
        numbers = {k: as_float(v) for k, v in columns.items() if isinstance(v, np.ndarray)}
        start = 0
        for i, row in suspects:
            if _TOTALS.isdisjoint(map(str.lower, row.cells)):
                continue
            self._add(numbers, slice(start, i))
            for name, column in numbers.items():
                sums = (self._since_top[name], self._since_previous[name])
                # Zero is also the sum of no rows, and of a dummy that is never set.
                if column[i] and any(math.isclose(column[i], s, rel_tol=_ROUNDING) for s in sums):
                    problem = f"is a total: its {name!r} sums the rows above it"
                    raise fault(self._path, row, problem, _KEEP_OR_REMOVE)
            self._since_previous, start = {}, i + 1
            self._count, self._last = self._count + 1, row
        self._add(numbers, slice(start, None))

    def check_last(self, last: Callable[[], Row]) -> None:
        """Check the table's last row, after all others."""
        if self._count == 1 and last() == self._last:
            raise fault(self._path, last(), "is a total below the table", _KEEP_OR_REMOVE)

    def _add(self, numbers: Mapping[str, Array], rows: slice) -> None:
        for name, column in numbers.items():
            with np.errstate(over="ignore", invalid="ignore"):
                part = float(np.nansum(column[rows]))
            for sums in (self._since_top, self._since_previous):
                sums[name] = sums.get(name, 0.0) + part
