"""A formula that was fitted before must give what it would give the first time."""

import gc
import itertools
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import regformula as rf

_spaces = itertools.count(1)


def sample(seed=0, size=40):
    random = np.random.default_rng(seed)
    numbers = {name: random.uniform(1, 2, size) + seed for name in "xzw"}
    labels = random.permutation(np.resize(["a", "b", "c"], size))
    return pd.DataFrame({"y": random.normal(size=size), "g": labels, **numbers})


def relabelled(*labels):
    return lambda d: d.assign(g=d.g.map(dict(zip("abc", labels, strict=True))))


CHANGES = [
    lambda d: d,
    lambda d: d.assign(x=d.x + 1e7),
    lambda d: d.assign(x=d.x.astype("float32"), z=d.x.astype("float32") * np.float32(3)),
    lambda d: d.assign(x=(d.x * 9).astype(int)),
    lambda d: d.assign(x=d.x > d.x.median()),
    lambda d: d.assign(x=d.g.to_numpy()[::-1]),
    lambda d: d.assign(x=pd.to_datetime(d.x * 99, unit="D")),
    lambda d: d.assign(x=d.x.where(d.g != "a")),
    lambda d: d.assign(x=d.x.where(d.g != "a", np.inf)),
    lambda d: d.assign(x=-d.x),
    lambda d: d.assign(y=d.y > 0),
    lambda d: d.assign(y=np.where(d.y > 0, "yes", "no")),
    lambda d: d.assign(y=np.where(d.y > 0, "alive", "dead")),
    lambda d: d.assign(g=pd.Categorical(d.g, ["c", "b", "a"])),
    lambda d: d.assign(g=pd.Categorical(d.g, ["b", "unused", "a", "c"])),
    lambda d: d.assign(g=d.g.where(d.g != "b")),
    relabelled("a", "b", "d"),
    relabelled("a", "a", "a"),
    relabelled("north", "North", "b"),
    relabelled("1.5", "2.5", "3.5"),
    relabelled(0, 1, 1),
    relabelled(0.0, 1.0, 1.0),
    relabelled(False, True, True),
    lambda d: d.drop(columns="z"),
    lambda d: d.assign(pi=d.w),
    lambda d: d.iloc[:3],
    lambda d: {**d, "x": d[["x", "w"]].to_numpy()},
]


def answers(formula, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = rf.ols(formula, data, **options).fit()
            found = result.params.to_dict(), result.bse.tolist(), result.nobs
        except rf.Error as error:
            found = error
    return repr(found), [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z + g", {}),
        ("y ~ x * C(g) + np.log(x) - z", {"weights": "w"}),
        ("y ~ x^2 + I(z * pi) + C(g, Sum)", {"sampling_weights": "w", "missing": "raise"}),
        ("y ~ C(g, Treatment('b')) + I(x > 2.5) + offset(z)", {}),
        ("y ~ g.replace({'a': 1, 'b': 2, 'c': 4}) + x", {}),
        ("y ~ scale(x) + ns(z, 2) + factor(g)", {}),
        ("y ~ .", {}),
    ],
)
def test_changed_data_gives_what_a_first_fit_does(formula, options):
    for change in CHANGES:
        seen, unseen = (formula + " " * next(_spaces) for _ in range(2))
        before, data = answers(seen, sample(), **options), change(sample(1))
        assert answers(seen, data, **options) == answers(unseen, data, **options)
        assert answers(seen, sample(), **options) == before


def test_options_and_models_may_change():
    data = sample().assign(y=lambda d: 1.0 * (d.y > 0))
    for _ in range(2):
        for ours, theirs in [
            (rf.ols("y ~ x", data), smf.ols("y ~ x", data)),
            (rf.ols("y ~ x", data, weights="w"), smf.wls("y ~ x", data, weights=data.w)),
            (rf.ols("y ~ x", data, weights=data.z), smf.wls("y ~ x", data, weights=data.z)),
            (rf.ols("y ~ x", data, weights=data.x), smf.wls("y ~ x", data, weights=data.x)),
            (rf.ols("y ~ x", data, offset="z"), smf.ols("I(y - z) ~ x", data)),
            (rf.ols("y ~ x", data, subset="g != 'a'"), smf.ols("y ~ x", data[data.g != "a"])),
            (rf.logit("y ~ x", data), smf.logit("y ~ x", data)),
        ]:
            np.testing.assert_allclose(ours.fit().params, theirs.fit().params, rtol=1e-7)


def test_clusters_and_events_may_change():
    for seed, change in enumerate([relabelled("a", "b", "c"), relabelled("x", "y", "y")]):
        data = change(sample(seed)).assign(h=np.arange(40) % (10 + seed), e=1 + seed)
        data.loc[::3, "e"] -= 1
        for cluster in ["h", "g^h"]:
            seen, unseen = (
                rf.ols(text, data).fit(cluster=cluster)
                for text in ["y ~ x", "y ~ x" + " " * next(_spaces)]
            )
            pd.testing.assert_series_equal(seen.bse, unseen.bse)
        coded_0_1 = rf.coxph("Surv(w, I(e == max(e))) ~ x", data).fit()
        np.testing.assert_allclose(rf.coxph("Surv(w, e) ~ x", data).fit().params, coded_0_1.params)


def test_the_callers_names_are_looked_up_each_time():
    data = sample()
    for env, column in [
        ({}, np.log(data.x + np.pi)),
        ({"log": lambda x: x**2}, (data.x + np.pi) ** 2),
        ({"log": lambda x: x**3}, (data.x + np.pi) ** 3),
        ({"pi": 1}, np.log(data.x + 1)),
        ({"pi": 2}, np.log(data.x + 2)),
        ({}, np.log(data.x + np.pi)),
    ]:
        expected = smf.ols("y ~ x", data.assign(x=column)).fit().params
        np.testing.assert_allclose(rf.ols("y ~ log(x + pi)", data, env=env).fit().params, expected)


def test_threads_share_a_formula():
    samples = [relabelled("a", "b", "cde"[i % 3])(sample(i)) for i in range(6)]
    expected = [smf.ols("y ~ g + x", data).fit().params for data in samples]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda data: rf.ols("y ~ g + x", data).fit().params, samples * 20)
    for ours, theirs in zip(found, expected * 20, strict=True):
        pd.testing.assert_series_equal(ours, theirs, check_index_type=False)


def test_fits_of_one_plan_are_independent():
    first = rf.ols("y ~ w + C(g)", sample()).fit()
    first.params.index.name = "changed"
    second = pickle.loads(pickle.dumps(rf.ols("y ~ w + C(g)", sample(1)).fit()))
    expected = smf.ols("y ~ w + C(g)", sample(1)).fit().predict(sample())
    np.testing.assert_allclose(second.predict(sample()), expected)
    assert second.params.index.name is None


def test_a_plan_holds_no_data():
    samples = [sample()]
    rf.ols("y ~ log(w) + z + g", samples[0]).fit()
    watched = weakref.ref(samples.pop())
    gc.collect()
    assert watched() is None
