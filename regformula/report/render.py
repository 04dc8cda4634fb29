"""Tables as text, HTML, LaTeX and Markdown. Every cell is text, and is escaped as such."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from html import escape

from regformula.report.table import Table

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        # At the start of a row, these would be read as arguments of the line break before it.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)
_MARKDOWN = str.maketrans(
    {character: "\\" + character for character in "\\`*[]|#"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;", "^": "&#94;"}
)
# Colours are inherited, so that the table reads in a light theme and in a dark one.
_CSS = (
    ".regformula{display:inline-block;max-width:100%;overflow-x:auto;font-variant-numeric:tabular-nums}"
    "div.regformula table{border-collapse:collapse;width:100%;margin:0;table-layout:auto;"
    "color:inherit;font-size:inherit;border:0;border-top:1px solid #888}"
    "div.regformula table tr{background:none}"
    "div.regformula table td,div.regformula table th{padding:.15em .6em;border:0;white-space:pre;"
    "max-width:none;text-align:right}"
    "div.regformula table .l{text-align:left}"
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
    """Return how many columns of a terminal some text takes."""
    if cell.isascii():
        return len(cell)
    visible = (c for c in cell if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)


def _cells(table: Table) -> list[list[str]]:
    rows = table.rows if table.header is None else [table.header, *table.rows]
    return [[printable(cell) for cell in row] for row in rows]


def _pad(cell: str, size: int, side: str) -> str:
    space = " " * (size - width(cell))
    return cell + space if side == "l" else space + cell


def text(title: str, tables: Sequence[Table], notes: Sequence[str], rule: str) -> str:
    """Return plain text, with every table spread to the same width."""
    grids = [_cells(table) for table in tables]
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
        lines += textwrap.wrap(
            f"[{i}] {printable(note)}",
            max(total, 60),
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def html(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return an HTML fragment."""

    def row_of(cells: list[str], table: Table, n: int) -> str:
        parts = []
        for i, (cell, side) in enumerate(zip(cells, table.align, strict=True)):
            tag = "th" if n < 0 or (i == 0 and table.header is not None) else "td"
            parts.append(f"<{tag}{' class=l' * (side == 'l')}>{escape(cell)}</{tag}>")
        row = f"<tr{' class=break' * (n in table.breaks)}>{''.join(parts)}</tr>"
        return f"<thead>{row}</thead>" if n < 0 else row

    # The two other classes keep MathJax from typesetting what stands between dollar signs.
    lines = [f'<div class="regformula tex2jax_ignore mathjax_ignore"><style>{_CSS}</style>']
    lines += [f'<div class="title">{escape(title)}</div>'] if title else []
    for table in tables:
        rows = enumerate(_cells(table), start=-(table.header is not None))
        lines += [
            '<table class="block">',
            *(row_of(cells, table, n) for n, cells in rows),
            "</table>",
        ]
    lines.append(
        f'<div class="notes">{"".join(f"<div>{escape(note)}</div>" for note in notes)}</div></div>'
    )
    return "\n".join(lines)


def escape_latex(cell: str) -> str:
    """Return text that LaTeX prints as it is."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(cell).translate(_LATEX))


def latex(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return a table environment with booktabs' rules."""

    def cell_of(cell: str) -> str:
        return (
            "$-$" + escape_latex(cell[1:])
            if re.fullmatch(r"-[\d.]+(e.\d+)?\** *", cell)
            else escape_latex(cell)
        )

    lines = [r"\begin{table}[htbp]", r"\centering\small"]
    lines += [rf"\caption{{{escape_latex(title)}}}"] if title else []
    for table in tables:
        lines += [rf"\begin{{tabular}}{{{table.align}}}", r"\toprule"]
        for n, row in enumerate(_cells(table), start=-(table.header is not None)):
            if n in table.breaks or (n == 0 and table.header is not None):
                lines.append(r"\midrule")
            lines.append(" & ".join(map(cell_of, row)) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}\par\medskip"]
    lines += [rf"{{\footnotesize {escape_latex(note)}\par}}" for note in notes]
    return "\n".join([*lines, r"\end{table}"])


def _escape_markdown(cell: str) -> str:
    # An underscore inside a word starts no emphasis, and names read better without the backslash.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", printable(cell).translate(_MARKDOWN))


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return Markdown with one pipe table for each table."""
    parts = [f"**{_escape_markdown(title)}**"] if title else []
    for table in tables:
        grid = [[_escape_markdown(cell) for cell in row] for row in _cells(table)]
        grid = [[""] * len(table.align), *grid] if table.header is None else grid
        widths = [max(3, *map(width, column)) for column in zip(*grid, strict=True)]
        grid.insert(
            1,
            [
                ":".ljust(n, "-") if side == "l" else ":".rjust(n, "-")
                for n, side in zip(widths, table.align, strict=True)
            ],
        )
        parts.append(
            "\n".join(f"| {' | '.join(map(_pad, row, widths, table.align))} |" for row in grid)
        )
    parts += (
        ["\n".join(f"{i}. {_escape_markdown(note)}" for i, note in enumerate(notes, 1))]
        if notes
        else []
    )
    return "\n\n".join(parts)
