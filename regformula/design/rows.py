"""Rows as float columns and integer codes, held in memory or computed again on each pass."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import numpy as np
import pandas as pd

from regformula.data.source import Chunk, Source
from regformula.data.values import Array
from regformula.design.inputs import Tally
from regformula.errors import DataError, needs_rows

_first_pass_lock = threading.Lock()


def offset_name(part: str) -> str:
    """Return the name of the row column that holds a part's offset."""
    return f"{part} offset"


def sum_of_effects(
    effects: Sequence[Array], cells: Sequence[Array], multipliers: Mapping[int, Array]
) -> Array:
    """Return each row's total of its levels' effects, which may have several columns."""

    def of_term(term: int) -> Array:
        own = effects[term].take(cells[term], axis=0)
        if term in multipliers:
            np.multiply(own.T, multipliers[term], out=own.T)
        return own

    return reduce(operator.iadd, map(of_term, range(len(cells))))


@dataclass(frozen=True, eq=False)
class Rows:
    """The evaluated inputs of some rows.

    Attributes
    ----------
    atoms, codes : sequence of ndarray
        The numbers and the factors that the columns of the design are built from.
    weights : ndarray, optional
        The product of the variance weights, ``trials``, ``frequencies`` and ``sampling_weights``.
    sampling_weights : ndarray, optional
        Inverse probabilities, scaled to a mean of 1 over all fitted observations.
    strata, replicates
        The codes of a survey's strata, and its replicate weights, scaled like ``sampling_weights``.
    absorbed, cells : sequence of ndarray
        The codes of the absorbed variables, and of their terms once those are absorbed.
    multipliers : dict
        For each of the ``cells`` that is a slope, by its number, what multiplies its effects.
    tangents : dict
        For slopes, the derivatives that are not zero: of atoms by their number, and of the offset
        under -1.
    positions : ndarray, optional
        If set, only these entries of each array count. Gaps are then skipped one block at a time,
        and the data is never copied whole.
    groups, columns : dict
        The codes and the numbers that the model's `Needs` names.
    """

    size: int
    atoms: Sequence[Array]
    codes: Sequence[Array] = ()
    response: Any = None
    weights: Array | None = None
    trials: Array | None = None
    frequencies: Array | None = None
    offset: Array | None = None
    clusters: Sequence[Array] = ()
    absorbed: Sequence[Array] = ()
    cells: Sequence[Array] = ()
    tangents: dict[int, Array] = field(default_factory=dict)
    positions: Array | None = None
    groups: dict[str, Array] = field(default_factory=dict)
    columns: dict[str, Array] = field(default_factory=dict)
    sampling_weights: Array | None = None
    strata: Array | None = None
    replicates: Sequence[Array] = ()
    multipliers: dict[int, Array] = field(default_factory=dict)

    @property
    def unit_weights(self) -> Array | float:
        """The weight of one of the observations that a row's frequency counts."""
        if self.weights is None:
            return 1.0
        return self.weights if self.frequencies is None else self.weights / self.frequencies

    @property
    def repeats(self) -> Array | None:
        """How many like it each row stands for: its frequency times its sampling weight."""
        if self.frequencies is None or self.sampling_weights is None:
            return self.sampling_weights if self.frequencies is None else self.frequencies
        return np.asarray(self.frequencies * self.sampling_weights)

    def absorbed_part(self, effects: Sequence[Array]) -> Array:
        """Return what the effects of the absorbed terms add up to in each row."""
        return sum_of_effects(effects, self.cells, self.multipliers)

    def offset_of(self, part: str | None) -> Array | None:
        """Return the offset of a further part, or given None of the main one, if it has one."""
        return self.offset if part is None else self.columns.get(offset_name(part))

    def part(self, start: int, stop: int) -> Rows:
        """Return a run of the rows, with no ``positions``."""
        if self.positions is None and stop - start >= self.size:
            return self
        rows: Any = slice(start, stop) if self.positions is None else self.positions[start:stop]

        arrays: dict[str, Any] = {}
        for name, item in vars(self).items():
            if item is None or name in ("size", "positions"):
                continue
            if isinstance(item, np.ndarray):
                arrays[name] = item[rows]
            elif isinstance(item, dict):
                arrays[name] = {key: array[rows] for key, array in item.items()} if item else {}
            else:
                arrays[name] = [array[rows] for array in item] if item else item
        return Rows(min(stop, self.size) - start, **arrays)

    def gathered(self) -> Rows:
        """Return the same rows with no ``positions``, so that every entry of each array counts."""
        return self.part(0, self.size)

    def select(self, rows: Array) -> Rows:
        """Return the rows at the given places, which may repeat."""
        positions = rows if self.positions is None else self.positions[rows]
        fields: dict[str, Any] = {**vars(self), "size": len(positions), "positions": positions}
        return Rows(**fields)


