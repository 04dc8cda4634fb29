"""Skewness, kurtosis and serial correlation of the residuals, in one pass.

With m_k the k-th central moment of the n residuals e, the skewness is S = m₃ / m₂^1.5 and the
kurtosis K = m₄ / m₂². Jarque and Bera's (1980) statistic is n (S² + (K - 3)² / 4) / 6. The
omnibus test adds the squares of normalising transforms of S and K (D'Agostino and Pearson 1973).
Durbin and Watson's (1950) statistic is Σ (e_t - e_{t-1})² / Σ e_t².
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.panel import Grid


@dataclass(frozen=True)
class _Run:
    """The squared steps within a run of residuals, and its two ends."""

    steps: float
    first: float
    last: float

    def __add__(self, other: _Run) -> _Run:
        return _Run(
            self.steps + other.steps + (other.first - self.last) ** 2, self.first, other.last
        )


@dataclass(frozen=True)
class Shape:
    """The statistics in the last block of a linear model's summary."""

    nobs: float
    skew: float
    kurtosis: float
    durbin_watson: float

    @classmethod
    def of(cls, design: Design, residuals: Callable[[Block], Array]) -> Shape:
        """Measure residuals, which should have a size near 1 so that their powers stay in range."""
        n = design.nobs

        def sums(block: Block) -> tuple[Array, _Run]:
            r = residuals(block)
            squares, counted, steps = r * r, times(block.rows.frequencies, r), r[1:] - r[:-1]
            powers = [counted.sum(), counted @ r, counted @ squares, (counted * r) @ squares]
            return np.array(powers), _Run(float(steps @ steps), r[0], r[-1])

        powers, run = design.reduce(sums)
        m1, m2, m3, m4 = (powers / n).tolist()
        variance = m2 - m1**2
        if not variance > 0:
            return cls(n, math.nan, math.nan, math.nan)
        third = m3 - 3 * m1 * m2 + 2 * m1**3
        fourth = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
        return cls(n, third / variance**1.5, fourth / variance**2, run.steps / (n * m2))

    def in_time(self, residuals: Array, grid: Grid) -> Shape:
        """Return the shape with Durbin-Watson's steps taken within units, one period apart.

        This is the statistic of Bhargava, Franzini and Narendranathan (1982).
        """
        earlier = grid.earlier(1)
        steps = (residuals - residuals[earlier])[earlier >= 0]
        value = float(steps @ steps / (residuals @ residuals)) if len(steps) else math.nan
        return replace(self, durbin_watson=value)

    @property
    def jarque_bera(self) -> float:
        """Jarque and Bera's statistic."""
        return self.nobs / 6 * (self.skew**2 + (self.kurtosis - 3) ** 2 / 4)

    @property
    def jarque_bera_pvalue(self) -> float:
        """Its p-value, from χ² with two degrees of freedom."""
        return math.exp(-self.jarque_bera / 2)

    @property
    def omnibus_pvalue(self) -> float:
        """The p-value of `omnibus`, in the same way."""
        return math.exp(-self.omnibus / 2)

    @property
    def omnibus(self) -> float:
        """D'Agostino and Pearson's K²."""
        n = self.nobs
        if n < 8:
            return math.nan
        # D'Agostino's normalising transform of the skewness.
        y = self.skew * math.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
        beta = (
            3 * (n**2 + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
        )
        w2 = math.sqrt(2 * (beta - 1)) - 1
        skew = math.asinh(y * math.sqrt((w2 - 1) / 2)) / math.sqrt(math.log(w2) / 2)
        # Anscombe and Glynn's, of the kurtosis.
        variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
        x = (self.kurtosis - 3 * (n - 1) / (n + 1)) / math.sqrt(variance)
        moment = 6 * (n**2 - 5 * n + 2) / ((n + 7) * (n + 9))
        moment *= math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
        a = 6 + 8 / moment * (2 / moment + math.sqrt(1 + 4 / moment**2))
        root = math.cbrt((1 - 2 / a) / (1 + x * math.sqrt(2 / (a - 4))))
        return skew**2 + (1 - 2 / (9 * a) - root) ** 2 * 9 * a / 2
