"""Predictions and their intervals, one row for each row given.

An interval is symmetric on the scale of the predictor's link, with an error by the delta method.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.capabilities import GroupEffects, NewObservations, group_effects
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.quantities import Quantities
from regformula.core.rubin import Imputations, fits_of_sets
from regformula.data.frame import Frame
from regformula.data.source import Chunk
from regformula.data.values import Array, as_float
from regformula.design.block import Block, Stack
from regformula.design.design import Design
from regformula.design.new_rows import Weightless, as_table, read_new, rows_of, weightless_rows
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, choose, count, listing, warn
from regformula.inference.estimability import estimable_linear
from regformula.inference.residuals import residuals

# Whose random effects a prediction includes: all, none, or those of the named groups or terms.
Groups: TypeAlias = bool | str | Sequence[str]


@dataclass(frozen=True, eq=False)
class Points:
    """Rows to evaluate a fit at. The design has those at ``positions``; the others get NaN."""

    design: Design
    size: int
    positions: Array | None = None
    is_new: bool = False

    @classmethod
    def fitted(cls, fit: Fit) -> Points:
        """Return the fitted rows."""
        return cls(fit.design, fit.design.table.tally.rows)

    @classmethod
    def of(
        cls,
        fit: Fit,
        chunk: Chunk,
        quiet: bool = False,
        also: Collection[str] = (),
        unseen: str = "raise",
    ) -> Points:
        """Return the rows of a chunk of new data. The options are those of `rows_of`."""
        rows = rows_of(fit.design, chunk, quiet, also, unseen)
        points = cls.located(fit, rows, chunk.size)
        if lost := rows.size - points.design.table.tally.rows:
            warn(
                f"{count(lost, 'row')} get NaN: their absorbed levels were not fitted, "
                "or the data does not connect them."
            )
        return points

    @classmethod
    def located(cls, fit: Fit, rows: Rows, size: int) -> Points:
        """Return some of ``size`` rows that were not fitted, placed among the absorbed levels."""
        positions, rows = rows.positions, rows.gathered()
        rows, lost = fit.working.main.locate(rows)
        if lost.any():
            rows = rows.select(np.flatnonzero(~lost))
            positions = np.flatnonzero(~lost) if positions is None else positions[~lost]
        return cls(fit.design.with_rows(rows), size, positions, is_new=True)

    @property
    def places(self) -> Array | slice:
        """Where the design's rows are among all."""
        return slice(None) if self.positions is None else self.positions

    def spread(self, values: Array) -> Array:
        """Return values for the design's rows, along the last axis, with NaN for the others."""
        result = np.full((*values.shape[:-1], self.size), np.nan)
        result[..., self.places] = values
        return result

    def collect(self, function: Callable[[Block], Array], height: int = 1) -> Array:
        """Return ``height`` values for each row."""
        if self.positions is None and self.size:
            return self.design.collect(function, wide=height > 1).reshape(height, -1)
        values = np.full((height, self.size), np.nan)
        if self.positions is not None and len(self.positions):
            values[:, self.positions] = self.design.collect(function, wide=height > 1)
        return values

    def linear(self, fit: Fit, stack: Stack, predictor: Predictor) -> Array:
        """Return the linear predictors of a block of these rows, for a prediction."""
        eta = estimable_linear(fit, stack) if self.is_new else fit.working.linear(stack)
        return predictor.at_limits(eta, fit.working, stack)


def parts_read(fit: Fit, which: str) -> list[str]:
    """Return the further parts of the formula that a prediction depends on.

    It depends on a linear predictor if NaN there makes it NaN. New rows need no other parts.
    """
    predictors = fit.working.predictors
    if not any(predictor.part for predictor in predictors):
        return []
    with np.errstate(all="ignore"):
        probes = np.where(np.eye(len(predictors), dtype=bool), np.nan, 0.0)
        is_read = np.asarray(np.isnan(fit.predictor(which).index(probes)).any(axis=0))
    return [p.part for p, read in zip(predictors, is_read, strict=True) if read and p.part]


def _points(
    fit: Fit,
    data: Any,
    arrays: Mapping[str, ArrayLike],
    also: Collection[str] = (),
    unseen: str = "raise",
    quiet: bool = False,
) -> tuple[Points, pd.Index]:
    if data is None:
        if arrays:
            raise Error(f"{listing(arrays, quote=False)} goes with new data.")
        return Points.fitted(fit), fit.design.index
    chunk, index = read_new(fit.design, data, arrays, also)
    return Points.of(fit, chunk, quiet, also, unseen), index


