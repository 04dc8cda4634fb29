"""What the text in a column's cells means: numbers, booleans, dates or labels."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pandas as pd

from regformula.data.reader import Use
from regformula.data.values import Array, Factor, Value, composed, label_array, logical, take
from regformula.errors import DataError

MISSING = ("", "NA", "<NA>", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(?P<zone>Z|[-+][\d:]+)?)?")
_LEADING_ZERO = re.compile(r"0\d")
_WHOLE = re.compile(r"[-+]?\d{1,18}")
# A fraction whose mark cannot be a thousands separator: 12,5 or 0,125, but not 1,234.
_FRACTION = re.compile(r"[-+]?(?![1-9]\d{0,2}[.,]\d{3}$)\d*([.,])\d+([eE][-+]?\d+)?")
_ENOUGH_FRACTIONS = 50


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that most of some cells show to be decimal, if they show any."""
    fractions = filter(None, map(_FRACTION.fullmatch, cells))
    marks = [fraction[1] for fraction in itertools.islice(fractions, _ENOUGH_FRACTIONS)]
    return max(".,", key=marks.count) if marks else None


def tidied(text: Factor) -> Factor:
    """Return text with no spaces around it, and with the marks for a gap as missing."""
    stripped = [str(level).strip() for level in text.levels.tolist()]
    return composed(text.renamed([None if level in MISSING else level for level in stripped]))


def interpreted(text: Factor, decimal: str) -> Value:
    """Return tidied text as numbers, booleans or dates, if all of it is one of these."""
    numbers = as_numbers(text.levels, decimal)
    if not np.isnan(numbers).any():
        return text.spread(numbers, np.nan)
    words = [level.lower() for level in text.levels.tolist()]
    if set(words) <= {"true", "false"}:
        return logical(text.spread(np.array(words) == "true", False), text.codes < 0)
    dates = as_dates(text)
    return text if dates is None else dates


def as_numbers(texts: Array, decimal: str) -> Array:
    """Return the number that each text is, or NaN."""
    cells = pd.Series(texts, dtype=object)
    if decimal == "," and len(cells):
        # Beside decimal commas, a point may separate thousands, so it must not pass as decimal.
        cells = cells.str.replace(".", "?").str.replace(",", ".")
    return np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)


def as_dates(text: Factor) -> pd.Series | None:
    """Return text as dates, if all of it is in ISO 8601, the one form that is not ambiguous."""
    zones = set()
    for level in text.levels.tolist():
        match = _ISO_DATE.fullmatch(str(level))
        if match is None:
            return None
        zones.add(match["zone"])
    if not zones or (None in zones and len(zones) > 1):
        return None
    levels = pd.Series([*text.levels, None])
    dates = pd.to_datetime(levels, format="ISO8601", errors="coerce", utc=len(zones) > 1)
    return None if dates.iloc[:-1].hasnans else take(dates, text.codes)


class LabelColumn:
    """A column that is used as labels, whose meaning is settled only once all of it is read.

    Distinct texts are always distinct labels. They become numbers only if nothing is lost by it,
    so that ``C(year)`` has the same levels as from a DataFrame.
    """

    def __init__(self, name: str, use: Use) -> None:
        self._name, self._use = name, use
        self._codes: dict[str, int] = {}

    def encode(self, text: Factor) -> Array:
        """Return the code of each row's text, or -1 where it is missing."""
        known = self._codes
        codes = [known.setdefault(level, len(known)) for level in text.levels.tolist()]
        return text.spread(np.array(codes, dtype=np.int32), np.int32(-1))

    def lookup(self, decimal: str) -> Value:
        """Return what each code stands for, followed by a missing entry for the code -1."""
        texts = list(self._codes)
        text = Factor(np.append(np.arange(len(texts)), -1), label_array(texts), "text")
        value = interpreted(text, decimal)
        if value is text or not texts:
            return value
        if not isinstance(value, np.ndarray):
            is_lossless = isinstance(value, Factor) and len(set(value.codes)) == len(value)
            return (
                value if is_lossless or Use.VALUES in self._use else _ordered(text, sorted(texts))
            )
        if all(map(_WHOLE.fullmatch, texts)):
            value = np.ma.array([*map(int, texts), 0], mask=text.codes < 0)
        twins = self._first_twins(texts, value[:-1].tolist())
        if Use.VALUES in self._use:
            if twins:
                raise DataError(
                    f"{self._name!r} is used both as numbers and as labels, but its labels "
                    f"{twins[0]!r} and {twins[1]!r} are one number. Use it in one way."
                )
            return value
        if twins or any(map(_LEADING_ZERO.match, texts)):
            return _ordered(text, sorted(texts, key=lambda t: (Decimal(t.replace(",", ".")), t)))
        return value

    @staticmethod
    def _first_twins(texts: list[str], numbers: list[float]) -> tuple[str, str] | None:
        first_text: dict[float, str] = {}
        for text, number in zip(texts, numbers, strict=True):
            if first_text.setdefault(number, text) != text:
                return first_text[number], text
        return None


def _ordered(text: Factor, levels: list[str]) -> Factor:
    positions = pd.Index(levels).get_indexer(text.levels)
    return Factor(text.spread(positions, -1), label_array(levels), "category")
