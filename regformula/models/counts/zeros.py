"""Two models for counts with more zeros than the Poisson or negative binomial gives.

Zero inflation
--------------
A count is a zero for certain with probability π, and otherwise is drawn from f:

    P(0) = π + (1 - π) f(0),    P(y) = (1 - π) f(y)  for y > 0,

where logit π = ζ = Zγ, and f is Poisson or negative binomial with log μ = Xβ (Lambert 1992,
"Zero-inflated Poisson regression"; Zeileis, Kleiber and Jackman 2008, "Regression models for count
data in R"). The derivatives are those of any mixture. With r the probability that a row came
from f, given y, and ′ a derivative in one of f's own predictors,

    ∂ℓ/∂ζ = 1 - r - π,                   ℓ′ = r (log f)′,
    ∂²ℓ/∂ζ² = r(1 - r) - π(1 - π),       ∂ℓ′/∂ζ = -r(1 - r) (log f)′,
    ℓ″ = r (log f)″ + r(1 - r) (log f)′ (log f)′.

The hurdle
----------
A logit decides whether the count is positive, and a truncated f what it is:

    P(0) = 1 - p,    P(y) = p f(y) / (1 - f(0))  for y > 0,

where logit p = ζ = Zγ (Mullahy 1986, "Specification and testing of some modified count data
models"). With q = f(0) / (1 - f(0)), the truncation T = -log(1 - f(0)) has

    T′ = q (log f(0))′,    T″ = q (log f(0))″ + q (1 + q) (log f(0))′ (log f(0))′.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np
from scipy import special

from regformula.compat import twins
from regformula.core.capabilities import Capability, Cautions
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.maximum import check_method, maximize
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.settings import Conventions
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import choose
from regformula.formula.terms import Formula, in_order
from regformula.inference.diagnostics.assumptions import Diagnostics, Test, pearson_test
from regformula.inference.diagnostics.overdispersion import dispersion_sums, overdispersion_warnings
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.counts.distributions import (
    FAR,
    LEAST_LOG_MEAN,
    CountRows,
    CountSummary,
    count_estimate,
    dispersion,
)
from regformula.numerics.likelihood import Derivatives, Equation, Start
from regformula.numerics.links import LINKS
from regformula.records import record

_LOGIT = LINKS["logit"]
# The part of the design that has the zero model's columns.
_ZERO = "zero"
# The variance of a truncated count is rounding error below this.
_LEAST_VARIANCE = 1e-12
# In a sample this small, a few rows can make a local maximum of their own.
_SMALL_SAMPLE = 5000
# So this many more starts are tried there.
_RESTARTS = 6


@model_function
def zeroinfl(
    formula: str, data: object, family: str = "poisson", **options: Unpack[Options]
) -> Model:
    """Make a zero-inflated regression for counts.

    The terms after a bar, as in ``"y ~ x | z"``, model the log odds that a row is a zero for
    certain. Their coefficients are named ``inflate_z``. Without a bar both parts have the same
    right side. ``offset=`` and ``exposure=`` go to the counts alone.

    Parameters
    ----------
    formula, data
    family : {"poisson", "negative_binomial"}
        The distribution of the other rows.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> res = rf.zeroinfl("fish ~ 1", {"fish": [0, 0, 0, 0, 2, 3, 4, 7]}).fit()
    >>> res.params.round(2).to_dict()
    {'Intercept': 1.37, 'inflate_Intercept': -0.04}
    """
    return make_model(formula, data, ZeroInflated(_has_alpha(family)), options)


@model_function
def hurdle(
    formula: str, data: object, family: str = "poisson", **options: Unpack[Options]
) -> Model:
    """Make a hurdle regression for counts.

    The terms after a bar, as in ``"y ~ x | z"``, model the log odds that the count is above
    zero. Their coefficients are named ``zero_z``. Without a bar both parts have the same right
    side. ``offset=`` and ``exposure=`` go to the counts alone.

    Parameters
    ----------
    formula, data
    family : {"poisson", "negative_binomial"}
        The distribution of the positive counts, before it is truncated.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> res = rf.hurdle("fish ~ 1", {"fish": [0, 0, 2, 3, 3, 4, 5, 7]}).fit()
    >>> res.params.round(2).to_dict()
    {'Intercept': 1.37, 'zero_Intercept': 1.1}
    """
    return make_model(formula, data, Hurdle(_has_alpha(family)), options)


@dataclass(frozen=True)
class _WithZeroModel:
    """What the two estimators share. With α, f is the negative binomial."""

    has_alpha: bool

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Take the zero model from after the bar. As in pscl, it is otherwise the right side."""
        if formula.bars and not formula.bars[0].left:
            main, zero = replace(formula, bars=formula.bars[1:]), formula.bars[0]
        else:
            main, zero = formula, Formula(None, formula.terms, formula.offsets)
        zero = replace(zero, terms=in_order(zero.terms))
        return Needs(main, "counts", parts={_ZERO: zero}, predicts_with=[_ZERO])


