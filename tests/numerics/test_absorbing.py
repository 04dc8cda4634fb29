"""The rank of absorbed factors, and the accuracy of projecting them out."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf
from regformula.numerics.absorbed import projection
from regformula.numerics.absorbed import rank as redundancy


@pytest.fixture
def units():
    """40 units in 8 states, over 6 periods."""
    random, i = np.random.default_rng(0), np.arange(240)
    data = pd.DataFrame({"id": i // 6, "st": i // 30, "t": i % 6, "x": random.normal(size=240)})
    data["y"] = data.x + 3 * (data.id % 2) + random.normal(size=240)
    return data.assign(age=data.t + data.id % 9, half=(data.id // 20) * 6 + data.t)


@pytest.mark.filterwarnings("ignore:.*rank.deficient")
@pytest.mark.parametrize(
    ("absorbed", "dummies"),
    [
        pytest.param("id + st", "C(id)", id="nested"),
        pytest.param("st + id + t", "C(id) + C(t)", id="nested, coarse first"),
        pytest.param("id + st^t", "C(id) + C(st):C(t)", id="a set for each state"),
        pytest.param("t + id + half", "C(id) + C(half)", id="two sets"),
        pytest.param("id + t + age", "C(id) + C(t) + C(age)", id="age, period and cohort"),
    ],
)
def test_redundant_factors_take_the_df_of_their_dummies(units, absorbed, dummies):
    model, theirs = rf.ols(f"y ~ x | {absorbed}", units), smf.ols(f"y ~ x + {dummies}", units).fit()
    res = model.fit()
    close([res.df_resid, res.bse.x, res.aic], [theirs.df_resid, theirs.bse.x, theirs.aic])
    close(model.fit(cov_type="HC1").bse, [theirs.HC1_se.x])


@pytest.mark.parametrize(("cluster", "nested"), [("id", 40), ("st", 80), ("t", 48)])
def test_clusters_regain_the_rank_of_the_factors_nested_in_them(units, cluster, nested):
    """The rank is 40 + 48 - 8, and K leaves out the nested factors but a constant."""
    model, groups = rf.ols("y ~ x | id + st^t", units), units[cluster].nunique()
    plain = model.fit(cluster=cluster, cov_kwds={"use_correction": False})
    factor = groups / (groups - 1) * 239 / (240 - 1 - 80 + nested - 1)
    close(model.fit(cluster=cluster).bse, plain.bse * np.sqrt(factor))


def dense_rank(codes):
    return np.linalg.matrix_rank(np.hstack([np.eye(c.max() + 1)[c] for c in codes]))


def rank_of(codes):
    return redundancy.rank_of(codes, [c.max() + 2 for c in codes])


def test_the_rank_of_random_factors_is_exact():
    random = np.random.default_rng(0)
    for _ in range(150):
        rows = random.integers(3, 120)
        codes = [random.integers(random.integers(1, 30), size=rows)]
        for _ in range(random.integers(4)):
            fresh, last = random.integers(random.integers(1, 12), size=rows), codes[-1]
            codes.append([fresh, last // 2, last + codes[0], last + fresh % 2][random.integers(4)])
        assert rank_of(codes) == dense_rank(codes)


def test_a_gravity_model_too_large_to_factorise(monkeypatch):
    monkeypatch.setattr(redundancy, "_MOST_LEVELS", 0)
    origin, dest, year = np.indices((6, 6, 4)).reshape(3, -1)
    abroad = origin != dest
    codes = [c[abroad] for c in (origin * 4 + year, dest * 4 + year, origin * 6 + dest)]
    assert rank_of(codes) == dense_rank(codes)


def test_age_period_and_cohort_within_many_regions():
    region, age, period = np.indices((280, 5, 5)).reshape(3, -1)
    x, y = np.random.default_rng(0).normal(size=(2, len(age)))
    data = {"r": region, "a": age, "t": period, "c": period - age + 4, "x": x, "y": y}
    in_one = dense_rank([data[name][region == 0] for name in "atc"])
    assert rf.ols("y ~ x | r^a + r^t + r^c", data).fit().df_resid == 280 * (25 - in_one) - 1


def test_unconnected_parts_of_any_size_are_counted_apart(monkeypatch):
    monkeypatch.setattr(redundancy, "_MOST_LEVELS", 40)
    monkeypatch.setattr(redundancy, "_BATCH_LEVELS", 15)
    random = np.random.default_rng(0)
    for _ in range(10):
        part = random.integers(12, size=300)
        age, period = random.integers(2 + part % 5, size=(2, 300))
        codes = [part * 12 + c for c in (age, period, period - age + 5)]
        assert rank_of(codes) == dense_rank(codes)


def test_a_row_that_breaks_a_relation_of_three_factors_has_no_prediction(units):
    res, known = rf.ols("y ~ x | id + t + age", units).fit(), units.iloc[[3, 100]]
    close(res.predict(known), res.fittedvalues[known.index])
    with pytest.warns(rf.RegressionWarning, match="NaN"):
        assert res.predict(known.assign(age=known.age + 1)).isna().all()


@pytest.mark.parametrize("seed", [11, 61, 75, 105, 145])
def test_weakly_connected_factors(seed):
    random = np.random.default_rng(seed)
    a = random.integers(266, size=800)
    data = pd.DataFrame({"a": a, "b": a // 2 + random.integers(3, size=800)})
    data["x"], data["y"] = random.normal(size=800), random.normal(size=800)
    matrix = pd.get_dummies(data[["x", "a", "b"]], columns=["a", "b"]).to_numpy(float)
    coef, _, rank, _ = np.linalg.lstsq(matrix, data.y)
    res = rf.ols("y ~ x | a + b", data).fit()
    close([res.params.x, res.df_resid], [coef[0], 800 - rank])


@pytest.mark.parametrize("size", [1e4, 1e7, 1e10])
@pytest.mark.parametrize("column", ["x", "y"])
def test_what_the_factors_explain_may_dwarf_the_rest(units, column, size):
    data = units.drop(units.index[::7]).round(2) // 2.0**-7 * 2.0**-7
    expected = rf.ols("y ~ x | id + t", data).fit(cov_type="HC1")
    data[column] += size * data.id
    res = rf.ols("y ~ x | id + t", data).fit(cov_type="HC1")
    # Rounding to the last bit of the large part is all that may be lost.
    close([res.params, res.bse], [expected.params, expected.bse], max(1e-14 * size, 1e-9))


def test_sparing_the_second_pass_changes_nothing(monkeypatch, panel):
    data = panel.assign(sum=panel.x + 2 * panel.z + panel.year / 9)
    plain = rf.ols("y ~ x + z + g | firm + year", data, weights="w")
    expected = plain.fit()
    monkeypatch.setattr(projection, "_WORTH_A_PASS", 0)
    res = plain.fit()
    close([res.params, res.bse], [expected.params, expected.bse], 1e-11)
    with pytest.warns(rf.RegressionWarning, match="sum = x . 2.z . fixed effects"):
        res = rf.ols("y ~ x + z + g + sum | firm + year", data, weights="w").fit()
    close(res.params[:-1], expected.params, 1e-11)
