"""Robust linear models: Huber's M-estimator, with the norms, scales and covariances of RLM.

With residuals r = y − x·b and a scale s, the coefficients solve Σ ψ(z) x = 0 at z = r / s, where ψ
is the derivative of the norm ρ. That is least squares with the weights ψ(z) / z, so each step fits
those weights and then estimates s again (Huber 1981, "Robust Statistics", chapter 7).

With m the mean of ψ′(z), v its variance, K = 1 + (p / n) v / m² and
σ² = s² Σ ψ(z)² / (n − p), Huber's covariances (section 7.6) are

    H1 = K² σ² / m² (X'X)⁻¹,    H2 = K σ² / m A⁻¹,    H3 = σ² / K A⁻¹ X'X A⁻¹,

where A = Σ ψ′(z) x x'. Weights are inverse variances, as by default in ``MASS::rlm``: each row is
multiplied by the root of its weight.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, Unpack, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from regformula.compat import twins
from regformula.core.capabilities import (
    Comparable,
    Lacks,
    Leverage,
    OwnCovariance,
    Residuals,
    Scores,
)
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import ConvergenceError, DataError, Error, choose, count
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.numerics.dense import Dense, gram, quantile, variance_weights
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.tails import normal_density
from regformula.report.layout import SummaryLayout

# The median of |Z| for a standard normal Z.
_NORMAL_MAD = float(special.ndtri(0.75))
# A step's size is the root mean square change of the fitted values, in units of the scale. After a
# step below this size the weights have settled, and Newton's method takes over.
_NEAR = 0.02
# A step below this size counts as convergence once maxiter is spent.
_ENOUGH = 1e-6
# The share of the fitted values that is rounding error.
_ROUNDING = 2.0**-47
# The median can make the iteration cycle. After this many steps, a scale that turns is damped.
_UNDAMPED = 50
# The step at which the iteration stops, in units of the scale.
_TOLERANCE = 1e-10
# A has no curvature in a direction where it is this share of X'X.
_FLAT = 1e-10
_NO_LEVERAGE = "A robust fit has no leverages. Use HC1 errors, and for outliers see its weights."
_EXACT = "Most rows are fitted exactly, so the scale and the standard errors are 0."
_NOT_UNIQUE = (
    "The solution is not unique: every row that bears on some coefficient is an outlier, as can "
    "happen in a small level. This is one of a range of equally good fits."
)
_LAYOUT = SummaryLayout(
    "model response date nobs df_model df_resid norm scale_est scale iterations",
    left="response model norm scale_est cov date time iterations",
    right="nobs df_resid df_model scale",
    title="Robust linear model",
    labels={
        "norm": Label("Norm", "%s", in_glance=False),
        "scale_est": Label("Scale Est.", "%s", in_glance=False),
    },
)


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


@model_function
def rlm(formula: str, data: object, M: Norm | None = None, **options: Unpack[Options]) -> Model:
    """Make a robust linear model, in which large residuals count for less.

    Its ``fit`` takes statsmodels' ``scale_est``, ``cov``, ``update_scale``, ``start_params``,
    ``start_scale``, ``maxiter`` and ``tol``.

    Parameters
    ----------
    formula, data
    M : norm, optional
        Any of ``statsmodels.robust.norms``, such as ``TukeyBiweight()``. By default ``HuberT()``.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [1.1, 1.9, 3.2, 3.9, 5.1, 5.8, 40.0]}
    >>> print(f"{rf.rlm('y ~ x', data).fit().params['x']:.1f}")
    1.0
    """
    if M is not None and (isinstance(M, type) or not isinstance(M, Norm)):
        raise Error(f"M must be a norm such as sm.robust.norms.TukeyBiweight(), not {M!r}.")
    return make_model(formula, data, Robust(M or HuberT()), options)


@dataclass(frozen=True)
class Robust:
    """An M-estimator, started from least squares."""

    norm: Norm

    supports = ROW_OPTIONS

    def fit(
        self,
        design: Design,
        maxiter: int = 1000,
        tol: float = _TOLERANCE,
        scale_est: object = "mad",
        cov: str = "H1",
        update_scale: bool = True,
        conv: str = "dev",
        start_params: ArrayLike | None = None,
        start_scale: float | None = None,
    ) -> Estimate:
        """Estimate the coefficients.

        A ``tol`` can only tighten the default, and every ``conv`` leads to the same solution.
        """
        choose("value for cov=", cov := str(cov).upper(), ["H1", "H2", "H3"])
        if cov != "H1" and design.schema.inputs.sampling_weights:
            raise Error(f"With sampling weights the errors are a sandwich. Leave out cov={cov!r}.")
        choose("value for conv=", conv, ["dev", "coefs", "weights", "sresid"])
        if start_scale is not None and not 0 < start_scale < np.inf:
            raise Error(f"start_scale must be a positive number, not {start_scale}.")
        dense = Dense.of(design, "A robust linear model")
        factors, frequencies = dense.factors, dense.rows.repeats
        df_resid = design.nobs - len(factors.root)
        if df_resid <= 0:
            raise DataError("A robust linear model needs more rows than coefficients.")
        x, y = dense.x, dense.y
        if (weights := variance_weights(dense.rows)) is not None:
            x, y = x * np.sqrt(weights), y * np.sqrt(weights)

        estimate_scale = _ScaleEstimator(frequencies, df_resid, _huber_bound(scale_est))
        start = y if start_params is None else _starting_fit(dense, start_params, weights)
        coef = factors.root @ (np.dot(x, times(frequencies, start)) @ factors.root)
        scale = start_scale or estimate_scale(y - np.dot(coef, x))
        equations = _EstimatingEquations(
            x, y, frequencies, self.norm, estimate_scale if update_scale else None
        )
        gram_x = factors.moments[:-1, :-1] / design.nobs
        solution = equations.solve(coef, scale, gram_x, min(tol, _TOLERANCE), maxiter)

        predictor = LinearPredictor(factors.design.basis, null=factors.null)
        if solution.scale:
            bread, matrix, warnings = _covariances(
                equations, solution, factors.root, design.nobs, cov
            )
            working = Working.of([predictor], solution.coef, matrix)
        else:
            bread, warnings = factors.root @ factors.root.T, [_EXACT]
            working = Working.of([predictor], solution.coef, bread, scale=0.0)
        their_norm = None if isinstance(self.norm, HuberT) else self.norm
        return Estimate.of(
            working,
            df_resid,
            warnings,
            use_t=False,
            name="RLM",
            statistics={
                "scale": solution.scale,
                "norm": type(self.norm).__name__,
                "scale_est": "mad" if estimate_scale.bound is None else "HuberScale",
                "sresid": _sresid,
                "weights": _weights,
                "converged": True,
                "iterations": solution.iterations,
            },
            capabilities=[
                RobustScores(self.norm, solution.scale, bread),
                Lacks(Leverage, _NO_LEVERAGE),
                twins.Twin(partial(twins.robust, norm=their_norm)),
                Residuals({}),
                _LAYOUT,
            ],
            exemptions={
                "weights against repeats": "weights scale the residuals that the norm judges"
            },
            own_covariance=OwnCovariance("nonrobust", f"Huber's {cov}"),
            comparable=Comparable((type(self.norm), repr(vars(self.norm)), estimate_scale.bound)),
        )


def _huber_bound(scale_est: object) -> float | None:
    """Return the d of statsmodels' ``HuberScale``, or None for the median."""
    if isinstance(scale_est, str) and scale_est.lower() == "mad":
        return None
    if type(scale_est).__name__ == "HuberScale":
        return float(vars(scale_est)["d"])
    raise Error(f'scale_est must be "mad" or sm.robust.scale.HuberScale(), not {scale_est!r}.')


