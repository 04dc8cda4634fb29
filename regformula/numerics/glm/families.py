"""Exponential families, each one a record of its variance, deviance and likelihood.

A response y of weight w has mean μ(η) and variance φ V(μ) / w, where φ is the dispersion. With
the unit deviance d(y, μ) = 2 ∫ (y - t) / V(t) dt from μ to y, its log-likelihood is

    ℓ = ℓ(saturated) - w d(y, μ) / 2φ.

At φ = 1, its derivatives in η are

    score                   w (y - μ) G,    with the gain G = μ' / V,
    expected information    w G μ',
    observed information    w (G μ' - (y - μ) G').

See McCullagh and Nelder (1989), "Generalized Linear Models", chapter 2.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
from scipy.special import betaln, gammaln, xlogy

from regformula.caching import cached
from regformula.data.values import Array, quotient
from regformula.design.block import times
from regformula.errors import Error, choose
from regformula.numerics.links import Curve, Link, Logarithms, link_of

# A family object is checked by its variances at these means, which every family allows.
_PROBES = np.array([0.2, 0.7])
# They must agree with ours to this relative accuracy.
_SAME_VARIANCE = 1e-10
# Below this, a variance has lost digits or is about to.
_UNDERFLOW = 1e-290
# A term of Tweedie's series below this share of the largest changes no digit of the sum.
_NEGLIGIBLE = 1e-17
# The terms trace a smooth bell. Where that is wide, this many of them in each standard deviation
# give its area to full precision, by the trapezoidal rule.
_TERMS_PER_DEVIATION = 3


@dataclass(frozen=True)
class Family:
    """A distribution for the response.

    Attributes
    ----------
    links : tuple of str
        The links that it takes, the default first. Any but the binomial also takes every power.
    variance, deviance : callable
        V(μ), with None for 1, and the unit deviance, of a `FamilyRows`.
    variance_slope : callable
        V'(μ).
    saturated : callable or None
        Of the response, weights, trials and dispersion: the log-likelihood of a perfect fit, from
        which the deviance is measured. A quasi-family has none.
    support : tuple of float
        The range of the response; ``is_open`` excludes its lower end.
    has_scale : bool
        Whether the dispersion is estimated, rather than 1.
    natural_link : str, optional
        The link whose gain is 1.
    alpha, var_power : float, optional
        The α of the negative binomial's V = μ + αμ², and the p of Tweedie's V = μ^p.
    """

    name: str
    title: str
    links: tuple[str, ...]
    variance: Callable[[FamilyRows], Array | None]
    variance_slope: Curve
    deviance: Callable[[FamilyRows], Array]
    saturated: Callable[[Array, Any, Any, float], Array] | None
    support: tuple[float, float] = (0, np.inf)
    is_open: bool = False
    has_scale: bool = False
    natural_link: str | None = None
    alpha: float | None = None
    var_power: float | None = None

    @property
    def is_binomial(self) -> bool:
        """Whether the response is a proportion."""
        return self.support == (0, 1)

    @property
    def response_kind(self) -> Literal["numbers", "counts", "trials"]:
        """How a model of this family reads its response."""
        if self.is_binomial:
            return "trials"
        is_count = self.name.removeprefix("quasi") in ("poisson", "negative_binomial")
        return "counts" if is_count else "numbers"

    def is_natural(self, link: Link) -> bool:
        """Return whether dμ/dη equals V(μ), which shortens the score to y - μ."""
        return link.name == self.natural_link

    def is_concave(self, link: Link) -> bool:
        """Return whether the log-likelihood is sure to be concave on all η, and has one peak."""
        if self.is_binomial:
            return link.name in ("logit", "probit", "cloglog", "loglog")
        is_between = self.var_power is not None and 1 <= self.var_power <= 2
        is_listed = self.name.removeprefix("quasi") in ("poisson", "negative_binomial", "gamma")
        return self.is_natural(link) or (link.name == "log" and (is_between or is_listed))

    def with_scale(self) -> Family:
        """Return the family with an estimated dispersion: for counts, their quasi-family."""
        if self.has_scale:
            return self
        name, title = f"quasi{self.name}", f"Quasi{self.title}"
        return replace(self, name=name, title=title, saturated=None, has_scale=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name, self.alpha, self.var_power)


class FamilyRows:
    """A family at given values of the linear predictor: the pieces of its score and information.

    Attributes
    ----------
    mean, residual : ndarray
        μ and y - μ.
    rest : ndarray
        In a binomial model, 1 - μ with all its digits.
    """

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
        with np.errstate(divide="ignore", over="ignore"):
            deviance = self.family.deviance(self)
        if deviance.max(initial=0) == np.inf and (outliers := self._outliers):
            rows, logarithms = outliers
            y, (log_mean, log_rest) = self.y[rows], logarithms.tails(self.eta[rows])
            other = xlogy(1 - y, 1 - y) - (1 - y) * log_rest if self.family.is_binomial else -y
            deviance[rows] = 2 * (xlogy(y, y) - y * log_mean + other)
        return np.asarray(times(self.weights, deviance))

    @cached
    def _outliers(self) -> tuple[Array, Logarithms] | None:
        """The rows whose response is so unlikely that its probability underflows, if any.

        In a large sample one wild row may be left so at the optimum, and must keep its pull.
        """
        family, logarithms = self.family, self.link.logarithms
        if logarithms is None or not (family.is_binomial or family.is_natural(self.link)):
            return None
        rows = np.flatnonzero(np.abs(self.variance) < _UNDERFLOW)
        rows = rows[np.abs(self.residual[rows]) > np.sqrt(_UNDERFLOW)]
        return (rows, logarithms) if len(rows) else None

    @property
    def pearson(self) -> Array:
        """The Pearson residuals."""
        precision = np.abs(self.over_variance(1.0 if self.weights is None else self.weights))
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
        gain = self.over_variance(self.link.slope(self.eta))
        if self._outliers:
            rows, logarithms = self._outliers
            eta = self.eta[rows]
            gain[rows] = np.exp(logarithms.slope(eta) - np.add(*logarithms.tails(eta)))
        return gain

    def information(self, observed: bool = False) -> Any:
        """Return each row's expected or observed information about η."""
        if self.gain is None:
            return times(self.weights, self.variance)
        information = self.gain * self.link.slope(self.eta)
        if not observed:
            return times(self.weights, np.abs(information))
        gain_slope = self.over_variance(self.link.curvature(self.eta))
        if self._outliers:
            rows, logarithms = self._outliers
            gain_slope[rows] = self.gain[rows] * logarithms.relative_curvature(self.eta[rows])
        gain_slope -= self.gain * (self.gain * self.family.variance_slope(self.mean))
        return times(self.weights, information - self.residual * gain_slope)

    def over_variance(self, values: Any) -> Array:
        """Divide by V(μ). A row whose mean has reached the boundary counts for nothing."""
        variance = self.variance
        return quotient(values, np.ones(len(self.y)) if variance is None else variance, 0.0)


