"""Data in memory: pandas, Polars, PyArrow or a dict of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from regformula.data import sharing
from regformula.data.arrow import as_table, from_arrow, from_series, is_polars_categorical
from regformula.data.source import Chunk, Source
from regformula.data.threads import in_parallel
from regformula.data.values import Factor, Value, from_array, from_pandas, is_same
from regformula.errors import DataError, count, listing, require

T = TypeVar("T")

_COPY_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3
# From this many rows, the copy of a column is worth a thread.
_PARALLEL_ROWS = 200_000
# The size of a dict of arrays before any of them is read.
_UNKNOWN = -1


class Frame:
    """A table whose columns are converted on first use.

    A column is safe from later edits: it is copied, or if it is large, shared and watched.

    Parameters
    ----------
    data
        A pandas, Polars or PyArrow table, or a mapping of names to arrays.
    keep : bool
        False if the columns are only needed briefly, which saves copying them.
    """

    in_memory = True
    notes: Sequence[str] = ()
    formats: Mapping[str, str] = {}

    def __init__(self, data: Any, keep: bool = True) -> None:
        self._keep = keep
        self._is_sealed = False
        self.shared: list[sharing.Shared] = []
        self._columns: dict[str, Value] = {}
        self._index: pd.Index | None = None
        self._table: Any
        if isinstance(data, pd.DataFrame):
            self._table, self._index = data, data.index.copy()
            self.size = len(self._index)
        elif isinstance(data, Mapping):
            self._table = {str(name): values for name, values in data.items()}
            self.size = _UNKNOWN
        elif isinstance(data, np.ndarray) and data.dtype.names:
            self._table = {name: data[name] for name in data.dtype.names}
            self.size = len(data)
        else:
            self._table = _other_table(data)
            self.size = len(self._table)
        self._keys = _keys_by_name(self._table)

    @classmethod
    def of(cls, chunk: Chunk) -> Frame:
        """Return a frame of columns that are already converted."""
        frame = Frame({})
        frame._hold(chunk)
        return frame

    def _hold(self, chunk: Chunk) -> None:
        self._columns, self.size, self._index = dict(chunk.columns), chunk.size, chunk.labels

    @property
    def index(self) -> pd.Index:
        """The rows' labels."""
        return pd.RangeIndex(self.size) if self._index is None else self._index

    @property
    def names(self) -> list[str]:
        """The names of all columns."""
        return list(self._current_keys() or self._columns)

    def __contains__(self, name: object) -> bool:
        return name in self._columns or name in self._current_keys()

    def _current_keys(self) -> dict[str, Any]:
        # Once the user has the table back, it may gain columns.
        return _keys_by_name(self._table) if self._is_sealed else self._keys

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        """Return the frame itself."""
        return self

    def head(self, columns: Sequence[str]) -> Chunk:
        """Return all rows of the given columns."""
        if unread := [name for name in columns if name not in self._columns]:
            self._columns.update(self._read_new(unread))
        if self.size == _UNKNOWN:
            self.size = max((np.size(column) for column in self._table.values()), default=0)
        return Chunk({name: self._columns[name] for name in columns}, self.size, self._index)

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T:
        """Apply ``function`` to the one chunk."""
        return function(self.head(columns))

    def read(self, name: str) -> Value:
        """Return one column."""
        return self.head([name]).columns[name]

    def attach(self, name: str, values: Any) -> Self:
        """Return a frame with one more column. A Series is matched by label."""
        self._check_same_rows(name)
        if np.isscalar(values) and self.size != _UNKNOWN:
            values = np.full(self.size, values)
        with naming(name):
            value = self._convert(values)
        self._check_length(value, name)
        return self.with_columns({name: value.copy() if self._keep else value})

    def with_columns(self, columns: Mapping[str, Value]) -> Self:
        """Return a frame with further columns, and leave this one as it is."""
        frame = object.__new__(type(self))
        vars(frame).update(vars(self), _columns={**self._columns, **columns})
        return frame

    def seal(self) -> None:
        """Note that the user has the data back, and may change it before more is read."""
        self._is_sealed = True

    def _read_new(self, names: Sequence[str]) -> dict[str, Value]:
        self._check_same_rows(names[0])
        keys = self._current_keys()
        values = [self._value_of(name, keys) for name in names]
        columns = dict(zip(names, values, strict=True))
        if not self._keep:
            return columns
        if self.size < sharing.LEAST_ROWS:
            return {name: value.copy() for name, value in columns.items()}
        is_pandas = isinstance(self._table, pd.DataFrame)
        is_guarded = _COPY_ON_WRITE if is_pandas else not isinstance(self._table, dict)
        shared = [name for name in names if is_guarded and sharing.can_share(columns[name])]
        sums = dict(zip(shared, sharing.checksums([columns[name] for name in shared]), strict=True))
        for name, checksum in sums.items():
            self.shared.append(
                sharing.Shared(name, columns[name], checksum, self._table[keys[name]])
            )
        others = [name for name in names if name not in sums]
        copy = methodcaller("copy")
        values = [columns[name] for name in others]
        copies = in_parallel(copy, values) if self.size >= _PARALLEL_ROWS else map(copy, values)
        return columns | dict(zip(others, copies, strict=True))

    def _value_of(self, name: str, keys: Mapping[str, Any]) -> Value:
        """Return a column of the user's table as it is now, perhaps sharing its memory."""
        table = self._table
        if isinstance(table, pd.DataFrame):
            column = table[keys[name]]
            if column.ndim > 1:
                raise _repeated(name, column.shape[1])
            # Plain numbers need no conversion, and are most of a small fit's columns.
            if isinstance(dtype := column.dtype, np.dtype) and dtype.kind in "fiu":
                return column.values
            with naming(f"Column {name!r}"):
                return from_pandas(column)
        with naming(f"Column {name!r}"):
            if not isinstance(table, dict) and table.implementation.is_pyarrow():
                native = table.to_native()
                has_own_order = not is_polars_categorical(native.field(name))
                value = from_arrow(native[name], has_own_order)
            else:
                value = self._convert(table[name])
        self._check_length(value, f"Column {name!r}")
        return value

    def _check_length(self, value: Value, what: str) -> None:
        if self.size == _UNKNOWN:
            self.size = len(value)
        if len(value) != self.size:
            raise DataError(
                f"{what} has {count(len(value), 'value')}, but the data has "
                f"{count(self.size, 'row')}."
            )

    def _check_same_rows(self, late: str) -> None:
        """Raise if a late column may no longer line up with those that were read before."""
        if not self._is_sealed:
            return
        is_relabelled = isinstance(self._table, pd.DataFrame) and not self._table.index.equals(
            self.index
        )
        if is_relabelled or self._has_moved_rows():
            raise DataError(
                f"The data has changed since the model was made, so {late!r} may not line up "
                "with its rows. Make the model again."
            )

    def _has_moved_rows(self) -> bool:
        keys = self._current_keys()
        known = {name: value for name, value in self._columns.items() if name in keys}
        # Text is slow to convert again, and a few measurements show any change of order.
        numbers = [name for name, value in known.items() if not isinstance(value, Factor)]
        witnesses = numbers[:3] if len(numbers) > 1 else list(known)[:3]
        return not all(is_same(self._value_of(name, keys), known[name]) for name in witnesses)

    def _convert(self, column: Any) -> Value:
        """Convert anything that a user may give as a column."""
        if isinstance(column, pd.Series):
            return from_pandas(self._align(column))
        if isinstance(column, pd.DataFrame):
            if column.shape[1] == 1:
                return self._convert(column.iloc[:, 0])
            return self._align(column).to_numpy(float, na_value=np.nan)
        if isinstance(column, (pd.Index, pd.api.extensions.ExtensionArray)):
            return from_pandas(pd.Series(column))
        if isinstance(column, (list, tuple)):
            return from_pandas(pd.Series(column, dtype=None if column else float))
        is_numpy = isinstance(column, (np.ndarray, range))
        if not is_numpy and (value := from_series(column)) is not None:
            return value
        array = np.atleast_1d(column)
        if array.ndim > 2:
            raise DataError(f"it has {array.ndim} dimensions")
        return from_array(array[:, 0] if array.shape[1:] == (1,) else array)

    def _align(self, series: Any) -> Any:
        """Return a Series in the order of the rows. In a dict, the first one sets that order."""
        if self._index is None:
            if isinstance(self._table, dict):
                self._index = series.index.copy()
            return series
        if series.index.equals(self._index):
            return series
        if not series.index.is_unique:
            raise DataError(
                "its index differs from the data's and repeats labels. "
                "Use .to_numpy() to match by position"
            )
        positions = series.index.get_indexer(self._index)
        if (positions < 0).any():
            raise DataError(
                f"it is matched by label and lacks {listing(self._index[positions < 0], 4)}. "
                "Use .to_numpy() to match by position"
            )
        return series.iloc[positions]

    def __deepcopy__(self, memo: object) -> Self:
        # The columns never change, so a copy of a model can share them, and reach the others.
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds only the columns that were used.
        return {**vars(self), "_table": {}, "_keys": {}}


