"""Where the search for a GLM's maximum begins.

A start is the least-squares fit of g(m) - offset on the columns, where g is the link and m a guess
at the means: the mean response in every row, or halfway from that to each row's own. With absorbed
factors, effects that match each level's mean are tried first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.errors import ConvergenceError
from regformula.numerics.deviance import GlmLikelihood
from regformula.numerics.dummies import Dummies
from regformula.numerics.factorization import Factorization
from regformula.numerics.newton import Point
from regformula.numerics.projection import TOLERANCE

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
