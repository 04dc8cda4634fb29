"""Factorise the cross-products, find the aliased columns, and repair the ill-conditioned ones.

A Cholesky factor of X'X loses twice the digits that the columns do. So a column that is nearly
explained by earlier ones is replaced by its residual, computed from the rows, and the
cross-products are taken again. That also measures the residual well enough to compare it with
the rounding of the column's inputs, which is what decides whether it is aliased.

With G = W'W, column j's residual on the earlier columns is W u_j, where u_j ends in 1 at j. Then

    pivot            p_j = u_j' G u_j,           the residual's sum of squares;
    amplification    Σ_i G_ii u_ij² / p_j,       how far its terms cancel;
    inverse root     U = [u_j / √p_j],           upper triangular, with U U' = G⁻¹.

Rounding errors in G reach the solution multiplied by the amplification. Repeating the factorisation
on the residuals is the idea of CholeskyQR2 (Fukaya and others 2014), here for single columns.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.inputs import check_magnitude
from regformula.errors import ConvergenceError, DataError
from regformula.numerics.linear_algebra import inverse_root

# By how much a column's regression on the earlier ones may amplify rounding error.
_AMPLIFICATION = 3e3
# The same for a dummy. The cross-products of dummies are counts, with no error of their own.
_AMPLIFICATION_OF_DUMMIES = 1e6
# The share of its terms below which a pivot is lost in rounding.
_RESOLUTION = 1e-13
# Cancellation beyond this is done in extended precision.
_CANCELLATION = 1e3
# A residual need only be roughly orthogonal, so it can do without terms whose squares add up to
# this share of its own. Each term is costly in extended precision.
_MINOR_TERMS = 0.25
# Each round resolves about 6 more digits, and mostly one is enough.
_ROUNDS = 12
# Sums of squares in this range can be multiplied by counts and weights without overflow.
_SAFE_SQUARES = 1e-280, 1e280
# A combination is among dummies alone if its numeric terms have less than this share of squares.
_ONLY_DUMMIES = 1e-20
# A combination vanishes in a row if it is less than this share of its terms there,
_ON_THE_PLANE = 1e-8
# plus this multiple of the root mean square of rounding, which allows for the worst row.
WORST_ROW = 30
# A weight in such a combination is always shown as 0 if it is below this share of the others.
_SURELY_NOISE = 1e-9
# It never is if it is above this share.
_POSSIBLY_NOISE = 1e-3


@dataclass(frozen=True, eq=False)
class NullSpace:
    """The combinations of columns that vanish on every row.

    Attributes
    ----------
    columns : ndarray
        The aliased column of each.
    vectors : ndarray
        Their weights on the shifted columns, one column each.
    sizes : ndarray
        The root mean square of each shifted column.
    noise : ndarray
        For each combination, the root mean square that rounding alone could give it.
    """

    shift: Shift
    columns: Array
    vectors: Array
    sizes: Array
    noise: Array

    @property
    def tolerance(self) -> Array:
        """For each combination, how far from zero a row may be and still count as on it."""
        terms = self.sizes @ np.abs(self.vectors)
        return np.asarray(_ON_THE_PLANE * terms + WORST_ROW * self.noise)

    def departures(self, block: Block) -> Array:
        """Return each combination's value in each row, with rounding error set to zero."""
        return self.cleaned(block.shifted_dot(self.vectors))

    def cleaned(self, values: Array) -> Array:
        """Return values of the combinations, one row for each, with rounding error set to zero."""
        return np.where(np.abs(values) > self.tolerance[:, None], values, 0)

    def raw(self, vectors: Array | None = None) -> Array:
        """Return the combinations on the raw columns, with rounding error set to zero."""
        vectors = self.vectors if vectors is None else vectors
        terms = np.abs(vectors) * self.sizes[:, None]
        # If absorbed factors explain a column, even the largest of its terms is rounding error.
        is_noise = terms < self.noise
        is_noise[self.columns] = False
        is_noise |= (terms < self.tolerance) & (terms < _POSSIBLY_NOISE * terms.max(axis=0))
        vectors = np.where(is_noise & (self.sizes > 0)[:, None], 0, vectors)
        raw = self.shift.to_raw(vectors)
        # Undoing the shift cancels terms, and leaves their share of error behind.
        share = self.tolerance / np.maximum(terms.sum(axis=0), _SAFE_SQUARES[0])
        bound = self.shift.to_raw(np.abs(vectors), absolute=True)
        bound *= np.clip(share, _SURELY_NOISE, _POSSIBLY_NOISE)
        return np.where(np.abs(raw) > bound, raw, 0)

    def preferring(self, wanted: Collection[int]) -> NullSpace:
        """Return the same space, with wanted columns aliased in place of others of their terms."""
        columns, vectors, noise = self.columns.copy(), self.vectors.copy(), self.noise.copy()
        for column in sorted(set(wanted) - set(columns.tolist())):
            term = next(span for span in self.shift.layout.spans.values() if column in span)
            involved = replace(self, vectors=vectors, noise=noise).raw()[column] != 0
            involved &= np.isin(columns, term) & ~np.isin(columns, list(wanted))
            if not involved.any():
                continue
            # One step of Gauss-Jordan elimination leaves the column in this combination alone.
            k = np.flatnonzero(involved)[-1]
            pivot, error = vectors[:, k] / vectors[column, k], noise[k] / abs(vectors[column, k])
            noise += np.abs(vectors[column]) * error
            vectors -= np.outer(pivot, vectors[column])
            columns[k], vectors[:, k], noise[k] = column, pivot, error
        order = np.argsort(columns)
        return replace(self, columns=columns[order], vectors=vectors[:, order], noise=noise[order])

    def leak(self, raw: Array) -> Array:
        """Return the vanishing combination that matches ``raw`` on the aliased columns.

        A shifted power has parts on the lower powers, even on one that is aliased. Taking this
        away moves them to the columns that it depends on.
        """
        pivots = self.shift.to_raw(self.vectors)[self.columns]
        return np.asarray(self.vectors @ np.linalg.solve(pivots, raw[self.columns]))

    def zeroed(self, raw: Array) -> Array:
        """Return equivalent raw coefficients that are zero on the aliased columns."""
        return raw - self.shift.to_raw(self.leak(raw)) if raw[self.columns].any() else raw


