"""Maximise the partial likelihood, which is concave, or find its limit if it is monotone.

The score costs a fifth of what the information does, so the search starts with the quasi-Newton
steps of `numerics.warm_start`. Newton's method then mostly has only to confirm the optimum. If it
cannot, or the information has nearly vanished there, some coefficients may be infinite.

The partial likelihood rises for ever along a direction d if every event has the highest *level*
x·d in its risk set, and some row at risk has a lower one (Bryson and Johnson 1981, "The incidence
of monotone likelihood in the Cox model"). A group with no events is the usual cause. Far along d
each risk set keeps only the rows on its event's level, so the limit is the Cox model with the
levels as further strata.

There is a constraint (x_event − x_row)·d ≥ 0 for each row of each risk set, far too many to write
down. So the linear programme starts with a few, and adds those that its solution breaks.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from regformula.data.values import Array
from regformula.errors import ConvergenceError, SeparationError, count, listing
from regformula.models.cox.partial_likelihood import CoxPoint
from regformula.models.cox.risk_sets import RiskSets
from regformula.models.cox.sample import CoxSample, cases_with_controls
from regformula.numerics.newton import StoppingRule, iterate, tolerance_for
from regformula.numerics.separation import (
    Cone,
    Separation,
    distinct_rays,
    lengths,
    minimise_over_cone,
)
from regformula.numerics.warm_start import quasi_newton

# After this many of Newton's steps, the likelihood is checked for being monotone.
_STEPS_BEFORE_DOUBT = 10
# An information this many times smaller than the spread of the columns may be vanishing.
_VANISHING = 1e7
# A decrement for each event that will do where rounding error stops the progress.
_STALLED = 1e-14
# The tightest tolerance for constraints that HiGHS takes.
_FEASIBLE = 1e-10
# Levels this close, relative to the largest, are equal.
_SAME_LEVEL = 10 * _FEASIBLE
# The constraints to start with, for each coefficient.
_FIRST_RAYS = 20
# The most times that constraints are added.
_MOST_ROUNDS = 500
_ALMOST_MONOTONE = "The partial likelihood is almost monotone. Simplify the model."


class CoxOptimum(NamedTuple):
    """The maximum, on the sample itself or, if the likelihood is monotone, on its limit."""

    sample: CoxSample
    point: CoxPoint
    iterations: int


def maximise(sample: CoxSample, maxiter: int, tol: float) -> CoxOptimum:
    """Return the supremum of the partial likelihood. ``tol`` can only tighten the default."""
    optimum = _finite_maximum(sample, min(maxiter, _STEPS_BEFORE_DOUBT), tol)
    if optimum is not None:
        inflation = np.linalg.solve(sample.root, optimum.point.root)
        if (inflation**2).sum() < _VANISHING:
            return optimum
    optimum = _finite_maximum(limit_of(sample), maxiter, tol)
    if optimum is None:
        raise ConvergenceError(
            f"The partial likelihood did not reach its maximum in {count(maxiter, 'step')}. "
            "Raise maxiter, or check the predictors and the offset for extreme values."
        )
    return optimum


def _finite_maximum(sample: CoxSample, maxiter: int, tol: float) -> CoxOptimum | None:
    """Return where Newton's method converges from a warm start, or None if it does not."""
    likelihood, events = sample.likelihood, len(sample.sets.events)
    event_weight = float(likelihood.event_weights.sum())
    rule = StoppingRule(tolerance_for(events, tol), _STALLED * events, unit=event_weight / events)

    def score_at(coef: Array) -> Array | None:
        risks = likelihood.at(coef)
        return risks.score if np.isfinite(risks.loglike) else None

    # With no effects, the information is about the columns' covariance for each event.
    zero = np.zeros(len(sample.root))
    root = sample.root * np.sqrt(sample.totals[:-1].sum() / event_weight)
    with np.errstate(all="ignore"):
        warm = quasi_newton(score_at, zero, root, rule.tolerance * rule.unit)
    start = likelihood(warm.coef) or likelihood(zero)
    if start is None:
        return None
    run = iterate(lambda point, step: likelihood(point.coef + step), start, rule, maxiter)
    return CoxOptimum(sample, run.point, warm.passes + run.steps) if run.has_converged else None


def limit_of(sample: CoxSample) -> CoxSample:
    """Return the sample whose fit is the supremum of the likelihood: itself, if that is finite."""
    # Columns that were aliased from the start stay out of it.
    columns = replace(sample.design.basis, kept=np.append(0, sample.basis.kept))
    design, limit = sample.design.with_basis(columns), sample
    while len(limit.basis.kept) and (direction := _rising_direction(limit)) is not None:
        strata = _strata_by_level(limit.sets, limit.likelihood.x @ direction)
        if sample.ties == "exact" and not cases_with_controls(sample.follow_up, strata).any():
            raise _complete(sample)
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
    if sample.ties == "exact":
        return SeparationError(
            f"Complete separation: {listing(names, quote=False)} can tell the cases from the "
            "controls in every set, so no finite estimate exists. Remove terms."
        )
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
    rows, events = _latest_events(sets, likelihood.rivals, _FIRST_RAYS * len(score))
    for _ in range(_MOST_ROUNDS):
        rays = sparse.vstack([rays, sparse.csr_array(_rays(x[events] - x[rows]))])
        best = minimise_over_cone(-score, rays, (-1, 1), primal_feasibility_tolerance=_FEASIBLE)
        if -best.fun < _SAME_LEVEL:
            return None
        levels = x @ best.x
        rows, events = _lowest_events(sets, likelihood.rivals, levels)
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


def _latest_events(sets: RiskSets, rivals: Array, most: int) -> tuple[Array, Array]:
    """Return up to so many rows at risk, and for each the latest event that it outlived.

    These constraints chain the events together, and so imply most of the others.
    """
    event_at = np.empty(sets.size, dtype=np.intp)
    event_at[sets.last[sets.events] - 1] = sets.events
    rows = np.flatnonzero(rivals)
    rows = rows[:: len(rows) // most + 1]
    times = sets.last[rows] - 1 - np.isin(rows, sets.events)
    return rows, event_at[np.maximum(times, sets.first[rows])]


def _lowest_events(sets: RiskSets, rivals: Array, levels: Array) -> tuple[Array, Array]:
    """Return the rows at risk, and for each the event of lowest level while it is at risk."""
    events = sets.events[np.argsort(levels[sets.events])]
    # lowest[k] is the first place in ``events`` among the ``width`` times from k on.
    lowest = np.full(sets.size, len(events))
    np.minimum.at(lowest, sets.last[events] - 1, np.arange(len(events)))
    rows = np.flatnonzero(rivals)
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
    sizes = lengths(null)
    kinds = np.unique(np.round(values[sets.events] / sizes, 9), axis=0, return_inverse=True)[1]
    rays = []
    for kind in range(kinds.max() + 1):
        events = sets.events[kinds.ravel() == kind]
        happen = np.bincount(sets.last[events] - 1, minlength=sets.size)
        meets_them = (sets.over_times(happen.astype(float)) > 0) & sample.likelihood.rivals
        gaps = null.cleaned((values[events[0]] - values[meets_them]).T).T
        rays.append(distinct_rays(gaps / sizes))
    cone = Cone.of(np.unique(np.concatenate(rays), axis=0))
    fewer_times = limit.sets.last - limit.sets.first < sets.last - sets.first
    return Separation(null, cone, int(fewer_times.sum()))