def _other_table(data: Any) -> Any:
    """Return a Polars or Arrow table behind Narwhals' common interface."""
    if type(data).__module__.startswith("pyarrow") and hasattr(data, "column_names"):
        check_distinct(data.column_names, data.column_names)
        data = require("pyarrow", "files").table(data)
    return as_table(data)


def _keys_by_name(table: Any) -> dict[str, Any]:
    """Return each column's key in its table, by its name in a formula: 2024 for "2024"."""
    if isinstance(table, dict):
        return {name: name for name in table}
    keys = table.columns
    if isinstance(keys, pd.MultiIndex):
        raise DataError(
            f"The data's columns have {keys.nlevels} levels of names, such as {keys[0]}. Give each "
            'one name, as with data.columns = ["_".join(map(str, c)) for c in data.columns].'
        )
    return {str(key): key for key in (keys.tolist() if isinstance(keys, pd.Index) else keys)}


def check_distinct(used: Sequence[str], names: Sequence[str]) -> None:
    """Raise if a name that is used belongs to several columns."""
    if len(set(names)) < len(names):
        for name in used:
            if names.count(name) > 1:
                raise _repeated(name, names.count(name))


def _repeated(name: str, times: int) -> DataError:
    return DataError(f"The data has {times} columns named {name!r}. Rename them.")


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Turn a failure to convert a column into an error that names it."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(f"{what} cannot be used: {str(error).rstrip('.')}.") from None
