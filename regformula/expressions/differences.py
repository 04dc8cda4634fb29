"""The derivative of a function that is not listed, such as the caller's own, from its values.

The central difference D(h) = (f(x + h) − f(x − h)) / 2h is taken at ever shorter steps h. A row's
derivative is accepted when two successive D agree, and the bend f(x + h) − 2 f(x) + f(x − h) has
shrunk with h. Across a jump neither happens, since D grows as 1/h and the bend stays, so a jump is
never mistaken for a slope. At a corner both happen, and D is the mean of the two sides.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from regformula.data.values import Array

# Relative to the spread of x. About the cube root of the machine precision, where a central
# difference is most accurate.
_FIRST_STEP = 2.0**-17
# Steps shrink to 1e-28 of the spread, for the logarithm of a column that spans many magnitudes.
_SHRINK, _ATTEMPTS = 8, 26
# The shorter step's error is 1/64 of the disagreement, so the derivative has eight good digits.
_AGREEMENT = 2.0**-21
# The rounding error of a function's value: 16 units in the last place.
_ROUNDING = 2.0**-48
# A step straddles a corner in a row or two. If more turn flat, the function rounds its result.
_MOST_TURNING_FLAT = 0.01


class _Difference(NamedTuple):
    slope: Array
    bend: Array
    width: Array


def verified_slopes(function: Callable[[Array], Array], x: Array, spread: float) -> Array:
    """Return the derivative of a row-by-row function at each x, or NaN where it is not smooth.

    ``spread`` is the scale on which x varies, such as its standard deviation.
    """
    with np.errstate(all="ignore"):
        middle = function(x)
        noise = _ROUNDING * (np.abs(middle) + np.nanstd(middle))
        # Beside a large x, a step must still span many representable numbers.
        step = _FIRST_STEP * np.maximum(spread or 1.0, _FIRST_STEP * np.abs(x))
        first = coarse = _difference(function, x, middle, step)
        slopes = np.full(len(x), np.nan)
        is_open = ~np.isnan(x)
        for _ in range(_ATTEMPTS):
            step = step / _SHRINK
            fine = _difference(function, x, middle, step)
            allowed = _AGREEMENT * np.abs(fine.slope) + noise / fine.width
            agrees = np.abs(fine.slope - coarse.slope) <= allowed
            is_continuous = (
                fine.bend
                <= coarse.bend * 2 / _SHRINK + noise + _AGREEMENT * fine.width * np.abs(fine.slope)
            )
            has_settled = is_open & agrees & is_continuous & np.isfinite(allowed)
            slopes[has_settled] = fine.slope[has_settled]
            is_open &= ~has_settled
            if not is_open.any():
                break
            coarse = fine
        turned_flat = (slopes == 0) & (np.abs(first.slope) * first.width > _SHRINK * noise)
    if np.count_nonzero(turned_flat) > 2 + _MOST_TURNING_FLAT * len(x):
        slopes[turned_flat] = np.nan
    return slopes


def _difference(
    function: Callable[[Array], Array], x: Array, middle: Array, step: Array
) -> _Difference:
    below, above = x - step, x + step
    low, high = function(below), function(above)
    # The distance between the rounded points, which is not quite twice the step.
    width = above - below
    return _Difference((high - low) / width, np.abs(high - 2 * middle + low), width)
