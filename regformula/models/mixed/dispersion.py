"""Whether a mixed model's counts vary more within their groups than its family allows.

The residuals are from the means that include the groups' effects. Those effects are shrunk, so
they take fewer degrees of freedom than there are levels.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.core.fit import Fit
from regformula.design.block import times
from regformula.errors import Error
from regformula.inference.diagnostics import Diagnostics, Test, is_binary
from regformula.inference.overdispersion import (
    dispersion_sums,
    overdispersion_warnings,
    pearson_test,
)
from regformula.models.mixed.distributions import GeneralisedEffects, residuals
from regformula.numerics.dense import variance_weights

_REMEDY = 'Use rf.mixedglm with family="negative_binomial", or add a random intercept for each row.'


@dataclass(frozen=True)
class MixedDiagnostics(Diagnostics):
    """The one check that holds for rows in groups: that of the dispersion of counts."""

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return Pearson's test, or raise if the response is not a count."""
        effects = fit.find(GeneralisedEffects)
        if effects is None or (effects.family.is_binomial and is_binary(fit)):
            raise Error(
                "The usual diagnostic tests take the rows as independent, which a mixed model's "
                'are not. See plot("diagnostics") and plot("groups").'
            )
        squares = times(
            fit.design.held("A mixed model").frequencies, residuals("pearson", fit) ** 2
        )
        chi2 = float(np.nansum(squares))
        return {"Overdispersion": pearson_test(chi2, fit.df_resid - effects.effective_df)}


def overdispersion(fit: Fit) -> list[str]:
    """Return a warning if a Poisson model's counts are clearly overdispersed."""
    effects = fit.require(GeneralisedEffects, "random effects")
    if effects.family.name != "poisson":
        return []
    rows, errors = fit.design.held("A mixed model"), residuals("response", fit)
    weights = variance_weights(rows)
    # A rate times its weight, the exposure, is a count.
    means = times(weights, rows.response - errors)
    sums = dispersion_sums(times(weights, errors), means, rows.frequencies)
    share = (fit.df_resid - effects.effective_df) / fit.design.nobs
    return overdispersion_warnings(sums, share, _REMEDY)
