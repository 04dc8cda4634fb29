"""A shortcut may change the time, never the outcome; and extreme rows keep their pull."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, special
from support import close

import regformula as rf
from regformula.numerics import warm_start
from regformula.numerics.newton import Point, StoppingRule, iterate, moves_on
from regformula.numerics.separation import Cone, distinct_rays


def awkward(kind, name, seed):
    random, n = np.random.default_rng(seed), 10_000
    x, z = random.normal(size=(2, n))
    eta = 0.5 * x - 0.3 * z
    y = random.poisson(np.exp(eta)) if name == "poisson" else 1 * (random.logistic(size=n) < eta)
    if kind == "skewed":
        x = np.exp(3 * x)
    elif kind == "one wild value":
        x[1] = 9999999
    elif kind == "a wild row":
        x[1] = z[1] = 9999999
    elif kind == "a pattern":
        y[::9] = 0
    return pd.DataFrame({"x": x, "z": z, "y": y})


@pytest.mark.parametrize("name", ["logit", "probit", "poisson"])
@pytest.mark.parametrize("kind", ["plain", "skewed", "one wild value", "a wild row", "a pattern"])
def test_the_warm_start_changes_nothing(monkeypatch, kind, name, seeds=range(2)):
    models = [getattr(rf, name)("y ~ x + z", awkward(kind, name, seed)) for seed in seeds]
    quick = [model.fit() for model in models]
    monkeypatch.setattr(warm_start, "_FEWEST_ROWS", np.inf)
    for model, res in zip(models, quick, strict=True):
        full = model.fit()
        close([res.params, res.bse], [full.params, full.bse], 1e-7)


@pytest.mark.parametrize("kind", ["plain", "skewed", "a pattern"])
def test_a_warm_multinomial_is_statsmodels_fit_of_repeated_rows(kind):
    data = awkward(kind, "poisson", 0)
    data = data.assign(y=np.minimum(data.y, 2), repeats=1 + np.arange(len(data)) % 2)
    ours = rf.mnlogit("y ~ x + z", data, freq_weights="repeats").fit()
    repeated = data.loc[data.index.repeat(data.repeats)]
    start = 0.99 * ours.params.to_numpy().ravel(order="F")
    theirs = smf.mnlogit("y ~ x + z", repeated).fit(start, disp=0, tol=1e-13)
    close([ours.params, ours.bse], [theirs.params, theirs.bse], 1e-8)


def test_newton_pauses_on_the_way_to_infinity():
    """Each step on the deviance 2 exp(-b) adds 1 to b, and leaves 1/e of the decrement."""

    def objective(coef):
        mean = np.exp(-coef)
        return Point(coef, 2 * mean[0], mean, np.diag(mean), np.diag(mean**-0.5))

    start, rule = objective(np.zeros(1)), StoppingRule(1e-15)
    paused = iterate(moves_on(objective), start, rule, maxiter=100, pause_below=1e-3)
    assert (paused.reason, paused.steps, paused.has_converged) == ("paused", 7, False)
    close(paused.point.coef, [7])
    assert iterate(moves_on(objective), start, rule, maxiter=5).reason == "out of steps"


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", ["logit", "poisson"])
def test_a_skewed_column_gives_statsmodels_fit(name):
    data = awkward("skewed", name, 0)
    ours = getattr(rf, name)("y ~ x + z", data).fit()
    theirs = getattr(smf, name)("y ~ x + z", data).fit(ours.params * 0.99, disp=0, tol=1e-13)
    close([ours.params, ours.bse], [theirs.params, theirs.bse], 1e-8)


LOG_LIKELIHOODS = {
    "logit": lambda y, eta: special.log_expit((2 * y - 1) * eta),
    "probit": lambda y, eta: special.log_ndtr((2 * y - 1) * eta),
    "cloglog": lambda y, eta: np.where(y, np.log(-np.expm1(-np.exp(eta))), -np.exp(eta)),
    "log": lambda y, eta: y * eta - np.exp(eta),
}


@pytest.mark.parametrize(
    ("link", "wild_x", "wild_y"),
    [("logit", 2000, 0), ("probit", -100, 1), ("cloglog", 15, 0), ("log", -4000, 1)],
)
def test_a_row_whose_probability_underflows_keeps_its_pull(link, wild_x, wild_y):
    x, y = np.array([1, 1, -1, -1, wild_x]), np.array([1, 0, 1, 0, wild_y])
    counts = np.array([9e6, 1e6, 2e6, 8e6, 1])
    data, family = {"x": x, "y": y, "n": counts}, "poisson" if link == "log" else "binomial"
    res = rf.glm("y ~ 0 + x", data, family, link, freq_weights="n").fit()

    def slope(b):
        with np.errstate(all="ignore"):
            ahead, behind = (LOG_LIKELIHOODS[link](y, x * (b + h)) for h in (1e-6, -1e-6))
        return counts @ (ahead - behind)

    best = optimize.brentq(slope, 0.1, 3)
    close(res.params, [best], 1e-7)
    with np.errstate(all="ignore"):
        close(res.llf, counts @ LOG_LIKELIHOODS[link](y, x * best))


def test_separation_that_starts_far_out_is_found():
    data = {"k": [1, 2, 0, 3, 0], "g": list("aabbc"), "o": [0, 0, 0, 0, -300]}
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        assert rf.poisson("k ~ g", data, offset="o").fit().params["g[T.c]"] == -np.inf


@pytest.mark.parametrize("unit", [1e-30, 1e15])
def test_the_units_of_a_poisson_response(d, unit):
    expected = smf.poisson("k ~ x", d).fit(disp=0).params.x
    close(rf.poisson("k ~ x", d.assign(k=d.k * unit)).fit().params.x, expected)


def test_a_second_peak_in_alpha_is_found_in_any_number_of_rows():
    data = pd.DataFrame(
        {"x": [0.3, 2.7, -1, -1.6, 1, 1, -0.5, -0.1], "k": [3, 94, 0, 0, 1, 14, 0, 4]}
    )
    theirs = smf.negativebinomial("k ~ x", data).fit([0.5, 1.4, 0.4], method="newton", disp=0)
    res = rf.glm("k ~ x", pd.concat([data] * 100), "negative_binomial").fit()
    close([*res.params, res.alpha], theirs.params, 1e-7)


def test_the_signs_on_a_cone():
    """The rays leave the directions between (1, 0) and (1, 1)."""
    cone = Cone.of(distinct_rays(np.array([[0.0, 1], [1, -1], [2, 0], [1, 1]])))
    functions = np.array([[3.0, -1], [-1, -5], [1, -2], [-1, 3], [0, 0], [0, 7]])
    close(cone.signs(functions), [1, -1, np.nan, np.nan, 0, 1])


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
@pytest.mark.parametrize(
    ("response", "family"),
    [
        pytest.param("loss", sm.families.Tweedie(var_power=1.5), id="tweedie"),
        pytest.param("loss", sm.families.Tweedie(sm.families.links.Power(0.3), 1.2), id="power"),
        pytest.param("pos", sm.families.Tweedie(var_power=2), id="tweedie that is gamma"),
        pytest.param(
            "pos",
            sm.families.Gamma(sm.families.links.Power(-0.5), check_link=False),
            id="gamma, power",
        ),
    ],
)
def test_tweedie_and_power_links_match_statsmodels(panel, response, family):
    data, formula = panel.assign(loss=panel.s * panel.pos).dropna(), f"{response} ~ g + x"
    ours = rf.glm(formula, data, family, var_weights="w").fit()
    theirs = smf.glm(formula, data, family=family, var_weights=data.w)
    theirs = theirs.fit(tol=1e-13, tol_criterion="params")
    for name in "params bse llf aic deviance null_deviance scale".split():
        close(getattr(ours, name), getattr(theirs, name), 1e-8)
    assert ours.validate().ok


@pytest.mark.parametrize("power", [1.1, 1.5, 1.95])
def test_a_tweedie_level_of_zeros_is_separated(panel, power):
    data = panel.assign(loss=1e6 * panel.s * panel.pos * (panel.g != "b"))
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.glm("loss ~ g + x", data, "tweedie", var_power=power).fit()
    limit = rf.glm("loss ~ g + x", data[data.g != "b"], "tweedie", var_power=power).fit()
    close(res.params[["g[T.b]", "x"]], [-np.inf, limit.params.x])
    close(res.deviance, limit.deviance)


@pytest.mark.parametrize("alpha", [0.5, None])
def test_a_negative_binomial_with_pearsons_scale(panel, alpha):
    ours = rf.glm("k ~ x + g", panel, "negative_binomial", alpha=alpha).fit(scale="X2")
    family = sm.families.NegativeBinomial(alpha=ours.alpha)
    theirs = smf.glm("k ~ g + x", panel, family=family).fit(scale="X2", tol=1e-13)
    close([ours.bse.x, ours.scale], [theirs.bse.x, theirs.scale], 1e-7)
    assert ours.validate().ok


@pytest.mark.parametrize("model", ["logit", "coxph"])
def test_a_failed_programme_is_not_read_as_no_separation(model, monkeypatch):
    group, event = [0, 0, 0, 0, 1, 1, 1], [1, 0, 1, 1, 0, 0, 0]
    data = {"g": group, "e": event, "t": [1, 2, 3, 4, 5, 2, 6]}
    fit = getattr(rf, model)("e ~ g" if model == "logit" else "Surv(t, e) ~ g", data).fit
    linprog, failing = optimize.linprog, {"highs-ds"}

    def unreliable(*args, method, **options):
        if method in failing:
            return optimize.OptimizeResult(success=False)
        return linprog(*args, method=method, **options)

    monkeypatch.setattr(optimize, "linprog", unreliable)
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        assert fit().params["g"] == -np.inf
    failing.add("highs-ipm")
    with pytest.raises(rf.ConvergenceError, match="linear programme"):
        fit()


def rare_outcomes(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=80)
    labels = np.digitize(1.5 * x + random.logistic(size=80), [-2, 0, 1, 3])
    return pd.DataFrame({"x": x, "label": labels, "count": random.poisson(np.exp(1.5 + 1.5 * x))})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_a_spline_near_separation(seed):
    data, rows = rare_outcomes(seed), np.arange(80)
    x = np.asarray(rf.design_matrix("bs(x, df=5)", data))
    res = rf.mnlogit("label ~ bs(x, df=5)", data).fit()
    own = np.asarray(res.predict(data))[rows, np.unique(data.label, return_inverse=True)[1]]
    assert np.log(own).sum() == pytest.approx(res.llf, abs=0.01)
    assert res.llf > sm.MNLogit(data.label, x).fit(method="bfgs", maxiter=100, disp=0).llf - 1e-6

    zero = rf.hurdle("count ~ x | bs(x, df=5)", data).fit().predict(data, which="prob-zero")
    theirs = sm.Logit(data["count"] == 0, x).fit(method="bfgs", maxiter=100, disp=0)
    assert np.log(np.where(data["count"] == 0, zero, 1 - zero)).sum() > theirs.llf - 1e-6
