"""Heckman's selection model: a linear model whose response is seen only in some rows.

    y = μ + σ e,  μ = x'β,        seen if  η + u > 0,  η = z'γ,

where e and u are standard normal with correlation ρ. With λ = φ / Φ, the inverse Mills ratio,

    E[y | seen] = μ + ρσ λ(η),        Var[y | seen] = σ² (1 - ρ² δ),        δ = λ(η) (λ(η) + η).

**Maximum likelihood.** An unseen row has ℓ = log Φ(-η). With e = (y - μ) / σ and a = atanh ρ, a
seen one has ℓ = log φ(e) - log σ + log Φ(q), where q = η cosh a + e sinh a.

**Two steps** (Heckman 1979, "Sample selection bias as a specification error"). A probit gives γ,
and least squares of y on x* = (x, λ) in the seen rows gives β and ρσ. The two sets of estimating
equations are uncorrelated, so the covariance is A⁻¹ M A⁻ᵀ, where I is the probit's information:

    A = [ Σ x* x*'   -ρσ Σ δ x* z' ]        M = [ Σ σ² (1 - ρ² δ) x* x*'   0 ]
        [ 0           I            ]            [ 0                        I ]
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
from scipy import special

from regformula.core.capabilities import Lacks, Leverage, PredictionLoss, Residuals, Scores
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.maximum import Maximum, RowDerivatives, maximize
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.settings import Conventions, OwnCovariance
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.block import Block, Stack
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import (
    ConvergenceError,
    DataError,
    FormulaError,
    SeparationError,
    choose,
    listing,
)
from regformula.formula.parser import parse, parse_expression
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.numerics.factorization import factorize, is_well_conditioned
from regformula.numerics.likelihood import Derivatives, Equation, RowLikelihood, Start
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.links import link_of
from regformula.numerics.tails import Normal
from regformula.records import record
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots

_SELECTION = Equation("selection", part="selection")
# The places of the linear predictors. In two steps, the third is ρσ and there is no fourth.
_MEAN, _INDEX, _LOG_SIGMA, _ATANH_RHO = range(4)
_MILLS = 2
# The likelihood may have a peak on each side of ρ = 0, so atanh ρ starts from each of these.
_STARTS = (0.0, 1.0, -1.0)
# The inverse Mills ratio is collinear with the columns if it amplifies rounding by more than this.
_COLLINEAR = 1e10
# If ρ at 0 has a larger standard error than this, the likelihood is far from quadratic. In
# simulations its 95% intervals then cover under 90%, while the two-step intervals still hold.
_WEAKLY_IDENTIFIED = 0.5
_NO_MAXIMUM = (
    "The likelihood has no maximum that could be found. As a rule it then keeps rising as rho goes "
    'to 1 or -1, which is common in small samples. fit(method="twostep") needs no maximum.'
)
_LAYOUT = SummaryLayout(
    "model response date nobs selected df_model df_resid aic bic llf sigma rho",
    left="response model date time selected cov",
    right="nobs df_resid df_model sigma rho llf",
    labels={
        "selected": Label("Selected", "%d"),
        "sigma": Label("Sigma", "%.4f"),
        "rho": Label("Rho", "%.4f"),
    },
)


@model_function
def heckman(formula: str, data: object, selection: str, **options: Unpack[Options]) -> Model:
    """Make a linear model of a response that is seen only in selected rows.

    Its ``fit`` takes ``method="ml"`` or ``"twostep"``. The default is maximum likelihood, which is
    refused if the data say too little about rho for its intervals to hold.

    It predicts the mean of all rows, seen or not. ``which="probability"`` is the chance of
    selection, ``"conditional"`` the mean of the selected, and ``"observed"`` their product.

    Parameters
    ----------
    formula, data
    selection : str
        A probit's formula, such as ``"works ~ educ + kids"``. Where its left side is 0 or false,
        the response is not read, and may be missing. For labels write ``I(works == "yes")``.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> mroz = rf.datasets.load("wooldridge::mroz")
    >>> selection = "inlf ~ educ + exper + expersq + nwifeinc + age + kidslt6 + kidsge6"
    >>> res = rf.heckman("lwage ~ educ + exper + expersq", mroz, selection).fit(method="twostep")
    >>> print(f"{res.params['educ']:.3f} ({res.bse['educ']:.3f})")
    0.109 (0.016)
    """
    if not isinstance(selection, str) or parse(selection).response is None:
        raise FormulaError(
            'selection= takes a formula with a left side of 0s and 1s, as in "works ~ educ + kids".'
        )
    return make_model(formula, data, Heckman(selection), options)


@dataclass(frozen=True)
class Heckman:
    """The selection model, by maximum likelihood or in two steps."""

    selection: str
    # A refit is never refused as weakly identified, or a bootstrap would lose the wider resamples.
    is_refit: bool = False

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Add the probit, and read the response as 0 where it is not seen, to keep those rows."""
        probit, response = parse(self.selection), formula.response
        if probit.response is None or response is None:
            raise FormulaError("Both formulas of a selection model need a left side.")
        seen = parse_expression(f"ifelse(({probit.response.code}) == 0, 0, {response.code})")
        main = replace(formula, response=replace(response, tree=seen.tree))
        return Needs(main, "limited", {"selection": probit}, columns={"selected": probit.response})

    def fit(
        self, design: Design, method: str | None = None, maxiter: int | None = None
    ) -> Estimate:
        """Estimate both equations, and how their errors are related."""
        if method is not None:
            choose("method", method, ["ml", "twostep"])
        selected, sd = _describe_selected(design)
        fields: dict[str, Any] = {
            # The response of an unselected row is only a filler, so there is no mean of all rows.
            "statistics": {"selected": selected, "prsquared": None, "response_mean": None},
            "warnings": _specification_warnings(design),
            "predictors": {
                "probability": ThroughLink(link_of("probit"), _INDEX),
                "conditional": SelectedMean(),
                "observed": SelectedMean(times_probability=True),
            },
            "capabilities": list(_CAPABILITIES),
            "conventions": Conventions(
                corrects_clusters=False,
                mean=f"the mean of {design.schema.response}, seen or not",
                likelihood_of="a response and its selection",
            ),
        }
        if method == "twostep":
            return _in_two_steps(design, maxiter, fields)
        maximum = _maximum(design, sd, maxiter)
        if not self.is_refit and _se_of_rho_at_zero(design, maximum) > _WEAKLY_IDENTIFIED:
            weak = (
                "The data say so little about rho that the intervals of maximum likelihood are too "
                'narrow. Use fit(method="twostep"), or add a variable that strongly affects '
                "selection and not the response."
            )
            if method is None:
                raise DataError(f'{weak} fit(method="ml") gives the estimates all the same.')
            fields["warnings"].append(weak)
        return _by_likelihood(maximum, fields | {"refitted_by": replace(self, is_refit=True)})


