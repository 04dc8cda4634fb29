"""The functions that belong to no one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, TypeAlias, Unpack

import pandas as pd

from regformula import models
from regformula.core.fit import Estimator, Fit
from regformula.data.imputed import Imputed
from regformula.data.opening import open_source
from regformula.design.design import Design
from regformula.design.request import expand
from regformula.errors import DataError, Error, FormulaError, choose, warn
from regformula.expressions.scope import Scope
from regformula.inference.hypotheses import hausman as hausman_test
from regformula.inference.hypotheses.nesting import compare_nested
from regformula.interface.by_group import Estimations
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model, Result, fit_of, result_of
from regformula.interface.options import Options, make_request
from regformula.report.comparison import Choices, Comparison, comparison
from regformula.report.effect_table import EffectTable
from regformula.report.margins import Margins
from regformula.report.table import Style, marked_as_latex

Comparable: TypeAlias = Result | EffectTable | Margins | Estimations[Result]


@model_function
def model(formula: str, data: object, estimator: Estimator, **options: Unpack[Options]) -> Model:
    """Make a model with any estimator.

    Parameters
    ----------
    formula, data
    estimator
        An object with a method ``fit(design)`` that returns an `Estimate`.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> import statsmodels.api as sm
    >>> data = {"y": [1.0, 2.0, 4.0, 8.0, 100.0]}
    >>> rf.model("y ~ 1", data, rf.Statsmodels(sm.OLS)).fit().params.round(2).tolist()
    [23.0]
    """
    return make_model(formula, data, estimator, options)


def load(path: str | PathLike[str], env: Mapping[str, Any] | None = None) -> Result:
    """Read a fit that `Result.save` wrote. No code in the file is run.

    Its summary, tests and predictions are the fit's own. What needs the rows raises a `DataError`.

    Parameters
    ----------
    path : str or path
    env : dict, optional
        Your own functions that the formula calls, by name. None is taken from the caller.

    Raises
    ------
    Error
        If the file is truncated, edited, too large, or in a newer format.
    """
    from regformula import saving

    models.import_all()
    fit, formula, date = saving.load(path, env or {})
    return result_of(fit, formula, date)


def design_matrix(
    formula: str,
    data: Any,
    *,
    subset: Any = None,
    missing: str = "drop",
    env: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Return the right side of a formula as a labelled matrix.

    Rows with missing values are left out, with a warning. `model` describes the arguments.
    """
    if isinstance(data, Imputed):
        raise DataError("Each completed data set has its own matrix. Give one, as in sets[0].")
    source = open_source(data, formula)
    request, source = make_request(
        expand(formula, source), source, {"subset": subset, "missing": missing}
    )
    if request.formula.bars:
        raise FormulaError("Absorbed factors have no columns. Replace '|' with '+'.")
    design = Design.compile(request, source, Scope.of(env))
    matrix = pd.DataFrame(design.dense(), design.index, design.names)
    for note in design.table.tally.notes:
        warn(note)
    return matrix


def anova(*results: Result) -> pd.DataFrame:
    """Compare nested models, each against the one before it.

    The test is F for linear models and where a dispersion is estimated, and otherwise the
    likelihood ratio. With a robust covariance it is Wald's, under the larger model's.

    Returns
    -------
    DataFrame
        One row for each model, with the columns of statsmodels' ``anova_lm``.

    Raises
    ------
    Error
        If the models are not nested, or were fitted on different rows.
    """
    return compare_nested([fit_of(result) for result in results])


def hausman(consistent: Result, efficient: Result) -> hausman_test.HausmanTest:
    """Test whether two fits' common coefficients differ by more than chance.

    Parameters
    ----------
    consistent : Result
        The fit that holds either way, such as fixed effects or instruments.
    efficient : Result
        The one that is more precise if its assumption holds: random effects, or least squares.

    Returns
    -------
    HausmanTest
        With ``statistic``, ``df``, ``pvalue``, and a ``table`` of the coefficients.
    """
    return hausman_test.hausman(fit_of(consistent), fit_of(efficient))


