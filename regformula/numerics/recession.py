"""Say where the estimates go when a likelihood reaches its supremum only at infinity.

The climb ends with a basis N of flat directions. Each row depends on a few *margins*, linear
functions of its predictors. A margin that N moves has gone to infinity on one side, and that is
a ray of the cone of `cone.py`: every direction in the cone leads to the same limit. An estimate
is +∞ or -∞ if it has that sign throughout the cone, and is otherwise not determined.

A direction that was flat from the start is not identified at all, and gives no ray.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.stack import Stack, spans_of
from regformula.errors import SeparationError, listing
from regformula.numerics.cone import Cone, distinct_rays
from regformula.numerics.factorization import NullSpace
from regformula.numerics.likelihood import Summit
from regformula.numerics.separation import Separation

# The share of a flat direction's effect that may be error. Numerical derivatives give 1e-10.
_NOISE = 1e-7
# Information at the start below this is none.
_UNIDENTIFIED = 1e-11
# Any term can lend the direction a little, so an error names those with this share of the largest.
_MAIN_TERM = 0.1


@dataclass(frozen=True, eq=False)
class JointSeparation(Separation):
    """One linear predictor's part of the flat directions. All predictors share the cone."""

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
    flat = _echelon(peak.flat)
    directions, spans = coordinates.axes @ flat, spans_of(bases)
    # By how much a unit of the standard coordinates moves each predictor, in a typical row.
    columns = [design.with_basis(basis) for basis in bases]
    weight = coordinates.weight * design.table.tally.rows
    units = [
        _column_sizes(x, weight)[0] * abs(coordinates.axes[span.start, span.start])
        if x.names
        else 0
        for x, span in zip(columns, spans, strict=True)
    ]
    cone, rows = _cone(summit, flat, np.array(units))
    found: list[Separation | None] = []
    for x, span, unit in zip(columns, spans, units, strict=True):
        if not flat[span].any():
            found.append(None)
            continue
        sizes = _column_sizes(x.with_basis(x.basis.only_shifted()), weight)
        vectors = x.basis.to_shifted(directions[span])
        vectors[np.abs(vectors) * sizes[:, None] < _NOISE * unit] = 0
        noise = np.full(flat.shape[1], _NOISE * unit / 30)
        null = NullSpace(x.basis.shift, np.empty(0, dtype=int), vectors, sizes, noise)
        found.append(JointSeparation(null, cone, rows))
    return found


def combine(weights: Array, moves: Array) -> Array:
    """Return weighted sums of moves along the flat directions, and 0 where they cancel."""
    sums = np.tensordot(weights, moves, 1)
    return np.where(
        np.abs(sums) < _NOISE * np.tensordot(np.abs(weights), np.abs(moves), 1), 0, sums
    )


def _column_sizes(design: Design, weight: float) -> Array:
    return np.asarray(np.sqrt(design.gram().diagonal() / weight))


def _echelon(flat: Array) -> Array:
    """Return a basis of the same directions in which unrelated causes are apart."""
    from scipy.linalg import qr

    pivots = qr(flat.T, mode="r", pivoting=True)[1][: flat.shape[1]]
    reduced = np.linalg.solve(flat[pivots].T, flat.T).T
    return np.where(np.abs(reduced) < _NOISE, 0.0, reduced)


def _cone(summit: Summit, flat: Array, units: Array) -> tuple[Cone, int]:
    """Return the cone, and the number of rows that have a ray in it."""
    coordinates, likelihood = summit.coordinates, summit.coordinates.likelihood
    directions, of_rows = coordinates.axes @ flat, likelihood.of_rows
    taken = np.linalg.lstsq(flat, summit.peak.point.coef, rcond=None)[0]
    taken /= np.abs(taken).max() or 1
    at_start = directions.T @ coordinates.first.information @ directions / coordinates.weight
    values, vectors = np.linalg.eigh(at_start)
    unidentified = vectors[:, np.abs(values) < _UNIDENTIFIED]

    def rays(block: Block) -> tuple[list[Array], int]:
        stack, y = Stack(block, likelihood.bases), of_rows.response(block.rows)
        each_unit = [np.outer(unit, np.ones(block.size)) for unit in np.diag(units)]
        sizes = np.sum([np.abs(of_rows.margins(y, eta)) for eta in each_unit], axis=0)
        noise = _NOISE * sizes[..., None]
        moves = np.stack([of_rows.margins(y, stack.dot(d)) for d in directions.T], axis=-1)
        moves[np.abs(moves) <= noise] = 0
        moves[(np.abs(moves @ unidentified) > noise).any(axis=-1)] = 0
        moves *= np.sign(moves @ taken)[..., None]
        return [distinct_rays(moves.reshape(-1, len(taken)))], int(moves.any(axis=(0, 2)).sum())

    most = 2**21 // (len(taken) * len(units))
    found, rows = coordinates.design.reduce(rays, most=most)
    return Cone(np.unique(np.concatenate(found), axis=0), taken), rows


def _complete(summit: Summit) -> SeparationError:
    """Return the error for a likelihood that is flat in every direction."""
    coordinates, parts = summit.coordinates, dict[str, float]()
    bases, design = coordinates.likelihood.bases, coordinates.design
    for basis, span in zip(bases, spans_of(bases), strict=True):
        sizes = _column_sizes(design.with_basis(basis.only_shifted()), 1.0)
        shares = basis.to_shifted(summit.coef[span]) * sizes
        for label, columns in basis.layout.spans.items():
            if label != "Intercept" and columns:
                parts[label] = max(parts.get(label, 0), float(np.linalg.norm(shares[columns])))
    terms = [label for label, part in parts.items() if part > _MAIN_TERM * max(parts.values())]
    cause = f"by {listing(terms, quote=False)}" if terms else "because it never varies"
    return SeparationError(
        f"Complete separation: {design.schema.response} is predicted perfectly {cause}, so no "
        "finite estimate exists. Remove those terms, or merge levels."
    )
