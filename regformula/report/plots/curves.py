"""The adjusted mean along one predictor or over two, with or without the data.

Every value that is drawn comes from `means`: other factors are averaged over with equal weights,
and other numbers are at their means. If separation takes all of that to a limit, the average is
over the fitted rows instead, as with ``over="rows"``. With ``reference=``, each value is compared
with that one: as a ratio where the model's coefficients are the logarithms of ratios.
"""

from __future__ import annotations

import textwrap
import warnings
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.core.rubin import with_rows
from regformula.data.values import Array, Value, as_factor, as_float, is_temporal, label_array, take
from regformula.errors import Error, RegressionWarning, choose, listing, require
from regformula.expressions.levels import recode
from regformula.inference.annotated import AnnotatedFrame
from regformula.inference.effects.averaging import is_linear
from regformula.inference.effects.back_transform import back_transform
from regformula.inference.effects.grid import FittedData
from regformula.inference.effects.means import means, reference_values
from regformula.inference.parameters import ratio_name
from regformula.report.layout import mean_label, relabelled
from regformula.report.plots import canvas, forest
from regformula.report.plots.canvas import PlotOptions, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_UNITS_IN_A_DAY = {"days": 1, "hours": 24, "minutes": 1440, "seconds": 86400}
MOST_LINES = 10
_POINTS_ON_CURVE, _POINTS_ON_EDGE = 200, 25
# Fewer, where each point is a pass over the rows or a contrast.
_POINTS_ON_COSTLY_CURVE = 80
# Where a moderator with many values gets a line, as in R's visreg.
_QUANTILES = (0.1, 0.5, 0.9)
_BINS = 8


def draw(fit: Fit, ax: Axes | None, options: PlotOptions, with_data: bool) -> Figure:
    """Draw the mean along a variable: a line for each level of ``by=``, or for each outcome."""
    choose("value for over=", options.over or "grid", ["grid", "rows"])
    is_relative = options.reference is not None
    over = options.over or ("rows" if fit.absorbs and is_relative else "grid")
    if fit.absorbs and over == "grid":
        raise Error(
            'With absorbed factors, give over="rows", or use "coefficients" or partial().plot().'
        )
    if np.ndim(options.reference):  # type: ignore[arg-type]
        raise Error("reference= takes one value of the variable that is drawn, such as 50.")
    data = FittedData(fit if with_data else with_rows(fit), "This plot")
    if not data.names:
        raise Error("The model has no predictor to draw it along.")
    plot = _Plot(fit, data, options, data.options(options.at), with_data, over)
    factors = [name for name in data.names if is_discrete(data, name)]
    numbers = [name for name in data.names if name not in factors]
    if with_data and len(numbers) == 2 and not factors and plot.is_surface:
        return plot.finite(numbers).surface(numbers, ax)
    free = [name for name in (*numbers, *factors) if name not in plot.at] or data.names
    by = data.find(options.by) if options.by else None
    along = next((name for name in free if name != by), free[0])
    along = data.find(options.variable) if options.variable else along
    if by is None:
        candidates = [name for name, values in plot.at.items() if len(values) > 1]
        if with_data:
            few = [k for k in factors if k not in plot.at and len(data.levels(k)) <= MOST_LINES]
            candidates += few
        by = next((name for name in candidates if name != along), None)
    return plot.finite([along, by] if by and by != along else [along]).curves(along, by, ax)


