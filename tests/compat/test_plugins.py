"""Users' own estimators, and statsmodels as a backend."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close

import regformula as rf


class Plain:
    bias = 1.0

    def fit(self, design):
        x, y = design.dense(), design.response
        params = np.linalg.solve(design.gram(), design.tdot(y))
        residuals, df = y - design.dot(params), len(y) - len(params)
        cov = np.linalg.inv(x.T @ x) * (residuals @ residuals) / df
        return rf.Estimate(params=params * self.bias, cov=cov, df_resid=df)


class MeanAlone:
    def fit(self, design):
        return rf.Estimate([design.response.mean(), 0.0], None, design.nobs - 1)


def test_an_estimate_may_have_no_covariance(d, tmp_path):
    model = rf.model("y ~ x", d, MeanAlone())
    model.fit().save(tmp_path / "model.json")
    for res in (model.fit(), rf.load(tmp_path / "model.json")):
        np.testing.assert_allclose(res.predict(d), d.y.mean())
        assert "Std.Err." not in str(res)
        with pytest.raises(rf.Error, match="gives no covariance"):
            res.conf_int()


def test_a_plug_in_gets_everything(panel):
    formula = "y ~ x * g + np.log(w)"
    res, theirs = rf.model(formula, panel, estimator=Plain()).fit(), smf.ols(formula, panel).fit()
    close(res.conf_int().loc[theirs.params.index], theirs.conf_int())
    close(res.get_prediction(panel[:3]).conf_int(), theirs.get_prediction(panel[:3]).conf_int())
    close(res.f_test("x, np.log(w)").pvalue, theirs.f_test("x, np.log(w)").pvalue)
    built_in = rf.ols(formula, panel).fit()
    for method in ("slopes", "vif"):
        close(getattr(res, method)(), getattr(built_in, method)(), 1e-8)
    close(res.anova(3)["F"], built_in.anova(3)["F"][1:-1])
    assert "Results: Plain" in str(res)
    assert res.validate().ok


def test_what_is_not_declared_is_refused(d):
    for options in ({"weights": "w"}, {"offset": "t"}, {"freq_weights": "w"}):
        with pytest.raises(rf.Error, match=next(iter(options))):
            rf.model("y ~ x", d, Plain(), **options)
    with pytest.raises(rf.Error, match="HC3"):
        rf.model("y ~ x", d, Plain()).fit(cov_type="HC3")


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ poly(x, 2)"])
def test_validation_catches_a_wrong_estimator(d, formula):
    wrong = Plain()
    wrong.bias = 1.0001
    report = rf.model(formula, d, wrong).fit().validate()
    assert not report.ok
    assert "DIFFERS" in str(report)


@pytest.mark.parametrize(
    ("cls", "response", "options"),
    [
        (sm.OLS, "y", {}),
        (sm.Logit, "b", {"disp": 0}),
        (sm.RLM, "y", {}),
        (sm.QuantReg, "y", {"q": 0.3, "p_tol": 1e-11, "max_iter": 20000}),
    ],
)
def test_statsmodels_backends(panel, cls, response, options):
    formula = f"{response} ~ g + x + z"
    ours = rf.model(formula, panel, rf.Statsmodels(cls, **options)).fit()
    theirs = cls.from_formula(formula, panel).fit(**options)
    for name in ("params", "bse", "pvalues"):
        close(getattr(ours, name), getattr(theirs, name), 1e-7)
    close(ours.predict(panel[1:9]), theirs.predict(panel[1:9]), 1e-7)
    assert cls.__name__ in str(ours)
    assert ours.validate().ok
    scaled = rf.model(
        formula, panel.assign(x=panel.x * 1e-11, z=panel.z * 1e13), rf.Statsmodels(cls, **options)
    ).fit()
    # Quantile regression stops iterating at a change of 1e-6.
    close(scaled.tvalues, theirs.tvalues, 1e-3 if cls is sm.QuantReg else 1e-6)


def test_our_own_fits_import_nothing_heavy():
    code = (
        "import sys, regformula as rf; p = rf.datasets.load('penguins');"
        "str(rf.logit('sex ~ body_mass_g', p).fit()); str(rf.ols('year ~ sex', p).fit());"
        "heavy = {'statsmodels', 'matplotlib', 'scipy.stats', 'duckdb'};"
        "unused = {'regformula.models.mixed.estimator', 'regformula.saving'};"
        "print((heavy | unused) & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_missing_extra_is_named(d, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"regformula\[plot\]"):
        rf.ols("y ~ x", d).fit().plot()


def test_refits_keep_the_options_of_the_fit(panel):
    res = rf.model("y ~ x + g", panel, rf.Statsmodels(sm.OLS)).fit(cov_type="HC3")
    expected = rf.ols("y ~ x + g", panel).fit(cov_type="HC3").anova(3)[1:-1]
    close(res.anova(3)["chi2"], expected["F"] * expected["df"])
    with pytest.raises(TypeError, match="covtype"):
        res.model.fit(covtype="HC3")


def test_quantile_regression_in_small_units(panel):
    fits = [
        rf.model(f, panel, rf.Statsmodels(sm.QuantReg)).fit(q=0.9) for f in ("y ~ x", "y / 1e6 ~ x")
    ]
    close(fits[1].params * 1e6, fits[0].params, 1e-3)
    assert fits[1].validate().ok


class Ridge:
    def __init__(self, states_df):
        self.states_df = states_df

    def fit(self, design):
        x, y = design.dense(), design.response
        solver = np.linalg.solve(x.T @ x + np.diag([0, 30, 30]), x.T)
        shares = np.diag(solver @ x)
        return rf.Estimate(
            solver @ y,
            solver @ solver.T,
            np.inf if self.states_df else len(y) - shares.sum(),
            statistics={"llf": -50.0},
            effective_df=shares if self.states_df else None,
        )


class NormalRows(rf.RowLikelihood):
    def loglik(self, y, eta):
        return -eta[1] - ((y - eta[0]) * np.exp(-eta[1])) ** 2 / 2


class Spread(rf.Predictor):
    def index(self, eta):
        return np.exp(eta[1:])


class Heteroskedastic:
    def needs(self, formula):
        return rf.Needs(replace(formula, bars=()), parts={"log_sd": formula.bars[0]})

    def fit(self, design):
        equations = [rf.Equation(), rf.Equation("log_sd", part="log_sd")]
        return rf.maximize(NormalRows(), design, equations).estimate(predictors={"sd": Spread()})


@pytest.fixture
def noise():
    d = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=list("xyz"))
    return d.assign(g=list("ab") * 30)


@pytest.mark.parametrize("states_df", [True, False])
def test_a_penalised_fit_counts_effective_degrees_of_freedom(noise, states_df):
    res = rf.model("y ~ x + z", noise, Ridge(states_df)).fit()
    squares = np.linalg.svd(noise[["x", "z"]] - noise[["x", "z"]].mean())[1] ** 2
    df = 1 + np.sum(squares / (squares + 30))
    close([res.aic, res.bic, res.df_model], [100 + 2 * df, 100 + np.log(60) * df, df - 1])


def test_a_predictor_of_a_second_equation_reads_its_columns(noise):
    res = rf.model("y ~ x | z + g", noise, Heteroskedastic()).fit()
    b = res.params.filter(like="log_sd")
    spread = np.exp(b.iloc[0] + b["log_sd:z"] * noise.z + b["log_sd:g[T.b]"] * (noise.g == "b"))
    close(res.predict(noise, which="sd"), spread)
    close(res.get_prediction(noise, which="sd").se_mean, res.get_prediction(which="sd").se_mean)
    # The mean does not need them.
    close(res.get_prediction(noise[["x"]]).se_mean, res.get_prediction().se_mean)
    with pytest.raises(rf.DataError, match="no column"):
        res.predict(noise[["x"]], which="sd")


def test_settings_may_stand_among_the_capabilities():
    listed = [
        rf.Exemptions({"scores": "they are steps"}),
        rf.Deviance(),
        rf.OwnCovariance("jackknife", "from the jackknife"),
        rf.OwnCovariance("later", "not this one"),
    ]
    estimate = rf.Estimate([1.0], [[1.0]], 5, capabilities=listed)
    assert estimate.exemptions == {"scores": "they are steps"}
    assert estimate.own_covariance.name == "jackknife"
    assert estimate.capabilities == [listed[1]]
