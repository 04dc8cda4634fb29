"""What a Cox fit computes from its rows on demand: residuals, scores and tests."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Profile, Residuals, Scores
from regformula.core.fit import Fit
from regformula.core.working import CONSTANT
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.inference.cluster_shares import Regressors
from regformula.inference.coefficients import hazard_ratios
from regformula.inference.diagnostics import Diagnostics, RobustTest, Test
from regformula.inference.score_test import score_test
from regformula.inference.survival import ProportionalHazards
from regformula.models.cox import diagnostics
from regformula.models.cox.monotone import limit_of
from regformula.models.cox.partial_likelihood import Risks
from regformula.models.cox.sample import Sample
from regformula.numerics.newton import Objective


class _Fitted(NamedTuple):
    """The sample as it was given, the same or its limit, and the fitted risks in that."""

    sample: Sample
    limit: Sample
    risks: Risks


def _fitted(fit: Fit) -> _Fitted:
    sample = Sample.of(fit.design, fit.statistic("ties"))
    limit = limit_of(sample) if fit.working.main.separation else sample
    return _Fitted(sample, limit, limit.likelihood.at(fit.working.coef))


def _null(fit: Fit) -> Risks:
    likelihood = fit.once(_fitted).sample.likelihood
    return likelihood.at(np.zeros(likelihood.x.shape[1]))


def llnull(fit: Fit) -> float:
    """Return the log partial likelihood with all coefficients at 0."""
    return fit.once(_null).loglike


def score_pvalue(fit: Fit) -> float | None:
    """Return the p-value of the score test that all coefficients are 0: the log-rank test."""
    if fit.schema.inputs.sampling_weights:
        return None
    null = fit.once(_null)
    if not len(null.score):
        return np.nan
    if fit.covariance.is_robust:
        sample = fit.once(_fitted).sample
        contributions = sample.likelihood.weights[:, None] * null.score_residuals()
        return score_test(fit, sample.rows, contributions)[2]
    statistic = null.score @ np.linalg.solve(null.information(), null.score)
    return float(special.chdtrc(len(null.score), statistic))


def concordance(fit: Fit) -> float:
    """Return Harrell's C."""
    sample, limit, risks = fit.once(_fitted)
    weights = sample.likelihood.weights
    pairs = diagnostics.comparable_pairs(sample.sets, weights)
    # The pairs that the limit has put in different strata are all in the right order.
    parted = 0 if limit is sample else pairs - diagnostics.comparable_pairs(limit.sets, weights)
    right = diagnostics.concordant_pairs(limit.sets, weights, risks.eta) + parted
    return right / pairs if pairs else np.nan


class HazardChecks(ProportionalHazards, Diagnostics):
    """The test of proportional hazards, which is also the model's table of diagnostics."""

    def test(self, fit: Fit, transform: str) -> pd.DataFrame:
        """Return the test for each term, and last for all together."""
        _, limit, risks = fit.once(_fitted)
        kept, raw_columns = limit.basis.kept, _raw_columns(limit.basis)
        terms = {
            label: raw_columns[:, np.isin(kept, span)]
            for label, span in limit.design.layout.spans.items()
            if label != "Intercept"
        }
        terms["GLOBAL"] = np.eye(len(kept))
        return diagnostics.proportional_hazards(fit, limit, risks, terms, transform)

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return the same as checks."""
        meaning = "A small p-value means that the hazard ratio changes over time."
        return {
            f"Proportional hazards: {term}": RobustTest(statistic, df, p_value, meaning)
            for term, statistic, df, p_value in self.test(fit, "km").itertuples()
        }


def ph_pvalue(fit: Fit) -> float | None:
    """Return the p-value of the test of proportional hazards for all terms together."""
    if fit.schema.inputs.sampling_weights:
        return None
    return float(HazardChecks().test(fit, "km")["p_value"].iloc[-1])


def hazard_ratio_table(fit: Fit) -> pd.DataFrame:
    """Return the hazard ratios with their 95% intervals, for the summary."""
    table = hazard_ratios(fit, 0.05)[["estimate", "conf_low", "conf_high"]]
    return table.set_axis(["exp(Coef.)", "[0.025", "0.975]"], axis=1).rename_axis(None)


def schoenfeld_residuals(fit: Fit) -> pd.DataFrame:
    """Return each event's columns less their mean in its risk set, in the order of the rows."""
    _, limit, risks = fit.once(_fitted)
    names = [limit.design.layout.names[column] for column in limit.basis.kept]
    resid = risks.schoenfeld_residuals() @ _raw_columns(limit.basis)
    return pd.DataFrame(resid, fit.design.index[limit.sets.events], names).reindex(
        columns=fit.names
    )


def _raw_columns(basis: Basis) -> Array:
    """Return the weights on the working columns that give each raw one, up to a constant."""
    return np.asarray(np.linalg.inv(basis.to_raw(np.eye(len(basis.kept)))[basis.kept]))


def _martingale(fit: Fit) -> Array:
    _, limit, risks = fit.once(_fitted)
    return np.asarray(limit.follow_up.event - risks.expected)


def _deviance(fit: Fit) -> Array:
    _, limit, risks = fit.once(_fitted)
    resid = _martingale(fit)
    deviance = -2 * (resid + special.xlogy(limit.follow_up.event, risks.expected))
    return np.asarray(np.sign(resid) * np.sqrt(np.maximum(deviance, 0)))


RESIDUALS = Residuals({"response": _martingale, "martingale": _martingale, "deviance": _deviance})


class ScoreResiduals(Scores, Regressors):
    """Lin and Wei's (1989) scores. Each entry is a weight on a constant, not on a column."""

    def columns(self, fit: Fit) -> tuple[Design, list[Basis]]:
        """Return rows that carry their scores."""
        _, limit, risks = fit.once(_fitted)
        scores = risks.score_residuals().T * limit.likelihood.weights
        rows = replace(limit.rows, columns={str(j): line for j, line in enumerate(scores)})
        # With no coefficients, the model's own empty columns stand in.
        bases = [CONSTANT] * len(scores) or fit.working.bases
        return fit.design.with_rows(rows).with_basis(bases[0]), bases

    def regressors(self, fit: Fit) -> tuple[Design, list[Basis]]:
        """Return the columns about their means among the rows that are compared."""
        limit = fit.once(_fitted).limit
        columns = {str(j): column for j, column in enumerate(limit.likelihood.x.T)}
        design = Design.of_arrays(columns, limit.rows, intercept=False)
        return design, [design.basis]

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return the scores that the rows carry."""
        return np.array(list(block.rows.columns.values()) or [np.zeros(block.size)])


class PartialProfile(Profile):
    """Profiles of the partial likelihood."""

    def objective(self, fit: Fit) -> Objective:
        """Return −2 log L as a function of the working coefficients."""
        return fit.once(_fitted).limit.likelihood
