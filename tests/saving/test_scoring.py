"""The command saves a model, and scores a file with it."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from saved_models import DATA, FILES

import regformula as rf
from regformula.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("all.csv", index=False)
    past = "y,zip\n1,007\n3,007\n10,120\n20,120\n5,x\n7,x\n"
    (tmp_path / "past.csv").write_text(past)


def rows(text):
    return list(csv.reader(io.StringIO(text)))


def test_save_and_score(tmp_path, capsys):
    assert main(["y ~ zip", "past.csv", "--save", "model.json"]) == 0
    new = '=note,zip,change\n"=1+1",120,-1.5\n@a,007,2\n-b,999,3\n'
    (tmp_path / "new.csv").write_text(new)
    assert main(["score", "model.json", "new.csv"]) == 1
    assert "999" in capsys.readouterr().err
    assert main(["score", "model.json", "new.csv", "--unseen", "nan", "--output", "out.csv"]) == 0
    assert "1 row get NaN" in capsys.readouterr().err
    header, *cells = rows((tmp_path / "out.csv").read_text("utf-8-sig"))
    assert header == ["'=note", "zip", "change", "prediction"]
    assert [row[:2] for row in cells] == [["'=1+1", "120"], ["'@a", "007"], ["'-b", "999"]]
    assert cells[0][2] == "-1.5" and cells[2][3] == ""
    # The means of the levels.
    np.testing.assert_allclose([float(row[3]) for row in cells[:2]], [15, 2])


def test_labels_that_look_like_numbers_in_the_new_file(tmp_path, capsys):
    main(["y ~ zip", "past.csv", "--save", "model.json"])
    (tmp_path / "new.csv").write_text("zip\n120\n")
    capsys.readouterr()
    assert main(["score", "model.json", "new.csv"]) == 0
    assert float(rows(capsys.readouterr().out)[1][1]) == pytest.approx(15)


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
@pytest.mark.parametrize("name", ["mnlogit", "ols-lags", "ols-absorbed", "mixedlm"])
def test_scores_are_the_predictions(name, capsys):
    path, groups = FILES / f"{name}.v1.json", name == "mixedlm"
    assert main(["score", str(path), "all.csv", "--keep", "id", *["--groups"] * groups]) == 0
    found = [
        [float(cell or "nan") for cell in row[1:]] for row in rows(capsys.readouterr().out)[1:]
    ]
    np.testing.assert_allclose(np.squeeze(found), rf.load(path).predict(DATA, groups=groups))


def test_the_data_is_not_overwritten(capsys):
    assert main(["y ~ zip", "past.csv", "--save", "past.csv"]) == 1
    assert "is also read" in capsys.readouterr().err


def score(text, capsys, *options):
    with open("new.csv", "w", encoding="utf-8", newline="") as file:
        file.write(text)
    capsys.readouterr()
    assert main(["score", "model.json", "new.csv", *options]) == 0, capsys.readouterr().err
    return rows(capsys.readouterr().out)


def test_a_batch_may_end_in_total_and_hold_phone_numbers(capsys):
    rf.ols("y ~ x", {"x": [1, 2, 3], "y": [2.5, 3, 6.5]}).fit().save("model.json")
    text = 'firm,phone,change,x\nShell,+44 (20) 7946-0958,"-1,5",3\nTotal,+1-555-0100,-,3\n'
    found = score(text, capsys)
    assert [row[:-1] for row in found] == rows(text)
    np.testing.assert_allclose([float(row[-1]) for row in found[1:]], 6)


def test_cells_are_copied_as_written(capsys):
    rf.ols("y ~ x", {"x": [1, 2, 3], "y": [2, 4, 6.5]}).fit().save("model.json")
    text = (
        ",id,iso,phone,sku,day,x\n"
        "Mazda,1234567890123456789,NA,+4420123,1E5,2024-01-03,1.50\n"
        "Fiat,2234567890123456789,,+4420124,2E3,2024-01-04,2\n"
    )
    assert [row[:-1] for row in score(text, capsys)] == rows(text)
    kept = score(text, capsys, "--keep", "sku", "--keep", "id")
    assert [row[:-1] for row in kept] == [[row[4], row[1]] for row in rows(text)]


def test_spaces_in_cells_are_copied(capsys):
    rf.ols("y ~ x", {"x": [1, 2, 3], "y": [2, 4, 6.5]}).fit().save("model.json")
    text = 'x,code,note\n -1,  A7 , "a, b"\n\n2," B"\n3, ,"two\nlines"\n'
    expected = [[" -1", "  A7 ", "a, b"], ["2", " B", ""], ["3", " ", "two\nlines"]]
    assert [row[:-1] for row in score(text, capsys)[1:]] == expected


@pytest.mark.parametrize(
    "terms", ["k", "C(k, Sum)", "I(k == FIRST)", "x + k:x", "x | k", "x | k^j"]
)
@pytest.mark.parametrize(
    "levels", [["1", "2", "3+"], ["1.0", "2.0", "beta"], ["true", "false", "?"], ["01", "1", "a"]]
)
def test_a_batch_whose_labels_look_like_something_else(terms, levels, capsys):
    train = pd.DataFrame({"k": levels * 4, "j": 7, "x": np.arange(12) % 5, "y": DATA.y[:12]})
    train.to_csv("train.csv", index=False)
    formula = "y ~ " + terms.replace("FIRST", repr(levels[0]))
    expected = rf.ols(formula, train).fit().fittedvalues[:2]
    for data in ("train.csv", train):
        rf.ols(formula, data).fit().save("model.json")
        found = score(train[:2].to_csv(index=False), capsys)
        np.testing.assert_allclose([float(row[-1]) for row in found[1:]], expected)


def test_a_batch_with_two_readings_is_read_as_the_fitted_file(tmp_path, capsys):
    lines = ["day;x;y", "02/01/2024;1.200;1", "03/02/2024;2.500;4", "13/01/2024;3,5;2"]
    (tmp_path / "train.csv").write_text("\n".join([*lines, "25/03/2024;950;9"]))
    rf.ols("y ~ day + x", "train.csv").fit().save("model.json")
    days = pd.to_datetime(["2024-01-02", "2024-02-03", "2024-01-13", "2024-03-25"])
    expected = rf.ols("y ~ day + x", {"day": days, "x": [1200, 2500, 3.5, 950], "y": [1, 4, 2, 9]})
    found = [float(row[-1]) for row in score("\n".join(lines[:3]), capsys)[1:]]
    np.testing.assert_allclose(found, expected.fit().fittedvalues[:2])


@pytest.mark.parametrize("terms", ["k", "log(k)", "C(k)", "1 | k"])
@pytest.mark.parametrize("batch", [slice(2), slice(2, 4)])
def test_a_stata_batch_in_which_all_values_or_none_have_labels(terms, batch):
    train = pd.DataFrame({"k": [1, 4, 2, 3] * 3, "y": DATA.y[:12]})
    for path, part in (("train.dta", train), ("new.dta", train[batch])):
        part.to_stata(path, value_labels={"k": {1: "never", 4: "always"}})
    rf.ols(f"y ~ {terms}", "train.dta").fit().save("model.json")
    loaded, expected = rf.load("model.json"), rf.ols(f"y ~ {terms}", train).fit().fittedvalues
    np.testing.assert_allclose(loaded.predict("new.dta"), expected[batch])
    if terms == "k":
        train.to_csv("new.csv")
        np.testing.assert_allclose(loaded.predict("new.csv"), expected)


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl"])
def test_a_typed_batch_whose_labels_look_like_dates(suffix):
    train = pd.DataFrame({"k": ["13/01/2024", "14/01/2024", "never"] * 4, "y": DATA.y[:12]})
    if suffix == "xlsx":
        pytest.importorskip("openpyxl")
        train[:2].to_excel("new.xlsx", index=False)
    else:
        train[:2].to_json("new.jsonl", orient="records", lines=True)
    res = rf.ols("y ~ k", train).fit()
    np.testing.assert_allclose(res.predict(f"new.{suffix}"), res.fittedvalues[:2])


@pytest.mark.parametrize("terms", ["factor(k, labels=c('a', 'b')) + k:x", "k.astype('str')"])
def test_numbers_of_which_a_term_makes_text_stay_numbers(terms):
    train = pd.DataFrame({"k": [1.0, 2.5] * 6, "x": np.arange(12.0), "y": DATA.y[:12]})
    train.to_stata("new.dta")
    res = rf.ols(f"y ~ {terms}", train).fit()
    np.testing.assert_allclose(res.predict("new.dta"), res.fittedvalues)