def _is_seen(y: Array) -> Array:
    return np.asarray(y[1] == 1)


def _describe_selected(design: Design) -> tuple[float, float]:
    """Return the number of selected rows, and the standard deviation of their response."""
    name = design.schema.inputs.numbers["selected"].label
    if design.schema.outcomes:
        raise DataError(f"{design.schema.response} is labels, but a selection model needs numbers.")

    def sums(block: Block) -> Array:
        seen, repeats = block.rows.columns["selected"], block.rows.frequencies
        if not np.isin(seen, (0, 1)).all():
            raise DataError(f"{name} must be 0 or 1, or a condition such as I({name} > 0).")
        powers = [block.total(seen * block.response**k) for k in range(3)]
        return np.array([seen.sum() if repeats is None else seen @ repeats, *powers])

    selected, weight, total, squares = design.reduce(sums)
    if not selected or np.isclose(selected, design.nobs, 1e-12, 0):
        raise DataError(
            f"{name} is {int(selected > 0)} in every fitted row, but a selection model needs both "
            f"kinds, and all predictors in both. {' '.join(design.table.tally.notes)}".rstrip()
        )
    variance = max(squares / weight - (total / weight) ** 2, np.spacing(squares / weight))
    return float(selected), float(np.sqrt(variance))


def _specification_warnings(design: Design) -> list[str]:
    schema, warnings = design.schema, []
    of_outcome = {variable.label for variable in schema.formula.variables}
    of_selection = {variable.label for variable in schema.parts["selection"].variables}
    if of_selection <= of_outcome:
        warnings.append(
            "Every predictor of selection is also one of the response, so the estimates rest on "
            "the normal distribution alone. Add a variable that affects only selection."
        )
    if gaps := (of_outcome - of_selection) & design.table.tally.missing_in.keys():
        warnings.append(
            f"Rows that lack {listing(sorted(gaps))} are dropped from the probit too, which biases "
            "it if they are mostly unselected. In unselected rows any value will do, so fill them."
        )
    return warnings


