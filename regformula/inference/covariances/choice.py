"""Which covariance the arguments of ``fit`` ask for, and the fit under it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regformula.core.capabilities import Capability, Penalised, Scores
from regformula.core.fit import Covariance, Fit
from regformula.data.values import quotient
from regformula.errors import Error, choose, listing
from regformula.inference.covariances.autocorrelation import across_units, newey_west, within_units
from regformula.inference.covariances.bootstrap import bootstrap
from regformula.inference.covariances.cluster_shares import (
    allowing_for_few_clusters,
    allowing_for_few_rows,
)
from regformula.inference.covariances.leverage_adjusted import leverage_adjusted
from regformula.inference.covariances.sandwich import clustered, heteroskedastic
from regformula.inference.covariances.survey import design_based
from regformula.numerics.linear_algebra import EPSILON, is_positive_definite

# The share of the classical variance, or of its own if that is larger, that rounding may leave in
# a sandwich. Products lose about 1e-16, and iterations that stop near the optimum a little more.
_ROUNDING = 1e-12
# The relative error of a fitted value, which is also in the residuals.
_FITTED_ROUNDING = 16 * EPSILON


class _Type(NamedTuple):
    """How to compute a covariance, given the fit and the keys of ``cov_kwds`` that it takes."""

    compute: Callable[..., Covariance]
    keywords: tuple[str, ...] = ()
    takes_clusters: bool = False
    needs_clusters: bool = False


@dataclass(frozen=True)
class AdjustedCovariance(Capability):
    """A model's own last correction to whichever covariance was chosen: a function of the fit."""

    of: Callable[[Fit], Covariance]


def adjusted(fit: Fit) -> Fit:
    """Return the fit under its `AdjustedCovariance`, if it has one."""
    adjustment = fit.find(AdjustedCovariance)
    covariance = adjustment.of(fit) if adjustment else fit.covariance
    return fit if covariance is fit.covariance else replace(fit, covariance=covariance)


def _as_it_is(fit: Fit) -> Covariance:
    return fit.covariance


# These types accept ``few_clusters``, but only `with_covariance` uses it.
_BY_ROW = ("HC0", "HC1")
# These types give a standard error that is far too small to a dummy that marks a single row.
_MISS_LONE_ROWS = ("HC0", "HC1", "HAC", "hac-panel")
# With absorbed factors, such a dummy's sandwich variance is seldom this share of its classical one.
_SUSPECT_SHARE = 0.5
_LAGS = ("maxlags", "use_correction", "kernel", "few_clusters")
_TYPES = {
    "nonrobust": _Type(_as_it_is),
    **dict.fromkeys(["HC0", "HC1"], _Type(heteroskedastic, ("few_clusters",))),
    **dict.fromkeys(["HC2", "HC3"], _Type(heteroskedastic)),
    "survey": _Type(design_based, ("df_correction", "few_clusters", "refit")),
    "cluster": _Type(clustered, ("use_correction", "df_correction", "few_clusters"), True, True),
    **dict.fromkeys(["CR2", "CR3"], _Type(leverage_adjusted, ("few_clusters",), True, True)),
    "HAC": _Type(newey_west, _LAGS),
    "hac-panel": _Type(within_units, (*_LAGS, "time"), takes_clusters=True),
    "hac-groupsum": _Type(across_units, (*_LAGS, "time")),
    "bootstrap": _Type(
        bootstrap, ("reps", "seed", "progress", "few_clusters"), takes_clusters=True
    ),
}


def choose_type(
    cov_type: str | None, keywords: Mapping[str, Any], is_clustered: bool, own: Collection[str]
) -> str:
    """Return the name of the covariance, or raise. ``own`` has the estimator's own types."""
    spellings = {name.lower(): name for name in (*_TYPES, *own)}
    if cov_type is None:
        cov_type = "cluster" if is_clustered else "nonrobust"
    name = spellings.get(str(cov_type).lower(), cov_type)
    choose("cov_type", name, spellings.values())
    if name not in own and (unknown := set(keywords) - set(_TYPES[name].keywords)):
        known = listing(_TYPES[name].keywords) or "none"
        raise TypeError(f"cov_kwds has {listing(unknown)}, but cov_type={name!r} takes {known}.")
    if name in _TYPES and _TYPES[name].needs_clusters and not is_clustered:
        raise Error('Clustered errors need the clusters, as in fit(cluster="firm").')
    if is_clustered and not (name in _TYPES and _TYPES[name].takes_clusters):
        raise Error(
            f"cov_type={name!r} does not use clusters, and this fit has them. Leave out cov_type=, "
            "or fit a model without clusters or groups."
        )
    return name


def default_type(fit: Fit) -> str:
    """Return the name of the covariance that a fit has if none is asked for."""
    inputs, own = fit.schema.inputs, fit.conventions.cov_type
    if inputs.clusters and not inputs.survey:
        return own if own in _TYPES and _TYPES[own].needs_clusters else "cluster"
    if inputs.sampling_weights:
        return "survey"
    return own or "nonrobust"


