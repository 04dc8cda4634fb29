"""Mixed models: regressions in which some coefficients vary at random from group to group.

The modules, from the formula to the answers:

- `terms` turns ``(1 + x | g)`` into the matrix Z, which `structure` holds, and `identification`
  checks that the data can determine its variances.
- `linear`, `laplace` and `quadrature` are the criteria. They rest on the equations in `system`,
  which `elimination` factorises with the small matrices of `batches`. `accuracy` chooses between
  the last two.
- `optimiser` minimises a criterion over the `parameters`. `problems` joins these steps.
- `estimator` returns the estimate. The other modules each answer one kind of question about it.
"""

from __future__ import annotations

from typing import Unpack

from numpy.typing import ArrayLike

from regformula.errors import Error
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.mixed.estimator import GeneralisedMixedModel, LinearMixedModel
from regformula.numerics.families import family_of


@model_function
def mixedlm(
    formula: str,
    data: object,
    re_formula: str | None = None,
    *,
    groups: str | ArrayLike | None = None,
    vc_formula: None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a linear mixed model, with random terms as lme4 writes them.

    ``(1 | g)`` is an intercept for each level of g, and ``(x | g)`` adds a slope that is correlated
    with it; in ``(x || g)`` it is not. ``(1 | a/b)`` nests b in a, and ``(1 | a) + (1 | b)``
    crosses them. ``fit()`` uses REML, and ``fit(reml=False)`` maximum likelihood. Tests have
    Satterthwaite's degrees of freedom.

    Parameters
    ----------
    formula, data
    re_formula : str, optional
        The effects that vary between the ``groups``, such as ``"~x"``. By default, the intercept.
    groups : str or array_like, optional
        statsmodels' way to write a random term: a column's name, or each row's label. Only with a
        name can ``predict(new, groups=True)`` find the groups of new rows.
    vc_formula : None
        Refused. Write statsmodels' ``{"f": "0 + C(f)"}`` as the term ``(1 | g:f)``.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 3, 5, 7, 9, 11], "batch": list("aabbcc")}
    >>> res = rf.mixedlm("y ~ (1 | batch)", data).fit()
    >>> res.variances()["variance"].round(3).tolist()
    [15.0, 2.0]
    """
    if vc_formula is not None:
        raise Error(
            "Write vc_formula as random terms of the formula. With the groups g, "
            '"0 + C(f)" is (1 | g:f), and "0 + x" is (0 + x | g).'
        )
    return make_model(formula, data, LinearMixedModel(groups, re_formula), options)


@model_function
def mixedglm(
    formula: str,
    data: object,
    family: object = "binomial",
    link: object = None,
    alpha: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a generalised linear mixed model, with random terms as for `mixedlm`.

    With a single random effect, ``fit()`` uses adaptive quadrature wherever Laplace's approximation
    would move the estimates, and ``fit(points=1)`` is Laplace's, as in lme4. Other models have only
    Laplace's, and warn where it is poor. With few groups, tests use t.

    Parameters
    ----------
    formula, data
    family : str or statsmodels family
        "binomial", with a response as for `logit`; "poisson"; or "negative_binomial".
    link : str or statsmodels link, optional
        As for `glm`. By default, the logit or the logarithm.
    alpha : float, optional
        The negative binomial's dispersion, in the variance μ + αμ². If it is not given here or in
        a family object, it is estimated.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> herds = {"ill": [1, 5, 9, 5], "well": [9, 5, 1, 5], "herd": list("abcd")}
    >>> res = rf.mixedglm("cbind(ill, well) ~ (1 | herd)", herds, family="binomial").fit()
    >>> res.predict({"herd": ["a", "c"]}).round(2).tolist()
    [0.5, 0.5]
    """
    distribution, function = family_of(family, link, alpha)
    if distribution.has_scale:
        raise Error(
            f"A mixed GLM is binomial, Poisson or negative binomial, not {distribution.name}. "
            "For a continuous response use rf.mixedlm, perhaps of its logarithm. For "
            "overdispersion add a random intercept for each row, or use the negative binomial."
        )
    has_alpha = distribution.alpha == 0 and alpha is None and isinstance(family, str)
    return make_model(
        formula, data, GeneralisedMixedModel(distribution, function, has_alpha), options
    )
