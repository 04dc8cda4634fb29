"""Cox's proportional hazards model: the hazard of a row is h₀(t) exp(x·b), for any h₀."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias, Unpack, cast

import numpy as np

from regformula.compat import twins
from regformula.core.capabilities import (
    Comparable,
    Conventions,
    Deviance,
    Lacks,
    Leverage,
    Profile,
)
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.predictor import NoPrediction
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working, aliasing_warnings
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import Error, FormulaError, choose, count, listing
from regformula.formula.parser import arguments, crossed_in, parse, parse_expression, take_special
from regformula.formula.terms import Formula, Term, Variable, in_order, is_call, term_label
from regformula.inference.survival import ProportionalHazards, SurvivalCurves
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.cox import diagnostics, time_varying
from regformula.models.cox.baseline import Baseline
from regformula.models.cox.sample import CoxSample, time_warnings
from regformula.models.cox.search import CoxOptimum, maximise, separation_of
from regformula.numerics.newton import Objective
from regformula.numerics.separation import separation_warning
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots

TimeFunctions: TypeAlias = time_varying.TimeFunction | Sequence[time_varying.TimeFunction]

_EFRON_EXEMPTION = {"weights against repeats": "repeats tie, which changes Efron's sums"}
_NO_LEVERAGE = (
    "A Cox model has no leverages. For robust errors use HC0 or clusters, and to check the fit see "
    "resid_deviance and proportional_hazards()."
)
_VARIES = (
    "With tt() the hazard ratios change over time, so the fit has no {}. For the log hazard ratio "
    'at one time, combine the coefficients, as in t_test("x + 2 * tt(x) = 0"). For curves, fit '
    "strata(x) in place of tt(x). For residuals, fit the model without it."
)
LAYOUT = SummaryLayout(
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
def coxph(
    formula: str,
    data: object,
    ties: str = "efron",
    tt: TimeFunctions | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a Cox proportional hazards model, as R's ``survival::coxph`` does.

    The response is ``Surv(time, event)``, or ``Surv(start, stop, event)`` for late entry and for
    predictors that change over time. ``strata(g)`` gives each level of g its own baseline hazard,
    and ``cluster(id)`` asks for clustered errors.

    Parameters
    ----------
    formula, data
    ties : {"efron", "breslow"}
        How to count events that share a time.
    tt : callable or list of callable, optional
        What a term ``tt(x)`` is at the time t, as in ``lambda x, t: x * np.log(t)``, for an effect
        that changes over time. It is given arrays. A list has a function for each such term.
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
    if tt is not None:
        if not all(map(callable, tt if isinstance(tt, (list, tuple)) else [tt])):
            raise Error("tt= takes a function of x and t, or a list with one for each tt() term.")
        if not any(is_call(variable, "tt") for variable in parse(formula).variables):
            raise Error('tt= is for a term in tt(), as in "Surv(time, event) ~ x + tt(x)".')
    return make_model(formula, data, Cox(ties, tt), options)


@dataclass(frozen=True)
class Cox:
    """The maximum of the partial likelihood."""

    ties: str = "efron"
    tt: TimeFunctions | None = None

    supports = ROW_OPTIONS

    def needs(self, formula: Formula, takes_tt: bool = True) -> Needs:
        """Take out the strata and the clusters."""
        if takes_tt:
            formula = _with_tt_as_columns(formula, self.tt is not None)
        elif any(is_call(variable, "tt") for variable in formula.variables):
            raise FormulaError("Only rf.coxph takes a term in tt().")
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
        if self.functions(design).keys() & design.layout.spans.keys():
            return self._fit_varying(design, maxiter, tol)
        with own_threads(design.entries):
            sample = CoxSample.of(design, self.ties)
        estimate, (limit, point, _) = partial_estimate(sample, maxiter, tol)
        return replace(
            estimate,
            statistics={
                **estimate.statistics,
                "concordance": diagnostics.concordance,
                "score_pvalue": diagnostics.score_pvalue,
                "ph_pvalue": diagnostics.ph_pvalue,
                **diagnostics.SCHOENFELD,
            },
            tables={"Hazard ratios": diagnostics.hazard_ratio_table} if sample.root.size else {},
            capabilities=[
                Baseline.of(limit, point.risks),
                *estimate.capabilities,
                diagnostics.PartialProfile(),
                diagnostics.HazardChecks(),
                diagnostics.RESIDUALS,
                Deviance(),
                twins.Twin(twins.cox),
                plots("survival"),
                LAYOUT,
            ],
        )

    def functions(self, design: Design) -> dict[str, time_varying.TimeFunction]:
        """Return the function of each tt() term, by its label."""
        if self.tt is None:
            return {}
        labels = [v.label for v in design.schema.formula.variables if v.label.startswith("tt(")]
        given = [self.tt] * len(labels) if callable(self.tt) else self.tt
        if labels and len(given) != len(labels):
            raise Error(
                f"tt= has {count(len(given), 'function')}, for the terms {listing(labels)}."
            )
        return dict(zip(labels, given, strict=False))

    def _fit_varying(self, design: Design, maxiter: int, tol: float) -> Estimate:
        functions = self.functions(design)
        with own_threads(design.entries):
            optimum = time_varying.maximise(design, self.ties, functions, maxiter, tol)
        working, rows = optimum.working, design.held("The Cox model")
        estimate = _estimate(design, rows, self.ties, working, *optimum[1:4])
        unknown = NoPrediction(_VARIES.format("predictions, slopes or residuals"))
        return replace(
            estimate,
            statistics={**estimate.statistics, "llnull": optimum.llnull, "concordance": None},
            tables={"Hazard ratios": diagnostics.hazard_ratio_table},
            notes=[*estimate.notes, "A term in tt() is its function of time at each event."],
            warnings=[*estimate.warnings, *_unvarying_warnings(working.main)],
            capabilities=[
                _VaryingScores(),
                _VaryingLikelihood(),
                Deviance(),
                Lacks(Leverage, _VARIES.format("leverages")),
                Lacks(SurvivalCurves, _VARIES.format("survival curves")),
                Plots({"schoenfeld": _no_schoenfeld}, default="coefficients"),
                LAYOUT,
            ],
            predictors={"mean": unknown, "linear": unknown},
        )


def partial_estimate(sample: CoxSample, maxiter: int, tol: float) -> tuple[Estimate, CoxOptimum]:
    """Maximise a sample's likelihood, and return what all models of this folder report of it."""
    with own_threads(sample.design.entries):
        limit, point, iterations = optimum = maximise(sample, maxiter, tol)
    # Against the typical row, every risk might be 0 or infinite in the limit.
    reference = sample.typical_row() if limit is sample else limit.means[limit.main_cohort]
    predictor = LinearPredictor(
        limit.basis_around(reference), null=sample.null, separation=separation_of(sample, limit)
    )
    working = Working.of([predictor], point.coef, point.root @ point.root.T, root=point.root)
    design, llf, events = sample.design, point.risks.loglike, sample.sets.events
    estimate = _estimate(design, sample.rows, sample.ties, working, llf, iterations, events)
    warnings = [*_monotone_warnings(working), *_aliasing_warnings(sample, predictor)]
    capabilities = [diagnostics.ScoreResiduals(), Lacks(Leverage, _NO_LEVERAGE)]
    warnings = [*estimate.warnings, *warnings]
    return replace(estimate, warnings=warnings, capabilities=capabilities), optimum


