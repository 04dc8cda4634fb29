"""What counts as a change in each column, and the average effect of that change.

That depends on the column:

- Labels, and numbers that the model uses as labels: each level against the reference.
- Numbers with two values: the higher against the lower.
- Other numbers: the derivative, with any steps held fixed.
- Numbers that enter only through steps: each step is treated as if it were the column.
- Whatever the user asks for: a rise by some amount, or a change from one value to another.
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

from regformula.data.values import Array, Factor, as_float
from regformula.errors import DataError
from regformula.expressions.derivatives import is_two_valued
from regformula.expressions.nodes import Column
from regformula.inference.effects.averaging import Averager, Move, chain_rule, equations_of
from regformula.inference.effects.back_transform import BackTransform, on_log_scale
from regformula.inference.effects.moves import Scenario, typical_change
from regformula.inference.estimability import Estimability, Linearised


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


class _Constant(NamedTuple):
    """A column that is a term of its own and nothing else, so that δ is its coefficient."""

    atom: int


class _Derivative(NamedTuple):
    move: Callable[[], Move]


class _Changes(NamedTuple):
    """Moves to compare with the first of them, each over ``width`` units of the column."""

    moves: Sequence[Callable[[], Move]]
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
        """Return effects with whichever of ``references`` and ``sensitivities`` are known."""
        unknown = effects.scaled(np.nan)
        return cls(effects, unknown, unknown)._replace(**known)

    @classmethod
    def join(cls, parts: Sequence[Found]) -> Found:
        """Return several sets of effects as one, in order."""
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
        """Yield the effects of one column, by the rules at the head of this module."""
        scenario, data, rules = self.scenario, self.scenario.data, self.rules
        atom = scenario.lone_atom(name)
        if name in rules.changes:
            yield self._as_asked(name, rules.changes[name])
        elif atom is None and data.is_factor(name):
            levels = data.levels(name, reference_first=True)
            moves = [partial(scenario.to_values, {name: level}) for level in levels]
            yield _Effect([f"{name}[T.{level}]" for level in levels[1:]], _Changes(moves))
        elif self._gets_change(name, atom):
            low, high = sorted(data.levels(name))
            if (low, high) != (0, 1):
                self.notes.append(f"{name} changes from {low} to {high}.")
            moves = [partial(scenario.to_values, {name: value}) for value in (low, high)]
            yield _Effect([name], _Changes(moves))
        elif atom is None and not scenario.fitted.varies_smoothly(name):
            yield from self._effects_of_steps(name)
        elif rules.comparison != "difference":
            yield self._rising(name, 1)
        elif rules.counts and _is_count(as_float(data.chunk.columns[name])):
            moves = [partial(scenario.by_amount, name, amount) for amount in (-1, 1)]
            yield _Effect([name], _Changes(moves, width=2))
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
            return _Effect([name], _Changes(moves))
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
        """Return whether a column is two-valued, and so gets a change in place of a slope."""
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
            yield _Effect([step.name_of(level) for level in step.levels[1:]], _Changes(moves))

    def _constants(self, constants: list[Any]) -> list[Found]:
        """Return the slopes of all columns whose δ is the same in every row, from one pass."""
        fit, fitted = self.averager.fit, self.scenario.data.rows
        atoms = [constant.atom for constant in constants]
        free, width = fit.once(Estimability.of), len(fit.working.bread)
        width += self.averager.sampling.size if self.averager.sampling else 0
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
        return [Found.of(chain_rule(sensitivities, changes), sensitivities=Linearised.join(sole))]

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
