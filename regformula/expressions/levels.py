"""Which levels a factor has, in which order, and how to find them again in other rows.

Text is first checked for numbers and dates in disguise, which dummies would silently misread.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.codes import crossed_codes
from regformula.data.values import Array, Factor, as_stored, common_order, label_array
from regformula.errors import DataError, listing
from regformula.formula.tokens import quote

# Below this many levels, a dict finds them sooner than a pandas Index is built.
_FEW_LEVELS = 200

_DIGITS = r"[-+]?(?:\d[\d,.' ]*|[.,]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(_DIGITS)
# As accountants write them: $1.50, -$1.50, (1.50), 1.50- and USD 1.50.
_CURRENCY = r"(?:[$€£¥₹]|[A-Z]{1,2}\$|USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR)"
_AMOUNT = re.compile(
    rf"[-+]?\s*{_CURRENCY}\s*{_DIGITS}|\(\s*{_CURRENCY}?\s*{_DIGITS}\)|{_CURRENCY}?{_DIGITS}-"
)
# A bound such as <5, or a number with a unit such as 5 kg or 5 m2.
_MEASURE = re.compile(rf"[<>]\s*{_DIGITS}|{_DIGITS}\s*[^\d\s+.,-][^\d\s]{{0,7}}\d?")
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{1,4}}[-/.]\d\d?[-/.]|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{1,4}}(?:[ T].*)?"
)
# How each of those begins, which spares most labels the other patterns.
_MAY_BE_NUMBER = re.compile(rf"[-+.,(<>\d]|{_CURRENCY}|{_MONTH}")
_HAS_DIGIT = re.compile(r"\d")
_GAP_MARKS = frozenset(
    ["", *"? . - -- na <na> n/a #n/a nan null missing #div/0! #value! #num! #ref! #null!".split()]
)
# More distinct numbers than this are measurements rather than labels.
_FEW = 10
# How many of a column's levels are judged.
_JUDGED = 200
# The share of them that makes the column numbers.
_MOSTLY_NUMBERS = 0.7
# The share that makes it dates.
_MOSTLY_DATES = 0.8


@dataclass(frozen=True)
class SeenLevels:
    """The levels that occur in some rows. These merge across chunks."""

    used: Array
    rows: int
    like: Factor

    @classmethod
    def of(cls, factor: Factor) -> SeenLevels:
        """Return the levels that a factor's rows use."""
        # The last slot takes the code -1.
        occurs = np.zeros(len(factor.levels) + 1, dtype=bool)
        occurs[factor.codes] = True
        return cls(factor.levels[occurs[:-1]], len(factor), factor.with_codes(np.empty(0)))

    def __add__(self, other: SeenLevels) -> SeenLevels:
        if not len(self.used) or not len(other.used):
            return self if len(self.used) else other
        like = common_order([self.like, other.like])
        used = pd.unique(np.concatenate([self.used, other.used]))
        return SeenLevels(used, self.rows + other.rows, like)

    def in_order(self) -> Array:
        """Return the levels with the reference first."""
        like, levels = self.like, self.used
        if like.kind in ("category", "logical"):
            if len(levels) == len(like.levels):
                levels = like.levels
            else:
                levels = like.levels[pd.Index(levels).get_indexer(like.levels) >= 0]
        else:
            try:
                levels = np.sort(levels)
            except TypeError:
                levels = label_array(sorted(levels, key=lambda v: (isinstance(v, str), str(v))))
        if like.reference is None:
            return levels
        first = find_level(levels, like.reference)
        return levels[[first, *(i for i in range(len(levels)) if i != first)]]

    def lookalikes(self) -> list[str]:
        """Return two labels that differ only in case, spacing or encoding, if there are any."""
        first: dict[str, str] = {}
        for text in self.used.tolist() if self.like.kind == "text" else ():
            if isinstance(text, str):
                key = unicodedata.normalize("NFKC", text).strip().rstrip(".")
                # Short codes such as "A" and "a" differ on purpose.
                twin = first.setdefault(key.casefold() if len(key) > 2 else key, text)
                if twin != text:
                    return [twin, text]
        return []

    def check_not_numbers(self, name: str) -> None:
        """Raise if text holds measurements or dates, which dummies would silently misread."""
        if self.like.kind == "text":
            _check_are_labels(self.used, self.rows, name)


def find_level(levels: Array, wanted: Any) -> int:
    """Return the position of a level. As in R, "4" also finds the number 4."""
    known = levels.tolist()
    if wanted in known:
        return int(known.index(wanted))
    # The levels of a float32 column have been widened by now.
    if (narrow := stored_label(wanted, np.empty(0, np.float32))) in known:
        return int(known.index(narrow))
    if plain_text(wanted) in (texts := [plain_text(level) for level in known]):
        return texts.index(plain_text(wanted))
    raise DataError(f"{wanted!r} is not among the levels in the fitted rows: {listing(known)}")


