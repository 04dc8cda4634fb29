"""Tables as Word, Excel and CSV files. Every cell is text, so none becomes a formula."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from regformula.errors import require
from regformula.report import render
from regformula.report.render import printable
from regformula.report.table import Table

# What a spreadsheet would read as a formula, unless it is only figures.
_FORMULA = re.compile(r"\s*[-+=@]")
# Word's font size, in points. A table that is too wide for the page gets a smaller one.
_FONT = 10
# The page is turned on its side if an upright one would need a smaller font than this.
_LEAST_UPRIGHT_FONT = 8
# The width of a usual character, as a share of the font size.
_CHARACTER = 0.56
# The margins of a cell, in characters.
_MARGINS = 3


def _widths(table: Table) -> list[int]:
    """Return the width of each column in characters, with its margins."""
    return [size + _MARGINS for size in render.column_widths(table)]


def comma_separated(title: str, tables: Sequence[Table], notes: Sequence[str]) -> bytes:
    """Return the tables, and under them the title and notes. An apostrophe marks text as text."""

    def as_text(cell: str) -> str:
        return f"'{cell}" if _FORMULA.match(cell) and not render.is_figures(cell) else cell

    rows: list[list[str]] = []
    for table in tables:
        rows += [*render.cells_of(table.flattened()), []]
    rows += [[printable(line)] for line in (title, *notes) if line]
    out = io.StringIO()
    csv.writer(out).writerows(map(as_text, row) for row in rows)
    # Excel reads UTF-8 only after a byte order mark.
    return out.getvalue().encode("utf-8-sig")


def excel(title: str, tables: Sequence[Table], notes: Sequence[str]) -> bytes:
    """Return a workbook of one sheet, with the cells as they are printed."""
    book, styles = require("openpyxl", "office").Workbook(), require("openpyxl.styles", "office")
    sheet, rule = book.active, styles.Border(top=styles.Side(style="thin"))
    sheet.title, sheet.sheet_view.showGridLines = "Table", False
    sheet.sheet_properties.pageSetUpPr.fitToPage, sheet.page_setup.fitToHeight = True, 0

    def write(row: int, column: int, text: str, side: str = "l") -> Any:
        cell = sheet.cell(row, column + 1, printable(text) or None)
        # openpyxl takes "=..." for a formula. The format "@" keeps it text when it is edited, too.
        cell.data_type, cell.number_format = "s", "@"
        cell.alignment = styles.Alignment({"l": "left", "r": "right"}.get(side, "center"))
        return cell

    if title:
        write(1, 0, title).font = styles.Font(bold=True)
    top = 1 + bool(title)
    for table in tables:
        for row, spans in enumerate(table.spans, start=top):
            for text, start, stop in spans:
                write(row, start, text, "c")
                sheet.merge_cells(None, row, start + 1, row, stop)
                for column in range(start, stop):
                    sheet.cell(row + 1, column + 1).border = rule
        grid, first = render.cells_of(table), top + len(table.spans)
        for row, cells in enumerate(grid, start=first):
            for column, text in enumerate(cells):
                write(row, column, text, table.align[column])
        for column, size in enumerate(_widths(table), start=1):
            for row in (top, first + len(grid), *(first + i for i in table.ruled)):
                sheet.cell(row, column).border = rule
            dimension = sheet.column_dimensions[sheet.cell(first, column).column_letter]
            dimension.width = max(dimension.width, size)
        top = first + len(grid) + 1
    for row, note in enumerate(notes, start=top):
        write(row, 0, note)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def word(title: str, tables: Sequence[Table], notes: Sequence[str]) -> bytes:
    """Return a document with the rules of a journal's table, on its side if the table is wide."""
    docx = require("docx", "office")
    document, points = docx.Document(), docx.shared.Pt
    document.core_properties.author = document.core_properties.comments = ""
    page = document.sections[0]
    page.left_margin = page.right_margin = margin = docx.shared.Inches(1)
    characters = max(sum(_widths(table)) for table in tables)
    if points(characters * _CHARACTER * _LEAST_UPRIGHT_FONT) > page.page_width - 2 * margin:
        page.orientation = docx.enum.section.WD_ORIENT.LANDSCAPE
        page.page_width, page.page_height = page.page_height, page.page_width
    size = min(_FONT, (page.page_width - 2 * margin) / points(characters * _CHARACTER))
    style = document.styles["Normal"]
    style.font.name, style.font.size = "Times New Roman", points(max(size, 1))
    style.paragraph_format.space_before = style.paragraph_format.space_after = points(1)
    style.paragraph_format.line_spacing = 1
    if title:
        heading = document.add_paragraph()
        heading.add_run(printable(title)).bold = heading.paragraph_format.keep_with_next = True
    for table in tables:
        # Several tables are spread to the same width.
        stretch = characters / sum(_widths(table))
        _add_word_table(document, table, points(size * _CHARACTER), stretch)
        # Word would join two tables that have no paragraph between them.
        document.add_paragraph().paragraph_format.line_spacing = points(4)
    for note in notes:
        document.add_paragraph().add_run(printable(note)).font.size = points(max(size - 1, 1))
    out = io.BytesIO()
    document.save(out)
    return out.getvalue()


