"""Cox's proportional hazards model: the hazard of a row is h₀(t) exp(x·b), for any h₀."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NoReturn, Unpack

import numpy as np

from regformula.compat import twins
from regformula.core.capabilities import (
    Comparable,
    Conventions,
    Deviance,
    Lacks,
    Leverage,
)
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working, aliasing_warnings
from regformula.data.threads import own_threads
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import Error, FormulaError, choose, count, listing
from regformula.formula.parser import crossed_in, parse_expression, take_special
from regformula.formula.terms import Formula, Term, Variable, in_order, is_call
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.cox import diagnostics
from regformula.models.cox.baseline import Baseline
from regformula.models.cox.sample import CoxSample
from regformula.models.cox.search import maximise, separation_of
from regformula.numerics.separation import separation_warning
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots

_EFRON_EXEMPTION = {"weights against repeats": "repeats tie, which changes Efron's sums"}
_NO_LEVERAGE = (
    "A Cox model has no leverages. For robust errors use HC0 or clusters, and to check the fit see "
    "resid_deviance and proportional_hazards()."
)
_LAYOUT = SummaryLayout(
    "model response date nobs events ties df_model concordance aic bic llf llr_pvalue score_pvalue "
    "ph_pvalue",
    left="response model ties date time converged cov",
    right="nobs events df_model concordance llf llr_pvalue score_pvalue ph_pvalue",
    title="Cox proportional hazards",
    labels={
        "events": Label("No. Events", "%d", compared="%d"),
        "ties": Label("Ties", "%s", in_glance=False),
        "concordance": Label("Concordance", "%.3f", compared="%.4f", kin="fit"),
        "score_pvalue": Label("Log-rank p-value", "%#.4g"),
        "ph_pvalue": Label("Prop. hazards p", "%#.4g"),
    },
)


@model_function
def coxph(formula: str, data: object, ties: str = "efron", **options: Unpack[Options]) -> Model:
    """Make a Cox proportional hazards model, as R's ``survival::coxph`` does.

    The response is ``Surv(time, event)``, or ``Surv(start, stop, event)`` for late entry and for
    predictors that change over time. ``strata(g)`` gives each level of g its own baseline hazard,
    and ``cluster(id)`` asks for clustered errors.

    Parameters
    ----------
    formula, data
    ties : {"efron", "breslow"}
        How to count events that share a time.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> lung = rf.datasets.load("survival::cancer")
    >>> res = rf.coxph("Surv(time, status) ~ age + sex", lung).fit()
    >>> res.hazard_ratios()["estimate"].round(3).to_dict()
    {'age': 1.017, 'sex': 0.599}
    """
    choose("value for ties=", ties, ["efron", "breslow"])
    return make_model(formula, data, Cox(ties), options)


@dataclass(frozen=True)
class Cox:
    """The maximum of the partial likelihood."""

    ties: str = "efron"

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Take out the strata and the clusters."""
        formula, strata = take_special(_with_strata_as_factors(formula), "strata")
        formula, clusters = take_special(formula, "cluster")
        # The baseline hazard is the intercept, so factors are coded as they are beside one.
        formula = replace(formula, terms=in_order([(), *formula.terms]))
        crossed = tuple(dict.fromkeys(variable for term in strata for variable in term))
        groups = {"strata": crossed} if crossed else {}
        return Needs(formula, "censored", groups=groups, clusters=clusters)

    def fit(self, design: Design, maxiter: int = 100, tol: float = 1.0) -> Estimate:
        """Estimate the coefficients. A ``tol`` can only tighten the default."""
        if design.schema.censoring == "left":
            raise FormulaError("The Cox model does not take left censoring. Use rf.survreg.")
        with own_threads(design.entries):
            sample = CoxSample.of(design, self.ties)
            limit, point, iterations = maximise(sample, maxiter, tol)
        # Against the typical row, every risk might be 0 or infinite in the limit.
        reference = sample.typical_row() if limit is sample else limit.means[limit.main_cohort]
        predictor = LinearPredictor(
            limit.basis_around(reference), null=sample.null, separation=separation_of(sample, limit)
        )
        working = Working.of([predictor], point.coef, point.root @ point.root.T, root=point.root)
        rank, llf, events = len(sample.basis.kept), point.risks.loglike, _count_events(sample)
        return Estimate(
            working.params,
            working.cov,
            design.nobs - rank,
            link="log",
            use_t=False,
            name="CoxPH",
            shown=range(1, len(working.params)),
            working=working,
            statistics={
                "llf": llf,
                "llnull": diagnostics.llnull,
                "k_params": rank,
                "k_constant": 1,
                "df_model": float(rank),
                # The information grows with the events, so R counts those.
                "bic": float(rank * np.log(events) - 2 * llf),
                "prsquared": None,
                "events": events,
                "ties": self.ties,
                "concordance": diagnostics.concordance,
                "score_pvalue": diagnostics.score_pvalue,
                "ph_pvalue": diagnostics.ph_pvalue,
                "resid_schoenfeld": diagnostics.schoenfeld_residuals,
                "converged": True,
                "iterations": iterations,
            },
            tables={"Hazard ratios": diagnostics.hazard_ratio_table} if rank else {},
            notes=_strata_notes(sample),
            warnings=[
                *_time_warnings(sample),
                *_monotone_warnings(working),
                *_aliasing_warnings(sample, predictor),
            ],
            capabilities=[
                Baseline.of(limit, point.risks),
                diagnostics.ScoreResiduals(),
                diagnostics.PartialProfile(),
                diagnostics.HazardChecks(),
                diagnostics.RESIDUALS,
                Deviance(),
                twins.Twin(twins.cox),
                Lacks(Leverage, _NO_LEVERAGE),
                Plots({"fit": _no_scatter}, default="survival"),
                _LAYOUT,
            ],
            exemptions=_EFRON_EXEMPTION if self.ties == "efron" else {},
            comparable=Comparable(self),
            conventions=_conventions(sample, self.ties),
        )


