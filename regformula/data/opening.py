"""Tell what kind of data the user has passed."""

from __future__ import annotations

import os
from typing import Any

import pandas as pd

from regformula.data.frame import Frame
from regformula.data.imputed import Imputed
from regformula.data.queries import Batches, DaskFrame, DuckDBQuery, PolarsQuery
from regformula.data.reader import Reader
from regformula.data.source import Source
from regformula.data.stream import Stream


def open_source(data: Any, formula: object = "") -> Source:
    """Return the source for ``data=``. No optional library is imported to recognise its types.

    In a text file or a spreadsheet, the header is found by the names in ``formula``.
    """
    if isinstance(data, pd.DataFrame):
        return Frame(data)
    if isinstance(data, (Frame, Stream, Reader)):
        return data
    if isinstance(data, Imputed):
        return data.opened()
    if isinstance(data, (str, os.PathLike)):
        from regformula.data.files.opening import open_files

        return open_files(data, str(formula))
    library, kind = type(data).__module__.split(".")[0], type(data).__name__
    if (library, kind) == ("polars", "LazyFrame"):
        return PolarsQuery(data)
    if kind == "DuckDBPyRelation":
        return DuckDBQuery(data)
    if library in ("dask", "dask_expr") and kind == "DataFrame":
        return DaskFrame(data)
    return Batches(data) if callable(data) else Frame(data)
