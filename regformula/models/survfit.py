"""Kaplan-Meier and Aalen-Johansen curves by group, and the log-rank test.

At an event time k, Y rows are at risk and d_j have an event of cause j. With h_j = d_j / Y and
h = Σ h_j, the survival and the cumulative incidence of a cause are

    S(t) = Π_{k ≤ t} (1 − h),    F_j(t) = Σ_{k ≤ t} S(k−) h_j.

The variance of S is Greenwood's, S² Σ h / (Y − d). That of F_j, and any with clusters or sampling
weights, is the infinitesimal jackknife's, as in R's survival package: Σ U² over the clusters, where
U is the derivative of the curve by a cluster's weight. With dM_j = dN_j − h_j for a row at risk,

    U(t) = A(t) − F_j(t) B(t),    dB = dM / (Y − d),    dA = S(k−) dM_j / Y + F_j(k) dB.

In a survey the variance is that of the total of the U, as in
`regformula.inference.covariances.survey`.

The log-rank test is the score test of a Cox model with a dummy for each group, with the
hypergeometric variance at tied times (Peto and Peto 1972; Harrington and Fleming 1982).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
from scipy import special

from regformula import limits
from regformula.core.capabilities import OwnCovariance
from regformula.core.fit import Estimate, Fit
from regformula.core.predictor import NoPrediction
from regformula.core.quantities import MOST_SKEW, Quantities
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.codes import renumbered
from regformula.data.values import Array, quotient
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, FormulaError, listing
from regformula.formula.parser import take_special
from regformula.formula.terms import Formula, term_label
from regformula.inference.covariances.survey import Strata
from regformula.inference.hypotheses.score import independent_score_test
from regformula.inference.survival import (
    Incidence,
    LogRank,
    LogRankTest,
    RiskTable,
    SurvivalCurve,
    SurvivalCurves,
    median_of,
)
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.cox.partial_likelihood import PartialLikelihood, Turns
from regformula.models.cox.risk_sets import FollowUp, RiskSets
from regformula.models.cox.sample import follow_up_of, time_warnings
from regformula.records import record, row_free
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots

# The share of a group's weight that rounding may leave at risk after the last row has gone.
_ROUNDING = 1e-13
# With fewer effective clusters than this, intervals use t with one less for their df.
_FEW_CLUSTERS = 10
# With fewer than this, there are no intervals.
_FEWEST_CLUSTERS = 1.5
# A contrast with less than this share of the largest variance in a log-rank test has none.
_NO_VARIANCE = 1e-10
_NO_COEFFICIENTS = NoPrediction(
    "Kaplan-Meier curves have no coefficients. See survival(), incidence() and "
    'predict(which="median"), or for a regression use rf.coxph.'
)
_NO_COVARIANCE = OwnCovariance(
    "none", "its intervals are in medians, survival() and incidence(), and its test is logrank()"
)
row_free("medians")


@model_function
def survfit(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make Kaplan-Meier curves, or the cumulative incidence of competing events, as R does.

    The response is ``Surv(time, event)``, or ``Surv(start, stop, event)`` for late entry. For
    competing events it is ``Surv(time, factor(cause))``, whose first level is censoring. Each
    combination of the terms gets a curve. The log-rank test compares them within any ``strata(g)``.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> lung = rf.datasets.load("survival::cancer")
    >>> km = rf.survfit("Surv(time, status) ~ sex", lung).fit()
    >>> km.predict({"sex": [1, 2]}, which="median").tolist(), round(km.logrank().pvalue, 4)
    ([270.0, 426.0], 0.0013)
    """
    return make_model(formula, data, KaplanMeier(), options)


