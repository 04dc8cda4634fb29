"""Time the models for labels and counts beside their peers.

scikit-learn is spared the formula and the errors.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from contests import Contest, InR, run_contests
from scipy import special
from sklearn.linear_model import LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel

import regformula as rf

COLUMNS = [f"x{i}" for i in range(10)]
FORMULA = "y ~ " + " + ".join(COLUMNS)


def labels(random, x, classes=5):
    utilities = x @ random.normal(0, 0.3, (10, classes)) + random.gumbel(size=(len(x), classes))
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
    """A model, how its response is drawn, its peers, and the goals on large data."""

    title: str
    model: object
    draw: object
    peers: dict
    in_r: InR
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
        InR(
            "nnet",
            f"""{{
                fit <- multinom({FORMULA}, d, Hess = TRUE, trace = FALSE)
                c(coef(fit)['1', 'x1'], sqrt(vcov(fit)['1:x1', '1:x1']))
            }}""",
        ),
        {"statsmodels": 10, "sklearn": 2},
    ),
    Case(
        "Ordinal, 5 levels",
        rf.ordinal,
        ratings,
        {"statsmodels": their_ordinal},
        InR("MASS", f"with_error(polr(update({FORMULA}, factor(y) ~ .), d, Hess = TRUE))"),
        {"statsmodels": 30, "R": 30},
        is_slow_in_r=False,
    ),
    Case(
        "Negative binomial",
        rf.negativebinomial,
        overdispersed,
        {"statsmodels": lambda d: of_x1(smf.negativebinomial(FORMULA, d).fit(maxiter=500, disp=0))},
        InR("MASS", f"with_error(glm.nb({FORMULA}, d))"),
    ),
    Case(
        "Zero-inflated Poisson",
        rf.zeroinfl,
        inflated,
        {"statsmodels": their_zeroinfl},
        InR("pscl", f"with_error(zeroinfl({FORMULA}, d), 'count_x1')"),
        {"statsmodels": 8},
    ),
    Case(
        "Hurdle Poisson",
        rf.hurdle,
        inflated,
        {},
        InR("pscl", f"with_error(hurdle({FORMULA}, d), 'count_x1')"),
        is_slow_in_r=False,
    ),
]


def contest(case, rows, is_large):
    peers = dict(case.peers)
    if not (is_large and case.is_slow_in_r):
        peers["R"] = case.in_r
    return Contest(
        f"{case.title}, {rows:,} × 10",
        partial(case.data, rows),
        lambda data: of_x1(case.model(FORMULA, data).fit()),
        peers,
        case.goals if is_large else {"statsmodels": 3, "R": 1},
    )


def narrow_multinomial(rows):
    """Return a multinomial logit with fewer classes and columns, where statsmodels does better."""
    formula = "y ~ " + " + ".join(COLUMNS[:8])
    return Contest(
        f"Multinomial, 4 classes, {rows:,} × 8",
        partial(replace(CASES[0], draw=partial(labels, classes=4)).data, rows),
        lambda data: of_x1(rf.mnlogit(formula, data).fit()),
        {"statsmodels": lambda data: of_x1(smf.mnlogit(formula, data).fit(disp=0))},
        {"statsmodels": 10},
    )


def run(options):
    contests = [contest(case, 300, is_large=False) for case in CASES]
    contests += [contest(case, options.size(200_000), is_large=True) for case in CASES]
    contests.append(narrow_multinomial(options.size(240_000)))
    run_contests("categories", contests, ["statsmodels", "sklearn", "R"], options)
