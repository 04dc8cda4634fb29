"""Residual correlations and variance functions, against nlme, mmrm and dense algebra."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from support import close, reference, repeated

import regformula as rf

R = reference("gls")
DATA = pd.DataFrame(R["data"])
TRIAL = "y ~ x + arm * C(t) + us(t | id)"
PLANE = "east + north | site"


def fit(correlation=None, variance=None, formula="y ~ x + arm", data=DATA, reml=True, **keywords):
    function = rf.mixedlm if "+ (" in formula else rf.gls
    model = function(formula, data, correlation=correlation, variance=variance, **keywords)
    return model.fit(reml=reml)


CASES = {
    "plain": {},
    "ar1": {"correlation": "ar1(t | id)"},
    "ar1_ml": {"correlation": "ar1(t | id)", "reml": False},
    "ar1_order": {"correlation": "ar1(1)"},
    "ar1_days": {"correlation": "ar1(day | id)"},
    "ar1_weights": {"correlation": "ar1(t | id)", "weights": "w"},
    "arma": {"correlation": "arma(t | id, p=1, q=1)"},
    "ar2": {"correlation": "arma(t | id, p=2)"},
    "ma2": {"correlation": "arma(t | id, q=2)"},
    "cs": {"correlation": "cs(1 | id)", "variance": "by(arm == 'drug')"},
    "unstructured": {"correlation": "unstructured(t | id)"},
    **{
        kind: {"correlation": f"{kind}({PLANE}, nugget=True)", "formula": "z ~ x + arm"}
        for kind in ("exp", "gauss", "spherical")
    },
    "exp_plain": {"correlation": f"exp({PLANE})", "formula": "z ~ x + arm"},
    "power": {"variance": "power(x)"},
    "exponential": {"correlation": "ar1(t | id)", "variance": "exp(x)"},
    "fitted": {"correlation": "ar1(t | id)", "variance": "power(fitted)"},
    "mixed": {
        "correlation": "ar1(t | site/id)",
        "variance": "power(x)",
        "formula": "y ~ x + arm + (1 | site/id)",
    },
    "mixed_slope": {
        "correlation": "exp(day | id)",
        "formula": "y ~ x + arm + (x | id)",
        "reml": False,
    },
    "mixed_fitted": {"variance": "exp(fitted)", "formula": "y ~ x + arm + (1 | id)"},
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_nlme(name):
    res, expected = fit(**CASES[name]), R["fits"][name]
    order = ["Intercept", "x", "arm[T.placebo]"]
    close(res.params[order], expected["coef"], 1e-4, 1e-4)
    close(res.bse[order], expected["se"], 1e-3)
    close([res.llf, res.aic], [*expected["llf"], *expected["aic"]], 1e-6)
    close(res.scale**0.5, expected["sigma"][0], 2e-3)
    close(getattr(res, "correlation_params", []), expected["correlation"], 1e-3, 1e-3)
    close(getattr(res, "variance_params", pd.Series())[-1:], expected["variance"], 1e-3, 1e-3)
    close(res.resid_pearson[:12], expected["pearson"], atol=2e-3)
    if "cs(" not in CASES[name].get("correlation", "") and PLANE not in str(CASES[name]):
        close(res.resid_normalized[:12], expected["normalized"], atol=2e-3)


def test_a_trial_agrees_with_mmrm_and_emmeans():
    res, expected = rf.gls(TRIAL, DATA).fit(few_groups=False), R["mmrm"]
    names = [name for name in res.params.index if name not in ("Intercept", "x")]
    ours = np.column_stack([res.params, res.bse, res.df_params])
    close(
        pd.DataFrame(ours, res.params.index).loc[["Intercept", "x", *names]],
        expected["table"],
        1e-3,
        1e-4,
    )
    close(res.llf, expected["llf"][0], 1e-8)
    close(res.cov_resid, expected["cov"], 1e-3)
    means, contrasts = res.means("arm", by="t"), res.means("arm", by="t", pairwise=True)
    close(np.sort(means["estimate"]), np.sort(expected["means"]["emmean"]), 1e-4)
    close(np.sort(means["std_error"]), np.sort(expected["means"]["SE"]), 1e-3)
    close(contrasts["std_error"], expected["contrasts"]["SE"], 1e-3)
    close(contrasts["p_value"], expected["contrasts"]["p.value"], 3e-3)
    joint = res.f_test([f"{name} = 0" for name in names if ":" in name])
    close(
        [joint.fvalue, joint.df_denom],
        [*expected["joint"]["f_stat"], *expected["joint"]["denom_df"]],
        1e-3,
    )
    robust = res.model.fit(cluster="id", few_groups=False, cov_kwds={"use_correction": False})
    close(robust.bse[["Intercept", "x", *names]], expected["empirical"], 1e-3)


@pytest.mark.parametrize("name", ["ar1_days", "arma", "unstructured", "gauss", "mixed"])
def test_shuffled_and_incomplete_rows_change_nothing(name):
    blank = DATA.head(9).assign(y=np.nan, z=np.nan, t=6).set_axis(range(-9, 0))
    shuffled = pd.concat([DATA, blank]).sample(frac=1, random_state=0)
    usual, other = fit(**CASES[name]), fit(**CASES[name], data=shuffled)
    close(other.tidy().select_dtypes("number"), usual.tidy().select_dtypes("number"), 1e-4)
    close(other.resid_pearson.sort_index(), usual.resid_pearson, atol=1e-5)


def test_the_unit_of_time_changes_only_rho():
    days, seconds = (fit(f"ar1({time} | id)") for time in ("day", "I(1.7e9 + 86400 * day)"))
    close(seconds.bse, days.bse, 1e-6)
    close(seconds.correlation_params**86400, days.correlation_params, 1e-6)


def test_compound_symmetry_is_a_random_intercept():
    ours, mixed = fit("cs(1 | id)"), rf.mixedlm("y ~ x + arm + (1 | id)", DATA).fit()
    close(ours.df_params, mixed.df_params, 1e-5)
    close(ours.correlation_params, [mixed.icc], 1e-6)
    close(ours.model.fit(cluster="site").bse, mixed.model.fit(cluster="site").bse, 1e-6)


def test_few_groups_for_many_correlations_get_wider_intervals():
    """With one mean for T visits of N people, the growth curve model has exact factors.

    The variance is (N - 2)/(N - T - 1) times that at the true covariance, the mean of its estimate
    is (N - T)/(N - 1) times that, and t has N - T degrees of freedom (Rao 1967).
    """
    complete = DATA.groupby("id").filter(lambda rows: len(rows) == 5).head(5 * 14)
    model = rf.gls("y ~ 1 + us(t | id)", complete)
    exact = 12 / 8 * 13 / 9
    for cluster, factor in [
        (None, (stats.t.isf(0.025, 9) / stats.t.isf(0.025, 13)) ** 2),
        ("id", 1),
    ]:
        wide, usual = model.fit(cluster=cluster), model.fit(cluster=cluster, few_groups=False)
        ratio = np.diff(wide.conf_int()).item() / np.diff(usual.conf_int()).item()
        close(ratio**2, exact * factor, 0.1)
    close(model.fit().bse, model.fit(few_groups=False).bse)


def test_the_excess_variance_beside_random_effects_is_kackar_and_harvilles():
    """Here in dense algebra, where V is linear in the intercepts' variance and those by visit."""
    rows = DATA[DATA["id"].isin(DATA["id"].unique()[:12])].sort_values(["id", "t"])
    res = fit(variance="by(t)", formula="y ~ x + (1 | id)", data=rows)
    ids, t, x = rows["id"].to_numpy(), rows["t"].to_numpy(), res.model.exog
    slopes = np.array([ids == ids[:, None], *(np.diag(t == visit) for visit in range(1, 6))], float)
    sizes = [res.cov_re.iloc[0, 0], *(res.scale * res.variance_params**2)]
    inverse = np.linalg.inv(np.tensordot(sizes, slopes, 1))
    covariance = np.linalg.inv(x.T @ inverse @ x)
    k = inverse @ x @ covariance
    p = inverse - k @ x.T @ inverse
    shifts = slopes @ p @ rows["y"].to_numpy()
    of_sizes = np.linalg.inv(shifts @ p @ shifts.T / 2)
    excess = np.einsum("ab,aij,ik,bkl->jl", of_sizes, slopes @ k, p, slopes @ k, optimize=True)
    factor = np.linalg.inv(np.eye(2) - excess @ np.linalg.inv(covariance))
    usual = res.model.fit(cluster="id", few_groups=False).cov_params().to_numpy()
    close(res.model.fit(cluster="id").cov_params(), factor @ usual @ factor.T, 1e-3)


