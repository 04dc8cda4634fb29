"""Link functions, accurate in both tails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from regformula.errors import choose

Curve = Callable[[Any], Any]


@dataclass(frozen=True)
class Link:
    """How the linear predictor η gives the mean μ.

    Attributes
    ----------
    forward, inverse : callable
        η of μ, and μ of η.
    slope, curvature : callable
        The first and second derivatives of μ in η.
    tails : callable
        μ and 1 - μ of η. A subtraction would round the second to zero.
    limits : tuple of float
        μ as η goes to -∞ and to +∞, or NaN where no response can lie there.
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

    def __reduce__(self) -> tuple[Any, ...]:
        return link_of, (self.name,)


def _power(name: str, title: str, k: float) -> Link:
    """Return the link whose mean is η to the power k."""
    return Link(
        name,
        title,
        forward=lambda mu: np.power(mu, 1 / k),
        inverse=lambda eta: eta if k == 1 else eta**k,
        slope=lambda eta: k * eta ** (k - 1),
        curvature=lambda eta: k * (k - 1) * eta ** (0 if k == 1 else k - 2),
        tails=lambda eta: (eta**k, 1 - eta**k),
        limits=(np.nan, np.nan),
        needs_positive=abs(k) != 1,
    )


def _symmetric(name: str, forward: Curve, cdf: Curve, density: Curve, log_slope: Curve) -> Link:
    """Return the link of a symmetric distribution, given the slope of its log density."""
    title = "Cauchy" if name == "cauchit" else name.title()
    return Link(
        name,
        title,
        forward,
        inverse=cdf,
        slope=density,
        curvature=lambda x: density(x) * log_slope(x),
        tails=lambda x: (cdf(x), cdf(-x)),
    )


def _logistic(eta: Any) -> tuple[Any, Any]:
    # Several times faster than scipy.special.expit. An overflow gives the right limit, 0.
    with np.errstate(over="ignore", divide="ignore"):
        odds = np.exp(eta)
        return 1 / (1 + 1 / odds), 1 / (1 + odds)


def _logistic_curvature(eta: Any) -> Any:
    mean, rest = _logistic(eta)
    return mean * rest * (rest - mean)


def _gumbel(eta: Any) -> Any:
    eta = np.minimum(eta, 700)
    return np.exp(eta - np.exp(eta))


_ALL = [
    _power("identity", "Identity", 1.0),
    _power("inverse", "InversePower", -1.0),
    _power("inverse_squared", "InverseSquared", -0.5),
    _power("sqrt", "Sqrt", 2.0),
    Link(
        "log",
        "Log",
        forward=np.log,
        inverse=np.exp,
        slope=np.exp,
        curvature=np.exp,
        tails=lambda x: (np.exp(x), -np.expm1(x)),
        limits=(0, np.nan),
    ),
    Link(
        "logit",
        "Logit",
        forward=special.logit,
        inverse=lambda x: _logistic(x)[0],
        slope=lambda x: np.multiply(*_logistic(x)),
        curvature=_logistic_curvature,
        tails=_logistic,
    ),
    _symmetric(
        "probit",
        special.ndtri,
        special.ndtr,
        density=lambda x: np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
        log_slope=np.negative,
    ),
    _symmetric(
        "cauchit",
        lambda mu: np.tan(np.pi * (mu - 0.5)),
        lambda x: np.arctan2(1, -x) / np.pi,
        density=lambda x: 1 / (np.pi * (1 + x * x)),
        log_slope=lambda x: -2 * x / (1 + x * x),
    ),
    Link(
        "cloglog",
        "CLogLog",
        forward=lambda mu: np.log(-np.log1p(-mu)),
        inverse=lambda x: -np.expm1(-np.exp(x)),
        slope=_gumbel,
        curvature=lambda x: -_gumbel(x) * np.expm1(np.minimum(x, 700)),
        tails=lambda x: (-np.expm1(-np.exp(x)), np.exp(-np.exp(x))),
    ),
    Link(
        "loglog",
        "LogLog",
        forward=lambda mu: -np.log(-np.log(mu)),
        inverse=lambda x: np.exp(-np.exp(-x)),
        slope=lambda x: _gumbel(-x),
        curvature=lambda x: _gumbel(-x) * np.expm1(np.minimum(-x, 700)),
        tails=lambda x: (np.exp(-np.exp(-x)), -np.expm1(-np.exp(-x))),
    ),
]
LINKS = {link.name: link for link in _ALL}
IDENTITY = LINKS["identity"]
_SPELLINGS = {
    **{link.title.lower(): link.name for link in _ALL},
    "inverse_power": "inverse",
    "1/mu^2": "inverse_squared",
}
_POWERS = {1: "identity", -1: "inverse", -2: "inverse_squared", 0.5: "sqrt"}


def link_of(link: Any) -> Link:
    """Return the link for a name or for one of statsmodels' link objects."""
    if isinstance(link, Link):
        return link
    if not isinstance(link, str):
        link = link() if isinstance(link, type) else link
        link = _POWERS.get(getattr(link, "power", 0), type(link).__name__)
    name = _SPELLINGS.get(link.lower(), link.lower())
    choose("link", name, LINKS)
    return LINKS[name]
