"""A cache-sized run of rows in a working basis, and the products that estimators ask of it.

W is the matrix of working columns and Z that of shifted columns (see `regformula.design.basis`).
A block stores them transposed, so that each column is contiguous, and in two ways:

- Dense columns are written out, as the rows of one buffer whose last row is the response.
- A wide run of indicators, such as ``C(firm)`` or ``C(firm):x``, has one entry in each row. Only
  that entry's column and value are kept, and products with it are sums by column.

Products use ``np.dot``: where the result is small, ``@`` keeps other threads waiting.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from regformula.caching import cached
from regformula.data.source import merge
from regformula.data.values import Array
from regformula.design.basis import Basis, Slots
from regformula.design.extended import DoubleDouble
from regformula.design.layout import Codings, Group, divided
from regformula.design.rows import Rows

# Rows that are weighted at a time, which keeps the weighted copy in the cache.
_SLICE = 4096
# Fewer numbers than this are summed by code in less time than it takes to make a sparse matrix.
_WORTH_A_MATRIX = 5000

# How many products of two columns are held at once.
_PAIR_PRODUCTS = 2**19
# Those products pay if there are at most so many columns for each row of weights.
_WIDTH = 6


class _Indicators(NamedTuple):
    """A run of indicators: its slots, each row's column in it, and the value there (None for 1)."""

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
    def total_weight(self) -> float:
        """The sum of the rows' weights."""
        return float(self.size if self.rows.weights is None else self.rows.weights.sum())

    @property
    def weights(self) -> Array:
        """The weight of each row, which includes its frequency; all 1 if there are none."""
        return np.ones(self.size) if self.rows.weights is None else self.rows.weights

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
        dense = self._dense_products(weights)
        runs = self._indicators
        if not runs:
            return Moments(dense)
        mixed, tables = [], []
        for i, run in enumerate(runs):
            weighted = times(weights, run.values)
            mixed.append(self._dense_sums(run.codes, run.size, weighted))
            tables += [_tabulate(run.codes, run.size, other, weighted) for other in runs[i:]]
        return Moments(dense, tuple(mixed), tuple(tables))

    def _dense_products(self, weights: Array | None) -> Array:
        buffer, height = self._padded, self._slots.height
        with np.errstate(over="ignore", invalid="ignore"):
            if weights is None:
                products = np.dot(buffer, buffer.T)
            elif weights.min() >= 0:
                # A matrix times its own transpose takes half the work.
                roots, cuts = np.sqrt(weights), range(0, self.size, _SLICE)
                scaled = (buffer[:, i : i + _SLICE] * roots[i : i + _SLICE] for i in cuts)
                products = reduce(operator.add, (np.dot(part, part.T) for part in scaled))
            else:
                products = np.dot(buffer * weights, buffer.T)
        return np.asarray(products[:height, :height])

    def dot(self, coefficients: Array) -> Array:
        """Return W b; for a matrix, one row for each of its columns."""
        return self._dot(self._slots.of_working, coefficients, self._buffer[:-1])

    def shifted_dot(self, coefficients: Array) -> Array:
        """Return Z b, whatever the working columns are."""
        return self._dot(self._slots.of_shifted, coefficients, self._buffer[:-1])

    def tdot(self, values: Array) -> Array:
        """Return W'v."""
        sums = np.dot(self._buffer, values)
        if self._indicators:
            grouped = [
                np.bincount(c.codes, times(values, c.values), c.size) for c in self._indicators
            ]
            sums = np.concatenate([sums, *grouped])
        return np.asarray(sums[self._slots.of_working])

    def sums_by(self, codes: Array, size: int, values: Array | None) -> Array:
        """Return [W target]'v within each of ``size`` groups of rows, one row for each."""
        codes = codes.astype(np.intp, copy=False)
        sums = self._dense_sums(codes, size, values)
        if self._indicators:
            sums = np.hstack([sums, *(_tabulate(codes, size, c, values) for c in self._indicators)])
        return np.asarray(self._slots.arrange(sums, axis=1))

    def _dense_sums(self, codes: Array, size: int, values: Array | None) -> Array:
        """Return the weighted sums of the dense columns, with a row for each code."""
        if self._buffer.size > _WORTH_A_MATRIX:
            return np.asarray(summing(codes, size, values) @ self._by_row)
        return np.array([np.bincount(codes, line, size) for line in times(values, self._buffer)]).T

    def dense(self) -> Array:
        """Return W', dummies and all."""
        full = self._buffer
        if self._indicators:
            full = np.zeros((self._slots.size, self.size))
            full[: len(self._buffer)] = self._buffer
            for span, codes, values in self._indicators:
                full[span][codes, np.arange(self.size)] = 1 if values is None else values
        return np.asarray(full[self._slots.of_working])

    def shifted_precisely(self, wanted: Array | None = None) -> DoubleDouble:
        """Return Z' in extended precision, or those of its rows that a mask marks."""
        shift = self.basis.shift
        wanted = np.ones(len(shift.layout.names), dtype=bool) if wanted is None else wanted
        places = np.cumsum(wanted) - 1
        high, low = np.empty((2, np.count_nonzero(wanted), self.size))
        known: dict[tuple[int, int, bool], DoubleDouble] = {}

        def power(atom: int, k: int, is_shifted: bool) -> DoubleDouble:
            if k == 1:
                centre = shift.layout.centres[atom] if is_shifted else 0.0
                return DoubleDouble.difference(self.rows.atoms[atom], centre)
            if (key := (atom, k, is_shifted)) not in known:
                known[key] = power(atom, k - 1, is_shifted) * power(atom, 1, is_shifted)
            return known[key]

        for i, group in enumerate(shift.layout.groups):
            chosen = wanted[group.positions]
            if not chosen.any():
                continue
            parts = [power(atom, k, i in shift.lower) for atom, k in group.monomial]
            if group.codings:
                parts.append(DoubleDouble.of(self._coded(group)[chosen]))
            product = reduce(DoubleDouble.__mul__, parts) if parts else DoubleDouble(1.0, 0.0)
            rows = places[group.positions][chosen]
            high[rows], low[rows] = product.high, product.low
        columns = DoubleDouble(high, low)
        return columns - self.explained[:-1][wanted] if self.basis.effects else columns

    def target_precisely(self) -> DoubleDouble:
        """Return `target` in extended precision."""
        target = DoubleDouble.difference(self.response, self.basis.shift.response)
        if self.rows.offset is not None:
            target = target - self.rows.offset
        return target - self.explained[-1] if self.basis.effects else target

    @cached
    def explained(self) -> Array:
        """What the absorbed factors explain of Z' and, last, of the response."""
        return self.rows.absorbed_part(self.basis.effects).T

    @cached
    def _buffer(self) -> Array:
        return self._padded[: self._slots.height]

    @cached
    def _padded(self) -> Array:
        """The buffer, and a row of zeros if that makes its height a multiple of four.

        BLAS works on four rows at a time, and takes longer over three than over four.
        """
        height = self._slots.height
        padded = np.empty((height + 1 if height % 4 == 3 else height, self.size))
        padded[height:] = 0
        buffer = padded[:height]
        self._write_shifted(buffer)
        if self.basis.effects:
            self._subtract_absorbed(buffer)
        if len(self.basis.replaced):
            self._write_combinations(buffer)
        return padded

    def _write_shifted(self, buffer: Array) -> None:
        """Write the dense columns of Z, and last the response less its centre and offset."""
        for i, group, start in self._slots.dense:
            if group.codings:
                out = buffer[start : start + len(group.positions)]
                out[:] = self._coded(group)
                if self._varies(group):
                    out *= self._monomial(i, group, np.empty(self.size))
            else:
                self._monomial(i, group, buffer[start])
        response = 0.0 if self.rows.response is None else self.rows.response
        np.subtract(response, self.basis.shift.response, out=buffer[-1])
        if self.rows.offset is not None:
            buffer[-1] -= self.rows.offset

    def _subtract_absorbed(self, buffer: Array) -> None:
        explained = self.explained
        column_in_slot = _as_slice(np.argsort(self._slots.of_shifted))
        buffer[: len(explained) - 1] -= explained[column_in_slot]
        buffer[-1] -= explained[-1]

    def _write_combinations(self, buffer: Array) -> None:
        """Write the columns of W that are not columns of Z, just before the response."""
        basis, start = self.basis, -1 - len(self.basis.replaced)
        if basis.precise:
            used = np.asarray(basis.combinations.any(axis=0))
            weights = DoubleDouble.of(basis.combinations[:, used])
            combined = (weights @ self.shifted_precisely(used)).high
        else:
            combined = self._dot(self._slots.of_shifted, basis.combinations.T, buffer[:start])
        buffer[start:-1] = combined

    @cached
    def _by_row(self) -> Array:
        return np.ascontiguousarray(self._buffer.T)

    @cached
    def _indicators(self) -> list[_Indicators]:
        runs = []
        # C(g) and C(g):x share their codes, which also tells that their product is diagonal.
        known: dict[Codings, Array] = {}
        for i, group, span in self._slots.grouped:
            if group.codings not in known:
                known[group.codings] = group.column_in_rows(self.rows.codes)
            values = self._monomial(i, group, np.empty(self.size)) if self._varies(group) else None
            runs.append(_Indicators(span, known[group.codings], values))
        return runs

    def _varies(self, group: Group) -> bool:
        """Return whether a group's entries are anything but the codings' own."""
        return bool(group.monomial)

    def _monomial(self, i: int, group: Group, out: Array) -> Array:
        """Write the monomial of the layout's group ``i`` into ``out``, shifted if it is to be."""
        if not group.monomial:
            out.fill(1)
            return out
        (first, exponent), *others = group.monomial
        self._atom(first, i, out)
        if exponent > 1:
            others.insert(0, (first, exponent - 1))
        for atom, exponent in others:
            base = self._atom(atom, i)
            with np.errstate(over="ignore", invalid="ignore"):
                for _ in range(exponent):
                    out *= base
        return out

    def _atom(self, atom: int, i: int, out: Array | None = None) -> Array:
        """Return an atom as floats, less its centre if the layout's group ``i`` is shifted."""
        shift = self.basis.shift
        centre = shift.layout.centres[atom] if i in shift.lower else 0.0
        return np.subtract(self.rows.atoms[atom], centre, out=out, dtype=float)

    def _coded(self, group: Group) -> Array:
        """Return the product of a group's codings, with a row for each of its columns."""
        if group.occurring is not None:
            columns = np.arange(len(group.positions))[:, None]
            return np.asarray(group.column_in_rows(self.rows.codes) == columns)
        product = None
        for factor, coding in group.codings:
            rows = coding.rows(self.rows.codes[factor])
            product = rows if product is None else (rows[:, None] * product).reshape(-1, self.size)
        return np.ones(self.size) if product is None else product

    def _dot(self, where: Array, coefficients: Array, dense: Array) -> Array:
        """Multiply by coefficients whose columns are in the slots ``where``."""
        by_slot = np.zeros((self._slots.size, *coefficients.shape[1:]))
        by_slot[where] = coefficients
        result = by_slot[: len(dense)].T @ dense
        for span, codes, values in self._indicators:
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
                rest = group._replace(monomial=divided(group.monomial, atom))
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


