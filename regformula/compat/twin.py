"""The model in statsmodels that corresponds to one of ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.data.values import Array


class Arrays(NamedTuple):
    """What statsmodels is given. ``used`` marks the rows that it gets."""

    matrix: Array
    response: Array
    offset: Array
    used: Array


class Departure(NamedTuple):
    """A deliberate difference, and the quantities that it excuses or makes meaningless."""

    reason: str
    excused: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


class Twin(Capability, ABC):
    """Fits a model again with statsmodels. Gives ``validate``.

    Attributes
    ----------
    digits : int
        How many must agree.
    """

    digits: int = 7

    @abstractmethod
    def results(self, fit: Fit, arrays: Arrays, **options: Any) -> Any:
        """Return statsmodels' results. ``options`` are the covariance's arguments of its fit."""

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return whether statsmodels defines this fit's robust covariance as we do."""
        return True

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        return []

    def standardised(self, fit: Fit) -> tuple[Array, Array, float]:
        """Return the response and offset to go with working columns, and the response's unit."""
        return fit.design.response, fit.design.offset, 1.0
