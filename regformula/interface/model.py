"""What users hold: a `Model` to fit, and the `Result`, which leads to other models.

A result's values are in `attributes`, and its methods that need only the fit are in `methods/`.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from regformula.compat import validation
from regformula.compat.methods import (
    MODEL_ATTRIBUTES,
    StatsmodelsMethods,
    StatsmodelsModel,
    check_reader,
    model_attribute,
)
from regformula.core.fit import Fit
from regformula.core.rubin import Imputations
from regformula.data.values import Array
from regformula.design.request import Request
from regformula.design.rows import Streamed
from regformula.errors import Error
from regformula.formula import parser
from regformula.inference import partial
from regformula.inference.pooling import in_each_set
from regformula.interface import cross_validation, stepwise
from regformula.interface.attributes import Attributes
from regformula.interface.by_group import Estimations, Results, fit_by
from regformula.interface.methods.effects import EffectMethods
from regformula.interface.methods.output import OutputMethods
from regformula.interface.methods.predicting import PredictionMethods
from regformula.interface.methods.testing import TestingMethods
from regformula.interface.specification import Specification


class Model(StatsmodelsModel):
    """A formula compiled on its data, ready to fit. Make one with `ols`, `logit` and the like.

    Attributes
    ----------
    formula : str
        The formula as it was typed.
    estimator
        What fits it.
    """

    _fit: Fit | None = None

    def __init__(self, specification: Specification) -> None:
        self.formula, self.estimator = specification.formula, specification.estimator
        self._specification, self._shown = specification, specification.design

    def fit(
        self,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        use_t: bool | None = None,
        disp: Any = None,
        **options: Any,
    ) -> Result:
        """Estimate the model.

        Parameters
        ----------
        cov_type : str, optional
            The covariance of the coefficients: "nonrobust", "HC0" to "HC3", "cluster", "CR2",
            "CR3", "HAC", "hac-panel", "hac-groupsum", "bootstrap", or "survey", which is the
            default with sampling weights.
        cov_kwds : dict, optional
            ``groups`` for clusters; ``maxlags`` for HAC; ``use_correction`` for both; ``reps``,
            ``seed`` and ``progress`` for the bootstrap. ``few_clusters=False`` gives the usual
            tests even where too few clusters bear on a quantity for them to hold their level.
        cluster : str, array or a list of two, optional
            Cluster the errors, or the bootstrap, by these.
        use_t : bool, optional
            Use the t distribution (True) or the normal (False) instead of the default.
        disp
            Accepted for statsmodels' sake. A fit never prints.
        **options
            For the estimator. A GLM takes ``method="firth"``, ``maxiter`` and ``tol``.
            statsmodels' ``start_params`` is accepted, and a note says if it was not used.

        Returns
        -------
        Result
        """
        fit, given = self._specification.fit(
            cov_type=cov_type, cov_kwds=cov_kwds, cluster=cluster, use_t=use_t, **options
        )
        result = Result(self.showing(fit), fit, given)
        if isinstance(fit.design.table, Streamed):
            # The summary's statistics are gathered now, so that printing never reads the data.
            result.summary2()
        return result

    def showing(self, fit: Fit) -> Model:
        """Return a copy whose `endog`, `exog` and names are those of a fit's own rows."""
        fitted = copy.copy(self)
        fitted._shown, fitted._fit = fit.design, fit
        return fitted

    def fit_by(self, by: Any, **options: Any) -> Results[Result]:
        """Fit each group of rows on its own.

        Parameters
        ----------
        by : str, list of str or array_like
            The columns whose values make the groups, or a label for each row.
        **options
            As for `fit`.

        Returns
        -------
        Results
            A mapping from each label to the `Result` of that group alone, with ``tidy()`` and
            ``glance()`` for all. A group that cannot be fitted is in its ``failures``.
        """
        return fit_by(self._specification, by, lambda group: Model(group).fit(**options))

    def update(self, change: str) -> Model:
        """Return the model with another formula, in which ``.`` stands for the present side."""
        present = replace(self._specification.request.formula, removed=())
        return Model(self._specification.with_formula(parser.update(present, change)))

    @property
    def endog(self) -> Array:
        """The response in the fitted rows."""
        return self._shown.response

    @property
    def exog(self) -> Array:
        """The design matrix, dummies and all."""
        if self._fit is not None:
            check_reader(self._fit, "exog")
        return self._shown.in_raw_columns().dense()[:, self._first_column :]

    @property
    def nobs(self) -> float:
        """The number of rows to fit."""
        return float(self._shown.nobs)

    @property
    def endog_names(self) -> str:
        """The name of the response."""
        return self._shown.schema.response

    @property
    def exog_names(self) -> list[str]:
        """The names of the columns of `exog`."""
        return self._shown.layout.names[self._first_column :]

    @property
    def _first_column(self) -> int:
        """1 if absorbed factors have taken the intercept's place."""
        return int(bool(self._shown.schema.inputs.absorbed) and self._shown.layout.has_intercept)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "fit_regularized":
                raise AttributeError(
                    "For a penalised fit use rf.lasso(formula, data, l1_ratio=1).fit(penalty=0.1), "
                    "or rf.ridge. Their penalty is on the standardised columns. For statsmodels' "
                    "own, use fit().to_statsmodels().model.fit_regularized()."
                )
            if name not in MODEL_ATTRIBUTES:
                return object.__getattribute__(self, name)
            if self._fit is None:
                self._fit = self._specification.estimated()
            return model_attribute(self._fit, name)

    def __repr__(self) -> str:
        return f"<Model {self.formula!r}: call .fit() to estimate it>"