def _warn_of_unknown(fit: Fit, points: Points, values: Array) -> None:
    if not any(predictor.null or predictor.is_separated for predictor in fit.working.predictors):
        return
    unknown = np.isnan(values[:, points.places]).any(0)
    if unknown.any():
        names = fit.names[~np.isfinite(fit.params)].tolist()
        warn(
            f"{count(unknown.sum(), 'row')} get NaN: the fit says nothing about them, as with "
            f"an empty cell. They depend on {listing(names, 4, quote=False)}."
        )


def _chosen_effects(fit: Fit, groups: Groups) -> GroupEffects | None:
    """Return the random effects that ``groups=`` asks for."""
    if isinstance(groups, (bool, np.bool_)):
        return group_effects(fit) if groups else None
    names = [groups] if isinstance(groups, str) else groups
    if not (isinstance(names, (list, tuple)) and names and all(isinstance(n, str) for n in names)):
        raise Error(
            'groups= is True or False, or names groups or terms, such as "school". The new rows\' '
            "groups are among their columns."
        )
    return group_effects(fit).only(names)


def _warn_of_new_groups(points: Points, effects: GroupEffects) -> None:
    for name, codes in points.design.held("Predicting").groups.items():
        if name in effects.inputs and (new := np.count_nonzero(codes < 0)):
            warn(
                f"In {count(new, 'row')}, {name} has a level that was not fitted. Its effects "
                "are taken as 0, the population's mean."
            )


def _values(fit: Fit, points: Points, which: str, effects: GroupEffects | None = None) -> Array:
    if points.is_new and fit.absorbs:
        # A saved fit has only the net effects, and so gives the same predictions to the last bit.
        fit = replace(fit, working=fit.working.for_new_rows)
    predictor = fit.predictor(which)

    def in_block(block: Block) -> Array:
        eta = points.linear(fit, fit.stack(block), predictor)
        if effects:
            eta[0] += effects.linear(fit, block)
        return predictor.values(eta)

    return points.collect(in_block, max(len(predictor.outcomes), 1))


def fitted(fit: Fit, which: str) -> Array:
    """Return the predictions of the fitted rows, with a row for each outcome."""
    return _values(fit, Points.fitted(fit), which)


def predict(
    fit: Fit,
    data: Any,
    which: str,
    arrays: Mapping[str, ArrayLike],
    groups: Groups = False,
    unseen: str = "raise",
) -> pd.Series | pd.DataFrame:
    """Return the predictions of new data or of the fitted rows; a column for each outcome.

    The latter include the rows of weight 0. With ``groups``, the predictions include the
    random effects of each row's groups.
    """
    choose("value for unseen=", unseen, ["raise", "nan"])
    if fit.find(Imputations) and (data is None or groups is not False):
        # Each set has its own rows and its own random effects.
        each = [predict(own, data, which, arrays, groups, unseen) for own in fits_of_sets(fit)]
        if all(own.index.equals(each[0].index) for own in each):
            return sum(each) / len(each)
    outcomes, effects = fit.predictor(which).outcomes, _chosen_effects(fit, groups)
    also = [*parts_read(fit, which), *(effects.inputs if effects else ())]
    points, index = _points(fit, data, arrays, also, unseen)
    values = _values(fit, points, which, effects)
    if effects and points.is_new:
        _warn_of_new_groups(points, effects)
    _warn_of_unknown(fit, points, values)
    if data is None and (weightless := weightless_rows(fit.design)):
        others = _values(fit, Points.located(fit, weightless.rows, weightless.size), which, effects)
        values, index = weightless.among(values, others), weightless.index
    if outcomes:
        return pd.DataFrame(values.T, index, list(outcomes), copy=False)
    return pd.Series(values[0], index, copy=False)


def labelled_residuals(fit: Fit, kind: str) -> pd.Series | pd.DataFrame:
    """Return the residuals of the fitted rows and of those of weight 0, on the data's index."""
    values, index = residuals(fit, kind), fit.design.index
    if weightless := weightless_rows(fit.design):
        values = weightless.among(values, _weightless_residuals(fit, kind, weightless))
        index = weightless.index
    if values.ndim == 2:
        return pd.DataFrame(values.T, index, list(fit.predictor().outcomes), copy=False)
    return pd.Series(values, index, copy=False)


