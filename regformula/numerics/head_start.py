"""A quicker way to a large GLM's maximum: fit a sample, and correct that on all rows.

The sample's estimate is within a few of its standard errors of the answer. From there, steps
converge even with stale information, which is the costly part of a pass. So that is mostly computed
twice: near the answer, and at it (the chord method; Kelley 1995, "Iterative Methods for Linear and
Nonlinear Equations", section 5.4).

This may change the time, never the outcome. It is tried only where the likelihood has a single
peak, and at any doubt it gives up, and the full search starts afresh.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import InMemory
from regformula.errors import Error
from regformula.numerics.deviance import GlmLikelihood
from regformula.numerics.factorization import factorize, is_well_conditioned
from regformula.numerics.newton import Point, descend
from regformula.numerics.starts import first_point
from regformula.numerics.stopping import Stopping, is_drifting

# It pays from so many rows, and so many for each column.
_FEWEST_ROWS, _ROWS_PER_COLUMN = 4000, 800
# The sample has one row in 25, and if it can 400 for each column, but never over a quarter.
_THINNING, _SAMPLE_PER_COLUMN, _LEAST_THINNING = 25, 400, 4
# The most steps on the sample, and passes over all rows.
_STEPS = 12
# Each pass must cut the decrement to this share. On the way to infinity it falls only to 1/e.
_PROGRESS = 0.1
# The information is renewed if a pass leaves more than this share; and for the last pass, which is
# foreseen by taking the latest share times the second number.
_GOOD_PROGRESS, _CAUTION = 1e-2, 3


def maximum(
    likelihood: GlmLikelihood, stopping: Stopping, maxiter: int
) -> tuple[Point, int] | None:
    """Return the maximum in the likelihood's own columns and the passes that it took, or None."""
    design = likelihood.design
    if (
        not isinstance(design.table, InMemory)
        or design.table.rows.size < max(_ROWS_PER_COLUMN * len(design.names), _FEWEST_ROWS)
        or likelihood.firth
        or not likelihood.family.is_concave(likelihood.link)
        or maxiter < 2 * _STEPS
    ):
        return None
    try:
        point = _from_sample(likelihood, design.table, stopping)
    except Error:
        return None
    if point is None:
        return None
    previous, is_exact = np.inf, False
    for passes in range(1, _STEPS + 1):
        coef = point.coef + point.step
        point = likelihood(coef) if is_exact else _with_score_at(likelihood, point, coef)
        if point is None:
            return None
        if is_exact and stopping.is_met(point):
            is_sure = is_well_conditioned(point.information, point.root)
            return (point, passes) if is_sure and not is_drifting(likelihood, point) else None
        rate = point.decrement / previous
        if not rate < _PROGRESS and not stopping.is_met(point):
            return None
        expected = replace(point, score=point.score * np.sqrt(_CAUTION * rate))
        is_exact = passes == 1 or rate > _GOOD_PROGRESS or stopping.is_met(expected)
        previous = max(point.decrement, np.finfo(float).tiny)
    return None


def _from_sample(likelihood: GlmLikelihood, table: InMemory, stopping: Stopping) -> Point | None:
    """Fit a sample, and return its estimate with the information scaled up to all rows."""
    design, rows = likelihood.design, table.rows.size
    wanted = min(_SAMPLE_PER_COLUMN * len(design.names), rows // _LEAST_THINNING)
    # An odd stride is less likely to keep in step with a pattern of the rows.
    stride = rows // max(wanted, rows // _THINNING) // 2 * 2 + 1
    sample = table.rows.select(np.arange(0, rows, stride))
    factors = factorize(design.with_rows(sample.part(0, sample.size)))
    # If the sample has full rank, so have all rows.
    if factors.null or len(factors.design.basis.replaced):
        return None
    sampled = replace(likelihood, design=factors.design)
    start, ratio = first_point(sampled, factors, stopping.response.mean), rows / sample.size
    for _, point in zip(range(_STEPS), descend(sampled, start, stopping.unit), strict=False):
        whole = Point(
            point.coef,
            point.deviance * ratio,
            point.score * ratio,
            point.information * ratio,
            point.root / np.sqrt(ratio),
        )
        # What this step leaves is then less than the sample's own error.
        if point.decrement < np.sqrt(sample.size) * stopping.unit(whole):
            return whole
    return None


def _with_score_at(likelihood: GlmLikelihood, point: Point, coef: Array) -> Point | None:
    """Return the point at other coefficients, with only its score brought up to date."""
    fitted = likelihood.fitted(coef)

    def score(block: Block) -> Array:
        with np.errstate(all="ignore"):
            return block.tdot(fitted(block).score)

    with np.errstate(all="ignore"):
        moved = replace(point, coef=coef, score=likelihood.design.reduce(score))
        return moved if np.isfinite(moved.decrement) else None
