"""Several models side by side."""

from __future__ import annotations

from collections.abc import Sequence

from regformula.core.comparisons import Comparisons
from regformula.core.fit import Fit
from regformula.core.statistics import LABELS
from regformula.errors import listing
from regformula.inference.nesting import same_rows
from regformula.report.formats import STARS_NOTE, Style, statistic
from regformula.report.layout import layout_of
from regformula.report.notes import notes_of
from regformula.report.report import Report
from regformula.report.table import Table

_NO_COMPARISON = "so R-squared, AIC and BIC do not compare."


def comparison(fits: Sequence[Fit], names: Sequence[str], style: Style) -> Report:
    """Return a column for each model: estimates over their errors, then the measures of fit."""
    columns = [_cells(fit, style) for fit in fits]
    rows = []
    for term in dict.fromkeys(term for column in columns for term in column):
        estimates, errors = zip(*(column.get(term, ("", "")) for column in columns), strict=True)
        rows += [[style.label(term), *estimates], ["", *errors]]
    start = len(rows)
    responses = [style.label(fit.schema.response) for fit in fits]
    rows += [["Dependent Variable", *responses], ["Model", *(fit.name for fit in fits)]]
    labels = LABELS | {k: label for fit in fits for k, label in layout_of(fit).labels.items()}
    for key, label in labels.items():
        if pattern := label.compared:
            values = [fit.statistic(key) for fit in fits]
            cells = ["" if value is None else statistic(value, pattern) for value in values]
            if any(cells):
                rows.append(["N" if key == "nobs" else label.text, *cells])
    table = Table(rows, "l" * (len(fits) + 1), ["", *names], breaks=(start,))
    notes = ["Standard errors are in parentheses." + f" {STARS_NOTE}" * style.stars]
    if not all(same_rows(fits[0], fit) for fit in fits[1:]):
        sizes = listing([f"{fit.design.nobs:.10g}" for fit in fits], 20, quote=False)
        notes.append(f"The models use different rows (N = {sizes}), {_NO_COMPARISON}")
    elif len(set(responses)) > 1:
        notes.append(f"The responses differ, {_NO_COMPARISON}")
    for rules in dict.fromkeys(filter(None, (fit.find(Comparisons) for fit in fits))):
        notes += rules.notes(fits)
    return Report(style.title or "", [table], notes + _shared_notes(fits, names))


def _cells(fit: Fit, style: Style) -> dict[str, tuple[str, str]]:
    rows = fit.coefficients.columns(style.alpha).tolist()
    return {
        name: (style.number(estimate) + style.mark(p), f"({style.number(error)})")
        for name, (estimate, error, _, p, _, _) in zip(fit.names, rows, strict=True)
    }


def _shared_notes(fits: Sequence[Fit], names: Sequence[str]) -> list[str]:
    """Give each note once, with the models that it is about unless that is all of them."""
    owners: dict[str, list[str]] = {}
    for fit, name in zip(fits, names, strict=True):
        covariance, *others = notes_of(fit)
        for note in (covariance.rpartition("; tests use")[0] + ".", *others):
            owners.setdefault(note, []).append(name)
    return [
        note if len(who) == len(fits) else f"{', '.join(who)}: {note}"
        for note, who in owners.items()
    ]
