"""Measure each cluster's information, from which `regformula.core.effective_clusters` judges tests.

It is H_g = Σ w_i x_i x_i' over the cluster's rows. The w_i are the rows' information if the
estimate has `Leverage`, and otherwise their weights. With several linear predictors, block (k, l)
of H_g is also multiplied by the mean product of the rows' scores in predictors k and l.
If the cluster's rows share an effect as large as a typical row's own error, its scores have the
variance V_g = H_g + m m' / w̄, where m = Σ w_i x_i and w̄ is the mean of w.

A cluster's leverage tr(H⁻¹ H_g) bounds its share of any quantity. So one pass finds the leverages,
and H_g is formed only for clusters where that is large. With many rows, a sample of them is often
enough to show that no cluster has a large share of anything.
"""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from regformula.core.capabilities import Capability, Leverage, Scores
from regformula.core.effective_clusters import ClusterShares
from regformula.core.fit import Fit
from regformula.data.codes import is_nested
from regformula.data.values import Array, quotient
from regformula.design.basis import Basis
from regformula.design.block import Block, Stack, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import listing
from regformula.inference.covariances.crossing import crossing_columns

# A cluster is heavy if it may have more than this share of some quantity's variance.
_HEAVY = 0.05
# With no more clusters than this, forming every H_g takes less time than choosing among them.
_FORM_ALL = 64
# The most numbers in all the H_g. Past it, only the clusters of most leverage count as heavy.
_MOST_ENTRIES = 2**21
# At least this many clusters may count as heavy, however many columns there are.
_FEWEST_KEPT = 3
# The most levels of absorbed factors across the clusters that are counted in the leverages.
_MOST_LEVELS_TO_CROSS = 50
# They do so only in at most this many rows, since each level is written out as a column.
_MOST_ROWS_TO_CROSS = 5000
# The least size of a sample of rows that is used to show that no cluster is heavy.
_SAMPLE_ROWS = 20_000
# The sample also has at least this many rows for each column.
_SAMPLE_ROWS_PER_COLUMN = 1000
# The sample's information may differ from that of all rows by this share, in any direction.
_SAMPLE_TOLERANCE = 0.1
# Eigenvalues of the scaled information below this are rounding error.
_RANK_TOLERANCE = 1e-12
_FEW_ROWS = "too few rows bear on it, as when a dummy marks one row"


class Regressors(Capability, ABC):
    """The x_i of a model whose `Scores` are not multiples of its columns, as in Cox's."""

    @abstractmethod
    def regressors(self, fit: Fit) -> tuple[Design, Sequence[Basis]]:
        """Return the rows, and a column for each working coefficient."""


def allowing_for_few_clusters(fit: Fit, sets_df: bool) -> Fit:
    """Return a fit whose shares know the usual test's df, and can so judge that test.

    The fit warns of any coefficient that too few clusters bear on. Unless ``sets_df``, the other
    coefficients keep the usual test.
    """
    covariance = fit.covariance
    usual_df = covariance.t_df
    shares = [replace(way, usual_df=usual_df, sets_df=sets_df) for way in covariance.shares]
    covariance = replace(covariance, shares=tuple(shares))
    judged = replace(fit, covariance=covariance)
    if np.isfinite(judged.bse).all():
        return judged
    had_se = np.isfinite(replace(fit, covariance=replace(covariance, shares=())).bse)
    lost = listing(fit.names[had_se & np.isnan(judged.bse)], quote=False)
    warnings = (*covariance.warnings, *covariance.explain(lost))
    return replace(fit, covariance=replace(covariance, warnings=warnings))


def allowing_for_few_rows(fit: Fit, sets_df: bool) -> Fit:
    """Return a fit whose rows count as clusters of one, if few of them bear on some coefficient."""
    table = fit.design.table
    if not isinstance(table, InMemory) or table.rows.frequencies is not None:
        return fit
    rows = _columns(fit)[0].held("Robust errors").size
    shares = cluster_shares(fit, [rows], 1.0, np.arange(rows))
    covariance = replace(fit.covariance, shares=fit.covariance.shares + shares, reason=_FEW_ROWS)
    judged = allowing_for_few_clusters(replace(fit, covariance=covariance), sets_df)
    df = judged.covariance.few_clusters_df(fit.gradients[np.isfinite(fit.params)])
    return fit if np.isinf(df).all() else judged


