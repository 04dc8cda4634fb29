"""What formulas mean, against R and patsy."""

import itertools
import math
import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
import patsy
import pytest
import samples
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SMALL, R, close

import regformula as rf

load = cache(rf.datasets.load)


@pytest.mark.parametrize("case", R["formulas"], ids=lambda case: case["formula"])
def test_r_formulas(case):
    data = load(case["data"])
    held = np.arange(1, len(data) + 1) % 10 == 0
    res = rf.ols(case["formula"], data[~held]).fit()
    close(res.params, case["params"], 1e-8, 1e-11)
    close(res.bse, case["bse"], 1e-8)
    if case["predicted"]:
        close(res.predict(data[held][:8]), case["predicted"], 1e-9)


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("x * z * w", "x z w x:z x:w z:w x:z:w"),
        ("(x + z + w)^2", "x z w x:z x:w z:w"),
        ("(x + z)**9 - x", "z x:z"),
        ("x / (z + w)", "x x:z x:w"),
        ("(x + z) / w", "x z x:z:w"),
        ("x + z %in% x", "x z:x"),
        ("x:z + z:x + w", "w x:z"),
        ("x^2 + x**2:z + log(x)^3", "I(x**2) I(log(x)**3) I(x**2):z"),
        ("h^2", "h[T.v]"),
        ("I((x+z)^2)", "I((x+z)**2)"),
        ("x + (z > 3) + !b", "x z>3[T.True] !b[T.True]"),
        ("-1 + x + 1", "x"),
        ("x +\n  z", "x z"),
    ],
)
def test_terms(d, formula, terms):
    columns = [name.replace(" ", "") for name in rf.design_matrix(formula, d)]
    assert columns == ["Intercept", *terms.split()]


@pytest.mark.parametrize(
    "terms",
    [
        "C(g, Treatment('b')) + C(t, Treatment(reference=3))",
        "C(g, Sum) * x + C(t, Sum(2))",
        "0 + C(g, Sum) + C(t, Helmert)",
        "0 + C(t, Helmert) + C(g, Diff)",
        "0 + C(t, Diff) + C(g, Poly)",
        "0 + C(t, Poly([1, 2, 4, 8]))",
        "C(g, [[1, 2], [3, 4], [0, 1]]) + C(h, levels=['v', 'u'])",
        "center(x) + standardize(z) + standardize(w, ddof=1)",
        "bs(z, df=4):g + bs(x, knots=[4, 8], degree=2, include_intercept=True, lower_bound=0)",
        "cr(x, df=4) + cc(z, df=3) + cr(w, df=3, constraints='center')",
        "np.log(x+1e3) + np.power(z,2) + np.where(x>3,z,-1) + np.maximum(z, 2) + I(x*-1)",
        "pd.cut(x, 3) + pd.qcut(z, 2) + pd.cut(k, [-1, 5, 20], labels=['lo', 'hi'])",
        "z.clip(1, 4) + x.rank() + g.isin(['a']) + I(z - z.median()) + h.str.upper() + x.pow(3)",
        "I(x - x.groupby(g).transform('mean')) + g.map({'a': 1, 'b': 5, 'c': 2}) + C(z)",
        "Q('x') + I(x / np.std(x)) + I(z - z[g == 'a'].mean()) + twice(x) + I(x + SHIFT)",
    ],
)
def test_patsy_vocabulary(d, terms):
    def twice(values):
        return 2 * values

    SHIFT = 4  # noqa: F841
    theirs = patsy.dmatrix(terms, d, return_type="dataframe")
    ours = rf.design_matrix(terms, d)
    assert sorted(ours) == sorted(theirs)
    close(ours[theirs.columns], theirs, atol=1e-12)


def test_every_combination_of_factors_is_coded_as_patsy_codes_it():
    levels = {"a": "pq", "b": "rst", "c": "uv", "x": [1.0, 2.5]}
    data = pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))
    subsets = [":".join(s) for k in (1, 2, 3) for s in itertools.combinations("abc", k)]
    # Terms with x are coded apart from those without, so each side is exhausted beside a sample.
    choices = list(itertools.product([False, True], repeat=8))
    for plain, sloped in zip(choices, choices[101:] + choices[:101], strict=True):
        terms = [
            *itertools.compress(subsets, plain),
            *itertools.compress([f"{s}:x" for s in subsets] + ["x"], sloped),
        ]
        formula = " + ".join(["1" if plain[-1] else "0", *terms])
        ours, theirs = (
            rf.design_matrix(formula, data),
            patsy.dmatrix(formula, data, return_type="dataframe"),
        )
        assert sorted(ours) == sorted(theirs), formula
        close(ours[theirs.columns], theirs)


