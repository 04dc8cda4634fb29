"""How many of each group are at risk at each time, and the curves that follow from that.

At an event time k, Y rows are at risk and d_j have an event of cause j. With h_j = d_j / Y and
h = Σ h_j, the survival (Kaplan and Meier 1958) and the cumulative incidence of a cause (Aalen and
Johansen 1978) are

    S(t) = Π_{k ≤ t} (1 − h),    F_j(t) = Σ_{k ≤ t} S(k−) h_j.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from regformula.data.codes import renumbered
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.models.cox.risk_sets import FollowUp

# The share of a group's weight that rounding may leave at risk after the last row has gone.
_ROUNDING = 1e-13


def group_labels(design: Design) -> pd.Index:
    """Return the label of each group that has a curve."""
    return design.schema.groups.get("strata", pd.Index(["all"]))


def group_codes(rows: Rows) -> Array:
    """Return each row's place among the `group_labels`."""
    return rows.groups.get("strata", np.zeros(rows.size, dtype=np.int8))


class LifeTable(NamedTuple):
    """One group at each time when a row enters or leaves.

    Attributes
    ----------
    ticks, times : ndarray
        Those times, as places on the clock and as values.
    exits : ndarray
        The weight that leaves then: a line for censoring, and one for each cause.
    at_risk : ndarray
        The weight at risk just before.
    """

    ticks: Array
    times: Array
    exits: Array
    at_risk: Array

    def at_events(self) -> LifeTable:
        """Return the table at its event times."""
        kept = np.flatnonzero(self.exits[1:].any(axis=0))
        return LifeTable(*(values[..., kept] for values in self))

    @property
    def events(self) -> Array:
        """The weight of the events of any cause."""
        return np.asarray(self.exits[1:].sum(axis=0))

    @property
    def survivors(self) -> Array:
        """The weight at risk that has no event."""
        left = self.at_risk - self.events
        return np.where(left > _ROUNDING * self.at_risk.max(initial=0), left, 0)

    @property
    def survival(self) -> Array:
        """S, in a table `at_events`."""
        return np.cumprod(self.survivors / self.at_risk)

    @property
    def survival_before(self) -> Array:
        """S(k−), in a table `at_events`."""
        return np.append(1, self.survival)[:-1]

    def incidence(self, cause: int | None) -> Array:
        """Return F of a cause, or with None of any cause, in a table `at_events`."""
        if cause is None:
            return 1 - self.survival
        return np.cumsum(self.survival_before * self.exits[cause] / self.at_risk).clip(max=1)


def life_tables(design: Design, rows: Rows, follow_up: FollowUp) -> list[LifeTable]:
    """Return the table of each group."""
    groups, ticks = len(group_labels(design)), len(follow_up.clock)
    # One long clock runs through the groups in turn.
    moments = np.multiply(group_codes(rows), ticks, dtype=np.intp)
    entries = None if follow_up.start is None else moments + follow_up.start
    moments += follow_up.stop
    if entries is not None:
        moments = np.concatenate([moments, entries])
    cells, places = renumbered(moments, groups * ticks)
    leaving, entering = places[: rows.size], places[rows.size :]
    kinds, size = 1 + max(len(design.schema.causes), 1), len(cells)
    codes = rows.columns["event"].astype(np.intp)
    codes *= size
    codes += leaving
    exits = np.bincount(codes, rows.weights, kinds * size).reshape(kinds, size).astype(float)
    net_exits = exits.sum(axis=0)
    if len(entering):
        net_exits -= np.bincount(entering, rows.weights, size)
    bounds = np.searchsorted(cells, np.arange(groups + 1) * ticks)
    tables = []
    for group, own in enumerate(map(slice, bounds[:-1], bounds[1:])):
        own_ticks, at_risk = cells[own] - group * ticks, np.cumsum(net_exits[own][::-1])[::-1]
        tables.append(LifeTable(own_ticks, follow_up.clock[own_ticks], exits[:, own], at_risk))
    return tables
