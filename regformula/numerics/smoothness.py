"""Choose smoothing parameters from cross-products alone, by Newton's method in ρ = log λ.

About the present coefficients b, let the deviance be D(β) = D - 2g'(β - b) + (β - b)'G(β - b).
With S = Σ λⱼSⱼ and H = G + S, the penalised deviance Dₚ = D(β) + β'Sβ is least at
β = b + H⁻¹(g - Sb). For n rows, M free coefficients and the effective df τ = tr(H⁻¹G),

    REML    Dₚ + log|H| - log|S|₊,    or (n - M) log Dₚ + ... if the scale is estimated;
    GCV     D + 2τ,                   or n log D - 2n log(n - τ) if it is.

In a GLM, G changes with β. That adds v'(β - b) to log|H| or to τ, for a *tilt* v that the caller
gives. All derivatives follow from ∂β/∂ρⱼ = -λⱼH⁻¹Sⱼβ and ∂H⁻¹/∂ρⱼ = -λⱼH⁻¹SⱼH⁻¹. See Wood (2011),
"Fast stable restricted maximum likelihood and marginal likelihood estimation of semiparametric
generalized linear models".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.errors import Error
from regformula.numerics.linear_algebra import EPSILON, inverse_root
from regformula.numerics.newton import StoppingRule, iterate

# An eigenvalue of a penalty below this share of its largest is rounding error.
_ZERO_EIGENVALUE = 1e-13
# An eigenvalue below minus this share of the largest is truly negative.
_NEGATIVE_EIGENVALUE = 1e-8
# Within one penalty, each direction counts as having at least this share of the most information.
_LEAST_INFORMATION = 1e-6
# What stands for zero where a logarithm is taken.
_TINY = 1e-300
# The bounds of each ρ lie this far beyond the range in which the penalty balances the information.
_REACH = 17.0
# The longest step in any ρ.
_LONGEST_STEP = 3.0
# A ρ is settled when the criterion's slope in it is below this.
_FLAT = 1e-6
# A curvature is taken to be at least this, so that every step is finite.
_LEAST_CURVATURE = 1e-8
# The share of the deviance that is left by rounding in a perfect fit.
_LEAST_DEVIANCE = 1e-15
# The search takes at most this many steps.
_MOST_STEPS = 200
# The search ends when every ρ is settled, which leaves no step, or when rounding stops it.
_RULE = StoppingRule(tolerance=0.0, stalled=1e-10)


def root_of(matrix: Array) -> Array:
    """Return E with orthogonal columns and EE' = ``matrix``, which must be semi-definite."""
    values, vectors = matrix.diagonal(), np.eye(len(matrix))
    if np.count_nonzero(matrix) > np.count_nonzero(values):
        values, vectors = np.linalg.eigh(matrix)
    if not (values.max() > 0 and values.min() > -_NEGATIVE_EIGENVALUE * values.max()):
        raise Error("A penalty's matrix must be positive semi-definite, and not all zero.")
    is_kept = values > _ZERO_EIGENVALUE * values.max()
    return np.asarray(vectors[:, is_kept] * np.sqrt(values[is_kept]))


