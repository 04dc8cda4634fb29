"""The estimate of least squares: y = Xβ + ε, with Var(ε_i) = σ² / w_i."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.compat.twins import LeastSquaresTwin
from regformula.core.capabilities import (
    Comparable,
    Conventions,
    Deviance,
    Leverage,
    NewObservations,
    Residuals,
    Scores,
)
from regformula.core.estimate import ROW_OPTIONS, Estimate
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import InMemory
from regformula.errors import choose
from regformula.models.least_squares import residuals
from regformula.models.least_squares.statistics import STATISTICS
from regformula.numerics.least_squares import Regression, regress
from regformula.report.layout import METHOD, R_SQUAREDS, SummaryLayout

# The shape of the residuals takes a pass of its own, which would double the time of a fit to data
# in chunks. Past this many rows, where tests of normality always reject, it is not made.
_MOST_ROWS_FOR_SHAPE = 2_000_000


@dataclass(frozen=True)
class LeastSquares:
    """Ordinary and weighted least squares, with any absorbed factors projected out first."""

    supports = ROW_OPTIONS | {"absorbed"}

    def fit(self, design: Design, method: str = "pinv") -> Estimate:
        """Estimate the coefficients. statsmodels' names for its methods both mean ours."""
        choose("least-squares method", method, ["pinv", "qr"])
        with own_threads(design.entries):
            return estimate_of(regress(design))


def estimate_of(regression: Regression) -> Estimate:
    """Return a regression with all that a linear model can do."""
    design, absorbed, root = regression.design, regression.absorbed, regression.root
    predictor = LinearPredictor(design.basis, null=regression.null, absorbed=absorbed)
    params = predictor.marked(regression.params)
    working = Working((predictor,), regression.coef, root @ root.T, params, regression.scale, root)
    is_weighted = design.schema.inputs.weights is not None
    statistics = {**STATISTICS, "ssr": regression.ssr, "deviance": regression.ssr}
    notes = list(absorbed.notes) if absorbed else []
    if design.schema.inputs.sampling_weights:
        notes.append("The shape of the residuals is left out, since its tests need equal weights.")
    elif isinstance(design.table, InMemory) or design.table.tally.rows <= _MOST_ROWS_FOR_SHAPE:
        statistics |= residuals.SHAPE_STATISTICS
    else:
        notes.append("The shape of the residuals is left out, to spare a pass over the data.")
    warnings = []
    if not regression.ssr:
        warnings.append(perfect_fit(regression.df_resid, regression.is_constant))
    return Estimate.of(
        working,
        regression.df_resid,
        name="WLS" if is_weighted else "OLS",
        statistics=statistics,
        notes=notes,
        warnings=warnings,
        capabilities=(*_CAPABILITIES, _WEIGHTED if is_weighted else _ORDINARY),
        shown=range(absorbed.constant, len(params)) if absorbed else None,
        fitted_on=design if absorbed else None,
    )


def perfect_fit(df_resid: float, is_constant: bool) -> str:
    """Return the warning for a model with no residual variation."""
    if df_resid <= 0:
        return (
            "There are no more rows than coefficients, so no residual degrees of freedom are "
            "left: standard errors and tests are undefined (NaN)."
        )
    if is_constant:
        return "The response is constant, so R-squared and all tests are undefined (NaN)."
    return "The fit is perfect, so the standard errors are 0 and all tests are undefined (NaN)."


class _NormalEquations(Scores, Leverage):
    """Σ w_i e_i x_i = 0, where e_i is the residual."""

    is_exact = True

    def weights(self, fit: Fit, block: Block) -> Array:
        return np.asarray(times(block.rows.weights, residuals.in_block(fit, block)))

    def information(self, fit: Fit, block: Block) -> Array | None:
        return block.rows.weights


class _SumOfSquares(Deviance):
    is_quadratic = True


def _layout(title: str) -> SummaryLayout:
    return SummaryLayout(
        f"model response date nobs df_model df_resid {R_SQUAREDS} aic bic llf fvalue f_pvalue "
        "scale",
        left="response model method date time nobs df_resid df_model cov",
        right=f"{R_SQUAREDS} fvalue f_pvalue llf aic bic",
        footer=" ".join([*residuals.SHAPE_LABELS, "condition_number"]),
        title=title,
        labels={**METHOD, **residuals.SHAPE_LABELS},
    )


_ORDINARY, _WEIGHTED = _layout("Ordinary least squares"), _layout("Weighted least squares")
_CAPABILITIES = (
    _NormalEquations(),
    _SumOfSquares(),
    NewObservations(),
    Conventions(likelihood_of="densities"),
    Residuals(residuals.KINDS),
    Comparable(("gaussian", "identity")),
    LeastSquaresTwin(),
)
