"""What a formula may not do, and the limits on its size."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import close

import regformula as rf


@pytest.mark.parametrize(
    "term",
    [
        'I(x + __import__("math").pi)',
        "x.__class__",
        "I(x)._values",
        "open('f')",
        "eval('x')",
        "getattr(x, 'abs')",
        "np._core.abs(x)",
        "I([v for v in x])",
        "I((lambda: x)())",
    ],
)
def test_refused_before_anything_runs(d, term):
    calls = []

    def spy(values):
        calls.append(1)
        return values

    with pytest.raises(rf.FormulaError):
        rf.ols(f"y ~ spy(z) + {term}", d)
    assert not calls


@pytest.mark.parametrize(
    "term",
    [
        "I(x + np.load('{}'))",
        "x.to_csv('{}')",
        "x.rank().to_csv('{}')",
        "x.agg('to_csv', 0, '{}')",
        "pd.read_csv('{}').x",
        "x.values.tofile('{}')",
        "np.lib.npyio.save('{}', x)",
        "I(x + local)",
        "I(x + np.ones(12))",
        "g.str.repeat(9)",
        "g.shift(0).mul(9).str.len()",
        "x.rank().astype('S9')",
        "x.shift(1:99)",
        "I(x + pd.Timestamp('2020', tz='UTC'))",
    ],
)
def test_an_empty_env_reaches_only_listed_functions(d, term, tmp_path):
    local = 1  # noqa: F841
    with pytest.raises(rf.Error):
        rf.ols(f"y ~ {term.format(tmp_path / 'out')}", d, env={})
    assert not list(tmp_path.iterdir())


def test_env_supplies_names(d):
    matrix = rf.design_matrix(
        "0 + f(x) + I(np.log(z) * k2)", d, env={"f": lambda v: v + 1, "k2": 2}
    )
    close(matrix, np.column_stack([d.x + 1, 2 * np.log(d.z)]))


def test_column_names_are_never_evaluated(d, tmp_path):
    name = f"open('{tmp_path}/out', 'w') + `"
    res = rf.ols("y ~ .", d[["y", "z"]].rename(columns={"z": name})).fit()
    assert list(res.params.index) == ["Intercept", name]
    close(res.update(". ~ . - 1").params, [d.y @ d.z / (d.z @ d.z)])
    assert res.validate().ok
    assert not list(tmp_path.iterdir())


def test_the_users_function_cannot_change_the_data(d):
    def clobber(values):
        values[:] = values * 2
        return values

    before = d.copy()
    rf.ols("y ~ clobber(z)", d).fit()
    pd.testing.assert_frame_equal(d, before)


LETTERS = "+".join("abcdefghijklmnopqrstuvwxyz")


@pytest.mark.parametrize(
    "terms",
    [
        f"({LETTERS})**26",
        LETTERS.replace("+", "*"),
        "(" * 60 + "x" + ")" * 60,
        f"I({'-' * 500}x)",
        f"I(x{'/2' * 500})",
        "x + " * 30000 + "x",
        "poly(x, 1e9)",
        "poly(x, z, k, degree=28, raw=TRUE)",
        "bs(x, df=1e9)",
        "cut(x, 1e9)",
        "factor(x, levels=1:1e9)",
        ":".join(f"bs(x + {i}, df=9)" for i in range(9)),
    ],
    ids=lambda terms: terms[:20],
)
def test_limits(d, terms):
    with pytest.raises(rf.Error, match="limit"):
        rf.ols(f"y ~ {terms}", d)


def test_huge_constants_do_not_hang(d):
    for terms in ("I(x + 9**9**9)", "I('a' * 9**9 + x)", "I(x**1000)"):
        with pytest.raises(rf.Error):
            rf.ols(f"y ~ {terms}", d).fit()


def test_an_identifier_is_refused_before_memory_is_taken():
    n = 200_000
    data = pd.DataFrame({"y": np.arange(n, dtype=float), "id": np.arange(n)})
    tracemalloc.start()
    with pytest.raises(rf.DataError, match=r"C\(id\).*absorb"):
        rf.ols("y ~ C(id)", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * n


def test_two_thousand_terms_work():
    matrix = np.random.default_rng(0).normal(size=(2500, 2000))
    data = pd.DataFrame(matrix).add_prefix("v").assign(y=matrix.sum(axis=1) + np.sin(range(2500)))
    res = rf.ols("y ~ 0 + " + " + ".join(data.columns[:-1]), data).fit()
    close(res.params, np.linalg.solve(matrix.T @ matrix, matrix.T @ data.y))
