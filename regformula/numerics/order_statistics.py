"""Sample quantiles of values that may each stand for several repeats.

The q-th quantile of n sorted values lies at the place q (n - 1), counted from 0, and is linear
between them: type 7 of Hyndman and Fan (1996), which is R's and NumPy's default.
"""

from __future__ import annotations

import numpy as np

from regformula.data.values import Array

# The share of their total that rounding may leave in a running sum of fractional frequencies.
_ROUNDING = 1e-13


def quantile(values: Array, q: float, frequencies: Array | None = None) -> float:
    """Return ``np.quantile`` of the values, each repeated as often as its frequency says."""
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
