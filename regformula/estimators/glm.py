"""Generalised linear models by maximum likelihood, or with Firth's penalty."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.data.threads import own_threads
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import ConvergenceError, Error, choose, count, listing
from regformula.estimators.estimate import Estimate
from regformula.estimators.least_squares import BUILT_IN, perfect_fit
from regformula.estimators.solution import Solution
from regformula.numerics.families import Family, family_of
from regformula.numerics.links import Link
from regformula.numerics.newton import Likelihood, Point
from regformula.numerics.overdispersion import estimate_alpha
from regformula.numerics.search import Search

# statsmodels' optimisers all aim at the same maximum, so their names all mean ours.
_METHODS = ["newton", "irls", "bfgs", "lbfgs", "nm", "powell", "cg", "ncg", "firth"]


@dataclass(frozen=True)
class GLM:
    """A generalised linear model.

    Parameters
    ----------
    name : str
        "GLM", or the statsmodels class whose tables it follows: "Logit", "Probit" or "Poisson".
    estimates_alpha : bool
        Whether the negative binomial's dispersion is estimated.
    """

    family: Family
    link: Link
    name: str = "GLM"
    estimates_alpha: bool = False
    firth: bool = False

    supports = BUILT_IN

    @property
    def counts(self) -> bool:
        """Whether the response may be successes and failures."""
        return self.family.is_binomial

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
        choose("method", (method := (method or "newton").lower()), _METHODS)
        choose("scale", scale and str(scale).upper(), [None, "X2"])
        glm = replace(self, firth=True) if method == "firth" else self
        if scale and not self.family.has_scale:
            glm = replace(glm, family=family_of(f"quasi{self.family.name}")[0], name="GLM")
        if glm.firth and (glm.family.has_scale or glm.family.alpha is not None):
            raise Error('method="firth" is for binomial and Poisson models.')
        iterations = maxiter if maxiter is not None else 1000 if glm.firth else 200
        with own_threads(design.entries):
            return _solve(glm, design, iterations, tol).estimate()


def _solve(glm: GLM, design: Design, maxiter: int, tol: float) -> Solution:
    search = Search(Likelihood(design.shifted(), glm.family, glm.link, glm.firth), maxiter, tol)
    likelihood, point = search.run()
    if glm.estimates_alpha:
        likelihood, point = estimate_alpha(likelihood, point, search.maximise)
    if advice := search.boundary_advice(likelihood, point):
        raise ConvergenceError(f"The fit has no interior optimum. {advice}")
    family, coef, observed = likelihood.family, point.coef + point.step, glm.name == "Probit"
    final: Point | None = point
    if not glm.firth and (family.has_scale or not family.is_natural(glm.link)):
        final = likelihood.point(coef, observed)
    if final is None:
        raise ConvergenceError("The information is singular at the optimum. Simplify the model.")
    solution = Solution(
        likelihood.design.restricted(None),
        coef,
        bread=final.root @ final.root.T,
        params=coef,
        df_resid=design.nobs - len(search.factors.design.basis.kept),
        name=glm.name,
        style="glm" if glm.name == "GLM" else "discrete",
        use_t=family.has_scale,
        link=glm.link,
        family=family,
        root=final.root,
        deviance=max(final.deviance, 0.0),
        estimator=glm,
        null=search.factors.null,
        separation=search.separation,
        observed=observed,
        details={"iterations": search.iterations, "converged": True},
    )
    solution = replace(solution, params=solution.to_raw(coef))
    for step in (_with_scale, _with_firth, _with_alpha, _with_limits):
        solution = step(solution)
    return solution.with_aliases()


def _with_scale(solution: Solution) -> Solution:
    assert solution.family is not None
    if not solution.family.has_scale:
        return solution
    at = solution.at

    def sums(block: Block) -> tuple[float, float]:
        fitted = at(block)
        size = fitted.over_variance(times(fitted.weights, fitted.mean**2))
        return float((fitted.pearson**2).sum()), float(size.sum())

    chi2, size = solution.design.reduce(sums)
    df_resid = solution.df_resid
    if df_resid > 0 and chi2 > 1e-28 * size:
        return replace(solution, scale=chi2 / df_resid)
    flaws = (perfect_fit(df_resid, is_constant=False),)
    return replace(solution, scale=0.0 if df_resid > 0 else np.nan, is_perfect=True, flaws=flaws)


def _with_firth(solution: Solution) -> Solution:
    if not solution.estimator.firth:
        return solution
    at = solution.at
    note = "Estimated with Firth's penalty. The likelihood and deviance shown are unpenalised."
    deviance = solution.design.reduce(lambda block: float(at(block).deviance.sum()))
    return replace(solution, deviance=deviance, notes=(note,))


def _with_alpha(solution: Solution) -> Solution:
    assert solution.family is not None
    alpha = solution.family.alpha
    if alpha is None:
        return solution
    how = (
        "estimated, and held fixed for the errors"
        if solution.estimator.estimates_alpha
        else "given"
    )
    note = f"The variance is mu + alpha * mu^2, with alpha = {alpha:.6g} ({how})."
    solution = replace(solution, details={**solution.details, "alpha": alpha}, notes=(note,))
    if alpha or not solution.estimator.estimates_alpha:
        return solution
    return replace(
        solution, flaws=("The counts are not overdispersed, so this is the Poisson fit.",)
    )


def _with_limits(solution: Solution) -> Solution:
    if solution.separation is None:
        return solution
    signs: Any = solution.separation.coefficient_signs(solution.null)
    params = np.where(signs == 0, solution.params, np.where(signs == 0, 1, signs) * np.inf)
    names = [solution.design.layout.names[i] for i in np.flatnonzero(signs != 0)]
    flaw = (
        f"Separation: {count(solution.separation.rows, 'row')} can be predicted perfectly, so "
        f"there is no finite estimate for {listing(names, quote=False)} (NaN if even the sign is "
        'open). The other estimates are their limits. fit(method="firth") gives finite ones.'
    )
    return replace(solution, params=params, flaws=(*solution.flaws, flaw))
