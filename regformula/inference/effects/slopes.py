"""What a change in a column does to the prediction, through the whole formula, on average.

Averages are over the observations, and standard errors are by the delta method, as in the R package
marginaleffects (Arel-Bundock, Greifer and Heiss 2024, Journal of Statistical Software 111(9)).
`changes` says what counts as a change in each kind of column.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.core.rubin import fits_of_sets
from regformula.data.values import Array
from regformula.errors import DataError, Error, choose, count
from regformula.formula.terms import term_label
from regformula.inference.annotated import AnnotatedFrame, Measure, annotated, outcomes_of, scale_of
from regformula.inference.effects.averaging import Averager, is_linear
from regformula.inference.effects.back_transform import for_ratios
from regformula.inference.effects.changes import Effects, Found, Rules
from regformula.inference.effects.contrasts import Means, within_settings
from regformula.inference.effects.grid import FittedData, as_list, combinations, data_of_sets
from regformula.inference.effects.moves import Scenario
from regformula.inference.effects.pooled import for_averages, pooled, same_in_all
from regformula.inference.effects.skewed import (
    SkewedDifferences,
    SkewedProducts,
    range_link,
    skew_note,
)
from regformula.inference.estimability import Linearised, inferred
from regformula.inference.parameters import exponentiated
from regformula.numerics.links import Link

_COMPARISONS = {"difference": "changes", "ratio": "ratios", "odds_ratio": "odds ratios"}
# The name of each kind of effect, and the name of a comparison of two such effects.
_MEASURES = {
    "difference": ("Average slope", "Difference of slopes"),
    "ratio": ("Ratio of means", "Ratio of ratios"),
    "odds_ratio": ("Marginal odds ratio", "Ratio of odds ratios"),
}
# Among settings, the key of the effect's own label. No column's name ends in an equals sign.
_EFFECT = "effect="


def slopes(
    fit: Fit,
    variable: str | Sequence[str] | Mapping[str, Any] | None,
    at: Mapping[str, Any] | None,
    by: str | Sequence[str] | None,
    alpha: float,
    comparison: str = "difference",
    weights: str | ArrayLike | None = None,
    which: str | None = None,
    interval: str = "auto",
    pairwise: bool = False,
    adjust: str | None = None,
) -> AnnotatedFrame:
    """Return average slopes and comparisons as a table."""
    choose("comparison", comparison, _COMPARISONS)
    if not pairwise and adjust not in (None, "none"):
        raise Error("adjust= goes with pairwise=True.")
    which = usual_prediction(fit) if which is None else which
    predictor = fit.predictor(which)
    sets = data_of_sets(fit, predictor, "An average slope")
    data, notes = sets[0], list[str]()
    back = None if comparison == "difference" else for_ratios(fit, which)
    rules = Rules(comparison, changes=_changes_by_column(data, variable), back=back)
    names = [data.find(name) for name in as_list(variable)] or shown_columns(data)
    each = [
        _effects_in_set(own, names, at, as_list(by), weights, which, rules, notes) for own in sets
    ]
    labels, settings = same_in_all([layout for layout, _ in each])
    by_field = zip(*(found for _, found in each), strict=True)
    found = Found(*(pooled(fit, parts) for parts in by_field))
    fit = for_averages(fit, found.effects)
    rows = _rows_by_label(labels, labels if variable else in_focus(fit, labels))
    labels, settings = [labels[i] for i in rows], [settings[i] for i in rows]
    are_linear = is_linear(predictor) and comparison == "difference"
    found = found.select(rows)
    link = range_link(predictor, interval)
    if pairwise:
        across = as_list(by) or [k for k, values in data.options(at).items() if len(values) > 1]
        effects = _across(found.effects, labels, settings, across, which, comparison)
        table, quantities, settings, more, adjust = within_settings(
            fit, effects, "pairwise", adjust, alpha, None, are_linear
        )
        labels = [setting.pop(_EFFECT) for setting in settings]
        settings = [s | {"contrast": pair} for s, pair in zip(settings, table.index, strict=True)]
        table = table.set_axis(pd.Index(labels, name="term"))
        notes += [f"Each row compares those at two values of {effects.factor}.", *more]
    else:
        quantities = inferred(fit, found.effects, labels, are_linear)
        table = quantities.table(labels, alpha)
        if link and comparison == "difference":
            notes += _allow_for_skew(table, fit, found, quantities, link, alpha)

    scale = back.scale if back else scale_of(fit, which)
    notes.insert(0, _heading(comparison, scale, weights is not None, back is not None))
    if comparison != "difference":
        table = exponentiated(table)
        notes.append("Tests and intervals are on the log scale.")
    if dropped := data.rows.size - fits_of_sets(fit)[0].design.table.tally.rows:
        notes.append(f"The averages include the {count(dropped, 'row')} that the fit dropped.")
    null = 0 if comparison == "difference" else 1
    measure = Measure(_MEASURES[comparison][pairwise], null, changes=_in_words(rules.changes))
    notes = list(dict.fromkeys(notes))
    return annotated(fit, table, quantities, settings, notes, scale, measure, adjust or "none")


def _heading(comparison: str, scale: str, is_weighted: bool, is_transformed_back: bool) -> str:
    """Return the note that says what the table's estimates are."""
    weighted = "weighted " if is_weighted else ""
    if comparison == "difference":
        return f"Slopes and changes in {scale}, as {weighted}averages over the rows."
    what = _COMPARISONS[comparison].capitalize()
    if is_transformed_back:
        return f"{what} of {scale}, {weighted}over the rows."
    return f"{what} of {weighted}averages over the rows of {scale}."


