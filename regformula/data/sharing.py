"""Use a large column of the user's table without copying it, and notice if it is edited.

pandas 3, Polars and Arrow never write to memory that another object refers to. But a table may lie
over the user's own NumPy array, which they can still edit. A copy would double the time and memory
of a large fit, so such a column is shared, and its checksum is compared before it is read again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import xxhash

from regformula.data.threads import cores, in_parallel
from regformula.data.values import Array
from regformula.errors import DataError

# Below this many rows a copy costs no more than the checksums would.
LEAST_ROWS = 20_000
# From this many numbers, checksums take longer than starting threads for them does.
_WORTH_THREADS = 4_000_000
# Columns that are interleaved in memory are read this many rows at a time.
_INTERLEAVED_ROWS = 4096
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


def checksums(columns: Sequence[Array]) -> list[int]:
    """Return a hash of each column's bytes. Unlike in a sum, no edits cancel each other."""
    threads = cores() if sum(map(len, columns)) >= _WORTH_THREADS else 1
    cuts = [len(columns) * i // threads for i in range(threads + 1)]
    shares = [columns[start:stop] for start, stop in itertools.pairwise(cuts) if start < stop]
    return [value for share in in_parallel(_checksums, shares) for value in share]


def _checksums(columns: Sequence[Array]) -> list[int]:
    digests, size = [xxhash.xxh3_64() for _ in columns], len(columns[0])
    # Going by blocks of rows reads interleaved columns from memory only once.
    step = size if all(values.flags.contiguous for values in columns) else _INTERLEAVED_ROWS
    for start in range(0, size, step):
        for digest, values in zip(digests, columns, strict=True):
            digest.update(np.ascontiguousarray(values[start : start + step]).data)
    return [digest.intdigest() for digest in digests]


def check_unchanged(columns: Sequence[Shared]) -> None:
    """Raise if a shared column has been edited."""
    if not columns or _is_checked.get():
        return
    sums = checksums([column.values for column in columns])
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
