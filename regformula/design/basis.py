"""Working columns that span the same space as the formula's, but are safe to compute with.

Estimators work in two steps away from the raw columns X:

1. Z = X T builds each column on shifted atoms, so ``(year - 2000)**3`` replaces ``year**3``.
2. W = Z S replaces the few columns that are still nearly collinear by their residuals on the
   earlier ones, and leaves out those that are aliased.

T is triangular, so "the first k columns" means the same model in all three. Its entries come from
the binomial theorem, (x - c)^k = Σ_j C(k, j) (-c)^(k-j) x^j, with c a typical value of x. Step 2 is
Gram-Schmidt orthogonalisation, done only where it is needed (see `numerics.factorization`).
Coefficients go the other way: those of X are T S times those of W.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.extended import DoubleDouble
from regformula.design.layout import Codings, Group, Layout, Monomial, divided

# How far a column may be off, relative to its size, from the rounding of its inputs. This covers
# numbers that were written out with 15 digits.
_ROUNDING = 16 * 2.0**-52
# The same for inputs in float32.
_COARSE_ROUNDING = 2 * 2.0**-23


@dataclass(frozen=True, eq=False)
class Shift:
    """Step 1: which columns are built on shifted atoms.

    Attributes
    ----------
    lower : dict
        By the position of each shifted group in the layout, the groups that its expansion falls
        on. For ``x:z`` these are the intercept, ``z`` and ``x``.
    response : float
        What is subtracted from the response.
    """

    layout: Layout
    lower: dict[int, list[Group]] = field(default_factory=dict)
    response: float = 0.0

    @classmethod
    def of(cls, layout: Layout, response: bool) -> Shift:
        """Shift each group whose lower-order terms all come before it.

        Otherwise the shift would change the model: (x - c)² spans x² only beside 1 and x.
        """
        earlier: dict[tuple[Monomial, Codings], Group] = {}
        lower = {}
        for i, group in enumerate(layout.groups):
            if group.monomial:
                # Counting first avoids listing the 2^k divisors of a long product.
                if math.prod([k + 1 for _, k in group.monomial]) > len(earlier) + 1:
                    continue
                keys = [(divisor, group.codings) for divisor in _divisors(group.monomial)]
                found = [earlier[key] for key in keys if key in earlier]
                if len(found) < len(keys):
                    continue
                lower[i] = found
            earlier[group.monomial, group.codings] = group
        return cls(layout, lower, layout.centres[-1] if response and layout.has_intercept else 0.0)

    def _above(self, number: type[float] | type[Fraction]) -> tuple[list[int], Array]:
        """Return the few rows of T - I that are not zero: their positions, and their entries."""
        groups, centres = self.layout.groups, self.layout.centres
        rows = sorted({r for below in self.lower.values() for g in below for r in g.positions})
        place = {row: i for i, row in enumerate(rows)}
        above = np.zeros((len(rows), len(self.layout.names)), dtype=number)
        for i, below in self.lower.items():
            for target in below:
                powers, weight = dict(target.monomial), number(1)
                for atom, k in groups[i].monomial:
                    j = powers.get(atom, 0)
                    weight *= math.comb(k, j)
                    # A float's ** raises on overflow, where * gives an infinity that is reported.
                    for _ in range(k - j):
                        weight *= number(-centres[atom])
                for row, column in zip(target.positions, groups[i].positions, strict=True):
                    above[place[row], column] = weight
        return rows, above

    @cached
    def _rounded(self) -> tuple[slice | list[int], Array]:
        """`_above` in floats. Usually only the intercept's row is there, and a slice is faster."""
        rows, above = self._above(float)
        return slice(1) if rows == [0] else rows, above

    def to_raw(self, shifted: Array, absolute: bool = False) -> Array:
        """Return T times coefficients of Z, or with ``absolute`` a bound on its terms."""
        rows, above = self._rounded
        raw = shifted.copy()
        raw[rows] += np.dot(np.abs(above) if absolute else above, shifted)
        return raw

    def to_raw_precisely(self, shifted: DoubleDouble) -> Array:
        """Return `to_raw` of a matrix in extended precision, for terms that nearly cancel."""
        rows, exact = self._above(Fraction)
        high, low = exact.astype(float), np.zeros(exact.shape)
        for entry in zip(*high.nonzero(), strict=True):
            low[entry] = exact[entry] - Fraction(high[entry])
        raw = shifted.high.copy()
        raw[rows] = (DoubleDouble(high, low) @ shifted + shifted[rows]).high
        return np.asarray(raw)

    def noise(self, norms: Array) -> Array:
        """Return how far rounded inputs may move each column of Z, given their norms."""
        layout, sizes, noise = self.layout, norms.tolist(), (norms * _ROUNDING).tolist()
        for i, group in enumerate(layout.groups):
            if not group.monomial:
                continue
            is_coarse = layout.coarse and any(atom in layout.coarse for atom, _ in group.monomial)
            for n, column in enumerate(group.positions):
                size = sizes[column]
                # A shifted atom still carries the rounding error of its unshifted value.
                for atom, k, lower in self._one_power_lower.get(i, ()):
                    size += k * abs(layout.centres[atom]) * sizes[lower.positions[n]]
                noise[column] = size * (_COARSE_ROUNDING if is_coarse else _ROUNDING)
        return np.array(noise)

    @cached
    def _one_power_lower(self) -> dict[int, list[tuple[int, int, Group]]]:
        """For each shifted group: each atom, its exponent, and the group with one less of it."""
        found: dict[int, list[tuple[int, int, Group]]] = {}
        for i, below in self.lower.items():
            monomial, by_monomial = self.layout.groups[i].monomial, {g.monomial: g for g in below}
            found[i] = [(atom, k, by_monomial[divided(monomial, atom)]) for atom, k in monomial]
        return found


