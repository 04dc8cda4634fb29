"""Slopes, means and marginal effects as results: printed, compared and drawn."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf

LONG = "a_name_that_is_far_too_long_for_pandas_to_print_in_one_cell"


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    d = pd.DataFrame({"x": random.normal(size=300), "g": random.choice(list("abc"), 300)})
    return d.assign(y=(d.x + random.logistic(size=300) > 0) * 1, **{LONG: d.g + LONG})


@pytest.fixture(scope="module")
def res(data):
    return rf.logit("y ~ x + C(g)", data).fit()


def test_tables_print_whole(data):
    table = rf.logit(f"y ~ x + {LONG}", data).fit().slopes(at={"x": np.arange(40) / 40})
    with pd.option_context("display.width", 80, "display.max_columns", 4):
        for text in (repr(table), table._repr_html_()):
            assert "..." not in text
            assert text.count(f"{LONG}[T.b{LONG}]") == 40
            assert "std_error" in text and "p_value" in text


def test_effects_share_the_rows_of_their_coefficients(data, res):
    theirs = smf.logit("y ~ x + C(g)", data).fit(disp=0)
    slope = theirs.get_margeff().margeff[-1]
    columns = [res, res.slopes().round(8), res.get_margeff()]
    table = rf.compare(columns, exponentiate=True, stars=False, labels={"g": "Group"}).tables[0]
    assert table.loc["x"].tolist() == [f"{v:.4f}" for v in (np.exp(theirs.params.x), slope, slope)]
    assert table.loc["Group: b"].all()
    assert table.loc["Estimates"].tolist() == ["Odds ratio", "Average slope", "dy/dx"]


def test_compared_intervals_have_the_level_of_the_table(res):
    low, high = res.slopes("x", alpha=0.2)[["conf_low", "conf_high"]].iloc[0]
    assert f"[{low:.4f}, {high:.4f}]" in rf.compare(res.slopes("x"), show="ci", alpha=0.2).as_text()


def test_settings_tell_rows_apart(res):
    text = rf.compare([res.slopes("x", by="g"), res.means("g")]).as_text()
    assert all(label in text for label in ["x (g = a)", "x (g = c)", "g[b]", "Mean"])


def test_what_cannot_be_compared(res):
    with pytest.raises(rf.Error, match="keep="):
        rf.compare([res.slopes().head(1)])
    with pytest.raises(rf.Error, match="exponentiate= is for coefficients"):
        rf.compare([res.slopes()], exponentiate=True)
    with pytest.raises(rf.Error, match="pickled"):
        rf.compare([pickle.loads(pickle.dumps(res.slopes()))])


def test_plots_draw_the_table(res):
    ratios = res.means("g", pairwise=True, exponentiate=True)
    for effects, table in [(ratios, ratios), (res.get_margeff(), res.get_margeff().tidy())]:
        [ax] = effects.plot().axes
        close(ax.lines[-1].get_xdata(), table["estimate"])
        ends = np.array(ax.collections[0].get_segments())[:, :, 0]
        close(ends, table[["conf_low", "conf_high"]])
        assert ax.get_xscale() == ("log" if effects is ratios else "linear")


def test_effects_are_drawn_along_a_number(res):
    table = res.slopes("x", at={"x": [1, -1, 0]})
    [ax] = table.plot(labels={"x": "Dose"}).axes
    close(ax.lines[-1].get_xydata(), table.sort_values("x")[["x", "estimate"]])
    assert ax.get_xlabel() == "Dose"


def test_the_plots_of_pandas_remain(res):
    assert len(res.slopes().plot.barh(y="estimate").patches) == 3


def test_a_range_keeps_the_points_of_the_usual_plot(data):
    [ax] = rf.ols("y ~ x", data).fit().plot(at={"x": [1, 10]}).axes
    close(ax.collections[0].get_offsets(), data[["x", "y"]])
    assert ax.lines[0].get_xdata()[-1] == 10


def test_a_chosen_change_has_its_own_row(res):
    tens = res.slopes({"x": 10, "g": None})
    close(tens.estimate.iloc[1:], res.slopes("g").estimate)
    columns = [res, tens, res.slopes({"x": [0, 2]}, by="g"), res.means("g")]
    table = rf.compare(columns, labels={"x": "Age", "g": "Group"}, show=None).tables[0]
    assert [bool(cell) for cell in table.loc["Age"]] == [True, False, False, False]
    assert {"Age (per 10)", "Age (0 to 2, Group = a)"} <= set(table.index)
    assert "*" not in "".join(table["(4)"])
    assert [bool(cell) for cell in table.loc["AIC"]] == [True, False, False, False]


@pytest.mark.parametrize("term", ["C(`my g`)", "factor(`my g`)", "C(`my g`, Treatment('a'))"])
def test_a_level_shares_the_row_of_its_dummy(data, term):
    res = rf.ols(f"y ~ {term}", data.rename(columns={"g": "my g"})).fit()
    table = rf.compare([res, res.slopes()], labels={"my g": "G"}, show=None).tables[0]
    assert table.loc["G: b", "(1)"] == table.loc["G: b", "(2)"] != ""
