"""Intervals for imprecise averages, their differences and slopes, whose estimates are skewed.

An average probability or count m = h(η) is skewed where few events bear on it, and m ± z se then
misses on one side. Its logit or logarithm η is much closer to normal. The skew is measured by

    se(η) |h''(η) / h'(η)|,

which is 1 / √events for a count. Where that is small, the delta method's interval stands. Elsewhere

- an average has the interval h(η ± z se(η));
- a difference h(η₁) - h(η₀) has its range over the ellipse of the (η₁, η₀) that are within z
  standard errors of their estimates. That range holds 0 exactly if Wald's test accepts η₁ = η₀,
  so this is its test.

A slope is often a product: a coefficient b times the average derivative G of the prediction in η.
With their statistics z_b and z_G, the term that the delta method leaves out has 1 / √(z_b² + z_G²)
times the standard error of those that it keeps. Where that is large, the interval is the product's
range over the ellipse of (b, G), and the test is that of the factor with the smaller statistic.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.core.quantities import MOST_SKEW, Quantities, allows_for_skew
from regformula.data.values import Array
from regformula.inference.estimability import Linearised
from regformula.numerics.links import LINKS, Link

# The ellipse is searched at these angles, which find its ends to about 1e-5 of the width.
_ANGLES = np.linspace(0, 2 * np.pi, 720, endpoint=False)
_ENDS = ["conf_low", "conf_high"]


def range_link(predictor: Predictor, interval: str) -> Link | None:
    """Return the link on whose scale skewed averages are near normal, or None if unwanted.

    That is the logit for a probability, and the log for a positive mean.
    """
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


def _standard_errors(fit: Fit, gradients: Array) -> Array:
    return np.asarray(np.sqrt(fit.covariance.variances(gradients)[0]))


def _statistics(fit: Fit, estimates: Linearised) -> Array:
    return np.asarray(estimates.values / _standard_errors(fit, estimates.gradients))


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
class _FunctionsOfTwo(ABC):
    """Those rows of a table that are skewed functions of two nearly normal estimates."""

    fit: Fit
    rows: Array
    first: Linearised
    second: Linearised

    @abstractmethod
    def function(self, first: Array, second: Array) -> Array:
        """Return the quantity that is reported."""

    @abstractmethod
    def statistics(self) -> Array:
        """Return the test statistics for the hypothesis that the quantity is 0."""

    def tests(self, delta: Quantities) -> Quantities:
        """Return the delta method's tests, with these rows' statistics in place of theirs."""
        values, errors = delta.values.copy(), delta.errors.copy()
        values[self.rows], errors[self.rows] = self.statistics(), 1
        return replace(delta, values=values, errors=errors)

    def ends(self, critical: Array) -> Array:
        """Return the function's range over each ellipse, given the critical values of all rows."""
        first, second = self.first, self.second
        first_se = _standard_errors(self.fit, first.gradients)
        second_se = _standard_errors(self.fit, second.gradients)
        standardised = first.gradients / first_se[:, None] - second.gradients / second_se[:, None]
        # The correlation is the cosine of this angle.
        phase = 2 * np.arcsin(np.minimum(_standard_errors(self.fit, standardised) / 2, 1))
        radius, angles = critical[self.rows], _ANGLES[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            values = self.function(
                first.values + radius * first_se * np.cos(angles),
                second.values + radius * second_se * np.cos(angles + phase),
            )
        return np.column_stack([values.min(axis=0), values.max(axis=0)])

    def correct(self, table: pd.DataFrame, delta: Quantities, alpha: float) -> None:
        """Replace the tests and intervals of these rows in the table of all."""
        tests = self.tests(delta)
        ends = self.ends(np.broadcast_to(delta.critical(alpha), len(table)))
        columns = np.c_[tests.statistics[self.rows], tests.p_values[self.rows], ends]
        table.iloc[self.rows, -4:] = columns


@dataclass(frozen=True, eq=False)
class SkewedDifferences(_FunctionsOfTwo):
    """Differences in which either average is skewed. The two estimates are η₁ and η₀."""

    link: Link

    @classmethod
    def among(
        cls, fit: Fit, link: Link, first: Linearised, second: Linearised, errors: Array
    ) -> SkewedDifferences | None:
        """Find the skewed differences, given both averages and each difference's standard error."""
        with np.errstate(all="ignore"):
            first, second = _on_scale(link, first), _on_scale(link, second)
            se = np.array([_standard_errors(fit, eta.gradients) for eta in (first, second)])
            is_skewed = _is_skewed(link, np.array([first.values, second.values]), se)
        is_testable = (errors > 0) & (np.isfinite(se) & (se > 0)).all(axis=0)
        rows = np.flatnonzero(is_testable & is_skewed.any(axis=0))
        return cls(fit, rows, first[rows], second[rows], link) if len(rows) else None

    @property
    def gradients(self) -> Array:
        """The gradients of η₁ - η₀."""
        return np.asarray(self.first.gradients - self.second.gradients)

    def function(self, first: Array, second: Array) -> Array:
        """Return h(η₁) - h(η₀)."""
        return np.asarray(self.link.inverse(first) - self.link.inverse(second))

    def statistics(self) -> Array:
        """Return the Wald statistics of η₁ - η₀."""
        return _statistics(self.fit, self.first - self.second)


class SkewedProducts(_FunctionsOfTwo):
    """Slopes whose two factors, b and G, are both imprecise."""

    @classmethod
    def among(
        cls, fit: Fit, slopes: Linearised, sensitivities: Linearised, errors: Array
    ) -> SkewedProducts | None:
        """Find the skewed slopes, given each slope, its G and its standard error."""
        with np.errstate(all="ignore"):
            inverse = 1 / sensitivities.values
            coefficients = slopes.times(sensitivities.mapped(inverse, -(inverse**2)))
            precision = np.hypot(_statistics(fit, coefficients), _statistics(fit, sensitivities))
        rows = np.flatnonzero((errors > 0) & (precision < 1 / MOST_SKEW))
        return cls(fit, rows, coefficients[rows], sensitivities[rows]) if len(rows) else None

    def function(self, first: Array, second: Array) -> Array:
        """Return b G."""
        return np.asarray(first * second)

    def statistics(self) -> Array:
        """Return the smaller of the factors' statistics, with the product's sign."""
        of_b, of_g = _statistics(self.fit, self.first), _statistics(self.fit, self.second)
        return np.asarray(np.copysign(np.minimum(np.abs(of_b), np.abs(of_g)), of_b * of_g))
