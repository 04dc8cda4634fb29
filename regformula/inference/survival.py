"""Survival curves, cumulative incidence and median times, from any estimate that has curves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula import limits
from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.core.quantities import allows_for_skew, check_alpha
from regformula.data.frame import Frame
from regformula.data.source import Chunk, check_has
from regformula.data.values import Array, Value, as_factor, take
from regformula.design.block import Block
from regformula.design.new_rows import as_table, like_fitted, read_new, rows_of
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, choose, count, warn
from regformula.inference.annotated import AnnotatedFrame
from regformula.records import record

# A curve within this of one half is at it.
_AT_HALF = 2.0**-26
# With fewer at risk than this, an interval is widened by `with_unseen_events`.
FEW_AT_RISK = 10
_HAVE_CURVES = "Use rf.survfit, rf.coxph or rf.survreg."


class SurvivalCurve(NamedTuple):
    """The chance of no event up to each time, with its standard error and interval."""

    time: Array
    survival: Array
    std_error: Array
    conf_low: Array
    conf_high: Array


class RiskTable(NamedTuple):
    """At each time when rows enter or leave: how many are at risk, and how many are censored."""

    times: Array
    at_risk: Array
    censored: Array


class SurvivalCurves(Capability, ABC):
    """The distribution of the time to an event. Gives ``survival`` and its plot.

    Attributes
    ----------
    is_stepped : bool
        Whether a curve stays level between its times.
    has_errors : bool
        Whether it has standard errors and intervals, which a saved fit may have left behind.
    """

    is_stepped: bool = False
    has_errors: bool = True

    @abstractmethod
    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        """Return the curve of a block of one row: at the given times, or else at its own.

        With ``skew``, an interval may move to another scale where the estimate is skewed.
        """

    def estimator(self, fit: Fit) -> str:
        """Return in words what the curves are."""
        return f"that of the fitted {fit.statistic('dist') or fit.name} distribution"

    def groups(self, fit: Fit) -> pd.Index | None:
        """Return the labels of the "strata", if a row's curve depends on nothing else."""
        return None

    def risk_table(self, fit: Fit, row: Block) -> RiskTable | None:
        """Return the fitted rows behind a curve, if it is that of a group."""
        return None

    def standardised(
        self, fit: Fit, rows: Rows, shares: Array, times: Array | None, alpha: float, skew: bool
    ) -> SurvivalCurve:
        """Return the mean curve of some rows, each with its share."""
        fit.design.held('over="rows"')
        raise Error(f'This {fit.name} fit has no curves over="rows". Use rf.coxph or rf.finegray.')

    def medians(self, fit: Fit, rows: Rows, alpha: float) -> Array:
        """Return three lines: each row's median time, and the two ends of R's interval."""
        curves = (self.curve(fit, row, None, alpha, skew=False) for row in _each(fit, rows))
        return np.reshape([median_of(curve) for curve in curves], (-1, 3)).T

    def median_times(self, fit: Fit, rows: Rows) -> Array:
        """Return the medians alone, which may take less work."""
        return np.asarray(self.medians(fit, rows, 0.05)[0])


def with_unseen_events(survival: Array, low: Array, steps: Array, alpha: float) -> Array:
    """Return the lower ends of a band, widened for the events that few at risk could not show.

    A stepped curve and its standard error stay level while the last rows are censored, so in the
    tail the usual interval covers as little as 70%. ``steps`` is what one event would add to the
    cumulative hazard, or 0 to leave an end alone. Seeing no event is compatible with −log α of
    them, which is the "rule of three". That is added in quadrature to the interval's upper arm.
    """
    arm = np.hypot(np.log(survival / low), np.log(alpha) * steps)
    return np.where((steps > 0) & (low > 0), survival * np.exp(-arm), low)


@record("incidence", is_valid=lambda item: len(item.causes) == len(item.complements))
@dataclass(frozen=True, eq=False)
class Incidence(Capability):
    """Gives ``incidence`` and its plot. For each cause it has the curves of one less that."""

    causes: tuple[Hashable, ...]
    complements: tuple[Capability, ...]

    def curves(self) -> Iterator[tuple[Hashable, SurvivalCurves]]:
        """Yield each cause with its curves."""
        for cause, curves in zip(self.causes, self.complements, strict=True):
            if isinstance(curves, SurvivalCurves):
                yield cause, curves

    def without_rows(self, fit: Fit) -> Incidence:
        """Return what each curve keeps."""
        kept = (curves.without_rows(fit) for curves in self.complements)
        return replace(self, complements=tuple(filter(None, kept)))


