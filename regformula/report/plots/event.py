"""The event-study plot: the coefficients of ``i(time, ...)`` along time."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.schema import Schema
from regformula.errors import Error, choose, listing
from regformula.expressions.indicators import split_indicators
from regformula.inference.parameters import parameters_of
from regformula.report.plots import canvas
from regformula.report.plots.canvas import PlotOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# A reference this many times further from the estimates than they span is a code for "never
# treated", such as -1000, and no time.
_FAR = 3
_MOST_TICKS = 16


def draw(fit: Fit, ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw each period's estimate and interval, with the references at zero."""
    term = _chosen(event_terms(fit.schema), options.variable)
    columns = _without_codes(term) if _are_numbers(term) else term.columns
    times, is_reference = list(columns), np.array([name is None for name in columns.values()])
    x = np.array(times, dtype=float) if _are_numbers(term) else np.arange(len(times), dtype=float)
    positions = {(each.equation, each.column): i for i, each in enumerate(parameters_of(fit))}
    estimated = [name for name in columns.values() if name is not None]
    equations = [equation for equation, column in positions if column == estimated[0]]
    if not equations:
        raise Error(f"The coefficients of {term.time} are controls here, and are not reported.")
    table = fit.coefficients.columns(options.alpha)
    table[~np.isfinite(fit.params)] = np.nan
    base = _base_period(is_reference)
    is_earlier = np.arange(len(times))[~is_reference] < base

    ax = ax or canvas.axes(layout="constrained")
    ax.axhline(0, **canvas.GUIDE)
    handles: list[Line2D] = []
    earlier, lacking = [], {}
    for i, equation in enumerate(equations):
        rows = np.array([positions[equation, name] for name in estimated])
        values = np.zeros((len(times), 3))
        values[~is_reference] = table[rows][:, [0, 4, 5]]
        dodged = x + 0.4 * np.diff(x).min(initial=1) * ((i + 0.5) / len(equations) - 0.5)
        estimate, low, high = values.T
        ax.vlines(dodged[~is_reference], low[~is_reference], high[~is_reference], color=f"C{i}")
        handles += ax.plot(dodged, estimate, "o", color=f"C{i}")
        ax.plot(dodged[is_reference], estimate[is_reference], "o", color=f"C{i}", mfc="white")
        earlier += [row for row in rows[is_earlier].tolist() if np.isfinite(fit.params[row])]
        for place, row in zip(dodged[~is_reference], rows, strict=True):
            if not np.isfinite(fit.params[row]):
                lacking[place] = _why_lacking(fit, row)
    _mark_lacking(ax, lacking)
    if base >= 0:
        ax.axvline((x[base] + x[base + 1]) / 2, **{**canvas.GUIDE, "linestyle": ":"})
    if earlier:
        ax.set_title(_test(fit, earlier, options.label(times[base])), loc="left", fontsize=9)
    if not _are_numbers(term):
        canvas.name_ticks(ax, [options.label(time) for time in times])
    elif len(times) <= _MOST_TICKS:
        ax.set_xticks(x[:: 1 if sum(len(str(time)) for time in times) < 50 else 2])
        ax.ticklabel_format(axis="x", useOffset=False)
    else:
        ax.locator_params(axis="x", integer=True)
    if len(equations) > 1:
        canvas.legend(ax, handles, [options.label(name or "main") for name in equations])
    response, level = options.label(fit.schema.response), 100 * (1 - options.alpha)
    scale = "" if fit.link.name == "identity" else f" ({fit.link.name} scale)"
    ylabel = f"Effect on {response}{scale}, with {level:g}% interval"
    ax.set(xlabel=options.label(term.time), ylabel=ylabel)
    return canvas.figure_of(ax)


def _why_lacking(fit: Fit, row: int) -> str:
    """Return in words why a coefficient has no finite estimate."""
    aliased, start = list[int](), 0
    for predictor in fit.working.predictors:
        aliased += [start + column for column in predictor.null.columns] if predictor.null else []
        start += len(predictor.names)
    position = np.arange(len(fit.working.params))[fit.shown][row]
    return "aliased: held at 0" if position in aliased else "no finite estimate"


