"""Maximise a log-likelihood that need not be concave, and whose supremum may lie at infinity.

The coordinates are standardised: the start is 0, and the information there is of the order of the
identity. So nothing below depends on the units of the data.

An ordinary fit is one run of Newton's method, with safeguarded steps (see `newton`). Whenever that
ends, or pauses on a slow step, an eigenvalue of the information near or below 0 can mean:

1. A saddle point or a plateau. A long step leads to a better point, and the search goes on.
2. A supremum at infinity. The information vanishes in some *flat* directions, so we jump far along
   them. If the likelihood does not fall, and is level there, it has reached its limit. The other
   directions are then maximised with the flat ones held.
3. Information that is lost in rounding. A spline can leave a few rows, just past a knot, that a
   direction moves by a millionth of what it moves the others. Newton's method then fails. The
   score is still accurate, so BFGS, which learns the curvature from it, finishes the search. The
   direction is held as flat, but whether its maximum is infinite or only very far stays open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from regformula.data.values import Array
from regformula.errors import ConvergenceError, count
from regformula.numerics.linear_algebra import complement
from regformula.numerics.newton import (
    LOST_EIGENVALUE,
    Point,
    Run,
    StoppingRule,
    iterate,
    moves_on,
    safe_root,
    tolerance_for,
)

# Below this decrement, 1e-5 standard errors, the error of numerical derivatives may stop progress.
_STALLED = 1e-10
# A slow step is first looked into when it leaves this decrement.
_FIRST_PAUSE = 1e-7
# It is looked into again when the decrement has fallen by this factor.
_NEXT_PAUSE = 30
# A step moves the linear predictors by at most this, on average and in their natural units.
_TRUST_RADIUS = 2.0
# A step shorter than this changes nothing that matters.
_NEGLIGIBLE_STEP = 1e-3
# The share of the deviance that may be rounding error.
_ROUNDING = 1e-12

# A direction with less information than this may be flat.
_SUSPECT = 1e-5
# With less than this, it is.
_FLAT = 1e-8
# Information below this has at most three correct digits.
_UNRELIABLE = 1e-12
# A sample's maximum with less information than this may not be one of all rows.
_WELL_DETERMINED = 1e-3
# The ratio of eigenvalues that sets one group of suspect directions apart from the next.
_GAP = 30

# A jump multiplies the distance from the start by the first of these that is valid.
_JUMP_FACTORS = (4.0, 1.5, 1.2)
# The most jumps one way.
_MOST_JUMPS = 10
# A jump may raise the deviance by this much, which the other directions must then regain.
_JUMP_COST = 1e-2
# They have this many steps to do so.
_STEPS_AFTER_JUMP = 4

# BFGS has converged when a fresh start lowers the deviance by less than this.
_BFGS_TOLERANCE = 1e-4
# The most fresh starts of BFGS.
_MOST_RESTARTS = 10

# The deviance, -2ℓ, with the score and the information; None where the position is not valid.
Surface = Callable[[Array], tuple[float, Array, Array] | None]


@dataclass(frozen=True, eq=False)
class Supremum:
    """The best point so far, and the directions in which the likelihood is at its limit.

    Attributes
    ----------
    point : Point
        Its ``root`` spans the directions that are not flat.
    flat : ndarray
        Orthonormal directions, one in each column, along which the likelihood no longer changes.
        At a finite maximum there are none.
    is_limit : bool
        Whether it is known to stay level for ever along them.
    """

    point: Point
    flat: Array
    iterations: int = 0
    is_limit: bool = True


class SupremumSearch:
    """The search from one start, on a surface that sums so many ``rows`` of mean weight 1."""

    def __init__(self, surface: Surface, rows: int, maxiter: int) -> None:
        self._surface, self._rows, self._maxiter = surface, rows, maxiter
        self._rule = StoppingRule(tolerance_for(rows), _STALLED)
        self._iterations = 0
        self._latest: Point | None = None

    def run(self, position: Array) -> Supremum:
        """Return the maximum or the limit that is reached from a position."""
        start = self._point(position)
        if start is None:
            raise ConvergenceError("The log-likelihood is not finite at the starting values.")
        try:
            found = self._by_newton(Supremum(start, flat=np.zeros((len(position), 0))))
        except ConvergenceError:
            if (by_bfgs := self._by_bfgs(self._latest or start)) is None:
                raise
            found = by_bfgs
        return replace(found, iterations=self._iterations)

    def roughly(self, position: Array, decrement: float) -> Point | None:
        """Return a point near a finite maximum, or None if the search meets anything unusual."""
        start = self._point(position)
        if start is None:
            return None
        run = self._newton(start, None, StoppingRule(decrement), self._maxiter)
        least = np.linalg.eigvalsh(run.point.information)[0]
        return run.point if run.has_converged and least > _WELL_DETERMINED else None

    def _by_newton(self, best: Supremum) -> Supremum:
        """Run Newton's method, and on from any better point or limit that is found at its end."""
        pause_below = _FIRST_PAUSE
        while True:
            free, steps_left = _free_directions(best.flat), self._maxiter - self._iterations
            run = self._newton(best.point, free, self._rule, steps_left, pause_below)
            best, self._latest = replace(best, point=run.point), run.point
            self._iterations += run.steps
            if run.reason == "out of steps" or steps_left < 0:
                raise ConvergenceError(
                    f"The fit did not converge in {count(self._maxiter, 'iteration')}. "
                    "Raise maxiter, or simplify the model."
                )
            if better := self._escape_saddle(best) or self._jump_to_limit(best, run):
                best, pause_below = better, _FIRST_PAUSE
                self._iterations += 1
            elif run.reason == "paused":
                pause_below = max(run.point.decrement / _NEXT_PAUSE, self._rule.tolerance)
            else:
                _check_is_maximum(run, free)
                return best

    def _newton(
        self,
        start: Point,
        free: Array | None,
        rule: StoppingRule,
        maxiter: int,
        pause_below: float = 0.0,
    ) -> Run[Point]:
        """Run Newton's method within the ``free`` directions. None stands for all."""
        return iterate(moves_on(partial(self._point, free=free)), start, rule, maxiter, pause_below)

    def _point(self, position: Array, free: Array | None = None) -> Point | None:
        """Evaluate the surface, with a safe step within the ``free`` directions."""
        values = self._surface(position)
        if values is None:
            return None
        deviance, score, information = values
        root = self._root(position, score, information, free)
        return Point(position, deviance, score, information, root)

    def _root(self, position: Array, score: Array, information: Array, free: Array | None) -> Array:
        # The radius grows with the distance, or a far maximum would take too many steps.
        radius = max(_TRUST_RADIUS * np.sqrt(self._rows), float(np.linalg.norm(position)))
        if free is None:
            return safe_root(score, information, radius)
        return np.asarray(free @ safe_root(score @ free, free.T @ information @ free, radius))

    def _holding(self, flat: Array, point: Point) -> Supremum:
        """Return the point with a step that leaves the flat directions alone."""
        root = self._root(point.coef, point.score, point.information, _free_directions(flat))
        return Supremum(replace(point, root=root), flat)

    def _escape_saddle(self, best: Supremum) -> Supremum | None:
        """Return a clearly better point, if this one is a saddle or on a plateau."""
        point, free = best.point, _free_directions(best.flat)
        values, vectors = _spectrum(point.information, free)
        if not len(values) or values.min() > _SUSPECT:
            return None
        if values.min() < -_SUSPECT:
            # At a saddle the likelihood rises both ways along the most negative curvature.
            upward = vectors[:, values.argmin()] * np.sqrt(self._rows)
            moves = [upward * length for length in (0.3, -0.3, 0.03, -0.03)]
        else:
            moves = [point.step * length for length in (4, 8, 16, 32)]
        for move in moves:
            trial = self._point(point.coef + move, free)
            if trial is not None and _is_clearly_better(trial, point):
                return replace(best, point=trial)
        return None

    def _jump_to_limit(self, best: Supremum, run: Run[Point]) -> Supremum | None:
        """Return the limit along further flat directions, or a better point on the way to it."""
        for suspects in _suspect_directions(best.point.information, _free_directions(best.flat)):
            # As a rule the way from the start leads to infinity. If not, the latest steps may.
            for way in (best.point.coef, _latest_heading(run, suspects)):
                jumps = list(self._jumps(best, suspects, way))
                if not jumps:
                    continue
                if _is_clearly_better(jumps[-1].point, best.point):
                    return self._holding(best.flat, jumps[-1].point)
                flattest = min(jumps, key=_unevenness)
                if _unevenness(flattest) < _FLAT:
                    return self._holding(flattest.flat, flattest.point)
        return None

    def _jumps(self, best: Supremum, suspects: Array, way: Array) -> Iterator[Supremum]:
        """Go ever further one way within the suspects, for as long as the likelihood holds."""
        point, flat = best.point, np.hstack([best.flat, suspects])
        travelled = suspects @ (way @ suspects)
        for _ in range(_MOST_JUMPS):
            free = _free_directions(flat)
            positions = (point.coef + (factor - 1) * travelled for factor in _JUMP_FACTORS)
            landed = next(filter(None, (self._point(trial, free) for trial in positions)), None)
            if landed is None or landed.deviance > best.point.deviance + _JUMP_COST:
                return
            travelled = travelled + (landed.coef - point.coef)
            point = self._adjusted(landed, free)
            if point.deviance > best.point.deviance + _rounding(point):
                return
            # The flatter the directions, the more exactly the information shows them.
            _, flattest_first = _spectrum(point.information, None)
            flat = flattest_first[:, : flat.shape[1]]
            travelled = flat @ (travelled @ flat)
            jump = Supremum(point, flat)
            yield jump
            if _unevenness(jump) < LOST_EIGENVALUE:
                return

    def _adjusted(self, point: Point, free: Array | None) -> Point:
        """Let the free directions adjust to a long move along the others."""
        return self._newton(point, free, StoppingRule(_STALLED), _STEPS_AFTER_JUMP).point

    def _by_bfgs(self, point: Point) -> Supremum | None:
        """Finish the search by BFGS if rounding has hidden some information, else return None."""
        if np.abs(np.linalg.eigvalsh(point.information)).min() > _UNRELIABLE:
            return None
        for _ in range(_MOST_RESTARTS):
            before, point = point.deviance, self._bfgs(point)
            if before - point.deviance < _BFGS_TOLERANCE:
                break
        else:
            return None
        values, vectors = _spectrum(point.information, None)
        flat = vectors[:, np.abs(values) < _FLAT]
        point = self._adjusted(self._holding(flat, point).point, _free_directions(flat))
        is_maximum = point.decrement < _BFGS_TOLERANCE and values.min() > -_FLAT
        return Supremum(point, flat, is_limit=False) if is_maximum else None

    def _bfgs(self, start: Point) -> Point:
        """Run SciPy's BFGS, in coordinates that make the information at the start the identity."""
        from scipy.optimize import minimize

        root = self._root(start.coef, start.score, start.information, None)

        def loss(move: Array) -> tuple[float, Array]:
            if (values := self._surface(start.coef + root @ move)) is None:
                return np.inf, move
            deviance, score, _ = values
            return deviance / 2, -score @ root

        with np.errstate(all="ignore"):
            best = minimize(loss, np.zeros(len(root)), jac=True, tol=_STALLED, method="BFGS")
        return self._point(start.coef + root @ best.x) or start


