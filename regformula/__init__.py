"""Regression with R-style formulas: right by default, familiar and fast."""

from importlib import import_module
from typing import TYPE_CHECKING

from regformula import datasets
from regformula.api import anova, compare, design_matrix, load, model
from regformula.core.capabilities import (
    Capability,
    DegreesOfFreedom,
    Deviance,
    Exemptions,
    Leverage,
    NewObservations,
    Profile,
    Residuals,
    Scores,
)
from regformula.core.estimate import Estimate, Estimator
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.working import LinearPredictor, Working
from regformula.design.design import Design
from regformula.design.needs import Needs
from regformula.errors import (
    ConvergenceError,
    DataError,
    Error,
    FormulaError,
    RegressionWarning,
    SeparationError,
)
from regformula.interface.model import Model
from regformula.interface.result import Result

# These are imported on first use, so that a script pays only for the models that it fits.
_MODULE_OF = {
    "check_estimator": "checking",
    "Statsmodels": "compat.backend",
    "maximize": "core.maximum",
    "survreg": "models.censored",
    "tobit": "models.censored",
    "coxph": "models.cox",
    "glm": "models.glm",
    "logit": "models.glm",
    "poisson": "models.glm",
    "probit": "models.glm",
    "hurdle": "models.hurdle",
    "iv": "models.iv",
    "ols": "models.least_squares",
    "wls": "models.least_squares",
    "mixedglm": "models.mixed",
    "mixedlm": "models.mixed",
    "mnlogit": "models.multinomial",
    "negativebinomial": "models.negative_binomial",
    "ordinal": "models.ordinal",
    "partitioned": "models.partitioned",
    "polynomial": "models.polynomial",
    "quantreg": "models.quantile",
    "rlm": "models.robust",
    "zeroinfl": "models.zero_inflated",
    "Equation": "numerics.likelihood",
    "Derivatives": "numerics.row_likelihood",
    "RowLikelihood": "numerics.row_likelihood",
}

if TYPE_CHECKING:
    from regformula.checking import check_estimator
    from regformula.compat.backend import Statsmodels
    from regformula.core.maximum import maximize
    from regformula.models.censored.survreg import survreg
    from regformula.models.censored.tobit import tobit
    from regformula.models.cox import coxph
    from regformula.models.glm import glm, logit, poisson, probit
    from regformula.models.hurdle import hurdle
    from regformula.models.iv import iv
    from regformula.models.least_squares import ols, wls
    from regformula.models.mixed import mixedglm, mixedlm
    from regformula.models.multinomial import mnlogit
    from regformula.models.negative_binomial import negativebinomial
    from regformula.models.ordinal import ordinal
    from regformula.models.partitioned import partitioned
    from regformula.models.polynomial import polynomial
    from regformula.models.quantile import quantreg
    from regformula.models.robust import rlm
    from regformula.models.zero_inflated import zeroinfl
    from regformula.numerics.likelihood import Equation
    from regformula.numerics.row_likelihood import Derivatives, RowLikelihood
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'regformula' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"regformula.{_MODULE_OF[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__version__ = "0.2.0"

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
    "Leverage",
    "LinearPredictor",
    "Model",
    "Needs",
    "NewObservations",
    "Predictor",
    "Profile",
    "RegressionWarning",
    "Residuals",
    "Result",
    "RowLikelihood",
    "Scores",
    "SeparationError",
    "Statsmodels",
    "Working",
    "anova",
    "check_estimator",
    "compare",
    "coxph",
    "datasets",
    "design_matrix",
    "glm",
    "hurdle",
    "iv",
    "load",
    "logit",
    "maximize",
    "mixedglm",
    "mixedlm",
    "mnlogit",
    "model",
    "negativebinomial",
    "ols",
    "ordinal",
    "partitioned",
    "poisson",
    "polynomial",
    "probit",
    "quantreg",
    "rlm",
    "survreg",
    "tobit",
    "wls",
    "zeroinfl",
]
