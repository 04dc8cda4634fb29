"""Any statsmodels model class as an estimator."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from regformula.compat.twins import Recipe, Twin
from regformula.core.capabilities import Comparable, Conventions, OwnCovariance
from regformula.core.fit import Estimate, Fit
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import InMemory
from regformula.errors import ConvergenceError, DataError, Error, SeparationError, count, listing
from regformula.formula.terms import Formula
from regformula.numerics.factorization import factorize
from regformula.numerics.glm.deviance import GlmLikelihood
from regformula.numerics.glm.families import family_of
from regformula.numerics.glm.irls import GlmSearch
from regformula.numerics.links import LINKS, Link

_STATISTICS = (
    "rsquared rsquared_adj fvalue f_pvalue ssr ess scale llf llnull llr llr_pvalue aic bic "
    "deviance null_deviance pearson_chi2 prsquared"
).split()
_ARGUMENTS = {"weights": ("var_weights", "weights"), "offset": ("offset",)}
# What the classes that are fitted by maximum likelihood take through **kwargs. The others accept
# these too, but ignore them.
_THROUGH_KWARGS = frozenset("cov_type cov_kwds use_t tol gtol atol rtol tol_criterion".split())
# Options that have a value for each parameter, or for none, however long they are.
_NOT_BY_ROW = ("start_params", "alpha")
# The families with no free dispersion. The backend takes a binomial response as one column.
_COUNT_FAMILIES = ("Binomial", "Poisson", "NegativeBinomial")
_SANDWICHES = ("HC0", "HC1", "HC2", "HC3")
# Predictions agree if they are within this share of themselves,
_SAME_MEAN = 1e-7
# or within this share of the largest.
_NEAR_ZERO = 1e-10
# A mean this near the end of its range may belong to a separated row.
_AT_THE_EDGE = 1e-6


class Statsmodels:
    """Fit with one of statsmodels' model classes, and keep regformula's formulas and tables.

    Parameters
    ----------
    cls : type
        A class such as ``sm.RLM`` or ``sm.QuantReg``, with one linear predictor.
    **fit_options
        Passed to its ``fit`` method, or to the class if only that names them (``M=``, ``family=``).

    Examples
    --------
    >>> import regformula as rf
    >>> import statsmodels.api as sm
    >>> trimmed = rf.Statsmodels(sm.RLM, M=sm.robust.norms.TrimmedMean())
    >>> data = {"y": [1.0, 2.0, 3.0, 4.0, 5.0, 900.0]}
    >>> rf.model("y ~ 1", data, trimmed).fit().params.round(2).tolist()
    [3.0]
    """

    def __init__(self, cls: type[Any], **fit_options: Any) -> None:
        self.cls = cls
        made, fitted = (inspect.signature(f).parameters for f in (cls.__init__, cls.fit))
        self.model_options = {k: v for k, v in fit_options.items() if k in made and k not in fitted}
        self.fit_options = {k: v for k, v in fit_options.items() if k not in self.model_options}
        self._check_known(self.fit_options)
        if "disp" in fitted:
            self.fit_options.setdefault("disp", 0)
        # The classes take **kwargs and drop what they do not know, so only named ones count.
        self.arguments = {
            role: name for role, names in _ARGUMENTS.items() for name in names if name in made
        }
        is_least_squares = cls.__name__ in ("OLS", "WLS")
        self.supports = frozenset([*self.arguments, *(_SANDWICHES if is_least_squares else ())])

    def needs(self, formula: Formula) -> Needs:
        """Say whether a GLM's response is counts, on which the meaning of ``weights=`` depends."""
        family = type(self.model_options.get("family")).__name__
        return Needs(formula, "counts" if family in _COUNT_FAMILIES else "numbers")

    def _check_known(self, options: Mapping[str, Any]) -> None:
        from statsmodels.base.model import GenericLikelihoodModel
        from statsmodels.discrete.discrete_model import DiscreteModel
        from statsmodels.genmod.generalized_linear_model import GLM

        parameters = inspect.signature(self.cls.fit).parameters.values()
        known = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - {"self"}
        if issubclass(self.cls, (DiscreteModel, GenericLikelihoodModel, GLM)):
            known |= _THROUGH_KWARGS
        if unknown := options.keys() - known:
            raise TypeError(
                f"{self.cls.__name__} has no argument {listing(sorted(unknown))}, and would ignore "
                f"it. Its fit() takes {listing(sorted(known), 20, quote=False)}."
            )

    def fit(self, design: Design, **options: Any) -> Estimate:
        """Estimate the coefficients, without the aliased columns."""
        self._check_known(options)
        factors = factorize(design.shifted())
        working, kept = factors.design, factors.design.basis.kept
        if not len(kept):
            raise DataError("Every column is zero, so there is nothing to estimate.")
        predictor = LinearPredictor(working.basis, null=factors.null)
        # statsmodels gets the raw columns, so that its numbers are the usual ones, unless their
        # units or collinearity would cost it digits.
        exog, to_working = design.dense()[:, kept], np.linalg.inv(predictor.gradients[kept])
        unit = self._unit(design.response)
        if unit != 1 or np.linalg.cond(exog.T @ exog) > 1e13:
            to_working = factors.root * np.sqrt(len(exog))
            exog = working.dot(to_working)
        arguments = self._arguments_for(design)
        try:
            model = self.cls(design.response / unit, exog, **arguments)
        except ValueError as error:
            raise DataError(f"statsmodels' {self.cls.__name__} failed: {error}") from error
        results = self._run(design, model, options)
        self._check_converged(results, {**self.fit_options, **options})
        if np.ndim(results.params) != 1:
            raise Error(f"{self.cls.__name__} has several equations, which is not supported.")
        params, width = np.asarray(results.params), len(kept)
        link = self._link(results, exog @ params[:width] + design.offset)
        _check_finite_optimum(design, link, np.asarray(results.predict()))
        # Parameters beyond the coefficients, such as alpha, are reported as they are.
        further = [LinearPredictor.constant(name) for name in model.exog_names[width : len(params)]]
        change = block_diag(to_working * unit, np.eye(len(further)))
        cov = change @ np.asarray(results.cov_params()) @ change.T
        settings = {k: v for k, v in {**self.fit_options, **options}.items() if "cov_" not in k}
        return Estimate.of(
            Working.of([predictor, *further], change @ params, cov),
            results.df_resid,
            name=self.cls.__name__,
            use_t=bool(results.use_t),
            link=link,
            statistics=_statistics(results),
            capabilities=[Twin(self._recipe)],
            own_covariance=_own_covariance(results),
            comparable=Comparable((self.cls.__name__, link.name, repr(sorted(settings.items())))),
            conventions=_conventions(self.cls),
        )

    def _recipe(self, fit: Fit) -> Recipe:
        """Use the same class again, on the columns that ``validate`` chooses."""
        design, unit = fit.design, self._unit(fit.design.response)
        return Recipe(
            self.cls,
            design.response,
            lambda model: self._run(design, model, fit.options),
            self._arguments_for(design),
            standardised=(design.response / unit, unit),
            # Quantile regression stops iterating at a change of 1e-6, so differs from itself.
            digits=4 if self.cls.__name__ == "QuantReg" else Recipe.digits,
        )

    def _unit(self, response: Array) -> float:
        """Return what to divide the response by: QuantReg's tolerances are absolute."""
        spread = float(np.std(response))
        return spread if self.cls.__name__ == "QuantReg" and 0 < spread < 0.1 else 1.0

    def _arguments_for(self, design: Design) -> dict[str, Any]:
        """Return the class's keywords: those given, and a design's weights and offset."""
        inputs = design.schema.inputs
        given = {"weights": inputs.weights or inputs.sampling_weights, "offset": inputs.offsets}
        arrays = {k: getattr(design, role) for role, k in self.arguments.items() if given[role]}
        if twice := arrays.keys() & self.model_options.keys():
            raise Error(f"{listing(twice)} is given to both the model and the estimator. Keep one.")
        return arrays | _aligned(self.model_options, design)

    def _run(self, design: Design, model: Any, options: Mapping[str, Any]) -> Any:
        """Return statsmodels' results for its model of a design's rows."""
        options = _aligned({**self.fit_options, **options}, design)
        try:
            return model.fit(**options)
        except (ValueError, np.linalg.LinAlgError) as error:
            raise DataError(f"statsmodels' {self.cls.__name__} failed: {error}") from error

    def _check_converged(self, results: Any, options: dict[str, Any]) -> None:
        report = getattr(results, "mle_retvals", None) or {}
        converged = report.get("converged", getattr(results, "converged", True))
        limits = inspect.signature(self.cls.fit).parameters
        if self.cls.__name__ == "QuantReg":
            converged = results.iterations < options.get("max_iter", limits["max_iter"].default)
        elif self.cls.__name__ == "RLM":
            converged = results.fit_history["iteration"] < options.get(
                "maxiter", limits["maxiter"].default
            )
        if not converged:
            raise ConvergenceError(
                f"statsmodels' {self.cls.__name__} did not converge. Raise its limit on iterations."
            )

    def _link(self, results: Any, eta: Array) -> Link:
        """Return the link that reproduces the class's own predictions."""
        predicted = np.asarray(results.predict())
        with np.errstate(all="ignore"):
            for link in LINKS.values():
                if predicted.shape == eta.shape and np.allclose(
                    link.inverse(eta), predicted, _SAME_MEAN, _NEAR_ZERO * np.abs(predicted).max()
                ):
                    return link
        raise Error(
            f"{self.cls.__name__} does not predict by a known link, so it is not supported."
        )


