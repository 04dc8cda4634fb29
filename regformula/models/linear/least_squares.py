"""The linear model y = Xβ + ε, with Var(ε_i) = σ² / w_i, fitted by least squares.

`regformula.numerics.least_squares` solves it. This file makes the estimate of that solution, with
its residuals and with statistics that are computed when they are asked for.

As in statsmodels, TSS = ESS + SSR: the total, explained and residual sums of squares, all weighted.
The first two are about the mean if the model spans a constant, and otherwise about zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
from scipy.linalg import solve_triangular

from regformula.compat import twins
from regformula.core.capabilities import (
    Comparable,
    Conventions,
    Deviance,
    Leverage,
    NewObservations,
    Residuals,
    Scores,
)
from regformula.core.derived import constant
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.quantities import Wald, ratio
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import choose
from regformula.inference.covariances.autocorrelation import panel_grid
from regformula.inference.diagnostics.residual_shape import Shape
from regformula.inference.hypotheses.wald import slopes_are_zero
from regformula.inference.residuals import whiten, whitened_over_sigma
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.numerics.least_squares import Regression, regress
from regformula.report.layout import METHOD, R_SQUAREDS, SummaryLayout

_SHAPE_LABELS = {
    "omnibus": Label("Omnibus", "%.3f", in_glance=False),
    "omnibus_pvalue": Label("Prob(Omnibus)", "%.3f", in_glance=False),
    "skew": Label("Skew", "%.3f", in_glance=False),
    "kurtosis": Label("Kurtosis", "%.3f", in_glance=False),
    "durbin_watson": Label("Durbin-Watson", "%.3f", in_glance=False),
    "jarque_bera": Label("Jarque-Bera (JB)", "%.3f", in_glance=False),
    "jarque_bera_pvalue": Label("Prob(JB)", "%.3f", classic_digits="%#.3g", in_glance=False),
}
# A share of the explained sum of squares that is the square of rounding error.
_ROUNDING = 1e-29
# The shape of the residuals takes a pass of its own, which would double the time of a fit to data
# in chunks. Past this many rows, where tests of normality always reject, it is not made.
_MOST_ROWS_FOR_SHAPE = 2_000_000
_CONVENTIONS = Conventions(likelihood_of="densities")
_COMPARABLE = Comparable(("gaussian", "identity"))


@model_function
def ols(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a linear model, fitted by least squares.

    Factors after ``|`` are absorbed, as in ``"y ~ x | firm + year"``.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> penguins = rf.datasets.load("penguins")
    >>> res = rf.ols("body_mass_g ~ flipper_length_mm", penguins).fit()
    >>> print(f"{res.params['flipper_length_mm']:.2f} {res.rsquared:.3f}")
    49.69 0.759
    """
    return make_model(formula, data, LeastSquares(), options)


@model_function
def wls(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a weighted linear model. This is `ols`, which takes weights too.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 2, 6], "w": [1, 1, 2]}
    >>> rf.wls("y ~ 1", data, weights="w").fit().params.tolist()
    [3.75]
    """
    return make_model(formula, data, LeastSquares(), options)


@dataclass(frozen=True)
class LeastSquares:
    """Ordinary and weighted least squares, with any absorbed factors projected out first."""

    supports = ROW_OPTIONS | {"absorbed"}

    def fit(self, design: Design, method: str = "pinv") -> Estimate:
        """Estimate the coefficients. statsmodels' names for its methods both mean ours."""
        choose("least-squares method", method, ["pinv", "qr"])
        with own_threads(design.entries):
            return _estimate_of(regress(design))


def _estimate_of(regression: Regression) -> Estimate:
    """Return a regression with all that a linear model can do."""
    design, absorbed, root = regression.design, regression.absorbed, regression.root
    predictor = LinearPredictor(design.basis, null=regression.null, absorbed=absorbed)
    params = predictor.marked(regression.params)
    working = Working((predictor,), regression.coef, root @ root.T, params, regression.scale, root)
    is_weighted = design.schema.inputs.weights is not None
    statistics = {**STATISTICS, "ssr": regression.ssr, "deviance": regression.ssr}
    notes = []
    if design.schema.inputs.sampling_weights:
        notes.append("The shape of the residuals is left out, since its tests need equal weights.")
    elif isinstance(design.table, InMemory) or design.table.tally.rows <= _MOST_ROWS_FOR_SHAPE:
        statistics |= _SHAPE_STATISTICS
    else:
        notes.append("The shape of the residuals is left out, to spare a pass over the data.")
    warnings = []
    if not regression.ssr:
        warnings.append(perfect_fit(regression.df_resid, regression.is_constant))
    return Estimate.of(
        working,
        regression.df_resid,
        name="WLS" if is_weighted else "OLS",
        statistics=statistics,
        notes=notes,
        warnings=warnings,
        capabilities=(*_CAPABILITIES, _WEIGHTED if is_weighted else _ORDINARY),
        conventions=_CONVENTIONS,
        comparable=_COMPARABLE,
        fitted_on=design if absorbed else None,
    )


