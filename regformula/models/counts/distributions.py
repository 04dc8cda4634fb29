"""The distributions of counts, with the checks and predictions that their models share.

In each model the positive counts have the probabilities of a Poisson or negative binomial
distribution f, with mean μ and dispersion α, times a factor c. The zeros get what is left. So

    E y = c μ,    E y² = c μ (1 + μ + αμ),    P(y > 0) = c (1 - f(0)).

The first linear predictor is log μ. A zero model has the second, and log α is the last.

With μ = exp(η), α = exp(λ), θ = 1/α and t = αμ, the log-probabilities are

    Poisson:              log f(y) = yη - μ - log y!
    negative binomial:    log f(y) = yη - (y + θ) log(1 + t) - log y! + G(y),

where G(y) = log Γ(y + θ) - log Γ(θ) - y log θ (Cameron and Trivedi 2013, "Regression Analysis of
Count Data", section 3.3). As α goes to 0 the terms of G grow without bound and cancel. So G is
computed from the remainder S of Stirling's formula, log Γ(x) = (x - ½) log x - x + S(x):

    G(y) = (y + θ - ½) log(1 + αy) - y + S(y + θ) - S(θ).
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from regformula import limits
from regformula.core.capabilities import Capability, Comparable, Residuals
from regformula.core.fit import Estimate, Fit
from regformula.core.losses import HeldOutDeviance
from regformula.core.maximum import Maximum
from regformula.core.predictor import Predictor
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Block, Stack
from regformula.design.design import Design
from regformula.errors import DataError
from regformula.numerics.glm.families import POISSON
from regformula.numerics.likelihood import Derivatives, Equation, RowLikelihood
from regformula.numerics.links import LINKS
from regformula.records import record
from regformula.report.layout import MAXIMUM_LIKELIHOOD

# The dispersion never starts below this, since its logarithm climbs back only slowly.
_LEAST_START = 0.1
# At this size a linear predictor acts as an infinite one, but makes no NaN.
FAR = 800.0
# With a log mean below this, a truncated count is 1 for certain, and f(0) could round to 1.
LEAST_LOG_MEAN = -400.0
# Stirling's series is S(x) = ½ log 2π + Σ c / x^k. From this x on, these terms give 16 digits.
_SERIES_FROM = 15.0
_POWERS = np.arange(1, 13, 2)
_TERMS = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360])
# The series of S, of x S′ and of x² S″.
_SERIES = np.array([_TERMS, -_POWERS * _TERMS, _POWERS * (_POWERS + 1) * _TERMS])
# Beyond this size of λ nothing changes any more, and θ² would overflow.
_LARGEST_LOG = 200.0


class CountSummary(NamedTuple):
    """The weighted means of y and y², the share of zeros, and the largest count."""

    mean: float
    square: float
    zeros: float
    largest: float

    @classmethod
    def of(cls, design: Design, must_be_whole: bool) -> CountSummary:
        """Return those of a design's response, or raise if it is not counts."""

        def sums(block: Block) -> tuple[Array, list[float], list[float]]:
            y = block.response
            totals = [block.total(values) for values in (np.ones(block.size), y, y * y, y == 0)]
            return np.array(totals), [y.min(), y.max()], y[y != np.floor(y)][:1].tolist()

        (weight, total, squares, zeros), ends, fractions = design.reduce(sums)
        response = design.schema.response
        if min(ends) < 0:
            raise DataError(
                f"The response {response} ranges from {min(ends):g} to {max(ends):g}, but counts "
                "must be 0 or more."
            )
        if fractions and must_be_whole:
            raise DataError(
                f"The response {response} must be whole counts, but it holds {fractions[0]:g}. "
                "For a rate, give the count as the response and its base as exposure=."
            )
        if not max(ends):
            raise DataError(f"The response {response} is 0 in every row, so no estimate exists.")
        return cls(total / weight, squares / weight, zeros / weight, max(ends))

    @property
    def log_alpha(self) -> float:
        """The dispersion by the method of moments, as if the mean did not vary."""
        return float(np.log(max((self.square - self.mean) / self.mean**2 - 1, _LEAST_START)))

    @property
    def positive(self) -> CountSummary:
        """The same for the counts above zero."""
        share = 1 - self.zeros
        return CountSummary(self.mean / share, self.square / share, 0.0, self.largest)


