"""One whole call of each library, from a DataFrame to estimates and standard errors.

glum and scikit-learn are spared the standard errors, and scikit-learn the formula.
"""

import itertools
from functools import partial

import pandas as pd
import pyfixest as pf
import statsmodels.formula.api as smf
from contests import Contest, InR
from glum import GeneralizedLinearRegressor
from sklearn import linear_model as lm

import regformula as rf

_spaces = itertools.count(1)


def _text(case):
    # Spaces make a new string of the same formula, which no cache has seen.
    return case.formula + " " * (next(_spaces) % 5000 if case.first_use else 0)


def _answer(case, result):
    if case.summary:
        str(result.summary2())
    return result.params["x1"], result.bse["x1"]


def regformula(case, data):
    options = {"cluster": {"cluster": "cl"}, "HC3": {"cov_type": "HC3"}}.get(case.cov, {})
    weights = {"weights": "w"} if case.weighted else {}
    return _answer(case, getattr(rf, case.model)(_text(case), data, **weights).fit(**options))


def statsmodels(case, data):

    options = {} if case.model == "ols" else {"disp": 0}
    if case.cov != "iid":
        options |= {"cov_type": case.cov, "cov_kwds": {"groups": data.cl} if "cl" in data else {}}
    make = smf.wls if case.weighted else getattr(smf, case.model)
    model = make(_text(case), data, **({"weights": data.w} if case.weighted else {}))
    return _answer(case, model.fit(**options))


def pyfixest(case, data):

    vcov = {"CRV1": "cl"} if case.cov == "cluster" else case.cov
    options = {"vcov": vcov, "copy_data": False, "lean": case.cov == "iid"}
    if case.model in ("ols", "iv"):
        result = pf.feols(case.formula, data, weights="w" if case.weighted else None, **options)
    elif case.model == "poisson":
        result = pf.fepois(case.formula, data, **options)
    else:
        result = pf.feglm(case.formula, data, family="logit", **options)
    return result.coef()["x1"], result.se()["x1"]


def glum(case, data):

    family = {"ols": "normal", "logit": "binomial"}.get(case.model, case.model)
    model = GeneralizedLinearRegressor(
        family=family, alpha=0, drop_first=True, formula=case.formula
    )
    model.fit(data, sample_weight=data.w if case.weighted else None)
    return model.coef_[model.feature_names_.index("x1")], None


def sklearn(case, data):

    x = (
        pd.get_dummies(data[case.numeric + case.factors], drop_first=True, dtype=float)
        if case.levels
        else data[case.numeric]
    )
    model = lm.LinearRegression()
    if case.model == "logit":
        model = lm.LogisticRegression(C=float("inf"), solver="newton-cholesky")
    elif case.model == "poisson":
        model = lm.PoissonRegressor(alpha=0, solver="newton-cholesky")
    model.fit(x, data.y, sample_weight=data.w if case.weighted else None)
    return model.coef_.ravel()[1], None


def in_r(case):
    """Return R's own function and fixest's."""
    weights = ", weights = d$w" if case.weighted else ""
    vcov = "~cl" if case.cov == "cluster" else "'iid'"
    if case.model in ("ols", "iv"):
        own, fixest = (
            f"lm({case.formula}, d{weights})",
            f"feols({case.formula}, d, {vcov}{weights})",
        )
    else:
        family = "binomial" if case.model == "logit" else case.model
        own = f"glm({case.formula}, {family}, d)"
        fixest = f"feglm({case.formula}, d, '{family}', {vcov})"
    return {
        "R": InR("stats", f"coef(summary({own}))['x1', 1:2]"),
        "fixest": InR("fixest", f"unlist(coeftable({fixest})['x1', 1:2])"),
    }


def able(case):
    """Return the peers that have this model and whose dense matrices fit in memory."""
    if case.absorbed or case.model == "iv":
        return ["pyfixest", "fixest"]
    if case.summary or case.first_use:
        return ["statsmodels"]
    if case.cov == "cluster":
        return ["statsmodels", "pyfixest", "fixest"]
    if case.cov != "iid":
        return ["statsmodels", "pyfixest"]
    if case.missing:
        return ["statsmodels", "pyfixest", "R", "fixest"]
    if case.rows * (case.numbers + sum(case.levels)) > 1.5e8:
        return ["glum", "sklearn"]
    if case.interaction:
        return ["statsmodels", "pyfixest", "glum", "R", "fixest"]
    return ["statsmodels", "pyfixest", "glum", "sklearn", "R", "fixest"]


def contest(case, options):
    names = [name for name in able(case) if name not in case.without]
    case = case.resized(options.size(case.rows))
    peers = {call.__name__: partial(call, case) for call in (statsmodels, pyfixest, glum, sklearn)}
    peers |= in_r(case)
    is_first_of_kind = case.rows < 1000 or case.cov != "iid"
    return Contest(
        case.title,
        case.data,
        partial(regformula, case),
        {name: peers[name] for name in names},
        case.goals,
        # fixest corrects a GLM's variances by (n - 1) / (n - k), where k counts absorbed levels.
        error_leeway=0.1 if case.absorbed and case.model == "poisson" else 0.02,
        rehearsal=case.resized(min(case.rows, 5000)).data if is_first_of_kind else None,
    )
