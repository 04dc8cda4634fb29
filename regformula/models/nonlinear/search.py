"""Minimise S(θ) = Σ w (y − f(θ, u))², within any bounds.

SciPy's trust-region solver (Branch, Coleman and Li 1999) takes the steps. It needs the Jacobian J
and the residuals r only through J'J, J'r and r'r, so it is handed the triangle of the QR
factorisation of [J r] in their place. That is built block by block, which keeps every digit, and
makes the solver's own work independent of the number of rows.

The search has converged when the Gauss-Newton step is a negligible share of a standard error: the
relative offset of Bates and Watts (1988, "Nonlinear Regression Analysis", section 2.2.3).
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from regformula.data.source import Chunk
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import offset_name
from regformula.errors import ConvergenceError, listing
from regformula.models.nonlinear.curve import Curve

# The Gauss-Newton step, in standard errors, at which the search stops.
_EXACT = 1e-7
# The longest Gauss-Newton step, in standard errors, that is accepted if rounding stops the search.
_ACCEPTABLE = 1e-3
# A step that changes no parameter by more than this share leaves the tangent plane as it is.
_SAME_PLANE = 1e-8
# Residuals below this share of the response's length are rounding error.
_ROUNDING = 1e-14
# With columns of unit length, a singular value of J below this leaves a direction undetermined.
_SINGULAR = 1e-9
# The most Gauss-Newton steps that finish the solver's work.
_MOST_FINAL_STEPS = 30
# The solver's limit on evaluations at one point of a profile, or after a restart.
_TRIALS = 60
# After a poor minimum, each parameter's start is multiplied by these in turn.
_RESTARTS = 100.0, 0.01, 1e4, 1e-4, -1.0
# Multiples of the start at which to look for a curve that depends on more of its parameters.
_OTHER_SIZES = 1e-6, 1e-3, 1e3, 1e6, -1.0
# With at least ten times this many rows, the search starts from the minimum for a sample this size.
_SAMPLE = 3000
# The most rows in a block. With more, a curve's intermediate values leave the processor's cache.
_BLOCK = 2**14


def rows_of(curve: Curve, theta: Array, block: Block) -> Chunk:
    """Return a block of rows at given parameters."""
    inputs = [block.rows.columns[offset_name(name)] for name in curve.inputs]
    return curve.at([*theta, *inputs], block.size)


def residuals_of(curve: Curve, rows: Chunk, block: Block) -> Array:
    """Return y − f."""
    return np.asarray(block.response - curve.height(rows))


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The tangent plane at some parameters.

    Attributes
    ----------
    triangle : ndarray
        R, where R'R = [J r]' W [J r]. It is NaN where the curve or a derivative is not finite.
    """

    theta: Array
    triangle: Array

    @classmethod
    def at(cls, curve: Curve, design: Design, theta: Array) -> Linearisation:
        """Return the tangent plane at θ, from one pass over the rows."""
        size = len(theta) + 1

        def of_block(block: Block) -> list[Array]:
            rows = rows_of(curve, theta, block)
            with np.errstate(all="ignore"):
                residuals = residuals_of(curve, rows, block)
                if not np.isfinite(residuals @ residuals):
                    return [np.full((size, size), np.nan)]
                jacobian = [curve.derivative(name, rows) for name in curve.parameters]
                columns = np.array([*jacobian, residuals])
                roots = None if block.rows.weights is None else np.sqrt(block.rows.weights)
                return [_triangle(times(roots, columns).T)]

        triangles = design.reduce(of_block, most=_BLOCK)
        # The zeros make the result square, however few the rows are.
        return cls(theta, _triangle(np.vstack([*triangles, np.zeros((size, size))])))

    @property
    def jacobian(self) -> Array:
        """The triangle's columns for J, which have the same cross-products as J."""
        return self.triangle[:, :-1]

    @property
    def residuals(self) -> Array:
        """The triangle's column for r, which has the same length and products with J as r."""
        return self.triangle[:, -1]

    @property
    def ssr(self) -> float:
        """S, which is infinite where the curve is not finite."""
        is_finite = np.isfinite(self.triangle).all()
        return float(self.residuals @ self.residuals) if is_finite else np.inf

    @property
    def lengths(self) -> Array:
        """The lengths of the columns of J, with 1 in place of 0."""
        lengths = np.hypot.reduce(self.jacobian, axis=0)
        return np.where(lengths > 0, lengths, 1.0)

    def undetermined(self) -> Array:
        """Return the null space of J with its columns scaled to length 1, a direction a row."""
        _, values, directions = np.linalg.svd(self.jacobian / self.lengths)
        return np.asarray(directions[values < _SINGULAR])

    def moved_to(self, theta: Array) -> Linearisation:
        """Return the same plane at parameters nearby, with no pass over the rows."""
        residuals = self.residuals - self.jacobian @ (theta - self.theta)
        return Linearisation(theta, np.column_stack([self.jacobian, residuals]))

    def step(self, is_free: Array) -> Array:
        """Return the Gauss-Newton step in some of the parameters."""
        step, scaled = np.zeros(len(self.theta)), self.jacobian / self.lengths
        step[is_free] = np.linalg.lstsq(scaled[:, is_free], self.residuals, rcond=_SINGULAR)[0]
        return np.asarray(step / self.lengths)


