"""The robust linear model in statsmodels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.compat.twin import Departure, Twin
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.models.robust.irls import HuberT, Norm

# statsmodels' defaults stop too early for a comparison of digits.
_TOLERANCE = 1e-11


@dataclass(frozen=True)
class RobustTwin(Twin):
    """statsmodels' RLM."""

    norm: Norm

    measures = ("df_resid", "scale")

    def model_class(self, fit: Fit) -> Any:
        """Return RLM, if it has this model."""
        from statsmodels.robust.robust_linear_model import RLM

        if fit.design.held("A fit by statsmodels").weights is not None:
            raise Error("statsmodels' RLM takes no weights.")
        return RLM

    def response(self, fit: Fit) -> Array:
        """Return the response less the offset."""
        return np.asarray(fit.design.response - fit.design.offset)

    def standardised_response(self, fit: Fit) -> tuple[Array, float]:
        """Return it less its centre."""
        return fit.design.collect(lambda block: block.target), 1.0

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the norm. Ours is statsmodels' default."""
        return {"M": None if isinstance(self.norm, HuberT) else self.norm}

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit with the same options, until the weights stand still."""
        options = {**fit.options, "conv": "sresid", "tol": _TOLERANCE, "maxiter": 1000}
        if options.get("start_params") is not None:
            # statsmodels may have been given other columns, with the same span.
            start = fit.design.with_layout(fit.design.layout).dot(options["start_params"])
            start += model.endog - self.response(fit)
            options["start_params"] = np.linalg.lstsq(model.exog, start)[0]
        return model.fit(**options)

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return False: it takes no ``cov_type``."""
        return False

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        return [Departure("statsmodels was run to convergence, which by default it stops short of")]
