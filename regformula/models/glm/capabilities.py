"""What a GLM can do: scores, residuals, tests, profiles, diagnostics and statistics.

The log-likelihood is that of a perfect fit less D / 2φ, where D is the deviance. The null model has
a constant and the offset alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from regformula.core.capabilities import Deviance, Leverage, Profile, Residuals, Scores
from regformula.core.fit import Covariance, Estimator, Fit
from regformula.core.quantities import ratio
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.inference.diagnostics.assumptions import (
    Diagnostics,
    Test,
    binary_tests,
    is_binary,
    linear_tests,
    pearson_test,
)
from regformula.inference.diagnostics.overdispersion import dispersion_sums, overdispersion_warnings
from regformula.numerics.glm.deviance import GlmLikelihood, firth_factors
from regformula.numerics.glm.families import Family, FamilyRows
from regformula.numerics.links import Link
from regformula.numerics.newton import Objective, minimise

# At this η the mean has reached its limit, and unlike infinity it makes no NaN.
_FAR = 1e150


@dataclass(frozen=True)
class Distribution:
    """A family and a link. ``observed`` bases errors on the observed information."""

    family: Family
    link: Link
    observed: bool = False

    def at(self, working: Working, block: Block) -> FamilyRows:
        """Return the family at the estimate, in a block of the fitted rows."""
        eta = working.main.values(block, working.coef)
        if working.is_separated:
            eta = np.nan_to_num(eta, posinf=_FAR, neginf=-_FAR)
        with np.errstate(over="ignore"):
            return FamilyRows(self.family, self.link, block.response, eta, block.rows.weights)


@dataclass(frozen=True)
class GLMScores(Scores, Leverage):
    """The terms of Σ w_i (y_i - μ_i) μ_i' x_i / V(μ_i) = 0. Firth's penalty is not among them."""

    distribution: Distribution

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return w (y - μ) μ' / V."""
        return self.distribution.at(fit.working, block).score

    def information(self, fit: Fit, block: Block) -> Array | None:
        """Return w μ'² / V, or the observed information."""
        at = self.distribution.at(fit.working, block)
        information: Array | None = at.information(self.distribution.observed)
        return information


def with_firths_events(distribution: Distribution, fit: Fit) -> Covariance:
    """Add to a robust covariance the variance of the events that Firth's penalty stands for.

    Under separation the residuals are near 0, so a sandwich or a bootstrap sees no variance where
    the estimate is least certain. There the penalty acts as h / 2 further events in each row, whose
    score is λ' / λ each. Their squares join the meat, which gives a level with no events about the
    model's own variance. With many events the addition is a share of order 1 / n.
    """
    covariance, working = fit.covariance, fit.working
    if covariance.is_own:
        return covariance

    def squares(block: Block) -> Array:
        at = distribution.at(working, block)
        leverage, log_slope = firth_factors(block, at, working.triangle)
        return fit.stack(block).cross({(0, 0): 2 * leverage * log_slope**2})

    added = working.bread @ fit.design.reduce(squares, wide=True) @ working.bread
    return covariance.plus(added)


def residuals_of(distribution: Distribution) -> Residuals:
    """Return the response, Pearson and deviance residuals; of one repeat of each row."""
    kinds = ("response", "whitened", "pearson", "deviance")
    return Residuals({kind: partial(_residuals, distribution, kind) for kind in kinds})


def _residuals(distribution: Distribution, kind: str, fit: Fit) -> Array:
    def in_block(block: Block) -> Array:
        at = distribution.at(fit.working, block)
        if kind == "response":
            return np.asarray(at.residual)
        repeats = 1 if block.rows.frequencies is None else block.rows.frequencies
        if kind == "deviance":
            return np.asarray(np.sign(at.residual) * np.sqrt(np.maximum(at.deviance, 0) / repeats))
        return np.asarray(at.pearson / np.sqrt(repeats))

    return fit.design.collect(in_block)


@dataclass(frozen=True)
class GLMDeviance(Deviance):
    """The deviance. ``smaller`` fits the models that leave out a term."""

    distribution: Distribution
    smaller: Estimator
    estimates_alpha: bool

    def on_columns(self, fit: Fit, design: Design) -> tuple[float, float]:
        """Return the deviance and the residual degrees of freedom with fewer columns."""
        if design.layout.names or fit.absorbs:
            smaller = Fit.of(self.smaller, design)
            return self.of(smaller), smaller.df_resid
        family, link = self.distribution.family, self.distribution.link
        with np.errstate(all="ignore"):
            at = FamilyRows(family, link, design.response, design.offset, design.weights)
            return float(at.deviance.sum()), design.nobs

    def gain(self, smaller: Fit, larger: Fit) -> float:
        """Return the fall in deviance; or, as each α has its own deviance, twice the rise in ℓ."""
        if self.estimates_alpha:
            return float(2 * (larger.statistic("llf") - smaller.statistic("llf")))
        return super().gain(smaller, larger)


@dataclass(frozen=True)
class GLMProfile(Profile):
    """The deviance of the rows that are not separated, with Firth's penalty if the fit had it."""

    distribution: Distribution
    firth: bool

    def objective(self, fit: Fit) -> Objective:
        """Return the deviance as a function of the working coefficients."""
        design = fit.working.without_separated_rows(fit.design)
        return GlmLikelihood(design, self.distribution.family, self.distribution.link, self.firth)