def perfect_fit(df_resid: float, is_constant: bool) -> str:
    """Return the warning for a model with no residual variation."""
    if df_resid <= 0:
        return (
            "There are no more rows than coefficients, so no residual degrees of freedom are "
            "left: standard errors and tests are undefined (NaN)."
        )
    if is_constant:
        return "The response is constant, so R-squared and all tests are undefined (NaN)."
    return "The fit is perfect, so the standard errors are 0 and all tests are undefined (NaN)."


class _NormalEquations(Scores, Leverage):
    """Σ w_i e_i x_i = 0, where e_i is the residual."""

    is_exact = True

    def weights(self, fit: Fit, block: Block) -> Array:
        return np.asarray(times(block.rows.weights, block_residuals(fit, block)))

    def information(self, fit: Fit, block: Block) -> Array | None:
        return block.rows.weights


class _SumOfSquares(Deviance):
    is_quadratic = True


def block_residuals(fit: Fit, block: Block) -> Array:
    """Return y - Xβ, from the shifted response so that a large mean costs no digits."""
    return np.asarray(block.target - block.dot(fit.working.coef))


def _whitened_in_block(fit: Fit, block: Block) -> Array:
    return whiten(block, block_residuals(fit, block))


def _response(fit: Fit) -> Array:
    return fit.design.collect(partial(block_residuals, fit))


def _whitened(fit: Fit) -> Array:
    return fit.design.collect(partial(_whitened_in_block, fit))


RESIDUALS = {
    "response": _response,
    "whitened": _whitened,
    "deviance": _whitened,
    "pearson": whitened_over_sigma,
}


def _shape(fit: Fit) -> Shape:
    """Return the residuals' skew, kurtosis and autocorrelation, which the summary ends with."""
    if fit.is_perfect:
        return Shape(fit.design.nobs, math.nan, math.nan, math.nan)
    unit = math.sqrt(fit.scale)
    shape = Shape.of(fit.design, lambda block: _whitened_in_block(fit, block) / unit)
    grid = panel_grid(fit)
    return shape if grid is None else shape.in_time(_whitened(fit) / unit, grid)


def _of_shape(name: str, fit: Fit) -> float:
    return float(getattr(fit.once(_shape), name))


_SHAPE_STATISTICS = {name: partial(_of_shape, name) for name in _SHAPE_LABELS}


def _explained_by_columns(fit: Fit) -> float:
    """Return the sum of squares of the columns beyond the constant, with no subtraction."""
    coef, level = fit.working.coef, fit.once(constant)
    if not len(coef):
        return 0.0
    # On orthonormal columns, a sum of squares is that of the coefficients.
    effects = solve_triangular(fit.working.triangle, coef, check_finite=False)
    if level is None:
        return float(effects @ effects)
    if fit.design.layout.has_intercept:
        return float(effects[1:] @ effects[1:])
    # The constant is a combination of columns, such as a full set of dummies. Project it out.
    level = solve_triangular(fit.working.triangle, level, check_finite=False)
    rest = effects - level * (level @ effects) / (level @ level)
    return float(rest @ rest) if rest @ rest > _ROUNDING * (effects @ effects) else 0.0


def _ess(fit: Fit) -> float:
    if not fit.absorbs:
        return fit.once(_explained_by_columns)
    y, weights = fit.design.response - fit.design.offset, fit.design.weights
    deviations = y - np.average(y, weights=weights)
    return float(weights @ deviations**2 - fit.statistic("ssr"))


def _tss(fit: Fit) -> float:
    return float(fit.statistic("ess") + fit.statistic("ssr"))


def _power_sums(fit: Fit) -> tuple[float, float, float]:
    """Return the weighted sums of 1, y and y², where y is the response less the offset."""

    def sums(block: Block) -> tuple[float, ...]:
        y = block.response - (0 if block.rows.offset is None else block.rows.offset)
        return tuple(block.total(y**k) for k in range(3))

    weight, total, squares = fit.design.reduce(sums)
    return weight, total, squares


def _uncentered_tss(fit: Fit) -> float:
    return fit.once(_power_sums)[2]


