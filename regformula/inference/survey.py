"""Inference from a sample whose rows were drawn with unequal probabilities.

Each row's score u is multiplied by its sampling weight, so that their sum estimates the
population's. The covariance is that of a total in sampling with replacement, between two breads:

    B (n / (n - 1) Σ u u') B'

(Binder 1983, "On the variances of asymptotically normal estimators from complex surveys"). It is
what R's survey package gives for ``svydesign(ids=~1)``. The weighted likelihood is not the
probability of the sample, so its ratios are not χ² and it gives no information criterion.
"""

from __future__ import annotations

from dataclasses import replace

from regformula.core.capabilities import Deviance, Lacks, Scores
from regformula.core.covariance import Covariance
from regformula.core.fit import Fit
from regformula.errors import Error
from regformula.inference.sandwich import heteroskedastic, small_sample

NO_LIKELIHOOD = (
    "With sampling weights there is no likelihood. Test terms with anova() or wald_test(), take "
    "intervals from conf_int(), and compare models with cross_validate()."
)
# The statistics that take the weighted likelihood for a true one.
LIKELIHOOD_STATISTICS = ("llf", "llnull", "llr", "llr_pvalue", "aic", "bic")
# Up to this many parameters, the variance is not corrected for them, as in R.
_FEW_PARAMETERS = 10
# Nor is it up to this share of the rows, where a 95% interval loses about one point of coverage.
_SMALL_SHARE = 0.1


def as_sample(fit: Fit) -> Fit:
    """Return a fit without what its sampling weights make invalid, if it has any."""
    weights = fit.schema.inputs.sampling_weights
    if weights is None:
        return fit
    if fit.find(Scores) is None:
        raise Error(
            f"This {fit.name} fit does not take sampling_weights ({weights.label}), since it has "
            "no scores to base their standard errors on. For inverse variances give var_weights=, "
            "and for repeats freq_weights=."
        )
    estimate = fit.estimate
    # A sum of squares describes the fit whatever the weights are. Its tests are then Wald's.
    kept = [c for c in estimate.capabilities if not isinstance(c, Deviance) or c.is_quadratic]
    estimate = replace(
        estimate,
        use_t=True,
        statistics={**estimate.statistics, **dict.fromkeys(LIKELIHOOD_STATISTICS)},
        capabilities=[Lacks(Deviance, NO_LIKELIHOOD), *kept],
    )
    return replace(fit, estimate=estimate, covariance=replace(fit.covariance, use_t=True))


def linearised(fit: Fit) -> Covariance:
    """Return Binder's covariance.

    With k parameters the residuals are too small by about (n - k) / n. Where that matters, as with
    a dummy for each person, n - k takes the place of n - 1.
    """
    nobs = fit.design.nobs
    if fit.df_resid <= 0 or nobs - fit.df_resid > max(_FEW_PARAMETERS, _SMALL_SHARE * nobs):
        factor = small_sample(fit, nobs)
    else:
        factor = nobs / (nobs - 1)
    covariance = heteroskedastic(fit)
    description = "robust, for a weighted sample"
    return replace(covariance, matrix=factor * covariance.matrix, description=description)
