"""The lasso, ridge and the elastic net: against glmnet, and against their optimality conditions."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close, reference

import regformula as rf

GLMNET = reference("penalized")
TALL, WIDE = (pd.DataFrame(GLMNET["data"][shape]) for shape in ("tall", "wide"))
FAMILIES = ["gaussian", "binomial", "poisson"]


def formula_of(data, response="gaussian"):
    return f"{response} ~ {' + '.join(data.filter(regex='^x'))}"


FORMULA = formula_of(TALL)


def simulate(rows, columns, family="gaussian"):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1)) / 2
    eta = x[:, 0] - x[:, 1] / 2
    y = {
        "gaussian": eta + random.normal(size=rows),
        "binomial": 1 * (eta > random.logistic(size=rows)),
        "poisson": random.poisson(np.exp(eta / 2)),
    }
    names = [f"x{i}" for i in range(columns)]
    return pd.concat([pd.DataFrame(x, columns=names), pd.Series(y[family], name="y")], axis=1)


def check_optimal(res, free=("Intercept",)):
    """The score is the penalty's gradient where a coefficient is not 0, and no larger elsewhere."""
    x, y, b = res.model.exog, res.model.endog, res.params.to_numpy()
    is_penalised = ~res.params.index.isin(free)
    scales = np.where(is_penalised, x.std(axis=0), 1)
    score = x.T @ (y - res.predict().to_numpy()) / len(y) / scales
    strength = res.penalty * is_penalised * (len(b) - 1) / is_penalised.sum()
    unit = y.std() if res.family == "Gaussian" else 1
    l1, l2 = strength * res.l1_ratio, strength * (1 - res.l1_ratio) / unit
    net, is_zero = score - l2 * b * scales, b == 0
    close(net[~is_zero], (l1 * np.sign(b))[~is_zero], rtol=0, atol=1e-8 * y.std())
    assert (np.abs(net[is_zero]) <= l1[is_zero] + 1e-8 * y.std()).all()


def name_of(case):
    flags = ["crossed"] * case["crossed"] + ["origin"] * (not case["intercept"])
    return "-".join([case["shape"], case["family"], str(case["l1_ratio"]), *flags])


