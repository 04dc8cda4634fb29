"""The folds that choose a penalty. In memory they are those of ``cross_validate``."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import InMemory, Rows
from regformula.errors import DataError, Error
from regformula.interface.cross_validation import FOLDS, deal_repeats, folds_of

# The row column that holds each row's fold.
FOLD = "fold"


@dataclass(frozen=True)
class Split:
    """How rows are split. The default is one fold, and so no cross-validation."""

    count: int = 1
    note: str = ""

    def sorted(self, rows: Rows) -> tuple[Rows, list[int]]:
        """Return some rows in the order of their folds, and the boundaries between the folds."""
        if self.count == 1:
            return rows, [0, rows.size]
        rows = self._dealt(rows)
        codes = rows.columns[FOLD]
        # Small integers sort fastest.
        order = np.argsort(codes.astype(np.min_scalar_type(self.count)), kind="stable")
        ends = np.bincount(codes, minlength=self.count).cumsum().tolist()
        return rows.select(order).gathered(), [0, *ends]

    def _dealt(self, rows: Rows) -> Rows:
        return rows


@dataclass(frozen=True)
class _InChunks(Split):
    """Deals each block of rows as it comes, or whole clusters by ``of_clusters``."""

    seed: int = 0
    of_clusters: Array | None = None

    def _dealt(self, rows: Rows) -> Rows:
        if self.of_clusters is not None:
            return replace(rows, columns={FOLD: self.of_clusters[rows.clusters[0]]})
        # Blocks come in any order, so each has a generator of its own.
        random = np.random.default_rng([self.seed, zlib.crc32(rows.response.tobytes())])
        if rows.frequencies is None or (rows.frequencies % 1).any():
            codes = (random.permutation(rows.size) + random.integers(self.count)) % self.count
            return replace(rows, columns={FOLD: codes})
        dealt = deal_repeats(rows.frequencies.astype(np.int64), self.count, random)
        places, codes = np.nonzero(dealt)
        return _with_folds(rows, places, codes, dealt[places, codes])


def _with_folds(rows: Rows, places: Array, codes: Array, repeats: Array) -> Rows:
    """Return the rows, with a copy in each fold that has some of a row's repeats."""
    if len(places) > rows.size:
        rows = rows.select(places).gathered()
        rows = replace(rows, weights=rows.weights * repeats / rows.frequencies, frequencies=repeats)
    return replace(rows, columns={FOLD: codes})


def split(design: Design, folds: Any, seed: int) -> tuple[Design, Split]:
    """Return the folds that ``folds=`` asks for, and the design whose rows they can sort."""
    clusters = design.schema.inputs.clusters
    if len(clusters) > 1:
        raise Error("Folds can keep the clusters of one way whole, not of two. Give one.")
    if not isinstance(seed, Integral) or seed < 0:
        raise Error(f"seed must be a whole number that is not negative, not {seed!r}.")
    if isinstance(design.table, InMemory):
        plan, rows = folds_of(design, folds, seed), design.held("Cross-validation")
        if len(plan.labels) < 2:
            raise DataError("Cross-validation needs two folds or more. Give a number as penalty=.")
        if rows.clusters and not is_nested(rows.clusters[0][plan.rows], plan.codes):
            raise DataError(
                f"folds= splits some clusters of {clusters[0].label}. Give one of the two."
            )
        rows = _with_folds(rows, plan.rows, plan.codes, plan.repeats)
        return design.with_rows(rows), Split(len(plan.labels), plan.note)
    # The data come in chunks, so the rows are assigned as they arrive.
    size = len(design.schema.levels[clusters[0]]) if clusters else None
    folds = min(FOLDS, size or FOLDS) if folds is None else folds
    if not isinstance(folds, int | np.integer) or not 2 <= folds <= (size or folds):
        raise DataError(
            "With data that is read in chunks, folds= is a number, from 2 to that of any clusters. "
            "To keep groups of rows together, give them as cluster=."
        )
    note = f"Each {'cluster' if size else 'row'} is dealt to a fold at random (seed {seed})."
    of_clusters = np.random.default_rng(seed).permutation(size) % folds if size else None
    return design, _InChunks(int(folds), note, seed, of_clusters)
