"""Nonlinear least squares and beta regression, against R (reference/nonlinear.R) and NIST."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats
from statsmodels.othermod.betareg import BetaModel
from support import close, reference

import regformula as rf

R = reference("nonlinear")
CURVE, START = "rate ~ Vm * conc / (K + conc)", {"Vm": 200, "K": 0.05}
BY_STATE = 'rate ~ (Vm + extra * (state == "treated")) * conc / (K + conc)'


@pytest.fixture(scope="module")
def enzyme():
    return rf.datasets.load("datasets::Puromycin")


def table_of(res):
    return np.column_stack([res.params, res.bse])


def test_every_nist_set_from_both_starts(reference_data):
    folder = Path(reference_data, "nist-nonlinear")
    for name, case in json.loads((folder / "certified.json").read_text()).items():
        for start in case["starts"]:
            res = rf.nls(case["formula"], folder / f"{name}.csv", start).fit()
            # Lanczos1's residuals are near 1e-13, so float64 holds three digits of its errors.
            digits = 1e-2 if name == "Lanczos1" else 1e-6
            np.testing.assert_allclose(res.params, case["coef"], 1e-6, err_msg=name)
            np.testing.assert_allclose(res.bse, case["se"], digits, err_msg=name)


@pytest.mark.parametrize("name", R["curves"])
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_self_starting_curves(name, unit):
    case = R["curves"][name]
    data, response = pd.DataFrame(case["data"]), case["formula"].split()[0]
    res = rf.nls(case["formula"], data.assign(**{response: data[response] * unit})).fit()
    if unit == 1:
        close(table_of(res), case["table"], 1e-5)
    else:
        close(res.predict() / unit, rf.nls(case["formula"], data).fit().predict(), 1e-6, 1e-9)


def test_weights_bounds_and_robust_errors(enzyme):
    r = R["puromycin"]
    plain, weighted = (rf.nls(CURVE, enzyme, START, weights=w) for w in (None, "1 / sqrt(conc)"))
    close(table_of(plain.fit()), r["plain"], 1e-6)
    close(table_of(weighted.fit()), r["weighted"], 1e-6)
    close([plain.fit().llf, weighted.fit().llf], r["llf"])
    close(weighted.fit(cov_type="HC0").bse, r["hc0"], 1e-6)
    with pytest.warns(rf.RegressionWarning, match="K is at its bound"):
        res = rf.nls("rate ~ SSmicmen(conc, Vm, K)", enzyme, bounds={"K": (0.1, None)}).fit()
    close(table_of(res), r["bounded"], 1e-5)


def test_profile_intervals_and_f_tests(enzyme):
    plain = rf.nls(CURVE, enzyme, START).fit()
    # R interpolates its profile.
    close(plain.conf_int(method="profile"), R["puromycin"]["profile"], 1e-3)
    by_state = rf.nls(BY_STATE, enzyme, START | {"extra": 0}).fit()
    close(rf.anova(plain, by_state).loc[1, ["F", "Pr(>F)"]], R["puromycin"]["f_test"], 1e-6)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(plain, rf.nls("rate ~ SSasympOrig(conc, A, lrc)", enzyme).fit())


@pytest.mark.parametrize("weights", [{}, {"weights": "w"}, {"freq_weights": "f"}], ids=str)
@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"cluster": "firm"}], ids=str)
def test_a_straight_line_is_least_squares(panel, weights, options):
    start = dict.fromkeys(["b0", "b1", "b2"], 1)
    curve = rf.nls("y ~ b0 + b1 * x + b2 * x * z", panel, start, **weights).fit(**options)
    line = rf.ols("y ~ x + x:z", panel, **weights).fit(**options)
    close(curve.tidy(), line.tidy(), 1e-7)
    close(curve.slopes(), line.slopes(), 1e-6)
    new = panel.dropna()[:3]
    close(*(res.get_prediction(new).summary_frame() for res in (curve, line)), 1e-7)
    if not options:
        close(curve.conf_int(method="profile"), line.conf_int(), 1e-6)
        close(curve.aic, line.aic)


def test_a_slope_and_its_standard_error(enzyme):
    res = rf.nls(CURVE, enzyme, START).fit()
    expected = res.t_test("Vm * K / (K + 0.1) ** 2 = 0")
    slope = res.slopes("conc", at={"conc": 0.1})
    close(slope[["estimate", "std_error"]], [[expected.effect[0], expected.sd[0]]], 1e-7)


@pytest.mark.filterwarnings("ignore:invalid value")  # curve_fit tries negative values
def test_a_dose_of_zero_under_a_power():
    dose = np.repeat([0, 0.1, 0.3, 1, 3, 10], 3)

    def hill(dose, top, half, power):
        return top / (1 + (dose / half) ** power)

    data = {"dose": dose, "y": hill(dose, 8, 1, 1.5) + np.sin(np.arange(18)) / 4}
    params, cov = optimize.curve_fit(hill, dose, data["y"], [5, 2, 1], xtol=1e-13, ftol=1e-13)
    for right in ("top / (1 + (dose / half)^power)", "hill(dose, top, half, power)"):
        res = rf.nls(f"y ~ {right}", data, {"top": 5, "half": 2, "power": 1}).fit()
        close(table_of(res), np.column_stack([params, np.sqrt(cov.diagonal())]), 1e-5)


def test_parameters_that_are_not_identified(enzyme):
    with pytest.warns(rf.RegressionWarning, match="do not determine a, b"):
        res = rf.nls("rate ~ a * b * conc / (K + conc)", enzyme, {"a": 9, "b": 9, "K": 1}).fit()
    plain = rf.nls(CURVE, enzyme, START).fit()
    assert res.tidy()[:2].isna().all(axis=None)
    close(table_of(res)[2], R["puromycin"]["plain"][1], 1e-6)
    close(*(each.get_prediction(enzyme).summary_frame() for each in (res, plain)), 1e-6)


@pytest.mark.parametrize(
    ("curve", "start"),
    [
        ("a + b * exp(-k * year)", {"a": 1, "b": 1, "k": 1}),
        ("a / (1 + exp(-k * (year - middle)))", {"a": 1, "k": 1, "middle": 1}),
    ],
)
def test_a_start_at_which_the_curve_is_flat_raises(curve, start):
    data = {"year": 2000.0 + np.arange(6), "y": [1, 2.4, 3.3, 3.6, 3.9, 4]}
    with pytest.raises(rf.ConvergenceError, match="far from zero"):
        rf.nls(f"y ~ {curve}", data, start).fit()


def test_a_curve_with_an_offset_starts_itself_on_years():
    year = 2000.0 + np.arange(10)
    data = {"year": year, "y": 5 * (1 - np.exp(-0.5 * (year - 1999)))}
    with pytest.warns(rf.RegressionWarning, match="perfect"):
        res = rf.nls("y ~ SSasympOff(year, a, lrc, c0)", data).fit()
    close(res.params, [5, np.log(0.5), 1999])


@pytest.mark.parametrize("start", [{"Vm": 1, "K": 1}, {"Vm": 10, "K": 10}], ids=str)
def test_a_poor_start_does_not_end_beyond_the_pole(enzyme, start):
    """From the first of these, R's nls ends at a negative K, far worse than a horizontal line."""
    options = {"cov_type": "bootstrap", "cov_kwds": {"reps": 40}}
    poor, good = (rf.nls(CURVE, enzyme, each).fit(**options) for each in (start, START))
    close(table_of(poor), table_of(good), 1e-5)


