"""Mixed models against lme4, lmerTest and emmeans (reference/mixed.R), and exact identities."""

import json
import pickle
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import close

import regformula as rf
from regformula.cli import main

REFERENCE = Path(__file__).parents[1] / "reference"
R = json.loads((REFERENCE / "mixed.json").read_text())
DESIGNS = json.loads((REFERENCE / "mixed_designs.json").read_text())
SLOPES = "Reaction ~ Days + (Days | Subject)"
HERDS = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"


@cache
def unbalanced(name):
    data = rf.datasets.load(name).reset_index(drop=True)
    data = data.assign(w=1 + data.index % 3, o=data.index % 5 / 10)
    return data[data.index % 7 != 0]


@pytest.fixture(scope="module")
def sleep():
    return unbalanced("lme4::sleepstudy")


@pytest.fixture(scope="module")
def slopes(sleep):
    return rf.mixedlm(SLOPES, sleep).fit()


@pytest.fixture(scope="module")
def oats():
    return unbalanced("MASS::oats")


def spreads(res):
    table = res.variances()
    return table["std_dev"].fillna(table["correlation"])


def check_against(res, r, tolerance):
    close(res.params, r["params"], tolerance, tolerance)
    close(res.bse, r["bse"], 10 * tolerance)
    close(np.sort(spreads(res)), r["sdcor"], 10 * tolerance, tolerance)
    close(res.fittedvalues[:8], r["fitted"], 10 * tolerance)
    effects = res.group_effects()
    close(effects["estimate"].agg(["min", "max"]), r["modes"], 20 * tolerance)
    close(effects["std_error"].agg(["min", "max"]), r["errors"], 20 * tolerance)


@pytest.mark.parametrize("case", R["linear"])
def test_linear_models_agree_with_lmertest(case):
    r = R["linear"][case]
    model = rf.mixedlm(r["formula"], unbalanced(r["data"]), weights=r["options"]["weights"])
    res = model.fit(reml=r["options"]["reml"])
    check_against(res, r, 1e-6)
    close([res.llf, res.aic, res.bic], [r["llf"], r["aic"], r["bic"]])
    close(res.df_params, r["df"], 1e-4)


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
@pytest.mark.parametrize("case", R["general"])
def test_generalised_models_agree_with_lme4(case):
    r = R["general"][case]
    family, link, points = r["options"].values()
    res = rf.mixedglm(r["formula"], unbalanced(r["data"]), family, link).fit(points=points)
    check_against(res, r, 2e-5)
    # With more points, lme4 leaves the saturated model's likelihood out.
    if points == 1:
        close([res.llf, res.aic, res.bic], [r["llf"], r["aic"], r["bic"]], 1e-7)


def test_a_negative_binomial_agrees_with_lme4():
    r = R["negative_binomial"]
    res = rf.mixedglm(r["formula"], unbalanced(r["data"]), "negative_binomial").fit(points=1)
    check_against(res, r, 1e-4)
    close([res.llf, res.aic], [r["llf"], r["aic"]], 1e-7)
    close(res.alpha, r["alpha"], 1e-3)


