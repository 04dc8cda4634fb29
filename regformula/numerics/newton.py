"""Newton's method on a deviance, with step halving.

With the score g and the information H, which are minus half the deviance's first derivative and
half its second, the step is H⁻¹g. The *decrement* g'H⁻¹g is the fall in deviance that it promises
(Boyd and Vandenberghe 2004, "Convex Optimization", section 9.5).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.errors import ConvergenceError, count
from regformula.numerics.factorization import inverse_root
from regformula.numerics.linear_algebra import complement

_HALVINGS = 50
# Each term of a linear predictor is rounded, by the square root of this share at worst.
ROUNDING_OF_DECREMENT = 1e-27
# Below these shares of one row's deviance and of the whole, rounding may hide a fall in it.
_CLOSE, _CLOSE_IN_ALL = 1e-5, 1e-11
# For `minimise`: its steps, and the decrements at which it stops or, failing that, is content.
_MOST_STEPS, _EXACT, _CONTENT = 500, 1e-14, 1e-10


@dataclass(frozen=True, eq=False)
class Point:
    """The objective at some coefficients.

    Attributes
    ----------
    information : ndarray
        Half the deviance's second derivative, or a stand-in for it; ``root`` is its inverse root.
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
        effects = self.score @ self.root
        return float(effects @ effects)

    @property
    def rounding(self) -> float:
        """The decrement that rounding error alone may cause."""
        return float(ROUNDING_OF_DECREMENT * (self.information.diagonal() @ self.coef**2))


Objective = Callable[[Array], Point | None]


def descend(objective: Objective, point: Point, unit: Callable[[Point], float]) -> Iterator[Point]:
    """Yield ever better points. ``unit`` gives the size of one row's share of the deviance."""
    while True:
        yield point
        step = point.step
        is_close = point.decrement < _CLOSE * unit(point) + _CLOSE_IN_ALL * abs(point.deviance)
        for _ in range(_HALVINGS):
            trial = objective(point.coef + step)
            if trial is not None and (
                trial.deviance < point.deviance or (is_close and trial.decrement < point.decrement)
            ):
                break
            step = step / 2
        else:
            return
        point = trial


def has_converged(point: Point, unit: float, tolerance: float) -> bool:
    """Return whether the next step is negligible, or no more than rounding error."""
    return bool(point.decrement <= tolerance * unit + point.rounding)


def minimise(objective: Objective, point: Point, unit: float) -> Point | None:
    """Return an optimum whose deviance is exact to rounding, or None if there is none in reach."""
    for _, last in zip(range(_MOST_STEPS), descend(objective, point, lambda _: unit), strict=False):
        if has_converged(last, unit, _EXACT):
            return last
    return last if last.decrement < _CONTENT * unit else None


# Climb a log-likelihood that need not be concave, and whose supremum may lie at infinity.
#
# The coordinates u are standardised: the start is u = 0, and the information I there is of the
# order of the identity. So nothing below depends on the units of the data.
#
# Newton's step is I⁻¹g, for the score g. Where I is not positive definite, or the step is too long
# to trust, each eigenvalue is replaced by its size and raised until the step along its eigenvector
# is short enough (Nocedal and Wright 2006, "Numerical Optimization", section 3.4).
#
# Near a finite peak the decrement g'I⁻¹g squares at each step. On the way to infinity it only falls
# by a constant factor, while I vanishes in some directions. We then jump far along those *flat*
# directions. If the likelihood does not fall, and is level there, it has reached its limit, and the
# other directions are maximised with the flat ones held.
#
# A spline can leave a few rows, just past a knot, that a direction moves by a millionth of what it
# moves the others. Its information is then lost in rounding, and Newton's steps creep. The score is
# still accurate, so BFGS, which learns the curvature from it, finishes the climb. The direction is
# held as flat, but whether its peak is infinite or only very far stays open.

# The deviance, -2ℓ, with the score and the information; None where the position is not valid.
Surface = Callable[[Array], tuple[float, Array, Array] | None]

