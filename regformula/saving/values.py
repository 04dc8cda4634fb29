"""How the values of Python, NumPy and pandas are saved: each as a tuple of simpler ones."""

from __future__ import annotations

import datetime
import decimal
import re
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.values import Array, decoded, label_array
from regformula.errors import Error
from regformula.formula.parser import parse_expression
from regformula.formula.terms import Variable
from regformula.numerics.links import Link, link_of

# The text of a dateutil zone has the path of its file, which ends with the zone's name.
_ZONE_FILE = re.compile(r"tzfile\('(?:.*/zoneinfo/)?([^/].*)'\)")


class Conversion(NamedTuple):
    """A type, the parts of one of its values, and the function that makes a value from those."""

    kind: type
    parts: Callable[[Any], tuple[Any, ...]]
    make: Callable[..., Any]


def _range(start: int, stop: int, step: int = 1) -> range:
    numbers = range(start, stop, step)
    if len(numbers) > limits.SAVED_VALUES:
        raise ValueError("a range is too long")
    return numbers


def _range_parts(numbers: range) -> tuple[int, ...]:
    ends = (numbers.start, numbers.stop)
    return ends if numbers.step == 1 else (*ends, numbers.step)


def _zone(zone: datetime.tzinfo | None) -> str | datetime.timedelta | None:
    """Return a time zone's offset if that is fixed, and otherwise its name."""
    if zone is None:
        return None
    if (offset := zone.utcoffset(None)) is not None:
        return offset
    name = match[1] if (match := _ZONE_FILE.fullmatch(str(zone))) else str(zone)
    if "(" in name:
        raise Error(
            f"This fit cannot be saved: the time zone {name} has no name that another machine "
            'would know. Give the column one first, as in dt.tz_convert("Europe/Paris").'
        )
    return name


def _in_zone(times: Any, zone: str | datetime.timedelta | None) -> Any:
    if zone is None:
        return times
    # pandas would read "dateutil/" and a path as a file to open.
    if isinstance(zone, str) and zone.startswith("dateutil/"):
        raise ValueError("a time zone is unknown")
    known = zone if isinstance(zone, str) else datetime.timezone(zone)
    return times.tz_localize("UTC").tz_convert(known)


def _index_parts(index: pd.Index) -> tuple[Any, ...]:
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return index.tz_convert(None).to_numpy(), index.name, _zone(index.tz)
    return index.to_numpy(), index.name, None


def _index(values: Array, name: Any, zone: str | datetime.timedelta | None) -> pd.Index:
    return _in_zone(pd.Index(values, name=name, tupleize_cols=False), zone)


def _frame_parts(frame: pd.DataFrame) -> tuple[Any, ...]:
    return frame.index, frame.columns, *(column.to_numpy() for _, column in frame.items())


def _frame(index: pd.Index, names: pd.Index, *columns: Array) -> pd.DataFrame:
    # Left to infer their types, pandas would turn the None of a blank cell into NaN.
    typed = {i: pd.Series(column, dtype=column.dtype) for i, column in enumerate(columns)}
    return pd.DataFrame(typed, range(len(index))).set_axis(index).set_axis(names, axis=1)


def _variable_parts(variable: Variable) -> tuple[str, ...]:
    return (variable.code,) if variable.code == variable.label else (variable.code, variable.label)


def _variable(code: str, label: str | None = None) -> Variable:
    return Variable(code if label is None else label, code, parse_expression(code).tree)


def _as_text(kind: type, read: Callable[[str], Any]) -> Conversion:
    return Conversion(kind, lambda value: (str(value),), read)


# A value takes the first entry that it is an instance of.
CONVERSIONS = {
    "list": Conversion(list, tuple, lambda *items: list(items)),
    "set": Conversion(frozenset, lambda items: tuple(sorted(items)), lambda *v: frozenset(v)),
    "counts": Conversion(Counter, lambda counts: (dict(counts),), Counter),
    "pairs": Conversion(dict, lambda pairs: tuple(pairs.items()), lambda *pairs: dict(pairs)),
    "range": Conversion(range, _range_parts, _range),
    "slice": Conversion(slice, lambda run: (run.start, run.stop, run.step), slice),
    "float": _as_text(float, float),
    "decimal": _as_text(decimal.Decimal, decimal.Decimal),
    "uuid": _as_text(uuid.UUID, uuid.UUID),
    # New rows have text in place of bytes, so the levels in an older file must too.
    "bytes": Conversion(bytes, lambda data: (data.hex(),), lambda x: decoded(bytes.fromhex(x))),
    "scalar": Conversion(np.generic, lambda value: (np.array([value]),), lambda array: array[0]),
    "labels": Conversion(
        np.ndarray,
        lambda array: (array.shape, *array.ravel().tolist()),
        lambda shape, *labels: label_array(labels).reshape(shape),
    ),
    "timestamp": Conversion(
        pd.Timestamp,
        lambda time: (time.to_datetime64(), _zone(time.tz)),
        lambda time, zone: _in_zone(pd.Timestamp(time), zone),
    ),
    "duration": Conversion(pd.Timedelta, lambda span: (span.to_timedelta64(),), pd.Timedelta),
    "period": Conversion(
        pd.Period,
        lambda period: (period.ordinal, period.freqstr),
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "interval": Conversion(pd.Interval, lambda i: (i.left, i.right, i.closed), pd.Interval),
    "datetime": _as_text(datetime.datetime, datetime.datetime.fromisoformat),
    "date": _as_text(datetime.date, datetime.date.fromisoformat),
    "time": _as_text(datetime.time, datetime.time.fromisoformat),
    "timedelta": Conversion(
        datetime.timedelta, lambda t: (t.days, t.seconds, t.microseconds), datetime.timedelta
    ),
    "multi-index": Conversion(
        pd.MultiIndex,
        lambda index: tuple(map(index.get_level_values, range(index.nlevels))),
        lambda *levels: pd.MultiIndex.from_arrays(levels),
    ),
    "index": Conversion(pd.Index, _index_parts, _index),
    "series": Conversion(
        pd.Series,
        lambda series: (pd.Index(series, tupleize_cols=False), series.index),
        lambda values, index: pd.Series(values, index),
    ),
    "table": Conversion(pd.DataFrame, _frame_parts, _frame),
    "variable": Conversion(Variable, _variable_parts, _variable),
    "link": Conversion(Link, lambda link: (link.name,), lambda name: link_of(str(name))),
}
