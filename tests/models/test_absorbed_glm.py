"""GLMs with absorbed factors, against fixest and against the same model with dummies."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from scipy.optimize import linprog
from support import close

import regformula as rf

FIXEST = json.loads((Path(__file__).parents[1] / "reference" / "absorbed_glm.json").read_text())


@pytest.mark.filterwarnings("ignore:The two-way")
@pytest.mark.parametrize(
    "case", FIXEST["cases"], ids=lambda c: f"{c['family']}-{c['link']}-{c['formula']}"
)
def test_matches_fixest(panel, case):
    data, weights = panel.assign(rare=panel.k // 9), "w" if case["weighted"] else None
    model = rf.glm(case["formula"], data, case["family"], case["link"], var_weights=weights)
    res = model.fit()
    for name in ("params", "nobs", "deviance"):
        close(getattr(res, name), case[name], 1e-7)
    close(res.predict()[:6], case["fitted"], 1e-6)
    if case["family"] == "poisson":
        close(res.llf, case["llf"])
    for name, expected in case["errors"].items():
        options = {"iid": {}, "HC1": {"cov_type": "HC1"}}.get(name, {"cluster": name})
        close(model.fit(**options).bse, expected, 1e-6)


MODELS = {
    "poisson": ("k", {"family": "poisson", "exposure": "w"}),
    "logit of trials": ("cbind(s, r)", {"family": "binomial"}),
    "cloglog, repeated": ("b", {"family": "binomial", "link": "cloglog", "freq_weights": "f"}),
    "cauchit": ("b", {"family": "binomial", "link": "cauchit"}),
    "gamma, inverse": ("pos", {"family": "gamma", "weights": "w"}),
    "normal, log": ("pos", {"family": "gaussian", "link": "log"}),
    "normal": ("y", {"family": "gaussian", "offset": "w"}),
    "inverse normal": ("pos", {"family": "inverse_gaussian", "link": "log"}),
    "poisson, sqrt": ("k", {"family": "poisson", "link": "sqrt", "subset": "x > -1"}),
    "negative binomial": ("k", {"family": "negative_binomial"}),
    "tweedie": ("k * pos", {"family": "tweedie", "var_power": 1.6}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:.*depends on the absorbed effects")
def test_equals_the_model_with_dummies(panel, name):
    response, options = MODELS[name]
    response = f"I({response})" if "*" in response else response
    absorbed = rf.glm(f"{response} ~ x * g + z | state + year", panel, **options)
    dummies = rf.glm(f"{response} ~ C(state) + C(year) + x * g + z", panel, **options)
    for covariance in ({}, {"cov_type": "HC1"}, {"cluster": "product"}):
        ours, theirs = absorbed.fit(**covariance), dummies.fit(**covariance)
        close(ours.tidy(), theirs.tidy().loc[ours.params.index], 1e-7)
    ours, theirs = absorbed.fit(), dummies.fit()
    for key in "nobs df_resid df_model deviance null_deviance llf aic scale resid_pearson".split():
        close(getattr(ours, key), getattr(theirs, key), 1e-7, 1e-9)
    new = panel.dropna().tail(30).assign(x=0.5)
    close(pickle.loads(pickle.dumps(ours)).predict(new), theirs.predict(new), 1e-7)
    close(ours.fixed_effects["year"][1:], theirs.params.filter(like="year"), 1e-6, 1e-9)
    close(ours.slopes("x")["estimate"], theirs.slopes("x")["estimate"], 1e-7)
    close(ours.slopes("x", which="linear"), theirs.slopes("x", which="linear"), 1e-6)
    assert ours.validate().ok


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_anova_equals_that_with_dummies(panel, kind):
    data = panel.assign(k=panel.k * (panel.state != 3))
    ours = rf.poisson("k ~ x * g | state", data).fit().anova(kind)
    theirs = rf.poisson("k ~ C(state) + x * g", data[data.state != 3]).fit().anova(kind)
    close(ours, theirs.loc[ours.index], 1e-6)


@pytest.mark.parametrize("covariance", [{}, {"cov_type": "HC1"}], ids=["classical", "robust"])
def test_nested_models_compare_as_with_dummies(panel, covariance):
    def test(factor):
        formulas = [f"k ~ x + offset(w / 9) {factor}", f"k ~ x * g + w {factor}"]
        return rf.anova(*(rf.poisson(f, panel).fit(**covariance) for f in formulas))

    close(test("| state"), test("+ C(state)"), 1e-7)


def test_no_regressors(panel):
    res = rf.poisson("k ~ 1 | state", panel).fit()
    close(np.exp(res.fixed_effects["state"]), panel.groupby("state").k.mean())


def test_levels_that_never_vary_are_dropped_and_counted(panel):
    res = rf.logit("b ~ x | firm", panel).fit()
    share, size = (panel.groupby("firm").b.transform(how) for how in ("mean", "size"))
    constant, notes = share.isin([0, 1]) & (size > 1), " ".join(res.summary2().notes)
    assert res.resid_response.index.equals(panel.index[~share.isin([0, 1])])
    assert f"Dropped {constant.sum()} rows in {panel.firm[constant].nunique()} levels" in notes
    assert "incidental-parameter" in notes
    assert "incidental" not in " ".join(rf.logit("b ~ x | year", panel).fit().summary2().notes)
    with pytest.warns(rf.RegressionWarning, match="not fitted"):
        assert res.predict(panel[constant]).isna().all()


def test_a_logit_of_two_periods_doubles_the_conditional_estimate():
    """Andersen's classic case: the estimate is 2 log(n01 / n10)."""
    pairs = [(0, 1)] * 30 + [(1, 0)] * 10 + [(0, 0)] * 7 + [(1, 1)] * 5
    data = {"y": np.ravel(pairs), "t": [0, 1] * 52, "id": np.arange(104) // 2}
    close(rf.logit("y ~ t | id", data).fit().params, [2 * np.log(3)])


def test_aliased_and_nearly_aliased_columns(panel):
    data = panel.assign(trend=panel.year / 7, near=panel.x + 1e-7 * panel.z)
    with pytest.warns(rf.RegressionWarning, match="trend is absorbed"):
        res = rf.poisson("k ~ trend + x + near | state + year", data).fit(cov_type="HC1")
    plain = rf.poisson("k ~ x + z | state + year", data).fit(cov_type="HC1")
    close([res.params["near"], res.bse["near"]], [plain.params.z * 1e7, plain.bse.z * 1e7], 1e-6)
    close(res.predict(data.dropna()), plain.predict(), 1e-7)


@pytest.mark.parametrize("unit", [1e-20, 1.0, 1e12])
def test_flows_of_any_size(unit):
    random = np.random.default_rng(0)
    origin, dest = np.divmod(np.arange(900), 30)
    mass, x = random.normal(0, 3, 30), random.normal(size=900)
    flow = np.exp(mass[origin] + mass[dest] - x) * random.gamma(0.5, size=900)
    data = pd.DataFrame({"flow": flow * (random.random(900) < 0.7), "x": x, "o": origin, "d": dest})
    theirs = smf.glm("flow ~ x + C(o) + C(d)", data, family=sm.families.Poisson())
    expected = theirs.fit(tol=1e-11, tol_criterion="params").params["x"]
    close(
        rf.poisson("flow ~ x | o + d", data.assign(flow=data.flow * unit)).fit().params, [expected]
    )


@pytest.mark.parametrize("name", ["poisson", "logit", "probit"])
def test_separation_by_a_regressor_with_the_factors(panel, name):
    response = "k" if name == "poisson" else "b"
    marked = (panel[response] == 0) & (panel.index % 7 == 0)
    data = panel.assign(v=marked + np.sqrt(panel.state) - panel.year / 9)
    with pytest.warns(rf.RegressionWarning, match="Separation.*no finite estimate for v "):
        res = getattr(rf, name)(f"{response} ~ v + x | state + year", data).fit()
    limit = getattr(smf, name)(f"{response} ~ x + C(state) + C(year)", data[~marked])
    limit = limit.fit(disp=0, tol=1e-12)
    close([res.params, res.bse], [[-np.inf, limit.params.x], [np.nan, limit.bse.x]], 1e-7)
    close(res.predict(data), limit.predict(data).mask(marked, 0), 1e-7)
    with pytest.raises(rf.Error, match="separated rows were dropped"):
        res.anova()


def test_two_regressors_that_separate_only_together(panel):
    marked = (panel.k == 0) & (panel.index % 3 == 0)
    data = panel.assign(u=panel.pos, v=panel.pos + marked * panel.w + panel.year)
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.poisson("k ~ u + v + x | state + year", data).fit()
    close(res.params[["u", "v"]], [np.inf, -np.inf])


def separable_rows(matrix, y, top):
    """Return the separated rows by one linear programme over all rows and dummies."""
    side, n = (y == top) * 1.0 - (y == 0), len(y)
    edge, eye = side != 0, np.eye(n)
    result = linprog(
        np.r_[np.zeros(matrix.shape[1]), -1.0 * edge],
        np.hstack([-side[:, None] * matrix, eye])[edge],
        np.zeros(edge.sum()),
        np.hstack([matrix, 0 * eye])[~edge],
        np.zeros(n - edge.sum()),
        [(None, None)] * matrix.shape[1] + [(0, 1)] * n,
    )
    return (result.x[-n:] > 0.5) & edge


def sparse_sample(seed, name):
    random, n = np.random.default_rng(seed), 70
    data = pd.DataFrame({key: random.integers(7, size=n) for key in "abc"})
    data["x"], data["d"] = random.normal(size=n), 1.0 * (random.random(n) < 0.1)
    data["y"] = random.poisson(0.3, n) if name == "poisson" else random.binomial(1, 0.3, n)
    return data, list("abc"[: 2 + seed % 2])


@pytest.mark.parametrize("name", ["poisson", "logit"])
def test_the_rows_kept_are_those_that_a_linear_programme_keeps(name, seeds=range(14)):
    for seed in seeds:
        data, factors = sparse_sample(seed, name)
        matrix = pd.get_dummies(data[["x", "d", *factors]], columns=factors).to_numpy(float)
        rest = data[~separable_rows(matrix, data.y.to_numpy(), 1 if name == "logit" else -1)]
        for _ in range(len(data)):
            rest = rest[np.all([rest.duplicated(key, keep=False) for key in factors], axis=0)]
        model = getattr(rf, name)(f"y ~ x + d | {' + '.join(factors)}", data)
        if not len(rest):
            with pytest.raises(rf.SeparationError):
                model.fit()
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rf.RegressionWarning)
            assert model.fit().resid_response.index.equals(rest.index), seed


