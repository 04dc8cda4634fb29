"""The density of the residuals at zero, on which the errors of a regression quantile rest.

It is the kernel estimate f = Σ K(r / h) / (n h), with the kernels and bandwidths of statsmodels,
which follow Stata's ``qreg``. A rule gives a width b on the scale of probabilities, and then

    h = min(sd(y), IQR(r) / 1.34) (Φ⁻¹(q + b) − Φ⁻¹(q − b)).

See Koenker (2005), "Quantile Regression", sections 3.4 and 4.10.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import special

from regformula.data.values import Array
from regformula.numerics.order_statistics import quantile

# The interquartile range of the standard normal, as Stata rounds it.
_NORMAL_IQR = 1.34
# Two of the rules are tuned to 95% intervals.
_Z = float(special.ndtri(0.975))


def _normal(u: Array | float) -> Array:
    return np.asarray(np.exp(-np.square(u) / 2) / np.sqrt(2 * np.pi))


def _parzen(u: Array) -> Array:
    size = np.minimum(np.abs(u), 1)
    inner, outer = 4 / 3 - 8 * size**2 + 8 * size**3, 8 / 3 * (1 - size) ** 3
    return np.asarray(np.where(size <= 0.5, inner, outer))


KERNELS: dict[str, Callable[[Array], Array]] = {
    "epa": lambda u: 3 / 4 * np.maximum(1 - u**2, 0),
    "biw": lambda u: 15 / 16 * np.maximum(1 - u**2, 0) ** 2,
    "cos": lambda u: np.where(np.abs(u) <= 0.5, 1 + np.cos(2 * np.pi * u), 0),
    "gau": _normal,
    "par": _parzen,
}


def _hall_sheather(n: float, q: float) -> float:
    z = special.ndtri(q)
    return float((_Z**2 * 1.5 * _normal(z) ** 2 / (2 * z**2 + 1) / n) ** (1 / 3))


def _bofinger(n: float, q: float) -> float:
    z = special.ndtri(q)
    # Bofinger has φ(z) here. This is statsmodels' form, which is narrower away from the median.
    return float((4.5 * _normal(2 * z) ** 4 / (2 * z**2 + 1) ** 2 / n) ** (1 / 5))


def _chamberlain(n: float, q: float) -> float:
    return float(_Z * np.sqrt(q * (1 - q) / n))


RULES = {"hsheather": _hall_sheather, "bofinger": _bofinger, "chamberlain": _chamberlain}


def bandwidth_of(
    resid: Array, frequencies: Array | None, q: float, rule: str, deviation: float
) -> float:
    """Return h, given the standard deviation of the response. It is 0 if most residuals are."""
    width = RULES[rule](len(resid) if frequencies is None else frequencies.sum(), q)
    # With few rows beyond the quantile the rule reaches past 0 or 1. R's quantreg halves it too.
    while width >= min(q, 1 - q):
        width /= 2
    spread = quantile(resid, 0.75, frequencies) - quantile(resid, 0.25, frequencies)
    reach = special.ndtri(q + width) - special.ndtri(q - width)
    return float(min(deviation, spread / _NORMAL_IQR) * reach)
