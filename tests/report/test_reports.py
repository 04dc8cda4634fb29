"""Tables, equations, plots and the check against statsmodels."""

import html
import io
import re
import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import threadpoolctl
from markdown_it import MarkdownIt
from support import close

import regformula as rf

LEVELS = ["!", "R&D 5% #1 $", "<b>x^2~{y}", "a|b *c* _d_ [e](f) \\ `g`", "体重の差"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def awkward(panel):
    return rf.ols("y ~ x + v", panel.assign(v=LEVELS * 300)).fit()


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


def test_compare(d):
    fits = [
        rf.ols("y ~ x", d).fit(),
        rf.ols("y ~ x + z", d[1:]).fit(cov_type="HC1"),
        rf.logit("b ~ x", d).fit(),
    ]
    report, theirs = rf.compare(fits, ["A", "B", "C"]), smf.ols("y ~ x", d).fit()
    cells = report.tables[0]["A"]
    assert list(cells.iloc[2:4]) == [f"{theirs.params['x']:.4f}***", f"({theirs.bse['x']:.4f})"]
    assert [cells["N"], cells["AIC"]] == ["12", f"{theirs.aic:.2f}"]
    assert "different rows (N = 12, 11, 12)" in report.notes[1]
    assert "B: Standard errors are robust to heteroskedasticity (HC1)." in report.notes


def test_equation(d):
    assert rf.logit("b ~ x", d).fit().equation() == "logit(P(b = 1)) = -2.144 + 0.3299 * x"


def test_code_for_statsmodels_runs(panel):
    ours, theirs = (api.ols(formula="y ~ g + x + z", data=panel).fit() for api in (rf, smf))
    names = "HC0_se HC1_se HC2_se HC3_se mse_resid mse_model mse_total centered_tss "
    names += "uncentered_tss condition_number resid_pearson"
    for name in names.split():
        close(getattr(ours, name), getattr(theirs, name), 1e-8)
    close(ours.model.exog, theirs.model.exog)
    close(ours.model.endog, theirs.model.endog)
    close(ours.cov_params(), theirs.cov_params())
    assert ours.model.exog_names == theirs.model.exog_names


VALIDATED = {
    "patsy": [
        lambda t: rf.ols("y ~ x * g + np.log(w) + z", t).fit(cov_type="HC3"),
        lambda t: rf.wls("y ~ x + z", t, weights="w", offset="f").fit(cluster=["state", "year"]),
        lambda t: rf.ols("y ~ 0 + g + x", t).fit(cov_type="HAC"),
        lambda t: rf.ols("y ~ x", t, freq_weights="f").fit(cov_type="HC1"),
        lambda t: rf.logit("I(x > 1) ~ z", t).fit(cov_type="HC2"),
        lambda t: rf.probit("b ~ x + g", t).fit(cluster="state"),
        lambda t: rf.probit("b ~ x + g", t, weights="w").fit(),
        lambda t: rf.logit("b ~ x + g", t).fit(method="firth"),
        lambda t: rf.glm("k ~ x", t, "negative_binomial", exposure="w").fit(),
        lambda t: rf.glm("k ~ x", t, "quasipoisson").fit(),
        lambda t: rf.ols("y ~ x", t, weights="f - 1").fit(),
        lambda t: rf.partitioned("y ~ x", t, "z + g").fit(),
        lambda t: rf.polynomial("y ~ x + z", t, 3).fit(),
    ],
    "standardised": [
        lambda t: rf.ols("y ~ x + x**2 + scale(z)", t).fit(),
        lambda t: rf.ols("y ~ poly(x, 2) + I(z > 0)", t).fit(
            cov_type="bootstrap", cov_kwds={"reps": 9}
        ),
        lambda t: rf.polynomial("y ~ year", t, 4).fit(),
        lambda t: rf.ols("y ~ 1 | firm", t).fit(),
        lambda t: rf.ols("big ~ x", t.assign(big=t.y + 1e10)).fit(cluster="state"),
        lambda t: rf.ols("y ~ x + z + I(x + z)", t).fit(),
        lambda t: rf.ols("I(2 * x) ~ x^1 + log(w)", t).fit(),
        lambda t: rf.logit("cbind(s, r) ~ x", t, weights="w").fit(),
    ],
}


@pytest.mark.parametrize(
    ("route", "i"), [(k, i) for k in VALIDATED for i in range(len(VALIDATED[k]))]
)
def test_validate(panel, route, i):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        report = VALIDATED[route][i](panel).validate()
    assert report.ok, report
    assert route in report.notes[0]


PLOTTED = [
    (lambda t: rf.ols("y ~ x", t), 1),
    (lambda t: rf.ols("y ~ x + z", t), 1),
    (lambda t: rf.ols("y ~ g * C(f)", t), 1),
    (lambda t: rf.ols("y ~ day", t.assign(day=pd.to_datetime(t.year, format="%Y"))), 1),
    (lambda t: rf.logit("b ~ x + v", t.assign(v=["_a", "$\\b$"] * 750)), 1),
    (lambda t: rf.glm("k ~ x + z + w + g", t, sm.families.Poisson(), exposure="w"), 1),
    (lambda t: rf.partitioned("y ~ x", t, "z + g"), 2),
]


@pytest.mark.parametrize(("make", "panels"), PLOTTED)
def test_every_plot_draws(panel, make, panels):
    res = make(panel).fit()
    for kind, count in {
        None: panels,
        "fit": 1,
        "effect": 1,
        "coefficients": 1,
        "diagnostics": 4,
    }.items():
        figure = res.plot(kind)
        figure.savefig(io.BytesIO(), format="raw", dpi=30)
        assert len(figure.axes) == count


def test_plots_show_the_model(d):
    ax, theirs = plt.subplots()[1], smf.ols("y ~ x * h", d).fit()
    assert rf.ols("y ~ x * h", d).fit().plot("fit", ax=ax) is ax.figure
    for line, level in zip(ax.lines, "uv", strict=True):
        close(line.get_ydata(), theirs.predict(pd.DataFrame({"x": line.get_xdata(), "h": level})))
    odds = rf.logit("b ~ x", d).fit().plot("coefficients").axes[0]
    close(odds.lines[-1].get_xdata(), [np.exp(0.329907418369)])
    labels = rf.ols("y ~ x", d).fit().plot("diagnostics").axes[0].texts
    worst = np.argsort(-abs(smf.ols("y ~ x", d).fit().get_influence().resid_studentized_internal))[
        :3
    ]
    assert {int(text.get_text()) for text in labels} == set(worst)


def errors(data, formula):
    return rf.logit(formula, data).fit(cov_type="HC1").bse.tolist()


def test_threads_and_processes_agree_and_blas_is_restored(panel):
    data, formulas = pd.concat([panel] * 60), ["b ~ x + g", "b ~ z * product"] * 3
    before = threadpoolctl.threadpool_info()
    expected = [errors(data, formula) for formula in formulas]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(errors, [data] * 6, formulas)) == expected
    assert joblib.Parallel(2)(joblib.delayed(errors)(data, f) for f in formulas) == expected
    assert threadpoolctl.threadpool_info()[: len(before)] == before
