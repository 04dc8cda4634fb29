"""Absorbed factors: their levels, the degrees of freedom that they take, and their effects.

`absorb` numbers each term's levels, drops the rows that a level fits perfectly, and projects the
factors out of the columns (see `projection`). The estimate keeps an `Absorbed`, with no rows.

The dropped rows say nothing about the other coefficients, but would count as rows and as clusters
(Correia 2015, "Singletons, cluster-robust standard errors and fixed effects: a bad mix"). There are
two kinds, as in fixest. A *singleton* is alone in its level. A *saturated* level has all its
responses at one end of their range, such as counts that are all 0, so that its effect is infinite.
Each drop may cause another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.design import Design
from regformula.design.inputs import Crossing
from regformula.design.rows import InMemory, Rows
from regformula.design.schema import Schema
from regformula.errors import DataError, SeparationError, count
from regformula.formula.terms import Term, term_label
from regformula.numerics.absorbed.projection import TOLERANCE, Dummies, Projection, within
from regformula.numerics.absorbed.rank import connected_sets, rank_of

# Effects of about 1 that cancel in every fitted row add up to less than this in a row that the
# fit can place. The solver's error is far smaller.
_CANCELS = 1e-6


def absorb(
    design: Design, ends: Sequence[float] = (), leave_out: Array | None = None
) -> Absorption:
    """Absorb the factors that a design's formula names.

    A level is dropped if its responses all equal one of ``ends``. So are the rows in ``leave_out``.
    """
    rows, schema = design.held("Absorbing factors"), design.schema
    found = [Cells.of(term, schema, rows) for term in schema.formula.absorbed]
    cells, sizes = [item for item, _ in found], [len(item) for item, _ in found]
    rows = replace(rows, cells=[codes for _, codes in found])
    wanted = np.ones(rows.size, dtype=bool) if leave_out is None else ~leave_out
    dummies = Dummies(rows.cells, sizes)
    pruning = _prune(rows, dummies, ends, wanted)
    if not pruning.kept.any():
        raise _nothing_left(schema.response, is_separated=pruning.singletons < rows.size)
    design = _with_rows(design, rows)
    if pruning.saturated or leave_out is not None:
        design = _with_kept(design, pruning.kept)
        rows = design.held("Absorbing factors")
        dummies = Dummies(rows.cells, sizes)
        projection = within(_with_rows(design, rows), dummies)
    else:
        # A singleton is fitted exactly, so it may stay for the projection, which spares a copy.
        projection = within(design, dummies)
        if pruning.singletons:
            projection = replace(projection, design=_with_kept(projection.design, pruning.kept))
            dummies = Dummies([codes[pruning.kept] for codes in rows.cells], sizes)
    components, rank, redundancy = _overlaps(dummies, pruning.used)
    constant, notes = int(design.layout.has_intercept), _notes(cells, pruning, schema.response)
    absorbed = Absorbed(cells, pruning.used, components, redundancy, rank, constant, notes)
    return Absorption(**vars(projection), absorbed=absorbed, dummies=dummies)


@dataclass(frozen=True, eq=False)
class Absorption(Projection):
    """The projection of the rows that are kept, with the factors and those rows' dummies."""

    absorbed: Absorbed
    dummies: Dummies

    def error_in_residuals(self, shifted: Array) -> float:
        """Return the norm that the projection leaves in a perfect fit with these coefficients."""
        return float(self.errors @ np.append(np.abs(shifted), 1))


