"""Predictions and their intervals, one row for each row given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.frame import Frame
from regformula.data.source import Chunk
from regformula.data.values import Array, as_float
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.new_rows import as_table, read_new, rows_of
from regformula.errors import DataError, Error, choose, count, listing, warn
from regformula.estimators.solution import Solution
from regformula.inference.fit import Fit


@dataclass(frozen=True, eq=False)
class Points:
    """Rows to evaluate a fit at. The design has those at ``positions``; the others get NaN."""

    design: Design
    size: int
    positions: Array | None = None
    is_new: bool = False

    @classmethod
    def fitted(cls, solution: Solution) -> Points:
        """Return the fitted rows."""
        return cls(solution.design, solution.design.table.tally.rows)

    @classmethod
    def of(cls, solution: Solution, chunk: Chunk, quiet: bool = False) -> Points:
        """Return the rows of a chunk of new data."""
        rows = rows_of(solution.design, chunk, quiet)
        positions, rows = rows.positions, rows.part(0, rows.size)
        if solution.absorbed:
            rows, lost = solution.absorbed.locate(rows)
            if lost.any():
                warn(
                    f"{count(lost.sum(), 'row')} get NaN: their absorbed levels were not fitted, "
                    "or the data does not connect them."
                )
                rows = rows.select(np.flatnonzero(~lost))
                positions = np.flatnonzero(~lost) if positions is None else positions[~lost]
        return cls(solution.design.with_rows(rows), chunk.size, positions, is_new=True)

    def collect(self, function: Callable[[Block], Array], height: int = 1) -> Array:
        """Return ``height`` values for each row."""
        if self.positions is None and self.size:
            return self.design.collect(function, wide=height > 1).reshape(height, -1)
        values = np.full((height, self.size), np.nan)
        if self.positions is not None and len(self.positions):
            values[:, self.positions] = self.design.collect(function, wide=height > 1)
        return values


def estimable_predictor(solution: Solution, block: Block) -> Array:
    """Return the linear predictor of new rows: NaN where it rests on an aliased column."""
    eta = solution.predictor(block)
    if solution.null:
        eta[solution.null.departures(block).any(axis=0)] = np.nan
    return eta


def mean_of(solution: Solution, eta: Array) -> Array:
    """Return the mean for a linear predictor that may be infinite."""
    with np.errstate(all="ignore"):
        return np.asarray(solution.link.inverse(eta))


def _evaluate(
    solution: Solution,
    data: Any,
    arrays: Mapping[str, Any],
    errors: Callable[[Block], Array] | None,
) -> tuple[Array, pd.Index]:
    """Return the linear predictor, with its errors in a second row if asked."""
    if data is None:
        if arrays:
            raise Error(f"{listing(arrays, quote=False)} goes with new data.")
        points, index = Points.fitted(solution), solution.design.index
    else:
        chunk, index = read_new(solution.design, data, arrays)
        points = Points.of(solution, chunk)
    is_new = points.is_new

    def rows(block: Block) -> Array:
        eta = estimable_predictor(solution, block) if is_new else solution.predictor(block)
        return (
            eta
            if errors is None
            else np.array([eta, np.where(np.isfinite(eta), errors(block), np.nan)])
        )

    values = points.collect(rows, 1 if errors is None else 2)
    if solution.null or solution.separation:
        _warn_of_unknown(
            solution, np.isnan(values[0][... if points.positions is None else points.positions])
        )
    return values, index


def _warn_of_unknown(solution: Solution, unknown: Array) -> None:
    if unknown.any():
        names = np.array(solution.design.layout.names)[~np.isfinite(solution.params)].tolist()
        warn(
            f"{count(unknown.sum(), 'row')} get NaN: the fit says nothing about them, as with "
            f"an empty cell. They depend on {listing(names, 4, quote=False)}."
        )


def predict(solution: Solution, data: Any, which: str, arrays: Mapping[str, Any]) -> pd.Series:
    """Return the mean or the linear predictor, of new data or of the fitted rows."""
    choose("value for which=", which, ["mean", "linear"])
    (eta,), index = _evaluate(solution, data, arrays, None)
    return pd.Series(mean_of(solution, eta) if which == "mean" else eta, index, copy=False)


def residuals_of(solution: Solution, kind: str, block: Block) -> Array:
    """Return a block's response, Pearson or deviance residuals; of one repeat of each row."""
    if solution.family is None:
        return np.asarray(block.response - mean_of(solution, solution.predictor(block)))
    at = solution.at(block)
    if kind == "response" or (solution.style == "linear" and at.weights is None):
        return np.asarray(at.residual)
    repeats = 1 if block.rows.frequencies is None else np.sqrt(block.rows.frequencies)
    if kind == "pearson":
        return np.asarray(at.pearson / repeats)
    return np.asarray(np.sign(at.residual) * np.sqrt(np.maximum(at.deviance, 0)) / repeats)


