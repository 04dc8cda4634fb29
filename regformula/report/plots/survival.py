"""Survival curves with their bands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import as_factor
from regformula.errors import Error, listing
from regformula.inference.effects.grid import FittedData
from regformula.inference.survival import SurvivalCurves, curves_of
from regformula.report.plots import canvas
from regformula.report.plots.canvas import PlotOptions, literal
from regformula.report.plots.curves import is_discrete, moderator_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_CURVES = 10


def draw(fit: Fit, ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw the curves of new rows, or else of a typical row in each stratum or level of ``by``."""
    model = fit.require(SurvivalCurves, "survival curves", "Use rf.coxph or rf.survreg.")
    data, alpha, title = options.exog, options.alpha, ""
    if data is None:
        data, title = _typical_rows(fit, options)
    elif options.by or options.at:
        raise Error("Give the rows as exog=, or use by= and at=, but not both.")
    labels, curves = curves_of(fit, data, None, alpha, {})
    if len(labels) > _MOST_CURVES:
        raise Error(f"At most {_MOST_CURVES} curves can be drawn. Give that many rows as exog=.")
    ax = ax or canvas.axes()
    handles: list[Line2D] = []
    for i, curve in enumerate(curves):
        time, survival, _, low, high = curve
        if model.is_stepped:
            # Everybody is alive until the first event.
            time = np.append(min(time[0], 0), time)
            survival, low, high = (np.append(1, values) for values in (survival, low, high))
        step: Literal["post"] | None = "post" if model.is_stepped else None
        ax.fill_between(time, low, high, step=step, color=f"C{i}", alpha=0.15, linewidth=0)
        style = "steps-post" if model.is_stepped else "default"
        handles += ax.plot(time, survival, drawstyle=style, color=f"C{i}", linewidth=1.8)
    if len(labels) > 1:
        # The labels of typical rows are ready to draw.
        canvas.legend(ax, handles, labels if options.exog is None else list(map(literal, labels)))
    band = f", with {100 * (1 - alpha):g}% band" if model.has_errors else ""
    ax.set(xlabel="Time", ylabel=f"Survival{band}", ylim=(0, 1.02))
    ax.set_title(title, loc="left", fontsize=9)
    return canvas.figure_of(ax)


def _typical_rows(fit: Fit, options: PlotOptions) -> tuple[pd.DataFrame, str]:
    """Return a row for each curve, with numbers at their means and labels at their commonest."""
    data, inputs, by = FittedData(fit, "This plot"), fit.schema.inputs, options.by
    strata = [name for item in inputs.groups.values() for name in item.node.columns]
    at = dict(options.at or {})
    given = {name: np.ravel(at.pop(name)).tolist() for name in strata if name in at}
    given |= data.options(at)
    if by and by not in strata:
        by = data.find(by)
        given.setdefault(by, moderator_values(data, by))
    varied = [name for name, values in given.items() if len(values) > 1]
    observed = [name for name in ([by] if by else [] if varied else strata) if name not in given]
    shown, held = [*observed, *varied], {}
    for name in dict.fromkeys([*given, *strata, *data.chunk.columns]):
        if name in shown:
            continue
        if name in given:
            held[name] = given[name][0]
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
    return rows.assign(**held), f"At {options.settings(held)}" if held else ""


def _commonest(data: FittedData, name: str) -> Any:
    factor = as_factor(data.column(name))
    return factor.levels.tolist()[np.bincount(factor.codes[factor.codes >= 0]).argmax()]
