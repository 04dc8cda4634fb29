"""The checks of an instrumented fit, each under the fit's own covariance.

- First-stage F: do the excluded instruments explain an endogenous regressor?
- Wu-Hausman: does least squares differ from the instrumented fit? It tests the first-stage fitted
  values when they are added to the least-squares regression (Wooldridge 2010, section 6.3.1).
- Sargan, or under a robust covariance Hansen's J: do surplus instruments agree with the others?
  (Hayashi 2000, "Econometrics", sections 3.6 and 3.8.)

The symbols are those of `regformula.models.iv.two_stage`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from regformula.core.fit import Fit, Wald
from regformula.data.values import Array
from regformula.errors import listing
from regformula.models.iv.auxiliary import Auxiliary, covariance_like, fitted_under, on_instruments
from regformula.models.iv.two_stage import ROUNDING, TwoStages
from regformula.numerics.algebra import complement

# Staiger and Stock's (1997) rule of thumb for the first-stage F.
_WEAK_BELOW = 10.0
# A bias of this many standard errors leaves a 95% interval covering 92%.
_MOST_BIAS = 0.5


class Check(NamedTuple):
    """An F statistic, or a χ² if ``df_denom`` is NaN."""

    statistic: float
    df_num: int
    df_denom: float
    p_value: float

    @classmethod
    def f(cls, test: Wald) -> Check:
        """Return a Wald test as F."""
        return cls(test.chi2 / test.rank, test.rank, test.df, test.p_value(use_f=True))

    @classmethod
    def chi2(cls, test: Wald) -> Check:
        """Return a Wald test as χ²."""
        return cls(test.chi2, test.rank, np.nan, test.p_value(use_f=False))


def excluded_restrictions(stages: TwoStages) -> Array:
    """Return the rows that, times coefficients of Z, are 0 if no excluded instrument matters."""
    return np.asarray(solve_triangular(stages.columns.z.root, stages.excluded, trans="T").T)


def first_stage_tests(stages: TwoStages, fit: Fit) -> dict[str, Check]:
    """Return the F of the excluded instruments for each endogenous regressor."""
    checks, restrictions = {}, excluded_restrictions(stages)
    for name, coordinates in stages.endogenous.items():
        regression = on_instruments(stages.columns, False, coordinates)
        checks[name] = Check.f(
            fitted_under(fit, regression, covariance_like(fit)).wald(restrictions)
        )
    return checks


def wu_hausman(stages: TwoStages, fit: Fit) -> Check | None:
    """Return the test that all regressors are exogenous, if any is not so by construction.

    With A = U S V', the first-stage fitted values add to X the orthonormal columns
    (Q_z u - s Q_x v) / √(1 - s²), one for each canonical correlation s below 1.
    """
    data = stages.columns
    left, correlations, right = np.linalg.svd(data.cosines, full_matrices=False)
    is_added = 1 - correlations**2 > ROUNDING
    if not stages.endogenous or not is_added.any():
        return None
    sines = np.sqrt(1 - correlations[is_added] ** 2)
    of_z, of_x = left[:, is_added] / sines, -right[is_added].T * correlations[is_added] / sines
    added = data.z.combined(of_z) + data.x.combined(of_x)
    added_effects = data.z.effects @ of_z + data.x.effects @ of_x

    root = np.eye(data.x.rank + len(sines))
    root[: data.x.rank, : data.x.rank] = data.x.root
    effects = np.concatenate([data.x.effects, added_effects])
    residuals = -data.x.combined(data.x.effects) - added @ added_effects
    # The rise over the instrumented residuals is known without cancelling against y'y.
    gap = stages.theta - data.x.effects
    ssr = stages.ssr - gap @ gap - added_effects @ added_effects
    regressors = np.hstack([data.x.combinations, added])
    regression = Auxiliary(data, regressors, root, effects, residuals, True, ssr)
    restrictions = np.eye(len(root))[data.x.rank :]
    return Check.f(fitted_under(fit, regression, covariance_like(fit)).wald(restrictions))


def overidentification(stages: TwoStages, fit: Fit) -> Check | None:
    """Return Sargan's or Hansen's test, if there are more instruments than regressors.

    No choice of coefficients moves the residuals along the columns Q_z N, where N'A = 0. The
    statistic is g' V⁻¹ g, with g the residuals' coordinates there and V their variance. That is
    the criterion of two-step GMM at its minimum, with no small-sample correction.
    """
    data = stages.columns
    surplus = complement(data.cosines)
    effects, rank = data.z.effects @ surplus, surplus.shape[1]
    if not rank:
        return None
    if fit.is_perfect:
        return Check(np.nan, rank, np.nan, np.nan)
    if fit.covariance.name == "nonrobust":
        return Check.chi2(Wald(fit.design.nobs * (effects @ effects) / stages.ssr, rank, np.inf))
    residuals = -data.x.combined(stages.theta)
    columns = data.z.combined(surplus)
    regression = Auxiliary(data, columns, np.eye(rank), effects, residuals, True, stages.ssr)
    options = covariance_like(fit)
    if options["cov_type"].startswith(("HC", "survey")):
        options = {"cov_type": "HC0"}
    elif options["cov_type"].startswith("CR"):
        options = {"cov_type": "cluster", "use_correction": False}
    else:
        options["use_correction"] = False
    # These scores are not centred, so with few clusters χ² is conservative as it stands.
    moments = fitted_under(fit, regression, options)
    moments = replace(moments, covariance=replace(moments.covariance, shares=()))
    return Check.chi2(moments.wald(np.eye(rank)))


def weakest_combination(stages: TwoStages) -> float:
    """Return the least first-stage F of any combination of the endogenous regressors.

    This is Cragg and Donald's statistic, on the degrees of freedom that Sanderson and Windmeijer
    (2016) give it. It is small if the instruments cannot tell the regressors apart.
    """
    data = stages.columns
    share = np.linalg.svd(data.cosines, compute_uv=False)[-1] ** 2
    surplus = data.z.rank - data.x.rank
    return float(share / max(1 - share, ROUNDING) * (stages.df_resid - surplus) / (surplus + 1))


def least_strong_f(instruments: int) -> float:
    """Return the first-stage F below which so many excluded instruments are weak.

    The bias of k instruments is at most about (k - 1) / √(k F) standard errors, so many of them
    need more than the rule of thumb.
    """
    return max(_WEAK_BELOW, ((instruments - 1) / _MOST_BIAS) ** 2 / instruments)


def weak_regressors(tests: dict[str, Check]) -> list[str]:
    """Return the endogenous regressors whose first stages are weak."""
    return [name for name, check in tests.items() if check.statistic < least_strong_f(check.df_num)]


def weakness(stages: TwoStages, tests: dict[str, Check], is_widened: bool) -> list[str]:
    """Return the warning for weak instruments, if they are."""
    weak = [f"{tests[name].statistic:.3g} for {name}" for name in weak_regressors(tests)]
    if not weak and len(tests) > 1 and (least := weakest_combination(stages)) < _WEAK_BELOW:
        weak = [f"{least:.3g} for a combination of {listing(tests, quote=False)}"]
    if not weak:
        return []
    if is_widened:
        outcome = (
            ', so the standard errors are widened to cover conf_int(method="anderson-rubin"), and '
            'are NaN if that is not finite. fit(weak_instruments="warn") gives the usual ones.'
        )
    else:
        outcome = " and the intervals too short."
        outcome += ' conf_int(method="anderson-rubin") stays valid.' if len(tests) == 1 else ""
    return [
        f"The instruments are weak: the first-stage F is {listing(weak, quote=False)}, below "
        f"{least_strong_f(stages.excluded.shape[1]):.3g}. The estimates may be biased{outcome}"
    ]
