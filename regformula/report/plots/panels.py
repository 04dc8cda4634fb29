"""The forest plot, the partial plot, and R's four diagnostic panels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Focus, Leverage
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.inference import prediction
from regformula.inference.influence import Influence
from regformula.inference.partial import residualized
from regformula.inference.residuals import kinds_of, residuals
from regformula.report.plots import canvas
from regformula.report.plots.canvas import literal

_MOST_TERMS = 60
_LINE = {"color": "0.5", "linewidth": 0.8, "linestyle": "--"}


def coefficients(fit: Fit, ax: Any, alpha: float) -> Any:
    """Draw each coefficient with its interval; for a logit, as odds ratios."""
    if not len(fit.names):
        raise Error("The model has no coefficient to draw.")
    shown = [i for i, name in enumerate(fit.names) if name != "Intercept"] or [0]
    total, shown = len(shown), shown[:_MOST_TERMS]
    values = fit.coefficients.columns(alpha)[shown][:, [0, 4, 5]]
    labels = [
        literal(fit.names[i]) + ("" if np.isfinite(fit.params[i]) else f" ({fit.params[i]})")
        for i in shown
    ]
    values[~np.isfinite(values)] = np.nan
    is_odds = fit.link.name == "logit"
    estimate, low, high = (np.exp(values.clip(-600, 600)) if is_odds else values).T
    ax = ax or canvas.axes(size=(6.4, 1.2 + 0.32 * len(shown)), layout="constrained")
    ax.axvline(float(is_odds), **_LINE)
    ax.hlines(range(len(shown)), low, high, linewidth=2)
    ax.plot(estimate, range(len(shown)), "o")
    ax.set_yticks(range(len(shown)), labels)
    label = f"{'Odds ratio' if is_odds else 'Coefficient'}, with {100 * (1 - alpha):g}% interval"
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=label)
    if is_odds:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        is_narrow = np.ptp(np.log10(ax.get_xlim())) < 1
        ax.xaxis.set_minor_formatter("{x:g}" if is_narrow else "")
    if total > len(shown):
        ax.set_title(f"The first {len(shown)} of {total:,}", loc="right", fontsize=8)
    return ax.figure


def partial(fit: Fit, ax: Any) -> Any:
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
    return ax.figure


def _sloped(ax: Any, x: Array, y: Array, centre: tuple[Any, Any], slope: float, title: str) -> None:
    rows, ends = canvas.some_rows(len(x)), np.array([x.min(), x.max()])
    ax.scatter(x[rows], y[rows], **canvas.dots(len(x)))
    ax.plot(ends, centre[1] + slope * (ends - centre[0]), color="C3", linewidth=2)
    ax.set_title(f"{title}: slope {slope:.4g}", loc="left")
    canvas.say_if_sampled(ax, len(x))


def diagnostics(fit: Fit, ax: Any) -> Any:
    """Draw residuals against fitted values, a Q-Q plot, scale against location, and leverage."""
    if ax is not None:
        raise Error("The diagnostics have four panels, so they take no ax=.")
    influence = Influence(fit)
    fitted = pd.Series(prediction.fitted(fit, "linear")[0], fit.design.index)
    eta, standard, hat = fitted.to_numpy(), influence.resid_studentized, influence.hat_matrix_diag
    raw, normal = residuals(fit, "whitened"), standard
    is_linear = fit.link.name == "identity" and fit.require(Leverage, "diagnostic plots").is_exact
    standard = np.where(np.isfinite(eta), standard, np.nan)
    if not is_linear and "deviance" in kinds_of(fit):
        with np.errstate(all="ignore"):
            normal = residuals(fit, "deviance") / np.sqrt(fit.scale * (1 - hat))
    normal = np.where(np.isfinite(eta), normal, np.nan)
    extreme, influential = (
        _largest(np.abs(standard)),
        _largest(standard**2 * hat / np.maximum(1 - hat, 1e-10)),
    )
    rows = np.union1d(canvas.some_rows(len(eta)), [*extreme, *influential]).astype(int)
    ordered = np.sort(normal[np.isfinite(normal)])
    ranks = np.searchsorted(ordered, normal[rows])
    quantiles = np.full(len(eta), np.nan)
    quantiles[rows] = special.ndtri((ranks + 0.5) / max(len(ordered), 1))
    location = "Fitted values" if is_linear else "Linear predictor"
    grid = canvas.axes(2, 2, size=(9.6, 7.2)).ravel()
    panels = [
        (
            "Residuals vs fitted",
            location,
            "Residuals" if is_linear else "Pearson residuals",
            eta,
            raw,
            extreme,
        ),
        (
            "Normal Q-Q",
            "Normal quantiles",
            f"Standardised {'' if is_linear else 'deviance '}residuals",
            quantiles,
            normal,
            extreme,
        ),
        (
            "Scale-location",
            location,
            "√|standardised residuals|",
            eta,
            np.sqrt(np.abs(standard)),
            extreme,
        ),
        ("Residuals vs leverage", "Leverage", "Standardised residuals", hat, standard, influential),
    ]
    for panel, (title, xlabel, ylabel, x, y, marked) in zip(grid, panels, strict=True):
        panel.scatter(x[rows], y[rows], **canvas.dots(len(x)))
        panel.set(xlabel=xlabel, ylabel=ylabel)
        # A fixed height spares matplotlib a trial layout of each panel.
        panel.set_title(title, loc="left", y=1)
        canvas.say_if_sampled(panel, len(x))
        # Extreme rows are often neighbours, so each label gets its own side.
        for i, side in zip(
            marked, [(-5, 0, "right"), (3, 4, "left"), (3, -9, "left")], strict=False
        ):
            place = {"xytext": side[:2], "textcoords": "offset points", "ha": side[2]}
            panel.annotate(literal(fitted.index[i]), (x[i], y[i]), fontsize=8, **place)
        if x is eta:
            _smooth(panel, x[rows], y[rows])
    grid[0].axhline(0, **_LINE)
    grid[1].axline((0, 0), slope=1, **_LINE)
    _cook_contours(grid[3], fit.working.rank)
    return grid[0].figure


def _largest(values: Array, size: int = 3) -> list[int]:
    known = np.flatnonzero(np.isfinite(values))
    return (
        list(known[np.argpartition(-values[known], min(size, len(known) - 1))[:size]])
        if len(known)
        else []
    )


def _smooth(ax: Any, x: Array, y: Array) -> None:
    """Draw a locally weighted line, from the nearest two thirds of the points."""
    known = np.isfinite(x + y)
    x, y = x[known], y[known]
    if len(np.unique(x)) < 5:
        return
    grid = np.linspace(x.min(), x.max(), 40)
    offsets = x - grid[:, None]
    reach = np.quantile(np.abs(offsets), 2 / 3, axis=1, keepdims=True) + 1e-300
    weights = (1 - np.minimum(np.abs(offsets) / reach, 1) ** 3) ** 3
    s0, s1, s2 = ((weights * offsets**k).sum(axis=1) for k in range(3))
    with np.errstate(all="ignore"):
        ax.plot(
            grid,
            (s2 * (weights @ y) - s1 * ((weights * offsets) @ y)) / (s0 * s2 - s1**2),
            color="C3",
        )


def _cook_contours(ax: Any, rank: int) -> None:
    limits = {"xlim": (0, min(ax.get_xlim()[1], 1)), "ylim": ax.get_ylim()}
    hat = np.linspace(0, limits["xlim"][1], 200)[1:]
    ax.axhline(0, **_LINE)
    for distance in (0.5, 1):
        height = np.sqrt(distance * rank * (1 - hat) / hat)
        ax.plot(hat, np.column_stack([height, -height]), ":", color="C3", linewidth=1)
        for side in (1, -1):
            ax.annotate(
                f"Cook's {distance:g}",
                (hat[-2], side * height[-2]),
                ha="right",
                fontsize=7,
                color="C3",
            )
    ax.set(**limits)
