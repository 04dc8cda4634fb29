"""Each coefficient against the quantile, as in the plot of R's ``summary.rqs``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from regformula.core.fit import Fit
from regformula.errors import Error, choose
from regformula.models.quantile.covariance import CheckScores
from regformula.report.plots import canvas
from regformula.report.plots.canvas import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS, _ACROSS = 24, 3


def draw(fit: Fit, variable: str | None, by: str | None, ax: Axes | None, alpha: float) -> Figure:
    """Draw a panel for each column, or for those of the term that ``variable`` names."""
    levels, layout = np.array(fit.require(CheckScores, "quantiles").levels), fit.design.layout
    columns = list(range(len(layout.names)))
    if variable is not None:
        choices = {name: [i] for i, name in enumerate(layout.names)} | layout.spans
        choose("term", variable, choices)
        columns = list(choices[variable])
    if by or (ax and len(columns) > 1) or len(columns) > _MOST_PANELS:
        raise Error(
            f'The "quantiles" plot has a panel for each column, at most {_MOST_PANELS}, and takes '
            "no by=. With ax=, name one column as variable=."
        )
    if ax is None:
        across = min(len(columns), _ACROSS)
        down = -(-len(columns) // across)
        grid = canvas.axes(down, across, (3.2 * across, 2.7 * down), layout="constrained")
        panels = list(np.ravel(grid))
        for spare in panels[len(columns) :]:
            spare.remove()
    else:
        panels = [ax]
    order = np.argsort(levels)
    table = fit.coefficients.columns(alpha).reshape(len(levels), len(layout.names), -1)[order]
    for panel, column in zip(panels, columns, strict=False):
        estimate, low, high = table[:, column, [0, 4, 5]].T
        panel.fill_between(levels[order], low, high, alpha=0.2, linewidth=0)
        panel.plot(levels[order], estimate, "o-", markersize=4)
        panel.set(xlabel="Quantile", title=literal(layout.names[column]))
    return canvas.figure_of(panels[0])
