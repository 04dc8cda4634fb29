"""The deviance as a loss on rows that were not fitted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.core.capabilities import PredictionLoss
from regformula.data.values import Array
from regformula.numerics.glm.families import POISSON, Family, FamilyRows
from regformula.numerics.links import Link


@dataclass(frozen=True)
class HeldOutDeviance(PredictionLoss):
    """A family's unit deviance, which ``cross_validate`` reports beside the usual loss.

    The squared error of a count or a cost is ruled by the few rows with large means. The deviance
    weighs each row by its variance.
    """

    family: Family
    link: Link

    name = "deviance"

    @classmethod
    def of_fit(cls, family: Family, link: Link, estimates_alpha: bool) -> HeldOutDeviance:
        """Return a fit's deviance, or Poisson's where α is estimated.

        A worse model has a larger α, which would shrink its own deviance and hide the difference.
        """
        return cls(POISSON if estimates_alpha else family, link)

    def of(self, y: Array, predictions: Array) -> Array:
        """Return it for each row. A mean outside the family's range has an infinite loss."""
        mean, (low, high) = predictions[:, 0], self.family.support
        with np.errstate(all="ignore"):
            deviance = FamilyRows(self.family, self.link, y, self.link.forward(mean)).deviance
        is_impossible = (mean < low) | (mean > high) | (np.isnan(deviance) & ~np.isnan(mean))
        return np.where(y == mean, 0.0, np.where(is_impossible, np.inf, deviance))
