"""The baseline hazard, and the survival curves that follow from it.

A row with relative risk r has the cumulative hazard H(t) = r Σ h over the event times up to t, and
the survival exp(−H). The variance of H has a part from the hazards h and a part from the
coefficients, whose covariance is V (Tsiatis 1981, "A large sample study of Cox's regression
model"):

    var H = r² Σ var h + g' V g,    g = ∂H/∂b.

The interval is symmetric in log H. With ``skew=False`` it is so in H, as in R's ``survfit``.
Where few are at risk, it is widened by `with_unseen_events`.

A curve that is standardised over some rows is the mean of theirs. It has the same two parts of
variance, by the delta method, and takes the rows as given (Gail and Byar 1986).

The gradient g needs the sum of the columns over each risk set, and two neighbouring sums differ by
one patient's row. So a saved fit keeps H alone, rounded, and its curves have no standard errors.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import NoRows, Rows
from regformula.errors import DataError, Error, listing
from regformula.inference.covariances.replicates import ratios
from regformula.inference.survival import (
    FEW_AT_RISK,
    SurvivalCurve,
    SurvivalCurves,
    with_unseen_events,
)
from regformula.models.cox.diagnostics import fitted_risks
from regformula.models.cox.partial_likelihood import Risks
from regformula.models.cox.sample import CoxSample
from regformula.numerics.factorization import NullSpace
from regformula.records import FEWEST_ROWS, record

# The decimals of log H that a saved fit keeps. They are about as many digits of H.
_DECIMALS = 5
# A standardised curve costs a pass over the rows at each time, so by default it has no more times.
_MOST_TIMES = 500
# A row whose log risk is this far above a typical one has no survival left after any event.
_LARGEST_LOG_RATIO = 300.0


@dataclass(frozen=True, eq=False)
class _StepCurves(SurvivalCurves):
    """Curves that fall at the event times.

    Attributes
    ----------
    times, strata, cohorts : ndarray
        For each event time, its value, its stratum and its cohort. A cohort's times form a run.
    ends : ndarray
        The last time at which each stratum was observed.
    """

    times: Array
    strata: Array
    cohorts: Array
    ends: Array

    is_stepped = True

    def estimator(self, fit: Fit) -> str:
        """Name the estimator of the baseline."""
        ties = ", with Efron's correction for ties" if fit.statistic("ties") == "efron" else ""
        if fit.schema.causes:
            return f"1 - exp(-H), where H is Breslow's cumulative subdistribution hazard{ties}"
        return f"exp(-H), where H is Breslow's cumulative hazard{ties}"

    def median_times(self, fit: Fit, rows: Rows) -> Array:
        """Return each row's median, from one curve for each stratum."""
        if fit.working.main.null or fit.working.is_separated:
            return super().median_times(fit, rows)
        medians = np.empty(rows.size)
        for stratum in _by_stratum(fit, rows):
            curve = self.curve(fit, stratum.typical, None, 0.05)
            with np.errstate(divide="ignore"):
                reached = np.searchsorted(-np.log(curve.survival), np.log(2) / stratum.ratios)
            medians[stratum.members] = np.append(curve.time, np.nan)[reached]
        return medians

    def _grid(self, fit: Fit, row: Block, times: Array | None) -> _Grid:
        """Return a curve's times: by default the event times of its stratum, and its end."""
        stratum = self._stratum(fit, row)
        events, end = np.flatnonzero(self.strata == stratum), self.ends[stratum]
        events = events[np.argsort(self.times[events], kind="stable")]
        if times is None:
            times = self.times[events]
            if not len(times) or times[-1] < end:
                times = np.append(times, end)
        reached = np.searchsorted(self.times[events], times, side="right")
        return _Grid(times, events, reached, is_late=times > end)

    def _stratum(self, fit: Fit, row: Block) -> int:
        stratum = int(row.rows.groups["strata"][0]) if "strata" in row.rows.groups else 0
        if not 0 <= stratum < len(self.ends) or self.ends[stratum] == -np.inf:
            raise DataError(
                "A new row is in a stratum that the fit did not see, so it has no baseline. "
                f"The strata are {listing(fit.schema.groups['strata'].tolist())}."
            )
        return stratum


