"""Several models side by side, as a journal prints them."""

from __future__ import annotations

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pandas.api.types import is_bool, is_list_like

from regformula.core.capabilities import Comparisons, GroupEffects
from regformula.core.fit import Fit
from regformula.core.statistics import LABELS, Label
from regformula.design.smooths import Smooth
from regformula.errors import Error, choose, closest, listing
from regformula.formula.terms import Term, term_label
from regformula.inference.hypotheses.nesting import same_rows
from regformula.inference.parameters import ratio_name
from regformula.report import medical
from regformula.report.effect_table import EffectTable, columns_of
from regformula.report.layout import event_of, layout_of, notes_of, relabelled, shown_statistic
from regformula.report.report import Report
from regformula.report.table import Span, Style, Table, confidence, statistic
from regformula.report.terms import (
    CoefficientRow,
    Estimates,
    Patterns,
    as_patterns,
    factor_name,
    lined_up,
    response_label,
    selected,
    variable_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CLASSICAL = ("classical (nonrobust)", "model-based")
_SHOWN = {"se": "standard errors", "t": "test statistics", "p": "p-values", "ci": "intervals"}
_NO_COMPARISON = "so their measures of fit do not compare."
_SENTENCE_END = re.compile(r"(?<=\.) ")
# A sentence that tells the analyst what to call: an imperative, rf.x, a method or a keyword.
_ADVICE = re.compile(
    r"^(?:Use|Write|Add|Refit|See|Give|Check|Test|Choose) |\brf\.\w|\w\(\)"
    r'|\b(?:fit|conf_int|predict|plot)\(|\w=(?:[ .,]|$)| [a-z_]+="\w+"(?!\))'
)
# A sentence about what only the fit's own summary shows.
_OF_SUMMARY = re.compile(r"^FMI is |^The summary of each set")


@dataclass(frozen=True)
class Choices:
    """What a comparison holds. ``rf.compare`` describes each."""

    keep: Patterns
    drop: Patterns
    order: Patterns
    statistics: Patterns | Mapping[str, str]
    rows: Mapping[str, object]
    show: Patterns
    exponentiate: bool | Sequence[bool] | None
    notes: bool | str | Sequence[str]
    spans: Sequence[str | None] | None = None
    is_medical: bool = False
    interval: str = "auto"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Report):
    """A `Report` of several models, which can also be drawn."""

    _models: Sequence[Estimates] = field(default=(), kw_only=True)
    _rows: Sequence[CoefficientRow] = field(default=(), kw_only=True)
    _choices: Choices = field(kw_only=True)
    _labels: Mapping[str, str] | None = field(default=None, kw_only=True)
    _medical: medical.Listing | None = field(default=None, kw_only=True)

    def plot(self, kind: str = "coefficients", ax: Axes | None = None) -> Figure:
        """Draw the table's coefficients with their intervals, in a colour for each model.

        Unless ``keep=`` chose them, the intercept, spline bases and further parameters are left
        out. Unless ``exponentiate=`` said, ratios are drawn if all the models have them.
        ``kind="event"`` draws their event studies instead. A medical table draws all its lines,
        with its numbers beside them.
        """
        from regformula.report.plots import canvas, event, forest, medical

        choose("kind of plot", kind, ["coefficients", "event"])
        if kind == "event":
            fits = [(model.name, model.fit) for model in self._models]
            options = canvas.PlotOptions(labels=self._labels, alpha=self._models[0].alpha)
            return canvas.shown_once(event.draw_several(fits, ax, options))
        if self._medical:
            as_ratios = forest.share_ratios(self._models, self._rows)
            return canvas.shown_once(medical.draw(self._medical, as_ratios, ax))
        rows = self._rows if self._choices.keep is not None else forest.usual(self._rows)
        models = self._models
        if self._choices.exponentiate is None:
            models = forest.on_best_scale(models, rows)
        figure: Figure = canvas.shown_once(forest.draw(models, rows, ax))
        return figure


