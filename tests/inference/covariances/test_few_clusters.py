"""CR2, CR3 and the wild bootstrap. Stored values come from R, by tests/reference/clusters.R."""

import itertools

import numpy as np
import pytest
import statsmodels.formula.api as smf
from samples import fatalities
from scipy import stats
from support import close, reference

import regformula as rf

R = reference("clusters")
SLOPES = ["beertax", "unemp"]
MODELS = {
    "plain": (rf.ols, "rate ~ beertax + unemp", None),
    "weighted": (rf.ols, "rate ~ beertax + unemp", "w"),
    "absorbed": (rf.ols, "rate ~ beertax + unemp | state + year", None),
    "both": (rf.ols, "rate ~ beertax + unemp | state + year", "w"),
    "instrumented": (rf.iv, "rate ~ unemp | beertax ~ baptist + mormon", None),
}


@pytest.fixture(scope="module")
def states():
    return fatalities()


@pytest.mark.filterwarnings("ignore:.*[Ww]eak")
@pytest.mark.parametrize("name", MODELS)
def test_matches_clubsandwich(states, name):
    (function, formula, weights), r = MODELS[name], R["few"][name]
    model = function(formula, states.sample(frac=1, random_state=0), weights=weights)
    res = model.fit(cov_type="CR2", cluster="state")
    close([res.bse[SLOPES], res.pvalues[SLOPES]], [r["CR2"], r["p"]], 1e-7)
    test = res.f_test("beertax = 0, unemp = 0")
    close([test.fvalue, test.df_denom, test.pvalue], r["joint"], 1e-7)
    close(res.anova().loc[SLOPES, "df_denom"], r["df"], 1e-7)
    assert res.validate().ok if function is rf.ols else "Satterthwaite" in str(res.summary2())
    if "CR3" in r:
        close(model.fit(cov_type="CR3", cluster="state").bse[SLOPES], r["CR3"], 1e-7)


@pytest.mark.parametrize("name", ["CR2", "CR3"])
def test_poisson_matches_clubsandwich(states, name):
    model = rf.poisson("nfatal1517 ~ beertax + unemp", states, exposure="w")
    close(model.fit(cov_type=name, cluster="state").bse, R["poisson"][name], 1e-7)


@pytest.mark.filterwarnings("ignore:CR3 is undefined", "ignore:The variance of")
@pytest.mark.parametrize("name", ["CR2", "CR3"])
@pytest.mark.parametrize("model", [rf.ols, rf.poisson], ids=["ols", "poisson"])
def test_absorbing_and_frequencies_equal_dummies_and_repeats(states, model, name):
    data = states.assign(f=1 + np.arange(len(states)) % 3)
    absorbed = model("nfatal1517 ~ beertax + unemp | state + year", data, freq_weights="f")
    dummies = model(
        "nfatal1517 ~ beertax + unemp + state + C(year)", data.loc[data.index.repeat(data.f)]
    )
    first, second = (m.fit(cov_type=name, cluster="state") for m in (absorbed, dummies))
    close([first.bse, first.pvalues], [second.bse[SLOPES], second.pvalues[SLOPES]], 1e-6)
    assert np.isnan(second.bse["state[T.az]"]) == (name == "CR3")


@pytest.mark.parametrize("power", [2, 3])
def test_clusters_of_one_row_give_statsmodels_hc(d, power):
    res = rf.ols("y ~ x + g", d).fit(cov_type=f"CR{power}", cluster="x")
    close(res.bse, smf.ols("y ~ x + g", d).fit(cov_type=f"HC{power}").bse[res.bse.index])


def refitting_every_draw(formula, restricted, hypothesis, data):
    """Return the p-value over all signs, from statsmodels' fits."""
    codes = data.state.factorize()[0]
    model = smf.wls(formula, data, weights=data.w)
    residuals = smf.wls(restricted, data, weights=data.w).fit().resid.to_numpy()
    statistics = []
    # Opposite signs give the same statistic, so the first stays +1.
    for signs in itertools.product([1, -1], repeat=codes.max()):
        y = data.rate.to_numpy() + (np.array([1, *signs])[codes] - 1) * residuals
        again = type(model)(data.rate * 0 + y, model.data.orig_exog, data.w)
        fit = again.fit(cov_type="cluster", cov_kwds={"groups": codes})
        statistics.append(fit.f_test(hypothesis).fvalue)
    return np.mean(np.array(statistics) >= statistics[0] * (1 - 1e-9))


