"""Quantile regression in statsmodels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.compat.twin import Departure, Twin
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error

# statsmodels' defaults stop too early for a comparison of digits.
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class QuantRegTwin(Twin):
    """statsmodels' QuantReg, whose iteration only comes near the optimum."""

    is_unique: bool

    digits = 4
    measures = ("df_resid", "prsquared")

    def model_class(self, fit: Fit) -> Any:
        """Return QuantReg, if it has this model."""
        from statsmodels.regression.quantile_regression import QuantReg

        if fit.design.held("A fit by statsmodels").weights is not None or fit.predictor().outcomes:
            raise Error("statsmodels' QuantReg takes one quantile at a time, and no weights.")
        return QuantReg

    def response(self, fit: Fit) -> Array:
        """Return the response less the offset."""
        return np.asarray(fit.design.response - fit.design.offset)

    def standardised_response(self, fit: Fit) -> tuple[Array, float]:
        """Return it in small units, since statsmodels takes residuals below 1e-6 for zero."""
        target = fit.design.collect(lambda block: block.target)
        unit = float(target.std()) / 1000 or 1.0
        return target / unit, unit

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit with the same options, and for longer."""
        options = {**fit.options, "max_iter": 20_000, "p_tol": _TOLERANCE}
        if _is_sandwich(fit):
            options["vcov"] = "robust"
        return model.fit(**options)

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where the errors are not statsmodels', and if only the loss must agree."""
        departures = []
        if not self.is_unique:
            reason = "the fit is not unique, so statsmodels may give another with the same loss"
            departures.append(Departure(reason, ("params", "bse")))
        if _is_sandwich(fit):
            reason = 'the errors allow for unequal spread; vcov="robust" gives statsmodels\' own'
            departures.append(Departure(reason, ("bse", "pvalues")))
        elif fit.options.get("bandwidth") == "bofinger":
            reason = "Bofinger's bandwidth has φ(z), as in R, where statsmodels has φ(2z)"
            departures.append(Departure(reason, ("bse", "pvalues")))
        return departures

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return False: it takes no ``cov_type``."""
        return False


def _is_sandwich(fit: Fit) -> bool:
    return bool(fit.options.get("vcov", "sandwich") == "sandwich")
