"""The Result: a fit with labels. Its coefficients, and the ways to other fits, are here.

Its values are in `attributes`, and its other methods in `methods/`, by topic.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from regformula.compat import validation
from regformula.compat.methods import StatsmodelsMethods
from regformula.core.fit import Fit
from regformula.errors import Error
from regformula.inference import intervals, parameters, partial, shapes
from regformula.interface import cross_validation, stepwise
from regformula.interface.attributes import Attributes
from regformula.interface.methods.effects import EffectMethods
from regformula.interface.methods.output import OutputMethods
from regformula.interface.methods.predicting import PredictionMethods
from regformula.interface.methods.testing import TestingMethods
from regformula.report import layout
from regformula.report.boxcox import BoxCox

if TYPE_CHECKING:
    from regformula.interface.model import Model


class Result(
    Attributes, PredictionMethods, TestingMethods, EffectMethods, OutputMethods, StatsmodelsMethods
):
    """A fitted model, whatever its estimator. It never changes.

    A statistic that a model lacks raises an `AttributeError` that names the nearest one it has.

    Attributes
    ----------
    model : Model
        What was fitted.
    """

    model: Model
    _options: dict[str, Any]

    def __init__(
        self, model: Model, fit: Fit, options: dict[str, Any], date: datetime | None = None
    ) -> None:
        vars(self).update(model=model, _fit=fit, _options=options, _date=date or datetime.now())

    # Coefficients

    @property
    def first_stage(self) -> dict[str, Result]:
        """With instruments: each endogenous regressor's regression on them, by name."""
        fits = self._statistic("first_stage")
        return {name: Result(self.model.showing(fit), fit, {}) for name, fit in fits.items()}

    def conf_int(self, alpha: float = 0.05, method: str = "auto") -> pd.DataFrame:
        """Return confidence intervals, in the columns 0 and 1.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        method : {"auto", "wald", "profile"}
            From the standard errors, or from the profile likelihood. Some models have others.
            "auto" is "wald", but on the log scale for an imprecise dispersion such as ``alpha``.
        """
        return shapes.labelled_ends(self._fit, intervals.intervals(self._fit, alpha, method))

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        labels = shapes.index_of(self._fit)
        return pd.DataFrame(self._fit.cov_params, labels, labels, copy=True)

    def tidy(
        self, alpha: float = 0.05, *, exponentiate: bool = False, standardize: bool = False
    ) -> pd.DataFrame:
        """Return the coefficients with their tests and intervals, under broom's column names.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        exponentiate : bool
            Give odds, rate or hazard ratios. A further parameter, such as alpha or a
            threshold, stays as it is.
        standardize : bool
            Give each coefficient per standard deviation of its column and, in a linear model, in
            standard deviations of the response.
        """
        return parameters.tidy(self._fit, alpha, exponentiate, standardize)

    def odds_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `tidy` for the exponentiated coefficients of a model with the logit link.

        The tests and the ends of the intervals come from the log-odds.
        """
        return parameters.odds_ratios(self._fit, alpha)

    def hazard_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `tidy` for the exponentiated coefficients of a Cox model."""
        return parameters.hazard_ratios(self._fit, alpha)

    def glance(self) -> pd.DataFrame:
        """Return the measures of fit as one row."""
        return pd.DataFrame([layout.glance(self._fit)])

    # Other models

    def partial(self, term: str | Sequence[str]) -> Result:
        """Return the partitioned fit of one term, or several, with all others as controls."""
        labels = [term] if isinstance(term, str) else term
        return Result(self.model, partial.partial(self._fit, labels), self._options)

    def update(self, formula: str) -> Result:
        """Fit a changed formula in the same way. ``.`` stands for the present side."""
        if type(self._fit.estimator) is not type(self.model.estimator):
            raise Error("This fit is a part of another, as a first stage is. Update that one.")
        updated, focus = self.model.update(formula).fit(**self._options), self._fit.estimate.focus
        # The model knows nothing of a focus that partial() gave this result.
        return updated.partial(focus) if focus and not updated._fit.estimate.focus else updated

    def step(self, criterion: str = "aic", direction: str = "backward") -> Result:
        """Return the fit of the terms that a stepwise search keeps.

        Every model is fitted to this fit's rows, and none has an interaction without the terms
        within it. The result's ``steps`` and its summary show the path. Under a robust or
        clustered covariance, each term's Wald test takes the place of its likelihood ratio.

        Parameters
        ----------
        criterion : {"aic", "bic"}
        direction : {"backward", "both", "forward"}
            "both" may take back a term that it dropped. "forward" starts from the intercept.
        """
        model, with_history = stepwise.step(
            self.model, self._fit, criterion, direction, self._options
        )
        chosen = model.fit(**self._options)
        return Result(chosen.model, with_history(chosen._fit), chosen._options)

    def cross_validate(
        self, folds: int | str | ArrayLike | None = None, seed: int = 0
    ) -> pd.DataFrame:
        """Return the error on each fold of the model made afresh from the other rows.

        Parameters
        ----------
        folds : int, "loo", str or array_like, optional
            How many folds to deal the rows into: by default 10, or one each if there are fewer.
            Clusters, and the groups of a mixed model, are dealt whole.
            "loo" leaves out each in turn. A column or an array gives each row's fold.
        seed : int
            For the dealing.

        Returns
        -------
        DataFrame
            A row for each fold, with ``rmse``, or ``log_loss`` where the model gives
            probabilities, and for a GLM the mean ``deviance``. ``attrs`` has the same over all
            rows.
        """
        return cross_validation.cross_validate(self.model, self._fit, folds, seed)

    def boxcox(self) -> BoxCox:
        """Return the power of the response that best suits a linear model, with its interval."""
        return BoxCox(self._fit)

    def validate(self) -> validation.Validation:
        """Return this fit beside statsmodels' own. Its ``ok`` says whether they agree."""
        return validation.validate(self._fit, self.model.formula)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as JSON, for `regformula.load`. If that fails, an older file stays whole.

        The file has no rows of the data, but it has the names of levels and any groups' effects.
        """
        from regformula import saving

        saving.save(saving.Saved(self._fit, self.model.formula, self._date), path)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would name __class__, which may be made up for statsmodels' type checks.
        return object.__new__, (type(self),), vars(self)


def fit_of(result: Result) -> Fit:
    """Return what lies behind a result, for the functions that take several."""
    if not isinstance(result, Result):
        raise Error(f"Expected a fitted result, not {type(result).__name__}. Is .fit() missing?")
    return result._fit