@pytest.mark.parametrize("design", DESIGNS, ids=lambda d: f"{d['family']}-{d['seed']}")
def test_the_criterion_is_no_worse_than_lme4s_on_small_random_designs(design):
    formula, data = design["formula"], pd.DataFrame(design["data"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit is singular")
        if design["family"] == "gaussian":
            res = rf.mixedlm(formula, data, weights="w").fit(reml=design["reml"])
        else:
            res = rf.mixedglm(formula, data, design["family"], var_weights="w").fit(points=1)
    assert -2 * res.llf < design["criterion"] + 1e-4


# Tests and intervals


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_anova_agrees_with_lmertest(oats, kind):
    table = rf.mixedlm("Y ~ N * V + (1 | B/V)", oats).fit().anova(kind)
    close(table[["df", "df_denom", "F"]], R["oats"]["anova"][kind - 1], 1e-4)


def test_a_balanced_split_plot_has_the_classical_degrees_of_freedom():
    res = rf.mixedlm("Y ~ N * V + (1 | B/V)", rf.datasets.load("MASS::oats")).fit()
    close(res.anova()["df_denom"], [45, 10, 45], 1e-5)


def test_means_agree_with_emmeans(oats):
    res = rf.mixedlm("Y ~ N * V + (1 | B/V)", oats).fit()
    from scipy.stats import t

    mean, error, df = np.transpose(R["oats"]["means"])
    expected = np.transpose([mean, error, mean + t.ppf(0.975, df) * error])
    close(res.means("V")[["estimate", "std_error", "conf_high"]], expected, 1e-5)
    close(res.means("V", pairwise=True)["p_value"], np.array(R["oats"]["pairs"])[:, 2], 1e-4)


def test_a_joint_test_agrees_with_lmertest(oats):
    rows = [[0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, -1], [0, 0, 1, 0, 0, 2]]
    test = rf.mixedlm("Y ~ N + V + (1 | B/V)", oats).fit().f_test(rows)
    close([test.fvalue, test.df_denom], R["oats"]["f_test"], 1e-5)


def test_models_with_other_fixed_effects_are_refitted_by_ml(oats):
    small, big = (rf.mixedlm(f"Y ~ N {sign} V + (1 | B/V)", oats).fit() for sign in "+*")
    with pytest.warns(rf.RegressionWarning, match="again by ML"):
        close(rf.anova(small, big)["chi2"][1], R["oats"]["ml_ratio"], 1e-7)
    assert "REML likelihoods" in " ".join(rf.compare([small, big]).notes)


def test_random_effects_are_tested_by_reml_or_against_least_squares(oats):
    blocks, plots = (rf.mixedlm(f"Y ~ N + V + (1 | {g})", oats).fit() for g in ("B", "B/V"))
    close(rf.anova(blocks, plots)["chi2"][1], R["oats"]["reml_ratio"], 1e-7)
    assert "REML likelihoods" not in " ".join(rf.compare([blocks, plots]).notes)
    with pytest.warns(rf.RegressionWarning, match="again by ML"):
        table = rf.anova(rf.ols("Y ~ N + V", oats).fit(), blocks)
    close(table.loc[1, ["df_diff", "chi2"]], [1, R["oats"]["ratio_to_ols"]], 1e-7)


def test_a_mixed_glm_is_tested_against_the_glm():
    herds = unbalanced("lme4::cbpp")
    plain = rf.logit(HERDS.removesuffix("+ (1 | herd)"), herds).fit()
    table = rf.anova(plain, rf.mixedglm(HERDS, herds).fit())
    expected = [1, 2 * (R["general"]["logit"]["llf"] - plain.llf)]
    close(table.loc[1, ["df_diff", "chi2"]], expected, 1e-6)


def test_random_effects_that_are_not_nested_are_refused(sleep):
    terms = ("(1 | Subject)", "(0 + Days | Subject)")
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(*(rf.mixedlm(f"Reaction ~ Days + {term}", sleep).fit() for term in terms))


def test_profile_intervals_agree_with_lme4(slopes):
    ends = slopes.variances(method="profile")[["conf_low", "conf_high"]]
    close(ends, R["profiles"]["sleep"][:4], 1e-5)
    herds = rf.mixedglm(HERDS, unbalanced("lme4::cbpp")).fit().variances(method="profile")
    close(herds[["conf_low", "conf_high"]], R["profiles"]["herds"][:1], 1e-3)


def test_the_parametric_bootstrap_spreads_as_the_model_says(sleep):
    model = rf.mixedlm("Reaction ~ Days + (1 | Subject)", sleep, weights="w")
    res = model.fit()
    draws = res.parametric_bootstrap(reps=100, seed=1, progress=False)
    assert list(draws) == ["Intercept", "Days", "sd(Intercept | Subject)", "sd(Residual)"]
    close(draws.mean(), [*res.params, *spreads(res)], 0.06)
    close(draws.std()[:2], res.bse, 0.2)
    keywords = {"reps": 100, "seed": 1, "progress": False}
    close(model.fit(cov_type="bootstrap", cov_kwds=keywords).bse, draws.std()[:2])


# statsmodels' names, and predictions


def test_statsmodels_keywords_and_names(sleep):
    import statsmodels.formula.api as smf

    keywords = {"groups": "Subject", "re_formula": "~Days"}
    ours = rf.mixedlm("Reaction ~ Days", sleep, **keywords).fit()
    theirs = smf.mixedlm("Reaction ~ Days", sleep, **keywords).fit(gtol=1e-9)
    alike = {"rtol": 1e-4, "check_index_type": False}
    pd.testing.assert_series_equal(ours.fe_params, theirs.fe_params, **alike)
    pd.testing.assert_frame_equal(ours.cov_re, theirs.cov_re, **alike)
    assert list(ours.random_effects) == list(theirs.random_effects)
    pd.testing.assert_series_equal(ours.random_effects[309], theirs.random_effects[309], **alike)
    close(ours.random_effects_cov[309], theirs.random_effects_cov[309], 1e-4)
    close(ours.predict(sleep), theirs.predict(sleep), 1e-6)
    close(ours.resid, theirs.resid, atol=1e-3)
    close([ours.llf, ours.scale], [theirs.llf, theirs.scale], 1e-5)
    by_array = rf.mixedlm("Reaction ~ Days", sleep, "~Days", groups=sleep.Subject).fit()
    assert list(by_array.cov_re) == ["Group", "Days"]


@pytest.mark.parametrize(
    ("data", "formula"),
    [
        ("lme4::sleepstudy", "Reaction ~ Days + offset(o) + (Days | Subject)"),
        ("lme4::Pastes", "strength ~ o + (1 | batch/cask)"),
        ("lme4::sleepstudy", "Reaction ~ Days + (I(Days + 2000) | Subject)"),
    ],
    ids=["slopes", "nested", "far origin"],
)
def test_validate_agrees_with_statsmodels(data, formula):
    assert rf.mixedlm(formula, unbalanced(data)).fit().validate().ok


def test_predictions_are_for_the_population_or_for_known_groups(sleep, slopes):
    close(slopes.predict({"Days": [0, 1]}), np.cumsum(slopes.params))
    assert "in the population" in repr(slopes.slopes())
    close(slopes.predict(sleep, groups=True), slopes.fittedvalues)
    with pytest.warns(rf.RegressionWarning, match="1 row, Subject has a level that was not fit"):
        new = slopes.predict({"Days": 1, "Subject": [309, 1, None]}, groups=True)
    population = slopes.params.sum()
    close(new, [population + slopes.random_effects[309].sum(), population, np.nan])


def test_r_squared_and_the_icc_follow_their_definitions(sleep, slopes):
    columns = np.column_stack([np.ones(len(sleep)), sleep.Days])
    fixed = np.var(columns @ slopes.params, ddof=1)
    random = np.mean(np.diag(columns @ slopes.cov_re.to_numpy() @ columns.T))
    total = fixed + random + slopes.scale
    close(slopes.icc, random / (random + slopes.scale))
    close(slopes.rsquared_marginal, fixed / total)
    close(slopes.rsquared_conditional, (fixed + random) / total)


def test_the_caterpillar_draws_the_sorted_effects(slopes):
    left, right = slopes.plot("groups").axes
    effects = pd.DataFrame(slopes.random_effects).T.sort_values("Subject")
    close(left.lines[-1].get_xdata(), effects["Subject"])
    close(right.lines[-1].get_xdata(), effects["Days"])
    assert [tick.get_text() for tick in left.get_yticklabels()] == list(map(str, effects.index))


def test_the_command_gives_the_variances_as_json(capsys):
    assert main([SLOPES, "lme4::sleepstudy", "--model", "mixedlm", "--format", "json"]) == 0
    variances = json.loads(capsys.readouterr().out)["variances"]
    # As lme4 prints them for the whole data.
    close([variances[k]["std_dev"] for k in ("Days | Subject", "Residual")], [5.922, 25.592], 1e-4)


def test_a_result_can_be_pickled(slopes):
    again = pickle.loads(pickle.dumps(slopes))
    close(again.pvalues, slopes.pvalues)


# Invariances


@pytest.mark.parametrize("make", [rf.mixedlm, rf.mixedglm], ids=["linear", "logit"])
def test_units_and_origin_do_not_change_correlated_effects(sleep, make):
    data = sleep.assign(t=1.7e9 + 86400 * sleep.Days, y=sleep.Reaction)
    if make is rf.mixedglm:
        data["y"] = data.Reaction > 290
    days, seconds = (make(f"y ~ {x} + ({x} | Subject)", data).fit() for x in ("Days", "t"))
    close(seconds.fittedvalues, days.fittedvalues, 1e-6)
    close(seconds.pvalues["t"], days.pvalues["Days"], 1e-5)
    close(seconds.cov_re.loc["t", "t"] * 86400**2, days.cov_re.loc["Days", "Days"], 1e-6)


@pytest.mark.parametrize("make", [rf.mixedlm, rf.mixedglm], ids=["linear", "logit"])
def test_frequency_weights_repeat_rows(sleep, make):
    data = sleep.assign(y=sleep.Reaction if make is rf.mixedlm else sleep.Reaction > 290)
    formula = "y ~ Days + (1 | Subject)"
    weighted = make(formula, data, freq_weights="w").fit()
    repeated = make(formula, data.loc[data.index.repeat(data.w)]).fit()
    close(weighted.tidy(), repeated.tidy(), 1e-5)
    close(weighted.glance(), repeated.glance(), 1e-6)


def test_dropped_rows_and_aliased_columns_change_nothing(sleep, slopes):
    extra = pd.DataFrame({"Reaction": [1, 2], "Days": [np.nan, 3], "Subject": [1, np.nan]})
    data = pd.concat([extra, sleep], ignore_index=True).eval("twice = 2 * Days")
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        res = rf.mixedlm("Reaction ~ Days + twice + (Days + twice | Subject)", data).fit()
    close(res.tidy()[:2], slopes.tidy(), 1e-6)
    close(res.cov_re.iloc[:2, :2], slopes.cov_re, 1e-6)
    assert res.cov_re["twice"].isna().all()
    close(res.aic, slopes.aic)


def test_separated_rows_are_left_to_their_limit():
    herds = unbalanced("lme4::cbpp").assign(incidence=lambda d: d.incidence * (d.period < 4))
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.mixedglm(HERDS, herds).fit()
    others = rf.mixedglm(HERDS, herds, subset="period < 4").fit()
    close(res.params, [*others.params, -np.inf], 1e-6)
    close([*res.bse[:3], res.llf], [*others.bse, others.llf], 1e-5)


# Boundaries, and models that cannot be estimated


def test_a_variance_of_zero_is_exact_and_gives_least_squares():
    data = rf.datasets.load("lme4::Dyestuff2")
    with pytest.warns(rf.RegressionWarning, match=r"variance of \(1 \| Batch\) is exactly 0"):
        res = rf.mixedlm("Yield ~ 1 | Batch", data).fit()
    assert res.cov_re.iloc[0, 0] == 0
    close(res.tidy(), rf.ols("Yield ~ 1", data).fit().tidy(), 1e-7)
    assert res.variances(method="profile")["conf_low"].iloc[0] == 0


def test_a_correlation_of_one_is_exact():
    random = np.random.default_rng(0)
    g, x = np.repeat(np.arange(12), 6), np.tile(np.arange(6.0), 12)
    # Errors that no line within a group can explain leave the effects on one line.
    errors = np.tile([1, -1, -1, 1, 0, 0], 12) * random.normal(size=12)[g]
    data = {"y": random.normal(size=12)[g] * (5 - x / 2) + errors, "x": x, "g": g}
    with pytest.warns(rf.RegressionWarning, match="Intercept and x in .* is exactly -1"):
        res = rf.mixedlm("y ~ x + (x | g)", data).fit()
    assert res.variances().loc[("g", "Intercept, x"), "correlation"] == -1


def test_a_tiny_residual_variance_keeps_its_digits():
    random, g = np.random.default_rng(0), np.repeat(np.arange(200), 5)
    y = pd.Series(random.normal(size=200)[g] + 1e-4 * random.normal(size=1000))
    res = rf.mixedlm("y ~ (1 | g)", {"y": y, "g": g}).fit()
    # In a balanced design, REML gives the analysis of variance.
    close(res.scale, y.groupby(g).var().mean(), 1e-6)
    close(res.df_params, [199], 1e-3)


def test_variances_that_are_not_identified_are_nan(sleep, slopes):
    with pytest.warns(rf.RegressionWarning, match="not identified"):
        res = rf.mixedlm(f"{SLOPES} + (1 | Subject)", sleep).fit()
    assert res.variances()["variance"].isna().tolist() == [True, False, False, True, False]
    close(res.tidy(), slopes.tidy(), 1e-4)
    close(res.aic, slopes.aic)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Reaction ~ Days", "no random effects"),
        ("Reaction ~ Days | Subject", "in parentheses"),
        ("Reaction ~ Days + (1 | one)", "one has only one level"),
        ("Reaction ~ (1 | Subject:Days)", "154 effects for 154 rows"),
        ("Reaction ~ (0 + C(Days) | Subject)", "180 effects for 154 rows"),
        ("Reaction ~ C(Subject) + (1 | Subject)", "already give each level of Subject"),
        ("Days ~ I(2 * Days) + (1 | Subject)", "fit the response exactly"),
        ("Subject ~ Days + (1 | Subject)", "fit the response exactly"),
    ],
)
def test_models_that_cannot_be_estimated_say_why(sleep, formula, message):
    with pytest.raises(rf.Error, match=message):
        rf.mixedlm(formula, sleep.assign(one=1)).fit()