@pytest.mark.parametrize("sizes", [(1, 0, 1), (0, 1, 1)])
def test_a_residual_variance_of_zero_is_a_singular_fit(sizes):
    """One visit is the intercepts themselves, so the test is that visit's own t test."""
    random, exact = np.random.default_rng(0), sizes.index(0)
    y = random.normal(size=(40, 1)) * np.where(sizes, 1.5, 1) + random.normal(size=(40, 3)) * sizes
    rows = {"y": y.ravel(), "id": np.repeat(np.arange(40), 3), "t": np.tile([0, 1, 2], 40)}
    with pytest.warns(rf.RegressionWarning, match=f"variance of '{exact}' is next to 0"):
        res = fit(variance="by(t)", formula="y ~ 1 + (1 | id)", data=rows)
    test = stats.ttest_1samp(y[:, exact], 0)
    close([res.tvalues.iloc[0], res.df_params.iloc[0]], [test.statistic, test.df], 1e-2)


def test_with_neither_keyword_it_is_least_squares():
    close(fit().pvalues, rf.ols("y ~ x + arm", DATA).fit().pvalues, 1e-6)


def test_folds_keep_correlated_rows_together():
    assert "level of id" in str(fit("ar1(t | id)").cross_validate(folds=2))


def test_a_variance_for_each_group_is_welchs_test():
    from scipy.stats import ttest_ind

    res = fit(variance="by(arm)", formula="y ~ arm")
    welch = ttest_ind(*(rows for _, rows in DATA.groupby("arm")["y"]), equal_var=False)
    close([res.pvalues.iloc[1], res.df_params.iloc[1]], [welch.pvalue, welch.df], 1e-5)


