"""The elastic net of a quadratic, solved exactly by an active-set method.

With the Hessian H and the score g at the coefficients b, the step d minimises

    d'Hd / 2 - g'd + Σ l1 |b + d| + Σ l2 (b + d)² / 2.

If it is known which coefficients are not zero, and their signs s, that is the linear system
(H + diag l2) d = g - l2 b - l1 s in those alone. A coefficient leaves this active set when it
reaches zero, and enters when its score exceeds l1. The objective falls at every step, so no set
comes twice (Osborne, Presnell and Turlach 2000, "A new approach to variable selection in least
squares problems").
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from regformula.data.values import Array

# This share of the largest curvature is added to the diagonal. Collinear columns then give a long
# step that ends where one of them reaches zero. It damps the steps, and does not move the optimum.
_DAMPING = 1e-12
# After this many changes of the active set, the caller is handed the progress so far.
_MOST_CHANGES = 1000


@dataclass(frozen=True, eq=False)
class Hessian:
    """H as a matrix."""

    matrix: Array

    def times(self, step: Array) -> Array:
        """Return H d."""
        product: Array = np.dot(self.matrix, step)
        return product

    def solve(self, active: Array, l2: Array, right: Array) -> Array:
        """Solve (H + diag l2) d = right among the active columns."""
        system = self.matrix.take(active, 0).take(active, 1)
        return _solve_damped(system, l2[active], right[active])

    def effective_df(self, l2: Array) -> float:
        """Return the trace of (H + diag l2)⁻¹ H."""
        return float(_solve_damped(self.matrix.copy(), l2, self.matrix).trace())


class Kernel:
    """The sum of x x' over a set of columns x, which is updated as that set changes."""

    def __init__(self, x: Array, inverse_scales: Array) -> None:
        self._x, self._inverse_scales = x, inverse_scales
        self._is_included = np.zeros(len(x), dtype=bool)
        self._sum = np.zeros((x.shape[1], x.shape[1]))

    def of(self, columns: Array) -> Array:
        """Return Σ x x' over these columns, standardised."""
        is_wanted = np.zeros(len(self._x), dtype=bool)
        is_wanted[columns] = True
        was_included, self._is_included = self._is_included, is_wanted
        for sign, changed in ((1, is_wanted & ~was_included), (-1, was_included & ~is_wanted)):
            if changed.any():
                part = self._x[changed]
                part *= self._inverse_scales[changed, None]
                self._sum += sign * np.dot(part.T, part)
        return self._sum


@dataclass(frozen=True, eq=False)
class WideHessian:
    """H = Z'Z for more columns than rows, where Z = diag(roots) x' diag(inverse_scales).

    It is never formed. Let F be the columns with no penalty, and P those that share one l2 > 0.
    By Woodbury's identity only M = I + Z_P Z_P' / l2 is factorised, which has a line for each row.

    Attributes
    ----------
    columns : ndarray
        Which of the kernel's columns the lines of ``x`` are.
    """

    x: Array
    inverse_scales: Array
    roots: Array
    columns: Array
    kernel: Kernel

    def times(self, step: Array) -> Array:
        """Return H d."""
        return self._to_columns(self._to_rows(step))

    def solve(self, active: Array, l2: Array, right: Array) -> Array:
        """Solve (H + diag l2) d = right among the active columns."""
        free, penalised = active[l2[active] == 0], active[l2[active] > 0]
        # The identity cancels badly if l2 is tiny beside the trace of H, so that step is damped.
        l2 = np.where(l2 > 0, np.maximum(l2, _DAMPING * len(l2) * (self.roots @ self.roots)), 0)
        factor, z_free = self._factor(penalised, l2), self._written_out(free)
        step = np.zeros(len(right))
        step[penalised] = right[penalised] / l2[penalised]
        # The change Z d of the rows' fit is M⁻¹ (Z_P right_P / l2 + Z_F d_F).
        change = linalg.cho_solve(factor, self._to_rows(step))
        per_free = linalg.cho_solve(factor, z_free.T)
        step[free] = _solve_damped(z_free @ per_free, l2[free], right[free] - z_free @ change)
        change += per_free @ step[free]
        step[penalised] -= self._to_columns(change)[penalised] / l2[penalised]
        return np.asarray(step[active])

    def effective_df(self, l2: Array) -> float:
        """Return the trace of (H + diag l2)⁻¹ H, which is that of the hat matrix."""
        inverse = linalg.cho_solve(self._factor(np.flatnonzero(l2), l2), np.eye(len(self.roots)))
        z_free = self._written_out(np.flatnonzero(l2 == 0))
        per_free = z_free @ inverse
        of_free = _solve_damped(per_free @ z_free.T, l2[l2 == 0], per_free @ per_free.T).trace()
        return float(len(inverse) - inverse.trace() + of_free)

    def _factor(self, penalised: Array, l2: Array) -> tuple[Array, bool]:
        products = self.kernel.of(self.columns[penalised]) * self.roots * self.roots[:, None]
        factor: tuple[Array, bool] = linalg.cho_factor(np.eye(len(products)) + products / l2.max())
        return factor

    def _written_out(self, columns: Array) -> Array:
        return np.asarray(self.x[columns] * self.inverse_scales[columns, None] * self.roots)

    def _to_rows(self, step: Array) -> Array:
        return np.asarray(self.roots * np.dot(step * self.inverse_scales, self.x))

    def _to_columns(self, values: Array) -> Array:
        return np.asarray(self.inverse_scales * np.dot(self.x, self.roots * values))


