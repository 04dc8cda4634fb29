"""A logit with an intercept for each set, which conditioning on the sets' totals removes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from regformula.core.capabilities import Deviance, Lacks, Leverage, PredictionLoss, Residuals
from regformula.core.fit import Estimate, Fit
from regformula.core.predictor import ThroughLink
from regformula.core.settings import Comparable
from regformula.core.statistics import Label
from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, FormulaError, count
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.cox import diagnostics
from regformula.models.cox.estimator import Cox, partial_estimate
from regformula.models.cox.sample import CoxSample
from regformula.numerics.links import link_of
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots

_LAYOUT = SummaryLayout(
    "model response date nobs sets events df_model aic bic llf llnull llr_pvalue score_pvalue",
    left="response model date time converged cov",
    right="nobs sets events df_model llf llnull llr_pvalue score_pvalue",
    title="Conditional logit",
    labels={
        "sets": Label("Informative sets", "%d", compared="%d"),
        "events": Label("No. Events", "%d", compared="%d"),
        "score_pvalue": Label("Score p-value", "%#.4g"),
    },
)
_WEIGHTED_CHECKS = ("weights against repeats", "scores", "leverages")
_NO_LEVERAGE = "A conditional logit has no leverages. For robust errors use HC0 or clusters."
_NO_LOSS = "A conditional logit predicts only odds within a set. Compare the models by AIC."


@model_function
def conditional_logit(
    formula: str, data: object, groups: Any = None, **options: Unpack[Options]
) -> Model:
    """Make a conditional logit, for matched cases and controls or a short panel of 0s and 1s.

    The likelihood is exact with any number of cases in a set, as in R's ``survival::clogit``.
    A prediction is the odds relative to a typical row of the same set.

    Parameters
    ----------
    formula, data
    groups : str or array_like, optional
        The sets, unless the formula names them as ``strata(set)`` or after ``|``.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> infert = rf.datasets.load("datasets::infert")
    >>> res = rf.conditional_logit("case ~ spontaneous + induced + strata(stratum)", infert).fit()
    >>> res.odds_ratios()["estimate"].round(2).to_dict()
    {'spontaneous': 7.29, 'induced': 4.09}
    """
    return make_model(formula, data, ConditionalLogit(groups), options)


@dataclass(frozen=True, eq=False)
class ConditionalLogit:
    """The maximum of the conditional likelihood."""

    groups: Any = None

    # The bootstrap is named so that `fit` can refuse it.
    supports = frozenset(["weights", "offset", "bootstrap"])

    def needs(self, formula: Formula) -> Needs:
        """Find the sets: in ``strata()``, after a bar, or in ``groups``."""
        needs = Cox().needs(formula, takes_tt=False).absorbing()
        given = [*needs.groups.values(), *needs.absorbed]
        given += [] if self.groups is None else [self.groups]
        if len(given) != 1:
            raise FormulaError(
                'A conditional logit needs one kind of set, as in "case ~ x + strata(set)" or '
                'groups="set". Cross several as strata(a, b), or add the others as terms.'
            )
        return replace(needs, response="trials", groups={"strata": given[0]}, absorbed=())

    def fit(
        self, design: Design, maxiter: int = 100, tol: float = 1.0, **covariance: object
    ) -> Estimate:
        """Estimate the coefficients. A ``tol`` can only tighten the default."""
        if covariance.get("cov_type"):
            raise Error('The bootstrap would break up the sets. Use cov_type="HC0" or clusters.')
        if covariance:
            raise TypeError(f"fit() got an unexpected keyword argument {min(covariance)!r}.")
        _check(design, design.held("A conditional logit"))
        sample = CoxSample.of(design, "exact")
        estimate = partial_estimate(sample, maxiter, tol)[0]
        labels = design.schema.groups["strata"]
        names = " and ".join(map(str, labels.names))
        note = f"The sets are the {count(len(labels), 'level')} of {names}."
        if idle := len(labels) - sample.sets.size:
            rows = count(np.count_nonzero(~sample.sets.is_at_risk), "row")
            note += f" In {idle:,} of them ({rows}) the response is constant, so they add nothing."
        return replace(
            estimate,
            name="ConditionalLogit",
            link="logit",
            predictors={"mean": ThroughLink(link_of("log"))},
            statistics={
                **estimate.statistics,
                "sets": sample.sets.size,
                "score_pvalue": diagnostics.score_pvalue,
            },
            notes=[note],
            capabilities=[
                diagnostics.ScoreResiduals(),
                diagnostics.PartialProfile(),
                Residuals({"response": _residuals}),
                Deviance(),
                Lacks(Leverage, _NO_LEVERAGE),
                _NoLoss(),
                Plots({}, default="coefficients"),
                _LAYOUT,
            ],
            exemptions=dict.fromkeys(_WEIGHTED_CHECKS, "it weights rows, and a set has one weight"),
            comparable=Comparable("conditional logit"),
            conventions=replace(
                estimate.conventions,
                mean="the relative odds",
                likelihood_of=f"which rows are the cases within {names}",
                left_sides=("log(odds / odds of the set)",),
            ),
        )


class _NoLoss(PredictionLoss):
    """Refuses to score predictions, which would otherwise be taken for probabilities."""

    name = "log_loss"

    def of(self, y: Array, predictions: Array) -> Array:
        raise Error(_NO_LOSS)


def _check(design: Design, rows: Rows) -> None:
    sets, y = rows.groups["strata"], rows.response
    if rows.trials is not None or ((y != 0) & (y != 1)).any():
        raise DataError(
            f"The response {design.schema.response} must be 0 or 1, with a row for each person."
        )
    if is_nested(sets, y):
        raise DataError("No set has both a case and a control, so there is nothing to estimate.")
    if rows.weights is not None and not is_nested(sets, rows.weights):
        raise DataError("The weights differ within a set. A set counts as a whole.")
    for item, codes in zip(design.schema.inputs.clusters, rows.clusters, strict=True):
        if not is_nested(sets, codes):
            raise DataError(f"A set lies in several clusters of {item.label}. Use whole sets.")


def _residuals(fit: Fit) -> Array:
    """Return the response less its chance, given the number of cases in the set."""
    _, limit, risks = fit.once(diagnostics.fitted_risks)
    return np.where(limit.sets.is_at_risk, limit.follow_up.event - risks.expected, 0)
