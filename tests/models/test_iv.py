"""Instrumental variables. Expected values are AER's and fixest's, from reference/iv.R."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "iv.json").read_text())
COVARIANCES = {
    **{name: {"cov_type": name} for name in ("nonrobust", "HC0", "HC1", "HC2", "HC3")},
    "cluster": {"cluster": "firm"},
    "HAC": {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}},
}
ONE = "y ~ x | e1 ~ z1 + z2"
may_be_weak = pytest.mark.filterwarnings("ignore:The instruments are weak")


@pytest.fixture
def data():
    return pd.DataFrame(R["data"])


def cases(package):
    return [
        pytest.param(case, kind, id=f"{name}-{kind}")
        for name, case in R[package].items()
        for kind in case["under"]
    ]


def fitted(case, kind, data):
    weights = "w" if case["weighted"] else None
    return rf.iv(case["formula"], data, weights=weights).fit(**COVARIANCES[kind])


def assert_same(first, second, rtol=1e-8):
    assert_allclose(first.tidy(), second.tidy(), rtol)
    assert_allclose(first.glance(), second.glance(), rtol)
    checks = (result.summary2().tables[2]["Statistic"].astype(float) for result in (first, second))
    assert_allclose(*checks, rtol)


@may_be_weak
@pytest.mark.parametrize(("case", "kind"), cases("aer"))
def test_agrees_with_aer(data, case, kind):
    result, expected = fitted(case, kind, data), case["under"][kind]
    assert_allclose([*result.params, result.rsquared], [*case["coef"], case["r2"]], 1e-9)
    assert_allclose([*result.bse, result.fvalue], [*expected["se"], expected["f"]], 1e-9)
    checks, (*tests, sargan) = result.diagnostics().statistic, expected["tests"]
    assert_allclose(checks[: len(tests)], tests, 1e-8)
    if kind == "nonrobust" and sargan != "NA":
        assert_allclose(checks["Sargan"], sargan, 1e-8)


@pytest.mark.parametrize(("case", "kind"), cases("fixest"))
def test_absorbed_factors_agree_with_fixest(data, case, kind):
    def in_our_names(values):
        names = (name.removeprefix("fit_") for name in values)
        return pd.Series(values.values(), [f"g[T.{n[1]}]" if n[0] == "g" else n for n in names])

    result, expected = fitted(case, kind, data), case["under"][kind]
    assert_allclose(result.params, in_our_names(case["coef"])[result.params.index], 1e-7)
    assert_allclose(result.bse, in_our_names(expected["se"])[result.params.index], 1e-7)
    assert_allclose(result.diagnostics().statistic.filter(like="First"), expected["first"], 1e-7)
    assert_allclose(result.predict(data[:5]), case["fitted"], 1e-7)
    for name, stage in result.first_stage.items():
        coefficients = in_our_names(case["first_stage"][name])
        assert_allclose(stage.params, coefficients[stage.params.index], 1e-7)


@pytest.mark.parametrize("kind", R["hansen"])
def test_hansens_j_is_the_criterion_of_two_step_gmm(data, kind):
    checks = rf.iv(ONE, data).fit(**COVARIANCES[kind]).diagnostics()
    assert_allclose(checks.statistic["Hansen J"], R["hansen"][kind], 1e-9)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + [e1 ~ z1 + z2]",
        "y ~ 1 + x + [e1 ~ z1 + z2]",
        "y ~ x + e1 | z1 + x + z2",
        "y ~ x + e1 | . - e1 + z1 + z2",
        "y ~ x | e1 | z1 + z2",
        "y ~ x | 0 | e1 ~ z1 + z2",
    ],
)
def test_every_spelling_is_one_model(data, formula):
    result = rf.iv(formula, data).fit()
    assert_same(result, rf.iv(ONE, data).fit())
    assert_same(result, result.update(". ~ ."))


@pytest.mark.parametrize("kind", ["nonrobust", "HC3", "cluster"])
def test_chunks_and_frequencies_change_nothing(data, kind):
    data = data.assign(n=1 + data.year % 3, z1=data.z1.where(data.index != 7))
    options, formula = COVARIANCES[kind], "y ~ x + g + offset(w) | e1 ~ z1 + z2"
    expected = rf.iv(formula, data.loc[data.index.repeat(data.n)]).fit(**options)
    for rows in (data, lambda: (data[:50], data[50:])):
        result = rf.iv(formula, rows, freq_weights="n").fit(**options)
        assert_same(result, expected)
        assert_allclose(result.first_stage["e1"].tidy(), expected.first_stage["e1"].tidy(), 1e-8)


def test_absorbed_factors_are_dummies(data):
    data = data[5:]  # This leaves a singleton.
    absorbed = rf.iv("y ~ x | firm | e1 ~ z1 + z2", data).fit()
    dummies = rf.iv("y ~ x + C(firm) | e1 ~ z1 + z2", data[1:]).fit()
    assert_allclose(absorbed.tidy(), dummies.tidy().loc[["x", "e1"]], 1e-8)
    assert_allclose(absorbed.diagnostics().statistic, dummies.diagnostics().statistic, 1e-8)
    assert_allclose(absorbed.resid, dummies.resid, atol=1e-9)


@pytest.mark.parametrize("kind", ["nonrobust", "HC1"])
def test_units_origins_and_near_collinearity_change_nothing(data, kind):
    moved = data.assign(y=data.y + 1e6, e1=data.e1 + 1e6, z1=data.z1 * 1e-9)
    moved = moved.assign(z2=data.z2 + 1e5 * data.x, x=data.x * 1e8)
    first, second = (rf.iv(ONE, rows).fit(**COVARIANCES[kind]) for rows in (data, moved))
    assert_allclose(first.tidy().loc["e1"], second.tidy().loc["e1"], 1e-6)
    assert_allclose(first.diagnostics().statistic, second.diagnostics().statistic, 1e-6)


@may_be_weak
def test_a_first_stage_is_least_squares_on_the_same_rows(data):
    data.loc[3, "y"] = np.nan
    result = rf.iv("y ~ g + offset(w) | e1 + e1:x ~ z1 * x", data).fit(cov_type="HC1")
    stage = result.first_stage["e1:x"]
    expected = rf.ols("I(e1 * x) ~ g + z1 * x", data.dropna()).fit(cov_type="HC1")
    assert_allclose(stage.tidy(), expected.tidy(), 1e-9)
    assert_allclose(stage.predict(data[["g", "z1", "x"]]), expected.predict(data), 1e-9)
    assert stage.model.endog_names == "e1:x"
    with pytest.raises(rf.Error, match="Update that one"):
        stage.update("+ w")


@pytest.mark.parametrize("kind", ["nonrobust", "HC1", "HC3", "cluster"])
def test_the_anderson_rubin_interval_ends_where_its_test_rejects(data, kind):
    # With e2 left in the error, z2 would not be a valid instrument.
    options, data = COVARIANCES[kind], data.assign(y=data.y + data.e2)
    for end in rf.iv(ONE, data).fit(**options).conf_int(0.1, "anderson-rubin").loc["e1"]:
        reduced = rf.ols("rest ~ x + z1 + z2", data.assign(rest=data.y - end * data.e1))
        assert_allclose(reduced.fit(**options).f_test("z1 = 0, z2 = 0").pvalue, 0.1, 1e-7)


def test_an_invalid_instrument_empties_the_anderson_rubin_set(data):
    # The least F over all slopes is the smaller root of LIML's eigenproblem.
    fits = [
        [rf.ols(f"{v} ~ {z}", data).fit().resid for v in ("y", "e1")] for z in ("x", "x + z1 + z2")
    ]
    ratio = np.linalg.eigvals(np.linalg.solve(np.cov(fits[1]), np.cov(fits[0]))).min()
    assert (ratio - 1) * 116 / 2 > stats.f.isf(0.1, 2, 116)
    with pytest.warns(rf.RegressionWarning, match="is empty"):
        assert rf.iv(ONE, data).fit().conf_int(0.1, "anderson-rubin").isna().all(axis=None)


def test_weak_instruments_warn_and_bound_nothing(data):
    with pytest.warns(rf.RegressionWarning, match="weak: the first-stage F is .* for e1"):
        result = rf.iv("y ~ x | e1 ~ w", data).fit()
    with pytest.warns(rf.RegressionWarning, match="not one finite interval"):
        assert result.conf_int(method="anderson-rubin").loc["e1"].tolist() == [-np.inf, np.inf]


@may_be_weak
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}])
def test_weak_instruments_widen_the_errors_to_the_anderson_rubin_set(options):
    z, x, u, v = np.random.default_rng(0).normal(size=(4, 200))
    e = 0.14 * z + x + u + v
    data = pd.DataFrame({"z": z, "x": x, "e": e, "y": e + u})
    model = rf.iv("y ~ x | e ~ z", data)
    result, usual = model.fit(**options), model.fit(weak_instruments="warn", **options)
    assert 4 < result.first_stage_f < 10
    assert_allclose(result.params, usual.params)
    # The farther end of the interval is where the instrument just explains what is left.
    ends = result.conf_int().loc["e"]
    tests = [rf.ols("y ~ x + z", data.assign(y=data.y - b * e)).fit(**options) for b in ends]
    assert_allclose(max(test.pvalues["z"] for test in tests), 0.05, 1e-6)
    assert_allclose(result.slopes("e")["std_error"], result.bse["e"])
    # The prediction at the means does not depend on the slope of e.
    centre = data.mean().to_dict()
    assert_allclose(*(fit.get_prediction(centre).se_mean for fit in (result, usual)))


@may_be_weak
def test_errors_are_infinite_if_the_instruments_bound_nothing(data, tmp_path):
    model = rf.iv("y ~ x | e1 ~ w", data)
    model.fit().save(tmp_path / "model.json")
    for result in (model.fit(), rf.load(tmp_path / "model.json")):
        assert result.conf_int().loc["e1"].tolist() == [-np.inf, np.inf]
        assert (result.pvalues["e1"], result.f_test("e1 = 5").pvalue) == (1, 1)
        assert np.isposinf(result.get_prediction(data[:2]).se_mean).all()
    # Of a joint test there remains the part that is uncorrelated with the slope of e1.
    usual = model.fit(weak_instruments="warn")
    remains = usual.fvalue - usual.tvalues["e1"] ** 2 / 2
    assert_allclose(model.fit().fvalue, remains, 1e-6)
    assert model.fit(weak_instruments="warn").bse.notna().all()


def test_instruments_that_cannot_tell_two_regressors_apart_are_weak(data):
    with pytest.warns(rf.RegressionWarning, match="a combination of e1, twin"):
        rf.iv("y ~ x | e1 + twin ~ z1 + z2", data.assign(twin=data.e1 + data.w)).fit()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | e1 + e2 ~ z1", "2 endogenous regressors .* 1 excluded instrument"),
        ("y ~ x | e1 ~ I(2 * x)", "already in the model"),
        ("y ~ x | firm | e1 ~ I(firm > 3)", "already in the model"),
        ("y ~ x + e1 | x", "Too few instruments"),
        ("y ~ x + e1", "no instruments"),
        ("y ~ x + e1 | e1 ~ z1", "both endogenous and exogenous"),
        ("y ~ x | e1 ~ z1 | e2 ~ z2", "too many parts"),
        ("y ~ x | e1 ~ z1^z2", "crosses groups"),
    ],
)
def test_what_is_not_identified_or_not_clear_is_refused(data, formula, message):
    with pytest.raises(rf.Error, match=message):
        rf.iv(formula, data).fit()


def test_aliased_columns_are_named(data):
    with pytest.warns(rf.RegressionWarning) as caught:
        result = rf.iv("y ~ x + I(2 * x) | e1 ~ z1 + z2 + I(z1 - z2)", data).fit()
    assert ["I(z1 - z2)" in str(w.message) for w in caught] == [True, False]
    assert_allclose(result.tidy().dropna(), rf.iv(ONE, data).fit().tidy(), 1e-9)


@pytest.mark.parametrize("formula", [ONE, "y ~ x | firm + year | e1 ~ z1 + z2"])
def test_a_perfect_fit_has_no_tests(data, formula):
    with pytest.warns(rf.RegressionWarning, match="perfect"):
        result = rf.iv(formula, data[3:].assign(y=3 + 2 * data.e1 - data.x)).fit()
    assert_allclose(result.params[["x", "e1"]], [-1, 2], 1e-12)
    assert result.diagnostics().statistic.isna().tolist() == [False, True, True]


def test_a_result_answers_without_the_instruments(data):
    model = copy.deepcopy(rf.iv(ONE, data))
    result = pickle.loads(pickle.dumps(model.fit(cluster="firm")))
    assert_allclose(result.predict({"x": 1, "e1": 2}), result.params @ [1, 1, 2])
    assert_allclose(result.slopes("e1").std_error, result.bse["e1"])
    assert_allclose(result.anova().loc["e1", "F"], result.tvalues["e1"] ** 2)
    assert "Instrumented: e1. Excluded instruments: z1, z2." in result.summary2().notes
    resampled = model.fit(cov_type="bootstrap", cov_kwds={"reps": 60})
    assert_allclose(resampled.bse, result.HC1_se, 0.3)


def test_anderson_rubin_inverts_the_test_of_cr2(data):
    options = {"cov_type": "CR2", "cluster": "firm"}
    ends = rf.iv(ONE, data).fit(**options).conf_int(0.001, method="anderson-rubin").iloc[0]
    for end in ends:
        reduced = rf.ols("left ~ x + z1 + z2", data.assign(left=data.y - end * data.e1))
        assert_allclose(reduced.fit(**options).f_test("z1 = 0, z2 = 0").pvalue, 0.001)


def test_checks_in_chunks(data):
    chunked = rf.iv(ONE, lambda: [data[:40], data[40:]]).fit()
    pd.testing.assert_frame_equal(chunked.diagnostics(), rf.iv(ONE, data).fit().diagnostics())


@pytest.fixture
def confounded():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 4)), columns=list("zuvm"))
    data["e"] = 2 + data.z + 0.8 * data.u + 0.6 * data.v
    return data.assign(y=data.e + data.u, t=range(4000))


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("y ~ I(e**2) | e ~ z", r"e \+ I\(e ?\*\* ?2\) ~ z \+ I\(z \*\* 2\)"),
        ("y ~ m + m:e | e ~ z", r"e \+ m:e ~ z \+ m:z"),
        ("y ~ I(e > 2) + [e ~ z]", "cannot be exogenous"),
        ("y ~ ns(e, 2) | exp(e) ~ z", "cannot be exogenous"),
        ("y ~ e * m | z + m + e:m", r"e \+ e:m ~ z \+ m:z"),
    ],
)
def test_a_function_of_an_endogenous_column_is_not_exogenous(confounded, formula, advice):
    with pytest.raises(rf.FormulaError, match=advice):
        rf.iv(formula, confounded).fit()


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1 | e + I(e**2) ~ z + I(z**2)",
        "y ~ m | e + m:e ~ z + m:z",
        "y ~ l(e) | e ~ z",
        "y ~ e.shift(1) | e ~ z",
    ],
)
def test_instrumented_functions_and_lags_of_an_endogenous_column(confounded, formula):
    res = rf.iv(formula, confounded, panel="t").fit()
    truth = res.params.index == "e"
    assert (abs(res.params - truth) < 3 * res.bse).all()