@dataclass(frozen=True, eq=False, repr=False)
class LogRankTest:
    """The test that groups have one survival curve.

    Attributes
    ----------
    statistic, df, pvalue
        χ², its degrees of freedom and its p-value.
    table : DataFrame
        The observed and the expected events of each group.
    """

    statistic: float
    df: int
    pvalue: float
    table: pd.DataFrame

    def __repr__(self) -> str:
        test = f"chi2 = {self.statistic:.4g} on {self.df} df, p = {self.pvalue:.4g}"
        return f"{self.table.round(2)}\nLog-rank test: {test}"


class LogRank(Capability, ABC):
    """Curves by group. Gives ``logrank``."""

    @abstractmethod
    def test(self, fit: Fit, rho: float, strata: Array | None) -> LogRankTest:
        """Return the test, also within some further strata: a code for each fitted row."""


class ProportionalHazards(Capability, ABC):
    """Coefficients that multiply the hazard at all times. Gives their ratios, and a test of it."""

    @abstractmethod
    def test(self, fit: Fit, transform: str) -> pd.DataFrame:
        """Return for each term the test that its effect does not change with a function of time."""


def proportional_hazards(fit: Fit, transform: str) -> pd.DataFrame:
    """Return the test of proportional hazards."""
    model = fit.require(ProportionalHazards, "test of proportional hazards", "Use rf.coxph.")
    return model.test(fit, transform)


def logrank(fit: Fit, rho: float, strata: str | Sequence[str] | None) -> LogRankTest:
    """Return the log-rank test, within the combinations of some columns."""
    model = fit.require(
        LogRank, "log-rank test", "Use rf.survfit, or see a Cox model's score_pvalue."
    )
    if not isinstance(rho, Real) or not 0 <= rho < np.inf:
        raise Error(f"rho must be 0 or more, as 1 for Peto and Peto's test, not {rho!r}.")
    if strata is None:
        return model.test(fit, rho, None)
    names = [strata] if isinstance(strata, str) else strata
    codes = pd.DataFrame({name: as_factor(_fitted_column(fit, name)).codes for name in names})
    if (gaps := (codes < 0).any()).any():
        name = gaps.idxmax()
        raise DataError(f"{name} has missing values. Add strata({name}) to the formula.")
    return model.test(fit, rho, codes.groupby(list(codes)).ngroup().to_numpy())


@dataclass(frozen=True)
class CurveRequest:
    """Which curves are wanted. `Result.survival` describes each field."""

    data: object = None
    times: ArrayLike | None = None
    alpha: float = 0.05
    arrays: Mapping[str, object] = field(default_factory=dict)
    interval: str = "auto"
    over: str | None = None


def survival_model(fit: Fit) -> SurvivalCurves:
    """Return a fit's survival curves, or raise."""
    return fit.require(SurvivalCurves, "survival curves", _HAVE_CURVES)


def incidence_model(fit: Fit) -> Incidence:
    """Return a fit's cumulative incidence, or raise."""
    return fit.require(Incidence, "cumulative incidence", "Use rf.survfit or rf.finegray.")


def survival_curves(fit: Fit, request: CurveRequest) -> pd.DataFrame:
    """Return the curves of new rows, one under another, indexed by the rows' labels."""
    model = survival_model(fit)
    what = "The chance of no event of any cause" if fit.schema.causes else "Survival"
    return _named(fit, _table(fit, model, request), what, model, request)


def incidence_curves(fit: Fit, request: CurveRequest) -> pd.DataFrame:
    """Return the same for each cause in turn, as the chance of that event so far."""
    tables, curves = [], list(incidence_model(fit).curves())
    for cause, model in curves:
        table = _table(fit, model, request)
        columns = {
            "time": table["time"],
            "cause": [cause] * len(table),
            "incidence": 1 - table["survival"],
            "std_error": table["std_error"],
            "conf_low": 1 - table["conf_high"],
            "conf_high": 1 - table["conf_low"],
        }
        tables.append(pd.DataFrame(columns))
    return _named(fit, pd.concat(tables), "Cumulative incidence", curves[0][1], request)


