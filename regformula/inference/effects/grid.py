"""The columns of the fitted data that a prediction varies with, and copies set to new values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.rubin import fits_of_sets
from regformula.data.codes import is_nested
from regformula.data.frame import Frame
from regformula.data.source import Chunk, check_has
from regformula.data.values import (
    Array,
    Factor,
    Value,
    as_factor,
    as_float,
    from_pandas,
    is_missing,
    is_temporal,
    label_array,
    take,
)
from regformula.design.binding import Numeric
from regformula.design.inputs import Input, Inputs, columns_read_by
from regformula.design.rows import Rows, offset_name
from regformula.design.schema import Schema
from regformula.errors import DataError, FormulaError, closest, listing
from regformula.expressions.derivatives import is_two_valued
from regformula.expressions.levels import SeenLevels, groups_of, recode
from regformula.expressions.nodes import Column, blaming
from regformula.formula.terms import Term
from regformula.inference.effects.averaging import Shares
from regformula.inference.effects.dropped_rows import with_dropped_rows

# Two columns of weights are the same if they agree to this share, which single precision allows.
_SAME = 1e-6


@dataclass(frozen=True, eq=False)
class FittedData:
    """The data's own columns in the fitted rows. ``need`` names their purpose in error messages."""

    fit: Fit
    need: str

    @property
    def schema(self) -> Schema:
        """The fit's schema."""
        return self.fit.schema

    @cached
    def rows(self) -> Rows:
        """The fitted rows."""
        return self.fit.design.held(self.need)

    @cached
    def parts(self) -> list[str]:
        """The further parts of the formula that the linear predictors read."""
        named = (predictor.part for predictor in self.fit.working.predictors)
        return [part for part in dict.fromkeys(named) if part]

    @cached
    def terms(self) -> list[Term]:
        """The terms of the formula and of those parts."""
        formulas = [self.schema.formula, *(self.schema.parts[part] for part in self.parts)]
        return [term for formula in formulas for term in formula.terms]

    @cached
    def inputs(self) -> Inputs:
        """What a prediction reads."""
        return self.schema.inputs.for_prediction(self.parts)

    @cached
    def readers(self) -> dict[str, list[Input]]:
        """For each column that a prediction needs, the inputs that read it."""
        found: dict[str, list[Input]] = {}
        for item in self.inputs.all:
            for name in item.node.columns:
                found.setdefault(name, []).append(item)
        return found

    @cached
    def chunk(self) -> Chunk:
        """The columns that a prediction needs."""
        return Chunk({name: self.column(name) for name in self.readers}, self.rows.size)

    @cached
    def names(self) -> list[str]:
        """The columns that the terms use, in the order of the formula.

        A part that has only an offset is an input of a nonlinear predictor, and counts as a term.
        """
        labels = dict.fromkeys(variable.label for term in self.terms for variable in term)
        names = [name for label in labels for name in self.columns_of(label)]
        for part in self.parts:
            if not self.schema.parts[part].terms:
                names += self.inputs.numbers[offset_name(part)].node.columns
        return list(dict.fromkeys(names))

    @cached
    def stratifying(self) -> set[str]:
        """The columns whose own effects the model allows for, but does not estimate."""
        labels = {variable.label for term in self.schema.formula.spanned for variable in term}
        return {name for k in labels & set(self.schema.variables) for name in self.columns_of(k)}

    @cached
    def _origin(self) -> tuple[Frame, Array]:
        """The data, and where in it the fitted rows are."""
        source, table = self.fit.design.in_memory(self.need)
        return source, table.places

    def column(self, name: str) -> Value:
        """Return any column of the data."""
        source = self._origin[0]
        check_has(source, name)
        return self._fitted(source.read(name))

    def _fitted(self, value: Value) -> Value:
        places = self._origin[1]
        return value if len(places) == len(value) else take(value, places)

    def columns_of(self, label: str) -> list[str]:
        """Return the columns that one of the formula's variables reads."""
        inputs, bound = self.schema.inputs, self.schema.variables[label]
        if isinstance(bound, int):
            return list(inputs.factors[bound].node.columns)
        items = bound.inputs(inputs.atoms, inputs.factors)
        return columns_read_by(items)

    def find(self, name: str) -> str:
        """Return the column that a name means: itself, ``g`` for ``C(g)``, or a lag's column."""
        if name in self.readers:
            return name
        bound = self.schema.variables.get(name)
        if isinstance(bound, int) and len(columns := self.columns_of(name)) == 1:
            return columns[0]
        if isinstance(bound, Numeric):
            match bound.inputs(self.inputs.atoms, self.inputs.factors), bound.monomials:
                case [Input(node=Column(name=column))], [((_, 1),)]:
                    return column
        raise FormulaError(f"The model's terms use no column {name!r}. {closest(name, self.names)}")

    def _factor_of(self, name: str) -> Input | None:
        """Return the first factor that is computed from this column alone."""
        factors = (item for item in self.readers[name] if item.is_factor)
        return next((item for item in factors if item.node.columns == (name,)), None)

    def is_factor(self, name: str) -> bool:
        """Return whether a column is labels, or numbers that the model uses as labels."""
        if isinstance(self.chunk.columns[name], Factor):
            return True
        item = self._factor_of(name)
        return item is not None and len(self._distinct(name)) == len(self.schema.levels[item])

    def is_absorbed(self, value: Value) -> bool:
        """Return whether a column is constant within the levels of an absorbed term."""
        values = value.codes if isinstance(value, Factor) else as_float(value)
        slopes = self.rows.multipliers
        factors = (cells for i, cells in enumerate(self.rows.cells) if i not in slopes)
        return any(is_nested(cells, values) for cells in factors)

    def has_two_values(self, name: str) -> bool:
        """Return whether a column of numbers has exactly two distinct values."""
        return is_two_valued(as_float(self.chunk.columns[name]))

    def _distinct(self, name: str) -> Array:
        return SeenLevels.of(as_factor(self.chunk.columns[name])).in_order()

    def levels(self, name: str, reference_first: bool = False) -> list[Any]:
        """Return a column's distinct values, in the order of the model's factor if it has one."""
        levels, item = self._distinct(name), self._factor_of(name)
        if item is None or not item.node.rowwise:
            return list(levels.tolist())
        probe = Chunk({name: self.filled(name, levels.tolist())}, len(levels))
        order = recode(item.read(probe), self.schema.levels[item]).astype(int)
        if reference_first:
            order = self._columns_of_levels(item)[order]
        return list(levels[np.argsort(order, kind="stable")].tolist())

    def _columns_of_levels(self, item: Input) -> Array:
        """Return for each level of a factor its column, or -1 for the reference if it has one."""
        factors = self.schema.inputs.factors
        for predictor in self.fit.working.predictors:
            for group in predictor.basis.layout.groups:
                for factor, coding in group.codings:
                    lookup = coding.column_of
                    if factors[factor] is item and lookup is not None and lookup.min() < 0:
                        return lookup
        return np.arange(len(self.schema.levels[item]))

    @cached
    def counts(self) -> Array:
        """How many observations each row stands for, as the fit counts them."""
        counts = self.schema.counts(self.rows)
        return np.ones(self.rows.size) if counts is None else counts

    def shares(
        self, by: Sequence[str], weights: str | ArrayLike | None
    ) -> tuple[Shares, list[dict[str, Any]]]:
        """Return each row's share in the average of its group, and the groups' values of ``by``."""
        counts = self.counts if weights is None else self._counts_with(self._weights(weights))
        if not by:
            return Shares(counts / counts.sum()), [{}]
        factors = [as_factor(self.column(name)) for name in by]
        for name, factor in zip(by, factors, strict=True):
            if (factor.codes < 0).any():
                raise DataError(f"by={name!r} is missing in some fitted rows. Fill those first.")
        codes, labels = groups_of(factors)
        groups = [dict(zip(by, group, strict=True)) for group in zip(*labels, strict=True)]
        totals = np.bincount(codes, counts)
        if not totals.all():
            raise DataError(f"The weights are all zero where {groups[totals.argmin()]}.")
        return Shares(counts / totals[codes], codes, len(groups)), groups

    def _counts_with(self, weights: Array) -> Array:
        """Return the counts times further weights, unless the fit counts those already."""
        rows = self.rows
        counted = [self.counts, rows.frequencies, rows.trials, rows.sampling_weights]
        if self.schema.inputs.weights_are_counts and rows.repeats is not None:
            counted.append(self.counts / rows.repeats)
        for own in counted:
            if own is not None and np.allclose(weights / weights.sum(), own / own.sum(), _SAME, 0):
                return self.counts
        return np.asarray(self.counts * weights)

    def _weights(self, weights: Any) -> Array:
        if isinstance(weights, str):
            value = self.column(weights)
        else:
            value = self._fitted(self._origin[0].attach("weights=", weights).read("weights="))
        with blaming("weights="):
            values = as_float(value)
        if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
            raise DataError("The weights must be zero or more in every fitted row, and not all 0.")
        return values

    def mean(self, name: str) -> Any:
        """Return a numeric or temporal column's mean over the observations."""
        value = self.chunk.columns[name]
        known, x = ~is_missing(value), as_float(value)
        mean = float(np.average(x[known], weights=self.counts[known]))
        if is_temporal(value):
            return value.mean() + pd.Timedelta(days=mean - x[known].mean()).round("s")
        return mean

    def filled(self, name: str, values: list[Any]) -> Value:
        """Return some values as a column of the same type as the named one."""
        like = self.chunk.columns[name]
        if isinstance(like, Factor):
            given = Factor(np.arange(len(values)), label_array(values), "plain")
            if ((codes := recode(given, like.levels)) < 0).any():
                known = listing(self._distinct(name).tolist(), 12)
                raise DataError(
                    f"{name} has no level {values[codes.argmin()]!r}. Choose from {known}."
                )
            return replace(like, codes=codes)
        if all(type(value) in (int, float) for value in values) and not is_temporal(like):
            return np.array(values)
        with blaming(name):
            return from_pandas(pd.Series(values, dtype=like.dtype if is_temporal(like) else None))

    def everywhere(self, name: str, value: Any) -> Value:
        """Return a column that has one value in every fitted row."""
        return take(self.filled(name, [value]), np.zeros(self.rows.size, dtype=np.intp))

    def crossing(self, values: Mapping[str, list[Any]]) -> Chunk:
        """Return one row for each combination of values, the last column varying fastest."""
        size = math.prod(map(len, values.values()))
        columns, rest = {}, np.arange(size)
        for name, options in reversed(list(values.items())):
            rest, places = np.divmod(rest, len(options))
            columns[name] = take(self.filled(name, options), places)
        return Chunk({name: columns[name] for name in values}, size)

    def options(self, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
        """Return ``at=`` as a list of values for each column."""
        if at is not None and not isinstance(at, Mapping):
            raise DataError('at= takes a dict, as in at={"age": [30, 40]}.')
        options = {}
        for name, values in (at or {}).items():
            listed = list(values) if pd.api.types.is_list_like(values) else [values]
            if not listed:
                raise DataError(f"at= gives no value for {name}.")
            options[self.find(name)] = listed
        return options


def data_of_sets(fit: Fit, predictor: Predictor, need: str) -> list[FittedData]:
    """Return the rows to average a prediction over: those of the fit, or of each imputed set."""
    return [FittedData(with_dropped_rows(own, predictor), need) for own in fits_of_sets(fit)]


def combinations(values: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield each combination of values, the last column varying fastest."""
    for chosen in itertools.product(*values.values()):
        yield dict(zip(values, chosen, strict=True))


def as_list(names: str | Iterable[str] | None) -> list[str]:
    """Return None, one name or several as a list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)
