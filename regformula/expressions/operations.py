"""Operators and functions that work row by row, with R's rules for missing values."""

from __future__ import annotations

import datetime
import operator
from collections.abc import Callable
from functools import partial, reduce
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.values import (
    Array,
    Factor,
    Value,
    as_factor,
    as_float,
    as_stored,
    concatenate,
    from_array,
    from_pandas,
    is_missing,
    is_temporal,
    label_array,
    logical,
    to_pandas,
)
from regformula.errors import DataError, FormulaError, listing
from regformula.expressions.levels import plain_text, stored_label

TIMES = (pd.Series, datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
# As in R, the end of seq(0, 0.3, 0.1) counts although 0.3 / 0.1 rounds to just under 3.
_SEQUENCE_FUZZ = 1e-10
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_COMPARING_UFUNCS = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}


def numbers(value: Any) -> Any:
    """Return a column or a constant as float64."""
    if isinstance(value, pd.Series):
        return as_float(from_pandas(value))
    if isinstance(value, (np.ndarray, Factor)):
        return as_float(value)
    if isinstance(value, (Number, np.bool_)):
        return np.float64(value)  # type: ignore[arg-type]
    if isinstance(value, (list, tuple, range)) and not any(isinstance(v, str) for v in value):
        return np.array(value, dtype=float)
    raise FormulaError(f"expected a number, but found {str(value)[:40]!r}")


def whole_number(value: Any, what: str, low: int, high: int) -> int:
    """Return a constant argument as an integer in a range, or raise."""
    if not isinstance(value, (int, float, np.integer)) or not low <= value <= high or value % 1:
        raise FormulaError(f"{what} must be a whole number from {low} to the limit of {high:,}")
    return int(value)


def _as_time(value: Any, beside: Any = None) -> Any:
    """Return text or a date as a time, in the zone of the column beside it if it names none."""
    if not isinstance(value, (str, datetime.date)):
        return value if isinstance(value, TIMES) else numbers(value)
    time, zone = pd.Timestamp(value), getattr(getattr(beside, "dtype", None), "tz", None)
    return time.tz_localize(zone) if time.tz is None else time


def as_date(value: Any) -> Any:
    """Return text, or a column of it, as times. A column must be in ISO format."""
    if isinstance(value, (Factor, pd.Series)):
        return from_pandas(pd.to_datetime(to_pandas(value), format="ISO8601"))
    return pd.Timestamp(value)


def _comparable(value: Any, beside: Any) -> Any:
    """Return a side of a comparison. Widening would merge large IDs, and part float32 from 0.2."""
    if isinstance(value, (float, np.floating)):
        value = float(as_stored(value, beside))
    is_exact = [isinstance(v, (int, float)) or type(v) is np.ndarray for v in (value, beside)]
    return value if all(is_exact) else numbers(value)


def arithmetic(symbol: str, *operands: Any) -> Value:
    """Apply an arithmetic operator from left to right, in float64 so that nothing wraps round."""
    if symbol == "+" and len(operands) == 1:
        return numbers(operands[0])
    if symbol in ("+", "-", "/") and any(isinstance(item, TIMES) for item in operands):
        times = [_as_time(item, operands[0]) for item in operands]
        # Beside a plain number, a time counts as days.
        if all(isinstance(item, TIMES) for item in times):
            result = reduce(ARITHMETIC[symbol], times)
            return from_pandas(result) if isinstance(result, pd.Series) else result
    values = [numbers(item) for item in operands]
    if any(np.ndim(value) == 2 for value in values):
        values = [value[:, None] if np.ndim(value) == 1 else value for value in values]
    result = reduce(ARITHMETIC[symbol], values)
    if symbol == "**" and len(values) == 2 and any(np.ndim(value) for value in values):
        # IEEE has NaN**0 = 1**NaN = 1, which would fill a gap.
        result = np.where(np.isnan(values[0]) | np.isnan(values[1]), np.nan, result)
    is_whole = symbol != "/" and all(isinstance(item, int) for item in operands)
    return int(result) if is_whole and abs(result) < 2**53 and result % 1 == 0 else result


