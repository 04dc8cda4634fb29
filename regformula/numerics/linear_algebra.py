"""Small pieces of linear algebra that many modules use, and those of a Wald test.

With V the covariance of θ, the Wald statistic of R θ = q is (R θ - q)' (R V R')⁻¹ (R θ - q). The
rows of R are first made `orthonormal`, which finds those that the others imply and keeps R V R'
well conditioned. The statistic is then the sum of squares of the `standardised` differences.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from regformula.data.values import Array
from regformula.errors import Error

# The distance from 1 to the next float.
EPSILON = 2.0**-52
# A conditional variance below this share of the marginal one is rounding error.
_SINGULAR = 1e-11
# What is left of a restriction, as a share of the terms that cancelled, if others imply it.
_IMPLIED = 1e-10
# The same for its target. Targets are typed with few digits, so more is allowed.
_CONTRADICTORY = 1e-8


def complement(vectors: Array) -> Array:
    """Return orthonormal columns that span what is orthogonal to some independent ones."""
    return np.asarray(np.linalg.qr(vectors, mode="complete")[0][:, vectors.shape[1] :])


def quadratic_forms(matrix: Array, rows: Array) -> Array:
    """Return r M r' for each row r: the diagonal of R M R', without the rest of it."""
    return np.asarray(np.einsum("ij,ij->i", rows @ matrix, rows))


def standardised(values: Array, cov: Array) -> Array:
    """Return each value given the earlier ones, in standard errors; NaN if ``cov`` is singular."""
    factor, failed = lapack.dpotrf(cov, lower=True)
    if failed or not (factor.diagonal() ** 2 > _SINGULAR * cov.diagonal()).all():
        return np.full(len(values), np.nan)
    return np.asarray(lapack.dtrtrs(factor, values, lower=True)[0])


def orthonormal(
    rows: Array, targets: Array, known: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Return orthonormal restrictions and their targets: the ``known`` ones, then what rows add.

    This is Gram-Schmidt, applied twice. Rows that start latest go first, so that it cancels
    exactly within a triangle, such as the nearly parallel rows that test the powers of a year.
    """
    size = 0 if known is None else len(known[0])
    basis, values = np.zeros((size + len(rows), rows.shape[1])), np.zeros(size + len(rows))
    if known is not None:
        basis[:size], values[:size] = known
    starts = (rows != 0).argmax(axis=1) if rows.size else np.zeros(0, dtype=int)
    for i in np.argsort(-starts, kind="stable"):
        row, target = rows[i].copy(), targets[i]
        # The sizes of all that is added up, against which the remainder is judged.
        bound, target_bound = np.abs(row), abs(target)
        for _ in range(2):
            shares = basis[:size, row != 0] @ row[row != 0]
            (overlap,) = shares.nonzero()
            shares, others = shares[overlap], basis[overlap]
            row -= shares @ others
            target -= shares @ values[overlap]
            bound += np.abs(shares) @ np.abs(others)
            target_bound += np.abs(shares) @ np.abs(values[overlap])
        length = np.linalg.norm(row)
        keeps_an_entry = ((np.abs(row) > _IMPLIED * bound) & (rows[i] != 0)).any()
        if keeps_an_entry or length > _IMPLIED * np.linalg.norm(bound):
            basis[size], values[size] = row / length, target / length
            size += 1
        elif abs(target) > _CONTRADICTORY * target_bound:
            raise Error("The restrictions contradict each other.")
    return basis[:size], values[:size]


def is_positive_definite(matrix: Array) -> bool:
    """Return whether a symmetric matrix has a Cholesky factor."""
    return not len(matrix) or not lapack.dpotrf(matrix, lower=True)[1]


def inverse_root(gram: Array) -> Array | None:
    """Return the inverse of the Cholesky factor, or None if there is none."""
    if not len(gram):
        return gram
    factor, failed = lapack.dpotrf(gram)
    return None if failed else np.asarray(lapack.dtrtri(factor, overwrite_c=True)[0])
