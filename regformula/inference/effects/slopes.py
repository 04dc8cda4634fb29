"""What a change in a column does to the prediction, through the whole formula, on average.

What counts as the change depends on the column:

- Labels, and numbers that the model uses as labels: each level against the reference.
- Numbers with two values: the higher against the lower.
- Other numbers: the derivative, with any steps held fixed.
- Numbers that enter only through steps: each step is treated as if it were the column.
- Whatever the user asks for: a rise by some amount, or a change from one value to another.

Averages are over the observations, and standard errors are by the delta method, as in the R package
marginaleffects (Arel-Bundock, Greifer and Heiss 2024, Journal of Statistical Software 111(9)).
`marginal_effects` gives the same under the options of statsmodels' ``get_margeff``.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.quantities import Quantities
from regformula.core.rubin import Imputations, fits_of_sets
from regformula.core.working import Working
from regformula.data.values import Array, Factor, as_factor, as_float, label_array
from regformula.design.block import Stack
from regformula.errors import DataError, Error, choose, count, listing
from regformula.expressions.derivatives import is_two_valued
from regformula.expressions.levels import recode
from regformula.expressions.nodes import Column
from regformula.formula.terms import term_label
from regformula.inference.annotated import AnnotatedFrame, Measure, annotated, outcomes_of, scale_of
from regformula.inference.effects.averaging import (
    AtAverage,
    Averager,
    Move,
    Shares,
    equations_of,
    is_linear,
    through,
)
from regformula.inference.effects.contrasts import Means, within_settings
from regformula.inference.effects.grid import FittedData, as_list, combinations, with_dropped_rows
from regformula.inference.effects.means import BackTransform, for_ratios, on_log_scale
from regformula.inference.effects.moves import Scenario, typical_change
from regformula.inference.effects.pooled import across_sets, pooled, same_in_all
from regformula.inference.effects.skewed import (
    SkewedDifferences,
    SkewedProducts,
    range_link,
    skew_note,
)
from regformula.inference.estimability import Estimability, Linearised, inferred
from regformula.inference.parameters import exponentiated
from regformula.numerics.links import Link

_COMPARISONS = {"difference": "changes", "ratio": "ratios", "odds_ratio": "odds ratios"}
# The name of each kind of effect, and of a comparison of two.
_MEASURES = {
    "difference": ("Average slope", "Difference of slopes"),
    "ratio": ("Ratio of means", "Ratio of ratios"),
    "odds_ratio": ("Marginal odds ratio", "Ratio of odds ratios"),
}
# Among settings, the key of the effect's own label. No column's name ends in an equals sign.
_EFFECT = "effect="
_PLACES = {
    "overall": "Averaged over the fitted rows",
    "mean": "At the mean of each number and of each dummy",
    "median": "At the median of each number and of each dummy",
    "zero": "With each number at 0, and each factor at its reference level",
    "all": "In each fitted row",
}


def slopes(
    fit: Fit,
    variable: str | Sequence[str] | Mapping[str, Any] | None,
    at: Mapping[str, Any] | None,
    by: str | Sequence[str] | None,
    alpha: float,
    comparison: str = "difference",
    weights: str | ArrayLike | None = None,
    which: str | None = None,
    interval: str = "auto",
    pairwise: bool = False,
    adjust: str | None = None,
) -> AnnotatedFrame:
    """Return average slopes and comparisons as a table."""
    choose("comparison", comparison, _COMPARISONS)
    if not pairwise and adjust not in (None, "none"):
        raise Error("adjust= goes with pairwise=True.")
    which = _usual_prediction(fit) if which is None else which
    predictor = fit.predictor(which)
    sets = [
        FittedData(with_dropped_rows(own, predictor), "An average slope")
        for own in fits_of_sets(fit)
    ]
    data, fit, notes = sets[0], across_sets(fit), list[str]()
    back = None if comparison == "difference" else for_ratios(fit, which)
    rules = Rules(comparison, changes=_changes_by_column(data, variable), back=back)
    names = [data.find(name) for name in as_list(variable)] or _shown_columns(data)
    each = [_averaged(own, names, at, as_list(by), weights, which, rules, notes) for own in sets]
    labels, settings = same_in_all([layout for layout, _ in each])
    found = Found(*(pooled(fit, parts) for parts in zip(*(own for _, own in each), strict=True)))
    rows = _rows_by_label(labels, labels if variable else _in_focus(fit, labels))
    labels, settings = [labels[i] for i in rows], [settings[i] for i in rows]
    are_linear = is_linear(predictor) and comparison == "difference"
    found, link = found.select(rows), range_link(predictor, interval)
    scale, weighted = scale_of(fit, which), "" if weights is None else "weighted "
    if pairwise:
        across = as_list(by) or [k for k, values in data.options(at).items() if len(values) > 1]
        effects = _across(found.effects, labels, settings, across, which, comparison)
        table, quantities, settings, more, adjust = within_settings(
            fit, effects, "pairwise", adjust, alpha, None, are_linear
        )
        labels = [setting.pop(_EFFECT) for setting in settings]
        settings = [s | {"contrast": pair} for s, pair in zip(settings, table.index, strict=True)]
        table, link = table.set_axis(pd.Index(labels, name="term")), None
        notes += [f"Each row compares those at two values of {effects.factor}.", *more]
    else:
        quantities = inferred(fit, found.effects, labels, are_linear)
        table = quantities.table(labels, alpha)
    if comparison == "difference":
        notes.insert(0, f"Slopes and changes in {scale}, as {weighted}averages over the rows.")
        if link:
            notes += _allow_for_skew(table, fit, found, quantities, link, alpha)
    else:
        table = exponentiated(table)
        what = _COMPARISONS[comparison].capitalize()
        if back:
            scale = back.scale
            notes.insert(0, f"{what} of {scale}, {weighted}over the rows.")
        else:
            notes.insert(0, f"{what} of {weighted}averages over the rows of {scale}.")
        notes.append("Tests and intervals are on the log scale.")
    if dropped := data.rows.size - fits_of_sets(fit)[0].design.table.tally.rows:
        notes.append(f"The averages include the {count(dropped, 'row')} that the fit dropped.")
    measure = Measure(_MEASURES[comparison][pairwise], 0 if comparison == "difference" else 1)
    notes = list(dict.fromkeys(notes))
    return annotated(fit, table, quantities, settings, notes, scale, measure, adjust or "none")


def _across(
    effects: Linearised,
    labels: list[str],
    settings: list[dict[str, Any]],
    names: list[str],
    which: str,
    comparison: str,
) -> Means:
    """Return effects ready to be compared across the values of some columns, all else alike."""
    if not names:
        raise Error("pairwise=True compares slopes across by=, or across a list of values in at=.")
    levels = [":".join(str(setting[name]) for name in names) for setting in settings]
    families = [
        {_EFFECT: label} | {k: v for k, v in setting.items() if k not in names}
        for label, setting in zip(labels, settings, strict=True)
    ]
    ratio = None if comparison == "difference" else "Ratio"
    return Means(effects, levels, families, which, "", ":".join(names), ratio)


def _averaged(
    data: FittedData,
    names: list[str],
    at: Mapping[str, Any] | None,
    by: list[str],
    weights: str | ArrayLike | None,
    which: str,
    rules: Rules,
    notes: list[str],
) -> tuple[tuple[list[str], list[dict[str, Any]]], Found]:
    """Return the labels and settings of the table's rows, and their effects in one data set."""
    shares, groups = data.shares(by, weights)
    cells = [group | outcome for group in groups for outcome in outcomes_of(data.fit, which)]
    labels, settings, parts = list[str](), [], []
    for setting in combinations(data.options(at)):
        scenario = Scenario(data, setting)
        averager = Averager(data.fit, data.fit.predictor(which), scenario.rows, shares)
        named, part = Effects(scenario, averager, rules, notes).of(names)
        labels += [label for label in named for _ in cells]
        settings += [setting | cell for _ in named for cell in cells]
        parts.append(part)
    return (labels, settings), Found.join(parts)