def cluster_shares(
    fit: Fit, sizes: Sequence[int], correction: float, codes: Array | None = None
) -> tuple[ClusterShares, ...]:
    """Return the shares in each way of clustering, given the number of codes that each has.

    ``correction`` is the covariance's small-sample factor. ``codes`` replaces the fit's clusters.
    """
    if fit.is_perfect or not len(fit.working.coef):
        return ()
    information = _Information(fit, codes)
    if not information.root.size:
        return ()
    if (sample := information.sampled()) is not None:
        shares = _measured(fit, sample, sizes, correction)
        if all(np.linalg.eigvalsh(way.heavy).max(initial=0) < _HEAVY for way in shares):
            return tuple(way.pooled() for way in shares)
    return _measured(fit, information, sizes, correction)


def with_confined_columns(shares: ClusterShares, scores: Array) -> ClusterShares:
    """Mark the columns that lie in one cluster, if there was no room to keep every heavy cluster.

    ``scores`` has each cluster's sums. They are exactly zero where a column is.
    """
    if len(shares.heavy) < _most_heavy(len(shares.root)):
        return shares
    return replace(shares, confined=np.count_nonzero(scores, axis=0) <= 1)


def _most_heavy(columns: int) -> int:
    return max(_MOST_ENTRIES // max(columns, 1) ** 2, _FEWEST_KEPT)


def _measured(
    fit: Fit, information: _Information, sizes: Sequence[int], correction: float
) -> tuple[ClusterShares, ...]:
    """Return the shares in each way of clustering, forming H_g only where it may be large."""
    most = _most_heavy(len(information.root))
    must_choose = max(sizes) > min(_FORM_ALL, most)
    all_leverages = information.leverages(sizes) if must_choose else None
    found = []
    for way, size in enumerate(sizes):
        if all_leverages is None:
            sums = information.of_clusters(way, size, np.arange(size))
            leverages = np.trace(sums.information, axis1=1, axis2=2)
        else:
            leverages = all_leverages[way]
            chosen = np.flatnonzero(leverages > _HEAVY)
            chosen = chosen[np.argsort(-leverages[chosen], kind="stable")[:most]]
            sums = information.of_clusters(way, size, chosen)
        shares = _shares(information.root[: len(fit.working.coef)], sums, leverages, correction)
        found.append(replace(shares, dispersions=_dispersions(fit)))
    return tuple(found)


def _dispersions(fit: Fit) -> Array | None:
    """Return which working columns are constant predictors after the first, if any is."""
    working = fit.working
    found = np.zeros(len(working.coef), dtype=bool)
    for predictor, span in zip(working.predictors[1:], working.spans[1:], strict=True):
        found[span] = predictor.is_constant
    return found if found.any() else None


class _ClusterInformation(NamedTuple):
    """Sums over the rows of some chosen clusters, and over all rows."""

    codes: Array
    information: Array  # Each chosen cluster's H_g.
    correlated: Array  # Each chosen cluster's V_g.
    rows: Array
    all_correlated: Array  # Σ V_g over all clusters.
    all_rows: int


def _shares(
    root: Array, sums: _ClusterInformation, leverages: Array, correction: float
) -> ClusterShares:
    """Keep the heavy clusters, and pool the others."""
    is_heavy = (sums.information**2).sum(axis=(1, 2)) > _HEAVY**2
    rest = np.delete(leverages, sums.codes[is_heavy])
    light = max(float(rest.sum() ** 2 / (rest @ rest)), 1.0) if rest.any() else 1.0
    heavy, correlated = sums.information[is_heavy], sums.correlated[is_heavy]
    of_light = (sums.all_correlated - correlated.sum(axis=0)) / light
    heavy_rows = sums.rows[is_heavy]
    light_rows = sums.all_rows - heavy_rows.sum()
    fewest_rows = heavy_rows.min(initial=light_rows or sums.all_rows)
    correlated = np.concatenate([correlated, of_light[None]])
    return ClusterShares(root, heavy, correlated, light, int(fewest_rows), correction)


def _columns(fit: Fit) -> tuple[Design, Sequence[Basis]]:
    """Return the rows, and their x_i."""
    if regressors := fit.find(Regressors):
        return regressors.regressors(fit)
    scores = fit.find(Scores)
    return scores.columns(fit) if scores else (fit.design, fit.working.bases)


class _Information:
    """A fit's rows with their information.

    Attributes
    ----------
    root : ndarray
        A matrix U with U' H U = I, where H is the information of all rows.
    """

    def __init__(self, fit: Fit, codes: Array | None) -> None:
        self._fit, self._scores, self._leverage = fit, fit.find(Scores), fit.find(Leverage)
        design, self._bases = _columns(fit)
        if codes is not None:
            design = design.with_rows(replace(design.held("Clustering"), clusters=[codes]))
        self._design = design
        self._products: Array | float = 1.0
        if self._leverage and len(self._bases) == 1 and not fit.working.is_separated:
            self.root = fit.working.triangle
            if fit.absorbs:
                self._add_crossing_factors()
            return
        total, products = design.reduce(self._totals)
        if len(self._bases) > 1:
            owners = np.repeat(range(len(products)), [len(basis.kept) for basis in self._bases])
            self._products = products[np.ix_(owners, owners)]
        self.root = generalised_inverse_root(total * self._products)

    def sampled(self) -> _Information | None:
        """Return a random sample's information, if the rows are many and it represents them."""
        table = self._design.table
        size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * len(self.root))
        if not isinstance(table, InMemory) or table.rows.size < 3 * size:
            return None
        positions = np.sort(np.random.default_rng(0).integers(table.rows.size, size=size))
        sample = copy.copy(self)
        sample._design = self._design.with_rows(table.rows.select(positions).part(0, size))
        total = sample._design.reduce(sample._totals)[0] * self._products
        values, axes = np.linalg.eigh(self.root.T @ total @ self.root)
        if np.abs(values * table.rows.size / size - 1).max() > _SAMPLE_TOLERANCE:
            return None
        sample.root = self.root @ axes / np.sqrt(values)
        return sample

    def _add_crossing_factors(self) -> None:
        """Take the absorbed factors that cross the clusters as columns, where that is cheap."""
        rows = self._design.held("Absorbing factors")
        if len(rows.clusters) > 1 or rows.size > _MOST_ROWS_TO_CROSS:
            return
        [clusters] = rows.clusters
        levels = sum(codes.max() + 1 for codes in rows.cells if not is_nested(codes, clusters))
        if not 0 < levels <= _MOST_LEVELS_TO_CROSS:
            return
        block = Block(rows.gathered(), self._bases[0])
        weights = self._weights(block)
        crossing = crossing_columns(self._fit, clusters, weights, "Clustering").T
        columns = {str(j): column for j, column in enumerate([*block.dense(), *crossing])}
        self._design = Design.of_arrays(columns, replace(block.rows, weights=weights), False)
        self._bases, self._leverage = [self._design.basis], None
        self.root = block_diag(self.root, np.eye(len(crossing)))

    def _weights(self, block: Block) -> Array | None:
        if self._leverage is None or len(self._bases) > 1:
            return block.rows.weights
        weights = self._leverage.information(self._fit, block)
        return None if weights is None else np.maximum(weights, 0)

    def _totals(self, block: Block) -> tuple[Array, Array]:
        """Return Σ w x x', and the sums of products of the predictors' scores."""
        size, weights = len(self._bases), times(self._weights(block), np.ones(block.size))
        pairs = itertools.combinations_with_replacement(range(size), 2)
        total = Stack(block, self._bases).cross(dict.fromkeys(pairs, weights))
        if self._scores is None or size == 1:
            return total, np.eye(size)
        scores = self._scores.weights(self._fit, block)
        return total, (scores * quotient(1, weights, 0.0)) @ scores.T

    def leverages(self, sizes: Sequence[int]) -> tuple[Array, ...]:
        """Return each cluster's leverage, for each way."""
        root = self.root
        if len(self._bases) > 1:
            values, axes = np.linalg.eigh(root @ root.T * self._products)
            root = axes * np.sqrt(np.maximum(values, 0))

        def sums(block: Block) -> tuple[Array, ...]:
            stack = Stack(block, self._bases)
            parts = zip(stack.blocks, stack.spans, strict=True)
            whitened, *further = (own.dot(root[span]) for own, span in parts)
            for part in further:
                whitened += part
            hat = times(self._weights(block), np.einsum("ij,ij->j", whitened, whitened))
            ways = zip(block.rows.clusters, sizes, strict=True)
            return tuple(np.bincount(codes, hat, size) for codes, size in ways)

        # A block's results must not far outweigh its rows.
        return tuple(self._design.reduce(sums, wide=True, least=max(sizes) // 8))

    def of_clusters(self, way: int, size: int, chosen: Array) -> _ClusterInformation:
        """Return the sums of the chosen clusters of one way, in the columns that `root` makes."""
        width, rank = self.root.shape
        count = len(chosen)
        if not count:
            empty = np.empty((0, rank, rank))
            return _ClusterInformation(chosen, empty, empty, chosen, np.eye(rank), 0)
        # Small integers are sorted in linear time. The other clusters come last.
        places = np.full(size, count, dtype=np.min_scalar_type(count))
        places[chosen] = np.arange(count)
        # Whitening the rows is cheaper than whitening a wide matrix for each cluster. With several
        # predictors that is not possible, since the products of their scores must be applied first.
        whitens_rows = len(self._bases) == 1

        def sums(block: Block) -> tuple[Array, Array, Array, float, int]:
            stack, weights = Stack(block, self._bases), self._weights(block)
            codes = places[block.rows.clusters[way]]
            lengths = np.bincount(codes, minlength=count)[:count]
            order = np.argsort(codes, kind="stable")[: lengths.sum()]
            parts = [own.dense() for own in stack.blocks]
            columns = (np.vstack(parts) if len(parts) > 1 else parts[0]).T[order]
            if weights is not None:
                columns *= np.sqrt(weights[order])[:, None]
            if whitens_rows:
                columns = columns @ self.root
            matrices = np.empty((count, columns.shape[1], columns.shape[1]))
            ends = lengths.cumsum().tolist()
            for matrix, start, end in zip(matrices, [0, *ends], ends, strict=False):
                own = columns[start:end]
                np.dot(own.T, own, out=matrix)
            weights = np.broadcast_to(times(weights, 1.0), (len(parts), block.size))
            totals = stack.sums_by(block.rows.clusters[way], size, np.ascontiguousarray(weights))
            return matrices, lengths, totals, weights[0].sum(), block.size

        def whitened(matrices: Array) -> Array:
            return np.asarray(self.root.T @ (matrices * self._products) @ self.root)

        least = max(count * width, size // 8)
        matrices, lengths, totals, weight, rows = self._design.reduce(sums, wide=True, least=least)
        totals *= np.sqrt(self._design.nobs / weight)
        own = totals[chosen] @ self.root if whitens_rows else totals[chosen]
        information = matrices
        shared = own[:, :, None] * own[:, None]  # m m' / w̄
        if not whitens_rows:
            information, shared = whitened(information), whitened(shared)
        correlated = information + shared
        all_correlated = np.eye(rank) + whitened(totals.T @ totals)
        return _ClusterInformation(chosen, information, correlated, lengths, all_correlated, rows)


def generalised_inverse_root(matrix: Array) -> Array:
    """Return U with U' M U = I, leaving out the directions in which M is zero."""
    if not np.isfinite(matrix).all():
        return matrix[:, :0]
    scales = quotient(1, np.sqrt(matrix.diagonal()), 0.0)
    values, axes = np.linalg.eigh(matrix * scales * scales[:, None])
    kept = values > _RANK_TOLERANCE
    return np.asarray(scales[:, None] * axes[:, kept] / np.sqrt(values[kept]))
