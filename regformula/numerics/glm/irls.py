"""The fit of a GLM by Newton's method, which is iteratively reweighted least squares.

`GlmSearch` reads from top to bottom:

1. Check the response against the family's range.
2. On many rows, try a warm start (see `warm_start`). At any doubt, set it aside.
3. Otherwise find the aliased columns, and start from a least-squares fit.
4. Run Newton's method (see `newton`). Each step is a weighted regression (see `deviance`).
5. If the steps are slow, look for separated rows (see `separated_rows`). If there are any, go back
   to the least-squares start without them.
6. Take the last step, and report the information there.

A negligible decrement is not enough to stop. Where the likelihood rises for ever, the decrement
vanishes while each step still moves some row's η by about 1. Such a fit is *diverging*. Unless
separation explains that, it is an error, never an estimate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import ConvergenceError, DataError, Error, count
from regformula.numerics import warm_start
from regformula.numerics.absorbed.factors import Absorbed
from regformula.numerics.absorbed.projection import Dummies
from regformula.numerics.factorization import (
    Factorization,
    NullSpace,
    factorize,
    is_well_conditioned,
)
from regformula.numerics.glm.deviance import GlmLikelihood, GlmPoint
from regformula.numerics.glm.families import Family
from regformula.numerics.glm.separated_rows import find_separation, sides
from regformula.numerics.links import Link
from regformula.numerics.newton import Point, Run, StoppingRule, iterate, moves_on, tolerance_for
from regformula.numerics.separation import Separation, complete_separation

# The most steps on the sample of a warm start, and the most after it.
_WARM_STEPS = 12
# How far inside its range a starting mean is moved that lies on the edge.
_MARGIN = 0.1
# Firth's iteration converges only linearly, so its tolerance is smaller by this factor.
_FIRTH_TOLERANCE = 1e-3
# A deviance that falls below this share of its first value is a perfect fit's.
_PERFECT = 1e-9
# A mean this near the edge of its range, relative to the mean response, has reached it.
_EDGE = 1e-9

# Separation is first looked for when a slow step leaves this share of one row's deviance,
_FIRST_LOOK = 1e-6
# or this share of all rows',
_FIRST_LOOK_IN_ALL = 1e-9
# and again whenever the decrement has fallen to this share.
_NEXT_LOOK = 1e-5
# A separated row's mean is about as near its response as the decrement says. A row may be separated
# if it is within this multiple of that,
_SUSPECT_MARGIN = 100
# or within this distance.
_ALWAYS_SUSPECT = 1e-3

# A diverging step changes some coefficient by more than this share. Since η stays below about 700
# where the information is not 0, the true share is nearer 1e-3.
_MOVING_COEFFICIENT = 1e-5
# It changes some row's η by more than this,
_MOVING_ROW = 1e-3
# plus this share of that η.
_MOVING_SHARE = 1e-6


@dataclass(frozen=True, eq=False)
class GlmOptimum:
    """A GLM's estimate in working columns.

    Attributes
    ----------
    design : Design
        The fitted rows.
    root : ndarray
        The upper triangle U, where U U' is the inverse information at unit dispersion.
    rank : int
        The number of coefficients that are not aliased, absorbed levels included.
    tally : ndarray or float
        What the likelihood's ``tally`` adds up to.
    """

    design: Design
    family: Family
    coef: Array
    root: Array
    deviance: float
    rank: int
    iterations: int
    tally: Array | float
    null: NullSpace | None
    separation: Separation | None
    absorbed: Absorbed | None = None


@dataclass(frozen=True)
class ResponseSummary:
    """The number of rows, their mean weight, and their weighted mean response."""

    rows: int
    weight: float
    mean: float

    @classmethod
    def of(cls, design: Design, family: Family) -> ResponseSummary:
        """Measure the response, or raise if the family cannot have it."""

        def sums(block: Block) -> tuple[float, float, list[float]]:
            y = block.response
            return block.total_weight, block.total(y), [y.min(), y.max()]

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


class GlmSearch:
    """One maximisation of a likelihood, whose design is in shifted columns.

    Call `run`, and then `optimum` with what it returns.
    """

    def __init__(self, likelihood: GlmLikelihood, maxiter: int, tol: float) -> None:
        family, link = likelihood.family, likelihood.link
        self._of_all_rows, self._maxiter, self._iterations = likelihood, maxiter, 0
        self._response = ResponseSummary.of(likelihood.design, family)
        self._rule = _stopping_rule(likelihood, self._response, tol)
        self._starting_row_deviance = 0.0
        self._null: NullSpace | None = None
        self._separation: Separation | None = None
        # Rows can only be separated if their response is a mean that takes an infinite η.
        reaches_limit = link.limits[0] == family.support[0] and not family.is_open
        self._may_separate = reaches_limit and not likelihood.firth

    def run(self) -> tuple[GlmLikelihood, Point]:
        """Return the likelihood of the rows that are not separated, and its maximum."""
        if maximum := self._from_warm_start():
            return self._of_all_rows, maximum
        factors = factorize(self._of_all_rows.design)
        self._null = factors.null
        self._of_all_rows = likelihood = replace(self._of_all_rows, design=factors.design)
        return self._from_cold_start(likelihood, factors)

    def _from_warm_start(self) -> Point | None:
        """Return the maximum of a large likelihood that can have only one, or None at any doubt."""
        likelihood, design = self._of_all_rows, self._of_all_rows.design
        is_concave = likelihood.family.is_concave(likelihood.link) and not likelihood.firth
        if not is_concave or self._maxiter < 2 * _WARM_STEPS:
            return None
        sample = warm_start.sample_of(design, len(design.names))
        if sample is None or (rough := self._fit_of_sample(sample)) is None:
            return None
        sampled_share = sample.table.tally.rows / self._response.rows
        root = rough.root * np.sqrt(sampled_share)
        unit = self._rule.unit_at(replace(rough, deviance=rough.deviance / sampled_share))
        coef, tolerance = rough.coef + rough.step, self._rule.tolerance * unit
        coef, passes = warm_start.quasi_newton(likelihood.score, coef, root, tolerance)
        if (start := likelihood(coef)) is None:
            return None
        run = iterate(moves_on(likelihood), start, self._rule, _WARM_STEPS, pause_below=np.inf)
        point = run.point
        # The columns have not been factorised, so they must prove well conditioned as they are.
        is_sound = self._rule.is_met(point) and is_well_conditioned(point.information, point.root)
        if not is_sound or is_diverging(likelihood, point):
            return None
        self._iterations = passes + run.steps + 1
        return point

    def _fit_of_sample(self, sample: Design) -> Point | None:
        """Return a point whose next step leaves less error than the sample's own."""
        with suppress(Error):
            factors = factorize(sample)
            # If the sample has full rank, so have all rows.
            if factors.null or len(factors.design.basis.replaced):
                return None
            likelihood = replace(self._of_all_rows, design=factors.design)
            start = _starting_point(likelihood, factors, self._response.mean)
            rows = sample.table.tally.rows
            dispersion_rows = rows if likelihood.family.has_scale else np.inf
            rule = replace(self._rule, tolerance=np.sqrt(rows), rows=dispersion_rows)
            run = iterate(moves_on(likelihood), start, rule, _WARM_STEPS)
            return run.point if run.has_converged else None
        return None

    def _from_cold_start(
        self, likelihood: GlmLikelihood, factors: Factorization
    ) -> tuple[GlmLikelihood, Point]:
        start = _starting_point(likelihood, factors, self._response.mean)
        self._starting_row_deviance = start.deviance / self._response.rows
        if likelihood.family.has_scale:
            # The deviance of a perfect fit is rounding error, and no measure of the dispersion.
            self._rule = replace(self._rule, unit=_PERFECT * self._starting_row_deviance)
        return self.maximise(likelihood, start)

    def maximise(self, likelihood: GlmLikelihood, point: Point) -> tuple[GlmLikelihood, Point]:
        """Iterate from a point to the maximum or, if rows separate, to that of the others."""
        row_deviance = max(self._rule.unit_at(point), self._starting_row_deviance)
        look_below = row_deviance * max(_FIRST_LOOK, _FIRST_LOOK_IN_ALL * self._response.rows)
        # Where rows may separate, every slow step is a pause.
        pause_below = np.inf if self._may_separate else 0.0
        move, is_settled = moves_on(likelihood), partial(self._is_settled, likelihood)
        steps_left = self._maxiter
        self._iterations += 1
        while True:
            run = iterate(move, point, self._rule, steps_left, pause_below, is_settled)
            point, steps_left = run.point, steps_left - run.steps
            self._iterations += run.steps
            if run.reason != "paused":
                break
            self._check_not_completely_separated(point)
            if point.decrement < look_below:
                if rest := self._unseparated(likelihood, point):
                    return self._from_cold_start(*rest)
                look_below = _NEXT_LOOK * point.decrement
        is_suspect = self._may_separate and self._ended_diverging(likelihood, run)
        if is_suspect and (rest := self._unseparated(likelihood, point)):
            return self._from_cold_start(*rest)
        if run.reason == "converged" or (run.has_converged and is_settled(point)):
            return likelihood, point
        raise self._failure(likelihood, run)

    def _is_settled(self, likelihood: GlmLikelihood, point: Point) -> bool:
        """Return whether a point with a negligible decrement will do."""
        return not is_diverging(likelihood, point)

    def _ended_diverging(self, likelihood: GlmLikelihood, run: Run[Point]) -> bool:
        # A run that converged has passed this test already.
        return run.reason != "converged" and is_diverging(likelihood, run.point)

    def _check_not_completely_separated(self, point: Point) -> None:
        """Raise if the coefficients so far put every row on its own side, which is a proof."""
        likelihood, design = self._of_all_rows, self._of_all_rows.design
        # A row on the wrong side has a deviance of 2 log 2 or more, so this saves most passes.
        if self._separation or point.deviance > 2 * self._response.weight:
            return
        eta = likelihood.columns.predictor(point.coef)

        def misplaced(block: Block) -> int:
            return int(np.count_nonzero(eta(block) * sides(likelihood.link, block.response) <= 0))

        if not design.reduce(misplaced):
            low, high = likelihood.family.support
            direction = design.basis.to_shifted(point.coef[: len(design.basis.kept)])
            varies = low < self._response.mean < high
            raise complete_separation(design, direction if varies else np.zeros(len(direction)))

    def _unseparated(
        self, likelihood: GlmLikelihood, point: Point
    ) -> tuple[GlmLikelihood, Factorization] | None:
        """Return the likelihood and the columns of the other rows, if more separate than known."""
        of_all_rows, known = self._of_all_rows, self._separation
        shifted = likelihood.design.basis.to_shifted(point.coef)
        distance = max(_SUSPECT_MARGIN * point.decrement / self._response.weight, _ALWAYS_SUSPECT)
        # Among counts, the positive ones settle enough, and every zero can be a suspect.
        if not likelihood.family.is_binomial or known:
            distance = np.inf
        found = find_separation(of_all_rows.design, likelihood.link, shifted, distance)
        if found is None:
            return None
        separation, factors = found
        if known and separation.rows <= known.rows:
            return None
        self._separation = separation
        return replace(likelihood, design=factors.design), factors

    def optimum(self, likelihood: GlmLikelihood, point: Point, observed: bool) -> GlmOptimum:
        """Take the last step, and return the estimate with its observed or expected information."""
        final = self._final(likelihood, point, observed)
        return GlmOptimum(
            likelihood.design.restricted(None),
            likelihood.family,
            point.coef + point.step,
            final.root,
            max(final.deviance, 0.0),
            len(self._of_all_rows.design.basis.kept),
            self._iterations,
            final.tally,
            self._null,
            self._separation,
        )

    def _final(self, likelihood: GlmLikelihood, point: Point, observed: bool) -> GlmPoint:
        """Return the deviance and the information that the standard errors rest on."""
        if advice := self._boundary_advice(likelihood, point):
            raise ConvergenceError(f"The fit has no interior optimum. {advice}")
        family = likelihood.family
        # With a natural link, the last point of the search already has them.
        has_them = likelihood.firth or (family.is_natural(likelihood.link) and not family.has_scale)
        final = point if has_them else likelihood.point(point.coef + point.step, observed)
        if not isinstance(final, GlmPoint):
            raise ConvergenceError(
                "The information is singular at the optimum. Simplify the model."
            )
        return final

    def _failure(self, likelihood: GlmLikelihood, run: Run[Point]) -> ConvergenceError:
        if run.has_converged:
            return ConvergenceError(
                "The fit has no finite optimum: the mean of some rows keeps moving towards "
                "the edge of its range. Remove those rows, or use another link."
            )
        advice = self._boundary_advice(likelihood, run.point)
        if run.reason == "out of steps":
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
        # A finite η reaches a mean of 0 with a positive power, and a mean of 1 with the log link.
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