@dataclass(frozen=True, eq=False)
class Absorbed:
    """The absorbed terms of a fit.

    Attributes
    ----------
    used : list of ndarray
        Which cells of each term have fitted rows.
    components : list of tuple
        For the first term with each other one, which connected set each level is in.
    redundancy : list of ndarray
        If the terms overlap in ways that ``components`` does not show: arbitrary effects that add
        up to zero in every fitted row. The fit cannot place a row in which they do not.
    rank : int
        The degrees of freedom that the terms take: the rank of their dummies.
    constant : int
        1 if the formula has an intercept, which the factors replace.
    """

    cells: list[Cells]
    used: list[Array]
    components: list[tuple[Array, Array]]
    redundancy: list[Array]
    rank: int
    constant: int
    notes: tuple[str, ...]

    @cached
    def sizes(self) -> list[int]:
        """The number of levels of each term."""
        return [int(np.count_nonzero(used)) for used in self.used]

    def nested_rank(self, rows: Rows) -> int:
        """Return the degrees of freedom, beyond a constant, of the terms that lie within clusters.

        ``rows`` are the fitted ones. As in fixest, a clustered covariance does not count these.
        """
        nested = [
            (codes, len(cells))
            for codes, cells in zip(rows.cells, self.cells, strict=True)
            if any(is_nested(codes, clusters) for clusters in rows.clusters)
        ]
        if len(nested) == len(self.cells):
            return self.rank - 1
        return rank_of(*zip(*nested, strict=True)) - 1 if nested else 0

    def locate(self, rows: Rows) -> tuple[Rows, Array]:
        """Return new rows with their cells, and which of them the fit cannot place."""
        codes = [cells.find(rows) for cells in self.cells]
        lost = np.zeros(rows.size, dtype=bool)
        for found, used in zip(codes, self.used, strict=True):
            lost |= (found < 0) | ~used[found]
        for found, (first, other) in zip(codes[1:], self.components, strict=True):
            lost |= first[codes[0]] != other[found]
        if self.redundancy:
            dummies = Dummies(codes, [len(cells) for cells in self.cells])
            lost |= np.abs(dummies.dot(self.redundancy)) > _CANCELS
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
            # Assigned in reverse, each set ends up with the effect of its first level.
            base = np.zeros(max(first.max(), other.max()) + 1)
            base[other[used][::-1]] = value[used][::-1]
            value -= base[other]
            values[0] += base[first]
        return {
            cells.label: pd.Series(value, cells.index(), name=cells.label)[used]
            for cells, value, used in zip(self.cells, values, self.used, strict=True)
        }


@dataclass(frozen=True, eq=False)
class Cells:
    """The levels of one absorbed term, each a combination of its variables' codes.

    Attributes
    ----------
    parts : list of int
        Which absorbed variables it crosses.
    keys : pd.Index, optional
        If those are several, the `Crossing`'s keys of the combinations that occur.
    """

    label: str
    parts: list[int]
    crossing: Crossing
    keys: pd.Index | None

    @classmethod
    def of(cls, term: Term, schema: Schema, rows: Rows) -> tuple[Cells, Array]:
        """Return a term's cells that occur in the rows, and each row's cell."""
        inputs, names = schema.inputs.absorbed, [variable.label for variable in term]
        parts = [[item.label for item in inputs].index(name) for name in names]
        crossing = Crossing(names, [schema.levels[inputs[part]] for part in parts])
        if len(parts) == 1:
            codes = rows.absorbed[parts[0]].astype(np.intp, copy=False)
            return cls(term_label(term), parts, crossing, None), codes
        keys = crossing.keys_of_codes([rows.absorbed[part] for part in parts])
        codes, found = pd.factorize(keys, sort=True)
        return cls(term_label(term), parts, crossing, pd.Index(found)), codes

    def __len__(self) -> int:
        return len(self.crossing.levels[0] if self.keys is None else self.keys)

    def find(self, rows: Rows) -> Array:
        """Return the cell of each new row, or -1."""
        codes = [rows.absorbed[part] for part in self.parts]
        if self.keys is None:
            return codes[0].astype(np.intp)
        return np.asarray(self.keys.get_indexer(self.crossing.keys_of_codes(codes)))

    def index(self) -> pd.Index:
        """Return the cells' labels."""
        if self.keys is None:
            return pd.Index(self.crossing.levels[0])
        return self.crossing.labels(self.keys.to_numpy())


def is_nested(inner: Array, outer: Array) -> bool:
    """Return whether rows that share an ``inner`` code always share an ``outer`` one."""
    owner = np.empty(int(inner.max()) + 1, dtype=outer.dtype)
    owner[inner] = outer
    return np.array_equal(owner[inner], outer)


@dataclass(frozen=True, eq=False)
class _Pruning:
    """The rows that are kept, each factor's levels that have some, and how many rows went."""

    kept: Array
    used: list[Array]
    singletons: int
    saturated: int
    saturated_levels: int


def _prune(rows: Rows, dummies: Dummies, ends: Sequence[float], kept: Array) -> _Pruning:
    """Drop what must go of the ``kept`` rows. ``ends`` are the responses that need η = ±∞."""
    kept = kept.copy()
    singletons = saturated = saturated_levels = 0
    insides = [rows.response != end for end in ends if not np.isnan(end)]
    while True:
        counts = dummies.totals(None if kept.all() else kept)
        singletons += _drop_singletons(rows, dummies, counts, kept)
        is_saturated = np.zeros(rows.size, dtype=bool)
        for inside in insides:
            totals = dummies.totals(inside & kept)
            for codes, size, total in zip(rows.cells, counts, totals, strict=True):
                if (levels := (size > 0) & (total == 0)).any():
                    is_saturated |= levels.take(codes) & kept
                    saturated_levels += int(np.count_nonzero(levels))
        if not is_saturated.any():
            used = [count > 0 for count in counts]
            return _Pruning(kept, used, singletons, saturated, saturated_levels)
        saturated += int(np.count_nonzero(is_saturated))
        kept &= ~is_saturated


