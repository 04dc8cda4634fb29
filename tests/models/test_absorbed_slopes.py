"""Absorbed slopes and kept singletons, against dummies in R and against fixest."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import close, reference

import regformula as rf

R = reference("policy")
DATA = pd.read_csv(Path(__file__).parents[1] / "reference" / "policy.csv")
FORMULA = "y ~ x1 | id[year] + year"
DUMMIES = "y ~ x1 + C(id) * year + C(year)"


@pytest.mark.parametrize("absorbed", R["slopes"])
def test_slopes_are_those_of_dummies(absorbed, tmp_path):
    expected, model = R["slopes"][absorbed], rf.ols(f"y ~ x1 | {absorbed}", DATA, weights="w")
    res = model.fit()
    close([res.params["x1"], res.bse["x1"]], expected["linear"])
    assert res.df_resid == expected["df"]
    assert res.validate().ok
    res.save(tmp_path / "fit.json")
    for fit in (res, rf.load(tmp_path / "fit.json")):
        close(fit.predict(DATA.head(6)), expected["fitted"], 1e-8)
    counts = rf.poisson(f"n ~ x1 | {absorbed}", DATA).fit()
    close([counts.params["x1"], counts.bse["x1"]], expected["poisson"], 1e-6)
    # fixest also counts the regions' intercepts, although the units explain them.
    if "region" not in absorbed:
        close(model.fit(cluster="id").bse, expected["clustered"][1:], 1e-6)


def test_the_effects_give_the_fitted_values():
    data = DATA.assign(t=DATA.year + 1990)
    res = rf.ols("y ~ x1 | id[t, I(t**2)] + year", data).fit()
    effects = res.fixed_effects
    total = res.params["x1"] * data.x1 + data.year.map(effects["year"])
    for label, values in {"id": 1, "id[[t]]": data.t, "id[[I(t ** 2)]]": data.t**2}.items():
        total += data.id.map(effects[label]) * values
    close(total, res.fittedvalues, 0, 1e-6)
    close(res.bse, rf.ols("y ~ x1 | id[year, I(year**2)] + year", data).fit().bse, 1e-7)


@pytest.mark.filterwarnings("ignore:Aliased", "ignore:The variance of Intercept")
@pytest.mark.parametrize("absorbed", ["id[year] + year", "id + year + region[z]"])
def test_few_cluster_methods_see_the_slopes(absorbed):
    data = DATA[DATA.id <= 14]
    dummies = DUMMIES if "id[" in absorbed else "y ~ x1 + C(id) + C(year) + C(region):z"
    fits = [rf.ols(f, data, weights="w") for f in (f"y ~ x1 | {absorbed}", dummies)]
    wild = [model.fit(cluster="id").wild_test("x1 = 1.05", reps=199).pvalue for model in fits]
    assert wild[0] == wild[1]
    fits = [rf.ols(f, data) for f in (f"y ~ x1 | {absorbed}", dummies)]
    close(*(model.fit(cov_type="CR2", cluster="id").bse["x1"] for model in fits), 1e-7)


@pytest.mark.filterwarnings("ignore:Aliased")
def test_instruments_singletons_and_gaps():
    data = DATA.assign(v=DATA.x1 + DATA.seen, z=DATA.z.mask(DATA.index % 9 == 0))
    data = data[(data.id > 3) | (data.year == 4)]
    ours = rf.iv("y ~ w | id[z] + year | x1 ~ v", data).fit()
    theirs = rf.iv("y ~ w + C(id) * z + C(year) | x1 ~ v", data).fit()
    close(ours.tidy().loc["x1"][:2], theirs.tidy().loc["x1"][:2], 1e-8)
    close(ours.predict(data.tail()), theirs.predict(data.tail()), 1e-8)


def test_what_the_slopes_hide_has_no_estimate():
    with pytest.warns(rf.RegressionWarning, match="z is absorbed"):
        assert np.isnan(rf.ols("y ~ x1 + z | id[z]", DATA).fit().params["z"])
    res = rf.ols("y ~ x1 + x1:z | id[z]", DATA).fit()
    with pytest.warns(rf.RegressionWarning):
        assert res.slopes("z")["std_error"].isna().all()
    close(res.slopes("x1")["estimate"], [res.params["x1"] + res.params["x1:z"] * DATA.z.mean()])
    flat = DATA.assign(z=DATA.z.mask(DATA.id == 1, 0.3))
    res, new = rf.ols("y ~ x1 | id[z]", flat).fit(), {"x1": [0, 0], "id": [1, 1], "z": [0.3, 1]}
    with pytest.warns(rf.RegressionWarning):
        assert res.predict(new).isna().tolist() == [False, True]
    assert res.df_resid == len(DATA) - 2 * DATA.id.nunique()


def test_a_trend_for_each_unit_is_a_larger_model():
    smaller, larger = (rf.ols(f, DATA).fit() for f in ("y ~ x1 | id + year", FORMULA))
    assert rf.anova(smaller, larger)["df_diff"].iloc[1] == DATA.id.nunique() - 1
    assert "id[[year]]" in str(rf.compare([smaller, larger]))
    close(larger.update(". ~ . + z").update(". ~ . - z").params, larger.params)


def test_kept_singletons_give_the_imputation_estimator():
    is_treated = DATA.year >= DATA.year_treated
    res = rf.ols("y ~ x1 | id + year", DATA[~is_treated], singletons="keep").fit(cluster="id")
    assert res.nobs == R["singletons"]["nobs"]
    close([res.params["x1"], res.bse["x1"]], R["singletons"]["x1"], 1e-7)
    known = DATA[is_treated & DATA.id.isin(DATA.id[~is_treated])]
    close((known.y - res.predict(known)).mean(), R["singletons"]["imputed"], 1e-7)


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ x1 | id[C(year)]", {}, "one column of numbers"),
        ("y ~ x1 | id[[]]", {}, "needs a variable"),
        ("y ~ x1[0, 1]", {}, "absorbed slopes"),
        ("y ~ x1", {"singletons": "keep"}, "has none"),
        ("y ~ x1 | id", {"singletons": "all"}, "keep"),
    ],
)
def test_bad_input_is_refused(formula, keywords, message):
    with pytest.raises(rf.Error, match=message):
        rf.ols(formula, DATA, **keywords).fit()