def test_what_is_refused(panel):
    model = rf.logit("b ~ x | state", panel)
    with pytest.raises(rf.Error, match="firth.*absorbed"):
        model.fit(method="firth")
    with pytest.raises(rf.Error, match="Profile.*absorbed"):
        model.fit().conf_int(method="profile")
    with pytest.warns(rf.RegressionWarning, match="depends on the absorbed effects"):
        assert model.fit().slopes()["std_error"].isna().all()
    with pytest.raises(rf.SeparationError, match="Complete"):
        rf.logit("x + state / 9 > 2 ~ x | state", panel).fit()
    with pytest.raises(rf.SeparationError, match="Complete"):
        rf.logit("state > 9 ~ x | state", panel).fit()


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("column", ["x", "skewed"])
def test_levels_whose_rows_are_far_out_in_the_tails(link, column):
    """The likelihood is concave, so a zero score marks its maximum."""
    random, rows = np.random.default_rng(1), np.arange(4000)
    data = pd.DataFrame({"id": rows // 4, "t": rows % 4, "x": random.normal(size=4000)})
    data["y"] = 1 * (random.logistic(size=4000) < (8 if column == "x" else 1) * data.x)
    data["v"] = data.x if column == "x" else np.exp(2 * data.x)
    res = getattr(rf, link)("y ~ v | id + t", data).fit()
    used, cdf = data.loc[res.fittedvalues.index], stats.norm if link == "probit" else stats.logistic
    sign = 2 * used.y - 1
    score = sign * np.exp(cdf.logpdf(res.fittedvalues) - cdf.logcdf(sign * res.fittedvalues))
    close([score @ used.v, score.groupby(used.id).sum().abs().max()], [0, 0], atol=1e-7)


@pytest.mark.filterwarnings("ignore:Separation")
def test_terms_are_not_judged_without_the_rows_that_they_separate():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"y": rng.poisson(1, 120), "g": ["a", "b"] * 60, "id": np.arange(120) % 5})
    data["closed"] = ((data.y == 0) & (data.index < 40)).astype(int)
    res = rf.poisson("y ~ closed + g | id", data).fit()
    for judge in (res.step, lambda: res.anova(3)):
        with pytest.raises(rf.Error, match="separated rows were dropped"):
            judge()


@pytest.mark.parametrize("formula", ["b ~ x | i", "b ~ x + C(i)"])
def test_a_logit_of_a_short_panel_is_a_warning(formula):
    x = np.random.default_rng(0).normal(size=200)
    data = {"x": x, "i": np.arange(200) // 4, "b": np.arange(200) % 2}
    with pytest.warns(rf.RegressionWarning, match="With 4 obs.*incidental-parameter.*rf.mixedglm"):
        rf.logit(formula, data).fit()
