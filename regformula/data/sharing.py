"""Use a large column of the user's table without copying it, and notice if it is edited.

pandas 3, Polars and Arrow never write to memory that another object refers to. But a table may lie
over the user's own NumPy array, which they can still edit. A copy would double the time and memory
of a large fit, so such a column is shared, and its checksum is compared before it is read again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import xxhash

from regformula.data.threads import in_parallel
from regformula.data.values import Array
from regformula.errors import DataError

# Below this many rows a copy costs no more than the checksums would.
LEAST_ROWS = 20_000
# From this many rows, columns are worth a thread each.
PARALLEL_ROWS = 200_000
# A column that is strided in memory is copied for its checksum, this many rows at a time.
_RUN = 65_536
_is_checked: ContextVar[bool] = ContextVar("is_checked", default=False)


@dataclass(frozen=True, eq=False)
class Shared:
    """A column in the user's memory.

    Attributes
    ----------
    owner : object
        The table's own view of it. While this lives, pandas copies before it writes.
    """

    name: str
    values: Array
    checksum: int
    owner: object = None

    def __reduce__(self) -> tuple[type, tuple[str, Array, int]]:
        return Shared, (self.name, self.values, self.checksum)


def can_share(values: object) -> bool:
    """Return whether a column is plain numbers that are long enough to be worth sharing."""
    if type(values) is not np.ndarray or values.ndim != 1:
        return False
    return len(values) >= LEAST_ROWS and values.dtype.kind in "fiu"


def checksum(values: Array) -> int:
    """Return a hash of a column's bytes. Unlike in a sum, no edits cancel each other."""
    digest = xxhash.xxh3_64()
    for start in range(0, len(values), _RUN):
        digest.update(np.ascontiguousarray(values[start : start + _RUN]).data)
    return digest.intdigest()


def check_unchanged(columns: Sequence[Shared]) -> None:
    """Raise if a shared column has been edited."""
    if not columns or _is_checked.get():
        return
    arrays = [column.values for column in columns]
    is_long = len(arrays[0]) >= PARALLEL_ROWS
    sums = in_parallel(checksum, arrays) if is_long else map(checksum, arrays)
    for column, now in zip(columns, sums, strict=True):
        if column.checksum != now:
            raise DataError(
                f"The array under column {column.name!r} has been edited since the model was "
                "made. Make the model again, or give it a copy of the data."
            )


@contextmanager
def already_checked() -> Iterator[None]:
    """Spare the checks in a stretch of work during which the user's code does not run."""
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)
