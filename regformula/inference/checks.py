"""Compare each quantity of a fit with that of its twin in statsmodels."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.data.values import Array
from regformula.inference.fit import Fit
from regformula.inference.measures import optional
from regformula.inference.twin import Twin
from regformula.numerics.factorization import factorize
from regformula.numerics.families import GAUSSIAN, POISSON

_DIGITS = 7
_MEASURES = "df_resid rsquared rsquared_adj fvalue ssr deviance pearson_chi2 scale llf aic".split()
# Differences of larger numbers, whose own digits mean little when they are near zero.
_FLOORS = {"llf": 1.0, "aic": 1.0, "rsquared": 1e-3, "rsquared_adj": 1e-3, "fvalue": 1e-3}


@dataclass(frozen=True)
class Check:
    """One quantity. It is measured against ``floor`` where it is smaller than that."""

    name: str
    ours: float
    theirs: float
    floor: float = 0.0
    is_departure: bool = False
    needed: int = _DIGITS

    @property
    def digits(self) -> float:
        """The number of significant digits that agree."""
        if self.ours == self.theirs:
            return 16.0
        if not math.isfinite(self.ours - self.theirs):
            return math.nan
        size = max(abs(self.ours), abs(self.theirs), self.floor)
        return min(16.0, max(0.0, -math.log10(abs(self.ours - self.theirs) / size)))

    @property
    def verdict(self) -> str:
        """Whether it agrees, departs on purpose, or differs."""
        return (
            "ok" if self.digits >= self.needed else "departure" if self.is_departure else "DIFFERS"
        )


def checks(fit: Fit, formula: str) -> tuple[list[Check], list[str]]:
    """Return the comparisons, and notes on how they were made."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        twin = Twin(fit)
        found, how = _through_formula(twin, formula), "statsmodels read the formula, with patsy"
        if isinstance(found, str):
            how = f"statsmodels was run on our design matrix, standardised: {found}"
            found = _on_standardised_matrix(twin)
    # Quantile regression stops iterating at a change of 1e-6, and so differs even from itself.
    needed = 4 if fit.solution.name == "QuantReg" else _DIGITS
    notes = [f"{how}. Agreement means {needed} digits or more.", *dict.fromkeys(twin.notes)]
    return [replace(check, needed=needed) for check in found], notes


def _through_formula(twin: Twin, formula: str) -> list[Check] | str:
    """Return the checks on patsy's design, or the reason why they cannot be made there."""
    matrix, design = twin.patsy_matrix(formula), twin.solution.design
    if isinstance(matrix, str):
        return matrix
    try:
        results = twin.results(matrix, design.response, design.offset)
    except (ValueError, np.linalg.LinAlgError):
        return "it fails on the raw columns"
    found = _coefficients(twin, results, np.eye(matrix.shape[1])) + _measures(twin, results)
    is_hard = np.linalg.cond(np.column_stack([matrix, design.response])) > 1e4
    if is_hard and any(check.verdict == "DIFFERS" for check in found):
        return "the raw columns are so ill-conditioned that it may lose digits"
    return found


def _on_standardised_matrix(twin: Twin) -> list[Check]:
    """Return the checks on orthonormal columns, whose estimates map back to ours."""
    solution, design = twin.solution, twin.solution.design
    if solution.root is None:
        factors = factorize(design.shifted())
        solution = replace(solution, design=factors.design, root=factors.root, null=factors.null)
    assert solution.root is not None
    response, offset, found = design.response, design.offset, []
    if solution.style == "linear":
        response, offset = design.collect(lambda block: block.target), 0 * offset
    if solution.absorbed:
        found.append(_balance(twin))
    if not len(solution.coef):
        return found
    matrix = solution.design.dot(solution.root)
    sizes = np.sqrt(np.mean(matrix[twin.used] ** 2, axis=0))
    unit = solution.estimator.unit(response) if twin.family is None else 1.0
    results = twin.results(matrix / sizes, response / unit, offset)
    to_raw, centre = solution.to_raw(solution.root / sizes) * unit, design.basis.shift.response
    return _coefficients(twin, results, to_raw, centre) + _measures(twin, results) + found


