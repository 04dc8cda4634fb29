"""Robust, clustered and Newey-West covariances, against R and statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.sandwich_covariance import cov_hac
from support import SMALL, close

import regformula as rf


def test_default_newey_west_lags_are_statsmodels(panel):
    expected = cov_hac(smf.ols("y ~ x", panel).fit(), use_correction=False)
    close(rf.ols("y ~ x", panel).fit(cov_type="HAC").cov_params(), expected)


@pytest.mark.parametrize("cov_type", ["HAC", "hac-panel", "hac-groupsum", "cluster"])
def test_small_sample_factors_and_df(balanced, cov_type):
    units, times = balanced.id.to_numpy(), balanced.t.to_numpy()
    keywords = {
        "HAC": {"maxlags": 2, "use_correction": True},
        "hac-panel": {"maxlags": 2, "groups": units},
        "hac-groupsum": {"maxlags": 2, "time": times},
        "cluster": {"groups": np.column_stack([units, times])},
    }[cov_type]
    options = {"cov_type": cov_type, "cov_kwds": keywords, "use_t": True}
    theirs = smf.ols("y ~ x", balanced).fit(**options)
    options["cov_kwds"] = keywords | {"few_clusters": False}
    ours = rf.ols("y ~ x", balanced).fit(**options)
    # statsmodels counts the units for Driscoll and Kraay's df. fixest counts the periods.
    df = 6 if cov_type == "hac-groupsum" else getattr(theirs, "df_resid_inference", 54)
    close(ours.bse, theirs.bse)
    close(ours.pvalues, 2 * stats.t.sf(abs(theirs.tvalues), df))


@pytest.mark.filterwarnings("ignore:The two-way variance")
def test_covariances_match_sandwich(case):
    model, r = case
    for i in range(4):
        close(model.fit(cov_type=f"HC{i}").bse, r["HC"][i], 1e-7)
    close(model.fit(cluster="site").bse, r["cluster"], 1e-7)
    # R has no error where the two-way variance is negative.
    two_way = np.array(r["two_way"], dtype=float)
    close(model.fit(cluster=["site", "w"]).bse[two_way > 0], two_way[two_way > 0], 1e-7)
    close(model.fit(cov_type="HAC", cov_kwds={"maxlags": 3}).bse, r["newey_west"], 1e-7)


@pytest.mark.parametrize("name", ["ols", "logit", "probit"])
def test_statsmodels_arguments(panel, name):
    complete = panel.dropna()
    keywords = [
        {"groups": complete.state},
        {"groups": complete[["state", "year"]].to_numpy()},
        {"groups": complete.state.to_numpy(), "use_correction": False},
    ]
    for options in [
        *({"cov_type": "cluster", "cov_kwds": k} for k in keywords),
        {"cov_type": "HAC", "cov_kwds": {"maxlags": 4}},
        {"cov_type": "HC0"},
    ]:
        tight = {} if name == "ols" else {"disp": 0, "tol": 1e-13}
        ours, theirs = (
            getattr(api, name)("b ~ g + x + z", panel).fit(use_t=False, **options, **tight)
            for api in (rf, smf)
        )
        close([ours.bse, ours.pvalues], [theirs.bse, theirs.pvalues], 1e-8)
        # The two-way covariance is not positive definite here, so it gives no F.
        if name == "ols" and options.get("cov_kwds") is not keywords[1]:
            close([ours.fvalue, ours.f_pvalue], [theirs.fvalue, theirs.f_pvalue], 1e-8)


def test_robust_pitfalls(d):
    errors = [rf.logit("b ~ x", d).fit(cov_type=f"HC{i}").bse["x"] for i in range(4)]
    close(errors, SMALL["logit HC0 to HC3 of x"])
    res = rf.ols("y ~ w", d).fit(cluster="cl", cov_kwds={"few_clusters": False})
    close([res.bse["w"], res.pvalues["w"]], SMALL["clustered error and p of w"])
    assert "clustered by cl (4 clusters); tests use t with 3 degrees" in res.summary2().notes[0]
    with pytest.raises(rf.DataError, match="one cluster"):
        rf.ols("y ~ w", d.assign(cl=1)).fit(cluster="cl")
    close(
        rf.ols("y ~ x", d.assign(x=d.x.mask(d.index == 2))).fit(cluster="cl").bse,
        SMALL["clustered errors without row 3"],
    )
    model = rf.partitioned("y ~ x", d, controls="z + g")
    fits = [
        model.fit(**options)
        for options in ({}, {"cov_type": "HC1"}, {"cov_type": "HC3"}, {"cluster": "cl"})
    ]
    close(
        [fits[0].params["x"], *(fit.bse["x"] for fit in fits)],
        [SMALL["x given z and g"], *SMALL["its error: classical, HC1, HC3, clustered"]],
    )


def test_leverage_one_leaves_only_its_own_error_undefined(d):
    with pytest.warns(rf.RegressionWarning, match="leverage 1"):
        res = rf.ols("y ~ x + I(x == 12)", d).fit(cov_type="HC3")
    close(res.bse, [*smf.ols("y ~ x", d[:-1]).fit().HC3_se, np.nan])


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "HC3"}, {"cluster": "firm"}], ids=["classical", "HC3", "clustered"]
)
def test_intervals_cover(options):
    random, firm, hits = np.random.default_rng(5), np.repeat(np.arange(60), 4), 0
    for _ in range(1500):
        x, noise = random.normal(size=(2, 240))
        if "cluster" in options:
            x, noise = x + random.normal(size=60)[firm], noise + random.normal(size=60)[firm]
        elif options:
            noise *= 0.5 + np.abs(x)
        res = rf.ols("y ~ x", {"y": 2 * x + noise, "x": x, "firm": firm}).fit(**options)
        low, high = res.conf_int().to_numpy()[1]
        hits += low < 2 < high
    assert 0.93 < hits / 1500 < 0.97
