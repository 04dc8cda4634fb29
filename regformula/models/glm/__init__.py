"""Generalised linear models: the logit, probit and Poisson, and any family with any link."""

from __future__ import annotations

from typing import Unpack

from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.glm.estimator import GLM
from regformula.numerics.families import family_of


@model_function
def logit(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a logistic regression.

    The response is 0 and 1, booleans, two labels (the second is the event),
    ``cbind(successes, failures)``, or proportions with the trials as weights.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"cured": [10, 30], "not_cured": [40, 20], "treated": [0, 1]}
    >>> res = rf.logit("cbind(cured, not_cured) ~ treated", data).fit()
    >>> res.odds_ratios()["estimate"].round(2).to_dict()
    {'Intercept': 0.25, 'treated': 6.0}
    """
    return make_model(formula, data, GLM(*family_of("binomial", "logit"), "Logit"), options)


@model_function
def probit(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a probit regression, with errors from the observed information.

    The response is as for `logit`.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> res = rf.probit("y ~ 1", {"y": [1, 1, 1, 0]}).fit()
    >>> print(f"{res.params['Intercept']:.4f}")
    0.6745
    """
    return make_model(formula, data, GLM(*family_of("binomial", "probit"), "Probit"), options)


@model_function
def poisson(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a Poisson regression with the log link.

    Factors after ``|`` are absorbed, as in ``"trade ~ log(distance) | origin + destination"``.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"claims": [2, 4, 9], "years": [1, 2, 2]}
    >>> res = rf.poisson("claims ~ 1", data, exposure="years").fit()
    >>> res.predict({"years": [10]}).round(2).tolist()
    [30.0]
    """
    return make_model(formula, data, GLM(*family_of("poisson"), "Poisson"), options)


@model_function
def glm(
    formula: str,
    data: object,
    family: object = "gaussian",
    link: object = None,
    alpha: float | None = None,
    var_power: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a generalised linear model.

    Factors after ``|`` are absorbed, as in ``"y ~ x | firm + year"``.

    Parameters
    ----------
    formula, data
    family : str or statsmodels family
        "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "negative_binomial",
        "tweedie", "quasibinomial" or "quasipoisson".
    link : str or statsmodels link, optional
        "identity", "log", "logit", "probit", "cloglog", "loglog", "cauchit", "inverse",
        "inverse_squared", "sqrt", or any power, as in "power(0.25)".
        By default, the family's usual one.
    alpha : float, optional
        The negative binomial's dispersion, in the variance μ + αμ². If it is not given here or in
        a family object, it is estimated.
    var_power : float, optional
        The p of the Tweedie family's variance φμ^p. Between 1 and 2, the response is continuous
        with exact zeros.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> penguins = rf.datasets.load("penguins")
    >>> res = rf.glm("body_mass_g ~ species", penguins, family="gamma", link="log").fit()
    >>> res.predict({"species": ["Adelie", "Gentoo"]}).round().tolist()
    [3701.0, 5076.0]
    """
    distribution, function = family_of(family or "gaussian", link, alpha, var_power)
    is_open = distribution.alpha == 0 and alpha is None and isinstance(family, str)
    return make_model(formula, data, GLM(distribution, function, estimates_alpha=is_open), options)
