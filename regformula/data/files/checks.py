"""Lines of a text file that are not rows of its table, and would be misread as such."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from regformula.data.files.header import NUMBER, SPACES, Layout, Record, records
from regformula.data.values import Value
from regformula.errors import DataError, count

_SUMMARY_WORD = re.compile(
    r"\W*(grand |sub-?)?(totals?|totale|totaal|sum|summe|suma|gesamt|all|overall|mean|average)\b",
    re.IGNORECASE,
)
# A total is computed before its parts are rounded for export, so the two differ a little. Under a
# word such as "Total", a loose match is proof enough.
_CLOSE, _LOOSELY_CLOSE = 1e-4, 1e-2
# Among fewer numbers than this, one may equal the sum of the others by chance.
_ENOUGH_TO_SUM = 10


@dataclass(frozen=True)
class LineChecks:
    """The checks of one file's lines. Each raises an error that names the line."""

    path: str
    layout: Layout

    def fault(self, row: Record, problem: str, way_out: str = "Remove it") -> DataError:
        """Return the error for a line."""
        separator = " " if self.layout.separator == SPACES else self.layout.separator
        text = separator.join(row.cells)
        shown = text if len(text) <= 60 else text[:57] + "..."
        return DataError(f"In {self.path}, line {row.line:,} ({shown!r}) {problem}. {way_out}.")

    def check_row(self, row: Record, lines: Sequence[str], used: Sequence[int]) -> None:
        """Check one row, given the lines that it was read from and the positions in use."""
        names, width = self.layout.names, len(self.layout.names)
        if all(names[i] in row.cells for i in used) and not any(map(NUMBER.fullmatch, row.cells)):
            raise self.fault(row, "is a second header", "Keep one table in a file")
        if any(row.cells[width:]) or (self.layout.separator == SPACES and len(row.cells) < width):
            raise self.fault(
                row,
                f"has {count(len(row.cells), 'cell')}, but the header has {width}",
                "Name every column, quote cells that hold the separator, and mark gaps as NA",
            )
        if len(lines) > 1 and width > 1:
            unquoted = records([line.replace('"', "") for line in lines], self.layout.separator)
            if all(len(line.cells) >= width for line in unquoted):
                raise self.fault(
                    row,
                    f"has a quote that swallows the rows down to line {row.last_line:,}",
                    "Close it or remove it",
                )

    def check_among_numbers(self, row: Record, numeric: Sequence[int]) -> None:
        """Check a row that has text in a column of numbers. Those columns are ``numeric``."""
        if len(row.filled) == 1 and len(self.layout.names) > 1:
            raise self.fault(row, "is a remark or a footer, not a row of the table")
        cells = [row.cells[i] for i in numeric if i < len(row.cells)]
        is_below_header = row.line == self.layout.header.last_line + 1
        if is_below_header and len(cells) > 1 and not any(map(NUMBER.fullmatch, row.cells)):
            raise self.fault(row, "has units or more names, where the rows below have numbers")

    def check_not_cut_off(self, before: Sequence[Record], last: Record) -> None:
        """Check the last row of a file that lacks a final line end, given the rows just before."""
        width = len(self.layout.names)
        if len(last.cells) < width and all(len(row.cells) >= width for row in before):
            raise self.fault(last, "is cut off, or is a footer", "Copy the file again or remove it")


@dataclass
class Totals:
    """Running sums of a file's numbers, to notice a first or last row that sums up the others."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    nonzero: dict[str, int] = field(default_factory=dict)

    def add(self, columns: Mapping[str, Value]) -> None:
        """Add the next rows."""
        for name, value in columns.items():
            if isinstance(value, np.ndarray):
                present = value[np.isfinite(value)]
                with np.errstate(over="ignore"):
                    self.sums[name] = self.sums.get(name, 0.0) + float(present.sum(dtype=float))
                self.counts[name] = self.counts.get(name, 0) + len(present)
                self.nonzero[name] = self.nonzero.get(name, 0) + int(np.count_nonzero(present))

    def is_summary(self, row: Record, numbers: Mapping[str, float]) -> bool:
        """Return whether a row, with these numbers by column, is the total or mean of the rest."""
        is_called_so = any(_SUMMARY_WORD.match(cell) for cell in row.cells)
        is_a_mean = any(cell.lower() in ("mean", "average") for cell in row.cells)
        matches = []
        for name, number in numbers.items():
            if not number or not np.isfinite(number) or self.nonzero[name] < 3:
                continue
            rest = self.sums[name] - number
            if is_a_mean:
                rest /= self.counts[name] - 1
            if abs(rest - number) <= abs(number) * (_LOOSELY_CLOSE if is_called_so else _CLOSE):
                matches.append(name)
        if is_called_so:
            return bool(matches)
        # With no such word, only a match that chance cannot explain will do.
        is_certain = len(matches) > 1 or len(row.filled) < len(row.cells)
        return is_certain and any(self.nonzero[name] > _ENOUGH_TO_SUM for name in matches)
