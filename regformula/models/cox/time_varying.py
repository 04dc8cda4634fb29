"""A Cox model with columns that are functions of time: ``tt(x)`` is f(x, t) at the event time t.

The sums of `partial_likelihood` are then no running totals. So each risk set is written out and
summed in turn, which takes time for rows × event times, but memory only for the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import ConvergenceError, DataError, FormulaError, SeparationError, listing
from regformula.models.cox.partial_likelihood import Turns
from regformula.models.cox.risk_sets import RiskSets
from regformula.models.cox.sample import follow_up_of
from regformula.numerics.dense import held_densely
from regformula.numerics.factorization import NullSpace
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.newton import Point, StoppingRule, iterate, moves_on, tolerance_for

TimeFunction: TypeAlias = Callable[[Array, Array], Array]

# A column is aliased if the earlier ones leave less than this share of its information.
_ALIASED = 1e-11
# A coefficient whose variance is this many times what it is at 0 is on its way to infinity.
_VANISHING = 1e7
# So many rows show whether a function looks at one row at a time.
_PROBES = 16


class _RiskSet(NamedTuple):
    """One event time: the rows at risk, their columns as lines, and which have their event."""

    rows: Array | slice
    x: Array
    tied: Array


class PartialSums(NamedTuple):
    """The log partial likelihood and its derivatives, and on request each row's score."""

    loglike: float
    score: Array
    information: Array
    row_scores: Array | None


