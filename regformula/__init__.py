"""Regression with R-style formulas: right by default, familiar and fast."""

from importlib import import_module
from typing import TYPE_CHECKING

from regformula import datasets
from regformula.api import anova, compare, design_matrix, hausman, load, model
from regformula.core.capabilities import (
    Capability,
    DegreesOfFreedom,
    Deviance,
    Exemptions,
    Leverage,
    NewObservations,
    OwnCovariance,
    Profile,
    Residuals,
    Scores,
)
from regformula.core.fit import Estimate, Estimator, Fit
from regformula.core.predictor import Predictor
from regformula.core.working import LinearPredictor, Working
from regformula.data.imputed import Imputed
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.smooths import Penalty
from regformula.errors import (
    ConvergenceError,
    DataError,
    Error,
    FormulaError,
    RegressionWarning,
    SeparationError,
)
from regformula.interface.model import Model, Result
from regformula.interface.survey import Survey
from regformula.report.table import LaTeX

# These are imported on first use, so that a script pays only for the models that it fits.
_MODULE_OF = {
    "check_estimator": "checking",
    "Statsmodels": "compat.backend",
    "maximize": "core.maximum",
    "heckman": "models.censored.heckman",
    "survreg": "models.censored.survreg",
    "tobit": "models.censored.tobit",
    "coxph": "models.cox.estimator",
    "conditional_logit": "models.cox.conditional_logit",
    "finegray": "models.cox.finegray",
    "survfit": "models.survfit.estimator",
    "gam": "models.gam",
    "penalize": "models.gam",
    "gee": "models.gee.estimator",
    "glm": "models.glm.estimator",
    "logit": "models.glm.estimator",
    "poisson": "models.glm.estimator",
    "probit": "models.glm.estimator",
    "hurdle": "models.counts.zeros",
    "iv": "models.iv.estimator",
    "ols": "models.linear.least_squares",
    "wls": "models.linear.least_squares",
    "gls": "models.mixed.gls",
    "mixedglm": "models.mixed.estimator",
    "mixedlm": "models.mixed.estimator",
    "mnlogit": "models.labels.multinomial",
    "negativebinomial": "models.counts.negative_binomial",
    "ordinal": "models.labels.ordinal",
    "partitioned": "models.linear.partitioned",
    "polynomial": "models.linear.polynomial",
    "lasso": "models.lasso",
    "ridge": "models.lasso",
    "nls": "models.nonlinear.estimator",
    "betareg": "models.beta",
    "impute": "models.imputation",
    "quantreg": "models.quantile.estimator",
    "rlm": "models.robust",
    "zeroinfl": "models.counts.zeros",
    "Equation": "numerics.likelihood",
    "Derivatives": "numerics.likelihood",
    "RowLikelihood": "numerics.likelihood",
}

if TYPE_CHECKING:
    from regformula.checking import check_estimator
    from regformula.compat.backend import Statsmodels
    from regformula.core.maximum import maximize
    from regformula.models.beta import betareg
    from regformula.models.censored.heckman import heckman
    from regformula.models.censored.survreg import survreg
    from regformula.models.censored.tobit import tobit
    from regformula.models.counts.negative_binomial import negativebinomial
    from regformula.models.counts.zeros import hurdle, zeroinfl
    from regformula.models.cox.conditional_logit import conditional_logit
    from regformula.models.cox.estimator import coxph
    from regformula.models.cox.finegray import finegray
    from regformula.models.gam import gam, penalize
    from regformula.models.gee.estimator import gee
    from regformula.models.glm.estimator import glm, logit, poisson, probit
    from regformula.models.imputation import impute
    from regformula.models.iv.estimator import iv
    from regformula.models.labels.multinomial import mnlogit
    from regformula.models.labels.ordinal import ordinal
    from regformula.models.lasso import lasso, ridge
    from regformula.models.linear.least_squares import ols, wls
    from regformula.models.linear.partitioned import partitioned
    from regformula.models.linear.polynomial import polynomial
    from regformula.models.mixed.estimator import mixedglm, mixedlm
    from regformula.models.mixed.gls import gls
    from regformula.models.nonlinear.estimator import nls
    from regformula.models.quantile.estimator import quantreg
    from regformula.models.robust import rlm
    from regformula.models.survfit.estimator import survfit
    from regformula.numerics.likelihood import Derivatives, Equation, RowLikelihood
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'regformula' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"regformula.{_MODULE_OF[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__version__ = "0.3.0"

__all__ = [
    "Capability",
    "ConvergenceError",
    "DataError",
    "DegreesOfFreedom",
    "Derivatives",
    "Design",
    "Deviance",
    "Equation",
    "Error",
    "Estimate",
    "Estimator",
    "Exemptions",
    "Fit",
    "FormulaError",
    "Imputed",
    "LaTeX",
    "Leverage",
    "LinearPredictor",
    "Model",
    "Needs",
    "NewObservations",
    "OwnCovariance",
    "Penalty",
    "Predictor",
    "Profile",
    "RegressionWarning",
    "Residuals",
    "Result",
    "RowLikelihood",
    "Scores",
    "SeparationError",
    "Statsmodels",
    "Survey",
    "Working",
    "anova",
    "betareg",
    "check_estimator",
    "compare",
    "conditional_logit",
    "coxph",
    "datasets",
    "design_matrix",
    "finegray",
    "gam",
    "gee",
    "glm",
    "gls",
    "hausman",
    "heckman",
    "hurdle",
    "impute",
    "iv",
    "lasso",
    "load",
    "logit",
    "maximize",
    "mixedglm",
    "mixedlm",
    "mnlogit",
    "model",
    "negativebinomial",
    "nls",
    "ols",
    "ordinal",
    "partitioned",
    "penalize",
    "poisson",
    "polynomial",
    "probit",
    "quantreg",
    "ridge",
    "rlm",
    "survfit",
    "survreg",
    "tobit",
    "wls",
    "zeroinfl",
]
