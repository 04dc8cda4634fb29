"""The parameters of the residuals' covariance as users see them: statistics, tables, warnings."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.core.fit import Estimate
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.errors import listing
from regformula.models.mixed.residual.correlations import Unstructured
from regformula.models.mixed.residual.criterion import ResidualPoint
from regformula.models.mixed.residual.fitted import ResidualCovariance
from regformula.models.mixed.residual.problem import ResidualProblem
from regformula.models.mixed.residual.terms import CorrelationTerm, VarianceTerm
from regformula.records import row_free

row_free("correlation_params", "variance_params", "cov_resid")
_NO_INFORMATION = "Many values give the same likelihood, as when no group has both of two visits."
_NO_RANGE = (
    "The likelihood is highest as the range goes to 0 or to infinity. At infinity the residuals "
    "have a trend, so contrasts can be estimated but not the overall level or the scale: add the "
    "positions as terms."
)
_VANISHING = (
    "The fit is nearly singular: under {} the residual variance of {} is next to 0, so the random "
    "effects account for all the variation there."
)
# The checks of check_estimator that repeat rows.
_WITH_REPEATS = ("frequency weights against repeats", "holding no rows")


def with_residuals(
    estimate: Estimate, problem: ResidualProblem, point: ResidualPoint, design: Design
) -> Estimate:
    """Return an estimate with its residuals' covariance added.

    The scale σ² becomes the variance of a row whose variance function is 1.
    """
    terms, function, structure = problem.terms, problem.function, problem.criterion.correlation
    with np.errstate(all="ignore"):
        is_unknown, flat_directions = problem.unidentified(point)
        values = np.where(is_unknown, np.nan, problem.natural(point.parameters.free))
        scale = float(point.scale * np.exp(2 * function.origin * point.gamma.sum()))
    correlations, variances = np.split(values, [len(point.phi)])
    if function.kind == "by":
        variances = np.append(1.0, variances)
    k_params = estimate.statistics["k_params"] + len(values) - flat_directions
    statistics = {**estimate.statistics, "scale": scale, "k_params": k_params}
    tables, warnings = dict(estimate.tables), []
    unknown: list[str] = []

    if term := terms.correlation:
        statistics["correlation_params"] = params = pd.Series(correlations, structure.names)
        unknown += list(params.index[params.isna()])
        table = params.to_frame("Estimate")
        if isinstance(structure, Unstructured):
            matrix = _square(correlations, structure.labels)
            table = _below_diagonal(matrix)
            if terms.variance in (None, VarianceTerm("by", term.positions)):
                ratios = np.outer(variances, variances) if terms.variance else 1.0
                statistics["cov_resid"] = scale * ratios * matrix
        tables[f"Correlation: {term.text}"] = table
        estimate = _with_cautions(estimate, term, design)

    if terms.variance:
        statistics["variance_params"] = params = pd.Series(variances, function.names(design))
        unknown += list(params.index[params.isna()])
        by_level = {"Ratio": params, "Std.Dev.": params * np.sqrt(scale)}
        columns = by_level if function.kind == "by" else {"Estimate": params}
        tables[f"Variance: {terms.variance.text}"] = pd.DataFrame(columns)
        if levels := params.index[problem.vanishing_levels(point)].tolist():
            warnings.append(_VANISHING.format(terms.variance.text, listing(levels)))

    if unknown:
        cause = _NO_RANGE if "range" in unknown else _NO_INFORMATION
        warnings.append(f"In {terms}, these are not identified (NaN): {listing(unknown)}. {cause}")
    covariance = ResidualCovariance(function, point.gamma, terms, point.parameters)
    return replace(
        estimate,
        statistics=statistics,
        tables=tables,
        warnings=[*estimate.warnings, *warnings],
        capabilities=[*estimate.capabilities, covariance],
    )


def _square(pairs: Array, labels: list[str]) -> pd.DataFrame:
    """Return the correlation matrix that has these entries above its diagonal."""
    matrix = np.eye(len(labels))
    matrix[np.triu_indices(len(labels), 1)] = pairs
    return pd.DataFrame(matrix + np.triu(matrix, 1).T, labels, labels)


def _below_diagonal(matrix: pd.DataFrame) -> pd.DataFrame:
    """Return a correlation matrix as it is printed: the entries below its diagonal."""
    is_below = np.tri(len(matrix), k=-1, dtype=bool)
    return matrix.astype(object).where(is_below, None).iloc[1:, :-1]


def _with_cautions(estimate: Estimate, term: CorrelationTerm, design: Design) -> Estimate:
    """Add the exemptions and the warning that follow from the rows having positions."""
    exemptions, warnings = dict(estimate.exemptions), list(estimate.warnings)
    exemptions |= dict.fromkeys(_WITH_REPEATS, "a correlated row cannot be repeated")
    if not term.positions and term.kind != "cs":
        exemptions["row order"] = "the positions are the order of the rows"
        if design.table.tally.missing:
            warnings.append(
                f"{term.text} numbers the rows that are left, so those after a dropped row have "
                "moved up. Give the time in place of the 1 to keep the gaps."
            )
    return replace(estimate, exemptions=exemptions, warnings=warnings)
