"""Notice a subtotal in the middle of a file.

One is enough to refuse the file, and the first is the easiest to tell: it is the sum of all rows
above it or, as in a pivot table, it is the first row and the sum of some rows below.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from regformula.data.files.header import Record
from regformula.data.files.totals import CLOSE, ENOUGH, LOOSELY_CLOSE
from regformula.data.values import Array

_WORD = re.compile(r"\b(sub)?(totals?|totale|totaal|sum|suma|somme)\b|summe\b|ergebnis\b", re.I)
# Numbers that alternate in sign match again and again, so only a column's first matches are tried.
_MOST_MATCHES = 20
# How many rows of a run show what its rows look like.
_PARTS_READ = 100


class Run(NamedTuple):
    """A row that may be a subtotal, and the rows that it would sum."""

    row: int
    parts: range


def possible_runs(columns: Mapping[str, Array]) -> Iterator[Run]:
    """Yield the rows that are about the sum of a run, in at least one column."""
    for values in columns.values():
        sums = np.cumsum(values)
        for row in _matches(values[1:], sums[:-1]):
            yield Run(row + 1, range(row + 1))
        for last in _matches(values[:1], sums[1:] - values[0]):
            yield Run(0, range(1, last + 2))


def _matches(numbers: Array, sums: Array) -> list[int]:
    is_match = np.abs(sums - numbers) < LOOSELY_CLOSE * np.abs(numbers)
    return [int(i) for i in np.flatnonzero(is_match)[:_MOST_MATCHES]]


def is_subtotal(
    run: Run, columns: Mapping[str, Array], row_at: Callable[[int], Record], used: Collection[int]
) -> bool:
    """Return whether a row that matches a run is its total, by its words or by its numbers.

    ``used`` has the positions of the cells that the model uses.
    """
    row = row_at(run.row)
    if named := _total_words(row):
        parts = [row_at(i) for i in run.parts[:_PARTS_READ]]
        named = named.difference(*map(_total_words, parts))
        if named and len(row.filled) < min(len(part.filled) for part in parts):
            return True
        # Official tables have whole rows with a label such as sex = "Total". If that column is in
        # use, the label shows in the output or is left out by a subset.
        if named and len(parts) > 1:
            return not any(i in used and row.cells[i].lower() == "total" for i in named)
    return _is_proved_by_numbers(run, columns)


def _total_words(row: Record) -> set[int]:
    return {i for i, cell in enumerate(row.cells) if _WORD.search(cell)}


def _is_proved_by_numbers(run: Run, columns: Mapping[str, Array]) -> bool:
    """Return whether two columns add up, in a way that small whole numbers would not by chance."""
    proofs = 0
    for values in columns.values():
        number, parts = values[run.row], values[run.parts.start : run.parts.stop]
        has_three_digits = float(f"{number:.2g}") != number
        is_telling = np.count_nonzero(parts) >= (3 if has_three_digits else ENOUGH)
        if is_telling and abs(parts.sum() - number) < CLOSE * abs(number):
            proofs += 1
    return proofs >= 2
