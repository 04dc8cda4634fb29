"""A warm start for Newton's method on many rows, from passes that cost less than its own.

The information is the costly part of a pass, and steps converge even if it is only roughly right.
So a large fit has three stages:

1. Fit a sample of the rows. Its estimate is within a few of its standard errors of the answer, and
   its information, scaled up, is within a few per cent of that of all rows.
2. Take quasi-Newton steps from there. They compute only the score of all rows, and correct the
   information by the BFGS update (Nocedal and Wright 2006, "Numerical Optimization", section 6.1).
3. Run Newton's method, which mostly has only to confirm the optimum in one pass.

Since Newton's method has the last word, a warm start may change the time, but never the outcome. A
model that has a rough information without a sample, as Cox's does, leaves out the first stage.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import InMemory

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
# The most quasi-Newton steps.
_MOST_STEPS = 15
# The next step may leave this many times the share of the decrement that the last one did.
_CAUTION = 3

# The score at some coefficients, or None if it cannot be had.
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
    return design.with_rows(chosen.gathered())


def quasi_newton(score_at: Score, coef: Array, root: Array, tolerance: float) -> WarmStart:
    """Take BFGS steps from ``coef``, given a rough inverse root of the information there.

    They end once the next is expected to leave a decrement below ``tolerance``, or if one fails.
    """
    score, inverse = score_at(coef), root @ root.T
    if score is None:
        return WarmStart(coef, 0)
    step = inverse @ score
    decrement = expected = step @ score
    for passes in range(1, _MOST_STEPS + 1):
        if not expected > tolerance:
            return WarmStart(coef + step, passes)
        new_score = score_at(coef + step)
        # With no deviance at hand, the slope along the step tells whether it went much too far.
        if new_score is None or not -decrement / 2 < step @ new_score < decrement:
            break
        inverse = _bfgs_update(inverse, step, score - new_score)
        coef, score = coef + step, new_score
        step, before = inverse @ score, decrement
        decrement = step @ score
        expected = decrement * min(_CAUTION * decrement / before, 1)
    return WarmStart(coef, passes + 1)


def _bfgs_update(inverse: Array, step: Array, fall_in_score: Array) -> Array:
    """Return the inverse information, corrected to agree with what a step did to the score."""
    curvature, implied_step = step @ fall_in_score, inverse @ fall_in_score
    mixed = np.outer(step, implied_step)
    weight = 1 + implied_step @ fall_in_score / curvature
    return np.asarray(inverse + (weight * np.outer(step, step) - mixed - mixed.T) / curvature)
