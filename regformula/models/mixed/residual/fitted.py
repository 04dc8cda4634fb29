"""What a fit knows of its residuals' covariance, and its scores for clustered covariances."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.core.capabilities import GroupEffects, NewObservations, Scores, dependent_groups
from regformula.core.fit import Fit
from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import DataError, Error
from regformula.models.mixed.optimiser import Criterion
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.problems import LinearProblem, point_at
from regformula.models.mixed.residual.criterion import ResidualPoint
from regformula.models.mixed.residual.problem import ResidualProblem
from regformula.models.mixed.residual.terms import COVARIATE, ResidualTerms
from regformula.models.mixed.residual.variances import VarianceFunction, covariate_in
from regformula.records import record

# The name under which V⁻¹(y − Xβ) is added to the rows' columns.
_SCORES = "scores="


@record("residual.covariance", left_out=("terms", "parameters"), gamma="float[parameters]")
@dataclass(frozen=True, eq=False)
class ResidualCovariance(NewObservations):
    """The residuals' covariance in a linear model, mixed or not.

    Attributes
    ----------
    gamma : ndarray
        The parameters of the variance ``function``.
    parameters : Parameters
        The criterion's parameters at its minimum, from which `minimum_of` rebuilds that point.
    """

    function: VarianceFunction
    gamma: Array
    terms: ResidualTerms
    parameters: Parameters

    @classmethod
    def independent(cls, parameters: Parameters) -> ResidualCovariance:
        """Return the covariance of independent residuals that have one variance."""
        return cls(VarianceFunction.of(None, np.empty(0)), np.empty(0), ResidualTerms(), parameters)

    def inputs(self, fit: Fit) -> list[str]:
        """Return the covariate's name, unless there is none or it is the fitted value."""
        inputs = fit.schema.inputs
        return [COVARIATE] if COVARIATE in {**inputs.groups, **inputs.numbers} else []

    def relative_variance(self, fit: Fit, block: Block, means: Array) -> Array:
        """Return d², each row's residual variance relative to σ²."""
        with np.errstate(all="ignore"):
            covariates = self.function.columns(covariate_in(block.rows, means))
            return np.asarray(np.exp(2 * self.gamma @ covariates))


def covariance_in(fit: Fit) -> ResidualCovariance:
    """Return the residuals' covariance in a linear model's fit."""
    return fit.require(ResidualCovariance, "covariance of its residuals")


def _fitted_values(fit: Fit, block: Block) -> Array:
    """Return Xβ + Zb."""
    effects = fit.find(GroupEffects)
    return np.asarray(fit.linear(block)[0] + (effects.linear(fit, block) if effects else 0))


def _problem_of(fit: Fit, reml: bool) -> ResidualProblem:
    """Rebuild the problem that a fit solved, for ML or REML."""
    fitted = fit.design.collect(lambda block: _fitted_values(fit, block))
    return ResidualProblem.of(fit.design, reml, covariance_in(fit).terms, fitted)


def criterion_of(fit: Fit, reml: bool) -> tuple[LinearProblem, Criterion[Any]]:
    """Return a fit's problem with independent residuals, and the criterion of the fit itself."""
    if covariance_in(fit).terms or not fit.design.parts:
        problem = _problem_of(fit, reml)
        return problem.plain, problem.criterion
    plain = LinearProblem.of(fit.design, reml)
    return plain, plain.criterion


def minimum_of(fit: Fit) -> tuple[ResidualProblem, ResidualPoint]:
    """Return a fit's problem, and the point that solves it."""
    problem = _problem_of(fit, fit.statistic("reml"))
    return problem, point_at(problem.criterion, covariance_in(fit).parameters)


def row_variances(fit: Fit, block: Block) -> Array:
    """Return the variance of one repeat of each fitted row's residual, over σ²."""
    relative = covariance_in(fit).relative_variance(fit, block, _fitted_values(fit, block))
    return np.asarray(relative / block.rows.unit_weights)


def _in_data_order(problem: ResidualProblem, values: Array) -> Array:
    result = np.empty(len(values))
    result[problem.criterion.correlation.order] = values
    return result


