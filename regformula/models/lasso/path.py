"""The elastic net along a falling sequence of penalties λ, on glmnet's scale.

On standardised columns, each fit minimises

    mean deviance / 2 + λ Σ f (α |b| + (1 - α) b² / 2s),

where α is the l1 ratio. The factor f is 0 for an unpenalised column, and the others share the
number of columns equally. s is the standard deviation of a Gaussian response, and otherwise 1
(Friedman, Hastie and Tibshirani 2010, "Regularization paths for generalized linear models via
coordinate descent").

The search is the proximal Newton method: it solves the elastic net of the loss's quadratic
approximation, until the optimality conditions hold in every column. With the score g, those are
g - l2 b = l1 sign b where b is not zero, and |g| ≤ l1 where it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regformula.data.values import Array, quotient
from regformula.errors import ConvergenceError
from regformula.models.lasso import quadratic
from regformula.models.lasso.losses import Loss

# The number of penalties on a path that does not end early.
LENGTH = 100
# The last penalty as a share of the first.
_LAST_SHARE = 1e-4
# The same share where there are more columns than rows.
_LAST_SHARE_IF_WIDE = 1e-2
# No penalty takes a ridge to zero, so its path starts where that of this l1 ratio would.
_LEAST_RATIO = 1e-3
# A path has at least this many penalties.
_SHORTEST = 5
# A path ends when a step explains less than this share of the deviance.
_LEAST_GAIN = 1e-5
# A path also ends once it explains this share of the deviance.
_MOST_EXPLAINED = 0.999
# How far the optimality conditions may fail, in standard deviations of the response.
_TOLERANCE = 1e-11
# The looser tolerance that applies where rounding allows no better.
_IF_STUCK = 1e-7
# Along a GLM's path each step costs a pass, so the last step starts from this looser tolerance.
_NEARLY = 5e-5
# `_NEARLY` is capped at this share of the penalty.
_SHARE_OF_PENALTY = 1e-2
# The relative rounding error of a loss.
_ROUNDING = 1e-14
# A Hessian is reused as long as each step cuts the worst violation to this share.
_FAST_ENOUGH = 0.2
# A column is a candidate for the active set if its score is within this share of its penalty.
_NEARLY_ACTIVE = 0.05
# A step takes in at most this many candidates, or a quarter as many as are active if that is more.
_MOST_CANDIDATES = 50
_MOST_STEPS = 200
_MOST_HALVINGS = 60
# An l1 penalty that no score exceeds.
_PROHIBITIVE = 1e300


class PenaltyWeights(NamedTuple):
    """The weights of |b| and of b² / 2 for each column. The latter have a line for each fit."""

    l1: Array
    l2: Array

    def of(self, coefs: Array) -> Array:
        """Return each fit's penalty."""
        return np.asarray(np.abs(coefs) @ self.l1 + np.vecdot(self.l2 * coefs, coefs) / 2)

    def violations(self, coefs: Array, scores: Array) -> Array:
        """Return by how much each optimality (KKT) condition is violated: negative if slack."""
        net = scores - self.l2 * coefs - self.l1 * np.sign(coefs)
        return np.asarray(np.abs(net) - self.l1 * (coefs == 0))


class Iterate(NamedTuple):
    """The standardised coefficients, the loss and the score of each fit."""

    coefs: Array
    losses: Array
    scores: Array


