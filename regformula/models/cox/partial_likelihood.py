"""Cox's partial likelihood, with its derivatives and residuals.

Row i has covariates x, a weight w and the relative risk r = exp(x·b + offset). At an event time,

    S0 = Σ w r  and  S1 = Σ w r x  over the rows at risk,
    D0 = Σ w r  and  D1 = Σ w r x  over the d rows that have their event then.

Efron lets tied events happen in turn. At turn l = 0, ..., d − 1, the share f = l / d of each has
left the risk set, whose total is s = S0 − f D0 and whose mean is m = (S1 − f D1) / s. Each turn has
the mean weight w̄ of the tied rows. Breslow takes one turn, with f = 0 and their whole weight.

    log L       = Σ_events w log r − Σ_turns w̄ log s
    score       = Σ_rows w x (event − expected)
    information = Σ_rows w expected x x' − Σ_turns w̄ m m'

A row's expected number of events is r times the sum of the hazards w̄ / s of the turns at which it
is at risk, each times 1 − f if it is one of the tied. See Therneau and Grambsch (2000), "Modeling
Survival Data", chapters 3, 4 and 7.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import times
from regformula.errors import DataError
from regformula.models.cox.risk_sets import RiskSets, sums_by
from regformula.numerics.dense import gram
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.newton import Point

# Efron's method has a term for each event, however few rows their frequencies are written in.
_MOST_TURNS = 20_000_000
# Linear predictors within this of 0 have risks whose squares are still numbers.
_SAFE_ETA = 300.0
# Beside a risk e^100 times as high, a row is lost in rounding, whatever the number of such rows.
_WIDE_GAP = 100.0
# The information is a difference of squares, and beyond this size keeps fewer than five digits.
_LARGEST_ETA = 1e6


@dataclass(frozen=True, eq=False)
class Turns:
    """The turns of the events, apart from the first at each time, where f = 0.

    Attributes
    ----------
    weight, total_weight : ndarray
        For each event time, w̄ and the weight of all its events.
    tied : ndarray
        The event times that have further turns.
    rows, row_places : ndarray
        The rows whose events are at those times, and where in ``tied`` the time of each is.
    time_places, fractions : ndarray
        For each further turn, where in ``tied`` its time is, and f.
    starts : ndarray
        Where each tied time's further turns begin.
    """

    weight: Array
    total_weight: Array
    tied: Array
    rows: Array
    row_places: Array
    time_places: Array
    fractions: Array
    starts: Array

    @classmethod
    def plan(cls, sets: RiskSets, weights: Array, frequencies: Array | None, ties: str) -> Turns:
        """Return the turns that a method for ties takes."""
        events, when = sets.events, sets.event_times
        counts = np.ones(sets.size, dtype=np.intp)
        if ties == "efron":
            repeats = None if frequencies is None else frequencies[events]
            counts = _whole(np.bincount(when, repeats))
        total_weight = np.bincount(when, weights[events])
        weight = total_weight / counts

        is_tied = counts > 1
        tied, tied_events = np.flatnonzero(is_tied), np.flatnonzero(is_tied[when])
        rows, row_places = events[tied_events], (np.cumsum(is_tied) - 1)[when[tied_events]]

        # A time with d events has the further turns l = 1, ..., d − 1, at which f = l / d.
        further = counts[tied] - 1
        time_places = np.repeat(np.arange(len(tied)), further)
        starts = np.cumsum(further) - further
        turn_numbers = np.arange(1, len(time_places) + 1) - starts[time_places]
        fractions = turn_numbers / counts[tied][time_places]
        return cls(weight, total_weight, tied, rows, row_places, time_places, fractions, starts)

    def total(self, values: Array) -> Array:
        """Return, for each tied time, the sum of a value over its further turns."""
        return np.add.reduceat(values, self.starts) if len(values) else values


def _whole(counts: Array) -> Array:
    if counts.sum() - len(counts) > _MOST_TURNS or (counts != np.round(counts)).any():
        raise DataError(
            f"Efron's method needs whole numbers of events, and at most {_MOST_TURNS:,} tied ones. "
            'Use ties="breslow" with these freq_weights.'
        )
    return counts.astype(np.intp)


@dataclass(frozen=True, eq=False)
class PartialLikelihood:
    """The partial likelihood as a function of the coefficients. ``x`` has a line for each row."""

    x: Array
    offset: Array | None
    weights: Array
    sets: RiskSets
    turns: Turns

    @cached
    def event_weights(self) -> Array:
        """Each row's weight if it ends in an event, and otherwise 0."""
        weights = np.zeros(len(self.weights))
        weights[self.sets.events] = self.weights[self.sets.events]
        return weights

    @property
    def rivals(self) -> Array:
        """Whether each row is one that the events of its risk sets are compared with."""
        return self.sets.is_at_risk

    def at(self, coef: Array) -> Risks:
        """Return the risks that some coefficients give."""
        eta = np.dot(self.x, coef)
        return self.risks(eta if self.offset is None else eta + self.offset)

    def risks(self, eta: Array) -> Risks:
        """Return the sums at a linear predictor."""
        return Risks(self, eta)

    def __call__(self, coef: Array) -> CoxPoint | None:
        """Return −2 log L and its derivatives, or None where they cannot be computed."""
        with np.errstate(all="ignore"):
            return CoxPoint.of(coef, self.at(coef))


