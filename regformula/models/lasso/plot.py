"""The coefficients against the penalty, over the cross-validated error."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from regformula.core.fit import Fit
from regformula.errors import Error
from regformula.inference.parameters import deviations_of
from regformula.report.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# So many of the largest coefficients get a colour and a name.
_NAMED = 8
# So many are drawn at all.
_MOST_LINES = 300


def draw(fit: Fit, variable: str | None, by: str | None, ax: Axes | None, alpha: float) -> Figure:
    """Draw both panels, or with ``ax`` the coefficients alone. A line marks the fit's penalty."""
    if variable or by:
        raise Error('The "path" plot takes no variable= or by=. The numbers are in path_params.')
    path, first = fit.statistic("path"), int(fit.design.layout.has_intercept)
    if ax is None and "cv_error" in path:
        options = {"sharex": True, "layout": "constrained", "height_ratios": [2, 1]}
        panels = list(canvas.axes(2, 1, (7.2, 5.6), **options))
        error, spread = path["cv_error"], path["cv_se"]
        panels[1].fill_between(path.index, error - spread, error + spread, alpha=0.2, linewidth=0)
        panels[1].plot(path.index, error)
        panels[1].set_ylabel("CV error ± 1 s.e.")
    else:
        panels = [ax or canvas.axes(size=(7.2, 4.4), layout="constrained")]
    scales = deviations_of(fit.design)[first:-1]
    lines = fit.statistic("path_params").to_numpy()[:, first:] * scales
    # The largest at the fit's penalty come first, and then those that grow largest.
    order = np.lexsort([-np.abs(lines).max(axis=0), -np.abs(fit.params[first:] * scales)])
    order = order[lines[:, order].any(axis=0)]
    if len(order) > _NAMED:
        panels[0].plot(path.index, lines[:, order[_NAMED:_MOST_LINES]], color="0.8", linewidth=0.7)
    handles = panels[0].plot(path.index, lines[:, order[:_NAMED]])
    names = [canvas.literal(name) for name in fit.names[first:][order[:_NAMED]]]
    canvas.legend(panels[0], handles, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    panels[0].set(xscale="log", ylabel="Coefficient per standard deviation")
    if len(order) > _MOST_LINES:
        title = f"{_MOST_LINES} of {len(order):,} columns drawn"
        panels[0].set_title(title, loc="right", fontsize=7, color="grey")
    for panel in panels if fit.statistic("penalty") else ():
        panel.axvline(fit.statistic("penalty"), **canvas.GUIDE)
    panels[-1].set_xlabel("Penalty")
    return canvas.figure_of(panels[0])
