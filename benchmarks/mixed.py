"""Time mixed models beside the peers. GPBoost is spared the formula and the standard errors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mixedlm_rs
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from contests import Contest, InR, run_contests
from gpboost import GPModel

import regformula as rf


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


def cases(options):
    linear, logit = options.size(1_000_000), options.size(200_000)
    return [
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
            f"{linear:,} rows, a slope in each of {linear // 20:,} groups",
            partial(simulated, linear, linear // 20, is_logit=False),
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
            f"Mixed logit, {logit:,} rows, {logit // 20:,} groups",
            partial(simulated, logit, logit // 20, is_logit=True),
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


def like_statsmodels(make, case, data):
    groups = data[case.groups[0]]
    result = make(case.fixed_formula, data, groups=groups, re_formula=f"~{case.slope}").fit()
    return np.asarray(result.fe_params)[case.place], np.asarray(result.bse_fe)[case.place]


def gpboost(case, data):
    likelihood = "bernoulli_logit" if case.is_logit else "gaussian"
    model = GPModel(group_data=data[list(case.groups)].to_numpy(), likelihood=likelihood)
    model.fit(data.y.to_numpy(float), np.column_stack([np.ones(len(data)), data[list(case.fixed)]]))
    return np.asarray(model.get_coef())[0, case.place], None


def lme4(case):
    fit = f"glmer({case.formula}, d, binomial)" if case.is_logit else f"lmer({case.formula}, d)"
    return InR("lme4", f"coef(summary({fit}))[{case.place + 1}, 1:2]")


def contest(case):
    peers = {
        "lme4": lme4(case),
        "statsmodels": partial(like_statsmodels, smf.mixedlm, case),
        "mixedlm-rs": partial(like_statsmodels, mixedlm_rs.mixedlm, case),
        "GPBoost": partial(gpboost, case),
    }
    chosen = {name: peers[name] for name in case.peers}
    return Contest(case.title, case.data, partial(ours, case), chosen, case.goals)


def run(options):
    contests = [contest(case) for case in cases(options)]
    run_contests("mixed", contests, ["lme4", "statsmodels", "mixedlm-rs", "GPBoost"], options)