# Per row, this decrement leaves the linear predictors 1e-9 from the peak, where the errors are
# taken. The coefficients take the last step too.
_CONVERGED = 1e-18
# Below this decrement, 1e-5 standard errors, rounding error may be what stops the progress.
_STALLED = 1e-10
# A decrement that falls to more than this share of the last is not converging quadratically.
_SLOW = 0.02
# The decrement from which slow progress is looked into.
_CREEPING = 1e-7
# Information below these is a suspect, is flat, and is lost in the rounding of the eigenvalues.
_SUSPECT, _FLAT, _LOST = 1e-5, 1e-8, 1e-14
# Information below this has at most three correct digits.
_UNRELIABLE = 1e-12
# BFGS has arrived when a fresh start lowers the deviance by less than this.
_ARRIVED = 1e-4
# The most fresh starts of BFGS.
_MOST_RESTARTS = 10
# A step shorter than this changes nothing that matters.
_STILL = 1e-3
# A sample's peak with less information than this may not be one of all rows.
_CURVED = 1e-3
# The ratio of eigenvalues that sets one group of suspects apart from the next.
_GAP = 30
# A step moves the linear predictors by at most this, on average and in their natural units.
_REACH = 2.0
# A jump multiplies the distance from the start by the first of these that is valid.
_JUMPS, _MOST_JUMPS = (4.0, 1.5, 1.2), 10
# A jump may raise the deviance by this much, which the other directions must then regain.
_JUMP_COST = 1e-2
# The share of the deviance that may be rounding error.
_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Peak:
    """The end of a climb.

    Attributes
    ----------
    point : Point
        Its ``root`` spans the directions that are not flat.
    flat : ndarray
        Orthonormal directions, one in each column, along which the likelihood no longer changes.
    is_limit : bool
        Whether it is known to stay level for ever along them.
    """

    point: Point
    flat: Array
    iterations: int = 0
    is_limit: bool = True


