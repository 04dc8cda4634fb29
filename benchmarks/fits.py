"""Time least squares and GLMs beside the peers."""

import math
from functools import partial

import pandas as pd
import statsmodels.formula.api as smf
from cases import Case
from contests import Contest, run_contests
from measure import DOCS
from peers import contest

import regformula as rf

PEERS = ["statsmodels", "pyfixest", "glum", "sklearn", "R", "fixest"]
M = 1_000_000
MEDIUM = {"statsmodels": 10, "fastest": 2}
CASES = [
    Case("ols", 400, 4, (3,), goals={"statsmodels": 10, "R": 1}),
    Case("ols", 400, 4, (3,), strings=True, first_use=True, goals={"statsmodels": 5}),
    Case("ols", 400, 4, (3,), strings=True, summary=True, goals={"statsmodels": 10}),
    Case("ols", 400, 3, (14,), strings=True, goals={"statsmodels": 10}),
    Case("logit", 333, 4, (3,), strings=True, goals={"statsmodels": 7}),
    Case("ols", 30_000, 10, goals=MEDIUM),
    Case("ols", 30_000, 10, (20,), goals=MEDIUM),
    Case("logit", 30_000, 10, goals=MEDIUM),
    Case("logit", 30_000, 10, (20,), strings=True, goals=MEDIUM),
    Case("ols", 250_000, 6, (420,), goals={"glum": 3}, without=("sklearn", "R")),
    Case("ols", 20_000, 500, goals={"fastest": 2}, without=("fixest",)),
    Case("ols", M, 20, goals={"sklearn": 5}),
    Case("ols", M, 20, missing=0.05),
    Case("ols", M, 20, weighted=True),
    Case("ols", M, 20, cov="HC3", goals={"statsmodels": 10}),
    Case("ols", M, 20, cov="cluster", goals={"statsmodels": 10}),
    Case("ols", M, 10, (20, 50), interaction=True, goals={"glum": 4}, without=("R",)),
    Case("logit", M, 20, goals={"glum": 3, "sklearn": 3}),
    Case("poisson", M, 10, (20,), goals={"glum": 2.5}, without=("R",)),
    Case("ols", 10 * M, 20, without=("glum",)),
    Case("logit", 10 * M, 20, without=("glum",)),
]
SPLINES = ["ns(x0, df=5)", "bs(x0, df=5)", "cr(x0, df=5, constraints='center')"]


def by_group(groups):
    """Return fit_by beside a loop, each to a table of all estimates and errors."""
    case = Case("ols", 60 * groups, 3)

    def ours(data):
        fits = rf.ols(case.formula, data).fit_by("g")
        return fits.tidy().loc[(0, "x1"), ["estimate", "std_error"]].tolist()

    def loop(data):
        fits = {label: smf.ols(case.formula, rows).fit() for label, rows in data.groupby("g")}
        estimates = pd.concat({label: fit.params for label, fit in fits.items()})
        errors = pd.concat({label: fit.bse for label, fit in fits.items()})
        return estimates[0, "x1"], errors[0, "x1"]

    return Contest(
        f"ols by group, {groups:,} groups of 60 × 3",
        lambda: case.data().assign(g=lambda data: data.index % groups),
        ours,
        {"statsmodels": loop},
        {"statsmodels": 25},
    )


def spline(term, rows):
    """Return the fit of one spline and a further column. patsy has no ns()."""
    formula = f"y ~ {term} + x1"

    def fit(library, data):
        result = library.ols(formula, data).fit()
        return result.params["x1"], result.bse["x1"]

    peers = {} if term.startswith("ns") else {"statsmodels": partial(fit, smf)}
    return Contest(
        f"ols, {rows:,} rows, spline {term[:2]}", Case("ols", rows, 2).data, partial(fit, rf), peers
    )


def run(options):
    contests = [contest(case, options) for case in CASES]
    contests.append(by_group(options.size(60_000) // 60))
    contests += [spline(term, options.size(M)) for term in SPLINES]
    results = run_contests("fits", contests, PEERS, options)
    if options.write:
        chart(results)


def chart(results):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(9, 0.27 * len(results) + 1.2), layout="constrained")
    for name, marker in zip(PEERS, "osD^vP", strict=True):
        ax.plot(
            [r.get(name, math.nan) for r in results.values()], list(results), marker, label=name
        )
    ax.axvline(1, color="0.4", linewidth=1)
    ax.set(
        xscale="log", xlabel="The peer's time over regformula's", ylim=(len(results) - 0.4, -0.6)
    )
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.grid(color="0.9")
    ax.tick_params(labelsize=8)
    figure.legend(loc="outside upper right", ncols=6, frameon=False)
    figure.savefig(DOCS / "img" / "speed.png", dpi=110)
