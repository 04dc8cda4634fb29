"""Influence and variance inflation, against R and statsmodels."""

import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close, repeated

import regformula as rf


def test_cooks_p_values_and_the_threshold_of_dffits(d):
    ours, theirs = (m.ols("y ~ x + z", d).fit().get_influence() for m in (rf, smf))
    close(ours.cooks_distance[1], theirs.cooks_distance[1])
    close(ours.dffits[1], theirs.dffits[1])


def test_a_row_with_a_frequency_has_the_influence_of_one_copy(d):
    ours = rf.ols("y ~ x + z", d, freq_weights="w").fit().get_influence()
    theirs = smf.ols("y ~ x + z", repeated(d, "w")).fit().get_influence()
    close(ours.dfbetas, theirs.dfbetas[d.w.cumsum() - 1], 1e-8)


def test_influence_and_vif_match_r(case):
    res, r = case[0].fit(), case[1]
    frame = res.get_influence().summary_frame()[:6]
    for ours, theirs in (
        ("hat_diag", "hat"),
        ("student_resid", "rstudent"),
        ("cooks_d", "cooks"),
        ("dffits", "dffits"),
    ):
        close(frame[ours], r[theirs], 1e-7)
    close(res.vif(), r["vif"], 1e-7)
    if res.use_t:
        close(frame.filter(like="dfb_"), r["dfbetas"], 1e-7, 1e-12)


def test_influence_matches_statsmodels(panel):
    ours, theirs = (
        api.ols("y ~ g + x + z", panel[:80]).fit().get_influence().summary_frame()
        for api in (rf, smf)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-8)
    ours, theirs = (
        api.glm("k ~ g + x", panel, family=sm.families.Poisson())
        .fit(tol=1e-13)
        .get_influence()
        .summary_frame()
        for api in (rf, smf)
    )
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=1e-6)
