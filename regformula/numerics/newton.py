"""Newton's method, with step halving and the stopping rule of every likelihood model.

The objective is a deviance: -2 times a log-likelihood, up to a constant. With the score g and the
information H, which are minus half its gradient and half its Hessian, Newton's step is H⁻¹g. A step
that does not lower the deviance is halved until it does.

The *decrement* g'H⁻¹g is the fall in deviance that the step promises (Boyd and Vandenberghe 2004,
"Convex Optimization", section 9.5). Over the dispersion, it is the step's squared length in
standard errors, so the iteration stops when it is negligible.

Near a finite optimum the decrement squares at each step. If the optimum is at infinity, as under
separation, it only falls by a constant factor. Such a step is *slow*, and a model can have the
iteration pause there, to look for infinite estimates.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from regformula.data.values import Array
from regformula.numerics.linear_algebra import inverse_root

# The decrement for each row at which the iteration stops. The coefficients take that last step too,
# and the information, which does not, keeps 9 digits.
_TOLERANCE_PER_ROW = 1e-19
# A rare level may take the whole decrement, so no more than this many rows count.
_MOST_ROWS = 10_000
# No tolerance that a user asks for goes below this.
_TIGHTEST = 1e-22
# The squared relative error that rounding leaves in each term of a linear predictor, at worst.
ROUNDING_OF_DECREMENT = 1e-27
# A step is slow if it leaves this share of the decrement. On the way to infinity it leaves 1/e.
_SLOW = 0.02
# A step that leaves this share has made no progress.
_NO_PROGRESS = 0.9
# Rounding may hide a fall in the deviance that is below this share of one row's deviance,
_HIDDEN = 1e-5
# plus this share of all rows'.
_HIDDEN_IN_ALL = 1e-11
# How often a step is halved before it is given up.
_HALVINGS = 50
# So many of the latest steps tell where the iteration is heading.
_RECENT_STEPS = 5
# An eigenvalue below this share of the largest is lost in rounding.
LOST_EIGENVALUE = 1e-14
# The most steps of `minimise`.
_MOST_STEPS = 500


class HasNewtonStep(Protocol):
    """What the iteration reads of its current point. Most models use `Point`."""

    @property
    def deviance(self) -> float:
        """The objective."""

    @property
    def step(self) -> Array:
        """Newton's step."""

    @property
    def decrement(self) -> float:
        """By how much that step should lower the deviance."""

    @property
    def rounding(self) -> float:
        """The decrement that rounding error alone may cause."""


T = TypeVar("T", bound=HasNewtonStep)
Reason = Literal["converged", "paused", "out of steps", "no better point"]


@dataclass(frozen=True, eq=False)
class Point:
    """The deviance at some coefficients, with its derivatives.

    Attributes
    ----------
    information : ndarray
        H, or a stand-in for it such as its expectation.
    root : ndarray
        The inverse root U, with U U' = H⁻¹.
    """

    coef: Array
    deviance: float
    score: Array
    information: Array
    root: Array

    @property
    def step(self) -> Array:
        """Newton's step."""
        return np.asarray(self.root @ (self.score @ self.root))

    @property
    def decrement(self) -> float:
        """By how much that step should lower the deviance."""
        whitened = self.score @ self.root
        return float(whitened @ whitened)

    @property
    def rounding(self) -> float:
        """The decrement that rounding error alone may cause."""
        return float(ROUNDING_OF_DECREMENT * (self.information.diagonal() @ self.coef**2))


# The point at some coefficients, or None where they are not valid.
Objective = Callable[[Array], Point | None]


@dataclass(frozen=True)
class StoppingRule:
    """When a decrement is negligible. It is measured against one row's share of the deviance.

    Attributes
    ----------
    tolerance : float
        The decrement at which the iteration has converged.
    stalled : float
        The decrement that will do if rounding error keeps the steps from making progress.
    unit : float
        One row's share of the deviance, such as its weight.
    rows : float
        If the dispersion is estimated, the number of rows. A row's share is then the mean
        deviance, and ``unit`` only its lower bound.
    """

    tolerance: float
    stalled: float = 1e-14
    unit: float = 1.0
    rows: float = np.inf

    def unit_at(self, point: HasNewtonStep) -> float:
        """Return one row's share of the deviance."""
        return max(self.unit, point.deviance / self.rows)

    def is_met(self, point: HasNewtonStep) -> bool:
        """Return whether the next step is negligible, or no more than rounding error."""
        return bool(point.decrement <= self.tolerance * self.unit_at(point) + point.rounding)

    def is_nearly_met(self, point: HasNewtonStep) -> bool:
        """Return whether a point will do, if it cannot be improved."""
        return bool(point.decrement < self.stalled * self.unit_at(point))