def negate(value: Any) -> Value:
    """Return minus a value."""
    return -value if type(value) is int else -numbers(value)


def _truth(truth: Any, missing: Any) -> Value:
    """Return a logical column, or a logical constant, with gaps where it is missing."""
    if np.ndim(truth) == 0:
        return np.nan if missing else bool(truth)
    if np.ndim(truth) > 1:
        raise FormulaError("a comparison needs single columns")
    return logical(np.asarray(truth), np.broadcast_to(missing, np.shape(truth)))


def _is_labels(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, Factor) and value.kind != "logical")


def _gaps(value: Any) -> Any:
    return (
        is_missing(value) if isinstance(value, (Factor, np.ndarray, pd.Series)) else pd.isna(value)
    )


def compare(symbol: str, left: Any, right: Any) -> Value:
    """Compare two values. The result is missing where either is."""
    test = _COMPARISONS[symbol]
    missing = _gaps(left) | _gaps(right)
    if np.ndim(missing) and missing.all():
        return _truth(missing, missing)
    if is_temporal(left) or is_temporal(right):
        return _truth(test(_as_time(left, right), _as_time(right, left)), missing)
    if not (_is_labels(left) or _is_labels(right)):
        return _truth(test(_comparable(left, right), _comparable(right, left)), missing)
    if isinstance(left, Factor) and np.isscalar(right):
        return _truth(left.spread(_compare_levels(test, left, right), False), missing)
    if isinstance(right, Factor) and np.isscalar(left):
        return compare(symbol.translate(str.maketrans("<>", "><")), right, left)
    if isinstance(left, str) and isinstance(right, str):
        return test(left, right)
    if np.isscalar(left) or np.isscalar(right):
        raise DataError("it compares numbers with text. Remove the quotes, or convert the column")
    truth, known = np.zeros(len(left), bool), ~missing
    truth[known] = test(_labels(left)[known], _labels(right)[known])
    return _truth(truth, missing)


def _compare_levels(test: Callable[[Any, Any], Any], factor: Factor, label: Any) -> Array:
    """Compare each level of a factor with one label: by position if the factor is ordered."""
    levels = factor.levels.tolist()
    if factor.kind != "text" and label in (texts := list(map(plain_text, levels))):
        label = levels[texts.index(label)]
    label = stored_label(label, factor.levels)
    if factor.ordered and label in levels:
        return np.asarray(test(np.arange(len(levels)), levels.index(label)))
    _check_comparable(levels, [label])
    return np.array([test(level, label) for level in levels], dtype=bool)


def _check_comparable(levels: list[Any], labels: list[Any]) -> None:
    if levels and not {isinstance(v, str) for v in levels} & {isinstance(v, str) for v in labels}:
        raise DataError(
            f"it compares {listing(labels, 3)} with values such as {listing(levels[:3])}, and "
            "text never equals a number. Add or remove the quotes, or convert the column"
        )


def _labels(value: Any) -> Any:
    if isinstance(value, (Factor, np.ndarray, pd.Series)):
        factor = as_factor(value)
        return factor.spread(factor.levels.astype(object), None)
    return value


def member(value: Any, options: Any) -> Value:
    """Return whether each row is one of the options."""
    options = [options] if np.isscalar(options) else list(options)
    factor = as_factor(value)
    levels = factor.levels.tolist()
    _check_comparable(levels, options)
    wanted = {stored_label(option, factor.levels) for option in options}
    found = np.array([level in wanted for level in levels], dtype=bool)
    return logical(factor.spread(found, False), factor.codes < 0)


def connect(decisive: bool, *operands: Any) -> Value:
    """Return ``|`` (True decides) or ``&`` (False decides), in three-valued logic."""
    values = np.array(np.broadcast_arrays(*map(numbers, operands)))
    gaps = np.isnan(values)
    decided = (((values != 0) == decisive) & ~gaps).any(axis=0)
    return _truth(decided == decisive, gaps.any(axis=0) & ~decided)


