"""The summary of one fit, in statsmodels' two layouts."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

import numpy as np

from regformula.data.values import Array
from regformula.inference.fit import Fit
from regformula.inference.measures import optional
from regformula.inference.residual_shape import Shape
from regformula.report.formats import STARS_NOTE, Style, statistic
from regformula.report.notes import notes_of
from regformula.report.report import Report
from regformula.report.table import Table

# Each measure's label and format in summary2, and then in the classic summary.
_MEASURES = {
    "nobs": ("No. Observations", "%d", "No. Observations", "%d"),
    "df_model": ("Df Model", "%d", "Df Model", "%d"),
    "df_resid": ("Df Residuals", "%d", "Df Residuals", "%d"),
    "rsquared": ("R-squared", "%.3f", "R-squared", "%.3f"),
    "rsquared_adj": ("Adj. R-squared", "%.3f", "Adj. R-squared", "%.3f"),
    "rsquared_within": ("Within R-squared", "%.3f", "Within R-squared", "%.3f"),
    "partial_rsquared": ("Partial R-squared", "%.3f", "Partial R-squared", "%.3f"),
    "prsquared": ("Pseudo R-squared", "%.3f", "Pseudo R-squ.", "%#.4g"),
    "aic": ("AIC", "%.4f", "AIC", "%#.4g"),
    "bic": ("BIC", "%.4f", "BIC", "%#.4g"),
    "llf": ("Log-Likelihood", "%#.5g", "Log-Likelihood", "%#.5g"),
    "llnull": ("LL-Null", "%#.5g", "LL-Null", "%#.5g"),
    "llr_pvalue": ("LLR p-value", "%#.5g", "LLR p-value", "%#.4g"),
    "fvalue": ("F-statistic", "%#.4g", "F-statistic", "%#.4g"),
    "f_pvalue": ("Prob (F-statistic)", "%#.3g", "Prob (F-statistic)", "%#.3g"),
    "deviance": ("Deviance", "%#.5g", "Deviance", "%#.5g"),
    "pearson_chi2": ("Pearson chi2", "%#.3g", "Pearson chi2", "%#.3g"),
    "scale": ("Scale", "%#.5g", "Scale", "%#.5g"),
    "converged": ("Converged", "%.4f", "converged", "%s"),
    "iterations": ("No. Iterations", "%.4f", "No. Iterations", "%d"),
}
_R2 = "rsquared rsquared_adj rsquared_within partial_rsquared"
# What the first block lists for each style of model. In the classic one, "|" starts a column.
_SUMMARY2 = {
    "linear": f"model response date nobs df_model df_resid {_R2} aic bic llf fvalue f_pvalue scale",
    "discrete": "model response date nobs df_model df_resid converged iterations method prsquared "
    "aic bic llf llnull llr_pvalue scale",
    "glm": "model family link response date nobs df_model df_resid method aic bic llf llnull "
    "deviance pearson_chi2 scale",
    "custom": f"model response date nobs df_model df_resid {_R2} prsquared aic bic llf "
    "deviance scale",
}
_CLASSIC = {
    "linear": f"response model method date time nobs df_resid df_model cov | {_R2} fvalue "
    "f_pvalue llf aic bic",
    "discrete": "response model method date time converged cov | nobs df_resid df_model prsquared "
    "llf llnull llr_pvalue",
    "glm": "response model family link method date time iterations cov | nobs df_resid df_model "
    "scale llf deviance pearson_chi2",
    "custom": f"response model date time cov | nobs df_resid df_model {_R2} prsquared llf aic bic",
}
_TITLES = {
    "OLS": "Ordinary least squares",
    "WLS": "Weighted least squares",
    "GLM": "Generalized linear model",
}


def summary2(fit: Fit, date: datetime, style: Style) -> Report:
    """Return the summary with the blocks, labels and digits of statsmodels' ``summary2``."""
    solution = fit.solution
    pairs = _model_pairs(fit, _SUMMARY2[solution.style], date, style, is_classic=False)
    table = coefficient_table(
        fit, fit.names, fit.params, fit.bse, style, ("Coef.", "Std.Err."), "%.4f"
    )
    blocks = [Table.of_pairs(pairs, "ll"), table, *_further_blocks(fit, style, is_classic=False)]
    title = f"Results: {_TITLES.get(solution.name, solution.name)}"
    return Report(title if style.title is None else style.title, blocks, _notes(fit, style))


