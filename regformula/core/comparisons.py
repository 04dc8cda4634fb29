"""The capabilities of a model that has its own rules for comparing models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from regformula.core.capabilities import Capability
from regformula.data.values import Array

if TYPE_CHECKING:
    from regformula.core.fit import Fit


class Comparisons(Capability, ABC):
    """Takes over ``rf.anova`` if any of its fits has this, and adds notes to ``rf.compare``."""

    @abstractmethod
    def table(self, fits: Sequence[Fit]) -> pd.DataFrame:
        """Test each fit against the one before it, or raise if they are not nested."""

    def for_other_terms(self, fit: Fit) -> Fit:
        """Return a fit whose likelihood compares with those of models that have other terms."""
        return fit

    def notes(self, fits: Sequence[Fit]) -> list[str]:
        """Return what a reader must know before setting these fits' measures side by side."""
        return []


class TermHypotheses(Capability, ABC):
    """What it means to test a term while others are left out of the model, in ``anova``.

    Without it, the others are left out under the metric of the fit's covariance.
    """

    @abstractmethod
    def restrictions(self, fit: Fit, term: Array, left_out: Array) -> Array:
        """Return what is 0 under the hypothesis, given the gradients of the terms' coefficients."""
