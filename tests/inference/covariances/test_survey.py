"""Strata, clusters, domains and replicate weights, against R's survey package."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support import close, reference

import regformula as rf

R = reference("survey")
NESTED = {"weights": "w", "strata": "stratum", "clusters": "psu"}
FULL = rf.Survey(**NESTED)
DESIGNS = {
    "full": FULL,
    "fpc": rf.Survey(**NESTED, fpc="units"),
    "fraction": rf.Survey(**NESTED, fpc="2 / units"),
    "equal": rf.Survey(strata="stratum", clusters="psu"),
    "strata": rf.Survey("w", "stratum"),
    "strata_fpc": rf.Survey("w", "stratum", fpc="people"),
    "weights": rf.Survey("w"),
    "clusters": rf.Survey("w", clusters="interaction(stratum, psu)"),
}
CASES = {"all": ("b ~ x + h", None), "domain": ("b ~ x + h", "inside"), "gaps": ("b ~ z + h", None)}
SETTINGS = {"Fay": {"rho": 0.3}, "JKn": {"scale": 0.5}}


@pytest.fixture(scope="module")
def data():
    return pd.DataFrame(R["data"])


def with_replicates(data, method):
    weights = np.repeat(R["multipliers"][method], 12, axis=0) * data[["w"]].to_numpy()
    survey = rf.Survey("w", replicates=r"r\d+", method=method, **SETTINGS.get(method, {}))
    return data.join(pd.DataFrame(weights).add_prefix("r")), survey


def in_chunks(data):
    shuffled = data.sample(frac=1, random_state=0)
    return lambda: (shuffled[start : start + 100] for start in range(0, len(data), 100))


def agrees(res, r):
    close(res.params, r["coef"], rtol=1e-6)
    close(res.bse, r["se"], rtol=1e-6)
    if "p" in r:
        close(res.pvalues, r["p"], rtol=1e-5)
        test = res.f_test("h[T.b] = 0, h[T.c] = 0")
        close([test.fvalue, test.pvalue], r["h"], rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", DESIGNS)
def test_designs_and_domains_give_svyglm(data, name, case):
    formula, subset = CASES[case]
    res = rf.logit(formula, data, survey=DESIGNS[name], subset=subset).fit()
    agrees(res, R["designs"][name][case])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", R["replicates"])
def test_replicate_weights_give_svyglm(data, method, case):
    (formula, subset), (data, survey) = CASES[case], with_replicates(data, method)
    r = R["replicates"][method][case]
    if (method, case) == ("JK1", "gaps"):
        # R's degrees of freedom count the unit whose rows are all dropped, though not in a subset.
        r = {"coef": r["coef"], "se": r["se"]}
    agrees(rf.logit(formula, data, survey=survey, subset=subset).fit(), r)


@pytest.mark.parametrize("name", ["fpc", "strata_fpc", "weights", "equal"])
def test_a_domain_in_chunks(data, name):
    res = rf.logit("b ~ x + h", in_chunks(data), survey=DESIGNS[name], subset="inside").fit()
    agrees(res, R["designs"][name]["domain"])


def test_replicates_in_chunks_and_a_domain_from_a_file(data, tmp_path):
    data, survey = with_replicates(data, "BRR")
    agrees(
        rf.logit("b ~ z + h", in_chunks(data), survey=survey).fit(), R["replicates"]["BRR"]["gaps"]
    )
    data.to_csv(tmp_path / "survey.csv", index=False)
    res = rf.logit("b ~ x + h", tmp_path / "survey.csv", survey=DESIGNS["fpc"], subset="inside")
    agrees(res.fit(), R["designs"]["fpc"]["domain"])


def test_arrays_and_multipliers(data):
    survey = rf.Survey(data.w.to_numpy(), data.stratum, list(data.psu), data.units[::-1])
    agrees(rf.logit("b ~ x + h", data, survey=survey).fit(), R["designs"]["fpc"]["all"])
    multipliers = np.repeat(R["multipliers"]["BRR"], 12, axis=0)
    survey = rf.Survey("w", replicates=multipliers, method="brr", combined=False)
    agrees(rf.logit("b ~ x + h", data, survey=survey).fit(), R["replicates"]["BRR"]["all"])
    with pytest.raises(rf.DataError, match="combined=False"):
        rf.logit("b ~ x", data, survey=rf.Survey("w", replicates=multipliers, method="brr")).fit()


def test_other_models(data):
    r, cox = R["models"], "Surv(t, e) ~ x + h"
    agrees(rf.ols("y ~ x + h", data, survey=FULL).fit(), r["ols"])
    agrees(rf.poisson("k ~ x + h", data, survey=FULL).fit(), r["poisson"])
    agrees(rf.coxph(cox, data, survey=FULL).fit(), r["cox"])
    res = rf.coxph(cox, data, survey=DESIGNS["strata_fpc"], subset="inside").fit()
    agrees(res, r["cox_domain"])
    replicates, fay = with_replicates(data, "Fay")
    agrees(rf.coxph(cox, replicates, survey=fay).fit(), r["cox_fay"])
    close(rf.ordinal("o ~ x + h", data, survey=FULL).fit().bse, r["ordinal"]["se"], rtol=1e-4)
    close(rf.survreg(cox, data, survey=FULL).fit().bse[:4], r["weibull"]["se"], rtol=1e-5)
    # With two outcomes the multinomial model is the logit.
    agrees_with = R["designs"]["full"]["all"]["se"]
    close(np.ravel(rf.mnlogit("b ~ x + h", data, survey=FULL).fit().bse), agrees_with, rtol=1e-6)


def test_domain_means_by_a_formula_and_by_group(data):
    agrees(rf.ols("y ~ 0 + h", data, survey=FULL).fit(), R["means"])
    by_group = rf.ols("y ~ 1", data, survey=FULL).fit_by("h").tidy()
    close(by_group["std_error"], R["means"]["se"], rtol=1e-8)


def test_a_group_that_lacks_strata_is_its_subset(data):
    model = rf.ols("y ~ x", data, survey=DESIGNS["strata_fpc"])
    subset = rf.ols("y ~ x", data, survey=DESIGNS["strata_fpc"], subset="stratum < 3").fit()
    close(model.fit_by(data.stratum < 3)[True].tidy(), subset.tidy())


def test_slopes_are_weighted(data):
    res = rf.logit("b ~ x + h", data, survey=FULL).fit()
    p = res.predict(data)
    expected = np.average(p * (1 - p), weights=data.w) * res.params["x"]
    close(res.slopes("x")["estimate"], [expected], rtol=1e-8)


@pytest.mark.parametrize("name", R["margins"])
def test_means_over_the_rows_give_svypredmeans(data, name):
    survey, subset = DESIGNS.get(name, DESIGNS["fpc"]), "inside" if name == "domain" else None
    res, r = rf.logit("b ~ x + h", data, survey=survey, subset=subset).fit(), R["margins"][name]
    means = res.means("h", over="rows")
    close(means["estimate"], r["coef"], rtol=1e-6)
    close(means["std_error"], r["se"], rtol=1e-6)
    close(res.slopes("h")["std_error"].iloc[0], r["difference"], rtol=1e-6)
    twice = rf.logit("b ~ x + h", rf.Imputed([data, data]), survey=survey, subset=subset).fit()
    close(twice.means("h", over="rows")["std_error"], r["se"], rtol=1e-6)


def test_a_linearised_jackknife_gives_the_same_means(data):
    data, survey = with_replicates(data, "JKn")
    res = rf.logit("b ~ x + h", data, survey=survey).fit(cov_kwds={"refit": False})
    close(res.means("h", over="rows")["std_error"], R["margins"]["full"]["se"], rtol=1e-6)


def test_the_sampling_error_of_a_mean_over_very_many_units():
    # The response is nearly x, so the error is that of the stratified mean of x.
    random = np.random.default_rng(0)
    stratum = np.repeat([0, 1], 40_000)
    x = 10 * stratum + random.normal(size=80_000)
    data = {"x": x, "y": x + 1e-3 * random.normal(size=80_000), "stratum": stratum}
    res = rf.ols("y ~ x", data, survey=rf.Survey(strata="stratum")).fit()
    exact = np.sqrt(x.reshape(2, -1).var(axis=1, ddof=1).mean() / 80_000)
    close(res.means(None, over="rows")["std_error"], [exact], rtol=0.005)


@pytest.mark.parametrize("name", R["curves"])
def test_kaplan_meier_curves_of_a_domain(data, name):
    km = rf.survfit("Surv(t, e) ~ h", data, survey=DESIGNS[name], subset="inside").fit()
    curve = km.survival({"h": ["a"]}, times=[5, 15, 30])
    close(curve["survival"], R["curves"][name]["survival"], rtol=1e-8)
    close(curve["std_error"], R["curves"][name]["se"], rtol=1e-8)


def test_a_lonely_unit_is_named_with_the_ways_out(data):
    lonely = {**NESTED, "strata": "split"}
    with pytest.raises(rf.DataError, match=r"split is 1(,| and) 17.*subset=.*adjust.*certainty"):
        rf.logit("b ~ x + h", data, survey=rf.Survey(**lonely)).fit()
    for way, r in R["lonely"].items():
        agrees(rf.logit("b ~ x + h", data, survey=rf.Survey(**lonely, lonely=way)).fit(), r)


@pytest.mark.parametrize("method", [None, "JKn", "BRR", "Fay", "bootstrap"])
def test_a_level_within_one_unit_has_no_standard_error(data, method):
    data, survey = with_replicates(data, method) if method else (data, FULL)
    data = data.assign(rare=(data.stratum == 2) & (data.psu == 1))
    with pytest.warns(rf.RegressionWarning):
        res = rf.ols("y ~ x + rare", data, survey=survey).fit()
    assert np.isnan(res.bse).tolist() == [name.startswith("rare") for name in res.bse.index]


def test_linearised_replicates_of_a_mean_are_the_designs_own(data):
    replicates, survey = with_replicates(data, "BRR")
    res = rf.ols("y ~ 0 + h", replicates, survey=survey).fit(cov_kwds={"refit": False})
    close(res.bse, R["means"]["se"], rtol=1e-8)


def test_saved_and_pickled_fits_keep_the_design(data, tmp_path):
    for rows, survey in (
        (data, DESIGNS["fpc"]),
        (data, DESIGNS["equal"]),
        with_replicates(data, "Fay"),
    ):
        res = rf.logit("b ~ x + h", rows, survey=survey, subset="inside").fit()
        res.save(tmp_path / "fit.json")
        for again in (rf.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(res))):
            pd.testing.assert_frame_equal(again.tidy(), res.tidy())
            assert again.summary2().notes == res.summary2().notes
            close(again.predict(data[["x", "h"]]), res.predict(data))


@pytest.mark.parametrize("method", [None, "BRR"])
def test_joint_tests_of_many_restrictions_hold_their_level(data, method):
    """With 7 restrictions and 16 degrees of freedom, the usual F test rejects about 12%."""
    data, survey = with_replicates(data, method) if method else (data, FULL)
    random, rejected = np.random.default_rng(0), 0
    data = data.assign(group=random.integers(8, size=len(data)))
    for _ in range(150):
        rows = data.assign(y=random.normal(size=len(data)))
        res = rf.ols("y ~ C(group)", rows, survey=survey).fit(cov_kwds={"refit": False})
        rejected += res.f_pvalue < 0.05
    assert rejected <= 12


def test_stated_degrees_of_freedom(data):
    res = rf.ols("y ~ x + h", data, survey=rf.Survey(**NESTED, df=16)).fit()
    assert res.f_test("x = 0").df_denom == 16


@pytest.mark.parametrize(
    ("survey", "options", "message"),
    [
        ({}, {}, "needs weights"),
        (NESTED, {"cov_type": "HC1"}, "would ignore"),
        (NESTED, {"cluster": "psu"}, r"Survey\(clusters=\)"),
        ({**NESTED, "fpc": "w"}, {}, "varies in stratum"),
        ({"weights": "w", "strata": "stratum", "fpc": "units"}, {}, "less than the number"),
        ({"strata": "stratum", "fpc": "people"}, {}, "give weights="),
        ({"clusters": "stratum + psu"}, {}, "one variable"),
        ({"weights": "w", "replicates": ["w", "w"]}, {}, "how the replicates were made"),
        ({"weights": "w", "replicates": "none.*", "method": "BRR"}, {}, "two columns"),
        ({"weights": "w", "replicates": ["w", "w"], "method": "Fay"}, {}, "go together"),
        ({"weights": "w", "replicates": ["w", "w"], "scale": [1, 1, 1]}, {}, "each of 2"),
        ({**NESTED, "replicates": ["w", "w"], "method": "BRR"}, {}, "Give either"),
        ({"weights": "w", "method": "BRR"}, {}, "describe replicates"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(data, survey, options, message):
    with pytest.raises(rf.Error, match=message):
        rf.ols("y ~ x", data, survey=rf.Survey(**survey)).fit(**options)
