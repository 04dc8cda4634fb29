"""Find the header of a text file, and with it the layout of the rows below.

Nothing in a file says where a title ends. But the formula says which names the header has, and a
line shows them as whole cells only when it is split at the right separator.
"""

from __future__ import annotations

import csv
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from regformula.errors import DataError

LINES_SEARCHED = 200
# Stands for any run of spaces and tabs, as between columns that are lined up.
SPACES = r"\s+"
_SEPARATORS = [",", ";", "\t", "|", SPACES]
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Record:
    """The cells of one row, and its first and last line. A quoted cell may hold line breaks."""

    cells: list[str]
    line: int
    last_line: int

    @property
    def filled(self) -> list[str]:
        """The cells that are not empty."""
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Layout:
    """How a file's rows are written.

    Attributes
    ----------
    names : list of str
        The name of each cell of a row. It is empty for a column that has none.
    header : Record
        The header as it was written.
    """

    separator: str
    names: list[str]
    header: Record

    @property
    def first_line(self) -> int:
        """The number of the line below the header."""
        return self.header.last_line + 1


def records(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Record]:
    """Split lines into cells, with the spaces around each removed."""
    if separator == SPACES:
        lines, separator = (line.replace("\t", " ").strip() for line in lines), " "
        reader = csv.reader(lines, delimiter=" ", skipinitialspace=True)
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    line = first_line
    for cells in reader:
        last_line = first_line + reader.line_num - 1
        yield Record([cell.strip() for cell in cells], line, last_line)
        line = last_line + 1


def spelling_in(formula: str, name: str) -> str | None:
    """Return how a formula writes a column's name, in any letter case, or None if it does not."""
    if not name or name.lower() not in formula.lower() or NUMBER.fullmatch(name):
        return None
    if not any(character.isalnum() for character in name):
        return None
    match = re.search(rf"(?<!\w){re.escape(name)}(?![\w(])", formula, re.IGNORECASE)
    return match[0] if match else None


def names_found(cells: Iterable[str], formula: str) -> int:
    """Return how much of a formula some cells spell, so that "body mass" beats its two words."""
    names = {_composed(cell.strip()) for cell in cells}
    return sum(len(name) for name in names if spelling_in(formula, name))


def find_header(lines: Sequence[str], formula: str, path: str) -> Layout:
    """Return the layout that a file's header shows, given the file's first lines."""
    formula = _composed(formula)
    text = "".join(lines)
    candidates = []
    for separator in _SEPARATORS:
        if separator in (",", SPACES) or separator in text:
            # At the wrong separator, a long line makes a cell past the module's limit.
            with suppress(csv.Error):
                rows = [row for row in records(lines, separator) if row.filled]
                candidates += _ranked_headers(rows, separator, formula)
    if not candidates:
        raise DataError(f"{path} has no header: its first lines are empty.")
    best = max(rank for rank, _, _ in candidates)
    tied = {separator: row for rank, separator, row in candidates if rank == best}
    separator = next(iter(tied))
    if len(tied) > 1 and len(tied[separator].cells) > 1:
        below = "".join(lines[tied[separator].line - 1 :])
        separator = csv.Sniffer().sniff(below, "".join(tied)).delimiter
    header = _uncommented(tied[separator], separator, formula)
    _check_title(records(lines[: header.line - 1], separator), header, path)
    return Layout(separator, _names(header, formula), header)


def _ranked_headers(
    rows: list[Record], separator: str, formula: str
) -> list[tuple[tuple[int, int, bool, int], str, Record]]:
    """Rank each row as a header. The formula's names count most, and then a row's shape."""
    if not rows:
        return []
    width = statistics.median_high(len(row.cells) for row in rows)
    filled = statistics.median_high(len(row.filled) for row in rows)
    ranked = []
    for row in rows:
        # Any sentence splits at its spaces, so that is the weakest sign of a table.
        splits = len(row.cells) > 1 and width > 1
        strength = (2 if separator != SPACES else 1) if splits else 0
        # R's header is one cell short, since its row names have no name.
        is_full = len(row.filled) >= filled - 1
        rank = (names_found(row.cells, formula), strength, is_full, -row.line)
        ranked.append((rank, separator, row))
    return ranked


def _uncommented(header: Record, separator: str, formula: str) -> Record:
    """Return a header without the # that NumPy's savetxt puts before it."""
    first, *rest = header.cells
    if first == "#" and separator == SPACES and rest:
        return replace(header, cells=rest)
    bare = first.lstrip("# ")
    if spelling_in(formula, bare) and not spelling_in(formula, first) and bare not in rest:
        return replace(header, cells=[bare, *rest])
    return header


def _check_title(title: Iterable[Record], header: Record, path: str) -> None:
    """Raise if the lines above the header are a table of their own."""
    rows = [row for row in title if sum(1 for cell in row.cells if NUMBER.fullmatch(cell)) > 1]
    if len(rows) > 1:
        raise DataError(
            f"In {path}, the formula's columns are named on line {header.line}, but lines "
            f"{rows[0].line} to {rows[-1].line} above it hold data too. Keep one table in a file."
        )


def _names(header: Record, formula: str) -> list[str]:
    """Return the header's names: in the formula's letter case, if it matches none as it is."""
    names = [_composed(cell) for cell in header.cells]
    while not names[-1]:
        names.pop()
    spellings = [spelling_in(formula, name) for name in names]
    for name, spelling in zip(names, spellings, strict=True):
        if spelling and re.search(rf"(?<!\w){re.escape(name)}(?![\w(])", formula):
            return names
    return [spelling or name for name, spelling in zip(names, spellings, strict=True)]


def fitted_to_rows(layout: Layout, first_lines: Sequence[str]) -> Layout:
    """Return a header's layout with what only the rows below it can show."""
    width, header_text = len(layout.header.cells), first_lines[layout.header.line - 1]
    lines = first_lines[layout.header.last_line :]
    # Where single spaces separate the cells, two of them enclose an empty one.
    if layout.separator == SPACES and _all_have(width, [header_text, *lines], " "):
        return replace(layout, separator=" ")
    if not _all_have(width + 1, lines, layout.separator):
        return layout
    rows = [row for row in records(lines, layout.separator) if row.filled]
    # Every row has one cell too many. If it is not an empty last one, it may be R's row name.
    is_as_in_r = header_text.startswith('"') or layout.separator in ("\t", SPACES)
    if any(row.cells[-1] for row in rows) and _are_row_names(rows, is_as_in_r):
        return replace(layout, names=["", *layout.names])
    return layout


def _are_row_names(rows: list[Record], is_as_in_r: bool) -> bool:
    """Return whether the first cells count the rows, or in a file like R's, are distinct names."""
    firsts = [row.cells[0] for row in rows]
    if not is_as_in_r:
        return any(firsts == [str(start + i) for i in range(len(rows))] for start in (0, 1))
    has_measurements = any(NUMBER.fullmatch(first) and not first.isdecimal() for first in firsts)
    return len(set(firsts)) == len(firsts) and not has_measurements


def _all_have(cells: int, lines: Sequence[str], separator: str) -> bool:
    return all(len(row.cells) == cells for row in records(lines, separator) if row.filled)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
