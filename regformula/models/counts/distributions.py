"""The Poisson and negative binomial log-probabilities of a count, with their derivatives.

With mean μ = exp(η), dispersion α = exp(λ), θ = 1/α and t = αμ, they are

    Poisson:              log f(y) = yη - μ - log y!
    negative binomial:    log f(y) = yη - (y + θ) log(1 + t) - log y! + G(y),

where G(y) = log Γ(y + θ) - log Γ(θ) - y log θ (Cameron and Trivedi 2013, "Regression Analysis of
Count Data", section 3.3). As α goes to 0 the terms of G grow without bound and cancel. So G is
computed from the remainder S of Stirling's formula, log Γ(x) = (x - ½) log x - x + S(x):

    G(y) = (y + θ - ½) log(1 + αy) - y + S(y + θ) - S(θ).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special

from regformula.data.values import Array
from regformula.numerics.likelihood import Derivatives

# Stirling's series is S(x) = ½ log 2π + Σ c / x^k. From this x on, these terms give 16 digits.
_SERIES_FROM = 15.0
_POWERS = np.arange(1, 13, 2)
_TERMS = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360])
# The series of S, of x S′ and of x² S″.
_SERIES = np.array([_TERMS, -_POWERS * _TERMS, _POWERS * (_POWERS + 1) * _TERMS])
# Beyond this size of λ nothing changes any more, and θ² would overflow.
_LARGEST_LOG = 200.0


def log_probability(y: Array, eta: Array, log_alpha: Array | None) -> Derivatives:
    """Return log f(y), with its derivatives in η and, unless it is Poisson, in λ."""
    mean = np.exp(eta)
    if log_alpha is None:
        loglik = y * eta - mean - _tabulated(_log_factorial, y)
        return Derivatives(loglik, [y - mean], {(0, 0): -mean})
    alpha = dispersion(log_alpha)
    g, g_slope, g_curvature = _tabulated(partial(_gamma_terms, alpha), y)
    t = alpha * mean
    log_ratio, shrink = np.log1p(t), 1 / (1 + t)
    minus_log_zero = log_ratio / alpha  # θ log(1 + t), which is −log f(0)
    loglik = y * (eta - log_ratio) - minus_log_zero + g

    in_eta = (y - mean) * shrink
    in_lambda = g_slope + minus_log_zero - (y * t + mean) * shrink
    in_both = -t * shrink * in_eta
    hessian = {
        (0, 0): -mean * shrink * (1 + alpha * y) * shrink,
        (0, 1): in_both,
        (1, 1): g_curvature - minus_log_zero + mean * shrink + in_both,
    }
    return Derivatives(loglik, [in_eta, in_lambda], hessian)


def dispersion(log_alpha: Array) -> float:
    """Return α, given λ in some rows. It is the same in all."""
    return float(np.exp(np.clip(log_alpha[0], -_LARGEST_LOG, _LARGEST_LOG)))


def _tabulated(function: Callable[[Array], Array], y: Array) -> Array:
    """Return a function of the counts, from a table if they are few and whole."""
    largest = y.max()
    if largest < len(y) and ((codes := y.astype(np.intp)) == y).all():
        return function(np.arange(largest + 1)).take(codes, axis=-1)
    return function(y)


def _log_factorial(y: Array) -> Array:
    return np.asarray(special.gammaln(y + 1))


def _gamma_terms(alpha: float, y: Array) -> Array:
    """Return G(y) - log y!, and its first and second derivatives in λ."""
    theta = 1 / alpha
    remainders = _stirling(np.append(y + theta, theta))
    log_ratio, share = np.log1p(alpha * y), y / (y + theta)
    rest = theta / (y + theta)
    # The differences of S, of θ S′ and of θ² S″.
    value = remainders[0, :-1] - remainders[0, -1]
    first = rest * remainders[1, :-1] - remainders[1, -1]
    second = rest**2 * remainders[2, :-1] - remainders[2, -1]
    return np.array(
        [
            (y + theta - 0.5) * log_ratio - y + value - _log_factorial(y),
            y - theta * log_ratio - share / 2 - first,
            theta * (log_ratio - share) - share * rest / 2 + first + second,
        ]
    )


def _stirling(x: Array) -> Array:
    """Return S(x) - ½ log 2π, x S′(x) and x² S″(x)."""
    values = _SERIES @ (1 / np.maximum(x, _SERIES_FROM)) ** _POWERS[:, None]
    is_small = x < _SERIES_FROM
    small = x[is_small]
    log = np.log(small)
    values[:, is_small] = (
        special.gammaln(small) - (small - 0.5) * log + small - np.log(2 * np.pi) / 2,
        small * (special.digamma(small) - log) + 0.5,
        # The trigamma function, by its recurrence, which cannot overflow.
        small**2 * special.zeta(2, small + 1) - small + 0.5,
    )
    return np.asarray(values)
