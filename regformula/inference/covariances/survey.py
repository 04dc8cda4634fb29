"""Inference from a sample whose rows were drawn with unequal probabilities.

Each row's score u is multiplied by its sampling weight, so that their sum estimates the
population's. The covariance is that of a total, between two breads:

    B M B',        M = Σ_h c_h (Σ u u' - t_h t_h' / n_h),        c_h = (1 - f_h) n_h / (n_h - 1)

(Binder 1983, "On the variances of asymptotically normal estimators from complex surveys"). Stratum
h has n_h sampling units, which are the fraction f_h of its population. The inner sum is over their
sums of scores u, whose total is t_h. A unit with no fitted row has u = 0, but counts in n_h. The
design's degrees of freedom are the units that have fitted rows, less their strata. All this is as
in R's survey package. The weighted likelihood is not the probability of the sample, so its ratios
are not χ² and it gives no information criterion.

A few large weights may make up most of that sum, which is then as uncertain as in a tiny sample.
Let v be the rows' leverages in the variance of the k scores. In a direction drawn at random, a
row's share of the variance has the mean square 3 v² / (k (k + 2)). So the effective number of rows
is k (k + 2) / (3 Σ v²), and where that is small it sets the degrees of freedom.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.capabilities import Deviance, Lacks, Leverage, Scores
from regformula.core.effective_clusters import ClusterShares
from regformula.core.fit import Covariance, Fit
from regformula.data.values import Array, quotient
from regformula.design.block import Block, Stack, summing, times
from regformula.design.design import Design
from regformula.design.inputs import Input, SampledUnits
from regformula.design.request import SurveyMethod
from regformula.errors import DataError, Error, count, listing
from regformula.inference.covariances.cluster_shares import (
    cluster_shares,
    generalised_inverse_root,
    with_confined_columns,
)
from regformula.inference.covariances.replicates import replicated
from regformula.inference.covariances.sandwich import (
    Scored,
    cluster_levels,
    small_sample,
    squared_scores,
    sums_by_cluster,
    with_clusters_counted,
)

NO_LIKELIHOOD = (
    "With sampling weights there is no likelihood. Test terms with anova() or wald_test(), take "
    "intervals from conf_int(), and compare models with cross_validate()."
)
# The statistics that take the weighted likelihood for a true one.
LIKELIHOOD_STATISTICS = ("llf", "llnull", "llr", "llr_pvalue", "aic", "bic")
# Up to this many parameters, the variance is not corrected for them, as in R.
_FEW_PARAMETERS = 10
# Nor is it corrected while the parameters number less than this share of the rows. At that share a
# 95% interval loses about one point of coverage.
_SMALL_SHARE = 0.1
# With fewer effective rows than this, R's intervals cover less than about 90%.
_FEW_ROWS = 10
# If the weights alone leave this many effective rows, the leverages are not computed.
_PLENTY = 1000


def as_sample(fit: Fit) -> Fit:
    """Return a fit without the statistics and tests that sampling weights make invalid."""
    weights = fit.schema.inputs.sampling_weights
    if weights is None:
        return fit
    if fit.schema.inputs.replicates:
        fit.require_covariance("use for replicate weights")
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


def design_based(
    fit: Fit, df_correction: bool = True, few_clusters: bool = True, refit: bool | None = None
) -> Covariance:
    """Return the covariance that a survey's design calls for, with its degrees of freedom.

    ``refit=False`` approximates each replicate's estimate from the scores.
    """
    inputs = fit.schema.inputs
    method = inputs.survey or SurveyMethod()
    if inputs.replicates:
        covariance, design_df = replicated(fit, method, refit is not False)
        if few_clusters and design_df > 0:
            # The units are not known, but joint tests must still allow for how few they are.
            units = ClusterShares.equal(design_df + 1, correction=1 + 1 / design_df)
            covariance = replace(covariance, shares=(units,))
    elif refit:
        raise Error("refit in cov_kwds is for a survey with replicate weights.")
    elif inputs.survey and inputs.clusters:
        covariance, design_df = _between_clusters(fit, few_clusters)
    else:
        covariance, design_df = _between_rows(fit)
    if inputs.survey:
        if design_df < 1 and method.df is None:
            raise DataError(
                "The fitted rows leave the survey's design no degrees of freedom: they lie in one "
                "sampling unit of each stratum. Use more rows, or merge strata."
            )
        covariance = replace(covariance, df=method.df or _residual_df(fit, design_df))
    judges_weights = df_correction and not covariance.clusters and method.df is None
    if judges_weights and (rows := _effective_rows(fit)) < min(_FEW_ROWS, covariance.df):
        df = max(round(rows) - 1, 1)
        description = f"{covariance.description} that in effect has only {df + 1} rows"
        return replace(covariance, description=description, df=df)
    return covariance


def _residual_df(fit: Fit, design_df: float) -> float:
    """Return the design's df less one for each slope, as R does; or all, if none would be left."""
    main = fit.working.main
    columns = fit.df_taken[0] - (main.absorbed.rank - 1 if main.absorbed else 0)
    # An ordinal model's thresholds stand for its intercept.
    has_thresholds = len(fit.working.predictors) > 1 and not main.basis.layout.has_intercept
    residual_df = design_df + 1 - columns - has_thresholds
    return float(min(residual_df, design_df) if residual_df >= 1 else design_df)