@dataclass(frozen=True)
class KaplanMeier:
    """The product-limit curve of each group. Its parameters are the median times."""

    supports = frozenset(["weights", "freq_weights"])

    def needs(self, formula: Formula) -> Needs:
        """Read all terms as groups."""
        formula, strata = take_special(formula, "strata")
        formula, clusters = take_special(formula, "cluster")
        compared = tuple(formula.variables)
        within = tuple(dict.fromkeys(variable for term in strata for variable in term))
        if both := [variable for variable in compared if variable in within]:
            raise FormulaError(f"{term_label(tuple(both))} is both a term and in strata().")
        groups = {"strata": compared + within} if compared or within else {}
        if compared and within:
            groups |= {"compared": compared, "within": within}
        return Needs(replace(formula, terms=((),)), "competing", groups=groups, clusters=clusters)

    def fit(self, design: Design) -> Estimate:
        """Estimate the curves."""
        rows, causes = _rows_of(design), design.schema.causes
        follow_up = follow_up_of(rows)
        tables = _life_tables(design, rows, follow_up)
        survival, *of_causes = _curves(design, rows, follow_up, tables)
        medians = _table_of_medians(design, tables, survival)
        params = medians["median"].to_numpy()
        main, unrelated = LinearPredictor(design.basis), np.zeros((len(params), 1))
        working = Working((main,), np.zeros(1), np.empty((0, 0)), params, jacobian=unrelated)
        return Estimate(
            working.params,
            working.cov,
            design.nobs,
            name="Aalen-Johansen" if causes else "Kaplan-Meier",
            names=medians.index.tolist(),
            working=working,
            statistics={
                "events": float(medians["events"].sum()),
                "medians": medians,
                "logrank_pvalue": _logrank_pvalue,
                "df_model": None,
                "df_resid": None,
            },
            tables={"": _for_summary(medians)},
            notes=_notes(design, medians),
            warnings=[*time_warnings(design, rows), *_early_end_warnings(medians.index, tables)],
            capabilities=[
                survival,
                Incidence(causes or ("event",), tuple(of_causes or [survival])),
                _LogRank(),
                Plots({}, default="incidence" if causes else "survival"),
                _LAYOUT,
            ],
            predictors={"mean": _NO_COEFFICIENTS, "linear": _NO_COEFFICIENTS},
            own_covariance=_NO_COVARIANCE,
        )


_LAYOUT = SummaryLayout(
    "model response date nobs events logrank_pvalue",
    left="response model date time",
    right="nobs events logrank_pvalue",
    labels={
        "events": Label("No. Events", "%d", compared="%d"),
        "logrank_pvalue": Label("Log-rank p-value", "%#.4g"),
    },
    lists_parameters=False,
)


def _rows_of(design: Design) -> Rows:
    rows, inputs = design.held("A Kaplan-Meier curve"), design.schema.inputs
    if design.schema.censoring == "left":
        raise FormulaError("Kaplan-Meier curves do not take left censoring. Use rf.survreg.")
    if inputs.weights:
        raise Error("Times to events have no var_weights. Give freq_weights or sampling_weights.")
    if inputs.replicates:
        raise Error("rf.survfit takes no replicate weights. Give the strata and the clusters.")
    if len(rows.clusters) > 1:
        raise Error("Kaplan-Meier curves take one way of clustering. Give the coarser one.")
    if len(_group_labels(design)) > limits.COLUMNS:
        raise DataError(
            f"The terms make more than {limits.COLUMNS:,} groups, and each would get a curve. "
            "Group a measurement with cut(), or use rf.coxph."
        )
    return rows


def _group_labels(design: Design) -> pd.Index:
    return design.schema.groups.get("strata", pd.Index(["all"]))


def _group_codes(rows: Rows) -> Array:
    return rows.groups.get("strata", np.zeros(rows.size, dtype=np.int8))


# The curves


class _LifeTable(NamedTuple):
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

    def at_events(self) -> _LifeTable:
        """Return the table at its event times."""
        kept = np.flatnonzero(self.exits[1:].any(axis=0))
        return _LifeTable(*(values[..., kept] for values in self))

    @property
    def events(self) -> Array:
        """The weight of the events of any cause."""
        return np.asarray(self.exits[1:].sum(axis=0))

    @property
    def survivors(self) -> Array:
        """The weight at risk that has no event."""
        left = self.at_risk - self.events
        return np.where(left > _ROUNDING * self.at_risk.max(initial=0), left, 0)


def _life_tables(design: Design, rows: Rows, follow_up: FollowUp) -> list[_LifeTable]:
    groups, ticks = len(_group_labels(design)), len(follow_up.clock)
    # One long clock runs through the groups in turn.
    moments = np.multiply(_group_codes(rows), ticks, dtype=np.intp)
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
        tables.append(_LifeTable(own_ticks, follow_up.clock[own_ticks], exits[:, own], at_risk))
    return tables


def _tables_of_fit(fit: Fit) -> list[_LifeTable]:
    """Count the rows again, since an estimate keeps no censoring times."""
    rows = fit.design.held("Counting the rows at risk")
    rows = replace(rows, weights=rows.frequencies)
    return _life_tables(fit.design, rows, follow_up_of(rows))


@record("survfit.steps", times="float[times]", values="float[times]", errors="float[times]")
class _Steps(NamedTuple):
    """One curve at its event times, with its standard errors.

    Attributes
    ----------
    end : float
        The last time at which the curve is known.
    df : float
        The degrees of freedom of its intervals.
    """

    times: Array
    values: Array
    errors: Array
    end: float
    df: float


