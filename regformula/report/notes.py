"""The sentences under a table that say what was done."""

from __future__ import annotations

from regformula.core.fit import Fit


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
        "Offset": inputs.offsets,
    }
    for role, items in roles.items():
        if labels := [item.label for item in items if item]:
            notes.append(f"{role}: {' + '.join(labels)}.")
    if is_uncentered(fit):
        notes.append("The model has no constant, so R-squared is uncentered.")
    if fit.covariance.floor is not None and not fit.covariance.warnings:
        notes.append("The covariance is not positive definite, so joint tests may be NaN.")
    return [*notes, *schema.notes, *fit.estimate.notes, *fit.warnings]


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
    return f"Standard errors are {covariance.description}; tests use {tests}."


def mean_label(fit: Fit) -> str:
    """Return what the fitted values are of: the response, or an event's probability."""
    event = event_of(fit)
    return f"P({event})" if event and not fit.schema.inputs.trials else fit.schema.response


def event_of(fit: Fit) -> str | None:
    """Return which outcome the model counts as 1, if the response is an outcome."""
    return fit.conventions.event or fit.schema.event
