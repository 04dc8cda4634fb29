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
`cone.py`, is solved only among the few directions that the settled rows leave undetermined.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from regformula.data.values import Array
from regformula.design.block import Block, Stack, spans_of
from regformula.design.design import Design
from regformula.errors import ConvergenceError, SeparationError, listing
from regformula.numerics.factorization import Factorization, NullSpace, factorize
from regformula.numerics.likelihood import Summit
from regformula.numerics.links import Link

# The cone of directions along which a likelihood rises for ever.
#
# Each observation that can be fitted perfectly asks that a direction d of the parameters move it
# towards its own side: r·d ≥ 0, where the *ray* r is its row of the design, signed. The directions
# that satisfy every ray form the cone
#
#     C = {d : R d ≥ 0},    R the matrix of rays.
#
# Two questions are asked of it, and each is a linear programme:
#
# 1. Which rays can be strict, r·d > 0? Those observations are separated. One direction is strict
#    for them all, since C is closed under addition.
# 2. Has a linear function v·d one sign throughout C? Then its estimate is +∞ or -∞. Otherwise not
#    even its sign is determined. By Farkas' lemma, v·d ≥ 0 on C exactly if v = R'λ for some λ ≥ 0.
#
# Nothing here knows the model. See Albert and Anderson (1984), "On the existence of maximum
# likelihood estimates in logistic regression models", and Geyer (2009), "Likelihood inference in
# exponential families and directions of recession".

# Rays are rounded to this many decimals, so that those equal up to rounding error are equal.
_DECIMALS = 10
# Ten times the feasibility tolerance of HiGHS, which solves the programmes.
_FEASIBILITY = 1e-6
# HiGHS's methods in the order that they are tried, each with whether it presolves.
_METHODS = (("highs-ds", True), ("highs-ds", False), ("highs-ipm", True), ("highs-ipm", False))


def minimise_over_cone(cost: Array, rays: Any, bounds: Any, **options: float) -> Any:
    """Return SciPy's solution of: minimise cost·d subject to ``rays @ d >= 0`` and some bounds.

    The bounds must allow d = 0 and keep the minimum finite. Any failure is then numerical, and
    says nothing of the cone, so another method is tried.
    """
    from scipy.optimize import linprog

    zeros = np.zeros(rays.shape[0])
    for method, presolve in _METHODS:
        settings = {"presolve": presolve, **options}
        result = linprog(cost, -rays, zeros, bounds=bounds, method=method, options=settings)
        if result.success:
            return result
    raise ConvergenceError(
        "Some estimates may be infinite, but the linear programme that decides it failed. Look "
        "for terms that predict some rows almost perfectly, and simplify them."
    )


def normalised(vectors: Array) -> Array:
    """Scale each row, none of which is zero, to a largest entry of 1.

    The columns must already be in comparable units.
    """
    scaled = vectors / np.abs(vectors).max(axis=1, keepdims=True)
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
    return np.asarray(np.round(scaled, _DECIMALS) + 0.0)


def distinct_rays(vectors: Array) -> Array:
    """Return the distinct directions of the rows that are not zero."""
    return np.unique(normalised(vectors[vectors.any(axis=1)]), axis=0)


