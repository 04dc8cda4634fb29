"""Inference from a sample whose rows were drawn with unequal probabilities.

Each row's score u is multiplied by its sampling weight, so that their sum estimates the
population's. The covariance is that of a total in sampling with replacement, between two breads:

    B (n / (n - 1) Σ u u') B'

(Binder 1983, "On the variances of asymptotically normal estimators from complex surveys"). It is
what R's survey package gives for ``svydesign(ids=~1)``. The weighted likelihood is not the
probability of the sample, so its ratios are not χ² and it gives no information criterion.

A few large weights may make up most of that sum, which is then as uncertain as in a tiny sample.
Let v be the rows' leverages in the variance of the k scores. In a direction drawn at random, a
row's share of the variance has the mean square 3 v² / (k (k + 2)). So the effective number of rows
is k (k + 2) / (3 Σ v²), and where that is small it sets the degrees of freedom.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.core.capabilities import Deviance, Lacks, Leverage, Scores
from regformula.core.fit import Covariance, Fit
from regformula.data.values import Array
from regformula.design.block import Block, Stack, times
from regformula.errors import Error
from regformula.inference.covariances.cluster_shares import inverse_root
from regformula.inference.covariances.sandwich import heteroskedastic, small_sample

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
# With fewer effective rows than this, R's intervals cover less than about 90%.
_FEW_ROWS = 10
# If the weights alone leave this many effective rows, the columns are not looked at.
_PLENTY = 1000


def as_sample(fit: Fit) -> Fit:
    """Return a fit without what its sampling weights make invalid, if it has any."""
    weights = fit.schema.inputs.sampling_weights
    if weights is None:
        return fit
    estimate = fit.estimate
    if fit.has_covariance and fit.find(Scores) is None:
        raise Error(
            f"This {fit.name} fit does not take sampling_weights ({weights.label}), since it has "
            "no scores to base their standard errors on. For inverse variances give var_weights=, "
            "and for repeats freq_weights=."
        )
    # A sum of squares describes the fit whatever the weights are. Its tests are then Wald's.
    kept = [c for c in estimate.capabilities if not isinstance(c, Deviance) or c.is_quadratic]
    estimate = replace(
        estimate,
        use_t=True,
        statistics={**estimate.statistics, **dict.fromkeys(LIKELIHOOD_STATISTICS)},
        capabilities=[Lacks(Deviance, NO_LIKELIHOOD), *kept],
    )
    return replace(fit, estimate=estimate, covariance=replace(fit.covariance, use_t=True))


def linearised(fit: Fit, df_correction: bool = True) -> Covariance:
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
    description, df = "robust, for a weighted sample", covariance.df
    if df_correction and (rows := _effective_rows(fit)) < min(_FEW_ROWS, df):
        df = max(round(rows) - 1, 1)
        description += f" that in effect has only {df + 1} rows"
    return replace(covariance, matrix=factor * covariance.matrix, description=description, df=df)


def _effective_rows(fit: Fit) -> float:
    """Return how many equal rows would estimate a typical variance as well as these do."""
    leverage = fit.find(Leverage) if len(fit.working.predictors) == 1 else None

    def variances(block: Block) -> tuple[Array, Array | float]:
        """Return what each row's score has as its variance, over x x', and its frequency."""
        rows = block.rows
        information = leverage.information(fit, block) if leverage else rows.weights
        found = times(rows.sampling_weights, times(information, np.ones(block.size)))
        return np.maximum(found, 0), 1.0 if rows.frequencies is None else rows.frequencies

    def sums(block: Block) -> tuple[Array, float, float]:
        each, frequencies = variances(block)
        cross = Stack(block, [block.basis]).cross({(0, 0): each})
        return cross, each.sum(), (each**2 / frequencies).sum()

    cross, total, squares = fit.design.reduce(sums)
    if total**2 > _PLENTY * squares or not (root := inverse_root(cross)).size:
        return np.inf
    rank = root.shape[1]

    def squared_leverages(block: Block) -> float:
        each, frequencies = variances(block)
        return float(((each * (block.dot(root) ** 2).sum(axis=0)) ** 2 / frequencies).sum())

    return float(rank * (rank + 2) / (3 * fit.design.reduce(squared_leverages, wide=True)))