def with_covariance(
    fit: Fit, cov_type: str = "nonrobust", use_t: bool | None = None, **keywords: Any
) -> Fit:
    """Return the fit under one type of covariance."""
    fit.require_covariance("standard errors")
    if cov_type == "nonrobust" and fit.schema.inputs.sampling_weights:
        raise Error(
            "With sampling weights only robust standard errors are valid, so leave out "
            'cov_type="nonrobust". If the weights are inverse variances, give them as var_weights=.'
        )
    own = fit.own_covariance()
    if cov_type == "nonrobust" and use_t is None:
        return fit if fit.covariance.is_own else replace(fit, covariance=own)
    options = {"cov_type": cov_type, "use_t": use_t, **keywords}
    covariance = _computed(replace(fit, covariance=own), cov_type, keywords)
    # Few clusters set the df, unless the type has its own (CR2) or the caller chose otherwise.
    has_own_df = covariance.degrees and not covariance.bread_degrees
    sets_df = bool(not has_own_df and use_t is not False and keywords.get("df_correction", True))
    use_t = covariance.use_t if use_t is None else use_t
    fit = replace(fit, covariance=replace(covariance, use_t=use_t, options=options))
    if covariance.shares:
        fit = allowing_for_few_clusters(fit, sets_df)
    has_allowed_for_clusters = covariance.clusters or (covariance.shares and cov_type != "survey")
    if has_allowed_for_clusters or not keywords.get("few_clusters", True):
        return fit
    if cov_type == "survey" and sets_df:
        return allowing_for_few_rows(fit, sets_df=True)
    if cov_type in _MISS_LONE_ROWS and _may_miss_a_row(fit):
        return allowing_for_few_rows(fit, sets_df=False)
    return fit


def _computed(fit: Fit, cov_type: str, keywords: Mapping[str, Any]) -> Covariance:
    """Return one type of covariance, given the fit under the estimator's own covariance."""
    own = fit.covariance
    if fit.options.get("cov_type") == cov_type:
        # The estimator was asked for this type itself.
        is_named = fit.estimate.own_covariance is not None
        return own if is_named else replace(own, name=cov_type, description=f"of type {cov_type}")
    is_by_row = cov_type != "survey" and not _TYPES[cov_type].takes_clusters
    if is_by_row and (scores := fit.find(Scores)) and scores.are_whitened:
        raise Error(f"The rows of a {fit.name} depend on each other, so {cov_type} is not valid.")
    if cov_type != "nonrobust":
        own = replace(own, name=cov_type, is_own=False, degrees=own.bread_degrees)
    if cov_type in _BY_ROW:
        keywords = {name: value for name, value in keywords.items() if name != "few_clusters"}
    covariance = _TYPES[cov_type].compute(replace(fit, covariance=own), **keywords)
    if covariance.is_own or fit.is_perfect:
        return covariance
    return _with_rounding_floor(fit, _with_bias_of_smoothing(fit, covariance))


def _may_miss_a_row(fit: Fit) -> bool:
    """Return whether a sandwich is singular, or as small as a dummy for one row would make it."""
    covariance, working = fit.covariance, fit.working
    is_singular = covariance.floor is not None
    if is_singular or not fit.absorbs:
        return is_singular
    shares = quotient(covariance.matrix.diagonal(), working.scale * working.bread.diagonal(), 1.0)
    # Overdispersion raises all the shares, so each is also held against the largest.
    return bool((shares < _SUSPECT_SHARE * shares.max(initial=1)).any())


def _with_bias_of_smoothing(fit: Fit, covariance: Covariance) -> Covariance:
    """Add to a sandwich the allowance for bias that a penalised fit's own covariance has."""
    if (penalised := fit.find(Penalised)) is None:
        return covariance
    bias = fit.scale * fit.working.bread @ penalised.penalty @ fit.working.bread
    return covariance.plus(bias)


def _with_rounding_floor(fit: Fit, covariance: Covariance) -> Covariance:
    """Return the covariance with its floor and warnings, if it falls below rounding error."""
    working, matrix = fit.working, covariance.matrix
    units = working.bread.diagonal()
    # Under separation a coefficient may be far out along a direction that has no variance.
    squares_of_fit = 0.0 if working.is_separated else quotient(working.coef**2, units, 0.0).sum()
    floor = _ROUNDING * np.maximum(working.scale * units, np.abs(matrix.diagonal()))
    floor += _FITTED_ROUNDING**2 * squares_of_fit * units
    if not np.isfinite(floor).all() or is_positive_definite(matrix - np.diag(floor)):
        return covariance
    covariance = replace(covariance, floor=floor)
    variances, failed = covariance.variances(fit.gradients)
    failed &= np.isfinite(fit.params)
    is_lost = np.isnan(variances)
    lost = listing(fit.names[failed & is_lost], quote=False)
    replaced = listing(fit.names[failed & ~is_lost], quote=False)
    return replace(covariance, warnings=(*covariance.warnings, *covariance.explain(lost, replaced)))


def alike(fit: Fit, model: Fit) -> Fit:
    """Return a fit under the same type of covariance as another has."""
    return with_covariance(fit, **model.covariance.options)
