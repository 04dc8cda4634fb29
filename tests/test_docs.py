"""The notebooks' figures, and every example in the manual."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close

ROOT = Path(__file__).parents[1]


def run(sources):
    names = {}
    for source in sources:
        exec(source, names)
    plt.close("all")
    return names


def notebook(name):
    cells = json.loads((ROOT / "docs" / "gallery" / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return run("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def same(ours, theirs):
    close(
        [ours.params, ours.bse],
        [theirs.params[ours.params.index], theirs.bse[ours.params.index]],
        1e-7,
    )


def test_penguins():
    """The values are from statsmodels' OLS."""
    n = notebook("penguins")
    close([*n["adjusted"].params, *n["adjusted"].bse], [0.3129779715, 0.1540514971])
    close(n["by_hand"].bse.iloc[1], 0.1528835387)


def test_gravity():
    """The values are from fixest 0.14's fepois and feols."""
    n = notebook("gravity")
    close([*n["gravity"].params, *n["logged"].params], [-1.052436706, -1.159724249])
    close(n["gravity"].bse, [0.04317607], 1e-5)
    close(n["totals"].fitted, n["totals"].migrants)


def test_mixed():
    """The values are from lme4 2.0, and from R's aov with Error(B/V)."""
    n = notebook("mixed")
    close(-2 * n["lines"].llf, 1743.628272)
    close(n["split"].anova()["F"], [37.68565, 1.48534, 0.30282], 2e-5)


def test_trial():
    """Everyone has the first visit, where the MMRM is least squares. The last effect is -4."""
    n = notebook("trial")
    first = smf.ols("score ~ baseline + arm", n["trial"].query("week == 2")).fit()
    close(
        n["contrasts"].iloc[0][["estimate", "std_error"]],
        [-first.params.iloc[1], first.bse.iloc[1]],
        1e-6,
    )
    assert n["contrasts"]["conf_low"].iloc[-1] < -4 < n["contrasts"]["conf_high"].iloc[-1]


def test_shapes():
    n = notebook("shapes")
    same(n["line"], smf.ols("line ~ x", n["data"]).fit())
    same(n["plane"], smf.ols("plane ~ x + y", n["data"]).fit())
    expected = np.polyfit(n["data"].x, n["data"].curve, 3)
    close([*n["cubic"].params, n["moved"].params.iloc[3]], [*expected[::-1], expected[0]])


def test_unit_change():
    n = notebook("unit-change")
    formula = "y ~ G * (x1 + x2) + I(x1 * x2) + I(x1**2) + I(x2**2)"
    theirs = smf.ols(formula, n["data"].rename(columns={"C": "G"})).fit()
    close(n["tilted"].fittedvalues, theirs.fittedvalues)


def test_births():
    n = notebook("births")
    births = n["births"].dropna(subset="weeks")
    same(n["curved"], smf.ols("weight ~ weeks + mage + gender + habit + I(mage**2)", births).fit())
    same(n["early"], smf.logit("I(1 * (weeks < 37)) ~ mage + visits + habit", births).fit(disp=0))


def test_islr():
    n = notebook("islr")
    same(n["quadratic"], smf.ols("medv ~ lstat + I(lstat**2)", n["boston"]).fit())
    close(n["quintic"].ssr, smf.ols("medv ~ bs(lstat, df=5, degree=5)", n["boston"]).fit().ssr)
    same(n["sales"], smf.ols(n["sales"].update(". ~ .").model.formula, n["seats"]).fit())
    early = n["market"].query("Year < 2005")
    theirs = smf.logit("I(1 * (Direction == 'Up')) ~ Lag1 + Lag2", early).fit(disp=0)
    same(n["lags"], theirs)
    assert n["hits"].loc[True].sum() == (theirs.predict(n["later"]) > 0.5).sum()
    close(n["spline"].params, smf.ols("wage ~ bs(age, knots=[25, 40, 60])", n["wage"]).fit().params)
    means = n["credit"].groupby("Gender").Balance.mean()
    close(n["gender"].params, [means["Male"], means["Female"] - means["Male"]])


def test_dose_response():
    """The values are from R's nls, whose profile is interpolated."""
    n = notebook("dose-response")
    close(n["ec50"], [3.718682, 5.950882], 1e-3)


def test_islr_lasso():
    """The values are from glmnet 5.0."""
    n = notebook("islr-lasso")
    close(n["strong"].params[:3], [407.35603434, 0.03695752822, 0.13818067331], 1e-7)
    close(n["weaker"].params[:3], [54.35403129, 0.1119832705, 0.6558119157], 1e-7)


def test_islr_curves():
    n = notebook("islr-curves")
    close(n["polynomials"][3].ssr, smf.ols("wage ~ bs(age, df=4, degree=4)", n["wage"]).fit().ssr)
    # From mgcv's gam(method="REML"), whose search stops a little early.
    close(n["additive"].smooths()["edf"], [1.16455, 5.0702], 0, 0.01)


def test_wooldridge():
    n = notebook("wooldridge")
    same(n["wage"], smf.ols("np.log(wage) ~ educ + exper + tenure", n["wage1"]).fit())
    houses = n["houses"].model
    close(n["robust"].bse, sm.OLS(houses.endog, houses.exog).fit().HC0_se)
    for name in ("logit", "probit"):
        same(n[name], getattr(smf, name)(n["formula"].replace("^", "**"), n["mroz"]).fit(disp=0))


def test_event_study():
    """The values are from fixest's feols."""
    n = notebook("event-study")
    close(
        n["event"].params,
        [-0.002942307692, 0.006296153846, -0.021565384615, -0.020292307692, -0.022165384615],
    )


def test_staggered_adoption():
    with pytest.warns(Warning, match="staggered treatment"):
        n = notebook("staggered")
    low, high = n["by_cohort"].att().loc["ATT", ["conf_low", "conf_high"]]
    assert n["two_way"].params["adopted"] < low < n["truth"] < high


def test_union_wages():
    """The values are from table 14.2 of Wooldridge's book."""
    n = notebook("union-wages")
    close([n["pooled"].params["union"], n["within"].params["union"]], [0.182, 0.080], atol=5e-4)


def test_smoking():
    """The values are from R's glm and marginaleffects."""
    n = notebook("smoking")
    close(n["risks"]["estimate"], [0.2338758893, 0.4372987664], 1e-7)
    close(n["ratio"]["estimate"], [1.86978986], 1e-7)


def test_missing_covariates():
    """The data are simulated with these coefficients."""
    n = notebook("missing-covariates")
    low, high = n["pooled"].conf_int().to_numpy().T
    truth = [-6, np.log(2), 0.05, np.log(1.1)]
    assert ((low < truth) & (truth < high)).all()
    assert n["dropped"].conf_int().loc["age", 1] < 0.05


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples_run_and_print_what_the_page_shows(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    run(re.findall(r"```python\n(.*?)```", text, re.S))

    def undated(output):
        return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d| +(?=\n)", "", output).strip()

    printed = undated(capsys.readouterr().out) + "\n"
    shown = re.findall(r"```text\n(.*?)```", text, re.S)
    assert shown
    # Without the newline, a page that shows only the start of a line would pass.
    assert [output for output in shown if undated(output) + "\n" not in printed] == []
