"""Every format and source gives the answer of the frame that it was written from."""

import datetime
import json
import subprocess
import sys
from functools import partial

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.formula.api as smf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import close

import regformula as rf
from regformula.data import reader


def to_spss(frame, path, **options):
    pytest.importorskip("pyreadstat").write_sav(frame, path, **options)


to_csv = partial(pd.DataFrame.to_csv, index=False)
WRITERS = {
    "d.csv": to_csv,
    "d.csv.gz": to_csv,
    "d.txt": partial(to_csv, sep="\t", encoding="utf-16"),
    "european.csv": partial(to_csv, sep=";", decimal=",", encoding="cp1252"),
    "d.dat": partial(to_csv, sep=" ", na_rep="NA"),
    "d.xlsx": partial(pd.DataFrame.to_excel, index=False, startrow=2),
    "d.dta": partial(pd.DataFrame.to_stata, write_index=False, version=118),
    "d.sav": to_spss,
    "d.jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True, double_precision=15),
    "d.feather": pd.DataFrame.to_feather,
    "d.parquet": partial(pd.DataFrame.to_parquet, row_group_size=7),
    "hive": partial(pd.DataFrame.to_parquet, partition_cols=["k"]),
}
SOURCES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "record batch": pa.RecordBatch.from_pandas,
    "duckdb": lambda frame: duckdb.connect().from_df(frame),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
    "function": lambda frame: lambda: [frame[:9], frame[9:]],
}
LABELS = ["Zürich", "Lot #1", "#2", 'a "b"', "c, d", "e; f", "O'Hara", "None", "x", "A 1"]


@pytest.mark.parametrize("form", [*WRITERS, *SOURCES])
@settings(
    max_examples=3,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    seed=st.integers(0, 1000),
    labels=st.lists(st.sampled_from(LABELS), min_size=2, max_size=4, unique=True),
    fits_in_memory=st.booleans(),
)
def test_one_answer(form, seed, labels, fits_in_memory, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(reader, "VALUES_IN_MEMORY", 10**6 if fits_in_memory else 40)
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(40, 2)) * 1000, columns=["y", "x"])
    frame["g"] = random.permutation(np.resize(labels, 40))
    frame["k"] = random.permutation(np.resize([2, 10, 33, 4, 5], 40))
    frame.loc[random.choice(40, 3), "x"] = np.nan
    frame.loc[random.choice(40, 2), "g"] = None
    if form in WRITERS:
        WRITERS[form](frame, source := tmp_path_factory.mktemp("forms") / form)
    else:
        source = SOURCES[form](frame)
    ours = rf.ols("y ~ x + g", source).fit(cluster="k")
    complete = frame.dropna()
    theirs = smf.ols("y ~ x + g", complete).fit(cov_type="cluster", cov_kwds={"groups": complete.k})
    close(ours.params[theirs.params.index], theirs.params)
    close(ours.bse[theirs.params.index], theirs.bse)
    assert f"Dropped {40 - len(complete)} rows" in str(ours)


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_are_levels_in_their_order(d, tmp_path, suffix):
    labels = {"v": {1: "low", 2: "medium", 3: "high"}, "age": {99: "refused"}}
    frame, path = d[["y"]].assign(v=[3, 1, 2] * 4, age=[*range(11), 99]), tmp_path / f"d.{suffix}"
    if suffix == "dta":
        frame.to_stata(path, value_labels=labels)
    else:
        to_spss(frame, path, variable_value_labels=labels)
    params = rf.ols("y ~ v", path).fit().params
    assert list(params.index) == ["Intercept", "v[T.medium]", "v[T.high]"]
    close(params, smf.ols("y ~ C(v)", frame).fit().params)
    with pytest.warns(rf.RegressionWarning, match="'age' is taken as numbers.*99 as 'refused'"):
        params = rf.ols("y ~ age", path).fit().params
    close(params, smf.ols("y ~ age", frame).fit().params)


def test_long_ids_in_json_stay_apart(d, tmp_path):
    d["id"] = pd.array([None, *(2**60 + d.cl[1:])], dtype="Int64")
    d.astype(object).to_json(tmp_path / "d.jsonl", orient="records", lines=True)
    expected = smf.ols("y ~ C(cl)", d[1:]).fit().params
    close(rf.ols("y ~ C(id)", tmp_path / "d.jsonl").fit().params, expected)


def test_the_sheet_is_found_by_its_columns(d, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "d.xlsx") as workbook:
        d[["z", "y"]].to_excel(workbook, sheet_name="first")
        d[["x", "y"]].to_excel(workbook, sheet_name="second", startrow=3)
    close(rf.ols("y ~ x", path).fit().params, smf.ols("y ~ x", d).fit().params)
    with pytest.raises(rf.DataError, match="'first', 'second'"):
        rf.ols("y ~ 1", path)


