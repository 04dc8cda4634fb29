"""mnlogit and ordinal, against statsmodels and the R values of reference/categories.R."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "categories.json").read_text())
FORMULA = "Sat ~ Infl + Type + Cont"
MODELS = pytest.mark.parametrize("model", [rf.mnlogit, rf.ordinal], ids=["mnlogit", "ordinal"])


@pytest.fixture(scope="module")
def housing():
    d = rf.datasets.load("MASS::housing").reset_index(drop=True)
    levels = ["Low", "Medium", "High"]
    return d.assign(
        Sat=pd.Categorical(d.Sat, levels, ordered=True),
        Infl=pd.Categorical(d.Infl, levels),
        Cont=pd.Categorical(d.Cont, ["Low", "High"]),
        shift=(d.index + 1) % 5 / 4,
    )


@pytest.fixture(scope="module")
def people(housing):
    d = housing.loc[housing.index.repeat(housing.Freq)].reset_index(drop=True)
    return d.assign(block=(d.index + 1) % 40)


@pytest.fixture
def sample():
    random = np.random.default_rng(5)
    d = pd.DataFrame({"x": random.normal(size=150), "g": np.resize(list("abc"), 150)})
    return d.assign(y=np.digitize(d.x + random.logistic(size=150), [-1, 0, 1]) * 10)


def table(result):
    return result.tidy()[["estimate", "std_error"]]


def test_mnlogit_has_statsmodels_numbers_and_shapes(sample):
    ours, theirs = (
        rf.mnlogit("y ~ g + x", sample).fit(),
        smf.mnlogit("y ~ g + x", sample).fit(disp=0),
    )
    for name in ("params", "bse", "tvalues", "pvalues"):
        assert_frame_equal(getattr(ours, name), getattr(theirs, name), rtol=1e-8)
    assert_frame_equal(ours.conf_int(), theirs.conf_int(), rtol=1e-8)
    assert_frame_equal(ours.cov_params(), theirs.cov_params(), rtol=1e-8)
    for name in "llf llnull llr_pvalue aic bic prsquared df_model df_resid".split():
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-7, err_msg=name)
    assert_allclose(ours.predict(sample), theirs.predict(sample), 1e-8)
    assert_allclose(ours.resid, pd.get_dummies(sample.y) - theirs.predict(), 1e-8)
    assert ours.predict().columns.tolist() == [0, 10, 20, 30]
    assert_allclose(ours.pred_table(), theirs.pred_table())


def test_mnlogit_has_statsmodels_sandwich(sample):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(150) % 25}}
    ours = rf.mnlogit("y ~ x", sample).fit(**options)
    assert_allclose(ours.bse, smf.mnlogit("y ~ x", sample).fit(disp=0, **options).bse, 1e-8)


def test_mnlogit_with_a_reference_agrees_with_nnet(housing):
    ours = rf.mnlogit(FORMULA, housing, reference="Medium", freq_weights="Freq").fit()
    r = R["multinomial"]
    assert_allclose(table(ours).T, [r["coef"], r["se"]], atol=1e-6)
    assert_allclose([ours.llf, ours.aic], [r["llf"], r["aic"]], 1e-10)
    assert_allclose(ours.predict(housing.iloc[[0, 19, 71]]), r["probs"], 1e-6)
    assert_allclose(ours.anova()["chi2"], r["anova"], 1e-8)
    assert ours.tidy().index[-1] == "Sat=High:Cont[T.High]"


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "loglog"])
def test_ordinal_agrees_with_polr_and_clm(housing, link):
    ours = rf.ordinal(FORMULA, housing, link=link, offset="shift", freq_weights="Freq").fit()
    r = R["ordinal"][link]
    assert_allclose(ours.params, r["polr"], atol=1e-6)
    assert_allclose(table(ours).T, [r["coef"], r["se"]], 1e-8)
    assert_allclose([ours.llf, ours.llnull], [r["llf"], r["llnull"]], 1e-10)
    assert ours.params.index[-2:].tolist() == ["Low|Medium", "Medium|High"]


def test_ordinal_inference_agrees_with_r(housing, people):
    ours, r = rf.ordinal(FORMULA, housing, freq_weights="Freq").fit(), R["proportional_odds"]
    predicted = ours.get_prediction(housing.iloc[[0, 19, 71]])
    assert_allclose(predicted.predicted_mean, r["probs"], 1e-8)
    assert_allclose(predicted.se_mean, r["probs_se"], 1e-8)
    assert_allclose(predicted.conf_int()[:, 0], np.ravel(r["probs_low"]), 1e-8)
    assert_allclose(ours.anova()["chi2"], r["anova"], 1e-8)
    # R interpolates its profile.
    assert_allclose(ours.conf_int(method="profile")[:6], r["profile"], atol=1e-5)
    test = ours.diagnostics().loc["Proportional odds"]
    assert (test.statistic, test.df) == (pytest.approx(r["score_test"], 1e-8), 6)
    clustered = rf.ordinal(FORMULA, people).fit(cluster="block")
    assert_allclose(clustered.bse, r["cluster"], 1e-5)


def test_two_levels_are_a_logit(sample):
    logit = smf.logit("b ~ x", sample.assign(b=1 * (sample.y > 10))).fit(disp=0)
    assert_allclose(rf.mnlogit("y > 10 ~ x", sample).fit().params[0], logit.params, 1e-8)
    ordinal = rf.ordinal("y > 10 ~ x", sample).fit()
    assert_allclose(ordinal.params, [logit.params.x, -logit.params.Intercept], 1e-8)


def test_ordinal_cuts_do_not_need_an_intercept_in_the_formula(sample):
    fits = [rf.ordinal(f"y ~ {lead} g + x", sample).fit() for lead in ("", "0 +")]
    assert_frame_equal(*map(table, fits))


@MODELS
def test_units_and_origins_change_nothing(sample, model):
    far = sample.assign(x=sample.x * 1e5 + 1e11)
    plain, moved = (model("y ~ g + x + I(x**2)", d).fit() for d in (sample, far))
    assert moved.llf == pytest.approx(plain.llf, 1e-9)
    assert_allclose(moved.get_prediction().se_mean, plain.get_prediction().se_mean, 1e-7)


@MODELS
def test_weights_repeats_and_chunks_agree(housing, people, model):
    whole = model(FORMULA, people).fit()
    chunks = model(FORMULA, lambda: (people[i : i + 900] for i in (0, 900))).fit()
    for other in (model(FORMULA, housing, freq_weights="Freq").fit(), chunks):
        assert_frame_equal(table(other), table(whole), rtol=1e-9)
        assert other.bic == pytest.approx(whole.bic, 1e-12)
    assert_frame_equal(pickle.loads(pickle.dumps(whole)).predict(housing), whole.predict(housing))


@MODELS
def test_aliased_column_is_nan_and_so_are_rows_that_need_it(sample, model):
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        ours = model("y ~ x + z", sample.assign(z=2 * sample.x + 1)).fit()
    assert_frame_equal(table(ours).dropna(), table(model("y ~ x", sample).fit()), rtol=1e-9)
    with pytest.warns(rf.RegressionWarning, match="1 row get"):
        predicted = ours.predict({"x": [1, 1], "z": [3, 0]})
    assert predicted.isna().all(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("absent", [0, 20], ids=["the reference", "another level"])
def test_mnlogit_with_an_empty_cell_predicts_the_shares(sample, absent):
    d = sample[(sample.g != "b") | (sample.y != absent)]
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        ours = rf.mnlogit("y ~ g", d).fit()
    infinite = [np.inf] * 3 if absent == 0 else [0, -np.inf, 0]
    assert ours.params.loc["g[T.b]"].where(np.isinf, 0).tolist() == infinite
    shares, sizes = pd.crosstab(d.g, d.y, normalize="index"), d.groupby("g").size()
    predicted = ours.get_prediction({"g": list("abc")})
    assert_allclose(predicted.predicted_mean, shares, atol=1e-10)
    errors = np.sqrt((shares * (1 - shares)).div(sizes, axis=0))
    # With a probability at 0, the errors of that level would be too small.
    errors.loc["b"] = np.nan
    assert_allclose(predicted.se_mean, errors, atol=1e-9)


def test_ordinal_with_a_group_at_the_top_fits_the_rest(sample):
    d = sample.assign(top=1.0 * (sample.g != "c"), y=sample.y.where(sample.g == "c", 30))
    with pytest.warns(rf.RegressionWarning, match="no finite estimate for top "):
        ours = rf.ordinal("y ~ top + x", d).fit()
    rest = rf.ordinal("y ~ x", d[d.top == 0]).fit()
    assert ours.params["top"] == np.inf
    assert_frame_equal(table(ours)[1:], table(rest), rtol=1e-8)
    predicted = ours.predict({"top": [0, 1], "x": [0.3, 0.3]})
    assert_allclose(predicted, [rest.predict({"x": [0.3]}).iloc[0], [0, 0, 0, 1]], atol=1e-10)


@MODELS
def test_complete_separation_raises(sample, model):
    with pytest.raises(rf.SeparationError, match="perfectly by x"):
        model("y ~ x", sample.assign(y=np.digitize(sample.x, [-0.5, 0.5]))).fit()


@MODELS
def test_an_empty_level_is_left_out_with_a_note(housing, model):
    ours = model(FORMULA, housing, freq_weights="Freq", subset="Sat != 'Medium'").fit()
    assert ours.predict().columns.tolist() == ["Low", "High"]
    assert "Medium" in str(ours.summary2()).split("Notes")[1]


def test_equations(sample):
    lines = rf.mnlogit("y ~ x", sample).fit().equation().splitlines()
    assert [line.split(")) = ")[0] for line in lines] == [
        f"log(P(y = {level}) / P(y = 0" for level in (10, 20, 30)
    ]
    ordinal = rf.ordinal("y ~ x", sample).fit()
    assert ordinal.equation() == f"cut_j - logit(P(y <= j)) = {ordinal.params.x:.4g} * x"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        pytest.param(lambda d: rf.ordinal("g ~ x", d), "no declared order", id="text"),
        pytest.param(lambda d: rf.ordinal("y ~ x", d, link="log"), "Unknown link", id="link"),
        pytest.param(
            lambda d: rf.mnlogit("g ~ x", d, reference="z"), "not a level", id="reference"
        ),
        pytest.param(lambda d: rf.mnlogit("g ~ x", d, offset="x"), "offset", id="offset"),
        pytest.param(lambda d: rf.mnlogit("y ~ x | g", d), "Absorbing", id="bar"),
        pytest.param(lambda d: rf.mnlogit("y ~ x", d[d.y == 0]), "every fitted row", id="constant"),
    ],
)
def test_refusals(sample, call, message):
    with pytest.raises(rf.Error, match=message):
        call(sample).fit()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda d: rf.mnlogit("y ~ x + g", d, reference=20), id="mnlogit"),
        pytest.param(lambda d: rf.ordinal("y ~ x + g", d, link="cloglog"), id="ordinal"),
    ],
)
def test_validate(sample, make):
    assert make(sample).fit().validate().ok


def test_slopes_of_each_level_agree_with_statsmodels(sample):
    ours = rf.mnlogit("y ~ x", sample).fit().slopes("x")
    theirs = smf.mnlogit("y ~ x", sample).fit(disp=0).get_margeff()
    assert_allclose(ours[["estimate", "std_error"]].T, [*theirs.margeff, *theirs.margeff_se], 1e-7)


def test_contrasts_of_each_level_agree_with_marginaleffects(housing):
    ours = rf.mnlogit(FORMULA, housing, freq_weights="Freq").fit().slopes("Cont")
    r = R["multinomial"]
    expected = [
        [r[name][level] for level in ("Low", "Medium", "High")] for name in ("slopes", "slopes_se")
    ]
    assert_allclose(ours[["estimate", "std_error"]].T, expected, 1e-4)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "loglog"])
def test_errors_of_ordinal_slopes_follow_the_delta_method(sample, link):
    ours = rf.ordinal("y ~ x", sample, link=link).fit()
    distribution = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
    density = distribution.get(link, stats.gumbel_r).pdf

    def slopes(params):
        at_cuts = density(params[1:] - params[0] * sample[["x"]].to_numpy()).mean(axis=0)
        return -params[0] * np.diff([0, *at_cuts, 0])

    params = ours.params.to_numpy()
    jacobian = approx_fprime(params, slopes, centered=True)
    errors = np.sqrt(np.diag(jacobian @ ours.cov_params().to_numpy() @ jacobian.T))
    assert_allclose(ours.slopes()[["estimate", "std_error"]].T, [slopes(params), errors], 1e-6)


def test_the_linear_prediction_has_statsmodels_column_for_the_reference(housing):
    data = housing.assign(y=housing.Sat.cat.codes)
    ours = rf.mnlogit("y ~ Freq", data).fit()
    theirs = smf.mnlogit("y ~ Freq", data).fit(disp=0)
    assert_allclose(ours.predict(data, which="linear"), theirs.predict(data, which="linear"))
    assert_allclose(ours.fittedvalues, theirs.model.exog @ theirs.params.to_numpy())
