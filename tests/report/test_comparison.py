"""rf.compare. Expected numbers are statsmodels', unless a test says otherwise."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf


def test_estimates_measures_and_notes(d):
    fits = [
        rf.ols("y ~ x", d).fit(),
        rf.ols("y ~ x + z", d[1:]).fit(cov_type="HC1"),
        rf.logit("b ~ x", d).fit(),
    ]
    report, theirs = rf.compare(fits, ["A", "B", "C"]), smf.ols("y ~ x", d).fit()
    cells = report.tables[0]["A"]
    assert list(cells.iloc[2:4]) == [f"{theirs.params['x']:.4f}***", f"({theirs.bse['x']:.4f})"]
    assert [cells["N"], cells["AIC"]] == ["12", f"{theirs.aic:.2f}"]
    assert "different rows (N = 12, 11, 12)" in report.notes[1]
    assert "B: Standard errors are robust to heteroskedasticity (HC1)." in report.notes


@pytest.fixture
def fits(panel):
    return [rf.ols(f, panel).fit() for f in ("y ~ x", "y ~ x * z + C(g)")]


def terms(report):
    labels = list(report.tables[0].index)
    return [label for label in labels[: labels.index("Dependent Variable")] if label]


def line(report, label):
    return list(report.tables[0].loc[label])


@pytest.mark.parametrize(
    ("first", "second"), [("x * b", "b * x"), ("g * x", "x * g"), ("g * v", "v * g")]
)
def test_an_interaction_has_one_row_in_either_order(panel, first, second):
    data = panel.assign(v=["10:30", "11:45", "12]:00"] * 500)
    both = [rf.ols(f"y ~ {formula}", data).fit() for formula in (first, second)]
    report = rf.compare(both)
    assert terms(report) == list(both[0].params.index)
    assert report.tables[0]["(1)"].tolist() == report.tables[0]["(2)"].tolist()


G = ["C(g)[T.b]", "C(g)[T.c]"]
CHOICES = {
    "keep_a_name": ({"keep": "x"}, ["x"]),
    "keep_a_term": ({"keep": ["C(g)", "x"]}, ["x", *G]),
    "keep_a_factors_column": ({"keep": "g"}, G),
    "keep_an_interaction_reversed": ({"keep": "z:x"}, ["x:z"]),
    "keep_a_pattern": ({"keep": "^x"}, ["x", "x:z"]),
    "keep_a_label": ({"keep": "Age", "labels": {"x": "Age"}}, ["Age"]),
    "drop": ({"drop": ["Intercept", "g", ":"]}, ["x", "z"]),
    "order": ({"order": ["x:z", "z"], "drop": "g"}, ["x:z", "z", "Intercept", "x"]),
    "labels": (
        {"labels": {"x": "Age", "g": "Group", G[1]: "Last"}, "drop": "Intercept"},
        ["Age", "z", "Group: b", "Last", "Age × z"],
    ),
}


@pytest.mark.parametrize("case", CHOICES)
def test_choosing_terms(fits, case):
    options, expected = CHOICES[case]
    assert terms(rf.compare(fits, **options)) == expected


MISTAKES = {
    "keep": ({"keep": "age"}, "matches no coefficient"),
    "statistic": ({"statistics": ["rsqared"]}, "rsquared"),
    "statistic_of_another_model": ({"statistics": ["prsquared"]}, "No model here"),
    "row_length": ({"rows": {"Controls": ["Yes"]}}, "1 cells for 2 models"),
    "row_model": ({"rows": {"Controls": {"(3)": 1}}}, "names no model"),
    "stars": ({"stars": [5, 1]}, "between 0 and 1"),
    "show": ({"show": "errors"}, "show="),
    "exponentiate": ({"exponentiate": [True]}, "each of 2 models"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes_are_named(fits, case):
    options, message = MISTAKES[case]
    with pytest.raises(rf.Error, match=message):
        rf.compare(fits, **options)


def test_what_stands_under_an_estimate(d):
    theirs = smf.ols("y ~ x + z", d).fit()
    report = rf.compare(
        [rf.ols("y ~ x + z", d).fit()], keep="Intercept", show=["ci", "t", "p"], alpha=0.1
    )
    low, high = theirs.conf_int(0.1).loc["Intercept"]
    assert report.tables[0]["(1)"].tolist()[1:4] == [
        f"[{low:.4f}, {high:.4f}]",
        f"({theirs.tvalues['Intercept']:.4f})",
        f"[{theirs.pvalues['Intercept']:.4f}]",
    ]
    assert report.notes[0].startswith("90% confidence intervals are in brackets.")


def test_stars_follow_the_given_levels(d):
    p = smf.logit("b ~ x", d).fit(disp=0).pvalues["x"]
    report = rf.compare([rf.logit("b ~ x", d).fit()], stars=[p / 2, 1.1 * p, 1.2 * p])
    assert line(report, "x")[0].count("*") == 2
    assert (
        "* p < 0.05, ** p < 0.01."
        in rf.compare([rf.ols("y ~ x", d).fit()], stars=[0.01, 0.05]).notes[0]
    )


def test_statistics_and_added_rows(panel, fits):
    rows = {"Controls": [False, True], "Mean": 1.5, "Sample": {"(2)": "All"}}
    report = rf.compare(fits, statistics={"llf": "log L", "N": "Rows"}, rows=rows, drop="Model")
    assert list(report.tables[0].index[-6:]) == ["Dependent Variable", *rows, "log L", "Rows"]
    assert [line(report, k) for k in rows] == [["No", "Yes"], ["1.5000"] * 2, ["", "All"]]
    close(float(line(report, "log L")[0]), smf.ols("y ~ x", panel).fit().llf, 1e-4)


def test_absorbed_factors_and_clusters_have_rows_and_no_notes(panel):
    data = panel.assign(size=panel.firm % 7)
    with pytest.warns(rf.RegressionWarning, match="size"):
        within = rf.ols("y ~ x + size | firm + year", data).fit(cluster="state")
    both = [rf.ols("y ~ x + size", data).fit(), within]
    report = rf.compare(both, labels={"firm": "Firm", "state": "State"})
    assert line(report, "Firm fixed effects") == ["No", "Yes"]
    assert line(report, "Standard errors") == ["Classical", "Clustered"]
    assert line(report, "Clustered by") == ["", "State"]
    assert line(report, "Clusters") == ["", str(data.state.nunique())]
    assert line(report, "size")[1] == ""
    assert not re.search("Absorbed:|clustered", " ".join(report.notes))


def test_ratios_leave_further_parameters_alone(panel):
    theirs = smf.poisson("k ~ x", panel).fit(disp=0)
    counts = rf.negativebinomial("visits ~ x", panel.assign(visits=panel.k * panel.f)).fit()
    three = [rf.poisson("k ~ x", panel).fit(), counts, rf.ols("y ~ x", panel).fit()]
    report = rf.compare(three, exponentiate=[True, True, False], show=["se", "ci"], stars=False)
    ratio, (low, high) = np.exp(theirs.params["x"]), np.exp(theirs.conf_int().loc["x"])
    assert report.tables[0]["(1)"].tolist()[3:6] == [
        f"{ratio:.4f}",
        f"({ratio * theirs.bse['x']:.4f})",
        f"[{low:.4f}, {high:.4f}]",
    ]
    assert line(report, "alpha")[1] == f"{counts.params['alpha']:.4f}"
    assert line(report, "Estimates") == ["Rate ratio", "Rate ratio", "Coefficient"]
    assert "Not exponentiated: alpha." in report.notes


def test_equations_stay_together_and_thresholds_come_last(panel):
    data = panel.assign(grade=pd.cut(panel.z, 3, labels=list("LMH")), visits=panel.k * panel.b)
    three = [
        rf.ordinal("grade ~ x", data).fit(),
        rf.hurdle("visits ~ x | w", data).fit(),
        rf.poisson("visits ~ x + w", data).fit(),
    ]
    report = rf.compare(three, drop="Intercept", labels={"w": "Size"})
    assert terms(report) == ["x", "Size", "zero: Size", "L|M", "M|H"]
    assert terms(rf.compare(three, keep="zero")) == ["zero_Intercept", "zero_w"]


def test_mixed_models():
    """The standard deviations and the correlation are lme4's."""
    sleep = rf.datasets.load("lme4::sleepstudy")
    formulas = ["Reaction ~ (1 | Subject)", "Reaction ~ Days + (Days | Subject)"]
    both = [rf.mixedlm(formula, sleep).fit() for formula in formulas]
    report = rf.compare(both, float_format="%.2f", labels={"Subject": "Driver"})
    assert line(report, "SD (Days | Driver)") == ["", "5.92"]
    assert line(report, "Corr. (Intercept, Days | Driver)") == ["", "0.07"]
    assert line(report, "Groups: Driver") == ["18", "18"]
    assert any("REML" in note for note in report.notes)
    assert not any("REML" in note for note in rf.compare(both, statistics="nobs").notes)