def invert(value: Any) -> Value:
    """Return the logical negation."""
    values = numbers(value)
    return _truth(values == 0, np.isnan(values))


def ifelse(test: Any, yes: Any, no: Any) -> Value:
    """Choose by row. The result is missing where the test is."""
    condition = numbers(test)
    missing = np.isnan(condition)
    if _is_labels(yes) or _is_labels(no):
        chosen = np.where(condition != 0, *(np.asarray(_labels(v), object) for v in (yes, no)))
        chosen[missing] = None
        codes, levels = pd.factorize(chosen)
        return Factor(codes, levels, "strings")
    result = np.where(missing, np.nan, np.where(condition != 0, numbers(yes), numbers(no)))
    if all(isinstance(value, (bool, Factor)) for value in (yes, no)):
        return _truth(result == 1, np.isnan(result))
    return result


def is_na(value: Any) -> Value:
    """Return which rows are missing."""
    return _truth(_gaps(value), False)


def not_na(value: Any) -> Value:
    """Return which rows are present."""
    return invert(is_na(value))


def elementwise(function: Any, *args: Any) -> Value:
    """Apply a NumPy ufunc."""
    # One argument too many would be taken for an array to write into.
    if len(args) != function.nin:
        raise FormulaError(f"np.{function.__name__} takes {function.nin} argument(s)")
    if function in _COMPARING_UFUNCS:
        return compare(_COMPARING_UFUNCS[function], *args)
    values = [numbers(arg) for arg in args]
    result = function(*values)
    if function in (np.fmax, np.fmin):
        return result
    if function in (np.isnan, np.isfinite):
        return _truth(result, False)
    if result.dtype == bool or len(values) > 1:
        missing = reduce(operator.or_, map(np.isnan, values))
        if result.dtype == bool:
            return _truth(result, missing)
        return np.where(missing, np.nan, result)[()]
    return result


def log(x: Any, base: Any = None) -> Value:
    """Return the logarithm, to R's optional base."""
    if base is None:
        return np.log(numbers(x))
    exact = {2: np.log2, 10: np.log10}.get(base) if isinstance(base, int) else None
    return exact(numbers(x)) if exact else np.log(numbers(x)) / np.log(numbers(base))


def rounded(x: Any, digits: Any = 0, decimals: Any = None) -> Value:
    """Round half to even, as R and NumPy do."""
    places = digits if decimals is None else decimals
    return np.round(numbers(x), whole_number(places, "digits", -300, 300))


def parallel(largest: bool, *args: Any, na_rm: bool = False) -> Value:
    """Return R's ``pmax`` or ``pmin``."""
    skipping, strict = (np.fmax, np.maximum) if largest else (np.fmin, np.minimum)
    return reduce(skipping if na_rm else strict, map(numbers, args))


def clip(x: Any, lower: Any = None, upper: Any = None, **bounds: Any) -> Value:
    """Limit values to a range, under pandas' or NumPy's names for its ends."""
    if unknown := set(bounds) - {"a_min", "a_max", "min", "max"}:
        raise FormulaError(f"clip() has no argument {listing(unknown)}")
    lower = bounds.get("a_min", bounds.get("min", lower))
    upper = bounds.get("a_max", bounds.get("max", upper))
    return np.clip(numbers(x), *(None if end is None else numbers(end) for end in (lower, upper)))


def between(x: Any, left: Any, right: Any, inclusive: str = "both") -> Value:
    """Return ``Series.between``."""
    symbols = {"both": ">= <=", "left": ">= <", "right": "> <=", "neither": "> <"}[inclusive]
    above, below = symbols.split()
    return connect(False, compare(above, x, left), compare(below, x, right))


def fillna(x: Any, value: Any) -> Value:
    """Fill the gaps of a column."""
    if isinstance(x, Factor) and x.kind == "category" and np.isscalar(value):
        filler = Factor(np.zeros(1, dtype=int), label_array([value]), "category")
        both = concatenate([x, filler])
        return both.with_codes(np.where(x.codes < 0, both.codes[-1], both.codes[:-1]))
    return ifelse(is_na(x), value, x)


