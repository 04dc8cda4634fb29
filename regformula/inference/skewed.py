"""Intervals for averages that are near the end of their range, and for differences of two such.

An average probability or count m = h(η) is skewed where few events bear on it, and m ± z se then
misses on one side. Its logit or logarithm η is much closer to normal. The skew is measured by

    se(η) |h''(η) / h'(η)|,

which is 1 / √events for a count. Where that is small, the delta method's interval stands. Elsewhere

- an average has the interval h(η ± z se(η));
- a difference h(η₁) - h(η₀) has its range over the ellipse of the (η₁, η₀) that are within z
  standard errors of their estimates. That range holds 0 exactly if Wald's test accepts η₁ = η₀,
  so this is its test.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.quantities import MOST_SKEW, Quantities, allows_for_skew
from regformula.data.values import Array
from regformula.inference.linearised import Linearised
from regformula.numerics.links import LINKS, Link

# The ellipse is searched at these angles, which find its ends to about 1e-5 of the width.
_ANGLES = np.linspace(0, 2 * np.pi, 720, endpoint=False)
_ENDS = ["conf_low", "conf_high"]


def range_link(predictor: Predictor, interval: str) -> Link | None:
    """Return the logit for a probability and the log for a positive mean, if skew is to count."""
    link = predictor.link
    if not allows_for_skew(interval) or link.name == "identity":
        return None
    return LINKS["log" if link.name == "log" or link.power is not None else "logit"]


def skew_note(link: Link) -> str:
    """Return the sentence under a table that has such intervals."""
    return f"Where an average is imprecise and so skewed, inference is on the {link.name} scale."


def _on_scale(link: Link, averages: Linearised) -> Linearised:
    eta = link.forward(averages.values)
    return averages.mapped(eta, 1 / link.slope(eta))


def _errors(fit: Fit, gradients: Array) -> Array:
    return np.asarray(np.sqrt(fit.covariance.variances(gradients)[0]))


def _is_skewed(link: Link, eta: Array, errors: Array) -> Array:
    return np.asarray(errors * np.abs(link.curvature(eta) / link.slope(eta)) > MOST_SKEW)


def correct_averages(table: pd.DataFrame, found: Quantities, link: Link, alpha: float) -> bool:
    """Replace the intervals of skewed averages in their table. Return whether there are any."""
    with np.errstate(all="ignore"):
        eta = link.forward(found.values)
        scaled = replace(found, values=eta, errors=found.errors / link.slope(eta))
        rows = _is_skewed(link, eta, scaled.errors)
        if rows.any():
            table[_ENDS] = np.where(
                rows[:, None], link.inverse(scaled.intervals(alpha)), found.intervals(alpha)
            )
    return bool(rows.any())


@dataclass(frozen=True, eq=False)
class SkewedDifferences:
    """Those of some differences in which either average is skewed.

    Attributes
    ----------
    rows : ndarray
        Their positions among all the differences.
    first, second : Linearised
        Their η₁ and η₀.
    """

    fit: Fit
    link: Link
    rows: Array
    first: Linearised
    second: Linearised

    @classmethod
    def among(
        cls, fit: Fit, link: Link, first: Linearised, second: Linearised, errors: Array
    ) -> SkewedDifferences | None:
        """Find them, given the two averages and the standard error of each difference."""
        with np.errstate(all="ignore"):
            first, second = _on_scale(link, first), _on_scale(link, second)
            skewed = [
                _is_skewed(link, e.values, _errors(fit, e.gradients)) for e in (first, second)
            ]
            is_testable = (errors > 0) & np.isfinite(first.values - second.values)
        rows = np.flatnonzero(is_testable & (skewed[0] | skewed[1]))
        return cls(fit, link, rows, first[rows], second[rows]) if len(rows) else None

    @property
    def gradients(self) -> Array:
        """Those of η₁ - η₀."""
        return np.asarray(self.first.gradients - self.second.gradients)

    def tests(self, differences: Quantities) -> Quantities:
        """Return all the differences, with η₁ - η₀ in the place of each skewed one."""
        values, errors = differences.values.copy(), differences.errors.copy()
        values[self.rows] = self.first.values - self.second.values
        errors[self.rows] = _errors(self.fit, self.gradients)
        return replace(differences, values=values, errors=errors)

    def ends(self, critical: Array) -> Array:
        """Return their intervals, given the critical value of every difference."""
        of_first, of_second, of_gap = (
            _errors(self.fit, gradients)[:, None]
            for gradients in (self.first.gradients, self.second.gradients, self.gradients)
        )
        # The ellipse's axes are the gap η₁ - η₀, and the part of η₀ that is independent of it.
        along = (of_first**2 - of_second**2 - of_gap**2) / (2 * of_gap)
        across = np.sqrt(np.maximum(of_second**2 - along**2, 0))
        radius = critical[self.rows, None]
        cosines, sines = radius * np.cos(_ANGLES), radius * np.sin(_ANGLES)
        move = along * cosines + across * sines
        with np.errstate(over="ignore", invalid="ignore"):
            first = self.link.inverse(self.first.values[:, None] + move + of_gap * cosines)
            differences = first - self.link.inverse(self.second.values[:, None] + move)
        return np.column_stack([differences.min(axis=1), differences.max(axis=1)])

    def correct(self, table: pd.DataFrame, differences: Quantities, alpha: float) -> None:
        """Replace their tests and intervals in the table of all the differences."""
        tests, ends = self.tests(differences), differences.intervals(alpha)
        ends[self.rows] = self.ends(np.broadcast_to(differences.critical(alpha), len(ends)))
        table[["statistic", "p_value", *_ENDS]] = np.c_[tests.statistics, tests.p_values, ends]
