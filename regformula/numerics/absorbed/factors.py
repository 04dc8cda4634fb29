"""Absorbed factors: their levels, the degrees of freedom that they take, and their effects.

`absorb` numbers each term's levels, drops the rows that a level fits perfectly, and projects the
factors out of the columns (see `projection`). The estimate keeps an `Absorbed`, with no rows.

The dropped rows say nothing about the other coefficients, but would count as rows and as clusters
(Correia 2015, "Singletons, cluster-robust standard errors and fixed effects: a bad mix"). There are
two kinds, as in fixest. A *singleton* is alone in its level. A *saturated* level has all its
responses at one end of their range, such as counts that are all 0, so that its effect is infinite.
Each drop may cause another. Slopes, as in ``id[[t]]``, cause none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.design import Design
from regformula.design.inputs import Crossing
from regformula.design.rows import InMemory, Rows
from regformula.design.schema import Schema
from regformula.errors import DataError, FormulaError, SeparationError, count
from regformula.formula.terms import Term, term_label
from regformula.numerics.absorbed.projection import Dummies, NormalEquations, Projection, within
from regformula.numerics.absorbed.rank import connected_sets, rank_of, rank_with_slopes

# Effects of about 1 that cancel in every fitted row add up to less than this in a row that the
# fit can place. The solver's error is far smaller.
_CANCELS = 1e-6


def absorb(
    design: Design, ends: Sequence[float] = (), leave_out: Array | None = None
) -> Absorption:
    """Absorb the factors that a design's formula names.

    A level is dropped if its responses all equal one of ``ends``. So are the rows in ``leave_out``.
    """
    schema = design.schema
    cells, rows = _with_cells(schema, design.held("Absorbing factors"))
    sizes, factors = list(map(len, cells)), len(cells) - len(rows.multipliers)
    wanted = np.ones(rows.size, dtype=bool) if leave_out is None else ~leave_out
    keeps_singletons = design.compiled_from.request.singletons == "keep"
    intercepts = Dummies(rows.cells[:factors], sizes[:factors])
    pruning = _prune(rows, intercepts, ends, wanted, keeps_singletons)
    if not pruning.kept.any():
        raise _nothing_left(schema.response, is_separated=pruning.singletons < rows.size)
    design = _with_rows(design, rows)
    # A singleton is fitted exactly, so it may stay for the projection, which spares a copy.
    drops_first = bool(pruning.saturated) or leave_out is not None
    if drops_first:
        design = _with_kept(design, pruning.kept)
        rows = design.held("Absorbing factors")
        design = _with_rows(design, rows)
    dummies = Dummies(rows.cells, sizes, rows.multipliers)
    equations = dummies.equations(rows.weights)
    projection = within(design, equations)
    if pruning.singletons and not drops_first:
        projection = replace(projection, design=_with_kept(projection.design, pruning.kept))
        multipliers = {term: v[pruning.kept] for term, v in rows.multipliers.items()}
        dummies = Dummies([codes[pruning.kept] for codes in rows.cells], sizes, multipliers)
    used = [
        *pruning.used,
        *(np.bincount(dummies.codes[i], None, sizes[i]) > 0 for i in rows.multipliers),
    ]
    components, rank, redundancy = _overlaps(dummies, used[:factors])
    if rows.multipliers:
        if equations.dummies is not dummies or equations.weights is not None:
            equations = dummies.equations(None)
        # No level's slope is tied to a connected set, so all are put in one.
        components += [(np.zeros(sizes[0], int), np.zeros(size, int)) for size in sizes[factors:]]
        rank = rank_with_slopes(equations) or rank + sum(map(np.count_nonzero, used[factors:]))
        redundancy = _redundancy(equations)
    constant = int(design.layout.has_intercept)
    notes = _notes(cells, used, pruning, schema.response)
    absorbed = Absorbed(cells, used, components, redundancy, int(rank), constant, notes)
    return Absorption(**vars(projection), absorbed=absorbed, dummies=dummies)


def _with_cells(schema: Schema, rows: Rows) -> tuple[list[Cells], Rows]:
    """Return the absorbed terms, with the slopes last, and the rows with their cells."""
    formula = schema.formula
    if not formula.absorbed and not schema.layout.has_intercept:
        raise FormulaError("Absorbed slopes alone need the intercept. Remove the 0 or the -1.")
    # Beside slopes alone, the intercept is absorbed as a factor with one level.
    factors = formula.absorbed or ((),)
    terms = dict.fromkeys([*factors, *(factor for factor, _ in formula.absorbed_slopes)])
    known = {term: Cells.of(term, schema, rows) for term in terms}
    found = [known[term] for term in factors]
    slopes = zip(formula.absorbed_slopes, schema.inputs.absorbed_slopes, strict=True)
    for (factor, variable), atom in slopes:
        cells, codes = known[factor]
        centre = schema.layout.centres[atom] if factor in factors else 0.0
        reach = max(abs(float(end(rows.atoms[atom])) - centre) for end in (np.min, np.max))
        scale = 2.0 ** math.frexp(reach)[1]
        label = f"{cells.label}[[{variable.label}]]"
        found.append((replace(cells, label=label, slope=Slope(atom, centre, scale)), codes))
    all_cells = [cells for cells, _ in found]
    return all_cells, _placed(rows, all_cells, [codes for _, codes in found])


def _placed(rows: Rows, terms: Sequence[Cells], codes: Sequence[Array]) -> Rows:
    multipliers = {i: cells.slope.of(rows) for i, cells in enumerate(terms) if cells.slope}
    return replace(rows, cells=codes, multipliers=multipliers)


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
        But it counts every slope, even a redundant one, and so that many are taken off here.
        """
        terms = zip(rows.cells, self.cells, strict=True)
        factors = [(codes, len(cells)) for codes, cells in terms if not cells.slope]
        nested = [
            (codes, size)
            for codes, size in factors
            if any(is_nested(codes, clusters) for clusters in rows.clusters)
        ]
        slopes = sum(self.sizes[len(factors) :])
        of_factors = rank_of(*zip(*factors, strict=True)) if slopes else self.rank
        of_nested = of_factors
        if len(nested) < len(factors):
            of_nested = rank_of(*zip(*nested, strict=True)) if nested else 1
        redundant_slopes = of_factors + slopes - self.rank
        return of_nested - 1 - redundant_slopes

    def locate(self, rows: Rows) -> tuple[Rows, Array]:
        """Return new rows with their cells, and which of them the fit cannot place."""
        codes = [cells.find(rows) for cells in self.cells]
        lost = np.zeros(rows.size, dtype=bool)
        for found, used in zip(codes, self.used, strict=True):
            lost |= (found < 0) | ~used[found]
        for found, (first, other) in zip(codes[1:], self.components, strict=True):
            lost |= first[codes[0]] != other[found]
        rows = _placed(rows, self.cells, codes)
        if self.redundancy:
            lost |= np.abs(rows.absorbed_part(self.redundancy)) > _CANCELS
        return rows, lost

    def effects(self, basis: Basis, coef: Array) -> dict[str, pd.Series]:
        """Return each term's effects. In each connected set, later terms have one level at 0."""
        shifted = basis.to_shifted(coef)
        values = [table[:, -1] - table[:, :-1] @ shifted for table in basis.effects]
        if self.constant:
            values[0] += basis.shift.to_raw(shifted)[0] + basis.shift.response
        factors = [cells.parts for cells in self.cells if not cells.slope]
        for cells, value in zip(self.cells, values, strict=True):
            if cells.slope:
                value /= cells.slope.scale
                if cells.slope.centre:
                    values[factors.index(cells.parts)] -= cells.slope.centre * value
        later = zip(values[1 : len(factors)], self.used[1:], self.components, strict=False)
        for value, used, (first, other) in later:
            # Assigned in reverse, each set ends up with the effect of its first level.
            base = np.zeros(max(first.max(), other.max()) + 1)
            base[other[used][::-1]] = value[used][::-1]
            value -= base[other]
            values[0] += base[first]
        return {
            cells.label: pd.Series(value, cells.index(), name=cells.label)[used]
            for cells, value, used in zip(self.cells, values, self.used, strict=True)
        }


