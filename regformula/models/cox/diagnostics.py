"""How well a Cox model orders the times, and whether its hazards are proportional.

Harrell's concordance is the share of comparable pairs in which the row with the earlier event has
the higher risk, with equal risks counting a half. An event is comparable with each row that is
still at risk then, except other events at that time.

The test of proportional hazards is the score test for adding x·g(t) to the model, where g is a
function of time (Grambsch and Therneau 1994, "Proportional hazards tests and diagnostics based on
weighted residuals"). It is ``cox.zph`` of version 3 of R's survival package. With clusters or
sampling weights, the variance of that score is estimated from the rows' score residuals instead.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import DataError, choose
from regformula.inference.score_test import is_simple_sample, score_test
from regformula.models.cox.partial_likelihood import Risks
from regformula.models.cox.risk_sets import RiskSets, rank
from regformula.models.cox.sample import Sample

# Equal rows may get linear predictors that differ by this share, from the order of a sum.
_SAME_RISK = 1e-12
# A direction with less than this share of the information of x·g(t) left has none.
_NO_INFORMATION = 1e-10


def comparable_pairs(sets: RiskSets, weights: Array) -> float:
    """Return the number of comparable pairs. Each counts with the product of its weights."""
    events, low, high = _earlier_events(sets)
    running = np.append(0, np.cumsum(weights[events]))
    return float(weights @ (running[high] - running[low]))


def concordant_pairs(sets: RiskSets, weights: Array, eta: Array) -> float:
    """Return how many of the comparable pairs a linear predictor puts in the right order."""
    # Rounding error is on the scale of the largest value, so all are moved to that scale.
    ranks = rank(eta + 2 * np.abs(eta).max(), _SAME_RISK)[1]
    events, low, high = _earlier_events(sets)
    higher, equal = _compare(ranks[events], weights[events], low, high, ranks)
    return float(weights @ (higher + equal / 2))


def _earlier_events(sets: RiskSets) -> tuple[Array, Array, Array]:
    """Return the events in order, and for each row the run of them that it outlasts."""
    events = sets.events[np.argsort(sets.event_times)]
    before = np.append(0, np.cumsum(np.bincount(sets.event_times)))
    last = sets.last.copy()
    last[events] -= 1
    return events, before[sets.first], before[last]


def _compare(
    ranks: Array, weights: Array, low: Array, high: Array, queries: Array
) -> tuple[Array, Array]:
    """Return the weight of ``ranks[low:high]`` above each query, and the weight equal to it.

    The ranks are sorted one bit at a time, from the highest. Each query follows the run of those
    that share its bits so far, and counts those that part from it upwards.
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


def proportional_hazards(
    fit: Fit, sample: Sample, risks: Risks, terms: Mapping[str, Array], transform: str
) -> pd.DataFrame:
    """Return the test for each term, given as columns of weights on the working columns."""
    sets, weights = sample.sets, sample.likelihood.weights
    g = _transformed(sample, transform)[sets.ticks]
    # Neither the origin nor the unit of g matters, since x itself is in the model.
    g = (g - g[sets.event_times].mean()) / (np.ptp(g) or np.inf)
    score = (weights[sets.events] * g[sets.event_times]) @ risks.schoenfeld_residuals()
    cross, square = risks.information(g), risks.information(g**2)
    explained = np.linalg.solve(risks.information(), cross)
    variance = square - cross @ explained
    contributions = None
    if not is_simple_sample(fit):
        residuals = risks.score_residuals(g) - risks.score_residuals() @ explained
        contributions = weights[:, None] * residuals
    tests: list[tuple[float, float]] = []
    for columns in terms.values():
        # At one length, or a column in large units would make the others look like nothing.
        lengths = np.sqrt((columns * (square @ columns)).sum(axis=0))
        scaled = columns / np.where(lengths > 0, lengths, 1)
        directions = scaled @ _whitening(scaled.T @ square @ scaled, 0)
        directions = directions @ _whitening(directions.T @ variance @ directions, 1)
        if contributions is not None:
            tests.append(score_test(fit, sample.rows, contributions @ directions)[:2])
            continue
        effects = score @ directions
        tests.append((effects @ effects if len(effects) else np.nan, len(effects)))
    table = pd.DataFrame(tests, pd.Index(terms, name="term"), ["statistic", "df"])
    return table.assign(p_value=special.chdtrc(table["df"], table["statistic"]))


def _whitening(matrix: Array, unit: float) -> Array:
    """Return V with V'MV = I, leaving out directions that are nothing beside ``unit`` or M."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > _NO_INFORMATION * values.max(initial=unit)
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]))


def _transformed(sample: Sample, transform: str) -> Array:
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