def _check_finite_optimum(design: Design, link: Link, means: Array) -> None:
    """Raise if rows separate, which statsmodels may report as convergence."""
    if np.isnan(link.limits[0]) or design.response.min() < 0:
        return
    is_binomial = link.limits[1] == 1
    room = np.minimum(means, 1 - means) if is_binomial else means / means.mean()
    if room.min() < _AT_THE_EDGE:
        family, link = family_of("binomial" if is_binomial else "poisson", link)
        search = GlmSearch(GlmLikelihood(design.shifted(), family, link), maxiter=200, tol=1.0)
        if separation := search.optimum(*search.run(), observed=False).separation:
            raise SeparationError(
                f"Separation: {count(separation.rows, 'row')} can be predicted perfectly, "
                "so some terms have no finite estimate. Use rf.glm to get the limits of the others."
            )


def _conventions(cls: type[Any]) -> Conventions:
    from statsmodels.discrete.discrete_model import DiscreteModel

    return Conventions("linear" if issubclass(cls, DiscreteModel) else "mean")


def _own_covariance(results: Any) -> OwnCovariance | None:
    name = getattr(results, "cov_type", "nonrobust")
    if name == "nonrobust":
        return None
    df = getattr(results, "df_resid_inference", None)
    return OwnCovariance(name, f"of type {name}, from statsmodels", df)


