"""Quantile regression against R (reference/survival.R, quantile.R), HiGHS and statsmodels."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import linprog
from scipy.special import ndtri
from support import close

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "survival.json").read_text())
ERRORS = json.loads((Path(__file__).parents[1] / "reference" / "quantile.json").read_text())
FOOD = "foodexp ~ income"


@pytest.fixture(scope="module")
def engel():
    return rf.datasets.load("quantreg::engel")


def loss(resid, q):
    return np.sum(resid * (q - (resid < 0)))


def by_highs(x, y, q, tilt=0):
    totals = (1 - q) * x.sum(axis=0) + tilt
    return -linprog(-y, A_eq=x.T, b_eq=totals, bounds=(0, 1)).eqlin.marginals


@pytest.mark.filterwarnings("ignore:The variance of")
@pytest.mark.parametrize("name", R["quantreg"])
def test_coefficients_are_rs(name):
    r = R["quantreg"][name]
    model = rf.quantreg(r["formula"], rf.datasets.load(r["data"]), weights=r.get("weights"))
    close(model.fit(q=r["options"]["tau"]).params, r["coef"], 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"q": 0.9},
        {"q": 0.5, "vcov": "iid", "kernel": "par", "bandwidth": "bofinger"},
        {"q": 0.7, "kernel": "cos", "bandwidth": "chamberlain"},
        {"q": 0.1, "kernel": "gau"},
        {"kernel": "biw"},
    ],
    ids=str,
)
def test_errors_are_statsmodels(engel, options):
    res = rf.quantreg(FOOD, engel).fit(**{"vcov": "robust", **options})
    # statsmodels stops about 1e-6 short of the optimum.
    theirs = sm.QuantReg(engel.foodexp, res.model.exog).fit(**options)
    for name in ("params", "bse", "conf_int", "prsquared", "sparsity", "bandwidth"):
        ours, expected = getattr(res, name), getattr(theirs, name)
        close(*((ours(), expected()) if callable(ours) else (ours, expected)), 1e-5)


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
@pytest.mark.parametrize("seed", range(16))
def test_tied_data_gets_the_optimum_and_is_told_if_there_are_others(seed):
    rng, q = np.random.default_rng(seed), [0.5, 0.25][seed % 2]
    data = pd.DataFrame(rng.integers(0, 3, (24, 2)), columns=["a", "b"])
    data["y"] = np.round(data.a + rng.standard_t(2, 24), seed % 3)
    res = rf.quantreg("y ~ a + b", data).fit(q=q)
    x, y = res.model.exog, res.model.endog
    close(loss(res.resid, q), loss(y - x @ by_highs(x, y, q), q), 1e-12)
    tilt = 1e-5 * rng.normal(size=3)
    is_unique = np.allclose(by_highs(x, y, q, tilt), by_highs(x, y, q, -tilt))
    assert ("not unique" not in " ".join(str(res).split())) == is_unique
    close(rf.quantreg("y ~ a + b", data[::-1]).fit(q=q).params, res.params, atol=1e-12)


def test_the_median_of_an_even_number_is_the_lower_and_says_so():
    with pytest.warns(rf.RegressionWarning, match="not unique"):
        res = rf.quantreg("y ~ 1", {"y": [8, 1, 4, 2, 16, 32]}).fit()
    close(res.params, [4])
    assert res.validate().ok


@pytest.mark.filterwarnings("ignore:The variance of")
@pytest.mark.parametrize("q", [0.5, 0.97])
def test_many_rows_meet_the_conditions_of_an_optimum(q):
    """The rows on the fit must be able to balance the rest with pulls between q - 1 and q."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.lognormal(size=30_000), "rare": np.arange(30_000) < 7})
    data["y"] = data.x * rng.standard_cauchy(len(data))
    res = rf.quantreg("y ~ x + rare", data).fit(q=q)
    x, resid = res.model.exog, res.resid.to_numpy()
    on_fit = np.abs(resid) < 1e-10
    pulls = np.linalg.solve(x[on_fit].T, -x[~on_fit].T @ (q - (resid[~on_fit] < 0)))
    assert ((q - 1 < pulls) & (pulls < q)).all()


