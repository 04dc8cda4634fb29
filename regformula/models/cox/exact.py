"""The conditional logit: the chance of a set's cases, given how many it has.

In a set with m cases, where row i has the odds r = exp(x·b) up to a constant of the set,

    L = Π_cases r / B(n, m),    B(i, j) = B(i − 1, j) + r_i B(i − 1, j − 1),

where B(i, j) sums Π r over all choices of j among the first i rows (Gail, Lubin and Rubinstein
1981). This is Cox's partial likelihood with exact ties, one event time in each stratum.

The second term's share a(i, j) is the chance that row i is chosen, given j among the first i. So
the choice is a Markov chain from (n, m) down to (0, 0), which visits (i, j) with some chance π.
Row i is a case with the chance Σ_j π a. The information is the variance of Σ_chosen x, which is
Σ π a (1 − a) δ δ', where δ is what choosing row i adds to the expected sum. All terms are positive.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regformula import limits
from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.groups import WholeGroups
from regformula.errors import DataError
from regformula.models.cox.partial_likelihood import PartialLikelihood, Risks
from regformula.numerics.dense import gram

# Sets are taken together until their chains have about this many states.
_STATES = 2**18


class _Batch(NamedTuple):
    """Sets of one size. In a set with more cases than controls, the controls are chosen instead.

    Attributes
    ----------
    rows : ndarray
        The rows, with a column for each set.
    chosen, signs : ndarray
        For each set, how many are chosen; and 1 if those are the cases, or else −1.
    """

    rows: Array
    chosen: Array
    signs: Array


@dataclass(frozen=True, eq=False)
class ExactLikelihood(PartialLikelihood):
    """The conditional likelihood. All rows of a set have the same weight."""

    @cached
    def batches(self) -> list[_Batch]:
        """The sets that have both cases and controls."""
        rows = np.flatnonzero(self.sets.is_at_risk)
        codes = self.sets.last[rows] - 1
        sizes, cases = np.bincount(codes), np.bincount(self.sets.event_times)
        chosen = np.minimum(cases, sizes - cases)
        if (states := sizes * chosen).max() > limits.SET_STATES:
            raise DataError(
                f"A set has {sizes[states.argmax()]:,} rows and {cases[states.argmax()]:,} cases, "
                "too many for the exact likelihood. With sets so large, rf.logit with the sets "
                "absorbed after | has no bias to speak of."
            )
        batches, signs = [], np.where(chosen == cases, 1, -1)
        for of_one_size in WholeGroups.of(codes).batches:
            step = max(_STATES // states[codes[of_one_size[:, 0]]].max(), 1)
            for members in np.split(of_one_size, np.arange(step, len(of_one_size), step)):
                sets = codes[members[:, 0]]
                batches.append(_Batch(rows[members.T], chosen[sets], signs[sets]))
        return batches

    @property
    def rivals(self) -> Array:
        """Whether each row is a control at risk. The cases of a set are not compared."""
        return np.asarray(self.sets.is_at_risk & (self.event_weights == 0))

    def risks(self, eta: Array) -> Risks:
        """Return the sums at a linear predictor."""
        return _ExactRisks(self, eta)


class _ExactRisks(Risks):
    """The likelihood and its derivatives. There are no hazards, so it has none of their sums."""

    def __init__(self, likelihood: ExactLikelihood, eta: Array) -> None:
        self.eta, self._x, self._batches = eta, likelihood.x, likelihood.batches
        self._weights, self._event_weights = likelihood.weights, likelihood.event_weights
        self.farthest = float(np.abs(eta).max())
        loglike, expected = self._event_weights @ eta, np.zeros(len(eta))
        for batch in self._batches:
            log_totals, shares, visits = _chain(batch, eta)
            chances, is_turned = (visits * shares).sum(axis=1), batch.signs < 0
            expected[batch.rows] = np.where(is_turned, 1 - chances, chances)
            log_totals += is_turned * eta[batch.rows].sum(axis=0)
            loglike -= self._weights[batch.rows[0]] @ log_totals
        vars(self).update(loglike=float(loglike), expected=expected)

    def information(self, factors: Array | None = None) -> Array:
        """Return the variance of the cases' sum of x."""
        width = self._x.shape[1]
        information = np.zeros((width, width))
        for batch in self._batches if width else ():
            _, shares, visits = _chain(batch, self.eta)
            weights = self._weights[batch.rows[0]]
            # The expected sum of x over j rows chosen among those so far, for j = 0, 1, ...
            sums = np.zeros((width, shares.shape[1] + 1, len(weights)))
            for rows, a, visited in zip(batch.rows, shares, visits, strict=True):
                gains = sums[:, :-1] + self._x[rows].T[:, None] - sums[:, 1:]
                spread = weights * visited * a * (1 - a)
                information += gram(gains.reshape(width, -1), spread.ravel())
                sums[:, 1:] += a * gains
        return information

    def score_residuals(self, factors: Array | None = None) -> Array:
        """Return each set's score in its first row, since sets are independent and rows are not."""
        resid: Array = (self._event_weights > 0) - self.expected
        scores = np.zeros(self._x.shape)
        for batch in self._batches:
            scores[batch.rows[0]] = np.einsum("is,isk->sk", resid[batch.rows], self._x[batch.rows])
        return scores


def _chain(batch: _Batch, eta: Array) -> tuple[Array, Array, Array]:
    """Return each set's log B(n, m), and a and π by row, by j = 1, 2, ... and by set."""
    size, sets = batch.rows.shape
    most, each = int(batch.chosen.max()), np.arange(sets)
    log_totals = np.full((most + 1, sets), -np.inf)
    log_totals[0] = 0
    shares = np.zeros((size, most, sets))
    for i, log_odds in enumerate(eta[batch.rows] * batch.signs):
        reach = min(i + 1, most)
        with_row = log_totals[:reach] + log_odds
        log_totals[1 : reach + 1] = np.logaddexp(log_totals[1 : reach + 1], with_row)
        shares[i, :reach] = np.exp(with_row - log_totals[1 : reach + 1])
    visits = np.zeros(shares.shape)
    visits[-1, batch.chosen - 1, each] = 1
    for i in range(size - 1, 0, -1):
        taking = visits[i] * shares[i]
        visits[i - 1] = visits[i] - taking
        visits[i - 1, :-1] += taking[1:]
    return log_totals[batch.chosen, each], shares, visits