@dataclass(frozen=True, eq=False)
class Strata:
    """The strata that have fitted rows, by their codes.

    Attributes
    ----------
    units, factors : ndarray
        The n_h and the c_h.
    is_lonely : ndarray
        Which strata have one sampled unit, from a population that has more.
    description : str
        How the summary describes the strata.
    """

    units: Array
    factors: Array
    is_lonely: Array
    description: str

    @classmethod
    def of(cls, design: Design) -> Strata:
        """Return the fitted rows' strata, or raise if one is lonely and no rule is given."""
        inputs = design.schema.inputs
        sampled = inputs.units
        if sampled is None:
            sampled = SampledUnits(pd.Index([0]), np.array([design.nobs]), np.zeros(1))
        labels = design.schema.labels(inputs.strata) if inputs.strata else sampled.strata
        places = sampled.strata.get_indexer(labels)
        units, unsampled = sampled.counts[places], 1 - sampled.fractions[places]
        factors = unsampled * quotient(units, units - 1, 1.0)
        is_lonely = (units == 1) & (unsampled > 0)
        noun = "strata" if len(units) > 1 else "stratum"
        description = f" in {len(units):,} {noun} ({inputs.strata.label})" if inputs.strata else ""
        if sampled.fractions.any():
            description += ", with a finite-population correction"
        if inputs.survey and is_lonely.any():
            lonely = inputs.survey.lonely
            if lonely == "fail" or is_lonely.all():
                raise _lonely_error(inputs.strata, labels[is_lonely])
            description += f', {is_lonely.sum():,} with one unit (lonely="{lonely}")'
            if lonely != "adjust":
                factors[is_lonely] = 0
            if lonely == "average":
                factors /= 1 - is_lonely.mean()
        return cls(units, factors, is_lonely, description)

    @property
    def to_means(self) -> Array:
        """Each 1 / n_h, or 0 for a lonely unit, which is centred on the overall mean of 0."""
        return np.where(self.is_lonely, 0, 1 / self.units)

    def meat(self, squares: Array, totals: Array) -> Array:
        """Return M, given Σ c_h u u' over all units and the strata's totals t_h in rows."""
        return np.asarray(squares - (totals.T * self.factors * self.to_means) @ totals)


def _lonely_error(strata: Input | None, labels: pd.Index) -> DataError:
    if strata is None:
        return DataError("The survey has one sampling unit, and at least two are needed.")
    return DataError(
        f"There is only one sampling unit where {strata.label} is {listing(labels.tolist(), 5)}, "
        "so the variance there is unknown. If you left rows out, give them all and use subset=. "
        'Otherwise merge such a stratum with a similar one, or give Survey(lonely="adjust"), which '
        'is conservative, "average", or "certainty" if the unit was certain to be drawn.'
    )