@dataclass(frozen=True)
class ZeroInflated(_WithZeroModel):
    """The estimator of `zeroinfl`."""

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate β, γ and α."""
        check_method(method, tol)
        response, rows = (
            CountSummary.of(design, must_be_whole=True),
            ZeroInflatedRows(self.has_alpha),
        )
        equations = [Equation(), Equation("inflate", part=_ZERO), *rows.alpha_equations]
        restarts = _RESTARTS if design.nobs <= _SMALL_SAMPLE else 0
        maximum = maximize(rows, design, equations, self._starts(response), maxiter, restarts)
        warnings = []
        if not response.zeros:
            warnings.append(f"{design.schema.response} is never 0, so there is nothing to inflate.")
        return count_estimate(
            maximum,
            rows,
            response,
            "ZeroInflatedNegativeBinomial" if self.has_alpha else "ZeroInflatedPoisson",
            notes=["The coefficients inflate_... are log odds of a zero for certain."],
            warnings=warnings,
            capabilities=[
                *_dispersion_checks(rows, "rf.zeroinfl"),
                twins.if_comparable(twins.zero_inflated, design, maximum.working),
            ],
            conventions=Conventions(
                likelihood_of="probabilities", left_sides=("log(mu)", "logit(P(zero for certain))")
            ),
            predictors={"mean-main": ThroughLink(LINKS["log"]), "prob-main": ProbabilityOfCount()},
        )

    def _starts(self, response: CountSummary) -> list[Start]:
        """Return several, since either part can explain the zeros, at a maximum of its own."""
        zeros, positive = np.clip(response.zeros, 0.02, 0.98), response.positive
        starts: list[Start] = []
        for counted, zeta in [
            (positive, special.logit(zeros)),
            (response, special.logit(zeros / 10)),
            (positive, _zeros_are_certain),
        ]:
            alpha = {"alpha": counted.log_alpha} if self.has_alpha else {}
            starts.append({"": np.log(counted.mean), "inflate": zeta, **alpha})
        return starts


def _zeros_are_certain(y: Array) -> Array:
    """Return a ζ at which π is near 1 for the zeros, and near 0 for the other rows."""
    return np.where(y == 0, 4.0, -6.0)


@record("zeroinfl.rows")
class ZeroInflatedRows(CountRows):
    """The mixture. Its predictors are log μ, ζ and perhaps log α."""

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return log P(y) with its derivatives."""
        f, zeta, zeros = self.count_terms(y, eta), eta[1], np.flatnonzero(y == 0)
        pi, not_pi = _LOGIT.tails(zeta)
        loglik, r, not_r = f.loglik.copy(), np.ones(len(y)), np.zeros(len(y))
        # P(0) = (1 - π) (f(0) + exp ζ). The factor 1 - π is common to all rows, and comes last.
        loglik[zeros] = _log_sum(f.loglik[zeros], zeta[zeros])
        r[zeros], not_r[zeros] = _LOGIT.tails(f.loglik[zeros] - zeta[zeros])
        r_variance = r * not_r
        score = [r * f.score[0], not_r - pi]
        hessian = {
            (0, 0): r * f.hessian[0, 0] + r_variance * f.score[0] * f.score[0],
            (0, 1): -r_variance * f.score[0],
            (1, 1): r_variance - pi * not_pi,
        }
        if self.has_alpha:
            score.append(r * f.score[1])
            hessian[0, 2] = r * f.hessian[0, 1] + r_variance * f.score[0] * f.score[1]
            hessian[1, 2] = -r_variance * f.score[1]
            hessian[2, 2] = r * f.hessian[1, 1] + r_variance * f.score[1] * f.score[1]
        return Derivatives(loglik - _log_sum(0.0, zeta), score, hessian)

    def is_never_positive(self, eta: Array) -> Array:
        """Return where π is 1."""
        return np.asarray(eta[1] == np.inf)

    def log_mean(self, eta: Array) -> Array:
        """Return the logarithm of (1 - π) μ."""
        return np.asarray(eta[0] - _log_sum(0.0, eta[1]))

    def log_positive(self, eta: Array) -> Array:
        """Return the logarithm of (1 - π) (1 - f(0))."""
        return np.asarray(self.log_untruncated(eta) - _log_sum(0.0, eta[1]))


