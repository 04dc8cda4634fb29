"""The absorbed factors that cross the clusters, as columns: they add to each one's leverage."""

from __future__ import annotations

import numpy as np

from regformula.core.fit import Fit
from regformula.data.values import Array, quotient
from regformula.design.block import summing
from regformula.errors import DataError
from regformula.numerics.absorbed import is_nested

# The most levels of absorbed factors that cross the clusters, and the most levels times rows.
_MOST_LEVELS, _MOST_ENTRIES = 2000, 10**8
# A combination of dummies that keeps less of its sum of squares than this is redundant.
_REDUNDANT = 1e-10


def crossing_columns(fit: Fit, clusters: Array, weights: Array | None, need: str) -> Array:
    """Return what the absorbed factors add to the design, as columns orthonormal under weights.

    The finest factor that lies within the clusters needs none: it acts on each cluster by itself,
    and the design and the residuals are already free of it.
    """
    rows = fit.design.held(need)
    nested = [codes for codes in rows.cells if is_nested(codes, clusters)]
    finest = max(nested, key=np.max, default=None)
    crossing = [codes for codes in rows.cells if finest is None or not is_nested(finest, codes)]
    levels = [np.flatnonzero(np.bincount(codes)) for codes in crossing]
    width = sum(map(len, levels))
    if not width:
        return np.empty((rows.size, 0))
    if width > _MOST_LEVELS or width * rows.size > _MOST_ENTRIES:
        raise DataError(
            f"{need} needs a column for each absorbed level that crosses the clusters. There are "
            f"{width:,} in {rows.size:,} rows, and the limit is {_MOST_LEVELS:,} levels or "
            f'{_MOST_ENTRIES:,} entries. Use cov_type="cluster".'
        )
    pairs = zip(crossing, levels, strict=True)
    columns = np.hstack([codes[:, None] == used for codes, used in pairs], dtype=float)
    weights = np.ones(rows.size) if weights is None else weights
    columns /= np.sqrt(weights @ columns)
    if finest is not None:
        totals = np.bincount(finest, weights)
        means = quotient(1, totals, 0.0)[:, None] * (
            summing(finest, len(totals), weights) @ columns
        )
        columns -= means[finest]
    squares, axes = np.linalg.eigh(columns.T @ (weights[:, None] * columns))
    is_new = squares > _REDUNDANT
    return np.asarray(columns @ (axes[:, is_new] / np.sqrt(squares[is_new])))
