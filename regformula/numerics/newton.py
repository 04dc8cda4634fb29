"""The one iteration behind every GLM: Newton's method on the deviance, with step halving."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.numerics.factorization import inverse_root
from regformula.numerics.families import Family, FamilyRows
from regformula.numerics.links import Link

_HALVINGS = 50


@dataclass(frozen=True, eq=False)
class Point:
    """The objective at some coefficients.

    Attributes
    ----------
    information : ndarray
        Half the deviance's second derivative, or a stand-in for it; ``root`` is its inverse root.
    """

    coef: Array
    deviance: float
    score: Array
    information: Array
    root: Array

    @property
    def step(self) -> Array:
        """Newton's step."""
        return np.asarray(self.root @ (self.score @ self.root))

    @property
    def decrement(self) -> float:
        """By how much that step should lower the deviance."""
        effects = self.score @ self.root
        return float(effects @ effects)


Objective = Callable[[Array], Point | None]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A GLM's deviance as a function of the working coefficients, perhaps with Firth's penalty."""

    design: Design
    family: Family
    link: Link
    firth: bool = False

    def fitted(self, coef: Array) -> Callable[[Block], FamilyRows]:
        """Return the function that evaluates the family on a block."""
        family, link = self.family, self.link

        def at(block: Block) -> FamilyRows:
            eta, rows = block.dot(coef), block.rows
            if rows.offset is not None:
                eta += rows.offset
            return FamilyRows(family, link, block.response, eta, rows.weights)

        return at

    def __call__(self, coef: Array) -> Point | None:
        """Return the objective, or None where the coefficients are not valid."""
        if self.firth:
            return self._penalised(coef)
        point = self.point(coef, observed=True)
        if point is None and not self.family.is_natural(self.link):
            return self.point(coef, observed=False)
        return point

    def point(self, coef: Array, observed: bool, root: Array | None = None) -> Point | None:
        """Make one pass. Given the inverse ``root`` of the information, add Firth's terms."""
        fitted = self.fitted(coef)

        def sums(block: Block) -> tuple[Any, ...]:
            with np.errstate(all="ignore"):
                at = fitted(block)
                score, information = at.score, at.information(observed)
                if root is not None:
                    score, information = _firth_terms(block, at, root)
                is_valid = not at.link.needs_positive or at.eta.min() > 0
                deviance = at.deviance.sum() if is_valid else np.inf
                return deviance, block.tdot(score), block.moments(information)

        deviance, score, moments = self.design.reduce(sums, wide=root is not None)
        information = moments.matrix(self.design.basis.slots)[:-1, :-1]
        if not np.isfinite(deviance + information.trace()):
            return None
        inverse = inverse_root(information)
        return (
            None if inverse is None else Point(coef, float(deviance), score, information, inverse)
        )

    def _penalised(self, coef: Array) -> Point | None:
        plain = self.point(coef, observed=False)
        point = plain and self.point(coef, observed=False, root=plain.root)
        if plain is None or point is None:
            return None
        return replace(point, deviance=point.deviance + 2 * np.log(plain.root.diagonal()).sum())


def _firth_terms(block: Block, at: FamilyRows, root: Array) -> tuple[Array, Array]:
    """Return the score with Jeffreys' prior, and the information of logistf's augmented data."""
    whitened, information = block.dot(root), at.information()
    leverage = information * np.einsum("ij,ij->j", whitened, whitened)
    slope = at.link.slope(at.eta)
    bend = quotient(at.link.curvature(at.eta), slope, 0.0)
    drift = bend - times(at.gain, at.family.variance_slope(at.mean)) / 2
    share = leverage if at.weights is None else leverage / at.weights
    return at.score + leverage * drift, information * (1 + share)


def descend(objective: Objective, point: Point, unit: Callable[[Point], float]) -> Iterator[Point]:
    """Yield ever better points. ``unit`` gives the size of one row's share of the deviance."""
    while True:
        yield point
        step = point.step
        # This close to the optimum, rounding hides whether the deviance falls.
        is_close = point.decrement < 1e-5 * unit(point) + 1e-11 * abs(point.deviance)
        for _ in range(_HALVINGS):
            trial = objective(point.coef + step)
            if trial is not None and (
                trial.deviance < point.deviance or (is_close and trial.decrement < point.decrement)
            ):
                break
            step = step / 2
        else:
            return
        point = trial


def has_converged(point: Point, unit: float, tolerance: float) -> bool:
    """Return whether the next step is negligible, or no more than rounding error."""
    noise = 1e-27 * (point.information.diagonal() @ point.coef**2)
    return bool(point.decrement <= tolerance * unit + noise)


def minimise(objective: Objective, point: Point, unit: float) -> Point | None:
    """Return an optimum whose deviance is exact to rounding, or None if there is none in reach."""
    for _, last in zip(range(500), descend(objective, point, lambda _: unit), strict=False):
        if has_converged(last, unit, 1e-14):
            return last
    return last if last.decrement < 1e-10 * unit else None
