"""A covariance of the working coefficients, with what its tests need."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from regformula.core.capabilities import DegreesOfFreedom
from regformula.data.values import Array


@dataclass(frozen=True, eq=False)
class Covariance:
    """The uncertainty of a fit.

    Attributes
    ----------
    matrix : ndarray
        The covariance of the working coefficients.
    df : float
        The degrees of freedom of t and F tests, unless ``degrees`` gives each test its own.
    name, description : str
        Its ``cov_type``, and the words that follow "Standard errors are".
    is_own : bool
        Whether it is the one that the estimator returned.
    options : mapping
        The arguments that ask for it again.
    unknown : ndarray, optional
        Directions, one in each column, along which the variance could not be estimated. They
        have unit length in the metric of the inverse bread.
    """

    matrix: Array
    df: float
    use_t: bool
    name: str
    description: str
    is_own: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    degrees: DegreesOfFreedom | None = None
    unknown: Array | None = None
    warnings: tuple[str, ...] = ()
