"""The likelihood of a censored location-scale model, which tobit and survreg share.

A value u, which is the response or its logarithm, is μ + σZ with μ = x·b and Z from a standard
distribution. At z = (u − μ) / σ, a row's log-likelihood is

    log f(z) − log σ   if u is observed (less u, if that is a logarithm),
    log S(z)           if it is censored on the right: the true value is larger,
    log F(z)           if it is censored on the left.

With a and b the first two derivatives of that term in z, and s = log σ,

    ∂/∂μ = −a / σ          ∂²/∂μ² = b / σ²          ∂²/∂μ∂s = (a + b z) / σ
    ∂/∂s = −a z − [observed]                        ∂²/∂s² = (a + b z) z

Z has the density f, the upper tail S and the lower tail F = 1 − S of a distribution in
`numerics.tails`.

See Kalbfleisch and Prentice (2002), "The Statistical Analysis of Failure Time Data", chapter 3.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.core.capabilities import Lacks, Leverage, Residuals
from regformula.core.maximum import Maximum, maximize
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import ConvergenceError, DataError, count
from regformula.numerics.likelihood import Derivatives, Equation, RowLikelihood, Start
from regformula.numerics.tails import ErrorDistribution

# The name of the parameter log σ, as in R.
_LOG_SCALE = "Log(scale)"
# On which side of its recorded value a row's true value is.
LEFT, OBSERVED, RIGHT = -1.0, 0.0, 1.0
# A scale below this share of the response's spread is rounding error.
_ROUNDING = 1e-13
# Censored residuals do not suit a linear model's checks.
CAPABILITIES = (
    Residuals({}),
    Lacks(
        Leverage, "A censored model has no leverages. For robust errors use HC0, HC1 or clusters."
    ),
)


@dataclass(frozen=True)
class CensoredLikelihood(RowLikelihood):
    """The log-likelihood of a row, given μ and, unless the scale is fixed, log σ.

    Attributes
    ----------
    read : callable
        Gives some rows' recorded values and their sides.
    takes_log : bool
        Whether u is the logarithm of the value.
    centre : float
        Is taken from u and μ, so that a far origin costs no digits.
    """

    distribution: ErrorDistribution
    read: Callable[[Rows], tuple[Array, Array]]
    takes_log: bool = False
    fixed_scale: float | None = None
    centre: float = 0.0

    def response(self, rows: Rows) -> Array:
        """Return u and the side."""
        values, sides = self.read(rows)
        return np.array([np.log(values) if self.takes_log else values - self.centre, sides])

    def loglik(self, y: Array, eta: Array) -> Array:
        """Return each row's log-likelihood."""
        return self.derivatives(y, eta).loglik

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return the log-likelihood with its derivatives in μ and log σ, by the equations above."""
        (u, sides), distribution = y, self.distribution
        log_scale = eta[1] if self.fixed_scale is None else np.log(self.fixed_scale)
        precision = np.exp(-log_scale)
        z = (u - eta[0]) * precision
        loglik, a, b = distribution.density(z)
        loglik -= log_scale + u if self.takes_log else log_scale
        for side, tail in ((LEFT, distribution.lower_tail), (RIGHT, distribution.upper_tail)):
            if len(rows := np.flatnonzero(sides == side)):
                loglik[rows], a[rows], b[rows] = tail(z[rows])
        score, hessian = [-a * precision], {(0, 0): b * precision**2}
        if self.fixed_scale is None:
            mixed = a + b * z
            score.append(-a * z - np.where(sides == OBSERVED, 1.0, 0.0))
            hessian |= {(0, 1): mixed * precision, (1, 1): mixed * z}
        return Derivatives(loglik, score, hessian)


class CensoringCounts(NamedTuple):
    """How many rows are censored on the left, observed, and censored on the right."""

    left: float
    observed: float
    right: float


def fit_censored(
    likelihood: CensoredLikelihood, design: Design, maxiter: int | None
) -> tuple[Maximum, CensoringCounts]:
    """Maximise the likelihood, from least squares on the values as they were recorded."""
    if design.layout.has_intercept and not likelihood.takes_log:
        likelihood = replace(likelihood, centre=design.layout.centres[-1])
    counts, deviation = _describe_response(likelihood, design)
    if likelihood.fixed_scale is None:
        maximum = _with_free_scale(likelihood, design, deviation, maxiter)
    else:
        maximum = maximize(likelihood, design, [Equation()], [{"": _recorded}], maxiter)
    return replace(maximum, working=_uncentred(maximum.working, likelihood.centre)), counts


def _with_free_scale(
    likelihood: CensoredLikelihood, design: Design, deviation: float, maxiter: int | None
) -> Maximum:
    """Maximise over σ too. The likelihood has no bound if the observed rows are fitted exactly."""
    equations = [Equation(), Equation.constant(_LOG_SCALE)]
    start: Start = {"": _recorded, _LOG_SCALE: float(np.log(deviation))}
    exact = f"the terms fit the uncensored values of {design.schema.response} exactly"
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            maximum = maximize(likelihood, design, equations, [start], maxiter)
    except ConvergenceError as failure:
        raise ConvergenceError(f"{failure} There is no maximum if {exact}.") from None
    if not scale_of(maximum, likelihood) > _ROUNDING * deviation:
        raise ConvergenceError(f"The scale would be 0, since {exact}. Simplify the model.")
    return maximum


def scale_of(maximum: Maximum, likelihood: CensoredLikelihood) -> float:
    """Return σ."""
    return likelihood.fixed_scale or float(np.exp(maximum.working.params[-1]))


def _recorded(y: Array) -> Array:
    """Return u, to which the start is fitted by least squares."""
    return np.asarray(y[0])


def _describe_response(
    likelihood: CensoredLikelihood, design: Design
) -> tuple[CensoringCounts, float]:
    """Return the counts and the standard deviation of u, or raise if they allow no fit."""
    name = design.schema.response

    def sums(block: Block) -> tuple[Array, Array, list[float]]:
        rows = block.rows
        if likelihood.takes_log and (bad := np.count_nonzero(rows.response <= 0)):
            raise DataError(
                f"The time in {name} is zero or negative in {count(bad, 'row')} or more, and this "
                "distribution takes its logarithm. Leave them out with subset=, or use rf.coxph."
            )
        u, sides = likelihood.response(rows)
        counts = np.bincount((sides - LEFT).astype(np.intp), rows.frequencies, 3)
        u = u if rows.offset is None else u - rows.offset
        return counts, np.array([len(u), u.sum(), u @ u]), [u.min(), u.max()]

    by_side, (size, total, squares), ends = design.reduce(sums)
    counts = CensoringCounts(*by_side.astype(float).tolist())
    # With a known scale, rows censored on both sides determine μ as in a probit.
    is_binary_model = counts.left and counts.right and likelihood.fixed_scale
    if not counts.observed and not is_binary_model:
        raise DataError(f"Every value of {name} is censored, so there is nothing to estimate.")
    if min(ends) == max(ends) and likelihood.fixed_scale is None:
        raise DataError(f"{name} is the same in every fitted row, so its scale would be 0.")
    # The range keeps the start finite where rounding has lost the variance.
    variance = max(squares / size - (total / size) ** 2, (max(ends) - min(ends)) ** 2 / 2 / size)
    return counts, float(np.sqrt(variance))


def _uncentred(working: Working, centre: float) -> Working:
    """Return the estimate with the centre added to μ again."""
    if not centre:
        return working
    main, *others = working.predictors
    basis = replace(main.basis, shift=replace(main.basis.shift, response=centre))
    return Working.of([replace(main, basis=basis), *others], working.coef, working.bread)
