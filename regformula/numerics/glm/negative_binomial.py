"""Estimate the negative binomial's α, in the variance μ + αμ², in turn with the coefficients.

With θ = 1/α and the digamma function ψ, a row's log-likelihood has the derivatives

    ∂ℓ/∂θ   = ψ(y + θ) - ψ(θ) - log(1 + μ/θ) - (y - μ) / (θ + μ),
    ∂²ℓ/∂θ² = ψ'(y + θ) - ψ'(θ) + μ / (θ (θ + μ)) + (y - μ) / (θ + μ)².

α and the coefficients are orthogonal in the expected information, so it is enough to alternate
Newton's steps in log α with fits at a fixed α. At α = 0 the slope is Σ ((y - μ)² - y) / 2. See
Lawless (1987), "Negative binomial and mixed Poisson regression".
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import digamma, polygamma

from regformula.design.block import Block
from regformula.errors import ConvergenceError
from regformula.numerics.glm.deviance import GlmLikelihood
from regformula.numerics.glm.families import FamilyRows, negative_binomial
from regformula.numerics.newton import Point

Maximiser = Callable[[GlmLikelihood, Point], tuple[GlmLikelihood, Point]]

# A second maximum is looked for from this α,
_FAR_START = 1.0
# and given up below this one.
_NEAR_POISSON = 1e-3
# The most steps in log α.
_MOST_STEPS = 200
# The last step in log α, which is α's relative error.
_TOLERANCE = 1e-11
# For a tiny α the steps stall on rounding error. Below so many standard errors, that is harmless.
_STALLED = 1e-4


def estimate_alpha(
    likelihood: GlmLikelihood, point: Point, maximise: Maximiser
) -> tuple[GlmLikelihood, Point]:
    """Return the joint maximum, given the Poisson fit, which is the answer if α = 0 is best."""
    excess, squares = likelihood.design.reduce(partial(_excess, likelihood.fitted(point.coef)))
    if excess > 0:
        return _alternate(likelihood, point, maximise, excess / squares, floor=0.0)
    # The likelihood falls from α = 0, but it may rise again further out.
    with suppress(ConvergenceError):
        other = _alternate(likelihood, point, maximise, _FAR_START, floor=_NEAR_POISSON)
        if _log_likelihood(*other) > _log_likelihood(likelihood, point):
            return other
    return likelihood, point


def _log_likelihood(likelihood: GlmLikelihood, point: Point) -> float:
    saturated = likelihood.family.saturated
    if saturated is None:
        return np.nan
    perfect = likelihood.design.reduce(lambda b: b.total(saturated(b.response, 1.0, None, 1.0)))
    return float(perfect - point.deviance / 2)


def _alternate(
    likelihood: GlmLikelihood, point: Point, maximise: Maximiser, alpha: float, floor: float
) -> tuple[GlmLikelihood, Point]:
    """Take Newton's steps in log α, with a fit after each, to their end or to ``floor``."""
    previous = np.inf
    for _ in range(_MOST_STEPS):
        likelihood = replace(likelihood, family=negative_binomial(alpha))
        start = likelihood(point.coef + point.step)
        if start is None:
            break
        likelihood, point = maximise(likelihood, start)
        fitted = likelihood.fitted(point.coef + point.step)
        slope, curvature = likelihood.design.reduce(partial(_derivatives, fitted, 1 / alpha))
        # No step changes α by more than a factor of e, and one that is not Newton's by less.
        step = np.clip(-slope / curvature, -1, 1) if curvature < 0 else np.sign(slope) / 2
        has_stalled = previous <= abs(step) < _STALLED / np.sqrt(abs(curvature))
        if abs(step) < _TOLERANCE or has_stalled or alpha < floor:
            return likelihood, point
        alpha, previous = float(alpha * np.exp(step)), abs(step)
    raise ConvergenceError("The dispersion did not converge. Give it with alpha=.")


def _excess(fitted: Callable[[Block], FamilyRows], block: Block) -> tuple[float, float]:
    """Return the two sums whose ratio is the moment estimate of α."""
    at = fitted(block)
    return block.total(at.residual**2 - at.y), block.total(at.mean**2)


def _derivatives(
    fitted: Callable[[Block], FamilyRows], theta: float, block: Block
) -> tuple[float, float]:
    """Return the log-likelihood's first two derivatives in log α, where θ = 1/α."""
    at = fitted(block)
    # The gamma functions are slow, and counts have few distinct values.
    counts, place = np.unique(at.y, return_inverse=True)
    total = theta + at.mean
    first = (digamma(counts + theta) - digamma(theta))[place]
    first -= np.log1p(at.mean / theta) + at.residual / total
    second = (polygamma(1, counts + theta) - polygamma(1, theta))[place]
    second += at.mean / (theta * total) + at.residual / total**2
    slope = theta * block.total(first)
    return -slope, slope + theta**2 * block.total(second)
