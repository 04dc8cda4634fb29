"""Warn where the response leaks into the right side, so that it helps to predict itself."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from regformula.design.binding import Binding, inputs_of
from regformula.design.panel import Panel, unit_codes
from regformula.errors import listing
from regformula.expressions.nodes import spell_node
from regformula.formula.terms import Term, term_code, term_label

# From so many periods on, Nickell's bias is under about 0.05.
_LONG_PANEL = 30


def leak_warnings(binding: Binding) -> list[str]:
    """Return a warning for each way in which the response leaks into the right side."""
    return [*_own_time(binding), *_lagged_response(binding)]


def _own_time(binding: Binding) -> list[str]:
    """Warn of ``Surv(t, e) ~ x:log(t)``, which gives each row the time at which it ends."""
    response = binding.response
    if not response.censoring or response.values is None:
        return []
    time, inputs = set(response.values.node.columns), binding.inputs
    items = [*inputs.atoms, *inputs.factors, *inputs.offsets]
    leaks = [item.label for item in items if time and time <= set(item.node.columns)]
    if not leaks:
        return []
    return [
        f"The time {response.values.label} is also on the right side, in "
        f"{listing(leaks, quote=False)}, so it predicts itself and the estimates mean nothing. To "
        "test whether an effect changes with time, use proportional_hazards() of rf.coxph. To "
        "model the change, write x + tt(x) there, with tt=lambda x, t: x * np.log(t)."
    ]


def _lagged_response(binding: Binding) -> list[str]:
    """Warn of ``y ~ l(y) | id``: a unit's mean holds the errors that its lags hold too.

    See Nickell (1981), "Biases in dynamic models with fixed effects".
    """
    panel, response, formula = binding.inputs.panel, binding.response.values, binding.formula
    if panel is None or response is None or not panel.unit:
        return []
    of_response = _unlagged(panel, response.node.columns)
    lags = {lag.name for lag in panel.lags if of_response <= _unlagged(panel, [lag.name])}
    # A lag that is left out of another part is instrumented.
    terms = [
        term
        for term in formula.terms
        if lags & _columns(binding, term)
        and all(term in part.terms for part in binding.parts.values())
    ]
    if not terms or not (effects := _unit_effects(binding, panel)):
        return []
    units, positions = unit_codes(panel.unit, binding.head), binding.inputs.screen(binding.head)[0]
    units = units if positions is None else units[positions]
    periods = len(units) / len(np.unique(units))
    if periods >= _LONG_PANEL:
        return []
    y, unit = spell_node(response.node), term_code(effects[0])
    return [
        f"With an effect for each {term_label(effects[0])} and {periods:.3g} periods, the "
        f"coefficient of {term_label(terms[0])} has Nickell's bias, of order 1/{periods:.3g}, and "
        "the others share it. More units do not help. In a linear model, take differences and "
        f'instrument the lag, as in rf.iv("d({y}) ~ 1 | d(l({y})) ~ l({y}, 2)", ...)'
        f'.fit(cluster="{unit}").'
    ]


def _columns(binding: Binding, term: Term) -> set[str]:
    items = inputs_of(term, binding.variables, binding.inputs.atoms, binding.inputs.factors)
    return {name for item in items for name in item.node.columns}


def _unlagged(panel: Panel, columns: Iterable[str]) -> set[str]:
    """Return the data's own columns behind some that may be lags."""
    sources = {lag.name: lag.node.columns for lag in panel.lags}
    found: set[str] = set()
    for name in columns:
        found |= _unlagged(panel, sources[name]) if name in sources else {name}
    return found


def _unit_effects(binding: Binding, panel: Panel) -> list[Term]:
    """Return the terms, absorbed or as dummies, that give each unit its own intercept."""
    unit, formula = {name for node in panel.unit for name in node.columns}, binding.formula
    absorbed = {item.label: item.node.columns for item in binding.inputs.absorbed}
    effects = [t for t in formula.absorbed if {c for v in t for c in absorbed[v.label]} == unit]
    factors = [t for t in formula.terms if all(type(binding.variables[v.label]) is int for v in t)]
    return effects + [term for term in factors if _columns(binding, term) == unit]
