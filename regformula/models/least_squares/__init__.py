"""The linear model, fitted by ordinary or weighted least squares."""

from __future__ import annotations

from typing import Unpack

from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.least_squares.estimator import LeastSquares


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
