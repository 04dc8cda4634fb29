"""The power of the response that best suits a linear model (Box and Cox 1964).

With g the geometric mean of y, the response z(λ) = (y^λ - 1) / (λ g^(λ-1)) has Jacobian 1. So the
profile log-likelihood of λ is -n/2 log SSR(λ), up to a constant, where SSR(λ) is the residual sum
of squares of z(λ).
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import special

from regformula.core.fit import Fit
from regformula.core.quantities import check_alpha
from regformula.design.layout import typical
from regformula.errors import DataError, Error, count
from regformula.inference.hypotheses.anova import has_sums_of_squares
from regformula.numerics.least_squares import regress

# Powers beyond this have no use, and overflow for a response of any range.
LARGEST_POWER = 10.0
# How closely λ is found. A function is flat at its peak, so that is known less well than a root.
_PEAK_ACCURACY, _END_ACCURACY = 1e-7, 1e-8


class PowerProfile:
    """The profile log-likelihood of λ.

    Attributes
    ----------
    best : float
        Where it is highest.
    """

    def __init__(self, fit: Fit) -> None:
        from scipy.optimize import minimize_scalar

        if not has_sums_of_squares(fit) or fit.schema.inputs.offsets or fit.is_perfect:
            raise Error("boxcox() needs a least-squares fit with residuals, and no offset.")
        if fit.schema.inputs.sampling_weights:
            raise Error("boxcox() needs a likelihood, and with sampling weights there is none.")
        self._fit, self._rows = fit, fit.design.held("boxcox()")
        if bad := np.count_nonzero(self._rows.response <= 0):
            raise DataError(
                f"{fit.schema.response} is zero or negative in {count(bad, 'row')}, and a power "
                "needs it positive. Add a constant to it, or use a GLM."
            )
        self._logs = np.log(self._rows.response)
        self._log_mean = float(np.average(self._logs, weights=self._rows.frequencies))
        self.at = cache(self._log_likelihood)
        bounds = (-LARGEST_POWER, LARGEST_POWER)
        found = minimize_scalar(
            lambda x: -self.at(x), bounds=bounds, options={"xatol": _PEAK_ACCURACY}
        )
        self.best = float(found.x)

    def _log_likelihood(self, power: float) -> float:
        design = self._fit.design
        # A constant in the model takes up a change of units, so y / g may stand in for y.
        origin = self._log_mean if self._fit.statistic("k_constant") else 0.0
        logs = self._logs - origin
        z = logs * special.exprel(power * logs)
        layout = replace(design.layout, centres=[*design.layout.centres[:-1], typical(z)])
        ssr = regress(design.with_layout(layout).with_rows(replace(self._rows, response=z))).ssr
        log_unit = power * origin - (power - 1) * self._log_mean
        return float(-design.nobs / 2 * (np.log(max(ssr, np.finfo(float).tiny)) + 2 * log_unit))

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return where the likelihood ratio reaches its χ² quantile; infinite if it never does."""
        from scipy.optimize import brentq

        check_alpha(alpha)
        level = self.at(self.best) - special.chdtri(1, alpha) / 2

        def end(limit: float) -> float:
            if self.at(limit) > level:
                return float(np.copysign(np.inf, limit))
            # The root of the fall is nearly linear in λ, which the search finds in a few steps.
            peak, drop = self.at(self.best), np.sqrt(self.at(self.best) - level)

            def excess(power: float) -> float:
                return float(np.sqrt(max(peak - self.at(power), 0)) - drop)

            return float(brentq(excess, self.best, limit, xtol=_END_ACCURACY))

        return end(-LARGEST_POWER), end(LARGEST_POWER)
