"""Project absorbed factors out of a design's columns and its response.

Each column x is regressed on the factors' dummies D, and x - Dα takes its place. Least squares on
those *within* columns has the coefficients and residuals of the model with the dummies (Frisch and
Waugh 1933; Lovell 1963). Only the effects α are kept, and a block subtracts them as it is built.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.numerics.dummies import Dummies, NormalEquations

# The level means that are left in a column, as a share of its norm.
TOLERANCE = 1e-12
# The share of a column that may hide behind those means: usually, and at worst.
_USUAL_ERROR, _WORST_ERROR = 1e-11, 1e-8
# A column that keeps less than this share of its norm is projected again, so that its error is
# small beside what is left of it, and not only beside what it was.
_LITTLE_LEFT = 1e-3
# If every column keeps this share of its terms, x'Λx - (D'Λx)'α loses under two digits. That spares
# a pass, which is worth it for a design of so many numbers.
_MUCH_LEFT, _WORTH_A_PASS = 0.15, 500_000
# The rounding error of x - Dα, as a share of the terms.
_ROUNDING = 4 * 2.0**-52
# The level sums of a block have at most so many numbers for it to be worth making blocks longer.
_LARGEST_BLOCK = 2**24


@dataclass(frozen=True, eq=False)
class Projection:
    """A design in its shifted columns, less the intercept, within some factors.

    Attributes
    ----------
    floor : ndarray
        For each column, the norm that the projection may leave if the factors explain all of it.
    errors : ndarray
        The norm of the error that it usually leaves: in each column and, last, in the response.
    moments : ndarray, optional
        The design's cross-products, if they follow accurately from those before the projection.
    """

    design: Design
    floor: Array
    errors: Array
    moments: Array | None


def within(design: Design, dummies: Dummies) -> Projection:
    """Project some factors out of a design in memory, whose rows have their cells."""
    basis, constant = Basis.of(design.basis.shift), int(design.layout.has_intercept)
    design = design.with_basis(basis)
    equations = dummies.equations(design.held("Absorbing factors").weights)
    moments, totals = _sums(design, dummies)
    norms = np.sqrt(moments.diagonal())
    effects, projected = equations.solve(totals, TOLERANCE * norms), norms.copy()
    explained = sum(total.T @ effect for total, effect in zip(totals, effects, strict=True))
    moments = moments - explained
    again = moments.diagonal() < (_LITTLE_LEFT * norms) ** 2
    again[:constant] = False
    if again.any():
        left, totals = _sums(design.with_basis(replace(basis, effects=tuple(effects))), dummies)
        projected[again] = np.sqrt(left.diagonal()[again])
        corrections = equations.solve([t[:, again] for t in totals], TOLERANCE * projected[again])
        for effect, correction in zip(effects, corrections, strict=True):
            effect[:, again] += correction
    terms = norms + _effect_norms(equations, effects)
    floor = (_WORST_ERROR * projected + _ROUNDING * terms)[:-1] + basis.shift.noise(norms[:-1])
    moments = (moments + moments.T)[constant:, constant:] / 2
    cancels = (moments.diagonal() <= (_MUCH_LEFT * terms[constant:]) ** 2).any()
    return Projection(
        design.with_basis(replace(basis, kept=basis.kept[constant:], effects=tuple(effects))),
        floor,
        _USUAL_ERROR * projected + _ROUNDING * terms,
        None if cancels or design.entries < _WORTH_A_PASS else moments,
    )


def block_length(design: Design, dummies: Dummies) -> int:
    """Return how many rows a block needs, so that they outweigh its sums for every level."""
    return min(max(dummies.sizes), _LARGEST_BLOCK // design.basis.slots.height)


def level_sums(block: Block, dummies: Dummies, weights: Array | None) -> tuple[Array, ...]:
    """Return D'Λx for the working columns and the response, factor by factor."""
    factors = zip(block.rows.cells, dummies.sizes, strict=True)
    return tuple(block.sums_by(codes, size, weights) for codes, size in factors)


def _sums(design: Design, dummies: Dummies) -> tuple[Array, tuple[Array, ...]]:
    """Return the cross-products of the columns and the response, and their `level_sums`."""

    def sums(block: Block) -> tuple[Any, ...]:
        weights = block.rows.weights
        return block.moments(weights), level_sums(block, dummies, weights)

    moments, totals = design.reduce(sums, least=block_length(design, dummies))
    return moments.matrix(design.basis.slots), totals


def _effect_norms(equations: NormalEquations, effects: list[Array]) -> Array:
    """Return the norms of the factors' parts of Dα, added up. They may far exceed that of Dα."""
    pairs = zip(equations.counts, effects, strict=True)
    return np.asarray(sum(np.sqrt(counts @ effect**2) for counts, effect in pairs))
