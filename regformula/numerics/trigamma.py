"""The trigamma function ψ′, which SciPy has only by way of a slow ζ(2, x).

The recurrence ψ′(x) = 1/x² + ψ′(x + 1) leads to where this series is accurate to rounding:

    ψ′(x) = 1/x + 1/(2x²) + Σ_k B_2k / x^(2k + 1)

The B are Bernoulli's numbers (Abramowitz and Stegun 1964, equations 6.4.6 and 6.4.12).
"""

from __future__ import annotations

import numpy as np

from regformula.data.values import Array

# From here on, the first term that the series leaves out is below 1e-15 of the sum.
_SERIES_FROM = 10
# B_14, B_12, ..., B_2.
_BERNOULLI = 7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6


def trigamma(x: Array) -> Array:
    """Return ψ′(x), for x > 0."""
    steps = sum(1 / np.square(x + k) for k in range(_SERIES_FROM))
    inverse = 1 / (x + _SERIES_FROM)
    series = np.polyval(_BERNOULLI, inverse * inverse)
    return np.asarray(steps + inverse * (1 + inverse * (0.5 + inverse * series)))