def _across(
    effects: Linearised,
    labels: list[str],
    settings: list[dict[str, Any]],
    names: list[str],
    which: str,
    comparison: str,
) -> Means:
    """Return effects ready to be compared across the values of some columns, all else alike."""
    if not names:
        raise Error("pairwise=True compares slopes across by=, or across a list of values in at=.")
    levels = [":".join(str(setting[name]) for name in names) for setting in settings]
    families = [
        {_EFFECT: label} | {k: v for k, v in setting.items() if k not in names}
        for label, setting in zip(labels, settings, strict=True)
    ]
    ratio = None if comparison == "difference" else "Ratio"
    return Means(effects, levels, families, which, "", ":".join(names), ratio)


def _effects_in_set(
    data: FittedData,
    names: list[str],
    at: Mapping[str, Any] | None,
    by: list[str],
    weights: str | ArrayLike | None,
    which: str,
    rules: Rules,
    notes: list[str],
) -> tuple[tuple[list[str], list[dict[str, Any]]], Found]:
    """Return the labels and settings of the table's rows, and their effects in one data set."""
    shares, groups = data.shares(by, weights)
    cells = [group | outcome for group in groups for outcome in outcomes_of(data.fit, which)]
    labels, settings, parts = list[str](), [], []
    for setting in combinations(data.options(at)):
        scenario = Scenario(data, setting)
        averager = Averager.of_population(data.fit, which, scenario.rows, shares)
        named, part = Effects(scenario, averager, rules, notes).of(names)
        labels += [label for label in named for _ in cells]
        settings += [setting | cell for _ in named for cell in cells]
        parts.append(part)
    return (labels, settings), Found.join(parts)


def usual_prediction(fit: Fit) -> str:
    """Return the prediction whose slopes are given by default.

    A hazard is known only up to a factor that depends on how the columns are coded. Differences of
    its logarithm do not.
    """
    return "linear" if fit.conventions.is_relative else "mean"


def _changes_by_column(data: FittedData, variable: object) -> dict[str, Any]:
    if not isinstance(variable, Mapping):
        return {}
    changes = {data.find(name): change for name, change in variable.items()}
    if not changes or len(changes) < len(variable):
        raise DataError('Give one change for each column, as in slopes({"age": 10}).')
    return {name: change for name, change in changes.items() if change is not None}


def _in_words(changes: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Return "per 10" or "100 to 150" for each column whose change is not of one unit."""
    return tuple(
        (name, f"per {change:.10g}" if isinstance(change, Real) else "{} to {}".format(*change))
        for name, change in changes.items()
        if not isinstance(change, Real) or change != 1
    )


def _allow_for_skew(
    table: pd.DataFrame, fit: Fit, found: Found, delta: Quantities, link: Link, alpha: float
) -> list[str]:
    """Replace the delta method's tests and intervals of skewed effects, and return the notes."""
    notes, reference = [], found.references
    changed = reference + found.effects
    if changes := SkewedDifferences.among(fit, link, changed, reference, delta.errors):
        changes.correct(table, delta, alpha)
        notes.append(skew_note(link))
    if products := SkewedProducts.among(fit, found.effects, found.sensitivities, delta.errors):
        products.correct(table, delta, alpha)
        notes.append("An imprecise slope is tested as the product of its two factors.")
    return notes


def _rows_by_label(labels: list[str], wanted: list[str]) -> Array:
    """Return the rows that have a wanted label, with those of one label together."""
    rows: dict[str, list[int]] = {label: [] for label in wanted}
    for row, label in enumerate(labels):
        if label in rows:
            rows[label].append(row)
    return np.array([row for found in rows.values() for row in found], dtype=np.intp)


def shown_columns(data: FittedData) -> list[str]:
    """Return the columns that the terms use: only those of the focal terms, if there are such."""
    focus, layout = data.fit.estimate.focus, data.fit.design.layout
    if not focus:
        return [name for name in data.names if name not in data.stratifying]
    wanted: set[str] = set()
    for term in data.schema.formula.terms:
        own_labels = [term_label(term), *(layout.names[i] for i in layout.spans[term_label(term)])]
        if not set(focus).isdisjoint(own_labels):
            wanted.update(name for variable in term for name in data.columns_of(variable.label))
    return [name for name in data.names if name in wanted]


def in_focus(fit: Fit, labels: list[str]) -> list[str]:
    """Return the effects to show. If some of a factor's dummies are focal, only those are."""
    if not fit.estimate.focus:
        return labels
    focal = " ".join(fit.names)
    shown = set()
    for name, group in itertools.groupby(labels, key=lambda label: label.partition("[T.")[0]):
        effects = list(group)
        shown.update([label for label in effects if label.removeprefix(name) in focal] or effects)
    return [label for label in labels if label in shown]
