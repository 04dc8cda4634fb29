"""Measures of fit, computed on first use, under statsmodels' names and definitions."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.estimators.solution import Solution
from regformula.numerics.families import FamilyRows
from regformula.numerics.newton import Likelihood, minimise


def ratio(numerator: float, denominator: float) -> float:
    """Divide, with NaN where the ratio is undefined."""
    return float(numerator / denominator) if denominator > 0 else np.nan


class Statistics:
    """What every fit has."""

    def __init__(self, solution: Solution) -> None:
        self._solution, self._design = solution, solution.design
        self.nobs = float(solution.design.nobs)
        self.df_resid = float(solution.df_resid)

    @cached
    def constant(self) -> Array | None:
        """The combination of working columns that is 1 in every row, if there is one."""
        design = self._design
        if self._solution.absorbed or not len(design.basis.kept):
            return None
        if design.layout.has_intercept:
            return np.eye(1, len(design.basis.kept)).ravel()
        sums = design.reduce(
            lambda block: block.tdot(times(block.rows.weights, np.ones(block.size)))
        )
        gram = design.gram()
        sizes = np.sqrt(gram.diagonal()) + (gram.diagonal() == 0)
        weights = (
            np.linalg.lstsq(gram / sizes / sizes[:, None], sums / sizes, rcond=1e-13)[0] / sizes
        )
        worst = max(design.reduce(lambda block: [np.abs(block.dot(weights) - 1).max()]))
        return weights if worst < 1e-10 else None

    @property
    def k_constant(self) -> int:
        """1 if the model spans a constant, with or without an intercept column."""
        return int(self._solution.absorbed is not None or self.constant is not None)

    @property
    def df_model(self) -> float:
        """The rank, less the constant."""
        return float(self._solution.rank - self.k_constant)


class _LikelihoodStatistics(Statistics):
    """What a fit with a family has."""

    @property
    def scale(self) -> float:
        return float(self._solution.scale)

    @property
    def deviance(self) -> float:
        return float(self._solution.deviance)

    def _likelihood(self, deviance: float, scale: float) -> float:
        """Return the log-likelihood of a fit with the given deviance and dispersion."""
        family = self._solution.family
        assert family is not None
        if (saturated := family.saturated) is None:
            raise AttributeError("a quasi-family has no likelihood")
        if not scale > 0:
            return np.nan

        def total(block: Block) -> float:
            rows, frequencies = block.rows, block.rows.frequencies
            weights: Any = 1.0 if rows.weights is None else rows.weights
            weights = weights if frequencies is None else weights / frequencies
            terms = times(frequencies, saturated(block.response, weights, rows.trials, scale))
            return float(terms.sum() if np.ndim(terms) else terms * block.size)

        return float(self._design.reduce(total) - deviance / (2 * scale))

    @cached
    def llf(self) -> float:
        solution = self._solution
        assert solution.family is not None
        is_normal = solution.family.name == "gaussian" and solution.link.name == "identity"
        scale = self.deviance / self.nobs if is_normal else self.scale
        return self._likelihood(self.deviance, 0 if solution.is_perfect else scale)

    @property
    def _parameters(self) -> int:
        return self._solution.rank + getattr(self._solution.estimator, "estimates_alpha", 0)

    @property
    def aic(self) -> float:
        return -2 * self.llf + 2 * self._parameters

    @property
    def bic(self) -> float:
        return float(-2 * self.llf + np.log(self.nobs) * self._parameters)


class LinearStatistics(_LikelihoodStatistics):
    """Sums of squares, and what follows from them."""

    @property
    def ssr(self) -> float:
        return self.deviance

    @cached
    def _explained(self) -> float:
        """The sum of squares of the columns beyond the constant, taken without a subtraction."""
        solution, constant = self._solution, self.constant
        if not len(solution.coef):
            return 0.0
        vectors = np.column_stack(
            [solution.coef] if constant is None else [solution.coef, constant]
        )
        effects, *level = solve_triangular(solution.root, vectors, check_finite=False).T
        if self._design.layout.has_intercept and level:
            effects = effects[1:]
        elif level:
            rest = effects - level[0] * (level[0] @ effects) / (level[0] @ level[0])
            effects = rest * (rest @ rest > 1e-29 * (effects @ effects))
        return float(effects @ effects)

    @cached
    def ess(self) -> float:
        if not self._solution.absorbed:
            return self._explained
        rows = self._solution.absorbed.rows
        y = rows.response if rows.offset is None else rows.response - rows.offset
        deviations = y - np.average(y, weights=rows.weights)
        return float(times(rows.weights, deviations) @ deviations - self.ssr)

    @property
    def uncentered_ess(self) -> float:
        return float(np.sum(self._design.gram() @ self._solution.coef * self._solution.coef))

    @property
    def centered_tss(self) -> float:
        if self.k_constant:
            return self.ess + self.ssr
        return float(self.uncentered_tss - self._sums[1] ** 2 / self._sums[0])

    @property
    def uncentered_tss(self) -> float:
        return self._sums[2]

    @cached
    def _sums(self) -> tuple[float, float, float]:
        def sums(block: Block) -> tuple[float, ...]:
            y = block.response - (0 if block.rows.offset is None else block.rows.offset)
            return tuple(block.total(y**k) for k in range(3))

        weight, total, squares = self._design.reduce(sums)
        return weight, total, squares

    @property
    def rsquared(self) -> float:
        return ratio(self.ess, self.ess + self.ssr)

    @property
    def rsquared_adj(self) -> float:
        left = ratio(self.ssr, self.ess + self.ssr)
        return 1 - left * ratio(self.nobs - self.k_constant, self.df_resid)

    @property
    def rsquared_within(self) -> float:
        if not self._solution.absorbed:
            raise AttributeError("no factors are absorbed")
        return ratio(self._explained, self._explained + self.ssr)

    @property
    def mse_resid(self) -> float:
        return self.scale

    @property
    def mse_model(self) -> float:
        return ratio(self.ess, self.df_model)

    @property
    def mse_total(self) -> float:
        return ratio(self.ess + self.ssr, self.df_model + self.df_resid)

    @cached
    def condition_number(self) -> float:
        # Both singular values are taken as the largest of a matrix, where they are accurate.
        assert self._solution.root is not None
        root = self._solution.to_raw(self._solution.root)[self._design.basis.kept]
        if not len(root):
            return np.nan
        factor = solve_triangular(root, np.eye(len(root)), check_finite=False)
        largest = np.linalg.svd(np.array([root, factor]), compute_uv=False)[:, 0]
        return float(largest.prod())


class GLMStatistics(_LikelihoodStatistics):
    """Deviances and likelihoods, against the model with a constant and the offset alone."""

    @cached
    def pearson_chi2(self) -> float:
        at = self._solution.at
        return float(self._design.reduce(lambda block: (at(block).pearson ** 2).sum()))

    @cached
    def null_deviance(self) -> float:
        family, link = self._solution.family, self._solution.link
        assert family is not None
        weight, total = self._design.reduce(
            lambda b: (b.total(np.ones(b.size)), b.total(b.response))
        )
        with np.errstate(all="ignore"):
            level = link.forward(total / weight)

        def deviance(block: Block) -> float:
            eta = np.full(block.size, level)
            with np.errstate(all="ignore"):
                return float(
                    FamilyRows(family, link, block.response, eta, block.rows.weights).deviance.sum()
                )

        if not self._design.schema.inputs.offsets:
            return float(self._design.reduce(deviance))
        offset = self._design.reduce(lambda block: block.total(block.rows.offset)) / weight
        likelihood = Likelihood(self._design.constant(), family, link)
        start = likelihood(np.array([level - offset])) or likelihood(np.array([level]))
        best = start and minimise(likelihood, start, self.scale)
        return best.deviance if best else np.nan

    @cached
    def llnull(self) -> float:
        return self._likelihood(self.null_deviance, self.scale)

    @property
    def llr(self) -> float:
        return ratio(self.null_deviance - self.deviance, self.scale)

    @property
    def llr_pvalue(self) -> float:
        # Without a constant the null model is not nested in this one.
        if not self.df_model or not self.k_constant:
            return np.nan
        return float(special.chdtrc(self.df_model, max(self.llr, 0)))

    @property
    def prsquared(self) -> float:
        return 1 - self.llf / self.llnull if self.llnull else np.nan


def statistics_of(solution: Solution) -> Statistics:
    """Return the statistics that a kind of fit has."""
    if solution.style == "custom":
        return Statistics(solution)
    return LinearStatistics(solution) if solution.style == "linear" else GLMStatistics(solution)