def _solve_damped(system: Array, l2: Array, right: Array) -> Array:
    """Solve (system + diag l2) d = right by Cholesky's method. It overwrites the system."""
    if not len(system):
        return right
    diagonal = system.reshape(-1)[:: len(system) + 1]
    damping = _DAMPING * (max(diagonal.tolist()) or 1.0)
    diagonal += l2 + damping
    solution: Array
    _, solution, failed = lapack.dposv(system.T, right, lower=True)
    if failed:
        # Rounding has outweighed the damping.
        values, vectors = linalg.eigh(system)
        solution = (vectors / np.maximum(values, damping)) @ (vectors.T @ right)
    return solution


def solve(
    hessian: Hessian | WideHessian, score: Array, coef: Array, l1: Array, l2: Array, slack: float
) -> Array:
    """Return b + d. A coefficient enters only if its score exceeds l1 by more than ``slack``."""
    # The score of the smooth part, which includes the ridge penalty.
    score, signs, threshold = score - l2 * coef, np.sign(coef), l1 + slack
    is_smooth = l1 == 0
    is_optimal_on_set = True
    for change in range(_MOST_CHANGES):
        if is_optimal_on_set:
            entering = ((np.abs(score) > threshold) & (signs == 0) & ~is_smooth).nonzero()[0]
            if change and not len(entering):
                break
            signs[entering] = np.sign(score[entering])
        active = np.logical_or(signs, is_smooth).nonzero()[0]
        net_score = score - l1 * signs
        step = np.zeros(len(coef))
        step[active] = hessian.solve(active, l2, net_score)
        crossing = (l1 * signs * (coef + step) < 0).nonzero()[0]
        is_optimal_on_set = not len(crossing)
        if is_optimal_on_set and len(active) == len(coef):
            return np.asarray(coef + step)
        if not is_optimal_on_set:
            step, leaving = _without_crossing(hessian, net_score, coef, l2, step, crossing)
            signs[leaving] = 0
        coef = coef + step
        score -= hessian.times(step) + l2 * step
    return coef


def _without_crossing(
    hessian: Hessian | WideHessian,
    net_score: Array,
    coef: Array,
    l2: Array,
    step: Array,
    crossing: Array,
) -> tuple[Array, Array]:
    """Return a step that changes no sign, and the coefficients that it takes to zero.

    All that would cross stop at zero, if that lowers the objective. Otherwise the whole step ends
    where the first of them gets there.
    """
    stopped = step.copy()
    stopped[crossing] = -coef[crossing]
    if stopped @ (net_score - (hessian.times(stopped) + l2 * stopped) / 2) > 0:
        return stopped, crossing
    shares = -coef[crossing] / step[crossing]
    first = crossing[shares == shares.min()]
    shortened = shares.min() * step
    shortened[first] = -coef[first]
    return shortened, first
