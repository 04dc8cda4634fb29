"""The rank of the dummies of several factors: the degrees of freedom that absorbing them takes.

The rank is the number of levels less the *nullity*: the number of independent effects α that add
up to zero in every row. Three steps count those.

1. Two rows that differ in one factor alone force equal α on its two levels. Merging such levels
   keeps the nullity, and usually leaves few (Weeks and Williams 1964, "A note on the determination
   of connectedness in an N-way cross classification"). With two factors, what is left are the
   connected sets of levels, each of which has one redundancy.
2. With more, the rank of what is left comes from a pivoted Cholesky factor, if that is affordable.
   Parts of the data that share no level, such as regions, can be counted one at a time.
3. Otherwise each factor loses what it has in common with earlier ones, taken one at a time. That
   is exact for nested factors and for the three of a gravity model. It can miss a relation that
   needs three factors at once, and the rank is then slightly too high.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from regformula.data.codes import renumbered
from regformula.data.values import Array
from regformula.numerics.absorbed.projection import Dummies, NormalEquations

# Step 2 takes about a quarter of a second for so many levels beyond the largest factor's.
_MOST_LEVELS = 2500
# Unconnected parts are taken together up to about so many levels, which spares calls.
_BATCH_LEVELS = 400
# A pivot below this share of its level's rows is rounding error, which is near 1e-13. A true one
# is at least about 1 / (rows in the level × levels).
_ZERO_PIVOT = 1e-10
# So many random links for each node connect nearly all that can be, and settle the other links.
_LINKS_PER_NODE = 8


def rank_of(codes: Sequence[Array], sizes: Sequence[int]) -> int:
    """Return the rank of the dummies of some factors. Levels with no rows count for nothing."""
    factors = [(places, len(used)) for used, places in map(renumbered, codes, sizes)]
    return sum(size for _, size in factors) - _nullity(factors)


def rank_with_slopes(equations: NormalEquations) -> int | None:
    """Return the rank of terms of any kind by step 2 alone, or None if that is not affordable."""
    dummies = equations.dummies
    if sum(dummies.sizes[j] for j in dummies.others) > _MOST_LEVELS:
        return None
    leading = int(np.count_nonzero(equations.pivots))
    return leading + _schur_rank(equations) if dummies.others else leading


def connected_sets(first: Array, second: Array, sizes: tuple[int, int]) -> tuple[Array, Array]:
    """Return the connected set of each level of two factors, which their rows link.

    A level of the first that has no rows is in set -1.
    """
    partner = np.full(sizes[0], -1)
    partner[first] = second
    sets = _components(second, partner.take(first), sizes[1])
    return np.where(partner < 0, -1, sets[partner]), sets


def _components(first: Array, second: Array, size: int) -> Array:
    """Return the connected component of each node, given the two ends of each link."""
    from scipy.sparse.csgraph import connected_components

    def components(starts: Array, ends: Array) -> Array:
        graph = sparse.coo_array((np.ones(len(starts)), (starts, ends)), (size, size))
        return np.asarray(connected_components(graph, directed=False)[1], dtype=np.intp)

    stride = max(len(first) // (_LINKS_PER_NODE * size), 1)
    labels = components(first[::stride], second[::stride])
    if stride == 1 or not labels.any():
        return labels
    first, second = labels.take(first), labels.take(second)
    is_new = first != second
    return np.asarray(components(first[is_new], second[is_new])[labels])


# Each row's level, and the number of levels, all of which occur.
_Factor = tuple[Array, int]


def _nullity(factors: list[_Factor]) -> int:
    factors = sorted(factors, key=lambda factor: -factor[1])
    if len(factors) == 1:
        return 0
    if factors[-1][1] == 1:
        # A constant adds nothing to any other factor.
        return 1 + _nullity(factors[:-1])
    if len(factors) == 2:
        return _shared(*factors)[1]
    for i in range(len(factors)):
        merged = _merged(factors[i], factors[:i] + factors[i + 1 :])
        # Each merger takes a few passes, so one that gains little is left to the later steps.
        if merged[1] <= factors[i][1] // 2:
            return _nullity([*factors[:i], merged, *factors[i + 1 :]])
    levels = sum(size for _, size in factors[1:])
    if levels <= _MOST_LEVELS:
        dummies = Dummies([codes for codes, _ in factors], [size for _, size in factors])
        return levels - _schur_rank(dummies.equations(None))
    batches = _unconnected_rows(factors)
    if len(batches) == 1:
        return _least_nullity(factors)
    return sum(_nullity([_in_rows(factor, rows) for factor in factors]) for rows in batches)


def _unconnected_rows(factors: Sequence[_Factor]) -> list[Array]:
    """Return the positions of the rows, in batches that have no level in common."""
    parts = factors[0]
    for factor in factors[1:]:
        parts = _shared(factor, parts)
    levels = np.zeros(parts[1], dtype=np.intp)
    for codes, size in factors[1:]:
        part_of_level = np.empty(size, dtype=np.intp)
        part_of_level[codes] = parts[0]
        levels += np.bincount(part_of_level, minlength=parts[1])
    # With the largest first, a part that is too large for step 2 is alone in its batch.
    order, batch_of_part = np.argsort(-levels), np.empty_like(levels)
    batch_of_part[order] = (np.cumsum(levels[order]) - levels[order]) // _BATCH_LEVELS
    batches = batch_of_part.take(parts[0])
    rows = np.argsort(batches, kind="stable")
    return np.split(rows, np.flatnonzero(np.diff(batches[rows])) + 1)


def _in_rows(factor: _Factor, rows: Array) -> _Factor:
    codes, distinct = pd.factorize(factor[0].take(rows))
    return codes, len(distinct)


def _shared(other: _Factor, factor: _Factor) -> _Factor:
    """Return ``factor`` with the levels merged that a level of ``other`` links."""
    sets = connected_sets(other[0], factor[0], (other[1], factor[1]))[1]
    return sets.take(factor[0]), int(sets.max()) + 1


def _merged(factor: _Factor, others: Sequence[_Factor]) -> _Factor:
    """Return a factor with the levels merged that occur in the same cell of the others."""
    cells, count = others[0]
    for codes, size in others[1:]:
        cells, count = cells * size + codes, count * size
        if count > len(cells):
            cells, distinct = pd.factorize(cells)
            count = len(distinct)
    return _shared((cells, count), factor)


def _schur_rank(equations: NormalEquations) -> int:
    """Return the rank that the other factors add to the first, which is the largest."""
    norms = np.sqrt(np.concatenate([equations.counts[j] for j in equations.dummies.others]))
    norms[norms == 0] = 1
    scaled = equations.schur.toarray() / norms / norms[:, None]
    if scaled.diagonal().max() < _ZERO_PIVOT:
        return 0
    return int(lapack.dpstrf(scaled, tol=_ZERO_PIVOT)[2])


def _least_nullity(factors: Sequence[_Factor]) -> int:
    """Return a lower bound on the nullity, from what pairs of factors have in common."""
    nullity = 0
    for i in range(1, len(factors)):
        shared = [_shared(earlier, factors[i]) for earlier in factors[:i]]
        finest = sorted(shared, key=lambda factor: -factor[1])[:2]
        nullity += sum(size for _, size in finest) - _nullity(finest)
    return nullity
