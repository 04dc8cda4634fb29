"""Heckman's selection model, against its equations in R and Wooldridge's table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import close, reference

import regformula as rf

R = reference("policy")["heckman"]
DATA = pd.read_csv(Path(__file__).parents[1] / "reference" / "policy.csv")
METHODS = ["ml", "twostep"]


def model(data=DATA, formula="wage ~ x1", selection="seen ~ x1 + z", **keywords):
    return rf.heckman(formula, data, selection=selection, **keywords)


@pytest.mark.parametrize("method", METHODS)
def test_the_estimates_are_rs(method):
    res = model().fit(method=method)
    close(res.params, R[method]["coef"], 1e-6)
    close(res.bse, R[method]["se"], 1e-5)
    assert (res.nobs, res.selected) == (len(DATA), DATA.seen.sum())
    assert res.resid.isna().tolist() == DATA.wage.isna().tolist()
    if method == "ml":
        close(res.llf, R[method]["llf"])


def test_wooldridges_table():
    """Introductory Econometrics, example 17.5."""
    selection = "inlf ~ educ + exper + expersq + nwifeinc + age + kidslt6 + kidsge6"
    mroz = rf.datasets.load("wooldridge::mroz")
    res = model(mroz, "lwage ~ educ + exper + expersq", selection).fit(method="twostep")
    names = ["educ", "exper", "inverse_mills"]
    assert res.params[names].round(3).tolist() == [0.109, 0.044, 0.032]
    assert res.bse[names].round(3).tolist() == [0.016, 0.016, 0.134]


@pytest.mark.parametrize("method", METHODS)
def test_predictions_follow_the_equations(method):
    res = model().fit(method=method)
    b, new = res.params, DATA[["x1", "z"]].head()
    index = b["selection:Intercept"] + b["selection:x1"] * new.x1 + b["selection:z"] * new.z
    mean, chance = b["Intercept"] + b["x1"] * new.x1, stats.norm.cdf(index)
    close(res.predict(new[["x1"]]), mean)
    close(res.predict(new, which="probability"), chance)
    selected = mean + res.rho * res.sigma * stats.norm.pdf(index) / chance
    close(res.predict(new, which="conditional"), selected)


@pytest.mark.parametrize("method", METHODS)
def test_unseen_responses_are_not_read(method):
    other = DATA.assign(pay=np.exp(DATA.wage).fillna(0), works=DATA.seen == 1)
    res = model(other, "log(pay) ~ x1", "works ~ x1 + z").fit(method=method)
    close(res.params, R[method]["coef"], 1e-6)


def test_robust_errors_of_two_steps_are_the_jackknifes():
    """Both are the sum of squares of each cluster's influence, to first order."""
    step = 1e-6
    base = model().fit(method="twostep", cluster="year", cov_kwds={"few_clusters": False})
    moves = [
        model(var_weights=1 + step * (DATA.year == year)).fit(method="twostep").params - base.params
        for year in range(1, 11)
    ]
    close(base.bse, np.linalg.norm(moves, axis=0) / step, 0.05)


def test_the_profile_of_rho_stays_within_its_range():
    low, high = model().fit().conf_int(method="profile").loc["rho"]
    assert 0 < low < R["ml"]["coef"][-1] < high < 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"selection": "~ z"}, "left side"),
        ({"selection": "year ~ z", "formula": "y ~ x1"}, "year must be 0 or 1"),
        ({"subset": "seen == 1"}, "1 in every fitted row"),
        ({"selection": "seen ~ 1"}, "collinear"),
    ],
)
def test_bad_input_is_refused(keywords, message):
    with pytest.raises(rf.Error, match=message):
        model(**keywords).fit(method="twostep")


def test_no_excluded_variable_is_a_warning():
    with pytest.warns(rf.RegressionWarning, match="normal distribution alone"):
        model(formula="wage ~ x1 + z").fit(method="twostep")


def test_rho_is_tested_by_fishers_z(tmp_path):
    rho, error = R["ml"]["coef"][-1], R["ml"]["se"][-1]
    z, error = np.arctanh(rho), error / (1 - rho**2)
    res = model().fit()
    res.save(tmp_path / "fit.json")
    for fit in (res, rf.load(tmp_path / "fit.json")):
        close(fit.conf_int().loc["rho"], np.tanh(stats.norm.interval(0.95, z, error)), 1e-5)
        close(fit.tvalues["rho"], z / error, 1e-5)


def test_a_weakly_identified_likelihood_must_be_asked_for():
    weak = model(selection="seen ~ x1 + w")
    with pytest.raises(rf.DataError, match="so little about rho"):
        weak.fit()
    with pytest.warns(rf.RegressionWarning, match="too narrow"):
        weak.fit(method="ml")


def test_rho_at_its_edge_points_to_two_steps():
    x, z, u = np.random.default_rng(0).normal(size=(3, 60))
    with pytest.raises(rf.ConvergenceError, match=r"^The likelihood has no maximum.*twostep"):
        model({"x1": x, "z": z, "seen": z + u > 0, "wage": x + u}).fit()
