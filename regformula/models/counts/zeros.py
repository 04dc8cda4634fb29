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

from dataclasses import dataclass
from typing import Unpack

import numpy as np
from scipy import special

from regformula.compat import twins
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.core.maximum import check_method, maximize
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.settings import Conventions
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.counts import shared
from regformula.models.counts.shared import LEAST_LOG_MEAN, ZERO, CountRows, Counts
from regformula.numerics.likelihood import Derivatives, Equation, Start
from regformula.numerics.links import LINKS
from regformula.records import record

_LOGIT = LINKS["logit"]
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
    return make_model(formula, data, ZeroInflated(shared.has_alpha(family)), options)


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
    return make_model(formula, data, Hurdle(shared.has_alpha(family)), options)


@dataclass(frozen=True)
class ZeroInflated:
    """The estimator of `zeroinfl`."""

    has_alpha: bool

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Read the zero model from after the bar."""
        return shared.with_zero_model(formula)

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate β, γ and α."""
        check_method(method, tol)
        response, rows = Counts.of(design, must_be_whole=True), ZeroInflatedRows(self.has_alpha)
        equations = [Equation(), Equation("inflate", part=ZERO), *rows.alpha_equations]
        restarts = _RESTARTS if design.nobs <= _SMALL_SAMPLE else 0
        maximum = maximize(rows, design, equations, self._starts(response), maxiter, restarts)
        warnings = []
        if not response.zeros:
            warnings.append(f"{design.schema.response} is never 0, so there is nothing to inflate.")
        return shared.count_estimate(
            maximum,
            rows,
            response,
            "ZeroInflatedNegativeBinomial" if self.has_alpha else "ZeroInflatedPoisson",
            notes=["The coefficients inflate_... are log odds of a zero for certain."],
            warnings=warnings,
            capabilities=[
                *shared.dispersion_checks(rows, "rf.zeroinfl"),
                twins.if_comparable(twins.zero_inflated, design, maximum.working),
            ],
            conventions=Conventions(
                likelihood_of="probabilities", left_sides=("log(mu)", "logit(P(zero for certain))")
            ),
            predictors={"mean-main": ThroughLink(LINKS["log"]), "prob-main": ProbabilityOfCount()},
        )

    def _starts(self, response: Counts) -> list[Start]:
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
        loglik[zeros] = shared.log_sum(f.loglik[zeros], zeta[zeros])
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
        return Derivatives(loglik - shared.log_sum(0.0, zeta), score, hessian)

    def is_never_positive(self, eta: Array) -> Array:
        """Return where π is 1."""
        return np.asarray(eta[1] == np.inf)

    def log_mean(self, eta: Array) -> Array:
        """Return the logarithm of (1 - π) μ."""
        return np.asarray(eta[0] - shared.log_sum(0.0, eta[1]))

    def log_positive(self, eta: Array) -> Array:
        """Return the logarithm of (1 - π) (1 - f(0))."""
        return np.asarray(self.log_untruncated(eta) - shared.log_sum(0.0, eta[1]))


@record("zeroinfl.count")
@dataclass(frozen=True)
class ProbabilityOfCount(Predictor):
    """1 - π, which statsmodels calls "prob-main"."""

    link = _LOGIT

    def index(self, eta: Array) -> Array:
        """Return logit(1 - π), which is -ζ."""
        return -eta[1:2]


@dataclass(frozen=True)
class Hurdle:
    """The estimator of `hurdle`."""

    has_alpha: bool

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Read the zero model from after the bar."""
        return shared.with_zero_model(formula)

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate β, γ and α."""
        check_method(method, tol)
        response, rows = Counts.of(design, must_be_whole=True), HurdleRows(self.has_alpha)
        equations = [Equation(where=_is_positive), Equation("zero", ZERO), *rows.alpha_equations]
        maximum = maximize(rows, design, equations, self._starts(response), maxiter)
        warnings = []
        if not response.zeros:
            warnings.append(f"{design.schema.response} is never 0, so there is no hurdle.")
        return shared.count_estimate(
            maximum,
            rows,
            response,
            "HurdleNegativeBinomial" if self.has_alpha else "HurdlePoisson",
            notes=["The coefficients zero_... are log odds of a count above zero."],
            warnings=warnings,
            capabilities=shared.dispersion_checks(rows, "rf.hurdle"),
            conventions=Conventions(
                likelihood_of="probabilities",
                left_sides=("log(mu)", f"logit(P({design.schema.response} > 0))"),
            ),
            predictors={
                "mean-main": ThroughLink(LINKS["log"]),
                "prob-main": ThroughLink(LINKS["logit"], position=1),
            },
        )

    def _starts(self, response: Counts) -> list[Start]:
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
        loglik = -shared.log_sum(0.0, np.where(is_positive, -zeta, zeta))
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
        return -shared.log_sum(0.0, -eta[1])
