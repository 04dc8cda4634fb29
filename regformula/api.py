"""The functions that users call. Each picks an estimator and returns a Model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import pandas as pd

from regformula.data.opening import open_source
from regformula.design.design import Design
from regformula.design.request import expand
from regformula.errors import Error, FormulaError, warn
from regformula.estimators.estimate import Estimator
from regformula.estimators.glm import GLM
from regformula.estimators.least_squares import LeastSquares
from regformula.estimators.partitioned import Partitioned
from regformula.estimators.polynomial import Polynomial
from regformula.expressions.scope import Scope
from regformula.formula.tokens import quote
from regformula.inference.nesting import compare_nested
from regformula.interface.model import Model
from regformula.interface.options import Options, make_request
from regformula.interface.result import Result, fit_of
from regformula.numerics.families import family_of
from regformula.report.comparison import comparison
from regformula.report.formats import Style
from regformula.report.report import Report


def _model(
    formula: str, data: Any, estimator: Estimator, options: Options, controls: str | None = None
) -> Model:
    source = open_source(data)
    request, source = make_request(expand(formula, source), source, options)
    return Model(formula, request, source, Scope.of(options.get("env")), estimator, controls)


def model(formula: str, data: Any, estimator: Estimator, **options: Unpack[Options]) -> Model:
    """Make a model with any estimator.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + C(g)"``, in R's or patsy's spelling.
    data
        A pandas, Polars or PyArrow table or a dict of arrays. Or, to be read in chunks: the path
        of a Parquet or CSV file, a folder or a glob; a Polars LazyFrame; a DuckDB relation; a Dask
        DataFrame; or a function that returns an iterator of frames.
    estimator
        An object with a method ``fit(design)`` that returns an `Estimate`.
    **options
        The keywords below, which every model function takes. The first six take a column's
        name, an expression, an array, or a Series, which is matched by label.

        - ``weights`` or ``var_weights``: inverse variances. Rows of weight 0 are dropped.
        - ``freq_weights``: how many times each row counts.
        - ``offset``: added to the linear predictor. ``exposure``: its logarithm is.
        - ``subset``: which rows to use, as booleans or as labels.
        - ``missing``: ``"drop"`` (the default) or ``"raise"``.
        - ``env``: a dict of the functions and constants that the formula may use, instead of the
          caller's. Beyond it, only listed pure functions are then reachable.

    Returns
    -------
    Model
    """
    return _model(formula, data, estimator, options)


def ols(formula: str, data: Any, **options: Unpack[Options]) -> Model:
    """Make a linear model, fitted by least squares.

    Factors after ``|`` are absorbed, as in ``"y ~ x | firm + year"``. `model` describes the
    arguments.

    Examples
    --------
    >>> rf.ols("body_mass_g ~ flipper_length_mm + species", penguins).fit().summary2()
    """
    return _model(formula, data, LeastSquares(), options)


def wls(formula: str, data: Any, **options: Unpack[Options]) -> Model:
    """Make a weighted linear model: `ols`, with ``weights`` required."""
    if options.get("weights") is None:
        raise TypeError("wls() needs weights=. Without weights, use ols().")
    return _model(formula, data, LeastSquares(), options)


def partitioned(
    formula: str, data: Any, controls: str | Sequence[str], **options: Unpack[Options]
) -> Model:
    """Make a linear model of the formula's terms with the controls partialled out.

    The errors and degrees of freedom are the full model's. The result also has
    ``partial_rsquared`` and ``residualized``.

    Parameters
    ----------
    formula, data, **options
        As for `model`.
    controls : str or list of str
        The right side of a formula, or a list of columns or terms.
    """
    if not isinstance(controls, str):
        data = open_source(data)
        controls = " + ".join(quote(term) if term in data else term for term in controls) or "1"
    return _model(formula, data, Partitioned(), options, controls)


def polynomial(
    formula: str, data: Any, degree: int | str = 2, max_degree: int = 8, **options: Unpack[Options]
) -> Model:
    """Make a linear model of all powers and products of the formula's numeric variables.

    The coefficients are raw, in ascending degree. Other terms follow unchanged.

    Parameters
    ----------
    formula, data, **options
        As for `model`.
    degree : int or {"aic", "bic", "loocv"}
        The total degree, or the criterion that chooses it. The result then has ``degree``, and in
        ``selection`` the table that it was chosen from.
    max_degree : int
        The highest degree to try.
    """
    return _model(formula, data, Polynomial(degree, max_degree), options)


def logit(formula: str, data: Any, **options: Unpack[Options]) -> Model:
    """Make a logistic regression.

    The response is 0 and 1, booleans, two labels (the second is the event),
    ``cbind(successes, failures)``, or proportions with the trials as weights. `model` describes
    the arguments.
    """
    return _model(formula, data, GLM(*family_of("binomial", "logit"), "Logit"), options)


def probit(formula: str, data: Any, **options: Unpack[Options]) -> Model:
    """Make a probit regression, with errors from the observed information. See `logit`."""
    return _model(formula, data, GLM(*family_of("binomial", "probit"), "Probit"), options)


def poisson(formula: str, data: Any, **options: Unpack[Options]) -> Model:
    """Make a Poisson regression with the log link. `model` describes the arguments."""
    return _model(formula, data, GLM(*family_of("poisson"), "Poisson"), options)


def glm(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    link: Any = None,
    alpha: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a generalised linear model.

    Parameters
    ----------
    formula, data, **options
        As for `model`.
    family : str or statsmodels family
        "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "negative_binomial",
        "quasibinomial" or "quasipoisson".
    link : str or statsmodels link, optional
        "identity", "log", "logit", "probit", "cloglog", "loglog", "cauchit", "inverse",
        "inverse_squared" or "sqrt". By default, the family's usual one.
    alpha : float, optional
        The negative binomial's dispersion, in the variance μ + αμ². If it is not given here or in
        a family object, it is estimated.
    """
    found, link = family_of(family or "gaussian", link, alpha)
    is_open = found.alpha == 0 and alpha is None and isinstance(family, str)
    return _model(formula, data, GLM(found, link, estimates_alpha=is_open), options)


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
    source = open_source(data)
    request, source = make_request(
        expand(formula, source), source, {"subset": subset, "missing": missing}
    )
    if request.formula.absorbed:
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


def compare(
    results: Sequence[Result] | Mapping[str, Result],
    names: Sequence[str] | None = None,
    *,
    float_format: Any = "%.4f",
    stars: bool = True,
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Report:
    """Set models side by side: coefficients, errors, n, R², AIC and BIC.

    Parameters
    ----------
    results : list or dict of Result
        A dict's keys head the columns.
    names : list of str, optional
        Other headings.
    float_format, stars, title, labels
        As for `Result.summary2`.
    """
    if isinstance(results, Mapping):
        names = names or list(results.keys())
        results = list(results.values())
    names = [f"({i + 1})" for i in range(len(results))] if names is None else list(map(str, names))
    if not results or len(names) != len(results):
        raise Error("Give one or more results, and as many names.")
    return comparison(
        [fit_of(r) for r in results], names, Style(0.05, float_format, stars, title, labels or {})
    )
