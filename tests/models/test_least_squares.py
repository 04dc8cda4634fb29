"""Accuracy, units, collinearity and the other linear estimators."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import SMALL, close, exact_least_squares

import regformula as rf

pytestmark = pytest.mark.filterwarnings("ignore:The fit is perfect")
REGRESSIONS = (
    "Norris Pontius NoInt1 NoInt2 Filip Longley Wampler1 Wampler2 Wampler3 Wampler4 Wampler5"
)
# The digits of F that rounding each ANOVA set to float64 leaves, where that is under 12.3.
LIMITS = dict.fromkeys(["AtmWtAg", "SmLs04", "SmLs05", "SmLs06"], 10.2)
LIMITS |= dict.fromkeys(["SmLs07", "SmLs08", "SmLs09"], 4.2)


def nist(folder, name):
    case = json.loads(Path(folder, "nist", "certified.json").read_text())[name]
    data = pd.read_csv(Path(folder, "nist", f"{name}.csv"), float_precision="round_trip")
    return case, rf.ols(case["formula"], data).fit()


@pytest.mark.parametrize("name", REGRESSIONS.split())
def test_nist_regressions(reference_data, name):
    case, res = nist(reference_data, name)
    close(res.params, case["params"], 1e-12)
    close(res.bse, case["bse"], 1e-12)


@pytest.mark.parametrize("name", ["SiRstv", "SmLs01", "SmLs02", "SmLs03", *LIMITS])
def test_nist_anova(reference_data, name):
    case, res = nist(reference_data, name)
    tolerance = 10 ** -(LIMITS.get(name, 12.3) - 0.3)
    close(
        [res.fvalue, res.anova()["F"].iloc[0], res.anova(1)["F"].iloc[0]],
        [case["fvalue"]] * 3,
        tolerance,
    )


def powers(x, exponents):
    return [[Fraction(v) ** k for v in x] for k in exponents]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("centre", "spread", "exponents"),
    [
        (2000, 15, range(5)),
        (2000, 15, range(9)),
        (1.7e9, 4e4, range(4)),
        (-6, 3, range(11)),
        (2000, 15, [0, 4, 3, 2, 1]),
        (50, 5, [0, 1, 3, 5, 6]),
    ],
    ids=[
        "quartic in years",
        "eighth degree in years",
        "cubic in seconds",
        "tenth degree",
        "descending powers",
        "powers with gaps",
    ],
)
def test_hard_polynomials(seed, centre, spread, exponents):
    random = np.random.default_rng(seed)
    u = random.uniform(-1, 1, 40)
    x, y, w = (
        centre + spread * u,
        np.sin(3 * u) + random.normal(size=40) / 10**seed,
        random.uniform(1, 9, 40),
    )
    res = rf.wls(
        "y ~ " + " + ".join(f"I(x**{k})" for k in exponents if k), {"x": x, "y": y}, weights=w
    ).fit()
    params, bse, fitted = exact_least_squares(powers(x, exponents), y, w)
    close(res.params, params, 1e-12)
    close(res.bse, bse, 1e-12)
    close(res.predict({"x": x}), fitted, atol=1e-11)


@pytest.mark.parametrize("rows", [30, 600])
@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-8, 1e-11])
@pytest.mark.parametrize("noise", [1e-9, 1, 1e6])
def test_nearly_collinear_columns(rows, gap, noise):
    random = np.random.default_rng(rows)
    matrix = random.normal(size=(rows, 1)) + gap * random.normal(size=(rows, 4))
    y = matrix @ [1, 2, 3, 4] + noise * random.normal(size=rows)
    res = rf.ols("y ~ .", pd.DataFrame(matrix, columns=list("abcd")).assign(y=y)).fit()
    params, bse, _ = exact_least_squares([np.ones(rows), *matrix.T], y)
    close(res.params, params, 1e-12)
    close(res.bse, bse, 1e-12)


def test_large_residuals_beside_small_coefficients():
    x = np.arange(21.0)
    # Sixth differences are orthogonal to every quintic.
    noise = np.convolve(
        np.random.default_rng(0).integers(-(10**6), 10**6, 15), [1, -6, 15, -20, 15, -6, 1]
    )
    y = sum(x**k for k in range(6)) + noise
    close(rf.polynomial("y ~ x", {"x": x, "y": y}, degree=5).fit().params, np.ones(6), 1e-13)


def test_pitfalls_of_scale(d):
    close(
        rf.ols("I(y + 100) ~ gdp", d.assign(gdp=1e14 * d.x)).fit().params,
        [SMALL["y ~ x"][0] + 100, SMALL["y ~ x"][1] / 1e14],
    )
    res = rf.ols("y ~ yr + I(yr**2) + I(yr**3)", d.assign(yr=d.x + 2010)).fit()
    close(res.params, exact_least_squares(powers(range(2011, 2023), range(4)), d.y)[0])
    plain = smf.ols("y ~ x + I(x**2) + I(x**3)", d).fit()
    close(res.f_test("yr, I(yr**2), I(yr**3)").fvalue, plain.fvalue)
    close(res.get_prediction().se_mean, plain.get_prediction().se_mean)


@pytest.mark.parametrize(
    "make",
    [
        lambda t: rf.ols("y ~ x * z + g", t),
        lambda t: rf.logit("b ~ x * z + g", t),
        lambda t: rf.glm("pos ~ x * z + g", t, "gamma"),
        lambda t: rf.ols("y ~ x * z + g | firm + year", t),
    ],
    ids=["ols", "logit", "gamma", "absorbed"],
)
def test_units_change_nothing(panel, make):
    plain, scaled = (
        make(t).fit(cov_type="HC1")
        for t in (panel, panel.assign(x=panel.x * 1e-11, z=panel.z * 1e13, pos=panel.pos * 1e-9))
    )
    close(scaled.tvalues, plain.tvalues)
    close(scaled.anova()["df"], plain.anova()["df"])
    close(scaled.anova().filter(like="PR"), plain.anova().filter(like="PR"), 1e-7)


@pytest.mark.parametrize(
    ("column", "relation"),
    [
        (lambda d: d.x + d.z, "s = x + z"),
        (lambda d: d.z / 3 * 1.8 + 32, "s = 32 + 0.6*z"),
        (lambda d: d.z / 7 + 1e6, "s = 1e+06 + 0.142857*z"),
        (lambda d: (d.x / 7 + d.z / 3).astype("float32"), "s = 0.142857*x + 0.333333*z"),
        (
            lambda d: (d.x / 7 - d.z / 3).map("{:.15g}".format).astype(float),
            "s = 0.142857*x - 0.333333*z",
        ),
        (lambda d: 0.1, "s = 0.1"),
        (lambda d: 0, "s is 0 in every row"),
    ],
    ids=[
        "a sum",
        "other units",
        "a far origin",
        "rounded to float32",
        "rounded to 15 digits",
        "a constant",
        "zeros",
    ],
)
def test_collinear_columns(d, column, relation):
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        res = rf.ols("y ~ x + z + s", d.assign(s=column)).fit()
    close(res.params, [*SMALL["y ~ x + z"], np.nan])
    close(res.bse[:3], smf.ols("y ~ x + z", d).fit().bse)
    assert (res.df_resid, res.df_model) == (9, 2)
    assert f": {relation}." in res.summary2().notes[-1]
    close(res.predict(d.assign(s=column)), res.fittedvalues)


def test_an_aliased_column_with_higher_powers(d):
    d["twice"] = 2 * d.x + 1
    with pytest.warns(rf.RegressionWarning, match="x = "):
        res = rf.ols("y ~ twice + x + I(x**2)", d).fit()
    close(
        res.tidy().dropna().iloc[:, :2],
        smf.ols("y ~ twice + I(x**2)", d).fit().summary2().tables[1].iloc[:, :2],
    )


def test_nested_dummies(panel):
    with pytest.warns(rf.RegressionWarning, match="and 16 more"):
        res = rf.ols("y ~ x + C(firm) + C(state)", panel).fit()
    expected = smf.ols("y ~ x + C(firm)", panel).fit()
    close(
        [res.params["x"], res.bse["x"], res.df_resid],
        [expected.params["x"], expected.bse["x"], expected.df_resid],
    )


def test_zero_weights_are_not_counted(d):
    res = rf.wls("y ~ x", d, weights=d.w * (d.index >= 4)).fit()
    close([res.df_resid, *res.bse], [6, *SMALL["errors without the first four rows"]])
    assert "4 rows with zero weight" in str(res)
    with pytest.raises(rf.DataError, match="negative in 5 rows"):
        rf.wls("y ~ x", d, weights="w - 2")


@pytest.mark.filterwarnings("error:The fit is perfect")
@pytest.mark.parametrize(
    ("change", "note", "rsquared"),
    [
        (lambda d: d.assign(y=0.3), "constant", np.nan),
        (lambda d: d.assign(y=0.1 * d.x + d.z / 3), "perfect", 1),
        (lambda d: d[:3], "no more rows", 1),
        (lambda d: d[:2], "no more rows", 1),
    ],
    ids=["constant response", "perfect fit", "as many rows as columns", "fewer rows than columns"],
)
def test_what_is_undefined_is_nan(d, change, note, rsquared):
    with pytest.warns(rf.RegressionWarning) as caught:
        res = rf.ols("y ~ x + z", change(d)).fit()
    close([res.rsquared, res.fvalue, res.llf, *res.pvalues], [rsquared] + [np.nan] * 5)
    assert note in str(caught[0].message)
    assert note in " ".join(res.summary2().notes)


def test_many_blocks_with_gaps_and_wide_factors():
    random, n = np.random.default_rng(0), 70_000
    data = pd.DataFrame(random.normal(size=(n, 3)), columns=list("xzy"))
    data = data.assign(
        a=random.integers(0, 9, n), b=random.integers(0, 12, n), w=random.uniform(size=n)
    )
    data.loc[::19, "z"] = np.nan
    formula = "y ~ x * C(a) + C(b) + z:C(b)"
    ours, theirs = (api.wls(formula, data, weights=data.w).fit(cov_type="HC3") for api in (rf, smf))
    close(ours.params[theirs.params.index], theirs.params)
    close(ours.bse[theirs.params.index], theirs.bse)


def test_polynomial_terms(d):
    res = rf.polynomial("y ~ h + x + z", d, degree=2).fit()
    assert res.model.exog_names == [
        "Intercept",
        "x",
        "z",
        "I(x ** 2)",
        "x:z",
        "I(z ** 2)",
        "h[T.v]",
    ]
    close(
        res.params, smf.ols("y ~ h + x * z + I(x**2) + I(z**2)", d).fit().params[res.params.index]
    )


@pytest.mark.parametrize("criterion", ["aic", "bic", "loocv"])
def test_polynomial_degree_is_chosen(panel, criterion):
    panel["y"] += panel.x**3 / 10
    res = rf.polynomial("y ~ x", panel, degree=criterion, max_degree=5).fit()
    fits = [smf.ols(f"y ~ np.vander(x, {k + 1}) - 1", panel).fit() for k in range(1, 6)]
    loocv = [np.mean(fit.get_influence().resid_press ** 2) for fit in fits]
    expected = loocv if criterion == "loocv" else [getattr(fit, criterion) for fit in fits]
    close(res.selection[criterion], expected)
    assert res.degree == len(res.params) - 1 == np.argmin(expected) + 1
    assert f"{res.degree} (chosen)" in str(res)


def test_a_chosen_degree_adds_the_variance_of_the_choice():
    random = np.random.default_rng(1)
    data = pd.DataFrame({"x": random.normal(size=80)})
    data["y"] = data.x + 0.05 * data.x**2 + random.normal(size=80)
    res = rf.polynomial("y ~ x", data, degree="aic", max_degree=2).fit()
    line, parabola = smf.ols("y ~ x", data).fit(), smf.ols("y ~ x + I(x**2)", data).fit()
    weight_of_line = 1 / (1 + np.exp((line.aic - parabola.aic) / 2))
    change = parabola.params - line.params.reindex(parabola.params.index, fill_value=0)
    assert res.degree == 2 and weight_of_line > 0.01
    close(res.cov_params(), parabola.cov_params() + weight_of_line * np.outer(change, change))
