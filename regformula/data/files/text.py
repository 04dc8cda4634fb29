"""Delimited text files, from their bytes to chunks."""

from __future__ import annotations

import bz2
import codecs
import gzip
import itertools
import lzma
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from regformula.data.files.blocks import Block, Plan
from regformula.data.files.cells import LabelColumn, as_numbers, decimal_mark
from regformula.data.files.checks import LineChecks, Totals
from regformula.data.files.header import LINES_SEARCHED, Layout, Record, find_layout, records
from regformula.data.files.listing import Listing
from regformula.data.frame import check_distinct
from regformula.data.reader import Kept, Lookups, Reader, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import Chunks, reading
from regformula.data.threads import cores, in_parallel
from regformula.data.values import Array, Factor, Value, is_missing, kind_of
from regformula.errors import DataError, listing

# Parsing takes about ten times a block's size, in each of the threads.
_BLOCK_CHARACTERS = 2**22
_MOST_THREADS = 4
# No quoted cell is taken to have more lines than this.
_MOST_LINES_IN_CELL = 1000
# A block with more distinct numbers than this in a column shows that they are not labels.
_MANY = 10_000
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
    return lines.replace("\0", "").replace("\ufeff", "")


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
            layout, _ = self._start(file, files.paths[0])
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
                layout, below = self._start(file, path)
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

    def _start(self, file: TextIO, path: str) -> tuple[Layout, list[str]]:
        """Read the first lines, and return the layout and those of them below the header."""
        text = _decoded("".join(itertools.islice(file, LINES_SEARCHED)), file, path)
        *ended, rest = text.split("\n")
        lines = [line + "\n" for line in ended] + ([rest] if rest else [])
        layout = find_layout(lines, self._formula, path)
        return layout, lines[layout.header.last_line :]


def _plan(path: str, layout: Layout, lines: list[str], used: list[str], as_text: set[str]) -> Plan:
    """Return how to parse a file, given its first lines below the header."""
    if lacking := [name for name in used if name not in layout.names]:
        raise DataError(f"{path} has no column {listing(lacking)}, unlike the first file.")
    check_distinct(used, layout.names)
    positions = {name: layout.names.index(name) for name in used}
    rows = [row.cells for row in records(lines, layout.separator)]
    measured = [i for name, i in positions.items() if name not in as_text]
    decimal = decimal_mark(row[i] for row in rows for i in measured if i < len(row))
    # In a column of 1,234 and 2,500, only the other columns can tell what the comma means.
    decimal = decimal or decimal_mark(itertools.chain.from_iterable(rows)) or "."
    return Plan(LineChecks(path, layout), positions, as_text, decimal)


def _blocks(file: TextIO, first_lines: list[str], plan: Plan) -> Iterator[Block]:
    """Yield the lines below the header in blocks, none of which ends inside a quoted cell."""
    path, line = plan.checks.path, plan.checks.layout.header.last_line + 1
    text = "".join(first_lines)
    while text := text + _decoded(file.read(_BLOCK_CHARACTERS) + file.readline(), file, path):
        quotes = text.count('"') if '"' in text else 0
        more: list[str] = []
        while quotes % 2 and len(more) < _MOST_LINES_IN_CELL:
            more.append(file.readline())
            quotes += more[-1].count('"')
        text += _decoded("".join(more), file, path)
        line_count = text.count("\n") + (0 if text.endswith("\n") else 1)
        yield Block(text, line, line_count, plan)
        text, line = "", line + line_count


def _checked_chunks(blocks: Iterator[Block]) -> Iterator[Chunk]:
    """Parse one file's blocks, several at a time, and check its first and last rows at the end."""
    totals = Totals()
    ends: list[tuple[Block, Chunk, Array]] = []
    while some := list(itertools.islice(blocks, min(cores(), _MOST_THREADS))):
        for block, (chunk, kept) in zip(some, in_parallel(Block.parse, some), strict=True):
            if chunk.size:
                totals.add(chunk.columns)
                ends = [ends[0] if ends else (block, chunk, kept), (block, chunk, kept)]
                yield chunk
    for (block, chunk, kept), end in zip(ends, (0, -1), strict=False):
        position = int(kept[end])
        *before, row = block.some_rows(max(position - LINES_SEARCHED, 0), position + 1)
        _check_end(block, before, row, chunk.take([end]), totals)


def _check_end(
    block: Block, before: Sequence[Record], row: Record, values: Chunk, totals: Totals
) -> None:
    checks = block.plan.checks
    is_unended = not block.text.endswith("\n")
    if is_unended and before and row.last_line == block.first_line + block.line_count - 1:
        checks.check_not_cut_off([earlier for earlier in before if earlier.filled], row)
    numbers = {k: float(v[0]) for k, v in values.columns.items() if isinstance(v, np.ndarray)}
    if totals.is_summary(row, numbers):
        way_out = "Remove it, or if it is an observation, read the file with pandas"
        raise checks.fault(row, "is a total or a mean of the other rows", way_out)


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
