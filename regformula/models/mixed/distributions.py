"""What differs between linear and generalised mixed models once they are fitted."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.rows import Rows
from regformula.errors import ConvergenceError, Error
from regformula.inference.diagnostics.assumptions import (
    Diagnostics,
    Test,
    dispersion_sums,
    is_binary,
    overdispersion_warnings,
    pearson_test,
)
from regformula.models.mixed.degrees_of_freedom import covariance_slopes
from regformula.models.mixed.effects import Entry, MixedEffects, effects_in
from regformula.models.mixed.optimiser import Criterion, P, minimise
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.problems import GeneralisedProblem, LinearProblem
from regformula.models.mixed.statistics import mean_over_rows
from regformula.numerics.dense import variance_weights
from regformula.numerics.glm.families import Family, FamilyRows, negative_binomial
from regformula.records import record

# The variance of the error in the latent-variable form of a binary model.
_LATENT_VARIANCE = {
    "logit": np.pi**2 / 3,
    "probit": 1.0,
    "cloglog": np.pi**2 / 6,
    "loglog": np.pi**2 / 6,
}


def _weights(rows: Rows) -> Array:
    """Return the weight of one repeat of each row."""
    return np.asarray(times(rows.weights, np.ones(rows.size)) / times(rows.frequencies, 1.0))


def _at(criterion: Criterion[P], parameters: Parameters) -> P:
    point = criterion(parameters, None)
    if point is None:
        raise ConvergenceError("The likelihood cannot be computed at the estimates.")
    return point


@record("mixedlm.effects", left_out=("parameters",))
@dataclass(frozen=True, eq=False)
class NormalEffects(MixedEffects):
    """The random side of a linear mixed model."""

    def own_variances(self, fit: Fit) -> list[Entry]:
        """Return σ²."""
        return [Entry("Residual", "", fit.scale)]

    def row_variance(self, fit: Fit) -> float:
        """Return the mean of σ²/w."""
        return fit.scale * mean_over_rows(fit, lambda block: 1 / _weights(block.rows))

    def draw(self, fit: Fit, eta: Array, random: np.random.Generator) -> Array:
        """Add normal errors."""
        return random.normal(eta, np.sqrt(fit.scale / fit.design.weights))

    def intervals(self, fit: Fit, alpha: float) -> Array:
        """Return the ends by the profile of the ML deviance, as lme4 does even after REML."""
        problem = LinearProblem.of(fit.design, reml=False)
        criterion = problem.criterion
        best = minimise(criterion, _at(criterion, self.parameters))
        with_sigma = replace(best.parameters, free=np.array([np.log(best.scale) / 2]))
        return self.profiled(fit, problem.random, criterion, _at(criterion, with_sigma), alpha)


def satterthwaite_slopes(fit: Fit) -> Array:
    """Return the derivatives of the working coefficients' covariance, for `Satterthwaite`."""
    problem = LinearProblem.of(fit.design, fit.statistic("reml"))
    slopes = covariance_slopes(_at(problem.criterion, effects_in(fit).parameters))
    return np.asarray(problem.root @ slopes @ problem.root.T)


