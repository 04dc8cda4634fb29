"""Models fitted with ``sampling_weights=``, whose scale must change nothing."""

from dataclasses import replace

from calibration.designs import RARE_LEVEL, WEIGHTED
from calibration.topics.counts import NEGATIVE_BINOMIAL
from calibration.topics.glm import LOGIT, POISSON
from calibration.topics.labels import ORDINAL
from calibration.topics.linear import OLS
from calibration.topics.survival import COX, TOBIT

MODELS = [OLS, LOGIT, POISSON, ORDINAL, NEGATIVE_BINOMIAL, COX, TOBIT]
RARE_AND_WEIGHTED = replace(
    WEIGHTED, name="A level with 5 of 200 rows, weighted", levels=RARE_LEVEL.levels
)

ROWS = [row for model in MODELS for row in model.on(WEIGHTED)]
ROWS += [row for model in (OLS, POISSON) for row in model.on(RARE_AND_WEIGHTED)]
