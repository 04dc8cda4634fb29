"""Spline bases: R's and patsy's ``bs``, R's ``ns``, and patsy's ``cr`` and ``cc``.

Each basis is B(x) C, where B(x) is the row of B-splines on some knots and C is a matrix that is
learned once. The bases differ in C, and in how they continue past the boundary knots:

========  ==================================================================  ==============
``bs``    C is the identity, less its first column                            the end pieces
``ns``    C spans the splines with no curvature at either end                 straight lines
``cr``    column j is the natural spline that is 1 at knot j and 0 at others  straight lines
``cc``    the same for periodic splines                                       periodically
========  ==================================================================  ==============

References: Hastie, "Generalized additive models", in Statistical Models in S (1992), for ``bs``
and ``ns``; Wood, Generalized Additive Models (2017), section 5.3, for ``cr`` and ``cc``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from regformula import limits
from regformula.caching import cached
from regformula.data.threads import in_parallel
from regformula.data.values import Array, Value, as_float
from regformula.errors import DataError, FormulaError
from regformula.expressions.nodes import Node
from regformula.expressions.operations import whole_number
from regformula.expressions.transforms import Sample
from regformula.records import named

_MOST_KNOTS = 500
# A basis is evaluated for so many rows at a time, which keeps them in the cache.
_ROWS = 2**14
# The size of the table that tells which piece a value falls in.
_CELLS = 2048


@dataclass(frozen=True, eq=False)
class Spline:
    """The basis B(x) C, from its full sequence of knots and the coefficients C."""

    knots: Array
    coefficients: Array
    degree: int = 3
    beyond: Literal["polynomial", "linear", "periodic"] = "polynomial"

    @property
    def bounds(self) -> tuple[float, float]:
        """The boundary knots."""
        return self.knots[self.degree], self.knots[-self.degree - 1]

    def values(self, x: Array) -> Array:
        """Return the basis, with a row for each x."""
        if self.beyond != "linear":
            return self.pieces(x)
        (low, high), result = self.bounds, self.pieces(x)
        if (outside := (x < low) | (x > high)).any():
            ends = np.clip(x[outside], low, high)
            rise = self.pieces(ends, order=1) * (x[outside] - ends)[:, None]
            result[outside] = self.pieces(ends) + rise
        return result

    def slopes(self, x: Array) -> Array:
        """Return the derivative of the basis. At a corner it is the mean of the two sides."""
        if self.beyond == "linear":
            x = np.clip(x, *self.bounds)
        just_below = np.nextafter(x, -np.inf)
        return np.asarray((self.pieces(x, order=1) + self.pieces(just_below, order=1)) / 2)

    def pieces(self, x: Array, order: int = 0) -> Array:
        """Return the piecewise polynomials, or their derivative of some order."""
        (starts, series), (low, high) = self._taylor_series, self.bounds
        if self.beyond == "periodic":
            with np.errstate(invalid="ignore"):
                x = low + (x - low) % (high - low)
        if order > self.degree:
            return np.zeros((len(x), series.shape[-1]))
        terms = self.degree + 1 - order
        factorials = np.array([math.factorial(power) for power in range(terms)], dtype=float)
        table = (series[:, order:] / factorials[:, None]).reshape(-1, series.shape[-1])
        result = np.empty((len(x), table.shape[1]), order="F")

        def fill(first: int) -> None:
            some = x[first : first + _ROWS]
            pieces = _pieces_of(some, starts)
            powers, places = np.empty((len(some), terms)), np.empty((len(some), terms), np.int32)
            gaps, powers[:, 0] = some - starts.take(pieces), np.where(np.isnan(some), np.nan, 1)
            for power in range(terms):
                places[:, power] = pieces * terms + power
                if power:
                    powers[:, power] = powers[:, power - 1] * gaps
            # Each row picks its own piece's coefficients, which a sparse product does in one sweep.
            ends = np.arange(0, powers.size + 1, terms, dtype=np.int32)
            picks = sparse.csr_array(
                (powers.ravel(), places.ravel(), ends), (len(some), len(table))
            )
            result[first : first + _ROWS] = picks @ table

        in_parallel(fill, range(0, len(x), _ROWS))
        return result

    @cached
    def _taylor_series(self) -> tuple[Array, Array]:
        """Where each piece starts, and there each derivative of each column."""
        from scipy.interpolate import BSpline  # slow to import

        knots = np.unique(self.knots[self.degree : len(self.knots) - self.degree])
        # A series of high degree keeps its digits only over a part of the gap between two knots.
        parts = np.linspace(0, 1, 1 + self.degree // 4, endpoint=False)
        starts = np.append(knots[:-1, None] + np.diff(knots)[:, None] * parts, knots[-1])
        curves = BSpline.construct_fast(
            self.knots, np.ascontiguousarray(self.coefficients), self.degree
        )
        return starts, np.stack([curves(starts, nu=i) for i in range(self.degree + 1)], axis=1)

    def constrained(self, constraints: Array) -> Spline:
        """Return a basis of the combinations b of these columns for which constraints @ b = 0."""
        rotation = np.linalg.qr(constraints.T, mode="complete")[0]
        return replace(self, coefficients=self.coefficients @ rotation[:, len(constraints) :])


def _pieces_of(x: Array, starts: Array) -> Array:
    """Return the last piece that starts at or below each x, or else the first."""
    # A table by even cells settles most rows, several times faster than a binary search.
    cells, span = min(len(x), _CELLS), starts[-1] - starts[0]
    table = np.searchsorted(starts[1:], starts[0] + span / cells * np.arange(cells), "right")
    with np.errstate(invalid="ignore"):
        pieces = table.take(((x - starts[0]) * (cells / span)).astype(np.intp), mode="clip")
    is_missed = (x < starts.take(pieces)) | (x >= np.append(starts[1:], np.inf).take(pieces))
    pieces[is_missed] = np.searchsorted(starts[1:], x[is_missed], "right")
    return np.asarray(pieces)


@named("transform.spline")
def spline(value: Value, basis: Spline) -> Array:
    """Return a learned basis at some rows, with each column contiguous."""
    return np.asfortranarray(basis.values(as_float(value)))


def bs(
    x: Sample,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: bool = False,
    Boundary_knots: Any = None,
    *,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> Node:
    """Return a B-spline basis. Past the boundary knots its end polynomials continue."""
    degree = whole_number(degree, "the degree", 0, limits.DEGREE)
    bounds = (lower_bound, upper_bound) if Boundary_knots is None else Boundary_knots
    has_intercept = bool(intercept or include_intercept)
    count = _interior_count(df, degree + 1 if has_intercept else degree)
    basis = _b_splines(_knot_sequence(x, count, knots, bounds, degree), degree, has_intercept)
    return replace(x.apply(spline, basis), bounds=basis.bounds)


def ns(
    x: Sample,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Node:
    """Return R's natural cubic spline basis, which is linear past the boundary knots."""
    bounds = (None, None) if Boundary_knots is None else Boundary_knots
    count = _interior_count(df, 2 if intercept else 1)
    basis = _b_splines(_knot_sequence(x, count, knots, bounds, 3), 3, intercept)
    end_curvatures = basis.pieces(np.array(basis.bounds), order=2)
    return x.apply(spline, replace(basis.constrained(end_curvatures), beyond="linear"))


