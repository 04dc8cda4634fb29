"""Calls that regformula knows nothing about: pandas methods and the user's own functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Factor, Value, from_array, from_pandas, is_missing, to_pandas
from regformula.errors import FormulaError
from regformula.expressions.nodes import Apply, Function, Kind, Node
from regformula.expressions.operations import keep_gaps

# pandas methods and NumPy functions that deal with gaps themselves, or move values between rows.
_OWN_GAPS = frozenset(
    "fillna ffill bfill interpolate combine_first where mask replace shift diff pct_change "
    "transform nan_to_num roll isna isnull notna notnull duplicated".split()
)
_RUN_USERS_CODE = frozenset(["apply", "map", "pipe"])
_FINISHED = (pd.Series, pd.DataFrame, pd.Index, pd.Timestamp, pd.Timedelta)


@dataclass(frozen=True)
class Handle:
    """A foreign result that is not a column, such as a ``groupby`` or a summary.

    ``columns`` are those that it holds, if it is a list of them.
    """

    content: Any
    columns: tuple[Value, ...] = ()

    @property
    def is_constant(self) -> bool:
        """Whether this is a finished value, not a step on the way to a column."""
        is_pandas = type(self.content).__module__.startswith("pandas")
        return not self.columns and (not is_pandas or isinstance(self.content, _FINISHED))


@dataclass(frozen=True)
class Member:
    """Gets an attribute of its first argument, and calls it if the formula does."""

    path: str
    is_called: bool

    def __call__(self, owner: Any, /, *args: Any, **keywords: Any) -> Any:
        """Return the attribute, or its result."""
        member = operator.attrgetter(self.path)(owner)
        return member(*args, **keywords) if self.is_called else member


INDEX = Member("__getitem__", is_called=True)


def as_list(*items: Any) -> list[Any]:
    """Return a list that holds columns, as ``np.select`` takes."""
    return list(items)


def with_column_keys(node: Apply) -> Apply:
    """Return a foreign call that tells `call` which of its arguments are columns."""
    keyed: dict[int | str, Node] = dict([*enumerate(node.args), *node.keywords.items()])
    column_keys = tuple(key for key, child in keyed.items() if child.columns)
    function = Function(node.function.name, partial(node.function.call, column_keys), Kind.WHOLE)
    return replace(node, function=function)


def call(
    function: Callable[..., Any],
    column_keys: tuple[int | str, ...],
    labels: pd.Index,
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    """Call a foreign function on copies of the columns, as Series with the rows' labels.

    ``column_keys`` has the positions and keywords of the arguments that are not constants.
    """
    given: dict[Any, Any] = {**dict(enumerate(args)), **kw}
    columns: list[Value] = []
    for key, value in given.items():
        if isinstance(value, Handle):
            given[key] = value.content
            columns += value.columns
        elif key in column_keys:
            copy = to_pandas(value)
            given[key] = copy.set_axis(labels) if isinstance(copy, pd.Series) else copy
            columns.append(value)
        elif isinstance(value, Function):
            given[key] = value.native or value.name
    if function == INDEX:
        _check_index(given[0], given[1], column_keys)
    result = function(*[given[i] for i in range(len(args))], **{key: given[key] for key in kw})
    if not column_keys or function is as_list:
        return Handle(result, tuple(columns))
    if _is_reordered(result, labels):
        result = result.reindex(labels)
        _check_not_only_moved(function, result, given.values())
    value = _as_column(result, labels)
    if isinstance(value, Handle) or not columns:
        return value
    if "na" in kw or _fills_gaps(function, columns, value):
        return value
    return keep_gaps(value, reduce(operator.or_, map(is_missing, columns)))


def _fills_gaps(function: Any, columns: list[Value], value: Value) -> bool:
    """Return whether a value where an input is missing was put there on purpose."""
    name = function.path if isinstance(function, Member) else getattr(function, "__name__", "")
    if name in _OWN_GAPS:
        return True
    is_numpy = str(getattr(function, "__module__", "")).startswith("numpy")
    if is_numpy or (isinstance(function, Member) and name not in _RUN_USERS_CODE):
        return False
    # The user's code may fill a gap, but code that compares or counts just gives False or 0.
    if isinstance(value, Factor):
        return value.kind != "logical" and all(isinstance(column, Factor) for column in columns)
    return bool(value.dtype.kind == "f" and not np.isin(value, (0, 1)).all())


def _check_index(owner: Any, index: Any, column_keys: tuple[int | str, ...]) -> None:
    """Raise for ``x[p]``, whose rows R counts from 1, NumPy from 0 and pandas by their labels."""
    if 1 not in column_keys or pd.api.types.is_bool_dtype(index):
        return
    if 0 in column_keys:
        raise FormulaError(
            "a column cannot be indexed by another. Store the picked values in the data; "
            "for a slope in each group, write C(id):x, or absorb it as in y ~ z | id[x]"
        )
    if isinstance(owner, pd.Series):
        raise FormulaError("a Series cannot be indexed by a column. Write column.map(series)")


def _is_reordered(result: Any, labels: pd.Index) -> bool:
    """Return whether a result has the rows' labels, but in another order."""
    if not isinstance(result, (pd.Series, pd.DataFrame)) or result.index.equals(labels):
        return False
    index = result.index
    return bool(index.names == labels.names and index.is_unique and labels.isin(index).all())


def _check_not_only_moved(function: Any, realigned: pd.Series, arguments: Iterable[Any]) -> None:
    """Raise if putting the rows back in order undid all that a call did, as for ``x[::-1]``."""
    columns = [given for given in arguments if isinstance(given, pd.Series)]
    if function == INDEX or any(map(realigned.equals, columns)):
        raise FormulaError(
            "it only moves values between rows, and their labels would move them back. "
            "Store the moved values as a column of the data"
        )


def _as_column(result: Any, labels: pd.Index) -> Value:
    if isinstance(result, (pd.Series, pd.DataFrame)):
        # Other labels than the rows' mean a summary, such as the means of groups.
        if not result.index.equals(labels):
            return Handle(result)
        return from_pandas(result) if result.ndim == 1 else from_array(result.to_numpy(float))
    if isinstance(result, (np.ndarray, list, pd.Index, pd.api.extensions.ExtensionArray)):
        if np.ndim(result) == 1 and len(result) == len(labels):
            return from_pandas(pd.Series(result))
        if np.ndim(result) == 2 and len(result) == len(labels):
            matrix = np.asarray(result, dtype=float)
            return matrix[:, 0] if matrix.shape[1] == 1 else matrix
    return Handle(result)
