"""`mixedlm` and `mixedglm`, and their estimators. The package's head lists the steps of a fit."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from regformula import limits
from regformula.compat.twins import Twin
from regformula.core.capabilities import (
    Capability,
    Cautions,
    Comparable,
    Lacks,
    Leverage,
    OwnCovariance,
    Profile,
    Residuals,
    Scores,
)
from regformula.core.fit import ROW_OPTIONS, Estimate, Estimator, Fit
from regformula.core.losses import HeldOutDeviance
from regformula.core.maximum import METHODS
from regformula.core.working import Working
from regformula.data.threads import own_threads
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import Error, choose, count
from regformula.formula.terms import Formula
from regformula.inference.random_effects import parametric_covariance
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.glm.estimator import comparable_as
from regformula.models.mixed import degrees_of_freedom
from regformula.models.mixed import statistics as mixed_statistics
from regformula.models.mixed.comparison import LikelihoodRatios
from regformula.models.mixed.effects import (
    GeneralisedEffects,
    MixedEffects,
    NormalEffects,
    components_of,
    effects_of,
    warnings_of,
)
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.linear import LinearPoint
from regformula.models.mixed.optimiser import MAXITER
from regformula.models.mixed.problems import GeneralisedProblem, LinearProblem, Problem
from regformula.models.mixed.residual.criterion import ResidualPoint
from regformula.models.mixed.residual.fitted import (
    GroupScores,
    ResidualCovariance,
    residuals,
)
from regformula.models.mixed.residual.problem import ResidualProblem
from regformula.models.mixed.residual.report import with_residuals
from regformula.models.mixed.residual.terms import ResidualTerms
from regformula.models.mixed.terms import needs_of
from regformula.models.mixed.twin import mixed_lm
from regformula.numerics.glm.families import Family, family_of
from regformula.numerics.links import Link
from regformula.numerics.separation import separation_warning

# A standard deviation of the linear predictor past which a binomial fit is not to be trusted.
_SATURATING = 10.0
# A bias of the estimates, in standard errors, at which a 95% interval covers 92%.
_HARMFUL_BIAS = 0.5
_FEW_GROUPS = (
    "The groups are too few for z tests, so each test has its own degrees of freedom. "
    "They are in df_params, and fit(use_t=False) gives z."
)
_MANY_PARAMETERS = (
    "The rows are few for so many variances and correlations, and tests allow for their being "
    "estimated. fit(few_groups=False) leaves that out, as nlme and mmrm do."
)
_RESIDUALS = ("response", "whitened", "pearson", "deviance")
_NO_SANDWICH = (
    "A mixed GLM has no sandwich errors: its random effects already describe how rows depend on "
    'each other. Use cov_type="bootstrap", or rf.glm with cluster=.'
)
_LACKS = (
    Lacks(
        Leverage,
        "A mixed model has no leverages, and so no influence measures, HC2, HC3, CR2 or CR3. See "
        'resid and plot("groups"), and for robust errors of a linear model use fit(cluster=).',
    ),
    Lacks(
        Profile,
        'The fixed effects have no profile intervals. See variances(method="profile") for those '
        "of the variances, and parametric_bootstrap().",
    ),
)


@model_function
def mixedlm(
    formula: str,
    data: object,
    re_formula: str | None = None,
    *,
    groups: str | ArrayLike | None = None,
    vc_formula: None = None,
    correlation: str | None = None,
    variance: str | None = None,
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
    correlation, variance : str, optional
        The covariance of the residuals, as for `gls`: ``"ar1(t | id)"`` and ``"by(arm)"``, say.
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
    estimator = LinearMixedModel(groups, re_formula, ResidualTerms.parse(correlation, variance))
    return make_model(formula, data, estimator, options)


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
    # Tweedie's family is refused below, whatever its power.
    power = 1.5 if isinstance(family, str) and family.lower() == "tweedie" else None
    distribution, function = family_of(family, link, alpha, var_power=power)
    if distribution.has_scale:
        ways_out = {
            "gaussian": "Use rf.mixedlm.",
            "quasibinomial": 'Use "binomial", with a random intercept for each row.',
            "quasipoisson": 'Use "negative_binomial".',
            "tweedie": "Use rf.glm without the random effects, and fit(cluster=) for the groups.",
        }
        of_positives = "Use rf.mixedlm of the logarithm, or rf.glm with fit(cluster=)."
        raise Error(
            f"A mixed GLM is binomial, Poisson or negative binomial, not {distribution.name}. "
            + ways_out.get(distribution.name, of_positives)
        )
    has_alpha = distribution.alpha == 0 and alpha is None and isinstance(family, str)
    return make_model(
        formula, data, GeneralisedMixedModel(distribution, function, has_alpha), options
    )


@dataclass(frozen=True, eq=False)
class LinearMixedModel:
    """A linear mixed model. ``groups`` and ``re_formula`` add a random term as statsmodels does."""

    groups: str | ArrayLike | None = None
    re_formula: str | None = None
    residuals: ResidualTerms = field(default_factory=ResidualTerms)

    supports = ROW_OPTIONS | {"bootstrap"}

    def needs(self, formula: Formula) -> Needs:
        """Take the random terms out of the formula."""
        return self.residuals.added_to(needs_of(formula, "numbers", self.groups, self.re_formula))

    def fit(
        self,
        design: Design,
        reml: bool = True,
        method: str | Sequence[str] = "newton",
        maxiter: int = MAXITER,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        few_groups: bool = True,
    ) -> Estimate:
        """Estimate the variances by REML or ML, and the fixed effects given them.

        ``few_groups=False`` gives Satterthwaite's degrees of freedom however few the groups are.
        """
        check_linear(design, "MixedLM", reml=reml, few_groups=few_groups)
        for name in [method] if isinstance(method, str) else method:
            choose("method", name.lower(), METHODS)
        if cov_type:
            # Each draw estimates the residuals' covariance anew, so nothing more need allow for it.
            options = {"reml": reml, "maxiter": maxiter, "few_groups": False}
            return _bootstrapped(self, design, cov_kwds or {}, **options)
        point: LinearPoint
        with own_threads(design.entries), np.errstate(all="ignore"):
            if terms := self.residuals.in_design(design):
                whole, best = ResidualProblem.of(design, reml, terms).solved(design, maxiter)
                problem, point, working = whole.plain, best, whole.working(best)
            else:
                problem = LinearProblem.of(design, reml)
                point, working = problem.solve(maxiter)
            effects = NormalEffects(
                components_of(problem, point, working.scale),
                effects_of(problem, point, working.scale, design),
                point.parameters,
            )
        estimate = _estimate(design, problem, working, effects, point.value, dispersions=1)
        estimate = linear_estimate(replace(estimate, name="MixedLM"), point, reml)
        layout = mixed_statistics.LINEAR_LAYOUT
        if not terms:
            covariance = ResidualCovariance.independent(point.parameters)
            return _extended(estimate, {}, [layout, Twin(mixed_lm), covariance])
        no_twin = Lacks(Twin, f"statsmodels has no {terms}. Use nlme in R.")
        estimate = with_residuals(_extended(estimate, {}, [layout, no_twin]), whole, best, design)
        return with_few_groups(estimate, whole, best, design) if few_groups else estimate


def check_linear(design: Design, name: str, **switches: bool) -> None:
    """Raise for what no linear model of dependent rows takes."""
    for keyword, value in switches.items():
        choose(f"value for {keyword}=", value, [True, False])
    if weights := design.schema.inputs.sampling_weights:
        raise Error(
            f"This {name} fit does not take sampling_weights ({weights.label}) or survey=, since "
            "its variances would be biased. Use rf.ols, which does. For inverse variances give "
            "var_weights=."
        )


def linear_estimate(estimate: Estimate, point: LinearPoint, reml: bool) -> Estimate:
    """Return a `shared_estimate` with what a linear model adds, mixed or not."""
    statistics = {
        "method": "REML" if reml else "ML",
        "reml": bool(reml),
        "reml_criterion" if reml else "deviance": float(point.value),
        "scale": float(point.scale),
        degrees_of_freedom.SLOPES: degrees_of_freedom.covariance_slopes,
    }
    capabilities = [
        degrees_of_freedom.Satterthwaite(),
        degrees_of_freedom.EstimableFunctions(),
        Residuals({kind: partial(residuals, kind) for kind in (*_RESIDUALS, "normalized")}),
        GroupScores(),
    ]
    return replace(
        _extended(estimate, statistics, capabilities),
        comparable=Comparable(("gaussian", "identity")),
        exemptions={"weights against repeats": "weights scale only the residual variance"},
    )


def with_few_groups(
    estimate: Estimate, problem: ResidualProblem, point: ResidualPoint, design: Design
) -> Estimate:
    """Return an estimate whose tests allow for its residuals' covariance being estimated."""
    factor = estimate.statistics.get(degrees_of_freedom.INFLATION, 1.0)
    with own_threads(design.entries), np.errstate(all="ignore"):
        corrected = degrees_of_freedom.few_for_residuals(problem, point, factor)
    if corrected is None:
        return estimate
    # Of two capabilities of a kind, the first is found.
    capabilities = [*corrected, *estimate.capabilities]
    return replace(estimate, capabilities=capabilities, notes=[*estimate.notes, _MANY_PARAMETERS])


