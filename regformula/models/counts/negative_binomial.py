"""Negative binomial regression (NB2): log μ = Xβ + offset, with Var y = μ + αμ².

β and α are estimated together by maximum likelihood, and their errors come from the observed
information (Cameron and Trivedi 2013, "Regression Analysis of Count Data", section 3.3).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from regformula.compat import twins
from regformula.core.capabilities import Comparable, Conventions, Deviance
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.maximum import check_method, maximize
from regformula.core.predictor import ThroughLink
from regformula.core.settings import DISCRETE_PREDICTION_COLUMNS
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import Error
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.counts.distributions import CountRows, CountSummary, count_estimate
from regformula.numerics.likelihood import Derivatives, Equation
from regformula.numerics.links import LINKS
from regformula.records import record

# In a sample this small, the likelihood may have a maximum both at α = 0 and further out.
_SMALL_SAMPLE = 500


@model_function
def negativebinomial(
    formula: str, data: object, loglike_method: str = "nb2", **options: Unpack[Options]
) -> Model:
    """Make a negative binomial regression, with the variance μ + αμ².

    α is the last parameter, ``alpha``, and has a standard error. If the counts are not
    overdispersed it is 0, and the fit is Poisson's.

    Parameters
    ----------
    formula, data
    loglike_method : {"nb2"}
        statsmodels' name for this variance.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> res = rf.negativebinomial("visits ~ 1", {"visits": [0, 0, 1, 1, 2, 4, 7, 17]}).fit()
    >>> res.params.round(2).to_dict()
    {'Intercept': 1.39, 'alpha': 1.61}
    """
    if loglike_method != "nb2":
        raise Error(
            f'loglike_method must be "nb2", not {loglike_method!r}. For a variance in proportion '
            'to the mean use rf.glm(family="quasipoisson"), and for geometric counts '
            'rf.glm(family="negative_binomial", alpha=1).'
        )
    return make_model(formula, data, NegativeBinomial(), options)


@dataclass(frozen=True)
class NegativeBinomial:
    """The estimator of `negativebinomial`."""

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Say that the response is counts."""
        return Needs(formula, "counts")

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate β and α."""
        check_method(method, tol)
        counts, rows = CountSummary.of(design, must_be_whole=False), NegativeBinomialRows()
        starts = [{"": np.log(counts.mean), "alpha": counts.log_alpha}]
        if design.table.tally.rows <= _SMALL_SAMPLE:
            starts.append({"": np.log(counts.mean), "alpha": -np.log(20 * counts.mean)})
        maximum = maximize(rows, design, [Equation(), *rows.alpha_equations], starts, maxiter)
        warnings = []
        if maximum.working.params[-1] == -np.inf:
            warnings.append("The counts are not overdispersed, so this is the Poisson fit.")
        return count_estimate(
            maximum,
            rows,
            counts,
            "NegativeBinomial",
            # As in statsmodels, α takes no degree of freedom from the residuals.
            df_resid=design.nobs - maximum.working.main.rank,
            notes=["The variance is mu + alpha * mu^2."],
            warnings=warnings,
            # As in a GLM, so that adjusted means are averaged on the scale of the link.
            predictors={"mean": ThroughLink(LINKS["log"])},
            capabilities=[
                _WholeLikelihood(),
                twins.if_comparable(twins.negative_binomial, design, maximum.working),
            ],
            # That of the Poisson GLM, which is this model at α = 0.
            comparable=Comparable(("poisson", "log", None, None, False)),
            conventions=Conventions(
                "linear", DISCRETE_PREDICTION_COLUMNS, likelihood_of="probabilities"
            ),
        )


@record("negativebinomial.rows")
@dataclass(frozen=True)
class NegativeBinomialRows(CountRows):
    """The distribution as it is, with c = 1."""

    has_alpha: bool = True

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return log f(y) with its derivatives."""
        return self.count_terms(y, eta)

    def log_mean(self, eta: Array) -> Array:
        """Return log μ."""
        return np.asarray(eta[0])

    def log_positive(self, eta: Array) -> Array:
        """Return log(1 - f(0))."""
        return self.log_untruncated(eta)


class _WholeLikelihood(Deviance):
    """−2 log L, also for a Poisson fit beside this one, whose own deviance has another origin."""

    def of(self, fit: Fit) -> float:
        return float(-2 * fit.statistic("llf"))