def comparison(
    columns: Sequence[Sequence[Fit | EffectTable]],
    names: Sequence[str],
    style: Style,
    choices: Choices,
) -> Comparison:
    """Return a column for each model: its estimates, what it is, and its measures of fit.

    In a medical table, several models may share a column.
    """
    results = [result for column in columns for result in column]
    places = [i for i, column in enumerate(columns) for _ in column]
    flags = _for_each(choices.exponentiate, len(columns))
    ratios = [flags[i] for i in places]
    if choices.is_medical and choices.exponentiate is None:
        ratios = [isinstance(each, Fit) and bool(ratio_name(each)) for each in results]
    models = columns_of(results, [names[i] for i in places], ratios, style.alpha, choices.interval)
    fits, ratios = [model.fit for model in models], [model.as_ratios for model in models]
    shown = [] if choices.show == "none" else as_patterns(choices.show)
    for kind in shown:
        choose("value for show=", kind, _SHOWN)
    if not any(fit.has_covariance for fit in fits):
        shown, style = [], replace(style, stars=False)
    if choices.interval != "auto" and "ci" not in shown and not choices.is_medical:
        raise Error('interval= goes with show="ci", or with the medical layout.')

    every_row = lined_up(models, style.labels)
    described = description(fits, style)
    if any(model.scale != "Coefficient" for model in models) and not choices.is_medical:
        described.insert(2, Line("Estimates", [model.scale for model in models]))
    described += curves(fits, _left_out(every_row, choices), style)
    for label, cells in added(choices.rows, names, style):
        described.append(Line(label, [cells[i] for i in places]))
    described += covariances(fits, style)
    spreads, measures, statistics = _measures(models, style, choices)
    further = [spreads, described, measures]

    # What drop= names is either one of those lines, or coefficients.
    dropped = as_patterns(choices.drop)
    labels = {line.label for lines in further for line in lines}
    labels -= {name for row in every_row for name in row.names}
    patterns = [pattern for pattern in dropped if pattern not in labels]
    rows = selected(every_row, choices.keep, patterns, choices.order)
    hidden, responses = labels.intersection(dropped), described[0]
    # A medical table has one outcome, whose name would only widen the columns.
    has_one_response = choices.is_medical and len(set(responses.cells)) == 1
    blocks = []
    for lines in further:
        kept = [line for line in lines if line.label not in hidden]
        kept = [line for line in kept if line is not responses or not has_one_response]
        blocks.append([Line(style.label(line.label), line.cells) for line in kept])

    listed = None
    if choices.is_medical:
        rows = medical.usual(rows, any(ratios)) if choices.keep is None else rows
        ends = itertools.accumulate(map(len, columns), initial=0)
        shared = list(itertools.starmap(range, itertools.pairwise(ends)))
        counts = [
            None if _is_repeat(models, i) else fit.once(medical.counts_of)
            for i, fit in enumerate(fits)
        ]
        listed = medical.Listing(models, counts, rows, style, shared)
        table = listed.table(blocks)
        notes = [_legend([], False, style), *listed.notes]
        is_named = responses.label in hidden or (event_of(fits[0]) and not fits[0].schema.censoring)
        if has_one_response and choices.notes is True and not is_named:
            notes.append(f"The response is {responses.cells[0]}.")
    else:
        estimates = [line for row in rows for line in _lines_of(row, models, shown, style)]
        table = Table.of_blocks([estimates, *blocks], "l" + "d" * len(names), ["", *names])
        notes = [_legend(shown, any(ratios), style)]
    if choices.spans is not None:
        edges = listed.edges if listed else range(1, len(names) + 2)
        table = replace(table, spans=[*_spanning(choices.spans, edges), *table.spans])
    if choices.interval != "auto":
        notes.append(f"Intervals are by the {choices.interval} method. The tests are Wald's.")
    if plain := _not_exponentiated(rows, ratios):
        notes.append(f"Not exponentiated: {listing(plain, quote=False)}.")
    if choices.notes is True:
        notes += map(_for_readers, _cautions(fits, statistics))
        notes += _model_notes(models, style)
    elif choices.notes:
        notes += as_patterns(choices.notes)
    report = Comparison(
        style.title or "", [table], _choices=choices, _labels=style.labels, _medical=listed
    )
    return replace(report, notes=[note for note in notes if note], _models=models, _rows=rows)


def _measures(
    models: Sequence[Estimates], style: Style, choices: Choices
) -> tuple[list[Line], list[Line], list[str]]:
    """Return the lines of random effects, those of sizes and statistics, and the latter's names."""
    fits, wanted = [model.fit for model in models], choices.statistics
    spreads, groups = random_effects(fits, style)
    if choices.is_medical:
        counts = [fit.once(medical.counts_of) for fit in fits]
        groups = [Line(*line) for line in medical.totals(counts).items()] + groups
        if wanted is None:
            wanted = [] if all(counts) else ["nobs"]
    statistics = _statistic_lines(fits, wanted, style)
    for i in range(len(models)):
        if _is_repeat(models, i):
            for line in (*spreads, *(v for name, v in statistics.items() if name != "nobs")):
                line.cells[i] = ""
    measured = list(statistics.values())
    after_n = list(statistics).index("nobs") + 1 if "nobs" in statistics else 0
    return spreads, [*measured[:after_n], *groups, *measured[after_n:]], list(statistics)


