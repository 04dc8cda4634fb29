"""Accelerated failure times: log T = x·b + σZ, so a coefficient stretches time by exp(b).

The distribution of Z names the model. As in R's ``survreg``, the Weibull's shape is 1 / σ and its
scale exp(x·b), and the exponential is the Weibull with σ = 1. The Gaussian and the logistic model
T itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np

from regformula.core.capabilities import Comparable, Conventions
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.predictor import Predictor
from regformula.core.statistics import Label
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import Error, FormulaError, choose
from regformula.formula.parser import take_special
from regformula.formula.terms import Formula
from regformula.inference.survival import SurvivalCurve, SurvivalCurves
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
from regformula.numerics.links import IDENTITY, Link, link_of
from regformula.numerics.tails import ErrorDistribution, ExtremeValue, Logistic, Normal
from regformula.records import record
from regformula.report.layout import SummaryLayout

# Without given times, a curve is drawn where these shares have had their event.
_SHARES = np.linspace(0.005, 0.995, 100)
_LAYOUT = SummaryLayout(
    "model response date dist nobs events df_model df_resid aic bic llf llnull llr_pvalue scale",
    left="response model dist date time converged cov",
    right="nobs events df_model scale llf llnull llr_pvalue",
    title="Parametric survival",
    labels={
        "events": Label("No. Events", "%d", compared="%d"),
        "dist": Label("Distribution", "%s", in_glance=False),
    },
)


# The distribution of Z, and the link from the time to u.
_FAMILIES: dict[str, tuple[ErrorDistribution, str]] = {
    "weibull": (ExtremeValue(), "log"),
    "exponential": (ExtremeValue(), "log"),
    "lognormal": (Normal(), "log"),
    "loglogistic": (Logistic(), "log"),
    "gaussian": (Normal(), "identity"),
    "logistic": (Logistic(), "identity"),
}


@model_function
def survreg(
    formula: str,
    data: object,
    dist: str = "weibull",
    scale: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a parametric survival model, as R's ``survival::survreg`` does.

    The response is ``Surv(time, event)``, or ``Surv(time, event, type="left")`` if times with no
    event are upper bounds. As in R, it predicts exp(x·b). ``which="median"`` and
    ``which="expected"`` give the median time and the mean time.

    Parameters
    ----------
    formula, data
    dist : {"weibull", "exponential", "lognormal", "loglogistic", "gaussian", "logistic"}
        The distribution of the times.
    scale : float, optional
        Holds σ at this value.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> lung = rf.datasets.load("survival::cancer")
    >>> res = rf.survreg("Surv(time, status) ~ sex", lung).fit()
    >>> res.predict({"sex": [1, 2]}, which="median").round().tolist()
    [272.0, 405.0]
    """
    choose("value for dist=", dist, _FAMILIES)
    is_positive = isinstance(scale, int | float) and 0 < scale < np.inf
    if scale is not None and (dist == "exponential" or not is_positive):
        raise Error("scale must be a positive number, and the exponential's is always 1.")
    fixed_scale = 1.0 if dist == "exponential" else scale
    return make_model(formula, data, SurvReg(dist, fixed_scale), options)