@dataclass(frozen=True, eq=False)
class Cone:
    """The directions d with ``rays @ d >= 0``.

    Attributes
    ----------
    rays : ndarray
        One in each row, as `distinct_rays` gives them.
    direction : ndarray
        A member with r·d ≥ 1 for each ray that can be strict, and r·d = 0 for the others.
    """

    rays: Array
    direction: Array

    @classmethod
    def of(cls, rays: Array) -> Cone:
        """Find the direction, by maximising Σ s subject to R d ≥ s and 0 ≤ s ≤ 1."""
        count, size = rays.shape
        if not count:
            return cls(rays, np.zeros(size))
        result = minimise_over_cone(
            np.concatenate([np.zeros(size), -np.ones(count)]),
            sparse.hstack([sparse.csr_array(rays), -sparse.eye_array(count)]),
            bounds=[(None, None)] * size + [(0, 1)] * count,
        )
        return cls(rays, result.x[:size])

    @property
    def separates(self) -> bool:
        """Whether any ray can be strict."""
        return bool(self.is_strict(self.rays).any())

    def is_strict(self, vectors: Array) -> Array:
        """Return which rows `direction` moves. Each row is zero, or a multiple of a ray."""
        is_strict = np.asarray(vectors.any(axis=1))
        # The product is 0 or at least 1, so a half tells them apart.
        is_strict[is_strict] = np.abs(normalised(vectors[is_strict]) @ self.direction) > 0.5
        return is_strict

    def signs(self, vectors: Array) -> Array:
        """Return where each linear function goes: ±1, 0 if it is zero, NaN if that is open."""
        signs = np.zeros(len(vectors))
        moves = vectors.any(axis=1)
        if not len(self.rays):
            signs[moves] = np.nan
        elif moves.any():
            distinct, place = np.unique(normalised(vectors[moves]), axis=0, return_inverse=True)
            found = np.sign(distinct @ self.direction)
            is_fixed = self._never_negative(distinct * found[:, None] + 0.0) & (found != 0)
            signs[moves] = np.where(is_fixed, found, np.nan)[place.ravel()]
        return signs

    def _never_negative(self, vectors: Array) -> Array:
        """Return which rows v have v·d ≥ 0 throughout the cone.

        Minimising v·d proves the answer for one of them, and the proof serves for many others.
        """
        known = {ray.tobytes() for ray in self.rays}
        holds = np.array([vector.tobytes() in known for vector in vectors])
        undecided = np.flatnonzero(~holds)
        while len(undecided):
            first, others = undecided[0], undecided[1:]
            lowest = minimise_over_cone(vectors[first], self.rays, bounds=(-1, 1))
            if lowest.fun < -_FEASIBILITY:
                # This direction refutes every vector that it makes negative.
                is_decided = vectors[others] @ lowest.x < -_FEASIBILITY
            else:
                # The multipliers are Farkas' λ, and other vectors may be mixes of the same rays.
                is_decided = _are_mixes(vectors[others], self.rays[lowest.ineqlin.marginals < 0])
                holds[first] = holds[others[is_decided]] = True
            undecided = others[~is_decided]
        return holds


def _are_mixes(vectors: Array, rays: Array) -> Array:
    """Return which vectors are combinations of some independent rays with no negative weight."""
    weights = np.maximum(vectors @ np.linalg.pinv(rays), 0)
    return np.asarray(np.abs(weights @ rays - vectors).max(axis=1) < _FEASIBILITY)


# Find the rows that a GLM can fit exactly by sending coefficients to infinity.

# Any term can lend the direction a little, so an error names those with this share of the largest.
_MAIN_TERM = 0.1


def sides(link: Link, y: Array) -> Array:
    """Return -1 or +1 for a response that the mean reaches only at η = ∓∞, else 0."""
    return np.where(y == link.limits[0], -1.0, np.where(y == link.limits[1], 1.0, 0.0))


@dataclass(frozen=True, eq=False)
class Separation:
    """The separating directions of a fit.

    Attributes
    ----------
    null : NullSpace
        What the rows that are not separated leave undetermined.
    cone : Cone
        Which combinations of those vectors separate.
    rows : int
        The number of separated rows.
    """

    null: NullSpace
    cone: Cone
    rows: int

    def signs(self, vectors: Array) -> Array:
        """Return where each linear function goes: ±1, 0 if it stays finite, NaN if that is open.

        Each row of ``vectors`` has one function's values on the vectors of ``null``.
        """
        return self.cone.signs(vectors / _lengths(self.null))

    def coefficient_signs(self, aliasing: NullSpace | None) -> Array:
        """Return `signs` for the raw coefficients."""
        vectors = self.null.vectors
        if aliasing:
            vectors = vectors - aliasing.leak(self.null.shift.to_raw(vectors))
        return self.signs(self.null.raw(vectors))

    def limits(self, departures: Array, eta: Array) -> Array:
        """Return the linear predictor with its limit in the rows that diverge."""
        return at_limits(eta, self.signs(departures.T))


def at_limits(values: Array, signs: Array) -> Array:
    """Return the values where the sign is 0, and elsewhere infinity with that sign, or NaN."""
    limits, diverges = values.copy(), signs != 0
    limits[diverges] = signs[diverges] * np.inf
    return limits


