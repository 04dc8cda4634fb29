"""The likelihood engine, through estimators that give nothing but a log-likelihood."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special
from statsmodels.othermod.betareg import BetaModel

import regformula as rf
from regformula.core.fit import ROW_OPTIONS
from regformula.core.maximum import maximize
from regformula.numerics import warm_start
from regformula.numerics.likelihood import Equation, RowLikelihood

pytestmark = pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")


class Bernoulli(RowLikelihood):
    def loglik(self, y, eta):
        return -np.logaddexp(0, np.where(y == 1, -eta[0], eta[0]))


class CarelessBernoulli(RowLikelihood):
    """NaN once a probability rounds to 1."""

    def loglik(self, y, eta):
        p = 1 / (1 + np.exp(-eta[0]))
        return y * np.log(p) + (1 - y) * np.log(1 - p)


class Poisson(RowLikelihood):
    def loglik(self, y, eta):
        return y * eta[0] - np.exp(eta[0]) - special.gammaln(y + 1)


class Normal(RowLikelihood):
    def loglik(self, y, eta):
        return -(((y - eta[0]) / np.exp(eta[1])) ** 2 + np.log(2 * np.pi)) / 2 - eta[1]


class Beta(RowLikelihood):
    def loglik(self, y, eta):
        mean, precision = special.expit(eta[0]), np.exp(eta[1])
        a, b = mean * precision, (1 - mean) * precision
        return (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - special.betaln(a, b)


class Cauchy(RowLikelihood):
    def loglik(self, y, eta):
        return -np.log1p((y - eta[0]) ** 2)


class Mirrored(RowLikelihood):
    """An even mixture of normals at ±η, which has a minimum at η = 0."""

    def loglik(self, y, eta):
        return np.logaddexp(-((y - eta[0]) ** 2) / 2, -((y + eta[0]) ** 2) / 2)


@dataclass
class Estimator:
    rows: RowLikelihood
    equations: tuple = (Equation(),)
    starts: tuple = ()
    supports = ROW_OPTIONS

    def fit(self, design, maxiter=None):
        return maximize(self.rows, design, self.equations, self.starts, maxiter).estimate()


WITH_SIGMA = (Equation(), Equation.positive("sigma"))


def fit(formula, data, *estimator, maxiter=None, **options):
    return rf.model(formula, data, Estimator(*estimator), **options).fit(maxiter=maxiter)._fit


@pytest.fixture
def data():
    random = np.random.default_rng(3)
    d = pd.DataFrame(random.normal(size=(200, 3)), columns=["x", "z", "e"])
    d["g"] = np.resize(list("abcd"), 200)
    d["w"] = random.integers(1, 4, 200)
    d["y"] = 1 + d.x - d.z / 2 + d.e
    d["b"] = (d.y > 1).astype(int)
    d["k"] = random.poisson(np.exp(0.5 + d.x / 2))
    mean = special.expit(d.x / 2)
    d["share"] = random.beta(8 * mean, 8 * (1 - mean))
    return d


def columns(d):
    return sm.add_constant(d[["x", "z"]].to_numpy())


def test_differences_give_statsmodels_beta_regression(data):
    ours = fit("share ~ x + z", data, Beta(), (Equation(), Equation.constant("precision")))
    model = BetaModel(data.share.to_numpy(), columns(data))
    theirs = model.fit(method="newton", start_params=[0, 0.5, 0, 2], tol=1e-13, disp=0)
    np.testing.assert_allclose(ours.params, theirs.params, 1e-8)
    np.testing.assert_allclose(ours.bse, theirs.bse, 1e-8)
    for name in ("llf", "aic", "bic", "df_model", "df_resid"):
        assert ours.statistic(name) == pytest.approx(getattr(theirs, name), 1e-10)


def test_a_users_likelihood_gets_clusters_and_tests(data):
    estimator = Estimator(Beta(), (Equation(), Equation.constant("precision")))
    model, groups = rf.model("share ~ x + z", data, estimator), np.arange(200) % 20
    options = {"method": "newton", "tol": 1e-13, "disp": 0}
    ours = model.fit()
    theirs = BetaModel(data.share.to_numpy(), columns(data)).fit(
        ours.params, cov_type="cluster", cov_kwds={"groups": groups}, **options
    )
    np.testing.assert_allclose(model.fit(cluster=groups).bse, theirs.bse, 1e-7)
    without = BetaModel(data.share.to_numpy(), columns(data)[:, :2]).fit([0, 0.5, 2], **options)
    assert ours.anova().loc["z", "chi2"] == pytest.approx(2 * (theirs.llf - without.llf), 1e-7)


def test_weights_and_offset_give_statsmodels_poisson(data):
    ours = fit("k ~ x + z + offset(e / 4)", data, Poisson(), freq_weights="w")
    options = {"offset": data.e / 4, "freq_weights": data.w}
    theirs = sm.GLM(data.k, columns(data), sm.families.Poisson(), **options).fit(tol=1e-13)
    np.testing.assert_allclose(ours.params, theirs.params, 1e-8)
    np.testing.assert_allclose(ours.bse, theirs.bse, 1e-7)
    assert ours.statistic("llnull") == pytest.approx(theirs.llnull, 1e-9)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9], ids=["tiny", "plain", "huge"])
@pytest.mark.parametrize("origin", [0, 1e4], ids=["centred", "far"])
def test_units_and_origins_change_nothing(data, unit, origin):
    moved = data.assign(y=(data.y + origin) * unit, x=(data.x + 100 * origin) / unit)
    ours = fit("y ~ x + z", moved, Normal(), WITH_SIGMA)
    theirs = sm.OLS(data.y, columns(data)).fit()
    sigma, shrink = np.sqrt(theirs.ssr / 200), np.sqrt(197 / 200)
    units = [unit**2, unit, unit]
    np.testing.assert_allclose(ours.params[1:] / units, [*theirs.params[1:], sigma], 1e-7)
    np.testing.assert_allclose(ours.bse[1:] / units, [*theirs.bse[1:] * shrink, sigma / 20], 1e-7)


def test_aliased_column_is_nan(data):
    ours = fit("b ~ x + z + I(x + z)", data, Bernoulli())
    theirs = sm.Logit(data.b, columns(data)).fit(disp=0)
    np.testing.assert_allclose(ours.params, [*theirs.params, np.nan], 1e-8)
    assert "I(x + z) = x + z" in ours.estimate.warnings[0]


@pytest.mark.parametrize("rows", [Bernoulli(), CarelessBernoulli()], ids=["careful", "careless"])
@pytest.mark.parametrize(
    ("level", "limits"),
    [("c", {2: np.inf}), ("a", {0: np.inf, 1: -np.inf, 2: -np.inf, 3: -np.inf})],
    ids=["one level", "the reference"],
)
def test_separated_level_is_infinite_and_the_rest_at_their_limits(data, rows, level, limits):
    data.loc[data.g == level, "b"] = 1
    ours = fit("b ~ g + x", data, rows)
    rest = data[data.g != level]
    dummies = pd.get_dummies(rest.g).astype(float)
    theirs = sm.Logit(rest.b, dummies.assign(x=rest.x)).fit(disp=0)
    assert {i: b for i, b in enumerate(ours.params) if not np.isfinite(b)} == limits
    assert np.isnan(ours.bse[list(limits)]).all()
    assert ours.params[-1] == pytest.approx(theirs.params.x, 1e-8)
    assert ours.bse[-1] == pytest.approx(theirs.bse.x, 1e-7)
    assert ours.statistic("llf") == pytest.approx(theirs.llf, 1e-9)
    assert "Separation" in ours.estimate.warnings[0]


def test_sign_that_is_open_is_nan(data):
    data.loc[data.g == "c", "k"] = 0
    ours = fit("k ~ g * x", data, Poisson())
    params = pd.Series(ours.params, ours.names)
    assert params["g[T.c]"] == -np.inf
    assert np.isnan(params["g[T.c]:x"])
    assert np.isfinite(params).sum() == 6


def test_complete_separation_raises(data):
    with pytest.raises(rf.SeparationError, match="perfectly by x,"):
        fit("I(x > 0.2) ~ x + z", data, Bernoulli())


def test_an_outlier_is_not_separation(data):
    theirs = sm.Logit(data.b[1:], columns(data[1:])).fit(disp=0)
    data.loc[0, ["x", "b"]] = 1e8, 1
    np.testing.assert_allclose(fit("b ~ x + z", data, Bernoulli()).params, theirs.params, 1e-7)


def test_highest_of_several_peaks_is_returned():
    data = {"y": [0.0, 0.0, 100.0, 100.0, 100.0]}
    low, high = {"": 0.5}, {"": 99.5}
    assert fit("y ~ 1", data, Cauchy(), (Equation(),), [low]).params[0] < 1
    assert fit("y ~ 1", data, Cauchy(), (Equation(),), [low, high]).params[0] > 99


def test_a_start_at_a_minimum_is_left():
    ours = fit("y ~ 1", {"y": [-10.0, 10.0, -10.0, 10.0]}, Mirrored())
    assert abs(ours.params[0]) == pytest.approx(10, 1e-9)


def test_unbounded_likelihood_does_not_converge(data):
    with pytest.raises(rf.ConvergenceError):
        fit("I(2 * x) ~ x", data, Normal(), WITH_SIGMA, maxiter=60)


def test_too_few_steps_raise(data):
    with pytest.raises(rf.ConvergenceError, match="in 1 iteration"):
        fit("k ~ x", data, Poisson(), maxiter=1)


@pytest.mark.parametrize("rare", [[], [0, 5, 10], [1, 2, 3]], ids=["none", "sampled", "missed"])
def test_a_warm_start_changes_nothing(data, rare, monkeypatch):
    many = pd.concat([data] * 20, ignore_index=True).assign(rare=0.0)
    many.loc[rare, ["rare", "b"]] = 1
    warm = fit("b ~ x + rare", many, Bernoulli())
    monkeypatch.setattr(warm_start, "_FEWEST_ROWS", 10**9)
    cold = fit("b ~ x + rare", many, Bernoulli())
    np.testing.assert_allclose(warm.params, cold.params, 1e-9)
    np.testing.assert_allclose(warm.bse, cold.bse, 1e-8)
    assert warm.params[-1] == np.inf if rare else np.isnan(warm.params[-1])


def test_chunks_give_the_same_limit(data):
    data.loc[data.g == "c", "k"] = 0
    whole = fit("k ~ g + x", data, Poisson())
    chunked = fit("k ~ g + x", lambda: (data[i : i + 70] for i in range(0, 200, 70)), Poisson())
    np.testing.assert_allclose(chunked.params, whole.params, 1e-9)
    np.testing.assert_allclose(chunked.bse, whole.bse, 1e-8)
