"""What any saved fit gives up so that no row of its data can be rebuilt.

A model that has sums of its own reduces them in `Capability.without_rows`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.core.fit import Fit
from regformula.core.rubin import with_rows
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import InMemory, NoRows
from regformula.inference.covariances.crossing import crossing_columns
from regformula.numerics.separation import Cone, Separation, distinct_rays

# So many rays are averaged into one.
_RAYS_AVERAGED = 5
# The most of those means for one pattern of zeros. Further ones would lie between them.
_MOST_MEANS = 200
# A leverage within this of 1 is 1, but for rounding.
_FULL_LEVERAGE = 1e-8
# A singular value below this share of the largest is rounding error.
_RANK_TOLERANCE = 1e-10


def saved_working(fit: Fit) -> Working:
    """Return the coefficients, without the absorbed levels' means or the separated rows."""
    working, fit = fit.working.for_new_rows, with_rows(fit)
    if not working.is_separated or isinstance(fit.design.table, NoRows):
        return working
    atoms = _measured_atoms(fit)
    # Several predictors may share a cone, and each says which of its directions are measured.
    measured: dict[Cone, Array] = {}
    for predictor in working.predictors:
        if separation := predictor.separation:
            own = _measured_directions(separation, atoms)
            measured[separation.cone] = own | measured.get(separation.cone, False)
    blurred = {cone: _blurred(cone, directions) for cone, directions in measured.items()}

    def with_blurred_cone(predictor: LinearPredictor) -> LinearPredictor:
        if not (separation := predictor.separation):
            return predictor
        return replace(predictor, separation=replace(separation, cone=blurred[separation.cone]))

    return replace(working, predictors=tuple(map(with_blurred_cone, working.predictors)))


def _measured_atoms(fit: Fit) -> Array:
    """Return which atoms hold other numbers than 0 and 1."""

    def others(block: Block) -> Array:
        return np.array([np.count_nonzero((x != 0) & (x != 1)) for x in block.rows.atoms])

    return np.asarray(fit.design.reduce(others) > 0)


def _measured_directions(separation: Separation, atoms: Array) -> Array:
    """Return which separating directions move the coefficient of a measured column."""
    columns = [
        position
        for group in separation.null.shift.layout.groups
        if any(atoms[atom] for atom, _ in group.monomial)
        for position in group.positions
    ]
    return np.asarray(separation.null.raw()[columns].any(axis=0))


def _blurred(cone: Cone, measured: Array) -> Cone:
    """Return a cone in which no ray is a row's own numbers.

    If a level is separated and has its own slopes, each of its rows (1, x, z) is a ray. Means of
    rays ask less of a direction than the rays do, so any limit that they imply is right. Only for
    a row near the edge of the level's data does a limit become NaN.
    """
    is_row = cone.rays[:, measured].any(axis=1) & (np.count_nonzero(cone.rays, axis=1) > 1)
    if not is_row.any():
        return cone
    rays, rows = list(cone.rays[~is_row]), cone.rays[is_row]
    # A mean with rays that are zero where this one is not would leave its entries as they are.
    for pattern in np.unique(rows != 0, axis=0):
        rays += _outer_means(rows[((rows != 0) == pattern).all(axis=1)])
    return replace(cone, rays=distinct_rays(np.reshape(rays, (-1, len(cone.direction)))))


def _outer_means(points: Array) -> list[Array]:
    """Return the means of disjoint groups of neighbours, starting with the outermost points."""
    means: list[Array] = []
    while len(points) >= _RAYS_AVERAGED and len(means) < _MOST_MEANS:
        outermost = points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmax()]
        distances = np.linalg.norm(points - outermost, axis=1)
        nearest = np.argpartition(distances, _RAYS_AVERAGED - 1)[:_RAYS_AVERAGED]
        means.append(points[nearest].mean(axis=0))
        points = np.delete(points, nearest, axis=0)
    return means


def clusters_reveal_a_row(fit: Fit) -> bool:
    """Return whether the cross-products X'X of some cluster could give one of its rows away.

    They can if a combination X c is zero in all of the cluster's rows but one, since X'X c is then
    that row. So it is for the only woman in a cluster, or with no more rows than columns. The
    row's leverage within its cluster is then 1.
    """
    fit = with_rows(fit)
    covariance = fit.covariance
    if not covariance.is_wishart and not any(len(way.heavy) for way in covariance.shares):
        # No cluster's own cross-products are kept.
        return False
    if not isinstance(fit.design.table, InMemory):
        # Chunks cannot be checked. A loaded fit was checked when it was saved.
        return not isinstance(fit.design.table, NoRows)

    def of_block(block: Block) -> Array:
        return np.vstack([np.ones(block.size), *(own.dense() for own in fit.stack(block).blocks)])

    columns = fit.design.collect(of_block, wide=True).T
    # In their own units, small columns would pass for rounding error.
    sizes = np.abs(columns).max(axis=0)
    columns = columns / np.where(sizes > 0, sizes, 1)
    for codes in fit.design.held("Saving").clusters:
        if covariance.is_wishart:
            columns = np.hstack([columns, crossing_columns(fit, codes, None, "Saving")])
        order = np.argsort(codes, kind="stable")
        clusters = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        if any(_has_full_leverage(columns[rows]) for rows in clusters):
            return True
    return False


def _has_full_leverage(columns: Array) -> bool:
    vectors, values, _ = np.linalg.svd(columns, full_matrices=False)
    leverages = (vectors[:, values > _RANK_TOLERANCE * values[0]] ** 2).sum(axis=1)
    return bool(leverages.max() > 1 - _FULL_LEVERAGE)
