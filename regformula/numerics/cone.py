"""The cone of directions along which a likelihood rises for ever.

Each observation that can be fitted perfectly asks that a direction d of the parameters move it
towards its own side: r·d ≥ 0, where the *ray* r is its row of the design, signed. The directions
that satisfy every ray form the cone

    C = {d : R d ≥ 0},    R the matrix of rays.

Two questions are asked of it, and each is a linear programme:

1. Which rays can be strict, r·d > 0? Those observations are separated. One direction is strict
   for them all, since C is closed under addition.
2. Has a linear function v·d one sign throughout C? Then its estimate is +∞ or -∞. Otherwise not
   even its sign is determined. By Farkas' lemma, v·d ≥ 0 on C exactly if v = R'λ for some λ ≥ 0.

Nothing here knows the model. See Albert and Anderson (1984), "On the existence of maximum
likelihood estimates in logistic regression models", and Geyer (2009), "Likelihood inference in
exponential families and directions of recession".
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from regformula.data.values import Array
from regformula.errors import ConvergenceError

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
