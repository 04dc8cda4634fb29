"""A linear model's sums of squares and what follows from them, as statsmodels defines them.

TSS = ESS + SSR: the total, explained and residual sums of squares, all weighted. The first two are
about the mean if the model spans a constant, and otherwise about zero.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import solve_triangular

from regformula.core.derived import constant
from regformula.core.fit import Fit, Wald
from regformula.core.quantities import ratio
from regformula.design.block import Block, times
from regformula.inference.hypotheses import slopes_are_zero

# A share of the explained sum of squares that is the square of rounding error.
_ROUNDING = 1e-29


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
    level = solve_triangular(fit.working.triangle, level, check_finite=False)
    rest = effects - level * (level @ effects) / (level @ level)
    return float(rest @ rest) if rest @ rest > _ROUNDING * (effects @ effects) else 0.0


def _ess(fit: Fit) -> float:
    if not fit.working.main.absorbed:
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
    if not fit.working.main.absorbed:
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
    if not fit.covariance.is_own or fit.working.main.absorbed:
        return slopes_are_zero(fit)
    chi2 = ratio(fit.statistic("ess"), fit.scale)
    return Wald(chi2, int(fit.statistic("df_model")), fit.covariance.df)


def _fvalue(fit: Fit) -> float:
    test = fit.once(_overall_test)
    return ratio(test.chi2, test.rank)


def _f_pvalue(fit: Fit) -> float:
    return fit.once(_overall_test).p_value(use_f=True)


def _llf(fit: Fit) -> float:
    """Return (Σ log w - n log(2π SSR / n) - n) / 2, the normal log-likelihood at its maximum."""
    if fit.is_perfect:
        return np.nan

    def log_weights(block: Block) -> float:
        weights, repeats = block.rows.weights, block.rows.frequencies
        if weights is None:
            return 0.0
        return float(
            times(repeats, np.log(weights if repeats is None else weights / repeats)).sum()
        )

    n = fit.design.nobs
    constant_term = fit.design.reduce(log_weights) if fit.schema.inputs.weights else 0.0
    return float(constant_term - n * np.log(2 * np.pi * fit.statistic("ssr") / n) - n) / 2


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
    "fvalue": _fvalue,
    "f_pvalue": _f_pvalue,
    "llf": _llf,
    "condition_number": _condition_number,
}