def _is_repeat(models: Sequence[Estimates], i: int) -> bool:
    """Return whether a column has the effects of a fit that an earlier column describes."""
    return type(models[i]) is not Estimates and any(m.fit is models[i].fit for m in models[:i])


def _left_out(rows: list[CoefficientRow], choices: Choices) -> list[CoefficientRow]:
    """Return the rows that the table leaves out without being asked to."""
    if not choices.is_medical or choices.keep is not None:
        return []
    usual = set(medical.usual(rows, False))
    return [row for row in rows if row not in usual]


def _for_each(exponentiate: bool | Sequence[bool] | None, size: int) -> list[bool]:
    if exponentiate is None or isinstance(exponentiate, bool):
        return [bool(exponentiate)] * size
    if not isinstance(exponentiate, list | tuple) or len(exponentiate) != size:
        raise Error(f"exponentiate= takes True, False, or one of those for each of {size} models.")
    return [bool(each) for each in exponentiate]


def _not_exponentiated(rows: Sequence[CoefficientRow], ratios: list[bool]) -> list[str]:
    """Return the further parameters of models whose coefficients are ratios."""
    further = [row for row in rows if row.parameter.column is None]
    return [row.label for row in further if any(ratios[model] for model in row.positions)]


def _spanning(headings: Sequence[str | None], edges: Sequence[int]) -> list[list[Span]]:
    """Return a row of headings, each over the neighbouring models that share it, or no row.

    Model i has the columns from ``edges[i]`` up to ``edges[i + 1]``.
    """
    size = len(edges) - 1
    if not isinstance(headings, list | tuple) or len(headings) != size:
        raise Error(
            f"spans= takes a list with a heading, or None, for each of {size} models, as in "
            '["Men", "Men", "Women", "Women"].'
        )
    spans = []
    for heading, run in itertools.groupby(range(size), headings.__getitem__):
        models = list(run)
        if heading not in (None, ""):
            spans.append(Span(str(heading), edges[models[0]], edges[models[-1] + 1]))
    return [spans] if spans else []


def _lines_of(
    row: CoefficientRow, models: Sequence[Estimates], shown: list[str], style: Style
) -> list[Line]:
    """Return a parameter's estimates, and a line for each thing that is shown under them."""
    columns = []
    for i, model in enumerate(models):
        if i not in row.positions or model.is_absorbed(row.positions[i]):
            columns.append([""] * (1 + len(shown)))
            continue
        if not model.fit.has_covariance:
            columns.append([style.number(model.values[row.positions[i], 0]), *[""] * len(shown)])
            continue
        estimate, error, statistic, p, low, high = model.values[row.positions[i]].tolist()
        values = [estimate, *[error] * ("se" in shown), *[low, high] * ("ci" in shown)]
        text, *beside = style.alike(values, model.precision(row.positions[i]))
        under = {
            "se": "".join(beside[:1]),
            "t": style.plain(statistic),
            "p": style.p_value(p),
            "ci": ", ".join(beside[-2:]),
        }
        enclosed = [_enclosure(kind, shown) % under[kind] for kind in shown]
        # Stars would say that a mean is not zero, which nobody doubted.
        columns.append([text + ("" if model.null is None else style.mark(p)), *enclosed])
    first, *others = map(list, zip(*columns, strict=True))
    if not any(first):
        return []
    return [Line(row.label, first), *(Line("", cells) for cells in others if any(cells))]


def _enclosure(kind: str, shown: list[str]) -> str:
    """Return brackets for an interval, and for whatever follows something in parentheses."""
    in_parentheses = next((each for each in shown if each != "ci"), None)
    return "(%s)" if kind == in_parentheses else "[%s]"


def _legend(shown: list[str], has_ratios: bool, style: Style) -> str:
    """Say what stands under the estimates, and what the stars mean."""
    sentences = []
    for kind in shown:
        words = _SHOWN[kind] if kind == "p" else _SHOWN[kind].capitalize()
        if kind == "ci":
            words = f"{confidence(style.alpha)} confidence intervals"
        where = "parentheses" if _enclosure(kind, shown) == "(%s)" else "brackets"
        sentences.append(f"{words} are in {where}.")
    if has_ratios and "se" in shown:
        sentences.append("The errors of exponentiated estimates are by the delta method.")
    return " ".join([*sentences, style.stars_note] if style.stars else sentences)


