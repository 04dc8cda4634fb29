"""Sandwich covariances: robust to heteroskedasticity, clustered, and Newey-West.

Each is B M B'. The bread B and the scores come from the estimate's `Scores`, and the meat M
estimates the variance of the scores' sum (Zeileis 2006; Cameron and Miller 2015).
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.capabilities import Scores
from regformula.core.covariance import Covariance
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block, summing
from regformula.design.stack import Stack
from regformula.errors import DataError, Error, choose, count, listing
from regformula.inference.leverage import check_has_leverage, leverage, room_left


class _Scored:
    """A fit's rows with their scores."""

    def __init__(self, fit: Fit) -> None:
        need = f"{fit.covariance.name} errors"
        instead = 'Use cov_type="bootstrap", which works for any estimator.'
        self.fit, self._scores = fit, fit.require(Scores, need, instead)
        self.design, self._bases = self._scores.columns(fit)

    def of(self, block: Block) -> tuple[Stack, Array]:
        """Return a block's columns, and the weights that make them its scores."""
        return Stack(block, self._bases), np.atleast_2d(self._scores.weights(self.fit, block))

    def around(self, meat: Array, description: str) -> Covariance:
        """Return the sandwich."""
        covariance = replace(self.fit.covariance, description=description)
        # With no residual variation the scores are rounding error, and the classical answer stands.
        if self.fit.is_perfect:
            return covariance
        bread = self._scores.bread(self.fit)
        return replace(covariance, matrix=bread @ meat @ bread.T)


def _small_sample(fit: Fit, numerator: float, regained: int = 0) -> float:
    return numerator / (fit.df_resid + regained) if fit.df_resid > 0 else np.nan


def heteroskedastic(fit: Fit) -> Covariance:
    """Return HC0 to HC3: M = Σ score score' / (1 - h)^power (MacKinnon and White 1985)."""
    name, scored = fit.covariance.name, _Scored(fit)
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
                pinned, room[is_pinned] = [block.dense()[:, is_pinned]], np.inf
            divisor = room**power if divisor is None else divisor * room**power
        shares = weights if divisor is None else weights / divisor
        pairs = itertools.combinations_with_replacement(range(len(weights)), 2)
        return stack.cross({(i, j): weights[i] * shares[j] for i, j in pairs}), pinned

    meat, pinned = scored.design.reduce(sums, wide=bool(power))
    factor = _small_sample(fit, fit.design.nobs) if name == "HC1" else 1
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
    """The scores summed by cluster. Parts are added up only once they outweigh the total."""

    keys: list[Array]
    sums: list[Array]

    def __add__(self, other: _ClusterSums) -> _ClusterSums:
        both = _ClusterSums(self.keys + other.keys, self.sums + other.sums)
        return both.compact() if sum(map(len, both.keys)) > 3 * len(both.keys[0]) else both

    def compact(self) -> _ClusterSums:
        codes, keys = pd.factorize(np.concatenate(self.keys))
        return _ClusterSums([keys], [summing(codes, len(keys), None) @ np.vstack(self.sums)])


def cluster_counts(fit: Fit) -> list[int]:
    """Return the number of clusters in each way of clustering."""
    return [len(fit.schema.levels[item]) for item in fit.schema.inputs.clusters]


def clustered(fit: Fit, use_correction: bool = True, df_correction: bool = True) -> Covariance:
    """Return M = Σ u u' over the clusters' sums of scores u; two ways add, less their crossing."""
    scored, sizes, absorbed = _Scored(fit), cluster_counts(fit), fit.working.main.absorbed
    labels = [item.label for item in fit.schema.inputs.clusters]

    def sums(block: Block) -> tuple[_ClusterSums, ...]:
        (stack, weights), ways, parts = scored.of(block), list(block.rows.clusters), []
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

    totals = [part.compact().sums[0] for part in scored.design.reduce(sums, wide=len(sizes) == 2)]
    counts = [len(total) for total in totals]
    for label, groups in zip(labels, counts, strict=False):
        if groups < 2:
            raise DataError(
                f"{label} has one cluster in the fitted rows, and at least two are needed."
            )
    meat = np.zeros((totals[0].shape[1],) * 2)
    for total, groups, sign in zip(totals, counts, (1, 1, -1), strict=False):
        # statsmodels corrects each way by its own count, and fixest all by the smallest.
        groups = min(counts) if absorbed else groups
        meat += sign * (groups / (groups - 1) if use_correction else 1) * (total.T @ total)
    if use_correction:
        nested = absorbed.nested_rank(fit.design.held("Absorbing factors")) if absorbed else 0
        meat *= _small_sample(fit, fit.design.nobs - 1, nested)
    ways = [f"{label} ({count(n, 'cluster')})" for label, n in zip(labels, counts, strict=False)]
    covariance = scored.around(meat, f"clustered by {' and '.join(ways)}")
    if df_correction:
        covariance = replace(covariance, df=min(counts) - 1)
    return _repaired(fit, covariance) if len(labels) == 2 and not fit.is_perfect else covariance


def _repaired(fit: Fit, covariance: Covariance) -> Covariance:
    """Deal with a two-way covariance, which being a difference can have negative variances."""
    sizes = np.sqrt(fit.working.bread.diagonal())
    spectrum = np.linalg.eigvalsh(covariance.matrix / sizes / sizes[:, None])
    if not fit.working.main.absorbed or not (spectrum > 0).any():
        negative = fit.names[replace(fit, covariance=covariance).cov_params.diagonal() < 0]
        text = f"The two-way variance of {listing(negative)} is negative, so the error is NaN."
        return replace(covariance, warnings=(text,)) if len(negative) else covariance
    if spectrum[0] >= 0:
        return covariance
    to_raw = fit.working.gradients[fit.design.basis.kept]
    values, vectors = np.linalg.eigh(to_raw @ covariance.matrix @ to_raw.T)
    root = np.linalg.solve(to_raw, vectors * np.sqrt(np.maximum(values, 0)))
    text = "The two-way covariance had negative eigenvalues, which are set to zero, as in fixest."
    return replace(covariance, matrix=root @ root.T, warnings=(text,))


def default_lags(rows: int) -> int:
    """Return Newey and West's rule of thumb."""
    return int(4 * (rows / 100) ** (2 / 9))


def newey_west(
    fit: Fit, maxlags: int | None = None, use_correction: bool = False, kernel: str = "bartlett"
) -> Covariance:
    """Return M = Σ (1 - |i - j| / (L + 1)) score_i score_j', over rows at most L apart."""
    choose("kernel", kernel, ["bartlett"])
    scored, rows = _Scored(fit), fit.design.held("Newey-West's covariance")
    if rows.frequencies is not None:
        raise Error(
            "Newey-West errors need rows in time order, which frequency weights do not have."
        )
    lags = default_lags(rows.size) if maxlags is None else maxlags
    if not 0 <= lags < rows.size or lags % 1:
        raise Error(f"maxlags must be a whole number from 0 to {rows.size - 1:,}, not {maxlags}.")
    scores = scored.design.collect(lambda block: Stack.dense(*scored.of(block)), wide=True)
    # Bartlett's weights are the overlaps of moving windows, so one product does for all lags.
    width = int(lags) + 1
    windows = np.pad(scores, ((0, 0), (0, width - 1))).cumsum(axis=1)
    windows[:, width:] -= windows[:, :-width]
    factor = _small_sample(fit, fit.design.nobs) if use_correction else 1
    description = f"Newey-West (HAC) with {count(lags, 'lag')}"
    return replace(scored.around(factor * windows @ windows.T / width, description), use_t=False)
