"""What happens to a model's inputs when a column of the data is set, or changed a little."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.codes import is_nested
from regformula.data.source import Chunk
from regformula.data.values import Array, Factor, Value, as_factor, as_float, is_temporal, take
from regformula.design.inputs import Input, find_gaps
from regformula.design.new_rows import read_input
from regformula.design.rows import Rows
from regformula.errors import DataError, count
from regformula.expressions.cohorts import cohort_periods_of
from regformula.expressions.derivatives import Differentiator, Variation, verified_slopes
from regformula.expressions.levels import SeenLevels, check_known, recode
from regformula.expressions.nodes import Apply, Column, blaming, evaluate, spell_node, walk
from regformula.inference.effects.averaging import Move, equations_of
from regformula.inference.effects.dropped_rows import relocated
from regformula.inference.effects.grid import FittedData


@dataclass(frozen=True, eq=False)
class Step:
    """A part of an expression that moves in jumps, with its value in the fitted rows."""

    label: str
    node: Apply
    value: Value

    @cached
    def levels(self) -> Array:
        """The step's distinct values, in order."""
        return SeenLevels.of(as_factor(self.value)).in_order()

    @cached
    def codes(self) -> Array:
        """Each row's position in `levels`."""
        return recode(as_factor(self.value), self.levels)

    @cached
    def examples(self) -> Array:
        """For each level, the position of a row that has it."""
        rows = np.flatnonzero(self.codes >= 0)
        examples = np.empty(len(self.levels), dtype=np.intp)
        examples[self.codes[rows]] = rows
        return examples

    def name_of(self, level: Any) -> str:
        """Return the label of the change from its first level to another."""
        if contrast := cohort_periods_of(self.node):
            return contrast.name_of(level)
        return f"{self.label}[T.{level}]" if isinstance(self.value, Factor) else self.label

    def determines(self, other: Step) -> bool:
        """Return whether this step's level tells that of another."""
        return is_nested(self.codes, other.codes)


