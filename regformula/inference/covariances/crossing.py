"""The absorbed factors that cross the clusters, as columns. They add to the clusters' leverage."""

from __future__ import annotations

import numpy as np

from regformula.core.fit import Fit
from regformula.data.codes import is_nested
from regformula.data.values import Array, quotient
from regformula.design.block import summing, times
from regformula.design.rows import Rows
from regformula.errors import DataError
from regformula.numerics.absorbed.projection import TOLERANCE, Dummies

# The most levels of absorbed factors that cross the clusters, for CR2 and the wild bootstrap.
_MOST_LEVELS = 2000
# The most such levels times rows.
_MOST_CROSSING_ENTRIES = 10**8
# A combination of dummies that keeps less of its sum of squares than this is redundant.
_REDUNDANT = 1e-10


def crossing_columns(fit: Fit, clusters: Array, weights: Array | None, need: str) -> Array:
    """Return what the absorbed factors add to the design, as columns orthonormal under weights.

    The finest factor that lies within the clusters needs no columns, nor do its slopes: it acts on
    each cluster by itself, and the design and the residuals are already free of it.
    """
    rows = fit.design.held(need)
    cells, slopes = rows.cells, rows.multipliers
    inside, crossing = _inside_and_crossing(rows, clusters)
    levels = [np.flatnonzero(np.bincount(cells[i])) for i in crossing]
    width = sum(map(len, levels))
    if not width:
        return np.empty((rows.size, 0))
    if width > _MOST_LEVELS or width * rows.size > _MOST_CROSSING_ENTRIES:
        raise DataError(
            f"{need} needs a column for each absorbed level that crosses the clusters. There are "
            f"{width:,} in {rows.size:,} rows, and the limit is {_MOST_LEVELS:,} levels or "
            f'{_MOST_CROSSING_ENTRIES:,} entries. Use cov_type="cluster".'
        )
    pairs = zip(crossing, levels, strict=True)
    dummies = [times(cells[i] == used[:, None], slopes.get(i)) for i, used in pairs]
    columns = np.vstack(dummies, dtype=float).T
    weights = np.ones(rows.size) if weights is None else weights
    columns *= quotient(1, np.sqrt(weights @ columns**2), 0.0)
    if inside:
        # Partial out the finest factor and its slopes.
        finest = cells[inside[0]]
        size = int(finest.max()) + 1
        own_slopes = {k: slopes[i] for k, i in enumerate(inside) if i in slopes}
        own = Dummies([finest] * len(inside), [size] * len(inside), own_slopes)
        totals = [summing(finest, size, times(weights, slopes.get(i))) @ columns for i in inside]
        columns -= own.dot(own.equations(weights).solve(totals, np.full(width, TOLERANCE)))
    squares, axes = np.linalg.eigh(columns.T @ (weights[:, None] * columns))
    is_new = squares > _REDUNDANT
    return np.asarray(columns @ (axes[:, is_new] / np.sqrt(squares[is_new])))


def _inside_and_crossing(rows: Rows, clusters: Array) -> tuple[list[int], list[int]]:
    """Return the absorbed terms of the finest factor within the clusters, and those it lacks."""
    cells, slopes = dict(enumerate(rows.cells)), rows.multipliers
    nested = [i for i, codes in cells.items() if is_nested(codes, clusters)]
    if not nested:
        return [], list(cells)
    finest = cells[max(nested, key=lambda i: cells[i].max())]
    inside = [i for i in nested if np.array_equal(cells[i], finest)]
    spanned = []
    if inside[0] not in slopes:
        spanned = [i for i in cells if i not in slopes and is_nested(finest, cells[i])]
    return inside, [i for i in cells if i not in inside + spanned]
