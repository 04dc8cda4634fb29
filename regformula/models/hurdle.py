"""Hurdle counts: a logit decides whether the count is positive, and a truncated f what it is.

    P(0) = 1 - p,    P(y) = p f(y) / (1 - f(0))  for y > 0,

where logit p = ζ = Zγ, and f is Poisson or negative binomial with log μ = Xβ (Mullahy 1986,
"Specification and testing of some modified count data models"; Zeileis, Kleiber and Jackman 2008,
"Regression models for count data in R"). With q = f(0) / (1 - f(0)), and ′ a derivative in one of
f's own predictors, the truncation T = -log(1 - f(0)) has

    T′ = q (log f(0))′,    T″ = q (log f(0))″ + q (1 + q) (log f(0))′ (log f(0))′.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

import numpy as np
from scipy import special

from regformula.core.estimate import ROW_OPTIONS, Estimate
from regformula.core.maximum import check_method, maximize
from regformula.core.predictor import ThroughLink
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.needs import Needs
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models import counts
from regformula.models.counts import LEAST_LOG_MEAN, ZERO, CountRows, Counts
from regformula.numerics.likelihood import Equation, Start
from regformula.numerics.links import LINKS
from regformula.numerics.row_likelihood import Derivatives
from regformula.records import record
from regformula.report.equation import LeftSides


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
    return make_model(formula, data, Hurdle(counts.has_alpha(family)), options)


@record("hurdle.rows")
class HurdleRows(CountRows):
    """The two parts. Their predictors are log μ, ζ and perhaps log α."""

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return log P(y) with its derivatives."""
        is_positive, zeta = y > 0, eta[1]
        p, not_p = LINKS["logit"].tails(zeta)
        loglik = -counts.log_sum(0.0, np.where(is_positive, -zeta, zeta))
        score, hessian = np.zeros(eta.shape), {(1, 1): -p * not_p}
        score[1] = np.where(is_positive, not_p, -p)
        if is_positive.any():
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
        return -counts.log_sum(0.0, -eta[1])


@dataclass(frozen=True)
class Hurdle:
    """The estimator of `hurdle`."""

    has_alpha: bool

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Read the zero model from after the bar."""
        return counts.with_zero_model(formula)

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
        return counts.count_estimate(
            maximum,
            rows,
            response,
            "HurdleNegativeBinomial" if self.has_alpha else "HurdlePoisson",
            notes=["The coefficients zero_... are log odds of a count above zero."],
            warnings=warnings,
            capabilities=[
                LeftSides(("log(mu)", f"logit(P({design.schema.response} > 0))")),
                *counts.dispersion_checks(rows, "rf.hurdle"),
            ],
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
