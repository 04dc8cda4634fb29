"""Linear algebra on many small matrices at once.

A batch has the shape (rows, columns, matrices). With the long axis last, each operation is a few
passes over contiguous memory, which for 2 × 2 matrices is many times faster than a loop in LAPACK.
"""

from __future__ import annotations

import numpy as np

from regformula.data.values import Array


def transposed(batch: Array) -> Array:
    """Return each Aⱼ'."""
    return batch.swapaxes(0, 1)


def product(left: Array, right: Array) -> Array:
    """Return each Aⱼ Bⱼ."""
    if len(right) == 1:
        return np.asarray(left * right)
    return np.asarray(np.einsum("abj,bcj->acj", left, right))


def premultiplied(matrix: Array, batch: Array) -> Array:
    """Return each M Aⱼ, for one matrix M."""
    if len(batch) == 1:
        return np.asarray(matrix[:, :, None] * batch)
    flat: Array = matrix @ batch.reshape(len(batch), -1)
    return flat.reshape(len(matrix), *batch.shape[1:])


def sandwiched(left: Array, batch: Array, right: Array) -> Array:
    """Return each L' Aⱼ R, for two matrices L and R."""
    if batch.shape[1] == 1:
        return premultiplied(left.T * right.item(), batch)
    return np.asarray(right.T @ premultiplied(left.T, batch))


def inner(left: Array, right: Array) -> Array:
    """Return the sum of Aⱼ' Bⱼ."""
    return np.asarray((left @ right.swapaxes(1, 2)).sum(axis=0))


def outer(left: Array, right: Array) -> Array:
    """Return the sum of Aⱼ Bⱼ'."""
    return np.asarray(left.reshape(len(left), -1) @ right.reshape(len(right), -1).T)


def inverted(batch: Array) -> tuple[Array, float]:
    """Return each Aⱼ⁻¹, and the sum of log |Aⱼ|, by Gauss-Jordan elimination.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a matrix is not positive definite.
    """
    inverse, log_determinant = batch.copy(), 0.0
    for i, row in enumerate(inverse):
        pivot = row[i].copy()
        if not pivot.min() > 0:
            raise np.linalg.LinAlgError("A matrix is not positive definite.")
        log_determinant += float(np.log(pivot).sum())
        row[i] = 1.0
        row /= pivot
        for j, other in enumerate(inverse):
            if j != i:
                multiple = other[i] * row
                other[i] = 0.0
                other -= multiple
    return inverse, log_determinant
