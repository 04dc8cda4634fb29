"""Fine-Gray, tt(), the conditional logit and Cox's derived curves against R (curves.R)."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import close, reference, repeated

import regformula as rf

R = reference("curves")
DATA, TIMES = pd.DataFrame(R["data"]), R["times"]
COMPETING = "Surv(t, factor(cause)) ~ "


def by_log(x, t):
    return x * np.log(t)


def same_fit(res, expected):
    close([res.params, res.bse], [expected["coef"], expected["se"]], 1e-7)


@pytest.mark.parametrize(
    ("name", "terms", "options"),
    [
        ("plain", "x + g", {"cause": 1}),
        ("breslow", "x + g", {"cause": "1", "ties": "breslow"}),
        ("clustered", "x + g + cluster(id)", {"cause": 1}),
        ("strata", "x + z + strata(g)", {"cause": 2}),
    ],
)
def test_finegray_is_rs(name, terms, options):
    same_fit(rf.finegray(COMPETING + terms, DATA, **options).fit(), R["finegray"][name])


def test_finegray_incidence_is_rs():
    res, expected = rf.finegray(COMPETING + "x + g", DATA, 1).fit(), R["finegray"]["plain"]
    close(1 - res.incidence({"x": 1, "g": "b"}, TIMES).incidence, expected["estimate"], 1e-7)


VARYING = {
    "plain": ("Surv(t, e) ~ x + tt(x) + g", {}),
    "breslow": ("Surv(t, e) ~ x + tt(x) + g", {"ties": "breslow"}),
    "entry": ("Surv(entry, t, e) ~ x + tt(x) + strata(g) + offset(z / 2)", {}),
    "clustered": ("Surv(t, e) ~ x + tt(x) + cluster(id)", {"var_weights": "f"}),
    "two": (
        "Surv(t, e) ~ tt(x) + z + tt(z)",
        {"tt": [lambda x, t: (x + t / 10) ** 2, lambda x, t: x * (t > 5)]},
    ),
}


@pytest.mark.parametrize("name", VARYING)
def test_tt_is_rs(name):
    formula, options = VARYING[name]
    res = rf.coxph(formula, DATA, **{"tt": by_log} | options).fit()
    same_fit(res, R["tt"][name])
    close([res.llnull, res.llf], R["tt"][name]["loglik"])


def test_tt_with_frequencies_and_an_aliased_column():
    formula = "Surv(t, e) ~ x + tt(x)"
    written = rf.coxph(formula, repeated(DATA, "f"), tt=by_log).fit(cov_type="HC0")
    model = rf.coxph(f"{formula} + I(2 * x)", DATA, tt=by_log, freq_weights="f")
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        counted = model.fit(cov_type="HC0")
    close([counted.params, counted.bse], [[*written.params, np.nan], [*written.bse, np.nan]], 1e-7)


def test_a_tt_fit_says_why_it_has_no_predictions():
    res = rf.coxph("Surv(t, e) ~ x + tt(x)", DATA, tt=by_log).fit()
    for ask in (res.predict, lambda: res.predict(which="median"), lambda: res.plot("schoenfeld")):
        with pytest.raises(rf.Error, match="change over time"):
            ask()


def test_tt_in_likelihood_ratio_tests():
    larger = rf.coxph("Surv(t, e) ~ x + tt(x)", DATA, tt=by_log).fit()
    smaller = rf.coxph("Surv(t, e) ~ x", DATA).fit()
    close(larger.anova()["chi2"]["tt(x)"], 2 * (larger.llf - smaller.llf), 1e-6)
    close(rf.anova(smaller, larger)["chi2"].iloc[1], 2 * (larger.llf - smaller.llf), 1e-6)


@pytest.mark.parametrize(
    ("terms", "tt", "words"),
    [
        ("tt(x)", None, "needs its function"),
        ("x", by_log, "is for a term"),
        ("z:tt(x)", by_log, "stands alone"),
        ("tt(x)", lambda x, t: x * (t - t.mean()), "one t at a time"),
        ("tt(x)", lambda x, t: x * np.log(t - 1), "at the event time 1"),
        ("tt(e)", lambda x, t: x, "monotone"),
    ],
)
def test_tt_refusals(terms, tt, words):
    with pytest.raises(rf.Error, match=words):
        rf.coxph(f"Surv(t, e) ~ {terms}", DATA, tt=tt).fit()


@pytest.mark.parametrize(
    ("name", "formula", "groups"),
    [
        ("small", "y ~ x + g + strata(id)", None),
        ("small", "y ~ x + g | id", None),
        ("small", "y ~ x + g", DATA.id.to_numpy()),
        ("large", "y ~ x * z + offset(w / 3)", "g"),
    ],
)
def test_conditional_logit_is_rs(name, formula, groups):
    res = rf.conditional_logit(formula, DATA, groups).fit()
    same_fit(res, R["clogit"][name])
    close([res.llnull, res.llf], R["clogit"][name]["loglik"])


def test_labels_that_make_the_controls_the_event_warn():
    with pytest.warns(rf.RegressionWarning, match="reversed.*y == 'case'"):
        rf.conditional_logit("y ~ x | id", DATA.assign(y=DATA.y.map({0: "control", 1: "case"})))


def test_matched_pairs_are_a_logit_of_differences():
    y, gaps = DATA.y[::2].to_numpy(), -DATA[["x", "z"]].diff()[1::2]
    pairs = DATA.assign(pair=DATA.index // 2, y=np.column_stack([y, 1 - y]).ravel())
    res = rf.conditional_logit("y ~ x + z", pairs, "pair").fit(cov_type="HC0")
    logit = rf.logit("y ~ 0 + x + z", gaps.assign(y=y)).fit(cov_type="HC0")
    close([res.params, res.bse], [logit.params, logit.bse], 1e-7)
    close(res.slopes().estimate, logit.params, 1e-7)


def test_conditional_logit_with_a_sure_case_has_the_limit():
    data = DATA.assign(sure=DATA.y * (DATA.row % 5 == 0), of_set=DATA.id % 3)
    with pytest.warns(rf.RegressionWarning, match="Separation|Aliased"):
        res = rf.conditional_logit("y ~ x + sure + of_set", data, "id").fit()
    rest = rf.conditional_logit("y ~ x", data, "id", subset="sure == 0").fit()
    close([*res.params, res.bse["x"]], [rest.params["x"], np.inf, np.nan, rest.bse["x"]], 1e-7)
    with pytest.raises(rf.SeparationError, match="cases from the controls"):
        rf.conditional_logit("I(x > 0) ~ x", data, "id").fit()


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda model: model.fit(cluster="g"), "several clusters"),
        (lambda model: model.fit(cov_type="bootstrap"), "break up the sets"),
        (lambda model: model.fit().cross_validate(), "only odds within a set"),
        (lambda model: model.fit().pred_table(), "needs predicted probabilities"),
        (lambda model: model.fit().diagnostics(), "No diagnostics"),
    ],
)
def test_conditional_logit_refusals(ask, words):
    with pytest.raises(rf.Error, match=words):
        ask(rf.conditional_logit("y ~ x | id", DATA))


@pytest.mark.parametrize(
    "make",
    [
        lambda: rf.finegray(COMPETING + "x + g", DATA, 1),
        lambda: rf.conditional_logit("y ~ x + g + strata(id)", DATA),
    ],
)
def test_the_estimators_keep_the_contract(make):
    rf.check_estimator(make().estimator, make().formula, DATA)


@pytest.fixture(scope="module")
def cox():
    return rf.coxph("Surv(t, e) ~ x + z", DATA).fit()


def test_median_times_are_rs(cox):
    new = {"x": [-1, 1], "z": [0, 1]}
    close(cox.get_prediction(new, which="median").summary_frame(), R["cox"]["medians"])


def test_standardised_curves_are_the_means_of_rs(cox):
    close(cox.survival({"z": [0, 1]}, TIMES, over="rows").survival, R["cox"]["standardised"], 1e-8)
    # Once every column is set, all rows have the same curve, and so has their mean.
    new = {"x": [0.5], "z": [1]}
    close(cox.survival(new, TIMES, over="rows"), cox.survival(new, TIMES))


def test_standardising_over_strata_and_weights():
    res = rf.coxph("Surv(t, e) ~ x + strata(g)", DATA, freq_weights="f").fit()
    for setting in (None, {"g": "b"}):
        each = res.survival(DATA.assign(**setting or {}), 5).survival
        close(res.survival(setting, 5, over="rows").survival, [np.average(each, weights=DATA.f)])


def test_standardising_keeps_an_offset_that_was_given_as_an_array():
    fits = [rf.coxph("Surv(t, e) ~ z", DATA, offset=x).fit() for x in ("x", DATA.x.to_numpy())]
    close(*(res.survival({"z": 1}, 5, over="rows") for res in fits))


def test_scaled_schoenfeld_residuals_are_rs(cox):
    resid = cox.resid_scaled_schoenfeld
    close(np.sort(resid, axis=0), np.sort(R["cox"]["scaled"], axis=0), 1e-7)
    (ax,) = cox.plot("schoenfeld", "z").axes
    close(ax.collections[0].get_offsets()[:, 1], resid["z"])
    plt.close("all")


def test_a_loaded_fine_gray_model_plots_its_incidence(tmp_path):
    rf.finegray(COMPETING + "x + g", DATA, 1).fit().save(path := tmp_path / "model.json")
    assert "incidence" in rf.load(path).plot(exog=DATA[:2]).axes[0].get_ylabel().lower()
