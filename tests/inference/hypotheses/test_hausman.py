"""Hausman's test, against its formula in R and the regression that it equals."""

from pathlib import Path

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close, reference

import regformula as rf

DATA = pd.read_csv(Path(__file__).parents[2] / "reference" / "policy.csv")


def fits(terms="x1 + z", data=DATA):
    return rf.ols(f"y ~ {terms} | id", data).fit(), rf.mixedlm(
        f"y ~ {terms} + (1 | id)", data
    ).fit()


def test_fixed_against_random_effects():
    test = rf.hausman(*fits())
    close(test.statistic, reference("policy")["hausman"], 1e-3)
    assert test.df == 2


def test_year_dummies_of_a_balanced_panel_add_no_degrees_of_freedom():
    balanced = DATA[DATA.groupby("id").id.transform("size") == 10]
    assert rf.hausman(*fits("x1 + C(year)", balanced)).df == 1


def test_instruments_give_durbins_test():
    data = DATA.assign(v=DATA.x1 + DATA.w * DATA.z)
    test = rf.hausman(rf.iv("y ~ w | x1 ~ v", data).fit(), rf.ols("y ~ w + x1", data).fit())
    data["first"] = smf.ols("x1 ~ w + v", data).fit().resid
    short, long = (smf.ols(f"y ~ w + x1 {more}", data).fit() for more in ("", "+ first"))
    close(test.statistic, (short.ssr - long.ssr) / short.scale, 1e-7)
    assert test.df == 1


def test_fits_that_do_not_compare_are_refused():
    fixed, random = fits()
    for pair, message in [
        ((random, fixed), "no more precise"),
        ((fixed.model.fit(cluster="id"), random), "own covariances"),
        ((fixed, fits(data=DATA[50:])[1]), "same rows"),
        ((fixed.update("w ~ ."), random), "one response"),
    ]:
        with pytest.raises(rf.Error, match=message):
            rf.hausman(*pair)


def test_other_rows_or_weights_are_refused():
    random = fits()[1]
    with pytest.raises(rf.Error, match="same rows"):
        rf.hausman(rf.ols("y ~ x1 + z | id", DATA[:400]).fit(), random)
    with pytest.raises(rf.Error, match="same weights"):
        rf.hausman(rf.ols("y ~ x1 + z | id", DATA, weights="w").fit(), random)


def test_coefficients_that_share_an_aliased_effect_are_not_compared():
    """Within units, age is the year."""
    aged = DATA.assign(age=DATA.year + DATA.id % 11)
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        fixed, random = fits("x1 + age + C(year)", aged)
    assert rf.hausman(fixed, random).table.index.tolist() == ["x1"]
