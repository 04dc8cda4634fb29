"""Spreadsheets. They have the titles, blank rows and totals of text files, so are read as text."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import lru_cache
from typing import TextIO

import pandas as pd

from regformula.data.files.header import LINES_SEARCHED, names_found
from regformula.errors import DataError, listing, require


def opener(formula: str) -> Callable[[str], TextIO]:
    """Return a function that opens, as CSV, the sheet of a workbook that has a formula's names."""

    @lru_cache(maxsize=1)
    def sheet_as_csv(path: str) -> bytes:
        if path.lower().endswith((".xlsx", ".xlsm")):
            require("openpyxl", "files")
        with pd.ExcelFile(path) as workbook:
            sheet = _choose_sheet(workbook, path, formula)
            cells = pd.read_excel(workbook, sheet, header=None, dtype=object, na_filter=False)
        return str(cells.to_csv(header=False, index=False, lineterminator="\n")).encode()

    return lambda path: io.TextIOWrapper(io.BytesIO(sheet_as_csv(path)), "utf-8")


def _choose_sheet(workbook: pd.ExcelFile, path: str, formula: str) -> str:
    if len(workbook.sheet_names) == 1:
        return str(workbook.sheet_names[0])
    found = {}
    for sheet in workbook.sheet_names:
        top = pd.read_excel(
            workbook, sheet, header=None, dtype=str, na_filter=False, nrows=LINES_SEARCHED
        )
        found[str(sheet)] = max((names_found(row, formula) for row in top.values), default=0)
    best = [sheet for sheet, names in found.items() if names == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        raise DataError(
            f"In {path}, the sheets {listing(best)} all have the formula's columns. Choose one "
            f"with pd.read_excel(path, sheet_name={best[0]!r}), or save it by itself."
        )
    return best[0]
