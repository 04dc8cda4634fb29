"""The error of a model on rows that it was not fitted to.

Each fold is predicted by the model made afresh from the other rows, so that knots, means and
levels are learned without it. For least squares, leaving out row i alone changes its residual from
e_i to e_i / (1 - h_i), where h_i is its leverage (Allen 1974), and no refit is needed.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from regformula.core.capabilities import Leverage, PredictionLoss, dependent_groups
from regformula.core.fit import Fit
from regformula.data.codes import is_nested
from regformula.data.source import Chunk
from regformula.data.values import Array
from regformula.design.design import Design, learned_variables
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, RegressionWarning, count, listing, warn
from regformula.formula.expressions import Call, Name
from regformula.formula.terms import Variable
from regformula.inference.annotated import AnnotatedFrame
from regformula.inference.evaluation import losses_of
from regformula.inference.prediction import parts_read, predict
from regformula.inference.residuals import leverage, residuals, room_left
from regformula.interface.specification import Specification, group_codes

_NEED = "cross_validate()"
# The number of folds, unless there are fewer rows, clusters or groups.
FOLDS = 10
# More repeats than this are not shuffled, but dealt independently, into folds of about equal size.
_MOST_SHUFFLED = 10_000_000
# What these learn changes the columns, but beside an intercept not the space that they span.
_RESCALINGS = {Name(name) for name in ("poly", "scale", "center", "standardize")}


class _Folds(NamedTuple):
    """The folds, with an entry for each row in each fold that holds it.

    Attributes
    ----------
    rows, codes : ndarray
        Each entry's fitted row and its fold.
    repeats : ndarray
        How many of the row's repeats the entry scores.
    left_out : ndarray
        How many of them the fit goes without.
    """

    rows: Array
    codes: Array
    repeats: Array
    left_out: Array
    labels: pd.Index
    note: str

    @classmethod
    def of_whole_rows(cls, rows: Rows, codes: Array, labels: pd.Index, note: str) -> _Folds:
        repeats = _frequencies(rows)
        return cls(np.arange(rows.size), codes, repeats, repeats, labels, note)


def cross_validate(model: Specification, fit: Fit, folds: Any, seed: int) -> pd.DataFrame:
    """Return the losses of each fold, and the number of its rows that could be predicted."""
    rows = fit.design.held(_NEED)
    losses = losses_of(fit)
    plan = folds_of(fit.design, folds, seed, dependent_groups(fit))
    size = len(plan.labels)
    if size == len(plan.rows) == rows.size and _has_closed_form(fit):
        hat = plan.left_out * fit.design.collect(partial(leverage, fit), wide=True)[plan.rows]
        values = ((residuals(fit, "response")[plan.rows] / room_left(hat)) ** 2)[None]
    else:
        values = _held_out_losses(model, fit, plan, losses)
    is_known = ~np.isnan(values[0])
    if not is_known.any():
        raise DataError(
            "No row can be predicted from the other folds, as when each fold has its own levels. "
            "Choose other folds."
        )
    if lost := len(np.unique(plan.rows[~is_known])):
        warn(
            f"{count(lost, 'row')} could not be predicted from the other folds, as with a level "
            "that only one fold has, and are left out of the losses."
        )
    repeats = plan.repeats * is_known
    weights = repeats * (fit.design.weights / _frequencies(rows))[plan.rows]
    table, overall = pd.DataFrame(index=plan.labels), {}
    for loss, value in zip(losses, values, strict=True):
        totals = np.bincount(plan.codes, weights * np.where(is_known, value, 0), size)
        power = 0.5 if loss.name == "rmse" else 1
        with np.errstate(invalid="ignore"):
            table[loss.name] = (totals / np.bincount(plan.codes, weights, size)) ** power
        overall[loss.name] = float(totals.sum() / weights.sum()) ** power
    table["nobs"] = np.bincount(plan.codes, repeats, size)
    first, *others = [f"{value:.6g}" for value in overall.values()]
    note = f"Over all rows, the {losses[0].name} of {fit.schema.response} is {first}"
    for loss, value in zip(losses[1:], others, strict=True):
        note += f", and the mean {loss.name} is {value}"
    return AnnotatedFrame.of(table, [f"{plan.note} {note}."], **overall)


def _frequencies(rows: Rows) -> Array:
    return np.ones(rows.size) if rows.frequencies is None else rows.frequencies


# The folds


def folds_of(design: Design, folds: Any, seed: int, groups: Sequence[str] = ()) -> _Folds:
    """Return the folds that ``folds=`` asks for. Clusters, or else the named groups, stay whole."""
    rows = design.held(_NEED)
    is_each = isinstance(folds, str) and folds == "loo"
    if not (is_each or folds is None or isinstance(folds, (int, np.integer))):
        source, table = design.in_memory(_NEED)
        codes, labels = group_codes(source, "folds", folds, table.places)
        if (codes < 0).any() or len(labels) < 2:
            raise DataError("folds= needs a label in every fitted row, and two labels or more.")
        return _Folds.of_whole_rows(rows, codes, labels, "The folds are as given.")
    units, unit = _units(design, rows, groups)
    # Each repeat is an observation. A table of counts would otherwise lose whole cells.
    deals_repeats = unit == "row" and rows.frequencies is not None
    deals_repeats = deals_repeats and not (_frequencies(rows) % 1).any()
    size = round(design.nobs) if deals_repeats else int(units.max()) + 1
    folds = min(FOLDS, size) if folds is None else folds
    if is_each or folds == size:
        index = design.index if unit == "row" else pd.RangeIndex(size)
        plan = _Folds.of_whole_rows(rows, units, index, f"Each {unit} is left out in turn.")
        return plan._replace(left_out=np.ones(rows.size)) if deals_repeats else plan
    if not 2 <= folds <= size:
        raise Error(f'folds must be from 2 to {size:,}, "loo" or a column, not {folds!r}.')
    random, labels = np.random.default_rng(seed), pd.RangeIndex(folds, name="fold")
    note = f"Each {unit} is dealt to a fold at random (seed {seed})."
    if not deals_repeats:
        return _Folds.of_whole_rows(rows, (random.permutation(size) % folds)[units], labels, note)
    dealt = deal_repeats(_frequencies(rows).astype(np.int64), folds, random)
    places, codes = np.nonzero(dealt)
    repeats = dealt[places, codes].astype(float)
    return _Folds(places, codes, repeats, repeats, labels, note)


def deal_repeats(frequencies: Array, folds: int, random: np.random.Generator) -> Array:
    """Return how many of each row's repeats fall in each fold, as if they were written out."""
    size, total = len(frequencies), int(frequencies.sum())
    if total > _MOST_SHUFFLED:
        return random.multinomial(frequencies, np.full(folds, 1 / folds))
    cells = np.repeat(np.arange(size), frequencies) * folds + random.permutation(total) % folds
    return np.bincount(cells, minlength=size * folds).reshape(size, folds)


