"""tobit and survreg against AER and survival (reference/survival.R), and against SciPy."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import close

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "survival.json").read_text())
CASES = [(model, name) for model in ("survreg", "tobit") for name in R[model]]
TIMES = "Surv(time, status) ~ age + sex"


@pytest.fixture(scope="module")
def lung():
    return rf.datasets.load("survival::cancer")


@pytest.mark.parametrize(("model", "name"), CASES)
def test_fits_are_rs(model, name):
    r = R[model][name]
    data = rf.datasets.load(r["data"])
    make = getattr(rf, model)
    res = make(r["formula"], data, var_weights=r.get("weights"), **r.get("options", {})).fit()
    close(res.params, r["coef"], 1e-8)
    close(res.bse, r["se"], 1e-8)
    close([res.llnull, res.llf, res.aic, res.scale], [*r["loglik"], r["aic"], r["scale"]], 1e-8)
    close(res.predict(data[:3]), r["predicted"], 1e-8)
    median = res.get_prediction(data[:3], which="median" if model == "survreg" else "latent")
    close(median.predicted_mean, r["median"], 1e-8)
    close(median.se_mean, r["median_se"], 1e-7)


@pytest.mark.parametrize(
    ("dist", "law"),
    [
        ("weibull", lambda mu, s: stats.weibull_min(1 / s, scale=np.exp(mu))),
        ("exponential", lambda mu, s: stats.expon(scale=np.exp(mu))),
        ("lognormal", lambda mu, s: stats.lognorm(s, scale=np.exp(mu))),
        ("loglogistic", lambda mu, s: stats.fisk(1 / s, scale=np.exp(mu))),
        ("gaussian", stats.norm),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_means_and_curves_are_scipys(lung, dist, law):
    res, row, times = rf.survreg(TIMES, lung, dist).fit(), lung[:1], np.array([0, 90, 700])
    mu = res.predict(row, which="linear").item()
    close(res.predict(row, which="expected"), [law(mu, res.scale).mean()])
    curve = res.survival(row, times)
    close(curve["survival"], law(mu, res.scale).sf(times))
    by_mu = (law(mu + 1e-5, res.scale).sf(times) - law(mu - 1e-5, res.scale).sf(times)) / 2e-5
    up, down = (law(mu, res.scale * np.exp(h)).sf(times) for h in (1e-5, -1e-5))
    gradients = np.column_stack([np.outer(by_mu, [1, 74, 1]), (up - down) / 2e-5])
    gradients = gradients[:, : len(res.params)]
    errors = np.sqrt(np.diag(gradients @ res.cov_params().to_numpy() @ gradients.T))
    close(curve["std_error"], errors, 1e-5)


@pytest.mark.parametrize(("left", "right"), [(100, None), (None, 500), (100, 500)])
def test_the_observed_mean_is_the_integral(lung, left, right):
    res = rf.tobit("time ~ age + sex", lung, left, right).fit()
    law = stats.norm(res.predict(lung[:1]).item(), res.scale)
    low, high = left or -1e4, right or 1e4
    expected = law.expect(lb=low, ub=high) + low * law.cdf(low) + high * law.sf(high)
    close(res.predict(lung[:1], which="observed"), [expected], 1e-8)


def test_the_slope_of_the_observed_mean_is_scaled_by_the_chance_of_being_observed(lung):
    res = rf.tobit("time ~ age + sex", lung, left=200).fit()
    x = res.model.exog

    def slope(params):
        return params[1] * stats.norm.cdf((x @ params[:3] - 200) / np.exp(params[3])).mean()

    params, steps = res.params.to_numpy(), np.diag(1e-5 * res.bse)
    gradient = np.array([slope(params + h) - slope(params - h) for h in steps]) / (2e-5 * res.bse)
    found = res.slopes("age", which="observed").iloc[0]
    close(found["estimate"], slope(params))
    close(found["std_error"], np.sqrt(gradient @ res.cov_params() @ gradient), 1e-6)


def test_tobit_without_censoring_is_least_squares(lung):
    with pytest.warns(rf.RegressionWarning, match="nothing is censored"):
        res = rf.tobit("time ~ age", lung).fit()
    ols = rf.ols("time ~ age", lung).fit()
    close(res.params[:2], ols.params)
    close(res.llf, ols.llf)


def test_units_and_origins_change_nothing(lung):
    plain = rf.tobit("time ~ age", lung, left=100).fit()
    moved = rf.tobit("I(time + 1e12) ~ I(age + 1e9)", lung, left=1e12 + 100).fit()
    close(moved.tidy()[1:], plain.tidy()[1:], 1e-8)
    tiny = rf.tobit("I(time * 1e-12) ~ age", lung, left=1e-10).fit()
    close(tiny.tvalues[:2], plain.tvalues[:2], 1e-8)


def test_chunks_and_frequencies_give_the_same_fit(lung):
    counted = lung.assign(repeats=1 + lung.age % 3)
    repeated = rf.survreg(TIMES, counted.loc[counted.index.repeat(counted.repeats)]).fit()

    def chunks():
        return (counted[start : start + 50] for start in range(0, len(counted), 50))

    res = rf.survreg(TIMES, chunks, freq_weights="repeats").fit()
    close([res.params, res.bse], [repeated.params, repeated.bse], 1e-8)
    assert res.events == repeated.events


def test_the_exponential_is_nested_in_the_weibull(lung):
    fits = [rf.survreg(TIMES, lung, dist).fit() for dist in ("exponential", "weibull")]
    expected = stats.chi2.sf(2 * (fits[1].llf - fits[0].llf), 1)
    close(rf.anova(*fits)["Pr(>Chisq)"].iloc[-1], expected)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(fits[0], rf.survreg(TIMES, lung, "lognormal").fit())


def test_a_level_that_is_all_censored_is_infinite(lung):
    data = lung.assign(idle=(lung.status == 1) & (lung.age > 70))
    with pytest.warns(rf.RegressionWarning, match="no finite estimate for idle"):
        res = rf.survreg(f"{TIMES} + idle", data).fit()
    assert res.params["idle[T.True]"] == np.inf
    rest = rf.survreg(TIMES, data, subset="!idle").fit()
    close(res.tidy().drop("idle[T.True]"), rest.tidy(), 1e-6)


@pytest.mark.parametrize(
    ("model", "formula", "options", "message"),
    [
        pytest.param("survreg", "Surv(time - 5, status) ~ age", {}, "zero or neg", id="time 0"),
        pytest.param("survreg", "Surv(age / 99, time, status) ~ 1", {}, "coxph", id="start"),
        pytest.param("survreg", f"{TIMES} + strata(inst)", {}, "no strata", id="strata"),
        pytest.param("survreg", TIMES, {"dist": "gamma"}, "Choose from", id="distribution"),
        pytest.param("tobit", "time ~ age", {"left": 5000}, "Every value", id="all censored"),
        pytest.param("tobit", "time ~ age", {"right": 0}, "must be below", id="limits"),
        pytest.param("tobit", "time ~ I(time / 3)", {"left": 99}, "exactly", id="exact fit"),
    ],
)
def test_what_cannot_be_fitted_is_refused(lung, model, formula, options, message):
    with pytest.raises(rf.Error, match=message):
        getattr(rf, model)(formula, lung, **options).fit()


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        pytest.param("survreg", TIMES, {}, id="weibull"),
        pytest.param("survreg", TIMES, {"dist": "exponential"}, id="exponential"),
        pytest.param("tobit", "time ~ age + sex", {"left": 100, "right": 600}, id="tobit"),
    ],
)
def test_the_contract_holds(lung, model, formula, options):
    rf.check_estimator(getattr(rf, model)(formula, lung, **options).estimator, formula, lung)


def test_limits_in_a_float32_column():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    y = np.clip(x + noise, 0.1, 1.3)
    wide, narrow = (
        rf.tobit("y ~ x", {"x": x, "y": y.astype(kind)}, 0.1, 1.3).fit() for kind in ("f8", "f4")
    )
    assert (narrow.left_censored, narrow.right_censored) == (sum(y == 0.1), sum(y == 1.3))
    close(narrow.params, wide.params, 1e-6)


@pytest.mark.parametrize(("unit", "right"), [(1, None), (1e6, None), (1e-6, 5)])
def test_a_tobits_uncensored_share_and_mean(unit, right):
    tobin = rf.datasets.load("survival::tobin").assign(y=lambda d: d.durable * unit)
    res = rf.tobit("y ~ age + quant", tobin, right=right and right * unit).fit()

    def expected(shift):
        mean = res.fittedvalues + shift * res.params["age"]
        low, high = -mean / res.scale, ((right or np.inf) * unit - mean) / res.scale
        return {
            "probability": stats.norm.cdf(high) - stats.norm.cdf(low),
            "conditional": stats.truncnorm.mean(low, high, mean, res.scale),
        }

    for which, values in expected(0).items():
        close(res.predict(tobin, which=which), values)
        slope = np.mean(expected(1e-3)[which] - expected(-1e-3)[which]) / 2e-3
        found = res.slopes("age", which=which, interval="wald").iloc[0]
        close(found["estimate"], slope, 1e-6)
        step = res.slopes({"age": 1e-4}, which=which, interval="wald").iloc[0]
        close(found["std_error"], step["std_error"] / 1e-4, 1e-4)