def _cautions(fits: Sequence[Fit], statistics: list[str]) -> list[str]:
    """Return the reasons not to compare the measures of fit, if the table has any."""
    layouts = [layout_of(fit) for fit in fits]
    counts = {k for layout in layouts for k, v in layout.labels.items() if v.digits == "%d"}
    if not set(statistics) - counts - {"nobs", "df_model", "df_resid"}:
        return []
    notes = []
    if not all(same_rows(fits[0], fit) for fit in fits[1:]):
        sizes = listing([f"{fit.design.nobs:.10g}" for fit in fits], 20, quote=False)
        notes.append(f"The models use different rows (N = {sizes}), {_NO_COMPARISON}")
    elif len({fit.schema.response for fit in fits}) > 1:
        notes.append(f"The responses differ, {_NO_COMPARISON}")
    elif len(kinds := dict.fromkeys(filter(None, (f.conventions.likelihood_of for f in fits)))) > 1:
        notes.append(
            f"The likelihoods are of different things ({'; '.join(kinds)}), {_NO_COMPARISON}"
        )
    for rules in dict.fromkeys(fit.find(Comparisons) for fit in fits):
        notes += rules.notes(fits) if rules else []
    return notes


def _for_readers(note: str) -> str:
    """Return a note without its advice on what to call. Its first sentence is the finding."""
    finding, *others = _SENTENCE_END.split(note)
    sentences = [finding, *(each for each in others if not _ADVICE.search(each))]
    return " ".join(each for each in sentences if not _OF_SUMMARY.match(each))


def _model_notes(models: Sequence[Estimates], style: Style) -> list[str]:
    """Give each note once, with the models that it is about unless that is all of them.

    What the table says in a line of its own is left out.
    """
    owners: dict[str, list[str]] = {}
    labels = {str(name).replace("`", ""): label for name, label in style.labels.items()}
    fits = [model.fit for model in models]
    all_alike = len({fit.covariance.description for fit in fits}) == 1
    for fit, model in zip(fits, models, strict=True):
        covariance, absorbed = fit.covariance, fit.working.main.absorbed
        notes = [note for note in notes_of(fit)[1:] if not absorbed or note != absorbed.notes[0]]
        is_plain = covariance.description in CLASSICAL or covariance.name == "cluster"
        if not fit.has_covariance:
            notes.insert(0, f"There are no standard errors: {covariance.description}.")
        elif not is_plain or (all_alike and not covariance.clusters):
            notes.insert(0, f"Standard errors are {covariance.description}.")
        if covariance.shares and not covariance.degrees and np.ndim(fit.coefficients.df):
            notes.append("A test that rests on few clusters has fewer degrees of freedom.")
        for note in filter(None, map(_for_readers, (*model.notes, *notes))):
            owners.setdefault(relabelled(note.replace("`", ""), labels), []).append(model.name)
    return [
        note if len(who) == len(fits) else f"{', '.join(dict.fromkeys(who))}: {note}"
        for note, who in owners.items()
    ]


# The lines under the coefficients: what each model is, and how well it fits


def description(fits: Sequence[Fit], style: Style) -> list[Line]:
    """Return each model's response and name, and whether it has each absorbed factor."""
    lines = [
        Line("Dependent Variable", [response_label(fit, style.labels) for fit in fits]),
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


def curves(fits: Sequence[Fit], left_out: Sequence[CoefficientRow], style: Style) -> list[Line]:
    """Return whether each model has each smooth, and each spline whose rows are left out."""
    splines = {variable.label for row in left_out for variable in row.splines}
    found: dict[str, list[str]] = {}
    for model, fit in enumerate(fits):
        for term in fit.schema.formula.terms:
            is_smooth = isinstance(fit.schema.variables.get(term_label(term)), Smooth)
            if is_smooth or any(variable.label in splines for variable in term):
                label = " × ".join(variable_label(variable, style.labels) for variable in term)
                found.setdefault(label, ["No"] * len(fits))[model] = "Yes"
    return [Line(*item) for item in found.items()]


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
    if covariance.description.partition(", pooled")[0] in CLASSICAL:
        return "Classical"
    words = {
        "nonrobust": "See notes",
        "none": "None",
        "cluster": "Clustered",
        "bootstrap": "Bootstrap",
    }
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


def _statistic_lines(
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
    return style.cell(value)


class Line(NamedTuple):
    """A label, and a cell for each model."""

    label: str
    cells: list[str]
