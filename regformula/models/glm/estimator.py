"""The estimate of a GLM: g(μ) = Xβ + offset, with Var(y_i) = φ V(μ_i) / w_i.

The family gives the variance function V, and the link is g (McCullagh and Nelder 1989). β is found
by maximum likelihood, or with Firth's penalty. Where the dispersion φ is not 1, it is Pearson's χ²
over the residual degrees of freedom.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.compat.twins import GLMTwin
from regformula.core.capabilities import Capability, Comparable, Conventions, Lacks, Scores
from regformula.core.estimate import ROW_OPTIONS, Estimate
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import own_threads
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.needs import Needs
from regformula.design.schema import Schema
from regformula.errors import ConvergenceError, Error, choose, count, listing
from regformula.formula.terms import Formula
from regformula.models.glm import statistics
from regformula.models.glm.capabilities import (
    Distribution,
    GLMDeviance,
    GLMDiagnostics,
    GLMProfile,
    GLMScores,
    residuals_of,
)
from regformula.models.least_squares.estimator import perfect_fit
from regformula.numerics.families import Family, family_of
from regformula.numerics.links import Link
from regformula.numerics.newton import Likelihood, Point
from regformula.numerics.overdispersion import estimate_alpha
from regformula.numerics.search import Search
from regformula.report.layout import MAXIMUM_LIKELIHOOD, METHOD, SummaryLayout

# statsmodels' optimisers all aim at the same maximum, so their names all mean ours.
_METHODS = ["newton", "irls", "bfgs", "lbfgs", "nm", "powell", "cg", "ncg", "firth"]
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
_NO_SANDWICH = 'Sandwich errors are not defined for Firth\'s method. Use cov_type="bootstrap".'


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

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Return the needs: a binomial response may be successes and failures."""
        return Needs(formula, "trials" if self.family.is_binomial else "numbers")

    def fit(
        self,
        design: Design,
        method: str | None = None,
        maxiter: int | None = None,
        tol: float = 1.0,
        scale: str | None = None,
    ) -> Estimate:
        """Estimate the coefficients.

        A ``tol`` can only tighten the default. statsmodels' ``scale="X2"`` means the quasi-family.
        """
        method = (method or "newton").lower()
        choose("method", method, _METHODS)
        choose("scale", scale and str(scale).upper(), [None, "X2"])
        glm, firth = self, method == "firth"
        if scale and not self.family.has_scale:
            glm = replace(glm, family=family_of(f"quasi{self.family.name}")[0], name="GLM")
        if firth and (glm.family.has_scale or glm.family.alpha is not None):
            raise Error('method="firth" is for binomial and Poisson models.')
        if maxiter is None:
            maxiter = 1000 if firth else 200
        with own_threads(design.entries):
            likelihood = Likelihood(design.shifted(), glm.family, glm.link, firth)
            return glm._estimate(Search(likelihood, maxiter, tol))

    def _estimate(self, search: Search) -> Estimate:
        likelihood, point = search.run()
        if self.estimates_alpha:
            likelihood, point = estimate_alpha(likelihood, point, search.maximise)
        if advice := search.boundary_advice(likelihood, point):
            raise ConvergenceError(f"The fit has no interior optimum. {advice}")
        family, firth, design = likelihood.family, likelihood.firth, likelihood.design
        distribution = Distribution(family, self.link, observed=self.name == "Probit")
        coef, final = point.coef + point.step, _at_optimum(likelihood, point, distribution)

        design = design.restricted(None)
        predictor = LinearPredictor(
            design.basis, null=search.factors.null, separation=search.separation
        )
        working = Working.of([predictor], coef, final.root @ final.root.T, root=final.root)
        df_resid = design.nobs - len(search.factors.design.basis.kept)
        if family.has_scale:
            working = replace(working, scale=_dispersion(distribution, working, design, df_resid))
        values = {
            "deviance": max(final.deviance, 0.0),
            "iterations": search.iterations,
            "converged": True,
            "method": "Firth" if firth else "MLE",
            "k_params": working.rank + int(self.estimates_alpha),
            "alpha": family.alpha,
            "family_name": family.title if self.name == "GLM" else None,
        }
        if firth:
            values["deviance"] = design.reduce(
                lambda block: float(distribution.at(working, block).deviance.sum())
            )
        return Estimate.of(
            working,
            df_resid,
            link=self.link,
            use_t=family.has_scale,
            name=self.name,
            statistics=statistics.of(distribution) | values,
            notes=self._notes(family, firth),
            warnings=self._warnings(family, working, df_resid),
            capabilities=self._capabilities(distribution, firth, design.schema),
        )

    def _notes(self, family: Family, firth: bool) -> list[str]:
        if firth:
            return [
                "Estimated with Firth's penalty. The likelihood and deviance shown are unpenalised."
            ]
        if family.alpha is None:
            return []
        how = "estimated, and held fixed for the errors" if self.estimates_alpha else "given"
        return [f"The variance is mu + alpha * mu^2, with alpha = {family.alpha:.6g} ({how})."]

    def _warnings(self, family: Family, working: Working, df_resid: float) -> list[str]:
        warnings, predictor = [], working.main
        if not working.scale > 0:
            warnings.append(perfect_fit(df_resid, is_constant=False))
        if self.estimates_alpha and not family.alpha:
            warnings.append("The counts are not overdispersed, so this is the Poisson fit.")
        if separation := predictor.separation:
            diverging = np.flatnonzero(separation.coefficient_signs(predictor.null) != 0)
            names = listing([predictor.names[i] for i in diverging], quote=False)
            warnings.append(
                f"Separation: {count(separation.rows, 'row')} can be predicted perfectly, so "
                f"there is no finite estimate for {names} (NaN if even the sign is open). "
                'The other estimates are their limits. fit(method="firth") gives finite ones.'
            )
        return warnings

    def _capabilities(
        self, distribution: Distribution, firth: bool, schema: Schema
    ) -> list[Capability]:
        family, is_discrete = distribution.family, self.name != "GLM"
        conventions = Conventions(event=_event(family, schema))
        if is_discrete:
            headings = ("predicted", "se", "ci_lower", "ci_upper")
            conventions = replace(conventions, fittedvalues="linear", prediction_columns=headings)
        given_alpha = None if self.estimates_alpha else family.alpha
        differences = [given_alpha] * (given_alpha is not None) + ["firth"] * firth
        capabilities: list[Capability] = [
            conventions,
            MAXIMUM_LIKELIHOOD if is_discrete else _LAYOUT,
            Comparable((family.name, self.link.name, *differences)),
            residuals_of(distribution),
            GLMProfile(distribution, firth),
            GLMDiagnostics(family),
            GLMTwin(family, distribution.observed, firth, self.estimates_alpha, is_discrete),
            GLMScores(distribution),
        ]
        if firth:
            return [Lacks(Scores, _NO_SANDWICH), *capabilities]
        # As in R, a negative binomial's dispersion stays at the full model's when terms are tested.
        fixed = replace(self, family=family, estimates_alpha=False)
        return [*capabilities, GLMDeviance(distribution, fixed, self.estimates_alpha)]


def _at_optimum(likelihood: Likelihood, point: Point, distribution: Distribution) -> Point:
    """Return the deviance and information that the errors rest on."""
    family = likelihood.family
    # With a natural link, the last point of the search already has them.
    if likelihood.firth or (family.is_natural(likelihood.link) and not family.has_scale):
        return point
    final = likelihood.point(point.coef + point.step, distribution.observed)
    if final is None:
        raise ConvergenceError("The information is singular at the optimum. Simplify the model.")
    return final


def _dispersion(
    distribution: Distribution, working: Working, design: Design, df_resid: float
) -> float:
    def sums(block: Block) -> tuple[float, float]:
        at = distribution.at(working, block)
        size = at.over_variance(times(at.weights, at.mean**2))
        return float((at.pearson**2).sum()), float(size.sum())

    if df_resid <= 0:
        return np.nan
    chi2, size = design.reduce(sums)
    return float(chi2 / df_resid) if chi2 > _PERFECT * size else 0.0


def _event(family: Family, schema: Schema) -> str | None:
    """Return which outcome counts as 1, in a binomial model."""
    if schema.event or not family.is_binomial:
        return schema.event
    if schema.inputs.trials:
        return f"the first count in {schema.response}"
    return f"{schema.response} = 1"
