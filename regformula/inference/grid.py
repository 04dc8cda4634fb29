"""The columns of the fitted data that a model varies with, and copies set to chosen values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.frame import Frame
from regformula.data.source import Chunk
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
from regformula.design.design import Design
from regformula.design.inputs import Input
from regformula.design.rows import InMemory
from regformula.errors import DataError, FormulaError, closest
from regformula.expressions.levels import SeenLevels, recode
from regformula.expressions.nodes import blaming


@dataclass(frozen=True, eq=False)
class Predictors:
    """The data's own columns in the fitted rows."""

    design: Design
    need: str

    @cached
    def _places(self) -> Array:
        self.design.held(self.need)
        assert isinstance(self.design.table, InMemory)
        return self.design.table.places

    @cached
    def _source(self) -> Frame:
        self.design.held(self.need)
        assert self.design.origin is not None and isinstance(self.design.origin.source, Frame)
        return self.design.origin.source

    @cached
    def chunk(self) -> Chunk:
        """The columns that a prediction needs."""
        names = self.design.schema.inputs.for_prediction().columns
        return Chunk({name: self.column(name) for name in names}, len(self._places))

    def column(self, name: str) -> Value:
        """Return any column of the data."""
        if name not in self._source:
            raise DataError(f"The data has no column {name!r}. {closest(name, self._source.names)}")
        value = self._source.read(name)
        return value if len(self._places) == len(value) else take(value, self._places)

    @cached
    def names(self) -> list[str]:
        """The columns that the terms use, in the order of the formula."""
        terms = self.design.schema.formula.terms
        labels = (variable.label for term in terms for variable in term)
        return list(dict.fromkeys(name for label in labels for name in self.columns_of(label)))

    def columns_of(self, label: str) -> list[str]:
        """Return the columns that one of the formula's variables reads."""
        inputs, bound = self.design.schema.inputs, self.design.schema.variables[label]
        if isinstance(bound, int):
            return list(inputs.factors[bound].node.columns)
        atoms = (inputs.atoms[atom] for monomial in bound.monomials for atom, _ in monomial)
        return list(dict.fromkeys(name for item in atoms for name in item.node.columns))

    def find(self, name: str) -> str:
        """Return the column that a name means: itself, or ``g`` for ``C(g)``."""
        if name in self.design.schema.inputs.for_prediction().columns:
            return name
        bound = self.design.schema.variables.get(name)
        if isinstance(bound, int) and len(columns := self.columns_of(name)) == 1:
            return columns[0]
        raise FormulaError(f"The model's terms use no column {name!r}. {closest(name, self.names)}")

    def _factor_of(self, name: str) -> Input | None:
        return next(
            (i for i in self.design.schema.inputs.factors if i.node.columns == (name,)), None
        )

    def is_factor(self, name: str) -> bool:
        """Return whether a column is labels, or numbers that the model uses as labels."""
        if isinstance(self.chunk.columns[name], Factor):
            return True
        item = self._factor_of(name)
        return item is not None and len(self._distinct(name)) == len(
            self.design.schema.levels[item]
        )

    def _distinct(self, name: str) -> Array:
        return SeenLevels.of(as_factor(self.chunk.columns[name])).in_order()

    def levels(self, name: str, reference_first: bool = False) -> list[Any]:
        """Return a column's distinct values, in the order of the model's factor if it has one."""
        levels, item = self._distinct(name), self._factor_of(name)
        if item is None or not item.node.rowwise:
            return list(levels.tolist())
        probe = Chunk({name: self.filled(name, levels.tolist())}, len(levels))
        order = recode(item.read(probe), self.design.schema.levels[item]).astype(int)
        if reference_first:
            factor = self.design.schema.inputs.factors.index(item)
            codings = (c for g in self.design.layout.groups for f, c in g.codings if f == factor)
            lookups = [
                c.column_of for c in codings if c.column_of is not None and c.column_of.min() < 0
            ]
            order = lookups[0][order] if lookups else order
        return list(levels[np.argsort(order, kind="stable")].tolist())

    def mean(self, name: str) -> Any:
        """Return a numeric or temporal column's mean."""
        value = self.chunk.columns[name]
        if is_temporal(value):
            return value.mean()
        known, frequencies = ~is_missing(value), self.design.held("").frequencies
        weights = None if frequencies is None else frequencies[known]
        return float(np.average(as_float(value)[known], weights=weights))

    def filled(self, name: str, values: list[Any]) -> Value:
        """Return values in the form that a column has."""
        like = self.chunk.columns[name]
        if isinstance(like, Factor):
            given = Factor(np.arange(len(values)), label_array(values), "plain")
            if ((codes := recode(given, like.levels)) < 0).any():
                known = self._distinct(name).tolist()
                raise DataError(
                    f"{name} has no level {values[codes.argmin()]!r}. Choose from {known[:12]}."
                )
            return replace(like, codes=codes)
        with blaming(name):
            return from_pandas(pd.Series(values, dtype=like.dtype if is_temporal(like) else None))

    def setting(self, values: Mapping[str, Any]) -> Chunk:
        """Return the fitted rows with some columns set to one value each."""
        everywhere = np.zeros(self.chunk.size, dtype=np.intp)
        changed = {
            name: take(self.filled(name, [value]), everywhere) for name, value in values.items()
        }
        return Chunk({**self.chunk.columns, **changed}, self.chunk.size)

    def crossing(self, values: Mapping[str, list[Any]]) -> Chunk:
        """Return one row for each combination of values, the last column varying fastest."""
        sizes = [len(options) for options in values.values()]
        places = np.indices(sizes).reshape(len(sizes), -1) if sizes else np.zeros((0, 1), dtype=int)
        columns = {
            k: take(self.filled(k, v), at)
            for (k, v), at in zip(values.items(), places, strict=True)
        }
        return Chunk(columns, places.shape[1])

    def options(self, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
        """Return ``at=`` as a list of values for each column."""
        if at is not None and not isinstance(at, Mapping):
            raise DataError('at= takes a dict, as in at={"age": [30, 40]}.')
        listed = pd.api.types.is_list_like
        return {self.find(k): list(v) if listed(v) else [v] for k, v in (at or {}).items()}


def combinations(values: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield each combination of values, the last column varying fastest."""
    for chosen in itertools.product(*values.values()):
        yield dict(zip(values, chosen, strict=True))


def as_list(names: Any) -> list[str]:
    """Return None, one name or several as a list."""
    return [] if names is None else [names] if isinstance(names, str) else list(names)
