"""Link functions, accurate in both tails.

A link g ties the mean μ to the linear predictor η by g(μ) = η. Fitting needs its inverse μ(η) and
that function's first two derivatives. For a probability it also needs 1 - μ, which each link
computes directly, since a subtraction would round it to zero (McCullagh and Nelder 1989,
"Generalized Linear Models", sections 2.2 and 4.3).
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from regformula.errors import Error, choose, listing
from regformula.numerics.tails import (
    ErrorDistribution,
    ExtremeValue,
    Logistic,
    Normal,
    normal_density,
)

# A function of a number, or of an array of them.
Curve = Callable[[Any], Any]

# exp overflows a little above this.
_LARGEST_EXPONENT = 700.0
# A link object is recognised by its means at these values of η, where every link is defined.
_PROBES = np.array([0.2, 0.7, 1.6])
# Any implementation has this relative accuracy there.
_SAME_MEAN = 1e-10


class Logarithms(NamedTuple):
    """A link in logarithms, for where μ or 1 - μ underflows.

    Attributes
    ----------
    tails : callable
        log μ and log(1 - μ).
    slope : callable
        log μ'.
    relative_curvature : callable
        μ'' / μ'.
    """

    tails: Curve
    slope: Curve
    relative_curvature: Curve

    @classmethod
    def of(cls, distribution: ErrorDistribution) -> Logarithms:
        """Return those of the link whose μ is a distribution function."""
        return cls(
            lambda eta: (distribution.lower_tail(eta)[0], distribution.upper_tail(eta)[0]),
            lambda eta: distribution.density(eta)[0],
            lambda eta: distribution.density(eta)[1],
        )

    def mirrored(self) -> Logarithms:
        """Return those of the link whose mean is 1 - μ(-η)."""
        return Logarithms(
            lambda eta: self.tails(-eta)[::-1],
            lambda eta: self.slope(-eta),
            lambda eta: -self.relative_curvature(-eta),
        )


@dataclass(frozen=True)
class Link:
    """How the linear predictor η gives the mean μ.

    Attributes
    ----------
    name, title : str
        What `link_of` takes, and the name of statsmodels' class.
    forward, inverse : callable
        η of μ, and μ of η.
    slope, curvature : callable
        The first and second derivatives of μ in η.
    tails : callable
        μ and 1 - μ of η.
    limits : tuple of float
        μ as η goes to -∞ and to +∞, or NaN where no response can lie there.
    needs_positive : bool
        Whether only η > 0 gives a mean.
    power : float, optional
        The λ of a link η = μ^λ.
    logarithms : Logarithms, optional
        Given if a tail falls so fast that an outlier's probability can underflow at the optimum.
    """

    name: str
    title: str
    forward: Curve
    inverse: Curve
    slope: Curve
    curvature: Curve
    tails: Curve
    limits: tuple[float, float] = (0, 1)
    needs_positive: bool = False
    power: float | None = None
    logarithms: Logarithms | None = None

    def __reduce__(self) -> tuple[Callable[[str], Link], tuple[str]]:
        return link_of, (self.name,)


def _power(name: str, title: str, power: float) -> Link:
    """Return the link η = μ^power, whose mean is η^k."""
    k = 1 / power
    return Link(
        name,
        title,
        forward=lambda mu: np.power(mu, power),
        inverse=lambda eta: eta if k == 1 else eta**k,
        slope=lambda eta: k * eta ** (k - 1),
        curvature=lambda eta: k * (k - 1) * eta ** (0 if k == 1 else k - 2),
        tails=lambda eta: (eta**k, 1 - eta**k),
        limits=(np.nan, np.nan),
        needs_positive=abs(k) != 1,
        power=power,
    )


def _cauchy_cdf(eta: Any) -> Any:
    return np.arctan2(1, -eta) / np.pi


def _logistic(eta: Any) -> tuple[Any, Any]:
    # Several times faster than scipy.special.expit. An overflow gives the right limit, 0.
    with np.errstate(over="ignore", divide="ignore"):
        odds = np.exp(eta)
        return 1 / (1 + 1 / odds), 1 / (1 + odds)


def _logistic_curvature(eta: Any) -> Any:
    mean, rest = _logistic(eta)
    return mean * rest * (rest - mean)


def _hazard(eta: Any) -> Any:
    """Return the cumulative hazard exp(η) of the complementary log-log link, kept finite."""
    return np.exp(np.minimum(eta, _LARGEST_EXPONENT))


def _gumbel_tails(eta: Any) -> tuple[Any, Any]:
    hazard = _hazard(eta)
    return -np.expm1(-hazard), np.exp(-hazard)


def _gumbel_density(eta: Any) -> Any:
    hazard = _hazard(eta)
    return hazard * np.exp(-hazard)


def _gumbel_curvature(eta: Any) -> Any:
    return _gumbel_density(eta) * (1 - _hazard(eta))


_ALL = [
    _power("identity", "Identity", 1.0),
    _power("inverse", "InversePower", -1.0),
    _power("inverse_squared", "InverseSquared", -2.0),
    _power("sqrt", "Sqrt", 0.5),
    Link(
        "log",
        "Log",
        forward=np.log,
        inverse=np.exp,
        slope=np.exp,
        curvature=np.exp,
        tails=lambda eta: (np.exp(eta), -np.expm1(eta)),
        limits=(0, np.nan),
        logarithms=Logarithms(
            tails=lambda eta: (eta, np.log(-np.expm1(eta))),
            slope=np.positive,
            relative_curvature=np.ones_like,
        ),
    ),
    Link(
        "logit",
        "Logit",
        forward=special.logit,
        inverse=lambda eta: _logistic(eta)[0],
        slope=lambda eta: np.multiply(*_logistic(eta)),
        curvature=_logistic_curvature,
        tails=_logistic,
        logarithms=Logarithms.of(Logistic()),
    ),
    Link(
        "probit",
        "Probit",
        forward=special.ndtri,
        inverse=special.ndtr,
        slope=normal_density,
        curvature=lambda eta: -eta * normal_density(eta),
        tails=lambda eta: (special.ndtr(eta), special.ndtr(-eta)),
        logarithms=Logarithms.of(Normal()),
    ),
    Link(
        "cauchit",
        "Cauchy",
        forward=lambda mu: np.tan(np.pi * (mu - 0.5)),
        inverse=_cauchy_cdf,
        slope=lambda eta: 1 / (np.pi * (1 + eta * eta)),
        curvature=lambda eta: -2 * eta / (np.pi * (1 + eta * eta)) / (1 + eta * eta),
        tails=lambda eta: (_cauchy_cdf(eta), _cauchy_cdf(-eta)),
    ),
    Link(
        "cloglog",
        "CLogLog",
        forward=lambda mu: np.log(-np.log1p(-mu)),
        inverse=lambda eta: _gumbel_tails(eta)[0],
        slope=_gumbel_density,
        curvature=_gumbel_curvature,
        tails=_gumbel_tails,
        logarithms=Logarithms.of(ExtremeValue()),
    ),
    # The mirror image of the last: μ(η) here is 1 - μ(-η) there.
    Link(
        "loglog",
        "LogLog",
        forward=lambda mu: -np.log(-np.log(mu)),
        inverse=lambda eta: _gumbel_tails(-eta)[1],
        slope=lambda eta: _gumbel_density(-eta),
        curvature=lambda eta: -_gumbel_curvature(-eta),
        tails=lambda eta: _gumbel_tails(-eta)[::-1],
        logarithms=Logarithms.of(ExtremeValue()).mirrored(),
    ),
]
LINKS = {link.name: link for link in _ALL}
IDENTITY = LINKS["identity"]
_SPELLINGS = {
    **{link.title.lower(): link.name for link in _ALL},
    "inverse_power": "inverse",
    "1/mu^2": "inverse_squared",
}
_POWER_NAME = re.compile(r"power\((-?\d*\.?\d+(?:e[-+]?\d+)?)\)")


def link_of(link: object) -> Link:
    """Return the link for a name such as "log" or "power(0.25)", or for a statsmodels link."""
    if isinstance(link, Link):
        return link
    if not isinstance(link, str):
        return _recognised(link() if isinstance(link, type) else link)
    if found := _POWER_NAME.fullmatch(link.lower()):
        return _power_link(float(found[1]))
    name = _SPELLINGS.get(link.lower(), link.lower())
    choose("link", name, LINKS)
    return LINKS[name]


def _power_link(power: float) -> Link:
    """Return the link η = μ^power. As in R, the power 0 stands for its limit, the logarithm."""
    if not np.isfinite(power):
        raise Error(f"The power of a link must be a finite number, not {power}.")
    if power == 0:
        return LINKS["log"]
    for link in _ALL:
        if link.power == power:
            return link
    return _power(f"power({power!r})", "Power", power)


def _recognised(given: object) -> Link:
    """Return the link that has the same means as an object.

    Its class does not tell: ``Probit(dbn=t(3))`` is no probit, and a subclass may be anything.
    """
    inverse, power = getattr(given, "inverse", None), getattr(given, "power", None)
    if not callable(inverse):
        raise Error(f"A link is a name or a statsmodels link, not {type(given).__name__}.")
    candidates = _ALL if power is None else [_power_link(float(power))]
    with np.errstate(all="ignore"):
        means = inverse(_PROBES) if power != 0 else np.exp(_PROBES)
    for link in candidates:
        if np.allclose(means, link.inverse(_PROBES), rtol=_SAME_MEAN, atol=0):
            return link
    raise Error(
        f"This {type(given).__name__} link, with its parameters, is none of those supported: "
        f"{listing([*LINKS, 'power(λ)'], 20)}. Choose one of them."
    )
