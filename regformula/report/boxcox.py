"""The answer of ``boxcox``: a power, its interval and their plot."""

from __future__ import annotations

from typing import Any

import numpy as np

from regformula.core.fit import Fit
from regformula.inference.boxcox import LARGEST_POWER, PowerProfile
from regformula.report.table import confidence


class BoxCox:
    """The power λ of the response that the linear model fits best. 0 stands for the logarithm.

    Attributes
    ----------
    lmbda : float
    """

    def __init__(self, fit: Fit) -> None:
        self._profile, self._response = PowerProfile(fit), fit.schema.response
        self.lmbda = self._profile.best

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Return the profile-likelihood interval of λ."""
        return self._profile.interval(alpha)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval."""
        return self.conf_int()

    def plot(self, ax: Any = None, alpha: float = 0.05) -> Any:
        """Draw the profile log-likelihood with the interval, and return the figure."""
        from regformula.report.plots import canvas

        low, high = np.clip(self.conf_int(alpha), -LARGEST_POWER, LARGEST_POWER)
        powers = np.linspace(low - (high - low) / 2, high + (high - low) / 2, 41)
        peak = self._profile.at(self.lmbda)
        ax = ax or canvas.axes()
        ax.plot(powers, [self._profile.at(power) - peak for power in powers], linewidth=2)
        ax.axvspan(low, high, alpha=0.15, linewidth=0)
        ax.axvline(self.lmbda, **canvas.GUIDE)
        ax.set_xlabel(canvas.literal(f"Power of {self._response}"))
        ax.set_ylabel("Log-likelihood, from its peak")
        ax.set_title(f"λ = {self.lmbda:.3f}, with its {confidence(alpha)} interval", loc="left")
        return canvas.shown_once(ax.figure)

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Box-Cox power of {self._response}: {self.lmbda:.4f}, "
            f"with a 95% interval from {low:.4f} to {high:.4f}"
        )