def test_a_curve_that_is_worse_than_a_horizontal_line_warns():
    with pytest.warns(rf.RegressionWarning, match="horizontal line"):
        res = rf.nls("y ~ b * x", {"x": [1, 2, 3], "y": [5, 6, 5]}, {"b": 1}).fit()
    close(res.params, [32 / 14])


def test_the_profile_of_a_curve_that_shows_no_plateau():
    conc = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    rate = np.array([30, -20, 45, -10, 50, -5, 70, 15, 105, 55, 140, 90])
    res = rf.nls("rate ~ SSmicmen(conc, Vm, K)", {"conc": conc, "rate": rate}).fit()
    low, high = res.conf_int(method="profile").to_numpy().T
    # A straight line, which is the limit of large Vm and K, fits well enough.
    assert np.isposinf(high).all()
    shapes = conc / (np.geomspace(0.01, 10, 20_001)[:, None] + conc)
    shape = conc / (low[1] + conc)
    at_ends = [
        ((rate - low[0] * shapes) ** 2).sum(axis=1).min(),
        rate @ rate - (rate @ shape) ** 2 / (shape @ shape),
    ]
    close(at_ends, [res.ssr + res.scale * stats.t.ppf(0.975, 10) ** 2] * 2, 1e-6)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1", "use_t": True}])
@pytest.mark.parametrize("slope", [0.2, 0.06])
def test_the_interval_of_a_reciprocal_is_the_reciprocal_of_an_interval(slope, options, tmp_path):
    x, noise = np.arange(1.0, 9), np.array([0.5, -0.9, 0.3, 0.8, -0.6, 0.1, -0.7, 0.4])
    data = pd.DataFrame({"x": x, "y": slope * x + noise})
    low, high = smf.ols("y ~ 0 + x", data).fit(**options).conf_int().loc["x"]
    res = rf.nls("y ~ x / b", data, {"b": 5}).fit(**options)
    res.save(tmp_path / "curve.json")
    for fit in res, rf.load(tmp_path / "curve.json"):
        close(1 / fit.conf_int().loc["b"], [high, max(low, 0)], 1e-3)
        assert "skew of b" in str(fit).replace("\n", " ")
    close(res.conf_int(method="wald").mean(axis=1), res.params)
    assert "skew of b" in str(rf.nls("y ~ x / b", rf.Imputed([data] * 2), {"b": 5}).fit()).replace(
        "\n", " "
    )


