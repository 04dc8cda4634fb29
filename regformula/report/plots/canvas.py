"""What all plots share: their options, figures, literal text, and points thinned for large data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error, listing, require
from regformula.report.terms import Patterns, response_label, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 5000
GUIDE: dict[str, Any] = {"color": "0.5", "linewidth": 0.8, "linestyle": "--"}
# The size of a point's label, and the width of its widest usual characters, in points.
_FONT, _CHARACTER = 8, 5.2
_LONGEST_LABEL = 24
_KINDS_THAT_TAKE = {
    "variable": ("fit", "effect", "event", "incidence"),
    "by": ("fit", "effect", "survival", "incidence"),
    "at": ("fit", "effect", "survival", "incidence"),
    "reference": ("effect",),
    "exog": ("survival", "incidence"),
    "over": ("fit", "effect", "survival", "incidence"),
    "terms": ("coefficients", "terms"),
    "exponentiate": ("coefficients",),
    "labels": ("fit", "effect", "survival", "incidence", "coefficients", "event", "terms"),
}


@dataclass(frozen=True)
class PlotOptions:
    """What the user asked of a plot. `Result.plot` describes each."""

    variable: str | None = None
    by: str | None = None
    at: Mapping[str, Any] | None = None
    exog: object = None
    terms: Patterns = None
    exponentiate: bool | None = None
    labels: Mapping[str, str] | None = None
    alpha: float = 0.05
    over: str | None = None
    reference: object = None

    def check(self, kind: str, is_models_own: bool) -> None:
        """Raise if a kind of plot would ignore something that was given."""
        for name, kinds in _KINDS_THAT_TAKE.items():
            is_taken = name in ("variable", "by") if is_models_own else kind in kinds
            if getattr(self, name) is not None and not is_taken:
                raise Error(f"{name}= is for {listing(kinds)}, not for this {kind!r} plot.")

    def label(self, name: object) -> str:
        """Return the text to draw for a column or a level."""
        labels: Mapping[Any, str] = self.labels or {}
        return literal(labels.get(name, labels.get(str(name), short(name))))

    def effect_label(self, fit: Fit) -> str:
        """Return the name of an axis of effects on the linear predictor."""
        scale = "" if fit.link.name == "identity" else f" ({fit.link.name} scale)"
        return f"Effect on {literal(response_label(fit, self.labels or {}))}{scale}"

    def settings(self, values: Mapping[str, object]) -> str:
        """Return words such as "age = 41.3, sex = male"."""
        # An array that was given as exposure= has that for its name.
        parts = [f"{self.label(k).removesuffix('=')} = {self.label(v)}" for k, v in values.items()]
        return listing(parts, 3, quote=False)


def pyplot() -> Any:
    """Return matplotlib's pyplot."""
    return require("matplotlib.pyplot", "plot")


def axes(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4.4), **options: Any
) -> Any:
    """Return the axes of a new figure. Fixed margins draw twice as fast as a layout engine."""
    if "layout" not in options:
        margins = {"left": 1.05 / size[0], "right": 0.97, "bottom": 0.6 / size[1]}
        options["gridspec_kw"] = margins | {
            "top": 1 - 0.4 / size[1],
            "hspace": 0.32,
            "wspace": 0.28,
        }
    figure, grid = pyplot().subplots(rows, columns, figsize=size, **options)
    for ax in figure.axes:
        if ax.name != "3d":
            ax.spines[["top", "right"]].set_visible(False)
    return grid


def panels(count: int, size: tuple[float, float], margins: tuple[float, float]) -> list[Axes]:
    """Return so many panels of one size in a new figure, up to three in a row."""
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    whole = (size[0] * across + margins[0], size[1] * down + margins[1])
    grid = list(axes(down, across, whole, squeeze=False, layout="constrained").flat)
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def figure_of(ax: Axes) -> Figure:
    """Return the whole figure that some axes are in."""
    return ax.figure.figure


def literal(text: object) -> str:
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


def dodge(position: int, count: int, width: float) -> float:
    """Return how far to move one of several series, so that they lie side by side in a width."""
    return width * ((position + 0.5) / count - 0.5)


def say_if_sampled(ax: Axes, size: int) -> None:
    """Note in a corner that only some of the rows are drawn."""
    if size > MOST_POINTS:
        ax.set_title(
            f"{MOST_POINTS:,} of {size:,} rows drawn", loc="right", y=1, fontsize=7, color="grey"
        )


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Draw a legend. matplotlib's own would leave out a label that starts with an underscore."""
    drawn = ax.legend(handles, ["label"] * len(labels), frameon=False, **options)
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(label)


def name_ticks(ax: Axes, labels: Sequence[str]) -> None:
    """Name the positions 0, 1, ... of the horizontal axis, slanted if the names would touch."""
    room = ax.get_position().width * figure_of(ax).get_figwidth() * 72 / len(labels)
    step = int(np.ceil(2 * _FONT / room))
    is_tight = 1.3 * _CHARACTER * max(map(len, labels)) > room * step
    slant: dict[str, Any] = (
        {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_tight else {}
    )
    ax.set_xticks(range(0, len(labels), step), labels[::step], **slant)
    ax.set_xlim(-0.5, len(labels) - 0.5)


def label_points(ax: Axes, x: Array, y: Array, labels: Sequence[object]) -> None:
    """Write each label beside its point, where it is inside the axes and clear of the others."""
    box_of = require("matplotlib.transforms", "plot").Bbox.from_bounds
    ax.autoscale_view()
    to_points = 72 / ax.figure.dpi
    frame = box_of(*(np.array(ax.bbox.bounds) * to_points))
    places = ax.transData.transform(np.column_stack([x, y])) * to_points
    taken = [box_of(across - 2, up - 2, 4, 4) for across, up in places]
    for point, (across, up), label in zip(zip(x, y, strict=True), places, labels, strict=True):
        text = str(label)
        if len(text) > _LONGEST_LABEL:
            text = text[: _LONGEST_LABEL - 1] + "…"
        width = _CHARACTER * len(text)
        for rise, side in itertools.product((0, -1, 1, -2, 2, -3, 3), ("left", "right")):
            offset = (4 if side == "left" else -4, rise * (_FONT + 3))
            left = across + offset[0] - (0 if side == "left" else width)
            box = box_of(left, up + offset[1] - _FONT / 2 - 1, width, _FONT + 2)
            if frame.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                break
        taken.append(box)
        style: dict[str, Any] = {
            "textcoords": "offset points",
            "ha": side,
            "va": "center",
            "fontsize": _FONT,
        }
        # A label that had to move away is tied to its point.
        tie = {"arrowstyle": "-", "color": "0.4", "lw": 0.5, "shrinkA": 0} if rise else None
        ax.annotate(literal(text), point, offset, arrowprops=tie, **style)


def shown_once(figure: Figure) -> Figure:
    """Keep a notebook from showing a figure both as a cell's value and as an open figure."""
    if "inline" in pyplot().get_backend():
        vars(figure).update(_repr_mimebundle_=partial(_close, figure))
    return figure


def _close(figure: Figure, **_: object) -> dict[str, str]:
    pyplot().close(figure)
    return {}
