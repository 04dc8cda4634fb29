"""One whole call of each library, from a DataFrame to estimates and standard errors.

glum and scikit-learn are spared the standard errors, and scikit-learn the formula.
"""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import regformula as rf

RSCRIPT = os.environ.get("RSCRIPT") or shutil.which("Rscript")
_spaces = itertools.count(1)


def _text(case):
    # Spaces make a new string of the same formula, which no cache has seen.
    return case.formula + " " * (next(_spaces) % 5000 if case.first_use else 0)


def _answer(case, result):
    if case.summary:
        str(result.summary2())
    return result.params, result.bse


def regformula(case, data):
    options = {"cluster": {"cluster": "cl"}, "HC3": {"cov_type": "HC3"}}.get(case.cov, {})
    weights = {"weights": "w"} if case.weighted else {}
    return _answer(case, getattr(rf, case.model)(_text(case), data, **weights).fit(**options))


def statsmodels(case, data):
    import statsmodels.formula.api as smf
    from statsmodels.formula import options as settings

    settings.formula_engine = "patsy"
    options = {} if case.model == "ols" else {"disp": 0}
    if case.cov != "iid":
        options |= {"cov_type": case.cov, "cov_kwds": {"groups": data.cl} if "cl" in data else {}}
    make = smf.wls if case.weighted else getattr(smf, case.model)
    model = make(_text(case), data, **({"weights": data.w} if case.weighted else {}))
    return _answer(case, model.fit(**options))


def pyfixest(case, data):
    import pyfixest as pf

    vcov = {"CRV1": "cl"} if case.cov == "cluster" else case.cov
    options = {"vcov": vcov, "copy_data": False, "lean": case.cov == "iid"}
    if case.model == "ols":
        result = pf.feols(case.formula, data, weights="w" if case.weighted else None, **options)
    elif case.model == "poisson":
        result = pf.fepois(case.formula, data, **options)
    else:
        result = pf.feglm(case.formula, data, family="logit", **options)
    return result.coef(), result.se()


def glum(case, data):
    from glum import GeneralizedLinearRegressor

    family = {"ols": "normal", "logit": "binomial"}.get(case.model, case.model)
    model = GeneralizedLinearRegressor(
        family=family, alpha=0, drop_first=True, formula=case.formula
    )
    model.fit(data, sample_weight=data.w if case.weighted else None)
    return dict(zip(model.feature_names_, model.coef_, strict=True)), None


def sklearn(case, data):
    import pandas as pd
    from sklearn import linear_model as lm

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
    return {"x1": model.coef_.ravel()[1]}, None


def in_r(case, data, names):
    """Return the seconds, estimate and error of R's lm or glm ("R") and of fixest."""
    with tempfile.TemporaryDirectory() as folder:
        kinds = {}
        for name, values in data.items():
            is_factor = name in case.factors and not case.absorbed
            numbers = values.astype("category").cat.codes if is_factor else values
            numbers.to_numpy(float).tofile(Path(folder, name))
            kinds[name] = "number" if not is_factor else "string" if case.strings else "factor"
        job = {
            **vars(case),
            "formula": case.formula,
            "kinds": kinds,
            "peers": names,
            "folder": folder,
        }
        script = Path(__file__).with_name("peers.R")
        return json.loads(subprocess.check_output([RSCRIPT, script, json.dumps(job)]))


def able(case):
    """Return the peers that have this model and whose dense matrices fit in memory."""
    cells = case.rows * (case.numbers + sum(case.levels) * (not case.absorbed))
    if case.absorbed:
        names = ["pyfixest", "fixest"]
    elif case.summary or case.first_use:
        names = ["statsmodels"]
    elif case.cov != "iid":
        names = ["statsmodels", "pyfixest", *["fixest"] * (case.cov == "cluster")]
    elif cells > 1.5e8:
        names = ["glum", "sklearn"]
    else:
        names = ["statsmodels", "pyfixest", "glum", "sklearn", "R", "fixest"]
    if case.missing:
        names = [name for name in names if name not in ("glum", "sklearn")]
    if case.interaction:
        names.remove("sklearn")
    return [name for name in names if RSCRIPT or name not in ("R", "fixest")]