def _divisors(monomial: Monomial) -> list[Monomial]:
    """Return the other monomials that divide this one: for x²z, those are 1, z, x, xz and x²."""
    if len(monomial) == 1 and monomial[0][1] == 1:
        return [()]
    choices = itertools.product(*([(atom, j) for j in range(k + 1)] for atom, k in monomial))
    return [tuple(pair for pair in choice if pair[1]) for choice in choices][:-1]


@dataclass(frozen=True, eq=False)
class Basis:
    """The working columns W = X T S of a design.

    Attributes
    ----------
    shift : Shift
        Step 1.
    kept : ndarray
        The raw column that each working column stands for.
    replaced : ndarray
        Which working columns are combinations of the columns of Z, and not one of them.
    combinations : ndarray
        Their weights on the columns of Z, one row each.
    precise : bool
        Whether the combinations cancel so heavily that they need extended precision.
    effects : tuple of ndarray
        For each absorbed factor, what its levels explain of each column of Z and of the response.
        A block subtracts these.
    """

    shift: Shift
    kept: Array
    replaced: Array
    combinations: Array
    precise: bool = False
    effects: tuple[Array, ...] = ()

    @classmethod
    def of(cls, shift: Shift) -> Basis:
        """Return the basis that only shifts."""
        width = len(shift.layout.names)
        return cls(shift, np.arange(width), np.empty(0, dtype=int), np.empty((0, width)))

    @property
    def layout(self) -> Layout:
        """The raw columns."""
        return self.shift.layout

    @cached
    def all_shifted(self) -> Basis:
        """The basis that shifts the atoms and the response. Groups of one design share it."""
        return Basis.of(Shift.of(self.layout, response=True))

    def only_shifted(self) -> Basis:
        """Return the basis without step 2."""
        return replace(Basis.of(self.shift), effects=self.effects)

    @cached
    def _only_shifts(self) -> bool:
        return len(self.kept) == len(self.layout.names) and not len(self.replaced)

    def to_shifted(self, working: Array) -> Array:
        """Return S times coefficients of W."""
        if self._only_shifts:
            return working
        plain = np.delete(np.arange(len(self.kept)), self.replaced)
        shifted = np.zeros((len(self.layout.names), *working.shape[1:]))
        shifted[self.kept[plain]] = working[plain]
        shifted += self.combinations.T @ working[self.replaced]
        return shifted

    def to_raw(self, working: Array) -> Array:
        """Return T S times coefficients of W."""
        if self.precise:
            return np.asarray(self._precise_product @ working)
        return self.shift.to_raw(self.to_shifted(working))

    @cached
    def _precise_product(self) -> Array:
        return self.shift.to_raw_precisely(DoubleDouble.of(self.to_shifted(np.eye(len(self.kept)))))

    def changed(self, keep: Array, change: Array, residuals: Array, precise: bool) -> Basis:
        """Return the ``keep`` columns, with the ``change`` ones set to ``residuals``.

        The first two are masks over working columns; ``residuals`` are combinations of them.
        """
        wanted = change.copy()
        wanted[self.replaced] = True
        wanted &= keep
        weights = np.eye(len(keep))
        weights[:, change] = residuals
        return replace(
            self,
            kept=self.kept[keep],
            replaced=np.flatnonzero(wanted[keep]),
            combinations=self.to_shifted(weights[:, wanted]).T,
            precise=precise,
        )

    @cached
    def slots(self) -> Slots:
        """Where a block stores each working column."""
        return Slots.of(self.layout, self.kept, self.replaced, all_dense=bool(self.effects))


