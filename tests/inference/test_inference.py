"""Covariances, tests, ANOVA, slopes, means and diagnostics."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats import diagnostic, stattools
from support import SMALL, R, close

import regformula as rf

LINEAR = (
    "body_mass_g ~ species * sex + bill_depth_mm + log(flipper_length_mm) + species:bill_depth_mm"
)
LOGIT = "sex ~ species * bill_depth_mm + island + log(flipper_length_mm)"


@pytest.fixture
def birds(penguins):
    row = penguins.index + 1
    return penguins.assign(w=1 + row % 4, site=row // 9)


@pytest.fixture(params=["linear", "logit"])
def case(request, birds):
    make, formula = (rf.ols, LINEAR) if request.param == "linear" else (rf.logit, LOGIT)
    return make(formula, birds, var_weights="w"), R[request.param]


def column(table, i):
    return np.array(table, dtype=float)[:, i]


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


@pytest.mark.parametrize("cluster", [None, "state"])
def test_the_bootstrap_is_seeded_and_near_the_sandwich(panel, cluster):
    model = rf.ols("y ~ x + z + g", panel)
    first, again, other = (
        model.fit(cov_type="bootstrap", cluster=cluster, cov_kwds={"seed": seed, "reps": 400})
        for seed in (1, 1, 2)
    )
    assert first.bse.equals(again.bse)
    assert not first.bse.equals(other.bse)
    # 400 samples give each error to about 3.5%.
    close(first.bse, model.fit(cov_type=None if cluster else "HC0", cluster=cluster).bse, 0.12)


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


@pytest.mark.parametrize(
    "hypothesis",
    [
        "x = z",
        "x = z, C(g)[T.b] = 0",
        "2 * x - z / 3 = 1 + C(g)[T.c]",
        "C(g)[T.b] = C(g)[T.c] = 0.1",
        "I(x ** 2), Intercept = 1",
        np.eye(6)[3:5],
        (np.eye(6)[[0, 3]], [1, 0.3]),
    ],
    ids=str,
)
def test_hypotheses_match_statsmodels(panel, hypothesis):
    ours, theirs = (
        api.ols("y ~ C(g) + x + z + I(x**2)", panel).fit(cov_type="HC1", use_t=True)
        for api in (rf, smf)
    )
    for name in ("effect", "sd", "tvalue", "pvalue"):
        close(*(np.ravel(getattr(res.t_test(hypothesis), name)) for res in (ours, theirs)), 1e-8)
    for name in ("fvalue", "pvalue", "df_num", "df_denom"):
        close(*(getattr(res.f_test(hypothesis), name) for res in (ours, theirs)), 1e-8)
    close(
        *(res.wald_test(hypothesis, use_f=False, scalar=True).statistic for res in (ours, theirs))
    )


def test_nonlinear_and_faulty_hypotheses(birds):
    res = rf.ols(LINEAR, birds, weights="w").fit()
    test, (ratio, error) = res.t_test("sex[T.male] / bill_depth_mm = 1"), R["linear"]["ratio"]
    close([test.effect, test.sd, test.tvalue], [[ratio], [error], [(ratio - 1) / error]])
    close(res.f_test("sex[T.male] / bill_depth_mm = 1").fvalue, ((ratio - 1) / error) ** 2)
    assert res.f_test("bill_depth_mm = 1, 2 * bill_depth_mm = 2").df_num == 1
    for text, message in (
        ("bill_depth = 0", "bill_depth_mm"),
        ("Intercept = 1, Intercept = 2", "contradict"),
        ("1 = 2", "coefficient"),
    ):
        with pytest.raises(rf.Error, match=message):
            res.f_test(text)


def test_profile_intervals(birds):
    # R interpolates its profile by a spline.
    close(
        rf.logit(LOGIT, birds, var_weights="w").fit().conf_int(method="profile"),
        R["logit"]["profile"],
        1e-6,
    )


def test_anova_matches_car(birds):
    res, r = rf.ols(LINEAR, birds, weights="w").fit(), R["linear"]
    for kind in (1, 2, 3):
        close(res.anova(kind).drop(columns="partial_eta_sq"), r[f"anova{kind}"], 1e-8)
    robust = rf.ols(LINEAR, birds, weights="w").fit(cov_type="HC3")
    close(robust.anova()[["df", "F", "PR(>F)"]], r["anova2_HC3"], 1e-8)
    small = rf.ols("body_mass_g ~ species + sex", birds, weights="w").fit()
    close(rf.anova(small, res).iloc[1], r["nested"][1], 1e-8)
    close(rf.anova(small, robust)["F"][1], r["nested_HC3"])
    res, r = rf.logit(LOGIT, birds, var_weights="w").fit(), R["logit"]
    close(res.anova(1).drop(columns="chi2"), r["anova1"][1:], 1e-7)
    for kind in (2, 3):
        close(res.anova(kind)[["chi2", "df", "PR(>Chisq)"]], r[f"anova{kind}"], 1e-7)


def test_anova_pitfalls(d):
    close(rf.ols("y ~ x + g", d).fit().anova(1)["sum_sq"][:2], SMALL["type 1 of y ~ x + g"])
    close(
        rf.ols("y ~ g * h", d).fit().anova(3)["sum_sq"][1:4],
        SMALL["type 3 of y ~ g * h"],
    )
    with pytest.warns(rf.RegressionWarning):
        table = rf.ols("y ~ g * h", d.drop(5)).fit().anova(2)
    close(table[["sum_sq", "df"]][:3].T, [SMALL["type 2 of y ~ g * h without row 6"], [2, 1, 1]])


def test_nested_models(d, panel):
    d.loc[[10, 11], "w"] = np.nan
    with pytest.raises(rf.DataError, match="12 for.*10 for"):
        rf.anova(rf.ols("y ~ x", d).fit(), rf.ols("y ~ x + w", d).fit())
    close(
        rf.anova(*(rf.ols(f, d[:10]).fit() for f in ("y ~ x", "y ~ x + w")))["Pr(>F)"][1],
        SMALL["p of adding w in the first ten rows"],
    )
    for other in (
        rf.ols("y ~ z + g", d),
        rf.ols("k ~ x + z", d),
        rf.wls("y ~ x + z", d, weights="t"),
        rf.glm("y ~ x + z", d, "gamma"),
        rf.ols("y ~ x + z + offset(t)", d),
    ):
        with pytest.raises(rf.Error, match="not nested"):
            rf.anova(rf.ols("y ~ x", d).fit(), other.fit())
    formulas = ["y ~ x", "y ~ bs(x, df=4)", "y ~ bs(x, df=4) + g"]
    ours, theirs = ([api.ols(f, panel).fit() for f in formulas[::2]] for api in (rf, smf))
    pd.testing.assert_frame_equal(rf.anova(*ours), sm.stats.anova_lm(*theirs), rtol=1e-8)
    small, big = (smf.logit(f, panel).fit(disp=0) for f in ("b ~ x", "b ~ x + g"))
    close(
        rf.anova(*(rf.logit(f, panel).fit() for f in ("b ~ x", "b ~ x + g")))["chi2"][1],
        2 * (big.llf - small.llf),
    )


def test_slopes_match_marginaleffects(case):
    res, r = case[0].fit(), case[1]
    tables = {
        "slope": res.slopes("bill_depth_mm"),
        "slope_by": res.slopes("bill_depth_mm", by="species"),
        "contrast": res.slopes("species"),
    }
    # marginaleffects takes both derivatives numerically.
    for name, table in tables.items():
        close(table["estimate"], r[name]["estimate"], 1e-7)
        close(table["std_error"], r[name]["std_error"], 1e-5)


def test_slopes_through_transforms(d, panel):
    close(
        rf.logit("b ~ z + I(z**2)", d).fit().slopes("z")["estimate"], [SMALL["average slope of z"]]
    )
    panel["tiny"] = panel.w**20 * 1e-6
    res = rf.ols("y ~ log(tiny) + pmax(f - 2.5, 0) + I(f > 2):x + offset(2 * w)", panel).fit()
    b = res.params
    close(res.slopes(["tiny", "w"])["estimate"], [(b["log(tiny)"] / panel.tiny).mean(), 2])
    res = rf.ols("y ~ ns(x, 4) * g + poly(w, 3)", panel).fit()
    for name in ("x", "w"):
        high, low = (res.predict(panel.assign(**{name: panel[name] + h})) for h in (1e-5, -1e-5))
        close(res.slopes(name)["estimate"], [(high - low).mean() / 2e-5], 1e-7)


def test_margeff_matches_statsmodels(panel):
    for at in ("overall", "mean"):
        ours, theirs = (
            api.probit("b ~ x + z", panel).fit(disp=0, tol=1e-13).get_margeff(at=at)
            for api in (rf, smf)
        )
        close([ours.margeff, ours.margeff_se], [theirs.margeff, theirs.margeff_se], 1e-7)
    assert "dy/dx" in str(ours.summary())


def test_means_match_emmeans(case):
    res, r = case[0].fit(), case[1]
    close(
        res.means("species")[["estimate", "std_error", "conf_low", "conf_high"]],
        np.array(r["means"], float)[:, [0, 1, 3, 4]],
        1e-7,
    )
    pairs, tukey = res.means("species", pairwise=True), r["tukey"]
    close(pairs[["estimate", "std_error"]].T, [column(tukey, 0), column(tukey, 1)], 1e-7)
    # R's qtukey is good to about four digits.
    close(pairs["conf_high"] - pairs["estimate"], column(tukey, 4) - column(tukey, 0), 1e-4)
    close(pairs["p_value"], column(tukey, 6), 1e-6, 1e-9)
    close(res.means("species", pairwise=True, adjust="holm")["p_value"], r["holm"], 1e-5)


def test_influence_and_vif_match_r(case):
    res, r = case[0].fit(), case[1]
    frame = res.get_influence().summary_frame()[:6]
    for ours, theirs in (
        ("hat_diag", "hat"),
        ("student_resid", "rstudent"),
        ("cooks_d", "cooks"),
        ("dffits", "dffits"),
    ):
        close(frame[ours], r[theirs], 1e-7)
    close(res.vif(), r["vif"], 1e-7)
    if res.use_t:
        close(frame.filter(like="dfb_"), r["dfbetas"], 1e-7, 1e-12)


def test_influence_matches_statsmodels(panel):
    ours, theirs = (
        api.ols("y ~ g + x + z", panel[:80]).fit().get_influence().summary_frame()
        for api in (rf, smf)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-8)
    ours, theirs = (
        api.glm("k ~ g + x", panel, family=sm.families.Poisson())
        .fit(tol=1e-13)
        .get_influence()
        .summary_frame()
        for api in (rf, smf)
    )
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=1e-6)


def test_linear_diagnostics(penguins):
    formula = "body_mass_g ~ species + sex + bill_depth_mm"
    table, theirs = rf.ols(formula, penguins).fit().diagnostics(), smf.ols(formula, penguins).fit()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        white = diagnostic.het_white(theirs.resid, theirs.model.exog)[:2]
    expected = R["diagnostics"] | {
        "White": white,
        "Jarque-Bera": stattools.jarque_bera(theirs.resid)[:2],
        "Durbin-Watson": [stattools.durbin_watson(theirs.resid), np.nan],
    }
    close(table.loc[list(expected), ["statistic", "p_value"]], list(expected.values()), 1e-7)


def test_glm_diagnostics(panel):
    res, theirs = rf.logit("b ~ x + g", panel).fit(), smf.logit("b ~ x + g", panel).fit(disp=0)
    p, b = theirs.predict(), panel.b.to_numpy()
    cells = pd.DataFrame({"b": b, "p": p, "n": 1}).groupby(pd.qcut(p, 10), observed=True).sum()
    lemeshow = ((cells.b - cells.p) ** 2 / (cells.p * (1 - cells.p / cells.n))).sum()
    close(
        res.diagnostics()["statistic"],
        [(p[b == 1, None] > p[b == 0]).mean(), np.mean((b - p) ** 2), lemeshow],
    )
    close(res.pred_table(0.35), theirs.pred_table(0.35))
    counts = smf.glm("k ~ x", panel, family=sm.families.Poisson()).fit()
    close(
        rf.poisson("k ~ x", panel).fit().diagnostics()["statistic"],
        [counts.pearson_chi2 / counts.df_resid],
        1e-7,
    )


def test_a_robust_comparison_with_an_offset(d):
    small, big = (rf.ols(f, d).fit(cov_type="HC1") for f in ("y ~ z + offset(x)", "y ~ z + x"))
    close(
        rf.anova(small, big)["F"][1],
        smf.ols("y ~ z + x", d).fit(cov_type="HC1").f_test("(x = 1)").fvalue,
    )
    close(big.f_test("(x = 1), (z = 0)").fvalue, big.f_test("x = 1, z").fvalue)


def test_slopes_at_zero_beside_large_values(d):
    d["v"] = np.where(d.b, 0, d.y * 1e6)
    for term, derivative in (("log(v + 1)", 1 / (1 + d.v)), ("asinh(v)", (1 + d.v**2) ** -0.5)):
        res = rf.ols(f"y ~ {term}", d).fit()
        close(res.slopes()["estimate"], [res.params.iloc[1] * derivative.mean()], 1e-8)


def test_steps_and_separated_levels_leave_other_effects_alone(d, panel):
    res = rf.ols("y ~ x + I(w > 1)", d).fit()
    close(res.slopes(), res.tidy()[1:])
    panel.loc[panel.g == "c", "b"] = 0
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.logit("b ~ g + C(f)", panel).fit()
    assert list(res.slopes()["std_error"].isna()) == [False, True, False, False]
    close(res.means("f", pairwise=True)["std_error"][:2], res.bse[3:])
