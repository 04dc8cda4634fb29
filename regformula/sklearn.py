"""Formulas as scikit-learn estimators. This needs the ``sklearn`` extra."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

import regformula as rf
from regformula.core.fit import Fit
from regformula.data.frame import Frame
from regformula.data.values import Array, Factor, as_factor, from_array
from regformula.errors import DataError, Error, FormulaError, choose, count, require, warn
from regformula.formula.several import several
from regformula.interface.model import fit_of, result_of
from regformula.saving import without_rows

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

_REGRESSORS = (
    "ols wls partitioned polynomial iv quantreg rlm logit probit poisson glm negativebinomial "
    "zeroinfl hurdle tobit mixedlm mixedglm lasso ridge gam betareg"
).split()
_PENALISED = ["lasso", "ridge"]
_FOR_TWO_CLASSES = ["logit", "probit", *_PENALISED]
_FOR_SEVERAL_CLASSES = ["mnlogit", "ordinal"]
_WEIGHTS = {"weights", "var_weights"}
_SMOOTHED = (
    "The classes are separable, so one further observation is spread evenly over all rows and "
    "classes, which keeps the estimates finite. Each row is counted once for each class. The "
    "coefficients serve to predict, and their tests and intervals do not hold."
)


def _weights_of(sample_weight: ArrayLike | None) -> dict[str, Array]:
    """Return a model function's keyword for scikit-learn's weights."""
    return {} if sample_weight is None else {"weights": np.asarray(sample_weight, dtype=float)}


class _FormulaEstimator(BaseEstimator):  # type: ignore[misc]
    formula: str
    options: Mapping[str, Any] | None
    fit_options: Mapping[str, Any] | None
    env: Mapping[str, Any] | None

    def _table(self, X: Any, is_fit: bool) -> Any:
        """Return the features as a table. Columns that have no names are x0, x1, ..."""
        is_columns = isinstance(X, Mapping) and not sparse.issparse(X)
        if is_columns or (isinstance(X, np.ndarray) and X.dtype.names):
            X = pd.DataFrame(X)
        if isinstance(X, pd.DataFrame):
            has_names = all(isinstance(name, str) for name in X.columns)
        else:
            has_names = isinstance(nw.from_native(X, pass_through=True), nw.DataFrame)
        if not has_names:
            # Text is left for the formula to deal with, and so are gaps if the tags allow them.
            is_strict = is_fit and not self.__sklearn_tags__().input_tags.allow_nan
            array = validate_data(self, X, reset=is_fit, dtype=None, ensure_all_finite=is_strict)
            table = pd.DataFrame(array).infer_objects()
            names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(table.shape[1])])
            return table.set_axis(names, axis=1)
        # A formula finds columns by name, so new rows may have others, or another order.
        if is_fit:
            validate_data(self, pd.DataFrame(columns=Frame(X).names), skip_check_array=True)
        return X

    def _fitted(self, model: str, table: Any, y: Any, **weights: Array) -> rf.Result:
        """Return the fit of a model function. Its rows are matched with ``y`` by position."""
        right = self.formula.strip().removeprefix("~")
        # A later ~ belongs to instruments, after a bar or a bracket.
        typed, tilde, _ = right.partition("~")
        if tilde and "|" not in typed and "[" not in typed:
            raise FormulaError(f"The response is the y of fit(X, y). Leave out '{typed}~'.")
        if several(f"y ~ {right}"):
            raise FormulaError("An estimator has one formula. For several, use GridSearchCV.")
        features, response = Frame(table), "y"
        if len(y) != features.size:
            raise DataError(f"X has {features.size:,} rows, but y has {len(y):,}.")
        while response in features:
            response += "_"
        options = self.options or {}
        if model in _PENALISED and isinstance(self, ClassifierMixin):
            options = {"family": "binomial", **options}
        if weights and _WEIGHTS & options.keys():
            raise Error("Give the weights once: as sample_weight, or in options.")
        data = features.attach(response, y)
        make = partial(getattr(rf, model), f"{response} ~ {right}", data, env=self.env or {})
        try:
            made = make(**options, **weights)
        except Error:
            if "weights" not in weights:
                raise
            # Whole numbers are in doubt elsewhere, but in scikit-learn they count as repeats do.
            made = make(**options, var_weights=weights["weights"])
        result: rf.Result = made.fit(**(self.fit_options or {}))
        return result

    def _keep(self, fit: Fit, formula: str) -> None:
        self.result_ = result_of(without_rows(fit, formula), formula)

    def _predict(self, X: Any) -> Array:
        check_is_fitted(self)
        return np.array(self.result_.predict(self._table(X, is_fit=False)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class FormulaRegressor(RegressorMixin, _FormulaEstimator):  # type: ignore[misc]
    """A model that predicts a mean, for ``Pipeline``, ``cross_val_score`` and ``GridSearchCV``.

    Parameters
    ----------
    formula : str
        The right side, such as ``"x + C(g)"``. An array's columns are ``x0``, ``x1``, ...
    model : str
        The name of a model function, such as "ols", "poisson" or "quantreg".
    options, fit_options : dict, optional
        Further arguments of that function, such as ``family``, and of its ``fit``, such as ``q``.
    env : dict, optional
        Your own functions and constants that the formula uses.

    Attributes
    ----------
    result_ : Result
        The fit. Like a loaded one, it holds no rows.
    """

    def __init__(
        self,
        formula: str = ".",
        model: str = "ols",
        options: Mapping[str, Any] | None = None,
        fit_options: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula, self.model, self.env = formula, model, env
        self.options, self.fit_options = options, fit_options

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model. Rows are matched by position, and ``sample_weight`` is its ``weights``."""
        choose("model", self.model, _REGRESSORS)
        table, response = self._table(X, is_fit=True), column_or_1d(y, warn=True)
        result = self._fitted(self.model, table, response, **_weights_of(sample_weight))
        self._keep(fit_of(result), result.model.formula)
        return self

    def predict(self, X: Any) -> Array:
        """Return the mean of each row; NaN where an input is missing."""
        return self._predict(X)


