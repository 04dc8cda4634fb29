"""Turn new data into rows with what a fit learned, or refuse where that cannot be right."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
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
from regformula.design.inputs import Input, Inputs, find_gaps
from regformula.design.rows import InMemory, Rows, Streamed, index_of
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
    values = {k: like_fitted(k, v, schema.forms.get(k)) for k, v in chunk.columns.items()}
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


def like_fitted(name: str, value: Value, form: Value) -> Value:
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


@dataclass(frozen=True, eq=False)
class Weightless:
    """The complete rows of weight 0. They are not fitted, but as in R they have fitted values.

    Attributes
    ----------
    rows : Rows
        Its ``positions`` leave out those with an infinite value or a level that was not fitted.
    is_weightless : ndarray
        Marks them among the fitted and weightless rows together, in the data's order.
    index : Index
        The labels of all those.
    """

    rows: Rows
    is_weightless: Array
    index: pd.Index

    @property
    def size(self) -> int:
        """The number of rows of weight 0."""
        return int(np.count_nonzero(self.is_weightless))

    def among(self, fitted: Array, weightless: Array | float) -> Array:
        """Merge values of the fitted rows and of these, along the last axis."""
        merged = np.empty((*fitted.shape[:-1], len(self.index)))
        merged[..., ~self.is_weightless] = fitted
        merged[..., self.is_weightless] = weightless
        return merged


def weightless_rows(design: Design) -> Weightless | None:
    """Return a design's rows of weight 0, if it has any. For data in chunks, this is a pass."""
    table, origin = design.table, design.origin
    if not table.tally.weightless or origin is None:
        return None
    inputs = origin.schema.inputs
    if isinstance(table, InMemory) and origin.head is not None and table.labels is not None:
        chunk = replace(origin.head, memo=dict(origin.foreign))
        positions = np.flatnonzero(_has_no_weight(inputs, chunk))
        chosen = np.arange(chunk.size) if origin.chosen is None else origin.chosen
        places = np.concatenate([table.places, chosen[positions]])
        order = np.argsort(places)
        is_weightless, index = order >= table.rows.size, table.labels[places[order]]
        chunk = chunk.take(positions)
        chunk.memo.update({item: values[positions] for item, values in origin.foreign.items()})
    elif isinstance(table, Streamed) and (found := _in_chunks(table, inputs)):
        chunk, is_weightless, index = found
    else:
        return None
    rows = origin.schema.rows(inputs, chunk, None)
    is_known = np.ones(chunk.size, dtype=bool)
    for codes in (*rows.codes, *rows.absorbed):
        is_known &= codes >= 0
    if inputs.response and inputs.response.is_factor:
        is_known &= rows.response >= 0
    for is_faulty in find_gaps(inputs.for_prediction().all, chunk)[1].values():
        is_known &= ~is_faulty
    return Weightless(rows.select(np.flatnonzero(is_known)), is_weightless, index)


def _has_no_weight(inputs: Inputs, chunk: Chunk) -> Array:
    marked = np.zeros(chunk.size, dtype=bool)
    for item in inputs.weightings:
        marked |= item.read(chunk) == 0
    for is_gap in find_gaps(inputs.all, chunk)[0].values():
        marked &= ~is_gap
    return marked


def _in_chunks(table: Streamed, inputs: Inputs) -> tuple[Chunk, Array, pd.Index] | None:
    """Return the rows, their marks and all labels; None if a shuffle has changed their order."""

    def look(chunk: Chunk) -> tuple[list[Any], ...]:
        positions, marked = inputs.screen(chunk)[0], _has_no_weight(inputs, chunk)
        is_fitted = np.zeros(chunk.size, dtype=bool)
        is_fitted[... if positions is None else positions] = True
        hashes = np.empty(0, np.uint64) if chunk.hashes is None else chunk.hashes[is_fitted]
        found = [chunk.take(np.flatnonzero(marked))] if marked.any() else []
        return found, [marked], [marked | is_fitted], [chunk.labels], [hashes]

    found, marks, kept, labels, hashes = table.source.reduce(table.columns, look) or ([],) * 5
    if not found or not table.is_in_order(np.concatenate(hashes)):
        return None
    is_kept = np.concatenate(kept)
    return Chunk.stack(found), np.concatenate(marks)[is_kept], index_of(labels, is_kept)