@record("mixedglm.effects", left_out=("parameters", "family", "effective_df"))
@dataclass(frozen=True, eq=False)
class GeneralisedEffects(MixedEffects):
    """The random side of a generalised linear mixed model.

    Attributes
    ----------
    family : Family
        With the estimate of α, if the model ``has_alpha``.
    effective_df : float
        How many degrees of freedom the groups' effects take from the residuals.
    """

    family: Family
    has_alpha: bool
    effective_df: float

    def own_variances(self, fit: Fit) -> list[Entry]:
        """Return none: the family gives the rows' variance."""
        return []

    def row_variance(self, fit: Fit) -> float | None:
        """Return the latent error's variance, or for counts that of a lognormal like them."""
        if self.family.is_binomial:
            return _LATENT_VARIANCE.get(fit.link.name)
        if fit.link.name != "log":
            return None
        mean = mean_over_rows(fit, lambda block: block.response)
        return float(np.log(1 + 1 / mean + (self.family.alpha or 0.0)))

    def draw(self, fit: Fit, eta: Array, random: np.random.Generator) -> Array:
        """Draw from the family. A binomial response's weights are its trials."""
        mean, weights = fit.link.inverse(eta), fit.design.weights
        if self.family.is_binomial:
            if (fit.schema.inputs.trials and fit.schema.inputs.weights) or (weights % 1).any():
                raise Error("Responses can be simulated only if the weights are the trials.")
            return np.asarray(random.binomial(weights.astype(int), mean.clip(0, 1)) / weights)
        if (weights != 1).any():
            raise Error("Weighted counts cannot be simulated. Use exposure= in place of weights.")
        if alpha := self.family.alpha:
            mean = mean * random.gamma(1 / alpha, alpha, len(mean))
        return np.asarray(random.poisson(np.maximum(mean, 0)), dtype=float)

    def intervals(self, fit: Fit, alpha: float) -> Array:
        """Return the ends by the profile of the deviance."""
        family = negative_binomial(0.0) if self.has_alpha else self.family
        points = fit.statistic("points")
        problem = GeneralisedProblem.of(fit.design, family, fit.link, self.has_alpha, points)
        with np.errstate(all="ignore"):
            best = _at(problem.criterion, self.parameters)
        return self.profiled(fit, problem.random, problem.criterion, best, alpha)


def residuals(kind: str, fit: Fit) -> Array:
    """Return residuals from the means that include the groups' effects, as lme4's are."""
    effects, rows = effects_in(fit), fit.design.held("A mixed model")
    eta = fit.design.collect(lambda block: fit.linear(block)[0] + effects.linear(fit, block))
    if not isinstance(effects, GeneralisedEffects):
        errors = np.asarray(rows.response - eta)
        if kind == "response":
            return errors
        return np.asarray(
            errors * np.sqrt(_weights(rows) / (fit.scale if kind == "pearson" else 1))
        )
    with np.errstate(all="ignore"):
        at = FamilyRows(effects.family, fit.link, rows.response, eta, _weights(rows))
        if kind == "deviance":
            return np.asarray(np.sign(at.residual) * np.sqrt(np.maximum(at.deviance, 0)))
        return np.asarray(at.residual if kind == "response" else at.pearson)


# Whether a mixed model's counts vary more within their groups than its family allows.
#
# The residuals are from the means that include the groups' effects. Those effects are shrunk, so
# they take fewer degrees of freedom than there are levels.

_REMEDY = 'Use rf.mixedglm with family="negative_binomial", or add a random intercept for each row.'


@dataclass(frozen=True)
class MixedDiagnostics(Diagnostics):
    """The one check that holds for rows in groups: that of the dispersion of counts."""

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return Pearson's test, or raise if the response is not a count."""
        effects = fit.find(GeneralisedEffects)
        if effects is None or (effects.family.is_binomial and is_binary(fit)):
            raise Error(
                "The usual diagnostic tests take the rows as independent, which a mixed model's "
                'are not. See plot("diagnostics") and plot("groups").'
            )
        squares = times(
            fit.design.held("A mixed model").frequencies, residuals("pearson", fit) ** 2
        )
        chi2 = float(np.nansum(squares))
        return {"Overdispersion": pearson_test(chi2, fit.df_resid - effects.effective_df)}


def overdispersion(fit: Fit) -> list[str]:
    """Return a warning if a Poisson model's counts are clearly overdispersed."""
    effects = fit.require(GeneralisedEffects, "random effects")
    if effects.family.name != "poisson":
        return []
    rows, errors = fit.design.held("A mixed model"), residuals("response", fit)
    weights = variance_weights(rows)
    # A rate times its weight, the exposure, is a count.
    means = times(weights, rows.response - errors)
    sums = dispersion_sums(times(weights, errors), means, rows.frequencies)
    share = (fit.df_resid - effects.effective_df) / fit.design.nobs
    return overdispersion_warnings(sums, share, _REMEDY)
