"""Unusual ways to write a model, each against statsmodels' number for the usual way."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from scipy.interpolate import CubicSpline
from support import close

import regformula as rf

pytestmark = pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")


@pytest.fixture(scope="module")
def trial():
    """Forty units in eight states over six periods. Every other unit is treated."""
    random, row = np.random.RandomState(0), np.arange(240)
    frame = pd.DataFrame({"id": row // 6, "st": row // 30, "t": row % 6, "tr": row // 6 % 2})
    frame["x"], noise = random.normal(size=(2, 240))
    return frame.assign(
        y=frame.x + 3 * frame.tr + noise,
        arm=frame.tr.map({0: "no", 1: "yes"}),
        is_third=1.0 * (frame.t == 3),
        is_positive=1.0 * (frame.x > 0),
    )


@pytest.mark.parametrize(
    ("terms", "usual", "name"),
    [
        ("ifelse(tr == 1, 1, 0)", "tr", "tr"),
        ("np.where(tr == 1, 1, 0)", "tr", "tr"),
        ("I(tr %in% c(1))", "tr", "tr"),
        ("t + as.numeric(t == 3)", "t + is_third", "t"),
        ("ifelse(x > 0, 1, 0)", "is_positive", "is_positive"),
        ("I((x > 0).astype(int))", "is_positive", "is_positive"),
        ("round(t)", "t", "t"),
    ],
)
def test_the_slope_of_a_recoded_column_is_a_coefficient(trial, terms, usual, name):
    slopes = rf.ols(f"y ~ {terms}", trial).fit().slopes()
    close(slopes.estimate, [smf.ols(f"y ~ {usual}", trial).fit().params[name]])


def test_a_column_that_is_constant_within_absorbed_levels_has_no_slope(trial):
    assert rf.ols("y ~ x * arm | id", trial).fit().slopes("arm").estimate.isna().all()


def test_grouped_counts_are_averaged_over_their_trials():
    counts = {"s": [100, 150, 10, 4], "n": [1000, 1000, 20, 20]}
    data = counts | {"site": list("aabb"), "arm": list("cxcx")}
    slopes = rf.logit("cbind(s, n - s) ~ site * arm", data).fit().slopes("arm")
    close(slopes.estimate, [(2000 * (0.15 - 0.10) + 40 * (0.2 - 0.5)) / 2040], 1e-8)


@pytest.mark.parametrize("cluster", ["st^t", "st*t", "st:t"])
def test_crossed_clusters_are_their_cells(trial, cluster):
    cells = {"groups": 6 * trial.st + trial.t}
    usual = smf.ols("y ~ x + C(id)", trial).fit(cov_type="cluster", cov_kwds=cells)
    close(rf.ols("y ~ x | id", trial).fit(cluster=cluster).bse, usual.bse[["x"]])


def test_a_large_level_of_each_unit_is_absorbed_and_the_rest_is_not(trial):
    res = rf.ols("y ~ v | id + t", trial.assign(v=trial.x + 1e7 * trial.id)).fit()
    close(res.params, smf.ols("y ~ x + C(id) + C(t)", trial).fit().params[["x"]], 1e-6)


def test_the_likelihood_of_proportions_without_weights():
    schools = sm.datasets.star98.load_pandas().data.eval("share = NABOVE / (NABOVE + NBELOW)")
    usual = smf.glm("share ~ LOWINC", schools, family=sm.families.Binomial()).fit()
    close(rf.glm("share ~ LOWINC", schools, family="binomial").fit().llf, usual.llf)


def test_heckmans_two_steps_as_statsmodels_code_writes_them():
    """The coefficient is in Wooldridge's Introductory Econometrics, example 17.5."""
    mroz = rf.datasets.load("wooldridge::mroz")
    works = "inlf ~ educ + exper + expersq + nwifeinc + age + kidslt6 + kidsge6"
    index = rf.probit(works, mroz).fit().fittedvalues
    mroz["mills"] = stats.norm.pdf(index) / stats.norm.cdf(index)
    wage = rf.ols("lwage ~ educ + exper + expersq + mills", mroz).fit()
    assert round(wage.params["mills"], 3) == 0.032