def _b_splines(knots: Array, degree: int, has_intercept: bool) -> Spline:
    identity = np.eye(len(knots) - degree - 1)
    return Spline(knots, identity if has_intercept else identity[:, 1:], degree)


def _interior_count(df: Any, fewest: int) -> int:
    """Return how many interior knots give ``df`` columns, where none give ``fewest``."""
    return 0 if df is None else whole_number(df, "df", max(fewest, 1), _MOST_KNOTS) - fewest


def _boundary_knots(x: Sample, low: Any, high: Any) -> tuple[float, float]:
    if low is None or high is None:
        spread = x.spread()
        low = spread.low if low is None else low
        high = spread.high if high is None else high
    if not low < high:
        raise DataError("a spline needs a variable that varies")
    return low, high


def _given_knots(knots: Any, low: float, high: float) -> Array:
    inner = np.sort(np.ravel([] if knots is None else knots).astype(float))
    if len(inner) > _MOST_KNOTS or not ((inner >= low) & (inner <= high)).all():
        raise DataError(f"give at most {_MOST_KNOTS} knots, all from {low:g} to {high:g}")
    return inner


def _knot_sequence(x: Sample, count: int, knots: Any, bounds: Any, degree: int) -> Array:
    """Return the full knot sequence, with interior knots at quantiles unless they are given."""
    low, high = _boundary_knots(x, *bounds)
    if knots is None and count:
        # Sorting takes less time than selecting several quantiles does.
        values = np.sort(x.whole("Placing knots at quantiles with df="))
        knots = _quantiles_within(values, count, low, high)
    inner = _given_knots(knots, low, high)
    # As in R, a quantile that ties with a boundary moves in by an eighth of the gap.
    apart = np.concatenate([[low], inner[(inner > low) & (inner < high)], [high]])
    inner[inner == low] = low + (apart[1] - low) / 8
    inner[inner == high] = high - (high - apart[-2]) / 8
    return np.concatenate([[low] * (degree + 1), inner, [high] * (degree + 1)])


