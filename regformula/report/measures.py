"""The lines under the coefficients of a comparison: what each model is, and how well it fits."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pandas.api.types import is_bool, is_list_like

from regformula.core.fit import Fit
from regformula.core.grouped import GroupEffects
from regformula.core.statistics import LABELS, Label
from regformula.errors import Error, closest
from regformula.formula.terms import Term, term_label
from regformula.report.formats import Style, statistic
from regformula.report.layout import layout_of, shown_statistic
from regformula.report.terms import as_patterns, factor_name

CLASSICAL = ("classical (nonrobust)", "model-based")


class Line(NamedTuple):
    """A label, and a cell for each model."""

    label: str
    cells: list[str]


def description(fits: Sequence[Fit], style: Style) -> list[Line]:
    """Return each model's response and name, and whether it has each absorbed factor."""
    lines = [
        Line("Dependent Variable", [style.label(fit.schema.response) for fit in fits]),
        Line("Model", [style.label(fit.name) for fit in fits]),
    ]
    absorbed = [_absorbed_terms(fit) for fit in fits]
    for key in dict.fromkeys(key for terms in absorbed for key in terms):
        label = next(terms[key] for terms in absorbed if key in terms)
        has_effects = [
            key in terms or key in _dummies(fit) for fit, terms in zip(fits, absorbed, strict=True)
        ]
        cells = ["Yes" if has else "No" for has in has_effects]
        lines.append(Line(f"{_group_label(label, style)} fixed effects", cells))
    return lines


def _absorbed_terms(fit: Fit) -> dict[frozenset[str], str]:
    """Return the labels of the absorbed terms, by their variables in any order."""
    if not fit.working.main.absorbed:
        return {}
    by_label = {term_label(term): _columns_of(term) for term in fit.schema.formula.absorbed}
    labels = [cells.label for cells in fit.working.main.absorbed.cells]
    return {by_label.get(label, frozenset(label.split(":"))): label for label in labels}


def _dummies(fit: Fit) -> set[frozenset[str]]:
    """Return the variables of each term that has only factors, and so is a set of fixed effects."""
    variables = fit.schema.variables
    return {
        _columns_of(term)
        for term in fit.schema.formula.terms
        if all(isinstance(variables.get(variable.label), int) for variable in term)
    }


def _columns_of(term: Term) -> frozenset[str]:
    return frozenset(map(factor_name, term))


def _group_label(label: str, style: Style) -> str:
    """Return the label of a group such as ``state:year``: its own, or one from its variables'."""
    names = label.split(":")
    if label in style.labels or not any(name in style.labels for name in names):
        return style.label(label)
    return " × ".join(map(style.label, names))


def covariances(fits: Sequence[Fit], style: Style) -> list[Line]:
    """Return the type of each model's errors if those differ, and its clusters."""
    lines = []
    kinds = [_kind_of_errors(fit) for fit in fits]
    if len(set(kinds)) > 1:
        lines.append(Line("Standard errors", kinds))
    if any(fit.covariance.clusters for fit in fits):
        ways = [fit.covariance.clusters for fit in fits]
        names = [", ".join(_group_label(name, style) for name in way) for way in ways]
        counts = [" and ".join(map(str, way.values())) for way in ways]
        lines += [Line("Clustered by", names), Line("Clusters", counts)]
    return lines


def _kind_of_errors(fit: Fit) -> str:
    covariance = fit.covariance
    if covariance.description in CLASSICAL:
        return "Classical"
    words = {"nonrobust": "See notes", "cluster": "Clustered", "bootstrap": "Bootstrap"}
    return words.get(covariance.name, covariance.name)


def random_effects(fits: Sequence[Fit], style: Style) -> tuple[list[Line], list[Line]]:
    """Return the standard deviations and correlations of random effects, and the groups' sizes."""
    spreads: dict[str, list[str]] = {}
    sizes: dict[str, list[str]] = {}
    for model, fit in enumerate(fits):
        if (effects := fit.find(GroupEffects)) is None:
            continue
        for (group, term), row in effects.variances(fit).iterrows():
            name = _group_label(group, style)
            effect = f"{', '.join(map(style.label, term.split(', ')))} | {name}" if term else name
            is_pair = math.isnan(row["std_dev"]) and ", " in term
            label = f"{'Corr.' if is_pair else 'SD'} ({effect})"
            cells = spreads.setdefault(label, [""] * len(fits))
            cells[model] = style.number(row["correlation" if is_pair else "std_dev"])
            if group in fit.schema.groups:
                cells = sizes.setdefault(f"Groups: {name}", [""] * len(fits))
                cells[model] = str(len(fit.schema.groups[group]))
    return [Line(*item) for item in spreads.items()], [Line(*item) for item in sizes.items()]


def statistics(
    fits: Sequence[Fit], wanted: str | Sequence[str] | Mapping[str, str] | None, style: Style
) -> dict[str, Line]:
    """Return a line for each statistic, by name: those that are wanted, or else the usual ones."""
    labels = dict(LABELS)
    for fit in fits:
        labels |= layout_of(fit).labels
    texts = {name: "N" if name == "nobs" else label.text for name, label in labels.items()}
    if wanted is None:
        names = [name for name, label in labels.items() if label.compared]
        # Counts first, beside N.
        names.sort(key=lambda name: labels[name].compared != "%d")
    else:
        by_text = {text: name for name, text in texts.items()}
        given = list(wanted) if isinstance(wanted, Mapping) else as_patterns(wanted)
        names = [name if name in labels else by_text.get(name, name) for name in given]
        if isinstance(wanted, Mapping):
            texts |= zip(names, map(str, wanted.values()), strict=True)
    lines = {}
    for name in names:
        label = labels.get(name, Label(name))
        cells = [_cell(shown_statistic(fit, name), label) for fit in fits]
        if any(cells):
            lines[name] = Line(str(style.labels.get(name, texts.get(name, name))), cells)
        elif wanted is not None:
            known = [
                k for k in labels if any(_cell(shown_statistic(f, k), labels[k]) for f in fits)
            ]
            raise Error(f"No model here has the statistic {name!r}. {closest(name, known)}")
    return lines


def _cell(value: object, label: Label) -> str:
    if isinstance(value, numbers.Real):
        return statistic(float(value), label.compared or label.digits)
    return value if isinstance(value, str) else ""


def added(rows: Mapping[str, object], names: Sequence[str], style: Style) -> list[Line]:
    """Return the user's own lines. Each has a list of cells, a dict by model, or one for all."""
    if not isinstance(rows, Mapping):
        raise Error('rows= takes a dict, as in rows={"Controls": ["No", "Yes"]}.')
    lines = []
    for label, given in rows.items():
        if isinstance(given, Mapping):
            by_name = {str(name): value for name, value in given.items()}
            if unknown := [name for name in by_name if name not in names]:
                raise Error(f"rows= names no model {unknown[0]!r}. {closest(unknown[0], names)}")
            values = [by_name.get(name) for name in names]
        elif isinstance(given, Iterable) and is_list_like(given):
            values = list(given)
        else:
            values = [given] * len(names)
        if len(values) != len(names):
            raise Error(f"rows= gives {label!r} {len(values)} cells for {len(names)} models.")
        lines.append(Line(str(label), [_own_cell(value, style) for value in values]))
    return lines


def _own_cell(value: object, style: Style) -> str:
    if is_bool(value):
        return "Yes" if value else "No"
    if isinstance(value, float):
        return style.number(value)
    return "" if value is None else str(value)
