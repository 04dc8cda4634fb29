"""Anderson and Rubin's (1949) confidence set, which is valid however weak the instruments are.

If β is the coefficient of the one endogenous regressor e, the q excluded instruments do not explain
y - βe. The set has each β at which their F test does not reject. Let g(β) be their coefficients in
that regression, and V(β) the covariance of those. The test rejects where g' V⁻¹ g exceeds q times
the critical value, c. So the set ends where

    det(c V(β) - g(β) g(β)') = 0.

Since g is linear and V quadratic in β, three regressions determine both, and the ends are the
eigenvalues of a quadratic matrix polynomial. No grid is searched.
"""

from __future__ import annotations

import itertools

import numpy as np
import pandas as pd
from scipy import linalg, special

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error, listing, warn
from regformula.models.iv.auxiliary import covariance_like, fitted_under, on_instruments
from regformula.models.iv.checks import excluded_restrictions
from regformula.models.iv.two_stage import TwoStages

# An eigenvalue whose imaginary part is a smaller share of it than this is real.
_IMAGINARY = 1e-7


def interval(stages: TwoStages, fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the ends of the set. Where it is not one finite interval, a warning describes it."""
    if len(stages.endogenous) != 1:
        raise Error(
            "The Anderson-Rubin interval is for one endogenous regressor, and this fit has "
            f"{listing(stages.endogenous) or 'none'}."
        )
    if not 0 < alpha < 1:
        raise Error(f"alpha must be between 0 and 1, not {alpha}.")
    ((name, coordinates),) = stages.endogenous.items()
    if fit.is_perfect:
        return pd.DataFrame([[fit.params[fit.names.get_loc(name)]] * 2], [name])
    pieces = accepted(stages, fit, name, coordinates, alpha)
    if not pieces:
        warn(
            f"The Anderson-Rubin set for {name} is empty (NaN): every value is rejected, which "
            "suggests that an instrument is not valid."
        )
        return pd.DataFrame([[np.nan, np.nan]], [name])
    ends = [pieces[0][0], pieces[-1][1]]
    if len(pieces) > 1 or np.isinf(ends).any():
        described = " and ".join(f"{low:.6g} to {high:.6g}" for low, high in pieces)
        warn(f"The Anderson-Rubin set for {name} is not one finite interval. It is {described}.")
    return pd.DataFrame([ends], [name])


def accepted(
    stages: TwoStages, fit: Fit, name: str, coordinates: Array, alpha: float
) -> list[tuple[float, float]]:
    """Return the intervals of β that are not rejected."""
    # β is measured as estimate + unit * t, so that the three regressions are on a like scale.
    estimate = float(fit.params[fit.names.get_loc(name)])
    instrumented = stages.excluded.T @ stages.columns.cosines @ coordinates
    unit = float(np.sqrt(fit.scale) / np.linalg.norm(instrumented))
    restrictions, effects, covariances = excluded_restrictions(stages), [], []
    for t in (-1, 0, 1):
        # Taking off the fitted exogenous terms too changes no test, and keeps the numbers small.
        regression = on_instruments(stages.columns, True, -stages.theta - t * unit * coordinates)
        reduced = fitted_under(fit, regression, covariance_like(fit))
        effects.append(restrictions @ reduced.working.coef)
        covariances.append(restrictions @ reduced.covariance.matrix @ restrictions.T)
    rank = len(restrictions)
    test = reduced.wald(restrictions)
    critical = rank * special.fdtri(rank, test.df, 1 - alpha) / test.factor
    if reduced.covariance.shares and np.isnan(test.chi2):
        critical = np.nan
    below, at, above = (
        (critical * cov - np.outer(g, g)) / fit.scale
        for g, cov in zip(effects, covariances, strict=True)
    )
    if not np.isfinite([below, at, above]).all():
        raise Error("The Anderson-Rubin test is undefined under this covariance.")
    linear, quadratic = (above - below) / 2, (above + below) / 2 - at

    def is_accepted(t: float) -> bool:
        return bool(np.linalg.eigvalsh(at + t * linear + t**2 * quadratic)[0] > 0)

    roots = _real_roots(at, linear, quadratic)
    pieces: list[tuple[float, float]] = []
    for low, high in itertools.pairwise([-np.inf, *roots, np.inf]):
        if is_accepted(_between(low, high)):
            start = pieces.pop()[0] if pieces and pieces[-1][1] == low else low
            pieces.append((start, high))
    return [(estimate + unit * low, estimate + unit * high) for low, high in pieces]


def _real_roots(constant: Array, linear: Array, quadratic: Array) -> list[float]:
    """Return the t at which constant + t linear + t² quadratic is singular, by linearising it."""
    identity, zero = np.eye(len(constant)), np.zeros_like(constant)
    companion = np.block([[zero, identity], [-constant, -linear]])
    roots = linalg.eigvals(companion, linalg.block_diag(identity, quadratic))
    roots = roots[np.isfinite(roots)]
    return sorted(roots[np.abs(roots.imag) <= _IMAGINARY * np.abs(roots)].real.tolist())


def _between(low: float, high: float) -> float:
    if np.isinf(low):
        return 0.0 if np.isinf(high) else high - abs(high) - 1
    return low + abs(low) + 1 if np.isinf(high) else (low + high) / 2
