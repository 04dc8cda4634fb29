"""t, F and Wald tests of hypotheses, with statsmodels' attributes.

A hypothesis is read into the values of its `restrictions` and their gradients, which is all that
`Fit.infer` and `Fit.wald` need. So a nonlinear restriction is tested by the delta method.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.derived import constant
from regformula.core.fit import Fit
from regformula.core.quantities import Quantities, Wald
from regformula.core.rubin import with_rows
from regformula.data.values import Array
from regformula.errors import Error, listing
from regformula.inference.effects.staggered import Cohorts
from regformula.inference.estimability import Estimability, check_testable
from regformula.inference.hypotheses.restrictions import Restrictions, is_text, read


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
    df_denom: float | Array
    distribution: str
    c_names: list[str]
    _effects: Quantities

    @property
    def statistic(self) -> Array:
        """The same as ``tvalue``."""
        return self.tvalue

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the interval of each effect."""
        return self._effects.intervals(alpha)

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
    """Return the restrictions, and their gradients in the working coefficients."""
    cohorts = fit.find(Cohorts)
    if cohorts and is_text(hypothesis):
        found, gradients = _read_with_averages(fit, cohorts, hypothesis)
    else:
        found = read(hypothesis, list(fit.names), fit.params)
        gradients = found.gradients @ fit.gradients
    check_testable(fit, found.gradients, found.is_linear)
    return found, gradients


def _read_with_averages(fit: Fit, cohorts: Cohorts, text: Any) -> tuple[Restrictions, Array]:
    """Return `_read` for text that may also name the rows of ``att()``."""
    labels, averages = cohorts.all_averages(fit)
    found = read(text, [*labels, *fit.names], np.append(averages.values, fit.params))
    on_averages, on_params = np.hsplit(found.gradients, [len(labels)])
    if len(used := np.flatnonzero(on_averages.any(axis=0))):
        names = [labels[i] for i in used]
        judged = fit.once(Estimability.of).judged(averages[used], names, is_linear=True)
        if lost := list(itertools.compress(names, ~np.isfinite(judged.values))):
            raise Error(f"{listing(lost)} has no finite estimate to test.")
    gradients = on_averages @ averages.gradients + on_params @ fit.gradients
    return replace(found, gradients=on_params), gradients


def t_test(fit: Fit, hypothesis: Any) -> TTest:
    """Test each restriction alone."""
    found, gradients = _read(fit, hypothesis)
    effects = fit.infer(found.effects, gradients)
    departures = replace(effects, values=found.effects - found.targets)
    return TTest(
        effects.values,
        effects.errors,
        departures.statistics,
        departures.p_values,
        effects.df,
        "t" if effects.use_t else "norm",
        found.labels,
        effects,
    )


def restrictions(fit: Fit, hypothesis: Any) -> tuple[Restrictions, Array, Array]:
    """Return the restrictions, and R and q for which they are R θ = q, at least to first order."""
    found, gradients = _read(fit, hypothesis)
    if found.is_linear:
        targets = found.targets - found.gradients @ fit.working.origin[fit.shown]
    else:
        targets = gradients @ fit.working.coef - (found.effects - found.targets)
    return found, gradients, targets


def wald_test(fit: Fit, hypothesis: Any, use_f: bool) -> JointTest:
    """Test the restrictions together."""
    found, gradients, targets = restrictions(fit, hypothesis)
    test = fit.wald(gradients, targets)
    fit.explain([test])
    use_f = use_f or test.needs_f
    statistic, name = (test.chi2 / test.rank, "F") if use_f else (test.chi2, "chi2")
    return JointTest(statistic, test.p_value(use_f), test.rank, test.df, name, found.labels)


def slopes_are_zero(fit: Fit) -> Wald:
    """Test that the one linear predictor is constant, or zero if it spans no constant."""
    rows, level = np.eye(len(fit.working.coef)), with_rows(fit).once(constant)
    if level is not None:
        # The coefficients are then a multiple of the constant's, which the surest one fixes.
        pivot = np.abs(level / np.sqrt(fit.working.bread.diagonal())).argmax()
        rows = np.delete(rows - np.outer(level / level[pivot], rows[pivot]), pivot, axis=0)
    return fit.wald(rows)


def overall_pvalue(fit: Fit) -> float:
    """Return the p-value of Wald's test that all coefficients but the constants are zero."""
    working = fit.working
    if working.is_separated:
        return np.nan
    if len(working.predictors) == 1 and not working.main.basis.layout.has_intercept:
        return slopes_are_zero(fit).p_value(fit.covariance.use_t)
    is_slope = [(basis.kept > 0) | (not basis.layout.has_intercept) for basis in working.bases]
    slopes = np.eye(len(working.coef))[np.concatenate(is_slope)]
    return fit.wald(slopes).p_value(fit.covariance.use_t)
