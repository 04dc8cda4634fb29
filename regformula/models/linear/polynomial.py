"""Polynomial regression: least squares on all powers and products up to a degree.

If the data choose the degree, the highest power is there because its estimate is large, and the
usual 95% interval of a needless one covers zero about half of the time. So the covariance gains

    Σ_d w_d (θ − θ_d)(θ − θ_d)'

over the lower degrees d, with their estimates θ_d and Akaike weights w_d. This is the part of the
unconditional variance that is due to the choice, and it vanishes if the choice is clear. Source:
Buckland, Burnham and Augustin (1997), Model selection: an integral part of inference.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
from scipy import special

from regformula import limits
from regformula.core.fit import Covariance, Estimate, Fit
from regformula.data.values import Array
from regformula.design.binding import Numeric
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import Error, FormulaError, choose
from regformula.formula.terms import Formula, Term, Variable, power, term_key
from regformula.inference.covariances.choice import AdjustedCovariance
from regformula.inference.covariances.survey import as_sample
from regformula.inference.residuals import leverage, room_left
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.linear.least_squares import LeastSquares, block_residuals
from regformula.records import row_free

_HEADINGS = ["Df Resid.", "R-squared", "AIC", "BIC", "LOOCV"]

row_free("selection")


@model_function
def polynomial(
    formula: str,
    data: object,
    degree: int | str = 2,
    max_degree: int = 8,
    **options: Unpack[Options],
) -> Model:
    """Make a linear model of all powers and products of the formula's numeric variables.

    The coefficients are raw, in ascending degree. Other terms follow unchanged.

    Parameters
    ----------
    formula, data
    degree : int or {"aic", "bic", "loocv"}
        The total degree, or the criterion that chooses it. The result then has ``degree``, and in
        ``selection`` the table that it was chosen from.
    max_degree : int
        The highest degree to try.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> penguins = rf.datasets.load("penguins")
    >>> rf.polynomial("body_mass_g ~ flipper_length_mm", penguins).fit().params.index.tolist()
    ['Intercept', 'flipper_length_mm', 'I(flipper_length_mm ** 2)']
    """
    return make_model(formula, data, Polynomial(degree, max_degree), options)


@dataclass(frozen=True)
class Polynomial:
    """Least squares on a polynomial of a given degree, or of the best by a criterion."""

    degree: int | str
    max_degree: int

    supports = LeastSquares.supports

    def __post_init__(self) -> None:
        if isinstance(self.degree, str):
            choose("criterion for degree=", self.degree, ["aic", "bic", "loocv"])
        for value in (self.max_degree, 1 if isinstance(self.degree, str) else self.degree):
            if value not in range(1, limits.DEGREE + 1):
                raise Error(f"A degree is a whole number from 1 to {limits.DEGREE}, not {value!r}.")

    def fit(self, design: Design) -> Estimate:
        """Estimate the coefficients."""
        if not isinstance(self.degree, str):
            return _estimate_of(_fit_of_degree(design, int(self.degree)), int(self.degree))
        if design.schema.inputs.sampling_weights and self.degree != "loocv":
            raise Error(
                f'With sampling weights there is no {self.degree.upper()}. Use degree="loocv".'
            )
        fits = self._candidates(design)
        table = pd.DataFrame(map(_criteria, fits), pd.RangeIndex(1, len(fits) + 1, name="degree"))
        scores = table[self.degree].fillna(np.inf)
        best = len(fits) if fits[-1].is_perfect else int(scores.idxmin())
        note = f"Degree {best} has the lowest {self.degree.upper()} of degrees 1 to {len(fits)}."
        is_whole = (table["df_resid"] % 1 == 0).all()
        shown = table.astype({"df_resid": int}) if is_whole else table
        shown = shown.set_axis(_HEADINGS, axis=1).rename(index={best: f"{best} (chosen)"})
        shown = shown.dropna(axis=1, how="all") if design.schema.inputs.sampling_weights else shown
        estimate = _estimate_of(fits[best - 1], best)
        capabilities = list(estimate.capabilities)
        if best > 1 and not fits[best - 1].is_perfect:
            # n log(LOOCV) is AIC in large samples, but for a constant (Stone, 1977).
            criteria = design.nobs * np.log(scores) if self.degree == "loocv" else scores
            spread = _variance_of_choice(fits[:best], criteria.to_numpy()[:best])
            capabilities.append(AdjustedCovariance(partial(_allowing_for_choice, spread)))
        return replace(
            estimate,
            capabilities=capabilities,
            statistics={**estimate.statistics, "selection": table},
            notes=[*estimate.notes, note],
            tables={"Degree": shown},
        )

    def _candidates(self, design: Design) -> list[Fit]:
        """Fit rising degrees, for as long as the data can tell one from the last."""
        most_terms = min(design.nobs, limits.COLUMNS // 5)
        fits = [_fit_of_degree(design, 1)]
        for degree in range(2, self.max_degree + 1):
            if fits[-1].is_perfect or _count_terms(design, degree) > most_terms:
                break
            fit = _fit_of_degree(design, degree)
            if fit.working.rank == fits[-1].working.rank or fit.df_resid < 2:
                break
            fits.append(fit)
        return fits


def _variance_of_choice(fits: list[Fit], criteria: Array) -> Array:
    """Return Σ w_d (θ − θ_d)(θ − θ_d)' in the working columns of the last fit, which is chosen."""
    *lower, chosen = fits
    working, own = chosen.working, chosen.covariance
    weights = special.softmax(-criteria / 2)
    spread = np.zeros_like(own.matrix)
    for fit, weight in zip(lower, weights[:-1], strict=True):
        # θ_d is the chosen fit under the restrictions Rθ = 0 that remove the higher powers.
        is_higher = ~np.isin(working.main.names, fit.working.main.names)
        rows = working.gradients[is_higher & np.isfinite(working.params)]
        R = own.wald(working, rows, 0.0, None).basis
        change = own.matrix @ R.T @ np.linalg.solve(R @ own.matrix @ R.T, R @ working.coef)
        spread += weight * np.outer(change, change)
    return spread