@pytest.mark.parametrize("case", GLMNET["cases"], ids=name_of)
def test_paths_and_cross_validation_are_glmnets(case):
    data = TALL if case["shape"] == "tall" else WIDE
    formula = formula_of(data, case["family"]) + ("" if case["intercept"] else " - 1")
    crossed = {"var_weights": "w", "offset": "shift"} if case["crossed"] else {}
    model = rf.lasso(formula, data, case["family"], case["l1_ratio"], case["free"], **crossed)
    res = model.fit(folds="fold")
    assert len(res.path) == case["length"]
    some = res.path.iloc[case["at"]]
    close(some.index, case["penalty"], 1e-6)
    close(some.deviance_explained, case["explained"], 1e-4, 1e-6)
    close(some[["cv_error", "cv_se"]].T, [case["cv_error"], case["cv_se"]], 2e-4)
    close(res.penalty, case["best"], 1e-6)
    # At its first penalty, glmnet rounds a ridge's small coefficients to 0.
    if case["l1_ratio"] or res.penalty < res.path.index[0]:
        close(res.params, case["params"][not case["intercept"] :], 1e-5, 1e-7)
    if case["shape"] == "tall":
        close(res.model.fit(penalty="cv-1se", folds="fold").penalty, case["within_1se"], 1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("l1_ratio", [1, 0.05, 0])
@pytest.mark.parametrize("shape", [(150, 12), (30, 400)])
def test_the_optimality_conditions_hold(family, l1_ratio, shape):
    model = rf.lasso("y ~ .", simulate(*shape, family), family, l1_ratio, unpenalized="x3")
    check_optimal(model.fit(penalty=0.003 if l1_ratio == 1 else 0.2), ("Intercept", "x3"))


@pytest.mark.parametrize("family", FAMILIES)
def test_powers_and_interactions_are_penalised_as_they_are_written(family):
    data = simulate(300, 3, family).assign(g=np.arange(300) % 11, x2=lambda d: 2000 + 10 * d.x2)
    res = rf.lasso("y ~ x0 * C(g) + x1 * x2 + I(x2**2)", data, family).fit(penalty=0.001)
    check_optimal(res)


@pytest.mark.parametrize("shape", [(60, 8), (20, 350)])
def test_ridge_and_its_degrees_of_freedom_have_a_closed_form(shape):
    data = simulate(*shape)
    res = rf.ridge("y ~ .", data).fit(penalty=0.7)
    x = data.drop(columns="y")
    z = ((x - x.mean()) / x.std(ddof=0)).to_numpy()
    solver = np.linalg.solve(z.T @ z + len(z) * 0.7 / data.y.std(ddof=0) * np.eye(shape[1]), z.T)
    close(res.params[1:], solver @ data.y / x.std(ddof=0), 1e-7)
    close(res.df_model, np.trace(z @ solver), 1e-7)


def test_no_penalty_is_the_ordinary_fit():
    close(rf.lasso(FORMULA, TALL).fit(penalty=0).params, smf.ols(FORMULA, TALL).fit().params, 1e-8)
    formula = formula_of(TALL, "binomial")
    theirs = smf.logit(formula, TALL).fit(disp=0)
    close(rf.ridge(formula, TALL, "binomial").fit(penalty=0).params, theirs.params, 1e-7)


def test_units_and_origins_change_only_the_coefficients_units():
    plain = rf.lasso(FORMULA, TALL).fit()
    moved = TALL.assign(x1=1e9 + 1e3 * TALL.x1, gaussian=1e6 + TALL.gaussian / 100)
    res = rf.lasso(FORMULA, moved).fit()
    close(res.penalty, plain.penalty / 100, 1e-6)
    close(res.params[["x1", "x2"]], plain.params[["x1", "x2"]] / [1e5, 100], 1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_frequencies_are_dealt_to_the_folds_as_repeated_rows_are(family):
    data = TALL.assign(n=1 + np.arange(len(TALL)) % 3)
    formula, repeated = formula_of(data, family), data.loc[data.index.repeat(data.n)]
    counted = rf.lasso(formula, data, family, freq_weights="n").fit()
    close(counted.path, rf.lasso(formula, repeated, family).fit().path, 1e-4, 1e-6)


def test_the_error_is_that_of_cross_validate_with_clusters_kept_whole():
    data = TALL.assign(id=np.arange(len(TALL)) // 4)
    res = rf.lasso(FORMULA, data).fit(cluster="id", seed=3)
    assert "Each cluster is dealt" in str(res)
    fixed = rf.lasso(FORMULA, data).fit(penalty=res.penalty, cluster="id")
    close(res.cv_error, fixed.cross_validate(seed=3).attrs["rmse"] ** 2, 1e-8)


def test_copies_of_a_row_in_other_folds_would_flatter_a_small_penalty():
    noise = simulate(40, 30).assign(y=np.random.default_rng(1).normal(size=40))
    copies = pd.concat([noise] * 4)
    model = rf.lasso("y ~ .", copies.reset_index(drop=True))
    assert model.fit(cluster=copies.index.to_numpy()).nonzero < 10 < model.fit().nonzero


def test_chunks_give_the_answer_of_memory():
    data = simulate(900, 4).assign(id=np.arange(900) // 30, g=np.arange(900) % 9, n=2)

    def chunks():
        return (data.iloc[start : start + 250] for start in range(0, 900, 250))

    formula = "y ~ x0 * x1 + x2 + x3 + C(g)"
    streamed, held = (rf.lasso(formula, rows, freq_weights="n") for rows in (chunks, data))
    close(streamed.fit(penalty=0.02).params, held.fit(penalty=0.02).params, 1e-8)
    close(streamed.fit(cluster="id").path, held.fit(cluster="id").path, 1e-8, 1e-12)
    # Single rows are dealt chunk by chunk, and so to other folds.
    close(streamed.fit().cv_error, held.fit().cv_error, 0.02)
    assert streamed.fit().path.equals(streamed.fit().path)
    with pytest.raises(rf.DataError, match="chunks"):
        rf.lasso("I(y > 0) ~ x0", chunks, "binomial").fit()


def test_a_level_that_one_fold_lacks_and_a_wild_row_leave_the_errors_finite():
    data = TALL.assign(g=["rare"] + ["common"] * 82, x1=np.r_[TALL.x1[:-1], 1e5])
    for family in FAMILIES:
        res = rf.lasso(f"{family} ~ x1 + x2 + g", data, family).fit()
        assert np.isfinite(res.path.cv_error).all()
        check_optimal(res)


def test_collinear_and_constant_columns_are_named():
    data = TALL.assign(twin=2 * TALL.x1, one=0.1)
    with pytest.warns(rf.RegressionWarning, match="collinear"):
        res = rf.lasso("gaussian ~ x1 + twin + x2", data).fit(penalty=0.1)
    close(res.fittedvalues, rf.lasso("gaussian ~ x1 + x2", data).fit(penalty=0.1).fittedvalues)
    with pytest.warns(rf.RegressionWarning, match="get 0: one"):
        assert rf.ridge("gaussian ~ x1 + one", data).fit().params["one"] == 0


def test_more_columns_than_other_models_take_need_no_square_matrix(tmp_path):
    data = simulate(20, 5200)
    tracemalloc.start()
    res = rf.lasso("y ~ .", data).fit(penalty=0.3)
    text, slope = str(res), res.slopes("x0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5200**2 * 8 / 3
    assert len(text.splitlines()) < 60
    close(slope["estimate"], [res.params["x0"]])
    check_optimal(res)
    res.save(tmp_path / "wide.json")
    close(rf.load(tmp_path / "wide.json").predict(data), res.predict())
    with pytest.raises(rf.Error, match="5,000.*rf.lasso"):
        rf.ols("y ~ .", data)


@pytest.fixture(scope="module")
def logistic():
    return rf.lasso("binomial ~ x1 * x2 + x3", TALL, "binomial").fit(penalty=0.002)


@pytest.mark.parametrize(
    "ask",
    [
        lambda res: res.bse,
        lambda res: res.pvalues,
        lambda res: res.conf_int(),
        lambda res: res.cov_params(),
        lambda res: res.t_test("x1 = 0"),
        lambda res: res.wald_test("x1 = 0"),
        lambda res: res.anova(),
        lambda res: res.diagnostics(),
        lambda res: res.vif(),
        lambda res: res.validate(),
        lambda res: res.normalized_cov_params,
        lambda res: res.get_prediction(),
        lambda res: rf.anova(res.update(". ~ . - x3"), res),
        lambda res: res.model.fit(cov_type="HC1"),
        lambda res: res.model.fit(cov_type="bootstrap"),
    ],
)
def test_what_needs_a_covariance_says_why_there_is_none(logistic, ask):
    with pytest.raises((rf.Error, AttributeError), match="penalty biases"):
        ask(logistic)


def test_tables_show_estimates_alone(logistic):
    for text in (str(logistic), str(logistic.summary())):
        assert "penalty biases" in " ".join(text.split())
        assert "P>|" not in text
    assert logistic.tidy().drop(columns="estimate").isna().all(axis=None)
    table = str(rf.compare([logistic, rf.logit("binomial ~ x1", TALL).fit()]))
    assert "Penalty" in table
    assert "nan" not in table.lower()


def test_slopes_are_those_of_the_predictions(logistic):
    rise = logistic.predict(TALL.assign(x1=TALL.x1 + 1e-6)) - logistic.predict()
    slopes = logistic.slopes("x1")
    close(slopes["estimate"], [rise.mean() / 1e-6], 1e-5)
    assert slopes["std_error"].isna().all()
    assert "penalty biases" in " ".join(slopes.notes)


def test_the_path_plot_marks_the_penalty():
    res = rf.lasso(FORMULA, TALL).fit()
    coefficients, errors = res.plot("path").axes
    close(errors.lines[0].get_ydata(), res.path.cv_error)
    close(coefficients.lines[0].get_ydata(), res.path_params.x1 * TALL.x1.std())
    assert coefficients.lines[-1].get_xdata()[0] == res.penalty
    assert pickle.loads(pickle.dumps(res)).path.equals(res.path)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_contract_of_an_estimator(family):
    formula = formula_of(TALL, family)
    rf.check_estimator(rf.lasso(formula, TALL, family).estimator, formula, TALL)


def test_scikit_learn_gets_the_same_fit():
    wrappers = pytest.importorskip("regformula.sklearn")
    x, options = TALL.filter(regex="^x"), {"fit_options": {"penalty": 0.02}}
    regressor = wrappers.FormulaRegressor(model="ridge", **options).fit(x, TALL.gaussian)
    close(regressor.predict(x), rf.ridge(FORMULA, TALL).fit(penalty=0.02).predict())
    classifier = wrappers.FormulaClassifier(model="lasso", **options)
    classifier.fit(x, TALL.binomial, sample_weight=TALL.w)
    ours = rf.lasso(formula_of(TALL, "binomial"), TALL, "binomial", var_weights="w")
    close(classifier.predict_proba(x)[:, 1], ours.fit(penalty=0.02).predict(), 1e-7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.lasso(FORMULA, TALL, "gamma"), "gaussian"),
        (lambda: rf.lasso(FORMULA, TALL, l1_ratio=2), "l1_ratio"),
        (lambda: rf.lasso(FORMULA, TALL).fit(penalty=-1), "penalty must"),
        (lambda: rf.lasso(FORMULA, TALL).fit(penalty="aic"), "cv-1se"),
        (lambda: rf.lasso(FORMULA, TALL).fit(folds=1), "folds must"),
        (lambda: rf.lasso(FORMULA, TALL).fit(cluster=["fold", "poisson"]), "one way"),
        (lambda: rf.lasso(FORMULA, TALL).fit(cluster="poisson", folds="fold"), "splits"),
        (lambda: rf.lasso(FORMULA, TALL, unpenalized="x9").fit(), "x9"),
        (lambda: rf.lasso("gaussian ~ x1", TALL, unpenalized="x1").fit(), "No term is left"),
        (lambda: rf.lasso("gaussian ~ x1 | fold", TALL), "Absorbing"),
        (lambda: rf.lasso(FORMULA, TALL.assign(gaussian=0.3)).fit(), "same in every row"),
        (lambda: rf.lasso(FORMULA, TALL, "binomial").fit(), "gaussian"),
        (lambda: rf.lasso(formula_of(WIDE), WIDE).fit(penalty=0), "more than the rows"),
        (
            lambda: rf.lasso(FORMULA, TALL.assign(x2=TALL.x1), unpenalized=["x1", "x2"]).fit(),
            "x2 would have no finite estimate",
        ),
        (
            lambda: rf.lasso("I(x1 > 3) ~ x1 + x2", TALL, "binomial", unpenalized="x1").fit(),
            "perfectly",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(rf.Error, match=message):
        make()


def test_fit_regularized_points_here():
    with pytest.raises(AttributeError, match=r"rf\.lasso"):
        rf.ols(FORMULA, TALL).fit_regularized()
