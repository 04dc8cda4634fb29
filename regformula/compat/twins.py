"""The twins of linear models and GLMs."""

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
from regformula.design.block import times
from regformula.design.design import Design
from regformula.errors import Error
from regformula.numerics.glm.families import GAUSSIAN, Family

_NEED = "A fit by statsmodels"
_LIKELIHOOD_CONSTANT = Departure(
    "with these weights the log-likelihood's constant is R's", ("llf", "aic")
)
# statsmodels' defaults stop too early for a comparison of digits.
_NEWTON_TOLERANCE, _IRLS_TOLERANCE = 1e-12, 1e-13


class LeastSquaresTwin(Twin):
    """statsmodels' OLS or WLS; or, since those have no frequency weights, its normal GLM."""

    def model_class(self, fit: Fit) -> Any:
        """Return statsmodels' class."""
        import statsmodels.api as sm

        inputs = fit.schema.inputs
        return sm.GLM if inputs.frequencies else sm.WLS if inputs.weightings else sm.OLS

    def response(self, fit: Fit) -> Array:
        """Return the response less its offset, and less what absorbed factors explain."""
        if fit.working.main.absorbed:
            return self.standardised_response(fit)[0]
        return np.asarray(fit.design.response - fit.design.offset)

    def standardised_response(self, fit: Fit) -> tuple[Array, float]:
        """Return the response less its centre too."""
        return fit.design.collect(lambda block: block.target), 1.0

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the weights, and whether the columns span a constant."""
        if fit.schema.inputs.frequencies:
            return _weights(fit)
        has_constant = bool(fit.statistic("k_constant")) and not fit.working.main.absorbed
        weights = {"weights": fit.design.weights} if fit.schema.inputs.weightings else {}
        return {"hasconst": has_constant, **weights}

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model."""
        if fit.working.main.absorbed:
            model.df_resid = fit.df_resid
        return model.fit(use_t=fit.covariance.use_t, **covariance)

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return whether statsmodels has this covariance."""
        return fit.covariance.name in ("HC0", "HC1", "HC2", "HC3", "cluster", "HAC")

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        return [_LIKELIHOOD_CONSTANT] if fit.schema.inputs.frequencies else []


@dataclass(frozen=True)
class GLMTwin(Twin):
    """statsmodels' GLM; or its Logit, Probit or Poisson, where the fit follows one of those."""

    family: Family
    observed: bool = False
    firth: bool = False
    estimates_alpha: bool = False
    is_discrete: bool = False

    def _has_discrete_class(self, fit: Fit) -> bool:
        """Return whether a discrete model will do. They take no weights, and no shares."""
        rows = fit.design.held(_NEED)
        is_share = self.family.is_binomial and not np.isin(rows.response, (0, 1)).all()
        is_plain = rows.weights is None and not (self.firth or is_share)
        return self.is_discrete and is_plain and not fit.working.main.absorbed

    def model_class(self, fit: Fit) -> Any:
        """Return statsmodels' class."""
        import statsmodels.api as sm

        if not self._has_discrete_class(fit):
            return sm.GLM
        return {"logit": sm.Logit, "probit": sm.Probit, "log": sm.Poisson}[fit.link.name]

    def response(self, fit: Fit) -> Array:
        """Return the response; for Firth's method, that of the augmented data."""
        if not self.firth:
            return fit.design.response
        added = self._firth_share(fit)
        y = fit.design.response + added / 2
        return np.asarray(y / (1 + added) if self.family.is_binomial else y)

    def arguments(self, fit: Fit) -> dict[str, Any]:
        """Return the family, weights and offset."""
        arguments: dict[str, Any] = {}
        if fit.working.main.absorbed:
            # statsmodels gets the factors' effects ready-made, and the columns within them.
            arguments["offset"] = fit.design.collect(fit.linear)[0] - fit.design.dot(
                fit.working.coef
            )
        elif fit.schema.inputs.offsets:
            arguments["offset"] = fit.design.offset
        if self._has_discrete_class(fit):
            return arguments
        arguments |= {"family": self._family(fit), **_weights(fit)}
        if self.firth and self.family.is_binomial:
            arguments["var_weights"] = arguments["var_weights"] * (1 + self._firth_share(fit))
        return arguments

    def _family(self, fit: Fit) -> Any:
        from statsmodels.genmod import families

        ours, kind = self.family, getattr(families.links, fit.link.title)
        link = kind(fit.link.power) if fit.link.title == "Power" else kind()
        title = "Poisson" if ours.alpha == 0 else ours.title.removeprefix("Quasi")
        shape = {"alpha": ours.alpha} if ours.alpha else {}
        shape |= {} if ours.var_power is None else {"var_power": ours.var_power}
        return getattr(families, title)(link, check_link=False, **shape)

    def _firth_share(self, fit: Fit) -> Array:
        """Return what Firth's penalty adds to each row, as a share of its weight: its leverage."""
        if not self.family.is_natural(fit.link):
            raise Error("statsmodels cannot check Firth's method with this link.")
        family, weights = self._family(fit), fit.design.weights
        information = weights * family.weights(family.fitted(fit.design.collect(fit.linear)[0]))
        whitened = np.linalg.qr(fit.design.dense() * np.sqrt(information)[:, None])[0]
        return np.asarray((whitened**2).sum(axis=1) / weights)

    def results(self, fit: Fit, model: Any, **covariance: Any) -> Any:
        """Fit statsmodels' model."""
        options = {"use_t": fit.covariance.use_t, **covariance}
        # Our answer is a start in the link's domain. statsmodels moves on if it is wrong.
        eta = fit.design.collect(fit.linear)[0]
        offset = getattr(model, "offset", None)
        target = eta[np.isfinite(eta)] - (0 if offset is None else offset)
        start = np.linalg.lstsq(model.exog, target)[0]
        if fit.working.main.separation or fit.working.main.absorbed:
            model.df_resid = fit.df_resid
        if self._has_discrete_class(fit):
            return model.fit(start, disp=0, tol=_NEWTON_TOLERANCE, maxiter=200, **options)
        scale = "X2" if self.family.has_scale else 1.0
        results = model.fit(
            start, 1000, tol=_IRLS_TOLERANCE, tol_criterion="params", scale=scale, **options
        )
        if self.observed and not self.firth:
            return model.fit(results.params, method="newton", disp=0, **options)
        return results

    def has_same_sandwich(self, fit: Fit) -> bool:
        """Return whether both use the same bread, and no correction that statsmodels lacks."""
        has_same_bread = self.family.is_natural(fit.link) or self.observed
        is_unweighted = fit.design.held(_NEED).weights is None
        return has_same_bread and is_unweighted and super().has_same_sandwich(fit)

    def departures(self, fit: Fit) -> list[Departure]:
        """Return where statsmodels' numbers are meant to differ."""
        rows, found = fit.design.held(_NEED), []
        if fit.covariance.use_t and not self.is_discrete:
            found.append(Departure("tests use t, so statsmodels was given use_t=True"))
        is_share = self.family.is_binomial and not np.isin(rows.response, (0, 1)).all()
        has_other_constant = is_share or fit.schema.inputs.trials or self.family is GAUSSIAN
        if has_other_constant and rows.weights is not None:
            found.append(_LIKELIHOOD_CONSTANT)
        if self.estimates_alpha:
            reason = "statsmodels was given our alpha, which our AIC counts as a parameter"
            found.append(Departure(reason, ("aic",)))
        if self.firth:
            reason = "statsmodels lacks Firth's method, so it fits the equivalent augmented data"
            errors = () if self.family.is_binomial else ("bse",)
            found.append(Departure(reason, errors, self.measures[1:]))
        return found


def _weights(fit: Fit) -> dict[str, Array]:
    weights = fit.design.weights
    repeats = times(fit.design.held(_NEED).frequencies, np.ones(len(weights)))
    return {"freq_weights": repeats, "var_weights": weights / repeats}


# The twins of the models for labels and counts.
#
# Each of statsmodels' models starts at our answer, and moves on if that is not its optimum.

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
