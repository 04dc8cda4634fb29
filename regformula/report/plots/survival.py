"""Survival and incidence curves with their bands, and Schoenfeld residuals over time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.fit import Fit
from regformula.data.values import Array, as_factor
from regformula.design.rows import NoRows
from regformula.errors import Error, choose, listing
from regformula.inference.effects.grid import FittedData
from regformula.inference.survival import (
    CurveRequest,
    RiskTable,
    SurvivalCurves,
    curves_of,
    incidence_model,
    survival_model,
)
from regformula.report.plots import canvas
from regformula.report.plots.canvas import PlotOptions, literal
from regformula.report.plots.curves import is_discrete, moderator_values
from regformula.report.table import confidence
from regformula.report.terms import short

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_CURVES = 10
_MOST_PANELS = 12
_MOST_MARKS = 300
_DASHES = ("-", "--", ":", "-.")
# How far under the axis the numbers at risk begin, in points.
_TABLE_TOP = 36
# The height of a line of those, in points.
_LINE_HEIGHT = 13


class _DrawnCurve(NamedTuple):
    """A curve to draw: its fields as lines, in the colour of its row and the dash of its cause."""

    label: str
    curve: Array
    style: dict[str, Any]
    risks: RiskTable | None


def draw(fit: Fit, ax: Axes | None, options: PlotOptions, is_incidence: bool = False) -> Figure:
    """Draw the curves of new rows, or else of each group, stratum or level of ``by``."""
    models = _causes(fit, options) if is_incidence else [("", survival_model(fit))]
    model, data, title = models[0][1], options.exog, ""
    if data is not None and (options.by or options.at):
        raise Error("Give the rows as exog=, or use by= and at=, but not both.")
    if (groups := model.groups(fit)) is not None and (options.by or options.at):
        raise Error("These curves are by the terms of the formula. Choose some rows as exog=.")
    if data is None and groups is None:
        data, title = _typical_rows(fit, options)
    elif data is None and not fit.schema.causes:
        title = _logrank_title(fit)
    request = CurveRequest(data, alpha=options.alpha, over=options.over)
    lines = []
    for j, (cause, of_cause) in enumerate(models):
        labels, curves, rows = curves_of(fit, of_cause, request)
        if len(labels) > _MOST_CURVES:
            raise Error(f"At most {_MOST_CURVES} curves can be drawn. Give some rows as exog=.")
        names = _names(labels, options, are_groups=data is None)
        for i, (name, curve) in enumerate(zip(names, curves, strict=True)):
            has_rows = i in rows and not isinstance(fit.design.table, NoRows)
            risks = of_cause.risk_table(fit, rows[i]) if has_rows else None
            parts = [name] * (len(labels) > 1) + [cause] * (len(models) > 1)
            style = {"color": f"C{i}", "linestyle": _DASHES[j % len(_DASHES)]}
            style = style if len(labels) > 1 else {"color": f"C{j}"}
            lines.append(_DrawnCurve(": ".join(parts), curve, style, risks))
    # The causes share their rows at risk, so those of the first stand for all.
    counted = [(name, line) for name, line in zip(names, lines, strict=False) if line.risks]
    ax = ax or _axes(len(counted), max(map(len, names), default=0))
    origin = _first_entry(fit) if model.is_stepped else None
    handles = [_draw_line(ax, line, origin, is_incidence) for line in lines]
    if len(lines) > 1:
        canvas.legend(ax, handles, [line.label for line in lines])
    what = "Cumulative incidence" if is_incidence else "Survival"
    if is_incidence and fit.schema.causes and len(models) == 1:
        what = f"Incidence of {models[0][0]}"
    band = f", with {confidence(options.alpha)} band" if model.has_errors else ""
    ax.set(xlabel="Time", ylabel=what + band)
    ax.set_ylim(0, min(ax.get_ylim()[1], 1.02) if is_incidence else 1.02)
    ax.set_title(title, loc="left", fontsize=9)
    if counted:
        _write_numbers_at_risk(ax, counted)
    return canvas.figure_of(ax)


def _causes(fit: Fit, options: PlotOptions) -> list[tuple[str, SurvivalCurves]]:
    """Return the name and the curves of each cause to draw."""
    curves = {str(cause): (cause, own) for cause, own in incidence_model(fit).curves()}
    if options.variable is not None:
        choose("cause", str(options.variable), curves)
        curves = {"": curves[str(options.variable)]}
    return [(_cause_name(cause, options), own) for cause, own in curves.values()]


def _cause_name(cause: object, options: PlotOptions) -> str:
    name = options.label(cause)
    return f"cause {name}" if name.isdigit() else name


def _logrank_title(fit: Fit) -> str:
    p = fit.statistic("logrank_pvalue")
    if p is None or np.isnan(p):
        return ""
    return "Log-rank p < 0.0001" if p < 1e-4 else f"Log-rank p = {p:.2g}"


def _first_entry(fit: Fit) -> float:
    """Return where stepped curves begin: at 0, or at the first entry, as on a scale of age."""
    if fit.schema.censoring != "counting" or isinstance(fit.design.table, NoRows):
        return 0.0
    return float(fit.design.held("This plot").columns["start"].min())


def _names(labels: pd.Index, options: PlotOptions, are_groups: bool) -> list[str]:
    if are_groups and labels.names[0] is not None:
        return [options.settings(row) for row in labels.to_frame().to_dict("records")]
    # The labels of typical rows are ready to draw.
    return list(map(str if options.exog is None else literal, labels))


def _axes(counted: int, longest_name: int) -> Axes:
    """Return new axes, with room under them for some lines of numbers at risk."""
    if not counted:
        return cast("Axes", canvas.axes())
    below, left = 0.85 + counted * _LINE_HEIGHT / 72, max(1.05, 0.45 + 0.07 * longest_name)
    width, height = 5.4 + left, 3.8 + below
    ax: Axes = canvas.axes(size=(width, height))
    ax.set_position((left / width, below / height, 5.2 / width, 3.4 / height))
    return ax


def _draw_line(ax: Axes, line: _DrawnCurve, origin: float | None, is_incidence: bool) -> Line2D:
    """Draw a curve with its band. One with an ``origin`` is drawn from there, in steps."""
    time, heights = line.curve[0], line.curve[[1, 3, 4]]
    if origin is not None:
        # Everybody is alive until the first event.
        time = np.append(min(time[0], origin), time)
        heights = np.hstack([np.ones((3, 1)), heights])
    height, low, high = 1 - heights if is_incidence else heights
    color, band = line.style["color"], (time, low, high)
    if origin is not None:
        # matplotlib's own steps would lose the one before a NaN, as where a curve falls to 0.
        band = time.repeat(2)[1:], low.repeat(2)[:-1], high.repeat(2)[:-1]
    ax.fill_between(*band, color=color, alpha=0.15, linewidth=0)
    if line.risks:
        marks = line.risks.times[line.risks.censored > 0]
        # More marks than this would only thicken the line.
        marks = marks[:: len(marks) // _MOST_MARKS + 1]
        at_marks = height[np.searchsorted(time, marks, side="right") - 1]
        ax.plot(marks, at_marks, "|", color=color, markersize=6)
    style = "default" if origin is None else "steps-post"
    return ax.plot(time, height, drawstyle=style, linewidth=1.8, **line.style)[0]


def _write_numbers_at_risk(ax: Axes, lines: list[tuple[str, _DrawnCurve]]) -> None:
    left, right = ax.get_xlim()
    ticks = np.array([tick for tick in ax.get_xticks() if left <= tick <= right])
    ax.set_xticks(ticks)
    font: dict[str, Any] = {"textcoords": "offset points", "fontsize": 9, "va": "top"}
    corner: dict[str, Any] = {"xycoords": "axes fraction", "ha": "right"}
    ax.annotate("At risk", (0, 0), (-12, -_TABLE_TOP), weight="bold", **corner, **font)
    for i, (name, line) in enumerate(lines, 1):
        times, at_risk, _ = cast("RiskTable", line.risks)
        down, own = -_TABLE_TOP - i * _LINE_HEIGHT, font
        if len(lines) > 1:
            own = font | {"color": line.style["color"]}
            ax.annotate(name, (0, 0), (-12, down), **corner, **own)
        # Rows are at risk only after they enter, but a table shows the first ones at their entry.
        is_first_entry = (ticks == times[0]) & np.isclose(at_risk[0], 0)
        counts = np.append(at_risk, 0)[np.searchsorted(times, ticks) + is_first_entry]
        for tick, number in zip(ticks, counts, strict=True):
            where = ax.get_xaxis_transform()
            ax.annotate(f"{abs(number):,.0f}", (tick, 0), (0, down), where, ha="center", **own)


def draw_residuals(
    resid: pd.DataFrame,
    times: Array,
    places: Array,
    weights: Array,
    coefficients: pd.Series,
    errors: pd.Series,
    ax: Axes | None,
    alpha: float,
) -> Figure:
    """Draw scaled Schoenfeld residuals at their times' ``places``, with a cubic through them.

    Each has about the variance of its coefficient times the number of events, which gives the band.
    """
    size = resid.shape[1]
    if not 0 < size <= (_MOST_PANELS if ax is None else 1):
        raise Error(
            f'There are {size} coefficients to draw. Name one, as in plot("schoenfeld", "x").'
        )
    panels = [ax] if ax else canvas.panels(size, size=(3.6, 3), margins=(1.4, 0.9))
    grid, degree = np.linspace(places.min(), places.max(), 100), min(len(np.unique(places)) - 1, 3)
    powers, on_grid = (np.vander(values, degree + 1) for values in (places, grid))
    inverse = np.linalg.pinv(powers.T * weights @ powers)
    trends = on_grid @ inverse @ (powers.T * weights @ resid.to_numpy())
    spread = np.sqrt(weights.sum() * (on_grid @ inverse * on_grid).sum(axis=1))
    shown = canvas.some_rows(len(times))
    ticks = np.argsort(times)[np.linspace(0, len(times) - 1, 6).astype(int)]
    for panel, name, trend in zip(panels, resid, trends.T, strict=True):
        width = -special.ndtri(alpha / 2) * errors[name] * spread
        panel.scatter(
            places[shown], resid[name].iloc[shown], color="0.5", **canvas.dots(len(shown))
        )
        panel.fill_between(grid, trend - width, trend + width, alpha=0.25, linewidth=0)
        panel.plot(grid, trend, linewidth=1.8)
        panel.axhline(coefficients[name], **canvas.GUIDE)
        panel.set_xticks(places[ticks], [short(float(time)) for time in times[ticks]])
        panel.set(xlabel="Time", ylabel=f"Log hazard ratio of {literal(name)}")
        canvas.say_if_sampled(panel, len(times))
    return canvas.figure_of(panels[0])


def _typical_rows(fit: Fit, options: PlotOptions) -> tuple[pd.DataFrame | None, str]:
    """Return a row for each curve, with numbers at their means and labels at their commonest."""
    data, inputs, by = FittedData(fit, "This plot"), fit.schema.inputs, options.by
    strata = [name for item in inputs.groups.values() for name in item.node.columns]
    at = dict(options.at or {})
    given = {name: np.ravel(at.pop(name)).tolist() for name in strata if name in at}
    given |= data.options(at)
    if not (by or strata or given) and len(data.names) == 1:
        # The whole model is one factor, so each of its levels gets a curve.
        [only] = data.names
        by = only if is_discrete(data, only) and len(data.levels(only)) <= _MOST_CURVES else None
    if by and by not in strata:
        by = data.find(by)
        given.setdefault(by, moderator_values(data, by))
    varied = [name for name, values in given.items() if len(values) > 1]
    observed = [
        name
        for name in ([by] if by else [] if varied or options.over else strata)
        if name not in given
    ]
    shown, held = [*observed, *varied], {}
    for name in dict.fromkeys([*given, *strata, *data.chunk.columns]):
        if name in shown:
            continue
        if name in given:
            held[name] = given[name][0]
        elif options.over:
            continue
        elif name in strata or is_discrete(data, name):
            held[name] = _commonest(data, name)
        else:
            held[name] = data.mean(name)
    rows = pd.DataFrame(index=[0])
    if observed:
        factors = {name: as_factor(data.column(name)) for name in observed}
        seen = pd.DataFrame({name: factor.codes for name, factor in factors.items()})
        if not by:
            # A stratum such as age > 60 has many values of its column, and one row stands for all.
            seen = seen[~pd.DataFrame(fit.design.held("This plot").groups).duplicated()]
        seen = seen.drop_duplicates().sort_values(observed)
        rows = pd.DataFrame({name: factor.levels[seen[name]] for name, factor in factors.items()})
    for name in varied:
        rows = rows.merge(pd.DataFrame({name: given[name]}), how="cross")
    if shown:
        rows.index = [options.settings(row) for row in rows.to_dict("records")]
    if len(rows) > _MOST_CURVES:
        raise Error(
            f"There are {len(rows):,} values of {listing(shown, quote=False)}, and at most "
            f"{_MOST_CURVES} curves can be drawn. Give some rows as exog=."
        )
    title = f"At {options.settings(held)}" if held else ""
    if options.over:
        title = f"{title}, averaged over the rows" if held else "Averaged over the rows"
    return rows.assign(**held) if shown or held or not options.over else None, title


def _commonest(data: FittedData, name: str) -> Any:
    factor = as_factor(data.column(name))
    return factor.levels.tolist()[np.bincount(factor.codes[factor.codes >= 0]).argmax()]