class RowTable(Protocol):
    """All the rows of a design."""

    @property
    def tally(self) -> Tally:
        """How many rows there are."""

    @property
    def index(self) -> pd.Index:
        """Their labels."""

    def reduce(self, function: Callable[[Rows], Any]) -> Any:
        """Merge a function over runs of rows, in order."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """Rows in memory. ``labels`` is the data's index, and ``chosen`` its subset."""

    rows: Rows
    tally: Tally
    labels: pd.Index | None = None
    chosen: Array | None = None

    @classmethod
    def of(cls, rows: Rows) -> InMemory:
        """Return a table of rows that come from no frame."""
        total: float = rows.size
        if rows.frequencies is not None:
            total = float(rows.frequencies[... if rows.positions is None else rows.positions].sum())
        return cls(rows, Tally(rows.size, total))

    @property
    def places(self) -> Array:
        """Where in the data the rows are."""
        kept = np.arange(self.rows.size) if self.rows.positions is None else self.rows.positions
        return kept if self.chosen is None else self.chosen[kept]

    @property
    def index(self) -> pd.Index:
        """The rows' labels."""
        if self.labels is None:
            return pd.RangeIndex(self.rows.size)
        is_whole = self.chosen is None and self.rows.positions is None
        # A copy shares the labels but not their name, which the user may change.
        return self.labels.copy() if is_whole else self.labels[self.places]

    def reduce(self, function: Callable[[Rows], Any]) -> Any:
        """Apply a function to the rows."""
        return function(self.rows)


@dataclass(frozen=True, eq=False)
class NoRows:
    """The table of a loaded model, which knows only how many rows there were."""

    tally: Tally

    def refusal(self, need: str = "This") -> DataError:
        """Return the error for what needs the rows."""
        return needs_rows(need)

    @property
    def index(self) -> pd.Index:
        """Refuse."""
        raise self.refusal()

    def reduce(self, function: Callable[[Rows], Any]) -> Any:
        """Refuse."""
        raise self.refusal()


@dataclass(eq=False)
class Streamed:
    """Rows that are read and evaluated again on each pass."""

    source: Source
    columns: Sequence[str]
    evaluate: Callable[[Chunk], tuple[Rows, Tally]]
    _tally: Tally | None = field(default=None, init=False)
    _index: pd.Index | None = field(default=None, init=False)
    _hashes: Array = field(default_factory=lambda: np.empty(0), init=False)

    @property
    def tally(self) -> Tally:
        """How many rows there are. Any pass finds this out."""
        if self._tally is None:
            return self._counting_pass(lambda rows: None)[1]
        return self._tally

    @property
    def index(self) -> pd.Index:
        """The frames' labels if they are distinct, or else positions in the source or subset."""
        index = self._index
        if index is None:
            index = self._pass_with_labels(lambda rows: [])[1]
        return index.copy()

    def collect(self, function: Callable[[Rows], list[Array]]) -> Array:
        """Join arrays whose last axis runs over the rows, in the order of `index`."""
        parts, _, order = self._pass_with_labels(function)
        return np.concatenate(parts, axis=-1)[..., order]

    def is_in_order(self, hashes: Array) -> bool:
        """Return whether a pass that saw these hashes of the rows saw them in `index`'s order."""
        if self._index is None:
            self._pass_with_labels(lambda rows: [])
        return np.array_equal(hashes, self._hashes)

    def _pass_with_labels(
        self, function: Callable[[Rows], list[Array]]
    ) -> tuple[list[Array], pd.Index, Array | slice]:
        """Return a function's arrays, the index, and where its rows were in this pass.

        After a shuffle, Dask hands out the rows in another order each time. So the first pass
        takes each row's label together with its hash, and later ones find it again by that.
        """
        evaluate, is_first = self.evaluate, self._index is None

        def task(chunk: Chunk) -> tuple[list[Any], ...]:
            rows, is_kept = evaluate(chunk)[0], np.zeros(chunk.size, dtype=bool)
            is_kept[... if rows.positions is None else rows.positions] = True
            hashes = [] if chunk.hashes is None else [chunk.hashes[is_kept]]
            labels = [chunk.labels] if is_first else []
            return function(rows) if rows.size else [], hashes, [is_kept], labels

        parts, hashes, masks, labels = self.source.reduce(self.columns, task) or ([], [], [], [])
        found = np.concatenate(hashes) if hashes else np.empty(0)
        with _first_pass_lock:
            if self._index is None:
                self._hashes, self._index = found, index_of(labels, np.concatenate(masks))
        if np.array_equal(found, self._hashes):
            return parts, self._index, slice(None)
        # Rows with equal hashes have equal values, so they can stand in for each other.
        order = np.empty(len(found), dtype=np.intp)
        order[np.argsort(self._hashes)] = np.argsort(found)
        return parts, self._index, order

    def reduce(self, function: Callable[[Rows], Any]) -> Any:
        """Make a pass. Only ``evaluate`` and ``function`` travel to where the rows are."""
        return self._counting_pass(function)[0]

    def _counting_pass(self, function: Callable[[Rows], Any]) -> tuple[Any, Tally]:
        evaluate = self.evaluate

        def task(chunk: Chunk) -> tuple[Any, Tally]:
            rows, tally = evaluate(chunk)
            return function(rows) if rows.size else None, tally

        result, tally = self.source.reduce(self.columns, task) or (None, Tally())
        tally.check_not_empty()
        self._tally = tally
        return result, tally


def index_of(labels: list[pd.Index | None], is_kept: Array) -> pd.Index:
    """Return the kept rows' labels if those of all chunks are distinct, or else their positions."""
    index = None if labels[0] is None else labels[0].append(labels[1:])
    if index is None or not index.is_unique:
        index = pd.RangeIndex(len(is_kept))
    return index if is_kept.all() else index[is_kept]
