"""Values as JSON and back. Only what is on the allow-list can be written, or built.

A JSON array is a tuple. Any other value that JSON lacks is an object with one tag, as in
``{"range": [0, 3]}``. A value that occurs again has an ``"id"``, and is then ``{"ref": id}``.
"""

from __future__ import annotations

import base64
import dataclasses
import datetime
import decimal
import math
import numbers
import re
import types
import typing
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.values import Array, decoded, label_array
from regformula.errors import Error
from regformula.expressions.nodes import Function
from regformula.formula.parser import parse_expression
from regformula.formula.terms import Variable
from regformula.numerics.links import Link, link_of
from regformula.records import NAMED, RECORD_OF, RECORDS, Record, Unsaved, defaults_of
from regformula.saving.file import Json
from regformula.saving.functions import Functions, name_of

# Little-endian booleans, integers, floats, dates and durations. Bytes never become objects.
_TYPES = re.compile(r"\|[biu]1|<[iuf][248]|<[Mm]8\[(D|s|ms|us|ns)\]")
_KINDS = {"float": "f", "int": "iu", "bool": "b"}
_LOOSELY: dict[type, Any] = {int: numbers.Integral, float: numbers.Real, bool: (bool, np.bool_)}
_REQUIRED = dataclasses.MISSING
# The text of a dateutil zone has the path of its file, which ends with the zone's name.
_ZONE_FILE = re.compile(r"tzfile\('(?:.*/zoneinfo/)?([^/].*)'\)")


class Encoder:
    """Turns one model into JSON."""

    def __init__(self) -> None:
        # Holding each value keeps Python from giving its id() to another.
        self._written: dict[int, tuple[object, Json]] = {}
        self._shared = 0

    def write(self, value: Any) -> Json:
        """Return the JSON of a value."""
        if value is None or type(value) in (bool, int):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if type(value) is tuple:
            return [self.write(item) for item in value]
        if isinstance(value, (float, range)) or (isinstance(value, (list, dict)) and not value):
            return self._tagged(value)
        if id(value) not in self._written:
            self._written[id(value)] = value, self._tagged(value)
            return self._written[id(value)][1]
        first = self._written[id(value)][1]
        if "id" not in first:
            first["id"] = self._shared
            self._shared += 1
        return {"ref": first["id"]}

    def _tagged(self, value: Any) -> Json:
        if record := RECORD_OF.get(type(value)):
            return {record.tag: self._by_name(_fields_of(record, value))}
        if type(value) is dict and all(type(key) is str for key in value):
            return {"map": self._by_name(value)}
        if isinstance(value, np.ndarray) and _is_plain(value):
            return {"array": _write_array(value)}
        if isinstance(value, Function):
            return {"function": self.write(name_of(value))}
        for tag, conversion in _CONVERSIONS.items():
            if isinstance(value, conversion.kind):
                return {tag: self.write(conversion.parts(value))}
        for tag, item in NAMED.items():
            if item is value:
                return {"named": tag}
        name = getattr(value, "__name__", type(value).__name__)
        raise Error(
            f"This fit cannot be saved: it needs {name}, and a saved model holds no code. "
            "Save the numbers of tidy() and cov_params() instead."
        )

    def _by_name(self, values: dict[str, Any]) -> Json:
        return {name: self.write(value) for name, value in values.items()}


