"""The contract between a model and an estimator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import ArrayLike

from regformula.design.design import Design

if TYPE_CHECKING:
    from regformula.estimators.solution import Solution


@dataclass(frozen=True, eq=False)
class Estimate:
    """What an estimator returns.

    Parameters
    ----------
    params : array_like
        One coefficient for each column of the design.
    cov : array_like
        Their covariance matrix.
    df_resid : float
        The residual degrees of freedom.
    link : str, default "identity"
        The link between the mean and the linear predictor, such as "log" or "logit".
    use_t : bool, default True
        Whether tests and intervals use the t distribution rather than the normal.
    name : str, optional
        The model's name in tables. By default, the estimator's class name.
    statistics : mapping, optional
        Values for attributes of the result, such as ``llf`` or ``scale``.
    notes : sequence of str, optional
        Sentences to print under the summary.
    """

    params: ArrayLike
    cov: ArrayLike
    df_resid: float
    link: Any = "identity"
    use_t: bool = True
    name: str | None = None
    statistics: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    # The built-in estimators also hand over their working state, which inference builds on.
    solution: Solution | None = field(default=None, repr=False)


class Estimator(Protocol):
    """Anything that turns a design into an estimate.

    An optional attribute ``supports`` names what else it handles: any of "weights",
    "freq_weights", "offset", and covariance types such as "HC3", which then reach ``fit`` as
    ``cov_type=``. What it does not name is refused.
    """

    def fit(self, design: Design) -> Estimate:
        """Estimate the coefficients."""