def _inverse_mills(index: Array) -> tuple[Array, Array]:
    """Return λ and δ."""
    _, ratio, slope = Normal().lower_tail(index)
    return ratio, -slope


class _Probit(RowLikelihood):
    """The selection equation alone."""

    def response(self, rows: Rows) -> Array:
        return np.asarray(2 * rows.columns["selected"] - 1)

    def loglik(self, y: Array, eta: Array) -> Array:
        return np.asarray(special.log_ndtr(y * eta[0]))

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        loglik, first, second = Normal().lower_tail(y * eta[0])
        return Derivatives(loglik, [y * first], {(0, 0): second})


class _Joint(RowLikelihood):
    """The log-likelihood of a row, given μ, η, log σ and atanh ρ."""

    def response(self, rows: Rows) -> Array:
        return np.array([rows.response, rows.columns["selected"]])

    def loglik(self, y: Array, eta: Array) -> Array:
        return self.derivatives(y, eta).loglik

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        (response, seen), (mean, index, log_sigma, atanh_rho) = y, eta
        # With these factors, q is -η in an unseen row, and every other term vanishes there.
        precision = seen * np.exp(-log_sigma)
        sinh, cosh = seen * np.sinh(atanh_rho), np.where(seen, np.cosh(atanh_rho), -1)
        e = (response - mean) * precision
        q = index * cosh + e * sinh
        log_tail, first, second = Normal().lower_tail(q)
        # The derivatives of q in μ, η, log σ and atanh ρ.
        dq = [-sinh * precision, cosh, -e * sinh, index * sinh + e * cosh]

        score = [first * slope for slope in dq]
        score[_MEAN] += e * precision
        score[_LOG_SIGMA] += e**2 - seen
        pairs = itertools.combinations_with_replacement(range(len(eta)), 2)
        hessian = {(j, k): second * dq[j] * dq[k] for j, k in pairs}
        hessian[_MEAN, _MEAN] -= precision**2
        hessian[_MEAN, _LOG_SIGMA] += (first * sinh - 2 * e) * precision
        hessian[_MEAN, _ATANH_RHO] -= first * cosh * precision
        hessian[_INDEX, _ATANH_RHO] += first * sinh
        hessian[_LOG_SIGMA, _LOG_SIGMA] += (first * sinh - 2 * e) * e
        hessian[_LOG_SIGMA, _ATANH_RHO] -= first * cosh * e
        hessian[_ATANH_RHO, _ATANH_RHO] += first * q * seen
        log_density = -(e**2) / 2 - seen * (log_sigma + np.log(2 * np.pi) / 2)
        return Derivatives(log_tail + log_density, score, hessian)


class _WithCorrelation(RowDerivatives):
    """The rows' derivatives, with profiles that step in atanh ρ as the search does."""

    def moved(self, fit: Fit, position: int, change: float) -> float:
        if position < len(fit.params) - 1:
            return super().moved(fit, position, change)
        rho = fit.params[position]
        return float(np.tanh(np.arctanh(rho) + change / (1 - rho**2)))


def _recorded(y: Array) -> Array:
    return np.asarray(y[0])


def _maximum(design: Design, sd: float, maxiter: int | None) -> Maximum:
    """Return the maximum of the joint likelihood, whose last parameter is atanh ρ."""
    further = [Equation.positive("sigma"), Equation.constant("rho")]
    starts: list[Start] = [{"": _recorded, "sigma": np.log(sd), "rho": a} for a in _STARTS]
    equations = [Equation(where=_is_seen), _SELECTION, *further]
    try:
        maximum = maximize(_Joint(), design, equations, starts, maxiter)
    except ConvergenceError as error:
        # A limit that the caller set is the likelier cause.
        raise (error if maxiter else ConvergenceError(_NO_MAXIMUM)) from None
    if not abs(np.tanh(maximum.working.params[-1])) < 1:
        raise ConvergenceError(_NO_MAXIMUM)
    return maximum


def _se_of_rho_at_zero(design: Design, maximum: Maximum) -> float:
    """Return the standard error that ρ would have if it were 0.

    Its information there is the residual sum of squares of λ on x, in the seen rows.
    """
    working = maximum.working

    def of_block(block: Block) -> Array:
        stack, seen = Stack(block, working.bases), _in_seen_rows(block)
        ratio = _inverse_mills(np.where(seen, working.linear(stack)[_INDEX], 0))[0]
        # The constant column of log σ stands in the place of λ's.
        return stack.cross(_products_with_mills(block.weights * seen, ratio))

    gram = design.with_basis(working.main.basis).reduce(of_block, wide=True)
    x, mills = working.spans[_MEAN], working.spans[_MILLS].start
    explained = gram[mills, x] @ np.linalg.lstsq(gram[x, x], gram[x, mills])[0]
    information = gram[mills, mills] - explained
    return float(information**-0.5) if information > 0 else np.inf