@dataclass(frozen=True, eq=False)
class Factorization:
    """A design in a well-conditioned basis of full rank.

    Attributes
    ----------
    moments : ndarray
        The cross-products of its columns and the response.
    root : ndarray
        The upper triangle U with U U' = (W'W)⁻¹.
    """

    design: Design
    moments: Array
    root: Array
    null: NullSpace | None


def is_well_conditioned(gram: Array, root: Array, limit: Array | float = _AMPLIFICATION) -> bool:
    """Return whether no column amplifies rounding error too much, given the `inverse_root`."""
    return bool((gram.diagonal() @ root**2 < limit).all())


def is_above_noise(noise: Array, root: Array) -> bool:
    """Return whether each column's residual exceeds what the columns' ``noise`` could leave."""
    return bool((noise @ np.abs(root) < 1).all())


def factorize(
    design: Design, floor: Array | None = None, moments: Array | None = None
) -> Factorization:
    """Return the design in a basis that normal equations can solve accurately.

    ``floor`` is, for each column, a norm below which what is left of it is no information.
    ``moments`` are the design's, if they are known.

    Of collinear columns the last is aliased, unless one of its term is a named reference level.
    """
    factors = _in_order(design, floor, design.moments() if moments is None else moments)
    basis, null = design.basis, factors.null
    if null is None or not design.layout.references or len(basis.replaced):
        return factors
    null = null.preferring(design.layout.references)
    without = design.with_basis(replace(basis, kept=np.setdiff1d(basis.kept, null.columns)))
    others = _in_order(without, floor, without.moments())
    return factors if others.null else replace(others, null=null)