def _log_ratio(observed: Array, expected: Array) -> Array:
    """Return y log(y / μ), which is 0 at y = 0 even if μ has strayed out of range."""
    # Adding 1 above and below at those rows is several times faster than np.where or xlogy.
    padding = (observed == 0).astype(float)
    return np.asarray(
        observed * np.log((observed + padding) / (expected * (1 - padding) + padding))
    )


def _binomial_deviance(at: FamilyRows) -> Array:
    failures = 1 - at.y
    is_binary = not np.dot(at.y, failures)
    if is_binary:
        return np.asarray(-2 * np.log(at.y * at.mean + failures * at.rest))
    return np.asarray(2 * (_log_ratio(at.y, at.mean) + _log_ratio(failures, at.rest)))


def _binomial_saturated(y: Array, weights: Any, trials: Any, _: float) -> Array:
    is_mixed = (y > 0) & (y < 1)
    if not is_mixed.any():
        return np.zeros(len(y))
    # As in R, the weights are the trials unless the response gave them. As in statsmodels, the
    # binomial coefficient extends to fractions of a success by the gamma function.
    m = weights if trials is None else trials
    log_ways = np.where(is_mixed, -np.log1p(m) - betaln(m * y + 1, m * (1 - y) + 1), 0)
    return np.asarray(weights * (log_ways / m + xlogy(y, y) + xlogy(1 - y, 1 - y)))


def _gamma_deviance(at: FamilyRows) -> Array:
    return np.asarray(2 * (at.residual / at.mean - np.log(at.y / at.mean)))


def _gamma_saturated(y: Array, weights: Any, _: Any, scale: float) -> Array:
    shape = weights / scale
    return np.asarray(shape * (np.log(shape) - 1) - gammaln(shape) - np.log(y))


def _negative_binomial_deviance(alpha: float, at: FamilyRows) -> Array:
    change = np.log1p(alpha * at.residual / (1 + alpha * at.mean))
    return np.asarray(2 * (_log_ratio(at.y, at.mean) - (at.y + 1 / alpha) * change))


def _negative_binomial_saturated(alpha: float, y: Array, weights: Any, *_: Any) -> Array:
    log_ways = -np.log(y + 1 / alpha) - betaln(y + 1, 1 / alpha)
    return np.asarray(
        weights * (log_ways + xlogy(y, alpha * y) - (y + 1 / alpha) * np.log1p(alpha * y))
    )


