"""The deviances of several fits at once: of all rows, and then of the rows without each fold.

The fits share the data, so one matrix product serves them all. Each has a line in every array. As
in glmnet, each standardises the columns by its own rows, and its weights sum to 1. The loss is half
the mean deviance, and the score is minus its gradient in the standardised coefficients.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from regformula import limits
from regformula.data.threads import map_reduce
from regformula.data.values import Array, quotient
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.inputs import check_magnitude
from regformula.design.rows import InMemory, Rows
from regformula.errors import DataError
from regformula.models.lasso.folds import FOLD, Split
from regformula.models.lasso.quadratic import Hessian, Kernel, WideHessian
from regformula.numerics.dense import gram, held_densely
from regformula.numerics.glm.families import Family, FamilyRows
from regformula.numerics.links import Link

# A variance below this share of the mean square is the rounding error of a constant.
_CONSTANT = 1e-13
# The most numbers in the cross-products of all folds. Each thread holds a copy.
_MOST_PRODUCTS = limits.DENSE_ENTRIES // 8
# With up to this many columns, their cross-products are cheap whatever the number of rows.
_FEW_COLUMNS = 300
# Copying the columns that are in use pays if they are less than this share of all.
_FEW_USED = 0.4
# This many rows, with a linear predictor for each fit, stay in the processor's cache.
_SLICE = 2048
# Blocks of this many rows leave enough in each fold for its products to be efficient.
_BLOCK_ROWS = 16_384
# A linear predictor is capped at this before it is exponentiated, to keep the result finite.
_LARGEST_EXPONENT = 300.0
# As in glmnet, a held-out probability counts as no nearer than this to 0 or 1.
_LEAST_PROBABILITY = 1e-5


class Loss(ABC):
    """What the search asks of the data.

    Attributes
    ----------
    is_quadratic : bool
        Whether the Hessian is the same everywhere.
    is_screened : bool
        Whether a Hessian should be of only the columns that may be active.
    fold_weights : ndarray
        The total weight of each fold.
    inverse_scales : ndarray
        One over each column's standard deviation; 1 for the intercept, and 0 for other constants.
    response_scales : ndarray
        The standard deviation of the response.
    magnitude : float
        The size of the terms that cancel in a loss, which sets its rounding error.
    """

    is_quadratic = True
    is_screened = False
    magnitude: float

    def __init__(self, basis: Basis, fold_weights: Array, sums: Array, squares: Array) -> None:
        """Standardise, given each fold's weighted sums of the columns and, last, the response."""
        self._basis, self.fold_weights = basis, fold_weights
        self._weights = _of_each_fit(fold_weights)
        means, mean_squares = (_of_each_fit(a) / self._weights[:, None] for a in (sums, squares))
        for name in np.array([*basis.layout.names, "The response"])[~np.isfinite(mean_squares[0])]:
            check_magnitude(name, np.inf)
        variances = mean_squares - means**2
        scales = np.sqrt(np.where(variances > _CONSTANT * mean_squares[0], variances, 0))
        if not scales[0, -1]:
            raise DataError("The response is the same in every row, so there is nothing to fit.")
        self.inverse_scales = quotient(np.ones(1), scales[:, :-1], 0.0)
        # Taking these from the columns changes only the intercept.
        self._centres = np.zeros(means.shape[1])
        if basis.layout.has_intercept:
            self.inverse_scales[:, 0], self._centres[1:] = 1, means[0, 1:]
        else:
            scales = np.sqrt(mean_squares)
        self.response_scales = np.where(scales[:, -1] > 0, scales[:, -1], scales[0, -1])

    @abstractmethod
    def at(self, coefs: Array) -> tuple[Array, Array]:
        """Return each fit's loss and score."""

    @abstractmethod
    def hessian(self, fit: int, coef: Array, columns: Array, l2: Array) -> Hessian | WideHessian:
        """Return one fit's Hessian in some columns, which have the ridge penalties ``l2``."""

    @abstractmethod
    def held_out(self, coefs: Array) -> Array:
        """Return each fold's mean deviance under the fit without it."""

    def params(self, coefs: Array) -> Array:
        """Return coefficients of the fit to all rows, in each line, in the columns' own units."""
        shifted = coefs * self.inverse_scales[0]
        shifted[:, 0] += self._centres[-1] - shifted @ self._centres[:-1]
        shifted[:, 0] += self._basis.shift.response
        return np.asarray(self._basis.to_raw(shifted.T).T + 0.0)


def _of_each_fit(by_fold: Array) -> Array:
    """Return the sum over all folds and then, if there are several, the sum without each."""
    total = by_fold.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - by_fold]) if len(by_fold) > 1 else np.asarray(total)


