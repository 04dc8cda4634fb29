"""Estimate the negative binomial's dispersion, in turn with the coefficients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import digamma, polygamma

from regformula.design.block import Block
from regformula.errors import ConvergenceError
from regformula.numerics.families import FamilyRows, negative_binomial
from regformula.numerics.newton import Likelihood, Point

_SMALL_SAMPLE = 500
Maximiser = Callable[[Likelihood, Point], tuple[Likelihood, Point]]


def estimate_alpha(
    likelihood: Likelihood, point: Point, maximise: Maximiser
) -> tuple[Likelihood, Point]:
    """Return the joint maximum, given the Poisson fit, which is the answer if α = 0 is best."""
    excess, squares = likelihood.design.reduce(partial(_excess, likelihood.fitted(point.coef)))
    if excess > 0:
        return _climb(likelihood, point, maximise, excess / squares, floor=0.0)
    # The likelihood falls from α = 0, but in a small sample it may rise again further out.
    if likelihood.design.table.tally.rows > _SMALL_SAMPLE:
        return likelihood, point
    peaks = [(likelihood, point)]
    with suppress(ConvergenceError):
        peaks.append(_climb(likelihood, point, maximise, 1.0, floor=1e-3))
    return max(peaks, key=_log_likelihood)


def _log_likelihood(fit: tuple[Likelihood, Point]) -> float:
    likelihood, point = fit
    saturated = likelihood.family.saturated
    assert saturated is not None
    perfect = likelihood.design.reduce(lambda b: b.total(saturated(b.response, 1.0, None, 1.0)))
    return float(perfect - point.deviance / 2)


def _climb(
    likelihood: Likelihood, point: Point, maximise: Maximiser, alpha: float, floor: float
) -> tuple[Likelihood, Point]:
    """Take Newton steps in log α, until they end or α falls below ``floor``."""
    previous = np.inf
    for _ in range(200):
        likelihood = replace(likelihood, family=negative_binomial(alpha))
        start = likelihood(point.coef + point.step)
        if start is None:
            break
        likelihood, point = maximise(likelihood, start)
        fitted = likelihood.fitted(point.coef + point.step)
        slope, curvature = likelihood.design.reduce(partial(_derivatives, fitted, 1 / alpha))
        step = np.clip(-slope / curvature, -1, 1) if curvature < 0 else np.sign(slope) / 2
        # For a tiny α the steps stall on rounding error, long after they have ceased to matter.
        has_stalled = previous <= abs(step) < 1e-4 * np.sqrt(1 / abs(curvature))
        if abs(step) < 1e-11 or has_stalled or alpha < floor:
            return likelihood, point
        alpha, previous = float(alpha * np.exp(step)), abs(step)
    raise ConvergenceError("The dispersion did not converge. Give it with alpha=.")


def _excess(fitted: Callable[[Block], FamilyRows], block: Block) -> tuple[float, float]:
    at = fitted(block)
    return block.total(at.residual**2 - at.y), block.total(at.mean**2)


def _derivatives(
    fitted: Callable[[Block], FamilyRows], theta: float, block: Block
) -> tuple[float, float]:
    """Return the log-likelihood's first two derivatives in log α, where θ = 1/α."""
    at = fitted(block)
    counts, place = np.unique(at.y, return_inverse=True)
    total = theta + at.mean
    first = (digamma(counts + theta) - digamma(theta))[place]
    first -= np.log1p(at.mean / theta) + at.residual / total
    second = (polygamma(1, counts + theta) - polygamma(1, theta))[place]
    second += at.mean / (theta * total) + at.residual / total**2
    slope = theta * block.total(first)
    return -slope, slope + theta**2 * block.total(second)
