"""Take a declared record apart into its fields, and check them as it is put together again."""

from __future__ import annotations

import dataclasses
import numbers
import types
import typing
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np

from regformula.records import Record, Unsaved, defaults_of

_KINDS = {"float": "f", "int": "iu", "bool": "b"}
_LOOSELY: dict[type, Any] = {int: numbers.Integral, float: numbers.Real, bool: (bool, np.bool_)}
_REQUIRED = dataclasses.MISSING


def fields_of(record: Record, item: object) -> dict[str, Any]:
    """Return the fields to save. Those that are empty by default, and here too, are omitted."""
    defaults = defaults_of(record.kind)
    fields = {name: getattr(item, name) for name in record.fields}
    return {
        name: value
        for name, value in fields.items()
        if defaults[name] or type(value) is not type(defaults[name]) or value != defaults[name]
    }


def build(record: Record, fields: Mapping[str, Any]) -> object:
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
