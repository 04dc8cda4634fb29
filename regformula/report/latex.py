"""Tables as LaTeX. They need booktabs and no other package."""

from __future__ import annotations

import re
from collections.abc import Sequence

from regformula.errors import Error
from regformula.report.decimals import NUMBER, Fill, fills
from regformula.report.render import cells_of, printable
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
# Characters that a key of \label cannot have.
_NOT_IN_LABEL = re.compile(r"[\\{}%#~$&^\s]")


def escape(cell: str) -> str:
    """Return text that LaTeX prints as it is."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(cell).translate(_LATEX))


def _figures(text: str) -> str:
    """Return a number, or a part of one, with true minus signs and raised stars."""
    text = text.replace("-", "$-$").replace("<", "$<$").replace("[", "{[}")
    return re.sub(r"\*+", r"$^{\g<0>}$", text)


def _cell(cell: str, fill: Fill | None, is_label: bool) -> str:
    is_figures = NUMBER.fullmatch(cell) or set(cell) == {"*"}
    text = _figures(cell) if is_figures and not is_label else escape(cell)
    if fill and fill.left:
        text = rf"\phantom{{{_figures(fill.left)}}}{text}"
    if fill and fill.right:
        text += rf"\phantom{{{_figures(fill.right)}}}"
    return text


def _tabular(table: Table) -> list[str]:
    grid = cells_of(table)
    filled = fills(grid, table)
    lines = [rf"\begin{{tabular}}{{{table.align.replace('d', 'c')}}}", r"\toprule"]
    for i, row in enumerate(grid):
        n = i - (table.header is not None)
        if n in table.breaks or (n == 0 and table.header is not None):
            lines.append(r"\midrule")
        cells = [_cell(cell, filled.get((i, j)), j == 0) for j, cell in enumerate(row)]
        lines.append(" & ".join(cells) + r" \\")
    return [*lines, r"\bottomrule", r"\end{tabular}"]


def _note(note: str) -> str:
    """Return a note in which the stars of "* p < 0.05" are raised, as those in the table are."""
    parts = re.split(r"(\*+) p < ", note)
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = (rf"$^{{{stars}}}p<{{}}$" for stars in parts[1::2])
    return "".join(parts)


def latex(caption: str, label: str | None, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return a table environment. The notes of a single table are as wide as it is."""
    if label is not None and (not label or _NOT_IN_LABEL.search(label)):
        raise Error(f'LaTeX cannot refer to the label {label!r}. Use one like "tab:wages".')
    lines = [r"\begin{table}[htbp]", r"\centering\small"]
    if caption or label:
        # Without a caption, a label would refer to the section.
        lines.append(rf"\caption{{{escape(caption)}}}")
    if label:
        lines.append(rf"\label{{{label}}}")
    if len(tables) == 1:
        *body, end = _tabular(tables[0])
        lines += [r"\smallskip\sbox0{%", *body, end + "}", r"\usebox0\par\smallskip"]
        size = r"\wd0"
    else:
        for table in tables:
            lines += [*_tabular(table), r"\par\medskip"]
        size = r"0.85\linewidth"
    if notes:
        lines.append(rf"\begin{{minipage}}{{{size}}}\footnotesize\raggedright")
        lines += [rf"{_note(note)}\par" for note in notes]
        lines.append(r"\end{minipage}")
    return "\n".join([*lines, r"\end{table}"])
