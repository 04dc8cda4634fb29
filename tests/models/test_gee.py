"""Generalised estimating equations, against statsmodels, geepack and their dense equations."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close, reference

import regformula as rf
from regformula.models.gee.correlations import AutoregressiveCorrelation, ExchangeableCorrelation

R = reference("gee")
RESPONSES = {"gaussian": "y", "binomial": "b", "poisson": "k"}
FAMILIES = {
    "y": sm.families.Gaussian(),
    "up": sm.families.Binomial(sm.families.links.Probit()),
    "k": sm.families.Poisson(),
    "I(k + 1)": sm.families.Gamma(sm.families.links.Log()),
}
STRUCTURES = {
    "independent": sm.cov_struct.Independence,
    "exchangeable": sm.cov_struct.Exchangeable,
    "ar1": lambda: sm.cov_struct.Autoregressive(grid=False),
    "grid": lambda: sm.cov_struct.Autoregressive(grid=True),
    "unstructured": sm.cov_struct.Unstructured,
}


@pytest.fixture(scope="module")
def data():
    return pd.DataFrame(R["data"]).assign(up=lambda d: 1.0 * (d.y > 0))


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("response", FAMILIES)
def test_statsmodels_numbers_from_its_own_arguments(data, response, structure):
    arguments = (f"{response} ~ x + arm", "id", data)
    options = {"family": FAMILIES[response], "offset": data.w / 10}
    options["time"] = data.groupby("id").cumcount().to_numpy(float)
    if structure == "unstructured":
        options["time"] = data.t.to_numpy() - 1
    theirs = smf.gee(*arguments, cov_struct=STRUCTURES[structure](), **options)
    theirs = theirs.fit(ctol=1e-8, cov_type="bias_reduced")
    model = rf.gee(*arguments, cov_struct=STRUCTURES[structure](), **options)
    res = model.fit(cov_type="robust" if structure == "unstructured" else None)
    close(res.params, theirs.params, rtol=1e-5)
    close(res.bse, theirs.standard_errors("robust"), rtol=1e-5)
    close(res.scale, theirs.scale, rtol=1e-5)
    close(res.fittedvalues, theirs.fittedvalues, rtol=1e-5, atol=1e-6)
    close(model.fit(cov_type="naive").bse, theirs.standard_errors("naive"), rtol=1e-5)
    close(model.fit(cov_type="bias_reduced").bse, theirs.bse, rtol=1e-5)
    if structure != "independent":
        close(res.dep_params, theirs.cov_struct.dep_params, rtol=1e-5)


@pytest.mark.parametrize("structure", ["independence", "exchangeable", "ar1"])
@pytest.mark.parametrize("family", RESPONSES)
def test_geepack_with_gaps_at_its_own_correlation(data, family, structure, monkeypatch):
    formula, r = f"{RESPONSES[family]} ~ x + arm", R["fits"][family][structure]
    fix_correlation(monkeypatch, r["alpha"])
    res = rf.gee(formula, "id", data, family=family, cov_struct=structure, time="t").fit()
    close(res.params, r["coef"], rtol=1e-6)
    close(res.bse, r["se"], rtol=1e-6)


def fix_correlation(monkeypatch, rho):
    """geepack estimates it from other moments than statsmodels does."""
    for kind in (ExchangeableCorrelation, AutoregressiveCorrelation):
        monkeypatch.setattr(kind, "estimate", lambda *_: np.array([rho]))


def test_weights_are_inverse_variances_as_in_geepack(data, monkeypatch):
    model = rf.gee("y ~ x + arm", "id", data, cov_struct="exchangeable", weights="w")
    close(model.fit().dep_params, R["weighted"]["alpha"], atol=0.01)
    fix_correlation(monkeypatch, R["weighted"]["alpha"])
    close(model.fit().params, R["weighted"]["coef"], rtol=1e-6)
    close(model.fit().bse, R["weighted"]["se"], rtol=1e-6)


@pytest.mark.parametrize("times", ["t", "t**1.5"])
def test_ar1_solves_its_dense_equations_at_the_times_given(data, times):
    res = rf.gee("y ~ x + arm", "id", data, cov_struct="ar1", time=times).fit()
    t, ids = data.eval(times).to_numpy(), data.id.to_numpy()
    correlation = (ids == ids[:, None]) * res.dep_params ** np.abs(t - t[:, None])
    close(res.params, sm.GLS(data.y, res.model.exog, correlation).fit().params, rtol=1e-6)


@pytest.mark.parametrize("structure", ["exchangeable", "ar1", "unstructured"])
def test_shuffled_rows_and_the_unit_of_time_change_nothing(data, structure):
    options = {"family": "binomial", "cov_struct": structure, "subset": "id % 2 == 0"}
    res = rf.gee("b ~ x + arm", "id", data, time="t", **options).fit()
    other = data.sample(frac=1, random_state=0)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * other.t, "D")
    again = rf.gee("b ~ x + arm", other.id.map("p{}".format), other, time=days, **options).fit()
    close(again.tidy(), res.tidy(), rtol=1e-6)


def test_few_groups_get_cr2(data):
    few = data[data.id.between(28, 42)]
    res = rf.gee("y ~ x + arm", "id", few).fit()
    close(
        res.tidy(), rf.ols("y ~ x + arm", few).fit(cov_type="CR2", cluster="id").tidy(), rtol=1e-8
    )
    robust = rf.gee("y ~ x + arm", "id", few).fit(cov_type="robust")
    close(robust.bse, smf.gee("y ~ x + arm", "id", few).fit().bse, rtol=1e-8)


def test_cr2_allows_for_an_unstructured_correlation_being_estimated():
    random, (groups, times) = np.random.default_rng(1), (16, 4)
    x = np.stack([np.ones((groups, times)), random.normal(size=(groups, times))], axis=2)
    y = random.normal(size=(groups, times)) + random.normal(size=(groups, 1))
    ids = np.repeat(np.arange(groups), times)
    rows = {"y": y.ravel(), "x": x[..., 1].ravel(), "id": ids}
    res = rf.gee("y ~ x", "id", rows, cov_struct="unstructured").fit()

    def whitened(coef):
        moments = (y - x @ coef).T @ (y - x @ coef)
        scales = np.sqrt(moments.diagonal())
        inverse = np.linalg.inv(np.linalg.cholesky(moments / scales / scales[:, None]))
        return (y @ inverse.T).ravel(), (inverse @ x).reshape(-1, 2)

    def next_estimate(coef):
        response, columns = whitened(coef)
        return np.linalg.lstsq(columns, response)[0]

    coef = res.params.to_numpy()
    feedback = np.array([next_estimate(coef + step) - coef for step in 1e-5 * np.eye(2)]).T / 1e-5
    response, columns = whitened(coef)
    plain = rf.ols("y ~ 0 + a + b", {"y": response, "a": columns[:, 0], "b": columns[:, 1]})
    known = plain.fit(cov_type="CR2", cluster=ids).cov_params().to_numpy()
    factor = np.linalg.inv(np.eye(2) - feedback)
    close(res.cov_params(), factor @ known @ factor.T, rtol=1e-3)


def test_ar1_is_not_overstated_where_later_rows_vary_more():
    """Regressing the second row on the first gives 1.8. Their mean product over square is 0.72."""
    first = np.tile([1.0, -1.0], 20)
    second = 2 * first * np.where(np.arange(40) < 2, -1, 1)
    rows = {"y": np.column_stack([first, second]).ravel(), "id": np.repeat(np.arange(40), 2)}
    close(rf.gee("y ~ 1", "id", rows, cov_struct="ar1").fit().dep_params, 1.8 / 2.5, rtol=1e-8)


@pytest.mark.parametrize("structure", ["exchangeable", "unstructured", STRUCTURES["ar1"]()])
def test_moments_that_are_no_correlation_are_shrunk(structure):
    """Those who stay have the large residuals, so their products exceed the mean square."""
    stay = np.tile([3.0, -3.0], 5)
    y = np.concatenate([np.column_stack([stay, 1.1 * stay]).ravel(), np.tile([0.1, -0.1], 10)])
    rows = {"y": y, "id": np.append(np.repeat(np.arange(10), 2), np.arange(10, 30))}
    with pytest.warns(rf.RegressionWarning, match="shrunk"):
        res = rf.gee("y ~ 1", "id", rows, cov_struct=structure).fit()
    close(np.min(res.dep_params), 0.9)
    close(res.params, 0, atol=1e-9)


def test_an_independent_gee_in_a_survey_is_the_glm(data):
    survey = rf.Survey("w", strata="arm", clusters="I(id // 2)")
    res = rf.gee("b ~ x", "id", data, family="binomial", survey=survey).fit()
    close(res.bse, rf.logit("b ~ x", data, survey=survey).fit().bse, rtol=1e-7)


def test_sampling_weights_repeat_whole_groups(data):
    """The two differ only in the correction of the moments for the two coefficients."""
    weights = 1 + data.id % 4
    res = rf.gee("y ~ x", "id", data, cov_struct="exchangeable", sampling_weights=weights).fit()
    copies = data.loc[data.index.repeat(weights)]
    copies = copies.assign(copy=copies.groupby(level=0).cumcount().to_numpy())
    repeated = rf.gee("y ~ x", "id^copy", copies, cov_struct="exchangeable").fit()
    close(res.dep_params, repeated.dep_params, atol=0.002)
    close(res.params, repeated.params, atol=0.001)


def test_an_aliased_column_a_pickle_and_the_contract(data):
    model = rf.gee("k ~ x + arm", "id", data, family="poisson", cov_struct="ar1", time="t")
    res = model.fit()
    with pytest.warns(rf.RegressionWarning):
        aliased = res.update(". ~ . + I(2 * x)")
    close(aliased.bse[:3], res.bse, rtol=1e-6)
    close(pickle.loads(pickle.dumps(res)).slopes(), res.slopes())
    rf.check_estimator(model.estimator, "k ~ x + arm", data)


@pytest.mark.parametrize("structure", ["exchangeable", "ar1"])
def test_groups_too_large_for_a_dense_matrix(structure):
    random, ids = np.random.default_rng(0), np.repeat(np.arange(4), 10_000)
    x = random.normal(size=len(ids))
    rows = {"id": ids, "x": x, "y": x + random.normal(size=4)[ids] + random.normal(size=len(ids))}
    close(rf.gee("y ~ x", "id", rows, cov_struct=structure).fit().params["x"], 1, atol=0.02)
    with pytest.raises(rf.DataError, match=r"10,000 distinct times.*limit"):
        rf.gee("y ~ x", "id", rows, cov_struct="unstructured").fit()


@pytest.mark.parametrize(
    ("options", "fit", "message"),
    [
        ({"cov_struct": sm.cov_struct.Nested()}, {}, "exchangeable"),
        ({"cov_struct": "ar1", "time": "t // 2"}, {}, "Two rows have"),
        ({"cov_struct": "exchangeable", "sampling_weights": "w"}, {}, "vary within id"),
        ({"cov_struct": "unstructured", "subset": "id < 8"}, {}, "7 groups are too few"),
        ({"freq_weights": "t"}, {}, "freq_weights"),
        ({"survey": rf.Survey("w", "arm")}, {}, r"Survey\(clusters=\)"),
        ({}, {"cluster": "t"}, "within one of the clusters"),
        ({}, {"cov_type": "HC1"}, "does not use clusters"),
    ],
)
def test_refusals(data, options, fit, message):
    with pytest.raises(rf.Error, match=message):
        rf.gee("y ~ x", "id", data, **options).fit(**fit)


def test_a_serial_correlation_across_even_gaps_is_not_negative():
    noise = np.random.default_rng(0).normal(size=(100, 5))
    data = pd.DataFrame({"id": np.arange(400) // 4, "t": np.arange(400) % 4})
    data["y"] = np.diff(noise).ravel()
    assert rf.gee("y ~ 1", "id", data, cov_struct="ar1", time="t").fit().dep_params < -0.3
    data["t"] *= 2
    assert rf.gee("y ~ 1", "id", data, cov_struct="ar1", time="t").fit().dep_params == 0
