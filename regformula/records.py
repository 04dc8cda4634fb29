"""The allow-list of what a saved model may hold. Each model declares its own entries.

A file holds a record's tag and the names of its fields. `regformula.saving.upgrades` says what to
do when one of those changes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from regformula.errors import needs_rows

T = TypeVar("T")

# A saved model holds no sum or mean of columns over fewer rows than this, which would reveal them.
FEWEST_ROWS = 3


@dataclass(frozen=True)
class Record:
    """How the instances of one dataclass or named tuple are saved. See `record`."""

    tag: str
    kind: type
    fields: Mapping[str, str]
    left_out: tuple[str, ...]
    is_valid: Callable[[Any], object] | None


RECORDS: dict[str, Record] = {}
RECORD_OF: dict[type, Record] = {}
NAMED: dict[str, object] = {}
ROW_FREE_STATISTICS: set[str] = set()


def record(
    tag: str,
    /,
    *,
    left_out: tuple[str, ...] = (),
    is_valid: Callable[[Any], object] | None = None,
    **shapes: str,
) -> Callable[[type[T]], type[T]]:
    """Declare that a class's instances may be saved. Its subclasses are not included.

    Its fields are saved, and on loading are checked against their annotations.

    Parameters
    ----------
    tag : str
        Its name in a file.
    left_out : tuple of str
        The fields not to save. They take their defaults, or else are `Unsaved`.
    is_valid : callable, optional
        A further check of a loaded instance.
    **shapes : str
        The shapes of some fields, as in ``slope="float[events, columns]"``. Dimensions of
        one name must be equal. Without "float", "int" or "bool", it may be any sequence.
    """

    def declare(kind: type[T]) -> type[T]:
        if tag in RECORDS:
            raise TypeError(f"The tag {tag!r} is taken.")
        fields = defaults_of(kind)
        if unknown := {*left_out, *shapes} - fields.keys():
            raise TypeError(f"{kind.__name__} has no field {min(unknown)!r}.")
        saved = {name: shapes.get(name, "") for name in fields if name not in left_out}
        RECORDS[tag] = RECORD_OF[kind] = Record(tag, kind, saved, left_out, is_valid)
        return kind

    return declare


def defaults_of(kind: Any) -> dict[str, Any]:
    """Return every field of a class, with its default or else `dataclasses.MISSING`."""
    if dataclasses.is_dataclass(kind):
        return {
            field.name: field.default_factory()
            if callable(field.default_factory)
            else field.default
            for field in dataclasses.fields(kind)
            if field.init
        }
    names = getattr(kind, "_fields", ())
    return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in names}


def named(tag: str) -> Callable[[T], T]:
    """Declare a function or a class that a file may refer to by this name."""

    def declare(item: T) -> T:
        NAMED[tag] = item
        return item

    return declare


def row_free(*statistics: str) -> None:
    """Declare statistics that are tables or arrays, but hold no rows, and so are saved.

    Single numbers and words are always saved. A statistic whose function is `named` is computed
    again after loading.
    """
    ROW_FREE_STATISTICS.update(statistics)


class Unsaved:
    """Stands for what a saved model left behind with its rows. Any use of it says so."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise needs_rows()
