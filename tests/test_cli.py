"""The command."""

import io
import json
import subprocess
import sys

import pytest
import statsmodels.formula.api as smf
from support import SMALL, close

from regformula.cli import main


def run(capsys, *args):
    status = main([str(arg) for arg in args])
    output = capsys.readouterr()
    return status, output.out or output.err


def estimates(output):
    return {name: row["estimate"] for name, row in json.loads(output)["coefficients"].items()}


def test_the_penguins(capsys):
    formula = "bill_length_mm ~ bill_depth_mm + flipper_length_mm + body_mass_g + sex + species"
    for form, mark in (
        ("text", "====="),
        ("html", "<table"),
        ("latex", r"\toprule"),
        ("markdown", "| :--"),
    ):
        status, output = run(capsys, formula, "penguins", "--format", form)
        assert status == 0
        assert "0.3130" in output
        assert mark in output


def test_options(capsys, d, tmp_path):
    d.to_parquet(path := tmp_path / "d.parquet")
    _, output = run(
        capsys, "b ~ x", path, "--family", "binomial", "--cov-type", "HC3", "--format", "json"
    )
    close(json.loads(output)["coefficients"]["x"]["std_error"], SMALL["logit HC0 to HC3 of x"][3])
    _, output = run(
        capsys, "y ~ x", path, "--controls", "z + g", "--cluster", "cl", "--format", "json"
    )
    close(
        json.loads(output)["coefficients"]["x"]["std_error"],
        SMALL["its error: classical, HC1, HC3, clustered"][3],
    )
    _, output = run(capsys, "y ~ x", path, "--weights", "w", "--format", "json")
    close(list(estimates(output).values()), SMALL["y ~ x weighted"])


@pytest.mark.parametrize(
    ("args", "title"),
    [
        (("b ~ s(x)", "--model", "gam", "--family", "binomial"), "s(x)"),
        (("b ~ z + strata(g)", "--model", "conditional_logit"), "ConditionalLogit"),
    ],
)
def test_smooths_and_matched_sets(capsys, d, tmp_path, args, title):
    d.to_csv(path := tmp_path / "d.csv")
    status, output = run(capsys, args[0], path, *args[1:])
    assert status == 0 and title in output


@pytest.mark.parametrize(
    "args",
    [
        ("y ~ (x", "penguins"),
        ("year ~ sx", "penguins"),
        ("y ~ x", "nowhere.csv"),
        ("year ~ sex", "penguins", "--model", "ols", "--family", "gamma"),
        ("year ~ sex", "penguins", "--cov-type", "HC9"),
    ],
    ids=[
        "open bracket",
        "misspelt column",
        "no such file",
        "family with ols",
        "unknown covariance",
    ],
)
def test_errors_take_one_line(capsys, args):
    status, output = run(capsys, *args)
    assert status == 1
    assert output.startswith("regformula: error: ")
    assert output.count("\n") == 1


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_an_output_that_lacks_characters(d, tmp_path, monkeypatch, encoding):
    d.assign(g=d.g.replace("b", "β")).to_csv(tmp_path / "d.csv")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["y ~ g", str(tmp_path / "d.csv")]) == 0
    output.seek(0)
    assert r"g[T.\u03b2]" in output.read()


def test_a_text_file_needs_no_extra(d, tmp_path):
    (tmp_path / "d.csv").write_bytes(("Café\n" + d.to_csv()).encode("cp1252"))
    program = (
        "import sys; sys.modules.update(pyarrow=None, duckdb=None, polars=None);"
        "from regformula.cli import main; main(['y ~ x | g', 'd.csv', '--format', 'json'])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    close(estimates(output)["x"], smf.ols("y ~ x + g", d).fit().params["x"])


def test_a_late_fraction_is_not_rounded(capsys, tmp_path):
    (tmp_path / "d.csv").write_text("y,x\n" + "0,1\n" * 49_999 + "0.4,1\n")
    _, output = run(capsys, "y ~ 1", tmp_path / "d.csv", "--format", "json")
    close(estimates(output)["Intercept"], 0.4 / 50_000)


def test_types_that_show_late(capsys, tmp_path):
    rows = [f"{i % 7},,False,{i},2024-01-01T10:00:00" for i in range(25_000)]
    rows += [f'{2 * (i % 4)},{i % 4},True,"A, {i}",2024-01-02T10:00:00' for i in range(12)] + [
        "5,1,False,1,"
    ]
    (tmp_path / "d.csv").write_text("y,t,keep,id,at\n" + "\n".join(rows))
    _, output = run(
        capsys, "y ~ t", tmp_path / "d.csv", "--subset", "keep & at.dt.day == 2", "--format", "json"
    )
    assert estimates(output) == pytest.approx({"Intercept": 0, "t": 2})
