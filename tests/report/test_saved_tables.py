"""Tables for a paper: files of each format, spanning headings, raw LaTeX and the notes."""

import csv

import numpy as np
import pytest

import regformula as rf

FORMULAS = ["=1+1", "+SUM(A1)", "@x", "-2+3"]


@pytest.fixture
def fits(panel):
    return [rf.ols(f, panel).fit() for f in ("y ~ x", "y ~ x + z", "z ~ x")]


@pytest.fixture
def table(fits):
    rows = {text: text for text in [*FORMULAS, "bell\a", "#N/A"]}
    return rf.compare(fits, spans=["=A1", "=A1", None], rows=rows, title="=T", notes=["=N é"])


def test_excel_holds_the_printed_cells_as_text(table, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    table.save(tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    cells = [cell for row in sheet.iter_rows() for cell in row if cell.value is not None]
    assert {cell.data_type for cell in cells} == {"s"}
    expected = {*FORMULAS, "=T", "=A1", "=N é", "#N/A", *table.tables[0].loc["x"]}
    assert expected <= {cell.value for cell in cells}
    assert [str(merged) for merged in sheet.merged_cells.ranges] == ["B2:C2"]


def test_word_holds_the_printed_cells(table, tmp_path):
    docx = pytest.importorskip("docx")
    table.save(str(tmp_path / "t.DOCX"))
    document = docx.Document(tmp_path / "t.DOCX")
    rows = [[cell.text for cell in row.cells] for row in document.tables[0].rows]
    assert rows[:2] == [["", "=A1", "=A1", ""], ["", "(1)", "(2)", "(3)"]]
    assert ["x", *table.tables[0].loc["x"]] in rows
    assert [document.paragraphs[i].text for i in (0, -1)] == ["=T", "=N é"]


def test_no_cell_of_a_csv_file_is_a_formula(table, tmp_path):
    table.save(tmp_path / "t.csv")
    rows = list(csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0] == ["", "'=A1: (1)", "'=A1: (2)", "(3)"]
    assert all([f"'{text}"] * 4 in rows for text in FORMULAS)
    assert ["z", *table.tables[0].loc["z"]] in rows


def test_text_formats_and_refusals(table, tmp_path):
    texts = {"tex": table.as_latex(), "md": table.as_markdown(), "html": table.as_html()}
    for ending, text in texts.items():
        table.save(tmp_path / f"t.{ending}")
        assert text in (tmp_path / f"t.{ending}").read_text("utf-8")
    with pytest.raises(rf.Error, match="docx"):
        table.save(tmp_path / "t.doc")
    with pytest.raises(rf.Error, match="caption="):
        table.save(tmp_path / "t.md", caption="Pay")


def test_spanning_headings(fits):
    table = rf.compare(fits, spans=["A heading much longer than two columns", None, "R&D"])
    heading, rule = table.as_text().splitlines()[1:3]
    assert heading.index("A heading") == rule.index("-")
    assert r"\multicolumn{1}{c}{R\&D} \\" in table.as_latex()
    table = rf.compare(fits, spans=[None, "Men", "Men"])
    assert r" &  & \multicolumn{2}{c}{Men} \\" + "\n\\cmidrule(lr){3-4}" in table.as_latex()
    assert '<th></th><th></th><th colspan="2">Men</th>' in table.as_html()
    assert "Men: (3)" in table.as_markdown()
    with pytest.raises(rf.Error, match="each of 3 models"):
        rf.compare(fits, spans=["Men"])


def test_a_bare_tabular(table):
    text = table.as_latex(tabular=True)
    assert text.startswith(r"\begin{tabular}{lccc}")
    assert text.endswith(r"\end{tabular}")
    with pytest.raises(rf.Error, match="no caption"):
        table.as_latex("Pay", tabular=True)


def test_only_marked_labels_are_raw_latex(panel):
    res = rf.ols("y ~ x * z", panel).fit()
    labels = {"x": rf.LaTeX(r"$\log w$"), "z": "$z$"}
    text = rf.compare([res], [rf.LaTeX("$n_1$")], labels=labels).as_latex(rf.LaTeX(r"\emph{A}"))
    for part in (r"$\log w$ × \$z\$ &", "& $n_1$", r"\caption{\emph{A}}"):
        assert part in text
    assert r"$\log w$ &" in res.summary2(labels=labels).as_latex()


def test_p_values_and_small_numbers_keep_their_digits(panel):
    res = rf.ols("y ~ x + w", panel.assign(x=panel.x * 1000, w=np.sin(panel.index))).fit()
    column = rf.compare([res], show=["ci", "p"], float_format="%.2f", stars=False).tables[0]
    x, interval, small, _, _, p = column.iloc[3:9, 0]
    numbers = [x, *interval.strip("[]").split(", ")]
    assert len({len(text.partition(".")[2]) for text in numbers}) == 1
    assert [float(k) for k in numbers[1:]] == pytest.approx(list(res.conf_int().loc["x"]), rel=0.01)
    assert (small, p) == ("(<0.001)", f"({res.pvalues['w']:.3f})")


def test_the_mean_of_the_response(panel, tmp_path):
    data = panel.assign(k=panel.index % 3 + 1, y=panel.y.where(panel.index > 9))
    res = rf.ols("y ~ x", data, freq_weights="k").fit()
    mean = np.average(data.y[10:], weights=data.k[10:])
    res.save(tmp_path / "fit.json")
    table = rf.compare([res, rf.load(tmp_path / "fit.json")], statistics="response_mean").tables[0]
    assert list(table.loc["Mean of response"]) == [f"{mean:.4f}"] * 2


def test_a_selected_response_has_no_mean(panel):
    data = panel.assign(seen=panel.x + np.sin(panel.index) > 0)
    res = rf.heckman("y ~ 1", data, selection="seen ~ x").fit(method="twostep")
    assert not hasattr(res, "response_mean")


def test_a_papers_notes_hold_no_advice_on_python():
    data = {"y": [0, 0, 0, 1, 1, 0, 1, 1], "x": [0, 0, 0, 1, 1, 1, 1, 1]}
    with pytest.warns(rf.RegressionWarning, match="firth"):
        res = rf.logit("y ~ x", data).fit()
    assert "firth" in " ".join(res.summary2().notes)
    notes = " ".join(rf.compare([res]).notes)
    assert "eparat" in notes
    assert "firth" not in notes
