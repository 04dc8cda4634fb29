"""Look up a measure of fit by its public name, wherever it is computed."""

from __future__ import annotations

import copy
from typing import Any

from regformula.estimators.partitioned import partial_rsquared
from regformula.inference.fit import Fit
from regformula.inference.hypotheses import overall_f

_USUAL = (
    "nobs df_model df_resid rsquared rsquared_adj rsquared_within partial_rsquared prsquared "
    "fvalue f_pvalue llr llr_pvalue llf llnull aic bic scale ssr deviance null_deviance "
    "pearson_chi2"
).split()


def measure(fit: Fit, name: str) -> Any:
    """Return a measure, or raise AttributeError if this model has none of that name."""
    solution = fit.solution
    if name in solution.details:
        return copy.copy(solution.details[name])
    if name in ("fvalue", "f_pvalue") and solution.style == "linear":
        return overall_f(fit)[name == "f_pvalue"]
    if name == "partial_rsquared" and "focal" in solution.details:
        return partial_rsquared(solution)
    return getattr(fit.statistics, name)


def optional(fit: Fit, name: str) -> Any:
    """Return a measure, or None."""
    try:
        return measure(fit, name)
    except AttributeError:
        return None


def measures(fit: Fit) -> dict[str, float]:
    """Return the usual measures that this model has."""
    return {name: value for name in _USUAL if (value := optional(fit, name)) is not None}
