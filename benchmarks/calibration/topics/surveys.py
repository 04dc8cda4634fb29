"""Models fitted with ``survey=``, to weighted rows that are correlated within sampling units."""

from dataclasses import replace

import numpy as np

import regformula as rf
from calibration.designs import UNEQUAL_CLUSTERS, WEIGHTED, Design
from calibration.topics.glm import LOGIT
from calibration.topics.labels import MULTINOMIAL
from calibration.topics.linear import OLS
from calibration.topics.survival import COX

_PAIRED = rf.Survey(weights="w", strata="I(id // 2)", clusters="id")
STRATIFIED = Design(
    "15 strata of 2 units of 12, weighted",
    "abc" * 10,
    12,
    correlation=0.3,
    keywords={"survey": _PAIRED},
    weights=WEIGHTED.weights,
)
UNEQUAL = replace(STRATIFIED, name="15 strata of 2 units of 5 to 102", sizes=UNEQUAL_CLUSTERS.sizes)
# Each replicate leaves out one unit.
_JACKKNIFE = (1 - np.repeat(np.eye(30), 12, axis=0)) * 30 / 29
REPLICATED = replace(
    STRATIFIED,
    name="A jackknife of 30 units of 12, weighted",
    keywords={"survey": rf.Survey("w", replicates=_JACKKNIFE, method="JK1", combined=False)},
)

ROWS = [
    *(row for model in (OLS, LOGIT, MULTINOMIAL, COX) for row in model.on(STRATIFIED)),
    *OLS.on(UNEQUAL, REPLICATED),
]