@record("survfit.curves")
@dataclass(frozen=True, eq=False)
class _ProductLimit(SurvivalCurves):
    """For each group, the chance of no event so far: of any cause, or else of one."""

    steps: tuple[_Steps, ...]
    name: str
    is_of_one_cause: bool

    is_stepped = True

    def estimator(self, fit: Fit) -> str:
        return self.name

    def groups(self, fit: Fit) -> pd.Index:
        return _group_labels(fit.design)

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        return self.of_group(int(_known_codes(fit, row.rows)[0]), times, alpha, skew)

    def of_group(self, group: int, times: Array | None, alpha: float, skew: bool) -> SurvivalCurve:
        """Return a curve with R's interval, or with ``skew`` a better one where events are few."""
        steps = self.steps[group]
        reached: Array | slice = slice(1, None)
        if times is not None:
            reached = np.searchsorted(steps.times, times, side="right")
        elif np.isfinite(steps.end) and steps.end not in steps.times[-1:]:
            times = np.append(steps.times, steps.end)
            reached = np.arange(1, len(times) + 1).clip(max=len(steps.times))
        else:
            times = steps.times
        values, errors = np.append(1, steps.values)[reached], np.append(0, steps.errors)[reached]
        values[times > steps.end] = errors[times > steps.end] = np.nan
        df = steps.df if skew else np.inf
        with np.errstate(all="ignore"):
            width = Quantities(values, errors, df, use_t=True).critical(alpha) * errors
            low, high = _log_interval(1 - values if self.is_of_one_cause else values, width)
            if self.is_of_one_cause:
                low, high = 1 - high, 1 - low
            if skew:
                # An interval that is symmetric in log(−log S) stays inside 0 and 1.
                scale = -values * np.log(values)
                power, is_skewed = np.exp(width / scale), errors > MOST_SKEW * scale
                low = np.where(is_skewed, values**power, low)
                high = np.where(is_skewed, values ** (1 / power), high)
                # Before the first event the variance is 0 only for want of data.
                low[(values == 1) & (times > 0)] = np.nan
        return SurvivalCurve(times, values, errors, low, high)

    def medians(self, fit: Fit, rows: Rows, alpha: float) -> Array:
        return np.asarray(self.by_group(alpha)[:, _known_codes(fit, rows)])

    def by_group(self, alpha: float) -> Array:
        """Return each group's median, and the two ends of its interval."""
        groups = range(len(self.steps))
        # Few clusters need the wider band. Otherwise it is R's.
        curves = (self.of_group(g, None, alpha, self.steps[g].df != np.inf) for g in groups)
        return np.array([median_of(curve) for curve in curves]).T

    def risk_table(self, fit: Fit, row: Block) -> RiskTable:
        table = fit.once(_tables_of_fit)[int(_known_codes(fit, row.rows)[0])]
        return RiskTable(table.times, table.at_risk, table.exits[0])


def _log_interval(values: Array, width: Array) -> tuple[Array, Array]:
    """Return the interval of a probability that is symmetric in its logarithm."""
    factor = np.exp(np.where(width == 0, 0, width / values))
    return values / factor, np.minimum(values * factor, 1)


def _known_codes(fit: Fit, rows: Rows) -> Array:
    codes = _group_codes(rows)
    if (codes < 0).any():
        raise DataError(
            "A new row is in a group that the fit did not see, so it has no curve. "
            f"The groups are {listing(_group_labels(fit.design).tolist())}."
        )
    return codes


def _curves(
    design: Design, rows: Rows, follow_up: FollowUp, tables: list[_LifeTable]
) -> list[_ProductLimit]:
    """Return the survival, and then with competing events one less the incidence of each."""
    is_simple = not rows.clusters and rows.sampling_weights is None
    causes = range(1, len(design.schema.causes) + 1)
    jackknives = _jackknives(design, rows, follow_up)
    found: list[list[_Steps]] = []
    for whole in tables:
        table = whole.at_events()
        survival = np.cumprod(table.survivors / table.at_risk)
        before = np.append(1, survival[:-1])
        end = np.inf if 0 in survival[-1:] else float(whole.times[-1])
        jackknife = next(jackknives) if causes or not is_simple else None
        df = jackknife.df if jackknife and not is_simple else np.inf
        if jackknife and not is_simple:
            errors = jackknife.errors(table, before, None, 1 - survival)
        else:
            terms = quotient(table.events, table.at_risk * table.survivors, 0.0)
            errors = survival * np.sqrt(np.cumsum(terms))
        found.append([_Steps(table.times, survival, np.where(survival, errors, np.nan), end, df)])
        for cause in causes if jackknife else ():
            incidence = np.cumsum(before * table.exits[cause] / table.at_risk).clip(max=1)
            errors = jackknife.errors(table, before, cause, incidence) if jackknife else errors
            found[-1].append(_Steps(table.times, 1 - incidence, errors, end, df))
    robust = "clustered" if rows.clusters else "robust"
    robust = "the survey's" if design.schema.inputs.survey else robust
    name = "Kaplan-Meier, with Greenwood's standard errors"
    names = [name if is_simple else f"Kaplan-Meier, with {robust} standard errors"]
    names += [f"Aalen-Johansen, with {robust} standard errors"] * len(causes)
    by_cause = enumerate(zip(*found, strict=True))
    return [_ProductLimit(steps, names[cause], cause > 0) for cause, steps in by_cause]