def _starting_fit(dense: Dense, params: ArrayLike, weights: Array | None) -> Array:
    """Return the fitted values of raw coefficients, on the scale of the weighted response."""
    design, given = dense.factors.design, np.asarray(params, dtype=float)
    if given.shape != (len(design.layout.names),) or not np.isfinite(given).all():
        raise Error(f"start_params must be {len(design.layout.names)} finite numbers.")
    fitted = design.with_basis(Basis.of(Shift(design.layout))).dot(given)
    fitted -= design.basis.shift.response
    return fitted if weights is None else fitted * np.sqrt(weights)


@dataclass(frozen=True, eq=False)
class _ScaleEstimator:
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
        expected = 2 * (d**2 + (1 - d**2) * special.ndtr(d) - 0.5 - d * normal_density(d))
        variance = scale**2 or float(squares.mean())
        for _ in range(1000):
            total = times(self.frequencies, np.minimum(squares, d**2 * variance)).sum()
            variance, last = total / (self.df_resid * expected), variance
            if abs(variance - last) <= _ROUNDING * last:
                break
        return float(np.sqrt(variance))


class _Solution(NamedTuple):
    """A solution. Its scale is 0 if most rows are fitted exactly."""

    coef: Array
    scale: float
    iterations: int


@dataclass(frozen=True, eq=False)
class _EstimatingEquations:
    """The estimating equations. ``x`` has a line for each column.

    Attributes
    ----------
    estimate_scale : _ScaleEstimator, optional
        None if the scale is held fixed.
    """

    x: Array
    y: Array
    frequencies: Array | None
    norm: Norm
    estimate_scale: _ScaleEstimator | None

    def solve(
        self, coef: Array, scale: float, gram_x: Array, tol: float, maxiter: int
    ) -> _Solution:
        """Iterate from a start until the steps are below ``tol``. ``gram_x`` is X'X / n."""
        x, frequencies, norm = self.x, self.frequencies, self.norm
        resid = self.y - np.dot(coef, x)
        sizes = np.abs(self.y[self.y != 0])
        typical_response = quantile(sizes, 0.5) if len(sizes) else 0.0
        step_size, scale_change = np.inf, 0.0
        # Newton's method is tried once, and only if ψ has no jumps.
        may_try_newton, newton_root = getattr(norm, "continuous", 0) > 0, None

        for iteration in range(1, maxiter + 1):
            rounding = _ROUNDING * (typical_response + np.sqrt(gram_x.diagonal() @ coef**2))
            if scale <= 10 * rounding:
                return _Solution(coef, 0.0, iteration)
            z = resid / scale

            # Near the solution, the derivative of the equations leads there in fewer steps than
            # the weights do, and need not be computed again.
            if may_try_newton and step_size < _NEAR:
                newton_root = inverse_root(gram(x, times(frequencies, norm.psi_deriv(z))))
                may_try_newton = False
            root = self._weighted_root(z) if newton_root is None else newton_root
            step = root @ (np.dot(x, times(frequencies, norm.psi(z))) @ root)
            last_size, step_size = step_size, float(np.sqrt(abs(step @ gram_x @ step)))
            if newton_root is not None and step_size > 2 * last_size:
                # Newton's steps are growing, so go back to the weights.
                newton_root, step_size = None, last_size
                continue
            coef = coef + scale * step
            resid, last_scale = self.y - np.dot(coef, x), scale

            if self.estimate_scale:
                scale = self.estimate_scale(resid)
                if iteration >= _UNDAMPED and (scale - last_scale) * scale_change < 0:
                    scale = (scale + last_scale) / 2
                scale_change = scale - last_scale
            change = max(step_size, abs(scale_change) / last_scale)
            if change <= tol + rounding / last_scale or (iteration == maxiter and change < _ENOUGH):
                return _Solution(coef, scale, iteration)
            if iteration == _UNDAMPED:
                newton_root = None
        raise ConvergenceError(
            f"The robust fit did not converge in {count(maxiter, 'step')}. Raise maxiter, or hold "
            "the scale fixed with start_scale= and update_scale=False. The scale falls towards 0 "
            "for ever if most rows can be fitted exactly."
        )

    def _weighted_root(self, z: Array) -> Array:
        """Return the U with U U' = (X'WX)⁻¹, for the weights ψ(z) / z."""
        root = inverse_root(gram(self.x, times(self.frequencies, self.norm.weights(z))))
        if root is None:
            raise ConvergenceError(
                "The norm gives no weight to all the rows that determine some coefficient, such "
                "as those of a small level. Merge such levels, or use the default norm."
            )
        return root


