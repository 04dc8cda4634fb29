"""Time a survey's logit and an exchangeable GEE beside their peers."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from contests import Contest, InR, run_contests

import regformula as rf

COLUMNS = [f"x{i}" for i in range(1, 9)]
FORMULA = f"y ~ {' + '.join(COLUMNS)}"
_DESIGN = "svydesign(~psu, strata = ~stratum, weights = ~w, data = d, nest = TRUE)"
_SVYGLM = f"with_error(svyglm({FORMULA}, {_DESIGN}, family = quasibinomial()))"
_GEEGLM = f"with_error(geeglm({FORMULA}, binomial, d, id = id, corstr = 'exchangeable'))"


def simulate(rows):
    """Return groups of 10 rows, in 100 strata of 4 sampling units."""
    rng, group = np.random.default_rng(0), np.arange(rows) // 10
    data = pd.DataFrame(rng.normal(size=(rows, 8)), columns=COLUMNS)
    eta = data.to_numpy() @ np.linspace(0.3, -0.2, 8) + rng.normal(size=group[-1] + 1)[group]
    return data.assign(
        y=1.0 * (rng.logistic(size=rows) < eta),
        id=group,
        stratum=group % 100,
        psu=group // 100 % 4,
        w=rng.lognormal(5, 0.5, rows),
    )


def of_x1(model):
    result = model.fit()
    return result.params["x1"], result.bse["x1"]


def survey_logit(data):
    return of_x1(rf.logit(FORMULA, data, survey=rf.Survey("w", "stratum", "psu")))


def exchangeable(gee, data):
    family, cov_struct = sm.families.Binomial(), sm.cov_struct.Exchangeable()
    return of_x1(gee(FORMULA, "id", data, family=family, cov_struct=cov_struct))


def run(options):
    rows = options.size(200_000)
    data, close = partial(simulate, rows), {"leeway": 0.01, "error_leeway": 0.001}
    contests = [
        Contest(
            f"Survey logit, {rows:,} × 8",
            data,
            survey_logit,
            {"R": InR("survey", _SVYGLM)},
            {"R": 20},
            **close,
        ),
        Contest(
            f"Exchangeable GEE logit, {rows:,} × 8",
            data,
            partial(exchangeable, rf.gee),
            {"statsmodels": partial(exchangeable, smf.gee), "R": InR("geepack", _GEEGLM)},
            {"statsmodels": 30, "R": 20},
            **close,
        ),
    ]
    run_contests("studies", contests, ["statsmodels", "R"], options)
