"""The least-squares regressions behind the tests of an instrumented fit.

Each regresses a combination of y and X on combinations of X and Z, so its coefficients and its
sum of squares follow from cross-products that are known. Only a robust covariance reads the rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.core.capabilities import Leverage, Scores
from regformula.core.estimate import Estimate
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.inference.covariance import with_covariance
from regformula.models.iv.columns import Columns


@dataclass(frozen=True, eq=False)
class Auxiliary(Scores, Leverage):
    """A solved regression, as its own estimator. Combinations are of the joint design's columns.

    Attributes
    ----------
    regressors : ndarray
        Its columns W, as combinations.
    root : ndarray
        The upper triangle U that makes W U orthonormal.
    effects : ndarray
        The coefficients of W U.
    residuals : ndarray
        Its residuals, as a combination, to which y is added if ``has_response``.
    """

    data: Columns
    regressors: Array
    root: Array
    effects: Array
    residuals: Array
    has_response: bool
    ssr: float

    def fit(self, design: Design) -> Estimate:
        """Return the solution, as that of these rows."""
        absorbed, coef, root = self.data.absorbed, self.root @ self.effects, self.root
        df_resid = design.nobs - len(coef) - (absorbed.rank if absorbed else 0)
        scale = max(self.ssr, 0.0) / df_resid if df_resid > 0 else np.nan
        predictor = LinearPredictor(self.data.basis_of(self.regressors), absorbed=absorbed)
        working = Working.of([predictor], coef, root @ root.T, scale, root)
        return Estimate.of(working, df_resid, capabilities=[self])

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return the weighted residuals."""
        residuals = block.shifted_dot(self.residuals)
        if self.has_response:
            residuals += block.target
        return np.asarray(times(block.rows.weights, residuals))

    def information(self, fit: Fit, block: Block) -> Array | None:
        """Return the weights."""
        return block.rows.weights


def on_instruments(data: Columns, response: bool, regressors: Array) -> Auxiliary:
    """Return the regression on Z of Q_x times some coordinates, plus y if ``response``."""
    effects, total = data.cosines @ regressors, regressors @ regressors
    if response:
        effects = effects + data.z.effects
        total += data.total + 2 * regressors @ data.x.effects
    residuals = data.x.combined(regressors) - data.z.combined(effects)
    ssr = total - effects @ effects
    return Auxiliary(data, data.z.combinations, data.z.root, effects, residuals, response, ssr)


def covariance_like(fit: Fit) -> dict[str, Any]:
    """Return the arguments for a fit's covariance. A sandwich stands in for the bootstrap."""
    if fit.covariance.name == "bootstrap":
        return {"cov_type": "cluster" if fit.schema.inputs.clusters else "HC1"}
    return {"cov_type": fit.covariance.name, **fit.covariance.options}


def fitted_under(fit: Fit, regression: Auxiliary, options: dict[str, Any]) -> Fit:
    """Return an auxiliary regression on a fit's rows, under some covariance."""
    return with_covariance(Fit.of(regression, fit.design), **options)