def negative_binomial(alpha: float) -> Family:
    """Return the family with variance μ + αμ²."""
    family = replace(POISSON, name="negative_binomial", title="NegativeBinomial", alpha=alpha)
    if alpha == 0:
        return family
    return replace(
        family,
        natural_link=None,
        variance=lambda at: at.mean * (1 + alpha * at.mean),
        variance_slope=lambda mu: 1 + 2 * alpha * mu,
        deviance=partial(_negative_binomial_deviance, alpha),
        saturated=partial(_negative_binomial_saturated, alpha),
    )


def _tweedie(power: float) -> Family:
    """Return the family with variance φμ^p. Its likelihood is known at 0, in (1, 2], and at 3."""

    def saturated(y: Array, weights: Any, _: Any, scale: float) -> Array:
        return _tweedie_saturated(power, y, np.broadcast_to(scale / weights, y.shape))

    classical = {0.0: GAUSSIAN, 1.0: POISSON.with_scale(), 2.0: _GAMMA, 3.0: _INVERSE_GAUSSIAN}
    general = Family(
        "tweedie",
        "Tweedie",
        links=(),
        variance=lambda at: at.mean**power,
        variance_slope=lambda mu: power * mu ** (power - 1),
        deviance=lambda at: _tweedie_deviance(power, at.y, at.mean),
        saturated=saturated if 1 < power < 2 else None,
        is_open=power > 2,
        has_scale=True,
    )
    family = classical.get(power, general)
    return replace(family, name="tweedie", title="Tweedie", links=("log",), var_power=power)


def _tweedie_deviance(power: float, y: Array, mean: Array) -> Array:
    """Return the unit deviance, 2 ∫ (y - t) / t^p dt from μ to y, for p other than 1 and 2."""
    result = 2 * mean ** (2 - power) / (2 - power)
    positive = y > 0
    # Written in the ratio y / μ, it loses no digits for p near 1 or 2.
    ratio = y[positive] / mean[positive]
    log_ratio = np.log(ratio)
    first = ratio * np.expm1((1 - power) * log_ratio) / (1 - power)
    second = np.expm1((2 - power) * log_ratio) / (2 - power)
    result[positive] *= (2 - power) * (first - second)
    return np.asarray(result)


def _tweedie_saturated(power: float, y: Array, dispersion: Array) -> Array:
    """Return log f(y) at μ = y, for 1 < p < 2. At y = 0 that is 0.

    For 1 < p < 2 the response is the sum of a Poisson number j of gamma variables, each of shape
    a = (2 - p) / (p - 1). It is zero with positive probability, and elsewhere has the density

        f(y) = W / y · exp((y μ^(1-p) / (1 - p) - μ^(2-p) / (2 - p)) / φ),

        W = Σ z^j / (j! Γ(a j)),    z = (y / (p - 1))^a / ((2 - p) φ^(1+a)),    j = 1, 2, ...

    The terms of W peak near j = y^(2-p) / ((2 - p) φ), and are summed outwards from there (Dunn
    and Smyth 2005, "Series evaluation of Tweedie exponential dispersion model densities").
    """
    result, positive = np.zeros(len(y)), y > 0
    y, dispersion = y[positive], dispersion[positive]
    shape = (2 - power) / (power - 1)
    peak = y ** (2 - power) / ((2 - power) * dispersion)
    log_z = shape * np.log(y / (power - 1)) - np.log(2 - power) - (1 + shape) * np.log(dispersion)
    result[positive] = _log_series(log_z, shape, peak) - np.log(y) - peak / (power - 1)
    return result


def _log_series(log_z: Array, shape: float, peak: Array) -> Array:
    """Return log W."""

    def log_term(j: Array, rows: Array) -> Array:
        return np.asarray(j * log_z[rows] - gammaln(j + 1) - gammaln(shape * j))

    every_row = np.arange(len(peak))
    centre = np.maximum(np.round(peak), 1)
    stride = np.maximum(np.floor(np.sqrt(peak / (1 + shape)) / _TERMS_PER_DEVIATION), 1)
    log_sum = log_term(centre, every_row)
    for side in (-1, 1):
        rows = every_row
        for distance in itertools.count(1):
            j = centre[rows] + side * distance * stride[rows]
            rows, j = rows[j >= 1], j[j >= 1]
            if not len(rows):
                break
            term = log_term(j, rows)
            log_sum[rows] = np.logaddexp(log_sum[rows], term)
            rows = rows[term - log_sum[rows] > np.log(_NEGLIGIBLE)]
    return np.asarray(log_sum + np.log(stride))


