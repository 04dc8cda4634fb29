"""Plots of a fit. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from regformula.core.capabilities import Capability, Focus
from regformula.core.fit import Fit
from regformula.core.quantities import check_alpha
from regformula.design.rows import InMemory
from regformula.errors import Error, choose
from regformula.inference.grid import Predictors
from regformula.report.plots import canvas, curves, panels, survival


@dataclass(frozen=True)
class Plots(Capability):
    """A model's own kinds of plot, by name.

    Each is a function of the fit, ``variable``, ``by``, ``ax`` and ``alpha`` that returns a figure.
    ``default`` is the kind to draw when none is asked for.
    """

    kinds: Mapping[str, Callable[[Fit, str | None, str | None, Any, float], Any]]
    default: str | None = None


def plot(
    fit: Fit,
    kind: str | None,
    variable: str | None,
    by: str | None,
    ax: Any,
    alpha: float,
    exog: object = None,
) -> Any:
    """Draw one kind of plot, and return its figure."""
    check_alpha(alpha)
    own = fit.find(Plots) or Plots({})
    if not kind and not variable and (exog is not None or own.default == "survival"):
        kind = "survival"
    kind = kind or ("effect" if variable or by else own.default or _most_useful(fit))
    usual = ["fit", "effect", "coefficients", "diagnostics", "partial", "survival"]
    choose("kind of plot", kind, dict.fromkeys([*usual, *own.kinds]))
    if exog is not None and kind != "survival":
        raise Error(f'exog= is for "survival", not for "{kind}".')
    if kind in own.kinds:
        figure = own.kinds[kind](fit, variable, by, ax, alpha)
    elif kind in ("fit", "effect"):
        figure = curves.draw(fit, variable, by, ax, alpha, with_data=kind == "fit")
    elif kind == "survival" and not variable:
        figure = survival.draw(fit, exog, by, ax, alpha)
    elif variable or by:
        raise Error(f'variable= and by= are for "fit" and "effect", not for "{kind}".')
    elif kind == "coefficients":
        figure = panels.coefficients(fit, ax, alpha)
    else:
        figure = panels.partial(fit, ax) if kind == "partial" else panels.diagnostics(fit, ax)
    return canvas.shown_once(figure)


def _most_useful(fit: Fit) -> str:
    if not isinstance(fit.design.table, InMemory):
        return "coefficients"
    if fit.find(Focus):
        return "partial" if len(fit.names) == 1 else "coefficients"
    data = Predictors(fit, "A plot")
    factors = sum(map(data.is_factor, data.names))
    numbers = len(data.names) - factors
    is_whole = (numbers, factors) in ((1, 0), (1, 1), (2, 0), (0, 1), (0, 2))
    few_levels = all(
        len(data.levels(k)) <= curves.MOST_LINES for k in data.names if data.is_factor(k)
    )
    is_predictable = not fit.working.main.absorbed and all(
        i.node.rowwise for i in fit.schema.inputs.all
    )
    return "fit" if is_whole and few_levels and is_predictable else "coefficients"
