"""Plots of residuals: R's four diagnostic panels, and the added-variable plot.

A model that has no leverages gets only the first two panels. The added-variable plot shows a focal
column against the response, given the controls.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from regformula.core.capabilities import Deviance, Leverage
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.inference import prediction
from regformula.inference.diagnostics.influence import Influence
from regformula.inference.partial import residualized
from regformula.inference.residuals import instruments, kinds_of, residuals
from regformula.report.plots import canvas
from regformula.report.plots.canvas import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# As in R's plot.lm: how many rows are labelled, and the settings of lowess.
_LABELLED = 3
_SPAN, _ROBUST_STEPS, _SKIPPED_SHARE = 2 / 3, 3, 0.01
_FEWEST_TO_SMOOTH = 5


class _ResidualPanel(NamedTuple):
    """A scatter, with the rows to label."""

    title: str
    xlabel: str
    ylabel: str
    x: Array
    y: Array
    marked: Array


def draw(fit: Fit, ax: Axes | None) -> Figure:
    """Draw residuals against fitted values, a Q-Q plot, scale against location, and leverage."""
    if ax is not None:
        raise Error("The diagnostics have several panels, so they take no ax=.")
    if fit.predictor().outcomes:
        raise Error('With several outcomes, a row has no one residual. Plot "fit" instead.')
    eta, leverage = prediction.fitted(fit, "linear")[0], fit.find(Leverage)
    if leverage is None or instruments(fit) is not None or fit.absorbs:
        panels, is_linear = _without_leverage(fit, eta), False
    else:
        is_linear = fit.link.name == "identity" and leverage.is_exact
        panels = _with_leverage(fit, eta, is_linear)
    grid = canvas.axes(len(panels) // 2, 2, size=(9.6, 7.2 if len(panels) > 2 else 4.2)).ravel()
    marked = np.concatenate([panel.marked for panel in panels])
    rows = np.union1d(canvas.some_rows(len(eta)), marked)
    for ax, panel in zip(grid, panels, strict=True):
        ax.scatter(panel.x[rows], panel.y[rows], **canvas.dots(len(eta)))
        ax.set(xlabel=panel.xlabel, ylabel=panel.ylabel)
        ax.locator_params(axis="x", nbins=6)
        # A fixed height spares matplotlib a trial layout of each panel.
        ax.set_title(panel.title, loc="left", y=1)
        if panel.x is eta:
            _smooth(ax, panel.x[rows], panel.y[rows], is_robust=is_linear)
    canvas.say_if_sampled(grid[1], len(eta))
    grid[0].axhline(0, **canvas.GUIDE)
    if len(panels) > 2:
        grid[1].axline((0, 0), slope=1, **canvas.GUIDE)
        _cook_contours(grid[3], fit.working.rank)
    else:
        errors = panels[1].y
        grid[1].axline((0, np.nanmean(errors)), slope=np.nanstd(errors), **canvas.GUIDE)
    for ax, panel in zip(grid, panels, strict=True):
        rows = panel.marked[np.isfinite(panel.x[panel.marked] + panel.y[panel.marked])]
        canvas.label_points(ax, panel.x[rows], panel.y[rows], list(fit.design.index[rows]))
    return canvas.figure_of(grid[0])


def _with_leverage(fit: Fit, eta: Array, is_linear: bool) -> list[_ResidualPanel]:
    influence = Influence(fit)
    hat, normal, kind = influence.hat_matrix_diag, influence.resid_studentized, "residuals"
    standard = np.where(np.isfinite(eta), normal, np.nan)
    with np.errstate(all="ignore"):
        if not is_linear and "deviance" in kinds_of(fit):
            normal = residuals(fit, "deviance") / np.sqrt(fit.scale * (1 - hat))
            kind = "deviance residuals"
        extreme, influential = _largest(np.abs(standard)), _largest(standard**2 * hat / (1 - hat))
    normal = np.where(np.isfinite(eta), normal, np.nan)
    location = "Fitted values" if is_linear else "Linear predictor"
    raw, root = residuals(fit, "whitened"), np.sqrt(np.abs(standard))
    name = "Residuals" if is_linear else "Pearson residuals"
    return [
        _ResidualPanel("Residuals vs fitted", location, name, eta, raw, extreme),
        _quantile_panel(f"Standardised {kind}", normal, extreme),
        _ResidualPanel("Scale-location", location, "√|standardised residuals|", eta, root, extreme),
        _ResidualPanel(
            "Residuals vs leverage",
            "Leverage",
            "Standardised residuals",
            hat,
            standard,
            influential,
        ),
    ]


def _without_leverage(fit: Fit, eta: Array) -> list[_ResidualPanel]:
    kind = next((kind for kind in ("deviance", "pearson") if kind in kinds_of(fit)), "response")
    if kind == "response" and fit.find(Deviance):
        # A likelihood without scaled residuals, as of censored data, where raw ones mislead.
        raise Error(f'A {fit.name} fit has no residuals to diagnose it by. Plot "fit" instead.')
    errors = np.where(np.isfinite(eta), residuals(fit, kind), np.nan)
    name = "Residuals" if kind == "response" else f"{kind.capitalize()} residuals"
    extreme = _largest(np.abs(errors))
    return [
        _ResidualPanel("Residuals vs fitted", "Linear predictor", name, eta, errors, extreme),
        _quantile_panel(name, errors, extreme),
    ]


def _quantile_panel(name: str, errors: Array, marked: Array) -> _ResidualPanel:
    known = np.flatnonzero(np.isfinite(errors))
    quantiles = np.full(len(errors), np.nan)
    shares = (np.arange(len(known)) + 0.5) / len(known)
    quantiles[known[np.argsort(errors[known])]] = special.ndtri(shares)
    return _ResidualPanel("Normal Q-Q", "Normal quantiles", name, quantiles, errors, marked)


def _largest(values: Array) -> Array:
    """Return the rows of the few largest finite values."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) <= _LABELLED:
        return known
    return known[np.argpartition(-values[known], _LABELLED)[:_LABELLED]]