TERMS = "x z g h C(m) x:z x:g g:h z:C(m) I(x**2) np.log(w) I(x*z) x:g:h C(g,Sum):z w:C(m):h".split()


@st.composite
def problems(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    n = draw(st.integers(400, 600))
    data = pd.DataFrame(
        random.normal(draw(st.sampled_from([0, 3])), size=(n, 3)), columns=list("xzy")
    )
    data = data.assign(w=random.uniform(1, 3, n), m=random.integers(0, 10, n))
    data = data.assign(g=random.choice(list("abc"), n), h=random.choice(list("uv"), n))
    data.loc[random.random(n) < 0.03, "z"] = np.nan
    terms = draw(st.lists(st.sampled_from(TERMS), min_size=1, max_size=5, unique=True))
    return " + ".join([draw(st.sampled_from(["0", "1"])), *terms]), data


@given(problems(), st.booleans())
@settings(max_examples=120)
def test_agrees_with_statsmodels(problem, weighted):
    terms, data = problem
    options = {"weights": data.w} if weighted else {}
    theirs = (smf.wls if weighted else smf.ols)(f"y ~ {terms}", data, **options).fit()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        ours = rf.ols(f"y ~ {terms}", data, **options).fit()
    assert sorted(ours.params.index) == sorted(theirs.params.index)
    names = "nobs df_model df_resid rsquared rsquared_adj fvalue f_pvalue ssr ess scale llf aic bic"
    for name in [*names.split(), "fittedvalues", "resid"]:
        close(getattr(ours, name), getattr(theirs, name), 1e-8, 1e-11)
    if ours.params.notna().all():
        for name in ("params", "bse", "tvalues", "pvalues"):
            close(getattr(ours, name)[theirs.params.index], getattr(theirs, name), 1e-8, 1e-11)


STATEFUL = (
    "poly(x,2) bs(z,df=4) ns(w,2) scale(z) cut(x,3) I(w-mean(w)) factor(m) interaction(g,h)".split()
)


@given(problems(), st.sampled_from(STATEFUL), st.lists(st.integers(0, 399), max_size=20))
@settings(max_examples=60)
def test_predicting_fitted_rows_gives_fitted_values(problem, extra, rows):
    terms, data = problem
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        res = rf.ols(f"y ~ {terms} + {extra}", data).fit()
    close(res.predict(data.iloc[rows]), res.fittedvalues.reindex(rows), atol=1e-9)


PIECES = (
    "y x z g b k . ~ + - * / : ^ ** | ( ) [ ] { } , = == > ! & %in% %% 0 1 2 1e400 -1 'a' `x` ` \" "
    "I( C( log( poly( bs( cut( factor( ifelse( offset( c( np.exp( Q( cbind( TRUE NA if else not "
    ".mean() .rank() x.shift( é \\ # $ \n \x00 mean( scale( relevel( interaction( pd.cut( levels="
).split(" ")


@given(
    st.text(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=9).map(" ".join),
    st.sampled_from(["", "y ~ ", "y ~ x + I("]),
)
@settings(max_examples=1500)
def test_any_text_gives_a_fit_or_our_error(text, start):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        try:
            res = rf.ols(start + text + ")" * start.count("("), samples.small(), env={}).fit()
        except rf.Error:
            return
    assert res.nobs > 0
    assert "Results" in str(res)


@pytest.mark.parametrize("formula", ["y ~ x + I(x^2)", "y ~ x + x**2", "y ~ x + x^2"])
def test_squares(d, formula):
    close(rf.ols(formula, d).fit().params, SMALL["y ~ x + I(x^2)"])


def test_r_scaling_and_polynomials(d):
    close(rf.ols("y ~ scale(x)", d).fit().params.iloc[1], SMALL["y ~ scale(x)"][1])
    close(rf.ols("y ~ poly(x, 2)", d).fit().params[1:], SMALL["y ~ poly(x, 2)"][1:])


@pytest.mark.parametrize(
    "name",
    [
        "unit price",
        "a.b",
        "class",
        "yield",
        "I",
        "log",
        "Größe",
        "体重",
        "in",
        "_z",
        "Intercept",
        "x.mean",
    ],
)
def test_awkward_names(d, name):
    d[name] = d.z
    code = f"`{name}`" if " " in name else name
    for term in (code, f"I({code} + 0)", f"Q('{name}')"):
        res = rf.ols(f"y ~ {term}", d).fit()
        close(res.params, SMALL["y ~ z"])
        assert res.params.index.is_unique


def test_a_column_named_like_a_function(d):
    expected = SMALL["y ~ z + g"]
    close(rf.ols("y ~ C + C(g)", d.assign(C=d.z)).fit().params, expected)


def test_the_callers_function_wins_but_an_import_does_not(d):
    log = math.log  # noqa: F841

    def scale(values):
        return values / 10

    close(rf.design_matrix("0 + log(x) + scale(x)", d), np.column_stack([np.log(d.x), d.x / 10]))


@pytest.mark.parametrize(
    ("change", "formula"),
    [
        (". ~ . - x", "y ~ g + x:g"),
        ("~ . + z", "y ~ x + g + z + x:g"),
        ("log(.) ~ . - x:g - 1", "log(y) ~ 0 + x + g"),
        (". ~ 1", "y ~ 1"),
        (". ~ x | g", "y ~ x | g"),
    ],
)
def test_update(d, change, formula):
    res = rf.ols("y ~ x * g", d, weights="w").fit(cov_type="HC1").update(change)
    assert res.model.formula == formula
    close(res.bse, rf.ols(formula, d, weights="w").fit(cov_type="HC1").bse)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + + * z", "found '*'.\n    y ~ x + + * z\n              ^"),
        ("y ~ log(x", "never closed.\n    y ~ log(x\n           ^"),
        ("y ~ x z", "backticks"),
        ("y ~ x + (1 | g)", "Mixed models"),
        ("y ~ x + zz", "Did you mean 'z'"),
        ("y ~ . - zz", "Did you mean 'z'"),
        ("y ~ lgo(x)", "'log'"),
        ("y ~ 2 * x", "I(2 * x)"),
        ("y ~ (x - 1)^2", "I((x - 1)**2)"),
        ("y ~ x + z > 3", "I(x > 3)"),
        ("y ~ y + x", "both sides"),
        ("y ~ x > 8 | z < 2", "I(a | b)"),
        ("y ~ x**2**3", "tower"),
        ("y ~ poly(x, 2, raw=b)", "must be a constant"),
        ("x + z", "no response"),
        ("y ~ I(g == 1)", "never equals"),
        ("y ~ np.log(x, z)", "1 argument"),
        ("y ~ C(g, Treatment('q'))", "'q' is not among"),
    ],
)
def test_errors_say_what_to_do(d, formula, message):
    with pytest.raises(rf.Error, match=re.escape(message)):
        rf.ols(formula, d)


