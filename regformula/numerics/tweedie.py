"""The deviance and the density of Tweedie's distributions, whose variance is φ μ^p.

For 1 < p < 2 the response is the sum of a Poisson number j of gamma variables, each of shape
a = (2 - p) / (p - 1). It is zero with positive probability, and elsewhere has the density

    f(y) = W / y · exp((y μ^(1-p) / (1 - p) - μ^(2-p) / (2 - p)) / φ),

    W = Σ z^j / (j! Γ(a j)),    z = (y / (p - 1))^a / ((2 - p) φ^(1+a)),    j = 1, 2, ...

The terms of W peak near j = y^(2-p) / ((2 - p) φ), and are summed outwards from there (Dunn and
Smyth 2005, "Series evaluation of Tweedie exponential dispersion model densities").
"""

from __future__ import annotations

import itertools

import numpy as np
from scipy.special import gammaln

from regformula.data.values import Array

# A term below this share of the largest changes no digit of the sum.
_NEGLIGIBLE = 1e-17
# The terms trace a smooth bell. Where that is wide, so many of them in each standard deviation
# give its area to full precision, by the trapezoidal rule.
_TERMS_PER_DEVIATION = 3


def deviance(power: float, y: Array, mean: Array) -> Array:
    """Return the unit deviance, 2 ∫ (y - t) / t^p dt from μ to y, for p other than 1 and 2."""
    result = 2 * mean ** (2 - power) / (2 - power)
    positive = y > 0
    # Written in the ratio y / μ, it loses no digits for p near 1 or 2.
    ratio = y[positive] / mean[positive]
    log_ratio = np.log(ratio)
    first = ratio * np.expm1((1 - power) * log_ratio) / (1 - power)
    second = np.expm1((2 - power) * log_ratio) / (2 - power)
    result[positive] *= (2 - power) * (first - second)
    return np.asarray(result)


def saturated(power: float, y: Array, dispersion: Array) -> Array:
    """Return log f(y) at μ = y, for 1 < p < 2. At y = 0 that is 0."""
    result, positive = np.zeros(len(y)), y > 0
    y, dispersion = y[positive], dispersion[positive]
    shape = (2 - power) / (power - 1)
    peak = y ** (2 - power) / ((2 - power) * dispersion)
    log_z = shape * np.log(y / (power - 1)) - np.log(2 - power) - (1 + shape) * np.log(dispersion)
    result[positive] = _log_series(log_z, shape, peak) - np.log(y) - peak / (power - 1)
    return result


def _log_series(log_z: Array, shape: float, peak: Array) -> Array:
    """Return log W."""

    def log_term(j: Array, rows: Array) -> Array:
        return np.asarray(j * log_z[rows] - gammaln(j + 1) - gammaln(shape * j))

    every_row = np.arange(len(peak))
    centre = np.maximum(np.round(peak), 1)
    stride = np.maximum(np.floor(np.sqrt(peak / (1 + shape)) / _TERMS_PER_DEVIATION), 1)
    log_sum = log_term(centre, every_row)
    for side in (-1, 1):
        rows = every_row
        for distance in itertools.count(1):
            j = centre[rows] + side * distance * stride[rows]
            rows, j = rows[j >= 1], j[j >= 1]
            if not len(rows):
                break
            term = log_term(j, rows)
            log_sum[rows] = np.logaddexp(log_sum[rows], term)
            rows = rows[term - log_sum[rows] > np.log(_NEGLIGIBLE)]
    return np.asarray(log_sum + np.log(stride))
