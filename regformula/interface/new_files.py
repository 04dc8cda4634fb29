"""New rows from a file, with each column read as labels or as numbers, as the fit read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any

import pandas as pd

from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.data.opening import open_source
from regformula.data.reader import TEXT, Reader
from regformula.data.source import Chunk, Source, check_has
from regformula.data.values import to_pandas
from regformula.design.binding import columns_by_use
from regformula.design.schema import Schema
from regformula.errors import DataError
from regformula.expressions.levels import plain_text
from regformula.expressions.nodes import Apply, Column
from regformula.formula.tokens import quote
from regformula.inference.prediction import Groups, parts_read


def opened(fit: Fit, data: Any, which: str | None = None, groups: Groups = False) -> Any:
    """Return the rows of a file as a table, and any other data as it is."""
    if not isinstance(data, str | PathLike):
        return data
    source = open_source(data, " ".join(map(quote, fit.schema.inputs.columns)))
    return read_as_fitted(fit, source, which, groups)


def read_as_fitted(fit: Fit, source: Source, which: str | None, groups: Groups) -> pd.DataFrame:
    """Read the columns that a prediction needs, or without ``which`` all that the fit used."""
    inputs, effects = fit.schema.inputs, fit.find(GroupEffects)
    panel = inputs.panel
    if which is not None:
        also = [*parts_read(fit, which), *(effects.inputs if effects and groups else ())]
        inputs = inputs.for_prediction(also)
    grouping = [*inputs.absorbed, *inputs.groups.values()]
    nodes = [item.node for item in inputs.all if item not in grouping]
    label_nodes = [item.node for item in grouping]
    if panel:
        nodes += [panel.time, *(lag.node for lag in panel.lags)]
        label_nodes += panel.unit
    # predict() says which columns are lacking, and computes the lags.
    values, labels = (
        [name for name in names if name in source] for names in columns_by_use(nodes, label_nodes)
    )
    # A saved file of version 1 has no formats.
    formats = fit.schema.formats or dict.fromkeys(_columns_with_text(fit.schema, all), TEXT)
    # Left to itself, a batch of labels might be taken for dates, or value labels for their codes.
    texts = {*_columns_with_text(fit.schema, any), *(k for k in formats if formats[k] == TEXT)}
    labels += [name for name in values if name in texts]
    values = [name for name in values if name not in texts]
    if isinstance(source, Reader):
        # A batch may end anywhere, also at a firm that is called Total.
        source.formats, source.refuses_totals = formats, False
    table = read_columns(source, values, labels if values or labels else source.names)
    for name in table:
        # A format that has types, such as Excel, may hold a label as a number.
        if formats.get(name) == TEXT and table[name].dtype.kind in "iuf":
            table[name] = table[name].astype(object).map(plain_text, na_action="ignore")
    return table


def _columns_with_text(schema: Schema, enough: Callable[[Iterable[bool]], bool]) -> Iterator[str]:
    """Yield the columns of which `all` or `any` levels are text."""
    computed, _ = columns_by_use([item.node for item in schema.inputs.all], [])
    for item, levels in schema.levels.items():
        values, labels = columns_by_use([], [item.node])
        if values or len(labels) != 1 or not enough(isinstance(level, str) for level in levels):
            continue
        # The text may be made of numbers, as by factor(k, labels=...) or k.astype("str").
        is_cast = isinstance(item.node, Apply) and item.node.function.name == "astype"
        if isinstance(item.node, Column) or not (is_cast or labels[0] in computed):
            yield labels[0]


def read_columns(source: Source, values: Sequence[str], labels: Sequence[str]) -> pd.DataFrame:
    """Return some columns as a table: those that are used as values, and those used as labels."""
    names = list(dict.fromkeys([*values, *labels]))
    check_has(source, *names)

    def as_table(chunk: Chunk) -> list[pd.DataFrame]:
        return [pd.DataFrame({name: to_pandas(chunk.columns[name]) for name in names})]

    tables = source.load(values, labels).reduce(names, as_table)
    if not tables:
        raise DataError("The data has no rows to score.")
    return pd.concat(tables, ignore_index=True)
