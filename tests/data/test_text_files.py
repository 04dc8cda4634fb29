"""Text files as people save them. Expected values are statsmodels' on the frame that was saved."""

import gzip
import threading
import unicodedata

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf
from regformula import cli
from regformula.data.files import decoding, header
from regformula.data.files import text as text_files
from regformula.data.opening import open_source

FORMULA = "y ~ x + site"


@pytest.fixture
def clean():
    random = np.random.default_rng(0)
    x = random.uniform(10, 90, 24).round(1)
    y = (3 + 0.2 * x + random.normal(size=24)).round(2)
    return pd.DataFrame({"site": ["Zürich", "Lot #1", "Lot #2"] * 8, "x": x, "y": y})


@pytest.fixture(params=["one block", "many blocks"])
def save(request, tmp_path, monkeypatch):
    """Return a function that saves text. With many blocks, a fault may lie past the first."""
    if request.param == "many blocks":
        monkeypatch.setattr(text_files, "LINES_SEARCHED", 12)
        monkeypatch.setattr(header, "LINES_SEARCHED", 12)
        monkeypatch.setattr(decoding, "_PIECE_BYTES", 120)

    def write(content, name="d.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def with_line(frame, number, line):
    lines = csv(frame).splitlines(keepends=True)
    return "".join([*lines[: number - 1], line + "\n", *lines[number - 1 :]])


def same_fit(path, frame, formula=FORMULA):
    ours, theirs = rf.ols(formula, path).fit(), smf.ols(formula, frame).fit()
    assert sorted(ours.params.index) == sorted(theirs.params.index)
    close(ours.params[theirs.params.index], theirs.params)
    assert ours.nobs == theirs.nobs
    return ours


ONE_READING = {
    "windows-1252": lambda d: csv(d).encode("cp1252"),
    "utf-16 with tabs": lambda d: csv(d, sep="\t").encode("utf-16"),
    "byte-order mark": lambda d: csv(d).encode("utf-8-sig"),
    "decomposed accent": lambda d: csv(d).replace("ü", unicodedata.normalize("NFD", "ü"), 2),
    "decimal commas": lambda d: csv(d, sep=";", decimal=","),
    "quoted decimal commas": lambda d: csv(d, decimal=","),
    "pipes": lambda d: csv(d, sep="|"),
    "single spaces": lambda d: csv(d.assign(note=[None, "a"] * 12).iloc[:, ::-1], sep=" "),
    "lined-up spaces": lambda d: csv(d, sep="@", quoting=2).replace("@", "   "),
    "spaces around cells": lambda d: csv(d).replace(",", " , "),
    "R's row names": lambda d: csv(d, index=True, index_label=False, quoting=2),
    "R's write.table": lambda d: csv(d, index=True, index_label=False, quoting=2, sep=" "),
    "NumPy's savetxt": lambda d: "# " + csv(d, sep=" "),
    "a remark beside the table": lambda d: csv(d.assign(**{"": ["see below", *[""] * 23]})),
    "unnamed index": lambda d: csv(d, index=True),
    "rows end in a separator": lambda d: csv(d).replace("\n", ",\n").replace(",\n", "\n", 1),
    "short rows": lambda d: csv(d.assign(note=["", "", "late"] * 8)).replace(",\n", "\n"),
    "mixed line ends": lambda d: csv(d).replace("\n", "\r\n", 5),
    "old Mac line ends": lambda d: csv(d).replace("\n", "\r"),
    "no last line end": lambda d: csv(d).rstrip(),
    "blank rows": lambda d: with_line(d, 15, ",,\n\n  ") + "  \n,,\n",
    "title": lambda d: "sep=,\nSurvey of sites, 2024\n\n" + csv(d),
    "padded title": lambda d: "Survey,,\n,,\n" + csv(d),
    "title with the names": lambda d: "Regression of y on x and site\n" + csv(d),
    "details above": lambda d: "Response,y\nRows,24\n\n" + csv(d),
    "odd names": lambda d: csv(d.assign(**{"age; years": 1, "X": 2})),
    "names in capitals": lambda d: csv(d.rename(columns=str.upper)),
    "rows start with #": lambda d: csv(d.assign(ratio=["1.5", "#DIV/0!"] * 12).iloc[:, ::-1]),
    "line breaks in a cell": lambda d: csv(d.assign(note=["one,\n\ntwo", "x"] * 12)),
    "an address of two lines": lambda d: csv(d.assign(a="2, 1 High St\nSoho, W1, London, UK")),
    "a very long cell": lambda d: csv(d.assign(shape=["1 2, " * 28_000, *"a" * 23])),
    "inch marks": lambda d: csv(d.assign(pipe=["5@", "6"] * 12)).replace("@", '"'),
}


@pytest.mark.parametrize("form", ONE_READING)
def test_a_form_with_one_reading_gives_the_clean_result(clean, save, form):
    res = same_fit(save(ONE_READING[form](clean)), clean)
    assert "Dropped" not in str(res)


def test_a_compressed_file(clean, save):
    same_fit(save(gzip.compress(csv(clean).encode()), "d.csv.gz"), clean)


def test_the_first_accent_may_come_late(clean, save):
    clean = clean.sort_values("site")
    same_fit(save(csv(clean).encode("cp1252")), clean)


def test_an_accent_past_the_sample_is_refused(clean, save, monkeypatch):
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 100)
    with pytest.raises(rf.DataError, match="not all in UTF-8. Save it as UTF-8"):
        rf.ols(FORMULA, save(csv(clean.sort_values("site")).encode("cp1252")))