def cubic(
    is_cyclic: bool,
    x: Sample,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> Node:
    """Return patsy's ``cr``, or its ``cc`` if cyclic. Each coefficient is the value at a knot."""
    if isinstance(constraints, str) and constraints != "center":
        raise FormulaError('constraints= takes "center" or a matrix')
    if df is None and knots is None:
        raise FormulaError("give df= or knots=")
    low, high = _boundary_knots(x, lower_bound, upper_bound)
    inner = np.unique(_given_knots(knots, low, high))
    if df is not None:
        # Each constraint takes one column away, and a cycle's last knot is its first.
        lost = 0 if constraints is None else len(np.atleast_2d(constraints))
        count = _interior_count(df, (1 if is_cyclic else 2) - lost)
        if knots is None:
            inner = _quantiles_within(
                np.unique(x.whole("Placing knots with df=")), count, low, high
            )
        elif len(inner) != count:
            raise FormulaError(f"df={df} needs {count} knots, but {len(inner)} are given")
    basis = cardinal_splines(np.concatenate([[low], inner, [high]]), is_cyclic)
    if isinstance(constraints, str):
        constraints = basis.values(x.whole("Centring a spline")).mean(axis=0)
    if constraints is not None:
        constraints = np.atleast_2d(np.asarray(constraints, dtype=float))
        if constraints.shape[1] != basis.coefficients.shape[1]:
            raise FormulaError(f"constraints= needs {basis.coefficients.shape[1]} columns")
        basis = basis.constrained(constraints)
    return x.apply(spline, basis)


def _quantiles_within(ascending: Array, count: int, low: float, high: float) -> Array:
    """Return so many evenly spaced quantiles of the values from ``low`` to ``high``."""
    values = ascending[ascending.searchsorted(low) : ascending.searchsorted(high, "right")]
    if not len(values):
        raise DataError(f"no value lies from {low:g} to {high:g}")
    ranks = np.linspace(0, 1, count + 2)[1:-1] * (len(values) - 1)
    below, above = values[np.floor(ranks).astype(int)], values[np.ceil(ranks).astype(int)]
    return np.asarray(below + (above - below) * (ranks % 1))


def cardinal_splines(knots: Array, is_cyclic: bool) -> Spline:
    """Return the cubic splines that are 1 at one knot and 0 at the others."""
    from scipy.interpolate import make_interp_spline  # slow to import

    if not (np.diff(knots) > 0).all():
        raise DataError("the knots must differ from each other and from the bounds")
    heights = np.eye(len(knots))
    if is_cyclic:
        heights[-1] = heights[0]
        found = make_interp_spline(knots, heights[:, :-1], bc_type="periodic")
        return Spline(found.t, found.c, beyond="periodic")
    found = make_interp_spline(knots, heights, bc_type="natural")
    return Spline(found.t, found.c, beyond="linear")
