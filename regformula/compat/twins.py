"""The twins: for each of our models, how statsmodels fits the same one.

A twin is a function from a fit to a `Recipe`. It is called only when ``to_statsmodels``,
``validate`` or one of statsmodels' tools needs it, so an ordinary fit never imports statsmodels.

statsmodels' defaults stop too early for a comparison of digits, so the recipes tighten them. Most
start its search at our answer, from which it moves on if that is not its optimum.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from regformula.core.capabilities import Capability, Lacks
from regformula.core.fit import Fit
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import Error
from regformula.numerics.glm.families import GAUSSIAN, Family

# statsmodels takes some Hessians by differences, which leave standard errors this many digits.
_BY_DIFFERENCES = 4
# The options of statsmodels' models for labels and counts.
_NEWTON = {"method": "newton", "maxiter": 100, "disp": 0}
# The robust covariances that statsmodels' likelihood models define as we do.
_SANDWICHES = ("HC0", "cluster", "HAC")


class Departure(NamedTuple):
    """A deliberate difference, and the quantities that it excuses or makes meaningless."""

    reason: str
    excused: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


_LIKELIHOOD_CONSTANT = Departure(
    "with these weights the log-likelihood's constant is R's", ("llf", "aic")
)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make one fit again in statsmodels.

    Attributes
    ----------
    model_class : type
        statsmodels' class. It is called with the ``response``, the columns and the ``arguments``.
        An array among those has a value for each fitted row.
    run : callable
        Fits that model, given the keywords that choose one of the ``sandwiches``.
    sandwiches : tuple of str
        The robust covariances that statsmodels defines as we do.
    standardised : tuple, optional
        The response that goes with the working columns, if that is another, and its unit.
    places : callable, optional
        Where its parameters are among ours, given the place in our design of each of its columns.
        By default they are those columns' coefficients, followed by any other parameters.
    convert : callable, optional
        Turns its parameters and their covariance into ours, if they mean something else.
    digits : int
        How many must agree.
    measures : tuple of str
        The statistics that ``validate`` compares, where both sides have them.
    """

    model_class: Any
    response: Array
    run: Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    sandwiches: tuple[str, ...] = ()
    standardised: tuple[Array, float] | None = None
    places: Callable[[Array], Array] | None = None
    convert: Callable[[Array, Array], tuple[Array, Array]] | None = None
    departures: Sequence[Departure] = ()
    digits: int = 7
    measures: tuple[str, ...] = tuple(
        "df_resid rsquared rsquared_adj fvalue ssr deviance pearson_chi2 scale llf aic".split()
    )


@dataclass(frozen=True)
class Twin(Capability):
    """statsmodels has the same model. Gives ``to_statsmodels`` and ``validate``."""

    recipe: Callable[[Fit], Recipe]


def if_comparable(recipe: Callable[[Fit], Recipe], design: Design, working: Working) -> Capability:
    """Return the twin of a model for labels or counts, or why statsmodels cannot make this fit."""
    if design.schema.inputs.weightings:
        return Lacks(Twin, "statsmodels has this model only without weights. Repeat the rows.")
    if working.is_separated:
        reason = "Some estimates are at the edge of their range, which statsmodels cannot reach."
        return Lacks(Twin, f"{reason} Remove their terms to check the others.")
    if any(part.offsets for part in design.schema.parts.values()):
        return Lacks(Twin, "statsmodels has no offset in the zero model.")
    return Twin(recipe)


def rows_of(fit: Fit) -> Rows:
    """Return the fitted rows, or raise if they are not in memory."""
    return fit.design.held("A fit by statsmodels")


def least_squares(fit: Fit) -> Recipe:
    """Use OLS or WLS; or, since those have no frequency weights, the normal GLM."""
    import statsmodels.api as sm

    inputs, target = fit.schema.inputs, _target(fit)
    model_class = sm.OLS
    arguments: dict[str, Any] = {"hasconst": bool(fit.statistic("k_constant")) and not fit.absorbs}
    if inputs.frequencies:
        model_class, arguments = sm.GLM, _glm_weights(fit)
    elif inputs.weightings:
        model_class, arguments["weights"] = sm.WLS, fit.design.weights

    def run(model: Any, **covariance: Any) -> Any:
        if fit.absorbs:
            model.df_resid = fit.df_resid
        return model.fit(use_t=fit.covariance.use_t, **covariance)

    return Recipe(
        model_class,
        target if fit.absorbs else fit.design.response - fit.design.offset,
        run,
        arguments,
        sandwiches=(*_SANDWICHES, "HC1", "HC2", "HC3"),
        standardised=(target, 1.0),
        departures=[_LIKELIHOOD_CONSTANT] if inputs.frequencies else [],
    )