class Decoder:
    """Builds one model from JSON. What is malformed raises one of Python's own errors."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._shared: dict[int, tuple[Any, int]] = {}
        # A shared value counts each time, or a short file could unfold into a vast expression.
        self._count = 0

    def read(self, data: Json, depth: int = 0) -> Any:
        """Return the value of some JSON."""
        if depth > limits.SAVED_NESTING:
            raise ValueError(f"it is nested more than {limits.SAVED_NESTING} deep")
        if not isinstance(data, (list, dict)):
            return data
        self._spend(1)
        if isinstance(data, list):
            return tuple([self.read(item, depth + 1) for item in data])
        # An upgrade leaves a shared value in each place where it occurs.
        if data.keys() == {"ref"} or data.get("id") in self._shared:
            value, count = self._shared[data["ref"] if "ref" in data else data["id"]]
            self._spend(count)
            return value
        before = self._count
        [tag] = data.keys() - {"id"}
        value = self._tagged(tag, data[tag], depth + 1)
        if "id" in data:
            self._shared[data["id"]] = value, self._count - before + 1
        return value

    def _spend(self, count: int) -> None:
        self._count += count
        if self._count > limits.SAVED_VALUES:
            raise ValueError(f"it unfolds into more than {limits.SAVED_VALUES:,} values")

    def _tagged(self, tag: str, content: Json, depth: int) -> Any:
        if tag in RECORDS or tag == "map":
            values = {name: self.read(item, depth) for name, item in content.items()}
            return values if tag == "map" else _build(RECORDS[tag], values)
        if tag == "array":
            return _read_array(content)
        if tag == "function":
            return self._functions.find(*self.read(content, depth))
        if tag in _CONVERSIONS:
            return _CONVERSIONS[tag].make(*self.read(content, depth))
        if tag == "named" and content in NAMED:
            return NAMED[content]
        unknown = str(content) if tag == "named" else tag
        raise ValueError(f"{unknown[:50]!r} is unknown to this version of regformula")


# Records: taken apart into their fields, which are checked as they are put together again


def _fields_of(record: Record, item: object) -> dict[str, Any]:
    """Return the fields to save. Those that are empty by default, and here too, are omitted."""
    defaults = defaults_of(record.kind)
    fields = {name: getattr(item, name) for name in record.fields}
    return {
        name: value
        for name, value in fields.items()
        if defaults[name] or type(value) is not type(defaults[name]) or value != defaults[name]
    }


def _build(record: Record, fields: Mapping[str, Any]) -> object:
    """Return the instance that has these fields, or raise if they cannot be its."""
    sizes: dict[str, int] = {}
    for name, value in fields.items():
        if name not in record.fields:
            raise ValueError(f"{record.tag} has no field {name[:50]!r}")
        if not _conforms(value, _annotations(record.kind)[name]):
            raise ValueError(f"{name} in {record.tag} has the wrong type")
        shape = record.fields[name]
        if shape and value is not None and not _has_shape(value, shape, sizes):
            raise ValueError(f"{name} in {record.tag} has the wrong shape")
    defaults = defaults_of(record.kind)
    unsaved = {name: Unsaved() for name in record.left_out if defaults[name] is _REQUIRED}
    item = record.kind(**fields, **unsaved)
    if record.is_valid and not record.is_valid(item):
        raise ValueError(f"the fields of {record.tag} contradict each other")
    return item


@cache
def _annotations(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _has_shape(value: Any, declared: str, sizes: dict[str, int]) -> bool:
    """Compare a value with the likes of "float[n, n]", noting in ``sizes`` what n is."""
    kind, _, dimensions = declared.removesuffix("]").partition("[")
    if kind and value.dtype.kind not in _KINDS[kind]:
        return False
    names, shape = dimensions.split(", "), value.shape if kind else (len(value),)
    if len(names) != len(shape):
        return False
    return all(
        sizes.setdefault(name, size) == size for name, size in zip(names, shape, strict=True)
    )


def _conforms(value: Any, annotation: Any) -> bool:
    """Return whether a value has a type. Lists, tuples, ranges and sets pass for each other."""
    kind, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if hasattr(kind, "__value__"):  # An alias, as NumPy's NDArray is.
        return _conforms(value, kind.__value__)
    if kind is Any:
        return True
    if kind in (typing.Union, types.UnionType):
        return any(_conforms(value, option) for option in inner)
    if kind is typing.Literal:
        return isinstance(value, str) and value in inner
    if not inner or kind is np.ndarray or not issubclass(kind, Collection):
        return isinstance(value, _LOOSELY.get(kind, kind))
    if issubclass(kind, Mapping):
        return (
            isinstance(value, dict)
            and all(_conforms(key, inner[0]) for key in value)
            and all(_conforms(item, inner[-1] if inner[1:] else int) for item in value.values())
        )
    if not isinstance(value, (list, tuple, range, frozenset)):
        return False
    if kind is tuple and inner[-1] is not Ellipsis:
        return len(value) == len(inner) and all(map(_conforms, value, inner))
    # One item of a range speaks for all.
    items = value[:1] if isinstance(value, range) else value
    return all(_conforms(item, inner[0]) for item in items)


# NumPy arrays, to the last bit


def _is_plain(array: Array) -> bool:
    """Return whether an array can be saved as its bytes."""
    return _TYPES.fullmatch(array.dtype.newbyteorder("<").str) is not None


def _write_array(array: Array) -> Json:
    """Return an array's type, shape and bytes. A symmetric matrix keeps its upper triangle."""
    kind = array.dtype.newbyteorder("<")
    fields: Json = {"type": kind.str, "shape": list(array.shape)}
    # BLAS adds in another order for another memory layout, which would change the last bit.
    if array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1]):
        fields["order"] = "F"
    is_square = array.ndim == 2 and len(array) == array.shape[1] > 1
    if is_square and array.tobytes() == array.T.tobytes():
        fields["symmetric"] = True
        array = array[np.triu_indices(len(array))]
    return fields | {"bytes": base64.b64encode(array.astype(kind).tobytes()).decode("ascii")}


