"""The columns that a model computes from each chunk, and which rows they leave usable."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.caching import cached
from regformula.data.source import Chunk, Source
from regformula.data.threads import map_reduce, own_threads
from regformula.data.values import Array, Factor, Value, as_factor, as_float, is_missing
from regformula.design.panel import Panel
from regformula.design.request import SurveyMethod
from regformula.errors import DataError, FormulaError, count, listing
from regformula.expressions.foreign import Handle
from regformula.expressions.levels import SeenLevels, recode
from regformula.expressions.nodes import (
    Apply,
    Constant,
    Node,
    blaming,
    evaluate,
    went_out_of_domain,
)
from regformula.expressions.transforms import COLUMN, STACK

# Beyond these magnitudes, sums of squares or variances leave the range of float64.
_LARGEST, _SMALLEST = 1e140, 1e-140


@dataclass(frozen=True, eq=False)
class Input:
    """One computed column, of numbers or of labels. ``label`` names it in messages."""

    label: str
    node: Node
    is_factor: bool = False

    def read(self, chunk: Chunk) -> Any:
        """Return the column: a Factor, or an array that may be narrower than float64."""
        value: Any = chunk.memo.get(self)
        if value is None:
            with blaming(self.label):
                value = as_column(evaluate(self.node, chunk), chunk.size)
                if self.is_factor:
                    value = as_factor(value)
                elif type(value) is not np.ndarray:
                    value = as_float(value)
                if isinstance(value, np.ndarray) and value.ndim != 1:
                    raise DataError("a single column is needed here")
            chunk.memo[self] = value
        return value


def columns_read_by(items: Iterable[Input]) -> list[str]:
    """Return the columns of the data that some inputs read, each once."""
    return list(dict.fromkeys(name for item in items for name in item.node.columns))


def as_column(value: Any, size: int) -> Any:
    """Return a value after checking that it has one entry for each row."""
    if isinstance(value, Handle) or not hasattr(value, "__len__") or len(value) != size:
        raise FormulaError("it does not give one value for each row")
    return value


def columns_of(node: Node, value: Array) -> list[Node]:
    """Return a node for each column of a node whose value is a matrix."""
    if isinstance(node, Apply) and node.function == STACK and len(node.args) == value.shape[1]:
        return list(node.args)
    if value.shape[1] > limits.COLUMNS:
        raise FormulaError(f"it has more than the limit of {limits.COLUMNS:,} columns")
    return [Apply(COLUMN, (node, Constant(i))) for i in range(value.shape[1])]


@dataclass(frozen=True)
class Tally:
    """How many rows were used, and why the others were not."""

    rows: int = 0
    observations: float = 0.0
    missing: int = 0
    weightless: int = 0
    missing_in: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def notes(self) -> list[str]:
        """Sentences that report the dropped rows."""
        notes = []
        if self.missing:
            where = [f"{name}: {rows:,}" for name, rows in self.missing_in.most_common()]
            notes.append(
                f"Dropped {count(self.missing, 'row')} with missing values "
                f"({listing(where, 6, quote=False)})."
            )
        if self.weightless:
            notes.append(f"Dropped {count(self.weightless, 'row')} with zero weight.")
        return notes

    def check_not_empty(self) -> None:
        """Raise if no row is left."""
        if not self.rows:
            reason = " ".join(self.notes) or "The data, or its subset, is empty."
            raise DataError(f"No rows are left to fit. {reason}")


@dataclass(frozen=True, eq=False)
class SampledUnits:
    """Each stratum's label, its number of sampling units, and their share of its population."""

    strata: pd.Index
    counts: Array
    fractions: Array