def _tabulate(codes: Array, size: int, other: _Indicators, weights: Array | None) -> Array:
    """Return the weighted table of codes against a run; only its diagonal if they are the same."""
    weights = times(weights, other.values)
    if codes is other.codes:
        return np.bincount(codes, weights, size)
    pairs = codes * other.size + other.codes
    return np.bincount(pairs, weights, size * other.size).reshape(size, other.size)


@dataclass(frozen=True, eq=False)
class Moments:
    """The weighted cross-products of the working columns and the response.

    They are taken about a common centre, so any split of the rows adds up to the same.

    Attributes
    ----------
    dense : ndarray
        Among the dense columns.
    mixed : tuple of ndarray
        Of each run of indicators with the dense columns.
    tables : tuple of ndarray
        Of each pair of runs: a cross-tabulation, or a diagonal where they share their codes.
    """

    dense: Array
    mixed: tuple[Array, ...] = ()
    tables: tuple[Array, ...] = ()

    def __add__(self, other: Moments) -> Moments:
        mixed, tables = merge(self.mixed, other.mixed), merge(self.tables, other.tables)
        return Moments(self.dense + other.dense, mixed, tables)

    def matrix(self, slots: Slots) -> Array:
        """Return [W y]' diag(w) [W y]."""
        full, height = self.dense, slots.height
        if slots.grouped:
            full = np.zeros((slots.size, slots.size))
            full[:height, :height] = self.dense
            spans = [span for _, _, span in slots.grouped]
            for span, mixed in zip(spans, self.mixed, strict=True):
                full[span, :height], full[:height, span] = mixed, mixed.T
            pairs = itertools.combinations_with_replacement(spans, 2)
            for (first, second), table in zip(pairs, self.tables, strict=True):
                if table.ndim == 1:
                    np.fill_diagonal(full[first, second], table)
                    np.fill_diagonal(full[second, first], table)
                else:
                    full[first, second], full[second, first] = table, table.T
        return slots.arrange(slots.arrange(full, axis=0), axis=1)