class ProximalNewton:
    """Minimises a loss under one penalty after another."""

    def __init__(self, loss: Loss, is_penalised: Array, l1_ratio: float, has_intercept: bool):
        self.loss, self.l1_ratio = loss, l1_ratio
        self.factors = is_penalised * (len(is_penalised) - has_intercept) / is_penalised.sum()
        units = loss.response_scales if loss.is_quadratic else np.ones(len(loss.response_scales))
        self._unit = PenaltyWeights(
            l1_ratio * self.factors, np.outer((1 - l1_ratio) / units, self.factors)
        )
        self._all = np.arange(len(is_penalised))
        self._hessians: dict[int, quadratic.Hessian | quadratic.WideHessian] = {}
        self.null = self._fit_without_penalty(
            self._all < has_intercept, np.zeros(self._unit.l2.shape)
        )
        self.unpenalised = self._fit_without_penalty(~is_penalised, self.null.coefs)

    def _fit_without_penalty(self, is_free: Array, start: Array) -> Iterate:
        """Return the fit in which the ``is_free`` columns have no penalty, and the others are 0."""
        penalty = PenaltyWeights(np.where(is_free, 0, _PROHIBITIVE), np.zeros(start.shape))
        return self._minimise(penalty, start, _TOLERANCE * self.loss.response_scales)

    def penalty(self, strength: float) -> PenaltyWeights:
        """Return the weights at a value of λ."""
        return PenaltyWeights(strength * self._unit.l1, strength * self._unit.l2)

    def at(self, strength: float, start: Array, is_final: bool = False) -> Iterate:
        """Return the solution at a value of λ."""
        scales = self.loss.response_scales
        nearly: Array | float = 0.0
        if not (is_final or self.loss.is_quadratic):
            nearly = np.minimum(_NEARLY * scales, _SHARE_OF_PENALTY * strength)
        return self._minimise(self.penalty(strength), start, _TOLERANCE * scales, nearly)

    def effective_df(self, strength: float, coef: Array) -> float:
        """Return the degrees of freedom of the fit to all rows: the trace of its hat matrix."""
        active = np.flatnonzero((coef != 0) | (self.factors == 0))
        l2 = self.penalty(strength).l2[0, active]
        return self.loss.hessian(0, coef, active, l2).effective_df(l2)

    def _minimise(
        self, penalty: PenaltyWeights, coefs: Array, tolerance: Array, nearly: Array | float = 0.0
    ) -> Iterate:
        """Take steps until no condition fails by more than the tolerance.

        Once they ``nearly`` hold, one more step is taken on trust, which saves a pass.
        """
        current = Iterate(coefs, *self.loss.at(coefs))
        before = np.full(len(coefs), np.inf)
        for _ in range(_MOST_STEPS):
            violations = penalty.violations(current.coefs, current.scores)
            worst = violations.max(axis=1)
            pending = (worst > tolerance).nonzero()[0].tolist()
            if not pending:
                return current
            is_slow, proposed = worst > _FAST_ENOUGH * before, current.coefs.copy()
            for fit in pending:
                coef, l1, l2 = current.coefs[fit], penalty.l1, penalty.l2[fit]
                kept, hessian = self._hessian(fit, coef, violations[fit], l1, l2, is_slow[fit])
                problem = current.scores[fit, kept], coef[kept], l1[kept], l2[kept]
                proposed[fit, kept] = quadratic.solve(hessian, *problem, tolerance[fit])
            if (worst <= nearly).all():
                fall = np.vecdot(current.scores, proposed - current.coefs)
                return Iterate(proposed, current.losses - fall, current.scores)
            trial = self._line_search(penalty, current, proposed)
            if is_slow.any():
                # If a new Hessian gains nothing, rounding keeps the conditions from holding better.
                is_stuck = is_slow & (self._gain(penalty, current, trial) <= 1)
                tolerance = np.where(is_stuck, _IF_STUCK * self.loss.response_scales, tolerance)
            current, before = trial, worst
        raise ConvergenceError(
            f"The penalised fit did not converge in {_MOST_STEPS} steps. Look for extreme values "
            "in the columns or the offset, or give a larger penalty."
        )

    def _hessian(
        self, fit: int, coef: Array, violations: Array, l1: Array, l2: Array, is_stale: bool
    ) -> tuple[Array | slice, quadratic.Hessian | quadratic.WideHessian]:
        """Return the columns that a step may move, and their Hessian, which is cached if whole."""
        if self.loss.is_screened:
            kept = _screened(coef, violations, l1)
            return kept, self.loss.hessian(fit, coef, kept, l2[kept])
        if is_stale or fit not in self._hessians:
            self._hessians[fit] = self.loss.hessian(fit, coef, self._all, l2)
        return slice(None), self._hessians[fit]

    def _line_search(self, penalty: PenaltyWeights, current: Iterate, proposed: Array) -> Iterate:
        """Return the proposed point, with each step halved until its objective does not rise."""
        for _ in range(_MOST_HALVINGS):
            trial = Iterate(proposed, *self.loss.at(proposed))
            if (
                self.loss.is_quadratic
                or (is_fine := self._gain(penalty, current, trial) >= -1).all()
            ):
                return trial
            proposed = np.where(is_fine[:, None], proposed, (current.coefs + proposed) / 2)
        return current

    def _gain(self, penalty: PenaltyWeights, current: Iterate, trial: Iterate) -> Array:
        """Return how far each objective has fallen, in units of its rounding error."""
        fall = current.losses - trial.losses + penalty.of(current.coefs) - penalty.of(trial.coefs)
        return np.asarray(fall / (_ROUNDING * self.loss.magnitude))