@record("zeroinfl.count")
@dataclass(frozen=True)
class ProbabilityOfCount(Predictor):
    """1 - π, which statsmodels calls "prob-main"."""

    link = _LOGIT

    def index(self, eta: Array) -> Array:
        """Return logit(1 - π), which is -ζ."""
        return -eta[1:2]


@dataclass(frozen=True)
class Hurdle(_WithZeroModel):
    """The estimator of `hurdle`."""

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate β, γ and α."""
        check_method(method, tol)
        response, rows = CountSummary.of(design, must_be_whole=True), HurdleRows(self.has_alpha)
        equations = [Equation(where=_is_positive), Equation("zero", _ZERO), *rows.alpha_equations]
        maximum = maximize(rows, design, equations, self._starts(response), maxiter)
        warnings = []
        if not response.zeros:
            warnings.append(f"{design.schema.response} is never 0, so there is no hurdle.")
        return count_estimate(
            maximum,
            rows,
            response,
            "HurdleNegativeBinomial" if self.has_alpha else "HurdlePoisson",
            notes=["The coefficients zero_... are log odds of a count above zero."],
            warnings=warnings,
            capabilities=_dispersion_checks(rows, "rf.hurdle"),
            conventions=Conventions(
                likelihood_of="probabilities",
                left_sides=("log(mu)", f"logit(P({design.schema.response} > 0))"),
            ),
            predictors={
                "mean-main": ThroughLink(LINKS["log"]),
                "prob-main": ThroughLink(LINKS["logit"], position=1),
            },
        )

    def _starts(self, response: CountSummary) -> list[Start]:
        """Without α the likelihood is concave. With it, try a large and a small one."""
        positive, zeros = response.positive, np.clip(response.zeros, 0.02, 0.98)
        start = {"": np.log(positive.mean), "zero": -special.logit(zeros)}
        if not self.has_alpha:
            return [start]
        return [start | {"alpha": positive.log_alpha + shift} for shift in (1.0, -2.0)]


def _is_positive(y: Array) -> Array:
    return y > 0


@record("hurdle.rows")
class HurdleRows(CountRows):
    """The two parts. Their predictors are log μ, ζ and perhaps log α."""

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return log P(y) with its derivatives."""
        is_positive, zeta = y > 0, eta[1]
        p, not_p = _LOGIT.tails(zeta)
        loglik = -_log_sum(0.0, np.where(is_positive, -zeta, zeta))
        score, hessian = np.zeros(eta.shape), {(1, 1): -p * not_p}
        score[1] = np.where(is_positive, not_p, -p)
        if is_positive.any():
            # The predictors of f are lines 0 and 2 of ``eta``.
            rows, own = np.flatnonzero(is_positive), [0, 2]
            truncated = self._truncated(y[rows], eta[:, rows])
            loglik[rows] += truncated.loglik
            for k, values in enumerate(truncated.score):
                score[own[k], rows] = values
            for (j, k), values in truncated.hessian.items():
                hessian[own[j], own[k]] = np.zeros(len(y))
                hessian[own[j], own[k]][rows] = values
        return Derivatives(loglik, score, hessian)

    def _truncated(self, y: Array, eta: Array) -> Derivatives:
        """Return log f(y) + T, with its derivatives in log μ and log α."""
        eta = np.vstack([np.maximum(eta[0], LEAST_LOG_MEAN), eta[1:]])
        f, zero = self.count_terms(y, eta), self.count_terms(np.zeros(len(y)), eta)
        q = 1 / np.expm1(-zero.loglik)
        score = [own + q * at_zero for own, at_zero in zip(f.score, zero.score, strict=True)]
        hessian = {
            (j, k): own + q * zero.hessian[j, k] + q * zero.score[j] * ((1 + q) * zero.score[k])
            for (j, k), own in f.hessian.items()
        }
        return Derivatives(f.loglik - np.log(-np.expm1(zero.loglik)), score, hessian)

    def margins(self, y: Array, eta: Array) -> Array:
        """Return the predictors, of which a zero depends only on ζ."""
        margins = np.where(y > 0, eta, 0.0)
        margins[1] = eta[1]
        return margins

    def is_never_positive(self, eta: Array) -> Array:
        """Return where p is 0."""
        return np.asarray(eta[1] == -np.inf)

    def log_mean(self, eta: Array) -> Array:
        """Return the logarithm of p μ / (1 - f(0))."""
        return np.asarray(self.log_positive(eta) + self.log_positive_mean(eta))

    def log_positive(self, eta: Array) -> Array:
        """Return log p."""
        return -_log_sum(0.0, -eta[1])


