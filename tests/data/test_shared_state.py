"""A fit neither changes nor depends on what belongs to the user."""

import copy
import sys
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from support import close
from threadpoolctl import threadpool_limits

import regformula as rf
from regformula.data import threads

OVER_ARRAYS = {
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "pandas": lambda arrays: pd.DataFrame(arrays, copy=False),
}


@pytest.mark.parametrize("library", OVER_ARRAYS)
@pytest.mark.parametrize("rows", [500, 30_000])
@pytest.mark.parametrize("edit", ["one value", "one sign", "two places"])
def test_editing_the_array_under_a_frame(library, rows, edit):
    arrays = dict(zip("xy", np.random.default_rng(0).normal(size=(2, rows)), strict=True))
    theirs = smf.ols("y ~ x", pd.DataFrame(arrays, copy=True)).fit()
    ours, y = rf.ols("y ~ x", OVER_ARRAYS[library](arrays)).fit(), arrays["y"]
    y[[7, 9]] = {"one value": (1000, y[9]), "one sign": (-y[7], y[9]), "two places": y[[9, 7]]}[
        edit
    ]
    close(ours.params, theirs.params)
    for ask, expected in (
        (lambda: ours.HC1_se, theirs.HC1_se),
        (lambda: ours.model.fit(cov_type="HC3").params, theirs.params),
    ):
        try:
            close(ask(), expected)
        except (rf.DataError, AttributeError) as error:
            assert rows > 500
            assert "has been edited" in str(error)


def test_editing_the_array_before_the_first_fit():
    arrays = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 30_000)), strict=True))
    model = rf.ols("y ~ x", pl.DataFrame(arrays))
    arrays["x"] *= 2
    with pytest.raises(rf.DataError, match="'x' has been edited"):
        model.fit()


@pytest.mark.parametrize("edit", ["signs", "a far swap", "doubling"])
def test_edits_whose_bits_would_cancel_in_a_sum(edit):
    arrays = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 30_000)), strict=True))
    model, x = rf.ols("y ~ x", pl.DataFrame(arrays)), arrays["x"]
    if edit == "signs":
        x[:10_210] *= -1
    elif edit == "a far swap":
        x[[0, 1021]] = x[[1021, 0]]
    else:
        x[[0, 1021]] *= [2, 0.5]
    with pytest.raises(rf.DataError, match="'x' has been edited"):
        model.fit()


def test_editing_a_large_frame_itself_changes_nothing():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(30_000, 2)), columns=["x", "y"])
    theirs, ours = smf.ols("y ~ x", data).fit(), rf.ols("y ~ x", data).fit()
    data.loc[7, "y"] = 1000
    close(ours.HC1_se, theirs.HC1_se)


def test_a_polars_frame_that_is_reordered_in_place(panel):
    table = pl.from_pandas(panel[["y", "x", "w"]])
    res = rf.ols("y ~ x", table).fit()
    for name in table.columns:
        table[[1, 2], name] = table[name][[2, 1]].to_list()
    with pytest.raises(rf.DataError, match="has changed"):
        res.update(". ~ . + w")


def test_naming_the_index_of_a_result(d):
    res = rf.ols("y ~ x", d).fit()
    res.resid.index.name = "a"
    res.predict(d).index.name = "b"
    assert d.index.name is None
    assert res.fittedvalues.index.name is None


def test_a_copy_of_a_model_reaches_all_columns(d):
    model = rf.ols("y ~ x", d)
    close(copy.deepcopy(model).fit(cluster="cl").bse, model.fit(cluster="cl").bse)


def working_threads():
    with threads.serial_blas():
        return set(threads.in_parallel(lambda _: threading.get_ident(), range(8)))


def test_omp_num_threads_is_obeyed(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert working_threads() == {threading.get_ident()}


def test_threadpoolctl_is_obeyed(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    with threadpool_limits(1):
        assert working_threads() == {threading.get_ident()}
    with threadpool_limits(2), threads.serial_blas():
        assert threads.cores() == 2


def test_a_long_pass_without_stderr(d, monkeypatch):
    monkeypatch.setattr(threads, "_DELAY", 0)
    monkeypatch.setattr(sys, "stderr", None)
    assert rf.ols("y ~ x", lambda: [d, d]).fit().nobs == 24
