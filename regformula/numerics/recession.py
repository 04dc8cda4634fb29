"""Say where the estimates go when a likelihood reaches its supremum only at infinity.

The climb ends with a basis N of flat directions. Each row depends on a few *margins*, linear
functions of its predictors. A margin that N moves has gone to infinity on one side, and that is
a ray of the cone of `cone.py`: every direction in the cone leads to the same limit. An estimate
is +∞ or -∞ if it has that sign throughout the cone, and is otherwise not determined.

A direction that was flat from the start is not identified at all, and gives no ray.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.stack import Stack, spans_of
from regformula.errors import SeparationError
from regformula.numerics.cone import Cone, distinct_rays
from regformula.numerics.factorization import NullSpace
from regformula.numerics.likelihood import Summit
from regformula.numerics.separation import Separation, column_sizes, complete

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