@dataclass(frozen=True, eq=False)
class TimeVaryingLikelihood:
    """The partial likelihood. Its arrays have the rows sorted by their last event time.

    Attributes
    ----------
    x : ndarray
        A line for each column, before any function of time.
    functions : mapping
        By the number of each line that depends on time, its name and its function.
    order : ndarray
        Where each sorted row is in the design.
    """

    x: Array
    functions: Mapping[int, tuple[str, TimeFunction]]
    rows: Rows
    order: Array
    sets: RiskSets
    turns: Turns
    times: Array

    @classmethod
    def of(
        cls, design: Design, ties: str, functions: Mapping[str, TimeFunction], kept: Array
    ) -> TimeVaryingLikelihood:
        """Read the ``kept`` raw columns of a design. ``functions`` has that of each tt() term."""
        rows, layout = held_densely(design, "The Cox model"), design.layout
        follow_up = follow_up_of(rows)
        if not follow_up.event.any():
            raise DataError("No fitted row has an event, so there is nothing to estimate.")
        sets = RiskSets.of(follow_up, rows.groups.get("strata"))
        order = np.argsort(sets.last, kind="stable")
        events = np.flatnonzero(follow_up.event[order])
        sets = replace(sets, first=sets.first[order], last=sets.last[order], events=events)
        x = np.ascontiguousarray(design.with_layout(layout).dense().T[kept][:, order])
        rows = rows.select(order).gathered()
        if rows.weights is None:
            rows = replace(rows, weights=np.ones(rows.size))
        turns = Turns.plan(sets, np.asarray(rows.weights), rows.frequencies, ties)
        by_line = {
            line: (layout.names[column], functions[label])
            for line, column in enumerate(kept.tolist())
            for label, span in layout.spans.items()
            if label in functions and column in span
        }
        return cls(x, by_line, rows, order, sets, turns, follow_up.clock[sets.ticks])

    def _risk_sets(self) -> Iterator[_RiskSet]:
        sets, numbers = self.sets, np.arange(self.sets.size)
        # The rows at risk at time k lie between the first that leaves after k and the last that
        # has entered by then. Without late entry, they are all those between.
        lows = np.searchsorted(sets.last, numbers, side="right")
        highs = np.searchsorted(np.minimum.accumulate(sets.first[::-1])[::-1], numbers, "right")
        bounds = np.searchsorted(sets.event_times, np.arange(sets.size + 1))
        for k, time in enumerate(self.times):
            rows: Array | slice = slice(lows[k], highs[k])
            tied = sets.events[bounds[k] : bounds[k + 1]] - lows[k]
            if "start" in self.rows.columns:
                entered = np.flatnonzero(sets.first[rows] <= k)
                rows, tied = entered + lows[k], np.searchsorted(entered, tied)
            x = self.x[:, rows].copy()
            for line, (name, function) in self.functions.items():
                x[line] = _evaluated(name, function, x[line], np.full(x.shape[1], time))
            # Rows are only compared within a risk set, so one of them can be the origin.
            x -= x[:, tied[:1]]
            yield _RiskSet(rows, x, tied)

    def at(self, coef: Array, by_row: bool = False) -> PartialSums:
        """Return the sums at some coefficients. The symbols are those of `partial_likelihood`."""
        weights, offset, turns = np.asarray(self.rows.weights), self.rows.offset, self.turns
        loglike, score, information = 0.0, np.zeros(len(coef)), np.zeros((len(coef), len(coef)))
        row_scores = np.zeros(self.x.shape) if by_row else None
        counts = np.round(turns.total_weight / turns.weight)
        for (rows, x, tied), size, weight in zip(
            self._risk_sets(), counts, turns.weight, strict=True
        ):
            eta = coef @ x if offset is None else coef @ x + offset[rows]
            eta -= eta.max()
            w, f = weights[rows], np.arange(size) / size
            risk = np.exp(eta)
            risk *= w
            totals = risk.sum() - f * risk[tied].sum()
            means = ((x @ risk)[:, None] - np.outer(x[:, tied] @ risk[tied], f)) / totals
            hazards = weight / totals
            expected = risk * hazards.sum()
            expected[tied] -= risk[tied] * (f @ hazards)
            loglike += w[tied] @ eta[tied] - weight * np.log(totals).sum()
            score += x[:, tied] @ w[tied] - weight * means.sum(axis=1)
            weighted = x * expected
            information += weighted @ x.T - weight * means @ means.T
            if row_scores is not None:
                own = np.outer(means @ hazards, risk) - weighted
                own[:, tied] -= np.outer(means @ (f * hazards), risk[tied])
                own[:, tied] += w[tied] * (x[:, tied] - means.mean(axis=1, keepdims=True))
                row_scores[:, rows] += own
        if row_scores is not None:
            row_scores = row_scores[:, np.argsort(self.order)]
        return PartialSums(float(loglike), score, information, row_scores)

    def centred(self) -> Array:
        """Return the columns at each row's last event time, less those of the mean row then."""
        means = np.average(self.x, axis=1, weights=self.rows.weights, keepdims=True)
        x, times = self.x - means, self.times[np.maximum(self.sets.last - 1, 0)]
        for line, (_, function) in self.functions.items():
            at_mean = function(means[line].repeat(len(times)), times)
            x[line] = function(self.x[line], times) - at_mean
        return np.asarray(np.nan_to_num(x[:, np.argsort(self.order)]))

    def __call__(self, coef: Array) -> Point | None:
        """Return −2 log L and its derivatives, or None where they cannot be computed."""
        with np.errstate(all="ignore"):
            return _point(coef, self.at(coef))


def _point(coef: Array, sums: PartialSums) -> Point | None:
    is_finite = np.isfinite(sums.loglike) and np.isfinite(sums.information).all()
    root = inverse_root(sums.information) if is_finite else None
    return None if root is None else Point(coef, -2 * sums.loglike, *sums[1:3], root)


def _evaluated(name: str, function: TimeFunction, x: Array, times: Array) -> Array:
    values = np.asarray(function(x, times), dtype=float)
    if values.shape != x.shape:
        raise FormulaError(
            f"For {name}, tt= must return one number for each x and t. For several functions of "
            "time, write tt(x) + tt(I(x)) and give tt= a list."
        )
    if not np.isfinite(values).all():
        raise DataError(f"{name} is infinite or undefined at the event time {times[0]:g}.")
    return values


