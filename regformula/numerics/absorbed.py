"""Absorbed factors: their cells, singletons, degrees of freedom and effects, as in fixest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.design import Design
from regformula.design.rows import InMemory, Rows
from regformula.errors import DataError, count
from regformula.formula.terms import term_label
from regformula.numerics.projection import project

# The share of a column that the projection's own error may leave behind.
_LEFT_OVER = 1e-8


@dataclass(frozen=True, eq=False)
class Cells:
    """The levels of one absorbed term, each a combination of its variables' codes.

    Attributes
    ----------
    parts : list of int
        Which absorbed variables it crosses.
    keys : list of pd.Index
        After each further variable, the combinations so far that occur.
    """

    label: str
    parts: list[int]
    levels: list[Array]
    keys: list[pd.Index]

    @classmethod
    def of(
        cls, label: str, parts: list[int], levels: list[Array], rows: Rows
    ) -> tuple[Cells, Array]:
        """Return the cells that occur in the rows, and each row's cell."""
        codes, keys = rows.absorbed[parts[0]].astype(np.intp, copy=False), []
        for part, known in zip(parts[1:], levels[1:], strict=True):
            codes, found = pd.factorize(codes * len(known) + rows.absorbed[part], sort=True)
            keys.append(pd.Index(found))
        return cls(label, parts, levels, keys), codes

    def __len__(self) -> int:
        return len(self.keys[-1] if self.keys else self.levels[0])

    def find(self, rows: Rows) -> Array:
        """Return the cell of each new row, or -1."""
        codes = rows.absorbed[self.parts[0]].astype(np.intp)
        for part, known, keys in zip(self.parts[1:], self.levels[1:], self.keys, strict=True):
            codes = keys.get_indexer(codes * len(known) + rows.absorbed[part])
        return codes

    def index(self) -> pd.Index:
        """Return the cells' labels."""
        codes, labels = np.arange(len(self)), []
        for known, keys in zip(self.levels[:0:-1], self.keys[::-1], strict=True):
            codes, last = np.divmod(keys.to_numpy()[codes], len(known))
            labels.append(known[last])
        labels.append(self.levels[0][codes])
        return pd.MultiIndex.from_arrays(labels[::-1]) if self.keys else pd.Index(labels[0])


@dataclass(frozen=True, eq=False)
class Absorbed:
    """The absorbed terms of a fit.

    Attributes
    ----------
    used : list of ndarray
        Which cells of each term have rows, once singletons are gone.
    components : list of tuple
        For the first term with each other one, which connected set each level is in.
    constant : int
        1 if the formula has an intercept, which the factors replace.
    size : float
        The norm of the response before the projection.
    """

    cells: list[Cells]
    used: list[Array]
    components: list[tuple[Array, Array]]
    constant: int
    size: float
    notes: tuple[str, ...]

    @cached
    def sizes(self) -> list[int]:
        """The number of levels of each term."""
        return [int(np.count_nonzero(used)) for used in self.used]

    @property
    def rank(self) -> int:
        """The degrees of freedom that they take. Like fixest, this counts one overlap for each."""
        return sum(self.sizes) - len(self.sizes) + 1

    def nested_rank(self, rows: Rows) -> int:
        """Return the degrees of freedom of the terms that lie within clusters."""
        nested = [
            size - 1
            for size, codes, cells in zip(self.sizes, rows.cells, self.cells, strict=True)
            if any(_is_nested(codes, len(cells), clusters) for clusters in rows.clusters)
        ]
        return sum(nested)

    def locate(self, rows: Rows) -> tuple[Rows, Array]:
        """Return new rows with their cells, and which of them the fit cannot place."""
        codes = [cells.find(rows) for cells in self.cells]
        lost = np.zeros(rows.size, dtype=bool)
        for found, used in zip(codes, self.used, strict=True):
            lost |= (found < 0) | ~used[found]
        for found, (first, other) in zip(codes[1:], self.components, strict=True):
            lost |= first[codes[0]] != other[found]
        return replace(rows, cells=codes), lost

    def effects(self, basis: Basis, coef: Array) -> dict[str, pd.Series]:
        """Return each term's effects. In each connected set, later terms have one level at 0."""
        shifted = basis.to_shifted(coef)
        values = [table[:, -1] - table[:, :-1] @ shifted for table in basis.effects]
        if self.constant:
            values[0] += basis.shift.to_raw(shifted)[0] + basis.shift.response
        for value, used, (first, other) in zip(
            values[1:], self.used[1:], self.components, strict=True
        ):
            base = np.zeros(max(first.max(), other.max()) + 1)
            base[other[used][::-1]] = value[used][::-1]
            value -= base[other]
            values[0] += base[first]
        return {
            cells.label: pd.Series(value, cells.index(), name=cells.label)[used]
            for cells, value, used in zip(self.cells, values, self.used, strict=True)
        }


