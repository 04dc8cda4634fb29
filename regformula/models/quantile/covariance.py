"""The covariances of regression quantiles.

Let ψ = q − [r ≤ 0], k(r) the kernel weights of `density`, f their mean, and J = Σ k(r) x x'. The
covariance of the coefficients of two quantiles, or of one with itself, is

    vcov="sandwich":  J₁⁻¹ X'X J₂⁻¹ (min(q₁, q₂) − q₁ q₂),
    vcov="robust":    (X'X)⁻¹ (Σ ψ₁ ψ₂ x x') (X'X)⁻¹ / (f₁ f₂),
    vcov="iid":       (X'X)⁻¹ (min(q₁, q₂) − q₁ q₂) / (f₁ f₂).

The first is Powell's (1991), "Estimation of monotonic regression models under quantile
restrictions". The other two are statsmodels', and take the density to be the same in every row.
A ``cov_type`` has the bread J⁻¹ too. As in R's ``rq``, weights multiply the rows, and so their
losses.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from regformula.core.capabilities import Scores
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.errors import DataError
from regformula.models.quantile.density import (
    Window,
    bandwidth_of,
    probability_width,
    relative_spreads,
)
from regformula.models.quantile.programme import Vertex
from regformula.numerics.dense import Dense, gram, variance_weights
from regformula.numerics.factorization import inverse_root

# Below this, a pull or a residual in a window's radii is rounding error.
_ON_THE_FIT = 1e-9


def root_of(x: Array, weights: Array | None) -> Array:
    """Return the U with U U' = (Σ w x x')⁻¹."""
    root = inverse_root(gram(x, weights))
    if root is None:
        raise DataError("The weights differ too much for a quantile regression. Cap the largest.")
    return root


def loss_weights(dense: Dense) -> Array | None:
    """Return what multiplies each x x' in X'X: the row's repeats, times its weight squared."""
    weights: Array | None = times(dense.rows.weights, variance_weights(dense.rows))
    return weights


@dataclass(frozen=True, eq=False)
class Density:
    """What the residuals of one quantile tell of their density.

    Attributes
    ----------
    resid : ndarray
        The residuals, times their weights.
    bandwidth, sparsity : float
        statsmodels' h and 1 / f, which are NaN if most residuals are zero.
    window : Window
        The window that the covariance uses.
    inside, kernels : ndarray
        The rows in the window, and each row's k(r).
    basis : float
        The share of the rows on the fit that any fit would have. The others are ties.
    bread_root : ndarray
        The U with U U' = J⁻¹.
    """

    q: float
    resid: Array
    bandwidth: float
    sparsity: float
    window: Window
    inside: Array
    kernels: Array
    basis: float
    bread_root: Array

    @classmethod
    def of(
        cls, dense: Dense, q: float, vertex: Vertex, kernel: str, rule: str, vcov: str
    ) -> Density:
        """Estimate the density. The vertex's residuals include the repeats."""
        rows, nobs = dense.rows, dense.factors.design.nobs
        repeats, width = rows.repeats, probability_width(rule, nobs, q)
        resid = vertex.resid if repeats is None else vertex.resid / repeats
        centred = dense.y - np.average(dense.y, weights=rows.weights)
        squares = times(repeats, times(variance_weights(rows), centred) ** 2)
        bandwidth = bandwidth_of(resid, repeats, q, width, float(np.sqrt(squares.sum() / nobs)))
        window = Window(-bandwidth, bandwidth, kernel)
        sparsity = np.nan if np.isnan(bandwidth) else window.sparsity(resid, repeats, nobs)

        basis = len(dense.x) / float(times(rows.frequencies, resid == 0).sum())
        spreads = relative_spreads(dense, resid) if vcov == "sandwich" else 1.0
        scaled = resid / spreads
        if vcov == "sandwich":
            window = Window.between_quantiles(scaled, repeats, q, width, kernel, basis)
        kernels = window.densities(scaled) / spreads
        root = np.full((len(dense.x),) * 2, np.nan)
        if not np.isnan(window.radius):
            weights, used = times(loss_weights(dense), kernels), np.flatnonzero(kernels)
            root = root_of(dense.x.take(used, axis=1), weights[used])
        return cls(
            q, resid, bandwidth, sparsity, window, window.holds(scaled), kernels, basis, root
        )

    @property
    def bread(self) -> Array:
        """J⁻¹."""
        return np.asarray(self.bread_root @ self.bread_root.T)

    def signs(self, dense: Dense) -> Array:
        """Return ψ. A row on the fit counts on the side to which it pulls.

        Those pulls balance the other rows'. In statsmodels, whose iteration stops just short of
        the optimum, they give these rows' tiny residuals their signs.
        """
        x, weights, q = dense.x, dense.rows.weights, self.q
        on_fit = np.flatnonzero(self.resid == 0)
        signs = np.where(self.resid > 0, q, q - 1)
        signs[on_fit] = 0
        roots = np.ones(len(on_fit)) if weights is None else np.sqrt(weights[on_fit])
        others = np.dot(x, times(weights, signs))
        whiten = dense.factors.root.T
        pulls = np.linalg.lstsq(whiten @ x[:, on_fit] * roots, -whiten @ others, rcond=None)[0]
        signs[on_fit] = np.where(pulls / roots > _ON_THE_FIT, q, q - 1)
        return signs


def covariance_of(dense: Dense, root: Array, densities: Sequence[Density], vcov: str) -> Array:
    """Return the joint covariance of all working coefficients, given U with U U' = (X'X)⁻¹."""
    # In the columns X U, the meat of the sandwich is a multiple of the identity.
    if vcov == "sandwich":
        breads = [density.bread @ np.linalg.inv(root).T for density in densities]
    else:
        breads = [density.sparsity * root for density in densities]
    signs = [density.signs(dense) for density in densities] if vcov == "robust" else []
    blocks = [[root] * len(densities) for _ in densities]
    for i, j in itertools.combinations_with_replacement(range(len(densities)), 2):
        if signs:
            meat = root.T @ gram(dense.x, times(loss_weights(dense), signs[i] * signs[j])) @ root
        else:
            first, second = densities[i].q, densities[j].q
            meat = (min(first, second) - first * second) * np.eye(len(root))
        blocks[i][j] = breads[i] @ meat @ breads[j].T
        blocks[j][i] = blocks[i][j].T
    return np.block(blocks)


@dataclass(frozen=True, eq=False)
class CheckScores(Scores):
    """The scores ψ x. With clusters, the errors are Parente and Santos Silva's (2016)."""

    levels: tuple[float, ...]
    windows: tuple[Window, ...]
    breads: tuple[Array, ...]

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return ψ times the weight."""
        resid = block.target - fit.stack(block).dot(fit.working.coef)
        resid = times(variance_weights(block.rows), resid)
        signs = []
        for q, window, line in zip(self.levels, self.windows, resid, strict=True):
            # By default a row on the fit counts in the thinner tail, which may have no other row.
            side = -1 if q > 0.5 and window.on_fit < 1 else 1
            signs.append(np.where(line > side * _ON_THE_FIT * window.radius, q, q - 1))
        return np.asarray(times(block.rows.weights, np.array(signs)))

    def bread(self, fit: Fit) -> Array:
        """Return Powell's bread."""
        return np.asarray(linalg.block_diag(*self.breads))
