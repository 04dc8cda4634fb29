"""A column of the data as the horizontal axis: levels, numbers, times or durations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from regformula.data.values import Array, Value, as_factor, as_float, is_temporal, label_array
from regformula.errors import require
from regformula.expressions.levels import recode
from regformula.report.plots import canvas
from regformula.report.plots.options import PlotOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UNITS_IN_A_DAY = {"days": 1, "hours": 24, "minutes": 1440, "seconds": 86400}


@dataclass(frozen=True, eq=False)
class Scale:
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
