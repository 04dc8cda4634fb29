"""Delimited text files, parsed by pandas in blocks. Each line is a row, a blank or an error."""

from __future__ import annotations

import io
import itertools
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.files import rows
from regformula.data.files.cells import COMMA, MISSING, FormatChanged, Formats, LabelColumn, tidied
from regformula.data.files.decoding import decoded
from regformula.data.files.header import LINES_SEARCHED, TextLayout, Vocabulary, find_layout
from regformula.data.files.listing import FileListing
from regformula.data.files.rows import SPACES, Row, Totals, fault, split_cells, split_rows
from regformula.data.reader import Kept, Lookups, Reader, Reading, Use, Uses
from regformula.data.source import Chunk
from regformula.data.stream import Chunks, reading
from regformula.data.threads import as_they_come, cores
from regformula.data.values import Array, Factor, Value, is_missing
from regformula.errors import count

_MOST_THREADS = 4
# No quoted cell is taken to have more lines than this.
_MOST_LINES_IN_CELL = 1000
# pandas ignores cells past the last column that it is asked for. So it is asked for a few columns
# more than the header has, and those must be empty.
_SPARE_COLUMNS = 2
# Before 3.1, pandas by default reads 17 digits of a number, counting the zeros after the mark.
_PANDAS_DROPS_DIGITS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)


class TextFiles(Reader):
    """Files of delimited text. The names among ``words`` find each file's header."""

    def __init__(self, files: FileListing, words: Vocabulary) -> None:
        super().__init__(files.label, [])
        self._files, self._words = files, words
        layout, _, _ = self._open(files.paths[0])
        self.names = list(dict.fromkeys(filter(None, layout.names)))
        self._earlier = Formats(self.label, {}, layout.separator in (",", " ", SPACES))

    def is_stale(self, value: Value, kept_for: Use, wanted_for: Use) -> bool:
        """Return whether a column was converted in a way that does not suit its new use."""
        if isinstance(value, Factor) and value.kind != "logical":
            return Use.VALUES in wanted_for and Use.VALUES not in kept_for
        return Use.LABELS in wanted_for and Use.LABELS not in kept_for

    def read(self, uses: Uses, most_values: float, reading: Reading | None = None) -> Kept:
        """Read all rows, and start again whenever later ones change a column's format."""
        formats = self._earlier.for_next_reading(self.formats)
        while True:
            try:
                return super().read(uses, most_values, partial(self._chunks, formats))
            except FormatChanged:
                formats.start_reading()

    def as_written(self) -> pd.DataFrame:
        """Return the cells of all columns, as the text that they hold."""
        tables: list[pd.DataFrame] = []
        for path in self._files.paths:
            with reading(path):
                layout, _, texts = self._open(path)
                tables += map(TextBlock.as_written, _blocks(texts, layout, path))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=self.names)

    def _open(self, path: str) -> tuple[TextLayout, list[Row], Iterator[str]]:
        """Return a file's layout, its first rows, and all text below the header."""
        pieces, start = decoded(path, self.note_encoding), ""
        for piece in pieces:
            start += piece
            if len(start.split("\n", LINES_SEARCHED)) > LINES_SEARCHED:
                break
        layout, first_rows = find_layout(start, self._words, path)
        below = start.split("\n", layout.first_line - 1)[layout.first_line - 1 :]
        return layout, first_rows, itertools.chain(below, pieces)

    def _chunks(self, formats: Formats, uses: Uses, lookups: Lookups) -> Chunks:
        self._files.check_unchanged()
        labels = {name: LabelColumn(name, use) for name, use in uses.items() if Use.LABELS in use}
        for path in self._files.paths:
            with reading(path):
                for chunk in self._chunks_of(path, formats, uses):
                    codes = {name: labels[name].encode(chunk.columns[name]) for name in labels}
                    yield Chunk({**chunk.columns, **codes}, chunk.size)
        self._files.check_unchanged()
        found = formats.finish()
        lookups.update({name: column.lookup(formats) for name, column in labels.items()})
        self.formats, self._earlier = {**self.formats, **found}, formats

    def _chunks_of(self, path: str, formats: Formats, uses: Uses) -> Chunks:
        """Yield one file's rows, with the columns that are used as labels left as text."""
        layout, first_rows, texts = self._open(path)
        positions = rows.positions_of(list(uses), layout.names, path)
        labels = [name for name, use in uses.items() if Use.LABELS in use]
        for name, i in positions.items():
            if Use.VALUES in uses[name] and not formats.has_decimal_points(name):
                cells = dict.fromkeys(row.cells[i] for row in first_rows if i < len(row.cells))
                if filled_cells := [cell for cell in cells if cell not in MISSING]:
                    formats.narrow(name, filled_cells)
        # Each block is parsed by what was known when it was fetched.
        tasks = (
            partial(
                block.parse,
                positions,
                [name for name in uses if name in labels or not formats.may_be_numbers(name)],
                formats.decimal,
            )
            for block in _blocks(texts, layout, path)
        )
        totals, last = Totals(path), None
        with closing(as_they_come(operator.call, tasks, min(cores(), _MOST_THREADS))) as parsed:
            for block, columns in parsed:
                for name, value in columns.items():
                    if isinstance(value, Factor) or formats.accepts(name, value, block.decimal):
                        continue
                    columns[name] = block.text_of(positions[name])
                rows.check_text(columns, block.row, layout.header, path)
                for name, value in columns.items():
                    if isinstance(value, Factor) and name not in labels:
                        columns[name] = formats.convert(name, value)
                totals.check(columns, block.rows_with_total() if self.refuses_totals else [])
                chunk, filled = Chunk(columns, block.size), block.filled_rows(columns)
                if len(filled):
                    last = block, int(filled[-1])
                    yield chunk if len(filled) == block.size else chunk.take(filled)
        if last:
            totals.check_last(partial(last[0].row, last[1]))
            last[0].check_not_cut_off(first_rows)