@dataclass(frozen=True, eq=False)
class Inputs:
    """Every input of a model, by role. One mask covers them all.

    Attributes
    ----------
    atoms, factors : sequence of Input
        What the columns of the design and of its further parts are built from.
    groups, numbers : mapping
        The groups and the further row columns that the model needs, by name.
    on_request : mapping
        For each part, group or row column that a prediction can do without, the inputs that are
        read only for its sake.
    skipped : frozenset of Input
        The atoms and factors that are not read. They keep their places in the numbering.
    panel : Panel, optional
        How rows are placed in time, and which of the columns that are read are lags.
    mean_sampling_weight : float
        The mean in the fitted rows. Sampling weights are divided by it, so their scale is lost.
    absorbed_slopes : sequence of int
        The atom of each of the formula's absorbed slopes.
    weights_are_counts : bool
        Whether ``weights`` are the trials of a proportion or the exposure of a rate, which
        averages over the rows count, as they do not count inverse variances.
    survey : SurveyMethod, optional
        Set if a survey has more than weights. Its sampling units are then the ``clusters``.
    units : SampledUnits, optional
        With sampling weights, the units in all the data's rows, fitted or not.
    """

    atoms: Sequence[Input]
    factors: Sequence[Input]
    offsets: Sequence[Input] = ()
    absorbed: Sequence[Input] = ()
    response: Input | None = None
    weights: Input | None = None
    trials: Input | None = None
    frequencies: Input | None = None
    clusters: Sequence[Input] = ()
    may_drop: bool = True
    groups: Mapping[str, Input] = field(default_factory=dict)
    numbers: Mapping[str, Input] = field(default_factory=dict)
    on_request: Mapping[str, Sequence[Input]] = field(default_factory=dict)
    skipped: frozenset[Input] = frozenset()
    panel: Panel | None = None
    sampling_weights: Input | None = None
    mean_sampling_weight: float = 1.0
    weights_are_counts: bool = False
    absorbed_slopes: Sequence[int] = ()
    survey: SurveyMethod | None = None
    strata: Input | None = None
    replicates: Sequence[Input] = ()
    units: SampledUnits | None = None

    @cached
    def weightings(self) -> list[Input]:
        """The inputs whose product is each row's weight."""
        items = (self.weights, self.trials, self.frequencies, self.sampling_weights)
        return [item for item in items if item]

    @cached
    def all(self) -> list[Input]:
        """Every input that is read."""
        response = [self.response] if self.response else []
        in_terms = [item for item in (*self.atoms, *self.factors) if item not in self.skipped]
        others = [*self.offsets, *self.absorbed, *self.weightings, *self.clusters]
        others += [self.strata] if self.strata else self.replicates
        return [*response, *in_terms, *others, *self.groups.values(), *self.numbers.values()]

    @cached
    def columns(self) -> list[str]:
        """The columns of the data that are read."""
        return columns_read_by(self.all)

    def for_prediction(self, also: Collection[str] = ()) -> Inputs:
        """Return the inputs that new rows must supply, and those of the names in ``also``."""
        skipped = {item for items in self.on_request.values() for item in items}
        for name in also:
            skipped.difference_update(self.on_request.get(name, ()))
        return Inputs(
            self.atoms,
            self.factors,
            self.offsets,
            self.absorbed,
            groups={name: item for name, item in self.groups.items() if item not in skipped},
            numbers={name: item for name, item in self.numbers.items() if item not in skipped},
            skipped=frozenset(skipped),
            absorbed_slopes=self.absorbed_slopes,
        )

    def screen(self, chunk: Chunk) -> tuple[Array | None, Tally]:
        """Return the positions of the usable rows (None for all), or raise for bad ones."""
        if self not in chunk.memo:
            chunk.memo[self] = self._screen(chunk)
        positions, tally = chunk.memo[self]
        return positions, tally

    def _screen(self, chunk: Chunk) -> tuple[Array | None, Tally]:
        gaps, faults = find_gaps(self.all, chunk)
        if not (gaps or faults or self.weightings):
            return None, Tally(chunk.size, chunk.size)
        keep = ~functools.reduce(np.logical_or, gaps.values()) if gaps else None
        missing_in = Counter({name: int(np.count_nonzero(rows)) for name, rows in gaps.items()})
        if gaps and not self.may_drop:
            where = [f"{name} ({count(rows, 'row')})" for name, rows in missing_in.items()]
            raise DataError(
                f"Values are missing in {listing(where, quote=False)}. "
                'Fill them, or use missing="drop".'
            )
        complete = chunk.size if keep is None else int(np.count_nonzero(keep))
        for item in self.weightings:
            keep = _weighted_rows(item, chunk, keep)
        for label, rows in faults.items():
            if bad := np.count_nonzero(rows if keep is None else rows & keep):
                raise DataError(
                    f"{label} is infinite or undefined in {count(bad, 'row')}. "
                    "Correct the values, or leave those rows out with subset=."
                )
        positions = None if keep is None else np.flatnonzero(keep)
        size = chunk.size if positions is None else len(positions)
        total: float = size
        if self.frequencies:
            total = float(
                self.frequencies.read(chunk).sum(where=True if keep is None else keep, dtype=float)
            )
        return positions, Tally(size, total, chunk.size - complete, complete - size, missing_in)


def _weighted_rows(item: Input, chunk: Chunk, keep: Array | None) -> Array | None:
    weights = item.read(chunk)
    if not len(weights) or weights.min() > 0:
        return keep
    if negative := np.count_nonzero(weights < 0 if keep is None else (weights < 0) & keep):
        raise DataError(
            f"The weights ({item.label}) are negative in {count(negative, 'row')}. "
            "They must be zero or more."
        )
    return np.asarray(weights != 0 if keep is None else (weights != 0) & keep)


