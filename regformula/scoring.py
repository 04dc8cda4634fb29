"""Score a file with a saved model, as the command does, and write the result as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence

import pandas as pd

from regformula.data.opening import open_source
from regformula.data.reader import Reader
from regformula.data.source import Source, check_has
from regformula.errors import DataError
from regformula.interface.model import Result, fit_of
from regformula.interface.new_files import read_as_fitted, read_columns

# What a spreadsheet would run as a formula, unless it is a number or a phone number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[+-][\d .,()-]*([eE][+-]?\d+)?")


def scored(
    result: Result, data: object, keep: Sequence[str] | None, which: str, groups: bool, unseen: str
) -> pd.DataFrame:
    """Return the columns to keep, by default all, and then the predictions."""
    source = open_source(data, result.model.formula)
    kept = _copied(source, keep)
    features = read_as_fitted(fit_of(result), source, which, groups)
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
        return read_columns(source, [], source.names if keep is None else keep)
    if keep is None:
        return cells
    check_has(source, *keep)
    return cells[list(dict.fromkeys(keep))]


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
