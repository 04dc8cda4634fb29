"""What all plots share: figures, literal text, and points thinned for large data."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from regformula.data.values import Array
from regformula.errors import require

MOST_POINTS = 5000


def pyplot() -> Any:
    """Return matplotlib's pyplot."""
    return require("matplotlib.pyplot", "plot")


def axes(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4.4), **options: Any
) -> Any:
    """Return the axes of a new figure. Fixed margins draw twice as fast as a layout engine."""
    if "layout" not in options:
        margins = {"left": 0.85 / size[0], "right": 0.97, "bottom": 0.6 / size[1]}
        options["gridspec_kw"] = margins | {
            "top": 1 - 0.4 / size[1],
            "hspace": 0.32,
            "wspace": 0.22,
        }
    figure, grid = pyplot().subplots(rows, columns, figsize=size, **options)
    for ax in figure.axes:
        if ax.name != "3d":
            ax.spines[["top", "right"]].set_visible(False)
    return grid


def literal(text: Any) -> str:
    """Return text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def some_rows(size: int) -> Array:
    """Return all rows, or a fixed sample of them if they are too many to see."""
    if size <= MOST_POINTS:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, MOST_POINTS, replace=False))


def dots(size: int) -> dict[str, Any]:
    """Return the style of a scatter of so many rows."""
    return {"s": 16 if size < 1000 else 6, "alpha": 0.6 if size < 1000 else 0.3, "linewidths": 0}


def say_if_sampled(ax: Any, size: int) -> None:
    """Note in a corner that only some of the rows are drawn."""
    if size > MOST_POINTS:
        ax.set_title(
            f"{MOST_POINTS:,} of {size:,} rows drawn", loc="right", y=1, fontsize=7, color="grey"
        )


def shown_once(figure: Any) -> Any:
    """Keep a notebook from showing a figure both as a cell's value and as an open figure."""
    if "inline" in pyplot().get_backend():
        figure._repr_mimebundle_ = partial(_close, figure)
    return figure


def _close(figure: Any, **_: Any) -> dict[str, Any]:
    pyplot().close(figure)
    return {}
