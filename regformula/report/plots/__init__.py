"""Plots of a fit. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.core.quantities import check_alpha
from regformula.design.rows import InMemory
from regformula.errors import choose
from regformula.inference.effects.grid import FittedData
from regformula.inference.effects.staggered import Cohorts
from regformula.inference.survival import Incidence
from regformula.report.plots import canvas, curves, diagnostics, event, forest, survival, terms
from regformula.report.plots.canvas import PlotOptions
from regformula.report.plots.event import event_terms

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["PlotOptions", "Plots", "canvas", "plot"]

_KINDS = (
    "fit",
    "effect",
    "coefficients",
    "event",
    "diagnostics",
    "partial",
    "survival",
    "incidence",
    "terms",
)


@dataclass(frozen=True)
class Plots(Capability):
    """A model's own kinds of plot, by name.

    Each is a function of the fit, ``variable``, ``by``, ``ax`` and ``alpha`` that returns a figure.
    ``default`` is the kind to draw when none is asked for.
    """

    kinds: Mapping[str, Callable[[Fit, str | None, str | None, Axes | None, float], Figure]]
    default: str | None = None


def plot(fit: Fit, kind: str | None, ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw one kind of plot, and return its figure."""
    check_alpha(options.alpha)
    own = fit.find(Plots) or Plots({})
    curve = "incidence" if fit.find(Incidence) else "survival"
    default = own.default or (curve if fit.schema.censoring else None)
    kind = kind or _implied(fit, options, default) or default or _most_useful(fit)
    choose("kind of plot", kind, dict.fromkeys([*_KINDS, *own.kinds]))
    options.check(kind, kind in own.kinds)
    if kind in own.kinds:
        figure = own.kinds[kind](fit, options.variable, options.by, ax, options.alpha)
    elif kind in ("fit", "effect"):
        figure = curves.draw(fit, ax, options, with_data=kind == "fit")
    elif kind in ("survival", "incidence"):
        figure = survival.draw(fit, ax, options, is_incidence=kind == "incidence")
    elif kind == "coefficients":
        figure = forest.draw_one(fit, ax, options)
    elif kind == "event":
        figure = event.draw(fit, ax, options)
    elif kind == "terms":
        figure = terms.draw(fit, ax, options)
    elif kind == "partial":
        figure = diagnostics.draw_added_variable(fit, ax)
    else:
        figure = diagnostics.draw(fit, ax)
    return canvas.shown_once(figure)


def _implied(fit: Fit, options: PlotOptions, default: str | None) -> str | None:
    """Return the kind of plot that the arguments ask for, if they tell."""
    if options.terms is not None or options.exponentiate is not None:
        return "coefficients"
    if not options.variable and default == "incidence":
        return default
    is_of_means = options.variable or options.reference is not None
    if not is_of_means and (options.exog is not None or default == "survival"):
        return "survival"
    if options.variable or options.by or options.reference is not None:
        return "effect"
    if options.at and default is None and _most_useful(fit) == "fit":
        return "fit"
    return "effect" if options.at or options.over else None


def _most_useful(fit: Fit) -> str:
    is_event_study = fit.find(Cohorts) or event.is_event_study(event_terms(fit.schema))
    if is_event_study and not fit.estimate.focus:
        return "event"
    if not isinstance(fit.design.table, InMemory):
        return "coefficients"
    if fit.statistic("smooths") is not None:
        return "terms"
    if fit.estimate.focus:
        return "partial" if len(fit.names) == 1 else "coefficients"
    if fit.absorbs or not all(i.node.rowwise for i in fit.schema.inputs.all):
        return "coefficients"
    data = FittedData(fit, "A plot")
    factors = [name for name in data.names if curves.is_discrete(data, name)]
    numbers = len(data.names) - len(factors)
    is_whole = (numbers, len(factors)) in ((1, 0), (1, 1), (2, 0), (0, 1), (0, 2))
    few_levels = all(len(data.levels(name)) <= curves.MOST_LINES for name in factors)
    return "fit" if is_whole and few_levels else "coefficients"