@dataclass(frozen=True)
class GeneralisedMixedModel:
    """A generalised linear mixed model. ``has_alpha`` says that α is to be estimated."""

    family: Family
    link: Link
    has_alpha: bool = False

    supports = ROW_OPTIONS | {"bootstrap"}

    def needs(self, formula: Formula) -> Needs:
        """Take the random terms out of the formula."""
        return needs_of(formula, self.family.response_kind)

    def fit(
        self,
        design: Design,
        points: int | None = None,
        maxiter: int = MAXITER,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
    ) -> Estimate:
        """Maximise the likelihood, by quadrature with ``points`` nodes. One is Laplace's method.

        By default there are as many as it takes for more to make no difference.
        """
        is_valid = isinstance(points, numbers.Integral) and 1 <= points <= limits.QUADRATURE_POINTS
        if points is not None and not is_valid:
            raise Error(
                f"points must be a whole number from 1 to {limits.QUADRATURE_POINTS}, "
                f"not {points!r}."
            )
        if cov_type:
            return _bootstrapped(self, design, cov_kwds or {}, points=points, maxiter=maxiter)
        with own_threads(design.entries), np.errstate(all="ignore"):
            problem = GeneralisedProblem.of(design, self.family, self.link, self.has_alpha, points)
            point, working, points, bias = problem.solve(maxiter)
            degrees = degrees_of_freedom.few_groups(point, problem.root, working)
            effects = GeneralisedEffects(
                components_of(problem, point, 1.0),
                effects_of(problem, point, 1.0, design),
                point.parameters,
                point.family,
                self.has_alpha,
                point.system.effective_df,
            )
        statistics = {
            "method": "Laplace" if points == 1 else f"Quadrature ({points} points)",
            "points": points,
            "deviance": float(point.value),
            "family_name": self.family.title,
            "alpha": point.family.alpha,
        }
        capabilities = [
            Residuals({kind: partial(effects.residuals, kind) for kind in _RESIDUALS}),
            Lacks(Scores, _NO_SANDWICH),
            Cautions(mixed_statistics.overdispersion),
            HeldOutDeviance.of_fit(self.family, self.link, self.has_alpha),
            *([degrees] if degrees else []),
            mixed_statistics.GENERALISED_LAYOUT,
            Lacks(Twin, "statsmodels fits no mixed GLM by maximum likelihood. Use lme4 in R."),
        ]
        estimate = _estimate(design, problem, working, effects, point.value, int(self.has_alpha))
        estimate = replace(
            estimate,
            name="MixedGLM",
            conventions=problem.conventions,
            # That of the GLM which it extends.
            comparable=comparable_as(self.family, self.link, self.has_alpha),
            link=self.link,
            use_t=degrees is not None,
            notes=[*self._alpha_notes(point.family), *([_FEW_GROUPS] if degrees else [])],
            warnings=[*estimate.warnings, *self._warnings(point, working, bias)],
        )
        return _extended(estimate, statistics, capabilities)

    def _alpha_notes(self, family: Family) -> list[str]:
        if family.alpha is None:
            return []
        how = "estimated, and held fixed for the errors" if self.has_alpha else "given"
        return [
            "Given its groups, a count has the variance mu + alpha * mu^2, "
            f"with alpha = {family.alpha:.6g} ({how})."
        ]

    def _warnings(self, point: LaplacePoint, working: Working, bias: float) -> list[str]:
        warnings, predictor, family = [], working.main, point.family
        if family.is_binomial and max(cov.scales[0] for cov in point.covariances) > _SATURATING:
            warnings.append(
                "The random effects are so large that nearly every probability is 0 or 1. The "
                "approximation to the likelihood is poor there, and so are the estimates: use "
                "fewer random effects, or rf.glm with cluster=."
            )
        elif bias > _HARMFUL_BIAS:
            warnings.append(
                f"Laplace's approximation is poor here: it moves the estimates by roughly "
                f"{bias:.1f} standard errors, as the groups have few informative rows. Quadrature "
                "needs a single random effect, such as (1 | g), so keep only that, or use rf.glm "
                "with cluster=."
            )
        if self.has_alpha and not family.alpha:
            warnings.append("Within groups the counts are not overdispersed: alpha is exactly 0.")
        if predictor.is_separated:
            cause = f"the fixed effects predict {count(predictor.separated_rows, 'row')} perfectly"
            warnings.append(separation_warning(cause, predictor.separated_names))
        return warnings


