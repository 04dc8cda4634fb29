"""The one Table type that every format renders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of text.

    Attributes
    ----------
    align : str
        For each column "l", "r", or "d" to line up numbers on their decimal points.
    header : list of str, optional
        With a header, the first column labels the rows.
    values : array_like, optional
        The numbers behind the other columns, for `frame`.
    breaks : tuple of int
        The rows that have a rule above them.
    """

    rows: Sequence[Sequence[str]]
    align: str
    header: Sequence[str] | None = None
    values: Any = None
    breaks: tuple[int, ...] = ()

    @classmethod
    def of_pairs(
        cls, pairs: Sequence[tuple[str, str]], align: str, left: int | None = None
    ) -> Table:
        """Return labelled values in two columns, the first of them ``left`` long."""
        left = -(-len(pairs) // 2) if left is None else left
        cells = [(label if label == "Cond. No." else f"{label}:", value) for label, value in pairs]
        height = max(left, len(cells) - left)
        sides = [
            [*side, *[("", "")] * (height - len(side))] for side in (cells[:left], cells[left:])
        ]
        return cls([[*first, *second] for first, second in zip(*sides, strict=True)], align * 2)

    def frame(self) -> pd.DataFrame:
        """Return the table as a DataFrame: of numbers if it has them, else of its text."""
        if self.header is None:
            return pd.DataFrame(self.rows)
        values = [row[1:] for row in self.rows] if self.values is None else self.values
        columns = self.header[1 : 1 + len(values[0])] if len(values) else self.header[1:]
        return pd.DataFrame(values, [row[0] for row in self.rows], list(columns), copy=True)
