"""A mixed model's statistics: statsmodels' names, the ICC and R², and the summary's table.

On the scale of the linear predictor, let f be the variance of Xβ over the rows, r the mean of the
rows' variances z'Σz, and e a row's own variance. Then

    ICC = r/(r + e),    marginal R² = f/(f + r + e),    conditional R² = (f + r)/(f + r + e).

References
----------
Nakagawa, Johnson and Schielzeth (2017). The coefficient of determination R² and intra-class
correlation coefficient from generalized linear mixed-effects models revisited and expanded. Journal
of the Royal Society Interface 14.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.models.mixed.components import LevelEffects
from regformula.models.mixed.effects import effects_in
from regformula.records import named


def mean_over_rows(fit: Fit, function: Callable[[Block], Array | float]) -> float:
    """Return the mean of one value for each row, with the rows counted by their frequencies."""

    def total(block: Block) -> float:
        return float(times(block.rows.frequencies, function(block) + np.zeros(block.size)).sum())

    return float(fit.design.reduce(total) / fit.design.nobs)


def _shares(fit: Fit) -> tuple[float, float, float] | None:
    """Return f, r and e."""
    effects, coef, nobs = effects_in(fit), fit.working.coef, fit.design.nobs
    own = effects.row_variance(fit)
    if own is None:
        return None

    def of_groups(block: Block) -> Array:
        total = np.zeros(block.size)
        for component in effects.components:
            columns = component.columns(fit.design, block.rows)
            total += ((component.root.T @ columns) ** 2).sum(axis=0)
        return total

    centre = mean_over_rows(fit, lambda block: block.dot(coef))
    fixed = mean_over_rows(fit, lambda block: (block.dot(coef) - centre) ** 2) * nobs / (nobs - 1)
    return np.nan if fit.working.main.separation else fixed, mean_over_rows(fit, of_groups), own


def _icc(fit: Fit) -> float | None:
    shares = fit.once(_shares)
    return None if shares is None else shares[1] / sum(shares[1:])


def _rsquared_marginal(fit: Fit) -> float | None:
    shares = fit.once(_shares)
    return None if shares is None else shares[0] / sum(shares)


def _rsquared_conditional(fit: Fit) -> float | None:
    shares = fit.once(_shares)
    return None if shares is None else sum(shares[:2]) / sum(shares)


def _names(fit: Fit, group: str) -> list[str]:
    """Return statsmodels' names for a group's effects, in which the group's is the intercept's."""
    effects = effects_in(fit)
    prefix = f"{group} " if len(effects.levels) > 1 else ""
    names = [name for component in effects.of_group(group) for name in component.names]
    return [group if name == "Intercept" else prefix + name for name in names]


@named("mixed.cov-re")
def _cov_re(fit: Fit) -> pd.DataFrame:
    effects = effects_in(fit)
    groups = [levels.group for levels in effects.levels]
    names = [name for group in groups for name in _names(fit, group)]
    blocks = [component.covariance for group in groups for component in effects.of_group(group)]
    return pd.DataFrame(block_diag(*blocks), names, names)


def _each_level(fit: Fit) -> Iterator[tuple[Hashable, pd.Index, LevelEffects, int]]:
    """Yield each level's key, the names of its effects, and where to find those."""
    groups = effects_in(fit).levels
    for levels in groups:
        names = pd.Index(_names(fit, levels.group))
        for code, label in enumerate(fit.schema.groups[levels.group]):
            yield label if len(groups) == 1 else (levels.group, label), names, levels, code


@named("mixed.random-effects")
def _random_effects(fit: Fit) -> dict[Hashable, pd.Series]:
    return {
        key: pd.Series(levels.modes[:, code], names, copy=True)
        for key, names, levels, code in _each_level(fit)
    }


@named("mixed.random-effects-cov")
def _random_effects_cov(fit: Fit) -> dict[Hashable, pd.DataFrame]:
    return {
        key: pd.DataFrame(levels.covariances[:, :, code], names, names, copy=True)
        for key, names, levels, code in _each_level(fit)
    }


@named("mixed.fe-params")
def _fe_params(fit: Fit) -> pd.Series:
    return pd.Series(fit.params, fit.names, copy=True)


@named("mixed.bse-fe")
def _bse_fe(fit: Fit) -> pd.Series:
    return pd.Series(fit.bse, fit.names, copy=True)


@named("mixed.df-params")
def _df_params(fit: Fit) -> pd.Series | None:
    if not fit.covariance.use_t:
        return None
    return pd.Series(fit.coefficients.df, fit.names).where(np.isfinite(fit.params))


STATISTICS = {
    "df_params": _df_params,
    "icc": _icc,
    "rsquared_marginal": _rsquared_marginal,
    "rsquared_conditional": _rsquared_conditional,
    "fe_params": _fe_params,
    "bse_fe": _bse_fe,
    "cov_re": _cov_re,
    "random_effects": _random_effects,
    "random_effects_cov": _random_effects_cov,
}