def _covariances(
    equations: _EstimatingEquations, solution: _Solution, root: Array, nobs: float, kind: str
) -> tuple[Array, Array, list[str]]:
    """Return A⁻¹, Huber's covariance and any warning. ``root`` is a U with U U' = (X'X)⁻¹."""
    x, norm, frequencies = equations.x, equations.norm, equations.frequencies
    z = (equations.y - np.dot(solution.coef, x)) / solution.scale
    slopes = np.asarray(norm.psi_deriv(z), dtype=float)
    mean = times(frequencies, slopes).sum() / nobs
    if not mean > 0:
        raise DataError("Nearly every row is an outlier at this scale. Use a wider norm or scale.")
    slope_variance = times(frequencies, (slopes - mean) ** 2).sum() / nobs
    k = 1 + len(x) / nobs * slope_variance / mean**2
    variance = solution.scale**2 * times(frequencies, norm.psi(z) ** 2).sum() / (nobs - len(x))
    # In columns where X'X = I, A has these eigenvalues.
    values, vectors = np.linalg.eigh(root.T @ gram(x, times(frequencies, slopes)) @ root)
    is_flat = np.abs(values) < _FLAT
    if is_flat.any() and kind != "H1":
        raise DataError(f'{_NOT_UNIQUE} So cov="{kind}" does not exist; use "H1".')
    directions, values = root @ vectors, np.where(is_flat, np.nan, values)
    factors = {
        "H1": (k / mean) ** 2,
        "H2": k / mean / values,
        "H3": 1 / k / values**2,
    }
    matrix = variance * (directions * factors[kind]) @ directions.T
    return (directions / values) @ directions.T, matrix, [_NOT_UNIQUE] if is_flat.any() else []


