"""The added-variable plot: a focal column against the response, given the controls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from regformula.core.capabilities import Focus
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.inference.partial import residualized
from regformula.report.plots import canvas
from regformula.report.plots.canvas import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw(fit: Fit, ax: Axes | None) -> Figure:
    """Draw the adjusted scatter with its slope; beside the unadjusted one, unless given ``ax``."""
    if not fit.find(Focus) or len(fit.names) != 1 or np.isnan(fit.params[0]):
        raise Error('This plot needs one focal column with an estimate, as from partial("x").')
    design, adjusted = fit.design, residualized(fit)
    response, name = adjusted.columns
    if ax is None:
        before, ax = canvas.axes(1, 2, size=(9.6, 4.2))
        x = design.with_layout(design.layout).dot(np.eye(len(fit.working.params))[fit.shown][0])
        y, weights = design.response, design.weights
        moments = np.cov(x, y, aweights=weights)
        centre = np.average(x, weights=weights), np.average(y, weights=weights)
        _sloped(before, x, y, centre, moments[0, 1] / moments[0, 0], "Unadjusted")
        before.set(xlabel=literal(name), ylabel=literal(response))
    y, x = adjusted.to_numpy().T
    _sloped(ax, x, y, (0, 0), fit.params[0], "Adjusted")
    ax.set(
        xlabel=literal(f"{name}, given the controls"),
        ylabel=literal(f"{response}, given the controls"),
    )
    return canvas.figure_of(ax)


def _sloped(
    ax: Axes, x: Array, y: Array, centre: tuple[Any, Any], slope: float, title: str
) -> None:
    rows, ends = canvas.some_rows(len(x)), np.array([x.min(), x.max()])
    ax.scatter(x[rows], y[rows], **canvas.dots(len(x)))
    ax.plot(ends, centre[1] + slope * (ends - centre[0]), color="C3", linewidth=2)
    ax.set_title(f"{title}: slope {slope:.4g}", loc="left")
    canvas.say_if_sampled(ax, len(x))
