"""The checks of an instrumented fit, each under the fit's own covariance.

- First-stage F: do the excluded instruments explain an endogenous regressor?
- Wu-Hausman: does least squares differ from the instrumented fit? It tests the first-stage fitted
  values when they are added to the least-squares regression (Wooldridge 2010, section 6.3.1).
- Sargan, or under a robust covariance Hansen's J: do surplus instruments agree with the others?
  (Hayashi 2000, "Econometrics", sections 3.6 and 3.8.)

Each test rests on an `_Auxiliary` regression of a combination of y and X on combinations of X and
Z. Its coefficients and its sum of squares follow from cross-products that are known, so only a
robust covariance reads the rows. The symbols are those of `regformula.models.iv.two_stage`.

Anderson and Rubin's (1949) confidence set
------------------------------------------
It is valid however weak the instruments are.

If β is the coefficient of the one endogenous regressor e, the q excluded instruments do not
explain y - βe. The set has each β at which their F test does not reject. Let g(β) be their
coefficients in that regression, and V(β) the covariance of those. The test rejects where g' V⁻¹ g
exceeds q times the critical value, c. So the set ends where

    det(c V(β) - g(β) g(β)') = 0.

Since g is linear and V quadratic in β, three regressions determine both, and the ends are the
eigenvalues of a quadratic matrix polynomial. No grid is searched.

Standard errors that allow for weak instruments
-----------------------------------------------
With weak instruments the estimate of the endogenous coefficient β is biased towards least squares,
and its usual standard error is smallest just where the bias is worst. So it is enlarged, until the
95% interval holds all of Anderson and Rubin's set, which is valid at any strength.

The other coefficients move with β along d = B a / a'B a, where B is the bread and a picks out β.
So the covariance V becomes

    V + (s² - a'V a) d d',

with s the enlarged standard error. Every test, slope, mean and prediction then allows for it. If
the set is unbounded, so is the variance along d, as it must sometimes be in any valid method
(Dufour 1997, "Some impossibility theorems in econometrics"). If the set is empty, it is NaN.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special
from scipy.linalg import solve_triangular

from regformula.core.capabilities import Leverage, Scores
from regformula.core.fit import Covariance, Estimate, Fit
from regformula.core.quantities import Wald, check_alpha
from regformula.core.working import LinearPredictor, Working
from regformula.data.source import Chunk
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.inputs import Tally
from regformula.design.layout import Layout
from regformula.design.rows import InMemory, Rows, RowTable, Streamed
from regformula.design.schema import Schema
from regformula.errors import Error, listing, warn
from regformula.formula.terms import column
from regformula.inference.covariances.choice import alike, with_covariance
from regformula.models.iv.two_stage import INSTRUMENTS, ROUNDING, JointColumns, TwoStages
from regformula.models.linear.least_squares import LeastSquares
from regformula.numerics.linear_algebra import complement

# Staiger and Stock's (1997) rule of thumb for the first-stage F.
_WEAK_BELOW = 10.0
# A bias of this many standard errors leaves a 95% interval covering 92%.
_MOST_BIAS = 0.5
# An eigenvalue whose imaginary part is a smaller share of it than this is real.
_IMAGINARY = 1e-7
# The level of the interval that the standard error is made for.
_ALPHA = 0.05


class InstrumentTest(NamedTuple):
    """An F statistic, or a χ² if ``df_denom`` is NaN."""

    statistic: float
    df_num: int
    df_denom: float
    p_value: float

    @classmethod
    def f(cls, test: Wald) -> InstrumentTest:
        """Return a Wald test as F."""
        return cls(test.chi2 / test.rank, test.rank, test.df, test.p_value(use_f=True))

    @classmethod
    def chi2(cls, test: Wald) -> InstrumentTest:
        """Return a Wald test as χ²."""
        return cls(test.chi2, test.rank, np.nan, test.p_value(use_f=False))


def _excluded_restrictions(stages: TwoStages) -> Array:
    """Return the rows that, times coefficients of Z, are 0 if no excluded instrument matters."""
    return np.asarray(solve_triangular(stages.columns.z.root, stages.excluded, trans="T").T)


def first_stage_tests(stages: TwoStages, fit: Fit) -> dict[str, InstrumentTest]:
    """Return the F of the excluded instruments for each endogenous regressor."""
    checks, restrictions = {}, _excluded_restrictions(stages)
    for name, coordinates in stages.endogenous.items():
        regression = _on_instruments(stages.columns, coordinates, with_y=False)
        fitted = _fitted_under(fit, regression)
        checks[name] = InstrumentTest.f(fitted.wald(restrictions))
    return checks


def wu_hausman(stages: TwoStages, fit: Fit) -> InstrumentTest | None:
    """Return the test that all regressors are exogenous, if any is not so by construction.

    With A = U S V', the first-stage fitted values add to X the orthonormal columns
    (Q_z u - s Q_x v) / √(1 - s²), one for each canonical correlation s below 1.
    """
    data = stages.columns
    left, correlations, right = np.linalg.svd(data.cosines, full_matrices=False)
    is_added = 1 - correlations**2 > ROUNDING
    if not stages.endogenous or not is_added.any():
        return None
    sines = np.sqrt(1 - correlations[is_added] ** 2)
    of_z, of_x = left[:, is_added] / sines, -right[is_added].T * correlations[is_added] / sines
    added = data.z.combined(of_z) + data.x.combined(of_x)
    added_effects = data.z.effects @ of_z + data.x.effects @ of_x

    root = np.eye(data.x.rank + len(sines))
    root[: data.x.rank, : data.x.rank] = data.x.root
    effects = np.concatenate([data.x.effects, added_effects])
    residuals = -data.x.combined(data.x.effects) - added @ added_effects
    # The rise over the instrumented residuals is known without cancelling against y'y.
    gap = stages.theta - data.x.effects
    ssr = stages.ssr - gap @ gap - added_effects @ added_effects
    regressors = np.hstack([data.x.combinations, added])
    regression = _Auxiliary(data, regressors, root, effects, residuals, True, ssr)
    restrictions = np.eye(len(root))[data.x.rank :]
    return InstrumentTest.f(_fitted_under(fit, regression).wald(restrictions))


def overidentification(stages: TwoStages, fit: Fit) -> InstrumentTest | None:
    """Return Sargan's or Hansen's test, if there are more instruments than regressors.

    No choice of coefficients moves the residuals along the columns Q_z N, where N'A = 0. The
    statistic is g' V⁻¹ g, with g the residuals' coordinates there and V their variance. That is
    the criterion of two-step GMM at its minimum, with no small-sample correction.
    """
    data = stages.columns
    surplus = complement(data.cosines)
    effects, rank = data.z.effects @ surplus, surplus.shape[1]
    if not rank:
        return None
    if fit.is_perfect:
        return InstrumentTest(np.nan, rank, np.nan, np.nan)
    if fit.covariance.name == "nonrobust":
        return InstrumentTest.chi2(
            Wald(fit.design.nobs * (effects @ effects) / stages.ssr, rank, np.inf)
        )
    residuals = -data.x.combined(stages.theta)
    columns = data.z.combined(surplus)
    regression = _Auxiliary(data, columns, np.eye(rank), effects, residuals, True, stages.ssr)
    options = _covariance_like(fit)
    name = options["cov_type"]
    if name == "survey" and not fit.schema.inputs.replicates:
        name = "CR" if fit.covariance.clusters else "HC"
    if name.startswith("HC"):
        options = {"cov_type": "HC0"}
    elif name.startswith("CR"):
        options = {"cov_type": "cluster", "use_correction": False}
    elif name != "survey":
        options["use_correction"] = False
    # These scores are not centred, so with few clusters χ² is conservative as it stands.
    moments = _fitted_under(fit, regression, options)
    moments = replace(moments, covariance=replace(moments.covariance, shares=()))
    return InstrumentTest.chi2(moments.wald(np.eye(rank)))


def _weakest_combination(stages: TwoStages) -> float:
    """Return the least first-stage F of any combination of the endogenous regressors.

    This is Cragg and Donald's statistic, on the degrees of freedom that Sanderson and Windmeijer
    (2016) give it. It is small if the instruments cannot tell the regressors apart.
    """
    data = stages.columns
    share = np.linalg.svd(data.cosines, compute_uv=False)[-1] ** 2
    surplus = data.z.rank - data.x.rank
    return float(share / max(1 - share, ROUNDING) * (stages.df_resid - surplus) / (surplus + 1))


def _least_strong_f(instruments: int) -> float:
    """Return the first-stage F below which so many excluded instruments are weak.

    The bias of k instruments is at most about (k - 1) / √(k F) standard errors, so many of them
    need more than the rule of thumb.
    """
    return max(_WEAK_BELOW, ((instruments - 1) / _MOST_BIAS) ** 2 / instruments)


def weak_regressors(tests: dict[str, InstrumentTest]) -> list[str]:
    """Return the endogenous regressors whose first stages are weak."""
    return [
        name for name, check in tests.items() if check.statistic < _least_strong_f(check.df_num)
    ]


def weakness(stages: TwoStages, tests: dict[str, InstrumentTest], is_widened: bool) -> list[str]:
    """Return the warning for weak instruments, if they are."""
    weak = [f"{tests[name].statistic:.3g} for {name}" for name in weak_regressors(tests)]
    if not weak and len(tests) > 1 and (least := _weakest_combination(stages)) < _WEAK_BELOW:
        weak = [f"{least:.3g} for a combination of {listing(tests, quote=False)}"]
    if not weak:
        return []
    if is_widened:
        outcome = (
            ", so the standard errors are widened to cover the Anderson-Rubin set, and are "
            'infinite if that is. conf_int(method="anderson-rubin") gives the set, and '
            'fit(weak_instruments="warn") the usual errors.'
        )
    else:
        outcome = " and the intervals too short."
        outcome += ' conf_int(method="anderson-rubin") stays valid.' if len(tests) == 1 else ""
    return [
        f"The instruments are weak: the first-stage F is {listing(weak, quote=False)}, below "
        f"{_least_strong_f(stages.excluded.shape[1]):.3g}. The estimates may be biased{outcome}"
    ]


def interval(stages: TwoStages, fit: Fit, alpha: float) -> pd.DataFrame:
    """Return the ends of the set. Where it is not one finite interval, a warning describes it."""
    if len(stages.endogenous) != 1:
        raise Error(
            "The Anderson-Rubin interval is for one endogenous regressor, and this fit has "
            f"{listing(stages.endogenous) or 'none'}."
        )
    check_alpha(alpha)
    ((name, coordinates),) = stages.endogenous.items()
    if fit.is_perfect:
        return pd.DataFrame([[fit.params[fit.names.get_loc(name)]] * 2], [name])
    pieces = _accepted_set(stages, fit, name, coordinates, alpha)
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


def _accepted_set(
    stages: TwoStages, fit: Fit, name: str, coordinates: Array, alpha: float
) -> list[tuple[float, float]]:
    """Return the intervals of β that are not rejected."""
    # β is measured as estimate + unit * t, so that the three regressions are on a like scale.
    estimate = float(fit.params[fit.names.get_loc(name)])
    instrumented = stages.excluded.T @ stages.columns.cosines @ coordinates
    unit = float(np.sqrt(fit.scale) / np.linalg.norm(instrumented))
    restrictions, effects, covariances = _excluded_restrictions(stages), [], []
    for t in (-1, 0, 1):
        # Taking off the fitted exogenous terms too changes no test, and keeps the numbers small.
        of_x = -stages.theta - t * unit * coordinates
        regression = _on_instruments(stages.columns, of_x, with_y=True)
        reduced = _fitted_under(fit, regression)
        effects.append(restrictions @ reduced.working.coef)
        covariances.append(restrictions @ reduced.covariance.matrix @ restrictions.T)
    rank = len(restrictions)
    test = reduced.wald(restrictions)
    critical = rank * special.fdtri(rank, test.df, 1 - alpha) / test.factor
    if reduced.covariance.shares and np.isnan(test.chi2):
        critical = np.nan
    # c V − g g' at t = −1, 0 and 1. It is positive definite just where the test accepts.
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
        if is_accepted(_point_between(low, high)):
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


def _point_between(low: float, high: float) -> float:
    """Return a finite number between two that may be infinite."""
    if np.isinf(low):
        return 0.0 if np.isinf(high) else high - abs(high) - 1
    return low + abs(low) + 1 if np.isinf(high) else (low + high) / 2


def widened(stages: TwoStages, fit: Fit) -> Covariance:
    """Return the covariance of a fit with one endogenous regressor, widened as far as needed."""
    ((name, coordinates),) = stages.endogenous.items()
    position, covariance = fit.names.get_loc(name), fit.covariance
    estimate, error = fit.params[position], fit.bse[position]
    if not error > 0:
        return covariance
    gradient = fit.gradients[position]
    moves = fit.working.bread @ gradient
    length = np.sqrt(gradient @ moves)
    description = f"{covariance.description}, widened for weak instruments"
    covariance = replace(covariance, is_own=False, description=description)
    ends = np.array(_accepted_set(stages, fit, name, coordinates, _ALPHA))
    if np.isinf(ends).any():
        return replace(covariance, unbounded=moves[:, None] / length)
    if not ends.size:
        others = [] if covariance.unknown is None else [covariance.unknown]
        return replace(covariance, unknown=np.column_stack([*others, moves / length]))
    critical = np.broadcast_to(fit.coefficients.critical(_ALPHA), len(fit.params))[position]
    needed = np.abs(ends - estimate).max() / critical
    direction = moves / length**2
    added = max(needed**2 - error**2, 0) * np.outer(direction, direction)
    reserve = None if covariance.reserve is None else covariance.reserve + added
    return replace(covariance, matrix=covariance.matrix + added, reserve=reserve)


def first_stage(fit: Fit, name: str) -> Fit:
    """Return the first stage of one endogenous column, under the fit's type of covariance."""
    design, schema = fit.design, _schema(fit.schema, fit.design.parts[INSTRUMENTS], name)
    as_response = _AsResponse(Basis.of(Shift(design.layout)), design.layout.names.index(name))
    table: RowTable = design.table
    if isinstance(table, InMemory):
        table = replace(table, rows=as_response.of(table.rows))
    elif isinstance(table, Streamed):
        table = replace(table, evaluate=partial(as_response.of_chunk, table.evaluate))
    origin = design.origin and replace(design.origin, schema=schema)
    return alike(Fit.of(LeastSquares(), Design(table, Basis.of(Shift(schema.layout)), origin)), fit)


