"""The part of a schema that new rows need, with nothing in it that grows with the fitted ones."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from regformula.data.source import Chunk
from regformula.data.values import Factor, Value, is_missing, take
from regformula.design.design import Design
from regformula.design.inputs import Input
from regformula.design.new_rows import is_close, read_input
from regformula.design.schema import Schema
from regformula.errors import Error, needs_rows
from regformula.expressions.nodes import Apply, Column, Function
from regformula.records import named

# The quantiles of its columns at which the caller's function is tried.
_PROBES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])


@named("transform.needs-rows")
def _of_other_rows(*columns: Value) -> Value:
    raise needs_rows("A term whose values depend on other rows")


def for_new_rows(
    design: Design, also: Collection[str]
) -> tuple[Schema, dict[str, Value], dict[Input, Value]]:
    """Return a schema for predictions, some probes, and the caller's functions' values at those.

    A fit checks the caller's functions on its own rows before it predicts: they must be unchanged,
    and look at one row at a time. The probes take the place of those rows.
    ``also`` is as in `read_new`.
    """
    schema, inputs = design.schema, design.schema.inputs
    needed, head = inputs.for_prediction(also), design.origin.head if design.origin else None
    # What only the fit read, such as its clusters, keeps no more than its label.
    new = {item: replace(item, node=Column(item.label)) for item in inputs.all}
    new |= {item: item for item in needed.all}
    probes: dict[str, Value] = {}
    expected: dict[Input, Value] = {}
    for item in needed.all:
        if head is None or item.node.rowwise:
            continue
        columns = {name: _quantiles(head.columns[name]) for name in item.node.columns}
        if _is_rowwise(item, design, columns):
            probes |= columns
            expected[item] = item.read(Chunk(columns, len(_PROBES)))
        else:
            refusal = Apply(Function("of_other_rows", _of_other_rows), tuple(map(Column, columns)))
            new[item] = replace(item, node=refusal)

    def renewed(value: Any) -> Any:
        if isinstance(value, Input):
            return new.setdefault(value, replace(value, node=Column(value.label)))
        if isinstance(value, dict):
            return {name: renewed(item) for name, item in value.items()}
        return type(value)(map(renewed, value))

    roles = "atoms factors offsets absorbed response weights trials frequencies clusters groups"
    further = ("numbers", "on_request", "sampling_weights")
    present = [role for role in (*roles.split(), *further) if getattr(inputs, role)]
    labelled = {*needed.all, inputs.response}
    columns_in_use = {*needed.columns, *(inputs.panel.columns if inputs.panel else ())}
    slim = replace(
        schema,
        inputs=replace(inputs, **{role: renewed(getattr(inputs, role)) for role in present}),
        levels={
            renewed(item): levels
            for item, levels in schema.levels.items()
            if item in labelled or item in inputs.factors
        },
        crossings={
            renewed(k): crossing for k, crossing in schema.crossings.items() if k in labelled
        },
        forms={name: form for name, form in schema.forms.items() if name in columns_in_use},
        formats={name: form for name, form in schema.formats.items() if name in columns_in_use},
    )
    return slim, probes, expected


def _quantiles(column: Value) -> Value:
    """Return a column's values at the `_PROBES`. Each is sorted alone, so they form no rows."""
    column = take(column, np.flatnonzero(~is_missing(column)))
    ranks = (_PROBES * len(column)).astype(int)
    if isinstance(column, Factor):
        codes = np.sort(column.codes)[ranks]
        if column.kind in ("category", "logical"):
            return column.with_codes(codes)
        used, codes = np.unique(codes, return_inverse=True)
        return replace(column, codes=codes, levels=column.levels[used])
    if isinstance(column, np.ndarray):
        return np.sort(column, axis=0)[ranks]
    return take(column.sort_values(), ranks)


def _is_rowwise(item: Input, design: Design, columns: dict[str, Value]) -> bool:
    """Return whether probes get the same values beside the fitted rows, together, and alone."""
    size = len(_PROBES)
    try:
        beside = read_input(item, design, Chunk(columns, size))
        for rows in (np.arange(size), *np.arange(size)[:, None]):
            if not is_close(item.read(Chunk(columns, size).take(rows)), beside[rows]):
                return False
    except Error:
        return False
    return True
