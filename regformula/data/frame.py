"""Data in memory: pandas, Polars, PyArrow or a dict of arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from regformula.data.source import Chunk
from regformula.data.values import (
    Array,
    Factor,
    Value,
    from_array,
    from_pandas,
    is_temporal,
    label_array,
    logical,
    take,
    to_pandas,
)
from regformula.errors import DataError, count, listing

T = TypeVar("T")

_COPY_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3
# Below this a copy costs nothing, and also guards against writes that bypass the frame.
_ALWAYS_COPY = 10_000


class Frame:
    """A table whose columns are read on first use and are safe from later edits to it.

    Parameters
    ----------
    data
        A pandas, Polars or PyArrow table, or a mapping of names to arrays.
    keep : bool
        False if the columns are only needed briefly, which saves copying them.
    """

    in_memory = True

    def __init__(self, data: Any, keep: bool = True) -> None:
        self._keep, self._is_sealed = keep, False
        self._columns: dict[str, Value] = {}
        self._guards: list[Any] = []
        self._data: Any
        self._index: pd.Index | None = None
        if isinstance(data, pd.DataFrame):
            self._data, self._index = data, data.index
            self.size = len(data.index)
        elif isinstance(data, Mapping):
            self._data = {str(name): values for name, values in data.items()}
            self.size = -1
        elif isinstance(data, np.ndarray) and data.dtype.names:
            self._data, self.size = {name: data[name] for name in data.dtype.names}, len(data)
        else:
            self._data = nw.from_native(data, eager_only=True, pass_through=True)
            if not isinstance(self._data, nw.DataFrame):
                raise DataError(
                    f"The data is of type {type(data).__name__}. Pass a pandas, Polars or PyArrow "
                    "table, or a dict of arrays. A fit also takes a path, a query, a Dask table, "
                    "or a function that yields frames."
                )
            self.size = len(self._data)

    @classmethod
    def of(cls, chunk: Chunk) -> Frame:
        """Return a frame of columns that are already converted."""
        frame = cls({})
        frame._data, frame._columns, frame.size = None, dict(chunk.columns), chunk.size
        frame._index = chunk.labels
        return frame

    @property
    def index(self) -> pd.Index:
        """The rows' labels."""
        return pd.RangeIndex(self.size) if self._index is None else self._index

    @property
    def names(self) -> list[str]:
        """The names of all columns."""
        if self._data is None:
            return list(self._columns)
        return list(map(str, self._data if isinstance(self._data, dict) else self._data.columns))

    def __contains__(self, name: object) -> bool:
        if name in self._columns:
            return True
        if isinstance(self._data, pd.DataFrame):
            return self._key(name) is not None
        if isinstance(self._data, nw.DataFrame):
            self._known: set[str] = getattr(self, "_known", None) or set(self._data.columns)
            return name in self._known
        return self._data is not None and name in self._data

    def head(self, columns: Sequence[str]) -> Chunk:
        """Return all rows of the given columns."""
        values = {name: self.read(name) for name in columns}
        if self.size < 0:
            self.size = max((np.size(column) for column in self._data.values()), default=0)
        return Chunk(values, self.size, self._index)

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T:
        """Apply ``function`` to the one chunk."""
        return function(self.head(columns))

    def read(self, name: str) -> Value:
        """Return one column."""
        if name not in self._columns:
            self._check_same_rows(name)
            self._columns[name] = self._convert(self._fetch(name), f"Column {name!r}")
        return self._columns[name]

    def attach(self, name: str, values: Any) -> Frame:
        """Return a frame with one more column. A Series is matched by label."""
        self._check_same_rows(name)
        values = np.full(self.size, values) if np.isscalar(values) and self.size >= 0 else values
        frame = copy.copy(self)
        frame._columns = {**self._columns, name: self._convert(values, name)}
        frame.size = self.size
        return frame

    def seal(self) -> None:
        """Note that the user has the data back, and may change it before more is read."""
        self._is_sealed = True

    def _check_same_rows(self, name: str) -> None:
        """Raise if a late column may no longer line up with those read before."""
        if not self._is_sealed or not isinstance(self._data, (pd.DataFrame, dict)):
            return
        live, some = Frame(self._data, keep=False), slice(None, None, self.size // 1000 + 1)
        known = [other for other in self._columns if other in live]
        known.sort(key=lambda other: isinstance(self._columns[other], Factor))

        def sample(frame: Frame, other: str) -> pd.DataFrame:
            return pd.DataFrame(to_pandas(take(frame.read(other), some))).astype(object)

        is_relabelled = isinstance(self._data, pd.DataFrame) and not live.index.equals(self.index)
        if is_relabelled or not all(sample(live, k).equals(sample(self, k)) for k in known[:3]):
            raise DataError(
                f"The data has changed since the model was made, so {name!r} may not line up "
                "with its rows. Make the model again."
            )

    def _key(self, name: object) -> Any:
        labels = self._data.columns
        if name in labels:
            return name
        if labels.inferred_type == "string":
            return None
        return next((label for label in labels if str(label) == name), None)

    def _fetch(self, name: str) -> Any:
        if not isinstance(self._data, pd.DataFrame):
            return self._data[name]
        key = self._key(name)
        if self.size <= _ALWAYS_COPY and (numbers := _bare_numbers(self._data, key)) is not None:
            return numbers
        column = self._data[key]
        if column.ndim > 1:
            raise DataError(f"The data has {column.shape[1]} columns named {name!r}. Rename them.")
        return column

    def _convert(self, column: Any, what: str) -> Value:
        try:
            value, shared = self._wrap(column)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"{what} cannot be used: {str(error).rstrip('.')}.") from None
        if self.size < 0:
            self.size = len(value)
        if len(value) != self.size:
            raise DataError(
                f"{what} has {count(len(value), 'value')}, but the data has "
                f"{count(self.size, 'row')}."
            )
        if not self._keep or (shared and self.size > _ALWAYS_COPY):
            return value
        return value.copy()

    def _wrap(self, column: Any) -> tuple[Value, bool]:
        """Return a column's value, and whether its memory is safe to share."""
        if type(column) is np.ndarray and column.ndim == 1:
            return from_array(column), False
        if isinstance(column, pd.Series):
            column = self._align(column)
            # pandas copies on write only while another Series refers to the data.
            self._guards.append(column)
            return from_pandas(column), _COPY_ON_WRITE and isinstance(column.dtype, _PLAIN)
        if isinstance(column, pd.DataFrame):
            if column.shape[1] == 1:
                return self._wrap(column.iloc[:, 0])
            return self._align(column).to_numpy(float, na_value=np.nan), False
        if isinstance(column, (pd.Index, pd.api.extensions.ExtensionArray)):
            return from_pandas(pd.Series(column)), False
        if not isinstance(column, (np.ndarray, list, tuple, range)):
            column = nw.from_native(column, series_only=True, pass_through=True)
            if isinstance(column, nw.Series):
                return _from_narwhals(column), True
        if isinstance(column, (list, tuple)):
            return from_pandas(pd.Series(column, dtype=None if column else float)), False
        array = np.atleast_1d(column)
        if array.ndim > 2:
            raise DataError(f"it has {array.ndim} dimensions")
        return from_array(array[:, 0] if array.shape[1:] == (1,) else array), False

    def _align(self, series: Any) -> Any:
        if self._index is None:
            if isinstance(self._data, dict):
                self._index = series.index
            return series
        if series.index is self._index or series.index.equals(self._index):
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

    def __copy__(self) -> Frame:
        twin = object.__new__(Frame)
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds only the columns that were used.
        return {**self.__dict__, "_data": None, "_guards": [], "_known": set()}


