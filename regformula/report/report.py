"""The Report: some tables with a title and notes, in any format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from regformula.report import render
from regformula.report.table import Table


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Tables with a title and notes. It shows itself in a terminal and in a notebook.

    Attributes
    ----------
    title : str
    notes : list of str
        What was done, as printed under the tables.
    """

    title: str
    blocks: Sequence[Table]
    notes: Sequence[str] = ()
    rule: str = "-"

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

    def as_latex(self, caption: str | None = None, label: str | None = None) -> str:
        r"""Return a LaTeX table. It needs the package booktabs.

        Parameters
        ----------
        caption : str, optional
            By default, the title. Like all other text, it is escaped.
        label : str, optional
            The key for ``\ref``, such as "tab:wages".
        """
        caption = self.title if caption is None else caption
        return render.latex(caption, label, self.blocks, self.notes)

    def as_markdown(self) -> str:
        """Return Markdown, with pipe tables."""
        return render.markdown(self.title, self.blocks, self.notes)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("as_csv", "add_extra_txt", "add_text"):
                raise AttributeError(
                    f"A report has no {name}. Each of its tables is a DataFrame, as in "
                    "tables[1].to_csv(). statsmodels' own is res.to_statsmodels().summary()."
                )
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()
