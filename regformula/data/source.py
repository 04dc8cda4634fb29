"""What the rest of regformula knows of data: a Source that hands out Chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import pandas as pd

from regformula.data.values import Array, Value, concatenate, take
from regformula.errors import DataError, closest

T = TypeVar("T")


@dataclass(eq=False)
class Chunk:
    """Some rows of the columns in use.

    Attributes
    ----------
    labels : Index, optional
        The rows' labels, if they came from pandas.
    hashes : ndarray, optional
        A hash of each row's values, from a source whose order may differ between passes.
    memo : dict
        What has been computed from these rows, so that nothing is computed twice.
    """

    columns: Mapping[str, Value]
    size: int
    labels: pd.Index | None = None
    memo: dict[Any, Any] = field(default_factory=dict)
    hashes: Array | None = None

    def take(self, rows: Any) -> Chunk:
        """Return the rows at the given positions."""
        columns = {name: take(value, rows) for name, value in self.columns.items()}
        labels = None if self.labels is None else self.labels[rows]
        hashes = None if self.hashes is None else self.hashes[rows]
        return Chunk(columns, len(rows), labels, hashes=hashes)

    @classmethod
    def stack(cls, chunks: Sequence[Chunk]) -> Chunk:
        """Return the rows of several chunks, in the columns of the last."""
        if len(chunks) == 1:
            return chunks[0]
        columns = {k: concatenate([c.columns[k] for c in chunks]) for k in chunks[-1].columns}
        return cls(columns, sum(chunk.size for chunk in chunks))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "memo": {}}


class Source(Protocol):
    """Rows that can be passed over any number of times."""

    @property
    def in_memory(self) -> bool:
        """Whether all rows come as one chunk."""

    @property
    def names(self) -> Sequence[str]:
        """The names of all columns."""

    @property
    def formats(self) -> Mapping[str, str]:
        """How a text file wrote each column that has been read."""

    @property
    def notes(self) -> Sequence[str]:
        """What a fit should say of how the rows were read."""

    def __contains__(self, name: object) -> bool: ...

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Return the source from which a model takes its rows.

        A file or a query is read here, once. Any other source returns itself.

        Parameters
        ----------
        columns
            The columns whose values are used.
        labels
            The columns that only tell rows apart, as clusters do. From a text file these keep
            their text. A column may be in both lists.
        """

    def head(self, columns: Sequence[str]) -> Chunk:
        """Return rows that show each column's type: all of them, if they are in memory."""

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        """Apply ``function`` to every chunk and `merge` the results in row order."""


def merge(first: Any, second: Any) -> Any:
    """Combine two partial results with ``+``: tuples item by item, and None as nothing."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, tuple):
        return tuple(map(merge, first, second))
    return first + second


def merge_all(results: Iterable[Any]) -> Any:
    """Merge results from left to right."""
    total = None
    for result in results:
        total = merge(total, result)
    return total


def check_has(source: Source, *names: str) -> None:
    """Raise if a source lacks one of some columns, and offer the nearest that it has."""
    for name in names:
        if name not in source:
            raise DataError(f"The data has no column {name!r}. {closest(name, source.names)}")