def glm(
    fit: Fit,
    family: Family,
    observed: bool = False,
    firth: bool = False,
    estimates_alpha: bool = False,
    is_discrete: bool = False,
) -> Recipe:
    """Use GLM; or Logit, Probit or Poisson, if the fit follows one and it takes these data."""
    import statsmodels.api as sm

    design, main, eta = fit.design, fit.working.main, fit.design.collect(fit.linear)[0]
    is_weighted = rows_of(fit).weights is not None
    is_share = family.is_binomial and not np.isin(design.response, (0, 1)).all()
    has_discrete_class = is_discrete and not (is_weighted or is_share or firth or main.absorbs)

    arguments = _offset(fit)
    if main.absorbs:
        # statsmodels gets the factors' effects ready-made, and the columns within them.
        arguments["offset"] = eta - design.dot(fit.working.coef)
    if has_discrete_class:
        model_class = {"logit": sm.Logit, "probit": sm.Probit, "log": sm.Poisson}[fit.link.name]
    else:
        model_class = sm.GLM
        arguments |= {"family": _glm_family(fit, family), **_glm_weights(fit)}

    def run(model: Any, **covariance: Any) -> Any:
        options = {"use_t": fit.covariance.use_t, **covariance}
        offset = getattr(model, "offset", None)
        target = eta[np.isfinite(eta)] - (0 if offset is None else offset)
        start = np.linalg.lstsq(model.exog, target)[0]
        if main.is_separated or main.absorbs:
            model.df_resid = fit.df_resid
        if has_discrete_class:
            return model.fit(start, disp=0, tol=1e-12, maxiter=200, **options)
        scale = "X2" if family.has_scale else 1.0
        results = model.fit(start, 1000, tol=1e-13, tol_criterion="params", scale=scale, **options)
        if observed and not firth:
            return model.fit(results.params, method="newton", disp=0, **options)
        return results

    departures = []
    if fit.covariance.use_t and not is_discrete:
        departures.append(Departure("tests use t, so statsmodels was given use_t=True"))
    if is_weighted and (is_share or fit.schema.inputs.trials or family is GAUSSIAN):
        departures.append(_LIKELIHOOD_CONSTANT)
    if estimates_alpha:
        reason = "statsmodels was given our alpha, which our AIC counts as a parameter"
        departures.append(Departure(reason, ("aic",)))
    has_same_bread = family.is_natural(fit.link) or observed
    sandwiches = _SANDWICHES if has_same_bread and not is_weighted else ()
    recipe = Recipe(model_class, design.response, run, arguments, sandwiches, departures=departures)
    return _on_augmented_data(recipe, fit, family, eta) if firth else recipe


def _on_augmented_data(recipe: Recipe, fit: Fit, family: Family, eta: Array) -> Recipe:
    """Return the GLM whose maximum likelihood is Firth's estimate.

    The penalty adds half of a row's leverage to its count, and all of it to its trials.
    """
    if not family.is_natural(fit.link):
        raise Error("statsmodels cannot check Firth's method with this link.")
    arguments, weights = dict(recipe.arguments), fit.design.weights
    information = weights * arguments["family"].weights(arguments["family"].fitted(eta))
    whitened = np.linalg.qr(fit.design.dense() * np.sqrt(information)[:, None])[0]
    added = (whitened**2).sum(axis=1) / weights
    response = recipe.response + added / 2
    if family.is_binomial:
        response /= 1 + added
        arguments["var_weights"] = arguments["var_weights"] * (1 + added)
    departure = Departure(
        "statsmodels lacks Firth's method, so it fits the equivalent augmented data",
        excused=() if family.is_binomial else ("bse",),
        skipped=recipe.measures[1:],
    )
    departures = [*recipe.departures, departure]
    return replace(
        recipe, response=response, arguments=arguments, sandwiches=(), departures=departures
    )


def _glm_family(fit: Fit, family: Family) -> Any:
    from statsmodels.genmod import families

    kind = getattr(families.links, fit.link.title)
    link = kind(fit.link.power) if fit.link.title == "Power" else kind()
    title = "Poisson" if family.alpha == 0 else family.title.removeprefix("Quasi")
    shape = {"alpha": family.alpha} if family.alpha else {}
    shape |= {} if family.var_power is None else {"var_power": family.var_power}
    return getattr(families, title)(link, check_link=False, **shape)


def _glm_weights(fit: Fit) -> dict[str, Array]:
    weights = fit.design.weights
    repeats = times(rows_of(fit).frequencies, np.ones(len(weights)))
    return {"freq_weights": repeats, "var_weights": weights / repeats}


