"""A panel for each term: what it adds to the linear predictor, less its mean, with a band.

Terms of the same columns, such as ``x`` and ``I(x**2)``, share a panel, since neither can move
without the other. So do ``x``, ``g`` and ``x:g``, whose parts depend on the reference level.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from regformula.core.fit import Fit
from regformula.core.quantities import ESTIMATE_AND_ENDS
from regformula.core.working import LinearPredictor
from regformula.data.source import Chunk
from regformula.data.values import Array, is_temporal
from regformula.design.block import Block
from regformula.design.new_rows import rows_of
from regformula.design.smooths import Smooth
from regformula.errors import Error, choose
from regformula.formula.terms import term_label
from regformula.inference.effects.grid import FittedData
from regformula.report.plots import canvas
from regformula.report.plots.canvas import PlotOptions
from regformula.report.plots.curves import MOST_LINES, is_discrete, spanning

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A curve is evaluated at so many places,
_ON_A_CURVE = 200
# and a surface at so many along each side.
_ON_A_SIDE = 40
# More panels than this cannot be read.
_MOST_PANELS = 24


@dataclass(frozen=True, eq=False)
class _Panel:
    """Some terms of one linear predictor, and the columns of the data that they read."""

    data: FittedData
    predictor: LinearPredictor
    span: slice
    terms: list[str]
    names: list[str]

    @property
    def is_smooth(self) -> bool:
        return all(isinstance(self.data.schema.variables.get(t), Smooth) for t in self.terms)

    def effects(self, values: dict[str, list[Any]], alpha: float) -> Array:
        """Return the estimate and the two ends, at each combination of the columns' values."""
        data, basis, fit = self.data, self.predictor.basis, self.data.fit
        grid = data.crossing(values)
        others = data.chunk.take(np.zeros(grid.size, dtype=int))
        chunk = Chunk({**others.columns, **grid.columns}, grid.size)
        rows = rows_of(fit.design, chunk, quiet=True, also=data.parts)
        raw = fit.design.with_layout(basis.layout)
        own = np.zeros(len(basis.layout.names), dtype=bool)
        for term in self.terms:
            own[basis.layout.spans[term]] = True
        columns = Block(rows.gathered(), raw.basis).dense().T
        # A smooth is drawn as it was constrained, and other terms about their mean.
        if not self.is_smooth:
            columns -= raw.reduce(lambda b: b.tdot(b.weights)) / raw.weights.sum()
        gradients = np.zeros((rows.size, len(fit.working.coef)))
        gradients[:, self.span] = (columns * own) @ self.predictor.gradients
        estimates = gradients @ fit.working.coef
        params = self.predictor.params(fit.working.coef[self.span])[own]
        if np.isinf(params).any() or np.isnan(params).all():
            estimates[:] = np.nan
        found = np.full((grid.size, 3), np.nan)
        usable = slice(None) if rows.positions is None else rows.positions
        found[usable] = fit.infer(estimates, gradients).columns(alpha)[:, ESTIMATE_AND_ENDS]
        return found.T.reshape(3, *map(len, values.values()))