def test_a_cyclic_spline_with_two_columns_is_smooth():
    """Patsy's has a corner at its knots, so this is against SciPy's periodic spline."""
    x = np.linspace(0, 1, 11) ** 1.5
    expected = CubicSpline([0, np.median(x), 1], [[1, 0], [0, 1], [1, 0]], bc_type="periodic")
    close(rf.design_matrix("0 + cc(x, df=2)", {"x": x}), expected(x), atol=1e-12)


def test_a_polynomial_is_not_raised_again_when_it_is_refitted(trial):
    trial = trial.iloc[7:]
    raised = rf.polynomial("y ~ x + arm * C(t)", trial)
    usual = smf.ols("y ~ x + I(x**2) + C(arm, Sum) * C(t, Sum)", trial).fit()
    expected = sm.stats.anova_lm(usual, typ=3).sum_sq
    close(np.sort(raised.fit().anova(3).sum_sq), np.sort(expected))
    bootstrap = {"cov_type": "bootstrap", "cov_kwds": {"reps": 5}}
    written_out = rf.ols("y ~ x + I(x**2) + arm * C(t)", trial)
    close(raised.fit(**bootstrap).bse, written_out.fit(**bootstrap).bse)


def test_the_global_test_of_proportional_hazards_has_no_units():
    lung, formula = rf.datasets.load("survival::cancer"), "Surv(time, status) ~ age + sex"
    in_seconds = rf.coxph(formula, lung.assign(age=lung.age * 3.15e7)).fit()
    close(in_seconds.proportional_hazards(), rf.coxph(formula, lung).fit().proportional_hazards())


def test_a_backend_has_the_conventions_of_the_built_in_model(trial):
    logit = rf.model("tr ~ y", trial, rf.Statsmodels(sm.Logit)).fit()
    close(logit.fittedvalues, smf.logit("tr ~ y", trial).fit(disp=0).fittedvalues, 1e-7)
    robust = rf.model("x ~ t", trial, rf.Statsmodels(sm.OLS)).fit(cov_type="HC1")
    close(robust.pvalues, smf.ols("x ~ t", trial).fit(cov_type="HC1").pvalues)
    assert robust.validate().ok


@pytest.mark.parametrize("crossed", ["sex^ph.ecog", "sex*ph.ecog", "sex:ph.ecog", "sex, ph.ecog"])
@pytest.mark.parametrize("term", ["cluster({})", "strata({})", "wt.loss:strata({})"])
def test_groups_in_a_formula_are_crossed_as_clusters_are(term, crossed):
    lung = rf.datasets.load("survival::cancer").query("`ph.ecog` < 3")
    lung = lung.assign(cell=10 * lung.sex + lung["ph.ecog"])
    ours, usual = (
        rf.coxph(f"Surv(time, status) ~ age + {term.format(groups)}", lung).fit()
        for groups in (crossed, "cell")
    )
    close(np.sort(ours.bse), np.sort(usual.bse))


def test_a_sum_of_columns_does_not_name_groups(trial):
    with pytest.raises(rf.FormulaError, match=r"cluster\(a\^b\)"):
        rf.tobit("y ~ x + cluster(st + t)", trial)


@pytest.mark.parametrize("kind", [1, 2])
def test_an_aliased_column_changes_no_test_of_a_mixed_model(trial, kind):
    """In lmerTest such a column is dropped before the fit."""
    rows = trial.sample(170, random_state=0).assign(spare=1.0, y=lambda d: d.y + d.st)
    ours, usual = (
        rf.mixedlm(f"y ~ x * arm {more} + (1 | st)", rows).fit().anova(kind)
        for more in ("+ spare", "")
    )
    close(ours.drop("spare"), usual, 1e-6)