@dataclass(frozen=True)
class GLMDiagnostics(Diagnostics):
    """The checks that suit a family."""

    family: Family

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return the linear model's checks, or those of a binary response and of dispersion."""
        family = self.family
        if family.name == "gaussian" and fit.link.name == "identity":
            return linear_tests(fit, lags)
        tests = binary_tests(fit) if family.is_binomial else {}
        # The dispersion of single trials is fixed by their mean.
        if family.is_binomial and is_binary(fit):
            return tests
        chi2, df = fit.statistic("pearson_chi2"), fit.df_resid
        test = pearson_test(chi2, df)
        if family.is_open or family.name in ("gaussian", "tweedie"):
            return {"Dispersion": Test(test.statistic, df, np.nan, "Pearson chi2 / df")}
        return tests | {"Overdispersion": test}


def dispersion_tally(block: Block, at: FamilyRows) -> Array:
    """Return a block's part of the sums that `overdispersion_cautions` judges."""
    # A rate times its exposure is a count, and so is a share times its trials.
    repeats = block.rows.frequencies
    base = at.weights if repeats is None else at.weights / repeats
    return dispersion_sums(times(base, at.residual), times(base, at.variance), repeats)


def overdispersion_cautions(family: Family, sums: Array, fit: Fit) -> list[str]:
    """Warn of model-based errors on counts that vary more than a Poisson's or a binomial's."""
    if not fit.covariance.is_own:
        return []
    tool = 'family="quasibinomial" in rf.glm' if family.is_binomial else "rf.negativebinomial"
    if fit.absorbs:
        remedy = 'Use fit(cluster=...) or fit(cov_type="HC1").'
    else:
        remedy = f'Use {tool}, or fit(cov_type="HC0").'
    return overdispersion_warnings(sums, fit.df_resid / fit.design.nobs, remedy)


def statistics_of(distribution: Distribution) -> dict[str, Any]:
    """Return the statistics of a family and link, each as a function of the fit."""
    functions: dict[str, Callable[[Distribution, Fit], float | None]] = {
        "pearson_chi2": _pearson_chi2,
        "null_deviance": _null_deviance,
        "llf": _llf,
        "llnull": _llnull,
    }
    bound = {name: partial(function, distribution) for name, function in functions.items()}
    return {**bound, "llr": _llr, "scale": _scale, "estimates_risks": _estimates_risks}


def _estimates_risks(fit: Fit) -> bool:
    """Return whether the mean is a probability, as in Poisson's regression of 0s and 1s."""
    if fit.schema.inputs.offsets:
        return False
    return not fit.design.reduce(lambda block: np.count_nonzero(block.response**2 - block.response))


def _scale(fit: Fit) -> float:
    return fit.scale


def _llr(fit: Fit) -> float:
    return ratio(fit.statistic("null_deviance") - fit.statistic("deviance"), fit.scale)


def _pearson_chi2(distribution: Distribution, fit: Fit) -> float:
    working = fit.working
    return float(fit.design.reduce(lambda b: (distribution.at(working, b).pearson ** 2).sum()))


def _null_deviance(distribution: Distribution, fit: Fit) -> float:
    family, link, design = distribution.family, distribution.link, fit.design
    weight, total = design.reduce(lambda b: (b.total_weight, b.total(b.response)))
    with np.errstate(all="ignore"):
        level = link.forward(total / weight)

    def at_the_mean(block: Block) -> float:
        eta = np.full(block.size, level)
        with np.errstate(all="ignore"):
            at = FamilyRows(family, link, block.response, eta, block.rows.weights)
            return float(at.deviance.sum())

    if not design.schema.inputs.offsets:
        return float(design.reduce(at_the_mean))
    # With an offset, the constant has to be searched for.
    offset = design.reduce(lambda block: block.total(block.rows.offset)) / weight
    likelihood = GlmLikelihood(design.constant(), family, link)
    start = likelihood(np.array([level - offset])) or likelihood(np.array([level]))
    best = start and minimise(likelihood, start, fit.scale)
    return best.deviance if best else np.nan


def _llf(distribution: Distribution, fit: Fit) -> float | None:
    deviance, scale = fit.statistic("deviance"), fit.scale
    # As in statsmodels, a normal model's likelihood is at its own best scale.
    if (distribution.family.name, distribution.link.name) == ("gaussian", "identity") and scale > 0:
        scale = deviance / fit.design.nobs
    return _log_likelihood(distribution, fit, deviance, scale)


def _llnull(distribution: Distribution, fit: Fit) -> float | None:
    if distribution.family.saturated is None:
        return None
    return _log_likelihood(distribution, fit, fit.statistic("null_deviance"), fit.scale)


def _log_likelihood(
    distribution: Distribution, fit: Fit, deviance: float, scale: float
) -> float | None:
    """Return the log-likelihood at a deviance and dispersion. A quasi-family has none."""
    saturated = distribution.family.saturated
    if saturated is None:
        return None
    if not scale > 0:
        return np.nan

    def perfect(block: Block) -> float:
        rows = block.rows
        each = saturated(block.response, rows.unit_weights, rows.trials, scale)
        terms = times(rows.frequencies, each)
        return float(terms.sum() if np.ndim(terms) else terms * block.size)

    return float(fit.design.reduce(perfect) - deviance / (2 * scale))
