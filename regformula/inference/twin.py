"""The statsmodels model that corresponds to a fit, and the departures between the two."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Array, to_pandas
from regformula.design.block import times
from regformula.errors import Error
from regformula.estimators.backend import Statsmodels
from regformula.inference.covariance import default_lags, with_covariance
from regformula.inference.fit import Fit
from regformula.numerics.families import BINOMIAL, GAUSSIAN, POISSON


class Twin:
    """Fits a model again with statsmodels.

    Attributes
    ----------
    fit : Fit
        Ours; with the classical covariance, if statsmodels has no equal of its own.
    family : Family, optional
        None if the fit was statsmodels' in the first place.
    used : ndarray
        Which rows statsmodels gets.
    notes : list of str
        The departures met so far.
    """

    def __init__(self, fit: Fit) -> None:
        solution = fit.solution
        self.fit, self.solution, self.rows = fit, solution, solution.design.held("validate()")
        self.is_firth = getattr(solution.estimator, "firth", False)
        self.notes: list[str] = []
        self.family = solution.family
        if solution.family is None and not isinstance(solution.estimator, Statsmodels):
            self.family = {"identity": GAUSSIAN, "log": POISSON}.get(solution.link.name, BINOMIAL)
            self.notes.append(f"{solution.name} is compared with a {self.family.name} model.")
        self.used = np.ones(self.rows.size, dtype=bool)
        if solution.separation:
            self.used = np.isfinite(solution.design.collect(solution.predictor))
            self.departs("separated terms are infinite, so their rows are left out")
        if solution.null:
            self.departs("aliased columns are NaN and left out, where statsmodels shares an effect")
        if solution.design.table.tally.weightless:
            self.departs("rows of zero weight are not counted, so statsmodels did not get them")
        self._covariance = self._covariance_arguments()
        if fit.use_t and (solution.style == "glm" or fit.cov_type not in ("nonrobust", "HAC")):
            self.departs("tests use t, so statsmodels was given use_t=True")

    def departs(self, reason: str) -> None:
        """Record a deliberate difference."""
        self.notes.append(f"Departure: {reason}.")

    def _covariance_arguments(self) -> dict[str, Any]:
        fit, solution, rows = self.fit, self.solution, self.rows
        if fit.cov_type == "nonrobust":
            return {}
        if not self._has_same_sandwich():
            self.departs(
                f"statsmodels has no equal of these {fit.cov_type} errors (in a GLM ours follow "
                "R's sandwich, and with absorbed factors fixest), so the classical ones are checked"
            )
            self.fit = with_covariance(solution, use_t=fit.use_t)
            return {}
        options = {k: v for k, v in fit.options.items() if k not in ("cov_type", "use_t")}
        if fit.cov_type == "cluster":
            codes = [pd.factorize(way)[0] for way in rows.clusters]
            options["groups"] = codes[0] if len(codes) == 1 else np.column_stack(codes)
        if fit.cov_type == "HAC":
            options.setdefault("maxlags", default_lags(rows.size))
        return {"cov_type": fit.cov_type, "cov_kwds": options}

    def _has_same_sandwich(self) -> bool:
        fit, solution, rows = self.fit, self.solution, self.rows
        if solution.absorbed or solution.separation or fit.cov_type == "bootstrap":
            return False
        if rows.frequencies is not None or fit.unknown is not None:
            return False
        if solution.family is None or solution.style == "linear":
            return True
        has_same_bread = solution.family.is_natural(solution.link) or solution.observed
        return has_same_bread and rows.weights is None and fit.cov_type in ("HC0", "cluster", "HAC")

    def patsy_matrix(self, formula: str) -> Array | str:
        """Return patsy's design if it is the same as ours, or else the reason why not."""
        import patsy

        solution, design, origin = self.solution, self.solution.design, self.solution.design.origin
        assert origin is not None and origin.head is not None
        if origin.request.focal or "degree" in solution.details:
            formula = str(replace(design.schema.formula, removed=()))
        if solution.null or solution.separation or solution.absorbed:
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
            self.departs(f"the event is {design.schema.event}, not the first level")
        return np.asarray(x[design.names])

    def results(self, matrix: Array, response: Array, offset: Array) -> Any:
        """Return statsmodels' results on some columns."""
        import statsmodels.api as sm

        solution, rows, used = self.solution, self.rows, self.used
        options = {**self._covariance, "use_t": self.fit.use_t}
        if self.family is None:
            given = {**solution.options, **self._covariance}
            return solution.estimator.results(solution.design, response, matrix, **given)
        if solution.style != "glm" and self.family is GAUSSIAN and rows.frequencies is None:
            has_constant = bool(self.fit.statistics.k_constant) and not solution.absorbed
            model = sm.WLS(
                response - offset, matrix, solution.design.weights, hasconst=has_constant
            )
            if solution.absorbed:
                model.df_resid = solution.df_resid
            return model.fit(**options)
        if solution.observed and rows.weights is None and not self.is_firth:
            model = sm.Probit(response[used], matrix[used], offset=offset[used])
            return model.fit(disp=0, tol=1e-12, maxiter=200, **options)
        return self._glm_results(matrix, response, offset, options)

    def _glm_results(self, matrix: Array, y: Array, offset: Array, options: dict[str, Any]) -> Any:
        import statsmodels.api as sm

        solution, ours, used = self.solution, self.family, self.used
        assert ours is not None
        link = getattr(sm.families.links, solution.link.title)()
        title = "Poisson" if ours.alpha == 0 else ours.title.removeprefix("Quasi")
        alpha = {"alpha": ours.alpha} if ours.alpha else {}
        family = getattr(sm.families, title)(link, check_link=False, **alpha)
        # Our answer is a start in the link's domain. statsmodels moves on if it is wrong.
        eta = solution.design.collect(solution.predictor)
        start = np.linalg.lstsq(matrix[used], (eta - offset)[used])[0]
        weights, repeats = solution.design.weights, times(self.rows.frequencies, np.ones(len(y)))
        if self.is_firth:
            y, weights = self._firth_data(matrix, y, weights, family.weights(family.fitted(eta)))
        model = sm.GLM(
            y[used],
            matrix[used],
            family,
            offset[used],
            freq_weights=repeats[used],
            var_weights=(weights / repeats)[used],
        )
        if solution.separation or solution.absorbed:
            model.df_resid = solution.df_resid
        scale = "X2" if ours.has_scale else 1.0
        results = model.fit(start, 1000, tol=1e-13, tol_criterion="params", scale=scale, **options)
        if solution.observed and not self.is_firth:
            return model.fit(results.params, method="newton", disp=0, **options)
        return results

    def _firth_data(
        self, matrix: Array, y: Array, weights: Array, information: Array
    ) -> tuple[Array, Array]:
        """Return the augmented response and weights, whose maximum is Firth's estimate."""
        assert self.family is not None
        if not self.family.is_natural(self.solution.link):
            raise Error("statsmodels cannot check Firth's method with this link.")
        self.departs("statsmodels lacks Firth's method, so it fits the equivalent augmented data")
        whitened = np.linalg.qr(matrix * np.sqrt(weights * information)[:, None])[0]
        share = (whitened**2).sum(axis=1) / weights
        if self.family.is_binomial:
            return (y + share / 2) / (1 + share), weights * (1 + share)
        return y + share / 2, weights
