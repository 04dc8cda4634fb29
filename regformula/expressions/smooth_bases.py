"""The bases of smooth terms, each with the penalty β'Sβ that measures its roughness.

========  ==============================================================================
``tp``    A thin-plate regression spline, of one variable or several
``cr``    A natural cubic spline with knots at quantiles, and the penalty ∫ f''²
``cc``    The same, but periodic over the range of its variable
``ts``    ``tp``, and ``cs`` is ``cr``, with a small penalty on straight lines as well
========  ==============================================================================

A tensor product multiplies the columns of several bases, and has a penalty along each. The
conventions are mgcv's: see Wood (2017), Generalized Additive Models, chapter 5.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from regformula.data.source import Chunk
from regformula.data.values import Array, as_float
from regformula.errors import DataError
from regformula.expressions.nodes import Apply, Constant, Function, Node, evaluate
from regformula.expressions.splines import Spline, cardinal_splines, spline
from regformula.expressions.thin_plate import ThinPlate, learn_thin_plate, thin_plate
from regformula.records import named

# A shrinkage basis penalises straight lines by this share of its least penalty on a curve.
_SHRINKAGE = 0.1
# The scale of a thin-plate basis is taken from at most this many rows.
_ROWS_FOR_SCALE = 5000
# Columns are recombined for this many rows at a time, which keeps them in the cache.
_ROWS = 4096


@dataclass(frozen=True, eq=False)
class FittedRows:
    """The rows that a basis learns from: some ``positions`` in a chunk, each with a frequency."""

    chunk: Chunk
    positions: Array | None
    frequencies: Array | None

    def whole(self, node: Node) -> Array:
        """Return a node's numbers in every row of the chunk, fitted or not."""
        return as_float(evaluate(node, replace(self.chunk, memo=dict(self.chunk.memo))))

    def among(self, values: Array) -> Array:
        """Return the fitted rows' values, given those of the whole chunk."""
        return values if self.positions is None else values[self.positions]

    def mean(self, values: Array) -> Array:
        """Return the mean over the fitted rows, counting their frequencies."""
        if self.frequencies is None:
            return np.asarray(values.mean(axis=0))
        return np.asarray(self.frequencies @ values / self.frequencies.sum())


@dataclass(frozen=True, eq=False)
class SmoothBasis:
    """Some columns and their penalties.

    Attributes
    ----------
    combine : callable
        Given a matrix, returns the node for the columns times that matrix.
    free : int
        The dimension of the functions that no penalty restrains.
    """

    combine: Callable[[Array], Node]
    width: int
    penalties: Sequence[Array]
    free: int

    @property
    def node(self) -> Node:
        """The node for the columns."""
        return self.combine(np.eye(self.width))

    def times(self, matrix: Array) -> SmoothBasis:
        """Return the basis of some combinations of the columns."""
        penalties = [matrix.T @ penalty @ matrix for penalty in self.penalties]
        return SmoothBasis(
            lambda m: self.combine(matrix @ m), matrix.shape[1], penalties, self.free
        )

    def evaluated(self, rows: FittedRows, is_centred: bool) -> tuple[SmoothBasis, Array]:
        """Return the final basis, and its values in the rows' chunk.

        If centred, its functions have a mean of 0 in the fitted rows. Its last columns are the free
        functions, so that only those can be aliased, and a single penalty is diagonal.
        """
        values, change, free = rows.whole(self.node), np.eye(self.width), self.free
        if is_centred:
            means = rows.mean(rows.among(values))
            change = np.linalg.qr(means[:, None], mode="complete")[0][:, 1:]
            free = max(free - 1, 0)
        if self.penalties:
            total = sum(penalty / np.abs(penalty).max() for penalty in self.penalties)
            change = change @ np.linalg.eigh(change.T @ total @ change)[1][:, ::-1]
        width = change.shape[1]
        with np.errstate(invalid="ignore"):
            for start in range(0, len(values), _ROWS):
                part = values[start : start + _ROWS].T
                part[:width] = change.T @ part
        return replace(self.times(change), free=free), values[:, :width]


def learn_basis(kind: str, variables: Sequence[Node], k: int, rows: FittedRows) -> SmoothBasis:
    """Return a basis of one of the kinds above."""
    columns = [rows.among(rows.whole(variable)) for variable in variables]
    x = columns[0][:, None] if len(columns) == 1 else np.column_stack(columns)
    points = np.unique(x)[:, None] if len(columns) == 1 else np.unique(x, axis=0)
    if len(points) < k:
        way_out = f"Give k={len(points)} or less" if len(points) > 2 else "Use it as a plain term"
        raise DataError(f"k={k} is more than its {len(points)} distinct value(s). {way_out}")
    if kind in ("tp", "ts"):
        return _thin_plate(variables, x, points, k, rows, shrinks=kind == "ts")
    return _cubic(variables[0], points[:, 0], k, kind)


