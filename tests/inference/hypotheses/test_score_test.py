"""No test beside robust errors ignores them. R's values are from tests/reference/robust_tests.R."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import close, reference

import regformula as rf

R = reference("robust_tests")
MODELS = {
    "ols": (rf.ols, "y ~ x + w"),
    "logit": (rf.logit, "I(grade > 1) ~ x + w"),
    "ordinal": (rf.ordinal, "grade ~ x + w"),
    "coxph": (rf.coxph, "Surv(time) ~ x + w"),
}


def draw(seed, curve=0.0):
    """Return 50 clusters in which each model holds for every row, but the rows are dependent."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(50), 12)
    x, error = (rng.normal(size=(2, 50))[:, g] + rng.normal(size=(2, 600))) / np.sqrt(2)
    eta, uniform = 0.8 * x + curve * x**2, stats.norm.cdf(error)
    grade = np.digitize(eta + stats.logistic.ppf(uniform), [-1, 0, 1])
    columns = {"g": g, "x": x, "w": rng.normal(size=50)[g], "y": eta + error, "grade": grade}
    return pd.DataFrame(columns).assign(time=-np.log(uniform) * np.exp(-eta))


@pytest.mark.parametrize("name", MODELS)
def test_checks_hold_their_level_with_clusters(name):
    function, formula = MODELS[name]
    checks = [function(formula, draw(seed)).fit(cluster="g").diagnostics() for seed in range(60)]
    p_values = pd.DataFrame([table["p_value"] for table in checks])
    # The rows of a cluster do follow one another.
    p_values = p_values.drop(columns="Breusch-Godfrey", errors="ignore")
    assert (p_values < 0.05).mean().max() < 0.12 and p_values.notna().any(axis=1).all()


@pytest.mark.parametrize("options", [{"cluster": "g"}, {"cov_type": "HC1"}, {"cov_type": "HAC"}])
def test_a_robust_reset_finds_a_curve(options):
    checks = rf.ols("y ~ x", draw(0, curve=1)).fit(**options).diagnostics()
    assert checks.loc["RESET", "p_value"] < 0.01


def test_a_check_with_no_robust_form_says_so():
    res = rf.ols("y ~ x", draw(0)).fit(cluster="g")
    check = res.diagnostics().loc["Jarque-Bera"]
    assert np.isnan(check["p_value"]) and "covariance" in check["description"]
    assert "Prob(JB)" not in str(res.summary())


def test_the_robust_log_rank_test_is_rs():
    lung = rf.datasets.load("survival::cancer")
    res = rf.coxph("Surv(time, status) ~ age + sex + cluster(inst)", lung).fit()
    close(res.score_pvalue, stats.chi2.sf(R["robust_log_rank"], 2), 1e-7)


@pytest.mark.parametrize("name", ["logit", "ordinal", "coxph"])
def test_tables_have_walds_test_in_place_of_the_likelihood_ratio(name, tmp_path):
    function, formula = MODELS[name]
    model = function(formula, draw(0))
    res = model.fit(cluster="g")
    close(res.glance()["wald_pvalue"], res.wald_test("x = 0, w = 0").pvalue, 1e-7)
    res.save(tmp_path / "fit.json")
    for text in map(str, [res.summary(), res.summary2(), rf.load(tmp_path / "fit.json").summary()]):
        assert "Wald p-value" in text and "LLR" not in text
    assert "Wald" not in str(model.fit().summary())
