"""The search for a GLM's maximum: where to start, when to stop, and what to do if rows separate."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import ConvergenceError, DataError, Error, count
from regformula.numerics import separation
from regformula.numerics.factorization import Factorization, factorize
from regformula.numerics.families import Family
from regformula.numerics.newton import Likelihood, Point, descend, has_converged
from regformula.numerics.separation import Separation

# From this many rows, a sample of them gives the starting values.
_WARM_START = 4000
# A fit that ends within this many steps cannot have been on its way to infinity.
_FEW_STEPS = 8


class Search:
    """One maximisation of a likelihood.

    Attributes
    ----------
    factors : Factorization
        The working columns of all rows.
    separation : Separation, optional
        Set once rows are found to separate. The likelihood is then that of the others.
    """

    def __init__(self, likelihood: Likelihood, maxiter: int, tol: float) -> None:
        design, family = likelihood.design, likelihood.family
        self.maxiter, self.iterations = maxiter, 0
        self.separation: Separation | None = None
        self._family, self._link = family, likelihood.link
        weight, self._mean = _check_response(design, family)
        self._rows = design.table.tally.rows
        self._weight, self._first_deviance = weight / self._rows, 0.0
        self._tolerance = max(min(1e-19 * min(self._rows, 1e4), tol**2), 1e-22)
        # Firth's iteration converges only linearly, so its last step says less about its error.
        self._tolerance /= 1e3 if likelihood.firth else 1
        self._may_separate = self._link.limits[0] == family.support[0] and not (
            likelihood.firth or family.is_open
        )
        self._guess: Array | None
        self.factors, self._guess = self._warm_start(likelihood) or (factorize(design), None)
        self._whole = replace(likelihood, design=self.factors.design)

    def run(self) -> tuple[Likelihood, Point]:
        """Return the likelihood and its maximum."""
        point = None if self._guess is None else self._whole(self._guess)
        start = point or self._start(self._whole, self.factors)
        self._first_deviance = start.deviance
        return self.maximise(self._whole, start)

    def _unit(self, point: Point) -> float:
        """Return the size of one row's share of the deviance."""
        if self._family.has_scale:
            return max(point.deviance, 1e-9 * self._first_deviance) / self._rows
        return self._weight

    def _warm_start(self, likelihood: Likelihood) -> tuple[Factorization, Array] | None:
        """Fit a sample of the rows. If it has full rank, so have they all."""
        design, table, rows = likelihood.design, likelihood.design.table, self._rows
        width = len(design.names)
        if (
            not isinstance(table, InMemory)
            or likelihood.firth
            or rows < max(800 * width, _WARM_START)
        ):
            return None
        wanted = max(rows // 25, min(400 * width, rows // 4))
        chosen = table.rows.select(np.arange(0, rows, rows // wanted | 1))
        factors = factorize(design.with_rows(chosen.part(0, chosen.size)))
        if factors.null or len(factors.design.basis.replaced):
            return None
        sampled = replace(likelihood, design=factors.design)
        try:
            start = self._start(sampled, factors)
        except Error:
            return None
        for _, point in zip(range(12), descend(sampled, start, self._unit), strict=False):
            # What this step leaves is then less than the sample's own error.
            if point.decrement < wanted**0.5 * self._unit(point):
                return replace(factors, design=design), point.coef + point.step
        return None

    def _start(self, likelihood: Likelihood, factors: Factorization) -> Point:
        """Start from the constant mean, or from the responses if that is invalid or worse."""
        link, (low, high) = self._link, self._family.support
        centre = (
            self._mean if low < self._mean < high else np.clip(self._mean, low + 0.1, high - 0.1)
        )

        def target(pull: float, block: Block) -> Array:
            with np.errstate(all="ignore"):
                eta = link.forward(centre + pull * (block.response - centre) if pull else centre)
            eta = eta - (np.zeros(block.size) if block.rows.offset is None else block.rows.offset)
            return block.tdot(times(block.rows.weights, np.nan_to_num(eta, posinf=0, neginf=0)))

        points: list[Point] = []
        for pull in (0.0, 0.5):
            coef = factors.root @ (factors.design.reduce(partial(target, pull)) @ factors.root)
            points += filter(None, [likelihood(coef)])
            # With its natural link a likelihood has one peak, so any valid start will do.
            if points and self._family.is_natural(link):
                break
        if not points:
            raise ConvergenceError(
                f"No valid starting values were found for the {link.name} link. "
                "Add an intercept, or use another link."
            )
        return min(points, key=lambda point: point.deviance)

    def maximise(self, likelihood: Likelihood, start: Point) -> tuple[Likelihood, Point]:
        """Iterate to the optimum or, if rows separate, to the optimum of the others."""
        is_watching = self._may_separate and self.separation is None
        size = self._weight * (1 if self._family.is_binomial else max(self._mean, 1))
        previous = np.inf
        for steps, point in enumerate(descend(likelihood, start, self._unit)):
            self.iterations += 1
            # Near a finite optimum the decrement squares at each step; on the way to infinity it
            # only falls by a constant factor.
            if is_watching and point.decrement > 0.02 * previous:
                self._check_not_complete(point)
                if point.decrement < size * max(1e-6, 1e-9 * self._rows):
                    is_watching = False
                    if found := self._limit(point.coef, 100 * point.decrement / self._weight):
                        return found
            is_done = has_converged(point, self._unit(point), self._tolerance)
            if is_done or steps >= self.maxiter:
                break
            previous = point.decrement
        else:
            is_done = point.decrement < 1e-14 * self._unit(point)
        if steps >= _FEW_STEPS and self._is_drifting(likelihood, point):
            # If the first look missed some rows, every row is a suspect now.
            missed = np.zeros(len(self._whole.design.basis.kept)), np.inf
            if found := self._limit(*(missed if self.separation else (point.coef, 0.1))):
                return found
            if is_done:
                raise ConvergenceError(
                    "The fit has no finite optimum: the mean of some rows keeps moving towards "
                    "the edge of its range. Remove those rows, or use another link."
                )
        if is_done:
            return likelihood, point
        advice = self.boundary_advice(likelihood, point)
        if steps >= self.maxiter:
            raise ConvergenceError(
                f"The fit did not converge in {count(self.maxiter, 'iteration')}. "
                + (advice or "Raise maxiter, or simplify the model.")
            )
        raise ConvergenceError(
            "The fit did not converge: no step improves the likelihood. "
            + (advice or "Look for extreme rows, or use another link.")
        )

    def _is_drifting(self, likelihood: Likelihood, point: Point) -> bool:
        """Return whether the next step, however little it gains, still moves some row's η."""
        if np.isnan(self._link.limits[0]):
            return False
        step = point.step
        return bool(max(likelihood.design.reduce(lambda b: [np.abs(b.dot(step)).max()])) > 1e-3)

    def _check_not_complete(self, point: Point) -> None:
        """Raise if the coefficients so far put every row on its own side, which is a proof."""
        design, link, coef = self._whole.design, self._link, point.coef
        if point.deviance > 2 * self._weight:
            return

        def misplaced(block: Block) -> int:
            return int((block.dot(coef) * separation.sides(link, block.response) <= 0).sum())

        if not design.reduce(misplaced):
            is_varied = self._family.support[0] < self._mean < self._family.support[1]
            raise separation.complete(design, design.basis.to_shifted(coef) * is_varied)

    def _limit(self, coef: Array, threshold: float) -> tuple[Likelihood, Point] | None:
        """Return the optimum without the separated rows, if that leaves out more than so far."""
        if not self._may_separate:
            return None
        found = separation.find(self._whole.design, self._link, coef, max(threshold, 1e-3))
        if found is None or (self.separation and found[0].rows <= self.separation.rows):
            return None
        self.separation, factors = found
        likelihood = replace(self._whole, design=factors.design)
        return self.maximise(likelihood, self._start(likelihood, factors))

    def boundary_advice(self, likelihood: Likelihood, point: Point) -> str:
        """Return what to say if some means are at or past the edge of their range, else ""."""
        (low, high), link = self._family.support, self._link
        if link.name not in ("identity", "sqrt", "log") or (link.name == "log" and high > 1):
            return ""
        fitted = likelihood.fitted(point.coef)
        edge = 1e-9 * abs(self._mean) if link.name != "log" else -np.inf

        def outside(block: Block) -> int:
            with np.errstate(all="ignore"):
                mean = fitted(block).mean
            return int(((mean <= low + edge) | (mean >= high - 1e-9)).sum())

        if not (rows := likelihood.design.reduce(outside)):
            return ""
        return (
            f"With the {link.name} link, the likelihood peaks where the mean of "
            f"{count(rows, 'row')} leaves its range. Use another link."
        )


def _check_response(design: Design, family: Family) -> tuple[float, float]:
    """Return the total weight and the mean response, or raise if the family cannot have it."""

    def sums(block: Block) -> tuple[float, float, list[float]]:
        y = block.response
        return block.total(np.ones(block.size)), block.total(y), [y.min(), y.max()]

    weight, total, ends = design.reduce(sums)
    (low, high), least, most = family.support, min(ends), max(ends)
    if least < low or most > high or (family.is_open and least == low):
        response = design.schema.response
        need = "above 0" if family.is_open else "0 or more"
        if family.is_binomial:
            need = f'from 0 to 1. Name the event, as in "{response} == {most:g} ~ ..."'
        raise DataError(
            f"The response {response} ranges from {least:g} to {most:g}, "
            f"but in a {family.name} model it must be {need}."
        )
    return weight, total / weight