@dataclass(frozen=True)
class Slope:
    """What multiplies the effects of a slope: an atom, shifted and scaled to lie within ±1."""

    atom: int
    centre: float
    scale: float

    def of(self, rows: Rows) -> Array:
        """Return its value in each row."""
        return np.subtract(rows.atoms[self.atom], self.centre, dtype=float) / self.scale


@dataclass(frozen=True, eq=False)
class Cells:
    """The levels of one absorbed term, each a combination of its variables' codes.

    Attributes
    ----------
    parts : list of int
        Which absorbed variables it crosses.
    keys : pd.Index, optional
        If those are several, the `Crossing`'s keys of the combinations that occur.
    slope : Slope, optional
        If each level has a slope, and not an intercept.
    """

    label: str
    parts: list[int]
    crossing: Crossing
    keys: pd.Index | None
    slope: Slope | None = None

    @classmethod
    def of(cls, term: Term, schema: Schema, rows: Rows) -> tuple[Cells, Array]:
        """Return a term's cells that occur in the rows, and each row's cell."""
        inputs, names = schema.inputs.absorbed, [variable.label for variable in term]
        parts = [[item.label for item in inputs].index(name) for name in names]
        if not parts:
            constant = Crossing(["Intercept"], [np.array(["Intercept"], dtype=object)])
            return cls("Intercept", parts, constant, None), np.zeros(rows.size, dtype=np.intp)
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
            return codes[0].astype(np.intp) if codes else np.zeros(rows.size, dtype=np.intp)
        return np.asarray(self.keys.get_indexer(self.crossing.keys_of_codes(codes)))

    def index(self) -> pd.Index:
        """Return the cells' labels."""
        if self.keys is None:
            return pd.Index(self.crossing.levels[0])
        return self.crossing.labels(self.keys.to_numpy())


