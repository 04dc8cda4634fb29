"""What a Cox fit computes from its rows on demand: tests, concordance, residuals and scores.

Harrell's concordance is the share of comparable pairs in which the row with the earlier event has
the higher risk, with equal risks counting a half. An event is comparable with each row that is
still at risk then, except other events at that time.

The test of proportional hazards is the score test for adding x·g(t) to the model, where g is a
function of time (Grambsch and Therneau 1994, "Proportional hazards tests and diagnostics based on
weighted residuals"). It is ``cox.zph`` of version 3 of R's survival package. With clusters or
sampling weights, the variance of that score is estimated from the rows' score residuals instead.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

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
from regformula.errors import DataError, Error, choose
from regformula.inference.covariances.cluster_shares import Regressors
from regformula.inference.diagnostics.assumptions import Diagnostics, RobustTest, Test
from regformula.inference.hypotheses.score import is_simple_sample, score_test
from regformula.inference.parameters import hazard_ratios
from regformula.inference.survival import ProportionalHazards
from regformula.models.cox.partial_likelihood import Risks
from regformula.models.cox.risk_sets import RiskSets, rank
from regformula.models.cox.sample import CoxSample
from regformula.models.cox.search import limit_of
from regformula.numerics.newton import Objective
from regformula.report.plots import survival as plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Equal rows may get linear predictors that differ by this share, from the order of a sum.
_SAME_RISK = 1e-12
# A direction with less than this share of the information of x·g(t) left has none.
_NO_INFORMATION = 1e-10


class FittedRisks(NamedTuple):
    """The rows of a fit, at its estimates.

    Attributes
    ----------
    sample : CoxSample
        The rows as they were given.
    limit : CoxSample
        The same, unless the likelihood is monotone. It then has the further strata of the limit.
    risks : Risks
        The sums over the risk sets of ``limit``.
    """

    sample: CoxSample
    limit: CoxSample
    risks: Risks


def fitted_risks(fit: Fit) -> FittedRisks:
    """Sort the rows into risk sets again, since an estimate keeps none. Use with ``fit.once``."""
    sample = CoxSample.of(fit.design, fit.statistic("ties"), fit.statistic("cause"))
    limit = limit_of(sample) if fit.working.is_separated else sample
    return FittedRisks(sample, limit, limit.likelihood.at(fit.working.coef))


def _null_risks(fit: Fit) -> Risks:
    likelihood = fit.once(fitted_risks).sample.likelihood
    return likelihood.at(np.zeros(likelihood.x.shape[1]))


def llnull(fit: Fit) -> float:
    """Return the log partial likelihood with all coefficients at 0."""
    return fit.once(_null_risks).loglike


def score_pvalue(fit: Fit) -> float | None:
    """Return the p-value of the score test that all coefficients are 0: the log-rank test."""
    if fit.schema.inputs.sampling_weights:
        return None
    null = fit.once(_null_risks)
    if not len(null.score):
        return np.nan
    if fit.covariance.is_robust:
        sample = fit.once(fitted_risks).sample
        contributions = sample.likelihood.weights[:, None] * null.score_residuals()
        return score_test(fit, sample.rows, contributions)[2]
    statistic = null.score @ np.linalg.solve(null.information(), null.score)
    return float(special.chdtrc(len(null.score), statistic))


def concordance(fit: Fit) -> float:
    """Return Harrell's C."""
    sample, limit, risks = fit.once(fitted_risks)
    weights = sample.likelihood.weights
    pairs = _comparable_pairs(sample.sets, weights)
    # The pairs that the limit has put in different strata are all in the right order.
    separated = 0 if limit is sample else pairs - _comparable_pairs(limit.sets, weights)
    concordant = _concordant_pairs(limit.sets, weights, risks.eta) + separated
    return concordant / pairs if pairs else np.nan


def _comparable_pairs(sets: RiskSets, weights: Array) -> float:
    """Return the number of comparable pairs. Each counts with the product of its weights."""
    events, low, high = _earlier_events(sets)
    running = np.append(0, np.cumsum(weights[events]))
    return float(weights @ (running[high] - running[low]))


