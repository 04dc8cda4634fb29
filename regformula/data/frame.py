"""Data in memory: pandas, Polars, PyArrow or a dict of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from regformula.data import sharing
from regformula.data.source import Chunk, Source
from regformula.data.threads import in_parallel
from regformula.data.values import (
    Factor,
    Value,
    composed,
    from_array,
    from_pandas,
    is_same,
    is_temporal,
    label_array,
    logical,
)
from regformula.errors import DataError, count, listing, require

# Columns of Arrow and Polars tables as values.

# An interval in months has no one length. This is the Gregorian average.
_DAYS_IN_MONTH = 365.2425 / 12


def from_series(series: Any) -> Value:
    """Convert a column of any library that Narwhals knows."""
    if series.implementation.is_pyarrow():
        return from_arrow(series.to_native())
    if series.implementation.is_polars():
        return _from_polars(series)
    return from_pandas(series.to_pandas())


def from_arrow(column: Any, has_own_order: bool = True) -> Value:
    """Convert an Arrow array.

    Parameters
    ----------
    has_own_order : bool
        Whether somebody chose the order of its dictionary, if it has one.
    """
    types = require("pyarrow", "files").types
    if types.is_floating(column.type) or (types.is_integer(column.type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    if types.is_integer(column.type):
        missing = column.is_null().to_numpy(zero_copy_only=False)
        return np.ma.array(column.fill_null(0).to_numpy(), mask=missing)
    if types.is_interval(column.type):
        return from_pandas(pd.to_timedelta(pd.Series(map(_duration, column.to_pylist()))))
    if not types.is_dictionary(column.type):
        return from_pandas(column.to_pandas(date_as_object=False))
    # Older versions of Arrow cannot give pandas unsigned codes, which Polars and DuckDB write.
    arrow = require("pyarrow", "files")
    parts = getattr(column, "chunks", [column])
    if any(part.dictionary.null_count for part in parts):
        # pandas has no category for a gap.
        levels = arrow.concat_arrays([part.dictionary for part in parts]).drop_null().unique()
        values = arrow.concat_arrays([part.dictionary_decode() for part in parts])
        codes = require("pyarrow.compute", "files").index_in(values, levels)
        column = arrow.DictionaryArray.from_arrays(codes, levels, ordered=column.type.ordered)
    signed = arrow.dictionary(arrow.int32(), column.type.value_type, column.type.ordered)
    factor: Factor = from_pandas(column.cast(signed).to_pandas())
    return factor if has_own_order or factor.ordered else replace(factor, kind="plain")


def _duration(interval: Any) -> pd.Timedelta | None:
    if interval is None:
        return None
    days = interval.months * _DAYS_IN_MONTH + interval.days
    return pd.Timedelta(days=days, nanoseconds=interval.nanoseconds)


def is_polars_categorical(field: Any) -> bool:
    """Return whether Polars wrote a dictionary in the order in which it happened to meet labels."""
    return any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())


def _from_polars(series: Any) -> Value:
    dtype = series.dtype
    if dtype.is_integer():
        series = series.cast(nw.Int64) if dtype == nw.Int128 else series
        if not series.null_count():
            return series.to_numpy()
        return np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    if dtype == nw.Boolean:
        return logical(series.fill_null(False).to_numpy(), series.is_null().to_numpy())
    if dtype == nw.Enum:
        return replace(_from_enum(series.to_native()), kind="category", ordered=True)
    if dtype in (nw.String, nw.Categorical):
        native, polars = series.to_native(), nw.get_native_namespace(series)
        levels = native.drop_nulls().unique().cast(str).sort()
        factor = _from_enum(native.cast(polars.Enum(levels)))
        return replace(factor, kind="text") if dtype == nw.String else factor
    value = from_array(series.to_numpy())
    if is_temporal(value) and getattr(dtype, "time_zone", None):
        return value.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return value


def _from_enum(series: Any) -> Factor:
    codes = series.to_physical().cast(int).fill_null(-1).to_numpy()
    return composed(Factor(codes, label_array(series.dtype.categories.to_list()), "plain"))


# Data in memory: pandas, Polars, PyArrow or a dict of arrays.

T = TypeVar("T")

_COPY_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3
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
        is_guarded = _COPY_ON_WRITE if is_pandas else isinstance(self._table, nw.DataFrame)

        def secured(name: str) -> Value:
            value = columns[name]
            if not (is_guarded and sharing.can_share(value)):
                return value.copy()
            return sharing.Shared(name, value, sharing.checksum(value))

        is_long = self.size >= sharing.PARALLEL_ROWS
        kept = in_parallel(secured, names) if is_long else map(secured, names)
        for name, value in zip(names, kept, strict=True):
            if isinstance(value, sharing.Shared):
                self.shared.append(replace(value, owner=self._table[keys[name]]))
            else:
                columns[name] = value
        return columns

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
            if isinstance(table, nw.DataFrame) and table.implementation.is_pyarrow():
                native = table.to_native()
                value = from_arrow(native[name], not is_polars_categorical(native.field(name)))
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
        if not isinstance(column, (np.ndarray, range)):
            column = nw.from_native(column, series_only=True, pass_through=True)
            if isinstance(column, nw.Series):
                return from_series(column)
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


def _other_table(data: Any) -> nw.DataFrame[Any]:
    """Return a Polars or Arrow table behind Narwhals' common interface."""
    if type(data).__module__.startswith("pyarrow") and hasattr(data, "column_names"):
        check_distinct(data.column_names, data.column_names)
        data = require("pyarrow", "files").table(data)
    table = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        raise DataError(
            f"The data is of type {type(data).__name__}. Pass a pandas, Polars or PyArrow "
            "table, or a dict of arrays. A fit also takes a path, a query, a Dask table, "
            "or a function that yields frames."
        )
    return table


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
