"""Working columns that span the same space as the formula's, but are safe to compute with.

Estimators work in two steps away from the raw columns X:

1. Z = X T builds each column on shifted atoms, so ``(year - 2000)**3`` replaces ``year**3``.
2. W = Z S replaces the few columns that are still nearly collinear by their residuals on the
   earlier ones, and leaves out those that are aliased.

T is triangular, so "the first k columns" means the same model in all three.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.binding import Monomial
from regformula.design.extended import DoubleDouble
from regformula.design.layout import Group, Layout

# How far a column may be off, relative to its size, from the rounding of its inputs. The first
# covers numbers that were written out with 15 digits.
_ROUNDING, _COARSE_ROUNDING = 16 * 2.0**-52, 2 * 2.0**-23


@dataclass(frozen=True, eq=False)
class Shift:
    """Step 1. ``lower`` has, for each shifted group, the groups that its expansion falls on."""

    layout: Layout
    lower: dict[int, list[Group]] = field(default_factory=dict)
    response: float = 0.0

    @classmethod
    def of(cls, layout: Layout, response: bool) -> Shift:
        """Shift each group whose lower-order terms all come before it."""
        earlier: dict[Any, Group] = {}
        lower = {}
        for i, group in enumerate(layout.groups):
            if group.monomial:
                if math.prod([k + 1 for _, k in group.monomial]) > len(earlier) + 1:
                    continue
                found = [earlier.get((m, group.codings)) for m in _divisors(group.monomial)]
                if None in found:
                    continue
                lower[i] = found
            earlier[group.monomial, group.codings] = group
        return cls(layout, lower, layout.centres[-1] if response and layout.has_intercept else 0.0)  # type: ignore[arg-type]

    def _above(self, number: Any) -> tuple[list[int], Array]:
        """Return the few rows of T - I that are not zero, computed in a given type of number."""
        groups, centres = self.layout.groups, self.layout.centres
        rows = sorted({r for below in self.lower.values() for g in below for r in g.positions})
        place = {row: i for i, row in enumerate(rows)}
        above = np.zeros((len(rows), len(self.layout.names)), dtype=number)
        for i, below in self.lower.items():
            for target in below:
                left, weight = dict(target.monomial), number(1)
                for atom, k in groups[i].monomial:
                    j = left.get(atom, 0)
                    weight *= math.prod([number(-centres[atom])] * (k - j), start=math.comb(k, j))
                for row, column in zip(target.positions, groups[i].positions, strict=True):
                    above[place[row], column] = weight
        return rows, above

    @cached
    def _rounded(self) -> tuple[Any, Array]:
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
        layout = self.layout
        sizes, noise = norms.tolist(), norms * _ROUNDING
        for i, group in enumerate(layout.groups):
            if not group.monomial:
                continue
            degree = sum([k for _, k in group.monomial])
            is_coarse = layout.coarse and any(atom in layout.coarse for atom, _ in group.monomial)
            for n, column in enumerate(group.positions):
                size = sizes[column]
                # A shifted atom still carries the rounding error of its unshifted value.
                for target in self.lower.get(i, ()):
                    if sum([k for _, k in target.monomial]) == degree - 1:
                        atom, k = next(iter(set(group.monomial) - set(target.monomial)))
                        size += k * abs(layout.centres[atom]) * sizes[target.positions[n]]
                noise[column] = size * (_COARSE_ROUNDING if is_coarse else _ROUNDING)
        return noise


def _divisors(monomial: Monomial) -> list[Monomial]:
    if len(monomial) == 1 and monomial[0][1] == 1:
        return [()]
    choices = itertools.product(*([(atom, j) for j in range(k + 1)] for atom, k in monomial))
    return [tuple(pair for pair in choice if pair[1]) for choice in choices][:-1]


@dataclass(frozen=True, eq=False)
class Basis:
    """Both steps.

    Attributes
    ----------
    kept : ndarray
        The raw column that each working column stands for.
    replaced : ndarray
        Which working columns are combinations.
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

    def only_shifted(self) -> Basis:
        """Return the basis without step 2."""
        return replace(Basis.of(self.shift), effects=self.effects)

    def to_shifted(self, working: Array) -> Array:
        """Return S times coefficients of W."""
        width = len(self.layout.names)
        if len(self.kept) == width and not len(self.replaced):
            return working
        plain = np.delete(np.arange(len(self.kept)), self.replaced)
        shifted = np.zeros((width, *working.shape[1:]))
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
        return Slots.of(self)


@dataclass(frozen=True, eq=False)
class Slots:
    """A block's storage: dense rows, then combinations, the response, and each grouped range.

    A grouped range has one extra slot, where rows at a reference level land and are ignored.
    """

    dense: list[tuple[int, Group, int]]
    grouped: list[tuple[int, Group, slice]]
    height: int
    size: int
    of_shifted: Array
    of_working: Array

    def arrange(self, by_slot: Array, axis: int) -> Array:
        """Return the entries of the working columns and then the response, along an axis."""
        order = [*self.of_working.tolist(), self.height - 1]
        return by_slot if order == list(range(self.size)) else by_slot.take(order, axis)

    @classmethod
    def of(cls, basis: Basis) -> Slots:
        """Assign the slots."""
        groups = list(enumerate(basis.layout.groups))
        where = [0] * len(basis.layout.names)
        dense, grouped, size = [], [], 0
        for i, group in groups:
            if basis.effects or not group.is_grouped:
                dense.append((i, group, size))
                for column in group.positions:
                    where[column], size = size, size + 1
        combinations = size
        height = size = size + len(basis.replaced) + 1
        for i, group in groups if len(dense) < len(groups) else ():
            if group.is_grouped:
                grouped.append((i, group, slice(size, size + len(group.positions) + 1)))
                for column in group.positions:
                    where[column], size = size, size + 1
                size += 1
        of_shifted = np.array(where, dtype=np.intp)
        of_working = of_shifted[basis.kept]
        of_working[basis.replaced] = np.arange(combinations, height - 1)
        return cls(dense, grouped, height, size, of_shifted, of_working)
