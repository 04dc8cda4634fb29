"""Time the models for labels and counts beside their peers, after checking that answers agree.

Each call goes from a DataFrame to estimates and standard errors. scikit-learn is spared the
formula and the errors.
"""

import json
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from measure import duration, publish, ratio, table, timed
from peers import RSCRIPT
from scipy import special
from sklearn.linear_model import LogisticRegression
from statsmodels.formula import options
from statsmodels.miscmodels.ordinal_model import OrderedModel

import regformula as rf

SIZES = [200_000, 300]
PEERS = ["statsmodels", "sklearn", "R"]
COLUMNS = [f"x{i}" for i in range(10)]
FORMULA = "y ~ " + " + ".join(COLUMNS)
# A peer that takes longer than this is timed once.
SLOW = 1.0
TIMES_R = """
suppressPackageStartupMessages({library(MASS); library(nnet); library(pscl)})
args <- commandArgs(TRUE)
d <- as.data.frame(matrix(readBin(args[1], "double", 1e8), ncol = 11, byrow = TRUE))
names(d) <- c(paste0("x", 0:9), "y")
f <- y ~ x0 + x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9
seconds <- c()
while (sum(seconds) < 0.5) {
  start <- Sys.time()
  m <- eval(str2lang(args[2]))
  errors <- sqrt(diag(vcov(m)))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
estimates <- setNames(c(t(coef(m))), names(errors)[seq_along(coef(m))])
cat(jsonlite::toJSON(unname(c(median(seconds), estimates[args[3]], errors[args[3]])), digits = NA))
"""


def labels(random, x):
    utilities = x @ random.normal(0, 0.3, (10, 5)) + random.gumbel(size=(len(x), 5))
    return utilities.argmax(axis=1)


def ratings(random, x):
    latent = x @ random.normal(0, 0.3, 10) + random.logistic(size=len(x))
    return np.digitize(latent, [-1.5, -0.5, 0.5, 1.5])


def overdispersed(random, x):
    mean = np.exp(1 + x @ random.normal(0, 0.15, 10))
    return random.poisson(mean * random.gamma(2, 0.5, len(x)))


def inflated(random, x):
    is_zero = random.random(len(x)) < special.expit(x @ random.normal(0, 0.2, 10) - 0.8)
    return np.where(is_zero, 0, random.poisson(np.exp(1 + x @ random.normal(0, 0.15, 10))))


def of_x1(result):
    """Return the coefficient of x1 and its error; in a multinomial, for the second level."""
    return np.ravel(result.params.loc["x1"])[0], np.ravel(result.bse.loc["x1"])[0]


def their_ordinal(data):
    model = OrderedModel(data.y, data[COLUMNS], distr="logit")
    return of_x1(model.fit(method="bfgs", maxiter=500, disp=0))


def their_zeroinfl(data):
    x = sm.add_constant(data[COLUMNS])
    result = sm.ZeroInflatedPoisson(data.y, x, exog_infl=x).fit(maxiter=500, disp=0)
    # Its errors leave out the covariance of the two parts.
    return of_x1(result)[0], None


def sklearn_multinomial(data):
    coef = LogisticRegression(C=np.inf).fit(data[COLUMNS], data.y).coef_
    return coef[1, 1] - coef[0, 1], None


@dataclass
class Case:
    """A model, how its response is drawn, its peers, R's call and name for x1, and the goals."""

    title: str
    model: object
    draw: object
    peers: dict
    in_r: tuple
    goals: dict = field(default_factory=dict)
    is_slow_in_r: bool = True

    def data(self, rows):
        random = np.random.default_rng(0)
        x = random.normal(size=(rows, 10))
        return pd.DataFrame(x, columns=COLUMNS).assign(y=self.draw(random, x))


CASES = [
    Case(
        "Multinomial, 5 classes",
        rf.mnlogit,
        labels,
        {
            "statsmodels": lambda d: of_x1(smf.mnlogit(FORMULA, d).fit(disp=0)),
            "sklearn": sklearn_multinomial,
        },
        ("multinom(f, d, Hess = TRUE, trace = FALSE)", "1:x1"),
        {"statsmodels": 10, "sklearn": 2},
    ),
    Case(
        "Ordinal, 5 levels",
        rf.ordinal,
        ratings,
        {"statsmodels": their_ordinal},
        ("polr(update(f, factor(y) ~ .), d, Hess = TRUE)", "x1"),
        {"statsmodels": 30, "R": 30},
        is_slow_in_r=False,
    ),
    Case(
        "Negative binomial",
        rf.negativebinomial,
        overdispersed,
        {"statsmodels": lambda d: of_x1(smf.negativebinomial(FORMULA, d).fit(maxiter=500, disp=0))},
        ("glm.nb(f, d)", "x1"),
    ),
    Case(
        "Zero-inflated Poisson",
        rf.zeroinfl,
        inflated,
        {"statsmodels": their_zeroinfl},
        ("zeroinfl(f, d)", "count_x1"),
        {"statsmodels": 8},
    ),
    Case("Hurdle Poisson", rf.hurdle, inflated, {}, ("hurdle(f, d)", "count_x1")),
]


def in_python(call, data):
    start = time.perf_counter()
    answer = call(data)
    seconds = time.perf_counter() - start
    if seconds < SLOW:
        seconds, answer = timed(partial(call, data), budget=0.5)
    return seconds, *answer


def in_r(case, data):
    with tempfile.TemporaryDirectory() as folder:
        script, values = Path(folder, "times.R"), Path(folder, "values")
        script.write_text(TIMES_R)
        data.to_numpy(float).tofile(values)
        return json.loads(subprocess.check_output([RSCRIPT, script, values, *case.in_r]))


def measure(case, rows, only):
    data = case.data(rows)
    ours, estimate, error = in_python(lambda d: of_x1(case.model(FORMULA, d).fit()), data)
    calls = {name: partial(in_python, call) for name, call in case.peers.items()}
    if RSCRIPT and (rows < 10_000 or not case.is_slow_in_r):
        calls["R"] = partial(in_r, case)
    ratios = {}
    for name, call in calls.items():
        if not only or name in only:
            seconds, their_estimate, their_error = call(data)
            # The peers stop iterating early, and glm.nb's errors are from the expected information.
            assert abs(their_estimate - estimate) < 0.2 * error, (case.title, name)
            assert their_error is None or abs(their_error / error - 1) < 0.05, (case.title, name)
            ratios[name] = seconds / ours
    return ours, ratios


def verdict(goals, ratios):
    return ", ".join(
        f"{goal}× {peer}" + ("" if ratios[peer] >= goal else " **missed**")
        for peer, goal in goals.items()
        if peer in ratios
    )


def run(match, only, write):
    options.formula_engine = "patsy"
    lines = []
    for rows in SIZES:
        for case in CASES:
            title = f"{case.title}, {rows:,} rows"
            if all(word in title for word in match):
                ours, ratios = measure(case, rows, only)
                cells = [ratio(ratios[name]) if name in ratios else "" for name in PEERS]
                goals = case.goals if rows == SIZES[0] else {"statsmodels": 3, "R": 1}
                lines.append([title, duration(ours), *cells, verdict(goals, ratios)])
                print(*lines[-1], sep=" | ", flush=True)
    if write:
        publish("speed.md", "categories", table(["Fit", "Time", *PEERS, "Goal"], lines))
