"""Time every other public method, on a fresh fit, beside statsmodels' nearest equivalent."""

import io
import time
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cases import Case
from measure import duration, publish, ratio, table
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats import diagnostic
from statsmodels.stats.outliers_influence import variance_inflation_factor

import regformula as rf

plt.switch_backend("Agg")
TERMS = "f0 + x0 + x1 + x2 + x3"
LINEAR, LOGIT = ("ols", f"y ~ {TERMS}"), ("logit", f"b ~ {TERMS}")


def fit(api, model, data, **options):
    return getattr(api, model[0])(model[1], data).fit(
        **options, **({} if model[0] == "ols" else {"disp": 0})
    )


def refit(terms, theirs=None):
    """Return a whole fit with a transform, checked by its residual sum of squares."""
    return None, *(
        lambda r, d, api=api, t=t: api.ols(f"y ~ {t}", d).fit().ssr
        for api, t in ((rf, terms), (smf, theirs or terms))
    )


def drawn(figure):
    figure.savefig(io.BytesIO(), format="raw")
    plt.close(figure)


def their_diagnostics(r, _):
    diagnostic.het_white(r.resid, r.model.exog)
    diagnostic.linear_reset(r)
    diagnostic.acorr_breusch_godfrey(r, 1)
    sm.stats.jarque_bera(r.resid)
    return diagnostic.het_breuschpagan(r.resid, r.model.exog)[0]


def their_panels(r, _):
    figure = plt.figure(figsize=(9.6, 7.2))
    first, second, third, fourth = figure.subplots(2, 2).ravel()
    influence = r.get_influence()
    standard = influence.resid_studentized_internal
    first.scatter(r.fittedvalues, r.resid)
    sm.qqplot(standard, line="45", ax=second)
    third.scatter(r.fittedvalues, np.sqrt(np.abs(standard)))
    fourth.scatter(influence.hat_matrix_diag, standard)
    drawn(figure)


def ignored(_):
    """Mark a value that the two libraries define differently."""


def both(call):
    return call, call


HAC = {"cov_type": "HAC", "cov_kwds": {"maxlags": 5}}
# The model to fit first, our call and theirs. A call returns a number to compare, or None.
METHODS = {
    "bs(x, df=6)": refit("bs(x0, df=6)"),
    "ns(x, 4), beside cr": refit(
        "ns(x0, knots=[-1, 0, 1])", "cr(x0, knots=[-1, 0, 1], constraints='center')"
    ),
    "cr(x, df=5)": refit("cr(x0, df=5, constraints='center')"),
    "poly(x, 3)": refit("poly(x0, 3)", "x0 + I(x0**2) + I(x0**3)"),
    "Newey-West": (
        None,
        *(lambda r, d, api=api: fit(api, LINEAR, d, **HAC).bse["x1"] for api in (rf, smf)),
    ),
    "predict one row": (LINEAR, *both(lambda r, d: r.predict(d[:1]).iloc[0])),
    "predict one row, logit": (LOGIT, *both(lambda r, d: r.predict(d[:1]).iloc[0])),
    "predict all rows": (LINEAR, *both(lambda r, d: r.predict(d).iloc[0])),
    "prediction intervals": (
        LINEAR,
        *both(lambda r, d: r.get_prediction(d).summary_frame().iloc[0, 2]),
    ),
    "resid": (LINEAR, *both(lambda r, d: r.resid.iloc[0])),
    "conf_int": (LINEAR, *both(lambda r, d: r.conf_int().iloc[1, 0])),
    "t_test": (LINEAR, *both(lambda r, d: r.t_test("x0 = x1").sd.item())),
    "f_test": (LINEAR, *both(lambda r, d: r.f_test("x0 = x1, x2 = 0").fvalue)),
    "anova, type 1": (
        LINEAR,
        lambda r, d: r.anova(1)["F"]["x1"],
        lambda r, d: sm.stats.anova_lm(r)["F"]["x1"],
    ),
    "anova, type 2": (
        LINEAR,
        lambda r, d: r.anova()["F"]["x1"],
        lambda r, d: sm.stats.anova_lm(r, typ=2)["F"]["x1"],
    ),
    "anova, type 3": (
        LINEAR,
        lambda r, d: r.anova(3)["F"]["x1"],
        lambda r, d: sm.stats.anova_lm(r, typ=3)["F"]["x1"],
    ),
    "two fits and their anova": (
        None,
        *(
            lambda r, d, api=api, anova=anova: anova(
                fit(api, ("ols", "y ~ x0"), d), fit(api, LINEAR, d)
            )["F"][1]
            for api, anova in ((rf, rf.anova), (smf, sm.stats.anova_lm))
        ),
    ),
    "get_margeff, logit": (LOGIT, *both(lambda r, d: r.get_margeff().margeff_se[-1])),
    "means, Tukey pairs": (
        LINEAR,
        lambda r, d: ignored(r.means("f0", pairwise=True)),
        lambda r, d: ignored(sm.stats.multicomp.pairwise_tukeyhsd(d.y, d.f0)),
    ),
    "Cook's distances": (LINEAR, *both(lambda r, d: r.get_influence().cooks_distance[0][0])),
    "vif": (
        LINEAR,
        lambda r, d: r.vif()["gvif"].iloc[-1],
        lambda r, d: [variance_inflation_factor(r.model.exog, i) for i in range(1, 7)][-1],
    ),
    "diagnostics": (LINEAR, lambda r, d: r.diagnostics()["statistic"].iloc[0], their_diagnostics),
    "summary2, text": (LINEAR, *both(lambda r, d: ignored(str(r.summary2())))),
    "summary, HTML": (LOGIT, *both(lambda r, d: ignored(r.summary().as_html()))),
    "compare, LaTeX": (
        LINEAR,
        lambda r, d: ignored(rf.compare([r, r]).as_latex()),
        lambda r, d: ignored(summary_col([r, r]).as_latex()),
    ),
    "plot, fit": (
        ("ols", "y ~ x0"),
        lambda r, d: drawn(r.plot()),
        lambda r, d: drawn(sm.graphics.plot_fit(r, "x0")),
    ),
    "plot, diagnostics": (LINEAR, lambda r, d: drawn(r.plot("diagnostics")), their_panels),
}


