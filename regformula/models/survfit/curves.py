"""The curves of each group, with their standard errors and intervals.

The variance of the survival is Greenwood's, S² Σ h / (Y − d) in the symbols of `life_tables`. That
of an incidence, and any with clusters or sampling weights, comes from the `jackknife`. R's interval
is symmetric in the logarithm of the curve. Ours departs from it where few events bear on the curve,
or few rows are at risk.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import MOST_SKEW, Quantities
from regformula.data.values import Array, quotient
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import DataError, listing
from regformula.inference.survival import (
    FEW_AT_RISK,
    RiskTable,
    SurvivalCurve,
    SurvivalCurves,
    median_of,
    with_unseen_events,
)
from regformula.models.cox.risk_sets import FollowUp
from regformula.models.cox.sample import follow_up_of
from regformula.models.survfit.jackknife import Jackknife, jackknives
from regformula.models.survfit.life_tables import LifeTable, group_codes, group_labels, life_tables
from regformula.records import record


@record(
    "survfit.steps",
    times="float[times]",
    values="float[times]",
    errors="float[times]",
    event_free="float[times]",
    is_valid=lambda steps: np.shape(steps.at_risk) == (len(steps.times) + 1,),
)
class _Steps(NamedTuple):
    """One curve at its event times, with its standard errors.

    Attributes
    ----------
    end : float
        The last time at which the curve is known.
    df : float
        The degrees of freedom of its intervals.
    at_risk : ndarray
        The effective number at risk at each event time, and then at the last follow-up.
    event_free : ndarray, optional
        For the curve of one cause, the chance of no event of any cause.
    """

    times: Array
    values: Array
    errors: Array
    end: float
    df: float
    at_risk: Array
    event_free: Array | None = None

    def at_risk_at(self, times: Array) -> Array:
        """Return about how many are at risk. The censoring times are not kept, as they are rows."""
        return np.asarray(np.interp(times, np.append(self.times, self.end), self.at_risk))


@record("survfit.curves")
@dataclass(frozen=True, eq=False)
class ProductLimit(SurvivalCurves):
    """For each group, the chance of no event so far: of any cause, or else of one."""

    steps: tuple[_Steps, ...]
    name: str
    is_of_one_cause: bool
    is_weighted: bool

    is_stepped = True

    def estimator(self, fit: Fit) -> str:
        """Name the estimator and its standard errors."""
        return self.name

    def groups(self, fit: Fit) -> pd.Index:
        """Return the groups, since a row's curve is that of its group."""
        return group_labels(fit.design)

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        """Return the curve of a row's group."""
        return self.of_group(int(_known_codes(fit, row.rows)[0]), times, alpha, skew)

    def of_group(self, group: int, times: Array | None, alpha: float, skew: bool) -> SurvivalCurve:
        """Return a curve with R's interval, or with ``skew`` a better one where events are few."""
        steps = self.steps[group]
        if times is None:
            has_last_stretch = np.isfinite(steps.end) and steps.end not in steps.times[-1:]
            times = np.append(steps.times, steps.end) if has_last_stretch else steps.times
        reached = np.searchsorted(steps.times, times, side="right")
        values, errors = np.append(1, steps.values)[reached], np.append(0, steps.errors)[reached]
        values[times > steps.end] = errors[times > steps.end] = np.nan
        df = steps.df if skew else np.inf
        with np.errstate(all="ignore"):
            width = Quantities(values, errors, df, use_t=True).critical(alpha) * errors
            low, high = _log_interval(1 - values if self.is_of_one_cause else values, width)
            if self.is_of_one_cause:
                low, high = 1 - high, 1 - low
            if not skew:
                return SurvivalCurve(times, values, errors, low, high)

            # An interval that is symmetric in log(−log S) stays inside 0 and 1.
            scale = -values * np.log(values)
            power, is_skewed = np.exp(width / scale), errors > MOST_SKEW * scale
            low = np.where(is_skewed, values**power, low)
            high = np.where(is_skewed, values ** (1 / power), high)

            at_risk = steps.at_risk_at(times)
            next_step = 1 / at_risk
            if steps.event_free is not None:
                # Only those who have had no other event can still have this one.
                next_step *= np.append(1, steps.event_free)[reached] / values
            # A few events may also have missed the rows with large weights.
            is_sparse = (at_risk < FEW_AT_RISK) | (is_skewed & self.is_weighted)
            low = with_unseen_events(values, low, np.where(is_sparse, next_step, 0), alpha)
        # Before the first event the variance is 0 only for want of data.
        low[(values == 1) & (times > 0)] = np.nan
        return SurvivalCurve(times, values, errors, low, high)

    def medians(self, fit: Fit, rows: Rows, alpha: float) -> Array:
        """Return `by_group` for the group of each row."""
        return np.asarray(self.by_group(alpha)[:, _known_codes(fit, rows)])

    def by_group(self, alpha: float) -> Array:
        """Return each group's median, and the two ends of its interval."""
        groups = range(len(self.steps))
        # Few clusters need the wider band. Otherwise it is R's.
        curves = (self.of_group(g, None, alpha, self.steps[g].df != np.inf) for g in groups)
        return np.array([median_of(curve) for curve in curves]).T

    def risk_table(self, fit: Fit, row: Block) -> RiskTable:
        """Return the numbers at risk and censored in a row's group, without sampling weights."""
        table = fit.once(_tables_of_fit)[int(_known_codes(fit, row.rows)[0])]
        return RiskTable(table.times, table.at_risk, table.exits[0])


