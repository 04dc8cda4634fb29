"""Delimited text files, from their bytes to chunks."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

import numpy as np

from regformula.data.files.blocks import Block, Parsed, Plan
from regformula.data.files.cells import LabelColumn, as_numbers, decimal_mark
from regformula.data.files.checks import LineChecks
from regformula.data.files.header import (
    LINES_SEARCHED,
    Layout,
    find_header,
    fitted_to_rows,
    records,
)
from regformula.data.files.listing import Listing
from regformula.data.files.totals import Sums
from regformula.data.frame import check_distinct
from regformula.data.reader import Kept, Lookups, Reader, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import Chunks, reading
from regformula.data.threads import as_they_come, cores
from regformula.data.values import Factor, Value, is_missing, kind_of
from regformula.errors import DataError, listing

# Parsing takes about ten times a block's size, in each of the threads.
_BLOCK_CHARACTERS = 2**21
_MOST_THREADS = 4
# No quoted cell is taken to have more lines than this.
_MOST_LINES_IN_CELL = 1000
# A block with more distinct numbers than this in a column shows that they are not labels.
_MANY = 10_000
# How many of the last rows may be totals.
_LAST_ROWS = 5
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# An encoding that passes bytes through as they are.
_UNDECODED = "latin-1"


def open_text(path: str) -> TextIO:
    """Open a file by lines, whatever their ends. Unless it is UTF-16, see `_decoded`."""
    opener = _DECOMPRESSORS.get(os.path.splitext(path)[1].lower(), open)
    with opener(path, "rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file: TextIO = opener(path, "rt", encoding="utf-16" if is_utf16 else _UNDECODED)
    return file


def _decoded(lines: str, file: TextIO, path: str) -> str:
    """Decode whole lines. The first byte that shows a file's encoding may be anywhere in it."""
    if file.encoding == _UNDECODED and not lines.isascii():
        from charset_normalizer import from_bytes

        # No text is too odd for a table, so no reading is rejected for its looks.
        readings = from_bytes(
            lines.encode(_UNDECODED),
            cp_isolation=["utf_8", "cp1252"],
            threshold=np.inf,
            preemptive_behaviour=False,
        )
        if not readings:
            raise DataError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
        # Bytes are hardly ever valid UTF-8 by chance.
        lines = str(max(readings, key=lambda found: found.encoding == "utf_8"))
    # pandas would end a cell at a NUL, with which fixed-width exports pad their text.
    for invisible in ("\0", "\ufeff"):
        # Looking is far quicker than replacing nothing.
        if invisible in lines:
            lines = lines.replace(invisible, "")
    return lines


class _MixedColumn(DataError):
    """A column that seemed to hold one type, and later held another. So it is text."""

    def __init__(self, name: str) -> None:
        self.name = name


class TextFiles(Reader):
    """Files of delimited text.

    Parameters
    ----------
    formula : str
        Text that has the names of the columns in use, by which each file's header is found.
    opener : callable
        Opens a path as text.
    """

    def __init__(self, files: Listing, formula: str, opener: Callable[[str], TextIO]) -> None:
        self._files, self._formula, self._open = files, formula, opener
        self._mixed: frozenset[str] = frozenset()
        with opener(files.paths[0]) as file:
            lines = _first_lines(file, files.paths[0])
        layout = self._first_layout = find_header(lines, formula, files.paths[0])
        self._first_top = lines[: layout.header.last_line]
        super().__init__(files.label, list(dict.fromkeys(name for name in layout.names if name)))

    def is_stale(self, value: Value, kept_for: Use, wanted_for: Use) -> bool:
        """Return whether a column was converted in a way that does not suit its new use."""
        if isinstance(value, Factor) and value.kind != "logical":
            return value.kind == "category" and Use.VALUES in wanted_for
        return Use.LABELS in wanted_for and Use.LABELS not in kept_for

    def read(self, uses: Uses, most_values: float) -> Kept:
        """Read all rows, and start again if a column turns out to be text."""
        while True:
            try:
                return super().read(uses, most_values)
            except _MixedColumn as mixed:
                self._mixed |= {mixed.name}

    def chunks(self, uses: Uses, lookups: Lookups) -> Chunks:
        """Read all files."""
        self._files.check_unchanged()
        labels = {name: LabelColumn(name, use) for name, use in uses.items() if Use.LABELS in use}
        as_text = {name for name in uses if name in labels or name in self._mixed}
        first_values: dict[str, Value] = {}
        decimal = "."
        for path in self._files.paths:
            with reading(path), self._open(path) as file:
                lines = _first_lines(file, path)
                layout = self._layout(lines, path)
                below = lines[layout.header.last_line :]
                plan = _plan(path, layout, below, list(uses), as_text)
                decimal = "," if plan.decimal == "," else decimal
                for chunk in _checked_chunks(_blocks(file, below, plan)):
                    columns = dict(chunk.columns)
                    for name, value in columns.items():
                        if name in labels:
                            columns[name] = labels[name].encode(value)
                        elif name in first_values or not is_missing(value).all():
                            _check_one_type(name, first_values.setdefault(name, value), value, plan)
                    yield Chunk(columns, chunk.size)
        self._files.check_unchanged()
        lookups.update({name: column.lookup(decimal) for name, column in labels.items()})

    def _layout(self, lines: list[str], path: str) -> Layout:
        """Return a file's layout, given its first lines. Most files start as the first one does."""
        if lines[: len(self._first_top)] == self._first_top:
            return fitted_to_rows(self._first_layout, lines)
        return fitted_to_rows(find_header(lines, self._formula, path), lines)


