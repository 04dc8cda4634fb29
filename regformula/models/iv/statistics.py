"""The measures of an instrumented fit.

R² is 1 - SSR / TSS, as in AER and fixest. The residuals are not those of least squares, so it may
be negative, and the F of all slopes is Wald's and not a ratio of sums of squares.
"""

from __future__ import annotations

from functools import partial

from scipy.linalg import solve_triangular

from regformula.core.derived import constant
from regformula.core.fit import Fit
from regformula.core.quantities import ratio
from regformula.inference.hypotheses import slopes_are_zero
from regformula.models.iv.two_stage import TwoStages
from regformula.models.least_squares.statistics import STATISTICS

_AS_IN_LEAST_SQUARES = "centered_tss uncentered_tss rsquared rsquared_adj scale mse_resid mse_total"


def statistics_of(stages: TwoStages) -> dict[str, object]:
    """Return the statistics of a solution, most as functions of its fit."""
    statistics: dict[str, object] = {k: STATISTICS[k] for k in _AS_IN_LEAST_SQUARES.split()}
    statistics |= {"method": "2SLS", "ssr": stages.ssr, "fvalue": _fvalue, "f_pvalue": _f_pvalue}
    if stages.columns.absorbed:
        within = 1 - ratio(stages.ssr, stages.columns.total)
        return statistics | {"ess": STATISTICS["ess"], "rsquared_within": within}
    return statistics | {"ess": partial(_ess, stages)}


def _ess(stages: TwoStages, fit: Fit) -> float:
    """Return TSS - SSR, where TSS is about the mean if the regressors span a constant."""
    x, total, level = stages.columns.x, stages.columns.total, fit.once(constant)
    if level is not None:
        level = solve_triangular(x.root, level)
        total -= (level @ x.effects) ** 2 / (level @ level)
    return total - stages.ssr


def _fvalue(fit: Fit) -> float:
    test = fit.once(slopes_are_zero)
    return ratio(test.chi2, test.rank)


def _f_pvalue(fit: Fit) -> float:
    return fit.once(slopes_are_zero).p_value(use_f=True)
