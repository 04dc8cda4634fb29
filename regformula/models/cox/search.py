"""Maximise the partial likelihood, which is concave.

The score costs a fifth of what the information does. So the first steps use the score alone, and
learn the curvature from it by the BFGS update. Newton's method then finishes, and mostly has only
to confirm the optimum.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from regformula.data.values import Array
from regformula.errors import ConvergenceError, SeparationError, count, listing
from regformula.models.cox.partial_likelihood import CoxPoint, Risks
from regformula.models.cox.risk_sets import RiskSets
from regformula.models.cox.sample import CoxSample
from regformula.numerics.newton import descend
from regformula.numerics.separation import Cone, Separation, distinct_rays, minimise_over_cone

# Monotone likelihoods: coefficients that are infinite, and the limits of the others.
#
# The partial likelihood rises for ever along a direction d if every event has the highest *level*
# x·d in its risk set, and some row at risk has a lower one (Bryson and Johnson 1981, "The incidence
# of monotone likelihood in the Cox model"). A group with no events is the usual cause. Far along d
# each risk set keeps only the rows on its event's level, so the limit is the Cox model with the
# levels as further strata.
#
# There is a constraint (x_event − x_row)·d ≥ 0 for each row of each risk set, far too many to write
# down. So the linear programme starts with a few, and adds those that its solution breaks.

# The tightest tolerance for constraints that HiGHS takes.
_FEASIBLE = 1e-10
# Levels this close, relative to the largest, are equal.
_SAME_LEVEL = 10 * _FEASIBLE
# The constraints to start with, for each coefficient.
_FIRST_RAYS = 20
# The most times that constraints are added.
_MOST_ROUNDS = 500
_ALMOST_MONOTONE = "The partial likelihood is almost monotone. Simplify the model."


def limit_of(sample: CoxSample) -> CoxSample:
    """Return the sample whose fit is the supremum of the likelihood: itself, if that is finite."""
    # Columns that were aliased from the start stay out of it.
    columns = replace(sample.design.basis, kept=np.append(0, sample.basis.kept))
    design, limit = sample.design.with_basis(columns), sample
    while len(limit.basis.kept) and (direction := _rising_direction(limit)) is not None:
        strata = _strata_by_level(limit.sets, limit.likelihood.x @ direction)
        before = len(limit.basis.kept)
        limit = CoxSample.centred(design, sample.rows, sample.follow_up, sample.ties, strata)
        if len(limit.basis.kept) == before:
            raise ConvergenceError(_ALMOST_MONOTONE)
        if (limit.sets.last - limit.sets.first == sample.follow_up.event).all():
            raise _complete(sample)
    return limit


def _complete(sample: CoxSample) -> SeparationError:
    """Return the error for a limit in which each event is alone in its risk set."""
    names = [sample.design.layout.names[column] for column in sample.basis.kept]
    return SeparationError(
        f"Complete separation: {listing(names, quote=False)} can put every event in its exact "
        "order, so the partial likelihood is monotone and no finite estimate exists. Remove "
        "terms, above all any that are computed from the time."
    )


def _rising_direction(sample: CoxSample) -> Array | None:
    """Return working coefficients along which the likelihood rises for ever, if there are any."""
    likelihood, sets = sample.likelihood, sample.sets
    # The columns are scaled but not rotated, so that the constraints of dummies stay sparse.
    scales = np.abs(likelihood.x).max(axis=0)
    x = likelihood.x / scales
    # The score is a positive mix of all constraints, so it is positive just if one is strict.
    score = likelihood.at(np.zeros(x.shape[1])).score / scales
    score /= np.abs(score).max() or 1
    rays = sparse.csr_array((0, x.shape[1]))
    rows, events = _latest_events(sets, _FIRST_RAYS * len(score))
    for _ in range(_MOST_ROUNDS):
        rays = sparse.vstack([rays, sparse.csr_array(_rays(x[events] - x[rows]))])
        best = minimise_over_cone(-score, rays, (-1, 1), primal_feasibility_tolerance=_FEASIBLE)
        if -best.fun < _SAME_LEVEL:
            return None
        levels = x @ best.x
        rows, events = _lowest_events(sets, levels)
        excess = levels[rows] - levels[events]
        worst = np.argsort(-excess)[: 4 * len(score)]
        worst = worst[excess[worst] > _SAME_LEVEL * np.abs(levels).max()]
        if not len(worst):
            return np.asarray(best.x / scales)
        rows, events = rows[worst], events[worst]
    raise ConvergenceError(_ALMOST_MONOTONE)


def _rays(differences: Array) -> Array:
    """Return the rows that are not zero, each scaled to a largest entry of 1."""
    sizes = np.abs(differences).max(axis=1)
    return np.asarray(differences[sizes > _SAME_LEVEL] / sizes[sizes > _SAME_LEVEL, None])


def _latest_events(sets: RiskSets, most: int) -> tuple[Array, Array]:
    """Return up to so many rows at risk, and for each the latest event that it outlived.

    These constraints chain the events together, and so imply most of the others.
    """
    event_at = np.empty(sets.size, dtype=np.intp)
    event_at[sets.last[sets.events] - 1] = sets.events
    rows = np.flatnonzero(sets.is_at_risk)
    rows = rows[:: len(rows) // most + 1]
    times = sets.last[rows] - 1 - np.isin(rows, sets.events)
    return rows, event_at[np.maximum(times, sets.first[rows])]


def _lowest_events(sets: RiskSets, levels: Array) -> tuple[Array, Array]:
    """Return the rows at risk, and for each the event of lowest level while it is at risk."""
    events = sets.events[np.argsort(levels[sets.events])]
    # lowest[k] is the first place in ``events`` among the ``width`` times from k on.
    lowest = np.full(sets.size, len(events))
    np.minimum.at(lowest, sets.last[events] - 1, np.arange(len(events)))
    rows = np.flatnonzero(sets.is_at_risk)
    first, last, found = sets.first[rows], sets.last[rows], np.empty_like(rows)
    width = 1
    while len(lowest):
        # Two windows of this width cover a run that is up to twice as long.
        fits = np.flatnonzero((last - first) // width == 1)
        found[fits] = np.minimum(lowest[first[fits]], lowest[last[fits] - width])
        lowest, width = np.minimum(lowest[:-width], lowest[width:]), 2 * width
    return rows, events[found]


def _strata_by_level(sets: RiskSets, levels: Array) -> Array:
    """Return a code for each level of each cohort, and one for the rows never at risk."""
    cohorts = np.where(sets.is_at_risk, sets.cohorts, -1)
    order = np.lexsort((levels, cohorts))
    is_higher = np.diff(levels[order]) > _SAME_LEVEL * np.abs(levels).max()
    strata = np.zeros(len(levels), dtype=np.intp)
    strata[order[1:]] = np.cumsum(is_higher | (np.diff(cohorts[order]) > 0))
    return strata


def separation_of(sample: CoxSample, limit: CoxSample) -> Separation | None:
    """Return the cone of directions that lead from a sample to its limit."""
    null, sets = limit.null, sample.sets
    if limit is sample or null is None:
        return None
    values = sample.design.collect(null.departures).T
    lengths = null.sizes @ np.abs(null.vectors)
    kinds = np.unique(np.round(values[sets.events] / lengths, 9), axis=0, return_inverse=True)[1]
    rays = []
    for kind in range(kinds.max() + 1):
        events = sets.events[kinds.ravel() == kind]
        happen = np.bincount(sets.last[events] - 1, minlength=sets.size)
        meets_them = sets.over_times(happen.astype(float)) > 0
        gaps = null.cleaned((values[events[0]] - values[meets_them]).T).T
        rays.append(distinct_rays(gaps / lengths))
    cone = Cone.of(np.unique(np.concatenate(rays), axis=0))
    fewer_times = limit.sets.last - limit.sets.first < sets.last - sets.first
    return Separation(null, cone, int(fewer_times.sum()))


# Maximise the partial likelihood, which is concave.

# Newton's decrement for each event at which the linear predictor is right to about 1e-10.
_DECREMENT = 1e-20
# The same where rounding error stops the descent first.
_STALLED_DECREMENT = 1e-14
_SCORE_STEPS, _STEPS_BEFORE_DOUBT = 15, 10
# An information this many times smaller than the spread of the columns may be vanishing.
_VANISHING = 1e7


class Optimum(NamedTuple):
    """The maximum, on the sample itself or, if the likelihood is monotone, on its limit."""

    sample: CoxSample
    point: CoxPoint
    iterations: int


def maximise(sample: CoxSample, maxiter: int, tol: float) -> Optimum:
    """Return the supremum of the partial likelihood. ``tol`` can only tighten the default."""
    decrement = min(_DECREMENT, tol**2)
    optimum = _search(sample, min(maxiter, _STEPS_BEFORE_DOUBT), decrement)
    if optimum is not None:
        inflation = np.linalg.solve(sample.root, optimum.point.root)
        if (inflation**2).sum() < _VANISHING:
            return optimum
    optimum = _search(limit_of(sample), maxiter, decrement)
    if optimum is None:
        raise ConvergenceError(
            f"The partial likelihood did not reach its maximum in {count(maxiter, 'step')}. "
            "Raise maxiter, or check the predictors and the offset for extreme values."
        )
    return optimum


def _search(sample: CoxSample, maxiter: int, decrement: float) -> Optimum | None:
    likelihood = sample.likelihood
    events = float(likelihood.event_weights.sum())
    unit = events / len(sample.sets.events)
    with np.errstate(all="ignore"):
        coef, risks, steps = _approach(sample, events, decrement)
        start = CoxPoint.of(coef, risks) or likelihood(np.zeros(len(coef)))
    if start is None:
        return None
    for iteration, point in enumerate(descend(likelihood, start, lambda _: unit)):
        if point.decrement <= decrement * events or iteration >= maxiter:
            break
    if isinstance(point, CoxPoint) and point.decrement <= _STALLED_DECREMENT * events:
        return Optimum(sample, point, steps + iteration)
    return None


def _approach(sample: CoxSample, events: float, decrement: float) -> tuple[Array, Risks, int]:
    """Return coefficients near the optimum, their risks, and the number of steps taken."""
    likelihood = sample.likelihood
    # With no effects, the information is about the columns' covariance for each event.
    inverse = sample.root @ sample.root.T * (sample.totals[:-1].sum() / events)
    coef = np.zeros(len(inverse))
    risks = likelihood.at(coef)
    for steps in range(_SCORE_STEPS):
        step = inverse @ risks.score
        slope = step @ risks.score
        if not slope > decrement * events:
            return coef, risks, steps
        trial = likelihood.at(coef + step)
        change = risks.score - trial.score
        curvature = step @ change
        # The second test stands in for the first where rounding hides the gain.
        is_better = trial.loglike > risks.loglike or step @ trial.score > -slope / 2
        if not (np.isfinite(trial.loglike) and curvature > 0 and is_better):
            return coef, risks, steps
        update = np.eye(len(coef)) - np.outer(step, change) / curvature
        inverse = update @ inverse @ update.T + np.outer(step, step) / curvature
        coef, risks = coef + step, trial
    return coef, risks, _SCORE_STEPS
