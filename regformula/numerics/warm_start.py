"""A warm start for Newton's method on many rows, from passes that cost less than its own.

The information is the costly part of a pass, and steps converge even if it is only roughly right.
So a large fit goes through these stages:

1. Fit a sample of the rows. Its estimate is within a few of its standard errors of the answer.
2. Step from there by the score of all rows and the sample's information, scaled up.
3. Compute the information of all rows once, now that the answer is near.
4. Take quasi-Newton steps, which compute only the score and update that information by BFGS
   (Nocedal and Wright 2006, "Numerical Optimization", section 6.1).

Newton's method then has mostly only to confirm the optimum. It always has the last word, so a warm
start may change the time, but never the outcome. A model that has a rough information without a
sample, as Cox's does, uses the last stage alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.numerics.newton import Objective, Point

# With fewer rows than this, a pass costs little more than its overhead.
_FEWEST_ROWS = 4000
# A sample is of use if it has this many rows for each coefficient,
_FEWEST_PER_COEFFICIENT = 40
# and gains little from more than this many.
_ENOUGH_PER_COEFFICIENT = 400
# It has at most one row in this many,
_SHORTEST_STRIDE = 5
# and at least one in this many.
_LONGEST_STRIDE = 25
# If this many quasi-Newton steps from the exact information are too few, Newton's are quicker.
_MOST_STEPS = 4
# The next step may leave this many times the share of the decrement that the last ones did.
_CAUTION = 10

# The score at some coefficients, or None where they are not valid.
Score = Callable[[Array], Array | None]


class WarmStart(NamedTuple):
    """Coefficients for Newton's method to start from, and the passes over all rows that it took."""

    coef: Array
    passes: int


def sample_of(design: Design, coefficients: int) -> Design | None:
    """Return every so many rows, if there are enough in memory for that to save time."""
    if not isinstance(design.table, InMemory):
        return None
    rows, coefficients = design.table.rows, max(coefficients, 1)
    if rows.size < max(_FEWEST_ROWS, _SHORTEST_STRIDE * _FEWEST_PER_COEFFICIENT * coefficients):
        return None
    stride = rows.size // (_ENOUGH_PER_COEFFICIENT * coefficients)
    stride = min(max(stride, _SHORTEST_STRIDE), _LONGEST_STRIDE)
    # An odd stride does not fall in step with rows that alternate.
    if stride % 2 == 0:
        stride += 1
    chosen = rows.select(np.arange(0, rows.size, stride))
    return design.with_rows(chosen.part(0, chosen.size))


def from_sample(
    objective: Objective, score_at: Score, coef: Array, root: Array, tolerance: float
) -> WarmStart:
    """Take a sample's estimate through stages 2 to 4, towards a decrement of ``tolerance``.

    ``root`` is the inverse root of the sample's information, scaled up to all rows.
    """
    score = score_at(coef)
    near: Point | None = None if score is None else objective(coef + root @ (score @ root))
    if near is None:
        return WarmStart(coef, 2)
    start = quasi_newton(score_at, near.coef, near.score, near.root, tolerance, _MOST_STEPS)
    return WarmStart(start.coef, 2 + start.passes)


def quasi_newton(
    score_at: Score, coef: Array, score: Array, root: Array, tolerance: float, most_steps: int
) -> WarmStart:
    """Take BFGS steps from ``coef`` and its ``score``, given a rough inverse root there.

    They end once the next is expected to leave a decrement below ``tolerance``, or if one fails.
    """
    inverse = root @ root.T
    step = inverse @ score
    decrement, share_left = step @ score, 1.0
    for passes in range(most_steps):
        if not decrement * min(_CAUTION * share_left, 1) > tolerance:
            return WarmStart(coef + step, passes)
        new_score = score_at(coef + step)
        # With no deviance at hand, the slope along the step tells whether it went much too far.
        if new_score is None or not -decrement / 2 < step @ new_score < decrement:
            return WarmStart(coef, passes + 1)
        inverse = _bfgs_update(inverse, step, score - new_score)
        coef, score = coef + step, new_score
        step, before = inverse @ score, decrement
        decrement = step @ score
        share_left = decrement / before
    return WarmStart(coef, most_steps)


def _bfgs_update(inverse: Array, step: Array, fall_in_score: Array) -> Array:
    """Return the inverse information, corrected to agree with what a step did to the score."""
    curvature, implied_step = step @ fall_in_score, inverse @ fall_in_score
    mixed = np.outer(step, implied_step)
    weight = 1 + implied_step @ fall_in_score / curvature
    return np.asarray(inverse + (weight * np.outer(step, step) - mixed - mixed.T) / curvature)
