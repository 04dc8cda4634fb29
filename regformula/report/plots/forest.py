"""The coefficient plot: estimates with their intervals, of one model or of several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from regformula.core.fit import Fit
from regformula.core.quantities import ESTIMATE_AND_ENDS
from regformula.data.values import Array
from regformula.errors import Error, require
from regformula.inference.parameters import ratio_name
from regformula.report.plots import canvas
from regformula.report.plots.canvas import PlotOptions, literal
from regformula.report.table import confidence
from regformula.report.terms import CoefficientRow, Estimates, lined_up, matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_TERMS = 60
_MARKERS = "osD^vP"
# Ratios past this overflow a logarithmic axis.
_LARGEST_RATIO = 1e100


def draw_one(fit: Fit, ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw the coefficients of one fit: by default as ratios, if its link makes them so."""
    models: Sequence[Estimates] = [Estimates(fit, "", bool(options.exponentiate), options.alpha)]
    every = lined_up(models, options.labels or {})
    rows = usual(every) if options.terms is None else matching(every, options.terms, "terms")
    if options.exponentiate is None:
        models = on_best_scale(models, rows)
    return draw(models, rows, ax)


def usual(rows: Sequence[CoefficientRow]) -> Sequence[CoefficientRow]:
    """Leave out what means little beside the slopes, unless nothing else is left."""
    coefficients = [row for row in rows if row.parameter.column is not None]
    slopes = [row for row in coefficients if row.parameter.column != "Intercept"]
    plain = [row for row in slopes if not row.splines]
    return plain or slopes or coefficients or rows


def on_best_scale(
    models: Sequence[Estimates], rows: Sequence[CoefficientRow]
) -> Sequence[Estimates]:
    """Return the models as ratios if all have them, and all the rows are coefficients."""
    have_ratios = all(ratio_name(m.fit) if type(m) is Estimates else m.as_ratios for m in models)
    if have_ratios and all(row.parameter.column for row in rows):
        return [replace(model, as_ratios=True) for model in models]
    return models


def draw(models: Sequence[Estimates], rows: Sequence[CoefficientRow], ax: Axes | None) -> Figure:
    """Draw a line for each row, with the models side by side on it."""
    if not rows:
        raise Error("There is no coefficient to draw.")
    as_ratios = share_ratios(models, rows)
    total, rows = len(rows), rows[:_MOST_TERMS]
    if ax is None:
        height = 1.2 + len(rows) * (0.2 + 0.12 * len(models))
        width = 5.4 + 0.07 * max(len(row.label) for row in rows)
        ax = canvas.axes(size=(width, max(height, 0.6 + 0.25 * len(models))), layout="constrained")
    for null in {model.null for model in models if model.null is not None}:
        ax.axvline(null, **canvas.GUIDE)
    handles: list[Line2D] = []
    for i, model in enumerate(models):
        estimate, low, high = _drawn_values(model, [row.positions.get(i) for row in rows]).T
        places = np.arange(len(rows)) + canvas.dodge(i, len(models), 0.7)
        ax.hlines(places, low, high, linewidth=2, color=f"C{i}")
        handles += ax.plot(estimate, places, _MARKERS[i % len(_MARKERS)], color=f"C{i}")
    ax.set_yticks(range(len(rows)), [_row_label(row, models) for row in rows])
    scales = {model.scale for model in models}
    scale = scales.pop() if len(scales) == 1 else "Ratio" if as_ratios else "Estimate"
    if any(model.fit.has_covariance for model in models):
        scale += f", with {confidence(models[0].alpha)} interval"
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=scale)
    if as_ratios:
        ratio_axis(ax)
    if len(models) > 1:
        names = [literal(model.name) for model in models]
        canvas.legend(ax, handles, names, loc="upper left", bbox_to_anchor=(1, 1))
    if total > len(rows):
        ax.set_title(f"The first {len(rows)} of {total:,}", loc="right", fontsize=8)
    return canvas.figure_of(ax)


def _drawn_values(model: Estimates, positions: list[int | None]) -> Array:
    """Return each row's estimate and the ends of its interval, NaN where there is none."""
    values = np.full((len(positions), 3), np.nan)
    for i, position in enumerate(positions):
        if position is not None and np.isfinite(model.params[position]):
            values[i] = model.values[position, ESTIMATE_AND_ENDS]
    return within_axis(values, model.as_ratios)


def within_axis(values: Array, as_ratios: bool) -> Array:
    """Return values that the axis can hold."""
    return values.clip(1 / _LARGEST_RATIO, _LARGEST_RATIO) if as_ratios else values


def share_ratios(models: Sequence[Estimates], rows: Sequence[CoefficientRow]) -> bool:
    """Return whether the axis is one of ratios, or raise if only some estimates are ratios."""
    as_ratios = models[0].as_ratios
    if any(model.as_ratios != as_ratios for model in models):
        raise Error("Ratios and differences cannot share an axis. Draw each kind by itself.")
    if as_ratios and (further := [row.label for row in rows if row.parameter.column is None]):
        raise Error(f"{further[0]} is not a ratio. Leave it out, or use exponentiate=False.")
    return as_ratios


def _row_label(row: CoefficientRow, models: Sequence[Estimates]) -> str:
    """Return a row's label, with the reason if no model has a point on it."""
    values = [models[i].params[position] for i, position in row.positions.items()]
    if np.isfinite(values).any():
        return literal(row.label)
    return f"{literal(row.label)} ({'not estimated' if np.isnan(values[0]) else values[0]})"


def ratio_axis(ax: Axes, which: str = "x") -> None:
    """Make an axis logarithmic, with a few round ticks whatever its range."""
    ticker = require("matplotlib.ticker", "plot")
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = ax.get_xlim() if which == "x" else ax.get_ylim()
    if high / low < 2.5:
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    elif high / low < 12:
        locator = ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7), numticks=20)
    elif high / low < 1000:
        locator = ticker.LogLocator(subs=(1, 2, 5), numticks=20)
    else:
        locator = ticker.LogLocator(numticks=7)
    axis.set_major_locator(locator)
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())
