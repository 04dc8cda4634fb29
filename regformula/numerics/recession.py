"""Say where the estimates go when a likelihood reaches its supremum only at infinity.

The search ends with some flat directions (see `supremum`). Each row depends on a few *margins*,
linear functions of its predictors, such as the two bounds of an ordinal model. A margin that the
flat directions move has gone to infinity on one side, which makes it a ray of the cone of
`separation`. Every direction in that cone of recession leads to the same limit.

A direction that was flat from the start is not identified at all, and gives no ray.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block, Stack, spans_of
from regformula.errors import SeparationError
from regformula.numerics.factorization import WORST_ROW, NullSpace
from regformula.numerics.multistart import LocalMaximum
from regformula.numerics.separation import (
    NOISE,
    Cone,
    JointSeparation,
    Separation,
    column_sizes,
    complete_separation,
    distinct_rays,
)

# Information at the start below this is none.
_UNIDENTIFIED = 1e-11
# A margin that goes to infinity has come at least so far from the start, in its natural units.
_FAR = 1.0
# How many moves of margins a block of rows may hold at once.
_BLOCK = 2**21


def separations(maximum: LocalMaximum) -> list[Separation | None]:
    """Return for each linear predictor how it goes to infinity, or None if it does not."""
    coordinates, supremum = maximum.coordinates, maximum.supremum
    bases, design = coordinates.likelihood.bases, coordinates.design
    if not supremum.flat.size:
        return [None] * len(bases)
    if supremum.flat.shape[1] == len(supremum.flat):
        raise _complete(maximum)
    directions = _sparse_basis(coordinates.axes, supremum.flat)
    cone, rows, has_diverged = _cone(maximum, directions)
    is_limit = supremum.is_limit and has_diverged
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
        vectors[np.abs(vectors) * sizes[:, None] < NOISE * unit] = 0
        # A null space takes `WORST_ROW` times its noise for the least move that is real.
        noise = np.full(vectors.shape[1], NOISE * unit / WORST_ROW)
        null = NullSpace(basis.shift, np.empty(0, dtype=int), vectors, sizes, noise)
        found.append(JointSeparation(null, cone, rows, is_limit))
    return found


def _sparse_basis(axes: Array, flat: Array) -> Array:
    """Return the flat directions in θ, combined so that each moves few coefficients.

    Unrelated causes, such as two levels of a factor, then have a direction each. Like the columns
    of ``flat``, each has length 1 in the standard coordinates.
    """
    from scipy.linalg import qr

    scales = np.linalg.norm(axes, axis=1)[:, None]
    scaled = axes @ flat / scales
    pivots = qr(scaled.T, mode="r", pivoting=True)[1][: flat.shape[1]]
    mixes = np.linalg.inv(scaled[pivots])
    echelon = scaled @ mixes
    echelon[np.abs(echelon) < NOISE] = 0
    return np.asarray(echelon * scales / np.linalg.norm(mixes, axis=0))


def _cone(maximum: LocalMaximum, directions: Array) -> tuple[Cone, int, bool]:
    """Return the cone, the number of rows with a ray, and whether the search followed every ray.

    It has not if the directions also nudge some ordinary rows, which bars the way to infinity.
    """
    coordinates, likelihood = maximum.coordinates, maximum.coordinates.likelihood
    of_rows, units = likelihood.of_rows, coordinates.units
    # The way that the search took is inside the cone.
    flat = np.linalg.solve(coordinates.axes, directions)
    taken = np.linalg.lstsq(flat, maximum.supremum.point.coef, rcond=None)[0]
    taken /= np.abs(taken).max() or 1
    at_start = directions.T @ coordinates.first.information @ directions / coordinates.weight
    values, vectors = np.linalg.eigh(at_start)
    unidentified = vectors[:, np.abs(values) < _UNIDENTIFIED]

    def rays(block: Block) -> tuple[list[Array], int, int]:
        stack, y = Stack(block, likelihood.bases), of_rows.response(block.rows)
        # The natural unit of each margin, from those of the predictors in it.
        each_unit = [np.outer(unit, np.ones(block.size)) for unit in np.diag(units)]
        sizes = np.sum([np.abs(of_rows.margins(y, eta)) for eta in each_unit], axis=0)
        noise = NOISE * sizes[..., None]
        # How each direction moves each margin of each row, apart from rounding and what is not
        # identified.
        moves = np.stack([of_rows.margins(y, stack.dot(d)) for d in directions.T], axis=-1)
        moves[np.abs(moves) <= noise] = 0
        moves[(np.abs(moves @ unidentified) > noise).any(axis=-1)] = 0
        # A ray points to the side that the search took, and the search should be far out there.
        signs = np.sign(moves @ taken)
        moves *= signs[..., None]
        travelled = signs * of_rows.margins(y, stack.dot(maximum.coef - coordinates.origin))
        left_behind = int(np.count_nonzero((signs != 0) & (travelled < _FAR * sizes)))
        found = distinct_rays(moves.reshape(-1, len(taken)))
        return [found], int(moves.any(axis=(0, 2)).sum()), left_behind

    most = _BLOCK // (len(taken) * len(units))
    found, rows, left_behind = coordinates.design.reduce(rays, most=most)
    return Cone(np.unique(np.concatenate(found), axis=0), taken), rows, not left_behind


def _complete(maximum: LocalMaximum) -> SeparationError:
    """Return the error for a likelihood that is flat in every direction."""
    bases, position = maximum.coordinates.likelihood.bases, maximum.supremum.point.coef
    # The terms are named after the predictor that went furthest, if there is one with terms.
    basis, span = max(
        zip(bases, spans_of(bases), strict=True),
        key=lambda pair: (len(pair[0].kept) > 1, np.linalg.norm(position[pair[1]])),
    )
    design = maximum.coordinates.design.with_basis(basis)
    return complete_separation(design, basis.to_shifted(maximum.coef[span]), "Remove those terms.")