def find_gaps(inputs: Sequence[Input], chunk: Chunk) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return, by label, the rows that are missing and those that are infinite or undefined."""
    gaps: dict[str, Array] = {}
    faults: dict[str, Array] = {}
    for item, value in _suspects(inputs, chunk):
        missing = is_missing(value)
        bad = np.zeros(chunk.size, dtype=bool) if item.is_factor else np.isinf(value)
        if went_out_of_domain(item.node, chunk):
            given = [is_missing(chunk.columns[name]) for name in item.node.columns]
            bad |= missing & ~np.logical_or.reduce(given)
            missing = missing & ~bad
        for found, rows in ((gaps, missing), (faults, bad)):
            if rows.any():
                found[item.label] = found[item.label] | rows if item.label in found else rows
    return gaps, faults


def _suspects(inputs: Sequence[Input], chunk: Chunk) -> list[tuple[Input, Any]]:
    """Return the inputs that may not be clean. A finite sum of squares clears one quickly."""
    if not chunk.size:
        return []
    suspects, floats = [], []
    for item in inputs:
        value = item.read(chunk)
        if isinstance(value, Factor):
            if value.codes.min() < 0:
                suspects.append((item, value))
        elif value.dtype.kind == "f":
            floats.append((item, value))

    def squares(rows: slice) -> Array:
        with np.errstate(all="ignore"):
            return np.array([(part := value[rows]).dot(part) for _, value in floats], dtype=float)

    # Columns may be interleaved in memory; going by blocks of rows then reads it only once.
    is_interleaved = any(not value.flags.contiguous for _, value in floats)
    step = max(2**19 // len(floats), 2048) if is_interleaved else 2**18
    with own_threads(chunk.size):
        totals = map_reduce(squares, [slice(i, i + step) for i in range(0, chunk.size, step)])
    for (item, value), total in zip(floats, totals.tolist(), strict=True):
        if not math.isfinite(total):
            suspects.append((item, value))
        elif not _SMALLEST**2 < total < _LARGEST**2:
            check_magnitude(item.label, float(np.abs(value).max()))
    return suspects


def check_magnitude(label: str, size: float) -> None:
    """Raise if numbers of this size cannot be squared in float64."""
    if size and not _SMALLEST < size < _LARGEST:
        raise DataError(
            f"{label} is too {'small' if size < 1 else 'large'} to square in floating point. "
            "Change its units."
        )


@dataclass(frozen=True, eq=False)
class Crossing:
    """The names and the levels of crossed variables, such as ``state^year``.

    Each combination has one integer key, whose digits are the variables' codes. With 50 states and
    10 years, state 3 in year 7 has the key 3 * 11 + 7. (Each variable has one digit to spare, for
    a level that the fit never saw.) The keys are then an ordinary factor, which merges across
    chunks, sorts by the first variable, and costs nothing for the combinations that never occur.
    """

    names: list[str]
    levels: list[Array]

    @classmethod
    def of(cls, factors: Sequence[Input], source: Source, head: Chunk) -> Crossing:
        """Learn the levels of each factor. For data in chunks, that takes a pass."""

        def look(chunk: Chunk) -> tuple[SeenLevels, ...]:
            return tuple(SeenLevels.of(item.read(chunk)) for item in factors)

        columns = columns_read_by(factors)
        seen = None if source.in_memory else source.reduce(columns, look)
        levels = [found.in_order() for found in seen or look(head)]
        return cls([item.label for item in factors], levels)

    def __post_init__(self) -> None:
        if math.prod(len(known) + 1 for known in self.levels) > np.iinfo(np.int64).max:
            raise DataError(
                f"{':'.join(self.names)} has too many possible combinations to number. "
                "Store the groups as one column of the data."
            )

    def keys(self, *values: Value) -> Array:
        """Return the key of each row, masked where one of the variables is missing."""
        factors = [as_factor(value) for value in values]
        keys = self.keys_of_codes(list(map(recode, factors, self.levels)))
        missing = np.logical_or.reduce([factor.codes < 0 for factor in factors])
        return np.ma.array(keys, mask=missing) if missing.any() else keys

    def keys_of_codes(self, codes: Sequence[Array]) -> Array:
        """Return the key of each row, given its position in each variable's levels or -1."""
        keys = np.zeros(len(codes[0]), dtype=np.int64)
        for digits, known in zip(codes, self.levels, strict=True):
            keys *= len(known) + 1
            keys += np.where(digits < 0, np.int64(len(known)), digits)
        return keys

    def labels(self, keys: Array) -> pd.MultiIndex:
        """Return the combinations that some keys stand for."""
        digits = np.unravel_index(keys, [len(known) + 1 for known in self.levels])
        arrays = [known[codes] for known, codes in zip(self.levels, digits, strict=True)]
        return pd.MultiIndex.from_arrays(arrays, names=self.names)
