"""The covariances of regression quantiles.

Let ψ = q − [r ≤ 0], k(r) each row's kernel weight, f the mean of those, and J = Σ k(r) x x'.
The covariance of the coefficients of two quantiles, or of one with itself, is

    vcov="sandwich":  J₁⁻¹ X'X J₂⁻¹ (min(q₁, q₂) − q₁ q₂),
    vcov="robust":    (X'X)⁻¹ (Σ ψ₁ ψ₂ x x') (X'X)⁻¹ / (f₁ f₂),
    vcov="iid":       (X'X)⁻¹ (min(q₁, q₂) − q₁ q₂) / (f₁ f₂).

The first is Powell's (1991), "Estimation of monotonic regression models under quantile
restrictions". The other two are statsmodels', and take the density to be the same in every row.
A ``cov_type`` has the bread J⁻¹ too. As in R's ``rq``, weights multiply the rows, and so their
losses.

The density of the residuals at zero
------------------------------------
The expectation of k(r) is about that row's own density. A rule gives a width b on the scale of
probabilities, and the kernel is laid over a window of residuals (Koenker 2005, "Quantile
Regression", sections 3.4 and 4.10):

- By default, from their quantile q − b to their quantile q + b. It follows skewed and heavy tails,
  where a symmetric window would reach into the bulk and overstate the density. The residuals are
  first divided by a rough estimate of each row's spread, so that the window suits every row.
- In statsmodels, which follows Stata's ``qreg``, from −h to h, where
  h = min(sd(y), IQR(r) / 1.34) (Φ⁻¹(q + b) − Φ⁻¹(q − b)).

Degrees of freedom
------------------
Take columns z in which Σ z z' = I, so that a row's leverage is h = z'z, and let t be a quantity's
gradient in them, of length 1. A row has the share (t'z)² of the quantity's variance, and

    n* = 1 / Σ (t'z)² h

counts the rows for each coefficient that bear on it: for the mean of a level, that level's rows.
The n* of the rows in the window sets the degrees of freedom. The standard error is NaN unless:

- Rows are expected on both sides of the estimate, which takes n* min(q, 1 − q) above 1. Only then
  is it about normal (Chernozhukov 2005, "Extremal quantile regression").
- The share of tied rows is small beside √(q (1 − q) / n*), the standard error of a rank. Otherwise
  the estimate jumps from one value of the response to the next.

The constants of these rules are from simulation: see the calibration in ``benchmarks/``.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from regformula.core.capabilities import Scores
from regformula.core.fit import BreadDegrees, Fit
from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.errors import DataError, listing
from regformula.models.quantile.programme import Vertex
from regformula.numerics.dense import Dense, gram, quantile, variance_weights
from regformula.numerics.linear_algebra import inverse_root, quadratic_forms
from regformula.numerics.tails import normal_density
from regformula.records import record

# The interquartile range of the standard normal, as Stata rounds it.
_NORMAL_IQR = 1.34
# Two of the rules are tuned to 95% intervals.
_Z = float(special.ndtri(0.975))
# A fit passes through as many rows as it has columns, whatever the density. Those count this much:
# little, but enough for every level to have some density.
_BASIS_WEIGHT = 0.25
# Residuals are capped at this quantile of their sizes, so that outliers do not set the spread.
_CAPPED_AT = 0.9
# No row's spread is taken to differ from the mean spread by more than this factor.
_MOST_SPREAD = 4.0
# The relative error of a residual.
_ROUNDING = 1e-9
# Below this, a score or a residual in a window's radii is rounding error.
_ON_THE_FIT = 1e-9
# The degrees of freedom for each of the window's n* rows.
_DF_PER_ROW = 1.5
# The fewest rows for each coefficient that must be expected beyond the quantile.
_FEWEST_BEYOND = 1.1
# The largest share of tied rows, in standard errors of a rank.
_MOST_TIED = 1.5
# If two rows in the window have the same response more often than this, it has no density.
_MOST_ALIKE = 0.2
_THIN = (
    "too few rows lie beyond the quantile, as in a rare level. Merge levels, drop terms, or take q "
    "nearer to 0.5"
)
_TIED = (
    "the response has too few distinct values near the quantile to have a density. Use a model "
    "for such a response, such as rf.ordinal or rf.poisson"
)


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


def _parzen(u: Array) -> Array:
    size = np.minimum(np.abs(u), 1)
    inner, outer = 4 / 3 - 8 * size**2 + 8 * size**3, 8 / 3 * (1 - size) ** 3
    return np.asarray(np.where(size <= 0.5, inner, outer))


KERNELS: dict[str, Callable[[Array], Array]] = {
    "epa": lambda u: 3 / 4 * np.maximum(1 - u**2, 0),
    "biw": lambda u: 15 / 16 * np.maximum(1 - u**2, 0) ** 2,
    "cos": lambda u: np.where(np.abs(u) <= 0.5, 1 + np.cos(2 * np.pi * u), 0),
    "gau": normal_density,
    "par": _parzen,
}


def _hall_sheather(n: float, q: float) -> float:
    z = special.ndtri(q)
    return float((_Z**2 * 1.5 * normal_density(z) ** 2 / (2 * z**2 + 1) / n) ** (1 / 3))


def _bofinger(n: float, q: float) -> float:
    z = special.ndtri(q)
    return float((4.5 * normal_density(z) ** 4 / (2 * z**2 + 1) ** 2 / n) ** (1 / 5))


def _chamberlain(n: float, q: float) -> float:
    return float(_Z * np.sqrt(q * (1 - q) / n))


RULES = {"hsheather": _hall_sheather, "bofinger": _bofinger, "chamberlain": _chamberlain}


def _probability_width(rule: str, nobs: float, q: float) -> float:
    """Return the width b that a rule gives."""
    width = RULES[rule](nobs, q)
    # With few rows beyond the quantile the rule reaches past 0 or 1. R's quantreg halves it too.
    while width >= min(q, 1 - q):
        width /= 2
    return width


def _bandwidth(
    resid: Array, repeats: Array | None, q: float, width: float, deviation: float
) -> float:
    """Return h, given b and the standard deviation of the response. It is NaN if it would be 0."""
    spread = quantile(resid, 0.75, repeats) - quantile(resid, 0.25, repeats)
    reach = special.ndtri(q + width) - special.ndtri(q - width)
    return float(min(deviation, spread / _NORMAL_IQR) * reach) or np.nan


def _relative_spreads(dense: Dense, resid: Array) -> Array:
    """Return each row's spread over the mean one, from least squares on the residuals' sizes."""
    rows, root, sizes = dense.rows, dense.factors.root, np.abs(resid)
    sizes = np.minimum(sizes, quantile(sizes, _CAPPED_AT, rows.repeats))
    fitted = np.dot(root @ root.T @ np.dot(dense.x, times(rows.weights, sizes)), dense.x)
    mean = np.average(sizes, weights=rows.weights)
    return np.clip(fitted / mean, 1 / _MOST_SPREAD, _MOST_SPREAD) if mean else np.ones(len(resid))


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
        repeats, width = rows.repeats, _probability_width(rule, nobs, q)
        resid = vertex.resid if repeats is None else vertex.resid / repeats
        centred = dense.y - np.average(dense.y, weights=rows.weights)
        squares = times(repeats, times(variance_weights(rows), centred) ** 2)
        bandwidth = _bandwidth(resid, repeats, q, width, float(np.sqrt(squares.sum() / nobs)))
        window = Window(-bandwidth, bandwidth, kernel)
        sparsity = np.nan if np.isnan(bandwidth) else window.sparsity(resid, repeats, nobs)

        # The default sandwich has a window of its own, in place of statsmodels'.
        basis = len(dense.x) / float(times(rows.frequencies, resid == 0).sum())
        spreads = _relative_spreads(dense, resid) if vcov == "sandwich" else 1.0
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
        """Return ψ. A row on the fit counts on the side of the score that it must have.

        Those scores balance the other rows' in Σ ψ x = 0. In statsmodels, whose iteration stops
        just short of the optimum, they give these rows' tiny residuals their signs.
        """
        x, weights, q = dense.x, dense.rows.weights, self.q
        on_fit = np.flatnonzero(self.resid == 0)
        signs = np.where(self.resid > 0, q, q - 1)
        signs[on_fit] = 0
        roots = np.ones(len(on_fit)) if weights is None else np.sqrt(weights[on_fit])
        others = np.dot(x, times(weights, signs))
        whiten = dense.factors.root.T
        scores = np.linalg.lstsq(whiten @ x[:, on_fit] * roots, -whiten @ others, rcond=None)[0]
        signs[on_fit] = np.where(scores / roots > _ON_THE_FIT, q, q - 1)
        return signs


@dataclass(frozen=True)
class Window:
    """The residuals from ``low`` to ``high``, under a kernel whose peak is at zero.

    Attributes
    ----------
    on_fit : float
        What multiplies the weight of a row whose residual is zero.
    """

    low: float
    high: float
    kernel: str
    on_fit: float = 1.0

    @classmethod
    def between_quantiles(
        cls, resid: Array, repeats: Array | None, q: float, width: float, kernel: str, basis: float
    ) -> Window:
        """Return the default window. ``basis`` is the share of zeros that any fit has."""
        is_off = resid != 0
        low = high = 0.0
        if is_off.any():
            counts = None if repeats is None else repeats[is_off]
            low, high = (quantile(resid[is_off], q + side, counts) for side in (-width, width))
        else:
            # An exact fit has no standard errors to report, and any window will do.
            low = -1.0
        return cls(min(low, 0.0), max(high, 0.0), kernel, 1 - basis * (1 - _BASIS_WEIGHT))

    @property
    def radius(self) -> float:
        """Half its length."""
        return (self.high - self.low) / 2

    def holds(self, resid: Array) -> Array:
        """Return which residuals are inside it, or on its edge but for rounding."""
        return np.asarray(np.abs(resid - self.low - self.radius) <= self.radius * (1 + _ROUNDING))

    def densities(self, resid: Array) -> Array:
        """Return each row's k(r)."""
        reach = np.where(resid > 0, self.high, -self.low)
        weights = KERNELS[self.kernel](quotient(resid, reach, 0.0)) * (reach > 0)
        weights[resid == 0] = self.on_fit * KERNELS[self.kernel](np.zeros(1))
        return np.asarray(weights / self.radius)

    def sparsity(self, resid: Array, repeats: Array | None, nobs: float) -> float:
        """Return 1 / f, for the mean density f of all rows."""
        return float(nobs / times(repeats, self.densities(resid)).sum())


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


