"""Generalised linear models: g(μ) = η = Xβ + offset, with Var(y_i) = φ V(μ_i) / w_i.

The family gives the variance function V, and the link is g (McCullagh and Nelder 1989). With
μ′ = dμ/dη, the maximum-likelihood estimate solves

    Σ w (y − μ) μ′ / V(μ) x = 0,    and its covariance is φ (X'WX)⁻¹ with W = w μ′² / V(μ).

In a logit, μ = 1 / (1 + exp(−η)) and μ′ = V = μ (1 − μ), so that is Σ w (y − μ) x = 0 with φ = 1.
Newton's method finds β, and each of its steps is a least-squares fit with the weights W: see
`regformula.numerics.glm.irls`. Firth's method adds ½ log |X'WX| to the log-likelihood. Where the
dispersion φ is not 1, it is Pearson's χ² over the residual degrees of freedom.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np

from regformula.compat import twins
from regformula.core.capabilities import (
    Capability,
    Cautions,
    Comparable,
    Conventions,
    Lacks,
    Profile,
)
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.core.losses import HeldOutDeviance
from regformula.core.maximum import METHODS
from regformula.core.settings import DISCRETE_PREDICTION_COLUMNS
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import own_threads
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.schema import Schema
from regformula.errors import Error, choose, count
from regformula.formula.terms import Formula
from regformula.inference.covariances.choice import AdjustedCovariance
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.glm.capabilities import (
    Distribution,
    GLMDeviance,
    GLMDiagnostics,
    GLMProfile,
    GLMScores,
    dispersion_tally,
    overdispersion_cautions,
    residuals_of,
    statistics_of,
    with_firths_events,
)
from regformula.models.linear.least_squares import perfect_fit
from regformula.numerics.glm.absorbed import AbsorbedSearch
from regformula.numerics.glm.deviance import GlmLikelihood
from regformula.numerics.glm.families import Family, family_of
from regformula.numerics.glm.irls import GlmOptimum, GlmSearch
from regformula.numerics.glm.negative_binomial import estimate_alpha
from regformula.numerics.links import Link
from regformula.numerics.separation import separation_warning
from regformula.report.layout import MAXIMUM_LIKELIHOOD, METHOD, SummaryLayout

# The most Newton steps, by default.
_MAXITER = 200
# The same for Firth's method, which converges only linearly.
_FIRTH_MAXITER = 1000
# Below this many observations for each absorbed level, the bias of a logit is 3% or more.
_SHORT_PANEL = 30
# A factor with this many dummies is taken for the units of a panel.
_MANY_LEVELS = 30
# Pearson's χ², as a share of the same sum for the means, below which it is rounding error.
_PERFECT = 1e-28
_LAYOUT = SummaryLayout(
    "model family_name link response date nobs df_model df_resid method aic bic llf llnull "
    "deviance pearson_chi2 scale",
    left="response model family_name link method date time iterations cov",
    right="nobs df_resid df_model scale llf deviance pearson_chi2",
    title="Generalized linear model",
    classic_title="Generalized Linear Model",
    labels={**METHOD, "family_name": Label("Model Family", "%s", in_glance=False)},
)
_NO_PROFILE = "Profile intervals are not available with absorbed factors. Add them with C()."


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
    return make_model(formula, data, glm_of(family, link, alpha, var_power), options)


def glm_of(family: object, link: object, alpha: float | None, var_power: float | None) -> GLM:
    """Return the estimator that the arguments of `glm` describe."""
    distribution, link_function = family_of(family or "gaussian", link, alpha, var_power)
    estimates_alpha = distribution.alpha == 0 and alpha is None and isinstance(family, str)
    return GLM(distribution, link_function, estimates_alpha=estimates_alpha)


@dataclass(frozen=True)
class GLM:
    """A generalised linear model.

    Parameters
    ----------
    name : str
        "GLM", or the statsmodels class whose conventions it follows: "Logit", "Probit" or
        "Poisson".
    estimates_alpha : bool
        Whether the negative binomial's dispersion is estimated.
    """

    family: Family
    link: Link
    name: str = "GLM"
    estimates_alpha: bool = False

    supports = ROW_OPTIONS | {"absorbed"}

    def needs(self, formula: Formula) -> Needs:
        """Return the needs: a binomial response may be successes and failures."""
        return Needs(formula, self.family.response_kind)

    def fit(
        self,
        design: Design,
        method: str | None = None,
        maxiter: int | None = None,
        tol: float = 1.0,
        scale: str | None = None,
    ) -> Estimate:
        """Estimate the coefficients, by the search in `numerics.glm.irls`.

        A ``tol`` can only tighten the default. statsmodels' ``scale="X2"`` means the quasi-family.
        """
        method = (method or "newton").lower()
        choose("method", method, [*METHODS, "irls", "firth"])
        choose("scale", scale and str(scale).upper(), [None, "X2"])
        firth, absorbs = method == "firth", bool(design.schema.inputs.absorbed)
        if firth:
            self._check_firth(design.schema, has_scale=bool(scale))
        if maxiter is None:
            maxiter = _FIRTH_MAXITER if firth else _MAXITER
        with own_threads(design.entries):
            is_checked = not (scale or firth) and may_be_overdispersed(self.family, design.schema)
            tally = dispersion_tally if is_checked else None
            likelihood = GlmLikelihood(design.shifted(), self.family, self.link, firth, tally=tally)
            search = (AbsorbedSearch if absorbs else GlmSearch)(likelihood, maxiter, tol)
            likelihood, point = search.run()
            if self.estimates_alpha:
                likelihood, point = estimate_alpha(likelihood, point, search.maximise)
            glm = self
            if scale:
                # The dispersion changes the errors, but not the estimates.
                likelihood = replace(likelihood, family=likelihood.family.with_scale())
                glm = replace(self, name="GLM")
            optimum = search.optimum(likelihood, point, observed=glm._uses_observed_information)
            return glm._estimate(optimum, firth)

    @property
    def _uses_observed_information(self) -> bool:
        """As in statsmodels, a Probit's standard errors do, and a GLM's use the expected one."""
        return self.name == "Probit"

    def _check_firth(self, schema: Schema, has_scale: bool) -> None:
        if has_scale or self.family.has_scale or self.family.alpha is not None:
            raise Error('method="firth" is for binomial and Poisson models.')
        if schema.inputs.absorbed:
            raise Error('method="firth" is not available with absorbed factors. Add them with C().')
        if schema.inputs.sampling_weights:
            raise Error(
                'method="firth" does not take sampling_weights, since its penalty is that of a '
                "likelihood. For repeats give freq_weights=."
            )

    def _estimate(self, optimum: GlmOptimum, firth: bool) -> Estimate:
        design, family, absorbed = optimum.design, optimum.family, optimum.absorbed
        distribution = Distribution(family, self.link, observed=self._uses_observed_information)
        predictor = LinearPredictor(
            design.basis, null=optimum.null, separation=optimum.separation, absorbed=absorbed
        )
        root, df_resid = optimum.root, design.nobs - optimum.rank
        working = Working.of([predictor], optimum.coef, root @ root.T, root=root)
        if family.has_scale:
            scale = pearson_dispersion(distribution, working, design, df_resid)
            working = replace(working, scale=scale)
        values = {
            "deviance": optimum.deviance,
            "iterations": optimum.iterations,
            "converged": True,
            "method": "Firth" if firth else "MLE",
            "k_params": working.rank + int(self.estimates_alpha),
            "alpha": family.alpha,
            "var_power": family.var_power,
            "family_name": family.title if self.name == "GLM" else None,
        }
        if firth:
            # The search's deviance includes the penalty.
            values["deviance"] = design.reduce(
                lambda block: float(distribution.at(working, block).deviance.sum())
            )
        bias_notes, bias_warnings = self._incidental_bias(optimum, firth)
        return Estimate.of(
            working,
            df_resid,
            link=self.link,
            use_t=family.has_scale,
            name=self.name,
            statistics=statistics_of(distribution) | values,
            notes=[*self._notes(family, firth), *bias_notes],
            warnings=self._warnings(family, working, df_resid) + bias_warnings,
            capabilities=self._capabilities(distribution, firth, optimum),
            conventions=self._conventions(family, design.schema),
            comparable=comparable_as(family, self.link, self.estimates_alpha, firth),
            fitted_on=design if absorbed else None,
        )

    def _notes(self, family: Family, firth: bool) -> list[str]:
        if firth:
            return [
                "Estimated with Firth's penalty. The likelihood and deviance shown are unpenalised."
            ]
        if family.var_power is not None:
            return [f"The variance is scale * mu^{family.var_power:g}."]
        if family.alpha is None:
            return []
        how = "estimated, and held fixed for the errors" if self.estimates_alpha else "given"
        return [f"The variance is mu + alpha * mu^2, with alpha = {family.alpha:.6g} ({how})."]

    def _incidental_bias(self, optimum: GlmOptimum, firth: bool) -> tuple[list[str], list[str]]:
        """Return a note or a warning of Neyman and Scott's incidental-parameter bias.

        With G levels in n observations the bias is of order G / n and a standard error of order
        1 / √n, so it is a warning if G > √n.
        """
        design, absorbed, schema = optimum.design, optimum.absorbed, optimum.design.schema
        is_binomial = optimum.family.is_binomial
        if firth or not (is_binomial or self.estimates_alpha):
            return [], []
        sizes = [len(schema.levels[factor]) for factor in schema.inputs.factors]
        levels = max(absorbed.sizes if absorbed else sizes, default=0)
        if not absorbed and levels < _MANY_LEVELS:
            return [], []
        trials = design.nobs
        if schema.inputs.weights_are_counts or schema.inputs.trials:
            trials = design.reduce(lambda block: block.total_weight)
        length = trials / levels
        if length >= _SHORT_PANEL:
            return [], []
        what = "the coefficients away from 0" if is_binomial else "alpha towards 0"
        tools = "rf.poisson with clustered errors has no such bias."
        if is_binomial:
            tools = (
                "rf.conditional_logit with those levels as its sets has no such bias. Nor has "
                "rf.ols with the same formula, or rf.mixedglm if the levels' "
                "effects are unrelated to the other terms."
            )
        message = (
            f"With {length:.3g} observations for each {'absorbed ' if absorbed else ''}level, "
            f"incidental-parameter bias pushes {what}, by a share of order 1/{length:.3g}. More "
            f"levels do not help. {tools}"
        )
        if levels**2 > trials:
            return [], [message]
        return [message] if absorbed else [], []

    def _warnings(self, family: Family, working: Working, df_resid: float) -> list[str]:
        warnings, predictor = [], working.main
        if not working.scale > 0:
            warnings.append(perfect_fit(df_resid, is_constant=False))
        if self.estimates_alpha and not family.alpha:
            warnings.append("The counts are not overdispersed, so this is the Poisson fit.")
        if predictor.is_separated:
            cause = f"{count(predictor.separated_rows, 'row')} can be predicted perfectly"
            way_out = 'fit(method="firth") gives finite ones.'
            if predictor.absorbs:
                way_out = "Those rows were dropped."
            warnings.append(f"{separation_warning(cause, predictor.separated_names)} {way_out}")
        return warnings

    def _conventions(self, family: Family, schema: Schema) -> Conventions:
        conventions = conventions_of(family, schema)
        if self.name == "GLM":
            return conventions
        return replace(
            conventions, fittedvalues="linear", prediction_columns=DISCRETE_PREDICTION_COLUMNS
        )

    def _capabilities(
        self, distribution: Distribution, firth: bool, optimum: GlmOptimum
    ) -> list[Capability]:
        schema = optimum.design.schema
        family, is_discrete = distribution.family, self.name != "GLM"
        profile: Capability = GLMProfile(distribution, firth)
        if schema.inputs.absorbed:
            profile = Lacks(Profile, _NO_PROFILE)
        recipe = partial(
            twins.glm,
            family=family,
            observed=distribution.observed,
            firth=firth,
            estimates_alpha=self.estimates_alpha,
            is_discrete=is_discrete,
        )
        capabilities: list[Capability] = [
            MAXIMUM_LIKELIHOOD if is_discrete else _LAYOUT,
            residuals_of(distribution),
            profile,
            GLMDiagnostics(family),
            twins.Twin(recipe),
            GLMScores(distribution),
            HeldOutDeviance.of_fit(family, self.link, self.estimates_alpha),
        ]
        if isinstance(optimum.tally, np.ndarray):
            capabilities.append(Cautions(partial(overdispersion_cautions, family, optimum.tally)))
        if firth:
            # The penalty differs from model to model, so their deviances do not compare.
            return [*capabilities, AdjustedCovariance(partial(with_firths_events, distribution))]
        # As in R, a negative binomial's dispersion stays at the full model's when terms are tested.
        fixed = replace(self, family=family, estimates_alpha=False)
        return [*capabilities, GLMDeviance(distribution, fixed, self.estimates_alpha)]


def comparable_as(
    family: Family, link: Link, estimates_alpha: bool, firth: bool = False
) -> Comparable:
    """Return what nested GLMs share. With α to estimate, the Poisson model is a special case."""
    if estimates_alpha:
        poisson = ("poisson", link.name, None, None, firth)
        return Comparable((family.name, *poisson[1:]), (poisson,))
    return Comparable((family.name, link.name, family.alpha, family.var_power, firth))


def pearson_dispersion(
    distribution: Distribution, working: Working, design: Design, df_resid: float
) -> float:
    """Return Pearson's χ² over the residual df; 0 in a perfect fit, and NaN with no df."""

    def sums(block: Block) -> tuple[float, float]:
        at = distribution.at(working, block)
        size = at.over_variance(times(at.weights, at.mean**2))
        return float((at.pearson**2).sum()), float(size.sum())

    if df_resid <= 0:
        return np.nan
    chi2, size = design.reduce(sums)
    return float(chi2 / df_resid) if chi2 > _PERFECT * size else 0.0


def may_be_overdispersed(family: Family, schema: Schema) -> bool:
    """Return whether the response is counts whose variance the family fixes by their mean."""
    is_counted = bool(schema.inputs.trials) if family.is_binomial else family.name == "poisson"
    return is_counted and not family.has_scale


def conventions_of(family: Family, schema: Schema) -> Conventions:
    """Return what a family's likelihood is of, and which outcome counts as 1."""
    likelihood_of = "densities" if family.has_scale else "probabilities"
    return Conventions(event=event_of(family, schema), likelihood_of=likelihood_of)


def event_of(family: Family, schema: Schema) -> str | None:
    """Return which outcome counts as 1, in a binomial model."""
    if schema.event or not family.is_binomial:
        return schema.event
    if schema.inputs.trials:
        return f"the first count in {schema.response}"
    return f"{schema.response} = 1"
