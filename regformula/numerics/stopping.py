"""When the search for a GLM's maximum is over.

Newton's *decrement* is the fall in deviance that the next step promises. Over the dispersion, it is
that step's squared length in standard errors. So the search ends when the decrement is a negligible
share of one row's deviance, and the step is then taken as well.

That is not enough where the likelihood rises for ever: there the decrement vanishes while each step
still moves some row's η by about 1. Such a point is *drifting*.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import DataError
from regformula.numerics.deviance import GlmLikelihood
from regformula.numerics.families import Family
from regformula.numerics.newton import Point, has_converged

# The last step's square, per row, which leaves the information 9 digits. A rare level may take the
# whole decrement, so no more than so many rows count. No tolerance goes below the last number.
_PER_ROW, _MOST_ROWS, _TIGHTEST = 1e-19, 10_000, 1e-22
# Firth's iteration converges only linearly, so its last step says less about its error.
_FIRTH_MARGIN = 1e-3
# A deviance that falls below this share of its first value is a perfect fit's.
_PERFECT = 1e-9
# A drifting step changes some coefficient by more than this share. Since η stays below about 700
# where the information is not 0, the true share is nearer 1e-3.
_MOVING_COEFFICIENT = 1e-5
# It changes some η by more than the first number, plus the second's share of that η.
_MOVING_ROW, _MOVING_SHARE = 1e-3, 1e-6


@dataclass(frozen=True)
class Response:
    """The number of rows, their mean weight, and their weighted mean response."""

    rows: int
    weight: float
    mean: float

    @classmethod
    def of(cls, design: Design, family: Family) -> Response:
        """Measure the response, or raise if the family cannot have it."""

        def sums(block: Block) -> tuple[float, float, list[float]]:
            y = block.response
            return block.total(np.ones(block.size)), block.total(y), [y.min(), y.max()]

        weight, total, ends = design.reduce(sums)
        (low, high), least, most = family.support, min(ends), max(ends)
        if least < low or most > high or (family.is_open and least == low):
            name = design.schema.response
            need = "above 0" if family.is_open else "0 or more"
            if family.is_binomial:
                need = f'from 0 to 1. Name the event, as in "{name} == {most:g} ~ ..."'
            raise DataError(
                f"The response {name} ranges from {least:g} to {most:g}, "
                f"but in a {family.name} model it must be {need}."
            )
        rows = design.table.tally.rows
        return cls(rows, weight / rows, total / weight)


@dataclass(frozen=True)
class Stopping:
    """The rule for one fit. ``tol`` is the user's, and can only tighten it."""

    response: Response
    family: Family
    firth: bool
    tol: float
    first_deviance: float = 0.0

    def unit(self, point: Point) -> float:
        """Return the size of one row's share of the deviance."""
        response = self.response
        if self.family.has_scale:
            return max(point.deviance, _PERFECT * self.first_deviance) / response.rows
        # A row has as much information as its mean, which may be in any units.
        return response.weight * (min(response.mean, 1.0) or 1.0)

    def is_met(self, point: Point) -> bool:
        """Return whether the next step is negligible."""
        tolerance = _PER_ROW * min(self.response.rows, _MOST_ROWS)
        tolerance = max(min(tolerance, self.tol**2), _TIGHTEST)
        if self.firth:
            tolerance *= _FIRTH_MARGIN
        return has_converged(point, self.unit(point), tolerance)


def is_drifting(likelihood: GlmLikelihood, point: Point) -> bool:
    """Return whether the next step, however little it gains, still moves some row's η."""
    has_limit, step = not np.isnan(likelihood.link.limits[0]), point.step
    if not has_limit or (np.abs(step) <= _MOVING_COEFFICIENT * np.abs(point.coef)).all():
        return False
    eta, change = likelihood.columns.predictor(point.coef), likelihood.columns.predictor(step)

    def moving(block: Block) -> int:
        allowed = _MOVING_ROW + _MOVING_SHARE * np.abs(eta(block))
        return int(np.count_nonzero(np.abs(change(block)) > allowed))

    return bool(likelihood.design.reduce(moving))
