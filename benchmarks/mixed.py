"""Time mixed models beside the peers, from a DataFrame to standard errors.

GPBoost is spared the formula and the standard errors. A peer that is not installed is skipped.
"""

import importlib.util
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import duration, peak_megabytes, publish, ratio, table, timed
from peers import RSCRIPT

import regformula as rf

PEERS = ["lme4", "statsmodels", "mixedlm-rs", "GPBoost"]
_MODULES = {"statsmodels": "statsmodels", "mixedlm-rs": "mixedlm_rs", "GPBoost": "gpboost"}
# A peer whose first call takes longer than so many seconds is not timed again.
_SLOW = 3


@dataclass(frozen=True)
class Case:
    """A model of y. Each group has an intercept, and the first a slope on ``slope``, if any."""

    title: str
    data: Callable[[], pd.DataFrame]
    fixed: tuple[str, ...]
    groups: tuple[str, ...]
    goals: dict[str, float]
    slope: str | None = None
    is_logit: bool = False
    peers: tuple[str, ...] = ("lme4", "GPBoost")

    @property
    def fixed_formula(self):
        return f"y ~ {' + '.join(self.fixed) or 1}"

    @property
    def formula(self):
        return self.fixed_formula + "".join(f" + ({self.slope or 1} | {g})" for g in self.groups)

    @property
    def place(self):
        """The position of the coefficient that is compared."""
        return min(len(self.fixed), 1)


def sleepstudy():
    return rf.datasets.load("lme4::sleepstudy").rename(columns={"Reaction": "y"})


def insteval():
    return rf.datasets.load("lme4::InstEval")[["y", "s", "d"]]


def verbagg():
    raw = rf.datasets.load("lme4::VerbAgg")
    dummies = pd.get_dummies(raw[["Gender", "btype", "situ"]], drop_first=True, dtype=float)
    item = pd.factorize(raw["item"])[0]
    return dummies.assign(y=(raw.r2 == "Y") * 1.0, Anger=raw.Anger, id=raw["id"], item=item)


def simulated(rows, groups, is_logit):
    random = np.random.default_rng(0)
    g, x = random.integers(groups, size=rows), random.normal(size=rows)
    eta = 0.5 * x - 0.5 + 0.8 * random.normal(size=groups)[g]
    if is_logit:
        y = (eta + random.logistic(size=rows) > 0) * 1.0
    else:
        y = eta + 0.4 * x * random.normal(size=groups)[g] + random.normal(size=rows)
    return pd.DataFrame({"y": y, "x": x, "g": g})


CASES = [
    Case(
        "sleepstudy",
        sleepstudy,
        ("Days",),
        ("Subject",),
        {"lme4": 2, "statsmodels": 5},
        slope="Days",
        peers=("lme4", "statsmodels", "mixedlm-rs"),
    ),
    Case(
        "1M rows, a slope in each of 50,000 groups",
        partial(simulated, 1_000_000, 50_000, is_logit=False),
        ("x",),
        ("g",),
        {"mixedlm-rs": 2, "lme4": 50},
        slope="x",
        peers=("lme4", "mixedlm-rs"),
    ),
    Case("InstEval, crossed", insteval, (), ("s", "d"), {"lme4": 2}),
    Case(
        "Mixed logit, VerbAgg",
        verbagg,
        ("Anger", "Gender_M", "btype_scold", "btype_shout", "situ_self"),
        ("id", "item"),
        {"lme4": 10},
        is_logit=True,
    ),
    Case(
        "Mixed logit, 200,000 rows, 10,000 groups",
        partial(simulated, 200_000, 10_000, is_logit=True),
        ("x",),
        ("g",),
        {"GPBoost": 2, "lme4": 50},
        is_logit=True,
    ),
]


def ours(case, data):
    make = partial(rf.mixedglm, family="binomial") if case.is_logit else rf.mixedlm
    result = make(case.formula, data).fit()
    return result.params.iloc[case.place], result.bse.iloc[case.place]


def like_statsmodels(module, case, data):
    make = importlib.import_module(module).mixedlm
    groups = data[case.groups[0]]
    result = make(case.fixed_formula, data, groups=groups, re_formula=f"~{case.slope}").fit()
    return np.asarray(result.fe_params)[case.place], np.asarray(result.bse_fe)[case.place]


def gpboost(case, data):
    from gpboost import GPModel

    likelihood = "bernoulli_logit" if case.is_logit else "gaussian"
    model = GPModel(group_data=data[list(case.groups)].to_numpy(), likelihood=likelihood)
    model.fit(data.y.to_numpy(float), np.column_stack([np.ones(len(data)), data[list(case.fixed)]]))
    return np.asarray(model.get_coef())[0, case.place], None


CALLS = {
    "statsmodels": partial(like_statsmodels, "statsmodels.formula.api"),
    "mixedlm-rs": partial(like_statsmodels, "mixedlm_rs"),
    "GPBoost": gpboost,
}


def in_lme4(case, data):
    """Return lme4's seconds, estimate and error."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in data.items():
            values.to_numpy(float).tofile(Path(folder, name))
        job = {"formula": case.formula, "groups": case.groups, "is_logit": case.is_logit}
        job |= {"folder": folder, "columns": list(data), "rows": len(data), "place": case.place + 1}
        script = Path(__file__).with_suffix(".R")
        return json.loads(subprocess.check_output([RSCRIPT, script, json.dumps(job)]))


def in_python(name, case, data):
    """Return a peer's seconds, estimate and error."""
    importlib.import_module(_MODULES[name])
    call, start = partial(CALLS[name], case, data), time.perf_counter()
    answer = call()
    seconds = time.perf_counter() - start
    return seconds if seconds > _SLOW else timed(call)[0], *answer


def is_installed(name):
    if name != "lme4":
        return importlib.util.find_spec(_MODULES[name]) is not None
    check = [RSCRIPT, "-e", "find.package(c('lme4', 'jsonlite'))"]
    return bool(RSCRIPT) and subprocess.run(check, capture_output=True).returncode == 0


def measure(case, peers):
    data = case.data()
    call = partial(ours, case, data)
    seconds, (estimate, error) = timed(call)
    found = {}
    for name in peers:
        theirs = in_lme4(case, data) if name == "lme4" else in_python(name, case, data)
        found[name], their_estimate, their_error = theirs
        # The peers stop iterating early, and in large data lme4's errors take Σ as known.
        assert abs(their_estimate - estimate) < 0.2 * error, (case.title, name)
        assert not their_error or math.isclose(their_error, error, rel_tol=0.05), (case.title, name)
    # Timing ours again after the peers evens out drift in the machine's speed.
    seconds = (seconds + timed(call)[0]) / 2
    return seconds, peak_megabytes(call), {name: found[name] / seconds for name in found}


def run(match, only, write):
    rows, wanted = [], [name for name in only or PEERS if name in PEERS and is_installed(name)]
    for case in CASES:
        if all(word in case.title for word in match):
            seconds, memory, ratios = measure(case, [p for p in case.peers if p in wanted])
            cells = [ratio(ratios[name]) if name in ratios else "" for name in PEERS]
            verdict = ", ".join(
                f"{goal:g}× {name}" + ("" if ratios[name] >= goal else " **missed**")
                for name, goal in case.goals.items()
                if name in ratios
            )
            rows.append([case.title, duration(seconds), f"{memory:.0f}", *cells, verdict])
            print(*rows[-1], sep=" | ", flush=True)
    if write:
        publish("speed.md", "mixed", table(["Fit", "Time", "MB", *PEERS, "Goal"], rows))