@dataclass(frozen=True, eq=False)
class Scenario:
    """The fitted rows, with the columns in ``setting`` at one value each. Moves start from here."""

    data: FittedData
    setting: Mapping[str, Any]

    @cached
    def chunk(self) -> Chunk:
        """The data's columns under the setting."""
        data = self.data
        if not self.setting:
            return data.chunk
        columns = {name: data.everywhere(name, value) for name, value in self.setting.items()}
        return Chunk({**data.chunk.columns, **columns}, data.rows.size)

    @cached
    def rows(self) -> Rows:
        """The model's inputs under the setting."""
        if not self.setting:
            return self.data.rows
        readers = {item for name in self.setting for item in self.data.readers[name]}
        return self._moved(self.data.rows, self.chunk, readers)[0]

    def to_values(self, values: Mapping[str, Any]) -> Move:
        """Return the move that sets some columns to one value each."""
        return self._to_columns({k: self.data.everywhere(k, value) for k, value in values.items()})

    def by_amount(self, name: str, amount: float) -> Move:
        """Return the move that adds an amount to a column, in days if it holds times."""
        column = self.chunk.columns[name]
        return self._to_columns({name: _with_numbers(column, as_float(column) + amount)})

    def _to_columns(self, columns: Mapping[str, Value]) -> Move:
        if strata := self.data.stratifying.intersection(columns):
            raise DataError(
                f"The model is stratified by {min(strata)}, so it has no estimate of its effect. "
                f"For the effects of other columns within its levels, use by={min(strata)!r}."
            )
        chunk = Chunk({**self.chunk.columns, **columns}, self.chunk.size)
        readers = {item for name in columns for item in self.data.readers[name]}
        move = self._moved(self.rows, chunk, readers)[1]
        return self._nan_if_absorbed(move, [self.data.chunk.columns[name] for name in columns])

    def _nan_if_absorbed(self, move: Move, fitted: list[Value]) -> Move:
        """Return the move, or one that predicts NaN if absorbed effects hide part of its effect.

        In ``y ~ x:arm | id``, the effects of id include that of arm, whether or not it is written.
        """
        if move.rows is None or not move.rows.cells or move.changes_cells:
            return move
        has_own_slopes = not move.rows.tangents.keys().isdisjoint(self.data.inputs.absorbed_slopes)
        if not (has_own_slopes or any(map(self.data.is_absorbed, fitted))):
            return move
        return replace(move, rows=replace(move.rows, offset=np.full(move.rows.size, np.nan)))

    def to_level(self, steps: Collection[Step], row: int) -> Move:
        """Return the move that gives every row the values that some steps have in ``row``."""
        chunk = Chunk(self.chunk.columns, self.chunk.size)
        for step in steps:
            chunk.memo[step.node] = take(step.value, np.full(chunk.size, row))
        nodes = {step.node for step in steps}
        columns = {name for node in nodes for name in node.columns}
        readers = {item for name in columns for item in self.data.readers[name]}
        changed = [item for item in readers if not nodes.isdisjoint(walk(item.node))]
        for item in changed:
            if item.node in nodes:
                item.read(chunk)
            elif not item.node.rowwise:
                raise DataError(f"The effect of a step inside {item.label} cannot be told.")
        move = self._moved(self.rows, chunk, changed)[1]
        return self._nan_if_absorbed(move, [step.value for step in steps])

    def _moved(self, rows: Rows, chunk: Chunk, changed: Collection[Input]) -> tuple[Rows, Move]:
        """Return the rows with some inputs read again from a chunk, and that as a move."""
        design, inputs = self.data.fit.design, self.data.inputs
        values = {item: read_input(item, design, chunk) for item in changed}
        gaps, faults = find_gaps(list(changed), chunk)
        if unusable := [*gaps, *faults]:
            raise DataError(f"{unusable[0]} is missing or undefined at the values asked for.")
        atoms, codes, absorbed = list(rows.atoms), list(rows.codes), list(rows.absorbed)
        moved_atoms, moved_factors = set(), set()
        for item, value in values.items():
            if item.is_factor and item not in inputs.groups.values():
                value = self._codes(item, value)
            if (position := self.atoms.get(item)) is not None:
                atoms[position] = value
                moved_atoms.add(position)
            elif item in inputs.factors:
                codes[inputs.factors.index(item)] = value
                moved_factors.add(inputs.factors.index(item))
            elif item in inputs.absorbed:
                absorbed[inputs.absorbed.index(item)] = value
        numbers = {name: as_float(values[i]) for name, i in inputs.numbers.items() if i in values}
        rows = replace(
            rows, atoms=atoms, codes=codes, absorbed=absorbed, columns=rows.columns | numbers
        )
        if any(item in values for item in inputs.offsets):
            offsets = [as_float(read_input(item, design, chunk)) for item in inputs.offsets]
            rows = replace(rows, offset=np.sum(offsets, axis=0))
        changes_cells = any(item in values for item in inputs.absorbed)
        changes_cells |= not moved_atoms.isdisjoint(inputs.absorbed_slopes)
        if changes_cells:
            rows = self._in_other_cells(rows)
        move = Move(rows, frozenset(moved_atoms), frozenset(moved_factors))
        return rows, replace(move, changes_cells=True) if changes_cells else move

    @cached
    def atoms(self) -> dict[Input, int]:
        """The number of each input that is an atom."""
        return {item: position for position, item in enumerate(self.data.inputs.atoms)}

    def _codes(self, item: Input, value: Factor) -> Array:
        levels = self.data.schema.levels[item]
        codes = recode(value, levels)
        with blaming(item.label):
            check_known(value, codes, levels)
        return codes

    def _in_other_cells(self, rows: Rows) -> Rows:
        """Find the rows' absorbed levels anew. Those that the fit cannot place predict NaN."""
        absorbed = self.data.fit.working.main.absorbed
        if absorbed is None:
            return rows
        rows, lost = relocated(absorbed, rows)
        offset = np.where(lost, np.nan, 0.0 if rows.offset is None else rows.offset)
        return replace(rows, offset=offset) if lost.any() else rows

    def derivative(self, variable: Column | Apply, is_elasticity: bool = False) -> Move:
        """Return the move along a column or a step. For an elasticity, along its logarithm."""
        inputs, size = self.data.inputs, self.chunk.size
        x = as_float(evaluate(variable, self.chunk))
        tangents = self._tangents(variable)
        if is_elasticity:
            tangents = {item: tangent * x for item, tangent in tangents.items()}
        zeros = np.broadcast_to(0.0, size)
        of_atoms = {self.atoms[item]: t for item, t in tangents.items() if item in self.atoms}
        rows = replace(
            self.rows,
            tangents=of_atoms,
            offset=sum((tangents[item] for item in inputs.offsets if item in tangents), zeros),
            columns={name: tangents.get(item, zeros) for name, item in inputs.numbers.items()},
        )
        fitted = as_float(evaluate(variable, self.data.chunk))
        typical = 1.0 if is_elasticity else typical_change(fitted)
        move = Move(rows, frozenset(of_atoms), is_derivative=True, size=typical)
        return self._nan_if_absorbed(move, [fitted])

    @property
    def fitted(self) -> Scenario:
        """The fitted rows as they are."""
        return Scenario(self.data, {}) if self.setting else self

    def lone_atom(self, name: str) -> int | None:
        """Return the atom that a column is, if it enters the model only as a term of its own."""
        item, *others = self.data.readers[name]
        atom = self.atoms.get(item)
        if others or atom is None or not isinstance(item.node, Column):
            return None
        for equation in self.data.fit.once(equations_of):
            for i in equation.groups_of_atom.get(atom, ()):
                group = equation.predictor.basis.layout.groups[i]
                if group.codings or group.monomial != ((atom, 1),):
                    return None
        return atom

    def varies_smoothly(self, name: str) -> bool:
        """Return whether a small change of a column moves any input in any row."""
        return any(tangent.any() for _, tangent in self._each_tangent(Column(name)))

    def _tangents(self, variable: Column | Apply) -> dict[Input, Array]:
        """Return the derivative of each input that may vary smoothly, or raise if one has none."""
        tangents = dict(self._each_tangent(variable))
        for item, tangent in tangents.items():
            if rough := np.count_nonzero(~np.isfinite(tangent)):
                raise DataError(
                    f"{item.label} has no derivative in {spell_node(variable)} at "
                    f"{count(rough, 'row')}: it jumps there, or is infinitely steep. Choose other "
                    "values with at=, or store it as a column and ask for the slope of that."
                )
        return tangents

    def _each_tangent(self, variable: Column | Apply) -> Iterator[tuple[Input, Array]]:
        differentiator = Differentiator(variable, self.data.chunk)
        for item in self.data.readers[variable.columns[0]]:
            if item.is_factor:
                continue
            with blaming(item.label):
                match differentiator.variation(item.node):
                    case Variation.SMOOTH:
                        tangent = differentiator.derivative(item.node, self.chunk)
                        if (is_unknown := np.isnan(tangent)).any():
                            found = self._by_differences(item, variable)
                            tangent = np.where(is_unknown, found, tangent)
                    case Variation.UNKNOWN:
                        tangent = self._by_differences(item, variable)
                    case _:
                        continue
            yield item, np.broadcast_to(tangent, self.chunk.size)

    def _by_differences(self, item: Input, variable: Column | Apply) -> Array:
        if not isinstance(variable, Column):
            raise DataError(f"its slope in {spell_node(variable)} cannot be told")
        name, chunk = variable.name, self.chunk
        column = chunk.columns[name]

        def at(x: Array) -> Array:
            moved = Chunk({**chunk.columns, name: _with_numbers(column, x)}, chunk.size)
            return as_float(read_input(item, self.data.fit.design, moved))

        x = as_float(column)
        spread = typical_change(as_float(self.data.chunk.columns[name]))
        return np.where(np.isnan(x), 0.0, verified_slopes(at, x, spread))

    def steps(self, name: str) -> list[Step]:
        """Return the steps through which a column enters the model."""
        data, rows = self.data, self.data.rows
        differentiator = Differentiator(Column(name), data.chunk)
        found: dict[Apply, Step] = {}
        # Factors come first, so that their labels name a step that a number shares with them.
        for item in sorted(data.readers[name], key=lambda item: not item.is_factor):
            if not isinstance(item.node, Apply):
                continue
            if item in data.inputs.factors:
                codes = rows.codes[data.inputs.factors.index(item)]
                value = Factor(codes, data.schema.levels[item], "category")
                found[item.node] = Step(item.label, item.node, _like_fitted(item, value, data))
            elif not item.node.rowwise and item in self.atoms:
                numbers = rows.atoms[self.atoms[item]]
                found[item.node] = Step(spell_node(item.node), item.node, numbers)
            elif not item.is_factor:
                for node in differentiator.steps(item.node):
                    found.setdefault(node, Step(spell_node(node), node, evaluate(node, data.chunk)))
        return list(found.values())


def _like_fitted(item: Input, value: Factor, data: FittedData) -> Factor:
    """Return a factor with its logical kind, if it had one, since arithmetic may use it too."""
    if item.node.rowwise:
        fitted = item.read(data.chunk)
        if fitted.kind == "logical":
            return as_factor(fitted)
    return value


def typical_change(x: Array) -> float:
    """Return the scale on which some numbers vary: their range, or else their size."""
    return float(np.nanmax(x) - np.nanmin(x) or abs(np.nanmax(x)) or 1.0)


def _with_numbers(column: Value, x: Array) -> Value:
    """Return numbers in the form of a column: as times, if it holds those."""
    if is_temporal(column):
        return column + pd.to_timedelta(x - as_float(column), "D")
    return x