@dataclass(frozen=True, eq=False)
class Penalties:
    """Several penalties Sⱼ = EⱼEⱼ'.

    Attributes
    ----------
    roots : ndarray
        The Eⱼ side by side.
    owners : ndarray
        Its entry (j, c) is 1 if column c of ``roots`` belongs to penalty j, and otherwise 0.
    """

    roots: Array
    owners: Array

    @classmethod
    def of(cls, roots: Sequence[Array], width: int) -> Penalties:
        """Return the penalties with these roots, each with a row for every coefficient."""
        sizes = np.array([root.shape[1] for root in roots], dtype=int)
        return cls(np.hstack([np.empty((width, 0)), *roots]), np.eye(len(roots)).repeat(sizes, 1))

    def scaled(self, rho: Array) -> Array:
        """Return the roots of the λⱼSⱼ."""
        return np.asarray(self.roots * np.exp(rho @ self.owners / 2))

    @cached
    def restrained(self) -> Array:
        """An orthonormal basis of the directions that some penalty restrains."""
        units = self.roots / np.linalg.norm(self.roots, axis=0)
        root = root_of(units @ units.T) if units.size else units
        return np.asarray(root / np.linalg.norm(root, axis=0))

    @property
    def free(self) -> int:
        """M, the number of directions that no penalty restrains."""
        return int(len(self.roots) - self.restrained.shape[1])

    def log_determinant(self, rho: Array) -> Criterion:
        """Return log|S|₊ less a constant."""
        if self.restrained.shape == self.roots.shape:
            # No two penalties overlap, so each adds its rank times its ρ.
            ranks = self.owners.sum(axis=1)
            return Criterion(float(ranks @ rho), ranks, np.zeros((len(rho), len(rho))))
        # Factorising the roots keeps the digits that very unequal λ would lose in their sum.
        orthonormal, triangle = np.linalg.qr(self.scaled(rho).T @ self.restrained)
        value = 2 * np.log(np.abs(triangle.diagonal())).sum()
        return Criterion(float(value), *self.determinant_derivatives(orthonormal @ orthonormal.T))

    def determinant_derivatives(self, inner: Array) -> tuple[Array, Array]:
        """Return the derivatives of log|A + S|, given E'(A + S)⁻¹E for the scaled roots."""
        gradient = self.owners @ inner.diagonal()
        return gradient, np.diag(gradient) - self.by_pair(inner**2)

    def by_pair(self, matrix: Array) -> Array:
        """Add up the entries of a matrix over the columns of each two penalties."""
        return np.asarray(self.owners @ matrix @ self.owners.T)

    def balance(self, information: Array) -> Balance:
        """Return the ρ at which each penalty equals the information, over its directions."""
        squares = (self.roots**2).sum(axis=0)
        along = (self.roots * (information @ self.roots)).sum(axis=0) / squares
        # The data may say nothing about some directions, as of an empty level.
        along = np.maximum(along, EPSILON * np.abs(information.diagonal()).min() + _TINY)
        ends = np.empty((3, len(self.owners)))
        for j, is_own in enumerate(self.owners > 0):
            own = np.maximum(along[is_own], _LEAST_INFORMATION * along[is_own].max())
            logs = np.sort(np.log(own / squares[is_own]))
            ends[:, j] = logs[[0, len(logs) // 2, -1]]
        return Balance(*ends)


class Balance(NamedTuple):
    """For each penalty, the least, median and greatest ρ at which a direction is half shrunk."""

    least: Array
    median: Array
    greatest: Array


class Criterion(NamedTuple):
    """The value, gradient and Hessian of a function of ρ, at one point."""

    value: float
    gradient: Array
    hessian: Array

    def logarithm(self, times: float) -> Criterion:
        """Return ``times`` the function's logarithm."""
        slope = self.gradient / self.value
        curvature = self.hessian / self.value - np.outer(slope, slope)
        return Criterion(times * np.log(self.value), times * slope, times * curvature)

    def plus(self, other: Criterion, times: float = 1.0) -> Criterion:
        """Return this function plus ``times`` another."""
        return Criterion(
            self.value + times * other.value,
            self.gradient + times * other.gradient,
            self.hessian + times * other.hessian,
        )


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The deviance's quadratic model about b, with the penalties and the criterion to minimise.

    ``coef``, ``deviance``, ``score``, ``information`` and ``tilt`` are the b, D, g, G and v above.

    Attributes
    ----------
    expected : ndarray
        The expected information, which τ uses. It is ``information`` with a natural link.
    rows : float, optional
        The n of the criterion, if the scale is estimated.
    """

    penalties: Penalties
    is_reml: bool
    coef: Array
    deviance: float
    score: Array
    information: Array
    expected: Array
    tilt: Array
    rows: float | None

    @classmethod
    def of_least_squares(
        cls, penalties: Penalties, is_reml: bool, moments: Array, rows: float
    ) -> Quadratic:
        """Return the sum of squares about b = 0, given the cross-products of X and then y."""
        gram, zeros = moments[:-1, :-1], np.zeros(len(moments) - 1)
        deviance, score = moments[-1, -1], moments[-1, :-1]
        return cls(penalties, is_reml, zeros, deviance, score, gram, gram, tilt=zeros, rows=rows)

    def choose(self, start: Array | None) -> Solution | None:
        """Return the solution at the best ρ, or None if H is not positive definite."""
        balance = self.penalties.balance(self.expected)
        low, high = balance.least - _REACH, balance.greatest + _REACH

        def point_at(rho: Array) -> _SmoothingPoint | None:
            solution = self.at(np.clip(rho, low, high))
            return None if solution is None else _SmoothingPoint.of(solution, low, high)

        first = point_at(balance.median if start is None else start)
        if first is None:
            return None
        run = iterate(lambda at, step: point_at(at.solution.rho + step), first, _RULE, _MOST_STEPS)
        return run.point.solution

    def at(self, rho: Array) -> Solution | None:
        """Return the solution at some ρ, or None if H is not positive definite."""
        roots = self.penalties.scaled(rho)
        penalty = roots @ roots.T
        root = inverse_root(self.information + penalty)
        if root is None:
            return None
        effects = (self.score - roots @ (self.coef @ roots)) @ root
        return Solution(self, rho, roots, penalty, root, root @ effects, float(effects @ effects))


@dataclass(frozen=True, eq=False)
class Solution:
    """The least penalised deviance of a `Quadratic` at some ρ.

    Attributes
    ----------
    roots, penalty : ndarray
        The scaled roots E, and S = EE'.
    root : ndarray
        The upper triangle U with UU' = H⁻¹.
    step, decrement
        β - b, and by how much it lowers the penalised deviance.
    """

    model: Quadratic
    rho: Array
    roots: Array
    penalty: Array
    root: Array
    step: Array
    decrement: float

    @cached
    def expected_root(self) -> Array:
        """`root` under the expected information."""
        model = self.model
        if model.expected is model.information:
            return self.root
        root = inverse_root(model.expected + self.penalty)
        return self.root if root is None else root

    @cached
    def tilt_root(self) -> Array:
        """The R for which a row's weight adds |R'x|² to log|H| or to τ."""
        if self.model.is_reml:
            return self.root
        return np.asarray(self.expected_root @ (self.expected_root.T @ self.roots))

    @property
    def deviance(self) -> float:
        """D(β), without the penalty."""
        model, step = self.model, self.step
        return float(model.deviance - step @ (2 * model.score - model.information @ step))

    @cached
    def criterion(self) -> Criterion:
        """REML or GCV, as a deviance."""
        model, owners = self.model, self.model.penalties.owners
        whitened = self.root.T @ self.roots
        inner = whitened.T @ whitened  # E'H⁻¹E
        shrunk = (model.coef + self.step) @ self.roots  # E'β
        sizes = owners @ shrunk**2  # Each λⱼβ'Sⱼβ
        pulls = (owners * shrunk).T  # Column j is E'β, but zero outside penalty j.
        moves = -inner @ pulls  # Column j is E'∂β/∂ρⱼ.
        deviance = max(self.deviance, _LEAST_DEVIANCE * model.deviance, _TINY)

        def linear(value: float, through_inverse: Array) -> Criterion:
            """Return a'β as a function of ρ, given E'H⁻¹a."""
            gradient, cross = -through_inverse @ pulls, -(owners * through_inverse) @ moves
            return Criterion(value, gradient, np.diag(gradient) + cross + cross.T)

        tilt = linear(float(model.tilt @ self.step), model.tilt @ self.root @ whitened)
        if model.is_reml:
            hessian = np.diag(sizes) + 2 * pulls.T @ moves
            return self._reml(Criterion(deviance + sizes.sum(), sizes, hessian), inner).plus(tilt)
        # At the solution, the deviance's gradient in β is -2Sβ, and its Hessian 2(H - S).
        first_order = linear(deviance, -2 * inner @ shrunk)
        hessian = first_order.hessian - 2 * pulls.T @ moves - 2 * moves.T @ moves
        return self._gcv(first_order._replace(hessian=hessian), self._effective_df().plus(tilt))

    def _reml(self, penalised_deviance: Criterion, inner: Array) -> Criterion:
        penalties, rows = self.model.penalties, self.model.rows
        misfit = penalised_deviance
        if rows is not None:
            misfit = penalised_deviance.logarithm(rows - penalties.free)
        value = -2 * float(np.log(self.root.diagonal()).sum())
        log_h = Criterion(value, *penalties.determinant_derivatives(inner))
        return misfit.plus(log_h).plus(penalties.log_determinant(self.rho), -1)

    def _gcv(self, deviance: Criterion, tau: Criterion) -> Criterion:
        rows = self.model.rows
        if rows is None:
            return deviance.plus(tau, 2)
        df_resid = Criterion(rows - tau.value, -tau.gradient, -tau.hessian)
        if not df_resid.value > 0:
            return deviance._replace(value=np.inf)
        return deviance.logarithm(rows).plus(df_resid.logarithm(-2 * rows))

    def _effective_df(self) -> Criterion:
        """Return τ = p - tr(E'H⁻¹E)."""
        penalties, whitened = self.model.penalties, self.expected_root.T @ self.roots
        inner = whitened.T @ whitened
        square = inner @ inner
        gradient = penalties.owners @ (square.diagonal() - inner.diagonal())
        hessian = np.diag(gradient) + 2 * penalties.by_pair(inner * (inner - square))
        return Criterion(len(self.root) - float(inner.trace()), gradient, hessian)


class _SmoothingPoint(NamedTuple):
    """A ρ in the form that `newton.iterate` reads. Its ``deviance`` is REML or GCV."""

    solution: Solution
    deviance: float
    step: Array
    decrement: float
    rounding: float = 0.0

    @classmethod
    def of(cls, solution: Solution, low: Array, high: Array) -> _SmoothingPoint:
        """Find Newton's step in each ρ that is neither settled nor held at a bound."""
        rho = solution.rho
        if not len(rho):
            return cls(solution, 0.0, rho, 0.0)
        value, gradient, hessian = solution.criterion
        is_free = (np.abs(gradient) > _FLAT) & np.where(gradient > 0, rho > low, rho < high)
        # The criterion need not be convex, so the step goes downhill along each of its axes.
        curvatures, axes = np.linalg.eigh(hessian[is_free][:, is_free])
        along_axes = gradient[is_free] @ axes / np.maximum(np.abs(curvatures), _LEAST_CURVATURE)
        step = np.zeros(len(rho))
        step[is_free] = -axes @ np.clip(along_axes, -_LONGEST_STEP, _LONGEST_STEP)
        return cls(solution, value, step, float(-gradient @ step / 2))
