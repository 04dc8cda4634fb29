"""Tests of terms and of nested models. The values come from R, by tests/reference/anova.R."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import support
from scipy import stats
from scipy.linalg import null_space
from statsmodels.stats.anova import anova_lm
from support import SMALL, close, reference

import regformula as rf

R = reference("anova")


@pytest.fixture(scope="module")
def housing():
    data = rf.datasets.load("MASS::housing")
    return data.assign(Sat=data.Sat.map({"Low": 0, "Medium": 1, "High": 2}).astype(int))


@pytest.fixture(scope="module")
def students():
    return rf.datasets.load("AER::PhDPublications").rename(
        columns={"articles": "art", "kids": "kid5", "mentor": "ment", "married": "mar"}
    )


@pytest.fixture(scope="module")
def veteran():
    return rf.datasets.load("MASS::VA")


@pytest.mark.parametrize(
    ("model", "name", "df"),
    [(rf.mnlogit, "multinomial", [4, 2, 4]), (rf.ordinal, "ordinal", [2, 1, 2])],
    ids=["multinomial", "ordinal"],
)
def test_a_term_leaves_every_equation(housing, model, name, df):
    res = model("Sat ~ Infl * Cont", housing, freq_weights="Freq").fit()
    close(res.anova()[["df", "chi2"]].T, [df, R[name]], 1e-7)
    assert list(res.anova(3).index) == ["Infl", "Cont", "Infl:Cont"]
    for kind in (1, 3):
        close(res.anova(kind)["chi2"].iloc[-1], R[name][-1], 1e-7)
    small = res.update(". ~ Infl + Cont")
    close(rf.anova(small, res).loc[1, ["df_diff", "chi2"]], [df[-1], R[name][-1]], 1e-7)
    robust = res.model.fit(cov_type="HC0")
    tested = robust.tidy().index.str.contains(r"Infl.*:Cont")
    expected = robust.wald_test(np.eye(len(tested))[tested]).statistic
    close([robust.anova()["chi2"].iloc[-1], rf.anova(small, robust)["chi2"][1]], [expected] * 2)


def test_each_part_has_its_rows(students):
    model = rf.zeroinfl("art ~ kid5 + ment | mar + ment", students)
    table = model.fit().anova()
    assert list(table.index) == ["kid5", "ment", "inflate_mar", "inflate_ment"]
    close(table["chi2"], R["zeroinfl"], 1e-6)
    close(model.fit().anova(3)["chi2"], R["zeroinfl"], 1e-6)
    small = rf.zeroinfl("art ~ ment | mar", students).fit()
    close(rf.anova(small, model.fit(cov_type="HC0"))["chi2"][1], R["zeroinfl_HC0"], 1e-3)


@pytest.mark.parametrize("zero", ["kid5", "mar + offset(kid5)"], ids=["term", "offset"])
def test_nesting_is_checked_in_every_part(students, zero):
    big = rf.zeroinfl("art ~ kid5 + ment | mar + ment", students).fit()
    with pytest.raises(rf.Error, match=r"kid5.*is not nested"):
        rf.anova(rf.zeroinfl(f"art ~ ment | {zero}", students).fit(), big)


def test_cox_has_no_intercept_to_test(veteran):
    model = rf.coxph("Surv(stime, status) ~ Karn + C(cell) + age", veteran)
    close([model.fit().anova(kind)["chi2"] for kind in (1, 2, 3)], [*R["cox"], R["cox"][1]], 1e-7)
    small = rf.coxph("Surv(stime, status) ~ Karn", veteran).fit()
    close(rf.anova(small, model.fit(cov_type="HC0"))["chi2"][1], R["cox_HC0"], 1e-7)


@pytest.mark.parametrize(
    "formula",
    ["Surv(stime, status) ~ Karn + strata(treat)", "Surv(stime, 1 - status) ~ Karn"],
    ids=["strata", "events"],
)
def test_other_strata_or_events_are_not_nested(veteran, formula):
    big = rf.coxph("Surv(stime, status) ~ Karn + age", veteran).fit()
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(rf.coxph(formula, veteran).fit(), big)


def test_partial_eta_squared_follows_statsmodels_columns(panel):
    table = rf.ols("y ~ g + x", panel).fit().anova()
    theirs = sm.stats.anova_lm(smf.ols("y ~ g + x", panel).fit(), typ=2)
    assert list(table.columns) == [*theirs.columns, "partial_eta_sq"]
    squares, ssr = theirs.sum_sq.iloc[:-1], theirs.sum_sq.iloc[-1]
    close(table["partial_eta_sq"], [*(squares / (squares + ssr)), np.nan])


def test_wald_tables_say_so_and_show_their_df(panel):
    data = panel.assign(c=np.arange(len(panel)) % 12)
    res = rf.ols("y ~ g + x", data).fit(cluster="c")
    table = res.anova()
    assert table.columns.name == "Wald (cluster)"
    assert table.loc["Residual", "df"] == 11
    close(table.loc["g", "PR(>F)"], stats.f.sf(table.loc["g", "F"], table.loc["g", "df"], 11))
    nested = rf.anova(rf.ols("y ~ x", data).fit(), res)
    assert (nested.columns.name, nested["df_denom"][1]) == ("Wald (cluster)", 11)


@pytest.fixture
def nested():
    y = [1, 2, 2, 4, 5, 7, 6, 9, 3, 4, 8, 8]
    return pd.DataFrame({"y": y, "a": np.repeat(list("pqr"), 4), "b": np.repeat(list("ABCDEF"), 2)})


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
def test_type_3_of_a_nested_factor(nested):
    # By hand: the means of a are 2.25, 6.75 and 5.75, on four rows each.
    table = rf.ols("y ~ a / b", nested).fit().anova(3)
    close(table.loc[["a", "a:b"], ["df", "sum_sq"]], [[2, 134 / 3], [3, 24.75]])


@pytest.mark.parametrize("model", [rf.ols, rf.poisson], ids=["ols", "poisson"])
@pytest.mark.parametrize("labels", ["AABBCDDEFFGG", "AABBCAABAABB"], ids=["own", "shared"])
@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
def test_type_3_compares_plain_averages_of_cells(nested, model, labels):
    data = nested.assign(a=list("pppppqqqrrrr"), b=list(labels))
    data["cell"] = data.a + data.b
    averages = np.array([[2, 2, 2, -3, -3, 0, 0], [0, 0, 0, 1, 1, -1, -1]])
    if model is rf.ols:
        expected = smf.ols("y ~ 0 + cell", data).fit().f_test(averages).fvalue
    else:
        cells = pd.get_dummies(data.cell).to_numpy(float)
        fits = [sm.Poisson(data.y, x).fit(disp=0) for x in (cells, cells @ null_space(averages))]
        expected = 2 * (fits[0].llf - fits[1].llf)
    row = model("y ~ a / b", data).fit().anova(3).loc["a"]
    close([row["df"], row["F" if model is rf.ols else "chi2"]], [2, expected], 1e-7)


@pytest.mark.parametrize("terms", ["a / b / c", "(a / b) * c", "(a / b) * x", "a / (b * c)"])
@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
def test_type_3_does_not_depend_on_the_labels_of_nested_levels(terms):
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.choice(list("uv"), (150, 3)), columns=list("abc"))
    data[["x", "y"]] = random.normal(size=(150, 2))
    data.loc[3, "y"] = np.nan
    expected = sm.stats.anova_lm(
        smf.ols("y ~ " + re.sub(r"\b([abc])\b", r"C(\1, Sum)", terms), data).fit(), typ=3
    )
    table = rf.ols(f"y ~ {terms}", data.assign(b=data.a + data.b)).fit().anova(3)
    close(np.sort(table["sum_sq"]), np.sort(expected["sum_sq"]), 1e-8)


@pytest.fixture(scope="module")
def slopes_by_level():
    random = np.random.default_rng(0)
    d = pd.DataFrame({"x": random.normal(size=150), "f": random.choice(list("abc"), 150)})
    d["on"], d["h"] = random.random(150) < 0.5, random.choice(list("uvw"), 150)
    return d.assign(y=d.x * (d.f != "a") + random.normal(size=150))


@pytest.mark.filterwarnings("ignore:Aliased")
@pytest.mark.parametrize("kind", [2, 3])
@pytest.mark.parametrize(
    ("other", "terms"),
    [
        ("x", "f + i(f, x, ref='a')"),
        ("x", "C(f) + i(f, x, ref='b')"),
        ("x", "i(f, ref='c') + i(f, x)"),
        ("I(x ** 2)", "f + i(f, x**2, ref='b')"),
        ("h", "f + i(f, h, ref='b', ref2='v')"),
    ],
)
def test_i_contains_its_variables(slopes_by_level, other, terms, kind):
    coded = "C(h, Sum)" if other == "h" else other
    theirs = anova_lm(smf.ols(f"y ~ {coded} * C(f, Sum)", slopes_by_level).fit(), typ=kind)["F"]
    ours = rf.ols(f"y ~ {other} + {terms}", slopes_by_level).fit().anova(type=kind)["F"]
    close(ours.iloc[-4:-1], theirs[[coded, "C(f, Sum)", f"{coded}:C(f, Sum)"]])


def test_i_contains_a_multiplier_that_is_true_or_false(slopes_by_level):
    theirs = anova_lm(smf.ols("y ~ on * f", slopes_by_level).fit(), typ=2)["F"]
    close(rf.ols("y ~ on + f + i(f, on, ref='b')", slopes_by_level).fit().anova()["F"], theirs)


def test_step_keeps_what_i_contains(slopes_by_level):
    res = rf.ols("y ~ x + f + i(f, x, ref='a')", slopes_by_level).fit()
    assert res.step().params.index.equals(res.params.index)


DETAILS = reference("details")


LINEAR = (
    "body_mass_g ~ species * sex + bill_depth_mm + log(flipper_length_mm) + species:bill_depth_mm"
)


LOGIT = "sex ~ species * bill_depth_mm + island + log(flipper_length_mm)"


@pytest.mark.parametrize(
    "model",
    [lambda formula, data: rf.glm(formula, data, "negative_binomial"), rf.negativebinomial],
    ids=["glm", "negativebinomial"],
)
def test_likelihood_ratio_of_negative_binomials(model):
    pupils = rf.datasets.load("MASS::quine")
    table = rf.anova(*(model(f, pupils).fit() for f in ("Days ~ Sex", "Days ~ Sex + Age")))
    close(table.loc[1, ["chi2", "Pr(>Chisq)"]], DETAILS["negative_binomial"], 1e-7)


def test_three_nested_models_share_the_largest_ones_df(d):
    """This is R's anova(); statsmodels' anova_lm takes each row's own df for its p-value."""
    formulas = ["y ~ h", "y ~ h + g", "y ~ h + g + z"]
    expected = sm.stats.anova_lm(*(smf.ols(formula, d).fit() for formula in formulas))[1:]
    table = rf.anova(*(rf.ols(formula, d).fit() for formula in formulas))[1:]
    close(table["Pr(>F)"], stats.f.sf(expected.F, expected.df_diff, expected.df_resid.min()))