class _Hazard(NamedTuple):
    """A cumulative hazard, its gradient in the coefficients, and its variance given those.

    ``next_step`` is what one more event would add where few are at risk, and elsewhere 0.
    """

    times: Array
    values: Array
    gradients: Array
    baseline_variance: Array
    next_step: Array


class _Stratum(NamedTuple):
    """Some rows of one stratum. Their hazards are multiples of that of a typical one.

    Attributes
    ----------
    ratios, gaps : ndarray
        Those multiples, and the rows' working columns less the typical row's.
    """

    members: Array
    typical: Block
    ratios: Array
    gaps: Array


def _by_stratum(fit: Fit, rows: Rows) -> Iterator[_Stratum]:
    main = fit.working.main
    if main.is_separated:
        raise Error(
            'With an infinite coefficient there are no curves over="rows". Ask for single rows, or '
            "join the group that has no events to another."
        )
    codes = rows.groups.get("strata", np.zeros(rows.size))
    for members in pd.Series(codes).groupby(codes).indices.values():
        block = Block(rows.select(members).gathered(), main.basis)
        eta, x = fit.linear(block)[0], block.dense()
        middle = int(np.argsort(eta)[len(eta) // 2])
        ratios = np.exp(np.minimum(eta - eta[middle], _LARGEST_LOG_RATIO))
        if main.null:
            departures = block.shifted_dot(main.null.vectors)
            ratios[main.null.cleaned(departures - departures[:, [middle]]).any(axis=0)] = np.nan
        typical = Block(block.rows.part(middle, middle + 1), main.basis)
        yield _Stratum(members, typical, ratios, x - x[:, [middle]])


class _Grid(NamedTuple):
    """The times of one curve.

    Attributes
    ----------
    events : ndarray
        The positions of its stratum's event times, in order.
    reached, is_late : ndarray
        For each time, how many of those it has reached, and whether it is past the follow-up.
    """

    times: Array
    events: Array
    reached: Array
    is_late: Array

    def cumulative(self, steps: Array) -> Array:
        """Return the sum up to each time, given a step at each of the ``events``."""
        totals = np.concatenate([np.zeros((1, *steps.shape[1:])), steps.cumsum(axis=0)])
        return np.asarray(totals[self.reached])


@record(
    "coxph.baseline",
    left_out=("at_risk", "at_ends"),
    times="float[times]",
    strata="int[times]",
    cohorts="int[times]",
    log_totals="float[times]",
    hazard="float[times]",
    variance="float[times]",
    slope="float[times, working]",
    means="float[cohorts, raw]",
    offsets="float[cohorts]",
    ends="float[strata]",
    is_valid=lambda saved: np.isin(saved.cohorts, np.arange(len(saved.means))).all(),
)
@dataclass(frozen=True, eq=False)
class Baseline(_StepCurves):
    """The hazard at each event time, against the mean row of the cohort that was at risk then.

    Only the files of version 1 hold this record. Newer ones have a `RoundedBaseline`.

    Attributes
    ----------
    log_totals : ndarray
        The logarithm of the total risk at each event time.
    hazard, variance, slope : ndarray
        h, var h and −∂h/∂b for a row with that risk, which keeps them from overflowing.
    means, offsets : ndarray
        The shifted columns and the offset of each cohort's mean row.
    has_log_log : bool
        Whether intervals may be on the log-log scale. A file of version 0.2 keeps its own.
    at_risk, at_ends : ndarray, optional
        The number at risk at each event time, and at the end of each stratum.
    """

    log_totals: Array
    hazard: Array
    variance: Array
    slope: Array
    means: Array
    offsets: Array
    has_log_log: bool = False
    at_risk: Array | None = None
    at_ends: Array | None = None

    @classmethod
    def of(cls, sample: CoxSample, risks: Risks) -> Baseline:
        """Return the baseline of a fit."""
        sets, follow_up = sample.sets, sample.follow_up
        # One of the rows whose event is at each time, which tells that time's stratum and cohort.
        event_rows = np.empty(sets.size, dtype=np.intp)
        event_rows[sets.event_times] = sets.events
        codes = sample.rows.groups.get("strata", np.zeros(sample.rows.size, dtype=np.int8))
        ends = np.full(int(codes.max()) + 1, -np.inf)
        np.maximum.at(ends, codes, sample.rows.response)
        hazard, variance, slope = risks.relative_hazard()
        if (sampling := sample.rows.sampling_weights) is not None:
            # An event that stands for w others adds w² to the variance, where w repeats add w.
            weights = sample.likelihood.weights[sets.events]
            squares = np.bincount(sets.event_times, weights * sampling[sets.events])
            variance = variance * squares / np.bincount(sets.event_times, weights)
        counts = np.ones(len(codes)) if sample.rows.frequencies is None else sample.rows.frequencies
        is_last = sample.rows.response == ends[codes]
        if follow_up.competes is not None:
            is_last |= follow_up.competes
        return cls(
            times=follow_up.clock[sets.ticks],
            strata=codes[event_rows],
            cohorts=sets.cohorts[event_rows],
            log_totals=risks.log_totals,
            hazard=hazard,
            variance=variance,
            slope=slope,
            means=sample.means,
            offsets=sample.offsets,
            ends=ends,
            has_log_log=True,
            at_risk=sets.over_rows(counts),
            at_ends=np.bincount(codes[is_last], counts[is_last], len(ends)),
        )

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        """Return a row's curve, with its standard errors and intervals."""
        return self._with_intervals(fit, self._hazard(fit, row, times), alpha, skew)

    def _hazard(self, fit: Fit, row: Block, times: Array | None) -> _Hazard:
        main, grid = fit.working.main, self._grid(fit, row, times)
        events, cohorts = grid.events, self.cohorts[grid.events]
        # The row's columns and linear predictor, less those of each cohort's mean row.
        centred = row.dense()[:, 0] - self.means @ main.basis.combinations.T
        eta = centred @ fit.working.coef + _offset(row) - self.offsets
        eta = _at_limits(main, row, eta, *self._along_free_directions(main))
        with np.errstate(invalid="ignore", over="ignore"):
            risk = np.exp(eta[cohorts] - self.log_totals[events])
            values = grid.cumulative(risk * self.hazard[events])
            values[grid.is_late] = np.nan
            step_gradients = self.hazard[events, None] * centred[cohorts] - self.slope[events]
            gradients = grid.cumulative(risk[:, None] * step_gradients)
            variance = grid.cumulative(risk**2 * self.variance[events])
        next_step = self._next_step(grid, risk)
        return _Hazard(grid.times, values, gradients, variance, next_step)

    def _next_step(self, grid: _Grid, shares: Array) -> Array:
        """Return `_Hazard.next_step`, given a row's risk over the total at each event time."""
        if self.at_risk is None or self.at_ends is None or not len(grid.events):
            return np.zeros(len(grid.times))
        stratum, at_events = self.strata[grid.events[0]], self.at_risk[grid.events]
        known = np.append(self.times[grid.events], self.ends[stratum])
        at_risk = np.interp(grid.times, known, np.append(at_events, self.at_ends[stratum]))
        # Those who remain are taken to be like those who were at risk at the latest event.
        relative_risk = np.append(0, shares * at_events)[grid.reached]
        return np.where(at_risk < FEW_AT_RISK, relative_risk / at_risk, 0)

    def _with_intervals(self, fit: Fit, hazard: _Hazard, alpha: float, skew: bool) -> SurvivalCurve:
        is_log_log, baseline_variance = skew and self.has_log_log, hazard.baseline_variance
        with np.errstate(all="ignore"):
            given_baseline = fit.infer(hazard.values, hazard.gradients)
            if is_log_log and (fit.covariance.clusters or fit.schema.inputs.replicates):
                baseline_variance = baseline_variance * fit.once(_design_effect)
            std_errors = np.sqrt(baseline_variance + given_baseline.errors**2)

            estimates = replace(given_baseline, errors=std_errors, are_positive=is_log_log)
            survival = np.exp(-hazard.values)
            high, low = np.exp(-np.maximum(estimates.intervals(alpha).T, 0))
            if is_log_log:
                low = with_unseen_events(survival, low, hazard.next_step, alpha)
                # Before the first event the variance is 0 only for want of data.
                low[(hazard.values == 0) & (hazard.times > 0)] = np.nan
            return SurvivalCurve(hazard.times, survival, survival * std_errors, low, high)

    def standardised(
        self, fit: Fit, rows: Rows, shares: Array, times: Array | None, alpha: float, skew: bool
    ) -> SurvivalCurve:
        """Return the mean curve of some rows, each with its share."""
        strata = list(_by_stratum(fit, rows))
        if times is None:
            codes = [self._stratum(fit, stratum.typical) for stratum in strata]
            end, times = self.ends[codes].min(), self.times[np.isin(self.strata, codes)]
            times = np.unique(np.append(times[times < end], end))
            times = times[np.unique(np.linspace(0, len(times) - 1, _MOST_TIMES).astype(int))]
        survival, variance, fall = np.zeros((3, len(times)))
        gradients = np.zeros((len(times), len(fit.working.coef)))
        for stratum in strata:
            typical, own = self._hazard(fit, stratum.typical, times), shares[stratum.members]
            for k, hazard in enumerate(typical.values):
                terms = own * np.exp(-hazard * stratum.ratios)
                survival[k] += terms.sum()
                # How fast each row's term falls as the typical row's hazard rises.
                terms *= stratum.ratios
                gradients[k] += terms.sum() * typical.gradients[k] + hazard * (stratum.gaps @ terms)
                variance[k] += terms.sum() ** 2 * typical.baseline_variance[k]
                fall[k] += terms.sum() * typical.next_step[k]
        with np.errstate(all="ignore"):
            values = np.where(variance == 0, 0, -np.log(survival))
            gradients /= survival[:, None]
            mean = _Hazard(times, values, gradients, variance / survival**2, fall / survival)
        return self._with_intervals(fit, mean, alpha, skew)

    def _along_free_directions(self, main: LinearPredictor) -> list[Array]:
        """Return each cohort's mean along the aliased directions, and the separating ones."""
        spaces = [main.null, main.separating]
        return [self.means @ null.vectors if null else self.means[:, :0] for null in spaces]

    def without_rows(self, fit: Fit) -> RoundedBaseline:
        """Return log H alone, rounded, which gives no row away."""
        main = fit.working.main
        centres = self.means @ main.basis.combinations.T @ fit.working.coef + self.offsets
        log_hazards = np.log(self.hazard) - self.log_totals - centres[self.cohorts]
        runs = np.split(log_hazards, np.flatnonzero(np.diff(self.cohorts)) + 1)
        log_cumulative = np.concatenate([np.logaddexp.accumulate(run) for run in runs])
        aliased, separating = self._along_free_directions(main)
        # The last cohort holds the rows that are never at risk.
        is_hidden = ~np.isin(np.arange(len(self.means)), self.cohorts)
        if main.null or main.is_separated:
            # The mean of a small cohort would be its rows' own values, so its curve is given up.
            is_hidden |= self._sizes(fit) < FEWEST_ROWS
        aliased[is_hidden], separating[is_hidden] = 0, 0
        log_cumulative[is_hidden[self.cohorts]] = np.nan
        return RoundedBaseline(
            times=self.times,
            strata=self.strata.astype(np.min_scalar_type(len(self.ends))),
            cohorts=self.cohorts.astype(np.min_scalar_type(len(self.means))),
            ends=self.ends,
            log_cumulative=log_cumulative.round(_DECIMALS),
            aliased=aliased,
            separating=separating,
        )

    def _sizes(self, fit: Fit) -> Array:
        """Return the number of rows in each cohort. An old file knows only a lower bound."""
        if isinstance(fit.design.table, NoRows):
            return np.bincount(self.cohorts, minlength=len(self.means))
        sets = fit.once(fitted_risks).limit.sets
        return np.bincount(sets.cohorts[sets.is_at_risk], minlength=len(self.means))


@record(
    "coxph.curve",
    times="float[times]",
    strata="int[times]",
    cohorts="int[times]",
    ends="float[strata]",
    log_cumulative="float[times]",
    aliased="float[cohorts, aliased]",
    separating="float[cohorts, separating]",
    is_valid=lambda saved: np.isin(saved.cohorts, np.arange(len(saved.aliased))).all(),
)
@dataclass(frozen=True, eq=False)
class RoundedBaseline(_StepCurves):
    """What a saved fit keeps of the baseline hazard.

    Attributes
    ----------
    log_cumulative : ndarray
        At each event time, log H since its cohort began, for a row whose linear predictor is 0.
    aliased, separating : ndarray
        Each cohort's place along the directions in which the coefficients have no estimate.
    """

    log_cumulative: Array
    aliased: Array
    separating: Array

    has_errors = False

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        """Return a row's curve. Its standard errors and intervals are NaN."""
        grid = self._grid(fit, row, times)
        cohorts, log_cumulative = self.cohorts[grid.events], self.log_cumulative[grid.events]
        eta = np.full(len(self.aliased), row.dense()[:, 0] @ fit.working.coef + _offset(row))
        eta = _at_limits(fit.working.main, row, eta, self.aliased, self.separating)
        is_first = np.diff(cohorts.astype(np.intp), prepend=-1) != 0
        before = np.where(is_first, -np.inf, np.roll(log_cumulative, 1))
        # Each step's share of the H that it reaches. Rounding may have left none.
        shares = -np.expm1(before - log_cumulative)
        with np.errstate(invalid="ignore", over="ignore"):
            steps = np.where(shares == 0, 0, shares * np.exp(eta[cohorts] + log_cumulative))
        survival = np.where(grid.is_late, np.nan, np.exp(-grid.cumulative(steps)))
        return SurvivalCurve(grid.times, survival, *np.full((3, len(survival)), np.nan))


def _design_effect(fit: Fit) -> float:
    """Return by how much clusters raise the variance of the baseline, if they do.

    It is that of the sum of the martingale residuals, which stands for all times.
    """
    _, sample, risks = fit.once(fitted_risks)
    rows, expected = sample.rows, risks.expected
    resid = sample.likelihood.weights * (sample.follow_up.event - expected)
    by_row = resid @ (resid if rows.frequencies is None else resid / rows.frequencies)
    if rows.replicates and (survey := fit.schema.inputs.survey):
        by_cluster = np.dot(survey.factors, ((ratios(rows) - 1) @ resid) ** 2)
    else:
        by_cluster = max(np.sum(np.bincount(codes, resid) ** 2) for codes in rows.clusters)
    return float(max(by_cluster / by_row, 1)) if by_row > 0 else 1.0


def _offset(row: Block) -> float:
    return 0.0 if row.rows.offset is None else float(row.rows.offset[0])


def _at_limits(
    main: LinearPredictor, row: Block, eta: Array, aliased: Array, separating: Array
) -> Array:
    """Return a row's η against each cohort: ±∞ if they are separated, NaN if it is unknown."""

    def departures(null: NullSpace, of_cohorts: Array) -> Array:
        return null.cleaned(row.shifted_dot(null.vectors) - of_cohorts.T)

    if main.separating:
        eta = main.limits(departures(main.separating, separating), eta)
    if main.null:
        eta[departures(main.null, aliased).any(axis=0)] = np.nan
    return eta
