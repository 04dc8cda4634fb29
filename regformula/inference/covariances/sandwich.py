"""Sandwich covariances: robust to heteroskedasticity, and clustered.

Each is B M B'. The bread B and the scores come from the estimate's `Scores`, and the meat M
estimates the variance of the scores' sum (Zeileis 2006; Cameron and Miller 2015).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.capabilities import Scores
from regformula.core.fit import Covariance, Fit
from regformula.data.codes import renumbered
from regformula.data.values import Array
from regformula.design.block import Block, Stack, summing
from regformula.errors import DataError, count
from regformula.inference.covariances.cluster_shares import cluster_shares, with_confined_columns
from regformula.inference.residuals import check_has_leverage, leverage, room_left

_FEW_CLUSTERS = (
    "too few clusters bear on it, as when a regressor marks one cluster or there are more "
    "restrictions than clusters can test. Merge a level or cohort that has one cluster, or leave "
    "it out with subset="
)
# With fewer clusters than this, the factor G / (G - 1) is applied in every model.
_ALWAYS_CORRECTED_BELOW = 10


class Scored:
    """A fit's rows with their scores."""

    def __init__(self, fit: Fit) -> None:
        need = f"{fit.covariance.name} errors"
        instead = 'Use cov_type="bootstrap", which works for any estimator.'
        self.fit, self._scores = fit, fit.require(Scores, need, instead)
        self.design, self._bases = self._scores.columns(fit)

    def of(self, block: Block) -> tuple[Stack, Array]:
        """Return a block's columns, and the weights that make them its scores."""
        return Stack(block, self._bases), np.atleast_2d(self._scores.weights(self.fit, block))

    @property
    def bread(self) -> Array:
        """What turns a sum of scores into a change of the coefficients."""
        return self._scores.bread(self.fit)

    def around(self, meat: Array, description: str) -> Covariance:
        """Return the covariance that has this meat."""
        matrix = self.matrix_around(meat)
        return replace(self.fit.covariance, matrix=matrix, description=description)

    def matrix_around(self, meat: Array) -> Array:
        """Return B M B'."""
        # With no residual variation the scores are rounding error, and the classical answer stands.
        if self.fit.is_perfect:
            return self.fit.covariance.matrix
        bread = self.bread
        return np.asarray(bread @ meat @ bread.T)


def small_sample(fit: Fit, numerator: float, regained: int = 0) -> float:
    """Return numerator / (n - k), where k does not count ``regained`` of the parameters."""
    remaining = fit.df_resid
    if len(fit.working.predictors) > 1:
        # A further parameter counts here, even if df_resid follows a convention that omits it.
        remaining = min(remaining, fit.design.nobs - fit.working.rank)
    return numerator / (remaining + regained) if remaining > 0 else np.nan


def squared_scores(stack: Stack, weights: Array, factors: Array | None) -> Array:
    """Return Σ factor score score' over a block's rows, given what `Scored.of` returns."""
    scaled = weights if factors is None else weights * factors
    pairs = itertools.combinations_with_replacement(range(len(weights)), 2)
    return stack.cross({(i, j): weights[i] * scaled[j] for i, j in pairs})


def heteroskedastic(fit: Fit) -> Covariance:
    """Return HC0 to HC3: M = Σ score score' / (1 - h)^power (MacKinnon and White 1985)."""
    name, scored = fit.covariance.name, Scored(fit)
    power = {"HC2": 1, "HC3": 2}.get(name, 0)
    if power:
        check_has_leverage(fit, name, "Use HC1 or clusters.")

    def sums(block: Block) -> tuple[Array, list[Array]]:
        stack, weights = scored.of(block)
        # A row that counts f times has f times the score, but only f times the square.
        divisor, pinned = block.rows.frequencies, []
        if power:
            room = room_left(leverage(fit, block))
            if (is_pinned := np.isnan(room)).any():
                # A row of leverage 1 adds nothing, and what depends on it gets NaN below.
                pinned = [block.dense()[:, is_pinned]]
                room[is_pinned] = np.inf
            divisor = room**power if divisor is None else divisor * room**power
        return squared_scores(stack, weights, None if divisor is None else 1 / divisor), pinned

    meat, pinned = scored.design.reduce(sums, wide=bool(power))
    factor = small_sample(fit, fit.design.nobs) if name == "HC1" else 1
    covariance = scored.around(factor * meat, f"robust to heteroskedasticity ({name})")
    if not pinned or fit.is_perfect:
        return covariance
    rows = np.hstack(pinned)
    unknown = fit.working.bread @ rows
    warning = (
        f"{name} is undefined (NaN) for what depends on {count(rows.shape[1], 'row')} with "
        "leverage 1, such as the only row of a level."
    )
    lengths = np.sqrt((unknown * rows).sum(axis=0))
    return replace(covariance, unknown=unknown / lengths, warnings=(warning,))


@dataclass(frozen=True, eq=False)
class _ClusterSums:
    """The scores summed by cluster, in parts that are merged once they outgrow the first."""

    keys: list[Array]
    sums: list[Array]

    def __add__(self, other: _ClusterSums) -> _ClusterSums:
        both = _ClusterSums(self.keys + other.keys, self.sums + other.sums)
        return both.compact() if sum(map(len, both.keys)) > 3 * len(both.keys[0]) else both

    def compact(self) -> _ClusterSums:
        codes, keys = pd.factorize(np.concatenate(self.keys))
        return _ClusterSums([keys], [summing(codes, len(keys), None) @ np.vstack(self.sums)])