@record(
    "quantreg.support",
    root="float[columns, columns]",
    leverage="float[columns, columns]",
    ties="float[columns, columns]",
    window_root="float[columns, columns]",
    window_leverage="float[columns, columns]",
)
@dataclass(frozen=True, eq=False)
class Support:
    """The rows behind one quantile.

    Attributes
    ----------
    root : ndarray
        What takes a gradient to the columns z.
    leverage, ties : ndarray
        Σ h z z', and Σ z z' over the tied rows.
    window_root, window_leverage : ndarray
        The same for the rows in the window, under their kernel weights.
    """

    q: float
    root: Array
    leverage: Array
    ties: Array
    window_root: Array
    window_leverage: Array

    def df(self, gradients: Array, mean: Callable[[Array, Array], Array]) -> Array:
        """Return the degrees of freedom, or NaN. ``mean`` is `_of_each` or `_of_worst`."""
        q, directions = self.q, gradients @ self.root
        leverage = mean(directions, self.leverage)
        is_tied = mean(directions, self.ties) > _MOST_TIED * np.sqrt(q * (1 - q) * leverage)
        in_window = mean(gradients @ self.window_root, self.window_leverage)
        df = quotient(np.full(len(in_window), _DF_PER_ROW), in_window, np.inf)
        return np.where(self.is_thin(leverage) | is_tied, np.nan, df)

    def is_thin(self, leverage: Array) -> Array:
        """Return whether too few rows lie beyond the quantile, given 1 / n*."""
        return np.asarray(_FEWEST_BEYOND * leverage > min(self.q, 1 - self.q))