class Models(dict[str, Model]):
    """The models of a formula such as ``c(y1, y2) ~ x + csw(a, b)``, by their own formulas."""

    def fit(self, **options: Any) -> Estimations[Result]:
        """Fit each as `Model.fit` does, and return a mapping from its formula to its `Result`."""
        results: dict[Hashable, Result] = {}
        for formula, model in self.items():
            try:
                results[formula] = model.fit(**options)
            except Error as error:
                error.add_note(f"The formula was {formula}")
                raise
        return Estimations(results)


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

    @property
    def first_stage(self) -> dict[str, Result]:
        """With instruments: each endogenous regressor's regression on them, by name."""
        fits = self._statistic("first_stage")
        return {name: Result(self.model.showing(fit), fit, {}) for name, fit in fits.items()}

    @property
    def imputations(self) -> list[Result]:
        """In a pooled fit: the result of each completed data set, for its residuals and checks."""
        if (imputations := self._fit.find(Imputations)) is None:
            raise self._lacks("imputations", "Fit the model to the data sets of rf.impute.")
        models = [
            Model(replace(self.model._specification, design=f.design)) for f in imputations.fits
        ]
        pairs = zip(models, imputations.fits, strict=True)
        return [Result(model.showing(fit), fit, self._options) for model, fit in pairs]

    def partial(self, term: str | Sequence[str]) -> Result:
        """Return the partitioned fit of one term, or several, with all others as controls."""
        labels = [term] if isinstance(term, str) else term
        focused = in_each_set(self._fit, lambda fit: partial.partial(fit, labels))
        return Result(self.model, focused, self._options)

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
        specification, with_history = stepwise.step(
            self.model._specification, self._fit, criterion, direction, self._options
        )
        chosen = Model(specification).fit(**self._options)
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
        return cross_validation.cross_validate(self.model._specification, self._fit, folds, seed)

    def validate(self) -> validation.Validation:
        """Return this fit beside statsmodels' own. Its ``ok`` says whether they agree."""
        return validation.validate(self._fit, self.model.formula)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as JSON, for `regformula.load`. If that fails, an older file stays whole.

        The file has no rows of the data, but it has the names of levels and any groups' effects.
        """
        from regformula import saving

        saving.save(saving.Saved(self._fit, self.model.formula, self._date), path)


def _name_methods_after_result() -> None:
    """Have Python's own errors, such as of an unknown keyword, name the class that users know."""
    for base in Result.__bases__:
        for name, method in vars(base).items():
            if inspect.isfunction(method):
                method.__qualname__ = f"Result.{name}"


_name_methods_after_result()


def result_of(fit: Fit, formula: str, date: datetime | None = None) -> Result:
    """Return the result of a fit that has no rows, and so nothing left to compile."""
    specification = Specification(formula, fit.estimator, Request(fit.schema.formula), fit.design)
    return Result(Model(specification).showing(fit), fit, {}, date)


def fit_of(result: Result) -> Fit:
    """Return what lies behind a result, for the functions that take several."""
    if not isinstance(result, Result):
        raise Error(f"Expected a fitted result, not {type(result).__name__}. Is .fit() missing?")
    return result._fit
