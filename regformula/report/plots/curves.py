"""The fitted mean along one predictor or over two, with or without the data."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import Array, as_factor, as_float, is_temporal, label_array, take
from regformula.errors import Error, listing, require
from regformula.expressions.levels import recode
from regformula.inference.grid import Predictors
from regformula.inference.prediction import Prediction, predict
from regformula.report.notes import mean_label
from regformula.report.plots import canvas
from regformula.report.plots.canvas import literal

MOST_LINES = 10


def draw(
    fit: Fit, variable: str | None, by: str | None, ax: Any, alpha: float, with_data: bool
) -> Any:
    """Draw the prediction along a variable. Others are at their mean or commonest level."""
    if fit.working.main.absorbed:
        raise Error('With absorbed factors, plot "coefficients", or partial(term).plot().')
    data = Predictors(fit, "This plot")
    if not data.names:
        raise Error("The model has no predictor to draw it along.")
    factors = [name for name in data.names if data.is_factor(name)]
    numbers = [name for name in data.names if name not in factors]
    is_surface = (
        len(numbers) == 2
        and not factors
        and not any(is_temporal(data.chunk.columns[k]) for k in numbers)
    )
    if with_data and is_surface and not variable and not by:
        return _surface(fit, data, numbers, ax)
    along = data.find(variable) if variable else (numbers or factors)[0]
    few = [name for name in factors if name != along and len(data.levels(name)) <= MOST_LINES]
    by = data.find(by) if by else few[0] if with_data and few else None
    levels = data.levels(by) if by else [None]
    if len(levels) > MOST_LINES or by == along:
        raise Error(
            f"by= needs another column with at most {MOST_LINES} values, which {by} is not."
        )
    ax = ax or canvas.axes()
    held = _typical(data, {along, by})
    is_factor = along in factors
    points = data.levels(along) if is_factor else None
    groups = (
        recode(as_factor(data.chunk.columns[by]), label_array(levels))
        if by
        else np.zeros(data.chunk.size, int)
    )
    handles, drawn = [], canvas.some_rows(data.chunk.size)
    response = fit.design.response if with_data else None
    for i, level in enumerate(levels):
        colour, dodge = f"C{i}", 0.6 * (i + 0.5) / len(levels) - 0.3
        values = points or _range(take(data.chunk.columns[along], groups == i), 200)
        grid = data.crossing({along: values} | held | ({by: [level]} if by else {}))
        prediction = Prediction(fit, grid, {}, None)
        mean, (low, high) = prediction.predicted_mean, prediction.conf_int(alpha=alpha).T
        if response is not None:
            rows = drawn[groups[drawn] == i]
            x = take(data.chunk.columns[along], rows)
            if points:
                jitter = np.random.default_rng(i).uniform(-0.2, 0.2, len(rows)) / len(levels)
                x = recode(as_factor(x), label_array(points)) + dodge + jitter
            ax.scatter(
                x if is_temporal(x) else as_float(x),
                response[rows],
                color=colour,
                **canvas.dots(data.chunk.size),
            )
        if is_factor:
            x = np.arange(len(values)) + dodge
            ax.vlines(x, low, high, color="black" if with_data else colour)
            handles += ax.plot(x, mean, "o", color=colour, markeredgecolor="black")
        else:
            ax.fill_between(values, low, high, color=colour, alpha=0.2, linewidth=0)
            handles += ax.plot(values, mean, color=colour, linewidth=2)
    if points:
        ax.set_xticks(range(len(points)), [literal(point) for point in points])
    elif is_temporal(column := data.chunk.columns[along]) and column.dtype.kind == "M":
        dates = require("matplotlib.dates", "plot")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    if by:
        legend = ax.legend(handles, ["level"] * len(levels), title=literal(by), frameon=False)
        # Set afterwards, since a legend would leave out a label that starts with an underscore.
        for text, level in zip(legend.get_texts(), levels, strict=True):
            text.set_text(literal(level))
    ax.set(xlabel=literal(along), ylabel=literal(mean_label(fit)))
    if held:
        settings = [
            f"{k} = {v:.4g}" if isinstance(v, float) else f"{k} = {v}" for k, (v,) in held.items()
        ]
        ax.set_title(literal(f"At {listing(settings, 3, quote=False)}"), loc="left", fontsize=9)
    canvas.say_if_sampled(ax, data.chunk.size * with_data)
    return ax.figure


def _typical(data: Predictors, varied: set[str | None]) -> dict[str, list[Any]]:
    held = {}
    for name, value in data.chunk.columns.items():
        if name not in varied and data.is_factor(name):
            factor = as_factor(value)
            held[name] = [
                factor.levels.tolist()[np.bincount(factor.codes[factor.codes >= 0]).argmax()]
            ]
        elif name not in varied:
            held[name] = [data.mean(name)]
    return held


def _range(value: Any, size: int) -> list[Any]:
    if is_temporal(value):
        maker = pd.date_range if value.dtype.kind == "M" else pd.timedelta_range
        return list(maker(value.min(), value.max(), periods=size).as_unit(value.dt.unit))
    x: Array = as_float(value)
    return list(np.linspace(np.nanmin(x), np.nanmax(x), size).tolist())


def _surface(fit: Fit, data: Predictors, names: list[str], ax: Any) -> Any:
    if ax is not None and ax.name != "3d":
        raise Error('A surface needs axes with projection="3d". For a curve, give variable=.')
    ax = ax or canvas.axes(size=(6.4, 5.4), layout="constrained", subplot_kw={"projection": "3d"})
    grid = data.crossing(
        {k: _range(data.chunk.columns[k], 25) for k in names} | _typical(data, {*names})
    )
    mean = predict(fit, grid, "mean", {}).to_numpy()
    x, y, z = (np.reshape(values, (25, 25)) for values in (*(grid.columns[k] for k in names), mean))
    ax.plot_surface(x, y, z, cmap="viridis", alpha=0.5, linewidth=0)
    rows = canvas.some_rows(data.chunk.size)
    points = (as_float(data.chunk.columns[name][rows]) for name in names)
    ax.scatter(*points, fit.design.response[rows], color="0.2", **canvas.dots(data.chunk.size))
    ax.set(xlabel=literal(names[0]), ylabel=literal(names[1]), zlabel=literal(mean_label(fit)))
    ax.set_box_aspect(None, zoom=0.88)
    canvas.say_if_sampled(ax, data.chunk.size)
    return ax.figure
