"""The scikit-learn estimators, against scikit-learn's own linear models."""

import pickle

import numpy as np
import pandas as pd
import pytest

import regformula as rf

pytest.importorskip("sklearn")

from sklearn.base import clone, is_classifier, is_regressor
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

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


@pytest.mark.parametrize(("model", "terms"), [("gam", "s(x) + g"), ("betareg", "x | g")])
def test_the_regressor_predicts_as_the_model_function(model, terms):
    shares = 1 / (1 + np.exp(-Y / 3))
    ours = FormulaRegressor(terms, model).fit(X, shares)
    direct = getattr(rf, model)(f"share ~ {terms}", X.assign(share=shares)).fit()
    np.testing.assert_allclose(ours.predict(X), direct.predict(X))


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [FormulaRegressor, FormulaClassifier])
def test_the_checks_of_scikit_learn(kind):
    checks = check_estimator(kind(), on_fail=None)
    failed = {check["check_name"] for check in checks if check["status"] == "failed"}
    assert not failed


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_separable_classes_are_predicted(load):
    features, labels = load(return_X_y=True)
    ours = cross_val_score(FormulaClassifier(), features, labels, error_score="raise")
    theirs = make_pipeline(StandardScaler(), LogisticRegression())
    assert ours.mean() > cross_val_score(theirs, features, labels).mean() - 0.03


@pytest.mark.parametrize("model", ["logit", "probit", "mnlogit", "ordinal"])
def test_separable_classes_share_one_further_observation(model):
    table, labels = pd.DataFrame({"g": list("aaabb")}), [0, 0, 0, 1, 1]
    ours = FormulaClassifier("g", model=model).fit(table, labels)
    # Each of five rows lends a tenth of an observation to each class.
    np.testing.assert_allclose(ours.predict_proba(table)[:, 1], [1 / 12] * 3 + [11 / 12] * 2)
    assert "separable" in repr(ours.result_)


def test_whole_weights_are_repeats():
    repeats = np.round(WEIGHTS).astype(int)
    rows = np.repeat(np.arange(len(X)), repeats)
    counts = np.round(np.abs(Y))
    for estimator, y in [(FormulaClassifier(), Y > 1), (FormulaRegressor(model="poisson"), counts)]:
        weighted = clone(estimator).fit(X, y, sample_weight=repeats).result_
        repeated = estimator.fit(X.iloc[rows], y[rows]).result_
        np.testing.assert_allclose(weighted.params, repeated.params)
        np.testing.assert_allclose(weighted.bse, repeated.bse)


def test_a_polars_enum_keeps_its_order():
    pl = pytest.importorskip("polars")
    table = pl.DataFrame({"g": pl.Series(X.g.tolist(), dtype=pl.Enum(["c", "a", "b"]))})
    ours = FormulaRegressor("I(g >= 'a')").fit(table, Y)
    assert ours.result_.params.iloc[1] == pytest.approx(Y[X.g != "c"].mean() - Y[X.g == "c"].mean())
    ordinal = FormulaClassifier("x", model="ordinal").fit(X, table["g"])
    expected = rf.ordinal("g ~ x", X.assign(g=pd.Categorical(X.g, list("cab"), ordered=True))).fit()
    np.testing.assert_allclose(ordinal.result_.params, expected.params)


@pytest.mark.parametrize("library", ["pyarrow", "polars", "dict"])
def test_other_tables(library):
    table = {name: column.tolist() for name, column in X.items()}
    if library != "dict":
        module = pytest.importorskip(library)
        table = module.table(table) if library == "pyarrow" else module.DataFrame(table)
    ours = FormulaRegressor().fit(table, Y)
    np.testing.assert_allclose(
        ours.predict(table), LinearRegression().fit(DUMMIES, Y).predict(DUMMIES)
    )
    assert list(ours.feature_names_in_) == ["x", "y", "g"]
    assert list(FormulaClassifier().fit(table, X.g).predict(table)) == list(X.g)


def test_a_class_keeps_its_decomposed_accent():
    labels = X.g.replace({"a": "cafe\u0301"}).to_numpy(object)
    ours = FormulaClassifier("1").fit(X, labels)
    shares = [np.mean(labels == label) for label in ours.classes_]
    np.testing.assert_allclose(ours.predict_proba(X)[0], shares)
    labels[np.flatnonzero(X.g == "a")[0]] = "caf\u00e9"
    np.testing.assert_allclose(ours.fit(X, labels).predict_proba(X)[0], shares)
