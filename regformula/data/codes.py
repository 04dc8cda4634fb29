"""Groups of rows as integer codes: how to number them, cross them, and tell whether they nest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from regformula.data.values import Array


def renumbered(codes: Array, size: int) -> tuple[Array, Array]:
    """Return which of ``size`` possible codes occur, in order, and each row's place among them."""
    # Where few of the possible codes can occur, sorting the rows is quicker than a table of all.
    if size > 4 * len(codes):
        return np.unique(codes, return_inverse=True)
    occurs = np.zeros(size, dtype=bool)
    occurs[codes] = True
    return np.flatnonzero(occurs), codes if occurs.all() else (np.cumsum(occurs) - 1).take(codes)


def crossed_codes(codes: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, Array]:
    """Return the combinations of some factors' codes that occur, sorted by the first factor.

    Returns
    -------
    cells : ndarray
        Each row's combination, or -1 if one of its codes is.
    combinations : ndarray
        The codes of each combination, with a row for each factor.
    """
    is_known = np.logical_and.reduce([own >= 0 for own in codes])
    rows = slice(None) if is_known.all() else is_known
    found, combinations = np.zeros(1, dtype=np.int64), np.empty((0, 1), dtype=np.int64)
    # Numbering again after each factor keeps the keys from overflowing.
    for own, size in zip(codes, sizes, strict=True):
        found, keys = pd.factorize(found.astype(np.int64) * size + own[rows], sort=True)
        combinations = np.vstack([combinations[:, keys // size], keys % size])
    cells = np.full(len(is_known), -1)
    cells[rows] = found
    return cells, combinations


def is_nested(inner: Array, outer: Array) -> bool:
    """Return whether rows that share an ``inner`` code always share an ``outer`` code or value."""
    # The last slot takes the code -1.
    owner = np.empty(int(inner.max()) + 2, dtype=outer.dtype)
    owner[inner] = outer
    return np.array_equal(owner[inner], outer, equal_nan=True)