@dataclass(frozen=True)
class SurvReg:
    """A parametric survival model, by maximum likelihood."""

    dist: str = "weibull"
    fixed_scale: float | None = None

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Take out the clusters."""
        if take_special(formula, "strata")[1]:
            raise FormulaError(
                "survreg has one scale for all rows, so it takes no strata(). Fit each stratum "
                "with subset=, or use rf.coxph."
            )
        formula, clusters = take_special(formula, "cluster")
        return Needs(formula, "censored", clusters=clusters)

    def fit(self, design: Design, maxiter: int | None = None) -> Estimate:
        """Estimate the coefficients and, unless it is fixed, the logarithm of σ."""
        if design.schema.censoring == "counting":
            raise FormulaError("survreg does not take start and stop times. Use rf.coxph.")
        distribution, link = _FAMILIES[self.dist]
        read = partial(_read, LEFT if design.schema.censoring == "left" else RIGHT)
        likelihood = CensoredLikelihood(distribution, read, link == "log", self.fixed_scale)
        maximum, counts = fit_censored(likelihood, design, maxiter)
        times = Times(distribution, self.fixed_scale, link_of(link))
        # The exponential is nested in the Weibull, but one fixed scale is not in another.
        nested_with = distribution, link, design.schema.censoring, self.fixed_scale or 1.0
        u = "log(time)" if likelihood.takes_log else "time"
        predicted = "the time scale exp(x·b)" if likelihood.takes_log else "the mean time"
        return maximum.estimate(
            name="SurvReg",
            link=link,
            statistics={
                "scale": scale_of(maximum, likelihood),
                "prsquared": None,
                "dist": self.dist,
                "events": counts.observed,
            },
            predictors={
                "median": MedianTime(times, times.link),
                "expected": MeanTime(times, times.link),
            },
            capabilities=[times, *CAPABILITIES, _LAYOUT],
            conventions=Conventions(
                corrects_clusters=False,
                mean=predicted,
                likelihood_of="densities",
                left_sides=(f"{u} - scale * Z",),
            ),
            comparable=Comparable(nested_with),
        )


def _read(censored_side: float, rows: Rows) -> tuple[Array, Array]:
    return rows.response, np.where(rows.columns["event"] > 0, OBSERVED, censored_side)


@record("survreg.times")
@dataclass(frozen=True)
class Times(SurvivalCurves):
    """The distribution of the time, given μ and perhaps log σ."""

    distribution: ErrorDistribution
    fixed_scale: float | None
    link: Link

    def scale(self, eta: Array) -> Array:
        """Return σ in each row."""
        if self.fixed_scale is None:
            return np.asarray(np.exp(eta[1]))
        return np.full(eta.shape[1], self.fixed_scale)

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        """Return S(z), with the interval that is symmetric in z."""
        eta, null = fit.linear(row), fit.working.main.null
        location, scale = eta[0, 0], self.scale(eta)[0]
        if null and null.departures(row).any():
            location = np.nan
        if times is None:
            times = self.link.inverse(location + scale * self.distribution.quantile(_SHARES))
        with np.errstate(all="ignore"):
            u = times if self.link is IDENTITY else np.log(np.maximum(times, 0))
            z = (u - location) / scale
            # ∂z/∂b = −x / σ, and ∂z/∂log σ = −z.
            gradients = np.tile(-row.dense().T / scale, (len(z), 1))
            if self.fixed_scale is None:
                gradients = np.column_stack([gradients, -z])
            # Survival is certain to be 0 or 1 where z is infinite.
            is_certain = np.isinf(z)
            gradients[is_certain] = 0
            estimates = fit.infer(z, gradients)
            ends = estimates.intervals(alpha).T
            survival, high, low = np.exp(self.distribution.upper_tail(np.array([z, *ends]))[0])
            density = np.where(is_certain, 0, np.exp(self.distribution.density(z)[0]))
        return SurvivalCurve(times, survival, density * estimates.errors, low, high)


@record("survreg.median")
@dataclass(frozen=True)
class MedianTime(Predictor):
    """The time by which half have had their event."""

    times: Times
    link: Link = IDENTITY

    def index(self, eta: Array) -> Array:
        """Return μ + σ z, at the median z."""
        middle = self.times.distribution.quantile(np.array(0.5))
        return np.asarray(eta[:1] + self.times.scale(eta) * middle)


@record("survreg.mean")
@dataclass(frozen=True)
class MeanTime(Predictor):
    """The mean time."""

    times: Times
    link: Link = IDENTITY

    def index(self, eta: Array) -> Array:
        """Return log E exp(μ + σZ); or μ, since the distributions of T itself are symmetric."""
        if self.link is IDENTITY:
            return eta[:1]
        return np.asarray(eta[:1] + self.times.distribution.log_mean_exp(self.times.scale(eta)))
