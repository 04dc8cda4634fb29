"""Tests of terms and of nested models. The values come from R, by tests/reference/anova.R."""

import json
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from support import close

import regformula as rf
from regformula.models.multinomial import mnlogit
from regformula.models.ordinal import ordinal
from regformula.models.zero_inflated import zeroinfl

R = json.loads((Path(__file__).parents[1] / "reference" / "anova.json").read_text())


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
    [(mnlogit, "multinomial", [4, 2, 4]), (ordinal, "ordinal", [2, 1, 2])],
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
    tested = robust.cov_params().index.str.contains(r"Infl.*:Cont")
    expected = robust.wald_test(np.eye(len(tested))[tested]).statistic
    close([robust.anova()["chi2"].iloc[-1], rf.anova(small, robust)["chi2"][1]], [expected] * 2)


def test_each_part_has_its_rows(students):
    model = zeroinfl("art ~ kid5 + ment | mar + ment", students)
    table = model.fit().anova()
    assert list(table.index) == ["kid5", "ment", "inflate_mar", "inflate_ment"]
    close(table["chi2"], R["zeroinfl"], 1e-6)
    close(model.fit().anova(3)["chi2"], R["zeroinfl"], 1e-6)
    small = zeroinfl("art ~ ment | mar", students).fit()
    close(rf.anova(small, model.fit(cov_type="HC0"))["chi2"][1], R["zeroinfl_HC0"], 1e-3)


@pytest.mark.parametrize("zero", ["kid5", "mar + offset(kid5)"], ids=["term", "offset"])
def test_nesting_is_checked_in_every_part(students, zero):
    big = zeroinfl("art ~ kid5 + ment | mar + ment", students).fit()
    with pytest.raises(rf.Error, match=r"kid5.*is not nested"):
        rf.anova(zeroinfl(f"art ~ ment | {zero}", students).fit(), big)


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
