"""What a model's summary says: which statistics it lists, in what order, and its notes."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.core.statistics import LABELS, Label
from regformula.design.rows import NoRows
from regformula.errors import listing
from regformula.inference.hypotheses.score import is_simple_sample
from regformula.inference.hypotheses.wald import overall_pvalue

R_SQUAREDS = "rsquared rsquared_adj rsquared_within partial_rsquared"
# The tables of statsmodels' discrete models, which suit most fits by maximum likelihood. The
# estimate gives "method" as a statistic.
METHOD = {"method": Label("Method", "%s", in_glance=False)}
# What takes the place of the likelihood-ratio test under a robust covariance.
LABELS["wald_pvalue"] = Label("Wald p-value", "%#.5g", classic_digits="%#.4g")
# These take the residuals for a simple sample.
_TESTS_OF_NORMALITY = ("omnibus_pvalue", "jarque_bera_pvalue")
# What stands before and after the name of a variable in a note, as in "by firm (50 clusters)".
_BEFORE_NAME = r"(?:^|[:,+.] |\(|\b(?:by|in|is|of|and|for|against|where) )"
_AFTER_NAME = r"(?=$|[.,;](?: |$)|\)| [(=+]| (?:and|is|has|never|rises|falls|changes) )"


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
    lists_parameters : bool
        Whether the summaries have a table of the parameters. A model's own table may replace it.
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
    lists_parameters: bool = True

    describes_model = True

    def label(self, name: str) -> Label:
        """Return how to show a statistic."""
        return self.labels.get(name) or LABELS[name]


MAXIMUM_LIKELIHOOD = SummaryLayout(
    "model response date nobs df_model df_resid converged iterations method prsquared aic bic "
    "llf llnull llr_pvalue scale",
    left="response model method date time converged cov",
    right="nobs df_resid df_model prsquared llf llnull llr_pvalue",
    labels=METHOD,
)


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
        can_test &= not (fit.covariance.degrees and type(fit.design.table) is NoRows)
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


# The sentences under a table that say what was done


def notes_of(fit: Fit) -> list[str]:
    """Return what a reader of this fit's numbers needs to know."""
    schema = fit.schema
    notes = [_covariance_note(fit)] if layout_of(fit).lists_parameters else []
    notes += fit.design.table.tally.notes
    if event := event_of(fit):
        notes.append(f"The event is {event}.")
    inputs = schema.inputs
    roles = {
        "Weights": [inputs.weights],
        "Frequency weights": [inputs.frequencies],
        "Sampling weights": [inputs.sampling_weights],
        "Offset": inputs.offsets,
    }
    for role, items in roles.items():
        if labels := [item.label for item in items if item]:
            notes.append(f"{role}: {' + '.join(labels)}.")
    if is_uncentered(fit):
        notes.append("The model has no constant, so R-squared is uncentered.")
    if len(curved := fit.names[fit.coefficients.are_curved]):
        notes.append(f"The intervals allow for the skew of {listing(curved, quote=False)}.")
    if not fit.covariance.warnings:
        notes += _faults_of_sandwich(fit)
    return [*notes, *schema.notes, *fit.estimate.notes, *fit.warnings]


def _faults_of_sandwich(fit: Fit) -> list[str]:
    """Return a note if it is not positive definite, or misses the noise behind a dummy."""
    covariance = fit.covariance
    if covariance.floor is not None and covariance.reserve is not None:
        return [
            "The two-way covariance is not positive definite. A test for which that matters takes "
            "the sum of the one-way covariances, which is conservative."
        ]
    # Where clusters are judged, the errors that cannot be estimated are NaN already.
    if covariance.shares:
        return []
    if covariance.floor is not None:
        return [
            "The covariance is not positive definite, so joint tests may be NaN, and the error of "
            "any dummy for a single cluster or row is too small."
        ]
    dummies = _dummies_for_clusters(fit)
    note = f"The errors of {dummies} are too small: each level is a single cluster."
    return [note] if dummies else []


def _dummies_for_clusters(fit: Fit) -> str | None:
    """Return the factor among the terms whose levels are the clusters, if there is one."""
    for label, size in fit.covariance.clusters.items():
        for factor in fit.schema.inputs.factors:
            if factor.node.columns == (label,) and len(fit.schema.levels[factor]) == size:
                return factor.label
    return None


def relabelled(note: str, labels: Mapping[str, str]) -> str:
    """Return a note with labels in place of names.

    A name may also be a word, so it is replaced only where a name would stand: "t" changes in
    "clustered by t (9 clusters)", and stays in "tests use t with 8 degrees of freedom".
    """
    if not labels:
        return note
    names = "|".join(re.escape(str(name)) for name in sorted(labels, key=lambda k: -len(str(k))))
    pattern = f"({_BEFORE_NAME})({names}){_AFTER_NAME}"
    return re.sub(pattern, lambda match: f"{match[1]}{labels.get(match[2], match[2])}", note)


def is_uncentered(fit: Fit) -> bool:
    """Return whether the fit has an R² that is measured from zero, for want of a constant."""
    return "rsquared" in fit.estimate.statistics and not fit.statistic("k_constant")


def _covariance_note(fit: Fit) -> str:
    """Name the covariance and the distribution of the tests."""
    if not fit.has_covariance:
        return fit.lack_of("standard errors or p-values")
    covariance = fit.covariance
    if not covariance.use_t:
        tests = "the normal distribution"
    elif covariance.degrees:
        tests = f"t with {covariance.degrees.name} degrees of freedom"
    else:
        tests = f"t with {round(covariance.df, 1):,.10g} degrees of freedom"
    if covariance.shares and not covariance.degrees and np.ndim(fit.coefficients.df):
        units = "rows" if covariance.name == "survey" and not covariance.clusters else "clusters"
        tests += f", or where few {units} bear on a coefficient, t with its effective df"
    return f"Standard errors are {covariance.description}; tests use {tests}."


def mean_label(fit: Fit) -> str:
    """Return what the fitted values are of: the response, or an event's probability."""
    event = event_of(fit)
    return f"P({event})" if event and not fit.schema.inputs.trials else fit.schema.response


def event_of(fit: Fit) -> str | None:
    """Return which outcome the model counts as 1, if the response is an outcome."""
    return fit.conventions.event or fit.schema.event