def _in_order(design: Design, floor: Array | None, moments: Array) -> Factorization:
    """Factorise the columns in their order, so that of collinear ones the last is aliased."""
    moments = _checked(design, moments)
    columns, basis = _ColumnNorms.of(design, moments, floor), design.basis
    root = inverse_root(moments[:-1, :-1])
    if root is not None and not len(basis.replaced):
        noise, limits = columns.noise[basis.kept], columns.limits[basis.kept]
        if is_above_noise(noise, root) and is_well_conditioned(moments[:-1, :-1], root, limits):
            return Factorization(design, moments, root, None)

    # Each round drops the aliased columns, and replaces the ill-conditioned ones by residuals.
    aliased: list[int] = []
    vectors: list[Array] = []
    for _ in range(_ROUNDS):
        basis = design.basis
        sweep = _sweep(basis, moments[:-1, :-1], columns)
        aliased += basis.kept[sweep.aliased].tolist()
        vectors += list(sweep.shifted[:, sweep.aliased].T)
        is_kept = ~sweep.aliased
        is_replaced = _to_replace(sweep, moments.diagonal()[:-1], columns.limits[basis.kept])
        precise = basis.precise or _cancels(sweep, basis, columns)
        residuals = sweep.weights[:, is_replaced]
        if precise:
            terms = residuals**2 * moments.diagonal()[:-1, None]
            is_minor = terms * len(terms) < _MINOR_TERMS * sweep.residuals[is_replaced] ** 2
            residuals = np.where(is_minor, 0.0, residuals)
        design = design.with_basis(basis.changed(is_kept, is_replaced, residuals, precise))
        if is_replaced.any() or precise != basis.precise:
            moments = design.moments()
            continue
        with_response = np.append(is_kept, True)
        moments = moments[np.ix_(with_response, with_response)]
        if (root := inverse_root(moments[:-1, :-1])) is None:
            break
        return Factorization(design, moments, root, _null_space(design, aliased, vectors, columns))
    raise ConvergenceError("The columns are too nearly collinear to separate. Remove some of them.")


def _checked(design: Design, moments: Array) -> Array:
    squares, (least, most) = moments.diagonal(), _SAFE_SQUARES
    if not (squares.min() > least and squares.max() < most):
        for name, size in zip([*design.names, "The response"], squares.tolist(), strict=True):
            if np.isnan(size):
                raise DataError(f"{name} overflows floating point. Change its units.")
            check_magnitude(name, size**0.5)
    return moments


@dataclass(frozen=True)
class _ColumnNorms:
    """For each shifted column: its norm, the norm of its rounding error, and if it is a dummy."""

    norms: Array
    noise: Array
    is_dummy: Array

    @classmethod
    def of(cls, design: Design, moments: Array, floor: Array | None) -> _ColumnNorms:
        layout, basis = design.layout, design.basis
        norms = np.zeros(len(layout.names))
        norms[basis.kept] = np.sqrt(moments.diagonal()[:-1])
        if len(basis.replaced) or (len(basis.kept) < len(norms) and not basis.effects):
            norms = np.sqrt(design.with_basis(basis.only_shifted()).gram().diagonal())
        is_dummy = np.zeros(len(norms), dtype=bool)
        for group in layout.groups:
            # Within absorbed factors, a dummy is no longer 0 and 1.
            if not group.monomial and not basis.effects:
                is_dummy[group.positions] = True
        return cls(norms, basis.shift.noise(norms) + (0 if floor is None else floor), is_dummy)

    @property
    def limits(self) -> Array:
        """The amplification from which each is replaced."""
        return np.where(self.is_dummy, _AMPLIFICATION_OF_DUMMIES, _AMPLIFICATION)


