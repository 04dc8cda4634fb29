"""Separation: estimates that are infinite, and the limits of everything that depends on them.

Each observation that can be fitted perfectly asks that a direction d of the parameters move it
towards its own side: r·d ≥ 0, where the *ray* r is its row of the design, signed. The directions
that satisfy every ray, along which the likelihood rises for ever, form the cone

    C = {d : R d ≥ 0},    R the matrix of rays.

Two questions are asked of it, and each is a linear programme:

1. Which rays can be strict, r·d > 0? Those observations are separated. One direction is strict
   for them all, since C is closed under addition.
2. Has a linear function v·d one sign throughout C? Then its estimate is +∞ or -∞. Otherwise not
   even its sign is determined. By Farkas' lemma, v·d ≥ 0 on C exactly if v = R'λ for some λ ≥ 0.

Nothing here knows the model. Each search finds its own rays (`glm.separated_rows`, `recession`, and
Cox's), and hands back a `Separation`. The estimate's `LinearPredictor` keeps that, and all other
code asks it, or `Working`, for the limits.

See Albert and Anderson (1984), "On the existence of maximum likelihood estimates in logistic
regression models", and Geyer (2009), "Likelihood inference in exponential families and directions
of recession".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from regformula.data.values import Array
from regformula.design.design import Design
from regformula.errors import ConvergenceError, SeparationError, listing
from regformula.numerics.factorization import NullSpace

# Rays are rounded to this many decimals, so that those equal up to rounding error are equal.
_DECIMALS = 10
# Ten times the feasibility tolerance of HiGHS, which solves the programmes.
_FEASIBILITY = 1e-6
# HiGHS's methods in the order that they are tried, each with whether it presolves.
_METHODS = (("highs-ds", True), ("highs-ds", False), ("highs-ipm", True), ("highs-ipm", False))
# The share of a flat direction's effect that may be error. Numerical derivatives give 1e-10.
NOISE = 1e-7
# Any term can lend the direction a little, so an error names those with this share of the largest.
_MAIN_TERM = 0.1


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
        return self.cone.signs(vectors / lengths(self.null))

    def coefficient_signs(self, aliasing: NullSpace | None) -> Array:
        """Return `signs` for the raw coefficients."""
        return self.signs(self.raw_directions(aliasing))

    def raw_directions(self, aliasing: NullSpace | None) -> Array:
        """Return how each vector of ``null`` moves the raw coefficients that are not aliased."""
        vectors = self.null.vectors
        if aliasing:
            vectors = vectors - aliasing.leak(self.null.shift.to_raw(vectors))
        return self.null.raw(vectors)

    def limits(self, departures: Array, eta: Array) -> Array:
        """Return the linear predictor with its limit in the rows that diverge."""
        return at_limits(eta, self.signs(departures.T))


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


def at_limits(values: Array, signs: Array) -> Array:
    """Return the values where the sign is 0, and elsewhere infinity with that sign, or NaN."""
    limits, diverges = values.copy(), signs != 0
    limits[diverges] = signs[diverges] * np.inf
    return limits


def combine(weights: Array, moves: Array) -> Array:
    """Return weighted sums of moves along the flat directions, and 0 where they cancel."""
    sums = np.tensordot(weights, moves, 1)
    return np.where(np.abs(sums) < NOISE * np.tensordot(np.abs(weights), np.abs(moves), 1), 0, sums)


def separation_warning(cause: str, names: Sequence[str]) -> str:
    """Return the warning that the named estimates are not finite, for a reason of the model's."""
    return (
        f"Separation: {cause}, so there is no finite estimate for {listing(names, quote=False)} "
        "(NaN if even the sign is open). The other estimates are their limits."
    )


def complete_separation(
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


def column_sizes(design: Design) -> Array:
    """Return the root mean square of each shifted column."""
    squares = design.with_basis(design.basis.only_shifted()).gram().diagonal()
    return np.asarray(np.sqrt(squares / design.reduce(lambda b: b.total_weight)))


def lengths(null: NullSpace) -> Array:
    """Return the size of each vector, which frees the cone of the columns' units."""
    return np.asarray(null.sizes @ np.abs(null.vectors))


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
        is_strict[is_strict] = np.abs(_normalised(vectors[is_strict]) @ self.direction) > 0.5
        return is_strict

    def signs(self, vectors: Array) -> Array:
        """Return where each linear function goes: ±1, 0 if it is zero, NaN if that is open."""
        signs = np.zeros(len(vectors))
        moves = vectors.any(axis=1)
        if not len(self.rays):
            signs[moves] = np.nan
        elif moves.any():
            distinct, place = np.unique(_normalised(vectors[moves]), axis=0, return_inverse=True)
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


def distinct_rays(vectors: Array) -> Array:
    """Return the distinct directions of the rows that are not zero."""
    return np.unique(_normalised(vectors[vectors.any(axis=1)]), axis=0)


def _normalised(vectors: Array) -> Array:
    """Scale each row, none of which is zero, to a largest entry of 1.

    The columns must already be in comparable units.
    """
    scaled = vectors / np.abs(vectors).max(axis=1, keepdims=True)
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
    return np.asarray(np.round(scaled, _DECIMALS) + 0.0)


def _are_mixes(vectors: Array, rays: Array) -> Array:
    """Return which vectors are combinations of some independent rays with no negative weight."""
    weights = np.maximum(vectors @ np.linalg.pinv(rays), 0)
    return np.asarray(np.abs(weights @ rays - vectors).max(axis=1) < _FEASIBILITY)