def total(frame, word="Total"):
    return f"{word},{frame.x.sum():.1f},{frame.y.sum():.2f}"


AMBIGUOUS = {
    "subtotal": (lambda d: with_line(d, 18, total(d[:16], "Subtotal")), "line 18 .*sums the rows"),
    "footer": (lambda d: csv(d.iloc[:, ::-1]) + "# end of export\n", "line 26 .*footer"),
    "total": (lambda d: with_line(d, 26, total(d)), "line 26 .*total"),
    "total above blanks": (lambda d: csv(d) + "Grand Total,,\n,,\n", "line 26 .*total"),
    "total above a mean": (lambda d: csv(d) + total(d) + "\nMean,50,13\n", "line 26 .*total"),
    "total among numbers": (lambda d: csv(d) + "all,TOTAL,3\n", "line 26 .*total"),
    "1.234": (lambda d: "site;x;y\nA;1.234;2\nB;987;3\n", "'x' .* 1.234 .* or 1234"),
    "1.200 between tabs": (lambda d: "site\tx\ty\nA\t1.200\t2\nB\t9\t3\n", "'x' .* or 1200"),
    "two exports": (lambda d: csv(d[:14]) + csv(d[14:].assign(n=1)), "line 16 .*4 cells"),
    "a second header": (lambda d: csv(d[:14]) + csv(d[14:]), "line 16 .*second header"),
    "units row": (lambda d: with_line(d, 2, ",cm,kg"), "line 2 .*units"),
    "stray separator": (lambda d: with_line(d, 20, "Lot,1,2,3"), "line 20 .*4 cells"),
    "stray separator before NA": (lambda d: with_line(d, 20, "Lot,1,2,NA"), "line 20 .*4 cells"),
    "unquoted decimal commas": (lambda d: "site,x,y\n1,2,3,4\n5,6,7,8\n", "line 2 .*4 cells"),
    "quote over rows": (lambda d: with_line(d, 20, '"A,1,2\n"B,3,4'), "line 20 .*swallows"),
    "unclosed quote": (lambda d: with_line(d, 20, '"A,1,2'), "line 20 .*never closed"),
    "cut off": (lambda d: csv(d)[:-8], "line 25 .*cut off"),
    "gap between spaces": (
        lambda d: csv(d, sep="@", quoting=2).replace("@", "  ") + "A  3\n",
        "line 26 .*2 cells",
    ),
    "1,200 beside an unused 1,3": (
        lambda d: csv(d.assign(x=["950"] * 23 + ["1,200"], y=d.index, answers="1,3")),
        "'x' .* 1200 .* or 1.2 ",
    ),
    "lists beside decimal points": (
        lambda d: csv(d.assign(x=["4,6", "5", "20,22"] * 8)),
        "'x' has decimal commas or lists",
    ),
    "units in cells": (lambda d: csv(d.assign(x=d.x.map("{} kg".format))), "In x: .*units"),
    "01/02/2024": (
        lambda d: csv(d.assign(x=[f"{i % 12 + 1}/02/2024" for i in d.index])),
        "'x' .*1 February 2024 or 2 January 2024",
    ),
    "1955 or 2055": (lambda d: csv(d.assign(x=[f"1/13/{i + 50}" for i in d.index])), "x: .*dates"),
    "one dirty cell": (lambda d: with_line(d, 20, "Zürich,ca. 5,3"), r"In x: .*'ca\. 5'"),
    "two columns of a name": (lambda d: csv(d[["site", "x", "y", "x"]]), "2 columns named 'x'"),
    "header alone": (lambda d: csv(d[:0]), "No rows"),
    "nothing": (lambda d: "", "0 bytes"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_an_ambiguous_form_names_the_line_or_the_column(clean, save, form):
    write, message = AMBIGUOUS[form]
    with pytest.raises(rf.DataError, match=message):
        rf.ols(FORMULA, save(write(clean)))


def test_an_earlier_export_is_not_a_title(clean, tmp_path):
    (tmp_path / "d.csv").write_text(csv(clean[:14]) + csv(clean[14:].assign(n=clean.x**2)), "utf-8")
    with pytest.raises(rf.DataError, match="line 16, but lines 2 to 15"):
        rf.ols("y ~ x + n", tmp_path / "d.csv")


def test_a_total_is_known_by_the_rows_since_the_previous_one(save):
    rows = "site,sex,y\nA,F,5\nA,M,7\nA,Total,\nB,F,4\nB,M,5\nB,Total,9\nC,F,1\n"
    with pytest.raises(rf.DataError, match="line 7 .*total"):
        rf.ols("y ~ site", save(rows))


@pytest.mark.parametrize("label", ["Total knee", "Lump sum", "All-Bran", "Mean", ""])
def test_no_other_row_is_taken_for_a_total(clean, save, label):
    clean.loc[24] = [label or None, clean.x.sum().round(1), clean.y.sum().round(2)]
    same_fit(save(csv(clean)), clean)


def test_a_name_may_keep_its_spaces(clean, save):
    clean = clean.rename(columns={"x": "x "})
    same_fit(save(csv(clean)), clean, "y ~ Q('x ')")


def test_a_quoted_level_is_not_a_name_in_the_header(clean, save):
    same_fit(save(csv(clean)), clean, 'y ~ C(site, Treatment("Zürich"))')


@pytest.mark.parametrize(
    ("marks", "separator"), [(",.", ","), (".,", ";"), (" ,", "\t"), ("'.", ";"), (".,", ",")]
)
def test_thousands_beside_a_decimal_mark(clean, save, marks, separator):
    # Until the last rows, the cells have two readings.
    clean["x"], clean["y"] = [*range(1001, 1022), 3917.73, 5.5, -1234567], clean.index**2
    cells = clean.x.map("{:,.10g}".format).str.translate(str.maketrans(",.", marks))
    same_fit(save(csv(clean.assign(x=cells), sep=separator)), clean)


def test_another_column_in_use_shows_the_decimal_mark(clean, save):
    clean["x"], clean["y"] = 1001 + clean.index**2, [*range(23), 0.5]
    cells = clean.x.map("{:,}".format).str.replace(",", ".")
    same_fit(save(csv(clean.assign(x=cells), sep=";", decimal=",")), clean)


@pytest.mark.parametrize(
    "form",
    ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%m/%d/%y %I:%M %p"],
)
def test_dates_that_one_format_fits(clean, save, form):
    # Only the last rows have a day past the twelfth.
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(clean.index * 4 // 7, "D"))
    clean["x"] = (days - pd.Timestamp(0)).dt.days
    same_fit(save(csv(clean.assign(x=days.dt.strftime(form)))), clean)


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "Windows-1252"), ("utf-16", "UTF-16")])
def test_the_notes_name_an_encoding_other_than_utf_8(clean, save, encoding, name):
    text = csv(clean.assign(site=["A"] * 22 + ["Łódź"] * 2))
    assert f"read as {name}" in " ".join(
        rf.ols(FORMULA, save(text.encode(encoding))).fit().summary2().notes
    )
    assert "UTF-8" not in str(rf.ols(FORMULA, save(text)).fit())