def _centered_tss(fit: Fit) -> float:
    if fit.statistic("k_constant"):
        return _tss(fit)
    weight, total, squares = fit.once(_power_sums)
    return squares - total**2 / weight


def _rsquared(fit: Fit) -> float:
    return ratio(fit.statistic("ess"), _tss(fit))


def _rsquared_adj(fit: Fit) -> float:
    df_total = fit.design.nobs - fit.statistic("k_constant")
    return 1 - ratio(fit.statistic("ssr"), _tss(fit)) * ratio(df_total, fit.df_resid)


def _rsquared_within(fit: Fit) -> float | None:
    if not fit.absorbs:
        return None
    explained = fit.once(_explained_by_columns)
    return ratio(explained, explained + fit.statistic("ssr"))


def _scale(fit: Fit) -> float:
    return fit.scale


def _mse_model(fit: Fit) -> float:
    return ratio(fit.statistic("ess"), fit.statistic("df_model"))


def _mse_total(fit: Fit) -> float:
    return ratio(_tss(fit), fit.statistic("df_model") + fit.df_resid)


def _overall_test(fit: Fit) -> Wald:
    """Return the test that all slopes are 0: from the sums of squares, where that is the same."""
    if not fit.covariance.is_own or fit.absorbs:
        return slopes_are_zero(fit)
    chi2 = ratio(fit.statistic("ess"), fit.scale)
    return Wald(chi2, int(fit.statistic("df_model")), fit.covariance.df)


def f_statistics(test_of: Callable[[Fit], Wald]) -> dict[str, Callable[[Fit], float]]:
    """Return ``fvalue`` and ``f_pvalue``, given what tests that all slopes are 0."""
    return {"fvalue": partial(_fvalue, test_of), "f_pvalue": partial(_f_pvalue, test_of)}


def _fvalue(test_of: Callable[[Fit], Wald], fit: Fit) -> float:
    test = fit.once(test_of)
    return ratio(test.chi2, test.rank)


def _f_pvalue(test_of: Callable[[Fit], Wald], fit: Fit) -> float:
    return fit.once(test_of).p_value(use_f=True)


def _llf(fit: Fit) -> float:
    """Return (Σ log w - n log(2π SSR / n) - n) / 2, the normal log-likelihood at its maximum."""
    if fit.is_perfect:
        return np.nan

    n = fit.design.nobs
    constant_term = sum_of_log_weights(fit.design) if fit.schema.inputs.weights else 0.0
    return float(constant_term - n * np.log(2 * np.pi * fit.statistic("ssr") / n) - n) / 2


def sum_of_log_weights(design: Design) -> float:
    """Return Σ log w over the observations, which is a constant of the normal log-likelihood."""

    def total(block: Block) -> float:
        return float(np.sum(times(block.rows.frequencies, np.log(block.rows.unit_weights))))

    return float(design.reduce(total))


def _condition_number(fit: Fit) -> float:
    root = fit.working.to_params(fit.working.triangle)[fit.design.basis.kept]
    if not len(root):
        return np.nan
    # Both singular values are taken as the largest of a matrix, where they are accurate.
    factor = solve_triangular(root, np.eye(len(root)), check_finite=False)
    return float(np.linalg.svd(np.array([root, factor]), compute_uv=False)[:, 0].prod())


STATISTICS = {
    "method": "Least Squares",
    "ess": _ess,
    "centered_tss": _centered_tss,
    "uncentered_tss": _uncentered_tss,
    "rsquared": _rsquared,
    "rsquared_adj": _rsquared_adj,
    "rsquared_within": _rsquared_within,
    "scale": _scale,
    "mse_resid": _scale,
    "mse_model": _mse_model,
    "mse_total": _mse_total,
    **f_statistics(_overall_test),
    "llf": _llf,
    "condition_number": _condition_number,
}


def _layout(title: str) -> SummaryLayout:
    return SummaryLayout(
        f"model response date nobs df_model df_resid {R_SQUAREDS} aic bic llf fvalue f_pvalue "
        "scale",
        left="response model method date time nobs df_resid df_model cov",
        right=f"{R_SQUAREDS} fvalue f_pvalue llf aic bic",
        footer=" ".join([*_SHAPE_LABELS, "condition_number"]),
        title=title,
        labels={**METHOD, **_SHAPE_LABELS},
    )


_ORDINARY, _WEIGHTED = _layout("Ordinary least squares"), _layout("Weighted least squares")
_CAPABILITIES = (
    _NormalEquations(),
    _SumOfSquares(),
    NewObservations(),
    Residuals(RESIDUALS),
    twins.Twin(twins.least_squares),
)