def _concordant_pairs(sets: RiskSets, weights: Array, eta: Array) -> float:
    """Return how many of the comparable pairs a linear predictor puts in the right order."""
    # Rounding error is on the scale of the largest value, so all are moved to that scale.
    ranks = rank(eta + 2 * np.abs(eta).max(), _SAME_RISK)[1]
    events, low, high = _earlier_events(sets)
    higher, equal = _weight_above(ranks[events], weights[events], low, high, ranks)
    return float(weights @ (higher + equal / 2))


def _earlier_events(sets: RiskSets) -> tuple[Array, Array, Array]:
    """Return the events in order, and for each row the slice low:high of them that it outlasts."""
    events = sets.events[np.argsort(sets.event_times)]
    before = np.append(0, np.cumsum(np.bincount(sets.event_times)))
    last = sets.last.copy()
    # An event does not outlast the others at its own time.
    last[events] -= 1
    return events, before[sets.first], before[last]


def _weight_above(
    ranks: Array, weights: Array, low: Array, high: Array, queries: Array
) -> tuple[Array, Array]:
    """Return the weight of ``ranks[low:high]`` above each query, and the weight equal to it.

    This is a wavelet matrix, which answers n queries in n log n steps. The ranks are sorted one bit
    at a time, from the highest. Each query's slice holds the ranks that share its bits so far.
    Where its next bit is 0, those whose bit is 1 are above it.
    """
    higher = np.zeros(len(queries))
    for bit in reversed(range(int(queries.max()).bit_length())):
        is_set, query_is_set = (ranks >> bit) & 1 == 1, (queries >> bit) & 1 == 1
        running = np.append(0, np.cumsum(weights * is_set))
        higher += np.where(query_is_set, 0, running[high] - running[low])
        # Where each place goes once the ranks without this bit are moved to the front.
        front = np.append(0, np.cumsum(~is_set))
        moved = np.concatenate([front, front[-1] + np.arange(len(front)) - front])
        side = np.where(query_is_set, len(front), 0)
        low, high = moved[side + low], moved[side + high]
        order = np.argsort(is_set, kind="stable")
        ranks, weights = ranks[order], weights[order]
    running = np.append(0, np.cumsum(weights))
    return higher, running[high] - running[low]


class HazardChecks(ProportionalHazards, Diagnostics):
    """The test of proportional hazards, which is also the model's table of diagnostics."""

    def test(self, fit: Fit, transform: str) -> pd.DataFrame:
        """Return the score test of x·g(t) for each term, and last for all together."""
        _, sample, risks = fit.once(fitted_risks)
        sets, weights = sample.sets, sample.likelihood.weights
        g = _function_of_time(sample, transform)[sets.ticks]
        # Neither the origin nor the unit of g matters, since x itself is in the model.
        g = (g - g[sets.event_times].mean()) / (np.ptp(g) or np.inf)
        score = (weights[sets.events] * g[sets.event_times]) @ risks.schoenfeld_residuals()

        # The score's variance is the information of x·g(t), less the part that x explains.
        with_x, information = risks.information(g), risks.information(g**2)
        regression_on_x = np.linalg.solve(risks.information(), with_x)
        variance = information - with_x @ regression_on_x
        row_scores = None
        if not is_simple_sample(fit):
            residuals = risks.score_residuals(g) - risks.score_residuals() @ regression_on_x
            row_scores = weights[:, None] * residuals

        terms = _columns_by_term(sample)
        tests: list[tuple[float, float]] = []
        for columns in terms.values():
            directions = _uncorrelated_directions(columns, information, variance)
            if row_scores is None:
                z = score @ directions
                tests.append((z @ z if len(z) else np.nan, len(z)))
            else:
                tests.append(score_test(fit, sample.rows, row_scores @ directions)[:2])
        table = pd.DataFrame(tests, pd.Index(terms, name="term"), ["statistic", "df"])
        return table.assign(p_value=special.chdtrc(table["df"], table["statistic"]))

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return `test` as rows of the table of diagnostics."""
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


def _columns_by_term(sample: CoxSample) -> dict[str, Array]:
    """Return each term's raw columns as combinations of the working ones, and last all columns."""
    kept, raw_columns = sample.basis.kept, _raw_columns(sample.basis)
    terms = {
        label: raw_columns[:, np.isin(kept, span)]
        for label, span in sample.design.layout.spans.items()
        if label != "Intercept"
    }
    return terms | {"GLOBAL": np.eye(len(kept))}


