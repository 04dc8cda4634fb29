"""Files and queries are read once, into memory or into a temporary file."""

import errno
import gc
import io
import json
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf
from regformula import cli
from regformula.data import reader


@pytest.fixture
def too_large(monkeypatch):
    monkeypatch.setattr(reader, "VALUES_IN_MEMORY", 100)


@pytest.fixture(params=["in memory", "on disk"])
def either_size(request):
    if request.param == "on disk":
        request.getfixturevalue("too_large")


@pytest.fixture
def path(panel, tmp_path):
    panel.to_csv(tmp_path / "panel.csv", index=False)
    return tmp_path / "panel.csv"


def shuffling_query(frame, runs):
    def shuffled(table):
        runs.append(len(runs))
        return table.sample(fraction=1, shuffle=True, seed=len(runs))

    return pl.from_pandas(frame).lazy().map_batches(shuffled)


@pytest.mark.usefixtures("either_size")
def test_a_query_runs_once_and_each_row_keeps_its_residual(panel):
    runs = []
    res = rf.poisson("k ~ scale(x) + g", shuffling_query(panel, runs)).fit(cov_type="HC1")
    res.summary2()
    close(res.resid_response + res.predict(), res.model.endog, atol=1e-9)
    assert len(runs) == 1


@pytest.mark.usefixtures("either_size")
def test_a_late_column_finds_its_rows_in_another_order(panel):
    ours = rf.ols("y ~ x + g", shuffling_query(panel, [])).fit(cluster="firm")
    theirs = smf.ols("y ~ x + g", panel).fit(cov_type="cluster", cov_kwds={"groups": panel.firm})
    close(ours.bse[theirs.bse.index], theirs.bse)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("clusters", [["firm"], ["state^year"], ["firm", "year"]], ids=" ".join)
def test_the_command_reads_its_clusters_with_the_rest(panel, path, clusters, monkeypatch, capsys):
    readings, read = [], reader.Reader.read
    monkeypatch.setattr(reader.Reader, "read", lambda *args: readings.append(1) or read(*args))
    flags = [f"--cluster={cluster}" for cluster in clusters]
    assert cli.main(["y ~ x + year", str(path), "--format=json", *flags]) == 0
    assert len(readings) == 1
    printed = json.loads(capsys.readouterr().out)["coefficients"]
    in_memory = rf.ols("y ~ x + year", panel).fit(cluster=clusters)
    close(printed["x"]["std_error"], in_memory.bse["x"])


def test_a_late_column_of_other_rows_is_refused(panel):
    connection = duckdb.connect()
    connection.from_df(panel).create("panel")
    model = rf.ols("y ~ x", connection.table("panel"))
    connection.execute("UPDATE panel SET y = y + 1 WHERE firm = 3")
    with pytest.raises(rf.DataError, match="has changed"):
        model.fit(cluster="firm")


@pytest.mark.usefixtures("either_size")
def test_sums_by_group(panel):
    sums = duckdb.connect().from_df(panel).aggregate("firm, sum(x) AS x, sum(y) AS y")
    theirs = smf.ols("y ~ x", panel.groupby("firm")[["x", "y"]].sum()).fit(cov_type="HC1")
    close(rf.ols("y ~ x", sums).fit(cov_type="HC1").bse, theirs.bse)


@pytest.mark.usefixtures("either_size")
def test_threads_share_a_relation_or_a_model(path):
    relation = duckdb.connect().sql("SELECT range AS x, range % 7 AS y FROM range(200000)")
    model = rf.ols("y ~ x", path)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: rf.ols("y ~ x", relation).fit().nobs, range(4))) == {200_000}
        assert set(pool.map(lambda _: model.fit(cluster="firm").nobs, range(4))) == {1500}


@pytest.mark.usefixtures("either_size")
def test_a_fit_needs_its_file_no_more(panel, path):
    model = rf.ols("y ~ x + C(year)", path)
    path.unlink()
    theirs = smf.ols("y ~ x + C(year)", panel).fit(cov_type="HC3")
    res = model.fit(cov_type="HC3")
    close(res.resid, theirs.resid, atol=1e-9)
    close(pickle.loads(pickle.dumps(res)).predict(panel), theirs.fittedvalues, atol=1e-9)


def test_what_fits_in_memory_gets_every_feature(panel, path):
    formula, options = "y ~ bs(x, df=4) + w.rank() | firm", {"subset": panel.year > 2001}
    ours, expected = (rf.wls(formula, t, weights=panel.w, **options).fit() for t in (path, panel))
    close(ours.bse, expected.bse)
    ours, expected = (rf.ols("y ~ x", t).fit().update(". ~ . * g") for t in (path, panel))
    close(ours.slopes("x", by="f").estimate, expected.slopes("x", by="f").estimate)


@pytest.fixture
def temporary_files(monkeypatch, too_large):
    """Return the temporary files that are opened. Set ``failure`` on their class to break them."""

    class Files(list):
        failure = None

    class File(io.BytesIO):
        def write(self, content):
            if opened.failure:
                raise opened.failure
            return super().write(content)

    opened = Files()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: opened.append(File()) or opened[-1])
    return opened


def test_the_temporary_file_goes_with_its_model(path, temporary_files):
    model = rf.ols("y ~ x", path)
    assert [file.closed for file in temporary_files] == [False]
    del model
    gc.collect()
    assert temporary_files[0].closed


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        pytest.param(
            OSError(errno.ENOSPC, "No space"), rf.DataError, "No space.*TMPDIR", id="full"
        ),
        pytest.param(KeyboardInterrupt(), KeyboardInterrupt, None, id="Ctrl-C"),
    ],
)
def test_the_temporary_file_goes_on_a_failure(path, temporary_files, failure, raised, message):
    temporary_files.failure = failure
    with pytest.raises(raised, match=message):
        rf.ols("y ~ x", path)
    assert [file.closed for file in temporary_files] == [True]


@pytest.mark.usefixtures("too_large")
def test_large_parquet_files_must_not_change(panel, tmp_path):
    panel.to_parquet(tmp_path / "a.parquet")
    res = rf.ols("y ~ x", tmp_path / "a.parquet").fit()
    panel[::-1].to_parquet(tmp_path / "a.parquet")
    with pytest.raises(rf.DataError, match="has changed"):
        res.resid  # noqa: B018


def test_a_shuffled_dask_frame_keeps_labels_with_values(panel):
    def shuffled(part):
        return part.iloc[np.random.default_rng().permutation(len(part))]

    frame = dd.from_pandas(panel, npartitions=3).map_partitions(shuffled, meta=panel[:0])
    ours = rf.ols("y ~ x + z", frame, subset="year > 2001").fit()
    theirs = smf.ols("y ~ x + z", panel[panel.year > 2001]).fit()
    pd.testing.assert_series_equal(ours.resid.sort_index(), theirs.resid, check_names=False)
    close(ours.fittedvalues.sort_index(), theirs.fittedvalues)