def _units(design: Design, rows: Rows, names: Sequence[str]) -> tuple[Array, str]:
    """Return a code for each set of rows that must stay together, and what to call one.

    The rows of a cluster or a group are alike, so one of them in a fit would flatter the
    predictions of the others.
    """
    if rows.clusters:
        return pd.factorize(rows.clusters[0])[0], "cluster"
    if not names:
        return np.arange(rows.size), "row"
    groups = {
        design.schema.inputs.groups[name].label: pd.factorize(rows.groups[name])[0]
        for name in names
    }
    outer = min(groups, key=lambda label: groups[label].max())
    if crossed := [label for label, codes in groups.items() if not is_nested(codes, groups[outer])]:
        warn(
            f"The folds keep each {outer} whole, but not {listing(crossed, quote=False)}, which "
            f"is crossed with it. So the losses are those of a new {outer} alone. For another "
            "grouping, give its column as folds=."
        )
    return groups[outer], f"level of {outer}"


# The losses


def _has_closed_form(fit: Fit) -> bool:
    """Return whether the fit without a row is least squares on the same space of columns."""
    hat, origin = fit.find(Leverage), fit.design.origin
    if not (hat and hat.is_exact and origin) or fit.absorbs or fit.estimate.tables:
        return False
    terms = fit.schema.formula.terms

    def only_rescales(variable: Variable) -> bool:
        call = variable.tree
        if not (isinstance(call, Call) and call.function in _RESCALINGS and call.args):
            return False
        is_main_effect = [term for term in terms if variable in term] == [(variable,)]
        return isinstance(call.args[0], Name) and is_main_effect and () in terms

    return all(map(only_rescales, learned_variables(origin)))


def _held_out_losses(
    model: Specification, fit: Fit, plan: _Folds, losses: list[PredictionLoss]
) -> Array:
    """Return each loss of each entry, by the fit without its fold."""
    source, table = fit.design.in_memory(_NEED)
    rows = fit.design.held(_NEED)
    values = np.full((len(losses), len(plan.rows)), np.nan)
    for code, label in enumerate(plan.labels):
        entries = np.flatnonzero(plan.codes == code)
        out, left = plan.rows[entries], _frequencies(rows).copy()
        left[out] -= plan.left_out[entries]
        try:
            if rows.frequencies is None:
                rest = model.on_rows(fit.design, left > 0)
            else:
                rest = model.with_frequencies(fit.design, left)
            trained = rest.estimated(**fit.options)
        except Error as error:
            raise type(error)(f"Without fold {label}: {error}") from None
        parts = [part for loss in losses for part in parts_read(trained, loss.which)]
        columns = trained.schema.inputs.for_prediction(parts).columns
        new = source.head(columns).take(table.places[out])
        found = {which: _predicted(fit, trained, new, which) for which in {x.which for x in losses}}
        values[:, entries] = [loss.of(rows.response[out], found[loss.which]) for loss in losses]
    return values


def _predicted(fit: Fit, trained: Fit, new: Chunk, which: str) -> Array:
    """Return a fold's predictions, with a column for each outcome of the whole fit."""
    # The rows that get no prediction are counted once, over all folds.
    with warnings.catch_warnings(action="ignore", category=RegressionWarning):
        found = predict(trained, new, which, {}, unseen="nan")
    outcomes = list(fit.predictor(which).outcomes)
    # An outcome that the other folds lack has probability 0.
    found = found.reindex(columns=outcomes, fill_value=0.0) if outcomes else found.to_frame()
    return np.asarray(found.to_numpy())
