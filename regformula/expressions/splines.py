"""Spline bases: R's and patsy's bs, R's ns, and patsy's cr and cc."""

from __future__ import annotations

from typing import Any

import numpy as np
from formulaic.transforms import cyclic_cubic_spline, natural_cubic_spline

from regformula import limits
from regformula.data.values import Array, Value, as_float
from regformula.errors import DataError, FormulaError
from regformula.expressions.nodes import Node
from regformula.expressions.operations import whole_number
from regformula.expressions.sample import Sample

_MOST_KNOTS = 500


def _knots(x: Sample, count: Any, knots: Any, bounds: tuple[Any, Any], degree: int) -> Array:
    """Return the full knot sequence, with interior knots at quantiles unless they are given."""
    low, high = bounds
    if low is None or high is None:
        spread = x.spread()
        low, high = (spread.low if low is None else low), (spread.high if high is None else high)
    if not low < high:
        raise DataError("a spline needs a variable that varies")
    if knots is None and count:
        values = x.whole("Placing knots at quantiles with df=")
        values = values[(values >= low) & (values <= high)]
        knots = np.quantile(values, np.linspace(0, 1, count + 2)[1:-1])
    inner = np.sort(np.ravel([] if knots is None else knots).astype(float))
    if len(inner) > _MOST_KNOTS or not ((inner >= low) & (inner <= high)).all():
        raise DataError(f"give at most {_MOST_KNOTS} knots, all from {low:g} to {high:g}")
    # As in R, a quantile that ties with a boundary moves in by an eighth of the gap.
    apart = np.concatenate([[low], inner[(inner > low) & (inner < high)], [high]])
    inner[inner == low] = low + (apart[1] - low) / 8
    inner[inner == high] = high - (high - apart[-2]) / 8
    return np.concatenate([[low] * (degree + 1), inner, [high] * (degree + 1)])


def _interior(df: Any, fewest: int) -> int:
    return 0 if df is None else whole_number(df, "df", max(fewest, 1), _MOST_KNOTS) - fewest


def _spline(knots: Array, coefficients: Array, degree: int) -> Any:
    from scipy.interpolate import BSpline  # slow to import

    return BSpline(knots, coefficients, degree)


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
    full = bool(intercept or include_intercept)
    low, high = (lower_bound, upper_bound) if Boundary_knots is None else Boundary_knots
    sequence = _knots(x, _interior(df, degree + full), knots, (low, high), degree)
    basis = np.eye(len(sequence) - degree - 1)[:, not full :]
    return x.apply(_bs, sequence, basis, degree, bounds=(sequence[0], sequence[-1]))


def _bs(knots: Array, basis: Array, degree: int, value: Value) -> Array:
    return np.asfortranarray(_spline(knots, basis, degree)(as_float(value)))


def ns(
    x: Sample,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Node:
    """Return R's natural cubic spline basis, which is linear past the boundary knots."""
    low, high = (None, None) if Boundary_knots is None else Boundary_knots
    sequence = _knots(x, _interior(df, 1 + bool(intercept)), knots, (low, high), 3)
    basis = np.eye(len(sequence) - 4)[:, not intercept :]
    curvature = _spline(sequence, basis, 3)(sequence[[0, -1]], nu=2)
    straight_ends = np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    return x.apply(_ns, sequence, basis @ straight_ends)


def _ns(knots: Array, basis: Array, value: Value) -> Array:
    x, spline = as_float(value), _spline(knots, basis, 3)
    inside = np.clip(x, knots[0], knots[-1])
    result = spline(inside)
    if (outside := np.abs(x - inside) > 0).any():
        result[outside] += spline(inside[outside], nu=1) * (x - inside)[outside, None]
    return np.asfortranarray(result)


def cubic(
    cyclic: bool,
    x: Sample,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> Node:
    """Return patsy's ``cr`` or ``cc``, from formulaic's implementation."""
    if df is not None:
        df = whole_number(df, "df", 1, _MOST_KNOTS)
    elif knots is None or np.size(knots) > _MOST_KNOTS:
        raise FormulaError(f"give df=, or at most {_MOST_KNOTS} knots")
    if df is not None or isinstance(constraints, str):
        values = x.whole("Placing knots with df=, or centring a spline,")
    else:
        spread = x.spread()
        values = np.array([spread.low, spread.high])
    state: dict[str, Any] = {}
    _CUBIC[cyclic](values, df, knots, lower_bound, upper_bound, constraints, _state=state)
    return x.apply(_cubic, cyclic, state)


_CUBIC = {False: natural_cubic_spline, True: cyclic_cubic_spline}


def _cubic(cyclic: bool, state: dict[str, Any], value: Value) -> Array:
    x = as_float(value)
    known = np.isfinite(x)
    # One extra point keeps a chunk with no usable row from being empty.
    columns = _CUBIC[cyclic](np.append(x[known], state["knots"][0]), _state=dict(state))
    result = np.full((len(x), len(columns)), np.nan, order="F")
    result[known] = np.column_stack(list(columns.values()))[:-1]
    return result
