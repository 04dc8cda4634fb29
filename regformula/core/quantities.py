"""Estimates with their standard errors, the tests and intervals that follow, and joint tests."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from regformula.data.values import Array, quotient
from regformula.errors import Error, choose

# The columns of a table of estimates, as R's broom names them.
BROOM = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
# Where among them the estimate and the two ends of its interval are.
ESTIMATE_AND_ENDS = [0, 4, 5]
# A positive estimate whose standard error is a larger share of it than this is too skewed for a
# symmetric interval. So is a count of fewer than 25 events.
MOST_SKEW = 0.2


@dataclass(frozen=True, eq=False)
class Quantities:
    """Coefficients, predictions, slopes or any other estimates.

    Attributes
    ----------
    values, errors : ndarray
        The estimates and their standard errors.
    df : float or ndarray
        The degrees of freedom of t, for all or for each.
    use_t : bool
        Whether to use t rather than the normal distribution.
    are_positive : bool or ndarray
        Whether all, or each, must be above zero. Those that are skewed then have the interval that
        is symmetric in their logarithm.
    are_correlations : bool or ndarray
        Whether all, or each, lie between -1 and 1. Their tests and intervals are those of
        Fisher's z = atanh ρ.
    curvatures : ndarray, optional
        For each, the c for which δ / (1 + cδ) is nearer to normal than the estimate's miss δ is.
        Those that are skewed have the interval that is symmetric on that scale. It may have no end.
    """

    values: Array
    errors: Array
    df: float | Array
    use_t: bool
    are_positive: bool | Array = False
    are_correlations: bool | Array = False
    curvatures: Array | None = None

    @property
    def t_df(self) -> float | Array:
        """``df``, or infinity for the normal distribution, which is t in that limit."""
        return self.df if self.use_t else np.inf

    @property
    def statistics(self) -> Array:
        """The t or z values; NaN where the standard error is zero."""
        values = self.values
        if self.are_correlations is not False:
            rho = np.where(self.are_correlations, values, 0)
            values = np.where(self.are_correlations, np.arctanh(rho) * (1 - rho**2), values)
        return quotient(values, self.errors, np.nan)

    @property
    def p_values(self) -> Array:
        """The two-sided p-values, from the lower tail so that tiny ones keep their digits."""
        low = -np.abs(self.statistics)
        return np.asarray(2 * (special.stdtr(self.df, low) if self.use_t else special.ndtr(low)))

    def critical(self, alpha: float) -> Array:
        """Return the half-width of a two-sided interval, in standard errors."""
        check_alpha(alpha)
        tail = alpha / 2
        return np.asarray(-special.stdtrit(self.df, tail) if self.use_t else -special.ndtri(tail))

    def intervals(self, alpha: float) -> Array:
        """Return the lower and upper ends, with a row for each quantity."""
        width = self.critical(alpha) * self.errors
        ends = np.array([self.values - width, self.values + width])
        if self.are_positive is not False:
            is_skewed = self.are_positive & (self.errors > MOST_SKEW * self.values)
            with np.errstate(all="ignore"):
                by_logarithm = self.values * np.exp(np.array([-width, width]) / self.values)
            ends = np.where(is_skewed, by_logarithm, ends)
        if self.are_correlations is not False:
            rho = np.where(self.are_correlations, self.values, 0)
            by_fishers_z = np.tanh(np.arctanh(rho) + np.array([-width, width]) / (1 - rho**2))
            ends = np.where(self.are_correlations, by_fishers_z, ends)
        if self.curvatures is not None:
            moves = np.array([-width, width])
            room = np.maximum(1 - self.curvatures * moves, 0)
            with np.errstate(all="ignore"):
                ends = np.where(self.are_curved, self.values + moves / room, ends)
        return ends.T

    @property
    def are_curved(self) -> Array:
        """Which are skewed by their curvature. On the scale of a logarithm, c = 1 / (2 · value)."""
        curvatures = 0.0 if self.curvatures is None else self.curvatures
        return np.asarray(2 * np.abs(curvatures) * self.errors > MOST_SKEW)

    def columns(self, alpha: float) -> Array:
        """Return the columns that `BROOM` names, as an array."""
        tests = [self.values, self.errors, self.statistics, self.p_values]
        return np.array([*tests, *self.intervals(alpha).T]).T

    def table(self, labels: Iterable[str], alpha: float) -> pd.DataFrame:
        """Return `columns` under broom's names."""
        index = pd.Index(labels, name="term", tupleize_cols=False)
        return pd.DataFrame(self.columns(alpha), index, BROOM)


class Wald(NamedTuple):
    """A test of several restrictions.

    Attributes
    ----------
    chi2 : float
        The statistic, on the scale of χ².
    rank, df
        The number of restrictions, and the degrees of freedom if it is used as F.
    needs_f : bool
        Whether too few clusters bear on it for χ², even in a model whose other tests use that.
    factor : float
        What ``chi2`` has been multiplied by, to make Hotelling's T² an F.
    """

    chi2: float
    rank: int
    df: float
    needs_f: bool = False
    factor: float = 1.0

    def p_value(self, use_f: bool) -> float:
        """Return the p-value of F = χ² / rank, or of χ² itself."""
        if not self.rank:
            return np.nan
        if (use_f or self.needs_f) and not np.isinf(self.df):
            return float(special.fdtrc(self.rank, self.df, self.chi2 / self.rank))
        return float(special.chdtrc(self.rank, self.chi2))

    def as_f(self, use_f: bool) -> Wald:
        """Return it for a table of F tests. Where it would use χ², that is F with infinite df."""
        return self if use_f or self.needs_f else self._replace(df=np.inf)


def check_alpha(alpha: float) -> None:
    """Raise unless ``alpha`` is a significance level."""
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise Error(f"alpha must be between 0 and 1, as 0.05 for a 95% interval, not {alpha}.")


def allows_for_skew(interval: str) -> bool:
    """Return whether ``interval=`` lets a skewed estimate have its interval on another scale."""
    choose("value for interval=", interval, ["auto", "wald"])
    return interval == "auto"


def ratio(numerator: float, denominator: float) -> float:
    """Divide two numbers, with NaN unless the denominator is positive."""
    return float(numerator / denominator) if denominator > 0 else np.nan
