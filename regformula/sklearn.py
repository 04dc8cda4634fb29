"""Formulas as scikit-learn estimators. This needs the ``sklearn`` extra."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import regformula as rf
from regformula.data.values import Array
from regformula.errors import DataError, Error, FormulaError, choose, require
from regformula.interface.result import fit_of
from regformula.saving import without_rows

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

_REGRESSORS = (
    "ols wls partitioned polynomial iv quantreg rlm logit probit poisson glm negativebinomial "
    "zeroinfl hurdle tobit mixedlm mixedglm"
).split()
_FOR_TWO_CLASSES = ["logit", "probit"]
_FOR_SEVERAL_CLASSES = ["mnlogit", "ordinal"]
# Leave text and gaps for the formula to deal with.
_AS_IT_IS = {"dtype": None, "ensure_all_finite": False}


class _FormulaEstimator(BaseEstimator):  # type: ignore[misc]
    formula: str
    options: Mapping[str, Any] | None
    fit_options: Mapping[str, Any] | None
    env: Mapping[str, Any] | None

    def _table(self, X: Any, is_fit: bool) -> pd.DataFrame:
        """Return the features as a DataFrame. Columns that have no names are x0, x1, ..."""
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            table = X
        elif not isinstance(X, pd.DataFrame) and hasattr(X, "columns"):
            table = pd.DataFrame({name: X[name].to_numpy() for name in X.columns})
        else:
            table = pd.DataFrame(validate_data(self, X, reset=is_fit, **_AS_IT_IS)).infer_objects()
            names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(table.shape[1])])
            return table.set_axis(names, axis=1)
        # A formula finds columns by name, so new rows may have others, or another order.
        return validate_data(self, table, skip_check_array=True) if is_fit else table

    def _fit(self, model: str, X: Any, y: Array, sample_weight: ArrayLike | None) -> None:
        table, options = self._table(X, is_fit=True), dict(self.options or {})
        if len(y) != len(table):
            raise DataError(f"X has {len(table):,} rows, but y has {len(y):,}.")
        right = self.formula.strip().removeprefix("~")
        # A later ~ belongs to instruments, after a bar or a bracket.
        typed, tilde, _ = right.partition("~")
        if tilde and "|" not in typed and "[" not in typed:
            raise FormulaError(f"The response is the y of fit(X, y). Leave out '{typed}~'.")
        response = "y"
        while response in table:
            response += "_"
        if sample_weight is not None:
            if "weights" in options:
                raise Error("Give the weights once: as sample_weight, or in options.")
            options["weights"] = np.asarray(sample_weight, dtype=float)
        data = table.assign(**{response: y})
        made = getattr(rf, model)(f"{response} ~ {right}", data, env=self.env or {}, **options)
        result = made.fit(**(self.fit_options or {}))
        fit = without_rows(fit_of(result), made.formula)
        self.result_ = rf.Result(rf.Model._loaded(made.formula, fit), fit, {})

    def _predict(self, X: Any) -> Array:
        check_is_fitted(self)
        return np.array(self.result_.predict(self._table(X, is_fit=False)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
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
        self._fit(self.model, X, column_or_1d(y, warn=True), sample_weight)
        return self

    def predict(self, X: Any) -> Array:
        """Return the mean of each row; NaN where an input is missing."""
        return self._predict(X)


class FormulaClassifier(ClassifierMixin, _FormulaEstimator):  # type: ignore[misc]
    """A model that predicts classes. `FormulaRegressor` describes the other arguments.

    Parameters
    ----------
    model : {"logit", "probit", "mnlogit", "ordinal"}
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
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise DataError("y has only one class, and a classifier needs two or more.")
        model = "mnlogit" if self.model == "logit" and len(self.classes_) > 2 else self.model
        response: Any
        if model in _FOR_SEVERAL_CLASSES:
            is_ordered = getattr(getattr(y, "dtype", None), "ordered", False)
            if model == "ordinal" and not is_ordered and isinstance(self.classes_[0], str):
                raise DataError("Text has no order. Give y as numbers or an ordered Categorical.")
            order = pd.Categorical(y).categories if is_ordered else self.classes_
            response = pd.Categorical(labels, order, ordered=True).remove_unused_categories()
        elif len(self.classes_) == 2:
            response = (labels == self.classes_[1]).astype(float)
        else:
            raise DataError(f'y has {len(self.classes_)} classes. Use model="logit" or "ordinal".')
        self._fit(model, X, response, sample_weight)
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each class in each row; NaN where an input is missing."""
        means = self._predict(X)
        if means.ndim == 1:
            return np.column_stack([1 - means, means])
        # A class whose rows were all dropped, or have no weight, has no probability.
        probabilities = np.zeros((len(means), len(self.classes_)))
        fitted = pd.Index(self.classes_).get_indexer(fit_of(self.result_).predictor().outcomes)
        probabilities[:, fitted] = means
        return probabilities

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        probabilities = self.predict_proba(X)
        if lost := np.count_nonzero(np.isnan(probabilities).any(axis=1)):
            raise DataError(
                f"{lost:,} row(s) have no probabilities, as where an input is missing, and so no "
                "class. Fill the gaps, or use predict_proba()."
            )
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])
