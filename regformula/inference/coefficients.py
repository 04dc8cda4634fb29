"""The table of coefficients: as they are, as ratios, or in standard deviations."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.predictor import ThroughLink
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.layout import Layout
from regformula.errors import Error
from regformula.inference.annotated import AnnotatedFrame
from regformula.inference.parameters import Parameter, parameters_of
from regformula.inference.survival import ProportionalHazards

# A deviation below this share of the mean is the rounding of the mean of a constant column.
_CONSTANT = 1e-14


def tidy(fit: Fit, alpha: float, exponentiate: bool, standardize: bool) -> pd.DataFrame:
    """Return each reported parameter with its test and interval."""
    if not (exponentiate or standardize):
        return fit.coefficients.table(fit.names, alpha)
    notes, quantities = [], fit.coefficients
    if standardize:
        factors, note = _standardising_factors(fit, parameters_of(fit))
        errors = np.where(factors > 0, quantities.errors * factors, np.nan)
        quantities = replace(quantities, values=quantities.values * factors + 0.0, errors=errors)
        notes.append(note)
    table = quantities.table(fit.names, alpha)
    if exponentiate:
        stays = ~_are_coefficients(fit)
        table = exponentiated(table, ~stays)
        but = f", except {', '.join(fit.names[stays])}" if stays.any() else ""
        notes.append(
            f"Estimates and intervals are exponentiated{but}. The errors are by the delta method, "
            "and the tests are of a ratio of 1."
        )
    return AnnotatedFrame.of(table, notes)


def exponentiated(table: pd.DataFrame, rows: Array | slice = slice(None)) -> pd.DataFrame:
    """Return a table of broom's columns with rows on the scale of ratios. Tests do not change."""
    values = table.to_numpy(copy=True)
    column = dict(zip(table.columns.tolist(), values.T, strict=True))
    with np.errstate(over="ignore", invalid="ignore"):
        for name in ("estimate", "conf_low", "conf_high"):
            column[name][rows] = np.exp(column[name][rows])
        column["std_error"][rows] *= column["estimate"][rows]
    return pd.DataFrame(values, table.index, table.columns, copy=False)


def odds_ratios(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the exponentiated coefficients, and any further parameters as they are."""
    if fit.link.name != "logit":
        raise AttributeError(f"Odds ratios need the logit link, not {fit.link.name}. See tidy().")
    return exponentiated(fit.coefficients.table(fit.names, alpha), _are_coefficients(fit))


def _are_coefficients(fit: Fit) -> Array:
    """Return which parameters multiply a column, as a threshold or a dispersion does not."""
    return np.array([parameter.column is not None for parameter in parameters_of(fit)], dtype=bool)


def hazard_ratios(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the exponentiated coefficients of a model of proportional hazards."""
    fit.require(ProportionalHazards, "hazard ratios", "Use rf.coxph, or see tidy().")
    return exponentiated(fit.coefficients.table(fit.names, alpha))


def _standardising_factors(fit: Fit, parameters: list[Parameter]) -> tuple[Array, str]:
    """Return what to multiply each parameter by, and a sentence that says so."""
    if fit.working.main.absorbed and fit.link.name != "identity":
        raise Error("Standardised coefficients are not available for a GLM with absorbed factors.")
    layouts = {predictor.name: predictor.basis.layout for predictor in fit.working.predictors}
    deviations: dict[Layout, Array] = {}
    factors = np.full(len(parameters), np.nan)
    for i, parameter in enumerate(parameters):
        layout = layouts.get(parameter.equation, fit.design.layout)
        if parameter.column in layout.names:
            if layout not in deviations:
                deviations[layout] = _deviations(fit.design.with_layout(layout))
            factors[i] = deviations[layout][layout.names.index(parameter.column)]
    is_linear = fit.predictor() == ThroughLink() and not fit.schema.censoring
    if not (is_linear and deviations):
        note = "Each coefficient is per standard deviation of its column, dummies included."
        return np.where(factors > 0, factors, np.nan), note
    note = "Coefficients are in standard deviations of the response, per one of their column."
    return factors / next(iter(deviations.values()))[-1], note


def _deviations(design: Design) -> Array:
    """Return the standard deviation of each column and, last, of the response."""

    def values(block: Block) -> Array:
        return np.vstack([block.dense(), block.response])

    sums, total = design.reduce(lambda b: (values(b) @ b.weights, b.weights.sum()), wide=True)
    means = (sums / total)[:, None]
    squares = design.reduce(lambda b: (values(b) - means) ** 2 @ b.weights, wide=True)
    # Each trial is an observation, as it would be in a row of its own.
    has_trials = design.schema.inputs.trials or design.schema.inputs.weights_are_counts
    nobs = max(design.nobs, total) if has_trials else design.nobs
    deviations = np.sqrt(squares / total * nobs / (nobs - 1))
    return np.where(deviations > _CONSTANT * np.abs(means[:, 0]), deviations, 0.0)