def test_no_file_of_a_folder_is_skipped(d, tmp_path):
    folder = tmp_path / "Study [2024]"
    folder.mkdir()
    (folder / "README.md").write_text("About these files")
    for name in ("a.parquet", "b.parquet.gzip", "000001_0"):
        d.to_parquet(folder / name)
    assert rf.ols("y ~ x", folder).fit().nobs == 36
    assert rf.ols("y ~ x", folder / "*.parquet").fit().nobs == 12
    d.to_csv(folder / "more.csv")
    with pytest.raises(rf.DataError, match="more.csv"):
        rf.ols("y ~ x", folder)


@pytest.mark.parametrize("keys", [["1E2", "10E1"], ["10", "A3"], [0.5, 2.25], [9, 10]], ids=str)
def test_folder_names_as_a_column(d, tmp_path, keys):
    d["key"] = keys * 6
    d.to_parquet(tmp_path / "d", partition_cols=["key"])
    ours, theirs = rf.ols("y ~ key", tmp_path / "d").fit(), smf.ols("y ~ key", d).fit()
    pd.testing.assert_series_equal(ours.params, theirs.params)


def test_a_key_that_is_also_in_the_files(d, tmp_path):
    pl.from_pandas(d).write_parquet(tmp_path / "d", partition_by="b")
    close(rf.ols("y ~ b", tmp_path / "d").fit().params, smf.ols("y ~ b", d).fit().params)


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc"])
def test_only_a_declared_order_of_levels_counts(d, tmp_path, write):
    d = d.sort_values("b", ascending=False)
    answers = pl.Series(d.b.map({1: "yes", 0: "no"}).tolist())
    table = pl.DataFrame(
        {
            "x": d.x.to_numpy(),
            "met": answers.cast(pl.Categorical),
            "declared": answers.cast(pl.Enum(["yes", "no"])),
        }
    )
    getattr(table, write)(path := tmp_path / ("d.arrow" if write == "write_ipc" else "d.parquet"))
    expected = smf.logit("b ~ x", d).fit(disp=0).params
    for source in (table, table.to_arrow(), path):
        close(rf.logit("met ~ x", source).fit().params, expected, 1e-6)
        close(rf.logit("declared ~ x", source).fit().params, -expected, 1e-6)


def test_periods_count_in_days_in_a_new_process(d, tmp_path):
    d["month"] = pd.period_range("2024-01", periods=12, freq="M")
    d.to_parquet(tmp_path / "d.parquet")
    program = "import regformula as rf; print(rf.ols('y ~ month', 'd.parquet').fit().params.month)"
    slope = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    days = (d.month.dt.to_timestamp() - pd.Timestamp(0)).dt.days
    close(float(slope), np.polyfit(days, d.y, 1)[0])


def test_dates_and_durations_are_not_pooled(d, tmp_path):
    d.assign(t=pd.to_datetime(d.x, unit="D")).to_parquet(tmp_path / "a.parquet")
    d.assign(t=pd.to_timedelta(d.x, "D")).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(rf.DataError, match="b.parquet, 't' holds durations"):
        rf.ols("y ~ t", tmp_path)


def test_two_columns_of_one_name(d, tmp_path):
    table = pa.table([d.y, d.x, d.z], names=["y", "x", "x"])
    pq.write_table(table, tmp_path / "d.parquet")
    for source in (table, tmp_path / "d.parquet"):
        with pytest.raises(rf.DataError, match="2 columns named 'x'"):
            rf.ols("y ~ x", source)


def test_duckdb_intervals_and_enums(d):
    columns = "y, to_hours(24 * x::INT) AS wait, g::ENUM('c', 'a', 'b') AS e"
    params = rf.ols("y ~ wait + e", duckdb.connect().from_df(d).project(columns)).fit().params
    expected = smf.ols("y ~ x + C(g, Treatment('c'))", d).fit().params
    close(params[["Intercept", "e[T.a]", "e[T.b]", "wait"]], expected)


def test_columns_with_two_levels_of_names(d):
    with pytest.raises(rf.DataError, match="2 levels of names"):
        rf.ols("y ~ x", d.groupby("cl").agg({"y": ["mean"], "x": ["mean"]}))


def test_folders_that_differ_in_a_leading_zero_stay_apart(tmp_path):
    for key, y in {"01": [1.0, 3.0], "1": [5.0, 9.0]}.items():
        (tmp_path / f"lot={key}").mkdir()
        pd.DataFrame({"y": y}).to_parquet(tmp_path / f"lot={key}" / "part.parquet")
    close(rf.ols("y ~ 0 + C(lot)", tmp_path).fit().params, [2, 7])


def write_labelled(frame, path, labels, **options):
    pyreadstat = pytest.importorskip("pyreadstat")
    write = pyreadstat.write_dta if path.suffix == ".dta" else pyreadstat.write_sav
    write(frame, path, variable_value_labels=labels, **options)
    return path