@dataclass(frozen=True, eq=False)
class Slots:
    """Where a block stores each column: in slots, which are places in its storage.

    First come the dense columns, then combinations of columns, the response, and each run of
    indicators. For ``y ~ x + C(g)`` with ten levels of ``g``:

        slot   0          1   2          3 ... 11            12
        holds  Intercept  x   response   the nine indicators  rows at the reference level

    The first three are rows of the block's buffer. The others are never written out: a row of data
    only records which of them it falls in. The spare slot saves a test in every sum.

    Attributes
    ----------
    dense : list of (int, Group, int)
        The groups that are written out: each one's position in the layout, and its first slot.
    grouped : list of (int, Group, slice)
        The runs of indicators, likewise, and their slots.
    height : int
        The number of rows in the buffer. The last is the response.
    size : int
        The number of slots.
    of_shifted, of_working : ndarray
        The slot of each column of Z, and of W.
    """

    dense: list[tuple[int, Group, int]]
    grouped: list[tuple[int, Group, slice]]
    height: int
    size: int
    of_shifted: Array
    of_working: Array

    @classmethod
    def of(cls, layout: Layout, kept: Array, replaced: Array, all_dense: bool) -> Slots:
        """Return the slots of a `Basis`. Indicators less their absorbed part are ``all_dense``."""
        slot_of = [0] * len(layout.names)
        dense, runs, size = [], [], 0
        for i, group in enumerate(layout.groups):
            if group.is_grouped and not all_dense:
                runs.append((i, group))
                continue
            dense.append((i, group, size))
            for column in group.positions:
                slot_of[column] = size
                size += 1
        combinations = np.arange(size, size + len(replaced))
        height = size = size + len(replaced) + 1
        grouped = []
        for i, group in runs:
            start = size
            for column in group.positions:
                slot_of[column] = size
                size += 1
            size += 1  # The spare slot.
            grouped.append((i, group, slice(start, size)))
        of_shifted = np.array(slot_of, dtype=np.intp)
        of_working = of_shifted[kept]
        of_working[replaced] = combinations
        return cls(dense, grouped, height, size, of_shifted, of_working)

    def arrange(self, by_slot: Array, axis: int) -> Array:
        """Return the entries of the working columns and then the response, along an axis."""
        return by_slot if self._order is None else by_slot.take(self._order, axis)

    @cached
    def _order(self) -> Array | None:
        """The slots of the working columns and the response, or None if they are all, in order."""
        order = [*self.of_working.tolist(), self.height - 1]
        return None if order == list(range(self.size)) else np.array(order)
