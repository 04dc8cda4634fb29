"""The baseline hazard, and the survival curves that follow from it.

A row with relative risk r has the cumulative hazard H(t) = r Σ h over the event times up to t, and
the survival exp(−H). The variance of H has a part from the hazards h and a part from the
coefficients, whose covariance is V (Tsiatis 1981, "A large sample study of Cox's regression
model"):

    var H = r² Σ var h + g' V g,    g = ∂H/∂b.

The interval is symmetric in H, as by default in R's ``survfit``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.errors import DataError, listing
from regformula.inference.survival import Curve, SurvivalCurves
from regformula.models.cox.partial_likelihood import Risks
from regformula.models.cox.sample import Sample
from regformula.numerics.factorization import NullSpace
from regformula.records import record


@record(
    "coxph.baseline",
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
class Baseline(SurvivalCurves):
    """The hazard at each event time, against the mean row of the cohort that was at risk then.

    Attributes
    ----------
    times, strata, cohorts : ndarray
        For each event time, its value, its stratum and its cohort.
    log_totals : ndarray
        The logarithm of the total risk at each event time.
    hazard, variance, slope : ndarray
        h, var h and −∂h/∂b for a row with that risk, which keeps them from overflowing.
    means, offsets : ndarray
        The shifted columns and the offset of each cohort's mean row.
    ends : ndarray
        The last time at which each stratum was observed.
    has_log_log : bool
        Whether intervals may be on the log-log scale. A file of version 0.2 keeps its own.
    """

    times: Array
    strata: Array
    cohorts: Array
    log_totals: Array
    hazard: Array
    variance: Array
    slope: Array
    means: Array
    offsets: Array
    ends: Array
    has_log_log: bool = False

    is_stepped = True

    @classmethod
    def of(cls, sample: Sample, risks: Risks) -> Baseline:
        """Return the baseline of a fit."""
        sets, follow_up = sample.sets, sample.follow_up
        witnesses = np.empty(sets.size, dtype=np.intp)
        witnesses[sets.event_times] = sets.events
        if (codes := sample.rows.groups.get("strata")) is None:
            strata, ends = (
                np.zeros(sets.size, dtype=np.int8),
                np.array([sample.rows.response.max()]),
            )
        else:
            strata, ends = codes[witnesses], np.full(int(codes.max()) + 1, -np.inf)
            np.maximum.at(ends, codes, sample.rows.response)
        hazard, variance, slope = risks.relative_hazard()
        if (sampling := sample.rows.sampling_weights) is not None:
            # An event that stands for w others adds w² to the variance, where w repeats add w.
            weights = sample.likelihood.weights[sets.events]
            squares = np.bincount(sets.event_times, weights * sampling[sets.events])
            variance = variance * squares / np.bincount(sets.event_times, weights)
        return cls(
            times=follow_up.clock[sets.ticks],
            strata=strata,
            cohorts=sets.cohorts[witnesses],
            log_totals=risks.log_totals,
            hazard=hazard,
            variance=variance,
            slope=slope,
            means=sample.means,
            offsets=sample.offsets,
            ends=ends,
            has_log_log=True,
        )

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> Curve:
        """Return a row's curve: by default at the event times of its stratum, and at its end."""
        stratum, skew = self._stratum(fit, row), skew and self.has_log_log
        own = np.flatnonzero(self.strata == stratum)
        own = own[np.argsort(self.times[own], kind="stable")]
        risk, gaps = self._relative_risks(fit, row, own)
        if times is None:
            times = self.times[own]
            is_open = not len(times) or times[-1] < self.ends[stratum]
            times = np.append(times, self.ends[stratum]) if is_open else times
        reached = np.searchsorted(self.times[own], times, side="right")

        def cumulative(steps: Array) -> Array:
            totals = np.concatenate([np.zeros((1, *steps.shape[1:])), steps.cumsum(axis=0)])
            return np.asarray(totals[reached])

        with np.errstate(invalid="ignore", over="ignore"):
            hazard = cumulative(risk * self.hazard[own])
            hazard[times > self.ends[stratum]] = np.nan
            gradient = cumulative(risk[:, None] * (self.hazard[own, None] * gaps - self.slope[own]))
            estimates = fit.infer(hazard, gradient)
            error = np.sqrt(cumulative(risk**2 * self.variance[own]) + estimates.errors**2)
            ends = replace(estimates, errors=error, are_positive=skew).intervals(alpha)
            survival, (high, low) = np.exp(-hazard), np.exp(-np.maximum(ends.T, 0))
            if skew:
                # Before the first event the variance is 0 only for want of data.
                low[(hazard == 0) & (times > 0)] = np.nan
            return Curve(times, survival, survival * error, low, high)

    def _stratum(self, fit: Fit, row: Block) -> int:
        stratum = int(row.rows.groups["strata"][0]) if "strata" in row.rows.groups else 0
        if not 0 <= stratum < len(self.ends) or self.ends[stratum] == -np.inf:
            raise DataError(
                "A new row is in a stratum that the fit did not see, so it has no baseline. "
                f"The strata are {listing(fit.schema.groups['strata'].tolist())}."
            )
        return stratum

    def _relative_risks(self, fit: Fit, row: Block, own: Array) -> tuple[Array, Array]:
        """Return a row's share of the risk at some event times, and its columns less the mean."""
        main, cohorts = fit.working.main, self.cohorts[own]
        centres = self.means @ main.basis.combinations.T
        gaps = row.dense()[:, 0] - centres
        offset = 0.0 if row.rows.offset is None else row.rows.offset[0]
        eta = gaps @ fit.working.coef + offset - self.offsets

        def departures(null: NullSpace) -> Array:
            return null.cleaned(row.shifted_dot(null.vectors) - (self.means @ null.vectors).T)

        if main.separation:
            eta = main.separation.limits(departures(main.separation.null), eta)
        if main.null:
            eta[departures(main.null).any(axis=0)] = np.nan
        with np.errstate(over="ignore"):
            return np.exp(eta[cohorts] - self.log_totals[own]), gaps[cohorts]
