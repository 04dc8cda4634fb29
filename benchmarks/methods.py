"""Time every other public method, on a fresh fit, beside its nearest peer in Python."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cases import Case
from measure import duration, publish, ratio, show, table, timed
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from statsmodels import formula
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats import diagnostic
from statsmodels.stats.outliers_influence import variance_inflation_factor

import regformula as rf

plt.switch_backend("Agg")
formula.options.formula_engine = "patsy"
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


def their_ratios(r, _):
    table = pd.concat([r.params, r.conf_int()], axis=1)
    return np.exp(table).assign(p=r.pvalues).loc["x1"].iloc[0]


def their_standardized(r, _):
    scales = r.model.exog.std(axis=0, ddof=1) / r.model.endog.std(ddof=1)
    table = pd.concat([r.params, r.bse, r.conf_int()], axis=1)
    return table.mul(scales, axis=0).assign(p=r.pvalues).loc["x1"].iloc[0]


def their_risks(r, d):
    """Return the risk if every row had each level. statsmodels has no error for their ratio."""
    levels = sorted(d.f0.unique())
    averages = [r.get_prediction(d.assign(f0=level), average=True) for level in levels]
    return [average.summary_frame().iloc[0, 0] for average in averages]


def their_risk_ratio(r, d):
    risks = their_risks(r, d)
    return risks[1] / risks[0]


def their_dunnett(d):
    control, *others = (y for _, y in d.y.groupby(d.f0))
    return stats.dunnett(*others, control=control).confidence_interval()


def their_outliers(r, d):
    if len(d) <= 1000:
        return r.outlier_test().iloc[0, 0]
    # That refits once for each row, which would take hours. This is its closed form.
    inner = r.get_influence().resid_studentized_internal
    outer = inner * np.sqrt((r.df_resid - 1) / (r.df_resid - inner**2))
    p = 2 * stats.t.sf(np.abs(outer), r.df_resid - 1)
    return pd.DataFrame({"t": outer, "p": p, "bonf": np.minimum(p * len(d), 1)}).iloc[0, 0]


def their_step(r, d):
    """Drop terms while that lowers the AIC."""
    terms, best = TERMS.split(" + "), r.aic
    while True:
        rests = [[other for other in terms if other != term] for term in terms]
        aic, rest = min((smf.ols(f"y ~ {' + '.join(x) or 1}", d).fit().aic, x) for x in rests)
        if aic >= best:
            return best
        terms, best = rest, aic


def their_folds(_, d):
    coding = make_column_transformer((OneHotEncoder(drop="first"), ["f0"]), remainder="passthrough")
    model, x = make_pipeline(coding, LinearRegression()), d[TERMS.split(" + ")]
    folds = PredefinedSplit(d.fold)
    return -cross_val_score(model, x, d.y, cv=folds, scoring="neg_root_mean_squared_error")[0]


def compared(api):
    """Return the F test against a smaller model, whose fit is timed too."""
    return lambda r, d: r.compare_f_test(api.ols("y ~ x0", d).fit())[0]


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
    "means, against a control (SciPy)": (
        LINEAR,
        lambda r, d: ignored(r.means("f0", contrasts="control")),
        lambda r, d: ignored(their_dunnett(d)),
    ),
    "means over the rows, logit": (
        LOGIT,
        lambda r, d: r.means("f0", over="rows")["estimate"].iloc[1],
        lambda r, d: their_risks(r, d)[1],
    ),
    "slopes, risk ratios": (
        LOGIT,
        lambda r, d: r.slopes("f0", comparison="ratio")["estimate"].iloc[0],
        their_risk_ratio,
    ),
    "tidy, exponentiated": (
        LOGIT,
        lambda r, d: r.tidy(exponentiate=True)["estimate"]["x1"],
        their_ratios,
    ),
    "tidy, standardised": (
        LINEAR,
        lambda r, d: r.tidy(standardize=True)["estimate"]["x1"],
        their_standardized,
    ),
    "step": (LINEAR, lambda r, d: r.step().aic, their_step),
    "cross_validate (scikit-learn)": (
        LINEAR,
        lambda r, d: r.cross_validate("fold")["rmse"].iloc[0],
        their_folds,
    ),
    "boxcox (SciPy, with no regressors)": (
        ("ols", f"positive ~ {TERMS}"),
        lambda r, d: ignored(r.boxcox().lmbda),
        lambda r, d: ignored(stats.boxcox(d.positive, alpha=0.05)),
    ),
    "to_statsmodels, beside a fit": (
        LINEAR,
        lambda r, d: r.to_statsmodels().bse["x1"],
        lambda r, d: fit(smf, LINEAR, d).bse["x1"],
    ),
    "outlier_test": (LINEAR, lambda r, d: r.outlier_test().iloc[0, 0], their_outliers),
    "compare_f_test": (LINEAR, compared(rf), compared(smf)),
    "get_robustcov_results": (
        LINEAR,
        *both(lambda r, d: np.asarray(r.get_robustcov_results("HC3").bse)[-1]),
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
    if model is None:
        return timed(call, lambda: (None, data))
    name, text = model
    compiled = getattr(api, name)(text, data)
    return timed(call, lambda: (compiled.fit(disp=0), data))


def sample(rows):
    data = Case("ols", rows, 4, (3,), strings=True).data()
    return data.assign(b=1.0 * (data.y > 0), positive=np.exp(data.y / 2), fold=data.index % 10)


def cells(name, data, options):
    """Return our time from pandas, and the ratios from pandas and from Polars."""
    model, ours, theirs = METHODS[name]
    their_seconds, expected = on_fresh_fits(smf, model, theirs, data)
    timings = [on_fresh_fits(rf, model, ours, table) for table in (data, pl.from_pandas(data))]
    found = [duration(timings[0][0])]
    for seconds, value in timings:
        if value is expected or np.isclose(value, expected, 1e-6):
            found.append(ratio(their_seconds / seconds))
        else:
            found.append(options.disagree(name, "the peer", value, expected))
    return found


def run(options):
    rows, small, large = [], sample(300), sample(options.size(300_000))
    header = ["Method", "300 rows", "pandas", "Polars", f"{len(large):,} rows", "pandas", "Polars"]
    show(header)
    for name in filter(options.wants, METHODS):
        rows.append(show([name, *cells(name, small, options), *cells(name, large, options)]))
    if options.write:
        publish("speed.md", "methods", table(header, rows))
