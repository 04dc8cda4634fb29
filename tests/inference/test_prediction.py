"""Predictions on new rows."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import SMALL, close, reference, repeated

import regformula as rf

# The fitted line of y on x, by the value of x.
LINE = dict(enumerate(SMALL["line at 1 to 4"], start=1))


@pytest.mark.parametrize(
    "term", ["I(x - x.mean())", "I(x - mean(x))", "I(x - np.average(x))", "I(x - middle(x))"]
)
def test_summaries_are_frozen(d, term):
    def middle(values):
        return values.sum() / len(values)

    close(rf.ols(f"y ~ {term}", d).fit().predict({"x": [2, 4]}), [LINE[2], LINE[4]])


@pytest.mark.parametrize("term", ["x.rank()", "x.cumsum()", "x.shift(1)", "demean(x)"])
def test_what_looks_at_other_rows_is_refused(d, term):
    def demean(values):
        return values - values.mean()

    with pytest.raises(rf.DataError, match="other rows"):
        rf.ols(f"y ~ {term}", d).fit().predict({"x": [2, 4]})


def test_a_function_that_changes_is_noticed(d):
    factor = [2]

    def times(values):
        return values * factor[0]

    res = rf.ols("y ~ times(x)", d).fit()
    close(res.predict({"x": [2, 4]}), [LINE[2], LINE[4]])
    factor[0] = 3
    with pytest.raises(rf.DataError, match="changed"):
        res.predict(d)


def test_offsets_are_kept(d):
    expected = SMALL["rates of the last two rows"]
    close(rf.poisson("k ~ x + offset(log(t))", d).fit().predict(d[-2:]), expected)
    close(rf.poisson("k ~ x", d, exposure="t").fit().predict(d[-2:]), expected)
    by_array = rf.poisson("k ~ x", d, exposure=d.t.to_numpy()).fit()
    close(by_array.predict(d[-2:], exposure=[2, 4]), expected)
    with pytest.raises(rf.DataError, match="exposure="):
        by_array.predict(d)


def test_levels(d):
    res = rf.ols("y ~ g", d).fit()
    with pytest.raises(rf.DataError, match="g.*'zz'.*'a', 'b', 'c'"):
        res.predict({"g": ["zz"]})
    close(
        res.predict({"g": pd.Categorical(["c", "b"], ["c", "b"])}),
        d.groupby("g").y.mean()[["c", "b"]],
    )


def test_one_row_for_each_row(d):
    res, new = rf.ols("y ~ x", d).fit(), pd.DataFrame({"x": [1, np.nan, 3]}, [7, 7, 8])
    frame = res.get_prediction(new).summary_frame()
    for values in (res.predict(new), frame["mean"]):
        close(values, [LINE[1], np.nan, LINE[3]])
        assert list(values.index) == [7, 7, 8]
    assert frame.iloc[1].isna().all()
    assert res.predict(d[:0]).empty
    for one in ({"x": 1}, d.iloc[0], [{"x": 1}]):
        close(res.predict(one), [LINE[1]])


def test_a_spline_extrapolates_with_a_warning(d):
    with pytest.warns(rf.RegressionWarning, match="extrapolated"):
        close(
            rf.ols("y ~ bs(x, df=4)", d).fit().predict({"x": [6, 13]}),
            SMALL["spline at 6 and 13"],
        )


def test_an_empty_cell(d):
    d = d.drop(5)
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        res = rf.ols("y ~ g * h", d).fit()
    with pytest.warns(rf.RegressionWarning, match="empty cell"):
        predicted = res.predict({"g": ["c", "c"], "h": ["u", "v"]})
    close(predicted, [np.nan, d.query("g == 'c'").y.mean()])


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("ols", "y ~ x * g", {}),
        ("logit", "b ~ x + g", {}),
        ("glm", "k ~ x + g", {"family": sm.families.Poisson()}),
    ],
    ids=["ols", "logit", "poisson"],
)
def test_intervals_match_statsmodels(panel, name, formula, options):
    ours, theirs = (
        getattr(api, name)(formula, panel, **options)
        .fit()
        .get_prediction(panel[:5])
        .summary_frame(alpha=0.1)
        for api in (rf, smf)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-6)


def test_a_pickle_predicts_in_a_new_process_and_holds_no_unused_column(d, tmp_path):
    d["secret"] = "do-not-store"
    res = rf.glm("k ~ np.log(x) + poly(z, 2) + cut(w, 2) + C(g, Sum)", d, family="poisson").fit()
    res.summary2()
    stored = pickle.dumps((res, d.drop(columns="secret")))
    assert b"do-not-store" not in stored
    (tmp_path / "fit").write_bytes(stored)
    code = "import pickle, sys; r, d = pickle.load(open(sys.argv[1], 'rb')); r.summary();"
    code += "print(*r.predict(d))"
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fit"], text=True)
    close(output.split(), res.fittedvalues)


DETAILS = reference("details")


def test_interval_of_a_weighted_observation():
    res = rf.wls("mpg ~ wt", rf.datasets.load("datasets::mtcars"), weights="carb").fit()
    frame = res.get_prediction({"wt": [2, 4]}, weights=[0.5, 4]).summary_frame()
    close(frame[["obs_ci_lower", "obs_ci_upper"]], DETAILS["observation"])


def test_an_observations_interval_does_not_narrow_with_its_frequency(d):
    res = rf.ols("y ~ x", d, weights="t", freq_weights="w").fit()
    rows = repeated(d, "w")
    expected = smf.wls("y ~ x", rows, weights=rows.t).fit().get_prediction().conf_int(obs=True)
    close(res.get_prediction().conf_int(obs=True), expected[d.w.cumsum() - 1])
