"""The sentences under a table that say what was done."""

from __future__ import annotations

from regformula.inference.fit import Fit


def notes_of(fit: Fit) -> list[str]:
    """Return what a reader of this fit's numbers needs to know."""
    solution = fit.solution
    schema, design = solution.design.schema, solution.design
    notes = [covariance_note(fit), *design.table.tally.notes]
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
    if solution.style == "linear" and not fit.statistics.k_constant:
        notes.append("The model has no constant, so R-squared is uncentered.")
    return [*notes, *schema.notes, *solution.notes, *solution.flaws, *fit.flaws]


def covariance_note(fit: Fit) -> str:
    """Name the covariance and the distribution of the tests."""
    default = "the estimator's own" if fit.solution.family is None else "classical (nonrobust)"
    tests = f"t with {fit.df:,.10g} degrees of freedom" if fit.use_t else "the normal distribution"
    return f"Standard errors are {fit.description or default}; tests use {tests}."


def mean_label(fit: Fit) -> str:
    """Return what the fitted values are of: the response, or an event's probability."""
    schema, event = fit.solution.design.schema, event_of(fit)
    return f"P({event})" if event and not schema.inputs.trials else schema.response


def event_of(fit: Fit) -> str | None:
    """Return which outcome the model counts as 1, if the response is an outcome."""
    schema, family = fit.solution.design.schema, fit.solution.family
    if schema.event or family is None or not family.is_binomial:
        return schema.event
    return (
        f"the first count in {schema.response}"
        if schema.inputs.trials
        else f"{schema.response} = 1"
    )