class _Jackknife(NamedTuple):
    """The rows of one group. Their times are places on the clock.

    Attributes
    ----------
    units : ndarray
        The code of each row's cluster, or without clusters its own.
    df : float
        The degrees of freedom of an interval: infinite unless few units bear on the curve, or
        they are a survey's.
    of_strata : _Jackknife, optional
        In a survey: the same rows with the strata as their units, whose Σ U² is subtracted.
    """

    start: Array
    stop: Array
    causes: Array
    weights: Array
    units: Array
    df: float
    of_strata: _Jackknife | None = None

    def errors(
        self, table: _LifeTable, before: Array, cause: int | None, incidence: Array
    ) -> Array:
        """Return the standard errors of one cause's incidence, or of that of any cause.

        Between a unit's entries and exits, A = A₀ − W a(t) and B = B₀ − W b(t), where W is its
        weight at risk and a and b are the same for all. So Σ U² is a quadratic form in the sum of
        the units' (A₀, B₀, W)², which changes only at an entry or an exit.
        """
        size, weights = len(table.ticks), self.weights
        if not size or np.isnan(self.df):
            return np.full(size, np.nan)
        own_events = table.events if cause is None else table.exits[cause]
        b_at_event, a_at_own = quotient(1, table.survivors, 0.0), before / table.at_risk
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
            variance -= self.of_strata.errors(table, before, cause, incidence) ** 2
        return np.where(incidence > 0, np.sqrt(variance.clip(min=0)), 0)


def _jackknives(design: Design, rows: Rows, follow_up: FollowUp) -> Iterator[_Jackknife]:
    """Yield the rows of each group in turn."""
    survey = design.schema.inputs.survey
    strata = Strata.of(design) if survey else None
    weights = np.ones(rows.size) if rows.weights is None else rows.weights
    units = rows.clusters[0] if rows.clusters else np.arange(rows.size)
    # A row that counts f times has f times the derivative, but only f times its square.
    repeats = np.ones(rows.size) if rows.frequencies is None or rows.clusters else rows.frequencies
    start = np.full(rows.size, -1) if follow_up.start is None else follow_up.start
    codes = _group_codes(rows)
    for own in np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]):
        df = np.inf
        if rows.clusters:
            totals = np.bincount(units[own], weights[own])
            effective = totals.sum() ** 2 / (totals @ totals)
            if effective < _FEW_CLUSTERS:
                df = effective - 1 if effective > _FEWEST_CLUSTERS else np.nan
        times = start[own], follow_up.stop[own]
        scaled = weights[own] / np.sqrt(repeats[own])
        found = _Jackknife(*times, rows.columns["event"][own], scaled, units[own], float(df))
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


# The summary


def _table_of_medians(
    design: Design, tables: list[_LifeTable], survival: _ProductLimit
) -> pd.DataFrame:
    labels, causes = _group_labels(design), design.schema.causes
    names = ["all"]
    if "strata" in design.schema.groups:
        settings = labels.to_frame(index=False).astype(str).to_dict("records")
        names = [", ".join(f"{k}={v}" for k, v in setting.items()) for setting in settings]
    exits = np.array([table.exits.sum(axis=1) for table in tables])
    columns = {"n": exits.sum(axis=1), "events": exits[:, 1:].sum(axis=1)}
    columns |= {f"events: {cause}": exits[:, j] for j, cause in enumerate(causes, 1)}
    columns |= zip(["median", "conf_low", "conf_high"], survival.by_group(0.05), strict=True)
    return pd.DataFrame(columns, names)


