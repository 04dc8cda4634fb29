"""Tables as text, HTML and Markdown. Every cell is text, and is escaped as such."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from html import escape

from regformula.report.decimals import fills, spaced
from regformula.report.table import Table

_NO_BREAK = "\N{NO-BREAK SPACE}"
_LEAST_NOTE_WIDTH = 60
_MARKDOWN = str.maketrans(
    {character: "\\" + character for character in "\\`*[]|#"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;", "^": "&#94;"}
)
# Colours are inherited, so that the table reads in a light theme and in a dark one.
_CSS = (
    ".regformula{display:inline-block;max-width:100%;overflow-x:auto;"
    "font-variant-numeric:tabular-nums;font-kerning:none}"
    "div.regformula table{border-collapse:collapse;width:100%;margin:0;table-layout:auto;"
    "color:inherit;font-size:inherit;border:0;border-top:1px solid #888}"
    "div.regformula table tr{background:none}"
    "div.regformula table td,div.regformula table th{padding:.15em .6em;border:0;white-space:pre;"
    "max-width:none;text-align:right}"
    "div.regformula table .l{text-align:left}"
    "div.regformula table .d{text-align:center}"
    "div.regformula .d::before{content:attr(data-left);visibility:hidden}"
    "div.regformula .d::after{content:attr(data-right);visibility:hidden}"
    "div.regformula tbody th{font-weight:normal}"
    "div.regformula table thead tr{border-bottom:1px solid #8886}"
    "div.regformula table tr.break{border-top:1px solid #8886}"
    ".regformula .title{font-weight:bold;padding:.3em .6em}"
    ".regformula .notes{border-top:1px solid #888;padding:.3em .6em;font-size:90%;opacity:.8;"
    "box-sizing:border-box;width:0;min-width:100%}"
)


def printable(cell: str) -> str:
    """Return text with line breaks and other control characters spelt out."""
    if cell.isprintable():
        return cell
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in cell
    )


def width(cell: str) -> int:
    """Return how many columns of a terminal some printable text takes."""
    if cell.isascii():
        return len(cell)
    from wcwidth import wcswidth

    return int(wcswidth(cell))


def cells_of(table: Table) -> list[list[str]]:
    """Return the header, if there is one, and the rows."""
    rows = table.rows if table.header is None else [table.header, *table.rows]
    return [[printable(cell) for cell in row] for row in rows]


def _pad(cell: str, size: int, side: str) -> str:
    space = " " * (size - width(cell))
    if side == "d":
        return space[: len(space) // 2] + cell + space[len(space) // 2 :]
    return cell + space if side == "l" else space + cell


def text(title: str, tables: Sequence[Table], notes: Sequence[str], rule: str) -> str:
    """Return plain text, with every table spread to the same width."""
    grids = [spaced(cells_of(table), table) for table in tables]
    sizes = [[max(map(width, column)) for column in zip(*grid, strict=True)] for grid in grids]
    title = printable(title)
    total = max(width(title), *(sum(row) + 2 * (len(row) - 1) for row in sizes))
    lines = [(" " * ((total - width(title)) // 2) + title)] if title else []
    for i, (table, grid, widths) in enumerate(zip(tables, grids, sizes, strict=True)):
        lines.append((rule if i else "=") * total)
        gap, extra = divmod(total - sum(widths), max(len(widths) - 1, 1))
        for n, row in enumerate(grid, start=-(table.header is not None)):
            if n in table.breaks or (n == 0 and table.header is not None):
                lines.append("-" * total)
            first, *rest = map(_pad, row, widths, table.align)
            lines.append(
                (first + " " * extra + "".join([" " * gap + cell for cell in rest])).rstrip()
            )
    lines += ["=" * total, *(["Notes:"] if notes else [])]
    for i, note in enumerate(notes, start=1):
        lines += _wrapped(f"[{i}] {printable(note)}", max(total, _LEAST_NOTE_WIDTH))
    return "\n".join(lines)


def _wrapped(note: str, size: int) -> list[str]:
    """Break a note into lines, but not within "* p < 0.05"."""
    joined = re.sub(r"(\*) p < ", rf"\1{_NO_BREAK}p{_NO_BREAK}<{_NO_BREAK}", note)
    lines = textwrap.wrap(joined, size, break_long_words=False, break_on_hyphens=False)
    return [line.replace(_NO_BREAK, " ") for line in lines]


def html(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return an HTML fragment."""
    # The two other classes keep MathJax from typesetting what stands between dollar signs.
    lines = [f'<div class="regformula tex2jax_ignore mathjax_ignore"><style>{_CSS}</style>']
    lines += [f'<div class="title">{escape(title)}</div>'] if title else []
    lines += map(_html_table, tables)
    paragraphs = "".join(f"<div>{escape(note)}</div>" for note in notes)
    return "\n".join([*lines, f'<div class="notes">{paragraphs}</div></div>'])


def _html_table(table: Table) -> str:
    grid = cells_of(table)
    filled, lines = fills(grid, table), ['<table class="block">']
    for i, row in enumerate(grid):
        n, parts = i - (table.header is not None), []
        for j, (cell, side) in enumerate(zip(row, table.align, strict=True)):
            tag = "th" if n < 0 or (j == 0 and table.header is not None) else "td"
            attributes = "" if side == "r" else f" class={side}"
            if fill := filled.get((i, j)):
                attributes += f' data-left="{escape(fill.left)}" data-right="{fill.right}"'
            parts.append(f"<{tag}{attributes}>{escape(cell)}</{tag}>")
        line = f"<tr{' class=break' if n in table.breaks else ''}>{''.join(parts)}</tr>"
        lines.append(f"<thead>{line}</thead>" if n < 0 else line)
    return "\n".join([*lines, "</table>"])


def _escape_markdown(cell: str) -> str:
    # An underscore inside a word starts no emphasis, and names read better without the backslash.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", printable(cell).translate(_MARKDOWN))


def _markdown_fill(fill: str) -> str:
    """Return no-break spaces about as wide as some characters. A digit is two spaces wide."""
    return "".join(_NO_BREAK * 2 if character.isdigit() else _NO_BREAK for character in fill)


def _markdown_cells(table: Table) -> list[list[str]]:
    """Return the escaped cells, with their numbers lined up both as source and when rendered."""
    grid = [[_escape_markdown(cell) for cell in row] for row in cells_of(table)]
    for (i, j), fill in fills(cells_of(table), table).items():
        number = grid[i][j].replace("&lt;", "<")  # Before a digit, it opens no tag.
        grid[i][j] = _markdown_fill(fill.left) + number + _markdown_fill(fill.right)
    return spaced(grid, table)


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return Markdown with one pipe table for each table."""
    parts = [f"**{_escape_markdown(title)}**"] if title else []
    for table in tables:
        grid = _markdown_cells(table)
        if table.header is None:
            grid.insert(0, [""] * len(table.align))
        widths = [max(3, *map(width, column)) for column in zip(*grid, strict=True)]
        rules = [
            ("-" if side == "r" else ":") + "-" * (size - 2) + ("-" if side == "l" else ":")
            for size, side in zip(widths, table.align, strict=True)
        ]
        grid.insert(1, rules)
        lines = (" | ".join(map(_pad, row, widths, table.align)) for row in grid)
        parts.append("\n".join(f"| {line} |" for line in lines))
    if notes:
        numbered = (f"{i}. {_escape_markdown(note)}" for i, note in enumerate(notes, start=1))
        parts.append("\n".join(numbered))
    return "\n\n".join(parts)