def test_cells_as_written_and_in_given_formats(save):
    path = save('"",k,day,iso\nA,1.0,01/02/2024,NA\n\nB,2,02/02/2024,1E5\n')
    source = open_source(path, "k + day")
    written = source.as_written()
    assert list(written) == ["", "k", "day", "iso"]
    assert written.iso.tolist() == ["NA", "1E5"]
    source.formats = {"k": "text", "day": "%m/%d/%Y"}
    columns = source.head(["k", "day"]).columns
    assert columns["k"].levels.tolist() == ["1.0", "2"]
    assert columns["day"].dt.month.tolist() == [1, 2]


@pytest.mark.parametrize("formula", ["y ~ site", "y ~ I(sex == 'Total')"])
def test_a_total_may_sum_one_row_whatever_the_formula_quotes(save, formula):
    with pytest.raises(rf.DataError, match="line 3 .*sums the rows"):
        rf.ols(formula, save("site,sex,y\nA,F,5\nA,Total,5\nB,F,4\nB,M,5\n"))


def test_an_added_column_has_the_decimal_mark_of_the_others(clean, save):
    clean["z"] = 1001 + clean.index**2
    cells = clean.z.map("{:,}".format).str.replace(",", ".")
    res = rf.ols("y ~ x", save(csv(clean.assign(z=cells), sep=";", decimal=","))).fit()
    close(res.update(". ~ . + z").params, smf.ols("y ~ x + z", clean).fit().params)


