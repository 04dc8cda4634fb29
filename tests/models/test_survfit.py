"""Kaplan-Meier curves, cumulative incidence and the log-rank test against R (curves.R)."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import close, reference, repeated

import regformula as rf

R = reference("curves")
DATA, TIMES = pd.DataFrame(R["data"]), R["times"]
CURVES = {
    "plain": ("Surv(t, e) ~ g", {}),
    "crossed": ("Surv(t, e) ~ z + I(x > 0)", {}),
    "entry": ("Surv(entry, t, e) ~ z", {}),
    "repeats": ("Surv(t, e) ~ z", {"freq_weights": "f"}),
    "sampled": ("Surv(t, e) ~ z", {"weights": "w"}),
    "clustered": ("Surv(entry, t, e) ~ z + cluster(id)", {"sampling_weights": "w"}),
}
INCIDENCES = {
    "plain": ("Surv(t, factor(cause)) ~ z", {}),
    "entry": ("Surv(entry, t, factor(cause)) ~ z", {}),
    "sampled": ("Surv(t, factor(cause)) ~ z", {"sampling_weights": "w"}),
    "clustered": ("Surv(t, factor(cause)) ~ z + cluster(id)", {}),
}


def fit(formula, data=DATA, **options):
    return rf.survfit(formula, data, **options).fit()


def same_curves(table, expected):
    numbers = table.drop(columns=["time", "cause"], errors="ignore")
    close(numbers.T, [expected[name] for name in ("estimate", "se", "low", "high")], 1e-8)


@pytest.mark.parametrize("name", CURVES)
def test_curves_and_medians_are_rs(name):
    formula, options = CURVES[name]
    km, expected = fit(formula, **options), R["survfit"][name]
    same_curves(km.survival(times=TIMES, interval="wald"), expected)
    close(km.medians[["median", "conf_low", "conf_high"]], expected["medians"])


@pytest.mark.parametrize("name", INCIDENCES)
def test_incidence_is_rs(name):
    formula, options = INCIDENCES[name]
    table = fit(formula, **options).incidence(times=TIMES, interval="wald")
    same_curves(table, R["incidence"][name])


def test_logrank_is_rs():
    km = fit("Surv(t, e) ~ g")
    tests = {
        "plain": km.logrank(),
        "within": fit("Surv(t, e) ~ g + strata(z)").logrank(),
        "peto": km.logrank(strata="z", rho=1),
        "clustered": rf.survfit("Surv(t, e) ~ g", DATA).fit(cluster="id").logrank(),
    }
    close([test.statistic for test in tests.values()], [R["logrank"][name] for name in tests])


def test_frequencies_are_repeats():
    formula = "Surv(entry, t, factor(cause)) ~ g"
    counted, written = fit(formula, freq_weights="f"), fit(formula, repeated(DATA, "f"))
    close(counted.incidence(), written.incidence(), atol=1e-6)
    close(counted.logrank().statistic, written.logrank().statistic)


@pytest.mark.parametrize("unit", [1, 0.7])
def test_many_tied_times_are_counted_exactly(unit):
    # Enough rows for the distinct times to be found without sorting them all. Nobody is censored.
    days = np.random.default_rng(0).integers(1, 50, 9000) * unit
    table = fit("Surv(t) ~ 1", {"t": days}).survival(times=[10, 30])
    close(table.survival, [(days > 10).mean(), (days > 30).mean()])


def test_a_curve_that_rests_at_one_half_has_the_middle_as_its_median():
    data = {"t": [1, 2, 4, 8, 1, 2, 3], "e": [1, 1, 1, 1, 1, 0, 0], "g": list("aaaabbb")}
    km = fit("Surv(t, e) ~ g", data)
    close(km.predict({"g": ["b", "a", None]}, which="median"), [np.nan, 3, np.nan])
    with pytest.warns(rf.RegressionWarning, match="past the last follow-up"):
        close(km.survival(times=9).survival, [0, np.nan])


@pytest.mark.parametrize(("function", "over"), [(rf.survfit, None), (rf.coxph, "rows")])
def test_a_band_widens_as_the_last_rows_are_censored(function, over):
    # 20 of 100 have an event. Two remain at the end, who could well have shown none at any rate.
    data = {"t": [*range(1, 99), 99, 99], "e": [1] * 20 + [0] * 80}
    res = function("Surv(t, e) ~ 1", data).fit()
    ours, rs = (res.survival(times=[50, 99], over=over, interval=i) for i in ("auto", "wald"))
    survival, error = rs.survival.iloc[1], rs.std_error.iloc[1]
    hazard = -np.log(survival)
    arm = hazard * np.expm1(1.959963984540054 * error / survival / hazard)
    close(ours.conf_low, survival * np.exp(-np.hypot(arm, [0, np.log(0.05) / 2])))


def test_incidence_is_unknown_past_the_follow_up_if_any_row_was_censored():
    data = pd.DataFrame({"t": [1, 2, 3, 4], "cause": [1, 0, 1, 2]})
    formula = "Surv(t, factor(cause, levels=[0, 1, 2])) ~ 1"
    close(fit(formula, data, subset="cause > 0").incidence(times=9).incidence, [2 / 3, 1 / 3])
    with pytest.warns(rf.RegressionWarning, match="past the last follow-up"):
        assert fit(formula, data).incidence(times=9).incidence.isna().all()


def test_a_curve_of_one_cluster_has_no_interval():
    with pytest.warns(rf.RegressionWarning, match="about one cluster"):
        assert "not reached" not in str(fit("Surv(t, e) ~ g + cluster(g)").summary())


def test_a_cause_whose_name_begins_with_non_is_not_plainly_censoring():
    labels = DATA.cause.map({0: "still alive", 1: "relapse", 2: "non-relapse death"})
    with pytest.warns(rf.RegressionWarning, match="only because 'non-relapse death' comes first"):
        fit("Surv(t, why) ~ 1", DATA.assign(why=labels))


def test_censoring_is_the_first_level_of_all_rows():
    ended = DATA[DATA.cause > 0]
    shares = [((ended.cause == cause) & (ended.t <= 5)).mean() for cause in (1, 2)]
    chosen = fit("Surv(t, factor(cause)) ~ 1", subset="cause > 0")
    declared = fit("Surv(t, factor(cause, levels=[0, 1, 2])) ~ 1", ended)
    close([km.incidence(times=5).incidence for km in (chosen, declared)], [shares] * 2)
    with pytest.warns(rf.RegressionWarning, match="only because 1 comes first"):
        fit("Surv(t, factor(cause)) ~ 1", ended)


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda km: km.predict(), "no coefficients"),
        (lambda km: km.survival({"g": "d"}), "did not see"),
        (lambda km: km.update(". ~ 1").logrank(), "compares groups"),
        (lambda km: km.logrank(strata="g"), "at risk together"),
        (lambda km: km.model.fit(cluster="z").logrank(), "too few clusters"),
        (lambda km: fit("Surv(t, e) ~ g", var_weights="w"), "var_weights"),
        (lambda km: fit("Surv(t, e) ~ g", lambda: iter([DATA[:70], DATA[70:]])), "chunks"),
        (lambda km: rf.coxph("Surv(t, cause) ~ z", DATA), "cause-specific.*survfit.*finegray"),
    ],
)
def test_refusals(ask, words):
    with pytest.raises(rf.Error, match=words):
        ask(fit("Surv(t, e) ~ g"))


def test_the_plot_has_the_numbers_at_risk():
    (ax,) = fit("Surv(t, e) ~ z").plot().axes
    expected = ["At risk"]
    for z, rows in DATA.groupby("z"):
        expected += [f"z = {z}", *(str((rows.t >= tick).sum()) for tick in ax.get_xticks())]
    assert [text.get_text() for text in ax.texts] == expected
    plt.close("all")


def test_the_plot_runs_from_the_first_entry_and_its_band_to_the_last_event():
    data = {"a": [60, 60, 60, 65], "b": [70, 75, 80, 100], "e": [1, 1, 0, 1]}
    (ax,) = fit("Surv(a, b, e) ~ 1", data).plot().axes
    assert ax.lines[-1].get_xdata()[0] == ax.get_xticks()[0] == 60
    assert ax.texts[1].get_text() == "3"
    assert ax.collections[0].get_paths()[-1].vertices[:, 0].max() == 100
    plt.close("all")


def test_the_plot_of_one_cause():
    km = fit("Surv(t, factor(cause)) ~ 1")
    (ax,) = km.plot("incidence", "2").axes
    assert ax.get_ylabel().startswith("Incidence of cause 2")
    close(ax.lines[-1].get_ydata()[1:], km.incidence().query("cause == 2").incidence)
    plt.close("all")


def test_a_saved_fit_keeps_its_curves_and_no_censoring_time(tmp_path):
    km = fit("Surv(t, factor(cause)) ~ g", DATA.assign(t=DATA.t - 0.25 * (DATA.cause == 0)))
    km.save(tmp_path / "km.json")
    loaded = rf.load(tmp_path / "km.json")
    assert loaded.incidence().equals(km.incidence())
    assert repr(loaded) == repr(km) == repr(pickle.loads(pickle.dumps(km)))
    # Only the end of each group's follow-up may be a censoring time.
    assert loaded.survival().query("time % 1 > 0").index.is_unique
    with pytest.raises(rf.DataError, match="saved model does not hold"):
        loaded.logrank()
