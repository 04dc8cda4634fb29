"""statsmodels' classes as estimators: nothing given to them is ignored or misaligned."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close

import regformula as rf


@pytest.mark.parametrize("option", [{"tau": 0.9}, {"cov_type": "cluster"}], ids=str)
def test_an_option_that_would_be_ignored_is_refused(option):
    with pytest.raises(TypeError, match=next(iter(option))):
        rf.Statsmodels(sm.QuantReg, **option)


def test_its_own_clusters_have_their_label_and_df(panel):
    gappy = panel.assign(x=panel.x.mask(panel.index % 7 == 0))
    options = {"cov_type": "cluster", "cov_kwds": {"groups": panel.state}, "use_t": True}
    res = rf.model("y ~ x", gappy, rf.Statsmodels(sm.OLS, **options)).fit()
    assert res.cov_type == "cluster"
    close(res.conf_int(), rf.ols("y ~ x", gappy).fit(cluster="state").conf_int())


def test_an_array_follows_the_rows_or_is_refused(panel):
    gappy = panel.assign(x=panel.x.mask(panel.index % 7 == 0))
    model = rf.model("y ~ x", gappy, rf.Statsmodels(sm.WLS, weights=panel.w.to_numpy()))
    close(model.fit().bse, smf.wls("y ~ x", gappy, weights=panel.w).fit().bse)
    with pytest.raises(rf.Error):
        model.fit(cov_type="bootstrap", cov_kwds={"reps": 5})


def test_diagnostics_and_inflation_are_the_built_in_ones(panel):
    weighted = rf.model("y ~ x + z", panel, rf.Statsmodels(sm.WLS), weights="w").fit()
    expected = rf.ols("y ~ x + z", panel, weights="w").fit().diagnostics()
    close(weighted.diagnostics().iloc[:, :3], expected.iloc[:, :3], 1e-7)
    logit = rf.model("b ~ x * z", panel, rf.Statsmodels(sm.Logit)).fit()
    close(logit.vif(), rf.logit("b ~ x * z", panel).fit().vif(), 1e-7)


def test_further_parameters_are_reported(panel):
    counts = panel.assign(k=panel.k * (1 + panel.index % 3))
    ours = rf.model("k ~ x", counts, rf.Statsmodels(sm.NegativeBinomial)).fit()
    theirs = smf.negativebinomial("k ~ x", counts).fit(disp=0)
    assert list(ours.params.index) == ["Intercept", "x", "alpha"]
    close(ours.bse, theirs.bse, 1e-6)
    close(ours.predict(counts[:3]), theirs.predict(counts[:3]), 1e-6)


class Widened:
    def __init__(self, inner):
        self.inner = inner

    def fit(self, design):
        estimate = self.inner.fit(design)
        return replace(estimate, cov=4 * estimate.cov)


@pytest.mark.parametrize("inner", ["built-in", "backend"])
def test_a_wrappers_covariance_is_used(panel, inner):
    model = rf.ols("y ~ x + g + year", panel)
    estimator = model.estimator if inner == "built-in" else rf.Statsmodels(sm.OLS)
    res, theirs = rf.model(model.formula, panel, Widened(estimator)).fit(), model.fit()
    close(res.bse, 2 * theirs.bse, 1e-7)
    close(res.f_test("x, year").fvalue, theirs.f_test("x, year").fvalue / 4, 1e-7)
    close(res.get_prediction(panel[:2]).se, 2 * theirs.get_prediction(panel[:2]).se, 1e-7)


def test_validate_finds_a_plug_ins_family(panel):
    class Gamma:
        def fit(self, design):
            family = sm.families.Gamma(sm.families.links.Log())
            res = sm.GLM(design.response, design.dense(), family).fit(tol=1e-14)
            return rf.Estimate(res.params, res.cov_params(), res.df_resid, link="log")

    report = rf.model("np.exp(y / 9) ~ x", panel, Gamma()).fit().validate()
    assert report.ok
    assert "gamma" in report.notes[1]
    assert np.isfinite(report.tables[0]["digits"]).all()
