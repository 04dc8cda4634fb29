"""The summary of one fit, in statsmodels' two layouts."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.data.values import Array
from regformula.inference.parameters import parameters_of
from regformula.report.comparison import CLASSICAL
from regformula.report.layout import (
    SummaryLayout,
    is_uncentered,
    layout_of,
    notes_of,
    relabelled,
    shown_statistic,
)
from regformula.report.report import Report
from regformula.report.table import Style, Table, statistic
from regformula.report.terms import label_of, response_label

# Past this size, a statistic is written with an exponent whatever its format.
_WALL_OF_DIGITS = 1e12
# With no covariance and more coefficients than this, those that are 0 are not listed.
_FEW_COEFFICIENTS = 40
# Nor are more than so many of the others.
_MOST_LISTED = 200


def summary2(fit: Fit, date: datetime, style: Style) -> Report:
    """Return the summary with the blocks, labels and digits of statsmodels' ``summary2``."""
    layout = layout_of(fit)
    lines = _Lines(fit, layout, date, style, is_classic=False)
    blocks = [Table.of_pairs(lines.of(layout.summary2), "ll")]
    if layout.lists_parameters or not fit.estimate.tables:
        blocks.append(_coefficients(fit, style, ("Coef.", "Std.Err."), "%.4f"))
    if footer := lines.of(layout.footer):
        blocks.append(Table.of_pairs(footer, "ll"))
    title = f"Results: {layout.title or fit.name}" if style.title is None else style.title
    return Report(title, blocks + _own_tables(fit, style), _notes(fit, style), raw=style.raw)


def classic(fit: Fit, date: datetime, style: Style, slim: bool = False) -> Report:
    """Return the same content in the layout of statsmodels' ``summary``."""
    layout = layout_of(fit)
    lines = _Lines(fit, layout, date, style, is_classic=True)
    left, right = lines.of(layout.left), lines.of(layout.right)
    blocks = [Table.of_pairs(left + right, "lr", len(left))]
    if layout.lists_parameters or not fit.estimate.tables:
        blocks.append(_coefficients(fit, style, ("coef", "std err"), "%.3f"))
    if not slim and (footer := lines.of(layout.footer)):
        blocks.append(Table.of_pairs(footer, "lr"))
    name = layout.classic_title or fit.name
    kind = "Regression Results" if layout.lists_parameters else "Results"
    title = f"{name} {kind}" if style.title is None else style.title
    return Report(title, blocks + _own_tables(fit, style), _notes(fit, style), "=", style.raw)


def _coefficients(fit: Fit, style: Style, heads: tuple[str, str], digits: str) -> Table:
    names = _names(fit, style)
    if fit.has_covariance:
        return coefficient_table(
            names, fit.coefficients, style, heads, digits, fit.statistic("fmi")
        )
    listed = _listed(fit)
    rows = [[names[i], style.number(fit.params[i]) if fit.params[i] else "0"] for i in listed]
    return Table(rows, "lr", ["", heads[0]], fit.params[listed, None])


def _listed(fit: Fit) -> list[int]:
    """Return which coefficients to print. A fit with no covariance may have thousands."""
    if fit.has_covariance or len(fit.params) <= _FEW_COEFFICIENTS:
        return list(range(len(fit.params)))
    return [int(i) for i in np.flatnonzero(fit.params)[:_MOST_LISTED]]


def _names(fit: Fit, style: Style) -> list[str]:
    if not style.labels:
        return list(fit.plain_names)
    return [label_of(parameter, style.labels) for parameter in parameters_of(fit)]


def _notes(fit: Fit, style: Style) -> list[str]:
    notes = [relabelled(note, style.labels) for note in (*notes_of(fit), *layout_of(fit).hints)]
    if left_out := len(fit.params) - len(_listed(fit)):
        zeros = np.count_nonzero(fit.params == 0)
        which = "are 0" if zeros == left_out else f"are in params, and {zeros:,} of them are 0"
        notes.append(f"The {left_out:,} coefficients that are not listed {which}.")
    return [*notes, style.stars_note] if style.stars and fit.has_covariance else notes


