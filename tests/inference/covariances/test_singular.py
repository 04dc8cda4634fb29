"""Variances that are zero or negative, and what the bootstrap leaves out."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import close

import regformula as rf

QUICK = {"cov_type": "bootstrap", "cov_kwds": {"reps": 30, "progress": False}}


@pytest.fixture
def units():
    random, i = np.random.default_rng(0), np.arange(240)
    d = pd.DataFrame({"id": i // 6, "st": i // 30, "t": i % 6, "x": random.normal(size=240)})
    d["tr"], d["post"] = d.id % 2, (d.t > 2) * 1
    d["y"] = d.x + 3 * d.tr + random.normal(size=240)
    d["z"], d["k"] = random.normal(size=240), random.integers(0, 3, 240)
    return d.assign(b=(d.z > 0) * 1)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (rf.ols, "y ~ tr * post", {"cluster": "tr"}),
        (rf.ols, "I(y + 1e9 * tr) ~ tr * post", {"cluster": "tr"}),
        (rf.ols, "y ~ tr * post", {"cluster": "tr", "cov_type": "CR2"}),
        (rf.ols, "y ~ tr:post + post | tr", {"cluster": "tr"}),
        (rf.ols, "y ~ C(st)", {"cluster": "st"}),
        (rf.ols, "y ~ C(t)", {"cov_type": "hac-groupsum"}),
        (rf.logit, "b ~ tr * post", {"cluster": "tr"}),
        (rf.mnlogit, "k ~ tr * post", {"cluster": "tr"}),
    ],
    ids=[
        "ols",
        "far response",
        "CR2",
        "absorbed",
        "cluster dummies",
        "period dummies",
        "logit",
        "mnlogit",
    ],
)
def test_rounding_error_is_no_variance(units, model, formula, options):
    with pytest.warns(rf.RegressionWarning, match="cannot be estimated.*too few"):
        res = model(formula, units, panel=("id", "t")).fit(**options)
    assert np.isnan([res.bse, res.pvalues]).all()
    assert res.cov_params().isna().all(axis=None)
    first = np.eye(1, res.params.size)
    for question in (lambda: res.t_test(first).pvalue, lambda: res.wald_test(first).pvalue):
        with pytest.warns(rf.RegressionWarning, match="cannot be estimated"):
            assert np.isnan(question())


def test_only_the_quantities_without_a_variance_lose_theirs(units):
    data = units.assign(alone=units.index == 0)
    with pytest.warns(rf.RegressionWarning, match="variance of alone"):
        res = rf.ols("y ~ x + alone", data).fit(cov_type="HC1")
    theirs = smf.ols("y ~ x + alone", data).fit(cov_type="HC1")
    close(res.bse, [*theirs.bse[["Intercept", "x"]], np.nan])
    with pytest.warns(rf.RegressionWarning, match="1 estimate.*one row"):
        errors = res.get_prediction(data[:2]).summary_frame()["mean_se"]
    close(errors, [np.nan, theirs.get_prediction(data[1:2]).se_mean[0]])


def test_more_restrictions_than_clusters(units):
    res = rf.ols("y ~ x + C(t)", units).fit(cluster="I(st // 2)")
    with pytest.warns(rf.RegressionWarning, match="more restrictions than clusters"):
        table = res.anova()
    close(table["F"], [res.tvalues["x"] ** 2, np.nan, np.nan])


def two_way(formula, data):
    return rf.ols(formula, data).fit(cluster="tr + post", cov_kwds={"use_correction": False})


def by_statsmodels(formula, data, groups):
    keywords = {"groups": groups, "use_correction": False}
    return smf.ols(formula, data).fit(cov_type="cluster", cov_kwds=keywords).cov_params()


@pytest.mark.filterwarnings("ignore:The two-way variance")
def test_a_negative_two_way_variance_is_the_sum_of_the_one_way_ones(units):
    formula, names = "y ~ x + z + k + C(st)", ["x", "z", "k"]
    first, second, crossed = (
        np.diag(by_statsmodels(formula, units, groups).loc[names, names])
        for groups in (units.tr, units.post, 2 * units.tr + units.post)
    )
    is_negative = first + second < crossed
    assert 0 < is_negative.sum() < 3
    expected = np.sqrt(np.where(is_negative, first + second, first + second - crossed))
    with pytest.warns(rf.RegressionWarning, match="not positive"):
        res = two_way(formula, units)
    close(res.bse[names], expected)
    assert np.linalg.eigvalsh(res.cov_params())[0] > -1e-12
    close([res.f_test(name).fvalue for name in names], res.tvalues[names] ** 2)
    moved = units.assign(x=1e6 * units.x + 1e8, z=units.z / 1e6)
    for other in ("y ~ x + z + k | st", "y ~ 0 + C(st) + x + z + k", "y ~ x + z + k + C(st, Sum)"):
        close(two_way(other, moved).bse[names] * [1e6, 1e-6, 1], expected, 1e-7)


def test_the_bootstrap_draws_and_counts_the_fitted_clusters(units):
    kept = units[units.id >= 10]
    with_singletons = units[(units.id >= 10) | (units.t == 0)]
    res, clean = (
        rf.ols("y ~ z | id", d).fit(cluster="id", **QUICK) for d in (with_singletons, kept)
    )
    close(res.bse, clean.bse)
    assert "30 clusters" in res.summary2().notes[0]
    close(res.pvalues, 2 * stats.t.sf(abs(res.tvalues), 29))


@pytest.mark.parametrize(
    ("model", "formula"),
    [(rf.ols, "y ~ x | id + t"), (rf.coxph, "Surv(k + 1, b) ~ x + strata(id)")],
    ids=["absorbed", "strata"],
)
def test_a_cluster_drawn_twice_is_two_clusters(units, model, formula):
    random, draws = np.random.default_rng(0), []
    for _ in range(30):
        drawn = enumerate(random.integers(8, size=8))
        parts = [units[units.st == st].assign(id=lambda d, n=n: d.id + 40 * n) for n, st in drawn]
        draws.append(model(formula, pd.concat(parts, ignore_index=True)).fit().params["x"])
    close(model(formula, units).fit(cluster="st", **QUICK).bse, [np.std(draws, ddof=1)], 1e-7)


class Solver:
    supports = frozenset(["mine"])

    def fit(self, design, cov_type=None, cov_kwds=None):
        x = design.dense()
        inverse = np.linalg.inv(x.T @ x)
        factor = (cov_kwds or {}).get("factor", 1)
        return rf.Estimate(inverse @ x.T @ design.response, factor * inverse, len(x) - x.shape[1])


@pytest.mark.parametrize("case", ["plug-in", "level", "outcome"])
def test_samples_without_an_estimate_are_left_out_and_counted(units, case):
    data = units.assign(rare=(units.index < 3) * 1, o=np.where(units.index < 3, 2, units.b))
    random = np.random.default_rng(0)
    lacking = sum(random.integers(240, size=240).min() >= 3 for _ in range(100))
    model = {
        "plug-in": rf.model("y ~ rare", data, Solver()),
        "level": rf.ols("y ~ C(rare)", data),
        "outcome": rf.mnlogit("o ~ 1", data),
    }[case]
    with pytest.warns(rf.RegressionWarning, match=f"Left out {lacking} bootstrap"):
        res = model.fit(cov_type="bootstrap", cov_kwds={"reps": 100, "progress": False})
    assert (res.bse < 2).all(axis=None)


def test_too_many_failures_raise_with_the_first_reason(units):
    with pytest.raises(rf.ConvergenceError, match="first failure.*rare level"):
        rf.ols("y ~ alone", units.assign(alone=units.index == 0)).fit(**QUICK)


def test_a_plug_in_gets_its_keywords(units):
    model = rf.model("y ~ x", units, Solver())
    close(model.fit(cov_type="mine", cov_kwds={"factor": 4}).bse, 2 * model.fit().bse)


def test_dummies_for_the_clusters_have_no_errors_where_the_covariance_is_positive(panel):
    with pytest.warns(rf.RegressionWarning, match="too few clusters"):
        res = rf.coxph("Surv(w) ~ C(state)", panel).fit(cluster="state")
    assert res.bse.isna().all()


def test_a_two_way_covariance_that_is_not_positive_definite_has_a_note():
    x, z, y = np.random.default_rng(0).normal(size=(3, 144))
    d = pd.DataFrame({"x": x, "z": z, "y": y, "a": np.arange(144) // 12, "b": np.arange(144) % 12})
    res = rf.ols("y ~ x + z", d).fit(cluster=["a", "b"])
    assert np.linalg.eigvalsh(res.cov_params())[0] < 0
    assert "two-way covariance is not positive definite" in " ".join(str(res.summary2()).split())