GAUSSIAN = Family(
    "gaussian",
    "Gaussian",
    links=("identity", "log"),
    variance=lambda at: None,
    variance_slope=lambda mu: 0,
    deviance=lambda at: at.residual**2,
    saturated=lambda y, w, _, scale: np.log(w / (2 * np.pi * scale)) / 2,
    support=(-np.inf, np.inf),
    has_scale=True,
    natural_link="identity",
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
    natural_link="logit",
)
POISSON = Family(
    "poisson",
    "Poisson",
    links=("log",),
    variance=lambda at: at.mean,
    variance_slope=lambda mu: 1,
    deviance=lambda at: 2 * (_log_ratio(at.y, at.mean) - at.residual),
    saturated=lambda y, w, *_: w * (xlogy(y, y) - y - gammaln(y + 1)),
    natural_link="log",
)
_GAMMA = Family(
    "gamma",
    "Gamma",
    links=("inverse", "log"),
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
    links=("inverse_squared", "log"),
    variance=lambda at: at.mean**3,
    variance_slope=lambda mu: 3 * mu**2,
    deviance=lambda at: np.where(at.mean > 0, (at.residual / at.mean) ** 2 / at.y, np.inf),
    saturated=lambda y, w, _, scale: np.log(w / (2 * np.pi * scale)) / 2 - 1.5 * np.log(y),
    is_open=True,
    has_scale=True,
)

_FIXED = {
    family.name: family for family in (GAUSSIAN, BINOMIAL, POISSON, _GAMMA, _INVERSE_GAUSSIAN)
}
_NAMES = [*_FIXED, "negative_binomial", "tweedie", "quasibinomial", "quasipoisson"]
_SPELLINGS = {name.replace("_", ""): name for name in _NAMES} | {
    "normal": "gaussian",
    "negbin": "negative_binomial",
    "nb": "negative_binomial",
}


def _named(name: str, alpha: float | None, var_power: float | None) -> Family:
    if name.startswith("quasi"):
        return _named(name.removeprefix("quasi"), alpha, var_power).with_scale()
    if name == "negative_binomial":
        return negative_binomial(0 if alpha is None else _checked("alpha", alpha))
    if name != "tweedie":
        return _FIXED[name]
    if var_power is None:
        raise Error("The Tweedie family needs its variance's power, such as var_power=1.5.")
    return _tweedie(_checked("var_power", var_power))


def _checked(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise Error(f"{name} must be a number, zero or more, not {value!r}.")
    return float(value)


def family_of(
    family: object, link: object = None, alpha: float | None = None, var_power: float | None = None
) -> tuple[Family, Link]:
    """Return a family and its link, from their names or from statsmodels' objects."""
    if not isinstance(family, str):
        return _of_object(family() if isinstance(family, type) else family, link, alpha, var_power)
    name = _SPELLINGS.get(re.sub("[^a-z]", "", family.lower()), family)
    choose("family", name, _NAMES)
    if alpha is not None and name != "negative_binomial":
        raise Error(f"alpha= belongs to the negative binomial family, not to {name}.")
    if var_power is not None and name != "tweedie":
        raise Error(f"var_power= belongs to the Tweedie family, not to {name}.")
    found = _named(name, alpha, var_power)
    chosen = link_of(found.links[0] if link is None else link)
    if found.is_binomial:
        choose(f"link for the {name} family:", chosen.name, found.links)
    elif chosen.power is None and chosen.name not in found.links:
        raise Error(
            f"The {name} family takes the log link or a power, such as 'identity', 'sqrt', "
            f"'inverse' or 'power(0.25)', not {chosen.name!r}."
        )
    return found, chosen


def _of_object(
    given: object, link: object, alpha: float | None, var_power: float | None
) -> tuple[Family, Link]:
    """Return `family_of` a statsmodels family. The other arguments replace its own settings."""
    title = type(given).__name__
    own_alpha, own_power = getattr(given, "alpha", None), getattr(given, "var_power", None)
    if getattr(given, "eql", False):
        raise Error(
            "Tweedie(eql=True) is not supported. Leave eql out: the estimates are the same."
        )
    own = family_of(title, "log", own_alpha, own_power)[0]
    at = FamilyRows(own, link_of("identity"), _PROBES, _PROBES)
    variance = getattr(given, "variance", None)
    if not callable(variance) or not np.allclose(
        at.over_variance(variance(_PROBES)), 1, rtol=_SAME_VARIANCE, atol=0
    ):
        raise Error(f"This {title} family has a variance of its own, which is not supported.")
    return family_of(
        title,
        getattr(given, "link", None) if link is None else link,
        own_alpha if alpha is None else alpha,
        own_power if var_power is None else var_power,
    )
