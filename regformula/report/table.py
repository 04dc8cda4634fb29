"""The one Table that every format renders, and the Style in which its cells are written."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from regformula.caching import cached
from regformula.errors import Error

# What a label starts with if its row belongs under the heading above it.
INDENT = "  "
_USUAL_STARS = (0.1, 0.05, 0.01)
# From this size, a number in a fixed format is a wall of digits.
_TOO_LONG = 1e10
# A small number gets up to so many decimals, and past that an exponent.
_MOST_DECIMALS = 7
# Fewer decimals would not tell a p-value of 0.046 from one of 0.054.
_LEAST_P_DECIMALS = 3


class LaTeX(str):
    r"""A label, heading or note that ``as_latex`` leaves unescaped. Other formats show it as typed.

    Examples
    --------
    >>> import regformula as rf
    >>> labels = {"lwage": rf.LaTeX(r"$\log w$")}
    """


def marked_as_latex(given: object) -> list[str]:
    """Return the texts marked as `LaTeX` in some nested lists and dicts."""
    if isinstance(given, Mapping):
        given = list(given.items())
    if isinstance(given, list | tuple):
        return [text for item in given for text in marked_as_latex(item)]
    return [given] if isinstance(given, LaTeX) and given else []


class Span(NamedTuple):
    """A heading over the columns from ``start`` up to ``stop``."""

    text: str
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of text.

    Attributes
    ----------
    align : str
        For each column "l", "c", "r", or "d" to line up numbers on their decimal points.
    header : list of str, optional
        With a header, the first column labels the rows.
    values : array_like, optional
        The numbers behind the other columns, for `frame`.
    breaks : tuple of int
        The rows that have a rule above them.
    spans : list of list of Span
        The rows of headings above the header, from the top.
    """

    rows: Sequence[Sequence[str]]
    align: str
    header: Sequence[str] | None = None
    values: Any = None
    breaks: tuple[int, ...] = ()
    spans: Sequence[Sequence[Span]] = ()

    @property
    def ruled(self) -> list[int]:
        """The lines that have a rule above them, where any header is line 0."""
        return list(self.breaks) if self.header is None else [i + 1 for i in (0, *self.breaks)]

    def flattened(self) -> Table:
        """Return the table with its spanning headings in its header, as in "Men: (1)"."""
        if self.header is None or not self.spans:
            return self
        header = list(self.header)
        for spans in reversed(self.spans):
            for text, start, stop in spans:
                header[start:stop] = [f"{text}: {cell}" for cell in header[start:stop]]
        return replace(self, header=header, spans=())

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

    @classmethod
    def of_blocks(
        cls, blocks: Sequence[Sequence[tuple[str, list[str]]]], align: str, header: Sequence[str]
    ) -> Table:
        """Return blocks of labelled lines as one table, with a rule between them."""
        rows: list[list[str]] = []
        breaks = []
        for lines in blocks:
            if rows and lines:
                breaks.append(len(rows))
            rows += [[label, *cells] for label, cells in lines]
        return cls(rows, align, header, breaks=tuple(breaks))

    def frame(self) -> pd.DataFrame:
        """Return the table as a DataFrame: of numbers if it has them, else of its text."""
        if self.header is None:
            return pd.DataFrame(self.rows)
        if self.spans:
            return self.flattened().frame()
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

    def cell(self, value: object) -> str:
        """Write a float as a `number`, and anything else as it is. None is left blank."""
        if isinstance(value, float):
            return self.number(value)
        return "" if value is None else str(value)

    def alike(self, values: Sequence[float], precision: float) -> list[str]:
        """Return an estimate with its standard error or interval, all with the same decimals.

        If the format would show one as zero, or the ends of the interval as equal, they get enough
        decimals for two digits of ``precision``. The ends come last.
        """
        texts = [self.number(value) for value in values]
        plain = [self.plain(value) for value in values]
        ends_merge = len(values) > 2 and plain[-2] == plain[-1]
        is_blurred = texts != plain or ends_merge
        if not is_blurred or not 0 < precision < math.inf or max(map(abs, values)) >= _TOO_LONG:
            return texts
        decimals = max(1 - math.floor(math.log10(precision)), self._decimals)
        if decimals > _MOST_DECIMALS:
            return texts if abs(values[0]) >= 1 else [f"{value:.3e}" for value in values]
        return [f"{value:.{decimals}f}" for value in values]

    def p_value(self, p: float) -> str:
        """Return a p-value with the format's decimals but at least three, or "<0.001"."""
        if math.isnan(p):
            return "NaN"
        decimals = max(self._decimals, _LEAST_P_DECIMALS)
        least = 10.0**-decimals
        return f"<{least:.{decimals}f}" if p < least else f"{p:.{decimals}f}"

    @cached
    def _decimals(self) -> int:
        """The number of decimals that the format gives."""
        found = re.search(r"\.(\d+)", self.plain(1 / 3))
        return len(found[1]) if found else 0

    @property
    def raw(self) -> list[str]:
        """The title and labels that are marked as `LaTeX`."""
        return marked_as_latex([self.title, self.labels])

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


def confidence(alpha: float) -> str:
    """Return "95%" for 0.05."""
    return f"{100 * (1 - alpha):g}%"
