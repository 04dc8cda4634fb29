"""The four worked examples. The figures written out here are statsmodels 0.15's."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import close

import regformula as rf

CONTROLS = "flipper_length_mm + body_mass_g + sex + species"


def test_partitioned_penguins(penguins):
    res = rf.partitioned("bill_length_mm ~ bill_depth_mm", penguins, controls=CONTROLS).fit()
    close([*res.params, *res.bse, res.df_resid], [0.3129779715, 0.1540514971, 326])
    complete = penguins.dropna()
    for name in ("bill_length_mm", "bill_depth_mm"):
        expected = smf.ols(f"{name} ~ {CONTROLS}", complete).fit().resid
        pd.testing.assert_series_equal(
            res.residualized[name], expected, check_names=False, atol=1e-9
        )
    close(res.partial_rsquared, res.residualized.corr().iloc[0, 1] ** 2)
    same = (
        rf.ols(f"bill_length_mm ~ bill_depth_mm + {CONTROLS}", penguins)
        .fit()
        .partial("bill_depth_mm")
    )
    close(same.tidy(), res.tidy())
    assert rf.ols("bill_length_mm ~ bill_depth_mm", complete).fit().params.iloc[1] < 0


def test_penguins_summary(penguins):
    formula = (
        "bill_length_mm ~ bill_depth_mm + flipper_length_mm + body_mass_g"
        ' + C(sex, Treatment("male")) + C(species, Treatment("Gentoo"))'
    )
    text = re.sub(" +", " ", str(rf.ols(formula, penguins).fit().summary2()))
    expected = (
        "Model: OLS|No. Observations: 333|Df Model: 6|Df Residuals: 326|R-squared: 0.839|"
        "Adj. R-squared: 0.836|AIC: 1482.2547|BIC: 1508.9117|Log-Likelihood: -734.13|"
        "F-statistic: 282.3|Prob (F-statistic): 7.50e-126|Scale: 4.9162|Omnibus: 32.842|"
        "bill_depth_mm 0.3130 0.1541 2.0316 0.0430 0.0099 0.6160|Prob(Omnibus): 0.000|"
        "Skew: 0.430|Kurtosis: 5.402|Durbin-Watson: 2.068|Jarque-Bera (JB): 90.331|"
        "Prob(JB): 0.000|Condition No.: 173513|Dropped 11 rows"
    )
    assert [piece for piece in expected.split("|") if piece not in text] == []


def test_line_plane_and_cubic():
    random = np.random.default_rng(1)
    x, y, noise = np.linspace(1, 8, 40), random.uniform(0, 9, 40), random.normal(size=40)
    data = {"x": x, "y": y, "line": 50 + 2 * x + noise, "z": 5 + 3 * x + 4 * y + noise}
    data["cubic"] = 200 + 2 * x**3 + 20 * noise
    line = stats.linregress(x, data["line"])
    close(rf.ols("line ~ x", data).fit().params, [line.intercept, line.slope])
    plane = np.linalg.lstsq(np.column_stack([x**0, x, y]), data["z"])[0]
    close(rf.ols("z ~ x + y", data).fit().params, plane)
    cubic = np.polyfit(x, data["cubic"], 3)[::-1]
    close(rf.polynomial("cubic ~ x", data, degree=3).fit().params, cubic)
    moved = rf.polynomial("cubic ~ x", data | {"x": x + 2000}, degree=3).fit()
    close(moved.params.iloc[3], cubic[3])


@pytest.mark.parametrize(
    ("terms", "width"),
    [
        ("x1", 2),
        ("x1 + x2", 3),
        ("x1 + x2 + I(x1 * x2)", 4),
        ("x1 + x2 + I(x1 * x2) + I(x1**2) + I(x2**2)", 6),
    ],
)
def test_what_a_unit_change_does(d, terms, width):
    d = d.rename(columns={"x": "x1", "z": "x2"})
    assert rf.design_matrix(terms, d).shape == (12, width)
    res = rf.ols(f"y ~ {terms}", d).fit()
    b = np.pad(smf.ols(f"y ~ {terms}", d).fit().params, (0, 6 - width))
    close(res.slopes("x1")["estimate"], [(b[1] + b[3] * d.x2 + 2 * b[4] * d.x1).mean()])
    at = {"x1": 3, **({"x2": 2} if width > 2 else {})}
    close(res.slopes("x1", at=at)["estimate"], [b[1] + b[3] * 2 + 2 * b[4] * 3])


@pytest.mark.parametrize("term", ["C", "C(C)"])
def test_a_column_named_c(d, term):
    d["C"] = d.h.map({"u": "no", "v": "yes"})
    theirs = smf.ols("y ~ h * (x + z)", d).fit().params
    res = rf.ols(f"y ~ {term} * (x + z)", d).fit()
    close(res.params, theirs[["Intercept", "h[T.v]", "x", "z", "h[T.v]:x", "h[T.v]:z"]])
    close(res.slopes("x", by="C")["estimate"], [theirs["x"], theirs["x"] + theirs["h[T.v]:x"]])


def test_birth_weight(reference_data):
    births = pd.read_csv(f"{reference_data}/nsfg.csv")
    first = rf.ols("totalwgt_lb ~ prglngth + agepreg + birthord", births).fit()
    close(
        [first.nobs, *first.params],
        [9038, -3.109100710, 0.2586274832, 0.01508845843, 0.01265023448],
    )
    curved = first.update(". ~ . + agepreg**2")
    close([first.rsquared_adj, curved.rsquared_adj], [0.2477893088, 0.2490910848])
    close(curved.params["I(agepreg ** 2)"], -0.001466322895)
    early = rf.logit("prglngth < 37 ~ agepreg + birthord", births).fit()
    close([early.nobs, *early.params], [9148, -1.637759774, -0.009588815972, -0.03703984754])
    odds = early.odds_ratios().loc["birthord", ["estimate", "conf_low", "conf_high"]]
    close(odds, [0.9636377360, 0.9029015595, 1.028459500])
    close(
        [rf.ols("totalwgt_lb ~ prglngth", births).fit().aic, first.aic], [29311.92727, 29268.09905]
    )


def test_a_data_set_that_is_suggested_loads():
    with pytest.raises(rf.DataError, match="Did you mean 'survival::veteran'"):
        rf.datasets.load("survival::veterans")
    assert len(rf.datasets.load("survival::veteran")) == 137
