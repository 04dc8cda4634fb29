"""Penalised regression: the lasso, ridge, and the elastic net between them."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Unpack

from regformula.errors import Error, choose
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.lasso.estimator import ElasticNet
from regformula.models.lasso.losses import CUMULANTS
from regformula.numerics.glm.families import family_of


@model_function
def lasso(
    formula: str,
    data: object,
    family: object = "gaussian",
    l1_ratio: float = 1.0,
    unpenalized: str | Sequence[str] = (),
    **options: Unpack[Options],
) -> Model:
    """Make a lasso, which shrinks coefficients and sets some to zero, with glmnet's numbers.

    There may be far more columns than rows. The penalty is on the standardised columns, and the
    coefficients are in the columns' own units. They have no standard errors.

    Its ``fit`` takes:

    - ``penalty``: "cv", the default, for the least cross-validated error; "cv-1se" for the largest
      penalty within a standard error of that; or a number, which is glmnet's ``lambda``.
    - ``folds`` and ``seed``, as in `Result.cross_validate`. By default there are 10 folds.
    - ``cluster``: groups of rows that the folds keep whole.

    The result has the chosen ``penalty``, the table ``path`` with a row for each penalty that was
    tried, their coefficients in ``path_params``, and ``plot("path")``.

    Parameters
    ----------
    formula, data
    family : {"gaussian", "binomial", "poisson"}
    l1_ratio : float
        The lasso's share of the penalty, from 0 for ridge to 1. It is glmnet's ``alpha``.
    unpenalized : str or list of str
        Terms to keep as they are. The intercept is never penalised.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 3, 5, 7], "x": [-1, -1, 1, 1], "z": [-1, 1, -1, 1]}
    >>> rf.lasso("y ~ x + z", data).fit(penalty=1.5).params.round(2).to_dict()
    {'Intercept': 4.0, 'x': 0.5, 'z': 0.0}
    """
    found, link = family_of(family)
    choose("family for a penalised fit:", found.name, CUMULANTS)
    if not found.is_natural(link):
        raise Error(f"A penalised {found.name} fit has the {found.natural_link} link only.")
    if not (isinstance(l1_ratio, Real) and 0 <= float(l1_ratio) <= 1):
        raise Error(f"l1_ratio must be from 0 for ridge to 1 for the lasso, not {l1_ratio!r}.")
    terms = (unpenalized,) if isinstance(unpenalized, str) else tuple(map(str, unpenalized or ()))
    return make_model(formula, data, ElasticNet(found, link, float(l1_ratio), terms), options)


@model_function
def ridge(
    formula: str,
    data: object,
    family: object = "gaussian",
    unpenalized: str | Sequence[str] = (),
    **options: Unpack[Options],
) -> Model:
    """Make a ridge regression, which shrinks every coefficient: `lasso` with ``l1_ratio=0``.

    Parameters
    ----------
    formula, data
    family : {"gaussian", "binomial", "poisson"}
    unpenalized : str or list of str
        Terms to keep as they are. The intercept is never penalised.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 1, 3, 3], "x": [-1, -1, 1, 1]}
    >>> rf.ridge("y ~ x", data).fit(penalty=1).params.round(2).to_dict()
    {'Intercept': 2.0, 'x': 0.5}
    """
    return lasso(formula, data, family, 0.0, unpenalized, **options)
