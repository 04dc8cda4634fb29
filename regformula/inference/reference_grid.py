"""The reference grid of adjusted means, as emmeans defines it (Searle, Speed and Milliken 1980).

Every level of a factor counts equally, as do both values of a covariate that has just two. Other
covariates are at their means. A factor that is nested in others takes only the levels that occur
with theirs, and those count equally within each.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.source import Chunk
from regformula.data.values import Array, as_factor, is_temporal, label_array, take
from regformula.errors import DataError
from regformula.expressions.levels import recode
from regformula.inference.block_sums import Shares
from regformula.inference.grid import FittedData, determines

_MOST_CELLS = 1_000_000


def reference_values(data: FittedData, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    """Return the values of each column in the reference grid."""
    given, in_terms = data.options(at), set(data.names)

    def values(name: str) -> list[Any]:
        if data.is_factor(name):
            return data.levels(name)
        is_number = name in in_terms and not is_temporal(data.chunk.columns[name])
        return data.levels(name) if is_number and data.has_two_values(name) else [data.mean(name)]

    return {name: given[name] if name in given else values(name) for name in data.readers}


@dataclass(frozen=True)
class _Cells:
    """Cells of the grid: for each column the position of its value, and each cell's weight."""

    places: dict[str, Array]
    weights: Array

    def repeated(self, cells: Array, name: str, places: Array, shares: Array | float) -> _Cells:
        """Return the given cells, which may repeat, with one more column."""
        kept = {key: column[cells] for key, column in self.places.items()}
        return _Cells(kept | {name: places}, self.weights[cells] * shares)


@dataclass(frozen=True, eq=False)
class ReferenceGrid:
    """The grid with these ``values``, for a mean at each combination of the ``named`` columns."""

    data: FittedData
    values: Mapping[str, list[Any]]
    named: Sequence[str]

    def build(self, is_additive: bool) -> tuple[Chunk, Shares, list[dict[str, Any]]]:
        """Return the grid's rows, their shares in the means, and each mean's named values.

        If the prediction ``is_additive`` in the terms, columns that share no term are varied one
        set at a time: the mean is f₀ + Σ (fₛ − f₀), with fₛ the average over set s alone. Twenty
        factors of three levels then need 61 rows, not 3²⁰.
        """
        in_nests = {name for child, found in self._parents.items() for name in (child, *found)}
        always = [*self.named, *(name for name in self.values if name in in_nests)]
        others = [k for k, options in self.values.items() if len(options) > 1 and k not in always]
        base = self._extended(_Cells({}, np.ones(1)), list(dict.fromkeys(always)))
        sets = self._linked(others) if is_additive else [others]
        pieces = [self._extended(base, names) for names in sets]
        if len(sets) != 1:
            pieces.append(_Cells(base.places, base.weights * (1 - len(sets))))
        if sum(len(piece.weights) for piece in pieces) > _MOST_CELLS:
            raise _too_large()

        def places(name: str) -> Array:
            each = [p.places.get(name, np.zeros(len(p.weights), dtype=np.intp)) for p in pieces]
            return np.concatenate(each)

        weights = np.concatenate([piece.weights for piece in pieces])
        columns = {k: take(self.data.filled(k, v), places(k)) for k, v in self.values.items()}
        keys = np.array([places(name) for name in self.named]).reshape(-1, len(weights))
        distinct, codes = np.unique(keys.T, axis=0, return_inverse=True)
        codes = codes.ravel()
        shares = Shares(weights / np.bincount(codes, weights)[codes], codes, len(distinct))
        settings = [
            {name: self.values[name][place] for name, place in zip(self.named, key, strict=True)}
            for key in distinct.tolist()
        ]
        return Chunk(columns, len(weights)), shares, settings

    def _extended(self, cells: _Cells, names: list[str]) -> _Cells:
        """Return each cell once for every value that some more columns can take in it."""
        for name in sorted(names, key=lambda name: len(self._parents.get(name, ()))):
            if name in self._parents:
                which, places = self._nested_places(cells, name)
            else:
                size = len(self.values[name])
                if len(cells.weights) * size > _MOST_CELLS:
                    raise _too_large()
                which, places = np.divmod(np.arange(len(cells.weights) * size), size)
            shares = 1.0 if name in self.named else 1 / np.bincount(which)[which]
            cells = cells.repeated(which, name, places, shares)
        return cells

    def _nested_places(self, cells: _Cells, name: str) -> tuple[Array, Array]:
        """Return each pair of a cell and a level of a nested factor that occurs with it."""
        parents = [parent for parent in self._parents[name] if parent in cells.places]
        seen = np.array([self._places_in_data(key) for key in (*parents, name)]).T
        occurring = pd.DataFrame(seen[(seen >= 0).all(axis=1)]).drop_duplicates()
        wanted = pd.DataFrame({i: cells.places[parent] for i, parent in enumerate(parents)})
        pairs = wanted.assign(cell=np.arange(len(wanted))).merge(occurring, on=list(wanted))
        if pairs.empty:
            raise DataError(f"{name} is nested in {parents[0]}, and at= asks for no pair of them.")
        return pairs["cell"].to_numpy(), pairs[len(parents)].to_numpy()

    def _places_in_data(self, name: str) -> Array:
        """Return each fitted row's position among a factor's values in the grid, or -1."""
        return recode(as_factor(self.data.chunk.columns[name]), label_array(self.values[name]))

    @cached
    def _columns_of_terms(self) -> list[set[str]]:
        data = self.data
        return [{k for v in term for k in data.columns_of(v.label)} for term in data.terms]

    @cached
    def _parents(self) -> dict[str, list[str]]:
        """For each nested factor, the factors that it is nested in.

        As in emmeans, b is nested in a if no term has b without a, or if in the data each level
        of b goes with one level of a. It must not hold the other way round too.
        """
        data = self.data
        factors = [name for name in data.names if data.is_factor(name)]
        terms_of = {
            name: {i for i, used in enumerate(self._columns_of_terms) if name in used}
            for name in factors
        }
        codes = {name: as_factor(data.chunk.columns[name]).codes for name in factors}
        is_aliased = any(predictor.null for predictor in data.fit.working.predictors)

        def is_within(b: str, a: str) -> bool:
            # Data that are nested under crossed terms always leave aliased columns.
            return terms_of[b] <= terms_of[a] or (is_aliased and determines(codes[b], codes[a]))

        parents: dict[str, list[str]] = {}
        for b, a in itertools.permutations(factors, 2):
            if is_within(b, a) and not is_within(a, b):
                parents.setdefault(b, []).append(a)
        return parents

    def _linked(self, names: list[str]) -> list[list[str]]:
        """Split columns into the smallest sets such that no term or offset uses two sets."""
        inputs = self.data.inputs
        offsets = [set(item.node.columns) for item in (*inputs.offsets, *inputs.numbers.values())]
        sets = [{name} for name in names]
        for used in (*self._columns_of_terms, *offsets):
            if len(used) > 1 and (touched := [group for group in sets if group & used]):
                sets = [group for group in sets if not group & used] + [set.union(*touched)]
        return [sorted(group) for group in sets]


def _too_large() -> DataError:
    return DataError(
        f"The reference grid has more than {_MOST_CELLS:,} cells. Fix some factors with at=, "
        'or average with over="rows".'
    )
