"""The density of the residuals at zero, on which the errors of a regression quantile rest.

Each row gets a kernel weight k(r), whose expectation is about that row's own density. A rule gives
a width b on the scale of probabilities, and the kernel is laid over a window of residuals:

- By default, from their quantile q − b to their quantile q + b. It follows skewed and heavy tails,
  where a symmetric window would reach into the bulk and overstate the density. The residuals are
  first divided by a rough estimate of each row's spread, so that the window suits every row.
- In statsmodels, which follows Stata's ``qreg``, from −h to h, where
  h = min(sd(y), IQR(r) / 1.34) (Φ⁻¹(q + b) − Φ⁻¹(q − b)).

See Koenker (2005), "Quantile Regression", sections 3.4 and 4.10.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from regformula.data.values import Array, quotient
from regformula.design.block import times
from regformula.numerics.dense import Dense
from regformula.numerics.order_statistics import quantile

# The interquartile range of the standard normal, as Stata rounds it.
_NORMAL_IQR = 1.34
# Two of the rules are tuned to 95% intervals.
_Z = float(special.ndtri(0.975))
# A fit passes through as many rows as it has columns, whatever the density. Those count this much:
# little, but enough for every level to have some density.
_BASIS_WEIGHT = 0.25
# Residuals are capped at this quantile of their sizes, so that outliers do not set the spread.
_CAPPED_AT = 0.9
# No row's spread is taken to differ from the mean spread by more than this factor.
_MOST_SPREAD = 4.0
# The relative error of a residual.
_ROUNDING = 1e-9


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
    return float((4.5 * _normal(z) ** 4 / (2 * z**2 + 1) ** 2 / n) ** (1 / 5))


def _chamberlain(n: float, q: float) -> float:
    return float(_Z * np.sqrt(q * (1 - q) / n))


RULES = {"hsheather": _hall_sheather, "bofinger": _bofinger, "chamberlain": _chamberlain}


def probability_width(rule: str, nobs: float, q: float) -> float:
    """Return b."""
    width = RULES[rule](nobs, q)
    # With few rows beyond the quantile the rule reaches past 0 or 1. R's quantreg halves it too.
    while width >= min(q, 1 - q):
        width /= 2
    return width


def bandwidth_of(
    resid: Array, repeats: Array | None, q: float, width: float, deviation: float
) -> float:
    """Return h, given b and the standard deviation of the response. It is NaN if it would be 0."""
    spread = quantile(resid, 0.75, repeats) - quantile(resid, 0.25, repeats)
    reach = special.ndtri(q + width) - special.ndtri(q - width)
    return float(min(deviation, spread / _NORMAL_IQR) * reach) or np.nan


def relative_spreads(dense: Dense, resid: Array) -> Array:
    """Return each row's spread over the mean one, from least squares on the residuals' sizes."""
    rows, root, sizes = dense.rows, dense.factors.root, np.abs(resid)
    sizes = np.minimum(sizes, quantile(sizes, _CAPPED_AT, rows.repeats))
    fitted = np.dot(root @ root.T @ np.dot(dense.x, times(rows.weights, sizes)), dense.x)
    mean = np.average(sizes, weights=rows.weights)
    return np.clip(fitted / mean, 1 / _MOST_SPREAD, _MOST_SPREAD) if mean else np.ones(len(resid))


@dataclass(frozen=True)
class Window:
    """The residuals from ``low`` to ``high``, under a kernel whose peak is at zero.

    Attributes
    ----------
    on_fit : float
        What multiplies the weight of a row whose residual is zero.
    """

    low: float
    high: float
    kernel: str
    on_fit: float = 1.0

    @classmethod
    def between_quantiles(
        cls, resid: Array, repeats: Array | None, q: float, width: float, kernel: str, basis: float
    ) -> Window:
        """Return the default window. ``basis`` is the share of zeros that any fit has."""
        is_off = resid != 0
        low = high = 0.0
        if is_off.any():
            counts = None if repeats is None else repeats[is_off]
            low, high = (quantile(resid[is_off], q + side, counts) for side in (-width, width))
        else:
            # An exact fit has no errors to report, and any window will do.
            low = -1.0
        return cls(min(low, 0.0), max(high, 0.0), kernel, 1 - basis * (1 - _BASIS_WEIGHT))

    @property
    def radius(self) -> float:
        """Half its length."""
        return (self.high - self.low) / 2

    def holds(self, resid: Array) -> Array:
        """Return which residuals are inside it, or on its edge but for rounding."""
        return np.asarray(np.abs(resid - self.low - self.radius) <= self.radius * (1 + _ROUNDING))

    def densities(self, resid: Array) -> Array:
        """Return each row's k(r)."""
        reach = np.where(resid > 0, self.high, -self.low)
        weights = KERNELS[self.kernel](quotient(resid, reach, 0.0)) * (reach > 0)
        weights[resid == 0] = self.on_fit * KERNELS[self.kernel](np.zeros(1))
        return np.asarray(weights / self.radius)

    def sparsity(self, resid: Array, repeats: Array | None, nobs: float) -> float:
        """Return 1 / f, for the mean density f of all rows."""
        return float(nobs / times(repeats, self.densities(resid)).sum())
