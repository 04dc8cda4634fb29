"""Chained equations restore what values that are missing at random have hidden."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import close

import regformula as rf
from regformula.models.imputation import _choose_donors


def complete(n, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=n)
    noisy = [x + random.logistic(size=n) for _ in range(2)]
    choice = (np.outer(x, [0, 1, -1]) + random.gumbel(size=(n, 3))).argmax(axis=1)
    return pd.DataFrame(
        {
            "x": x,
            "number": x + random.normal(size=n),
            "flag": pd.array(noisy[0] > 0, "boolean"),
            "grade": pd.cut(noisy[1], [-99, -1, 0, 1, 99], labels=["d", "c", "b", "a"]),
            "label": np.array(["p", "q", "r"])[choice],
        }
    )


def with_gaps(data, seed=1):
    """Hide values mostly where x is high."""
    random, gaps = np.random.default_rng(seed), data.copy()
    for name in data.columns[1:]:
        gaps.loc[random.random(len(data)) < special.expit(2 * data["x"] - 1), name] = None
    return gaps


def test_each_kind_of_column_gets_its_distribution_back():
    full = complete(4000)
    sets = rf.impute(with_gaps(full), m=4)

    def means(data):
        return pd.get_dummies(data.astype({"flag": bool})).mean()

    assert (means(with_gaps(full).dropna()) - means(full)).abs().max() > 0.3
    close(np.mean([means(own) for own in sets], axis=0), means(full), 0, atol=0.04)
    for words in ("mean matching", ": logit", "ordinal logit", "multinomial logit"):
        assert words in str(sets)


def test_observed_values_dtypes_and_the_users_data_stay():
    data = with_gaps(complete(100)).set_axis(np.arange(100) % 7)
    before = data.copy()
    sets = rf.impute(data, m=2, seed=3)
    pd.testing.assert_frame_equal(data, before)
    pd.testing.assert_frame_equal(sets[0].mask(data.isna().to_numpy()), data)
    assert sets[0].notna().all().all() and not sets[0].equals(sets[1])
    assert sets[1].equals(rf.impute(data, m=2, seed=3)[1])
    assert sets[1]["number"].isin(data["number"]).all()


def test_the_variance_between_sets_is_that_of_the_posterior():
    """Half the labels are missing completely at random, and so is half the information."""
    random = np.random.default_rng(0)
    data = pd.DataFrame({"g": random.choice(["a", "b", "c"], 400), "y": random.normal(size=400)})
    data.loc[::2, ["g", "y"]] = None
    sets = rf.impute(data, m=150, iterations=2)
    for formula in ("I(1 * (g == 'b')) ~ 1", "y ~ 1"):
        pooled, observed = (rf.ols(formula, own).fit() for own in (sets, data.dropna()))
        assert 0.85 < pooled.bse.iloc[0] / observed.bse.iloc[0] < 1.1


def test_donors_are_the_five_nearest_and_ties_are_shared_out():
    random = np.random.default_rng(0)
    fitted = random.normal(size=40)
    for target in (-9, 0.3, 9):
        chosen = _choose_donors(fitted, np.full(300, target), random)
        assert set(chosen) == set(np.argsort(np.abs(fitted - target))[:5])
    assert set(_choose_donors(np.repeat([0.0, 1.0], 20), np.full(999, 0.1), random)) == set(
        range(20)
    )


def test_separated_aliased_and_twin_columns():
    full = complete(600)
    data = full.assign(sign=np.where(full["x"] > 0, "up", "down"), twice=2 * full["x"])
    data["copy"] = full["number"]
    data.loc[::3, ["sign", "number", "copy"]] = None
    filled = rf.impute(data, m=2)[0][::3]
    assert ((filled["sign"] == "up") == (filled["x"] > 0)).mean() > 0.9
    assert filled["number"].corr(filled["x"]) > 0.55


def test_columns_that_cannot_be_imputed_are_named_and_left_alone():
    data = with_gaps(complete(60)).assign(
        patient_id=np.arange(60.0) // 2,
        serial=np.arange(60.0) + 1000,
        name=[f"person {i}" for i in range(60)],
        day=pd.date_range("2020-01-01", periods=60),
        empty=np.nan,
    )
    odd = ["patient_id", "serial", "name", "day", "empty"]
    data.loc[3, odd] = None
    with pytest.warns(rf.RegressionWarning, match=".*".join(odd)):
        sets = rf.impute(data, m=2, exclude="number")
    pd.testing.assert_frame_equal(sets[1][[*odd, "number"]], data[[*odd, "number"]])


def test_an_id_that_repeats_makes_groups():
    random, person = np.random.default_rng(0), np.repeat(np.arange(1000), 4)
    base, own = random.normal(size=(2, 1000))[:, person]
    y = base + own + random.normal(size=4000)
    data = pd.DataFrame({"id": person, "base": base, "sex": np.where(own > 0, "f", "m"), "y": y})
    data.loc[person % 3 == 0, ["base", "sex"]] = None
    data.loc[random.random(4000) < 0.3, "y"] = None
    data.loc[4, "base"] = None
    sets = rf.impute(data, m=2)
    assert "1,000 groups" in sets.methods["id"]
    people = sets[0].groupby("id")
    assert (people[["base", "sex"]].nunique() == 1).all(axis=None)
    close(people["y"].var().mean(), 1, rtol=0.1)
    close(rf.ols("y ~ base", sets).fit().params["base"], 1, rtol=0.1)


def test_a_skewed_time_to_an_event_keeps_its_hazard_ratio():
    random = np.random.default_rng(0)
    x = random.normal(size=4000)
    data = pd.DataFrame({"x": x, "t": random.exponential(np.exp(-x)), "event": 1})
    data.loc[::2, "x"] = None
    res = rf.coxph("Surv(t, event) ~ x", rf.impute(data, m=2, iterations=1)).fit()
    close(res.params["x"], 1, rtol=0.1)


def test_many_skewed_columns_still_leave_enough_values():
    data = pd.DataFrame(np.random.default_rng(0).lognormal(size=(50, 30))).add_prefix("x")
    data.loc[:4, "x0"] = None
    assert rf.impute(data, m=2)[0].notna().all(axis=None)


def test_an_interaction_that_the_imputations_lack_is_named():
    data = complete(100)
    data.loc[::3, "number"] = None
    sets = rf.impute(data, m=2)
    for formula in ("x ~ number * label", "number ~ x * label"):
        with pytest.warns(rf.RegressionWarning, match=":label towards zero"):
            rf.ols(formula, sets).fit()
    for curve in ("I(number ** 2)", "ns(number, 3)"):
        with pytest.warns(rf.RegressionWarning, match=r"number.*\) towards zero"):
            rf.ols(f"x ~ {curve}", sets).fit()
    assert "towards zero" not in str(rf.ols("x ~ number + flag * label", sets).fit())
    assert "towards zero" not in str(rf.ols("x ~ number * label", rf.Imputed(sets)).fit())


def test_polars_and_files(tmp_path):
    pl = pytest.importorskip("polars")
    data = with_gaps(complete(80))[["x", "number", "label"]]
    data.to_csv(tmp_path / "gaps.csv", index=False)
    expected = rf.impute(data, m=2)[1]
    for given in (tmp_path / "gaps.csv", pl.read_csv(tmp_path / "gaps.csv")):
        found = rf.impute(given, m=2)[1]
        close(found["number"], expected["number"])
        assert found["label"].tolist() == expected["label"].tolist()


@pytest.mark.parametrize(
    ("keywords", "rows", "message"),
    [
        ({"m": 1}, 60, "m must be"),
        ({"iterations": 0}, 60, "iterations must be"),
        ({"exclude": ["numbre"]}, 60, "Did you mean 'number'"),
        ({}, 9, "fewer predictors than values"),
    ],
)
def test_bad_arguments(keywords, rows, message):
    data = complete(rows).assign(**{f"z{k}": np.sin(k * np.arange(rows)) for k in range(1, 9)})
    data.loc[0, "number"] = None
    with pytest.raises(rf.Error, match=message):
        rf.impute(data, **keywords)
