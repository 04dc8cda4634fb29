"""Tell numbers and dates that are stored as text from labels, since dummies would misread them."""

from __future__ import annotations

import re
import unicodedata

from regformula.data.values import Array
from regformula.errors import DataError, listing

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
_HAS_DIGIT = re.compile(r"\d")
_GAP_MARKS = frozenset(
    ["", *"? . - -- na <na> n/a #n/a nan null missing #div/0! #value! #num! #ref! #null!".split()]
)
# More distinct numbers than this are measurements rather than labels.
_FEW = 10
# How many levels are judged, and the shares of them that make a column numbers or dates.
_JUDGED, _MOSTLY_NUMBERS, _MOSTLY_DATES = 200, 0.7, 0.8


def check_are_labels(levels: Array, rows: int, code: str) -> None:
    """Raise if the distinct texts of a column are measurements or dates.

    ``rows`` is the column's length, and ``code`` is how a formula writes it.
    """
    shown = [str(level) for level in levels[:_JUDGED]]
    if not _HAS_DIGIT.search("".join(shown)):
        return
    texts = [_in_ascii_digits(text) for text in shown]
    filled = [text for text in texts if text.lower() not in _GAP_MARKS]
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
        f"Convert it with {way_out}, or write C({code}) if these are labels"
    )


def _in_ascii_digits(text: str) -> str:
    """Replace full-width digits, no-break spaces and the minus sign by their ASCII forms."""
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
