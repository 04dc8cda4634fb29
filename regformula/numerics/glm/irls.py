"""The search for a GLM's maximum, and what becomes of it if there is none.

Newton's method runs from the first point of `starts` until the rule of `stopping` is met. Near a
finite maximum its decrement squares at each step. If that only falls by a constant factor, rows may
be separated: they are looked for, and the search begins again without them. A fit that is still
drifting at the end is an error, never an estimate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import ConvergenceError, DataError, Error, count
from regformula.numerics import separation
from regformula.numerics.absorbed.factors import Absorbed
from regformula.numerics.absorbed.projection import TOLERANCE, Dummies
from regformula.numerics.factorization import (
    Factorization,
    NullSpace,
    factorize,
    is_well_conditioned,
)
from regformula.numerics.glm.deviance import GlmLikelihood
from regformula.numerics.glm.families import Family
from regformula.numerics.newton import Point, descend, has_converged
from regformula.numerics.separation import Separation

# Where the search for a GLM's maximum begins.
#
# A start is the least-squares fit of g(m) - offset on the columns, where g is the link and m a
# guess at the means: the mean response in every row, or halfway from that to each row's own. With
# absorbed factors, effects that match each level's mean are tried first.

# How far inside its range a mean is moved that lies on the edge.
_MARGIN = 0.1


def first_point(likelihood: GlmLikelihood, factors: Factorization, mean: float) -> Point:
    """Return the best valid start, given the factorised columns and the mean response."""
    family, link = likelihood.family, likelihood.link
    low, high = family.support
    centre = mean if low < mean < high else float(np.clip(mean, low + _MARGIN, high - _MARGIN))
    points = []
    for coef in _candidates(likelihood, factors, centre):
        if point := likelihood(coef):
            points.append(point)
            # With its natural link a likelihood has one peak, so any valid start will do.
            if family.is_natural(link):
                break
    if not points:
        raise ConvergenceError(
            f"No valid starting values were found for the {link.name} link. "
            "Add an intercept, check the offset, or use another link."
        )
    return min(points, key=lambda point: point.deviance)


def _candidates(
    likelihood: GlmLikelihood, factors: Factorization, centre: float
) -> Iterator[Array]:
    """Yield the coefficients nearest to a constant mean, and to means halfway to the responses."""
    link, dummies = likelihood.link, likelihood.dummies

    def target(pull: float, block: Block) -> Array:
        with np.errstate(all="ignore"):
            eta = link.forward(centre + pull * (block.response - centre) if pull else centre)
        eta = eta - (np.zeros(block.size) if block.rows.offset is None else block.rows.offset)
        return np.asarray(np.nan_to_num(eta, posinf=0, neginf=0))

    if dummies is not None:
        effects = _matching_level_means(likelihood, dummies)
        yield np.concatenate([np.zeros(len(factors.root)), *effects])
    for pull in (0.0, 0.5):
        yield _regression(factors, dummies, partial(target, pull))


def _regression(
    factors: Factorization, dummies: Dummies | None, values: Callable[[Block], Array]
) -> Array:
    """Return the least-squares coefficients of some values."""
    design, root = factors.design, factors.root
    products = design.reduce(lambda block: block.tdot(times(block.rows.weights, values(block))))
    slopes = np.asarray(root @ (products @ root))
    if dummies is None:
        return slopes
    # The columns are within the factors, so the two regressions are separate.
    effects = dummies.regress(design.collect(values), design.weights, TOLERANCE)
    return np.concatenate([slopes, *effects])


def _matching_level_means(likelihood: GlmLikelihood, dummies: Dummies) -> list[Array]:
    """Return effects that move each level's mean to that of its responses, factor by factor.

    For a log link this is one round of iterative proportional fitting. Levels whose responses
    differ a million times over would otherwise take Newton's method a step for each factor of e.
    """
    link, rows = likelihood.link, likelihood.design.held("Absorbing factors")
    eta = np.zeros(rows.size) if rows.offset is None else rows.offset
    weighted, effects = times(rows.weights, rows.response), list[Array]()
    with np.errstate(all="ignore"):
        for codes, size in zip(dummies.codes, dummies.sizes, strict=True):
            weight = np.bincount(codes, rows.weights, size)
            wanted = link.forward(quotient(np.bincount(codes, weighted, size), weight, np.nan))
            if effects or rows.offset is not None:
                means = np.bincount(codes, times(rows.weights, link.inverse(eta)), size)
                wanted -= link.forward(quotient(means, weight, np.nan))
            effects.append(np.nan_to_num(wanted, posinf=0, neginf=0))
            eta = eta + effects[-1].take(codes)
    return effects


# When the search for a GLM's maximum is over.
#
# Newton's *decrement* is the fall in deviance that the next step promises. Over the dispersion, it
# is that step's squared length in standard errors. So the search ends when the decrement is a
# negligible share of one row's deviance, and the step is then taken as well.
#
# That is not enough where the likelihood rises for ever: there the decrement vanishes while each
# step still moves some row's η by about 1. Such a point is *drifting*.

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


# A quicker way to a large GLM's maximum: fit a sample, and correct that on all rows.
#
# The sample's estimate is within a few of its standard errors of the answer. From there, steps
# converge even with stale information, which is the costly part of a pass. So that is mostly
# computed twice: near the answer, and at it (the chord method; Kelley 1995, "Iterative Methods for
# Linear and Nonlinear Equations", section 5.4).
#
# This may change the time, never the outcome. It is tried only where the likelihood has a single
# peak, and at any doubt it gives up, and the full search starts afresh.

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


# The search for a GLM's maximum, and what becomes of it if there is none.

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
        if found := maximum(self._whole, self._stopping, self._maxiter):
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