@dataclass(frozen=True)
class _Sweep:
    """Each working column's residual on the earlier ones.

    Attributes
    ----------
    weights, shifted : ndarray
        The u_j, one in each column, on the working columns and on the shifted ones.
    residuals : ndarray
        An upper bound on its norm.
    amplification : ndarray
        Infinite if the pivot is lost in rounding.
    """

    weights: Array
    shifted: Array
    residuals: Array
    amplification: Array
    aliased: Array


def _sweep(basis: Basis, gram: Array, columns: _ColumnNorms) -> _Sweep:
    """Eliminate column by column, passing over those that are aliased or not yet resolved."""
    size, squares = len(gram), gram.diagonal()
    root, weights = np.zeros((size, size), order="F"), np.eye(size, order="F")
    shifted = np.zeros((len(columns.noise), size), order="F")
    residuals, amplification = np.zeros(size), np.full(size, np.inf)
    aliased, is_numeric = np.zeros(size, dtype=bool), ~columns.is_dummy[basis.kept]
    for j in range(size):
        projection = gram[j] @ root[:, :j]
        weights[:, j] -= root[:, :j] @ projection
        shifted[:, j] = basis.to_shifted(weights[:, j])
        terms = squares * weights[:, j] ** 2
        pivot = max(squares[j] - projection @ projection, 0)
        rounding = _RESOLUTION * terms.sum()
        residuals[j] = np.sqrt(pivot + rounding)
        if residuals[j] <= columns.noise @ np.abs(shifted[:, j]):
            aliased[j] = True
        elif pivot > rounding:
            root[:, j], amplification[j] = weights[:, j] / np.sqrt(pivot), terms.sum() / pivot
        else:
            # Among dummies alone there is no "nearly", so no second look is needed.
            aliased[j] = terms[is_numeric].sum() <= _ONLY_DUMMIES * terms.sum()
    return _Sweep(weights, shifted, residuals, amplification, aliased)


def _to_replace(sweep: _Sweep, squares: Array, limits: Array) -> Array:
    """Return the columns that would amplify too much even once the earlier ones are replaced.

    Every column after two near-duplicates has huge weights on that pair, but is harmless itself.
    """
    replaced, squares = np.zeros(len(squares), dtype=bool), squares.copy()
    for j in np.flatnonzero(~sweep.aliased & (sweep.amplification >= limits)):
        # Its weights on the columns as they will be, with the earlier ones replaced.
        weights = sweep.weights[:, j].copy()
        for i in np.flatnonzero(replaced)[::-1]:
            weights[:i] -= weights[i] * sweep.weights[:i, i]
        pivot = sweep.residuals[j] ** 2
        is_sure = sweep.amplification[j] == np.inf or not replaced.any()
        if is_sure or squares @ weights**2 >= limits[j] * pivot:
            replaced[j], squares[j] = True, pivot
    return replaced


def _cancels(sweep: _Sweep, basis: Basis, columns: _ColumnNorms) -> bool:
    """Return whether the residual of some numeric column needs extended precision."""
    is_resolved = ~sweep.aliased & (sweep.amplification < np.inf)
    is_small = columns.norms @ np.abs(sweep.shifted) > _CANCELLATION * sweep.residuals
    return bool((is_resolved & is_small & ~columns.is_dummy[basis.kept]).any())


def _null_space(
    design: Design, aliased: list[int], vectors: list[Array], columns: _ColumnNorms
) -> NullSpace | None:
    if not aliased:
        return None
    order = np.argsort(aliased)
    matrix = np.column_stack(vectors)[:, order]
    root_weight = np.sqrt(design.reduce(lambda block: block.total_weight))
    sizes, noise = columns.norms / root_weight, columns.noise @ np.abs(matrix) / root_weight
    return NullSpace(design.basis.shift, np.array(aliased)[order], matrix, sizes, noise)
