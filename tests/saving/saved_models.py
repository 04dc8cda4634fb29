"""One fit of each kind, and the files that every later version must open.

At a release, run this to write a file of each fit, and beside it the answers that it gives. What
exists is never written again: the files of version 1, and their answers, are those of 0.2.0.
"""

import contextlib
import datetime
import json
import warnings
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import regformula as rf
from regformula.core.predictor import NoPrediction
from regformula.expressions.contrasts import Custom
from regformula.saving.file import VERSION

FILES = Path(__file__).with_name("files")
ANSWERS = Path(__file__).with_name("answers")


def make_data(n=180):
    """RandomState is the generator whose numbers NumPy promises to keep."""
    random = np.random.RandomState(0)
    x, z, noise, row = *random.normal(size=(3, n)), np.arange(n)
    h, k = random.randint(12, size=n), random.randint(5, size=n)
    y = x + random.normal(size=12)[h] + noise
    d = pd.DataFrame({"x": x, "z": z, "y": y, "h": h, "k": k, "id": row // 9, "year": row % 9})
    return d.assign(
        g=random.choice(["a", "b", "c"], n),
        u=random.uniform(1, 3, n),
        w=z + noise + random.normal(size=n),
        b=(y > 0).astype(int),
        c=random.poisson(np.exp(0.4 * x + random.normal(1, 0.7, n))) * (random.rand(n) > 0.3),
        m=pd.cut(y, [-99, -1, 1, 99], labels=["low", "mid", "high"]),
        t=np.ceil(5 * random.exponential(np.exp(x / 2))),
        e=(random.rand(n) > 0.3).astype(int),
        y0=y.clip(0),
        twice=2 * x,
        sure=((y > 0) & (x > 1)).astype(int),
        day=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(row, "D"),
    )


def completed(d):
    """Return three data sets that differ in every fifth z."""
    is_known = np.arange(len(d)) % 5 > 0
    return rf.Imputed(d.assign(z=d.z.where(is_known, np.roll(d.z, k))) for k in (1, 2, 3))


DATA = make_data()
PANEL = ("id", "year")
KNOTS = np.array([-0.5, 0.5])
WEIGHTS = {"a": 1.0, "b": 4.0, "c": 9.0}
DATA = DATA.assign(
    date=[datetime.date(2020, 1, 1 + k) for k in DATA.k],
    money=[Decimal(int(k)) / 4 for k in DATA.k],
    month=pd.PeriodIndex([f"2020-{k + 1}" for k in DATA.k], freq="M"),
    local=DATA.day.dt.tz_convert("Europe/Paris"),
    wait=pd.to_timedelta(DATA.t, "h"),
    bins=pd.cut(DATA.u, 3),
    code=DATA.g.str.encode("ascii"),
    small=DATA.u.astype("float32"),
    **{"a b": DATA.g + "é\n"},
)
NEW = DATA.iloc[18:45]

TERMS = {
    "splines": "ns(x, 3) + cr(z, df=3, constraints='center') + cc(u, df=3) + bs(w, knots=KNOTS)",
    "powers": "poly(x, z, degree=2) + poly(u, 2, raw=TRUE) + center(w) + standardize(t) + c^2",
    "contrasts": "C(g, Helmert) + C(k, Poly) + C(m, Diff)"
    " + C(year, contr.sum) + C(e, Treatment(1))",
    "custom": "C(g, [[1, 0], [0, 2], [-1, -1]]) + relevel(m, 'mid') + ordered(k) + factor(e)",
    "bins": "pd.cut(x, 3) + pd.qcut(z, 3) + cut(u, c(0, 2, Inf)) + interaction(g, e)",
    "types": "as.numeric(m) + as.integer(u) + as.numeric(x) + k.astype(str) + e.astype(float)",
    "methods": "g.map(WEIGHTS) + x.clip(0) + np.where(z > 0, z, 0) + I(k %in% 1:2) + np.log(u)",
    "indicators": "i(year, i.g, ref=0) + i(k) + cbind(x, z)",
    "times": "local + wait + local.dt.month + I(day > median(day))",
    "dates": "C(date) + bins + small + `a b`",
    "months": "C(month) + I(day - min(day))",
    "money": "C(money) + C(t > 3)",
    "precise": "x + I(x + 1e-9 * z) + I(w + 1e9) + poly(u, 8, raw=TRUE)",
}

# Each name starts with that of its model function.
FITS = {
    "ols": lambda d: rf.ols("y ~ x * g", d).fit(),
    "ols-aliased": lambda d: rf.ols("y ~ x + twice + z", d).fit(cov_type="HC3"),
    "ols-absorbed": lambda d: rf.ols("y ~ x | h + k^g", d).fit(cluster=["h", "k"]),
    "ols-cr2": lambda d: rf.ols("y ~ x + z", d).fit(cov_type="CR2", cluster="h"),
    "ols-lags": lambda d: rf.ols("y ~ l(x, 1:2) + d(z)", d, panel=PANEL).fit(),
    "ols-transforms": lambda d: rf.ols(
        "log(u) ~ bs(x, df=4) + poly(z, 2) + cut(w, 3) + C(g, Sum) + day + scale(t) + m"
        " + i(k, y, ref=0) + I(c - mean(c)) + offset(z / 10)",
        d,
    ).fit(),
    "ols-cr2-pairs": lambda d: rf.ols("y ~ x + z", d).fit(cov_type="CR2", cluster=d.index // 2),
    "ols-codings": lambda d: rf.ols(
        "y ~ C(g, Sum('a')) + C(k, Helmert()) + C(m, Diff()) + C(e, Poly()) + C(year, contr.sum(9))"
        " + C(b, CUSTOM)",
        d,
        env={"CUSTOM": Custom([[-1.0], [2.0]])},
    ).fit(),
    **{
        f"ols-{name}": lambda d, terms=terms: rf.ols(f"y ~ {terms}", d).fit()
        for name, terms in TERMS.items()
    },
    "ols-bytes": lambda d: rf.ols("y ~ code", d).fit(),
    "wls": lambda d: rf.wls("y ~ x", d, weights="u").fit(),
    "partitioned": lambda d: rf.partitioned("y ~ x", d, controls="g + log(u)").fit(),
    "polynomial": lambda d: rf.polynomial("y0 ~ x", d, degree="bic").fit(),
    "iv": lambda d: rf.iv("y ~ x | w ~ z + g", d).fit(cov_type="HC1"),
    "logit": lambda d: rf.logit("b ~ x + g", d).fit(),
    "logit-separated": lambda d: rf.logit("b ~ x + sure", d).fit(),
    "logit-firth": lambda d: rf.logit("b ~ x + sure", d).fit(method="firth"),
    "probit": lambda d: rf.probit("b ~ x", d).fit(),
    "poisson": lambda d: rf.poisson("c ~ x", d, exposure="u").fit(),
    "poisson-absorbed": lambda d: rf.poisson("c ~ x | h", d).fit(),
    "glm": lambda d: rf.glm("u ~ x", d, family="gamma", link="power(0.25)").fit(),
    "glm-trials": lambda d: rf.glm("cbind(c, t) ~ x", d, family="binomial").fit(),
    "gam": lambda d: rf.gam("y ~ g + s(x, by=g, k=4) + te(z, u, k=3) + s(C(h), bs='re')", d).fit(),
    "gam-surface": lambda d: rf.gam("b ~ s(x, z, k=5)", d, family="binomial").fit(),
    "mnlogit": lambda d: rf.mnlogit("m ~ x + g", d).fit(),
    "mnlogit-separated": lambda d: rf.mnlogit("m ~ z + twice + x + sure", d).fit(),
    "ordinal": lambda d: rf.ordinal("m ~ x + g", d, link="probit").fit(),
    "negativebinomial": lambda d: rf.negativebinomial("c ~ x", d).fit(),
    "zeroinfl": lambda d: rf.zeroinfl("c ~ x | z + offset(log(u))", d).fit(),
    "hurdle": lambda d: rf.hurdle("c ~ x | g", d, family="negative_binomial").fit(),
    "tobit": lambda d: rf.tobit("y0 ~ x", d).fit(),
    "heckman": lambda d: rf.heckman("y ~ x", d, "I(w > 0) ~ x + z").fit(),
    "heckman-twostep": lambda d: rf.heckman("y ~ x", d, "I(w > 0) ~ x + z").fit(method="twostep"),
    "ols-sunab": lambda d: rf.ols("y ~ x + sunab(3 * (id %% 3), year + 1) | id + year", d).fit(),
    "ols-trends": lambda d: rf.ols("y ~ x | id[year] + k", d).fit(),
    "survreg": lambda d: rf.survreg("Surv(t, e) ~ x", d).fit(),
    "survreg-lognormal": lambda d: rf.survreg("Surv(t, e) ~ x", d, dist="lognormal").fit(),
    "survreg-loglogistic": lambda d: rf.survreg("Surv(t, e) ~ x", d, dist="loglogistic").fit(),
    "coxph": lambda d: rf.coxph("Surv(t, e) ~ x + z + strata(g)", d).fit(),
    "coxph-tt": lambda d: rf.coxph("Surv(t, e) ~ x + tt(x)", d, tt=np.multiply).fit(),
    "survfit": lambda d: rf.survfit("Surv(t, factor(e + e * b)) ~ g", d).fit(),
    "finegray": lambda d: rf.finegray("Surv(t, factor(e + e * b)) ~ x + z", d, cause=2).fit(),
    "conditional_logit": lambda d: rf.conditional_logit("b ~ x + z + strata(id)", d).fit(),
    "lasso": lambda d: rf.lasso("y ~ x + z + g", d, unpenalized="g").fit(cluster="h"),
    "nls": lambda d: rf.nls(
        "t ~ a * exp(r * x) + s * (g == 'b')", d, {"a": 5, "r": 0, "s": 0}
    ).fit(),
    "gee": lambda d: rf.gee(
        "b ~ x + g", "id", d, family="binomial", cov_struct="ar1", time="year"
    ).fit(),
    "logit-survey": lambda d: rf.logit(
        "b ~ x + g", d, survey=rf.Survey("u", "k", "h"), subset="z > -1"
    ).fit(),
    "betareg": lambda d: rf.betareg("I(t / (1 + t)) ~ x + g | z", d).fit(),
    "ridge": lambda d: rf.ridge("b ~ x + z + g", d, family="binomial").fit(penalty=0.1),
    "quantreg": lambda d: rf.quantreg("y ~ x", d).fit(q=0.71),
    "quantreg-several": lambda d: rf.quantreg("y ~ x", d).fit(q=[0.26, 0.71]),
    "pooled": lambda d: rf.logit("b ~ x + z + g", completed(d)).fit(),
    "pooled-clusters": lambda d: rf.ols("y ~ x + z | k", completed(d)).fit(cluster="h"),
    "rlm": lambda d: rf.rlm("y ~ x", d).fit(),
    "mixedlm": lambda d: rf.mixedlm("y ~ x + g + (z | h) + (1 | k:g)", d).fit(),
    "mixedlm-serial": lambda d: rf.mixedlm(
        "y ~ x + (1 | id)", d, correlation="ar1(year | id)", variance="power(u)"
    ).fit(),
    "gls": lambda d: rf.gls("y ~ x + g + us(year | id)", d, subset="year < 3").fit(),
    "mixedglm": lambda d: rf.mixedglm("b ~ x + (1 | h)", d, family="binomial").fit(),
    "model": lambda d: rf.model("y ~ x + g", d, rf.Statsmodels(sm.OLS)).fit(),
}


def fit(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        return FITS[name](DATA)


def answers(result, new=NEW):
    """Return all that needs no rows, by name."""
    fit, size = result._fit, len(result.tidy())
    tested = np.eye(size)[np.isfinite(fit.params)][-2:]
    if isinstance(fit.predictor(), NoPrediction):
        found = {"tidy": result.tidy(), "glance": result.glance()}
        return found if fit.has_covariance else found | {"incidence": result.incidence(new[:3], 2)}
    if not fit.has_covariance:
        found = {"tidy": result.tidy(), "glance": result.glance(), "path": result.path}
        return found | {which: result.predict(new, which).to_frame() for which in fit.predictors}
    found = {"tidy": result.tidy(), "cov": result.cov_params(), "glance": result.glance()}
    # Where each test has its own degrees of freedom, these may need the rows.
    with contextlib.suppress(rf.DataError):
        found["t"] = result.t_test(tested.sum(axis=0)).pvalue
        found["joint"] = result.wald_test(tested).pvalue
    for which in fit.predictors:
        found[which] = result.predict(new, which)
        if "t" in found and not fit.working.main.absorbed:
            found[f"{which} intervals"] = result.get_prediction(new, which=which).summary_frame()
    if "random_effects" in fit.estimate.statistics:
        found["groups"], found["cov_re"] = result.predict(new, groups=True), result.cov_re
        found["effects"], found["variances"] = result.group_effects(), result.variances()
    if fit.schema.causes:
        found["survival"] = 1 - result.incidence(new[:3], [1, 2.5]).incidence.to_frame("survival")
    elif fit.schema.censoring:
        found["survival"] = result.survival(new[:3], [1, 2.5])
    with contextlib.suppress(rf.Error):
        found["att"] = result.att("cohort")
    if fit.working.main.absorbed:
        found |= result.fixed_effects
    return {name: pd.DataFrame(v if np.ndim(v) else [v]) for name, v in found.items()}


def as_json(table):
    """Return a table's numbers by column and row, to twelve digits."""
    numbers = table.select_dtypes("number").astype(float)
    return {
        "rows": list(map(str, numbers.index)),
        "columns": {str(k): [float(f"{x:.12g}") for x in column] for k, column in numbers.items()},
    }


def answers_of_file(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        found = answers(rf.load(path), NEW[:6])
    return {str(name): as_json(table) for name, table in found.items()}


if __name__ == "__main__":
    for name in FITS:
        path = FILES / f"{name}.v{VERSION}.json"
        if not path.exists():
            fit(name).save(path)
        if not (ANSWERS / path.name).exists():
            text = json.dumps(answers_of_file(path), separators=(",", ":"))
            (ANSWERS / path.name).write_text(text + "\n")
