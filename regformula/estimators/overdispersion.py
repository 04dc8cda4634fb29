"""Estimate the negative binomial's dispersion, in turn with the coefficients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import digamma, polygamma

from regformula.design.block import Block
from regformula.errors import ConvergenceError
from regformula.estimators.families import Fitted, negative_binomial
from regformula.estimators.newton import Likelihood, Point

Maximiser = Callable[[Likelihood, Point], tuple[Likelihood, Point]]


def estimate_alpha(
    likelihood: Likelihood, point: Point, maximise: Maximiser
) -> tuple[Likelihood, Point]:
    """Return the joint maximum, from the Poisson fit. That is the answer if α would be negative."""
    excess, squares = likelihood.design.reduce(partial(_excess, likelihood.fitted(point.coef)))
    if excess <= 0:
        return likelihood, point
    log_alpha, previous = np.log(excess / squares), np.inf
    for _ in range(200):
        alpha = float(np.exp(log_alpha))
        likelihood = replace(likelihood, family=negative_binomial(alpha))
        start = likelihood(point.coef + point.step)
        if start is None:
            break
        likelihood, point = maximise(likelihood, start)
        fitted = likelihood.fitted(point.coef + point.step)
        slope, curvature = likelihood.design.reduce(partial(_derivatives, fitted, 1 / alpha))
        step = np.clip(-slope / curvature, -1, 1) if curvature < 0 else np.sign(slope)
        # For a tiny α the steps stall on rounding error, long after they have ceased to matter.
        if abs(step) < 1e-11 or previous <= abs(step) < 1e-4 * np.sqrt(1 / abs(curvature)):
            return likelihood, point
        log_alpha, previous = log_alpha + step, abs(step)
    raise ConvergenceError("The dispersion did not converge. Give it with alpha=.")


def _excess(fitted: Callable[[Block], Fitted], block: Block) -> tuple[float, float]:
    at = fitted(block)
    return block.total(at.residual**2 - at.y), block.total(at.mean**2)


def _derivatives(
    fitted: Callable[[Block], Fitted], theta: float, block: Block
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
