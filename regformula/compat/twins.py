"""The twins of linear models and GLMs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.compat.twin import Arrays, Departure, Twin
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import times
from regformula.errors import Error
from regformula.numerics.families import GAUSSIAN, Family

_NEED = "validate()"
_LIKELIHOOD_CONSTANT = Departure(
    "with these weights the log-likelihood's constant is R's", ("llf", "aic")
)


class LeastSquaresTwin(Twin):
    """statsmodels' WLS; or, since that has no frequency weights, its normal GLM."""

    def results(self, fit: Fit, arrays: Arrays, **options: Any) -> Any:
        """Return statsmodels' results."""
        import statsmodels.api as sm

        if fit.schema.inputs.frequencies:
            return GLMTwin(GAUSSIAN).results(fit, arrays, **options)
        absorbed = fit.working.main.absorbed
        has_constant = bool(fit.statistic("k_constant")) and not absorbed
        response = arrays.response - arrays.offset
        model = sm.WLS(response, arrays.matrix, fit.design.weights, hasconst=has_constant)
        if absorbed:
            model.df_resid = fit.df_resid
        return model.fit(use_t=fit.covariance.use_t, **options)

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        return [_LIKELIHOOD_CONSTANT] if fit.schema.inputs.frequencies else []

    def standardised(self, fit: Fit) -> tuple[Array, Array, float]:
        """Return the response less its centre, its offset and what is absorbed."""
        target = fit.design.collect(lambda block: block.target)
        return target, np.zeros(len(target)), 1.0


@dataclass(frozen=True)
class GLMTwin(Twin):
    """statsmodels' GLM, or its Probit where the errors are from the observed information."""

    family: Family
    observed: bool = False
    firth: bool = False
    estimates_alpha: bool = False
    is_discrete: bool = False

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return whether both use the same bread, and no correction that statsmodels lacks."""
        has_same_bread = self.family.is_natural(fit.link) or self.observed
        is_plain = fit.covariance.name in ("HC0", "cluster", "HAC")
        return has_same_bread and is_plain and fit.design.held(_NEED).weights is None

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        rows, found = fit.design.held(_NEED), []
        if fit.covariance.use_t and not self.is_discrete:
            found.append(Departure("tests use t, so statsmodels was given use_t=True"))
        is_share = bool(fit.schema.inputs.trials) or not np.isin(rows.response, (0, 1)).all()
        is_weighted_normal = self.family is GAUSSIAN and rows.weights is not None
        if (self.family.is_binomial and is_share) or is_weighted_normal:
            found.append(_LIKELIHOOD_CONSTANT)
        if self.estimates_alpha:
            reason = "statsmodels was given our alpha, which our AIC counts as a parameter"
            found.append(Departure(reason, ("aic",)))
        if self.firth:
            reason = "statsmodels lacks Firth's method, so it fits the equivalent augmented data"
            errors = () if self.family.is_binomial else ("bse", "pvalues")
            measures = ("deviance", "pearson_chi2", "scale", "llf", "aic")
            found.append(Departure(reason, errors, measures))
        return found

    def results(self, fit: Fit, arrays: Arrays, **options: Any) -> Any:
        """Return statsmodels' results."""
        import statsmodels.api as sm

        matrix, y, offset, used = arrays
        rows, ours, options["use_t"] = fit.design.held(_NEED), self.family, fit.covariance.use_t
        if self.observed and rows.weights is None and not self.firth:
            model = sm.Probit(y[used], matrix[used], offset=offset[used])
            return model.fit(disp=0, tol=1e-12, maxiter=200, **options)
        link = getattr(sm.families.links, fit.link.title)()
        title = "Poisson" if ours.alpha == 0 else ours.title.removeprefix("Quasi")
        alpha = {"alpha": ours.alpha} if ours.alpha else {}
        family = getattr(sm.families, title)(link, check_link=False, **alpha)
        # Our answer is a start in the link's domain. statsmodels moves on if it is wrong.
        eta = fit.design.collect(fit.linear)[0]
        start = np.linalg.lstsq(matrix[used], (eta - offset)[used])[0]
        weights, repeats = fit.design.weights, times(rows.frequencies, np.ones(len(y)))
        if self.firth:
            if not ours.is_natural(fit.link):
                raise Error("statsmodels cannot check Firth's method with this link.")
            y, weights = self._augmented(matrix, y, weights, family.weights(family.fitted(eta)))
        model = sm.GLM(
            y[used],
            matrix[used],
            family,
            offset[used],
            freq_weights=repeats[used],
            var_weights=(weights / repeats)[used],
        )
        if fit.working.main.separation or fit.working.main.absorbed:
            model.df_resid = fit.df_resid
        scale = "X2" if ours.has_scale else 1.0
        results = model.fit(start, 1000, tol=1e-13, tol_criterion="params", scale=scale, **options)
        if self.observed and not self.firth:
            return model.fit(results.params, method="newton", disp=0, **options)
        return results

    def _augmented(
        self, matrix: Array, y: Array, weights: Array, information: Array
    ) -> tuple[Array, Array]:
        """Return the response and weights whose maximum likelihood is Firth's estimate."""
        whitened = np.linalg.qr(matrix * np.sqrt(weights * information)[:, None])[0]
        share = (whitened**2).sum(axis=1) / weights
        if self.family.is_binomial:
            return (y + share / 2) / (1 + share), weights * (1 + share)
        return y + share / 2, weights
