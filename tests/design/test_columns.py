"""No written term vanishes, and nested factors cost only the columns that occur."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import regformula as rf


@pytest.fixture
def panel():
    random, i = np.random.default_rng(0), np.arange(240)
    frame = pd.DataFrame({"id": i // 6, "pair": i // 2, "t": i % 6, "x": random.normal(size=240)})
    frame["tr"] = frame.id % 2
    return frame.assign(y=frame.x + 3 * frame.tr + random.normal(size=240))


@pytest.mark.parametrize(
    "right",
    [
        "x + (x - mean(x))^2",
        "(x - t)**2",
        "(x - mean(x)) * tr",
        "tr:(x - t)",
        "x + (-x)^2",
        "x - mean(x)",
        "x - offset(t)",
        "x + (-offset(t))",
        "x - (1 | id)",
    ],
)
def test_a_subtraction_that_would_do_nothing_is_refused(panel, right):
    with pytest.raises(rf.FormulaError, match=r"not there|not in the formula|same in every row"):
        rf.ols(f"y ~ {right}", panel)


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("(. - id - pair - t - y)^2", ["Intercept", "x", "tr", "x:tr"]),
        ("(x + t + tr - t)^2", ["Intercept", "x", "tr", "x:tr"]),
        ("x + offset(t) - offset(t)", ["Intercept", "x"]),
    ],
)
def test_removing_what_is_there_works(panel, right, names):
    assert rf.ols(f"y ~ {right}", panel).exog_names == names


@pytest.mark.filterwarnings("ignore:Aliased")
@pytest.mark.parametrize("in_chunks", [False, True])
def test_nested_factors_fit_the_means_of_their_pairs(panel, in_chunks):
    panel = panel.assign(pair=panel.index if in_chunks else panel.pair)
    panel = pd.concat([panel, panel.assign(y=panel.x)], ignore_index=True) if in_chunks else panel
    data = (lambda: (panel[:100], panel[100:])) if in_chunks else panel
    result = rf.ols("y ~ C(id) / C(pair)", data).fit()
    means = panel.groupby("pair").y.transform("mean")
    assert result.df_resid == len(panel) / 2
    assert_allclose(result.predict(panel), means, atol=1e-10)
    with pytest.raises(rf.DataError, match="occurs in no fitted row"):
        result.predict({"id": 0, "pair": 100})


@pytest.mark.parametrize("period", ["C(t, Treatment(2))", "relevel(factor(t), '2')"])
@pytest.mark.parametrize("formula", ["y ~ {}:tr | id + t", "y ~ C(id) + C(t) + {}:tr"])
def test_a_named_reference_gives_way_first(panel, period, formula):
    with pytest.warns(rf.RegressionWarning, match=r"\[2\]:tr (=|is a combination)"):
        result = rf.ols(formula.format(period), panel).fit()
    others = [0, 1, 3, 4, 5]
    by_hand = " + ".join(f"I(tr * (t == {t}))" for t in others)
    expected = rf.ols(f"y ~ {by_hand} | id + t", panel).fit()
    table = result.tidy().iloc[-6:]
    assert_allclose(table.estimate.dropna(), expected.params)
    assert_allclose(table.std_error.dropna(), expected.bse)
    assert_allclose(result.predict(panel), expected.fittedvalues)
