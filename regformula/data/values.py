"""The few forms that a column takes inside regformula, and conversions between them.

A value is one of:

- a NumPy array of floats (NaN is missing) or integers (masked where missing);
- a two-dimensional float array, for a transform with several columns;
- a `Factor`, for text, categories and booleans;
- a pandas Series, for dates and durations only.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from regformula.errors import DataError, listing, require

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Any

_BOOLEANS = np.array([False, True])
_NUMERIC_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal", "integer-na", "empty")


@dataclass(frozen=True, eq=False)
class Factor:
    """Labels, stored as positions in ``levels``; -1 is missing.

    Attributes
    ----------
    kind : {"text", "strings", "plain", "category", "logical"}
        Only a category's levels are in a meaningful order; others are sorted when learned.
        Text comes from the data, and is checked for numbers in disguise. Strings are text that a
        formula computed, and plain labels anything else.
    contrast, reference
        What the formula asked for, if anything.
    """

    codes: Array
    levels: Array
    kind: Literal["text", "strings", "plain", "category", "logical"]
    ordered: bool = False
    contrast: Any = None
    reference: Any = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> Factor:
        return self.with_codes(self.codes[rows])

    def copy(self) -> Factor:
        """Return a factor that shares no rows with this one."""
        return self.with_codes(self.codes.copy())

    def with_codes(self, codes: Array) -> Factor:
        """Return other rows of the same levels."""
        return Factor(codes, self.levels, self.kind, self.ordered, self.contrast, self.reference)

    def renamed(self, names: Sequence[Any]) -> Factor:
        """Return the factor with a new name for each level. Equal names merge; None is missing."""
        codes, levels = pd.factorize(label_array(names))
        return replace(self, codes=self.spread(codes, -1), levels=levels)

    def spread(self, by_level: Array, missing: Any) -> Array:
        """Return for each row the entry of ``by_level`` that belongs to its level."""
        return np.append(by_level, missing).take(self.codes)


def logical(truth: Array, missing: Array | None = None) -> Factor:
    """Return booleans as a factor, which unlike a boolean array can be missing."""
    codes = truth.astype(np.int8)
    if missing is not None:
        codes[missing] = -1
    return Factor(codes, _BOOLEANS, "logical")


def label_array(labels: Sequence[Any]) -> Array:
    """Return labels as a flat object array, even if they are tuples."""
    return np.fromiter(labels, dtype=object, count=len(labels))


def is_temporal(value: Value) -> bool:
    """Return whether a value holds dates or durations."""
    return isinstance(value, pd.Series)


def from_array(array: Array) -> Value:
    """Convert a NumPy array, without copying numbers."""
    if array.dtype.kind in "fiu":
        if array.dtype.kind == "f" and isinstance(array, np.ma.MaskedArray):
            return array.filled(np.nan)
        return array
    if array.ndim == 2:
        return array.astype(float)
    if array.dtype.kind == "b":
        return logical(np.asarray(array), np.ma.getmaskarray(array))
    return from_pandas(pd.Series(array))


def from_pandas(series: pd.Series) -> Value:
    """Convert a Series of any dtype, without copying plain numbers."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        return from_array(series.values)
    if isinstance(dtype, pd.CategoricalDtype):
        levels = dtype.categories
        labels = levels.to_numpy() if levels.dtype.kind in "fiu" else label_array(levels.tolist())
        return composed(Factor(series.array.codes, labels, "category", bool(dtype.ordered)))
    if isinstance(dtype, pd.StringDtype):
        return _factorize(series, "text")
    if isinstance(dtype, pd.PeriodDtype):
        return from_pandas(series.dt.to_timestamp())
    if isinstance(dtype, pd.SparseDtype):
        return from_pandas(series.sparse.to_dense())
    if dtype.kind in "iub":
        missing = series.isna().to_numpy()
        filled = series.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return from_array(np.ma.array(filled, mask=missing) if missing.any() else filled)
    if dtype.kind == "f":
        return series.to_numpy(dtype.numpy_dtype, na_value=np.nan)
    if isinstance(dtype, pd.ArrowDtype):
        if dtype.kind == "U":
            return _factorize(series, "text")
        arrow = require("pyarrow", "files")
        return from_pandas(arrow.array(series).to_pandas(date_as_object=False))
    if dtype.kind in "mM":
        return series.reset_index(drop=True)
    if dtype.kind == "c":
        raise DataError("it holds complex numbers. Use their real part or modulus")
    return _from_objects(series)


