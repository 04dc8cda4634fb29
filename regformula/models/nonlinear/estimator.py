"""Nonlinear least squares: y = f(θ, x) + ε, with Var(ε_i) = σ² / w_i.

Standard errors are those of the tangent plane, σ² (J'WJ)⁻¹ with J = ∂f/∂θ at the estimate, and
tests use t and F (Bates and Watts 1988, "Nonlinear Regression Analysis", sections 2.3 and 3.10).
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.linalg import qr, solve_triangular

from regformula.core.capabilities import (
    Comparisons,
    Conventions,
    Deviance,
    Leverage,
    NewObservations,
    Residuals,
    Scores,
)
from regformula.core.fit import Estimate, Fit, Lacks
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.opening import open_source
from regformula.data.source import Source
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.request import Needs, expand
from regformula.errors import DataError, Error, FormulaError, choose, listing
from regformula.expressions.scope import Scope
from regformula.formula.expressions import Expression, Name, names
from regformula.formula.parser import parse, parse_expression
from regformula.formula.terms import Formula, Variable
from regformula.inference.diagnostics.assumptions import Diagnostics, Test, linear_tests
from regformula.inference.hypotheses.nesting import check_same_rows, compare_in_turn
from regformula.inference.intervals import Intervals
from regformula.inference.residuals import whiten, whitened_over_sigma
from regformula.interface.functions import model_function
from regformula.interface.model import Model
from regformula.interface.options import Options, make_request
from regformula.interface.specification import Specification
from regformula.models.linear.least_squares import STATISTICS, perfect_fit
from regformula.models.nonlinear.curve import Curve, compile_curve, written
from regformula.models.nonlinear.profile import curvatures, profile_intervals
from regformula.models.nonlinear.search import Linearisation, SumOfSquares, residuals_of, rows_of
from regformula.models.nonlinear.self_starting import CURVES, as_self_starting, written_out
from regformula.records import row_free
from regformula.report.layout import SummaryLayout

Bounds = Mapping[str, tuple[float | None, float | None]]

# A parameter is not identified if its share of an undetermined direction is above this.
_INVOLVED = 1e-6
# A larger model may exceed a nested one's sum of squares by this share, through rounding.
_SSR_TOLERANCE = 1e-6
_CHECKS = ("Durbin-Watson", "Jarque-Bera")
_LAYOUT = SummaryLayout(
    "model response date nobs df_resid residual_error ssr aic bic llf",
    left="response model date time nobs df_resid cov",
    right="residual_error ssr llf aic bic",
    title="Nonlinear least squares",
    labels={"residual_error": Label("Residual SD", "%#.5g", compared="%#.4g")},
)

row_free("curvatures")


@model_function
def nls(
    formula: str,
    data: object,
    start: Mapping[str, float] | None = None,
    bounds: Bounds | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a nonlinear regression. The formula's right side is arithmetic, as in R's ``nls``.

    Parameters
    ----------
    formula, data
    start : dict, optional
        The parameters, with a first guess of each. R's self-starting curves, such as
        ``SSlogis(x, Asym, xmid, scal)``, need none.
    bounds : dict, optional
        The lowest and highest value of some parameters, as in ``{"K": (0, None)}``.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"conc": [1, 2, 4, 8], "rate": [5.1, 6.6, 8.1, 8.8]}
    >>> res = rf.nls("rate ~ Vm * conc / (K + conc)", data, start={"Vm": 10, "K": 1}).fit()
    >>> res.params.round(2).to_dict()
    {'Vm': 9.9, 'K': 0.95}
    """
    response, tilde, right = str(formula).partition("~")
    if not (response.strip() and tilde):
        raise FormulaError('The formula needs a response, as in "y ~ a * exp(b * x)".')
    typed = parse_expression(right).tree
    source, scope = open_source(data, f"{response} ~ I({right})"), Scope.of(options.get("env"))
    values = _parameters(typed, start, source)
    tree = written_out(typed)
    curve, inputs = compile_curve(tree, values, source, scope)
    # Other layers read the formula as one term, in which the parameters are the caller's constants.
    text = f"{response.strip()} ~ I({right.strip() if tree == typed else written(tree)})"
    scope.kept |= values
    estimator = NonlinearLeastSquares(
        parse(text), typed, curve, inputs, np.array(list(values.values())), *_limits(bounds, values)
    )
    request, source = make_request(expand(text, source), source, options)
    return Model(Specification.compile(text, estimator, request, source, scope))


