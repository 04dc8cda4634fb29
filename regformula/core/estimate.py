"""What an estimator is, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.capabilities import Capability
from regformula.core.predictor import Predictor
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.errors import Error, listing

if TYPE_CHECKING:
    from regformula.core.fit import Fit


# Say which columns are aliased, and what each of them equals.

# How many equations a warning spells out, and how many terms each may have.
_MOST_SHOWN = 8


def aliasing_warnings(predictors: Sequence[LinearPredictor]) -> list[str]:
    """Return a sentence for each set of columns that has aliased ones."""
    return list(dict.fromkeys(filter(None, map(_warning, predictors))))


def _warning(predictor: LinearPredictor) -> str:
    null = predictor.null
    if null is None:
        return ""
    names, is_absorbed = predictor.basis.layout.names, predictor.absorbed is not None
    reasons = [
        _relation(names, column, vector, is_absorbed)
        for column, vector in zip(null.columns[:_MOST_SHOWN].tolist(), null.raw().T, strict=False)
    ]
    if (more := len(null.columns) - _MOST_SHOWN) > 0:
        reasons.append(f"and {more:,} more")
    where = f" of the {predictor.part} model" if predictor.part else ""
    return f"Aliased columns{where} have no estimate (NaN): {'; '.join(reasons)}."


def _relation(names: Sequence[str], column: int, vector: Array, is_absorbed: bool) -> str:
    """Write a combination of columns that vanishes as an equation for its aliased column."""
    others = [i for i in np.flatnonzero(vector).tolist() if i != column]
    # Absorbed factors span the constant, so it need not be named beside them.
    shown = [i for i in others if not (is_absorbed and names[i] == "Intercept")]
    parts = [_signed_term(-vector[i] / (vector[column] or 1), names[i]) for i in shown]
    if not parts:
        what = "absorbed by the fixed effects" if is_absorbed else "0 in every row"
        return f"{names[column]} is {what}"
    if is_absorbed:
        parts.append("+ fixed effects")
    if len(parts) > _MOST_SHOWN:
        named = listing([names[i] for i in others], 4, quote=False)
        return f"{names[column]} is a combination of {named}"
    sign, rest = parts[0][0], " ".join(parts)[2:]
    return f"{names[column]} = {'-' if sign == '-' else ''}{rest}"


def _signed_term(weight: float, name: str) -> str:
    sign, size = "-" if weight < 0 else "+", f"{abs(weight):.6g}"
    if name == "Intercept":
        return f"{sign} {size}"
    return f"{sign} {name}" if size == "1" else f"{sign} {size}*{name}"


# What an estimator is, and what it returns.

# What an estimator that treats its rows as ours do names in its ``supports``.
ROW_OPTIONS = frozenset(["weights", "freq_weights", "offset"])


@dataclass(frozen=True, eq=False)
class Estimate:
    """What an estimator returns. The first three arguments are enough.

    Parameters
    ----------
    params : array_like
        One coefficient for each column of the design; NaN where there is none.
    cov : array_like or None
        Their covariance matrix. With None, tables have the estimates alone, and tests are refused.
        An `OwnCovariance` among the capabilities can say why.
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
    cov: ArrayLike | None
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
    "freq_weights", "offset", "absorbed" and "penalties", and covariance types of its own, such as
    "HC3", which then reach ``fit`` as ``cov_type=``. What it does not name is refused.
    """

    def fit(self, design: Design) -> Estimate:
        """Estimate the parameters."""
