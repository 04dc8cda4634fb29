"""Generalised estimating equations with few groups, where the plain sandwich is too small."""

from dataclasses import replace

import regformula as rf
from calibration.designs import Design
from calibration.topics.glm import LOGIT, POISSON
from calibration.topics.linear import OLS

EQUAL = Design("15 groups of 10", "abc" * 5, 10, correlation=0.3)
UNEQUAL = replace(EQUAL, name="15 groups of 3 to 30", sizes=(30, 3, 10, 5, 20) * 3)
SIXTY = replace(EQUAL, name="60 groups of 4", levels="abc" * 20, sizes=4)
THIRTY = replace(EQUAL, name="30 groups of 10", levels="abc" * 10)


def gee(model, family, cov_struct):
    """Return the GEE whose marginal distribution is that of a GLM."""
    return replace(
        model,
        name=f"gee, {family}, {cov_struct}",
        function=lambda formula, data, **keywords: rf.gee(formula, "id", data, **keywords),
        keywords={"family": family, "cov_struct": cov_struct},
        questions={},
        peer=None,
    )


ROWS = [
    *gee(OLS, "gaussian", "exchangeable").on(UNEQUAL),
    *gee(LOGIT, "binomial", "exchangeable").on(EQUAL),
    *gee(POISSON, "poisson", "ar1").on(EQUAL),
    *gee(OLS, "gaussian", "unstructured").on(SIXTY, THIRTY),
]