def _parameters(
    tree: Expression, start: Mapping[str, float] | None, source: Source
) -> dict[str, float]:
    """Return the parameters with their starting values, which are NaN if the curve finds them."""
    if start is None:
        values = dict.fromkeys(_own_parameters(tree, source), np.nan)
    elif isinstance(start, Mapping | pd.Series):
        values = dict(start.items())
    else:
        raise Error('start= takes a dict of the parameters, as in start={"Vm": 200, "K": 0.05}.')
    used = {name.text for name in names(tree)}
    for name, value in values.items():
        if start is not None and not (isinstance(value, Real) and np.isfinite(float(value))):
            raise Error(
                f"start= needs one finite number for {name!r}, not {value!r}. For a parameter that "
                f'differs by group, write as in ({name} + extra * (g == "b")).'
            )
        if name not in used:
            raise FormulaError(f"start= has {name!r}, which the formula does not use.")
        if name in source:
            raise FormulaError(f"{name!r} is both a parameter and a column. Rename the parameter.")
    if not values:
        raise Error("start= names no parameter.")
    return {name: float(value) for name, value in values.items()}


def _own_parameters(tree: Expression, source: Source) -> list[str]:
    """Return the parameters of a formula that is one self-starting curve."""
    if call := as_self_starting(tree):
        curve, arguments = call
        given = [arguments[name] for name in curve.parameters]
        found = [each.text for each in given if isinstance(each, Name)]
        if len(set(found)) == len(given):
            return found
    unknown = dict.fromkeys(name.text for name in names(tree) if name.text not in source)
    example = ", ".join(f'"{name}": 1' for name in unknown) or '"a": 1'
    raise Error(
        f"Give a first guess of each parameter, as in start={{{example}}}. Only these curves need "
        f"none, if each parameter is a plain name: {listing(CURVES, 20, quote=False)}."
    )


def _limits(bounds: Bounds | None, start: Mapping[str, float]) -> tuple[Array, Array]:
    """Return the lowest and the highest value of each parameter."""
    limits = dict.fromkeys(start, (-np.inf, np.inf))
    if not isinstance(bounds, Mapping | None):
        raise Error('bounds= takes a dict, as in bounds={"K": (0, None)}.')
    for name, pair in (bounds or {}).items():
        choose("parameter in bounds=", name, start)
        if np.asarray(pair, dtype=object).shape != (2,):
            raise Error(
                f"bounds= needs a lowest and a highest value for {name!r}, as in (0, None)."
            )
        low = -np.inf if pair[0] is None else pair[0]
        high = np.inf if pair[1] is None else pair[1]
        if not low < high:
            raise Error(
                f"The bounds of {name!r} leave it no room. Write a constant in the formula."
            )
        if start[name] < low or start[name] > high:
            raise Error(f"start= has {name} = {start[name]:g}, which is outside its bounds.")
        limits[name] = low, high
    lower, upper = np.array(list(limits.values()), dtype=float).T
    return lower, upper


