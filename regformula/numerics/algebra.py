"""Small pieces of linear algebra that many modules use."""

from __future__ import annotations

import numpy as np

from regformula.data.values import Array

# The distance from 1 to the next float.
EPSILON = 2.0**-52


def complement(vectors: Array) -> Array:
    """Return orthonormal columns that span what is orthogonal to some independent ones."""
    return np.asarray(np.linalg.qr(vectors, mode="complete")[0][:, vectors.shape[1] :])


def quadratic_forms(matrix: Array, rows: Array) -> Array:
    """Return r M r' for each row r: the diagonal of R M R', without the rest of it."""
    return np.asarray(np.einsum("ij,ij->i", rows @ matrix, rows))
