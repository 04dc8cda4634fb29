"""Which covariance the arguments of ``fit`` ask for, and the fit under it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from regformula.core.capabilities import OwnCovariance
from regformula.core.covariance import Covariance
from regformula.core.fit import Fit
from regformula.errors import Error, choose, listing
from regformula.inference.bootstrap import bootstrap
from regformula.inference.sandwich import clustered, heteroskedastic, newey_west


class _Type(NamedTuple):
    """How to compute a covariance, given the fit and the keys of ``cov_kwds`` that it takes."""

    compute: Callable[..., Covariance]
    keywords: tuple[str, ...] = ()
    takes_clusters: bool = False


def _as_it_is(fit: Fit) -> Covariance:
    return fit.covariance


_TYPES = {
    "nonrobust": _Type(_as_it_is),
    **dict.fromkeys(["HC0", "HC1", "HC2", "HC3"], _Type(heteroskedastic)),
    "cluster": _Type(clustered, ("use_correction", "df_correction"), takes_clusters=True),
    "HAC": _Type(newey_west, ("maxlags", "use_correction", "kernel")),
    "bootstrap": _Type(bootstrap, ("reps", "seed", "progress"), takes_clusters=True),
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
    if name == "cluster" and not is_clustered:
        raise Error('Clustered errors need the clusters, as in fit(cluster="firm").')
    if is_clustered and not (name in _TYPES and _TYPES[name].takes_clusters):
        raise Error(f"cov_type={name!r} does not use clusters. Leave out one of the two.")
    return name


def with_covariance(
    fit: Fit, cov_type: str = "nonrobust", use_t: bool | None = None, **keywords: Any
) -> Fit:
    """Return the fit under one type of covariance."""
    own = fit.own_covariance()
    if cov_type == "nonrobust" and use_t is None:
        return fit if fit.covariance.is_own else replace(fit, covariance=own)
    options = {"cov_type": cov_type, "use_t": use_t, **keywords}
    if fit.options.get("cov_type") == cov_type:
        # The estimator was asked for this type itself.
        covariance = own
        if fit.find(OwnCovariance) is None:
            covariance = replace(own, name=cov_type, description=f"of type {cov_type}")
    else:
        if cov_type != "nonrobust":
            own = replace(own, name=cov_type, is_own=False, degrees=None)
        covariance = _TYPES[cov_type].compute(replace(fit, covariance=own), **keywords)
    use_t = covariance.use_t if use_t is None else use_t
    return replace(fit, covariance=replace(covariance, use_t=use_t, options=options))


def alike(fit: Fit, model: Fit) -> Fit:
    """Return a fit under the same type of covariance as another has."""
    return with_covariance(fit, **model.covariance.options)
