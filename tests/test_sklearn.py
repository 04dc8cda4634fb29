"""The scikit-learn estimators, against scikit-learn's own linear models."""

import pickle

import numpy as np
import pandas as pd
import pytest

import regformula as rf

pytest.importorskip("sklearn")

from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from regformula.sklearn import FormulaClassifier, FormulaRegressor


def sample(n=300):
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=n), "y": random.normal(size=n)}
    X = pd.DataFrame(columns | {"g": random.choice(list("abc"), n)}, random.permutation(n))
    return X, (X.x + X.x**2 + random.normal(size=n)).to_numpy(), random.uniform(1, 3, n)


X, Y, WEIGHTS = sample()
DUMMIES = pd.get_dummies(X, drop_first=True, dtype=float)


def test_weights_and_a_feature_named_y():
    ours = FormulaRegressor("x + y + C(g)").fit(X, Y, sample_weight=WEIGHTS)
    theirs = LinearRegression().fit(DUMMIES, Y, sample_weight=WEIGHTS)
    np.testing.assert_allclose(ours.predict(X[["g", "y", "x"]]), theirs.predict(DUMMIES))
    assert is_regressor(ours) and list(ours.feature_names_in_) == ["x", "y", "g"]


def test_a_pipeline_of_arrays():
    ours = make_pipeline(StandardScaler(), FormulaRegressor("x0 + x1"))
    numbers = X[["x", "y"]]
    expected = cross_val_score(LinearRegression(), numbers, Y, cv=3)
    np.testing.assert_allclose(cross_val_score(ours, numbers, Y, cv=3), expected)


def test_a_search_in_two_processes():
    grid = {"formula": ["x", "poly(x, 2)"]}
    search = GridSearchCV(FormulaRegressor(), grid, cv=2, n_jobs=2).fit(X, Y, sample_weight=WEIGHTS)
    assert search.best_params_ == {"formula": "poly(x, 2)"}


@pytest.mark.parametrize("names", [["no", "yes"], ["low", "mid", "high"]], ids=["two", "three"])
def test_classes(names):
    labels = pd.qcut(Y, len(names), labels=names)
    ours = FormulaClassifier("x + y + g").fit(X, labels, sample_weight=WEIGHTS)
    theirs = LogisticRegression(C=1e12, tol=1e-12, solver="newton-cg").fit(DUMMIES, labels, WEIGHTS)
    assert is_classifier(ours) and list(ours.classes_) == list(theirs.classes_)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(DUMMIES), atol=1e-6)
    assert list(ours.predict(X)) == list(theirs.predict(DUMMIES))


def test_ordered_classes_keep_their_order():
    labels = pd.qcut(Y, 3, labels=["low", "mid", "high"])
    ours = FormulaClassifier("x", model="ordinal").fit(X, labels)
    expected = rf.ordinal("r ~ x", X.assign(r=labels)).fit().predict(X)
    np.testing.assert_allclose(ours.predict_proba(X), expected[ours.classes_])


def test_no_rows_are_kept():
    many, y, _ = sample(20_000)
    fitted = FormulaRegressor("bs(x, df=4) + g").fit(many, y)
    content = pickle.dumps(fitted)
    assert len(content) < 20_000
    assert (pickle.loads(content).predict(X) == fitted.predict(X)).all()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)


def test_mistakes():
    with pytest.raises(rf.Error, match="Leave out 'y ~'"):
        FormulaRegressor("y ~ x").fit(X, Y)
    with pytest.raises(rf.Error, match="Unknown model"):
        FormulaRegressor("x", model="load").fit(X, Y)
    with pytest.raises(rf.Error, match="no class"):
        FormulaClassifier("x").fit(X, Y > 1).predict(X.assign(x=np.nan))
