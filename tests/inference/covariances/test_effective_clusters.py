"""Tests that few clusters bear on hold their level, or are NaN."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import close

import regformula as rf

USUAL = {"few_clusters": False}
MODELS = {
    "ols": (rf.ols, "y ~ D + x"),
    "absorbed": (rf.ols, "y ~ D + x | period"),
    "iv": (rf.iv, "y ~ D | x ~ z"),
    "poisson": (rf.poisson, "count ~ D + x"),
    "ordinal": (rf.ordinal, "grade ~ D + x"),
    "mnlogit": (rf.mnlogit, "grade ~ D + x"),
    "coxph": (rf.coxph, "Surv(time) ~ D + x"),
    "survreg": (rf.survreg, "Surv(time) ~ D + x"),
    "quantreg": (rf.quantreg, "y ~ D + x"),
    "rlm": (rf.rlm, "y ~ D + x"),
}


def draw(sizes, treated=None, seed=0):
    """Return clusters with half of the variance between them, and no effect of D or x."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    y = (rng.normal(size=len(sizes))[g] + rng.normal(size=len(g))) / np.sqrt(2)
    x, noise = rng.normal(size=(2, len(g)))
    treatment = rng.normal(size=len(sizes))[g] if treated is None else 1.0 * (g < treated)
    columns = {"g": g, "period": np.arange(len(g)) % 10, "D": treatment, "x": x, "z": x + noise / 2}
    responses = {"y": y, "time": np.exp(y), "count": np.ceil(np.exp(y))}
    return pd.DataFrame(columns | responses).assign(grade=np.digitize(noise, [-0.5, 0.5]))


@pytest.mark.filterwarnings("ignore:The fit at q")
@pytest.mark.parametrize("name", MODELS)
def test_one_treated_cluster_is_nan(name):
    function, formula = MODELS[name]
    with pytest.warns(rf.RegressionWarning, match="too few clusters"):
        res = function(formula, draw([30] * 30, 1)).fit(cluster="g")
    table = res.tidy()
    is_treatment = table.index.get_level_values(-1).str.contains("D")
    assert table.loc[is_treatment, ["std_error", "p_value"]].isna().all(axis=None)
    assert table[table.index.get_level_values(-1).str.endswith("x")]["p_value"].notna().all()


@pytest.mark.parametrize("options", [{"cov_type": "CR2"}, {"cluster": ["g", "period"]}, {}])
def test_every_question_about_one_treated_cluster_is_nan(options):
    with pytest.warns(rf.RegressionWarning, match="too few clusters"):
        res = rf.ols("y ~ D + x", draw([10] * 30, 1)).fit(**{"cluster": "g"} | options)
    for ask in [
        lambda: res.t_test("D = 1").pvalue,
        lambda: res.f_test("D = 0, x = 0").pvalue,
        lambda: res.anova().loc["D", "PR(>F)"],
        lambda: res.slopes("D")["p_value"],
        lambda: res.get_prediction({"D": 1, "x": 0}).se_mean,
    ]:
        with pytest.warns(rf.RegressionWarning, match="too few clusters"):
            assert np.isnan(ask()).all()


