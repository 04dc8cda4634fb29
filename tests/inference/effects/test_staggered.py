"""sunab() and att() against fixest, and the warning on two-way fixed effects."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import close, reference, repeated

import regformula as rf

R = reference("policy")["sunab"]
DATA = pd.read_csv(Path(__file__).parents[2] / "reference" / "policy.csv")
DATA["treated"] = (DATA.year >= DATA.year_treated).astype(int)
FORMULA = "y ~ x1 + sunab(year_treated, year) | id + year"
MODELS = {
    "linear": lambda: rf.ols(FORMULA, DATA),
    "weighted": lambda: rf.ols(FORMULA, DATA, weights="w"),
    "references": lambda: rf.ols(
        "y ~ x1 + sunab(year_treated, year, ref.c = 10, ref.p = c(-1, -2)) | id + year", DATA
    ),
    "poisson": lambda: rf.poisson(FORMULA.replace("y ~", "n ~"), DATA),
}


def overall(data, formula=FORMULA, **keywords):
    return rf.ols(formula, data, **keywords).fit().att().loc["ATT", ["estimate", "std_error"]]


@pytest.mark.parametrize("name", MODELS)
def test_the_averages_are_fixests(name):
    res = MODELS[name]().fit(cluster="id")
    for by, expected in R[name].items():
        table = res.att(None if by == "overall" else by)
        assert table.index.tolist() == expected["names"]
        close(table["estimate"], expected["coef"], 1e-6)
        close(table["std_error"], expected["se"], 1e-5)


@pytest.mark.parametrize("never", [0, -1000, 11, np.inf])
def test_any_code_for_never_is_a_control(never):
    coded = DATA.assign(year_treated=DATA.year_treated.astype(float).replace(10000, never))
    close(overall(coded), overall(DATA))


def test_other_writings_agree(tmp_path):
    expected = overall(DATA)
    close(overall(DATA, "y ~ x1 + sunab(year_treated, time_to_treatment) | id + year"), expected)
    close(overall(DATA, "y ~ x1 + sunab(year_treated - 5, year - 5) | id + year"), expected)
    close(overall(DATA, "y ~ x1 + sunab(year_treated, year) + C(id) + C(year)"), expected)
    counted = DATA.assign(f=1 + DATA.index % 3)
    close(overall(counted, freq_weights="f"), overall(repeated(counted, "f")))
    res = rf.ols(FORMULA, DATA).fit(cluster="id")
    res.save(tmp_path / "fit.json")
    for again in (rf.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(res))):
        close(again.att("cohort"), res.att("cohort"))
        close(again.predict(DATA), res.fittedvalues, 1e-8)


def test_without_controls_there_is_no_estimate():
    treated = DATA[DATA.year_treated < 10000]
    with pytest.warns(rf.RegressionWarning) as caught:
        assert overall(treated).isna().all()
    assert any("never treated" in str(warning.message) for warning in caught)
    assert overall(treated, subset="year < 10").notna().all()


def test_a_cell_of_zeros_makes_its_averages_infinite():
    zeros = DATA.assign(n=DATA.n.mask((DATA.year_treated == 3) & (DATA.year == 5), 0))
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.poisson("n ~ sunab(cohort=year_treated, period=year) | id + year", zeros).fit()
    found = res.att("cohort")["estimate"]
    assert found[~np.isfinite(found)].to_dict() == {"cohort::3": -np.inf}


def test_a_covariate_that_the_factors_absorb_changes_nothing():
    with pytest.warns(rf.RegressionWarning, match="is absorbed by the fixed effects"):
        found = overall(DATA, FORMULA.replace("|", "+ I(sin(id) + cos(year)) |"))
    close(found, overall(DATA))


def test_units_that_are_always_treated_are_no_controls():
    later = DATA[DATA.year >= 3]
    with pytest.warns(rf.RegressionWarning, match="cohort 2, 3 are dropped"):
        found = overall(later)
    close(found, overall(later[later.year_treated > 3]))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("sunab(year_treated, year, att=TRUE)", r"att\(\)"),
        ("sunab(2 * year_treated, 2 * year)", "Choose one before adoption: -2"),
        ("sunab(year_treated, year, ref.c=77)", "no cohort"),
        ("sunab(C(year_treated), year)", "columns of numbers"),
        ("x1", "needs sunab"),
        ("sunab(year_treated, year) * x1", "no interaction"),
    ],
)
def test_bad_terms_are_refused(term, message):
    with pytest.raises(rf.Error, match=message):
        rf.ols(f"y ~ {term} | id + year", DATA).fit().att()


@pytest.mark.parametrize(
    "right",
    [
        "treated | id + year",
        "I(year >= year_treated) | year + id",
        "treated + C(id) + C(year)",
        "treated | id + region^year",
        "i(time_to_treatment, ref=c(-1, -1000)) | id + year",
        "C(pmax(time_to_treatment, -5), Treatment(-1)) | id + year",
    ],
)
def test_two_way_fixed_effects_warn(right):
    with pytest.warns(rf.RegressionWarning, match=r"staggered.*sunab\(cohort, year\)"):
        rf.ols(f"y ~ x1 + {right}", DATA).fit()


@pytest.mark.parametrize("term", ["I(year >= 5 & id > 40)", "seen", "x1"])
def test_one_date_or_a_reversible_treatment_does_not_warn(term):
    assert "staggered" not in str(rf.ols(f"y ~ {term} | id + year", DATA).fit().summary2())


def test_event_plots_draw_the_averages():
    fits = {name: MODELS[name]().fit(cluster="id") for name in ("linear", "weighted")}
    for figure, names in [
        (fits["linear"].plot(), ["linear"]),
        (rf.compare(fits).plot("event"), list(fits)),
    ]:
        points = [line for line in figure.axes[0].lines if len(line.get_ydata()) == 18]
        for line, name in zip(points, names, strict=True):
            close(line.get_ydata(), np.insert(R[name]["period"]["coef"], 8, 0), 1e-6)


def test_a_saved_fit_has_its_event_plot(tmp_path):
    MODELS["linear"]().fit(cluster="id").save(tmp_path / "fit.json")
    assert "before -1" in rf.load(tmp_path / "fit.json").plot("event").axes[0].get_title("left")


@pytest.mark.parametrize(
    ("effects", "lacking"), [("", "units or periods"), ("| id", "periods"), ("| year", "units")]
)
def test_sunab_without_both_kinds_of_effect_warns(effects, lacking):
    with pytest.warns(rf.RegressionWarning, match=f"no effects for {lacking}, so"):
        rf.ols(f"y ~ sunab(year_treated, year) {effects}", DATA).fit()


def test_a_cohort_with_no_reference_period_is_named():
    with pytest.warns(rf.RegressionWarning) as caught:
        assert overall(DATA[(DATA.year_treated != 5) | (DATA.year != 4)]).isna().all()
    assert any("Cohort 5 has no rows in the reference" in str(w.message) for w in caught)


def test_hypotheses_may_name_the_averages():
    res, expected = MODELS["linear"]().fit(cluster="id"), R["linear"]
    test = res.t_test(["ATT", "year::0", "cohort::3", "year::0:cohort::3"])
    for i, (by, row) in enumerate([("overall", 0), ("period", 8), ("cohort", 1)]):
        close([test.effect[i], test.sd[i]], [expected[by][k][row] for k in ("coef", "se")], 1e-5)
    close(test.effect[3], res.params["year::0:cohort::3"])
    wild, [estimate], [error] = (
        res.wild_test("ATT = 1", reps=99),
        *(expected["overall"][k] for k in ("coef", "se")),
    )
    close(wild.statistic, (estimate - 1) / error, 1e-5)
    low, high = wild.conf_int()
    assert low < estimate < high


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
def test_an_average_that_is_not_identified_has_no_test():
    res = rf.ols(FORMULA, DATA[DATA.year_treated < 10000]).fit()
    with pytest.raises(rf.Error, match="no finite estimate"):
        res.t_test("year::-2")


def test_slopes_are_named_as_the_coefficients_are():
    res = MODELS["linear"]().fit()
    found = res.slopes("year_treated")["estimate"]
    assert found.index.tolist() == res.params.index[1:].tolist()
    close(found, res.params.iloc[1:])


@pytest.mark.filterwarnings("ignore:The variance of")
def test_an_average_of_one_cluster_is_marked_in_the_plot():
    earliest = DATA.id[DATA.year_treated == 2]
    res = rf.ols(FORMULA, DATA[~DATA.id.isin(earliest.unique()[1:])]).fit(cluster="id")
    assert "no interval" in [text.get_text().strip() for text in res.plot("event").axes[0].texts]
