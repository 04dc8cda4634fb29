"""The one Table that every format renders, and the Style in which its cells are written."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from regformula.caching import cached
from regformula.errors import Error

_USUAL_STARS = (0.1, 0.05, 0.01)
# From this size, a number in a fixed format is a wall of digits.
_TOO_LONG = 1e10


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


@dataclass(frozen=True)
class Style:
    """The user's choices for a table."""

    alpha: float
    float_format: str | Callable[[float], str] | None
    stars: bool | Sequence[float]
    title: str | None
    labels: Mapping[str, str]

    def label(self, name: str) -> str:
        """Return the name to show."""
        return str(self.labels.get(name, name))

    def plain(self, value: float, default: str = "%.4f") -> str:
        """Return a number in the chosen format."""
        pattern = self.float_format or default
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "+inf" if value > 0 else "-inf"
        try:
            if callable(pattern):
                return str(pattern(value))
            return str(pattern.format(value) if "{" in pattern else pattern % value).strip()
        except (TypeError, ValueError):
            raise Error(f'float_format={pattern!r} formats no number. Try "%.3f".') from None

    def number(self, value: float, default: str = "%.4f") -> str:
        """Return `plain`, but with an exponent if that would show zero or a wall of digits."""
        text = self.plain(value, default)
        is_zeroed = value != 0 and not text.strip("-+0.,")
        is_long = _TOO_LONG <= abs(value) < math.inf and "e" not in text
        return f"{value:.3e}" if is_zeroed or is_long else text

    @cached
    def star_levels(self) -> list[float]:
        """The p-values below which an estimate gets one star, two stars, and so on."""
        if not self.stars or self.stars is True:
            return list(_USUAL_STARS) if self.stars else []
        levels = list(self.stars) if isinstance(self.stars, list | tuple) else [self.stars]
        found = {float(p) for p in levels if isinstance(p, numbers.Real) and 0 < float(p) < 1}
        if len(found) < len(levels):
            raise Error(
                "stars= takes True, False or distinct levels between 0 and 1, as in [0.05, 0.01], "
                f"not {self.stars!r}."
            )
        return sorted(found, reverse=True)

    def mark(self, p_value: float) -> str:
        """Return the stars for a p-value, if they are wanted."""
        return "".join("*" for level in self.star_levels if p_value < level)

    @property
    def stars_note(self) -> str:
        """The sentence that explains the stars."""
        parts = [f"{'*' * n} p < {level:g}" for n, level in enumerate(self.star_levels, start=1)]
        return ", ".join(parts) + "."


def statistic(value: float, pattern: str) -> str:
    """Return a measure of fit in statsmodels' format for it."""
    if pattern == "%d" and value % 1:
        pattern = "%.2f"
    return (pattern % value).strip() if math.isfinite(value) else str(value).replace("nan", "NaN")
