"""How far an approximation to the likelihood moves the estimates, and which one is good enough.

At the minimum of one approximation, let g be the gradient of a finer one and H the Hessian. One
Newton step leads to about the finer one's minimum, and no combination of the parameters moves by
more than

    √(g'H⁻¹g / 2)

of its standard errors. With a single effect for each level, points are added until that distance is
negligible. Other models have no quadrature, so there the distance can only be reported.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.data.values import Array
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.optimiser import (
    curved_directions,
    decrement_at,
    lowest_minimum,
    minimise,
)
from regformula.models.mixed.parameters import Parameters, Spread, triangle
from regformula.models.mixed.quadrature import LaplaceCriterion
from regformula.models.mixed.structure import Structure, Term

# The numbers of points that are tried in turn after Laplace's one.
_POINTS = (5, 11, 25, 51, 99)
# A distance, in standard errors, that no reader of the estimates would notice.
_NEGLIGIBLE = 0.1
# From further than this, the search starts afresh: the coarser minimum may be a false one.
_FAR = 2.0


def accurate_minimum(
    laplace: LaplaceCriterion, start: Parameters, maxiter: int
) -> tuple[LaplaceCriterion, LaplacePoint]:
    """Return the criterion with the fewest points that is accurate, and its minimum."""
    criterion, rows = laplace, len(laplace.rows.response)
    point = lowest_minimum(criterion, start, rows, maxiter)
    for points in _POINTS:
        finer = replace(laplace, points=points)
        refined = finer(point.parameters, point)
        distance = np.inf if refined is None else np.sqrt(decrement_at(refined) / 2)
        if distance < _NEGLIGIBLE:
            break
        criterion = finer
        if refined is not None and distance < _FAR:
            point = minimise(finer, refined, maxiter)
        else:
            point = lowest_minimum(finer, start, rows, maxiter)
    return criterion, point


def laplace_error(point: LaplacePoint, hessian: Array) -> float:
    """Return roughly how many standard errors Laplace's estimates are from the exact ones.

    Each principal axis of each Σ is integrated by quadrature in turn, with all other effects held
    at their modes. The changes that this makes to the gradient are added up.
    """
    at, terms = point.parameters, len(point.spreads)
    gradient = np.zeros(at.size)
    shared = range(at.spans[terms - 1].stop, at.size)  # α and β
    for f, spread in enumerate(point.spreads):
        diagonal = at.spans[f].start + np.flatnonzero(np.equal(*triangle(len(spread.scales))))
        for axis in np.flatnonzero(spread.scales > 0):
            gradient[[diagonal[axis], *shared]] += _gradient_error(point, f, int(axis))
    return float(np.linalg.norm(gradient @ curved_directions(hessian, at.units)) / np.sqrt(2))


def _gradient_error(point: LaplacePoint, f: int, axis: int) -> Array:
    """Return what quadrature along one axis of term f adds to the slopes in its scale, α and β."""
    rows, at = point.rows, point.parameters
    term, spread = rows.structure.terms[f], at.spreads[f]
    column, scale = spread.axes[:, axis] @ term.columns, spread.scales[axis]
    own = scale * column * term.levels.spread(point.spherical[f][axis, 0])
    alone = replace(
        rows,
        structure=Structure.of([Term(term.levels, column[None])]),
        offset=point.eta - own - at.free @ rows.columns,
    )
    spreads = [Spread.of(np.array([[scale]])), *at.spreads[len(point.spreads) :]]
    coarse = LaplaceCriterion(alone)(Parameters(spreads, at.free))
    fine = LaplaceCriterion(alone, _POINTS[1])(Parameters(spreads, at.free), coarse)
    if coarse is None or fine is None:
        return np.zeros(len(spreads) + len(at.free))
    return np.asarray(fine.gradient - coarse.gradient)