def test_anova_matches_car(birds):
    res, r = rf.ols(LINEAR, birds, weights="w").fit(), support.R["linear"]
    for kind in (1, 2, 3):
        close(res.anova(kind).drop(columns="partial_eta_sq"), r[f"anova{kind}"], 1e-8)
    robust = rf.ols(LINEAR, birds, weights="w").fit(cov_type="HC3")
    close(robust.anova()[["df", "F", "PR(>F)"]], r["anova2_HC3"], 1e-8)
    small = rf.ols("body_mass_g ~ species + sex", birds, weights="w").fit()
    close(rf.anova(small, res).iloc[1], r["nested"][1], 1e-8)
    close(rf.anova(small, robust)["F"][1], r["nested_HC3"])
    res, r = rf.logit(LOGIT, birds, var_weights="w").fit(), support.R["logit"]
    close(res.anova(1).drop(columns="chi2"), r["anova1"][1:], 1e-7)
    for kind in (2, 3):
        close(res.anova(kind)[["chi2", "df", "PR(>Chisq)"]], r[f"anova{kind}"], 1e-7)


def test_anova_pitfalls(d):
    close(rf.ols("y ~ x + g", d).fit().anova(1)["sum_sq"][:2], SMALL["type 1 of y ~ x + g"])
    close(
        rf.ols("y ~ g * h", d).fit().anova(3)["sum_sq"][1:4],
        SMALL["type 3 of y ~ g * h"],
    )
    with pytest.warns(rf.RegressionWarning):
        table = rf.ols("y ~ g * h", d.drop(5)).fit().anova(2)
    close(table[["sum_sq", "df"]][:3].T, [SMALL["type 2 of y ~ g * h without row 6"], [2, 1, 1]])