_PLAIN = (np.dtype, pd.CategoricalDtype)


def _bare_numbers(data: pd.DataFrame, key: Any) -> Array | None:
    """Return a column of plain numbers without making a Series, a sixth of a small fit's time."""
    position = data.columns.get_loc(key)
    # pandas has no public way to do this, so it is used only where it is offered.
    if type(position) is not int or not hasattr(data, "_get_column_array"):
        return None
    array = data._get_column_array(position)
    return array if type(array) is np.ndarray and array.dtype.kind in "fiu" else None


def _from_narwhals(series: Any) -> Value:
    dtype = series.dtype
    if dtype.is_float():
        return from_array(series.to_numpy())
    if dtype.is_integer():
        series = series.cast(nw.Int64) if dtype == nw.Int128 else series
        if not series.null_count():
            return from_array(series.to_numpy())
        return np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    if not series.implementation.is_polars():
        # Arrow's own conversion keeps time zones and the order of a dictionary.
        is_arrow = series.implementation.is_pyarrow()
        return from_pandas((series.to_native() if is_arrow else series).to_pandas())
    if dtype == nw.Boolean:
        return logical(series.fill_null(False).to_numpy(), series.is_null().to_numpy())
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        native, declared = series.to_native(), dtype == nw.Enum
        if not declared:
            polars = nw.get_native_namespace(series)
            native = native.cast(polars.Enum(native.drop_nulls().unique().cast(str).sort()))
        codes = native.to_physical().cast(int).fill_null(-1).to_numpy()
        levels = label_array(native.dtype.categories.to_list())
        kind = "category" if declared else "text" if dtype == nw.String else "plain"
        return Factor(codes, levels, kind, ordered=declared)  # type: ignore[arg-type]
    value = from_array(series.to_numpy())
    if zone := is_temporal(value) and getattr(dtype, "time_zone", None):
        return value.dt.tz_localize("UTC").dt.tz_convert(zone)
    return value