def _named(
    fit: Fit, table: pd.DataFrame, what: str, model: SurvivalCurves, request: CurveRequest
) -> pd.DataFrame:
    estimator = model.estimator(fit)
    averaged = ["Each curve is the mean over the fitted rows."] if request.over else []
    return AnnotatedFrame.of(table, [f"{what}: {estimator}.", *averaged], estimator=estimator)


def _table(fit: Fit, model: SurvivalCurves, request: CurveRequest) -> pd.DataFrame:
    labels, curves, _ = curves_of(fit, model, request)
    if not model.has_errors:
        _warn_of_no_errors()
    values = np.hstack([np.empty((len(SurvivalCurve._fields), 0)), *curves])
    index = labels.repeat([curve.shape[1] for curve in curves])
    return pd.DataFrame(values.T, index, SurvivalCurve._fields)


def _warn_of_no_errors() -> None:
    warn(
        "These curves have no standard errors or intervals (NaN): those would reveal the rows, "
        "so the saved model left them out. To get them, fit the model again on its data."
    )


def curves_of(
    fit: Fit, model: SurvivalCurves, request: CurveRequest
) -> tuple[pd.Index, list[Array], Mapping[int, Block]]:
    """Return the labels of rows, the curve of each with a line per field, and the usable rows."""
    check_alpha(request.alpha)
    times = None if request.times is None else _checked(request.times)
    options = times, request.alpha, allows_for_skew(request.interval)
    rows: dict[int, Block] = {}
    if request.over is not None:
        labels, settings = _settings(fit, request)
        found = (np.array(model.standardised(fit, at, shares, *options)) for at, shares in settings)
    else:
        labels, usable, places = _rows(fit, model, request)
        rows = dict(zip(places.tolist(), _each(fit, usable), strict=True))
        found = (
            np.array(model.curve(fit, rows[i], *options)) if i in rows else _unknown(times)
            for i in range(len(labels))
        )
    curves, size, lost = [], 0, 0
    for i, curve in enumerate(found):
        curves.append(curve)
        size += curve.shape[1]
        lost += (i in rows or request.over is not None) and bool(np.isnan(curve[1]).any())
        if size / (i + 1) * len(labels) > limits.CURVE_POINTS:
            raise DataError(
                f"These curves would have more than {limits.CURVE_POINTS:,} points in all. "
                "Give fewer rows, or some times=."
            )
    if lost:
        warn(
            f"The survival of {count(lost, 'row')} is NaN where the data cannot tell: past the "
            "last follow-up, or where it depends on a coefficient that has no estimate."
        )
    return labels, curves, rows


def _fitted_column(fit: Fit, name: str) -> Value:
    source, table = fit.design.in_memory("Reading a column")
    check_has(source, name)
    return take(source.read(name), table.places)


def _each(fit: Fit, rows: Rows) -> Iterator[Block]:
    return (Block(rows.part(i, i + 1), fit.design.basis) for i in range(rows.size))


def _rows(fit: Fit, model: SurvivalCurves, request: CurveRequest) -> tuple[pd.Index, Rows, Array]:
    """Return the labels of the rows that are asked for, the usable rows, and their places."""
    if request.data is None:
        if (labels := model.groups(fit)) is None or request.arrays:
            raise Error('Give the rows whose curves you want, or over="rows" for their mean.')
        places = np.arange(len(labels))
        return labels, Rows(len(labels), [], groups={"strata": places}), places
    groups = list(fit.schema.groups)
    chunk, labels = read_new(fit.design, request.data, request.arrays, groups)
    rows = rows_of(fit.design, chunk, also=groups)
    places = np.arange(chunk.size) if rows.positions is None else rows.positions
    return labels, rows.gathered(), places


