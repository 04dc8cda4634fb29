"""The log-rank test that groups have one survival curve.

It is the score test of a Cox model with a dummy for each group, with the hypergeometric variance at
tied times (Peto and Peto 1972; Harrington and Fleming 1982). With clusters or sampling weights the
variance comes from the rows' score residuals instead.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from regformula import limits
from regformula.core.fit import Fit
from regformula.data.values import Array, quotient
from regformula.errors import DataError, Error
from regformula.inference.hypotheses.score import independent_score_test
from regformula.inference.survival import (
    LogRank,
    LogRankTest,
)
from regformula.models.cox.partial_likelihood import PartialLikelihood, Turns
from regformula.models.cox.risk_sets import RiskSets
from regformula.models.cox.sample import follow_up_of

# A contrast with less than this share of the largest variance in a log-rank test has none.
_NO_VARIANCE = 1e-10


class GroupLogRank(LogRank):
    """Compares the terms of the formula, within its ``strata()``."""

    def test(self, fit: Fit, rho: float, strata: Array | None) -> LogRankTest:
        """Return the test, in which each event time counts by S to the power ``rho``."""
        rows, groups = fit.design.held("The log-rank test"), fit.schema.groups
        name = "compared" if "compared" in groups else "strata"
        if len(groups.get(name, ())) < 2:
            raise Error("The log-rank test compares groups, as in Surv(time, event) ~ arm.")
        if rows.size * len(groups[name]) > limits.DENSE_ENTRIES:
            raise DataError(f"{len(groups[name]):,} groups are too many for the log-rank test.")
        if not rows.columns["event"].any():
            raise DataError("No fitted row has an event, so there is nothing to compare.")
        within = rows.groups.get("within")
        if strata is not None:
            within = strata if within is None else strata * len(groups["within"]) + within
        sets = RiskSets.of(follow_up_of(rows), within)
        weights = np.ones(rows.size) if rows.weights is None else rows.weights
        dummies = np.equal.outer(np.arange(len(groups[name])), rows.groups[name]).astype(float).T
        turns = Turns.plan(sets, weights, None, "breslow")
        null = PartialLikelihood(dummies, None, weights, sets, turns).at(np.zeros(dummies.shape[1]))

        at_risk, events, g = sets.over_rows(weights), turns.total_weight, np.ones(sets.size)
        if rho:
            # Each time counts by a power of the pooled curve of its stratum, just before it.
            shares = pd.Series((1 - events / at_risk).clip(min=0)).groupby(sets.strata)
            g = shares.cumprod().groupby(sets.strata).shift(fill_value=1).to_numpy() ** rho
        observed = (weights[sets.events] * g[sets.event_times]) @ dummies[sets.events]
        expected = (weights * sets.over_times(g * null.hazard)) @ dummies

        variance = null.information(g**2)
        is_robust = bool(rows.clusters) or rows.sampling_weights is not None
        if not is_robust:
            variance = null.information(g**2 * quotient(at_risk - events, at_risk - 1, 1.0))
        values, vectors = np.linalg.eigh(variance)
        kept = values > _NO_VARIANCE * expected.max()
        contrasts = vectors[:, kept] / np.sqrt(values[kept])
        statistic, df = float(np.sum(((observed - expected) @ contrasts) ** 2)), int(kept.sum())
        if not df:
            raise DataError(
                "No two groups are at risk together in a stratum at the time of an event, so there "
                "is nothing to compare. Leave out any strata that the groups determine."
            )
        if is_robust:
            scores = weights[:, None] * null.score_residuals(g) @ contrasts
            statistic = independent_score_test(rows, scores)[0]
            if np.isnan(statistic):
                raise DataError(f"There are too few clusters for a log-rank test on {df} df.")
        table = pd.DataFrame({"observed": observed, "expected": expected}, groups[name])
        return LogRankTest(statistic, df, float(special.chdtrc(df, statistic)), table)


def logrank_pvalue(fit: Fit) -> float | None:
    """Return the p-value for the summary."""
    try:
        return GroupLogRank().test(fit, 0, None).pvalue
    except Error:
        # The summary has no such line where there is nothing to compare.
        return None
