"""Dotted names, values that move between rows, splines, and numbers stored as text."""

import numpy as np
import pandas as pd
import patsy
import pytest
from support import close

import regformula as rf


def test_env_names_may_hold_dots(d):
    env = {"my.knots": [4, 8], "my.double": lambda v: 2 * v}
    found = rf.design_matrix("ns(x, knots=my.knots) + my.double(z)", d, env=env)
    close(found, rf.design_matrix("ns(x, knots=c(4, 8)) + I(2 * z)", d))


@pytest.mark.parametrize(
    "term",
    [
        "x[p]",
        "x[order]",
        "x[::-1]",
        "x.take(order)",
        "x.sort_values(ascending=False).cumsum()",
        "x.values[order]",
        "x.iloc[order]",
        "table[p]",
        "flip(x)",
    ],
)
def test_moved_values_are_never_moved_back(d, term):
    order = np.roll(np.arange(len(d)), 1)
    table = pd.Series(np.sqrt(np.arange(len(d))))  # noqa: F841

    def flip(values):
        return values[::-1]

    with pytest.raises(rf.FormulaError, match=r"in the data|of the data|map"):
        rf.ols(f"y ~ {term}", d.assign(p=order))


def test_a_function_may_sort_the_rows_on_its_way(d):
    def running(values):
        return values.sort_values().cumsum()

    close(rf.design_matrix("0 + running(y)", d).iloc[:, 0], running(d.y).sort_index())


@pytest.mark.parametrize(
    "term",
    [
        "cr(x, df=3)",
        "cr(x, knots=[0.5, -0.2])",
        "cr(x, df=5, lower_bound=-1, upper_bound=1, constraints='center')",
        "cr(x, df=3, constraints=[[1, 0, 2, 1]])",
        "cc(x, df=3)",
        "cc(x, df=5, constraints='center')",
        "cc(x, knots=[0, 0.5], lower_bound=-1, upper_bound=1)",
    ],
)
def test_cubic_splines_match_patsy(panel, term):
    close(rf.design_matrix(f"0 + {term}", panel), patsy.dmatrix(f"0 + {term}", panel), atol=1e-11)


@pytest.mark.parametrize(
    "pattern", ["({}.50)", "-${}.50", "USD {}.50", "{}.50-", "−{}.5", "１.{}", "1\u00a0{}00,5"]
)
def test_amounts_stored_as_text_are_refused(d, pattern):
    d["amount"] = [pattern.format(i % 3) for i in range(len(d))]
    with pytest.raises(rf.DataError, match="numbers stored as text"):
        rf.ols("y ~ amount", d)


@pytest.mark.parametrize(
    ("term", "advice"), [("rcs(x)", r"ns\("), ("log(csw(x, z))", "outside"), ("j(x)", "env=")]
)
def test_what_is_lacking_is_refused_by_name(d, term, advice):
    with pytest.raises(rf.FormulaError, match=advice):
        rf.ols(f"y ~ {term}", d)


LONG = ", ".join(["1:10000"] * 2000)


@pytest.mark.parametrize(
    "term",
    [
        "I(x * sum(np.add(cbind(1:10000), 1:10000)))",
        "I(x * sum(pmax(cbind(1:10000), 1:10000)))",
        "I(x * sum(np.array([1:10000]) * cbind(1:10000)))",
        f"I(x * sum(c({LONG})))",
        f"I(x * sum(np.array([{LONG}])))",
        "I(x * sum(np.array([1:10000])[c(" + "0, " * 9000 + ")]))",
        "I(x + " + " + ".join(f"sum({i}:10000)" for i in range(1, 2000)) + ")",
        "cbind(" + "bs(x, df=500), " * 2000 + ")",
        "pd.cut(x, 10000, precision=10**9)",
        "pd.qcut(x, 2, precision=-10**9)",
        "ifelse(x > 3, '" + "a" * 50000 + "', 'b').str.upper()",
        "interaction(x, y, z, sep='" + "a" * 900 + "')",
    ],
    ids=lambda term: term[:36],
)
def test_one_budget_bounds_every_intermediate_value(d, term):
    with pytest.raises(rf.Error, match="limit"):
        rf.ols(f"y ~ {term}", d, env={})


def test_rows_are_never_crossed_with_rows(d):
    with pytest.raises(rf.FormulaError, match="matrix"):
        rf.ols("y ~ np.add(cbind(x), z)", d, env={})


def test_the_callers_long_vectors_are_outside_the_budget(d):
    long = pd.Series(np.full(1_100_000, np.e))  # noqa: F841
    close(rf.design_matrix("0 + I(x - np.mean(np.log(long)))", d).iloc[:, 0], d.x - 1)


@pytest.mark.parametrize(
    "term",
    [
        "I(x > 0.1)",
        "I(x < -0.1)",
        "I(1 / 10 < x)",
        "I(x == limit)",
        "np.greater(x, 0.1)",
        "x.between(-0.1, 0.1)",
        "I(x %in% c(0.1, 0.7))",
        "x.isin([0.1, -0.1])",
        "I(C(x) == 0.1)",
        "C(x, Treatment(0.1))",
        "factor(x, levels=c(0.7, 0.1, -0.1, 0.3, 0, -0.3))",
        "cut(x, c(-1, 0.1, 0.3, 0.7))",
        "pd.cut(x, [-1, 0.1, 0.3, 0.7])",
    ],
)
def test_a_typed_number_is_compared_in_the_precision_of_its_column(term):
    data, env = pd.DataFrame({"x": [-0.3, -0.1, 0, 0.1, 0.3, 0.7]}), {"limit": np.float64(0.1)}
    narrow, wide = (rf.design_matrix(term, data.astype(kind), env=env) for kind in ("f4", "f8"))
    np.testing.assert_array_equal(narrow, wide)


def test_a_subset_of_float32():
    data = pd.DataFrame({"x": [-0.1, 0, 0.1, 0.3], "y": [1, 2, 4, 8]}, dtype="float32")
    close(rf.ols("y ~ 1", data, subset="x >= -0.1 & x <= 0.1").fit().params, [7 / 3])