class FormulaClassifier(ClassifierMixin, _FormulaEstimator):  # type: ignore[misc]
    """A model that predicts classes. `FormulaRegressor` describes the other arguments.

    Where the features separate the classes, the likelihood has no maximum. The classifier then
    adds one observation, spread evenly over all rows and classes, as label smoothing does.

    Parameters
    ----------
    model : {"logit", "probit", "lasso", "ridge", "mnlogit", "ordinal"}
        With more than two classes, "logit" means "mnlogit". "ordinal" takes the order of an
        ordered categorical, and otherwise that of ``classes_``.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted. The columns of `predict_proba` are in this order.
    result_ : Result
    """

    def __init__(
        self,
        formula: str = ".",
        model: str = "logit",
        options: Mapping[str, Any] | None = None,
        fit_options: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula, self.model, self.env = formula, model, env
        self.options, self.fit_options = options, fit_options

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model. Rows are matched by position, and ``sample_weight`` is its ``weights``."""
        choose("model", self.model, _FOR_TWO_CLASSES + _FOR_SEVERAL_CLASSES)
        labels = column_or_1d(y, warn=True)
        if pd.isna(labels).any():
            raise DataError("y has missing values. Leave those rows out.")
        check_classification_targets(labels)
        # Spellings that differ only in their Unicode composition are one level, and one class.
        spellings, codes = np.unique(labels, return_inverse=True)
        factor = as_factor(from_array(spellings))
        first = np.sort(np.unique(factor.codes, return_index=True)[1])
        self.classes_, self._levels = spellings[first], pd.Index(factor.levels[factor.codes[first]])
        if len(self.classes_) < 2:
            raise DataError("y has only one class, and a classifier needs two or more.")
        classes = self._levels.get_indexer(factor.levels[factor.codes])[codes]
        model, responses = self._model_and_responses(y)
        table, weights = self._table(X, is_fit=True), _weights_of(sample_weight)
        given = weights.get("weights")
        # The model function says what is wrong with weights of another shape.
        are_matched = given is not None and given.shape == classes.shape
        if are_matched and len(np.unique(classes[given != 0])) == 1:
            raise DataError("Only one class has any weight, and a classifier needs two.")
        try:
            with warnings.catch_warnings(record=True) as held:
                warnings.simplefilter("always", rf.RegressionWarning)
                result = self._fitted(model, table, responses[classes], **weights)
            is_separable = fit_of(result).working.is_separated
        except rf.SeparationError:
            is_separable = True
        if is_separable:
            self._fit_smoothed(model, table, responses, classes, given)
        else:
            for warning in held:
                warnings.warn(warning.message, stacklevel=2)
            self._keep(fit_of(result), result.model.formula)
        return self

    def _model_and_responses(self, y: Any) -> tuple[str, Any]:
        """Return the name of the model function, and the response that it takes for each class."""
        size = len(self.classes_)
        model = "mnlogit" if self.model == "logit" and size > 2 else self.model
        if model in _FOR_TWO_CLASSES:
            if size > 2:
                raise DataError(f'y has {size} classes. Use model="logit" or "ordinal".')
            return model, np.array([0.0, 1.0])
        column = Frame({"y": y}).read("y") if np.asarray(y).ndim == 1 else None
        if isinstance(column, Factor) and column.ordered:
            order = pd.Index(column.levels)
        elif model == "ordinal" and isinstance(self.classes_[0], str):
            raise DataError("Text has no order. Give y as numbers or an ordered Categorical.")
        else:
            order = self._levels
        return model, pd.Categorical(self._levels, order, ordered=True).remove_unused_categories()

    def _fit_smoothed(
        self, model: str, table: Any, responses: Any, classes: Array, weights: Array | None
    ) -> None:
        """Fit with a copy of each row in every class, which no direction can separate.

        Row i has the weight w_i (1[y_i = k] + 1 / (N K)) in class k, for K classes and N
        observations.
        """
        weights = np.ones(len(classes)) if weights is None else weights
        present = np.unique(classes[weights > 0])
        # Weights that are repeats add up to N. Smaller ones say nothing of the sample's size.
        observations = max(weights.sum(), np.count_nonzero(weights))
        rows = np.repeat(np.arange(len(classes)), len(present))
        copies = np.tile(present, len(classes))
        shares = (copies == classes[rows]) + 1 / (observations * len(present))
        stacked = nw.from_native(table, eager_only=True)[rows].to_native()
        result = self._fitted(model, stacked, responses[copies], var_weights=weights[rows] * shares)
        fit = fit_of(result)
        estimate = replace(fit.estimate, notes=[*fit.estimate.notes, _SMOOTHED])
        self._keep(replace(fit, estimate=estimate), result.model.formula)

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each class in each row; NaN where an input is missing."""
        means, fit = self._predict(X), fit_of(self.result_)
        if np.isnan(means).any() and any(p.null for p in fit.working.predictors):
            # A classifier must answer also where the data do not determine the probabilities.
            predictors = tuple(replace(p, null=None) for p in fit.working.predictors)
            reduced = replace(fit, working=replace(fit.working, predictors=predictors))
            table = self._table(X, is_fit=False)
            unknown = np.isnan(means)
            means = np.array(result_of(reduced, self.result_.model.formula).predict(table))
            if filled := (unknown & ~np.isnan(means)).reshape(len(means), -1).any(axis=1).sum():
                warn(
                    f"The classifier takes the aliased coefficients as 0 in {count(filled, 'row')}."
                )
        if means.ndim == 1:
            return np.column_stack([1 - means, means])
        # A class whose rows were all dropped, or have no weight, has no probability.
        probabilities = np.zeros((len(means), len(self.classes_)))
        probabilities[:, self._levels.get_indexer(fit.predictor().outcomes)] = means
        return probabilities

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        probabilities = self.predict_proba(X)
        if lost := np.count_nonzero(np.isnan(probabilities).any(axis=1)):
            raise DataError(
                f"{lost:,} row(s) have no probabilities, as where an input is NaN, and so no "
                "class. Fill the gaps, or use predict_proba()."
            )
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # A row with a gap has no class.
        tags.input_tags.allow_nan = False
        return tags
