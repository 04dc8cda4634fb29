"""Polynomial regression: least squares on all powers and products up to a degree."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula import limits
from regformula.design.binding import Numeric
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import Error, FormulaError, choose
from regformula.estimators.estimate import Estimate
from regformula.estimators.least_squares import LeastSquares, solve
from regformula.estimators.solution import Solution
from regformula.estimators.statistics import LinearStatistics
from regformula.formula.terms import Formula, Term, Variable, power, term_key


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
            solution = solve(design.with_formula(expand(design, int(self.degree))))
            return replace(solution, details={"degree": int(self.degree)}).estimate()
        fits = self._candidates(design)
        table = pd.DataFrame(map(_criteria, fits), pd.RangeIndex(1, len(fits) + 1, name="degree"))
        scores = table[self.degree].fillna(np.inf)
        best = len(fits) if fits[-1].is_perfect else int(scores.idxmin())
        note = f"Degree {best} has the lowest {self.degree.upper()} of degrees 1 to {len(fits)}."
        solution = fits[best - 1]
        details = {"degree": best, "selection": table}
        return replace(solution, details=details, notes=(*solution.notes, note)).estimate()

    def _candidates(self, design: Design) -> list[Solution]:
        """Fit rising degrees, for as long as the data can tell one from the last."""
        fits = [solve(design.with_formula(expand(design, 1)))]
        for degree in range(2, self.max_degree + 1):
            if fits[-1].is_perfect or _count(design, degree) > min(
                design.nobs, limits.COLUMNS // 5
            ):
                break
            solution = solve(design.with_formula(expand(design, degree)))
            if solution.rank == fits[-1].rank or solution.df_resid < 2:
                break
            fits.append(solution)
        return fits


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


def _count(design: Design, degree: int) -> int:
    return math.comb(len(_numeric_variables(design)) + degree, degree)


def expand(design: Design, degree: int) -> Formula:
    """Return the formula with its numeric variables raised, in ascending degree."""
    formula, variables = design.schema.formula, _numeric_variables(design)
    if (size := _count(design, degree)) > limits.TERMS:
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


def _criteria(solution: Solution) -> dict[str, float]:
    def press(block: Block) -> tuple[float, float]:
        at = solution.at(block)
        room = 1 - solution.leverage(block, at)
        errors = np.divide(at.residual, room, out=np.full(block.size, np.inf), where=room > 1e-12)
        return block.total(errors**2), float(times(block.rows.weights, np.ones(block.size)).sum())

    if solution.absorbed:
        raise Error("The degree cannot be chosen with absorbed factors. Give it as a number.")
    errors, weight = solution.design.reduce(press, wide=True)
    statistics = LinearStatistics(solution)
    return {
        "df_resid": solution.df_resid,
        "rsquared": statistics.rsquared,
        "aic": statistics.aic,
        "bic": statistics.bic,
        "loocv": errors / weight,
    }


def _raised(variable: Variable, exponent: int) -> Variable:
    raised = power(variable, exponent)
    return replace(raised, code=raised.label if exponent > 1 else raised.code, base=None)
