"""Time censored, survival, quantile and robust fits beside their peers."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from contests import Contest, InR, run_contests
from lifelines import CoxPHFitter, KaplanMeierFitter

import regformula as rf

COLUMNS = [f"x{i}" for i in range(1, 11)]
# The model, its response, and R's package.
MODELS = {
    "Tobit": ("tobit", "hours", "AER"),
    "Weibull": ("survreg", "Surv(time, event)", "survival"),
    "Cox": ("coxph", "Surv(time, event)", "survival"),
    "Cox, tied days": ("coxph", "Surv(days, event)", "survival"),
    "Median": ("quantreg", "y", "quantreg"),
    "Huber": ("rlm", "y", "MASS"),
}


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


def of_x1(make, formula, data):
    result = make(formula, data).fit()
    return result.params["x1"], result.bse["x1"]


def lifelines(data):
    result = CoxPHFitter().fit(data[[*COLUMNS, "days", "event"]], "days", "event")
    return result.params_["x1"], result.standard_errors_["x1"]


def code_in_r(model, formula, is_large):
    if model != "quantreg":
        return f"with_error({model}({formula}, data = d))"
    # Preprocessing is for large data. The kernel errors are the quickest that quantreg has there.
    fit = f"rq({formula}, data = d, method = '{'pfn' if is_large else 'br'}')"
    return f"coef(summary({fit}, se = 'ker'))['x1', 1:2]"


def contest(name, rows, is_large):
    model, response, package = MODELS[name]
    formula = f"{response} ~ {' + '.join(COLUMNS)}"
    peers = {"R": InR(package, code_in_r(model, formula, is_large))}
    goals = {"R": 5} if is_large else {"R": 1}
    if model in ("quantreg", "rlm"):
        peers["statsmodels"] = partial(of_x1, getattr(smf, model), formula)
        goals = {"statsmodels": 7, "R": 2} if is_large else {"statsmodels": 3}
    # lifelines loops over the distinct times, which without ties would take it half a minute.
    if "days" in response:
        peers["lifelines"] = lifelines
        goals["lifelines"] = 5
    return Contest(
        f"{name}, {rows:,} × 10",
        partial(simulate, rows),
        partial(of_x1, getattr(rf, model), formula),
        peers,
        goals,
        leeway=0.02,
        # R's quantile errors use another estimate of the density.
        error_leeway=0.4 if model == "quantreg" else 0.01,
    )


def three_arms(rows):
    data = simulate(rows)[["days", "event"]]
    return data.assign(arm=pd.Categorical(np.array(list("abc"))[np.arange(rows) % 3]))


def at_a_year(data):
    curve = rf.survfit("Surv(days, event) ~ arm", data).fit().survival({"arm": "a"}, 365)
    return curve["survival"].item(), curve["std_error"].item()


def lifelines_at_a_year(data):
    arms = data.groupby("arm", observed=True)
    fits = [KaplanMeierFitter().fit(rows["days"], rows["event"]) for _, rows in arms]
    # It gives intervals but no standard error, so the binomial one sets the scale.
    survival = fits[0].predict(365)
    return survival, np.sqrt(survival * (1 - survival) * 3 / len(data))


def kaplan_meier(rows):
    code = "with(summary(survfit(Surv(days, event) ~ arm, d), times = 365), c(surv[1], std.err[1]))"
    return Contest(
        f"Kaplan-Meier, {rows:,} in 3 groups",
        partial(three_arms, rows),
        at_a_year,
        {"lifelines": lifelines_at_a_year, "R": InR("survival", code)},
        {"lifelines": 3, "R": 20},
        leeway=1e-4,
        error_leeway=0.2,
    )


def run(options):
    contests = [contest(name, 300, is_large=False) for name in MODELS]
    contests += [contest(name, options.size(200_000), is_large=True) for name in MODELS]
    contests.append(kaplan_meier(options.size(1_000_000)))
    run_contests("survival", contests, ["statsmodels", "lifelines", "R"], options)
