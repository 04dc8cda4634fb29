"""One model written in two ways has the same slopes and means, or says that it cannot tell."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import close

import regformula as rf

EFFECT = ["estimate", "std_error"]


@pytest.fixture
def units():
    random, i = np.random.default_rng(0), np.arange(240)
    d = pd.DataFrame({"id": i // 6, "t": i % 6, "x": random.normal(size=240)})
    d["tr"] = d.id % 2
    d["y"] = d.x + 3 * d.tr + random.normal(size=240)
    d["b"] = 1 * (d.y + 2 * random.normal(size=240) > 1.5)
    return d.assign(arm=d.tr.map({0: "no", 1: "yes"}), k=d.t - 2)


def step(values):
    return np.where(values > 0, 1.0, 0.0)


def curve(values):
    return values + np.sin(values)


@pytest.mark.parametrize(
    ("terms", "variable", "plain"),
    [
        ("ifelse(tr == 1, 1, 0) * x", "tr", "arm * x"),
        ("np.where(arm == 'yes', 7, 2)", "arm", "tr"),
        ("I(tr**2 + 1) + x", "tr", "arm + x"),
        ("I(1 * (t == 3))", "t", "I(t == 3)"),
        ("ifelse(t %in% c(1, 4), 1, 0)", "t", "I(t %in% c(1, 4))"),
        ("ifelse(x > 0, 1, 0)", "x", "I(x > 0)"),
        ("(x > 0).astype(int) * t", "x", "I(x > 0) * t"),
        ("I(x > 0) + ifelse(x <= 0, t, 0) + t", "x", "I(x > 0) * t"),
        ("step(x)", "x", "I(x > 0)"),
        ("t + as.numeric(t == 3)", "t", "t + I(t == 3)"),
        ("k + np.heaviside(k, 0)", "k", "k + I(k > 0)"),
        ("k + sign(k)", "k", "k + sign(t - 2)"),
        ("round(k) + I(k**2)", "k", "poly(k, 2)"),
        ("k.astype(int)", "k", "k"),
        ("t + I(t %% 2)", "t", "t + I(t %% 2 == 1)"),
        ("pmin(t, 1)", "t", "I(t > 0)"),
        ("I(sign(k) * abs(k))", "k", "k"),
        ("np.cbrt(k**3)", "k", "k"),
        ("sqrt(pmax(x, 0))", "x", "ifelse(x > 0, sqrt(x), 0)"),
        ("floor(x)", "x", "floored"),
        ("curve(x)", "x", "I(x + sin(x))"),
        ("x.apply(np.tanh)", "x", "tanh(x)"),
        ("bs(k, knots=0, degree=1)", "k", "k + ifelse(k > 0, k, 0)"),
        ("scale(x) + offset(x / 2)", "x", "x"),
    ],
)
@pytest.mark.parametrize(("model", "response"), [(rf.ols, "y"), (rf.logit, "b")])
def test_spellings_of_a_term(units, model, response, terms, variable, plain):
    units["floored"] = np.floor(units.x)
    found = model(f"{response} ~ {terms}", units).fit().slopes(variable)
    expected = model(f"{response} ~ {plain}", units).fit().slopes()
    close(found[EFFECT].iloc[0], expected[EFFECT].iloc[0], 1e-7)


@pytest.mark.parametrize(
    "term",
    [
        "np.cbrt(k)",
        "sqrt(t)",
        "sqrt(abs(k))",
        "I(sign(k) * sqrt(abs(k)))",
        "k + step(k)",
        "x.rank()",
        "ifelse(k, x, 0)",
    ],
)
def test_what_has_no_slope_is_refused(units, term):
    with pytest.raises(rf.DataError, match=r"no derivative|other rows|no slope"):
        rf.ols(f"y ~ {term}", units).fit().slopes()


def test_a_binary_column_gets_its_change():
    data = pd.DataFrame({"x": np.repeat([0, 1], 10), "y": [1] + [0] * 9 + [1] * 9 + [0]})
    res = rf.logit("y ~ x", data).fit()
    close([*res.slopes()["estimate"], *res.get_margeff(dummy=True).margeff], [0.8, 0.8])
    close(res.get_margeff().margeff, [0.09 * 2 * special.logit(0.9)])


def test_grouped_counts_weigh_as_their_trials():
    grouped = pd.DataFrame(
        {"s": [100, 150, 10, 4], "n": [1000, 1000, 20, 20], "dose": [1, 2, 4, 9]}
    )
    grouped = grouped.assign(site=list("aabb"), arm=list("cxcx"))
    trials = grouped.loc[grouped.index.repeat(grouped.n)]
    trials = trials.assign(y=1 * (trials.groupby(level=0).cumcount() < trials.s))
    for terms in ("site * arm", "arm + dose"):
        expected = rf.logit(f"y ~ {terms}", trials).fit()
        res = rf.glm(f"cbind(s, n - s) ~ {terms}", grouped, family="binomial").fit()
        close(res.slopes(), expected.slopes(), 1e-6)
        shares = rf.glm(f"s / n ~ {terms}", grouped, family="binomial", weights="n").fit()
        close(shares.slopes(), expected.slopes(), 1e-6)
        close(res.means("arm"), expected.means("arm"), 1e-6)
        close(res.get_margeff("median").margeff, expected.get_margeff("median").margeff, 1e-6)


@pytest.mark.filterwarnings("ignore:Aliased")
def test_absorbed_and_aliased_effects(units):
    for formula in (
        "y ~ x * arm | id",
        "y ~ x * tr | id",
        "y ~ x * arm + C(id)",
        "y ~ x / arm | id",
    ):
        res = rf.ols(formula, units).fit()
        with pytest.warns(rf.RegressionWarning, match="does not determine"):
            table = res.slopes(["x", formula.split()[4]])
        close(
            table[EFFECT].iloc[0],
            rf.ols("y ~ x + x:tr + C(id)", units).fit().slopes("x")[EFFECT].iloc[0],
        )
        assert table.iloc[1].isna().all()
    with pytest.warns(rf.RegressionWarning, match="absorbed effects"):
        table = rf.ols("y ~ x + x:arm | arm", units).fit().slopes("arm")
    expected = rf.ols("y ~ x * arm", units).fit().slopes("arm")
    close(table[EFFECT].iloc[0], [expected["estimate"].iloc[0], np.nan])


@pytest.mark.filterwarnings("ignore:Aliased")
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_copy_of_a_column_leaves_its_slope_open_in_any_units(units, unit):
    data = units.assign(u=unit * units.x, v=2 * unit * units.x)
    for terms in ("u + v + t", "u * t + v"):
        with pytest.warns(rf.RegressionWarning, match="determine u, v"):
            table = rf.logit(f"b ~ {terms}", data).fit().slopes(["u", "v", "t"])
        assert list(table["estimate"].isna()) == [True, True, False]
    found = rf.logit("b ~ u + I(2 * u)", data).fit().slopes()
    close(found[EFFECT] * unit, rf.logit("b ~ x", data).fit().slopes()[EFFECT], 1e-7)


@pytest.mark.filterwarnings("ignore:Aliased")
def test_an_estimable_hypothesis_may_name_an_aliased_coefficient(units):
    res = rf.ols("y ~ x + t + v", units.assign(v=2 * units.x + 3)).fit()
    expected = rf.ols("y ~ x + t", units).fit()
    close(res.t_test("x + 2 * v = 1").tvalue, expected.t_test("x = 1").tvalue)
    close(res.f_test("Intercept + 3 * v = 1, t").fvalue, expected.f_test("Intercept = 1, t").fvalue)
    for hypothesis in ("v", "x + v", "x + 2 * v, v", "exp(x + 2 * v) = 1"):
        with pytest.raises(rf.Error, match="'v' has no finite estimate"):
            res.t_test(hypothesis)


@pytest.mark.filterwarnings("ignore:Aliased")
def test_nested_means():
    data = pd.DataFrame({"y": [1, 2, 2, 4, 5, 7, 6, 9, 3, 4, 8, 8]})
    data = data.assign(a=np.repeat(list("pqr"), 4), b=np.repeat(list("ABCDEF"), 2))
    res = rf.ols("y ~ a / b", data).fit()
    close(res.means("a")["estimate"], [2.25, 6.75, 5.75])
    close(res.means("b", by="a")["estimate"], data.groupby("b").y.mean())


def test_many_predictors():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(400, 70))).add_prefix("x")
    data = data.join(pd.DataFrame(random.choice(list("abc"), (400, 40))).add_prefix("g"))
    res = rf.ols("x0 ~ .", data).fit()
    close(res.slopes(), res.tidy()[1:], 1e-8)
    close(res.means("g0", contrasts="control", adjust="none"), res.slopes("g0"), 1e-8)
    assert res.plot("effect", variable="x1").axes


def test_many_blocks_give_the_sums_of_one(units):
    formula = "b ~ arm * log(t + 1) + x + offset(x**2 / 9)"
    weighted = rf.logit(formula, units.assign(f=300), freq_weights="f").fit()
    repeated = rf.logit(formula, pd.concat([units] * 300, ignore_index=True)).fit()
    close(repeated.slopes(by="tr")[EFFECT], weighted.slopes(by="tr")[EFFECT], 1e-7)


def test_partial_slopes_are_those_of_the_focal_column(units):
    res = rf.ols("y ~ C(t) + x", units).fit()
    close(res.partial("C(t)[T.2]").slopes(), res.tidy().loc[["C(t)[T.2]"]])
    assert len(res.partial("C(t)").slopes()) == 5


def test_update_keeps_the_focal_term(units):
    updated = rf.ols("y ~ x + t", units).fit().partial("x").update(". ~ . + tr")
    close(updated.tidy(), rf.ols("y ~ x + t + tr", units).fit().tidy().loc[["x"]])
