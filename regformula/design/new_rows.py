"""Turn new data into rows with what a fit learned, or refuse where that cannot be right."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.frame import Frame
from regformula.data.source import Chunk
from regformula.data.values import (
    Array,
    Factor,
    Value,
    as_factor,
    as_float,
    concatenate,
    is_missing,
    is_temporal,
)
from regformula.design.design import Design
from regformula.design.inputs import Input, find_gaps
from regformula.design.rows import Rows
from regformula.errors import DataError, closest, count, listing, warn
from regformula.expressions.levels import check_known, recode
from regformula.expressions.nodes import Apply, blaming, evaluate, walk
from regformula.expressions.operations import as_date

# Values that are summed in another order differ by this share of themselves,
_ROUNDING = 1e-12
# and those that cancel to nearly 0 by this share of a typical value.
_CANCELLATION = 1e-13


def read_new(
    design: Design, data: Any, arrays: Mapping[str, Any], also: Collection[str] = ()
) -> tuple[Chunk, pd.Index]:
    """Return the columns that predictions need, and the rows' labels.

    ``arrays`` supplies the columns that were given to the fit as arrays, such as an offset.
    ``also`` names parts, groups and row columns to read although a prediction can do without.
    """
    if isinstance(data, Chunk):
        return data, pd.RangeIndex(data.size)
    schema, frame = design.schema, Frame(as_table(data), keep=False)
    columns = schema.inputs.for_prediction(also).columns
    if schema.inputs.panel:
        frame = schema.inputs.panel.completed(frame, columns)
    if unused := [name for name in arrays if name not in columns]:
        raise DataError(f"The fit had no array as {unused[0]}, so the new rows take none.")
    for name in columns:
        if name not in arrays and name not in frame:
            if name.endswith("="):
                raise DataError(f"The fit was given {name} as an array, so predict() needs it too.")
            raise DataError(f"The new data has no column {name!r}. {closest(name, frame.names)}")
    frame.head([name for name in columns if name not in arrays])
    for name, values in arrays.items():
        frame = frame.attach(name, values)
    chunk = frame.head(columns)
    values = {k: _like_fitted(k, v, schema.forms.get(k)) for k, v in chunk.columns.items()}
    return Chunk(values, chunk.size), frame.index


def as_table(data: Any) -> Any:
    """Return one row, a list of rows or a dict with single values as a table."""
    if isinstance(data, pd.Series):
        is_column = data.name is not None and data.index.inferred_type != "string"
        return data.to_frame() if is_column else data.to_frame().T.infer_objects()
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return pd.DataFrame(data)
    if isinstance(data, Mapping):
        sizes = [len(value) for value in data.values() if pd.api.types.is_list_like(value)]
        size = max(sizes, default=1)
        return {k: v if pd.api.types.is_list_like(v) else [v] * size for k, v in data.items()}
    return data


def _like_fitted(name: str, value: Value, form: Value) -> Value:
    """Return a new column in the level order or the time zone that it had in the fit."""
    if isinstance(form, Factor):
        return concatenate([form, as_factor(value)])
    if form is None and not is_temporal(value):
        return value
    if (
        is_temporal(form)
        and form.dtype.kind == "M"
        and (isinstance(value, Factor) or is_missing(value).all())
    ):
        with blaming(name):
            value = as_date(as_factor(value))
    if _describe(value) != _describe(form):
        raise DataError(f"{name} held {_describe(form)} in the fit, but here {_describe(value)}.")
    if not is_temporal(value) or value.dtype.kind == "m":
        return value
    with blaming(name):
        return (value.dt.tz_convert if value.dt.tz else value.dt.tz_localize)(form.dt.tz)


def _describe(value: Value) -> str:
    if is_temporal(value):
        return "dates" if value.dtype.kind == "M" else "durations"
    return count(value.shape[1], "column") if getattr(value, "ndim", 1) > 1 else "numbers or labels"


def rows_of(
    design: Design,
    chunk: Chunk,
    quiet: bool = False,
    also: Collection[str] = (),
    unseen: str = "raise",
) -> Rows:
    """Return a chunk's rows. ``positions`` leaves out those that cannot be predicted.

    ``also`` is as in `read_new`. A group that the fit did not see has the code -1. Any other
    level that it did not see is an error, unless ``unseen`` is "nan".
    """
    schema = design.schema
    inputs = schema.inputs.for_prediction(also)
    for item in inputs.all:
        read_input(item, design, chunk)
    gaps, faults = find_gaps(inputs.all, chunk)
    strangers = [
        _rows_with_unseen_levels(item, chunk, schema.levels[item], may_have=unseen == "nan")
        for item in inputs.all
        if item.is_factor and item not in inputs.groups.values()
    ]
    if not quiet:
        for label, rows in faults.items():
            warn(f"{label} is infinite or undefined in {count(rows.sum(), 'row')}, which get NaN.")
        for label, rows in gaps.items():
            _warn_if_outside_bins(label, rows, inputs.all, chunk)
        _warn_if_extrapolating(inputs.all, chunk)
    unusable = [*gaps.values(), *faults.values(), *(rows for rows in strangers if rows.any())]
    positions = np.flatnonzero(~np.logical_or.reduce(unusable)) if unusable else None
    return schema.rows(inputs, chunk, positions)


def _rows_with_unseen_levels(item: Input, chunk: Chunk, levels: Array, may_have: bool) -> Array:
    value = item.read(chunk)
    codes = recode(value, levels)
    is_unseen = np.asarray((codes < 0) & (value.codes >= 0))
    if not is_unseen.any():
        return is_unseen
    if not may_have:
        with blaming(item.label):
            check_known(value, codes, levels)
    labels = listing(value.levels[np.unique(value.codes[is_unseen])].tolist(), 4)
    warn(f"{count(is_unseen.sum(), 'row')} get NaN: {item.label} was not fitted at {labels}.")
    return is_unseen


def read_input(item: Input, design: Design, chunk: Chunk) -> Value:
    """Return one input of new rows."""
    if not item.node.rowwise and item not in chunk.memo:
        chunk.memo[item] = _beside_fitted_rows(item, design, chunk)
    return item.read(chunk)


def _warn_if_outside_bins(label: str, rows: Array, inputs: list[Input], chunk: Chunk) -> None:
    columns = {name for item in inputs if item.label == label for name in item.node.columns}
    given = np.logical_or.reduce([is_missing(chunk.columns[name]) for name in columns])
    if outside := np.count_nonzero(rows & ~given):
        warn(f"{label} has no value for {count(outside, 'row')}, which get NaN.")


def _warn_if_extrapolating(inputs: list[Input], chunk: Chunk) -> None:
    bounded = {
        node: (item.label, node.bounds)
        for item in inputs
        for node in walk(item.node)
        if isinstance(node, Apply) and node.bounds and node.rowwise
    }
    for node, (label, (low, high)) in bounded.items():
        x = as_float(evaluate(node.args[0], chunk))
        if outside := np.count_nonzero((x < low) | (x > high)):
            warn(f"{label} is extrapolated beyond {low:g} to {high:g} in {count(outside, 'row')}.")


def _beside_fitted_rows(item: Input, design: Design, new: Chunk) -> Value:
    """Evaluate an input that may look at other rows, once after the fitted rows and once before.

    Its values for the new rows mean what they did in the fit only if no row's value moves.
    """
    origin = design.compiled_from
    old = origin.head
    if old is None:
        raise DataError(f"{item.label} may look at other rows, so it needs the fitted ones.")

    def stacked(*chunks: Chunk) -> Value:
        used = [Chunk({k: c.columns[k] for k in item.node.columns}, c.size) for c in chunks]
        return item.read(Chunk.stack(used))

    after, before = stacked(old, new), stacked(new, old)
    is_steady = (
        is_close(after[: old.size], before[new.size :])
        and is_close(after[old.size :], before[: new.size])
        and is_close(after[: old.size], origin.foreign[item])
    )
    if not is_steady:
        raise DataError(
            f"{item.label} cannot be computed for new rows: its values depend on other rows, or "
            "its function has changed since the fit. Store it as a column of the data."
        )
    return after[old.size :]


def is_close(first: Value, second: Value) -> bool:
    """Return whether two columns have the same labels, or the same numbers but for rounding."""
    if isinstance(first, Factor):
        codes = recode(first, second.levels)
        return np.array_equal(codes, second.codes) and np.array_equal(codes < 0, first.codes < 0)
    size = np.abs(second[np.isfinite(second)]).mean() if np.isfinite(second).any() else 0
    return bool(
        np.allclose(first, second, rtol=_ROUNDING, atol=_CANCELLATION * size, equal_nan=True)
    )