@dataclass(frozen=True, eq=False)
class RobustScores(Scores):
    """The estimating equations s ψ(r / s) x, with the scale taken as known."""

    norm: Norm
    scale: float
    inverse_curvature: Array

    def standardised(self, fit: Fit, block: Block) -> Array:
        """Return z. With a scale of 0, it is 0 as in statsmodels."""
        resid, weights = block.target - block.dot(fit.working.coef), variance_weights(block.rows)
        resid = resid if weights is None else resid * np.sqrt(weights)
        return np.asarray(resid / (self.scale or np.inf))

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return s ψ(z), times the root of the variance weight, and the repeats."""
        scores = self.scale * self.norm.psi(self.standardised(fit, block))
        if (weights := variance_weights(block.rows)) is not None:
            scores *= np.sqrt(weights)
        return np.asarray(times(block.rows.repeats, scores)[None])

    def bread(self, fit: Fit) -> Array:
        """Return A⁻¹."""
        if np.isnan(self.inverse_curvature).any():
            raise DataError(f'{_NOT_UNIQUE} So it has no sandwich; use cov_type="bootstrap".')
        return self.inverse_curvature


def _sresid(fit: Fit) -> pd.Series:
    scores = fit.require(RobustScores, "standardised residuals")
    values = fit.design.collect(lambda block: scores.standardised(fit, block))
    return pd.Series(values, fit.design.index)


def _weights(fit: Fit) -> pd.Series:
    norm, z = fit.require(RobustScores, "weights").norm, fit.once(_sresid)
    return pd.Series(norm.weights(z.to_numpy()), z.index, dtype=float)
