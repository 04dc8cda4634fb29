"""The residuals' standard deviations, relative to σ.

    by(g)       a ratio for each level of g, which is 1 for the first
    power(x)    |x|^δ
    exp(x)      exp(δx)

In each, the logarithm is linear in the parameters: log d = γ'H. The search is in a covariate that
is centred and scaled, so its σ is that of a typical row, and not of one where x is 0 or 1.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula import limits
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import DataError
from regformula.models.mixed.residual.terms import COVARIATE, VarianceTerm, as_text
from regformula.records import record


def covariate_in(rows: Rows, fitted: Array) -> Array:
    """Return the covariate of the variance function: codes, numbers or the fitted values."""
    return {**rows.groups, **rows.columns}.get(COVARIATE, fitted)


@record("residual.variance-function", levels="int[levels]")
@dataclass(frozen=True, eq=False)
class VarianceFunction:
    """The map from a covariate to the matrix H in log d = γ'H.

    Attributes
    ----------
    kind : {"constant", "by", "power", "exp"}
    levels : ndarray
        For ``by``, the codes that occur.
    centre, spread : float
        For ``power`` and ``exp``, the mean and the standard deviation of log |x| or of x.
    """

    kind: str
    levels: Array
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, term: VarianceTerm | None, covariate: Array) -> VarianceFunction:
        """Learn the levels, or the centre and the spread, from the fitted rows."""
        none = np.empty(0, dtype=np.intp)
        if term is None:
            return cls("constant", none)
        if term.kind == "by":
            levels = np.flatnonzero(np.bincount(covariate))
            if len(levels) > limits.VARIANCE_LEVELS:
                raise DataError(
                    f"{term.text} has {len(levels):,} levels, and the limit is "
                    f"{limits.VARIANCE_LEVELS}. For a number use power() or exp()."
                )
            return cls("by", levels)
        if term.kind == "power" and not covariate.all():
            raise DataError(
                f"Under {term.text} a row where that is 0 would have no variance. Use exp()."
            )
        values = cls(term.kind, none).columns(covariate)
        if np.ptp(values) <= 1e-12 * np.abs(values).max():
            raise DataError(f"What {term.text} depends on is the same in every row. Leave it out.")
        return cls(term.kind, none, float(values.mean()), float(values.std()))

    def columns(self, covariate: Array) -> Array:
        """Return H, with a line for each parameter. A level that was not fitted gets NaN."""
        if self.kind == "constant":
            return np.empty((0, len(covariate)))
        if self.kind == "by":
            is_level = covariate == self.levels[:, None]
            return np.where(is_level.any(axis=0), is_level[1:], np.nan)
        values = np.log(np.abs(covariate)) if self.kind == "power" else covariate
        return np.asarray((values[None] - self.centre) / self.spread)

    def natural(self, gamma: Array) -> Array:
        """Return the ratios of the levels after the first, or δ."""
        return np.asarray(np.exp(gamma) if self.kind == "by" else gamma / self.spread)

    @property
    def origin(self) -> float:
        """The value of H at which |x|^δ or exp(δx) is 1. The reported σ is that of such a row."""
        return -self.centre / self.spread

    def names(self, design: Design) -> list[str]:
        """Return the names of the levels, the first included, or of δ."""
        if self.kind != "by":
            return [] if self.kind == "constant" else [self.kind]
        return as_text(design.schema.groups[COVARIATE][self.levels])
