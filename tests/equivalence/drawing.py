"""Draws a model at random: its data, its terms, and what crosses them, such as weights."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.special import expit

import regformula as rf

ROWS = 240
TERMS = (
    "x + treated + g",
    "x * treated + g",
    "x + treated * g",
    "treated + x * g",
    "x + I(x**2) + treated + g",
    "x + log(size) * treated + g",
)


@dataclass(frozen=True)
class Kind:
    """A model function, with what it needs. In the template, {} stands for the drawn terms."""

    function: object
    template: str
    keywords: dict = field(default_factory=dict)
    fit: dict = field(default_factory=dict)
    refuses: tuple = ()
    terms: tuple = TERMS
    # Closed forms and Newton's method reach rounding error. Other searches stop earlier.
    tolerance: float = 1e-6
    # The pairs, by name, whose two writings are not the same model of this kind.
    unlike: tuple = ()
    # So that refusals cannot empty the suite, it must answer these however it is written.
    always: tuple = ("coefficients", "statistics", "predictions")


MIXED = {"tolerance": 2e-4, "refuses": ("sampling_weights",)}
# A correlated row cannot stand for several.
CORRELATED = {**MIXED, "unlike": ("frequencies",)}
# A penalty is in the response's units, and on the columns as they are coded.
PENALISED = {"unlike": ("origin", "reference_level", "response_units")}
# Smooths refuse chunks. As in mgcv they are centred over rows, so grouping moves the intercept.
SMOOTH = {"tolerance": 2e-4, "unlike": ("chunks", "sampled_chunks", "grouped_counts")}
CURVE = {
    "terms": ("exp(a + `of x` * x + bt * treated + bg * (g == 'b'))",),
    "refuses": ("offset",),
    "tolerance": 1e-5,
    "unlike": ("two_labels", "response_units"),
}
# A GEE is fitted in memory, and the rows of a group can be neither repeated nor weighted apart.
GROUPED = {"refuses": ("sampling_weights",), "unlike": ("chunks", "frequencies")}
COMPETING = "Surv(time, factor(seen + seen * event)) ~ {}"
# Each combination of the terms has a curve. The labels of those are columns' values, not names.
BY_GROUP = {
    "terms": ("treated", "g", "treated + strata(wave > 1)"),
    "refuses": ("var_weights", "offset"),
    "unlike": ("boolean", "two_labels", "recoding", "aliased_column", "response_units"),
    "always": ("statistics", "survival", "incidence", "median times", "log-rank"),
}
KINDS = {
    "ols": Kind(rf.ols, "y ~ {}"),
    "wls": Kind(rf.wls, "y ~ {}", {"var_weights": "w"}),
    "absorbed ols": Kind(rf.ols, "y ~ {} | site + wave"),
    "partitioned": Kind(rf.partitioned, "y ~ {}", {"controls": "v"}),
    "polynomial": Kind(rf.polynomial, "y ~ {}", terms=("x + treated:g + g",)),
    "iv": Kind(rf.iv, "y ~ {} | e ~ v + u"),
    "absorbed iv": Kind(rf.iv, "y ~ {} | site | e ~ v + u"),
    "logit": Kind(rf.logit, "event ~ {}"),
    "probit": Kind(rf.probit, "event ~ {}"),
    "absorbed logit": Kind(rf.logit, "event ~ {} | site"),
    "poisson": Kind(rf.poisson, "visits ~ {}"),
    "absorbed poisson": Kind(rf.poisson, "visits ~ {} | site + wave"),
    "gamma": Kind(rf.glm, "time ~ {}", {"family": "gamma", "link": "log"}),
    "glm.nb": Kind(rf.glm, "visits ~ {}", {"family": "negative_binomial"}),
    "gam": Kind(rf.gam, "y ~ {} + s(v, k=6)", **SMOOTH),
    "logit gam": Kind(rf.gam, "event ~ {} + s(v, bs='cr', k=5)", {"family": "binomial"}, **SMOOTH),
    "mnlogit": Kind(rf.mnlogit, "grade ~ {}", refuses=("offset",)),
    "ordinal": Kind(rf.ordinal, "grade ~ {}"),
    "negativebinomial": Kind(rf.negativebinomial, "visits ~ {}"),
    "zeroinfl": Kind(rf.zeroinfl, "claims ~ {} | v"),
    "hurdle": Kind(rf.hurdle, "claims ~ {} | v"),
    "tobit": Kind(rf.tobit, "np.maximum(y, 0) ~ {}"),
    "heckman": Kind(rf.heckman, "y ~ {}", {"selection": "I(e > -0.5) ~ v + u"}),
    "two-step heckman": Kind(
        rf.heckman, "y ~ {}", {"selection": "I(e > -0.5) ~ v + u"}, {"method": "twostep"}
    ),
    "absorbed slopes": Kind(rf.ols, "y ~ {} | site[v] + wave"),
    "absorbed sunab": Kind(rf.ols, "y ~ {} + sunab(2 * (site %% 2), wave + 1) | site + wave"),
    "survreg": Kind(rf.survreg, "Surv(time, seen) ~ {}"),
    "coxph": Kind(
        rf.coxph,
        "Surv(time, seen) ~ {}",
        always=(*Kind.always, "median times", "standardised curves"),
    ),
    "coxph with tt": Kind(
        rf.coxph,
        "Surv(np.ceil(time), seen) ~ {} + tt(v)",
        {"tt": lambda x, t: x * np.log(t)},
        # Other units would round the times differently.
        unlike=("response_units",),
        always=("coefficients", "statistics"),
    ),
    "survfit": Kind(rf.survfit, "Surv(time * fold / 4, time, seen) ~ {}", **BY_GROUP),
    "competing survfit": Kind(rf.survfit, COMPETING, **BY_GROUP),
    # A set has one weight, and the drawn ones differ by row.
    "conditional logit": Kind(
        rf.conditional_logit,
        "event ~ {} + strata(site)",
        refuses=("var_weights", "sampling_weights"),
        unlike=("frequencies", "grouped_counts", "proportions", "unused_rows"),
    ),
    "finegray": Kind(rf.finegray, COMPETING, {"cause": 2}, always=(*Kind.always, "incidence")),
    "lasso": Kind(rf.lasso, "y ~ {}", fit={"penalty": 0.02}, **PENALISED),
    "logistic ridge": Kind(
        rf.ridge, "event ~ {}", {"family": "binomial"}, {"penalty": 0.02}, **PENALISED
    ),
    "quantreg": Kind(rf.quantreg, "y ~ {}", fit={"q": 0.37}),
    "rlm": Kind(rf.rlm, "y ~ {}"),
    "betareg": Kind(rf.betareg, "I(time / (1 + time)) ~ {} | v", unlike=("response_units",)),
    "nls": Kind(
        rf.nls, "time ~ {}", {"start": dict.fromkeys(["a", "of x", "bt", "bg"], 0)}, **CURVE
    ),
    "gee": Kind(
        rf.gee, "visits ~ {}", {"family": "poisson", "cov_struct": "exchangeable"}, **GROUPED
    ),
    "mixedlm": Kind(rf.mixedlm, "y ~ {} + (1 | site)", **MIXED),
    "gls": Kind(rf.gls, "y ~ {}", {"variance": "exp(v)"}, **MIXED),
    "correlated gls": Kind(rf.gls, "y ~ {}", {"correlation": "cs(1 | site)"}, **CORRELATED),
    "mixedglm": Kind(rf.mixedglm, "event ~ {} + (1 | site)", **MIXED),
}


@dataclass(frozen=True)
class Writing:
    """One way to write a model.

    `new` has the rows to predict. `renamed` maps patterns in this writing's labels to the plain
    writing's words, and x is measured in `unit` of the plain writing's units.
    """

    kind: Kind
    formula: str
    data: object
    keywords: dict
    new: pd.DataFrame
    renamed: dict = field(default_factory=dict)
    unit: float = 1.0

    def model(self):
        groups = ["site"] if self.kind.function is rf.gee else []
        return self.kind.function(self.formula, *groups, self.data, **self.keywords)

    def with_columns(self, **columns):
        """Change columns, by functions of the table, in the fitted rows and the new ones alike."""
        return replace(self, data=self.data.assign(**columns), new=self.new.assign(**columns))

    def with_keywords(self, **keywords):
        """Add keywords, or with None remove them."""
        merged = {k: v for k, v in (self.keywords | keywords).items() if v is not None}
        return self if merged == self.keywords else replace(self, keywords=merged)


def draw(name, seed):
    """Return the plain writing of a model of this kind."""
    kind = KINDS[name]
    random = np.random.RandomState([seed, *name.encode()])
    keywords = dict(kind.keywords)
    for keyword, column in {"var_weights": "w", "offset": "shift"}.items():
        if random.rand() < 0.4 and keyword not in kind.refuses:
            keywords[keyword] = column
    data = table(random)
    formula = kind.template.format(random.choice(kind.terms))
    return Writing(kind, formula, data, keywords, data.iloc[[3, 50, 111, 200]])


def table(random):
    """Return rows with a response for each kind of model, in 12 sites and 4 waves."""
    x, v, u, noise, shared = random.normal(size=(5, ROWS))
    site, wave = random.randint(0, 12, ROWS), random.randint(0, 4, ROWS)
    treated = random.binomial(1, 0.45, ROWS)
    g = random.choice(list("abc"), ROWS, p=[0.4, 0.35, 0.25])
    eta = 0.4 * x + 0.5 * treated - 0.3 * (g == "b") + np.linspace(-0.9, 0.9, 12)[site]
    e = v + 0.7 * u + shared
    counts = random.poisson(np.exp(0.8 + eta / 2) * random.gamma(2, 1 / 2, ROWS))
    event = random.binomial(1, expit(1.3 * eta - 0.2))
    # Each site has both outcomes. An absorbed one that did not would be dropped.
    site[:24], event[:24] = np.arange(24) // 2, np.arange(24) % 2
    columns = {
        "x": x,
        "v": v,
        "u": u,
        "e": e,
        "treated": treated,
        "g": g,
        "size": random.lognormal(size=ROWS),
        "site": site,
        "wave": wave,
        "fold": np.arange(ROWS) % 3,
        "town": random.randint(0, 20, ROWS),
        "month": random.randint(0, 12, ROWS),
        "w": random.uniform(0.5, 2, ROWS),
        "shift": random.uniform(-0.3, 0.3, ROWS),
        "repeats": random.randint(1, 4, ROWS),
        "y": 0.5 + eta + 0.3 * e + noise * (1 + 0.3 * treated),
        "event": event,
        "visits": counts,
        "claims": random.poisson(np.exp(1 + eta / 2)) * random.binomial(1, expit(0.8 + v)),
        "grade": np.digitize(eta + random.logistic(size=ROWS), [-0.5, 0.9]),
        "time": random.gamma(3, np.exp(eta / 2)),
        "seen": random.binomial(1, 0.75, ROWS),
    }
    return pd.DataFrame(columns)
