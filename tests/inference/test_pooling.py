"""Pooled fits, against mice's pool and D1 on the same completed data sets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support import close, reference

import regformula as rf

R = reference("imputed")
FRAMES = [pd.DataFrame(columns) for columns in R["sets"]]
SETS = rf.Imputed(FRAMES)
LINEAR, LOGIT = "y ~ x + z + g", "b ~ x + z + g"
NEW = pd.DataFrame({"x": [40, 60], "z": [0, 1], "g": ["a", "c"]})
NO_SMALL_SAMPLES = {"few_clusters": False}


def columns(result):
    """Return the estimates, their standard errors and their degrees of freedom."""
    return np.c_[result.params, result.bse, result._fit.coefficients.df]


def by_hand(estimates, errors):
    estimates, errors = np.array(estimates, dtype=float), np.array(errors, dtype=float)
    between = (1 + 1 / len(estimates)) * estimates.var(axis=0, ddof=1)
    return estimates.mean(axis=0), np.sqrt(np.mean(errors**2, axis=0) + between)


@pytest.mark.parametrize(
    ("name", "function", "formula"),
    [
        ("linear", rf.ols, LINEAR),
        ("logit", rf.logit, LOGIT),
        ("spline", rf.ols, "y ~ ns(x, 3)"),
        ("cox", rf.coxph, "Surv(t, b) ~ x + z + g"),
    ],
)
def test_coefficients_are_those_of_pool(name, function, formula):
    result = function(formula, SETS).fit()
    close(np.c_[columns(result), result.fmi], R[name]["table"], 1e-6)


@pytest.mark.parametrize(
    ("name", "function", "formula"), [("linear", rf.ols, LINEAR), ("logit", rf.logit, LOGIT)]
)
def test_joint_tests_are_d1(name, function, formula):
    result, expected = function(formula, SETS).fit(), R["d1"][name]
    test = result.f_test("g[T.b] = 0, g[T.c] = 0")
    close([test.fvalue, test.df_num, test.df_denom, test.pvalue], expected, 1e-6)
    close(result.anova().loc["g", ["F", "df", "df_denom", "PR(>F)"]], expected, 1e-6)
    nested = rf.anova(result.update(". ~ . - g"), result)
    close(nested.loc[1, ["F", "df_diff", "df_denom", "Pr(>F)"]], expected, 1e-6)


def test_the_overall_test_and_type_3():
    result = rf.ols(LINEAR, SETS).fit()
    close([result.fvalue, result.f_pvalue], np.take(R["d1"]["overall"], [0, 3]), 1e-7)
    table = rf.ols("y ~ z * g", SETS).fit().anova(3)
    # mitml differentiates its restrictions numerically.
    close(table.loc["z", "F"], R["d1"]["type3"][0], 1e-7)


def test_clusters_and_a_surveys_imputed_domain():
    clustered = rf.ols(LINEAR, SETS).fit(cluster="unit", cov_kwds=NO_SMALL_SAMPLES)
    close(columns(clustered), R["clustered"])
    survey = rf.Survey(weights="w", strata="stratum", clusters="unit")
    domain = rf.ols(LINEAR, SETS, survey=survey, subset="x > 40").fit(cov_kwds=NO_SMALL_SAMPLES)
    close(columns(domain), R["survey"])


def test_slopes_and_means_are_pooled_from_each_sets_own_rows():
    heads, logit = ["estimate", "std_error", "df"], rf.logit(LOGIT, SETS).fit()
    slopes = logit.slopes(interval="wald").loc[["g[T.b]", "g[T.c]", "x", "z"]]
    close(slopes[heads], R["slopes"], 1e-5)
    close(rf.ols(LINEAR, SETS).fit().means("g", over="rows")[heads], R["standardised"])
    close(logit.means("g", which="linear")[heads[:2]], R["grid"], 1e-6)


def test_predictions_survive_saving_and_pickling(tmp_path):
    result = rf.ols(LINEAR, SETS).fit()
    result.save(tmp_path / "fit.json")
    for own in (result, rf.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(result))):
        found = own.get_prediction(NEW)
        close(np.c_[found.predicted_mean, found.se_mean], np.array(R["predictions"])[:, :2])
        close(own.anova().loc["g", "PR(>F)"], R["d1"]["linear"][3], 1e-6)
        assert str(own) == str(result)
    close(result.predict(), np.mean([rf.ols(LINEAR, d).fit().predict() for d in FRAMES], axis=0))
    assert "Rubin's rules" in str(rf.compare([result, rf.ols(LINEAR, FRAMES[0]).fit()]))


FITS = {
    "weights": lambda d: rf.logit(LOGIT, d, sampling_weights=FRAMES[0]["w"].to_numpy()).fit(),
    "CR2": lambda d: rf.ols(LINEAR, d).fit(cluster="unit", cov_type="CR2"),
    "no intercept": lambda d: rf.ols("y ~ 0 + g + x", d).fit(cov_type="HC3"),
    "powers": lambda d: rf.ols("y ~ I(x + 2000) + I((x + 2000)**2)", d).fit(),
    "absorbed": lambda d: rf.ols("y ~ x + g | unit", d, subset="x > 45").fit(),
    "aliased": lambda d: rf.ols("y ~ x + g + I(2 * x)", d).fit(),
    "separated": lambda d: rf.logit("I(b * (g != 'c')) ~ x + g", d).fit(),
    "multinomial": lambda d: rf.mnlogit("g ~ x + y", d).fit(),
    "ordinal": lambda d: rf.ordinal("stratum ~ x + g", d).fit(),
    "mixed": lambda d: rf.mixedlm(LINEAR + " + (1 | unit)", d).fit(),
    "instruments": lambda d: rf.iv("t ~ g | y ~ z", d).fit(),
    "curve": lambda d: rf.nls("y ~ a * x**p", d, {"a": 0.1, "p": 1}).fit(),
}


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_any_model_follows_rubins_rules(fit):
    pooled, each = fit(SETS), [fit(frame) for frame in FRAMES]
    with np.errstate(invalid="ignore"):
        expected = by_hand([own.params for own in each], [own.bse for own in each])
    close([pooled.params, pooled.bse], expected, 1e-5)
    assert "FMI" in str(pooled)


def test_absorbed_effects_and_survival_curves_are_pooled():
    new = NEW.assign(unit=[1, 2])
    each = [rf.ols("y ~ x + g | unit", frame).fit().predict(new) for frame in FRAMES]
    close(rf.ols("y ~ x + g | unit", SETS).fit().predict(new), np.mean(each, axis=0))
    cox = "Surv(t, b) ~ x + g"
    curves = [rf.coxph(cox, frame).fit().survival(NEW, [1.0]) for frame in FRAMES]
    logs = [np.log(own["survival"]) for own in curves]
    errors = [
        own["std_error"] / own["survival"] / log for own, log in zip(curves, logs, strict=True)
    ]
    mean, error = by_hand(np.log(np.negative(logs)), errors)
    pooled = rf.coxph(cox, SETS).fit().survival(NEW, [1.0])
    close(pooled["survival"], np.exp(-np.exp(mean)))
    close(pooled["std_error"], error * np.exp(mean) * pooled["survival"])


def test_a_level_that_one_set_lacks_has_no_estimate():
    lacking = FRAMES[0].assign(g=FRAMES[0]["g"].replace("c", "b"))
    frames = [lacking, *FRAMES[1:]]
    with pytest.warns(rf.RegressionWarning, match="In 1 of 5 sets: Aliased"):
        result = rf.ols(LINEAR, rf.Imputed(frames)).fit()
    assert np.isnan(result.params["g[T.c]"])
    each = [rf.ols(LINEAR, frame).fit().tidy().loc["g[T.b]"] for frame in frames]
    expected = by_hand([own["estimate"] for own in each], [own["std_error"] for own in each])
    close([result.params["g[T.b]"], result.bse["g[T.b]"]], expected)


def test_equal_sets_give_the_fit_of_one():
    pooled, single = (rf.logit(LOGIT, d).fit() for d in (rf.Imputed(FRAMES[:1] * 2), FRAMES[0]))
    close([pooled.params, pooled.bse], [single.params, single.bse])
    close(pooled.slopes()["std_error"], single.slopes()["std_error"])


def test_groups_are_pooled_unless_they_are_imputed():
    model = rf.ols("y ~ x", SETS)
    close(model.fit_by("stratum")[2].bse, rf.ols("y ~ x", SETS, subset="stratum == 2").fit().bse)
    with pytest.raises(rf.DataError, match="g is imputed"):
        model.fit_by("g")


def test_nothing_is_answered_from_one_set():
    result = rf.ols(LINEAR, SETS).fit()
    for ask in (lambda: result.resid, result.diagnostics, result.cross_validate, result.step):
        with pytest.raises((rf.Error, AttributeError), match="imputations"):
            ask()
    assert not hasattr(result, "aic")
    close(result.imputations[3].resid, rf.ols(LINEAR, FRAMES[3]).fit().resid, atol=1e-10)
    with pytest.raises(rf.Error, match="no standard errors to pool"):
        rf.lasso(LINEAR, SETS).fit(penalty=0.1)
    with pytest.raises(rf.DataError, match="its own matrix"):
        rf.design_matrix("x", SETS)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (FRAMES[:1], "two or more"),
        ([FRAMES[0], FRAMES[1][1:]], "119 rows"),
        ([FRAMES[0], FRAMES[1].drop(columns="z")], "has 'z'"),
    ],
)
def test_sets_must_be_alike(sets, message):
    with pytest.raises(rf.DataError, match=message):
        rf.Imputed(sets)
