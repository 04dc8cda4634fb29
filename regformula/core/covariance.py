"""A covariance of the working coefficients, with what its tests need.

A sandwich may be singular. If a regressor is the only one to vary within its cluster, say, that
cluster's residuals sum to zero, and the variance along some direction is only rounding error. A
two-way covariance is a difference, and may be negative. Both are judged for each quantity by
itself, so the verdict depends neither on units and codings nor on what else the model reports.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import lapack

from regformula.core.capabilities import Capability, DegreesOfFreedom
from regformula.core.effective_clusters import ClusterShares
from regformula.data.values import Array, quotient
from regformula.errors import Error, choose
from regformula.numerics.linear_algebra import quadratic_forms
from regformula.records import record


class BreadDegrees(DegreesOfFreedom, ABC):
    """The degrees of freedom of a bread that is itself a noisy estimate, as a quantile's is.

    They hold for every sandwich around that bread. Where they are NaN, so is the standard error.

    Attributes
    ----------
    reason : str
        Why they may be NaN, and the way out.
    """

    reason: str


@dataclass(frozen=True, eq=False)
class Covariance:
    """The uncertainty of a fit.

    Attributes
    ----------
    matrix : ndarray
        The covariance of the working coefficients.
    df : float
        The degrees of freedom of t and F tests, unless ``degrees`` gives each test its own.
    name, description : str
        Its ``cov_type``, and the words that follow "Standard errors are".
    is_own : bool
        Whether it is the one that the estimator returned.
    options : mapping
        The arguments that ask for it again.
    unknown : ndarray, optional
        Directions, one in each column, along which the variance could not be estimated. They
        have unit length in the metric of the inverse bread.
    is_wishart : bool
        Whether ``degrees`` takes it for a Wishart matrix, which makes joint tests Hotelling's T².
    floor : ndarray, optional
        For each coefficient, how much variance rounding alone may give. It is set only if
        ``matrix`` falls below it in some direction.
    reserve : ndarray, optional
        What stands in for ``matrix`` where that gives no positive variance.
    reason : str
        Why a variance may be zero.
    clusters : mapping
        For each way of clustering, by its label, the number of clusters.
    shares : tuple of ClusterShares
        For each way of clustering, what tells whether few clusters bear on a quantity.
    """

    matrix: Array
    df: float
    use_t: bool
    name: str
    description: str
    is_own: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    degrees: DegreesOfFreedom | None = None
    unknown: Array | None = None
    warnings: tuple[str, ...] = ()
    is_wishart: bool = False
    floor: Array | None = None
    reserve: Array | None = None
    reason: str = "the residuals that would estimate it are zero, as in a level with one row"
    clusters: Mapping[str, int] = field(default_factory=dict)
    shares: tuple[ClusterShares, ...] = ()

    @property
    def bread_degrees(self) -> BreadDegrees | None:
        """``degrees``, if they are those of the bread."""
        return self.degrees if isinstance(self.degrees, BreadDegrees) else None

    @property
    def may_lack_variances(self) -> bool:
        """Whether some quantities may have no variance, for the reason that `explain` gives."""
        return self.floor is not None or bool(self.shares or self.bread_degrees)

    @property
    def is_robust(self) -> bool:
        """Whether it does without the model's own variances, as likelihood ratios cannot."""
        return not self.is_own or self.name.lower().startswith(("hc", "cluster", "hac"))

    def few_clusters_df(self, gradients: Array) -> Array:
        """Return each quantity's own df: inf if the usual test holds, and NaN if none does."""
        each = [way.each(gradients) for way in self.shares]
        return np.asarray(np.min(each, axis=0)) if each else np.full(len(gradients), np.inf)

    def few_clusters_joint_df(self, gradients: Array) -> float:
        """Return the same for a test of independent restrictions."""
        return float(np.min([way.joint(gradients) for way in self.shares], initial=np.inf))

    def variances(self, gradients: Array) -> tuple[Array, Array]:
        """Return the variance for each row of gradients, and where ``matrix`` gave none."""
        variances = quadratic_forms(self.matrix, gradients)
        if self.floor is None:
            return variances, np.zeros(len(variances), dtype=bool)
        floors = np.square(gradients) @ self.floor
        failed = variances < floors
        if self.reserve is not None:
            variances[failed] = quadratic_forms(self.reserve, gradients[failed])
        return np.where(variances < floors, np.nan, variances), failed

    def jointly(self, gradients: Array) -> Array | None:
        """Return the covariance of several quantities, or None if it is singular."""
        if self.floor is None:
            return np.asarray(gradients @ self.matrix @ gradients.T)
        floors = (gradients * self.floor) @ gradients.T
        for matrix in (self.matrix, self.reserve):
            if matrix is not None:
                joint: Array = gradients @ matrix @ gradients.T
                if is_positive_definite(joint - floors):
                    return joint
        return None

    def explain(self, lost: str | None, replaced: str | None = None) -> list[str]:
        """Return the warnings for quantities that have no variance, or that of the reserve."""
        warnings, reasons = [], [self.reason]
        if degrees := self.bread_degrees:
            has_own_reason = self.floor is not None or self.shares
            reasons = [degrees.reason, self.reason] if has_own_reason else [degrees.reason]
        if lost:
            warnings.append(
                f"The variance of {lost} cannot be estimated, so errors and tests are NaN: "
                f"{'. Or '.join(filter(None, reasons))}."
            )
        if replaced:
            warnings.append(
                f"The two-way variance of {replaced} is not positive, so the sum of the one-way "
                "variances is used, which is conservative."
            )
        return warnings


def is_positive_definite(matrix: Array) -> bool:
    """Return whether a symmetric matrix has a Cholesky factor."""
    return not len(matrix) or not lapack.dpotrf(matrix, lower=True)[1]


# Estimated quantities with their standard errors, and the tests and intervals that follow.

BROOM = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
# A positive estimate whose standard error is a larger share of it than this is too skewed for a
# symmetric interval. So is a count of fewer than 25 events.
MOST_SKEW = 0.2


@dataclass(frozen=True, eq=False)
class Quantities:
    """Coefficients, predictions, slopes or any other estimates.

    Attributes
    ----------
    values, errors : ndarray
    df : float or ndarray
        The degrees of freedom of t, for all or for each.
    use_t : bool
        Whether to use t rather than the normal distribution.
    are_positive : bool or ndarray
        Whether all, or each, must be above zero. Those that are skewed then have the interval that
        is symmetric in their logarithm.
    """

    values: Array
    errors: Array
    df: float | Array
    use_t: bool
    are_positive: bool | Array = False

    @property
    def statistics(self) -> Array:
        """The t or z values; NaN where the error is zero."""
        return quotient(self.values, self.errors, np.nan)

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
        return ends.T

    def columns(self, alpha: float) -> Array:
        """Return the values, errors, statistics, p-values and ends, as the columns of `BROOM`."""
        tests = [self.values, self.errors, self.statistics, self.p_values]
        return np.array([*tests, *self.intervals(alpha).T]).T

    def table(self, labels: Iterable[str], alpha: float) -> pd.DataFrame:
        """Return `columns` under broom's names."""
        index = pd.Index(labels, name="term", tupleize_cols=False)
        return pd.DataFrame(self.columns(alpha), index, BROOM)


@record("positive-parameters")
@dataclass(frozen=True)
class PositiveParameters(Capability):
    """The names of the parameters that must be above zero, such as a dispersion."""

    names: tuple[str, ...]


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