def _from_objects(series: pd.Series) -> Value:
    inferred = pd.api.types.infer_dtype(series, skipna=True)
    if inferred == "string":
        return _factorize(series, "text")
    if inferred.startswith("mixed") and series.hasnans:
        inferred = pd.api.types.infer_dtype(series.dropna())
    if inferred == "integer" and series.dropna().abs().max() < 2**63:
        return from_pandas(series.where(series.notna(), None).astype("Int64"))
    if inferred in _NUMERIC_OBJECTS:
        return series.to_numpy(object, na_value=np.nan).astype(float)
    if inferred == "boolean":
        return from_pandas(series.astype("boolean"))
    if inferred in ("date", "datetime", "datetime64"):
        zones = {getattr(time, "tzinfo", None) for time in series.dropna()}
        return from_pandas(pd.to_datetime(series, utc=len(zones) > 1))
    if inferred in ("timedelta", "timedelta64"):
        return from_pandas(pd.to_timedelta(series))
    try:
        return _factorize(series, "text" if inferred.startswith("mixed") else "plain")
    except TypeError:
        raise DataError("it holds lists or other collections. Give one value a row") from None


def _factorize(series: pd.Series, kind: Literal["text", "plain"]) -> Factor:
    codes, levels = series.array.factorize()
    return composed(Factor(codes, np.asarray(levels, dtype=object), kind))


def composed(factor: Factor) -> Factor:
    """Return a factor in which "é" is one level, be it one character, two, or bytes."""
    levels = factor.levels.tolist() if factor.levels.dtype == object else []
    if all(v.isascii() if isinstance(v, str) else not isinstance(v, bytes) for v in levels):
        return factor
    texts = [decoded(v) if isinstance(v, bytes) else v for v in levels]
    return factor.renamed(
        [unicodedata.normalize("NFC", v) if isinstance(v, str) else v for v in texts]
    )


def decoded(label: bytes) -> str:
    """Return bytes as UTF-8 text. Any that are not get an escape, so labels stay distinct."""
    return label.decode(errors="backslashreplace")


def to_pandas(value: Value) -> Any:
    """Return a value as a new Series with wide numbers, for methods and users' functions."""
    if isinstance(value, Factor):
        if value.kind == "category":
            return pd.Series(pd.Categorical.from_codes(value.codes, value.levels, value.ordered))
        if value.kind == "logical":
            truth, missing = value.codes == 1, value.codes < 0
            return pd.Series(pd.arrays.BooleanArray(truth, missing) if missing.any() else truth)
        return pd.Series(value.spread(value.levels.astype(object), np.nan)).infer_objects()
    if is_temporal(value):
        return value.reset_index(drop=True).copy()
    if value.ndim == 2:
        return value.copy()
    if value.dtype.kind == "f" or isinstance(value, np.ma.MaskedArray):
        return pd.Series(as_float(value), copy=True)
    return pd.Series(value.astype(np.int64))


def as_float(value: Value) -> Array:
    """Return a value as float64. Booleans are 0 and 1, and times are days since 1970."""
    if type(value) is np.ndarray:
        return value.astype(np.float64, copy=False)
    if isinstance(value, Factor):
        if value.kind != "logical" and (value.codes >= 0).any():
            raise DataError(
                f"it needs numbers but is given labels ({listing(value.levels[:4].tolist(), 3)}). "
                "Convert the column with pd.to_numeric, or use it as a factor"
            )
        return value.spread(np.arange(len(value.levels), dtype=float), np.nan)
    if is_temporal(value):
        if value.dtype.kind == "M":
            value = value - pd.Timestamp(0, unit="s", tz="UTC" if value.dt.tz else None)
        return np.asarray(value / pd.Timedelta(days=1), dtype=float)
    return np.asarray(np.ma.filled(value.astype(np.float64), np.nan))


def as_stored(numbers: Any, column: Value) -> Any:
    """Return numbers as a column would store them: in float32, 0.1 is 0.10000000149."""
    if type(column) is not np.ndarray or column.dtype.kind != "f":
        return numbers
    return np.asarray(numbers, dtype=column.dtype).astype(np.float64)[()]


