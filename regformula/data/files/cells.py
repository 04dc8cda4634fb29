"""What the text in a column's cells means: numbers, booleans, dates or labels.

A column is read in the format that fits all of its cells. Each block of rows rules some formats
out. If that changes the choice, the file is read again, so one choice holds for every row.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from regformula.data.reader import TEXT, Use
from regformula.data.values import (
    Array,
    Factor,
    Value,
    as_float,
    composed,
    label_array,
    logical,
    take,
)
from regformula.errors import DataError, listing

MISSING = ("", "NA", "<NA>", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
# A number with no thousands separators.
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# A number or a date, in whatever format.
FIGURES = re.compile(r"[-+]?[.,]?\d[-+\d.,/:' eET]*")

# The formats are these, TEXT, and patterns of dates such as "%d/%m/%Y".
POINT, COMMA, BOOLEANS = "decimal point", "decimal comma", "booleans"
NO_ZONE, ONE_ZONE, ZONES = _ISO_FORMATS = ["ISO 8601", "ISO 8601, one zone", "ISO 8601, zones"]

# What separates thousands beside either decimal mark: apostrophes and spaces.
_GROUPING = "'’ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_NUMBERS = {
    form: re.compile(
        rf"[-+]?(((\d+|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+|[1-9]\d?({other}\d\d)+{other}"
        rf"\d{{3}})({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|inf|infinity)",
        re.ASCII | re.IGNORECASE,
    )
    for form, mark, other in [(POINT, r"\.", ","), (COMMA, ",", r"\.")]
}
# The minus sign, and the full-width forms of East Asian keyboards.
_IN_ASCII = str.maketrans("−＋－，．０１２３４５６７８９", "-+-,.0123456789")
_AS_IN_PYTHON = {
    POINT: str.maketrans("", "", f",{_GROUPING}"),
    COMMA: str.maketrans(",", ".", f".{_GROUPING}"),
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(?P<zone>Z|[-+][\d:]+)?)?")
_DAYS = [
    *(mark.join(order) for mark in "/.-" for order in (["%d", "%m", "%Y"], ["%m", "%d", "%Y"])),
    *["%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d-%b-%y"],
    *["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d%b%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"],
]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
# pandas takes the year "55" for 2055. Past this year, the century before is as likely.
_LAST_SHORT_YEAR = 2039
# A block with more distinct numbers than this in a column shows that they are not labels.
_MANY = 10_000


def _punctuation(text: str) -> str:
    return re.sub(r"[%\w]", "", text)


_DATES = {day + time: _punctuation(day + time) for day, time in itertools.product(_DAYS, _TIMES)}


def tidied(cells: pd.Series, missing: Sequence[str] = MISSING) -> Factor:
    """Return cells as text with no spaces around it, and with the marks for a gap as missing."""
    codes, levels = cells.array.factorize()
    stripped = [str(level).strip() for level in levels.tolist()]
    text = Factor(codes, np.asarray(levels, dtype=object), "text")
    return composed(text.renamed([None if level in missing else level for level in stripped]))


def _formats_like(cell: str) -> list[str]:
    """Return the formats that are worth trying on a column, given one of its cells."""
    if _ISO_DATE.fullmatch(cell):
        return _ISO_FORMATS
    if any(number.fullmatch(cell.translate(_IN_ASCII)) for number in _NUMBERS.values()):
        return [POINT, COMMA]
    if not re.search(r"\d", cell):
        return [BOOLEANS]
    punctuation = _punctuation(cell)
    return [form for form in _DATES if _DATES[form] == punctuation]


def _parsed(cells: list[str], form: str) -> Value | None:
    """Return the cells' values and then a missing one, or None if a cell is not in the format."""
    if form in _NUMBERS:
        cells = [cell if cell.isascii() else cell.translate(_IN_ASCII) for cell in cells]
        if not all(map(_NUMBERS[form].fullmatch, cells)):
            return None
        return np.array([*(cell.translate(_AS_IN_PYTHON[form]) for cell in cells), "nan"], float)
    if form == BOOLEANS:
        words = np.array([*map(str.lower, cells), ""])
        return logical(words == "true", words == "") if {*words} <= {"true", "false", ""} else None
    if form in _ISO_FORMATS:
        zones = {match["zone"] if match else "?" for match in map(_ISO_DATE.fullmatch, cells)}
        fits = zones == {None} if form == NO_ZONE else None not in zones
        if "?" in zones or not fits or (form == ONE_ZONE and len(zones) > 1):
            return None
    pattern = form if form in _DATES else "ISO8601"
    dates = pd.to_datetime(
        pd.Series([*cells, None]), format=pattern, errors="coerce", utc=form == ZONES
    )
    if dates.iloc[:-1].hasnans or ("%y" in form and dates.dt.year.max() > _LAST_SHORT_YEAR):
        return None
    return dates


