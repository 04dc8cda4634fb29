"""One model's estimates, as a comparison or a coefficient plot shows them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.inference.parameters import parameters_of, ratio_name


@dataclass(frozen=True, eq=False)
class Estimates:
    """A fit under the name of its column. With ``as_ratios``, coefficients are exponentiated."""

    fit: Fit
    name: str
    as_ratios: bool
    alpha: float

    @cached
    def values(self) -> Array:
        """The columns of ``tidy``. Further parameters, such as thresholds, stay as they are."""
        values = self.fit.coefficients.columns(self.alpha)
        if self.as_ratios:
            rows = [i for i, each in enumerate(parameters_of(self.fit)) if each.column]
            estimate_and_ends = np.ix_(rows, [0, 4, 5])
            with np.errstate(over="ignore", invalid="ignore"):
                values[estimate_and_ends] = np.exp(values[estimate_and_ends])
                values[rows, 1] *= values[rows, 0]
        return values

    @property
    def scale(self) -> str:
        """What the estimates are, such as "Odds ratio"."""
        if not self.as_ratios:
            return "Coefficient"
        return ratio_name(self.fit) or "exp(Coefficient)"

    def is_absorbed(self, position: int) -> bool:
        """Return whether the absorbed factors leave a coefficient without an estimate."""
        return bool(self.fit.working.main.absorbed and np.isnan(self.fit.params[position]))