def _has_alpha(family: str) -> bool:
    """Return whether a family, as a user names it, is the negative binomial."""
    choose("family", family, ["poisson", "negative_binomial"])
    return family == "negative_binomial"


def _log_sum(first: Array | float, second: Array) -> Array:
    """Return log(exp(first) + exp(second)), several times faster than NumPy's logaddexp."""
    return np.asarray(np.maximum(first, second) + np.log1p(np.exp(-np.abs(first - second))))


def _dispersion_checks(rows: CountRows, function: str) -> list[Capability]:
    """Return the test and the warning of overdispersion, for the zero model ``function``."""
    return [_CountDiagnostics(rows), Cautions(partial(_overdispersion, rows, function))]


def _overdispersion(rows: CountRows, function: str, fit: Fit) -> list[str]:
    if rows.has_alpha or not fit.covariance.is_own:
        return []
    sums = fit.design.reduce(lambda block: dispersion_sums(*_positive_counts(rows, fit, block)))
    remedy = f'Use {function}(..., family="negative_binomial"), or fit(cov_type="HC0").'
    return overdispersion_warnings(sums, fit.df_resid / fit.design.nobs, remedy)


def _positive_counts(rows: CountRows, fit: Fit, block: Block) -> tuple[Array, Array, Array]:
    """Return the residuals, variances and repeats of the counts above zero, given that they are.

    These follow the truncated f whatever the zero model, so excess zeros cannot hide their spread.
    """
    is_positive, stack = block.response > 0, fit.stack(block)
    eta = np.clip(fit.working.where_stopped(stack)[:, is_positive], -FAR, FAR)
    alpha = dispersion(eta[-1]) if rows.has_alpha else 0.0
    mean = np.exp(rows.log_positive_mean(eta))
    variance = np.maximum(mean * (1 + (1 + alpha) * np.exp(eta[0]) - mean), _LEAST_VARIANCE)
    ones = np.ones(block.size)
    repeats = times(block.rows.frequencies, ones)[is_positive]
    precision = times(block.rows.weights, ones)[is_positive] / repeats
    return (block.response[is_positive] - mean) * np.sqrt(precision), variance, repeats


@dataclass(frozen=True)
class _CountDiagnostics(Diagnostics):
    """Pearson's test of the spread of the counts above zero."""

    rows: CountRows

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return the test."""

        def sums(block: Block) -> tuple[float, float]:
            residuals, variances, repeats = _positive_counts(self.rows, fit, block)
            return float(repeats @ (residuals**2 / variances)), float(repeats.sum())

        chi2, size = fit.design.reduce(sums)
        test = pearson_test(chi2, size - fit.working.main.rank - self.rows.has_alpha)
        question = "Is Pearson chi2 / df of the positive counts above 1?"
        return {"Overdispersion": test._replace(description=question)}
