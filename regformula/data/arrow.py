"""Columns of Arrow and Polars tables as values.

Narwhals is imported where it is used, which spares a fit to a pandas table the time.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import (
    Factor,
    Value,
    composed,
    from_array,
    from_pandas,
    is_temporal,
    label_array,
    logical,
)
from regformula.errors import DataError, require

# An interval in months has no one length. This is the Gregorian average.
_DAYS_IN_MONTH = 365.2425 / 12


def as_table(data: Any) -> Any:
    """Return a table of any library that Narwhals knows, behind its common interface."""
    import narwhals.stable.v1 as nw

    table = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        raise DataError(
            f"The data is of type {type(data).__name__}. Pass a pandas, Polars or PyArrow "
            "table, a dict of arrays, or a path. A fit also takes a query, a Dask table, "
            "or a function that yields frames."
        )
    return table


def from_series(column: Any) -> Value | None:
    """Convert a column of any library that Narwhals knows, or return None if it is not one."""
    import narwhals.stable.v1 as nw

    series = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return None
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
    import narwhals.stable.v1 as nw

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
