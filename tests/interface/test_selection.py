"""Stepwise choice, cross-validation, Box-Cox and rescaled coefficients, against R."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, stats
from support import close, reference

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "selection.json").read_text())
LINEAR = "bwt ~ (age + lwt + smoke)^2 + race + ptl + ht + ui + ftv"
LOGIT = "low ~ age * smoke + lwt + race + ptl + ht + ui + ftv"


@pytest.fixture(scope="module")
def births():
    data = rf.datasets.load("MASS::birthwt").reset_index(drop=True)
    return data.assign(race=data.race.astype("category"), fold=(data.index + 1) % 5)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("aic", {}),
        ("bic", {"criterion": "bic"}),
        ("forward", {"direction": "forward"}),
        ("logit", {}),
    ],
)
def test_step_chooses_as_r_does(births, case, options):
    model = rf.logit(LOGIT, births) if case == "logit" else rf.ols(LINEAR, births)
    res = model.fit().step(**options)
    assert set(res.anova().index) - {"Residual"} == set(R["steps"][case]["terms"])
    close(res.llf, R["steps"][case]["loglik"], 1e-8)
    assert "stepwise" in str(res)


def test_step_keeps_one_set_of_rows_and_the_covariance(births):
    gappy = births.assign(ftv=births.ftv.mask(births.index < 9))
    res = rf.ols("bwt ~ ftv + ui", gappy).fit(cov_type="HC3").step()
    close(res.bse, smf.ols("bwt ~ ui", births[9:]).fit(cov_type="HC3").bse)
    assert "Dropped 9 rows" in str(res)


def test_gamma_models_are_compared_at_one_dispersion(births):
    theirs, formula = reference("robust_tests"), "bwt ~ age + lwt + smoke + ptl + ht + ui + ftv"
    full = rf.glm(formula, births, family="gamma", link="log").fit()
    smaller = rf.glm(f"{formula} - smoke", births, family="gamma", link="log").fit()
    close(full.compare_lr_test(smaller)[0], theirs["gamma_without_smoke"], 1e-6)
    assert list(full.step().params.index[1:]) == theirs["gamma_terms"]


def test_step_keeps_noise_as_seldom_with_clusters():
    rng, g, kept = np.random.default_rng(0), np.repeat(np.arange(30), 20), []
    for _ in range(100):
        data = {
            "g": g,
            "w": rng.normal(size=30)[g],
            "y": rng.normal(size=30)[g] + rng.normal(size=600),
        }
        kept.append("w" in rf.ols("y ~ w", data).fit(cluster="g").step().params)
    assert 0.06 < np.mean(kept) < 0.26


@pytest.mark.parametrize("direction", ["backward", "both", "forward"])
@pytest.mark.parametrize("model", [rf.ols, rf.logit])
def test_step_among_many_terms_equals_fitting_every_move(model, direction, monkeypatch):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(300, 20)) + rng.normal(size=(300, 1))).add_prefix("x")
    formula = f"y ~ {' + '.join(data.columns)} + f"
    data = data.assign(y=1 * (data.x0 - data.x1 / 2 > rng.logistic(size=300)), f=list("abc") * 100)
    full = model(formula, data).fit()
    quick = full.step(direction=direction)
    monkeypatch.setattr("regformula.interface.stepwise._MOST_MOVES_TO_FIT", 100)
    assert list(quick.steps.index) == list(full.step(direction=direction).steps.index)


def test_step_compares_mixed_models_by_maximum_likelihood(panel):
    data = panel.dropna()
    res = rf.mixedlm("y ~ x + w + (1 | firm)", data).fit().step()
    close(res.steps.iloc[0], rf.mixedlm("y ~ x + w + (1 | firm)", data).fit(reml=False).aic)


@pytest.mark.filterwarnings("ignore:.*extrapolated")
def test_each_fold_learns_its_own_transforms(births):
    linear = rf.ols("bwt ~ ns(lwt, 3) + race", births).fit().cross_validate("fold")
    close(linear["rmse"], R["folds"]["rmse"])
    logit = rf.logit("low ~ scale(lwt) + race", births).fit().cross_validate("fold")
    close(logit["log_loss"], R["folds"]["log_loss"], 1e-7)


def test_leave_one_out_is_statsmodels_press(births):
    table = rf.ols("bwt ~ poly(lwt, 2) + race", births).fit().cross_validate("loo")
    press = smf.ols("bwt ~ lwt + I(lwt**2) + race", births).fit().get_influence().resid_press
    close(table["rmse"], np.abs(press))
    close(table.attrs["rmse"], np.sqrt(np.mean(press**2)))
    refits = rf.glm("bwt ~ lwt + I(lwt**2) + race", births[:150:4]).fit().cross_validate("loo")
    exact = smf.ols("bwt ~ lwt + I(lwt**2) + race", births[:150:4]).fit().get_influence()
    close(refits["rmse"], np.abs(exact.resid_press), 1e-7)


def test_folds_keep_clusters_whole_and_count_lost_rows(births):
    res = rf.ols("bwt ~ lwt", births).fit(cluster="race")
    assert sorted(res.cross_validate(3)["nobs"]) == sorted(births.race.value_counts())
    with pytest.warns(rf.RegressionWarning, match="1 row could not be predicted"):
        table = rf.ols("bwt ~ C(ptl)", births).fit().cross_validate("fold")
    assert table["nobs"].sum() == len(births) - 1


def test_boxcox():
    trees = rf.datasets.load("datasets::trees")
    power = rf.ols("Volume ~ log(Height) + log(Girth)", trees).fit().boxcox()
    close([power.lmbda, *power.interval], R["boxcox"], 0, 1e-5)  # R's grid has steps of 1e-5.
    x, y = power.plot().axes[0].lines[0].get_data()
    assert abs(x[np.argmax(y)] - power.lmbda) <= x[1] - x[0]
    with pytest.raises(rf.DataError, match="zero or negative"):
        rf.ols("I(Volume - 20) ~ Height", trees).fit().boxcox()


def test_standardised_and_exponentiated_coefficients(births):
    table = rf.ols("bwt ~ lwt + smoke", births).fit().tidy(standardize=True)
    close(table.iloc[1:, :2], R["standardized"])
    assert table.loc["Intercept", "estimate"] == 0
    ours = rf.negativebinomial("ftv ~ age", births).fit().tidy(exponentiate=True)
    theirs = smf.negativebinomial("ftv ~ age", births).fit(disp=0, method="newton")
    close(ours[["conf_low", "conf_high"]][:2], np.exp(theirs.conf_int()[:2]), 1e-6)
    close(ours.loc["alpha", "estimate"], theirs.params["alpha"], 1e-6)


def test_unseen_levels_are_counted_if_asked(births):
    res = rf.ols("bwt ~ C(ptl)", births[births.ptl < 2]).fit()
    with pytest.warns(rf.RegressionWarning, match="6 rows get NaN"):
        predicted = res.predict(births, unseen="nan")
    close(predicted, births.groupby("ptl").bwt.transform("mean").where(births.ptl < 2))


@pytest.mark.parametrize("q", [0.9, [0.23, 0.9]], ids=["one", "several"])
def test_quantiles_are_cross_validated_by_their_own_loss(q):
    engel = rf.datasets.load("quantreg::engel")
    is_out = np.arange(len(engel)) % 2 == 0
    table = rf.quantreg("foodexp ~ income", engel).fit(q=q).cross_validate(is_out)
    losses = []
    for level in np.atleast_1d(q):
        trained = smf.quantreg("foodexp ~ income", engel[~is_out]).fit(q=level)
        errors = (engel.foodexp - trained.predict(engel))[is_out]
        losses.append(np.where(errors > 0, level * errors, (level - 1) * errors).mean())
    close(table.loc[True, "check_loss"], np.mean(losses), 1e-5)


def test_tobit_is_cross_validated_on_what_is_recorded():
    affairs = rf.datasets.load("AER::Affairs")
    is_out = np.arange(len(affairs)) % 2 == 0
    table = rf.tobit("affairs ~ rating", affairs, right=7).fit().cross_validate(is_out)
    trained = rf.tobit("affairs ~ rating", affairs[~is_out], right=7).fit()
    errors = affairs.affairs.clip(0, 7) - trained.predict(affairs, which="observed")
    close(table.loc[True, "rmse"], np.sqrt(np.mean(errors[is_out] ** 2)))


def test_folds_that_predict_no_row_are_refused(births):
    with pytest.raises(rf.DataError, match="No row can be predicted"):
        rf.ols("bwt ~ age | fold", births).fit().cross_validate("fold")


@pytest.mark.parametrize("direction", ["backward", "forward"])
def test_strata_and_clusters_are_never_stepped_over(direction):
    lung = rf.datasets.load("survival::cancer")
    full = rf.coxph("Surv(time, status) ~ ph.ecog + meal.cal + strata(sex) + cluster(inst)", lung)
    chosen = full.fit().step(direction=direction)
    assert chosen.model.formula == "Surv(time, status) ~ ph.ecog + strata(sex) + cluster(inst)"


@pytest.mark.parametrize(
    ("family", "theirs"),
    [
        ("poisson", sm.families.Poisson()),
        (sm.families.Tweedie(var_power=1.5), sm.families.Tweedie(var_power=1.5)),
        (sm.families.Gamma(sm.families.links.Log()), sm.families.Gamma(sm.families.links.Log())),
    ],
    ids=["poisson", "tweedie", "gamma"],
)
def test_a_glm_is_cross_validated_by_deviance_too(births, family, theirs):
    table = rf.glm("age ~ lwt", births, family).fit().cross_validate("fold")
    for fold, out in births.groupby("fold"):
        rest = smf.glm("age ~ lwt", births.drop(out.index), family=theirs).fit(tol=1e-13)
        deviance = theirs.deviance(out.age, rest.predict(out))
        close(table.loc[fold, "deviance"], deviance / len(out), 1e-6)
    assert list(table) == ["rmse", "deviance", "nobs"]


@pytest.mark.parametrize("folds", [4, "loo"])
def test_a_table_of_counts_is_cross_validated_as_its_rows_are(births, folds):
    table = births[["low", "smoke", "ui"]].value_counts().rename("n").reset_index()
    rows = table.loc[table.index.repeat(table.n)].reset_index(drop=True)
    make = rf.ols if folds == "loo" else rf.logit
    counted = make("low ~ smoke + ui", table, freq_weights="n").fit().cross_validate(folds)
    expected = make("low ~ smoke + ui", rows).fit().cross_validate(folds)
    close(counted.attrs[counted.columns[0]], expected.attrs[counted.columns[0]])
    assert counted["nobs"].sum() == len(rows)


def test_the_groups_of_a_mixed_model_stay_whole():
    random = np.random.default_rng(0)
    school = np.repeat(range(5), [8, 12, 16, 20, 24])
    room, rater = np.arange(80) // 4, np.arange(80) % 8
    y = random.normal(size=(4, 80))
    y = y[0] + 2 * (y[1, school] + y[2, room] + y[3, rater])
    data = {"y": y, "school": school, "room": room, "rater": rater}
    nested = rf.mixedlm("y ~ (1 | room) + (1 | school)", data).fit()
    assert sorted(nested.cross_validate()["nobs"]) == [8, 12, 16, 20, 24]
    crossed = rf.mixedlm("y ~ (1 | rater) + (1 | school)", data).fit()
    with pytest.warns(rf.RegressionWarning, match="school whole, but not rater"):
        crossed.cross_validate()


def test_the_power_of_a_weighted_response_maximises_its_likelihood(d):
    def deviance(power):
        fit = sm.WLS(stats.boxcox(d.y, power), sm.add_constant(d.x), d.w).fit()
        return -2 * (fit.llf + (power - 1) * np.log(d.y).sum())

    expected = optimize.minimize_scalar(deviance, (-1, 1)).x
    close(rf.wls("y ~ x", d, weights="w").fit().boxcox().lmbda, expected, atol=1e-5)