def _blocks(texts: Iterator[str], layout: TextLayout, path: str) -> Iterator[TextBlock]:
    """Yield text in blocks of whole rows."""
    line, text = layout.first_line, next(texts, "")
    for following in filter(None, texts):
        if end := _end_of_rows(text):
            yield (block := TextBlock(text[:end], line, layout, path))
            line += block.line_count
        text = text[end:] + following
    if text:
        yield TextBlock(text, line, layout, path)


def _end_of_rows(text: str) -> int:
    """Return where the last line ends that does not end inside a quoted cell."""
    end = last_end = text.rfind("\n") + 1
    quotes = text.count('"', 0, end) if '"' in text else 0
    for _ in range(_MOST_LINES_IN_CELL):
        if quotes % 2 == 0:
            return end
        start = text.rfind("\n", 0, end - 1) + 1
        quotes, end = quotes - text.count('"', start, end), start
    return last_end


class TextBlock:
    """Whole rows of a file. Splitting them in Python is slow, and is left for those in doubt.

    Attributes
    ----------
    size : int
        The number of rows, blank ones too, once the block is parsed.
    decimal : str
        The format of numbers in which it was parsed.
    """

    def __init__(self, text: str, first_line: int, layout: TextLayout, path: str) -> None:
        self._text, self._first_line, self._layout, self._path = text, first_line, layout, path
        self._data = text.encode()
        # NumPy counts five times as fast as str does.
        line_ends = int(np.count_nonzero(np.frombuffer(self._data, np.uint8) == ord("\n")))
        self.line_count = line_ends + (not text.endswith("\n"))
        self.size, self.decimal = 0, ""

    @cached
    def _written(self) -> list[str]:
        if self.size == self.line_count:
            return self._text.split("\n")[: self.size]
        return split_rows(self._text, self._layout.separator)

    @cached
    def _lines(self) -> list[int]:
        heights = (row.count("\n") + 1 for row in self._written)
        return list(itertools.accumulate(heights, initial=self._first_line))

    def row(self, i: int) -> Row:
        """Return the row at a position."""
        line = self._first_line + i if self.size == self.line_count else self._lines[i]
        return Row(split_cells(self._written[i], self._layout.separator), line)

    def parse(
        self, positions: Mapping[str, int], as_text: Collection[str], decimal: str
    ) -> tuple[TextBlock, dict[str, Value]]:
        """Return the block and some columns, each as numbers or as text. Check each row's width."""
        self.decimal = decimal
        width, is_lined_up = len(self._layout.names), self._layout.separator == SPACES
        spare = range(width, width + _SPARE_COLUMNS)
        # In columns that are lined up, a short row is a fault, and shows in the last column.
        watched = [width - 1, *spare] if is_lined_up else spare
        table = self._read_csv({*positions.values(), *watched}, [positions[k] for k in as_text])
        self.size = len(table)
        is_doubtful = np.any([table[i].notna() for i in spare], axis=0)
        if is_lined_up:
            is_doubtful |= table[width - 1].isna().to_numpy()
        if self.size != self.line_count:
            is_doubtful |= np.diff(self._lines) > 1
        for i in np.flatnonzero(is_doubtful).tolist():
            self._check_width(i)
        return self, {name: self._column(table[i], i) for name, i in positions.items()}

    def text_of(self, position: int) -> Factor:
        """Return a column as text."""
        return tidied(self._read_csv([position], [position])[position])

    def as_written(self) -> pd.DataFrame:
        """Return every cell of the rows that are not blank."""
        names, separator = self._layout.names, self._layout.separator
        split = (rows.written_cells(row, separator) for row in self._written)
        table = pd.DataFrame([cells for cells in split if "".join(cells).strip()], dtype=object)
        return table.reindex(columns=range(len(names))).set_axis(names, axis=1)

    def filled_rows(self, columns: Mapping[str, Value]) -> Array:
        """Return the positions of the rows that are not blank, given some columns."""
        is_filled = ~np.all([is_missing(value) for value in columns.values()], axis=0)
        for i in np.flatnonzero(~is_filled).tolist():
            is_filled[i] = self.row(i).filled > 0
        return np.flatnonzero(is_filled)

    def rows_with_total(self) -> list[tuple[int, Row]]:
        """Return the rows in which a cell may end in the word "total", with their positions."""
        # Looking for one letter is far quicker, and rules out a block of numbers.
        if not any(end[0] in self._text and end in self._text for end in ("otal", "OTAL")):
            return []
        between = self._layout.separator.replace("|", r"\|")
        search = re.compile(f'total[" ]*(?:$|{between})', re.IGNORECASE).search
        return [(i, self.row(i)) for i, written in enumerate(self._written) if search(written)]

    def check_not_cut_off(self, first_rows: Collection[Row]) -> None:
        """Raise if the file, of which this is the last block, ends in the middle of a row."""
        width = len(self._layout.names)
        if self._text.endswith("\n") or not (last := self.row(self.size - 1)).filled:
            return
        others = [len(row.cells) for row in first_rows if row.line < last.line]
        if others and len(last.cells) < width <= min(others):
            problem = "is cut off, or is a footer"
            raise fault(self._path, last, problem, "Copy the file again or remove it")

    def _column(self, cells: pd.Series, position: int) -> Value:
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "fiu":
            return cells.to_numpy(copy=True)
        # pandas may have made booleans or long integers of the text.
        is_text = pd.api.types.infer_dtype(cells) in ("string", "empty")
        return tidied(cells) if is_text else self.text_of(position)

    def _read_csv(self, used: Collection[int], as_text: Collection[int]) -> pd.DataFrame:
        separator, width = self._layout.separator, len(self._layout.names)
        header = separator.replace(SPACES, " ").join(map(str, range(width + _SPARE_COLUMNS)))
        mark = "," if self.decimal == COMMA else "."
        has_tiny = _PANDAS_DROPS_DIGITS and re.search(rf"\{mark}0{{5,}}[1-9]", self._text)
        try:
            table = pd.read_csv(
                io.BytesIO(f"{header}\n".encode() + self._data),
                sep=separator,
                decimal=mark,
                usecols=sorted(used),
                dtype={str(i): object for i in as_text},
                na_values={str(i): MISSING if i < width else [""] for i in used},
                keep_default_na=False,
                index_col=False,
                skipinitialspace=separator != " ",
                skip_blank_lines=False,
                low_memory=False,
                **({"float_precision": "round_trip"} if has_tiny else {}),
            )
        except pd.errors.ParserError as error:
            if "EOF inside string" not in str(error):
                raise
            last, problem = self.row(len(self._written) - 1), "opens a quote that is never closed"
            raise fault(self._path, last, problem, "Close it or remove it") from None
        return table.set_axis([int(name) for name in table.columns], axis=1)

    def _check_width(self, i: int) -> None:
        row, layout, width = self.row(i), self._layout, len(self._layout.names)
        # A remark beside the table is harmless, if the header has an empty cell above it.
        is_long = any(row.cells[width:]) and len(row.cells) > len(layout.header.cells)
        if is_long or (layout.separator == SPACES and 0 < len(row.cells) < width):
            problem = f"has {count(len(row.cells), 'cell')}, but the header has {width}"
            way_out = "Name every column, quote cells that hold the separator, and mark gaps as NA"
            raise fault(self._path, row, problem, way_out)
        rows.check_quotes(row, self._written[i], layout.separator, width, self._path)
