"""A cache-sized run of rows in a working basis, and the products that estimators ask of it.

Products use ``np.dot``: where the result is small, ``@`` keeps other threads waiting.
"""

from __future__ import annotations

import itertools
import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.extended import DoubleDouble
from regformula.design.layout import Group
from regformula.design.moments import Moments
from regformula.design.rows import Rows

_SLICE = 4096


class _Cells(NamedTuple):
    """A grouped range: each row's cell, and its value there (None for 1)."""

    span: slice
    codes: Array
    values: Array | None

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)


def times(first: Any, second: Any) -> Any:
    """Multiply, with None standing for 1."""
    return second if first is None else first if second is None else first * second


class Block:
    """Some rows of a design. Wide factors stay as codes; other columns fill one buffer.

    Attributes
    ----------
    rows : Rows
        The response, weights, offset and codes.
    """

    def __init__(self, rows: Rows, basis: Basis) -> None:
        self.rows, self.basis, self.size = rows, basis, rows.size
        self._slots = basis.slots

    @property
    def response(self) -> Array:
        """The response."""
        return np.asarray(self.rows.response)

    @property
    def target(self) -> Array:
        """What least squares regresses: the response less its centre, offset and absorbed part."""
        return np.asarray(self._buffer[-1])

    def total(self, values: Any) -> float:
        """Return the weighted sum of one value for each row."""
        weights = self.rows.weights
        return float(np.sum(values) if weights is None else np.dot(weights, values))

    def moments(self, weights: Array | None) -> Moments:
        """Return the weighted cross-products."""
        buffer, cells, height = self._padded, self._cells, self._slots.height
        with np.errstate(over="ignore", invalid="ignore"):
            if weights is None:
                dense = np.dot(buffer, buffer.T)
            elif weights.min() >= 0:
                # A matrix times its own transpose takes half the work. Slices keep the copy small.
                roots, cuts = np.sqrt(weights), range(0, self.size, _SLICE)
                scaled = (buffer[:, i : i + _SLICE] * roots[i : i + _SLICE] for i in cuts)
                dense = reduce(operator.add, (np.dot(part, part.T) for part in scaled))
            else:
                dense = np.dot(buffer * weights, buffer.T)
        dense = dense[:height, :height]
        if not cells:
            return Moments(dense)
        by_row = self._by_row
        weighted = [times(weights, part.values) for part in cells]
        mixed = [summing(c.codes, c.size, w) @ by_row for c, w in zip(cells, weighted, strict=True)]
        pairs = itertools.combinations_with_replacement(range(len(cells)), 2)
        tables = [_tabulate(cells[i].codes, cells[i].size, cells[j], weighted[i]) for i, j in pairs]
        return Moments(dense, tuple(mixed), tuple(tables))

    def dot(self, coefficients: Array) -> Array:
        """Return W b; for a matrix, one row for each of its columns."""
        return self._dot(self._slots.of_working, coefficients, self._buffer[:-1])

    def shifted_dot(self, coefficients: Array) -> Array:
        """Return Z b, whatever the working columns are."""
        return self._dot(self._slots.of_shifted, coefficients, self._buffer[:-1])

    def tdot(self, values: Array) -> Array:
        """Return W'v."""
        sums = np.dot(self._buffer, values)
        if self._cells:
            grouped = [np.bincount(c.codes, times(values, c.values), c.size) for c in self._cells]
            sums = np.concatenate([sums, *grouped])
        return np.asarray(sums[self._slots.of_working])

    def sums_by(self, codes: Array, size: int, values: Array | None) -> Array:
        """Return [W target]'v within each of ``size`` groups of rows, one row for each."""
        codes = codes.astype(np.intp, copy=False)
        sums = summing(codes, size, values) @ self._by_row
        if self._cells:
            sums = np.hstack([sums, *(_tabulate(codes, size, c, values) for c in self._cells)])
        return np.asarray(self._slots.arrange(sums, axis=1))

    def dense(self) -> Array:
        """Return W', dummies and all."""
        full = self._buffer
        if self._cells:
            full = np.zeros((self._slots.size, self.size))
            full[: len(self._buffer)] = self._buffer
            for span, codes, values in self._cells:
                full[span][codes, np.arange(self.size)] = 1 if values is None else values
        return np.asarray(full[self._slots.of_working])

    def shifted_precisely(self) -> DoubleDouble:
        """Return Z' in extended precision."""
        shift = self.basis.shift
        high, low = np.zeros((2, len(shift.layout.names), self.size))
        known: dict[tuple[int, int, bool], DoubleDouble] = {}

        def power(atom: int, k: int, is_shifted: bool) -> DoubleDouble:
            if (key := (atom, k, is_shifted)) not in known:
                if k > 1:
                    known[key] = power(atom, k - 1, is_shifted) * power(atom, 1, is_shifted)
                else:
                    known[key] = (
                        DoubleDouble.of(self.rows.atoms[atom])
                        - is_shifted * shift.layout.centres[atom]
                    )
            return known[key]

        for i, group in enumerate(shift.layout.groups):
            parts = [power(atom, k, i in shift.lower) for atom, k in group.monomial]
            parts += [DoubleDouble.of(self._coded(group))] if group.codings or not parts else []
            product = reduce(DoubleDouble.__mul__, parts)
            high[group.positions], low[group.positions] = product.high, product.low
        return (
            DoubleDouble(high, low) - self.explained[:-1]
            if self.basis.effects
            else DoubleDouble(high, low)
        )

    def target_precisely(self) -> DoubleDouble:
        """Return `target` in extended precision."""
        target = DoubleDouble.of(self.response) - self.basis.shift.response
        if self.rows.offset is not None:
            target = target - self.rows.offset
        return target - self.explained[-1] if self.basis.effects else target

    @cached
    def explained(self) -> Array:
        """What the absorbed factors explain of Z' and, last, of the response."""
        pairs = zip(self.basis.effects, self.rows.cells, strict=True)
        return np.asarray(
            reduce(operator.iadd, (table.take(codes, axis=0) for table, codes in pairs)).T
        )

    @cached
    def _buffer(self) -> Array:
        return self._padded[: self._slots.height]

    @cached
    def _padded(self) -> Array:
        basis, slots, rows = self.basis, self._slots, self.rows
        # BLAS works on four rows at a time, and takes longer over three than over four.
        padded = np.empty((slots.height + (slots.height % 4 == 3), self.size))
        buffer, padded[slots.height :] = padded[: slots.height], 0
        for i, group, start in slots.dense:
            if group.codings:
                out = buffer[start : start + len(group.positions)]
                out[:] = self._coded(group)
                if self._varies(group):
                    out *= self._monomial(i, group, np.empty(self.size))
            else:
                self._monomial(i, group, buffer[start])
        np.subtract(
            0.0 if rows.response is None else rows.response, basis.shift.response, buffer[-1]
        )
        if rows.offset is not None:
            buffer[-1] -= rows.offset
        if basis.effects:
            explained = self.explained
            buffer[: len(explained) - 1] -= explained[_as_slice(np.argsort(slots.of_shifted))]
            buffer[-1] -= explained[-1]
        if changed := len(basis.replaced):
            if basis.precise:
                combined = (DoubleDouble.of(basis.combinations) @ self.shifted_precisely()).high
            else:
                combined = self._dot(slots.of_shifted, basis.combinations.T, buffer[: -1 - changed])
            buffer[-1 - changed : -1] = combined
        return padded

    @cached
    def _by_row(self) -> Array:
        return np.ascontiguousarray(self._buffer.T)

    @cached
    def _cells(self) -> list[_Cells]:
        cells = []
        known: dict[Any, Array] = {}
        for i, group, span in self._slots.grouped:
            if group.codings not in known:
                known[group.codings] = self._cell_codes(group)
            values = self._monomial(i, group, np.empty(self.size)) if self._varies(group) else None
            cells.append(_Cells(span, known[group.codings], values))
        return cells

    def _varies(self, group: Group) -> bool:
        return bool(group.monomial)

    def _monomial(self, i: int, group: Group, out: Array) -> Array:
        shift = self.basis.shift
        if not group.monomial:
            out.fill(1)
        for n, (atom, exponent) in enumerate(group.monomial):
            centre = shift.layout.centres[atom] if i in shift.lower else 0.0
            base = np.subtract(self.rows.atoms[atom], centre, None if n else out, dtype=float)
            if n or exponent > 1:
                base = base if n else base.copy()
                with np.errstate(over="ignore", invalid="ignore"):
                    for _ in range(exponent - (not n)):
                        out *= base
        return out

    def _coded(self, group: Group) -> Array:
        product = None
        for factor, coding in group.codings:
            rows = coding.rows(self.rows.codes[factor])
            product = rows if product is None else (rows[:, None] * product).reshape(-1, self.size)
        return np.ones(self.size) if product is None else product

    def _cell_codes(self, group: Group) -> Array:
        width, stride, cells = len(group.positions), 1, None
        for factor, coding in group.codings:
            assert coding.column_of is not None
            lookup = np.where(coding.column_of < 0, width, coding.column_of * stride)
            part = lookup.take(self.rows.codes[factor])
            cells = part if cells is None else np.minimum(cells + part, width)
            stride *= len(coding.suffixes)
        assert cells is not None
        return cells

    def _dot(self, where: Array, coefficients: Array, dense: Array) -> Array:
        by_slot = np.zeros((self._slots.size, *coefficients.shape[1:]))
        by_slot[where] = coefficients
        result = by_slot[: len(dense)].T @ dense
        for span, codes, values in self._cells:
            result += times(by_slot[span].take(codes, axis=0).T, values)
        return np.asarray(result)