class Ascent:
    """One climb of a surface that sums so many ``rows``, each of weight 1 on average."""

    def __init__(self, surface: Surface, rows: int, maxiter: int) -> None:
        self._surface, self._rows, self._maxiter = surface, rows, maxiter
        self._tolerance = _CONVERGED * min(rows, 10_000)
        self._iterations = 0
        self._latest: Point | None = None

    def run(self, position: Array) -> Peak:
        """Climb from a position to the peak or the limit above it."""
        point, flat = self._point(position, None), np.zeros((len(position), 0))
        if point is None:
            raise ConvergenceError("The log-likelihood is not finite at the starting values.")
        try:
            return self._newton(Peak(point, flat))
        except ConvergenceError:
            if (peak := self._past_rounding(self._latest or point)) is None:
                raise
        return replace(peak, iterations=self._iterations, is_limit=False)

    def _newton(self, peak: Peak) -> Peak:
        watch = _CREEPING
        while True:
            path, is_done = self._climb(peak, watch)
            peak = replace(peak, point=path[-1])
            if onward := self._escape(peak) or self._limit(peak, path):
                peak, watch = onward, _CREEPING
                self._count_iteration()
            elif not is_done:
                watch = peak.point.decrement / _GAP
            else:
                self._check(peak, path)
                return replace(peak, iterations=self._iterations)

    def _past_rounding(self, point: Point) -> Peak | None:
        """Finish a climb by BFGS if rounding has hidden some information, or else return None."""
        if np.abs(np.linalg.eigvalsh(point.information)).min() > _UNRELIABLE:
            return None
        for _ in range(_MOST_RESTARTS):
            before, point = point.deviance, self._bfgs(point)
            if before - point.deviance < _ARRIVED:
                values, vectors = _spectrum(point.information, None)
                peak = self._holding(vectors[:, np.abs(values) < _FLAT], point)
                point = self._settle(peak.point, _free_directions(peak.flat))
                is_peak = point.decrement < _ARRIVED and values.min() > -_FLAT
                return replace(peak, point=point) if is_peak else None
        return None

    def _bfgs(self, start: Point) -> Point:
        from scipy.optimize import minimize

        root = self._root(start.coef, start.score, start.information, None)

        def loss(move: Array) -> tuple[float, Array]:
            values = self._surface(start.coef + root @ move)
            return (np.inf, move) if values is None else (values[0] / 2, -values[1] @ root)

        with np.errstate(all="ignore"):
            best = minimize(loss, np.zeros(len(root)), jac=True, tol=_STALLED, method="BFGS")
        return self._point(start.coef + root @ best.x, None) or start

    def approach(self, position: Array, decrement: float) -> Point | None:
        """Return a point near a finite peak, or None if the climb meets anything unusual."""
        point = self._point(position, None)
        if point is None:
            return None
        steps = descend(lambda trial: self._point(trial, None), point, lambda _: 1.0)
        for _, point in zip(range(self._maxiter), steps, strict=False):
            if point.decrement < decrement:
                is_curved = np.linalg.eigvalsh(point.information)[0] > _CURVED
                return point if is_curved else None
        return None

    def _point(self, position: Array, free: Array | None) -> Point | None:
        """Evaluate the surface, for a step within the ``free`` directions; None is all."""
        values = self._surface(position)
        if values is None:
            return None
        deviance, score, information = values
        root = self._root(position, score, information, free)
        return Point(position, deviance, score, information, root)

    def _root(self, position: Array, score: Array, information: Array, free: Array | None) -> Array:
        # The reach grows with the distance, or a far peak would take too many steps.
        reach = max(_REACH * np.sqrt(self._rows), float(np.linalg.norm(position)))
        if free is None:
            return safe_root(score, information, reach)
        return np.asarray(free @ safe_root(score @ free, free.T @ information @ free, reach))

    def _climb(self, peak: Peak, watch: float) -> tuple[list[Point], bool]:
        """Take steps until they end, or creep below ``watch``.

        Return the last few points, and whether the steps ended.
        """
        free, path = _free_directions(peak.flat), list[Point]()
        for point in descend(lambda trial: self._point(trial, free), peak.point, lambda _: 1.0):
            previous = path[-1].decrement if path else np.inf
            path, self._latest = [*path[-5:], point], point
            is_fast = point.decrement <= _SLOW * previous
            has_stalled = 0.9 * previous < point.decrement < _STALLED
            if has_stalled or (is_fast and point.decrement < self._tolerance):
                break
            if not is_fast and point.decrement < watch:
                return path, False
            self._count_iteration()
        return path, True

    def _count_iteration(self) -> None:
        self._iterations += 1
        if self._iterations > self._maxiter:
            raise ConvergenceError(
                f"The fit did not converge in {count(self._maxiter, 'iteration')}. "
                "Raise maxiter, or simplify the model."
            )

    def _escape(self, peak: Peak) -> Peak | None:
        """Return a clearly better point, if this one is a saddle or on a plateau."""
        point, free = peak.point, _free_directions(peak.flat)
        values, vectors = _spectrum(point.information, free)
        if not len(values) or values.min() > _SUSPECT:
            return None
        if values.min() < -_SUSPECT:
            upward = vectors[:, values.argmin()] * np.sqrt(self._rows)
            moves = [upward * length for length in (0.3, -0.3, 0.03, -0.03)]
        else:
            moves = [point.step * length for length in (4, 8, 16, 32)]
        for move in moves:
            trial = self._point(point.coef + move, free)
            if trial is not None and _is_clearly_better(trial, point):
                return replace(peak, point=trial)
        return None

    def _limit(self, peak: Peak, path: list[Point]) -> Peak | None:
        """Return the limit along further flat directions, if there are any."""
        for suspects in _suspects(peak.point.information, _free_directions(peak.flat)):
            # The way from the start leads to infinity as a rule, and else the latest steps do.
            for way in (peak.point.coef, _stretched(path, suspects)):
                jumps = list(self._jumps(peak, suspects, way))
                if jumps and _is_clearly_better(jumps[-1].point, peak.point):
                    return self._holding(peak.flat, jumps[-1].point)
                far = min(jumps, key=_unevenness, default=None)
                if far is not None and _unevenness(far) < _FLAT:
                    return self._holding(far.flat, far.point)
        return None

    def _holding(self, flat: Array, point: Point) -> Peak:
        """Return the point with a step that leaves the flat directions alone."""
        root = self._root(point.coef, point.score, point.information, _free_directions(flat))
        return Peak(replace(point, root=root), flat)

    def _jumps(self, peak: Peak, suspects: Array, way: Array) -> Iterator[Peak]:
        """Go ever further one way within the suspects, for as long as the likelihood holds."""
        far = Peak(peak.point, np.hstack([peak.flat, suspects]))
        move, width = suspects @ (way @ suspects), far.flat.shape[1]
        for _ in range(_MOST_JUMPS):
            free = _free_directions(far.flat)
            trials = (self._point(far.point.coef + (factor - 1) * move, free) for factor in _JUMPS)
            trial = next(filter(None, trials), None)
            if trial is None or trial.deviance > peak.point.deviance + _JUMP_COST:
                return
            move = move + (trial.coef - far.point.coef)
            trial = self._settle(trial, free)
            if trial.deviance > peak.point.deviance + _rounding(trial):
                return
            # The flatter the directions, the more exactly the information shows them.
            far = Peak(trial, _spectrum(trial.information, None)[1][:, :width])
            move = far.flat @ (move @ far.flat)
            yield far
            if _unevenness(far) < _LOST:
                return

    def _settle(self, start: Point, free: Array | None) -> Point:
        """Let the free directions adjust to a jump, which takes few steps."""
        steps = descend(lambda trial: self._point(trial, free), start, lambda _: 1.0)
        point = start
        for _, point in zip(range(5), steps, strict=False):
            if point.decrement < _STALLED:
                break
        return point

    def _check(self, peak: Peak, path: list[Point]) -> None:
        """Raise unless the steps ended at a peak."""
        point = peak.point
        least = _spectrum(point.information, _free_directions(peak.flat))[0].min(initial=np.inf)
        # Little information is no fault if the steps have shrunk too.
        is_slow = len(path) > 1 and point.decrement > _SLOW * path[-2].decrement
        is_moving = is_slow and np.linalg.norm(point.step) > _STILL
        if least < -_LOST or (least < _SUSPECT and is_moving):
            raise ConvergenceError(
                "The fit found no finite optimum: some estimates keep moving towards infinity, "
                "where the likelihood cannot be computed precisely. Simplify the model."
            )
        if point.decrement > _STALLED:
            raise ConvergenceError(
                "The fit did not converge: no step improves the likelihood. Look for extreme "
                "rows or for a parameter at the edge of its range, or simplify the model."
            )


