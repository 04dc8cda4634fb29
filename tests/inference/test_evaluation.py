"""Scores of new rows, against scikit-learn's measures of statsmodels' predictions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import metrics
from support import close, repeated

import regformula as rf


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    d = pd.DataFrame({"x": random.normal(size=300), "w": random.integers(1, 4, 300)})
    noisy = d.x + random.logistic(size=300)
    labels = pd.cut(noisy, [-99, -1, 1, 99], labels=list("abc")).astype(str)
    counts = random.poisson(d.w * np.exp(d.x / 2))
    return d.assign(y=noisy, b=(noisy > 0) * 1, k=labels, n=counts, fold=np.arange(300) // 200)


@pytest.fixture(scope="module")
def halves(data):
    return data[:200], data[200:]


def test_an_event(halves, tmp_path):
    old, new = halves
    p = smf.logit("b ~ x", old).fit(disp=0).predict(new)
    res, loss = rf.logit("b ~ x", old).fit(), metrics.log_loss(new.b, p)
    expected = [loss, 2 * loss, metrics.roc_auc_score(new.b, p), np.mean((new.b - p) ** 2), 100]
    assert res.evaluate(new).index.tolist() == ["log_loss", "deviance", "auc", "brier", "nobs"]
    close(res.evaluate(new), expected, 1e-7)
    close(res.pred_table(new, 0.3), metrics.confusion_matrix(new.b, p > 0.3))
    res.save(tmp_path / "fit.json")
    close(rf.load(tmp_path / "fit.json").pred_table(new), metrics.confusion_matrix(new.b, p > 0.5))
    with pytest.raises(rf.Error, match="saved model"):
        rf.load(tmp_path / "fit.json").evaluate(new)


def test_labels_are_coded_as_in_the_fit(halves):
    old, new = halves[0], halves[1].query("k != 'a'")
    res = rf.mnlogit("k ~ x", old).fit()
    p, labels = res.predict(new), list("abc")
    close(res.evaluate(new)["log_loss"], metrics.log_loss(new.k, p, labels=labels))
    close(res.pred_table(new), metrics.confusion_matrix(new.k, p.idxmax(axis=1), labels=labels))
    with pytest.raises(rf.Error, match="'z'"):
        res.evaluate(new.assign(k="z"))


def test_counts_with_an_exposure(halves):
    old, new = halves
    theirs = smf.glm("n ~ x", old, family=sm.families.Poisson(), exposure=old.w).fit()
    mean = theirs.predict(new, exposure=new.w)
    expected = [
        np.std(np.r_[new.n - mean, mean - new.n]),
        metrics.mean_poisson_deviance(new.n, mean),
    ]
    close(rf.poisson("n ~ x", old, exposure="w").fit().evaluate(new)[:2], expected, 1e-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda d: rf.ols("y ~ ns(x, 3)", d, weights="w"),
        lambda d: rf.logit("cbind(n, w) ~ x", d),
        lambda d: rf.logit("b ~ x", d, sampling_weights="w"),
        lambda d: rf.quantreg("y ~ x", d),
        lambda d: rf.tobit("pmax(y, 0) ~ x", d),
    ],
)
def test_the_measures_are_those_of_cross_validation(data, halves, make):
    fold = make(data).fit().cross_validate("fold").loc[1]
    close(make(halves[0]).fit().evaluate(halves[1])[fold.index], fold, 1e-7)


def test_frequencies_are_repeats(halves):
    old, new = halves
    counted = rf.logit("b ~ x", old, freq_weights="w").fit()
    written_out = rf.logit("b ~ x", repeated(old, "w")).fit()
    close(counted.evaluate(new), written_out.evaluate(repeated(new, "w")), 1e-7)
    close(counted.pred_table(new), written_out.pred_table(repeated(new, "w")))


def test_incomplete_rows_are_reported(halves):
    old, new = halves
    res = rf.ols("y ~ x", old).fit()
    gaps = new.assign(y=new.y.mask(new.index < 203), x=new.x.mask(new.index > 297))
    with pytest.warns(rf.RegressionWarning) as caught:
        close(res.evaluate(gaps), res.evaluate(new[3:-2]))
    assert ["3 rows" in str(caught[0].message), "2 rows" in str(caught[1].message)] == [True] * 2


def test_refusals(halves):
    old, new = halves
    res = rf.logit("b ~ x", old).fit()
    with pytest.raises(rf.DataError, match="no column 'b'"):
        res.evaluate(new[["x"]])
    with pytest.raises(rf.DataError, match="from 0 to 1"):
        res.pred_table(new.assign(b=new.b + 1))


def test_a_model_of_shares_does_not_score_percentages():
    res = rf.betareg("share ~ 1", {"share": [0.2, 0.4, 0.6, 0.7]}).fit()
    with pytest.raises(rf.DataError, match="from 0 to 1"):
        res.evaluate({"share": [20, 40]})


def test_new_rows_come_from_a_file_as_the_fitted_ones_did(tmp_path):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"my x": random.normal(size=80), "g": ["1", "02", "A", "02"] * 20})
    data = data.assign(y=random.choice(["no", "yes"], 80), t=random.exponential(size=80))
    # Alone, the levels of these rows would be read as numbers.
    new = data[data.g != "A"].reset_index(drop=True)
    train, test = tmp_path / "train.csv", tmp_path / "test.csv"
    data.to_csv(train, index=False)
    new.to_csv(test, index=False)
    res = rf.logit("y ~ `my x` + g", train).fit()
    for ask in (res.predict, res.evaluate, res.pred_table):
        np.testing.assert_allclose(ask(str(test)), ask(new))
    np.testing.assert_allclose(res.get_prediction(test).se_mean, res.get_prediction(new).se_mean)
    cox = rf.coxph("Surv(t) ~ `my x` + strata(g)", train).fit()
    np.testing.assert_allclose(cox.survival(test, 1).survival, cox.survival(new, 1).survival)
    new.drop(columns="y").to_csv(test, index=False)
    assert len(res.predict(test)) == len(new)
    with pytest.raises(rf.DataError, match="no column 'y'"):
        res.evaluate(test)
