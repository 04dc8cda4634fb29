"""Exponential families, each one a record of its variance, deviance and likelihood."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import betaln, gammaln, xlogy

from regformula.caching import cached
from regformula.data.values import Array, quotient
from regformula.design.block import times
from regformula.errors import Error, choose
from regformula.numerics.links import Link, link_of


@dataclass(frozen=True)
class Family:
    """A distribution for the response.

    Attributes
    ----------
    links : tuple of str
        The links that it takes, the default first.
    variance, deviance : callable
        V(μ) and the unit deviance, of a `FamilyRows`.
    variance_slope : callable
        V'(μ).
    saturated : callable or None
        Of the response, weights, trials and dispersion: the log-likelihood of a perfect fit, from
        which the deviance is measured. A quasi-family has none.
    support : tuple of float
        The range of the response; ``is_open`` excludes its lower end.
    has_scale : bool
        Whether the dispersion is estimated, rather than 1.
    """

    name: str
    title: str
    links: tuple[str, ...]
    variance: Callable[[FamilyRows], Any]
    variance_slope: Callable[[Array], Any]
    deviance: Callable[[FamilyRows], Array]
    saturated: Callable[[Array, Any, Any, float], Array] | None
    support: tuple[float, float] = (0, np.inf)
    is_open: bool = False
    has_scale: bool = False
    alpha: float | None = None

    @property
    def is_binomial(self) -> bool:
        """Whether the response is a proportion."""
        return self.support == (0, 1)

    def is_natural(self, link: Link) -> bool:
        """Return whether dμ/dη equals V(μ), which shortens the score to y - μ."""
        return self.alpha is None and link.name == self.links[0] and not self.is_open

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.name, self.alpha)


class FamilyRows:
    """A family at given values of the linear predictor: the pieces of its score and information."""

    def __init__(
        self, family: Family, link: Link, y: Array, eta: Array, weights: Array | None = None
    ) -> None:
        self.family, self.link, self.y, self.eta, self.weights = family, link, y, eta, weights
        if family.is_binomial:
            self.mean, self.rest = link.tails(eta)
            self.residual = y * self.rest - (1 - y) * self.mean
        else:
            self.mean = link.inverse(eta)
            self.residual = y - self.mean

    @property
    def variance(self) -> Any:
        """V(μ)."""
        return self.family.variance(self)

    @property
    def deviance(self) -> Array:
        """Each row's weighted deviance."""
        return np.asarray(times(self.weights, self.family.deviance(self)))

    @property
    def pearson(self) -> Array:
        """The Pearson residuals."""
        precision = np.abs(self.over_variance(times(self.weights, 1.0)))
        return np.asarray(self.residual * np.sqrt(precision))

    @property
    def score(self) -> Array:
        """The derivative of each row's log-likelihood in η, at unit dispersion."""
        return np.asarray(times(self.weights, times(self.residual, self.gain)))

    @cached
    def gain(self) -> Array | None:
        """μ'/V, or None where that is 1."""
        if self.family.is_natural(self.link):
            return None
        return self.over_variance(self.link.slope(self.eta))

    def information(self, observed: bool = False) -> Any:
        """Return each row's expected or observed information about η."""
        if self.gain is None:
            return times(self.weights, self.variance)
        information = self.gain * self.link.slope(self.eta)
        if not observed:
            return times(self.weights, np.abs(information))
        bend = self.over_variance(self.link.curvature(self.eta))
        bend -= self.gain**2 * self.family.variance_slope(self.mean)
        return times(self.weights, information - self.residual * bend)

    def over_variance(self, values: Any) -> Array:
        """Divide by V(μ). A row whose mean has reached the boundary counts for nothing."""
        variance = times(self.variance, 1.0) + np.zeros(len(self.y))
        return quotient(values, variance, 0.0)


def _log_ratio(observed: Array, expected: Array) -> Array:
    """Return y log(y / μ), which is 0 at y = 0 even if μ has strayed out of range."""
    absent = observed == 0
    return np.asarray(observed * np.log((observed + absent) / np.where(absent, 1, expected)))


def _binomial_deviance(at: FamilyRows) -> Array:
    failures = 1 - at.y
    if not np.dot(at.y, failures):
        return np.asarray(-2 * np.log(at.y * at.mean + failures * at.rest))
    return np.asarray(2 * (_log_ratio(at.y, at.mean) + _log_ratio(failures, at.rest)))


def _binomial_saturated(y: Array, weights: Any, trials: Any, _: float) -> Array:
    # As in R, the weights are the trials unless the response gave them.
    m = weights if trials is None else trials
    ways = -np.log1p(m) - betaln(m * y + 1, m * (1 - y) + 1)
    ways = np.where((y == 0) | (y == 1) | (m == 1), 0, ways)
    return np.asarray(weights * (ways / m + xlogy(y, y) + xlogy(1 - y, 1 - y)))


def _gamma_deviance(at: FamilyRows) -> Array:
    return np.asarray(2 * (at.residual / at.mean - np.log(at.y / at.mean)))


def _gamma_saturated(y: Array, weights: Any, _: Any, scale: float) -> Array:
    shape = weights / scale
    return np.asarray(shape * (np.log(shape) - 1) - gammaln(shape) - np.log(y))