def _usual_prediction(fit: Fit) -> str:
    """Return the prediction whose slopes are given by default.

    A hazard is known only up to a factor that depends on how the columns are coded. Differences of
    its logarithm do not.
    """
    return "linear" if fit.conventions.is_relative else "mean"


def _changes_by_column(data: FittedData, variable: object) -> dict[str, Any]:
    if not isinstance(variable, Mapping):
        return {}
    changes = {data.find(name): change for name, change in variable.items()}
    if not changes or len(changes) < len(variable):
        raise DataError('Give one change for each column, as in slopes({"age": 10}).')
    return changes


def _allow_for_skew(
    table: pd.DataFrame, fit: Fit, found: Found, delta: Quantities, link: Link, alpha: float
) -> list[str]:
    """Replace the delta method's tests and intervals of skewed effects, and return the notes."""
    notes, reference = [], found.references
    changed = reference + found.effects
    if changes := SkewedDifferences.among(fit, link, changed, reference, delta.errors):
        changes.correct(table, delta, alpha)
        notes.append(skew_note(link))
    if products := SkewedProducts.among(fit, found.effects, found.sensitivities, delta.errors):
        products.correct(table, delta, alpha)
        notes.append("An imprecise slope is tested as the product of its two factors.")
    return notes


def _rows_by_label(labels: list[str], wanted: list[str]) -> Array:
    """Return the rows that have a wanted label, with those of one label together."""
    rows: dict[str, list[int]] = {label: [] for label in wanted}
    for row, label in enumerate(labels):
        if label in rows:
            rows[label].append(row)
    return np.array([row for found in rows.values() for row in found], dtype=np.intp)


