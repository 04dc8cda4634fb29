"""The capability of a model whose coefficients vary at random from group to group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from regformula.core.capabilities import Capability
from regformula.data.values import Array
from regformula.design.block import Block

if TYPE_CHECKING:
    from regformula.core.fit import Fit


class GroupEffects(Capability, ABC):
    """Random effects, which the first linear predictor leaves out.

    That predictor, and so each prediction, slope, mean and plot, is for the population: for a group
    whose effects are 0. This capability adds the effects of the groups that rows belong to.
    """

    @property
    @abstractmethod
    def inputs(self) -> list[str]:
        """The parts and groups that `linear` reads."""

    @abstractmethod
    def linear(self, fit: Fit, block: Block) -> Array:
        """Return what the effects add to each row's predictor. A new group, coded -1, adds 0."""

    @abstractmethod
    def effects(self, fit: Fit) -> pd.DataFrame:
        """Return the columns estimate and std_error, indexed by group, term and level."""

    @abstractmethod
    def variances(self, fit: Fit) -> pd.DataFrame:
        """Return the columns variance, std_dev and correlation, indexed by group and term."""

    @abstractmethod
    def intervals(self, fit: Fit, alpha: float) -> Array:
        """Return the two ends for each row of `variances`: of its std_dev or its correlation."""

    @abstractmethod
    def simulate(self, fit: Fit, random: np.random.Generator) -> Array:
        """Return a new response for the fitted rows, from new effects and new errors."""


def group_effects(fit: Fit) -> GroupEffects:
    """Return a fit's random effects, or raise."""
    instead = "Use rf.mixedlm or rf.mixedglm, with a term such as (1 | g)."
    return fit.require(GroupEffects, "random effects", instead)