def as_factor(value: Value) -> Factor:
    """Return a value as labels, one level for each distinct number or time."""
    if isinstance(value, Factor):
        return value
    if is_temporal(value):
        return _factorize(value, "plain")
    if value.ndim != 1:
        raise DataError("several columns cannot be one factor")
    if isinstance(value, np.ma.MaskedArray):
        factor = as_factor(value.filled(0))
        return replace(factor, codes=np.where(np.ma.getmaskarray(value), -1, factor.codes))
    if value.dtype.kind == "i" and len(value):
        low, high = int(value.min()), int(value.max())
        # Whole numbers in a narrow range are their own codes, which saves hashing them.
        if high - low < len(value):
            codes = np.subtract(value, low, dtype=np.intp) if low else value
            return Factor(codes, np.arange(low, high + 1), "plain")
    codes, levels = pd.factorize(value)
    return Factor(codes, levels, "plain")


def quotient(numerator: Any, denominator: Array, otherwise: float) -> Array:
    """Divide, with ``otherwise`` where the denominator is zero."""
    result = np.full(denominator.shape, otherwise)
    np.divide(numerator, denominator, out=result, where=denominator != 0)
    return result


def is_missing(value: Value) -> Array:
    """Return which rows of a value are missing."""
    if isinstance(value, Factor):
        return value.codes < 0
    if is_temporal(value):
        return np.asarray(value.isna())
    if value.dtype.kind != "f":
        return np.ma.getmaskarray(value)
    return np.asarray(np.isnan(value) if value.ndim == 1 else np.isnan(value).any(axis=1))


def take(value: Value, rows: Any) -> Value:
    """Return the given rows of a value."""
    return value.iloc[rows].reset_index(drop=True) if is_temporal(value) else value[rows]


def concatenate(parts: Sequence[Value]) -> Value:
    """Stack values of one column. Levels come in the order of the first part that has them."""
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts)
    if all(isinstance(part, np.ndarray) for part in parts):
        return from_array(np.ma.concatenate(parts))
    if all(isinstance(part, Factor) for part in parts):
        positions, levels = pd.factorize(np.concatenate([part.levels for part in parts]))
        codes, start = [], 0
        for part in parts:
            stop = start + len(part.levels)
            codes.append(part.spread(positions[start:stop], -1))
            start = stop
        return replace(parts[0], codes=np.concatenate(codes), levels=levels)
    if all(is_temporal(part) and part.dtype == parts[0].dtype for part in parts):
        return pd.concat(parts, ignore_index=True)
    series = [to_pandas(part).astype(object) for part in parts]
    return from_pandas(pd.concat(series, ignore_index=True))


def common_order(parts: Sequence[Factor]) -> Factor:
    """Return the part of a column with the most levels, whose order stands if the others agree.

    Parts that each made up their own categories agree on no order, and then the labels are plain.
    """
    widest = max(parts, key=lambda part: len(part.levels))
    has_categories = any(part.kind == "category" for part in parts)
    for part in parts:
        agrees = part.kind != "plain"
        if agrees and has_categories and not np.array_equal(widest.levels, part.levels):
            positions = pd.Index(widest.levels).get_indexer(part.levels)
            agrees = (positions >= 0).all() and (np.diff(positions) >= 0).all()
        if not agrees:
            return replace(widest, kind="plain", ordered=False)
    return widest


def gaps_like(value: Value, size: int) -> Value:
    """Return so many missing entries, of the same type as a value."""
    if isinstance(value, Factor):
        return value.with_codes(np.full(size, -1, dtype=np.int8))
    if is_temporal(value):
        return pd.Series(pd.NaT, index=range(size), dtype=value.dtype)
    if value.dtype.kind == "f":
        return np.full((size, *value.shape[1:]), np.nan, dtype=value.dtype)
    return np.ma.array(np.zeros(size, dtype=value.dtype), mask=True)


def kind_of(value: Value) -> str:
    """Say what a value holds. All parts of a column must hold the same."""
    if isinstance(value, Factor):
        return "booleans" if value.kind == "logical" else "labels"
    if not is_temporal(value):
        return "numbers"
    if value.dtype.kind == "m":
        return "durations"
    return "dates" if value.dt.tz is None else "dates with a time zone"


def is_same(first: Value, second: Value) -> bool:
    """Return whether two values are equal in every row, gaps included."""
    if len(first) != len(second) or kind_of(first) != kind_of(second):
        return False
    if isinstance(first, Factor):
        codes = concatenate([first, second]).codes
        return np.array_equal(codes[: len(first)], codes[len(first) :])
    first, second = as_float(first), as_float(second)
    # The comparison that allows for NaN is several times slower.
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