def _add_word_table(document: Any, table: Table, character: int, stretch: float) -> None:
    """Add a table whose numbers stand on decimal tab stops. ``character`` is the width of one."""
    kinds = require("docx.enum.text", "office")
    sides = {"l": kinds.WD_ALIGN_PARAGRAPH.LEFT, "r": kinds.WD_ALIGN_PARAGRAPH.RIGHT}
    centred = kinds.WD_ALIGN_PARAGRAPH.CENTER
    grid, above = render.cells_of(table), len(table.spans)
    widths = [size * stretch for size in _widths(table)]
    added = document.add_table(0, len(widths))
    added.autofit = False
    for column, size in zip(added.columns, widths, strict=True):
        column.width = round(size * character)
    rows = [added.add_row() for _ in range(above + len(grid))]
    cells = [row.cells for row in rows]
    shifts = render.point_shifts(grid, table)
    for i, texts in enumerate(grid):
        for j, text in enumerate(texts):
            paragraph = cells[above + i][j].paragraphs[0]
            # An interval has two points, and a tab stop would take the first.
            if (i, j) in shifts and ", " not in text:
                place = ((widths[j] - _MARGINS) / 2 + shifts[i, j]) * character
                stops = paragraph.paragraph_format.tab_stops
                stops.add_tab_stop(round(place), kinds.WD_TAB_ALIGNMENT.DECIMAL)
            else:
                paragraph.alignment = sides.get(table.align[j], centred)
            paragraph.add_run(text)
    for i, spans in enumerate(table.spans):
        for text, start, stop in spans:
            merged = cells[i][start].merge(cells[i][stop - 1])
            merged.text = printable(text)
            paragraph = merged.paragraphs[0]
            # The paragraph's rule, unlike the cell's, leaves a gap before the next heading's.
            _add_rules(paragraph.paragraph_format.element.get_or_add_pPr(), "pBdr", ["bottom"])
            paragraph.alignment = centred
    for i, row in enumerate(rows):
        edges = ["top"] * (i == 0 or i - above in table.ruled) + ["bottom"] * (row is rows[-1])
        # A merged cell is met once for each of its columns.
        for element in dict.fromkeys(map(_element_of, row.cells)) if edges else ():
            _add_rules(element.get_or_add_tcPr(), "tcBorders", edges)
        if i < above + (table.header is not None):
            # The header is repeated on each page.
            _append(_element_of(cells[i][0]).getparent().get_or_add_trPr(), "tblHeader")


def _element_of(cell: Any) -> Any:
    """Return a cell's XML, since python-docx has no call for borders or repeated headers."""
    return cell.paragraphs[0].paragraph_format.element.getparent()


def _append(parent: Any, tag: str, **attributes: str) -> Any:
    oxml = require("docx.oxml", "office")
    child = oxml.OxmlElement(f"w:{tag}", {oxml.ns.qn(f"w:{k}"): v for k, v in attributes.items()})
    parent.append(child)
    return child


def _add_rules(properties: Any, tag: str, edges: list[str]) -> None:
    borders = _append(properties, tag)
    for edge in edges:
        _append(borders, edge, val="single", sz="6")
