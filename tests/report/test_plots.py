"""What each plot draws. Expected numbers are statsmodels', or those of the fit's own tables."""

import itertools
import warnings

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts(items):
    return [item.get_text() for item in items]


def legend(ax):
    return texts(ax.get_legend().get_texts())


MODELS = {
    "surface": (rf.ols, "y ~ x + z"),
    "two_factors": (rf.ols, "y ~ g * C(f)"),
    "dates": (rf.ols, "y ~ day"),
    "awkward_levels": (rf.logit, "b ~ x + v"),
    "zero_inflated": (rf.zeroinfl, "I(k * b) ~ x + g | z"),
    "tobit": (rf.tobit, "pmax(y, 0) ~ x"),
    "weibull": (rf.survreg, "Surv(w, b) ~ x"),
    "multinomial": (rf.mnlogit, "g ~ x + v"),
}


@pytest.mark.parametrize("case", MODELS)
def test_the_usual_plot_is_named_and_nothing_is_clipped(panel, case):
    data = panel.assign(day=pd.to_datetime(panel.year, format="%Y"), v=["_a", "$\\b$"] * 750)
    function, formula = MODELS[case]
    figure = function(formula, data[:400]).fit().plot()
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlabel()
    for ax in figure.axes:
        for label in (ax.xaxis.label, ax.yaxis.label, getattr(ax, "zaxis", ax.yaxis).label):
            if label.get_text():
                assert figure.bbox.count_contains(label.get_window_extent().corners()) == 4


@pytest.mark.parametrize(
    ("kind", "option"), [("diagnostics", "by"), ("coefficients", "at"), ("fit", "terms")]
)
def test_an_option_of_another_kind_is_refused(d, kind, option):
    with pytest.raises(rf.Error, match=f"{option}= is for"):
        rf.ols("y ~ x", d).fit().plot(kind, **{option: "x"})


# Fits and effects


def test_fit_has_a_line_and_the_points_of_each_level(d):
    ax, theirs = plt.subplots()[1], smf.ols("y ~ x * h", d).fit()
    assert rf.ols("y ~ x * h", d).fit().plot("fit", ax=ax) is ax.figure
    for line, points, level in zip(ax.lines, ax.collections[::2], "uv", strict=True):
        close(line.get_ydata(), theirs.predict(pd.DataFrame({"x": line.get_xdata(), "h": level})))
        close(points.get_offsets(), d.loc[d.h == level, ["x", "y"]])


def test_an_interaction_is_joined_and_agrees_with_means(panel):
    res = rf.poisson("k ~ g * C(f) + b + x", panel).fit()
    ax = res.plot("effect", "g", by="f").axes[0]
    expected = res.means("g", by="f")
    close(np.concatenate([line.get_ydata() for line in ax.lines]), expected["estimate"])
    ends = [segment[:, 1] for bars in ax.collections for segment in bars.get_segments()]
    close(ends, expected[["conf_low", "conf_high"]])
    assert {line.get_linestyle() for line in ax.lines} == {"-"}
    assert ax.get_title("left") == f"At x = {panel.x.mean():.4g}; averaged over b"


def test_a_continuous_moderator_and_at(panel):
    res, theirs = (api.ols("y ~ x * z + g", panel).fit() for api in (rf, smf))
    ax = res.plot("effect", "x", by="z", at={"g": "b", "x": [-1, 2]}).axes[0]
    values = [float(text) for text in legend(ax)]
    close(values, panel.z.quantile([0.1, 0.5, 0.9]), atol=0.06)
    for line, z in zip(ax.lines, values, strict=True):
        close(line.get_xdata()[[0, -1]], [-1, 2])
        close(
            line.get_ydata(),
            theirs.predict(pd.DataFrame({"x": line.get_xdata(), "z": z, "g": "b"})),
        )
    assert legend(res.plot("effect", "x", at={"z": [0, 5]}).axes[0]) == ["0", "5"]


def test_a_logged_response_is_transformed_back_except_beside_the_data(panel):
    res, theirs = rf.ols("log(w) ~ x", panel).fit(), smf.ols("np.log(w) ~ x", panel).fit()
    effect, fit = (res.plot(kind).axes[0] for kind in ("effect", "fit"))
    expected = theirs.predict(pd.DataFrame({"x": fit.lines[0].get_xdata()}))
    close([fit.lines[0].get_ydata(), effect.lines[0].get_ydata()], [expected, np.exp(expected)])
    assert [fit.get_ylabel(), effect.get_ylabel()] == ["log(w)", "Geometric mean of w"]


