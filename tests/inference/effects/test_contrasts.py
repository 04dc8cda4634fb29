"""Differences of slopes and ratios of means, against R (reference/effect_contrasts.R)."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import close, reference

import regformula as rf

R = reference("effect_contrasts")
ALL = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]
RATIO = ["estimate", "conf_low", "conf_high"]


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def data():
    def wave(k):
        return np.sin(k * (np.arange(240) + 1) ** 2)

    d = pd.DataFrame({"x": wave(1), "z": wave(2), "e": (wave(7) > -0.7) * 1})
    d["g"] = np.array(list("abc"))[(wave(4) > -0.6) * 1 + (wave(4) > 0.5)]
    signal = d.x * (1 + (d.g == "b")) + 0.4 * (d.g == "c") + 0.3 * d.z
    d["y"], d["b"] = np.exp(signal / 2 + wave(6)), (signal + 2 * wave(6) > 0.5) * 1
    return d.assign(n=np.floor(3 * d.y))


def test_differences_of_slopes(data):
    table = rf.ols("y ~ x * g + z", data).fit().slopes("x", by="g", pairwise=True)
    assert table["contrast"].tolist() == ["a - b", "a - c", "b - c"]
    close(table[ALL], R["trends"], 1e-5, 1e-8)
    logit = rf.logit("b ~ x * g + z", data).fit()
    close(logit.slopes("x", by="g", pairwise=True)[ALL[:2]], R["slopes"], 1e-5)


def test_slopes_are_compared_across_at_and_as_ratios(data):
    res = rf.poisson("n ~ x * z", data).fit()
    table = res.slopes("x", at={"z": [1, 0]}, comparison="ratio", pairwise=True)
    assert table["contrast"].tolist() == ["1 / 0"]
    linear = res.slopes("x", at={"z": [1, 0]}, which="linear", pairwise=True)
    close(linear[ALL], res.tidy().loc[["x:z"], ALL])
    close(table[RATIO], np.exp(linear[RATIO]), 1e-8)


@pytest.mark.parametrize(
    "name, model, response",
    [
        ("logit", rf.logit, "b"),
        ("poisson", rf.poisson, "n"),
        ("log10", rf.ols, "log10(y)"),
        ("linear", rf.ols, "y"),
        ("probit", lambda *given: rf.glm(*given, family="binomial", link="probit"), "b"),
    ],
)
def test_ratios_of_means(data, name, model, response):
    res = model(f"{response} ~ x * g + z", data).fit()
    table = res.means("g", pairwise=True, exponentiate=True)
    assert table.index.tolist() == ["a / b", "a / c", "b / c"]
    close(table[ALL], R[name], 1e-5, 1e-8)


def test_ratios_over_the_rows_are_of_risks(data):
    res = rf.logit("b ~ x * g + z", data).fit()
    table = res.means("g", over="rows", contrasts="control", adjust="none", exponentiate=True)
    close(table[RATIO], R["risks"], 1e-6)


@pytest.mark.parametrize(
    "model, response, name, words",
    [(rf.logit, "b", "odds_curve", "Odds"), (rf.coxph, "Surv(y, e)", "hazard_curve", "Hazard")],
)
def test_a_curve_against_a_reference(data, model, response, name, words):
    res = model(f"{response} ~ ns(x, 3) + g", data).fit()
    [ax] = res.plot("effect", "x", reference=0.2, at={"x": [-0.5, 0.5]}).axes
    x, ratios = ax.lines[0].get_data()
    band = ax.collections[0].get_paths()[0].vertices
    ends = [np.unique(band[band[:, 0] == end, 1]) for end in (-0.5, 0.5)]
    close(np.c_[ratios[[0, -1]], ends], R[name], 1e-6)
    assert ratios[x == 0.2] == 1
    assert ax.get_yscale() == "log"
    assert ax.get_ylabel() == f"{words} ratio, against x = 0.2"


def test_a_curve_over_the_rows(data):
    res = rf.logit("b ~ x * g + z", data).fit()
    x, risks = res.plot("effect", "x", over="rows").axes[0].lines[0].get_data()
    close(risks[[0, -1]], [res.predict(data.assign(x=end)).mean() for end in x[[0, -1]]])


def test_absorbed_factors_cancel_from_a_ratio(data):
    fits = [rf.poisson(f"n ~ ns(x, 3) {sign} g", data).fit() for sign in "+|"]
    plain, absorbed = (res.plot("effect", "x", reference=0).axes[0] for res in fits)
    close(absorbed.lines[0].get_ydata(), plain.lines[0].get_ydata(), 1e-6)
    bands = [ax.collections[0].get_paths()[0].vertices for ax in (absorbed, plain)]
    close(*bands, 1e-6)


def test_means_say_what_exposure_they_are_for(data):
    res = rf.poisson("n ~ g", data, exposure="y").fit()
    assert f"with y = {data.y.mean():.6g}" in res.means("g").notes[0]
    assert "with y = 1000" in res.means("g", at={"y": 1000}).notes[0]


@pytest.mark.parametrize(
    "ask, message",
    [
        (lambda res: res.slopes("x", pairwise=True), "across by="),
        (lambda res: res.slopes("x", by="g", adjust="holm"), "goes with pairwise"),
        (lambda res: res.means("g", exponentiate=True), "goes with contrasts"),
        (lambda res: res.means("g", pairwise=True, exponentiate=True), "positive means"),
        (lambda res: res.plot("fit", reference=0), "reference= is for"),
        (lambda res: res.plot("effect", "x", reference=[0, 1]), "one value"),
    ],
)
def test_refusals(data, ask, message):
    with pytest.raises(rf.Error, match=message):
        ask(rf.ols("I(y - 9) ~ x + g", data).fit())