def _between_clusters(fit: Fit, few_clusters: bool) -> tuple[Covariance, float]:
    """Return Binder's covariance where the units are clusters, and the design's df."""
    scored, strata, schema = Scored(fit), Strata.of(fit.design), fit.schema
    sizes = cluster_levels(fit)
    [unit] = schema.inputs.clusters
    [(codes, sums)] = sums_by_cluster(scored, sizes)
    owners, label = np.zeros(len(codes), dtype=np.intp), unit.label
    if schema.inputs.strata:
        pairs = schema.labels(unit)
        owners = schema.labels(schema.inputs.strata).get_indexer(pairs.get_level_values(0))[codes]
        label = str(pairs.names[1])
    totals = summing(owners, len(strata.units), None) @ sums
    meat = strata.meat((sums.T * strata.factors[owners]) @ sums, totals)
    clusters = len(codes)
    words = f"for a survey of {count(clusters, 'cluster')} ({label}){strata.description}"
    covariance = replace(
        with_clusters_counted(fit, [clusters]), matrix=scored.matrix_around(meat), description=words
    )
    design_df = clusters - len(np.unique(owners))
    if few_clusters:
        shares = [
            replace(with_confined_columns(way, sums), left_by_strata=design_df / (clusters - 1))
            for way in cluster_shares(fit, sizes, clusters / (clusters - 1))
        ]
        covariance = replace(covariance, shares=tuple(shares))
    return covariance, design_df


def _between_rows(fit: Fit) -> tuple[Covariance, float]:
    """Return Binder's covariance where each row is a unit, and the design's df.

    With k parameters the residuals are too small by about (n - k) / n. Where that matters, as with
    a dummy for each person, n - k takes the place of n - 1.
    """
    scored, strata, nobs = Scored(fit), Strata.of(fit.design), fit.design.nobs
    size = len(strata.units)

    def sums(block: Block) -> tuple[Array, Array]:
        stack, scores = scored.of(block)
        codes = block.rows.strata
        factors = strata.factors[0 if codes is None else codes]
        # In a single stratum the total is zero, since that is the equation of the estimate.
        totals = np.zeros((1, 1)) if codes is None else stack.sums_by(codes, size, scores)
        # A row that counts f times has f times the score, but only f times the square.
        repeats = 1 if block.rows.frequencies is None else block.rows.frequencies
        return squared_scores(stack, scores, factors / repeats), totals

    meat = strata.meat(*scored.design.reduce(sums))
    if fit.df_resid <= 0 or nobs - fit.df_resid > max(_FEW_PARAMETERS, _SMALL_SHARE * nobs):
        meat *= small_sample(fit, nobs - 1)
    return scored.around(meat, f"robust, for a weighted sample{strata.description}"), nobs - size


def _effective_rows(fit: Fit) -> float:
    """Return how many equal rows would estimate a typical variance as well as these do."""
    leverage = fit.find(Leverage) if len(fit.working.predictors) == 1 else None

    def variances(block: Block) -> tuple[Array, Array | float]:
        """Return each row's v, where its score has the variance v x x', and its frequency."""
        rows = block.rows
        information = leverage.information(fit, block) if leverage else rows.weights
        found = times(rows.sampling_weights, times(information, np.ones(block.size)))
        return np.maximum(found, 0), 1.0 if rows.frequencies is None else rows.frequencies

    def sums(block: Block) -> tuple[Array, float, float]:
        each, frequencies = variances(block)
        cross = Stack(block, [block.basis]).cross({(0, 0): each})
        return cross, each.sum(), (each**2 / frequencies).sum()

    cross, total, squares = fit.design.reduce(sums)
    if total**2 > _PLENTY * squares or not (root := generalised_inverse_root(cross)).size:
        return np.inf
    rank = root.shape[1]

    def squared_leverages(block: Block) -> float:
        each, frequencies = variances(block)
        return float(((each * (block.dot(root) ** 2).sum(axis=0)) ** 2 / frequencies).sum())

    return float(rank * (rank + 2) / (3 * fit.design.reduce(squared_leverages, wide=True)))
