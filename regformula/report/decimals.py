"""How the numbers of a column are lined up on their decimal points.

Every format centres such a column, after padding its numbers to the same width on either side of
the point. In a proportional font, the padding of a number is the very characters that others have
and it lacks, made invisible: beside "-10.5***", "(2.5)" gets "-0" on its left and "***" on its
right. An interval's comma stands under the points. Words are only centred, and so are counts
among numbers with decimals.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regformula.report.table import Table

_ONE = r"[-+]?(?:\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]?\d+)?|inf|NaN)"
NUMBER = re.compile(rf"\[{_ONE}, {_ONE}\]|[(\[]?<?{_ONE}[)\]]?(?:\\?\*)*")
_BEFORE_POINT = re.compile(r".*?(?=, )|.*?(?=[.e*)]|\\[*\]]|\]|\xa0*$)")


class Fill(NamedTuple):
    """The invisible characters on each side of a number."""

    left: str
    right: str


def _halves(grid: Sequence[Sequence[str]], table: Table) -> Iterator[dict[tuple[int, int], Fill]]:
    """Yield for each decimal column its numbers, by row and column, split at the point."""
    start = 0 if table.header is None else 1
    for j in (j for j, side in enumerate(table.align) if side == "d"):
        halves = {}
        for i in range(start, len(grid)):
            cell = grid[i][j]
            number = cell.strip().replace(r"\[", "[").replace(r"\]", "]")
            if NUMBER.fullmatch(number) and (before := _BEFORE_POINT.match(cell)):
                halves[i, j] = Fill(before[0], cell[before.end() :])
        if any(half.right.startswith(".") for half in halves.values()):
            halves = {place: half for place, half in halves.items() if half.right}
        yield halves


def spaced(grid: list[list[str]], table: Table) -> list[list[str]]:
    """Return the cells with their numbers padded by spaces, for a font of fixed width."""
    grid = [list(row) for row in grid]
    for halves in _halves(grid, table):
        left = max((len(half.left) for half in halves.values()), default=0)
        right = max((len(half.right) for half in halves.values()), default=0)
        for (i, j), half in halves.items():
            grid[i][j] = half.left.rjust(left) + half.right.ljust(right)
    return grid


def fills(grid: list[list[str]], table: Table) -> dict[tuple[int, int], Fill]:
    """Return the padding of each number, by row and column, for a proportional font."""
    found: dict[tuple[int, int], Fill] = {}
    for halves in _halves(grid, table):
        lefts = _lacking([half.left for half in halves.values()])
        rights = _lacking([half.right for half in halves.values()])
        found.update(zip(halves, map(Fill, lefts, rights), strict=True))
    return found


def _lacking(texts: list[str]) -> list[str]:
    """Return for each text the characters that others have more of. All digits are as wide as 0."""
    counts = [Counter(re.sub(r"\d", "0", text)) for text in texts]
    most: Counter[str] = Counter()
    for count in counts:
        most |= count
    return ["".join(sorted((most - count).elements())) for count in counts]
