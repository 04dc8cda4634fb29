"""Streams from other libraries: a function that yields frames, Polars, DuckDB and Dask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from regformula.data.frame import Frame
from regformula.data.source import Chunk, merge_all
from regformula.data.stream import CHUNK_ROWS, Piece, Stream, as_chunk, checksum, guarded, reading
from regformula.errors import DataError, require

# How many partial results one task on a cluster adds up.
_FAN_IN = 8
# A query engine may add up a group's values in another order each time.
_SUMMED_IN_ANY_ORDER = 28


class Batches(Stream):
    """A function that returns a new iterator of frames each time it is called."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__("the function's frames", function)

    def _frames(self) -> Iterator[Any]:
        frames = self.content()
        if isinstance(frames, Mapping) or hasattr(frames, "columns"):
            frames = [frames]
        for frame in frames:
            yield batch_columns(frame) if type(frame).__name__ == "RecordBatch" else frame

    def _names(self) -> Sequence[str]:
        first = next(self._frames(), None)
        again = next(self._frames(), None)
        if first is None:
            raise DataError("The function given as data= yields no frames.")
        # An iterator that resumes where it stopped would silently lose its first rows.
        names = Frame(first).names
        if again is None or len({_opening(frame, names) for frame in (first, again)}) > 1:
            raise DataError(
                "The function given as data= must start again from the first frame on every call."
            )
        return names or next((n for frame in self._frames() if (n := Frame(frame).names)), [])

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        return [Piece("a frame from the function", self._frames)]


def _opening(table: Any, names: Sequence[str]) -> tuple[int, ...]:
    """Return a fingerprint of a frame, from those of its first columns that can be read."""
    frame, sums = Frame(table, keep=False), []
    for name in names[:50]:
        try:
            sums.append(checksum(frame.head([name])))
        except DataError:
            continue
    return frame.size, *sums


def batch_columns(batch: Any) -> dict[str, Any]:
    """Return the columns of an Arrow record batch; plain numbers as NumPy views."""
    arrow = require("pyarrow", "files")

    def converted(column: Any) -> Any:
        is_plain = arrow.types.is_floating(column.type)
        return column.to_numpy(zero_copy_only=False) if is_plain else arrow.chunked_array([column])

    return dict(zip(batch.schema.names, map(converted, batch.columns), strict=True))


class PolarsQuery(Stream):
    """A Polars LazyFrame."""

    unsteady_bits = _SUMMED_IN_ANY_ORDER

    def __init__(self, query: Any) -> None:
        super().__init__("the LazyFrame", query)

    def _names(self) -> Sequence[str]:
        with reading(self.label):
            return list(self.content.collect_schema().names())

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        # By position, since Polars would read some names as patterns.
        query = self.content.select(
            require("polars", "polars").nth([self.names.index(k) for k in columns])
        )

        def frames() -> Iterator[Any]:
            yield from query.collect_batches(chunk_size=CHUNK_ROWS, lazy=True)

        return [guarded(self.label, frames)]


class DuckDBQuery(Stream):
    """A DuckDB relation."""

    unsteady_bits = _SUMMED_IN_ANY_ORDER

    def __init__(self, relation: Any) -> None:
        super().__init__("the DuckDB relation", relation)

    def _names(self) -> Sequence[str]:
        return list(self.content.columns)

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        return [guarded(self.label, partial(relation_frames, self.content, columns))]


def relation_frames(relation: Any, columns: Sequence[str]) -> Iterator[Any]:
    """Yield some columns of a DuckDB relation in chunks."""
    require("pyarrow", "files")
    quoted = ", ".join('"' + name.replace('"', '""') + '"' for name in columns)
    with relation.project(quoted).to_arrow_reader(CHUNK_ROWS) as reader:
        yield from map(batch_columns, reader)


class DaskFrame(Stream):
    """A Dask DataFrame. Each partition is summarised where it is, and only summaries travel."""

    def __init__(self, frame: Any) -> None:
        super().__init__("the Dask DataFrame", frame)

    def _names(self) -> Sequence[str]:
        return list(map(str, self.content.columns))

    def _partitions(self, columns: Sequence[str]) -> list[Any]:
        labels = [self.content.columns[self.names.index(name)] for name in columns]
        return list(self.content[labels].to_delayed())

    def _pieces(self, columns: Sequence[str]) -> list[Piece]:
        delayed = require("dask", "dask").delayed

        def few_rows(partition: Any) -> Iterator[Any]:
            yield delayed(_few_rows)(partition).compute()

        return [
            Piece(f"partition {i}", partial(few_rows, part))
            for i, part in enumerate(self._partitions(columns))
        ]

    def _run(self, columns: Sequence[str], task: Callable[[Chunk], Any]) -> Any:
        delayed = require("dask", "dask").delayed
        job = delayed(partial(_summarise, task, list(columns), self._kinds), traverse=False)
        results = [job(part, f"partition {i}") for i, part in enumerate(self._partitions(columns))]
        while len(results) > 1:
            results = [
                delayed(merge_all)(results[i : i + _FAN_IN])
                for i in range(0, len(results), _FAN_IN)
            ]
        return results[0].compute()


def _few_rows(partition: Any) -> Any:
    """Return a spread of rows, with the first value of each column among them."""
    if not len(partition):
        return partition
    firsts = partition.notna().to_numpy().argmax(axis=0).tolist()
    return partition.iloc[sorted({*firsts, *range(0, len(partition), len(partition) // 50 + 1)})]


def _summarise(
    task: Callable[[Chunk], Any],
    columns: list[str],
    kinds: dict[str, str],
    partition: Any,
    label: str,
) -> Any:
    chunk = as_chunk(partition, columns, label, kinds)
    return task(chunk) if chunk.size else None