def spans_of(bases: Sequence[Basis]) -> list[slice]:
    """Return where each predictor's coefficients are in θ."""
    spans, start = [], 0
    for basis in bases:
        spans.append(slice(start, start + len(basis.kept)))
        start += len(basis.kept)
    return spans


class Stack:
    """The blocks of several predictors. Those with the same basis share one.

    Predictor k is η_k = W_k θ_k, and θ joins the θ_k in order. Whatever depends on the data only
    through the η_k has derivatives in θ that are weighted sums of the columns:

        ∂/∂θ_k = W_k' s_k,        ∂²/∂θ_k ∂θ_l = W_k' diag(h_kl) W_l,

    where s_k and h_kl are each row's derivatives in η_k and η_l. A further parameter, such as a
    threshold or a log variance, is a predictor whose one column is the constant.

    Attributes
    ----------
    blocks : list of Block
        One for each predictor.
    spans : list of slice
        Where each one's coefficients are in θ.
    """

    def __init__(self, block: Block, bases: Sequence[Basis]) -> None:
        shared = {block.basis: block}
        for basis in bases:
            if basis not in shared:
                shared[basis] = Block(block.rows, basis)
        self.blocks = [shared[basis] for basis in bases]
        self.spans = spans_of(bases)
        self._users: dict[Block, list[int]] = {}
        for k, own in enumerate(self.blocks):
            self._users.setdefault(own, []).append(k)
        self._columns: dict[Block, Array] = {}

    def dot(self, coef: Array) -> Array:
        """Return W_k θ_k, with a row for each predictor."""
        values = np.empty((len(self.blocks), self.blocks[0].size))
        for block, users in self._users.items():
            values[users] = block.dot(np.array([coef[self.spans[k]] for k in users]).T)
        return values

    def tdot(self, weights: Array) -> Array:
        """Return the W_k' s_k, joined, given a row of weights s_k for each predictor."""
        pairs = zip(self.blocks, weights, strict=True)
        return np.concatenate([block.tdot(row) for block, row in pairs])

    def dense(self, weights: Array) -> Array:
        """Return the terms of `tdot` before they are summed, with a column for each row."""
        pairs = zip(self.blocks, weights, strict=True)
        return np.vstack([block.dense() * row for block, row in pairs])

    def sums_by(self, codes: Array, size: int, weights: Array) -> Array:
        """Return `tdot` within each of ``size`` groups of rows, with a row for each group."""
        pairs = zip(self.blocks, weights, strict=True)
        sums = [block.sums_by(codes, size, row)[:, :-1] for block, row in pairs]
        return sums[0] if len(sums) == 1 else np.hstack(sums)

    def cross(self, weights: Mapping[tuple[int, int], Array]) -> Array:
        """Return the symmetric matrix of the W_k' diag(h_kl) W_l.

        ``weights`` has the h_kl under (k, l) with k ≤ l. A pair that it leaves out is zero.
        """
        size = self.spans[-1].stop
        matrix = np.zeros((size, size))
        by_blocks: dict[tuple[Block, Block], list[tuple[int, int]]] = {}
        for pair in weights:
            by_blocks.setdefault((self.blocks[pair[0]], self.blocks[pair[1]]), []).append(pair)
        for blocks, pairs in by_blocks.items():
            products = self._products(*blocks, [weights[pair] for pair in pairs])
            for (first, second), product in zip(pairs, products, strict=True):
                matrix[self.spans[first], self.spans[second]] = product
                matrix[self.spans[second], self.spans[first]] = product.T
        return matrix

    def _products(self, first: Block, second: Block, weights: list[Array]) -> Iterable[Array]:
        """Return W_first' diag(h) W_second for each h, in the way that takes least work."""
        if _is_constant(second):
            return [first.tdot(row)[:, None] for row in weights]
        if _is_constant(first):
            return [second.tdot(row)[None] for row in weights]
        if first is not second:
            left, right = self._dense(first), self._dense(second)
            return [np.dot(left * row, right.T) for row in weights]
        slots = first.basis.slots
        if slots.grouped or len(weights) == 1 or _WIDTH * len(weights) < len(first.basis.kept):
            return [first.moments(row).matrix(slots)[:-1, :-1] for row in weights]
        return _all_products(self._dense(first), np.array(weights))

    def _dense(self, block: Block) -> Array:
        if block not in self._columns:
            self._columns[block] = block.dense()
        return self._columns[block]


def _is_constant(block: Block) -> bool:
    return len(block.basis.kept) == 1 and block.basis.layout.names == ["Intercept"]


def _all_products(columns: Array, weights: Array) -> Array:
    """Return W' diag(h) W for many h, from one matrix product with all pairs of columns."""
    width, size = columns.shape
    first, second = _pairs(width)
    sums = np.zeros((len(weights), len(first)))
    step = max(_PAIR_PRODUCTS // max(len(first), 1), 64)
    buffer = np.empty((len(first), min(step, size)))
    for start in range(0, size, step):
        part = columns[:, start : start + step]
        products, filled = buffer[:, : part.shape[1]], 0
        for i in range(width):
            np.multiply(part[i], part[i:], out=products[filled : filled + width - i])
            filled += width - i
        sums += weights[:, start : start + step] @ products.T
    matrices = np.empty((len(weights), width, width))
    matrices[:, first, second] = matrices[:, second, first] = sums
    return matrices


@cache
def _pairs(width: int) -> tuple[Array, ...]:
    return np.triu_indices(width)
