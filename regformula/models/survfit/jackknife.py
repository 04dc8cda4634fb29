"""Robust standard errors of survival and incidence curves, by the infinitesimal jackknife.

As in R's survival package, the variance is Σ U² over the clusters, where U is the derivative of the
curve by a cluster's weight. In the symbols of `life_tables`, with dM_j = dN_j − h_j for a row at
risk,

    U(t) = A(t) − F_j(t) B(t),    dB = dM / (Y − d),    dA = S(k−) dM_j / Y + F_j(k) dB.

In a survey the variance is that of the total of the U, as in
`regformula.inference.covariances.survey`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from regformula.data.values import Array, quotient
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.inference.covariances.survey import Strata
from regformula.models.cox.risk_sets import FollowUp
from regformula.models.survfit.life_tables import LifeTable, group_codes

# With fewer effective clusters than this, intervals use t with one less for their df.
_FEW_CLUSTERS = 10
# With fewer than this, there are no intervals.
_FEWEST_CLUSTERS = 1.5


class Jackknife(NamedTuple):
    """The rows of one group. Their times are places on the clock.

    Attributes
    ----------
    units : ndarray
        The code of each row's cluster, or without clusters its own.
    df : float
        The degrees of freedom of an interval: infinite unless few units bear on the curve, or
        they are a survey's.
    of_strata : Jackknife, optional
        In a survey: the same rows with the strata as their units, whose Σ U² is subtracted.
    """

    start: Array
    stop: Array
    causes: Array
    weights: Array
    units: Array
    df: float
    of_strata: Jackknife | None = None

    def errors(self, table: LifeTable, cause: int | None) -> Array:
        """Return the standard errors of one cause's incidence, or of that of any cause.

        Between a unit's entries and exits, A = A₀ − W a(t) and B = B₀ − W b(t), where W is its
        weight at risk and a and b are the same for all. So Σ U² is a quadratic form in the sum of
        the units' (A₀, B₀, W)², which changes only at an entry or an exit.
        """
        size, weights = len(table.ticks), self.weights
        if not size or np.isnan(self.df):
            return np.full(size, np.nan)
        incidence = table.incidence(cause)
        own_events = table.events if cause is None else table.exits[cause]
        b_at_event, a_at_own = (
            quotient(1, table.survivors, 0.0),
            table.survival_before / table.at_risk,
        )
        b_steps = b_at_event * table.events / table.at_risk
        b = np.append(0, np.cumsum(b_steps))
        a = np.append(0, np.cumsum(a_at_own * own_events / table.at_risk + incidence * b_steps))

        first, last = (np.searchsorted(table.ticks, t, "right") for t in (self.start, self.stop))
        is_own = self.causes > 0 if cause is None else self.causes == cause
        b_jumps = (self.causes > 0) * b_at_event[last - 1]
        a_jumps = is_own * a_at_own[last - 1] + incidence[last - 1] * b_jumps
        ones = np.ones(len(weights))
        entries = weights * np.array([a[first], b[first], ones])
        exits = weights * np.array([a_jumps - a[last], b_jumps - b[last], -ones])

        # An exit counts from the last event time at which the row was at risk.
        when, units = np.append(first, np.maximum(last - 1, first)), np.tile(self.units, 2)
        order = np.lexsort((when, units))
        changes = np.hstack([entries, exits]).T[order]
        after = pd.DataFrame(changes).groupby(units[order]).cumsum().to_numpy()
        earlier = after - changes
        form, variance = [np.ones(size), -incidence, incidence * b[1:] - a[1:]], np.zeros(size)
        for i, j in zip(*np.triu_indices(3), strict=True):
            rises = after[:, i] * after[:, j] - earlier[:, i] * earlier[:, j]
            sums = np.bincount(when[order], rises, size + 1)[:-1].cumsum()
            variance += (1 if i == j else 2) * form[i] * form[j] * sums
        if self.of_strata:
            variance -= self.of_strata.errors(table, cause) ** 2
        return np.where(incidence > 0, np.sqrt(variance.clip(min=0)), 0)


def jackknives(design: Design, rows: Rows, follow_up: FollowUp) -> Iterator[Jackknife]:
    """Yield the rows of each group in turn."""
    survey = design.schema.inputs.survey
    strata = Strata.of(design) if survey else None
    weights = np.ones(rows.size) if rows.weights is None else rows.weights
    units = rows.clusters[0] if rows.clusters else np.arange(rows.size)
    # A row that counts f times has f times the derivative, but only f times its square.
    repeats = np.ones(rows.size) if rows.frequencies is None or rows.clusters else rows.frequencies
    start = np.full(rows.size, -1) if follow_up.start is None else follow_up.start
    codes = group_codes(rows)
    for own in np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]):
        df = np.inf
        if rows.clusters:
            totals = np.bincount(units[own], weights[own])
            effective = totals.sum() ** 2 / (totals @ totals)
            if effective < _FEW_CLUSTERS:
                df = effective - 1 if effective > _FEWEST_CLUSTERS else np.nan
        times = start[own], follow_up.stop[own]
        scaled = weights[own] / np.sqrt(repeats[own])
        found = Jackknife(*times, rows.columns["event"][own], scaled, units[own], float(df))
        if survey and strata:
            owners = np.zeros_like(own) if rows.strata is None else rows.strata[own]
            roots = np.sqrt(strata.factors[owners])
            to_means = roots * np.sqrt(strata.to_means[owners])
            drawn = len(np.unique(found.units)) if rows.clusters else repeats[own].sum()
            design_df = survey.df or drawn - len(np.unique(owners))
            found = found._replace(
                weights=scaled * roots,
                df=float(np.minimum(df, design_df if design_df > 0 else np.nan)),
                of_strata=found._replace(weights=weights[own] * to_means, units=owners),
            )
        yield found
