"""The search for a GLM's maximum, and what becomes of it if there is none.

Newton's method runs from the first point of `starts` until the rule of `stopping` is met. Near a
finite maximum its decrement squares at each step. If that only falls by a constant factor, rows may
be separated: they are looked for, and the search begins again without them. A fit that is still
drifting at the end is an error, never an estimate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import ConvergenceError, count
from regformula.numerics import head_start, separation
from regformula.numerics.absorbed import Absorbed
from regformula.numerics.deviance import GlmLikelihood
from regformula.numerics.factorization import NullSpace, factorize
from regformula.numerics.families import Family
from regformula.numerics.newton import Point, descend
from regformula.numerics.separation import Separation
from regformula.numerics.starts import first_point
from regformula.numerics.stopping import Response, Stopping, is_drifting

# A step is slow if it leaves this share of the decrement. On the way to infinity it leaves 1/e.
_SLOW = 0.02
# Separation is first looked for when a slow step leaves this share of one row's deviance, or this
# share of all rows'; and again whenever the decrement has fallen by the last factor.
_LOOK_AT, _LOOK_AT_IN_ALL, _LOOK_AGAIN = 1e-6, 1e-9, 1e-5
# A separated row's mean is about as near its response as the decrement says. It is a suspect within
# this multiple of that, and always within the second distance.
_SUSPECT_MARGIN, _ALWAYS_SUSPECT = 100, 1e-3
# If no step improves the deviance, a decrement below this share of one row's is rounding error.
_STALLED = 1e-14
# A mean this near the edge of its range, relative to the mean response, has reached it.
_EDGE = 1e-9


@dataclass(frozen=True, eq=False)
class Optimum:
    """A GLM's estimate in working columns.

    Attributes
    ----------
    design : Design
        The fitted rows.
    root : ndarray
        The upper triangle U, where U U' is the inverse information at unit dispersion.
    rank : int
        The number of coefficients that are not aliased, absorbed levels included.
    """

    design: Design
    family: Family
    coef: Array
    root: Array
    deviance: float
    rank: int
    iterations: int
    null: NullSpace | None
    separation: Separation | None
    absorbed: Absorbed | None = None


class Search:
    """One maximisation of a likelihood, whose design is in shifted columns."""

    def __init__(self, likelihood: GlmLikelihood, maxiter: int, tol: float) -> None:
        family, link = likelihood.family, likelihood.link
        self._whole, self._maxiter, self._iterations = likelihood, maxiter, 0
        self._response = Response.of(likelihood.design, family)
        self._stopping = Stopping(self._response, family, likelihood.firth, tol)
        self._null: NullSpace | None = None
        self._separation: Separation | None = None
        reaches_limit = link.limits[0] == family.support[0] and not family.is_open
        self._may_separate = reaches_limit and not likelihood.firth

    def run(self) -> tuple[GlmLikelihood, Point]:
        """Return the maximum, and the likelihood of the rows that are not separated."""
        if found := head_start.maximum(self._whole, self._stopping, self._maxiter):
            point, self._iterations = found
            return self._whole, point
        factors = factorize(self._whole.design)
        self._whole, self._null = replace(self._whole, design=factors.design), factors.null
        return self._from(self._whole, first_point(self._whole, factors, self._response.mean))

    def _from(self, likelihood: GlmLikelihood, start: Point) -> tuple[GlmLikelihood, Point]:
        self._stopping = replace(self._stopping, first_deviance=start.deviance)
        return self.maximise(likelihood, start)

    def maximise(self, likelihood: GlmLikelihood, start: Point) -> tuple[GlmLikelihood, Point]:
        """Iterate to the optimum or, if rows separate, to the optimum of the others."""
        stopping, rows = self._stopping, self._response.rows
        row_deviance = max(stopping.unit(start), stopping.first_deviance / rows)
        look_at = row_deviance * max(_LOOK_AT, _LOOK_AT_IN_ALL * rows)
        previous = np.inf
        for steps, point in enumerate(descend(likelihood, start, stopping.unit)):
            self._iterations += 1
            if stopping.is_met(point):
                if not is_drifting(likelihood, point):
                    return likelihood, point
                if self._may_end_adrift(likelihood, point):
                    break
            if self._may_separate and point.decrement > _SLOW * previous:
                self._check_not_complete(point)
                if point.decrement < look_at:
                    look_at = _LOOK_AGAIN * point.decrement
                    if rest := self._without_separated(likelihood, point):
                        return self._from(*rest)
            if steps >= self._maxiter:
                break
            previous = point.decrement
        is_flat = stopping.is_met(point) or (
            steps < self._maxiter and point.decrement < _STALLED * stopping.unit(point)
        )
        drifts = is_drifting(likelihood, point)
        if drifts and self._may_separate and (rest := self._without_separated(likelihood, point)):
            return self._from(*rest)
        if is_flat and (not drifts or self._may_end_adrift(likelihood, point)):
            return likelihood, point
        raise self._failure(likelihood, point, is_flat, is_out_of_steps=steps >= self._maxiter)

    def _may_end_adrift(self, likelihood: GlmLikelihood, point: Point) -> bool:
        """Return whether a drifting point will do, provided that no rows prove separated."""
        return False

    def optimum(self, likelihood: GlmLikelihood, point: Point, observed: bool) -> Optimum:
        """Take the last step, and return the estimate with its observed or expected information."""
        final = self._final(likelihood, point, observed)
        return Optimum(
            likelihood.design.restricted(None),
            likelihood.family,
            point.coef + point.step,
            final.root,
            max(final.deviance, 0.0),
            len(self._whole.design.basis.kept),
            self._iterations,
            self._null,
            self._separation,
        )

    def _final(self, likelihood: GlmLikelihood, point: Point, observed: bool) -> Point:
        """Return the deviance and information that the errors rest on."""
        if advice := self._boundary_advice(likelihood, point):
            raise ConvergenceError(f"The fit has no interior optimum. {advice}")
        family = likelihood.family
        # With a natural link, the last point of the search already has them.
        if likelihood.firth or (family.is_natural(likelihood.link) and not family.has_scale):
            return point
        final = likelihood.point(point.coef + point.step, observed)
        if final is None:
            raise ConvergenceError(
                "The information is singular at the optimum. Simplify the model."
            )
        return final

    def _check_not_complete(self, point: Point) -> None:
        """Raise if the coefficients so far put every row on its own side, which is a proof."""
        design, link = self._whole.design, self._whole.link
        # A row on the wrong side has a deviance of 2 log 2 or more, so this saves most passes.
        if self._separation or point.deviance > 2 * self._response.weight:
            return
        eta = self._whole.columns.predictor(point.coef)

        def misplaced(block: Block) -> int:
            return int(np.count_nonzero(eta(block) * separation.sides(link, block.response) <= 0))

        if not design.reduce(misplaced):
            low, high = self._whole.family.support
            direction = design.basis.to_shifted(point.coef[: len(design.basis.kept)])
            varies = low < self._response.mean < high
            raise separation.complete(design, direction if varies else np.zeros(len(direction)))

    def _without_separated(
        self, likelihood: GlmLikelihood, point: Point
    ) -> tuple[GlmLikelihood, Point] | None:
        """Return the likelihood of the other rows and a start, if more rows separate than known."""
        whole, known = self._whole, self._separation
        shifted = likelihood.design.basis.to_shifted(point.coef)
        distance = max(_SUSPECT_MARGIN * point.decrement / self._response.weight, _ALWAYS_SUSPECT)
        # Among counts, the positive ones settle enough, and every zero can be a suspect.
        if not whole.family.is_binomial or known:
            distance = np.inf
        found = separation.find(whole.design, whole.link, shifted, distance)
        if found is None or (known and found[0].rows <= known.rows):
            return None
        self._separation, factors = found
        rest = replace(likelihood, design=factors.design)
        return rest, first_point(rest, factors, self._response.mean)

    def _failure(
        self, likelihood: GlmLikelihood, point: Point, is_flat: bool, is_out_of_steps: bool
    ) -> ConvergenceError:
        if is_flat:
            return ConvergenceError(
                "The fit has no finite optimum: the mean of some rows keeps moving towards "
                "the edge of its range. Remove those rows, or use another link."
            )
        advice = self._boundary_advice(likelihood, point)
        if is_out_of_steps:
            return ConvergenceError(
                f"The fit did not converge in {count(self._maxiter, 'iteration')}. "
                + (advice or "Raise maxiter, or simplify the model.")
            )
        return ConvergenceError(
            "The fit did not converge: no step improves the likelihood. "
            + (advice or "Look for extreme rows, or use another link.")
        )

    def _boundary_advice(self, likelihood: GlmLikelihood, point: Point) -> str:
        """Return what to say if some means are at or past the edge of their range, else ""."""
        (low, high), link = likelihood.family.support, likelihood.link
        if link.power is not None and link.power > 0:
            low += _EDGE * abs(self._response.mean)
        elif link.name == "log" and high < np.inf:
            low = -np.inf
        else:
            return ""
        fitted = likelihood.fitted(point.coef)

        def outside(block: Block) -> int:
            mean = fitted(block).mean
            return int(np.count_nonzero((mean <= low) | (mean >= high - _EDGE)))

        if not (rows := likelihood.design.reduce(outside)):
            return ""
        return (
            f"With the {link.name} link, the likelihood peaks where the mean of "
            f"{count(rows, 'row')} leaves its range. Use another link."
        )