def test_frequencies_are_repeats_under_a_variance_function():
    data = DATA.assign(f=DATA.t % 3 + 1)
    counted = fit(variance="power(x)", data=data, freq_weights="f")
    written = fit(variance="power(x)", data=repeated(data, "f"))
    close(
        [*counted.bse, *counted.df_params, counted.llf],
        [*written.bse, *written.df_params, written.llf],
        1e-5,
    )


def test_a_long_series_fits_and_a_large_dense_group_is_refused():
    noise = np.random.default_rng(0).normal(size=100_000)
    series = {"y": signal.lfilter([1], [1, 0.7], noise), "t": np.arange(len(noise))}
    close(rf.gls("y ~ t", series, correlation="ar1(t)").fit().correlation_params, [-0.7], 0.01)
    with pytest.raises(rf.DataError, match=r"100,000 rows, and the limit .* is 2,000"):
        rf.gls("y ~ t", series, correlation="exp(t)").fit()


def test_a_pair_of_visits_that_no_one_has_is_not_identified():
    rows = DATA[DATA.t != np.where(DATA.id % 4 < 2, 1, 5)]
    with pytest.warns(rf.RegressionWarning, match="not identified.*'1, 5'"):
        res = rf.gls(TRIAL, rows).fit()
    assert res.correlation_params.isna().tolist() == [i == 3 for i in range(10)]
    assert res.k_params == 11 + 14
    assert np.isfinite(res.df_params).all()


