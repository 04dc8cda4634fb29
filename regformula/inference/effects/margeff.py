"""Slopes as statsmodels' ``get_margeff`` takes them: at chosen places, or as elasticities."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.quantities import Quantities
from regformula.core.rubin import Imputations
from regformula.core.working import Working
from regformula.data.values import Array, as_factor, as_float, label_array
from regformula.design.block import Stack
from regformula.errors import Error, choose, listing
from regformula.expressions.levels import recode
from regformula.inference.effects.averaging import AtAverage, Averager, Shares, is_linear
from regformula.inference.effects.changes import Effects, Rules
from regformula.inference.effects.dropped_rows import with_dropped_rows
from regformula.inference.effects.grid import FittedData
from regformula.inference.effects.moves import Scenario
from regformula.inference.effects.slopes import in_focus, shown_columns, usual_prediction
from regformula.inference.estimability import inferred

_PLACES = {
    "overall": "Averaged over the fitted rows",
    "mean": "At the mean of each number and of each dummy",
    "median": "At the median of each number and of each dummy",
    "zero": "With each number at 0, and each factor at its reference level",
    "all": "In each fitted row",
}


def marginal_effects(
    fit: Fit, at: str, method: str, atexog: Mapping[int | str, Any] | None, dummy: bool, count: bool
) -> tuple[list[str], Quantities, str]:
    """Return the effects' names, the effects, and a note that says where they were taken."""
    if fit.find(Imputations):
        raise Error("A pooled fit has no get_margeff(). Use slopes().")
    at, method = at.lower(), method.lower()
    choose("value for at=", at, _PLACES)
    choose("method", method, ["dydx", "eyex", "dyex", "eydx"])
    is_elasticity = method.endswith("ex")
    if is_elasticity and (dummy or count):
        raise Error(f'method="{method}" does not go with dummy= or count=. Use "dydx" or "eydx".')
    is_relative = method.startswith("ey")
    predictor = _Logarithm(fit.predictor()) if is_relative else fit.predictor(usual_prediction(fit))
    whole = fit if at in ("mean", "all") else with_dropped_rows(fit, predictor)
    data = FittedData(whole, "A marginal effect")
    given = _given_values(data, atexog)
    scenario = Scenario(data, _typical_values(data, at, is_elasticity) | given)
    size = data.rows.size
    if at == "all":
        shares = Shares(np.ones(size), np.arange(size), size)  # Each row is its own group.
    else:
        shares, _ = data.shares([], None)
    averager = (AtAverage if at == "mean" else Averager)(whole, predictor, scenario.rows, shares)
    rules = Rules("difference", "0/1" if dummy else "none", count, is_elasticity)
    names, found = Effects(scenario, averager, rules).of(shown_columns(data))
    effects = found.effects
    rows_per_name = shares.groups * max(len(predictor.outcomes), 1)
    if (shown := in_focus(fit, names)) != names:
        effects = effects[np.repeat(np.isin(names, shown), rows_per_name)]
        names = shown
    labels = [name for name in names for _ in range(rows_per_name)]
    setting = listing([f"{name} = {value}" for name, value in given.items()], quote=False)
    note = (
        f"{_PLACES[at]}{f', with {setting}' if given else ''}. "
        "A factor's effect is the change from its reference level."
    )
    return names, inferred(fit, effects, labels, is_linear(predictor)), note


class _Logarithm(Predictor):
    """The logarithm of another prediction."""

    def __init__(self, inner: Predictor) -> None:
        self.inner, self.outcomes = inner, inner.outcomes

    def at_limits(self, eta: Array, working: Working, stack: Stack) -> Array:
        return self.inner.at_limits(eta, working, stack)

    def index(self, eta: Array) -> Array:
        return np.asarray(np.log(self.inner.values(eta)))

    def index_gradient(self, eta: Array) -> Array:
        return np.asarray(self.inner.gradient(eta) / self.inner.values(eta)[:, None])

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        gradient = self.index_gradient(eta)
        change = (gradient * direction).sum(axis=1, keepdims=True)
        curvature = self.inner.curvature(eta, direction) / self.inner.values(eta)[:, None]
        return np.asarray(curvature - gradient * change)


def _typical_values(data: FittedData, at: str, is_elasticity: bool) -> dict[str, Any]:
    """Return the value that ``at=`` gives each column, unless averaging the rows does that."""
    if at in ("overall", "all"):
        return {}
    fitted, values = Scenario(data, {}), {}
    for name in data.names:
        if at == "mean":
            is_averaged = fitted.lone_atom(name) is not None and not is_elasticity
            if not (is_averaged or data.is_factor(name)) and fitted.varies_smoothly(name):
                values[name] = data.mean(name)
        elif data.is_factor(name):
            levels = data.levels(name, reference_first=True)
            codes = recode(as_factor(data.chunk.columns[name]), label_array(levels))
            totals = np.bincount(codes[codes >= 0], data.counts[codes >= 0])
            # A dummy's median is 1 only if its level has most of the rows.
            has_majority = at == "median" and totals.max() > totals.sum() / 2
            values[name] = levels[totals.argmax() if has_majority else 0]
        else:
            x = as_float(data.chunk.columns[name])
            values[name] = _median(x, data.counts) if at == "median" else 0.0
    return values


def _median(x: Array, counts: Array) -> float:
    """Return the weighted median: the midpoint of the lower and the upper one."""
    known = ~np.isnan(x)
    middles = [
        np.quantile(sign * x[known], 0.5, weights=counts[known], method="inverted_cdf")
        for sign in (1, -1)
    ]
    return float(middles[0] - middles[1]) / 2


def _given_values(data: FittedData, atexog: Mapping[int | str, Any] | None) -> dict[str, Any]:
    """Return ``atexog`` by the data's columns. Its keys are names, or positions in the design."""
    if atexog is None:
        return {}
    if not isinstance(atexog, Mapping) or any(map(np.ndim, atexog.values())):
        raise Error('atexog= takes a dict with one value for each column, as in {"age": 40}.')
    columns, values = data.fit.design.layout.names, {}
    dummies: dict[str, dict[str, Any]] = {}
    for key, value in atexog.items():
        if not isinstance(key, str) and not -len(columns) <= key < len(columns):
            raise Error(f"atexog= has the position {key}, but the columns are {listing(columns)}.")
        name = key if isinstance(key, str) else columns[key]
        label, _, level = name.removesuffix("]").rpartition("[T.")
        if name not in data.readers and label in data.schema.variables:
            dummies.setdefault(data.find(label), {})[level] = value
        elif (name, value) != ("Intercept", 1):
            values[data.find(name)] = value
    return values | {name: _level_of(data, name, given) for name, given in dummies.items()}


def _level_of(data: FittedData, name: str, dummies: dict[str, Any]) -> Any:
    """Return the one level of a factor at which some of its dummies have the given values."""
    levels = data.levels(name, reference_first=True)
    fitting = [
        level
        for level in levels
        if all(value == (str(level) == dummy) for dummy, value in dummies.items())
    ]
    if len(fitting) != 1:
        raise Error(
            f"The dummies in atexog= do not pick one level of {name}. Name the level instead, as "
            f"in atexog={{{name!r}: {levels[-1]!r}}}."
        )
    return fitting[0]