@pytest.mark.parametrize(
    ("ours", "full", "restricted", "hypothesis"),
    [
        ("", "", "I(rate - 0.2 * beertax) ~ unemp", "beertax = 0.2"),
        ("", "", "rate ~ 1", "beertax = 0, unemp = 0"),
        ("| state + year", "+ state + C(year)", "rate ~ beertax + state + C(year)", "unemp = 0"),
    ],
    ids=["one", "joint", "absorbed"],
)
def test_wild_test_equals_refitting(states, ours, full, restricted, hypothesis):
    data = states[states.state.isin(states.state.unique()[:7])]
    res = rf.ols(f"rate ~ beertax + unemp {ours}", data, weights="w").fit(
        cluster="state", cov_kwds={"few_clusters": False}
    )
    test = res.wild_test(hypothesis)
    assert (test.reps, test.is_enumerated) == (128, True)
    expected = refitting_every_draw(f"rate ~ beertax + unemp {full}", restricted, hypothesis, data)
    assert test.pvalue == expected


def test_wild_draws_are_seeded_and_near_all_of_them(states):
    res = rf.ols("rate ~ beertax + unemp", states).fit(cluster="state")
    every, some = res.wild_test("beertax", reps=2**14), res.wild_test("beertax")
    assert some.pvalue == res.wild_test("beertax").pvalue != res.wild_test("beertax", seed=1).pvalue
    close(some.pvalue, every.pvalue, atol=0.02)
    close(some.statistic, res.tvalues["beertax"])
    close(res.wild_test("beertax", weights="webb").pvalue, every.pvalue, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: rf.ols("y ~ x", d).fit().wild_test("x"), "one cluster variable"),
        (lambda d: rf.poisson("k ~ x", d).fit(cluster="cl").wild_test("x"), "least squares"),
        (lambda d: rf.iv("y ~ 1 | x ~ k", d).fit(cluster="cl").wild_test("x"), "least squares"),
        (lambda d: rf.ols("y ~ x + z", d).fit(cluster="cl").wild_test("x / z = 1"), "linear"),
        (lambda d: rf.ols("y ~ x", d).fit(cov_type="CR2"), "need the clusters"),
        (lambda d: rf.ols("y ~ x", d).fit(cov_type="CR2", cluster="cl + g"), "one cluster var"),
        (lambda d: rf.tobit("k ~ x", d).fit(cov_type="CR3", cluster="cl"), "no leverages"),
    ],
    ids=["no clusters", "glm", "iv", "nonlinear", "CR2 alone", "two ways", "no leverage"],
)
@pytest.mark.filterwarnings("ignore:.*[Ww]eak")
def test_refusals(d, call, message):
    with pytest.raises(rf.Error, match=message):
        call(d)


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


@pytest.mark.parametrize("name", ["plain", "both"])
def test_the_wild_interval_holds_the_values_that_are_not_rejected(name):
    function, formula, weights = MODELS[name]
    res = function(formula, fatalities(), weights=weights).fit(cluster="state")
    low, high = res.wild_test("2 * beertax - unemp = 1", reps=499).conf_int(0.1)
    step = 1e-6 * (high - low)
    values = [low - step, low + step, high - step, high + step]
    pvalues = [res.wild_test(f"2 * beertax - unemp = {v:.12f}", reps=499).pvalue for v in values]
    assert [p > 0.1 for p in pvalues] == [False, True, True, False]
    with pytest.raises(rf.Error, match="one quantity"):
        res.wild_test("beertax, unemp", reps=99).conf_int()


def test_too_few_clusters_give_an_unbounded_wild_interval():
    data = fatalities()
    res = rf.ols("rate ~ unemp", data[data.state.isin(data.state.unique()[:4])]).fit(
        cluster="state"
    )
    assert res.wild_test("unemp").conf_int() == (-np.inf, np.inf)