def _estimate(
    design: Design,
    rows: Rows,
    ties: str,
    working: Working,
    llf: float,
    iterations: int,
    events: Array,
) -> Estimate:
    rank = working.main.rank - 1
    total = float(len(events) if rows.frequencies is None else rows.frequencies[events].sum())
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
            "bic": float(rank * np.log(total) - 2 * llf),
            "prsquared": None,
            "events": total,
            "ties": ties,
            "converged": True,
            "iterations": iterations,
        },
        notes=_strata_notes(design, rows, events),
        warnings=time_warnings(design, rows),
        exemptions=_EFRON_EXEMPTION if ties == "efron" else {},
        comparable=Comparable(Cox(ties)),
        conventions=_conventions(design, ties),
    )


def plots(default: str) -> Plots:
    """Return the plots of a model of hazards."""
    return Plots({"fit": _no_scatter, "schoenfeld": diagnostics.plot_schoenfeld}, default)


def _varying_likelihood(fit: Fit) -> time_varying.TimeVaryingLikelihood:
    estimator = cast("Cox", fit.estimator)
    functions, kept = estimator.functions(fit.design), fit.working.main.basis.kept
    return time_varying.TimeVaryingLikelihood.of(fit.design, estimator.ties, functions, kept)


class _VaryingScores(diagnostics.ScoreResiduals):
    def scores(self, fit: Fit) -> Array:
        return np.asarray(fit.once(_varying_likelihood).at(fit.working.coef, True).row_scores)

    def centred(self, fit: Fit) -> Array:
        return fit.once(_varying_likelihood).centred()


