"""The command saves a model, and scores a file with it."""

import csv
import io

import numpy as np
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