def _negative_binomial_deviance(alpha: float, at: FamilyRows) -> Array:
    change = np.log1p(alpha * at.residual / (1 + alpha * at.mean))
    return np.asarray(2 * (_log_ratio(at.y, at.mean) - (at.y + 1 / alpha) * change))


def _negative_binomial_saturated(alpha: float, y: Array, weights: Any, *_: Any) -> Array:
    ways = -np.log(y + 1 / alpha) - betaln(y + 1, 1 / alpha)
    return np.asarray(
        weights * (ways + xlogy(y, alpha * y) - (y + 1 / alpha) * np.log1p(alpha * y))
    )


def negative_binomial(alpha: float) -> Family:
    """Return the family with variance μ + αμ²."""
    if not 0 <= alpha < np.inf:
        raise Error(f"alpha must be zero or more, not {alpha}.")
    family = replace(POISSON, name="negative_binomial", title="NegativeBinomial", alpha=alpha)
    if alpha == 0:
        return family
    return replace(
        family,
        variance=lambda at: at.mean * (1 + alpha * at.mean),
        variance_slope=lambda mu: 1 + 2 * alpha * mu,
        deviance=partial(_negative_binomial_deviance, alpha),
        saturated=partial(_negative_binomial_saturated, alpha),
    )


GAUSSIAN = Family(
    "gaussian",
    "Gaussian",
    links=("identity", "log", "inverse", "sqrt"),
    variance=lambda at: None,
    variance_slope=lambda mu: 0,
    deviance=lambda at: at.residual**2,
    saturated=lambda y, w, _, scale: np.log(w / (2 * np.pi * scale)) / 2,
    support=(-np.inf, np.inf),
    has_scale=True,
)
BINOMIAL = Family(
    "binomial",
    "Binomial",
    links=("logit", "probit", "cloglog", "loglog", "cauchit", "log", "identity"),
    variance=lambda at: at.mean * at.rest,
    variance_slope=lambda mu: 1 - 2 * mu,
    deviance=_binomial_deviance,
    saturated=_binomial_saturated,
    support=(0, 1),
)
POISSON = Family(
    "poisson",
    "Poisson",
    links=("log", "identity", "sqrt"),
    variance=lambda at: at.mean,
    variance_slope=lambda mu: 1,
    deviance=lambda at: 2 * (_log_ratio(at.y, at.mean) - at.residual),
    saturated=lambda y, w, *_: w * (xlogy(y, y) - y - gammaln(y + 1)),
)
_GAMMA = Family(
    "gamma",
    "Gamma",
    links=("inverse", "log", "identity", "sqrt"),
    variance=lambda at: at.mean**2,
    variance_slope=lambda mu: 2 * mu,
    deviance=_gamma_deviance,
    saturated=_gamma_saturated,
    is_open=True,
    has_scale=True,
)
_INVERSE_GAUSSIAN = Family(
    "inverse_gaussian",
    "InverseGaussian",
    links=("inverse_squared", "inverse", "log", "identity"),
    variance=lambda at: at.mean**3,
    variance_slope=lambda mu: 3 * mu**2,
    deviance=lambda at: np.where(at.mean > 0, (at.residual / at.mean) ** 2 / at.y, np.inf),
    saturated=lambda y, w, _, scale: np.log(w / (2 * np.pi * scale)) / 2 - 1.5 * np.log(y),
    is_open=True,
    has_scale=True,
)


def _quasi(family: Family) -> Family:
    name, title = f"quasi{family.name}", f"Quasi{family.title}"
    return replace(family, name=name, title=title, saturated=None, has_scale=True)


_ALL = [GAUSSIAN, BINOMIAL, POISSON, _GAMMA, _INVERSE_GAUSSIAN, negative_binomial(0)]
_FAMILIES = {family.name: family for family in (*_ALL, _quasi(BINOMIAL), _quasi(POISSON))}
_SPELLINGS = {name.replace("_", ""): name for name in _FAMILIES} | {
    "normal": "gaussian",
    **dict.fromkeys(["negbin", "nb"], "negative_binomial"),
}


def _rebuild(name: str, alpha: float | None) -> Family:
    return _FAMILIES[name] if alpha is None else negative_binomial(alpha)


def family_of(family: Any, link: Any = None, alpha: float | None = None) -> tuple[Family, Link]:
    """Return a family and its link, from their names or from statsmodels' objects."""
    if not isinstance(family, str):
        family = family() if isinstance(family, type) else family
        link = getattr(family, "link", None) if link is None else link
        alpha = getattr(family, "alpha", None) if alpha is None else alpha
        family = type(family).__name__
    name = _SPELLINGS.get(re.sub("[^a-z]", "", family.lower()), family)
    choose("family", name, _FAMILIES)
    if alpha is not None and name != "negative_binomial":
        raise Error(f"alpha= belongs to the negative binomial family, not to {name}.")
    found = _rebuild(name, alpha)
    link = link_of(found.links[0] if link is None else link)
    choose(f"link for the {name} family:", link.name, found.links)
    return found, link