class FormatChanged(DataError):
    """Later rows showed that a column was read in the wrong format."""


class Formats:
    """The formats that fit the cells so far, for each column in use.

    Parameters
    ----------
    label : str
        What messages call the files.
    given : mapping
        For some columns, TEXT, or the format to take if several fit.
    points_are_decimal : bool
        Whether 1.234 is a fraction unless some cell says otherwise, as it is between commas.
    """

    def __init__(self, label: str, given: Mapping[str, str], points_are_decimal: bool) -> None:
        self._label, self._given, self._points_are_decimal = label, given, points_are_decimal
        self._fitting: dict[str, list[str]] = {k: [] for k in given if given[k] == TEXT}
        # The decimal mark, if the columns that show one agree on it.
        self._mark: str | None = None
        # For a column that no format fits, some cells that are not figures.
        self._odd: dict[str, list[str]] = {}
        self.start_reading()

    def start_reading(self) -> None:
        """Forget how the rows were read, but not which formats they ruled out."""
        self._taken: dict[str, str] = {}
        # For a column and a format not taken, a cell that the format would read otherwise.
        self._doubts: dict[tuple[str, str], str] = {}

    def for_next_reading(self, given: Mapping[str, str]) -> Formats:
        """Return new formats, for which the columns so far still show the decimal mark."""
        new = Formats(self._label, given, self._points_are_decimal)
        shown = {k: forms for k, forms in self._fitting.items() if forms in ([POINT], [COMMA])}
        new._fitting, new._mark = shown | new._fitting, self._mark
        return new

    @property
    def decimal(self) -> str:
        """The format of numbers in which pandas should try a block."""
        return self._mark or POINT

    def may_be_numbers(self, name: str) -> bool:
        """Return whether all cells of a column so far are numbers."""
        return name not in self._fitting or self._best(name) in _NUMBERS

    def has_decimal_points(self, name: str) -> bool:
        """Return whether a column's cells so far are numbers, and some have shown that mark."""
        return self._fitting.get(name) == [POINT]

    def narrow(self, name: str, cells: list[str]) -> dict[str, Value]:
        """Rule out the formats that some cell is not in. Return the values in the others."""
        before = self._fitting[name] if name in self._fitting else _formats_like(cells[0])
        values = {form: value for form in before if (value := _parsed(cells, form)) is not None}
        self._fitting[name] = list(values)
        if len(values) < len(before):
            marks = [mark for mark in _NUMBERS if [mark] in self._fitting.values()]
            self._mark = marks[0] if len(marks) == 1 else None
        if before and not values:
            self._odd[name] = [cell for cell in cells if not FIGURES.fullmatch(cell)][:3]
        return values

    def accepts(self, name: str, numbers: Array, form: str) -> bool:
        """Return whether the numbers that pandas read in a format stand, whatever their text."""
        if np.isnan(numbers[0]) and np.isnan(numbers).all():
            return True
        fitting = self._fitting.setdefault(name, [POINT, COMMA])
        if numbers.dtype.kind == "f":
            is_settled = len(fitting) == 1 or self._mark or self._points_are_decimal
            if not is_settled or self._best(name) != form:
                return False
        return self._take(name) in _NUMBERS

    def convert(self, name: str, text: Factor) -> Value:
        """Return the values of a column's next rows."""
        cells = text.levels.tolist()
        if not cells:
            return np.full(len(text), np.nan)
        values = self.narrow(name, cells)
        # As text, measurements would fill the memory with levels, only to be refused then.
        if name in self._odd and sum(1 for cell in cells if FIGURES.fullmatch(cell)) > _MANY:
            odd = listing(self._odd[name]) or "some in another format"
            raise DataError(
                f"In {self._label}, {name!r} holds numbers or dates, but also {odd}. Correct those "
                f"cells or empty them, or write C({name}) if these are labels."
            )
        form = self._take(name)
        for rival in values.keys() - {form}:
            differs = as_float(values[rival])[:-1] != as_float(values[form])[:-1]
            if differs.any():
                self._doubts.setdefault((name, rival), cells[differs.argmax()])
        return text if form == TEXT else take(values[form], text.codes)

    def finish(self) -> dict[str, str]:
        """Return the format of each column that was read. Raise if one has two readings."""
        for name in self._taken:
            is_odd = self._take(name) == COMMA and [POINT] in self._fitting.values()
            if is_odd and self._points_are_decimal:
                raise DataError(
                    f"In {self._label}, {name!r} has decimal commas or lists, beside columns with "
                    f"decimal points. Use one decimal mark, or write C({name}) if these are labels."
                )
        for (name, rival), cell in self._doubts.items():
            form = self._taken[name]
            has_mark = self._mark or (self._points_are_decimal and "." in cell)
            is_decided = self._given.get(name) == form or (form in _NUMBERS and has_mark)
            if rival in self._fitting[name] and not is_decided:
                raise _two_readings(self._label, name, cell, [form, rival])
        return self._taken

    def whole(self, name: str, text: Factor, use: Use) -> Value:
        """Return the values of a column that is given all at once."""
        given = {name: self._given.get(name, self._mark or "")}
        alone = Formats(self._label, given, self._points_are_decimal)
        if Use.VALUES not in use and given[name] != TEXT:
            # Between commas, a label such as "1,3" is more likely a list than a number.
            has_commas = self._mark == COMMA or not (self._mark or self._points_are_decimal)
            alone._fitting[name] = [BOOLEANS, POINT, COMMA] if has_commas else [BOOLEANS, POINT]
        value = alone.convert(name, text)
        if Use.VALUES in use:
            alone.finish()
        return value

    def _best(self, name: str) -> str:
        fitting = self._fitting[name]
        preferred = [form for form in (self._mark, self._given.get(name)) if form in fitting]
        return next(iter(preferred or fitting), None) or TEXT

    def _take(self, name: str) -> str:
        """Return the format to read a column in, and raise if earlier rows had another."""
        if self._taken.setdefault(name, self._best(name)) != self._best(name):
            raise FormatChanged
        return self._taken[name]