class CrossProducts(Loss):
    """A Gaussian loss from each fold's cross-products, which take one pass over the rows."""

    def __init__(self, design: Design, folds: Split) -> None:
        basis = design.basis

        def of_fold(rows: Rows) -> tuple[float, Array, Array]:
            block, size = Block(rows, basis), len(basis.kept) + 1
            if not rows.size:
                return 0.0, np.zeros(size), np.zeros((size, size))
            sums = np.append(block.tdot(block.weights), block.total(block.target))
            return block.weights.sum(), sums, block.moments(rows.weights).matrix(basis.slots)

        def of_block(block: Block) -> tuple[tuple[float, Array, Array], ...]:
            rows, ends = folds.sorted(block.rows)
            return tuple(of_fold(rows.part(*ends[k : k + 2])) for k in range(folds.count))

        filled = [fold for fold in design.reduce(of_block, least=_BLOCK_ROWS) if fold[0]]
        weights, sums, products = map(np.array, zip(*filled, strict=True))
        super().__init__(basis, weights, sums, products.diagonal(axis1=1, axis2=2))
        centres = self._centres
        products -= sums[:, :, None] * centres
        products -= centres[:, None] * (sums - weights[:, None] * centres)[:, None]
        self._of_folds = products
        scales = np.column_stack([self.inverse_scales, np.ones(len(self._weights))])
        moments = _of_each_fit(products) / self._weights[:, None, None]
        moments *= scales[:, None] * scales[:, :, None]
        self._hessians = np.ascontiguousarray(moments[:, :-1, :-1])
        self._scores_at_zero, self._squares = moments[:, -1, :-1].copy(), moments[:, -1, -1].copy()
        self.magnitude = self._squares[0]

    def at(self, coefs: Array) -> tuple[Array, Array]:
        """Return each fit's loss and score."""
        scores = self._scores_at_zero - (self._hessians @ coefs[:, :, None])[:, :, 0]
        return (self._squares - np.vecdot(coefs, self._scores_at_zero + scores)) / 2, scores

    def hessian(self, fit: int, coef: Array, columns: Array, l2: Array) -> Hessian:
        """Return one fit's Hessian in some columns."""
        return Hessian(self._hessians[fit][np.ix_(columns, columns)])

    def held_out(self, coefs: Array) -> Array:
        """Return each fold's mean squared error under the fit without it."""
        # The residual is this combination of the columns and the response.
        combination = np.ones(self._of_folds.shape[:2])
        combination[:, :-1] = -coefs[1:] * self.inverse_scales[1:]
        squares = np.vecdot(combination, (self._of_folds @ combination[:, :, None])[:, :, 0])
        return np.asarray(squares / self.fold_weights)


def _gaussian(eta: Array) -> tuple[Array, Array]:
    return eta**2 / 2, eta


def _binomial(eta: Array) -> tuple[Array, Array]:
    odds = np.exp(np.minimum(eta, _LARGEST_EXPONENT))
    total = 1 + odds
    odds /= total
    return np.maximum(np.log(total, out=total), eta, out=total), odds


def _poisson(eta: Array) -> tuple[Array, Array]:
    mean = np.exp(np.minimum(eta, _LARGEST_EXPONENT))
    return mean, mean


# Each family's cumulant function b(η), and its derivative, the mean.
CUMULANTS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "gaussian": _gaussian,
    "binomial": _binomial,
    "poisson": _poisson,
}


