"""Additive models, against mgcv and against the same model written in other ways."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import close, reference

import regformula as rf
from regformula.inference.smooth_tests import weighted_chi2_tail

MGCV = reference("gam")
DATA, NEW = pd.DataFrame(MGCV["data"]).astype({"gappy": float}), pd.DataFrame(MGCV["new"])
KEYWORDS = {
    "weighted": {"weights": "w"},
    **{name: {"family": "binomial"} for name in ("logit", "ubre")},
    "probit": {"family": "binomial", "link": "probit"},
    **{name: {"family": name} for name in ("poisson", "quasipoisson", "negative_binomial")},
    "known_alpha": {"family": "negative_binomial", "alpha": 0.5},
    **{name: {"family": "gamma", "link": "log"} for name in ("gamma", "gamma_gcv")},
    "gamma_inverse": {"family": "gamma"},
    "inverse_gaussian": {"family": "inverse_gaussian", "link": "log"},
    "log_normal_mean": {"link": "log"},
    "tweedie": {"family": "tweedie", "var_power": 1.5},
}
OPTIONS = {"select": {"select": True}}
OPTIONS |= {name: {"method": "GCV"} for name in ("gcv", "ubre", "gamma_gcv")}
# A surface is rewritten on other knots. In mgcv, rounding error picks the lines that "cs" shrinks.
TOLERANCES = {"surface": 3e-3, "volume": 3e-3, "cs": 4e-2}

pytestmark = pytest.mark.filterwarnings("ignore:The counts are overdispersed")


@cache
def fitted(name):
    model = rf.gam(MGCV["cases"][name]["formula"], DATA, **KEYWORDS.get(name, {}))
    return model.fit(**OPTIONS.get(name, {}))


def gam(formula, data=DATA, **keywords):
    return rf.gam(formula, data, **keywords).fit()


@pytest.mark.parametrize("name", MGCV["cases"])
def test_it_gives_mgcvs_numbers(name):
    res, r, tolerance = fitted(name), MGCV["cases"][name], TOLERANCES.get(name, 1e-4)
    close(res.params, np.ravel(r["coef"]), 0, tolerance)
    close(res.bse, np.ravel(r["se"]), tolerance)
    close([res.scale, res.deviance], [r["scale"], r["deviance"]], tolerance)
    close([res.rsquared_adj, res.deviance_explained], [r["r2"], r["explained"]], 0, 2 * tolerance)
    table = res.smooths()
    close(table["edf"], r["edf"], 0, 10 * tolerance)
    close(table["ref_df"], r["ref_df"], 0, 10 * tolerance)
    # The p-value of a term that has vanished depends on where the search for its λ stopped.
    is_left = table["edf"] > 0.01
    close(table["p_value"][is_left], np.array(r["p"])[is_left], 0, 2 * tolerance)
    linear = res.get_prediction(NEW, which="linear").summary_frame().to_numpy()
    close(linear[:, 0], r["linear"], 0, tolerance)
    close(linear[:, 1], r["linear_se"], tolerance)


@pytest.mark.parametrize("name, scales", [("tp", 1), ("logit", 0), ("negative_binomial", -1)])
def test_aic_counts_the_effective_df(name, scales):
    # mgcv's field `aic` counts the scale but not alpha, and statsmodels alpha but not the scale.
    close(fitted(name).aic + 2 * scales, MGCV["cases"][name]["aic"], 0, 1e-3)


@pytest.mark.parametrize("name", ["tp", "re", "poisson"])
def test_robust_errors_allow_for_the_bias_of_smoothing(name):
    close(fitted(name).model.fit(cov_type="HC1").bse.iloc[0], MGCV["cases"][name]["sandwich"], 1e-5)


def test_without_penalties_it_is_the_glm():
    ours = gam('count ~ g + s(x, bs="cr", k=5, fx=TRUE)', family="poisson")
    knots = np.quantile(DATA.x.unique(), [0.25, 0.5, 0.75])  # noqa: F841
    theirs = smf.poisson("count ~ g + cr(x, knots=knots, constraints='center')", DATA).fit(disp=0)
    close(ours.predict(), theirs.predict(), 1e-6)
    close([ours.aic, ours.bse["g[T.b]"]], [theirs.aic, theirs.bse["g[T.b]"]], 1e-4)


@pytest.mark.parametrize(
    "name", ["tp", "cc", "by_factor", "by_number", "surface", "volume", "ti", "re"]
)
def test_slopes_are_the_derivatives_of_predictions(name):
    res = fitted(name)
    for column in ["x"] if name == "by_factor" else ["x", "z"]:
        up, down = (res.predict(DATA.assign(**{column: DATA[column] + h})) for h in (1e-6, -1e-6))
        close(res.slopes(column)["estimate"], [(up - down).mean() / 2e-6], 1e-5, 1e-6)


@pytest.mark.parametrize("family, y", [("gaussian", "y"), ("binomial", "event"), ("gamma", "size")])
def test_it_keeps_the_contract(family, y):
    formula = f'{y} ~ g + s(x, bs="ts") + s(z)'
    link = "log" if family == "gamma" else None
    rf.check_estimator(rf.gam(formula, DATA, family, link).estimator, formula, DATA)


def test_units_and_dates_change_nothing():
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(1000 * DATA.x, "D")
    other = gam("y ~ s(day) + s(I(z / 1e8))", DATA.assign(day=day))
    close(other.predict(), gam("y ~ s(x) + s(z)").predict(), 0, 1e-5)


def test_many_distinct_values_are_not_rounded():
    x = np.random.default_rng(0).uniform(size=30_000)
    res = gam("y ~ s(x)", {"x": x, "y": 3 * x + 1e-9 * np.cos(np.arange(len(x)))})
    close(res.predict(), 3 * x, 0, 1e-9)


def test_only_columns_without_a_penalty_can_be_aliased():
    with pytest.warns(rf.RegressionWarning, match=r"twice = 2\*z"):
        res = gam("y ~ z + twice + s(x)", DATA.assign(twice=2 * DATA.z))
    close(res.params[:2], gam("y ~ z + s(x)").params, 1e-7)
    assert np.isnan(res.params["twice"])
    line_apart = gam("y ~ x + s(x)")
    close(line_apart.predict(NEW), gam("y ~ s(x)").predict(NEW), 1e-6)
    assert line_apart.smooths()["max_df"].item() == 8


def test_the_first_level_of_an_ordered_by_has_no_curve():
    res = gam("y ~ g + s(x) + s(x, by=g)", DATA.assign(g=pd.Categorical(DATA.g, ordered=True)))
    assert list(res.smooths().index) == ["s(x)", "s(x):g[T.b]", "s(x):g[T.c]"]


def test_curves_by_a_factor_need_its_term():
    with pytest.warns(rf.RegressionWarning, match="Add g as a term"):
        gam("y ~ s(x, by=g)")


def test_a_small_k_is_named():
    data = DATA.assign(wave=np.sin(40 * DATA.x) + 0.3 * DATA.junk)
    with pytest.warns(rf.RegressionWarning, match=r"k looks too small for s\(x\):"):
        gam("wave ~ s(x) + s(z)", data)
    assert "too small" not in str(gam("wave ~ s(x, k=50) + s(z)", data))
    assert "k may be too small for s(x)" in str(gam("y ~ s(x, k=4) + z"))


def test_tables_list_smooths_and_never_their_bases():
    res = fitted("by_factor")
    assert list(res.params.index) == ["Intercept", "g[T.b]", "g[T.c]"]
    for text in (res.summary(), res.summary2()):
        assert "s(x):g[b]" in str(text)
        assert "[0]" not in str(text)
    assert res.equation().endswith("+ s(x, by=g)")
    close(res.anova()["PR(>F)"][1:], MGCV["cases"]["by_factor"]["p"], 0, 1e-5)
    assert f"{res.aic:.2f}" in str(rf.compare([res, rf.ols("y ~ g", DATA).fit()]))


def test_other_fits_of_the_same_model():
    model = rf.gam("y ~ s(x, k=6)", DATA)
    alone = gam("y ~ s(x, k=6)", DATA[DATA.g == "b"])
    close(model.fit_by("g")["b"].smooths(), alone.smooths())
    close(model.fit().update(". ~ . + s(z)").predict(), gam("y ~ s(x, k=6) + s(z)").predict())
    close(pickle.loads(pickle.dumps(alone)).predict(NEW), alone.predict(NEW))


@pytest.mark.parametrize("name", ["tp", "surface"])
def test_a_saved_basis_has_no_knot_at_a_row(name, tmp_path):
    fitted(name).save(tmp_path / "fit.json")
    loaded = rf.load(tmp_path / "fit.json")
    close(loaded.predict(NEW), fitted(name).predict(NEW))
    node = loaded._fit.schema.inputs.atoms[-1].node.args[0]
    (basis,) = [arg.value for arg in node.args if hasattr(arg, "value")]
    knots = basis.knots + getattr(basis, "centre", 0)
    values = DATA[["x", "z"] if name == "surface" else ["junk"]].to_numpy()
    is_knot = np.isclose(values[:, None], knots.reshape(len(knots), -1), 0, 1e-9).all(2).any(1)
    # In one dimension the basis ends at the least and the greatest value.
    assert is_knot.sum() == (0 if name == "surface" else 2)


@pytest.mark.parametrize(
    "formula, words",
    [
        ("y ~ s(g)", "needs numbers"),
        ("y ~ s(trials)", "Give k=7 or less"),
        ('y ~ s(trials, bs="re")', "need a factor"),
        ("y ~ s(x):g", "by=g"),
        ("y ~ s(x, m=2)", "Unknown argument"),
        ('y ~ s(x, bs="ps")', "Unknown basis"),
        ('y ~ s(x, z, bs="cr")', "use te"),
        ("y ~ s(x, k=1e6)", "limit of 2,000"),
        ("y ~ te(x, z, w, k=20)", "limit is 2,000"),
        ("y ~ s(x, k=z)", "must be a constant"),
        ("y ~ s(x, I(2 * x))", "collinear"),
        ("y ~ log(s(x))", "term of its own"),
    ],
)
def test_bad_smooths_are_refused(formula, words):
    with pytest.raises(rf.Error, match=words):
        rf.gam(formula, DATA)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(rf.FormulaError, match=r"rf\.gam fits"):
        rf.logit("event ~ s(x)", DATA)
    with pytest.raises(rf.DataError, match="chunks"):
        rf.gam("y ~ s(x)", lambda: iter([DATA[:100], DATA[100:]]))
    with pytest.raises(rf.SeparationError, match=r"g\[T.c\]"):
        gam("I(event * (g != 'c')) ~ g + s(x)", family="binomial")
    with pytest.raises(rf.DataError, match="pass through all 14 rows"):
        rf.gam("y ~ s(x) + s(z)", DATA[:14]).fit(method="GCV")
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(fitted("fx"), fitted("tp"))
    with pytest.raises(rf.Error, match="own smoothness"):
        gam("y ~ s(x) + s(z)").compare_lr_test(gam("y ~ s(x)"))
    with pytest.raises(rf.Error, match="no smooth terms"):
        rf.ols("y ~ x", DATA).fit().smooths()


class Shrunk:
    """A plug-in that shrinks the sites towards their mean, which makes them random effects."""

    supports = frozenset(["penalties"])

    def fit(self, design):
        columns = [i for i, name in enumerate(design.names) if "site" in name]
        own = rf.Penalty("site", columns, np.eye(len(columns)) - 1 / (len(columns) + 1))
        return rf.penalize(design, [*design.penalties, own])


def test_a_plug_in_adds_its_own_penalty():
    ours = rf.model("y ~ site + s(x)", DATA, Shrunk()).fit()
    built_in = gam('y ~ s(site, bs="re") + s(x)')
    close(ours.predict(), built_in.predict(), 0, 1e-6)
    close(ours.aic, built_in.aic, 1e-7)


def test_random_effects_are_a_mixed_models():
    theirs = smf.mixedlm("y ~ x", DATA, groups="site").fit(gtol=1e-9)
    close(gam('y ~ x + s(site, bs="re")').predict(), theirs.fittedvalues, 0, 1e-5)


@pytest.mark.parametrize("x", [1e-4, 0.5, 6, 60, 900])
@pytest.mark.parametrize("size", [1, 4, 150])
def test_tails_of_weighted_squares_keep_their_digits(x, size):
    weights = np.full(size, 0.3)
    close(weighted_chi2_tail(0.3 * x, weights, np.inf), stats.chi2.sf(x, size), 1e-6)
    for df in (3, 5000):
        close(weighted_chi2_tail(0.3 * x, weights, df), stats.f.sf(x / size, size, df), 1e-6)


def test_term_plots_draw_each_terms_part_of_the_prediction():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    for res in (gam("y ~ g + s(x)"), rf.ols("y ~ g + x + I(x**2) + ns(z, 3)", DATA).fit()):
        figure = res.plot("terms")
        x, effect = figure.axes[1].lines[0].get_data()
        along = res.predict({"x": x, "g": "a", "z": 0.5})
        close(effect, along - res.predict(DATA.assign(g="a", z=0.5)).mean(), 0, 1e-9)
        assert len(figure.axes[1].collections) == 1
    titles = [ax.get_title("left") for ax in figure.axes]
    assert titles == ["g", "x + I(x ** 2)", "ns(z, 3)"]
    assert len(res.plot("terms", terms="z").axes) == 1
    # A surface has a colour bar.
    assert len(fitted("te").plot().axes) == 2
    assert len(fitted("by_factor").plot().axes[1].collections) == 3
    pyplot.close("all")


def test_overdispersed_counts_are_pointed_out():
    random = np.random.default_rng(0)
    data = {"x": random.random(400), "y": random.negative_binomial(1, 0.2, 400)}
    with pytest.warns(rf.RegressionWarning, match="overdispersed"):
        rf.gam("y ~ s(x)", data, family="poisson").fit()