def find(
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
    null = _undetermined(design, is_settled)[0] if settled else _all_directions(design)
    if null is None:
        return None
    cone = cone_of(design, null, link)
    if not cone.separates:
        return None
    remains = partial(_remains, null, cone)
    remaining = _count(design, remains)
    if not remaining:
        raise complete(design, null.vectors @ (cone.direction / _lengths(null)))
    # The suspects that proved innocent determine some more directions.
    null, factors = _undetermined(design, remains)
    if null is None:
        return None
    return Separation(null, cone_of(design, null, link), rows - remaining), factors


def _count(design: Design, where: Callable[[Block], Array]) -> int:
    return int(design.reduce(lambda block: np.count_nonzero(where(block))))


def _is_settled(link: Link, shifted: Array, threshold: float, block: Block) -> Array:
    y, offset = block.response, block.rows.offset
    with np.errstate(all="ignore"):
        mean = link.inverse(block.shifted_dot(shifted) + (0 if offset is None else offset))
    return np.asarray((sides(link, y) == 0) | (np.abs(y - mean) > threshold))


def _remains(null: NullSpace, cone: Cone, block: Block) -> Array:
    return ~cone.is_strict(null.departures(block).T / _lengths(null))


def _lengths(null: NullSpace) -> Array:
    """Return the size of each vector, which frees the cone of the columns' units."""
    return np.asarray(null.sizes @ np.abs(null.vectors))


def column_sizes(design: Design) -> Array:
    """Return the root mean square of each shifted column."""
    squares = design.with_basis(design.basis.only_shifted()).gram().diagonal()
    return np.asarray(np.sqrt(squares / design.reduce(lambda b: b.total(np.ones(b.size)))))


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


def cone_of(design: Design, null: NullSpace, link: Link) -> Cone:
    """Return the combinations of ``null`` that move no row of a design away from its side."""

    def rays(block: Block) -> list[Array]:
        signed = null.departures(block) * sides(link, block.response)
        return [distinct_rays(signed.T / _lengths(null))]

    return Cone.of(np.unique(np.concatenate(design.reduce(rays, wide=True)), axis=0))


def complete(
    design: Design,
    direction: Array,
    advice: str = 'Use fit(method="firth"), or remove those terms.',
) -> SeparationError:
    """Return the error for a model whose shifted columns separate every row along ``direction``."""
    shares = np.abs(direction) * column_sizes(design)
    parts = {
        label: np.linalg.norm(shares[span])
        for label, span in design.layout.spans.items()
        if label != "Intercept" and span
    }
    terms = [label for label, part in parts.items() if part > _MAIN_TERM * max(parts.values())]
    cause = f"by {listing(terms, quote=False)}" if terms else "because it never varies"
    return SeparationError(
        f"Complete separation: {design.schema.response} is predicted perfectly {cause}, so no "
        f"finite estimate exists. {advice}"
    )


# Say where the estimates go when a likelihood reaches its supremum only at infinity.
#
# The climb ends with a basis N of flat directions. Each row depends on a few *margins*, linear
# functions of its predictors. A margin that N moves has gone to infinity on one side, and that is
# a ray of the cone of `cone.py`: every direction in the cone leads to the same limit. An estimate
# is +∞ or -∞ if it has that sign throughout the cone, and is otherwise not determined.
#
# A direction that was flat from the start is not identified at all, and gives no ray.

# The share of a flat direction's effect that may be error. Numerical derivatives give 1e-10.
_NOISE = 1e-7
# Information at the start below this is none.
_UNIDENTIFIED = 1e-11
# A margin that goes to infinity has come at least so far from the start, in its natural units.
_FAR = 1.0


@dataclass(frozen=True, eq=False)
class JointSeparation(Separation):
    """One linear predictor's part of the flat directions. All predictors share the cone.

    Attributes
    ----------
    is_limit : bool
        False if the peak may be finite after all, though too far out to place. What the directions
        move then has no estimate, but predictions are those where the search ended.
    """

    is_limit: bool = True

    def limits(self, departures: Array, eta: Array) -> Array:
        """Return the linear predictor, with its limit in the rows that are known to diverge."""
        return super().limits(departures, eta) if self.is_limit else eta

    def signs(self, vectors: Array) -> Array:
        """Return where each linear function goes, given its values on the flat directions."""
        return self.cone.signs(vectors)


def separations(summit: Summit) -> list[Separation | None]:
    """Return for each linear predictor how it goes to infinity, or None if it does not."""
    coordinates, peak = summit.coordinates, summit.peak
    bases, design = coordinates.likelihood.bases, coordinates.design
    if not peak.flat.size:
        return [None] * len(bases)
    if peak.flat.shape[1] == len(peak.flat):
        raise _complete(summit)
    directions = _sparse_basis(coordinates.axes, peak.flat)
    cone, rows, has_diverged = _cone(summit, directions)
    is_limit = peak.is_limit and has_diverged
    if not is_limit:
        # Without rays, every sign is open.
        cone = replace(cone, rays=cone.rays[:0])
    found: list[Separation | None] = []
    for basis, span, unit in zip(bases, spans_of(bases), coordinates.units, strict=True):
        if not directions[span].any():
            found.append(None)
            continue
        sizes = column_sizes(design.with_basis(basis))
        vectors = basis.to_shifted(directions[span])
        vectors[np.abs(vectors) * sizes[:, None] < _NOISE * unit] = 0
        # A null space takes thirty times its noise for the least move that is real.
        noise = np.full(vectors.shape[1], _NOISE * unit / 30)
        null = NullSpace(basis.shift, np.empty(0, dtype=int), vectors, sizes, noise)
        found.append(JointSeparation(null, cone, rows, is_limit))
    return found


def combine(weights: Array, moves: Array) -> Array:
    """Return weighted sums of moves along the flat directions, and 0 where they cancel."""
    sums = np.tensordot(weights, moves, 1)
    return np.where(
        np.abs(sums) < _NOISE * np.tensordot(np.abs(weights), np.abs(moves), 1), 0, sums
    )


def _sparse_basis(axes: Array, flat: Array) -> Array:
    """Return the flat directions in θ, combined so that each moves few coefficients.

    Unrelated causes, such as two levels of a factor, then have a direction each. Like the columns
    of ``flat``, each has length 1 in the standard coordinates.
    """
    from scipy.linalg import qr

    errors = np.linalg.norm(axes, axis=1)[:, None]
    scaled = axes @ flat / errors
    pivots = qr(scaled.T, mode="r", pivoting=True)[1][: flat.shape[1]]
    mixes = np.linalg.inv(scaled[pivots])
    echelon = scaled @ mixes
    echelon[np.abs(echelon) < _NOISE] = 0
    return np.asarray(echelon * errors / np.linalg.norm(mixes, axis=0))


def _cone(summit: Summit, directions: Array) -> tuple[Cone, int, bool]:
    """Return the cone, the number of rows with a ray, and whether the climb followed every ray.

    It has not if the directions also nudge some ordinary rows, which bars the way to infinity.
    """
    coordinates, likelihood = summit.coordinates, summit.coordinates.likelihood
    of_rows, units = likelihood.of_rows, coordinates.units
    # The way that the climb took is inside the cone.
    flat = np.linalg.solve(coordinates.axes, directions)
    taken = np.linalg.lstsq(flat, summit.peak.point.coef, rcond=None)[0]
    taken /= np.abs(taken).max() or 1
    at_start = directions.T @ coordinates.first.information @ directions / coordinates.weight
    values, vectors = np.linalg.eigh(at_start)
    unidentified = vectors[:, np.abs(values) < _UNIDENTIFIED]

    def rays(block: Block) -> tuple[list[Array], int, int]:
        stack, y = Stack(block, likelihood.bases), of_rows.response(block.rows)
        each_unit = [np.outer(unit, np.ones(block.size)) for unit in np.diag(units)]
        sizes = np.sum([np.abs(of_rows.margins(y, eta)) for eta in each_unit], axis=0)
        noise = _NOISE * sizes[..., None]
        moves = np.stack([of_rows.margins(y, stack.dot(d)) for d in directions.T], axis=-1)
        moves[np.abs(moves) <= noise] = 0
        moves[(np.abs(moves @ unidentified) > noise).any(axis=-1)] = 0
        signs = np.sign(moves @ taken)
        moves *= signs[..., None]
        travelled = signs * of_rows.margins(y, stack.dot(summit.coef - coordinates.origin))
        strays = int(np.count_nonzero((signs != 0) & (travelled < _FAR * sizes)))
        found = distinct_rays(moves.reshape(-1, len(taken)))
        return [found], int(moves.any(axis=(0, 2)).sum()), strays

    most = 2**21 // (len(taken) * len(units))
    found, rows, strays = coordinates.design.reduce(rays, most=most)
    return Cone(np.unique(np.concatenate(found), axis=0), taken), rows, not strays


def _complete(summit: Summit) -> SeparationError:
    """Return the error for a likelihood that is flat in every direction."""
    bases, position = summit.coordinates.likelihood.bases, summit.peak.point.coef
    # The terms are named after the predictor that went furthest, if there is one with terms.
    basis, span = max(
        zip(bases, spans_of(bases), strict=True),
        key=lambda pair: (len(pair[0].kept) > 1, np.linalg.norm(position[pair[1]])),
    )
    design = summit.coordinates.design.with_basis(basis)
    return complete(design, basis.to_shifted(summit.coef[span]), "Remove those terms.")
