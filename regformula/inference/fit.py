"""A solution with its covariance, and the two routines that all inference goes through."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import lapack

from regformula.caching import cached
from regformula.data.values import Array, quotient
from regformula.errors import Error
from regformula.estimators.solution import Solution
from regformula.estimators.statistics import Statistics, statistics_of


@dataclass(frozen=True, eq=False)
class Fit:
    """Coefficients and their uncertainty, in the working basis.

    Attributes
    ----------
    df : float
        The degrees of freedom of t and F tests.
    options : dict
        The arguments that gave this covariance.
    unknown : ndarray, optional
        Directions, one column each, along which the variance could not be estimated.
    """

    solution: Solution
    cov: Array
    df: float
    use_t: bool
    cov_type: str = "nonrobust"
    description: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    unknown: Array | None = None
    flaws: tuple[str, ...] = ()

    @cached
    def statistics(self) -> Statistics:
        """The measures of fit."""
        return statistics_of(self.solution)

    @cached
    def shown(self) -> Any:
        """An index for the raw columns that are reported."""
        return slice(None) if self.solution.reported is None else self.solution.reported

    @cached
    def names(self) -> pd.Index:
        """Their names."""
        names, reported = self.solution.design.layout.names, self.solution.reported
        return pd.Index(names if reported is None else [names[i] for i in reported], _TEXT)

    @property
    def params(self) -> Array:
        """Their coefficients."""
        return np.asarray(self.solution.params[self.shown])

    @cached
    def raw_cov(self) -> Array:
        """Their covariance."""
        is_classical = self.cov_type == "nonrobust"
        cov = self.solution.classical if is_classical else self.solution.raw_covariance(self.cov)
        if self.unknown is not None:
            lost = self._is_unknown(self.solution.mapping)
            cov[lost], cov[:, lost] = np.nan, np.nan
        return np.asarray(cov[self.shown][:, self.shown])

    @cached
    def bse(self) -> Array:
        """Their standard errors."""
        return _root(self.raw_cov.diagonal())

    def delta(self, gradients: Array) -> Array:
        """Return standard errors by the delta method, given one gradient in each row."""
        variances = np.einsum("ij,ij->i", gradients @ self.cov, gradients)
        return _root(np.where(self._is_unknown(gradients), np.nan, variances))

    def wald(
        self, rows: Array, targets: Any = 0.0, given: Array | None = None, cov: Array | None = None
    ) -> tuple[float, int]:
        """Return the χ² statistic and rank of the hypothesis ``rows @ coef = targets``.

        With ``given``, it is the part that goes beyond ``given @ coef = 0``.
        """
        cov = self.cov if cov is None else cov
        sizes = np.sqrt(self.solution.bread.diagonal())
        sizes = np.where(sizes > 0, sizes, 1)
        earlier = np.empty((0, len(sizes))) if given is None else given
        basis, values = _orthonormal(earlier * sizes, np.zeros(len(earlier)))
        start = len(basis)
        basis, values = _orthonormal(rows * sizes, targets + np.zeros(len(rows)), basis, values)
        if len(basis) == start or (cov is self.cov and self._is_unknown(basis / sizes).any()):
            return np.nan, len(basis) - start
        basis = basis / sizes
        effects = standardised(basis @ self.solution.coef - values, basis @ cov @ basis.T)[start:]
        return float(effects @ effects), len(effects)

    def _is_unknown(self, gradients: Array) -> Array:
        if self.unknown is None:
            return np.zeros(len(gradients), dtype=bool)
        sizes = np.sqrt(np.einsum("ij,ij->i", gradients @ self.solution.bread, gradients))
        return np.asarray(np.abs(gradients @ self.unknown).max(axis=1) > 1e-7 * sizes)

    def statistic(self, estimates: Array, errors: Array) -> Array:
        """Return t or z values; NaN where the error is zero."""
        return quotient(estimates, errors, np.nan)

    def p_values(self, statistics: Array) -> Array:
        """Return two-sided p-values, from the lower tail so that tiny ones keep their digits."""
        low = -np.abs(statistics)
        return np.asarray(2 * (special.stdtr(self.df, low) if self.use_t else special.ndtr(low)))

    def joint_p_value(self, chi2: float, rank: int, use_f: bool) -> float:
        """Return the p-value of a Wald statistic."""
        if not rank:
            return np.nan
        return float(
            special.fdtrc(rank, self.df, chi2 / rank) if use_f else special.chdtrc(rank, chi2)
        )

    def critical(self, alpha: float) -> float:
        """Return the half-width of a two-sided interval, in standard errors."""
        check_alpha(alpha)
        return -float(
            special.stdtrit(self.df, alpha / 2) if self.use_t else special.ndtri(alpha / 2)
        )

    def columns(self, estimates: Array, errors: Array, alpha: float) -> Array:
        """Return estimates, errors, statistics, p-values and the two ends of the intervals."""
        statistics, width = self.statistic(estimates, errors), self.critical(alpha) * errors
        columns = [estimates, errors, statistics, self.p_values(statistics)]
        return np.array([*columns, estimates - width, estimates + width]).T

    def table(self, estimates: Array, errors: Array, index: Any, alpha: float) -> pd.DataFrame:
        """Return `columns` under broom's names."""
        values = self.columns(estimates, errors, alpha)
        return pd.DataFrame(values, pd.Index(index, name="term", tupleize_cols=False), BROOM)


