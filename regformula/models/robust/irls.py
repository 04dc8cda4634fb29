"""Huber's M-estimator, by iteratively reweighted least squares.

With residuals r = y − x·b and a scale s, the coefficients solve Σ ψ(r / s) x = 0, where ψ is the
derivative of the norm ρ. That is least squares with the weights ψ(z) / z at z = r / s, so each step
fits those weights and then estimates s again. See Huber (1981), "Robust Statistics", chapter 7.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from scipy import special

from regformula.data.values import Array
from regformula.design.block import times
from regformula.errors import ConvergenceError, count
from regformula.numerics.dense import gram
from regformula.numerics.factorization import inverse_root
from regformula.numerics.order_statistics import quantile

# The median of |Z| for a standard normal Z.
_NORMAL_MAD = float(special.ndtri(0.75))
# Steps are measured by the root mean square change of the fitted values, in units of the scale.
# Below the first size the weights have settled, and the second is accepted once maxiter is spent.
_NEAR, _ENOUGH = 0.02, 1e-6
# The share of the fitted values that is rounding error.
_ROUNDING = 2.0**-47
# The median can make the iteration cycle. After so many steps, a scale that turns back is damped.
_UNDAMPED = 50


@runtime_checkable
class Norm(Protocol):
    """What is used of a norm from ``statsmodels.robust.norms``."""

    def psi(self, z: Array) -> Array:
        """Return ψ."""

    def psi_deriv(self, z: Array) -> Array:
        """Return ψ′."""

    def weights(self, z: Array) -> Array:
        """Return ψ(z) / z."""


@dataclass(frozen=True)
class HuberT:
    """Least squares within ±t and absolute values beyond. The default is 95% efficient."""

    t: float = 1.345

    continuous = 1

    def psi(self, z: Array) -> Array:
        """Return ψ."""
        return np.minimum(np.maximum(z, -self.t), self.t)

    def psi_deriv(self, z: Array) -> Array:
        """Return ψ′."""
        return (np.abs(z) <= self.t).astype(float)

    def weights(self, z: Array) -> Array:
        """Return ψ(z) / z."""
        return np.asarray(self.t / np.maximum(np.abs(z), self.t))


@dataclass(frozen=True, eq=False)
class Scale:
    """The median absolute residual or, given its bound d, Huber's proposal 2."""

    frequencies: Array | None
    df_resid: float
    bound: float | None = None

    def __call__(self, resid: Array) -> float:
        """Return the scale of some residuals, which for normal ones is their deviation."""
        scale = quantile(np.abs(resid), 0.5, self.frequencies) / _NORMAL_MAD
        if self.bound is None:
            return scale
        # Solve Σ min(r² / s², d²) = (n − p) E min(Z², d²).
        d, squares = self.bound, resid**2
        density = np.exp(-(d**2) / 2) / np.sqrt(2 * np.pi)
        expected = 2 * (d**2 + (1 - d**2) * special.ndtr(d) - 0.5 - d * density)
        variance = scale**2 or float(squares.mean())
        for _ in range(1000):
            total = times(self.frequencies, np.minimum(squares, d**2 * variance)).sum()
            variance, last = total / (self.df_resid * expected), variance
            if abs(variance - last) <= _ROUNDING * last:
                break
        return float(np.sqrt(variance))


class Root(NamedTuple):
    """A solution. Its scale is 0 if most rows are fitted exactly."""

    coef: Array
    scale: float
    iterations: int


@dataclass(frozen=True, eq=False)
class Equations:
    """The estimating equations. ``x`` has a line for each column.

    Attributes
    ----------
    estimate_scale : Scale, optional
        None if the scale is held fixed.
    """

    x: Array
    y: Array
    frequencies: Array | None
    norm: Norm
    estimate_scale: Scale | None

    def solve(self, coef: Array, scale: float, gram_x: Array, tol: float, maxiter: int) -> Root:
        """Iterate from a start until the steps are below ``tol``. ``gram_x`` is X'X / n."""
        x, frequencies, norm = self.x, self.frequencies, self.norm
        resid, size, newton = self.y - np.dot(coef, x), np.inf, None
        drift, may_hurry = 0.0, getattr(norm, "continuous", 0) > 0
        sizes = np.abs(self.y[self.y != 0])
        typical = quantile(sizes, 0.5) if len(sizes) else 0.0
        for iteration in range(1, maxiter + 1):
            rounding = _ROUNDING * (typical + np.sqrt(gram_x.diagonal() @ coef**2))
            if scale <= 10 * rounding:
                return Root(coef, 0.0, iteration)
            z = resid / scale
            # Near the root, the derivative of the equations leads there in fewer steps than the
            # weights do, and need not be computed again.
            if newton is None and may_hurry and size < _NEAR:
                newton = inverse_root(gram(x, times(frequencies, norm.psi_deriv(z))))
                may_hurry = False
            root = self._weighted_root(z) if newton is None else newton
            step = root @ (np.dot(x, times(frequencies, norm.psi(z))) @ root)
            last, size = size, float(np.sqrt(abs(step @ gram_x @ step)))
            if newton is not None and size > 2 * last:
                newton, size = None, last
                continue
            coef = coef + scale * step
            resid, before = self.y - np.dot(coef, x), scale
            if self.estimate_scale:
                scale = self.estimate_scale(resid)
                if iteration >= _UNDAMPED and (scale - before) * drift < 0:
                    scale = (scale + before) / 2
                drift = scale - before
            change = max(size, abs(scale - before) / before)
            if change <= tol + rounding / before or (iteration == maxiter and change < _ENOUGH):
                return Root(coef, scale, iteration)
            if iteration == _UNDAMPED:
                newton = None
        raise ConvergenceError(
            f"The robust fit did not converge in {count(maxiter, 'step')}. Raise maxiter, or hold "
            "the scale fixed with start_scale= and update_scale=False. The scale falls towards 0 "
            "for ever if most rows can be fitted exactly."
        )

    def _weighted_root(self, z: Array) -> Array:
        root = inverse_root(gram(self.x, times(self.frequencies, self.norm.weights(z))))
        if root is None:
            raise ConvergenceError(
                "The norm gives no weight to all the rows that determine some coefficient, such "
                "as those of a small level. Merge such levels, or use the default norm."
            )
        return root
