"""Lags and errors by time. Stored values come from fixest, by tests/reference/clusters.R."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from samples import fatalities
from statsmodels.stats.diagnostic import acorr_breusch_godfrey
from statsmodels.stats.stattools import durbin_watson
from support import close, reference

import regformula as rf

R = reference("clusters")
PANEL = ("state", "year")


@pytest.fixture(scope="module")
def states():
    return fatalities().sample(frac=1, random_state=0)


def lagged(data, column, periods=1):
    moved = data.assign(year=data.year + periods).set_index(list(PANEL))[column]
    return moved.reindex(pd.MultiIndex.from_frame(data[list(PANEL)])).to_numpy()


@pytest.mark.parametrize("case", R["lags"], ids=lambda case: case["formula"])
def test_lags_match_fixest(states, case):
    res = rf.ols(case["formula"], states, panel=PANEL).fit()
    assert list(res.params.index) == [
        name.replace("(Intercept)", "Intercept") for name in case["names"]
    ]
    close([*res.params, res.nobs], [*case["params"], case["nobs"]], 1e-8)


@pytest.mark.parametrize(
    "time",
    [
        lambda t: 5 * t,
        lambda t: (2000 + t / 12).round(2),
        lambda t: pd.Series(pd.date_range("2001-01-31", periods=7, freq="ME")[t], t.index),
        lambda t: pd.Series(pd.period_range("2001", periods=7, freq="Q")[t], t.index),
        lambda t: pd.Series(pd.date_range("2021-03-26", periods=7, tz="CET")[t], t.index),
        lambda t: pd.Series(pd.date_range("2021-03-28", periods=7, freq="h", tz="CET")[t], t.index),
        lambda t: pd.Categorical.from_codes(t, list("gfedcba"), ordered=True),
    ],
    ids=["fives", "twelfths", "month ends", "quarters", "zoned days", "hours", "ordered"],
)
def test_any_regular_time(states, time):
    data = states.assign(t=time(states.year - 1982), before=lagged(states, "unemp", 2))
    res = rf.ols("rate ~ l(unemp, 2)", data, panel=("state", "t")).fit()
    close(res.params, smf.ols("rate ~ before", data).fit().params)
    close(res.predict(data).dropna(), res.fittedvalues)


@pytest.mark.parametrize(
    ("frequency", "moved", "step"),
    [
        ("BME", 0, "1 month"),
        ("BMS", 0, "1 month"),
        ("WOM-3FRI", 0, "1 month"),
        ("BQE", 0, "3 months"),
        ("ME", 1, "1 month"),
        ("MS", -1, "1 month"),
        ("YE", 1, "12 months"),
        ("W", -1, "7 days"),
        ("4W", 1, "28 days"),
    ],
)
def test_dates_that_keep_their_period_roughly(frequency, moved, step):
    dates = pd.Series(pd.date_range("2000-01-01", periods=60, freq=frequency))
    dates[[0, 20]] += pd.Timedelta(days=moved)
    x, y = np.random.default_rng(0).normal(size=(2, 60)).cumsum(axis=1)
    data = pd.DataFrame({"x": x, "y": y, "date": dates})
    options = {"cov_type": "HAC", "cov_kwds": {"maxlags": 4}}
    res = rf.ols("y ~ x", data, panel="date").fit(**options)
    theirs = smf.ols("y ~ x", data).fit(**options)
    close(res.bse, theirs.bse)
    close(
        res.model.fit().diagnostics().statistic["Breusch-Godfrey"],
        acorr_breusch_godfrey(theirs, 1)[0],
    )
    assert f"in steps of {step}." in " ".join(res.summary2().notes)
    with_gap = rf.ols("y ~ l(x)", data.drop(30), panel="date").fit()
    close(
        with_gap.params, smf.ols("y ~ x", data.assign(x=data.x.shift()).drop([30, 31])).fit().params
    )
    close(with_gap.predict(data[40:]).dropna(), with_gap.fittedvalues.loc[41:])


@pytest.mark.parametrize(
    "time",
    [
        lambda d: 10 * d.year + (np.arange(len(d)) == 0),
        lambda d: pd.to_datetime({"year": d.year, "month": d.index // 7 % 12 + 1, "day": 1}),
    ],
    ids=["a stray number", "years that end in different months"],
)
def test_times_with_hardly_any_neighbours_are_refused(states, time):
    with pytest.raises(rf.DataError, match="hardly any row has a neighbour"):
        rf.ols("rate ~ unemp", states.assign(t=time(states)), panel=("state", "t"))


def test_a_lag_of_float32_compares_as_its_column_does():
    data = pd.DataFrame({"t": range(6), "x": [0.1, 0.2, 0.1, 0.3, 0.1, 0], "y": [0, 1, 5, 2, 7, 3]})
    res = rf.ols("y ~ I(l(x) > 0.1)", data.astype({"x": "float32"}), panel="t").fit()
    close(res.params, [2, 4])


def test_lags_come_from_all_rows_and_work_everywhere(states):
    data = states.assign(u=lagged(states, "unemp"), b=lagged(states, "breath"))
    data["change"] = data.u - lagged(states, "unemp", 2)
    options = {"subset": "year > 1984", "weights": "w"}
    ours = rf.ols("rate ~ log(l(unemp)) + l(breath) + l(d(unemp))", data, panel=PANEL, **options)
    ours, theirs = ours.fit(cluster="state"), rf.ols("rate ~ log(u) + b + change", data, **options)
    theirs = theirs.fit(cluster="state")
    close([ours.params, ours.bse], [theirs.params, theirs.bse])
    close(pickle.loads(pickle.dumps(ours)).predict(data[::-1]), theirs.predict(data[::-1]))
    close(ours.slopes()["estimate"], theirs.slopes()["estimate"])
    close(ours.means("l(breath)")["estimate"], theirs.means("b")["estimate"])
    close(ours.update(". ~ . - l(breath)").params, theirs.update(". ~ . - b").params)
    with pytest.raises(rf.DataError, match="needs the column 'year'"):
        ours.predict(data.drop(columns="year"))


@pytest.mark.filterwarnings("ignore:.*[Ww]eak")
def test_ranges_in_other_parts_and_from_files(states, tmp_path):
    states.to_csv(tmp_path / "states.csv", index=False)
    ours = rf.iv("rate ~ 1 | unemp ~ l(unemp, 1:2)", tmp_path / "states.csv", panel=PANEL).fit()
    data = states.assign(one=lagged(states, "unemp"), two=lagged(states, "unemp", 2))
    close(ours.params, rf.iv("rate ~ 1 | unemp ~ one + two", data).fit().params)
    partitioned = rf.partitioned("rate ~ unemp", states, controls="l(unemp, 1:2)", panel=PANEL)
    close(partitioned.fit().params, smf.ols("rate ~ unemp + one + two", data).fit().params["unemp"])
    fewer = rf.ols("rate ~ l(unemp, 1:2)", states, panel=PANEL).fit().update(". ~ . - l(unemp, 2)")
    close(fewer.params, smf.ols("rate ~ one", data).fit().params)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_serial_correlation_goes_by_time(states):
    series = states[states.state == "al"].sort_values("year")
    theirs = smf.ols("rate ~ unemp", series).fit()
    res = rf.ols("rate ~ unemp", series.sort_values("unemp"), panel="year").fit()
    statistics = res.diagnostics()["statistic"]
    close([res.durbin_watson, statistics["Durbin-Watson"]], [durbin_watson(theirs.resid)] * 2)
    close(statistics["Breusch-Godfrey"], acorr_breusch_godfrey(theirs, 1)[0])


@pytest.mark.parametrize("name", ["hac-panel", "hac-groupsum"])
def test_errors_go_by_time_as_in_fixest(states, name):
    model = rf.ols("rate ~ beertax + unemp | state", states, panel=PANEL)
    keywords = {"maxlags": 2, "use_correction": False}
    close(model.fit(cov_type=name, cov_kwds=keywords).bse, R["over_time"][name], 1e-8)
    if name == "hac-panel":
        close(model.fit(cov_type="HAC", cov_kwds=keywords).bse, R["over_time"][name], 1e-8)


@pytest.mark.parametrize(
    ("name", "given"),
    [("hac-panel", "groups"), ("hac-panel", "time"), ("hac-groupsum", "time")],
)
def test_errors_match_statsmodels(name, given):
    data = rf.datasets.load("AER::Fatalities")
    arrays = {"groups": data.state.to_numpy(), "time": data.year.to_numpy() - 1982}
    options = {"cov_type": name, "cov_kwds": {given: arrays[given], "maxlags": 3}}
    theirs = smf.ols("unemp ~ beertax + miles", data).fit(**options)
    usual = {"maxlags": 3, "few_clusters": False}
    options["cov_kwds"] = {given: arrays[given], **usual}
    same_call = rf.ols("unemp ~ beertax + miles", data).fit(**options)
    shuffled = rf.ols("unemp ~ beertax + miles", data.sample(frac=1, random_state=1), panel=PANEL)
    for res in (same_call, shuffled.fit(cov_type=name, cov_kwds=usual)):
        close([res.bse, res.pvalues], [theirs.bse, theirs.pvalues], 1e-8)
        assert res.validate().ok


@pytest.mark.parametrize(
    ("formula", "panel", "cov_type", "message"),
    [
        ("rate ~ unemp", ("breath", "year"), None, "same time twice"),
        ("rate ~ l(unemp)", None, None, "panel="),
        ("rate ~ l(unemp)", ("year", "state"), None, "no order in time"),
        ("rate ~ l(unemp)", ("state", "income"), None, "periods apart"),
        ("rate ~ l(unemp, 0.5)", PANEL, None, "whole numbers"),
        ("rate ~ log(l(unemp, 1:2))", PANEL, None, "stand as a term"),
        ("rate ~ unemp", ("state", "year", "w"), None, "a unit and a time"),
        ("rate ~ unemp | state", None, "HAC", "panel="),
        ("rate ~ unemp", None, "hac-groupsum", "panel="),
    ],
)
def test_refusals(states, formula, panel, cov_type, message):
    with pytest.raises(rf.Error, match=message):
        rf.ols(formula, states, panel=panel).fit(cov_type=cov_type)


@pytest.mark.parametrize(
    ("spelt", "plain", "name", "column"),
    [
        ("l(x, 0:1) + I(x**2)", "x + before + I(x**2)", "x", "x"),
        ("l(x, 0:1) + I(x**2)", "x + before + I(x**2)", "l(x, 0)", "x"),
        ("l(x) + z + l(x, 1):z", "before * z", "l(x)", "before"),
        ("l(x, k=1) + z + f(x, -1):z", "before * z", "f(x, -1)", "before"),
    ],
)
def test_a_lag_is_one_variable_however_it_is_spelt(spelt, plain, name, column):
    d = pd.DataFrame(np.random.default_rng(0).normal(2, size=(160, 3)), columns=list("xyz"))
    d["unit"], d["t"] = np.divmod(d.index, 8)
    d["before"] = d.groupby("unit").x.shift()
    ours = rf.ols(f"y ~ {spelt}", d, panel=("unit", "t")).fit()
    stored = rf.ols(f"y ~ {plain}", d).fit()
    close(ours.slopes(name), stored.slopes(column))
    close(ours.anova()["F"], stored.anova()["F"])
    close(ours.predict(d), stored.predict(d))
