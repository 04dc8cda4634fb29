"""P-values and intervals that hold for a family of contrasts together.

Tukey's method refers the largest |t| of all pairs to the studentised range. Dunnett's refers the
largest |t| of any contrasts to their joint multivariate t distribution (Hothorn, Bretz and
Westfall 2008, "Simultaneous inference in general parametric models"). Holm's and Bonferroni's
need no more than the number of tests.

With s² = χ²/df, the largest |t| is the largest |z| over s. So its tail is E G(t s), where G is
the tail of the largest |z|. G is computed on a grid once, and its logarithm is interpolated.

- For all pairs of k independent means, √2 times the largest |z| is their range, whose tail at r
  is k ∫ φ(u) [Φ(u)^(k-1) - (Φ(u) - Φ(u - r))^(k-1)] du.
- Contrasts with a control have correlations λᵢλⱼ, so they are independent given one common factor
  u, and G(w) = 1 - ∫ φ(u) Π Pᵢ du with Pᵢ = P(|zᵢ| < w | u) (Dunnett 1955). Covariates add a
  small Δᵢⱼ to the correlations, which to first order takes ∫ φ(u) (Π Pᵢ) ½ Σ Δᵢⱼ aᵢ aⱼ du from G,
  where aᵢ is the derivative of log Pᵢ in the mean of zᵢ (by Plackett's identity, 1954).
- Any other correlations are left to SciPy's quasi-random integration of the multivariate t.

The integrands are smooth and vanish at both ends, so the trapezoidal rule converges
geometrically.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from regformula.core.quantities import Quantities
from regformula.data.values import Array
from regformula.numerics.tails import normal_density

# The values of the largest |z| at which G is computed. Beyond them it is under 1e-25.
_GRID = np.linspace(0, 12, 301)
# The log of the share of its peak below which a density is left out of an integral.
_NEGLIGIBLE = -55.0
# The longest step in log s. It resolves G for 200 means.
_LOG_S_STEP = 0.04
# The step in u for the range. It resolves the density of the largest of 200 means.
_RANGE_STEP = 0.1
# The least standard deviation of a z given the common factor. The step in u is a third of it.
_LEAST_SPREAD = 0.05
# The largest correlation, given the common factor, at which the first-order term is good to 1e-4.
_MOST_LEFT_OVER = 0.05
# The largest first-order change of G that is still good to 1e-4.
_MOST_CORRECTION = 1e-3
# The rounds of fitting the loadings λ. Each about halves their error.
_LOADING_ROUNDS = 100
# The quasi-random points of one multivariate integral, which is then good to about 1e-4.
_POINTS = 10_000
# The most multivariate integrals for one family. Further values of t are interpolated.
_MOST_INTEGRALS = 30
# With this many degrees of freedom, t is normal to the accuracy of the multivariate integral.
_NORMAL_DF = 1e7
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
    count, unadjusted = len(tests.values), tests.p_values
    if adjust == "none" or count < 2:
        return unadjusted, np.broadcast_to(tests.critical(alpha), count)
    bonferroni = np.minimum(count * unadjusted, 1)
    bonferroni_critical = np.broadcast_to(tests.critical(alpha / count), count)
    if adjust == "bonferroni":
        return bonferroni, bonferroni_critical
    if adjust == "holm":
        # Holm's method has no intervals of its own, so they are Bonferroni's, as in emmeans.
        order, p_values = np.argsort(unadjusted), np.empty(count)
        p_values[order] = np.maximum.accumulate((count - np.arange(count)) * unadjusted[order])
        return np.minimum(p_values, 1), bonferroni_critical

    dfs = np.broadcast_to(tests.t_df, count)
    plain_critical = np.broadcast_to(tests.critical(alpha), count)
    largest = of_pairs(means) if adjust == "tukey" else of_contrasts(cov)
    p_values, critical = bonferroni.copy(), np.empty(count)
    for df in np.unique(dfs):
        rows = np.flatnonzero(dfs == df)
        low, high = plain_critical[rows[0]], bonferroni_critical[rows[0]]
        critical[rows] = _quantile(largest, df, alpha, low, high)
        rows = rows[bonferroni[rows] >= largest.least]
        p_values[rows] = largest.tail(np.abs(tests.statistics[rows]), df)
    return np.clip(p_values, unadjusted, bonferroni), critical


def _quantile(largest: LargestT, df: float, alpha: float, low: float, high: float) -> float:
    """Return the t whose tail is alpha, given the unadjusted and Bonferroni's critical values."""
    from scipy.optimize import brentq

    @functools.cache
    def excess(t: float) -> float:
        return math.log(max(largest.tail(np.array([t]), df)[0], np.finfo(float).tiny) / alpha)

    if excess(high) >= 0:
        return high
    return low if excess(low) <= 0 else float(brentq(excess, low, high, rtol=largest.precision))


# The distribution of the largest |t|


@dataclass(frozen=True)
class LargestT:
    """The chance that the largest |t| exceeds some values.

    Attributes
    ----------
    tail : callable
        That chance, given an array of values and the degrees of freedom.
    least : float
        The chance below which Bonferroni's bound is the more accurate.
    precision : float
        The relative precision to which a quantile is worth finding.
    """

    tail: Callable[[Array, float], Array]
    least: float = 1e-15
    precision: float = 1e-12


