"""Data in chunks gives the answer of data in memory."""

import _thread
import itertools
import os
import pickle
import threading

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from distributed import Client
from support import close

import regformula as rf


@pytest.fixture
def data(panel):
    """Sorted, so that levels come late, and with a first chunk that has no z."""
    data = panel.sort_values(["g", "x"], ascending=False, ignore_index=True)
    data.loc[:9, "z"] = np.nan
    return data


def chunks(data):
    cuts = [0, 0, 10, 11, 400, 400, 1499, 1500]
    return lambda: (data[start:stop] for start, stop in itertools.pairwise(cuts))


def same(ours, expected):
    assert list(ours.params.index) == list(expected.params.index)
    close(ours.tidy().iloc[:, :2], expected.tidy().iloc[:, :2])
    close(ours.glance(), expected.glance())
    assert ours.summary2().notes == expected.summary2().notes


MODELS = {
    "ols": lambda t: rf.ols("y ~ x * g + z + product", t),
    "transforms": lambda t: rf.wls(
        "y ~ poly(x, 3) + scale(z) + I(w - w.mean()) + cut(pos, 2) + bs(k, knots=[5]) + factor(f)",
        t,
        weights="w",
        subset="year > 2001",
    ),
    "partitioned": lambda t: rf.partitioned("y ~ x", t, controls="z + interaction(g, f)"),
    "polynomial": lambda t: rf.polynomial("y ~ year + g", t, degree="loocv", max_degree=4),
    "logit": lambda t: rf.logit("b ~ x + z + g", t, freq_weights="f"),
    "gamma": lambda t: rf.glm("pos ~ x + z + g", t, "gamma", "log", exposure="w"),
    "negative binomial": lambda t: rf.glm("k ~ x + g", t, "negative_binomial"),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "HC3"}, {"cluster": "firm"}, {"cluster": ["firm", "k"]}],
    ids=str,
)
def test_any_chunking(data, model, options):
    ours, expected = (MODELS[model](source).fit(**options) for source in (chunks(data), data))
    same(ours, expected)
    close(ours.resid, expected.resid, atol=1e-9)
    assert (
        ours.summary2()
        .tables[-1]
        .astype(str)
        .iloc[:, 1]
        .str[:6]
        .equals(expected.summary2().tables[-1].astype(str).iloc[:, 1].str[:6])
    )


def write(data, folder, suffix):
    for i, start in enumerate(range(0, len(data), 125)):
        part, path = data[start : start + 125], folder / f"part{i}.{suffix}"
        part.to_csv(path, index=False) if suffix == "csv" else part.to_parquet(path)
    return folder


SOURCES = {
    "parquet": lambda t, tmp: (
        t.to_parquet(tmp / "a.parquet", row_group_size=200),
        tmp / "a.parquet",
    )[1],
    "csv": lambda t, tmp: (t.to_csv(tmp / "a.csv", index=False), str(tmp / "a.csv"))[1],
    "folder": lambda t, tmp: write(t, tmp, "parquet"),
    "glob": lambda t, tmp: f"{write(t, tmp, 'csv')}/*.csv",
    "polars": lambda t, tmp: pl.from_pandas(t).lazy(),
    "duckdb": lambda t, tmp: duckdb.connect().from_df(t),
    "dask": lambda t, tmp: dd.from_pandas(t, npartitions=11),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source(data, source, tmp_path, monkeypatch):
    monkeypatch.setattr("regformula.data.reader.VALUES_IN_MEMORY", 1000)
    source = SOURCES[source](data, tmp_path)
    for model in ("ols", "logit"):
        ours, expected = (MODELS[model](t).fit(cluster="state") for t in (source, data))
        same(ours, expected)
        pd.testing.assert_series_equal(ours.resid, expected.resid, atol=1e-9)
        close(pickle.loads(pickle.dumps(ours)).predict(data), expected.predict(data), atol=1e-9)


def test_partition_folders_are_columns(data, tmp_path):
    data.to_parquet(tmp_path / "all", partition_cols=["g", "f"])
    same(*(rf.ols("y ~ x + g + f", t).fit() for t in (tmp_path / "all", data)))


def test_separation_and_aliasing_in_chunks(data):
    data.loc[data.g == "a", "k"] = 0
    with pytest.warns(rf.RegressionWarning):
        same(*(rf.poisson("k ~ x + g + I(2 * x)", t).fit() for t in (chunks(data), data)))


@pytest.mark.parametrize(
    "terms", ["x.rank()", "bs(x, df=5)", "I(x - median(x))", "x | firm", "pd.qcut(x, 3)", "own(x)"]
)
def test_what_needs_all_rows_is_refused(data, terms):
    with pytest.raises(rf.DataError, match="chunk"):
        rf.ols(f"y ~ {terms}", chunks(data), env={"own": lambda v: v}).fit()


def test_changed_frames_are_noticed(data):
    res = rf.ols("y ~ x", chunks(data)).fit()
    data.loc[[5, 6], "y"] = data.y[[6, 5]].to_numpy()
    with pytest.raises(rf.DataError, match="has changed"):
        res.resid  # noqa: B018
    assert res.params.notna().all()


def test_an_iterator_that_does_not_restart_is_refused(data):
    frames = chunks(data)()
    with pytest.raises(rf.DataError, match="start again"):
        rf.ols("y ~ x", lambda: frames)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t, p: p.write_bytes(p.read_bytes()[:-50]),
        lambda t, p: t.drop(columns="x").to_parquet(p),
        lambda t, p: t.assign(x="text").to_parquet(p),
    ],
    ids=["truncated", "a column missing", "text for numbers"],
)
def test_a_bad_file_is_named(data, tmp_path, spoil):
    spoil(data, write(data, tmp_path, "parquet") / "part7.parquet")
    with pytest.raises(rf.DataError, match="part7.parquet"):
        rf.ols("y ~ x", tmp_path).fit()


def test_ctrl_c_leaves_no_threads(data):
    reads = []

    def frames():
        for i in range(50):
            reads.append(i)
            if i == 20:
                _thread.interrupt_main()
            yield data

    before = threading.enumerate()
    with pytest.raises(KeyboardInterrupt):
        rf.ols("y ~ x", frames).fit()
    assert max(reads) == 20
    assert [t for t in threading.enumerate() if t not in before and "Monitor" not in repr(t)] == []


def test_a_cluster_survives_the_loss_of_a_worker(data, tmp_path):
    def die_once(part, partition_info=None):
        if partition_info["number"] == 5 and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            os._exit(1)
        return part

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with Client(processes=True, silence_logs=50, **options):
        frame = dd.from_pandas(data, npartitions=10).map_partitions(die_once, meta=data[:0])
        model = MODELS["logit"](frame)
        (tmp_path / "armed").touch()
        same(model.fit(cov_type="HC1"), MODELS["logit"](data).fit(cov_type="HC1"))
    assert not (tmp_path / "armed").exists()


def test_a_writers_leftovers_are_not_data(data, tmp_path):
    (tmp_path / "_temporary").mkdir()
    (tmp_path / "_SUCCESS").touch()
    for folder in (tmp_path, tmp_path / "_temporary"):
        data.to_parquet(folder / "a.parquet")
    assert [rf.ols("y ~ x", path).fit().nobs for path in (tmp_path, tmp_path / "*")] == [1500] * 2


def test_frames_keep_their_labels(data):
    res = rf.ols("y ~ x", chunks(data[::-1])).fit()
    close(res.fittedvalues + res.resid - data.y, np.zeros(1500), atol=1e-12)
