"""The event-study plot: the coefficients of ``i(time, ...)``, or the averages of ``sunab()``."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from regformula.core.fit import Fit
from regformula.core.quantities import ESTIMATE_AND_ENDS
from regformula.data.values import Array
from regformula.design.schema import Schema
from regformula.errors import DataError, Error, choose, listing
from regformula.expressions.indicators import split_indicators
from regformula.inference.effects.staggered import Cohorts
from regformula.inference.parameters import parameters_of
from regformula.report.plots import canvas
from regformula.report.plots.canvas import PlotOptions
from regformula.report.table import confidence

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# A reference this many times further from the estimates than they span is a code for "never
# treated", such as -1000, and no time.
_FAR = 3
_MOST_TICKS = 16


@dataclass(frozen=True, eq=False)
class _Study:
    """One line of the plot.

    Attributes
    ----------
    values : dict
        For each time in order, the estimate and the ends of its interval. None for a reference.
    gradients : dict
        Those of the finite estimates, by time.
    lacking : dict
        Why the others have none, by time.
    """

    name: str
    time: str
    values: dict[Any, Array | None]
    gradients: dict[Any, Array]
    lacking: dict[Any, str]


def draw(fit: Fit, ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw each period's estimate and interval, and test those before the reference."""
    studies = _studies(fit, options)
    ax = _draw_studies(studies, options.effect_label(fit), ax, options)
    times, base = list(studies[0].values), _base_period(studies[0])
    before = times[: max(base, 0)]
    if earlier := [s.gradients[time] for s in studies for time in before if time in s.gradients]:
        title = _test(fit, np.array(earlier), options.label(times[base]))
        ax.set_title(title, loc="left", fontsize=9)
    return canvas.figure_of(ax)


def draw_several(fits: Sequence[tuple[str, Fit]], ax: Axes | None, options: PlotOptions) -> Figure:
    """Draw the event studies of some named fits side by side."""
    studies = []
    for name, fit in fits:
        own = _studies(fit, options)
        studies += [replace(s, name=f"{name}, {s.name}" if len(own) > 1 else name) for s in own]
    labels = {options.effect_label(fit) for _, fit in fits}
    label = labels.pop() if len(labels) == 1 else "Effect"
    return canvas.figure_of(_draw_studies(studies, label, ax, options))


def _studies(fit: Fit, options: PlotOptions) -> list[_Study]:
    """Return the averages of a fit's ``sunab()``, or else its ``i()`` in each equation."""
    if (cohorts := fit.find(Cohorts)) and options.variable in (None, cohorts.time):
        return [_by_period(fit, cohorts, options.alpha)]
    term = _chosen(event_terms(fit.schema), options.variable)
    columns = _without_codes(term) if _are_numbers(term.columns) else term.columns
    positions = {(each.equation, each.column): i for i, each in enumerate(parameters_of(fit))}
    estimated = {time: name for time, name in columns.items() if name is not None}
    equations = [equation for equation, column in positions if column in estimated.values()]
    if not equations:
        raise Error(f"The coefficients of {term.time} are controls here, and are not reported.")
    table = fit.coefficients.columns(options.alpha)[:, ESTIMATE_AND_ENDS]
    studies = []
    for equation in dict.fromkeys(equations):
        rows = {time: positions[equation, name] for time, name in estimated.items()}
        is_finite = {time: np.isfinite(fit.params[row]) for time, row in rows.items()}
        values = {time: table[rows[time]] if time in rows else None for time in columns}
        gradients = {time: fit.gradients[row] for time, row in rows.items() if is_finite[time]}
        lacking = {
            time: _why_lacking(fit, row) for time, row in rows.items() if not is_finite[time]
        }
        studies.append(_Study(equation or "main", term.time, values, gradients, lacking))
    return studies


def _by_period(fit: Fit, cohorts: Cohorts, alpha: float) -> _Study:
    periods, _, found = cohorts.averages(fit, "period")
    table = fit.infer(found.values, found.gradients).columns(alpha)[:, ESTIMATE_AND_ENDS]
    estimated, is_finite = dict(zip(periods, table, strict=True)), np.isfinite(found.values)
    values = {t: estimated.get(t) for t in sorted([*periods, *cohorts.contrast.references])}
    gradients = dict(compress(zip(periods, found.gradients, strict=True), is_finite))
    lacking = dict.fromkeys(compress(periods, ~is_finite), "no finite estimate")
    return _Study("", f"{cohorts.time} since adoption", values, gradients, lacking)