def draw(fit: Fit, ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw the panels: a curve, a point for each level, a curve for each level, or a surface."""
    fit.working.require_terms("This plot")
    panels = _panels(FittedData(fit, "A plot of the terms"), options)
    if not 0 < len(panels) <= (_MOST_PANELS if ax is None else 1):
        raise Error(
            f"There are {len(panels)} terms to draw, and room for "
            f"{f'1 to {_MOST_PANELS}' if ax is None else 'one in ax='}. Choose them with terms=."
        )
    axes = [ax] if ax else canvas.panels(len(panels), size=(3.9, 3.1), margins=(0.4, 0.2))
    for panel, own in zip(panels, axes, strict=True):
        _draw_panel(panel, own, options)
    return canvas.figure_of(axes[0])


def _panels(data: FittedData, options: PlotOptions) -> list[_Panel]:
    schema, working, panels = data.schema, data.fit.working, []
    for predictor, span in zip(working.predictors, working.spans, strict=True):
        formula = schema.formula if predictor.part is None else schema.parts[predictor.part]
        sharing: dict[frozenset[str], _Panel] = {}
        for term in formula.terms:
            if term and predictor.basis.layout.spans.get(term_label(term)):
                names = list(dict.fromkeys(n for v in term for n in data.columns_of(v.label)))
                panel = _Panel(data, predictor, span, [], names)
                sharing.setdefault(frozenset(names), panel).terms.append(term_label(term))
        panels += _with_margins_joined(list(sharing.values()))
    if options.terms is None:
        return panels
    wanted = [options.terms] if isinstance(options.terms, str) else options.terms
    known = list(dict.fromkeys(name for p in panels for name in (*p.terms, *p.names)))
    for name in wanted:
        choose("term or column", name, known)
    return [p for p in panels if any(name in p.terms or [name] == p.names for name in wanted)]


def _with_margins_joined(panels: list[_Panel]) -> list[_Panel]:
    """Move the terms within each two-way interaction into its panel. Smooths stand alone."""
    joined = []
    for panel in panels:
        if len(panel.names) == 2 and not panel.is_smooth:
            margins = [p for p in panels if set(p.names) < set(panel.names)]
            panel.terms[:0] = [term for margin in margins for term in margin.terms]
            joined += margins
    return [panel for panel in panels if panel not in joined]


def _draw_panel(panel: _Panel, ax: Axes, options: PlotOptions) -> None:
    data, prefix = panel.data, f"{panel.predictor.name}: " if panel.predictor.name else ""
    ax.set_title(
        canvas.literal(prefix) + " + ".join(map(options.label, panel.terms)).replace("`", ""),
        loc="left",
        fontsize=10,
    )
    names = sorted(panel.names, key=lambda name: is_discrete(data, name))
    levels = {name: data.levels(name) for name in names if is_discrete(data, name)}
    if len(names) > 2:
        _say(ax, f'{len(names)} variables: see\nplot("effect", ..., at=...)')
        return
    is_surface = len(names) == 2 and not levels
    size = _ON_A_SIDE if is_surface else _ON_A_CURVE
    values = {name: levels.get(name) or spanning(data.chunk.columns[name], size) for name in names}
    effects, x = panel.effects(values, options.alpha), values[names[0]]
    if np.isnan(effects[0]).all():
        _say(ax, "No finite estimate")
        return
    if is_temporal(data.chunk.columns[names[0]]):
        ax.tick_params("x", labelrotation=40)
    ax.set_xlabel(options.label(names[0]))
    if is_surface:
        _surface(ax, values, effects, data)
        ax.set_ylabel(options.label(names[1]))
        return
    lines, handles = effects.reshape(3, len(x), -1).transpose(2, 0, 1), []
    for i, (estimate, low, high) in enumerate(lines):
        if names[0] in levels:
            places = np.arange(len(x)) + canvas.dodge(i, len(lines), 0.5)
            handles += ax.plot(places, estimate, "o", color=f"C{i}", markersize=4)
            ax.vlines(places, low, high, color=f"C{i}")
        else:
            handles += ax.plot(x, estimate, color=f"C{i}")
            if len(lines) <= MOST_LINES:
                ax.fill_between(x, low, high, color=f"C{i}", alpha=0.2, linewidth=0)
    if names[0] in levels:
        canvas.name_ticks(ax, [options.label(level) for level in x])
    else:
        seen = _some(data, names[0])
        ax.plot(
            seen,
            np.zeros(len(seen)),
            "|",
            color="0.3",
            alpha=0.3,
            transform=ax.get_xaxis_transform(),
        )
    if 1 < len(lines) <= MOST_LINES:
        labels = [options.label(level) for level in values[names[1]]]
        canvas.legend(ax, handles, labels, title=options.label(names[1]), fontsize=8)
    ax.axhline(0, **canvas.GUIDE)
    ax.set_ylabel(options.effect_label(data.fit))


def _say(ax: Axes, words: str) -> None:
    ax.text(0.5, 0.5, words, ha="center", va="center", transform=ax.transAxes)
    ax.set_axis_off()


def _surface(ax: Axes, values: dict[str, list[Any]], effects: Array, data: FittedData) -> None:
    """Draw the estimate in colour, and hatch where its band includes zero."""
    (estimate, low, high), (x, y) = effects.transpose(0, 2, 1), values.values()
    size = np.nanmax(np.abs(estimate), initial=np.finfo(float).tiny)
    filled = ax.contourf(x, y, estimate, levels=12, cmap="RdBu_r", vmin=-size, vmax=size)
    has_zero = ((low < 0) & (high > 0)).astype(float)
    ax.contourf(x, y, has_zero, levels=[0.5, 1.5], colors="none", hatches=["//"], alpha=0.2)
    ax.plot(*(_some(data, name) for name in values), ".", color="0.2", alpha=0.3, markersize=2)
    ax.figure.colorbar(filled, ax=ax, label="Effect; hatched if it may be 0")


def _some(data: FittedData, name: str) -> Any:
    return np.asarray(data.chunk.columns[name])[canvas.some_rows(data.rows.size)]