def _uncorrelated_directions(columns: Array, information: Array, variance: Array) -> Array:
    """Return combinations of a term's columns whose scores are uncorrelated, with variance 1."""
    # At one length, or a column in large units would make the others look like nothing.
    lengths = np.sqrt((columns * (information @ columns)).sum(axis=0))
    scaled = columns / np.where(lengths > 0, lengths, 1)
    # Once the information is I, each variance is the share that x has not explained.
    directions = scaled @ _whitening(scaled.T @ information @ scaled, unit=0)
    return np.asarray(directions @ _whitening(directions.T @ variance @ directions, unit=1))


def _whitening(matrix: Array, unit: float) -> Array:
    """Return V with V'MV = I, leaving out directions that are nothing beside ``unit`` or M."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > _NO_INFORMATION * values.max(initial=unit)
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]))


def _function_of_time(sample: CoxSample, transform: str) -> Array:
    """Return g at each time on the clock. As in R, it ignores the strata and ``weights``."""
    choose("transform", transform, ["km", "rank", "identity", "log"])
    follow_up, frequencies = sample.follow_up, sample.rows.frequencies
    clock = follow_up.clock
    if transform == "identity":
        return clock
    if transform == "log":
        if clock[sample.sets.ticks].min() <= 0:
            raise DataError('transform="log" needs positive event times. Use "km" or "rank".')
        return np.log(clock, out=np.zeros(len(clock)), where=clock > 0)
    counts = np.ones(sample.rows.size) if frequencies is None else frequencies
    exits = np.bincount(follow_up.stop, counts, len(clock))
    if transform == "rank":
        return np.asarray(np.cumsum(exits) - exits / 2)
    entries = 0 if follow_up.start is None else np.bincount(follow_up.start, counts, len(clock))
    at_risk = np.cumsum((exits - entries)[::-1])[::-1]
    events = np.bincount(follow_up.stop, counts * follow_up.event, len(clock))
    kaplan_meier = np.cumprod(1 - events / np.where(events > 0, at_risk, 1))
    return np.asarray(1 - np.append(1, kaplan_meier[:-1]))


def hazard_ratio_table(fit: Fit) -> pd.DataFrame:
    """Return the hazard ratios with their 95% intervals, for the summary."""
    table = hazard_ratios(fit, 0.05)[["estimate", "conf_low", "conf_high"]]
    return table.set_axis(["exp(Coef.)", "[0.025", "0.975]"], axis=1).rename_axis(None)


def schoenfeld_residuals(fit: Fit) -> pd.DataFrame:
    """Return each event's columns less their mean in its risk set, in the order of the rows."""
    _, limit, risks = fit.once(fitted_risks)
    names = [limit.design.layout.names[column] for column in limit.basis.kept]
    resid = risks.schoenfeld_residuals() @ _raw_columns(limit.basis)
    return pd.DataFrame(resid, fit.design.index[limit.sets.events], names).reindex(
        columns=fit.names
    )


def scaled_schoenfeld_residuals(fit: Fit) -> pd.DataFrame:
    """Return b + d V s for each of d events: about the coefficients at its time, plus noise."""
    _, limit, risks = fit.once(fitted_risks)
    changes = risks.schoenfeld_residuals() @ fit.working.bread @ fit.gradients.T
    values = fit.params + limit.likelihood.event_weights.sum() * changes
    return pd.DataFrame(values, fit.design.index[limit.sets.events], fit.names)


SCHOENFELD = {
    "resid_schoenfeld": schoenfeld_residuals,
    "resid_scaled_schoenfeld": scaled_schoenfeld_residuals,
}


