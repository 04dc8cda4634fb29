"""Find the rows that a GLM can fit exactly by sending coefficients to infinity.

A direction d of the coefficients *separates* if, for the rows x of the design,

    x·d ≥ 0   where the response is at the top of its range,
    x·d ≤ 0   where it is at the bottom,
    x·d = 0   elsewhere,

and some row is strict. The likelihood then rises along d for ever, and its supremum is the fit to
the rows with x·d = 0 (Geyer 2009, "Likelihood inference in exponential families and directions of
recession").

A linear programme over all rows would be slow. But the iteration has already pushed the separated
rows close to their responses, so every other row is *settled*: it has x·d = 0. The programme, in
`separation`, is solved only among the few directions that the settled rows leave undetermined.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.numerics.factorization import Factorization, NullSpace, factorize
from regformula.numerics.links import Link
from regformula.numerics.separation import (
    Cone,
    Separation,
    column_sizes,
    complete_separation,
    distinct_rays,
    lengths,
)


def find_separation(
    design: Design, link: Link, shifted: Array, threshold: float
) -> tuple[Separation, Factorization] | None:
    """Return the separation and the design of the remaining rows, or None if there is none.

    A row is settled if its mean, at these coefficients of the shifted columns, is further than
    ``threshold`` from its response.
    """
    rows = design.table.tally.rows
    is_settled = partial(_is_settled, link, shifted, threshold)
    settled = _count(design, is_settled)
    if settled == rows:
        return None
    null: NullSpace | None
    if settled:
        null, _ = _undetermined(design, is_settled)
    else:
        null = _all_directions(design)
    if null is None:
        return None
    cone = cone_of(design, null, link)
    if not cone.separates:
        return None
    remains = partial(_remains, null, cone)
    remaining = _count(design, remains)
    if not remaining:
        raise complete_separation(design, null.vectors @ (cone.direction / lengths(null)))
    # The rows that were not settled, yet are not separated, determine some more directions.
    null, factors = _undetermined(design, remains)
    if null is None:
        return None
    return Separation(null, cone_of(design, null, link), rows - remaining), factors


def sides(link: Link, y: Array) -> Array:
    """Return -1 or +1 for a response that the mean reaches only at η = ∓∞, else 0."""
    return np.where(y == link.limits[0], -1.0, np.where(y == link.limits[1], 1.0, 0.0))


def cone_of(design: Design, null: NullSpace, link: Link) -> Cone:
    """Return the combinations of ``null`` that move no row of a design away from its side."""

    def rays(block: Block) -> list[Array]:
        signed = null.departures(block) * sides(link, block.response)
        return [distinct_rays(signed.T / lengths(null))]

    return Cone.of(np.unique(np.concatenate(design.reduce(rays, wide=True)), axis=0))


def _count(design: Design, where: Callable[[Block], Array]) -> int:
    return int(design.reduce(lambda block: np.count_nonzero(where(block))))


def _is_settled(link: Link, shifted: Array, threshold: float, block: Block) -> Array:
    y, offset = block.response, block.rows.offset
    with np.errstate(all="ignore"):
        mean = link.inverse(block.shifted_dot(shifted) + (0 if offset is None else offset))
    return np.asarray((sides(link, y) == 0) | (np.abs(y - mean) > threshold))


def _remains(null: NullSpace, cone: Cone, block: Block) -> Array:
    return ~cone.is_strict(null.departures(block).T / lengths(null))


def _undetermined(
    design: Design, where: Callable[[Block], Array]
) -> tuple[NullSpace | None, Factorization]:
    """Return the directions that some rows say nothing about, and those rows' design."""
    factors = factorize(design.restricted(where))
    if factors.null is None:
        return None, factors
    return replace(factors.null, sizes=column_sizes(design)), factors


def _all_directions(design: Design) -> NullSpace:
    """Return what is undetermined if no row is settled."""
    basis, width = design.basis, len(design.basis.kept)
    vectors = basis.to_shifted(np.eye(width))
    return NullSpace(basis.shift, basis.kept, vectors, column_sizes(design), np.zeros(width))
