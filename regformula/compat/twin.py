"""The model in statsmodels that corresponds to one of ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.data.values import Array


class Departure(NamedTuple):
    """A deliberate difference, and the quantities that it excuses or makes meaningless."""

    reason: str
    excused: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


class Twin(Capability, ABC):
    """How statsmodels fits the same model. Gives ``to_statsmodels`` and ``validate``.

    Attributes
    ----------
    digits : int
        How many must agree.
    measures : tuple of str
        The statistics that ``validate`` compares, where both sides have them.
    """

    digits: int = 7
    measures: tuple[str, ...] = tuple(
        "df_resid rsquared rsquared_adj fvalue ssr deviance pearson_chi2 scale llf aic".split()
    )

    @abstractmethod
    def model_class(self, fit: Fit) -> Any:
        """Return statsmodels' class. It is called with the response, columns and `arguments`."""

    def response(self, fit: Fit) -> Array:
        """Return the response as that class takes it."""
        return fit.design.response

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the class's keywords. An array among them has a value for each fitted row."""
        return {}

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model, given the arguments that choose the covariance."""
        return model.fit(**covariance)

    def estimates(self, fit: Fit, results: Any, columns: Array) -> tuple[Array, Array]:
        """Return statsmodels' parameters and their covariance, in the places of ours.

        ``columns`` has the place in our design of each of its columns. As it stands, this is for
        parameters that are those columns' coefficients, followed by any others.
        """
        size, width = len(fit.working.params), len(fit.design.layout.names)
        return self.placed(size, np.append(columns, np.arange(width, size)), results)

    @staticmethod
    def placed(size: int, places: Array, results: Any) -> tuple[Array, Array]:
        """Return ``size`` parameters and their covariance, with statsmodels' at some places."""
        params, cov, given = np.full(size, np.nan), np.full((size, size), np.nan), len(places)
        params[places] = np.ravel(results.params, order="F")[:given]
        cov[np.ix_(places, places)] = np.asarray(results.cov_params())[:given, :given]
        return params, cov

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return whether statsmodels defines this fit's robust covariance as we do."""
        return fit.covariance.name in ("HC0", "cluster", "HAC")

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        return []

    def standardised_response(self, fit: Fit) -> tuple[Array, float]:
        """Return the response that goes with the working columns, and the unit that it is in."""
        return self.response(fit), 1.0
