"""Frames of every kind, missing values, weights and subsets."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from support import SMALL, close

import regformula as rf

KINDS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow-backed": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "categorical": lambda d: d.astype({"g": "category"}),
    "polars": lambda d: pl.from_pandas(d.convert_dtypes()),
    "polars categorical": lambda d: pl.from_pandas(d).with_columns(
        pl.col("g").cast(pl.Categorical)
    ),
    "pyarrow": lambda d: pa.Table.from_pandas(d.convert_dtypes()),
    "arrays": lambda d: {name: d[name].to_numpy() for name in d},
    "lists": lambda d: d.to_dict("list"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_answer_for_every_kind_of_frame(d, kind):
    d["x"] = d.x.mask(d.index == 2)
    res = rf.ols("y ~ x + g", KINDS[kind](d)).fit()
    close(res.params, SMALL["y ~ x + g without row 3"])
    d = d.assign(flag=d.z > 3, day=pd.Timestamp("2024-03-01") + pd.to_timedelta(d.k, "D"))
    d.loc[3, "g"] = None
    formula = "y ~ flag + day + g + C(b) + I(x > 5)"
    ours = rf.ols(formula, KINDS[kind](d)).fit()
    complete = d.dropna().assign(day=d.k + 19783)
    theirs = smf.ols(formula, complete).fit()
    close(ours.params[theirs.params.index], theirs.params, 1e-7)
    close(ours.predict(KINDS[kind](d)).dropna(), theirs.fittedvalues, 1e-7)


def test_narrow_numbers_are_widened(d):
    d = d.assign(p=(10 * d.x).astype("int8"), q=(20 * d.w).astype("int8"))
    for formula in ("y ~ p:q", "y ~ I(p * q)", "y ~ np.multiply(p, q)"):
        close(rf.ols(formula, d).fit().params, SMALL["y ~ I(200 * x * w)"])
    narrow = d.assign(z=(d.z / 3).astype("float32"))
    close(
        rf.ols("y ~ z^3", narrow).fit().params,
        rf.ols("y ~ z^3", narrow.astype({"z": float})).fit().params,
        1e-13,
    )


@pytest.mark.parametrize(
    "term",
    [
        "I(z > 3)",
        "ifelse(z > 3, 1, 0)",
        "np.where(z > 3, 1, 0)",
        "z.gt(3)",
        "I(!(z <= 3))",
        "I((z > 3).astype(int))",
        "high(z)",
        "z.between(3.1, 99)",
    ],
)
def test_a_gap_is_not_false(d, term):
    def high(values):
        return values > 3

    d.loc[[4, 9], "z"] = np.nan
    res = rf.ols(f"y ~ {term}", d).fit()
    close([res.nobs, *res.params], [10, *SMALL["y ~ z > 3 without rows 5 and 10"]])
    assert "Dropped 2 rows" in str(res)


@pytest.mark.parametrize(
    "term",
    [
        "z.fillna(0)",
        "ifelse(is.na(z), 0, z)",
        "np.nan_to_num(z)",
        "z.replace({np.nan: 0})",
        "z.pipe(fill)",
        "fill(z)",
    ],
)
def test_a_filled_gap_keeps_its_row(d, term):
    def fill(values):
        return values.fillna(0)

    d.loc[[4, 9], "z"] = np.nan
    close(rf.ols(f"y ~ {term}", d).fit().params, smf.ols("y ~ z", d.fillna(0)).fit().params)


def test_transforms_skip_gaps(d):
    d.loc[2, "z"] = np.nan
    res = rf.ols("y ~ center(z)", d).fit()
    close([res.nobs, *res.params], [11, *SMALL["y ~ centred z without row 3"]])


@pytest.mark.parametrize(
    ("term", "rows"),
    [
        ("log(k)", "1 row"),
        ("log(z - 1.2)", "2 rows"),
        ("I(log(z - 1.2) > 0)", "2 rows"),
        ("I(k / (k * x))", "1 row"),
    ],
)
def test_undefined_values_are_an_error(d, term, rows):
    with pytest.raises(rf.DataError, match=f"{rows}.*subset=") as error:
        rf.ols(f"y ~ {term}", d)
    assert term in str(error.value)
    assert rf.ols(f"y ~ {term}", d, subset="z > 1.2").fit().nobs == 10


def test_a_lag_drops_its_first_row(d):
    close(rf.ols("y ~ z.shift(1)", d).fit().params, smf.ols("y ~ z.shift(1)", d).fit().params)


def test_unused_levels_are_dropped(d):
    d["g"] = d.g.astype("category")
    close(rf.ols("y ~ g", d[d.g != "a"]).fit().params, SMALL["y ~ g without level a"])
    close(
        rf.ols("y ~ g", d.assign(y=d.y.mask(d.g == "a"))).fit().params,
        SMALL["y ~ g without level a"],
    )


@pytest.mark.parametrize(
    "convert", [lambda z: z.astype(object), lambda z: z.map(Decimal)], ids=["floats", "decimals"]
)
def test_numbers_as_objects(d, convert):
    close(rf.ols("y ~ z", d.assign(z=convert(d.z))).fit().params, SMALL["y ~ z"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda z: z.astype(str),
        lambda z: z.astype(str).str.replace(".", ","),
        lambda z: z.astype(object).mask(z == 3, "?"),
        lambda z: (z * 1000).map("${:,.0f}".format),
        lambda z: z.map("{} kg".format),
        lambda z: pd.date_range("2024-01-01", periods=12).astype(str),
    ],
    ids=["plain", "decimal comma", "one question mark", "currency", "units", "dates"],
)
def test_numbers_as_text_are_an_error(d, convert):
    with pytest.raises(rf.DataError, match=r"In z: .* as text, such as '.*C\(z\)"):
        rf.ols("y ~ z", d.assign(z=convert(d.z)))


@pytest.mark.parametrize(
    "labels",
    [["4", "6", "8"], ["1", "2", "3+"], ["0.5mg", "1.0mg", "2.0mg"]],
    ids=["cylinders", "an open top level", "doses"],
)
def test_labels_that_look_like_numbers_stay_labels(d, labels):
    assert rf.design_matrix("v", d.assign(v=labels * 4)).shape == (12, 3)


def test_dates_count_in_days(d):
    res = rf.ols(
        "y ~ day", d.assign(day=pd.Timestamp("2024-03-01") + pd.to_timedelta(d.x, "D"))
    ).fit()
    close(res.params["day"], SMALL["y ~ x"][1])
    assert "per day" in str(res.summary2().notes)
    close(res.predict({"day": ["2024-03-02"]}), SMALL["line at 1 to 4"][:1])


def test_a_repeated_index(d):
    d.loc[2, "z"] = np.nan
    d.index = [*range(6)] * 2
    res = rf.ols("y ~ z + g", d).fit()
    close([res.nobs, *res.params], [11, *SMALL["y ~ z + g without row 3"]])
    assert list(res.resid.index) == [0, 1, 3, 4, 5, 0, 1, 2, 3, 4, 5]


def test_series_are_matched_by_label(d):
    close(
        rf.wls("y ~ x", d.sort_values("z"), weights=d.w).fit().params,
        SMALL["y ~ x weighted"],
    )
    with pytest.raises(rf.DataError, match="lacks 11"):
        rf.wls("y ~ x", d, weights=d.w[:-1])


def test_one_mask_covers_everything(panel):
    for i, name in enumerate(["w", "f", "state"]):
        panel[name] = panel[name].mask(panel.index % 50 == i)
    res = rf.ols("y ~ x + z", panel, weights="w", offset="f", subset=panel.year > 2002).fit(
        cluster="state"
    )
    kept = panel.dropna().query("year > 2002")
    theirs = smf.wls("I(y - f) ~ x + z", kept, weights=kept.w).fit(
        cov_type="cluster", cov_kwds={"groups": kept.state.astype(int)}
    )
    close(res.bse, theirs.bse)
    assert res.resid.index.equals(kept.index)
    with pytest.raises(rf.DataError, match=r"z \(16 rows\)"):
        rf.ols("y ~ x + z", panel, missing="raise")


def test_only_used_columns_matter(d):
    wide = pd.concat([d, d[["z"]], pd.DataFrame({"lists": [[1]] * 12})], axis=1)
    assert rf.ols("y ~ x", wide).fit().nobs == 12
    with pytest.raises(rf.DataError, match="2 columns named 'z'"):
        rf.ols("y ~ z", wide)


@pytest.mark.parametrize("repeats", [1, 2000])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_result_never_changes(d, repeats, as_dict):
    data = pd.concat([d] * repeats, ignore_index=True).astype({"g": "category"})
    source = {k: data[k].to_numpy().copy() for k in data} if as_dict else data.copy()
    knots, weights = [3.0], data.w.to_numpy(float).copy()
    formula = "y ~ x + bs(z, knots=knots, degree=1) + g"
    res, twin = (
        rf.wls(formula, table, weights=w).fit() for table, w in ((source, weights), (data, "w"))
    )
    knots[0], weights[:] = 4.0, 1
    if as_dict:
        source["y"][:], source["x"][:] = 0, 0
    else:
        source.loc[:, ["y", "z"]], source.loc[:, "x"], source.loc[:, "g"] = 0.0, 0, "a"
    params = res.params
    params[:] = 0
    for name in ("params", "resid", "HC3_se"):
        close(getattr(res, name), getattr(twin, name), 0)
    close(res.predict(d), twin.predict(d), 0)
    with pytest.raises(AttributeError, match="never changes"):
        res.params = params


def test_unknown_keywords(d):
    for call in (
        lambda: rf.ols("y ~ x", d).fit(covtype="HC3"),
        lambda: rf.ols("y ~ x", d, weight="w"),
        lambda: rf.ols("y ~ x", d).fit(cov_type="HAC", cov_kwds={"lags": 1}),
    ):
        with pytest.raises(TypeError):
            call()


def test_no_rows(d):
    for data in (d[:0], d.assign(x=np.nan)):
        with pytest.raises(rf.DataError, match="No rows"):
            rf.ols("y ~ x + g", data)


def test_datasets():
    assert rf.datasets.load("datasets::mtcars").index[0] == "Mazda RX4"
    assert rf.datasets.load("wooldridge::wage1").shape == (526, 24)
    with pytest.raises(rf.DataError, match="ISLR::Auto"):
        rf.datasets.load("ISLR::auto")


@pytest.mark.parametrize("twin", ["café ", "Café"])
def test_levels_that_look_alike_are_pointed_out(d, twin):
    with pytest.warns(rf.RegressionWarning, match="fitted apart"):
        rf.ols("y ~ v", d.assign(v=["café", twin, "tea"] * 4))


@pytest.mark.parametrize("kind", KINDS)
def test_a_label_is_one_level_however_its_accent_is_stored(d, kind):
    spelt_twice = KINDS[kind](d.assign(g=["café", "cafe\u0301", "tea"] * 4))
    theirs = smf.ols("y ~ g", d.assign(g=["café", "café", "tea"] * 4)).fit()
    close(rf.ols("y ~ g", spelt_twice).fit().params, theirs.params)


def test_labels_reach_tables_and_the_users_functions(d):
    def weighted(values):
        return values * d.w

    shuffled = d.sort_values("z")
    close(rf.wls("y ~ x", shuffled, weights=d[["w"]]).fit().params, SMALL["y ~ x weighted"])
    close(rf.ols("y ~ weighted(x)", shuffled).fit().params, smf.ols("y ~ x:w", d).fit().params)


def test_a_late_column_must_still_line_up(d):
    res = rf.ols("y ~ x", d).fit()
    d["new"] = d.k
    close(res.update(". ~ . + new").params, smf.ols("y ~ x + k", d).fit().params)
    d.sort_values("z", inplace=True, ignore_index=True)
    for call in (lambda: res.update(". ~ . + t"), lambda: res.model.fit(cluster="cl")):
        with pytest.raises(rf.DataError, match="has changed"):
            call()


def test_comparisons_are_exact(d):
    d = d.assign(id=10**17 + d.cl, q=(d.t / 10).astype("float32"))
    assert rf.ols("y ~ x", d, subset="id == 100000000000000001").fit().nobs == 3
    close(rf.design_matrix("I(q > 0.2)", d).iloc[:, 1], d.t > 2)


def test_level_order_and_time_zone_survive_arrow_and_prediction(d, tmp_path):
    d["o"] = pd.Categorical(d.g, list("cba"), ordered=True)
    d["at"] = pd.date_range("2024-01-01 10:00", periods=12, freq="h", tz="US/Eastern")
    d.to_parquet(tmp_path / "d.parquet")
    theirs = smf.ols("y ~ I(g == 'a') + I(x + 9)", d).fit()
    new = {"o": list(d.g), "at": d["at"].dt.tz_convert("Asia/Tokyo")}
    for source in (d, pa.Table.from_pandas(d), tmp_path / "d.parquet"):
        res = rf.ols("y ~ I(o > 'b') + at.dt.hour", source).fit()
        close(res.params, theirs.params)
        close(res.predict(new), theirs.fittedvalues)
    with pytest.raises(rf.DataError, match="held dates"):
        res.predict({"o": ["a"], "at": [3.0]})


@pytest.mark.parametrize(
    "subset",
    [slice(2, 7), range(2, 8), {2, 3, 4, 5, 6, 7}, "x > 2 & x < 9"],
    ids=["slice", "range", "set", "expression"],
)
def test_kinds_of_subset(d, subset):
    assert list(rf.ols("y ~ x", d, subset=subset).fit().resid.index) == [2, 3, 4, 5, 6, 7]