def test_units_origins_and_a_wild_value_change_nothing(engel):
    plain = rf.quantreg(FOOD, engel).fit()
    moved = rf.quantreg("I(foodexp * 1e-9) ~ I(income + 1e6)", engel).fit()
    close(moved.tvalues[1:], plain.tvalues[1:], 1e-8)
    wild = engel.assign(foodexp=engel.foodexp.where(plain.resid < plain.resid.max(), 1e14))
    close(rf.quantreg(FOOD, wild).fit().params, plain.params)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_frequencies_are_repeated_rows_and_an_offset_is_subtracted(engel, cov_type):
    repeats = 1 + np.arange(len(engel)) % 3
    res = rf.quantreg(FOOD, engel, freq_weights=repeats, offset="sqrt(income)")
    plain = rf.quantreg(
        "I(foodexp - sqrt(income)) ~ income", engel.loc[engel.index.repeat(repeats)]
    )
    res, plain = res.fit(q=0.3, cov_type=cov_type), plain.fit(q=0.3, cov_type=cov_type)
    close(res.tidy(), plain.tidy(), 1e-8)
    close(res.prsquared, plain.prsquared)


def test_clustered_errors_have_powells_bread(engel):
    groups = np.arange(len(engel)) // 5
    res = rf.quantreg(FOOD, engel).fit(
        q=0.75, vcov="robust", cluster=groups, cov_kwds={"use_correction": False}
    )
    x, resid = res.model.exog, res.resid.round(8).to_numpy()
    density = 0.75 * np.maximum(1 - (resid / res.bandwidth) ** 2, 0) / res.bandwidth
    bread = np.linalg.inv(x.T * density @ x)
    sums = pd.DataFrame(x * (0.75 - (resid <= 0))[:, None]).groupby(groups).sum().to_numpy()
    close(res.cov_params(), bread @ sums.T @ sums @ bread, 1e-8)


def test_several_quantiles_are_one_result(engel):
    model, levels = rf.quantreg(FOOD, engel), [0.1, 0.5, 0.9]
    res, singles = model.fit(q=levels, vcov="iid"), [model.fit(q=q, vcov="iid") for q in levels]
    close(res.tidy(), pd.concat([single.tidy() for single in singles]))
    close(res.predict(engel[:3]).T, [single.predict(engel[:3]) for single in singles])
    # Sample quantiles at 0.1 and 0.9 have the correlation 0.1 / 0.9.
    low, high = "q=0.1:income", "q=0.9:income"
    close(res.cov_params().loc[low, high] / res.bse[low] / res.bse[high], 1 / 9)
    gap = res.t_test(f"{high} - {low} = 0, q=0.5:Intercept = 0")
    close(gap.effect, [res.params[high] - res.params[low], singles[1].params["Intercept"]])
    line = res.plot().axes[1].lines[0]
    close(
        line.get_xydata(), [[q, s.params["income"]] for q, s in zip(levels, singles, strict=True)]
    )


def test_an_aliased_column_is_nan(engel):
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        res = rf.quantreg(f"{FOOD} + I(income / 3)", engel).fit()
    close(res.params, [*R["quantreg"]["median"]["coef"], np.nan])


@pytest.mark.parametrize("q", [0, 1.0, 50, [], [0.5, 0.5], "median", np.nan], ids=str)
def test_other_quantiles_are_refused(engel, q):
    with pytest.raises(rf.Error, match="^q "):
        rf.quantreg(FOOD, engel).fit(q=q)


@pytest.mark.parametrize("formula", [FOOD, "I(foodexp / 1e6) ~ log(income) + offset(income / 1e7)"])
def test_validate_agrees(engel, formula):
    assert rf.quantreg(formula, engel).fit(q=0.8, kernel="gau").validate().ok


# The default errors


def test_bofingers_bandwidth_is_rs(engel):
    for q, width in zip(ERRORS["q"], ERRORS["bofinger"], strict=True):
        res = rf.quantreg(FOOD, engel).fit(q=q, vcov="iid", bandwidth="bofinger")
        spread = np.ptp(res.resid.quantile([0.25, 0.75])) / 1.34
        close(res.bandwidth, spread * (ndtri(q + width) - ndtri(q - width)))
        assert res.validate().ok


def test_the_default_errors_are_near_rs_other_sandwich(engel):
    """The densities are estimated differently. statsmodels' slopes have half these errors."""
    for q, errors in zip(ERRORS["q"], ERRORS["nid"], strict=True):
        close(rf.quantreg(FOOD, engel).fit(q=q).bse, errors, 0.4)


