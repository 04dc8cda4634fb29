"""Survival curves with their bands."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import as_factor
from regformula.errors import Error, listing
from regformula.inference.grid import Predictors
from regformula.inference.survival import SurvivalCurves, curves_of
from regformula.report.plots import canvas
from regformula.report.plots.canvas import literal

_MOST_CURVES = 10


def draw(fit: Fit, data: object, by: str | None, ax: Any, alpha: float) -> Any:
    """Draw the curves of new rows, or else of a typical row in each stratum or level of ``by``."""
    model = fit.require(SurvivalCurves, "survival curves", "Use rf.coxph or rf.survreg.")
    title = ""
    if data is None:
        data, title = _typical_rows(fit, by)
    elif by:
        raise Error("Give the rows as exog=, or a column as by=, but not both.")
    labels, curves = curves_of(fit, data, None, alpha, {})
    if len(labels) > _MOST_CURVES:
        raise Error(f"At most {_MOST_CURVES} curves can be drawn. Give that many rows as exog=.")
    ax, handles = ax or canvas.axes(), []
    for i, curve in enumerate(curves):
        time, survival, _, low, high = curve
        if model.is_stepped:
            # Everybody is alive until the first event.
            time = np.append(min(time[0], 0), time)
            survival, low, high = (np.append(1, values) for values in (survival, low, high))
        step = "post" if model.is_stepped else None
        ax.fill_between(time, low, high, step=step, color=f"C{i}", alpha=0.15, linewidth=0)
        style = "steps-post" if model.is_stepped else "default"
        handles += ax.plot(time, survival, drawstyle=style, color=f"C{i}", linewidth=1.8)
    if len(labels) > 1:
        legend = ax.legend(handles, ["curve"] * len(labels), frameon=False)
        # Set afterwards, since a legend would leave out a label that starts with an underscore.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(literal(label))
    ax.set(xlabel="Time", ylabel=f"Survival, with {100 * (1 - alpha):g}% band", ylim=(0, 1.02))
    ax.set_title(literal(title), loc="left", fontsize=9)
    return ax.figure


def _typical_rows(fit: Fit, by: str | None) -> tuple[pd.DataFrame, str]:
    """Return a row for each curve, with numbers at their means and labels at their commonest."""
    data, inputs = Predictors(fit, "This plot"), fit.schema.inputs
    strata = [name for item in inputs.groups.values() for name in item.node.columns]
    shown = [by if by in strata else data.find(by)] if by else strata
    held = {}
    for name in dict.fromkeys([*strata, *data.chunk.columns]):
        if name not in shown:
            is_labels = name in strata or data.is_factor(name)
            held[name] = _commonest(data, name) if is_labels else data.mean(name)
    rows = pd.DataFrame(index=[0])
    if shown:
        factors = {name: as_factor(data.column(name)) for name in shown}
        seen = pd.DataFrame({name: factor.codes for name, factor in factors.items()})
        seen = seen.drop_duplicates().sort_values(shown)
        rows = pd.DataFrame({name: factor.levels[seen[name]] for name, factor in factors.items()})
        rows.index = [_settings(row) for row in rows.to_dict("records")]
    if len(rows) > _MOST_CURVES:
        raise Error(
            f"There are {len(rows):,} values of {listing(shown, quote=False)}, and at most "
            f"{_MOST_CURVES} curves can be drawn. Give some rows as exog=."
        )
    return rows.assign(**held), f"At {_settings(held)}" if held else ""


def _commonest(data: Predictors, name: str) -> Any:
    factor = as_factor(data.column(name))
    return factor.levels.tolist()[np.bincount(factor.codes[factor.codes >= 0]).argmax()]


def _settings(values: dict[str, Any]) -> str:
    parts = [f"{k} = {v:.4g}" if isinstance(v, float) else f"{k} = {v}" for k, v in values.items()]
    return listing(parts, 3, quote=False)
