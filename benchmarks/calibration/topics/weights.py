"""Models fitted with ``sampling_weights=``, whose scale must change nothing."""

from calibration.designs import WEIGHTED
from calibration.topics.counts import NEGATIVE_BINOMIAL
from calibration.topics.glm import LOGIT, POISSON
from calibration.topics.labels import ORDINAL
from calibration.topics.linear import OLS
from calibration.topics.survival import COX, TOBIT

MODELS = [OLS, LOGIT, POISSON, ORDINAL, NEGATIVE_BINOMIAL, COX, TOBIT]
ROWS = [row for model in MODELS for row in model.on(WEIGHTED)]