def _shown_columns(data: FittedData) -> list[str]:
    """Return the columns that the terms use: only those of the focal terms, if there are such."""
    focus, layout = data.fit.estimate.focus, data.fit.design.layout
    if not focus:
        return [name for name in data.names if name not in data.stratifying]
    wanted: set[str] = set()
    for term in data.schema.formula.terms:
        own_labels = [term_label(term), *(layout.names[i] for i in layout.spans[term_label(term)])]
        if not set(focus).isdisjoint(own_labels):
            wanted.update(name for variable in term for name in data.columns_of(variable.label))
    return [name for name in data.names if name in wanted]


def _in_focus(fit: Fit, labels: list[str]) -> list[str]:
    """Return the effects to show. Where single dummies are focal, a factor's others are not."""
    if not fit.estimate.focus:
        return labels
    focal = " ".join(fit.names)
    shown = set()
    for name, group in itertools.groupby(labels, key=lambda label: label.partition("[T.")[0]):
        effects = list(group)
        shown.update([label for label in effects if label.removeprefix(name) in focal] or effects)
    return [label for label in labels if label in shown]


# What counts as a change in each column


class _Constant(NamedTuple):
    """A column that is a term of its own and nothing else, so that δ is its coefficient."""

    atom: int


class _Derivative(NamedTuple):
    move: Callable[[], Move]


class _Changes(NamedTuple):
    """Moves to compare with the first of them, each over ``width`` units of the column."""

    moves: list[Callable[[], Move]]
    width: float = 1.0


class _Effect(NamedTuple):
    labels: list[str]
    kind: _Constant | _Derivative | _Changes


class Found(NamedTuple):
    """Effects, with the averages that they are made of. Those that do not apply are NaN.

    A change is from its ``reference``. A slope may be one coefficient times a ``sensitivity``: the
    average derivative of the prediction in that coefficient's linear predictor.
    """

    effects: Linearised
    references: Linearised
    sensitivities: Linearised

    @classmethod
    def of(cls, effects: Linearised, **known: Linearised) -> Found:
        """Return effects with those of their averages that are known."""
        unknown = effects.scaled(np.nan)
        return cls(effects, unknown, unknown)._replace(**known)

    @classmethod
    def join(cls, parts: Sequence[Found]) -> Found:
        """Return the effects of several, in order."""
        return cls(*map(Linearised.join, zip(*parts, strict=True)))

    def select(self, rows: Array) -> Found:
        """Return some of the effects."""
        return Found(*(each[rows] for each in self))


