"""P-values and intervals that hold for a family of contrasts together.

Tukey's method refers the largest |t| of all pairs to the studentised range. Dunnett's refers the
largest |t| of any contrasts to their joint multivariate t distribution (Hothorn, Bretz and Westfall
2008, "Simultaneous inference in general parametric models"). Holm's and Bonferroni's need no more
than the number of tests.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from regformula.core.quantities import Quantities
from regformula.data.values import Array
from regformula.inference import largest_t

ADJUSTMENTS = {
    "tukey": "Tukey's method",
    "dunnett": "Dunnett's method",
    "holm": "Holm's method (intervals by Bonferroni's)",
    "bonferroni": "Bonferroni's method",
    "none": "",
}


def adjusted(
    tests: Quantities, adjust: str, alpha: float, cov: Array, means: int
) -> tuple[Array, Array]:
    """Return the p-values of a family of finite tests, and their intervals' critical values.

    ``cov`` is the contrasts' covariance, and ``means`` the number of means that they compare.
    """
    count, plain = len(tests.values), tests.p_values
    if adjust == "none" or count < 2:
        return plain, np.broadcast_to(tests.critical(alpha), count)
    bounds = np.minimum(count * plain, 1)
    widest = np.broadcast_to(tests.critical(alpha / count), count)
    if adjust == "bonferroni":
        return bounds, widest
    if adjust == "holm":
        # Holm's method has no intervals of its own, so they are Bonferroni's, as in emmeans.
        order, p_values = np.argsort(plain), np.empty(count)
        p_values[order] = np.maximum.accumulate((count - np.arange(count)) * plain[order])
        return np.minimum(p_values, 1), widest

    dfs = np.broadcast_to(tests.df if tests.use_t else np.inf, count)
    narrowest = np.broadcast_to(tests.critical(alpha), count)
    largest = largest_t.of_pairs(means) if adjust == "tukey" else largest_t.of_contrasts(cov)
    p_values, critical = bounds.copy(), np.empty(count)
    for df in np.unique(dfs):
        rows = np.flatnonzero(dfs == df)
        critical[rows] = _quantile(largest, df, alpha, narrowest[rows[0]], widest[rows[0]])
        rows = rows[bounds[rows] >= largest.least]
        p_values[rows] = largest.tail(np.abs(tests.statistics[rows]), df)
    return np.clip(p_values, plain, bounds), critical


def _quantile(
    largest: largest_t.LargestT, df: float, alpha: float, low: float, high: float
) -> float:
    """Return the t with a tail of alpha. It lies between the plain one and Bonferroni's."""
    from scipy.optimize import brentq

    @functools.cache
    def excess(t: float) -> float:
        return math.log(max(largest.tail(np.array([t]), df)[0], np.finfo(float).tiny) / alpha)

    if excess(high) >= 0:
        return high
    return low if excess(low) <= 0 else float(brentq(excess, low, high, rtol=largest.precision))
