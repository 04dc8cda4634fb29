"""The reported parameters: what each is, how they are labelled, and their table.

A parameter is a coefficient of some column, term and equation, or of none. Tables and plots need to
know which, to line up several models, to choose terms, and to leave thresholds and dispersions as
they are where coefficients become ratios.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.predictor import ThroughLink
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.layout import Layout
from regformula.errors import Error, listing, warn
from regformula.formula.terms import Term, term_label
from regformula.inference.annotated import AnnotatedFrame
from regformula.inference.survival import ProportionalHazards, SurvivalCurves

# A deviation below this share of the mean is the rounding of the mean of a constant column.
_CONSTANT = 1e-14


@dataclass(frozen=True)
class Parameter:
    """One row of ``tidy``.

    Attributes
    ----------
    name : str
        As in ``params``, such as "inflate_x:g[T.b]".
    equation : str
        The name of its linear predictor, "inflate", if the model has several.
    column : str or None
        The design's column, "x:g[T.b]". A further parameter, such as a threshold, has none.
    term : Term
        The variables of that column's term.
    against : str
        What follows its name where other fits have another contrast of that name: " (vs b)".
    """

    name: str
    equation: str = ""
    column: str | None = None
    term: Term = ()
    against: str = ""

    @property
    def pieces(self) -> list[str]:
        """The column's name for each variable of its term: "x" and "g[T.b]"."""
        column = self.column or self.name
        if len(self.term) < 2:
            return [column]
        pattern = ":".join(rf"({re.escape(variable.label)}(?:\[.*\])?)" for variable in self.term)
        match = re.fullmatch(pattern, column, re.DOTALL)
        return list(match.groups()) if match else [column]

    @property
    def key(self) -> Hashable:
        """What makes it the same in two models, where ``a:b`` is ``b:a``."""
        return self.equation, self.column is None, frozenset(self.pieces), self.against


def parameters_of(fit: Fit) -> list[Parameter]:
    """Return the reported parameters, in the order of ``fit.names``."""
    raw = [each for predictor in fit.working.predictors for each in _coefficients(fit, predictor)]
    positions = np.arange(len(fit.working.params))[fit.shown]
    found = []
    for name, position in zip(fit.names.tolist(), positions.tolist(), strict=True):
        if fit.working.jacobian is not None:
            # A parameter is a coefficient only if it is that one alone, unchanged.
            row = fit.working.jacobian[position]
            used = np.flatnonzero(row)
            position = used[0] if len(used) == 1 and row[used[0]] == 1 else None
        same = None if position is None else raw[position]
        if same is None or same.column is None:
            found.append(Parameter(name))
        elif name.endswith(same.column):
            found.append(Parameter(name, same.equation, same.column, same.term))
        else:
            # The estimator gave the coefficient a name of its own.
            found.append(Parameter(name, "", name, same.term))
    return found


def _coefficients(fit: Fit, predictor: LinearPredictor) -> list[Parameter]:
    layout, schema = predictor.basis.layout, fit.schema
    if predictor.is_constant and predictor.part is None and predictor is not fit.working.main:
        return [Parameter(predictor.name)]
    formulas = [schema.formula, *schema.parts.values()]
    terms = {term_label(term): term for formula in formulas for term in formula.terms}
    term_of = {i: terms.get(label, ()) for label, span in layout.spans.items() for i in span}
    return [
        Parameter(name, predictor.name, column, term_of.get(i, ()))
        for i, (name, column) in enumerate(zip(predictor.names, layout.names, strict=True))
    ]


def told_apart(fits: Sequence[Fit]) -> list[list[Parameter]]:
    """Return each fit's parameters, renamed where one name stands for different contrasts.

    In a fit that lacks the level a, ``g[T.c]`` is c against b. The fit with the most parameters
    keeps the plain name, and the others get ``g[T.c] (vs b)``, with a warning.
    """
    models = [
        list(zip(own := parameters_of(fit), _baselines(fit, own), strict=True)) for fit in fits
    ]
    usual: dict[Hashable, frozenset[str]] = {}
    for model in sorted(models, key=len, reverse=True):
        for parameter, baseline in model:
            usual.setdefault(parameter.key, baseline)

    def marked(parameter: Parameter, baseline: frozenset[str]) -> Parameter:
        if baseline == usual[parameter.key] or not baseline:
            return parameter
        return replace(parameter, against=f" (vs {'; '.join(sorted(baseline))})")

    found = [[marked(*pair) for pair in model] for model in models]
    if renamed := dict.fromkeys(p.name + p.against for own in found for p in own if p.against):
        warn(
            "The fits differ in a factor's reference level, so these are not the contrasts of the "
            f"same name in the others: {listing(renamed, 4)}. The intercept, and terms that "
            "interact with the factor, also refer to that level. Choose a reference that every "
            "fit has."
        )
    return found