def _weightless_residuals(fit: Fit, kind: str, weightless: Weightless) -> Array | float:
    if kind in ("whitened", "pearson", "deviance"):
        return 0.0  # They have the root of the weight as a factor.
    if kind != "response" or fit.schema.censoring or not fit.schema.inputs.response:
        return np.nan
    points = Points.located(fit, weightless.rows, weightless.size)
    response = points.collect(lambda block: block.response)
    means = _values(fit, points, "mean", fit.find(GroupEffects))
    if fit.predictor().outcomes:
        indicators = response == np.arange(len(means))[:, None]
        return np.asarray(indicators - means)
    return np.asarray(response[0] - means[0])


def _at_limits(fit: Fit, predictor: Predictor, index: Array) -> Array:
    """Return which predictions rest on an infinite estimate, and so have no standard error."""
    lost = ~np.isfinite(index)
    if not fit.working.is_separated:
        return lost
    # A predictor may let a finite index stand for an infinite one, where the link is flat.
    lost |= predictor.link.slope(index) == 0
    if fit.schema.outcomes and predictor is fit.predictor():
        # The other levels of the response have shared out the probability of one that is at 0.
        lost |= lost.any(axis=0)
    return lost


class Prediction:
    """Predicted means with their uncertainty.

    Attributes
    ----------
    predicted_mean, se_mean : ndarray
        The mean of each row, and its standard error. With several outcomes, each has a column.
    """

    def __init__(
        self,
        fit: Fit,
        data: Any,
        arrays: Mapping[str, ArrayLike],
        weights: Any,
        which: str = "mean",
        groups: Groups = False,
    ) -> None:
        fit.require_covariance("intervals for its predict()")
        if fit.absorbs:
            raise Error("Intervals need the errors of the absorbed effects. Use predict(), or C().")
        self._fit, self._which, self._predictor = fit, which, fit.predictor(which)
        effects, also = _chosen_effects(fit, groups), parts_read(fit, which)
        if effects:
            also += [*effects.inputs, *self._read_for_observations]
        points, self._index = _points(fit, data, arrays, also)
        self._on_link_scale = self._estimate(points)
        self._weights: Array | float = 1.0
        if weights is None and data is None and fit.schema.inputs.weights:
            repeats = fit.design.held("A weighted interval").repeats
            weights = fit.design.weights / (1 if repeats is None else repeats)
        if weights is not None:
            self._weights = _new_weights(weights, data, self._index)
        self._observations: Quantities | DataError | None = None
        if effects:
            self._on_link_scale, self._observations = self._in_groups(points, effects)
        elif self._has_observations:
            try:
                self._observations = self._in_new_groups(points, data, arrays)
            except DataError as error:
                # The means need no column that only the variance depends on.
                self._observations = error
        link, index = self._predictor.link, self._on_link_scale
        with np.errstate(all="ignore"):
            means = link.inverse(index.values)
            errors = np.abs(link.slope(index.values)) * index.errors
        self.predicted_mean = self.predicted = self._by_outcome(means)
        self.se_mean = self.se = self._by_outcome(errors)

    def _estimate(self, points: Points) -> Quantities:
        """Return the predictor's index in each row, its outcomes one after another."""
        fit, predictor = self._fit, self._predictor
        size = max(len(predictor.outcomes), 1)

        def in_block(block: Block) -> Array:
            stack = fit.stack(block)
            eta, rows = points.linear(fit, stack, predictor), []
            with np.errstate(all="ignore"):
                values, gradients = predictor.index(eta), predictor.index_gradient(eta)
                lost = _at_limits(fit, predictor, values)
            for value, gradient, is_lost in zip(values, gradients, lost, strict=True):
                columns = stack.dense(gradient)
                for span, weights in zip(stack.spans, gradient, strict=True):
                    if not weights.any():
                        # The columns of an equation that is not read may be unknown.
                        columns[span] = 0
                found = fit.infer(value, columns.T)
                errors = np.where(is_lost, np.nan, found.errors)
                df = np.broadcast_to(found.t_df, block.size)
                rows += [value, errors, df]
            return np.array(rows)

        collected = points.collect(in_block, 3 * size).reshape(size, 3, -1)
        _warn_of_unknown(fit, points, collected[:, 0])
        values, errors, df = (collected[:, i].T.ravel() for i in range(3))
        covariance = fit.covariance
        if covariance.degrees or (df < covariance.t_df).any():
            return Quantities(values, errors, df, use_t=bool(np.isfinite(df).any()))
        return Quantities(values, errors, covariance.df, covariance.use_t)

    def _by_outcome(self, values: Array) -> Array:
        size = len(self._predictor.outcomes)
        return np.asarray(values).reshape(-1, size) if size else np.asarray(values)

    @property
    def _has_observations(self) -> bool:
        return self._fit.find(NewObservations) is not None and self._which in ("mean", "linear")

    @property
    def _read_for_observations(self) -> list[str]:
        """The parts, groups and columns that the variance of an observation depends on."""
        fit = self._fit
        errors, effects = fit.find(NewObservations), fit.find(GroupEffects)
        parts = [name for name in effects.inputs if name in fit.design.parts] if effects else []
        return [*parts, *(errors.inputs(fit) if errors else ())]

    def _noise(self, points: Points, means: Array) -> Array:
        """Return the variance of each row's residual."""
        errors = self._fit.find(NewObservations) or NewObservations()
        variance = errors.variance(self._fit, self._weights) + np.zeros(len(means))
        if type(errors).relative_variance is NewObservations.relative_variance:
            return np.asarray(variance)
        block = Block(points.design.held("Predicting"), points.design.basis)
        relative = errors.relative_variance(self._fit, block, means[points.places])
        return np.asarray(variance * points.spread(relative))

    def _in_new_groups(
        self, points: Points, data: Any, arrays: Mapping[str, ArrayLike]
    ) -> Quantities:
        """Return the predictions of observations. In a mixed model, they are of new groups."""
        fit, means = self._fit, self._on_link_scale
        if also := self._read_for_observations:
            points = _points(fit, data, arrays, also, quiet=True)[0]
        variances = means.errors**2 + self._noise(points, means.values)
        if effects := fit.find(GroupEffects):
            variances += points.collect(lambda block: effects.variance(fit, block))[0]
        return replace(means, errors=np.sqrt(variances))

    def _in_groups(self, points: Points, effects: GroupEffects) -> tuple[Quantities, Quantities]:
        """Return the predictions of means and of observations, with some groups' effects."""
        fit, means = self._fit, _values(self._fit, points, "linear", effects)[0]
        if points.is_new:
            _warn_of_new_groups(points, effects)
        noise = self._noise(points, means)[points.places]
        variances, df = map(points.spread, effects.prediction_errors(fit, points.design, noise))
        errors = np.where(np.isnan(self._on_link_scale.errors), np.nan, np.sqrt(variances))
        of_means, of_rows = (
            Quantities(means, errors[i], df[i], fit.covariance.use_t) for i in (0, 1)
        )
        return of_means, of_rows

    def _of_observations(self) -> Quantities:
        if self._observations is None:
            raise Error("Only a linear model has intervals for a new observation.")
        if isinstance(self._observations, DataError):
            raise self._observations
        return self._observations

    @property
    def se_obs(self) -> Array:
        """The standard error of a new observation, in a linear model."""
        return self._of_observations().errors

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> Array:
        """Return the interval of each mean, or with ``obs`` of each new observation.

        With several outcomes, each row of data has a row here for each.
        """
        index, link = self._on_link_scale, self._predictor.link
        ends = (self._of_observations() if obs else index).intervals(alpha)
        if link.needs_positive or link.name == "inverse":
            # These links turn round at zero, where the interval ends.
            side = np.sign(index.values)[:, None]
            ends = np.where(ends * side < 0, np.copysign(0, side), ends)
        with np.errstate(all="ignore"):
            return np.sort(link.inverse(ends), axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the predictions as a table, with statsmodels' columns for this kind of model."""
        values = [self.predicted_mean.ravel(), self.se_mean.ravel(), self.conf_int(alpha=alpha)]
        columns, index = list(self._fit.conventions.prediction_columns), self._index
        if isinstance(self._observations, DataError):
            warn(f"There is no interval for a new observation. {self._observations}")
        elif self._has_observations:
            values.append(self.conf_int(obs=True, alpha=alpha))
            columns += ["obs_ci_lower", "obs_ci_upper"]
        if outcomes := self._predictor.outcomes:
            rows = index.to_flat_index()
            index = pd.MultiIndex.from_product([rows, outcomes], names=[rows.name, "outcome"])
        return pd.DataFrame(np.column_stack(values), index, columns)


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