def dates_or_text(label: str, name: str, text: Factor) -> Value:
    """Return text as dates if all of it is dates in one format, and otherwise as it is."""
    if not len(text.levels) or {POINT, BOOLEANS} & set(_formats_like(str(text.levels[0]))):
        return text
    return Formats(label, {}, points_are_decimal=False).whole(name, text, Use.VALUES)


def _two_readings(label: str, name: str, cell: str, forms: Sequence[str]) -> DataError:
    values = [_parsed([cell], form)[0] for form in forms]  # type: ignore[index]
    if forms[0] in _NUMBERS:
        shown = [f"{value:.15g} (with a {form})" for value, form in zip(values, forms, strict=True)]
        way_out = "Read the file with pd.read_csv, giving decimal= and thousands="
    else:
        shown = [f"{value.day} {value:%B %Y}" for value in values]
        way_out = "Write the dates as in 2024-01-31, or convert them with pd.to_datetime(format=)"
    return DataError(
        f"In {label}, {name!r} has two readings: {cell!r} may be {shown[0]} or {shown[1]}, and no "
        f"other cell tells which. {way_out}, or write C({name}) if these are labels."
    )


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

    def lookup(self, formats: Formats) -> Value:
        """Return what each code stands for, followed by a missing entry for the code -1."""
        texts = list(self._codes)
        text = Factor(np.append(np.arange(len(texts)), -1), label_array(texts), "text")
        value = formats.whole(self._name, text, self._use)
        if not texts or not isinstance(value, np.ndarray):
            merges = isinstance(value, Factor) and len(set(value.codes)) < len(value)
            return text if merges and Use.VALUES not in self._use else value
        if all(re.fullmatch(r"[-+]?\d{1,18}", cell) for cell in texts):
            value = np.ma.array([*map(int, texts), 0], mask=text.codes < 0)
        in_order = sorted(zip(value[:-1].tolist(), texts, strict=True))
        twins = [(a, b) for (x, a), (y, b) in itertools.pairwise(in_order) if x == y]
        if Use.VALUES in self._use:
            if twins:
                raise DataError(
                    f"{self._name!r} is used both as numbers and as labels, but its labels "
                    f"{twins[0][0]!r} and {twins[0][1]!r} are one number. Use it in one way."
                )
            return value
        if not twins and all(NUMBER.fullmatch(t) and not re.match(r"0\d", t) for t in texts):
            return value
        levels = label_array([cell for _, cell in in_order])
        return Factor(text.spread(pd.Index(levels).get_indexer(texts), -1), levels, "category")