def multinomial(fit: Fit, reference: int) -> Recipe:
    """Use MNLogit, whose reference level is the first. ``reference`` is the code of ours."""
    from statsmodels.discrete.discrete_model import MNLogit

    codes, width = fit.design.response, len(fit.design.layout.names)
    equations = range(len(fit.working.predictors))

    def run(model: Any, **covariance: Any) -> Any:
        start = np.concatenate([_coefficients(fit, k, model.exog) for k in equations])
        return model.fit(start, use_t=fit.covariance.use_t, **_NEWTON, **covariance)

    return Recipe(
        MNLogit,
        np.where(codes == reference, 0, codes + (codes < reference)),
        run,
        sandwiches=_SANDWICHES,
        places=lambda columns: np.concatenate([k * width + columns for k in equations]),
    )


def ordinal(fit: Fit) -> Recipe:
    """Use OrderedModel. Its parameters are the slopes, the first cut, and the logs of the gaps."""
    from scipy import stats

    size, cuts = len(fit.working.params), len(fit.working.predictors)
    gumbel = {"cloglog": stats.gumbel_l, "loglog": stats.gumbel_r}

    def run(model: Any) -> Any:
        slopes = _coefficients(fit, 0, np.column_stack([np.ones(model.nobs), model.exog]))[1:]
        ours = fit.working.params[-cuts:]
        start = np.concatenate([slopes, ours[:1], np.log(np.diff(ours))])
        return model.fit(start, use_t=fit.covariance.use_t, **_NEWTON)

    def gaps_to_cuts(params: Array, cov: Array) -> tuple[Array, Array]:
        gaps = np.exp(params[size - cuts + 1 :])
        params[-cuts:] = np.cumsum([params[-cuts], *gaps])
        jacobian = np.tril(np.ones((cuts, cuts))) * [1, *gaps]
        cov[-cuts:] = jacobian @ cov[-cuts:]
        cov[:, -cuts:] = cov[:, -cuts:] @ jacobian.T
        return params, cov

    return Recipe(
        _OrderedModel(),
        fit.design.response,
        run,
        {"distr": gumbel.get(fit.link.name, fit.link.name), **_offset(fit)},
        places=lambda columns: np.append(columns[1:] - 1, np.arange(size - cuts, size)),
        convert=gaps_to_cuts,
        digits=_BY_DIFFERENCES,
    )


class _OrderedModel:
    """Makes statsmodels' OrderedModel, which refuses the intercept that our designs have."""

    def __call__(self, response: pd.Series, columns: pd.DataFrame, **arguments: Any) -> Any:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        return OrderedModel(response, columns.drop(columns="Intercept"), **arguments)

    def from_formula(self, formula: str, data: pd.DataFrame, **arguments: Any) -> Any:
        import patsy

        environment = arguments.pop("eval_env")
        # A formula without an intercept would give the first factor a column too many.
        y, x = patsy.dmatrices(f"{formula} + 1", data, environment, return_type="dataframe")
        return self(y.iloc[:, 0], x, **arguments)


def negative_binomial(fit: Fit) -> Recipe:
    """Use NegativeBinomial."""
    from statsmodels.discrete.discrete_model import NegativeBinomial

    def run(model: Any, **covariance: Any) -> Any:
        start = np.append(_coefficients(fit, 0, model.exog), fit.statistic("alpha"))
        return model.fit(start, use_t=fit.covariance.use_t, **_NEWTON, **covariance)

    return Recipe(NegativeBinomial, fit.design.response, run, _offset(fit), _SANDWICHES)


def zero_inflated(fit: Fit) -> Recipe:
    """Use ZeroInflatedPoisson or ZeroInflatedNegativeBinomialP, which put the zero model first."""
    import statsmodels.api as sm
    from statsmodels.tools.numdiff import approx_fprime

    design, zero, alpha = fit.design, fit.working.bases[1], fit.statistic("alpha")
    zero_columns = design.with_layout(zero.layout).dense()[:, zero.kept]
    frame = pd.DataFrame(zero_columns, design.index, design.with_basis(zero).names)
    width = len(design.layout.names)
    place_of_alpha = np.arange(width + len(zero.layout.names), len(fit.working.params))
    wrong_hessian = Departure(
        "statsmodels' own Hessian leaves out the covariance of the two parts, so it was given "
        "the differences of its score"
    )

    def run(model: Any) -> Any:
        start = np.append(_coefficients(fit, 1, zero_columns), _coefficients(fit, 0, model.exog))
        if alpha is None:
            model.hessian = partial(approx_fprime, f=model.score, centered=True)
        else:
            start = np.append(start, alpha)
        return model.fit(start, use_t=fit.covariance.use_t, **_NEWTON)

    return Recipe(
        sm.ZeroInflatedPoisson if alpha is None else sm.ZeroInflatedNegativeBinomialP,
        design.response,
        run,
        {"exog_infl": frame, **_offset(fit)},
        places=lambda columns: np.concatenate([width + zero.kept, columns, place_of_alpha]),
        departures=[wrong_hessian] if alpha is None else [],
        digits=_BY_DIFFERENCES,
        measures=("llf", "aic"),
    )


