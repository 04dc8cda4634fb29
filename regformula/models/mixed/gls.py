"""`gls`: generalised least squares, which is the linear mixed model without random terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from regformula.compat.twins import Twin
from regformula.core.capabilities import GroupEffects, Lacks, Leverage, Profile
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.data.threads import own_threads
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import Error, FormulaError
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.mixed import statistics as mixed_statistics
from regformula.models.mixed.degrees_of_freedom import INFLATION
from regformula.models.mixed.estimator import (
    check_linear,
    linear_estimate,
    shared_estimate,
    with_few_groups,
)
from regformula.models.mixed.optimiser import MAXITER
from regformula.models.mixed.residual.problem import ResidualProblem
from regformula.models.mixed.residual.report import with_residuals
from regformula.models.mixed.residual.terms import ResidualTerms

_LACKS = (
    Lacks(
        GroupEffects,
        "A GLS fit has no random effects. See correlation_params, variance_params and scale, or "
        "use rf.mixedlm.",
    ),
    Lacks(
        Leverage,
        "A GLS fit has no leverages, and so no influence measures, HC2, HC3, CR2 or CR3. See "
        "resid_normalized, and for robust errors use fit(cluster=).",
    ),
    Lacks(Profile, "A GLS fit has no profile intervals. Use conf_int()."),
    Lacks(Twin, "statsmodels' GLS takes its covariance as known. Use nlme or mmrm in R."),
)


@model_function
def gls(
    formula: str,
    data: object,
    *,
    correlation: str | None = None,
    variance: str | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a linear model whose residuals are correlated, or differ in variance, as nlme's gls.

    The term ``us(visit | id)`` gives each visit a variance and each pair of visits a correlation,
    as in mmrm. ``fit()`` uses REML, and ``fit(reml=False)`` maximum likelihood. Tests have
    Satterthwaite's degrees of freedom.

    Parameters
    ----------
    formula, data
    correlation : str, optional
        ``ar1``, ``arma``, ``cs``, ``unstructured``, ``exp``, ``gauss`` or ``spherical``, of
        ``position | group``: ``"ar1(t | id)"``, ``"arma(t, p=1, q=1)"`` or
        ``"exp(east + north, nugget=True)"``. The position ``1`` is the order of the rows.
    variance : str, optional
        ``"by(g)"`` gives each level its own standard deviation. ``"power(x)"`` makes that
        σ|x|^δ, and ``"exp(x)"`` σ exp(δx). In place of x may stand the word ``fitted``.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 3, 5, 7, 9, 11], "batch": list("aabbcc")}
    >>> res = rf.gls("y ~ 1", data, correlation="cs(1 | batch)").fit()
    >>> res.correlation_params.round(3).to_dict()
    {'rho': 0.882}
    """
    estimator = GeneralisedLeastSquares(ResidualTerms.parse(correlation, variance))
    return make_model(formula, data, estimator, options)


@dataclass(frozen=True)
class GeneralisedLeastSquares:
    """A linear model with a covariance of its ``residuals``."""

    residuals: ResidualTerms

    supports = ROW_OPTIONS | {"bootstrap"}

    def needs(self, formula: Formula) -> Needs:
        """Ask for the residuals' groups, positions and covariate."""
        if formula.grouped:
            raise FormulaError(
                f"{formula.grouped[0]} is a random effect. Use rf.mixedlm, which takes "
                "correlation= and variance= too."
            )
        return self.residuals.added_to(Needs(formula))

    def fit(
        self,
        design: Design,
        reml: bool = True,
        maxiter: int = MAXITER,
        few_groups: bool = True,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
    ) -> Estimate:
        """Estimate the covariance by REML or ML, and the coefficients given it.

        ``few_groups=False`` gives Satterthwaite's degrees of freedom however few the groups are.
        """
        check_linear(design, "GLS", reml=reml, few_groups=few_groups)
        if cov_type:
            raise Error(
                "A GLS fit has no bootstrap. For errors that do not rest on its covariance use "
                "fit(cluster=)."
            )
        with own_threads(design.entries), np.errstate(all="ignore"):
            problem = ResidualProblem.of(design, reml, self.residuals.in_design(design))
            problem, point = problem.solved(design, maxiter)
            working = problem.working(point)
        # As in nlme, the errors allow for the degrees of freedom that ML's σ² ignores.
        factor = 1.0 if reml else design.nobs / (design.nobs - working.rank)
        if not reml:
            working = replace(working, bread=factor * working.bread, root=None)
        estimate = shared_estimate(design, working, point.value, working.rank + 1)
        estimate = replace(
            estimate,
            name="GLS",
            statistics={**estimate.statistics, INFLATION: factor},
            capabilities=[*estimate.capabilities, *mixed_statistics.OF_GLS, *_LACKS],
        )
        estimate = with_residuals(linear_estimate(estimate, point, reml), problem, point, design)
        return with_few_groups(estimate, problem, point, design) if few_groups else estimate