def safe_root(score: Array, information: Array, reach: float) -> Array:
    """Return the inverse root of the information, or of a stand-in that gives a safe step."""
    root = inverse_root(information)
    if root is not None and np.linalg.norm(root @ (score @ root)) <= reach:
        return root
    values, vectors = np.linalg.eigh(information)
    sizes = np.maximum(np.abs(values), np.abs(score @ vectors) / reach)
    return np.asarray(vectors / np.sqrt(np.maximum(sizes, _LOST * sizes.max() or _LOST)))


def _free_directions(flat: Array) -> Array | None:
    """Return orthonormal directions at right angles to the flat ones, or None for all."""
    if not flat.shape[1]:
        return None
    return complement(flat)


def _spectrum(information: Array, free: Array | None) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors within the free directions, the flattest first."""
    values, vectors = np.linalg.eigh(information if free is None else free.T @ information @ free)
    order = np.argsort(np.abs(values))
    return values[order], (vectors if free is None else free @ vectors)[:, order]


def _suspects(information: Array, free: Array | None) -> Iterator[Array]:
    """Yield ever smaller sets of directions that may be flat."""
    values, vectors = _spectrum(information, free)
    sizes = np.append(np.maximum(np.abs(values), _LOST), np.inf)
    most = int((sizes < _SUSPECT).sum())
    for width in range(most, 0, -1):
        if width == most or sizes[width] > _GAP * sizes[width - 1]:
            yield vectors[:, :width]


def _stretched(path: list[Point], directions: Array) -> Array:
    """Return the latest steps, as long within some directions as the whole way from the start."""
    latest = path[-1].coef + path[-1].step - path[0].coef
    length = np.linalg.norm(latest @ directions)
    return np.asarray(latest * np.linalg.norm(path[-1].coef @ directions) / (length or 1))


def _unevenness(peak: Peak) -> float:
    """Return the largest slope or curvature of the likelihood in the flat directions."""
    curvature = peak.flat.T @ peak.point.information @ peak.flat
    return float(max(np.abs(curvature).max(), np.abs(peak.point.score @ peak.flat).max()))


def _is_clearly_better(trial: Point, point: Point) -> bool:
    """Return whether a trial gains more than the few decrements that remain before a limit."""
    return trial.deviance < point.deviance - 10 * point.decrement - _rounding(point)


def _rounding(point: Point) -> float:
    """Return how far rounding error may move the deviance, which sums terms that cancel."""
    return _ROUNDING * abs(point.deviance) + _STALLED