def on_fresh_fits(api, model, call, data):
    """Return a call's median seconds and value. Results cache, so each call gets a new fit."""
    seconds, begun = [], time.perf_counter()
    while len(seconds) < 3 or time.perf_counter() - begun < 0.5:
        result = model and fit(api, model, data)
        start = time.perf_counter()
        value = call(result, data)
        seconds.append(time.perf_counter() - start)
    return np.median(seconds[1:]), value


def sample(rows):
    data = Case("ols", rows, 4, (3,), strings=True).data()
    return data.assign(b=1.0 * (data.y > 0))


def run(match, only, write):
    rows, frames = [], [sample(300), sample(300_000)]
    for name, (model, ours, theirs) in METHODS.items():
        if all(word in name for word in match):
            row = [name]
            for data in frames:
                peer, expected = on_fresh_fits(smf, model, theirs, data)
                timings = [on_fresh_fits(rf, model, ours, t) for t in (data, pl.from_pandas(data))]
                assert all(v is expected or np.isclose(v, expected, 1e-6) for _, v in timings), name
                row += [duration(timings[0][0]), *(ratio(peer / seconds) for seconds, _ in timings)]
            rows.append(row)
            print(*row, sep=" | ", flush=True)
    large = Case("logit", 1_000_000, 20)
    alone = {
        "average slopes of a logit in all 20 columns": (
            ("logit", large.formula),
            lambda r, d: r.slopes(),
        ),
        "the plot of a fit": (("logit", "y ~ x0"), lambda r, d: drawn(r.plot())),
        "the four diagnostic plots": (
            ("ols", large.formula),
            lambda r, d: drawn(r.plot("diagnostics")),
        ),
    }
    seconds = partial(on_fresh_fits, rf, data=large.data())
    times = [f"{name} {duration(seconds(*job)[0])}" for name, job in alone.items()]
    print(text := f"At 1,000,000 rows: {'; '.join(times)}.")
    if write:
        header = ["Method", "300 rows", "pandas", "Polars", "300,000 rows", "pandas", "Polars"]
        publish("speed.md", "methods", f"{table(header, rows)}\n\n{text}")