@pytest.mark.parametrize(
    ("name", "sizes", "treated"),
    [
        ("ols", [10] * 40, 2),
        ("ols", [10] * 40, 3),
        ("absorbed", [10] * 40, 5),
        ("ols", [400] + [10] * 39, 20),
        ("ols", [100] * 5 + [5] * 45, None),
        ("coxph", [20] * 8, None),
        ("survreg", [20] * 7, None),
    ],
)
def test_tests_hold_their_level(name, sizes, treated):
    function, formula = MODELS[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The variance of")
        fits = [function(formula, draw(sizes, treated, s)).fit(cluster="g") for s in range(150)]
    p_values = np.array([res.pvalues["D"] for res in fits])
    assert np.mean(p_values < 0.05) < 0.1 and np.isnan(p_values).mean() < 0.15


def test_equal_clusters_have_the_df_of_their_means():
    res = rf.poisson(
        "count ~ D",
        draw([10] * 6, 3).assign(count=np.tile(range(10), 6) + np.repeat([0, 1, 2] * 2, 10)),
    ).fit(cluster="g")
    # The two means of three clusters leave 6 - 2 degrees of freedom.
    close(res.t_test("D = 0").df_denom, [4], 1e-6)


def test_the_keyword_gives_statsmodels_test():
    data = draw([10] * 40, 2)
    theirs = smf.ols("y ~ D + x", data).fit(
        cov_type="cluster", cov_kwds={"groups": data.g}, use_t=True
    )
    model = rf.ols("y ~ D + x", data)
    close(model.fit(cluster="g", cov_kwds=USUAL).pvalues, theirs.pvalues)
    res = model.fit(cluster="g")
    close([*res.bse, res.pvalues["x"]], [*theirs.bse, theirs.pvalues["x"]])
    assert res.pvalues["D"] > theirs.pvalues["D"] and res.validate().ok


@pytest.mark.parametrize("size", [10, 2000])
def test_an_ordinary_fit_keeps_the_normal_distribution(size):
    res = rf.poisson("count ~ D + x", draw([size] * 50, 25)).fit(cluster="g")
    close(res.pvalues, 2 * stats.norm.sf(abs(res.tvalues)))
    assert res.wald_test("D = 0, x = 0").distribution == "chi2"


def test_a_sample_of_many_rows_misses_no_small_treated_cluster():
    with pytest.warns(rf.RegressionWarning, match="too few clusters"):
        res = rf.ols("y ~ D + x", draw([3] + [1000] * 80, 1)).fit(cluster="g")
    assert np.isnan(res.bse["D"])


def test_a_wide_design_has_no_errors_for_the_clusters_dummies():
    with pytest.warns(rf.RegressionWarning, match="too few clusters"):
        res = rf.ols("y ~ x + C(g)", draw([5] * 200)).fit(cluster="g")
    assert res.bse.filter(like="C(g)").isna().all() and np.isfinite(res.bse["x"])


def test_all_tests_of_one_coefficient_agree(tmp_path):
    data = draw([20] * 40, 3)
    model = rf.poisson("count ~ D + x", data)
    res = model.fit(cluster="g")
    res.save(tmp_path / "fit.json")
    chunks = rf.poisson("count ~ D + x", lambda: (data[i : i + 150] for i in range(0, 800, 150)))
    smaller = rf.poisson("count ~ x", data).fit(cluster="g")
    found = [
        res.wald_test("D = 0").pvalue,
        res.anova().loc["D", "PR(>F)"],
        rf.anova(smaller, res)["Pr(>F)"].iloc[1],
        rf.load(tmp_path / "fit.json").t_test("2 * D = 0").pvalue[0],
        chunks.fit(cluster="g").pvalues["D"],
    ]
    close(found, [res.pvalues["D"]] * 5, 1e-6)
    assert res.pvalues["D"] > model.fit(cluster="g", cov_kwds=USUAL).pvalues["D"]


def test_a_cox_curve_allows_for_the_clusters():
    fits = [
        rf.coxph("Surv(time) ~ x", draw([10] * 40, seed=s)).fit(cluster="g") for s in range(200)
    ]
    # The median time is 1.
    curves = pd.concat([res.survival({"x": 0}, times=[1]) for res in fits])
    assert ((curves["conf_low"] < 0.5) & (curves["conf_high"] > 0.5)).mean() >= 0.9


@pytest.mark.parametrize(
    ("function", "absorbed", "cov_type"),
    [
        (rf.ols, "", "HC0"),
        (rf.ols, "", "HAC"),
        (rf.ols, "| g", "HC1"),
        (rf.poisson, "| g", "HC1"),
        (rf.negativebinomial, "", "HC1"),
    ],
)
def test_a_dummy_for_one_row_has_no_robust_error(function, absorbed, cov_type):
    rng = np.random.default_rng(0)
    d = {"x": rng.normal(size=100), "y": 1 + rng.geometric(0.2, 100), "D": np.eye(100)[0]}
    model = function(f"y ~ x + D {absorbed}", d | {"g": np.arange(100) // 10})
    with pytest.warns(rf.RegressionWarning, match="variance of D .* too few rows"):
        res = model.fit(cov_type=cov_type)
    usual = model.fit(cov_type=cov_type, cov_kwds={"few_clusters": False})
    assert np.isnan(res.bse["D"])
    assert usual.bse["D"] > 0
    assert res.tidy().drop("D").equals(usual.tidy().drop("D"))


def test_a_rare_level_of_a_weighted_sample_has_few_degrees_of_freedom():
    rng = np.random.default_rng(0)
    d = {"x": rng.normal(size=200), "y": rng.normal(size=200), "D": 1 * (np.arange(200) < 5)}
    model = rf.ols("y ~ x + D", d, sampling_weights=np.full(200, 1000.0))
    res, usual = model.fit(), model.fit(cov_type="survey", cov_kwds={"few_clusters": False})
    assert res.bse.equals(usual.bse)
    assert res.pvalues["x"] == usual.pvalues["x"]
    # The mean of five rows has t with 4 degrees of freedom, on a variance that is 5/4 of this.
    critical = np.ptp(res.conf_int().loc["D"]) / 2 / res.bse["D"]
    assert critical == pytest.approx(2.776 * np.sqrt(5 / 4), rel=0.1)


@pytest.mark.parametrize("cov_type", ["hac-panel", "hac-groupsum"])
def test_dates_given_as_time_count_in_months(cov_type):
    d = draw([48] * 10, 5).assign(month=np.tile(np.arange(48), 10))
    d["date"] = pd.bdate_range("2020-01-01", periods=48, freq="BME")[d.month]
    by_date, by_month = (
        rf.ols("y ~ x", d).fit(cov_type=cov_type, cov_kwds={"time": d[time], "maxlags": 3})
        for time in ("date", "month")
    )
    assert by_date.bse.equals(by_month.bse)