def _settings(fit: Fit, request: CurveRequest) -> tuple[pd.Index, Iterator[tuple[Rows, Array]]]:
    """Return the labels of some settings, and for each the fitted rows at it, with their shares."""
    choose("value for over=", request.over, ["rows"])
    if request.arrays:
        raise Error('With over="rows", each fitted row keeps its own offset and exposure.')
    own, groups = fit.design.held('over="rows"'), list(fit.schema.groups)
    counts = fit.schema.counts(own)
    shares = np.full(own.size, 1 / own.size) if counts is None else counts / counts.sum()
    if request.data is None:
        return pd.Index(["all"]), iter([(own, shares)])
    frame = Frame(as_table(request.data), keep=False)
    fitted = {
        name: _fitted_column(fit, name) for name in fit.schema.inputs.for_prediction(groups).columns
    }
    for name in frame.names:
        choose("column to set", name, fitted)
    given = frame.head(list(frame.names)).columns

    def at_setting(i: int) -> tuple[Rows, Array]:
        # The fitted column lends its type and its order of levels.
        columns = {
            name: take(
                like_fitted(name, value, fit.schema.forms.get(name)), np.full(len(shares), i)
            )
            for name, value in given.items()
        }
        rows = rows_of(fit.design, Chunk(fitted | columns, len(shares)), also=groups)
        if rows.size < len(shares):
            raise DataError(f"The setting {frame.index[i]!r} has a missing or infinite value.")
        return rows.gathered(), shares

    return frame.index, map(at_setting, range(len(frame.index)))


# Median times


def median_of(curve: SurvivalCurve) -> list[float]:
    """Return when a stepped curve reaches one half, and when the two ends of its band do.

    As in R, a curve that rests at one half has the middle of that stretch, and one that never gets
    there has NaN.
    """
    found = []
    for values in (curve.survival, curve.conf_low, curve.conf_high):
        reached, passed = values < 0.5 + _AT_HALF, values < 0.5 - _AT_HALF
        first, last = reached.argmax(), (passed if passed.any() else reached).argmax()
        found.append(float(curve.time[[first, last]].mean()) if reached.any() else np.nan)
    return found


def has_stepped_medians(fit: Fit, which: str) -> bool:
    """Return whether a prediction is a median that is read off a curve, and so has no formula.

    A model of times that has neither says why it has no curves.
    """
    return which == "median" and which not in fit.predictors and bool(fit.schema.censoring)


class MedianTimes:
    """The median times of some rows: by default the fitted ones. NaN is a median not reached."""

    def __init__(self, fit: Fit, data: object, arrays: Mapping[str, object]) -> None:
        self._fit, self._model = fit, survival_model(fit)
        if data is None and not arrays:
            self._index, self._rows = fit.design.index, fit.design.held("Predicting")
            self._places = np.arange(self._rows.size)
        else:
            request = CurveRequest(data, arrays=arrays)
            self._index, self._rows, self._places = _rows(fit, self._model, request)

    def _spread(self, values: Array) -> Array:
        spread = np.full((len(self._index), *values.shape[1:]), np.nan)
        spread[self._places] = values
        return spread

    @property
    def predicted_mean(self) -> Array:
        """The medians."""
        return self._spread(self._model.median_times(self._fit, self._rows))

    predicted = predicted_mean

    def series(self) -> pd.Series:
        """Return the medians under the rows' labels."""
        return pd.Series(self.predicted_mean, self._index)

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the times at which each curve's band reaches one half."""
        check_alpha(alpha)
        if not self._model.has_errors:
            _warn_of_no_errors()
        return self._spread(self._model.medians(self._fit, self._rows, alpha)[1:].T)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the medians with their intervals."""
        values = np.column_stack([self.predicted_mean, self.conf_int(alpha)])
        return pd.DataFrame(values, self._index, ["median", "conf_low", "conf_high"])


def _checked(times: ArrayLike) -> Array:
    values = np.atleast_1d(np.asarray(times))
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise Error("times must be a number or a list of numbers, in the units of the response.")
    return values.astype(float)


def _unknown(times: Array | None) -> Array:
    """Return the curve of a row with a missing value."""
    curve = np.full((len(SurvivalCurve._fields), 1 if times is None else len(times)), np.nan)
    if times is not None:
        curve[0] = times
    return curve