class WrittenOut(Loss):
    """The loss Σ w (b(η) - y η) + constant of any family, from the columns held in memory.

    Σ w y η is linear in the coefficients, so its sums over the rows are taken only once.
    """

    def __init__(self, design: Design, folds: Split, family: Family, link: Link) -> None:
        self._family, self._link = family, link
        self.is_quadratic = family.name == "gaussian"
        need = "A penalised fit" + (" of so many columns" if self.is_quadratic else " of a GLM")
        rows, ends = folds.sorted(held_densely(design, need))
        block = Block(rows, design.basis)
        x, weights = block.dense(), block.weights
        y = block.target.copy() if self.is_quadratic else block.response
        del block
        self._folds = [slice(*ends[k : k + 2]) for k in range(folds.count)]
        if folds.count * max(x.shape) > _MOST_PRODUCTS:
            raise DataError(f"{folds.count:,} folds are too many for data of this size.")

        def of_fold(fold: slice) -> tuple[float, Array, Array]:
            columns = np.vstack([x[:, fold], y[fold]])
            return weights[fold].sum(), columns @ weights[fold], columns**2 @ weights[fold]

        fold_weights, sums, squares = map(np.array, zip(*map(of_fold, self._folds), strict=True))
        super().__init__(design.basis, fold_weights, sums, squares)
        if not self.is_quadratic:
            self._centres[-1] = 0
        x -= self._centres[:-1, None]
        self._x, self._y, self._row_weights = x, y - self._centres[-1], weights
        has_offset = rows.offset is not None and not self.is_quadratic
        self._offset = np.asarray(rows.offset) if has_offset else np.zeros(rows.size)
        # Each row's weight in each fit.
        self._shares = weights / self._weights[:, None]
        if folds.count > 1:
            self._shares[rows.columns[FOLD] + 1, np.arange(rows.size)] = 0
        self._linear = (self._shares * self._y) @ x.T
        # At η = 0 the loss is b(0) + constant, and also half the deviance.
        zero = np.zeros(rows.size)
        at_zero = FamilyRows(family, link, self._y, zero).deviance / 2
        constants = at_zero - CUMULANTS[family.name](zero)[0] - self._y * self._offset
        self._constants = self._shares @ constants
        self.magnitude = self._shares[0] @ (np.abs(constants) + at_zero)
        self.is_screened = len(x) > min(rows.size, _FEW_COLUMNS)
        self._slices = [slice(start, start + _SLICE) for start in range(0, rows.size, _SLICE)]
        self._kernels: dict[int, Kernel] = {}

    def at(self, coefs: Array) -> tuple[Array, Array]:
        """Return each fit's loss and score."""
        unscaled, cumulant = coefs * self.inverse_scales, CUMULANTS[self._family.name]

        # Most columns are zero in every fit, along much of a lasso's path.
        is_used = unscaled.any(axis=0)
        used = np.flatnonzero(is_used) if is_used.mean() < _FEW_USED else slice(None)

        def of_slice(rows: slice) -> tuple[Array, Array]:
            x, shares = self._x[:, rows], self._shares[:, rows]
            eta = unscaled[:, used] @ x[used]
            eta += self._offset[rows]
            values, means = cumulant(eta)
            return np.vecdot(shares, values), (shares * means) @ x.T

        values, slopes = map_reduce(of_slice, self._slices)
        losses = values - np.vecdot(unscaled, self._linear) + self._constants
        return losses, (self._linear - slopes) * self.inverse_scales

    def hessian(self, fit: int, coef: Array, columns: Array, l2: Array) -> Hessian | WideHessian:
        """Return one fit's Hessian in some columns, which include all with nonzero coefficients."""
        x = self._x if len(columns) == len(self._x) else self._x[columns]
        scales, weights = self.inverse_scales[fit, columns], self._shares[fit]
        if not self.is_quadratic:
            eta = np.minimum((coef[columns] * scales) @ x + self._offset, _LARGEST_EXPONENT)
            weights = weights * self._link.slope(eta)
        roots = np.sqrt(weights)
        if len(x) <= max(len(roots), _FEW_COLUMNS) or not l2.any():
            products = map_reduce(lambda rows: gram(x[:, rows] * roots[rows], None), self._slices)
            return Hessian(products * scales * scales[:, None])
        if fit not in self._kernels:
            self._kernels[fit] = Kernel(self._x, self.inverse_scales[fit])
        return WideHessian(x, scales, roots, columns, self._kernels[fit])

    def held_out(self, coefs: Array) -> Array:
        """Return each fold's mean deviance under the fit without it."""
        pairs = zip(coefs[1:] * self.inverse_scales[1:], self._folds, strict=True)
        eta = np.concatenate([coef @ self._x[:, fold] for coef, fold in pairs]) + self._offset
        if self._family.is_binomial:
            eta = eta.clip(*special.logit([_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY]))
        elif not self.is_quadratic:
            eta = np.minimum(eta, _LARGEST_EXPONENT)
        deviance = FamilyRows(self._family, self._link, self._y, eta, self._row_weights).deviance
        return np.asarray([deviance[fold].sum() for fold in self._folds] / self.fold_weights)


def loss_of(design: Design, folds: Split, family: Family, link: Link) -> Loss:
    """Return the loss in the form that suits the family and the shape of the data."""
    is_gaussian, width = family.name == "gaussian", len(design.names)
    # Shifting x² or x:z would change what is penalised. Shifting x changes only the intercept.
    shift = Shift.of(design.layout, response=is_gaussian)
    plain = {i: low for i, low in shift.lower.items() if len(low) == 1 and not low[0].codings}
    design = design.with_basis(Basis.of(replace(shift, lower=plain)))
    is_wide = isinstance(design.table, InMemory) and width > design.table.rows.size
    if is_gaussian and not is_wide and folds.count * width**2 <= _MOST_PRODUCTS:
        return CrossProducts(design, folds)
    return WrittenOut(design, folds, family, link)
