"""Text, HTML, LaTeX and Markdown: escaping, and the alignment of numbers."""

import html
import re
import shutil
import subprocess
import unicodedata

import numpy as np
import pytest
from markdown_it import MarkdownIt

import regformula as rf

LEVELS = ["!", "R&D 5% #1 $", "<b>x^2~{y}", "a|b *c* _d_ [e](f) \\ `g`", "体重の差"]


@pytest.fixture
def awkward(panel):
    return rf.ols("y ~ x + v", panel.assign(v=LEVELS * 300)).fit()


def test_wide_characters_stay_aligned(awkward):
    lines = str(awkward).split("-" * 20 + "\n")[2].splitlines()[:-1]
    assert (
        len({sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in lines})
        == 1
    )


def test_users_text_stays_text(awkward):
    for report in (
        awkward.summary2(),
        awkward.summary(),
        rf.compare([awkward]),
        awkward.validate(),
    ):
        for page in (report.as_html(), MarkdownIt().enable("table").render(report.as_markdown())):
            text = html.unescape(re.sub("<[^>]*>", "", page))
            assert all(level in text for level in LEVELS[1:])
        assert r"R\&D 5\% \#1 \$" in report.as_latex()
        assert (
            r"\textless{}b\textgreater{}x\textasciicircum{}2\textasciitilde{}\{y\}"
            in report.as_latex()
        )
    assert r"\text{v[T.R}\&\text{D 5}\%" in awkward.equation().as_latex()


@pytest.fixture
def table(panel):
    """Numbers of several sizes and signs, with and without stars."""
    data = panel.assign(small=-panel.z / 1000, noise=np.sin(np.arange(len(panel))))
    fits = [rf.ols(f, data).fit() for f in ("y ~ x + small + noise", "y ~ x | firm")]
    return rf.compare(fits, show=["se", "p"], title="Pay & prices")


def test_decimals_align_in_text(table):
    lines = table.as_text().split("Notes:")[0].splitlines()
    assert len({m.start() for line in lines for m in re.finditer(r"(?<=\d)\.\d", line)}) == 2


def test_decimals_align_in_markdown_source(table):
    lines = [line for line in table.as_markdown().splitlines() if line.startswith("|")]
    assert len({m.start() for line in lines for m in re.finditer(r"(?<=\d)\.\d", line)}) == 2


def padded_numbers(table, format):
    """Return the first model's numbers with their invisible characters, all digits as 0."""
    if format == "html":
        found = re.findall(
            r'</th><td class=d data-left="(.*?)" data-right="(.*?)">(.*?)<', table.as_html()
        )
        cells = [html.unescape(left + cell + right) for left, right, cell in found]
    else:
        lines = table.as_latex(align_decimals=True).splitlines()
        cells = [line.split(" & ")[1] for line in lines if r"\\" in line]
        cells = [re.sub(r"\\phantom|[\\{}$^ ]", "", cell) for cell in cells if "." in cell]
    return [re.sub(r"\d", "0", cell) for cell in cells]


@pytest.mark.parametrize("format", ["html", "latex"])
def test_centred_numbers_have_the_same_characters_on_each_side_of_the_point(table, format):
    cells = padded_numbers(table, format)
    assert len(cells) > 12
    assert len({tuple("".join(sorted(side)) for side in cell.split(".")) for cell in cells}) == 1


def test_latex_has_a_caption_a_label_and_raised_stars(table):
    text = table.as_latex(label="tab:pay_1")
    assert "\\caption{Pay \\& prices}\n\\label{tab:pay_1}" in text
    assert re.search(r"\d\$\^\{\*\*\*\}\$", text)
    assert r"& [$<$0.0001]" in text
    assert "phantom" not in text
    assert r"\caption{Other}" in table.as_latex(caption="Other")
    with pytest.raises(rf.Error, match="label"):
        table.as_latex(label=r"a}\input{b")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")
def test_latex_compiles(panel, table, tmp_path):
    res = rf.ols("y ~ x + v", panel.assign(v=LEVELS[:4] * 375)).fit()
    tables = [
        table.as_latex(label="tab:pay"),
        rf.compare([res], show=["ci", "t"], rows={"[a]": "*"}).as_latex(),
        res.summary2(stars=True).as_latex(),
        table.as_latex(align_decimals=True),
        rf.compare(
            [res, res], layout="medical", spans=["[A]", None], labels={"x": rf.LaTeX(r"$\log w$")}
        ).as_latex(),
    ]
    page = [r"\documentclass{article}\usepackage{booktabs}\begin{document}", *tables]
    (tmp_path / "page.tex").write_text("\n".join([*page, r"\end{document}"]), "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "page.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert r"\newlabel{tab:pay}{{1}" in (tmp_path / "page.aux").read_text()
