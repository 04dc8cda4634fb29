"""Slopes and means, against marginaleffects and emmeans (reference/effects.R) and statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from support import SMALL, close, reference

import regformula as rf

R = reference("effects")
CHANGES = R["changes"]
QUIET = pytest.mark.filterwarnings("ignore::regformula.errors.RegressionWarning")
EFFECT = ["estimate", "std_error"]
RATIO = ["estimate", "conf_low", "conf_high"]
MEAN = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]
LOGIT = "b ~ tr * x + g * h + log(z + 2)"
LINEAR = "log(y) ~ g * h + x + tr"
NESTED = "y ~ g / sub + h + x"


@pytest.fixture(scope="module")
def data():
    row = np.arange(240)

    def wave(k):
        return np.sin(k * (row + 1) ** 2)

    d = pd.DataFrame({"x": wave(1), "z": wave(2), "w": 1 + row % 4, "tr": 1 * (wave(3) > 0.3)})
    d["g"] = np.array(list("abc"))[np.digitize(wave(4), [-0.6, 0.5])]
    d["h"] = np.where(wave(5) > 0.2, "u", "v")
    d["sub"] = d.g + (1 + row % np.where(d.g == "a", 3, 2)).astype(str)
    signal = d.x + 0.7 * d.tr + 0.4 * (d.g == "b") + 0.3 * d.z
    d["y"] = np.exp(signal / 2 + wave(6))
    d["b"] = 1 * (signal + 2 * wave(6) > 0.5)
    d["k"] = 1 + np.digitize(signal + 2 * wave(7), [-0.3, 1.3])
    d["n"] = np.floor(3 * d.y) * (d.z + 2 * wave(8) < 1)
    return d


@pytest.mark.parametrize(
    ("case", "variable", "options", "columns"),
    [
        ("binary", "tr", {}, EFFECT),
        ("logged_column", "z", {}, EFFECT),
        ("weighted", "x", {"weights": "w"}, EFFECT),
        ("weighted_by", "x", {"weights": "w", "by": "h"}, EFFECT),
        ("ratio", "tr", {"comparison": "ratio"}, RATIO),
        ("ratio_error", "tr", {"comparison": "ratio"}, EFFECT),
        ("odds_ratio", "g", {"comparison": "odds_ratio"}, RATIO),
        ("ratio_of_number", "x", {"comparison": "ratio"}, RATIO),
    ],
)
def test_slopes_match_marginaleffects(data, case, variable, options, columns):
    close(rf.logit(LOGIT, data).fit().slopes(variable, **options)[columns], R[case], 1e-5)


@pytest.mark.parametrize(
    ("case", "model", "formula", "variable"),
    [
        ("multinomial", rf.mnlogit, "k ~ x + g", "x"),
        ("ordinal", rf.ordinal, "k ~ x + g", "x"),
        ("inflated", rf.zeroinfl, "n ~ x + tr | z", None),
    ],
)
def test_several_predictors_match_marginaleffects(data, case, model, formula, variable):
    table = model(formula, data).fit().slopes(variable)
    # R's optimisers and its numerical Hessians give about four digits.
    close(table[EFFECT], R[case], 2e-4)
    assert list(table.get("outcome", table.index)) in ([1, 2, 3], ["x", "tr", "z"])


def test_standardised_means_match_marginaleffects(data):
    res = rf.logit(LOGIT, data).fit()
    close(res.means("g", over="rows")[EFFECT], R["standardised"], 1e-6)
    options = {"by": "h", "weights": data.w}
    changes = res.means("g", over="rows", contrasts="control", adjust="none", **options)
    close(changes[MEAN], res.slopes("g", **options).sort_values("h", kind="stable")[MEAN])


CUSTOM = {"first": [2, -1, -1], "second": [0, 1, -1]}


@pytest.mark.filterwarnings("ignore:Aliased")
@pytest.mark.parametrize(
    ("case", "model", "formula", "factor", "options", "tolerance"),
    [
        ("logit_by", rf.logit, LOGIT, "g", {"by": "h"}, 1e-6),
        ("logged", rf.ols, LINEAR, "g", {}, 1e-7),
        ("shifted_log", rf.ols, "log10(y + 1) ~ g + x", "g", {}, 1e-7),
        ("root", rf.ols, "sqrt(y) ~ g + x", "g", {}, 1e-7),
        ("custom", rf.ols, LINEAR, "g", {"contrasts": CUSTOM}, 1e-7),
        ("nest", rf.ols, NESTED, "g", {}, 1e-7),
        ("beside_nest", rf.ols, NESTED, "h", {}, 1e-7),
        ("within_nest", rf.ols, NESTED, "sub", {}, 1e-7),
        ("nest", rf.ols, "y ~ g + sub + h + x", "g", {}, 1e-7),
        # R's quantiles of the range and of the multivariate t are good to about four digits.
        ("pairs_by", rf.ols, LINEAR, "g", {"by": "h", "pairwise": True}, 1e-3),
        ("control", rf.ols, LINEAR, "g", {"contrasts": "control"}, 1e-3),
    ],
)
def test_means_match_emmeans(data, case, model, formula, factor, options, tolerance):
    table = model(formula, data).fit().means(factor, **options)
    close(table[MEAN], R[case], tolerance, tolerance / 10)


def test_means_of_several_outcomes_match_emmeans(data):
    table = rf.ordinal("k ~ x + g", data).fit().means("g")
    close(table[EFFECT], np.array(R["ordinal_means"])[:, :2], 2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"dummy": True},
        {"count": True},
        {"dummy": True, "count": True, "at": "mean"},
        {"at": "median"},
        {"at": "zero"},
        {"method": "eyex"},
        {"method": "dyex", "at": "mean"},
        {"method": "eydx"},
        {"atexog": {1: 0.5, 2: 1}},
        {"atexog": {1: 0.5}, "at": "mean"},
    ],
    ids=str,
)
def test_margeff_matches_statsmodels(data, options):
    ours, theirs = (
        api.logit("b ~ x + tr + w", data).fit(disp=0, tol=1e-13).get_margeff(**options)
        for api in (rf, smf)
    )
    close(ours.margeff, theirs.margeff, 1e-7)
    close(ours.margeff_se, theirs.margeff_se, 1e-6)
    assert list(ours.summary_frame()) == list(theirs.summary_frame())


def test_margeff_has_statsmodels_shapes(data):
    ours, theirs = (api.mnlogit("k ~ x + z", data).fit(disp=0).get_margeff() for api in (rf, smf))
    close(ours.conf_int(), theirs.conf_int(), 1e-6)
    close(ours.summary_frame(), theirs.summary_frame(), 1e-5)
    assert list(ours.summary_frame().index) == list(theirs.summary_frame().index)
    assert "k=3" in str(ours)
    fits = [api.probit("b ~ g + x", data).fit(disp=0, tol=1e-13) for api in (rf, smf)]
    for options in ({"at": "all"}, {"at": "mean"}, {"at": "median"}, {"atexog": {1: 0, 2: 1}}):
        close(*(fit.get_margeff(**options).margeff[..., -1] for fit in fits), 1e-7)
    with pytest.raises(rf.Error, match="one level"):
        fits[0].get_margeff(atexog={1: 1, 2: 1})


def test_tables_say_what_they_hold(data):
    res = rf.logit("b ~ g + x", data).fit()
    pairs = res.means("g", pairwise=True, adjust="holm")
    assert isinstance(pairs, pd.DataFrame)
    assert pairs.attrs == {"scale": "the log-odds of b = 1", "df": np.inf, "adjust": "holm"}
    for text in (str(pairs), pairs._repr_html_(), str(pickle.loads(pickle.dumps(pairs.round(2))))):
        assert all(word in text for word in ("log-odds", "Holm", "z tests"))
    assert "probability of b = 1" in str(res.means("g"))
    assert "log-odds" not in str(np.exp(pairs[["estimate"]]))
    renamed = rf.ols("`<y>` ~ x", data.rename(columns={"y": "<y>"})).fit().slopes()
    assert "238 df" in str(renamed)
    assert "<y>" not in renamed._repr_html_()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("slopes", {"comparison": "odds_ratio"}, "probabilities"),
        ("slopes", {"weights": "x"}, "zero or more"),
        ("means", {"weights": "w"}, 'over="rows"'),
        ("means", {"adjust": "holm"}, "goes with contrasts"),
        ("means", {"contrasts": {"short": [1, -1]}}, "3 numbers"),
        ("means", {"contrasts": "control", "adjust": "tukey"}, "all pairs"),
        ("means", {"by": "x"}, "numeric"),
    ],
)
def test_options_that_cannot_hold_are_refused(data, method, options, message):
    with pytest.raises(rf.Error, match=message):
        getattr(rf.ols("y ~ g + x", data).fit(), method)("g", **options)


@pytest.mark.parametrize(
    ("case", "change", "by"),
    [
        ("rise", {"z": 0.5}, None),
        ("between", {"x": [-0.5, 1]}, "h"),
        ("labels", {"g": ("b", "c")}, None),
    ],
)
def test_chosen_changes_are_those_of_marginaleffects(data, case, change, by):
    close(rf.logit(LOGIT, data).fit().slopes(change, by=by)[EFFECT], CHANGES[case], 1e-6)


def test_a_chosen_change_as_a_ratio(data):
    table = rf.logit(LOGIT, data).fit().slopes({"z": 0.5}, comparison="ratio")
    close(table.estimate, CHANGES["ratio"], 1e-8)
    assert "z rises by 0.5." in table.notes


@pytest.mark.parametrize(
    ("change", "at", "message"),
    [
        ({"x": [1, 2, 3]}, None, "two values"),
        ({"x": "sd"}, None, "must be a number"),
        ({"x": np.nan}, None, "must be a number"),
        ({"x": [0, np.nan]}, None, "missing"),
        ({"g": 1}, None, "is labels"),
        ({"g": ["a", "q"]}, None, "no level"),
        ({"x": [0, 1]}, {"x": 2}, "cannot set it"),
        ({}, None, "one change"),
    ],
)
def test_a_change_that_cannot_be_used_is_refused(data, change, at, message):
    with pytest.raises(rf.Error, match=message):
        rf.logit(LOGIT, data).fit().slopes(change, at)


@pytest.mark.parametrize("response", ["log(v)", "np.log10(v * 1000)", "log1p(v)", "sqrt(v)"])
def test_a_ratio_is_of_the_response_before_its_transformation(response):
    d = pd.DataFrame({"h": [0, 0, 1, 1], "v": np.array([50, 50, 100, 100]) + [1e-4, -1e-4] * 2})
    close(rf.ols(f"{response} ~ h", d).fit().slopes("h", comparison="ratio").estimate, [2], 1e-8)


def test_a_ratio_of_a_logged_response_is_the_exponentiated_coefficient(data):
    theirs = smf.ols("np.log(y) ~ tr + x", data).fit()
    table = rf.ols("log(y) ~ tr + x", data).fit().slopes(comparison="ratio")
    close(table[RATIO], np.exp(np.column_stack([theirs.params, theirs.conf_int()]))[1:])


@pytest.mark.parametrize("response", ["scale(y)", "I(1 / y)", "I(100 * log(y))", "I(y**2)"])
def test_a_ratio_of_a_transformation_that_is_not_undone_is_refused(data, response):
    with pytest.raises(rf.DataError, match="no ratio of the response"):
        rf.ols(f"{response} ~ tr", data).fit().slopes("tr", comparison="ratio")


@pytest.fixture(scope="module")
def rare_events():
    random = np.random.default_rng(0)
    unit = np.append(np.repeat(np.arange(40), 6), [40, 41, 42])
    d = pd.DataFrame({"unit": unit, "t": np.arange(243) % 6, "x": random.normal(size=243)})
    d["g"], d["w"] = random.choice(list("ab"), 243), random.integers(1, 4, 243)
    eta = -1.5 + d.x + 1.5 * random.normal(size=43)[unit]
    d["b"], d["n"] = 1 * (random.random(243) < expit(eta)), random.poisson(np.exp(eta))
    d["rare"], d["size"] = 1 * ((d.n == 0) & (d.index % 9 == 0)), unit % 7
    d.loc[240:, "n"], d.loc[3, "x"] = [2, 0, 5], np.nan
    return d


@QUIET
@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (rf.logit, "b ~ x * g", {}),
        (rf.probit, "b ~ x + I(x**2) + g", {"subset": "unit > 2"}),
        (rf.logit, "b ~ x + g", {"freq_weights": "w"}),
        (rf.poisson, "n ~ x + g + size", {"exposure": "w"}),
        (rf.poisson, "n ~ x + g + rare", {}),
    ],
)
def test_averages_count_dropped_levels_as_with_dummies(rare_events, model, formula, options):
    absorbed = model(f"{formula} | unit + t", rare_events, **options).fit()
    dummies = model(f"{formula} + C(unit) + C(t)", rare_events, **options).fit()
    assert absorbed.nobs < dummies.nobs
    for ask in (
        lambda res: res.slopes(["x", "g"]).estimate,
        lambda res: res.slopes({"x": 2}, by="g", comparison="ratio").estimate,
        lambda res: res.slopes("x", at={"t": 2}, weights="size").estimate,
        lambda res: res.means("g", over="rows").estimate,
    ):
        assert np.isfinite(ask(dummies)).all()
        close(ask(absorbed), ask(dummies), 1e-6)
    close(absorbed.get_margeff().margeff[0], dummies.slopes("x").estimate.item(), 1e-6)


@QUIET
def test_an_average_with_a_separated_level_has_an_error(data):
    res = rf.logit("s ~ x + z + g", data.assign(s=data.b * (data.g != "a"))).fit()
    close(res.means("x", {"x": [-0.5, 0.5]}, over="rows")[EFFECT], CHANGES["separated"], 1e-5)
    # All rows are moved to the limit here, and no standard error describes that.
    assert res.means("g", over="rows").std_error.isna().tolist() == [True, False, False]


def test_cox_slopes_are_of_the_log_hazard_in_any_coding(data):
    fits = [rf.coxph("Surv(y) ~ x + tr", d).fit() for d in (data, data.assign(tr=1 - data.tr))]
    theirs = smf.phreg("y ~ x + tr", data, ties="efron").fit()
    for res in fits:
        close(res.slopes("x")[EFFECT], [[theirs.params[0], theirs.bse[0]]], 1e-6)
        close(res.get_margeff().margeff[0], theirs.params[0], 1e-6)
        close(res.slopes("x", comparison="ratio").estimate, np.exp(theirs.params[:1]), 1e-6)


def test_cox_reference_has_no_test(data):
    table = rf.coxph("Surv(y) ~ x + I(z + 2000) + g", data).fit().means("g")
    assert table.loc["a", EFFECT].tolist() == [1, 0]
    assert table.p_value.isna().tolist() == [True, False, False]


def test_cox_factor_by_strata_has_contrasts(data):
    res = rf.coxph("Surv(y) ~ g * strata(h)", data).fit()
    close(np.column_stack([res.params, res.bse]), CHANGES["by_strata"], 1e-6)
    assert res.predict(data).notna().all()
    assert res.anova(type=3)["df"].tolist() == [2, 2]
    b_in_u, _, more_in_v, _ = np.array(CHANGES["by_strata"])[:, 0]
    close(res.slopes(by="h").estimate["g[T.b]"], [b_in_u, b_in_u + more_in_v], 1e-6)
    with pytest.raises(rf.DataError, match="stratified by h"):
        res.slopes("h")
    close(rf.coxph("Surv(y) ~ g:strata(h)", data).fit().llf, res.llf)


def test_odds_ratios_leave_thresholds_as_they_are(data):
    res = rf.ordinal("k ~ x + tr", data).fit()
    close(res.odds_ratios().estimate, [*np.exp(res.params[:2]), *res.params[2:]])


def column(table, i):
    return np.array(table, dtype=float)[:, i]


def test_means_of_a_shifted_root_are_squared_and_shifted_back(d):
    roots = np.sqrt(d.k + 1).groupby(d.g).mean()
    close(rf.ols("sqrt(k + 1) ~ g", d).fit().means("g").estimate, roots**2 - 1)


def test_weighted_slopes_match_marginaleffects(case):
    res, r = case[0].fit(), case[1]
    tables = {
        "slope": res.slopes("bill_depth_mm"),
        "slope_by": res.slopes("bill_depth_mm", by="species"),
        "contrast": res.slopes("species"),
    }
    # marginaleffects takes both derivatives numerically.
    for name, table in tables.items():
        close(table["estimate"], r[name]["estimate"], 1e-7)
        close(table["std_error"], r[name]["std_error"], 1e-5)


def test_slopes_through_transforms(d, panel):
    close(
        rf.logit("b ~ z + I(z**2)", d).fit().slopes("z")["estimate"], [SMALL["average slope of z"]]
    )
    panel["tiny"] = panel.w**20 * 1e-6
    res = rf.ols("y ~ log(tiny) + pmax(f - 2.5, 0) + I(f > 2):x + offset(2 * w)", panel).fit()
    b = res.params
    close(res.slopes(["tiny", "w"])["estimate"], [(b["log(tiny)"] / panel.tiny).mean(), 2])
    res = rf.ols("y ~ ns(x, 4) * g + poly(w, 3)", panel).fit()
    for name in ("x", "w"):
        high, low = (res.predict(panel.assign(**{name: panel[name] + h})) for h in (1e-5, -1e-5))
        close(res.slopes(name)["estimate"], [(high - low).mean() / 2e-5], 1e-7)


def test_margeff_of_the_panel_matches_statsmodels(panel):
    for at in ("overall", "mean"):
        ours, theirs = (
            api.probit("b ~ x + z", panel).fit(disp=0, tol=1e-13).get_margeff(at=at)
            for api in (rf, smf)
        )
        close([ours.margeff, ours.margeff_se], [theirs.margeff, theirs.margeff_se], 1e-7)
    assert "dy/dx" in str(ours.summary())


def test_weighted_means_match_emmeans(case):
    res, r = case[0].fit(), case[1]
    close(
        res.means("species")[["estimate", "std_error", "conf_low", "conf_high"]],
        np.array(r["means"], float)[:, [0, 1, 3, 4]],
        1e-7,
    )
    pairs, tukey = res.means("species", pairwise=True), r["tukey"]
    close(pairs[["estimate", "std_error"]].T, [column(tukey, 0), column(tukey, 1)], 1e-7)
    # R's qtukey is good to about four digits.
    close(pairs["conf_high"] - pairs["estimate"], column(tukey, 4) - column(tukey, 0), 1e-4)
    close(pairs["p_value"], column(tukey, 6), 1e-6, 1e-9)
    close(res.means("species", pairwise=True, adjust="holm")["p_value"], r["holm"], 1e-5)


def test_slopes_at_zero_beside_large_values(d):
    d["v"] = np.where(d.b, 0, d.y * 1e6)
    for term, derivative in (("log(v + 1)", 1 / (1 + d.v)), ("asinh(v)", (1 + d.v**2) ** -0.5)):
        res = rf.ols(f"y ~ {term}", d).fit()
        close(res.slopes()["estimate"], [res.params.iloc[1] * derivative.mean()], 1e-8)


def test_steps_and_separated_levels_leave_other_effects_alone(d, panel):
    res = rf.ols("y ~ x + I(w > 1)", d).fit()
    close(res.slopes(), res.tidy()[1:])
    panel.loc[panel.g == "c", "b"] = 0
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.logit("b ~ g + C(f)", panel).fit()
    assert list(res.slopes()["std_error"].isna()) == [False, True, False, False]
    close(res.means("f", pairwise=True)["std_error"][:2], res.bse[3:])