# The dtype that pandas would infer for names, which it finds slowly.
_TEXT = pd.Index([""]).dtype
BROOM = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]


def check_alpha(alpha: float) -> None:
    """Raise unless ``alpha`` is a significance level."""
    if not 0 < alpha < 1:
        raise Error(f"alpha must be between 0 and 1, as 0.05 for a 95% interval, not {alpha}.")


def _root(variances: Array) -> Array:
    return np.sqrt(np.where(variances < 0, np.nan, variances))


def standardised(values: Array, cov: Array) -> Array:
    """Return each value given the earlier ones, in standard errors; NaN if ``cov`` is singular."""
    factor, failed = lapack.dpotrf(cov, lower=True)
    if failed or not (factor.diagonal() ** 2 > 1e-11 * cov.diagonal()).all():
        return np.full(len(values), np.nan)
    return np.asarray(lapack.dtrtrs(factor, values, lower=True)[0])


def _orthonormal(
    rows: Array, targets: Array, known: Array | None = None, known_targets: Any = ()
) -> tuple[Array, Array]:
    """Extend an orthonormal set of restrictions by ``rows``, leaving out those that it implies.

    Rows that start latest go first. Gram-Schmidt then cancels exactly within a triangle, such as
    the nearly parallel rows that test the powers of a year.
    """
    size = 0 if known is None else len(known)
    basis, values = np.zeros((size + len(rows), rows.shape[1])), np.zeros(size + len(rows))
    basis[:size], values[:size] = (0 if known is None else known), known_targets
    for i in np.argsort(-(rows != 0).argmax(axis=1), kind="stable") if rows.size else ():
        row, target = rows[i].copy(), targets[i]
        bound, target_bound = np.abs(row), abs(target)
        for _ in range(2):
            shares = basis[:size, row != 0] @ row[row != 0]
            (overlap,) = shares.nonzero()
            shares, others = shares[overlap], basis[overlap]
            row -= shares @ others
            target -= shares @ values[overlap]
            bound += np.abs(shares) @ np.abs(others)
            target_bound += np.abs(shares) @ np.abs(values[overlap])
        is_new = np.abs(row) > 1e-10 * bound
        if (is_new & (rows[i] != 0)).any() or np.linalg.norm(row) > 1e-10 * np.linalg.norm(bound):
            length = np.linalg.norm(row)
            basis[size], values[size], size = row / length, target / length, size + 1
        elif abs(target) > 1e-8 * target_bound:
            raise Error("The restrictions contradict each other.")
    return basis[:size], values[:size]