def test_small_whole_numbers_may_add_up_by_chance(clean, save):
    clean["x"], clean["y"] = [1, 1, 1, 3, *range(20)], [2, 1, 2, 5, *range(20, 0, -1)]
    same_fit(save(csv(clean)), clean)


def test_the_command_finds_its_clusters_in_a_header_in_capitals(clean, save, capsys):
    path = save(csv(clean.rename(columns=str.upper)))
    assert cli.main(["y ~ x", str(path), "--cluster", "site"]) == 0
    assert "site" in capsys.readouterr().out


def test_a_firm_may_be_called_total(clean, save):
    clean.loc[[11, 23], "site"] = "Total"
    same_fit(save(csv(clean)), clean)


def test_a_rating_may_be_average_and_doses_may_double(clean, save):
    clean["site"], clean["x"] = ["Good", "Average"] * 12, 2.0 ** np.arange(24)
    clean["year"] = 2000 + clean.index
    same_fit(save(csv(clean)), clean, "y ~ np.log(x)")
    same_fit(save(csv(clean)), clean, "year ~ site")


def test_a_header_alone_has_no_labels(clean, save):
    with pytest.raises(rf.DataError, match="No rows"):
        rf.ols("y ~ x | site", save(csv(clean[:0])))


def test_a_row_with_gaps_is_counted(clean, save):
    res = same_fit(save(with_line(clean, 20, "Zürich,,")), clean, "y ~ x")
    assert "Dropped 1 row" in str(res)


def test_na_in_angle_brackets_is_missing(clean, save):
    clean["grade"] = np.resize([1, 2, 3, 4, 5, np.nan], 24)
    same_fit(save(csv(clean, na_rep="<NA>")), clean, "y ~ grade")