def _schema(schema: Schema, layout: Layout, name: str) -> Schema:
    """Return the schema in which the instruments are the terms, and all that new rows supply."""
    inputs = schema.inputs
    used = {inputs.atoms[atom] for group in layout.groups for atom, _ in group.monomial}
    used |= {inputs.factors[factor] for group in layout.groups for factor, _ in group.codings}
    unused = [item for item in (*inputs.atoms, *inputs.factors) if item not in used]
    response = replace(column(name), label=name)
    terms = schema.parts[INSTRUMENTS].terms
    return replace(
        schema,
        formula=replace(schema.formula, response=response, terms=terms, offsets=(), removed=()),
        inputs=replace(inputs, response=None, offsets=(), on_request={"second stage": unused}),
        layout=replace(layout, centres=[*layout.centres[:-1], 0.0]),
        event=None,
        parts={},
        layouts={},
    )


@dataclass(frozen=True)
class _AsResponse:
    """Makes one raw column the response of some rows."""

    basis: Basis
    position: int

    def of(self, rows: Rows) -> Rows:
        response = np.zeros(len(rows.response))
        if rows.size:
            design = Design(InMemory.of(rows), self.basis)
            values = design.dot(np.eye(1, len(self.basis.kept), self.position)[0])
            response[... if rows.positions is None else rows.positions] = values
        return replace(rows, response=response, offset=None)

    def of_chunk(
        self, evaluate: Callable[[Chunk], tuple[Rows, Tally]], chunk: Chunk
    ) -> tuple[Rows, Tally]:
        rows, tally = evaluate(chunk)
        return self.of(rows), tally


