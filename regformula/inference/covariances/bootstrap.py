"""The pairs and cluster bootstrap, for any estimator.

Rows, or whole clusters, are drawn with replacement and the model is fitted to each sample. The
covariance is that of the refitted coefficients (Efron 1979; for clusters, Cameron, Gelbach and
Miller 2008).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Scores
from regformula.core.fit import Covariance, Fit
from regformula.core.working import Working
from regformula.data.codes import is_nested
from regformula.data.threads import progress_bar
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.design import Design
from regformula.design.rows import NoRows
from regformula.errors import ConvergenceError, DataError, Error, count
from regformula.inference.covariances.cluster_shares import cluster_shares
from regformula.inference.covariances.sandwich import cluster_levels, one_way, with_clusters_counted

# Leaving out a larger share of the resamples than this would misstate the spread.
_MOST_FAILURES = 0.1


def bootstrap(
    fit: Fit, reps: int = 999, seed: int = 0, progress: bool = True, few_clusters: bool = True
) -> Covariance:
    """Return the covariance of the refits to resampled rows or clusters."""
    if fit.working.is_separated:
        raise Error(
            "Separated estimates, and those at the edge of their range, cannot be bootstrapped. "
            'Use cov_type="HC1" or cluster=, or in a logit add method="firth".'
        )
    covariance = fit.covariance
    _check_groups_stay_whole(fit)
    if fit.schema.inputs.clusters:
        codes, clusters = one_way(fit, "The bootstrap")
        draw = partial(_by_cluster, fit.design, codes, clusters)
        unit = count(clusters, "cluster")
        covariance = with_clusters_counted(fit, [clusters])
        if few_clusters:
            covariance = replace(covariance, shares=cluster_shares(fit, cluster_levels(fit), 1.0))
    else:
        draw, unit = partial(_by_row, fit.design), "rows"

    way_out = "Merge rare levels, or use a sandwich covariance."
    both, warnings = replicate(
        lambda random: np.concatenate(refitted(fit, draw(random))), reps, seed, progress, way_out
    )
    coefs, draws = np.hsplit(both, [len(fit.working.coef)])
    return replace(
        covariance,
        matrix=np.atleast_2d(np.cov(coefs.T)),
        draws=draws,
        description=f"from {reps:,} bootstrap samples of {unit} (seed {seed})",
        warnings=warnings,
    )


def draws_of(fit: Fit) -> Array:
    """Return the reported parameters of each resample, one in each row."""
    covariance = fit.covariance
    if covariance.draws is not None:
        return covariance.draws[:, fit.shown]
    if covariance.name == "bootstrap" and isinstance(fit.design.table, NoRows):
        raise Error("A saved model does not hold the bootstrap's draws. Fit it again on its data.")
    raise Error(
        "Draws and percentile intervals need the bootstrap of rows or clusters, as in "
        'fit(cov_type="bootstrap").'
    )


def percentile_intervals(fit: Fit, alpha: float) -> Array:
    """Return the quantiles of each parameter's draws (Efron and Tibshirani 1993, chapter 13).

    Where few clusters bear on a parameter, its draws vary too little. The tails are then those
    that the normal distribution has beyond the t quantile of its test, which widens the interval.
    """
    draws, tests = draws_of(fit), fit.coefficients
    has_few = np.isfinite(fit.covariance.few_clusters_df(fit.gradients))
    tails = np.where(has_few, special.ndtr(-tests.critical(alpha)), alpha / 2)
    ends = np.full((len(tails), 2), np.nan)
    for j in np.flatnonzero(np.isfinite(tests.errors) & np.isfinite(tails)):
        ends[j] = np.quantile(draws[:, j], [tails[j], 1 - tails[j]])
    return ends


def replicate(
    statistic: Callable[[np.random.Generator], Array],
    reps: int,
    seed: int,
    progress: bool,
    way_out: str,
) -> tuple[Array, tuple[str, ...]]:
    """Return a row of values for each bootstrap sample, and a warning if some had none.

    ``statistic`` draws a sample and fits it, or raises. ``way_out`` is what to advise if that
    happens too often.
    """
    check_reps(reps)
    random, draws, failures = np.random.default_rng(seed), [], []
    with progress_bar("Bootstrap", "fits", reps, progress) as bar:
        for _ in range(reps):
            try:
                draws.append(statistic(random))
            except (Error, np.linalg.LinAlgError) as error:
                failures.append(str(error))
            if len(failures) > _MOST_FAILURES * reps:
                raise ConvergenceError(
                    f"{len(failures):,} of the first {len(failures) + len(draws):,} bootstrap "
                    f"samples had no estimate. {way_out} The first failure was: {failures[0]}"
                )
            bar.update()
    left_out = f"Left out {count(len(failures), 'bootstrap sample')} that had no estimate."
    return np.array(draws), (left_out,) if failures else ()


def check_reps(reps: int) -> None:
    """Raise unless this is a possible number of bootstrap samples."""
    if not isinstance(reps, Integral) or reps < 2:
        raise Error(f"reps must be a whole number, 2 or more, not {reps!r}.")


def _check_groups_stay_whole(fit: Fit) -> None:
    """Raise if a resample would split groups whose rows depend on each other.

    A model with scores is a sum over rows, and its groups are only strata.
    """
    rows = fit.design.held("The bootstrap")
    if fit.find(Scores):
        return
    for name, item in fit.schema.inputs.groups.items():
        if not (rows.clusters and is_nested(rows.groups[name], rows.clusters[0])):
            raise DataError(
                f"The rows of each {item.label} depend on each other, so the bootstrap must "
                "resample whole groups. Give cluster=, with clusters that contain them."
            )


def refitted(fit: Fit, design: Design) -> tuple[Array, Array]:
    """Return a resample's working coefficients and its parameters, or raise if it lacks any."""
    again = fit.refit(design).working
    is_finite = np.isfinite(fit.working.params)
    if not np.array_equal(np.isfinite(again.params), is_finite):
        raise DataError("A coefficient is not identified or is infinite, as with a rare level.")
    return _in_columns_of(fit.working, again), again.params


