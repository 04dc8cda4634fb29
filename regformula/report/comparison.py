"""Several models side by side, as a journal prints them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from regformula.core.comparisons import Comparisons
from regformula.core.fit import Fit
from regformula.errors import Error, choose, listing
from regformula.inference.nesting import same_rows
from regformula.report import measures
from regformula.report.estimates import Estimates
from regformula.report.formats import Style
from regformula.report.layout import layout_of
from regformula.report.measures import Line
from regformula.report.notes import notes_of, relabelled
from regformula.report.report import Report
from regformula.report.table import Table
from regformula.report.terms import Patterns, Row, as_patterns, lined_up, selected

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHOWN = {"se": "standard errors", "t": "test statistics", "p": "p-values", "ci": "intervals"}
_NO_COMPARISON = "so their measures of fit do not compare."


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


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Report):
    """A `Report` of several models, which can also be drawn."""

    _models: Sequence[Estimates] = field(default=(), kw_only=True)
    _rows: Sequence[Row] = field(default=(), kw_only=True)
    _choices: Choices = field(kw_only=True)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the table's coefficients with their intervals, in a colour for each model.

        Unless ``keep=`` chose them, the intercept, spline bases and further parameters are left
        out. Unless ``exponentiate=`` said, ratios are drawn if all the models have them.
        """
        from regformula.report.plots import canvas, forest

        rows = self._rows if self._choices.keep is not None else forest.usual(self._rows)
        models = self._models
        if self._choices.exponentiate is None:
            models = forest.on_best_scale(models, rows)
        figure: Figure = canvas.shown_once(forest.draw(models, rows, ax))
        return figure


def comparison(
    fits: Sequence[Fit], names: Sequence[str], style: Style, choices: Choices
) -> Comparison:
    """Return a column for each model: its estimates, what it is, and its measures of fit."""
    shown = [] if choices.show == "none" else as_patterns(choices.show)
    for kind in shown:
        choose("value for show=", kind, _SHOWN)
    ratios = _for_each(choices.exponentiate, len(fits))
    models = [Estimates(*each, style.alpha) for each in zip(fits, names, ratios, strict=True)]

    spreads, groups = measures.random_effects(fits, style)
    described = measures.description(fits, style)
    if any(ratios):
        described.insert(2, Line("Estimates", [model.scale for model in models]))
    described += measures.added(choices.rows, names, style) + measures.covariances(fits, style)
    statistics = measures.statistics(fits, choices.statistics, style)
    measured = list(statistics.values())
    after_n = list(statistics).index("nobs") + 1 if "nobs" in statistics else 0
    further = [spreads, described, [*measured[:after_n], *groups, *measured[after_n:]]]

    # What drop= names is either one of those lines, or coefficients.
    dropped = as_patterns(choices.drop)
    labels = {line.label for lines in further for line in lines}
    every_row = lined_up(fits, style.labels)
    labels -= {name for row in every_row for name in row.names}
    patterns = [pattern for pattern in dropped if pattern not in labels]
    rows = selected(every_row, choices.keep, patterns, choices.order)
    blocks = [[line for row in rows for line in _lines_of(row, models, shown, style)]]
    for lines in further:
        kept = [line for line in lines if line.label not in labels.intersection(dropped)]
        blocks.append([Line(style.label(line.label), line.cells) for line in kept])

    notes = [_legend(shown, any(ratios), style)]
    if plain := _not_exponentiated(rows, ratios):
        notes.append(f"Not exponentiated: {listing(plain, quote=False)}.")
    if choices.notes is True:
        notes += _cautions(fits, list(statistics)) + _model_notes(fits, names, style)
    elif choices.notes:
        notes += as_patterns(choices.notes)
    report = Comparison(style.title or "", [_table(blocks, names)], _choices=choices)
    return replace(report, notes=[note for note in notes if note], _models=models, _rows=rows)


def _for_each(exponentiate: bool | Sequence[bool] | None, size: int) -> list[bool]:
    if exponentiate is None or isinstance(exponentiate, bool):
        return [bool(exponentiate)] * size
    if not isinstance(exponentiate, list | tuple) or len(exponentiate) != size:
        raise Error(f"exponentiate= takes True, False, or one of those for each of {size} models.")
    return [bool(each) for each in exponentiate]


def _not_exponentiated(rows: Sequence[Row], ratios: list[bool]) -> list[str]:
    """Return the further parameters of models whose coefficients are ratios."""
    further = [row for row in rows if row.parameter.column is None]
    return [row.label for row in further if any(ratios[model] for model in row.positions)]


def _table(blocks: list[list[Line]], names: Sequence[str]) -> Table:
    """Return blocks of lines as one table, with a rule between them."""
    rows: list[list[str]] = []
    breaks = []
    for lines in blocks:
        if rows and lines:
            breaks.append(len(rows))
        rows += [[line.label, *line.cells] for line in lines]
    return Table(rows, "l" + "d" * len(names), ["", *names], breaks=tuple(breaks))


def _lines_of(row: Row, models: Sequence[Estimates], shown: list[str], style: Style) -> list[Line]:
    """Return a parameter's estimates, and a line for each thing that is shown under them."""
    columns = []
    for i, model in enumerate(models):
        if i not in row.positions or model.is_absorbed(row.positions[i]):
            columns.append([""] * (1 + len(shown)))
            continue
        estimate, error, statistic, p, low, high = model.values[row.positions[i]].tolist()
        under = {
            "se": style.number(error),
            "t": style.plain(statistic),
            "p": _p_value(p, style),
            "ci": f"{style.number(low)}, {style.number(high)}",
        }
        enclosed = [_enclosure(kind, shown) % under[kind] for kind in shown]
        columns.append([style.number(estimate) + style.mark(p), *enclosed])
    first, *others = map(list, zip(*columns, strict=True))
    if not any(first):
        return []
    return [Line(row.label, first), *(Line("", cells) for cells in others)]


def _p_value(p: float, style: Style) -> str:
    """Return "<0.001" in place of "0.000"."""
    text = style.plain(p)
    return f"<{text[:-1]}1" if "." in text and not text.strip("0.") else text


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
            words = f"{100 * (1 - style.alpha):g}% confidence intervals"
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


def _model_notes(fits: Sequence[Fit], names: Sequence[str], style: Style) -> list[str]:
    """Give each note once, with the models that it is about unless that is all of them.

    What the table says in a line of its own is left out.
    """
    owners: dict[str, list[str]] = {}
    all_alike = len({fit.covariance.description for fit in fits}) == 1
    for fit, name in zip(fits, names, strict=True):
        covariance, absorbed = fit.covariance, fit.working.main.absorbed
        notes = [note for note in notes_of(fit)[1:] if not absorbed or note != absorbed.notes[0]]
        is_plain = covariance.description in measures.CLASSICAL or covariance.name == "cluster"
        if not is_plain or (all_alike and not covariance.clusters):
            notes.insert(0, f"Standard errors are {covariance.description}.")
        for note in notes:
            owners.setdefault(relabelled(note, style.labels), []).append(name)
    return [
        note if len(who) == len(fits) else f"{', '.join(who)}: {note}"
        for note, who in owners.items()
    ]