def _products_with_mills(weights: Array, ratio: Array) -> dict[tuple[int, int], Array]:
    """Return the rows' weights in each block of Σ x* x*'."""
    return {
        (_MEAN, _MEAN): weights,
        (_MEAN, _MILLS): weights * ratio,
        (_MILLS, _MILLS): weights * ratio**2,
    }


def _by_likelihood(maximum: Maximum, fields: dict[str, Any]) -> Estimate:
    """Return the estimate at a maximum, with ρ in place of atanh ρ."""
    *others, atanh_rho = maximum.working.params
    rho = np.tanh(atanh_rho)
    jacobian = np.diag([*np.ones(len(others)), 1 - rho**2])
    working = maximum.working.reported_as(np.array([*others, rho]), jacobian)
    derivatives = _WithCorrelation(**vars(maximum.derivatives))
    fields["statistics"] |= {"sigma": float(np.exp(others[-1])), "rho": float(rho)}
    maximum = replace(maximum, working=working, derivatives=derivatives)
    return maximum.estimate(name="Heckman", correlations=("rho",), **fields)


def _in_two_steps(design: Design, maxiter: int | None, fields: dict[str, Any]) -> Estimate:
    """Return Heckman's two-step estimate, with the covariance A⁻¹ M A⁻ᵀ."""
    probit = _first_step(design, maxiter)
    working, sums = _second_step(design, probit)
    rho_sigma = working.coef[-1]
    variance = (sums.squares + rho_sigma**2 * sums.delta) / sums.weight
    rho = rho_sigma / np.sqrt(variance)
    if abs(rho) > 1:
        fields["warnings"].append(
            f"The two steps imply rho = {rho:.3g}, which no correlation can be. The standard "
            "errors take it as ±1."
        )

    gamma = working.spans[_INDEX]
    beta = np.delete(np.arange(len(working.coef)), gamma)
    jacobian, meat = sums.gram.copy(), max(variance, rho_sigma**2) * sums.gram
    meat[np.ix_(beta, beta)] -= rho_sigma**2 * sums.by_delta[np.ix_(beta, beta)]
    jacobian[beta, gamma] = -rho_sigma * sums.by_delta[beta, gamma]
    jacobian[gamma, gamma] = meat[gamma, gamma] = np.linalg.inv(probit.bread)
    inverse = np.linalg.inv(jacobian)
    working = Working.of(working.predictors, working.coef, inverse @ meat @ inverse.T)

    constants = sum(predictor.basis.layout.has_intercept for predictor in working.predictors)
    fields["statistics"] |= {"sigma": float(np.sqrt(variance)), "rho": float(rho)}
    fields["statistics"]["df_model"] = float(working.rank - constants)
    fields["capabilities"].append(_BothSteps(inverse))
    return Estimate.of(
        working,
        design.nobs - working.rank,
        name="Heckman two-step",
        use_t=False,
        own_covariance=OwnCovariance("nonrobust", "corrected for the first step"),
        **fields,
    )


def _first_step(design: Design, maxiter: int | None) -> Working:
    """Return the probit of selection, or raise if it is separated."""
    probit = maximize(_Probit(), design, [_SELECTION], maxiter=maxiter).working
    if probit.is_separated:
        lost = np.array(probit.main.names)[np.isinf(probit.params)].tolist() or probit.main.names
        raise SeparationError(
            f"{listing(lost, quote=False)} predicts selection perfectly in some rows. Merge its "
            'rare levels, leave those rows out, or use fit(method="ml").'
        )
    return probit