def _components(rows: Rows, sizes: Sequence[int]) -> list[tuple[Array, Array]]:
    """Return, for the first term with each other one, which connected set each level is in."""
    from scipy.sparse.csgraph import connected_components

    cells = rows.cells if rows.positions is None else [c[rows.positions] for c in rows.cells]
    first, components = sizes[0], []
    for size, codes in zip(sizes[1:], cells[1:], strict=True):
        edges = np.ones(len(codes)), (cells[0], codes + first)
        graph = sparse.coo_array(edges, shape=(first + size,) * 2)
        labels = connected_components(graph, directed=False)[1]
        components.append((labels[:first], labels[first:]))
    return components


def _is_nested(codes: Array, size: int, clusters: Array) -> bool:
    owner = np.empty(size, dtype=clusters.dtype)
    owner[codes] = clusters
    return np.array_equal(owner[codes], clusters)


def absorb(design: Design) -> tuple[Design, Absorbed, Array]:
    """Return the design within the absorbed factors, and each column's level of error."""
    rows, schema, table = design.held("Absorbing factors"), design.schema, design.table
    assert isinstance(table, InMemory)
    labels = [item.label for item in schema.inputs.absorbed]
    found = []
    for term in schema.formula.absorbed:
        parts = [labels.index(variable.label) for variable in term]
        levels = [schema.levels[schema.inputs.absorbed[part]] for part in parts]
        found.append(Cells.of(term_label(term), parts, levels, rows))
    cells, sizes = [item for item, _ in found], [len(item) for item, _ in found]
    rows = replace(rows, cells=[codes for _, codes in found])
    # A singleton is fitted exactly by its own effect, so it may as well stay for the projection.
    effects, norms = project(design.with_rows(rows), sizes)
    kept, used = _without_singletons(rows, sizes)
    sized = [
        f"{item.label} ({count(u.sum(), 'level')})" for item, u in zip(cells, used, strict=True)
    ]
    notes = [f"Absorbed: {', '.join(sized)}."]
    if kept is not None:
        notes.append(f"Dropped {count(rows.size - len(kept), 'singleton row')}, alone in a level.")
        rows = rows.select(kept)
    tally = replace(table.tally, rows=rows.size, observations=InMemory.of(rows).tally.observations)
    places = table.chosen if table.rows.positions is None else table.places
    constant = int(design.layout.has_intercept)
    basis = replace(design.basis, kept=design.basis.kept[constant:], effects=effects)
    within = Design(InMemory(rows, tally, table.labels, places), basis, design.origin)
    absorbed = Absorbed(
        cells, used, _components(rows, sizes), constant, float(norms[-1]), tuple(notes)
    )
    return within, absorbed, _LEFT_OVER * norms[:-1] + basis.shift.noise(norms[:-1])


def _without_singletons(rows: Rows, sizes: Sequence[int]) -> tuple[Array | None, list[Array]]:
    """Drop rows that are alone in a level, again and again, since each drop may make another."""

    def by_level(values: Array | None) -> list[Array]:
        return [np.bincount(c, values, size) for c, size in zip(rows.cells, sizes, strict=True)]

    counts, alive = by_level(None), np.ones(rows.size, dtype=bool)
    lone = [np.flatnonzero(total == 1) for total in counts]
    if not any(map(len, lone)):
        return None, [total > 0 for total in counts]
    # With one row left in a level, the sum of its rows' numbers is that row's number. So each
    # round costs only what it drops, even where a long chain unravels row by row.
    owners = by_level(np.arange(rows.size, dtype=float))
    while any(map(len, lone)):
        parts = zip(owners, counts, lone, strict=True)
        drop = np.unique(np.concatenate([o[at[n[at] == 1]] for o, n, at in parts])).astype(np.intp)
        if rows.frequencies is not None:
            drop = drop[rows.frequencies[drop] == 1]
        alive[drop] = False
        lone = [codes[drop] for codes in rows.cells]
        for owner, total, at in zip(owners, counts, lone, strict=True):
            np.subtract.at(total, at, 1)
            np.subtract.at(owner, at, drop)
    if not alive.any():
        raise DataError(
            "Every row is alone in a level of an absorbed factor, so nothing is left to fit. "
            "Absorb coarser factors."
        )
    return None if alive.all() else np.flatnonzero(alive), [total > 0 for total in counts]