def _with_strata_as_factors(formula: Formula) -> Formula:
    """Read ``x:strata(g)`` as R does: as ``x:C(g) + strata(g)``, where the strata span C(g)."""

    def as_factors(variable: Variable) -> list[Variable]:
        if not is_call(variable, "strata"):
            return [variable]
        return [parse_expression(f"C({column.code})") for column in crossed_in(variable, "strata")]

    terms: list[Term] = []
    for term in formula.terms:
        if len(term) > 1:
            terms += [(variable,) for variable in term if is_call(variable, "strata")]
            term = tuple(factor for variable in term for factor in as_factors(variable))
        terms.append(term)
    strata = [variable for variable in formula.variables if is_call(variable, "strata")]
    spanned = tuple(factor for variable in strata for factor in as_factors(variable))
    return replace(formula, terms=in_order(terms), spanned=(spanned,))


def _conventions(sample: CoxSample, ties: str) -> Conventions:
    strata = sample.design.schema.groups.get("strata")
    within = "" if strata is None else f" within {' and '.join(sorted(map(str, strata.names)))}"
    return Conventions(
        "linear",
        corrects_clusters=False,
        mean="the relative hazard",
        likelihood_of=f"the order of events{within}, with {ties.capitalize()}'s ties",
        left_sides=("log(hazard / baseline)",),
        has_intercept_on_left=True,
    )


def _no_scatter(*_: object) -> NoReturn:
    raise Error('A Cox model predicts risks, not times. Plot "survival", or the "effect" on risk.')


def _count_events(sample: CoxSample) -> float:
    events, frequencies = sample.sets.events, sample.rows.frequencies
    return float(len(events) if frequencies is None else frequencies[events].sum())


def _strata_notes(sample: CoxSample) -> list[str]:
    if (codes := sample.rows.groups.get("strata")) is None:
        return []
    labels = sample.design.schema.groups["strata"]
    has_rows = np.bincount(codes, minlength=len(labels)) > 0
    has_events = np.bincount(codes[sample.sets.events], minlength=len(labels)) > 0
    names = " and ".join(map(str, labels.names))
    notes = [f"Stratified by {names} ({count(has_rows.sum(), 'level')})."]
    if idle := labels[has_rows & ~has_events].tolist():
        notes.append(f"Strata with no events say nothing of the coefficients: {listing(idle)}.")
    return notes


def _time_warnings(sample: CoxSample) -> list[str]:
    """Warn of negative durations. With start times, the origin may well be arbitrary."""
    negative = np.count_nonzero(sample.rows.response < 0)
    if not negative or sample.follow_up.start is not None:
        return []
    return [
        f"The time in {sample.design.schema.response} is negative in {count(negative, 'row')}, "
        "which count as the earliest. If those are errors or codes for missing values, leave them "
        "out with subset=. If rows enter at different times, write Surv(start, stop, event)."
    ]


def _monotone_warnings(working: Working) -> list[str]:
    if not working.is_separated:
        return []
    # The first column is the intercept, whose place the baseline hazard takes.
    names = [name for name in working.main.separated_names if name != working.main.names[0]]
    cause = "the partial likelihood is monotone, as when a group has no events"
    return [separation_warning(cause, names)]


def _aliasing_warnings(sample: CoxSample, predictor: LinearPredictor) -> list[str]:
    null = sample.null
    if null is None or not sample.design.collect(null.departures).any():
        return aliasing_warnings([predictor])
    names = listing([predictor.names[column] for column in null.columns], quote=False)
    return [
        f"Aliased columns have no estimate (NaN): {names}. Given the other columns, they do not "
        "vary within any risk set, as when the strata determine them."
    ]