@record("degrees.quantile")
@dataclass(frozen=True, eq=False)
class DensityDegrees(BreadDegrees):
    """The degrees of freedom that an estimated density leaves: the fewest of any quantile used."""

    supports: tuple[Support, ...]
    reason: str

    name = "the density estimate's"

    @classmethod
    def of(cls, dense: Dense, root: Array, densities: Sequence[Density]) -> DensityDegrees:
        """Count the rows, given the U with U U' = (X'X)⁻¹."""
        weights = times(loss_weights(dense), np.ones(len(dense.y)))
        leverage, supports = _leverages(dense, root, weights), []
        for density in densities:
            on_fit, ties = density.resid == 0, np.eye(len(root))
            if _chance_of_a_tie(dense, density) <= _MOST_ALIKE:
                ties = gram(root.T @ dense.x[:, on_fit], weights[on_fit] * (1 - density.basis))
            in_window = weights * density.kernels
            window = density.bread_root, _leverages(dense, density.bread_root, in_window)
            supports.append(Support(density.q, root, leverage, ties, *window))
        reasons = []
        if any(support.is_thin(np.linalg.eigvalsh(leverage)).any() for support in supports):
            reasons.append(_THIN)
        if any(support.ties.any() for support in supports):
            reasons.append(_TIED)
        return cls(tuple(supports), ". Or ".join(reasons))

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the quantities with these gradients."""
        return self._fewest(fit, gradients, _of_each)

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Return those of the combination of the restrictions that has the least support."""
        return float(self._fewest(fit, gradients, _of_worst)[0])

    def _fewest(self, fit: Fit, gradients: Array, mean: Callable[[Array, Array], Array]) -> Array:
        parts = zip(self.supports, np.hsplit(gradients, len(self.supports)), strict=True)
        df = [support.df(part, mean) for support, part in parts]
        return np.asarray(np.minimum(np.min(df, axis=0), fit.covariance.df))