def _draw_studies(
    studies: Sequence[_Study], effect: str, ax: Axes | None, options: PlotOptions
) -> Axes:
    """Draw the estimates with their intervals, and the references at zero."""
    times = list(dict.fromkeys(time for study in studies for time in study.values))
    are_numbers = _are_numbers(times)
    times = sorted(times) if are_numbers else times
    x = np.array(times, dtype=float) if are_numbers else np.arange(len(times), dtype=float)
    ax = ax or canvas.axes(layout="constrained")
    ax.axhline(0, **canvas.GUIDE)
    handles: list[Line2D] = []
    lacking: dict[float, str] = {}
    for i, study in enumerate(studies):
        dodged = x + canvas.dodge(i, len(studies), 0.4 * np.diff(x).min(initial=1))
        places = dodged[[times.index(time) for time in study.values]]
        is_reference = np.array([own is None for own in study.values.values()])
        values = np.array([np.zeros(3) if own is None else own for own in study.values.values()])
        values[~np.isfinite(values[:, 0])] = np.nan
        estimate, low, high = values.T
        ax.vlines(places[~is_reference], low[~is_reference], high[~is_reference], color=f"C{i}")
        handles += ax.plot(places, estimate, "o", color=f"C{i}")
        ax.plot(places[is_reference], estimate[is_reference], "o", color=f"C{i}", mfc="white")
        # A bare point would pass for a precise one.
        for j in np.flatnonzero(np.isfinite(estimate) & np.isnan(low)):
            point = places[j], estimate[j]
            ax.annotate("  no interval", point, rotation=90, ha="center", va="bottom", fontsize=8)
        lacking |= {dodged[times.index(time)]: reason for time, reason in study.lacking.items()}
    _mark_lacking(ax, lacking)
    if (base := _base_period(studies[0])) >= 0:
        base = times.index(list(studies[0].values)[base])
        ax.axvline((x[base] + x[base + 1]) / 2, **{**canvas.GUIDE, "linestyle": ":"})
    if not are_numbers:
        canvas.name_ticks(ax, [options.label(time) for time in times])
    elif len(times) <= _MOST_TICKS:
        ax.set_xticks(x[:: 1 if sum(len(str(time)) for time in times) < 50 else 2])
        ax.ticklabel_format(axis="x", useOffset=False)
    else:
        ax.locator_params(axis="x", integer=True)
    if len(studies) > 1:
        names = [options.label(study.name) for study in studies]
        canvas.legend(ax, handles, names, loc="upper left", bbox_to_anchor=(1, 1))
    ylabel = f"{effect}, with {confidence(options.alpha)} interval"
    xlabel = " or ".join(dict.fromkeys(options.label(study.time) for study in studies))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _why_lacking(fit: Fit, row: int) -> str:
    """Return in words why a coefficient has no finite estimate."""
    position = np.arange(len(fit.working.params))[fit.shown][row]
    return "aliased: held at 0" if position in fit.working.aliased else "no finite estimate"


def _mark_lacking(ax: Axes, reasons: Mapping[float, str]) -> None:
    """Mark the periods with no estimate. An aliased one is in effect a further reference."""
    for place, reason in reasons.items():
        ax.plot([place], [0], "x", color="0.25", markersize=8, markeredgewidth=1.5)
        ax.axvline(place, color="0.92", linewidth=14, zorder=0)
        across = ax.get_xaxis_transform()
        # The words go at the end of the axis that is further from the cross.
        y, end = (0.98, "top") if sum(ax.get_ylim()) >= 0 else (0.02, "bottom")
        ax.text(place, y, reason, transform=across, rotation=90, ha="center", va=end, fontsize=8)


def _chosen(terms: Mapping[str, EventTerm], variable: str | None) -> EventTerm:
    if not terms:
        raise Error("An event plot needs a term such as i(time, treated, ref=-1) or sunab().")
    found = [k for k, term in terms.items() if variable in (None, k, term.time)]
    if not found:
        choose("term for variable=", variable, terms)
    if len(found) > 1:
        raise Error(f"Choose one of {listing(found)} with variable=.")
    return terms[found[0]]


def _are_numbers(times: Iterable[Any]) -> bool:
    return all(isinstance(time, numbers.Real) for time in times)


def _without_codes(term: EventTerm) -> dict[Any, str | None]:
    """Return the columns in the order of time, less references that are no times."""
    estimated = [float(time) for time, name in term.columns.items() if name is not None]
    low, high = min(estimated), max(estimated)
    reach = _FAR * (high - low) or np.inf
    return {t: term.columns[t] for t in sorted(term.columns) if low - reach < t < high + reach}


def _base_period(study: _Study) -> int:
    """Return the last reference that an estimate follows, or -1 if there is none."""
    is_reference = np.array([own is None for own in study.values.values()])
    last_estimate = np.flatnonzero(~is_reference)[-1]
    return int(np.flatnonzero(is_reference[:last_estimate]).max(initial=-1))


def _test(fit: Fit, earlier: Array, base: str) -> str:
    """Return in words the Wald test that the estimates with these gradients are all zero."""
    start = f"Joint test of the periods before {base}:"
    try:
        test, use_f = fit.wald(earlier), fit.covariance.use_t
    except DataError:
        return f"{start} not available in a saved fit"
    if np.isnan(test.chi2):
        return f"{start} none, as their covariance is unknown"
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
    return _are_numbers(term.columns) and None in list(term.columns.values())[1:-1]
