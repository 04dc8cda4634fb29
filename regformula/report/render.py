"""Tables as text, HTML, Markdown and LaTeX. Every cell is text, and is escaped as such.

The LaTeX needs booktabs and no other package.

The numbers of a column are lined up on their decimal points. Such a column is centred, after
padding its numbers to the same width on either side of the point. In a proportional font, the
padding of a number is the very characters that others have and it lacks, made invisible: beside
"-10.5***", "(2.5)" gets "-0" on its left and "***" on its right. An interval's comma stands under
the points. Words are only centred, and so are counts among numbers with decimals. LaTeX, which
people edit, is padded only on request.
"""

from __future__ import annotations

import math
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from regformula.errors import Error
from regformula.report.table import INDENT, Span, Table

_ONE = r"[-+]?(?:\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]?\d+)?|inf|NaN)"
NUMBER = re.compile(rf"\[{_ONE}, {_ONE}\]|[(\[]?<?{_ONE}[)\]]?(?:\\?\*)*")
_FIGURES = re.compile(rf"{NUMBER.pattern}|{_ONE}\** \({_ONE} to {_ONE}\)|\*+")
_BEFORE_POINT = re.compile(r".*?(?=, )|.*?(?=[.e*)]|\\[*\]]|\]|\xa0*$)")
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
    "div.regformula table .c,div.regformula table .d{text-align:center}"
    "div.regformula .d::before{content:attr(data-left);visibility:hidden}"
    "div.regformula .d::after{content:attr(data-right);visibility:hidden}"
    "div.regformula tbody th{font-weight:normal}"
    "div.regformula table thead tr{border-bottom:1px solid #8886}"
    "div.regformula table thead tr.spans{border:0}"
    "div.regformula table thead th[colspan]{text-align:center;"
    "background:linear-gradient(#8886,#8886) bottom/calc(100% - 1em) 1px no-repeat}"
    "div.regformula table tr.break{border-top:1px solid #8886}"
    ".regformula .title{font-weight:bold;padding:.3em .6em}"
    ".regformula .notes{border-top:1px solid #888;padding:.3em .6em;font-size:90%;opacity:.8;"
    "box-sizing:border-box;width:0;min-width:100%}"
)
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


def is_figures(cell: str) -> bool:
    """Return whether a cell is a number or an interval, with any stars."""
    return bool(_FIGURES.fullmatch(cell))


def _across(spans: Sequence[Span], table: Table) -> Iterator[tuple[str, int]]:
    """Yield the cells of a row of spanning headings, each with its number of columns."""
    column = 0
    for text, start, stop in spans:
        yield from [("", 1)] * (start - column)
        yield printable(text), stop - start
        column = stop
    yield from [("", 1)] * (len(table.align) - column)


def column_widths(table: Table) -> list[int]:
    """Return each column's width in characters, with room for the headings that span it."""
    grid = spaced(cells_of(table), table)
    sizes = [max(map(width, column)) for column in zip(*grid, strict=True)]
    for spans in reversed(table.spans):
        for text, start, stop in spans:
            lacking = width(printable(text)) - sum(sizes[start:stop]) - 2 * (stop - start - 1)
            for j in range(start, stop):
                sizes[j] += max(0, math.ceil(lacking / (stop - start)))
    return sizes


# Text