def unsupported_coefficients(fit: Fit) -> list[str]:
    """Return a warning that names the coefficients whose standard errors are NaN, and says why."""
    degrees = fit.covariance.bread_degrees
    if degrees is None:
        return []
    is_lost = np.isnan(degrees.each(fit, fit.gradients)) & np.isfinite(fit.params)
    return fit.covariance.explain(listing(fit.names[is_lost], quote=False)) if is_lost.any() else []


def _of_each(directions: Array, matrix: Array) -> Array:
    """Return t'At for each row scaled to length 1, and 0 for a row of zeros."""
    return quotient(quadratic_forms(matrix, directions), (directions**2).sum(axis=1), 0.0)


def _of_worst(directions: Array, matrix: Array) -> Array:
    """Return the largest t'At among the combinations of the rows."""
    basis = linalg.orth(directions.T)
    return np.array([np.linalg.eigvalsh(basis.T @ matrix @ basis).max(initial=0.0)])


def _leverages(dense: Dense, root: Array, weights: Array) -> Array:
    """Return Σ h z z' under some weights. Each of a row's frequencies has its own h."""
    x, squares = dense.x, weights**2 / times(dense.rows.frequencies, 1.0)
    if not weights.all():
        x, squares = x.compress(weights > 0, axis=1), squares[weights > 0]
    z = np.dot(root.T, x)
    return gram(z, squares * np.einsum("ij,ij->j", z, z))


def _chance_of_a_tie(dense: Dense, density: Density) -> float:
    """Return how often two observations in the window have the same response."""
    inside, frequencies = density.inside, dense.rows.frequencies
    codes = np.unique(dense.y[inside], return_inverse=True)[1]
    counts = np.bincount(codes, None if frequencies is None else frequencies[inside]).astype(float)
    pairs = counts.sum() * (counts.sum() - 1)
    return float(counts @ (counts - 1) / pairs) if pairs > 0 else 0.0