@dataclass(frozen=True, eq=False)
class CoxPoint(Point):
    """A point of Newton's method, with the sums that gave it."""

    risks: Risks

    @classmethod
    def of(cls, coef: Array, risks: Risks) -> CoxPoint | None:
        """Return the point at some coefficients' risks, or None if those overflow."""
        if not np.isfinite(risks.loglike) or risks.farthest > _LARGEST_ETA:
            return None
        information = risks.information()
        root = inverse_root(information) if np.isfinite(information).all() else None
        if root is None:
            return None
        return cls(coef, -2 * risks.loglike, risks.score, information, root, risks)


def _with_narrow_gaps(eta: Array) -> Array:
    """Return linear predictors with their wide gaps narrowed, and centred on 0.

    An outlier, such as 99999 for a missing value, has a risk that is no floating-point number.
    Narrowing its gap changes no row's share of any risk set.
    """
    order = np.argsort(eta)
    places = np.append(0, np.minimum(np.diff(eta[order]), _WIDE_GAP).cumsum())
    narrowed = np.empty_like(eta)
    narrowed[order] = places - places[-1] / 2
    return narrowed


class Risks:
    """The sums over the risk sets at one linear predictor, and all that follows from them.

    Sums are kept as shares of S0, which neither overflow nor underflow when they are squared.
    Where the linear predictor is extreme, ``risk`` and the hazards come from `_with_narrow_gaps`.
    Their products are the same, and `log_totals` is always that of the true risks.
    """

    def __init__(self, likelihood: PartialLikelihood, eta: Array) -> None:
        self.eta, self._x = eta, likelihood.x
        self._event_weights = likelihood.event_weights
        self._sets, self._turns = sets, turns = likelihood.sets, likelihood.turns
        self._weights = likelihood.weights
        self._tied_sums: dict[tuple[int, int], Array] = {}
        self.farthest = float(max(eta.max(), -eta.min()))
        self._log_risk = _with_narrow_gaps(eta) if self.farthest > _SAFE_ETA else eta
        self.risk = np.exp(self._log_risk)
        self._weighted_risk = self._weights * self.risk
        self._s0 = sets.over_rows(self._weighted_risk)
        # Each tied row's share of S0. Their sum at a time is D0 / S0, and s = S0 − f D0.
        self._tied_shares = self._weighted_risk[turns.rows] / self._s0[turns.tied][turns.row_places]
        share = np.bincount(turns.row_places, self._tied_shares, len(turns.tied))
        self._s0_over_s = 1 / (1 - turns.fractions * share[turns.time_places])

    @cached
    def log_totals(self) -> Array:
        """The logarithm of S0 at each event time."""
        logs = np.log(self._s0)
        if self._log_risk is self.eta:
            return np.asarray(logs)
        # A total was moved as far as its highest rows, which are the last that lie below it.
        order = np.argsort(self._log_risk)
        ceilings = logs - np.log(self._weights.mean()) + _WIDE_GAP / 2
        highest = order[np.searchsorted(self._log_risk[order], ceilings) - 1]
        return np.asarray(logs + (self.eta - self._log_risk)[highest])

    @cached
    def loglike(self) -> float:
        """The log of the partial likelihood."""
        turns = self._turns
        first_turns = self._event_weights @ self.eta - turns.total_weight @ self.log_totals
        return float(first_turns + turns.weight[turns.tied] @ turns.total(np.log(self._s0_over_s)))

    @cached
    def hazard(self) -> Array:
        """The baseline hazard at each event time: Σ w̄ / s."""
        return np.asarray(self._over_turns(1) / self._s0)

    @cached
    def hazard_slope(self) -> Array:
        """Minus its derivative by the coefficients: Σ w̄ m / s, with a line for each time."""
        tied, total = self._turns.tied, self._s0
        slope = self._means * (self._over_turns(2) / total)[:, None]
        slope[tied] -= self._tied_means * (self._over_tied(2, 1) / total[tied])[:, None]
        return np.asarray(slope)

    def relative_hazard(self) -> tuple[Array, Array, Array]:
        """Return `hazard`, its variance Σ w̄ / s² and `hazard_slope`, for a row whose risk is S0."""
        return self._over_turns(1), self._over_turns(2), self.hazard_slope * self._s0[:, None]

    @cached
    def expected(self) -> Array:
        """Each row's expected number of events."""
        return self._expected(None)

    @cached
    def score(self) -> Array:
        """The derivatives of `loglike` by the coefficients."""
        return np.asarray(np.dot(self._event_weights - self._weights * self.expected, self._x))

    def information(self, factors: Array | None = None) -> Array:
        """Return the information, with the share of each event time multiplied by a factor."""
        tied = self._turns.tied
        expected = self.expected if factors is None else self._expected(factors)
        information = gram(self._x.T, self._weights * expected)
        # Σ w̄ m m' has three parts, since m = (S1 − f D1) / s. Without ties only this one is left.
        information -= gram(self._means.T, times(factors, self._over_turns(2)))
        if len(tied):
            factor = None if factors is None else factors[tied]
            weighted = self._tied_means * times(factor, self._over_tied(2, 1))[:, None]
            cross = np.dot(weighted.T, self._means[tied])
            information += cross + cross.T
            information -= gram(self._tied_means.T, times(factor, self._over_tied(2, 2)))
        return information

    def schoenfeld_residuals(self) -> Array:
        """Return each event's covariates less their mean over the turns of its time."""
        means = self._means * self._over_turns(1)[:, None]
        means[self._turns.tied] -= self._tied_means * self._over_tied(1, 1)[:, None]
        means /= self._turns.total_weight[:, None]
        return np.asarray(self._x[self._sets.events] - means[self._sets.event_times])

    def score_residuals(self, factors: Array | None = None) -> Array:
        """Return each row's share of the score, before its weight: ∫ g (x − m) dM.

        ``factors`` has g at each event time, which is otherwise 1.
        """
        turns = self._turns
        g = np.ones((len(self.hazard), 1)) if factors is None else factors[:, None]
        # With dM = dN − r dH this has three terms. The first is r ∫ g m dH, less what a tied row
        # misses by leaving the risk set in turns. Then come −x r ∫ g dH, and g (x − m) at an event.
        resid = self._sets.over_times(g * self.hazard_slope)
        missed = self._means[turns.tied] * self._over_tied(2, 1)[:, None]
        missed -= self._tied_means * self._over_tied(2, 2)[:, None]
        resid[turns.rows] -= (g[turns.tied] * missed / self._s0[turns.tied, None])[turns.row_places]
        resid *= self.risk[:, None]
        resid -= self._x * (self.expected if factors is None else self._expected(factors))[:, None]
        resid[self._sets.events] += g[self._sets.event_times] * self.schoenfeld_residuals()
        return resid

    def _expected(self, factors: Array | None) -> Array:
        """Return r Σ w̄ / s for each row. A tied row misses the share f of each further turn."""
        turns = self._turns
        hazards = self._sets.over_times(times(factors, self.hazard))
        missed = self._over_tied(1, 1) / self._s0[turns.tied]
        if factors is not None:
            missed *= factors[turns.tied]
        hazards[turns.rows] -= missed[turns.row_places]
        return np.asarray(self.risk * hazards)

    @cached
    def _means(self) -> Array:
        """S1 / S0 at each event time."""
        means = self._sets.over_rows(self._weighted_risk, self._x)
        means /= self._s0[:, None]
        return means

    @cached
    def _tied_means(self) -> Array:
        """D1 / S0 at each tied time."""
        turns = self._turns
        x = self._x.T.take(turns.rows, axis=1).T
        return sums_by(turns.row_places, len(turns.tied), self._tied_shares, x)

    def _over_turns(self, power: int) -> Array:
        """Return Σ w̄ (S0 / s)^power over all turns of each event time."""
        sums = self._turns.weight.copy()
        sums[self._turns.tied] += self._over_tied(power, 0)
        return sums

    def _over_tied(self, power: int, power_of_f: int) -> Array:
        """Return Σ w̄ (S0 / s)^power f^power_of_f over the further turns of each tied time."""
        turns, key = self._turns, (power, power_of_f)
        if key not in self._tied_sums:
            terms = self._s0_over_s**power
            if power_of_f:
                terms *= turns.fractions**power_of_f
            self._tied_sums[key] = turns.weight[turns.tied] * turns.total(terms)
        return self._tied_sums[key]
