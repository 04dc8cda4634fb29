"""Warnings for a response that is also on the right side."""

import numpy as np
import pandas as pd
import pytest

import regformula as rf


def dynamic(units, periods):
    random = np.random.default_rng(0)
    effects, y = random.normal(size=units), random.normal(size=(periods, units))
    for t in range(1, periods):
        y[t] += effects + 0.5 * y[t - 1]
    t, i = np.indices(y.shape).reshape(2, -1)
    return pd.DataFrame({"i": i, "t": t, "y": y.ravel(), "x": random.normal(size=y.size)})


@pytest.mark.parametrize(
    "formula", ["y ~ l(y) | i", "y ~ x:l(y, 2) | t + i", "d(y) ~ l(y) | i", "y ~ l(y) + C(i)"]
)
def test_a_lagged_response_beside_unit_effects_is_a_warning(formula):
    with pytest.warns(rf.RegressionWarning, match="Nickell's bias.*rf.iv"):
        rf.ols(formula, dynamic(20, 6), panel=("i", "t"))
    assert rf.ols(formula, dynamic(5, 40), panel=("i", "t")).fit().nobs >= 190


def test_the_advice_for_a_lagged_response_finds_its_coefficient():
    data = dynamic(3000, 6)
    with pytest.warns(rf.RegressionWarning) as caught:
        rf.ols("y ~ l(y) | i", data, panel=("i", "t"))
    advised = str(caught[0].message).split('"')[1]
    res = rf.iv(advised, data, panel=("i", "t")).fit(cluster="i")
    assert res.params.iloc[1] == pytest.approx(0.5, abs=0.05)
    assert rf.ols("y ~ l(y) | t", data, panel=("i", "t")).fit().nobs == 15000