def plot_schoenfeld(
    fit: Fit, variable: str | None, by: str | None, ax: Axes | None, alpha: float
) -> Figure:
    """Draw the scaled Schoenfeld residuals against time, for one term or column or for all."""
    if by is not None:
        raise Error("by= is not for this 'schoenfeld' plot. It has a panel for each coefficient.")
    limit = fit.once(fitted_risks).limit
    resid = scaled_schoenfeld_residuals(fit).loc[:, np.isfinite(fit.params)]
    if variable is not None:
        layout = limit.design.layout
        columns = {name: [name] for name in resid}
        columns |= {label: layout.names[s.start : s.stop] for label, s in layout.spans.items()}
        choose("term or coefficient", variable, [name for name in columns if name != "Intercept"])
        resid = resid.filter(columns[variable])
    events, sets = limit.sets.events, limit.sets
    places = _function_of_time(limit, "km")[sets.ticks][sets.event_times]
    coefficients = pd.Series(fit.params, fit.names)[resid.columns]
    times, weights = limit.rows.response[events], limit.likelihood.weights[events]
    errors = pd.Series(fit.bse, fit.names)[resid.columns]
    return plots.draw_residuals(resid, times, places, weights, coefficients, errors, ax, alpha)


def _raw_columns(basis: Basis) -> Array:
    """Return the weights on the working columns that give each raw one, up to a constant."""
    return np.asarray(np.linalg.inv(basis.to_raw(np.eye(len(basis.kept)))[basis.kept]))


def _martingale(fit: Fit) -> Array:
    _, limit, risks = fit.once(fitted_risks)
    return np.asarray(limit.follow_up.event - risks.expected)


def _deviance(fit: Fit) -> Array:
    _, limit, risks = fit.once(fitted_risks)
    resid = _martingale(fit)
    deviance = -2 * (resid + special.xlogy(limit.follow_up.event, risks.expected))
    return np.asarray(np.sign(resid) * np.sqrt(np.maximum(deviance, 0)))


RESIDUALS = Residuals({"response": _martingale, "martingale": _martingale, "deviance": _deviance})


class ScoreResiduals(Scores, Regressors):
    """Lin and Wei's (1989) score residuals, for sandwich covariances.

    A sandwich expects each score to be a weight times the row's columns, and these are not. So each
    coefficient gets a linear predictor whose one column is 1, with the score itself as the weight.
    """

    def scores(self, fit: Fit) -> Array:
        """Return the rows' scores, with a line for each coefficient."""
        _, limit, risks = fit.once(fitted_risks)
        return np.asarray(risks.score_residuals().T * limit.likelihood.weights)

    def centred(self, fit: Fit) -> Array:
        """Return the working columns as lines, centred within cohorts."""
        return fit.once(fitted_risks).limit.likelihood.x.T

    def columns(self, fit: Fit) -> tuple[Design, list[Basis]]:
        """Return rows that carry their scores."""
        scores, rows = self.scores(fit), fit.design.held("The Cox model")
        rows = replace(rows, columns={str(j): line for j, line in enumerate(scores)})
        # With no coefficients, the model's own empty columns stand in.
        bases = [CONSTANT] * len(scores) or fit.working.bases
        return fit.design.with_rows(rows).with_basis(bases[0]), bases

    def regressors(self, fit: Fit) -> tuple[Design, list[Basis]]:
        """Return the columns about their means among the rows that are compared."""
        columns = {str(j): column for j, column in enumerate(self.centred(fit))}
        design = Design.of_arrays(columns, fit.design.held("The Cox model"), intercept=False)
        return design, [design.basis]

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return the scores that the rows carry."""
        return np.array(list(block.rows.columns.values()) or [np.zeros(block.size)])


class PartialProfile(Profile):
    """Profiles of the partial likelihood."""

    def objective(self, fit: Fit) -> Objective:
        """Return −2 log L as a function of the working coefficients."""
        return fit.once(fitted_risks).limit.likelihood