class _VaryingLikelihood(ProportionalHazards, Profile):
    def test(self, fit: Fit, transform: str) -> NoReturn:
        raise Error("The test of a tt() term's coefficient is the test of proportional hazards.")

    def objective(self, fit: Fit) -> Objective:
        return fit.once(_varying_likelihood)


def _with_tt_as_columns(formula: Formula, has_function: bool) -> Formula:
    """Give each ``tt(x)`` the columns of x under its own name."""
    terms: list[Term] = []
    for term in formula.terms:
        for call in (variable for variable in term if is_call(variable, "tt")):
            positional, keywords = arguments(call)
            if len(term) > 1 or len(positional) != 1 or keywords:
                raise FormulaError(
                    f"{term_label(term)}: tt() takes one column and stands alone. For an "
                    "interaction write tt(I(x * z))."
                )
            if not has_function:
                raise Error(
                    f"{call.label} needs its function, as in tt=lambda x, t: x * np.log(t)."
                )
            term = (replace(call, tree=positional[0].tree),)
        terms.append(term)
    return replace(formula, terms=tuple(terms))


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


def _conventions(design: Design, ties: str) -> Conventions:
    strata = design.schema.groups.get("strata")
    within = "" if strata is None else f" within {' and '.join(sorted(map(str, strata.names)))}"
    return Conventions(
        "linear",
        corrects_clusters=False,
        mean="the relative hazard",
        likelihood_of=f"the order of events{within}, with {ties.capitalize()}'s ties",
        left_sides=("log(hazard / baseline)",),
        has_intercept_on_left=True,
        is_relative=True,
    )


def _no_scatter(*_: object) -> NoReturn:
    raise Error('A Cox model predicts risks, not times. Plot "survival", or the "effect" on risk.')


def _no_schoenfeld(*_: object) -> NoReturn:
    raise Error(_VARIES.format("Schoenfeld residuals"))


def _strata_notes(design: Design, rows: Rows, events: Array) -> list[str]:
    if (codes := rows.groups.get("strata")) is None:
        return []
    labels = design.schema.groups["strata"]
    has_rows = np.bincount(codes, minlength=len(labels)) > 0
    has_events = np.bincount(codes[events], minlength=len(labels)) > 0
    names = " and ".join(map(str, labels.names))
    notes = [f"Stratified by {names} ({count(has_rows.sum(), 'level')})."]
    if idle := labels[has_rows & ~has_events].tolist():
        notes.append(f"Strata with no events say nothing of the coefficients: {listing(idle)}.")
    return notes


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
    return _unvarying_warnings(predictor)


def _unvarying_warnings(predictor: LinearPredictor) -> list[str]:
    if (null := predictor.null) is None:
        return []
    names = listing([predictor.names[column] for column in null.columns], quote=False)
    return [
        f"Aliased columns have no estimate (NaN): {names}. Given the other columns, they do not "
        "vary within any risk set, as when the strata determine them."
    ]
