"""Survival curves for new rows, from any estimate that can give one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula import limits
from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.core.quantities import allows_for_skew
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.new_rows import read_new, rows_of
from regformula.errors import DataError, Error, count, warn


class Curve(NamedTuple):
    """The chance of no event up to each time, with its standard error and interval."""

    time: Array
    survival: Array
    std_error: Array
    conf_low: Array
    conf_high: Array


class SurvivalCurves(Capability, ABC):
    """The distribution of the time to an event. Gives ``survival`` and its plot.

    Attributes
    ----------
    is_stepped : bool
        Whether a curve stays level between its times.
    has_errors : bool
        Whether it has standard errors and intervals, which a saved fit may have left behind.
    """

    is_stepped: bool = False
    has_errors: bool = True

    @abstractmethod
    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> Curve:
        """Return the curve of a block of one row: at the given times, or else at its own.

        With ``skew``, an interval may move to another scale where the estimate is skewed.
        """


class ProportionalHazards(Capability, ABC):
    """Coefficients that multiply the hazard at all times. Gives their ratios, and a test of it."""

    @abstractmethod
    def test(self, fit: Fit, transform: str) -> pd.DataFrame:
        """Return for each term the test that its effect does not change with a function of time."""


def proportional_hazards(fit: Fit, transform: str) -> pd.DataFrame:
    """Return the test of proportional hazards."""
    model = fit.require(ProportionalHazards, "test of proportional hazards", "Use rf.coxph.")
    return model.test(fit, transform)


def survival_curves(
    fit: Fit,
    data: object,
    times: ArrayLike | None,
    alpha: float,
    arrays: Mapping[str, object],
    interval: str,
) -> pd.DataFrame:
    """Return the curves of new rows, one under another, indexed by the rows' labels."""
    labels, curves = curves_of(fit, data, times, alpha, arrays, allows_for_skew(interval))
    if not fit.require(SurvivalCurves, "survival curves").has_errors:
        warn(
            "These curves have no standard errors or intervals (NaN): those would reveal the rows, "
            "so the saved model left them out. To get them, fit the model again on its data."
        )
    values = np.hstack([np.empty((len(Curve._fields), 0)), *curves])
    index = labels.repeat([curve.shape[1] for curve in curves])
    return pd.DataFrame(values.T, index, Curve._fields)


def curves_of(
    fit: Fit,
    data: object,
    times: ArrayLike | None,
    alpha: float,
    arrays: Mapping[str, object],
    skew: bool = True,
) -> tuple[pd.Index, list[Array]]:
    """Return the labels of new rows, and for each the fields of its `Curve` as lines."""
    model = fit.require(SurvivalCurves, "survival curves", "Use rf.coxph or rf.survreg.")
    wanted = None if times is None else _checked(times)
    groups: Sequence[str] = list(fit.schema.groups)
    chunk, labels = read_new(fit.design, data, arrays, groups)
    rows = rows_of(fit.design, chunk, also=groups)
    usable = np.arange(chunk.size) if rows.positions is None else rows.positions
    place = dict(zip(usable.tolist(), range(len(usable)), strict=True))
    curves, size = [], 0
    for i in range(chunk.size):
        if i in place:
            row = Block(rows.part(place[i], place[i] + 1), fit.design.basis)
            curves.append(np.array(model.curve(fit, row, wanted, alpha, skew)))
        else:
            curves.append(_unknown(wanted))
        size += curves[-1].shape[1]
        if size / (i + 1) * chunk.size > limits.CURVE_POINTS:
            raise DataError(
                f"These curves would have more than {limits.CURVE_POINTS:,} points in all. "
                "Give fewer rows, or some times=."
            )
    if lost := sum(bool(np.isnan(curves[i][1]).any()) for i in place):
        warn(
            f"The survival of {count(lost, 'row')} is NaN where the data cannot tell: past the "
            "last follow-up, or where it depends on a coefficient that has no estimate."
        )
    return labels, curves


def _checked(times: ArrayLike) -> Array:
    values = np.atleast_1d(np.asarray(times))
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise Error("times must be a number or a list of numbers, in the units of the response.")
    return values.astype(float)


def _unknown(times: Array | None) -> Array:
    """Return the curve of a row with a missing value."""
    curve = np.full((len(Curve._fields), 1 if times is None else len(times)), np.nan)
    if times is not None:
        curve[0] = times
    return curve
