"""The allow-list of what a saved model may hold. Each model declares its own entries.

A tag, and the names of a record's fields, are part of the file format: once released they keep
their meaning, whatever becomes of the class. docs/saving.md lists them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from regformula.errors import needs_rows

T = TypeVar("T")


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
    *fields: str,
    left_out: tuple[str, ...] = (),
    is_valid: Callable[[Any], object] | None = None,
    **shapes: str,
) -> Callable[[type[T]], type[T]]:
    """Declare that a class's instances may be saved. Its subclasses are not included.

    Parameters
    ----------
    tag : str
        Its name in a file.
    *fields : str
        The fields to save. On loading, they are checked against their annotations.
    left_out : tuple of str
        The others. They take their defaults, or else are `Unsaved`.
    is_valid : callable, optional
        A further check of a loaded instance.
    **shapes : str
        Further fields, with their shapes, as in ``slope="float[events, columns]"``. Dimensions of
        one name must be equal. Without "float", "int" or "bool", it may be any sequence.
    """

    def declare(kind: type[T]) -> type[T]:
        if tag in RECORDS:
            raise TypeError(f"The tag {tag!r} is taken.")
        saved = dict.fromkeys(fields, "") | shapes
        RECORDS[tag] = RECORD_OF[kind] = Record(tag, kind, saved, left_out, is_valid)
        return kind

    return declare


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