def stored_label(label: Any, levels: Array) -> Any:
    """Return a typed label in the precision of some levels, so that 0.1 finds its float32."""
    return float(as_stored(label, levels)) if isinstance(label, float) else label


def plain_text(level: Any) -> str:
    """Return a level as R prints it, so that 4.0 is "4"."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def positions_in(levels: Array, factor: Factor) -> Array:
    """Return, for each of a factor's own levels, its position in ``levels`` or -1."""
    if len(levels) + len(factor.levels) < _FEW_LEVELS:
        position = {level: i for i, level in enumerate(levels.tolist())}
        return np.array([position.get(v, -1) for v in factor.levels.tolist()], dtype=np.intp)
    if levels.dtype == factor.levels.dtype != object and np.array_equal(levels, factor.levels):
        return np.arange(len(levels))
    return np.asarray(pd.Index(levels, tupleize_cols=False).get_indexer(factor.levels))


def recode(factor: Factor, levels: Array) -> Array:
    """Return a factor's rows as positions in ``levels``; -1 if missing or not there."""
    positions = positions_in(levels, factor)
    if (positions == np.arange(len(positions))).all():
        return factor.codes
    lookup = np.full(len(positions) + 1, -1, np.min_scalar_type(-len(levels) - 1))
    lookup[:-1] = positions
    return lookup.take(factor.codes)


def groups_of(factors: Sequence[Factor]) -> tuple[Array, list[Array]]:
    """Return each row's combination of levels, or -1, and each factor's level in each of those."""
    levels = [SeenLevels.of(factor).in_order() for factor in factors]
    cells, combinations = crossed_codes(list(map(recode, factors, levels)), list(map(len, levels)))
    return cells, [known[codes] for known, codes in zip(levels, combinations, strict=True)]


def check_known(factor: Factor, codes: Array, levels: Array) -> None:
    """Raise if a row has a label that `recode` did not find."""
    strangers = factor.codes[(codes < 0) & (factor.codes >= 0)]
    if len(strangers):
        raise DataError(
            f"the level {listing(factor.levels[np.unique(strangers)].tolist(), 4)} is not among "
            f"the known levels: {listing(levels.tolist(), 12)}"
        )


def _check_are_labels(levels: Array, rows: int, name: str) -> None:
    """Raise if the distinct texts of a column are measurements or dates.

    ``rows`` is the column's length.
    """
    shown = [str(level) for level in levels[:_JUDGED]]
    if not _HAS_DIGIT.search("".join(shown)):
        return
    texts = [_in_ascii_digits(text) for text in shown]
    filled = [text for text in texts if text.lower() not in _GAP_MARKS]
    if filled and not any(map(_MAY_BE_NUMBER.match, filled)):
        return
    plain = [text for text in filled if _NUMBER.fullmatch(text)]
    amounts = [text for text in filled if _AMOUNT.fullmatch(text)]
    measures = [text for text in filled if _MEASURE.fullmatch(text)]
    dates = [text for text in filled if _DATE.fullmatch(text)]

    is_many = len(filled) > _FEW or len(filled) > max(4, rows / 2)
    has_fraction = any("." in text or "," in text for text in (*plain, *amounts))
    has_gap_mark = len(filled) < len(texts) and len(plain) == len(filled) > 1
    enough = _MOSTLY_NUMBERS * len(filled)
    are_numbers = len(plain) + len(amounts) >= enough and (has_fraction or has_gap_mark)
    are_measures = len(plain) + len(amounts) + len(measures) >= enough and is_many

    examples = shown[:3]
    if len(dates) >= _MOSTLY_DATES * len(filled) and is_many:
        what, way_out = "dates", "pd.to_datetime"
    elif are_numbers or are_measures:
        what, way_out = "numbers", "pd.to_numeric"
        # These are what a plain conversion would trip over.
        examples += [str(v) for v in levels[:5000] if not _NUMBER.fullmatch(str(v).strip())][:2]
        if measures or amounts:
            way_out += ", after removing the units"
        elif any("," in text for text in plain):
            way_out += ", minding the decimal commas or thousands separators"
    else:
        return
    raise DataError(
        f"it holds {what} stored as text, such as {listing(dict.fromkeys(examples))}. "
        f"Convert it with {way_out}, or write C({quote(name)}) if these are labels"
    )


def _in_ascii_digits(text: str) -> str:
    """Replace full-width digits, no-break spaces and the minus sign by their ASCII forms."""
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
