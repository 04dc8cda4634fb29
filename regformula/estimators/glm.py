"""Generalised linear models by maximum likelihood, or with Firth's penalty."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import Held
from regformula.errors import ConvergenceError, DataError, Error, choose, count, listing
from regformula.estimators import separation
from regformula.estimators.estimate import Estimate
from regformula.estimators.factorization import Factorization, factorize
from regformula.estimators.families import Family
from regformula.estimators.least_squares import BUILT_IN, perfect_fit
from regformula.estimators.links import Link
from regformula.estimators.newton import Likelihood, Point, descend, has_converged
from regformula.estimators.overdispersion import estimate_alpha
from regformula.estimators.separation import Separation
from regformula.estimators.solution import Solution

# statsmodels' optimisers all aim at the same maximum, so their names all mean ours.
_METHODS = ["newton", "irls", "bfgs", "lbfgs", "nm", "powell", "cg", "ncg", "firth"]
# From this many rows for each column, a sample of the rows gives the starting values.
_WARM_START = 4000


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
    ) -> Estimate:
        """Estimate the coefficients. A ``tol`` can only tighten the default."""
        choose("method", (method := (method or "newton").lower()), _METHODS)
        estimator = replace(self, firth=True) if method == "firth" else self
        if estimator.firth and (self.family.has_scale or self.family.alpha is not None):
            raise Error('method="firth" is for binomial and Poisson models.')
        iterations = maxiter if maxiter is not None else 1000 if estimator.firth else 200
        with own_threads(design.cells):
            return _Fit(estimator, design, iterations, tol).solution().estimate()


class _Fit:
    """One run of the estimator."""

    def __init__(self, glm: GLM, design: Design, maxiter: int, tol: float) -> None:
        self.glm, self.maxiter, self.iterations = glm, maxiter, 0
        self.design = design.shifted()
        self.weight, self.mean = _check_response(self.design, glm.family)
        self.rows = design.table.tally.rows
        # Firth's iteration converges only linearly, so its last step says less about its error.
        self.tolerance = max(min(1e-19 * min(self.rows, 1e4), tol**2), 1e-22) / (
            1e3 if glm.firth else 1
        )
        self.separation: Separation | None = None

    def unit(self, point: Point) -> float:
        """Return the size of one row's share of the deviance."""
        if self.glm.family.has_scale:
            return max(point.deviance, 0) / self.rows
        return self.weight / self.rows

    def solution(self) -> Solution:
        glm = self.glm
        factors, start = self._warm_start() or (factorize(self.design), None)
        likelihood = Likelihood(factors.design, glm.family, glm.link, glm.firth)
        point = None if start is None else likelihood(start)
        likelihood, point = self._maximise(likelihood, point or self._start(likelihood, factors))
        if glm.estimates_alpha:
            likelihood, point = estimate_alpha(likelihood, point, self._maximise)
        return self._finish(likelihood, point, factors)

    def _warm_start(self) -> tuple[Factorization, Array] | None:
        """Fit a sample of the rows. If it has full rank, so have they all."""
        design, table = self.design, self.design.table
        wanted = max(self.rows // 25, 200 * len(design.names))
        if (
            not isinstance(table, Held)
            or self.glm.firth
            or self.rows < max(4 * wanted, _WARM_START)
        ):
            return None
        chosen = table.rows.select(np.arange(0, self.rows, self.rows // wanted | 1))
        factors = factorize(design.with_rows(chosen.part(0, chosen.size)))
        if factors.null or len(factors.design.basis.replaced):
            return None
        likelihood = Likelihood(factors.design, self.glm.family, self.glm.link)
        try:
            start = self._start(likelihood, factors)
        except Error:
            return None
        for _, point in zip(range(12), descend(likelihood, start, self.unit), strict=False):
            if point.decrement < 0.1 * self.unit(point):
                return replace(factors, design=design), point.coef + point.step
        return None

    def _start(self, likelihood: Likelihood, factors: Factorization) -> Point:
        """Start from the constant mean or, where that is not valid, from the responses."""
        family, link = self.glm.family, self.glm.link
        low, high = family.support
        centre = self.mean if low < self.mean < high else np.clip(self.mean, low + 0.1, high - 0.1)

        def target(pull: float, block: Block) -> Array:
            with np.errstate(all="ignore"):
                eta = link.forward(centre + pull * (block.response - centre) if pull else centre)
            eta = eta - (np.zeros(block.size) if block.rows.offset is None else block.rows.offset)
            return block.tdot(times(block.rows.weights, np.nan_to_num(eta, posinf=0, neginf=0)))

        for pull in (0.0, 0.5):
            coef = factors.root @ (factors.design.reduce(partial(target, pull)) @ factors.root)
            if point := likelihood(coef):
                return point
        raise ConvergenceError(
            f"No valid starting values were found for the {link.name} link. "
            "Add an intercept, or use another link."
        )

    def _maximise(self, likelihood: Likelihood, start: Point) -> tuple[Likelihood, Point]:
        """Iterate to the optimum or, if rows separate, to the optimum of the others."""
        may_separate = (
            not likelihood.firth and likelihood.link.limits[0] == likelihood.family.support[0]
        )
        may_separate &= not likelihood.family.is_open and self.separation is None
        previous, point = np.inf, start
        for steps, point in enumerate(descend(likelihood, start, self.unit)):
            unit, self.iterations = self.unit(point), self.iterations + 1
            weight, decrement = self.weight / self.rows, point.decrement
            # Near a finite optimum the decrement squares at each step; on the way to infinity it
            # only falls by a constant factor.
            if may_separate and decrement > 0.02 * previous:
                self._check_not_complete(likelihood, point)
                if decrement < weight * max(1e-6, 1e-9 * self.rows):
                    may_separate = False
                    if found := self._limit(likelihood, point, max(1e-3, 100 * decrement / weight)):
                        return found
            if has_converged(point, unit, self.tolerance):
                return likelihood, point
            if steps >= self.maxiter:
                raise ConvergenceError(
                    f"The fit did not converge in {count(self.maxiter, 'iteration')}. "
                    "Raise maxiter, or simplify the model."
                    + self._boundary_advice(likelihood, point)
                )
            previous = decrement
        if may_separate and (found := self._limit(likelihood, point, 0.1)):
            return found
        if point.decrement < 1e-14 * self.unit(point):
            return likelihood, point
        raise ConvergenceError(
            "The fit did not converge: no step improves the likelihood."
            + (
                self._boundary_advice(likelihood, point)
                or " Look for extreme rows, or use another link."
            )
        )

    def _check_not_complete(self, likelihood: Likelihood, point: Point) -> None:
        """Raise if the coefficients so far put every row on its own side, which is a proof."""
        design, link = likelihood.design, likelihood.link
        if point.deviance > 2 * self.weight / self.rows:
            return

        def misplaced(coef: Array, block: Block) -> int:
            return int((block.dot(coef) * separation.sides(link, block.response) <= 0).sum())

        if not design.reduce(partial(misplaced, point.coef)):
            raw = design.basis.to_raw(point.coef)
            raise separation.complete(design, raw * (np.ptp(design.response) > 0))

    def _limit(
        self, likelihood: Likelihood, point: Point, threshold: float
    ) -> tuple[Likelihood, Point] | None:
        found = separation.find(likelihood, point.coef, threshold)
        if found is None:
            return None
        self.separation, factors = found
        likelihood = replace(likelihood, design=factors.design)
        return self._maximise(likelihood, self._start(likelihood, factors))

    def _boundary_advice(self, likelihood: Likelihood, point: Point) -> str:
        (low, high), link = likelihood.family.support, likelihood.link
        if link.name not in ("identity", "sqrt", "log") or (link.name == "log" and high > 1):
            return ""
        fitted = likelihood.fitted(point.coef)
        edge = 1e-9 * abs(self.mean) if link.name != "log" else -np.inf

        def outside(block: Block) -> int:
            mean = fitted(block).mean
            return int(((mean <= low + edge) | (mean >= high - 1e-9)).sum())

        with np.errstate(all="ignore"):
            rows = likelihood.design.reduce(outside)
        if not rows:
            return ""
        return (
            f" With the {link.name} link, the likelihood peaks where the mean of "
            f"{count(rows, 'row')} leaves its range. Use another link."
        )

    def _finish(self, likelihood: Likelihood, point: Point, factors: Factorization) -> Solution:
        glm, family = self.glm, likelihood.family
        if advice := self._boundary_advice(likelihood, point):
            raise ConvergenceError(f"The fit has no interior optimum.{advice}")
        coef, observed = point.coef + point.step, glm.name == "Probit"
        final: Point | None = point
        if not glm.firth and (family.has_scale or not family.is_natural(glm.link)):
            final = likelihood.point(coef, observed)
        if final is None:
            raise ConvergenceError(
                "The information matrix is singular at the optimum. Simplify the model."
            )
        design = likelihood.design.restricted(None)
        rank = len(factors.design.basis.kept)
        solution = Solution(
            design,
            coef,
            bread=final.root @ final.root.T,
            params=coef,
            df_resid=design.nobs - rank,
            name=glm.name,
            style="glm" if glm.name == "GLM" else "discrete",
            use_t=family.has_scale,
            link=glm.link,
            family=family,
            root=final.root,
            deviance=max(final.deviance, 0.0),
            estimator=glm,
            null=factors.null,
            separation=self.separation,
            observed=observed,
            details={"iterations": self.iterations, "converged": True},
        )
        solution = replace(solution, params=solution.to_raw(coef))
        for step in (_with_scale, _with_firth, _with_alpha, _with_limits):
            solution = step(solution)
        return solution.with_aliases()


def _check_response(design: Design, family: Family) -> tuple[float, float]:
    """Return the total weight and the mean response, or raise if the family cannot have it."""

    def sums(block: Block) -> tuple[float, float, list[float]]:
        y = block.response
        return block.total(np.ones(block.size)), block.total(y), [y.min(), y.max()]

    weight, total, ends = design.reduce(sums)
    (low, high), least, most = family.support, min(ends), max(ends)
    if least < low or most > high or (family.is_open and least == low):
        response = design.schema.response
        need = "above 0" if family.is_open else "0 or more"
        if family.is_binomial:
            need = f'from 0 to 1. Name the event, as in "{response} == {most:g} ~ ..."'
        raise DataError(
            f"The response {response} ranges from {least:g} to {most:g}, "
            f"but in a {family.name} model it must be {need}."
        )
    return weight, total / weight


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
