"""Whether the data determine a quantity: the one test behind slopes, means, predictions and tests.

A *free direction* is a change of the coefficients that changes no fitted row. A quantity is
estimable if its derivative along every free direction is zero (Searle, Linear Models, 1971, section
5.4). These derivatives are its *departures* from estimability. `Linearised` carries them, and the
gradient, through every step of a slope or a mean by the chain rule.

Each linear predictor has these kinds of free direction:

- **Aliased columns.** Each null vector v has Z v = 0, for the shifted columns Z. An empty cell and
  a nested factor give these. With absorbed factors Z is taken within their levels, so a column
  that they explain gives one too. A quantity that depends on one is NaN.
- **Separation.** The likelihood keeps rising along these. A linear quantity that depends on them
  goes to its limit, and any other is NaN.
- **Absorbed effects** and **rows at a limit** have estimates but no standard errors. A quantity
  that depends on them keeps its value and has no error. One arbitrary change of the absorbed
  effects stands for all, since a quantity that depends on any is almost sure to move with it.
  The rows that the fit itself left at a limit are an exception. They count in an average as often
  as they were observed, so their estimated variance of 0 is that of any sample mean. Rows that are
  moved to a limit could give a few observations any weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.block import Block, Stack
from regformula.errors import Error, listing, warn

# A departure this small beside its own terms is what rounding leaves when they cancel.
_CANCELLED = 1e-7
_NOT_DETERMINED = (
    "The data does not determine {}, which is NaN: it rests on a column that is aliased, "
    "separated or constant within absorbed levels, or on a cell that has no rows."
)
_RESTS_ON_ABSORBED = (
    "The standard error of {} is NaN, since it depends on the absorbed effects, whose errors are "
    "not estimated. To get it, write the factors as C() terms. Slopes of other columns have one "
    'with which="linear", and under a log link with comparison="ratio".'
)


def inferred(fit: Fit, found: Linearised, labels: list[str], are_linear: bool) -> Quantities:
    """Return quantities with standard errors, or NaN where the data do not determine them."""
    judged = fit.once(Estimability.of).judged(found, labels, are_linear)
    return fit.infer(judged.values, judged.gradients)


def _warn_of(labels: Sequence[str], chosen: Array, message: str) -> None:
    if chosen.any():
        names = dict.fromkeys(labels[i] for i in np.flatnonzero(chosen).tolist())
        warn(message.format(listing(names, quote=False)))


def estimable_linear(fit: Fit, stack: Stack) -> Array:
    """Return the linear predictors of new rows: NaN where they rest on an aliased column."""
    eta = fit.working.linear(stack)
    for values, free, block in zip(eta, fit.once(Estimability.of).each, stack.blocks, strict=True):
        if free.predictor.null:
            values[free.are_undetermined(free.cleaned(free.of_rows(block)))] = np.nan
    return eta


def check_testable(fit: Fit, weights: Array, is_linear: bool) -> None:
    """Raise if hypotheses use a coefficient that has no estimate, unless they are estimable.

    ``weights`` has a row for each hypothesis and a column for each reported parameter. If
    z = 2x is aliased, ``x + 2*z`` can be tested although ``z`` cannot.
    """
    working, lost = fit.working, (weights != 0) & ~np.isfinite(fit.params)
    if is_linear and lost.any() and working.jacobian is None and not working.is_separated:
        on_all = np.zeros((len(weights), len(working.params)))
        on_all[:, fit.shown] = weights
        is_excused, start = np.zeros(on_all.shape, dtype=bool), 0
        for predictor in working.predictors:
            own = on_all[:, start : start + len(predictor.names)]
            if predictor.null:
                vectors = predictor.null.raw()
                departs = _is_beyond_rounding(own @ vectors, np.abs(own) @ np.abs(vectors))
                is_excused[np.ix_(~departs.any(axis=1), start + predictor.null.columns)] = True
            start += own.shape[1]
        lost &= ~is_excused[:, fit.shown]
    if lost.any():
        raise Error(f"{listing(fit.names[lost.any(axis=0)])} has no finite estimate to test.")


def _is_beyond_rounding(departures: Array, sizes: Array) -> Array:
    return np.asarray(np.abs(departures) > _CANCELLED * sizes)


@dataclass(frozen=True, eq=False)
class Linearised:
    """Some quantities, one in each row of every array.

    Attributes
    ----------
    values : ndarray
    gradients : ndarray
        Their derivatives in the working coefficients θ.
    departures : ndarray
        Their derivatives along the free directions.
    departure_sizes : ndarray
        The sum of the absolute terms of each departure, which tells whether they have cancelled.
    """

    values: Array
    gradients: Array
    departures: Array
    departure_sizes: Array

    @classmethod
    def join(cls, parts: Sequence[Linearised]) -> Linearised:
        """Return the quantities of several, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.gradients for part in parts]),
            np.concatenate([part.departures for part in parts]),
            np.concatenate([part.departure_sizes for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> Linearised:
        return Linearised(
            self.values[rows],
            self.gradients[rows],
            self.departures[rows],
            self.departure_sizes[rows],
        )

    def __add__(self, other: Linearised) -> Linearised:
        return Linearised(
            self.values + other.values,
            self.gradients + other.gradients,
            self.departures + other.departures,
            self.departure_sizes + other.departure_sizes,
        )

    def __sub__(self, other: Linearised) -> Linearised:
        with np.errstate(invalid="ignore"):
            return self + other.scaled(-1.0)

    def scaled(self, factor: float) -> Linearised:
        """Return the quantities times a known number."""
        return self.mapped(factor * self.values, np.full(len(self), factor))

    def mapped(self, values: Array, slopes: Array) -> Linearised:
        """Return a function of each quantity, given its values and its derivatives."""
        slopes = slopes[:, None]
        return Linearised(
            values,
            slopes * self.gradients,
            slopes * self.departures,
            np.abs(slopes) * self.departure_sizes,
        )

    def times(self, other: Linearised) -> Linearised:
        """Return the product of each quantity with the other's, by the product rule."""
        product = self.values * other.values
        return self.mapped(product, other.values) + other.mapped(np.zeros(len(self)), self.values)

    def combined(self, weights: Array, values: Array | None = None) -> Linearised:
        """Return a weighted sum for each row of ``weights``.

        With ``values``, return instead the functions that have those values and derivatives.
        """
        if values is None:
            # A quantity that is NaN spoils only the sums that use it.
            values = (weights * np.where(weights == 0, 0.0, self.values)).sum(axis=1)
        return Linearised(
            values,
            weights @ np.nan_to_num(self.gradients),
            weights @ np.nan_to_num(self.departures),
            np.abs(weights) @ np.nan_to_num(self.departure_sizes),
        )


@dataclass(frozen=True, eq=False)
class FreeDirections:
    """The free directions of one linear predictor: aliased, then separating, then absorbed."""

    predictor: LinearPredictor

    @cached
    def aliased(self) -> slice:
        """Which of them come from aliased columns."""
        null = self.predictor.null
        return slice(0, null.vectors.shape[1] if null else 0)

    @cached
    def separating(self) -> slice:
        """Which of them come from separation."""
        null, start = self.predictor.separating, self.aliased.stop
        return slice(start, start + (null.vectors.shape[1] if null else 0))

    @cached
    def count(self) -> int:
        """How many there are."""
        return int(self.separating.stop + self.predictor.absorbs)

    @cached
    def vectors(self) -> Array:
        """Their weights on the shifted columns, one column each."""
        predictor = self.predictor
        vectors = np.zeros((len(predictor.basis.layout.names), self.count))
        if predictor.null:
            vectors[:, self.aliased] = predictor.null.vectors
        if predictor.separating:
            vectors[:, self.separating] = predictor.separating.vectors
        return vectors

    @cached
    def _absorbed_changes(self) -> list[Array]:
        random = np.random.default_rng(0)
        return [random.uniform(1, 2, len(table)) for table in self.predictor.basis.effects]

    def of_rows(self, block: Block) -> Array:
        """Return each row's departure along each direction, with its rounding error."""
        if not self.count:
            return np.empty((0, block.size))
        departures = block.shifted_dot(self.vectors)
        if self.predictor.absorbs:
            departures[-1] += block.rows.absorbed_part(self._absorbed_changes)
        return departures

    def cleaned(self, departures: Array) -> Array:
        """Return the departures of rows, or of a typical move, without rounding error."""
        predictor, departures = self.predictor, departures.copy()
        if predictor.null:
            departures[self.aliased] = predictor.null.cleaned(departures[self.aliased])
        if predictor.separating:
            departures[self.separating] = predictor.separating.cleaned(departures[self.separating])
        return departures

    def limits(self, departures: Array, values: Array) -> Array:
        """Return linear quantities with the limits that separation drives them to."""
        return self.predictor.limits(departures[self.separating], values)

    def are_undetermined(self, departures: Array) -> Array:
        """Return which quantities rest on aliased columns, given their departures in columns."""
        return np.asarray(departures[self.aliased].any(axis=0))


@dataclass(frozen=True, eq=False)
class Estimability:
    """The free directions of a whole fit: each predictor's, and last the share moved to a limit."""

    each: list[FreeDirections]
    spans: list[slice]

    @classmethod
    def of(cls, fit: Fit) -> Estimability:
        """Return those of a fit."""
        each, spans, start = [FreeDirections(p) for p in fit.working.predictors], [], 0
        for directions in each:
            spans.append(slice(start, start + directions.count))
            start += directions.count
        return cls(each, spans)

    @cached
    def has_limits(self) -> bool:
        """Whether some rows are at a limit."""
        return any(directions.predictor.is_separated for directions in self.each)

    @property
    def count(self) -> int:
        """How many departures a quantity has."""
        return int(self.spans[-1].stop + (1 if self.has_limits else 0))

    def judged(self, quantities: Linearised, labels: Sequence[str], is_linear: bool) -> Linearised:
        """Return quantities with NaN for each value or gradient that the data leave open.

        It warns of those, by their labels. ``is_linear`` says that they are linear in θ.
        """
        if not self.count:
            return quantities
        departs = _is_beyond_rounding(quantities.departures, quantities.departure_sizes)
        departures = np.where(departs, quantities.departures, 0.0).T
        values, rests_on_absorbed = quantities.values.copy(), np.zeros(len(quantities), dtype=bool)
        for directions, span in zip(self.each, self.spans, strict=True):
            if is_linear:
                values = directions.limits(departures[span], values)
            else:
                values[departures[span][directions.separating].any(axis=0)] = np.nan
            values[directions.are_undetermined(departures[span])] = np.nan
            if directions.predictor.absorbs:
                rests_on_absorbed |= departures[span][-1] != 0
        has_no_error = rests_on_absorbed | ~np.isfinite(values)
        if self.has_limits:
            # With no gradient at all, every row that matters is at a limit.
            rests_on_limits = (departures[-1] != 0) | ~quantities.gradients.any(axis=1)
            has_no_error |= rests_on_limits
        _warn_of(labels, np.isnan(values), _NOT_DETERMINED)
        _warn_of(labels, rests_on_absorbed & ~np.isnan(values), _RESTS_ON_ABSORBED)
        gradients = np.where(has_no_error[:, None], np.nan, quantities.gradients)
        return Linearised(values, gradients, quantities.departures, quantities.departure_sizes)
