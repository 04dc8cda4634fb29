"""Notice a row at the top or the bottom of a file that is the total or the mean of the others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regformula.data.files.header import Record
from regformula.data.source import Chunk
from regformula.data.values import Array

_TOTAL = re.compile(r"\W*(totals?|totale|totaal|sum|summe|suma|gesamt|all|overall)\b", re.I)
_MEAN = re.compile(r"mean|average|avg|mittelwert|moyenne", re.I)
# No observation has such a name.
_NEVER_DATA = re.compile(r"grand total|sub-?total", re.I)
# A total is computed before its parts are rounded for export, so the two differ a little. Beside a
# word such as "Total", a loose match is proof enough.
CLOSE, LOOSELY_CLOSE = 1e-4, 1e-2
# Among fewer numbers than this, one may equal the sum of the others by chance.
ENOUGH = 10


@dataclass(frozen=True)
class Sums:
    """For each column of numbers in some rows: its sum, and how many it has, by sign."""

    by_column: dict[str, Array]

    @classmethod
    def of(cls, chunk: Chunk) -> Sums:
        """Add up the finite numbers of a chunk."""
        by_column = {}
        for name, value in chunk.columns.items():
            if isinstance(value, np.ndarray):
                is_finite = np.isfinite(value)
                with np.errstate(over="ignore"):
                    total = value.sum(dtype=float, where=is_finite)
                counts = map(np.count_nonzero, (is_finite, value > 0, value < 0))
                by_column[name] = np.array([total, *counts])
        return cls(by_column)

    def plus(self, other: Sums, sign: int = 1) -> Sums:
        """Return the sums with further rows, or without them if ``sign`` is -1."""
        changed = {k: self.by_column.get(k, 0) + sign * v for k, v in other.by_column.items()}
        return Sums(self.by_column | changed)


def has_summary_word(row: Record) -> bool:
    """Return whether a cell of a row says "Total", "Mean" or the like."""
    return any(_TOTAL.match(cell) or _MEAN.fullmatch(cell) for cell in row.cells)


def sums_up(row: Record, own: Sums, others: Sums, nearby: Sequence[Record]) -> bool:
    """Return whether a row is the total or the mean of some others.

    Parameters
    ----------
    own, others : Sums
        The numbers of the row, and those of the others.
    nearby : list of Record
        Rows beside it. A word that they have too, such as the rating "Average", is a plain label.
    """
    numbers = {name: sums[0] for name, sums in own.by_column.items() if sums[0]}
    if numbers and any(map(_NEVER_DATA.fullmatch, row.cells)):
        return True
    words = set(row.cells).difference(*(other.cells for other in nearby))
    is_mean, is_total, is_surely_total = [], [], []
    for name, number in numbers.items():
        total, count, positive, negative = others.by_column[name]
        if positive + negative < 2:
            continue
        is_mean.append(abs(total / count - number) <= LOOSELY_CLOSE * abs(number))
        is_total.append(abs(total - number) <= LOOSELY_CLOSE * abs(number))
        if positive >= ENOUGH and not negative:
            is_surely_total.append(abs(total - number) <= CLOSE * abs(number))
    if any(map(_MEAN.fullmatch, words)):
        return bool(is_mean) and all(is_mean)
    if any(map(_TOTAL.match, words)):
        return any(is_total)
    # The last of the doses 1, 2, 4, ... is also the sum of the others, so one column is too few.
    has_gaps = len(row.filled) < len(row.cells)
    return sum(is_surely_total) >= (1 if has_gaps else 2)