@dataclass(frozen=True, eq=False)
class Effects:
    """Finds the effects of columns in one scenario. Ratios come out as their logarithms."""

    scenario: Scenario
    averager: Averager
    rules: Rules
    notes: list[str] = field(default_factory=list)

    def of(self, names: Sequence[str]) -> tuple[list[str], Found]:
        """Return the effects' labels, and for each in turn a row for each group and outcome."""
        # A step of two columns, such as x > z, is an effect of both.
        distinct = {tuple(e.labels): e for name in names for e in self._effects(name) if e.labels}
        effects = list(distinct.values())
        labels = [label for effect in effects for label in effect.labels]
        parts, order = list[Found](), list[str]()
        for kind, compute in (
            (_Constant, self._constants),
            (_Derivative, self._derivatives),
            (_Changes, self._changes),
        ):
            if chosen := [effect for effect in effects if isinstance(effect.kind, kind)]:
                parts += compute([effect.kind for effect in chosen])
                order += [label for effect in chosen for label in effect.labels]
        if not parts:
            return [], Found.of(next(self.averager.average([Move()]))[:0])
        found = Found.join(parts)
        if order != labels:
            positions = np.arange(len(found.effects)).reshape(len(order), -1)
            rows = dict(zip(order, positions, strict=True))
            found = found.select(np.concatenate([rows[label] for label in labels]))
        return labels, found

    def _effects(self, name: str) -> Iterator[_Effect]:
        scenario, data, rules = self.scenario, self.scenario.data, self.rules
        atom = scenario.lone_atom(name)
        if name in rules.changes:
            yield self._as_asked(name, rules.changes[name])
        elif atom is None and data.is_factor(name):
            levels = data.levels(name, reference_first=True)
            moves = [partial(scenario.to_values, {name: level}) for level in levels]
            yield _Effect([f"{name}[T.{level}]" for level in levels[1:]], _Changes([*moves]))
        elif self._gets_change(name, atom):
            low, high = sorted(data.levels(name))
            if (low, high) != (0, 1):
                self.notes.append(f"{name} changes from {low} to {high}.")
            moves = [partial(scenario.to_values, {name: value}) for value in (low, high)]
            yield _Effect([name], _Changes([*moves]))
        elif atom is None and not scenario.fitted.varies_smoothly(name):
            yield from self._effects_of_steps(name)
        elif rules.comparison != "difference":
            yield self._rising(name, 1)
        elif rules.counts and _is_count(as_float(data.chunk.columns[name])):
            moves = [partial(scenario.by_amount, name, amount) for amount in (-1, 1)]
            yield _Effect([name], _Changes([*moves], width=2))
        elif atom is not None and not rules.is_elasticity:
            yield _Effect([name], _Constant(atom))
        else:
            move = partial(scenario.derivative, Column(name), rules.is_elasticity)
            yield _Effect([name], _Derivative(move))

    def _as_asked(self, name: str, change: Any) -> _Effect:
        """Return the effect of a rise by an amount, or of a change between two values."""
        scenario = self.scenario
        if pd.api.types.is_list_like(change, allow_sets=False) and not isinstance(change, Mapping):
            if len(values := list(change)) != 2:
                raise DataError(f"{name} needs two values, from and to, not {len(values)}.")
            if name in scenario.setting:
                raise DataError(f"{name} changes between two values, so at= cannot set it too.")
            self.notes.append(f"{name} changes from {values[0]} to {values[1]}.")
            moves = [partial(scenario.to_values, {name: value}) for value in values]
            return _Effect([name], _Changes([*moves]))
        if scenario.data.is_factor(name):
            example = {name: scenario.data.levels(name)[:2]}
            raise DataError(f"{name} is labels, so give two of them, as in slopes({example}).")
        if isinstance(change, bool) or not (isinstance(change, Real) and math.isfinite(change)):
            raise DataError(
                f"The change of {name} must be a number or two values, as in {{{name!r}: 10}} or "
                f"{{{name!r}: [100, 150]}}, not {change!r}."
            )
        return self._rising(name, float(change))

    def _rising(self, name: str, amount: float) -> _Effect:
        self.notes.append(f"{name} {'falls' if amount < 0 else 'rises'} by {abs(amount):.10g}.")
        return _Effect([name], _Changes([Move, partial(self.scenario.by_amount, name, amount)]))

    def _gets_change(self, name: str, atom: int | None) -> bool:
        data, wanted = self.scenario.data, self.rules.two_values
        if wanted == "none" or (wanted == "any" and name in self.scenario.setting):
            return False
        x = as_float(data.chunk.columns[name] if atom is None else data.rows.atoms[atom])
        return is_two_valued(x) and (wanted == "any" or (np.nanmin(x), np.nanmax(x)) == (0, 1))

    def _effects_of_steps(self, name: str) -> Iterator[_Effect]:
        scenario = self.scenario
        steps = scenario.steps(name)
        if not steps:
            raise DataError(
                f"A small change in {name} changes no term, so it has no slope. Store the term "
                "that uses it as a column, and ask for the slope of that."
            )
        for i, step in enumerate(steps):
            tied = [other for other in steps if step.determines(other)]
            if any(other in tied and other.determines(step) for other in steps[:i]):
                # It is an earlier step in another spelling, as x <= 0 is of x > 0.
                continue
            if len(step.levels) > 2 and not isinstance(step.value, Factor):
                if self.rules.comparison != "difference":
                    raise DataError(f"To compare values of {step.label}, store it as a column.")
                move = partial(scenario.derivative, step.node, self.rules.is_elasticity)
                yield _Effect([step.label], _Derivative(move))
                continue
            moves = [partial(scenario.to_level, tied, row) for row in step.examples]
            labels = [f"{step.label}[T.{level}]" for level in step.levels[1:]]
            if not isinstance(step.value, Factor):
                labels = [step.label] * len(labels)
            yield _Effect(labels, _Changes([*moves]))

    def _constants(self, constants: list[Any]) -> list[Found]:
        """Return the slopes of all columns whose δ is the same in every row, from one pass."""
        fit, fitted = self.averager.fit, self.scenario.data.rows
        atoms = [constant.atom for constant in constants]
        free, width = fit.once(Estimability.of), len(fit.working.bread)
        changes = []
        for equation in fit.once(equations_of):
            groups, among = equation.predictor.basis.layout.groups, equation.groups_of_atom
            present = [i for i, atom in enumerate(atoms) if atom in among]
            columns = [groups[among[atoms[i]][0]].positions[0] for i in present]
            values, gradients = np.zeros(len(atoms)), np.zeros((len(atoms), width))
            departures = np.zeros((len(atoms), free.count))
            values[present] = equation.forms[columns, 0]
            gradients[present, equation.span] = equation.to_shifted[columns]
            if equation.directions.count:
                sizes = np.array([typical_change(fitted.atoms[atoms[i]]) for i in present])
                typical = equation.directions.cleaned(equation.forms[columns, 1:].T * sizes)
                departures[present, equation.departure_span] = (typical / sizes).T
            changes.append(Linearised(values, gradients, departures, np.abs(departures)))
        sensitivities = self.averager.sensitivities()
        enters = np.array([change.gradients.any(axis=1) for change in changes]).T
        unknown = sensitivities[0].scaled(np.nan)
        sole = [sensitivities[each.argmax()] if each.sum() == 1 else unknown for each in enters]
        return [Found.of(through(sensitivities, changes), sensitivities=Linearised.join(sole))]

    def _derivatives(self, derivatives: list[Any]) -> list[Found]:
        found = self.averager.along(derivative.move() for derivative in derivatives)
        return list(map(Found.of, found))

    def _changes(self, all_changes: list[Any]) -> list[Found]:
        means = self.averager.average(move() for each in all_changes for move in each.moves)
        found = []
        for changes in all_changes:
            reference, *others = map(self._on_scale, itertools.islice(means, len(changes.moves)))
            found += [
                Found.of((mean - reference).scaled(1 / changes.width), references=reference)
                for mean in others
            ]
        return found

    def _on_scale(self, mean: Linearised) -> Linearised:
        """Return averages on the scale where the comparison is a difference."""
        comparison, back = self.rules.comparison, self.rules.back
        return mean if comparison == "difference" else on_log_scale(mean, back, comparison)


