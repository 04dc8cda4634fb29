"""The attributes of a Result, and what it says when a model lacks one."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import pandas as pd

from regformula.data.values import Array
from regformula.errors import closest
from regformula.estimators import partitioned
from regformula.inference import prediction
from regformula.inference.covariance import with_covariance
from regformula.inference.fit import Fit
from regformula.inference.measures import measure, optional

# For each statistic, those that tell the most similar thing.
_NEAREST = [
    ("rsquared", "rsquared_adj", "rsquared_within", "partial_rsquared", "prsquared", "deviance"),
    ("fvalue", "llr"),
    ("f_pvalue", "llr_pvalue"),
    ("ssr", "mse_resid", "pearson_chi2", "deviance", "scale"),
    ("centered_tss", "ess", "mse_model", "mse_total", "uncentered_tss", "null_deviance"),
    ("llf", "llnull", "aic", "bic", "deviance"),
]


# statsmodels' names for what has another name here.
_RENAMED = {
    **dict.fromkeys(["compare_f_test", "compare_lr_test"], "rf.anova(smaller, larger)"),
    **dict.fromkeys([f"cov_HC{i}" for i in range(4)], "model.fit(cov_type=...).cov_params()"),
    "get_robustcov_results": "model.fit(cov_type=...)",
    "outlier_test": "get_influence()",
    "wald_test_terms": "anova()",
    "pseudo_rsquared": "prsquared",
    "resid_dev": "resid_deviance",
    "bic_llf": "bic",
}


def _measure(name: str, doc: str) -> Any:
    return property(lambda self: measure(self._fit, name), doc=doc)


class Attributes:
    """The values of a `Result`. Each is computed when asked for, and is the caller's own copy."""

    _fit: Fit

    nobs: float = _measure("nobs", "The number of rows fitted, or the sum of frequency weights.")
    df_model: float = _measure("df_model", "The rank of the design, less the constant.")
    k_constant: int = _measure("k_constant", "1 if the model spans a constant, else 0.")
    df_resid: float = _measure("df_resid", "The residual degrees of freedom.")
    rsquared: float = _measure("rsquared", "R²; uncentred if the model spans no constant.")
    rsquared_adj: float = _measure("rsquared_adj", "R² adjusted for the degrees of freedom.")
    rsquared_within: float = _measure("rsquared_within", "R² within the absorbed factors.")
    partial_rsquared: float = _measure(
        "partial_rsquared", "R² of the focal terms, given the controls."
    )
    fvalue: float = _measure("fvalue", "F for all slopes being zero, under the fit's covariance.")
    f_pvalue: float = _measure("f_pvalue", "The p-value of `fvalue`.")
    ssr: float = _measure("ssr", "The weighted sum of squared residuals.")
    ess: float = _measure("ess", "The explained sum of squares.")
    centered_tss: float = _measure("centered_tss", "The total sum of squares about the mean.")
    uncentered_tss: float = _measure("uncentered_tss", "The total sum of squares about zero.")
    mse_resid: float = _measure("mse_resid", "`ssr` over `df_resid`.")
    mse_model: float = _measure("mse_model", "`ess` over `df_model`.")
    mse_total: float = _measure(
        "mse_total", "The total sum of squares over its degrees of freedom."
    )
    condition_number: float = _measure("condition_number", "Of the columns that are not aliased.")
    scale: float = _measure("scale", "The residual variance, or a GLM's dispersion.")
    llf: float = _measure("llf", "The log-likelihood.")
    llnull: float = _measure("llnull", "The log-likelihood with only a constant and the offset.")
    llr: float = _measure("llr", "The likelihood-ratio statistic against that model.")
    llr_pvalue: float = _measure("llr_pvalue", "The p-value of `llr`.")
    aic: float = _measure("aic", "Akaike's criterion. As in statsmodels, the scale is not counted.")
    bic: float = _measure("bic", "Schwarz's criterion, counted in the same way.")
    deviance: float = _measure("deviance", "The residual deviance.")
    null_deviance: float = _measure(
        "null_deviance", "The deviance with only a constant and the offset."
    )
    pearson_chi2: float = _measure("pearson_chi2", "The sum of squared Pearson residuals.")
    prsquared: float = _measure("prsquared", "McFadden's pseudo-R².")
    alpha: float = _measure("alpha", "The negative binomial's dispersion.")
    degree: int = _measure("degree", "A polynomial's degree.")
    selection: pd.DataFrame = _measure("selection", "The table that the degree was chosen from.")
    converged: bool = _measure("converged", "True: a GLM that does not converge raises.")

    def _labelled(self, values: Array) -> pd.Series:
        return pd.Series(values.copy(), self._fit.names.view(), copy=False)

    @property
    def params(self) -> pd.Series:
        """The coefficients: NaN if aliased, infinite if separated."""
        return self._labelled(self._fit.params)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return self._labelled(self._fit.bse)

    @property
    def tvalues(self) -> pd.Series:
        """Their t or z statistics."""
        return self._labelled(self._fit.statistic(self._fit.params, self._fit.bse))

    @property
    def pvalues(self) -> pd.Series:
        """Their two-sided p-values."""
        fit = self._fit
        return self._labelled(fit.p_values(fit.statistic(fit.params, fit.bse)))

    @property
    def cov_type(self) -> str:
        """The type of covariance."""
        return self._fit.cov_type

    @property
    def use_t(self) -> bool:
        """Whether tests use the t distribution rather than the normal."""
        return self._fit.use_t

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted means, on the data's index. For a logit these are probabilities."""
        return prediction.predict(self._fit.solution, None, "mean", {})

    @property
    def mu(self) -> Array:
        """`fittedvalues` as an array."""
        return np.array(self.fittedvalues)

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted mean."""
        return prediction.residuals(self._fit.solution, "response")

    resid_response = resid

    @property
    def wresid(self) -> pd.Series:
        """The residuals of a linear model, times the roots of their weights."""
        return prediction.residuals(self._with_family(), "pearson")

    @property
    def resid_pearson(self) -> pd.Series:
        """The residuals over their standard deviations; in a GLM, at unit dispersion."""
        solution = self._with_family()
        unit = np.sqrt(solution.scale or np.nan) if solution.style == "linear" else 1
        return prediction.residuals(solution, "pearson") / unit

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed roots of the rows' deviances."""
        return prediction.residuals(self._with_family(), "deviance")

    @property
    def residualized(self) -> pd.DataFrame:
        """In a partitioned fit: the response and the focal columns, with the controls removed."""
        if "focal" not in self._fit.solution.details:
            raise AttributeError
        return partitioned.residualized(self._fit.solution)

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """The effects of each absorbed factor. The first has the constant in it."""
        solution = self._fit.solution
        if not solution.absorbed:
            raise AttributeError
        return solution.absorbed.effects(solution.design, solution.coef)

    def _with_family(self) -> Any:
        if self._fit.solution.family is None:
            raise AttributeError
        return self._fit.solution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        solution = self._fit.solution
        if name in ("HC0_se", "HC1_se", "HC2_se", "HC3_se") and solution.family:
            return self._labelled(with_covariance(solution, name[:3]).bse)
        if name in solution.details:
            return measure(self._fit, name)
        if name in _RENAMED:
            raise AttributeError(f"A result has no {name}. Use {_RENAMED[name]}.")
        if not hasattr(type(self), name):
            public = [known for known in dir(type(self)) if not known.startswith("_")]
            raise AttributeError(f"A result has no attribute {name!r}. {closest(name, public)}")
        kin = (other for group in _NEAREST if name in group for other in group)
        nearest = next((other for other in kin if optional(self._fit, other) is not None), None)
        hint = (
            f"The nearest that it has is {nearest}." if nearest else "See glance() for what it has."
        )
        hint = "See resid." if name.startswith("resid_") else hint
        kind = (
            solution.family.title if solution.style == "glm" and solution.family else solution.name
        )
        raise AttributeError(f"This {kind} fit has no {name}. {hint}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A result never changes. Fit again, or use update().")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)