def _smooth(ax: Axes, x: Array, y: Array, is_robust: bool) -> None:
    """Draw the lowess line. In a GLM, resisting outliers would discount the rarer outcome."""
    from statsmodels.nonparametric.smoothers_lowess import lowess

    known = np.isfinite(x + y)
    x, y = x[known], y[known]
    if len(np.unique(x)) >= _FEWEST_TO_SMOOTH:
        with np.errstate(all="ignore"):
            line = lowess(
                y, x, _SPAN, _ROBUST_STEPS if is_robust else 0, _SKIPPED_SHARE * np.ptp(x)
            )
        ax.plot(*line.T, color="C3")


def _cook_contours(ax: Axes, rank: int) -> None:
    """Draw where Cook's distance is 0.5 and 1, and say so if that is within the axes."""
    right, (bottom, top) = min(ax.get_xlim()[1], 1), ax.get_ylim()
    hat = np.linspace(0, right, 200)[1:]
    ax.axhline(0, **canvas.GUIDE)
    heights = [np.sqrt(distance * rank * (1 - hat) / hat) for distance in (0.5, 1)]
    for height in heights:
        ax.plot(hat, np.column_stack([height, -height]), ":", color="C3", linewidth=1)
    if heights[0][-1] < max(top, -bottom):
        ax.set_title("Cook's distance 0.5, 1", loc="right", y=1, fontsize=8, color="C3")
    ax.set(xlim=(0, right), ylim=(bottom, top))


# The added-variable plot


def draw_added_variable(fit: Fit, ax: Axes | None) -> Figure:
    """Draw the adjusted scatter with its slope; beside the unadjusted one, unless given ``ax``."""
    if not fit.estimate.focus or len(fit.names) != 1 or np.isnan(fit.params[0]):
        raise Error('This plot needs one focal column with an estimate, as from partial("x").')
    design, adjusted = fit.design, residualized(fit)
    response, name = adjusted.columns
    if ax is None:
        before, ax = canvas.axes(1, 2, size=(9.6, 4.2))
        x = design.in_raw_columns().dot(np.eye(len(fit.working.params))[fit.shown][0])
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