class _Lines:
    """Turns the names in a layout into labels and values."""

    def __init__(
        self, fit: Fit, layout: SummaryLayout, date: datetime, style: Style, is_classic: bool
    ) -> None:
        self._fit, self._layout, self._is_classic = fit, layout, is_classic
        response = "Dep. Variable" if is_classic else "Dependent Variable"
        its_label = response_label(fit, style.labels) if style.labels else fit.schema.response
        self._words = {
            "model": ("Model", fit.name),
            "response": (response, its_label),
            "date": ("Date", date.strftime("%a, %d %b %Y" if is_classic else "%Y-%m-%d %H:%M")),
            "time": ("Time", date.strftime("%H:%M:%S")),
            "link": ("Link Function", fit.link.title),
            "cov": ("Covariance Type", _covariance_type(fit)),
        }

    def of(self, names: str) -> list[tuple[str, str]]:
        names = names.replace("llr_pvalue", "llr_pvalue wald_pvalue")
        lines = (self._words.get(name) or self._statistic(name) for name in names.split())
        return [line for line in lines if line]

    def _statistic(self, name: str) -> tuple[str, str] | None:
        value = shown_statistic(self._fit, name)
        if value is None:
            return None
        label = self._layout.label(name)
        text, digits = label.text, label.digits
        if self._is_classic:
            text, digits = label.classic_text or text, label.classic_digits or digits
        if name in ("rsquared", "rsquared_adj") and is_uncentered(self._fit):
            text += " (uncentered)"
        if isinstance(value, str):
            return text, value
        return text, statistic(value, "%#.3g" if abs(value) > _WALL_OF_DIGITS else digits)


def coefficient_table(
    names: Iterable[str],
    quantities: Quantities,
    style: Style,
    heads: tuple[str, str],
    digits: str,
    fmi: Array | None = None,
) -> Table:
    """Return estimates with their tests and intervals. ``digits`` formats all but the first.

    ``fmi`` has each one's fraction of missing information, if they are pooled.
    """
    values = quantities.columns(style.alpha)
    letter, tail = "t" if quantities.use_t else "z", style.alpha / 2
    header = ["", *heads, letter, f"P>|{letter}|", f"[{tail:.10g}", f"{1 - tail:.10g}]"]
    rows = [
        [
            name,
            style.number(estimate),
            style.number(error, digits),
            style.number(t, digits) if abs(t) > 1 else style.plain(t, digits),
            style.plain(p, digits),
            style.number(low, digits),
            style.number(high, digits),
        ]
        for name, (estimate, error, t, p, low, high) in zip(
            list(names), values.tolist(), strict=True
        )
    ]
    align = "lrrrrrr"
    own_df = quantities.df if quantities.use_t and np.ndim(quantities.df) else None
    for heading, column, form in (("df", own_df, "%.1f"), ("FMI", fmi, "%.2f")):
        if column is not None:
            header, align = [*header, heading], align + "r"
            values = np.column_stack([values, column])
            for row, value in zip(rows, values[:, -1].tolist(), strict=True):
                row.append(statistic(value, form))
    if style.stars:
        header, align = [*header, ""], align + "l"
        for row, p in zip(rows, quantities.p_values.tolist(), strict=True):
            row.append(style.mark(p))
    return Table(rows, align, header, values)


def _own_tables(fit: Fit, style: Style) -> list[Table]:
    """Return the further tables that the estimate gives."""
    tables = []
    for heading, given in fit.estimate.tables.items():
        frame = given if isinstance(given, pd.DataFrame) else fit.once(given)
        cells = frame.astype(object).to_numpy().tolist()
        rows = [
            [style.label(str(label)), *map(style.cell, values)]
            for label, values in zip(frame.index, cells, strict=True)
        ]
        header = [heading, *map(str, frame.columns)]
        tables.append(Table(rows, "l" + "r" * frame.shape[1], header, cells))
    return tables


def _covariance_type(fit: Fit) -> str:
    """Return its name. statsmodels calls any estimator's own "nonrobust", even a robust one."""
    name, description = fit.covariance.name, fit.covariance.description
    return "see notes" if name == "nonrobust" and description not in CLASSICAL else name
