"""Find a table's header, and in a text file the layout of the rows below it.

Nothing in a file says where a title ends. But the formula says which names the header has, and a
line shows them as whole cells only when it is split at the right separator.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

from regformula.data.files.cells import NUMBER
from regformula.data.files.rows import SPACES, Row, rows_of, split_rows
from regformula.errors import DataError

LINES_SEARCHED = 200
_SEPARATORS = [",", ";", "\t", "|", SPACES]
_WORD_OF_FORMULA = re.compile(
    r"""`(?P<backticked>[^`]+)`
    | \bQ\(\s*(?P<quote>["'])(?P<quoted>.*?)(?P=quote)
    | (?P<mark>["']).*?(?P=mark)
    | (?P<name>(?:[\w.]|[^\x00-\x7f\s−∼×])+)(?P<call>\(|\s*=(?!=))?""",
    re.VERBOSE,
)


class Vocabulary:
    """The ``names`` in a formula that may be columns, unlike functions, keywords and levels."""

    def __init__(self, formula: str) -> None:
        self.names: set[str] = set()
        for word in _WORD_OF_FORMULA.finditer(normalize("NFC", formula)):
            if name := word["backticked"] or word["quoted"]:
                self.names.add(name)
            elif word["name"] and not NUMBER.fullmatch(word["name"]):
                # In day.dt.year or x.mean(), the column is some first part of the name.
                parts = word["name"].split(".")
                ends = range(1, len(parts) + (not word["call"]))
                self.names.update(".".join(parts[:end]) for end in ends)
        self.names -= {"", "."}
        self._by_lower_case = {name.strip().lower(): name for name in sorted(self.names)}

    def found_in(self, cells: Sequence[str]) -> int:
        """Return how many of the names are among some cells, in any letter case."""
        return len(self._by_lower_case.keys() & {normalize("NFC", cell).lower() for cell in cells})

    def spelled(self, cells: Sequence[str]) -> list[str]:
        """Return a header's names: in the formula's letter case, if it matches none as it is."""
        names = [normalize("NFC", cell) for cell in cells]
        while not names[-1]:
            names.pop()
        # A name in backticks may have the spaces around it that a cell has lost.
        exact = {name.strip(): name for name in sorted(self.names)}
        if exact.keys() & set(names):
            return [exact.get(name, name) for name in names]
        return [self._by_lower_case.get(name.lower(), name) for name in names]


@dataclass(frozen=True)
class TextLayout:
    """How the rows of a text file are written.

    Attributes
    ----------
    names : list of str
        The name of each cell of a row. It is empty for a column that has none.
    header : Row
        The header as it was written.
    first_line : int
        The number of the line below the header.
    """

    separator: str
    names: list[str]
    header: Row
    first_line: int


def best_header(rows: Sequence[Row], words: Vocabulary) -> tuple[int, Row]:
    """Return how many of a formula's names the header has, and the header."""
    # R's header is one cell short, since its row names have no name.
    full = statistics.median_high(row.filled for row in rows) - 1
    header = max(
        rows, key=lambda row: (words.found_in(row.cells), len(row.cells) > 1 and row.filled >= full)
    )
    return words.found_in(header.cells), header


def check_title(rows: Sequence[Row], header: Row, path: str) -> None:
    """Raise if the rows above the header are a table of their own."""
    above = [row for row in rows if row.line < header.line]
    data = [row for row in above if sum(1 for cell in row.cells if NUMBER.fullmatch(cell)) > 1]
    if len(data) > 1:
        raise DataError(
            f"In {path}, the formula's columns are named on line {header.line}, but lines "
            f"{data[0].line} to {data[-1].line} above it hold data too. Keep one table in a file."
        )


def find_layout(text: str, words: Vocabulary, path: str) -> tuple[TextLayout, list[Row]]:
    """Return the layout of a text file and its first rows, given its start."""
    lines = text.split("\n", LINES_SEARCHED)[:LINES_SEARCHED]
    # NumPy's savetxt puts "# " before the header.
    if not any(name.startswith("#") for name in words.names):
        lines = [line.removeprefix("# ") for line in lines]
    top, candidates = "\n".join(lines), []
    for separator in _SEPARATORS:
        marks = " \t" if separator == SPACES else separator
        is_present = separator == "," or any(mark in top for mark in marks)
        if is_present and (rows := list(rows_of(top, separator))):
            found, header = best_header(rows, words)
            width = statistics.median_high(len(row.cells) for row in rows)
            splits = width > 1 and len(header.cells) > 1
            # Any sentence splits at its spaces, so that is the weakest sign of a table.
            shape = (splits, separator != SPACES, -header.line, width == len(header.cells))
            candidates.append(((found, *shape), separator, header, rows))
    if not candidates:
        raise DataError(f"{path} has no header: its first lines are empty.")
    _, separator, header, rows = max(candidates, key=lambda candidate: candidate[0])
    check_title(rows, header, path)

    rest = "\n".join(lines[header.line - 1 :])
    header_text = split_rows(rest, separator)[0]
    names, width = words.spelled(header.cells), len(header.cells)
    # Where single spaces separate the cells, two of them enclose an empty one.
    if separator == SPACES and all(len(row.cells) == width for row in rows_of(rest, " ")):
        separator, rows = " ", list(rows_of(top, " "))
    below = [row for row in rows if row.line > header.line]
    if len(lines) == LINES_SEARCHED:
        # The last of these rows may go on in further lines.
        below = below[:-1]
    if _have_row_names(below, width, header_text[0] == '"' or separator in ("\t", SPACES)):
        names = ["", *names]
    return TextLayout(separator, names, header, header.line + header_text.count("\n") + 1), below


def _have_row_names(rows: Sequence[Row], width: int, is_as_in_r: bool) -> bool:
    """Return whether each row has one cell more than the header, and the first is its name."""
    if any(len(row.cells) != width + 1 for row in rows) or not any(row.cells[-1] for row in rows):
        return False
    firsts = [row.cells[0] for row in rows]
    if not is_as_in_r:
        return any(firsts == [str(start + i) for i in range(len(rows))] for start in (0, 1))
    has_measurements = any(NUMBER.fullmatch(first) and not first.isdecimal() for first in firsts)
    return len(set(firsts)) == len(firsts) and not has_measurements