def _log_interval(values: Array, width: Array) -> tuple[Array, Array]:
    """Return the interval of a probability that is symmetric in its logarithm."""
    factor = np.exp(np.where(width == 0, 0, width / values))
    return values / factor, np.minimum(values * factor, 1)


def _known_codes(fit: Fit, rows: Rows) -> Array:
    codes = group_codes(rows)
    if (codes < 0).any():
        raise DataError(
            "A new row is in a group that the fit did not see, so it has no curve. "
            f"The groups are {listing(group_labels(fit.design).tolist())}."
        )
    return codes


def _tables_of_fit(fit: Fit) -> list[LifeTable]:
    """Count the rows again, since an estimate keeps no censoring times."""
    rows = fit.design.held("Counting the rows at risk")
    rows = replace(rows, weights=rows.frequencies)
    return life_tables(fit.design, rows, follow_up_of(rows))


def product_limits(
    design: Design, rows: Rows, follow_up: FollowUp, tables: list[LifeTable]
) -> list[ProductLimit]:
    """Return the survival, and then with competing events one less the incidence of each."""
    is_weighted = rows.sampling_weights is not None
    is_robust, causes = is_weighted or bool(rows.clusters), len(design.schema.causes)
    by_group: list[Jackknife | None] = [None] * len(tables)
    if causes or is_robust:
        by_group = list(jackknives(design, rows, follow_up))
    sizes = _effective_sizes(design, rows, follow_up, tables)
    steps = [
        _steps_of_group(table, at_risk, jackknife, is_robust, causes)
        for table, at_risk, jackknife in zip(tables, sizes, by_group, strict=True)
    ]
    robust = "clustered" if rows.clusters else "robust"
    robust = "the survey's" if design.schema.inputs.survey else robust
    of_survival = robust if is_robust else "Greenwood's"
    names = [f"Kaplan-Meier, with {of_survival} standard errors"]
    names += [f"Aalen-Johansen, with {robust} standard errors"] * causes
    return [
        ProductLimit(of_cause, names[cause], cause > 0, is_weighted)
        for cause, of_cause in enumerate(zip(*steps, strict=True))
    ]


def _effective_sizes(
    design: Design, rows: Rows, follow_up: FollowUp, tables: list[LifeTable]
) -> list[Array]:
    """Return each group's numbers at risk. With sampling weights they are Kish's, (Σw)² / Σw²."""
    if rows.weights is None or rows.sampling_weights is None:
        return [table.at_risk for table in tables]
    squared = replace(rows, weights=rows.weights * rows.sampling_weights)
    return [
        quotient(table.at_risk**2, squares.at_risk, 0.0)
        for table, squares in zip(tables, life_tables(design, squared, follow_up), strict=True)
    ]


def _steps_of_group(
    whole: LifeTable, sizes: Array, jackknife: Jackknife | None, is_robust: bool, causes: int
) -> list[_Steps]:
    """Return one group's survival, and then one less the incidence of each cause."""
    table = whole.at_events()
    survival, df = table.survival, np.inf
    if jackknife and is_robust:
        errors, df = jackknife.errors(table, None), jackknife.df
    else:
        terms = quotient(table.events, table.at_risk * table.survivors, 0.0)
        errors = survival * np.sqrt(np.cumsum(terms))
    # A curve that has reached 0 stays there.
    end = np.inf if 0 in survival[-1:] else float(whole.times[-1])
    at_risk = np.append(sizes[whole.events > 0], sizes[-1])
    of_any = _Steps(table.times, survival, np.where(survival, errors, np.nan), end, df, at_risk)
    if not jackknife:
        return [of_any]
    if whole.exits[0].any():
        # The censored may have had their events later, whatever became of the last row at risk.
        end = float(whole.times[-1])
    return [of_any] + [
        of_any._replace(
            values=1 - table.incidence(cause),
            errors=jackknife.errors(table, cause),
            end=end,
            event_free=survival,
        )
        for cause in range(1, causes + 1)
    ]
