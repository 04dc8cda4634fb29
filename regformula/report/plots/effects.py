"""The plot of a table of effects: along a number that they vary with, or else as a forest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from regformula.report.plots import canvas, forest
from regformula.report.plots.canvas import PlotOptions
from regformula.report.plots.curves import MOST_LINES
from regformula.report.table import confidence
from regformula.report.terms import lined_up

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    from regformula.report.effect_estimates import EffectEstimates

# A number with fewer values than this is drawn as labels.
_FEWEST_VALUES = 3
# With more values than this, bars would crowd each other, and a band takes their place.
_MOST_BARS = 25


def draw(effects: EffectEstimates, ax: Axes | None, labels: Mapping[str, str]) -> Figure:
    """Draw each estimate with its interval."""
    table = effects.table.reset_index(drop=True).assign(term=effects.table.index)
    numbers = [name for name in effects.settings if table[name].dtype.kind in "fiu"]
    along = max(numbers, key=lambda name: table[name].nunique(), default=None)
    if along is not None and table[along].nunique() >= _FEWEST_VALUES:
        table["term"] = "" if along == effects.measure.in_label else table["term"]
        others = [name for name in effects.settings if name != along]
        lines = [line for _, line in table.groupby(["term", *others], sort=False)]
        if len(lines) <= MOST_LINES:
            return _along(effects, along, others, lines, ax, PlotOptions(labels=labels))
    return forest.draw([effects], lined_up([effects], labels), ax)


def _along(
    effects: EffectEstimates,
    along: str,
    others: list[str],
    lines: list[pd.DataFrame],
    ax: Axes | None,
    options: PlotOptions,
) -> Figure:
    """Draw some tables of effects, each as a line over the column ``along``."""
    ax = ax or canvas.axes(layout="constrained")
    if effects.null is not None:
        ax.axhline(effects.null, **canvas.GUIDE)
    handles: list[Line2D] = []
    names = []
    gap = np.diff(np.unique(effects.table[along])).min()
    for i, line in enumerate(lines):
        ordered = line.sort_values(along)[[along, "estimate", "conf_low", "conf_high"]]
        x, estimate, low, high = ordered.to_numpy(dtype=float).T
        if len(x) > _MOST_BARS:
            ax.fill_between(x, low, high, color=f"C{i}", alpha=0.2, linewidth=0)
            handles += ax.plot(x, estimate, color=f"C{i}", linewidth=2)
        else:
            x = x + canvas.dodge(i, len(lines), 0.3 * gap)
            ax.vlines(x, low, high, color=f"C{i}")
            handles += ax.plot(x, estimate, "o", color=f"C{i}")
        first = line.iloc[0]
        term = options.label(first["term"])
        if change := dict(effects.measure.changes).get(first["term"]):
            term += f" ({change})"
        words = [term, options.settings(first[others].to_dict())]
        names.append(", ".join(filter(None, words)))
    if len(lines) > 1:
        canvas.legend(ax, handles, names, loc="upper left", bbox_to_anchor=(1, 1))
    else:
        ax.set_title(names[0], loc="left", fontsize=9)
    ylabel = f"{effects.scale}, with {confidence(effects.alpha)} interval"
    ax.set(xlabel=options.label(along), ylabel=ylabel)
    if effects.table[along].mod(1).eq(0).all():
        ax.locator_params("x", integer=True)
    if effects.as_ratios:
        forest.ratio_axis(ax, "y")
    return canvas.figure_of(ax)
