"""The attributes of a Result, and what it says when a model lacks one."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from regformula.compat.methods import check_reader
from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.core.rubin import Imputations, with_rows
from regformula.core.statistics import LABELS, Statistics
from regformula.data.values import Array
from regformula.errors import Error, closest
from regformula.inference import parameters, partial, prediction
from regformula.inference.covariances.bootstrap import draws_of
from regformula.inference.covariances.choice import with_covariance
from regformula.inference.covariances.survey import LIKELIHOOD_STATISTICS, NO_LIKELIHOOD
from regformula.inference.residuals import kinds_of

# statsmodels' names for what has another name here.
_RENAMED = {
    "wald_test_terms": "anova()",
    "pseudo_rsquared": "prsquared",
    "resid_dev": "resid_deviance",
    "bic_llf": "bic",
    "t_test_pairwise": 'means("g", pairwise=True)',
    "mle_retvals": "converged",
    "cov_kwds": "cov_type, and the summary's notes",
    "get_hat_matrix_diag": "get_influence().hat_matrix_diag",
    "plot_added_variable": 'partial("x").plot()',
    "remove_data": "save(), which keeps no rows",
    # What only statsmodels' own results have.
    **{
        name: f"to_statsmodels().{name}"
        for name in (
            "eigenvals info_criteria el_test get_distribution score_test plot_partial_residuals "
            "plot_ceres_residuals get_diagnostic"
        ).split()
    },
}
_OTHER_RESIDUALS = "See resid, or for statsmodels' other kinds to_statsmodels()."


class Attributes(Statistics):
    """The values of a `Result`. Each is computed when asked for, and is the caller's own copy."""

    _fit: Fit

    def _statistic(self, name: str) -> Any:
        value = self._fit.statistic(name)
        if value is None:
            raise self._lacks(name, self._nearest(name))
        if name == "ssr":
            check_reader(self._fit, name)
        return value

    def _lacks(self, name: str, hint: str = "See glance() for what it has.") -> AttributeError:
        kind = self._fit.statistic("family_name") or self._fit.name
        return AttributeError(f"This {kind} fit has no {name}. {hint}")

    def _nearest(self, name: str) -> str:
        if self._fit.find(Imputations) and with_rows(self._fit).statistic(name) is not None:
            return "Each completed data set has its own: see imputations[0]. For tests use anova()."
        if name in LIKELIHOOD_STATISTICS and self._fit.schema.inputs.sampling_weights:
            return NO_LIKELIHOOD
        kin = LABELS[name].kin if name in LABELS else None
        others = [other for other, label in LABELS.items() if kin and label.kin == kin]
        for other in [*others, "deviance", "scale"] if kin else ():
            if self._fit.statistic(other) is not None:
                return f"The nearest that it has is {other}."
        return "See glance() for what it has."

    # Parameters

    def _labelled(self, values: Array) -> pd.Series:
        return parameters.labelled(self._fit, values)

    def _uncertain(self, name: str, values: Array) -> pd.Series:
        if not self._fit.has_covariance:
            raise AttributeError(self._fit.lack_of(name))
        return self._labelled(values)

    @property
    def params(self) -> pd.Series:
        """The coefficients: NaN if aliased, infinite if separated."""
        return self._labelled(self._fit.params)

    @property
    def bse(self) -> pd.Series:
        """Their standard errors."""
        return self._uncertain("bse", self._fit.bse)

    @property
    def tvalues(self) -> pd.Series:
        """Their t or z statistics."""
        return self._uncertain("tvalues", self._fit.coefficients.statistics)

    @property
    def pvalues(self) -> pd.Series:
        """Their two-sided p-values."""
        return self._uncertain("pvalues", self._fit.coefficients.p_values)

    @property
    def cov_type(self) -> str:
        """The type of covariance."""
        return self._fit.covariance.name

    @property
    def use_t(self) -> bool:
        """Whether tests use the t distribution rather than the normal."""
        return self._fit.covariance.use_t

    @property
    def draws(self) -> pd.DataFrame:
        """After ``cov_type="bootstrap"``: the parameters of each resample, one in each row."""
        try:
            return pd.DataFrame(
                draws_of(self._fit), None, parameters.index_of(self._fit), copy=True
            )
        except Error as error:
            raise self._lacks("draws", str(error)) from None

    def _robust_errors(self, cov_type: str) -> pd.Series:
        try:
            return self._labelled(with_covariance(self._fit, cov_type).bse)
        except Error as error:
            raise self._lacks(f"{cov_type}_se", str(error)) from None

    @property
    def HC0_se(self) -> pd.Series:
        """The standard errors under ``cov_type="HC0"``."""
        return self._robust_errors("HC0")

    @property
    def HC1_se(self) -> pd.Series:
        """The standard errors under ``cov_type="HC1"``."""
        return self._robust_errors("HC1")

    @property
    def HC2_se(self) -> pd.Series:
        """The standard errors under ``cov_type="HC2"``."""
        return self._robust_errors("HC2")

    @property
    def HC3_se(self) -> pd.Series:
        """The standard errors under ``cov_type="HC3"``."""
        return self._robust_errors("HC3")

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """The effects of each absorbed factor. The first has the constant in it."""
        working = self._fit.working
        if not working.main.absorbed:
            raise self._lacks("fixed_effects", 'Absorb factors as in "y ~ x | firm".')
        return working.main.absorbed.effects(working.main.basis, working.coef)

    @property
    def fe_params(self) -> pd.Series:
        """In a mixed model, the fixed effects: the same as `params`."""
        return pd.Series(self._statistic("fe_params"), copy=True)

    @property
    def cov_re(self) -> pd.DataFrame:
        """The covariance of a mixed model's random effects. An intercept has its group's name."""
        return pd.DataFrame(self._statistic("cov_re"), copy=True)

    @property
    def random_effects(self) -> dict[Hashable, pd.Series]:
        """Each level's random effects, by its label; with several groups, by (group, label)."""
        return {key: values.copy() for key, values in self._statistic("random_effects").items()}

    # Rows

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted means, on the data's index.

        As in statsmodels, they are the linear predictor in a logit, probit or Poisson fit.
        ``predict()`` gives the mean in every model. In a mixed model they include the effects of
        each row's groups.
        """
        fit = self._fit
        has_groups = with_rows(fit).find(GroupEffects) is not None
        return prediction.predict(fit, None, fit.conventions.fittedvalues, {}, has_groups)

    @property
    def mu(self) -> Array:
        """The fitted means, as an array."""
        return np.array(prediction.predict(self._fit, None, "mean", {}))

    def _residuals(self, kind: str, name: str) -> pd.Series:
        if self._fit.find(Imputations):
            raise self._lacks(name, "Each completed data set has its own: see imputations[0].")
        kinds = kinds_of(self._fit)
        if kind not in kinds:
            raise self._lacks(name, _OTHER_RESIDUALS if "response" in kinds else "See predict().")
        return prediction.labelled_residuals(self._fit, kind)

    @property
    def resid(self) -> pd.Series:
        """The response less the fitted mean."""
        return self._residuals("response", "resid")

    resid_response = resid

    @property
    def wresid(self) -> pd.Series:
        """The residuals of a linear model, times the roots of their weights."""
        return self._residuals("whitened", "wresid")

    @property
    def resid_pearson(self) -> pd.Series:
        """The residuals over their standard deviations; in a GLM, at unit dispersion."""
        return self._residuals("pearson", "resid_pearson")

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed roots of the rows' deviances."""
        return self._residuals("deviance", "resid_deviance")

    @property
    def residualized(self) -> pd.DataFrame:
        """In a partitioned fit: the response and the focal columns, with the controls removed."""
        if not self._fit.estimate.focus:
            raise self._lacks("residualized", 'See partial("x").')
        return partial.residualized(self._fit)

    def _undeclared(self, name: str) -> Any:
        """Return what only this model has, or say what to use instead."""
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(type(self), name):
            # Python comes here when a property has raised. Run it again to let its own error out.
            return object.__getattribute__(self, name)
        if name in self._fit.estimate.statistics:
            return copy.deepcopy(self._statistic(name))
        if name in _RENAMED:
            raise AttributeError(f"A result has no {name}. Use {_RENAMED[name]}.")
        if name.startswith("resid_"):
            return self._residuals(name.removeprefix("resid_"), name)
        public = [known for known in dir(type(self)) if not known.startswith("_")]
        raise AttributeError(f"A result has no attribute {name!r}. {closest(name, public)}")

    # Hidden from type checkers, for which it would make every misspelt name valid.
    if not TYPE_CHECKING:
        __getattr__ = _undeclared

        def __setattr__(self, name: str, value: object) -> NoReturn:
            raise AttributeError("A result never changes. Fit again, or use update().")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("A result never changes. Fit again, or use update().")
