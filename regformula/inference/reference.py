"""Fit the same model with statsmodels, and compare each quantity."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Array, to_pandas
from regformula.design.block import times
from regformula.design.rows import Held
from regformula.errors import Error
from regformula.estimators.backend import Statsmodels
from regformula.estimators.factorization import factorize
from regformula.estimators.families import BINOMIAL, GAUSSIAN, POISSON
from regformula.inference.covariance import default_lags, with_covariance
from regformula.inference.fit import Fit
from regformula.inference.measures import optional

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
        return "ok" if self.digits >= _DIGITS else "departure" if self.is_departure else "DIFFERS"


def checks(fit: Fit, formula: str) -> tuple[list[Check], list[str]]:
    """Return the comparisons, and notes on how they were made."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reference = _Reference(fit)
        found, how = reference.through_formula(formula)
        if found is None:
            found = reference.on_standardised_matrix()
            how = f"statsmodels was run on our design matrix, standardised: {how}."
    return found, [
        f"{how} Agreement means {_DIGITS} digits or more.",
        *dict.fromkeys(reference.notes),
    ]


class _Reference:
    """The statsmodels model that corresponds to a fit, and the departures between the two."""

    def __init__(self, fit: Fit) -> None:
        import statsmodels.api as sm

        self.sm, self.fit, self.solution = sm, fit, fit.solution
        self.notes: list[str] = []
        solution = fit.solution
        self.rows = solution.design.held("validate()")
        self.is_firth = getattr(solution.estimator, "firth", False)
        self.family = solution.family
        if solution.family is None and not isinstance(solution.estimator, Statsmodels):
            default = {"identity": GAUSSIAN, "log": POISSON}.get(solution.link.name, BINOMIAL)
            self.family = default
            self.notes.append(
                f"{solution.name} is compared with the {default.name} maximum-likelihood fit."
            )
        self.covariance = self._covariance()
        self.is_used = np.ones(self.rows.size, dtype=bool)
        if solution.separation:
            self.is_used = np.isfinite(solution.design.collect(solution.predictor))
            self.notes.append(
                "Departure: separated terms are infinite. The rest are checked without the separated rows."
            )
        if solution.null:
            self.notes.append(
                "Departure: aliased columns are NaN, where statsmodels shares their effect out. The rest are checked without them."
            )

    def _covariance(self) -> dict[str, Any]:
        """Return statsmodels' arguments for this covariance, or fall back on the classical one."""
        fit, solution, rows = self.fit, self.solution, self.rows
        options = {k: v for k, v in fit.options.items() if k not in ("cov_type", "use_t")}
        if fit.cov_type == "nonrobust":
            return {}
        is_natural = solution.family is not None and solution.family.is_natural(solution.link)
        is_same = solution.style == "linear" or (
            (is_natural or solution.observed)
            and rows.weights is None
            and fit.cov_type in ("HC0", "cluster", "HAC")
        )
        is_odd = (
            solution.absorbed
            or solution.separation
            or rows.frequencies is not None
            or fit.unknown is not None
        )
        if not is_same or is_odd or fit.cov_type == "bootstrap":
            self.notes.append(
                f"Departure: statsmodels has no equal of these {fit.cov_type} errors (in a GLM ours follow R's "
                "sandwich, and with absorbed factors fixest), so the classical ones are checked."
            )
            self.fit = with_covariance(solution, use_t=fit.use_t)
            return {}
        if fit.cov_type == "cluster":
            codes = [pd.factorize(way)[0] for way in rows.clusters]
            options["groups"] = codes[0] if len(codes) == 1 else np.column_stack(codes)
        if fit.cov_type == "HAC":
            options.setdefault("maxlags", default_lags(rows.size))
        return {"cov_type": fit.cov_type, "cov_kwds": options}

    def through_formula(self, formula: str) -> tuple[list[Check] | None, str]:
        """Return the checks through patsy, or None and the reason why not."""
        import patsy

        solution, design = self.solution, self.solution.design
        origin, table = design.origin, design.table
        assert origin is not None and origin.head is not None and isinstance(table, Held)
        if (
            solution.null
            or solution.separation
            or solution.absorbed
            or not origin.scope.trusted
            or "`" in formula
        ):
            return None, "its formula interface does not have this model"
        if origin.request.focal or "degree" in solution.details:
            formula = str(replace(design.schema.formula, removed=()))
        frame = pd.DataFrame(
            {name: to_pandas(value) for name, value in origin.head.columns.items()}
        )
        names = patsy.EvalEnvironment([origin.scope.names, {"np": np, "pd": pd}])
        try:
            y, x = patsy.dmatrices(
                formula if "`" not in formula else "", frame, names, return_type="dataframe"
            )
        except Exception:
            return None, "its formula interface cannot read this formula"
        ours = design.with_layout(design.layout).dense()
        if (
            sorted(x.columns) != sorted(design.names)
            or x.shape != ours.shape
            or not np.allclose(x[design.names], ours, 1e-9, 1e-12)
        ):
            return (
                None,
                "it builds another design from this formula (see the departures in the manual)",
            )
        if y.shape[1] == 1 and not np.allclose(y.iloc[:, 0], design.response, 1e-12, 0):
            return None, "it reads the response in another way"
        if y.shape[1] > 1 and design.schema.event:
            self.notes.append(
                f"Departure: the event is {design.schema.event}, where statsmodels models the first level."
            )
        matrix = x[design.names].to_numpy()
        try:
            found = self._compare(self._fit(matrix, design.response), np.eye(len(design.names)))
        except (ValueError, np.linalg.LinAlgError):
            return None, "it fails on the raw columns"
        if any(check.verdict == "DIFFERS" for check in found) and np.linalg.cond(matrix) > 1e4:
            return None, "the raw columns are so ill-conditioned that it may lose digits"
        return found, "statsmodels read the formula itself, with patsy."

    def on_standardised_matrix(self) -> list[Check]:
        """Return the checks on orthonormal columns, whose estimates map back to ours."""
        solution, design = self.solution, self.solution.design
        if solution.root is None:
            factors = factorize(design.shifted())
            solution = replace(
                solution, design=factors.design, root=factors.root, null=factors.null
            )
        assert solution.root is not None
        matrix, response = solution.design.dot(solution.root), design.response
        sizes = np.sqrt(np.mean(matrix[self.is_used] ** 2, axis=0))
        extra = []
        if solution.absorbed:
            response = design.collect(lambda block: block.target)
            self.notes.append(
                "statsmodels got the columns within the absorbed factors. That the residuals average zero in every level shows those to be right."
            )
            residuals = times(
                self.rows.weights, design.collect(lambda block: solution.at(block).residual)
            )
            worst = max(
                np.abs(np.bincount(c, residuals) / np.bincount(c).clip(1)).max()
                for c in self.rows.cells
            )
            extra.append(
                Check(
                    "largest mean residual",
                    worst,
                    0.0,
                    float(np.std(residuals)) + 1e-6 * solution.absorbed.size,
                )
            )
        results = self._fit(matrix / sizes, response)
        return self._compare(results, solution.to_raw(solution.root / sizes)) + extra

    def _fit(self, matrix: Array, response: Array) -> Any:
        sm, solution, rows, used = self.sm, self.solution, self.rows, self.is_used
        weights = times(rows.weights, np.ones(rows.size))
        repeats = times(rows.frequencies, np.ones(rows.size))
        offset = np.zeros(rows.size) if solution.absorbed else solution.design.offset
        options = {**self.covariance, "use_t": self.fit.use_t}
        if self.family is None:
            return solution.estimator.results(solution.design, matrix, **self.covariance)
        if solution.style != "glm" and self.family is GAUSSIAN and rows.frequencies is None:
            model = sm.WLS(
                response - offset,
                matrix,
                weights,
                hasconst=bool(self.fit.statistics.k_constant) and not solution.absorbed,
            )
            if solution.absorbed:
                model.df_resid = solution.df_resid
            return model.fit(**options)
        if solution.observed and rows.weights is None and not self.is_firth:
            return sm.Probit(response[used], matrix[used], offset=offset[used]).fit(
                disp=0, tol=1e-12, maxiter=200, **options
            )
        link = getattr(sm.families.links, solution.link.title)()
        title = self.family.title.removeprefix("Quasi") if self.family.alpha != 0 else "Poisson"
        family = getattr(sm.families, title)(
            link, check_link=False, **({"alpha": self.family.alpha} if self.family.alpha else {})
        )
        start = np.linalg.lstsq(
            matrix[used], (solution.design.collect(solution.predictor) - offset)[used]
        )[0]
        if self.is_firth:
            response, weights = self._firth_data(
                matrix, response, weights, family, offset + matrix @ start
            )
        model = sm.GLM(
            response[used],
            matrix[used],
            family,
            offset[used],
            None,
            repeats[used],
            (weights / repeats)[used],
        )
        model.df_resid = (
            solution.df_resid if solution.separation or solution.absorbed else model.df_resid
        )
        scale = "X2" if self.family.has_scale else 1.0
        # Starting near our answer keeps statsmodels in the link's domain; it still has to find it.
        start = start if solution.family else None
        results = model.fit(start, 1000, tol=1e-13, tol_criterion="params", scale=scale, **options)
        return (
            model.fit(results.params, method="newton", disp=0, **options)
            if solution.observed and not self.is_firth
            else results
        )

    def _firth_data(
        self, matrix: Array, y: Array, weights: Array, family: Any, eta: Array
    ) -> tuple[Array, Array]:
        assert self.family is not None
        if not self.family.is_natural(self.solution.link):
            raise Error("statsmodels cannot check Firth's method with this link.")
        self.notes.append(
            "statsmodels has no Firth's method. It fits the augmented data, of which Firth's estimate is the maximum."
        )
        whitened = np.linalg.qr(
            matrix * np.sqrt(weights * family.weights(family.fitted(eta)))[:, None]
        )[0]
        share = (whitened**2).sum(axis=1) / weights
        return (
            ((y + share / 2) / (1 + share), weights * (1 + share))
            if self.family.is_binomial
            else (y + share / 2, weights)
        )

    def _compare(self, results: Any, to_raw: Array) -> list[Check]:
        fit, solution = self.fit, self.solution
        width, to_raw = to_raw.shape[1], to_raw[fit.shown]
        params = to_raw @ np.asarray(results.params)[:width]
        errors = np.sqrt(
            np.einsum(
                "ij,jk,ik->i",
                to_raw,
                np.asarray(results.cov_params())[:width, :width],
                to_raw,
                optimize=True,
            )
        )
        theirs = replace(fit, df=getattr(results, "df_resid_inference", results.df_resid))
        p_values = theirs.p_values(theirs.statistic(params, errors))
        ours = fit.columns(fit.params, fit.bse, 0.05)
        is_moot = solution.is_perfect or (self.is_firth and solution.family is POISSON)
        if solution.is_perfect:
            self.notes.append(
                "Departure: the fit is perfect, so its tests are NaN, where statsmodels shows rounding error."
            )
        if fit.use_t and (solution.style == "glm" or fit.cov_type not in ("nonrobust", "HAC")):
            self.notes.append(
                "Departure: tests use t where statsmodels defaults to the normal, so it was given use_t=True."
            )
        found, size = [], np.abs(fit.params[np.isfinite(fit.params)]).max(initial=0)
        for i, name in enumerate(fit.names):
            if (solution.family and not np.isfinite(fit.params[i])) or (
                solution.null and np.isnan(fit.params[i])
            ):
                continue
            found.append(
                Check(
                    f"params[{name}]",
                    ours[i, 0],
                    params[i],
                    size if solution.is_perfect else errors[i],
                )
            )
            found.append(
                Check(
                    f"bse[{name}]",
                    ours[i, 1],
                    errors[i],
                    is_departure=is_moot or self._both_nan(ours[i, 1], errors[i]),
                )
            )
            found.append(
                Check(
                    f"pvalues[{name}]",
                    ours[i, 3],
                    p_values[i],
                    0.1,
                    is_moot or self._both_nan(ours[i, 1], errors[i]),
                )
            )
        return found + self._measures(results)

    @staticmethod
    def _both_nan(ours: float, theirs: float) -> bool:
        return bool(np.isnan(ours) and np.isnan(theirs))

    def _measures(self, results: Any) -> list[Check]:
        solution, rows = self.solution, self.rows
        moot = set(_MEASURES[1:]) if solution.is_perfect else set()
        skipped = set(_MEASURES[1:]) if self.is_firth else set()
        skipped |= {"rsquared", "rsquared_adj", "fvalue", "aic"} if solution.absorbed else set()
        skipped |= {"aic", "df_resid"} if solution.separation else set()
        is_binomial = self.family is not None and self.family.is_binomial
        is_share = is_binomial and (
            rows.trials is not None or not np.isin(rows.response, (0, 1)).all()
        )
        is_weighted_normal = solution.style != "linear" or rows.frequencies is not None
        if is_share or (
            is_weighted_normal and rows.weights is not None and self.family is GAUSSIAN
        ):
            moot |= {"llf", "aic"}
            self.notes.append("Departure: with these weights the log-likelihood's constant is R's.")
        if getattr(solution.estimator, "estimates_alpha", False):
            moot.add("aic")
            self.notes.append(
                "Departure: statsmodels was given our alpha, which our AIC counts as a parameter."
            )
        if solution.design.table.tally.weightless:
            self.notes.append(
                "Departure: rows of zero weight are not counted, so statsmodels did not get them."
            )
        found = []
        for name in _MEASURES:
            ours = None if name in skipped else optional(self.fit, name)
            if ours is None or not (np.isfinite(ours) or name in moot):
                continue
            if not np.isnan(theirs := getattr(results, name, np.nan)):
                floor = _FLOORS.get(name, 0.0)
                found.append(
                    Check(name, float(ours), float(np.squeeze(theirs)), floor, name in moot)
                )
        return found
