"""Calls that regformula knows nothing about: pandas methods and the user's own functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Factor, Value, from_array, from_pandas, is_missing, to_pandas
from regformula.design.language.operations import keep_gaps

# pandas methods and NumPy functions that deal with gaps themselves, or move values between rows.
_OWN_GAPS = frozenset(
    "fillna ffill bfill interpolate combine_first where mask replace shift diff pct_change "
    "transform nan_to_num roll isna isnull notna notnull duplicated".split()
)


@dataclass(frozen=True)
class Handle:
    """A foreign result that is not a column, such as a ``groupby`` or a summary."""

    content: Any

    @property
    def is_constant(self) -> bool:
        """Whether this is a finished value, not a step on the way to a column."""
        content = self.content
        return isinstance(
            content, (pd.Series, pd.DataFrame, pd.Index, pd.Timestamp, pd.Timedelta)
        ) or (not type(content).__module__.startswith("pandas"))


def call(function: Callable[..., Any], is_column: tuple[Any, ...], *args: Any, **kw: Any) -> Any:
    """Call a foreign function on copies of the columns, as pandas Series.

    ``is_column`` has the positions and keywords of the arguments that are not constants.
    """
    given: dict[Any, Any] = {**dict(enumerate(args)), **kw}
    columns = [given[key] for key in is_column if not isinstance(given[key], Handle)]
    for key in is_column:
        value = given[key]
        given[key] = value.content if isinstance(value, Handle) else to_pandas(value)
    result = function(*[given[i] for i in range(len(args))], **{key: given[key] for key in kw})
    if not is_column:
        return Handle(result)
    value = _as_column(result, len(columns[0]) if columns else None)
    if isinstance(value, Handle) or not columns or _name(function) in _OWN_GAPS:
        return value
    # Code that compares or counts gives False or 0 for a gap. Only floats can show that it was
    # filled on purpose, and only in the user's own function.
    is_users = not isinstance(function, Member) and not _is_numpy(function)
    if is_users and not isinstance(value, Factor) and value.dtype.kind == "f":
        return value
    return keep_gaps(value, reduce(operator.or_, map(is_missing, columns)))


def _is_numpy(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("numpy")


def _name(function: Any) -> str:
    return str(function.path if isinstance(function, Member) else getattr(function, "__name__", ""))


def _as_column(result: Any, size: int | None) -> Value:
    if isinstance(result, (pd.Series, pd.DataFrame)):
        # Our Series are labelled 0, 1, ... with no name; anything else is a summary.
        index = result.index
        if index.dtype.kind != "i" or index.name is not None or size not in (None, len(index)):
            return Handle(result)
        if not index.equals(pd.RangeIndex(len(index))):
            result = result.sort_index()
            if not result.index.equals(pd.RangeIndex(len(index))):
                return Handle(result)
        return from_pandas(result) if result.ndim == 1 else from_array(result.to_numpy(float))
    if isinstance(result, (np.ndarray, list, pd.Index, pd.api.extensions.ExtensionArray)):
        if np.ndim(result) == 1 and len(result) == size:
            return from_pandas(pd.Series(result))
        if np.ndim(result) == 2 and len(result) == size:
            matrix = np.asarray(result, dtype=float)
            return matrix[:, 0] if matrix.shape[1] == 1 else matrix
    return Handle(result)


@dataclass(frozen=True)
class Member:
    """Gets an attribute of its first argument, and calls it if the formula does."""

    path: str
    is_called: bool

    def __call__(self, owner: Any, /, *args: Any, **keywords: Any) -> Any:
        """Return the attribute, or its result."""
        member = operator.attrgetter(self.path)(owner)
        return member(*args, **keywords) if self.is_called else member