@dataclass(frozen=True, eq=False)
class _Pruning:
    """The rows that are kept, each factor's levels that have some, and how many rows went."""

    kept: Array
    used: list[Array]
    singletons: int
    saturated: int
    saturated_levels: int


def _prune(
    rows: Rows, dummies: Dummies, ends: Sequence[float], kept: Array, keeps_singletons: bool
) -> _Pruning:
    """Drop what must go of the ``kept`` rows. ``ends`` are the responses that need η = ±∞."""
    kept = kept.copy()
    singletons = saturated = saturated_levels = 0
    insides = [rows.response != end for end in ends if not np.isnan(end)]
    while True:
        counts = dummies.totals(None if kept.all() else kept)
        if not keeps_singletons:
            singletons += _drop_singletons(rows, dummies, counts, kept)
        is_saturated = np.zeros(rows.size, dtype=bool)
        for inside in insides:
            totals = dummies.totals(inside & kept)
            for codes, size, total in zip(dummies.codes, counts, totals, strict=True):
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
        lone = [codes[drop] for codes in dummies.codes]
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
    """Return the ``components``, ``rank`` and ``redundancy`` of the terms that are no slopes."""
    codes, sizes, components = dummies.codes[: len(used)], dummies.sizes[: len(used)], []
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
    return components, exact, _redundancy(Dummies(codes, sizes).equations(None))


def _redundancy(equations: NormalEquations) -> list[Array]:
    """Return any effects less those that a regression finds for them, which cancel in every row."""
    dummies = equations.dummies
    arbitrary = dummies.by_factor(np.random.default_rng(0).normal(size=sum(dummies.sizes)))
    found = equations.regress(dummies.dot(arbitrary))
    return [a - b for a, b in zip(arbitrary, found, strict=True)]


def _notes(
    cells: Sequence[Cells], used: Sequence[Array], pruning: _Pruning, response: str
) -> tuple[str, ...]:
    sized = [
        f"{item.label} ({count(levels.sum(), 'level')})"
        for item, levels in zip(cells, used, strict=True)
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