def _baselines(fit: Fit, parameters: Sequence[Parameter]) -> list[frozenset[str]]:
    """Return the levels, of factors and of the response, that each parameter is set against."""
    schema, levels_of = fit.schema, dict[str, list[str]]()
    for layout in (schema.layout, *schema.layouts.values()):
        for group in layout.groups:
            references = []
            for factor, coding in group.codings:
                levels = schema.levels[schema.inputs.factors[factor]]
                # Sum, Helmert and polynomial contrasts depend on all the levels.
                against = levels if coding.column_of is None else levels[coding.column_of < 0]
                references += [", ".join(map(str, against))] if len(against) else []
            levels_of |= {layout.names[position]: references for position in group.positions}
    # Where equations are named after outcomes, as "y=b" is, the one that has none is the reference.
    outcomes = {f"{schema.response}={outcome}": str(outcome) for outcome in schema.outcomes}
    equations = {parameter.equation for parameter in parameters}
    base = [outcome for name, outcome in outcomes.items() if name not in equations]
    return [
        frozenset([*levels_of.get(p.column or "", ()), *(base if p.equation in outcomes else ())])
        for p in parameters
    ]


def ratio_name(fit: Fit) -> str | None:
    """Return what an exponentiated coefficient is, if the link makes it a ratio."""
    if fit.find(ProportionalHazards):
        return "Hazard ratio"
    if fit.link.name == "logit":
        return "Odds ratio"
    if fit.link.name != "log":
        return None
    if fit.find(SurvivalCurves):
        return "Time ratio"
    if any(predictor.part for predictor in fit.working.predictors[1:]):
        return "Ratio"
    if fit.conventions.event or fit.statistic("estimates_risks"):
        return "Risk ratio"
    # Models of counts have an exposure, or a dispersion that is fixed at 1.
    return "Rate ratio" if fit.schema.inputs.offsets or fit.scale == 1 else "Ratio of means"


# Their labels: a list, or a table with a column for each outcome


def labelled(fit: Fit, values: Array) -> pd.Series | pd.DataFrame:
    """Return a copy of one value for each parameter, with its labels."""
    outcomes = fit.conventions.outcomes
    if not outcomes:
        return pd.Series(values.copy(), fit.names.view(), copy=False)
    table = values.reshape(len(outcomes), -1).T
    return pd.DataFrame(table, fit.working.main.basis.layout.names, copy=True)


def index_of(fit: Fit) -> pd.Index:
    """Return the labels of the parameters, one after another."""
    outcomes = fit.conventions.outcomes
    if not outcomes:
        return fit.names
    levels = [outcomes, fit.working.main.basis.layout.names]
    return pd.MultiIndex.from_product(levels, names=[fit.schema.response, None])


def labelled_ends(fit: Fit, ends: pd.DataFrame) -> pd.DataFrame:
    """Return confidence intervals under the labels that go with the parameters' shape."""
    if not fit.conventions.outcomes:
        return ends
    return pd.DataFrame(ends.to_numpy(), index_of(fit), ["lower", "upper"])


# Their table: as they are, as ratios, or in standard deviations


