"""A log-likelihood that is a weighted sum over rows, as in ordinal, multinomial and count models.

A model gives each row's log-likelihood ℓ_i(η_1, …, η_K), as a `RowLikelihood`, and an `Equation`
for each linear predictor η_k = W_k θ_k + offset_k. Then

    ℓ(θ) = Σ w_i ℓ_i,    g_k = W_k' (w ∂ℓ_i/∂η_k),    I_jk = -W_j' diag(w ∂²ℓ_i/∂η_j∂η_k) W_k

are the log-likelihood, the score and the observed information. One pass over the rows gives all
three, and `multistart` finds the maximum.

A model that gives no derivatives of ℓ_i is differentiated by central differences of sixth order,

    h ℓ′ ≈ Σ aₘ [ℓ(η + mh) - ℓ(η - mh)],    h² ℓ″ ≈ Σ bₘ [ℓ(η + mh) - 2ℓ(η) + ℓ(η - mh)],

for m = 1, 2, 3. A mixed derivative comes from the second derivative along the diagonal of its two
predictors. Each predictor has its own units, so its step h is found by trial, as the one at which
halving it changes the result least. The weights are in Fornberg (1988), "Generation of finite
difference formulas on arbitrarily spaced grids".
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, Stack, times
from regformula.design.design import Design
from regformula.design.layout import Layout
from regformula.design.rows import Rows
from regformula.errors import Error

# For each multiple m of the step, the weights aₘ and bₘ.
_STENCIL = {1: (3 / 4, 3 / 2), 2: (-3 / 20, -3 / 20), 3: (1 / 60, 1 / 90)}
# The steps that are tried, relative to the size of the predictor.
_TRIAL_STEPS = 2.0 ** np.arange(-44, 20)
# They are tried on about this many rows.
_TRIAL_ROWS = 24
# About the best that rounding allows a second difference. No longer step than reaches it is used.
_ACCURATE = 1e-10
# How many second derivatives a block of rows may hold at once.
_BLOCK = 2**18

# Where each linear predictor starts, by its name: a number, or a function of some rows' response.
Start: TypeAlias = Mapping[str, float | Callable[[Array], Array]]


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


class QuickScore(RowLikelihood):
    """A row likelihood whose score costs much less than its `derivatives`.

    A large fit takes most of its steps with that alone (see `warm_start`).
    """

    @abstractmethod
    def score(self, y: Array, eta: Array) -> Array:
        """Return ∂ℓ/∂η_k, with a line for each linear predictor."""


def _relative_change(estimates: Array, sizes: Array) -> Array:
    """Return by how much the rows' estimates differ from each trial step to the next."""
    return np.asarray(np.abs(np.diff(estimates, axis=0)).sum(axis=1) / sizes[1:].sum(axis=1))


@dataclass(frozen=True)
class Equation:
    """A linear predictor to be estimated.

    Parameters
    ----------
    name : str
        What tells its coefficients from those of the others.
    part : str, optional
        The further part of the formula that gives its terms and offset, if not the main one.
    has_offset : bool
        Whether that offset is added to it.
    where : callable, optional
        Given the response, which rows depend on it, if not all. Aliasing is judged on those.
    """

    name: str = ""
    part: str | None = None
    has_offset: bool = True
    where: Callable[[Array], Array] | None = None
    is_constant: bool = False
    is_logarithm: bool = False

    @classmethod
    def constant(cls, name: str) -> Equation:
        """Return a further parameter, the same in every row, such as a threshold."""
        return cls(name, has_offset=False, is_constant=True)

    @classmethod
    def positive(cls, name: str) -> Equation:
        """Return a further parameter above zero. The likelihood is handed its logarithm."""
        return cls(name, has_offset=False, is_constant=True, is_logarithm=True)

    def layout(self, design: Design) -> Layout:
        """Return the raw columns of its part of the formula."""
        return design.layout if self.part is None else design.parts[self.part]

    def offset(self, rows: Rows) -> Array | None:
        """Return its offset in some rows."""
        return rows.offset_of(self.part) if self.has_offset else None


class Sums(NamedTuple):
    """ℓ, g and I, and for each linear predictor Σ w |∂²ℓ_i/∂η_k²|."""

    loglik: float
    score: Array
    information: Array
    curvatures: Array


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The log-likelihood as a function of the working coefficients θ. It holds no rows.

    Attributes
    ----------
    bases : sequence of Basis
        The working columns of each equation.
    """

    of_rows: RowLikelihood
    equations: Sequence[Equation]
    bases: Sequence[Basis]

    def derivatives(self, stack: Stack, coef: Array) -> Derivatives:
        """Return the unweighted terms of some rows."""
        rows, eta = stack.blocks[0].rows, self._eta(stack, coef)
        with np.errstate(all="ignore"):
            terms = self.of_rows.derivatives(self.of_rows.response(rows), eta)
        if np.shape(terms.loglik) != (rows.size,) or len(terms.score) != len(eta):
            raise Error(
                f"{type(self.of_rows).__name__} must give a log-likelihood for each row, and a "
                f"score for each of the {len(eta)} linear predictors."
            )
        return terms

    def sums(self, design: Design, coef: Array) -> Sums | None:
        """Make one pass. Return None where the coefficients are not valid."""

        def of_block(block: Block) -> Sums:
            stack, weights = Stack(block, self.bases), block.rows.weights
            loglik, score, hessian = self.derivatives(stack, coef)
            with np.errstate(all="ignore"):
                second = {pair: times(weights, values) for pair, values in hessian.items()}
                curvatures = [np.abs(second.get((k, k), 0.0)).sum() for k in range(len(score))]
                first = stack.tdot(times(weights, np.asarray(score)))
                return Sums(block.total(loglik), first, -stack.cross(second), np.array(curvatures))

        sums = Sums(*self._reduce(design, of_block))
        with np.errstate(all="ignore"):
            is_valid = np.isfinite(sums.loglik + sums.score.sum() + sums.information.sum())
        return sums if is_valid else None

    def score(self, design: Design, coef: Array) -> Array | None:
        """Return g alone. It is None if it is not finite, or the model has no quick way to it."""
        of_rows = self.of_rows
        if not isinstance(of_rows, QuickScore):
            return None

        def of_block(block: Block) -> Array:
            stack, rows = Stack(block, self.bases), block.rows
            with np.errstate(all="ignore"):
                score = of_rows.score(of_rows.response(rows), self._eta(stack, coef))
                return stack.tdot(times(rows.weights, score))

        score = self._reduce(design, of_block)
        return score if np.isfinite(score).all() else None

    def _eta(self, stack: Stack, coef: Array) -> Array:
        eta = stack.dot(coef)
        for line, equation in zip(eta, self.equations, strict=True):
            if (offset := equation.offset(stack.blocks[0].rows)) is not None:
                line += offset
        return eta

    def _reduce(self, design: Design, of_block: Callable[[Block], Any]) -> Any:
        """Add up a function of blocks that are small enough for their second derivatives."""
        varying = sum(not equation.is_constant for equation in self.equations)
        pairs = len(self.equations) * (1 + varying // 2)
        # Products of two different sets of columns write out their dummies.
        is_wide = len({basis for basis in self.bases if len(basis.kept) > 1}) > 1
        return design.reduce(of_block, wide=is_wide, most=_BLOCK // pairs)