def test_likelihood_ratios_need_nested_covariances():
    table = rf.anova(fit(), fit("ar1(t | id)"), fit("unstructured(t | id)"))
    llf = [R["fits"][name]["llf"][0] for name in ("plain", "ar1", "unstructured")]
    close(table["chi2"][1:], 2 * np.diff(llf), 1e-5)
    assert table["df_diff"].tolist() == [0, 1, 9]
    labelled = fit("unstructured(visit | id)", data=DATA.assign(visit=DATA["t"].map("v{}".format)))
    close(rf.anova(fit("ar1(t | id)"), labelled)["chi2"][1], table["chi2"][2], 1e-6)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(fit("ar1(day | id)"), labelled)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(fit("cs(1 | id)"), fit("arma(t | id, p=2)"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"correlation": "ar2(t | id)"}, "ar1"),
        ({"correlation": "ar1"}, "takes one term"),
        ({"correlation": "ar1(t | id, p=2)"}, "takes nothing"),
        ({"correlation": "arma(t | id)"}, "needs its orders"),
        ({"correlation": "arma(day | id, p=1)"}, "whole steps"),
        ({"correlation": "ar1(t | site)"}, "Two rows have t = . where site is"),
        ({"correlation": "ar1(arm | id)"}, "needs numbers"),
        ({"correlation": "unstructured(day | id)"}, "distinct positions"),
        ({"correlation": "cs(1 | id^t)"}, "has two rows"),
        ({"correlation": "cs(1 | id)", "freq_weights": "t"}, "freq_weights"),
        ({"variance": "by(arm)", "sampling_weights": "w"}, "sampling_weights"),
        ({"variance": "power(t - 1)"}, "no variance"),
        ({"variance": "by(arm)", "formula": TRIAL}, "whole covariance"),
        ({"correlation": "cs(1 | id)", "formula": "y ~ x + (1 | id)"}, "cannot be told from"),
        ({"correlation": "cs(1 | id)", "formula": "y ~ x + C(id)"}, "leave nothing to estimate"),
        ({"variance": "by(x == 3.72)", "formula": "y ~ I(x == 3.72)"}, "leave nothing to estimate"),
        ({"formula": "y ~ x + ar1(t | id)"}, "correlation="),
        ({"correlation": "cs(1 | site)", "formula": "y ~ x + (1 | id)"}, "different levels of id"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(rf.Error, match=message):
        fit(**keywords)


@pytest.mark.parametrize("formula", [TRIAL, "y ~ x + (1 | id)"])
def test_robust_errors_keep_groups_whole(formula):
    model = fit(formula=formula).model
    with pytest.raises(rf.Error, match="must hold all of them"):
        model.fit(cluster="t")
    with pytest.raises(rf.Error, match='cluster="id"'):
        model.fit(cov_type="HC1")


def test_an_aliased_column_and_an_offset():
    usual = fit("ar1(t | id)", "power(x)")
    with pytest.warns(rf.RegressionWarning, match="[Aa]liased"):
        other = fit("ar1(t | id)", "power(x)", "I(y + t) ~ x + arm + I(2 * x) + offset(t)")
    close(pickle.loads(pickle.dumps(other)).df_params.dropna(), usual.df_params, 1e-5)


def test_a_new_observation_has_the_variance_of_its_row():
    res, new = fit(variance="power(x)"), {"x": [1.0, 4.0, np.nan], "arm": ["drug"] * 3}
    expected = R["fits"]["power"]
    found = res.get_prediction(new)
    deviations = expected["sigma"][0] * np.array(new["x"]) ** expected["variance"][0]
    close(np.sqrt(found.se_obs**2 - found.se_mean**2), deviations, 1e-3)
    without_visit = rf.gls("y ~ x + us(t | id)", DATA).fit().get_prediction({"x": [1.0]})
    with pytest.warns(rf.RegressionWarning, match="no interval for a new observation"):
        assert np.isfinite(without_visit.summary_frame()).all(axis=None)


def test_predictions_with_some_of_the_terms():
    res, rows = fit(**CASES["mixed"]), DATA.head(6)
    ours = [res.predict(rows), res.predict(rows.drop(columns="id"), groups="site")]
    close([*ours, res.predict(rows, groups=True)], list(R["levels"].values()), 1e-4)
    close(res.predict(rows, groups="(1|site)"), ours[1])
    with pytest.raises(rf.Error, match="site:id"):
        res.predict(rows, groups="id")


@pytest.mark.parametrize("groups", [False, True, "t"])
def test_prediction_errors_are_hendersons(groups):
    """Subjects and visits are crossed, and the new rows have pairs and a subject that are new."""
    res = rf.mixedlm("y ~ x + (1 | id) + (1 | t)", DATA).fit()
    new = pd.DataFrame({"id": [*range(1, 49), 99], "t": 5, "x": 2.0})
    variances = res.variances()["variance"]

    def columns(rows):
        ids, visits = (rows[[name]].to_numpy() for name in ("id", "t"))
        return np.column_stack(
            [rows.x**0, rows.x, ids == [*range(1, 49), 99], visits == range(1, 6)]
        )

    prior = np.repeat([np.inf, variances["id"].item(), variances["t"].item()], [2, 49, 5])
    inverse = np.linalg.inv(columns(DATA).T @ columns(DATA) / res.scale + np.diag(1 / prior))
    is_used = np.repeat([True, groups is True, bool(groups)], [2, 49, 5])
    of_means = np.einsum("ij,jk,ik->i", columns(new) * is_used, inverse, columns(new) * is_used)
    of_rows = of_means + res.scale + columns(new)[:, ~is_used] @ prior[~is_used]
    if groups is True:
        with pytest.warns(rf.RegressionWarning, match="not fitted"):
            found = res.get_prediction(new, groups=groups)
    else:
        found = res.get_prediction(new, groups=groups)
    close([found.se_mean**2, found.se_obs**2], [of_means, of_rows], 1e-8)
    close(found.predicted_mean[:-1], res.predict(new[:-1], groups=groups))
    assert (np.diff(found.conf_int(obs=True)).ravel() > 2 * 1.96 * found.se_obs).all()


def test_profile_intervals_hold_the_estimates():
    res = fit(variance="power(x)", formula="y ~ x + (1 | id)", reml=False)
    table = res.variances(method="profile")
    assert ((table.conf_low < table.std_dev) & (table.std_dev < table.conf_high)).all()


@pytest.mark.parametrize("name", ["ar1", "cs", "mixed"])
def test_it_agrees_with_itself(name):
    res = fit(**CASES[name])
    rf.check_estimator(res.model.estimator, res.model.formula, DATA)
