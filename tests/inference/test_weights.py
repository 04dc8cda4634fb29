"""What each kind of weights means, against R's survey package and against repeated rows."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close, reference

import regformula as rf
from regformula.cli import main

R = reference("sampling")
MODELS = {
    "ols": (rf.ols, "y ~ x + g", {}),
    "logit": (rf.logit, "b ~ x + g", {}),
    "probit": (rf.glm, "b ~ x + g", {"family": "binomial", "link": "probit"}),
    "poisson": (rf.poisson, "k ~ x + g", {}),
    "gamma": (rf.glm, "t ~ x + g", {"family": "gamma", "link": "log"}),
    "coxph": (rf.coxph, "Surv(t, e) ~ x + g", {}),
    "ordinal": (rf.ordinal, "o ~ x + g", {}),
    "survreg": (rf.survreg, "Surv(t, e) ~ x + g", {}),
    "tobit": (rf.tobit, "np.maximum(y, 0) ~ x + g", {}),
    "mnlogit": (rf.mnlogit, "o ~ x + g", {}),
    "negativebinomial": (rf.negativebinomial, "t ~ x + g", {}),
    "quasipoisson": (rf.glm, "k ~ x + g", {"family": "quasipoisson"}),
    "zeroinfl": (rf.zeroinfl, "I(t * e) ~ x | 1", {}),
    "hurdle": (rf.hurdle, "k ~ x", {}),
    "absorbed": (rf.logit, "b ~ x | g", {}),
    "quantreg": (rf.quantreg, "y ~ x", {}),
    "rlm": (rf.rlm, "y ~ x + g", {}),
}
NOT_MEASURED = [name for name in MODELS if name not in ("ols", "gamma", "quantreg", "rlm")]


@pytest.fixture(scope="module")
def sample():
    return pd.DataFrame(R["data"]).assign(n=lambda d: 1 + d.w % 4)


def model(name, data, **weights):
    function, formula, options = MODELS[name]
    return function(formula, data, **options, **weights)


@pytest.mark.parametrize("name", R["fits"])
def test_sampling_weights_give_the_survey_packages_fit(sample, name):
    res, r = model(name, sample, sampling_weights="w").fit(), R["fits"][name]
    # svyolr's Hessian is by differences.
    tolerance = 1e-4 if name == "ordinal" else 1e-6
    close(res.params, r["coef"], tolerance)
    close(res.bse, r["se"], tolerance)
    if "p" in r:
        close(res.pvalues, r["p"], 1e-5)
        close(res.anova().loc["g", ["F", "PR(>F)"]], r["g"], 1e-5)


def test_slopes_are_averaged_with_the_sampling_weights_once(sample):
    res = model("logit", sample, sampling_weights="w").fit()
    for weights in (None, "w", sample.w / 7):
        close(res.slopes("x", weights=weights).estimate, [R["slope"]], 1e-7)
    close(res.get_margeff().margeff[0], R["slope"], 1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_sampling_weights_estimate_what_repeats_would(sample, name):
    sampled = model(name, sample, sampling_weights="n").fit()
    # Efron's ties and the median of the residuals depend a little on the number of rows.
    atol = {"coxph": 0.02, "rlm": 0.005}.get(name, 1e-7)
    close(sampled.params, model(name, sample, freq_weights="n").fit().params, atol=atol)


@pytest.mark.parametrize("name", ["logit", "quantreg", "rlm", "coxph"])
def test_equal_sampling_weights_leave_the_plain_sandwich(sample, name):
    sampled = model(name, sample.assign(w=0.7), sampling_weights="w").fit()
    plain = model(name, sample).fit(cov_type="HC0")
    close(sampled.bse, plain.bse * np.sqrt(150 / 149), 1e-7)


def test_many_parameters_are_corrected_for(sample):
    pairs = sample.assign(pair=np.arange(150) // 2)
    theirs = smf.wls("y ~ x + C(pair)", pairs, weights=pairs.w).fit(cov_type="HC1")
    for formula in ("y ~ x + C(pair)", "y ~ x | pair"):
        close(rf.ols(formula, pairs, sampling_weights="w").fit().bse["x"], theirs.bse["x"])


@pytest.mark.parametrize("name", NOT_MEASURED)
def test_whole_weights_are_refused_with_both_ways_out(sample, name):
    with pytest.raises(rf.DataError, match=r"\(w\).*freq_weights=.*sampling_weights="):
        model(name, sample, weights="w")


def test_statsmodels_glm_refuses_whole_weights_too(sample):
    estimator = rf.Statsmodels(sm.GLM, family=sm.families.Binomial())
    with pytest.raises(rf.DataError, match="whole numbers"):
        rf.model("b ~ x", sample, estimator, weights="w")


def test_the_meaning_of_weights_is_settled_on_all_fitted_rows(sample):
    data = sample.assign(w=sample.w + 0.5 * (sample.g == "c")).sort_values("g")
    expected = rf.logit("b ~ x", data, sampling_weights="w")
    chunked = rf.logit("b ~ x", lambda: [data[:20], data[20:]], weights="w")
    close(chunked.fit().bse, expected.fit().bse)
    by_group = rf.logit("b ~ x", data, weights="w").fit_by("g")
    close(by_group.tidy(), expected.fit_by("g").tidy())
    with pytest.raises(rf.DataError, match="whole numbers"):
        rf.logit("b ~ x", data, weights="w", subset="g != 'c'")


def test_weights_of_a_rate_are_its_exposure(sample):
    rates = rf.poisson("I(k / n) ~ x", sample, weights="n").fit()
    theirs = smf.poisson("k ~ x", sample, exposure=sample.n).fit(disp=0)
    close(rates.bse, theirs.bse, 1e-7)
    close(rates.slopes("x").estimate, [theirs.params["x"] * sample.k.sum() / sample.n.sum()], 1e-7)


def test_var_weights_are_statsmodels(sample):
    theirs = smf.glm("b ~ x", sample, family=sm.families.Binomial(), var_weights=sample.w)
    close(rf.logit("b ~ x", sample, var_weights="w").fit().bse, theirs.fit(tol=1e-13).bse, 1e-7)


def test_the_trials_of_proportions_count_once(sample):
    rows = sample.assign(x=sample.x.round())
    table = rows.groupby(["x", "g"]).b.agg(share="mean", n="size").reset_index()
    shares, single = (
        rf.logit("share ~ x + g", table, weights="n").fit(),
        rf.logit("b ~ x + g", rows),
    )
    for weights in (None, "n"):
        means = shares.means("g", over="rows", weights=weights)
        close(means.estimate, single.fit().means("g", over="rows").estimate, 1e-7)
    close(shares.tidy(standardize=True)[1:], single.fit().tidy(standardize=True)[1:], 1e-7)


def test_nothing_rests_on_the_likelihood_of_a_sample(sample):
    made = model("logit", sample, sampling_weights="w")
    res = made.fit()
    for name in ("llf", "aic", "bic", "llr_pvalue"):
        with pytest.raises(AttributeError, match="sampling weights"):
            getattr(res, name)
    smaller = rf.logit("b ~ x", sample, sampling_weights="w").fit()
    close(rf.anova(smaller, res).loc[1, ["F", "Pr(>F)"]], R["fits"]["logit"]["g"], 1e-5)
    for refused in (
        lambda: made.fit(cov_type="nonrobust"),
        lambda: res.conf_int(method="profile"),
        lambda: res.compare_lr_test(smaller),
        lambda: model("rlm", sample, sampling_weights="w").fit(cov="H2"),
        rf.ols("t ~ x", sample, sampling_weights="w").fit().boxcox,
        rf.polynomial("y ~ x", sample, degree="aic", sampling_weights="w").fit,
    ):
        with pytest.raises(rf.Error):
            refused()


@pytest.mark.parametrize("name", ["ols", "logit", "poisson", "coxph"])
def test_no_check_takes_sampling_weights_for_precisions(sample, name):
    res = model(name, sample, sampling_weights="w").fit()
    naive = res.diagnostics()["p_value"].filter(["Jarque-Bera", "Overdispersion"])
    assert naive.isna().all()
    assert not re.search(r"Prob\(JB|LLR", str(res.summary()))


def test_intervals_cover_where_a_few_weights_dominate():
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        x, y, log_weights = random.normal(size=(3, 200))
        made = rf.ols("y ~ x", {"x": x, "y": y}, sampling_weights=np.exp(1.8 * log_weights))
        usual = made.fit(cov_type="survey", cov_kwds={"df_correction": False})
        covered.append([res.pvalues["x"] > 0.05 for res in (made.fit(), usual)])
    ours, theirs = np.mean(covered, axis=0)
    assert theirs < 0.9 < ours


def test_a_model_without_scores_refuses_them_by_name(sample):
    with pytest.raises(rf.Error, match="sampling_weights"):
        rf.mixedlm("y ~ x + (1 | n)", sample, sampling_weights="w").fit()
    with pytest.raises(rf.Error, match="sampling_weights"):
        model("logit", sample, sampling_weights="w").fit(method="firth")


def test_a_saved_fit_keeps_its_sampling_weights(sample, tmp_path):
    model("logit", sample, sampling_weights="w").fit().save(tmp_path / "fit.json")
    loaded = rf.load(tmp_path / "fit.json")
    close(loaded.bse, R["fits"]["logit"]["se"], 1e-6)
    assert "Sampling weights: w" in str(loaded.summary())


def test_the_command_takes_sampling_weights(sample, tmp_path, capsys):
    sample.to_csv(path := tmp_path / "sample.csv")
    main(["b ~ x + g", str(path), "--model", "logit", "--sampling-weights", "w"])
    assert f"{R['fits']['logit']['se'][1]:.4f}" in capsys.readouterr().out
