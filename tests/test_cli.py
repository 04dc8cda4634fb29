"""The command, and CSV files as people save them."""

import json

import pytest
import statsmodels.formula.api as smf
from support import close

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
    close(json.loads(output)["coefficients"]["x"]["std_error"], 0.243947699451)
    _, output = run(
        capsys, "y ~ x", path, "--controls", "z + g", "--cluster", "cl", "--format", "json"
    )
    close(json.loads(output)["coefficients"]["x"]["std_error"], 0.137943306703)
    _, output = run(capsys, "y ~ x", path, "--weights", "w", "--format", "json")
    close(list(estimates(output).values()), [-0.829401336424, 1.67467612164])


@pytest.mark.parametrize(
    "args",
    [
        ("y ~ (x", "penguins"),
        ("year ~ sx", "penguins"),
        ("y ~ x", "nowhere.csv"),
        ("year ~ sex", "penguins", "--model", "ols", "--family", "gamma"),
        ("year ~ sex", "penguins", "--cov-type", "HC9"),
    ],
)
def test_errors_take_one_line(capsys, args):
    status, output = run(capsys, *args)
    assert status == 1
    assert output.startswith("regformula: error: ")
    assert output.count("\n") == 1


SAME = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "spaces": lambda text: text.replace(",,", ",NA,").replace(",", ", ").encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "NA": lambda text: text.replace(",,", ",NA,").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n", 4).encode() + b"\n\n",
    "title": lambda text: b"Survey of 2024\n\n" + text.encode(),
    "title with separators": lambda text: b"Survey of 2024,,,\n,,,\n" + text.encode(),
}
REFUSED = {
    "decimal commas": (
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        "decimal commas",
    ),
    "units": (
        lambda text: text.replace(".5,", ".5 kg,").replace(".0,", ".0 kg,").encode(),
        "units",
    ),
    "latin-1": (lambda text: text.replace(",a", ",é").encode("latin-1"), "encod"),
    "truncated": (lambda text: text[:-8].encode(), "d.csv"),
    "empty": (lambda text: b"", "0 bytes"),
    "line of spaces": (lambda text: text.replace("\n", "\n  \n", 4).encode(), "only spaces"),
    "mixed line ends": (lambda text: text.replace("\n", "\r\n", 4).encode(), "line ends"),
}


def csv(d):
    d.loc[2, "z"] = None
    return d[["x", "z", "y", "g"]].to_csv(index=False)


@pytest.mark.parametrize("variant", SAME)
def test_csv_variants_give_the_clean_result(capsys, d, tmp_path, variant):
    (tmp_path / "d.csv").write_bytes(SAME[variant](csv(d)))
    _, output = run(capsys, "y ~ x + z + g", tmp_path / "d.csv", "--format", "json")
    assert estimates(output) == pytest.approx(
        smf.ols("y ~ x + z + g", d).fit().params.to_dict(), 1e-9
    )


@pytest.mark.parametrize("variant", REFUSED)
def test_ambiguous_csv_names_the_cause(capsys, d, tmp_path, variant):
    change, cause = REFUSED[variant]
    (tmp_path / "d.csv").write_bytes(change(csv(d)))
    status, output = run(capsys, "y ~ x + z + g", tmp_path / "d.csv")
    assert status == 1
    assert cause in output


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