def _triangle(matrix: Array) -> Array:
    return np.triu(np.asarray(lapack.dgeqrf(matrix, overwrite_a=True)[0][: matrix.shape[1]]))


@dataclass(frozen=True, eq=False)
class SumOfSquares:
    """A curve, its rows and its bounds.

    Attributes
    ----------
    rounding : float
        The length of residuals that are only rounding error.
    spread : float
        The length of the residuals from the response's mean.
    """

    curve: Curve
    design: Design
    lower: Array
    upper: Array
    rounding: float
    spread: float

    @classmethod
    def of(cls, curve: Curve, design: Design, lower: Array, upper: Array) -> SumOfSquares:
        """Set up the problem, with the sizes of the response that its tolerances refer to."""
        weight, total = design.reduce(lambda b: (b.total_weight, b.total(b.response)))
        centred = design.reduce(lambda block: block.total((block.response - total / weight) ** 2))
        length = np.sqrt(centred + total**2 / weight)
        return cls(curve, design, lower, upper, _ROUNDING * length, np.sqrt(centred))

    def at(self, theta: Array) -> Linearisation:
        """Return the tangent plane at some parameters."""
        return Linearisation.at(self.curve, self.design, theta)

    def minimum(self, start: Array, maxiter: int) -> Linearisation:
        """Return the tangent plane at the least sum of squares."""
        if (point := self._from_sample(start, maxiter)) is not None:
            return point
        first = self.at(start)
        if first.ssr == np.inf:
            raise ConvergenceError(
                f"The curve or its derivatives are not finite at {self._named(start)}. "
                "Give other values in start=."
            )
        # Scale the trust region by J, and if that leads onto a plateau, by the starting values.
        ends = []
        for units in ("jac", np.where(start != 0, np.abs(start), 1.0)):
            ends.append(point := self._polished(self._trust_region(first, units, maxiter)))
            if self._has_converged(point) and not len(point.undetermined()):
                return point
        best = min(ends, key=lambda point: point.ssr)
        if not self._has_converged(best) or self._is_plateau(best, first):
            raise ConvergenceError(
                f"The search found no minimum, and ended at {self._named(best.theta)}. Try other "
                "values in start=, or bounds=. If a parameter has run far off, the data may not "
                "show that part of the curve: use one with fewer parameters. Measure an input that "
                "is far from zero from its start, as in (year - 2000)."
            )
        return best

    def best_minimum(self, start: Array, maxiter: int) -> Linearisation:
        """Return `minimum` or, if that `is_poor`, the lowest minimum from rescaled starts.

        From Vm = K = 1, say, Vm · x / (K + x) may step across its pole and stay there.
        """
        best = self.minimum(start, maxiter)
        for k, factor in itertools.product(range(len(start)), _RESTARTS):
            if not self.is_poor(best):
                break
            other = np.where(np.arange(len(start)) == k, factor * start, start)
            with suppress(ConvergenceError):
                point = self.minimum(np.clip(other, self.lower, self.upper), _TRIALS)
                best = point if point.ssr < (1 - _ACCEPTABLE) * best.ssr else best
        return best

    def is_poor(self, point: Linearisation) -> bool:
        """Return whether the curve fits worse than a horizontal line."""
        return bool(np.sqrt(point.ssr) > (1 + _ACCEPTABLE) * self.spread + self.rounding)

    def lowest_from(self, start: Array) -> Linearisation:
        """Return the lowest point in reach of a good start, even if the minimum is at infinity."""
        point = self.at(start)
        if not len(start) or point.ssr == np.inf:
            return point
        point = self._polished(point)
        if self._has_converged(point):
            return point
        return self._trust_region(point, "jac", _TRIALS)

    def is_at_bound(self, point: Linearisation) -> Array:
        """Return which parameters a bound holds back."""
        downhill = point.residuals @ point.jacobian
        at_lower, at_upper = point.theta <= self.lower, point.theta >= self.upper
        return np.asarray(at_lower & (downhill <= 0) | at_upper & (downhill >= 0))

    def _from_sample(self, start: Array, maxiter: int) -> Linearisation | None:
        """Return the minimum of many rows, if a few steps reach it from that of a sample."""
        if not self.design.table.tally.rows >= 10 * _SAMPLE or self.design.entries == np.inf:
            return None
        rows = self.design.held("A sample")
        chosen = np.random.default_rng(0).integers(rows.size, size=_SAMPLE)
        sample = self.design.with_rows(rows.select(chosen))
        try:
            problem = SumOfSquares.of(self.curve, sample, self.lower, self.upper)
            near = problem.minimum(start, maxiter)
        except ConvergenceError:
            return None
        point = self._polished(self.at(near.theta))
        return point if self._has_converged(point) and not len(point.undetermined()) else None

    def _trust_region(
        self, first: Linearisation, units: Array | str, maxiter: int
    ) -> Linearisation:
        """Return where SciPy's solver ends, with the parameters scaled by ``units``."""
        from scipy.optimize import least_squares

        known = {first.theta.tobytes(): first}

        def at(theta: Array) -> Linearisation:
            if theta.tobytes() not in known:
                known[theta.tobytes()] = self.at(theta.copy())
            return known[theta.tobytes()]

        with np.errstate(all="ignore"):
            solution = least_squares(
                lambda theta: np.where(at(theta).ssr < np.inf, at(theta).residuals, np.inf),
                first.theta,
                lambda theta: -at(theta).jacobian,
                bounds=(self.lower, self.upper),
                x_scale=units,
                # SciPy's test of the gradient depends on the units of the response.
                gtol=None,
                ftol=1e-12,
                xtol=1e-12,
                max_nfev=maxiter,
            )
        # The solver stays strictly inside the bounds, so move onto any that it nearly reached.
        end = at(solution.x)
        near = _ACCEPTABLE * np.sqrt(end.ssr / self.design.nobs) / end.lengths
        theta = np.where(end.theta - self.lower < near, self.lower, end.theta)
        on_bounds = at(np.where(self.upper - theta < near, self.upper, theta))
        return on_bounds if on_bounds.ssr < np.inf else end

    def _polished(self, point: Linearisation) -> Linearisation:
        """Take Gauss-Newton steps while they shrink. They work even where S is flat to rounding."""
        for _ in range(_MOST_FINAL_STEPS):
            if point.ssr == np.inf or (offset := self._relative_offset(point)) <= _EXACT:
                break
            step = point.step(~self.is_at_bound(point))
            theta = np.clip(point.theta + step, self.lower, self.upper)
            if offset <= _ACCEPTABLE and (np.abs(step) <= _SAME_PLANE * np.abs(theta)).all():
                return point.moved_to(theta)
            trial = self.at(theta)
            is_no_worse = np.sqrt(trial.ssr) <= np.sqrt(point.ssr) + self.rounding
            if not (is_no_worse and self._relative_offset(trial) < offset):
                break
            point = trial
        return point

    def _relative_offset(self, point: Linearisation) -> float:
        """Return the length of the Gauss-Newton step in standard errors."""
        change = float(np.linalg.norm(point.jacobian @ point.step(~self.is_at_bound(point))))
        deviation = np.sqrt(point.ssr / self.design.nobs)
        return change / deviation if change > self.rounding / 100 else 0.0

    def _has_converged(self, point: Linearisation) -> bool:
        if point.ssr == np.inf:
            return False
        offset = self._relative_offset(point)
        is_rounding = offset * np.sqrt(point.ssr / self.design.nobs) <= self.rounding
        return bool(is_rounding or offset <= _ACCEPTABLE)

    def _is_plateau(self, point: Linearisation, first: Linearisation) -> bool:
        """Return whether directions are flat only here, and not for all values of the parameters.

        A parameter may have run off, or started far off, as where exp(-rate * year) underflows.
        """
        flat = len(point.undetermined())
        if not flat:
            return False
        nudged = first.theta + 1e-3 * (1 + np.arange(len(first.theta))) / first.lengths
        elsewhere = [first.theta, nudged, *(size * nudged for size in _OTHER_SIZES)]
        planes = (self.at(np.clip(theta, self.lower, self.upper)) for theta in elsewhere)
        return any(plane.ssr < np.inf and len(plane.undetermined()) < flat for plane in planes)

    def _named(self, theta: Array) -> str:
        pairs = zip(self.curve.parameters, theta, strict=True)
        return listing([f"{name} = {value:.4g}" for name, value in pairs], 12, quote=False)