def _drop_singletons(rows: Rows, dummies: Dummies, counts: list[Array], kept: Array) -> int:
    """Take singletons out of ``kept`` and of the levels' ``counts``, and return how many went."""
    lone = [np.flatnonzero(count == 1) for count in counts]
    if not any(map(len, lone)):
        return 0
    # With one row left in a level, the sum of its rows' numbers is that row's number. So each
    # round costs only what it drops, even where a long chain unravels row by row.
    numbers = np.where(kept, np.arange(rows.size, dtype=float), 0.0)
    owners, dropped = dummies.totals(numbers), 0
    while any(map(len, lone)):
        found = []
        for owner, size, levels in zip(owners, counts, lone, strict=True):
            found.append(owner[levels[size[levels] == 1]])
        drop = np.unique(np.concatenate(found)).astype(np.intp)
        if rows.frequencies is not None:
            drop = drop[rows.frequencies[drop] == 1]
        kept[drop] = False
        dropped += len(drop)
        lone = [codes[drop] for codes in rows.cells]
        for owner, size, levels in zip(owners, counts, lone, strict=True):
            np.subtract.at(size, levels, 1)
            np.subtract.at(owner, levels, drop)
    return dropped


def _table(design: Design) -> InMemory:
    if not isinstance(design.table, InMemory):
        raise TypeError("Factors are absorbed in memory.")
    return design.table


def _with_rows(design: Design, rows: Rows) -> Design:
    """Return the design on a copy of its rows that has no gaps, under the same labels."""
    table = _table(design)
    places = table.chosen if table.rows.positions is None else table.places
    return replace(design, table=replace(table, rows=rows, chosen=places))


def _with_kept(design: Design, kept: Array) -> Design:
    """Return the design on some of its rows."""
    table = _table(design)
    rows = table.rows.select(np.flatnonzero(kept))
    tally = replace(table.tally, rows=rows.size, observations=InMemory.of(rows).tally.observations)
    return replace(design, table=replace(table, rows=rows, tally=tally))


def _overlaps(
    dummies: Dummies, used: Sequence[Array]
) -> tuple[list[tuple[Array, Array]], int, list[Array]]:
    """Return the ``components``, ``rank`` and ``redundancy`` of `Absorbed`."""
    codes, sizes, components = dummies.codes, dummies.sizes, []
    rank = int(np.count_nonzero(used[0]))
    for i in range(1, len(sizes)):
        # The search is quickest with the smaller factor second.
        if sizes[0] >= sizes[i]:
            first, other = connected_sets(codes[0], codes[i], (sizes[0], sizes[i]))
        else:
            other, first = connected_sets(codes[i], codes[0], (sizes[i], sizes[0]))
        components.append((first, other))
        rank += int(np.count_nonzero(used[i])) - len(np.unique(other[used[i]]))
    if len(sizes) <= 2 or (exact := rank_of(codes, sizes)) >= rank:
        return components, rank, []
    # Any effects, less the effects that a regression finds for them, cancel in every row.
    arbitrary = dummies.by_factor(np.random.default_rng(0).normal(size=sum(sizes)))
    found = dummies.regress(dummies.dot(arbitrary), None, TOLERANCE)
    return components, exact, [a - b for a, b in zip(arbitrary, found, strict=True)]


def _notes(cells: Sequence[Cells], pruning: _Pruning, response: str) -> tuple[str, ...]:
    sized = [
        f"{item.label} ({count(used.sum(), 'level')})"
        for item, used in zip(cells, pruning.used, strict=True)
    ]
    notes = [f"Absorbed: {', '.join(sized)}."]
    if pruning.singletons:
        notes.append(f"Dropped {count(pruning.singletons, 'singleton row')}, alone in a level.")
    if pruning.saturated:
        rows, levels = count(pruning.saturated, "row"), count(pruning.saturated_levels, "level")
        notes.append(f"Dropped {rows} in {levels} where {response} never varies: no finite effect.")
    return tuple(notes)


def _nothing_left(response: str, is_separated: bool) -> Exception:
    if is_separated:
        return SeparationError(
            f"Complete separation: with the absorbed factors, {response} is predicted perfectly "
            "in every row, so no finite estimate exists. Absorb coarser factors, or remove terms."
        )
    return DataError(
        "Every row is alone in a level of an absorbed factor, so nothing is left to fit. "
        "Absorb coarser factors."
    )
