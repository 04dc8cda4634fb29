"""Least squares by the normal equations, refined when its own error estimate says so."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.extended import DoubleDouble
from regformula.errors import choose
from regformula.estimators.estimate import Estimate
from regformula.estimators.solution import Solution
from regformula.numerics.absorbed import absorb
from regformula.numerics.factorization import Factorization, factorize
from regformula.numerics.families import GAUSSIAN

_EPSILON = 2.0**-52
_TOLERANCE = 5e-13
# Up to this many numbers in the design, extended precision takes a few milliseconds.
_CHEAP = 100_000

BUILT_IN = frozenset(["weights", "freq_weights", "offset"])


@dataclass(frozen=True)
class LeastSquares:
    """Ordinary and weighted least squares, with any absorbed factors projected out first."""

    supports = BUILT_IN | {"absorbed"}

    def fit(self, design: Design, method: str = "pinv") -> Estimate:
        """Estimate the coefficients. statsmodels' names for its methods both mean ours."""
        choose("least-squares method", method, ["pinv", "qr"])
        with own_threads(design.entries):
            return solve(design).estimate()


def solve(design: Design) -> Solution:
    """Return the least-squares solution."""
    design, absorbed, floor = design.shifted(response=True), None, None
    if design.origin and design.schema.inputs.absorbed:
        design, absorbed, floor = absorb(design)
    factors = factorize(design, floor)
    design, root, moments = factors.design, factors.root, factors.moments
    effects = moments[-1, :-1] @ root
    coef = root @ effects
    df_resid = design.nobs - len(coef) - (absorbed.rank if absorbed else 0)
    is_weighted = design.origin is not None and design.schema.inputs.weights is not None
    solution = Solution(
        design,
        coef,
        bread=root @ root.T,
        params=coef,
        df_resid=df_resid,
        name="WLS" if is_weighted else "OLS",
        style="linear",
        family=GAUSSIAN,
        root=root,
        estimator=LeastSquares(),
        null=factors.null,
        absorbed=absorbed,
        notes=absorbed.notes if absorbed else (),
    )
    params, ssr = solution.to_raw(coef), float(moments[-1, -1] - effects @ effects)
    centre = design.basis.shift.response
    params[:1] += centre
    # The size of what cancels in the residuals; rounding errors are in proportion to it.
    size = float(np.sqrt(moments[-1, -1] + moments.diagonal()[:-1] @ coef**2))
    if not _is_accurate(solution, moments, params, ssr, size):
        is_cheap = design.table.tally.rows * len(params) <= _CHEAP
        precise = is_cheap or design.basis.precise or ssr < (1e-4 * size) ** 2
        coef, params, ssr = _refine(factors, coef, precise)
    if absorbed:
        params[: absorbed.constant] = np.nan
        size = max(size, absorbed.size * 1e4)
        solution = replace(solution, reported=list(range(absorbed.constant, len(params))))
    weight = moments[0, 0] if centre and not absorbed else 0
    is_perfect = ssr <= (4 * _EPSILON) ** 2 * (size**2 + weight * centre**2) or df_resid <= 0
    ssr = 0.0 if is_perfect else ssr
    return replace(
        solution,
        coef=coef,
        params=params,
        deviance=ssr,
        scale=ssr / df_resid if df_resid > 0 else np.nan,
        is_perfect=is_perfect,
        flaws=(perfect_fit(df_resid, moments[-1, -1] == 0),) if is_perfect else (),
    ).with_aliases()


def perfect_fit(df_resid: float, is_constant: bool) -> str:
    """Return the note for a model with no residual variation."""
    if df_resid <= 0:
        return (
            "There are no more rows than coefficients, so no residual degrees of freedom are "
            "left: standard errors and tests are undefined (NaN)."
        )
    if is_constant:
        return "The response is constant, so R-squared and all tests are undefined (NaN)."
    return "The fit is perfect, so the standard errors are 0 and all tests are undefined (NaN)."


def _is_accurate(
    solution: Solution, moments: Array, params: Array, ssr: float, size: float
) -> bool:
    """Estimate, for each coefficient, what rounding in the cross-products has done to it."""
    if not 2 * _EPSILON * size**2 < _TOLERANCE * ssr:
        return False
    response = np.square(solution.to_raw(solution.bread))
    error = 2 * _EPSILON * size * np.sqrt(np.dot(response, moments.diagonal()[:-1]))
    basis = solution.design.basis
    error += _EPSILON * basis.shift.to_raw(np.abs(basis.to_shifted(solution.coef)), absolute=True)
    doubtful = error > _TOLERANCE * np.abs(params)
    rows = solution.design.table.tally.rows
    if (is_sure := not doubtful.any()) or rows <= 100:
        return is_sure
    # A coefficient that is merely near zero needs its digits on the scale of the data, not its own.
    assert solution.root is not None
    spread = np.linalg.norm(solution.to_raw(solution.root)[doubtful], axis=1) * np.sqrt(ssr)
    if (
        rows * len(params) <= _CHEAP
        and (np.abs(params[doubtful]) < 1e-3 * spread / rows**0.5).any()
    ):
        return False
    return bool((error[doubtful] < _TOLERANCE * spread).all())


def _refine(factors: Factorization, coef: Array, precise: bool) -> tuple[Array, Array, float]:
    """Correct the coefficients by regressing the residuals, and sum those from the rows.

    In extended precision this converges to the exact solution for the data as given.
    """
    design, root, basis = factors.design, factors.root, factors.design.basis
    to_shifted = DoubleDouble.of(basis.to_shifted(np.eye(len(coef))))
    working = DoubleDouble.of(coef[:, None])
    for _ in range(4 if precise else 1):
        if precise:
            task = partial(_precise_residuals, (to_shifted @ working).T)
            gradient, ssr = design.reduce(task, wide=True)
            gradient = (to_shifted.T @ gradient).high[:, 0]
        else:
            gradient, ssr = design.reduce(partial(_residuals, coef))
        effects = gradient @ root
        working = working + (root @ effects)[:, None]
        ssr = max(ssr - effects @ effects, 0.0)
        if effects @ effects <= 1e-20 * ssr:
            break
    centre = basis.shift.response * np.eye(len(basis.layout.names), 1)
    params = basis.shift.to_raw_precisely(to_shifted @ working + centre)[:, 0]
    return working.high[:, 0], factors.null.zeroed(params) if factors.null else params, float(ssr)


def _residuals(coef: Array, block: Block) -> tuple[Array, float]:
    residuals = block.target - block.dot(coef)
    return block.tdot(times(block.rows.weights, residuals)), block.total(residuals**2)


def _precise_residuals(shifted: DoubleDouble, block: Block) -> tuple[DoubleDouble, float]:
    columns, weights = block.shifted_precisely(), block.rows.weights
    residuals = block.target_precisely() - (shifted @ columns)[0]
    weighted = residuals if weights is None else residuals * weights
    return columns @ weighted[:, None], block.total(residuals.high**2)
