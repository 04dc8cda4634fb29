"""Instrumental variables, fitted by two-stage least squares."""

from __future__ import annotations

from typing import Unpack

from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.iv.estimator import TwoStageLeastSquares


@model_function
def iv(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a linear model with instruments, fitted by two-stage least squares.

    These all instrument ``educ`` by ``nearc4``:

    - ``"lwage ~ exper | educ ~ nearc4"``, as in fixest. Absorbed factors go between the bars.
    - ``"lwage ~ educ + exper | nearc4 + exper"``, as in AER: all instruments follow the bar.
    - ``"lwage ~ exper + [educ ~ nearc4]"``, as in linearmodels.

    The result also has ``first_stage`` and ``conf_int(method="anderson-rubin")``. Weak
    instruments widen the standard errors, unless ``fit(weak_instruments="warn")`` keeps them.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    With one binary instrument, the slope is the ratio of two differences in means.

    >>> import regformula as rf
    >>> data = {"z": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 7, 8, 9], "y": [1, 3, 2, 4, 6, 5]}
    >>> res = rf.iv("y ~ 1 | x ~ z", data).fit()
    >>> print(f"{res.params['x']:.2f} {res.first_stage['x'].params['z']:.2f}")
    0.50 6.00
    """
    return make_model(formula, data, TwoStageLeastSquares(), options)