def _stopping_rule(
    likelihood: GlmLikelihood, response: ResponseSummary, tol: float
) -> StoppingRule:
    tolerance = tolerance_for(response.rows, tol)
    if likelihood.firth:
        tolerance *= _FIRTH_TOLERANCE
    if likelihood.family.has_scale:
        return StoppingRule(tolerance, unit=0.0, rows=response.rows)
    # A row has as much information as its mean, which may be in any units.
    return StoppingRule(tolerance, unit=response.weight * (min(response.mean, 1.0) or 1.0))


def is_diverging(likelihood: GlmLikelihood, point: Point) -> bool:
    """Return whether the next step, however little it gains, still moves some row's η."""
    has_limit, step = not np.isnan(likelihood.link.limits[0]), point.step
    if not has_limit or (np.abs(step) <= _MOVING_COEFFICIENT * np.abs(point.coef)).all():
        return False
    eta, change = likelihood.columns.predictor(point.coef), likelihood.columns.predictor(step)

    def moving(block: Block) -> int:
        allowed = _MOVING_ROW + _MOVING_SHARE * np.abs(eta(block))
        return int(np.count_nonzero(np.abs(change(block)) > allowed))

    return bool(likelihood.design.reduce(moving))


def _starting_point(likelihood: GlmLikelihood, factors: Factorization, mean: float) -> Point:
    """Return the best valid start, given the factorised columns and the mean response."""
    family, link = likelihood.family, likelihood.link
    points = []
    for coef in _starting_values(likelihood, factors, starting_mean(family, mean)):
        if point := likelihood(coef):
            points.append(point)
            # With its natural link a likelihood has one maximum, so any valid start will do.
            if family.is_natural(link):
                break
    if not points:
        raise no_valid_start(link)
    return min(points, key=lambda point: point.deviance)


