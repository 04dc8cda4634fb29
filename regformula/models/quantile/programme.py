"""The exact minimum of the check loss Σ ρ(y − x·b), where ρ(r) = r (q − [r < 0]).

It is a linear programme, whose dual has one variable for each row, its rank score a:

    maximise y·a  subject to  X'a = (1 − q) X'1  and  0 ≤ a ≤ 1.

At the optimum a = 1 where the residual is positive and 0 where it is negative, and some optimum is
a vertex: a fit through as many rows as there are columns. Three steps find one.

1. With many rows, a fit to a sample shows which are surely above or below the optimum, and each
   of those two sets is replaced by its sum.
2. A primal-dual interior-point method, with Mehrotra's predictor and corrector, nears the optimum.
3. The nearest vertex is taken. Its rank scores prove it optimal, and tell if it is the only one.

Steps 1 and 2 are from Portnoy and Koenker (1997), "The Gaussian hare and the Laplacian tortoise",
Statistical Science 12. Throughout, ``x`` has a line for each column of the design.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from regformula.data.values import Array
from regformula.errors import ConvergenceError

# The interior-point method stops at this duality gap for each row, in typical residuals. It goes on
# to the next gap if the nearest vertex is not yet optimal.
_GAPS = (1e-7, 1e-10, 1e-13)
# The gap that is enough for the fit to a sample.
_ROUGH_GAP = 1e-3
# How far towards the boundary a step may go, as in the paper.
_STEP_SHARE = 0.99995
# The most steps of the interior-point method.
_MOST_STEPS = 300
# Up to this many rows, a fit to a sample saves no time.
_FEW_ROWS = 2000
# A residual is zero if it is below this share of the terms that it is the difference of.
_ROUNDING = 2.0**-44
# A rank score this close to 0 or 1 is on that bound.
_SCORE_ROUNDING = 1e-8
# A row lies in the span of others if less than this share of its squared length is left.
_DEPENDENT = 1e-12
# The total change of rank scores that breaks a tie between optima. It is far above their
# rounding, and far below the changes that move an optimum.
_TILT = 1e-3
# The signs with which a change of a moves a and 1 − a.
_OPPOSITE = np.array([[1.0], [-1.0]])


@dataclass(frozen=True, eq=False)
class Vertex:
    """An optimum, and the steps that it took. Residuals within rounding of zero are zero."""

    coef: Array
    resid: Array
    is_unique: bool
    iterations: int


def minimise_check_loss(x: Array, y: Array, q: float, root: Array) -> Vertex:
    """Return the regression quantile. ``root`` is a U with U U' = (X'X)⁻¹."""
    columns, rows = x.shape
    sample = int((columns * rows) ** (2 / 3))
    while 3 * sample < rows and rows > _FEW_ROWS:
        if vertex := _from_sample(x, y, q, root, sample):
            return vertex
        sample *= 2
    vertex = _solve(x, y, q, root)
    if vertex is None:
        raise ConvergenceError(
            f"The fit of quantile {q:g} did not reach an optimum. Check the data for extreme "
            "values or weights."
        )
    return vertex


def _from_sample(x: Array, y: Array, q: float, root: Array, size: int) -> Vertex | None:
    """Solve with only about ``size`` rows in doubt, or return None if that is too few."""
    rows = len(y)
    whitened = np.dot(root.T, x)
    leverage = np.einsum("ij,ij->j", whitened, whitened)
    # A level with few rows gives them high leverage. They are all drawn, lest it be missed.
    is_rare = leverage > size / rows / 20
    drawn = np.flatnonzero(is_rare | (np.random.default_rng(0).random(rows) < size / rows))
    path = _CentralPath(whitened.take(drawn, axis=1), y[drawn], q)
    path.follow(_ROUGH_GAP)
    # The standard error of a fitted value is proportional to the root of its leverage.
    distance = (y - np.dot(path.coef, whitened)) / np.sqrt(leverage + np.finfo(float).tiny)
    reach = np.partition(np.abs(distance), size)[size]
    is_above, is_below = (distance > reach) & ~is_rare, (distance < -reach) & ~is_rare
    # The sums stand for their rows only if all of those do end up on their side. Any that do not
    # are put back, a few times at most.
    for _ in range(4):
        kept = np.flatnonzero(~(is_above | is_below))
        sets = np.array([side for side in (is_above, is_below) if side.any()], dtype=float)
        sets = sets.reshape(-1, rows)
        smaller = np.hstack([x.take(kept, axis=1), np.dot(x, sets.T)])
        vertex = _solve(smaller, np.append(y[kept], sets @ y), q, root)
        if vertex is None:
            return None
        resid = y - np.dot(vertex.coef, x)
        resid[kept] = vertex.resid[: len(kept)]
        rounding = _ROUNDING * np.abs(y)
        is_misplaced = (is_above & (resid <= rounding)) | (is_below & (resid >= -rounding))
        if not is_misplaced.any():
            return replace(vertex, resid=resid)
        if is_misplaced.sum() > size:
            return None
        is_above, is_below = is_above & ~is_misplaced, is_below & ~is_misplaced
    return None


def _solve(x: Array, y: Array, q: float, root: Array) -> Vertex | None:
    """Return an optimal vertex: of several, the one with the lowest fitted values on average.

    That is how the quantile of a sample is defined, and it makes the choice independent of the
    order of the rows.
    """
    whitened = np.dot(root.T, x)
    path = _CentralPath(whitened, y, q)
    vertex = _first_optimum(path, x)
    if vertex is None or vertex.is_unique:
        return vertex
    # Lowering q a little favours the lowest fit. The second term settles any tie that is left.
    total, uneven = whitened.sum(axis=1), np.sqrt(np.arange(2, len(x) + 2))
    tilt = total / (np.linalg.norm(total) or 1) + 0.1 * uneven / np.linalg.norm(uneven)
    tilt *= _TILT * np.median(np.linalg.norm(whitened, axis=0))
    lowest = _first_optimum(_CentralPath(whitened, y, q, tilt), x, _GAPS[1:])
    return replace(lowest or vertex, is_unique=False)


def _first_optimum(path: _CentralPath, x: Array, gaps: tuple[float, ...] = _GAPS) -> Vertex | None:
    """Follow the path until the vertex nearest to it is optimal."""
    y = path.y
    for gap in gaps:
        path.follow(gap)
        basis = _nearest_vertex(path.x, y - np.dot(path.coef, path.x))
        if basis is None:
            return None
        inverse = np.linalg.inv(x[:, basis])
        coef = y[basis] @ inverse
        # One step of iterative refinement.
        coef += (y[basis] - coef @ x[:, basis]) @ inverse
        resid = y - np.dot(coef, x)
        terms = np.abs(y) + np.dot(np.abs(y[basis]) @ np.abs(inverse), np.abs(x))
        # Where the exact terms are all 0, as with tied responses, the others' rounding is left.
        resid[np.abs(resid) <= _ROUNDING * (terms + path.typical_response)] = 0
        resid[basis] = 0
        margin = _margin(path, resid)
        if margin > -_SCORE_ROUNDING:
            return Vertex(coef, resid, margin > _SCORE_ROUNDING, path.steps)
    return None


def _nearest_vertex(x: Array, resid: Array) -> list[int] | None:
    """Return the rows of a vertex, reached by making the nearest residual zero, one at a time.

    No residual changes sign on the way, so a fit that starts among the optima stays among them.
    """
    free = np.eye(len(x))  # Projects on the moves that keep the chosen residuals at zero.
    lengths = np.einsum("ij,ij->j", x, x)
    least, resid, basis = _DEPENDENT * lengths, resid.copy(), []
    for _ in range(len(x)):
        distance = np.full(len(resid), np.inf)
        np.divide(resid**2, lengths, out=distance, where=lengths > least)
        row = int(distance.argmin())
        if distance[row] == np.inf:
            return None
        # Projecting twice keeps the moves orthogonal, also after a row that was nearly dependent.
        move = free @ (free @ x[:, row])
        move /= np.sqrt(move @ move)
        change = np.dot(move, x)
        resid -= resid[row] / change[row] * change
        lengths -= change**2
        free -= move[:, None] * move
        basis.append(row)
    return basis


def _margin(path: _CentralPath, resid: Array) -> float:
    """Return how far inside [0, 1] the rank scores of the rows with no residual are.

    The other scores are 0 or 1, and the constraints must hold. The fit is optimal if the margin is
    not negative, and the only optimum if it is positive.
    """
    on_fit = np.flatnonzero(resid == 0)
    scores = np.where(resid > 0, 1.0, 0.0)
    scores[on_fit] = path.scores[0, on_fit]
    excess = np.dot(path.x, scores - (1 - path.q))
    # Where more rows than needed are on the fit, those with the most room take up the excess.
    room = path.scores[:, on_fit].min(axis=0) if len(on_fit) > len(excess) else 1.0
    room = np.maximum(room, _SCORE_ROUNDING)
    change = room * np.linalg.lstsq(path.x[:, on_fit] * room, excess, rcond=None)[0]
    scores = scores[on_fit] - change
    return float(min(scores.min(), 1 - scores.max()))


class _CentralPath:
    """The interior-point iteration.

    Attributes
    ----------
    scores : ndarray
        Two lines: a, and 1 − a.
    parts : ndarray
        Two lines: the negative part of each residual, and the positive. The duality gap is the sum
        of ``scores * parts``, and each step aims to make all of those products equally small.
    """

    def __init__(self, x: Array, y: Array, q: float, tilt: Array | float = 0.0) -> None:
        self.x, self.y, self.q, self.steps = x, y, q, 0
        self._totals = (1 - q) * x.sum(axis=1) + tilt
        sizes = np.abs(y[y != 0])
        self.typical_response = float(np.median(sizes)) if len(sizes) else 1.0
        self.scores = np.repeat([[1 - q], [q]], len(y), axis=1)
        self.coef = _solver(np.dot(x, x.T))(np.dot(x, y))
        resid = y - np.dot(self.coef, x)
        self.parts = np.maximum([-resid, resid], 0) + 0.25 * (np.abs(resid).mean() or 1.0)

    def follow(self, tolerance: float) -> None:
        """Step until the gap for each row is below a share of the typical residual."""
        rows = len(self.y)
        rounding = np.finfo(float).eps * self.typical_response
        typical = np.inf
        while self.steps < _MOST_STEPS:
            gap = float(np.vdot(self.scores, self.parts))
            if gap / rows <= tolerance * typical + rounding:
                # A median, since one wild response would make any gap look small beside a mean.
                typical = np.partition(self.parts.sum(axis=0), rows // 2)[rows // 2]
                if gap / rows <= tolerance * typical + rounding:
                    return
            self._step(gap)
            self.steps += 1

    def _step(self, gap: float) -> None:
        x, scores, parts = self.x, self.scores, self.parts
        ratios = parts / scores
        weights = 1 / (ratios[0] + ratios[1])
        scaled = x * np.sqrt(weights)
        solve = _solver(np.dot(scaled, scaled.T))
        resid = self.y - np.dot(self.coef, x)

        def newton(aim: Array) -> tuple[Array, Array, Array]:
            """Return the changes that would bring ``parts`` to ``aim`` at the present scores."""
            right_side = resid + aim[0] - aim[1]
            d_coef = solve(np.dot(x, weights * right_side + scores[0]) - self._totals)
            d_scores = _OPPOSITE * (weights * (right_side - np.dot(d_coef, x)))
            return d_coef, d_scores, aim - parts - ratios * d_scores

        # The predictor aims at no gap. How far it gets sets the corrector's aim.
        _, d_scores, d_parts = newton(np.zeros((2, 1)))
        primal, dual = _step_length(scores, d_scores), _step_length(parts, d_parts)
        reached = np.vdot(scores + primal * d_scores, parts + dual * d_parts)
        product = (reached / gap) ** 3 * gap / scores.size
        d_coef, d_scores, d_parts = newton((product - d_scores * d_parts) / scores)
        primal, dual = _step_length(scores, d_scores), _step_length(parts, d_parts)
        scores += primal * d_scores
        parts += dual * d_parts
        self.coef = self.coef + dual * d_coef


def _step_length(values: Array, changes: Array) -> float:
    """Return the share of a step, at most all of it, that keeps the values positive."""
    return _STEP_SHARE / max(-float((changes / values).min()), _STEP_SHARE)


def _solver(gram: Array) -> Callable[[Array], Array]:
    """Return the function that solves with a matrix, even one that rounding has made singular."""
    factor, failed = lapack.dpotrf(gram)
    if failed:
        inverse = np.linalg.pinv(gram, hermitian=True)
        return lambda vector: inverse @ vector
    return lambda vector: lapack.dpotrs(factor, vector)[0]
