"""Contrasts between adjusted means: all pairs, each against a control, or the user's own."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.data.values import Array
from regformula.errors import DataError, Error, choose, count, listing
from regformula.inference.annotated import annotated, scale_of
from regformula.inference.effects.averaging import is_linear
from regformula.inference.effects.skewed import SkewedDifferences, skew_note
from regformula.inference.estimability import Estimability, Linearised
from regformula.numerics.links import Link

# The distribution of the largest |t| in a family of contrasts.
#
# With s² = χ²/df, the largest |t| is the largest |z| over s. So its tail is E G(t s), where G is
# the tail of the largest |z|. G is computed on a grid once, and its logarithm is interpolated.
#
# - For all pairs of k independent means, √2 times the largest |z| is their range, whose tail at r
# is
#   k ∫ φ(u) [Φ(u)^(k-1) - (Φ(u) - Φ(u - r))^(k-1)] du.
# - Contrasts with a control have correlations λᵢλⱼ, so they are independent given one common factor
#   u, and G(w) = 1 - ∫ φ(u) Π Pᵢ du with Pᵢ = P(|zᵢ| < w | u) (Dunnett 1955). Covariates add a
# small
#   Δᵢⱼ to the correlations, which to first order takes ∫ φ(u) (Π Pᵢ) ½ Σ Δᵢⱼ aᵢ aⱼ du from G, where
#   aᵢ is the derivative of log Pᵢ in the mean of zᵢ (by Plackett's identity, 1954).
# - Any other correlations are left to SciPy's quasi-random integration of the multivariate t.
#
# The integrands are smooth and vanish at both ends, so the trapezoidal rule converges
# geometrically.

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
# The largest correlation given the common factor for which first order is good to 1e-4.
_MOST_LEFT_OVER = 0.05
# The largest first-order change of G for which the same holds.
_MOST_CORRECTION = 1e-3
# The rounds of fitting the loadings λ. Each about halves their error.
_LOADING_ROUNDS = 100
# The quasi-random points of one multivariate integral, which is then good to about 1e-4.
_POINTS = 10_000
# With more values of t than this, the multivariate integral is interpolated between so many.
_MOST_INTEGRALS = 30
# So many degrees of freedom make t the normal distribution, to the accuracy of that integral.
_NORMAL_DF = 1e7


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
    density_of_largest = means * _density(u) * np.exp((means - 1) * log_below)
    return _studentised(some_far @ density_of_largest * _RANGE_STEP)


def of_contrasts(cov: Array) -> LargestT:
    """Return the distribution for contrasts that have some covariance."""
    errors = np.sqrt(cov.diagonal())
    correlation = cov / np.outer(errors, errors)
    normal_tail = _with_common_factor(correlation)
    return _multivariate(correlation) if normal_tail is None else _studentised(normal_tail)


def _density(z: Array) -> Array:
    return np.asarray(np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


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
    weights, centres = 2 * step * _density(u), np.outer(u, loadings)
    tails, corrections = np.ones(len(_GRID)), np.zeros(len(_GRID))
    for i, w in enumerate(_GRID[1:], 1):
        low, high = (-w - centres) / spreads, (w - centres) / spreads
        outside = np.minimum(special.ndtr(low) + special.ndtr(-high), 1 - np.finfo(float).eps)
        log_all_inside = np.log1p(-outside).sum(axis=1)
        slopes = (_density(low) - _density(high)) / (1 - outside)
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


# P-values and intervals that hold for a family of contrasts together.
#
# Tukey's method refers the largest |t| of all pairs to the studentised range. Dunnett's refers the
# largest |t| of any contrasts to their joint multivariate t distribution (Hothorn, Bretz and
# Westfall 2008, "Simultaneous inference in general parametric models"). Holm's and Bonferroni's
# need no more than the number of tests.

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
    largest = of_pairs(means) if adjust == "tukey" else of_contrasts(cov)
    p_values, critical = bounds.copy(), np.empty(count)
    for df in np.unique(dfs):
        rows = np.flatnonzero(dfs == df)
        critical[rows] = _quantile(largest, df, alpha, narrowest[rows[0]], widest[rows[0]])
        rows = rows[bounds[rows] >= largest.least]
        p_values[rows] = largest.tail(np.abs(tests.statistics[rows]), df)
    return np.clip(p_values, plain, bounds), critical


def _quantile(largest: LargestT, df: float, alpha: float, low: float, high: float) -> float:
    """Return the t with a tail of alpha. It lies between the plain one and Bonferroni's."""
    from scipy.optimize import brentq

    @functools.cache
    def excess(t: float) -> float:
        return math.log(max(largest.tail(np.array([t]), df)[0], np.finfo(float).tiny) / alpha)

    if excess(high) >= 0:
        return high
    return low if excess(low) <= 0 else float(brentq(excess, low, high, rtol=largest.precision))


# Contrasts between adjusted means: all pairs, each against a control, or the user's own.

_MOST_COMPARED = 200
# By the kind of contrasts.
_USUAL_ADJUSTMENTS = {"pairwise": "tukey", "control": "dunnett"}


@dataclass(frozen=True, eq=False)
class Means:
    """Means on the scale that they were averaged on.

    Attributes
    ----------
    labels : list of str
        Each one's levels of the factors.
    settings : list of dict
        Each one's values of ``by=``, and its outcome. Contrasts stay within these.
    which : str
        The prediction that was averaged.
    """

    found: Linearised
    labels: list[str]
    settings: list[dict[str, Any]]
    which: str
    where: str