def test_the_default_errors_tend_to_the_exact_ones_under_unequal_spread():
    wide = np.arange(100_000) < 20_000
    y = np.random.default_rng(0).exponential(size=len(wide)) * np.where(wide, 5, 1)
    res = rf.quantreg("y ~ 0 + wide", {"y": y[1:-1], "wide": wide[1:-1]}).fit(q=0.75)
    # An exponential's density at its upper quartile is 0.25 over its mean.
    close(res.bse, np.sqrt(0.75 * 0.25 / np.array([80_000, 20_000])) * [4, 20], 0.06)


@pytest.mark.filterwarnings("ignore:The fit at q")
@pytest.mark.parametrize(
    ("rows", "marked", "q", "noise", "options"),
    [
        (300, 60, 0.5, lambda rng, r: rng.normal(size=len(r)) * (1 + 2 * r), {}),
        (50, 25, 0.9, lambda rng, r: rng.standard_t(2, len(r)), {}),
        (300, 16, 0.9, lambda rng, r: rng.lognormal(size=len(r)), {"cov_type": "HC1"}),
        (500, 250, 0.95, lambda rng, r: rng.normal(size=len(r)), {"bandwidth": "bofinger"}),
    ],
    ids=["unequal spread", "50 rows", "a rare level", "Bofinger"],
)
def test_a_true_null_is_seldom_rejected(rows, marked, q, noise, options):
    rng, r = np.random.default_rng(0), 1 * (np.arange(rows) < marked)
    models = (rf.quantreg("y ~ r", {"y": noise(rng, r), "r": r}) for _ in range(200))
    p_values = np.array([model.fit(q=q, **options).pvalues["r"] for model in models])
    assert np.mean(p_values > 0.05) > 0.9


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"cluster": "c"}], ids=str)
def test_a_level_with_one_row_beyond_the_quantile_has_no_error(options, tmp_path):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(301, 2)), columns=["x", "y"])
    data = data.assign(r=1 * (data.index < 9), c=data.index % 50)
    with pytest.warns(rf.RegressionWarning, match="variance of r .* too few rows lie beyond"):
        res = rf.quantreg("y ~ r + x", data).fit(q=0.9, **options)
    assert res.bse.isna().tolist() == res.pvalues.isna().tolist() == [False, True, False]
    res.save(tmp_path / "fit.json")
    # A file keeps too little of small clusters for further tests.
    for fit in [res] if "cluster" in options else [res, rf.load(tmp_path / "fit.json")]:
        close(fit.t_test("x = 0").pvalue, res.pvalues["x"])
        with pytest.warns(rf.RegressionWarning, match="too few rows lie beyond"):
            assert np.isnan(fit.f_test("r = 0, x = 0").pvalue)
        with pytest.warns(rf.RegressionWarning, match="1 estimate .* too few rows lie beyond"):
            assert np.isnan(fit.get_prediction({"r": [0, 1], "x": 0}).se_mean).tolist() == [0, 1]


def test_a_thin_quantile_leaves_the_others_their_errors(engel):
    model = rf.quantreg(FOOD, engel)
    with pytest.warns(rf.RegressionWarning, match="q=0.999:income"):
        res = model.fit(q=[0.5, 0.999])
    close(res.tidy()[:2], model.fit().tidy())


@pytest.mark.filterwarnings("ignore:The fit at q")
@pytest.mark.parametrize("seed", range(850, 860))
def test_ratings_are_fitted_but_have_no_errors(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([50, 100, 300])
    data = {"y": rng.integers(1, 6, n), "h": rng.integers(0, 2, n)}
    data |= {"f": rng.choice(list("abcd"), n), "age": rng.integers(18, 80, n)}
    with pytest.warns(rf.RegressionWarning, match="too few distinct values"):
        res = rf.quantreg("y ~ h * f + age", data).fit()
    x, y = res.model.exog, res.model.endog
    close(loss(res.resid, 0.5), loss(y - x @ by_highs(x, y, 0.5), 0.5), 1e-10)
    assert res.bse.isna().all()


@pytest.mark.filterwarnings("ignore:The fit at q")
def test_rounding_that_is_fine_beside_the_errors_keeps_them():
    rng = np.random.default_rng(0)
    data = {"y": np.round(40 * rng.normal(size=1000)), "r": np.arange(1000) % 2}
    close(rf.quantreg("y ~ r", data).fit().bse["r"], 40 * np.sqrt(np.pi / 2 / 250), 0.2)
