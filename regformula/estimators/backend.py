"""Any statsmodels model class as an estimator."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import numpy as np

from regformula.data.values import Array
from regformula.design.design import Design
from regformula.errors import ConvergenceError, Error
from regformula.estimators.estimate import Estimate
from regformula.estimators.factorization import factorize
from regformula.estimators.links import LINKS, Link
from regformula.estimators.solution import Solution

_STATISTICS = (
    "rsquared rsquared_adj fvalue f_pvalue ssr ess scale llf llnull llr llr_pvalue aic bic "
    "deviance null_deviance pearson_chi2 prsquared"
).split()
_ARGUMENTS = {"weights": ("var_weights", "weights"), "offset": ("offset",)}
_SANDWICHES = ("HC0", "HC1", "HC2", "HC3")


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
    >>> median = rf.model("y ~ x", data, estimator=rf.Statsmodels(sm.QuantReg, q=0.5)).fit()
    """

    def __init__(self, cls: type[Any], **fit_options: Any) -> None:
        self.cls = cls
        made, fitted = (inspect.signature(f).parameters for f in (cls.__init__, cls.fit))
        self.model_options = {k: v for k, v in fit_options.items() if k in made and k not in fitted}
        self.fit_options = {k: v for k, v in fit_options.items() if k not in self.model_options}
        if "disp" in fitted:
            self.fit_options.setdefault("disp", 0)
        # The classes take **kwargs and drop what they do not know, so only named ones count.
        self.arguments = {
            role: name for role, names in _ARGUMENTS.items() for name in names if name in made
        }
        is_least_squares = cls.__name__ in ("OLS", "WLS")
        self.supports = frozenset([*self.arguments, *(_SANDWICHES if is_least_squares else ())])

    def fit(self, design: Design, **options: Any) -> Estimate:
        """Estimate the coefficients, without the aliased columns."""
        factors = factorize(design.shifted())
        working, exog = factors.design, design.dense()[:, factors.design.basis.kept]
        draft = Solution(
            working,
            np.zeros(exog.shape[1]),
            factors.root,
            np.zeros(len(design.names)),
            0,
            "",
            "custom",
            null=factors.null,
        )
        # statsmodels gets the raw columns, so that its numbers are the usual ones, unless their
        # units or collinearity would cost it digits.
        to_working = np.linalg.inv(draft.mapping[working.basis.kept])
        if np.linalg.cond(exog.T @ exog) > 1e13:
            to_working = factors.root * np.sqrt(len(exog))
            exog = working.dot(to_working)
        results = self.results(design, exog, **options)
        self._check_converged(results, {**self.fit_options, **options})
        width = exog.shape[1]
        if np.ndim(results.params) != 1:
            raise Error(f"{self.cls.__name__} has several equations, which is not supported.")
        coef = to_working @ results.params[:width]
        solution = replace(
            draft,
            coef=coef,
            bread=to_working @ np.asarray(results.cov_params())[:width, :width] @ to_working.T,
            params=draft.to_raw(coef),
            df_resid=results.df_resid,
            name=self.cls.__name__,
            use_t=bool(results.use_t),
            link=self._link(results, exog @ results.params[:width] + design.offset),
            estimator=self,
            details=_statistics(results),
        )
        return solution.with_aliases().estimate()

    def results(self, design: Design, exog: Array, **options: Any) -> Any:
        """Return statsmodels' own results for a design's response on some columns."""
        inputs = design.schema.inputs
        given = {"weights": inputs.weights, "offset": inputs.offsets}
        arrays = {
            name: getattr(design, role) for role, name in self.arguments.items() if given[role]
        }
        model = self.cls(design.response, exog, **arrays, **self.model_options)
        return model.fit(**{**self.fit_options, **options})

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
                    link.inverse(eta), predicted, 1e-7, 1e-10 * np.abs(predicted).max()
                ):
                    return link
        raise Error(
            f"{self.cls.__name__} does not predict by a known link, so it is not supported."
        )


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
