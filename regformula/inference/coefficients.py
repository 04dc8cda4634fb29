"""The table of coefficients: as they are, as ratios, or in standard deviations."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.predictor import ThroughLink
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import Error
from regformula.inference.annotated import AnnotatedFrame


def tidy(fit: Fit, alpha: float, exponentiate: bool, standardize: bool) -> pd.DataFrame:
    """Return each reported parameter with its test and interval."""
    if not (exponentiate or standardize):
        return fit.coefficients.table(fit.names, alpha)
    notes, owners = [], _owners(fit)
    is_further = np.array([owner is None or owner[0].is_constant for owner in owners], dtype=bool)
    quantities = fit.coefficients
    if standardize:
        factors, note = _standardising_factors(fit, owners)
        errors = np.where(factors > 0, quantities.errors * factors, np.nan)
        quantities = replace(quantities, values=quantities.values * factors + 0.0, errors=errors)
        notes.append(note)
    table = quantities.table(fit.names, alpha)
    if exponentiate:
        # A threshold between outcomes is on the scale of the coefficients; a variance is not.
        stays = is_further if not fit.predictor().outcomes else np.zeros(len(table), dtype=bool)
        table = table.where(np.broadcast_to(stays[:, None], table.shape), exponentiated(table))
        but = f", except {', '.join(fit.names[stays])}" if stays.any() else ""
        notes.append(
            f"Estimates and intervals are exponentiated{but}. The errors are by the delta method, "
            "and the tests are of a ratio of 1."
        )
    return AnnotatedFrame.of(table, notes)


def exponentiated(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table with broom's columns on the scale of ratios. The tests stay as they are."""
    with np.errstate(over="ignore"):
        ratios = {name: np.exp(table[name]) for name in ("estimate", "conf_low", "conf_high")}
    return table.assign(**ratios, std_error=table["std_error"] * ratios["estimate"])


def _owners(fit: Fit) -> list[tuple[LinearPredictor, int] | None]:
    """Return the predictor and column of each reported parameter; None if it mixes several."""
    working = fit.working
    raw = [(p, column) for p in working.predictors for column in range(len(p.basis.layout.names))]
    places = np.arange(len(working.params))[fit.shown].tolist()
    if working.jacobian is None:
        return [raw[i] for i in places]
    entries = [np.flatnonzero(working.jacobian[i]) for i in places]
    return [raw[entry[0]] if len(entry) == 1 else None for entry in entries]


def _standardising_factors(
    fit: Fit, owners: list[tuple[LinearPredictor, int] | None]
) -> tuple[Array, str]:
    """Return what to multiply each parameter by, and a sentence that says so."""
    if fit.working.main.absorbed and fit.link.name != "identity":
        raise Error("Standardised coefficients are not available for a GLM with absorbed factors.")
    deviations: dict[object, Array] = {}
    factors = np.full(len(owners), np.nan)
    for i, owner in enumerate(owners):
        if owner and not owner[0].is_constant:
            layout = owner[0].basis.layout
            if layout not in deviations:
                deviations[layout] = _deviations(fit.design.with_layout(layout))
            factors[i] = deviations[layout][owner[1]]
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

    def weights(block: Block) -> Array:
        return np.asarray(times(block.rows.weights, np.ones(block.size)))

    sums, total = design.reduce(lambda b: (values(b) @ weights(b), weights(b).sum()), wide=True)
    means = (sums / total)[:, None]
    squares = design.reduce(lambda b: (values(b) - means) ** 2 @ weights(b), wide=True)
    deviations = np.sqrt(squares / total * design.nobs / (design.nobs - 1))
    # What is left of a constant column is the rounding of its mean.
    return np.where(deviations > 1e-14 * np.abs(means[:, 0]), deviations, 0.0)
