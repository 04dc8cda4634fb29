"""Plots of a fit. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from typing import Any

from regformula.design.rows import InMemory
from regformula.errors import Error, choose
from regformula.inference.fit import Fit, check_alpha
from regformula.inference.grid import Predictors
from regformula.report.plots import canvas, curves, panels


def plot(
    fit: Fit, kind: str | None, variable: str | None, by: str | None, ax: Any, alpha: float
) -> Any:
    """Draw one kind of plot, and return its figure."""
    check_alpha(alpha)
    kind = kind or ("effect" if variable or by else _most_useful(fit))
    choose("kind of plot", kind, ["fit", "effect", "coefficients", "diagnostics", "partial"])
    if kind in ("fit", "effect"):
        figure = curves.draw(fit, variable, by, ax, alpha, with_data=kind == "fit")
    elif variable or by:
        raise Error(f'variable= and by= are for "fit" and "effect", not for "{kind}".')
    elif kind == "coefficients":
        figure = panels.coefficients(fit, ax, alpha)
    else:
        figure = panels.partial(fit, ax) if kind == "partial" else panels.diagnostics(fit, ax)
    return canvas.shown_once(figure)


def _most_useful(fit: Fit) -> str:
    solution = fit.solution
    if not isinstance(solution.design.table, InMemory):
        return "coefficients"
    if "focal" in solution.details:
        return "partial" if len(fit.names) == 1 else "coefficients"
    data = Predictors(solution.design, "A plot")
    factors = sum(map(data.is_factor, data.names))
    numbers = len(data.names) - factors
    is_whole = (numbers, factors) in ((1, 0), (1, 1), (2, 0), (0, 1), (0, 2))
    few_levels = all(
        len(data.levels(k)) <= curves.MOST_LINES for k in data.names if data.is_factor(k)
    )
    is_predictable = not solution.absorbed and all(
        i.node.rowwise for i in solution.design.schema.inputs.all
    )
    return "fit" if is_whole and few_levels and is_predictable else "coefficients"
