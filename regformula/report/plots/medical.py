"""The forest plot of a medical table, with the table's own cells on either side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from regformula.errors import Error, require
from regformula.report.medical import Entry, Listing
from regformula.report.plots import canvas, forest
from regformula.report.plots.canvas import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The size of the text, in points.
_FONT = 9
# The space between columns, in points.
_GAP = 14
# More lines than this fit on no page.
_MOST_LINES = 200


def draw(listing: Listing, as_ratios: bool, ax: Axes | None) -> Figure:
    """Draw a line for each entry of the table, in a colour for each model."""
    models = listing.leaders
    drawn: list[tuple[str, int, Entry]] = []
    for line in listing.lines:
        entries = [(i, entry) for i, entry in enumerate(line.entries) if entry.estimate]
        for n, (i, entry) in enumerate(entries or [(0, Entry())]):
            drawn.append(("" if n else line.label, i, entry))
    if not 0 < len(drawn) <= _MOST_LINES:
        raise Error(f"A forest plot has 1 to {_MOST_LINES} lines, not {len(drawn)}. Use keep=.")

    # Where the models' headings differ, all are given.
    each = zip(*listing.headings, strict=True)
    heads = [" or ".join(dict.fromkeys(filter(None, own))) for own in each]
    columns = [["", *(label for label, _, _ in drawn)]]
    columns += [[head, *(str(entry[k]) for _, _, entry in drawn)] for k, head in enumerate(heads)]
    widths = [_width(column) + _GAP for column in columns]
    if ax is None:
        size = (3.2 + sum(widths) / 72, 0.9 + 0.22 * len(drawn) + 0.3 * (len(models) > 1))
        ax = canvas.axes(size=size, layout="constrained")
    places = [
        (0, -widths[0] - widths[1], "left"),
        (0, -_GAP, "right"),
        (1, _GAP, "left"),
        (1, widths[2] + widths[3], "right"),
    ]
    for column, (edge, offset, side) in zip(columns, places, strict=True):
        for y, text in enumerate(column, start=-1):
            ax.annotate(
                literal(text),
                (edge, y),
                (offset, 0),
                xycoords=("axes fraction", "data"),
                textcoords="offset points",
                annotation_clip=False,
                ha=side,
                va="center",
                fontsize=_FONT,
                fontweight="bold" if y < 0 else "normal",
            )

    for null in {model.null for model in models if model.null is not None}:
        ax.axvline(null, **canvas.GUIDE)
    for y, (_, i, entry) in enumerate(drawn):
        if not np.isnan(entry.values[0]):
            estimate, low, high = forest.within_axis(np.array(entry.values), as_ratios)
            ax.hlines(y, low, high, linewidth=1.5, color=f"C{i}")
            fill = "white" if entry.is_reference else f"C{i}"
            ax.plot(estimate, y, "s", color=f"C{i}", markerfacecolor=fill, markersize=5)
    ax.set(ylim=(len(drawn) - 0.5, -1.5), yticks=[], xlabel=heads[1])
    ax.spines["left"].set_visible(False)
    if as_ratios:
        forest.ratio_axis(ax)
    if len(models) > 1:
        marks = [ax.plot([], [], "s", color=f"C{i}")[0] for i in range(len(models))]
        names = [literal(model.name) for model in models]
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
        canvas.legend(ax, marks, names, ncols=len(models), fontsize=_FONT, **above)
    return canvas.figure_of(ax)


def _width(column: Sequence[str]) -> float:
    """Return the width in points of the widest text, of which the first is bold."""
    measure = require("matplotlib.textpath", "plot").text_to_path.get_text_width_height_descent
    font = require("matplotlib.font_manager", "plot").FontProperties
    weights = ["bold"] + ["normal"] * (len(column) - 1)
    sizes = (
        measure(t, font(size=_FONT, weight=w), False) for t, w in zip(column, weights, strict=True)
    )
    return float(max(size[0] for size in sizes))
