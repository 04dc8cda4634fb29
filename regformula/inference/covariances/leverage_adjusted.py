"""CR2 and CR3: clustered standard errors that allow for each cluster's leverage.

Let Q have orthonormal columns that span the weighted design, Q_g its rows in cluster g, and u_g
that cluster's sum of scores in those columns. A cluster's residuals are too small by the matrix
I - Q_g Q_g', so they are multiplied by its power -1/2 (CR2) or -1 (CR3). With the singular value
decomposition Q_g = L diag(s) V', that turns u_g into

    t_g = V diag(a) V' u_g,        a = (1 - s²)^(-1/2)  or  (1 - s²)^(-1),

and the covariance is Σ t_g t_g'. No matrix is as large as a cluster squared. Where s = 1 the
cluster alone determines a direction, its residuals there are zero, and a is taken as 0.

CR2 is unbiased if errors are independent with the variances that the weights state (Bell and
McCaffrey 2002). Its degrees of freedom match the mean and variance of the estimated covariance to
a Wishart's under the same model: Satterthwaite's for one restriction, and the approximate
Hotelling's T² test for several (Pustejovsky and Tipton 2018, "Small-sample methods for
cluster-robust variance estimation and hypothesis testing in fixed effects models").
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.core.capabilities import DegreesOfFreedom, Leverage, Scores
from regformula.core.fit import Covariance, Fit
from regformula.data.values import Array
from regformula.design.block import Block, summing, times
from regformula.errors import Error, count
from regformula.inference.covariances.cluster_shares import cluster_shares
from regformula.inference.covariances.crossing import crossing_columns
from regformula.inference.covariances.sandwich import (
    Scored,
    cluster_levels,
    one_way,
    with_clusters_counted,
)
from regformula.inference.residuals import room_left
from regformula.records import FEWEST_ROWS, record

# How many numbers are held at once while degrees of freedom are found.
_BATCH = 2**21


@record(
    "cluster-axes",
    vectors="float[axes, columns]",
    squares="float[axes]",
    owners="int[axes]",
    scores="float[clusters, none]",
    is_valid=lambda axes: (
        0 <= axes.owners.min() <= axes.owners.max() < len(axes.scores) <= len(axes.owners)
    ),
)
class _Axes(NamedTuple):
    """The singular vectors of all the Q_g, one in each row.

    Attributes
    ----------
    vectors, squares, owners : ndarray
        Each column of a V, its s², and its cluster.
    scores : ndarray
        The u_g, with a row for each cluster.
    """

    vectors: Array
    squares: Array
    owners: Array
    scores: Array

    def by_cluster(self, values: Array) -> Array:
        """Add up values that have a row for each vector."""
        sums = summing(self.owners, len(self.scores), None) @ values.reshape(len(values), -1)
        return np.asarray(sums.reshape(len(sums), *values.shape[1:]))

    def inflation(self, power: float) -> Array:
        """Return a = (1 - s²)^-power for each vector, or 0 where s = 1."""
        return np.nan_to_num(room_left(self.squares) ** -power)


def _axes(fit: Fit) -> _Axes:
    """Return the singular vectors of each cluster's Q_g, with its sum of scores."""
    name, scored = fit.covariance.name, Scored(fit)
    leverage = None
    if not fit.require(Scores, name).are_whitened:
        leverage = fit.require(Leverage, f"{name} errors", 'Use cov_type="cluster" or "bootstrap".')
    clusters, size = one_way(fit, name)

    def of_block(block: Block) -> Array:
        stack, scores = scored.of(block)
        weights = leverage.information(fit, block) if leverage else None
        whitened = stack.blocks[0].dot(fit.working.triangle)
        return np.vstack([times(weights, np.ones(block.size)), scores[0], whitened])

    table = scored.design.collect(of_block, wide=True)
    weights, scores = table[:2]
    if weights.min() < 0 or fit.working.is_separated:
        raise Error(
            f"{name} is undefined for a separated fit, or where a row has negative information. "
            'Use cov_type="cluster".'
        )
    columns = np.hstack([table[2:].T, crossing_columns(fit, clusters, weights, name)])
    sums = summing(clusters, size, scores) @ columns
    columns *= np.sqrt(weights)[:, None]
    return _Axes(*_singular_vectors(columns, clusters), sums)


def _singular_vectors(columns: Array, clusters: Array) -> tuple[Array, Array, Array]:
    """Return the right singular vectors of each cluster's rows, their s², and their clusters."""
    order, lengths = np.argsort(clusters, kind="stable"), np.bincount(clusters)
    starts = lengths.cumsum() - lengths
    vectors, squares, owners = [], [], []
    # Clusters of the same length are decomposed in one call.
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        batch = columns[order[starts[alike, None] + np.arange(length)]]
        if length > columns.shape[1]:
            values, axes = np.linalg.eigh(batch.mT @ batch)
            values, axes = np.maximum(values, 0), axes.mT
        else:
            _, values, axes = np.linalg.svd(batch, full_matrices=False)
            values = values**2
        vectors.append(axes.reshape(-1, columns.shape[1]))
        squares.append(values.ravel())
        owners.append(np.repeat(alike, values.shape[1]))
    return np.vstack(vectors), np.concatenate(squares), np.concatenate(owners)