def _check_is_maximum(run: Run[Point], free: Array | None) -> None:
    """Raise unless the steps ended at a maximum within the free directions."""
    values, _ = _spectrum(run.point.information, free)
    least = values.min(initial=np.inf)
    # Little information is no fault if the steps have shrunk too.
    is_moving = run.was_slow and np.linalg.norm(run.point.step) > _NEGLIGIBLE_STEP
    if least < -LOST_EIGENVALUE or (least < _SUSPECT and is_moving):
        raise ConvergenceError(
            "The fit found no finite optimum: some estimates keep moving towards infinity, "
            "where the likelihood cannot be computed precisely. Simplify the model."
        )
    if not run.has_converged:
        raise ConvergenceError(
            "The fit did not converge: no step improves the likelihood. Look for extreme "
            "rows or for a parameter at the edge of its range, or simplify the model."
        )


def _free_directions(flat: Array) -> Array | None:
    """Return orthonormal directions at right angles to the flat ones, or None for all."""
    return complement(flat) if flat.shape[1] else None


def _spectrum(information: Array, free: Array | None) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors within the free directions, the flattest first."""
    values, vectors = np.linalg.eigh(information if free is None else free.T @ information @ free)
    order = np.argsort(np.abs(values))
    return values[order], (vectors if free is None else free @ vectors)[:, order]


def _suspect_directions(information: Array, free: Array | None) -> Iterator[Array]:
    """Yield all directions that may be flat, then ever fewer, cut at gaps in the eigenvalues."""
    values, vectors = _spectrum(information, free)
    sizes = np.maximum(np.abs(values), LOST_EIGENVALUE)
    most = int((sizes < _SUSPECT).sum())
    for width in range(most, 0, -1):
        if width == most or sizes[width] > _GAP * sizes[width - 1]:
            yield vectors[:, :width]


def _latest_heading(run: Run[Point], directions: Array) -> Array:
    """Return the latest steps, as long within some directions as the whole way from the start."""
    heading = run.recent_move + run.point.step
    length = np.linalg.norm(heading @ directions)
    return np.asarray(heading * np.linalg.norm(run.point.coef @ directions) / (length or 1))


def _unevenness(candidate: Supremum) -> float:
    """Return the largest slope or curvature of the likelihood in the flat directions."""
    flat, point = candidate.flat, candidate.point
    slopes, curvatures = point.score @ flat, flat.T @ point.information @ flat
    return float(max(np.abs(slopes).max(), np.abs(curvatures).max()))


def _is_clearly_better(trial: Point, point: Point) -> bool:
    """Return whether a trial gains more than the few decrements that remain before a limit."""
    return trial.deviance < point.deviance - 10 * point.decrement - _rounding(point)


def _rounding(point: Point) -> float:
    """Return how far rounding error may move the deviance, which sums terms that cancel."""
    return _ROUNDING * abs(point.deviance) + _STALLED