def test_a_profile_stops_at_a_bound(enzyme):
    res = rf.nls(CURVE, enzyme, START, bounds={"K": (0.05, None)}).fit()
    close(res.conf_int(method="profile").loc["K"], [0.05, R["puromycin"]["profile"][1][1]], 1e-3)


def test_a_curve_with_no_minimum_raises():
    line = {"x": [1, 2, 3, 4, 5], "y": [0.9, 2, 3, 4.1, 5.3]}
    with pytest.raises(rf.ConvergenceError, match="run far off"):
        rf.nls("y ~ SSmicmen(x, Vm, K)", line).fit()
    with pytest.raises(rf.ConvergenceError, match="not finite at a = -9"):
        rf.nls("y ~ log(x + a)", line, {"a": -9}).fit()


def test_many_rows_chunks_and_groups_agree():
    random = np.random.default_rng(0)
    x = random.uniform(0, 5, 40_000)
    data = pd.DataFrame({"x": x, "y": 3 * np.exp(-x / 2) + random.normal(size=len(x)), "g": x * 0})
    expected = optimize.curve_fit(lambda x, a, b: a * np.exp(b * x), x, data.y, [1, -1], ftol=1e-14)
    for source in (data, lambda: [data[:100], data[100:]]):
        res = rf.nls("y ~ a * exp(b * x)", source, {"a": 1, "b": -1}).fit()
        close(res.params, expected[0], 1e-6)
    model = rf.nls("y ~ a * exp(b * x)", data, {"a": 1, "b": -1})
    close(model.fit_by("g")[0].params, expected[0], 1e-6)


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        (CURVE, {}, r'start=\{"Vm": 1, "K": 1\}'),
        (CURVE, {"start": START | {"z": 1}}, "'z', which the formula does not use"),
        (CURVE, {"start": {"Vm": [1, 2], "K": 1}}, "differs by group"),
        (CURVE, {"start": START | {"conc": 1}}, "both a parameter and a column"),
        (CURVE, {"start": START, "bounds": {"K": (1, 2)}}, "outside its bounds"),
        (CURVE, {"start": START, "offset": "conc"}, "offset"),
        ("rate ~ SSmicmen(conc, Vm)", {}, "takes input, Vm, K"),
    ],
)
def test_bad_calls(enzyme, formula, arguments, message):
    with pytest.raises(rf.Error, match=message):
        rf.nls(formula, enzyme, **arguments)


@pytest.mark.parametrize("method", ["anova", "step", "vif", "equation"])
def test_a_curve_has_no_terms(enzyme, method):
    with pytest.raises(rf.Error, match="has parameters instead"):
        getattr(rf.nls(CURVE, enzyme, START).fit(), method)()


@pytest.mark.parametrize("change", [". ~ . + I(conc**2)", ". ~ . - conc"])
def test_a_curve_has_no_terms_to_update(enzyme, change):
    model = rf.nls("rate ~ Vm * conc / (K + conc)", enzyme, start={"Vm": 200, "K": 0.05})
    with pytest.raises(rf.FormulaError, match="no terms to add or drop"):
        model.update(change)


def test_the_plot_draws_the_curve(enzyme):
    res = rf.nls(CURVE, enzyme, START).fit()
    x, y = max((line.get_xydata() for line in res.plot().axes[0].lines), key=len).T
    close(y, res.params["Vm"] * x / (res.params["K"] + x))
    assert len(res.plot("diagnostics").axes) == 2


@pytest.mark.parametrize(("case", "precision"), [("constant", "1"), ("varying", "persons")])
def test_beta_regression(case, precision):
    food = pd.DataFrame(R["food"]["data"])
    formula = "I(food / income) ~ income + persons"
    res = rf.betareg(f"{formula} | {precision}", food).fit()
    close(res.params, np.array(R["food"][case]["table"])[:, 0], 1e-6)
    close(res.llf, R["food"][case]["llf"])
    # R's standard errors come from the expected information, and statsmodels' from the observed.
    matrix = smf.ols(f"food ~ {precision}", food).exog
    model = BetaModel.from_formula(formula, food, exog_precision=matrix)
    theirs = model.fit(res.params.to_numpy(), method="newton", disp=0)
    close(res.bse, theirs.bse, 1e-6)
    close(res.prsquared, theirs.prsquared, 1e-5)
    close(res.resid_pearson, theirs.resid_pearson, 1e-6)
    assert res.plot("diagnostics").axes


def test_beta_regression_refuses_the_ends():
    with pytest.raises(rf.DataError, match="is not in 1 row"):
        rf.betareg("y ~ 1", {"y": [0, 0.2, 0.5]}).fit()
