"""The two summaries and the equation of one fit."""

import re

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf


def pairs(frame):
    cells = frame.astype(str).map(str.strip).to_numpy().reshape(-1, 2)
    return {label: value for label, value in cells if label not in ("Date:", "No. Iterations:")}


@pytest.mark.parametrize(
    ("name", "formula"), [("ols", "y ~ g + x"), ("ols", "y ~ 0 + x"), ("logit", "b ~ g + x")]
)
def test_summary2_has_statsmodels_labels_and_digits(panel, name, formula):
    options = {"disp": 0} if name == "logit" else {}
    ours, theirs = (
        getattr(api, name)(formula, panel).fit(**options).summary2(alpha=0.1).tables
        for api in (rf, smf)
    )
    assert len(ours) == len(theirs)
    pd.testing.assert_frame_equal(ours[1], theirs[1], rtol=1e-8)
    for i in range(0, len(ours), 2):
        assert list(pairs(ours[i]).items()) == list(pairs(theirs[i]).items())


@pytest.mark.parametrize(("name", "formula"), [("ols", "y ~ g + x"), ("logit", "b ~ g + x")])
def test_the_classic_summary_has_statsmodels_words(panel, name, formula):
    options = {"disp": 0} if name == "logit" else {}
    texts = (str(getattr(api, name)(formula, panel).fit(**options).summary()) for api in (rf, smf))
    ours, theirs = (
        re.sub(r"[=-]{9,}|\d\d:\d\d:\d\d", "", text.split("Notes:")[0]).split() for text in texts
    )
    assert ours == theirs


def test_options(d):
    res = rf.ols("y ~ big + z", d.assign(big=1e7 * d.x)).fit()
    assert "1.489e-07" in str(res.update(". ~ big"))
    for summary in (res.summary, res.summary2):
        text = str(
            summary(
                alpha=0.2, float_format="{:.2f}", title="Mine", stars=True, labels={"z": "Size"}
            )
        )
        assert re.search(r"Mine.*\[0.1 +0.9\].*1.085e-07.*Size +1.37 [^\n]*\*\*\*", text, re.DOTALL)


def test_equation(d):
    assert rf.logit("b ~ x", d).fit().equation() == "logit(P(b = 1)) = -2.144 + 0.3299 * x"


def test_labels_reach_interactions_and_notes_but_not_ordinary_words(panel):
    res = rf.ols("y ~ x * g", panel.assign(t=panel.state), weights="w").fit(cluster="t")
    report = res.summary2(labels={"x": "Age", "g": "Group", "t": "Town", "w": "Size"})
    assert "Age × Group: b" in report.tables[1].index
    assert re.match(r"Standard errors are clustered by Town .* tests use t with", report.notes[0])
    assert "Weights: Size." in report.notes


def test_degrees_of_freedom_that_differ_by_test_are_shown():
    """lmerTest gives 17 for both."""
    sleep = rf.datasets.load("lme4::sleepstudy")
    report = rf.mixedlm("Reaction ~ Days + (Days | Subject)", sleep).fit().summary2()
    close(report.tables[1]["df"], [17, 17], 1e-3)
