"""The statistics that follow from others, for any estimate that does not give its own.

With ℓ the log-likelihood, ℓ₀ that of the null model, k the number of parameters and n of rows:
AIC = 2k - 2ℓ, BIC = k log n - 2ℓ, the likelihood ratio is 2(ℓ - ℓ₀), and McFadden's pseudo-R² is
1 - ℓ/ℓ₀. In a penalised fit, k is the effective degrees of freedom (Wood 2017, Generalized Additive
Models, section 6.1.2). Each function returns None if what it needs is lacking.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from scipy import special

from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import NoRows

T = TypeVar("T")

# Singular values of the scaled cross-products below this share of the largest count as zero.
_RANK_TOLERANCE = 1e-13
# How far from 1 a combination of columns may be in any row, and still be the constant.
_CONSTANT_TOLERANCE = 1e-10


class Fitted(Protocol):
    """What these statistics need of a `Fit`."""

    @property
    def design(self) -> Design:
        """The fitted rows."""

    @property
    def working(self) -> Working:
        """The estimate in working columns."""

    @property
    def df_resid(self) -> float:
        """The residual degrees of freedom."""

    @property
    def df_taken(self) -> list[float]:
        """The degrees of freedom of each linear predictor."""

    def statistic(self, name: str) -> Any:
        """Return another statistic, or None."""

    def once(self, function: Callable[[Self], T]) -> T:
        """Return a function of the fit, computed only the first time."""


def constant(fit: Fitted) -> Array | None:
    """Return the combination of working columns that is 1 in every row, if there is one."""
    design = fit.design
    width = len(design.basis.kept)
    if fit.working.main.absorbs or not width:
        return None
    if design.layout.has_intercept and design.basis.kept[0] == 0:
        return np.eye(1, width).ravel()
    sums = design.reduce(lambda block: block.tdot(block.weights))
    gram = design.gram()
    norms = np.where(gram.diagonal() > 0, np.sqrt(gram.diagonal()), 1)
    scaled = gram / norms / norms[:, None]
    weights = np.linalg.lstsq(scaled, sums / norms, rcond=_RANK_TOLERANCE)[0] / norms
    worst = max(design.reduce(lambda block: [np.abs(block.dot(weights) - 1).max()]))
    return weights if worst < _CONSTANT_TOLERANCE else None


def _nobs(fit: Fitted) -> float:
    return float(fit.design.nobs)


def _df_resid(fit: Fitted) -> float:
    return fit.df_resid


def _k_params(fit: Fitted) -> float:
    return sum(fit.df_taken)


def _k_constant(fit: Fitted) -> int:
    return int(fit.working.main.absorbs or fit.once(constant) is not None)


def _df_model(fit: Fitted) -> float:
    return float(fit.df_taken[0] - fit.statistic("k_constant"))


def _aic(fit: Fitted) -> float | None:
    llf = fit.statistic("llf")
    return None if llf is None else float(2 * fit.statistic("k_params") - 2 * llf)


def _bic(fit: Fitted) -> float | None:
    llf = fit.statistic("llf")
    if llf is None:
        return None
    return float(np.log(fit.statistic("nobs")) * fit.statistic("k_params") - 2 * llf)


def _llr(fit: Fitted) -> float | None:
    llf, llnull = fit.statistic("llf"), fit.statistic("llnull")
    return None if llf is None or llnull is None else float(2 * (llf - llnull))


def _llr_pvalue(fit: Fitted) -> float | None:
    llr, df = fit.statistic("llr"), fit.statistic("df_model")
    if llr is None:
        return None
    # Without a constant the null model is not nested in this one.
    if not df or not fit.statistic("k_constant"):
        return np.nan
    return float(special.chdtrc(df, max(llr, 0)))


def _prsquared(fit: Fitted) -> float | None:
    llf, llnull = fit.statistic("llf"), fit.statistic("llnull")
    if llf is None or llnull is None:
        return None
    return float(1 - llf / llnull) if llnull else np.nan


def _response_mean(fit: Fitted) -> float | None:
    design, schema = fit.design, fit.design.schema
    has_no_mean = schema.censoring or (schema.outcomes and schema.event is None)
    if has_no_mean or isinstance(design.table, NoRows):
        return None

    def sums(block: Block) -> tuple[float, float]:
        counts = schema.counts(block.rows)
        counts = np.ones(block.size) if counts is None else counts
        return float(counts @ block.response), float(counts.sum())

    total, size = design.reduce(sums)
    return float(total / size)


DERIVED: dict[str, Callable[[Fitted], float | None]] = {
    "nobs": _nobs,
    "df_resid": _df_resid,
    "k_params": _k_params,
    "k_constant": _k_constant,
    "df_model": _df_model,
    "aic": _aic,
    "bic": _bic,
    "llr": _llr,
    "llr_pvalue": _llr_pvalue,
    "prsquared": _prsquared,
    "response_mean": _response_mean,
}
