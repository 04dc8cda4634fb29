"""Score a file with a saved model, as the command does, and write the result as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence

import pandas as pd

from regformula.core.capabilities import GroupEffects
from regformula.data.opening import open_source
from regformula.data.reader import TEXT, Reader
from regformula.data.source import Chunk, Source, check_has
from regformula.data.values import to_pandas
from regformula.design.binding import columns_by_use
from regformula.design.schema import Schema
from regformula.errors import DataError
from regformula.expressions.levels import plain_text
from regformula.inference.prediction import parts_read
from regformula.interface.model import Result, fit_of

# What a spreadsheet would run as a formula, unless it is a number or a phone number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-][\d .,()-]*([eE][+-]?\d+)?")


def scored(
    result: Result, data: object, keep: Sequence[str] | None, which: str, groups: bool, unseen: str
) -> pd.DataFrame:
    """Return the columns to keep, by default all, and then the predictions."""
    source = open_source(data, result.model.formula)
    kept = _copied(source, keep)
    features = _features(result, source, which, groups)
    predicted = pd.DataFrame(result.predict(features, which, groups=groups, unseen=unseen))
    outcomes = fit_of(result).predictor(which).outcomes
    names = [f"prediction[{outcome}]" for outcome in outcomes] or ["prediction"]
    if taken := [name for name in names if name in kept]:
        raise DataError(f"The data already has a column {taken[0]!r}. Choose others with --keep.")
    return pd.concat([kept, predicted.set_axis(names, axis=1)], axis=1)


def _copied(source: Source, keep: Sequence[str] | None) -> pd.DataFrame:
    """Return the columns to keep. Those of a text file are the cells as they were written."""
    cells = source.as_written() if isinstance(source, Reader) else None
    if cells is None:
        return _read(source, [], source.names if keep is None else keep)
    if keep is None:
        return cells
    check_has(source, *keep)
    return cells[list(dict.fromkeys(keep))]


def _features(result: Result, source: Source, which: str, groups: bool) -> pd.DataFrame:
    """Read the columns that predictions need, each as labels or numbers as the fit did."""
    fit = fit_of(result)
    effects, panel = fit.find(GroupEffects), fit.schema.inputs.panel
    also = [*parts_read(fit, which), *(effects.inputs if effects and groups else ())]
    inputs = fit.schema.inputs.for_prediction(also)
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
    formats = fit.schema.formats or dict.fromkeys(_text_columns(fit.schema), TEXT)
    if isinstance(source, Reader):
        # A batch may end anywhere, also at a firm that is called Total.
        source.formats, source.refuses_totals = formats, False
    table = _read(source, values, labels if values or labels else source.names)
    for name in table:
        # A format that has types, such as Excel, may hold a label as a number.
        if formats.get(name) == TEXT and table[name].dtype.kind in "iuf":
            table[name] = table[name].astype(object).map(plain_text, na_action="ignore")
    return table


def _text_columns(schema: Schema) -> Iterator[str]:
    """Yield the columns whose levels are text, for a file of version 1, which has no formats."""
    for item, levels in schema.levels.items():
        values, labels = columns_by_use([], [item.node])
        if not values and len(labels) == 1 and all(isinstance(level, str) for level in levels):
            yield labels[0]


def _read(source: Source, values: Sequence[str], labels: Sequence[str]) -> pd.DataFrame:
    names = list(dict.fromkeys([*values, *labels]))
    check_has(source, *names)

    def as_table(chunk: Chunk) -> list[pd.DataFrame]:
        return [pd.DataFrame({name: to_pandas(chunk.columns[name]) for name in names})]

    tables = source.load(values, labels).reduce(names, as_table)
    if not tables:
        raise DataError("The data has no rows to score.")
    return pd.concat(tables, ignore_index=True)


def as_csv(table: pd.DataFrame) -> str:
    """Return CSV in which an apostrophe precedes any text that a spreadsheet would run."""
    text = io.StringIO()
    # With this line end, a carriage return inside a cell is quoted too.
    writer = csv.writer(text, lineterminator="\r\n")
    writer.writerow(map(_cell, table.columns))
    cells = table.astype(object).where(table.notna(), None)
    writer.writerows(map(_cell, row) for row in cells.itertuples(index=False))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