def sums_by_cluster(scored: Scored, sizes: Sequence[int]) -> list[tuple[Array, Array]]:
    """Return the codes that occur and their sums of scores: for each way, then for two crossed.

    ``sizes`` has the number of possible codes in each way of clustering.
    """

    def sums(block: Block) -> tuple[_ClusterSums, ...]:
        stack, weights = scored.of(block)
        ways, parts = list(block.rows.clusters), []
        if len(ways) == 2:
            ways.append(ways[0].astype(np.int64) * sizes[1] + ways[1])
        for codes, size in zip(ways, [*sizes, np.inf], strict=False):
            if size <= block.size:
                keys = np.flatnonzero(np.bincount(codes, minlength=int(size)))
                parts.append(_ClusterSums([keys], [stack.sums_by(codes, int(size), weights)[keys]]))
            else:
                codes, keys = pd.factorize(codes)
                parts.append(_ClusterSums([keys], [stack.sums_by(codes, len(keys), weights)]))
        return tuple(parts)

    parts = [part.compact() for part in scored.design.reduce(sums, wide=len(sizes) == 2)]
    return [(part.keys[0], part.sums[0]) for part in parts]


def cluster_levels(fit: Fit) -> list[int]:
    """Return the number of codes in each way of clustering, even those of dropped rows only."""
    return [len(fit.schema.levels[item]) for item in fit.schema.inputs.clusters]


def with_clusters_counted(fit: Fit, counts: Sequence[int]) -> Covariance:
    """Return the covariance with G - 1 degrees of freedom, given the G of each way of clustering.

    It is described as in "clustered by firm (50 clusters)".
    """
    ways = zip(fit.schema.inputs.clusters, counts, strict=False)
    clusters = {item.label: int(size) for item, size in ways}
    for label, size in clusters.items():
        if size < 2:
            raise DataError(
                f"{label} has one cluster in the fitted rows, and at least two are needed."
            )
    words = " and ".join(f"{label} ({count(size, 'cluster')})" for label, size in clusters.items())
    return replace(
        fit.covariance,
        description=f"clustered by {words}",
        df=min(counts) - 1,
        reason=_FEW_CLUSTERS,
        clusters=clusters,
    )


def one_way(fit: Fit, need: str) -> tuple[Array, int]:
    """Return each fitted row's cluster, numbered without gaps, and the number of clusters."""
    ways = fit.design.held(need).clusters
    if len(ways) != 1:
        raise DataError(f'{need} takes one cluster variable, as in fit(cluster="firm").')
    used, codes = renumbered(ways[0], int(ways[0].max()) + 1)
    return codes.astype(np.intp, copy=False), len(used)


def clustered(
    fit: Fit,
    use_correction: bool | None = None,
    df_correction: bool = True,
    few_clusters: bool = True,
) -> Covariance:
    """Return the clustered covariance, with M = Σ u u' over the clusters' sums of scores u.

    With two ways of clustering, M = M₁ + M₂ - M₁₂, where M₁₂ is for their crossing. Along
    directions in which that is negative, M₁₂ is not subtracted (Davezies, D'Haultfœuille and
    Guyonvarch 2021, "Empirical process results for exchangeable arrays").
    """
    scored, absorbed = Scored(fit), fit.working.main.absorbed
    sizes = cluster_levels(fit)
    totals = [sums for _, sums in sums_by_cluster(scored, sizes)]
    counts = [len(total) for total in totals]
    covariance = with_clusters_counted(fit, counts)
    factors = [1.0] * len(counts)
    if use_correction or (use_correction is None and fit.conventions.corrects_clusters):
        nested = absorbed.nested_rank(fit.design.held("Absorbing factors")) if absorbed else 0
        for_columns = small_sample(fit, fit.design.nobs - 1, nested)
        # statsmodels corrects each way by its own count, and fixest all by the smallest.
        corrected_by = [min(counts)] * len(counts) if absorbed else counts
        factors = [groups / (groups - 1) * for_columns for groups in corrected_by]
    elif use_correction is None and few_clusters and min(counts) < _ALWAYS_CORRECTED_BELOW:
        factors = [groups / (groups - 1) for groups in counts]
    meats = [factor * (total.T @ total) for factor, total in zip(factors, totals, strict=True)]
    if len(meats) == 1:
        matrix, reserve = scored.matrix_around(meats[0]), None
    else:
        first, second, crossed = meats
        matrix = scored.matrix_around(first + second - crossed)
        reserve = scored.matrix_around(first + second)
    df = covariance.df if df_correction else fit.covariance.df
    shares = cluster_shares(fit, sizes, max(factors)) if few_clusters else ()
    shares = tuple(map(with_confined_columns, shares, totals))
    return replace(covariance, matrix=matrix, reserve=reserve, df=df, shares=shares)


def default_lags(periods: int) -> int:
    """Return the number of lags by Newey and West's (1994) rule of thumb."""
    return int(4 * (periods / 100) ** (2 / 9))
