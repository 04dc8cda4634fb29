"""Lines of a text file that are not rows of its table, and would be misread as such."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from regformula.data.files.header import NUMBER, SPACES, Layout, Record, records
from regformula.errors import DataError, count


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
        # A remark beside the table is harmless, if the header has an empty cell above it.
        is_long = any(row.cells[width:]) and len(row.cells) > len(self.layout.header.cells)
        if is_long or (self.layout.separator == SPACES and len(row.cells) < width):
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
        is_below_header = row.line == self.layout.first_line
        if is_below_header and len(cells) > 1 and not any(map(NUMBER.fullmatch, row.cells)):
            raise self.fault(row, "has units or more names, where the rows below have numbers")

    def check_no_thousands_points(self, rows: Iterable[Record], numeric: Sequence[int]) -> None:
        """Check rows that show no decimal mark, in a file from where 1.234 may be a thousand."""
        for row in rows:
            for i in numeric:
                if i < len(row.cells) and "." in row.cells[i] and NUMBER.fullmatch(row.cells[i]):
                    raise self.fault(
                        row,
                        f"has {row.cells[i]} as {self.layout.names[i]!r}, where the point may be "
                        "decimal or separate thousands",
                        "Read the file with pd.read_csv, giving thousands= if it does",
                    )

    def check_not_cut_off(self, before: Sequence[Record], last: Record) -> None:
        """Check the last row of a file that lacks a final line end, given the rows just before."""
        width = len(self.layout.names)
        if len(last.cells) < width and all(len(row.cells) >= width for row in before):
            raise self.fault(last, "is cut off, or is a footer", "Copy the file again or remove it")