@dataclass(frozen=True, eq=False)
class _Auxiliary(Scores, Leverage):
    """A solved regression, as its own estimator. Combinations are of the joint design's columns.

    Attributes
    ----------
    regressors : ndarray
        Its columns W, as combinations.
    root : ndarray
        The upper triangle U that makes W U orthonormal.
    effects : ndarray
        The coefficients of W U.
    residuals : ndarray
        Its residuals, as a combination, to which y is added if ``has_response``.
    """

    data: JointColumns
    regressors: Array
    root: Array
    effects: Array
    residuals: Array
    has_response: bool
    ssr: float

    def fit(self, design: Design) -> Estimate:
        """Return the solution, as that of these rows."""
        absorbed, coef, root = self.data.absorbed, self.root @ self.effects, self.root
        df_resid = design.nobs - len(coef) - (absorbed.rank if absorbed else 0)
        scale = max(self.ssr, 0.0) / df_resid if df_resid > 0 else np.nan
        predictor = LinearPredictor(self.data.basis_of(self.regressors), absorbed=absorbed)
        working = Working.of([predictor], coef, root @ root.T, scale, root)
        return Estimate.of(working, df_resid, capabilities=[self])

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return the weighted residuals."""
        residuals = block.shifted_dot(self.residuals)
        if self.has_response:
            residuals += block.target
        return np.asarray(times(block.rows.weights, residuals))

    def information(self, fit: Fit, block: Block) -> Array | None:
        """Return the weights."""
        return block.rows.weights


def _on_instruments(data: JointColumns, regressors: Array, with_y: bool) -> _Auxiliary:
    """Return the regression on Z of Q_x times some coordinates, plus y if ``with_y``."""
    effects, total = data.cosines @ regressors, regressors @ regressors
    if with_y:
        effects = effects + data.z.effects
        total += data.total + 2 * regressors @ data.x.effects
    residuals = data.x.combined(regressors) - data.z.combined(effects)
    ssr = total - effects @ effects
    return _Auxiliary(data, data.z.combinations, data.z.root, effects, residuals, with_y, ssr)


def _covariance_like(fit: Fit) -> dict[str, Any]:
    """Return the arguments for a fit's covariance. A sandwich stands in for the bootstrap."""
    if fit.covariance.name == "bootstrap":
        return {"cov_type": "cluster" if fit.schema.inputs.clusters else "HC1"}
    options = {"cov_type": fit.covariance.name, **fit.covariance.options}
    # An auxiliary regression holds its sums, and so cannot be fitted under other weights.
    return options | {"refit": False} if fit.schema.inputs.replicates else options


def _fitted_under(fit: Fit, regression: _Auxiliary, options: dict[str, Any] | None = None) -> Fit:
    """Return an auxiliary regression on a fit's rows, by default under that fit's covariance."""
    return with_covariance(Fit.of(regression, fit.design), **(options or _covariance_like(fit)))
