"""Refuse the rows of a text file or a sheet that are no observations, such as totals or footers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from regformula.data.files.cells import FIGURES, NUMBER
from regformula.data.files.header import Row, Vocabulary
from regformula.data.frame import check_distinct
from regformula.data.values import Array, Factor, Value, as_float
from regformula.errors import DataError, listing

TOTALS = frozenset(["total", "grand total", "subtotal"])
# A total is computed before its parts are rounded for export, so the two differ by this share.
_ROUNDING = 1e-4
# How many characters of a row a message shows.
_SHOWN = 60


def positions_of(used: Sequence[str], names: Sequence[str], path: str) -> dict[str, int]:
    """Return where each column in use stands in a file."""
    positions = {name: position for position, name in enumerate(names)}
    if lacking := [name for name in used if name not in positions]:
        raise DataError(f"{path} has no column {listing(lacking)}, unlike the first file.")
    check_distinct(used, names)
    return {name: positions[name] for name in used}


def fault(path: str, row: Row, problem: str, way_out: str = "Remove it") -> DataError:
    """Return the error for a line."""
    text = ", ".join(filter(None, row.cells))
    shown = text if len(text) <= _SHOWN else text[: _SHOWN - 3] + "..."
    return DataError(f"In {path}, line {row.line:,} ({shown!r}) {problem}. {way_out}.")


def check_text(
    columns: Mapping[str, Value], row_at: Callable[[int], Row], header: Row, path: str
) -> None:
    """Raise for a second header, a row of units or a footer, which put text among numbers."""
    strays: list[int] = []
    for name, text in columns.items():
        if not isinstance(text, Factor) or text.kind != "text":
            continue
        levels = text.levels.tolist()
        is_figures = np.array([bool(FIGURES.fullmatch(level)) for level in levels], dtype=bool)
        is_name = np.array([level.lower() == name.lower() for level in levels], dtype=bool)
        for i in np.flatnonzero(text.spread(is_name, False)).tolist() if is_name.any() else ():
            cells = {cell.lower() for cell in row_at(i).cells}
            if cells >= set(map(str.lower, columns)) and not any(map(NUMBER.fullmatch, cells)):
                raise fault(path, row_at(i), "is a second header", "Keep one table in a file")
        if is_figures.any():
            rows = np.flatnonzero(text.spread(~is_figures, False)).tolist()
            strays += rows if len(rows) < np.count_nonzero(text.spread(is_figures, False)) else []
    for i in sorted(set(strays)):
        row = row_at(i)
        if row.filled == 1 and header.filled > 1:
            raise fault(path, row, "is a remark or a footer, not a row of the table")
        is_first = row.line == header.line + 1
        if is_first and strays.count(i) > 1 and not any(map(NUMBER.fullmatch, row.cells)):
            raise fault(path, row, "has units or more names, where the rows below have numbers")


class Totals:
    """The check of one table's rows that have a cell "Total", "Grand total" or "Subtotal".

    Such a row is refused if it is the last row and the only such one, or if a column in use holds
    the sum of the rows since the top or since the previous such row.
    """

    def __init__(self, path: str, words: Vocabulary) -> None:
        self._path = path
        # Whoever writes subset="sex != 'Total'" knows of these rows.
        self._words = TOTALS - words.strings
        # For each column, the sum and the number of its terms that are not 0.
        self._since_top: dict[str, Array] = {}
        self._since_previous: dict[str, Array] = {}
        self._count = 0
        self._last: Row | None = None

    def check(self, columns: Mapping[str, Value], suspects: Iterable[tuple[int, Row]]) -> None:
        """Check the next rows. Only the ``suspects``, given by position, may have such a cell."""
        numbers = {k: as_float(v) for k, v in columns.items() if isinstance(v, np.ndarray)}
        start = 0
        for i, row in suspects:
            if self._words.isdisjoint(map(str.lower, row.cells)):
                continue
            self._add(numbers, slice(start, i))
            # Where a firm is called Total, its year may well equal that of the one row above.
            least = 2 if "total" in map(str.lower, row.cells) else 1
            for name, (total, terms) in [*self._since_top.items(), *self._since_previous.items()]:
                own = numbers[name][i] if name in numbers else math.nan
                if terms >= least and math.isclose(own, total, rel_tol=_ROUNDING):
                    raise self._fault(row, f"is a total: its {name!r} sums the rows above it")
            self._since_previous, start = {}, i + 1
            self._count += 1
            self._last = row
        self._add(numbers, slice(start, None))

    def check_last(self, last: Callable[[], Row]) -> None:
        """Check the table's last row, after all others."""
        if self._count == 1 and last() == self._last:
            raise self._fault(last(), "is a total below the table")

    def _add(self, numbers: Mapping[str, Array], rows: slice) -> None:
        for name, column in numbers.items():
            terms = column[rows]
            terms = terms[np.isfinite(terms)]
            with np.errstate(over="ignore", invalid="ignore"):
                part = np.array([terms.sum(), np.count_nonzero(terms)])
                for sums in (self._since_top, self._since_previous):
                    sums[name] = sums.get(name, 0) + part

    def _fault(self, row: Row, problem: str) -> DataError:
        way_out = "Remove it, or if it is an observation, read the file with pandas"
        return fault(self._path, row, problem, way_out)
