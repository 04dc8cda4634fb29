"""The log-likelihood of one row, as a function of its linear predictors η₁, …, η_K.

A model that gives only ℓ(y, η) is differentiated by central differences of sixth order,

    h ℓ′ ≈ Σ aₘ [ℓ(η + mh) - ℓ(η - mh)],    h² ℓ″ ≈ Σ bₘ [ℓ(η + mh) - 2ℓ(η) + ℓ(η - mh)],

for m = 1, 2, 3. A mixed derivative comes from the second derivative along the diagonal of its two
predictors. Each predictor has its own units, so its step h is found by trial, as the one at which
halving it changes the result least. The weights are in Fornberg (1988), "Generation of finite
difference formulas on arbitrarily spaced grids".
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from regformula.data.values import Array
from regformula.design.rows import Rows

# For each multiple m of the step, the weights aₘ and bₘ.
_STENCIL = {1: (3 / 4, 3 / 2), 2: (-3 / 20, -3 / 20), 3: (1 / 60, 1 / 90)}
# The steps that are tried, relative to the size of the predictor, and on about how many rows.
_TRIAL_STEPS = 2.0 ** np.arange(-44, 20)
_TRIAL_ROWS = 24
# About the best that rounding allows a second difference. No longer step than reaches it is used.
_ACCURATE = 1e-10


class Derivatives(NamedTuple):
    """The log-likelihood of each row, with its derivatives in the linear predictors.

    Attributes
    ----------
    loglik : ndarray
        ℓ, one for each row.
    score : sequence of ndarray
        ∂ℓ/∂η_k, an array for each predictor.
    hessian : mapping
        ∂²ℓ/∂η_j∂η_k under the key ``(j, k)``, for j ≤ k. A pair that is left out is zero.
    """

    loglik: Array
    score: Sequence[Array] | Array
    hessian: Mapping[tuple[int, int], Array]


class RowLikelihood(ABC):
    """The distribution of a row's response, given its linear predictors.

    A subclass needs only `loglik`. In every method ``y`` is the response of some rows, and
    ``eta`` has a line for each linear predictor and a column for each of those rows.
    """

    @abstractmethod
    def loglik(self, y: Array, eta: Array) -> Array:
        """Return each row's log-likelihood, unweighted. NaN or -inf marks an invalid ``eta``."""

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return `loglik` with its derivatives. Formulas are faster than these differences."""
        centre, count = self.loglik(y, eta), len(eta)
        moves = np.diag([self._step(y, eta, k) for k in range(count)])[:, :, None]
        steps = moves[:, :, 0].diagonal()
        pure = [self._differences(y, eta, centre, move) for move in moves]
        score = [first / step for (first, _), step in zip(pure, steps, strict=True)]
        hessian = {(k, k): pure[k][1] / steps[k] ** 2 for k in range(count)}
        for j, k in itertools.combinations(range(count), 2):
            diagonal = self._differences(y, eta, centre, moves[j] + moves[k])[1]
            hessian[j, k] = (diagonal - pure[j][1] - pure[k][1]) / (2 * steps[j] * steps[k])
        return Derivatives(centre, score, hessian)

    def margins(self, y: Array, eta: Array) -> Array:
        """Return the linear functions of ``eta`` on which a row depends, one in each line.

        Under separation, they tell which estimates have a definite sign. They are the predictors
        themselves, unless only their differences matter.
        """
        return eta

    def response(self, rows: Rows) -> Array:
        """Return the ``y`` of the other methods. Its last axis runs over the rows."""
        return np.asarray(rows.response)

    def _differences(self, y: Array, eta: Array, centre: Array, move: Array) -> tuple[Array, Array]:
        """Return the first and second derivatives of ℓ(η + t·move) in t."""
        first, second = np.zeros_like(centre), np.zeros_like(centre)
        for multiple, (first_weight, second_weight) in _STENCIL.items():
            rise = self.loglik(y, eta + multiple * move) - centre
            fall = self.loglik(y, eta - multiple * move) - centre
            first += first_weight * (rise - fall)
            second += second_weight * (rise + fall)
        return first, second

    def _step(self, y: Array, eta: Array, k: int) -> float:
        """Return the step for one predictor, from all trial steps at once on a few rows."""
        size = eta.shape[1]
        # The extreme rows are the first to leave the valid range.
        rows = [*range(0, size, size // _TRIAL_ROWS + 1), eta[k].argmin(), eta[k].argmax()]
        # A power of two is added to η with the least rounding.
        steps = _TRIAL_STEPS * 2.0 ** np.ceil(np.log2(max(np.abs(eta[k, rows]).max(), 1)))
        repeated = np.tile(rows, len(steps))
        y, eta = y[..., repeated], eta[:, repeated]
        move = np.zeros_like(eta)
        move[k] = np.repeat(steps, len(rows))
        first, second = self._differences(y, eta, self.loglik(y, eta), move)
        first = (first / move[k]).reshape(len(steps), -1)
        second = (second / move[k] ** 2).reshape(len(steps), -1)
        # The first derivative may vanish, but has the units of the root of the second.
        change = _relative_change(first, np.abs(first) + np.sqrt(np.abs(second)))
        change += _relative_change(second, np.abs(second))
        # One small change can be luck, so a step is judged by its changes on both sides.
        error = np.nan_to_num(np.maximum(change[:-1], change[1:]), nan=np.inf)
        return float(steps[1 + np.argmin(np.maximum(error, _ACCURATE))])


def _relative_change(estimates: Array, sizes: Array) -> Array:
    """Return by how much the rows' estimates differ from each trial step to the next."""
    return np.asarray(np.abs(np.diff(estimates, axis=0)).sum(axis=1) / sizes[1:].sum(axis=1))