def residuals(solution: Solution, kind: str) -> pd.Series:
    """Return the residuals of the fitted rows, on their labels."""
    values = solution.design.collect(partial(residuals_of, solution, kind))
    return pd.Series(values, solution.design.index, copy=False)


class Prediction:
    """Predicted means with their uncertainty.

    Attributes
    ----------
    predicted_mean, se_mean : ndarray
        The mean of each row, and its standard error.
    """

    def __init__(self, fit: Fit, data: Any, arrays: Mapping[str, Any], weights: Any) -> None:
        solution = fit.solution
        if solution.absorbed:
            raise Error("Intervals need the errors of the absorbed effects. Use predict(), or C().")
        (self._eta, self._error), self._index = _evaluate(
            solution, data, arrays, lambda block: fit.delta(block.dense().T)
        )
        if weights is None and data is None and solution.design.schema.inputs.weights:
            repeats = solution.design.held("A weighted interval").frequencies
            weights = solution.design.weights / (1 if repeats is None else repeats)
        self._fit, self._weights = (
            fit,
            1.0 if weights is None else _new_weights(weights, data, self._index),
        )
        self.predicted_mean = self.predicted = mean_of(solution, self._eta)
        with np.errstate(all="ignore"):
            self.se_mean = self.se = np.abs(solution.link.slope(self._eta)) * self._error

    @property
    def se_obs(self) -> Array:
        """The standard error of a new observation, in a linear model."""
        if self._fit.solution.style != "linear":
            raise Error("Only a linear model has intervals for a new observation.")
        return np.asarray(np.sqrt(self._error**2 + self._fit.solution.scale / self._weights))

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> Array:
        """Return the interval of each mean, or with ``obs`` of each new observation."""
        solution = self._fit.solution
        width = self._fit.critical(alpha) * (self.se_obs if obs else self._error)
        ends = np.column_stack([self._eta - width, self._eta + width])
        if solution.link.needs_positive or solution.link.name == "inverse":
            # These links turn round at zero, where the interval ends.
            side = np.sign(self._eta)[:, None]
            ends = np.where(ends * side < 0, np.copysign(0, side), ends)
        return np.sort(mean_of(solution, ends), axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the predictions as a table, with statsmodels' columns for this kind of model."""
        style = self._fit.solution.style
        values = [self.predicted_mean, self.se_mean, self.conf_int(alpha=alpha)]
        columns = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        if style == "discrete":
            columns = ["predicted", "se", "ci_lower", "ci_upper"]
        elif style == "linear":
            values.append(self.conf_int(obs=True, alpha=alpha))
            columns += ["obs_ci_lower", "obs_ci_upper"]
        return pd.DataFrame(np.column_stack(values), self._index, columns)


def _new_weights(weights: Any, data: Any, index: pd.Index) -> Array:
    """Return the weights of new rows, given as a column's name, a number, an array or a Series."""
    if isinstance(weights, str):
        frame = Frame(as_table({} if data is None else data), keep=False)
        if weights not in frame:
            raise DataError(f"The new data has no column {weights!r} to take the weights from.")
        values = as_float(frame.read(weights))
    else:
        values = as_float(
            Frame(pd.DataFrame(index=index)).attach("weights", weights).read("weights")
        )
    if (values <= 0).any():
        raise DataError("The weights of new rows must be above zero.")
    return values