def test_instruments(panel):
    data = panel.assign(e=panel.x + panel.z)
    report = rf.compare([rf.iv("y ~ 1 | e ~ z", data).fit()], labels={"e": "School", "z": "Near"})
    assert line(report, "First-stage F") == [f"{smf.ols('e ~ z', data).fit().fvalue:.2f}"]
    assert "Instrumented: School. Excluded instruments: Near." in report.notes


def test_hazard_ratios():
    """R's coxph gives 0.588, from 165 events."""
    res = rf.coxph("Surv(time, status) ~ sex", rf.datasets.load("survival::cancer")).fit()
    report = rf.compare([res], exponentiate=True, float_format="%.3f")
    found = [line(report, label) for label in ("sex", "Estimates", "No. Events")]
    assert found == [["0.588***"], ["Hazard ratio"], ["165"]]


@pytest.mark.parametrize("absorbed", ["firm", "C(firm)"])
@pytest.mark.parametrize(
    ("term", "answer"), [("C(firm)", "Yes"), ("factor(firm)", "Yes"), ("firm", "No")]
)
def test_dummies_are_fixed_effects_too(panel, absorbed, term, answer):
    rows = panel.assign(firm=pd.factorize(panel.firm)[0] % 5)
    fits = [rf.ols(f"y ~ x {rest}", rows).fit() for rest in (f"+ {term}", f"| {absorbed}")]
    table = rf.compare(fits, drop=["firm"]).tables[0]
    assert table.loc[f"{absorbed} fixed effects"].tolist() == [answer, "Yes"]


