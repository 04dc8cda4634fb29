"""Score tests that allow for a fit's robust or clustered covariance.

Each row contributes m_i to a sum U that is near zero under the null, and from which the effect of
estimating the parameters has been taken out. With u_g the sums of m_i in independent clusters or
rows, the statistic is U' (Σ u_g u_g')⁻¹ U (Boos 1992, "On generalized score tests"). The u_g are
not centred, so χ² errs on the safe side where the clusters are few or unequal. So does adding up
the variances of two ways of clustering.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.fit import Fit
from regformula.data.values import Array, quotient
from regformula.design.block import summing, times
from regformula.design.rows import Rows
from regformula.inference.covariances.autocorrelation import panel_grid
from regformula.inference.covariances.sandwich import default_lags

# Singular values below this share of the largest are rounding error.
_RANK_TOLERANCE = 1e-7


def is_simple_sample(fit: Fit) -> bool:
    """Return whether the fit takes its rows to be independent, and drawn with equal chances."""
    inputs = fit.schema.inputs
    is_clustered = fit.covariance.clusters or inputs.clusters
    return not (is_clustered or inputs.sampling_weights or _is_over_time(fit))


def _is_over_time(fit: Fit) -> bool:
    return fit.covariance.name.lower().startswith("hac")


def score_test(fit: Fit, rows: Rows, contributions: Array) -> tuple[float, float, float]:
    """Return χ², its df and the p-value, given a row of contributions for each of ``rows``.

    Under a covariance over time, the clusters are runs of periods twice as long as its window.
    """
    if _is_over_time(fit) and not rows.clusters:
        grid, name = panel_grid(fit), fit.covariance.name
        if grid is None and name != "HAC":
            return np.nan, contributions.shape[1], np.nan
        periods = np.arange(rows.size) if grid is None else grid.periods - grid.periods.min()
        lags = fit.covariance.options.get("maxlags")
        runs = periods // (2 * int(default_lags(periods.max() + 1) if lags is None else lags) + 2)
        if grid is not None and name == "hac-panel":
            runs = runs + (runs.max() + 1) * grid.units.astype(np.int64)
        rows = replace(rows, clusters=[pd.factorize(runs)[0]])
    return independent_score_test(rows, contributions)


def independent_score_test(rows: Rows, contributions: Array) -> tuple[float, float, float]:
    """Return `score_test` for rows that are independent, or else in independent clusters."""
    # A row that counts f times has f times the contribution, but only f times the square.
    roots = 1.0 if rows.frequencies is None else np.sqrt(rows.frequencies)[:, None]
    by_row = contributions / roots
    directions = _whitening(by_row)
    rank = directions.shape[1]
    sums = [summing(codes, codes.max() + 1, None) @ contributions for codes in rows.clusters]
    if sums:
        directions = directions @ _whitening(np.vstack(sums) @ directions)
    counts = [np.count_nonzero(np.bincount(codes)) for codes in rows.clusters]
    # Replicate weights stand for clusters that are not known.
    if (
        rows.replicates
        or not rank
        or directions.shape[1] < rank
        or min(counts, default=np.inf) <= rank
    ):
        return np.nan, rank, np.nan
    effects = contributions.sum(axis=0) @ directions
    statistic = float(effects @ effects)
    return statistic, rank, float(special.chdtrc(rank, statistic))


def added_columns(base: Array, added: Array, residuals: Array, weights: Array | None) -> Array:
    """Return the contributions that test further columns in a weighted regression on ``base``."""
    roots = np.sqrt(times(weights, np.ones(len(residuals))))[:, None]
    base, added = _of_length_one(roots * base), _of_length_one(roots * added)
    added = added - base @ np.linalg.lstsq(base, added, rcond=None)[0]
    left, lengths, _ = np.linalg.svd(added, full_matrices=False)
    return np.asarray(left[:, lengths > _RANK_TOLERANCE] * roots * residuals[:, None])


def _of_length_one(columns: Array) -> Array:
    return np.asarray(columns * quotient(1, np.linalg.norm(columns, axis=0), 0.0))


def _whitening(columns: Array) -> Array:
    """Return what makes some columns orthonormal, leaving out the combinations that are zero."""
    scales = quotient(1, np.linalg.norm(columns, axis=0), 0.0)
    _, lengths, axes = np.linalg.svd(columns * scales, full_matrices=False)
    kept = lengths > _RANK_TOLERANCE * lengths.max(initial=0)
    return np.asarray(scales[:, None] * axes[kept].T / lengths[kept])