def contrast_table(
    fit: Fit,
    found: Means,
    contrasts: str | Mapping[str, Sequence[float]],
    adjust: str | None,
    alpha: float,
    link: Link | None,
) -> pd.DataFrame:
    """Return contrasts within each setting, each set adjusted as a family of its own.

    ``link`` gives the scale on which skewed means are compared.
    """
    kind = "custom" if isinstance(contrasts, Mapping) else contrasts
    if not isinstance(contrasts, Mapping):
        choose("value for contrasts=", contrasts, _USUAL_ADJUSTMENTS)
    adjust = _USUAL_ADJUSTMENTS.get(str(kind), "none") if adjust is None else adjust
    choose("adjustment", adjust, ADJUSTMENTS)
    if adjust == "tukey" and kind != "pairwise":
        raise Error('Tukey\'s method is for all pairs. Use adjust="dunnett" for other contrasts.')
    families: dict[tuple[Any, ...], list[int]] = {}
    for row, setting in enumerate(found.settings):
        families.setdefault(tuple(setting.values()), []).append(row)
    are_linear = found.which == "linear" or is_linear(fit.predictor(found.which))
    tables, settings, dfs, skew_notes = [], [], [], set[str]()
    for rows in families.values():
        names, weights = _contrast_weights([found.labels[row] for row in rows], contrasts)
        means = found.found[np.array(rows)]
        values = fit.once(Estimability.of).judged(means.combined(weights), names, are_linear)
        tests = fit.infer(values.values, values.gradients)
        skewed = _skewed(fit, link, means, weights, tests.errors) if link else None
        if skewed:
            skew_notes.add(skew_note(skewed.link))
        tables.append(
            _adjusted_table(fit, tests, values.gradients, weights, names, adjust, alpha, skewed)
        )
        settings += [found.settings[rows[0]]] * len(names)
        dfs.append(np.broadcast_to(tests.df, len(names)))
    scale = scale_of(fit, found.which)
    notes = [f"{'Contrasts' if kind == 'custom' else 'Differences'} in {scale}, {found.where}."]
    within = " within each group" if len(families) > 1 else ""
    method = ADJUSTMENTS[adjust]
    notes.append(f"Adjusted by {method}{within}." if method else "Not adjusted for multiplicity.")
    tests = replace(tests, df=np.concatenate(dfs))
    return annotated(fit, pd.concat(tables), tests, settings, [*notes, *skew_notes], scale, adjust)


def _skewed(
    fit: Fit, link: Link, means: Linearised, weights: Array, errors: Array
) -> SkewedDifferences | None:
    """Return those contrasts that are one mean less another, where either is skewed."""
    is_pair = (weights.max(axis=1) == 1) & (weights.min(axis=1) == -1)
    is_pair &= np.count_nonzero(weights, axis=1) == 2
    first, second = means[weights.argmax(axis=1)], means[weights.argmin(axis=1)]
    return SkewedDifferences.among(fit, link, first, second, np.where(is_pair, errors, np.nan))


def _contrast_weights(
    labels: list[str], contrasts: str | Mapping[str, Sequence[float]]
) -> tuple[list[str], Array]:
    """Return the name of each contrast, and its weights on the means."""
    if isinstance(contrasts, Mapping):
        if not contrasts:
            raise DataError('contrasts= is empty. Give some, as in {"b - a": [-1, 1, 0]}.')
        for name, given in contrasts.items():
            is_numbers = np.asarray(given).dtype.kind in "fiu" and np.isfinite(given).all()
            if np.shape(given) != (len(labels),) or not is_numbers:
                raise DataError(
                    f"The contrast {name!r} needs {count(len(labels), 'number')}: one for each of "
                    f"the means {listing(labels)}."
                )
        return list(map(str, contrasts)), np.array(list(contrasts.values()), dtype=float)
    if not 2 <= len(labels) <= _MOST_COMPARED:
        raise DataError(
            f"Comparisons take from 2 to {_MOST_COMPARED} means, and there are {len(labels):,}."
        )
    if contrasts == "pairwise":
        pairs = list(itertools.combinations(range(len(labels)), 2))
    else:
        pairs = [(treated, 0) for treated in range(1, len(labels))]
    identity, (first, second) = np.eye(len(labels)), np.transpose(pairs)
    return [f"{labels[a]} - {labels[b]}" for a, b in pairs], identity[first] - identity[second]


def _adjusted_table(
    fit: Fit,
    tests: Quantities,
    gradients: Array,
    weights: Array,
    names: list[str],
    adjust: str,
    alpha: float,
    skewed: SkewedDifferences | None,
) -> pd.DataFrame:
    """Return a family's table. Contrasts that have no test do not count as members."""
    table, known = tests.table(names, alpha), np.isfinite(tests.p_values)
    if skewed:
        tests, gradients = skewed.tests(tests), gradients.copy()
        gradients[skewed.rows], table["statistic"] = skewed.gradients, tests.statistics
    df = np.broadcast_to(tests.df, len(names))[known]
    family = Quantities(tests.values[known], tests.errors[known], df, tests.use_t)
    cov = np.empty(0)
    if adjust == "dunnett":
        cov = gradients[known] @ fit.covariance.matrix @ gradients[known].T
    compared = int(np.count_nonzero(weights[known].any(axis=0)))
    p_values, critical = adjusted(family, adjust, alpha, cov, compared)
    width = critical * family.errors
    columns = [p_values, family.values - width, family.values + width]
    table.loc[known, ["p_value", "conf_low", "conf_high"]] = np.transpose(columns)
    if skewed:
        of_all = np.full(len(names), np.nan)
        of_all[known] = critical
        table.iloc[skewed.rows, -2:] = skewed.ends(of_all)
    return table
