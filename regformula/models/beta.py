"""Beta regression, for shares between 0 and 1: logit μ = Xβ and log φ = Zγ.

The response has the beta distribution with the shapes a = μφ and b = (1 − μ)φ, so its variance is
μ(1 − μ) / (1 + φ) (Ferrari and Cribari-Neto 2004; Smithson and Verkuilen 2006).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from scipy import special

from regformula.core.capabilities import Conventions, Residuals
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.maximum import maximize
from regformula.core.predictor import ThroughLink
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import DataError, count
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.numerics.likelihood import Derivatives, Equation, RowLikelihood
from regformula.numerics.links import LINKS
from regformula.numerics.trigamma import trigamma
from regformula.report.layout import MAXIMUM_LIKELIHOOD


@model_function
def betareg(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a beta regression, for a share that is strictly between 0 and 1.

    Terms after ``|`` model the logarithm of the precision φ, as in ``"share ~ x | z"``.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> res = rf.betareg("share ~ 1", {"share": [0.2, 0.4, 0.6, 0.8]}).fit()
    >>> res.predict().round(2).tolist()
    [0.5, 0.5, 0.5, 0.5]
    """
    return make_model(formula, data, BetaRegression(), options)


class BetaRows(RowLikelihood):
    """The beta density, given logit μ and log φ."""

    def loglik(self, y: Array, eta: Array) -> Array:
        """Return (a − 1) log y + (b − 1) log(1 − y) − log B(a, b)."""
        a, b = _shapes(eta)
        return np.asarray((a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - special.betaln(a, b))

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return that with its derivatives, by the chain rule through a and b."""
        a, b = _shapes(eta)
        phi = a + b
        psi_a, psi_b, psi_phi = special.digamma([a, b, phi])
        by_a, by_b = np.log(y) - psi_a + psi_phi, np.log1p(-y) - psi_b + psi_phi
        bend_a, bend_b, bend_phi = trigamma(np.array([a, b, phi]))
        shift = a * b / phi  # ∂a/∂(logit μ), and minus that for b
        by_mean, by_precision = shift * (by_a - by_b), a * by_a + b * by_b
        second = {
            (0, 0): by_mean * (b - a) / phi - shift**2 * (bend_a + bend_b),
            (0, 1): by_mean - shift * (a * bend_a - b * bend_b),
            (1, 1): by_precision - a**2 * bend_a - b**2 * bend_b + phi**2 * bend_phi,
        }
        return Derivatives(self.loglik(y, eta), [by_mean, by_precision], second)


def _shapes(eta: Array) -> tuple[Array, Array]:
    precision = np.exp(eta[1])
    return special.expit(eta[0]) * precision, special.expit(-eta[0]) * precision


@dataclass(frozen=True)
class BetaRegression:
    """The estimator of `betareg`."""

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Read the terms after a bar as the precision's."""
        precision = formula.bars[0] if formula.bars else "1"
        main = replace(formula, bars=formula.bars[1:])
        return Needs(main, "limited", parts={"precision": precision})

    def fit(self, design: Design, maxiter: int | None = None) -> Estimate:
        """Estimate β and γ."""
        if outside := design.reduce(lambda b: np.sum((b.response <= 0) | (b.response >= 1))):
            raise DataError(
                f"{design.schema.response} must be strictly between 0 and 1, but is not in "
                f"{count(outside, 'row')}. Divide percentages by 100. For shares that reach 0 or "
                '1, use rf.glm(family="quasibinomial").'
            )
        equations = [Equation(), Equation("precision", part="precision")]
        return maximize(BetaRows(), design, equations, maxiter=maxiter).estimate(
            name="Beta",
            link="logit",
            statistics={"prsquared": _cox_snell},
            notes=["The precision's coefficients are those of its logarithm."],
            predictors={"precision": ThroughLink(LINKS["log"], 1)},
            capabilities=[
                MAXIMUM_LIKELIHOOD,
                Residuals({"pearson": _pearson, "whitened": _pearson}),
            ],
            conventions=Conventions(likelihood_of="densities"),
        )


def _pearson(fit: Fit) -> Array:
    """Return each residual over its standard deviation."""

    def of_block(block: Block) -> Array:
        eta = fit.working.linear(fit.stack(block))
        mean, precision = special.expit(eta[0]), np.exp(eta[1])
        return np.asarray((block.response - mean) * np.sqrt((1 + precision) / (mean * (1 - mean))))

    return fit.design.collect(of_block)


def _cox_snell(fit: Fit) -> float | None:
    """Return statsmodels' pseudo-R² for this model. McFadden's needs probabilities."""
    ratio = fit.statistic("llr")
    return None if ratio is None else float(-np.expm1(-ratio / fit.design.nobs))
