"""Parse a block of a text file's lines, so that each is a row, a blank or an error."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.files.cells import MISSING, as_numbers, interpreted, tidied
from regformula.data.files.checks import LineChecks
from regformula.data.files.header import SPACES, Record, records
from regformula.data.files.subtotals import is_subtotal, possible_runs
from regformula.data.files.totals import Sums, has_summary_word, sums_up
from regformula.data.source import Chunk
from regformula.data.values import Array, Factor, Value, from_array, is_missing
from regformula.errors import count

# pandas ignores cells past the last column that it is asked for. So it is asked for a few columns
# more than the header has, and those must be empty.
_SPARE_COLUMNS = 2
# pandas reads 17 digits of a number, counting the zeros after the point. Below this size that
# could cost accuracy, so Python reads the text instead.
_TINY = 1e-4
# How many rows on either side show what is usual beside a row.
_NEARBY = 100


@dataclass(frozen=True)
class Plan:
    """How to parse the blocks of one file.

    Attributes
    ----------
    positions : mapping
        For each column in use, its position in a row.
    as_text : collection of str
        The columns to leave as text, whatever they look like.
    """

    checks: LineChecks
    positions: Mapping[str, int]
    as_text: Collection[str]
    decimal: str


@dataclass(frozen=True)
class Block:
    """Whole lines of a file in UTF-8, and the number of the first."""

    data: bytes
    first_line: int
    line_count: int
    plan: Plan

    @cached
    def lines(self) -> list[str]:
        """The lines, with their ends."""
        return io.StringIO(self.data.decode()).readlines()

    @cached
    def rows(self) -> list[Record]:
        """The cells of each row. They are slow to get, so only a suspect block is asked."""
        return list(records(self.lines, self.plan.checks.layout.separator, self.first_line))

    def some_rows(self, start: int, stop: int) -> list[Record]:
        """Return rows by their positions, cheaply if each row is one line."""
        if "rows" in vars(self):
            return self.rows[start:stop]
        lines = self.lines[start:stop]
        return list(records(lines, self.plan.checks.layout.separator, self.first_line + start))

    def parse(self) -> Parsed:
        """Return the rows that are not blank."""
        plan = self.plan
        table = self._read_csv(plan.as_text)
        columns = {name: self._value(name, table[i]) for name, i in plan.positions.items()}
        if tiny := [name for name in columns if _is_tiny(table[plan.positions[name]])]:
            texts = self._read_csv(tiny)
            for name in tiny:
                cells = texts[plan.positions[name]].str.replace(plan.decimal, ".")
                columns[name] = cells.to_numpy(dtype=float)
        if self._is_suspect(table, columns):
            self._check_rows(columns)
        is_kept = np.ones(len(table), dtype=bool)
        for i in np.flatnonzero(np.all([is_missing(v) for v in columns.values()], axis=0)).tolist():
            is_kept[i] = any(row.filled for row in self.some_rows(i, i + 1))
        chunk, kept = Chunk(columns, len(table)), np.flatnonzero(is_kept)
        return Parsed(self, chunk if is_kept.all() else chunk.take(kept), kept)

    def _read_csv(self, as_text: Collection[str]) -> pd.DataFrame:
        plan, layout = self.plan, self.plan.checks.layout
        width = len(layout.names)
        # In columns that are lined up, a short row is a fault, and shows in the last column.
        watched = range(width - 1 if layout.separator == SPACES else width, width + _SPARE_COLUMNS)
        separator = " " if layout.separator == SPACES else layout.separator
        header = separator.join(map(str, range(width + _SPARE_COLUMNS)))
        used = sorted({*plan.positions.values(), *watched})
        missing = {str(i): MISSING if i < width else [""] for i in used}
        try:
            table = pd.read_csv(
                io.BytesIO(f"{header}\n".encode() + self.data),
                sep=layout.separator,
                decimal=plan.decimal,
                usecols=used,
                dtype={str(plan.positions[name]): object for name in as_text},
                na_values=missing,
                keep_default_na=False,
                index_col=False,
                skipinitialspace=layout.separator != " ",
                skip_blank_lines=False,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            if "EOF inside string" not in str(error):
                raise
            problem = "opens a quote that is never closed"
            raise plan.checks.fault(self.rows[-1], problem, "Close it or remove it") from None
        table.columns = [int(name) for name in table.columns]
        return table

    def _value(self, name: str, cells: pd.Series) -> Value:
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "fiub":
            return from_array(cells.to_numpy(copy=True))
        codes, levels = cells.array.factorize()
        text = tidied(Factor(codes, np.asarray(levels, dtype=object), "text"))
        return text if name in self.plan.as_text else interpreted(text, self.plan.decimal)

    def _is_suspect(self, table: pd.DataFrame, columns: Mapping[str, Value]) -> bool:
        """Return whether some line may not be a plain row."""
        layout = self.plan.checks.layout
        width = len(layout.names)
        if len(table) != self.line_count:
            return True
        if any(table[width + i].notna().any() for i in range(_SPARE_COLUMNS)):
            return True
        if layout.separator == SPACES and table[width - 1].hasnans:
            return True
        has_own_name = any(
            isinstance(value, Factor) and name in value.levels.tolist()
            for name, value in columns.items()
        )
        return has_own_name or bool(self._text_among_numbers(columns))

    def _text_among_numbers(self, columns: Mapping[str, Value]) -> dict[int, Array]:
        """Return, by the position of each column that is mostly numbers, its rows of other text."""
        found = {}
        for name, value in columns.items():
            if isinstance(value, Factor) and value.kind == "text":
                is_number = ~np.isnan(as_numbers(value.levels, self.plan.decimal))
                rows = np.flatnonzero(value.spread(~is_number, False))
                if 0 < len(rows) < np.count_nonzero(value.spread(is_number, False)):
                    found[self.plan.positions[name]] = rows
        return found

    def _check_rows(self, columns: Mapping[str, Value]) -> None:
        checks, used = self.plan.checks, list(self.plan.positions.values())
        for row in self.rows:
            if row.filled:
                lines = self.lines[row.line - self.first_line : row.last_line - self.first_line + 1]
                checks.check_row(row, lines, used)
        strays = self._text_among_numbers(columns)
        for i in sorted({i for rows in strays.values() for i in rows.tolist()}):
            checks.check_among_numbers(self.rows[i], list(strays))


@dataclass(frozen=True)
class Parsed:
    """A block's rows that are not blank, and their positions among all its rows."""

    block: Block
    chunk: Chunk
    positions: Array

    def check_not_cut_off(self) -> None:
        """Raise if the file, of which this is the last block, ends in the middle of a row."""
        if not self.block.data.endswith(b"\n"):
            row, before = self._row(-1), self._beside(-1)
            if before and row.last_line == self.block.first_line + self.block.line_count - 1:
                self.block.plan.checks.check_not_cut_off(before, row)

    def check_not_totals(self, rows: Sequence[int], sums: Sums) -> Sums:
        """Take some rows out of a file's sums in turn, and raise if one sums up what remains."""
        for i in rows:
            own, row = Sums.of(self.chunk.take([i])), self._row(i)
            sums = sums.plus(own, -1)
            if sums_up(row, own, sums, self._beside(i) if has_summary_word(row) else []):
                way_out = "Remove it, or if it is an observation, read the file with pandas"
                problem = "is a total or a mean of the other rows"
                raise self.block.plan.checks.fault(row, problem, way_out)
        return sums

    def check_no_subtotals(self) -> None:
        """Raise at the first subtotal of a file, of which this is the first block."""
        plan, columns = self.block.plan, self.chunk.columns
        with np.errstate(over="ignore", invalid="ignore"):
            numbers = {
                name: np.nan_to_num(value.astype(float), posinf=0, neginf=0)
                for name, value in columns.items()
                if isinstance(value, np.ndarray)
            }
            runs = sorted(set(possible_runs(numbers)), key=lambda run: run.row)
        for run in runs:
            # A row with a gap in a column in use is dropped, and counted.
            if any(is_missing(value[run.row : run.row + 1]).any() for value in columns.values()):
                continue
            if is_subtotal(run, numbers, self._row, plan.positions.values()):
                side = "above" if run.row else "below"
                raise plan.checks.fault(
                    self._row(run.row),
                    f"is the total of the {count(len(run.parts), 'row')} {side} it",
                    "Remove all subtotals, or if it is an observation, read the file with pandas",
                )

    def _row(self, i: int) -> Record:
        position = int(self.positions[i])
        return self.block.some_rows(position, position + 1)[0]

    def _beside(self, i: int) -> list[Record]:
        position = int(self.positions[i])
        before = self.block.some_rows(max(position - _NEARBY, 0), position)
        after = self.block.some_rows(position + 1, position + _NEARBY)
        return [row for row in (*before, *after) if row.filled]


def _is_tiny(cells: pd.Series) -> bool:
    if cells.dtype.kind != "f":
        return False
    largest = np.fmax.reduce(np.abs(cells.to_numpy()), initial=np.nan)
    return bool(largest < _TINY)