@pytest.mark.parametrize(
    ("first", "second", "compare"),
    [
        (("coxph", "Surv(w) ~ x"), ("coxph", "Surv(w) ~ x + g"), True),
        (("coxph", "Surv(w) ~ x"), ("coxph", "Surv(w) ~ x + strata(g)"), False),
        (("coxph", "Surv(w) ~ x"), ("survreg", "Surv(w) ~ x"), False),
        (("ols", "k ~ x"), ("poisson", "k ~ x"), False),
        (("ols", "k ~ x"), ("tobit", "k ~ x"), False),
        (("ols", "k ~ x"), ("glm", "k ~ x + g"), True),
        (("poisson", "k ~ x"), ("negativebinomial", "k ~ x"), True),
    ],
)
@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
def test_likelihoods_of_different_things_do_not_compare(panel, first, second, compare):
    fits = [getattr(rf, model)(formula, panel).fit() for model, formula in (first, second)]
    assert any("do not compare" in note for note in rf.compare(fits).notes) != compare


def test_labels_reach_into_expressions_however_they_are_spaced(panel):
    data = panel.rename(columns={"y": "my y", "g": "a & b"})
    res = rf.ols("I(2*`my y`) ~ I(x/10) + exp(z) + C(`a & b`)", data).fit()
    labels = {"my y": "Wage", "I(x/10)": "Tens", "z": "Size", "exp": "No", "a & b": "Group"}
    table = rf.compare([res], labels=labels, show=None, order="I(x/10)").tables[0]
    assert list(table.index[:3]) == ["Tens", "Intercept", "exp(Size)"]
    assert table.index[3].startswith("Group: ")
    assert table.loc["Dependent Variable"].item() == "I(2 * Wage)"
    assert "`" not in str(rf.compare([res]))


def test_smooths_have_a_line(panel):
    fits = [rf.ols("y ~ x", panel).fit(), rf.gam("y ~ x + s(z, k=4)", panel).fit()]
    assert list(rf.compare(fits).tables[0].loc["s(z, k=4)"]) == ["No", "Yes"]


def test_labels_reach_indicators(panel):
    res = rf.ols("y ~ i(g, x)", panel).fit()
    table = rf.compare([res], labels={"g": "Group", "x": "Dose"}, show=None).tables[0]
    assert table.index[1] == f"Group: {min(panel.g)} × Dose"


def test_labels_reach_the_response_of_a_summary_and_a_plot(panel):
    res, labels = rf.ols("I(2 * y) ~ x", panel).fit(), {"y": "Wage"}
    assert "I(2 * Wage)" in str(res.summary2(labels=labels))
    figure = res.plot("terms", labels=labels)
    plt.close(figure)
    assert figure.axes[0].get_ylabel() == "Effect on I(2 * Wage)"
