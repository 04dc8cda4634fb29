"""The rows of a Cox model, and working columns that are centred within cohorts.

The partial likelihood compares rows only within a risk set. So a constant may be taken from a
column in each cohort, as if the cohorts were an absorbed factor, and a column that does not vary
within them is aliased. Centring also keeps the relative risks near 1.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import DataError, count
from regformula.models.cox.exact import ExactLikelihood
from regformula.models.cox.partial_likelihood import PartialLikelihood, Turns
from regformula.models.cox.risk_sets import (
    FollowUp,
    RiskSets,
    SubdistributionSets,
    with_competing_events,
)
from regformula.numerics.dense import held_densely
from regformula.numerics.factorization import NullSpace, factorize

# The share of a cohort's mean that the rounding of its sum may leave in a centred column.
_ROUNDING = 1e-10
# Most columns show in this many rows that they are not indicators, and need not be read further.
_FIRST_ROWS = 32


@dataclass(frozen=True, eq=False)
class CoxSample:
    """A design made ready for the partial likelihood.

    Attributes
    ----------
    design : Design
        The rows in the shifted columns Z, the constant included.
    basis : Basis
        The working columns before they are centred.
    root : ndarray
        The upper triangle U with U U' = (W'W)⁻¹, for the centred working columns W.
    null : NullSpace, optional
        The combinations that are constant within cohorts. They vanish in the `main_cohort`.
    means, offsets, totals : ndarray
        For each cohort, the mean of Z, the mean offset and the weight. The last entry is for
        the rows that are never at risk.
    """

    design: Design
    rows: Rows
    follow_up: FollowUp
    ties: str
    likelihood: PartialLikelihood
    basis: Basis
    root: Array
    null: NullSpace | None
    means: Array
    offsets: Array
    totals: Array

    @classmethod
    def of(cls, design: Design, ties: str, cause: object = None) -> CoxSample:
        """Read the times, events and strata of a design. Any other than a ``cause`` competes."""
        rows = held_densely(design, "The Cox model")
        strata = rows.groups.get("strata")
        if ties == "exact":
            # The cases of a matched set are events at one time.
            follow_up = FollowUp(np.ones(1), None, np.zeros(rows.size, np.intp), rows.response > 0)
        else:
            follow_up = follow_up_of(rows)
        if cause is not None:
            is_cause = rows.columns["event"] == design.schema.causes.index(cause) + 1
            weights = np.ones(rows.size) if rows.weights is None else rows.weights
            follow_up = with_competing_events(follow_up, is_cause, strata, weights)
        if not follow_up.event.any():
            raise DataError("No fitted row has an event, so there is nothing to estimate.")
        return cls.centred(design.shifted(), rows, follow_up, ties, strata)

    @classmethod
    def centred(
        cls, design: Design, rows: Rows, follow_up: FollowUp, ties: str, strata: Array | None
    ) -> CoxSample:
        """Return the sample with the given strata. ``design`` says which columns to consider."""
        kind = PartialLikelihood
        if ties == "exact" and strata is not None:
            kind = ExactLikelihood
            follow_up = replace(follow_up, event=cases_with_controls(follow_up, strata))
        sets = SubdistributionSets.of(follow_up, strata)
        weights = np.ones(rows.size) if rows.weights is None else rows.weights
        # The rows that are never at risk form one more cohort, which is the last.
        size = int(sets.cohorts.max()) + 2
        cohorts = np.where(sets.is_at_risk, sets.cohorts, size - 1)
        totals = np.bincount(cohorts, weights, size)
        divisors = np.where(totals > 0, totals, 1)

        def sums(block: Block) -> Array:
            return block.sums_by(block.rows.cells[0], size, block.rows.weights)

        # Each cohort's means of Z, and in a last column that of the response, which is not needed.
        grouped = replace(rows, cells=[cohorts])
        means = design.shifted().with_rows(grouped).reduce(sums, wide=True) / divisors[:, None]

        # A centred column is aliased if no more is left of it than the rounding of its means.
        within = replace(design.basis, kept=design.basis.kept[1:], effects=(means,))
        between = np.sqrt(totals[:-1] @ means[:-1, :-1] ** 2)
        floor = _ROUNDING * between + within.shift.noise(between)
        at_risk = design.with_rows(replace(grouped, weights=weights * sets.is_at_risk))
        factors = factorize(at_risk.with_basis(within), floor)
        x = factors.design.dense()
        x[~sets.is_at_risk] = 0

        offset, offsets = None, np.zeros(size)
        if rows.offset is not None:
            offsets = np.bincount(cohorts, weights * rows.offset, size) / divisors
            offset = np.where(sets.is_at_risk, rows.offset - offsets[cohorts], 0)
        turns = Turns.plan(sets, weights, rows.frequencies, ties)
        sample = cls(
            design,
            rows,
            follow_up,
            ties,
            kind(x, offset, weights, sets, turns),
            basis=replace(factors.design.basis, effects=()),
            root=factors.root,
            null=None,
            means=means[:, :-1],
            offsets=offsets,
            totals=totals,
        )
        return sample if factors.null is None else sample._with_null(factors.null)

    def _with_null(self, null: NullSpace) -> CoxSample:
        """Add the constant to combinations that were found among centred columns."""
        vectors = null.vectors.copy()
        vectors[0] -= self.means[self.main_cohort] @ vectors
        sizes = np.sqrt(null.sizes**2 + self.totals @ self.means**2 / self.totals.sum())
        return replace(self, null=replace(null, vectors=vectors, sizes=sizes))

    @property
    def sets(self) -> RiskSets:
        """The risk sets."""
        return self.likelihood.sets

    @property
    def main_cohort(self) -> int:
        """The cohort with the most events."""
        events = self.sets.events
        return int(np.bincount(self.sets.cohorts[events], self.likelihood.weights[events]).argmax())

    def typical_row(self) -> Array:
        """Return Z in the row that R compares risks with.

        Each raw column is at its mean there, except that indicators, which hold nothing but 0
        and ±1, are at 0.
        """
        row = np.asarray(self.totals @ self.means / self.totals.sum())
        raw = Basis.of(Shift(self.design.layout))
        first_rows = Block(self.rows.part(0, _FIRST_ROWS), raw).dense()
        columns = np.flatnonzero(_are_indicators(first_rows))[1:]
        if len(columns):
            values = self.design.with_basis(replace(raw, kept=columns)).dense().T
            means = values @ self.likelihood.weights / self.totals.sum()
            to_shifted = self.design.basis.shift.to_raw(np.eye(len(row)))
            row -= np.where(_are_indicators(values), means, 0) @ to_shifted[columns]
        return row

    def basis_around(self, row: Array) -> Basis:
        """Return the working columns less their values in one row of Z."""
        size = len(self.basis.kept)
        combinations = self.basis.to_shifted(np.eye(size)).T.copy()
        combinations[:, 0] -= combinations @ row
        return replace(self.basis, replaced=np.arange(size), combinations=combinations)


def follow_up_of(rows: Rows) -> FollowUp:
    """Return when rows are observed, and whether each ends in an event of any cause."""
    follow_up = FollowUp.of(rows.columns.get("start"), rows.response, rows.columns["event"] > 0)
    if follow_up.start is not None and (empty := np.sum(follow_up.start == follow_up.stop)):
        raise DataError(
            f"The start and stop times differ only by rounding in {count(empty, 'row')}. "
            "Correct them, or leave those rows out with subset=."
        )
    return follow_up


def time_warnings(design: Design, rows: Rows) -> list[str]:
    """Warn of negative durations. With start times, the origin may well be arbitrary."""
    negative = np.count_nonzero(rows.response < 0)
    if not negative or "start" in rows.columns:
        return []
    return [
        f"The time in {design.schema.response} is negative in {count(negative, 'row')}, "
        "which count as the earliest. If those are errors or codes for missing values, leave them "
        "out with subset=. If rows enter at different times, write Surv(start, stop, event)."
    ]


def cases_with_controls(follow_up: FollowUp, sets: Array) -> Array:
    """Return which rows are cases in a set that has a control. Other sets have no information."""
    return np.asarray(follow_up.event & (np.bincount(sets, ~follow_up.event) > 0)[sets])


def _are_indicators(columns: Array) -> Array:
    return np.asarray((columns == np.sign(columns)).all(axis=1))