@pytest.mark.parametrize("formula", ["y ~ age", "y ~ I(x + age)", "y ~ log(age)"])
def test_the_callers_vectors_are_not_data(d, formula):
    age = list(range(1, 13))  # noqa: F841
    with pytest.raises(rf.FormulaError, match="age"):
        rf.ols(formula, d.assign(ages=1))


@pytest.mark.parametrize(
    ("term", "same"),
    [
        ("as.numeric(as.character(factor(k)))", "k"),
        ("as.integer(factor(t * 10))", "t"),
        ("I(ordered(z) > 3)", "I(z > 3)"),
        ("I(factor(t) == '2')", "I(t == 2)"),
        ("cut(x, quantile(x), include.lowest=TRUE)", "pd.qcut(x, 4)"),
        ("cut(x, seq(from=0, to=12, length=3))", "I(x > 6)"),
        ("splines::bs(x, 4)", "bs(x, df=4)"),
        ("poly(cbind(x, z), deg=2)", "poly(x, z, degree=2)"),
        ("poly(x, 2)^2", "poly(x, 2)"),
        ("(x**2)**2", "I(x**4)"),
        ("z + x %% 2 - 1", "0 + z + I(x % 2)"),
        ("0 + ordered(t)", "0 + C(t)"),
        ("C(g, levels=d.g.unique()[::-1])", "C(g, levels=['c', 'b', 'a'])"),
        ("x.apply(np.log)", "log(x)"),
        ("np.select([x > 8, x > 4], [2.0, 1.0], 0)", "I((x > 8) + (x > 4))"),
        ("x + z + Q('z') + C(g, Treatment('b')) - `z` - C(g, Treatment(\"b\"))", "x"),
        ("I(x" + " + z - x" * 100 + ")", "I(100 * z - 99 * x)"),
    ],
    ids=lambda term: term[:40],
)
def test_other_spellings(d, term, same):
    close(rf.design_matrix(term, d), rf.design_matrix(same, d), 1e-12)


def test_a_column_named_like_an_expression(d):
    matrix = rf.design_matrix("0 + log(x) + `log(x)`", d.assign(**{"log(x)": d.z}))
    close(matrix, np.column_stack([np.log(d.x), d.z]))


def test_update_keeps_a_lone_term(d):
    res = rf.ols("y ~ x", d).fit()
    assert [res.update(f).model.formula for f in ("~ .^2", "+ z")] == ["y ~ x", "y ~ x + z"]