def _pad(cell: str, size: int, side: str) -> str:
    space = " " * (size - width(cell))
    if side in "cd":
        return space[: len(space) // 2] + cell + space[len(space) // 2 :]
    return cell + space if side == "l" else space + cell


def text(title: str, tables: Sequence[Table], notes: Sequence[str], rule: str) -> str:
    """Return plain text, with every table spread to the same width."""
    grids = [spaced(cells_of(table), table) for table in tables]
    sizes = [column_widths(table) for table in tables]
    title = printable(title)
    total = max(width(title), *(sum(row) + 2 * (len(row) - 1) for row in sizes))
    lines = [(" " * ((total - width(title)) // 2) + title)] if title else []
    for i, (table, grid, widths) in enumerate(zip(tables, grids, sizes, strict=True)):
        lines.append((rule if i else "=") * total)
        gap, extra = divmod(total - sum(widths), max(len(widths) - 1, 1))
        for spans in table.spans:
            headings = rules = ""
            for heading, start, stop in spans:
                left = extra + sum(widths[:start]) + gap * start
                size = sum(widths[start:stop]) + gap * (stop - start - 1)
                headings += " " * (left - len(rules)) + _pad(printable(heading), size, "d")
                rules = rules.ljust(left) + "-" * size
            lines += [headings.rstrip(), rules]
        for n, row in enumerate(grid):
            if n in table.ruled:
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


# HTML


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
        above = "".join(_html_spans(spans, table) for spans in table.spans) if n < 0 else ""
        lines.append(f"<thead>{above}{line}</thead>" if n < 0 else line)
    return "\n".join([*lines, "</table>"])


def _html_spans(spans: Sequence[Span], table: Table) -> str:
    cells = (
        f'<th colspan="{size}">{escape(text)}</th>' if text else "<th></th>"
        for text, size in _across(spans, table)
    )
    return f"<tr class=spans>{''.join(cells)}</tr>"


# Markdown


def _escape_markdown(cell: str) -> str:
    # An underscore inside a word starts no emphasis, and names read better without the backslash.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", printable(cell).translate(_MARKDOWN))


def _markdown_fill(fill: str) -> str:
    """Return no-break spaces about as wide as some characters. A digit is two spaces wide."""
    return "".join(_NO_BREAK * 2 if character.isdigit() else _NO_BREAK for character in fill)


def _markdown_cells(table: Table) -> list[list[str]]:
    """Return the escaped cells, with their numbers lined up both as source and when rendered."""
    grid = [[_escape_markdown(cell) for cell in row] for row in cells_of(table)]
    for row in grid:
        row[0] = re.sub(f"^{INDENT}", _NO_BREAK * 4, row[0])
    for (i, j), fill in fills(cells_of(table), table).items():
        number = grid[i][j].replace("&lt;", "<")  # Before a digit, it opens no tag.
        grid[i][j] = _markdown_fill(fill.left) + number + _markdown_fill(fill.right)
    return spaced(grid, table)


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return Markdown with one pipe table for each table."""
    parts = [f"**{_escape_markdown(title)}**"] if title else []
    for table in map(Table.flattened, tables):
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


# LaTeX


def _escape_latex(cell: str) -> str:
    """Return text that LaTeX prints as it is."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(cell).translate(_LATEX))


def _figures(text: str) -> str:
    """Return a number, or a part of one, with true minus signs and raised stars."""
    text = text.replace("-", "$-$").replace("<", "$<$")
    return re.sub(r"\*+", r"$^{\g<0>}$", text)


class LatexWriter(NamedTuple):
    """Writes LaTeX in which all is escaped but the texts in ``raw``."""

    raw: Sequence[str]
    align_decimals: bool

    def escaped(self, text: str) -> str:
        """Return text that prints as it is, apart from its raw parts."""
        if not self.raw:
            return _escape_latex(text)
        longest_first = sorted(map(printable, self.raw), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", printable(text))
        parts[::2] = map(_escape_latex, parts[::2])
        return "".join(parts)

    def _cell(self, cell: str, fill: Fill | None, is_label: bool) -> str:
        if is_label:
            return r"\quad " * cell.startswith(INDENT) + self.escaped(cell.removeprefix(INDENT))
        text = _figures(cell) if is_figures(cell) else self.escaped(cell)
        if fill and fill.left:
            text = rf"\phantom{{{_figures(fill.left)}}}{text}"
        if fill and fill.right:
            text += rf"\phantom{{{_figures(fill.right)}}}"
        return text

    def tabular(self, table: Table) -> list[str]:
        """Return the lines of a tabular environment."""
        grid = cells_of(table)
        filled = fills(grid, table) if self.align_decimals else {}
        sides = [side.replace("d", "c") for side in table.align]
        for j, side in enumerate(table.align):
            # Bare numbers with the same decimals line up on the right.
            is_bare = all(re.fullmatch(f"<?{_ONE}|", row[j]) for row in table.rows)
            if side == "d" and is_bare and not self.align_decimals:
                sides[j] = "r"
        lines = [rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\toprule"]
        for spans in table.spans:
            cells = [
                rf"\multicolumn{{{size}}}{{c}}{{{self.escaped(text)}}}" if text else ""
                for text, size in _across(spans, table)
            ]
            rules = (rf"\cmidrule(lr){{{span.start + 1}-{span.stop}}}" for span in spans)
            lines += [" & ".join(cells) + r" \\", " ".join(rules)]
        for i, row in enumerate(grid):
            lines += [r"\midrule"] if i in table.ruled else []
            cells = [self._cell(cell, filled.get((i, j)), j == 0) for j, cell in enumerate(row)]
            lines.append(" & ".join(cells) + r" \\")
        return [*lines, r"\bottomrule", r"\end{tabular}"]

    def _note(self, note: str) -> str:
        """Return a note in which the stars of "* p < 0.05" are raised, as in the table."""
        parts = re.split(r"(\*+) p < ", note)
        parts[::2] = map(self.escaped, parts[::2])
        parts[1::2] = (rf"$^{{{stars}}}p<{{}}$" for stars in parts[1::2])
        return "".join(parts)

    def table(
        self, caption: str, label: str | None, tables: Sequence[Table], notes: Sequence[str]
    ) -> str:
        """Return a table environment. The notes of a single table are as wide as it is."""
        if label is not None and (not label or _NOT_IN_LABEL.search(label)):
            raise Error(f'LaTeX cannot refer to the label {label!r}. Use one like "tab:wages".')
        lines = [r"\begin{table}[htbp]", r"\centering\small"]
        if caption or label:
            # Without a caption, a label would refer to the section.
            lines.append(rf"\caption{{{self.escaped(caption)}}}")
        if label:
            lines.append(rf"\label{{{label}}}")
        if len(tables) == 1:
            *body, end = self.tabular(tables[0])
            lines += [r"\smallskip\sbox0{%", *body, end + "}", r"\usebox0\par\smallskip"]
            size = r"\wd0"
        else:
            for table in tables:
                lines += [*self.tabular(table), r"\par\medskip"]
            size = r"0.85\linewidth"
        if notes:
            lines.append(rf"\begin{{minipage}}{{{size}}}\footnotesize\raggedright")
            lines += [rf"{self._note(note)}\par" for note in notes]
            lines.append(r"\end{minipage}")
        return "\n".join([*lines, r"\end{table}"])


# Lining up numbers


class Fill(NamedTuple):
    """The invisible characters on each side of a number."""

    left: str
    right: str


def _halves(grid: Sequence[Sequence[str]], table: Table) -> Iterator[dict[tuple[int, int], Fill]]:
    """Yield for each decimal column its numbers, by row and column, split at the point."""
    start = 0 if table.header is None else 1
    for j in (j for j, side in enumerate(table.align) if side == "d"):
        halves = {}
        for i in range(start, len(grid)):
            cell = grid[i][j]
            number = cell.strip().replace(r"\[", "[").replace(r"\]", "]")
            if NUMBER.fullmatch(number) and (before := _BEFORE_POINT.match(cell)):
                halves[i, j] = Fill(before[0], cell[before.end() :])
        if any(half.right.startswith(".") for half in halves.values()):
            halves = {place: half for place, half in halves.items() if half.right}
        yield halves


def spaced(grid: list[list[str]], table: Table) -> list[list[str]]:
    """Return the cells with their numbers padded by spaces, for a font of fixed width."""
    grid = [list(row) for row in grid]
    for halves in _halves(grid, table):
        left = max((len(half.left) for half in halves.values()), default=0)
        right = max((len(half.right) for half in halves.values()), default=0)
        for (i, j), half in halves.items():
            grid[i][j] = half.left.rjust(left) + half.right.ljust(right)
    return grid


def fills(grid: list[list[str]], table: Table) -> dict[tuple[int, int], Fill]:
    """Return the padding of each number, by row and column, for a proportional font."""
    found: dict[tuple[int, int], Fill] = {}
    for halves in _halves(grid, table):
        lefts = _lacking([half.left for half in halves.values()])
        rights = _lacking([half.right for half in halves.values()])
        found.update(zip(halves, map(Fill, lefts, rights), strict=True))
    return found


def point_shifts(grid: list[list[str]], table: Table) -> dict[tuple[int, int], float]:
    """Return for each number how many characters its point lies right of its column's middle."""
    shifts: dict[tuple[int, int], float] = {}
    for halves in filter(None, _halves(grid, table)):
        left, right = (max(map(len, side)) for side in zip(*halves.values(), strict=True))
        shifts |= dict.fromkeys(halves, (left - right) / 2)
    return shifts


def _lacking(texts: list[str]) -> list[str]:
    """Return for each text the characters that others have more of. All digits are as wide as 0."""
    counts = [Counter(re.sub(r"\d", "0", text)) for text in texts]
    most: Counter[str] = Counter()
    for count in counts:
        most |= count
    return ["".join(sorted((most - count).elements())) for count in counts]
