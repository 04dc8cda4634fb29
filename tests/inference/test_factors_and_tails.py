"""Thresholds, small-sample factors, tails and weights, against statsmodels and SciPy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, stats
from statsmodels.stats.diagnostic import acorr_breusch_godfrey
from statsmodels.stats.multitest import multipletests
from support import close

import regformula as rf


def repeated(frame, column):
    return frame.loc[frame.index.repeat(frame[column])].reset_index(drop=True)


@pytest.fixture
def balanced():
    """Eight units over seven periods."""
    random, row = np.random.RandomState(3), np.arange(56)
    x, noise = random.normal(size=(2, 56))
    return pd.DataFrame({"id": row // 7, "t": row % 7, "x": x, "y": 0.3 * x + noise})


# Influence


def test_cooks_p_values_and_the_threshold_of_dffits(d):
    ours, theirs = (m.ols("y ~ x + z", d).fit().get_influence() for m in (rf, smf))
    close(ours.cooks_distance[1], theirs.cooks_distance[1])
    close(ours.dffits[1], theirs.dffits[1])


def test_a_row_with_a_frequency_has_the_influence_of_one_copy(d):
    ours = rf.ols("y ~ x + z", d, freq_weights="w").fit().get_influence()
    theirs = smf.ols("y ~ x + z", repeated(d, "w")).fit().get_influence()
    close(ours.dfbetas, theirs.dfbetas[d.w.cumsum() - 1], 1e-8)


# Families of contrasts


def test_holms_p_values_never_fall_as_the_plain_ones_rise():
    y = np.add.outer([0, 2, 4.1], [0, 1, 2, 3]).ravel()
    data = pd.DataFrame({"g": np.repeat(list("abc"), 4), "y": y})
    plain = smf.ols("y ~ 0 + g", data).fit().t_test([[1, -1, 0], [1, 0, -1], [0, 1, -1]]).pvalue
    table = rf.ols("y ~ g", data).fit().means("g", pairwise=True, adjust="holm")
    close(table.p_value, multipletests(plain, method="holm")[1])


def test_an_empty_cell_is_not_among_tukeys_means(d):
    cells = repeated(d, "w").query("g == 'a' or g == 'b' and h == 'u'")
    with pytest.warns(rf.RegressionWarning):
        table = rf.ols("y ~ g * h", cells).fit().means(["g", "h"], pairwise=True)
    expected = stats.tukey_hsd(*(cell.y for _, cell in cells.groupby(["g", "h"]))).pvalue
    close(np.sort(table.p_value.dropna()), np.sort(expected[np.triu_indices(3, 1)]), 1e-6)


def test_means_of_a_shifted_root_are_squared_and_shifted_back(d):
    roots = np.sqrt(d.k + 1).groupby(d.g).mean()
    close(rf.ols("sqrt(k + 1) ~ g", d).fit().means("g").estimate, roots**2 - 1)


# Tests


def test_a_chi_squared_test_on_the_scale_of_f(d):
    ours, theirs = (m.ols("y ~ x + z", d).fit() for m in (rf, smf))
    both = "x = 1, z = 1"
    close(ours.wald_test(both, use_f=False).fvalue, theirs.f_test(both).fvalue)


def test_a_t_test_has_intervals_at_any_level(d):
    ours, theirs = (m.ols("y ~ x + z", d).fit().t_test("x - z = 1") for m in (rf, smf))
    close(ours.conf_int(alpha=0.2), theirs.conf_int(alpha=0.2))


def test_three_nested_models_share_the_largest_ones_df(d):
    """This is R's anova(); statsmodels' anova_lm takes each row's own df for its p-value."""
    formulas = ["y ~ h", "y ~ h + g", "y ~ h + g + z"]
    expected = sm.stats.anova_lm(*(smf.ols(formula, d).fit() for formula in formulas))[1:]
    table = rf.anova(*(rf.ols(formula, d).fit() for formula in formulas))[1:]
    close(table["Pr(>F)"], stats.f.sf(expected.F, expected.df_diff, expected.df_resid.min()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_breusch_godfrey_with_several_lags(balanced):
    expected = acorr_breusch_godfrey(smf.ols("y ~ x", balanced).fit(), nlags=3)[:2]
    table = rf.ols("y ~ x", balanced).fit().diagnostics(lags=3)
    close(table.loc["Breusch-Godfrey", ["statistic", "p_value"]], expected)


def test_the_summarys_omnibus_test(balanced):
    expected = stats.normaltest(smf.ols("y ~ x", balanced).fit().resid)
    text = rf.ols("y ~ x", balanced).fit().summary().as_text()
    assert f"{expected.pvalue:.3f}" == text.split("Prob(Omnibus):")[1].split()[0]


def test_the_brier_score_counts_each_trial(d):
    trials = repeated(d, "w")
    expected = np.mean((trials.b - smf.logit("b ~ x", trials).fit(disp=0).predict()) ** 2)
    table = rf.logit("b ~ x", d, freq_weights="w").fit().diagnostics()
    close(table.statistic["Brier score"], expected, 1e-7)


# Covariances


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


def test_cr3_is_the_jackknife_on_one_df_fewer_than_clusters(balanced):
    whole = smf.ols("y ~ x", balanced).fit().params
    without = [smf.ols("y ~ x", balanced[balanced.id != i]).fit().params for i in range(8)]
    errors = np.sqrt(((np.array(without) - whole.to_numpy()) ** 2).sum(axis=0))
    res = rf.ols("y ~ x", balanced).fit(cov_type="CR3", cluster="id")
    close(res.pvalues, 2 * stats.t.sf(abs(whole / errors), 7))


def test_a_wild_p_value_counts_the_sample_among_its_draws(panel):
    """With an effect that no draw matches it is 1 / (draws + 1) (Phipson and Smyth 2010)."""
    res = rf.ols("y ~ x", panel).fit(cluster="firm")
    close(res.wild_test("x = 5", reps=99).pvalue, 1 / 100)


def test_the_bootstrap_resamples_the_rows_that_frequencies_stand_for():
    """The error of a mean is then the standard deviation over the root of n."""
    data = pd.DataFrame({"y": [0.0, 1.0, 10.0], "f": [300, 90, 10]})
    model = rf.ols("y ~ 1", data, freq_weights="f")
    res = model.fit(cov_type="bootstrap", cov_kwds={"reps": 200})
    # 200 samples give an error to about 5%.
    close(res.bse, [stats.sem(repeated(data, "f").y, ddof=0)], 0.15)


# Weights elsewhere


def test_an_observations_interval_does_not_narrow_with_its_frequency(d):
    res = rf.ols("y ~ x", d, weights="t", freq_weights="w").fit()
    rows = repeated(d, "w")
    expected = smf.wls("y ~ x", rows, weights=rows.t).fit().get_prediction().conf_int(obs=True)
    close(res.get_prediction().conf_int(obs=True), expected[d.w.cumsum() - 1])


def test_the_power_of_a_weighted_response_maximises_its_likelihood(d):
    def deviance(power):
        fit = sm.WLS(stats.boxcox(d.y, power), sm.add_constant(d.x), d.w).fit()
        return -2 * (fit.llf + (power - 1) * np.log(d.y).sum())

    expected = optimize.minimize_scalar(deviance, (-1, 1)).x
    close(rf.wls("y ~ x", d, weights="w").fit().boxcox().lmbda, expected, atol=1e-5)


def test_a_logits_coefficient_per_sample_standard_deviation(d):
    expected = smf.logit("b ~ standardize(x, ddof=1)", d).fit(disp=0).params.iloc[1]
    close(rf.logit("b ~ x", d).fit().tidy(standardize=True).estimate["x"], expected, 1e-7)
