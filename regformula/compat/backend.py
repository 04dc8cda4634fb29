"""Any statsmodels model class as an estimator."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.compat.twin import Arrays, Twin
from regformula.core.capabilities import Comparable
from regformula.core.estimate import Estimate
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.errors import ConvergenceError, DataError, Error, SeparationError, count, listing
from regformula.numerics.deviance import Likelihood
from regformula.numerics.factorization import factorize
from regformula.numerics.families import family_of
from regformula.numerics.links import LINKS, Link
from regformula.numerics.search import Search

_STATISTICS = (
    "rsquared rsquared_adj fvalue f_pvalue ssr ess scale llf llnull llr llr_pvalue aic bic "
    "deviance null_deviance pearson_chi2 prsquared"
).split()
_ARGUMENTS = {"weights": ("var_weights", "weights"), "offset": ("offset",)}
# What the classes take through **kwargs.
_SHARED = frozenset(["cov_type", "cov_kwds", "use_t", "tol", "gtol", "atol", "rtol"])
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
        if unknown := options.keys() - inspect.signature(self.cls.fit).parameters.keys() - _SHARED:
            raise TypeError(f"{self.cls.__name__}.fit() has no argument {listing(unknown)}.")
        factors = factorize(design.shifted())
        working, kept = factors.design, factors.design.basis.kept
        if not len(kept):
            raise DataError("Every column is zero, so there is nothing to estimate.")
        predictor = LinearPredictor(working.basis, null=factors.null)
        # statsmodels gets the raw columns, so that its numbers are the usual ones, unless their
        # units or collinearity would cost it digits.
        exog, to_working = design.dense()[:, kept], np.linalg.inv(predictor.gradients[kept])
        unit = self.unit(design.response)
        if unit != 1 or np.linalg.cond(exog.T @ exog) > 1e13:
            to_working = factors.root * np.sqrt(len(exog))
            exog = working.dot(to_working)
        results = self.results(design, design.response / unit, exog, **options)
        self._check_converged(results, {**self.fit_options, **options})
        if np.ndim(results.params) != 1:
            raise Error(f"{self.cls.__name__} has several equations, which is not supported.")
        params, cov = results.params[: len(kept)], results.cov_params()[: len(kept), : len(kept)]
        link = self._link(results, exog @ params + design.offset)
        _check_finite_optimum(design, link, np.asarray(results.predict()))
        to_working = to_working * unit
        settings = {k: v for k, v in {**self.fit_options, **options}.items() if k != "cov_type"}
        return Estimate.of(
            Working.of([predictor], to_working @ params, to_working @ cov @ to_working.T),
            results.df_resid,
            name=self.cls.__name__,
            use_t=bool(results.use_t),
            link=link,
            statistics=_statistics(results),
            capabilities=[
                # Quantile regression stops iterating at a change of 1e-6, so differs from itself.
                _BackendTwin(self, 4 if self.cls.__name__ == "QuantReg" else Twin.digits),
                Comparable((self.cls.__name__, link.name, repr(sorted(settings.items())))),
            ],
        )

    def unit(self, response: Array) -> float:
        """Return what to divide the response by: QuantReg's tolerances are absolute."""
        spread = float(np.std(response))
        return spread if self.cls.__name__ == "QuantReg" and 0 < spread < 0.1 else 1.0

    def results(self, design: Design, endog: Array, exog: Array, /, **options: Any) -> Any:
        """Return statsmodels' own results on some arrays, with a design's weights and offset."""
        inputs = design.schema.inputs
        given = {"weights": inputs.weights, "offset": inputs.offsets}
        arrays = {k: getattr(design, role) for role, k in self.arguments.items() if given[role]}
        try:
            model = self.cls(endog, exog, **arrays, **self.model_options)
            return model.fit(**{**self.fit_options, **options})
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
                    link.inverse(eta), predicted, 1e-7, 1e-10 * np.abs(predicted).max()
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
    if room.min() < 1e-6:
        family, link = family_of("binomial" if is_binomial else "poisson", link)
        search = Search(Likelihood(design.shifted(), family, link), maxiter=200, tol=1.0)
        if separation := search.optimum(*search.run(), observed=False).separation:
            raise SeparationError(
                f"Separation: {count(separation.rows, 'row')} can be predicted perfectly, "
                "so some terms have no finite estimate. Use rf.glm to get the limits of the others."
            )


@dataclass(frozen=True)
class _BackendTwin(Twin):
    """The same class again, on the columns that ``validate`` chooses."""

    backend: Statsmodels
    digits: int

    def results(self, fit: Fit, arrays: Arrays, **options: Any) -> Any:
        options = {**fit.options, **options}
        return self.backend.results(fit.design, arrays.response, arrays.matrix, **options)

    def standardised(self, fit: Fit) -> tuple[Array, Array, float]:
        response = fit.design.response
        return response, fit.design.offset, self.backend.unit(response)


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