def _balance(twin: Twin) -> Check:
    """Check the projection of absorbed factors, which statsmodels is handed ready-made."""
    solution = twin.solution
    assert solution.absorbed is not None
    twin.notes.append("The columns are within the absorbed factors, where residuals average zero.")
    errors = solution.design.collect(lambda block: solution.at(block).score)
    means = (np.bincount(cells, errors) / np.bincount(cells).clip(1) for cells in twin.rows.cells)
    size = float(np.std(errors)) + 1e-6 * solution.absorbed.size
    return Check("largest mean residual", max(np.abs(m).max() for m in means), 0.0, size)


def _coefficients(twin: Twin, results: Any, to_raw: Array, centre: float = 0.0) -> list[Check]:
    fit, solution, width = twin.fit, twin.solution, to_raw.shape[1]
    params = to_raw @ np.asarray(results.params)[:width] + centre * (np.arange(len(to_raw)) == 0)
    cov = np.asarray(results.cov_params())[:width, :width]
    errors = np.sqrt(np.einsum("ij,ij->i", to_raw @ cov, to_raw))
    df = getattr(results, "df_resid_inference", results.df_resid)
    theirs = replace(fit, df=df).columns(params[fit.shown], errors[fit.shown], 0.05)
    ours = fit.columns(fit.params, fit.bse, 0.05)
    if solution.is_perfect:
        twin.departs("the fit is perfect, so its tests are NaN rather than of rounding error")
    is_moot = solution.is_perfect or (twin.is_firth and solution.family is POISSON)
    found, largest = [], np.abs(fit.params[np.isfinite(fit.params)]).max(initial=0)
    for name, mine, other in zip(fit.names, ours, theirs, strict=True):
        if np.isfinite(mine[0]) or not (solution.null or solution.separation):
            is_excused = is_moot or bool(np.isnan(mine[1]) and np.isnan(other[1]))
            floor = largest if solution.is_perfect else other[1]
            found.append(Check(f"params[{name}]", mine[0], other[0], floor))
            found.append(Check(f"bse[{name}]", mine[1], other[1], 0.0, is_excused))
            found.append(Check(f"pvalues[{name}]", mine[3], other[3], 0.1, is_excused))
    return found


def _measures(twin: Twin, results: Any) -> list[Check]:
    solution, rows = twin.solution, twin.rows
    # statsmodels fitted other rows or other columns, so these are of another model.
    skipped = set(_MEASURES[1:]) if twin.is_firth else set()
    skipped |= {"rsquared", "rsquared_adj", "fvalue", "aic"} if solution.absorbed else set()
    skipped |= {"aic", "df_resid"} if solution.separation else set()
    excused = set(_MEASURES[1:]) if solution.is_perfect else set()
    is_share = rows.trials is not None or not np.isin(rows.response, (0, 1)).all()
    is_normal_glm = solution.style != "linear" or rows.frequencies is not None
    if twin.family and (
        (twin.family.is_binomial and is_share)
        or (twin.family is GAUSSIAN and is_normal_glm and rows.weights is not None)
    ):
        excused |= {"llf", "aic"}
        twin.departs("with these weights the log-likelihood's constant is R's")
    if getattr(solution.estimator, "estimates_alpha", False):
        excused.add("aic")
        twin.departs("statsmodels was given our alpha, which our AIC counts as a parameter")
    found = []
    for name in _MEASURES:
        ours = None if name in skipped else optional(twin.fit, name)
        if ours is None or not (np.isfinite(ours) or name in excused):
            continue
        if not np.isnan(theirs := float(np.squeeze(getattr(results, name, np.nan)))):
            found.append(Check(name, float(ours), theirs, _FLOORS.get(name, 0.0), name in excused))
    return found
