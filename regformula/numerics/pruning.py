"""Drop the rows that an absorbed level's own effect fits perfectly.

They say nothing about the other coefficients, but would count as rows and as clusters (Correia
2015, "Singletons, cluster-robust standard errors and fixed effects: a bad mix"). There are two
kinds, as in fixest. A *singleton* is alone in its level. A *saturated* level has all its responses
at one end of their range, such as counts that are all 0, so that its effect is infinite. Each drop
may cause another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array
from regformula.design.rows import Rows
from regformula.numerics.dummies import Dummies


@dataclass(frozen=True, eq=False)
class Pruning:
    """The rows that are kept, each factor's levels that have some, and how many rows went."""

    kept: Array
    used: list[Array]
    singletons: int
    saturated: int
    saturated_levels: int


def prune(rows: Rows, dummies: Dummies, ends: Sequence[float], kept: Array) -> Pruning:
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
            for codes, count, total in zip(rows.cells, counts, totals, strict=True):
                if (levels := (count > 0) & (total == 0)).any():
                    is_saturated |= levels.take(codes) & kept
                    saturated_levels += int(np.count_nonzero(levels))
        if not is_saturated.any():
            used = [count > 0 for count in counts]
            return Pruning(kept, used, singletons, saturated, saturated_levels)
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
        for owner, count, levels in zip(owners, counts, lone, strict=True):
            found.append(owner[levels[count[levels] == 1]])
        drop = np.unique(np.concatenate(found)).astype(np.intp)
        if rows.frequencies is not None:
            drop = drop[rows.frequencies[drop] == 1]
        kept[drop] = False
        dropped += len(drop)
        lone = [codes[drop] for codes in rows.cells]
        for owner, count, levels in zip(owners, counts, lone, strict=True):
            np.subtract.at(count, levels, 1)
            np.subtract.at(owner, levels, drop)
    return dropped