def _allowing_for_choice(spread: Array, fit: Fit) -> Covariance:
    covariance = fit.covariance
    return replace(
        covariance.plus(spread),
        description=f"{covariance.description}, and allow for the choice of the degree",
        is_own=False,
    )


def _fit_of_degree(design: Design, degree: int) -> Fit:
    return as_sample(Fit.of(LeastSquares(), design.with_formula(_raised_formula(design, degree))))


def _estimate_of(fit: Fit, degree: int) -> Estimate:
    return replace(
        fit.estimate,
        statistics={**fit.estimate.statistics, "degree": degree},
        refitted_by=LeastSquares(),
        fitted_on=fit.design,
    )


def _numeric_variables(design: Design) -> list[Variable]:
    variables = design.schema.variables
    found = [
        term[0]
        for term in design.schema.formula.terms
        if len(term) == 1
        and isinstance(bound := variables[term[0].label], Numeric)
        and bound.suffixes == [""]
    ]
    if not found:
        raise FormulaError('A polynomial needs a numeric variable, as in "y ~ x".')
    return found


def _count_terms(design: Design, degree: int) -> int:
    """Return the number of monomials up to a degree, the constant included."""
    return math.comb(len(_numeric_variables(design)) + degree, degree)


def _raised_formula(design: Design, degree: int) -> Formula:
    """Return the formula with its numeric variables raised, in ascending degree."""
    formula, variables = design.schema.formula, _numeric_variables(design)
    if (size := _count_terms(design, degree)) > limits.TERMS:
        raise FormulaError(
            f"Degree {degree} in {len(variables)} variables has {size:,} terms, and the limit is "
            f"{limits.TERMS:,}. Lower the degree."
        )
    terms: list[Term] = [()] if () in formula.terms else []
    for total in range(1, degree + 1):
        for chosen in itertools.combinations_with_replacement(variables, total):
            terms.append(tuple(_raised(v, k) for v, k in Counter(chosen).items()))
    keys = set(map(term_key, terms))
    return replace(formula, terms=(*terms, *(t for t in formula.terms if term_key(t) not in keys)))


def _criteria(fit: Fit) -> dict[str, float]:
    """Return one degree's criteria. Left out of the fit, a row has the residual e / (1 − h)."""

    def left_out_errors(block: Block) -> tuple[float, float]:
        errors = block_residuals(fit, block) / room_left(leverage(fit, block))
        # A row of leverage 1 cannot be predicted from the others at all.
        return block.total(np.nan_to_num(errors**2, nan=np.inf)), block.total(np.ones(block.size))

    if fit.absorbs:
        raise Error("The degree cannot be chosen with absorbed factors. Give it as a number.")
    errors, weight = fit.design.reduce(left_out_errors, wide=True)
    criteria = {name: fit.statistic(name) for name in ("df_resid", "rsquared", "aic", "bic")}
    return criteria | {"loocv": errors / weight}


def _raised(variable: Variable, exponent: int) -> Variable:
    raised = power(variable, exponent)
    return replace(raised, code=raised.label if exponent > 1 else raised.code, base=None)