@dataclass(frozen=True)
class CountRows(RowLikelihood):
    """A distribution of counts, built on the Poisson or, with α, the negative binomial."""

    has_alpha: bool

    @abstractmethod
    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return the log-likelihood with its derivatives."""

    @abstractmethod
    def log_mean(self, eta: Array) -> Array:
        """Return log E y."""

    @abstractmethod
    def log_positive(self, eta: Array) -> Array:
        """Return log P(y > 0)."""

    def loglik(self, y: Array, eta: Array) -> Array:
        """Return log P(y)."""
        return self.derivatives(y, eta).loglik

    def count_terms(self, y: Array, eta: Array) -> Derivatives:
        """Return log f(y), with its derivatives in log μ and log α alone."""
        return _log_probability(y, eta[0], eta[-1] if self.has_alpha else None)

    def log_untruncated(self, eta: Array) -> Array:
        """Return log(1 - f(0)), the share of f that truncation at zero keeps."""
        mean = np.exp(np.maximum(eta[0], LEAST_LOG_MEAN))
        if self.has_alpha:
            alpha = dispersion(eta[-1])
            return np.asarray(np.log(-np.expm1(-np.log1p(alpha * mean) / alpha)))
        return np.asarray(np.log(-np.expm1(-mean)))

    def is_never_positive(self, eta: Array) -> Array:
        """Return in which rows the zero model is certain of a zero."""
        return np.zeros(eta.shape[1], dtype=bool)

    def log_positive_mean(self, eta: Array) -> Array:
        """Return log E(y | y > 0), which is log μ - log(1 - f(0))."""
        return np.asarray(np.maximum(eta[0], LEAST_LOG_MEAN) - self.log_untruncated(eta))

    @property
    def alpha_equations(self) -> list[Equation]:
        """The dispersion, if there is one."""
        return [Equation.positive("alpha")] if self.has_alpha else []


def _log_probability(y: Array, eta: Array, log_alpha: Array | None) -> Derivatives:
    """Return log f(y), with its derivatives in η and, unless it is Poisson, in λ."""
    mean = np.exp(eta)
    if log_alpha is None:
        loglik = y * eta - mean - _tabulated(_log_factorial, y)
        return Derivatives(loglik, [y - mean], {(0, 0): -mean})
    alpha = dispersion(log_alpha)
    g, g_slope, g_curvature = _tabulated(partial(_gamma_terms, alpha), y)
    t = alpha * mean
    log_ratio, shrink = np.log1p(t), 1 / (1 + t)
    minus_log_zero = log_ratio / alpha  # θ log(1 + t), which is −log f(0)
    loglik = y * (eta - log_ratio) - minus_log_zero + g

    in_eta = (y - mean) * shrink
    in_lambda = g_slope + minus_log_zero - (y * t + mean) * shrink
    in_both = -t * shrink * in_eta
    hessian = {
        (0, 0): -mean * shrink * (1 + alpha * y) * shrink,
        (0, 1): in_both,
        (1, 1): g_curvature - minus_log_zero + mean * shrink + in_both,
    }
    return Derivatives(loglik, [in_eta, in_lambda], hessian)


def dispersion(log_alpha: Array) -> float:
    """Return α, given λ in some rows. It is the same in all."""
    return float(np.exp(np.clip(log_alpha[0], -_LARGEST_LOG, _LARGEST_LOG)))


def _tabulated(function: Callable[[Array], Array], y: Array) -> Array:
    """Return a function of the counts, from a table if they are few and whole."""
    largest = y.max()
    if largest < len(y) and ((codes := y.astype(np.intp)) == y).all():
        return function(np.arange(largest + 1)).take(codes, axis=-1)
    return function(y)


def _log_factorial(y: Array) -> Array:
    return np.asarray(special.gammaln(y + 1))


def _gamma_terms(alpha: float, y: Array) -> Array:
    """Return G(y) - log y!, and its first and second derivatives in λ."""
    theta = 1 / alpha
    remainders = _stirling(np.append(y + theta, theta))
    log_ratio, share = np.log1p(alpha * y), y / (y + theta)
    rest = theta / (y + theta)
    # The differences of S, of θ S′ and of θ² S″.
    value = remainders[0, :-1] - remainders[0, -1]
    first = rest * remainders[1, :-1] - remainders[1, -1]
    second = rest**2 * remainders[2, :-1] - remainders[2, -1]
    return np.array(
        [
            (y + theta - 0.5) * log_ratio - y + value - _log_factorial(y),
            y - theta * log_ratio - share / 2 - first,
            theta * (log_ratio - share) - share * rest / 2 + first + second,
        ]
    )


def _stirling(x: Array) -> Array:
    """Return S(x) - ½ log 2π, x S′(x) and x² S″(x)."""
    values = _SERIES @ (1 / np.maximum(x, _SERIES_FROM)) ** _POWERS[:, None]
    is_small = x < _SERIES_FROM
    small = x[is_small]
    log = np.log(small)
    values[:, is_small] = (
        special.gammaln(small) - (small - 0.5) * log + small - np.log(2 * np.pi) / 2,
        small * (special.digamma(small) - log) + 0.5,
        # The trigamma function, by its recurrence, which cannot overflow.
        small**2 * special.zeta(2, small + 1) - small + 0.5,
    )
    return np.asarray(values)


def count_estimate(
    maximum: Maximum,
    rows: CountRows,
    counts: CountSummary,
    name: str,
    predictors: Mapping[str, Predictor],
    capabilities: Sequence[Capability],
    **fields: Any,
) -> Estimate:
    """Return a model's estimate: its own fields of `Estimate`, and those that all of them share."""
    working = maximum.working
    names = [
        f"{p.name}_{column}" if p.part else p.name or column
        for p in working.predictors
        for column in p.basis.layout.names
    ]
    statistics: dict[str, object] = {"method": "MLE"}
    if rows.has_alpha:
        statistics["alpha"] = float(np.exp(working.params[-1]))
    common: dict[str, Predictor] = {
        "mean": MeanCount(rows),
        "var": CountVariance(rows),
        "prob-zero": ProbabilityOfZero(rows),
        "mean-nonzero": PositiveMean(rows),
    }
    if counts.largest <= limits.COLUMNS:
        common["prob"] = CountProbabilities(rows, range(int(counts.largest) + 1))
    residuals = Residuals({"pearson": _pearson, "whitened": _pearson})
    shared = [MAXIMUM_LIKELIHOOD, residuals, HeldOutDeviance(POISSON, LINKS["log"])]
    # With α or without, since the Poisson is the negative binomial at α = 0.
    fields.setdefault("comparable", Comparable(type(rows)))
    return maximum.estimate(
        name=name,
        names=names,
        link="log",
        statistics=statistics,
        predictors={**common, **predictors},
        capabilities=[*capabilities, *shared],
        **fields,
    )


