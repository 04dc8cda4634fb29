"""Tobin's model: a normal linear model whose response is recorded only between two limits.

The latent response is y* = μ + σZ, and y is y* moved up to the lower limit L or down to the upper
limit U. With l = (L − μ) / σ and u = (U − μ) / σ, the mean of what is recorded is

    E y = L Φ(l) + U Φ(−u) + μ (Φ(u) − Φ(l)) + σ (φ(l) − φ(u)).

A row is uncensored with the probability P = Φ(u) − Φ(l), and then has the mean
μ + σ (φ(l) − φ(u)) / P.

See Wooldridge (2010), "Econometric Analysis of Cross Section and Panel Data", chapter 17.
"""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Unpack

import numpy as np
from scipy import special

from regformula.core.capabilities import Comparable, Conventions, PredictionLoss
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.statistics import Label
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import Error
from regformula.formula.parser import take_special
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.censored.likelihood import (
    CAPABILITIES,
    LEFT,
    OBSERVED,
    RIGHT,
    CensoredLikelihood,
    fit_censored,
    scale_of,
)
from regformula.numerics.links import link_of
from regformula.numerics.tails import Normal
from regformula.records import record
from regformula.report.layout import SummaryLayout

# This many standard deviations out, the normal density is 0 in floating point.
_FAR = 40.0
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_LAYOUT = SummaryLayout(
    "model response date nobs left_censored uncensored right_censored df_model df_resid aic bic "
    "llf llr_pvalue scale",
    left="response model date time left_censored right_censored cov",
    right="nobs df_resid df_model scale llf llnull llr_pvalue",
    labels={
        "left_censored": Label("Left-censored", "%d"),
        "uncensored": Label("Uncensored", "%d"),
        "right_censored": Label("Right-censored", "%d"),
    },
)


