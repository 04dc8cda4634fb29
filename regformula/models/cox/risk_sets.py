"""Who is at risk when: sums over the rows of a risk set, and over the times of a row.

The distinct event times of all strata are numbered k = 0, 1, ..., stratum by stratum and in order
within each. Row i is at risk at time t if start < t ≤ stop, and those times form a run of the
numbers, first[i] ≤ k < last[i].

No sum here is found as the difference of two larger ones. Relative risks may span many orders of
magnitude, and such a difference would lose the small risk sets.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from regformula.caching import cached
from regformula.data.codes import renumbered
from regformula.data.values import Array

# Times that differ by less than this share are one time, since 0.3 and 0.1 + 0.2 are meant to
# tie. It is the square root of the machine's precision, as in R's survival package.
TIME_RESOLUTION = 2.0**-26
# So many values tell whether ties are common.
_SAMPLE = 4096


def rank(values: Array, resolution: float) -> tuple[Array, Array]:
    """Return the distinct values in order, and each value's place among them.

    Neighbours count as equal if their gap is within ``resolution`` of both their size and the
    range of all the values. The second condition keeps timestamps apart.
    """
    sample = values[:: len(values) // _SAMPLE + 1]
    if len(values) > _SAMPLE and len(pd.unique(sample)) < 0.9 * len(sample):
        # With many ties, it is quicker to sort only the distinct values.
        if values.min() >= 0 and (top := values.max()) < len(values):
            whole = values.astype(np.intp)
            # Whole days need no sorting at all.
            if (whole == values).all():
                days, places = renumbered(whole, int(top) + 1)
                return days.astype(float), places
        codes, found = pd.factorize(values)
        clock, places = rank(found, resolution)
        return clock, places.take(codes)
    order = np.argsort(values)
    ordered = values[order]
    size = np.minimum(np.abs(ordered[1:]), ordered[-1] - ordered[0])
    is_new = np.append(True, np.diff(ordered) > resolution * size)
    places = np.empty(len(values), dtype=np.intp)
    places[order] = np.cumsum(is_new) - 1
    return ordered[is_new], places


def sums_by(codes: Array, size: int, weights: Array, values: Array | None) -> Array:
    """Return the sum of weights × values for each code. ``values`` has a line for each row."""
    if values is None:
        return np.bincount(codes, weights, size)
    sums = np.empty((size, values.shape[1]), order="F")
    for j, column in enumerate(values.T):
        sums[:, j] = np.bincount(codes, weights * column, size)
    return sums


@dataclass(frozen=True, eq=False)
class FollowUp:
    """When each row is observed, and how that ends.

    Attributes
    ----------
    clock : ndarray
        The distinct times, in order.
    start, stop : ndarray
        Each row's times, as places on the clock. ``start`` is None if all rows are at risk from
        the beginning.
    event : ndarray of bool
        Whether the row ends in an event.
    competes, uncensored : ndarray, optional
        For `SubdistributionSets`, whether it ends in a competing event, and G just before it ends.
    """

    clock: Array
    start: Array | None
    stop: Array
    event: Array
    competes: Array | None = None
    uncensored: Array | None = None

    @classmethod
    def of(cls, start: Array | None, stop: Array, event: Array) -> FollowUp:
        """Put the times on one clock."""
        if start is None:
            clock, places = rank(stop, TIME_RESOLUTION)
            return cls(clock, None, places, event)
        clock, places = rank(np.concatenate([start, stop]), TIME_RESOLUTION)
        return cls(clock, places[: len(start)], places[len(start) :], event)


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The risk sets of all event times.

    Attributes
    ----------
    ticks, strata : ndarray
        Each event time's place on the clock, and its stratum.
    first, last : ndarray
        For each row, the run of event times at which it is at risk; ``last`` is past its end.
    events : ndarray
        The rows that end in an event.
    """

    ticks: Array
    strata: Array
    first: Array
    last: Array
    events: Array

    @classmethod
    def of(cls, follow_up: FollowUp, strata: Array | None) -> RiskSets:
        """Find the event times. ``strata`` has each row's code."""
        events, ticks = np.flatnonzero(follow_up.event), len(follow_up.clock)
        if strata is None:
            has_event = np.zeros(ticks, dtype=bool)
            has_event[follow_up.stop[events]] = True
            so_far = np.cumsum(has_event)
            last = so_far[follow_up.stop]
            first = np.zeros_like(last) if follow_up.start is None else so_far[follow_up.start]
            event_ticks = np.flatnonzero(has_event)
            return cls(event_ticks, np.zeros_like(event_ticks), first, last, events)
        # One long clock runs through the strata in turn: stratum s begins at the tick s × ticks.
        origins = strata.astype(np.int64) * ticks
        stops, places = renumbered(origins + follow_up.stop, (int(strata.max()) + 1) * ticks)
        has_event = np.zeros(len(stops), dtype=bool)
        has_event[places[events]] = True
        event_ticks, last = stops[has_event], np.cumsum(has_event)[places]
        if follow_up.start is None:
            first = np.searchsorted(event_ticks, np.arange(strata.max() + 1) * ticks)[strata]
        else:
            first = np.searchsorted(event_ticks, origins + follow_up.start, side="right")
        return cls(event_ticks % ticks, event_ticks // ticks, first, last, events)

    @property
    def size(self) -> int:
        """The number of event times."""
        return len(self.ticks)

    @cached
    def event_times(self) -> Array:
        """The number of the time at which each of `events` happens."""
        return np.asarray(self.last[self.events] - 1)

    @cached
    def is_at_risk(self) -> Array:
        """Whether each row is in any risk set. The others say nothing of the coefficients."""
        return np.asarray(self.first < self.last)

    @cached
    def cohorts(self) -> Array:
        """For each row at risk, a code shared by all rows that a chain of risk sets links it to.

        Rows are only ever compared within a cohort. Without late entry, cohorts are strata.
        """
        return np.asarray(np.cumsum(self._opens_cohort)[self.last - 1] - 1)

    def over_rows(self, weights: Array, values: Array | None = None) -> Array:
        """Return, for each event time, the sum over its risk set of weights × values."""
        return self._sums.over_rows(weights, values)

    def over_times(self, values: Array) -> Array:
        """Return, for each row, the sum of the values of the times at which it is at risk."""
        return self._sums.over_times(values)

    @cached
    def _opens_cohort(self) -> Array:
        """Whether each event time shares no row with the one before it."""
        # reach[k] is how far the rows that enter at time k stay at risk.
        reach = np.zeros(self.size + 1, dtype=np.intp)
        np.maximum.at(reach, self.first, self.last)
        return np.append(True, np.maximum.accumulate(reach)[:-2] <= np.arange(1, self.size))

    @cached
    def _sums(self) -> _Nested | _Staggered:
        opens = np.append(self._opens_cohort, True)
        if (opens[self.first] | ~self.is_at_risk).all():
            return _Nested(self, np.flatnonzero(opens))
        return _Staggered(self)


@dataclass(frozen=True, eq=False)
class SubdistributionSets(RiskSets):
    """Fine and Gray's (1999) risk sets, in which a row stays after a competing event at T.

    It then has the weight G(t−) / G(T−), where G is the chance of being uncensored. That is a
    factor of the time over a factor of the row, so no row need be split at the times.

    Attributes
    ----------
    followed, lingering : RiskSets
        The runs of times up to each row's end, and after a competing event.
    of_rows, of_times : ndarray
        G(T−) for each row, and G(t−) for each event time.
    """

    followed: RiskSets
    lingering: RiskSets
    of_rows: Array
    of_times: Array

    @classmethod
    def of(cls, follow_up: FollowUp, strata: Array | None) -> RiskSets:
        """Return the risk sets, which are the usual ones if no event competes."""
        sets, uncensored = RiskSets.of(follow_up, strata), follow_up.uncensored
        if follow_up.competes is None or uncensored is None:
            return sets
        ends = sets.size if strata is None else np.searchsorted(sets.strata, strata, side="right")
        last = np.where(follow_up.competes, ends, sets.last)
        lingering, of_times = replace(sets, first=sets.last, last=last), np.empty(sets.size)
        of_times[sets.event_times] = uncensored[sets.events]
        runs = sets.ticks, sets.strata, sets.first, last, sets.events
        return cls(*runs, sets, lingering, uncensored, of_times)

    def over_rows(self, weights: Array, values: Array | None = None) -> Array:
        """Return, for each event time, the weighted sum over its risk set."""
        later = self.lingering.over_rows(weights / self.of_rows, values)
        return np.asarray(self.followed.over_rows(weights, values) + (later.T * self.of_times).T)

    def over_times(self, values: Array) -> Array:
        """Return, for each row, the weighted sum of the values of its times."""
        later = self.lingering.over_times((values.T * self.of_times).T)
        return np.asarray(self.followed.over_times(values) + (later.T / self.of_rows).T)


def with_competing_events(
    follow_up: FollowUp, is_cause: Array, strata: Array | None, weights: Array
) -> FollowUp:
    """Return the follow-up for one cause, given that for all, with G by Kaplan-Meier in strata."""
    has_event = follow_up.event
    exits = RiskSets.of(replace(follow_up, event=np.ones(len(weights), dtype=bool)), strata)
    # At a tied time the events come first, and so are no longer at risk of being censored.
    at_risk = exits.over_rows(weights) - np.bincount(exits.event_times, weights * has_event)
    censored = np.bincount(exits.event_times, weights * ~has_event)
    shares = pd.Series(1 - censored / np.where(censored > 0, at_risk, 1))
    before = shares.groupby(exits.strata).cumprod().groupby(exits.strata).shift(fill_value=1)
    uncensored = before.to_numpy()[exits.event_times]
    return replace(follow_up, event=is_cause, competes=has_event & ~is_cause, uncensored=uncensored)


class _Nested:
    """Sums where nobody enters late: each risk set holds the next, so they are running totals."""

    def __init__(self, sets: RiskSets, bounds: Array) -> None:
        self._size = sets.size
        # A row that is never at risk goes to a spare place at the end.
        self._exits = np.where(sets.is_at_risk, sets.last - 1, sets.size)
        # Cohorts of one length are summed together, as the lines of a table of time numbers.
        starts, lengths = bounds[:-1], np.diff(bounds)
        self._tables: list[Array | tuple[None, slice]] = [(None, slice(sets.size))]
        if len(starts) > 1:
            self._tables = [starts[lengths == n, None] + np.arange(n) for n in np.unique(lengths)]

    def over_rows(self, weights: Array, values: Array | None) -> Array:
        sums = sums_by(self._exits, self._size + 1, weights, values)
        for table in self._tables:
            lines = sums[table]
            np.cumsum(lines[:, ::-1], axis=1, out=lines[:, ::-1])
            sums[table] = lines
        return sums[:-1]

    def over_times(self, values: Array) -> Array:
        sums = np.zeros((self._size + 1, *values.shape[1:]))
        for table in self._tables:
            sums[table] = np.cumsum(values[table], axis=1)
        return sums.take(self._exits, axis=0)


class _Staggered:
    """Sums where rows come and go, by a segment tree over the event times.

    Node 1 covers all times, node j has the halves 2j and 2j + 1, and time k is the leaf
    ``leaves + k``. Each row's run of times is the union of a few nodes.
    """

    def __init__(self, sets: RiskSets) -> None:
        self._size, self._depth = sets.size, (sets.size - 1).bit_length()
        self._leaves = 2**self._depth
        nodes, rows = map(np.concatenate, zip(*self._cover(sets), strict=True))
        shape = (2 * self._leaves, len(sets.first))
        self._members = sparse.csr_array((np.ones(len(rows)), (nodes, rows)), shape)

    def _cover(self, sets: RiskSets) -> Iterator[tuple[Array, Array]]:
        """Yield nodes and the rows that they belong to, from the leaves up."""
        rows = np.flatnonzero(sets.is_at_risk)
        low, high = sets.first[rows] + self._leaves, sets.last[rows] + self._leaves
        while len(rows):
            # A node at either end of the run is taken alone if its sibling is outside.
            alone = np.flatnonzero(low & 1)
            yield low[alone], rows[alone]
            alone = np.flatnonzero(high & 1)
            yield high[alone] - 1, rows[alone]
            low, high = (low + 1) >> 1, high >> 1
            left = np.flatnonzero(low < high)
            rows, low, high = rows[left], low[left], high[left]

    def over_rows(self, weights: Array, values: Array | None) -> Array:
        sums = self._members @ (weights if values is None else weights[:, None] * values)
        for level in range(self._depth):
            n = 2**level
            sums[2 * n : 4 * n] += np.repeat(sums[n : 2 * n], 2, axis=0)
        return np.asarray(sums[self._leaves : self._leaves + self._size])

    def over_times(self, values: Array) -> Array:
        sums = np.zeros((2 * self._leaves, *values.shape[1:]))
        sums[self._leaves : self._leaves + self._size] = values
        for level in reversed(range(self._depth)):
            n = 2**level
            sums[n : 2 * n] = sums[2 * n : 4 * n : 2] + sums[2 * n + 1 : 4 * n : 2]
        return np.asarray(self._members.T @ sums)