def compare(
    results: Sequence[Comparable] | Mapping[Any, Comparable],
    names: Sequence[str] | None = None,
    *,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    order: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    statistics: str | Sequence[str] | Mapping[str, str] | None = None,
    rows: Mapping[str, object] | None = None,
    show: str | Sequence[str] | None = "se",
    stars: bool | Sequence[float] | None = None,
    exponentiate: bool | Sequence[bool] | None = None,
    alpha: float = 0.05,
    float_format: Any = None,
    title: str | None = None,
    notes: bool | str | Sequence[str] = True,
    spans: Sequence[str | None] | None = None,
    layout: str = "economics",
    interval: str = "auto",
) -> Comparison:
    """Set models side by side, as a journal prints them. The table's ``plot()`` draws them.

    Parameters
    ----------
    results : list or dict of Result
        Or of effects, from ``slopes``, ``means``, ``att`` or ``get_margeff``. A dict's keys head
        the columns. In a medical table, the fits of ``y ~ sw(a, b)`` may be one item, which makes
        a column of crude estimates.
    names : list of str, optional
        Other headings.
    keep, drop, order : str or list of str, optional
        The coefficients to show, to leave out, and to put first. Each is named by itself, its
        term, its equation or its label, or else by a regular expression. ``drop`` also takes the
        other lines, such as "Model".
    labels : dict, optional
        Other names for coefficients, variables, responses, groups and lines. Interactions and
        notes use them too.
    statistics : list of str or dict, optional
        The measures of fit, by the names of their attributes, as in ``["nobs", "rsquared"]``. A
        dict gives each a label.
    rows : dict, optional
        Further lines, as in ``{"Controls": ["No", "Yes"]}``.
    show : {"se", "ci", "t", "p"}, a list of those, or None
        What stands under each estimate.
    stars : bool or list of float
        Mark p < 0.1, 0.05 and 0.01, or below other levels. A medical table has none by default.
    exponentiate : bool or list of bool, optional
        Show odds, rate or hazard ratios: in all models, or in those that a list marks. Further
        parameters, such as thresholds, stay as they are, and so do effects.
    alpha : float
        0.05 gives 95% intervals.
    float_format, title
        As for `Result.summary2`.
    notes : bool or list of str
        False leaves only the key to the table. Sentences replace the other notes.
    spans : list of str, optional
        For each model a heading above its name, or None. Neighbours with the same one share it.
    layout : {"economics", "medical"}
        "medical" has reference rows, events and n, and each ratio with its interval and p-value on
        one line. Its ``plot()`` is a forest plot with the same numbers.
    interval : str
        The ``method`` of `Result.conf_int`, such as "profile" or "percentile".
    """
    if isinstance(results, Result | Margins | pd.DataFrame):
        results = [results]
    choose("layout", layout, ["economics", "medical"])
    is_medical = layout == "medical"
    if is_medical and show != "se":
        raise Error("A medical table shows intervals and p-values, and takes no show=.")
    if isinstance(results, Estimations):
        # Their keys are formulas, which are too long for headings.
        results = list(results.values())
    if isinstance(results, Mapping):
        names = names or list(results.keys())
        results = list(results.values())
    raw = marked_as_latex([names, labels, statistics, rows, title, notes, spans])
    if names is None and is_medical and len(results) == 1:
        names = [""]
    names = [f"({i + 1})" for i in range(len(results))] if names is None else list(map(str, names))
    if not results or len(names) != len(results):
        raise Error("Give one or more results, and as many names.")
    float_format = float_format or ("%.2f" if is_medical else "%.4f")
    stars = not is_medical if stars is None else stars
    style = Style(alpha, float_format, stars, title, labels or {})
    contents = keep, drop, order, statistics, rows or {}, show, exponentiate, notes, spans
    columns = [_column(result, is_medical) for result in results]
    table = comparison(columns, names, style, Choices(*contents, is_medical, interval))
    return replace(table, raw=raw)


def _column(result: Comparable, is_medical: bool) -> list[Fit | EffectTable]:
    if not isinstance(result, Estimations):
        return [_compared(result)]
    if not is_medical:
        raise Error(
            "Several fits share a column only in a medical table. Give each its own, as in "
            "[*fits.values(), res]."
        )
    return [fit_of(each) for each in result.values()]


def _compared(result: Result | EffectTable | Margins) -> Fit | EffectTable:
    if isinstance(result, Margins):
        return result.tidy()
    if isinstance(result, EffectTable):
        return result
    if isinstance(result, pd.DataFrame):
        raise Error(
            "compare() takes fits, and the tables of slopes(), means() and att() as they are "
            "returned. Choose their rows with keep=, and their names with labels=."
        )
    return fit_of(result)
