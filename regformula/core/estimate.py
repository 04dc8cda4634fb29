"""What an estimator is, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.aliasing import aliasing_warnings
from regformula.core.capabilities import Capability
from regformula.core.predictor import Predictor
from regformula.core.working import Working
from regformula.design.design import Design
from regformula.errors import Error

if TYPE_CHECKING:
    from regformula.core.fit import Fit

# What an estimator that treats its rows as ours do names in its ``supports``.
ROW_OPTIONS = frozenset(["weights", "freq_weights", "offset"])


@dataclass(frozen=True, eq=False)
class Estimate:
    """What an estimator returns. The first three arguments are enough.

    Parameters
    ----------
    params : array_like
        One coefficient for each column of the design; NaN where there is none.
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
        Attributes of the result, such as ``llf`` or ``scale``, which the summary prints. Each is
        a value, or a function of the `Fit` that is called when it is first wanted.
    notes : sequence of str, optional
        Sentences to print under the summary.
    warnings : sequence of str, optional
        Notes that are also raised as a `RegressionWarning`.
    tables : mapping, optional
        Further tables for the summary, by heading: DataFrames, or functions of the `Fit`.
    capabilities : sequence of Capability, optional
        What else the estimate can do, such as `Scores` or `Deviance`.
    predictors : mapping, optional
        What it predicts, by the value of ``which=``. "mean" is by default the inverse link of the
        first linear predictor, and "linear" is that predictor.
    names : sequence of str, optional
        The names of the parameters, if not those of the columns.
    shown : sequence of int, optional
        The positions of the parameters to report, if not all.
    working : Working, optional
        The linear predictors behind the parameters. `Estimate.of` sets it.
    fitted_on : Design, optional
        The design, if the estimator left out rows or changed the formula. The fit takes it over,
        so the estimate that it keeps holds no rows.
    effective_df : array_like, optional
        For a penalised fit, how much of a degree of freedom each parameter takes: the diagonal of
        (X'WX + S)⁻¹X'WX for a penalty matrix S, or in a lasso 1 for each that is not zero. AIC,
        BIC and ``df_model`` count their sum. Without it, they count the rows less ``df_resid`` if
        that is fewer than the columns.
    """

    params: ArrayLike
    cov: ArrayLike
    df_resid: float
    link: Any = "identity"
    use_t: bool = True
    name: str | None = None
    statistics: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame | Callable[[Fit], pd.DataFrame]] = field(default_factory=dict)
    capabilities: Sequence[Capability] = ()
    predictors: Mapping[str, Predictor] = field(default_factory=dict)
    names: Sequence[str] | None = None
    shown: Sequence[int] | None = None
    working: Working | None = field(default=None, repr=False)
    fitted_on: Design | None = field(default=None, repr=False)
    effective_df: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.effective_df is None:
            return
        if np.shape(self.effective_df) != np.shape(self.params):
            raise Error(
                f"effective_df needs a number for each of the {np.size(self.params)} parameters. "
                "If only their sum is known, leave it out, and take that from the rows in df_resid."
            )
        if not np.isfinite(self.effective_df).all():
            raise Error("effective_df must be finite. A parameter with no estimate takes 0.")

    @classmethod
    def of(
        cls, working: Working, df_resid: float, warnings: Sequence[str] = (), **fields: Any
    ) -> Estimate:
        """Return the estimate of a model in working columns, or with several linear predictors.

        It warns of aliased columns. ``fields`` are the other arguments of `Estimate`.
        """
        warnings = (*warnings, *aliasing_warnings(working.predictors))
        return cls(
            working.params, working.cov, df_resid, warnings=warnings, working=working, **fields
        )


class Estimator(Protocol):
    """Anything that turns a design into an estimate.

    An optional attribute ``supports`` names what else it handles: any of "weights",
    "freq_weights", "offset" and "absorbed", and covariance types of its own, such as "HC3", which
    then reach ``fit`` as ``cov_type=``. What it does not name is refused.
    """

    def fit(self, design: Design) -> Estimate:
        """Estimate the parameters."""
