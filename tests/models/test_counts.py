"""negativebinomial, zeroinfl and hurdle, against statsmodels and reference/categories.R."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal
from scipy import optimize, stats

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "categories.json").read_text())
FORMULAS = {
    "plain": "art ~ fem + kid5 + ment | ment",
    "same_terms": "art ~ fem + ment + offset(log(phd) / 4)",
    "offsets": "art ~ mar + ment + offset(log(phd)) | kid5 + offset(-ment / 10)",
}
FAMILIES = {"poisson": "poisson", "negbin": "negative_binomial"}
ROWS = [0, 399, 899]
MODELS = {
    "negativebinomial": rf.negativebinomial,
    "zeroinfl": rf.zeroinfl,
    "hurdle": partial(rf.hurdle, family="negative_binomial"),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))


@pytest.fixture(scope="module")
def chemists():
    d = rf.datasets.load("pscl::bioChemists").reset_index(drop=True)
    return d.assign(w=(d.index + 1) % 3 + 1, block=(d.index + 1) % 50)


def table(result):
    return result.tidy()[["estimate", "std_error"]]


def test_negativebinomial_has_statsmodels_numbers_and_names(chemists):
    formula, options = "art ~ fem + ment", {"exposure": chemists.phd}
    ours = rf.negativebinomial(formula, chemists, **options).fit()
    model = smf.negativebinomial(formula, chemists, **options)
    theirs = model.fit(model.fit(disp=0).params, method="newton", tol=1e-13, disp=0)
    for name in ("params", "bse", "pvalues", "resid"):
        assert_series_equal(getattr(ours, name), getattr(theirs, name), rtol=1e-8)
    for name in "llf aic bic df_model df_resid resid_pearson".split():
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-8, err_msg=name)
    assert ours.llnull == pytest.approx(theirs.llnull, 1e-6)
    assert ours.alpha == ours.params["alpha"]
    robust = model.fit(theirs.params, method="newton", cov_type="HC0", disp=0)
    assert_series_equal(ours.HC0_se, robust.bse, rtol=1e-6)


def test_profile_of_alpha_ends_where_the_deviance_has_risen(chemists):
    ours = rf.negativebinomial("art ~ ment", chemists[::8]).fit()
    for end in ours.conf_int(method="profile").loc["alpha"]:
        family = sm.families.NegativeBinomial(alpha=end)
        held = smf.glm("art ~ ment", chemists[::8], family=family).fit(tol=1e-12)
        assert 2 * (ours.llf - held.llf) == pytest.approx(stats.chi2.ppf(0.95, 1), 1e-6)


@pytest.mark.parametrize("mean", [3, 1e6], ids=["small counts", "large counts"])
def test_counts_that_are_not_overdispersed_give_poisson(mean):
    random = np.random.default_rng(0)
    d = pd.DataFrame({"x": random.normal(size=200), "y": random.binomial(int(2 * mean), 0.5, 200)})
    with pytest.warns(rf.RegressionWarning, match="Poisson fit|alpha is 0"):
        ours = rf.negativebinomial("y ~ x", d).fit()
    poisson = smf.poisson("y ~ x", d).fit([np.log(mean), 0], disp=0)
    assert_allclose(table(ours).T, [[*poisson.params, 0], [*poisson.bse, np.nan]], 1e-8)
    assert_allclose(ours.predict(), poisson.predict(), 1e-9)
    assert ours.llf == pytest.approx(poisson.llf, 1e-9)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dist", FAMILIES)
@pytest.mark.parametrize("model", ["zeroinfl", "hurdle"])
def test_agrees_with_pscl(chemists, model, dist, name):
    weights = "w" if name == "offsets" else None
    ours = getattr(rf, model)(FORMULAS[name], chemists, FAMILIES[dist], var_weights=weights).fit()
    r = R[model][dist][name]
    # pscl's optimiser stops early, and its Hessian is by differences.
    assert_allclose((ours.params - r["coef"]) / r["se"], 0, atol=1e-4)
    assert_allclose(ours.bse, r["se"], 2e-3)
    assert_allclose([ours.llf, ours.aic], [r["llf"], r["aic"]], 1e-10)
    assert_allclose(ours.predict(chemists.iloc[ROWS]), r["mean"], 1e-5)
    if name == "plain":
        assert_allclose(ours.resid_pearson[ROWS], r["pearson"], 1e-5)
        assert_allclose(ours.predict(chemists.iloc[ROWS], "prob")[[0, 1, 2]], r["probs"], 1e-5)
        assert ours.llnull == pytest.approx(r["llnull"], 1e-7)


@pytest.mark.parametrize("model", ["zeroinfl", "hurdle"])
def test_clustered_errors_agree_with_sandwich(chemists, model):
    ours = getattr(rf, model)(FORMULAS["plain"], chemists).fit(cluster="block")
    assert_allclose(ours.bse, R[model]["poisson"]["plain"]["cluster"], 2e-3)


def test_zeroinfl_has_statsmodels_names_and_predictions(chemists):
    ours = rf.zeroinfl("art ~ kid5 + ment | ment", chemists).fit()
    x = chemists[["kid5", "ment"]].assign(Intercept=1.0)
    model = sm.ZeroInflatedPoisson(chemists.art, x, exog_infl=x[["ment", "Intercept"]])
    theirs = model.fit(model.fit(disp=0, maxiter=200).params, method="newton", tol=1e-13, disp=0)
    assert_allclose(ours.params[theirs.params.index], theirs.params, 1e-7)
    for which in ("mean", "linear", "var", "mean-main", "prob-main", "prob-zero", "mean-nonzero"):
        assert_allclose(ours.predict(which=which), theirs.predict(which=which), 1e-6, err_msg=which)


@each_model
def test_repeats_chunks_units_and_origins_change_nothing(chemists, model):
    repeated = chemists.loc[chemists.index.repeat(chemists.w)].reset_index(drop=True)
    whole = model("art ~ fem + ment", repeated).fit()
    counted = model("art ~ fem + ment", chemists, freq_weights="w").fit()
    chunks = model("art ~ fem + ment", lambda: (repeated[i::2] for i in (0, 1))).fit()
    for other in (counted, chunks):
        assert_frame_equal(table(other), table(whole), rtol=1e-8)
    moved = model("art ~ fem + ment", repeated.assign(ment=repeated.ment * 1e6 + 1e13)).fit()
    assert_allclose(moved.get_prediction().se_mean, whole.get_prediction().se_mean, 1e-7)
    assert_series_equal(
        pickle.loads(pickle.dumps(whole)).predict(chemists), whole.predict(chemists)
    )


@each_model
def test_a_level_of_zeros_is_predicted_as_zero(chemists, model):
    d = chemists.assign(art=chemists.art.where(chemists.kid5 < 3, 0))
    with pytest.warns(rf.RegressionWarning, match="Separation|Aliased"):
        ours = model("art ~ ment + I(kid5 == 3)", d).fit()
    rest = model("art ~ ment", d[d.kid5 < 3]).fit()
    assert_frame_equal(table(ours).dropna(), table(rest), rtol=1e-7)
    predicted = ours.predict({"ment": [5, 5], "kid5": [0, 3]})
    assert_allclose(predicted, [rest.predict({"ment": [5]})[0], 0], 1e-8)


def test_no_zeros_to_inflate_gives_poisson(chemists):
    d = chemists[chemists.art > 0]
    with pytest.warns(rf.RegressionWarning, match="nothing to inflate|Separation"):
        ours = rf.zeroinfl("art ~ ment | 1", d).fit()
    poisson = smf.poisson("art ~ ment", d).fit(disp=0)
    assert_allclose(table(ours).T, [[*poisson.params, -np.inf], [*poisson.bse, np.nan]], 1e-8)


def test_hurdle_judges_aliasing_on_the_positive_counts(chemists):
    d = chemists.assign(z=np.where(chemists.art > 0, 2 * chemists.ment, chemists.phd))
    with pytest.warns(rf.RegressionWarning, match=r"z = 2\*ment"):
        ours = rf.hurdle("art ~ ment + z | ment", d).fit()
    assert_frame_equal(table(ours).dropna(), table(rf.hurdle("art ~ ment", d).fit()), rtol=1e-9)
    with pytest.warns(rf.RegressionWarning, match="get NaN"):
        assert ours.predict()[d.art == 0].isna().mean() > 0.9


def test_hurdle_whose_alpha_is_infinite_has_logarithmic_counts():
    y = np.repeat([0, 1, 2, 3, 40], [30, 40, 6, 2, 2])
    with pytest.warns(rf.RegressionWarning, match="no finite estimate for Intercept, alpha"):
        ours = rf.hurdle("y ~ 1", {"y": y}, family="negative_binomial").fit()
    p = optimize.brentq(lambda p: stats.logser.mean(p) - y[y > 0].mean(), 0.1, 0.999, xtol=1e-15)
    assert ours.params[["Intercept", "alpha"]].tolist() == [-np.inf, np.inf]
    assert_allclose(ours.predict(which="prob").loc[0, 1:3], stats.logser.pmf([1, 2, 3], p) * 5 / 8)


@each_model
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        pytest.param("I(art - 1) ~ ment", "ranges from -1", id="negative"),
        pytest.param("I(0 * art) ~ ment", "0 in every row", id="all zero"),
        pytest.param("art ~ ment | fem | mar", r"'\|'", id="two bars"),
    ],
)
def test_refusals(chemists, model, formula, message):
    with pytest.raises(rf.Error, match=message):
        model(formula, chemists).fit()


def test_zero_models_refuse_fractions_and_unknown_families(chemists):
    with pytest.raises(rf.DataError, match="whole counts"):
        rf.zeroinfl("phd ~ ment", chemists).fit()
    with pytest.raises(rf.Error, match="Unknown family 'negbin'"):
        rf.hurdle("art ~ ment", chemists, family="negbin")


@pytest.mark.parametrize("cluster", [None, "block"], ids=["classical", "clustered"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(partial(rf.negativebinomial, "art ~ ment + fem"), id="negativebinomial"),
        pytest.param(partial(rf.zeroinfl, "art ~ ment + fem | kid5"), id="zeroinfl"),
    ],
)
def test_validate(chemists, make, cluster):
    assert make(chemists, exposure="phd").fit(cluster=cluster).validate().ok


@pytest.mark.parametrize("model", ["zeroinfl", "hurdle"])
def test_slopes_go_through_both_parts(chemists, model):
    slope = getattr(rf, model)(FORMULAS["plain"], chemists).fit().slopes("ment").iloc[0]
    assert_allclose([slope.estimate, slope.std_error], R[model]["poisson"]["plain"]["slope"], 1e-3)


def test_poisson_is_nested_in_the_negative_binomial():
    data, formula = rf.datasets.load("pscl::bioChemists"), "art ~ fem + ment"
    theirs = [model(formula, data).fit(disp=0).llf for model in (smf.poisson, smf.negativebinomial)]
    ratio = 2 * (theirs[1] - theirs[0])
    poisson, negbin = rf.poisson(formula, data).fit(), rf.negativebinomial(formula, data).fit()
    assert_allclose(rf.anova(poisson, negbin).loc[1, ["chi2", "df_diff"]], [ratio, 1], 1e-6)
    assert_allclose(negbin.compare_lr_test(poisson)[::2], [ratio, 1], 1e-6)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(negbin, poisson.update(". ~ . + kid5 + mar"))
    with pytest.raises(rf.Error, match="more than their coefficients"):
        rf.anova(poisson, negbin.model.fit(cov_type="HC0"))
    small, big = (rf.hurdle(formula, data, family=name).fit() for name in FAMILIES.values())
    assert_allclose(rf.anova(small, big).loc[1, "chi2"], 2 * (big.llf - small.llf))


def test_statsmodels_other_variances_are_refused_by_name():
    data = {"y": [0, 0, 1, 1, 2, 4, 7, 17]}
    assert rf.negativebinomial("y ~ 1", data, loglike_method="nb2").fit().alpha > 0
    with pytest.raises(rf.Error, match="quasipoisson"):
        rf.negativebinomial("y ~ 1", data, loglike_method="nb1")


def spread_counts(alpha, zeros):
    random = np.random.default_rng(0)
    x = random.normal(size=400)
    mean = np.exp(1 + 0.4 * x) * (random.gamma(1 / alpha, alpha, 400) if alpha else 1)
    return pd.DataFrame({"x": x, "c": random.poisson(mean) * (random.random(400) >= zeros)})


@pytest.mark.filterwarnings("error::regformula.RegressionWarning")
@pytest.mark.parametrize(
    ("model", "zeros"), [(rf.poisson, 0), (rf.zeroinfl, 0.3), (rf.hurdle, 0.3)]
)
def test_model_based_errors_of_overdispersed_counts_are_a_warning(model, zeros):
    spread = model("c ~ x", spread_counts(0.5, zeros))
    with pytest.warns(rf.RegressionWarning, match="overdispersed.*negative_?binomial"):
        spread.fit()
    assert spread.fit(cov_type="HC0").diagnostics().p_value["Overdispersion"] < 1e-6
    assert model("c ~ x", spread_counts(0, zeros)).fit().diagnostics().p_value.item() > 0.05


@pytest.mark.filterwarnings("error::regformula.RegressionWarning")
def test_overdispersed_successes_are_a_warning():
    random = np.random.default_rng(0)
    with pytest.warns(rf.RegressionWarning, match="overdispersed.*quasibinomial"):
        rf.logit("cbind(s, 20 - s) ~ 1", {"s": random.binomial(20, random.beta(2, 2, 80))}).fit()
    assert rf.logit("cbind(s, 20 - s) ~ 1", {"s": random.binomial(20, 0.5, 80)}).fit().nobs == 80


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_the_dispersion_of_the_positive_counts(family):
    data = spread_counts(0.5, 0.3)
    res = rf.hurdle("c ~ x", data, family=family).fit()
    positive, alpha = data[data.c > 0], res.params.get("alpha")
    mu, k = np.exp(res.params["Intercept"] + res.params["x"] * positive.x.values), np.c_[1:400]
    f = stats.nbinom.pmf(k, 1 / alpha, 1 / (1 + alpha * mu)) if alpha else stats.poisson.pmf(k, mu)
    mean, square = ((k**power * f).sum(axis=0) / f.sum(axis=0) for power in (1, 2))
    chi2 = ((positive.c - mean) ** 2 / (square - mean**2)).sum()
    df = len(positive) - (3 if alpha else 2)
    assert_allclose(
        res.diagnostics().loc["Overdispersion", ["statistic", "df"]].tolist(), [chi2 / df, df]
    )


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
@pytest.mark.parametrize("model", [rf.negativebinomial, rf.zeroinfl])
def test_a_fit_that_ends_as_poisson_has_its_robust_errors(model):
    random = np.random.default_rng(1)
    data = pd.DataFrame({"x": random.normal(size=600)})
    data["y"] = random.binomial(8, 0.2 * np.exp(0.2 * data.x))
    expected = smf.poisson("y ~ x", data).fit(cov_type="HC0", disp=0).bse
    assert_allclose(model("y ~ x", data).fit(cov_type="HC0").bse[:2], expected, 1e-6)