@dataclass(frozen=True, eq=False)
class _Plot:
    """One plot of a fit's means. ``at`` has the values that the user gave."""

    fit: Fit
    data: FittedData
    options: PlotOptions
    at: dict[str, list[Any]]
    with_data: bool
    over: str = "grid"

    @cached
    def outcomes(self) -> list[Any]:
        return list(self.fit.predictor(self.which).outcomes)

    @property
    def has_labels(self) -> bool:
        """Whether the outcomes are labels of the response, each with its probability."""
        return bool(self.outcomes and self.fit.schema.outcomes)

    @property
    def which(self) -> str:
        """The prediction. Beside the data, a response such as log(y) is not transformed back."""
        if self.options.reference is not None:
            # Over the rows, an odds ratio becomes a ratio of risks only if the user asks for that.
            ratio, is_marginal = ratio_name(self.fit), self.options.over == "rows"
            if ratio == "Hazard ratio" or (ratio == "Odds ratio" and not is_marginal):
                return "linear"
        return "linear" if self.with_data and is_linear(self.fit.predictor()) else "mean"

    @property
    def is_surface(self) -> bool:
        has_times = any(is_temporal(column) for column in self.data.chunk.columns.values())
        is_chosen = self.options.variable or self.options.by or self.at
        return not (has_times or is_chosen or self.outcomes)

    def finite(self, drawn: list[str]) -> _Plot:
        """Return the plot over the rows if every mean on the grid is at a limit.

        One separated level is enough for that, since the grid averages the linear predictor.
        """
        has_several = any(len(values) > 1 for name, values in self.at.items() if name not in drawn)
        is_chosen = self.options.over or self.options.reference is not None
        if not self.fit.working.is_separated or has_several or is_chosen:
            return self
        at = {name: moderator_values(self.data, name) for name in drawn} | self.at
        with warnings.catch_warnings(action="ignore", category=RegressionWarning):
            errors = means(self.fit, drawn, at, self.which, self.options.alpha)["std_error"]
        return replace(self, over="rows") if errors.isna().all() else self

    def means(self, along: str, values: list[Any], others: dict[str, list[Any]]) -> AnnotatedFrame:
        """Return the means at some values, or else their contrasts with the reference."""
        reference = self.options.reference
        if reference is None:
            at = self.at | others | {along: values}
            return means(self.fit, along, at, self.which, self.options.alpha, self.over)
        compared = [value for value in values if value != reference]
        return means(
            self.fit,
            along,
            self.at | others | {along: [reference, *compared]},
            self.which,
            self.options.alpha,
            self.over,
            contrasts="control",
            adjust="none",
            exponentiate=ratio_name(self.fit) is not None,
        )

    def _by_value(self, table: AnnotatedFrame, values: list[Any]) -> Array:
        """Return the estimate and its two ends, with shape (outcomes, 3, values)."""
        reference, suffix = self.options.reference, ""
        found = np.full((len(values), max(len(self.outcomes), 1), 3), np.nan)
        if reference is not None and table.measure:
            suffix = f" {'/' if table.measure.null else '-'} {reference}"
            found[np.array([value == reference for value in values])] = table.measure.null
        # A nested factor has only some of its levels at each level of another.
        position = {f"{value}{suffix}": i for i, value in enumerate(values)}
        rows, outcomes = table.index.map(position), table.groupby(level=0).cumcount()
        found[rows, outcomes] = table[["estimate", "conf_low", "conf_high"]].to_numpy()
        return np.where(np.isfinite(found), found, np.nan).transpose(1, 2, 0)

    def curves(self, along: str, by: str | None, ax: Axes | None) -> Figure:
        """Draw a line for each level of ``by``, or else for each outcome. Both need panels."""
        data, options = self.data, self.options
        levels = (self.at.get(by) or moderator_values(data, by)) if by else [None]
        if len(levels) > MOST_LINES or by == along:
            raise Error(
                f"by= needs another column, and at most {MOST_LINES} of its values. Choose some "
                f"of {by} with at=."
            )
        points = None
        if is_discrete(data, along) or len(self.at.get(along, ())) == 1:
            points = self.at.get(along) or data.levels(along)
        scale = HorizontalAxis(along, data.chunk.columns[along], points)
        has_panels = bool(by and self.outcomes)
        panels = self._panels(ax, len(self.outcomes) if has_panels else 1, scale)
        series = len(levels) if by else max(len(self.outcomes), 1)
        groups, handles = self._groups(by, levels), {}
        for i, level in enumerate(levels):
            values = points or self._range(along, groups == i)
            x = scale.places(data.filled(along, values))
            table = self.means(along, values, {by: [level]} if by else {})
            for k, found in enumerate(self._by_value(table, values)):
                n, panel = i if by else k, panels[k if has_panels else 0]
                dodge = canvas.dodge(n, series, 0.4) if points else 0.0
                if self.with_data and self.has_labels:
                    self._shares(panel, scale, groups == i, k, f"C{n}", dodge)
                elif self.with_data and (by or not self.outcomes):
                    self._scatter(panel, scale, groups == i, f"C{n}", dodge, series)
                handles[n] = self._line(panel, x + dodge, found, f"C{n}", bool(points), series > 1)
        if self.with_data and not self.has_labels:
            # Rows that belong to no one line.
            others = groups < 0 if by or not self.outcomes else groups == 0
            for panel in panels if others.any() else []:
                self._scatter(panel, scale, others, "0.5", 0.0, 1)
        if series > 1 or by:
            names = [options.label(name) for name in (levels if by else self.outcomes)]
            title = options.label(by) if by else None
            canvas.legend(panels[-1], list(handles.values()), names, title=title)
        self._describe(panels, scale, self._held({along, by}))
        if options.reference is not None:
            self._describe_contrasts(panels, along, table)
        return canvas.figure_of(panels[0])

    def _describe(self, panels: list[Any], scale: HorizontalAxis, title: str) -> None:
        """Name the axes, and the outcome of each panel if there are several."""
        for panel in panels:
            scale.finish(panel, self.options)
        panels[0].set_ylabel(self._ylabel())
        if len(panels) == 1:
            panels[0].set_title(title, loc="left", fontsize=9)
        else:
            panels[0].figure.suptitle(title, x=0.01, ha="left", fontsize=9)
            for panel, outcome in zip(panels, self.outcomes, strict=True):
                panel.set_title(self.options.label(outcome), fontsize=10)
        canvas.say_if_sampled(panels[-1], self.data.chunk.size if self.with_data else 0)

    def _describe_contrasts(self, panels: list[Any], along: str, table: AnnotatedFrame) -> None:
        """Mark where there is no effect, and name the contrast and its reference."""
        assert table.measure is not None and table.measure.null is not None
        for panel in panels:
            panel.axhline(table.measure.null, **canvas.GUIDE)
            if table.measure.null:
                forest.ratio_axis(panel, "y")
        what = table.measure.name if table.measure.null else f"Difference in {table.attrs['scale']}"
        what = literal(relabelled(what, self.options.labels or {}))
        against = self.options.settings({along: self.options.reference})
        panels[0].set_ylabel(textwrap.fill(f"{what}, against {against}", 50))

    def _panels(self, ax: Axes | None, count: int, scale: HorizontalAxis) -> list[Any]:
        if count == 1:
            # Only the names of levels may need more room than the fixed margins give.
            return [ax or (canvas.axes(layout="constrained") if scale.levels else canvas.axes())]
        if ax is not None:
            raise Error("With by=, each outcome has a panel, so this plot takes no ax=.")
        return list(canvas.axes(1, count, (1 + 3 * count, 3.8), layout="constrained", sharey=True))

    def _groups(self, by: str | None, levels: list[Any]) -> Array:
        """Return for each fitted row the number of its line, or -1."""
        if by is None:
            return np.zeros(self.data.chunk.size, dtype=int)
        column = self.data.chunk.columns[by]
        if not self.data.is_factor(by) and len(np.unique(as_float(column))) > MOST_LINES:
            return np.full(self.data.chunk.size, -1)
        return recode(as_factor(column), label_array(levels))

    def _range(self, along: str, rows: Array) -> list[Any]:
        """Return values over the range of ``at=``, or else over that of a line's own rows."""
        reference = self.options.reference
        is_costly = self.over == "rows" or reference is not None
        size = _POINTS_ON_COSTLY_CURVE if is_costly else _POINTS_ON_CURVE
        column, exact = self.data.chunk.columns[along], []
        if along in self.at:
            given = self.data.filled(along, self.at[along])
            values, exact = spanning(given, size), as_float(given).tolist()
        else:
            values = spanning(take(column, rows), size) if rows.any() else []
            values = values if len(values) > 1 else spanning(column, size)
        if is_temporal(column):
            return values
        if isinstance(reference, Real) and values[0] <= reference <= values[-1]:
            exact.append(reference)
        return sorted({*values, *exact})

    def _line(
        self, ax: Axes, x: Array, found: Array, colour: str, has_levels: bool, is_joined: bool
    ) -> Any:
        mean, low, high = found
        if not has_levels:
            ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
            return ax.plot(x, mean, color=colour, linewidth=2)[0]
        ax.vlines(x, low, high, color="black" if self.with_data else colour)
        edge = "black" if self.with_data else colour
        return ax.plot(x, mean, "o-" if is_joined else "o", color=colour, markeredgecolor=edge)[0]

    def _scatter(
        self, ax: Axes, scale: HorizontalAxis, chosen: Array, colour: str, dodge: float, series: int
    ) -> None:
        size = self.data.chunk.size
        rows = canvas.some_rows(size)
        rows = rows[chosen[rows]]
        x = scale.places(take(scale.column, rows)) + dodge
        if scale.levels is not None:
            x += np.random.default_rng(0).uniform(-0.16, 0.16, len(rows)) / series
        ax.scatter(x, self.fit.design.response[rows], color=colour, **canvas.dots(size))

    def _shares(
        self,
        ax: Axes,
        scale: HorizontalAxis,
        chosen: Array,
        outcome: int,
        colour: str,
        dodge: float,
    ) -> None:
        """Mark how often an outcome was seen: at each level, or in bins with equally many rows."""
        x = scale.places(scale.column)
        rows = pd.DataFrame({"x": x, "seen": self.fit.design.response == outcome})[chosen]
        if rows["x"].nunique() > _BINS and scale.levels is None:
            bins = pd.qcut(rows["x"], _BINS, labels=False, duplicates="drop")
        else:
            bins = rows["x"]
        weights = pd.Series(self.fit.design.weights)[chosen]
        shares = (
            rows.mul(weights, axis=0).groupby(bins).sum().div(weights.groupby(bins).sum(), axis=0)
        )
        ax.scatter(shares["x"] + dodge, shares["seen"], color=colour, marker="x", s=22)

    def _ylabel(self) -> str:
        fit, labels = self.fit, self.options.labels or {}
        if self.has_labels:
            return f"Probability of {self.options.label(fit.schema.response)}"
        back = back_transform(fit, self.which, self.which)
        words = back.scale if back else None if self.with_data else fit.conventions.mean
        if words is None:
            return literal(relabelled(mean_label(fit), labels))
        words = words.removeprefix("the ")
        return literal(relabelled(words[0].upper() + words[1:], labels))

    def _held(self, varied: set[str | None]) -> str:
        """Say what became of the columns that are not drawn."""
        grid = {k: v for k, v in reference_values(self.data, self.at).items() if k not in varied}
        held = grid if self.over == "grid" else {k: v for k, v in grid.items() if k in self.at}
        fixed = {name: values[0] for name, values in held.items() if len(values) == 1}
        averaged = [self.options.label(name) for name in grid if name not in fixed]
        parts = [f"at {self.options.settings(fixed)}"] if fixed else []
        if averaged and self.over == "rows":
            is_forced = not (self.options.over or self.fit.absorbs)
            parts.append(f"averaged over the fitted rows{', since some are separated' * is_forced}")
        elif averaged:
            parts.append(f"averaged over {listing(averaged, 3, quote=False)}")
        if self.with_data and self.has_labels:
            parts.append("crosses mark the observed shares")
        if self.fit.find(GroupEffects):
            parts.append("for the population: random effects at 0")
        words = "; ".join(parts)
        is_sampled = self.with_data and self.data.chunk.size > canvas.MOST_POINTS
        return textwrap.fill(words[:1].upper() + words[1:], 50 if is_sampled else 78)

    def surface(self, names: list[str], ax: Any) -> Figure:
        """Draw the mean over two numbers, among the data."""
        if ax is not None and ax.name != "3d":
            raise Error('A surface needs axes with projection="3d". For a curve, give variable=.')
        if ax is None:
            margins = {"left": 0.0, "right": 0.94, "bottom": 0.05, "top": 0.95}
            ax = canvas.axes(
                size=(6.8, 5.6), layout="none", subplot_kw={"projection": "3d"}, gridspec_kw=margins
            )
        columns, size = self.data.chunk.columns, self.data.chunk.size
        edges = {name: spanning(columns[name], _POINTS_ON_EDGE) for name in names}
        x, y = np.meshgrid(*edges.values(), indexing="ij")
        table = means(self.fit, names, edges, self.which, self.options.alpha, self.over)
        mean = table["estimate"].to_numpy()
        ax.plot_surface(x, y, mean.reshape(x.shape), cmap="viridis", alpha=0.5, linewidth=0)
        rows = canvas.some_rows(size)
        points = (as_float(columns[name][rows]) for name in names)
        ax.scatter(*points, self.fit.design.response[rows], color="0.2", **canvas.dots(size))
        ax.locator_params(nbins=5)
        ax.tick_params(labelsize=8)
        ax.tick_params(axis="z", pad=6)
        ax.set_xlabel(self.options.label(names[0]), labelpad=8)
        ax.set_ylabel(self.options.label(names[1]), labelpad=10)
        ax.set_zlabel(self._ylabel(), labelpad=14)
        ax.set_box_aspect(None, zoom=0.92)
        canvas.say_if_sampled(ax, size)
        return canvas.figure_of(ax)


