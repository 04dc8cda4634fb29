"""Find the rows that a GLM can fit exactly by sending coefficients to infinity.

A direction d separates if every row at the top of the response's range has x·d ≥ 0, every row at
the bottom x·d ≤ 0, all others x·d = 0, and some row is strict. The likelihood rises along d for
ever. Its supremum is the fit to the rows with x·d = 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import SeparationError, listing
from regformula.numerics.factorization import Factorization, NullSpace, factorize
from regformula.numerics.links import Link
from regformula.numerics.newton import Likelihood


def sides(link: Link, y: Array) -> Array:
    """Return -1 or +1 for a response that the mean reaches only at η = ∓∞, else 0."""
    return np.asarray((y == link.limits[1]).astype(float) - (y == link.limits[0]))


@dataclass(frozen=True, eq=False)
class Separation:
    """The cone of separating directions, in the coordinates of ``null``.

    Attributes
    ----------
    null : NullSpace
        What the rows that are not separated leave undetermined.
    rays : ndarray
        The distinct separated rows, signed: a direction d separates if rays·d ≥ 0.
    direction : ndarray
        One that is strict for them all.
    """

    null: NullSpace
    rays: Array
    direction: Array
    rows: int

    def signs(self, vectors: Array) -> Array:
        """Return where each linear function goes: ±1, 0 if it stays finite, NaN if that is open."""
        signs = np.zeros(len(vectors))
        moving = vectors.any(axis=1)
        if not moving.any():
            return signs
        from scipy.optimize import nnls

        distinct, place = np.unique(_unit(self.null, vectors[moving]), axis=0, return_inverse=True)
        found = np.sign(distinct @ self.direction)
        known = {ray.tobytes() for ray in self.rays}
        for i, vector in enumerate(distinct * found[:, None] + 0.0):
            # By Farkas' lemma its sign is fixed only if it is a positive mix of the rays.
            if vector.tobytes() not in known and (
                not found[i] or nnls(self.rays.T, vector)[1] > 1e-6
            ):
                found[i] = np.nan
        signs[moving] = found[place.ravel()]
        return signs

    def coefficient_signs(self, aliasing: NullSpace | None) -> Array:
        """Return `signs` for the raw coefficients."""
        vectors = self.null.vectors
        if aliasing:
            vectors = vectors - aliasing.leak(self.null.shift.to_raw(vectors))
        return self.signs(self.null.raw(vectors))

    def limits(self, departures: Array, eta: Array) -> Array:
        """Return the linear predictor with its limit in the rows that diverge."""
        signs = self.signs(departures.T)
        return np.where(signs == 0, eta, np.where(signs == 0, 1, signs) * np.inf)


def _unit(null: NullSpace, vectors: Array) -> Array:
    """Scale rows free of the columns' units and to length one, so that equal ones are equal."""
    vectors = vectors * _scale(null)
    return np.asarray(np.round(vectors / np.abs(vectors).max(axis=1, keepdims=True), 10) + 0.0)


def _scale(null: NullSpace) -> Array:
    return np.asarray(1 / (null.sizes @ np.abs(null.vectors)))


def find(
    likelihood: Likelihood, coef: Array, threshold: float
) -> tuple[Separation, Factorization] | None:
    """Return the separation and the design of the remaining rows, or None if there is none.

    Only rows fitted to within ``threshold`` are suspects, which keeps the linear programme small.
    """
    design, link = likelihood.design, likelihood.link
    is_settled = partial(_is_settled, link, design.basis.to_shifted(coef), threshold)
    settled, suspects = design.reduce(lambda b: (n := int(is_settled(b).sum()), b.size - n))
    if not suspects:
        return None
    null = _undetermined(design, is_settled, settled)[0]
    if null is None:
        return None
    rays = _rays(design, null, link)
    direction, is_strict = _strictest(rays)
    if not is_strict.any():
        return None
    is_left = partial(_is_left, null, direction)
    left = design.reduce(lambda block: int(is_left(block).sum()))
    if not left:
        raise complete(design, null.vectors @ (direction * _scale(null)))
    null, factors = _undetermined(design, is_left, left)
    if null is None or factors is None:
        return None
    rays = _rays(design, null, link)
    return Separation(null, rays, _strictest(rays)[0], design.table.tally.rows - left), factors


def _is_settled(link: Link, shifted: Array, threshold: float, block: Block) -> Array:
    y, offset = block.response, block.rows.offset
    with np.errstate(all="ignore"):
        mean = link.inverse(block.shifted_dot(shifted) + (0 if offset is None else offset))
    return np.asarray((sides(link, y) == 0) | (np.abs(y - mean) > threshold))


def _is_left(null: NullSpace, direction: Array, block: Block) -> Array:
    vectors = null.departures(block).T
    moving = vectors.any(axis=1)
    is_left = np.array(~moving)
    is_left[moving] = np.abs(_unit(null, vectors[moving]) @ direction) < 0.5
    return is_left


def _undetermined(
    design: Design, where: Callable[[Block], Array], rows: int
) -> tuple[NullSpace | None, Factorization | None]:
    """Return the directions that some rows say nothing about."""
    basis = design.basis
    whole = design.with_basis(basis.only_shifted())
    weight = design.reduce(lambda block: block.total(np.ones(block.size)))
    reach = np.sqrt(whole.moments().diagonal()[:-1] / weight)
    if not rows:
        vectors, nothing = basis.to_shifted(np.eye(len(basis.kept))), np.zeros(len(basis.kept))
        return NullSpace(basis.shift, basis.kept, vectors, reach, nothing), None
    factors = factorize(design.restricted(where))
    return factors.null and replace(factors.null, sizes=reach), factors


def _rays(design: Design, null: NullSpace, link: Link) -> Array:
    def distinct(block: Block) -> list[Array]:
        vectors = (null.departures(block) * sides(link, block.response)).T
        return [np.unique(_unit(null, vectors[vectors.any(axis=1)]), axis=0)]

    return np.unique(np.concatenate(design.reduce(distinct, wide=True)), axis=0)


def _strictest(rays: Array) -> tuple[Array, Array]:
    """Return a direction with rays·d ≥ 1 for as many rays as any can, and 0 for the others."""
    from scipy import sparse
    from scipy.optimize import linprog

    count, size = rays.shape
    if not count:
        return np.zeros(size), np.zeros(0, dtype=bool)
    result = linprog(
        np.concatenate([np.zeros(size), -np.ones(count)]),
        A_ub=sparse.hstack([sparse.csr_array(-rays), sparse.eye_array(count)]),
        b_ub=np.zeros(count),
        bounds=[(None, None)] * size + [(0, 1)] * count,
    )
    direction = result.x[:size] if result.success else np.zeros(size)
    return direction, rays @ direction > 0.5


def complete(design: Design, direction: Array) -> SeparationError:
    """Return the error for a model whose shifted columns separate every row along ``direction``."""
    shares = np.abs(direction) * np.sqrt(
        design.with_basis(design.basis.only_shifted()).gram().diagonal()
    )
    spans = {k: span for k, span in design.layout.spans.items() if k != "Intercept" and span}
    parts = {label: np.linalg.norm(shares[span]) for label, span in spans.items()}
    # Any term can lend the direction a little, so only the main ones are named.
    terms = [label for label, part in parts.items() if part > 0.1 * max(parts.values())]
    cause = f"by {listing(terms, quote=False)}" if terms else "because it never varies"
    return SeparationError(
        f"Complete separation: {design.schema.response} is predicted perfectly {cause}, so no "
        'finite estimate exists. Use fit(method="firth"), or remove those terms.'
    )
