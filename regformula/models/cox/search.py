"""Maximise the partial likelihood, which is concave.

The score costs a fifth of what the information does. So the first steps use the score alone, and
learn the curvature from it by the BFGS update. Newton's method then finishes, and mostly has only
to confirm the optimum.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regformula.data.values import Array
from regformula.errors import ConvergenceError, count
from regformula.models.cox.monotone import limit_of
from regformula.models.cox.partial_likelihood import CoxPoint, Risks
from regformula.models.cox.sample import Sample
from regformula.numerics.newton import descend

# Newton's decrement for each event at which the linear predictor is right to about 1e-10.
_DECREMENT = 1e-20
# The same where rounding error stops the descent first.
_STALLED_DECREMENT = 1e-14
_SCORE_STEPS, _STEPS_BEFORE_DOUBT = 15, 10
# An information this many times smaller than the spread of the columns may be vanishing.
_VANISHING = 1e7


class Optimum(NamedTuple):
    """The maximum, on the sample itself or, if the likelihood is monotone, on its limit."""

    sample: Sample
    point: CoxPoint
    iterations: int


def maximise(sample: Sample, maxiter: int, tol: float) -> Optimum:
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


def _search(sample: Sample, maxiter: int, decrement: float) -> Optimum | None:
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


def _approach(sample: Sample, events: float, decrement: float) -> tuple[Array, Risks, int]:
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
