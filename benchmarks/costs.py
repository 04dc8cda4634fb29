"""Time hard inputs and further work beside our own plain case."""

from functools import partial

import numpy as np
from cases import Case
from measure import duration, publish, ratio, show, table, timed

import regformula as rf


def seconds_to_fit(case, data, **options):
    return timed(lambda: rf.ols(case.formula, data).fit(**options).bse)[0]


def ill_conditioned(change, rows):
    case = Case("ols", rows, 20)
    data = case.data()
    noise = np.random.default_rng(1).normal(size=rows)
    return seconds_to_fit(case, change(data, noise)), seconds_to_fit(case, data)


def near_duplicate(data, noise):
    return data.assign(x2=data.x1 + 1e-6 * noise)


def near_perfect(data, noise):
    return data.assign(y=data.x0 + data.x1 + 1e-6 * noise)


def wild_bootstrap(rows):
    case = Case("ols", rows, 5)
    data = case.data().assign(state=np.arange(rows) % 50)
    model = partial(rf.ols, case.formula, data)
    seconds, _ = timed(lambda: model().fit(cluster="state").wild_test("x1", reps=9999).pvalue)
    return seconds, seconds_to_fit(case, data, cluster="state")


def seconds_of_slopes(case):
    model = rf.logit(case.formula, case.data())
    return timed(rf.Result.slopes, lambda: (model.fit(),))[0]


def wide_slopes(rows):
    return seconds_of_slopes(Case("logit", rows, 400)), seconds_of_slopes(Case("logit", rows, 40))


# The work and what it is set beside, its rows, what times the two, and the highest ratio wanted.
COSTS = [
    ("A near-duplicate column", "clean data", 10**6, partial(ill_conditioned, near_duplicate), 4),
    ("An R² near 1", "clean data", 10**6, partial(ill_conditioned, near_perfect), 4),
    ("A fit and 9,999 wild draws, 50 clusters", "the fit", 10**6, wild_bootstrap, 3),
    ("Slopes of a logit in 400 columns", "40 columns", 10_000, wide_slopes, 40),
]


def run(options):
    rows, header = [], show(["Work", "Rows", "Time", "Beside", "Ratio", "At most"])
    for title, baseline, size, measure, limit in COSTS:
        if options.wants(title):
            seconds, plain = measure(options.size(size))
            goal = f"{limit}×" + ("" if seconds <= limit * plain else " **missed**")
            row = [title, f"{options.size(size):,}", duration(seconds), baseline]
            rows.append(show([*row, ratio(seconds / plain), goal]))
    if options.write:
        publish("speed.md", "costs", table(header, rows))