def shared_estimate(design: Design, working: Working, criterion: float, count: int) -> Estimate:
    """Return what the models of this package share, given the ``count`` of their parameters."""
    statistics = {
        "df_params": mixed_statistics.df_params,
        "llf": float(-criterion / 2),
        "k_params": count,
        "converged": True,
    }
    return Estimate.of(
        working,
        design.nobs - working.rank,
        statistics=statistics,
        capabilities=[LikelihoodRatios(), mixed_statistics.MixedDiagnostics()],
        own_covariance=OwnCovariance("nonrobust", "model-based"),
    )


def _estimate(
    design: Design,
    problem: Problem,
    working: Working,
    effects: MixedEffects,
    criterion: float,
    dispersions: int,
) -> Estimate:
    """Return what those with random terms share. ``dispersions`` counts σ² or α."""
    parameters = working.rank + problem.identification.count + dispersions
    estimate = shared_estimate(design, working, criterion, parameters)
    return replace(
        _extended(
            estimate, mixed_statistics.STATISTICS, [effects, mixed_statistics.PLOTS, *_LACKS]
        ),
        warnings=[*warnings_of(problem, effects.components), *estimate.warnings],
        tables={"Random effects": mixed_statistics.variance_table},
    )


def _extended(
    estimate: Estimate, statistics: Mapping[str, Any], capabilities: Sequence[Capability]
) -> Estimate:
    return replace(
        estimate,
        statistics={**estimate.statistics, **statistics},
        capabilities=[*estimate.capabilities, *capabilities],
    )


def _bootstrapped(
    estimator: Estimator, design: Design, cov_kwds: Mapping[str, Any], **options: Any
) -> Estimate:
    """Return the estimate with the covariance of its parametric bootstrap.

    Resampled rows would break up the groups, so that is what ``cov_type="bootstrap"`` means here.
    The draws take the estimated variances for the true ones, so tests keep their own df.
    """
    if design.schema.inputs.clusters:
        raise Error("A mixed model's bootstrap draws new groups itself. Leave out cluster=.")
    fit = Fit.of(estimator, design, **options)
    covariance = parametric_covariance(fit, **cov_kwds)
    working = replace(fit.working, bread=covariance.matrix / fit.scale, root=None)
    return replace(
        fit.estimate,
        params=working.params,
        cov=working.cov,
        working=working,
        warnings=[*fit.estimate.warnings, *covariance.warnings],
        own_covariance=OwnCovariance("bootstrap", covariance.description),
    )
