"""Time censored, survival, quantile and robust fits beside their peers, with errors."""

import json
import math
import subprocess
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measure import duration, publish, ratio, table, timed
from peers import RSCRIPT

import regformula as rf

COLUMNS = [f"x{i}" for i in range(1, 11)]
PEERS = ["statsmodels", "lifelines", "R"]
LARGE, SMALL = 200_000, 300


class Case(NamedTuple):
    name: str
    model: str
    response: str
    rows: int
    goals: dict

    @property
    def title(self):
        return f"{self.name}, {self.rows:,} × 10"

    @property
    def formula(self):
        return f"{self.response} ~ {' + '.join(COLUMNS)}"


MODELS = [
    ("Tobit", "tobit", "hours", {"R": 5}),
    ("Weibull", "survreg", "Surv(time, event)", {"R": 5}),
    # lifelines loops over the distinct times, which here would take it half a minute.
    ("Cox", "coxph", "Surv(time, event)", {"R": 5}),
    ("Cox, tied days", "coxph", "Surv(days, event)", {"R": 5, "lifelines": 5}),
    ("Median", "quantreg", "y", {"statsmodels": 7, "R": 2}),
    ("Huber", "rlm", "y", {"statsmodels": 7, "R": 2}),
]


def cases():
    for name, model, response, goals in MODELS:
        yield Case(name, model, response, LARGE, goals)
    # On small data one goal is enough: three times statsmodels, or no slower than R.
    for name, model, response, goals in MODELS:
        small = {"statsmodels": 3, "R": 1} if "statsmodels" in goals else {"R": 1}
        yield Case(name, model, response, SMALL, small)


def simulate(rows):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, 10)), columns=COLUMNS)
    eta = data.to_numpy() @ np.linspace(0.3, -0.2, 10)
    death, exit_ = rng.weibull(1.5, rows) * np.exp(-eta), rng.exponential(2.5, rows)
    time = np.minimum(death, exit_)
    return data.assign(
        y=eta + rng.standard_t(4, rows),
        hours=np.maximum(0.4 + eta + rng.normal(size=rows), 0),
        time=time,
        days=np.ceil(365 * time),
        event=(death <= exit_).astype(float),
    )


def regformula(case, data):
    result = getattr(rf, case.model)(case.formula, data).fit()
    return result.params["x1"], result.bse["x1"]


def statsmodels(case, data):
    import statsmodels.formula.api as smf
    from statsmodels.formula import options as settings

    settings.formula_engine = "patsy"
    result = getattr(smf, case.model)(case.formula, data).fit()
    return result.params["x1"], result.bse["x1"]


def lifelines(case, data):
    from lifelines import CoxPHFitter

    time = "days" if "days" in case.response else "time"
    result = CoxPHFitter().fit(data[[*COLUMNS, time, "event"]], time, "event")
    return result.params_["x1"], result.standard_errors_["x1"]


def in_r(case, data):
    with tempfile.TemporaryDirectory() as folder:
        for name, values in data.items():
            values.to_numpy(float).tofile(Path(folder, name))
        job = {"model": case.model, "formula": case.formula, "rows": len(data), "folder": folder}
        script = Path(__file__).with_suffix(".R")
        seconds, *answer = json.loads(subprocess.check_output([RSCRIPT, script, json.dumps(job)]))
    return seconds, answer


def measure(case, only):
    data = simulate(case.rows)
    ours, (estimate, error) = timed(partial(regformula, case, data), 0.5)
    ratios = {}
    for name in case.goals:
        if (only and name not in only) or not (RSCRIPT if name == "R" else find_spec(name)):
            continue
        if name == "R":
            seconds, answer = in_r(case, data)
        else:
            seconds, answer = timed(partial(globals()[name], case, data), 0.5)
        assert abs(answer[0] - estimate) < 0.02 * error, (case.title, name)
        # R's quantile errors use another estimate of the density.
        is_alike = name != "R" or case.model != "quantreg"
        assert math.isclose(answer[1], error, rel_tol=0.01 if is_alike else 0.4), (case.title, name)
        ratios[name] = seconds / ours
    return ours, ratios


def verdict(case, ratios):
    is_met = [ratios[name] >= case.goals[name] for name in ratios]
    joint, needs = (" or ", any) if case.rows == SMALL else (", ", all)
    text = joint.join(f"{case.goals[name]}× {name}" for name in ratios)
    return text if not ratios or needs(is_met) else f"{text} **missed**"


def run(match, only, write):
    rows = []
    for case in cases():
        if all(word in case.title for word in match):
            ours, ratios = measure(case, only)
            cells = [ratio(ratios[name]) if name in ratios else "" for name in PEERS]
            rows.append([case.title, duration(ours), *cells, verdict(case, ratios)])
            print(*rows[-1], sep=" | ", flush=True)
    if write:
        publish("speed.md", "survival", table(["Fit", "Time", *PEERS, "Goal"], rows))
