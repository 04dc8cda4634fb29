"""P-values and intervals that hold for a family of contrasts together.

Tukey's method refers the largest |t| of all pairs to the studentised range. Dunnett's refers the
largest |t| of any contrasts to their joint multivariate t distribution (Hothorn, Bretz and Westfall
2008, "Simultaneous inference in general parametric models"). Holm's and Bonferroni's need no more
than the number of tests.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from regformula.core.quantities import Quantities
from regformula.data.values import Array

ADJUSTMENTS = {
    "tukey": "Tukey's method",
    "dunnett": "Dunnett's method",
    "holm": "Holm's method (intervals by Bonferroni's)",
    "bonferroni": "Bonferroni's method",
    "none": "",
}
# The quadrature of the studentised range is good to about 1e-11. Below this, Bonferroni's bound
# is the more accurate.
_RANGE_ACCURACY = 1e-9
# The multivariate t is integrated at this many quasi-random points, to about 1e-4, so Bonferroni's
# bound takes over sooner.
_POINTS, _JOINT_ACCURACY = 10_000, 1e-4
# So many degrees of freedom make t the normal distribution, to the accuracy of that integral.
_NORMAL_DF = 1e7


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
    accuracy = _RANGE_ACCURACY if adjust == "tukey" else _JOINT_ACCURACY
    p_values, critical = bounds.copy(), np.empty(count)
    for df in np.unique(dfs):
        tail = _range_tail(means, df) if adjust == "tukey" else _joint_tail(cov, df)
        rows = np.flatnonzero(dfs == df)
        for row in rows[bounds[rows] >= accuracy]:
            p_values[row] = max(tail(abs(tests.statistics[row])), plain[row])
        critical[rows] = _quantile(tail, alpha, narrowest[rows[0]], widest[rows[0]], accuracy)
    return np.minimum(p_values, bounds), critical


def _range_tail(means: int, df: float) -> Callable[[float], float]:
    from scipy.stats import studentized_range

    distribution = studentized_range(means, df)
    return lambda t: float(distribution.sf(math.sqrt(2) * t))


def _joint_tail(cov: Array, df: float) -> Callable[[float], float]:
    from scipy.stats import multivariate_t

    errors = np.sqrt(cov.diagonal())
    correlation = cov / np.outer(errors, errors)
    distribution = multivariate_t(shape=correlation, df=min(df, _NORMAL_DF), allow_singular=True)

    def tail(t: float) -> float:
        ends = np.full(len(cov), t)
        return float(1 - distribution.cdf(ends, lower_limit=-ends, maxpts=_POINTS, random_state=0))

    return tail


def _quantile(
    tail: Callable[[float], float], alpha: float, low: float, high: float, accuracy: float
) -> float:
    """Return the t with a tail of alpha. It lies between the plain one and Bonferroni's."""
    from scipy.optimize import brentq

    @functools.cache
    def excess(t: float) -> float:
        return math.log(max(tail(t), np.finfo(float).tiny) / alpha)

    if excess(high) >= 0:
        return high
    return low if excess(low) <= 0 else float(brentq(excess, low, high, rtol=accuracy / 10))