def _read_array(fields: Json) -> Array:
    """Return the array of `_write_array`. Nothing is allocated until the bytes match the shape."""
    shape = fields["shape"]
    if not _TYPES.fullmatch(fields["type"]):
        raise ValueError("an array has an unknown type")
    if not all(type(length) is int and 0 <= length <= limits.SAVED_VALUES for length in shape):
        raise ValueError("an array has an impossible shape")
    values = np.frombuffer(base64.b64decode(fields["bytes"], validate=True), fields["type"])
    is_symmetric = fields.get("symmetric", False)
    if len(values) != ((math.prod(shape) + shape[0]) // 2 if is_symmetric else math.prod(shape)):
        raise ValueError("an array's bytes do not match its shape")
    array = np.empty(shape, values.dtype.newbyteorder("="), fields.get("order", "C"))
    if is_symmetric:
        upper = np.triu_indices(len(array))
        array[upper] = array.T[upper] = values
    else:
        array[...] = values.reshape(shape)
    return array


# The values of Python, NumPy and pandas: each as a tuple of simpler ones


class _Conversion(NamedTuple):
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


def _as_text(kind: type, read: Callable[[str], Any]) -> _Conversion:
    return _Conversion(kind, lambda value: (str(value),), read)


# A value takes the first entry that it is an instance of.
_CONVERSIONS = {
    "list": _Conversion(list, tuple, lambda *items: list(items)),
    "set": _Conversion(frozenset, lambda items: tuple(sorted(items)), lambda *v: frozenset(v)),
    "counts": _Conversion(Counter, lambda counts: (dict(counts),), Counter),
    "pairs": _Conversion(dict, lambda pairs: tuple(pairs.items()), lambda *pairs: dict(pairs)),
    "range": _Conversion(range, _range_parts, _range),
    "slice": _Conversion(slice, lambda run: (run.start, run.stop, run.step), slice),
    "float": _as_text(float, float),
    "decimal": _as_text(decimal.Decimal, decimal.Decimal),
    "uuid": _as_text(uuid.UUID, uuid.UUID),
    # New rows have text in place of bytes, so the levels in an older file must too.
    "bytes": _Conversion(bytes, lambda data: (data.hex(),), lambda x: decoded(bytes.fromhex(x))),
    "scalar": _Conversion(np.generic, lambda value: (np.array([value]),), lambda array: array[0]),
    "labels": _Conversion(
        np.ndarray,
        lambda array: (array.shape, *array.ravel().tolist()),
        lambda shape, *labels: label_array(labels).reshape(shape),
    ),
    "timestamp": _Conversion(
        pd.Timestamp,
        lambda time: (time.to_datetime64(), _zone(time.tz)),
        lambda time, zone: _in_zone(pd.Timestamp(time), zone),
    ),
    "duration": _Conversion(pd.Timedelta, lambda span: (span.to_timedelta64(),), pd.Timedelta),
    "period": _Conversion(
        pd.Period,
        lambda period: (period.ordinal, period.freqstr),
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "interval": _Conversion(pd.Interval, lambda i: (i.left, i.right, i.closed), pd.Interval),
    "datetime": _as_text(datetime.datetime, datetime.datetime.fromisoformat),
    "date": _as_text(datetime.date, datetime.date.fromisoformat),
    "time": _as_text(datetime.time, datetime.time.fromisoformat),
    "timedelta": _Conversion(
        datetime.timedelta, lambda t: (t.days, t.seconds, t.microseconds), datetime.timedelta
    ),
    "multi-index": _Conversion(
        pd.MultiIndex,
        lambda index: tuple(map(index.get_level_values, range(index.nlevels))),
        lambda *levels: pd.MultiIndex.from_arrays(levels),
    ),
    "index": _Conversion(pd.Index, _index_parts, _index),
    "series": _Conversion(
        pd.Series,
        lambda series: (pd.Index(series, tupleize_cols=False), series.index),
        lambda values, index: pd.Series(values, index),
    ),
    "table": _Conversion(pd.DataFrame, _frame_parts, _frame),
    "variable": _Conversion(Variable, _variable_parts, _variable),
    "link": _Conversion(Link, lambda link: (link.name,), lambda name: link_of(str(name))),
}
