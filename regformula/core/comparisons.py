"""The capabilities of a model that has its own rules for being compared with others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from regformula.core.capabilities import Capability

if TYPE_CHECKING:
    from regformula.core.fit import Fit


class Comparisons(Capability, ABC):
    """Takes over ``rf.anova`` if any of its fits has this, and adds notes to ``rf.compare``."""

    @abstractmethod
    def table(self, fits: Sequence[Fit]) -> pd.DataFrame:
        """Test each fit against the one before it, or raise if they are not nested."""

    def notes(self, fits: Sequence[Fit]) -> list[str]:
        """Return what a reader must know before setting these fits' measures side by side."""
        return []