def classic(fit: Fit, date: datetime, style: Style) -> Report:
    """Return the same content in the layout of statsmodels' ``summary``."""
    solution = fit.solution
    left, right = (
        _model_pairs(fit, side, date, style, True) for side in _CLASSIC[solution.style].split("|")
    )
    table = coefficient_table(
        fit, fit.names, fit.params, fit.bse, style, ("coef", "std err"), "%.3f"
    )
    blocks = [
        Table.of_pairs(left + right, "lr", len(left)),
        table,
        *_further_blocks(fit, style, is_classic=True),
    ]
    name = "Generalized Linear Model" if solution.name == "GLM" else solution.name
    title = f"{name} Regression Results" if style.title is None else style.title
    return Report(title, blocks, _notes(fit, style), rule="=")


def _notes(fit: Fit, style: Style) -> list[str]:
    return notes_of(fit) + [STARS_NOTE] * style.stars


def _model_pairs(
    fit: Fit, keys: str, date: datetime, style: Style, is_classic: bool
) -> list[tuple[str, str]]:
    solution = fit.solution
    is_firth = getattr(solution.estimator, "firth", False)
    method = "Least Squares" if solution.style == "linear" else "Firth" if is_firth else "MLE"
    words = {
        "model": ("Model", solution.name),
        "response": (
            "Dep. Variable" if is_classic else "Dependent Variable",
            style.label(solution.design.schema.response),
        ),
        "date": ("Date", date.strftime("%a, %d %b %Y" if is_classic else "%Y-%m-%d %H:%M")),
        "time": ("Time", date.strftime("%H:%M:%S")),
        "method": ("Method", method),
        "family": ("Model Family", solution.family.title if solution.family else ""),
        "link": ("Link Function", solution.link.title),
        "cov": ("Covariance Type", fit.cov_type),
    }
    pairs = []
    for key in keys.split():
        if key in words:
            pairs.append(words[key])
        elif (value := optional(fit, key)) is not None:
            label, pattern = _MEASURES[key][2:] if is_classic else _MEASURES[key][:2]
            if key in ("rsquared", "rsquared_adj") and not fit.statistics.k_constant:
                label += " (uncentered)"
            pairs.append((label, statistic(value, pattern)))
    return pairs


def coefficient_table(
    fit: Fit,
    names: Sequence[str],
    estimates: Array,
    errors: Array,
    style: Style,
    heads: tuple[str, str],
    digits: str,
) -> Table:
    """Return estimates with their tests and intervals. ``digits`` formats all but the first."""
    values = fit.columns(estimates, errors, style.alpha)
    letter, tail = "t" if fit.use_t else "z", style.alpha / 2
    header = ["", *heads, letter, f"P>|{letter}|", f"[{tail:.10g}", f"{1 - tail:.10g}]"]
    rows = [
        [
            style.label(name),
            style.number(estimate),
            style.number(error, digits),
            style.number(t, digits) if abs(t) > 1 else style.plain(t, digits),
            style.plain(p, digits),
            style.number(low, digits),
            style.number(high, digits),
            *([style.mark(p)] if style.stars else []),
        ]
        for name, (estimate, error, t, p, low, high) in zip(
            list(names), values.tolist(), strict=True
        )
    ]
    return Table(rows, "lrrrrrr" + "l" * style.stars, header + [""] * style.stars, values)


def _further_blocks(fit: Fit, style: Style, is_classic: bool) -> list[Table]:
    solution = fit.solution
    if solution.style != "linear":
        return []
    shape = Shape.of(solution)
    values = [*shape.omnibus, shape.skew, shape.kurtosis, shape.durbin_watson, *shape.jarque_bera]
    labels = [
        "Omnibus",
        "Prob(Omnibus)",
        "Skew",
        "Kurtosis",
        "Durbin-Watson",
        "Jarque-Bera (JB)",
        "Prob(JB)",
    ]
    patterns = ["%.3f"] * 6 + ["%#.3g" if is_classic else "%.3f"]
    pairs = list(zip(labels, map(statistic, values, patterns), strict=True))
    condition = optional(fit, "condition_number")
    pattern = "%#.3g" if is_classic or condition > 1e12 else "%.0f"
    pairs.append(("Cond. No." if is_classic else "Condition No.", statistic(condition, pattern)))
    blocks = [Table.of_pairs(pairs, "lr" if is_classic else "ll")]
    if (selection := solution.details.get("selection")) is not None:
        numbers = np.asarray(selection)
        rows = [
            [
                f"{degree}{' (chosen)' * (degree == solution.details['degree'])}",
                f"{df:.10g}",
                *map(style.number, rest),
            ]
            for degree, (df, *rest) in zip(selection.index, numbers.tolist(), strict=True)
        ]
        blocks.append(
            Table(
                rows, "lrrrrr", ["Degree", "Df Resid.", "R-squared", "AIC", "BIC", "LOOCV"], numbers
            )
        )
    return blocks
