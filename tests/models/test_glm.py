"""Families, links, weights, separation and convergence."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize
from support import SMALL, R, close

import regformula as rf

TIGHT = {"tol": 1e-13, "tol_criterion": "params", "maxiter": 1000}


def matches_r(res, case):
    for name in ("params", "bse", "deviance", "null_deviance"):
        close(getattr(res, name), case[name], 2e-8)
    close(res.pvalues, case["pvalues"], 1e-5, 1e-300)
    close(res.HC0_se, case["HC0"], 2e-8)
    close(res.HC3_se, case["HC3"], 2e-8)
    close(res.resid_deviance[:6], case["resid_deviance"], 1e-7)
    close(res.resid_pearson[:6], case["resid_pearson"], 1e-7)


@pytest.mark.parametrize("case", R["glm"], ids=lambda case: f"{case['family']}-{case['link']}")
def test_families_match_r(panel, case):
    res = rf.glm(case["formula"], panel, case["family"], case["link"], var_weights="w").fit()
    matches_r(res, case)
    if case["family"] in ("binomial", "poisson"):
        close(res.llf, case["llf"])


def test_negative_binomial_matches_r(panel):
    res, case = (
        rf.glm("k ~ x + z + g", panel, "negative_binomial", exposure="w").fit(),
        R["negative_binomial"],
    )
    matches_r(res, case)
    close([res.alpha, res.llf, res.aic], [case["alpha"], case["llf"], case["aic"]], 1e-8)
    with pytest.warns(rf.RegressionWarning, match="not overdispersed"):
        res = rf.glm("b ~ x", panel, "negative_binomial").fit()
    close(res.params, smf.poisson("b ~ x", panel).fit(disp=0).params)


PAIRS = [
    (family, response, link)
    for family, response, links in [
        ("Gaussian", "pos", "Identity Log InversePower"),
        ("Binomial", "b", "Logit Probit CLogLog LogLog Cauchy Log"),
        ("Binomial", "s + r", "Logit"),
        ("Poisson", "k", "Log Identity Sqrt"),
        ("Gamma", "pos", "InversePower Log Identity"),
        ("InverseGaussian", "pos", "InverseSquared InversePower Log Identity"),
        ("NegativeBinomial", "k", "Log Identity"),
    ]
    for link in links.split()
]


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
@pytest.mark.parametrize(("family", "response", "link"), PAIRS)
def test_families_match_statsmodels(panel, family, response, link):
    family = getattr(sm.families, family)(getattr(sm.families.links, link)())
    formula = f"{response} ~ g + x + z"
    ours, theirs = (
        rf.glm(formula, panel, family=family).fit(),
        smf.glm(formula, panel, family=family).fit(**TIGHT),
    )
    for name in "params bse llf aic deviance null_deviance pearson_chi2 scale df_resid mu".split():
        close(getattr(ours, name), getattr(theirs, name), 1e-8)
    assert ours.validate().ok


@pytest.mark.parametrize(("name", "response"), [("logit", "b"), ("probit", "b"), ("poisson", "k")])
@pytest.mark.parametrize("offset", [None, "w / 9"])
def test_discrete_models_match_statsmodels(panel, name, response, offset):
    ours = getattr(rf, name)(formula=f"{response} ~ g + x * z", data=panel, offset=offset).fit(
        disp=0
    )
    theirs = getattr(smf, name)(
        f"{response} ~ g + x * z", panel, offset=offset and panel.w / 9
    ).fit(disp=0, tol=1e-13)
    for key in "params bse pvalues llf aic bic df_model".split():
        close(getattr(ours, key), getattr(theirs, key), 1e-8)
    null = getattr(smf, name)(
        f"{response} ~ 1", panel.dropna(), offset=offset and panel.dropna().w / 9
    ).fit(disp=0)
    close(
        [ours.llnull, ours.llr, ours.prsquared],
        [null.llf, 2 * (theirs.llf - null.llf), 1 - theirs.llf / null.llf],
        1e-8,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda t, **o: rf.ols("y ~ x + g", t, weights="w", **o),
        lambda t, **o: rf.logit("b ~ x + g", t, **o),
        lambda t, **o: rf.glm("pos ~ x + g", t, "gamma", "log", var_weights="w", **o),
        lambda t, **o: rf.glm("k ~ x + g", t, "negative_binomial", **o),
    ],
    ids=["ols", "logit", "gamma", "negative binomial"],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "HC1"}, {"cov_type": "HC3"}, {"cluster": "state"}],
    ids=["classical", "HC1", "HC3", "clustered"],
)
def test_frequency_weights_equal_repeated_rows(panel, make, options):
    weighted = make(panel, freq_weights="f").fit(**options)
    repeated = make(panel.loc[panel.index.repeat(panel.f)]).fit(**options)
    close(weighted.tidy(), repeated.tidy(), 1e-8)
    close(weighted.glance(), repeated.glance(), 1e-8)
    close(weighted.slopes(), repeated.slopes(), 1e-7)


def test_binomial_responses(d, panel):
    for response in (d.b, d.b == 1, d.b.map({0: "no", 1: "yes"})):
        res = rf.logit("v ~ x", d.assign(v=response)).fit()
        close(res.params, SMALL["logit b ~ x"])
    assert "The event is v = yes." in res.summary2().notes
    counts = rf.logit("cbind(s, r) ~ x", panel).fit()
    shares = rf.logit("s / (s + r) ~ x", panel, weights="s + r").fit()
    close([*shares.params, *shares.bse, shares.llf], [*counts.params, *counts.bse, counts.llf])


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("g ~ x", "binomial", "g has 3 level"),
        ("b + 1 ~ x", "binomial", r"b \+ 1 ranges from 1 to 2"),
        ("k - 1 ~ x", "poisson", "from -1 to 14"),
        ("k ~ x", "gamma", "above 0"),
        ("cbind(b - 1, k) ~ x", "binomial", "negative count"),
    ],
)
def test_responses_out_of_range(d, formula, family, message):
    with pytest.raises(rf.DataError, match=message):
        rf.glm(formula, d, family).fit()


@pytest.mark.parametrize("model", [rf.logit, rf.probit])
def test_complete_separation(d, panel, model):
    for formula, data in (
        ("x > 6 ~ x", d),
        ("x > 1 ~ x + z", panel),
        ("x + z > 1 ~ x + z", panel),
        ("x > 6 ~ x + g", d),
    ):
        with pytest.raises(rf.SeparationError, match=r"by x.*firth"):
            model(formula, data).fit()
    with pytest.raises(rf.SeparationError, match="never varies"):
        model("x > 0 ~ z", d).fit()


@pytest.mark.parametrize("case", R["firth"], ids=lambda case: case["formula"])
def test_firth_matches_logistf(d, case):
    close(rf.logit("x > 6 ~ x", d).fit(method="firth").params, SMALL["Firth x > 6 ~ x"])
    res = rf.logit(case["formula"], rf.datasets.load(case["data"])).fit(method="firth")
    close([res.params, res.bse], [case["params"], case["bse"]], 1e-8)
    close(res.conf_int(method="profile").T, [case["low"], case["high"]], 1e-6)


@pytest.mark.parametrize("keywords", [{"cov_type": "HC0"}, {"cluster": "row"}])
def test_firths_sandwich_sees_the_variance_of_a_sample_with_no_events(keywords):
    """With n rows, μ = 1 / 2(n + 1), and the information is (n + 1) μ (1 - μ)."""
    n, mean = 50, 1 / 102
    model = rf.logit("y ~ 1", {"y": np.zeros(n), "row": np.arange(n)})
    res = model.fit(method="firth", **keywords)
    information = (n + 1) * mean * (1 - mean)
    meat = n * mean**2 + 2 * (0.5 - mean) ** 2 * n / (n + 1)
    close(res.bse, [np.sqrt(meat) / information], 1e-3)


def test_partial_separation(d):
    d.loc[d.g == "c", "b"] = 1
    with pytest.warns(rf.RegressionWarning, match=r"Separation: 3 rows.*g\[T.c\]"):
        res = rf.logit("b ~ g", d).fit(cov_type="HC0")
    # The odds are 2 to 3 in level a, and even in level b.
    close(res.params, [np.log(2 / 3), np.log(3 / 2), np.inf])
    assert list(res.pvalues.isna()) == [False, False, True]
    close(res.predict({"g": list("abc")}), [0.4, 0.5, 1])


@pytest.mark.parametrize(("name", "response"), [("logit", "b"), ("probit", "b"), ("poisson", "k")])
@pytest.mark.parametrize("level", ["a", "b"])
def test_the_others_are_their_limits(panel, name, response, level):
    panel.loc[panel.g == level, response] = 0
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = getattr(rf, name)(f"{response} ~ x + g", panel).fit()
    rest = panel[panel.g != level]
    limit = getattr(smf, name)(f"{response} ~ x + g", rest).fit(disp=0, tol=1e-13)
    close(
        [res.params["x"], res.bse["x"], res.llf],
        [limit.params["x"], limit.bse["x"], limit.llf],
        1e-8,
    )
    infinite = {
        "a": {"Intercept": -np.inf, "g[T.b]": np.inf, "g[T.c]": np.inf},
        "b": {"g[T.b]": -np.inf},
    }
    assert res.params[~np.isfinite(res.params)].to_dict() == infinite[level]
    expected = limit.predict(rest).reindex(panel.index, fill_value=0)
    close(res.predict(panel), expected, 1e-8)
    close(res.predict(), expected, 1e-8)
    assert res.validate().ok
    assert np.isfinite(res.anova()["deviance"]).all()
    assert np.isfinite(res.conf_int(method="profile").loc["x"]).all()


def test_an_open_sign_is_nan(panel):
    panel.loc[panel.g == "b", "b"] = 1
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.logit("b ~ x * g", panel).fit()
    close(res.params[["g[T.b]", "x:g[T.b]"]], [np.inf, np.nan])
    close(res.predict({"x": [1.0], "g": ["b"]}), [1])
    with pytest.warns(rf.RegressionWarning, match="NaN"):
        close(res.predict({"x": [50.0], "g": ["b"]}), [np.nan])


def test_a_tie_at_the_threshold_is_partial_separation():
    with pytest.warns(rf.RegressionWarning, match="Separation: 4 rows"):
        res = rf.logit("b ~ x", {"x": [1, 2, 3, 3, 3, 4, 5], "b": [0, 0, 0, 1, 1, 1, 1]}).fit()
    close(res.params, [-np.inf, np.inf])
    close(res.predict({"x": [2.9, 3, 3.1]}), [0, 2 / 3, 1])


def test_a_strong_effect_is_finite():
    x = np.linspace(-1, 1, 2000)
    b = 1.0 * (x > 0)
    b[[998, 1001]] = 1, 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = sm.Logit(b, sm.add_constant(x)).fit(disp=0, maxiter=200).params[1]
    close(rf.logit("b ~ x", {"x": x, "b": b}).fit().params["x"], expected, 1e-8)


def test_no_convergence_is_an_error(d):
    with pytest.raises(rf.ConvergenceError, match="1 iteration"):
        rf.poisson("k ~ x", d).fit(maxiter=1)
    with pytest.raises(rf.ConvergenceError, match="leaves its range"):
        rf.glm("v ~ x", d.assign(v=[0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1]), "binomial", "log").fit()


@pytest.mark.parametrize("family", ["gamma", "binomial"])
def test_hard_samples_converge(family):
    """An independent optimiser decides whether the optimum is interior, and where it is."""
    solved = 0
    for seed in range(400):
        random = np.random.default_rng(seed)
        x = np.column_stack([np.ones(40), random.uniform(size=(40, 2))])
        if family == "gamma":
            y = random.gamma(0.15, np.exp(x @ [1, 6, -4])) + 1e-200

            def loss(b, x=x, y=y):
                return (x @ b + y * np.exp(-x @ b)).sum()
        else:
            y = 1.0 * (random.random(40) < np.exp(x @ [-0.05, -1.0, -0.3]))

            def loss(b, x=x, y=y):
                eta = x @ b
                return (
                    np.inf
                    if eta.max() >= 0
                    else -(y * eta + (1 - y) * np.log1p(-np.exp(eta))).sum()
                )

        with np.errstate(all="ignore"):
            best = optimize.minimize(
                loss,
                [-1, 0.1, -0.1],
                method="Nelder-Mead",
                options={"xatol": 1e-7, "fatol": 1e-11, "maxfev": 5000},
            )
        if family == "binomial" and (x @ best.x).max() > -1e-3:
            continue
        res = rf.glm("y ~ a + b", {"y": y, "a": x[:, 1], "b": x[:, 2]}, family, "log").fit()
        close(res.params, best.x, atol=1e-4)
        if (solved := solved + 1) == 100:
            break
    assert solved == 100


def test_a_warm_start_changes_nothing():
    random, n = np.random.default_rng(0), 60_000
    data = pd.DataFrame({"x": random.normal(size=n), "g": random.integers(0, 9, n)})
    data["b"] = 1.0 * (random.logistic(size=n) < data.x)
    ours, theirs = (api.logit("b ~ C(g) + x", data).fit(disp=0, tol=1e-13) for api in (rf, smf))
    close([ours.params, ours.bse], [theirs.params, theirs.bse])
    data.loc[data.g == 4, "b"] = 0
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        assert rf.logit("b ~ C(g) + x", data).fit().params["C(g)[T.4]"] == -np.inf


def test_missing_statistics_name_the_nearest(d):
    with pytest.raises(AttributeError, match="Logit fit has no rsquared.*prsquared"):
        rf.logit("b ~ x", d).fit().rsquared  # noqa: B018
    with pytest.raises(AttributeError, match="no aic.*deviance"):
        rf.glm("k ~ x", d, "quasipoisson").fit().aic  # noqa: B018


@pytest.mark.parametrize(
    "make",
    [
        lambda t: rf.logit(
            "cbind(s, f) ~ g", t.assign(s=[2000, 9, 2500, 9, 0], f=[3000, 9, 2500, 9, 1])
        ),
        lambda t: rf.poisson("k ~ g", t, freq_weights=[1e4] * 4 + [1]),
        lambda t: rf.glm("k * 1e13 ~ g", t, "quasipoisson"),
        lambda t: rf.glm("k ~ g", t.iloc[[0, 3, 4, 4]], "quasipoisson"),
    ],
    ids=["many trials", "large frequencies", "large units", "four rows"],
)
def test_separation_whatever_the_weights_and_units(make):
    data = pd.DataFrame({"g": list("aabbc"), "k": [1, 2, 0, 3, 0]})
    with pytest.warns(rf.RegressionWarning):
        assert make(data).fit().params["g[T.c]"] == -np.inf


def test_no_finite_optimum_gives_no_numbers():
    data = {"g": list("aaabbbccc"), "k": [3, 5, 9, 2, 8, 4, 0, 0, 0]}
    with pytest.raises(rf.ConvergenceError):
        rf.glm("k ~ g", data, "gaussian", "log").fit()
    with pytest.raises(rf.SeparationError):
        rf.model("k ~ g", data, rf.Statsmodels(sm.GLM, family=sm.families.Poisson())).fit()


def test_the_dispersion_is_the_higher_of_two_peaks():
    data = pd.DataFrame(
        {"x": [0.3, 2.7, -1, -1.6, 1, 1, -0.5, -0.1], "k": [3, 94, 0, 0, 1, 14, 0, 4]}
    )
    theirs = smf.negativebinomial("k ~ x", data).fit([0.5, 1.4, 0.4], method="newton", disp=0)
    res = rf.glm("k ~ x", data, "negative_binomial").fit()
    close([*res.params, res.alpha, res.llf], [*theirs.params, theirs.llf], 1e-7)


@pytest.mark.parametrize("weights", [{"var_weights": "w"}, {"freq_weights": "f"}], ids=str)
def test_weighted_gamma_likelihood_is_statsmodels(panel, weights):
    family = sm.families.Gamma(sm.families.links.Log())
    arrays = {key: np.asarray(panel[name]) for key, name in weights.items()}
    theirs = smf.glm("pos ~ x", panel, family=family, **arrays).fit(tol=1e-13)
    close(rf.glm("pos ~ x", panel, family, **weights).fit().llf, theirs.llf, 1e-8)