def tolerance_for(rows: int, tol: float = 1.0) -> float:
    """Return the tolerance of a fit to so many rows. The user's ``tol`` can only tighten it."""
    default = _TOLERANCE_PER_ROW * min(rows, _MOST_ROWS)
    return max(min(default, tol**2), _TIGHTEST)


class Run(NamedTuple, Generic[T]):
    """Where the iteration ended, after how many steps, and why.

    Attributes
    ----------
    has_converged : bool
        Whether the decrement is negligible.
    was_slow : bool
        Whether the last step was slow.
    recent_move : ndarray or float
        The sum of the latest few steps.
    """

    point: T
    steps: int
    reason: Reason
    has_converged: bool
    was_slow: bool
    recent_move: Array | float


def iterate(
    move: Callable[[T, Array], T | None],
    point: T,
    rule: StoppingRule,
    maxiter: int,
    pause_below: float = 0.0,
    is_settled: Callable[[T], bool] = lambda _: True,
) -> Run[T]:
    """Take Newton's steps from a point, until the rule is met or there is reason to stop.

    Parameters
    ----------
    move : callable
        Given a point and a step, the point that it leads to, or None if that is not valid.
    pause_below : float
        The iteration pauses when a slow step leaves a decrement below this.
    is_settled : callable
        A further condition for convergence.
    """
    steps, previous = 0, np.inf
    recent: deque[Array] = deque(maxlen=_RECENT_STEPS)
    reason: Reason
    while True:
        decrement = point.decrement
        was_slow = decrement > _SLOW * previous
        has_stalled = decrement > _NO_PROGRESS * previous and rule.is_nearly_met(point)
        if was_slow and decrement < pause_below and not has_stalled:
            reason = "paused"
            break
        if (has_stalled or rule.is_met(point)) and is_settled(point):
            reason = "converged"
            break
        if steps >= maxiter:
            reason = "out of steps"
            break
        found = _line_search(move, point, rule)
        if found is None:
            reason = "no better point"
            break
        point, step = found
        steps, previous = steps + 1, decrement
        recent.append(step)
    has_converged = reason == "converged" or rule.is_met(point) or rule.is_nearly_met(point)
    return Run(point, steps, reason, has_converged, was_slow, sum(recent))


def _line_search(
    move: Callable[[T, Array], T | None], point: T, rule: StoppingRule
) -> tuple[T, Array] | None:
    """Halve Newton's step until it leads to a better point, and return that point and the step."""
    decrement = point.decrement
    hidden = max(_HIDDEN, rule.stalled) * rule.unit_at(point) + _HIDDEN_IN_ALL * abs(point.deviance)
    for step in halvings(point.step):
        if (trial := move(point, step)) is not None:
            if trial.deviance < point.deviance:
                return trial, step
            # Where rounding hides the fall in the deviance, the decrement still shows progress.
            if decrement < hidden and trial.decrement < decrement:
                return trial, step
    return None


def halvings(step: Array) -> Iterator[Array]:
    """Yield a step, then half of it, and so on until it is given up."""
    for _ in range(_HALVINGS):
        yield step
        step = step / 2


def moves_on(objective: Objective) -> Callable[[Point, Array], Point | None]:
    """Return the ``move`` of `iterate` that adds a step to the coefficients."""
    return lambda point, step: objective(point.coef + step)


def minimise(objective: Objective, start: Point, unit: float) -> Point | None:
    """Return an optimum of which only the deviance must be exact, or None if none is in reach."""
    rule = StoppingRule(tolerance=1e-14, stalled=1e-10, unit=unit)
    run = iterate(moves_on(objective), start, rule, _MOST_STEPS)
    return run.point if run.has_converged else None


def safe_root(score: Array, information: Array, radius: float) -> Array:
    """Return the inverse root of the information, or of a stand-in that gives a safe step."""
    root = inverse_root(information)
    if root is not None and np.linalg.norm(root @ (score @ root)) <= radius:
        return root
    _, vectors, safe_values = safe_eigenvalues(score, information, radius)
    return np.asarray(vectors / np.sqrt(safe_values))


def safe_eigenvalues(
    score: Array, information: Array, radius: float, floor: float = 0.0
) -> tuple[Array, Array, Array]:
    """Return the information's eigenvalues, its eigenvectors, and eigenvalues for a safe step.

    Where the likelihood is not concave, Newton's step may lead the wrong way, and where it is
    nearly flat, too far. So each eigenvalue is replaced by its absolute value, and raised until the
    step along its eigenvector is within the trust ``radius`` (Nocedal and Wright 2006, "Numerical
    Optimization", section 3.4). None stays below ``floor``.
    """
    values, vectors = np.linalg.eigh(information)
    safe = np.maximum(np.abs(values), np.abs(score @ vectors) / radius)
    floor = max(floor, LOST_EIGENVALUE * safe.max()) or LOST_EIGENVALUE
    return values, vectors, np.maximum(safe, floor)
