"""How well a fit predicts some rows: their losses, and the table of predicted against observed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from regformula.core.capabilities import PredictionLoss
from regformula.core.fit import Fit
from regformula.core.losses import HeldOutDeviance
from regformula.data.frame import Frame
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.inputs import Inputs
from regformula.design.new_rows import as_table, read_input
from regformula.design.rows import NoRows, Rows
from regformula.errors import DataError, Error, count, warn
from regformula.expressions.levels import check_known, recode
from regformula.expressions.nodes import blaming
from regformula.inference.diagnostics.assumptions import (
    discrimination,
    predicts_probability,
    predicts_share,
)
from regformula.inference.prediction import fitted, predict


class NewRows(NamedTuple):
    """New data with its response, and the arguments of `predict` for it."""

    data: Any
    arrays: Mapping[str, ArrayLike]
    groups: Any = False
    unseen: str = "raise"


def evaluate(fit: Fit, new: NewRows) -> pd.Series:
    """Return the mean of each loss over new rows, weighted as the fit weights its own."""
    if isinstance(fit.design.table, NoRows):
        # Its own losses went with its rows, and the usual ones might not be the same.
        raise fit.design.table.refusal("evaluate()")
    losses = losses_of(fit)
    rows, predictions = _observed_and_predicted(fit, new, {loss.which for loss in losses})
    weights = times(rows.weights, np.ones(rows.size))
    found = {}
    for loss in losses:
        mean = np.average(loss.of(rows.response, predictions[loss.which]), weights=weights)
        found[loss.name] = np.sqrt(mean) if loss.name == "rmse" else mean
    if isinstance(losses[0], _LogLoss) and fit.predictor().outcomes:
        is_right = predictions["mean"].argmax(axis=1) == rows.response
        found["accuracy"] = np.average(is_right, weights=weights)
    elif isinstance(losses[0], _LogLoss) and (rows.trials is not None or _is_binary(rows)):
        events = weights * rows.response
        found["auc"], found["brier"] = discrimination(
            predictions["mean"][:, 0], events, weights - events
        )
    found["nobs"] = rows.size if rows.frequencies is None else rows.frequencies.sum()
    return pd.Series(found, dtype=float)


def pred_table(fit: Fit, threshold: float, new: NewRows) -> Array:
    """Return the counts of observed (rows) against predicted (columns) outcomes."""
    has_labels = bool(fit.schema.outcomes and fit.predictor().outcomes)
    if has_labels and threshold != 0.5:
        raise Error("The likeliest label is predicted, so there is no threshold.")
    if not (has_labels or predicts_probability(fit)):
        raise Error("pred_table() needs predicted probabilities, of a binomial response or labels.")
    if new.data is not None:
        rows, predictions = _observed_and_predicted(fit, new, {"mean"})
        p = predictions["mean"]
    elif new.arrays:
        raise Error("offset= and exposure= go with new data.")
    else:
        rows, p = fit.design.held("A table of predictions"), fitted(fit, "mean").T
    if has_labels:
        size = p.shape[1]
        cells = rows.response.astype(np.intp) * size + p.argmax(axis=1)
        return np.bincount(cells, rows.frequencies, size**2).reshape(size, size).astype(float)
    is_one_trial = rows.trials is None and _is_binary(rows)
    weights = times(rows.frequencies if is_one_trial else rows.weights, np.ones(rows.size))
    events = weights * rows.response
    return np.array([np.bincount(p[:, 0] > threshold, n, 2) for n in (weights - events, events)])


def _is_binary(rows: Rows) -> bool:
    return bool(np.isin(rows.response, (0, 1)).all())


def _observed_and_predicted(
    fit: Fit, new: NewRows, wanted: set[str]
) -> tuple[Rows, dict[str, Array]]:
    """Return the new rows that have a response and predictions, and those, by ``which``."""
    if new.data is None:
        raise Error("Give the rows to score. To hold out fitted rows, use cross_validate().")
    rows = _observed(fit, new.data)
    places = np.arange(rows.size) if rows.positions is None else rows.positions
    predictions = {}
    for which in wanted:
        found = predict(fit, new.data, which, new.arrays, new.groups, new.unseen)
        predictions[which] = pd.DataFrame(found).to_numpy()[places]
    is_known = ~np.isnan(np.hstack(list(predictions.values()))).any(axis=1)
    if not is_known.any():
        raise DataError("No new row has both a response and a prediction.")
    if lost := np.count_nonzero(~is_known):
        warn(f"Left out {count(lost, 'row')} with no prediction, as where a predictor is missing.")
    rows = rows.select(np.flatnonzero(is_known)).gathered()
    _check_range(fit, rows.response)
    return rows, {which: values[is_known] for which, values in predictions.items()}


def _observed(fit: Fit, data: Any) -> Rows:
    """Return the response and the weights of new rows, coded as in the fit."""
    schema, own = fit.schema, fit.schema.inputs
    if own.trials and isinstance(fit.design.table, NoRows):
        raise fit.design.table.refusal("Reading a response of two columns")
    roles = ("response", "weights", "trials", "frequencies", "sampling_weights")
    inputs = Inputs((), (), **{role: getattr(own, role) for role in roles})
    frame = Frame(as_table(data), keep=False)
    if own.panel:
        frame = own.panel.completed(frame, inputs.columns)
    for name in inputs.columns:
        if name not in frame:
            given = f" The fit was given {name} as an array, so that is its column's name."
            raise DataError(
                f"Scoring new rows needs their response and any weights, but they have no column "
                f"{name!r}.{given if name.endswith('=') else ''}"
            )
    chunk = frame.head(inputs.columns)
    for item in inputs.all:
        value = read_input(item, fit.design, chunk)
        if item.is_factor:
            with blaming(item.label):
                check_known(value, recode(value, schema.levels[item]), schema.levels[item])
    positions, tally = inputs.screen(chunk)
    for note in tally.notes:
        warn(note)
    return schema.rows(inputs, chunk, positions)


def _check_range(fit: Fit, y: Array) -> None:
    """Raise if a response is coded otherwise than the fitted one, as 1 and 2 for 0 and 1."""
    deviance = fit.find(HeldOutDeviance)
    low, high = deviance.family.support if deviance else (-np.inf, np.inf)
    if predicts_share(fit) and not fit.predictor().outcomes:
        low, high = 0, 1
    if outside := np.count_nonzero((y < low) | (y > high)):
        raise DataError(
            f"The response {fit.schema.response} must be from {low:g} to {high:g}, as in the fit, "
            f"but in {count(outside, 'new row')} it is not."
        )


# The losses


def losses_of(fit: Fit) -> list[PredictionLoss]:
    """Return the model's own loss or the usual one, and then any deviance."""
    if fit.schema.censoring:
        raise Error(
            "A censored response has no squared error. Compare regressions by rf.anova or AIC, "
            "and Kaplan-Meier curves by logrank()."
        )
    own = [item for item in fit.estimate.capabilities if isinstance(item, PredictionLoss)]
    deviances = [loss for loss in own if isinstance(loss, HeldOutDeviance)]
    usual = _LogLoss() if fit.predictor().outcomes or predicts_share(fit) else _SquaredError()
    return [next((loss for loss in own if loss not in deviances), usual), *deviances]


class _SquaredError(PredictionLoss):
    name = "rmse"

    def of(self, y: Array, predictions: Array) -> Array:
        return np.asarray((y - predictions[:, 0]) ** 2)


class _LogLoss(PredictionLoss):
    name = "log_loss"

    def of(self, y: Array, predictions: Array) -> Array:
        if predictions.shape[1] == 1:
            p = predictions[:, 0]
            return np.asarray(-special.xlogy(y, p) - special.xlog1py(1 - y, -p))
        with np.errstate(divide="ignore"):
            return np.asarray(-np.log(predictions[np.arange(len(y)), y.astype(int)]))
