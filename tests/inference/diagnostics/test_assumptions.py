"""The checks of a model's assumptions, against R and statsmodels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import support
from scipy import stats
from statsmodels.stats import diagnostic, stattools
from statsmodels.stats.diagnostic import acorr_breusch_godfrey
from support import close, reference, repeated

import regformula as rf

DETAILS = reference("details")


NUMBERS = ["statistic", "df", "p_value"]


def test_hosmer_lemeshow(births):
    table = rf.logit("low ~ age + lwt", births).fit().diagnostics()
    close(table.loc["Hosmer-Lemeshow", NUMBERS], DETAILS["hosmer_lemeshow"], 1e-7)


def test_overdispersion(births):
    table = rf.poisson("ftv ~ age", births).fit().diagnostics()
    close(table.loc["Overdispersion", NUMBERS], DETAILS["overdispersion"], 1e-7)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_breusch_godfrey_with_several_lags(balanced):
    expected = acorr_breusch_godfrey(smf.ols("y ~ x", balanced).fit(), nlags=3)[:2]
    table = rf.ols("y ~ x", balanced).fit().diagnostics(lags=3)
    close(table.loc["Breusch-Godfrey", ["statistic", "p_value"]], expected)


def test_the_summarys_omnibus_test(balanced):
    expected = stats.normaltest(smf.ols("y ~ x", balanced).fit().resid)
    text = rf.ols("y ~ x", balanced).fit().summary().as_text()
    assert f"{expected.pvalue:.3f}" == text.split("Prob(Omnibus):")[1].split()[0]


def test_the_brier_score_counts_each_trial(d):
    trials = repeated(d, "w")
    expected = np.mean((trials.b - smf.logit("b ~ x", trials).fit(disp=0).predict()) ** 2)
    table = rf.logit("b ~ x", d, freq_weights="w").fit().diagnostics()
    close(table.statistic["Brier score"], expected, 1e-7)


def test_linear_diagnostics(penguins):
    formula = "body_mass_g ~ species + sex + bill_depth_mm"
    table, theirs = rf.ols(formula, penguins).fit().diagnostics(), smf.ols(formula, penguins).fit()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        white = diagnostic.het_white(theirs.resid, theirs.model.exog)[:2]
    expected = support.R["diagnostics"] | {
        "White": white,
        "Jarque-Bera": stattools.jarque_bera(theirs.resid)[:2],
        "Durbin-Watson": [stattools.durbin_watson(theirs.resid), np.nan],
    }
    close(table.loc[list(expected), ["statistic", "p_value"]], list(expected.values()), 1e-7)


def test_glm_diagnostics(panel):
    res, theirs = rf.logit("b ~ x + g", panel).fit(), smf.logit("b ~ x + g", panel).fit(disp=0)
    p, b = theirs.predict(), panel.b.to_numpy()
    cells = pd.DataFrame({"b": b, "p": p, "n": 1}).groupby(pd.qcut(p, 10), observed=True).sum()
    lemeshow = ((cells.b - cells.p) ** 2 / (cells.p * (1 - cells.p / cells.n))).sum()
    close(
        res.diagnostics()["statistic"],
        [(p[b == 1, None] > p[b == 0]).mean(), np.mean((b - p) ** 2), lemeshow],
    )
    close(res.pred_table(0.35), theirs.pred_table(0.35))
    counts = smf.glm("k ~ x", panel, family=sm.families.Poisson()).fit()
    close(
        rf.poisson("k ~ x", panel).fit().diagnostics()["statistic"],
        [counts.pearson_chi2 / counts.df_resid],
        1e-7,
    )