def test_nested_models(d, panel):
    d.loc[[10, 11], "w"] = np.nan
    with pytest.raises(rf.DataError, match="12 for.*10 for"):
        rf.anova(rf.ols("y ~ x", d).fit(), rf.ols("y ~ x + w", d).fit())
    close(
        rf.anova(*(rf.ols(f, d[:10]).fit() for f in ("y ~ x", "y ~ x + w")))["Pr(>F)"][1],
        SMALL["p of adding w in the first ten rows"],
    )
    for other in (
        rf.ols("y ~ z + g", d),
        rf.ols("k ~ x + z", d),
        rf.wls("y ~ x + z", d, weights="t"),
        rf.glm("y ~ x + z", d, "gamma"),
        rf.ols("y ~ x + z + offset(t)", d),
    ):
        with pytest.raises(rf.Error, match="not nested"):
            rf.anova(rf.ols("y ~ x", d).fit(), other.fit())
    formulas = ["y ~ x", "y ~ bs(x, df=4)", "y ~ bs(x, df=4) + g"]
    ours, theirs = ([api.ols(f, panel).fit() for f in formulas[::2]] for api in (rf, smf))
    pd.testing.assert_frame_equal(rf.anova(*ours), sm.stats.anova_lm(*theirs), rtol=1e-8)
    small, big = (smf.logit(f, panel).fit(disp=0) for f in ("b ~ x", "b ~ x + g"))
    close(
        rf.anova(*(rf.logit(f, panel).fit() for f in ("b ~ x", "b ~ x + g")))["chi2"][1],
        2 * (big.llf - small.llf),
    )


def test_a_robust_comparison_with_an_offset(d):
    small, big = (rf.ols(f, d).fit(cov_type="HC1") for f in ("y ~ z + offset(x)", "y ~ z + x"))
    close(
        rf.anova(small, big)["F"][1],
        smf.ols("y ~ z + x", d).fit(cov_type="HC1").f_test("(x = 1)").fvalue,
    )
    close(big.f_test("(x = 1), (z = 0)").fvalue, big.f_test("x = 1, z").fvalue)
