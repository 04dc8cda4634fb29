"""Which statistics a model's summary lists, and in what order."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.core.statistics import LABELS, Label
from regformula.design.rows import NoRows
from regformula.inference.hypotheses import overall_pvalue
from regformula.inference.score_test import is_simple_sample

R_SQUAREDS = "rsquared rsquared_adj rsquared_within partial_rsquared"


@dataclass(frozen=True)
class SummaryLayout(Capability):
    """The summary's blocks of statistics, each a list of names with spaces between.

    A name is that of a statistic, or one of "model", "response", "date", "time", "link" and
    "cov". Those that a fit lacks are left out.

    Attributes
    ----------
    summary2 : str
        The first block of ``summary2``, down the left column and then the right.
    left, right : str
        The two columns of the first block of ``summary``.
    footer : str
        A block under the coefficients, in both.
    title, classic_title : str, optional
        What the two call the model, if not by its name.
    labels : mapping
        How to show the statistics that only this model has. ``glance`` has them too.
    hints : tuple of str
        Notes on how to use the result. The summaries print them, and ``compare`` does not.
    """

    summary2: str = (
        f"model response date nobs df_model df_resid {R_SQUAREDS} prsquared aic bic llf "
        "deviance scale"
    )
    left: str = "response model date time cov"
    right: str = f"nobs df_resid df_model {R_SQUAREDS} prsquared llf aic bic"
    footer: str = ""
    title: str | None = None
    classic_title: str | None = None
    labels: Mapping[str, Label] = field(default_factory=dict)
    hints: tuple[str, ...] = ()

    def label(self, name: str) -> Label:
        """Return how to show a statistic."""
        return self.labels.get(name) or LABELS[name]


# The tables of statsmodels' discrete models, which suit most fits by maximum likelihood. The
# estimate gives "method" as a statistic.
METHOD = {"method": Label("Method", "%s", in_glance=False)}
MAXIMUM_LIKELIHOOD = SummaryLayout(
    "model response date nobs df_model df_resid converged iterations method prsquared aic bic "
    "llf llnull llr_pvalue scale",
    left="response model method date time converged cov",
    right="nobs df_resid df_model prsquared llf llnull llr_pvalue",
    labels=METHOD,
)


# What takes the place of the likelihood-ratio test under a robust covariance.
LABELS["wald_pvalue"] = Label("Wald p-value", "%#.5g", classic_digits="%#.4g")
# These take the residuals for a simple sample.
_TESTS_OF_NORMALITY = ("omnibus_pvalue", "jarque_bera_pvalue")


def layout_of(fit: Fit) -> SummaryLayout:
    """Return a fit's layout: by default the usual statistics, and then all of its own."""
    if layout := fit.find(SummaryLayout):
        return layout
    own = {
        name: Label(name, "%.5g")
        for name in fit.estimate.statistics
        if name not in LABELS and isinstance(fit.statistic(name), numbers.Real)
    }
    usual, names = SummaryLayout(), " ".join(name for name in own if name.isidentifier())
    return SummaryLayout(f"{usual.summary2} {names}", right=f"{usual.right} {names}", labels=own)


def shown_statistic(fit: Fit, name: str) -> Any:
    """Return a statistic for a table, or None. A test that ignores the covariance is not shown."""
    is_robust = fit.covariance.is_robust
    if name == "wald_pvalue" and name not in fit.estimate.statistics:
        has_overall_test = (
            "llr_pvalue" in layout_of(fit).summary2 or fit.statistic("llr") is not None
        )
        # A saved fit may have had to leave out what joint tests need.
        can_test = all(way.known is None for way in fit.covariance.shares)
        can_test &= not (fit.covariance.degrees and isinstance(fit.design.table, NoRows))
        return fit.once(overall_pvalue) if is_robust and has_overall_test and can_test else None
    if is_robust and name in ("llr", "llr_pvalue"):
        return None
    if name in _TESTS_OF_NORMALITY and not is_simple_sample(fit):
        return None
    return fit.statistic(name)


def glance(fit: Fit) -> dict[str, float]:
    """Return the measures of fit that this model has."""
    labels = {**LABELS, **layout_of(fit).labels}
    values = {name: shown_statistic(fit, name) for name, label in labels.items() if label.in_glance}
    return {name: value for name, value in values.items() if value is not None}