def leverage_adjusted(fit: Fit, few_clusters: bool = True) -> Covariance:
    """Return CR2 with Satterthwaite's degrees of freedom, or CR3 with G - 1."""
    name, axes, root = fit.covariance.name, _axes(fit), fit.working.triangle
    covariance = with_clusters_counted(fit, [len(axes.scores)])
    description = f"{covariance.description} and adjusted by {name}"
    covariance = replace(covariance, description=description, use_t=True)
    if fit.is_perfect:
        return covariance
    if few_clusters:
        # CR2 and CR3 undo the residuals' shrinkage in full, which an infinite correction expresses.
        covariance = replace(covariance, shares=cluster_shares(fit, cluster_levels(fit), np.inf))
    inflation = axes.inflation(0.5 if name == "CR2" else 1)
    along = inflation * np.einsum("ij,ij->i", axes.vectors, axes.scores[axes.owners])
    # The bread is root @ root.T, unless whitened scores allow for their whitening being estimated.
    scores = fit.require(Scores, name)
    to_changes = np.linalg.solve(root, scores.bread(fit).T) if scores.are_whitened else root.T
    # The design's own columns come first, and only they have coefficients.
    own = axes.vectors[:, : len(root)] @ to_changes
    changes = axes.by_cluster(along[:, None] * own)
    covariance = replace(covariance, matrix=changes.T @ changes)
    if name == "CR2":
        return replace(covariance, degrees=_Wishart(), is_wishart=True)
    if inflation.all():
        return covariance
    # CR3 leaves out each cluster in turn, and what one cluster alone determines is then lost.
    covariance = replace(covariance, unknown=own[inflation == 0].T)
    bse = replace(fit, covariance=replace(covariance, shares=())).bse
    lost = np.isnan(bse) & np.isfinite(fit.params)
    warning = (
        f"CR3 is undefined (NaN) for {count(lost.sum(), 'coefficient')} that cannot be estimated "
        "without one of the clusters, such as a cluster's own dummy."
    )
    return replace(covariance, warnings=(warning,) if lost.any() else ())


@record("degrees.cr2")
@dataclass(frozen=True)
class _Wishart(DegreesOfFreedom):
    """The degrees of freedom of tests under CR2. A saved fit holds the clusters' ``axes``."""

    axes: _Axes | None = None

    def without_rows(self, fit: Fit) -> DegreesOfFreedom | None:
        if self.axes:
            return self
        sizes = np.bincount(one_way(fit, "CR2")[0])
        if sizes[sizes > 0].min() < FEWEST_ROWS:
            return None
        axes = fit.once(_axes)
        return _Wishart(axes._replace(scores=axes.scores[:, :0]))

    def each(self, fit: Fit, gradients: Array) -> Array:
        axes, contrasts = self.axes or fit.once(_axes), gradients @ fit.working.triangle
        df, step = np.full(len(contrasts), np.nan), max(_BATCH // axes.vectors.size, 1)
        valid = np.flatnonzero(np.isfinite(contrasts).all(axis=1) & contrasts.any(axis=1))
        for start in range(0, len(valid), step):
            rows = valid[start : start + step]
            df[rows] = _wishart_df(axes, contrasts[rows, None])
        return df

    def joint(self, fit: Fit, gradients: Array) -> float:
        contrasts = gradients @ fit.working.triangle
        df = _wishart_df(self.axes or fit.once(_axes), contrasts[None])[0] - len(contrasts) + 1
        return float(df) if df > 0 else np.nan


def _wishart_df(axes: _Axes, contrasts: Array) -> Array:
    """Return η = q (q + 1) / Σ Var(d_st) for each of a batch of sets of q contrasts.

    Here d is the contrasts' estimated covariance, scaled so that its mean is I. Cluster g's term
    in contrast s, and cluster h's in t, have the covariance E_g[s, t] if g = h, and otherwise
    -F_g[s] · F_h[t]. The variances follow from the fourth moments of the normal distribution.
    """
    _, rank, width = contrasts.shape
    inflation, lengths = axes.inflation(0.5), np.sqrt(axes.squares)
    # The axes of these arrays are the vector or cluster, the set, and the contrast.
    loads = np.tensordot(axes.vectors[:, :width], contrasts, (1, 2))
    loads *= np.where(inflation > 0, lengths, 0)[:, None, None]
    means, rotations = np.linalg.eigh(np.einsum("jbs,jbt->bst", loads, loads))
    # A contrast that no residual bears on has no variance, and no degrees of freedom.
    means[means <= 0] = np.nan
    loads = np.einsum("jbs,bst->jbt", loads, rotations / np.sqrt(means)[:, None])

    stretched = (inflation * lengths)[:, None, None] * axes.vectors[:, None]
    shared = np.stack([axes.by_cluster(loads[..., s, None] * stretched) for s in range(rank)], 2)
    total, traces = np.zeros(len(contrasts)), np.zeros((2, *shared.shape[:2]))
    for s in range(rank):
        # Sums over all pairs of clusters come from F'F, and those with g = h are then corrected.
        within = axes.by_cluster(loads[..., s, None] * loads)
        miscounted = np.einsum("gbk,gbtk->gbt", shared[:, :, s], shared)
        products = shared[:, :, s].transpose(1, 2, 0)[:, None] @ shared.transpose(1, 2, 0, 3)
        total += (products * (products + products.mT)).sum(axis=(1, 2, 3))
        total += (within**2 - miscounted**2).sum(axis=(0, 2))
        traces += within[..., s], miscounted[..., s]
    total += (traces[0] ** 2 - traces[1] ** 2).sum(axis=0)
    return np.asarray(rank * (rank + 1) / total)