def _pearson(fit: Fit) -> Array:
    mean, variance = fit.predictor("mean"), fit.predictor("var")

    def of_block(block: Block) -> Array:
        rows, stack = block.rows, fit.stack(block)
        eta = variance.at_limits(fit.working.linear(stack), fit.working, stack)
        errors = (block.response - mean.values(eta)[0]) * np.sqrt(rows.unit_weights)
        deviations = np.sqrt(variance.values(eta)[0])
        # A separated row has no variance, and no residual either.
        return np.asarray(errors / np.where(deviations == 0, 1, deviations))

    return fit.design.collect(of_block)


@dataclass(frozen=True)
class _CountPredictor(Predictor):
    """A function of the whole distribution. Its intervals are symmetric on the link's scale."""

    rows: CountRows

    link = LINKS["log"]

    def at_limits(self, eta: Array, working: Working, stack: Stack) -> Array:
        """Return the linear predictors, with finite values that stand for the infinite ones."""
        if working.main.null:
            # A hurdle's counts are fitted to the positive rows, and may say nothing of the others.
            eta[0, working.main.null.departures(stack.blocks[0]).any(axis=0)] = np.nan
        elif not working.is_separated:
            return eta
        # The mean of f does not matter in a row that is a zero for certain.
        eta[0, self.rows.is_never_positive(eta)] = -np.inf
        if self.rows.has_alpha and working.params[-1] == np.inf:
            # A truncated count becomes logarithmic, and depends only on αμ. The search ended far
            # enough out for both to be at their limits, but knows their product.
            far = working.where_stopped(stack)
            eta[0], eta[-1] = np.where(eta[0] == -np.inf, far[0], eta[0]), far[-1]
        return np.clip(eta, -FAR, FAR)


@record("counts.mean")
class MeanCount(_CountPredictor):
    """E y."""

    def index(self, eta: Array) -> Array:
        """Return log E y."""
        return self.rows.log_mean(eta)[None]


@record("counts.positive-mean")
class PositiveMean(_CountPredictor):
    """E(y | y > 0)."""

    def index(self, eta: Array) -> Array:
        """Return log E(y | y > 0)."""
        return self.rows.log_positive_mean(eta)[None]


@record("counts.variance")
class CountVariance(_CountPredictor):
    """Var y = E y (1 + μ + αμ - E y)."""

    def index(self, eta: Array) -> Array:
        """Return log Var y."""
        alpha = dispersion(eta[-1]) if self.rows.has_alpha else 0.0
        log_mean, mean = self.rows.log_mean(eta), np.exp(eta[:1])
        return np.asarray(log_mean + np.log1p(mean - np.exp(log_mean) + alpha * mean))


@record("counts.zero")
class ProbabilityOfZero(_CountPredictor):
    """P(y = 0)."""

    link = LINKS["logit"]

    def index(self, eta: Array) -> Array:
        """Return log P(y = 0) − log P(y > 0)."""
        log_zero = self.rows.loglik(np.zeros(eta.shape[1]), eta)
        return np.asarray(log_zero - self.rows.log_positive(eta))[None]


@record("counts.probability")
@dataclass(frozen=True)
class CountProbabilities(_CountPredictor):
    """P(y = k), for each k up to the largest count that was fitted."""

    outcomes: range

    link = LINKS["logit"]

    def index(self, eta: Array) -> Array:
        """Return their logits."""
        counts = self.outcomes[1:]
        logs = np.array([self.rows.loglik(np.full(eta.shape[1], float(k)), eta) for k in counts])
        logits = logs - np.log(np.maximum(-np.expm1(logs), np.finfo(float).tiny))
        return np.vstack([ProbabilityOfZero(self.rows).index(eta), logits])
