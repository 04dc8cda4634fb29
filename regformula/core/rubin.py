"""Rubin's rules: the tests of an estimate that is pooled over m completed data sets.

The estimate is the mean of the m estimates. With Ū the mean of their covariances, and B the
covariance between them, its covariance is T = Ū + (1 + 1/m) B (Rubin 1987, "Multiple Imputation for
Nonresponse in Surveys"). The missing values account for a share λ = (1 + 1/m) B / T of a variance.

With ν degrees of freedom in complete data and ν* = ν (ν + 1) / (ν + 3), a t test has

    1 / df = λ² / (m - 1) + 1 / ((1 - λ) ν*)

(Barnard and Rubin 1999, "Small-sample degrees of freedom with multiple imputation").

B is too noisy to invert, so a test of k restrictions takes it to be proportional to Ū. The
statistic D1 is Wald's under (1 + r) Ū, where r = (1 + 1/m) tr(B Ū⁻¹) / k (Li, Raghunathan and
Rubin 1991). Its df are Reiter's (2007, "Small-sample degrees of freedom for multi-component
significance tests with multiple imputation for missing data").
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.core.covariance import WaldStatistic
from regformula.core.fit import BreadDegrees, Capability, Covariance, Fit
from regformula.core.quantities import Quantities
from regformula.data.values import Array, quotient
from regformula.numerics.linear_algebra import quadratic_forms
from regformula.records import record


@dataclass(frozen=True, eq=False)
class Imputations(Capability):
    """The fits that a pooled one is made of.

    Attributes
    ----------
    reference : int
        Which of them has the pooled fit's working columns.
    """

    fits: tuple[Fit, ...]
    reference: int


def fits_of_sets(fit: Fit) -> tuple[Fit, ...]:
    """Return the fit of each completed data set, or else the fit itself."""
    imputations = fit.find(Imputations)
    return imputations.fits if imputations else (fit,)


def with_rows(fit: Fit) -> Fit:
    """Return the fit of the set that has a pooled fit's working columns, or else the fit itself."""
    imputations = fit.find(Imputations)
    return imputations.fits[imputations.reference] if imputations else fit


def by_rubins_rules(
    mean: Array, estimates: Array, variances: Array, complete_df: Array | float
) -> Quantities:
    """Return pooled quantities. ``estimates`` and ``variances`` have a row for each set."""
    m = len(estimates)
    between = (1 + 1 / m) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + between
    df = _barnard_rubin(np.nan_to_num(quotient(between, total, 0.0)), m - 1, complete_df)
    return Quantities(mean, np.sqrt(total), df, use_t=True)


def _barnard_rubin(share: Array, between_df: float, complete_df: Array | float) -> Array:
    """Return the degrees of freedom of t, given λ, those of B, and ν."""
    with np.errstate(divide="ignore"):
        of_observed = (1 - share) * _shrunk(complete_df)
        return np.asarray(1 / (share**2 / between_df + 1 / of_observed))


def _shrunk(complete_df: Array | float) -> Array | float:
    """Return ν*, which is infinite if ν is."""
    return complete_df * (1 - 2 / (complete_df + 3))


@record("degrees.rubin", between="float[working, working]")
@dataclass(frozen=True, eq=False)
class Rubin(BreadDegrees):
    """The parts of T, and the tests that follow from them.

    Attributes
    ----------
    within : Covariance
        Ū, with ν as its ``df``.
    between : ndarray
        (1 + 1/m) B.
    has_own_df : bool
        Whether ν differs between tests, as Satterthwaite's does. One set's fit then gives it.
    """

    within: Covariance
    between: Array
    m: int
    has_own_df: bool

    name = "Barnard and Rubin's"
    reason = "a completed data set gives it no standard error"

    def shares(self, gradients: Array) -> Array:
        """Return λ for the quantities with these gradients."""
        within = self.within.variances(gradients)[0]
        between = quadratic_forms(self.between, gradients)
        return np.where(np.isnan(within), np.nan, quotient(between, within + between, 0.0))

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return Barnard and Rubin's degrees of freedom."""
        complete: Array | float = self.within.df
        if self.has_own_df and (degrees := with_rows(fit).covariance.degrees):
            complete = degrees.each(with_rows(fit), gradients)
        complete = np.minimum(complete, fit.covariance.few_clusters_df(gradients))
        df = _barnard_rubin(self.shares(gradients), self.m - 1, complete)
        # What has no gradient has no test anyway, and the reason is given elsewhere.
        return np.where(np.isfinite(gradients).all(axis=1), df, self.within.df)

    def wald(
        self, fit: Fit, rows: Array, targets: Array | float, given: Array | None
    ) -> WaldStatistic:
        """Return k times D1."""
        statistic = self.within.wald(fit.working, rows, targets, given)
        if statistic.cov is None:
            return statistic
        return statistic._replace(chi2=statistic.chi2 / (1 + self._increase(statistic.tested())))

    def _increase(self, restrictions: Array) -> float:
        """Return r, the mean relative increase in their variance."""
        within = self.within.jointly(restrictions)
        if within is None:
            return np.nan
        between = restrictions @ self.between @ restrictions.T
        return float(np.trace(np.linalg.solve(within, between)) / len(restrictions))

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Return Reiter's degrees of freedom, or where his series fails, Barnard and Rubin's."""
        complete = self.within.df
        if self.has_own_df and (degrees := with_rows(fit).covariance.degrees):
            complete = degrees.joint(with_rows(fit), gradients)
        complete = np.min([complete, *(way.joint(gradients) for way in fit.covariance.shares)])
        r, t, shrunk = self._increase(gradients), len(gradients) * (self.m - 1), _shrunk(complete)
        if t > 4 and shrunk > 4 * (1 + (a := r * t / (t - 2))):
            # These are 1 / c₁ and 1 / c₂ of the paper, so that ν may be infinite.
            d1, d2 = 1 / (shrunk - 2 * (1 + a)), 1 / (shrunk - 4 * (1 + a))
            ratio = 1 + 2 * (1 + a) * d2
            series = ratio / (1 + a) ** 2 + (8 * ratio + 4) * d2 / (1 + a)
            series += 4 * d1 * d2 + (16 * ratio + 8) * d2**2
            with np.errstate(divide="ignore"):
                return float(4 + 1 / (d2 + a**2 * series / (t - 4)))
        between_df = t * (1 + 1 / len(gradients)) / 2
        return float(_barnard_rubin(np.array(r / (1 + r)), between_df, complete))

    def without_rows(self, fit: Fit) -> Rubin | None:
        """Return itself, unless ν needs the fit of a set."""
        return None if self.has_own_df else self
