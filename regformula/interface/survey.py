"""`Survey`: how the rows were sampled, and how that becomes a part of the request."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.design.request import SurveyMethod
from regformula.errors import DataError, Error, choose

_METHODS = ("jackknife", "jkn", "jk2", "brr", "fay", "bootstrap", "sdr", "acs", "other")
# R's names for two of those.
_SYNONYMS = {"jk1": "jackknife", "successive-difference": "sdr"}
_LONELY = ("fail", "adjust", "average", "certainty")


@dataclass(frozen=True, eq=False)
class Survey:
    """How a survey's rows were drawn. Give it to a model as ``survey=``.

    Give the model all the survey's rows, and choose among them with ``subset=``.

    Parameters
    ----------
    weights : str or array_like, optional
        Inverse probabilities; by default equal. Like the next three, it takes a column's name, an
        expression, an array, or a Series, which is matched by label. For strata and clusters,
        arithmetic goes in ``I()``.
    strata : str or array_like, optional
        The strata of the first stage.
    clusters : str or array_like, optional
        The primary sampling units. The same label in two strata is two units. By default each row
        is a unit.
    fpc : str or array_like, optional
        The number of units in the stratum's population, or the fraction of them that was drawn.
    replicates : str, list of str, DataFrame or 2-d array, optional
        Replicate weights, in place of the last three: their columns' names, a regular expression
        that matches those names in full, such as ``"repwt[0-9]+"``, or the weights themselves.
    method : str, optional
        How the R replicates were made, and so the factor of each one's squared deviation.

        - "jackknife" or "JK1": (R - 1) / R.
        - "JKn", the stratified jackknife, and "other": as ``scale`` says.
        - "JK2", with one replicate for each pair of units: 1.
        - "BRR": 1 / R. "Fay": 1 / (R (1 - rho)²).
        - "bootstrap": 1 / (R - 1).
        - "SDR" or "successive-difference", and "ACS": 4 / R.
    rho : float, optional
        Fay's coefficient.
    scale : float or array_like, optional
        The factor itself, or one for each replicate: R's ``scale * rscales``.
    mse : bool, optional
        Whether deviations are from the full sample's estimate, and not from the replicates' mean.
        By default only for "ACS".
    combined : bool, default True
        Whether the replicates are whole weights. If not, they multiply ``weights``.
    lonely : {"fail", "adjust", "average", "certainty"}
        What a stratum with one unit adds to the variance: an error; its deviation from the mean
        of all units; as much as the other strata on average; or nothing.
    df : float, optional
        The degrees of freedom of tests, if the survey's documentation states them.

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 3, 4, 8], "w": [1, 1, 2, 2], "area": ["n", "n", "s", "s"]}
    >>> res = rf.ols("y ~ 1", data, survey=rf.Survey(weights="w", strata="area")).fit()
    >>> print(f"{res.params['Intercept']:.3f}")
    4.667
    """

    weights: Any = None
    strata: Any = None
    clusters: Any = None
    fpc: Any = None
    replicates: Any = None
    _: KW_ONLY
    method: str | None = None
    rho: float | None = None
    scale: ArrayLike | None = None
    mse: bool | None = None
    combined: bool = True
    lonely: str = "fail"
    df: float | None = None

    def __post_init__(self) -> None:
        choose("value for lonely=", self.lonely, _LONELY)
        if self.df is not None and not (isinstance(self.df, Real) and self.df > 0):
            raise Error(f"df must be a number above 0, not {self.df!r}.")
        has_design = any(part is not None for part in (self.strata, self.clusters, self.fpc))
        if self.replicates is not None:
            self._check_replicates(has_design)
            return
        settings = (self.method, self.rho, self.scale, self.mse)
        if any(setting is not None for setting in settings) or not self.combined:
            raise Error("method, rho, scale, mse and combined describe replicates=. Give those.")
        if self.weights is None and not has_design:
            raise Error('A Survey needs weights, strata or clusters, as in Survey(weights="w").')
        if self.weights is None and self.fpc is not None and self.strata is not None:
            raise Error(
                "Strata with their own fpc= are drawn with unequal probabilities, so give "
                "weights= too: the units in a stratum's population over those in its sample."
            )

    def _check_replicates(self, has_design: bool) -> None:
        if has_design or self.lonely != "fail":
            raise Error(
                "Replicate weights already allow for strata, clusters and fpc. Give either."
            )
        if self.weights is None:
            raise Error("Replicate weights need the full sample's too. Give those as weights=.")
        if self.method is None and self.scale is None:
            raise Error(
                'Say how the replicates were made, as the survey documents: method="jackknife", '
                '"BRR", "Fay", "bootstrap" or "SDR". Or give their factor as scale=.'
            )
        choose("method of replication", self._method, [*_METHODS, *_SYNONYMS])
        if (self._method == "fay") != (self.rho is not None):
            raise Error('method="Fay" and rho= go together, as in method="Fay", rho=0.5.')
        if self.rho is not None and not (isinstance(self.rho, Real) and 0 <= self.rho < 1):
            raise Error(f"rho must be at least 0 and less than 1, not {self.rho!r}.")
        if self.rho is not None and self.scale is not None:
            raise Error("rho= sets the replicates' factor, and so does scale=. Give either.")
        if self._method in ("jkn", "other") and self.scale is None:
            raise Error(
                f"method={self.method!r} needs scale=. In a stratified jackknife that is, for each "
                "replicate, (n - 1) / n with n units in the stratum that it leaves one out of."
            )

    @property
    def _method(self) -> str:
        name = "other" if self.method is None else str(self.method).lower()
        return _SYNONYMS.get(name, name)

    def replicate_columns(self, names: Sequence[str]) -> list[Any]:
        """Return each replicate's name or values, given the names of the data's columns."""
        given = self.replicates
        if given is None:
            return []
        if isinstance(given, str):
            try:
                found = [name for name in names if re.fullmatch(given, name)]
            except re.error as error:
                raise Error(f"replicates={given!r} is no regular expression: {error}.") from None
            found = [name for name in found if not _is_named(self.weights, name)]
        elif isinstance(given, pd.DataFrame):
            found = [values for _, values in given.items()]
        else:
            found = list(np.asarray(given).T if len(getattr(given, "shape", ())) == 2 else given)
        if len(found) < 2 or not all(isinstance(one, str) or np.ndim(one) for one in found):
            raise DataError(
                "replicates= needs two columns or more: a list of their names, a regular "
                'expression that matches each name in full, such as "repwt[0-9]+", or a table.'
            )
        return found

    def variance_method(self, replicates: int) -> SurveyMethod:
        """Return the settings of the covariance, given the number of replicates."""
        if not replicates:
            return SurveyMethod(lonely=self.lonely, df=self.df)
        usual = {
            "jackknife": (replicates - 1) / replicates,
            "jk2": 1.0,
            "brr": 1 / replicates,
            "fay": 1 / (replicates * (1 - (self.rho or 0)) ** 2),
            "bootstrap": 1 / (replicates - 1),
            "sdr": 4 / replicates,
            "acs": 4 / replicates,
        }
        factors = np.ravel(usual[self._method] if self.scale is None else self.scale)
        is_valid = factors.dtype.kind in "iuf" and len(factors) in (1, replicates)
        if not (is_valid and np.isfinite(factors).all() and factors.min() >= 0 and factors.any()):
            raise Error(f"scale= takes one positive number, or one for each of {replicates:,}.")
        return SurveyMethod(
            df=self.df,
            name="" if self._method == "other" else str(self.method),
            factors=tuple(np.broadcast_to(factors, replicates).astype(float).tolist()),
            mse=self._method == "acs" if self.mse is None else bool(self.mse),
        )


def _is_named(value: Any, name: str) -> bool:
    return isinstance(value, str) and value == name