def _check_rowwise(likelihood: TimeVaryingLikelihood) -> None:
    """Refuse a function such as x * (t − mean(t)), which would differ between the risk sets."""
    events = likelihood.sets.events
    chosen = np.linspace(0, len(events) - 1, _PROBES).astype(int)
    times = likelihood.times[likelihood.sets.event_times[chosen]]
    for line, (name, function) in likelihood.functions.items():
        x = likelihood.x[line, events[chosen]]
        alone = [_evaluated(name, function, x[[i]], times[[i]]) for i in range(_PROBES)]
        if not np.allclose(np.concatenate(alone), _evaluated(name, function, x, times), atol=0):
            raise FormulaError(
                f"For {name}, tt= must look at one x and one t at a time. Write any mean, scale or "
                "knot in it as a number."
            )


class TimeVaryingOptimum(NamedTuple):
    """The estimate, with the log-likelihoods there and at 0."""

    working: Working
    llf: float
    iterations: int
    events: Array
    llnull: float


def maximise(
    design: Design, ties: str, functions: Mapping[str, TimeFunction], maxiter: int, tol: float
) -> TimeVaryingOptimum:
    """Return the maximum of the partial likelihood, by Newton's method from 0."""
    names = design.layout.names
    columns = np.arange(1, len(names))
    likelihood = TimeVaryingLikelihood.of(design, ties, functions, columns)
    with np.errstate(all="ignore"):
        _check_rowwise(likelihood)
        null = likelihood.at(np.zeros(len(columns)))
    kept, aliased = _independent_columns(design, null.information)
    if aliased:
        likelihood = TimeVaryingLikelihood.of(design, ties, functions, columns[kept])
        null = PartialSums(
            null.loglike, null.score[kept], null.information[np.ix_(kept, kept)], None
        )
    events, start = likelihood.order[likelihood.sets.events], _point(np.zeros(len(kept)), null)
    if start is None:
        raise ConvergenceError("The values of tt() are too large to square. Rescale them.")
    unit = likelihood.turns.total_weight.sum() / len(events)
    rule = StoppingRule(tolerance_for(len(events), tol), 1e-14 * len(events), unit)
    run = iterate(moves_on(likelihood), start, rule, maxiter)
    point, cov = run.point, run.point.root @ run.point.root.T
    if (is_infinite := cov.diagonal() > _VANISHING * (start.root**2).sum(axis=1)).any():
        infinite = listing([names[i] for i in columns[kept][is_infinite]], quote=False)
        raise SeparationError(
            f"The partial likelihood is monotone, as when a group has no events in some period, so "
            f"there is no finite estimate for {infinite}. Remove terms, or join levels or periods."
        )
    if not run.has_converged:
        raise ConvergenceError("The partial likelihood did not reach its maximum. Raise maxiter.")
    basis = replace(Basis.of(Shift(design.layout)), kept=columns[kept])
    working = Working.of([LinearPredictor(basis, null=aliased)], point.coef, cov, root=point.root)
    return TimeVaryingOptimum(working, -point.deviance / 2, run.steps, events, null.loglike)


def _independent_columns(design: Design, information: Array) -> tuple[Array, NullSpace | None]:
    """Return the lines that vary within risk sets given the earlier ones, and the others' space."""
    spreads = np.sqrt(information.diagonal().clip(min=0))
    spreads[spreads == 0] = 1
    correlations = information / spreads / spreads[:, None]
    kept: list[int] = []
    vectors = {}
    for j, own in enumerate(correlations):
        slopes = np.linalg.solve(correlations[np.ix_(kept, kept)], own[kept])
        if own[j] - own[kept] @ slopes > _ALIASED:
            kept.append(j)
            continue
        vector = np.eye(1, len(own), j).ravel()
        vector[kept] = -slopes * spreads[j] / spreads[kept]
        # The intercept comes first among the raw columns.
        vectors[j + 1] = np.append(0, vector)
    lines = np.array(kept, dtype=np.intp)
    if not vectors:
        return lines, None
    columns, matrix = np.array(list(vectors)), np.column_stack(list(vectors.values()))
    sizes, noise = np.append(1, spreads), np.zeros(len(columns))
    return lines, NullSpace(Shift(design.layout), columns, matrix, sizes, noise)
