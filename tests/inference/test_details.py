"""Degrees of freedom, tails and factors, which one slip would change and no identity would show.

Stored values come from R, by tests/reference/details.R.
"""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.sandwich_covariance import cov_hac
from support import close, reference

import regformula as rf

R = reference("details")
NUMBERS = ["statistic", "df", "p_value"]


@pytest.fixture(scope="module")
def births():
    return rf.datasets.load("MASS::birthwt")


def test_default_newey_west_lags_are_statsmodels(panel):
    expected = cov_hac(smf.ols("y ~ x", panel).fit(), use_correction=False)
    close(rf.ols("y ~ x", panel).fit(cov_type="HAC").cov_params(), expected)


def test_the_cluster_bootstrap_has_statsmodels_clustered_df(panel):
    keywords = {"reps": 20, "progress": False}
    res = rf.ols("y ~ x", panel).fit(cov_type="bootstrap", cluster="year", cov_kwds=keywords)
    theirs = smf.ols("y ~ x", panel).fit(cov_type="cluster", cov_kwds={"groups": panel.year})
    close(res.pvalues, 2 * stats.t.sf(abs(res.tvalues), theirs.df_resid_inference))


def test_interval_of_a_weighted_observation():
    res = rf.wls("mpg ~ wt", rf.datasets.load("datasets::mtcars"), weights="carb").fit()
    frame = res.get_prediction({"wt": [2, 4]}, weights=[0.5, 4]).summary_frame()
    close(frame[["obs_ci_lower", "obs_ci_upper"]], R["observation"])


def test_hosmer_lemeshow(births):
    table = rf.logit("low ~ age + lwt", births).fit().diagnostics()
    close(table.loc["Hosmer-Lemeshow", NUMBERS], R["hosmer_lemeshow"], 1e-7)


def test_errors_of_odds_ratios(births):
    table = rf.logit("low ~ age + lwt", births).fit().odds_ratios()
    close(table["std_error"][1:], R["odds_ratio_errors"], 1e-7)


def test_overdispersion(births):
    table = rf.poisson("ftv ~ age", births).fit().diagnostics()
    close(table.loc["Overdispersion", NUMBERS], R["overdispersion"], 1e-7)


@pytest.mark.parametrize(
    "model",
    [lambda formula, data: rf.glm(formula, data, "negative_binomial"), rf.negativebinomial],
    ids=["glm", "negativebinomial"],
)
def test_likelihood_ratio_of_negative_binomials(model):
    pupils = rf.datasets.load("MASS::quine")
    table = rf.anova(*(model(f, pupils).fit() for f in ("Days ~ Sex", "Days ~ Sex + Age")))
    close(table.loc[1, ["chi2", "Pr(>Chisq)"]], R["negative_binomial"], 1e-7)


def test_bonferroni():
    res = rf.ols("weight ~ group", rf.datasets.load("datasets::PlantGrowth")).fit()
    table = res.means("group", pairwise=True, adjust="bonferroni")
    close([table["p_value"], table["conf_high"] - table["conf_low"]], R["bonferroni"])


@pytest.mark.parametrize("weights", [{"var_weights": "w"}, {"freq_weights": "f"}], ids=str)
def test_weighted_gamma_likelihood_is_statsmodels(panel, weights):
    family = sm.families.Gamma(sm.families.links.Log())
    arrays = {key: np.asarray(panel[name]) for key, name in weights.items()}
    theirs = smf.glm("pos ~ x", panel, family=family, **arrays).fit(tol=1e-13)
    close(rf.glm("pos ~ x", panel, family, **weights).fit().llf, theirs.llf, 1e-8)
