"""Robust linear models against statsmodels, run to convergence, and MASS (reference/survival.R)."""

import json
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from support import close

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "survival.json").read_text())
FOOD = "foodexp ~ income"
NORMS = ["HuberT", "TukeyBiweight", "AndrewWave", "Hampel", "RamsayE", "TrimmedMean"]
OPTIONS = {
    "default": {},
    "H2": {"cov": "H2"},
    "H3 and Huber's scale": {"cov": "H3", "scale_est": sm.robust.scale.HuberScale(tol=1e-12)},
    "fixed scale": {"update_scale": False, "start_params": [80, 0.5]},
}


@pytest.fixture(scope="module")
def engel():
    return rf.datasets.load("quantreg::engel")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("norm", [None, *NORMS])
def test_fits_are_statsmodels(engel, norm, options):
    M = norm and getattr(sm.robust.norms, norm)()
    res = rf.rlm(FOOD, engel, M).fit(**OPTIONS[options])
    model = sm.RLM(engel.foodexp, res.model.exog, M)
    theirs = model.fit(conv="coefs", tol=1e-10, maxiter=200, **OPTIONS[options])
    for name in ("params", "bse", "scale", "weights", "sresid"):
        close(getattr(res, name), getattr(theirs, name), 1e-8, 1e-8)


def test_weights_are_inverse_variances_as_in_mass(engel):
    r = R["rlm"]["weights"]
    close(rf.rlm(r["formula"], engel, weights=r["weights"]).fit().params, r["coef"], 2e-6)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_frequencies_are_repeated_rows(engel, cov_type):
    data = engel.assign(repeats=1 + np.arange(len(engel)) % 3)
    res = rf.rlm(FOOD, data, weights="1 / income", freq_weights="repeats")
    plain = rf.rlm(FOOD, data.loc[data.index.repeat(data.repeats)], weights="1 / income")
    close(res.fit(cov_type=cov_type).bse, plain.fit(cov_type=cov_type).bse, 1e-8)


def test_with_the_squared_norm_clustered_errors_are_those_of_least_squares(engel):
    groups = np.arange(len(engel)) // 5
    res = rf.rlm(FOOD, engel, sm.robust.norms.LeastSquares(), weights="income").fit(cluster=groups)
    close(res.bse, rf.ols(FOOD, engel, weights="income").fit(cluster=groups).bse)


def test_units_and_origins_change_nothing(engel):
    moved = rf.rlm("I(foodexp * 1e9 + 1e14) ~ I(income + 1e6)", engel).fit()
    close(moved.tvalues[1:], rf.rlm(FOOD, engel).fit().tvalues[1:], 1e-8)


def test_an_exact_fit_of_most_rows_has_no_scale():
    x = np.arange(30.0)
    with pytest.warns(rf.RegressionWarning, match="fitted exactly"):
        res = rf.rlm("y ~ x", {"x": x, "y": np.where(x % 10 == 4, 100, 1 + 2 * x)}).fit()
    close([*res.params, res.scale], [1, 2, 0])


def test_a_level_of_two_opposite_outliers_is_not_unique(engel):
    data = engel.assign(pair=np.arange(len(engel)) < 2)
    data.loc[data.pair, "foodexp"] += [5000, -5000]
    with pytest.warns(rf.RegressionWarning, match="not unique"):
        rf.rlm(f"{FOOD} + pair", data).fit()
    with pytest.raises(rf.ConvergenceError, match="no weight"):
        rf.rlm(f"{FOOD} + pair", data, sm.robust.norms.TukeyBiweight()).fit()


def test_bad_arguments_are_refused(engel):
    with pytest.raises(rf.Error, match="M must be a norm"):
        rf.rlm(FOOD, engel, "huber")
    with pytest.raises(rf.Error, match="scale_est"):
        rf.rlm(FOOD, engel).fit(scale_est="sd")
    with pytest.raises(rf.ConvergenceError, match="2 steps"):
        rf.rlm(FOOD, engel).fit(maxiter=2)


def test_a_response_that_is_mostly_one_value_has_no_scale(engel):
    with pytest.warns(rf.RegressionWarning, match="fitted exactly"):
        res = rf.rlm("pmax(foodexp, 1100) ~ income", engel).fit()
    close([*res.params, res.scale], [1100, 0, 0], atol=1e-9)


@pytest.mark.parametrize("formula", [FOOD, f"{FOOD} + I(income^3) + offset(income / 2)"])
def test_validate_agrees(engel, formula):
    assert rf.rlm(formula, engel).fit(cov="H2").validate().ok
