"""The covariances of regression quantiles.

With ψ = q − [r ≤ 0] and f the density of the residuals r at zero, the covariance of the
coefficients of two quantiles, or of one with itself, is

    vcov="robust":  (X'X)⁻¹ (Σ ψ₁ ψ₂ x x') (X'X)⁻¹ / (f₁ f₂),
    vcov="iid":     (X'X)⁻¹ (min(q₁, q₂) − q₁ q₂) / (f₁ f₂).

Both take f to be the same in every row. A ``cov_type`` does not: its bread is Powell's, the inverse
of Σ K(r / h) x x' / h. As in R's ``rq``, weights multiply the rows, and so their losses.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from regformula.core.capabilities import Scores
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.errors import DataError
from regformula.models.quantile.density import KERNELS, bandwidth_of
from regformula.models.quantile.programme import Vertex
from regformula.numerics.dense import Dense, gram, variance_weights
from regformula.numerics.factorization import inverse_root

# Below this, a pull or a residual in bandwidths is rounding error.
_ON_THE_FIT = 1e-9


def root_of(x: Array, weights: Array | None) -> Array:
    """Return the U with U U' = (Σ w x x')⁻¹."""
    root = inverse_root(gram(x, weights))
    if root is None:
        raise DataError("The weights differ too much for a quantile regression. Cap the largest.")
    return root


@dataclass(frozen=True, eq=False)
class Densities:
    """The residuals of each quantile, with h and the sparsity 1 / f; NaN if h would be 0."""

    dense: Dense
    levels: list[float]
    resids: list[Array]
    bandwidths: list[float]
    sparsities: list[float]

    @classmethod
    def of(
        cls, dense: Dense, levels: list[float], vertices: list[Vertex], kernel: str, rule: str
    ) -> Densities:
        """Estimate the densities. The vertices' residuals include the frequencies."""
        rows, nobs = dense.rows, dense.factors.design.nobs
        frequencies = rows.repeats
        centred = dense.y - np.average(dense.y, weights=rows.weights)
        squares = times(frequencies, times(variance_weights(rows), centred) ** 2)
        deviation = float(np.sqrt(squares.sum() / nobs))
        resids, bandwidths, sparsities = [], [], []
        for q, vertex in zip(levels, vertices, strict=True):
            resid = vertex.resid if frequencies is None else vertex.resid / frequencies
            width = bandwidth_of(resid, frequencies, q, rule, deviation) or np.nan
            mass = times(frequencies, KERNELS[kernel](resid / width)).sum()
            resids.append(resid)
            bandwidths.append(width)
            sparsities.append(np.nan if np.isnan(width) else float(nobs * width / mass))
        return cls(dense, levels, resids, bandwidths, sparsities)

    def covariance(self, vcov: str) -> Array:
        """Return the joint covariance of the working coefficients of all quantiles."""
        dense, levels = self.dense, self.levels
        weights = variance_weights(dense.rows)
        counts = times(dense.rows.weights, weights)
        root = dense.factors.root if weights is None else root_of(dense.x, counts)
        inverse = root @ root.T
        signs = [self._signs(q, resid) for q, resid in zip(levels, self.resids, strict=True)]
        blocks = [[inverse] * len(levels) for _ in levels]
        for i, j in itertools.combinations_with_replacement(range(len(levels)), 2):
            if vcov == "iid":
                block = (min(levels[i], levels[j]) - levels[i] * levels[j]) * inverse
            else:
                block = inverse @ gram(dense.x, times(counts, signs[i] * signs[j])) @ inverse
            blocks[i][j] = blocks[j][i] = self.sparsities[i] * self.sparsities[j] * block
        return np.block(blocks)

    def _signs(self, q: float, resid: Array) -> Array:
        """Return ψ. A row on the fit counts on the side to which it pulls.

        Those pulls balance the other rows'. In statsmodels, whose iteration stops just short of
        the optimum, they give these rows' tiny residuals their signs.
        """
        x, weights, on_fit = self.dense.x, self.dense.rows.weights, np.flatnonzero(resid == 0)
        signs = np.where(resid > 0, q, q - 1)
        signs[on_fit] = 0
        roots = np.ones(len(on_fit)) if weights is None else np.sqrt(weights[on_fit])
        others = np.dot(x, times(weights, signs))
        whiten = self.dense.factors.root.T
        pulls = np.linalg.lstsq(whiten @ x[:, on_fit] * roots, -whiten @ others, rcond=None)[0]
        signs[on_fit] = np.where(pulls / roots > _ON_THE_FIT, q, q - 1)
        return signs


@dataclass(frozen=True)
class CheckScores(Scores):
    """The scores ψ x. With clusters, the errors are Parente and Santos Silva's (2016)."""

    levels: tuple[float, ...]
    bandwidths: tuple[float, ...]
    kernel: str

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return ψ times the weight."""
        levels = np.array(self.levels)[:, None]
        signs = np.where(self._in_bandwidths(fit, block) > _ON_THE_FIT, levels, levels - 1)
        return np.asarray(times(block.rows.weights, signs))

    def bread(self, fit: Fit) -> Array:
        """Return Powell's bread."""

        def sums(block: Block) -> Array:
            counts = times(block.rows.weights, variance_weights(block.rows))
            kernels = KERNELS[self.kernel](self._in_bandwidths(fit, block))
            return np.array([gram(block.dense(), times(counts, line)) for line in kernels])

        pairs = zip(self.bandwidths, fit.design.reduce(sums, wide=True), strict=True)
        if np.isnan(self.bandwidths).any():
            return np.full_like(fit.working.bread, np.nan)
        return np.asarray(linalg.block_diag(*(h * np.linalg.inv(total) for h, total in pairs)))

    def _in_bandwidths(self, fit: Fit, block: Block) -> Array:
        """Return r / h, with a line for each quantile."""
        resid = block.target - fit.stack(block).dot(fit.working.coef)
        resid = times(variance_weights(block.rows), resid)
        return np.asarray(resid / np.array(self.bandwidths)[:, None])