def _screened(coef: Array, violations: Array, l1: Array) -> Array:
    """Return the active columns, and those that are nearest to entering."""
    is_active = (coef != 0) | (l1 == 0)
    active = is_active.nonzero()[0]
    near = (~is_active & (violations > -_NEARLY_ACTIVE * l1)).nonzero()[0]
    if len(near) > (most := max(_MOST_CANDIDATES, len(active) // 4)):
        near = near[np.argpartition(-violations[near], most)[:most]]
    return np.sort(np.concatenate([active, near]))


@dataclass(frozen=True, eq=False)
class PenaltyPath:
    """The fit to all rows at each penalty, with a line for each.

    Attributes
    ----------
    coefs : ndarray
        The standardised coefficients.
    explained : ndarray
        The share of the null deviance that they explain.
    held_out : ndarray
        The mean deviance of each fold under the fit without it.
    """

    penalties: Array
    coefs: Array
    explained: Array
    held_out: Array


def follow(search: ProximalNewton, family: str, is_wide: bool) -> PenaltyPath:
    """Return the path from the least penalty that keeps every penalised coefficient at zero."""
    is_penalised = search.factors > 0
    largest = np.abs(search.unpenalised.scores[0, is_penalised]).max() / search.factors.max()
    largest = max(largest, _TOLERANCE * search.loss.response_scales[0])
    shares = np.geomspace(1, _LAST_SHARE_IF_WIDE if is_wide else _LAST_SHARE, LENGTH)
    penalties = largest / max(search.l1_ratio, _LEAST_RATIO) * shares
    coefs, explained, held_out = list[Array](), list[float](), list[Array]()
    start = last = search.unpenalised.coefs
    for penalty in penalties.tolist():
        found = search.at(penalty, start)
        coefs.append(found.coefs[0].copy())
        explained.append(1 - found.losses[0] / search.null.losses[0])
        if len(found.coefs) > 1:
            held_out.append(search.loss.held_out(found.coefs))
        if _has_levelled_off(explained, family):
            break
        # A Gaussian lasso is linear in λ until its active set changes, and the others nearly so.
        # So the next start is extrapolated, but not across 0.
        start = found.coefs + shares[1] * (found.coefs - last) * (len(coefs) > 1)
        start[start * found.coefs <= 0] = 0
        last = found.coefs
    return PenaltyPath(
        penalties[: len(coefs)], np.array(coefs), np.array(explained), np.array(held_out)
    )


def solve_at(search: ProximalNewton, path: PenaltyPath, strength: float) -> Iterate:
    """Return the solution at any penalty, to full accuracy, from the nearest on the path."""
    nearest = max(int((path.penalties >= strength).sum()) - 1, 0)
    scales = search.loss.inverse_scales
    coefs = quotient(path.coefs[nearest] * scales[0], scales, 0.0)
    # Past the end of the path, long steps would take in too many columns at once.
    for penalty in path.penalties[nearest] * 0.5 ** np.arange(1, _MOST_HALVINGS):
        if penalty <= strength or not strength:
            break
        coefs = search.at(penalty, coefs).coefs
    return search.at(strength, coefs, is_final=True)


def _has_levelled_off(explained: list[float], family: str) -> bool:
    """Return whether glmnet would end the path here. Its rule differs by family."""
    if len(explained) < _SHORTEST:
        return False
    now = explained[-1]
    if family == "poisson":
        is_flat = now - explained[-_SHORTEST] < 10 * _LEAST_GAIN * now
    else:
        is_flat = now - explained[-2] < _LEAST_GAIN * (now if family == "gaussian" else 1)
    return is_flat or now > _MOST_EXPLAINED