@dataclass(frozen=True, eq=False)
class NonlinearLeastSquares:
    """The estimator of `nls`.

    Attributes
    ----------
    formula : Formula
        The formula as other layers see it, with the whole curve as one term.
    typed : Expression
        The right side as it was typed.
    """

    formula: Formula
    typed: Expression
    curve: Curve
    inputs: Mapping[str, Variable]
    start: Array
    lower: Array
    upper: Array

    supports = frozenset(["weights", "freq_weights"])

    def needs(self, formula: Formula) -> Needs:
        """Ask for each input as the offset of a part that has no columns."""
        if formula.terms != self.formula.terms or formula.offsets or formula.removed:
            raise FormulaError("A curve has no terms to add or drop. Call rf.nls with the new one.")
        empty = replace(parse("~ 1"), terms=())
        parts = {name: replace(empty, offsets=(item,)) for name, item in self.inputs.items()}
        return Needs(replace(formula, terms=((),)), parts=parts, predicts_with=list(parts))

    def fit(self, design: Design, maxiter: int = 2000) -> Estimate:
        """Estimate the parameters, trying at most ``maxiter`` points from each start."""
        if design.nobs < len(self.start):
            raise DataError(
                f"The curve has {len(self.start)} parameters, but only {design.nobs:g} rows."
            )
        with own_threads(design.entries):
            problem = SumOfSquares.of(self.curve, design, self.lower, self.upper)
            point = problem.best_minimum(self._start(design), maxiter)
        ssr = point.ssr if np.sqrt(point.ssr) > problem.rounding / 100 else 0.0
        working, curve = _working(self.curve, design, point, ssr)
        df_resid = design.nobs - len(working.coef)
        warnings = self._warnings(working.params, problem, point)
        if not working.scale > 0:
            warnings.append(perfect_fit(df_resid, is_constant=False))
        criterion = _Criterion(curve)
        profile = partial(profile_intervals, self.curve, point.theta, self.lower, self.upper)
        return Estimate.of(
            working,
            df_resid,
            warnings,
            name="NLS",
            names=list(self.curve.parameters),
            statistics={
                "ssr": ssr,
                "deviance": ssr,
                "scale": working.scale,
                "residual_error": np.sqrt(working.scale),
                "llf": STATISTICS["llf"],
                "k_params": len(working.coef),
                "df_model": len(working.coef) - 1,
                "converged": True,
                "curvatures": partial(curvatures, curve),
            },
            notes=[f"The curve is {self.formula.terms[-1][0].label.removeprefix('I(')[:-1]}."],
            predictors={"mean": curve, "linear": curve},
            capabilities=[
                criterion,
                Deviance(),
                Intervals({"profile": profile}),
                NewObservations(),
                Residuals({"whitened": criterion.whitened, "pearson": whitened_over_sigma}),
                Lacks(Leverage, 'A curve has no leverages here. For robust errors use "HC1".'),
                _LAYOUT,
            ],
            conventions=Conventions(likelihood_of="densities"),
            # From the first guess, some resamples of a bootstrap would reach another minimum.
            refitted_by=replace(self, start=point.theta),
        )

    def _start(self, design: Design) -> Array:
        """Return the user's start, or one that a self-starting curve finds from a sample."""
        call = as_self_starting(self.typed)
        if call is None or not np.isnan(self.start).any():
            return self.start
        curve, arguments = call

        def of_block(block: Block) -> Array:
            inputs = [block.rows.offset_of(written(arguments[name])) for name in curve.inputs]
            return np.array([block.response, *inputs])[:, :: max(block.size // 500, 1)]

        y, *inputs = np.hstack(design.reduce(lambda block: [of_block(block)]))
        found = curve.start(dict(zip(curve.inputs, inputs, strict=True)), y)
        return np.clip([found[name] for name in curve.parameters], self.lower, self.upper)

    def _warnings(self, params: Array, problem: SumOfSquares, point: Linearisation) -> list[str]:
        warnings = []
        if lost := list(itertools.compress(self.curve.parameters, np.isnan(params))):
            warnings.append(
                f"The data do not determine {listing(lost, quote=False)} (NaN): other values give "
                "the same curve. Remove a parameter, or replace it by a constant."
            )
        if held := list(itertools.compress(self.curve.parameters, problem.is_at_bound(point))):
            warnings.append(
                f"The estimate of {listing(held, quote=False)} is at its bound. Standard errors "
                "take no account of bounds."
            )
        if problem.is_poor(point):
            warnings.append(
                "The curve fits worse than a horizontal line. Look at plot(), and try other values "
                "in start= or another curve."
            )
        return warnings


def _working(
    curve: Curve, design: Design, point: Linearisation, ssr: float
) -> tuple[Working, Curve]:
    """Return the estimate, and the curve as a function of its linear predictors.

    For each undetermined direction, one parameter becomes a constant of the curve. Predictions and
    their standard errors stay right. Every parameter in such a direction is reported as NaN.
    """
    flat, size = point.undetermined(), len(point.theta)
    is_lost = np.abs(flat).max(axis=0, initial=0) > _INVOLVED
    held = qr(flat, pivoting=True)[2][: len(flat)] if len(flat) else []
    free = np.delete(np.arange(size), held)
    if not len(free):
        raise FormulaError("The curve does not change with any of its parameters.")
    curve_size = np.linalg.norm(point.jacobian @ point.theta) + np.sqrt(point.ssr)
    magnitudes = np.where(point.theta != 0, np.abs(point.theta), np.inf)
    scales = np.minimum(curve_size / point.lengths, magnitudes)
    constants = {curve.parameters[k]: float(point.theta[k]) for k in held}
    curve = replace(curve, scales=tuple(scales[free].tolist())).holding(constants)
    root = solve_triangular(np.linalg.qr(point.jacobian[:, free]).R, np.eye(len(free)))
    df_resid = design.nobs - len(free)
    first, *others = curve.parameters
    predictors = [
        LinearPredictor(design.basis, first, has_offset=False),
        *map(LinearPredictor.constant, others),
        *(LinearPredictor(design.part(name).basis, name, name) for name in curve.inputs),
    ]
    scale = ssr / df_resid if df_resid > 0 else np.nan
    working = Working.of(predictors, point.theta[free], root @ root.T, scale, root)
    params = np.where(is_lost, np.nan, point.theta)
    return working.reported_as(params, np.eye(size)[:, free]), curve


@dataclass(frozen=True, eq=False)
class _Criterion(Scores, Comparisons, Diagnostics):
    """The sum of squares, whose normal equations are Σ w_i e_i ∂f_i/∂θ = 0."""

    curve: Curve

    def weights(self, fit: Fit, block: Block) -> Array:
        rows = rows_of(self.curve, fit.working.coef, block)
        weighted = times(block.rows.weights, residuals_of(self.curve, rows, block))
        scores = [weighted * self.curve.derivative(name, rows) for name in self.curve.parameters]
        return np.vstack([scores, np.zeros((len(self.curve.inputs), block.size))])

    def whitened(self, fit: Fit) -> Array:
        def of_block(block: Block) -> Array:
            rows = rows_of(self.curve, fit.working.coef, block)
            return whiten(block, residuals_of(self.curve, rows, block))

        return fit.design.collect(of_block)

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return those checks of a linear model that need only the residuals."""
        return {k: v for k, v in linear_tests(fit, lags).items() if k in _CHECKS}

    def table(self, fits: Sequence[Fit]) -> pd.DataFrame:
        """Return the F tests of the extra sums of squares. As in R, nesting is taken on trust."""
        if any(fit.statistic("ssr") is None for fit in fits):
            raise Error("A curve can be tested only against other fits by least squares.")
        if not all(fit.covariance.is_own for fit in fits):
            raise Error('Under a robust covariance, test parameters as in f_test("b = 1, c = 0").')
        for pair in itertools.pairwise(fits):
            small, big = sorted(pair, key=lambda fit: -fit.df_resid)
            check_same_rows(small, big)
            is_worse = big.statistic("ssr") > small.statistic("ssr") * (1 + _SSR_TOLERANCE)
            if is_worse or small.df_resid == big.df_resid:
                raise Error(
                    "The models are not nested: one needs more parameters, and a sum of squares "
                    "that is no larger. Compare them by AIC, with rf.compare()."
                )
        return compare_in_turn(fits)
