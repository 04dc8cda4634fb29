"""The sentences under a table that say what was done."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from regformula.core.fit import Fit

# What stands before and after the name of a variable in a note, as in "by firm (50 clusters)".
_BEFORE_NAME = r"(?:^|[:,+] |\(|\b(?:by|in|is|of|and|for|against|where) )"
_AFTER_NAME = r"(?=$|[.,;](?: |$)|\)| [(=+]| (?:and|is|has|never) )"


def notes_of(fit: Fit) -> list[str]:
    """Return what a reader of this fit's numbers needs to know."""
    schema = fit.schema
    notes = [covariance_note(fit), *fit.design.table.tally.notes]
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
    # Where clusters are judged, the errors that cannot be estimated are NaN already.
    if not (fit.covariance.warnings or fit.covariance.shares):
        notes += _too_small_errors(fit)
    return [*notes, *schema.notes, *fit.estimate.notes, *fit.warnings]


def _too_small_errors(fit: Fit) -> list[str]:
    """Return a note if a sandwich misses the noise of a cluster or a row with its own dummy."""
    if fit.covariance.floor is not None:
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


def covariance_note(fit: Fit) -> str:
    """Name the covariance and the distribution of the tests."""
    covariance = fit.covariance
    if not covariance.use_t:
        tests = "the normal distribution"
    elif covariance.degrees:
        tests = f"t with {covariance.degrees.name} degrees of freedom"
    else:
        tests = f"t with {covariance.df:,.10g} degrees of freedom"
    if covariance.shares and not covariance.degrees and np.ndim(fit.coefficients.df):
        tests += ", or where few clusters bear on a coefficient, t with its effective df"
    return f"Standard errors are {covariance.description}; tests use {tests}."


def mean_label(fit: Fit) -> str:
    """Return what the fitted values are of: the response, or an event's probability."""
    event = event_of(fit)
    return f"P({event})" if event and not fit.schema.inputs.trials else fit.schema.response


def event_of(fit: Fit) -> str | None:
    """Return which outcome the model counts as 1, if the response is an outcome."""
    return fit.conventions.event or fit.schema.event