def of_pairs(means: int) -> LargestT:
    """Return the distribution for all pairs of some means: the studentised range over √2."""
    u = np.arange(-9, 15, _RANGE_STEP)
    log_below = special.log_ndtr(u)
    far_below = np.exp(special.log_ndtr(u - math.sqrt(2) * _GRID[:, None]) - log_below)
    # Given that the largest mean is u, the chance that some other is too far below it.
    some_far = -np.expm1(special.xlog1py(means - 1, -far_below))
    density_of_largest = means * normal_density(u) * np.exp((means - 1) * log_below)
    return _studentised(some_far @ density_of_largest * _RANGE_STEP)


def of_contrasts(cov: Array) -> LargestT:
    """Return the distribution for contrasts that have some covariance."""
    errors = np.sqrt(cov.diagonal())
    correlation = cov / np.outer(errors, errors)
    normal_tail = _with_common_factor(correlation)
    return _multivariate(correlation) if normal_tail is None else _studentised(normal_tail)


def _studentised(normal_tail: Array) -> LargestT:
    """Return the distribution of the largest |t|, given G on the grid."""
    from scipy.interpolate import make_interp_spline

    log_tail = make_interp_spline(_GRID, np.log(normal_tail), k=7)

    def tail(t: Array, df: float) -> Array:
        s, weights = _distribution_of_s(df)
        return np.asarray(np.exp(log_tail(np.minimum(np.outer(t, s), _GRID[-1]))) @ weights)

    return LargestT(tail)


def _distribution_of_s(df: float) -> tuple[Array, Array]:
    """Return nodes for s = √(χ²/df), equally spaced in log s, and their probabilities."""
    if np.isinf(df):
        return np.ones(1), np.ones(1)
    reach = math.sqrt(-_NEGLIGIBLE / df)
    step = min(_LOG_S_STEP, 0.4 / math.sqrt(df))
    log_s = np.arange(-reach - reach**2, reach, step)
    log_density = df * (log_s - np.expm1(2 * log_s) / 2)
    matters = log_density > _NEGLIGIBLE
    weights = np.exp(log_density[matters])
    return np.exp(log_s[matters]), weights / weights.sum()


def _with_common_factor(correlation: Array) -> Array | None:
    """Return G on the grid, or None if one common factor does not explain the correlations."""
    between = correlation - np.eye(len(correlation))
    loadings = _loadings(between)
    if not np.max(loadings**2) < 1 - _LEAST_SPREAD**2:
        return None
    spreads = np.sqrt(1 - loadings**2)
    left_over = (between - np.outer(loadings, loadings)) / np.outer(spreads, spreads)
    np.fill_diagonal(left_over, 0)
    if np.abs(left_over).max() > _MOST_LEFT_OVER:
        return None

    # The integrands are even in u, so the midpoints of the positive half are enough.
    step = spreads.min() / 3
    u = np.arange(step / 2, _GRID[-1] + 3, step)
    weights, centres = 2 * step * normal_density(u), np.outer(u, loadings)
    tails, corrections = np.ones(len(_GRID)), np.zeros(len(_GRID))
    for i, w in enumerate(_GRID[1:], 1):
        low, high = (-w - centres) / spreads, (w - centres) / spreads
        outside = np.minimum(special.ndtr(low) + special.ndtr(-high), 1 - np.finfo(float).eps)
        log_all_inside = np.log1p(-outside).sum(axis=1)
        slopes = (normal_density(low) - normal_density(high)) / (1 - outside)
        first_order = ((slopes @ left_over) * slopes).sum(axis=1) / 2
        tails[i] = weights @ -np.expm1(log_all_inside)
        corrections[i] = weights @ (np.exp(log_all_inside) * first_order)
    return tails - corrections if np.abs(corrections).max() < _MOST_CORRECTION else None


def _loadings(between: Array) -> Array:
    """Return the λ whose products λᵢλⱼ are nearest to correlations with a diagonal of zeros."""
    values, vectors = np.linalg.eigh(between)
    loadings = vectors[:, -1] * math.sqrt(max(values[-1], 0))
    for _ in range(_LOADING_ROUNDS):
        # Each loading goes halfway to its least-squares value given the others.
        others = np.maximum(loadings @ loadings - loadings**2, np.finfo(float).eps)
        loadings = (loadings + between @ loadings / others) / 2
    return np.asarray(loadings)


def _multivariate(correlation: Array) -> LargestT:
    from scipy.interpolate import make_interp_spline
    from scipy.stats import multivariate_t

    def tail(t: Array, df: float) -> Array:
        df = min(df, _NORMAL_DF)
        distribution = multivariate_t(shape=correlation, df=df, allow_singular=True)

        def integral(value: float) -> float:
            ends = np.full(len(correlation), value)
            inside = distribution.cdf(ends, lower_limit=-ends, maxpts=_POINTS, random_state=0)
            return float(1 - inside)

        # On the scale of z, the tail has about the same shape whatever the degrees of freedom.
        z = -special.ndtri(special.stdtr(df, -t))
        if len(np.unique(z.round(6))) <= _MOST_INTEGRALS:
            return np.array([integral(value) for value in t])
        nodes = np.linspace(z.min(), z.max(), _MOST_INTEGRALS)
        known = [integral(value) for value in -special.stdtrit(df, special.ndtr(-nodes))]
        return np.asarray(make_interp_spline(nodes, known, k=5)(z))

    return LargestT(tail, least=1e-4, precision=1e-5)
