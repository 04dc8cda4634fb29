"""The Cox model against R's survival package (reference/survival.R) and against its definition."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import linprog
from support import close

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "survival.json").read_text())
BASE = "Surv(time, status) ~ age + sex"


@pytest.fixture(scope="module")
def lung():
    data = rf.datasets.load("survival::cancer")
    return data.assign(idle=(data.status == 1) & (data.age > 70), repeats=1 + data.age % 3)


@pytest.fixture(scope="module", params=R["coxph"])
def case(request):
    r = R["coxph"][request.param]
    data = rf.datasets.load(r["data"])
    model = rf.coxph(r["formula"], data, var_weights=r.get("weights"), **r.get("options", {}))
    # With fractional weights, R gives the sandwich.
    return model.fit(cov_type="HC0" if request.param == "fractional_weights" else None), data, r


def same_fit(first, second, rtol=1e-8):
    close(first.params, second.params, rtol)
    close(first.bse, second.bse, rtol)
    close([first.llf, first.concordance], [second.llf, second.concordance], rtol)


def test_estimates_are_rs(case):
    res, _, r = case
    close(res.params, r["coef"], 1e-8)
    close(res.bse, r["se"], 1e-8)
    close([res.llnull, res.llf, res.aic, res.bic], [*r["loglik"], r["aic"], r["bic"]])
    if res.cov_type == "nonrobust":
        close(res.score_pvalue, stats.chi2.sf(r["score"], len(r["coef"])), 1e-8)
    close(res.concordance, r["concordance"])
    close(res.hazard_ratios()["estimate"], np.exp(r["coef"]), 1e-8)
    close(res.HC0_se, r["robust"], 1e-8)


def test_residuals_and_risks_are_rs(case):
    res, data, r = case
    close(res.resid_martingale[:6], r["martingale"], 1e-8)
    close(res.resid_deviance[:6], r["deviance"], 1e-8)
    close((res.resid_schoenfeld**2).sum(), r["schoenfeld"], 1e-8)
    linear = res.predict(data[:3], which="linear")
    close(np.diff(linear), np.diff(r["linear"]), atol=1e-9)
    # With start times, R centres on the means that ignore the weights.
    if "weights" not in r or "start" not in r["formula"]:
        close(res.predict(data[:3]), np.exp(r["linear"]), 1e-8)


@pytest.mark.parametrize("transform", ["km", "rank", "identity", "log"])
def test_proportional_hazards_is_cox_zph(case, transform):
    res, data, r = case
    if res.cov_type == "cluster":
        # R's test ignores the clusters.
        formula, _ = r["formula"].split(" + cluster(")
        res = rf.coxph(formula, data).fit()
    close(res.proportional_hazards(transform)["statistic"], r["zph"][transform], 1e-7)


def test_survival_curves_are_survfits(case):
    res, data, r = case
    curve = res.survival(data[:1], times=r["curve"]["times"], interval="wald")
    for column in ("survival", "std_error", "conf_low", "conf_high"):
        close(curve[column], r["curve"][column], 1e-8)


def test_a_curve_that_rests_on_few_events_has_the_log_log_interval(case):
    res, data, r = case
    if res.cov_type == "cluster":
        pytest.skip("R's baseline ignores the clusters")
    theirs = pd.DataFrame(r["curve"]).query("0 < survival < 1")
    hazard = -np.log(theirs["survival"])
    spread = theirs["std_error"] / theirs["survival"] / hazard
    curve = res.survival(data[:1], times=theirs["times"])
    is_sparse = (theirs["times"] == max(r["curve"]["times"])).to_numpy()
    for column, z in [("conf_low", 1.959963984540054), ("conf_high", -1.959963984540054)]:
        log_log = np.exp(-hazard * np.exp(z * spread))
        expected = log_log.where(spread > 0.2, theirs[column]).to_numpy()
        # Where few are at risk, the lower end is lower still.
        is_widened = is_sparse & (column == "conf_low")
        close(curve[column][~is_widened], expected[~is_widened], 1e-7)
        assert (curve[column][is_widened] <= expected[is_widened] + 1e-7).all()


def test_a_curve_has_no_lower_end_before_the_first_event(lung):
    curve = rf.coxph(BASE, lung).fit().survival(lung[:1], times=[0, 1])
    close(curve["conf_low"], [1, np.nan])


def test_terms_are_tested_by_the_partial_likelihood(lung):
    res = rf.coxph(f"{BASE} + ph.ecog", lung).fit()
    close(res.anova()["chi2"], R["cox_drop1"], 1e-6)
    smaller = rf.coxph(BASE, lung, subset="!is.na(ph.ecog)").fit()
    close(rf.anova(smaller, res)["chi2"].iloc[-1], R["cox_drop1"][2], 1e-6)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(smaller, rf.coxph(f"{BASE} + ph.ecog", lung, "breslow").fit())


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_frequencies_are_repeated_rows(lung, ties):
    counted = rf.coxph(BASE, lung, ties, freq_weights="repeats").fit(cov_type="HC0")
    repeated = rf.coxph(BASE, lung.loc[lung.index.repeat(lung.repeats)], ties).fit(cov_type="HC0")
    same_fit(counted, repeated)
    close(counted.proportional_hazards("rank"), repeated.proportional_hazards("rank"), 1e-7)
    close(counted.survival(lung[:2], [100, 400]), repeated.survival(lung[:2], [100, 400]), 1e-8)


def test_splitting_the_follow_up_changes_nothing(lung):
    cut = np.random.default_rng(0).uniform(0.1, 0.9, len(lung)) * lung.time
    halves = [lung.assign(start=0, time=cut, status=1), lung.assign(start=cut)]
    split = rf.coxph("Surv(start, time, status) ~ age + sex", pd.concat(halves)).fit()
    same_fit(split, rf.coxph(BASE, lung).fit())


def test_a_trend_in_a_column_costs_no_digits(lung):
    """A term that depends on time alone cancels, though it spreads the risks over 26 digits."""
    periods = [
        lung[lung.time > start].assign(start=start, age=lambda d, start=start: d.age + 4 * start)
        for start in range(0, 1100, 100)
    ]
    data = pd.concat(periods)
    data = data.assign(
        event=(data.status == 2) & (data.time <= data.start + 100),
        stop=np.minimum(data.time, data.start + 100),
    )
    # A row of no risk links the periods, so that they are not centred one by one.
    link = data[:1].assign(stop=2000, event=False, age=-5000)
    res = rf.coxph("Surv(start, stop, event) ~ age + sex", pd.concat([data, link])).fit()
    close(res.params, rf.coxph(BASE, lung).fit().params, 1e-7)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda d: d.assign(time=d.time * 1e-12), id="tiny times"),
        pytest.param(lambda d: d.assign(time=d.time + 1.7e9), id="timestamps"),
        pytest.param(lambda d: d.assign(time=(d.time / 10 + d.age) - d.age), id="rounded ties"),
        pytest.param(lambda d: d.assign(age=d.age + 1e9), id="far origin"),
        pytest.param(lambda d: d[::-1], id="row order"),
    ],
)
def test_units_origins_and_order_change_nothing(lung, change):
    same_fit(rf.coxph(BASE, change(lung)).fit(), rf.coxph(BASE, lung).fit())


def test_a_group_without_events_is_infinite_and_the_rest_are_limits(lung):
    with pytest.warns(rf.RegressionWarning, match="monotone"):
        res = rf.coxph(f"{BASE} + idle", lung).fit()
    r = R["monotone"]
    close(res.params, [*r["coef"], -np.inf], 1e-8)
    close(res.bse, [*r["se"], np.nan], 1e-8)
    close([res.llf, res.concordance], [r["loglik"], r["concordance"]])
    new = {"age": 60, "sex": 1, "idle": [True, False]}
    busy = rf.coxph(BASE, lung, subset="!idle").fit()
    expected = [1, busy.survival(new, 300)["survival"].iloc[1]]
    close(res.survival(new, 300)["survival"], expected, 1e-8)


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
@pytest.mark.parametrize("seed", range(12))
def test_infinite_coefficients_are_those_of_the_full_linear_programme(seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=14), rng.random(14) < 0.5, np.arange(14) < 2])
    stop, event = rng.integers(1, 12, 14), rng.random(14) < 0.6
    start = stop - rng.integers(3, 12, 14)
    pairs = np.argwhere(event[:, None] & (start < stop[:, None]) & (stop[:, None] <= stop))
    rays = x[pairs[:, 0]] - x[pairs[:, 1]]

    def can_rise(direction):
        return linprog(-direction, -rays, np.zeros(len(rays)), bounds=(-1, 1)).fun < -1e-7

    limits = {(False, False): 0, (True, False): np.inf, (False, True): -np.inf}
    expected = [limits.get((can_rise(unit), can_rise(-unit)), np.nan) for unit in np.eye(3)]
    data = {"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "start": start, "stop": stop, "e": event}
    params = rf.coxph("Surv(start, stop, e) ~ a + b + c", data).fit().params
    close(np.where(np.isfinite(params), 0, params), expected)


def test_a_perfect_order_is_an_error():
    with pytest.raises(rf.SeparationError, match="x can put every event"):
        rf.coxph("Surv(t) ~ x", {"t": [1, 2, 3, 4, 5], "x": [9, 7, 4, 3, 1]}).fit()


@pytest.mark.parametrize(
    ("extra", "plain", "reason"),
    [
        pytest.param("I(2 * age + 1)", "", r"= 1 \+ 2\*age", id="collinear"),
        pytest.param("I(0 * age + 3)", "", "= 3", id="constant"),
        pytest.param("I(inst / 7) + strata(inst)", "+ strata(inst)", "strata", id="stratum"),
    ],
)
def test_aliased_columns_are_nan(lung, extra, plain, reason):
    with pytest.warns(rf.RegressionWarning, match=reason):
        res = rf.coxph(f"{BASE} + {extra}", lung).fit()
    expected = rf.coxph(f"{BASE} {plain}", lung).fit()
    close(res.params, [*expected.params, np.nan], 1e-8)
    close(res.survival(lung[:1], 200), expected.survival(lung[:1], 200), 1e-8)
    assert res.df_model == 2


def test_an_interaction_with_strata_fits_each_stratum_alone(lung):
    res = rf.coxph("Surv(time, status) ~ age:strata(sex)", lung).fit()
    alone = [rf.coxph("Surv(time, status) ~ age", part).fit() for _, part in lung.groupby("sex")]
    close(res.tidy(), pd.concat([fit.tidy() for fit in alone]), 1e-8)
    close(res.survival(lung[:1], 300), alone[0].survival(lung[:1], 300), 1e-8)


def test_a_stratum_without_events_adds_nothing(lung):
    res = rf.coxph(f"{BASE} + strata(idle)", lung).fit()
    same_fit(res, rf.coxph(BASE, lung, subset="!idle").fit())
    assert "no events say nothing of the coefficients: True" in " ".join(str(res).split())


def test_curves_have_a_line_for_each_row_and_time(lung):
    res = rf.coxph("Surv(time, status) ~ age + strata(sex)", lung).fit()
    new = pd.DataFrame({"age": [50, np.nan, 70], "sex": [1, 1, 2]}, index=list("abc"))
    with pytest.warns(rf.RegressionWarning, match="past the last follow-up"):
        curves = res.survival(new, times=[0, 1000])
    assert curves.index.tolist() == list("aabbcc")
    assert curves["survival"].isna().tolist() == [False, False, True, True, False, True]
    assert curves["survival"].iloc[0] == 1
    deaths = lung.query("sex == 2 and status == 2").time
    assert res.survival(new[2:])["time"].tolist() == [*sorted(set(deaths)), 965]
    close(pickle.loads(pickle.dumps(res)).survival(new[:1]), res.survival(new[:1]))
    with pytest.raises(rf.DataError, match="stratum that the fit did not see"):
        res.survival({"age": 50, "sex": 3})


def test_the_plot_draws_the_curves(lung):
    res = rf.coxph("Surv(time, status) ~ age + strata(sex)", lung).fit()
    ax = res.plot().axes[0]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["sex = 1", "sex = 2"]
    women = {"age": lung.age.mean(), "sex": 2}
    close(ax.lines[1].get_ydata(), [1, *res.survival(women)["survival"]])
    close(res.plot("survival", exog=women).axes[0].lines[0].get_ydata(), ax.lines[1].get_ydata())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        pytest.param("time ~ age", {}, "needs a censored time", id="no Surv"),
        pytest.param("Surv(time, status == 3) ~ age", {}, "No fitted row has", id="no events"),
        pytest.param("Surv(time, status, type='left') ~ age", {}, "survreg", id="left censoring"),
        pytest.param(BASE, {"ties": "exact"}, "Choose from", id="exact ties"),
        pytest.param(BASE, {"freq_weights": "1e9 * sex"}, "breslow", id="too many ties"),
    ],
)
def test_what_cannot_be_fitted_is_refused(lung, formula, options, message):
    with pytest.raises(rf.Error, match=message):
        rf.coxph(formula, lung, **options).fit()


@pytest.mark.parametrize("name", ["efron", "breslow", "offset", "strata", "start_stop"])
def test_validate_agrees(name):
    r = R["coxph"][name]
    model = rf.coxph(r["formula"], rf.datasets.load(r["data"]), **r.get("options", {}))
    assert model.fit().validate().ok


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_the_contract_holds(lung, ties):
    formula = "Surv(time, status) ~ age + ph.karno + strata(sex)"
    rf.check_estimator(rf.coxph(formula, lung, ties).estimator, formula, lung)


@pytest.mark.parametrize(
    ("time", "age"), [(1, 99999), (2000, -99999)], ids=["first-event", "last-event"]
)
def test_a_far_row_whose_event_is_certain_changes_nothing(lung, time, age):
    far = pd.DataFrame({"time": [time], "status": [2], "age": [age * 10], "sex": [1]})
    plain, res = (rf.coxph(BASE, data).fit() for data in (lung, pd.concat([lung, far])))
    close(res.params, plain.params, 1e-7)
    close([*res.bse, *res.HC0_se, res.llf], [*plain.bse, *plain.HC0_se, plain.llf], 1e-6)
    new = {"age": 60, "sex": 2}
    close(res.survival(new, [100, 500]), plain.survival(new, [100, 500]), 1e-6)


@pytest.mark.parametrize("model", [rf.coxph, rf.survreg])
def test_the_time_on_the_right_side_is_a_warning(lung, model):
    with pytest.warns(rf.RegressionWarning, match=r"in log\(time\).*proportional_hazards"):
        model("Surv(time, status) ~ age + age:log(time)", lung)
    assert model("Surv(age + time / 365, status) ~ age", lung).nobs == len(lung)


def test_a_negative_time_is_a_warning(lung):
    early = lung.assign(time=lung.time - 12, start=-20)
    with pytest.warns(rf.RegressionWarning, match=f"negative in {sum(lung.time < 12)} rows"):
        res = rf.coxph(BASE, early).fit()
    close(res.params, rf.coxph("Surv(start, time, status) ~ age + sex", early).fit().params)


def test_many_levels_of_which_some_have_no_events():
    random, n = np.random.default_rng(0), 1000
    data = pd.DataFrame({"t": random.exponential(size=n), "e": random.random(n) < 0.7})
    data = data.assign(x=random.normal(size=n), f=random.integers(200, size=n))
    data.loc[data.t.idxmax(), "e"] = False
    has_events = data.groupby("f").e.transform("any")
    with pytest.warns(rf.RegressionWarning, match="monotone"):
        res = rf.coxph("Surv(t, e) ~ x + C(f)", data).fit()
    assert (res.params == -np.inf).sum() == data.f[~has_events].nunique()
    others = rf.coxph("Surv(t, e) ~ x + C(f)", data[has_events]).fit()
    close(res.params[others.params.index], others.params, 1e-7)