class Tangent(Block):
    """The derivative of a block's columns, given the derivatives of its atoms."""

    def _varies(self, group: Group) -> bool:
        return True

    def _monomial(self, i: int, group: Group, out: Array) -> Array:
        out.fill(0)
        for atom, exponent in group.monomial:
            if (tangent := self.rows.tangents.get(atom)) is not None:
                lowered = ((a, k - (a == atom)) for a, k in group.monomial)
                rest = group._replace(monomial=tuple(pair for pair in lowered if pair[1]))
                out += exponent * tangent * super()._monomial(i, rest, np.empty(self.size))
        return out


def _as_slice(order: Array) -> Any:
    """Return an order that changes nothing as a slice, which indexes without a copy."""
    return slice(len(order)) if (np.diff(order) == 1).all() else order


def summing(codes: Array, size: int, weights: Array | None) -> Any:
    """Return the sparse matrix that adds up weighted rows by their codes."""
    data = np.ones(len(codes)) if weights is None else weights
    starts = np.arange(len(codes) + 1)
    return sparse.csc_array((data, codes.astype(np.intp, copy=False), starts), (size, len(codes)))


def _tabulate(codes: Array, size: int, other: _Cells, weights: Array | None) -> Array:
    weights = times(weights, other.values)
    if codes is other.codes:
        return np.bincount(codes, weights, size)
    cells = codes * other.size + other.codes
    return np.bincount(cells, weights, size * other.size).reshape(size, other.size)