def starting_mean(family: Family, mean: float) -> float:
    """Return the mean response, moved inside the family's range if it lies on the edge."""
    low, high = family.support
    return mean if low < mean < high else float(np.clip(mean, low + _MARGIN, high - _MARGIN))


def no_valid_start(link: Link) -> ConvergenceError:
    """Return the error for starts that all put some mean outside its range."""
    return ConvergenceError(
        f"No valid starting values were found for the {link.name} link. "
        "Add an intercept, check the offset, or use another link."
    )


def _starting_values(
    likelihood: GlmLikelihood, factors: Factorization, centre: float
) -> Iterator[Array]:
    """Yield least-squares fits of g(m) - offset, where g is the link and m a guess at the means.

    The guess is first the ``centre`` in every row, and then halfway from that to each response.
    With absorbed factors, effects that match each level's mean come before those.
    """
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
    effects = dummies.equations(design.weights).regress(design.collect(values))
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
        for term, (codes, size) in enumerate(zip(dummies.codes, dummies.sizes, strict=True)):
            if term in dummies.multipliers:
                effects.append(np.zeros(size))
                continue
            weight = np.bincount(codes, rows.weights, size)
            wanted = link.forward(quotient(np.bincount(codes, weighted, size), weight, np.nan))
            if effects or rows.offset is not None:
                means = np.bincount(codes, times(rows.weights, link.inverse(eta)), size)
                wanted -= link.forward(quotient(means, weight, np.nan))
            effects.append(np.nan_to_num(wanted, posinf=0, neginf=0))
            eta = eta + effects[-1].take(codes)
    return effects