def test_tiny_numbers_keep_their_digits(clean, save):
    clean.loc[3, "x"] = np.nan
    path = save(csv(clean.assign(x=clean.x * 1e-17), float_format="%.40f", sep=";", decimal=","))
    close(rf.ols("y ~ x", path).fit().params.x * 1e-17, smf.ols("y ~ x", clean).fit().params.x)
    clean["x"] *= 10.0**-clean.index
    same_fit(save(csv(clean, float_format="%.45f")), clean, "y ~ np.log(x)")


@pytest.fixture
def ids(clean):
    cards = [f"5120000000000000000{i % 8}" for i in range(24)]
    return clean.assign(code=["01", "1", "1.1", "1.10"] * 6, card=cards)


def test_labels_keep_their_text(ids, save):
    path = save(csv(ids))
    same_fit(path, ids, "y ~ x + C(code)")
    close(rf.ols("y ~ x | code", path).fit().params, smf.ols("y ~ x + code", ids).fit().params.x)
    groups = {"groups": pd.factorize(ids.card)[0]}
    theirs = smf.ols("y ~ x", ids).fit(cov_type="cluster", cov_kwds=groups)
    close(rf.ols("y ~ x", path).fit(cluster="card").bse, theirs.bse)


def test_clustering_never_turns_a_slope_into_dummies(ids, save):
    model = rf.ols("y ~ code", save(csv(ids)))
    with pytest.raises(rf.DataError, match="'01' and '1' are one number"):
        model.fit(cluster="code")


def test_numeric_labels_keep_their_order(clean, save):
    clean["k"] = [10, 9, 100] * 8
    res = same_fit(save(csv(clean)), clean, "y ~ C(k)")
    close(res.predict({"k": [9]}), clean.y[clean.k == 9].mean())
    matrix = rf.design_matrix("C(k)", save(csv(clean.assign(k=["10", "9", "08"] * 8))))
    assert list(matrix) == ["Intercept", "C(k)[T.9]", "C(k)[T.10]"]


@pytest.mark.parametrize("term", ["C(k)", "k"])
def test_text_that_comes_late_makes_a_column_labels(clean, save, term):
    clean["k"] = ["1", "2"] * 10 + ["3+"] * 4
    same_fit(save(csv(clean)), clean, f"y ~ {term}")


def test_late_text_among_many_measurements_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_PIECE_BYTES", 150_000)
    (tmp_path / "d.csv").write_text(
        "y,x\n" + "".join(f"1,{i}.5\n" for i in range(20_000)) + "1,?\n"
    )
    with pytest.raises(rf.DataError, match=r"'x' holds numbers or dates, but also '\?'"):
        rf.ols("y ~ x", tmp_path / "d.csv")


def test_dates_and_booleans_may_start_with_gaps(clean, save):
    days = np.where(clean.index < 18, np.nan, clean.index**2)
    clean["day"] = pd.Timestamp(0) + pd.to_timedelta(pd.Series(days), "D")
    clean["ok"] = pd.array([None] * 18 + [True, False] * 3)
    ours = rf.ols("y ~ day + ok", save(csv(clean))).fit()
    close(
        ours.params[["day"]],
        smf.ols("y ~ d + b", clean.assign(d=days, b=[1, 0] * 12)).fit().params.d,
    )


def test_a_wide_file(tmp_path):
    wide = pd.DataFrame(np.random.default_rng(0).integers(9, size=(64, 6830))).add_prefix("g")
    wide.to_csv(tmp_path / "d.csv", index=False)
    same_fit(tmp_path / "d.csv", wide, "g1 ~ g6829")


def test_many_small_files_start_no_threads(clean, tmp_path):
    for i in range(30):
        (tmp_path / f"{i}.csv").write_text(csv(clean.iloc[:, :: (-1) ** i]), "utf-8")
    before = threading.active_count()
    same_fit(tmp_path, pd.concat([clean] * 30))
    # tqdm may start its monitor.
    assert threading.active_count() <= before + 1