def test_each_outcome_has_a_curve(panel):
    ax = rf.mnlogit("g ~ x", panel).fit().plot("effect").axes[0]
    theirs = smf.mnlogit("code ~ x", panel.assign(code=pd.factorize(panel.g, sort=True)[0]))
    expected = theirs.fit(disp=0).predict(pd.DataFrame({"x": ax.lines[0].get_xdata()}))
    close(np.transpose([line.get_ydata() for line in ax.lines]), expected, 1e-7)
    assert legend(ax) == sorted(set(panel.g))


def test_quantiles_share_the_data(panel):
    ax = rf.quantreg("y ~ x", panel).fit(q=[0.11, 0.91]).plot("fit").axes[0]
    assert legend(ax) == ["q=0.11", "q=0.91"]
    close(ax.collections[-1].get_offsets(), panel[["x", "y"]])


def test_times_are_in_their_own_zone(d):
    start = pd.Timestamp("2020-03-01 09:00", tz="Asia/Tokyo")
    data = d.assign(when=start + pd.to_timedelta(d.x - d.x.min(), "h"))
    ax = rf.ols("y ~ when", data).fit().plot().axes[0]
    ax.figure.draw_without_rendering()
    first = ax.lines[0].get_xdata()[0]
    assert matplotlib.dates.num2date(first) == start
    ticks = dict(zip(texts(ax.get_xticklabels()), ax.get_xticks(), strict=True))
    close(ticks["12:00"] - first, 3 / 24, 1e-6)


def test_durations_are_in_a_unit_that_suits_them(d):
    ax = rf.ols("y ~ wait", d.assign(wait=pd.to_timedelta(d.x, "min"))).fit().plot().axes[0]
    assert ax.get_xlabel() == "wait (minutes)"
    close(
        ax.lines[0].get_ydata(),
        smf.ols("y ~ x", d).fit().predict(pd.DataFrame({"x": ax.lines[0].get_xdata()})),
        1e-6,
    )


def test_a_steep_cloglog_fit_does_not_overflow(d):
    data = pd.concat([d, d[:1].assign(x=1e4, b=1)], ignore_index=True)
    res = rf.glm("b ~ x", data, "binomial", link="cloglog").fit()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert res.plot().axes[0].lines[0].get_ydata()[-1] == 1
        res.plot("diagnostics")


def test_survival_curves_take_a_real_value_of_a_two_valued_column():
    lung = rf.datasets.load("survival::cancer")
    res = rf.coxph("Surv(time, status) ~ sex + strata(age > 60)", lung).fit()
    ax = res.plot().axes[0]
    assert (ax.get_title("left"), len(ax.lines)) == ("At sex = 1", 2)
    assert res.plot(at={"sex": 2}).axes[0].get_title("left") == "At sex = 2"


# Coefficients


@pytest.mark.parametrize(
    ("name", "response", "scale"), [("logit", "b", "Odds ratio"), ("poisson", "k", "Rate ratio")]
)
def test_ratios_have_a_log_axis_with_plain_ticks(panel, name, response, scale):
    formula = f"{response} ~ x + g"
    ax = getattr(rf, name)(formula, panel).fit().plot("coefficients").axes[0]
    theirs, names = getattr(smf, name)(formula, panel).fit(disp=0), texts(ax.get_yticklabels())
    close(ax.lines[-1].get_xdata(), np.exp(theirs.params[names]), 1e-7)
    ends = [segment[:, 0] for segment in ax.collections[0].get_segments()]
    close(ends, np.exp(theirs.conf_int().loc[names]), 1e-7)
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", f"{scale}, with 95% interval")
    low, high = ax.get_xlim()
    ticks = [t.get_text() for t in ax.get_xticklabels() if low <= t.get_position()[0] <= high]
    assert "1" in ticks and 3 <= len(ticks) <= 9 and max(map(len, ticks)) <= 4


def test_terms_and_labels_and_no_spline_bases(panel):
    res = rf.ols("y ~ bs(x, df=4) + z + w", panel).fit()

    def drawn(**options):
        return texts(res.plot("coefficients", **options).axes[0].get_yticklabels())

    assert drawn() == ["z", "w"]
    assert drawn(terms=["w", "z"], labels={"w": "Size"}) == ["Size", "z"]
    assert len(drawn(terms="bs")) == 4


def test_several_models(panel):
    fits = {"Short": rf.ols("y ~ x", panel).fit(), "Long": rf.ols("y ~ z + x", panel).fit()}
    ax = rf.compare(fits).plot().axes[0]
    assert (legend(ax), texts(ax.get_yticklabels())) == (list(fits), ["x", "z"])
    for line, res in zip(ax.lines[1:], fits.values(), strict=True):
        close(line.get_xdata(), res.params.reindex(["x", "z"]))


# Event studies


