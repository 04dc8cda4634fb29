"""A design written out in memory, for the fits that are not sums over rows.

Quantile and robust regression are such fits: they need all residuals at once, to order them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula import limits
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import DataError
from regformula.numerics.factorization import Factorization, factorize

# So many rows of a few columns stay in the cache of the processor.
_SLICE = 2048
# The share of their total that rounding may leave in a running sum of fractional frequencies.
_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class Dense:
    """The working columns of all rows.

    Attributes
    ----------
    x : ndarray
        One line for each column.
    y : ndarray
        The response less its centre and the offset.
    """

    factors: Factorization
    rows: Rows
    x: Array
    y: Array

    @classmethod
    def of(cls, design: Design, model: str) -> Dense:
        """Factorise a design and write it out. ``model`` begins the message if that cannot be."""
        rows = held_densely(design, model)
        factors = factorize(design.shifted(response=True))
        if not len(factors.root):
            raise DataError(f"{model} needs at least one column that is not 0.")
        x = factors.design.collect(lambda block: block.dense(), wide=True)
        return cls(factors, rows, x, factors.design.collect(lambda block: block.target))


def held_densely(design: Design, model: str) -> Rows:
    """Return all rows at once, or raise if they or their columns would not fit in memory."""
    rows = design.held(model)
    if design.entries > limits.DENSE_ENTRIES:
        raise DataError(
            f"{model} writes out its {len(design.layout.names):,} columns for {rows.size:,} rows, "
            f"and the limit is {limits.DENSE_ENTRIES:,} entries. Use fewer levels or rows."
        )
    return rows


def variance_weights(rows: Rows) -> Array | None:
    """Return what the rows' weights are apart from their repeats, or None if all are 1."""
    repeats = rows.repeats
    if rows.weights is None or rows.weights is repeats:
        return None
    weights = rows.weights if repeats is None else rows.weights / repeats
    return None if (weights == 1).all() else np.asarray(weights)


def gram(x: Array, weights: Array | None) -> Array:
    """Return Σ w x x' over the columns of ``x``."""
    if weights is None:
        return np.asarray(np.dot(x, x.T))
    total = np.zeros((len(x), len(x)))
    for start in range(0, len(weights), _SLICE):
        part = x[:, start : start + _SLICE]
        total += np.dot(part * weights[start : start + _SLICE], part.T)
    return total


def quantile(values: Array, q: float, frequencies: Array | None = None) -> float:
    """Return ``np.quantile`` of the values, each repeated as often as its frequency says.

    The q-th quantile of n sorted values lies at the place q (n - 1), counted from 0, and is linear
    between them: type 7 of Hyndman and Fan (1996), which is R's and NumPy's default.
    """
    size = len(values) if frequencies is None else float(frequencies.sum())
    below, share = divmod(q * max(size - 1, 0), 1)
    if frequencies is None:
        place = int(below)
        parted = np.partition(values, place)
        low = parted[place]
        high = parted[place + 1 :].min() if share else low
    else:
        order = np.argsort(values)
        wanted = np.array([below, below + 1]) + _ROUNDING * size
        places = np.searchsorted(np.cumsum(frequencies[order]), wanted, side="right")
        low, high = values[order.take(places, mode="clip")]
    return float(low + share * (high - low))