def residuals(kind: str, fit: Fit) -> Array:
    """Return the residuals e = y − Xβ − Zb, of some kind.

    "response" is e, "pearson" divides e by its standard deviation, and nlme's "normalized" also
    removes the correlation. Any other kind is "pearson" without the division by σ.
    """
    e = fit.design.collect(lambda block: block.response - _fitted_values(fit, block))
    if kind == "response":
        return e
    e = e / np.sqrt(fit.design.collect(lambda block: row_variances(fit, block)))
    if kind == "normalized":
        problem, point = fit.once(minimum_of)
        in_order = e[None, problem.criterion.correlation.order]
        e = _in_data_order(problem, point.matrix.whiten(in_order)[0])
    return np.asarray(e / np.sqrt(fit.scale) if kind in ("pearson", "normalized") else e)


def draw_residuals(fit: Fit, random: np.random.Generator) -> Array:
    """Return new residuals for the fitted rows."""
    draws = random.standard_normal(fit.design.table.tally.rows)
    if covariance_in(fit).terms.correlation:
        problem, point = fit.once(minimum_of)
        draws = _in_data_order(problem, point.matrix.colour(draws[None])[0])
    variances = fit.design.collect(lambda block: row_variances(fit, block))
    return np.asarray(draws * np.sqrt(fit.scale * variances))


@dataclass(frozen=True, eq=False)
class GroupScores(Scores):
    """The terms of X'V⁻¹(y − Xβ). Only their sums over whole groups are independent.

    ``raised_bread`` takes the place of (X'V⁻¹X)⁻¹ where estimating V adds much to Var(β).
    """

    raised_bread: Array | None = None

    def columns(self, fit: Fit) -> tuple[Design, tuple[Basis, ...]]:
        """Return the rows with their V⁻¹(y − Xβ), or raise if a covariance would split groups."""
        self._check(fit)
        rows = fit.design.held("Clustering")
        columns = {**rows.columns, _SCORES: fit.once(_solved_residuals)}
        return fit.design.with_rows(replace(rows, columns=columns)), tuple(fit.working.bases)

    def groups(self, fit: Fit) -> list[str]:
        """Return the groups of the correlation."""
        term = covariance_in(fit).terms.correlation
        return [term.text] if term and term.group else []

    def bread(self, fit: Fit) -> Array:
        """Return (X'V⁻¹X)⁻¹, whatever factor the fit's own covariance has."""
        problem, point = fit.once(minimum_of)
        return problem.working(point).bread if self.raised_bread is None else self.raised_bread

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return V⁻¹(y − Xβ)."""
        if _SCORES not in block.rows.columns:
            raise Error(f"This {fit.name} fit has scores only for its own rows, all at once.")
        return block.rows.columns[_SCORES]

    def _check(self, fit: Fit) -> None:
        """Raise unless the covariance is clustered, with each group inside one cluster."""
        name, rows = fit.covariance.name, fit.design.held("Clustering")
        if fit.covariance.is_own:
            return
        term = covariance_in(fit).terms.correlation
        if term and not term.group:
            raise Error(f"Under {term.text} all rows are one group, so there are no {name} errors.")
        for group in dependent_groups(fit):
            label, codes = fit.schema.inputs.groups[group].label, rows.groups[group]
            if name != "cluster":
                raise Error(
                    f"The rows of each {label} depend on each other, so there are no {name} errors."
                    f' For errors that do not rest on the model use fit(cluster="{label}").'
                )
            if not any(is_nested(codes, clusters) for clusters in rows.clusters):
                raise DataError(
                    f"The rows of each {label} depend on each other, so a cluster must hold all of "
                    f'them. Use cluster="{label}", or clusters that contain it.'
                )


def _solved_residuals(fit: Fit) -> Array:
    """Return V⁻¹(y − Xβ), in the order of the data."""
    problem, point = fit.once(minimum_of)
    marginal = fit.design.collect(lambda block: block.response - fit.linear(block)[0])
    weighted = times(problem.roots, marginal[None, problem.criterion.correlation.order])
    return _in_data_order(problem, times(problem.roots, point.solve(weighted)[0]))
