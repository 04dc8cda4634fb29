"""The error of a model on rows that it was not fitted to.

Each fold is predicted by the model made afresh from the other rows, so that knots, means and
levels are learned without it. For least squares, leaving out row i alone changes its residual from
e_i to e_i / (1 - h_i), where h_i is its leverage (Allen 1974), and no refit is needed.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Leverage, PredictionLoss
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.learned import learned_variables
from regformula.errors import DataError, Error, RegressionWarning, count, warn
from regformula.formula.expressions import Call, Name
from regformula.formula.terms import Variable
from regformula.inference.annotated import AnnotatedFrame
from regformula.inference.leverage import leverage, room_left
from regformula.inference.prediction import predict
from regformula.inference.residuals import residuals
from regformula.interface.splitting import group_codes, on_rows

if TYPE_CHECKING:
    from regformula.interface.model import Model

# What these learn changes the columns, but beside an intercept not the space that they span.
_RESCALINGS = {Name(name) for name in ("poly", "scale", "center", "standardize")}


def cross_validate(model: Model, fit: Fit, folds: Any, seed: int) -> pd.DataFrame:
    """Return the loss of each fold, and the number of its rows that could be predicted."""
    rows = fit.design.held("cross_validate()")
    if fit.schema.censoring:
        raise Error("A censored response has no squared error. Compare the models by AIC.")
    codes, labels, how = _folds(fit, folds, seed)
    loss = _loss_of(fit)
    if len(labels) == rows.size and _has_closed_form(fit):
        hat = times(rows.frequencies, fit.design.collect(partial(leverage, fit), wide=True))
        losses = (residuals(fit, "response") / room_left(hat)) ** 2
    else:
        predictions = _held_out_predictions(model, fit, codes, labels, loss.which)
        losses = loss.of(rows.response, predictions)
    is_known = ~np.isnan(losses)
    if not is_known.any():
        raise DataError(
            "No row can be predicted from the other folds, as when each fold has its own levels. "
            "Choose other folds."
        )
    if lost := np.count_nonzero(~is_known):
        warn(
            f"{count(lost, 'row')} could not be predicted from the other folds, as with a level "
            "that only one fold has, and are left out of the losses."
        )
    weights = times(rows.weights, 1.0 * is_known)
    totals = np.bincount(codes, weights * np.where(is_known, losses, 0), len(labels))
    with np.errstate(invalid="ignore"):
        means = totals / np.bincount(codes, weights, len(labels))
    overall = totals.sum() / weights.sum()
    name = loss.name
    if name == "rmse":
        means, overall = np.sqrt(means), np.sqrt(overall)
    sizes = np.bincount(codes, times(rows.frequencies, 1.0 * is_known), len(labels))
    table = pd.DataFrame({name: means, "nobs": sizes}, labels)
    note = f"{how} Over all rows, the {name} of {fit.schema.response} is {overall:.6g}."
    return AnnotatedFrame.of(table, [note], **{name: float(overall)})


def _folds(fit: Fit, folds: Any, seed: int) -> tuple[Array, pd.Index, str]:
    """Return each fitted row's fold, the folds' labels, and a sentence on how they were made."""
    rows = fit.design.held("cross_validate()")
    is_each = isinstance(folds, str) and folds == "loo"
    if not is_each and not isinstance(folds, (int, np.integer)):
        source, table = fit.design.in_memory("cross_validate()")
        codes, labels = group_codes(source, "folds", folds, table.places)
        if (codes < 0).any() or len(labels) < 2:
            raise DataError("folds= needs a label in every fitted row, and two labels or more.")
        return codes, labels, "The folds are as given."
    # Rows of one cluster are alike, so one of them in a fit would flatter the others' predictions.
    units, unit = np.arange(rows.size), "row"
    if rows.clusters:
        units, unit = pd.factorize(rows.clusters[0])[0], "cluster"
    size = int(units.max()) + 1
    if is_each or folds == size:
        index = pd.RangeIndex(size) if rows.clusters else fit.design.index
        return units, index, f"Each {unit} is left out in turn."
    if not 2 <= folds <= size:
        raise Error(f'folds must be from 2 to {size:,}, "loo" or a column, not {folds!r}.')
    codes = (np.random.default_rng(seed).permutation(size) % folds)[units]
    return (
        codes,
        pd.RangeIndex(folds, name="fold"),
        f"The {unit}s are dealt at random (seed {seed}).",
    )


def _has_closed_form(fit: Fit) -> bool:
    """Return whether the fit without a row is least squares on the same space of columns."""
    hat, origin = fit.find(Leverage), fit.design.origin
    if not (hat and hat.is_exact and origin) or fit.working.main.absorbed or fit.estimate.tables:
        return False
    terms = fit.schema.formula.terms

    def only_rescales(variable: Variable) -> bool:
        call = variable.tree
        if not (isinstance(call, Call) and call.function in _RESCALINGS and call.args):
            return False
        is_main_effect = [term for term in terms if variable in term] == [(variable,)]
        return isinstance(call.args[0], Name) and is_main_effect and () in terms

    return all(map(only_rescales, learned_variables(origin)))


def _held_out_predictions(
    model: Model, fit: Fit, codes: Array, labels: pd.Index, which: str
) -> Array:
    """Return each row's prediction by the fit without its fold, with a column for each outcome."""
    source, table = fit.design.in_memory("cross_validate()")
    outcomes = list(fit.predictor(which).outcomes)
    values = np.full((len(codes), max(len(outcomes), 1)), np.nan)
    for code, label in enumerate(labels):
        is_out = codes == code
        try:
            trained = on_rows(model, fit.design, ~is_out)._estimated(**fit.options)
        except Error as error:
            raise type(error)(f"Without fold {label}: {error}") from None
        new = source.head(trained.schema.inputs.for_prediction().columns).take(table.places[is_out])
        with warnings.catch_warnings():
            # The rows that get no prediction are counted once, over all folds.
            warnings.simplefilter("ignore", RegressionWarning)
            found = predict(trained, new, which, {}, unseen="nan")
        # An outcome that the other folds lack has probability 0.
        found = found.reindex(columns=outcomes, fill_value=0.0) if outcomes else found.to_frame()
        values[is_out] = found.to_numpy()
    return values


def _loss_of(fit: Fit) -> PredictionLoss:
    if own := fit.find(PredictionLoss):
        return own
    is_probability = fit.predictor().outcomes or fit.conventions.event or fit.link.limits == (0, 1)
    return _LogLoss() if is_probability else _SquaredError()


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