def _aligned(options: Mapping[str, Any], design: Design) -> dict[str, Any]:
    """Return options with each array that has a value for each row cut to the fitted rows."""
    aligned = dict(options)
    for name, value in options.items():
        if isinstance(value, Mapping):
            aligned[name] = _aligned(value, design)
        elif name not in _NOT_BY_ROW and not isinstance(value, str) and np.ndim(value):
            aligned[name] = _in_fitted_rows(name, value, design)
    return aligned


def _in_fitted_rows(name: str, values: Any, design: Design) -> Array:
    table = design.table
    if not isinstance(table, InMemory) or table.labels is None:
        raise Error(
            f"{name}= has a value for each row, so it cannot follow rows that are resampled or "
            "read in chunks. Give weights, offsets and clusters to the model or to its fit()."
        )
    if isinstance(values, (pd.Series, pd.DataFrame)) and not values.index.equals(table.labels):
        if not (values.index.is_unique and table.index.isin(values.index).all()):
            raise DataError(f"{name}= lacks the labels of some fitted rows, or repeats them.")
        return np.asarray(values.loc[table.index])
    values = np.asarray(values)
    if len(values) == len(table.labels):
        return np.asarray(values[table.places])
    if len(values) != table.rows.size:
        raise DataError(f"{name}= has {len(values):,} values for {len(table.labels):,} rows.")
    return np.asarray(values)


def _statistics(results: Any) -> dict[str, Any]:
    found = {}
    for name in _STATISTICS:
        try:
            value = float(getattr(results, name))
        except (AttributeError, NotImplementedError):
            continue
        if np.isfinite(value):
            found[name] = value
    # QuantReg inherits these from least squares, where they mean something else.
    if type(results).__name__.startswith("Regression") and "prsquared" in found:
        return {"prsquared": found["prsquared"]}
    return found
