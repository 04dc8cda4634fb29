"""The Report: some tables with a title and notes, in any format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from regformula.errors import Error, choose
from regformula.report import render
from regformula.report.table import Table, marked_as_latex


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Tables with a title and notes. It shows itself in a terminal and in a notebook.

    Attributes
    ----------
    title : str
    notes : list of str
        What was done, as printed under the tables.
    raw : list of str
        The texts that were marked as `LaTeX`.
    """

    title: str
    blocks: Sequence[Table]
    notes: Sequence[str] = ()
    rule: str = "-"
    raw: Sequence[str] = ()

    @property
    def tables(self) -> list[pd.DataFrame]:
        """Each table as a DataFrame."""
        return [block.frame() for block in self.blocks]

    def as_text(self) -> str:
        """Return aligned plain text."""
        return render.text(self.title, self.blocks, self.notes, self.rule)

    def as_html(self) -> str:
        """Return HTML that takes its colours from the page."""
        return render.html(self.title, self.blocks, self.notes)

    def as_latex(
        self,
        caption: str | None = None,
        label: str | None = None,
        *,
        tabular: bool = False,
        align_decimals: bool = False,
    ) -> str:
        r"""Return a LaTeX table. It needs the package booktabs.

        Parameters
        ----------
        caption : str, optional
            By default, the title. Like all other text, it is escaped unless it is `LaTeX`.
        label : str, optional
            The key for ``\ref``, such as "tab:wages".
        tabular : bool
            Give only the ``tabular``, with no caption or notes, to put in a table of your own.
        align_decimals : bool
            Line up the points of centred numbers with ``\phantom``, which is harder to edit.
        """
        writer = render.LatexWriter([*self.raw, *marked_as_latex(caption)], align_decimals)
        if not tabular:
            caption = self.title if caption is None else caption
            return writer.table(caption, label, self.blocks, self.notes)
        if caption is not None or label is not None:
            raise Error("A bare tabular has no caption or label. Put them in the table around it.")
        return "\n\n".join("\n".join(writer.tabular(block)) for block in self.blocks)

    def as_markdown(self) -> str:
        """Return Markdown, with pipe tables."""
        return render.markdown(self.title, self.blocks, self.notes)

    def save(self, path: str | PathLike[str], **latex: Any) -> None:
        """Write a file in the format that its name ends in.

        Parameters
        ----------
        path : str or path
            Ends in .docx, .xlsx, .tex, .html, .md, .csv or .txt. Word and Excel need the extra
            ``office``.
        **latex
            For .tex, the arguments of `as_latex`.
        """
        from regformula.report import office

        writers = {".docx": office.word, ".xlsx": office.excel, ".csv": office.comma_separated}
        texts: dict[str, Callable[[], str]] = {
            ".tex": lambda: self.as_latex(**latex),
            ".html": lambda: f'<!DOCTYPE html>\n<meta charset="utf-8">\n{self.as_html()}',
            ".md": self.as_markdown,
            ".txt": self.as_text,
        }
        file = Path(path).expanduser()
        ending = file.suffix.lower()
        choose("ending for a table's file", ending, [*writers, *texts])
        if latex and ending != ".tex":
            raise Error(f"{next(iter(latex))}= is not for a {ending} file. Only .tex has options.")
        if ending in writers:
            file.write_bytes(writers[ending](self.title, self.blocks, self.notes))
        else:
            file.write_bytes(f"{texts[ending]()}\n".encode())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("as_csv", "add_extra_txt", "add_text"):
                raise AttributeError(
                    f"A report has no {name}. Use save('table.csv'), or a DataFrame as in "
                    "tables[1].to_csv(). statsmodels' own is res.to_statsmodels().summary()."
                )
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()
