"""Hausman's test of an efficient estimate against one that is consistent either way.

If both are consistent, their difference d = b - B has the covariance V_b - V_B, and

    H = d' (V_b - V_B)⁻ d

is χ² with the rank of that matrix (Hausman 1978, "Specification tests in econometrics").

Both V take the efficient fit's residual variance (Wooldridge 2010, "Econometric Analysis of Cross
Section and Panel Data", section 10.7.3). With one each, the noise in their ratio would swamp the
small gains of terms such as year dummies, and a 5% test would reject 10% of true nulls.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import linalg, special

from regformula.core.fit import Fit
from regformula.errors import Error, listing

# A share of the variance that the efficient fit saves is rounding error below this.
_NO_GAIN = 1e-7


@dataclass(frozen=True, eq=False)
class HausmanTest:
    """Hausman's test. A small p-value says that the efficient estimate is not consistent.

    Attributes
    ----------
    statistic, pvalue : float
    df : int
    table : DataFrame
        The coefficients that were compared, and their differences.
    """

    statistic: float
    pvalue: float
    df: int
    table: pd.DataFrame

    def __repr__(self) -> str:
        result = f"chi2({self.df}) = {self.statistic:.4g}, p = {self.pvalue:.4g}"
        return f"{self.table}\nHausman's test: {result}."


def hausman(consistent: Fit, efficient: Fit) -> HausmanTest:
    """Compare the coefficients that both fits estimate, other than the intercept."""
    _check_comparable(consistent, efficient)
    fits = consistent, efficient
    both = pd.concat([pd.Series(fit.params, fit.names) for fit in fits], axis=1, join="inner")
    table = both[np.isfinite(both).all(axis=1)].drop(index="Intercept", errors="ignore")
    table = table.drop(index=_confounded(consistent, efficient), errors="ignore")
    if table.empty:
        raise Error("The two fits share no coefficient but the intercept, so nothing is compared.")
    table = table.set_axis(["consistent", "efficient"], axis=1)
    table["difference"] = table["consistent"] - table["efficient"]
    places = [fit.names.get_indexer(table.index) for fit in fits]
    wide, narrow = (fit.cov_params[np.ix_(at, at)] for fit, at in zip(fits, places, strict=True))

    # The eigenvalues are the shares of the variance that the efficient fit saves.
    rescaled = wide * efficient.scale / consistent.scale
    gains, axes = linalg.eigh(rescaled - narrow, rescaled)
    if gains.max() < _NO_GAIN or gains.min() < -gains.max():
        is_worse = narrow.diagonal() > rescaled.diagonal() * (1 - _NO_GAIN)
        where = f" for {listing(table.index[is_worse], 4, quote=False)}" if is_worse.any() else ""
        raise Error(
            f"The second fit is no more precise than the first{where}. Give first the one that is "
            "consistent either way, such as fixed effects or instruments. Give both the same "
            "terms too, even those that the first cannot estimate, or a coefficient may mean "
            "something else in each."
        )
    is_tested = gains > _NO_GAIN
    differences = table["difference"].to_numpy() @ axes[:, is_tested]
    statistic, df = float(np.sum(differences**2 / gains[is_tested])), int(is_tested.sum())
    pvalue = float(special.chdtrc(df, statistic))
    return HausmanTest(statistic, pvalue, df, table)


def _confounded(consistent: Fit, efficient: Fit) -> list[str]:
    """Return the coefficients that hold the effect of a column that is aliased in one fit only.

    Within persons, for one, experience rises with the year, so the years' dummies and experience
    share one effect, which random effects tell apart.
    """
    confounded = list[str]()
    for fit, other in ((consistent, efficient), (efficient, consistent)):
        main = fit.working.main
        if main.null:
            names = np.array(main.names)
            is_own = np.isin(names[main.null.columns], other.names[np.isfinite(other.params)])
            confounded += names[main.null.raw()[:, is_own].any(axis=1)].tolist()
    return confounded


def _check_comparable(consistent: Fit, efficient: Fit) -> None:
    for fit in (consistent, efficient):
        fit.require_covariance("Hausman test")
        if fit.covariance.is_robust:
            raise Error(
                f"Hausman's test needs the models' own covariances, not {fit.covariance.name}. "
                "For a robust test of random effects, add each unit's means of the predictors to "
                "rf.ols, cluster by unit, and test those means with wald_test()."
            )
        if fit.is_perfect:
            raise Error("Hausman's test needs residual variation, but one fit is perfect.")
    responses = [fit.schema.response for fit in (consistent, efficient)]
    if responses[0] != responses[1] or consistent.link != efficient.link:
        raise Error(
            f"The fits need one response and one link, but are of {' and '.join(responses)}."
        )
    if _name_of_weights(consistent) != _name_of_weights(efficient):
        raise Error("The fits need the same weights, or the second is not the efficient one.")
    first, second = _usable_rows(consistent), _usable_rows(efficient)
    if first is not None and second is not None and first != second:
        raise Error(f"The fits need the same rows, but have {first:,.0f} and {second:,.0f}.")


def _name_of_weights(fit: Fit) -> str | None:
    weights = fit.schema.inputs.weights
    return weights.label if weights else None


def _usable_rows(fit: Fit) -> float | None:
    """Return the number of observations, with those that absorbing dropped, if that is known."""
    origin = fit.design.compiled_from
    if not fit.absorbs:
        return fit.design.nobs
    if origin.head is None:
        return None
    return origin.schema.evaluate(replace(origin.head, memo=dict(origin.foreign)))[1].observations