def _first_lines(file: TextIO, path: str) -> list[str]:
    text = _decoded("".join(itertools.islice(file, LINES_SEARCHED)), file, path)
    return io.StringIO(text).readlines()


def _plan(path: str, layout: Layout, lines: list[str], used: list[str], as_text: set[str]) -> Plan:
    """Return how to parse a file, given its first lines below the header."""
    if lacking := [name for name in used if name not in layout.names]:
        raise DataError(f"{path} has no column {listing(lacking)}, unlike the first file.")
    check_distinct(used, layout.names)
    positions = {name: layout.names.index(name) for name in used}
    checks = LineChecks(path, layout)
    rows = partial(records, lines, layout.separator, layout.first_line)
    measured = [i for name, i in positions.items() if name not in as_text]
    decimal = decimal_mark(row.cells[i] for row in rows() for i in measured if i < len(row.cells))
    # In a column of 1,234 and 2,500, only the other columns can tell what the comma means.
    decimal = decimal or decimal_mark(cell for row in rows() for cell in row.cells)
    if decimal is None and layout.separator == ";":
        checks.check_no_thousands_points(rows(), measured)
    return Plan(checks, positions, as_text, decimal or ".")


def _blocks(file: TextIO, first_lines: list[str], plan: Plan) -> Iterator[Block]:
    """Yield the lines below the header in blocks, none of which ends inside a quoted cell."""
    path, line = plan.checks.path, plan.checks.layout.first_line
    text = "".join(first_lines)
    while text := text + _decoded(file.read(_BLOCK_CHARACTERS) + file.readline(), file, path):
        quotes = text.count('"') if '"' in text else 0
        more: list[str] = []
        while quotes % 2 and len(more) < _MOST_LINES_IN_CELL:
            more.append(file.readline())
            quotes += more[-1].count('"')
        text += _decoded("".join(more), file, path)
        # NumPy counts five times as fast as str does.
        data = text.encode()
        line_ends = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        line_count = line_ends if text.endswith("\n") else line_ends + 1
        yield Block(data, line, line_count, plan)
        text, line = "", line + line_count


def _checked_chunks(blocks: Iterator[Block]) -> Iterator[Chunk]:
    """Parse one file's blocks, several at a time, and at the end look for totals."""
    sums = Sums({})
    first: list[Parsed] = []
    last: list[Parsed] = []
    for parsed in as_they_come(Block.parse, blocks, min(cores(), _MOST_THREADS)):
        if parsed.chunk.size:
            sums = sums.plus(Sums.of(parsed.chunk))
            first, last = first or [parsed], [*last[-1:], parsed]
            yield parsed.chunk
    if first:
        last[-1].check_not_cut_off()
        first[0].check_not_totals([0], sums)
        # A total may have a mean or a few remarks below it.
        rows_left = _LAST_ROWS
        for parsed in reversed(last):
            rows = range(parsed.chunk.size)[::-1][:rows_left]
            sums = parsed.check_not_totals(rows, sums)
            rows_left -= len(rows)
        first[0].check_no_subtotals()


def _check_one_type(name: str, first: Value, later: Value, plan: Plan) -> None:
    """Raise if two blocks of a column hold different types."""
    if kind_of(first) == kind_of(later) or is_missing(later).all():
        return
    for numbers, text in ((first, later), (later, first)):
        is_numbers_and_text = kind_of(numbers) == "numbers" and kind_of(text) == "labels"
        # As text, measurements would fill the memory with levels, only to be refused then.
        if is_numbers_and_text and len(np.unique(numbers)) > _MANY:
            odd = text.levels[np.isnan(as_numbers(text.levels, plan.decimal))]
            raise DataError(
                f"In {plan.checks.path}, {name!r} holds numbers, but also {listing(odd, 3)}. "
                f"Correct those cells or empty them, or write C({name}) if these are labels."
            )
    raise _MixedColumn(name)