@pytest.mark.parametrize("group", ["Subject", "Subject:Days"], ids=["constant", "single rows"])
def test_binary_outcomes_must_vary_within_groups(sleep, group):
    with pytest.raises(rf.SeparationError, match="all 0 or all 1 within each level"):
        rf.mixedglm(f"Subject > 335 ~ Days + (1 | {group})", sleep).fit()


def test_options_that_do_not_apply_are_refused(sleep):
    with pytest.raises(rf.Error, match="no HC1 errors"):
        rf.mixedlm(SLOPES, sleep).fit(cov_type="HC1")
    with pytest.raises(rf.Error, match="needs a single random effect"):
        rf.mixedglm("Reaction > 290 ~ (Days | Subject)", sleep).fit(points=5)
    with pytest.raises(rf.ConvergenceError, match="raise maxiter"):
        rf.mixedlm(SLOPES, sleep).fit(maxiter=1)
    with pytest.raises(rf.Error, match="not gamma"):
        rf.mixedglm(SLOPES, sleep, family="gamma")
    with pytest.raises(rf.Error, match="rf.mixedlm"):
        rf.ols(SLOPES, sleep)


def test_a_dense_block_past_the_limit_is_refused():
    a, b, y = np.random.default_rng(0).integers(9000, size=(3, 60_000))
    with pytest.raises(rf.DataError, match="the limit is 8,000"):
        rf.mixedlm("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}).fit()


def test_nested_groups_take_little_memory():
    import tracemalloc

    random, classes = np.random.default_rng(0), np.repeat(np.arange(50_000), 4)
    schools = classes // 10
    y = 2 * random.normal(size=5000)[schools] + random.normal(size=50_000)[classes]
    data = {"y": y + random.normal(size=len(y)), "school": schools, "room": classes % 10}
    tracemalloc.start()
    res = rf.mixedlm("y ~ (1 | school/room)", data).fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    close(spreads(res), [2, 1, 1], 0.03)
    assert peak < 100e6


def test_a_far_row_that_is_predicted_for_certain_changes_nothing():
    herds = rf.datasets.load("lme4::cbpp").reset_index(drop=True)
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    far = pd.DataFrame({"herd": [1], "incidence": [0], "size": [5], "period": [99999]})
    plain, res = (rf.mixedglm(formula, d).fit() for d in (herds, pd.concat([herds, far])))
    close(res.params, plain.params, 1e-5)
    close(res.bse, plain.bse, 1e-4)


def test_tiny_weights_give_the_large_errors_of_a_glm():
    herds = rf.datasets.load("lme4::cbpp").assign(w=1e-9)
    with pytest.warns(rf.RegressionWarning, match="singular"):
        res = rf.mixedglm(
            "incidence ~ period + (1 | herd)", herds, "poisson", var_weights="w"
        ).fit()
    # The search stops within 3e-6 errors of the optimum, which is 0.02 here.
    close(res.bse, rf.poisson("incidence ~ period", herds, var_weights="w").fit().bse, 0.02)


def test_vc_formula_is_refused_with_its_spelling(sleep):
    with pytest.raises(rf.Error, match=r"\(1 \| g:f\)"):
        rf.mixedlm("Reaction ~ Days", sleep, groups="Subject", vc_formula={"d": "0 + C(Days)"})


def test_compare_lr_test_never_takes_reml_likelihoods_of_other_fixed_effects(sleep, slopes):
    smaller = slopes.update(". ~ . - Days")
    with pytest.warns(rf.RegressionWarning, match="again by ML"):
        ratio, _, df = slopes.compare_lr_test(smaller)
    small, big = (res.model.fit(reml=False).llf for res in (smaller, slopes))
    close([ratio, df], [2 * (big - small), 1], 1e-6)
