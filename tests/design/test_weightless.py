"""Rows of weight 0 are not counted, but as in R have fitted values and residuals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import regformula as rf


@pytest.fixture
def data():
    random, i = np.random.default_rng(0), np.arange(60)
    frame = pd.DataFrame({"x": random.normal(size=60), "y": random.poisson(3, 60), "g": i // 10})
    frame = frame.assign(w=i % 4).set_axis(100 - i)
    frame.loc[[96, 95], "x"] = np.nan
    return frame


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("role", ["var_weights", "freq_weights"])
@pytest.mark.parametrize("function", [rf.ols, rf.poisson])
def test_they_are_predicted_as_new_rows(data, function, role, in_chunks):
    rows = (lambda: (data[:25], data[25:])) if in_chunks else data
    result = function("y ~ x + C(g)", rows, subset="g != 1", **{role: "w"}).fit()
    shown = data.dropna().query("g != 1")
    without = function("y ~ x + C(g)", shown.query("w > 0"), **{role: "w"}).fit()
    assert result.nobs == without.nobs
    pd.testing.assert_series_equal(result.predict(), without.predict(shown))
    pd.testing.assert_series_equal(result.resid, shown.y - without.predict(shown))
    expected = without.resid_pearson.reindex(shown.index, fill_value=0)
    pd.testing.assert_series_equal(result.resid_pearson, expected)


@pytest.mark.parametrize("formula", ["y ~ x + C(g)", "y ~ x | g"])
def test_a_level_with_no_weight_has_no_fitted_value(data, formula):
    data = data.dropna().assign(w=lambda d: d.w.where(d.g != 3, 0))
    fitted = rf.ols(formula, data, weights="w").fit().fittedvalues
    assert fitted.isna().tolist() == (data.g == 3).tolist()
    others = data.query("g != 3")
    assert_allclose(
        fitted.dropna(), rf.ols(formula, others.query("w > 0"), weights="w").fit().predict(others)
    )


def test_with_several_outcomes_they_have_a_residual_for_each(data):
    data = data.dropna().assign(level=lambda d: d.y % 3)
    result = rf.mnlogit("level ~ x", data, freq_weights="w").fit()
    expected = pd.get_dummies(data.level).to_numpy() - result.predict(data).to_numpy()
    assert_allclose(result.resid, expected, atol=1e-12)
