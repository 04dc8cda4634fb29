"""One fit of each kind, and the files that every later version must open.

Run this to write the files that are missing. ``--all`` writes them all again, which is right only
while their format version is unreleased.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import regformula as rf
from regformula.saving.file import VERSION

FILES = Path(__file__).with_name("files")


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


DATA = make_data()
PANEL = ("id", "year")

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
    "mnlogit": lambda d: rf.mnlogit("m ~ x + g", d).fit(),
    "mnlogit-separated": lambda d: rf.mnlogit("m ~ z + twice + x + sure", d).fit(),
    "ordinal": lambda d: rf.ordinal("m ~ x + g", d, link="probit").fit(),
    "negativebinomial": lambda d: rf.negativebinomial("c ~ x", d).fit(),
    "zeroinfl": lambda d: rf.zeroinfl("c ~ x | z + offset(log(u))", d).fit(),
    "hurdle": lambda d: rf.hurdle("c ~ x | g", d, family="negative_binomial").fit(),
    "tobit": lambda d: rf.tobit("y0 ~ x", d).fit(),
    "survreg": lambda d: rf.survreg("Surv(t, e) ~ x", d).fit(),
    "survreg-lognormal": lambda d: rf.survreg("Surv(t, e) ~ x", d, dist="lognormal").fit(),
    "survreg-loglogistic": lambda d: rf.survreg("Surv(t, e) ~ x", d, dist="loglogistic").fit(),
    "coxph": lambda d: rf.coxph("Surv(t, e) ~ x + z + strata(g)", d).fit(),
    "quantreg": lambda d: rf.quantreg("y ~ x", d).fit(q=0.71),
    "quantreg-several": lambda d: rf.quantreg("y ~ x", d).fit(q=[0.26, 0.71]),
    "rlm": lambda d: rf.rlm("y ~ x", d).fit(),
    "mixedlm": lambda d: rf.mixedlm("y ~ x + g + (z | h) + (1 | k:g)", d).fit(),
    "mixedglm": lambda d: rf.mixedglm("b ~ x + (1 | h)", d, family="binomial").fit(),
    "model": lambda d: rf.model("y ~ x + g", d, rf.Statsmodels(sm.OLS)).fit(),
}


def fit(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        return FITS[name](DATA)


if __name__ == "__main__":
    for name in FITS:
        path = FILES / f"{name}.v{VERSION}.json"
        if "--all" in sys.argv or not path.exists():
            fit(name).save(path)