def astype(x: Any, dtype: Any) -> Value:
    """Return ``Series.astype`` for numbers, booleans and labels. Gaps stay gaps."""
    name = str(getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)).lower()
    if name in ("category", "str", "string", "object"):
        factor = as_factor(x)
        if name.startswith("str"):
            return Factor(factor.codes, label_array([str(v) for v in factor.levels]), "strings")
        return factor if factor.kind != "text" else Factor(factor.codes, factor.levels, "plain")
    if not name.startswith(("int", "float", "bool")):
        raise FormulaError(f"astype({dtype!r}) is not supported. Convert the column in the data")
    x = float(x) if isinstance(x, str) else x
    values = x.spread(x.levels.astype(float), np.nan) if _is_labels(x) else numbers(x)
    if name.startswith("bool"):
        return _truth(values != 0, np.isnan(values))
    return np.trunc(values) if name.startswith("int") else values


def combine(*items: Any) -> list[Any]:
    """Return R's ``c()``."""
    combined: list[Any] = []
    for item in items:
        combined.extend(item if pd.api.types.is_list_like(item) else [item])
    return combined


def sequence(start: Any = 1, to: Any = 1, by: Any = None, **options: Any) -> list[Any]:
    """Return R's ``seq()``, or ``start:to``."""
    start, length_out = options.pop("from", start), options.pop("length", None)
    length_out = options.pop("length_out", length_out)
    if options:
        raise FormulaError(f"seq() has no argument {listing(options)}")
    if length_out is not None:
        size = whole_number(length_out, "length.out", 1, limits.SEQUENCE)
        return list(np.linspace(start, to, size).tolist())
    step = (1 if to >= start else -1) if by is None else by
    size = whole_number((to - start) / step // 1 + 1, "a sequence's length", 1, limits.SEQUENCE)
    if abs((to - start) / step - size) < _SEQUENCE_FUZZ:
        size += 1
    return [start + step * i for i in range(size)]


def stack(*columns: Any) -> Array:
    """Return R's ``cbind()``."""
    return np.column_stack([numbers(column) for column in columns])


def column_of(matrix: Array, position: int) -> Array:
    """Return one column of a matrix."""
    return matrix[:, position]


def on_series(path: str, value: Any, *args: Any, **keywords: Any) -> Value:
    """Get or call a row-by-row attribute of a Series, such as ``dt.year`` or ``str.lower``."""
    missing = is_missing(value)
    maps_gaps = path == "map" and pd.isna(list(args[0])).any()
    if path == "replace" or "na" in keywords or maps_gaps:
        return from_pandas(operator.attrgetter(path)(to_pandas(value))(*args, **keywords))
    if missing.all():
        return np.full(len(value), np.nan)
    result = operator.attrgetter(path)(to_pandas(value)[~missing])
    result = result(*args, **keywords) if callable(result) else result
    return keep_gaps(from_pandas(result.convert_dtypes().reindex(range(len(value)))), missing)


def keep_gaps(value: Value, missing: Array) -> Value:
    """Return a value that is also missing in the given rows."""
    if not missing.any():
        return value
    if isinstance(value, Factor):
        return value.with_codes(np.where(missing, -1, value.codes))
    if is_temporal(value):
        return value.mask(missing)
    return from_array(np.ma.array(value, mask=np.broadcast_to(missing, value.T.shape).T))


def _as_list(*items: Any) -> list[Any]:
    return list(items)


def _as_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{symbol: partial(arithmetic, symbol) for symbol in ARITHMETIC},
    **{symbol: partial(compare, symbol) for symbol in _COMPARISONS},
    "&": partial(connect, False),
    "|": partial(connect, True),
    "!": invert,
    "negate": negate,
    "log": log,
    "in": member,
    "if": ifelse,
    ":": sequence,
    "list": _as_list,
    "dict": _as_dict,
    "slice": slice,
}