def _for_summary(medians: pd.DataFrame) -> pd.DataFrame:
    heads = {"n": "N", "median": "Median", "conf_low": "[0.025", "conf_high": "0.975]"}
    cells = {
        heads.get(name) or f"E{name[1:]}": [
            "not reached" if np.isnan(value) else f"{value:.7g}" for value in values
        ]
        for name, values in medians.items()
    }
    return pd.DataFrame(cells, medians.index)


def _notes(design: Design, medians: pd.DataFrame) -> list[str]:
    notes = ["A median's interval is where the 95% band of its curve crosses one half."]
    schema = design.schema
    if schema.inputs.survey:
        notes.append("Intervals follow the survey's design. The log-rank test ignores its strata.")
    elif schema.inputs.clusters:
        notes.append(f"Standard errors are clustered by {schema.inputs.clusters[0].label}.")
    if schema.inputs.sampling_weights:
        notes.append("Standard errors are robust, and counts are of weights with a mean of 1.")
    if "within" in schema.groups:
        compared, within = (schema.inputs.groups[name].label for name in ("compared", "within"))
        notes.append(f"The log-rank test compares {compared} within {within}.")
    if schema.causes:
        what = "Medians and the log-rank test are" if len(medians) > 1 else "The median is"
        notes.append(f"{what} of the first event of any cause. For each cause see incidence().")
    return notes


def _early_end_warnings(names: pd.Index, tables: list[_LifeTable]) -> list[str]:
    """Warn where late entry leaves so few at risk that a curve ends before others enter."""
    ended = [
        name
        for name, table in zip(names, tables, strict=True)
        if ((table.events > 0) & (table.survivors == 0))[:-1].any()
    ]
    if not ended:
        return []
    return [
        f"The curve of {listing(ended, quote=False)} falls to 0 before its last rows enter, so "
        "those do not count. Start when more are at risk, as in Surv(pmax(start, 70), stop, event)."
    ]


# The log-rank test


class _LogRank(LogRank):
    def test(self, fit: Fit, rho: float, strata: Array | None) -> LogRankTest:
        rows, groups = fit.design.held("The log-rank test"), fit.schema.groups
        name = "compared" if "compared" in groups else "strata"
        if len(groups.get(name, ())) < 2:
            raise Error("The log-rank test compares groups, as in Surv(time, event) ~ arm.")
        if rows.size * len(groups[name]) > limits.DENSE_ENTRIES:
            raise DataError(f"{len(groups[name]):,} groups are too many for the log-rank test.")
        if not rows.columns["event"].any():
            raise DataError("No fitted row has an event, so there is nothing to compare.")
        within = rows.groups.get("within")
        if strata is not None:
            within = strata if within is None else strata * len(groups["within"]) + within
        sets = RiskSets.of(follow_up_of(rows), within)
        weights = np.ones(rows.size) if rows.weights is None else rows.weights
        dummies = np.equal.outer(np.arange(len(groups[name])), rows.groups[name]).astype(float).T
        turns = Turns.plan(sets, weights, None, "breslow")
        null = PartialLikelihood(dummies, None, weights, sets, turns).at(np.zeros(dummies.shape[1]))

        at_risk, events, g = sets.over_rows(weights), turns.total_weight, np.ones(sets.size)
        if rho:
            # Each time counts by a power of the pooled curve of its stratum, just before it.
            shares = pd.Series((1 - events / at_risk).clip(min=0)).groupby(sets.strata)
            g = shares.cumprod().groupby(sets.strata).shift(fill_value=1).to_numpy() ** rho
        observed = (weights[sets.events] * g[sets.event_times]) @ dummies[sets.events]
        expected = (weights * sets.over_times(g * null.hazard)) @ dummies

        variance = null.information(g**2)
        is_robust = bool(rows.clusters) or rows.sampling_weights is not None
        if not is_robust:
            variance = null.information(g**2 * quotient(at_risk - events, at_risk - 1, 1.0))
        values, vectors = np.linalg.eigh(variance)
        kept = values > _NO_VARIANCE * expected.max()
        contrasts = vectors[:, kept] / np.sqrt(values[kept])
        statistic, df = float(np.sum(((observed - expected) @ contrasts) ** 2)), int(kept.sum())
        if not df:
            statistic = np.nan
        elif is_robust:
            scores = weights[:, None] * null.score_residuals(g) @ contrasts
            statistic = independent_score_test(rows, scores)[0]
        table = pd.DataFrame({"observed": observed, "expected": expected}, groups[name])
        return LogRankTest(statistic, df, float(special.chdtrc(df, statistic)), table)


def _logrank_pvalue(fit: Fit) -> float | None:
    try:
        return _LogRank().test(fit, 0, None).pvalue
    except Error:
        # The summary has no such line where there is nothing to compare.
        return None