@pytest.mark.parametrize("name", ["d.dta", "d.sav"])
def test_only_labels_of_values_that_occur_make_a_factor(d, tmp_path, name):
    frame = d[["y", "x"]].assign(scale=[1, 2, 3, 4] * 3, answer=[1, 8, 9] * 4)
    labels = {
        "x": {99: "refused"},
        "scale": {1: "never", 4: "always"},
        "answer": {1: "yes", 8: "other", 9: "other"},
    }
    params = (
        rf.ols("y ~ x + scale + answer", write_labelled(frame, tmp_path / name, labels))
        .fit()
        .params
    )
    expected = smf.ols("y ~ x + scale + I(answer > 1)", frame).fit().params
    close(params[["Intercept", "answer[T.other]", "x", "scale"]], expected)


def test_a_declared_missing_code_leaves_a_number(d, tmp_path):
    frame = d[["y"]].assign(age=[*range(11), 99])
    labels, missing = {"age": {99: "refused"}}, {"age": [99]}
    path = write_labelled(frame, tmp_path / "d.sav", labels, missing_ranges=missing)
    close(rf.ols("y ~ age", path).fit().params, smf.ols("y ~ age", frame[:11]).fit().params)


@pytest.mark.parametrize(("name", "form", "unit"), [("d.dta", "%ty", 1), ("d.sav", "TIME8", 86400)])
def test_years_and_long_durations(d, tmp_path, name, form, unit):
    frame = d[["y"]].assign(t=1990.0 + d.index)
    path = write_labelled(
        frame.assign(t=frame.t * unit), tmp_path / name, {}, variable_format={"t": form}
    )
    close(rf.ols("y ~ t", path).fit().params, smf.ols("y ~ t", frame).fit().params)


def write_sheets(path, *sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_the_cells_of_a_sheet_keep_their_types(d, tmp_path):
    d = d.assign(x=1.001 + d.index / 100, code=["1", "2", "3"] * 4, wait=d.z.abs().round(2))
    rows = [[r.y, r.x, r.code, datetime.timedelta(r.wait), "38,40"] for r in d.itertuples()]
    rows[0][0], rows[1][1], d.loc[1, "x"] = str(rows[0][0]), "NA", np.nan
    header = ["y", "x", "code", "wait", "sizes"]
    path = write_sheets(tmp_path / "d.xlsx", [header, *rows], [["#DIV/0!"]])
    ours, theirs = (f("y ~ x + code + wait", t).fit() for f, t in [(rf.ols, path), (smf.ols, d)])
    close(ours.params[theirs.params.index], theirs.params)


def test_text_in_a_sheet_stays_text_unless_it_is_dates(d, tmp_path):
    d = d.assign(day=range(9, 21), land=["NA", "ZA"] * 6)
    rows = [[r.y, f"{r.day + 1}/01/1970", r.land, f"250.{r.day}"] for r in d.itertuples()]
    path = write_sheets(tmp_path / "d.xlsx", [["y", "day", "land", "code"], *rows])
    expected = smf.ols("y ~ land + day", d).fit().params
    close(rf.ols("y ~ land + day", path).fit().params[expected.index], expected)
    with pytest.raises(rf.DataError, match="code: it holds numbers stored as text"):
        rf.ols("y ~ code", path)


def test_a_total_in_a_sheet_is_refused_by_its_row(tmp_path):
    rows = [["Sales"], [], ["shop", "y"], ["a", 1], [], ["b", 2], ["Total", 3]]
    with pytest.raises(rf.DataError, match="line 7 .*total"):
        rf.ols("y ~ 1", write_sheets(tmp_path / "d.xlsx", rows))


def test_json_with_a_byte_order_mark_and_a_huge_integer(d, tmp_path):
    lines = [json.dumps({"y": r.y, "id": 10**25 + r.cl}) + "\n" for r in d.itertuples()]
    (tmp_path / "d.jsonl").write_text("".join(lines), "utf-8-sig")
    expected = smf.ols("y ~ C(cl)", d).fit().params
    close(rf.ols("y ~ C(id)", tmp_path / "d.jsonl").fit().params, expected)


def test_parquet_keeps_categories(d, tmp_path):
    d["v"] = pd.Categorical([10, 20, 30] * 4)
    d.to_parquet(path := tmp_path / "d.parquet")
    pd.testing.assert_series_equal(
        rf.ols("y ~ v", path).fit().params, smf.ols("y ~ v", d).fit().params
    )
    # R writes a tibble's factor as a dictionary, with no metadata of its own.
    factor = pa.DictionaryArray.from_arrays([2, 0, 1] * 4, ["low", "mid", "high"])
    pq.write_table(pa.table({"y": d.y, "v": factor}), path)
    assert list(rf.ols("y ~ v", path).fit().params.index) == ["Intercept", "v[T.mid]", "v[T.high]"]


def test_a_null_in_an_arrow_dictionary_is_missing(d):
    g = pa.array([None, *sorted(d.g[1:])]).dictionary_encode(null_encoding="encode")
    expected = smf.ols("y ~ g", d[1:].assign(g=sorted(d.g[1:]))).fit().params
    close(rf.ols("y ~ g", pa.table({"y": d.y, "g": g})).fit().params, expected)
