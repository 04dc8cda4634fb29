"""The twins of the models for labels and counts.

Each of statsmodels' models starts at our answer, and moves on if that is not its optimum.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from regformula.compat.twin import Departure, Twin
from regformula.core.capabilities import Capability, Lacks
from regformula.core.fit import Fit
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.design import Design

_NEWTON = {"method": "newton", "maxiter": 100, "disp": 0}
# statsmodels takes some Hessians by differences, which leave the errors about this many digits.
_BY_DIFFERENCES = 4


def if_comparable(twin: Twin, design: Design, working: Working) -> Capability:
    """Return a twin, or the reason why statsmodels cannot make this fit."""
    inputs = design.schema.inputs
    if inputs.weightings:
        return Lacks(Twin, "statsmodels has this model only without weights. Repeat the rows.")
    if working.is_separated:
        reason = "Some estimates are at the edge of their range, which statsmodels cannot reach."
        return Lacks(Twin, f"{reason} Remove their terms to check the others.")
    if any(part.offsets for part in design.schema.parts.values()):
        return Lacks(Twin, "statsmodels has no offset in the zero model.")
    return twin


def _offset(fit: Fit) -> dict[str, Any]:
    return {"offset": fit.design.offset} if fit.schema.inputs.offsets else {}


def _coefficients(fit: Fit, k: int, columns: Array) -> Array:
    """Return the coefficients of a linear predictor on statsmodels' columns."""
    working = fit.working
    eta = fit.design.with_basis(working.bases[k]).dot(working.coef[working.spans[k]])
    sizes = np.abs(columns).max(axis=0)
    return np.asarray(np.linalg.lstsq(columns / sizes, eta)[0] / sizes)


@dataclass(frozen=True)
class MultinomialTwin(Twin):
    """statsmodels' MNLogit. ``reference`` is the code of our reference level."""

    reference: int

    def model_class(self, fit: Fit) -> Any:
        """Return statsmodels' class."""
        from statsmodels.discrete.discrete_model import MNLogit

        return MNLogit

    def response(self, fit: Fit) -> Array:
        """Return the codes, with the reference first."""
        codes = fit.design.response
        return np.where(
            codes == self.reference, 0, np.where(codes < self.reference, codes + 1, codes)
        )

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model."""
        start = [_coefficients(fit, k, model.exog) for k in range(len(fit.working.predictors))]
        return model.fit(np.concatenate(start), use_t=fit.covariance.use_t, **_NEWTON, **covariance)

    def estimates(self, fit: Fit, results: Any, columns: Array) -> tuple[Array, Array]:
        """Return its parameters, the columns' coefficients for one level after another."""
        size, width = len(fit.working.params), len(fit.design.layout.names)
        places = np.concatenate([start + columns for start in range(0, size, width)])
        return self.placed(size, places, results)


class NegativeBinomialTwin(Twin):
    """statsmodels' NegativeBinomial."""

    def model_class(self, fit: Fit) -> Any:
        """Return statsmodels' class."""
        from statsmodels.discrete.discrete_model import NegativeBinomial

        return NegativeBinomial

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the offset."""
        return _offset(fit)

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model."""
        start = np.append(_coefficients(fit, 0, model.exog), fit.statistic("alpha"))
        return model.fit(start, use_t=fit.covariance.use_t, **_NEWTON, **covariance)


@dataclass(frozen=True)
class ZeroInflatedTwin(Twin):
    """statsmodels' ZeroInflatedPoisson or ZeroInflatedNegativeBinomialP."""

    has_alpha: bool

    digits = _BY_DIFFERENCES
    measures = ("llf", "aic")

    def model_class(self, fit: Fit) -> Any:
        """Return statsmodels' class."""
        import statsmodels.api as sm

        return sm.ZeroInflatedNegativeBinomialP if self.has_alpha else sm.ZeroInflatedPoisson

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        reason = (
            "statsmodels' own Hessian leaves out the covariance of the two parts, so it was given "
            "the differences of its score"
        )
        return [] if self.has_alpha else [Departure(reason)]

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the columns of the zero model, and the offset."""
        basis, design = fit.working.bases[1], fit.design
        columns = design.with_layout(basis.layout).dense()[:, basis.kept]
        frame = pd.DataFrame(columns, design.index, design.with_basis(basis).names)
        return {"exog_infl": frame, **_offset(fit)}

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model."""
        from statsmodels.tools.numdiff import approx_fprime

        start = [
            _coefficients(fit, 1, np.asarray(model.exog_infl)),
            _coefficients(fit, 0, model.exog),
        ]
        if self.has_alpha:
            start.append(np.array([fit.statistic("alpha")]))
        else:
            model.hessian = partial(approx_fprime, f=model.score, centered=True)
        return model.fit(np.concatenate(start), use_t=fit.covariance.use_t, **_NEWTON, **covariance)

    def estimates(self, fit: Fit, results: Any, columns: Array) -> tuple[Array, Array]:
        """Return its parameters, among which those of the zero model come first."""
        size, zero = len(fit.working.params), fit.working.bases[1]
        width = len(fit.design.layout.names)
        alpha = np.arange(width + len(zero.layout.names), size)
        return self.placed(size, np.concatenate([width + zero.kept, columns, alpha]), results)

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return False, so that the classical errors are compared."""
        return False


class _OrderedModel:
    """Makes statsmodels' OrderedModel, which refuses the intercept that our designs have."""

    def __call__(self, response: pd.Series, columns: pd.DataFrame, **arguments: Any) -> Any:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        return OrderedModel(response, columns.drop(columns="Intercept"), **arguments)

    def from_formula(self, formula: str, data: pd.DataFrame, **arguments: Any) -> Any:
        import patsy

        environment = arguments.pop("eval_env")
        # A formula without an intercept would give the first factor a column too many.
        y, x = patsy.dmatrices(f"{formula} + 1", data, environment, return_type="dataframe")
        return self(y.iloc[:, 0], x, **arguments)


class OrdinalTwin(Twin):
    """statsmodels' OrderedModel."""

    digits = _BY_DIFFERENCES

    def model_class(self, fit: Fit) -> Any:
        """Return what makes statsmodels' model."""
        return _OrderedModel()

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the distribution and the offset."""
        from scipy import stats

        gumbel = {"cloglog": stats.gumbel_l, "loglog": stats.gumbel_r}
        return {"distr": gumbel.get(fit.link.name, fit.link.name), **_offset(fit)}

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model."""
        slopes = _coefficients(fit, 0, np.column_stack([np.ones(model.nobs), model.exog]))[1:]
        cuts = fit.working.params[-len(fit.working.predictors) :]
        start = np.concatenate([slopes, cuts[:1], np.log(np.diff(cuts))])
        return model.fit(start, use_t=fit.covariance.use_t, **_NEWTON)

    def estimates(self, fit: Fit, results: Any, columns: Array) -> tuple[Array, Array]:
        """Return its slopes and cuts. It has the first cut, and the logarithms of the gaps."""
        size, cuts = len(fit.working.params), len(fit.working.predictors)
        places = np.append(columns[1:] - 1, np.arange(size - cuts, size))
        params, cov = self.placed(size, places, results)
        gaps = np.exp(params[size - cuts + 1 :])
        params[-cuts:] = np.cumsum([params[-cuts], *gaps])
        jacobian = np.tril(np.ones((cuts, cuts))) * [1, *gaps]
        cov[-cuts:] = jacobian @ cov[-cuts:]
        cov[:, -cuts:] = cov[:, -cuts:] @ jacobian.T
        return params, cov

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return False: OrderedModel has only the classical errors."""
        return False