@model_function
def tobit(
    formula: str,
    data: object,
    left: float | None = 0,
    right: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a tobit model, as R's ``AER::tobit`` does.

    Its predictions are the latent mean. ``which="observed"`` gives the mean of what is recorded,
    ``"probability"`` the chance of being uncensored, P(y > 0), and ``"conditional"`` the mean of
    the uncensored, E[y | y > 0].

    Parameters
    ----------
    formula, data
    left, right : float or None
        The limits. A response at or beyond one is censored there. None is no limit.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> tobin = rf.datasets.load("survival::tobin")
    >>> res = rf.tobit("durable ~ age + quant", tobin).fit()
    >>> print(f"{res.params['age']:.4f}, {res.scale:.3f}")
    -0.1291, 5.573
    """
    for name, limit in (("left", left), ("right", right)):
        if limit is not None and not isinstance(limit, numbers.Real):
            raise Error(f"{name} must be one number, or None for no limit, not {limit!r}.")
    low, high = -np.inf if left is None else float(left), np.inf if right is None else float(right)
    if not low < high:
        raise Error(f"left ({low:g}) must be below right ({high:g}). For no limit, give None.")
    return make_model(formula, data, Tobit(low, high), options)


@dataclass(frozen=True)
class Tobit:
    """The tobit model, by maximum likelihood. An infinite limit is none."""

    left: float = 0.0
    right: float = np.inf

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Take out the clusters."""
        formula, clusters = take_special(formula, "cluster")
        return Needs(formula, "limited", clusters=clusters)

    def read(self, rows: Rows) -> tuple[Array, Array]:
        """Return the response within its limits, and on which side it is censored."""
        y = rows.response.copy()
        # A float32 column, as from Stata, holds a limit of 0.1 as 0.10000000149.
        for limit in (self.left, self.right):
            if abs(limit) < _LARGEST_FLOAT32:
                y[y == np.float32(limit)] = limit
        sides = np.where(y <= self.left, LEFT, np.where(y >= self.right, RIGHT, OBSERVED))
        return np.clip(y, self.left, self.right), sides

    def fit(self, design: Design, maxiter: int | None = None) -> Estimate:
        """Estimate the coefficients and the logarithm of σ."""
        likelihood = CensoredLikelihood(Normal(), self.read)
        maximum, counts = fit_censored(likelihood, design, maxiter)
        limits = [f"at or below {self.left:g}"] if self.left > -np.inf else []
        limits += [f"at or above {self.right:g}"] if self.right < np.inf else []
        warnings = []
        if limits and not (counts.left or counts.right):
            warnings.append(
                f"No value of {design.schema.response} is {' or '.join(limits)}, so nothing is "
                "censored and the coefficients are those of OLS. Check left= and right=."
            )
        return maximum.estimate(
            name="Tobit",
            statistics={
                "scale": scale_of(maximum, likelihood),
                "prsquared": None,
                "left_censored": counts.left,
                "uncensored": counts.observed,
                "right_censored": counts.right,
            },
            notes=[f"Values {' or '.join(limits)} are censored."] if limits else [],
            warnings=warnings,
            predictors={
                "latent": ThroughLink(),
                "observed": ObservedMean(self.left, self.right),
                "probability": UncensoredProbability(self.left, self.right),
                "conditional": UncensoredMean(self.left, self.right),
            },
            capabilities=[*CAPABILITIES, ObservedError(self.left, self.right), _LAYOUT],
            conventions=Conventions(
                corrects_clusters=False,
                mean=f"the latent {design.schema.response}",
                likelihood_of=f"values censored at {self.left} and {self.right}",
                left_sides=(f"E[latent {design.schema.response}]",),
            ),
            comparable=Comparable(self),
        )


@record("tobit.observed-mean")
@dataclass(frozen=True)
class ObservedMean(Predictor):
    """E y, as a function of μ and log σ."""

    left: float
    right: float

    def index(self, eta: Array) -> Array:
        """Return E y, as μ within the limits plus what each limit adds, which keeps the tails."""
        scale, limits, densities = self._standardised(eta)
        added = scale * (densities - np.abs(limits) * special.ndtr(-np.abs(limits)))
        return np.asarray(np.clip(eta[:1], self.left, self.right) + added[0] - added[1])

    def index_gradient(self, eta: Array) -> Array:
        """Return the chance of being within the limits, and σ (φ(l) − φ(u))."""
        scale, (low, high), densities = self._standardised(eta)
        # Of the two equal differences, the one between small tails keeps its digits.
        flip = np.where(low > 0, -1, 1)
        within = flip * (special.ndtr(flip * high) - special.ndtr(flip * low))
        return np.array([[within, scale * (densities[0] - densities[1])]])

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        """Return the second derivatives, times a direction."""
        scale, limits, densities = self._standardised(eta)
        # d0 = φ(l) − φ(u), d1 = l φ(l) − u φ(u) and d2 = l² φ(l) − u² φ(u).
        d0, d1, d2 = (np.subtract(*(densities * limits**k)) for k in range(3))
        by_mean = d0 / scale * direction[0] + d1 * direction[1]
        by_scale = d1 * direction[0] + scale * (d0 + d2) * direction[1]
        return np.array([[by_mean, by_scale]])

    def _standardised(self, eta: Array) -> tuple[Array, Array, Array]:
        """Return σ, then l and u, and then φ of both."""
        scale = np.exp(eta[1])
        # An infinite mean is made finite, so that it can be taken from an infinite limit.
        mean = np.clip(eta[0], -1e300, 1e300)
        with np.errstate(over="ignore"):
            limits = np.clip((np.array([[self.left], [self.right]]) - mean) / scale, -_FAR, _FAR)
        return scale, limits, np.exp(Normal().density(limits)[0])


@dataclass(frozen=True)
class _Uncensored(Predictor):
    """A prediction about the values between the limits, as a function of μ and log σ."""

    left: float
    right: float

    def natural_units(self, eta: Array) -> Array:
        """Return σ for μ, and 1 for log σ."""
        return np.array([np.exp(eta[1]), np.ones(eta.shape[1])])

    def _within(self, eta: Array) -> tuple[Array, Array, Array]:
        """Return l, u and log P."""
        low, high = (np.array([[self.left], [self.right]]) - eta[0]) * np.exp(-eta[1])
        # P is also Φ(−l) − Φ(−u), and the difference between small tails keeps its digits.
        larger = special.log_ndtr(np.where(low > 0, -low, high))
        smaller = special.log_ndtr(np.where(low > 0, -high, low))
        return low, high, larger + np.log1p(-np.exp(smaller - larger))


@record("tobit.uncensored-probability")
@dataclass(frozen=True)
class UncensoredProbability(_Uncensored):
    """P, whose interval is symmetric on the probit scale."""

    link = link_of("probit")

    def index(self, eta: Array) -> Array:
        """Return Φ⁻¹(P), from the smaller of P and 1 − P."""
        low, high, log_within = self._within(eta)
        log_outside = np.logaddexp(special.log_ndtr(low), special.log_ndtr(-high))
        tail = special.ndtri_exp(np.minimum(log_within, log_outside))
        return np.array([np.where(log_within < log_outside, tail, -tail)])


@record("tobit.uncensored-mean")
@dataclass(frozen=True)
class UncensoredMean(_Uncensored):
    """The mean of the normal distribution truncated at the limits."""

    def index(self, eta: Array) -> Array:
        """Return μ + σ (φ(l) − φ(u)) / P."""
        low, high, log_within = self._within(eta)
        ratios = np.exp(Normal().density(np.array([low, high]))[0] - log_within)
        return np.asarray(eta[:1] + np.exp(eta[1]) * (ratios[0] - ratios[1]))


@dataclass(frozen=True)
class ObservedError(PredictionLoss):
    """The squared error of what is recorded, since the latent response is never seen."""

    left: float
    right: float

    name = "rmse"
    which = "observed"

    def of(self, y: Array, predictions: Array) -> Array:
        """Return the squared error of each row, with its response moved within the limits."""
        return np.asarray((np.clip(y, self.left, self.right) - predictions[:, 0]) ** 2)
