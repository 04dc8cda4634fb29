"""Compare each quantity of a fit with that of its twin in statsmodels."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.compat.twin import Arrays, Departure, Twin
from regformula.compat.twins import GLMTwin, LeastSquaresTwin
from regformula.core.capabilities import Focus
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor
from regformula.data.values import Array, to_pandas
from regformula.errors import Error
from regformula.inference.covariance import with_covariance
from regformula.inference.residuals import residuals
from regformula.inference.sandwich import default_lags
from regformula.numerics.factorization import factorize
from regformula.numerics.families import BINOMIAL, POISSON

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
    needed: int = Twin.digits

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
        case = _Case(fit)
        found, how = case.through_formula(formula), "statsmodels read the formula, with patsy"
        if isinstance(found, str):
            how = f"statsmodels was run on our design matrix, standardised: {found}"
            found = case.on_standardised_matrix()
    needed = case.twin.digits
    departures = [f"Departure: {departure.reason}." for departure in case.departures]
    notes = [f"{how}. Agreement means {needed} digits or more.", *case.notes, *departures]
    return [replace(check, needed=needed) for check in found], list(dict.fromkeys(notes))


class _Case:
    """One comparison of a fit with its twin.

    Attributes
    ----------
    fit : Fit
        Ours; with the classical covariance, if statsmodels has no equal of its own.
    used : ndarray
        Which rows statsmodels gets.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit, self.rows, self.main = fit, fit.design.held("validate()"), fit.working.main
        self.notes: list[str] = []
        self.twin = fit.find(Twin) or self._twin_by_link()
        self.departures = self.twin.departures(fit)
        self.used = np.ones(self.rows.size, dtype=bool)
        if self.main.separation:
            self.used = np.isfinite(fit.design.collect(fit.linear)[0])
            reason = "separated terms are infinite, so their rows are left out"
            self.departures.append(Departure(reason, skipped=("aic", "df_resid")))
        if self.main.null:
            self._depart("aliased columns are NaN and left out, where statsmodels shares an effect")
        if fit.design.table.tally.weightless:
            self._depart("rows of zero weight are not counted, so statsmodels did not get them")
        if fit.is_perfect:
            reason = "the fit is perfect, so its tests are NaN rather than of rounding error"
            self.departures.append(Departure(reason, ("bse", "pvalues", *_MEASURES[1:])))
        self.options = self._covariance_arguments()
        if fit.covariance.use_t and fit.covariance.name not in ("nonrobust", "HAC"):
            self._depart("tests use t, so statsmodels was given use_t=True")

    def _depart(self, reason: str) -> None:
        self.departures.append(Departure(reason))

    def _twin_by_link(self) -> Twin:
        fit = self.fit
        if len(fit.working.predictors) > 1:
            raise Error(f"statsmodels has no twin of {fit.name}, so validate() cannot judge it.")
        if fit.link.name == "identity":
            self.notes.append(f"{fit.name} is compared with a gaussian model.")
            return LeastSquaresTwin()
        family = POISSON if fit.link.name == "log" else BINOMIAL
        self.notes.append(f"{fit.name} is compared with a {family.name} model.")
        return GLMTwin(family, is_discrete=True)

    def _covariance_arguments(self) -> dict[str, Any]:
        fit, rows, covariance = self.fit, self.rows, self.fit.covariance
        if covariance.name == "nonrobust" or (covariance.is_own and not covariance.options):
            return {}
        is_plain = not (self.main.absorbed or self.main.separation or rows.frequencies is not None)
        is_sandwich = covariance.name != "bootstrap" and covariance.unknown is None
        if not (is_plain and is_sandwich and self.twin.has_same_sandwich(fit)):
            self._depart(
                f"statsmodels has no equal of these {covariance.name} errors (in a GLM ours follow "
                "R's sandwich, and with absorbed factors fixest), so the classical ones are checked"
            )
            self.fit = with_covariance(fit, use_t=covariance.use_t)
            return {}
        options = {k: v for k, v in covariance.options.items() if k not in ("cov_type", "use_t")}
        if covariance.name == "cluster":
            codes = [pd.factorize(way)[0] for way in rows.clusters]
            options["groups"] = codes[0] if len(codes) == 1 else np.column_stack(codes)
        if covariance.name == "HAC":
            options.setdefault("maxlags", default_lags(rows.size))
        return {"cov_type": covariance.name, "cov_kwds": options}

    def _results(self, matrix: Array, response: Array, offset: Array) -> Any:
        arrays = Arrays(matrix, response, offset, self.used)
        return self.twin.results(self.fit, arrays, **self.options)

    def through_formula(self, formula: str) -> list[Check] | str:
        """Return the checks on patsy's design, or the reason why they cannot be made there."""
        matrix, design = self._patsy_matrix(formula), self.fit.design
        if isinstance(matrix, str):
            return matrix
        try:
            results = self._results(matrix, design.response, design.offset)
        except (ValueError, np.linalg.LinAlgError):
            return "it fails on the raw columns"
        found = self._coefficients(results, np.eye(matrix.shape[1])) + self._measures(results)
        is_hard = np.linalg.cond(np.column_stack([matrix, design.response])) > 1e4
        if is_hard and any(check.verdict == "DIFFERS" for check in found):
            return "the raw columns are so ill-conditioned that it may lose digits"
        return found

    def _patsy_matrix(self, formula: str) -> Array | str:
        """Return patsy's design if it is the same as ours, or else the reason why not."""
        import patsy

        design, origin = self.fit.design, self.fit.design.origin
        assert origin is not None and origin.head is not None
        if self.fit.find(Focus) or self.fit.statistic("degree"):
            formula = str(replace(design.schema.formula, removed=()))
        if self.main.null or self.main.separation or self.main.absorbed:
            return "its formula interface does not have this model"
        # patsy runs a formula as Python, which is not safe for a stranger's or for odd names.
        if not origin.scope.trusted or "`" in formula:
            return "this formula is not one to hand to patsy"
        frame = pd.DataFrame({k: to_pandas(value) for k, value in origin.head.columns.items()})
        names = patsy.EvalEnvironment([origin.scope.names, {"np": np, "pd": pd}])
        try:
            y, x = patsy.dmatrices(formula, frame, names, return_type="dataframe")
        except Exception:
            return "its formula interface cannot read this formula"
        ours = design.with_layout(design.layout).dense()
        is_same = sorted(x.columns) == sorted(design.names) and x.shape == ours.shape
        if not is_same or not np.allclose(x[design.names], ours, 1e-9, 1e-12):
            return "it builds another design from this formula, by a departure in the manual"
        if y.shape[1] == 1 and not np.allclose(y.iloc[:, 0], design.response, 1e-12, 0):
            return "it reads the response in another way"
        if y.shape[1] > 1 and design.schema.event:
            self._depart(f"the event is {design.schema.event}, not the first level")
        return np.asarray(x[design.names])

    def on_standardised_matrix(self) -> list[Check]:
        """Return the checks on orthonormal columns, whose estimates map back to ours."""
        fit = self.fit
        design, predictor, root = fit.design, self.main, fit.working.root
        if root is None:
            factors = factorize(design.shifted())
            design, root = factors.design, factors.root
            predictor = LinearPredictor(design.basis, null=factors.null)
        found = [self._balance()] if self.main.absorbed else []
        if not len(root):
            return found
        matrix, (response, offset, unit) = design.dot(root), self.twin.standardised(fit)
        sizes = np.sqrt(np.mean(matrix[self.used] ** 2, axis=0))
        results = self._results(matrix / sizes, response / unit, offset)
        to_raw, centre = predictor.to_raw(root / sizes) * unit, fit.design.basis.shift.response
        return self._coefficients(results, to_raw, centre) + self._measures(results) + found

    def _balance(self) -> Check:
        """Check the projection of absorbed factors, which statsmodels is handed ready-made."""
        self.notes.append(
            "The columns are within the absorbed factors, where residuals average zero."
        )
        errors = self.fit.design.weights * residuals(self.fit, "response")
        means = [np.bincount(c, errors) / np.bincount(c).clip(1) for c in self.rows.cells]
        size = float(np.std(errors)) + 1e-6 * float(np.linalg.norm(self.fit.design.response))
        return Check("largest mean residual", max(np.abs(m).max() for m in means), 0.0, size)

    def _is_excused(self, name: str) -> bool:
        return any(name in departure.excused for departure in self.departures)

    def _coefficients(self, results: Any, to_raw: Array, centre: float = 0.0) -> list[Check]:
        fit, width = self.fit, to_raw.shape[1]
        params = to_raw @ np.asarray(results.params)[:width]
        params[0] += centre
        cov = np.asarray(results.cov_params())[:width, :width]
        errors = np.sqrt(np.einsum("ij,ij->i", to_raw @ cov, to_raw))
        df = getattr(results, "df_resid_inference", results.df_resid)
        theirs = replace(
            fit.coefficients, values=params[fit.shown], errors=errors[fit.shown], df=df
        )
        found, largest = [], np.abs(fit.params[np.isfinite(fit.params)]).max(initial=0)
        rows = zip(fit.names, fit.coefficients.columns(0.05), theirs.columns(0.05), strict=True)
        for name, mine, other in rows:
            if np.isfinite(mine[0]) or not (self.main.null or self.main.separation):
                is_excused = self._is_excused("bse") or bool(np.isnan([mine[1], other[1]]).all())
                floor = largest if fit.is_perfect else other[1]
                found.append(Check(f"params[{name}]", mine[0], other[0], floor))
                found.append(Check(f"bse[{name}]", mine[1], other[1], 0.0, is_excused))
                found.append(Check(f"pvalues[{name}]", mine[3], other[3], 0.1, is_excused))
        return found

    def _measures(self, results: Any) -> list[Check]:
        # Where statsmodels fitted other rows or other columns, some are of another model.
        skipped = {name for departure in self.departures for name in departure.skipped}
        if self.main.absorbed:
            skipped |= {"rsquared", "rsquared_adj", "fvalue", "aic"}
        found = []
        for name in _MEASURES:
            ours = None if name in skipped else self.fit.statistic(name)
            is_excused = self._is_excused(name)
            if ours is None or not (np.isfinite(ours) or is_excused):
                continue
            if not np.isnan(theirs := float(np.squeeze(getattr(results, name, np.nan)))):
                found.append(Check(name, float(ours), theirs, _FLOORS.get(name, 0.0), is_excused))
        return found