def _is_count(x: Array) -> bool:
    return bool(np.all(x % 1 == 0) and 0 <= x.min() < x.max() and x.max() > 1)


# statsmodels' get_margeff: at chosen places, and as elasticities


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
    predictor = (
        _Logarithm(fit.predictor()) if is_relative else fit.predictor(_usual_prediction(fit))
    )
    whole = fit if at in ("mean", "all") else with_dropped_rows(fit, predictor)
    data = FittedData(whole, "A marginal effect")
    given = _given_values(data, atexog)
    scenario = Scenario(data, _typical_values(data, at, is_elasticity) | given)
    size = data.rows.size
    shares = (
        Shares(np.ones(size), np.arange(size), size) if at == "all" else data.shares([], None)[0]
    )
    averager = (AtAverage if at == "mean" else Averager)(whole, predictor, scenario.rows, shares)
    rules = Rules("difference", "0/1" if dummy else "none", count, is_elasticity)
    names, (found, *_) = Effects(scenario, averager, rules).of(_shown_columns(data))
    each = shares.groups * max(len(predictor.outcomes), 1)
    if (shown := _in_focus(fit, names)) != names:
        names, found = shown, found[np.repeat(np.isin(names, shown), each)]
    labels = [name for name in names for _ in range(each)]
    setting = listing([f"{name} = {value}" for name, value in given.items()], quote=False)
    note = (
        f"{_PLACES[at]}{f', with {setting}' if given else ''}. "
        "A factor's effect is the change from its reference level."
    )
    return names, inferred(fit, found, labels, is_linear(predictor)), note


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
    """Return the median of numbers that are each repeated some times."""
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


@dataclass(frozen=True)
class Rules:
    """How effects are measured.

    Attributes
    ----------
    comparison : {"difference", "ratio", "odds_ratio"}
        A ratio has no derivative, so a number is compared with itself plus one.
    two_values : {"any", "0/1", "none"}
        Which columns with two values get their change.
    counts : bool
        Whether whole numbers that are not negative get half the change from one less to one more.
    is_elasticity : bool
        Whether derivatives are in the logarithm of the column.
    changes : mapping
        For some columns, the amount that they rise by, or the two values that they change between.
    back : BackTransform, optional
        What to apply to averages before their ratio is taken.
    """

    comparison: str = "difference"
    two_values: str = "any"
    counts: bool = False
    is_elasticity: bool = False
    changes: Mapping[str, Any] = field(default_factory=dict)
    back: BackTransform | None = None