def _second_step(design: Design, probit: Working) -> tuple[Working, _SecondStep]:
    """Return β, γ and ρσ, with no covariance yet, and the sums over the seen rows."""
    of_seen = factorize(design.shifted().restricted(_in_seen_rows))
    outcome = LinearPredictor(of_seen.design.basis, null=of_seen.null)
    predictors = [outcome, probit.main, LinearPredictor.constant("inverse_mills")]
    start = np.concatenate([np.zeros(len(outcome.basis.kept)), probit.coef, [0.0]])
    working = Working.of(predictors, start, np.eye(len(start)))
    design = design.with_basis(outcome.basis)
    beta = np.delete(np.arange(len(start)), working.spans[_INDEX])
    # The equations are linear, so one Newton step solves them, and another removes rounding error.
    for _ in range(2):
        sums = _SecondStep.sums(design, working)
        gram = sums.gram[np.ix_(beta, beta)]
        root = inverse_root(gram)
        if root is None or not is_well_conditioned(gram, root, _COLLINEAR):
            raise DataError(
                "The inverse Mills ratio is collinear with the predictors of the response. Add a "
                "variable that affects only selection."
            )
        coef = working.coef.copy()
        coef[beta] += root @ (sums.score[beta] @ root)
        working = replace(working, coef=coef)
    return working, sums


def _in_seen_rows(block: Block) -> Array:
    return np.asarray(block.rows.columns["selected"] == 1)


@dataclass(frozen=True, eq=False)
class _SecondStep:
    """Weighted sums over the seen rows, of products of x*, z, δ and the residuals r."""

    gram: Array  # x* x*'
    by_delta: Array  # δ (x*, z) (x*, z)'
    score: Array  # r x*
    squares: float  # r²
    delta: float
    weight: float

    @classmethod
    def sums(cls, design: Design, working: Working) -> _SecondStep:
        def of_block(block: Block) -> tuple[Any, ...]:
            stack = Stack(block, working.bases)
            eta, weights = working.linear(stack), block.weights * _in_seen_rows(block)
            ratio, delta = _inverse_mills(eta[_INDEX])
            residuals = block.response - eta[_MEAN] - eta[_MILLS] * ratio
            gram = _products_with_mills(weights, ratio)
            with_z = gram | {(_MEAN, _INDEX): weights, (_INDEX, _MILLS): weights * ratio}
            by_delta = stack.cross({pair: delta * values for pair, values in with_z.items()})
            score = stack.tdot(weights * residuals * [np.ones(block.size), 0 * ratio, ratio])
            totals = weights @ residuals**2, weights @ delta, weights.sum()
            return stack.cross(gram), by_delta, score, *totals

        return cls(*design.reduce(of_block, wide=True))


@dataclass(frozen=True, eq=False)
class _BothSteps(Scores):
    """The estimating equations of both steps, with A⁻¹."""

    inverse: Array

    def weights(self, fit: Fit, block: Block) -> Array:
        eta, probit = fit.linear(block), _Probit()
        ratio = _inverse_mills(eta[_INDEX])[0]
        residuals = _in_seen_rows(block) * (block.response - eta[_MEAN] - eta[_MILLS] * ratio)
        [score] = probit.derivatives(probit.response(block.rows), eta[_INDEX:]).score
        return np.asarray(block.weights * np.array([residuals, score, residuals * ratio]))

    def bread(self, fit: Fit) -> Array:
        return self.inverse


@record("heckman.selected-mean")
@dataclass(frozen=True)
class SelectedMean(Predictor):
    """E[y | seen], or that times the probability of being seen."""

    times_probability: bool = False

    def index(self, eta: Array) -> Array:
        """Return μ + ρσ λ(η), or Φ(η) times that."""
        is_two_step = len(eta) == _MILLS + 1
        rho_sigma = eta[_MILLS] if is_two_step else np.exp(eta[_LOG_SIGMA]) * np.tanh(eta[-1])
        mean = eta[_MEAN] + rho_sigma * _inverse_mills(eta[_INDEX])[0]
        if self.times_probability:
            mean = mean * special.ndtr(eta[_INDEX])
        return np.asarray(mean[None])


class _ObservedError(PredictionLoss):
    """The squared error of a response that is 0 where it is not seen."""

    name = "rmse"
    which = "observed"

    def of(self, y: Array, predictions: Array) -> Array:
        return np.asarray((y - predictions[:, 0]) ** 2)


def _residuals(fit: Fit) -> Array:
    def of_block(block: Block) -> Array:
        return np.where(_in_seen_rows(block), block.response - fit.linear(block)[_MEAN], np.nan)

    return fit.design.collect(of_block)


_CAPABILITIES = (
    Residuals({"response": _residuals}),
    Lacks(Leverage, "A selection model has no leverages. Use HC0, HC1 or clusters."),
    _ObservedError(),
    Plots({}, default="coefficients"),
    _LAYOUT,
)
