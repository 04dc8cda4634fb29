"""Number times by whole periods, so that a lag is a subtraction and a gap stays a gap.

The period is the longest that fits all the times: 5 for 1990, 1995 and 2005. Dates that all fall
on the same day of their month, or on its last, are counted in months. Dates may also keep a period
only roughly, as the last business days of months do.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from regformula.data.values import Array, Factor, Value, as_float, is_temporal
from regformula.errors import DataError
from regformula.expressions.levels import recode

# How far a time may be from a whole period. Months written as 2000.08 are off by 0.04.
_OFF_BEAT = 0.1
# The same for dates, which weekends and holidays move. It is a week in a month.
_DATE_OFF_BEAT = 0.25
# The mean length of a Gregorian month, in days.
_MONTH = 365.2425 / 12
# With more periods than this, a unit and a period would not fit in one integer.
MOST_PERIODS = 2**31


@dataclass(frozen=True, eq=False)
class Clock:
    """Period p is the time ``origin + p * step``.

    Attributes
    ----------
    unit : str
        What dates are counted in, "month" or "day"; empty for other times.
    levels : ndarray, optional
        The times in order, if they are ordered categories.
    """

    origin: float
    step: float
    unit: str = ""
    levels: Array | None = None

    @classmethod
    def of(cls, time: Value) -> Clock:
        """Return the clock that some times keep."""
        if isinstance(time, Factor) and time.levels.dtype.kind not in "fiu":
            if not time.ordered:
                raise DataError(
                    "labels have no order in time. Use numbers, dates or an ordered category"
                )
            return cls(0.0, 1.0, levels=time.levels)
        unit = "" if not is_temporal(time) else "month" if _is_monthly(time) else "day"
        numbers = cls(0.0, 1.0, unit)._numbers(time)
        distinct = np.sort(pd.unique(numbers[np.isfinite(numbers)]))
        if len(distinct) < 2:
            raise DataError("a panel needs two times or more")
        gaps = np.diff(distinct)
        if (gaps % 1 == 0).all():
            step = float(np.gcd.reduce(gaps.astype(np.int64)))
        else:
            step = float(gaps.sum() / np.round(gaps / gaps.min()).sum())
        return cls(float(distinct[0]), step, unit)

    def coarsened(self, time: Value, gap: float) -> Clock | None:
        """Return a clock that dates roughly keep, if any, whose period is about ``gap`` of ours."""
        if self.unit != "day":
            return None
        days, length = pd.unique(self._numbers(time)), gap * self.step
        days = days[np.isfinite(days)]
        for step in filter(None, (round(length / _MONTH) * _MONTH, length)):
            # Each date's distance from the nearest tick of a clock that starts with the first.
            offsets = ((days - self.origin) / step + 0.5) % 1 - 0.5
            if np.ptp(offsets) < 2 * _DATE_OFF_BEAT and abs(length / step - 1) < _DATE_OFF_BEAT:
                middle = (offsets.min() + offsets.max()) / 2
                return Clock(float(self.origin + middle * step), float(step), "day")
        return None

    def periods(self, time: Value) -> Array:
        """Return each time's period as a whole float, or NaN if it is missing."""
        exact = (self._numbers(time) - self.origin) / self.step
        periods = np.round(exact)
        allowed = _DATE_OFF_BEAT if self.unit == "day" and self.step > 1 else _OFF_BEAT
        if (np.abs(periods) >= MOST_PERIODS / 4).any() or (abs(exact - periods) > allowed).any():
            raise DataError(
                "the times are not whole numbers of periods apart. Number the periods in a column"
            )
        return np.asarray(periods)

    def _numbers(self, time: Value) -> Array:
        if isinstance(time, Factor):
            if self.levels is None:
                return time.spread(as_float(time.levels), np.nan)
            codes = recode(time, self.levels)
            return np.where(codes < 0, np.nan, codes)
        if self.unit == "month":
            return np.asarray((12 * time.dt.year + time.dt.month).to_numpy(float, na_value=np.nan))
        if is_temporal(time) and time.dtype.kind == "M" and time.dropna().dt.time.nunique() == 1:
            # A day is a day, even when the clocks change.
            time = time.dt.tz_localize(None)
        return as_float(time)

    def __str__(self) -> str:
        if self.levels is not None:
            return "one level"
        step, unit = self.step, self.unit
        if unit == "day" and step == round(step / _MONTH) * _MONTH:
            step, unit = round(step / _MONTH), "month"
        return f"{step:.6g} {unit}{'s' if unit and step != 1 else ''}".strip()


def _is_monthly(time: Value) -> bool:
    if time.dtype.kind != "M":
        return False
    dates = time.dropna().drop_duplicates().dt
    return bool(
        dates.time.nunique() == 1 and (dates.day.nunique() == 1 or dates.is_month_end.all())
    )