def _mark_lacking(ax: Axes, reasons: Mapping[float, str]) -> None:
    """Mark the periods with no estimate. An aliased one is in effect a further reference."""
    for place, reason in reasons.items():
        ax.plot([place], [0], "x", color="0.25", markersize=8, markeredgewidth=1.5)
        ax.axvline(place, color="0.92", linewidth=14, zorder=0)
        across = ax.get_xaxis_transform()
        ax.text(place, 0.5, reason, transform=across, rotation=90, ha="center", fontsize=8)


def _chosen(terms: Mapping[str, EventTerm], variable: str | None) -> EventTerm:
    if not terms:
        raise Error("An event plot needs a term such as i(time, treated, ref=-1).")
    found = [k for k, term in terms.items() if variable in (None, k, term.time)]
    if not found:
        choose("term for variable=", variable, terms)
    if len(found) > 1:
        raise Error(f"Choose one of {listing(found)} with variable=.")
    return terms[found[0]]


def _are_numbers(term: EventTerm) -> bool:
    return all(isinstance(time, numbers.Real) for time in term.columns)


def _without_codes(term: EventTerm) -> dict[Any, str | None]:
    """Return the columns in the order of time, less references that are no times."""
    estimated = [float(time) for time, name in term.columns.items() if name is not None]
    low, high = min(estimated), max(estimated)
    reach = _FAR * (high - low) or np.inf
    return {t: term.columns[t] for t in sorted(term.columns) if low - reach < t < high + reach}


def _base_period(is_reference: Array) -> int:
    """Return the last reference that an estimate follows, or -1 if there is none."""
    last_estimate = np.flatnonzero(~is_reference)[-1]
    return int(np.flatnonzero(is_reference[:last_estimate]).max(initial=-1))


def _test(fit: Fit, earlier: list[int], base: str) -> str:
    """Return in words the Wald test that some coefficients are all zero."""
    test, use_f = fit.wald(fit.gradients[earlier]), fit.covariance.use_t
    start = f"Joint test of the periods before {base}:"
    if np.isnan(test.chi2):
        return f"{start} not available, as their covariance is singular"
    statistic = f"χ²({test.rank}) = {test.chi2:.2f}"
    if use_f or test.needs_f:
        statistic = f"F({test.rank}, {round(test.df, 1):.10g}) = {test.chi2 / test.rank:.2f}"
    p = test.p_value(use_f)
    return f"{start} {statistic}, {'p < 0.001' if p < 0.001 else f'p = {p:.3f}'}"


@dataclass(frozen=True)
class EventTerm:
    """A term such as ``i(year, treated, ref=2000)``.

    Attributes
    ----------
    time : str
        The name of its factor.
    columns : dict
        For each time in order, the name of its column. A reference has None, since its
        coefficient is 0 by definition.
    """

    time: str
    columns: dict[Any, str | None]


def event_terms(schema: Schema) -> dict[str, EventTerm]:
    """Return, by label, the terms that are an ``i()`` of one factor."""
    found = {}
    for item in schema.inputs.factors:
        call = split_indicators(item.node)
        if call and len(call.contrast.selections) == 1 and item.label in schema.layout.spans:
            fitted = {schema.layout.names[i] for i in schema.layout.spans[item.label]}
            names = {t: call.contrast.name_of((t,)) for t in schema.levels[item].tolist()}
            columns = {t: name if name in fitted else None for t, name in names.items()}
            found[item.label] = EventTerm(call.contrast.selections[0].name, columns)
    return found


def is_event_study(terms: Mapping[str, EventTerm]) -> bool:
    """Return whether a model has one ``i()``, whose levels are numbers around a reference."""
    if len(terms) != 1:
        return False
    (term,) = terms.values()
    return _are_numbers(term) and None in list(term.columns.values())[1:-1]
