"""The statistics that results have under statsmodels' names, each declared once.

A declaration gives the attribute its type and meaning, and the tables its label and digits. The
values come from the estimate, or from `regformula.core.derived`. A statistic that only one model
has is declared by that model, in its `SummaryLayout`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Label:
    """How a statistic is shown.

    Attributes
    ----------
    text, digits : str
        Its label and format in ``summary2``.
    classic_text, classic_digits : str, optional
        The same in ``summary``, where they differ.
    compared : str, optional
        Its format in ``compare``, if that shows it by default.
    in_glance : bool
        Whether ``glance`` has it.
    kin : str, optional
        What it measures. A model that lacks it offers another of the same kin.
    """

    text: str
    digits: str = "%.4f"
    classic_text: str | None = None
    classic_digits: str | None = None
    compared: str | None = None
    in_glance: bool = True
    kin: str | None = None


LABELS: dict[str, Label] = {}


def _shown(text: str, digits: str = "%.4f", **details: Any) -> Callable[[F], F]:
    def declare(getter: F) -> F:
        LABELS[getter.__name__] = Label(text, digits, **details)
        return getter

    return declare


class Statistics:
    """The measures of a fit. One that a model lacks raises an `AttributeError`."""

    def _statistic(self, name: str) -> Any:
        raise NotImplementedError

    @property
    @_shown("No. Observations", "%d", compared="%d")
    def nobs(self) -> float:
        """The number of rows fitted, or the sum of frequency weights."""
        return float(self._statistic("nobs"))

    @property
    @_shown("Mean of response", in_glance=False)
    def response_mean(self) -> float:
        """The mean in the fitted rows, counting frequencies, trials and sampling weights."""
        return float(self._statistic("response_mean"))

    @property
    @_shown("Df Model", "%d")
    def df_model(self) -> float:
        """The rank of the design, less the constant."""
        return float(self._statistic("df_model"))

    @property
    @_shown("Df Residuals", "%d")
    def df_resid(self) -> float:
        """The residual degrees of freedom."""
        return float(self._statistic("df_resid"))

    @property
    @_shown("R-squared", "%.3f", compared="%.4f", kin="fit")
    def rsquared(self) -> float:
        """R²; uncentred if the model spans no constant."""
        return float(self._statistic("rsquared"))

    @property
    @_shown("Adj. R-squared", "%.3f", compared="%.4f", kin="fit")
    def rsquared_adj(self) -> float:
        """R² adjusted for the degrees of freedom."""
        return float(self._statistic("rsquared_adj"))

    @property
    @_shown("Within R-squared", "%.3f", compared="%.4f", kin="fit")
    def rsquared_within(self) -> float:
        """R² within the absorbed factors."""
        return float(self._statistic("rsquared_within"))

    @property
    @_shown("Partial R-squared", "%.3f", kin="fit")
    def partial_rsquared(self) -> float:
        """R² of the focal terms, given the controls."""
        return float(self._statistic("partial_rsquared"))

    @property
    @_shown(
        "Pseudo R-squared",
        "%.3f",
        classic_text="Pseudo R-squ.",
        classic_digits="%#.4g",
        compared="%.4f",
        kin="fit",
    )
    def prsquared(self) -> float:
        """McFadden's pseudo-R²."""
        return float(self._statistic("prsquared"))

    @property
    @_shown("F-statistic", "%#.4g", kin="test")
    def fvalue(self) -> float:
        """F for all slopes being zero, under the fit's covariance."""
        return float(self._statistic("fvalue"))

    @property
    @_shown("Prob (F-statistic)", "%#.3g", kin="p-value")
    def f_pvalue(self) -> float:
        """The p-value of `fvalue`."""
        return float(self._statistic("f_pvalue"))

    @property
    @_shown("LLR", "%#.5g", kin="test")
    def llr(self) -> float:
        """The likelihood-ratio statistic against the model of `llnull`."""
        return float(self._statistic("llr"))

    @property
    @_shown("LLR p-value", "%#.5g", classic_digits="%#.4g", kin="p-value")
    def llr_pvalue(self) -> float:
        """The p-value of `llr`. Under a robust covariance, tables show Wald's in its place."""
        return float(self._statistic("llr_pvalue"))

    @property
    @_shown("Log-Likelihood", "%#.5g", kin="likelihood")
    def llf(self) -> float:
        """The log-likelihood."""
        return float(self._statistic("llf"))

    @property
    @_shown("LL-Null", "%#.5g", kin="likelihood")
    def llnull(self) -> float:
        """The log-likelihood with only a constant and the offset."""
        return float(self._statistic("llnull"))

    @property
    @_shown("AIC", classic_digits="%#.4g", compared="%.2f", kin="likelihood")
    def aic(self) -> float:
        """Akaike's criterion. As in statsmodels, a linear model's scale is not counted."""
        return float(self._statistic("aic"))

    @property
    @_shown("BIC", classic_digits="%#.4g", compared="%.2f", kin="likelihood")
    def bic(self) -> float:
        """Schwarz's criterion, counted in the same way."""
        return float(self._statistic("bic"))

    @property
    @_shown("Scale", "%#.5g")
    def scale(self) -> float:
        """The residual variance, or a GLM's dispersion."""
        return float(self._statistic("scale"))

    @property
    @_shown("Residual SS", "%#.5g", kin="residual")
    def ssr(self) -> float:
        """The weighted sum of squared residuals."""
        return float(self._statistic("ssr"))

    @property
    @_shown("Deviance", "%#.5g")
    def deviance(self) -> float:
        """The residual deviance."""
        return float(self._statistic("deviance"))

    @property
    @_shown("Null Deviance", "%#.5g", kin="total")
    def null_deviance(self) -> float:
        """The deviance with only a constant and the offset."""
        return float(self._statistic("null_deviance"))

    @property
    @_shown("Pearson chi2", "%#.3g", kin="residual")
    def pearson_chi2(self) -> float:
        """The sum of squared Pearson residuals."""
        return float(self._statistic("pearson_chi2"))

    @property
    @_shown("Residual MS", "%#.5g", in_glance=False, kin="residual")
    def mse_resid(self) -> float:
        """`ssr` over `df_resid`."""
        return float(self._statistic("mse_resid"))

    @property
    @_shown("Total SS", "%#.5g", in_glance=False, kin="total")
    def centered_tss(self) -> float:
        """The total sum of squares about the mean."""
        return float(self._statistic("centered_tss"))

    @property
    @_shown("Explained SS", "%#.5g", in_glance=False, kin="total")
    def ess(self) -> float:
        """The explained sum of squares."""
        return float(self._statistic("ess"))

    @property
    @_shown("Model MS", "%#.5g", in_glance=False, kin="total")
    def mse_model(self) -> float:
        """`ess` over `df_model`."""
        return float(self._statistic("mse_model"))

    @property
    @_shown("Total MS", "%#.5g", in_glance=False, kin="total")
    def mse_total(self) -> float:
        """The total sum of squares over its degrees of freedom."""
        return float(self._statistic("mse_total"))

    @property
    @_shown("Uncentered SS", "%#.5g", in_glance=False, kin="total")
    def uncentered_tss(self) -> float:
        """The total sum of squares about zero."""
        return float(self._statistic("uncentered_tss"))

    @property
    @_shown(
        "Condition No.", "%.0f", classic_text="Cond. No.", classic_digits="%#.3g", in_glance=False
    )
    def condition_number(self) -> float:
        """The condition number of the columns that are not aliased."""
        return float(self._statistic("condition_number"))

    @property
    @_shown("Constant", "%d", in_glance=False)
    def k_constant(self) -> int:
        """1 if the model spans a constant, else 0."""
        return int(self._statistic("k_constant"))

    @property
    @_shown("Converged", classic_text="converged", classic_digits="%s", in_glance=False)
    def converged(self) -> bool:
        """True: a fit that does not converge raises."""
        return bool(self._statistic("converged"))

    @property
    @_shown("No. Iterations", classic_digits="%d", in_glance=False)
    def iterations(self) -> int:
        """The number of steps that the fit took."""
        return int(self._statistic("iterations"))

    @property
    @_shown("Alpha", in_glance=False)
    def alpha(self) -> float:
        """The negative binomial's dispersion."""
        return float(self._statistic("alpha"))

    @property
    @_shown("Variance power", in_glance=False)
    def var_power(self) -> float:
        """The p of the Tweedie family's variance φμ^p."""
        return float(self._statistic("var_power"))

    @property
    @_shown("Degree", "%d", in_glance=False)
    def degree(self) -> int:
        """A polynomial's degree."""
        return int(self._statistic("degree"))

    @property
    def selection(self) -> pd.DataFrame:
        """The table that a polynomial's degree was chosen from."""
        return pd.DataFrame(self._statistic("selection"), copy=True)
