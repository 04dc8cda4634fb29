"""Fine and Gray's (1999) regression for the cumulative incidence of one of competing events.

The incidence is F(t) = 1 − exp(−H₀(t) exp(x·b)). The coefficients maximise Cox's partial likelihood
on `SubdistributionSets`. A row is in those with estimated weights, so that is no true likelihood,
and the standard errors are a sandwich over the rows. As with R's ``survival::finegray``, it takes
the chances of censoring as known, which errs a little on the large side (Geskus 2011).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Unpack

from regformula.core.capabilities import Lacks
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import DataError, Error, FormulaError, choose, listing
from regformula.formula.terms import Formula
from regformula.inference.survival import Incidence, SurvivalCurves
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.cox import diagnostics
from regformula.models.cox.baseline import Baseline
from regformula.models.cox.estimator import LAYOUT, Cox, partial_estimate, plots
from regformula.models.cox.sample import CoxSample

_NO_SURVIVAL = "A Fine-Gray model is of one cause, so it has no survival curve. See incidence()."
_LAYOUT = replace(
    LAYOUT,
    summary2="model response date nobs events ties df_model llr_pvalue",
    right="nobs events df_model llr_pvalue",
    title="Fine-Gray subdistribution hazards",
)


@model_function
def finegray(
    formula: str, data: object, cause: Any = None, ties: str = "efron", **options: Unpack[Options]
) -> Model:
    """Make a Fine-Gray model of how the terms change the risk of one of competing events.

    The response is ``Surv(time, factor(cause))``, whose first level is censoring. ``strata(g)``
    gives each level its own baseline and its own chances of censoring. Standard errors are robust.

    Parameters
    ----------
    formula, data
    cause : label
        The level whose cumulative incidence to model.
    ties : {"efron", "breslow"}
        How to count events that share a time.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> melanoma = rf.datasets.load("MASS::Melanoma")
    >>> formula = "Surv(time, factor(status, levels=[2, 1, 3])) ~ ulcer"
    >>> rf.finegray(formula, melanoma, cause=1).fit().params.round(1).to_dict()
    {'ulcer': 1.4}
    """
    choose("value for ties=", ties, ["efron", "breslow"])
    return make_model(formula, data, FineGray(cause, ties), options)


@dataclass(frozen=True)
class FineGray:
    """The maximum of the weighted partial likelihood."""

    cause: Any
    ties: str = "efron"

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Take out the strata and the clusters."""
        return replace(Cox(self.ties).needs(formula, takes_tt=False), response="competing")

    def fit(self, design: Design, maxiter: int = 100, tol: float = 1.0) -> Estimate:
        """Estimate the coefficients. A ``tol`` can only tighten the default."""
        if design.schema.censoring != "right":
            raise FormulaError(
                "rf.finegray takes no start times and no left censoring. With late entry, use "
                "rf.survfit for the incidence, or rf.coxph for cause-specific hazards."
            )
        cause = self._among(design.schema.causes)
        sample = CoxSample.of(design, self.ties, cause)
        estimate, (limit, point, _) = partial_estimate(sample, maxiter, tol)
        note = f"Hazard ratios are of the subdistribution of cause {cause!r}. The others compete."
        return replace(
            estimate,
            name="Fine-Gray",
            statistics={
                **estimate.statistics,
                # The weights make these no likelihoods.
                **dict.fromkeys(["llf", "llnull", "bic"]),
                "cause": cause,
                **diagnostics.SCHOENFELD,
            },
            tables={"Hazard ratios": diagnostics.hazard_ratio_table} if sample.root.size else {},
            notes=[note, *estimate.notes],
            capabilities=[
                *estimate.capabilities,
                Incidence((cause,), (Baseline.of(limit, point.risks),)),
                Lacks(SurvivalCurves, _NO_SURVIVAL),
                diagnostics.HazardChecks(),
                diagnostics.RESIDUALS,
                plots("incidence"),
                _LAYOUT,
            ],
            conventions=replace(
                estimate.conventions,
                cov_type="HC0",
                mean="the relative subdistribution hazard",
                left_sides=("log(subdistribution hazard / baseline)",),
            ),
            comparable=None,
        )

    def _among(self, causes: tuple[Any, ...]) -> Any:
        """Return the cause as the response spells it. As in R, "1" also finds the number 1."""
        if not causes:
            raise DataError(
                "rf.finegray needs the causes of the events, as in Surv(time, factor(cause)). With "
                "one kind of event, use rf.coxph."
            )
        for cause in causes:
            if self.cause is not None and (cause == self.cause or str(cause) == str(self.cause)):
                return cause
        raise Error(f"cause= must be one of {listing(causes)}, not {self.cause!r}.")