@pytest.mark.parametrize("never", [False, True], ids=["treated_times_period", "never_treated_code"])
def test_event_study(panel, never):
    data = panel.assign(t=panel.year - panel.year.min() - 3, tr=(panel.firm % 2) * 1)
    data = data[data.t <= 2]
    term = "i(ifelse(tr == 1, t, -1000), ref=c(-1, -1000))" if never else "i(t, tr, ref=-1)"
    ax = rf.ols(f"y ~ {term} + tr | t", data).fit().plot().axes[0]
    dummies = {f"d{t + 3}": data.tr * (data.t == t) for t in (-3, -2, 0, 1, 2)}
    theirs = smf.ols(f"y ~ {' + '.join(dummies)} + tr + C(t)", data.assign(**dummies)).fit()
    close(ax.lines[1].get_xdata(), range(-3, 3))
    close(ax.lines[1].get_ydata(), np.insert(theirs.params[list(dummies)].to_numpy(), 2, 0))
    test = theirs.f_test("d0 = 0, d1 = 0")
    expected = f"before -1: F(2, {test.df_denom:.0f}) = {test.fvalue:.2f}, p = {test.pvalue:.3f}"
    assert ax.get_title("left").endswith(expected)


def test_an_event_plot_needs_its_term(d):
    with pytest.raises(rf.Error, match=r"i\(time"):
        rf.ols("y ~ x", d).fit().plot("event")


# Diagnostics


def test_diagnostics_show_the_influence_measures(d):
    theirs = smf.ols("y ~ x", d).fit()
    influence = theirs.get_influence()
    standard = influence.resid_studentized_internal
    first, _, _, last = rf.ols("y ~ x", d).fit().plot("diagnostics").axes
    close(first.collections[0].get_offsets().T, [theirs.fittedvalues, theirs.resid])
    close(last.collections[0].get_offsets().T, [influence.hat_matrix_diag, standard])
    assert set(map(int, texts(first.texts))) == set(np.argsort(-abs(standard))[:3])
    assert set(map(int, texts(last.texts))) == set(np.argsort(-influence.cooks_distance[0])[:3])


def test_labels_of_neighbouring_outliers_are_apart_and_inside(panel):
    data = panel[:200].copy()
    data.loc[data.index[:3], ["x", "y"]] = [9.0, 90.0]
    data.index = [f"Observation {i}" for i in range(200)]
    figure = rf.ols("y ~ x", data).fit().plot("diagnostics")
    figure.draw_without_rendering()
    for ax in figure.axes:
        boxes = [matplotlib.text.Text.get_window_extent(text) for text in ax.texts]
        assert [ax.bbox.count_contains(box.corners()) for box in boxes] == [4, 4, 4]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_without_leverages_there_are_two_panels(panel):
    first, _ = rf.ols("y ~ x | g", panel).fit().plot("diagnostics").axes
    close(first.collections[0].get_offsets()[:, 0], smf.ols("y ~ x + g", panel).fit().fittedvalues)


def test_partial(d):
    before, after = rf.partitioned("y ~ x", d, "z").fit().plot().axes
    for ax, formula in ((before, "y ~ x"), (after, "y ~ x + z")):
        x, y = ax.lines[0].get_data()
        close(np.diff(y) / np.diff(x), [smf.ols(formula, d).fit().params["x"]])


def test_an_event_study_marks_an_aliased_period():
    d = pd.DataFrame({"unit": np.repeat(range(40), 10), "t": np.tile(range(10), 40)})
    d["since"], d["y"] = d.t - 3 - d.unit % 4, np.random.default_rng(0).normal(size=400)
    with pytest.warns(rf.RegressionWarning, match="since::6|staggered"):
        res = rf.ols("y ~ i(since, ref=-1) | unit + t", d).fit()
    (mark,) = res.plot("event").axes[0].texts
    assert (mark.get_position()[0], mark.get_text()) == (6, "aliased: held at 0")


def test_an_effect_with_a_separated_level_is_drawn_over_the_rows():
    random = np.random.default_rng(0)
    d = pd.DataFrame({"x": random.normal(size=300), "g": random.choice(list("abc"), 300)})
    d["b"] = 1 * ((d.x + random.logistic(size=300) > 1) & (d.g != "a"))
    with pytest.warns(rf.RegressionWarning, match="Separation"):
        res = rf.logit("b ~ x + g", d).fit()
    ax = res.plot("effect", "x").axes[0]
    x, drawn = ax.lines[0].get_xydata()[-1]
    np.testing.assert_allclose(drawn, res.predict(d.assign(x=x)).mean())
    assert "over the fitted rows" in ax.get_title(loc="left")
    assert ax.collections[0].get_paths()[0].vertices[:, 1].min() > 0