def cox(fit: Fit) -> Recipe:
    """Use PHReg. Its scores ignore ties, so it has none of our sandwiches."""
    from statsmodels.duration.hazard_regression import PHReg

    rows = rows_of(fit)
    start, events = rows.columns.get("start"), rows.columns["event"]
    earliest = (rows.response if start is None else start).min()
    if rows.weights is not None or earliest < 0 or not len(fit.working.coef):
        raise Error("statsmodels' PHReg needs a coefficient, no weights and no negative times.")
    if not np.isfinite(fit.design.collect(fit.linear)[0][events > 0]).all():
        raise Error("statsmodels' PHReg cannot fit the limit of this monotone likelihood.")
    later_starts = Departure("a row is at risk only after its start, so statsmodels got later ones")
    return Recipe(
        PHReg,
        fit.design.response,
        lambda model: model.fit(tol=1e-12),
        arguments={
            "status": events,
            "entry": None if start is None else np.nextafter(start, np.inf),
            "strata": rows.groups.get("strata"),
            "offset": rows.offset,
            "ties": fit.statistic("ties"),
        },
        departures=[] if start is None else [later_starts],
        measures=("llf",),
    )


def robust(fit: Fit, norm: object) -> Recipe:
    """Use RLM, with one of statsmodels' norms or, given None, its default."""
    from statsmodels.robust.robust_linear_model import RLM

    if rows_of(fit).weights is not None:
        raise Error("statsmodels' RLM takes no weights.")
    design, response = fit.design, fit.design.response - fit.design.offset

    def run(model: Any) -> Any:
        options = {**fit.options, "conv": "sresid", "tol": 1e-11, "maxiter": 1000}
        if options.get("start_params") is not None:
            # statsmodels may have been given other columns, with the same span.
            start = design.in_raw_columns().dot(options["start_params"])
            start += model.endog - response
            options["start_params"] = np.linalg.lstsq(model.exog, start)[0]
        return model.fit(**options)

    converged = Departure("statsmodels was run to convergence, which by default it stops short of")
    return Recipe(
        RLM,
        response,
        run,
        {"M": norm},
        standardised=(_target(fit), 1.0),
        departures=[converged],
        measures=("df_resid", "scale"),
    )


def quantile(fit: Fit, is_unique: bool) -> Recipe:
    """Use QuantReg, whose iteration only comes near the optimum."""
    from statsmodels.regression.quantile_regression import QuantReg

    if rows_of(fit).weights is not None or fit.predictor().outcomes:
        raise Error("statsmodels' QuantReg takes one quantile at a time, and no weights.")
    options, departures = {**fit.options, "max_iter": 20_000, "p_tol": 1e-10}, []
    if not is_unique:
        reason = "the fit is not unique, so statsmodels may give another with the same loss"
        departures.append(Departure(reason, ("params", "bse")))
    if options.get("vcov", "sandwich") == "sandwich":
        options["vcov"] = "robust"
        reason = 'the errors allow for unequal spread; vcov="robust" gives statsmodels\' own'
        departures.append(Departure(reason, ("bse", "pvalues")))
    elif options.get("bandwidth") == "bofinger":
        reason = "Bofinger's bandwidth has φ(z), as in R, where statsmodels has φ(2z)"
        departures.append(Departure(reason, ("bse", "pvalues")))
    # A small unit, since statsmodels takes residuals below 1e-6 for zero.
    target = _target(fit)
    unit = float(target.std()) / 1000 or 1.0
    return Recipe(
        QuantReg,
        fit.design.response - fit.design.offset,
        lambda model: model.fit(**options),
        standardised=(target / unit, unit),
        departures=departures,
        digits=4,
        measures=("df_resid", "prsquared"),
    )


def _target(fit: Fit) -> Array:
    """Return the response less its offset, its centre, and what absorbed factors explain."""
    return fit.design.collect(lambda block: block.target)


def _offset(fit: Fit) -> dict[str, Any]:
    return {"offset": fit.design.offset} if fit.schema.inputs.offsets else {}


def _coefficients(fit: Fit, k: int, columns: Array) -> Array:
    """Return the coefficients of a linear predictor on statsmodels' columns."""
    working = fit.working
    eta = fit.design.with_basis(working.bases[k]).dot(working.coef[working.spans[k]])
    sizes = np.abs(columns).max(axis=0)
    return np.asarray(np.linalg.lstsq(columns / sizes, eta)[0] / sizes)
