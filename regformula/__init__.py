"""Regression with R-style formulas: right by default, familiar and fast."""

from regformula import datasets
from regformula.api import (
    anova,
    compare,
    design_matrix,
    glm,
    logit,
    model,
    ols,
    partitioned,
    poisson,
    polynomial,
    probit,
    wls,
)
from regformula.design.design import Design
from regformula.errors import (
    ConvergenceError,
    DataError,
    Error,
    FormulaError,
    RegressionWarning,
    SeparationError,
)
from regformula.estimators.backend import Statsmodels
from regformula.estimators.estimate import Estimate, Estimator
from regformula.interface.model import Model
from regformula.interface.result import Result

__version__ = "0.1.0"

__all__ = [
    "ConvergenceError",
    "DataError",
    "Design",
    "Error",
    "Estimate",
    "Estimator",
    "FormulaError",
    "Model",
    "RegressionWarning",
    "Result",
    "SeparationError",
    "Statsmodels",
    "anova",
    "compare",
    "datasets",
    "design_matrix",
    "glm",
    "logit",
    "model",
    "ols",
    "partitioned",
    "poisson",
    "polynomial",
    "probit",
    "wls",
]
