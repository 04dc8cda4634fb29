"""The Cox model in statsmodels, which calls it PHReg."""

from __future__ import annotations

from typing import Any

import numpy as np

from regformula.compat.twin import Departure, Twin
from regformula.core.fit import Fit
from regformula.errors import Error

# statsmodels' defaults stop too early for a comparison of digits.
_TOLERANCE = 1e-12


class CoxTwin(Twin):
    """statsmodels' PHReg."""

    measures = ("llf",)

    def model_class(self, fit: Fit) -> Any:
        """Return PHReg, if it has this model."""
        from statsmodels.duration.hazard_regression import PHReg

        design = fit.design
        rows = design.held("A fit by statsmodels")
        times = rows.columns.get("start", rows.response)
        if rows.weights is not None or times.min() < 0 or not len(fit.working.coef):
            raise Error("statsmodels' PHReg needs a coefficient, no weights and no negative times.")
        if not np.isfinite(design.collect(fit.linear)[0][rows.columns["event"] > 0]).all():
            raise Error("statsmodels' PHReg cannot fit the limit of this monotone likelihood.")
        return PHReg

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the events, entries, strata and offset."""
        rows = fit.design.held("A fit by statsmodels")
        start = rows.columns.get("start")
        return {
            "status": rows.columns["event"],
            "entry": None if start is None else np.nextafter(start, np.inf),
            "strata": rows.groups.get("strata"),
            "offset": rows.offset,
            "ties": fit.statistic("ties"),
        }

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit by Newton's method."""
        return model.fit(tol=_TOLERANCE)

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return False: PHReg's scores ignore ties."""
        return False

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        if fit.schema.censoring != "counting":
            return []
        return [Departure("a row is at risk only after its start, so statsmodels got later ones")]