def tidy(fit: Fit, alpha: float, exponentiate: bool, standardize: bool) -> pd.DataFrame:
    """Return each reported parameter with its test and interval."""
    if not (exponentiate or standardize):
        return fit.coefficients.table(fit.names, alpha)
    fit.working.require_terms("standardize=" if standardize else "exponentiate=")
    notes, quantities = [], fit.coefficients
    if standardize:
        factors, note = _standardising_factors(fit, parameters_of(fit))
        errors = quantities.errors * np.where(factors > 0, factors, np.nan)
        quantities = replace(quantities, values=quantities.values * factors + 0.0, errors=errors)
        notes.append(note)
    table = quantities.table(fit.names, alpha)
    if exponentiate:
        stays = ~_are_coefficients(fit)
        table = exponentiated(table, ~stays)
        but = f", except {', '.join(fit.names[stays])}" if stays.any() else ""
        notes.append(
            f"Estimates and intervals are exponentiated{but}. The errors are by the delta method, "
            "and the tests are of a ratio of 1."
        )
    return AnnotatedFrame.of(table, notes)


def exponentiated(table: pd.DataFrame, rows: Array | slice = slice(None)) -> pd.DataFrame:
    """Return a table of broom's columns with rows on the scale of ratios. Tests do not change."""
    values = table.to_numpy(copy=True)
    column = dict(zip(table.columns.tolist(), values.T, strict=True))
    with np.errstate(over="ignore", invalid="ignore"):
        for name in ("estimate", "conf_low", "conf_high"):
            column[name][rows] = np.exp(column[name][rows])
        column["std_error"][rows] *= column["estimate"][rows]
    return pd.DataFrame(values, table.index, table.columns, copy=False)


def ratio_table(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the exponentiated coefficients, and any further parameters as they are."""
    return exponentiated(fit.coefficients.table(fit.names, alpha), _are_coefficients(fit))


def odds_ratios(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return `ratio_table`, or raise if its ratios are not of odds."""
    if fit.link.name != "logit":
        raise AttributeError(f"Odds ratios need the logit link, not {fit.link.name}. See tidy().")
    return ratio_table(fit, alpha)


def _are_coefficients(fit: Fit) -> Array:
    """Return which parameters multiply a column, as a threshold or a dispersion does not."""
    return np.array([parameter.column is not None for parameter in parameters_of(fit)], dtype=bool)


def hazard_ratios(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the exponentiated coefficients of a model of proportional hazards."""
    fit.require(ProportionalHazards, "hazard ratios", "Use rf.coxph, or see tidy().")
    return exponentiated(fit.coefficients.table(fit.names, alpha))


def _standardising_factors(fit: Fit, parameters: list[Parameter]) -> tuple[Array, str]:
    """Return what to multiply each parameter by, and a sentence that says so."""
    if fit.absorbs and fit.link.name != "identity":
        raise Error("Standardised coefficients are not available for a GLM with absorbed factors.")
    layouts = {predictor.name: predictor.basis.layout for predictor in fit.working.predictors}
    deviations: dict[Layout, Array] = {}
    factors = np.full(len(parameters), np.nan)
    for i, parameter in enumerate(parameters):
        layout = layouts.get(parameter.equation, fit.design.layout)
        if parameter.column in layout.names:
            if layout not in deviations:
                deviations[layout] = deviations_of(fit.design.with_layout(layout))
            factors[i] = deviations[layout][layout.names.index(parameter.column)]
    is_linear = fit.predictor() == ThroughLink() and not fit.schema.censoring
    if not (is_linear and deviations):
        note = "Each coefficient is per standard deviation of its column, dummies included."
        return np.where(factors > 0, factors, np.nan), note
    note = "Coefficients are in standard deviations of the response, per one of their column."
    return factors / next(iter(deviations.values()))[-1], note


def deviations_of(design: Design) -> Array:
    """Return the standard deviation of each column and, last, of the response."""

    def values(block: Block) -> Array:
        return np.vstack([block.dense(), block.response])

    sums, total = design.reduce(lambda b: (values(b) @ b.weights, b.weights.sum()), wide=True)
    means = (sums / total)[:, None]
    squares = design.reduce(lambda b: (values(b) - means) ** 2 @ b.weights, wide=True)
    # Each trial is an observation, as it would be in a row of its own.
    has_trials = design.schema.inputs.trials or design.schema.inputs.weights_are_counts
    nobs = max(design.nobs, total) if has_trials else design.nobs
    deviations = np.sqrt(squares / total * nobs / (nobs - 1))
    return np.where(deviations > _CONSTANT * np.abs(means[:, 0]), deviations, 0.0)
