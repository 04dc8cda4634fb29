"""Thin-plate regression splines (Wood 2003, "Thin plate regression splines").

In d dimensions, the smoothest function through the distinct points xᵢ is

    f(x) = Σ δᵢ η(|x - xᵢ|) + a polynomial of degree below m,    with T'δ = 0,

where T has the polynomials at the points, m is the least order with 2m > d + 1, and η(r) is
r^(2m - d), times log r if d is even. Its roughness is δ'Eδ, with Eᵢⱼ = η(|xᵢ - xⱼ|). The regression
spline keeps the δ that the k leading eigenvectors of E span.

That form holds the data's rows, which a saved model must not. So each function is rewritten on
knots that depend only on a few quantiles, and the fit uses that form too. In one dimension it is
a natural cubic spline, which is also far quicker to evaluate.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from regformula.data.values import Array, Value, as_float
from regformula.errors import DataError
from regformula.expressions.splines import Spline
from regformula.records import named, record

# As in mgcv, every distinct point enters E if there are no more than this.
_MOST_POINTS = 2000
# Beyond that, in one dimension, so many evenly ranked points for each column do as well.
_POINTS_PER_COLUMN = 20
# Up to this order, a full eigendecomposition is quicker than Lanczos's method.
_SMALL_ORDER = 100
# The knots of the rewritten basis follow so many quantiles of each axis.
_QUANTILES = 9
# The fewest knots of the rewritten basis in one dimension.
_KNOTS_ON_A_LINE = 256
# In more dimensions it has two knots for each point, within these limits.
_KNOTS_IN_SPACE = 500, 1000
# Those knots reach beyond the data by this share of its range.
_MARGIN = 0.05
# In rewriting, an error at a data point counts so many times as much as one at a knot.
_WEIGHT_OF_POINTS = 30.0
# The kernel is evaluated for so many rows at a time, which keeps it in the cache.
_ROWS = 128


def _order(dimensions: int) -> int:
    return (dimensions + 1) // 2 + 1


def null_dimension(dimensions: int) -> int:
    """Return the number of polynomials that the penalty leaves free."""
    return math.comb(_order(dimensions) + dimensions - 1, dimensions)


def _polynomials(x: Array, along: int | None = None) -> Array:
    """Return the free polynomials at some points, or their derivatives along one axis."""
    axes, columns = range(x.shape[1]), []
    for degree in range(_order(x.shape[1])):
        for chosen in map(list, itertools.combinations_with_replacement(axes, degree)):
            multiple = 1 if along is None else chosen.count(along)
            if along is not None and multiple:
                chosen.remove(along)
            columns.append(multiple * x[:, chosen].prod(axis=1))
    return np.column_stack(columns)


def _kernel(x: Array, knots: Array, along: int | None = None) -> Array:
    """Return η(|x - knot|) with a row for each x, or its derivative along one axis."""
    from scipy.spatial.distance import cdist  # slow to import

    # The power 2m - d is 3 in odd dimensions, and 4 or (in the plane) 2 in even ones.
    dimensions = x.shape[1]
    if dimensions == 1 and along is None:
        gaps = cdist(x, knots, "cityblock")
        return np.asarray(np.einsum("ij,ij,ij->ij", gaps, gaps, gaps, out=gaps))
    power, squares = 2 * _order(dimensions) - dimensions, cdist(x, knots, "sqeuclidean")
    if dimensions % 2:
        values = np.sqrt(squares)
        values *= squares if along is None else 3 * (x[:, along, None] - knots[:, along])
        return np.asarray(values)
    logs, half = np.log(np.maximum(squares, np.finfo(float).tiny)), power // 2
    if along is None:
        return np.asarray(squares**half * logs)
    gaps = x[:, along, None] - knots[:, along]
    return np.asarray(2 * gaps * squares ** (half - 1) * (half * logs + 1))


@record(
    "thin-plate",
    centre="float[dimensions]",
    knots="float[knots, dimensions]",
    coefficients="float[functions, columns]",
    is_valid=lambda basis: (
        len(basis.coefficients) == len(basis.knots) + null_dimension(len(basis.centre))
    ),
)
@dataclass(frozen=True, eq=False)
class ThinPlate:
    """Combinations of the kernels and then the polynomials, in coordinates about a centre."""

    centre: Array
    knots: Array
    coefficients: Array

    def values(self, x: Array, along: int | None = None) -> Array:
        """Return the basis with a row for each point, or its derivative along one axis."""
        x, size = x - self.centre, len(self.knots)
        result = np.asfortranarray(_polynomials(x, along) @ self.coefficients[size:])
        for start in range(0, len(x), _ROWS):
            rows = slice(start, start + _ROWS)
            result[rows] += _kernel(x[rows], self.knots, along) @ self.coefficients[:size]
        return result


@named("transform.thin-plate")
def thin_plate(basis: ThinPlate, *coordinates: Value) -> Array:
    """Return a learned basis at some rows."""
    return basis.values(np.column_stack([as_float(x) for x in coordinates]))


def learn_thin_plate(points: Array, centre: Array, k: int) -> tuple[Spline | ThinPlate, Array]:
    """Return k functions, the free ones last, and their penalty, for sorted distinct points."""
    dimensions, free = len(centre), null_dimension(len(centre))
    chosen = points
    if len(points) > max(_MOST_POINTS, 2 * k):
        size = _POINTS_PER_COLUMN * k if dimensions == 1 else _MOST_POINTS
        size = max(min(size, _MOST_POINTS), 2 * k)
        chosen = points[np.linspace(0, len(points) - 1, size).round().astype(int)]
    knots = chosen - centre
    polynomials = _polynomials(knots)
    if np.linalg.matrix_rank(polynomials / np.abs(polynomials).max(axis=0).clip(1e-300)) < free:
        raise DataError("its variables are constant or collinear. Smooth fewer of them")
    eigenvalues, vectors = _leading_eigenvectors(_kernel(knots, knots), k)
    # The reflections are taken from the last coordinate, as in mgcv, whose "ts" depends on them.
    reflections = np.linalg.qr((vectors.T @ polynomials)[::-1], mode="complete")[0]
    allowed = reflections[::-1, ::-1][:, : k - free]
    roughness = allowed.T * eigenvalues @ allowed
    penalty, coefficients = np.zeros((k, k)), np.zeros((len(knots) + free, k))
    penalty[:-free, :-free] = roughness * np.sign(roughness.trace())
    coefficients[:-free, :-free], coefficients[-free:, -free:] = vectors @ allowed, np.eye(free)
    exact = ThinPlate(centre, knots, coefficients)
    return _on_a_line(exact) if dimensions == 1 else _in_space(exact), penalty


def _leading_eigenvectors(matrix: Array, k: int) -> tuple[Array, Array]:
    """Return the k eigenvalues of largest magnitude, in descending order, and their vectors."""
    from scipy.sparse.linalg import eigsh  # slow to import

    if len(matrix) <= max(_SMALL_ORDER, 4 * k):
        values, vectors = np.linalg.eigh(matrix)
    else:
        start = np.random.default_rng(0).standard_normal(len(matrix))
        values, vectors = eigsh(matrix, k, v0=start, ncv=2 * k + 4, tol=1e-10)
    largest = np.argsort(-np.abs(values))[:k]
    order = largest[np.argsort(-values[largest])]
    return values[order], vectors[:, order]


def _spread_like(values: Array, shares: Array, margin: float = 0.0) -> Array:
    """Map shares from 0 to 1 to places, half of them spread evenly and half as the values are."""
    levels = np.linspace(0, 1, _QUANTILES)
    places = np.interp(levels * (len(values) - 1), np.arange(len(values)), np.sort(values))
    places[[0, -1]] += margin * (places[-1] - places[0]) * np.array([-1, 1])
    evenly = (places - places[0]) / (places[-1] - places[0])
    return np.asarray(np.interp(shares, (levels + evenly) / 2, places))


def _on_a_line(exact: ThinPlate) -> Spline:
    """Return the natural cubic splines that interpolate a basis of one variable."""
    from scipy.interpolate import make_interp_spline  # slow to import

    size = max(_KNOTS_ON_A_LINE, 8 * exact.coefficients.shape[1])
    knots = np.unique(_spread_like(exact.knots[:, 0], np.linspace(0, 1, size)) + exact.centre)
    found = make_interp_spline(knots, exact.values(knots[:, None]), bc_type="natural")
    return Spline(found.t, found.c, beyond="linear")


def _in_space(exact: ThinPlate) -> ThinPlate:
    """Return the least-squares match to a basis, on knots that fill the points' principal axes."""
    points, free = exact.knots, null_dimension(len(exact.centre))
    size = max(int(np.clip(2 * len(points), *_KNOTS_IN_SPACE)), 2 * exact.coefficients.shape[1])
    sizes = points.std(axis=0)
    axes = np.linalg.eigh(np.corrcoef(points.T))[1]
    pairs = zip((points / sizes @ axes).T, _evenly_filling(size, len(axes)), strict=True)
    knots = np.column_stack([_spread_like(*pair, _MARGIN) for pair in pairs]) @ axes.T * sizes
    # An orthonormal basis of the δ with T'δ = 0.
    allowed = np.linalg.qr(_polynomials(knots), mode="complete")[0][:, free:]
    places = np.vstack([points, knots])
    targets = exact.values(places + exact.centre)
    system = np.hstack([_polynomials(places), _kernel(places, knots) @ allowed, targets])
    system[: len(points)] *= _WEIGHT_OF_POINTS
    triangle = np.asarray(np.linalg.qr(system, mode="r"))
    solved = linalg.solve_triangular(triangle[:size, :size], triangle[:size, size:])
    coefficients = np.vstack([allowed @ solved[free:], solved[:free]])
    # The polynomials need no rewriting, and stay exact.
    coefficients[:, -free:] = np.eye(size + free)[:, -free:]
    return replace(exact, knots=knots, coefficients=coefficients)


def _evenly_filling(size: int, dimensions: int) -> Array:
    """Return a Kronecker sequence in the unit cube, with a row for each axis."""
    golden = 2.0
    for _ in range(50):
        golden = (1 + golden) ** (1 / (dimensions + 1))
    steps = golden ** -np.arange(1.0, dimensions + 1)
    return np.asarray((0.5 + np.outer(steps, np.arange(size))) % 1)