def _in_columns_of(working: Working, other: Working) -> Array:
    """Return the coefficients of ``other`` in the columns of ``working``, which has its shift."""
    parts = []
    for basis, other_basis, span in zip(working.bases, other.bases, other.spans, strict=True):
        shifted = other_basis.to_shifted(other.coef[span])[basis.kept]
        if len(basis.replaced):
            to_shifted = basis.to_shifted(np.eye(len(basis.kept)))[basis.kept]
            shifted = np.linalg.solve(to_shifted, shifted)
        parts.append(shifted)
    return np.concatenate(parts)


def _by_row(design: Design, random: np.random.Generator) -> Design:
    rows = design.held("The bootstrap")
    if (frequencies := rows.frequencies) is None:
        return design.with_rows(rows.select(random.integers(rows.size, size=rows.size)))
    counts = random.multinomial(round(frequencies.sum()), frequencies / frequencies.sum())
    weights = times(rows.weights, counts / frequencies)
    rows = replace(rows, weights=weights, frequencies=counts.astype(float))
    return design.with_rows(rows.select(np.flatnonzero(counts)))


def _by_cluster(design: Design, codes: Array, clusters: int, random: np.random.Generator) -> Design:
    """Resample clusters. The groups within a cluster that is drawn twice become distinct ones.

    Absorbed levels can stay as they are: two copies of a level would have the same effect anyway.
    """
    rows = design.held("The bootstrap")
    repeats = np.bincount(random.integers(clusters, size=clusters), minlength=clusters)[codes]
    positions = np.repeat(np.arange(rows.size), repeats)
    nested = [name for name, groups in rows.groups.items() if is_nested(groups, codes)]
    if not nested:
        return design.with_rows(rows.select(positions))
    drawn, schema = rows.select(positions).gathered(), design.schema
    copy = np.arange(len(positions)) - np.repeat(repeats.cumsum() - repeats, repeats)
    groups, levels, crossings = dict(drawn.groups), dict(schema.levels), dict(schema.crossings)
    for name in nested:
        item = schema.inputs.groups[name]
        groups[name], levels[item] = pd.factorize(copy * len(schema.levels[item]) + groups[name])
        crossings.pop(item, None)
    origin = replace(
        design.compiled_from, schema=replace(schema, levels=levels, crossings=crossings)
    )
    return replace(design.with_rows(replace(drawn, groups=groups)), origin=origin)
