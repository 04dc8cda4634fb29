"""Several models side by side."""

from __future__ import annotations

from collections.abc import Sequence

from regformula.errors import listing
from regformula.inference.fit import Fit
from regformula.inference.measures import optional
from regformula.inference.nesting import same_rows
from regformula.report.formats import STARS_NOTE, Style, statistic
from regformula.report.notes import notes_of
from regformula.report.report import Report
from regformula.report.table import Table

_NO_COMPARISON = "so R-squared, AIC and BIC do not compare."
_MEASURES = {
    "nobs": ("N", "%d"),
    "rsquared": ("R-squared", "%.4f"),
    "rsquared_adj": ("Adj. R-squared", "%.4f"),
    "rsquared_within": ("Within R-squared", "%.4f"),
    "prsquared": ("Pseudo R-squared", "%.4f"),
    "aic": ("AIC", "%.2f"),
    "bic": ("BIC", "%.2f"),
}


def comparison(fits: Sequence[Fit], names: Sequence[str], style: Style) -> Report:
    """Return a column for each model: estimates over their errors, then the measures of fit."""
    columns = [_cells(fit, style) for fit in fits]
    rows = []
    for term in dict.fromkeys(term for column in columns for term in column):
        estimates, errors = zip(*(column.get(term, ("", "")) for column in columns), strict=True)
        rows += [[style.label(term), *estimates], ["", *errors]]
    start = len(rows)
    responses = [style.label(fit.solution.design.schema.response) for fit in fits]
    rows += [["Dependent Variable", *responses], ["Model", *(fit.solution.name for fit in fits)]]
    for key, (label, pattern) in _MEASURES.items():
        values = [optional(fit, key) for fit in fits]
        if any(value is not None for value in values):
            rows.append([label, *("" if v is None else statistic(v, pattern) for v in values)])
    table = Table(rows, "l" * (len(fits) + 1), ["", *names], breaks=(start,))
    notes = ["Standard errors are in parentheses." + f" {STARS_NOTE}" * style.stars]
    if not all(same_rows(fits[0].solution, fit.solution) for fit in fits[1:]):
        sizes = listing([f"{fit.solution.design.nobs:.10g}" for fit in fits], 20, quote=False)
        notes.append(f"The models use different rows (N = {sizes}), {_NO_COMPARISON}")
    elif len(set(responses)) > 1:
        notes.append(f"The responses differ, {_NO_COMPARISON}")
    return Report(style.title or "", [table], notes + _shared_notes(fits, names))


def _cells(fit: Fit, style: Style) -> dict[str, tuple[str, str]]:
    rows = fit.columns(fit.params, fit.bse, style.alpha).tolist()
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