def _of_curves(
    variables: Sequence[Node], curves: Spline | ThinPlate, penalty: Array, free: int
) -> SmoothBasis:
    def combine(matrix: Array) -> Node:
        learned = Constant(replace(curves, coefficients=curves.coefficients @ matrix))
        if isinstance(curves, Spline):
            return Apply(Function("spline", spline), (*variables, learned))
        return Apply(Function("thin_plate", thin_plate), (learned, *variables))

    return SmoothBasis(combine, len(penalty), [penalty], free)


def _cubic(variable: Node, distinct: Array, k: int, kind: str) -> SmoothBasis:
    knots = np.interp(np.linspace(0, len(distinct) - 1, k), np.arange(len(distinct)), distinct)
    curves = cardinal_splines(knots, is_cyclic=kind == "cc")
    # f'' is linear between knots, so Simpson's rule integrates its square exactly.
    at_knots, gaps = curves.pieces(knots, order=2), np.diff(knots)
    left, right = at_knots[:-1], at_knots[1:]
    penalty = np.sum([part.T * gaps @ part for part in (left, left + right, right)], axis=0) / 6
    if kind != "cs":
        return _of_curves([variable], curves, penalty, free=1 if kind == "cc" else 2)
    constant, line = np.linalg.qr(np.column_stack([np.ones(k), knots - knots.mean()]))[0].T
    least = _SHRINKAGE * np.linalg.eigvalsh(penalty)[2]
    penalty += least * (np.outer(line, line) + _SHRINKAGE * np.outer(constant, constant))
    return _of_curves([variable], curves, penalty, free=0)


def _thin_plate(
    variables: Sequence[Node], x: Array, points: Array, k: int, rows: FittedRows, shrinks: bool
) -> SmoothBasis:
    curves, penalty = learn_thin_plate(points, rows.mean(x), k)
    free = int(np.count_nonzero(penalty.diagonal() == 0))
    # Each column gets a root mean square of 1, which is the scale that shrinkage refers to.
    some = slice(None, None, math.ceil(len(x) / _ROWS_FOR_SCALE))
    values = curves.values(x[some, 0] if isinstance(curves, Spline) else x[some])
    weights = None if rows.frequencies is None else rows.frequencies[some]
    sizes = np.sqrt(np.average(values**2, axis=0, weights=weights))
    curves = replace(curves, coefficients=curves.coefficients / sizes)
    penalty = penalty / sizes / sizes[:, None]
    if shrinks:
        penalty[-free:, -free:] = _SHRINKAGE * np.linalg.eigvalsh(penalty)[free] * np.eye(free)
    return _of_curves(variables, curves, penalty, 0 if shrinks else free)


def by_values(basis: SmoothBasis, variable: Node, rows: FittedRows) -> SmoothBasis:
    """Return the basis whose coefficients are the function's values at evenly spaced places.

    That is what makes the penalties of a tensor product measure roughness along each axis.
    """
    x, node = rows.among(rows.whole(variable)), basis.node
    assert isinstance(node, Apply)
    values = evaluate(node.args[1], rows.chunk).values(np.linspace(x.min(), x.max(), basis.width))
    is_stable = np.linalg.cond(values) < np.finfo(float).eps ** (-2 / 3)
    return basis.times(np.linalg.inv(values)) if is_stable else basis


@named("transform.tensor")
def tensor(coefficients: Array, *margins: Array) -> Array:
    """Return combinations of all products of the margins' columns, the last varying fastest."""
    products = reduce(
        lambda left, right: (left[:, None] * right).reshape(len(left) * len(right), -1),
        (margin.T for margin in margins),
    )
    return np.asarray((coefficients.T @ products).T)


def tensor_product(margins: Sequence[SmoothBasis], fixed: Sequence[bool]) -> SmoothBasis:
    """Return the product of some bases, with a penalty along each that is not fixed."""
    nodes = [margin.node for margin in margins]
    penalties, free, width = [], 1, 1
    for position, (margin, is_fixed) in enumerate(zip(margins, fixed, strict=True)):
        width *= margin.width
        free *= margin.width if is_fixed else margin.free
        if not is_fixed:
            parts: list[Array] = [np.eye(other.width) for other in margins]
            parts[position] = margin.penalties[0]
            penalties.append(reduce(np.kron, parts))
    function = Function("tensor", tensor)
    return SmoothBasis(lambda m: Apply(function, (Constant(m), *nodes)), width, penalties, free)
