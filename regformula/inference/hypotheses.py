"""t, F and Wald tests, with statsmodels' attributes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Array
from regformula.inference import restrictions
from regformula.inference.fit import Fit
from regformula.inference.restrictions import Restrictions


class _Shown:
    """Prints as its ``summary_frame``."""

    def summary_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def summary(self) -> pd.DataFrame:
        """Return the test as a table."""
        return self.summary_frame()

    def __repr__(self) -> str:
        return str(self.summary_frame().to_string())

    def _repr_html_(self) -> str:
        return str(self.summary_frame().to_html())


@dataclass(frozen=True, repr=False, eq=False)
class TTest(_Shown):
    """Separate tests of several restrictions.

    Attributes
    ----------
    effect, sd, tvalue, statistic, pvalue : ndarray
        For each restriction: its left side, standard error, t or z value (twice) and p-value.
    df_denom : float
        The degrees of freedom.
    """

    effect: Array
    sd: Array
    tvalue: Array
    pvalue: Array
    df_denom: float
    distribution: str
    c_names: list[str]
    _fit: Fit

    @property
    def statistic(self) -> Array:
        """The same as ``tvalue``."""
        return self.tvalue

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the interval of each effect."""
        return self._fit.columns(self.effect, self.sd, alpha)[:, 4:]

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the tests as a table."""
        letter = "t" if self.distribution == "t" else "z"
        columns = ["coef", "std err", letter, f"P>|{letter}|", "Conf. Int. Low", "Conf. Int. Upp."]
        values = np.column_stack(
            [self.effect, self.sd, self.tvalue, self.pvalue, self.conf_int(alpha)]
        )
        return pd.DataFrame(values, self.c_names, columns)


@dataclass(frozen=True, repr=False, eq=False)
class JointTest(_Shown):
    """One test of several restrictions together.

    Attributes
    ----------
    statistic, pvalue : float
        F or χ², as ``distribution`` says, and its p-value.
    df_num, df_denom : float
        The number of independent restrictions, and the residual degrees of freedom.
    """

    statistic: float
    pvalue: float
    df_num: int
    df_denom: float
    distribution: str
    c_names: list[str]

    @property
    def fvalue(self) -> float:
        """The statistic on the scale of F."""
        return self.statistic if self.distribution == "F" else self.statistic / self.df_num

    def summary_frame(self) -> pd.DataFrame:
        """Return the test as a table."""
        row = {self.distribution: self.statistic, "df_num": self.df_num}
        row |= {"df_denom": self.df_denom} if self.distribution == "F" else {}
        return pd.DataFrame({**row, "pvalue": self.pvalue}, [", ".join(self.c_names)])


def _read(fit: Fit, hypothesis: Any) -> tuple[Restrictions, Array]:
    found = restrictions.read(hypothesis, list(fit.names), fit.params)
    return found, found.gradients @ fit.solution.mapping[fit.shown]


def t_test(fit: Fit, hypothesis: Any) -> TTest:
    """Test each restriction alone."""
    found, gradients = _read(fit, hypothesis)
    errors = fit.delta(gradients)
    statistics = fit.statistic(found.effects - found.targets, errors)
    distribution = "t" if fit.use_t else "norm"
    p_values = fit.p_values(statistics)
    return TTest(
        found.effects, errors, statistics, p_values, fit.df, distribution, found.labels, fit
    )


def wald_test(fit: Fit, hypothesis: Any, use_f: bool) -> JointTest:
    """Test the restrictions together."""
    found, gradients = _read(fit, hypothesis)
    solution = fit.solution
    if found.is_linear:
        centre = solution.design.basis.shift.response * (np.arange(len(solution.params)) == 0)
        targets = found.targets - found.gradients @ centre[fit.shown]
    else:
        targets = gradients @ solution.coef - (found.effects - found.targets)
    chi2, rank = fit.wald(gradients, targets)
    statistic, name = (chi2 / rank, "F") if use_f else (chi2, "chi2")
    return JointTest(
        statistic, fit.joint_p_value(chi2, rank, use_f), rank, fit.df, name, found.labels
    )


def odds_ratios(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the exponentiated coefficients, with errors by the delta method."""
    if fit.solution.link.name != "logit":
        raise AttributeError(
            f"Odds ratios need the logit link, not {fit.solution.link.name}. See tidy()."
        )
    table = fit.table(fit.params, fit.bse, fit.names, alpha)
    with np.errstate(over="ignore"):
        for column in ("estimate", "conf_low", "conf_high"):
            table[column] = np.exp(table[column])
    return table.assign(std_error=table["std_error"] * table["estimate"])


def overall_f(fit: Fit) -> tuple[float, float]:
    """Return the F test that a linear model explains nothing, under the fit's covariance."""
    solution, statistics = fit.solution, fit.statistics
    if fit.cov_type == "nonrobust" and not solution.absorbed:
        rank = int(statistics.df_model)
        chi2 = statistics.ess / solution.scale if solution.scale > 0 else np.nan  # type: ignore[attr-defined]
    else:
        rows, constant = np.eye(len(solution.coef)), statistics.constant
        if constant is not None:
            pivot = np.abs(constant / np.sqrt(solution.bread.diagonal())).argmax()
            rows = np.delete(
                rows - np.outer(constant / constant[pivot], rows[pivot]), pivot, axis=0
            )
        chi2, rank = fit.wald(rows)
    return chi2 / rank if rank else np.nan, fit.joint_p_value(chi2, rank, use_f=True)