def is_discrete(data: FittedData, name: str) -> bool:
    """Return whether a column is drawn level by level: a factor, or a number with two values."""
    if data.is_factor(name):
        return True
    return not is_temporal(data.chunk.columns[name]) and data.has_two_values(name)


def moderator_values(data: FittedData, name: str) -> list[Any]:
    """Return the values of ``by=`` that get a line: all, or three quantiles of many numbers."""
    column = data.chunk.columns[name]
    if data.is_factor(name) or len(np.unique(as_float(column))) <= MOST_LINES:
        return data.levels(name)
    if is_temporal(column):
        return list(dict.fromkeys(pd.Series(column).quantile(_QUANTILES, "nearest")))
    x = as_float(column)
    values = np.nanquantile(x, _QUANTILES, method="nearest")
    # They are rounded to two digits of their spread, so that the legend shows them exactly.
    decimals = 1 - int(np.floor(np.log10(np.ptp(values) or np.nanstd(x))))
    rounded = values.round(decimals) + 0.0  # Not -0.
    is_inside = (np.nanmin(x) <= rounded) & (rounded <= np.nanmax(x))
    return list(np.unique(np.where(is_inside, rounded, values)).tolist())


# A column of the data as the horizontal axis


@dataclass(frozen=True, eq=False)
class HorizontalAxis:
    """Where the values of a column lie. If it is drawn as ``levels``, they lie at 0, 1, ..."""

    name: str
    column: Any
    levels: list[Any] | None

    @property
    def _kind(self) -> str:
        """NumPy's "M" for times and "m" for durations, and otherwise nothing."""
        return str(self.column.dtype.kind) if is_temporal(self.column) else ""

    @property
    def _unit(self) -> str:
        """The largest unit of which the longest duration has at least three."""
        days = np.nanmax(np.abs(as_float(self.column)))
        return next((k for k, size in _UNITS_IN_A_DAY.items() if days * size >= 3), "seconds")

    def places(self, values: Value) -> Array:
        """Return where some values lie. A level that is not drawn has NaN."""
        if self.levels is not None:
            codes = recode(as_factor(values), label_array(self.levels))
            return np.where(codes < 0, np.nan, codes)
        if self._kind == "M":
            epoch = require("matplotlib.dates", "plot").date2num(np.datetime64("1970-01-01"))
            return np.asarray(as_float(values) + epoch)
        return as_float(values) * (_UNITS_IN_A_DAY[self._unit] if self._kind else 1)

    def finish(self, ax: Axes, options: PlotOptions) -> None:
        """Name the axis and its ticks."""
        label = options.label(self.name)
        if self.levels is not None:
            canvas.name_ticks(ax, [options.label(level) for level in self.levels])
        elif self._kind == "M":
            dates, zone = require("matplotlib.dates", "plot"), self.column.dt.tz
            locator = dates.AutoDateLocator(tz=zone, maxticks=9)
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=zone))
            label += f" ({zone})" if zone else ""
        elif self._kind:
            label += f" ({self._unit})"
        ax.set_xlabel(label)


def spanning(values: Any, size: int) -> list[Any]:
    """Return evenly spaced values from the least of some to the greatest."""
    if is_temporal(values):
        maker = pd.date_range if values.dtype.kind == "M" else pd.timedelta_range
        return list(
            maker(values.min(), values.max(), periods=size).as_unit(values.dt.unit).unique()
        )
    x = as_float(values)
    return list(np.unique(np.linspace(np.nanmin(x), np.nanmax(x), size)).tolist())
